"""The all-to-all transpose, which moves a field from one partition of a grid to another."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._core.mpi.collectives import Collective
from pnode._core.mpi.communicator import MpiCommunicator
from pnode._petsc.parallel import StarForest
from pnode.distributed._grid import Grid, check_field
from pnode.distributed._halo import HaloExchange, exchange_cells, locate_cells


def transpose(u: Tensor, source: Grid, target: Grid) -> Tensor:
    """Redistribute a field from the blocks of `source` to those of `target`.

    This is the all-to-all transpose of a parallel FFT, between slabs or pencils. The global field
    and the order of its axes stay the same. The operation is collective and differentiable, and no
    rank holds more than its two blocks.

    Args:
        u: This rank's block in `source`, of shape `(..., *source.local_shape)`. The leading
            dimensions and the dtype must be the same on all ranks.
        source: The partition that `u` has.
        target: A grid with the same `shape` and `comm`, and usually other `ranks`.

    Returns:
        A new tensor of shape `(..., *target.local_shape)`, with the dtype and device of `u`.

    Raises:
        TypeError: `u` is not a tensor, or `source` or `target` is not a `Grid`.
        ValueError: The grids differ in `shape` or `comm`, the shape of `u` does not end in
            `source.local_shape`, the arguments differ between the ranks, or f calls this function
            in a solve that did not receive `comm`.
        SolverError: Another rank has failed, or is in a different collective operation.

    Examples:
        A two-dimensional FFT. Under `mpiexec`, use `comm = MPI.COMM_WORLD` and its `size`.

        >>> from pnode.distributed import Grid, transpose
        >>> comm, size = None, 1
        >>> rows = Grid((4, 6), comm, ranks=(size, 1))
        >>> columns = Grid((4, 6), comm, ranks=(1, size))
        >>> u = rows.local(torch.ones(4, 6))
        >>> spectrum = torch.fft.fft(transpose(torch.fft.fft(u), rows, columns), dim=-2)
        >>> columns.gather(spectrum)[0, 0].item()
        (24+0j)
    """
    for name, grid in (("source", source), ("target", target)):
        if not isinstance(grid, Grid):
            raise TypeError(f"{name} must be a Grid, not {type(grid).__name__}.")
    communicator = source._halo.communicator
    if source.shape != target.shape or communicator is not target._halo.communicator:
        raise ValueError(
            f"source and target must have the same shape and comm, but are {source} and {target}. "
            "Make them differ only in ranks."
        )
    check_field(u, "u", source.local_shape, "this rank's block of source")
    if not isinstance(communicator, MpiCommunicator):
        return u.clone()
    key = _Transpose, source.shape, source.ranks, target.ranks
    collective = communicator.get_cached(key, lambda: _Transpose(source._halo, target._halo))
    return collective(u)


class _CellLists(NamedTuple):
    """The row-major indices of the cells of one of a rank's two blocks.

    Attributes:
        retained: The cells that are in the rank's other block too, in the same order for both.
        exchanged: The other cells, in the order of the star forest.
    """

    retained: Tensor
    exchanged: Tensor


class _Transpose(Collective):
    """The permutation between two partitions. Its transpose is its inverse."""

    name = "transpose"
    communicator: MpiCommunicator

    def __init__(self, source: HaloExchange, target: HaloExchange) -> None:
        super().__init__(source.communicator)
        self._source = source
        self._target = target
        self._block_starts = [[axis.block_starts for axis in x.axes] for x in (source, target)]

    def apply(self, x: Tensor, *, transposed: bool) -> Tensor:
        leading_shape = x.shape[: x.dim() - len(self._source.axes)]
        if not (MpiCommunicator.skips_checks or self.is_disabled):
            self.communicator.check_consistent(
                "in transpose",
                {
                    "the leading dimensions": tuple(leading_shape),
                    "the dtype": x.dtype,
                    "the grids": self._block_starts,
                    "whether this is a backward pass": transposed,
                },
            )
        star_forest, input_cells, output_cells = self._plan
        if transposed:
            input_cells, output_cells = output_cells, input_cells
        output_shape = (self._source if transposed else self._target).local_shape
        result = x.new_empty((*leading_shape, *output_shape))
        # These have one row for each cell.
        input_rows = x.flatten(len(leading_shape)).movedim(-1, 0)
        output_rows = result.flatten(len(leading_shape)).movedim(-1, 0)
        output_rows[output_cells.retained] = input_rows[input_cells.retained]
        output_rows[output_cells.exchanged] = exchange_cells(
            self, star_forest, input_rows[input_cells.exchanged], transposed=transposed
        )
        return result

    @cached_property
    def _plan(self) -> tuple[StarForest, _CellLists, _CellLists]:
        """The star forest, and the cells in source and target. The first access is collective."""
        self.communicator.check_consistent("in transpose", {"the grids": self._block_starts})
        target = self._target
        first_cell = np.array([[cells.start] for cells in target.local_slice])
        cells = first_cell + np.indices(target.local_shape).reshape(len(target.axes), -1)
        owner_ranks, owner_indices = locate_cells(self._source.axes, cells)
        is_retained = owner_ranks == self.communicator.rank
        star_forest = StarForest(
            self.communicator,
            math.prod(self._source.local_shape),
            owner_ranks[~is_retained],
            owner_indices[~is_retained],
        )
        source_indices = owner_indices[is_retained], star_forest.send_indices
        target_indices = np.flatnonzero(is_retained), np.flatnonzero(~is_retained)
        with torch.inference_mode(mode=False):  # The plan outlives the current mode.
            source_cells = _CellLists(*map(torch.from_numpy, source_indices))
            target_cells = _CellLists(*map(torch.from_numpy, target_indices))
        return star_forest, source_cells, target_cells
