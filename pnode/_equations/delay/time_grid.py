"""The time grid of a delay equation, which contains the breakpoints that the delays propagate."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pnode._core.types import Times
from pnode._equations.delay.breakpoints import (
    InitialBreakpoints,
    PropagatedBreakpoints,
    find_distinct_pairs,
    label_clusters,
    propagate_breakpoints,
)
from pnode._equations.delay.history import HistoryIndex, SmoothIntervals
from pnode._integrator.config import SolverConfig
from pnode._integrator.time_arrays import find_nearest, get_rounding_error, to_time_array
from pnode._integrator.time_grid import Breakpoints, TimeGrid

# A DDAE stores r as parabolas, which limit its order of accuracy.
_MAX_DDAE_ORDER = 3
# The largest distance at which breakpoints are merged, as a fraction of the longest step.
_MAX_MERGE_FRACTION = 1 / 64
# A segment that is a whole number of steps keeps that number if it grows by this much of a step.
_STEP_COUNT_TOLERANCE = 1e-3


class DelayTimeGrid(TimeGrid):
    """A `TimeGrid` with a point at each propagated breakpoint.

    Fixed steps divide the segment between two points evenly, so they move with the breakpoints.
    None is longer than the shortest delay.

    Args:
        t: The output times.
        config: The solver's options.
        grid: The user's fixed grid, if there is one.
        time_dtype: The dtype in which f receives t.
        signal_breakpoints: The breakpoints of the Signals that the equation reads.
        origin: The physical time at offset zero.
        delays: The delays, as a one-dimensional float64 tensor.
        delay_rounding: The relative rounding error of the delays.
        initial_order: The order of the delayed variable's discontinuity at t[0].
        smoothing: By how much each pass through the equation raises the order of a discontinuity:
            1 for a `DDE` and 0 for a `DDAE`.
        previous_breakpoints: The recent `breakpoints` of a solve that this one continues. They
            replace the discontinuity at t[0] and those of the history.

    Attributes:
        history_index: Maps delayed times to the steps of the solve.
    """

    def __init__(
        self,
        t: Times,
        config: SolverConfig,
        grid: Times | None,
        time_dtype: torch.dtype,
        signal_breakpoints: Sequence[Breakpoints],
        origin: float,
        delays: Tensor,
        delay_rounding: float,
        initial_order: int,
        smoothing: int,
        previous_breakpoints: list[InitialBreakpoints] | None = None,
    ) -> None:
        max_step = delays.min().item()
        base_config = config
        if config.step_size is not None:
            # The base class builds a grid of one step, which `_subdivide_segments` refines.
            max_step = min(max_step, float(config.step_size))
            base_config = replace(config, step_size=None)
            grid = to_time_array("t", t)[[0, -1]]
        has_learned_times = (
            delays.requires_grad
            or any(group.times.requires_grad for group in signal_breakpoints)
            or any(group.times.requires_grad for group in previous_breakpoints or ())
        )
        super().__init__(
            t,
            base_config,
            grid,
            time_dtype,
            signal_breakpoints,
            origin,
            force_requires_grad=has_learned_times,
        )
        first = self.outputs.item(0)
        last = self.outputs.item(-1)
        tolerance = self._get_breakpoint_tolerance(t, delay_rounding, max_step)

        self._smoothing = smoothing
        self._initial_groups = self._collect_initial_breakpoints(
            signal_breakpoints, initial_order, is_continuation=previous_breakpoints is not None
        )
        self._initial_groups += previous_breakpoints or []
        accuracy_order = config.tableau.order
        if smoothing == 0:
            accuracy_order = min(accuracy_order, _MAX_DDAE_ORDER)
        self._propagated = propagate_breakpoints(
            self._initial_groups,
            delays,
            (first, last),
            tolerance,
            smoothing,
            max_order=accuracy_order - 1,
            requires_grad=self.requires_grad,
        )
        self._propagated_offsets = self._insert_breakpoints(self._propagated, tolerance)
        if not config.adaptive:
            self._subdivide_segments(max_step, config)

        smooth_intervals = self._make_smooth_intervals(delays)
        self.history_index = HistoryIndex(
            delays.numpy(force=True).copy(), smooth_intervals, first, tolerance, self.origin
        )
        if not config.adaptive:
            self.history_index.plan_windows(self.points)

    @property
    def breakpoints(self) -> list[InitialBreakpoints]:
        """All breakpoints of the delayed variable, for a solve that continues this one."""
        propagated = self._propagated
        offsets = self._propagated_offsets
        # These have the values of the grid points and the gradients of the propagated times.
        times = torch.from_numpy(offsets) + (propagated.times - propagated.times.detach())
        orders = np.where(offsets > self.points[0], propagated.orders + self._smoothing, -1)
        groups = list(self._initial_groups)
        for order in range(orders.max(initial=0) + 1):
            has_order = orders == order
            keys = propagated.keys[has_order]
            if order > 0:
                keys = np.zeros_like(keys)
            groups.append(InitialBreakpoints(times[has_order], order, keys))
        return groups

    def with_steps(self, offsets: np.ndarray) -> TimeGrid:
        """Return a copy with an empty history index, for steps between `offsets`."""
        time_grid = super().with_steps(offsets)
        assert isinstance(time_grid, DelayTimeGrid)
        time_grid.history_index = self.history_index.copy_without_steps()
        time_grid.history_index.plan_windows(offsets)
        return time_grid

    def _get_breakpoint_tolerance(self, t: Times, delay_rounding: float, max_step: float) -> float:
        """Return the distance within which two sums of delays differ only by rounding."""
        first = self.outputs.item(0)
        last = self.outputs.item(-1)
        extent = abs(first) + abs(last)
        # Far from zero, times in a low-precision dtype count as exact. Their rounding error would
        # otherwise move the breakpoints.
        input_error = 2 * get_rounding_error(t) * min(self.time_magnitude, 16 * extent)
        float64_error = math.ulp(1.0) * max(64 * extent, 2 * self.time_magnitude)
        delay_error = 2 * delay_rounding * (last - first)
        return min(max(delay_error, input_error, float64_error), max_step * _MAX_MERGE_FRACTION)

    def _collect_initial_breakpoints(
        self,
        signal_breakpoints: Sequence[Breakpoints],
        initial_order: int,
        *,
        is_continuation: bool,
    ) -> list[InitialBreakpoints]:
        """Group by order the breakpoints that t[0], `jumps` and Signals cause in the variable."""
        first = self.outputs.item(0)
        last = self.outputs.item(-1)
        offsets_by_order: dict[int, list[Tensor]] = {}
        if not is_continuation:
            points = self.offset_tensors[1] if self.requires_grad else torch.from_numpy(self.points)
            offsets_by_order[initial_order] = [points[:1]]
        # A listed jump belongs to the equation if it is after t[0], and to the history if before.
        listed_jumps = [
            Breakpoints(self.user_jumps, margin=0.0, order=0, smoothing=self._smoothing),
            Breakpoints(self.user_jumps, margin=0.0, order=0, smoothing=0, is_history=True),
        ]
        for group in (*listed_jumps, *signal_breakpoints):
            if group.smoothing is None or (is_continuation and group.is_history):
                continue
            offsets = self.to_offset(group.times)
            if group.is_history:
                is_inside = offsets < first
            elif is_continuation:
                is_inside = (offsets >= first) & (offsets < last)
            else:
                is_inside = (offsets > first) & (offsets < last)
            order = group.order + group.smoothing
            offsets_by_order.setdefault(order, []).append(offsets[is_inside])
        return [
            InitialBreakpoints(torch.cat(offsets_by_order[order]), order)
            for order in sorted(offsets_by_order)
        ]

    def _insert_breakpoints(
        self, propagated: PropagatedBreakpoints, tolerance: float
    ) -> np.ndarray:
        """Add the breakpoints to the grid, and return the offset that each one has there."""
        points = self.points
        offsets = self._snap_to_grid(propagated.times.numpy(force=True), tolerance)

        # Coincident jumps need a point each if their times are differentiated. A jump at the end
        # needs one so that the last output has the value after it. These points are two ulps
        # apart, and precede any existing point at that offset.
        is_separate = (
            (propagated.orders == 0)
            & (offsets > points[0])
            & (self.requires_grad | (offsets == points[-1]))
        )
        (separate_indices,) = is_separate.nonzero()
        distinct, inverse = find_distinct_pairs(
            offsets[separate_indices], propagated.keys[separate_indices]
        )
        sorted_offsets = offsets[separate_indices[distinct]]
        shift_counts = np.arange(len(distinct)) - sorted_offsets.searchsorted(sorted_offsets)
        shift_counts[np.isin(sorted_offsets, points)] += 1
        ulp = math.ulp(abs(points[0]) + abs(points[-1]))
        offsets[separate_indices] -= shift_counts[inverse] * 2 * ulp

        # A merged point has the gradient of its first candidate: an existing point, then a
        # separate jump, then any other breakpoint.
        priority_indices = np.argsort(~is_separate, kind="stable")
        candidates = np.concatenate([points, offsets[priority_indices]])
        merged_points, first_indices = np.unique(candidates, return_index=True)
        point_tensor = None
        if self.requires_grad:
            breakpoint_times = propagated.times[torch.from_numpy(priority_indices)]
            candidate_tensor = torch.cat([self.offset_tensors[1], breakpoint_times])
            point_tensor = candidate_tensor[torch.from_numpy(first_indices)]
        self._refine_points(merged_points, point_tensor)
        self.is_jump |= np.isin(merged_points, offsets)
        return offsets

    def _snap_to_grid(self, offsets: np.ndarray, tolerance: float) -> np.ndarray:
        """Merge offsets that are within `tolerance` of each other, an output or a grid point."""
        labels = label_clusters(offsets, tolerance)
        cluster_offsets = np.zeros(len(offsets))
        cluster_offsets[labels] = offsets
        for targets in (self.outputs, self.points):
            nearest = find_nearest(cluster_offsets, targets)
            is_close = np.abs(cluster_offsets - nearest) <= tolerance
            cluster_offsets = np.where(is_close, nearest, cluster_offsets)
        return cluster_offsets[labels].clip(self.points[0], self.points[-1])

    def _subdivide_segments(self, max_step: float, config: SolverConfig) -> None:
        """Divide the segment between each two points into equal steps of at most `max_step`."""
        lengths = np.diff(self.points)
        step_counts = np.ceil(lengths / max_step - _STEP_COUNT_TOLERANCE).clip(1)
        self._check_step_count(step_counts.sum(), config)
        # For each step, its segment and the fraction of that segment at which it starts.
        segments = np.repeat(np.arange(len(step_counts)), step_counts.astype(int))
        indices_in_segment = np.arange(len(segments)) - segments.searchsorted(segments)
        fractions = indices_in_segment / step_counts[segments]
        step_starts = self.points[segments] + fractions * lengths[segments]
        point_tensor = None
        if self.requires_grad:
            ends = self.offset_tensors[1]
            indices = torch.from_numpy(segments)
            start_tensor = ends[indices] + torch.from_numpy(fractions) * ends.diff()[indices]
            point_tensor = torch.cat([start_tensor, ends[-1:]])
        self._refine_points(np.append(step_starts, self.points[-1]), point_tensor)
        self.step_count = len(segments)

    def _make_smooth_intervals(self, delays: Tensor) -> SmoothIntervals:
        """Resolve each edge of the propagated breakpoints to a source time and a grid point."""
        propagated = self._propagated
        offsets = self._propagated_offsets
        initial_times = torch.cat([delays[:0], *(group.times for group in self._initial_groups)])
        # Negative source indices count the initial breakpoints from the end of this array.
        all_offsets = np.concatenate([offsets, initial_times.numpy(force=True)[::-1]])
        return SmoothIntervals(
            len(delays),
            len(self.points),
            propagated.delay_indices,
            self.points.searchsorted(offsets[propagated.target_indices]),
            all_offsets[propagated.source_indices],
        )
