"""The segments of one batched solve, and the results that are assembled from them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from pnode._batch.event_search import Crossings
from pnode._batch.events import BatchEvents, EventLog
from pnode._batch.failures import SampleFailures
from pnode._batch.output_writer import expand_ranges
from pnode._batch.samples import format_samples, replace_samples, select_samples
from pnode._batch.segment import BatchSettings, Piece, Segment, SegmentStart
from pnode._batch.times import UNBOUNDED_DURATION, to_time_matrix
from pnode._core.types import Leaves, State
from pnode._equations.event_types import Event
from pnode._integrator.time_arrays import get_rounding_error, to_time_sequence

_NO_EVENT_CAUSE = (
    f"t is infinite, and no event had ended the solve after a time of {UNBOUNDED_DURATION:g}. "
    "Check that a condition changes sign, or pass a finite last time"
)


class SegmentChain:
    """Solves the samples in `mask`, segment by segment.

    Attributes:
        failures: The samples that have failed.
        accepted_counts: The number of accepted steps of each sample.
        rejected_counts: The number of its rejected steps.
        event_log: The events that have occurred.
        requires_grad: Whether any step has a gradient.
    """

    def __init__(
        self, settings: BatchSettings, events: Sequence[Event], y0: Leaves, mask: np.ndarray
    ) -> None:
        self._settings = settings
        self._samples = settings.equation.samples
        self._times = settings.times
        self._events = (
            BatchEvents(events, settings.equation, settings.times, y0) if events else None
        )
        count = self._samples.count
        self.failures = SampleFailures(count)
        self.accepted_counts = np.zeros(count, int)
        self.rejected_counts = np.zeros(count, int)
        self.event_log = EventLog(count)
        self.requires_grad = False
        self._is_missing = ~mask
        self._pieces: list[Piece] = []
        # For the dense output: each segment, with the last signed time that it has of each sample.
        self._segments: list[tuple[Segment, np.ndarray]] = []

        # The start of each sample's next segment, or the event that has ended its solve.
        self._y = y0
        self._start_times = self._times.output_tensor[:, 0]
        self._cursors = np.zeros(count, int)
        self._is_terminated = np.zeros(count, bool)
        self._retained_bytes = 0
        self._run(self._apply_initial_events(mask, len(events)))

    def _apply_initial_events(self, mask: np.ndarray, event_count: int) -> np.ndarray:
        """End the samples whose event function is zero at their start, and return the others."""
        if self._events is None:
            return mask
        self._is_terminated = mask & (self._events.initial_indices >= 0)
        samples = np.flatnonzero(self._is_terminated)
        occurrences = self._events.initial_indices[samples, None] == np.arange(event_count)
        times = (self._start_times * self._times.sign_tensor)[torch.from_numpy(samples)]
        self.event_log.add_events(samples, times, occurrences, self._is_terminated[samples])
        return mask & ~self._is_terminated

    def _run(self, mask: np.ndarray) -> None:
        follows_reset = False
        while mask.any():
            segments = self._solve_segments(mask, follows_reset=follows_reset)
            mask = np.logical_or.reduce([self._finish_segment(x) for x in segments])
            follows_reset = True
        times = self._times
        is_unfinished = times.is_unbounded & ~self._is_terminated & ~self._is_missing
        self.failures.add_samples(
            is_unfinished, times.signs * times.outputs[:, -1], _NO_EVENT_CAUSE
        )
        self._is_missing = self._is_missing | self.failures.has_failed
        output_count = times.outputs.shape[1]
        stops = np.where(self._is_terminated, output_count, self._cursors)
        samples, indices = expand_ranges(self._cursors, stops)
        self._pieces.append(Piece(indices, samples, select_samples(self._y, samples)))

    def _solve_segments(self, mask: np.ndarray, *, follows_reset: bool) -> list[Segment]:
        """Solve the samples in `mask` up to their next events.

        An implicit method needs other error estimates for the gradient of a stationary state, and a
        backward pass has one kind for all samples. So those samples get a segment of their own.
        """
        attempt_counts = self.accepted_counts + self.rejected_counts
        start = SegmentStart(
            self._y,
            self._start_times,
            self._cursors,
            attempt_counts,
            self._retained_bytes,
            follows_reset,
        )
        segment = Segment(self._settings, self._events, start, mask)
        segments = [segment]
        config = self._settings.config
        if segment.requires_grad and config.refines_gradient and config.tableau.is_implicit:
            progress = segment.progress
            is_stationary = segment.is_moving & progress.is_stationary
            is_stationary &= ~progress.failures.has_failed
            if is_stationary.any() and (segment.is_moving & ~is_stationary).any():
                segment.mask = mask & ~is_stationary
                start = start._replace(retained_bytes=segment.get_retained_bytes())
                segments.append(
                    Segment(self._settings, self._events, start, is_stationary, is_auxiliary=True)
                )
        self._retained_bytes = segments[-1].get_retained_bytes()
        return segments

    def _finish_segment(self, segment: Segment) -> np.ndarray:
        """Collect the results of a segment, and return the samples that continue after a reset."""
        progress = segment.progress
        self.requires_grad |= segment.requires_grad
        self.failures.add_failures(progress.failures)
        self.accepted_counts += segment.mask * progress.limits.accepted_counts
        self.rejected_counts += segment.mask * progress.limits.rejected_counts
        self._cursors = np.where(segment.mask, progress.writer.cursors, self._cursors)
        pieces, crossings, y, rates = segment.take_results()
        self._pieces += pieces
        last_times = np.full(len(segment.mask), np.inf)
        if self._settings.keeps_polynomials:
            self._segments.append((segment, last_times))
        continues = np.zeros(len(segment.mask), bool)
        if crossings is not None:
            assert progress.search is not None
            last_times[crossings.samples] = crossings.output_limits
            continues[crossings.samples] = ~crossings.is_terminal
            self._apply_events(crossings, y, rates, progress.search.peaks)
            max_steps = self._settings.config.max_steps
            is_exhausted = continues & (self.accepted_counts + self.rejected_counts >= max_steps)
            cause = f"its events need more than max_steps={max_steps:,} steps. Raise max_steps"
            self.failures.add_samples(is_exhausted, self._times.signs * last_times, cause)
        return continues & ~self.failures.has_failed

    def _apply_events(
        self, crossings: Crossings, y: Leaves, rates: Leaves | None, peaks: np.ndarray
    ) -> None:
        """Log the events, and make them the next start of their samples."""
        events = self._events
        assert events is not None
        samples = crossings.samples
        events.record_crossings(crossings, peaks, self.failures)
        times, y = events.attach_gradients(crossings, y, rates)
        self.event_log.add_events(
            samples,
            times * self._times.sign_tensor[torch.from_numpy(samples)],
            events.find_occurrences(crossings),
            crossings.is_terminal,
        )
        y = events.apply_resets(crossings, times, y, self.failures)
        rows = np.flatnonzero(~self.failures.has_failed[samples])
        self._y = replace_samples(self._y, samples[rows], select_samples(y, rows))
        (self._start_times,) = replace_samples([self._start_times], samples, [times])
        self._is_terminated[samples] = crossings.is_terminal

    def take_outputs(self, *, keeps_failed: bool) -> Leaves:
        """Return the outputs, with NaN for all those of a failed sample unless `keeps_failed`."""
        pieces = self._pieces
        self._pieces = []
        return self._assemble(pieces, self._times.outputs.shape[1], keeps_failed=keeps_failed)

    def _assemble(self, pieces: list[Piece], time_count: int, *, keeps_failed: bool) -> Leaves:
        """Return leaves of shape `(time_count, sample_count, ...)`, with NaN where no piece is."""
        time_indices = np.concatenate([piece.time_indices for piece in pieces])
        samples = np.concatenate([piece.samples for piece in pieces])
        sources = np.full((time_count, self._samples.count), len(samples))
        sources[time_indices, samples] = np.arange(len(samples))
        if not keeps_failed:
            sources[:, self._is_missing] = len(samples)
        leaves = [
            torch.cat([*values, values[0].new_full((1, *values[0].shape[1:]), torch.nan)])
            for values in zip(*(piece.values for piece in pieces), strict=True)
        ]
        return [x.unflatten(0, sources.shape) for x in select_samples(leaves, sources.ravel())]

    def evaluate(self, t: Any) -> State:
        """Implement `Solution.evaluate`."""
        has_forward_mode = forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()
        if has_forward_mode or torch._C._are_functorch_transforms_active():
            raise NotImplementedError(
                "A dense output cannot be evaluated in forward mode or under a torch.func "
                "transform. Pass all times in one call of evaluate, and use torch.autograd.grad."
            )
        count = self._samples.count
        is_scalar = to_time_sequence(t) is not t
        times = to_time_matrix("t", to_time_sequence(t), count) * self._times.sign_tensor[:, None]
        values = self._clamp_to_interval(times.detach().numpy(), t)
        times = torch.from_numpy(values) + (times - times.detach())

        def get_times(samples: np.ndarray, indices: np.ndarray) -> torch.Tensor:
            return times[torch.from_numpy(samples), torch.from_numpy(indices)]

        is_pending = np.broadcast_to(~self._is_missing[:, None], values.shape).copy()
        pieces = []
        for segment, last_times in self._segments:
            is_inside = is_pending & segment.mask[:, None] & (values <= last_times[:, None])
            is_pending &= ~is_inside
            steps = segment.find_steps(values)
            samples, indices = (is_inside & (steps < 0)).nonzero()
            start_values = segment.get_start_values(samples, get_times(samples, indices))
            pieces.append(Piece(indices, samples, start_values))
            samples, indices = (is_inside & (steps >= 0)).nonzero()
            if len(samples):
                inner = segment.interpolate_states(
                    samples, get_times(samples, indices), steps[samples, indices]
                )
                pieces.append(Piece(indices, samples, inner))
        samples, indices = is_pending.nonzero()  # An event has ended these samples.
        pieces.append(Piece(indices, samples, select_samples(self._y, samples)))
        leaves = self._assemble(pieces, values.shape[1], keeps_failed=False)
        return self._samples.layout.unflatten([x[0] for x in leaves] if is_scalar else leaves)

    def _clamp_to_interval(self, times: np.ndarray, t: Any) -> np.ndarray:
        """Return signed times within each sample's interval, which they may miss by rounding."""
        first, last = np.hsplit(self._times.outputs[:, [0, -1]], 2)
        clamped = times.clip(first, last)
        rounding = max(self._times.rounding, get_rounding_error(t))
        is_outside = np.abs(times - clamped) > rounding * np.abs(clamped)
        if is_outside.any():
            sample, index = np.argwhere(is_outside)[0]
            sign = self._times.signs[sample]
            raise ValueError(
                f"t is outside the interval of the solve for "
                f"{format_samples(np.flatnonzero(is_outside.any(axis=1)))}: sample {sample} runs "
                f"from {sign * first.item(sample):g} to {sign * last.item(sample):g}, but t is "
                f"{sign * times[sample, index]:g}. Clamp t, or solve over a longer interval."
            )
        return clamped
