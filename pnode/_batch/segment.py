"""One solve of the batch up to the first event of each sample, and its differentiable results."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._autograd.batched_cotangents import check_unbatched_backward
from pnode._autograd.function import integrate
from pnode._batch.equation import BatchEquation
from pnode._batch.event_search import Crossings
from pnode._batch.events import BatchEvents
from pnode._batch.failures import SampleFailures
from pnode._batch.loop import SegmentProgress
from pnode._batch.output_writer import EVENT_INDEX, OutputWriter, expand_ranges
from pnode._batch.outputs import OutputExtension, interpolate_rows
from pnode._batch.problem import build_batch_problem
from pnode._batch.samples import add_time_shift, select_samples
from pnode._batch.step_limits import SampleStepLimits
from pnode._batch.time_grid import BatchTimeGrid, Locations
from pnode._batch.times import BatchTimes, GridPoints, search_rows
from pnode._core.results import Stats
from pnode._core.types import Leaves
from pnode._equations.dense_output import CotangentQueue
from pnode._integrator.config import SolverConfig


class BatchSettings(NamedTuple):
    """What all segments of a solve share."""

    equation: BatchEquation
    times: BatchTimes
    config: SolverConfig
    stats: Stats
    keeps_polynomials: bool


class SegmentStart(NamedTuple):
    """The beginning of a segment.

    Attributes:
        y: The state of each sample.
        times: Its signed time.
        cursors: The index of its first output that is not written yet.
        attempt_counts: The number of steps that it has attempted.
        retained_bytes: The size of the polynomials of the earlier segments.
        follows_reset: Whether an earlier segment has ended in a reset.
    """

    y: Leaves
    times: Tensor
    cursors: np.ndarray
    attempt_counts: np.ndarray
    retained_bytes: int
    follows_reset: bool


class Piece(NamedTuple):
    """Some entries of a result: their indices in time, their samples, and their values."""

    time_indices: np.ndarray
    samples: np.ndarray
    values: Leaves


class Segment:
    """Solves the samples in `mask` from `start`.

    Args:
        settings: The settings of the solve.
        events: Its events, if it has any.
        start: The beginning of this segment.
        mask: The samples to solve.
        is_auxiliary: Whether another segment's checkpoints take up the budget.

    Attributes:
        mask: The samples whose results come from this segment. The caller may remove some.
        start_times: The signed start time of each sample.
        is_moving: Which samples have any time after their start.
        progress: The report of the forward loop.
        requires_grad: Whether the steps have a gradient.
    """

    def __init__(
        self,
        settings: BatchSettings,
        events: BatchEvents | None,
        start: SegmentStart,
        mask: np.ndarray,
        *,
        is_auxiliary: bool = False,
    ) -> None:
        equation, times, config, stats, keeps_polynomials = settings
        self._samples = equation.samples
        self._times = times
        self._start_cursors = start.cursors
        self.mask = mask
        self._points = GridPoints(times, start.times, mask, config, self._samples.layout.time_dtype)
        self._time_grid = BatchTimeGrid(self._points, times.signs)
        self.start_times = self._points.values[:, 0]
        self.is_moving = self._points.values[:, -1] > self.start_times

        has_time_grads = torch.is_grad_enabled() and (
            start.times.requires_grad
            or times.output_tensor.requires_grad
            or self._points.tensor is not None
        )
        self._start_rates = None
        if has_time_grads or keeps_polynomials or start.follows_reset:
            lower, upper = self._points.get_bounds(np.zeros(len(mask), int))
            self._start_rates = equation.compute_rates(
                np.minimum(lower, upper), times.signs, start.y
            )
        # The state that the solution would have had at the start time if that were constant.
        self._start_state = add_time_shift(start.y, -start.times, self._start_rates)

        reached = search_rows(times.outputs, self.start_times[:, None], "right")[:, 0]
        self._first_cursors = np.where(mask, np.maximum(reached, start.cursors), start.cursors)
        self._extension = OutputExtension(
            self._samples,
            self._time_grid,
            config.interpolant,
            start.retained_bytes if keeps_polynomials else None,
            needs_checksums=config.refines_gradient and torch.is_grad_enabled(),
        )
        search = None
        if events is not None:
            self._extension.user_functions = events.user_functions
            search = events.start_search(self.start_times, start.y, self._start_rates, mask)
        writer = OutputWriter(
            self._extension,
            times.outputs,
            np.where(mask, self._first_cursors, times.outputs.shape[1]),
            has_events=events is not None,
            needs_rates=has_time_grads or (events is not None and torch.is_grad_enabled()),
            ends_at_last_stage=config.tableau.is_implicit and config.tableau.stiffly_accurate,
        )
        time_ranges = self._points.values[:, [0, -1]] if events is None else None
        limits = SampleStepLimits(config, start.attempt_counts, time_ranges)
        failures = SampleFailures(len(mask))
        self.progress = SegmentProgress(config, writer, search, limits, failures, is_auxiliary)

        self.requires_grad = False
        if self.is_moving.any():
            # Fixed steps move with their start time, which is one of their grid points.
            y0 = self._start_state if config.adaptive else start.y
            problem = build_batch_problem(equation, y0, self._time_grid, self.progress, stats)
            *_, self._rows, self._anchor = integrate(problem, y0)
            self.requires_grad = self._rows.requires_grad
            if keeps_polynomials and self._anchor.grad_fn is not None:
                self._anchor.grad_fn.register_hook(self._extension.queue.clear)

    def get_start_values(self, samples: np.ndarray, times: Tensor) -> Leaves:
        """Return the states of `samples` at signed `times` that equal their start times."""
        rates = self._start_rates and select_samples(self._start_rates, samples)
        return add_time_shift(select_samples(self._start_state, samples), times, rates)

    def take_results(self) -> tuple[list[Piece], Crossings | None, Leaves, Leaves | None]:
        """Return the outputs, and the events with their states and rates, for those in `mask`."""
        stops = np.where(self.mask, self._first_cursors, self._start_cursors)
        samples, indices = expand_ranges(self._start_cursors, stops)
        output_times = self._times.output_tensor
        values = self.get_start_values(samples, output_times[samples, indices])
        pieces = [Piece(indices, samples, values)]
        writer = self.progress.writer
        if not writer.output_indices:
            return pieces, None, [], None

        locations = self._extension.locations
        indices = np.concatenate(writer.output_indices)
        is_event = indices == EVENT_INDEX
        rates = self._samples.to_leaves(torch.cat(writer.rates)) if writer.rates else None
        values = self._samples.to_leaves(self._rows)
        if rates is not None:
            times = output_times[locations.samples, indices]
            times = torch.where(torch.from_numpy(is_event), times.detach(), times)
            values = self._add_time_gradients(values, locations, times, rates)
        groups = self.progress.crossings
        self._rows = self._rows[:0]
        writer.rates = []

        is_kept = self.mask[locations.samples]
        if is_kept.all() and not groups:
            return [*pieces, Piece(indices, locations.samples, values)], None, [], None
        rows = np.flatnonzero(is_kept & ~is_event)
        pieces.append(Piece(indices[rows], locations.samples[rows], select_samples(values, rows)))
        rows = np.flatnonzero(is_kept & is_event)
        if not len(rows):
            return pieces, None, [], None
        crossings = Crossings.concatenate(groups).select_rows(is_kept[is_event])
        return (
            pieces,
            crossings,
            select_samples(values, rows),
            rates and select_samples(rates, rows),
        )

    def _add_time_gradients(
        self, values: Leaves, locations: Locations, times: Tensor, rates: Leaves | None
    ) -> Leaves:
        """Let the fractions of `locations` vary with `times` and with the ends of their steps."""
        points = self._points.tensor
        if points is not None:
            start_points, end_points = self._point_indices[:, locations.steps, locations.samples]
            fractions = torch.from_numpy(locations.fractions)
            starts = points[locations.samples, start_points]
            times = times - torch.lerp(starts, points[locations.samples, end_points], fractions)
        return add_time_shift(values, times, rates)

    @cached_property
    def _point_indices(self) -> np.ndarray:
        return self._time_grid.get_point_indices().astype(np.int64)

    # The dense output.

    def get_retained_bytes(self) -> int:
        """Return the size of the polynomials of this segment and of the earlier ones."""
        return self._extension.get_retained_bytes()

    @cached_property
    def _step_times(self) -> np.ndarray:
        return self._time_grid.get_step_times()

    def interpolate_states(
        self, samples: np.ndarray, times: Tensor, step_indices: np.ndarray
    ) -> Leaves:
        """Return the states of `samples` at signed `times` in these steps."""
        starts = self._step_times[samples, step_indices]
        sizes = self._step_times[samples, step_indices + 1] - starts
        locations = Locations(step_indices, samples, (times.detach().numpy() - starts) / sizes)
        polynomials = self._extension.get_polynomials()
        rows = interpolate_rows(polynomials, locations)
        if self._anchor.requires_grad and torch.is_grad_enabled():
            rows = _Interpolation.apply(self._anchor, self._extension.queue, locations, [rows])
        rates = None
        if torch.is_grad_enabled() and (times.requires_grad or self._points.tensor is not None):
            rates = self._samples.to_leaves(interpolate_rows(polynomials, locations, sizes=sizes))
        return self._add_time_gradients(self._samples.to_leaves(rows), locations, times, rates)

    def find_steps(self, times: np.ndarray) -> np.ndarray:
        """Return the step that contains each signed time, or -1 for one at or before the start."""
        return search_rows(self._step_times, times, "left") - 1


class _Interpolation(torch.autograd.Function):
    """Passes the cotangents of interpolated rows to the adjoint loop of their segment."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, queue: CotangentQueue, locations: Locations, boxed: list[Tensor]
    ) -> Tensor:
        ctx.queue = queue
        ctx.locations = locations
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None, None]:
        check_unbatched_backward("a dense output")
        ctx.queue.push((ctx.locations, cotangent.detach()))
        return cotangent.new_zeros(0), None, None, None
