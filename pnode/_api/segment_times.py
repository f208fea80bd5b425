"""The time arguments of the segments that follow a reset, or that search an unbounded interval.

Such a segment covers a window of the interval. The work of setting it up is then proportional to
the window's outputs and grid points, so the time of a solve is linear in the number of its events.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._core.types import Scalar, Times
from pnode._integrator.time_arrays import to_time_array, to_time_sequence, to_time_tensor


def is_unbounded(t: Any) -> bool:
    """Return whether `t`, which is not validated yet, is a start time and an infinite end time."""
    return (
        hasattr(t, "__len__")
        and getattr(t, "ndim", 1) == 1
        and len(t) == 2
        and abs(t[1]) == math.inf
    )


def to_float(value: Scalar) -> float:
    """Convert a number or a one-element tensor, without `float`'s warning about gradients."""
    if type(value) is float:
        return value
    tensor = value if isinstance(value, Tensor) else torch.as_tensor(value, dtype=torch.float64)
    return float(tensor.item())


class Window(NamedTuple):
    """The part of the interval that one segment covers, unless an event ends it earlier.

    Attributes:
        keywords: The arguments of `solve` that differ from the user's.
        end: The physical time of its end.
        output_end: The index of the first of the user's output times after it.
        ends_at_output: Whether `end` is one of the user's output times.
    """

    keywords: dict[str, Any]
    end: Scalar
    output_end: int
    ends_at_output: bool


class _SortedTimes(NamedTuple):
    """Times in the order of the solve: as signed times, and as a differentiable tensor."""

    signed: np.ndarray
    tensor: Tensor

    @staticmethod
    def from_argument(name: str, times: Times, sign: float) -> _SortedTimes:
        signed = sign * to_time_array(name, times)
        order = signed.argsort()
        return _SortedTimes(signed[order], to_time_tensor(times)[torch.from_numpy(order)])


class SegmentTimes:
    """Selects windows of the user's `t`, `grid`, `jumps` and `stops`.

    Only `is_unbounded` may be read before a driver has validated `t`.

    Attributes:
        is_unbounded: Whether the solve has no end time.
        has_output_steps_only: Set by the caller: whether steps go from one output to the next.
    """

    def __init__(self, keywords: dict[str, Any]) -> None:
        self._keywords = keywords
        self._t = keywords["t"]
        self.is_unbounded = is_unbounded(self._t)
        self.has_output_steps_only = False

    @cached_property
    def start(self) -> float:
        """The physical time at which the solve starts."""
        return to_float(self._t[0])

    @cached_property
    def end(self) -> float:
        """The physical time at which it ends, which may be infinite."""
        return to_float(self._t[-1])

    @cached_property
    def sign(self) -> float:
        """The direction of the solve."""
        return -1.0 if self.end < self.start else 1.0

    @cached_property
    def outputs(self) -> _SortedTimes:
        """The finite output times."""
        t = [self._t[0]] if self.is_unbounded else self._t
        return _SortedTimes.from_argument("t", t, self.sign)

    @cached_property
    def _grid(self) -> _SortedTimes | None:
        grid = self._keywords["grid"]
        if grid is None or self.is_unbounded:
            return None
        return _SortedTimes.from_argument("grid", grid, self.sign)

    @cached_property
    def _breakpoints(self) -> dict[str, _SortedTimes]:
        arguments = {name: to_time_sequence(self._keywords[name]) for name in ("jumps", "stops")}
        return {
            name: _SortedTimes.from_argument(name, times, self.sign)
            for name, times in arguments.items()
            if len(times)
        }

    def select_window(self, start: Scalar, output_index: int, length: float) -> Window:
        """Return a window of about `length` from `start`, with the outputs from `output_index`."""
        signed_start = self.sign * to_float(start)
        end = self._select_end(start, signed_start, length)
        signed_end = self.sign * to_float(end)
        t: list[Scalar] = [start, end]
        output_end = output_index
        ends_at_output = False
        if not self.is_unbounded:
            outputs = self.outputs
            output_end = int(outputs.signed.searchsorted(signed_end, "right"))
            ends_at_output = outputs.signed.item(output_end - 1) == signed_end
            if ends_at_output:
                end = outputs.tensor[output_end - 1]
            t = [start, outputs.tensor[output_index : output_end - ends_at_output], end]

        keywords: dict[str, Any] = {"t": t}
        if self._grid is not None:
            after_start = signed_start + 4 * math.ulp(signed_start)
            first, last = self._grid.signed[:-1].searchsorted([after_start, signed_end]).tolist()
            keywords["grid"] = [start, self._grid.tensor[first:last], end]
        for name, times in self._breakpoints.items():
            # A jump just outside the window also limits the times that f receives.
            first, last = times.signed.searchsorted([signed_start, signed_end]).tolist()
            keywords[name] = times.tensor[max(first - 1, 0) : last + 2]
        return Window(keywords, end, output_end, ends_at_output)

    def _select_end(self, start: Scalar, signed_start: float, length: float) -> Scalar:
        """Return an end that does not split a fixed step, and leaves no short window after it."""
        step_size = self._keywords["step_size"]
        if step_size is not None:
            step_count = math.ceil(length / to_float(step_size))
            length = step_count * to_float(step_size)
        if signed_start + 2 * length >= self.sign * self.end:
            return self.outputs.tensor[-1]
        if step_size is not None:
            extent = self.sign * step_count * to_time_tensor(step_size)
            return (to_time_tensor(start) + extent).reshape(())
        points = self.outputs if self.has_output_steps_only else self._grid
        if points is None:
            return self.sign * (signed_start + length)
        index = int(points.signed.searchsorted(signed_start + length))
        return self.outputs.tensor[-1] if index >= len(points.signed) - 1 else points.tensor[index]
