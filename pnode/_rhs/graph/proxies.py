"""Detached proxies for the non-leaf tensors that f captures, substituted without modifying f.

A graph that ends in a proxy does not reach the tensor's upstream graph, so the engine traverses
that graph once, in the caller's backward pass, and not at every stage.

The replacement happens in the arguments of torch functions. `autograd.Function.apply`, TorchScript,
compiled code and other threads bypass it, so a graph may contain the original tensor too.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.overrides import TorchFunctionMode

from pnode._rhs.graph.boundary import PROXY_NODE, make_boundary


class _ThreadState(threading.local):
    """The one `Proxies` instance that substitutes on this thread. Any outer ones are inactive."""

    active: Proxies | None = None


_thread_state = _ThreadState()


class ProxiedTensor(NamedTuple):
    """A captured tensor and its proxy, which share their storage."""

    original: Tensor
    proxy: Tensor


class Proxies(TorchFunctionMode):
    """The proxies of a set of tensors. Each is created when f first uses its tensor.

    Attributes:
        captured: The tensors to replace, by id.
        originals: The tensors that have a proxy, by the `grad_fn` of the proxy.
    """

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.captured: dict[int, Tensor] = {}
        self._proxies: dict[int, Tensor] = {}  # By the id of the captured tensor.
        self.originals: dict[Any, ProxiedTensor] = {}
        self._originals_by_proxy_id: dict[int, Tensor] = {}
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: Tensor) -> None:
        """Register `tensor` for replacement, unless it is a leaf or already a proxy."""
        if tensor.grad_fn is not None and type(tensor.grad_fn) is not PROXY_NODE:
            self.captured[id(tensor)] = tensor

    def discard_unused(self) -> None:
        """Release the tensors that have no proxy, and with them their upstream graphs."""
        self.captured = {tensor_id: self.captured[tensor_id] for tensor_id in self._proxies}

    def substitute(self, value: Any) -> Any:
        """Return `value` with proxies for the captured tensors, including in tuples and lists."""
        if id(value) in self.captured:
            if id(value) not in self._proxies:
                self._create_proxy(value)
            return self._proxies[id(value)]
        if type(value) in (tuple, list):
            return type(value)(map(self.substitute, value))
        return value

    def _create_proxy(self, tensor: Tensor) -> None:
        # The proxy outlives any torch.func transform or inference mode that f has entered.
        with temporarily_clear_interpreter_stack(), torch.inference_mode(mode=False):
            proxy = make_boundary(tensor)
        self._proxies[id(tensor)] = proxy
        self.originals[proxy.grad_fn] = ProxiedTensor(tensor, proxy)
        self._originals_by_proxy_id[id(proxy)] = tensor

    def get_aliases(self, tensor: Tensor) -> list[Tensor]:
        """Return `tensor`, and its proxy if it has one. Its gradient is the sum of theirs."""
        return [tensor, self._proxies[id(tensor)]] if id(tensor) in self._proxies else [tensor]

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Substitute the proxies in the torch functions that this thread calls in the context."""
        with _set_active(self), self:
            yield

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or _thread_state.active is not self:
            return func(*args, **kwargs)
        kwargs = {name: self.substitute(value) for name, value in kwargs.items()}
        if func is torch.autograd.grad and any(id(tensor) in self.captured for tensor in args[1]):
            return self._differentiate_aliases(self.substitute(args[0]), args[1], kwargs)
        result = func(*map(self.substitute, args), **kwargs)
        # A no-op such as `self.x = self.x.to(y)` must not store the proxy in the model.
        return self._originals_by_proxy_id.get(id(result), result)

    def _differentiate_aliases(
        self, outputs: Any, inputs: Sequence[Tensor], options: dict[str, Any]
    ) -> tuple[Tensor | None, ...]:
        """Run a `torch.autograd.grad` call of f's, whose graph may contain an input and its proxy.

        Either alias may be unused, so `allow_unused` and `materialize_grads` are applied to the
        sum of their gradients.
        """
        groups = [self.get_aliases(tensor) for tensor in inputs]
        aliases = [alias for group in groups for alias in group]
        alias_options: dict[str, Any] = options | {"allow_unused": True, "materialize_grads": False}
        terms = iter(torch.autograd.grad(outputs, aliases, **alias_options))
        gradients = [add_gradients(islice(terms, len(group))) for group in groups]
        for index, gradient in enumerate(gradients):
            if gradient is None and options["materialize_grads"]:
                create_graph = options["create_graph"]
                gradients[index] = torch.zeros_like(inputs[index], requires_grad=create_graph)
            elif gradient is None and not options["allow_unused"]:
                raise RuntimeError(
                    f"inputs[{index}] of torch.autograd.grad was not used in the graph. Set "
                    "allow_unused=True if this is the desired behavior."
                )
        return tuple(gradients)


def add_gradients(gradients: Iterable[Tensor | None]) -> Tensor | None:
    """Return the sum of the gradients of a tensor's aliases, or None if all are None."""
    terms = [gradient for gradient in gradients if gradient is not None]
    return sum(terms[1:], terms[0]) if terms else None


@contextmanager
def _set_active(proxies: Proxies | None) -> Iterator[None]:
    previous = _thread_state.active
    try:
        _thread_state.active = proxies
        yield
    finally:
        _thread_state.active = previous


def suspend_proxies() -> AbstractContextManager[None]:
    """Return a context without substitution, for a nested solve, which creates its own proxies."""
    return nullcontext() if _thread_state.active is None else _set_active(None)
