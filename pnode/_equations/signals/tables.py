"""Validation of a Signal's samples, and the tables that are derived from their times and gaps."""

import weakref

import numpy as np
import torch
from torch import Tensor

from pnode._equations.signals.interpolation import SeparateKnots, SharedKnots
from pnode._rhs.captures.versions import get_versions


class SignalTables:
    """What a Signal computes once from its times, and from the positions of its missing values.

    Attributes:
        knots: The distinct sample times in increasing order, as a float64 tensor on the CPU.
        time_range: The first and the last of those, in a tensor.
        interpolator: Evaluates the Signal.

    Raises:
        ValueError: `times` is invalid, or the shape of `values` does not match.
    """

    def __init__(self, times: Tensor, values: Tensor, kind: str) -> None:
        time_array = _validate_times(times)
        self._kind = kind
        self._times = times
        self._check_shape(values)
        self._is_missing = _find_missing_values(values)
        self._remember_values(values)
        knots = np.unique(time_array[~np.isnan(time_array)])
        self.interpolator: SharedKnots | SeparateKnots
        with torch.inference_mode(mode=False):
            self.knots = torch.from_numpy(knots)
            self.time_range = torch.from_numpy(knots[[0, -1]])
            if time_array.ndim == 1 and self._is_missing is None:
                self.interpolator = SharedKnots(time_array, kind)
            else:
                self.interpolator = self._make_separate_knots(time_array, values, knots)

    def _make_separate_knots(
        self, times: np.ndarray, values: Tensor, knots: np.ndarray
    ) -> SeparateKnots:
        rows = np.atleast_2d(times)[:, : len(values)]
        series_times = rows.repeat(values.shape[1:].numel() // len(rows), 0)
        is_observed = ~np.isnan(series_times)
        if self._is_missing is not None:
            is_observed &= ~self._is_missing.reshape(len(values), -1).T
        return SeparateKnots(series_times, is_observed, self._kind, (knots.item(0), knots.item(-1)))

    def _remember_values(self, values: Tensor) -> None:
        self._values = weakref.ref(values)  # A strong reference would keep its graph alive.
        self._values_shape = values.shape
        self._versions = get_versions([self._times, values])

    def are_current(self, times: Tensor, values: Tensor) -> bool:
        """Return whether the tables were made or checked for these tensors, as they are now."""
        return (
            times is self._times
            and values.shape == self._values_shape
            and values is self._values()
            and get_versions([times, values]) == self._versions
        )

    def adopt_values(self, times: Tensor, values: Tensor) -> bool:
        """Return whether the tables also serve `values`, as they do after an optimizer's step."""
        is_same_grid = (
            times is self._times
            and get_versions([times]) == self._versions[:1]
            and values.shape == self._values_shape
        )
        if not (is_same_grid and np.array_equal(_find_missing_values(values), self._is_missing)):  # type: ignore[arg-type]
            return False
        self._remember_values(values)
        return True

    def _check_shape(self, values: Tensor) -> None:
        *batch_shape, count = self._times.shape
        min_count = count - 1 if self._kind == "hold" else count
        if batch_shape and values.shape[:2] not in ((n, *batch_shape) for n in (count, min_count)):
            raise ValueError(
                f"A Signal has times of shape {tuple(self._times.shape)} and values of shape "
                f"{tuple(values.shape)}. With times for each sample, the shapes must be "
                "(batch, time_count) and (time_count, batch, ...)."
            )
        if values.shape[:1] not in ((count,), (min_count,)):
            raise ValueError(
                f"A Signal with {count} times has values of shape {tuple(values.shape)}. Time must "
                "be their first dimension, before the batch."
            )


def _unwrap_tensor(tensor: Tensor) -> Tensor:
    """Remove the wrappers of `torch.func`, which have no storage. Under vmap, a batch remains."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def _find_missing_values(values: Tensor) -> np.ndarray | None:
    """Return the mask of the NaN entries, or None if there is none."""
    unwrapped = _unwrap_tensor(values)
    if not unwrapped.isnan().any():
        return None
    if unwrapped.shape != values.shape:
        raise NotImplementedError(
            "A Signal cannot have missing values under torch.vmap. Put the batch in its values."
        )
    with torch._C._DisableFuncTorch():
        return unwrapped.isnan().numpy(force=True)


def _validate_times(tensor: Tensor) -> np.ndarray:
    """Return a float64 copy of a Signal's times."""
    if tensor.requires_grad:
        raise ValueError(
            "A Signal's times cannot be learned, but times.requires_grad is True. Detach them, "
            "and shift or scale the argument instead, as in signal(t - delay)."
        )
    if _unwrap_tensor(tensor).shape != tensor.shape:
        raise NotImplementedError(
            "A Signal's times cannot be batched by torch.vmap. Pass them as (batch, time_count)."
        )
    with torch._C._DisableFuncTorch():
        times = _unwrap_tensor(tensor).double().numpy(force=True).copy()
    if times.ndim == 2 and times.size and times.shape[1] >= 2:
        # `solve` pads a row of its times by repeating the last one.
        is_last = np.logical_and.accumulate(times[:, ::-1] == times[:, -1:], axis=1)[:, ::-1]
        times[:, 1:][is_last[:, :-1]] = np.nan
        is_padding = np.logical_and.accumulate(np.isnan(times[:, ::-1]), axis=1)[:, ::-1]
        is_valid = (np.isfinite(times) | is_padding).all() and not is_padding[:, 1].all()
    else:
        is_valid = times.ndim == 1 and len(times) >= 2 and np.isfinite(times).all()
    if not is_valid:
        raise ValueError(
            "A Signal's times must be two or more finite numbers in one dimension, or one such row "
            f"for each sample, which may end in NaN. They have shape {times.shape}. For a constant "
            "input, use a tensor."
        )
    unordered_indices = np.argwhere(np.diff(times) <= 0)
    if len(unordered_indices):
        *row, index = unordered_indices[0].tolist()
        first, second = times[tuple(row)][index : index + 2]
        prefix = "".join(f"{row_index}, " for row_index in row)
        raise ValueError(
            f"A Signal's times must be strictly increasing, but times[{prefix}{index}] = {first:g} "
            f"and times[{prefix}{index + 1}] = {second:g}. Sort the samples and remove duplicate "
            "times."
        )
    return times
