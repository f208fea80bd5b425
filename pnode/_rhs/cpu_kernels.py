"""CPU kernels from oneDNN and NumPy, for the operands on which they outperform torch's defaults.

Kernels are selected by fixed rules and not by timing, so that two runs give bitwise equal results.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack, to_dlpack

aten = torch.ops.aten

# Operands of weight gradients are buffered up to this size, about a core's cache, and then
# multiplied at once.
BATCH_BYTES = 2**20
# oneDNN and NumPy are faster only where they use AVX-512 and MKL does not, which is on other
# vendors' CPUs than Intel's.
OUTPERFORMS_MKL = torch.backends.cpu.get_cpu_capability() == "AVX512" and (
    b"GenuineIntel" not in Path("/proc/cpuinfo").read_bytes()
)

_ONEDNN_MIN_MULTIPLICATIONS = 2**21
_ONEDNN_MIN_DIMENSION = 8
_ONEDNN_MIN_COLUMNS_WITH_COPY = 48  # Amortizes the copy of a noncontiguous left operand.
_NUMPY_TANH_MIN_NUMEL = 2**9
# If both limits are exceeded, torch's multithreaded tanh is faster.
_NUMPY_TANH_MAX_NUMEL = 2**17
_NUMPY_TANH_MAX_THREADS = 4


def is_dense_cpu_tensor(x: Tensor, *dtypes: torch.dtype) -> bool:
    """Return whether `x` has one of `dtypes` and stores its values in strided CPU memory."""
    return (
        type(x) in (Tensor, nn.Parameter)
        and x.dtype in dtypes
        and x.is_cpu
        and x.layout == torch.strided
        and not (x.is_neg() or x.is_nested or x._is_zerotensor())
    )


def has_onednn() -> bool:
    """Return whether oneDNN is available and enabled, on a CPU where it is faster than MKL."""
    return (
        OUTPERFORMS_MKL
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
    )


def prefers_onednn(a: Tensor, b: Tensor, bias: Tensor | None = None) -> bool:
    """Return whether oneDNN should compute `a @ b + bias`.

    A oneDNN call has about 12 us more overhead than a BLAS call, and needs a copy of a transposed
    `a`. On large products it can be twice as fast.
    """
    return (
        is_dense_cpu_tensor(a, torch.float32)
        and is_dense_cpu_tensor(b, torch.float32)
        and a.dim() == b.dim() == 2
        and a.numel() * b.shape[1] >= _ONEDNN_MIN_MULTIPLICATIONS
        and min(a.shape) >= _ONEDNN_MIN_DIMENSION
        and a.shape[1] == len(b)
        and b.shape[1] >= _ONEDNN_MIN_DIMENSION
        and (a.is_contiguous() or b.shape[1] >= _ONEDNN_MIN_COLUMNS_WITH_COPY)
        and (bias is None or is_dense_cpu_tensor(bias, torch.float32))
        and (bias is None or (bias.shape == b.shape[1:] and bias.stride() == (1,)))
        and has_onednn()
    )


def pack_onednn_weight(b: Tensor, row_count: int) -> Tensor:
    """Convert the constant `b` of `a @ b` to a weight in oneDNN's blocked layout.

    Args:
        b: The right operand.
        row_count: The number of rows of `a`, for which the layout is optimized.
    """
    return torch.ops.mkldnn._reorder_linear_weight(b.t().contiguous(), row_count)


def onednn_linear(a: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """Compute `activation(a @ weight.T + bias)` with oneDNN. `activation` may be "none"."""
    return torch.ops.mkldnn._linear_pointwise.default._op(a, weight, bias, activation, [], "")


def _copy_transposed(x: Tensor) -> Tensor:
    """Return `x.T.contiguous()` for a contiguous matrix `x`, up to three times as fast.

    A channel shuffle of a channels-last image runs torch's vectorized transpose.
    """
    image = x.view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.native_channel_shuffle(image, len(x)).view(x.shape[::-1])


def _onednn_addmm(bias: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    if not a.is_contiguous() and a.t().is_contiguous():
        a = _copy_transposed(a.t())
    # oneDNN has only a slow reference kernel for a strided or broadcast weight.
    if not b.t().is_contiguous():
        b = b.contiguous()
    return onednn_linear(a, b.t(), bias, "none")


def sum_outer_products(a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    """Compute `a.T @ b`, which sums the gradient of a weight over samples and stages.

    Args:
        a: The left factors, one in each row.
        b: The right factors, one in each row.
        total: If not None, the product is added to it in place, and it is returned.
    """
    may_use_onednn = OUTPERFORMS_MKL and a.numel() * b.shape[1] >= _ONEDNN_MIN_MULTIPLICATIONS
    if may_use_onednn and a.shape[1] > b.shape[1] and prefers_onednn(b.t(), a):
        # The left operand is copied, so the smaller operand goes there.
        product = _onednn_addmm(None, b.t(), a).t()
    elif may_use_onednn and prefers_onednn(a.t(), b):
        product = _onednn_addmm(None, a.t(), b)
    elif total is not None and total.dtype == a.dtype:
        return total.addmm_(a.t(), b)
    else:
        product = torch.mm(a.t(), b)
    return product if total is None else total.add_(product)


def _prefers_numpy_tanh(x: Tensor) -> bool:
    """Return whether to use NumPy's tanh: up to ten times as fast per core, but single-threaded."""
    return (
        OUTPERFORMS_MKL
        and is_dense_cpu_tensor(x, torch.float32, torch.float64)
        and x.is_contiguous()
        and x.numel() >= _NUMPY_TANH_MIN_NUMEL
        and (
            x.numel() <= _NUMPY_TANH_MAX_NUMEL or torch.get_num_threads() <= _NUMPY_TANH_MAX_THREADS
        )
    )


def numpy_tanh_unresizable(x: Tensor) -> Tensor:
    """Compute tanh with NumPy. Neither `x` nor the result can be resized afterward."""
    return torch.from_numpy(np.tanh(x.numpy()))


def _numpy_tanh(x: Tensor) -> Tensor:
    """Compute tanh with NumPy, through DLPack aliases so that both tensors remain resizable."""
    result = torch.empty_like(x)
    np.tanh(from_dlpack(to_dlpack(x)).numpy(), out=from_dlpack(to_dlpack(result)).numpy())
    return result


class Substitute(NamedTuple):
    """A replacement for an ATen operator. Both functions take the operator's arguments.

    Attributes:
        is_preferred: Returns whether to use `kernel`.
        kernel: Returns the operator's result, with the same strides.
    """

    is_preferred: Callable[..., bool]
    kernel: Callable[..., Any]


SUBSTITUTES: dict[Any, Substitute] = {
    aten.mm.default: Substitute(prefers_onednn, lambda a, b: _onednn_addmm(None, a, b)),
    aten.addmm.default: Substitute(lambda bias, a, b: prefers_onednn(a, b, bias), _onednn_addmm),
    aten.tanh.default: Substitute(_prefers_numpy_tanh, _numpy_tanh),
}


def stack_terms(terms: Sequence[Tensor]) -> Tensor:
    """Stack `terms` along a new first dimension. If there is only one, return a view of it."""
    return torch.stack(list(terms)) if len(terms) > 1 else terms[0].unsqueeze(0)
