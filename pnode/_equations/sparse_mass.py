"""The operations of a sparse mass matrix: a sparse tensor, a SciPy matrix or a petsc4py Mat."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from pnode._core.array_map import MatrixEntries, MatrixProduct
from pnode._core.communicator import SERIAL_COMMUNICATOR, Communicator
from pnode._core.layout import LeafSpec, StateLayout
from pnode._equations.mass import Mass
from pnode._equations.matrix_operator import MatrixOperator, get_current_product
from pnode._petsc.matrix_inverse import MassStructure, MatrixInverse, analyze_mass

# The analysis factors the matrix, so it is reused by later solves. A tensor's version counter
# misses a write to the tensor from which it was constructed, so its entries are compared instead.
_structures_by_product: WeakKeyDictionary[MatrixProduct, dict[float, MassStructure]] = (
    WeakKeyDictionary()
)
_structures_by_equation: WeakKeyDictionary[nn.Module, tuple[tuple[Any, ...], MassStructure]] = (
    WeakKeyDictionary()
)


def make_operator_mass(operator: MatrixOperator, layout: StateLayout) -> Mass:
    """Return the operations of a SciPy matrix or a Mat.

    Raises:
        ValueError: The matrix does not suit the state, or its null space cannot be found.
    """
    (leaf,) = layout.leaves
    product = get_current_product(operator)
    communicator = product.communicator
    if communicator.size > layout.communicator.size:
        raise ValueError(
            f"mass is a Mat on {communicator.size} ranks, but the solve runs on "
            f"{layout.communicator.size}. Pass the Mat's communicator to the solve, as comm=."
        )
    _check_shape(product.shape, leaf)
    if communicator.any(product not in _structures_by_product):
        _structures_by_product[product] = {}
    structures = _structures_by_product[product]
    if layout.eps not in structures:
        structures[layout.eps] = _analyze_entries(communicator, product.read_entries(), layout.eps)
    structure = structures[layout.eps]

    def apply_mass(k: Tensor) -> Tensor:
        return product(k)

    return _make_constant_mass(apply_mass, structure, leaf)


def make_sparse_tensor_mass(mass: Tensor, equation: nn.Module, layout: StateLayout) -> Mass:
    """Return the operations of a sparse tensor, which may require a gradient.

    Args:
        mass: The matrix, in any sparse layout.
        equation: The equation of which it is the mass.
        layout: The layout of the state.

    Raises:
        NotImplementedError: The matrix is learned, and its null space depends on its values.
        ValueError: The matrix does not suit the state, or its null space cannot be found.
    """
    (leaf,) = layout.leaves
    _check_shape(tuple(mass.shape), leaf)
    if mass.dense_dim():
        raise ValueError("mass has a dense dimension. Make both of its dimensions sparse.")
    coalesced = mass.to_sparse_coo().coalesce()
    rows, columns = (index.to(leaf.device, copy=True) for index in coalesced.indices())
    structure = _get_tensor_structure(coalesced, equation, layout.eps)
    # The copy keeps a later optimizer step from changing what the autograd graphs have saved.
    values = coalesced.values().to(leaf.device, leaf.dtype.to_real(), copy=True)
    if mass.grad_fn is not None:
        values = _FirstOrderOnly.apply(values)
    inverse, shift = structure
    if values.requires_grad and shift is not None:
        if inverse is not None:
            raise NotImplementedError(
                "A singular sparse mass can be learned only if its zero columns span its null "
                "space. Set the columns of the algebraic variables to zero, or use a dense mass."
            )
        # Discard the gradient of the stored zeros, which would raise the rank.
        is_differential = torch.from_numpy(shift == 0).to(leaf.device)
        values = values * (is_differential[columns] & _find_nonzero_rows(rows, values, len(shift)))

    def apply_mass(k: Tensor) -> Tensor:
        return _multiply_entries(values, rows, columns, k)

    if not values.requires_grad or inverse is None:
        return _make_constant_mass(apply_mass, structure, leaf)

    def apply_inverse(b: Tensor) -> Tensor:
        # Only the arguments of torch functions are replaced by their detached proxies.
        return _LearnedSolve.apply(b, values.view_as(values), rows, columns, inverse, False)  # noqa: FBT003

    return Mass(apply_mass, apply_inverse)


def _find_nonzero_rows(rows: Tensor, values: Tensor, size: int) -> Tensor:
    """Return whether the row of each entry has a nonzero value."""
    return values.new_zeros(size).index_add(0, rows, values.detach().abs())[rows] > 0


def _check_shape(shape: tuple[int, ...], leaf: LeafSpec) -> None:
    if not leaf.shape or shape != (leaf.shape[-1], leaf.shape[-1]):
        raise ValueError(
            f"mass has shape {shape}, but must act on the last dimension of a state of shape "
            f"{tuple(leaf.shape)}. Pass one square sparse matrix of that size."
        )


def _analyze_entries(
    communicator: Communicator, entries: MatrixEntries, eps: float
) -> MassStructure:
    if np.iscomplexobj(entries.values) or not np.isfinite(entries.values).all():
        raise ValueError(
            "A sparse mass must be finite and real. For a complex one, use Implicit with a "
            "MatrixOperator."
        )
    return analyze_mass(communicator, entries, eps)


def _get_tensor_structure(coalesced: Tensor, equation: nn.Module, eps: float) -> MassStructure:
    """Return the analysis of a sparse tensor, from the cache if its entries are unchanged."""
    rows, columns = coalesced.indices().numpy(force=True).copy()
    dtype = torch.promote_types(coalesced.dtype, torch.float64)
    values = coalesced.values().detach().to("cpu", dtype, copy=True).numpy()
    entries = MatrixEntries(rows, columns, values, 0, len(coalesced))
    cached = _structures_by_equation.get(equation)
    if coalesced.is_floating_point():
        eps = max(eps, torch.finfo(coalesced.dtype).eps)
    key: tuple[Any, ...] = (*entries, eps)
    if cached is None or not all(
        np.array_equal(*pair) for pair in zip(key, cached[0], strict=True)
    ):
        cached = key, _analyze_entries(SERIAL_COMMUNICATOR, entries, eps)
        _structures_by_equation[equation] = cached
    return cached[1]


def _make_constant_mass(
    apply_mass: Callable[[Tensor], Tensor], structure: MassStructure, leaf: LeafSpec
) -> Mass:
    """Return the operations of a matrix whose inverse or projector needs no gradient."""
    inverse = structure.inverse
    if structure.shift is None:
        return Mass(apply_mass, inverse)
    shift = torch.from_numpy(structure.shift).to(leaf.device)
    if inverse is None:
        return Mass(apply_mass, None, shift != 0)

    def apply_projector(x: Tensor) -> Tensor:
        return inverse(x * shift.to(x.device, x.dtype.to_real()))

    return Mass(apply_mass, None, apply_projector)


def _multiply_entries(values: Tensor, rows: Tensor, columns: Tensor, x: Tensor) -> Tensor:
    """Multiply the last dimension of `x` by a square matrix in coordinate format.

    Unlike PyTorch's sparse products, these operators support double backward, forward mode and
    `vmap`, and the gradient of `values` involves no dense matrix.
    """
    return torch.zeros_like(x).index_add(-1, rows, values * x.index_select(-1, columns))


class _FirstOrderOnly(torch.autograd.Function):
    """The identity, whose backward pass raises an error instead of recording a graph.

    The backward pass of `torch.sparse_coo_tensor` detaches its result, so a second derivative would
    silently lack terms.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        if torch.is_grad_enabled() and cotangent.requires_grad:
            raise NotImplementedError(
                "PyTorch cannot differentiate the construction of a sparse mass twice. Make the "
                "sparse tensor itself the parameter, or use a dense mass or Implicit."
            )
        return cotangent


class _LearnedSolve(torch.autograd.Function):
    """Solves `M x = b`, and is differentiable to any order in `b` and in the entries of M.

    `inverse` is the inverse of the matrix with those entries. With `transposed`, the system has the
    transpose of that matrix, and the caller has exchanged `rows` and `columns`.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(
        b: Tensor,
        values: Tensor,
        rows: Tensor,
        columns: Tensor,
        inverse: MatrixInverse,
        transposed: bool,  # noqa: FBT001
    ) -> Tensor:
        return inverse(b, transposed=transposed)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, values, rows, columns, ctx.inverse, ctx.transposed = inputs
        ctx.save_for_backward(output, values, rows, columns)
        ctx.save_for_forward(output, values, rows, columns)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        x, values, rows, columns = ctx.saved_tensors
        b_grad = _LearnedSolve.apply(
            cotangent, values, columns, rows, ctx.inverse, not ctx.transposed
        )
        terms = b_grad.index_select(-1, rows) * x.index_select(-1, columns).conj()
        return b_grad, -terms.real.sum_to_size(values.shape), None, None, None, None

    @staticmethod
    def jvp(ctx: Any, b_tangent: Tensor, values_tangent: Tensor, *_: None) -> Any:
        x, values, rows, columns = ctx.saved_tensors
        residual = b_tangent - _multiply_entries(values_tangent, rows, columns, x)
        return _LearnedSolve.apply(residual, values, rows, columns, ctx.inverse, ctx.transposed)
