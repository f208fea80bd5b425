"""PETSc on several ranks: collective initialization, and the star forest of a halo exchange."""

import ctypes
import sys
from typing import Any

import numpy as np

from pnode._core.communicator import Communicator
from pnode._core.mpi.communicator import MpiCommunicator
from pnode._core.mpi.process import get_mpi
from pnode._core.mpi.registry import register_communicator
from pnode._petsc.finalization import check_not_finalized
from pnode._petsc.installation import check_launcher
from pnode._petsc.runtime import (
    check_index_range,
    get_petsc,
    get_petsc_comm,
    is_started,
    load_library,
    start_petsc,
)

# The global variables in which PETSc counts reductions for -log_view.
_REDUCTION_COUNTER_NAMES = ("petsc_allreduce_ct", "petsc_allreduce_ct_th")


def get_communicator(comm: Any) -> Communicator:
    """Return the `Communicator` for an mpi4py communicator, or the serial one for None.

    The first call for a communicator is collective, and initializes PETSc on each of its ranks.
    """
    check_not_finalized()
    communicator = register_communicator(comm)
    check_launcher(has_comm=comm is not None)
    if isinstance(communicator, MpiCommunicator) and not communicator.reduction_counters:
        _attach_petsc(communicator)
    return communicator


def _attach_petsc(communicator: MpiCommunicator) -> None:
    """Initialize PETSc on each rank, and register the finalizers of its communicator."""
    with communicator.propagate_errors():
        if not communicator.any(is_started()):
            # A rank that has imported PETSc has initialized it, and would not join a collective
            # initialization.
            is_imported = communicator.any("petsc4py.PETSc" in sys.modules)
            world = get_mpi().COMM_SELF if is_imported else communicator.comm.Dup()
            start_petsc(world, communicator.size)
        get_petsc()
    communicator.reduction_counters = [
        ctypes.c_double.in_dll(load_library(), name) for name in _REDUCTION_COUNTER_NAMES
    ]
    # Hold a reference to PETSc's inner communicator. Otherwise PETSc would free it when a rank
    # destroys its last object, and creating the next one is collective.
    communicator.finalizers.append(get_petsc_comm(communicator).duplicate().destroy)
    communicator.finalizers.append(
        lambda: get_petsc().garbage_cleanup(get_petsc_comm(communicator))
    )


class StarForest:
    """A PetscSF that sends grid cells from their owners to the ranks that have them as ghosts.

    A cell that several ghosts refer to is sent once for each, so the mapping is one-to-one. No
    reduction is needed, and values of any dtype can be sent as bytes. Construction is collective.

    Args:
        communicator: The ranks of the grid.
        cell_count: The number of cells that this rank owns.
        owner_ranks: For each ghost cell of this rank, the rank that owns it.
        owner_indices: For each ghost cell of this rank, its local index on that rank.

    Attributes:
        send_indices: The local indices of the cells that this rank sends, in order and with
            repetitions.
    """

    def __init__(
        self,
        communicator: MpiCommunicator,
        cell_count: int,
        owner_ranks: np.ndarray,
        owner_indices: np.ndarray,
    ) -> None:
        check_index_range(cell_count, "This rank's block of the grid")
        petsc = get_petsc()
        self._datatypes: dict[int, Any] = {}  # MPI datatypes, by their size in bytes.
        self._ghost_count = len(owner_ranks)

        cell_forest = petsc.SF().create(get_petsc_comm(communicator))
        remote_cells = np.stack([owner_ranks, owner_indices], 1).astype(petsc.IntType)
        cell_forest.setGraph(cell_count, None, remote_cells)
        self.send_indices = np.repeat(np.arange(cell_count), cell_forest.computeDegree())

        self._forest = petsc.SF().create(get_petsc_comm(communicator))
        multi_forest = cell_forest.getMulti()  # It has a separate root for each leaf.
        _, _, remote_roots = multi_forest.getGraph()
        self._forest.setGraph(len(self.send_indices), None, remote_roots)
        multi_forest.destroy()
        cell_forest.destroy()
        communicator.finalizers.append(self._destroy)

    def exchange(self, rows: np.ndarray, *, transposed: bool) -> np.ndarray:
        """Send one row of bytes for each cell. Collective.

        Args:
            rows: A two-dimensional uint8 array, with one row for each cell that this rank sends.
            transposed: Whether to send from the ghosts to the owners, as the adjoint does.

        Returns:
            One row for each ghost cell or, with `transposed`, for each entry of `send_indices`.
        """
        row_bytes = rows.shape[1]
        row_count = len(self.send_indices) if transposed else self._ghost_count
        received_rows = np.empty((row_count, row_bytes), np.uint8)
        if row_bytes not in self._datatypes:
            self._datatypes[row_bytes] = get_mpi().BYTE.Create_contiguous(row_bytes).Commit()
        args = self._datatypes[row_bytes], rows, received_rows, get_mpi().REPLACE
        if transposed:
            self._forest.reduceBegin(*args)
            self._forest.reduceEnd(*args)
        else:
            self._forest.bcastBegin(*args)
            self._forest.bcastEnd(*args)
        return received_rows

    def _destroy(self) -> None:
        self._forest.destroy()
        for datatype in self._datatypes.values():
            datatype.Free()
