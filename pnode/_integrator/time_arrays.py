"""Converting and validating the times that the user passes, in any of their accepted forms."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnode._core.types import Times

_FLOAT64_EPS = math.ulp(1.0)


def to_time_array(name: str, times: Times) -> np.ndarray:
    """Validate `times` and convert it to a one-dimensional float64 array.

    Args:
        name: The name of the argument, for error messages.
        times: Its value.

    Raises:
        TypeError: If `times` does not consist of real numbers.
        ValueError: If it is not one-dimensional, or not finite.
    """
    if isinstance(times, tuple) and not times:
        return np.zeros(0)
    if isinstance(times, Tensor) and times.is_complex():
        raise TypeError(f"{name} has dtype {times.dtype}, but times are real. Pass {name}.real.")
    try:
        if isinstance(times, tuple | list) and not any(isinstance(x, Tensor) for x in times):
            values = np.array(times, float)
        else:
            values = to_time_tensor(times).numpy(force=True)
    except TypeError, ValueError, RuntimeError:
        raise TypeError(
            f"{name} must be a 1-D tensor or a sequence of times, but this "
            f"{type(times).__name__} cannot be converted to real numbers."
        ) from None
    if values.ndim != 1:
        raise ValueError(
            f"{name} must be one-dimensional, not of shape {values.shape}. "
            "Times for each sample need batched=True."
        )
    if not np.isfinite(values).all():
        raise ValueError(f"{name} contains NaN or infinity. Times must be finite.")
    return values


def to_time_tensor(times: Any) -> Tensor:
    """Convert times to a float64 tensor on the CPU, keeping their autograd graph."""
    if isinstance(times, tuple | list) and any(isinstance(x, Tensor) for x in times):
        return torch.cat([to_time_tensor(x).reshape(-1) for x in times])
    if isinstance(times, np.ndarray):
        times = times.copy()  # Torch supports neither negative strides nor read-only memory.
    return torch.as_tensor(times, dtype=torch.float64, device="cpu")


def to_time_sequence(times: Any) -> Times:
    """Convert None to an empty sequence, and one time to a sequence of length 1."""
    if times is None:
        return ()
    if isinstance(times, int | float) or getattr(times, "ndim", None) == 0:
        return [times]
    return times


def any_requires_grad(times: object) -> bool:
    items = times if isinstance(times, tuple | list) else [times]
    return any(isinstance(item, Tensor) and item.requires_grad for item in items)


def check_increasing(name: str, signed_times: np.ndarray, sign: float) -> None:
    """Raise ValueError unless `signed_times` is strictly increasing."""
    violations = np.flatnonzero(signed_times[1:] <= signed_times[:-1])
    if violations.size:
        index = violations[0]
        raise ValueError(
            f"{name} must be strictly increasing or strictly decreasing, but {name}[{index}] = "
            f"{sign * signed_times[index]:g} and {name}[{index + 1}] = "
            f"{sign * signed_times[index + 1]:g}. Sort it and remove duplicates, for example "
            "with torch.unique."
        )


def get_rounding_error(value: object) -> float:
    """Return the machine epsilon of a number or an array, or the largest one in a sequence."""
    if isinstance(value, (tuple, list)):
        return max(map(get_rounding_error, value), default=_FLOAT64_EPS)
    if isinstance(value, Tensor) and value.is_floating_point():
        return torch.finfo(value.dtype).eps
    if isinstance(value, (np.ndarray, np.floating)) and value.dtype.kind == "f":
        return float(np.finfo(value.dtype).eps)
    return _FLOAT64_EPS


def find_nearest(values: np.ndarray, sorted_candidates: np.ndarray) -> np.ndarray:
    """Return the nearest entry of `sorted_candidates` for each entry of `values`."""
    midpoints = (sorted_candidates[:-1] + sorted_candidates[1:]) / 2
    return sorted_candidates[midpoints.searchsorted(values)]
