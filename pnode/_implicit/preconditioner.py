"""Selection of an approximate inverse of the Newton matrix.

A preconditioner affects only the cost of a solve, because the residuals of Newton's method and of
the adjoint solve are computed from f itself. There are two kinds: the factors of dense diagonal
blocks, which are local to a rank, and a `LaggedPreconditioner`, which may couple the ranks.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.types import State
from pnode._implicit.block_selection import ROWS_PER_PRODUCT, BlockSelector, get_memory_limit
from pnode._implicit.blocks import (
    MAX_SMALL_ORDER,
    BlockJacobian,
    InverseOperator,
    SingularMatrixError,
)
from pnode._implicit.geometry import StateGeometry
from pnode._implicit.lagged import REBUILD_COST, IterationBudget, LaggedPreconditioner, NewtonMatrix
from pnode._implicit.linearization import Linearization
from pnode._implicit.sparse_jacobian import SparseJacobian
from pnode._implicit.sparsity import MAX_ROW_ENTRIES
from pnode._implicit.structure import get_probe_vectors
from pnode._implicit.user_matrices import read_user_matrix, wrap_user_inverse
from pnode._petsc.snes import KrylovSetup
from pnode._petsc.solver_options import SolverOptions
from pnode._petsc.sparse import CooEntries
from pnode._petsc.user_matrix import is_mat
from pnode._petsc.vectors import PetscVectorsRequired

LINEAR_SOLVERS = ("auto", "batched", "dense", "gmres", "sparse")

# "auto" considers a sparse Jacobian if GMRES takes more iterations than this for each decade of the
# residual. It switches when the excess has reached the cost of the Jacobian, which in iterations is
# about this multiple of the entries in a row.
_FAST_GMRES_RATE = 4
_SPARSE_COST_PER_ROW_ENTRY = 12
_MIN_SPARSE_COST = 5 * _SPARSE_COST_PER_ROW_ENTRY  # For a five-point stencil.
# "auto" prefers dense blocks unless their order exceeds the entries in a row by this factor.
_MIN_ORDER_PER_ROW_ENTRY = 32
_BYTES_PER_NONZERO = 200  # For the pattern, its coloring, the matrix and a multigrid hierarchy.

# The relative change of `a` up to which an inverse is reused. The smaller value covers the rounding
# differences between the steps of a uniform grid.
_CHEAP_REUSE_RTOL = 1e-12
_EXPENSIVE_REUSE_RTOL = 1e-3

# Returns the `t` and `y` at which f is linearized, in the form in which f receives them.
type GetLinearizationPoint = Callable[[], tuple[Tensor, State]]

_EXACT_SETUP = KrylovSetup(None, math.inf, "dense LU of the independent blocks")


class KrylovLimitExceeded(Exception):
    """GMRES has used its iteration limit, and a better preconditioner is due."""


def _apply_identity(v: np.ndarray) -> np.ndarray:
    return v


class Preconditioner:
    """An approximate inverse of the Newton matrix of one function. Its methods are collective.

    Each linear solve calls `prepare_solve`, then `apply` unless that returns a PC, and then
    `record_solve`. `refresh` computes dense blocks, and `apply` factors them on demand.

    Args:
        layout: The layout of the state.
        linear_solver: One of `LINEAR_SOLVERS`, or a function `linear_solver(t, y, a)` that returns
            a matrix or a function `solve(v, transposed)`.
        options: PETSc's solver options. With `-pc_type`, PETSc builds the preconditioner.
        budget_bytes: The memory limit for the matrices and factors that pnode chooses.
        sparsity: The `jacobian_sparsity` argument of `solve`.

    Attributes:
        is_exact: Whether `apply` is the exact inverse directly after a refresh.
        refresh_cost: The cost of `refresh` in Jacobian products, or zero if it is too cheap to be
            worth avoiding.
        block_bytes: A bound on the memory of any rank's dense blocks and their inverses.

    Raises:
        ValueError: If `linear_solver` does not suit the size or the shape of the state.
    """

    def __init__(
        self,
        layout: StateLayout,
        linear_solver: str | Callable[..., Any] | None,
        options: SolverOptions,
        budget_bytes: float,
        sparsity: Any = None,
    ) -> None:
        self.is_exact = False
        self.refresh_cost = 0.0
        self.block_bytes = 0
        self._layout = layout
        self._linear_solver = linear_solver
        self._options = options
        self._budget_bytes = budget_bytes
        self._is_transposed = False
        self._sparse_jacobian = SparseJacobian(layout, sparsity)
        self._block_selector = BlockSelector(
            layout,
            linear_solver if linear_solver in ("batched", "dense") else "auto",
            budget_bytes,
            is_required=options.pc_type is not None,
        )
        self._jacobian: BlockJacobian | None = None
        self._inverse: InverseOperator | None = None
        self._inverse_a = math.nan  # The value of `a` for which `_inverse` was built.
        self._remaining_iterations = math.inf  # Until `apply` raises `KrylovLimitExceeded`.
        self._lagged: LaggedPreconditioner | None = None
        self._assembles_blocks = linear_solver in ("batched", "dense")
        # It is None unless "auto" may still switch to a sparse Jacobian.
        self._gmres_budget: IterationBudget | None = None
        self._solve_parameters = (0.0, 0.0)  # The `a` and `rtol` of the current linear solve.

        pc_type = options.pc_type
        self._uses_identity = pc_type == "none" or (pc_type is None and linear_solver == "gmres")
        self._uses_identity |= layout.has_torch_vectors and not callable(linear_solver)
        if callable(linear_solver):
            self._start_lagging(pc_type or "ilu")
        elif self._uses_identity:
            pass
        elif pc_type is not None or linear_solver == "sparse":
            self._start_lagging(pc_type)
        elif linear_solver == "auto":
            self._gmres_budget = IterationBudget(_MIN_SPARSE_COST, _FAST_GMRES_RATE)

    @property
    def has_small_exact_blocks(self) -> bool:
        """Whether the preconditioner is an exact inverse that is cheap to refresh."""
        return self.is_exact and not self.refresh_cost

    def make_transposed(self) -> Preconditioner:
        """Return a preconditioner for the adjoint, which shares the Jacobian if it is expensive."""
        other = copy(self)
        other._is_transposed = True
        other._block_selector = copy(self._block_selector)
        other._gmres_budget = copy(self._gmres_budget)
        other._inverse = None
        if self._lagged is not None:
            other._lagged = self._lagged.make_transposed()
        return other

    def begin_nonlinear_solve(self) -> None:
        """Mark the start of Newton's method for one stage."""
        if self._lagged is not None:
            self._lagged.begin_nonlinear_solve()

    def refresh(self, linearization: Linearization, a: float) -> None:
        """Move the preconditioner to the point of `linearization`, at or before its next use."""
        self._inverse = None
        self._remaining_iterations = math.inf
        if self._gmres_budget is not None and self._block_selector.needs_factorization:
            self._try_sparse_jacobian(linearization, a)
        if self._lagged is not None:
            self._lagged.request_rebuild()
            return
        if self._uses_identity:
            return

        communicator = self._layout.communicator
        self._jacobian = None  # Free the old blocks before allocating the new ones.
        jacobian = self._compute_blocks(linearization)
        if self._options.preconditioner_lag is not None and communicator.any(jacobian):
            self._assembles_blocks = True
            self._start_lagging(None)
            return
        self._jacobian = jacobian
        is_empty = not self._layout.size
        is_locally_exact = is_empty or (jacobian is not None and jacobian.is_block_diagonal)
        self.is_exact = communicator.all(is_locally_exact)
        if self.is_exact and communicator.size > 1:  # The ranks may be coupled.
            probe_vjps = linearization.compute_vjps(get_probe_vectors(self._layout)[:1])
            self.is_exact = communicator.all(jacobian is None or jacobian.matches_vjps(probe_vjps))
        self._remaining_iterations = communicator.min(self._block_selector.krylov_limit)
        order = communicator.max(0 if jacobian is None else jacobian.block_indices.shape[1])
        self.refresh_cost = order / ROWS_PER_PRODUCT if order > MAX_SMALL_ORDER else 0.0
        array_count = linearization.argument_count + 1
        self.block_bytes = int(8 * array_count * order * self._layout.max_local_size)

    def update_small_blocks(self, linearization: Linearization) -> bool:
        """Refresh small exact blocks on the assumption that their structure still holds.

        Returns:
            Whether there are such blocks. Unless a solve with them leaves no residual, the caller
            must then call `check_structure`, and `refresh` if that fails.
        """
        jacobian = self._jacobian
        if (
            jacobian is None
            or not self.has_small_exact_blocks
            or self._layout.communicator.size > 1
        ):
            return False
        self._inverse = None
        self._jacobian = BlockJacobian(
            linearization, self._layout, jacobian.block_indices, blocks_identical=False
        )
        return True

    def check_structure(self, linearization: Linearization) -> bool:
        """Return False if the blocks of `update_small_blocks` omit entries of the Jacobian."""
        jacobian = self._jacobian
        return jacobian is None or not self.is_exact or jacobian.check_structure(linearization)

    def prepare_solve(
        self,
        linearization: Linearization | None,
        a: float,
        rtol: float,
        get_point: GetLinearizationPoint,
    ) -> KrylovSetup:
        """Return the setup of a linear solve, after rebuilding the preconditioner if that is due.

        Args:
            linearization: The current point. It may be None only if `is_exact`.
            a: The coefficient of `dR/dy` in the Newton matrix.
            rtol: The relative tolerance of the solve.
            get_point: Returns `t` and `y` for a user-defined preconditioner.
        """
        if self.is_exact:
            return _EXACT_SETUP
        assert linearization is not None
        self._solve_parameters = a, rtol
        if self._gmres_budget is not None and self._gmres_budget.is_exhausted:
            self._try_sparse_jacobian(linearization, a)
        if self._lagged is not None:
            build = partial(self._approximate_matrix, linearization, get_point)
            return self._lagged.prepare_solve(a, rtol, build)
        limit = math.inf if self._gmres_budget is None else self._gmres_budget.get_stage_limit(rtol)
        description = "none" if self._jacobian is None else "dense LU of the diagonal blocks"
        return KrylovSetup(None, limit, description)

    def record_solve(self, iteration_count: int, *, is_converged: bool) -> bool:
        """Record the result of a solve, and return whether to retry with a new preconditioner."""
        a, rtol = self._solve_parameters
        if self._lagged is not None:
            needs_retry = self._lagged.record_solve(
                a, iteration_count, rtol, is_converged=is_converged
            )
            if self._lagged.is_exhausted:
                self._lagged = None
                self._block_selector.needs_factorization = True
                self.refresh_cost = 0.0
            return needs_retry
        budget = self._gmres_budget
        if budget is None or self.is_exact:
            return False
        budget.record_solve(iteration_count, rtol)
        if is_converged or iteration_count < budget.get_stage_limit(rtol):
            return False
        budget.excess = max(budget.excess, budget.cost)
        return True

    def _start_lagging(self, pc_type: str | None, *, has_fallback: bool = False) -> None:
        max_bytes = get_memory_limit(self._budget_bytes)
        self._lagged = LaggedPreconditioner(
            self._layout.communicator, self._options, pc_type, max_bytes, has_fallback=has_fallback
        )
        self._gmres_budget = None
        self._jacobian = None
        self._inverse = None
        self._remaining_iterations = math.inf
        self.refresh_cost = REBUILD_COST

    def _try_sparse_jacobian(self, linearization: Linearization, a: float) -> None:
        """Switch "auto" to a sparse Jacobian, rule that out, or postpone it if it is expensive."""
        budget = self._gmres_budget
        assert budget is not None
        self._gmres_budget = None
        communicator = self._layout.communicator
        selector = self._block_selector
        entry_count = self._sparse_jacobian.estimate_row_entries(linearization, a)
        coupled_count = communicator.sum(selector.order)
        required_bytes = _BYTES_PER_NONZERO * entry_count * self._layout.size
        if not communicator.all(
            entry_count <= min(MAX_ROW_ENTRIES, coupled_count / _MIN_ORDER_PER_ROW_ENTRY)
            and required_bytes <= get_memory_limit(self._budget_bytes)
        ):
            return
        cost = _SPARSE_COST_PER_ROW_ENTRY * entry_count
        if budget.excess < cost and not selector.needs_factorization:
            budget.cost = cost
            self._gmres_budget = budget
        elif self._sparse_jacobian.compute_entries(linearization, a) is not None:
            self._start_lagging(
                None, has_fallback=communicator.all(selector.krylov_limit < math.inf)
            )

    def _compute_blocks(self, linearization: Linearization) -> BlockJacobian | None:
        """Return this rank's blocks, or None if it is empty or "auto" prefers GMRES."""
        with linearization.restrict_to_local_block():
            if not self._layout.size:
                return None
            return self._block_selector.compute_jacobian(linearization)

    def _approximate_matrix(
        self, linearization: Linearization, get_point: GetLinearizationPoint, a: float
    ) -> NewtonMatrix | InverseOperator:
        """Return the Newton matrix for a lagged preconditioner, or the user's inverse."""
        layout = self._layout
        partition = self._sparse_jacobian.partition
        geometry = StateGeometry(layout, partition, linearization)
        if not callable(self._linear_solver):
            return NewtonMatrix(self._compute_entries(linearization, a), partition, geometry)
        result = self._linear_solver(*get_point(), a)
        if is_mat(result) or not callable(result):
            if layout.has_torch_vectors:
                raise PetscVectorsRequired(
                    "linear_solver returned a function and then a matrix for a state on a GPU. "
                    "Return the same kind of preconditioner in every call."
                )
            entries = read_user_matrix(result, layout, partition)
            is_global_mat = is_mat(result) and result.comm.size == layout.communicator.size
            return NewtonMatrix(entries, partition, geometry, result if is_global_mat else None)
        if self._options.pc_type is not None:
            raise ValueError(
                f"-pc_type {self._options.pc_type} needs linear_solver to return a matrix, not a "
                "function. Return the matrix, or remove -pc_type."
            )
        return wrap_user_inverse(result, layout, transposed=self._is_transposed)

    def _compute_entries(self, linearization: Linearization, a: float) -> CooEntries:
        """Return the entries of the sparse Newton matrix, or else those of its dense blocks."""
        if not self._assembles_blocks:
            entries = self._sparse_jacobian.compute_entries(linearization, a)
            if entries is not None:
                return entries
            if self._linear_solver == "sparse":
                raise ValueError(
                    'linear_solver="sparse" found no sparse pattern in the Jacobian of f: its rows '
                    f"have more than {MAX_ROW_ENTRIES} entries, or its entries cannot be separated "
                    "from rounding errors. Pass the pattern of its largest entries as "
                    'jacobian_sparsity, or pass linear_solver="auto".'
                )
            self._assembles_blocks = self._options.pc_type is not None
        partition = self._sparse_jacobian.partition
        jacobian = self._compute_blocks(linearization)
        if jacobian is None:
            indices = partition.get_indices()
            return CooEntries(indices, indices, np.ones(len(indices)))
        indices = jacobian.block_indices + partition.start
        group_count, order = indices.shape
        blocks = np.broadcast_to(jacobian.make_newton_blocks(a), (group_count, order, order))
        groups, rows, columns = blocks.nonzero()
        values = blocks[groups, rows, columns]
        return CooEntries(indices[groups, rows], indices[groups, columns], values)

    def apply(self, a: float, v: np.ndarray) -> np.ndarray:
        """Apply the approximate inverse of `dR/dk + a dR/dy`, or of its transpose, to `v`.

        Raises:
            SingularMatrixError: If the matrix is singular.
            KrylovLimitExceeded: If factoring has become cheaper than continuing with GMRES.
        """
        if self._lagged is not None:
            return self._lagged.apply(a, v)
        self._remaining_iterations -= 1
        if self._remaining_iterations < 0:
            self._block_selector.needs_factorization = True
            raise KrylovLimitExceeded
        rtol = _EXPENSIVE_REUSE_RTOL if self.refresh_cost else _CHEAP_REUSE_RTOL
        if self._inverse is None or not math.isclose(a, self._inverse_a, rel_tol=rtol):
            self._inverse = None  # Free the old factors before allocating the new ones.
            self._inverse = self._make_inverse(a)
            self._inverse_a = a
        return self._inverse(v)

    def _make_inverse(self, a: float) -> InverseOperator:
        """Build the inverse, raising `SingularMatrixError` on all ranks or on none."""
        communicator = self._layout.communicator
        if communicator.size == 1:
            return self._make_local_inverse(a)
        inverse = None
        with suppress(SingularMatrixError):
            inverse = self._make_local_inverse(a)
        # If the ranks are coupled, one rank's block may be singular when the whole matrix is not.
        if self.is_exact and communicator.any(inverse is None):
            raise SingularMatrixError
        return _apply_identity if inverse is None else inverse

    def _make_local_inverse(self, a: float) -> InverseOperator:
        """Build the inverse of this rank's diagonal block."""
        if self._jacobian is None:
            return _apply_identity
        return self._jacobian.make_inverse(a, transposed=self._is_transposed)
