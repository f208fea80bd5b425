"""Schedules that stay within a `Capacity`, for a known or an unknown number of steps."""

import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from checkpoint_schedules import StorageType

from pnode._checkpointing.actions import (
    DISK,
    RAM,
    WORK,
    Advance,
    CheckpointAction,
    DeleteState,
    DeleteStepData,
    MoveToDisk,
    Restore,
    Reverse,
    convert_schedule,
)
from pnode._checkpointing.dynamic import DynamicCheckpointing
from pnode._checkpointing.mixed_schedule import plan_mixed_schedule

UNLIMITED = sys.maxsize


@dataclass(frozen=True)
class Capacity:
    """What a schedule may store in addition to the data of the current step.

    Attributes:
        ram: The maximum number of states in memory.
        disk: The maximum number of states on disk.
        available_bytes: The bytes available to the states in memory and the step data together.
        state_bytes: The size of one state, in bytes.
        data_bytes: The size of the data of one step, in bytes.
        data_storage: Where to store step data: `WORK` for autograd graphs, `RAM` for stage
            values, or None to store none.
    """

    ram: int = UNLIMITED
    disk: int = 0
    available_bytes: int = UNLIMITED
    state_bytes: int = 1
    data_bytes: int = 1
    data_storage: StorageType | None = None

    @property
    def max_ram_states(self) -> int:
        """The number of states that fit in memory under both limits."""
        return min(self.ram, self.available_bytes // self.state_bytes)

    def count_step_data(self, ram_state_count: int) -> int:
        """Return the number of steps whose data fit beside `ram_state_count` states in memory."""
        if self.data_storage is None:
            return 0
        return (self.available_bytes - ram_state_count * self.state_bytes) // self.data_bytes


@dataclass
class ScheduleState:
    """The inputs of a schedule, which the forward pass updates.

    The forward pass requests the actions for a step after it has taken that step and updated this
    object.

    Attributes:
        capacity: The current limits. The object is replaced only when they change.
        step_count: The total number of steps. With adaptive steps it is None until the last one.
    """

    capacity: Capacity
    step_count: int | None


def plan_offline_schedule(state: ScheduleState) -> Iterator[CheckpointAction]:
    """Yield the mix of states and step data that recomputes the fewest steps.

    The number of steps must be known. If the capacity changes during the forward pass, because a
    step has larger graphs than the first, an `OnlineSchedule` continues from that step.
    """
    assert state.step_count is not None
    planned_capacity = state.capacity
    steps_taken: list[Advance] = []
    actions = _plan_segment(planned_capacity, 0, state.step_count)
    for action in actions:
        if state.capacity is not planned_capacity:
            yield from OnlineSchedule(state, steps_taken).iter_actions(keep_last=True)
            return
        yield action
        if not isinstance(action, Advance):
            break  # The backward pass has begun.
        if steps_taken and steps_taken[-1] == Advance(action.step_index - 1, None, None):
            steps_taken.pop()  # It stored nothing, and the list must not grow with the steps.
        steps_taken.append(action)
    yield from actions


class OnlineSchedule:
    """A schedule that does not need the number of steps in advance.

    It stores every state and the data of the latest steps. At the capacity, it deletes the oldest
    data first, and then the states that `DynamicCheckpointing` selects.

    Args:
        state: The inputs of the schedule.
        steps_taken: The actions that another schedule has executed for the steps so far. The steps
            with stored data must be consecutive and end with the latest step.
    """

    def __init__(self, state: ScheduleState, steps_taken: Iterable[Advance] = ()) -> None:
        self._state = state
        self._ram_states: OrderedDict[int, None] = OrderedDict()  # An ordered set, oldest first.
        self._disk_states: set[int] = set()
        self._steps_with_data: deque[int] = deque()
        self._next_index = 0
        for action in steps_taken:
            self._record_advance(action)
        self._dynamic_checkpointing = DynamicCheckpointing(self._list_states())

    def iter_actions(self, *, keep_last: bool) -> Iterator[CheckpointAction]:
        """Yield the actions of the forward pass and then those of the backward pass.

        Args:
            keep_last: Whether to store the autograd graphs of the last step instead of its state.
        """
        while self._next_index != self._state.step_count:
            is_last = self._next_index + 1 == self._state.step_count
            yield from self._plan_step(self._next_index, keeps_graphs=keep_last and is_last)
        yield from self._plan_backward_pass()

    def _plan_step(self, step_index: int, *, keeps_graphs: bool) -> Iterator[CheckpointAction]:
        """Yield the actions that free memory for a forward step, and then its `Advance`."""
        capacity = self._state.capacity
        max_ram_states = capacity.max_ram_states
        max_states = max_ram_states + capacity.disk
        if keeps_graphs:
            max_states += 1  # The state of this step is not stored, so it must displace no other.
        deleted_indices = self._dynamic_checkpointing.add_state(step_index, max_states)
        for deleted_index in deleted_indices:
            if deleted_index != step_index:
                yield self._delete_state(deleted_index)

        if keeps_graphs or step_index in deleted_indices:
            state_storage = None
        else:
            state_storage = RAM if max_ram_states else DISK
        new_ram_states = 1 if state_storage is RAM else 0
        while len(self._ram_states) + new_ram_states > max_ram_states:
            oldest_index, _ = self._ram_states.popitem(last=False)
            self._disk_states.add(oldest_index)
            yield MoveToDisk(oldest_index)

        max_data_count = capacity.count_step_data(len(self._ram_states) + new_ram_states)
        data_storage = capacity.data_storage if max_data_count else None
        if keeps_graphs:
            max_data_count += 1  # The capacity excludes the data of the current step.
            data_storage = WORK
        while self._steps_with_data and len(self._steps_with_data) >= max_data_count:
            yield DeleteStepData(self._steps_with_data.popleft())
        action = Advance(step_index, state_storage, data_storage)
        self._record_advance(action)
        yield action

    def _plan_backward_pass(self) -> Iterator[CheckpointAction]:
        """Reverse the steps with stored data, and then the segment after each stored state."""
        end = self._next_index
        state_indices = self._list_states()
        while self._steps_with_data:
            end = self._steps_with_data.pop()
            yield Reverse(end)
            if state_indices and state_indices[-1] == end:
                yield self._delete_state(state_indices.pop())
        while end > 0:
            if state_indices:
                start, storage = self._delete_state(state_indices.pop())
                yield Restore(start, storage)
                yield DeleteState(start, storage)
            else:
                start = 0
                storage = None
                yield Restore(0, None)
            yield from _plan_segment(
                self._state.capacity,
                start,
                end,
                first_storage=storage,
                ram_state_count=len(self._ram_states),
                disk_state_count=len(self._disk_states),
            )
            end = start

    def _list_states(self) -> list[int]:
        return sorted([*self._ram_states, *self._disk_states])

    def _record_advance(self, action: Advance) -> None:
        if action.state_storage is RAM:
            self._ram_states[action.step_index] = None
        elif action.state_storage is DISK:
            self._disk_states.add(action.step_index)
        if action.data_storage is not None:
            self._steps_with_data.append(action.step_index)
        self._next_index = action.step_index + 1

    def _delete_state(self, step_index: int) -> DeleteState:
        """Remove a state from the records, and return the action that deletes it."""
        if step_index in self._disk_states:
            self._disk_states.remove(step_index)
            return DeleteState(step_index, DISK)
        del self._ram_states[step_index]
        return DeleteState(step_index, RAM)


def _plan_segment(
    capacity: Capacity,
    start: int,
    end: int,
    *,
    first_storage: StorageType | None = None,
    ram_state_count: int = 0,
    disk_state_count: int = 0,
) -> Iterator[CheckpointAction]:
    """Yield the actions that run and reverse a range of steps.

    Args:
        capacity: The limits for these steps and the earlier states together.
        start: The index of the first step, whose initial state is the current state.
        end: The index after the last step.
        first_storage: Where to store the first state, or None to let this function choose.
        ram_state_count: The number of earlier states that remain in memory.
        disk_state_count: The number of earlier states that remain on disk.
    """
    step_count = end - start
    if step_count <= 1 + capacity.count_step_data(ram_state_count):
        for step_index in range(start, end - 1):
            yield Advance(step_index, None, capacity.data_storage)
        yield Advance(end - 1, None, WORK)
        yield from map(Reverse, reversed(range(start, end)))
        return

    ram_slots = min(capacity.max_ram_states - ram_state_count, step_count - 1)
    disk_slots = min(capacity.disk - disk_state_count, step_count - 1 - ram_slots)
    if first_storage is RAM:
        ram_slots -= 1
    elif first_storage is DISK:
        disk_slots -= 1
    state_storages = [] if first_storage is None else [first_storage]
    # The states that are stored first are read least often, so they go to disk.
    state_storages += [DISK] * disk_slots + [RAM] * ram_slots

    ram_counts = [ram_state_count]  # The number of states in memory at each depth.
    for storage in state_storages:
        ram_counts.append(ram_counts[-1] + 1 if storage is RAM else ram_counts[-1])
    tail_lengths = tuple(
        min(1 + capacity.count_step_data(ram_count), step_count) for ram_count in ram_counts
    )
    schedule = plan_mixed_schedule(step_count, tail_lengths, state_storages, capacity.data_storage)
    yield from convert_schedule(schedule, lambda: end, start)
