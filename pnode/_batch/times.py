"""The output times of each sample, and the grid points on which its steps must end.

A *signed time* is a physical time multiplied by its sample's direction, so it always increases.
Arrays of times have one row for each sample, and are float64.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from pnode._batch.samples import format_samples
from pnode._integrator.config import SolverConfig
from pnode._integrator.time_arrays import get_rounding_error, to_time_sequence, to_time_tensor
from pnode._integrator.time_grid import Breakpoints

UNBOUNDED_DURATION = 1e15  # Replaces an infinite duration.
_MAX_MERGE_FRACTION = 1 / 16  # Of the step size. Points that are further apart are never merged.
_END_COLUMN = 1  # The candidates for the grid points begin with the start and the end.


def has_sample_times(t: Any) -> bool:
    """Return whether `t`, which is not validated yet, has a row of times for each sample."""
    if isinstance(t, tuple | list):
        return bool(t) and isinstance(t[0], tuple | list)
    return getattr(t, "ndim", None) == 2


def to_time_matrix(name: str, times: Any, sample_count: int) -> Tensor:
    """Convert shared times, or a row of times for each sample, to shape `(sample_count, n)`.

    Raises:
        TypeError: `times` does not consist of real numbers, or its rows differ in length.
        ValueError: It has another shape, or contains NaN.
    """
    if isinstance(times, Tensor) and times.is_complex():
        raise TypeError(f"{name} has dtype {times.dtype}, but times are real. Pass {name}.real.")
    try:
        if isinstance(times, tuple | list) and has_sample_times(times):
            matrix = torch.stack([to_time_tensor(row) for row in times])
        else:
            matrix = to_time_tensor(times)
    except TypeError, ValueError, RuntimeError:
        raise TypeError(
            f"{name} must be a tensor or a sequence of real times, with rows of equal length. A "
            "series that is shorter than the others repeats its last time."
        ) from None
    if matrix.dim() == 1:
        matrix = matrix.expand(sample_count, -1)
    if matrix.dim() != 2 or len(matrix) != sample_count:
        raise ValueError(
            f"{name} has shape {tuple(matrix.shape)}, but y0 has {sample_count} samples. Pass "
            f"shape ({sample_count}, time_count), or (time_count,) for times that they share."
        )
    if matrix.isnan().any():
        indices = np.flatnonzero(matrix.isnan().any(dim=1).numpy())
        raise ValueError(
            f"{name} contains NaN for {format_samples(indices)}. A series that is shorter than "
            "the others repeats its last time."
        )
    return matrix


def search_rows(
    sorted_rows: np.ndarray, values: np.ndarray, side: Literal["left", "right"]
) -> np.ndarray:
    """Run `searchsorted` on each row of `sorted_rows` with the same row of `values`."""
    tensors = [torch.from_numpy(np.ascontiguousarray(x)) for x in (sorted_rows, values)]
    return torch.searchsorted(tensors[0], tensors[1], side=side).numpy()


def _find_nearest(values: np.ndarray, sorted_rows: np.ndarray) -> np.ndarray:
    midpoints = (sorted_rows[:, :-1] + sorted_rows[:, 1:]) / 2
    return np.take_along_axis(sorted_rows, search_rows(midpoints, values, "left"), axis=1)


def _round_up(times: np.ndarray, dtype: torch.dtype, *, strictly: bool) -> np.ndarray:
    """Apply `round_up_to_dtype` to each entry."""
    exact = torch.from_numpy(times)
    rounded = exact.to(dtype)
    successors = rounded.nextafter(torch.full_like(rounded, math.inf))
    return torch.where((rounded < exact) | strictly, successors, rounded).double().numpy()


class BatchTimes:
    """The validated times of a batched solve.

    Args:
        t: The output times.
        config: Provides the jumps, the stops and the fixed steps.
        grid: The user's fixed grid, or None.
        sample_count: The number of samples.
        allows_infinity: Whether an event may end the solve instead of a last time.

    Attributes:
        signs: For each sample, 1.0 if its times increase and -1.0 if they decrease.
        sign_tensor: The same as a tensor.
        output_tensor: The signed output times, with their autograd graph.
        outputs: The same as an array.
        is_unbounded: Whether each sample's last time was infinite.
        jumps: The signed times at which f is not smooth.
        stops: The other signed times on which steps must end.
        jump_margin: The distance by which the times that f receives stay away from a jump.
        rounding: The relative rounding error of the user's times.

    Raises:
        TypeError: An argument does not consist of real numbers.
        ValueError: The times are invalid.
    """

    def __init__(
        self, t: Any, config: SolverConfig, grid: Any, sample_count: int, *, allows_infinity: bool
    ) -> None:
        times = to_time_matrix("t", t, sample_count)
        if not times.shape[1]:
            raise ValueError("t is empty. Pass at least the time of y0.")
        values = times.detach().numpy()
        self.signs = np.where(values[:, -1] < values[:, 0], -1.0, 1.0)
        self.sign_tensor = torch.from_numpy(self.signs)
        times = times * self.sign_tensor[:, None]
        self._check_order(times.detach().numpy())
        self.is_unbounded = np.isinf(values).any(axis=1)
        if self.is_unbounded.any():
            if not (allows_infinity and config.adaptive) or np.isinf(values[:, 0]).any():
                raise ValueError(
                    f"t is infinite for {format_samples(np.flatnonzero(self.is_unbounded))}. Only "
                    "the end of a batched solve with an event and adaptive steps may be infinite."
                )
            times = torch.where(times.isinf(), times[:, :1].detach() + UNBOUNDED_DURATION, times)
        self.output_tensor = times.contiguous()
        self.outputs = self.output_tensor.detach().numpy()

        self.jumps = self._to_signed("jumps", config.jumps)
        self.stops = self._to_signed("stops", config.stops)
        if config.adaptive:
            ends_steps_at_outputs = config.interpolant.is_low_order
        else:
            self.stops = torch.cat([self.stops, self._to_signed("grid", grid)], dim=1)
            ends_steps_at_outputs = config.step_size is None and grid is None
        if ends_steps_at_outputs:
            self.stops = torch.cat([self.stops, self.output_tensor], dim=1)
        self.jump_margin = 0.0
        self.rounding = max(map(get_rounding_error, (t, config.jumps, config.stops)))

    def _check_order(self, signed_times: np.ndarray) -> None:
        is_unordered = signed_times[:, 1:] < signed_times[:, :-1]
        if is_unordered.any():
            sample, index = np.argwhere(is_unordered)[0]
            first, second = self.signs[sample] * signed_times[sample, index : index + 2]
            raise ValueError(
                f"The times of each sample must increase or decrease, but t[{sample}, {index}] = "
                f"{first:g} and t[{sample}, {index + 1}] = {second:g}. Sort them. A series that is "
                "shorter than the others repeats its last time."
            )

    def _to_signed(self, name: str, times: Any) -> Tensor:
        matrix = to_time_matrix(name, to_time_sequence(times), len(self.signs))
        if matrix.isinf().any():
            raise ValueError(f"{name} contains infinity. Times must be finite.")
        return matrix * self.sign_tensor[:, None]

    def get_time_ranges(self, dtype: torch.dtype) -> np.ndarray:
        """Return the first and the last physical time of each sample, rounded inward."""
        first = _round_up(self.outputs[:, 0].copy(), dtype, strictly=False)
        last = -_round_up(-self.outputs[:, -1], dtype, strictly=False)
        return self.signs[:, None] * np.stack([np.minimum(first, last), last], axis=1)

    def add_breakpoints(self, breakpoints: Sequence[Breakpoints]) -> None:
        """End the steps of all samples at the breakpoints of Signals, as `TimeGrid` does."""
        for group in breakpoints:
            times = self._to_signed("A Signal's times", group.times)
            if group.order < 2:
                self.jumps = torch.cat([self.jumps, times], dim=1)
            else:
                self.stops = torch.cat([self.stops, times], dim=1)
            self.jump_margin = max(self.jump_margin, group.margin)
            self.rounding = max(self.rounding, group.rounding)


class GridPoints:
    """The signed times on which the steps of one segment must end.

    Each row is strictly increasing from the sample's start to its end, and then repeats the end at
    least once.

    Args:
        times: The times of the solve.
        start: The signed start time of each sample.
        is_active: Whether each sample takes steps. The others end at their start.
        config: The settings of the solve.
        time_dtype: The dtype in which f receives the time.

    Attributes:
        values: The points.
        tensor: The points as a function of the user's times, or None if no step depends on those.

    Raises:
        ValueError: The fixed steps would exceed `max_steps`.
    """

    def __init__(
        self,
        times: BatchTimes,
        start: Tensor,
        is_active: np.ndarray,
        config: SolverConfig,
        time_dtype: torch.dtype,
    ) -> None:
        end = torch.where(torch.from_numpy(is_active), times.output_tensor[:, -1], start)
        candidates = [start[:, None], end[:, None], times.jumps, times.stops]
        if config.adaptive:
            # The gradients of these times follow from the slopes there. Unlike the derivative of
            # the steps, those are accurate even if f detaches t.
            candidates = [x if x is times.jumps else x.detach() for x in candidates]
        values = torch.cat(candidates, dim=1).detach().numpy()
        start_values, end_values = values[:, :1], values[:, 1:2]
        values = values.clip(start_values, end_values)
        if config.step_size is not None:
            base_points, base_values = self._make_base_points(times, start, values, config)
            candidates.append(base_points)
            values = np.concatenate([values, base_values.clip(max=end_values)], axis=1)

        sources = values.argsort(axis=1, kind="stable")
        values = np.take_along_axis(values, sources, axis=1)
        is_repeated = np.zeros(values.shape, bool)
        is_repeated[:, 1:] = values[:, 1:] == values[:, :-1]
        values[is_repeated] = np.broadcast_to(end_values, values.shape)[is_repeated]
        sources[is_repeated] = _END_COLUMN
        point_count = (~is_repeated).sum(axis=1).max()
        order = is_repeated.argsort(axis=1, kind="stable")[:, :point_count]
        order = np.concatenate([order, order[:, -1:]], axis=1)
        self.values = np.take_along_axis(values, order, axis=1)
        self.tensor = None
        if torch.is_grad_enabled() and any(x.requires_grad and x.numel() for x in candidates):
            source_indices = torch.from_numpy(np.take_along_axis(sources, order, axis=1))
            self.tensor = torch.cat(candidates, dim=1).gather(1, source_indices)
        self._sample_indices = np.arange(len(values))
        self._init_bounds(times, time_dtype)

    @staticmethod
    def _make_base_points(
        times: BatchTimes, start: Tensor, mandatory_points: np.ndarray, config: SolverConfig
    ) -> tuple[Tensor, np.ndarray]:
        """Return the multiples of `step_size`, and their values after merging with nearby times."""
        step_size = to_time_tensor(config.step_size).reshape(())
        ends = mandatory_points[:, :2]
        durations = ends[:, 1:] - ends[:, :1]
        tolerances = 2 * np.maximum(
            times.rounding * np.abs(ends).sum(axis=1, keepdims=True),
            get_rounding_error(config.step_size) * durations,
        )
        tolerances = tolerances.clip(max=_MAX_MERGE_FRACTION * step_size.item())
        step_count = math.ceil((durations - tolerances).max() / step_size.item())
        if step_count > config.max_steps:
            raise ValueError(
                f"This solve would take {step_count:,} steps, but max_steps is "
                f"{config.max_steps:,}. Increase step_size, or else max_steps."
            )
        multiples = torch.arange(1, max(step_count, 1), dtype=torch.float64, device="cpu")
        points = start[:, None] + step_size * multiples
        values = points.detach().numpy()
        for targets in (times.outputs, np.sort(mandatory_points, axis=1)):
            nearest = _find_nearest(values, targets)
            values = np.where(np.abs(values - nearest) <= tolerances, nearest, values)
        return points, values

    def _init_bounds(self, times: BatchTimes, dtype: torch.dtype) -> None:
        """Find the range of times in `dtype` that f may receive after each point."""
        self._lower = _round_up(self.values[:, 0].copy(), dtype, strictly=False)
        self._upper = -_round_up(-self.values[:, -1], dtype, strictly=False)
        if times.jumps.shape[1]:
            jumps = np.sort(times.jumps.detach().numpy(), axis=1)
            jumps = np.pad(jumps, ((0, 0), (1, 1)), constant_values=(-math.inf, math.inf))
            next_indices = search_rows(jumps, self.values, "right")
            previous_jumps = np.take_along_axis(jumps, next_indices - 1, axis=1)
            next_jumps = np.take_along_axis(jumps, next_indices, axis=1)
            lower = _round_up(previous_jumps + times.jump_margin, dtype, strictly=True)
            upper = -_round_up(times.jump_margin - next_jumps, dtype, strictly=True)
            self._upper = upper.clip(self._lower[:, None], self._upper[:, None])
            self._lower = np.maximum(lower, self._lower[:, None])

    def get_values(self, point_indices: np.ndarray) -> np.ndarray:
        """Return one point of each sample."""
        return self.values[self._sample_indices, point_indices]

    def get_bounds(self, point_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the lowest and highest signed time for f in the steps after these points."""
        if self._lower.ndim == 1:
            return self._lower, self._upper
        indices = self._sample_indices, point_indices
        return self._lower[indices], self._upper[indices]
