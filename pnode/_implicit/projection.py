"""Projectors onto the algebraic variables of a DAE.

The algebraic variables are the directions of `y` whose time derivatives do not appear in the
equation: the null space of the mass matrix, or of `dR/dk` for a residual `R(t, y, k)`.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pnode._core.communicator import Communicator
from pnode._core.mpi.collectives import link_collectives
from pnode._core.types import Leaves

# The projector for one leaf of the state: True if all of the leaf is algebraic, False if none of it
# is, a boolean mask, a matrix that acts on the last dimension, or a function that applies one.
type Projector = bool | Tensor | Callable[[Tensor], Tensor]

# The mass matrix of a residual is computed only along a last dimension up to this size.
_MAX_COUPLED_SIZE = 256
COUPLED_VARIABLES_HINT = (
    "An Implicit equation whose singular mass is not diagonal needs a state of one tensor, coupled "
    f"along a last dimension of at most {_MAX_COUPLED_SIZE}"
)

# The relative error that is assumed for an entry of a mass matrix is this multiple of the machine
# epsilon, up to a maximum.
_ENTRY_EPS_MULTIPLE = 4
_MAX_ENTRY_ERROR = 1e-5
_MIN_RANK_TOLERANCE = 1e-13

# `dR/dk` may vanish at some slopes, so it is sampled at these multiples of a positive random slope.
_SLOPE_SAMPLE_FACTORS = (0, 0.5, -0.5)


def apply_matrix(matrix: Tensor, x: Tensor) -> Tensor:
    """Apply a diagonal, a matrix or a batch of matrices to the last dimension of `x`."""
    if matrix.dim() < 2:
        return matrix * x
    if matrix.dim() == 2:
        return x @ matrix.mT
    return (matrix @ x.unsqueeze(-1)).squeeze(-1)


def project_algebraic(projectors: Sequence[Projector], leaves: Sequence[Tensor]) -> Leaves:
    """Return the algebraic component of each leaf. The results may alias the leaves."""
    return [
        _apply_projector(projector, leaf)
        for projector, leaf in zip(projectors, leaves, strict=True)
    ]


def _apply_projector(projector: Projector, leaf: Tensor) -> Tensor:
    if isinstance(projector, bool):
        return leaf if projector else torch.zeros_like(leaf)
    if not isinstance(projector, Tensor):
        return projector(leaf)
    if projector.dtype == torch.bool:
        return leaf * projector.to(leaf.device)
    return apply_matrix(projector.to(leaf), leaf)


def is_zero_on_algebraic_variables(
    row_leaves: Sequence[Tensor], projectors: Sequence[Projector], eps: float
) -> bool:
    """Return whether a row of `dR/dk` is zero on all algebraic variables.

    Args:
        row_leaves: A VJP of the residual in the slope, which is a combination of rows.
        projectors: The projector for each leaf.
        eps: The machine epsilon. The test for a matrix projector has the relative tolerance
            `sqrt(eps)`, and the test for a mask is exact.
    """
    for row, projector in zip(row_leaves, projectors, strict=True):
        tolerance = 0.0
        if isinstance(projector, Tensor) and projector.dtype != torch.bool and row.numel():
            projector = projector.detach().mH
            tolerance = eps**0.5 * (row.abs().max() * projector.abs().max()).item()
        if (_apply_projector(projector, row).abs() > tolerance).any():
            return False
    return True


def remove_null_space(mass: Tensor, projector: Projector) -> Tensor:
    """Return `mass` made exactly singular, with no gradient that would raise its rank."""
    assert isinstance(projector, Tensor)
    if mass.dim() < 2:
        return mass * ~projector
    return mass - mass @ projector


def get_mass_projector(mass: Tensor, eps: float) -> Projector:
    """Return the projector onto the null space of a mass matrix, or False if it has full rank.

    The result is differentiable with respect to changes of `mass` that preserve its rank.

    Args:
        mass: A diagonal, a matrix or a batch of matrices, which may have more rows than columns.
        eps: The relative rounding error of the entries of `mass`.
    """
    if mass.dim() < 2 or not mass.numel():
        mask = mass == 0
        return mask if mask.any() else False
    size = mass.shape[-1]
    dtype = torch.promote_types(mass.dtype, torch.float64)
    # Equilibration keeps an equation or a variable in small units from counting as zero.
    scaled = mass.to(dtype)
    scaled = scaled / _get_scale(scaled, dim=-1)
    column_scale = _get_scale(scaled, dim=-2)
    scaled = scaled / column_scale
    entry_error = min(_ENTRY_EPS_MULTIPLE * eps, _MAX_ENTRY_ERROR)
    tolerance = max(entry_error * size**0.5, _MIN_RANK_TOLERANCE)
    if scaled.shape[-2] == size:
        # The inverse bounds the condition number, and is cheaper than the SVD.
        inverse, error_codes = torch.linalg.inv_ex(scaled.detach())
        if not error_codes.any() and inverse.abs().max() * size**2 * tolerance < 1:
            return False
    if (torch.linalg.matrix_rank(scaled.detach(), rtol=tolerance) == size).all():
        return False
    identity = torch.eye(size, dtype=dtype, device=mass.device)
    projector = identity - torch.linalg.pinv(scaled, rtol=tolerance) @ scaled
    return (projector * column_scale / column_scale.mT).to(mass.dtype)


def _get_scale(matrix: Tensor, dim: int) -> Tensor:
    """Return the largest magnitudes along `dim`, detached, with 1 instead of 0."""
    max_magnitudes = matrix.detach().abs().amax(dim, keepdim=True)
    return torch.where(max_magnitudes > 0, max_magnitudes, 1)


def find_residual_projectors(
    residual: Callable[[Leaves], Leaves], y0: Leaves, eps: float, communicator: Communicator
) -> list[Projector]:
    """Find the algebraic variables of an implicit equation from samples of `dR/dk`.

    Args:
        residual: The residual at the initial time and state, as a function of the slope.
        y0: The leaves of the initial state.
        eps: The machine epsilon of the state's dtype.
        communicator: The communicator of the state. All of its ranks must call this function.

    Returns:
        A matrix projector if the state is one tensor and `dR/dk` is singular and couples only its
        last dimension. Otherwise, for each leaf, a mask of the entries whose slopes do not appear
        in the residual, or False if there are none.
    """
    is_differentiable = torch.is_grad_enabled()
    generator = torch.Generator().manual_seed(0)

    def sample_leaves() -> Leaves:
        return [0.5 + torch.rand(y.shape, generator=generator, device="cpu").to(y) for y in y0]

    with torch.enable_grad():
        jacobians = [
            _SlopeJacobian(residual, [factor * leaf for leaf in sample_leaves()])
            for factor in _SLOPE_SAMPLE_FACTORS
        ]
        random_vjps = [jacobian.compute_vjp(sample_leaves()) for jacobian in jacobians]
        masks: list[Projector] = []
        for leaf_vjps in zip(*random_vjps, strict=True):
            mask = (torch.stack(leaf_vjps) == 0).all(0)
            masks.append(mask if mask.any() else False)

        y = y0[0]
        coupled_size = y.shape[-1] if y.dim() and len(y0) == 1 else 0
        min_size = communicator.min(coupled_size)
        if min_size <= 1 or min_size != communicator.max(coupled_size):
            return masks
        if min_size > _MAX_COUPLED_SIZE:
            return masks

        def find_matrix_projector(*, create_graph: bool) -> Projector:
            unit_vectors = torch.eye(coupled_size, dtype=y.dtype, device=y.device)
            rows = []
            for jacobian in jacobians:
                for unit_vector in unit_vectors:
                    cotangents = [unit_vector.expand_as(y)]
                    (row,) = jacobian.compute_vjp(cotangents, create_graph=create_graph)
                    rows.append(row.conj())
                candidate = get_mass_projector(torch.stack(rows, -2), eps)
                # If the slopes are also coupled along other dimensions, `rows` are sums of rows
                # of the Jacobian, and the candidate fails this test.
                is_valid = all(
                    is_zero_on_algebraic_variables(vjp, [candidate], eps) for vjp in random_vjps
                )
                if communicator.all(is_valid):
                    return candidate
            return False

        projector = find_matrix_projector(create_graph=False)
        if communicator.all(projector is False):
            return masks
        if is_differentiable:
            projector = find_matrix_projector(create_graph=True)
        return [projector]


class _SlopeJacobian:
    """The Jacobian `dR/dk` of `residual` at the slope `slopes`, as an autograd graph."""

    def __init__(self, residual: Callable[[Leaves], Leaves], slopes: Leaves) -> None:
        self._slopes = slopes
        arguments = [slope.requires_grad_().clone() for slope in slopes]
        results = link_collectives(lambda: residual(arguments), slopes[0])
        # The zero terms give every result a graph, and every slope a gradient.
        self._outputs = [result + 0 * slope for result, slope in zip(results, slopes, strict=True)]

    def compute_vjp(self, cotangents: Leaves, *, create_graph: bool = False) -> Leaves:
        """Return the VJP, with zeros where the residual is undefined at this slope."""
        grads = torch.autograd.grad(
            self._outputs, self._slopes, cotangents, retain_graph=True, create_graph=create_graph
        )
        return [grad.nan_to_num(nan=0, posinf=1, neginf=-1) for grad in grads]
