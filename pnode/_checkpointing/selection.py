"""Selection of the schedule for a `CheckpointConfig`."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from checkpoint_schedules import CheckpointSchedule, MultistageCheckpointSchedule

from pnode._checkpointing.actions import (
    RAM,
    Advance,
    CheckpointAction,
    Restore,
    add_stage_checkpoints,
    convert_schedule,
)
from pnode._checkpointing.config import CheckpointConfig
from pnode._checkpointing.schedules import OnlineSchedule, ScheduleState, plan_offline_schedule
from pnode._core.results import warn_user

_MAX_REPETITIONS = 100  # A schedule that repeats a step more often causes a warning.
# With this many states, no feasible solve exceeds _MAX_REPETITIONS.
_SUFFICIENT_STATE_COUNT = 8


class SelectedSchedule(NamedTuple):
    """A schedule, with its name for `stats.checkpointing`."""

    name: str
    actions: Iterator[CheckpointAction]


def select_schedule(config: CheckpointConfig, state: ScheduleState) -> SelectedSchedule:
    """Select the schedule for a solve that does not store the autograd graphs of every step."""
    checkpoints = config.checkpoints
    capacity = state.capacity
    if checkpoints.schedule is not None:
        actions = _run_custom_schedule(checkpoints.schedule, state, is_online=config.is_online)
        return SelectedSchedule(config.name or "schedule", actions)
    if config.is_default:  # A later backward pass, after the stored graphs were freed.
        return SelectedSchedule("mixed", plan_offline_schedule(state))
    if not checkpoints.is_limited:
        name = "stages" if capacity.data_storage is RAM else "states"
        actions = OnlineSchedule(state).iter_actions(keep_last=checkpoints.graphs)
        return SelectedSchedule(name, actions)

    if state.step_count is None or config.is_online:
        name = "online"
        actions = OnlineSchedule(state).iter_actions(keep_last=True)
    elif checkpoints.memory is not None:
        name = "mixed"
        actions = plan_offline_schedule(state)
    else:
        name = "binomial"
        schedule = MultistageCheckpointSchedule(state.step_count, capacity.ram, capacity.disk)
        actions = convert_schedule(schedule, lambda: state.step_count)
    if checkpoints.stages or capacity.data_storage is RAM:
        name += " with stages"
        if checkpoints.memory is None:  # Under a budget, the stage values are the step data.
            actions = add_stage_checkpoints(actions)
    return SelectedSchedule(name, actions)


def _run_custom_schedule(
    make_schedule: Callable[[Any], Any], state: ScheduleState, *, is_online: bool
) -> Iterator[CheckpointAction]:
    """Yield the actions of `Checkpoints.schedule`.

    Raises:
        TypeError: `make_schedule` does not return a `CheckpointSchedule`.
        ValueError: The schedule is for another number of steps, or is invalid.
    """
    if state.step_count is None and not is_online:
        # The forward pass only counts the steps, and the backward pass runs the whole schedule.
        step_index = 0
        while step_index != state.step_count:
            yield Advance(step_index, None, None)
            step_index += 1
        yield Restore(0, None)
    if state.step_count == 1 and not is_online:
        # One step has only one schedule, and HRevolve would raise.
        schedule = MultistageCheckpointSchedule(1, 1, 0)
    else:
        schedule = make_schedule(state.step_count)
    if not isinstance(schedule, CheckpointSchedule):
        raise TypeError(
            f"schedule({state.step_count}) returned {type(schedule).__name__}. It must return a "
            "schedule of the checkpoint_schedules library."
        )
    if schedule.max_n not in (None, state.step_count):
        raise ValueError(
            f"schedule({state.step_count}) returned a schedule for {schedule.max_n} steps. "
            "Use its argument as the number of steps."
        )
    yield from convert_schedule(schedule, lambda: state.step_count)


def warn_if_slow(state: ScheduleState) -> None:
    """Warn if the capacity forces some step to be repeated more than `_MAX_REPETITIONS` times."""
    capacity = state.capacity
    state_count = min(capacity.max_ram_states + capacity.disk, _SUFFICIENT_STATE_COUNT)
    # With s states and r repetitions, a schedule can reverse at most binomial(s + r, r) groups of
    # consecutive steps whose data fit in memory together.
    group_count = math.comb(state_count + _MAX_REPETITIONS, state_count)
    max_steps = group_count * (1 + capacity.count_step_data(0))
    if state.step_count is not None and state.step_count > max_steps:
        warn_user(
            f"With {state_count} checkpoint(s), the backward pass over {state.step_count:,} steps "
            f"recomputes some steps more than {_MAX_REPETITIONS} times. Increase ram, disk or "
            "memory in Checkpoints: a few more checkpoints make it much faster."
        )
