"""The boundary of the autograd graph of one evaluation of f, and backpropagation up to it.

Each evaluation has its own graph, which ends in boundary nodes at f's arguments and at the proxies
of captured tensors. A VJP requests the gradients at these nodes and never executes them. A backward
pass that does execute one comes from a tensor that has escaped from f, and raises an error.
"""

import functools
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

# The input of every boundary node. It makes the node's output require a gradient.
_GRADIENT_ANCHOR = torch.zeros((), requires_grad=True)
_ENGINE = torch.autograd.Variable._execution_engine
# The graph task and the id of recent leaves that `is_node_needed` has identified by an exception,
# which costs as much as a step of a small solve. All solves in one graph share the result.
_requested_leaves: deque[tuple[int, int]] = deque(maxlen=8)

ESCAPED_TENSOR_MESSAGE = (
    "A tensor that f computed in one call and stored (such as a running sum, a cache entry or a "
    "hidden state) is being differentiated outside that call, where its gradient would be "
    "incomplete. Make it a part of the state, compute it before the solve, or detach it."
)


class _GraphBoundary(torch.autograd.Function):
    """An identity function whose node ends a graph, and whose backward method raises an error."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, wrapped_tensor: list[Tensor]) -> Tensor:
        # Autograd does not look inside a list, so the node has no edge to the tensor's `grad_fn`.
        return wrapped_tensor[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise RuntimeError(ESCAPED_TENSOR_MESSAGE)


class _ArgumentBoundary(_GraphBoundary):
    """The boundary at f's arguments. Its node type distinguishes them from proxies."""


PROXY_NODE = _GraphBoundary._backward_cls
ARGUMENT_NODE = _ArgumentBoundary._backward_cls


def make_boundary(tensor: Tensor) -> Tensor:
    """Return an alias of `tensor` that requires a gradient and whose graph is one `PROXY_NODE`."""
    with torch.enable_grad():
        return _GraphBoundary.apply(_GRADIENT_ANCHOR, [tensor])


def make_argument_boundary(tensor: Tensor) -> Tensor:
    """Return an alias of a buffer that f's arguments are copied from, with an `ARGUMENT_NODE`.

    The alias has its own version counter, since the buffer is overwritten at every stage.
    """
    with torch.enable_grad():
        return _ArgumentBoundary.apply(_GRADIENT_ANCHOR, [tensor.data])


def track_argument(tensor: Tensor) -> Tensor:
    """Return an alias of a new tensor, with a built-in node that leads to an `ARGUMENT_NODE`.

    Autograd does not treat it as a view, so f may modify it in place.
    """
    return torch.ops.aten._unsafe_view.default(make_argument_boundary(tensor), tensor.shape)


def forbid_escaped_gradient(tensor: Tensor) -> None:
    """Make differentiating a tensor that f stored an error, if its graph has a boundary node.

    The boundary node stops `backward()`, but `torch.autograd.grad` prunes the path to it and would
    return an incomplete gradient. A hook on the tensor covers that case.
    """

    def check_caller(gradient: Tensor) -> None:
        callers = traceback.walk_stack(sys._getframe())
        if not any(frame.f_code is backprop.__code__ for frame, _ in callers):
            raise RuntimeError(ESCAPED_TENSOR_MESSAGE)

    nodes = [tensor.grad_fn]
    visited = set()
    for node in nodes:  # A breadth-first search: the loop extends the list.
        if type(node) in (ARGUMENT_NODE, PROXY_NODE):
            tensor.register_hook(check_caller)
            return
        if node is not None and node not in visited:
            visited.add(node)
            nodes += [next_node for next_node, _ in node.next_functions]


def disable_autograd_threads[**Args, Result]() -> Callable[
    [Callable[Args, Result]], Callable[Args, Result]
]:
    """Return a decorator under which autograd executes the nodes of a GPU on the calling thread.

    Each thread has its own sequence numbers, so a node that f creates on the device's thread (with
    `create_graph=True`) could appear to predate the solve. That thread also lacks the calling
    thread's stack frames and thread-local state, and switching to it takes time.
    """

    def decorate(function: Callable[Args, Result]) -> Callable[Args, Result]:
        @functools.wraps(function)
        def run_on_calling_thread(*args: Args.args, **kwargs: Args.kwargs) -> Result:
            was_enabled = torch._C._is_multithreading_enabled()
            was_grad_enabled = torch.is_grad_enabled()
            try:
                torch._C._set_multithreading_enabled(False)  # noqa: FBT003
                return function(*args, **kwargs)
            finally:
                torch._C._set_multithreading_enabled(was_enabled)
                # A KeyboardInterrupt inside `torch.no_grad`'s methods leaves gradients disabled.
                torch._C._set_grad_enabled(was_grad_enabled)

        return run_on_calling_thread

    return decorate


def backprop(
    outputs: tuple[Any, ...],
    cotangents: Sequence[Tensor],
    inputs: tuple[Any, ...],
    create_graph: bool = False,  # noqa: FBT001, FBT002
) -> tuple[Tensor | None, ...]:
    """Run `torch.autograd.grad` without its checks, which cost as much as a small network's VJP.

    The graph is retained, because evaluations can share nodes, such as autocast's cached weights.
    The exception is a graph from `torch.compile` whose backward pass overwrites its saved tensors.

    Args:
        outputs: The tensors or gradient edges to differentiate.
        cotangents: The gradient with respect to each output.
        inputs: The tensors or gradient edges whose gradients are requested.
        create_graph: The `create_graph` option: whether the result is differentiable.

    Returns:
        The gradient with respect to each input, or None for an input that no output depends on.
    """
    # Keywords are slower to parse. The parameters are: tensors, grad_tensors, keep_graph,
    # create_graph, inputs, allow_unreachable, accumulate_grad.
    grads = tuple(cotangents)
    try:
        return _ENGINE.run_backward(outputs, grads, True, create_graph, inputs, True, False)  # noqa: FBT003
    except RuntimeError as error:
        if "donated buffers" not in str(error):
            raise
        return _ENGINE.run_backward(outputs, grads, False, create_graph, inputs, True, False)  # noqa: FBT003


def backprop_if_differentiable(
    outputs: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    inputs: Sequence[Tensor],
    *,
    create_graph: bool,
) -> Sequence[Tensor | None]:
    """Call `backprop` on the outputs that require a gradient, and ignore the other outputs."""
    pairs = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
    if not pairs:
        return [None] * len(inputs)
    selected_outputs, selected_cotangents = zip(*pairs, strict=True)
    return backprop(selected_outputs, selected_cotangents, tuple(inputs), create_graph)


def is_node_needed(node: Any) -> bool:
    """Return whether the running backward pass needs the gradient at `node`, which may be None."""
    key = torch._C._current_graph_task_id(), id(getattr(node, "variable", None))
    if key in tuple(_requested_leaves):
        return True
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # Raised for a leaf that is among the inputs of `torch.autograd.grad`.
        if hasattr(node, "variable") and key[0] >= 0:
            _requested_leaves.append(key)
        return True


@contextmanager
def force_requires_grad(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Temporarily set `requires_grad` on parameters that the user froze after the forward pass."""
    frozen_tensors = [tensor for tensor in tensors if not tensor.requires_grad]
    try:
        for tensor in frozen_tensors:
            tensor.requires_grad_()
        yield
    finally:
        for tensor in frozen_tensors:
            tensor.requires_grad_(False)  # noqa: FBT003
