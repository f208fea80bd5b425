"""Finding the outputs of each sample in an accepted step, and interpolating them."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from pnode._batch.event_search import Crossings
from pnode._batch.outputs import OutputExtension, interpolate_rows
from pnode._batch.samples import ALL_SAMPLES
from pnode._batch.time_grid import BatchStep, Locations
from pnode._batch.times import search_rows

EVENT_INDEX = -1  # The output index of the state at an event.
_MAX_SCAN_LENGTH = 2**12  # Comparing this many times is faster than a binary search of all rows.
_MAX_PENDING_ENTRIES = 2**16  # Of the polynomials whose outputs are interpolated together.
_NO_SLOPES = np.zeros(0)


class _SampleSteps(NamedTuple):
    """One step of each of several samples. A sample may occur more than once.

    Attributes:
        steps: The index of the step.
        samples: The index of the sample.
        starts: The signed time at which the step starts.
        ends: The signed time at which it ends.
        polynomials: The polynomials, indexed by the term, this step and the entry.
        end_slopes: The rows of the last slope, if the rates need them.
    """

    steps: np.ndarray
    samples: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    polynomials: np.ndarray
    end_slopes: np.ndarray


def expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each `(i, j)` with `starts[i] <= j < stops[i]`, as two arrays sorted by `i`."""
    counts = np.maximum(stops - starts, 0)
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (starts + counts - counts.cumsum())[owners]


class OutputWriter:
    """Passes the outputs and the event states of one segment to its extension.

    The outputs of several steps are interpolated together, so the last call must be `flush`.

    Args:
        extension: Receives the values.
        output_times: The signed output times.
        cursors: The index of each sample's first output after the start of the segment.
        has_events: Whether the steps are searched for events.
        needs_rates: Whether to compute the derivative of each value in signed time.
        ends_at_last_stage: Whether the last slope is the derivative at a step's end, and is more
            accurate than the interpolant's, as for a stiffly accurate method.

    Attributes:
        cursors: The index of each sample's next output.
        uses_every_step: Whether the events or the dense output need every step's polynomial.
        output_indices: Groups of the output index of each value, or `EVENT_INDEX`.
        rates: Groups of their derivatives, if those are needed.
    """

    def __init__(
        self,
        extension: OutputExtension,
        output_times: np.ndarray,
        cursors: np.ndarray,
        *,
        has_events: bool,
        needs_rates: bool,
        ends_at_last_stage: bool,
    ) -> None:
        self.extension = extension
        self._output_times = output_times
        self.uses_every_step = has_events or extension.needs_dense_slopes
        self._needs_rates = needs_rates
        self._ends_at_last_stage = ends_at_last_stage
        self.output_indices: list[np.ndarray] = []
        self.rates: list[Tensor] = []
        # The steps that have outputs, each with the range of their indices for each sample.
        self._pending: list[tuple[_SampleSteps, np.ndarray, np.ndarray]] = []
        self._pending_entries = 0
        self.cursors = np.empty_like(cursors)
        self._next_times = np.empty(len(cursors))
        self._move_cursors(np.arange(len(cursors)), cursors)

    def _move_cursors(self, samples: np.ndarray, cursors: np.ndarray) -> None:
        last_index = self._output_times.shape[1] - 1
        next_times = self._output_times[samples, np.minimum(cursors, last_index)]
        self._next_times[samples] = np.where(cursors > last_index, np.inf, next_times)
        self.cursors[samples] = cursors

    def _count_outputs(self, samples: np.ndarray, limits: np.ndarray) -> np.ndarray:
        """Return how many outputs of each of `samples` are not after its entry of `limits`."""
        if len(samples) * self._output_times.shape[1] <= _MAX_SCAN_LENGTH:
            return (self._output_times[samples] <= limits[samples, None]).sum(axis=1)
        return search_rows(self._output_times, limits[:, None], "right")[samples, 0]

    def needs_polynomial(self, step: BatchStep) -> bool:
        """Return whether `write_step` must be called for this step."""
        return self.uses_every_step or bool(np.count_nonzero(self._next_times <= step.ends))

    def needs_dense_output(self, step: BatchStep) -> bool:
        """Return whether the step's polynomial is needed other than for its value at the end."""
        if self.uses_every_step or self._needs_rates:
            return self.needs_polynomial(step)
        return bool(np.count_nonzero(self._next_times < step.ends))

    def write_step(
        self,
        step_index: int,
        step: BatchStep,
        start: np.ndarray,
        slopes: np.ndarray,
        crossings: Crossings | None,
    ) -> None:
        """Write the outputs up to the end of a step, or before a sample's event in it."""
        limits = step.ends
        if crossings is not None:
            limits = limits.copy()
            limits[crossings.samples] = crossings.output_limits
        due_samples = np.flatnonzero((self._next_times <= limits) & (step.ends > step.starts))
        # The adjoint needs no other dense slopes.
        step.has_dense_output = crossings is not None or self.extension.needs_dense_slopes
        if len(due_samples):
            steps = self._select_steps(step_index, step, start, slopes, due_samples)
            step.has_dense_output |= bool((self._next_times[due_samples] < steps.ends).any())
            stops = self._count_outputs(due_samples, limits)
            self._pending.append((steps, self.cursors[due_samples], stops))
            self._move_cursors(due_samples, stops)
            self._pending_entries += steps.polynomials.size
            if self._pending_entries >= _MAX_PENDING_ENTRIES:
                self.flush()
        if crossings is not None:
            steps = self._select_steps(step_index, step, start, slopes, crossings.samples)
            owners = np.arange(len(crossings.samples))
            rows = self.extension.to_row_dtype(crossings.rows)
            self._add_values(steps, owners, crossings.fractions, rows)
            self.output_indices.append(np.full_like(owners, EVENT_INDEX))

    def _select_steps(
        self,
        step_index: int,
        step: BatchStep,
        start: np.ndarray,
        slopes: np.ndarray,
        samples: np.ndarray,
    ) -> _SampleSteps:
        selection = ALL_SAMPLES if len(samples) == len(step.ends) else samples
        end_slopes = _NO_SLOPES
        if self._needs_rates and self._ends_at_last_stage:
            end_slopes = self.extension.samples.to_rows(slopes[-1], samples)
        return _SampleSteps(
            np.full_like(samples, step_index),
            samples,
            step.starts[samples],
            step.ends[samples],
            self.extension.make_polynomial(start, slopes, selection),
            end_slopes,
        )

    def flush(self) -> None:
        """Interpolate the outputs of the pending steps."""
        if not self._pending:
            return
        groups, cursors, stops = zip(*self._pending, strict=True)
        self._pending = []
        self._pending_entries = 0
        *columns, polynomials, end_slopes = zip(*groups, strict=True)
        steps = _SampleSteps._make(
            [*map(np.concatenate, columns), np.hstack(polynomials), np.concatenate(end_slopes)]
        )
        owners, indices = expand_ranges(np.concatenate(cursors), np.concatenate(stops))
        offsets = self._output_times[steps.samples[owners], indices] - steps.starts[owners]
        self._add_values(steps, owners, offsets / (steps.ends - steps.starts)[owners], None)
        self.output_indices.append(indices)

    def _add_values(
        self, steps: _SampleSteps, owners: np.ndarray, fractions: np.ndarray, rows: Tensor | None
    ) -> None:
        """Add values at `fractions` of the `steps` that `owners` index."""
        polynomials = self.extension.to_row_dtype(steps.polynomials)[None]
        locations = Locations(np.zeros_like(owners), owners, fractions)
        if rows is None:
            rows = interpolate_rows(polynomials, locations)
        if self._needs_rates:
            sizes = (steps.ends - steps.starts)[owners]
            rates = interpolate_rows(polynomials, locations, sizes=sizes)
            if self._ends_at_last_stage:
                is_end = fractions == 1
                rates.numpy()[is_end] = steps.end_slopes[owners[is_end]] / sizes[is_end, None]
            self.rates.append(rates)
        locations = Locations(steps.steps[owners], steps.samples[owners], fractions)
        self.extension.add_rows(locations, rows)
