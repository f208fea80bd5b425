"""The limits that end a chain of segments whose events accumulate, or never occur."""

import math
from typing import Any, NamedTuple

from pnode._api.segment_times import SegmentTimes
from pnode._core.results import SolverError, Stats
from pnode._equations.events import EventDetector, make_accumulation_error
from pnode._integrator.config import MAX_ADAPTIVE_STEPS, SolverConfig
from pnode._petsc.options import read_options

WINDOW_GROWTH_FACTOR = 4
_MAX_WINDOW_COUNT = 24  # Without an event, in an unbounded interval.
# A gap between events is unresolved if it is below this multiple of their rounding error. More
# than this many such gaps in a row, besides one for each component, are an accumulation.
_MIN_GAP_MULTIPLE = 8
_MAX_UNRESOLVED_GAPS = 16
# The rate of events is extrapolated at each power of two from this count on. The solve stops if
# it is on course to need more events than the second number.
_MIN_EVENTS_TO_EXTRAPOLATE = 1024
_MAX_EXTRAPOLATED_EVENTS = 100 * MAX_ADAPTIVE_STEPS


class Progress(NamedTuple):
    """The counters of a chain at the start of a segment.

    Attributes:
        step_count: The number of accepted steps.
        reset_count: The number of segments that ended in a reset.
        window_count: The number of segments since the last reset.
        window_step_count: The number of steps in those.
        unresolved_count: The number of consecutive gaps between resets that were unresolved.
        trigger: The event, the entry and the direction of the last reset's crossing.
        reset_offset: The time from t[0] to the last reset.
        halfway_offset: The same for the last reset whose number was a power of two.
    """

    step_count: int = 0
    reset_count: int = 0
    window_count: int = 0
    window_step_count: int = 0
    unresolved_count: int = 0
    trigger: tuple[int, int | None, int] | None = None
    reset_offset: float = 0.0
    halfway_offset: float = 0.0


def get_unbounded_max_steps(keywords: dict[str, Any]) -> int:
    """Return the limit on the steps of all windows. `-ts_max_steps` overrides the keywords."""
    max_steps = keywords["max_steps"] or keywords["max_num_steps"] or MAX_ADAPTIVE_STEPS
    options, _ = read_options(keywords["petsc_options"], keywords["options_prefix"])
    return options.get("ts_max_steps", max_steps)


def count_window(
    progress: Progress, stats: Stats, t: float, max_steps: int, times: SegmentTimes
) -> Progress:
    """Return the counters after a segment that reached the end `t` of its window.

    Raises:
        SolverError: The solve has reached its limit on steps or windows.
    """
    progress = progress._replace(
        step_count=progress.step_count + stats.steps,
        window_count=progress.window_count + 1,
        window_step_count=progress.window_step_count + stats.steps,
    )
    if not times.is_unbounded:
        _check_step_count(progress, stats, t, max_steps)
        return progress
    expected_count = progress.step_count + WINDOW_GROWTH_FACTOR * progress.window_step_count
    if expected_count > max_steps or progress.window_count == _MAX_WINDOW_COUNT:
        raise SolverError(
            f"The event had not fired by t={t:.6g}, after {progress.step_count:,} steps. Check "
            "that its function changes sign. To stop at a known time, use solve(..., event=) with "
            "a finite t; to search further, raise max_steps.",
            t,
            stats,
        )
    return progress


def count_reset(
    progress: Progress,
    stats: Stats,
    max_steps: int,
    times: SegmentTimes,
    detector: EventDetector,
    config: SolverConfig,
) -> Progress:
    """Return the counters after a segment that ended in a reset.

    Raises:
        SolverError: The events accumulate, or the solve has reached its limit on steps.
    """
    crossing = detector.crossing
    assert crossing is not None
    t = crossing.time
    offset = abs(t - times.start)
    gap = offset - progress.reset_offset
    rounding = _MIN_GAP_MULTIPLE * (crossing.resolution + math.ulp(t) + math.ulp(offset))
    trigger = crossing.event_indices[0], crossing.component_index, crossing.direction
    is_repeated = crossing.component_index is not None and trigger == progress.trigger
    # The next gap could be lost in rounding errors, and the event with it.
    min_gap = max(rounding, math.sqrt(crossing.resolution * crossing.step_size))
    if detector.layout.communicator.any(is_repeated and gap <= min_gap):
        raise make_accumulation_error(t, f"the last two are only {gap:.3g} apart", stats)
    is_unresolved = gap <= rounding
    unresolved_count = progress.unresolved_count + 1 if is_unresolved else 0
    if unresolved_count > _MAX_UNRESOLVED_GAPS + detector.component_count:
        cause = f"the last {unresolved_count} are separated only by rounding errors"
        raise make_accumulation_error(t, cause, stats)

    reset_count = progress.reset_count + 1
    halfway_offset = progress.halfway_offset
    if reset_count.bit_count() == 1:
        recent_duration = offset - halfway_offset
        mean_gap = 2 * recent_duration / reset_count
        # Without an end time, only gaps that shrink show that the solve will not finish.
        remaining = offset if times.is_unbounded else abs(times.end - t)
        if (
            reset_count >= _MIN_EVENTS_TO_EXTRAPOLATE
            and config.has_default_step_limit
            and recent_duration < 2 * halfway_offset
            and remaining > _MAX_EXTRAPOLATED_EVENTS * mean_gap
        ):
            cause = (
                f"the last {reset_count // 2:,} were {mean_gap:.3g} apart on average (set "
                "max_steps to continue regardless)"
            )
            raise make_accumulation_error(t, cause, stats)
        halfway_offset = offset
    progress = Progress(
        step_count=progress.step_count + stats.steps,
        reset_count=reset_count,
        unresolved_count=unresolved_count,
        trigger=trigger,
        reset_offset=offset,
        halfway_offset=halfway_offset,
    )
    _check_step_count(progress, stats, t, max_steps)
    return progress


def _check_step_count(progress: Progress, stats: Stats, t: float, max_steps: int) -> None:
    if progress.step_count >= max_steps:
        raise SolverError(
            f"The solve stopped at t={t:.6g} after {progress.step_count:,} steps and "
            f"{progress.reset_count:,} resets. If the events accumulate there, end the interval "
            "earlier. Otherwise raise max_steps.",
            t,
            stats,
        )
