"""An offline schedule that stores both states and step data, for any ratio of their sizes.

A *state* allows the solve to restart. The *data* of a step (its autograd graphs or its stage
values) allow its adjoint to run without repeating the step.

The schedule is built from *chains*. A chain runs a range of steps once. It stores some states,
and stores the data of as many final steps as then fit: its *tail*. Each *segment* from one of
those states to the next state or the tail is later run as a chain one level lower. The *depth*
is the number of states that are stored at a given time. The outermost chain has level 1, so a
step in a tail at level k is run k times.

Dynamic programming over the number of steps would take quadratic time. Instead, this module uses
a Lagrangian relaxation: a step at level k has the value `reward - k`, and one pass over a table
of levels and depths finds the chains of maximum value. Bisection finds the smallest reward at
which they cover all steps. If no data fit, the result is Revolve's binomial schedule.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from checkpoint_schedules import Copy, EndForward, Forward, Move, Reverse, StorageType

WORK = StorageType.WORK

_REWARD_TOLERANCE = 0.25  # The bisection's tolerance, multiplied by the number of steps.


class _Level[Column](NamedTuple):
    """The optimal chains of one level. Each column is indexed by the initial depth of a chain.

    Attributes:
        final_depth: The depth at which the chain stops storing states.
        max_steps: The number of steps that the chain and its segments can cover.
        min_steps: The number of those steps that are above the lowest level.
    """

    final_depth: Column
    max_steps: Column
    min_steps: Column


class _Chain(NamedTuple):
    """The steps from `start` up to `end`, to be run with `depth` earlier states stored."""

    start: int
    end: int
    level_index: int
    depth: int


def plan_mixed_schedule(
    step_count: int,
    tail_lengths: tuple[int, ...],
    state_storages: Sequence[StorageType],
    data_storage: StorageType | None,
) -> Iterator[Any]:
    """Yield the checkpoint_schedules actions that run and reverse `step_count` steps.

    Args:
        step_count: The number of steps.
        tail_lengths: For each depth, the number of steps whose data fit beside that many states.
            It includes the last step of the chain, whose data are always in `WORK`.
        state_storages: For each depth, where to store the next state.
        data_storage: Where to store the data of the other steps of a tail.
    """
    levels = _plan_levels(tail_lengths, step_count)
    pending_chains = [_Chain(0, step_count, 0, 0)]
    while pending_chains:
        chain = pending_chains.pop()
        is_recomputation = chain.end < step_count  # If so, its initial state is stored.
        position = chain.start
        depth = chain.depth
        for length in _split_chain(chain, levels, tail_lengths):
            segment_end = position + length
            if is_recomputation and position == chain.start:
                yield Copy(position, state_storages[depth], WORK)
                yield _make_forward(position, segment_end)
            else:
                yield _make_forward(position, segment_end, state_storage=state_storages[depth])
            pending_chains.append(_Chain(position, segment_end, chain.level_index + 1, depth))
            position = segment_end
            depth += 1
        if is_recomputation and depth == chain.depth:  # No segment needs the initial state.
            yield Move(chain.start, state_storages[depth], WORK)

        last_index = chain.end - 1
        if position < last_index:
            yield Forward(
                position, last_index, write_ics=False, write_adj_deps=True, storage=data_storage
            )
        yield Forward(last_index, chain.end, write_ics=False, write_adj_deps=True, storage=WORK)
        if not is_recomputation:
            yield EndForward()
        yield Reverse(chain.end, position, clear_adj_deps=True)


def _make_forward(start: int, end: int, state_storage: StorageType | None = None) -> Any:
    """Make an action that runs steps without storing their data, and may store the first state."""
    write_ics = state_storage is not None
    return Forward(
        start, end, write_ics=write_ics, write_adj_deps=False, storage=state_storage or WORK
    )


def _split_chain(
    chain: _Chain, levels: Sequence[_Level[list[int]]], tail_lengths: Sequence[int]
) -> list[int]:
    """Return the lengths of the segments that precede the tail of a chain."""
    remaining_steps = chain.end - chain.start
    if remaining_steps <= tail_lengths[chain.depth]:
        return []
    final_depth = levels[chain.level_index].final_depth[chain.depth]
    _, max_steps, min_steps = levels[chain.level_index + 1]
    # Each segment gets its `min_steps`, which are the cheaper ones. The surplus goes to the first
    # segments that can take it.
    surplus = (
        remaining_steps - tail_lengths[final_depth] - sum(min_steps[chain.depth : final_depth])
    )
    lengths = []
    for depth in range(chain.depth, final_depth):
        extra_steps = max(min(surplus, max_steps[depth] - min_steps[depth]), 0)
        surplus -= extra_steps
        length = min(min_steps[depth] + extra_steps, remaining_steps - tail_lengths[depth + 1])
        lengths.append(length)
        remaining_steps -= length
        if remaining_steps <= tail_lengths[depth + 1]:
            break
    return lengths


@lru_cache(maxsize=64)
def _plan_levels(tail_lengths: tuple[int, ...], step_count: int) -> list[_Level[list[int]]]:
    """Return the optimal chains for the smallest reward at which they cover `step_count` steps."""
    tail_array = np.array(tail_lengths, dtype=float)

    def covers_all_steps(reward: float) -> bool:
        top_level = _optimize_levels(tail_array, reward, step_count)[0]
        return bool(top_level.max_steps[0] >= step_count)

    low = 1.0
    high = 2.0
    while not covers_all_steps(high):
        low = high
        high *= 2
    while high - low > _REWARD_TOLERANCE / step_count:
        middle = (low + high) / 2
        if covers_all_steps(middle):
            high = middle
        else:
            low = middle
    return [
        _Level(*(column.astype(int).tolist() for column in level))
        for level in _optimize_levels(tail_array, high, step_count)
    ]


def _optimize_levels(
    tail_lengths: np.ndarray, reward: float, step_count: int
) -> list[_Level[np.ndarray]]:
    """Return the chains of maximum value for a reward, from level 1 to the lowest level."""
    depth_count = len(tail_lengths)
    depths = np.arange(depth_count)
    # These describe the chains one level lower, by initial depth.
    values = max_steps = min_steps = np.zeros(depth_count)
    levels: list[_Level[np.ndarray]] = []
    for k in range(int(np.ceil(reward)) - 1, 0, -1):
        # Storing a state at depth d adds a segment, which is a lower chain that starts at depth d.
        value_sums = _compute_prefix_sums(values)
        max_sums = _compute_prefix_sums(max_steps)
        min_sums = _compute_prefix_sums(min_steps)
        # The value of a chain that starts at depth 0, by final depth.
        totals = value_sums + (reward - k) * tail_lengths
        # For each initial depth, the maximum total at that depth or deeper, and its first depth.
        best_totals = np.maximum.accumulate(totals[::-1])[::-1]
        candidate_depths = np.where(totals == best_totals, depths, depth_count)
        final_depth = np.minimum.accumulate(candidate_depths[::-1])[::-1]

        values = best_totals - value_sums
        max_steps = max_sums[final_depth] - max_sums + tail_lengths[final_depth]
        min_steps = min_sums[final_depth] - min_sums
        if levels:  # This is not the lowest level.
            min_steps += tail_lengths[final_depth]
        # Counts above step_count are equivalent, and large ones would cause cancellation errors
        # in the differences of prefix sums.
        max_steps = np.minimum(max_steps, step_count)
        min_steps = np.minimum(min_steps, step_count)
        levels.append(_Level(final_depth, max_steps, min_steps))
    return levels[::-1]


def _compute_prefix_sums(values: np.ndarray) -> np.ndarray:
    """Return the array whose entry d is `sum(values[:d])`."""
    return np.concatenate([[0], np.cumsum(values[:-1])])
