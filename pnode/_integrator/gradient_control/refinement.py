"""The entry points of a backward pass that controls its error, and the loop that subdivides."""

import math
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

import numpy as np
from torch import Tensor

from pnode._core.results import SolverError, Stats
from pnode._integrator.adjoint import Vjp, run_adjoint
from pnode._integrator.gradient_control.backward_pass import (
    BackwardPass,
    BackwardRequest,
    EstimatedPass,
)
from pnode._integrator.gradient_control.parameter_error import compute_norm
from pnode._integrator.gradient_control.regrid import run_on_grid
from pnode._integrator.gradient_control.tolerance import (
    MAX_TOLERANCE,
    GradientTolerance,
    ToleranceLevel,
)
from pnode._integrator.problem import Problem
from pnode._integrator.time_grid import TimeGrid
from pnode._integrator.trajectory.trajectory import Trajectory
from pnode._integrator.views import view_backward_pass

_MAX_PASSES = 24
_MAX_OVERFLOW_PASSES = 3  # A gradient that is still not finite then has another cause.
_MIN_OVERFLOW_GROWTH = 2  # An adjoint that overflows has grown by more in some earlier step.
_HALF_PRECISION_EPS = 1e-4  # Only half-precision dtypes have a larger machine epsilon.

# An explicit method's global estimate is of a lower order, and mostly far above the true error.
_EXPLICIT_BOUND_FACTOR = 3.0
# At a steady state, explicit steps leave y0 a gradient of about `rtol` times the adjoint's peak.
_Y0_FLOOR_RTOL_MULTIPLE = 10
_MAX_Y0_FLOOR = 1e-3
UNSTABLE_ERROR = 30.0  # A local estimate that no stable step reaches, even in a chaotic solve.

_MAX_DRIFT = 0.5  # Of the refined solution from the original, relative to its size.
_DRIFT_FLOOR_ATOL_MULTIPLE = 1e3  # That size counts as at least this multiple of `atol`.

# The factors by which a subdivision must reduce the global estimate, unless it has stagnated.
_MIN_LOCAL_REDUCTION = 2
_MIN_UNIFORM_REDUCTION = 1.5
_MAX_ROUNDING_AMPLIFICATION = 1e5  # A stagnating error below this many eps is due to rounding.

type Gradients = list[Tensor | None]
# Yields the offsets of each solve that it needs, and receives the backward pass of that solve.
type PassRequests[Result] = Generator[np.ndarray, EstimatedPass, Result]


def run_checked_adjoint(
    problem: Problem, trajectory: Trajectory, request: BackwardRequest, apply_vjp: Vjp | None = None
) -> tuple[Gradients, BackwardPass | None]:
    """Run one backward pass, with local error estimates if the solve refines its gradient.

    Returns:
        The result of `run_adjoint`, and the pass if its local estimates do not suffice.
    """
    if not problem.config.refines_gradient:
        gradients = run_adjoint(
            problem,
            trajectory,
            request.cotangents,
            retain_graph=request.retain_graph,
            needs_parameter_grads=request.needs_parameter_grads,
            apply_vjp=apply_vjp,
        )
        return gradients, None
    backward_pass = BackwardPass(problem, trajectory, request, apply_vjp)
    return backward_pass.gradients, None if backward_pass.is_trusted else backward_pass


def run_controlled_adjoint(
    problem: Problem, trajectory: Trajectory, request: BackwardRequest, apply_vjp: Vjp | None = None
) -> Gradients:
    """Return the result of `run_adjoint`, from subdivided steps if the original ones are too long.

    Raises:
        SolverError: The gradient needs more than `max_steps`, or f cannot be evaluated again.
    """
    if problem.run_controlled_adjoint is not None and problem.config.refines_gradient:
        assert apply_vjp is None, "Only a second derivative replaces the VJP."
        gradients, failed_pass = problem.run_controlled_adjoint(problem, trajectory, request), None
    else:
        gradients, failed_pass = run_checked_adjoint(problem, trajectory, request, apply_vjp)
    if failed_pass is not None and has_finite_cotangents(problem, request):
        gradients = Refinement(problem, trajectory, request, failed_pass).compute_gradients()
    view_backward_pass(problem, gradients)
    return gradients


def has_finite_cotangents(problem: Problem, request: BackwardRequest) -> bool:
    """Return False for an overflow, as of a scaled loss, which is propagated without refinement."""
    is_finite = all(x is None or x.isfinite().all() for x in request.cotangents)
    return problem.evaluator.layout.communicator.all(is_finite)


def get_first_pass_limits(tolerance: GradientTolerance) -> tuple[float, float]:
    """Return the largest global estimate that needs no subdivision, and its `y0_floor`."""
    bound = tolerance.get_global_bound(ToleranceLevel.DETECT)
    if tolerance.tableau.is_implicit:
        return bound, 0.0
    y0_floor = min(_Y0_FLOOR_RTOL_MULTIPLE * tolerance.rtol, _MAX_Y0_FLOOR)
    return _EXPLICIT_BOUND_FACTOR * bound, y0_floor


def resume_requests(
    requests: PassRequests[EstimatedPass], backward_pass: EstimatedPass | None
) -> np.ndarray | EstimatedPass:
    """Deliver the pass that was requested last. Return the next offsets, or the selected pass."""
    try:
        return next(requests) if backward_pass is None else requests.send(backward_pass)
    except StopIteration as stop:
        selected: EstimatedPass = stop.value
        return selected


class _Iterate(NamedTuple):
    """A backward pass, and the estimate of its global error."""

    backward_pass: EstimatedPass
    error: float


class Refinement:
    """Decides which gradients to return for a solve whose `first_pass` is not trusted."""

    def __init__(
        self,
        problem: Problem,
        trajectory: Trajectory,
        request: BackwardRequest,
        first_pass: EstimatedPass,
    ) -> None:
        self._problem = problem
        self._trajectory = trajectory
        self._request = request
        self._first_pass = first_pass
        self._communicator = problem.evaluator.layout.communicator
        self._tolerance = first_pass.planner.tolerance
        self._bound = self._tolerance.get_global_bound(ToleranceLevel.DETECT)
        self._strict_bound = self._tolerance.get_global_bound(ToleranceLevel.ACCEPT)

    def compute_gradients(self) -> Gradients:
        """Return the first pass's gradients, unless subdivision is possible and changes them."""
        requests = self.select_pass()
        result = resume_requests(requests, None)
        while isinstance(result, np.ndarray):
            time_grid = self._problem.time_grid.with_steps(result)
            with self.solve_and_reverse(time_grid, result) as backward_pass:
                result = resume_requests(requests, backward_pass)
        return result.gradients

    def select_pass(self) -> PassRequests[EstimatedPass]:
        """Return the pass that `compute_gradients` needs, and leave the solves to the caller."""
        first_pass = self._first_pass
        if self._is_random() and not self._is_unstable():
            return first_pass
        if not (self._is_finite(first_pass) or self._may_have_overflowed()):
            return first_pass  # The derivative of f itself is not finite.

        max_error, y0_floor = get_first_pass_limits(self._tolerance)
        error = self._estimate_error(first_pass, y0_floor)
        if error <= max_error:
            return first_pass

        if self._is_random() or not self._prepare_subdivision():
            self._check_stability(
                error,
                cause="f draws random numbers or a callback changes it",
                remedy='Set max_step or step_size, or use method="stiff"',
            )
            return first_pass
        last_pass = yield from self._subdivide_until_converged(_Iterate(first_pass, error))
        if last_pass is None:
            self._check_stability(
                error,
                cause="shorter steps give an entirely different solution",
                remedy="If the equation is chaotic, tighten rtol and atol or shorten the interval",
            )
            return first_pass

        if last_pass.measure_change(first_pass) <= self._strict_bound:
            return first_pass  # Both estimates were too pessimistic.
        substep_counts = np.diff(last_pass.offsets.searchsorted(first_pass.offsets))
        self._problem.stats.refined_steps += int((substep_counts > 1).sum())
        return last_pass

    def _subdivide_until_converged(self, current: _Iterate) -> PassRequests[EstimatedPass | None]:
        """Return the first pass that is accurate, or that no subdivision makes finite.

        A subdivision is local, of the steps whose estimates fail, or uniform, of all steps.

        Returns:
            That pass, or None if the solution drifts from the one that the cotangents belong to.
        """
        level = ToleranceLevel.TARGET
        is_uniform = current.backward_pass.planner.is_within(level)
        overflow_count = 0
        for _ in range(_MAX_PASSES):
            previous = current
            offsets = self._plan_offsets(previous, level, is_uniform=is_uniform)
            if offsets is None:
                return previous.backward_pass
            backward_pass = yield offsets
            current = _Iterate(backward_pass, self._estimate_error(backward_pass))
            if self._has_drifted(backward_pass):
                return None
            if not self._is_finite(backward_pass):
                if not _has_overflow_receded(previous.backward_pass, backward_pass):
                    overflow_count += 1
                is_done = overflow_count == _MAX_OVERFLOW_PASSES
            else:
                is_done = self._has_converged(previous, current) or (
                    is_uniform and self._has_halving_converged(previous, current)
                )
            if is_done:
                return backward_pass
            level = ToleranceLevel.ACCEPT
            is_uniform = self._needs_uniform_subdivision(previous, current)
        self._fail(current.backward_pass, f"is still unresolved after {_MAX_PASSES} subdivisions")

    def _plan_offsets(
        self, iterate: _Iterate, level: ToleranceLevel, *, is_uniform: bool
    ) -> np.ndarray | None:
        """Return a finer grid, or None if there is none and `iterate` is acceptable without it."""
        backward_pass, error = iterate
        offsets = backward_pass.planner.subdivide_steps(level, is_uniform=is_uniform)
        if offsets is not None:
            if not np.array_equal(offsets, backward_pass.offsets):
                return offsets
            if error <= self._bound:
                return None
        if is_uniform and backward_pass.planner.is_within(ToleranceLevel.DETECT):
            return None  # Only the comparison with halved steps is impossible.
        max_steps = self._problem.config.max_steps
        self._fail(backward_pass, f"needs more than max_steps={max_steps:,} steps")

    def _has_converged(self, previous: _Iterate, current: _Iterate) -> bool:
        """Return whether the estimates of `current`, or its change from `previous`, are small."""
        backward_pass, error = current
        if error <= self._strict_bound:
            return True
        if backward_pass.must_resolve_decay:
            return backward_pass.planner.is_within(ToleranceLevel.ACCEPT)
        is_plausible = error <= self._bound or not backward_pass.has_global_estimate
        if is_plausible and self._measure_change(previous, current) <= self._strict_bound:
            return True
        # Estimates saturate for unresolved steps, and then request too few substeps.
        is_plan_reliable = (
            previous.error < MAX_TOLERANCE and previous.backward_pass.planner.can_reach_target()
        )
        level = ToleranceLevel.DETECT if is_plan_reliable else ToleranceLevel.ACCEPT
        return error <= self._bound and backward_pass.planner.is_within(level)

    def _has_halving_converged(self, previous: _Iterate, current: _Iterate) -> bool:
        """Return whether a uniform subdivision left only rounding errors or a small change."""
        rounding_limit = min(_MAX_ROUNDING_AMPLIFICATION * current.backward_pass.eps, MAX_TOLERANCE)
        is_rounding = previous.error / _MIN_UNIFORM_REDUCTION < current.error < rounding_limit
        return is_rounding or self._measure_change(previous, current) <= self._bound

    def _needs_uniform_subdivision(self, previous: _Iterate, current: _Iterate) -> bool:
        """Return whether the global error has a cause that the local estimates do not locate.

        They miss errors that are small where they arise, and are amplified later.
        """
        is_stagnant = previous.error / _MIN_LOCAL_REDUCTION < current.error < MAX_TOLERANCE
        is_resolved = current.backward_pass.planner.is_within(ToleranceLevel.DETECT)
        return current.error > self._bound and (is_stagnant or is_resolved)

    @staticmethod
    def _measure_change(previous: _Iterate, current: _Iterate) -> float:
        return current.backward_pass.measure_change(previous.backward_pass)

    @contextmanager
    def solve_and_reverse(self, time_grid: TimeGrid, offsets: np.ndarray) -> Iterator[BackwardPass]:
        """Solve again with steps between `offsets`, and provide the backward pass of that solve."""
        original = self._problem
        problem = original.rebuild(time_grid, Stats())
        trajectory = Trajectory(problem)
        try:
            run_on_grid(problem, trajectory, self._trajectory, offsets)
            if self._communicator.any(problem.evaluator.has_reached_new_parameters()):
                self._fail(
                    self._first_pass,
                    "needs shorter steps, and with those f uses a tensor that the original steps "
                    "never reached, which therefore cannot receive its gradient",
                    "List the times at which f switches tensors in jumps=, or set max_step",
                )
            yield BackwardPass(problem, trajectory, self._request)
        finally:
            trajectory.close()
            original.stats.add_work(problem.stats)
            original.stats.recomputed_steps += problem.stats.steps + problem.stats.recomputed_steps

    def _estimate_error(self, backward_pass: EstimatedPass, y0_floor: float = 0.0) -> float:
        """Return the global estimate. If there is none, return the bound or infinity instead."""
        if not self._is_finite(backward_pass):
            return math.inf
        if backward_pass.has_global_estimate:
            return backward_pass.estimate_global_error(y0_floor)
        return self._bound if backward_pass.planner.is_within(ToleranceLevel.DETECT) else math.inf

    def _prepare_subdivision(self) -> bool:
        """Free the original solve's graphs, and return whether substeps would see the same f."""
        try:
            self._trajectory.drop_graphs()  # Raises if a recomputation would differ.
        except SolverError:
            if self._trajectory.get_callback_snapshots():
                return False
            self._fail(
                self._first_pass,
                "needs shorter steps, and f no longer returns what it did in the forward pass",
                "Do not change what f reads, such as a NumPy array, before backward",
            )
        return not self._is_random()  # The recomputation may have revealed random numbers.

    def _check_stability(self, error: float, *, cause: str, remedy: str) -> None:
        """Raise if the first pass, whose steps cannot be subdivided for `cause`, is meaningless."""
        if self._is_unstable() and error > MAX_TOLERANCE:
            reason = f"is unresolved, and its steps cannot be subdivided, because {cause}"
            self._fail(self._first_pass, reason, remedy)

    def _is_unstable(self) -> bool:
        return bool((self._first_pass.planner.errors.adjoint > UNSTABLE_ERROR).any())

    def _is_random(self) -> bool:
        return self._communicator.any(
            self._problem.evaluator.side_effects.has_consumed_random_numbers()
        )

    def _is_finite(self, backward_pass: EstimatedPass) -> bool:
        """Return whether all requested gradients are finite on all ranks."""
        start = 0 if self._request.needs_y0 else len(self._problem.evaluator.layout.leaves)
        gradients = (x for x in backward_pass.gradients[start:] if x is not None)
        return self._communicator.all(all(math.isfinite(compute_norm(x)) for x in gradients))

    def _may_have_overflowed(self) -> bool:
        """Return whether instability can explain a first pass that is not finite.

        A single step overflows float32 or float64 only if it needs far more than `max_steps`.
        """
        growth = self._first_pass.planner.errors.growth
        has_grown = (np.isfinite(growth) & (growth > _MIN_OVERFLOW_GROWTH)).any()
        return bool(has_grown) or self._first_pass.eps > _HALF_PRECISION_EPS

    def _has_drifted(self, backward_pass: EstimatedPass) -> bool:
        """Return whether a refined solution departs from the original at their common times."""
        first_pass = self._first_pass
        _, original_indices, refined_indices = np.intersect1d(
            first_pass.offsets[1:], backward_pass.offsets[1:], return_indices=True
        )
        original = np.array(first_pass.checksums)
        refined = np.array(backward_pass.checksums)
        drift = np.abs(refined[refined_indices] - original[original_indices]).max(initial=0.0)
        global_size = self._problem.evaluator.layout.global_size
        floor = _DRIFT_FLOOR_ATOL_MULTIPLE * self._tolerance.atol * global_size**0.5
        return bool(drift > _MAX_DRIFT * (np.abs(original).max() + floor))

    def _fail(
        self, backward_pass: EstimatedPass, reason: str, remedy: str | None = None
    ) -> NoReturn:
        """Raise a SolverError that names the time of the largest local error in `backward_pass`."""
        problem = self._problem
        t = problem.time_grid.to_time(backward_pass.planner.get_worst_offset())
        if remedy is None:
            remedy = "If f is discontinuous, list its jumps. Otherwise raise max_steps or rtol"
            if not problem.config.tableau.is_implicit:
                remedy = f'If the equation is stiff, use method="stiff". {remedy}'
        raise SolverError(
            f"The gradient of this solve {reason}. Its largest local error is near t={t:.6g}. "
            f"{remedy}. With refine=False, backward returns the derivative of the original steps, "
            "however inaccurate.",
            t,
            problem.stats,
        ) from None


def _has_overflow_receded(previous: EstimatedPass, current: EstimatedPass) -> bool:
    """Return whether the adjoint of `current` stays finite beyond where `previous` overflowed."""
    previous_steps = np.flatnonzero(np.isinf(previous.planner.errors.adjoint))
    current_steps = np.flatnonzero(np.isinf(current.planner.errors.adjoint))
    if not (len(previous_steps) and len(current_steps)):
        return False
    return bool(current.offsets[current_steps[-1] + 1] <= previous.offsets[previous_steps[-1]])
