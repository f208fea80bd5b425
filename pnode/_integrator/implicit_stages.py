"""The stages of an implicit method, and their adjoints.

PETSc sees an explicit tableau. For stage i it passes z, the step's start plus the earlier slopes'
terms, and the callback solves k = f(t, z + h * diagonal[i] * k) for the slope k.
"""

import math
from collections.abc import Callable

from torch import Tensor

from pnode._core.results import FailureReason, SolverError
from pnode._core.state_vector import StateVector
from pnode._core.types import State
from pnode._implicit.adjoint import AdjointSolver, AdjointStage
from pnode._implicit.newton import NewtonSolver, NewtonStrategy, StageEquation
from pnode._implicit.projection import COUPLED_VARIABLES_HINT, is_zero_on_algebraic_variables
from pnode._implicit.stage_cache import StageCache
from pnode._integrator.algebraic_error import subtract_algebraic_component
from pnode._integrator.problem import Problem
from pnode._integrator.stages import Slope, StageSolver
from pnode._methods.dirk import InitialGuess, get_predictors
from pnode._methods.step_interval import StepInterval
from pnode._methods.tableau import StageKind
from pnode._petsc.ts import Stepper
from pnode._rhs.base import Tape, TapeMode
from pnode._rhs.captures.side_effects import Snapshot
from pnode._rhs.functions import CallSignature

# Newton's method tries these strategies in order. An adaptive solve can retry with a smaller step.
# A fixed step cannot, and has no error estimate to reveal that an extrapolated guess led to
# another root.
_ADAPTIVE_STRATEGIES = (NewtonStrategy(12),)
_FIXED_STEP_STRATEGIES = (
    NewtonStrategy(25, InitialGuess.START),
    NewtonStrategy(50, InitialGuess.START, always_refresh=True),
    NewtonStrategy(50, InitialGuess.START, always_refresh=True, use_line_search=True),
)
# A residual may be strongly nonlinear in the slope.
_RESIDUAL_STRATEGIES = (NewtonStrategy(12, InitialGuess.SLOPE, always_refresh=True),)
# An arbitrary nonzero guess, for a Jacobian that is singular at a slope of zero, as for y'|y'|.
_NONZERO_SLOPE = math.e / 4

REMEDIES = {
    FailureReason.NEWTON: (
        "Take smaller steps, list the jumps of f, or check that a solution exists"
    ),
    FailureReason.KRYLOV: 'Take smaller steps, or use linear_solver="dense" or a preconditioner',
    FailureReason.DIFFERENCES: (
        'Write the custom backward with torch operators, use linear_solver="dense", or take '
        "smaller steps"
    ),
    FailureReason.SINGULAR: (
        "If the equation is a DAE, its index is above 1 here: differentiate the constraint until "
        "it determines the algebraic variables. Otherwise change the step size. "
        + COUPLED_VARIABLES_HINT
    ),
    FailureReason.PRECISION: "Use float64, or take smaller steps",
    FailureReason.NAN: "Take smaller steps, or clamp the arguments of f's roots and logarithms",
    FailureReason.NO_DERIVATIVE: "Keep the arguments of f's roots and norms away from zero",
}


def make_stage_solver(problem: Problem, stepper: Stepper, *, takes_snapshots: bool) -> StageSolver:
    """Return the stage solver for the stepper's method."""
    solver_type = ImplicitStageSolver if stepper.tableau.is_implicit else StageSolver
    return solver_type(problem, stepper, takes_snapshots=takes_snapshots)


def _is_implicit_stage(problem: Problem, stage_index: int) -> bool:
    function = problem.evaluator.functions[problem.stage_functions[stage_index]]
    has_diagonal = bool(problem.config.tableau.diagonal[stage_index])
    return has_diagonal or function.signature is CallSignature.RESIDUAL


class ImplicitStageSolver(StageSolver):
    """Solves each stage by Newton's method. After a `failure`, the remaining slopes are zero."""

    def __init__(self, problem: Problem, stepper: Stepper, *, takes_snapshots: bool) -> None:
        super().__init__(problem, stepper, takes_snapshots=takes_snapshots)
        evaluator = problem.evaluator
        tolerance = problem.config.get_newton_tolerance(stepper.layout)
        self._newton_solvers = {
            function_index: NewtonSolver(
                evaluator, function_index, preconditioner, tolerance, stepper.snes, problem.stats
            )
            for function_index, preconditioner in problem.preconditioners.items()
        }
        self._strategies: tuple[NewtonStrategy, ...] = ()
        if problem.config.adaptive:
            self._strategies += _ADAPTIVE_STRATEGIES
        has_known_steps = problem.time_grid.step_count is not None or problem.is_batched
        if not problem.config.adaptive or has_known_steps:
            self._strategies += _FIXED_STEP_STRATEGIES
        if evaluator.functions[0].signature is CallSignature.RESIDUAL:
            self._strategies += _RESIDUAL_STRATEGIES
        self._predictors = get_predictors(stepper.tableau)

    def prepare_step(
        self,
        interval: StepInterval,
        first_slope: Slope | None,
        *,
        restore_after_first: Snapshot | None = None,
        snapshots_after_first: bool = False,
        skips_end_slope: bool = False,
    ) -> None:
        """Install the stage callback. No slope is reused, so only `interval` matters."""
        self.begin_step(interval)
        self.tapes = []
        self.failure = None
        self.residual_norm = 0.0
        for newton_solver in self._newton_solvers.values():
            newton_solver.begin_step()

        def solve_stage(index: int, z: StateVector, out: StateVector) -> None:
            if index == 0:
                self.first_slope = Slope(out, None, self._take_snapshot())
            self.tapes.append(None if self.failure else self._solve_stage(index, interval, z, out))
            if self.failure:
                out.flat.zero_()

        self.stepper.prepare_step(interval.start, interval.size, solve_stage)

    def _solve_stage(
        self, index: int, interval: StepInterval, z: StateVector, out: StateVector
    ) -> Tape:
        function_index = self._problem.stage_functions[index]
        newton_solver = self._newton_solvers.get(function_index)
        if newton_solver is None or not _is_implicit_stage(self._problem, index):
            return self.evaluate(interval, self._nodes[index], z, out, function_index)

        # Newton's method works with physical times and slopes.
        h = self._sign * interval.size
        t = self._enter_stage(interval, self._nodes[index])
        diagonal = self.stepper.tableau.diagonal[index]
        equation = StageEquation(t, z.array, h * diagonal, h, self.tape_mode)
        if self.has_stored_slopes:
            newton_solver.evaluate(equation, self._sign * out.array, self.tape_mode)
        else:
            self.failure = self._try_strategies(newton_solver, equation, index, out)
            if self.failure:
                return None
            if self._sign < 0:
                out.negate()
        self.residual_norm = max(self.residual_norm, newton_solver.residual_norm)
        tape = newton_solver.tape
        newton_solver.tape = None
        return tape

    def _try_strategies(
        self, newton_solver: NewtonSolver, equation: StageEquation, index: int, out: StateVector
    ) -> FailureReason | None:
        """Write the stage's slope to `out`, or return why the last strategy failed."""
        failure = None
        was_singular = False
        # Without a diagonal term, a smaller step would not make the equation easier.
        for strategy in self._strategies if equation.a else _FIXED_STEP_STRATEGIES:
            guess = self.stepper.combine_slopes(self._predictors[index][strategy.guess])
            if was_singular and not equation.a:
                guess.flat.fill_(self._sign * _NONZERO_SLOPE)
                projectors = self._problem.algebraic_projectors or [False] * len(guess.leaves)
                subtract_algebraic_component(projectors, guess)
            failure = newton_solver.solve(equation, self._sign * guess.array, strategy, out.array)
            if failure is None:
                break
            was_singular |= failure is FailureReason.SINGULAR
        return failure

    def have_algebraic_variables_changed(self, interval: StepInterval) -> bool:
        """Return whether the residual now depends on the derivative of an algebraic variable."""
        projectors = self._problem.algebraic_projectors
        assert projectors is not None
        stepper = self.stepper
        at_end = StageEquation(
            interval.get_time(1), stepper.state.array, 0.0, 0.0, TapeMode.JACOBIAN
        )
        newton_solver = self._newton_solvers[self._problem.stage_functions[-1]]
        row = newton_solver.sample_slope_jacobian(at_end, self._sign * stepper.slopes[-1].array)
        return not row.layout.communicator.all(
            is_zero_on_algebraic_variables(row.leaves, projectors, row.layout.eps)
        )


class ImplicitStageAdjoint:
    """Differentiates through the stage solves, given `apply_vjp` for the stages' functions."""

    def __init__(
        self,
        problem: Problem,
        stepper: Stepper,
        apply_vjp: Callable[[Tape, StateVector], float],
        cache: StageCache | None = None,
    ) -> None:
        self._problem = problem
        self._apply_function_vjp = apply_vjp
        kinds = stepper.tableau.stage_kinds
        # The implicit stage that follows an explicit first stage of the same function, if any.
        self._first_implicit_index = None
        if kinds[0] is StageKind.SLOPE and StageKind.IMPLICIT in kinds:
            self._first_implicit_index = kinds.index(StageKind.IMPLICIT)
        self._adjoint_solvers = {
            function_index: AdjointSolver(
                problem.evaluator,
                apply_vjp,
                function_index,
                preconditioner,
                stepper.snes,
                problem.stats,
                cache,
            )
            for function_index, preconditioner in problem.preconditioners.items()
        }

    def apply_vjp(
        self,
        interval: StepInterval,
        stage_index: int,
        tape: Tape,
        cotangent: StateVector,
        end_state: Tensor | None,
    ) -> float:
        """Replace the cotangent of a stage's slope with that of z, and return that of t.

        `end_state` is the point at which a user's preconditioner is evaluated.

        Raises:
            SolverError: The transposed linear system could not be solved accurately.
        """
        problem = self._problem
        if not _is_implicit_stage(problem, stage_index):
            return self._apply_function_vjp(tape, cotangent)
        t = interval.get_time(1)

        def get_linearization_point() -> tuple[Tensor, State]:
            layout = problem.evaluator.layout
            state = layout.unflatten(StateVector(layout, end_state).read())
            return layout.make_time_tensor(t), state

        a = problem.time_grid.sign * interval.size * problem.config.tableau.diagonal[stage_index]
        stage = AdjointStage(
            (interval.start, stage_index),
            tape,
            a,
            get_linearization_point,
            precedes_slope=stage_index == self._first_implicit_index,
        )
        solver = self._adjoint_solvers[problem.stage_functions[stage_index]]
        result = solver.reverse_stage(stage, cotangent)
        if isinstance(result, FailureReason):
            raise SolverError(
                f"The backward pass stopped at t={t:.6g}: {result.value}, so the gradient would "
                f"be wrong. {REMEDIES[result]}.",
                t,
                problem.stats,
                reason=result,
            )
        return result
