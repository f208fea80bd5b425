"""Newton's method for the slope of one implicit stage."""

import math
from typing import NamedTuple

from torch import Tensor

from pnode._core.layout import Array
from pnode._core.results import FailureReason, SolverError, Stats
from pnode._core.state_vector import ArgumentVectors, StateVector
from pnode._core.types import State
from pnode._implicit.blocks import SingularMatrixError
from pnode._implicit.convergence import ConvergenceMonitor, ConvergenceStatus, NewtonTolerance
from pnode._implicit.linearization import Linearization
from pnode._implicit.preconditioner import KrylovLimitExceeded, Preconditioner
from pnode._implicit.products import Iterate, JacobianProducts
from pnode._implicit.structure import get_first_probe
from pnode._methods.dirk import InitialGuess
from pnode._petsc.snes import KrylovSetup, SnesSolver
from pnode._rhs.base import Evaluator, Tape, TapeMode
from pnode._rhs.functions import CallSignature

_MAX_LINEAR_RESIDUAL = 0.01  # Relative to the Newton residual.


class NewtonStrategy(NamedTuple):
    """The settings of one attempt to solve a stage.

    Attributes:
        max_iterations: The iteration limit, unless `-snes_max_it` overrides it.
        guess: The kind of initial guess that the caller provides.
        always_refresh: Whether every iteration computes a new Jacobian.
        use_line_search: Whether a backtracking line search damps the corrections.
    """

    max_iterations: int
    guess: InitialGuess = InitialGuess.EXTRAPOLATED
    always_refresh: bool = False
    use_line_search: bool = False


class StageEquation(NamedTuple):
    """The equation `R(t, z + a k, k) = 0` for the slope `k`.

    Attributes:
        t: The physical time of the stage.
        z: The explicit part of the stage value.
        a: The coefficient of `k` in the stage value.
        h: The signed step size. If `a` is zero, it converts an error of `k` to an error of `y`.
        tape_mode: The tape mode of the last evaluation, which is at the solution.
    """

    t: float
    z: Array
    a: float
    h: float
    tape_mode: TapeMode


class NewtonSolver:
    """Solves the stages of one function, as the `NonlinearSystem` of PETSc's SNES.

    In each iteration SNES solves a linear system with `precondition` and `apply_jacobian`, passes
    the solution to `accept_correction`, calls `compute_residual` at the new iterate, and then tests
    `is_converged` and `has_diverged`. Convergence is thus known before the last evaluation, and
    only that evaluation records a tape for the backward pass.

    Args:
        evaluator: Evaluates the equation's functions.
        function_index: The index in `evaluator.functions` of the function to solve for.
        preconditioner: The approximate inverse of the Newton matrix.
        tolerance: The accuracy of the stage values.
        snes: Runs the iteration, and provides the work vectors.
        stats: Receives the counts of evaluations and iterations.

    Attributes:
        tape: The tape of the latest evaluation.
        residual_norm: The 2-norm of the latest residual.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        function_index: int,
        preconditioner: Preconditioner,
        tolerance: NewtonTolerance,
        snes: SnesSolver,
        stats: Stats,
    ) -> None:
        self.tape: Tape = None
        self.residual_norm = 0.0
        self._evaluator = evaluator
        self._function_index = function_index
        self._preconditioner = preconditioner
        self._tolerance = tolerance
        self._library = evaluator.layout.array_library
        self._snes = snes
        self._stats = stats
        self._is_residual = evaluator.functions[function_index].signature is CallSignature.RESIDUAL
        self._y, self._k, self._output, *self._work_vectors = snes.work_vectors
        self._arguments: StateVector = self._y
        if self._is_residual:
            self._arguments = ArgumentVectors(self._y, self._k)
        self._linearization: Linearization | None = None
        self._products = JacobianProducts(evaluator, function_index, stats)
        self.begin_step()

    def begin_step(self) -> None:
        """Discard the contraction rate and, unless it is expensive, the Jacobian.

        The step then does not depend on earlier steps, so its recomputation is bitwise equal.
        """
        self._is_jacobian_stale = not self._preconditioner.refresh_cost
        self._contraction_rate: float | None = None

    def solve(
        self, stage: StageEquation, guess: Array, strategy: NewtonStrategy, out: Array
    ) -> FailureReason | None:
        """Solve a stage equation. Every evaluation of f draws the same random numbers.

        Args:
            stage: The equation.
            guess: The initial guess of the slope.
            strategy: The settings of this attempt.
            out: Receives the slope if the iteration converges.

        Returns:
            None on convergence. Otherwise the reason for the failure, after restoring the RNG
            states and buffers that f changed.

        Raises:
            SolverError: If the iteration fails and the result of f is detached from `y`.
        """
        self._stage = stage
        self._strategy = strategy
        self._is_damped = strategy.use_line_search or self._snes.has_line_search
        self._monitor: ConvergenceMonitor | None = None
        if self._is_jacobian_stale or strategy.always_refresh:
            self._status = ConvergenceStatus.REFRESH
        else:
            self._status = ConvergenceStatus.ITERATING
        self._failure: FailureReason | None = None
        self._jacobian_age: int | None = None
        self._snapshot = self._evaluator.side_effects.take_snapshot(exact=True)
        self._has_evaluated = False
        self._exceeded_krylov_limit = False
        self._preconditioner.begin_nonlinear_solve()

        result = self._snes.solve(
            self, guess, strategy.max_iterations, damped=strategy.use_line_search
        )
        self._stats.newton_iterations += result.iterations
        self._stats.linear_iterations += result.linear_iterations
        linearization = self._linearization
        self._linearization = None
        self._products.needs_check = not self.is_converged()
        if self.is_converged():
            assert self._monitor is not None
            out[:] = self._slope
            self._contraction_rate = self._monitor.rate
            return None

        self._evaluator.side_effects.restore(self._snapshot, exact=True)
        self._is_jacobian_stale = True
        self._contraction_rate = None
        if self._exceeded_krylov_limit:  # The next attempt has a better preconditioner.
            return self.solve(stage, guess, strategy, out)
        if self._failure is not None:
            return self._failure
        if linearization is not None and linearization.is_detached():
            raise SolverError(
                f"Newton's method did not converge at t={stage.t:.6g}, because the result of f has "
                "no autograd graph to y. Write f with torch operations, without detach or no_grad.",
                stage.t,
                self._stats,
                reason=FailureReason.NEWTON,
            )
        if self._products.uses_differences:
            return FailureReason.DIFFERENCES
        return FailureReason.KRYLOV if result.has_linear_solve_failed else FailureReason.NEWTON

    def evaluate(self, stage: StageEquation, k: Array, tape_mode: TapeMode) -> Array:
        """Return the residual at the slope `k`, and update `tape` and `residual_norm`."""
        self._library.multiply(k, stage.a, out=self._y.array)
        self._y.array += stage.z
        if self._is_residual:
            self._k.array[:] = k
        self._stats.f_evals += 1
        self.tape = self._evaluator.evaluate(
            stage.t, self._arguments, self._output, tape_mode, self._function_index
        )
        residual = self._output.array if self._is_residual else k - self._output.array
        square = float(self._library.vdot(residual, residual))  # It warns of no overflow.
        self.residual_norm = math.sqrt(self._y.layout.communicator.sum(square))
        return residual

    def sample_slope_jacobian(self, stage: StageEquation, k: Array) -> StateVector:
        """Return a random combination of the rows of `dR/dk`, in a work vector."""
        with self._evaluator.side_effects.preserve_state():
            self.evaluate(stage, k, TapeMode.JACOBIAN)
        linearization = Linearization(
            self._evaluator, self.tape, self._work_vectors, is_residual=True
        )
        probe = get_first_probe(self._y.layout)
        self._output.array[:] = linearization.apply_transpose(0.0, probe)
        self.tape = None
        return self._output

    @property
    def needs_krylov(self) -> bool:
        """Whether the preconditioner alone does not solve the linear system."""
        return not self._preconditioner.is_exact

    def compute_residual(self, k: Array) -> Array | None:
        """Return the residual at the iterate `k`, or None if the iteration has diverged.

        The result of the latest convergence test determines which tape is recorded, and whether
        the preconditioner is refreshed.
        """
        if self.has_diverged():
            return None
        if self._has_evaluated:
            self._evaluator.side_effects.restore(self._snapshot, exact=True)
        self._has_evaluated = True
        self._slope = self._library.asarray(k, copy=True)
        status = self._status
        if status in (ConvergenceStatus.CONVERGED, ConvergenceStatus.LIKELY_CONVERGED):
            previous_norm = self.residual_norm
            residual = self.evaluate(self._stage, k, self._stage.tape_mode)
            if not self.residual_norm < math.inf:
                self._status = ConvergenceStatus.DIVERGED
                self._failure = FailureReason.NAN
                return residual
            assert self._monitor is not None
            # The ratio of the residual norms estimates the contraction rate of this stage.
            if (
                status is ConvergenceStatus.CONVERGED
                or self.residual_norm * self._monitor.error_ratio <= previous_norm
            ):
                self._status = ConvergenceStatus.CONVERGED
                # A line search would find no decrease in a residual that is rounding error.
                return 0 * residual if self._is_damped else residual
            self._status = ConvergenceStatus.ITERATING
            return self.compute_residual(k) if self._needs_products() else residual

        needs_refresh = status is ConvergenceStatus.REFRESH
        needs_linearization = needs_refresh or self._needs_products()
        tape_mode = TapeMode.JACOBIAN if needs_linearization else TapeMode.NONE
        residual = self.evaluate(self._stage, k, tape_mode)
        self._failure = None if self.residual_norm < math.inf else FailureReason.NAN
        if needs_linearization:
            self._linearization = Linearization(
                self._evaluator, self.tape, self._work_vectors, is_residual=self._is_residual
            )
            if needs_refresh and self._failure is None:
                self._preconditioner.refresh(self._linearization, self._stage.a)
                self._is_jacobian_stale = False
                self._jacobian_age = 0
        if self.needs_krylov:
            self._residual = self._library.asarray(residual, copy=True)
        return residual

    def _needs_products(self) -> bool:
        """Return whether PETSc may call `apply_jacobian` at the next iterate."""
        return self._is_damped or self.needs_krylov or self._snes.needs_jacobian_products

    def _get_linearization_point(self) -> tuple[Tensor, State]:
        time = self._evaluator.make_time_tensor(self._stage.t)
        return time, self._y.layout.unflatten(self._y.read())

    def prepare_linear_solve(self, rtol: float) -> KrylovSetup:
        """Update the preconditioner for a linear solve at the current iterate."""
        return self._preconditioner.prepare_solve(
            self._linearization, self._stage.a, rtol, self._get_linearization_point
        )

    def record_linear_solve(self, iteration_count: int, *, is_converged: bool) -> None:
        """Pass the result of that solve to the preconditioner."""
        if self._preconditioner.record_solve(iteration_count, is_converged=is_converged):
            self._exceeded_krylov_limit = True

    def precondition(self, v: Array) -> Array | None:
        """Apply the preconditioner to `v`. A result of None stops the linear solve."""
        try:
            return self._preconditioner.apply(self._stage.a, v)
        except SingularMatrixError:
            self._failure = FailureReason.SINGULAR
        except KrylovLimitExceeded:
            self._exceeded_krylov_limit = True
        return None

    def apply_jacobian(self, v: Array, *, transposed: bool) -> Array:
        """Multiply `v` by the Newton matrix at the current iterate, or by its transpose."""
        assert self._linearization is not None
        if transposed:
            return self._linearization.apply_transpose(self._stage.a, v)
        stage = self._stage
        iterate = Iterate(
            self._linearization, stage.t, stage.z, stage.a, self._slope, self._snapshot
        )
        return self._products.apply(iterate, v)

    def accept_correction(self, k: Array, correction: Array) -> bool:
        """Run the convergence test, and return whether to subtract `correction` from `k`."""
        stage = self._stage
        time_scale = stage.a or stage.h
        state_correction = time_scale * correction
        magnitude = abs(self._y.array - state_correction)
        if not stage.a:  # The stage value does not include the slope.
            magnitude += abs(time_scale * k)
        if self._monitor is None:
            # Only an exact inverse that is refreshed in every step can separate a small component
            # from the rounding error of the large ones.
            tolerance = self._tolerance
            if not self._preconditioner.has_small_exact_blocks:
                tolerance = tolerance._replace(resolve_small_components=False)
            self._monitor = ConvergenceMonitor(
                tolerance,
                self._contraction_rate,
                self._y.layout.communicator,
                is_damped=self._is_damped,
            )
        # A Krylov solver multiplies by the Jacobian at the current iterate.
        jacobian_age = 0 if self.needs_krylov else self._jacobian_age
        status = self._monitor.check_convergence(state_correction, magnitude, jacobian_age)
        if status is ConvergenceStatus.STALLED:
            is_accurate = not self.needs_krylov or self._solves_linear_system(correction)
            status = ConvergenceStatus.CONVERGED if is_accurate else ConvergenceStatus.REFRESH
        needs_refresh = status is ConvergenceStatus.DISCARD or (
            self._strategy.always_refresh and status is ConvergenceStatus.ITERATING
        )
        self._status = ConvergenceStatus.REFRESH if needs_refresh else status
        if self._jacobian_age is not None:
            self._jacobian_age += 1
        return status is not ConvergenceStatus.DISCARD

    def _solves_linear_system(self, correction: Array) -> bool:
        """Check a Krylov solution against its true residual.

        When stiffness approaches 1 / eps, rounding in the Jacobian products corrupts the Krylov
        basis. GMRES then reports convergence for a correction that is wrong in its leading digit.
        """
        max_abs = self._y.layout.communicator.max_abs
        linear_residual = self._residual - self.apply_jacobian(correction, transposed=False)
        return max_abs(linear_residual) <= _MAX_LINEAR_RESIDUAL * max_abs(self._residual)

    def is_converged(self) -> bool:
        """Return whether the current iterate solves the stage equation."""
        return self._status is ConvergenceStatus.CONVERGED and self._failure is None

    def has_diverged(self) -> bool:
        """Return whether the iteration must stop without a solution."""
        return self._status is ConvergenceStatus.DIVERGED
