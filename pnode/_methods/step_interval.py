"""The time interval of one step, and the times in it that are passed to f."""

import math
from dataclasses import dataclass, field
from functools import lru_cache

import torch


@lru_cache(maxsize=1024)
def round_up_to_dtype(time: float, dtype: torch.dtype, *, strictly: bool) -> float:
    """Return a value of `dtype` that is not less than `time`.

    Args:
        time: The value to round.
        strictly: If False, the result is the smallest such value. If True, it is the successor of
            the value nearest to `time`, so the two differ even after conversion to `dtype`.
        dtype: A floating-point dtype.
    """
    rounded = torch.tensor(time, dtype=dtype, device="cpu")
    if strictly or rounded.item() < time:
        rounded = rounded.nextafter(torch.full_like(rounded, math.inf))
    return rounded.item()


def round_down_to_dtype(time: float, dtype: torch.dtype, *, strictly: bool = False) -> float:
    """Return the largest number of `dtype` that is at most `time`, or below it if `strictly`."""
    return -round_up_to_dtype(-time, strictly=strictly, dtype=dtype)


@dataclass(slots=True)
class StepInterval:
    """The time interval of one step.

    An offset is measured from the time grid's origin in the direction of integration. A signed
    time is a physical time multiplied by `sign`. Both increase during a solve.

    Attributes:
        start: The offset of the step's start.
        end: The offset of the step's end.
        grid_indices: The grid points that receive the gradients of `start` and `end`.
        has_smooth_end: Whether another step follows and f has no jump between the two.
        sign: The direction of integration, 1 or -1.
        signed_start: The signed time of the step's start.
        signed_end: The signed time of the step's end.
        bounds: The range of signed times that may be passed to f. It lies within the interval of
            the solve, and on this step's side of any jump.
        size: The step size, `end - start`.
        step_index: The number of earlier accepted steps, which the forward loop sets.
    """

    start: float
    end: float
    grid_indices: tuple[int, int]
    has_smooth_end: bool
    sign: float
    signed_start: float
    signed_end: float
    bounds: tuple[float, float]
    size: float = field(init=False)
    step_index: int = 0

    def __post_init__(self) -> None:
        self.size = self.end - self.start

    def get_time(self, node: float) -> float:
        """Return the physical time to pass to f at the fraction `node` of the step."""
        time = self.signed_end if node == 1 else self.signed_start + node * self.size
        low, high = self.bounds
        return self.sign * (time if low <= time <= high else min(max(time, low), high))

    def get_offset(self, node: float) -> float:
        """Return the offset at the fraction `node` of the step, without clamping to `bounds`."""
        return self.end if node == 1 else self.start + node * self.size
