"""The step extension that ends a solve at the first zero crossing of its events."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.results import SolverError, Stats
from pnode._core.state_vector import StateVector
from pnode._core.types import Leaves
from pnode._equations.event_search import RootScanner, Sample, refine_bracket
from pnode._equations.event_signs import ComponentSigns, Zeros
from pnode._equations.event_types import Event, FunctionEvent, evaluate_condition
from pnode._integrator.config import SolverConfig
from pnode._integrator.extensions import StepExtension, StopPoint
from pnode._integrator.time_grid import TimeGrid
from pnode._methods.step_interval import StepInterval

MAX_SAMPLES = 1_000_000  # Of the event function inside the steps of one solve.
_MAX_LIST_LENGTH = 64  # A shorter tensor converts faster through a Python list than by a cast.
# After a crossing, a component counts as zero up to this multiple of its change in the bracket.
_ZERO_TOLERANCE_MULTIPLE = 8


class Crossing(NamedTuple):
    """The point at which a detector ended its solve.

    It is the last instant before the zero for a terminal event, so that a solve restarted there has
    not crossed yet, and the first instant after the zero for a reset.

    Attributes:
        time: The physical time.
        event_indices: The events whose resets are due, or the one terminal event.
        is_terminal: Whether the event has no reset.
        component_index: The entry of the first event's condition that defines `time`. It is None if
            another rank has that entry.
        direction: The direction in which that entry crosses zero, 1 or -1.
        is_continuous: Whether that entry passes through zero, rather than jumping across it.
        is_tied: Whether another entry triggers a reset at the same time.
        slope: The derivative of the dense output with respect to t.
        resolution: The uncertainty of `time` due to rounding.
        step_size: The size of the step that contains it.
    """

    time: float
    event_indices: list[int]
    is_terminal: bool
    component_index: int | None
    direction: int
    is_continuous: bool
    is_tied: bool
    slope: Leaves
    resolution: float
    step_size: float


class DetectorState(NamedTuple):
    """What a detector passes on to that of the next segment of a solve.

    Attributes:
        zeros: The components that are at zero.
        scales: For each event, the largest magnitude of its components that have crossed so far.
        bracket_width: The time scale of the conditions at the crossing, or infinity without one.
    """

    zeros: Zeros
    scales: np.ndarray
    bracket_width: float


def make_accumulation_error(t: float, cause: str, stats: Stats | None = None) -> SolverError:
    """Return the error for events that follow each other too closely at the time `t`."""
    return SolverError(
        f"The events accumulate at t={t:.6g}: {cause}, as when a bouncing ball comes to rest. End "
        "the interval earlier, add an Event without a reset that ends the solve before this, or "
        "make the reset switch to a state that stays at rest.",
        t,
        stats,
    )


class EventDetector(StepExtension):
    """Searches each step's dense output for a zero of any component of the events' conditions.

    Args:
        events: The events.
        layout: The layout of the state.
        config: The settings.
        time_grid: The time grid of the solve.
        y0: The initial state.
        previous: The final state of the previous segment's detector, if there is one.

    Attributes:
        layout: The layout of the state.
        initial_event_index: The plain event function that is zero at the start, if one is.
        crossing: The result of the search, or None until an event occurs.
        component_count: The number of components on all ranks.
    """

    second_order_error_subject = "an event"
    may_stop = True

    def __init__(
        self,
        events: Sequence[Event],
        layout: StateLayout,
        config: SolverConfig,
        time_grid: TimeGrid,
        y0: Leaves,
        previous: DetectorState | None = None,
    ) -> None:
        self._events = events
        self.user_functions = tuple(x.condition for x in events)
        self.layout = layout
        self.crossing: Crossing | None = None
        self._communicator = communicator = layout.communicator
        self._interpolant = config.interpolant
        self._powers = config.interpolant.powers
        # An adaptive step may be much longer than the time scale of the event function.
        self._searches_every_step = config.adaptive
        self._scanner = RootScanner(communicator, previous.bracket_width if previous else math.inf)
        self._sample_count = 0
        self._sample_state = StateVector(layout)
        self._step_start = math.nan
        self._is_first_step = True

        t0 = time_grid.get_clamped_time(0)
        with torch.no_grad():
            y = [leaf.clone() for leaf in y0]
            conditions = self.evaluate_conditions(
                layout.make_time_tensor(t0), y, range(len(events))
            )
        # For each component: the index of its event.
        self._event_indices = np.repeat(np.arange(len(events)), [x.numel() for x in conditions])
        self.component_count = int(communicator.sum(len(self._event_indices)))
        values = self._check_values(t0, self._to_array(conditions))
        self._start_values = self._end_values = values
        self._initial_magnitudes = np.abs(values)
        self._scales = np.zeros(len(events)) if previous is None else previous.scales.copy()
        directions = np.array([x.direction for x in events])[self._event_indices]
        self._signs = ComponentSigns(values, directions, previous and previous.zeros, communicator)

        self.initial_event_index = None
        if previous is None and self._signs.has_zeros:
            indices = self._list_events(values == 0)
            function_indices = (i for i in indices if isinstance(events[i], FunctionEvent))
            self.initial_event_index = next(function_indices, None)

    def get_state(self) -> DetectorState:
        """Return what the detector of the next segment needs, after the solve has ended."""
        width = math.inf if self.crossing is None else self._scanner.bracket_width
        return DetectorState(self._signs.get_zeros(), self._scales, width)

    def evaluate_conditions(self, time: Tensor, y: Leaves, indices: Sequence[int]) -> list[Tensor]:
        """Return the conditions of the events with these `indices`. They may modify `y`."""
        unflatten = self.layout.unflatten
        if len(indices) == 1:
            return [evaluate_condition(self._events[indices[0]], time, unflatten(y))]
        return [
            evaluate_condition(self._events[i], time.clone(), unflatten([x.clone() for x in y]))
            for i in indices
        ]

    def _to_array(self, conditions: list[Tensor]) -> np.ndarray:
        arrays = [
            np.array(x.tolist()) if x.numel() < _MAX_LIST_LENGTH else x.double().numpy(force=True)
            for x in conditions
        ]
        values = arrays[0].ravel() if len(arrays) == 1 else np.concatenate(arrays, axis=None)
        if len(values) != len(self._event_indices):
            raise ValueError(
                f"The event functions returned {len(values)} entries, but "
                f"{len(self._event_indices)} at the start. Return the same shape in every call."
            )
        return values

    @staticmethod
    def _check_values(t: float, values: np.ndarray) -> np.ndarray:
        if math.isnan(values.item(values.argmin())):
            raise SolverError(f"The event function returned NaN at t={t:.6g}. Check it there.", t)
        return values

    def _compute_values(self, t: float, y: Leaves) -> np.ndarray:
        time = self.layout.make_time_tensor(t)
        return self._to_array(self.evaluate_conditions(time, y, range(len(self._events))))

    def _list_events(self, is_selected: np.ndarray) -> list[int]:
        """Return the indices of the events that have a selected component on any rank."""
        counts = np.bincount(self._event_indices[is_selected], minlength=len(self._events))
        totals = self._communicator.allreduce_sum(counts.tolist())
        return [index for index, total in enumerate(totals) if total]

    def may_stop_in(self, interval: StepInterval, end_state: StateVector) -> bool:
        """Evaluate the conditions at the step's end, and return whether to search inside."""
        if interval.start != self._step_start:  # Otherwise the previous attempt was rejected.
            self._is_first_step = math.isnan(self._step_start)
            self._step_start = interval.start
            self._start_values = self._end_values
        t = interval.get_time(1)
        self._end_state = end_state
        self._end_values = self._check_values(t, self._compute_values(t, end_state.read()))
        if self._searches_every_step or self._may_depart():
            return True
        signed_values = self._signs.apply(self._end_values)
        return self._communicator.any(signed_values.item(signed_values.argmin()) <= 0)

    def _may_depart(self) -> bool:
        """Return whether to search this step for the time at which a component leaves zero."""
        signs = self._signs
        return signs.has_zeros and (self._is_first_step or signs.has_departure(self._end_values))

    def find_stop(self, interval: StepInterval, start: Tensor, slopes: Tensor) -> StopPoint | None:
        """Locate the first crossing in this step that triggers an event, and set `crossing`."""
        self._interval = interval
        self._coefficients = self._interpolant.make_polynomial(start, interval.size, slopes).t()
        self._resolution = 2 * self.layout.eps * max(1, abs(interval.end) / interval.size)
        try:
            bracket = self._find_bracket()
            return None if bracket is None else self._locate_crossing(*bracket)
        finally:
            del self._coefficients, self._end_state

    def _read_state(self, weights: np.ndarray) -> Leaves:
        """Return a combination of the first coefficients of the step's polynomial."""
        coefficients = self._coefficients
        if len(weights) < len(self._powers):
            coefficients = coefficients[:, : len(weights)]
        torch.mv(coefficients, self.layout.from_numpy(weights), out=self._sample_state.flat)
        return self._sample_state.read()

    def _sample_values(self, fraction: float) -> np.ndarray:
        """Return the components at a fraction of the step."""
        t = self._interval.get_time(fraction)
        self._sample_count += 1
        if self._sample_count > MAX_SAMPLES:
            raise SolverError(
                f"The event function is still unresolved at t={t:.6g} after {MAX_SAMPLES:,} "
                "samples: it oscillates or is noisy close to zero. Use a smoother event "
                "function, or solve over a shorter interval.",
                t,
            )
        y = self._read_state(fraction**self._powers)
        return self._check_values(t, self._compute_values(t, y))

    def _sample_signed(self, fraction: float) -> np.ndarray:
        return self._signs.apply(self._sample_values(fraction))

    def _compute_tangent_change(self, fraction: float) -> np.ndarray:
        y = self._read_state(np.array([1.0, fraction]))
        return self._compute_values(self._interval.get_time(fraction), y) - self._start_values

    def _find_bracket(self) -> tuple[Sample, Sample] | None:
        """Return signed samples that enclose the step's first crossing in an event's direction."""
        signs = self._signs
        interval = self._interval
        resolution = self._resolution
        if self._is_first_step and signs.has_zeros:
            signs.find_rebounds(self._compute_tangent_change, resolution)
        left = Sample(0.0, signs.apply(self._start_values))
        while left.fraction < 1:
            right = Sample(1.0, self._end_values)
            is_departed = None
            if self._may_depart():
                right, is_departed = signs.find_departure(
                    self._sample_values, left.fraction, self._end_values, resolution
                )
            bracket = self._scanner.find_bracket(
                self._sample_signed,
                left.values,
                signs.apply(right.values),
                interval.size,
                resolution,
                (left.fraction, right.fraction),
            )
            if bracket is not None:
                fraction, values = bracket[1]
                if self._communicator.any((values[signs.get_armed()] <= 0).any()):
                    return bracket
                left = Sample(fraction, signs.pass_zero(values))
            elif is_departed is None:
                break
            else:
                if signs.has_missed_rebound(right.values, is_departed):
                    cause = "after a reset, the condition crosses zero again within rounding error"
                    raise make_accumulation_error(interval.get_time(0), cause)
                signs.assign_signs(right.values, is_departed)
                left = Sample(right.fraction, signs.apply(right.values))
        return None

    def _locate_crossing(self, left: Sample, right: Sample) -> StopPoint:
        """Narrow a bracket to rounding accuracy, and set `crossing`."""
        communicator = self._communicator
        interval = self._interval
        is_armed = self._signs.get_armed()
        ends = [left, right]

        def get_minimum(values: np.ndarray) -> float:
            return communicator.min(float(np.minimum.reduce(values[is_armed], initial=math.inf)))

        def sample_minimum(fraction: float) -> float:
            values = self._sample_signed(fraction)
            minimum = get_minimum(values)
            ends[0 if minimum > 0 else 1] = Sample(fraction, values)
            return minimum

        first, second = ((end.fraction, get_minimum(end.values)) for end in ends)
        refine_bracket(sample_minimum, first, second, self._resolution)
        before, after = ends
        is_triggered = is_armed & (after.values <= 0)
        indices = self._list_events(is_triggered)
        terminal_indices = [i for i in indices if self._events[i].reset is None]
        indices = terminal_indices[:1] or indices
        signs = self._signs.get_signs()
        is_continuous = self._record_crossing(before, after, np.abs([left.values, right.values]))

        is_first_event = self._event_indices == indices[0]
        candidates = np.where(is_triggered, after.values, math.inf)[is_first_event]
        rank = communicator.rank
        is_owner = rank == communicator.min(rank if candidates.min() <= 0 else communicator.size)
        component_index = int(candidates.argmin())

        fraction = before.fraction if terminal_indices else after.fraction
        state = (
            self._end_state.read() if fraction == 1 else self._read_state(fraction**self._powers)
        )
        rates = interval.sign / interval.size * self._powers[1:] * fraction ** self._powers[:-1]
        self.crossing = Crossing(
            time=interval.sign * (interval.signed_start + fraction * interval.size),
            event_indices=indices,
            is_terminal=bool(terminal_indices),
            component_index=component_index if is_owner else None,
            direction=-int(signs[is_first_event][component_index]),
            is_continuous=communicator.all(
                not is_owner or is_continuous[is_first_event][component_index]
            ),
            is_tied=not terminal_indices and self._has_tie(indices, is_triggered),
            slope=self._read_state(np.array([0.0, *rates.tolist()])),
            resolution=self._resolution * interval.size,
            step_size=interval.size,
        )
        return StopPoint(interval.get_offset(fraction), state)

    @np.errstate(invalid="ignore")
    def _record_crossing(self, before: Sample, after: Sample, magnitudes: np.ndarray) -> np.ndarray:
        """Record the components that are at zero, and return whether each one is continuous.

        Args:
            before: The signed sample at the start of the final bracket.
            after: That at its end.
            magnitudes: Further rows of magnitudes that the components take in this step.
        """
        interval = self._interval
        time_resolution = 2 * self.layout.eps * abs(interval.signed_end) / interval.size
        relative_rounding = 4 * max(self._resolution, min(time_resolution, 1e-3)) ** 0.5
        rows = [self._initial_magnitudes, self._start_values, self._end_values, *magnitudes]
        scales = np.maximum(np.abs(rows).max(axis=0), self._scales[self._event_indices])
        changes = before.values - after.values
        is_continuous = np.isfinite(changes) & (changes <= relative_rounding * scales)
        is_crossed = is_continuous & (before.values > 0) & (after.values <= 0)
        np.maximum.at(self._scales, self._event_indices[is_crossed], scales[is_crossed])
        self._signs.record_crossing(is_crossed, _ZERO_TOLERANCE_MULTIPLE * changes)
        return is_continuous

    def _has_tie(self, indices: list[int], is_triggered: np.ndarray) -> bool:
        """Return whether the triggered components are not all one entry of one function."""
        entries = {
            (id(self._events[i].condition), entry_index)
            for i in indices
            for entry_index in np.flatnonzero(is_triggered[self._event_indices == i]).tolist()
        }
        return self._communicator.any(len(entries) > 1)

    def widen_zeros(self, state: DetectorState, t: float, y: Leaves) -> DetectorState:
        """Return `state` with tolerances that cover a corrected state `y` at the crossing."""
        zeros = state.zeros
        with torch.no_grad():
            values = self._compute_values(t, [leaf.clone() for leaf in y])
        tolerances = zeros.tolerances + 2 * np.abs(values[zeros.indices])
        return state._replace(zeros=zeros._replace(tolerances=tolerances))
