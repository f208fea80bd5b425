"""Evaluation of f and its VJP under a dispatch mode that rejects untraceable operations."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import batched, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from pnode._core.results import TraceError
from pnode._core.types import Leaves
from pnode._rhs.captures.observer import push_mode
from pnode._rhs.compile.allowlist import CONDITIONALLY_PURE_NAMES, check_pure_call
from pnode._rhs.compile.guard import CallGuard
from pnode._rhs.compile.operators import (
    COMPOSITE_KEY,
    CONVERSION_MESSAGE,
    check_data_independent,
    get_written_arguments,
    is_composite,
)
from pnode._rhs.compile.scalar_reads import select_by_tensors, stack_list_items
from pnode._rhs.graph.boundary import backprop
from pnode._rhs.graph.hooks import stop_gradients_at
from pnode._rhs.graph.proxies import Proxies, add_gradients
from pnode._rhs.graph.saved_bytes import get_storage_id

CAPTURED_WRITE_MESSAGE = "it writes to a tensor that it captures"

_EXPORT_METHODS = {"numpy", "tolist", "__array__", "__dlpack__", "data_ptr"}
# Constructors such as torch.Tensor([y[0], y[1]]) call these with dispatch modes disabled.
_CONVERSION_METHODS = {"item", "__float__", "__int__", "__index__", "__complex__", "__bool__"}
# With compile=True, f may use these to print a tensor.
_FORMATTING_METHODS = {"__repr__", "__format__"}
# These read the shapes of their results from a tensor argument, without calling an operator.
_DYNAMIC_SHAPE_FUNCTIONS = {"tensor_split", "_pack_padded_sequence", "_pad_packed_sequence"}
_INDEXING_METHODS = {"__getitem__", "__setitem__"}
# These convert a list to a tensor by reading each item as a Python number.
_TENSOR_CONSTRUCTORS = {"tensor", "as_tensor"}
_LIST_READERS = {*_TENSOR_CONSTRUCTORS, "asarray", "new", "new_tensor", *_INDEXING_METHODS}


class TraceLimits(NamedTuple):
    """Restrictions on f, whose violation raises TraceError.

    Attributes:
        is_pure: Whether f has passed the purity check. It then must not write to a captured
            tensor, and the checks that the purity check makes redundant are skipped.
        max_operators: The maximum number of operators in f and its VJP together.
        max_bytes: The maximum size of their results, all of which a capture keeps alive.
        guard: Intercepts the side effects of f, such as additions to its counters.
    """

    is_pure: bool = False
    max_operators: float = math.inf
    max_bytes: float = math.inf
    guard: CallGuard | None = None


class TracingMode(TorchDispatchMode):
    """A mode that rejects untraceable operators, and passes the others to `run_operator`.

    Attributes:
        limits: The restrictions on f.
        checks_functions: Whether to reject torch functions that bypass the dispatcher.
        read_only_tensors: The tensors that would alias others in eager mode, but do not here, by
            storage id.
        may_run_python_in_backward: Whether f may have registered a hook or applied a custom
            `autograd.Function`, whose forward method runs operators with gradients disabled.
    """

    def __init__(self, limits: TraceLimits) -> None:
        super().__init__()
        self.limits = limits
        self.checks_functions = True
        self.may_run_python_in_backward = False
        self.read_only_tensors: dict[int, Tensor] = {}
        self._operator_count = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Returning True would import Dynamo, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_composite(op):
            # Only the operators of its decomposition are tagged as data-dependent.
            with push_mode(self):
                return op._op_dk(COMPOSITE_KEY, *args, **kwargs)
        self._operator_count += 1
        if self._operator_count > self.limits.max_operators:
            raise TraceError(f"it runs more than {self.limits.max_operators} operators")
        check_data_independent(op, args, kwargs)
        with torch._C.DisableTorchFunction():
            for tensor in get_written_arguments(op, args, kwargs):
                if get_storage_id(tensor) in self.read_only_tensors:
                    raise TraceError(
                        "it indexes with a scalar tensor, and then modifies the result or the "
                        "indexed tensor in place; modify a clone"
                    )
            return self.run_operator(op, args, kwargs)

    def run_operator(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record a call of a primitive operator, run it, and return its result."""
        raise NotImplementedError

    def add_inputs(self, tensors: Sequence[Tensor]) -> None:
        """Register the arguments of f, and in a second call the cotangents of its results."""
        raise NotImplementedError

    def add_outputs(self, tensors: Sequence[Tensor | None]) -> None:
        """Register the results of f, and in a second call the gradients that its VJP returned."""
        raise NotImplementedError


class _FunctionChecker(TorchFunctionMode):
    """A mode that replaces or rejects the functions that read a tensor's values as numbers."""

    def __init__(self, tracing_mode: TracingMode) -> None:
        super().__init__()
        self._tracing_mode = tracing_mode

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in CONDITIONALLY_PURE_NAMES and self._tracing_mode.limits.is_pure:
            check_pure_call(name, args, kwargs)
        elif name == "__getitem__":
            source = args[0]
            args = select_by_tensors(*args)
            if args[0] is not source:
                read_only_tensors = {get_storage_id(x): x for x in (source, args[0])}
                self._tracing_mode.read_only_tensors |= read_only_tensors
        elif name in _TENSOR_CONSTRUCTORS and args and _is_list_with_tensor(args[0]):
            return stack_list_items(func, args, kwargs)
        elif name in _TENSOR_CONSTRUCTORS and args and isinstance(args[0], np.generic):
            args = (np.asarray(args[0]), *args[1:])  # Only an array is recorded as a literal.
        elif func is functional.pad and _is_circular_padding(*args, **kwargs):
            return _apply_circular_padding(*args, **kwargs)
        if self._tracing_mode.checks_functions:
            self._check_call(func, name, args, kwargs)
        return func(*args, **kwargs)

    def _check_call(
        self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        if name == "register_hook" or (name == "__get__" and func.__self__ is Tensor.grad_fn):
            self._tracing_mode.may_run_python_in_backward = True
        if name in _EXPORT_METHODS:
            raise TraceError(f"it exports a tensor's values with .{name}(); use torch operators")
        is_formatted = name in _FORMATTING_METHODS and self._tracing_mode.limits.is_pure
        if name in _CONVERSION_METHODS or is_formatted:
            raise TraceError(CONVERSION_MESSAGE)
        if name == "__set__" and getattr(func.__self__, "__name__", "") == "data":
            raise TraceError("it assigns to .data; modify the tensor in place, before the solve")
        if name in _DYNAMIC_SHAPE_FUNCTIONS and _contains_tensor((args[1:], kwargs)):
            raise TraceError(f"the shapes that {name}() returns depend on a tensor; pass a list")
        if name in _LIST_READERS or name.startswith("sparse_"):
            _check_list_arguments(name, args, kwargs)


def _is_circular_padding(x: Tensor, widths: Sequence[object], mode: str, **_: Any) -> bool:
    """Return whether these arguments of `pad` extend `x` periodically, and crop no side."""
    return mode == "circular" and all(type(width) is int and width >= 0 for width in widths)


def _apply_circular_padding(x: Tensor, widths: Sequence[int], **options: Any) -> Tensor:
    """Pad by concatenation. PyTorch's assignments have a VJP that copies the result five times."""
    with _disable_current_modes():
        functional.pad(x.detach(), widths, **options)  # It raises for invalid arguments.
    for index, (left, right) in enumerate(batched(widths, 2, strict=True)):
        dim = -1 - index
        parts = x.narrow(dim, x.shape[dim] - left, left), x, x.narrow(dim, 0, right)
        with torch._C._DisableAutocast():
            x = torch.cat(parts, dim)
    return x.contiguous()


def _contains_tensor(tree: object) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(tree))


def _is_list_with_tensor(value: object) -> bool:
    return isinstance(value, list | tuple) and _contains_tensor(value)


def _check_list_arguments(function_name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Raise TraceError if an argument is a list or tuple that contains a tensor."""
    if function_name in _INDEXING_METHODS and isinstance(args[1], tuple):
        arguments = args[1]  # This tuple has one index per dimension, and is not converted.
    else:
        arguments = (*args, *kwargs.values())
    if any(map(_is_list_with_tensor, arguments)):
        raise TraceError(f"it passes a list of tensors to {function_name}(); use torch.stack")


@contextmanager
def _activate_mode(mode: TracingMode | None) -> Iterator[None]:
    with ExitStack() as stack:
        if mode is not None:
            # Autocast would reuse a weight that it has cast outside of this mode.
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(_FunctionChecker(mode))
            stack.enter_context(push_mode(mode))
        yield


def run_with_vjp(
    function: Callable[[Tensor, Leaves], Leaves],
    arguments: list[Tensor],
    captured_tensors: Sequence[Tensor] | None,
    make_cotangents: Callable[[], Leaves],
    mode: TracingMode | None,
) -> None:
    """Evaluate `function`, and optionally its VJP, under `mode`.

    Args:
        function: Takes `t` and the leaves of the other arguments, and returns the slopes.
        arguments: The tensor `t`, followed by those leaves.
        captured_tensors: The tensors that `function` captures, or None to skip the VJP.
        make_cotangents: Returns one cotangent per slope.
        mode: Receives the inputs, operators and outputs. With None, nothing is recorded.
    """
    if mode is not None:
        mode.add_inputs(arguments)
    # Get the gradient edges first, because f may modify its arguments in place.
    gradient_inputs: list[list[Any]] = [
        [get_gradient_edge(argument)] if argument.requires_grad else [] for argument in arguments
    ]
    proxies = Proxies(captured_tensors or ())
    with _activate_mode(mode), proxies.activate() if proxies.captured else nullcontext():
        slopes = proxies.substitute(function(arguments[0], arguments[1:]))
    if mode is not None:
        mode.add_outputs(slopes)
    if captured_tensors is None:
        return

    cotangents = make_cotangents()
    if mode is not None:
        mode.add_inputs(cotangents)
    for tensor in captured_tensors:
        gradient_inputs.append(proxies.get_aliases(tensor) if tensor.requires_grad else [])
    differentiable_indices = [index for index, slope in enumerate(slopes) if slope.requires_grad]
    gradients: list[Tensor | None] = [None] * len(gradient_inputs)
    if torch.is_grad_enabled() and differentiable_indices:
        outputs = tuple(slopes[index] for index in differentiable_indices)
        output_cotangents = [cotangents[index] for index in differentiable_indices]
        flat_inputs = tuple(alias for aliases in gradient_inputs for alias in aliases)
        parameters = (tensor for tensor in captured_tensors if tensor.requires_grad)
        with stop_gradients_at(parameters), _activate_mode(mode):
            flat_gradients = iter(backprop(outputs, output_cotangents, flat_inputs))
            gradients = [
                add_gradients(islice(flat_gradients, len(aliases))) for aliases in gradient_inputs
            ]
    if mode is not None:
        mode.add_outputs(gradients)
