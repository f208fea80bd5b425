"""Finding the first event of each sample in a step.

This is the search of `pnode._equations.event_search`, with its own panel and its own bracket for
each sample. One call of the conditions serves all samples.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._batch.failures import SampleFailures
from pnode._batch.time_grid import BatchStep
from pnode._equations.event_search import compute_misfit_ratios

ACCUMULATION_CAUSE = (
    "the events accumulate, as when a bouncing ball comes to rest. End the solve there with an "
    "Event that has no reset, or let the reset switch to an equation for the state of rest"
)
_NAN_CAUSE = "an event's condition returned NaN. Check it near this time"
_MAX_PANEL_COUNT = 50_000  # In one step.
_UNRESOLVED_CAUSE = (
    f"an event's condition is unresolved after {4 * _MAX_PANEL_COUNT:,} evaluations in one step, "
    "so it oscillates or is noisy close to zero. Use a smoother condition, or set max_step"
)

_NODES = np.linspace(0, 1, 5)[:, None]
_INITIAL_WIDTH = 0.25  # Of the first panel, as a fraction of the first step.
_MAX_EXTENSION = 1.5  # A panel is extended to the end of the step by up to this factor.
# The controller of the panel width: its safety factor, its largest factor from one panel to the
# next, its factor after a panel of the minimum width, and a guard against division by zero.
_SAFETY = 0.8
_MAX_GROWTH = 10.0
_UNRESOLVED_GROWTH = 2.0
_MIN_MISFIT_RATIO = 1e-9

# Maps the signed times and the rows of a state to the conditions, with one column per component.
type ConditionFunction = Callable[[np.ndarray, Tensor], np.ndarray]


class SearchStart(NamedTuple):
    """The components at the start of a segment. Each array has one row for each sample.

    Attributes:
        values: Their values, with zero for one that a reset has left within rounding of zero.
        peaks: Their largest magnitudes in earlier segments.
        barriers: Nonzero for a component that a reset has turned back at zero. If it passes this
            value before it is seen on the other side of zero, then it has returned too soon for its
            event to be found.
    """

    values: np.ndarray
    peaks: np.ndarray
    barriers: np.ndarray


class Crossings(NamedTuple):
    """The first event of some samples. Each array has one row for each of those.

    Attributes:
        samples: The indices of the samples.
        fractions: The fraction of the step just before the crossing if the event ends the solve,
            and otherwise just after it.
        times: The signed time of that fraction.
        output_limits: The last signed time whose output precedes the event. An output inside the
            final bracket is simultaneous with the event, and so follows its reset.
        rows: The state there.
        has_crossed: Which components have reached zero.
        changes: The change of each component across the final bracket.
        resolutions: The width of that bracket, at most, in units of time.
        is_continuous: Whether each component's change is small enough for a continuous function.
        is_terminal: Whether the event ends the solve of the sample.
    """

    samples: np.ndarray
    fractions: np.ndarray
    times: np.ndarray
    output_limits: np.ndarray
    rows: np.ndarray
    has_crossed: np.ndarray
    changes: np.ndarray
    resolutions: np.ndarray
    is_continuous: np.ndarray
    is_terminal: np.ndarray

    @staticmethod
    def concatenate(groups: Sequence[Crossings]) -> Crossings:
        """Join one or more groups."""
        return Crossings(*map(np.concatenate, zip(*groups, strict=True)))

    def select_rows(self, mask: np.ndarray) -> Crossings:
        """Return the rows in `mask`."""
        return Crossings(*(array[mask] for array in self))


class _Brackets(NamedTuple):
    """Two fractions for each sample, and the components at both. The first axis is low or high."""

    fractions: np.ndarray
    values: np.ndarray
    is_candidate: np.ndarray  # Whether each component has an event between the two.


class EventSearch:
    """Searches the steps of one segment.

    Args:
        evaluate_conditions: Evaluates the components.
        start: Their state at the start of the segment.
        directions: The direction of each component.
        is_terminal: Whether each component's event ends the solve.
        origins: The signed time at which each sample's solve began.
        signs: The direction of each sample.
        eps: The machine epsilon of the state.

    Attributes:
        peaks: The largest magnitude of each component so far.
    """

    def __init__(
        self,
        evaluate_conditions: ConditionFunction,
        start: SearchStart,
        directions: np.ndarray,
        is_terminal: np.ndarray,
        origins: np.ndarray,
        signs: np.ndarray,
        eps: float,
    ) -> None:
        self._evaluate_conditions = evaluate_conditions
        self._values = start.values.copy()
        self._barriers = start.barriers.copy()
        self._directions = directions
        self._is_terminal = is_terminal
        self._origins = origins
        self._signs = signs
        self._eps = eps
        self._widths = np.full(len(origins), np.nan)  # Of the next panel, in units of time.
        self.peaks = np.maximum(start.peaks, np.abs(start.values))

    def find_crossings(
        self, step: BatchStep, polynomial: np.ndarray, failures: SampleFailures
    ) -> Crossings | None:
        """Return the events in an accepted step, given its `polynomial`."""
        self._step = step
        self._terms = polynomial
        sizes = step.ends - step.starts
        elapsed = step.ends - self._origins
        resolutions = np.where(sizes > 0, 2 * self._eps * np.maximum(1, elapsed / sizes), 1.0)
        brackets = self._scan_panels(sizes, resolutions, failures)
        samples = np.flatnonzero(brackets.is_candidate.any(axis=1))
        if not len(samples):
            return None

        sides = np.sign(brackets.values[0])
        self._refine_brackets(brackets, sides, resolutions)
        has_crossed = brackets.is_candidate & (sides * brackets.values[1] <= 0)
        is_terminal = (has_crossed & self._is_terminal).any(axis=1)
        fractions = np.where(is_terminal, *brackets.fractions)
        changes = brackets.values[1] - brackets.values[0]
        # Rounding the time that the conditions receive widens the bracket.
        time_resolutions = np.minimum(2 * self._eps * np.abs(step.ends) / sizes, 1e-3)
        max_changes = 4 * np.sqrt(np.maximum(resolutions, time_resolutions))[:, None] * self.peaks
        low_times = step.get_times(brackets.fractions[0])
        return Crossings(
            samples=samples,
            fractions=fractions[samples],
            times=step.get_times(fractions)[samples],
            output_limits=np.nextafter(low_times, -np.inf)[samples],
            rows=self._interpolate_state(fractions)[samples],
            has_crossed=has_crossed[samples],
            changes=changes[samples],
            resolutions=(resolutions * sizes)[samples],
            is_continuous=(np.abs(changes) <= max_changes)[samples],
            is_terminal=is_terminal[samples],
        )

    def _interpolate_state(self, fractions: np.ndarray) -> np.ndarray:
        """Return the rows of the state, by Horner's rule."""
        rows = self._terms[-1].copy()
        column = fractions[:, None]
        for term in self._terms[-2::-1]:
            rows *= column
            rows += term
        return rows

    def _sample_conditions(self, fractions: np.ndarray) -> np.ndarray:
        rows = torch.from_numpy(self._interpolate_state(fractions))
        return self._evaluate_conditions(self._step.get_times(fractions), rows)

    def _scan_panels(
        self, sizes: np.ndarray, resolutions: np.ndarray, failures: SampleFailures
    ) -> _Brackets:
        """Move each sample's panel through the step, until it contains an event."""
        sample_count, component_count = self._values.shape
        brackets = _Brackets(
            np.zeros((2, sample_count)),
            np.zeros((2, sample_count, component_count)),
            np.zeros((sample_count, component_count), bool),
        )
        is_moving = sizes > 0
        is_searching = is_moving.copy()
        min_widths = (len(_NODES) - 1) * resolutions
        widths = np.where(np.isnan(self._widths) | ~is_moving, _INITIAL_WIDTH, self._widths / sizes)
        starts = np.zeros(sample_count)

        def fail_samples(mask: np.ndarray, cause: str) -> None:
            if mask.any():
                failures.add_samples(mask, self._signs * self._step.get_times(starts), cause)
                is_searching[mask] = False

        for _ in range(_MAX_PANEL_COUNT):
            if not is_searching.any():
                break
            widths = np.maximum(widths, min_widths)
            ends = np.where(starts + _MAX_EXTENSION * widths >= 1, 1.0, starts + widths)
            spans = ends - starts
            fractions = starts + spans * _NODES
            fractions[-1] = ends
            panel = np.stack([self._values, *map(self._sample_conditions, fractions[1:])])
            fail_samples(is_searching & np.isnan(panel).any(axis=(0, 2)), _NAN_CAUSE)
            has_barriers = self._barriers.any()
            if has_barriers:  # Up to its barrier, a component is still within rounding of zero.
                relative_values = panel / self._barriers
                panel[(relative_values > 0) & (relative_values <= 1)] = 0.0
            ratios = _compute_panel_ratios(panel)
            is_resolved = is_searching & ((ratios < 1) | (spans <= 2 * min_widths))
            if has_barriers:
                fail_samples(self._check_barriers(panel, is_resolved), ACCUMULATION_CAUSE)
                is_resolved &= is_searching

            # The misfit grows with the cube of the width.
            growth = (_SAFETY * (ratios + _MIN_MISFIT_RATIO) ** (-1 / 3)).clip(1.0, _MAX_GROWTH)
            grown_widths = np.where(ratios < 1, growth, _UNRESOLVED_GROWTH) * spans
            new_widths = np.where(is_resolved, np.maximum(widths, grown_widths), spans / 2)
            widths = np.where(is_searching, new_widths, widths)
            has_event = self._store_brackets(brackets, panel, fractions, is_resolved)
            resolved_column = is_resolved[:, None]
            np.copyto(self._values, panel[-1], where=resolved_column)
            np.maximum(self.peaks, np.abs(panel).max(axis=0), out=self.peaks, where=resolved_column)
            starts = np.where(is_resolved, ends, starts)
            is_searching &= ~has_event & (starts < 1)
        fail_samples(is_searching.copy(), _UNRESOLVED_CAUSE)
        np.copyto(self._widths, widths * sizes, where=is_moving)
        return brackets

    def _check_barriers(self, panel: np.ndarray, is_resolved: np.ndarray) -> np.ndarray:
        """Return the samples that have passed a barrier, and remove the barriers left behind."""
        is_watched = is_resolved[:, None] & (self._barriers != 0)
        relative_values = panel / self._barriers
        has_left = is_watched & (relative_values < 0).any(axis=0)
        self._barriers[has_left] = 0.0
        return (is_watched & ~has_left & (relative_values > 1).any(axis=0)).any(axis=1)

    def _store_brackets(
        self, brackets: _Brackets, panel: np.ndarray, fractions: np.ndarray, mask: np.ndarray
    ) -> np.ndarray:
        """Store the first gap of the panel with an event, and return which samples have one."""
        before, after = panel[:-1], panel[1:]
        is_falling = (before > 0) & (after <= 0) & (self._directions <= 0)
        is_rising = (before < 0) & (after >= 0) & (self._directions >= 0)
        is_candidate = is_falling | is_rising
        gap_has_event = is_candidate.any(axis=2)
        has_event = mask & gap_has_event.any(axis=0)
        samples = np.flatnonzero(has_event)
        gaps = gap_has_event[:, samples].argmax(axis=0)
        brackets.is_candidate[samples] = is_candidate[gaps, samples]
        for side in range(2):
            brackets.fractions[side, samples] = fractions[gaps + side, samples]
            brackets.values[side, samples] = panel[gaps + side, samples]
        return has_event

    def _refine_brackets(
        self, brackets: _Brackets, sides: np.ndarray, resolutions: np.ndarray
    ) -> None:
        """Narrow the brackets in place, as `refine_bracket` narrows one."""

        def get_distances(values: np.ndarray) -> np.ndarray:
            return np.where(brackets.is_candidate, sides * values, np.inf).min(axis=1)

        low, high = brackets.fractions
        previous, latest = brackets.fractions.copy()
        previous_distances, latest_distances = map(get_distances, brackets.values)
        past_widths = [np.inf] * 3
        while (is_open := high - low > resolutions).any():
            widths = high - low
            slopes = (latest_distances - previous_distances) / (latest - previous)
            secants = latest - latest_distances / slopes
            is_usable = (widths < past_widths[-3] / 2) & np.isfinite(slopes)
            is_usable &= (low - resolutions < secants) & (secants < high + resolutions)
            secants = np.minimum(np.maximum(secants, low + resolutions / 2), high - resolutions / 2)
            previous, previous_distances = latest, latest_distances
            latest = np.where(is_usable & is_open, secants, (low + high) / 2)
            past_widths.append(widths)
            values = self._sample_conditions(latest)
            latest_distances = get_distances(values)
            is_before = latest_distances > 0
            for side, mask in enumerate((is_open & is_before, is_open & ~is_before)):
                np.copyto(brackets.fractions[side], latest, where=mask)
                np.copyto(brackets.values[side], values, where=mask[:, None])


def _compute_panel_ratios(panel: np.ndarray) -> np.ndarray:
    """Return the largest misfit ratio of each sample. A constant component has none."""
    first_nonzero = (panel != 0).argmax(axis=0)[None]
    sides = np.sign(np.take_along_axis(panel, first_nonzero, axis=0))
    columns = (sides * panel).reshape(len(panel), -1)
    ratios = compute_misfit_ratios(columns, may_start_at_zero=False)
    if (starts_at_zero := columns[0] == 0).any():
        ratios[starts_at_zero] = compute_misfit_ratios(columns[:, starts_at_zero])
    is_constant = (panel == panel[0]).all(axis=0)
    return np.where(is_constant, 0.0, ratios.reshape(is_constant.shape)).max(axis=1)
