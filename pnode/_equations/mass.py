"""The operations that a solve needs from a mass matrix, and their dense implementation."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pnode._core.layout import LeafSpec, StateLayout
from pnode._implicit.projection import (
    Projector,
    apply_matrix,
    get_mass_projector,
    remove_null_space,
)


class Mass(NamedTuple):
    """A mass matrix, as functions that act on the last dimension of a tensor.

    The functions are closures, so that the traversal of f's captured values finds their tensors.

    Attributes:
        apply_mass: Multiplies by the matrix.
        apply_inverse: Multiplies by its inverse. It is None if the matrix is singular.
        projector: The projector onto its null space, or False if it is nonsingular.
    """

    apply_mass: Callable[[Tensor], Tensor]
    apply_inverse: Callable[[Tensor], Tensor] | None
    projector: Projector = False


def make_dense_mass(user_mass: Tensor, layout: StateLayout, *, is_implicit: bool) -> Mass:
    """Return the operations of a diagonal, a matrix or a batch of matrices.

    Raises:
        ValueError: The shape or the values of the mass do not suit the state.
    """
    (leaf,) = layout.leaves
    mass = _validate_mass(user_mass, leaf)
    eps = layout.eps
    if user_mass.is_floating_point() or user_mass.is_complex():
        eps = max(eps, torch.finfo(user_mass.dtype).eps)
    projector = get_mass_projector(mass, eps)
    if projector is not False:
        mass = remove_null_space(mass, projector)

    def apply_mass(k: Tensor) -> Tensor:
        return apply_matrix(mass, k)

    if projector is not False:
        return Mass(apply_mass, None, projector)

    invert = torch.reciprocal if mass.dim() < 2 else torch.linalg.inv
    # The gradient's error estimate needs every stage of a step to depend on the same tensor.
    # Implicit stages depend on the mass, so the slope must not depend on a precomputed inverse.
    cached_inverse = None if is_implicit and mass.requires_grad else invert(mass)

    def apply_inverse(b: Tensor) -> Tensor:
        return apply_matrix(invert(mass) if cached_inverse is None else cached_inverse, b)

    return Mass(apply_mass, apply_inverse)


def _validate_mass(mass: Tensor, leaf: LeafSpec) -> Tensor:
    """Check the mass against the state, and return it with the state's device and dtype."""
    if not _is_valid_mass_shape(mass.shape, leaf.shape):
        raise ValueError(
            f"mass has shape {tuple(mass.shape)}, but must act on the last dimension of a state of "
            f"shape {tuple(leaf.shape)}. Pass a square matrix of that size, or its diagonal."
        )
    if not mass.isfinite().all() or (mass.is_complex() and not leaf.dtype.is_complex):
        raise ValueError("mass must be finite, and real unless y0 is complex.")
    return mass.to(leaf.device, leaf.dtype)


def _is_valid_mass_shape(mass_shape: torch.Size, state_shape: torch.Size) -> bool:
    """Return whether the shape is that of a diagonal, or of matrices whose batch broadcasts."""
    expected_shape = tuple(state_shape)
    if len(mass_shape) > 1:
        expected_shape += tuple(state_shape[-1:])
    if len(mass_shape) > len(expected_shape):
        return False
    sizes = zip(reversed(mass_shape), reversed(expected_shape), strict=False)
    for index_from_end, (size, expected_size) in enumerate(sizes):
        is_broadcast_batch = index_from_end >= 2 and size == 1
        if size != expected_size and not is_broadcast_batch:
            return False
    return True
