"""The conditions other than purity under which f is traced by default."""

from collections.abc import Collection
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from pnode._core.layout import HOST, StateLayout
from pnode._core.results import TraceError
from pnode._rhs.compile.allowlist import is_allowed_tensor
from pnode._rhs.compile.cache import Trace
from pnode._rhs.compile.counters import is_counter_tensor
from pnode._rhs.compile.evaluator import CompiledEvaluator
from pnode._rhs.compile.probe import has_saved_tensor_hooks
from pnode._rhs.eager.kernel_routing import find_routed_dtypes

# This limits f and its VJP together. Tracing takes about half a millisecond per operator.
MAX_OPERATORS = 1024
# This limits their results, of which tracing holds two sets at once, outside any memory budget.
MAX_RESULT_BYTES = 2**26
# On a larger state a trace gains little.
_MAX_STATE_SIZE = 2**18
# This limits the elements of all tensors that f reads, because tracing copies some of them.
_MAX_CAPTURED_SIZE = 2**22
# This limits a parameter gradient that each stage writes in full, unless the state is larger.
_MAX_DENSE_TERM_SIZE = 2**16
_STATE_DTYPES = (torch.float32, torch.float64)
# This lies between the machine epsilons of float64 and float32.
_DOUBLE_PRECISION_THRESHOLD = 1e-10

# The traces of the functions of which a second derivative has been computed.
second_order_traces: WeakSet[Trace] = WeakSet()


def check_tensors(tensors: Collection[Tensor], layout: StateLayout) -> None:
    """Raise TraceError unless an f that reads these captured tensors is traced by default."""
    if not all(map(is_allowed_tensor, tensors)):
        raise TraceError("it reads a tensor of an unsupported dtype, layout or device")
    sizes = [x.numel() if x.layout == torch.strided else x._nnz() for x in tensors]
    if sum(sizes) > _MAX_CAPTURED_SIZE:
        raise TraceError(f"its tensors have more than {_MAX_CAPTURED_SIZE:,} elements")
    # The second derivative of a trace repeats the solve, and the two solves must agree to the
    # precision of the state.
    if (
        torch.is_grad_enabled()
        and layout.eps < _DOUBLE_PRECISION_THRESHOLD
        and any(x.dtype == torch.float32 and not is_counter_tensor(x) for x in tensors)
    ):
        raise TraceError("it reads a float32 tensor, and the state is float64")


def check_profitable(evaluator: CompiledEvaluator) -> None:
    """Raise TraceError unless the derivatives of the trace should be faster than eager mode's."""
    layout = evaluator.layout
    dense_term_shapes = [term.shape for term in evaluator.terms if term.is_dense]
    if any(shape.numel() > max(_MAX_DENSE_TERM_SIZE, layout.size) for shape in dense_term_shapes):
        raise TraceError("it has a large learned table or filter, for which eager mode is faster")
    if evaluator.traces[0] not in second_order_traces:
        return
    # Repeating the solve for a second derivative costs a third more convolutions or products.
    has_convolution = any(len(shape) > 2 for shape in dense_term_shapes)
    if has_convolution or find_routed_dtypes(evaluator.captures.tensors.values(), layout):
        raise TraceError("it is convolutional or wide, so eager second derivatives are faster")


def check_layout(layout: StateLayout) -> None:
    """Raise TraceError unless a state of this layout is traced by default."""
    if not all(leaf.device == HOST and leaf.dtype in _STATE_DTYPES for leaf in layout.leaves):
        kind = "that is not float32 or float64 on the CPU"
    elif layout.size > _MAX_STATE_SIZE:
        kind = f"of more than {_MAX_STATE_SIZE:,} entries"
    elif layout.communicator.size > 1:
        kind = "that is distributed"
    elif not _has_only_builtin_containers(layout.tree):
        kind = "with a container other than a tuple, list or dict"
    else:
        return
    raise TraceError(f"a state {kind} is traced only with compile=True")


def _has_only_builtin_containers(tree: Any) -> bool:
    """Return whether all containers of the state are tuples, lists or dicts.

    A named tuple may have methods, which the purity check does not reach.
    """
    if not tree:
        return True
    return tree.kind in (tuple, list, dict) and all(
        map(_has_only_builtin_containers, tree.children)
    )


def check_no_interceptors() -> None:
    """Raise TraceError if a mode or a global hook must observe or modify each operator or layer."""
    module_globals = torch.nn.modules.module
    if torch._C._len_torch_function_stack():
        interceptor = "a torch function mode"
    elif torch._C._len_torch_dispatch_stack():
        interceptor = "a torch dispatch mode"
    elif has_saved_tensor_hooks():
        interceptor = "a saved-tensor hook"
    elif torch.is_anomaly_enabled():
        interceptor = "anomaly detection"
    elif (
        module_globals._global_forward_pre_hooks
        or module_globals._global_forward_hooks
        or module_globals._global_backward_pre_hooks
        or module_globals._global_backward_hooks
    ):
        interceptor = "a global module hook"
    else:
        return
    raise TraceError(f"{interceptor} is active")
