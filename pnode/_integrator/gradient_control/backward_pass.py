"""One backward pass with its two error estimates: a free local one, and a global one on demand."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from pnode._core.scalars import compute_dot
from pnode._core.state_vector import StateVector
from pnode._implicit.stage_cache import StageCache
from pnode._integrator.adjoint import Vjp, run_adjoint
from pnode._integrator.gradient_control.adjoint_error import AdjointErrorEstimator
from pnode._integrator.gradient_control.cancellation import estimate_despite_cancellation
from pnode._integrator.gradient_control.parameter_error import Gradients
from pnode._integrator.gradient_control.subdivision import SubdivisionPlanner
from pnode._integrator.gradient_control.tolerance import ToleranceLevel
from pnode._integrator.problem import Problem
from pnode._integrator.trajectory.trajectory import Trajectory
from pnode._methods.null_rules import get_perturbation_weights

_STATIONARY_ROUNDING_MULTIPLE = 64  # A stationary state may drift by this many eps.
LOSS_ROUNDING_MULTIPLE = 4  # The rounding error that one step adds to the state, in eps.
_MAX_LINEAR_PERTURBATION = 0.01  # The gradient responds linearly to a perturbation of this scale.
_MIN_PERTURBATION_RESPONSE = 300  # An error at the bound must change the gradient by this many eps.


class BackwardRequest(NamedTuple):
    """The arguments of a backward pass.

    Attributes:
        cotangents: One for each tensor that `run_forward` returned.
        retain_graph: Whether another backward pass may follow.
        needs_parameter_grads: Whether the gradients of the evaluator's parameters are needed.
        needs_y0: Whether the gradient of y0 is needed.
        is_first_stage_special: Whether f's first evaluation adds terms that the others leave to
            another pass, so that no null rule applies to the first step's terms.
    """

    cotangents: Sequence[Tensor | None]
    retain_graph: bool
    needs_parameter_grads: bool
    needs_y0: bool = True
    is_first_stage_special: bool = False


class EstimatedPass(Protocol):
    """The result and the error estimates of a backward pass, or of one sample in that of a batch.

    Attributes:
        gradients: The result of `run_adjoint`.
        offsets: The start of each step, and the end of the last one.
        checksums: The checksum of the state at the end of each step.
        planner: Holds the local estimates of the steps.
        eps: The machine epsilon of the coarsest dtype in f.
        must_resolve_decay: Whether the method is implicit and the state is stationary. The step
            sizes are then arbitrary, and may damp an oscillation. No estimate of the final gradient
            can tell that from true decay, so each step must resolve what it damps.
        has_global_estimate: Whether the method and the equation allow `estimate_global_error`.
    """

    gradients: list[Tensor | None]
    offsets: np.ndarray
    checksums: list[float]
    planner: SubdivisionPlanner
    eps: float
    must_resolve_decay: bool
    has_global_estimate: bool

    def measure_change(self, other: Self) -> float:
        """Return the largest relative difference from the gradients of `other`."""

    def estimate_global_error(self, y0_floor: float) -> float:
        """Return the largest relative error of the gradients."""


class BackwardPass:
    """An `EstimatedPass` that runs the adjoint of a solve, and retains the trajectory.

    Attributes:
        problem: The solve.
        trajectory: Its steps.
        estimator: Has observed the pass.
        is_trusted: Whether the local estimates suffice to accept the gradients.
    """

    def __init__(
        self,
        problem: Problem,
        trajectory: Trajectory,
        request: BackwardRequest,
        apply_vjp: Vjp | None = None,
    ) -> None:
        self.problem = problem
        self.trajectory = trajectory
        self._request = request
        records = trajectory.records
        tableau = problem.config.tableau
        self.offsets = np.array([*(x.interval.start for x in records), records[-1].interval.end])
        self.checksums = [record.state_checksum for record in records]
        self.must_resolve_decay = tableau.is_implicit and self._is_stationary()
        self._perturbation_weights = get_perturbation_weights(tableau)
        self.has_global_estimate = (
            self._perturbation_weights is not None
            and not self.must_resolve_decay
            and not any(x.has_independent_error for x in problem.differentiable_extensions)
        )

        self.estimator: AdjointErrorEstimator = (problem.estimator_type or AdjointErrorEstimator)(
            problem,
            records,
            request.cotangents,
            needs_y0=request.needs_y0,
            ignores_stiff_decay=tableau.is_implicit and not self.must_resolve_decay,
        )
        self.eps = self.estimator.parameter_estimator.eps
        self._perturbed_gradients: dict[bytes, Gradients] = {}  # By the signs of the steps.
        self._stage_cache = None
        if (
            tableau.is_implicit
            and self.has_global_estimate
            and problem.config.checkpointing.is_default
        ):
            self._stage_cache = StageCache()
        self.gradients = run_adjoint(
            problem,
            trajectory,
            request.cotangents,
            retain_graph=True,
            needs_parameter_grads=request.needs_parameter_grads,
            apply_vjp=apply_vjp,
            estimator=self.estimator,
            stage_cache=self._stage_cache,
        )
        errors = self.estimator.compute_step_errors(self.gradients)
        self.planner = SubdivisionPlanner(problem, errors, self.offsets)
        self.is_trusted = self._check_local_estimates()

    def _check_local_estimates(self) -> bool:
        """Return `is_trusted`, after discounting rounding errors in `planner` if that matters."""
        is_implicit = self.problem.config.tableau.is_implicit
        is_original = self.problem.time_grid.step_count is None
        if is_original and not is_implicit and self.planner.is_within(ToleranceLevel.DETECT):
            return True  # The common case skips the loss noise, which could only lower the errors.

        parameter_errors = self.planner.errors.parameters
        self.estimator.parameter_estimator.set_loss_noise(self._compute_loss_noise())
        parameter_errors[:] = self.estimator.get_parameter_errors(self.gradients)
        if self._request.is_first_stage_special:
            parameter_errors[0] = 0.0
        if is_implicit and self.has_global_estimate:
            return False  # Its local estimates saturate, and its errors may be amplified later.
        return self.planner.is_within(ToleranceLevel.DETECT)

    def _is_stationary(self) -> bool:
        """Return whether the state stays within `atol` of y0. Collective."""
        if self.problem.algebraic_projectors:
            return False  # Algebraic variables are infinitely stiff, so no step resolves them.
        layout = self.problem.evaluator.layout
        log = self.trajectory.log
        _, atol = self.problem.config.get_min_tolerances(layout)
        tolerance = atol + _STATIONARY_ROUNDING_MULTIPLE * layout.eps * abs(self.checksums[0])
        if not np.ptp(self.checksums) <= tolerance:
            return False
        return layout.max_abs(log.final_state - log.initial_state) <= tolerance

    def _compute_loss_noise(self) -> float:
        """Return how much the loss changes if each entry of the state is rounded. Collective."""
        layout = self.problem.evaluator.layout
        log = self.trajectory.log
        leaf_count = len(layout.leaves)
        magnitudes = torch.maximum(log.initial_state.abs(), log.final_state.abs())
        vector = StateVector(layout)
        cotangents = self._request.cotangents[:leaf_count]
        vector.write([None if x is None else x.abs().sum(0) for x in cotangents])
        through_outputs = layout.communicator.sum(float(compute_dot(vector.flat, magnitudes)))
        vector.write(self.gradients[:leaf_count])
        through_y0 = layout.communicator.sum(float(compute_dot(vector.flat.abs(), magnitudes)))
        # An unstable adjoint inflates the gradient of y0.
        max_through_y0 = self.estimator.adjoint_peak * layout.norm(magnitudes)
        sensitivity = through_outputs + float(np.fmin(through_y0, max_through_y0))
        return LOSS_ROUNDING_MULTIPLE * layout.eps * sensitivity

    def measure_change(self, other: BackwardPass) -> float:
        """Return the largest relative difference from the gradients of `other`. Collective."""
        return self.estimator.measure_change(self.gradients, other.gradients)

    def estimate_global_error(self, y0_floor: float) -> float:
        """Return the largest relative error of the gradients, from a perturbed pass. Collective.

        That pass reverses the same steps with the method's weights perturbed by a null rule. The
        gradients then change by the sum of the tangents' local errors, each weighted by its effect.
        So unlike the local estimate, this ignores damped errors and includes amplified ones.

        Args:
            y0_floor: A gradient of y0 below this fraction of the adjoint's peak does not count.
        """

        def measure_change(gradients: Gradients, scale: float) -> float:
            return self.estimator.measure_change(
                self.gradients, gradients, perturbation_scale=scale, y0_floor=y0_floor
            )

        return float(self.run_perturbed_passes(measure_change))

    def run_perturbed_passes(
        self, measure_change: Callable[[Gradients, float], np.ndarray | float]
    ) -> np.ndarray:
        """Return the estimates that `measure_change(gradients, perturbation_scale)` computes."""
        assert self._perturbation_weights is not None
        # The perturbation must be small enough to have a linear effect, but exceed rounding errors.
        bound = self.planner.tolerance.get_global_bound(ToleranceLevel.DETECT)
        linear_scale = min(_MAX_LINEAR_PERTURBATION, 1 / len(self.checksums))
        scale = min(max(linear_scale, _MIN_PERTURBATION_RESPONSE * self.eps / bound), 1.0)
        weights = scale * self._perturbation_weights

        def run_perturbed_pass(signs: np.ndarray) -> np.ndarray | float:
            gradients = self._perturbed_gradients.get(signs.tobytes())
            if gradients is None:
                self.trajectory.release()
                gradients = run_adjoint(
                    self.problem,
                    self.trajectory,
                    self._request.cotangents,
                    retain_graph=True,
                    needs_parameter_grads=self._request.needs_parameter_grads,
                    perturbation=np.outer(signs, weights),
                    stage_cache=self._stage_cache,
                )
            if self.problem.is_batched:  # It measures each sample, and then the whole batch.
                self._perturbed_gradients[signs.tobytes()] = gradients
            return measure_change(gradients, scale)

        step_count = len(self.checksums)
        if not self.problem.config.tableau.is_implicit:  # Its rule overestimates by far more.
            return np.asarray(run_perturbed_pass(np.ones(step_count)))
        errors = estimate_despite_cancellation(run_perturbed_pass, step_count, bound)
        self._stage_cache = None
        return errors
