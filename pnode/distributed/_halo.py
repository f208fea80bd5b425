"""The halo exchange, which fills the ghost cells around one rank's block of a grid.

Each ghost cell is zero or a copy of one cell of the grid, its source. A source on this rank is
copied by indexing, and a source on another rank is sent through a PETSc star forest. The transpose
adds the cotangent of each ghost cell to its source.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._core.communicator import Communicator
from pnode._core.layout import LeafSpec
from pnode._core.mpi.collectives import Collective
from pnode._core.mpi.communicator import MpiCommunicator
from pnode._petsc.parallel import StarForest

# The coordinates of a list of cells, with one index tensor for each axis.
type CellIndex = tuple[Tensor, ...]

_NO_SOURCE = -1  # The source coordinate of a ghost cell that is filled with zero.


class Axis(NamedTuple):
    """The partition and the boundary condition of one axis.

    Attributes:
        block_starts: The first cell of each block, followed by the number of cells.
        width: The number of ghost cells on each side of a block.
        boundary: "periodic", or a padding mode.
    """

    block_starts: tuple[int, ...]
    width: int
    boundary: str

    def find_sources(self, coordinates: np.ndarray) -> np.ndarray:
        """Map global coordinates, which may be outside the grid, to those of their sources."""
        cell_count = self.block_starts[-1]
        last_cell = cell_count - 1
        if self.boundary == "periodic":
            return coordinates % cell_count
        if self.boundary == "replicate":
            return coordinates.clip(0, last_cell)
        if self.boundary == "reflect":
            return last_cell - np.abs(last_cell - np.abs(coordinates))
        return np.where((coordinates >= 0) & (coordinates < cell_count), coordinates, _NO_SOURCE)


class _ExchangePlan(NamedTuple):
    """The indices of one rank's halo exchange.

    Ghost cells are indexed in the padded block, and sources in the unpadded block.

    Attributes:
        zero_ghosts: The ghost cells that have no source.
        local_ghosts: The ghost cells whose source is on this rank.
        local_sources: The source of each of `local_ghosts`.
        remote_ghosts: The ghost cells whose source is on another rank, in the order of receiving.
        sent_sources: The cells that other ranks need, in the order of sending, with repeats.
        star_forest: Connects `sent_sources` to `remote_ghosts`. It is None in a single process.
    """

    zero_ghosts: CellIndex
    local_ghosts: CellIndex
    local_sources: CellIndex
    remote_ghosts: CellIndex
    sent_sources: CellIndex
    star_forest: StarForest | None


class HaloExchange(Collective):
    """The linear map from the blocks of a field to the same blocks with ghost cells.

    Blocks are assigned to ranks in row-major order.

    Attributes:
        axes: The partition and the boundary condition of each axis.
        local_slice: For each axis, the slice of the global cells that this rank owns.
        local_shape: The shape of this rank's block, without ghost cells.
    """

    name = "with_halo"
    pads_input = True

    def __init__(self, communicator: Communicator, axes: tuple[Axis, ...]) -> None:
        super().__init__(communicator)
        self.axes = axes
        block_counts = [len(axis.block_starts) - 1 for axis in axes]
        block_indices = np.unravel_index(communicator.rank, block_counts)
        self.local_slice = tuple(
            slice(axis.block_starts[index], axis.block_starts[index + 1])
            for axis, index in zip(axes, block_indices, strict=True)
        )
        self.local_shape = tuple(cells.stop - cells.start for cells in self.local_slice)
        axis_lengths = list(zip(axes, self.local_shape, strict=True))
        self._padded_shape = tuple(length + 2 * axis.width for axis, length in axis_lengths)
        interior = (slice(axis.width, axis.width + length) for axis, length in axis_lengths)
        self._interior_index: Any = (..., *interior)
        self._plans_by_device: dict[torch.device, _ExchangePlan] = {}

    def apply(self, x: Tensor, *, transposed: bool) -> Tensor:
        """Pad the block `x`, or if `transposed`, add the ghost cells of `x` to their sources."""
        leading_shape = x.shape[: x.dim() - len(self.axes)]
        if not (MpiCommunicator.skips_checks or self.is_disabled):
            self.communicator.check_consistent(
                "in with_halo",
                {
                    "the leading dimensions": tuple(leading_shape),
                    "the dtype": x.dtype,
                    "the grid": self.axes,
                    "whether this is a backward pass": transposed,
                },
            )
        plan = self._get_plan(x.device)
        if transposed:
            result = x[self._interior_index].clone()
            block = self._move_grid_axes_first(result)
            padded = self._move_grid_axes_first(x)
            block.index_put_(plan.local_sources, padded[plan.local_ghosts], accumulate=True)
            if plan.star_forest is not None:
                received = exchange_cells(
                    self, plan.star_forest, padded[plan.remote_ghosts], transposed=True
                )
                block.index_put_(plan.sent_sources, received, accumulate=True)
            return result

        result = LeafSpec.from_tensor(x).new_empty((*leading_shape, *self._padded_shape))
        result[self._interior_index] = x
        block = self._move_grid_axes_first(x)
        padded = self._move_grid_axes_first(result)
        padded[plan.zero_ghosts] = 0
        padded[plan.local_ghosts] = block[plan.local_sources]
        if plan.star_forest is not None:
            padded[plan.remote_ghosts] = exchange_cells(
                self, plan.star_forest, block[plan.sent_sources], transposed=False
            )
        return result

    def _move_grid_axes_first(self, field: Tensor) -> Tensor:
        """Return a view of `field` that a `CellIndex` can index."""
        axis_count = len(self.axes)
        return field.movedim(tuple(range(-axis_count, 0)), tuple(range(axis_count)))

    def _get_plan(self, device: torch.device) -> _ExchangePlan:
        """Return the plan with its indices on `device`."""
        if device not in self._plans_by_device:
            *cell_indices, star_forest = self._host_plan
            moved = [tuple(tensor.to(device) for tensor in index) for index in cell_indices]
            self._plans_by_device[device] = _ExchangePlan._make([*moved, star_forest])
        return self._plans_by_device[device]

    @cached_property
    def _host_plan(self) -> _ExchangePlan:
        """The plan with its indices on the CPU. The first access is collective."""
        self.communicator.check_consistent("in with_halo", {"the grid": self.axes})
        # Arrays of coordinates have one row for each axis and one column for each cell.
        is_ghost = np.ones(self._padded_shape, bool)
        is_ghost[self._interior_index] = False
        ghosts = np.array(is_ghost.nonzero())
        sources = np.array(
            [
                axis.find_sources(coordinates + cells.start - axis.width)
                for axis, cells, coordinates in zip(
                    self.axes, self.local_slice, ghosts, strict=True
                )
            ]
        )
        has_source = (sources != _NO_SOURCE).all(axis=0)
        copied_ghosts = ghosts[:, has_source]
        owner_ranks, flat_indices = locate_cells(self.axes, sources[:, has_source])
        is_local = owner_ranks == self.communicator.rank

        star_forest = None
        sent_indices = np.empty(0, int)
        if isinstance(self.communicator, MpiCommunicator):
            star_forest = StarForest(
                self.communicator,
                math.prod(self.local_shape),
                owner_ranks[~is_local],
                flat_indices[~is_local],
            )
            sent_indices = star_forest.send_indices

        nonempty_shape = [max(length, 1) for length in self.local_shape]  # For unravel_index.
        return _ExchangePlan(
            zero_ghosts=_to_cell_index(ghosts[:, ~has_source]),
            local_ghosts=_to_cell_index(copied_ghosts[:, is_local]),
            local_sources=_to_cell_index(np.unravel_index(flat_indices[is_local], nonempty_shape)),
            remote_ghosts=_to_cell_index(copied_ghosts[:, ~is_local]),
            sent_sources=_to_cell_index(np.unravel_index(sent_indices, nonempty_shape)),
            star_forest=star_forest,
        )


def locate_cells(axes: tuple[Axis, ...], cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rank that owns each of `cells`, and its row-major index in that block."""
    owner_ranks = np.zeros(cells.shape[1], int)
    flat_indices = np.zeros(cells.shape[1], int)
    for axis, coordinates in zip(axes, cells, strict=True):
        block_starts = np.array(axis.block_starts)
        block_lengths = np.diff(block_starts)
        blocks = block_starts.searchsorted(coordinates, "right") - 1
        owner_ranks = owner_ranks * len(block_lengths) + blocks
        flat_indices = flat_indices * block_lengths[blocks] + coordinates - block_starts[blocks]
    return owner_ranks, flat_indices


def exchange_cells(
    collective: Collective, star_forest: StarForest, values: Tensor, *, transposed: bool
) -> Tensor:
    """Send one row of `values` for each cell, as bytes in host memory.

    Returns:
        One row for each received cell, or a scalar zero if nothing is received.
    """
    assert isinstance(collective.communicator, MpiCommunicator)
    cell_shape = values.shape[1:]
    bytes_per_cell = cell_shape.numel() * values.itemsize
    if collective.is_disabled or bytes_per_cell == 0:
        return values.new_zeros(())
    collective.communicator.record_halo_exchange()
    host_values = values.new_empty(values.shape, device="cpu").copy_(values).view(-1)
    sent = host_values.view(torch.uint8).view(-1, bytes_per_cell).numpy()
    received = star_forest.exchange(sent, transposed=transposed)
    if len(received) == 0:
        return values.new_zeros(())
    return torch.from_numpy(received).view(values.dtype).view(-1, *cell_shape).to(values.device)


def _to_cell_index(coordinates: np.ndarray | tuple[np.ndarray, ...]) -> CellIndex:
    # The plan is cached, so it must not hold inference tensors even if it is built in that mode.
    with torch.inference_mode(mode=False):
        return tuple(torch.from_numpy(row.copy()) for row in coordinates)
