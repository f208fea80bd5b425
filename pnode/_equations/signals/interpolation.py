"""Piecewise polynomial interpolation of a Signal's samples, and its derivative.

A cubic is a Hermite interpolant whose slopes are local finite differences. Unlike those of a
spline, they need no linear solve over all the values, which change during training.
"""

import numpy as np
import torch
from torch import Tensor

from pnode._rhs.graph.row_gradients import gather_rows, select_rows

# The number of samples from which a cubic estimates its slope at a knot.
_SLOPE_STENCIL_SIZE = 5


class SharedKnots:
    """Interpolates samples whose entries all have the same times.

    The interpolant on each piece between two knots is a weighted sum of nearby samples.
    """

    def __init__(self, times: np.ndarray, kind: str) -> None:
        self._kind = kind
        self._times = torch.from_numpy(times)
        self._ends = torch.from_numpy(times[1:])  # The right end of each piece.
        sample_indices, weights = _make_piece_weights(times, kind)
        self._sample_indices = torch.from_numpy(sample_indices)
        self._weights = torch.from_numpy(weights)
        powers = np.arange(weights.shape[1] - 1, 0, -1)[:, None]
        self._derivative_weights = torch.from_numpy(weights[:, :-1] * powers)

    def interpolate_values(self, values: Tensor, times: Tensor, *, is_derivative: bool) -> Tensor:
        """Return one row of `values.shape[1:]` for each of `times`, a float64 vector on the CPU."""
        piece_indices = torch.searchsorted(self._ends, times.detach(), right=True)
        if self._kind == "hold":
            sample_indices = piece_indices.clamp(max=len(values) - 1)
            return select_rows(values, sample_indices.to(values.device))

        piece_indices = piece_indices.clamp(max=len(self._ends) - 1)
        offsets = (times - self._times.index_select(0, piece_indices)).unsqueeze(1)
        # Evaluate the weight of each sample by Horner's rule.
        table = self._derivative_weights if is_derivative else self._weights
        weights, *lower_coefficients = table.index_select(0, piece_indices).unbind(1)
        for coefficient in lower_coefficients:
            weights = torch.addcmul(coefficient, weights, offsets)
        sample_indices = self._sample_indices.index_select(0, piece_indices).view(-1)
        samples = select_rows(values, sample_indices.to(values.device))
        samples = samples.reshape(*weights.shape, values.shape[1:].numel())
        return (weights.to(samples).unsqueeze(2) * samples).sum(1)


def _make_piece_weights(times: np.ndarray, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Tabulate linear interpolation, or cubic interpolation if `kind` is "cubic".

    Returns:
        The samples that each piece reads, with shape `(pieces, width)`, and their weights as
        polynomials in the offset from the left knot, with shape `(pieces, degree + 1, width)`. The
        highest power is first.
    """
    sample_count = len(times)
    h = np.diff(times)[:, None]
    pieces = np.arange(sample_count - 1)
    width = min(_SLOPE_STENCIL_SIZE + 1 if kind == "cubic" else 2, sample_count)
    first_indices = (pieces - (width - 1) // 2).clip(0, sample_count - width)
    sample_indices = first_indices[:, None] + np.arange(width)
    left_value = (sample_indices == pieces[:, None]).astype(float)
    right_value = (sample_indices == pieces[:, None] + 1).astype(float)
    chord_slope = (right_value - left_value) / h
    if kind != "cubic":
        return sample_indices, np.stack([chord_slope, left_value], 1)

    (stencils,), (stencil_weights,) = _make_slope_stencils(times[None], np.array([sample_count]))
    left_slope, right_slope = (
        np.einsum(
            "pn,pnw->pw",
            stencil_weights[knots],
            stencils[knots, :, None] == sample_indices[:, None],
        )
        for knots in (pieces, pieces + 1)
    )
    cubic = (left_slope + right_slope - 2 * chord_slope) / h**2
    quadratic = (3 * chord_slope - 2 * left_slope - right_slope) / h
    return sample_indices, np.stack([cubic, quadratic, left_slope, left_value], 1)


def _make_slope_stencils(knots: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each knot, the indices and weights that give the slope of a local quartic.

    Args:
        knots: One row for each series. Entries after the first `counts` repeat the last knot.
        counts: The number of knots of each series. Fewer than five give a lower degree.

    Returns:
        Two arrays of shape `(*knots.shape, 5)`.
    """
    last_indices = counts[:, None] - 1
    centers = np.minimum(np.arange(knots.shape[1]), last_indices)
    max_first_indices = np.maximum(last_indices + 1 - _SLOPE_STENCIL_SIZE, 0)
    first_indices = (centers - _SLOPE_STENCIL_SIZE // 2).clip(0, max_first_indices)
    # The stencil is the first axis here, so that each operation runs over contiguous memory.
    stencils = first_indices + np.arange(_SLOPE_STENCIL_SIZE)[:, None, None]
    exists = stencils <= last_indices
    stencils = np.where(exists, stencils, centers)
    is_neighbor = stencils != centers
    offsets = knots[np.arange(len(knots))[:, None], stencils] - knots
    # The derivatives of the Lagrange basis polynomials at the offset zero.
    weights = np.divide(1, offsets, out=np.zeros(offsets.shape), where=is_neighbor)
    for offset, is_factor in zip(offsets, is_neighbor, strict=True):
        distances = offset - offsets
        is_used = is_factor & (distances != 0)
        weights *= np.divide(offset, distances, out=np.ones(offsets.shape), where=is_used)
    weights -= (exists & ~is_neighbor) * weights.sum(0)
    return np.moveaxis(stencils, 0, -1), np.moveaxis(weights, 0, -1)


class SeparateKnots:
    """Interpolates each entry of the samples, which is a series, through its own observations.

    A series is constant before its first observation and after its last one. It is zero if it has
    none. Each table has one row for each observation of each series, padded by repeating the last.

    Args:
        times: The time of each sample of each series, with shape `(series, samples)`.
        is_observed: Which of those samples exist.
        kind: The kind of the Signal.
        time_range: The first and the last time of the Signal.
    """

    def __init__(
        self, times: np.ndarray, is_observed: np.ndarray, kind: str, time_range: tuple[float, float]
    ) -> None:
        series_count, sample_count = is_observed.shape
        counts = np.maximum(is_observed.sum(1), 1)
        positions = np.arange(sample_count)
        order = np.argsort(~is_observed, axis=1, kind="stable")
        rows = np.take_along_axis(order, np.minimum(positions, counts[:, None] - 1), 1)
        knots = np.nan_to_num(np.take_along_axis(times, rows, 1))
        widths = np.diff(knots, append=knots[:, -1:])
        # A time may lie outside the Signal's range by a rounding error.
        lower_bounds = np.where(knots[:, 0] > time_range[0], knots[:, 0], -np.inf)
        upper_bounds = np.where(knots[:, -1] < time_range[1], knots[:, -1], np.inf)
        piece_counts = counts if kind == "hold" else counts - 1
        inner_knots = np.where(positions[1:] < piece_counts[:, None], knots[:, 1:], np.inf)

        self._kind = kind
        self._inner_knots = torch.from_numpy(inner_knots)
        self._first_indices = torch.from_numpy(np.arange(series_count) * sample_count)
        self._lower_bounds = torch.from_numpy(lower_bounds)
        self._upper_bounds = torch.from_numpy(upper_bounds)
        self._has_data = torch.from_numpy(is_observed.any(1))
        self._rows = torch.from_numpy(rows.ravel())
        self._knots = torch.from_numpy(knots.ravel())
        self._widths = torch.from_numpy(np.where(widths > 0, widths, 1.0).ravel())
        if kind == "cubic":
            stencils, weights = _make_slope_stencils(knots, counts)
            stencil_rows = rows[np.arange(series_count)[:, None, None], stencils]
            self._stencil_rows = torch.from_numpy(stencil_rows.reshape(-1, _SLOPE_STENCIL_SIZE))
            self._stencil_weights = torch.from_numpy(weights.reshape(-1, _SLOPE_STENCIL_SIZE))

    def interpolate_values(self, values: Tensor, times: Tensor, *, is_derivative: bool) -> Tensor:
        """Return the series at `times`, a float64 CPU tensor of shape `(count, series)`."""
        piece_indices = torch.searchsorted(
            self._inner_knots, times.detach().T.contiguous(), right=True
        )
        indices = piece_indices.T.contiguous() + self._first_indices
        if self._kind == "hold":
            return self._read_samples(values, _look_up(self._rows, indices))

        end_indices = torch.stack([indices, indices + 1])
        left, right = self._read_samples(values, _look_up(self._rows, end_indices)).unbind()
        widths = _look_up(self._widths, indices)
        fractions = (times - _look_up(self._knots, indices)) / widths
        is_inside = (times >= self._lower_bounds) & (times < self._upper_bounds)
        fractions = torch.where(is_inside, fractions, fractions.detach().clamp(0, 1)).to(values)
        # The coefficients of the positive powers of `fractions`, with the highest first.
        coefficients = [right - left]
        if self._kind == "cubic":
            samples = self._read_samples(
                values, _look_up(self._stencil_rows, end_indices).movedim(-1, 0)
            )
            weights = _look_up(self._stencil_weights, end_indices).movedim(-1, 0) * widths
            left_slope, right_slope = (weights.to(values) * samples).sum(0).unbind()
            cubic = left_slope + right_slope - 2 * coefficients[0]
            coefficients = [cubic, coefficients[0] - left_slope - cubic, left_slope]
        if is_derivative:
            scale = (is_inside / widths).to(values)
            degree = len(coefficients)
            coefficients = [x * ((degree - i) * scale) for i, x in enumerate(coefficients)]
        else:
            coefficients.append(left)
        result = coefficients[0]
        for coefficient in coefficients[1:]:
            result = torch.addcmul(coefficient, result, fractions)
        return result

    def _read_samples(self, values: Tensor, rows: Tensor) -> Tensor:
        """Return the sample of each series at `rows`, whose last dimension is the series."""
        indices = rows.reshape(rows.shape[:-1].numel(), *values.shape[1:])
        samples = gather_rows(values, indices.to(values.device)).reshape(rows.shape)
        return torch.where(self._has_data.to(values.device), samples, 0)


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table[indices]` by `index_select`, which is faster."""
    return table.index_select(0, indices.reshape(-1)).view(*indices.shape, *table.shape[1:])
