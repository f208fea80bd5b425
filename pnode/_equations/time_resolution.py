"""A check that the dtype of t is precise enough for the way in which f depends on t."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from pnode._core.layout import StateLayout
from pnode._core.types import Leaves
from pnode._equations.signals.breakpoints import SignalConsumer, probe_without_side_effects
from pnode._integrator.time_grid import TimeGrid
from pnode._methods.step_interval import round_down_to_dtype, round_up_to_dtype
from pnode._rhs.captures.replay import collect_captures
from pnode._rhs.eager.dependencies import DependencyTracker
from pnode._rhs.eager.tape import get_edge
from pnode._rhs.graph.checksum import GraphChecksum

# A large t[0] limits the resolution if it exceeds this multiple of the duration of the solve.
_LARGE_START_RATIO = 4
# The number of representable times that a step must then span.
MIN_TIMES_PER_STEP = 16
# The fractions of the interval at which a function is compared between adjacent times.
PROBE_FRACTIONS = (0.0, 0.27, 0.53, 0.71, 0.97)
# If an interval has fewer than two representable times, probes beyond this fraction look past it.
_UPPER_SIDE_FRACTION = 0.6


class _Sample(NamedTuple):
    time: float
    values: Leaves


def are_steps_unresolved(
    time_grid: TimeGrid, offsets: Sequence[float], layout: StateLayout
) -> bool:
    """Return whether steps too short for the dtype of t cover most of the interval.

    Args:
        time_grid: The time grid of the solve.
        offsets: The start of each step, followed by the end of the last one.
        layout: The layout of the state, which determines the dtype of t.
    """
    duration = offsets[-1] - offsets[0]
    min_step = _get_resolution(time_grid, offsets[-1], layout)
    if abs(time_grid.to_time(offsets[0])) > _LARGE_START_RATIO * duration:
        min_step *= MIN_TIMES_PER_STEP
    if len(offsets) * min_step <= duration / 2:
        return False
    step_sizes = np.diff(offsets)
    return bool(step_sizes[step_sizes < min_step].sum() > duration / 2)


def check_time_sensitivity(
    consumers: Sequence[SignalConsumer], time_grid: TimeGrid, end_offset: float, layout: StateLayout
) -> None:
    """Check that no function changes significantly between two adjacent representable times.

    Args:
        consumers: The user's functions, with arguments for them.
        time_grid: The time grid of the solve.
        end_offset: The offset that the solve reached.
        layout: The layout of the state, which determines the dtype of t.

    Raises:
        ValueError: A function does change significantly, other than at a known jump.
    """
    end_time = time_grid.to_time(end_offset)
    jump_times = time_grid.to_time(time_grid.points[time_grid.is_jump])
    for consumer in consumers:
        time_range = consumer.time_range
        if not consumer.is_history:
            time_range = (time_range[0], end_time)
        is_sensitive = _is_sensitive(consumer, min(time_range), max(time_range), layout, jump_times)
        if layout.communicator.any(is_sensitive):
            resolution = _get_resolution(time_grid, end_offset, layout)
            raise ValueError(
                f"f reads t in {layout.time_dtype}, the state's dtype, whose resolution near "
                f"t={end_time:.10g} is {resolution:.3g}. That is too coarse for the step sizes. "
                "Measure time from the start of the solve, or use a wider dtype such as float64 "
                "for y0."
            )


def _get_resolution(time_grid: TimeGrid, end_offset: float, layout: StateLayout) -> float:
    """Return the largest spacing of representable times between t[0] and `end_offset`."""
    offsets = (time_grid.outputs.item(0), end_offset)
    _, exponent = math.frexp(max(abs(time_grid.to_time(offset)) for offset in offsets))
    return math.ldexp(torch.finfo(layout.time_dtype).eps, exponent - 1)


def _is_sensitive(
    consumer: SignalConsumer, start: float, end: float, layout: StateLayout, jump_times: np.ndarray
) -> bool:
    """Return whether a function changes significantly between adjacent times in an interval."""
    dtype = layout.time_dtype
    first_time = round_up_to_dtype(start, strictly=False, dtype=dtype)
    last_time = round_down_to_dtype(end, dtype)
    changes = []
    magnitudes = []
    changed_graph_count = 0
    values_by_time = {last_time: _probe_function(consumer, last_time, layout)[0]}
    for fraction in PROBE_FRACTIONS:
        time = max(round_down_to_dtype(start + fraction * (end - start), dtype), first_time)
        if time >= last_time:
            # An interval with fewer than two times is probed outside, on both sides of the last.
            if fraction > _UPPER_SIDE_FRACTION and first_time >= last_time:
                time = last_time
            else:
                time = round_down_to_dtype(last_time, dtype, strictly=True)
        next_time = round_up_to_dtype(time, strictly=True, dtype=dtype)
        values, checksum = _probe_function(consumer, time, layout)
        next_values, next_checksum = _probe_function(consumer, next_time, layout)
        values_by_time[time] = values
        changes.append(_measure_changes(values, next_values, layout))
        magnitudes.append([layout.max_abs(value) for value in values])
        # A factor of zero hides the dependence from the values, but not from the gradient.
        if checksum.differs_from(next_checksum, 0.0):
            changed_graph_count += 1

    tolerances = math.sqrt(torch.finfo(dtype).eps) * np.max(magnitudes, axis=0)
    if (np.max(changes, axis=0) > tolerances).any():
        return True
    if 2 * changed_graph_count > len(PROBE_FRACTIONS):
        return True
    samples = [_Sample(time, values_by_time[time]) for time in sorted(values_by_time)]
    return any(
        _contains_unlisted_jump(consumer, low, high, tolerances, layout, jump_times)
        for low, high in pairwise(samples)
    )


def _measure_changes(values: Leaves, other_values: Leaves, layout: StateLayout) -> np.ndarray:
    """Return the largest absolute difference in each leaf."""
    return np.array([layout.max_abs(b - a) for a, b in zip(values, other_values, strict=True)])


def _contains_unlisted_jump(
    consumer: SignalConsumer,
    low: _Sample,
    high: _Sample,
    tolerances: np.ndarray,
    layout: StateLayout,
    jump_times: np.ndarray,
) -> bool:
    """Bisect toward the larger change, and return whether it persists away from `jump_times`."""
    while (_measure_changes(low.values, high.values, layout) > tolerances).any():
        t = layout.make_time_tensor((low.time + high.time) / 2).item()
        if not low.time < t < high.time:
            width = high.time - low.time
            return not (np.abs(jump_times - t) <= 2 * width).any()
        middle = _Sample(t, _probe_function(consumer, t, layout)[0])
        left_change = _measure_changes(middle.values, low.values, layout).max()
        right_change = _measure_changes(middle.values, high.values, layout).max()
        if left_change > right_change:
            high = middle
        else:
            low = middle
    return False


def _probe_function(
    consumer: SignalConsumer, t: float, layout: StateLayout
) -> tuple[Leaves, GraphChecksum]:
    """Return a function's values at `t`, and the checksum of their autograd graph."""
    function = consumer.function
    arguments = [argument.detach().clone() for argument in consumer.arguments]
    tracker = DependencyTracker(collect_captures(function.call).tensors.values())
    with probe_without_side_effects(function.call, layout):
        results = function.apply(layout, t, layout.make_time_tensor(t), arguments)
        nodes = tracker.list_nodes(get_edge(result) for result in results if result.requires_grad)
        with torch.no_grad():
            values = [result.detach().clone() for result in results]
            return values, GraphChecksum.from_nodes(nodes, ())
