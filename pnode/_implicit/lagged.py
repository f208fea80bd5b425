"""Preconditioners that are kept for as long as the Krylov solver converges quickly with them.

The Krylov solver multiplies by the exact Newton matrix, so a stale preconditioner only costs
iterations. It is rebuilt when those additional iterations have cost as much as a rebuild.
"""

import math
import zlib
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from pnode._core.communicator import Communicator
from pnode._implicit.blocks import InverseOperator
from pnode._implicit.geometry import StateGeometry
from pnode._petsc.pc import AssembledPc, select_default_pcs
from pnode._petsc.snes import KrylovSetup
from pnode._petsc.solver_options import SolverOptions
from pnode._petsc.sparse import CooEntries, Partition, assemble_square_matrix, is_symmetric

# The cost of a rebuild in Krylov iterations, in addition to one for each entry in a row.
REBUILD_COST = 20
# A solve may exceed the iterations at the baseline rate by this factor, plus one, at no cost.
_RATE_MARGIN = 1.25
# A default PC that needs more iterations per decade directly after its setup is unsuitable.
_MAX_DEFAULT_RATE = 8
_MIN_RTOL = 1e-16
# Newton's method and the adjoint together reduce the residuals of a stage by so many decades.
_DECADES_PER_STAGE = 25

# A preconditioner is rebuilt at once if `a` has changed by more than this factor. The smaller one
# applies to a user's function, which may be cheap to rebuild, and if there is no Krylov iteration.
_MAX_A_RATIO = 4
_MAX_EXACT_A_RATIO = 1.001
_SYMMETRY_RTOL = 1e-6


def _count_decades(rtol: float) -> float:
    return max(-math.log10(max(rtol, _MIN_RTOL)), 1)


class IterationBudget:
    """Counts the Krylov iterations that a better preconditioner would have saved.

    Args:
        cost: The cost of obtaining that preconditioner, in iterations.
        rate: Its iterations for each decade of the residual, or None to measure them in the first
            solve.

    Attributes:
        cost: The argument of that name.
        excess: The sum of the iterations above `rate`.
    """

    def __init__(self, cost: float, rate: float | None = None) -> None:
        self.cost = cost
        self.excess = 0.0
        self._rate = rate

    @property
    def is_exhausted(self) -> bool:
        """Whether the excess iterations have reached the cost."""
        return self.excess >= self.cost

    def get_limit(self, rtol: float) -> float:
        """Return the iterations at which a single solve exhausts the whole budget."""
        return self._get_expected_iterations(rtol) + self.cost

    def get_stage_limit(self, rtol: float) -> float:
        """Return the iterations of a solve at whose rate a stage exhausts the whole budget."""
        fraction = _count_decades(rtol) / _DECADES_PER_STAGE
        return self._get_expected_iterations(rtol) + math.ceil(fraction * self.cost)

    def record_solve(self, iteration_count: int, rtol: float) -> None:
        """Add the excess iterations of one linear solve."""
        self.excess += max(iteration_count - self._get_expected_iterations(rtol), 0)
        if self._rate is None and iteration_count:
            self._rate = iteration_count / _count_decades(rtol)

    def _get_expected_iterations(self, rtol: float) -> float:
        if self._rate is None:
            return math.inf
        return math.ceil(_RATE_MARGIN * self._rate * _count_decades(rtol)) + 1


class NewtonMatrix(NamedTuple):
    """An approximation of the Newton matrix, from which PETSc builds a PC.

    Attributes:
        entries: The entries of the matrix itself, also in the adjoint.
        partition: The distribution of its rows and columns.
        geometry: The fields and the grid of the state.
        user_mat: The user's Mat, whose block size and near null space multigrid uses; or None.
    """

    entries: CooEntries
    partition: Partition
    geometry: StateGeometry
    user_mat: Any = None


@dataclass
class _Instance:
    """One preconditioner.

    Attributes:
        a: The coefficient for which it was built.
        inverse: A PC, or a function.
        budget: Determines when it is rebuilt.
        checksum: The checksum of this rank's entries of its matrix, if it has one.
        has_alternative: Whether another kind of preconditioner can replace it.
        age: The number of linear solves that it has served.
        is_stale: Whether it must be rebuilt before the next solve.
    """

    a: float
    inverse: AssembledPc | InverseOperator
    budget: IterationBudget
    checksum: int | None = None
    has_alternative: bool = False
    age: int = 0
    is_stale: bool = False


def _is_within_ratio(a: float, other: float, max_ratio: float) -> bool:
    return a == other or 1 / max_ratio <= a / other <= max_ratio


class LaggedPreconditioner:
    """Builds and reuses the preconditioners of one function, in one pass. It is collective.

    Args:
        communicator: The ranks of the state.
        options: PETSc's solver options.
        pc_type: The type of the PC, or None to try the default PCs that suit the matrix.
        max_bytes: The memory that the factors of a default PC may take.
        has_fallback: Whether the caller has an alternative if all default PCs are unsuitable.

    Attributes:
        is_exhausted: Whether the caller must switch to its fallback.
    """

    def __init__(
        self,
        communicator: Communicator,
        options: SolverOptions,
        pc_type: str | None,
        max_bytes: float,
        *,
        has_fallback: bool,
    ) -> None:
        self.is_exhausted = False
        self._communicator = communicator
        self._options = options
        self._pc_type = pc_type
        self._is_multigrid_suitable = True
        self._max_bytes = max_bytes
        self._has_fallback = has_fallback
        self._is_transposed = False
        self._cost_factor = 1
        self._solve_count = 0  # The count to which -snes_lag_preconditioner applies.
        # The key is whether `a` is zero, since such stages alternate with the others.
        self._instances: dict[bool, _Instance] = {}
        self._iteration_limit = math.inf

    def make_transposed(self) -> LaggedPreconditioner:
        """Return the preconditioner of the adjoint, which shares the PC of a symmetric matrix."""
        other = copy(self)
        other._is_transposed = True
        other._solve_count = 0
        other._instances = {
            key: replace(instance, budget=copy(instance.budget))
            for key, instance in self._instances.items()
            if isinstance(instance.inverse, AssembledPc)
            and is_symmetric(instance.inverse.matrix, _SYMMETRY_RTOL)
        }
        return other

    def begin_nonlinear_solve(self) -> None:
        """Restart the count of `-snes_lag_preconditioner`, unless it persists."""
        if not self._options.lag_persists:
            self._solve_count = 0

    def request_rebuild(self) -> None:
        """Rebuild before the next solve, unless `-snes_lag_preconditioner` decides that."""
        if self._options.preconditioner_lag is None:
            for instance in self._instances.values():
                instance.is_stale = True

    def prepare_solve(
        self, a: float, rtol: float, build: Callable[[float], NewtonMatrix | InverseOperator]
    ) -> KrylovSetup:
        """Rebuild the preconditioner if that is due, and return the setup of a linear solve.

        Args:
            a: The coefficient of `dR/dy` in the Newton matrix.
            rtol: The relative tolerance of the solve.
            build: Given `a`, returns an approximate Newton matrix or inverse at the current point.
        """
        if self._needs_rebuild(a):
            self._rebuild_instance(a, build)
        self._solve_count += 1
        instance = self._instances[a == 0]
        self._iteration_limit = math.inf
        if instance.age and self._options.preconditioner_lag is None:
            self._iteration_limit = instance.budget.get_limit(rtol)
        elif not instance.age and instance.has_alternative:
            self._iteration_limit = math.ceil(_MAX_DEFAULT_RATE * _count_decades(rtol))
        if isinstance(instance.inverse, AssembledPc):
            return KrylovSetup(instance.inverse, self._iteration_limit)
        return KrylovSetup(None, self._iteration_limit, "the function that linear_solver returned")

    def apply(self, a: float, v: np.ndarray) -> np.ndarray:
        """Apply a preconditioner that is a function. PETSc applies a PC itself."""
        inverse = self._instances[a == 0].inverse
        assert not isinstance(inverse, AssembledPc)
        return inverse(v)

    def record_solve(
        self, a: float, iteration_count: int, rtol: float, *, is_converged: bool
    ) -> bool:
        """Record the result of a solve, and return whether to retry with a new preconditioner."""
        instance = self._instances[a == 0]
        was_fresh = not instance.age
        instance.age += 1
        if is_converged:
            instance.budget.record_solve(iteration_count, rtol)
            return False
        instance.is_stale = True
        if iteration_count < self._iteration_limit:
            return False
        if was_fresh:
            assert isinstance(instance.inverse, AssembledPc)
            self.is_exhausted = instance.inverse.is_factorization
            self._is_multigrid_suitable = False
            del self._instances[a == 0]
        else:
            self._cost_factor *= 2  # A retry repeats earlier solves, so the limit must grow.
        return True

    def _needs_rebuild(self, a: float) -> bool:
        instance = self._instances.get(a == 0)
        if instance is None or instance.is_stale:
            return True
        lag = self._options.preconditioner_lag
        if lag is not None:
            return lag > 0 and self._solve_count % lag == 0
        is_direct = self._options.is_preonly and not self._is_transposed
        is_flexible = isinstance(instance.inverse, AssembledPc) and not is_direct
        max_ratio = _MAX_A_RATIO if is_flexible else _MAX_EXACT_A_RATIO
        return instance.budget.is_exhausted or not _is_within_ratio(a, instance.a, max_ratio)

    def _rebuild_instance(
        self, a: float, build: Callable[[float], NewtonMatrix | InverseOperator]
    ) -> None:
        previous = self._instances.pop(a == 0, None)
        if self._options.preconditioner_lag is not None:
            previous = None
        is_same_a = previous is not None and math.isclose(a, previous.a, rel_tol=1e-12)
        if previous is not None and is_same_a:
            a = previous.a  # The steps of a uniform grid differ by rounding errors.
        result = build(a)
        if not isinstance(result, NewtonMatrix):
            budget = IterationBudget(self._cost_factor * REBUILD_COST)
            self._instances[a == 0] = _Instance(a, result, budget)
            return

        entries = result.entries.select(result.entries.values != 0)
        checksum = 0
        for array in entries:
            checksum = zlib.crc32(array.data, checksum)
        row_length = self._communicator.sum(len(entries.values)) / result.partition.global_size
        if self._communicator.all(previous is not None and previous.checksum == checksum):
            assert previous is not None
            inverse = previous.inverse
            has_alternative = previous.has_alternative
        else:
            previous = None  # Free the old factors before allocating the new ones.
            inverse, has_alternative = self._make_pc(result._replace(entries=entries))
        budget = IterationBudget(self._cost_factor * (REBUILD_COST + math.ceil(row_length)))
        self._instances[a == 0] = _Instance(a, inverse, budget, checksum, has_alternative)

    def _make_pc(self, newton_matrix: NewtonMatrix) -> tuple[AssembledPc, bool]:
        """Return a PC, and whether there is an alternative to it."""
        entries, partition, geometry, user_mat = newton_matrix
        if self._is_transposed:
            entries = entries.transpose()
        block_size = 1 if user_mat is None else user_mat.getBlockSize()
        matrix = assemble_square_matrix(entries, partition, block_size)
        if user_mat is not None and user_mat.getNearNullSpace():
            matrix.setNearNullSpace(user_mat.getNearNullSpace())
        user_options = self._options.pc_options
        if self._pc_type is not None:
            return AssembledPc(matrix, (("pc_type", self._pc_type), *user_options), geometry), False
        multigrid, factorization = select_default_pcs(matrix, partition, self._max_bytes)
        if multigrid and self._is_multigrid_suitable:
            pc = AssembledPc(matrix, multigrid + user_options, geometry)
            if not pc.has_failed:
                return pc, True
        return AssembledPc(matrix, factorization + user_options, geometry), self._has_fallback
