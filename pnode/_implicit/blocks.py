"""A block-diagonal Jacobian, and the factorization of its Newton matrix.

`block_indices` is an integer array of shape `(group_count, order)`. Each row holds the indices in
the flat state of one independent group of unknowns.
"""

from collections.abc import Callable

import numpy as np
import torch

from pnode._core.layout import StateLayout
from pnode._implicit.convergence import TINY
from pnode._implicit.linearization import Linearization
from pnode._implicit.structure import PROBE_RTOL, ROUNDING_EPS_MULTIPLE, get_probe_vectors, is_close

# Applies the inverse of a matrix, or an approximation of it, to an array.
type InverseOperator = Callable[[np.ndarray], np.ndarray]

# Blocks up to this order are cheap to compute, and are inverted instead of factored.
MAX_SMALL_ORDER = 32
_MAX_SEED_ENTRIES = 2**22  # In one batch of VJP seeds.

# Up to this many entries in all blocks, NumPy's lower call overhead makes it invert them faster.
_MAX_NUMPY_ENTRIES = 2**12

# After equilibration, a pivot below both of these bounds counts as zero.
_ZERO_PIVOT_EPS_MULTIPLE = 8
_MAX_ZERO_PIVOT = 1e-5


class SingularMatrixError(Exception):
    """The Newton matrix has no inverse."""


def _invert_blocks(blocks: np.ndarray) -> np.ndarray:
    """Return the inverse of each block, or raise `SingularMatrixError`."""
    try:
        if blocks.size <= _MAX_NUMPY_ENTRIES:
            return np.linalg.inv(blocks)
        return torch.linalg.inv(torch.from_numpy(blocks)).contiguous().numpy()
    except np.linalg.LinAlgError, torch.linalg.LinAlgError:
        raise SingularMatrixError from None


def are_blocks_identical(
    linearization: Linearization, layout: StateLayout, block_indices: np.ndarray
) -> bool:
    """Return whether all groups have the same block, as for a linear term on a batch."""
    seed = np.empty((1, layout.size))
    seed[0, block_indices] = get_probe_vectors(layout)[0, block_indices[0]]
    products = [vjp[0, block_indices] for vjp in linearization.compute_vjps(seed)]
    return all(is_close(product, product[:1], 0.0, layout) for product in products)


class BlockJacobian:
    """The diagonal blocks of a function's Jacobian in `y` and, for a residual, in the slope.

    One VJP gives one row of every block. If the blocks are identical, each group is seeded with
    another row, so that one VJP gives `group_count` rows of the shared block.

    Args:
        linearization: Provides the VJPs.
        layout: The layout of the state.
        block_indices: The flat indices of each group's unknowns.
        blocks_identical: Whether to compute and store only one block for all groups.

    Attributes:
        block_indices: The argument of that name.
        is_block_diagonal: Whether the Jacobian has no entries outside the blocks. It is None until
            `check_structure` is called.
    """

    def __init__(
        self,
        linearization: Linearization,
        layout: StateLayout,
        block_indices: np.ndarray,
        *,
        blocks_identical: bool,
    ) -> None:
        self.block_indices = block_indices
        self._layout = layout
        group_count, order = block_indices.shape
        block_count = 1 if blocks_identical else group_count
        self._jacobians = [
            np.empty((block_count, order, order)) for _ in range(linearization.argument_count)
        ]
        rows_per_seed = group_count if blocks_identical else 1
        rows_per_batch = rows_per_seed * max(_MAX_SEED_ENTRIES // layout.size, 1)
        for start in range(0, order, rows_per_batch):
            rows = np.arange(start, min(start + rows_per_batch, order))
            seed_indices, groups = np.divmod(rows - start, rows_per_seed)
            seeds = np.zeros((seed_indices[-1] + 1, layout.size))
            if blocks_identical:
                seeds[seed_indices, block_indices[groups, rows]] = 1
            else:
                seeds[seed_indices, block_indices[:, rows]] = 1
            vjps = linearization.compute_vjps(seeds)
            for jacobian, vjp in zip(self._jacobians, vjps, strict=True):
                block_rows = vjp[:, block_indices]
                if blocks_identical:
                    jacobian[:, rows] = block_rows[seed_indices, groups]
                else:
                    jacobian[:, rows] = block_rows.swapaxes(0, 1)
        # A derivative can be infinite at one iterate, as that of a square root is at zero. With
        # zeros instead, Newton's method moves on to an iterate where it is finite.
        for jacobian in self._jacobians:
            jacobian[~np.isfinite(jacobian)] = 0
        self.is_block_diagonal: bool | None = None if group_count > 1 else True

    def check_structure(self, linearization: Linearization) -> bool:
        """Return `is_block_diagonal`, after testing it with a VJP of the same `linearization`."""
        if self.is_block_diagonal is None:
            probe_vjps = linearization.compute_vjps(get_probe_vectors(self._layout)[:1])
            self.is_block_diagonal = self.matches_vjps(probe_vjps)
        return self.is_block_diagonal

    def matches_vjps(self, probe_vjps: list[np.ndarray]) -> bool:
        """Return whether the blocks reproduce the function's VJPs of the first probe vector."""
        layout = self._layout
        probe = get_probe_vectors(layout)[0, self.block_indices][:, None]
        rtol = max(PROBE_RTOL, ROUNDING_EPS_MULTIPLE * layout.eps)
        for jacobian, vjp in zip(self._jacobians, probe_vjps, strict=True):
            tolerance = rtol * (np.abs(probe) @ np.abs(jacobian))[:, 0]
            if not is_close(
                (probe @ jacobian)[:, 0], vjp[0, self.block_indices], tolerance, layout
            ):
                return False
        return True

    def make_newton_blocks(self, a: float) -> np.ndarray:
        """Return the diagonal blocks of the Newton matrix `dR/dk + a dR/dy`."""
        y_jacobian = self._jacobians[0]
        if len(self._jacobians) == 1:
            return np.eye(y_jacobian.shape[1]) - a * y_jacobian
        return self._jacobians[1] + a * y_jacobian

    def make_inverse(self, a: float, *, transposed: bool) -> InverseOperator:
        """Factor the Newton matrix or its transpose, and return its inverse on flat states.

        Raises:
            SingularMatrixError: If a block is singular.
        """
        matrices = self.make_newton_blocks(a)
        blocks = matrices.swapaxes(1, 2) if transposed else matrices
        block_indices = self.block_indices
        if a == 0:
            self._check_pivots(blocks)
        if block_indices.shape[1] <= MAX_SMALL_ORDER:
            inverses = _invert_blocks(blocks)

            def solve_blocks(v: np.ndarray) -> np.ndarray:
                return np.einsum("gij,gj->gi", inverses, v)

        else:
            factors, pivots, error_codes = torch.linalg.lu_factor_ex(torch.from_numpy(blocks))
            if error_codes.any():
                raise SingularMatrixError

            def solve_blocks(v: np.ndarray) -> np.ndarray:
                # A shared block takes all groups as columns; otherwise each block takes one.
                columns = torch.from_numpy(v).view(len(factors), -1, v.shape[1]).mT
                return torch.linalg.lu_solve(factors, pivots, columns).mT.reshape(v.shape).numpy()

        def apply_inverse(v: np.ndarray) -> np.ndarray:
            result = np.empty_like(v)
            result[block_indices] = solve_blocks(v[block_indices])
            return result

        return apply_inverse

    def _check_pivots(self, blocks: np.ndarray) -> None:
        """Raise `SingularMatrixError` if a block is singular to within rounding error.

        With `a = 0`, a singular matrix indicates a DAE of index above 1, and rounding error must
        not hide that.
        """
        for dim in (2, 1):  # Equilibrate the rows, then the columns.
            blocks = blocks / np.maximum(np.abs(blocks).max(dim, keepdims=True), TINY)
        factors = torch.linalg.lu_factor_ex(torch.from_numpy(blocks))[0].numpy()
        min_pivot = min(_ZERO_PIVOT_EPS_MULTIPLE * self._layout.eps, _MAX_ZERO_PIVOT)
        if (np.abs(factors.diagonal(0, 1, 2)) < min_pivot).any():
            raise SingularMatrixError
