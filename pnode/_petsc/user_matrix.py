"""Products with a petsc4py Mat that belongs to the user's script."""

import copy
import sys
import threading
from functools import cached_property
from typing import Any

import numpy as np

from pnode._core.array_map import MatrixEntries, MatrixProduct
from pnode._core.communicator import SERIAL_COMMUNICATOR, Communicator
from pnode._core.mpi.communicator import MpiCommunicator
from pnode._core.mpi.process import get_mpi
from pnode._petsc.finalization import check_not_finalized
from pnode._petsc.parallel import get_communicator


def is_mat(value: object) -> bool:
    """Return whether `value` is a `PETSc.Mat`, without importing or initializing PETSc."""
    mat_type = getattr(sys.modules.get("petsc4py.PETSc"), "Mat", None)
    return mat_type is not None and isinstance(value, mat_type)


def read_mat_entries(mat: Any) -> MatrixEntries:
    """Return the stored entries of this rank's rows of a Mat of any type. Collective."""
    aij = mat.convert("aij", type(mat)())
    row_starts, columns, values = aij.getValuesCSR()
    first_row, end_row = aij.getOwnershipRange()
    aij.destroy()
    rows = np.repeat(np.arange(first_row, end_row), np.diff(row_starts))
    return MatrixEntries(rows, columns, values, first_row, end_row - first_row)


def _get_mat_communicator(mat: Any) -> Communicator:
    """Return the `Communicator` of the ranks that share `mat`. Collective."""
    if mat.comm.size == 1:
        return SERIAL_COMMUNICATOR
    # A Mat has PETSc's duplicate of the user's communicator. Sharing the `Communicator` of the
    # solve instead lets a rank's exception reach the ranks that wait in a product.
    mpi = get_mpi()
    comm = mat.comm.tompi4py()
    is_world = comm.Compare(mpi.COMM_WORLD) in (mpi.IDENT, mpi.CONGRUENT)
    return get_communicator(mpi.COMM_WORLD if is_world else comm)


class _Multiplier:
    """A Mat with the work vectors for its products."""

    def __init__(self, mat: Any) -> None:
        self._mat = mat
        self._right_vec, self._left_vec = mat.createVecs()
        self._lock = threading.RLock()  # Concurrent solves may share one operator.

    def multiply_vectors(self, vectors: np.ndarray, out: np.ndarray, *, transposed: bool) -> None:
        """Write the product with each row of `vectors` to that row of `out`."""
        if transposed:
            multiply = self._mat.multTranspose
            input_vec = self._left_vec
            output_vec = self._right_vec
        else:
            multiply = self._mat.mult
            input_vec = self._right_vec
            output_vec = self._left_vec
        with self._lock:
            for index, vector in enumerate(vectors):
                input_vec.array_w[:] = vector
                multiply(input_vec, output_vec)
                out[index] = output_vec.array_r


class MatProduct(MatrixProduct):
    """The product with a Mat, which is valid until the user modifies that Mat.

    Construction is collective.

    Raises:
        ValueError: The Mat is destroyed or not assembled.
    """

    def __init__(self, mat: Any) -> None:
        check_not_finalized()
        if not (mat and mat.isAssembled()):
            raise ValueError(
                "The Mat is not assembled, or was destroyed. Call its assemble() method after "
                "setting its values."
            )
        super().__init__(_get_mat_communicator(mat), mat.getLocalSize())
        self.matrix = copy.copy(mat)  # A new reference, which stays valid after `mat.destroy()`.
        self._object_state = mat.stateGet()
        self._multiplier = _Multiplier(self.matrix)

    def is_outdated(self) -> bool:
        """Return whether PETSc's state counter of the Mat has changed."""
        check_not_finalized()
        return bool(self.matrix.stateGet() != self._object_state)

    def read_entries(self) -> MatrixEntries:
        """Return the stored entries of this rank's rows. Collective."""
        return read_mat_entries(self.matrix)

    @cached_property
    def _block_multiplier(self) -> _Multiplier | None:
        """The multiplier of this rank's diagonal block, or None if the Mat's type has none."""
        try:
            return _Multiplier(self.matrix.getDiagonalBlock())
        except RuntimeError:  # The base class of PETSc.Error.
            return None

    def apply_to_vectors(self, vectors: np.ndarray, *, transposed: bool) -> np.ndarray:
        """Call MatMult or MatMultTranspose for each row of `vectors`.

        Raises:
            RuntimeError: The Mat was modified, or does not implement the product.
        """
        if self.is_outdated():
            raise RuntimeError(
                "The Mat of a MatrixOperator was modified between a product and its backward "
                "pass, which needs the original values. Call backward() before changing the Mat, "
                "or pass a copy of it."
            )
        products = np.zeros((len(vectors), self.shape[1 if transposed else 0]))
        multiplier: _Multiplier | None = self._multiplier
        if isinstance(self.communicator, MpiCommunicator):
            if self.is_disabled:  # The result serves only a preconditioner, so zero is valid too.
                multiplier = self._block_multiplier
            else:
                self.communicator.record_halo_exchange()
        try:
            if multiplier is not None:
                multiplier.multiply_vectors(vectors, products, transposed=transposed)
        except RuntimeError as error:
            error.add_note("A MatrixOperator needs the operations mult and multTranspose.")
            raise
        return products
