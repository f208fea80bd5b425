"""A dispatch mode that routes the operators of an eager f to `cpu_kernels`.

Kernels are substituted below autograd, so f has its usual graph, and derivatives of every order use
the substitutes too.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._rhs import cpu_kernels
from pnode._rhs.captures.observer import TransparentMode
from pnode._rhs.cpu_kernels import SUBSTITUTES, is_dense_cpu_tensor

# The mode adds 3 us to every operator, so it requires a matrix product of at least this size.
_MIN_MULTIPLICATIONS = 2**23
# In inference mode, these operators reach the mode without being decomposed into mm and addmm.
_COMPOSITE_OPERATORS = (torch.ops.aten.linear.default, torch.ops.aten.matmul.default)


class _KernelRouter(TransparentMode):
    """Runs each operator with its entry in `SUBSTITUTES`, if that kernel is preferred."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs:
            return op(*args, **kwargs)
        substitute = SUBSTITUTES.get(op)
        if substitute is not None and substitute.is_preferred(*args):
            with torch.no_grad():
                return substitute.kernel(*args)
        if op in _COMPOSITE_OPERATORS and all(
            x is None or is_dense_cpu_tensor(x, torch.float32) for x in args
        ):
            return self.run(op.decompose, *args)
        return op(*args)


def find_routed_dtypes(captured_tensors: Iterable[Tensor], layout: StateLayout) -> set[torch.dtype]:
    """Return the dtypes of the captured CPU matrices that are large enough to justify routing.

    The cost of a product is estimated by treating all but the last dimension of a leaf as a batch.
    """
    batch_size = max(leaf.shape[:-1].numel() for leaf in layout.leaves)
    dtypes = {
        x.dtype
        for x in captured_tensors
        if x.dim() == 2 and batch_size * x.numel() >= _MIN_MULTIPLICATIONS and x.is_cpu
    }
    return dtypes & {torch.float32, torch.float64}


def make_router() -> Callable[..., Any] | None:
    """Return `run(function, *args)`, which calls `function` with the substitute kernels.

    The result is None if the CPU lacks AVX-512, or if another dispatch mode is active. A user's
    mode must receive torch's own operators.
    """
    if not cpu_kernels.OUTPERFORMS_MKL or torch._C._len_torch_dispatch_stack():
        return None
    return _KernelRouter.create().run
