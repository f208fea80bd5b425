"""The events between the segments of a solve: their gradients, their resets and their log."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pnode._autograd.event_time import shift_event_time
from pnode._batch.equation import BatchEquation, BatchFunction
from pnode._batch.event_search import ACCUMULATION_CAUSE, Crossings, EventSearch, SearchStart
from pnode._batch.failures import SampleFailures
from pnode._batch.samples import (
    add_time_shift,
    broadcast_to_samples,
    find_finite_samples,
    replace_samples,
    select_samples,
)
from pnode._batch.times import BatchTimes
from pnode._core.layout import StateLayout
from pnode._core.types import Leaves
from pnode._equations.event_types import Event, FunctionEvent
from pnode._equations.signals.signal import enter_signal_context
from pnode._rhs.graph.boundary import backprop_if_differentiable

# After a reset, a component is zero if it is within this multiple of its change across the bracket.
_ZERO_BAND_MULTIPLE = 4
# Two events of one component accumulate if they are closer than this multiple of the resolution.
_MIN_EVENT_SPACING = 64
_EXTRAPOLATION_GROWTH = 16  # Of the time over which to find the direction of a component.


def make_condition_function(events: Sequence[Event], layout: StateLayout) -> BatchFunction:
    """Return a function whose result has one tensor of shape `(sample_count, n)` for each event."""
    return partial(_evaluate_conditions, tuple(events), layout)


def _evaluate_conditions(
    events: tuple[Event, ...], layout: StateLayout, t: Tensor, y: Leaves
) -> list[Tensor]:
    results: list[Tensor] = []
    for event in events:
        is_last = len(results) == len(events) - 1  # A condition may modify its arguments.
        leaves = y if is_last else [leaf.clone() for leaf in y]
        value = event.condition(t if is_last else t.clone(), layout.unflatten(leaves))
        parts = value if isinstance(value, tuple | list) and value else [value]
        columns = [_validate_condition(part, len(t)) for part in parts]
        results.append(columns[0] if len(columns) == 1 else torch.cat(columns, dim=1))
    return results


def _validate_condition(value: object, sample_count: int) -> Tensor:
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.numel()):
        raise TypeError(
            f"The event function returned {getattr(value, 'dtype', type(value).__name__)}. "
            "Return a real tensor that changes sign at the event, such as y[:, 0] - floor."
        )
    if value.shape[:1] != (sample_count,):
        raise ValueError(
            f"In a batched solve, the first dimension of an event's condition is the sample, but "
            f"it returned shape {tuple(value.shape)} for {sample_count} samples. Index the "
            "components of y as in y[:, 0]."
        )
    return value.reshape(sample_count, -1)


class BatchEvents:
    """The state of the events from one segment to the next.

    Args:
        events: The events.
        equation: The equation.
        times: The times of the solve.
        y0: The initial state.

    Attributes:
        user_functions: The conditions, which run between the steps.
        initial_indices: For each sample, the index of an event that occurs at its start, or -1.
    """

    def __init__(
        self, events: Sequence[Event], equation: BatchEquation, times: BatchTimes, y0: Leaves
    ) -> None:
        self._events = events
        self._equation = equation
        self._samples = equation.samples
        self._times = times
        self._conditions = make_condition_function(events, equation.samples.layout)
        self.user_functions = tuple(event.condition for event in events)

        with torch.no_grad():
            start_time = equation.make_time_tensor(times.signs * times.outputs[:, 0])
            initial_values = self._conditions(start_time, [leaf.clone() for leaf in y0])
        # For each component, the index of its event.
        self._owners = np.repeat(np.arange(len(events)), [x.shape[1] for x in initial_values])
        self._directions = np.array([event.direction for event in events])[self._owners]
        self._is_terminal = np.array([event.reset is None for event in events])[self._owners]
        is_function = np.array([isinstance(event, FunctionEvent) for event in events])[self._owners]
        fires = is_function & (_to_array(initial_values) == 0)
        self.initial_indices = np.where(fires.any(axis=1), self._owners[fires.argmax(axis=1)], -1)

        # What the latest event of each sample has left. A change is zero for any other component.
        self._changes = np.zeros(fires.shape)
        self._resolutions = np.zeros(len(fires))
        self._peaks = np.zeros(fires.shape)
        self._latest_times = np.full(fires.shape, -np.inf)

    def _compute_values(self, signed_times: np.ndarray, y: Leaves) -> np.ndarray:
        time = self._equation.make_time_tensor(self._times.signs * signed_times)
        return _to_array(self._conditions(time, y))

    def _compute_row_values(self, signed_times: np.ndarray, rows: Tensor) -> np.ndarray:
        return self._compute_values(signed_times, self._samples.to_leaves(rows))

    @torch.no_grad()
    def start_search(
        self, signed_times: np.ndarray, y: Leaves, rates: Leaves | None, is_active: np.ndarray
    ) -> EventSearch:
        """Return the search of a segment, given its start. After a reset, `rates` is required."""
        values = self._compute_values(signed_times, [leaf.clone() for leaf in y])
        bands = _ZERO_BAND_MULTIPLE * self._changes
        is_zero = (bands != 0) & (np.abs(values) <= np.abs(bands)) & is_active[:, None]
        barriers = np.zeros_like(values)

        # Extrapolate until each such component has visibly moved, to find its direction.
        is_undecided = is_zero.copy()
        remaining = self._times.outputs[:, -1] - signed_times
        durations = _MIN_EVENT_SPACING * self._resolutions
        while is_undecided.any():
            assert rates is not None
            durations = np.minimum(durations, remaining)
            ahead = [
                leaf + broadcast_to_samples(torch.from_numpy(durations), rate) * rate
                for leaf, rate in zip(y, rates, strict=True)
            ]
            with np.errstate(all="ignore"):
                progress = (self._compute_values(signed_times + durations, ahead) - values) / bands
            np.copyto(barriers, bands, where=is_undecided & (progress < -1))
            is_undecided &= ~(np.abs(progress) > 1) & (durations < remaining)[:, None]
            durations = _EXTRAPOLATION_GROWTH * durations
        return EventSearch(
            self._compute_row_values,
            SearchStart(np.where(is_zero, 0.0, values), self._peaks, barriers),
            self._directions,
            self._is_terminal,
            self._times.outputs[:, 0],
            self._times.signs,
            self._samples.layout.eps,
        )

    def record_crossings(
        self, crossings: Crossings, peaks: np.ndarray, failures: SampleFailures
    ) -> None:
        """Store what the next segment needs to know, and fail samples whose events accumulate."""
        samples = crossings.samples
        times = crossings.times[:, None]
        spacings = times - self._latest_times[samples]
        is_repeated = spacings < _MIN_EVENT_SPACING * crossings.resolutions[:, None]
        accumulates = (is_repeated & crossings.has_crossed).any(axis=1) & ~crossings.is_terminal
        self._fail_samples(failures, crossings, accumulates, ACCUMULATION_CAUSE)
        is_at_zero = crossings.has_crossed & crossings.is_continuous
        self._changes[samples] = np.where(is_at_zero, crossings.changes, 0.0)
        self._resolutions[samples] = crossings.resolutions
        self._peaks[samples] = peaks[samples]
        self._latest_times[samples] = np.where(
            crossings.has_crossed, times, self._latest_times[samples]
        )

    def _fail_samples(
        self, failures: SampleFailures, crossings: Crossings, row_mask: np.ndarray, cause: str
    ) -> None:
        mask = np.zeros(self._samples.count, bool)
        times = np.zeros(self._samples.count)
        mask[crossings.samples] = row_mask
        times[crossings.samples] = crossings.times
        failures.add_samples(mask, self._times.signs * times, cause)

    def find_occurrences(self, crossings: Crossings) -> np.ndarray:
        """Return which events occur in each row. A terminal one preempts those with a reset."""
        has_occurred = crossings.has_crossed & (self._is_terminal == crossings.is_terminal[:, None])
        return has_occurred @ (self._owners[:, None] == np.arange(len(self._events)))

    def _fill_batch(self, samples: np.ndarray, times: Tensor, y: Leaves) -> tuple[Tensor, Leaves]:
        """Return arguments for the whole batch, from signed times and a state for `samples`.

        The other samples repeat the first of these, at which the event's functions are defined.
        """
        sources = np.zeros(self._samples.count, int)
        sources[samples] = np.arange(len(samples))
        physical_times = times * self._times.sign_tensor[torch.from_numpy(samples)]
        return self._equation.make_time_tensor(
            physical_times[torch.from_numpy(sources)]
        ), select_samples(y, sources)

    def attach_gradients(
        self, crossings: Crossings, y: Leaves, rates: Leaves | None
    ) -> tuple[Tensor, Leaves]:
        """Return the signed times and the states of the events, as `attach_event_gradient` does.

        Args:
            crossings: The events.
            y: The states, whose graph treats the times as constants.
            rates: Their derivatives in signed time, if gradients are enabled.
        """
        times = torch.from_numpy(crossings.times)
        if rates is None:
            return times, y
        samples = crossings.samples
        components = crossings.has_crossed.argmax(axis=1)

        def evaluate_components(times: Tensor, y: Leaves) -> Tensor:
            values = torch.cat(list(self._conditions(*self._fill_batch(samples, times, y))), dim=1)
            return values[samples, components].cpu()

        values = evaluate_components(times, y)
        if not values.requires_grad:
            return times, y
        offsets = torch.zeros_like(times, requires_grad=True)
        # In a new context, a "hold" Signal accepts a time that requires a gradient.
        with enter_signal_context():
            moved_state = add_time_shift([leaf.detach() for leaf in y], offsets, rates)
            moved_values = evaluate_components(times + offsets, moved_state)
        (crossing_rates,) = backprop_if_differentiable(
            [moved_values], [torch.ones_like(moved_values)], [offsets], create_graph=False
        )
        if crossing_rates is None:
            crossing_rates = torch.zeros_like(times)
        is_continuous = crossings.is_continuous[np.arange(len(samples)), components]
        crossing_rates = torch.where(torch.from_numpy(is_continuous), crossing_rates, 0.0)
        arguments = (
            values,
            crossing_rates,
            times * self._times.sign_tensor[torch.from_numpy(samples)],
        )
        shifts = shift_event_time(*arguments)
        is_tied = (crossings.has_crossed.sum(axis=1) > 1) & ~crossings.is_terminal
        if is_tied.any():
            tied_shifts = shift_event_time(*(x[is_tied] for x in arguments), is_tied=True)
            (shifts,) = replace_samples([shifts], np.flatnonzero(is_tied), [tied_shifts])
        return times + shifts, add_time_shift(y, shifts, rates)

    def apply_resets(
        self, crossings: Crossings, times: Tensor, y: Leaves, failures: SampleFailures
    ) -> Leaves:
        """Return the states `y` of the events after their resets, which run in the list's order."""
        layout = self._samples.layout
        for event, has_occurred in zip(
            self._events, self.find_occurrences(crossings).T, strict=True
        ):
            rows = np.flatnonzero(has_occurred)
            if event.reset is None or not len(rows):
                continue
            samples = crossings.samples[rows]
            time, state = self._fill_batch(
                samples, times[torch.from_numpy(rows)], select_samples(y, rows)
            )
            with enter_signal_context():
                result = event.reset(time, layout.unflatten(state))
            new_state = select_samples(layout.validate_rhs_output(result, "reset"), samples)
            y = replace_samples(y, rows, new_state)
        cause = "an event's reset returned NaN or infinity. Check it at this time"
        self._fail_samples(failures, crossings, ~find_finite_samples(y), cause)
        return y


def _to_array(values: Sequence[Tensor]) -> np.ndarray:
    joined = values[0] if len(values) == 1 else torch.cat(list(values), dim=1)
    return joined.detach().to("cpu", torch.float64, copy=True).numpy()


class EventLog:
    """The events of each sample, in their order."""

    def __init__(self, sample_count: int) -> None:
        self._counts = np.zeros(sample_count, int)
        self._ranks = [self._counts[:0]]
        self._samples = [self._counts[:0]]
        self._event_indices = [self._counts[:0]]
        self._times = [torch.zeros(0, dtype=torch.float64, device="cpu")]
        self._is_terminated = np.zeros(sample_count, bool)

    def add_events(
        self, samples: np.ndarray, times: Tensor, occurrences: np.ndarray, is_terminal: np.ndarray
    ) -> None:
        """Append events at these physical times. `occurrences` has a column for each event."""
        rows, event_indices = occurrences.nonzero()
        ranks = self._counts[samples, None] + occurrences.cumsum(axis=1) - 1
        self._ranks.append(ranks[rows, event_indices])
        self._samples.append(samples[rows])
        self._event_indices.append(event_indices)
        self._times.append(times[torch.from_numpy(rows)])
        self._counts[samples] += occurrences.sum(axis=1)
        self._is_terminated[samples] = is_terminal

    def collect_results(self, has_failed: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """Return `event_t`, `event_times` and `event_indices`, with none for failed samples."""
        ranks, samples = np.concatenate(self._ranks), np.concatenate(self._samples)
        is_kept = ~has_failed[samples]
        times = torch.cat([*self._times, self._times[0].new_full((1,), torch.nan)])
        event_indices = np.concatenate([*self._event_indices, [-1]])
        # The last row is padding, which serves the samples that no event has ended.
        sources = np.full((self._counts.max(initial=0, where=~has_failed) + 1, len(has_failed)), -1)
        sources[ranks[is_kept], samples[is_kept]] = np.flatnonzero(is_kept)
        last_ranks = np.where(self._is_terminated & ~has_failed, self._counts - 1, -1)
        event_t = times[sources[last_ranks, np.arange(len(has_failed))]]
        return event_t, times[sources[:-1]], torch.from_numpy(event_indices[sources[:-1]])
