"""The output times of a solve, and the grid points on which its steps must end.

A time has three representations here:

- The physical time `t`, as the user passes it and f receives it.
- The signed time `sign * t`, which increases in the direction of the solve.
- The offset `sign * (t - origin)` in float64, which the integrator uses. Its precision depends
  neither on `t[0]` nor on the state's dtype.
"""

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._core.types import Scalar, Times
from pnode._integrator.config import SolverConfig
from pnode._integrator.time_arrays import (
    any_requires_grad,
    check_increasing,
    find_nearest,
    get_rounding_error,
    to_time_array,
    to_time_sequence,
    to_time_tensor,
)
from pnode._methods.step_interval import StepInterval, round_down_to_dtype, round_up_to_dtype

# Subtracting the origin may change the spacing of the output times by this relative amount.
MAX_SPACING_ERROR = 1e-9
# Keeps rounding error in `length / max_step` from exceeding `max_steps`.
STEP_COUNT_RTOL = 1e-9
MAX_MERGE_FRACTION = 1 / 16  # Limits `merge_tolerance`, relative to the smallest fixed step.
_NO_OUTPUT = -1


class Breakpoints(NamedTuple):
    """Physical times at which an input of the equation is not smooth.

    Attributes:
        times: The times, in float64.
        margin: The distance by which rounding error may shift them.
        order: The order of the lowest derivative of the input that is discontinuous.
        smoothing: By how many orders the delayed variable is smoother than the input at these
            times, or None if they do not affect a delayed variable.
        is_history: Whether the input belongs to the history of a delay equation.
        rounding: The relative rounding error of the input's sample times.
    """

    times: Tensor
    margin: float
    order: int
    smoothing: int | None
    is_history: bool = False
    rounding: float = 0.0


def _choose_origin(times: np.ndarray) -> float:
    """Return `times[0]`, or 0 if offsets from it would lose digits, as on a logarithmic grid."""
    spacings = np.diff(times)
    errors = np.abs(np.diff(times - times[0]) - spacings)
    return times.item(0) if (errors <= MAX_SPACING_ERROR * np.abs(spacings)).all() else 0.0


class TimeGrid:
    """The output times and the grid points of one solve.

    The mandatory points are the two ends, the jumps and the stops. They are the only grid points of
    an adaptive solve. A fixed-step solve merges them into its base grid, which is given by
    `step_size`, by `grid`, or else by `t`. The jumps divide the grid into segments on which f is
    continuous, and the times that f receives are clamped to the segment of the current step.

    If `t` has one entry, there are no steps, and only `sign`, `origin`, `outputs`, `requires_grad`
    and `offset_tensors` are set.

    Args:
        t: The output times.
        config: Provides `step_size`, `jumps`, `stops` and the step limits.
        grid: The user's fixed grid, or None.
        time_dtype: The dtype in which f receives the time.
        breakpoints: The breakpoints of the Signals that the equation reads.
        origin: The physical time of offset zero. By default it is chosen from `t`.
        force_requires_grad: Whether to differentiate with respect to the grid even if none of the
            times in the arguments requires a gradient.

    Attributes:
        sign: 1.0 for a solve forward in time, and -1.0 for one backward in time.
        origin: The physical time of offset zero.
        outputs: The offsets of the output times.
        points: The offsets of the grid points.
        is_jump: For each grid point, whether f may be discontinuous there.
        step_count: The number of steps, or None if the controller chooses the steps.
        requires_grad: Whether the solve is differentiated with respect to the times.
        offset_tensors: If `requires_grad`, `outputs` and `points` as differentiable tensors.
        time_magnitude: `|t[0]| + |t[-1]|`, which scales the rounding error of the times.
        merge_tolerance: Times closer than this are one time that was rounded in two ways.
        jump_margin: The distance by which the times that f receives stay away from a jump.

    Raises:
        TypeError: If an argument does not consist of real numbers.
        ValueError: If the times are invalid, or the solve would exceed `max_steps`.
    """

    is_truncated = False  # Whether `truncate` has replaced the last output.

    def __init__(
        self,
        t: Times,
        config: SolverConfig,
        grid: Times | None,
        time_dtype: torch.dtype,
        breakpoints: Sequence[Breakpoints] = (),
        origin: float | None = None,
        *,
        force_requires_grad: bool = False,
    ) -> None:
        times = to_time_array("t", t)
        if not len(times):
            raise ValueError("t is empty. Pass at least the time of y0.")
        self.sign = -1.0 if times[-1] < times[0] else 1.0
        self._signed_outputs = self.sign * times
        check_increasing("t", self._signed_outputs, self.sign)
        self.origin = _choose_origin(times) if origin is None else origin
        self.outputs = self.to_offset(times)
        if len(times) == 1:
            self.requires_grad = torch.is_grad_enabled() and any_requires_grad(t)
            self.offset_tensors = [self._to_offset_tensor(t)]
            return

        start = self.outputs.item(0)
        end = self.outputs.item(-1)
        time_eps = max(
            *map(get_rounding_error, (t, grid, config.jumps, config.stops)),
            *(group.rounding for group in breakpoints),
        )
        self.time_magnitude = abs(times.item(0)) + abs(times.item(-1))
        self.merge_tolerance = 2 * max(
            time_eps * self.time_magnitude, get_rounding_error(config.step_size) * (end - start)
        )
        self.jump_margin = max([0.0, *(group.margin for group in breakpoints)])

        self._user_jumps = to_time_sequence(config.jumps)
        jumps, stops = self._collect_jumps_and_stops(to_time_sequence(config.stops), breakpoints)
        jump_times = to_time_array("jumps", jumps)
        stop_times = to_time_array("stops", stops)
        jump_offsets = self.to_offset(jump_times)
        mandatory_times = [jumps, stops]
        mandatory_points = np.concatenate([(start, end), jump_offsets, self.to_offset(stop_times)])
        if config.adaptive and config.interpolant.is_low_order:
            # Interpolated outputs would miss the tolerance, so steps end on the output times.
            mandatory_times.append(t)
            mandatory_points = np.concatenate([mandatory_points, self.outputs])
        base_points = self._make_base_points(config, grid)
        source_indices = self._merge_points(mandatory_points, base_points)
        self.step_count = None if config.adaptive else len(self.points) - 1

        grid_times = to_time_array("grid", to_time_sequence(None if config.adaptive else grid))
        user_times = np.concatenate([times, jump_times, stop_times, grid_times])
        self._signed_points = self._to_signed_times(self.points, np.sort(self.sign * user_times))
        self.is_jump = np.full(len(self.points), config.perturb and not config.adaptive)
        if len(jump_offsets):
            self.is_jump |= np.isin(self.points, jump_offsets)
        self._init_segments(np.sort(self.sign * jump_times), time_dtype)

        self.requires_grad = torch.is_grad_enabled() and (
            force_requires_grad
            or any(map(any_requires_grad, (t, grid, config.step_size, *mandatory_times)))
        )
        self.offset_tensors = []
        if self.requires_grad:
            self._init_offset_tensors(
                t,
                config.step_size,
                grid,
                mandatory_times,
                len(mandatory_points),
                base_points,
                source_indices,
            )

    def _collect_jumps_and_stops(
        self, stops: Times, breakpoints: Sequence[Breakpoints]
    ) -> tuple[Times, Times]:
        """Return the user's jumps and stops, extended by the breakpoints of the Signals.

        Breakpoints of order 0 and 1 become jumps, the latter because the derivative of f in t is
        discontinuous there. Breakpoints of order 2 become stops.
        """
        groups = [group for group in breakpoints if not group.is_history]
        if not groups:
            return self._user_jumps, stops
        # Validate the user's times before they are converted to tensors.
        to_time_array("jumps", self._user_jumps)
        to_time_array("stops", stops)
        stop_tensor = to_time_tensor(stops)
        empty = stop_tensor[:0]
        value_jumps, slope_jumps, curvature_jumps = (
            torch.cat([empty, *(group.times for group in groups if group.order == order)])
            for order in range(3)
        )
        jumps = torch.cat([self.user_jumps, value_jumps])
        if jumps.requires_grad and len(jumps):
            # A breakpoint of order 1 within rounding error of a learned jump could receive the
            # gradient of that jump, so it is removed, and the margin is widened.
            slope_times = slope_jumps.numpy()
            nearest_jumps = find_nearest(slope_times, np.sort(jumps.numpy(force=True)))
            slope_jumps = slope_jumps[np.abs(slope_times - nearest_jumps) > 2 * self.jump_margin]
            self.jump_margin = 1.5 * self.jump_margin
        return torch.cat([jumps, slope_jumps]), torch.cat([stop_tensor, curvature_jumps])

    def _make_base_points(self, config: SolverConfig, grid: Times | None) -> np.ndarray:
        """Return the offsets of the base grid, and limit `merge_tolerance` by its spacing."""
        start = self.outputs.item(0)
        end = self.outputs.item(-1)
        if config.adaptive:
            self._check_step_count((end - start) / config.max_step * (1 - STEP_COUNT_RTOL), config)
            return self.outputs[:0]

        if config.step_size is not None:
            step_size = to_time_tensor(config.step_size).item()
            step_count = (end - start) / step_size
            self.merge_tolerance = min(self.merge_tolerance, MAX_MERGE_FRACTION * step_size)
            self._check_step_count(step_count - self.merge_tolerance / step_size, config)
            points = start + step_size * np.arange(math.ceil(step_count))
            nearest_outputs = find_nearest(points, self.outputs)
            is_output = np.abs(points - nearest_outputs) <= self.merge_tolerance
            return np.where(is_output, nearest_outputs, points)

        points = self.outputs
        if grid is not None:
            points = self.to_offset(to_time_array("grid", grid))
            if (
                len(points) < 2
                or max(abs(points[0] - start), abs(points[-1] - end)) > self.merge_tolerance
            ):
                raise ValueError(
                    f"grid must run from t[0] = {self.to_time(start):g} to t[-1] = "
                    f"{self.to_time(end):g}. Add those times as its first and last entries."
                )
            points[0] = start
            points[-1] = end
            check_increasing("grid", points + self.sign * self.origin, self.sign)
        self._check_step_count(len(points) - 1, config)
        min_step_size = np.diff(points).min()
        self.merge_tolerance = min(self.merge_tolerance, MAX_MERGE_FRACTION * min_step_size)
        return points

    @staticmethod
    def _check_step_count(step_count: float, config: SolverConfig) -> None:
        """Raise ValueError if `step_count` exceeds `config.max_steps`."""
        if step_count > config.max_steps:
            raise ValueError(
                f"This solve would take {step_count:,.0f} steps, but max_steps is "
                f"{config.max_steps:,}. Increase step_size or max_step, or else max_steps."
            )

    def _merge_points(self, mandatory_points: np.ndarray, base_points: np.ndarray) -> np.ndarray:
        """Set `points` to the union of the mandatory points and the base grid.

        A mandatory point replaces any base point within `merge_tolerance` of it. Mandatory points
        outside the interval are ignored.

        Args:
            mandatory_points: Offsets, of which the first two are the start and the end.
            base_points: The offsets of the base grid.

        Returns:
            For each point, its index in the concatenation of the two arguments.
        """
        start, end = mandatory_points[:2]
        is_inside = (mandatory_points >= start) & (mandatory_points <= end)
        nearest_mandatory = find_nearest(base_points, np.sort(mandatory_points[is_inside]))
        is_distinct = np.abs(base_points - nearest_mandatory) > self.merge_tolerance
        (indices,) = np.concatenate([is_inside, is_distinct]).nonzero()
        candidates = np.concatenate([mandatory_points, base_points])
        self.points, first_occurrences = np.unique(candidates[indices], return_index=True)
        return indices[first_occurrences]

    def _init_segments(self, signed_jumps: np.ndarray, time_dtype: torch.dtype) -> None:
        """Find each point's segment, and each segment's range of signed times in `time_dtype`.

        A range excludes an end that is a jump.
        """
        is_boundary = self.is_jump.copy()
        is_boundary[[0, -1]] = True
        self._segment_indices = is_boundary.cumsum() - 1
        is_excluded = self.is_jump[is_boundary].tolist()
        boundaries = self._signed_points[is_boundary]
        lower_bounds = boundaries
        upper_bounds = boundaries
        if self.jump_margin:  # It also applies to a jump just outside the interval.
            padded_jumps = np.concatenate([[-math.inf], signed_jumps, [math.inf]])
            previous_jumps = padded_jumps[padded_jumps.searchsorted(boundaries, "right") - 1]
            next_jumps = padded_jumps[padded_jumps.searchsorted(boundaries)]
            start, end = self._signed_points[[0, -1]]
            lower_bounds = np.maximum(boundaries, previous_jumps + self.jump_margin).clip(
                start, end
            )
            upper_bounds = np.minimum(boundaries, next_jumps - self.jump_margin).clip(start, end)
        self._segment_bounds = []
        for index in range(len(boundaries) - 1):
            lower = round_up_to_dtype(
                lower_bounds.item(index), strictly=is_excluded[index], dtype=time_dtype
            )
            upper = round_down_to_dtype(
                upper_bounds.item(index + 1), time_dtype, strictly=is_excluded[index + 1]
            )
            self._segment_bounds.append((lower, upper))

    def _init_offset_tensors(
        self,
        t: Times,
        step_size: Scalar | None,
        grid: Times | None,
        mandatory_times: list[Times],
        mandatory_count: int,
        base_points: np.ndarray,
        source_indices: np.ndarray,
    ) -> None:
        """Express the outputs and the points as differentiable functions of the user's times.

        Args:
            t: The output times.
            step_size: The fixed step size, or None.
            grid: The user's fixed grid, or None.
            mandatory_times: The sequences of physical times that give the mandatory points after
                the start and the end.
            mandatory_count: The number of mandatory points, including the start and the end.
            base_points: The offsets of the base grid.
            source_indices: The result of `_merge_points`.
        """
        output_count = len(self.outputs)
        output_tensor = self._to_offset_tensor(t)
        # For each point: the output that it equals for any value of the times, if there is one.
        self._output_indices = np.where(source_indices == 1, output_count - 1, _NO_OUTPUT)
        # For each point: whether its distance from t[0] is constant.
        self._moves_with_start = source_indices == 0
        if any_requires_grad(step_size):
            step_indices = torch.arange(len(base_points), dtype=torch.float64, device="cpu")
            base_tensor = output_tensor[0] + to_time_tensor(step_size).reshape(()) * step_indices
        elif step_size is not None:
            base_tensor = output_tensor[0] + torch.from_numpy(base_points - self.outputs.item(0))
            self._moves_with_start |= source_indices >= mandatory_count
        elif grid is not None:
            base_tensor = self._to_offset_tensor(grid)
        else:
            base_tensor = output_tensor
            base_indices = source_indices - mandatory_count
            self._output_indices = np.maximum(self._output_indices, base_indices)
        mandatory_tensors = [self._to_offset_tensor(x) for x in mandatory_times if len(x)]
        candidates = torch.cat([output_tensor, *mandatory_tensors, base_tensor])
        # `candidates` begins with all outputs, where `source_indices` counts only the two ends.
        indices = np.where(source_indices > 0, source_indices + (output_count - 2), 0)
        self.offset_tensors = [output_tensor, candidates.index_select(0, torch.from_numpy(indices))]

    def to_offset(self, times: Any) -> Any:
        """Convert physical times, as a number, an array or a tensor, to offsets."""
        return self.sign * (times - self.origin)

    def to_time(self, offsets: Any) -> Any:
        """Convert offsets, as a number, an array or a tensor, to physical times."""
        return self.origin + self.sign * offsets

    def _to_offset_tensor(self, times: Times) -> Tensor:
        """Convert the user's times to differentiable offsets, with no redundant autograd nodes."""
        offsets = to_time_tensor(times)
        if self.origin:
            offsets = offsets - self.origin
        return offsets if self.sign > 0 else -offsets

    def _to_signed_times(self, offsets: np.ndarray, exact_times: np.ndarray) -> np.ndarray:
        """Convert offsets to signed times, recovering the sorted `exact_times` without rounding."""
        signed_origin = self.sign * self.origin
        if not signed_origin:
            return offsets
        indices = (exact_times - signed_origin).searchsorted(offsets)
        candidates = exact_times[indices.clip(max=len(exact_times) - 1)]
        return np.where(candidates - signed_origin == offsets, candidates, signed_origin + offsets)

    def _refine_points(self, points: np.ndarray, point_tensor: Tensor | None) -> None:
        """Replace the grid points with a superset of them.

        Args:
            points: The new offsets, sorted.
            point_tensor: The same offsets as a differentiable tensor, or None to keep
                `offset_tensors` unchanged.
        """
        left_indices = self.points.searchsorted(points, "right") - 1
        is_existing = self.points[left_indices] == points
        self.points = points
        self._signed_points = np.where(
            is_existing, self._signed_points[left_indices], self.sign * self.origin + points
        )
        self._segment_indices = self._segment_indices[left_indices]
        self.is_jump = self.is_jump[left_indices] & is_existing
        if point_tensor is not None:
            self.offset_tensors[1] = point_tensor
            self._output_indices = np.where(
                is_existing, self._output_indices[left_indices], _NO_OUTPUT
            )

    def with_fixed_steps(self, step_starts: Sequence[float]) -> TimeGrid:
        """Return a copy whose grid has fixed steps that start at the offsets `step_starts`."""
        other = copy.copy(self)
        other._refine_points(np.append(step_starts, self.points[-1]), None)
        other.step_count = len(step_starts)
        return other

    def with_steps(self, offsets: np.ndarray) -> TimeGrid:
        """Return a copy with the same points, for a solve whose steps lie between `offsets`."""
        other = copy.copy(self)
        other.step_count = len(offsets) - 1
        return other

    def truncate(self, offset: float, first_output: int) -> range:
        """Make `offset` the last output, as when an event ends the solve there.

        Args:
            offset: The new end. It replaces the pending outputs that are not before it.
            first_output: The index of the first output that has not been written.

        Returns:
            The indices of the remaining outputs, from `first_output` on.
        """
        self.is_truncated = True
        kept_count = max(first_output, int(self.outputs.searchsorted(offset)))
        self.outputs = np.append(self.outputs[:kept_count], offset)
        self._signed_outputs = np.append(
            self._signed_outputs[:kept_count], self.sign * self.to_time(offset)
        )
        if self.requires_grad:
            with torch.enable_grad():
                last_output = torch.from_numpy(self.outputs[-1:])
                self.offset_tensors[0] = torch.cat(
                    [self.offset_tensors[0][:kept_count], last_output]
                )
        return range(first_output, kept_count + 1)

    @property
    def user_jumps(self) -> Tensor:
        """The physical times in the user's `jumps` argument, as a float64 tensor."""
        return to_time_tensor(self._user_jumps)

    @cached_property
    def needs_interpolation(self) -> bool:
        """Whether some output may have to be interpolated."""
        return self.requires_grad or not np.isin(self.outputs, self.points).all()

    def make_interval(self, point_index: int, start: float, end: float) -> StepInterval:
        """Return the interval of a step between the points `point_index` and `point_index + 1`.

        If the step ends before the second point, both of its ends move with the first point. Its
        size is then constant under differentiation with respect to the times.

        Args:
            point_index: The index of the last grid point that is not after `start`.
            start: The offset of the step's start.
            end: The offset of the step's end.
        """
        signed_origin = self.sign * self.origin
        if start == self.points.item(point_index):
            signed_start = self._signed_points.item(point_index)
        else:
            signed_start = signed_origin + start
        if end == self.points.item(point_index + 1):
            end_index = point_index + 1
            signed_end = self._signed_points.item(end_index)
            has_smooth_end = end_index + 1 < len(self.points) and not self.is_jump.item(end_index)
        else:
            end_index = point_index
            signed_end = signed_origin + end
            has_smooth_end = True
        return StepInterval(
            start,
            end,
            (point_index, end_index),
            has_smooth_end,
            self.sign,
            signed_start,
            signed_end,
            self._segment_bounds[self._segment_indices.item(point_index)],
        )

    def has_variable_size(self, interval: StepInterval) -> bool:
        """Return whether a step's size depends on the times. This needs `requires_grad`."""
        start_index, end_index = interval.grid_indices
        return start_index != end_index and not (
            self._moves_with_start[start_index] and self._moves_with_start[end_index]
        )

    def starts_at_discontinuity(self, interval: StepInterval) -> bool:
        """Return whether a step starts at `t[0]` or at a jump."""
        index = interval.grid_indices[0]
        is_at_point = interval.start == self.points.item(index)
        return is_at_point and (index == 0 or self.is_jump.item(index))

    def find_outputs(self, interval: StepInterval, first_output: int) -> tuple[range, int | None]:
        """Find the outputs in a step, from the index `first_output` on.

        Returns:
            The indices of the outputs to interpolate, and the index of the output that is the
            step's end, or None if there is none.
        """
        if self.outputs.item(first_output) > interval.end:
            return range(0), None
        last_output = first_output
        if (
            first_output + 1 < len(self.outputs)
            and self.outputs.item(first_output + 1) <= interval.end
        ):
            last_output = int(self.outputs.searchsorted(interval.end, "right")) - 1
        # An output that only coincides with the end separates from it when the times change. Its
        # gradient then needs the interpolant.
        if self.outputs.item(last_output) == interval.end and (
            not self.requires_grad
            or self._output_indices.item(interval.grid_indices[1]) == last_output
        ):
            return range(first_output, last_output), last_output
        return range(first_output, last_output + 1), None

    def get_clamped_time(self, output_index: int) -> float:
        """Return the physical time of an output, clamped to the segment of its step."""
        signed_time = self._signed_outputs.item(output_index)
        if len(self.outputs) > 1:
            point_index = 0
            if output_index:
                offset = self.outputs.item(output_index)
                point_index = max(int(self.points.searchsorted(offset)) - 1, 0)
            lower, upper = self._segment_bounds[self._segment_indices.item(point_index)]
            signed_time = min(max(signed_time, lower), upper)
        return self.sign * signed_time

    def get_time_range(self) -> tuple[float, float]:
        """Return the first and the last physical time that f may receive."""
        return self.sign * self._segment_bounds[0][0], self.sign * self._segment_bounds[-1][1]
