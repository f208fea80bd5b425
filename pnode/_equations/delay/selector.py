"""Selection of what each delay reads from the delayed variable: all of it, or one component."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pnode._core.layout import Array, StateLayout, view_as_tensor
from pnode._core.state_vector import StateVector
from pnode._core.types import Leaves


class DelaySelector:
    """The linear map from the delayed variable to f's argument z, which has a row for each delay.

    Attributes:
        layout: The layout of the delayed variable.
        shape: The shape of the delays, which is the leading shape of each leaf of z.
        sources: The component that each delay reads, or `None` if each reads the whole variable.
    """

    def __init__(self, layout: StateLayout, shape: torch.Size, sources: Tensor | None) -> None:
        self.layout = layout
        self.shape = shape
        self.sources = sources
        self._row_layout = layout
        # For each delay, the indices in the flat variable of the entries of its row.
        self._columns: Array | None = None
        if sources is not None:
            (leaf,) = layout.leaves
            row_leaf = replace(leaf, shape=leaf.shape[:-1], channels_last=False)
            self._row_layout = StateLayout(None, (row_leaf,)).with_vectors_of(layout)
            # Selecting from a vector whose entries are their own indices gives the columns.
            flat_indices = torch.arange(layout.size, dtype=torch.float64, device="cpu")
            (indices,) = layout.get_views(flat_indices)
            columns = indices.movedim(-1, 0)[sources.reshape(-1)]
            if columns.is_complex():
                columns = torch.view_as_real(columns)
            columns = columns.reshape(shape.numel(), self._row_layout.size)
            self._columns = layout.to_array(columns.long().numpy())

    def new_vector(self) -> StateVector:
        """Allocate a vector for z or its cotangent, whose `flat` has a row for each delay."""
        vector = StateVector(self._row_layout, self._row_layout.new_rows(self.shape.numel()))
        vector.leaves = [leaf.unflatten(0, self.shape) for leaf in vector.leaves]
        return vector

    def stack_values(self, values: Sequence[Leaves]) -> Leaves:
        """Build z differentiably from the variable's value for each delay, or from one for all."""
        stacks = [torch.stack(leaves) for leaves in zip(*values, strict=True)]
        rows = torch.arange(self.shape.numel(), device="cpu").view(self.shape) % len(values)
        if self.sources is None:
            return [stack[rows] for stack in stacks]
        return [stacks[0].movedim(-1, 1)[rows, self.sources]]

    def select_rows(self, flat_value: Array, delay_indices: Array) -> Array:
        """Return the rows of z that some delays read from one value, or one row that broadcasts."""
        if self._columns is None:
            return flat_value
        return flat_value[self._columns[delay_indices]]

    def accumulate_rows(self, flat_cotangent: Array, delay_indices: Array, rows: Array) -> None:
        """Apply the transpose of `select_rows` to `rows`, and add it to `flat_cotangent`."""
        if self._columns is None:
            flat_cotangent += rows.sum(0)
        else:
            _add_at(flat_cotangent, self._columns[delay_indices].ravel(), rows.ravel())

    def gather(self, ring: Array, step_indices: np.ndarray) -> Array:
        """Return the polynomial coefficients of each delay's row of z.

        Args:
            ring: The array of a `RingBuffer`.
            step_indices: The step that each delay reads.

        Returns:
            An array of shape `(delay_count, term_count, row_size)`.
        """
        if self._columns is not None:
            return ring.take(self._get_flat_indices(ring, step_indices))
        if self.layout.is_on_host:
            return ring.take(step_indices, 0, mode="wrap")
        return ring.index_select(0, self.layout.to_array(step_indices % len(ring)))

    def scatter(self, ring: Array, step_indices: np.ndarray, coefficients: Array) -> None:
        """Apply the transpose of `gather` to `coefficients`, and add it to `ring`."""
        if self._columns is None:
            slots = self.layout.from_numpy(step_indices % len(ring))
            view_as_tensor(ring).index_add_(0, slots, view_as_tensor(coefficients))
        else:
            flat_indices = self._get_flat_indices(ring, step_indices)
            _add_at(ring.reshape(-1), flat_indices.ravel(), coefficients.ravel())

    def _get_flat_indices(self, ring: Array, step_indices: np.ndarray) -> Array:
        """Return the index in the flattened `ring` of each entry that `gather` returns."""
        assert self._columns is not None
        capacity, term_count, variable_size = ring.shape
        rows = (step_indices % capacity * term_count)[:, None] + np.arange(term_count)
        return self.layout.to_array(rows[:, :, None] * variable_size) + self._columns[:, None]


def _add_at(array: Array, indices: Array, values: Array) -> None:
    """Add `values` to the entries `indices` of a one-dimensional array. Indices may repeat."""
    if isinstance(array, Tensor):
        array.index_add_(0, indices, values)
    else:
        np.add.at(array, indices, values)
