"""The check that a Signal is called within its samples, in a form that a trace can record."""

import numpy as np
from torch import Tensor

from pnode._rhs.captures.observer import is_observed
from pnode._rhs.compile.operators import define_check

# How far a time may lie outside the samples, in rounding errors of the first and last sample time.
_TOLERANCE_IN_EPS = 8


def check_time_range(times: Tensor, time_range: Tensor, eps: float) -> None:
    """Raise ValueError unless each of `times` lies in `time_range`, up to a relative error `eps`.

    Args:
        times: A vector of times.
        time_range: The first and the last sample time. Numbers would be constants of a trace.
        eps: The machine epsilon of the dtypes in which the user gave the times.
    """
    check = _CHECK_OPERATOR if is_observed() else _check_times
    check(times, time_range, eps)


def _check_times(times: Tensor | np.ndarray, time_range: Tensor | np.ndarray, eps: float) -> None:
    if not len(times):
        return
    first, last = time_range.tolist()
    tolerance = _TOLERANCE_IN_EPS * eps * (abs(first) + abs(last))
    for extreme in (times,) if len(times) == 1 else (times.min(), times.max()):
        time = extreme.item()
        if not first - tolerance <= time <= last + tolerance:
            raise ValueError(
                f"A Signal was called with t={time:g}, and its samples run from {first:g} to "
                f"{last:g}. Add samples, or clamp the time."
            )


_CHECK_OPERATOR = define_check(
    "check_time_range(Tensor times, Tensor time_range, float eps)", _check_times
)
