"""The adjoint of an implicit stage, by the implicit function theorem."""

import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import NamedTuple

from pnode._core.layout import Array
from pnode._core.results import FailureReason, Stats
from pnode._core.state_vector import StateVector
from pnode._implicit.blocks import SingularMatrixError
from pnode._implicit.convergence import TINY
from pnode._implicit.linearization import Linearization
from pnode._implicit.preconditioner import (
    GetLinearizationPoint,
    KrylovLimitExceeded,
    Preconditioner,
)
from pnode._implicit.stage_cache import StageCache
from pnode._implicit.stage_vjp import StageVjp
from pnode._implicit.structure import get_first_probe
from pnode._petsc.snes import SnesSolver
from pnode._rhs.base import Evaluator, Tape
from pnode._rhs.functions import CallSignature

_MAX_CORRECTIONS = 40
# A fresh preconditioner needs about this many corrections; any more are due to its age.
_EXPECTED_CORRECTIONS = 3
# Refinement has stalled if a correction exceeds this fraction of the previous one.
_STALL_RATE = 0.4

# Bounds on the tolerance of the solve, which is otherwise twice the machine epsilon.
_MIN_TOLERANCE = 1e-13
_MAX_TOLERANCE = 1e-3
_REFINEMENT_GMRES_RTOL = 1e-3  # For each correction after the first.
# With an expensive preconditioner, the first correction leaves this residual to the second, which a
# stiff problem needs in any case.
_MIN_FIRST_GMRES_RTOL = _MIN_TOLERANCE / _REFINEMENT_GMRES_RTOL

# A residual is rounding error if it is below this fraction of the terms that cancel in it.
_ROUNDING_EPS_MULTIPLE = 30
_MIN_ROUNDING_FRACTION = 1e-12
_ROUNDING_PROBE_COUNT = 3

# The stiffness check applies to dtypes with at least this machine epsilon, so not to float64.
_MIN_CHECKED_EPS = 1e-10
_MAX_STIFFNESS_ERROR = 3e-5  # Of stiffness * eps**2.
_MIN_STIFFNESS_LIMIT = 100

# In float64, the VJP of a cotangent within this factor of 1 neither overflows nor underflows.
_MAX_SAFE_SCALE = 1e100


class AdjointStage(NamedTuple):
    """An implicit stage in the backward pass.

    Attributes:
        key: Identifies the stage among those of one forward pass.
        tape: The tape of the function's evaluation at the converged stage value.
        a: The coefficient of the slope in the stage value `z + a k`.
        get_point: Returns `t` and `y` for a user-defined preconditioner.
        precedes_slope: Whether the next stage in reverse order is explicit, and so has no solve.
    """

    key: Hashable
    tape: Tape
    a: float
    get_point: GetLinearizationPoint
    precedes_slope: bool


class AdjointSolver:
    """Solves `A^T x = b` for the stages of one function in the backward pass.

    Each solution is checked against the stage's VJP, so neither a PETSc option nor a stale
    factorization can make the gradient wrong.

    Args:
        evaluator: Evaluates the equation's functions and their VJPs.
        apply_vjp: Accumulates the gradients: `evaluator.apply_vjp`, or a replacement.
        function_index: The index in `evaluator.functions` of the function that the stages solve.
        forward_preconditioner: The preconditioner of the forward pass for that function.
        snes: Provides FGMRES and the work vectors.
        stats: Receives the count of linear iterations.
        cache: Shares factorizations with other passes over the same steps, unless it is None.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        apply_vjp: Callable[[Tape, StateVector], float],
        function_index: int,
        forward_preconditioner: Preconditioner,
        snes: SnesSolver,
        stats: Stats,
        cache: StageCache | None,
    ) -> None:
        self._evaluator = evaluator
        self._library = evaluator.layout.array_library
        self._snes = snes
        self._stats = stats
        self._cache = cache
        self._is_residual = evaluator.functions[function_index].signature is CallSignature.RESIDUAL
        self._preconditioner = forward_preconditioner.make_transposed()
        self._max_abs = evaluator.layout.communicator.max_abs
        self._excess_corrections = 0  # Corrections that a fresh preconditioner would have saved.
        self._vjp = StageVjp(apply_vjp, snes.work_vectors[:2], is_residual=self._is_residual)
        self._apply_vjp = apply_vjp
        self._has_precise_vjp = (
            evaluator.get_eps() < _MIN_CHECKED_EPS and apply_vjp == evaluator.apply_vjp
        )

    def reverse_stage(self, stage: AdjointStage, cotangent: StateVector) -> FailureReason | float:
        """Replace the cotangent of a stage's slope with that of `z`, and accumulate its VJP.

        The cotangent of `z` is computed from the solution of the linear system. The function's
        VJP would give it too, but would multiply the rounding error of the solve by the stiffness,
        and each earlier stage would do so again.

        Returns:
            The gradient with respect to `t`, or the reason for a failure.
        """
        a = stage.a
        # Without normalization, a decayed cotangent would underflow in float32.
        scale = self._max_abs(cotangent.array)
        if not 0 < scale < math.inf:
            # An overflow, as from loss scaling, propagates as it does in backpropagation.
            return self._apply_vjp(stage.tape, cotangent)
        linearization = Linearization(
            self._evaluator, stage.tape, self._snes.work_vectors[3:], is_residual=self._is_residual
        )
        if stage.precedes_slope and self._is_too_stiff(linearization, a):
            return FailureReason.PRECISION
        b = cotangent.array / scale
        vjp = self._vjp
        is_precise = self._has_precise_vjp and 1 / _MAX_SAFE_SCALE < scale < _MAX_SAFE_SCALE
        vjp.begin_stage(stage.tape, scale, is_precise=is_precise)
        solution = self._solve_transposed(stage, linearization, b)
        if isinstance(solution, FailureReason):
            is_finite = self._max_abs(linearization.apply_transpose(a, b)) < math.inf
            return solution if is_finite else FailureReason.NO_DERIVATIVE
        vjp.accumulate_solution(solution)
        if not a:
            cotangent.array[:] = vjp.y_grad
            return vjp.time_grad
        if not self._is_residual:
            slope_term = solution  # (dR/dk)^T x, where dR/dk is the identity for an explicit ODE.
        elif is_precise:
            slope_term = vjp.get_slope_term()
        else:
            slope_term = linearization.apply_transpose(0.0, solution)
        cotangent.array[:] = (slope_term - b) * (scale / a)
        return vjp.time_grad

    def _is_too_stiff(self, linearization: Linearization, a: float) -> bool:
        """Return whether the VJP of an explicit stage would be inaccurate at this stiffness.

        The error of that VJP is about `eps * stiffness`. The solves of earlier stages damp it
        only to within another factor of `eps`.
        """
        layout = self._evaluator.layout
        if layout.eps < _MIN_CHECKED_EPS:
            return False
        probe = get_first_probe(layout)
        slope_term = linearization.apply_transpose(0.0, probe) if self._is_residual else probe
        product_norm = self._max_abs(linearization.apply_transpose(a, probe))
        max_stiffness = max(_MAX_STIFFNESS_ERROR / layout.eps**2, _MIN_STIFFNESS_LIMIT)
        return bool(product_norm > max_stiffness * self._max_abs(slope_term) > 0)

    def _solve_transposed(
        self, stage: AdjointStage, linearization: Linearization, b: Array
    ) -> Array | FailureReason:
        """Solve `A^T x = b`, with the cheapest preconditioner that works."""
        cache = self._cache
        cached = None if cache is None else cache.get_preconditioner(stage.key)
        preconditioner = cached or self._preconditioner
        result: Array | FailureReason = FailureReason.SINGULAR
        if cached is not None or preconditioner.update_small_blocks(linearization):
            with suppress(SingularMatrixError):
                result = self._refine_solution(
                    stage, linearization, preconditioner, b, is_fresh=True
                )
        if isinstance(result, FailureReason):
            preconditioner = self._preconditioner
            result = self._solve_with_refresh(stage, linearization, b)
        if cache is not None and cached is None and preconditioner.has_small_exact_blocks:
            cache.store_preconditioner(stage.key, preconditioner)
        return result

    def _solve_with_refresh(
        self, stage: AdjointStage, linearization: Linearization, b: Array
    ) -> Array | FailureReason:
        """Solve `A^T x = b`, refreshing the preconditioner if it is stale or the solve fails."""
        preconditioner = self._preconditioner
        refresh_cost = preconditioner.refresh_cost
        is_stale = not refresh_cost or self._excess_corrections > refresh_cost
        refresh_flags = (True,) if is_stale else (False, True)
        for needs_refresh in refresh_flags:
            if needs_refresh:
                preconditioner.refresh(linearization, stage.a)
                self._excess_corrections = 0
            try:
                result = self._refine_solution(
                    stage, linearization, preconditioner, b, is_fresh=needs_refresh
                )
            except SingularMatrixError:
                result = FailureReason.SINGULAR
            except KrylovLimitExceeded:
                return self._solve_with_refresh(stage, linearization, b)
            if not isinstance(result, FailureReason):
                break
        return result

    def _refine_solution(
        self,
        stage: AdjointStage,
        linearization: Linearization,
        preconditioner: Preconditioner,
        b: Array,
        *,
        is_fresh: bool,
    ) -> Array | FailureReason:
        """Run iterative refinement until the true residual or the correction is small.

        The residual estimate of GMRES is not sufficient: on a stiff float32 problem it hides
        errors of 10%.

        Args:
            stage: The stage whose Newton matrix is `A`.
            linearization: Provides the products with `A^T`.
            preconditioner: An approximate inverse of `A^T`.
            b: The right-hand side, whose largest magnitude is 1.
            is_fresh: Whether the preconditioner was built from `linearization`.
        """
        a = stage.a
        is_direct = is_fresh and preconditioner.is_exact
        eps = self._evaluator.layout.eps
        tolerance = max(_MIN_TOLERANCE, min(2 * eps, _MAX_TOLERANCE))
        first_rtol = tolerance
        if preconditioner.refresh_cost:
            first_rtol = max(tolerance, _MIN_FIRST_GMRES_RTOL)
        x = residual = b
        previous_norm = math.inf
        for iteration in range(_MAX_CORRECTIONS):
            rtol = _REFINEMENT_GMRES_RTOL if iteration else first_rtol
            correction, is_solved = self._compute_correction(
                stage, linearization, preconditioner, residual, rtol
            )
            x = x + correction if iteration else correction
            correction_norm = self._max_abs(correction)
            if not correction_norm < math.inf:
                return FailureReason.SINGULAR
            if iteration:
                if iteration >= _EXPECTED_CORRECTIONS:
                    self._excess_corrections += 1
                error = correction_norm / (self._max_abs(x) + TINY)
                rate = correction_norm / (previous_norm + TINY)
                # A small correction that has stopped shrinking is the rounding error of the VJP.
                is_stalled = rate > _STALL_RATE
                is_converged = error <= eps ** (1 / 3) and (is_stalled or error * rate <= tolerance)
                # An inexact preconditioner can give a small correction for a large residual.
                if is_converged and (
                    is_direct or self._is_rounding_error(linearization, a, x, residual)
                ):
                    return x
                if is_stalled or not correction_norm:
                    if is_solved and correction_norm:
                        return FailureReason.PRECISION
                    return FailureReason.KRYLOV
            if is_direct and not iteration and self._vjp.is_precise:
                # This is usually the solution, so one VJP both checks it and gives the gradients.
                self._vjp.accumulate_solution(x)
                residual = b - self._vjp.get_product(a)
            else:
                residual = b - linearization.apply_transpose(a, x)
            previous_norm = correction_norm
            if self._max_abs(residual) <= tolerance:
                return x
            if is_direct and not preconditioner.check_structure(linearization):
                break
        return FailureReason.KRYLOV

    def _compute_correction(
        self,
        stage: AdjointStage,
        linearization: Linearization,
        preconditioner: Preconditioner,
        residual: Array,
        rtol: float,
    ) -> tuple[Array, bool]:
        """Return the solution of `A^T x = residual`, and whether the solver reached `rtol`.

        Raises:
            KrylovLimitExceeded: The solve must be repeated with a better preconditioner.
        """
        a = stage.a
        setup = preconditioner.prepare_solve(linearization, a, rtol, stage.get_point)
        if preconditioner.is_exact:
            correction = preconditioner.apply(a, residual)
            self._stats.linear_iterations += 1
            return correction, True
        correction, iteration_count, is_solved = self._snes.solve_gmres(
            residual,
            lambda v: linearization.apply_transpose(a, v),
            lambda v: preconditioner.apply(a, v),
            setup,
            rtol,
        )
        self._stats.linear_iterations += iteration_count
        if preconditioner.record_solve(iteration_count, is_converged=is_solved):
            raise KrylovLimitExceeded
        return correction, is_solved

    def _is_rounding_error(
        self, linearization: Linearization, a: float, x: Array, residual: Array
    ) -> bool:
        """Return whether cancellation in the product `A^T x` can explain `residual`."""
        layout = self._evaluator.layout
        fraction = max(_ROUNDING_EPS_MULTIPLE * layout.eps, _MIN_ROUNDING_FRACTION)
        min_term_size = self._max_abs(residual) / fraction
        # Random factors on x prevent the cancellation and so expose the size of the terms. One
        # set of factors may fail to do so by chance.
        probe = get_first_probe(layout)
        for shift in range(_ROUNDING_PROBE_COUNT):
            product = linearization.apply_transpose(a, x * self._library.roll(probe, shift))
            if min_term_size <= self._max_abs(product):
                return True
        return False
