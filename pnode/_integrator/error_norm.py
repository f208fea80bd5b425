"""The norm that scales local errors by `rtol` and `atol`, and the choice of the first step size."""

import math
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnode._core.layout import LeafSpec, StateLayout
from pnode._core.scalars import compute_dot, read_scalars
from pnode._core.state_vector import StateVector
from pnode._integrator.config import SolverConfig

type Array = Any  # A tensor or a NumPy array.
type Scalar = Any  # A float, or a tensor that has not been read from its device.

# Up to this state size the norm uses NumPy, whose calls cost a third as much as torch's.
MAX_NUMPY_SIZE = 2**15
_MAX_SERIAL_BLAS_SIZE = 2**13  # For a longer dot product, NumPy's BLAS may start its own threads.
# Rounding the norm to this precision keeps the steps independent of the order of summation.
_NORM_MANTISSA_BITS = 32

# A step is accepted if its worst entry's scaled error is at most OUTLIER_BASE_LIMIT plus
# OUTLIER_RMS_FACTOR times the root mean square. No entry then exceeds their sum, which the tails of
# a homogeneous batch seldom reach, and a single hard sample is limited to about OUTLIER_BASE_LIMIT.
OUTLIER_BASE_LIMIT = 2.5
OUTLIER_RMS_FACTOR = 3.0
MAX_OUTLIER_RATIO = OUTLIER_BASE_LIMIT + OUTLIER_RMS_FACTOR


def limit_outliers(root_mean_square: float, worst: float) -> float:
    """Return a step's error ratio from the root mean square and the maximum of its scaled error."""
    outlier_ratio = (worst - OUTLIER_RMS_FACTOR * root_mean_square) / OUTLIER_BASE_LIMIT
    return max(root_mean_square, outlier_ratio)


def _get_leaf_tolerances(name: str, tolerance: Any, layout: StateLayout) -> list[float | Tensor]:
    """Validate the argument `name`, and return a number or a tensor for each leaf of the state."""
    leaf_count = len(layout.leaves)
    is_scalar = isinstance(tolerance, int | float) or getattr(tolerance, "ndim", 1) == 0
    if layout.tree is None or is_scalar:
        values = [tolerance] * leaf_count
    elif isinstance(tolerance, Mapping):
        keys = layout.tree.keys
        values = [tolerance[key] for key in keys] if keys and tolerance.keys() == set(keys) else []
    else:
        values = list(tolerance)
    if len(values) != leaf_count:
        raise ValueError(
            f"{name} must be one number, or have one entry for each of the {leaf_count} tensors "
            "of y0. A dict must have the keys of y0."
        )
    return [
        _broadcast_tolerance(name, value, leaf)
        for value, leaf in zip(values, layout.stored_leaves, strict=True)
    ]


def _broadcast_tolerance(name: str, tolerance: Any, leaf: LeafSpec) -> float | Tensor:
    """Validate one leaf's tolerance, and return it as a float or a tensor of the leaf's shape."""
    if isinstance(tolerance, int | float):
        if not 0 <= tolerance < math.inf:
            raise ValueError(f"{name} must be finite and non-negative, not {tolerance}.")
        return float(tolerance)
    try:
        tensor = torch.as_tensor(tolerance, dtype=leaf.dtype.to_real(), device=leaf.device).detach()
        if tensor.numel() == leaf.shape.numel():
            result = tensor.reshape(leaf.shape)
        else:
            result = tensor.expand(leaf.shape)
    except TypeError, ValueError, RuntimeError:
        raise ValueError(
            f"{name} must be a number, or a tensor that broadcasts to {tuple(leaf.shape)}."
        ) from None
    if not ((tensor >= 0) & tensor.isfinite()).all():
        raise ValueError(f"{name} must be finite and non-negative in every entry.")
    return result


class ErrorNorm:
    """Measures an error relative to `atol + rtol * |y|`.

    The default norm is the largest root mean square among the leaves of the state. A mean would let
    many easy samples hide a hard one, so `limit_outliers` bounds the worst entry too.

    Args:
        config: Provides `rtol`, `atol`, and the choice of norm.
        layout: The layout of the vectors to measure. If they stack a value with its tangents, only
            the value is measured.

    Raises:
        ValueError: If `rtol` or `atol` is invalid for this state.
    """

    def __init__(self, config: SolverConfig, layout: StateLayout) -> None:
        self._has_tangents = config.value_layout is not None
        if config.value_layout is not None:
            layout = config.value_layout
        self._layout = layout
        self._custom_norm = config.norm
        self._is_max_norm = config.norm_type == "infinity"
        # The largest of n entries is at most sqrt(n) times their root mean square.
        can_have_outliers = max(layout.global_counts) > MAX_OUTLIER_RATIO**2
        self._limits_outliers = config.norm_type is None and can_have_outliers
        rtols = _get_leaf_tolerances("rtol", config.rtol, layout)
        atols = _get_leaf_tolerances("atol", config.atol, layout)
        for rtol, atol in zip(rtols, atols, strict=True):
            total = atol + rtol
            if not (total.all() if isinstance(total, Tensor) else total):
                raise ValueError("rtol and atol are both zero. Make at least one positive.")
        is_small = not layout.has_torch_vectors and layout.size <= MAX_NUMPY_SIZE
        self._library: Any = np if is_small else torch  # The same code runs on either.
        self._rtols = [self._to_array(rtol) for rtol in rtols]
        # With `tiny`, an entry that stays at zero has the scaled error 0 instead of NaN.
        self._atols = [self._to_array(atol + layout.tiny) for atol in atols]
        self._views: dict[StateVector, list[Array]] = {}

    def _to_array(self, value: float | Tensor) -> Array:
        """Return a tensor as a view in the norm's array library, and a number unchanged."""
        if isinstance(value, Tensor) and self._library is np:
            return np.atleast_1d(value.numpy())
        return value

    def _get_views(self, vector: StateVector) -> list[Array]:
        """Return views of the vector's leaves, without their tangents."""
        if vector.is_lazy or vector not in self._views:
            is_numpy = self._library is np
            leaves: list[Array] = vector.leaf_arrays if is_numpy else vector.get_leaves()
            if self._has_tangents:
                leaves = [stack[0, ...] for stack in leaves]
            if vector.is_lazy:
                return leaves
            # NumPy's operations on zero-dimensional arrays return scalars, which are immutable.
            self._views[vector] = [x[None] if is_numpy and not x.ndim else x for x in leaves]
        return self._views[vector]

    @np.errstate(all="ignore")
    def __call__(self, error: StateVector, start: StateVector, end: StateVector) -> float:
        """Return the error ratio of a step, which is acceptable if it is at most 1.

        Args:
            error: The estimate of the local error.
            start: The state at the start of the step.
            end: The state at its end. If this is `start` itself, outliers are not limited.
        """
        errors = self._get_views(error)
        end_values = self._get_views(end)
        scales = []
        for index, start_value in enumerate(self._get_views(start)):
            magnitude = abs(start_value)
            if end is not start:
                self._library.maximum(magnitude, abs(end_values[index]), out=magnitude)
            scales.append(self._make_scale(magnitude, index))
        if self._custom_norm is not None:
            return self._apply_custom_norm(errors, scales)
        # In place, since a large state's temporaries cost more than the arithmetic.
        ratios = [
            self._library.divide(abs(errors[index]), scale, out=scale)
            for index, scale in enumerate(scales)
        ]

        def get_floored_max(index: int) -> Scalar:
            if floored_maxima:
                return floored_maxima[index]
            return self._get_floored_max(index, ratios[index], errors[index], end_values[index])

        local_norms = list(map(_get_max if self._is_max_norm else _sum_squares, ratios))
        maxima = list(map(_get_max, ratios)) if end is not start and self._limits_outliers else []
        floored_maxima: list[float] = []
        if not self._layout.is_on_host:
            # Computing all that may be needed is cheaper than a second synchronization.
            floored = map(get_floored_max, range(len(maxima)))
            values = iter(read_scalars([*local_norms, *maxima, *floored]))
            local_norms = list(islice(values, len(ratios)))
            maxima = list(islice(values, len(maxima)))
            floored_maxima = list(values)
        norm = self._reduce_norms(local_norms)
        if not maxima or math.isnan(norm):
            return norm
        for index, maximum in enumerate(maxima):
            if not maximum <= MAX_OUTLIER_RATIO * norm:
                maxima[index] = get_floored_max(index)
        return limit_outliers(norm, self._layout.communicator.max(max(maxima)))

    def _make_scale(self, magnitude: Array, leaf_index: int) -> Array:
        """Return `atol + rtol * magnitude` for one leaf, in place if the tolerances are numbers."""
        rtol = self._rtols[leaf_index]
        atol = self._atols[leaf_index]
        if not (isinstance(rtol, float) and isinstance(atol, float)):
            return magnitude * rtol + atol
        magnitude *= rtol
        magnitude += atol
        return magnitude

    def _apply_custom_norm(self, errors: list[Array], scales: list[Array]) -> float:
        """Call the user's `norm` on the scaled error, in the structure and dtypes of the state."""
        assert self._custom_norm is not None
        leaves = [
            torch.as_tensor(error / scale, device=leaf.device).to(leaf.dtype).reshape(leaf.shape)
            for error, scale, leaf in zip(errors, scales, self._layout.leaves, strict=True)
        ]
        norm = self._custom_norm(self._layout.unflatten(leaves))
        entry_count = torch.as_tensor(norm).numel()
        if entry_count != 1:
            raise ValueError(
                f"norm must return one number, but it returned {entry_count}. Reduce its result, "
                "for example with .max()."
            )
        return self._layout.communicator.max(abs(float(norm)))

    def _reduce_norms(self, local_norms: list[float]) -> float:
        """Return the largest of the leaves' norms over all ranks, or NaN if one of them is NaN."""
        communicator = self._layout.communicator
        if self._is_max_norm:
            norms = communicator.allreduce_max(local_norms)
        else:
            squared_norms = communicator.allreduce_sum(local_norms)
            norms = [
                math.sqrt(squared_norm / max(count, 1))
                for squared_norm, count in zip(
                    squared_norms, self._layout.global_counts, strict=True
                )
            ]
        total = sum(norms)
        if not math.isfinite(total):  # Unlike max, sum always propagates a NaN.
            return total
        if self._is_max_norm:
            return max(norms)
        mantissa, exponent = math.frexp(max(norms))
        return math.ldexp(round(mantissa * 2**_NORM_MANTISSA_BITS), exponent - _NORM_MANTISSA_BITS)

    def _get_floored_max(self, leaf_index: int, ratio: Array, error: Array, value: Array) -> Scalar:
        """Return the largest scaled error of one leaf, with a floor on the magnitudes.

        In a large batch some entry is always crossing zero, where its relative error is large. The
        magnitude of an entry is therefore raised to the root mean square along the first or the
        last axis, whichever is smaller. A small sample or component thereby keeps its scale.

        Args:
            leaf_index: The index of the leaf.
            ratio: The leaf's scaled error.
            error: Its unscaled error.
            value: Its value at the end of the step.
        """
        axes = [axis for axis, length in enumerate(ratio.shape) if length > 1]
        if len(axes) < 2:
            return _get_max(ratio)
        squares = abs(value) ** 2
        mean_squares = [
            squares.sum(axis, keepdims=True) / ratio.shape[axis] for axis in (axes[0], axes[-1])
        ]
        floor = self._library.sqrt(self._library.minimum(*mean_squares))
        floor_ratio = abs(error) / self._make_scale(floor, leaf_index)
        return _get_max(self._library.minimum(ratio, floor_ratio))


def _sum_squares(values: Array) -> Scalar:
    if not isinstance(values, np.ndarray):
        flat = values.as_strided((values.numel(),), (1,))  # It is dense, in any memory format.
        return compute_dot(flat, flat)
    if values.size <= _MAX_SERIAL_BLAS_SIZE:
        return float(np.vdot(values, values))
    return float((values * values).sum())


def _get_max(values: Array) -> Scalar:
    if 0 in values.shape:
        return 0.0
    if isinstance(values, np.ndarray):
        return values.item(values.argmax())  # This takes a quarter of the time of `max`.
    maximum = values.max()
    return float(maximum) if maximum.is_cpu else maximum


def select_first_step(
    norm: ErrorNorm,
    order: int,
    y: StateVector,
    slope: StateVector,
    max_trial_step: float,
    compute_slope_change: Callable[[float], StateVector],
) -> float:
    """Choose the first step size as in Hairer, Norsett and Wanner, Solving ODEs I, section II.4.

    The numerical constants are those of that algorithm.

    Args:
        norm: The error norm of the solve.
        order: The order of the method.
        y: The initial state.
        slope: The slope at the initial state.
        max_trial_step: The upper bound on the size of the trial Euler step.
        compute_slope_change: Returns the change of the slope over an Euler step of a given size.
    """
    state_norm = norm(y, y, y)
    slope_norm = norm(slope, y, y)
    trial_step = 1e-6
    if min(state_norm, slope_norm) > 1e-5 and math.isfinite(state_norm + slope_norm):
        trial_step = 0.01 * state_norm / slope_norm
    trial_step = min(trial_step, max_trial_step)
    second_derivative_norm = norm(compute_slope_change(trial_step), y, y) / trial_step
    if not math.isfinite(slope_norm + second_derivative_norm):
        return trial_step
    derivative_norm = max(slope_norm, second_derivative_norm)
    if derivative_norm <= 1e-15:
        return max(1e-6, 1e-3 * trial_step)
    return min(100 * trial_step, (0.01 / derivative_norm) ** (1 / order))
