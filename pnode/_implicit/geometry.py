"""The fields and the grid hierarchy of a state, for field splits and geometric multigrid."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from pnode._core.layout import StateLayout
from pnode._core.mpi.collectives import record_collectives
from pnode._implicit.linearization import Linearization
from pnode._implicit.structure import get_flat_indices
from pnode._petsc.sparse import CooEntries, Partition

_MAX_FIELD_COUNT = 16
_MAX_COARSEST_CELLS = 64  # By default, coarsening continues down to this many cells.
_MIN_COARSENED_LENGTH = 3  # A shorter axis keeps its cells.


class _Axis(NamedTuple):
    """One axis of a level: the first cell of each block, then the cell count; and its boundary."""

    block_starts: np.ndarray
    boundary: str

    @property
    def length(self) -> int:
        return int(self.block_starts[-1])

    def make_coarse_axis(self) -> _Axis:
        """Return the axis of the even cells, which stay in their blocks."""
        if self.length < _MIN_COARSENED_LENGTH:
            return self
        return _Axis((self.block_starts + 1) // 2, self.boundary)

    def compute_weights(self, block_index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the coarse neighbors of a block's cells, with the weights of linear interpolation.

        There is one pair of arrays for each side.
        """
        cells = np.arange(*self.block_starts[block_index : block_index + 2])
        if self.length < _MIN_COARSENED_LENGTH:
            return [(cells, np.ones(len(cells)))]
        left = cells // 2
        right = (cells + 1) // 2
        right_weights = np.full(len(cells), 0.5)
        is_outside = cells + cells % 2 == self.length
        right[is_outside] = 0 if self.boundary == "periodic" else left[is_outside]
        if self.boundary == "zeros":
            right_weights[is_outside] = 0
        return [(left, np.full(len(cells), 0.5)), (right, right_weights)]


class StateGeometry:
    """The `StateStructure` of a state. Its methods are collective.

    Args:
        layout: The layout of the state.
        partition: The distribution of the unknowns.
        linearization: Its VJP reveals the `Grid` whose halos f exchanges.
    """

    def __init__(
        self, layout: StateLayout, partition: Partition, linearization: Linearization
    ) -> None:
        self._layout = layout
        self._partition = partition
        self._linearization = linearization

    def get_fields(self) -> list[np.ndarray]:
        """Return the global indices of each leaf, or of a single leaf's shortest dimension.

        Raises:
            ValueError: The state is a single tensor without a short dimension.
        """
        fields = [indices + self._partition.start for indices in get_flat_indices(self._layout)]
        if len(fields) > 1:
            return [indices.ravel() for indices in fields]
        communicator = self._layout.communicator
        (indices,) = fields
        grid = self._find_grid()
        leading_count = indices.ndim - (0 if grid is None else len(grid.local_shape))
        lengths = {
            dim: length
            for dim, length in enumerate(indices.shape[:leading_count])
            if communicator.max(length) == communicator.min(length)
            and 1 < length <= _MAX_FIELD_COUNT
        }
        if not lengths:
            raise ValueError(
                f"-pc_type fieldsplit needs a state of several tensors, or a dimension of 2 to "
                f"{_MAX_FIELD_COUNT} fields, but y0 has shape {indices.shape}. Pass the fields as "
                "a tuple, or set -pc_fieldsplit_block_size if they are interleaved."
            )
        field_dim = min(reversed(lengths), key=lengths.__getitem__)
        return [field.ravel() for field in np.unstack(indices, axis=field_dim)]

    def make_interpolations(
        self, level_count: int | None
    ) -> list[tuple[CooEntries, Partition, Partition]]:
        """Return each interpolation with its fine and coarse partitions, from the finest on.

        Raises:
            ValueError: f uses no `Grid` that has the shape of the state.
        """
        grid = self._find_grid()
        if grid is None:
            raise ValueError(
                "-pc_type mg needs an implicit term that calls with_halo of a "
                "pnode.distributed.Grid, whose local_shape ends the shape of every tensor of y0. "
                "Otherwise use algebraic multigrid: -pc_type gamg or hypre."
            )
        axes = [_Axis(np.array(axis.block_starts), axis.boundary) for axis in grid.axes]
        # The batch, the channels and the leaves are merged into one leading dimension.
        stacks = [
            indices.reshape(math.prod(indices.shape[: -len(axes)]), *grid.local_shape)
            for indices in get_flat_indices(self._layout)
        ]
        fine = self._partition
        rows = np.concatenate(stacks) + fine.start
        interpolations: list[tuple[CooEntries, Partition, Partition]] = []
        while len(interpolations) + 1 < (level_count or math.inf):
            cell_count = math.prod(axis.length for axis in axes)
            if level_count is None and interpolations and cell_count <= _MAX_COARSEST_CELLS:
                break
            block_counts = [len(axis.block_starts) - 1 for axis in axes]
            block_index = np.unravel_index(fine.communicator.rank, block_counts)
            coarse_axes = [axis.make_coarse_axis() for axis in axes]
            coarse_shape = [len(rows)] + [
                np.diff(axis.block_starts)[index]
                for axis, index in zip(coarse_axes, block_index, strict=True)
            ]
            coarse = Partition.from_local_size(fine.communicator, math.prod(coarse_shape))
            entries = _make_interpolation(axes, coarse_axes, block_index, rows, coarse)
            interpolations.append((entries, fine, coarse))
            axes = coarse_axes
            fine = coarse
            rows = coarse.get_indices().reshape(coarse_shape)
        return interpolations

    def _find_grid(self) -> Any:
        """Return the first halo exchange in f whose grid has the shape of the state, or None."""
        layout = self._layout
        with record_collectives() as collectives:
            self._linearization.apply_transpose(0.0, np.zeros(layout.size))
        halos: list[Any] = [x for x in collectives if x.name == "with_halo"]
        for halo in halos:
            shape = halo.local_shape
            matches_state = all(leaf.shape[-len(shape) :] == shape for leaf in layout.leaves)
            if layout.communicator.all(matches_state and halo.communicator is layout.communicator):
                return halo
        return None


def _make_interpolation(
    axes: Sequence[_Axis],
    coarse_axes: Sequence[_Axis],
    block_index: Sequence[Any],
    rows: np.ndarray,
    coarse: Partition,
) -> CooEntries:
    """Return the tensor product of the axes' interpolations, for each field.

    Args:
        axes: The axes of the fine level.
        coarse_axes: The axes of the coarse level.
        block_index: The index of this rank's block along each axis.
        rows: The global indices of this rank's fine unknowns, of shape `(field, *local_shape)`.
        coarse: The distribution of the coarse unknowns, which each rank stores in row-major order.
    """
    sides = [axis.compute_weights(index) for axis, index in zip(axes, block_index, strict=True)]
    parts = []
    for corner in product(*sides):
        owners = np.zeros((), np.int64)
        local_indices = np.arange(len(rows))
        weights = np.ones(len(rows))
        for axis, (cells, axis_weights) in zip(coarse_axes, corner, strict=True):
            blocks = axis.block_starts.searchsorted(cells, "right") - 1
            block_lengths = np.diff(axis.block_starts)
            owners = owners[..., None] * len(block_lengths) + blocks
            offsets = cells - axis.block_starts[blocks]
            local_indices = local_indices[..., None] * block_lengths[blocks] + offsets
            weights = weights[..., None] * axis_weights
        columns = coarse.starts[owners] + local_indices
        parts.append(CooEntries(rows.ravel(), columns.ravel(), weights.ravel()))
    return CooEntries.concatenate(*parts)
