"""Differentiable linear maps that are computed on NumPy arrays, outside PyTorch."""

from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._core.communicator import SERIAL_COMMUNICATOR, Communicator
from pnode._core.mpi.collectives import Collective
from pnode._core.mpi.communicator import MpiCommunicator


class MatrixEntries(NamedTuple):
    """This rank's rows of a sparse matrix, in coordinate format without duplicates.

    Attributes:
        rows: The global row index of each entry.
        columns: The global column index of each entry.
        values: The value of each entry.
        first_row: The global index of this rank's first row.
        row_count: The number of rows on this rank.
    """

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    first_row: int
    row_count: int


class ArrayMap(Collective):
    """A linear map along the last dimension, which runs on the host in double precision.

    Attributes:
        shape: The lengths of the last dimension of the result and of the argument, on this rank.
        is_complex: Whether the matrix is complex. Its transpose then means the conjugate transpose.
    """

    name = "MatrixOperator"
    is_complex = False

    def __init__(self, communicator: Communicator, shape: tuple[int, int]) -> None:
        super().__init__(communicator)
        self.shape = shape

    @abstractmethod
    def apply_to_vectors(self, vectors: np.ndarray, *, transposed: bool) -> np.ndarray:
        """Apply the map or its transpose to each row of `vectors`, and return a new array.

        `vectors` is complex only if `is_complex`.
        """

    def apply(self, x: Tensor, *, transposed: bool) -> Tensor:
        """Apply the map or its transpose, and return a tensor with the dtype and device of `x`."""
        leading_shape = x.shape[:-1]
        if self.communicator.size > 1 and not (MpiCommunicator.skips_checks or self.is_disabled):
            self.communicator.check_consistent(
                f"in {self.name}",
                {
                    "the leading dimensions": tuple(leading_shape),
                    "the dtype": x.dtype,
                    "whether this is a backward pass": transposed,
                },
            )
        dtype = torch.complex128 if x.is_complex() else torch.float64
        buffer = torch.empty(x.shape, dtype=dtype, device="cpu").copy_(x.detach())
        vectors = buffer.numpy().reshape(leading_shape.numel(), x.shape[-1])
        if x.is_complex() and not self.is_complex:
            real_part = self.apply_to_vectors(vectors.real, transposed=transposed)
            products = real_part + 1j * self.apply_to_vectors(vectors.imag, transposed=transposed)
        else:
            products = self.apply_to_vectors(vectors, transposed=transposed)
        result = torch.empty((*leading_shape, products.shape[1]), dtype=x.dtype, device=x.device)
        return result.copy_(torch.from_numpy(products.reshape(result.shape)))


class MatrixProduct(ArrayMap):
    """The product with a matrix that the user has passed.

    Attributes:
        matrix: The matrix, in the type of its library.
    """

    matrix: Any

    @abstractmethod
    def read_entries(self) -> MatrixEntries:
        """Return the stored entries of this rank's rows. Collective."""

    def is_outdated(self) -> bool:
        """Return whether the user has modified `matrix` since this object was created."""
        return False


class ScipyProduct(MatrixProduct):
    """The product with a copy of a two-dimensional SciPy sparse array or matrix."""

    def __init__(self, matrix: Any) -> None:
        super().__init__(SERIAL_COMMUNICATOR, matrix.shape)
        self.is_complex = matrix.dtype.kind == "c"
        self.matrix = matrix.tocsr().astype(complex if self.is_complex else float, copy=True)
        self.matrix.sum_duplicates()
        self._transpose = self.matrix.T.conjugate(copy=False)

    def apply_to_vectors(self, vectors: np.ndarray, *, transposed: bool) -> np.ndarray:
        """Multiply all rows of `vectors` in one sparse-dense product."""
        matrix = self._transpose if transposed else self.matrix
        return np.asarray(matrix @ vectors.T).T

    def read_entries(self) -> MatrixEntries:
        """Return the stored entries."""
        entries = self.matrix.tocoo()
        return MatrixEntries(entries.row, entries.col, entries.data, 0, self.shape[0])
