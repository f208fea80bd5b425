"""Assembly, coloring and analysis of distributed sparse matrices. All functions are collective.

The global index of an unknown is its index in the flat state, plus the sizes of all lower ranks.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from pnode._core.communicator import Communicator
from pnode._petsc.runtime import call_petsc, get_petsc, get_petsc_comm
from pnode._petsc.solver_options import override_options

_LEXICAL_WEIGHTS = 1  # MAT_COLORING_WEIGHT_LEXICAL


class CooEntries(NamedTuple):
    """This rank's part of the entries of a matrix, which may be in the rows of any rank.

    Attributes:
        rows: The global row index of each entry.
        columns: The global column index of each entry.
        values: The value of each entry. Entries with the same indices are summed.
    """

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    def transpose(self) -> CooEntries:
        """Return the entries of the transposed matrix."""
        return CooEntries(self.columns, self.rows, self.values)

    def select(self, index: np.ndarray) -> CooEntries:
        """Return the entries at a boolean mask or an integer array."""
        return CooEntries(self.rows[index], self.columns[index], self.values[index])

    def concatenate(self, *others: CooEntries) -> CooEntries:
        """Return these entries, followed by those of `others`."""
        return CooEntries(*map(np.concatenate, zip(self, *others, strict=True)))


class Partition(NamedTuple):
    """The distribution of the rows or the columns of a matrix over the ranks.

    Attributes:
        communicator: The ranks.
        starts: The first global index of each rank, followed by the global size.
    """

    communicator: Communicator
    starts: np.ndarray

    @staticmethod
    def from_local_size(communicator: Communicator, local_size: int) -> Partition:
        """Return the partition in which this rank has `local_size` indices."""
        sizes = np.zeros(communicator.size + 1, np.int64)
        sizes[communicator.rank + 1] = local_size
        return Partition(communicator, communicator.allreduce_array(sizes).cumsum())

    @property
    def start(self) -> int:
        """The first global index of this rank."""
        return int(self.starts[self.communicator.rank])

    @property
    def local_size(self) -> int:
        """The number of indices of this rank."""
        return int(self.starts[self.communicator.rank + 1]) - self.start

    @property
    def global_size(self) -> int:
        """The number of indices of all ranks."""
        return int(self.starts[-1])

    def get_indices(self) -> np.ndarray:
        """Return the global indices of this rank."""
        return np.arange(self.start, self.start + self.local_size)


@contextmanager
def destroy_on_exit(petsc_object: Any) -> Iterator[Any]:
    """Destroy an object on a normal exit. After an exception, other ranks may not take part."""
    yield petsc_object
    petsc_object.destroy()


def assemble_matrix(
    entries: CooEntries, row_partition: Partition, column_partition: Partition, block_size: int = 1
) -> Any:
    """Return an assembled Mat of type AIJ."""
    petsc = get_petsc()
    communicator = row_partition.communicator
    # If a rank has raised an exception, the others must not enter PETSc's blocking collectives.
    communicator.check_consistent("assembling a sparse matrix")
    sizes = [(part.local_size, part.global_size) for part in (row_partition, column_partition)]
    with override_options(()):
        matrix = petsc.Mat().create(get_petsc_comm(communicator))
        matrix.setSizes(sizes, bsize=(block_size, block_size))
        matrix.setType("aij")
        matrix.setPreallocationCOO(
            entries.rows.astype(petsc.IntType), entries.columns.astype(petsc.IntType)
        )
        matrix.setValuesCOO(entries.values)
    return matrix


def assemble_square_matrix(entries: CooEntries, partition: Partition, block_size: int = 1) -> Any:
    """Return an AIJ Mat whose pattern includes the diagonal, which factorizations require."""
    indices = partition.get_indices()
    zero_diagonal = CooEntries(indices, indices, np.zeros(len(indices)))
    return assemble_matrix(entries.concatenate(zero_diagonal), partition, partition, block_size)


def gather_integers(local_values: np.ndarray, indices: np.ndarray, partition: Partition) -> Any:
    """Return the elements at the global `indices` of an integer array that is distributed."""
    if partition.communicator.size == 1:
        return local_values[indices]
    requests = Partition.from_local_size(partition.communicator, len(indices))
    entries = CooEntries(requests.get_indices(), indices, np.ones(len(indices)))
    with (
        destroy_on_exit(assemble_matrix(entries, requests, partition)) as selection,
        destroy_on_exit(selection.createVecRight()) as source,
        destroy_on_exit(selection.createVecLeft()) as target,
    ):
        source.array_w[:] = local_values
        selection.mult(source, target)
        return target.array_r.astype(local_values.dtype)


def sort_by_column(entries: CooEntries, partition: Partition) -> CooEntries:
    """Return the entries in this rank's columns, without duplicates and with the diagonal."""
    with destroy_on_exit(assemble_square_matrix(entries.transpose(), partition)) as transpose:
        column_starts, rows, values = transpose.getValuesCSR()
    columns = np.repeat(partition.get_indices().astype(rows.dtype), np.diff(column_starts))
    return CooEntries(rows, columns, values)


def color_rows(pattern: CooEntries, partition: Partition) -> np.ndarray:
    """Return a color for each local row, such that rows of one color have no common column."""
    with (
        override_options(()),
        destroy_on_exit(assemble_square_matrix(pattern, partition)) as matrix,
        destroy_on_exit(assemble_square_matrix(pattern.transpose(), partition)) as transpose,
        # PETSc's parallel distance-2 colorings assume a symmetric pattern by default. The graph
        # of the rows that have a common column is always symmetric.
        destroy_on_exit(matrix.matMult(transpose)) as conflicts,
    ):
        algorithm = ctypes.c_void_p()
        coloring = ctypes.c_void_p()
        color_pointer = ctypes.POINTER(ctypes.c_ushort)()
        call_petsc("MatColoringCreate", conflicts, ctypes.byref(algorithm))
        call_petsc("MatColoringSetType", algorithm, "greedy")
        call_petsc("MatColoringSetDistance", algorithm, 1)
        call_petsc("MatColoringSetWeightType", algorithm, ctypes.c_int(_LEXICAL_WEIGHTS))
        call_petsc("MatColoringApply", algorithm, ctypes.byref(coloring))
        call_petsc("ISColoringGetColors", coloring, None, None, ctypes.byref(color_pointer))
        colors = np.zeros(0, np.uint16)
        if partition.local_size:
            colors = np.ctypeslib.as_array(color_pointer, (partition.local_size,)).copy()
        call_petsc("ISColoringDestroy", ctypes.byref(coloring))
        call_petsc("MatColoringDestroy", ctypes.byref(algorithm))
    return colors


def compute_local_bandwidth(matrix: Any) -> int:
    """Return the bandwidth of this rank's diagonal block in reverse Cuthill-McKee order."""
    block = matrix.getDiagonalBlock()
    if not block.size[0]:
        return 0
    with override_options(()), destroy_on_exit(block.transpose(get_petsc().Mat())) as graph:
        graph.axpy(1, block)  # The ordering reads only one triangle of the pattern.
        ordering, _ = graph.getOrdering("rcm")
    new_indices = np.argsort(ordering.indices)
    row_starts, columns, _ = block.getValuesCSR()
    return int(np.abs(new_indices[columns] - np.repeat(new_indices, np.diff(row_starts))).max())


def has_zero_diagonal(matrix: Any) -> bool:
    """Return whether any diagonal entry of a square Mat is zero."""
    with destroy_on_exit(matrix.getDiagonal()) as diagonal:
        diagonal.abs()
        return bool(diagonal.min()[1] == 0)


def is_symmetric(matrix: Any, rtol: float) -> bool:
    """Return whether a square Mat and its transpose give the same product with a test vector."""
    with (
        destroy_on_exit(matrix.createVecRight()) as vector,
        destroy_on_exit(vector.duplicate()) as product,
        destroy_on_exit(vector.duplicate()) as difference,
    ):
        vector.array_w[:] = np.random.default_rng(matrix.comm.rank).normal(size=vector.local_size)
        matrix.mult(vector, product)
        matrix.multTranspose(vector, difference)
        difference.axpy(-1, product)
        return bool(difference.norm() <= rtol * product.norm())
