"""PyTorch's operators as expressions of symbolic NumPy arrays.

Each function takes the arguments of its operator, with an `Array` for each tensor, and may raise
`UnsupportedCall`. It matches PyTorch up to rounding, also for infinite and NaN entries. Its result
aliases an input only if the operator's does.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from pnode._rhs.compile.arrays.builder import Array, UnsupportedCall, make_index

aten = torch.ops.aten

type Kernel = Callable[..., Array]

DTYPES: dict[torch.dtype, np.dtype] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
    torch.int64: np.dtype(np.int64),
    torch.bool: np.dtype(np.bool),
}
# On a larger tensor, the time of a call is small next to that of the kernel.
MAX_SIZE = 2**14
# This limits an operator that takes several passes over memory in NumPy, and one in PyTorch.
_MAX_MULTIPASS_SIZE = 2**13
# Beyond this, MKL is as fast as OpenBLAS, whose threads would compete with PyTorch's.
_MAX_MULTIPLICATIONS = 2**19
# This limits the functions for which PyTorch has a SIMD loop and NumPy has none.
_MAX_SCALAR_LOOP_SIZE = 256
_HAS_SIMD_MATH = torch.backends.cpu.get_cpu_capability() == "AVX512"
_SOFTPLUS_THRESHOLD = 20


def _require_support(condition: object) -> None:
    if not condition:
        raise UnsupportedCall


def _apply_math(function: Callable[..., Any], x: Array, *others: float) -> Array:
    """Apply a transcendental function."""
    is_slow = function in (np.sin, np.cos, np.power) and x.dtype == np.float64
    _require_support(x.dtype.kind == "f")
    _require_support(x.size <= _MAX_SCALAR_LOOP_SIZE or (_HAS_SIMD_MATH and not is_slow))
    return x.apply(function, *others)


def _apply_elementwise(function: Callable[..., Any], *operands: Any) -> Array:
    builder = next(operand.builder for operand in operands if isinstance(operand, Array))
    return builder.apply(function, *operands)


def _apply_multipass(kernel: Kernel, x: Array, *args: Any) -> Array:
    _require_support(x.size <= _MAX_MULTIPASS_SIZE)
    return kernel(x, *args)


def _add_scaled(a: Any, b: Any, alpha: float = 1) -> Array:
    if alpha == -1:
        return a - b
    return a + (b if alpha == 1 else b * alpha)


def _compute_power(x: Array, exponent: float) -> Array:
    _require_support(x.dtype.kind == "f")
    match exponent:
        case 2:
            return x * x
        case 3:
            return x * x * x
        case 0.5:
            return x.apply(np.sqrt)
        case -0.5:
            return 1 / x.apply(np.sqrt)
        case -1:
            return 1 / x
        case -2:
            return 1 / (x * x)
    _require_support(x.size <= _MAX_SCALAR_LOOP_SIZE)  # A negative base leaves NumPy's SIMD loop.
    return _apply_math(np.power, x, exponent)


def _clamp_entries(x: Array, lower: float | None = None, upper: float | None = None) -> Array:
    if lower is not None:
        x = x.apply(np.maximum, lower)
    return x if upper is None else x.apply(np.minimum, upper)


def _select_entries(condition: Array, a: Array, b: Array) -> Array:
    size = math.prod(np.broadcast_shapes(condition.shape, a.shape, b.shape))
    _require_support(size <= _MAX_SCALAR_LOOP_SIZE and a.dtype == b.dtype)
    return condition.call(np.where, a, b)


def _compute_sigmoid(x: Array) -> Array:
    return 1 / (1 + _apply_math(np.exp, -x))


def _compute_silu_vjp(gradient: Array, x: Array) -> Array:
    sigmoid = _compute_sigmoid(x)
    return gradient * (sigmoid + x * sigmoid * (1 - sigmoid))


def _compute_softplus_exponential(x: Array, beta: float, threshold: float) -> Array:
    """Return `exp(x)`, bounded where softplus equals x to the precision of float32."""
    _require_support(beta == 1 and threshold == _SOFTPLUS_THRESHOLD and x.dtype == np.float32)
    return _apply_math(np.exp, _clamp_entries(x, upper=threshold))


def _compute_softplus(x: Array, beta: float = 1, threshold: float = _SOFTPLUS_THRESHOLD) -> Array:
    exponential = _compute_softplus_exponential(x, beta, threshold)
    return x.apply(np.maximum, _apply_math(np.log1p, exponential))


def _compute_softplus_vjp(gradient: Array, x: Array, beta: float, threshold: float) -> Array:
    exponential = _compute_softplus_exponential(x, beta, threshold)
    return gradient * (exponential / (exponential + 1))


def _compute_elu(x: Array, *factors: float) -> Array:
    _require_support(all(factor == 1 for factor in factors))
    return x.apply(np.maximum, _apply_math(np.expm1, _clamp_entries(x, upper=0)))


def _compute_elu_vjp(gradient: Array, *arguments: Any) -> Array:
    *factors, is_result, x = arguments
    _require_support(all(factor == 1 for factor in factors))
    negative_part = _clamp_entries(x, upper=0)
    return gradient * (negative_part + 1 if is_result else _apply_math(np.exp, negative_part))


def _compute_threshold_vjp(gradient: Array, x: Array, threshold: float) -> Array:
    """Mask the bits of `gradient`, because zero times an infinite entry would be NaN."""
    _require_support(gradient.shape == x.shape and x.ndim > 0)
    mask = x.apply(operator.le, threshold).apply(operator.invert)
    bits = gradient.call_method("view", np.dtype(f"i{gradient.dtype.itemsize}"))
    return bits.call(operator.mul, mask).call_method("view", gradient.dtype)


def _compute_leaky_relu(x: Array, slope: float = 0.01) -> Array:
    _require_support(0 < slope < 1)
    return x.apply(np.maximum, x * slope)


def _compute_leaky_relu_vjp(gradient: Array, x: Array, slope: float, *_: bool) -> Array:
    _require_support(0 < slope < 1)
    is_positive = x.apply(operator.gt, 0).call_method("astype", x.dtype)
    return gradient * _clamp_entries(is_positive, slope)


def _multiply_matrices(a: Array, b: Array) -> Array:
    """Return `a @ b` for matrices, vectors, or batches of matrices."""
    column_count = b.shape[-1] if b.ndim > 1 else 1
    _require_support(a.dtype == b.dtype and a.dtype.kind == "f")
    _require_support(a.size * column_count <= _MAX_MULTIPLICATIONS)
    if a.ndim == b.ndim > 1 and a.shape[-1] == 1 and 1 in (a.size, b.size):
        return a * b  # BLAS would skip a factor of zero, and so drop a NaN.
    if b.is_constant and not b.example.flags.c_contiguous:
        b = b.call_method("copy")  # BLAS is a third faster without a transpose.
    return a.call(np.ndarray.dot if a.ndim < 3 else np.matmul, b)


def _add_product(bias: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Array:
    _require_support(beta == alpha == 1)
    return _multiply_matrices(a, b) + bias


def _sum_axes(
    x: Array,
    dims: Sequence[int] | None = None,
    keepdim: bool = False,  # noqa: FBT001, FBT002
    dtype: torch.dtype | None = None,
) -> Array:
    _require_support(dtype is None and x.ndim > 0 and x.dtype.kind == "f")
    axes = tuple(sorted(dim % x.ndim for dim in dims or range(x.ndim)))
    if x.ndim == 2 and len(axes) == 1 and min(x.shape) > 1:  # BLAS is three times as fast.
        ones = x.builder.make_literal(np.ones(x.shape[axes[0]], x.dtype))
        total = x.call(np.ndarray.dot, ones) if axes[0] else ones.call(np.ndarray.dot, x)
    else:
        # NumPy's reduction is slow if it runs many short inner loops.
        _require_support(x.size <= _MAX_SCALAR_LOOP_SIZE * x.shape[-1] or len(axes) == x.ndim)
        total = x.call(np.add.reduce, axes)
    if keepdim:
        return total.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    return total


def _average_axes(x: Array, *args: Any, **kwargs: Any) -> Array:
    total = _sum_axes(x, *args, **kwargs)
    return total / (x.size // total.size)


def _concatenate_arrays(arrays: Sequence[Array], dim: int = 0) -> Array:
    _require_support(len({array.dtype for array in arrays}) == 1)
    return arrays[0].builder.call(np.concatenate, tuple(arrays), dim)


def _stack_arrays(arrays: Sequence[Array], dim: int = 0) -> Array:
    first = arrays[0]
    dim %= first.ndim + 1
    if dim == 0 and all(array.dtype == first.dtype for array in arrays):
        return first.builder.call(np.array, tuple(arrays))
    shape = (*first.shape[:dim], 1, *first.shape[dim:])
    return _concatenate_arrays([array.reshape(shape) for array in arrays], dim)


def _take_entries(x: Array, dim: int, indices: Array) -> Array:
    _require_support(x.ndim > 0 and indices.ndim > 0 and indices.dtype == np.int64)
    return x.call(np.ndarray.take, indices, dim)


def _check_nonnegative(indices: np.ndarray) -> np.ndarray:
    if (indices.item() if indices.size == 1 else indices.min()) < 0:
        raise IndexError(f"index {indices.min()} is out of range in index_select")
    return indices


def _select_indices(x: Array, dim: int, indices: Array) -> Array:
    """Run `index_select`, which unlike `take` rejects a negative index."""
    return _take_entries(x, dim, indices.call(_check_nonnegative))


def _index_entries(x: Array, indices: Sequence[Array | None]) -> Array:
    *leading_indices, last_index = indices
    if last_index is None or any(leading_indices):
        raise UnsupportedCall
    return _take_entries(x, len(leading_indices), last_index)


def _roll_axes(x: Array, shifts: Sequence[int], dims: Sequence[int] = ()) -> Array:
    _require_support(dims and x.ndim > 0)
    for shift, dim in zip(shifts, dims, strict=True):
        length = x.shape[dim]
        if dim % x.ndim == x.ndim - 1 and x.size <= 4 * _MAX_SCALAR_LOOP_SIZE:
            x = _take_entries(x, dim, x.builder.make_literal(np.roll(np.arange(length), shift)))
        else:
            start = -shift % length
            parts = x.index_along(dim, slice(start, None)), x.index_along(dim, slice(start))
            x = _concatenate_arrays(parts, dim)
    return x


def _flip_axes(x: Array, dims: Sequence[int]) -> Array:
    _require_support(x.ndim > 0)
    for dim in dims:
        x = x.index_along(dim, slice(None, None, -1))
    return x.call_method("copy")


def _search_sorted(boundaries: Array, x: Array, *, right: bool = False, **options: Any) -> Array:
    _require_support(not options and boundaries.ndim == 1 and boundaries.dtype == x.dtype)
    return boundaries.call(np.ndarray.searchsorted, x, "right" if right else "left")


def _slice_axis(
    x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    return x.index_along(dim, slice(start, end, step))


def _embed_in_zeros(part: np.ndarray, shape: tuple[int, ...], index: Any) -> np.ndarray:
    result = np.zeros(shape, part.dtype)
    result[index] = part
    return result


def _compute_select_vjp(
    gradient: Array, shape: Sequence[int], dim: int, index: int | slice
) -> Array:
    return gradient.call(_embed_in_zeros, tuple(shape), make_index(dim % len(shape), index))


def _compute_slice_vjp(gradient: Array, shape: Sequence[int], dim: int, *bounds: int) -> Array:
    return _compute_select_vjp(gradient, shape, dim, slice(*bounds))


def _copy_array(x: Array, dtype: Any = None, memory_format: Any = None, **_: Any) -> Array:
    order = "C" if memory_format is torch.contiguous_format else "K"
    return x.call_method("astype", x.dtype if dtype is None else DTYPES[dtype], order)


def _swap_axes(x: Array, first_dim: int, second_dim: int) -> Array:
    return x.call_method("swapaxes", first_dim, second_dim) if x.ndim else x


_ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs.default": operator.abs,
    "bitwise_and.Tensor": operator.and_,
    "bitwise_or.Tensor": operator.or_,
    "div.Scalar div.Tensor": operator.truediv,
    "logical_and.default": np.logical_and,
    "maximum.default": np.maximum,
    "minimum.default": np.minimum,
    "mul.Scalar mul.Tensor": operator.mul,
    "neg.default": operator.neg,
    "sqrt.default": np.sqrt,
    **{
        f"{x}.Scalar {x}.Tensor": getattr(operator, x) for x in ("eq", "ne", "lt", "le", "gt", "ge")
    },
}
_MATH_NAMES = ("cos", "exp", "expm1", "log", "log1p", "sin", "tanh")
_MULTIPASS_KERNELS: dict[str, Kernel] = {
    "tanh_backward.default": lambda gradient, y: gradient * (1 - y * y),
    "sigmoid.default": _compute_sigmoid,
    "sigmoid_backward.default": lambda gradient, y: gradient * (y * (1 - y)),
    "silu.default": lambda x: x * _compute_sigmoid(x),
    "silu_backward.default": _compute_silu_vjp,
    "relu.default": lambda x: _clamp_entries(x, 0),
    "threshold_backward.default": _compute_threshold_vjp,
    "leaky_relu.default": _compute_leaky_relu,
    "leaky_relu_backward.default": _compute_leaky_relu_vjp,
}
_KERNELS_BY_NAMES: dict[str, Kernel] = {
    **{names: partial(_apply_elementwise, f) for names, f in _ELEMENTWISE_FUNCTIONS.items()},
    **{f"{name}.default": partial(_apply_math, getattr(np, name)) for name in _MATH_NAMES},
    "add.Scalar add.Tensor": _add_scaled,
    "sub.Scalar sub.Tensor": lambda a, b, alpha=1: _add_scaled(a, b, -alpha),
    "rsub.Scalar rsub.Tensor": lambda a, b, alpha=1: _add_scaled(b, a, -alpha),
    "addcmul.default": lambda x, a, b, value=1: _add_scaled(x, a * b, value),
    "pow.Tensor_Scalar": _compute_power,
    "reciprocal.default": lambda x: _compute_power(x, -1),
    "rsqrt.default": lambda x: _compute_power(x, -0.5),
    "clamp.default clamp_min.default": _clamp_entries,
    "clamp_max.default": lambda x, upper: _clamp_entries(x, upper=upper),
    "where.self": _select_entries,
    # Activations.
    **{names: partial(_apply_multipass, kernel) for names, kernel in _MULTIPASS_KERNELS.items()},
    "softplus.default": _compute_softplus,
    "softplus_backward.default": _compute_softplus_vjp,
    "elu.default": _compute_elu,
    "elu_backward.default": _compute_elu_vjp,
    # Products and reductions.
    "mm.default mv.default dot.default bmm.default": _multiply_matrices,
    "addmm.default addmv.default": _add_product,
    "sum.default sum.dim_IntList": _sum_axes,
    "mean.default mean.dim": _average_axes,
    # Copies.
    "clone.default _to_copy.default": _copy_array,
    "cat.default": _concatenate_arrays,
    "stack.default": _stack_arrays,
    "roll.default": _roll_axes,
    "flip.default": _flip_axes,
    "index_select.default": _select_indices,
    "index.Tensor": _index_entries,
    "searchsorted.Tensor": _search_sorted,
    "select_backward.default": _compute_select_vjp,
    "slice_backward.default": _compute_slice_vjp,
    # Views.
    "t.default": lambda x: _swap_axes(x, 0, -1),
    "transpose.int": _swap_axes,
    "permute.default": lambda x, dims: x.call_method("transpose", tuple(dims)),
    "select.int": Array.index_along,
    "slice.Tensor": _slice_axis,
}


def get_operators(names: str) -> list[Any]:
    """Return the ATen operators in a string such as "add.Scalar add.Tensor"."""
    return [operator.attrgetter(name)(aten) for name in names.split()]


KERNELS = {op: kernel for names, kernel in _KERNELS_BY_NAMES.items() for op in get_operators(names)}
