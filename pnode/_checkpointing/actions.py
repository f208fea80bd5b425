"""The actions that a schedule yields, and adapters that produce them.

State n is the solution at the start of step n. The *data* of a step allow its adjoint to run
without repeating the step. In `WORK` storage they are its autograd graphs; in `RAM` or on `DISK`
they are its stage values.

`-ts_trajectory_monitor` prints the repr of each action, so users see the class and field names.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import checkpoint_schedules as library
from checkpoint_schedules import StorageType

RAM = StorageType.RAM
DISK = StorageType.DISK
WORK = StorageType.WORK


class Advance(NamedTuple):
    """Take a step from the current state.

    Attributes:
        step_index: The index of the step.
        state_storage: Where to store the state at the start of the step, or None.
        data_storage: Where to store the data of the step, or None.
    """

    step_index: int
    state_storage: StorageType | None
    data_storage: StorageType | None


class Restore(NamedTuple):
    """Make a stored state the current state.

    Attributes:
        step_index: The step that starts at the state.
        storage: Where the state is stored. None denotes the initial state, which is always
            available.
    """

    step_index: int
    storage: StorageType | None


class DeleteState(NamedTuple):
    """Delete the stored state at the start of a step."""

    step_index: int
    storage: StorageType


class MoveToDisk(NamedTuple):
    """Move the state at the start of a step, or the step's stage values, from RAM to disk."""

    step_index: int
    is_stage_data: bool = False


class DeleteStepData(NamedTuple):
    """Delete the data of a step."""

    step_index: int


class Reverse(NamedTuple):
    """Run the adjoint of a step, which consumes its data."""

    step_index: int


type CheckpointAction = Advance | Restore | DeleteState | MoveToDisk | DeleteStepData | Reverse


def convert_schedule(
    schedule: Iterable[Any], get_end: Callable[[], int | None], start: int = 0
) -> Iterator[CheckpointAction]:
    """Validate the actions of the checkpoint_schedules library, and convert them to single steps.

    Args:
        schedule: A `CheckpointSchedule`, or any iterable of that library's actions.
        get_end: Returns the index after the last step. It may return None until the last step
            has been taken.
        start: The index of the step that `schedule` calls step 0.

    Raises:
        ValueError: An action cannot be executed, or the schedule is incomplete.
    """
    stored_states: set[tuple[int, StorageType]] = set()
    steps_with_data: set[int] = set()
    position = start  # The index of the current state.
    last_reversed = None

    for action in schedule:
        if isinstance(action, library.Forward):
            if start + action.n0 != position or position == get_end():
                raise _make_schedule_error(f"{action} does not start at the current state")
            state_storage = None
            if action.write_ics:
                state_storage = action.storage
                stored_states.add((position, action.storage))
            data_storage = action.storage if action.write_adj_deps else None
            while position < start + action.n1 and position != get_end():
                if action.write_adj_deps:
                    steps_with_data.add(position)
                yield Advance(position, state_storage, data_storage)
                position += 1
                state_storage = None
            # An online schedule has no max_n, and must be told the step count.
            if position == get_end() and getattr(schedule, "max_n", 0) is None:
                schedule.finalize(position - start)  # type: ignore[attr-defined]
        elif isinstance(action, library.Reverse):
            for step_index in reversed(range(start + action.n0, start + action.n1)):
                if step_index + 1 != (last_reversed or get_end()):
                    raise _make_schedule_error(f"{action} is out of order")
                if step_index not in steps_with_data:
                    raise _make_schedule_error(f"{action} has no data for step {step_index}")
                steps_with_data.remove(step_index)
                last_reversed = step_index
                yield Reverse(step_index)
            if last_reversed == start:
                return
        elif isinstance(action, library.Copy | library.Move):
            step_index = start + action.n
            source = action.from_storage
            is_state = (step_index, source) in stored_states
            if not is_state and step_index not in steps_with_data:
                raise _make_schedule_error(f"{action} refers to a missing checkpoint")
            if action.to_storage not in (WORK, StorageType.NONE):
                raise _make_schedule_error(f"{action} is not supported")
            if not is_state:
                continue  # Reverse loads the data of a step.
            if action.to_storage is WORK:
                position = step_index
                yield Restore(step_index, source)
            if isinstance(action, library.Move):
                stored_states.remove((step_index, source))
                yield DeleteState(step_index, source)
    raise _make_schedule_error("it ends before every step is reversed")


def _make_schedule_error(reason: str) -> ValueError:
    return ValueError(
        f"The checkpoint schedule cannot be executed: {reason}. `schedule` must return a new "
        "schedule at each call, for the number of steps that is its argument."
    )


def add_stage_checkpoints(actions: Iterable[CheckpointAction]) -> Iterator[CheckpointAction]:
    """Convert a schedule to store the stage values of step n and state n + 1 instead of state n.

    Each `Restore` then resumes one step later, which saves one recomputed step.
    """
    # The latest Advance. If it stores state n, the next Advance must store state n + 1.
    previous: Advance | None = None
    # The step that the latest Restore skipped, because its stage values are stored.
    skipped_index = None
    for action in actions:
        # Whether the action refers to a checkpoint whose state n + 1 has not been stored yet.
        is_pending = previous is not None and previous.step_index == action.step_index
        if isinstance(action, Advance):
            if action.step_index != skipped_index:
                state_storage = None if previous is None else previous.state_storage
                data_storage = action.state_storage or action.data_storage
                yield Advance(action.step_index, state_storage, data_storage)
            previous = action
            skipped_index = None
        elif isinstance(action, Restore):
            previous = None
            skipped_index = action.step_index
            yield Restore(action.step_index + 1, action.storage)
        elif isinstance(action, DeleteState):
            if action.step_index != skipped_index:  # Otherwise Reverse will consume the data.
                yield DeleteStepData(action.step_index)
            if is_pending:
                previous = None
            else:
                yield DeleteState(action.step_index + 1, action.storage)
        elif isinstance(action, MoveToDisk):
            yield MoveToDisk(action.step_index, is_stage_data=True)
            if is_pending:
                previous = Advance(action.step_index, DISK, None)
            else:
                yield MoveToDisk(action.step_index + 1)
        else:
            yield action
