"""Differentiable replacements of the fused backward kernels that a trace may contain.

Autograd selects these kernels only if it records no graph, as when a VJP is traced. They have no
derivative, which a Jacobian-vector product by double backward needs.
"""

from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode

aten = torch.ops.aten

_DECOMPOSITIONS = {
    op: decomposition_table[op]
    for op in (
        aten.mish_backward.default,
        aten.native_group_norm_backward.default,
        aten.silu_backward.default,
    )
}


class DifferentiableKernels(TorchFunctionMode):
    """A mode that runs each backward kernel without a derivative as decomposed operators."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _DECOMPOSITIONS.get(func, func)(*args, **(kwargs or {}))
