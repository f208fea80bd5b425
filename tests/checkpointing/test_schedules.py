"""Every schedule is valid and stays within its capacity. Most tests solve no equation."""

import math
import random
import textwrap
from typing import NamedTuple

import checkpoint_schedules as library
import pytest
import torch

import pnode
from pnode import Checkpoints, _checkpointing
from pnode._checkpointing import actions as action_types
from pnode._checkpointing.actions import (
    DISK,
    RAM,
    WORK,
    Advance,
    DeleteState,
    DeleteStepData,
    MoveToDisk,
    Restore,
    Reverse,
)
from pnode._checkpointing.config import CheckpointConfig
from pnode._checkpointing.schedules import UNLIMITED, Capacity, ScheduleState
from pnode._checkpointing.selection import select_schedule

pytestmark = pytest.mark.filterwarnings("ignore:Numba not available")

CASES_PER_SEED = 25


class Simulation(NamedTuple):
    """The cost of a schedule. `total_steps` includes those of the forward pass."""

    total_steps: int
    peak_ram: int
    peak_disk: int


def simulate_schedule(
    checkpoints, capacity, step_count, *, is_count_known=True, later_capacity=None, plan=None
):
    """Execute a schedule as `Trajectory` does, and assert that each action is valid.

    Args:
        checkpoints: Selects the schedule.
        capacity: The initial capacity.
        step_count: The number of steps in the forward pass.
        is_count_known: Whether the schedule knows `step_count` before the last step.
        later_capacity: If given, it replaces `capacity` halfway through the forward pass.
        plan: If given, a function of the `ScheduleState` that replaces the selected schedule.
    """
    state = ScheduleState(capacity, step_count if is_count_known else None)
    actions = plan(state) if plan else select_schedule(CheckpointConfig(checkpoints), state).actions
    stored_states = set()
    stored_data = {}
    peak_counts = {RAM: 0, DISK: 0}
    position = 0
    total_steps = 0
    end = step_count  # The steps from this index on have been reversed.
    while end > 0:
        if total_steps + 1 >= step_count:
            state.step_count = step_count
        if later_capacity and total_steps == step_count // 2:
            state.capacity = later_capacity
        action = next(actions)
        assert total_steps >= step_count or not isinstance(action, Restore | Reverse)
        match action:
            case Advance(step_index, state_storage, data_storage):
                assert step_index == position < end
                if state_storage:
                    stored_states.add((step_index, state_storage))
                if data_storage:
                    stored_data[step_index] = data_storage
                position += 1
                total_steps += 1
            case Restore(step_index, storage):
                assert (step_index, storage) in stored_states or action == Restore(0, None)
                position = step_index
            case DeleteState(step_index, storage):
                stored_states.remove((step_index, storage))
            case MoveToDisk(step_index, is_stage_data=True):
                assert stored_data[step_index] is RAM
                stored_data[step_index] = DISK
            case MoveToDisk(step_index, is_stage_data=False):
                stored_states.remove((step_index, RAM))
                stored_states.add((step_index, DISK))
            case DeleteStepData(step_index):
                del stored_data[step_index]
            case Reverse(step_index):
                assert step_index == end - 1
                del stored_data[step_index]
                end = step_index
                position = None
        if not isinstance(action, Advance):
            continue

        state_storages = [storage for _, storage in stored_states]
        for storage in peak_counts:
            count = state_storages.count(storage)
            if checkpoints.memory is None:
                count = max(count, list(stored_data.values()).count(storage))
            peak_counts[storage] = max(peak_counts[storage], count)
        if checkpoints.memory is not None:
            data_count = len(stored_data)
            if action.step_index + 1 == end:
                data_count -= 1  # The capacity excludes the next step to be reversed.
            state_bytes = state_storages.count(RAM) * state.capacity.state_bytes
            assert (
                state_bytes + data_count * state.capacity.data_bytes
                <= state.capacity.available_bytes
            )
    return Simulation(total_steps, peak_counts[RAM], peak_counts[DISK])


def count_binomial_steps(step_count, state_count):
    """Return Griewank's step count for Revolve, plus one run of each step for its data."""
    repetitions = next(
        r for r in range(step_count + 1) if math.comb(state_count + r, r) >= step_count
    )
    saved_steps = math.comb(state_count + repetitions, state_count + 1)
    return step_count + repetitions * step_count - saved_steps


class RandomCase(NamedTuple):
    step_count: int
    ram: int
    disk: int
    is_count_known: bool
    stages: bool


def draw_case(rng):
    ram = rng.randint(0, 7)
    disk = rng.choice([0, 0, 1, 4])
    return RandomCase(
        step_count=rng.randint(1, 70),
        ram=ram if ram or disk else 1,
        disk=disk,
        is_count_known=rng.random() < 0.5,
        stages=rng.random() < 0.5,
    )


@pytest.mark.parametrize("seed", range(8))
def test_count_limit_is_respected_with_optimal_step_count(seed):
    rng = random.Random(seed)
    for _ in range(CASES_PER_SEED):
        step_count, ram, disk, is_count_known, stages = draw_case(rng)
        checkpoints = Checkpoints(ram=ram, disk=disk, stages=stages)
        result = simulate_schedule(
            checkpoints, Capacity(ram, disk), step_count, is_count_known=is_count_known
        )
        assert result.peak_ram <= ram
        assert result.peak_disk <= disk
        if is_count_known:
            saved_steps = step_count - 1 if stages else 0
            assert result.total_steps == count_binomial_steps(step_count, ram + disk) - saved_steps


@pytest.mark.parametrize("seed", range(8))
def test_memory_budget_is_respected_with_at_most_binomial_step_count(seed):
    rng = random.Random(seed)
    for _ in range(CASES_PER_SEED):
        step_count, _, disk, is_count_known, stages = draw_case(rng)
        state_bytes = rng.randint(1, 5)
        data_bytes = rng.randint(1, 20)
        budget = rng.randint(0 if disk else state_bytes, 150)
        data_storage = RAM if stages else WORK
        capacity = Capacity(UNLIMITED, disk, budget, state_bytes, data_bytes, data_storage)
        checkpoints = Checkpoints(budget, disk=disk, stages=stages)

        result = simulate_schedule(checkpoints, capacity, step_count, is_count_known=is_count_known)
        assert result.peak_disk <= disk
        if is_count_known:
            # It is no worse than storing only states, or a step's data with every state.
            state_count = capacity.max_ram_states + disk
            assert result.total_steps <= count_binomial_steps(step_count, state_count)
            pair_count = budget // (state_bytes + data_bytes)
            if pair_count > 0:
                max_steps = count_binomial_steps(step_count, pair_count) - (step_count - 1)
                assert result.total_steps <= max_steps

        if budget > state_bytes:  # The data of a step grow during the forward pass.
            later_budget = max(budget - 9, state_bytes)
            later_capacity = Capacity(
                UNLIMITED, disk, later_budget, state_bytes, data_bytes + 9, data_storage
            )
            result = simulate_schedule(
                checkpoints,
                capacity,
                step_count,
                is_count_known=is_count_known,
                later_capacity=later_capacity,
            )
            assert result.peak_disk <= disk


def list_library_schedules(count):
    """Return schedule factories, each with its maximum checkpoints in memory and on disk."""
    return [
        (lambda n: library.Revolve(n, count), count, 0),
        (lambda n: library.HRevolve(n, count, 3), count, math.inf),
        (lambda n: library.DiskRevolve(n, count), count, math.inf),
        (lambda n: library.PeriodicDiskRevolve(n, count), count, math.inf),
        (
            lambda n: library.TwoLevelCheckpointSchedule(9, count, binomial_storage=RAM),
            count,
            math.inf,
        ),
        (lambda n: library.MixedCheckpointSchedule(n, count), 0, count),
        (lambda n: library.SingleDiskStorageSchedule(), 0, math.inf),
        (lambda n: library.SingleMemoryStorageSchedule(), 0, 0),
    ]


@pytest.mark.parametrize("seed", range(8))
def test_library_schedules_stay_within_their_limits(seed):
    rng = random.Random(seed)
    for _ in range(CASES_PER_SEED):
        case = draw_case(rng)
        step_count = min(case.step_count + 1, 30)
        for make_schedule, max_ram, max_disk in list_library_schedules(case.ram + 1):
            checkpoints = Checkpoints(schedule=make_schedule)
            result = simulate_schedule(
                checkpoints, Capacity(), step_count, is_count_known=case.is_count_known
            )
            assert result.peak_ram <= max_ram
            assert result.peak_disk <= max_disk


def test_mixed_schedule_plans_long_solve():
    capacity = Capacity(UNLIMITED, 0, 2000, 1, 30, WORK)
    assert 3000 < simulate_schedule(Checkpoints(2000), capacity, 3000).total_steps < 6000


@pytest.mark.parametrize("is_count_known", [False, True])
def test_schedule_in_package_docstring_is_valid(is_count_known):
    source = _checkpointing.__doc__.split("::\n\n")[1].split("\n\n")[0]
    namespace = dict(vars(action_types))
    exec(textwrap.dedent(source), namespace)
    plan = namespace["plan_quadratic_schedule"]
    result = simulate_schedule(
        Checkpoints(), Capacity(), 6, is_count_known=is_count_known, plan=plan
    )
    assert result == Simulation(total_steps=6 + sum(range(1, 7)), peak_ram=0, peak_disk=0)


@pytest.mark.parametrize(
    ("make_schedule", "error_type", "message"),
    [
        (lambda n: library.Revolve(n + 1, 3), ValueError, "for 11 steps"),
        (lambda n: library.NoneCheckpointSchedule(), ValueError, "ends before"),
        (lambda n: range(n), TypeError, "checkpoint_schedules"),
    ],
)
def test_invalid_schedule_raises(make_schedule, error_type, message):
    with pytest.raises(error_type, match=message):
        simulate_schedule(Checkpoints(schedule=make_schedule), Capacity(), 10)


@pytest.mark.parametrize("settings", [{"method": "rk4"}, {"first_step": 1, "rtol": 1}])
def test_hrevolve_supports_single_step_solve(settings):
    def compute_gradients(checkpoints):
        y0 = torch.ones(2, requires_grad=True)
        solution = pnode.solve(lambda t, y: -y * y, y0, [0, 1], checkpoints=checkpoints, **settings)
        assert solution.stats.steps == 1
        return [torch.autograd.grad(solution.ys.sum(), y0, retain_graph=True) for _ in range(2)]

    checkpoints = Checkpoints(schedule=lambda n: library.HRevolve(n, 2, 5))
    torch.testing.assert_close(compute_gradients(checkpoints), compute_gradients(None))
