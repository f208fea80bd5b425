"""The time grid of a short solve, computed with Python floats.

The general construction makes about 60 calls of NumPy, which cost more than a few steps of a small
model. An ODE-RNN would pay for them in each of its solves, all with different times.
"""

import math
from bisect import bisect_left
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnode._core.types import Times
from pnode._integrator.config import SolverConfig
from pnode._integrator.time_arrays import any_requires_grad, get_rounding_error
from pnode._integrator.time_grid import (
    MAX_MERGE_FRACTION,
    MAX_SPACING_ERROR,
    STEP_COUNT_RTOL,
    TimeGrid,
)
from pnode._methods.step_interval import round_down_to_dtype, round_up_to_dtype

# With more outputs or fixed steps than this, the general construction is faster.
_MAX_LENGTH = 512
_NUMBER_TYPES = (float, int)


def make_time_grid(
    t: Times,
    config: SolverConfig,
    grid: Times | None,
    time_dtype: torch.dtype,
    origin: float | None,
) -> TimeGrid:
    """Return the `TimeGrid` for these arguments, as a `ShortTimeGrid` if possible."""
    step_size = config.step_size
    is_regular = (
        grid is None
        and origin is None
        and not config.perturb
        and _is_empty(config.jumps)
        and _is_empty(config.stops)
        and (step_size is None or type(step_size) in _NUMBER_TYPES)
    )
    # The times may need a gradient if the two ends are the only grid points.
    allows_grad = config.adaptive and not config.interpolant.is_low_order
    times = _read_times(t) if is_regular and (allows_grad or not any_requires_grad(t)) else None
    if times is None or (step_size and abs(times[-1] - times[0]) > _MAX_LENGTH * step_size):
        return TimeGrid(t, config, grid, time_dtype, origin=origin)
    return ShortTimeGrid(t, times, config, time_dtype)


def _is_empty(times: object) -> bool:
    return times is None or (type(times) is tuple and not times)


def _read_times(t: Any) -> list[float] | None:
    """Return the values of `t`, or None unless it is short and valid."""
    if type(t) is Tensor:
        if t.dim() != 1 or t.shape[0] > _MAX_LENGTH:
            return None
        t = t.tolist()
    elif type(t) in (tuple, list) and len(t) <= _MAX_LENGTH:
        t = [x.item() if type(x) is Tensor and not x.dim() else x for x in t]
    else:
        return None
    times = [float(time) for time in t if type(time) in _NUMBER_TYPES]
    if not (len(set(times)) == len(t) > 1 and math.isfinite(sum(times))):
        return None
    return times if sorted(times, reverse=times[-1] < times[0]) == times else None


class ShortTimeGrid(TimeGrid):
    """A `TimeGrid` with no jumps, stops or `grid`. It equals the general one.

    Args:
        t: The output times, as the user passed them.
        times: Their values, which are finite and strictly monotonic.
        config: Provides `step_size` and the step limits.
        time_dtype: The dtype in which f receives the time.
    """

    def __init__(
        self, t: Times, times: list[float], config: SolverConfig, time_dtype: torch.dtype
    ) -> None:
        first_time = times[0]
        self.sign = sign = -1.0 if times[-1] < first_time else 1.0
        self.origin = first_time
        for a, b in pairwise(times):
            if abs((b - first_time) - (a - first_time) - (b - a)) > MAX_SPACING_ERROR * abs(b - a):
                self.origin = 0.0
        offsets = [sign * (time - self.origin) for time in times]
        signed_times = [sign * time for time in times]
        self.time_magnitude = abs(first_time) + abs(times[-1])
        self.merge_tolerance = 2 * max(
            max(get_rounding_error(t), math.ulp(1.0)) * self.time_magnitude,
            math.ulp(1.0) * (offsets[-1] - offsets[0]),
        )
        points = self._list_points(offsets, config)
        self.outputs = np.array(offsets)
        self._signed_outputs = np.array(signed_times)
        self.points = self.outputs
        self._signed_points = self._signed_outputs
        if points != offsets:
            exact_times = dict(zip(offsets, signed_times, strict=True))
            signed_origin = sign * self.origin
            self.points = np.array(points)
            self._signed_points = np.array([exact_times.get(x, signed_origin + x) for x in points])
        self.step_count = None if config.adaptive else len(points) - 1

        self.jump_margin = 0.0
        self._user_jumps = ()
        self.is_jump = np.zeros(len(points), bool)
        self._segment_indices = np.zeros(len(points), int)
        self._segment_indices[-1] = 1
        bounds = self._signed_points.item(0), self._signed_points.item(-1)
        if not (time_dtype is torch.float64 or getattr(t, "dtype", None) is time_dtype):
            lower = round_up_to_dtype(bounds[0], time_dtype, strictly=False)
            bounds = lower, round_down_to_dtype(bounds[1], time_dtype)
        self._segment_bounds = [bounds]
        self.requires_grad = torch.is_grad_enabled() and any_requires_grad(t)
        self.offset_tensors = []
        if self.requires_grad:
            self._init_offset_tensors(t, None, None, [], 2, self.outputs[:0], np.arange(2))

    def _list_points(self, offsets: list[float], config: SolverConfig) -> list[float]:
        """Return the grid points, and limit `merge_tolerance` by the size of a fixed step."""
        start = offsets[0]
        end = offsets[-1]
        if config.adaptive:
            self._check_step_count((end - start) / config.max_step * (1 - STEP_COUNT_RTOL), config)
            return offsets if config.interpolant.is_low_order else [start, end]
        if config.step_size is None:
            self._check_step_count(len(offsets) - 1, config)
            min_step_size = min([b - a for a, b in pairwise(offsets)])
            self.merge_tolerance = min(self.merge_tolerance, MAX_MERGE_FRACTION * min_step_size)
            return offsets

        step_size = float(config.step_size)
        step_count = (end - start) / step_size
        self.merge_tolerance = tolerance = min(self.merge_tolerance, MAX_MERGE_FRACTION * step_size)
        self._check_step_count(step_count - tolerance / step_size, config)
        midpoints = [(a + b) / 2 for a, b in pairwise(offsets)]
        points = [start]
        for index in range(1, math.ceil(step_count)):
            point = start + step_size * index
            nearest_output = offsets[bisect_left(midpoints, point)]
            if abs(point - nearest_output) <= tolerance:
                point = nearest_output
            if min(point - start, end - point) > tolerance:
                points.append(point)
        return [*points, end]
