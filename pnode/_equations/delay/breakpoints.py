"""Propagation of discontinuities through the delays.

A breakpoint of the delayed variable at time s causes one of f at s + delay, which is in turn a
breakpoint of the delayed variable. The order of a breakpoint is that of the lowest discontinuous
derivative. A jump has order 0, and a kink has any higher order.

Steps must end at every jump, because the gradient would otherwise be wrong. Stepping over a kink
only reduces the accuracy, so kinks are omitted where they are too numerous.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# A generation is the set of breakpoints that one more pass through the delays produces.
MAX_JUMPS_PER_GENERATION = 20_000
# The limit for the first generation in which f has kinks, and that for the later generations.
MAX_FIRST_GENERATION_KINKS = 256
_MAX_LATER_GENERATION_KINKS = 128
# The limit for all generations, in addition to one kink for each multiple of the shortest delay.
_MAX_TOTAL_KINKS = 2048
# Each new initial breakpoint raises the limit of a generation by this number.
_KINKS_PER_INITIAL_BREAKPOINT = 4
# The largest number of sums of a breakpoint and a delay, before duplicates are removed.
_MAX_CANDIDATES = 4_000_000
_MAX_DELAY_KEY = 2**40


class InitialBreakpoints(NamedTuple):
    """Breakpoints of the delayed variable, of one order, from which propagation starts.

    Attributes:
        times: Their offsets on the time grid.
        order: The order of the lowest discontinuous derivative.
        keys: Their `PropagatedBreakpoints.keys`, if they come from an earlier solve.
    """

    times: Tensor
    order: int
    keys: np.ndarray | None = None


class PropagatedBreakpoints(NamedTuple):
    """The breakpoints that the delays cause in f, and the edges that say how each one arises.

    Attributes:
        times: The offset of each breakpoint on the time grid.
        keys: For each jump, a hash of the delays that were added to reach it. Coincident jumps
            with equal keys remain coincident when the delays change. The key of a kink is zero.
        orders: For each breakpoint, the order of its source.
        delay_indices: For each edge, the delay that maps its source to its target.
        source_indices: For each edge, the index of its source in `times`. The value `-1 - i` means
            index `i` of the concatenated initial breakpoints.
        target_indices: For each edge, the index of its target in `times`.
    """

    times: Tensor
    keys: np.ndarray
    orders: np.ndarray
    delay_indices: np.ndarray
    source_indices: np.ndarray
    target_indices: np.ndarray


def propagate_breakpoints(
    initial_groups: Sequence[InitialBreakpoints],
    delays: Tensor,
    offset_range: tuple[float, float],
    tolerance: float,
    smoothing: int,
    max_order: int,
    *,
    requires_grad: bool,
) -> PropagatedBreakpoints:
    """Add the delays to the initial breakpoints repeatedly, up to the end of the solve.

    Args:
        initial_groups: The breakpoints to propagate.
        delays: The delays, in one dimension.
        offset_range: The first and the last offset of the solve.
        tolerance: The distance within which two times differ only by rounding.
        smoothing: By how much each generation raises the order.
        max_order: The highest order that is still propagated.
        requires_grad: Whether the times are differentiated. Coincident jumps then remain separate
            unless they have the same key.

    Raises:
        ValueError: There are too many jumps.
    """
    first, last = offset_range
    lengths = delays.numpy(force=True)
    if requires_grad:
        delay_keys = np.random.default_rng(0).integers(1, _MAX_DELAY_KEY, len(lengths))
    else:
        delay_keys = np.zeros(len(lengths), int)
    new_count = sum(len(group.times) for group in initial_groups if group.keys is None)
    extra_kinks = _KINKS_PER_INITIAL_BREAKPOINT * new_count
    kink_budget = _MAX_TOTAL_KINKS + extra_kinks * (max_order + 1) + (last - first) / lengths.min()

    empty = np.zeros(0, int)
    generations = [PropagatedBreakpoints(delays[:0], empty, empty, empty, empty, empty)]
    initial_count = 0
    propagated_count = 0
    candidate_count = 0
    for times, order, initial_keys in initial_groups:
        source_indices = -1 - initial_count - np.arange(len(times))
        keys = np.zeros(len(times), int) if initial_keys is None else initial_keys
        initial_count += len(times)
        max_kinks = MAX_FIRST_GENERATION_KINKS if order <= 1 else _MAX_LATER_GENERATION_KINKS
        while len(source_indices) and order <= max_order:
            is_jump = order == 0
            sum_count = len(source_indices) * len(lengths)
            candidate_count += sum_count
            if is_jump and candidate_count > _MAX_CANDIDATES:
                raise _make_jump_count_error()
            if sum_count > _MAX_CANDIDATES:
                break

            sums = times.numpy(force=True)[:, None] + lengths
            parents, delay_indices = (sums <= last + tolerance).nonzero()
            edge_times = sums[parents, delay_indices]
            if is_jump:
                edge_keys = keys[parents] + delay_keys[delay_indices]
            else:
                edge_keys = np.zeros(len(parents), int)
            distinct, inverse = find_distinct_pairs(
                label_clusters(edge_times, tolerance), edge_keys
            )
            if is_jump:
                if len(distinct) > MAX_JUMPS_PER_GENERATION:
                    raise _make_jump_count_error()
            elif len(distinct) > min(max_kinks + extra_kinks, kink_budget):
                break
            else:
                kink_budget -= len(distinct)

            generation = PropagatedBreakpoints(
                times=times[parents[distinct]] + delays[delay_indices[distinct]],
                keys=edge_keys[distinct],
                orders=np.full(len(distinct), order),
                delay_indices=delay_indices,
                source_indices=source_indices[parents],
                target_indices=propagated_count + inverse,
            )
            generations.append(generation)

            # The history is given, so only a breakpoint after the start affects the variable.
            after_start = np.flatnonzero(edge_times[distinct] > first + tolerance)
            times = generation.times[torch.from_numpy(after_start)]
            keys = generation.keys[after_start]
            source_indices = propagated_count + after_start
            propagated_count += len(distinct)
            max_kinks = MAX_FIRST_GENERATION_KINKS if is_jump else _MAX_LATER_GENERATION_KINKS
            order += smoothing

    all_times, *index_fields = zip(*generations, strict=True)
    return PropagatedBreakpoints(torch.cat(all_times), *map(np.concatenate, index_fields))


def _make_jump_count_error() -> ValueError:
    return ValueError(
        f"The delays propagate a jump to more than {MAX_JUMPS_PER_GENERATION:,} times, and the "
        "gradient is correct only if a step ends at each of them. Use a history that ends at the "
        "value at t[0] (for a DDAE, the value of h) for all values of the parameters, and give a "
        'DDAE\'s h no jumps and no Signals with kind="hold". Or use fewer delays or a shorter '
        "interval."
    )


def label_clusters(values: np.ndarray, tolerance: float) -> np.ndarray:
    """Return integer labels that increase with `values`.

    Neighboring values that are at most `tolerance` apart have the same label.
    """
    sort_indices = values.argsort()
    labels = np.zeros(len(values), int)
    labels[sort_indices[1:]] = (np.diff(values[sort_indices]) > tolerance).cumsum()
    return labels


def find_distinct_pairs(major: np.ndarray, minor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the distinct pairs `(major[i], minor[i])`, in lexicographic order.

    Returns:
        The index of the first occurrence of each distinct pair, and for each `i` the index of its
        pair among the distinct ones. `np.unique` calls these the index and the inverse.
    """
    sort_indices = np.lexsort((minor, major))
    is_first = np.ones(len(major), bool)
    is_first[1:] = (np.diff(major[sort_indices]) != 0) | (np.diff(minor[sort_indices]) != 0)
    inverse = np.empty(len(sort_indices), int)
    inverse[sort_indices] = is_first.cumsum() - 1
    return sort_indices[is_first], inverse
