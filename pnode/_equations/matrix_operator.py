"""`MatrixOperator`, which makes a PETSc or SciPy matrix a differentiable module."""

import copy
import sys
from typing import Any

import torch
from torch import Tensor, nn

from pnode._core.array_map import MatrixProduct, ScipyProduct
from pnode._petsc.user_matrix import MatProduct, is_mat


def is_external_matrix(value: object) -> bool:
    """Return whether `value` is a petsc4py Mat, or a SciPy sparse array or matrix."""
    scipy_sparse = sys.modules.get("scipy.sparse")
    return is_mat(value) or (scipy_sparse is not None and scipy_sparse.issparse(value))


class MatrixOperator(nn.Module):
    """Multiplies the last dimension of a tensor by a PETSc or SciPy matrix.

    The result is differentiable with respect to that tensor to any order, in reverse and in forward
    mode. The matrix is a constant. The product runs on the host in double precision.

    If a Mat is distributed over several ranks, the argument and the result are this rank's parts of
    the vectors. The constructor and each call are then collective, and a solve needs `comm`.

    Args:
        matrix: A SciPy sparse array or matrix, which is copied. Or an assembled petsc4py `Mat` of
            any type that implements `mult` and `multTranspose`, which is not copied. A change of
            that Mat applies to later calls, and makes the backward pass of earlier ones raise.

    Raises:
        TypeError: `matrix` has another type.
        ValueError: `matrix` is not two-dimensional, or is a Mat that is not assembled.

    Examples:
        >>> import scipy.sparse
        >>> stencil = scipy.sparse.diags_array([1.0, -2.0, 1.0], offsets=[-1, 0, 1], shape=(3, 3))
        >>> laplacian = pnode.MatrixOperator(stencil)
        >>> laplacian(torch.ones(3)).tolist()
        [-1.0, 0.0, -1.0]
        >>> ys = pnode.solve(lambda t, u: laplacian(u), torch.ones(3), [0, 1]).ys
        >>> round(ys[-1, 1].item(), 3)
        0.665
    """

    def __init__(self, matrix: Any) -> None:
        super().__init__()
        self._product = _make_product(matrix)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns on this rank."""
        return self._product.shape

    def forward(self, x: Tensor) -> Tensor:
        """Return the product of the matrix with each vector along the last dimension of `x`.

        Args:
            x: A dense floating-point or complex tensor of shape `(..., shape[1])`.

        Returns:
            A new tensor of shape `(..., shape[0])`, with the dtype and device of `x`.

        Raises:
            TypeError: `x` is not such a tensor, or is real although the matrix is complex.
            ValueError: The last dimension of `x` has another length.
        """
        is_dense = isinstance(x, Tensor) and x.layout == torch.strided
        if not (is_dense and (x.is_floating_point() or x.is_complex())):
            description = f"{x.layout} {x.dtype}" if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"x must be a dense floating-point tensor, not {description}.")
        product = get_current_product(self)
        if product.is_complex and not x.is_complex():
            raise TypeError(f"The matrix is complex, but x has dtype {x.dtype}. Make x complex.")
        if x.shape[-1:] != product.shape[1:]:
            raise ValueError(
                f"x has shape {tuple(x.shape)}, but the matrix has {product.shape[1]} columns on "
                "this rank. Put the unknowns in the last dimension, and flatten a field first."
            )
        return product(x)

    def extra_repr(self) -> str:
        """Return the matrix's type and local shape, for the module's `repr`."""
        return f"{type(self._product.matrix).__name__}, shape={self.shape}"

    def __getstate__(self) -> dict[str, Any]:
        """Return the module's state with the matrix, since a pickle names no private class."""
        state: dict[str, Any] = super().__getstate__()
        state["matrix"] = state.pop("_product").matrix
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["_product"] = _make_product(state.pop("matrix"))
        super().__setstate__(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> MatrixOperator:
        """Copy the module, but share the matrix. Not every Mat can be copied."""
        memo[id(self._product)] = self._product
        duplicate = type(self).__new__(type(self))
        memo[id(self)] = duplicate
        nn.Module.__setstate__(duplicate, copy.deepcopy(self.__dict__, memo))
        return duplicate


def get_current_product(operator: MatrixOperator) -> MatrixProduct:
    """Return the product with the present values of the operator's matrix.

    Each version of a Mat has a separate product. An autograd graph or a trace of an earlier version
    refers to an outdated product, which raises an error instead of giving a wrong gradient.
    """
    # A step that the backward pass recomputes must not switch to the new values either.
    if operator._product.is_outdated() and torch._C._current_graph_task_id() == -1:
        operator._product = _make_product(operator._product.matrix)
    return operator._product


def _make_product(matrix: Any) -> MatrixProduct:
    if not is_external_matrix(matrix):
        raise TypeError(
            "matrix must be a petsc4py Mat or a SciPy sparse array, not "
            f"{type(matrix).__name__}. Multiply by a tensor directly, as in x @ matrix.mT."
        )
    if is_mat(matrix):
        return MatProduct(matrix)
    if matrix.ndim != 2:
        raise ValueError(f"matrix must have two dimensions, but has shape {matrix.shape}.")
    return ScipyProduct(matrix)
