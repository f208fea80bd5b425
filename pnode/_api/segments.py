"""Solves with events or a dense output, as a chain of segments.

A segment is one solve. It ends at the end of the interval, at a terminal event, at a reset, or at
the end of its window. The next one starts from the resulting state and time, so autograd
differentiates through the reset and the event time.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._api.segment_driver import SegmentContext, SegmentDriver
from pnode._api.segment_limits import (
    WINDOW_GROWTH_FACTOR,
    Progress,
    count_reset,
    count_window,
    get_unbounded_max_steps,
)
from pnode._api.segment_times import SegmentTimes, Window, to_float
from pnode._autograd.dense_evaluation import DenseOutput, DenseSegment, FinalReset, repeat_state
from pnode._autograd.event_time import choose_event_dtype
from pnode._autograd.segment_checkpoints import (
    Segment,
    run_checkpointed_segments,
    run_stored_segments,
)
from pnode._checkpointing.checkpoints import Checkpoints
from pnode._core.communicator import Communicator
from pnode._core.layout import StateLayout
from pnode._core.mpi.collectives import link_collectives
from pnode._core.results import Solution, SolverError, Stats
from pnode._core.state_vector import StateVector
from pnode._core.types import Leaves
from pnode._equations.dense_output import StepPolynomials
from pnode._equations.driven.types import SDE, JointSDE
from pnode._equations.event_types import Event, make_events
from pnode._equations.events import Crossing, DetectorState
from pnode._equations.signals.signal import enter_signal_context
from pnode._equations.types import DDAE, DDE
from pnode._integrator.time_arrays import get_rounding_error, to_time_tensor

# The first window of an unbounded interval, for adaptive and for fixed steps.
_FIRST_WINDOW_LENGTH = 16.0
_FIRST_WINDOW_STEP_COUNT = 256
_WINDOW_GAP_COUNT = 16  # After a reset, the window is this many mean gaps between resets.
_SLOPE_STEP_FRACTION = 1e-4  # Of the last step, for the solve that gives the slope after a reset.


class _Plan(NamedTuple):
    """What determines a segment, besides its initial state and time.

    Attributes:
        output_index: The index of the first output time that no earlier segment has covered.
        window_length: The approximate length of the window, or None for the whole interval.
        detector_state: The final state of the previous detector. It is None in the first segment.
        progress: The counters for the limits.
        first_step: The size of the first adaptive step, or None to leave that to the solve.
    """

    output_index: int
    window_length: float | None
    detector_state: DetectorState | None
    progress: Progress
    first_step: float | None = None


class _Metadata(NamedTuple):
    """Describes `Segment.results`: outputs, then cost, then any event time, then any anchor.

    Attributes:
        event_indices: The events at the end of the segment.
        is_terminal: Whether such an event ended the solve.
        polynomials: The dense output.
        end_time: The physical time from which the next segment's dense output applies.
        final_slope: dy/dt after a reset at t[-1], if a gradient may need it.
    """

    event_indices: list[int]
    is_terminal: bool
    polynomials: StepPolynomials | None
    end_time: float
    final_slope: Leaves | None


def solve_segments(communicator: Communicator, keywords: dict[str, Any]) -> Solution:
    """Solve with `event` or `dense_output`. `keywords` are all arguments of `solve` but `comm`."""
    return _SegmentChain(communicator, keywords).run()


class _SegmentChain:
    """Solves each segment, plans the next one, and joins their results."""

    def __init__(self, communicator: Communicator, keywords: dict[str, Any]) -> None:
        self._communicator = communicator
        self._events = events = make_events(keywords["event"])
        self._has_resets = any(event.reset is not None for event in events)
        self._keywords = keywords = dict(keywords)
        self._times = SegmentTimes(keywords)
        _check_supported(keywords, events, is_unbounded=self._times.is_unbounded)
        if communicator.size > 1:
            description = {
                "the events": [(event.direction, event.reset is None) for event in events],
                "dense_output": keywords["dense_output"],
            }
            communicator.check_consistent("in a solve", description)
        self._layout, self._y0 = StateLayout.from_state(keywords["y0"])
        self._cost_layout: StateLayout | None = None
        self._dense_bytes = 0
        self._unbounded_max_steps = None
        if self._times.is_unbounded and events:
            self._unbounded_max_steps = get_unbounded_max_steps(keywords)
            keywords["max_steps"] = None if keywords["step_size"] else self._unbounded_max_steps
        elif self._has_resets and callable(keywords["grid"]):
            keywords["grid"] = keywords["grid"](keywords["equation"], keywords["y0"], keywords["t"])

    def run(self) -> Solution:
        """Solve all segments, and return the solution."""
        window_length = None
        if self._unbounded_max_steps is not None:
            step_size = self._keywords["step_size"]
            window_length = _FIRST_WINDOW_LENGTH
            if step_size is not None:
                window_length = _FIRST_WINDOW_STEP_COUNT * to_float(step_size)
        plan = _Plan(0, window_length, None, Progress())
        # The first segment reads its start time from the user's t.
        start = [*self._y0, torch.zeros((), dtype=torch.float64, device="cpu")]
        if window_length is None and not self._has_resets:
            segment = self._run_segment(plan, start, None, is_recomputed=False)
            return self._join_segments([segment], segment.stats)

        segments: list[Segment] = []
        stats = Stats()
        arguments = self._run_segment, plan, start, segments, stats
        checkpoints = self._keywords["checkpoints"]
        is_limited = isinstance(checkpoints, Checkpoints) and checkpoints.is_limited
        try:
            if is_limited and self._has_resets and torch.is_grad_enabled():
                excluded = ("y0", "checkpoints")
                captures = tuple(x for name, x in self._keywords.items() if name not in excluded)
                run_checkpointed_segments(*arguments, checkpoints, captures, self._communicator)
            else:
                run_stored_segments(*arguments)
        except SolverError as error:
            self._complete_error(error, segments, stats)
            raise
        return self._join_segments(segments, stats)

    def _run_segment(
        self, plan: _Plan, start: list[Tensor], limits: Checkpoints | None, *, is_recomputed: bool
    ) -> Segment:
        """Solve from `start`, which is the leaves of a state followed by its time."""
        is_first = plan.detector_state is None
        keywords = self._keywords | {"y0": self._layout.unflatten(start[:-1])}
        window = None
        if plan.window_length is not None:
            start_time = self._keywords["t"][0] if is_first else start[-1]
            window = self._times.select_window(
                start_time, max(plan.output_index, 1), plan.window_length
            )
            keywords |= window.keywords
        if plan.first_step is not None:
            keywords["first_step"] = plan.first_step
        driver, solution = self._solve(plan, keywords, limits, is_recomputed=is_recomputed)
        ys = self._layout.flatten(solution.ys, "solve", "y0")

        detector = driver.detector
        crossing = None if detector is None else detector.crossing
        event_indices = [] if crossing is None else crossing.event_indices
        if detector is not None and detector.initial_event_index is not None:
            event_indices = [detector.initial_event_index]
        has_reset = crossing is not None and not crossing.is_terminal
        first_row = 0 if is_first else 1
        end: list[Tensor] = []
        next_plan = None
        final_slope = None
        if crossing is not None and has_reset:
            outputs, end, next_plan, final_slope = self._continue_after_reset(
                plan, driver, solution, crossing
            )
            end_time = crossing.time - self._times.sign * _get_time_margin(crossing)
        elif event_indices or window is None or to_float(window.end) == self._times.end:
            outputs = ys if is_first else [y[first_row:] for y in ys]
            end_time = solution.event_t.item() if event_indices else self._times.end
        else:
            outputs = [y[first_row : len(y) - (not window.ends_at_output)].clone() for y in ys]
            end = [*(y[-1] for y in ys), to_time_tensor(window.end)]
            next_plan = self._plan_next_window(plan, window, driver, solution.stats, end[:-1])
            end_time = to_float(window.end)

        results = list(outputs)
        if solution.cost is not None:
            self._cost_layout, costs = StateLayout.from_state(solution.cost)
            results += costs
        results += [x for x in (solution.event_t, driver.anchor) if x is not None]
        polynomials = driver.polynomials
        is_terminal = bool(event_indices) and not has_reset
        metadata = _Metadata(event_indices, is_terminal, polynomials, end_time, final_slope)
        queue = None if polynomials is None else polynomials.queue
        return Segment(results, end, next_plan, solution.stats, driver.node, queue, metadata)

    def _solve(
        self,
        plan: _Plan,
        keywords: dict[str, Any],
        limits: Checkpoints | None,
        *,
        is_recomputed: bool,
    ) -> tuple[SegmentDriver, Solution]:
        context = SegmentContext(
            plan.detector_state, self._dense_bytes, limits is not None, is_recomputed
        )
        if limits is not None:
            keywords["checkpoints"] = limits
        driver = SegmentDriver(self._communicator, self._events, context, **keywords)
        self._times.has_output_steps_only = driver.has_output_steps_only
        if self._times.is_unbounded and driver.has_output_steps_only:
            raise ValueError(
                "t[1] is infinite and the method has no error estimate, so it needs a step_size."
            )
        try:
            solution = driver.run()
        except ValueError as error:
            if limits is not None and f"memory={limits.memory})" in str(error):
                error.add_note(
                    "That is what one segment between two resets gets of memory="
                    f"{self._keywords['checkpoints'].memory}. Up to a quarter of the budget holds "
                    "the states at resets, so pass a third more than one segment needs."
                )
            raise
        checkpoints = driver.config.checkpointing.checkpoints
        if driver.polynomials is not None and checkpoints.memory is not None:
            self._dense_bytes += driver.polynomials.byte_count
        return driver, solution

    def _plan_next_window(
        self, plan: _Plan, window: Window, driver: SegmentDriver, stats: Stats, state: Leaves
    ) -> _Plan:
        assert plan.window_length is not None
        max_steps = self._unbounded_max_steps or driver.config.max_steps
        progress = count_window(plan.progress, stats, to_float(window.end), max_steps, self._times)
        length = WINDOW_GROWTH_FACTOR * plan.window_length
        return _Plan(window.output_end, length, driver.get_detector_state(state), progress)

    def _continue_after_reset(
        self, plan: _Plan, driver: SegmentDriver, solution: Solution, crossing: Crossing
    ) -> tuple[Leaves, list[Tensor], _Plan | None, Leaves | None]:
        """Apply the resets, and return the outputs, the next start and plan, and `final_slope`."""
        times = self._times
        ys = self._layout.flatten(solution.ys, "solve", "y0")
        event_t = solution.event_t
        state = [y[-1].clone() for y in ys]
        detector_state = driver.get_detector_state(state)
        for index in crossing.event_indices:
            state = self._apply_reset(index, event_t, state)

        # An output time that equals the event time up to rounding gets the state after the reset.
        margin = _get_time_margin(crossing)
        signed_time = times.sign * crossing.time
        signed_outputs = times.outputs.signed
        first_output = max(plan.output_index, 1)
        first_tied = max(int(signed_outputs.searchsorted(signed_time - margin)), first_output)
        output_end = max(
            int(signed_outputs.searchsorted(signed_time + margin, "right")), first_tied
        )
        rows = slice(0 if plan.detector_state is None else 1, 1 + first_tied - first_output)
        outputs = [y[rows].clone() for y in ys]
        end_time = to_time_tensor(event_t)
        is_last = output_end == len(signed_outputs) and not times.is_unbounded
        is_stochastic = isinstance(self._keywords["equation"], SDE | JointSDE)
        slope = None
        if output_end > first_tied:
            # Such an output moves with its own time, and not with the event's.
            delays = times.outputs.tensor[first_tied:output_end] - end_time
            is_evaluated = is_last and self._keywords["dense_output"] and not is_stochastic
            if delays.requires_grad or is_evaluated:
                slope = self._compute_slope(crossing, state)
            pairs = zip(outputs, repeat_state(state, slope, delays), strict=True)
            outputs = [torch.cat(pair) for pair in pairs]
        if is_last:
            return outputs, [], None, slope

        if end_time.requires_grad and is_stochastic:
            raise NotImplementedError(
                "An SDE has no gradient for the time of a reset, because a Brownian path has no "
                "derivative in time. Use a condition that depends only on t, or torch.no_grad()."
            )
        next_plan = self._plan_after_reset(plan, driver, solution.stats, output_end, detector_state)
        return outputs, [*state, end_time], next_plan, None

    @torch.no_grad()
    def _compute_slope(self, crossing: Crossing, state: Leaves) -> Leaves:
        """Return dy/dt after a reset. A short solve gives it for every kind of equation."""
        times = self._times
        t = crossing.time
        length = max(_SLOPE_STEP_FRACTION * crossing.step_size, 32 * self._layout.eps * abs(t))
        length = min(length, crossing.step_size)
        remaining = times.sign * (times.end - t)
        if remaining <= _get_time_margin(crossing):  # f must not be evaluated beyond t[-1].
            t = times.end
            length = -min(length, abs(t - times.start))
        else:
            length = min(length, remaining)
        removed = dict.fromkeys(("step_size", "grid", "cost", "event", "checkpoints"))
        y0 = self._layout.unflatten([leaf.detach() for leaf in state])
        overrides = {"y0": y0, "t": [t, t + times.sign * length], "dense_output": True}
        context = SegmentContext(None, 0, may_be_recomputed=False, is_recomputed=False)
        driver = SegmentDriver(
            self._communicator, (), context, **self._keywords | removed | overrides
        )
        driver.run()
        polynomials = driver.polynomials
        assert polynomials is not None
        offsets = np.array([polynomials.sign * (t - polynomials.origin)])
        slope = polynomials.sign * polynomials.evaluate(offsets, derivative=True)[0]
        return StateVector(polynomials.layout, slope).read()

    def _plan_after_reset(
        self,
        plan: _Plan,
        driver: SegmentDriver,
        stats: Stats,
        output_index: int,
        detector_state: DetectorState,
    ) -> _Plan:
        config = driver.config
        detector = driver.detector
        assert detector is not None and detector.crossing is not None
        step_size = detector.crossing.step_size
        max_steps = self._unbounded_max_steps or config.max_steps
        progress = count_reset(plan.progress, stats, max_steps, self._times, detector, config)
        mean_gap = progress.reset_offset / progress.reset_count
        length = _WINDOW_GAP_COUNT * max(mean_gap, step_size, _get_time_margin(detector.crossing))
        # An estimated first step is often far too short. An implicit method needs a short one,
        # since it could step over the transient that the reset starts.
        first_step = None
        if config.adaptive and not config.tableau.is_implicit:
            first_step = self._keywords["first_step"] or min(step_size, 2 * mean_gap) or None
        return _Plan(output_index, length, detector_state, progress, first_step)

    def _apply_reset(self, index: int, event_t: Tensor, state: Leaves) -> Leaves:
        layout = self._layout
        reset = self._events[index].reset
        assert reset is not None

        def call_reset() -> Leaves:
            time = event_t.to(layout.time_dtype, copy=True)
            result = reset(time, layout.unflatten([leaf.clone() for leaf in state]))
            return layout.validate_rhs_output(result, "reset")

        # In a new context, a "hold" Signal accepts a time that requires a gradient.
        with enter_signal_context():
            is_distributed = self._communicator.size > 1
            leaves = link_collectives(call_reset, state[0]) if is_distributed else call_reset()
        if not self._communicator.all(all(leaf.isfinite().all() for leaf in leaves)):
            t = event_t.item()
            raise SolverError(
                f"The reset of event {index} returned NaN or infinity at t={t:.6g}. Check it "
                "for a logarithm, root or division outside its domain.",
                t,
            )
        return leaves

    def _join_outputs(self, parts: list[Leaves]) -> Any:
        if len(parts) == 1:
            return self._layout.unflatten(parts[0])
        return self._layout.unflatten([torch.cat(rows) for rows in zip(*parts, strict=True)])

    def _complete_error(self, error: SolverError, segments: list[Segment], stats: Stats) -> None:
        """Add the work and the outputs of the finished segments to the error of a later one."""
        if error.stats is not None:
            stats.add_work(error.stats, steps=True)
        error.stats = stats
        if segments:
            leaf_count = len(self._y0)
            parts = [[x.detach() for x in segment.results[:leaf_count]] for segment in segments]
            if error.ys is not None:
                parts.append([x[1:] for x in self._layout.flatten(error.ys, "solve", "y0")])
            error.ys = self._join_outputs(parts)

    def _join_segments(self, segments: list[Segment], stats: Stats) -> Solution:
        leaf_count = len(self._y0)
        ys = self._join_outputs([segment.results[:leaf_count] for segment in segments])
        fields: dict[str, Any] = {}
        cost_end = leaf_count
        if self._cost_layout is not None:
            cost_end += len(self._cost_layout.leaves)
            terms = zip(*(x.results[leaf_count:cost_end] for x in segments), strict=True)
            fields["cost"] = self._cost_layout.unflatten([torch.stack(x).sum(0) for x in terms])
        if self._keywords["event"] is not None:
            fields |= self._collect_events(segments, cost_end)
        if self._keywords["dense_output"]:
            fields["_dense_output"] = self._make_dense_output(segments)
        return Solution(ys, stats, **fields)

    def _make_dense_output(self, segments: list[Segment]) -> DenseOutput:
        times = self._times
        dense_segments = [
            DenseSegment(x.metadata.polynomials, x.results[-1], x.metadata.end_time)
            for x in segments
            if x.metadata.polynomials is not None
        ]
        last = segments[-1].metadata
        final_reset = None
        if last.event_indices and not last.is_terminal:
            # The last output moves with t[-1], and the dense output does not.
            outputs = [x[-1] for x in segments[-1].results[: len(self._y0)]]
            rows = repeat_state(outputs, last.final_slope, -times.outputs.tensor[-1:])
            final_reset = FinalReset([x[0] for x in rows], last.final_slope, times.end)
        time_eps = get_rounding_error(self._keywords["t"])
        return DenseOutput(self._layout, dense_segments, final_reset, times.start, time_eps)

    def _collect_events(self, segments: list[Segment], result_index: int) -> dict[str, Any]:
        """Return the fields of the solution that describe the events."""
        indices = [index for x in segments for index in x.metadata.event_indices]
        times = [x.results[result_index] for x in segments for _ in x.metadata.event_indices]
        device = self._y0[0].device
        last_time = times[-1].item() if times else self._times.end
        dtype = choose_event_dtype(self._keywords["t"][0], last_time, self._layout.time_dtype)
        event_times = torch.stack(times) if times else torch.zeros(0, device=device)
        return {
            "event_t": times[-1].to(dtype) if segments[-1].metadata.is_terminal else None,
            "event_times": event_times.to(dtype),
            "event_indices": torch.tensor(indices, dtype=torch.int64, device=device),
        }


def _get_time_margin(crossing: Crossing) -> float:
    """Return the distance within which another time equals that of `crossing`."""
    return 2 * crossing.resolution + 4 * math.ulp(crossing.time)


def _check_supported(
    keywords: dict[str, Any], events: tuple[Event, ...], *, is_unbounded: bool
) -> None:
    dense_output = keywords["dense_output"]
    if not isinstance(dense_output, bool):
        raise TypeError(f"dense_output must be True or False, not {dense_output!r}.")
    feature = "An event" if events else "A dense output"
    if torch.autograd.forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
        raise NotImplementedError(
            "Forward mode does not cover events or a dense output. Use backward."
        )
    equation = keywords["equation"]
    if isinstance(equation, DDAE):
        raise NotImplementedError(
            f"{feature} cannot be combined with a DDAE. List the times of interest in t."
        )
    if isinstance(equation, DDE) and is_unbounded:
        raise ValueError(
            "A delay equation needs an end time, but t[1] is infinite. Use solve(..., event=) with "
            "a finite t."
        )
    if isinstance(equation, DDE) and any(event.reset is not None for event in events):
        raise NotImplementedError(
            "An event with a reset cannot be combined with a DDE. Remove the reset to end the "
            "solve at the event, or model a dose at a known time as a short pulse in f."
        )
    if is_unbounded and events and all(event.reset is not None for event in events):
        raise ValueError(
            "t[1] is infinite and every event has a reset, so the solve would never end. Pass a "
            "finite end time, or add an Event without a reset."
        )
