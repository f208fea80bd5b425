"""Copying between flat vectors and the output tensors of a solve, or their cotangents."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pnode._core.layout import Array, LeafSpec, StateLayout
from pnode._core.state_vector import StateVector, prefers_numpy

_NUMPY_DTYPES = (torch.float32, torch.float64)


class OutputTensors:
    """For each leaf of the state, a tensor whose first dimension indexes the output times.

    Flat rows are NumPy arrays if the layout `prefers_numpy`, and tensors otherwise.

    Args:
        layout: The layout of the state.
        tensors: The outputs, or their cotangents with None for zeros.
    """

    def __init__(self, layout: StateLayout, tensors: Sequence[Tensor | None]) -> None:
        self._layout = layout
        self._has_numpy_rows = prefers_numpy(layout)
        self._has_numpy_leaves = self._has_numpy_rows and all(
            map(_supports_numpy, layout.leaves, tensors, strict=False)
        )
        self._leaves: Sequence[Array] = tensors
        if self._has_numpy_leaves:
            self._leaves = [None if x is None else x.numpy(force=True) for x in tensors]

    def write_state(self, index: int, state: StateVector) -> None:
        """Overwrite one output with `state`."""
        values = state.leaf_arrays if self._has_numpy_leaves else state.get_leaves()
        for outputs, value in zip(self._leaves, values):  # noqa: B905
            outputs[index] = value

    def add_to_vector(self, index: int, vector: StateVector) -> None:
        """Add one output to `vector`."""
        if self._has_numpy_leaves:
            for array, outputs in zip(vector.leaf_arrays, self._leaves):  # noqa: B905
                if outputs is not None:
                    array += outputs[index]
            return
        for leaf, outputs in zip(vector.leaves, self._leaves, strict=True):
            if outputs is not None:
                leaf.add_(outputs[index].to(leaf.device))

    @np.errstate(all="ignore")
    def write_interpolated(
        self, indices: range, start: StateVector, weights: np.ndarray, slopes: Tensor
    ) -> Array:
        """Overwrite the outputs at `indices` with the flat rows `start + weights @ slopes`.

        Returns:
            Those rows.
        """
        layout = self._layout
        if self._has_numpy_leaves:
            rows = weights.dot(slopes.numpy())
            rows += start.array
        else:
            rows = layout.new_rows(len(indices))
            torch.addmm(start.value, layout.from_numpy(weights), slopes, out=rows)
        for outputs, view in zip(self._leaves, self._get_views(rows), strict=True):
            outputs[indices.start : indices.stop] = view
        return self._convert_rows(rows)

    def read_rows(self, indices: range) -> Array:
        """Return the outputs at `indices` as flat rows."""
        rows: Array
        if self._has_numpy_leaves:
            rows = np.zeros((len(indices), self._layout.size))
        else:
            rows = self._layout.new_rows(len(indices))
        for view, outputs in zip(self._get_views(rows), self._leaves, strict=True):
            if outputs is not None:
                view[...] = outputs[indices.start : indices.stop]
        return self._convert_rows(rows)

    def _get_views(self, rows: Array) -> list[Array]:
        """Return each leaf's view of `rows`, which are of the same kind as the leaves."""
        if not self._has_numpy_leaves:
            return self._layout.get_views(rows)
        pairs = zip(self._layout.leaves, self._layout.leaf_slices)  # noqa: B905
        return [rows[:, entries].reshape(len(rows), *spec.shape) for spec, entries in pairs]

    def _convert_rows(self, rows: Array) -> Array:
        return rows.numpy() if self._has_numpy_rows and not self._has_numpy_leaves else rows


def _supports_numpy(spec: LeafSpec, tensor: Tensor | None) -> bool:
    """Return whether a leaf is stored in row-major order, and NumPy can view its `tensor`."""
    is_row_major = spec.dtype in _NUMPY_DTYPES and not spec.channels_last
    return is_row_major and (tensor is None or can_view_in_numpy(tensor))


def can_view_in_numpy(tensor: Tensor) -> bool:
    """Return whether `tensor` is a plain float32 or float64 tensor with memory on the host."""
    return (
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.dtype in _NUMPY_DTYPES
        and not tensor._is_zerotensor()
    )
