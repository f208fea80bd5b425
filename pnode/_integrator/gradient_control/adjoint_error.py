"""Estimating the error of each adjoint step from the vector-Jacobian products of its stages."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pnode._core.scalars import DeferredReads, DeviceScalar, compute_dot
from pnode._integrator.extensions import StepCotangents
from pnode._integrator.gradient_control.block_error import BlockErrorEstimator, find_blocks
from pnode._integrator.gradient_control.parameter_error import (
    GradientDifference,
    Gradients,
    ParameterErrorEstimator,
    compute_norm,
)
from pnode._integrator.gradient_control.sample_error import SampleErrorEstimator
from pnode._integrator.gradient_control.tolerance import (
    ADJOINT_FLOOR,
    CANCELLATION_FLOOR,
    DIVISION_GUARD,
    MAX_TOLERANCE,
    ROUNDING_MULTIPLE,
)
from pnode._integrator.problem import Problem, StepRecord
from pnode._methods.null_rules import NullRule
from pnode._methods.rule_set import get_rule_set
from pnode._petsc.ts import Stepper

_CHUNK_STEPS = 256  # The projections of this many steps are reduced together.
# The rounding errors of a dtype that only f uses affect the stage terms, and not the whole adjoint.
_TERM_ROUNDING_MULTIPLE = 1 / 8

# The squared norms that are recorded for each step: its error estimate, the adjoint before and
# after it, and `StepCotangents.feedback`.
_COLUMN_COUNT = 4
_ERROR, _INCOMING, _OUTGOING, _FEEDBACK = range(_COLUMN_COUNT)


class StepErrors(NamedTuple):
    """The local estimates of one backward pass. Each array has an entry for each step.

    Attributes:
        rules: The null rules for steps without and with interpolated values.
        rule_indices: The index of the rule that each step used.
        adjoint: The error of the state's adjoint, or of its worst block, relative to that adjoint
            or block. It is infinite where the adjoint is not finite.
        parameters: The largest error of a parameter's gradient, relative to the final gradient.
        growth: The factor by which the adjoint grew.
        feedback_rate: The mean rate at which the cotangents of a history change the adjoint.
    """

    rules: tuple[NullRule, NullRule]
    rule_indices: np.ndarray
    adjoint: np.ndarray
    parameters: np.ndarray
    growth: np.ndarray
    feedback_rate: float


class AdjointErrorEstimator:
    """Observes one backward pass. It does not communicate between ranks until the pass has ended.

    For each step, the adjoint loop calls `begin_step`, `record_incoming`, `begin_stage` before each
    VJP, and `record_outgoing`.

    Args:
        problem: The solve that is reversed.
        records: Its steps.
        output_cotangents: The cotangents of its outputs.
        needs_y0: Whether the gradient of y0 is a result.
        ignores_stiff_decay: Whether to trust the method with the components that a step damps.

    Attributes:
        parameter_estimator: Estimates the errors of the parameters' gradients.
        projections: Must receive the terms of the parameters' gradients.
        adjoint_peak: The largest norm of the adjoint before any unresolved step. It is set by
            `compute_step_errors`.
    """

    def __init__(
        self,
        problem: Problem,
        records: Sequence[StepRecord],
        output_cotangents: Sequence[Tensor | None],
        *,
        needs_y0: bool,
        ignores_stiff_decay: bool,
    ) -> None:
        self._config = problem.config
        self._evaluator = problem.evaluator
        self._layout = problem.evaluator.layout
        self._needs_y0 = needs_y0
        self._step_sizes = np.array([record.interval.size for record in records])
        self._rule_indices = _select_rule_indices(problem, records)
        interpolant = problem.config.interpolant if self._rule_indices.any() else None
        self._rule_set = get_rule_set(
            problem.config.tableau, interpolant, ignores_stiff_decay=ignores_stiff_decay
        )
        self._tags_per_step = self._rule_set.weights.shape[-1]
        error_ratios = np.array([record.error_ratio for record in records])
        self.parameter_estimator = ParameterErrorEstimator(
            problem, self._rule_set, self._rule_indices, error_ratios
        )
        self.projections = self.parameter_estimator.projections
        self._squares = np.zeros((len(records), _COLUMN_COUNT))
        self._reads = DeferredReads()
        self._block_estimator: BlockErrorEstimator | None = None
        blocks = find_blocks(self._layout, output_cotangents)
        if problem.config.sample_count > 1:
            self._block_estimator = SampleErrorEstimator(problem, blocks, len(records))
        elif blocks:
            self._block_estimator = BlockErrorEstimator(self._layout, blocks, len(records))
        self._step_index = len(records)
        self._chunk_end = len(records)
        self.adjoint_peak = 0.0

    def begin_step(self, step_index: int) -> None:
        """Start to observe a step, after reducing the projections of a full chunk of steps."""
        if self._chunk_end - step_index > _CHUNK_STEPS:
            self._evaluator.flush_gradients()
            self.parameter_estimator.reduce_steps(self._step_index, self._chunk_end)
            self._chunk_end = self._step_index
        self._step_index = step_index
        self.begin_stage(None)

    def begin_stage(self, stage_index: int | None) -> None:
        """Attribute the following terms to a stage of the current step, or to none."""
        column = self._tags_per_step - 1 if stage_index is None else stage_index
        self.projections.tag = self._step_index * self._tags_per_step + column

    def record_incoming(self, stepper: Stepper, cotangents: StepCotangents | None) -> None:
        """Record the size of the cotangents that enter the step."""
        self._add_square(_INCOMING, stepper.adjoint.get_squared_norm())
        if cotangents is not None:
            self._add_square(_INCOMING, compute_dot(cotangents.start, cotangents.start))
            if cotangents.feedback is not None:
                self._add_square(_FEEDBACK, compute_dot(cotangents.feedback, cotangents.feedback))
        if self._block_estimator is not None:
            self._block_estimator.record_incoming(self._step_index, stepper.adjoint, cotangents)

    def record_outgoing(self, stepper: Stepper, cotangents: StepCotangents | None) -> None:
        """Apply the null rule to the stage terms of the adjoint step that was just taken."""
        for weights in self._rule_set.weight_lists[self._rule_indices.item(self._step_index)]:
            error = stepper.combine_adjoint_terms(weights)
            if cotangents is not None and cotangents.stage_terms is not None:
                stage_indices, terms = cotangents.stage_terms
                error.flat.addmv_(terms.T, self._layout.from_numpy(np.take(weights, stage_indices)))
            self._add_square(_ERROR, error.get_squared_norm())
            if self._block_estimator is not None:
                self._block_estimator.add_error(self._step_index, error)
        self._add_square(_OUTGOING, stepper.adjoint.get_squared_norm())
        if self._block_estimator is not None:
            self._block_estimator.record_outgoing(self._step_index, stepper.adjoint)

    def _add_square(self, column: int, square: DeviceScalar) -> None:
        self._reads.accumulate(self._squares, (self._step_index, column), square)

    @np.errstate(all="ignore")
    def compute_step_errors(self, gradients: Gradients) -> StepErrors:
        """Return the local estimates, from the result of `run_adjoint`. Collective."""
        self._reads.flush()
        self.parameter_estimator.reduce_steps(0, self._chunk_end)
        squares = self._layout.communicator.allreduce_array(self._squares.ravel())
        errors, incoming, outgoing, feedback = np.sqrt(squares.reshape(-1, _COLUMN_COUNT)).T
        relative_noise = self._get_relative_noise()
        adjoint, growth, peak = normalize_adjoint_errors(errors, incoming, outgoing, relative_noise)
        self.adjoint_peak = peak.item()
        norms = np.maximum(incoming, outgoing)
        feedback_rate = feedback.sum() / ((self._step_sizes * norms).sum() + DIVISION_GUARD)
        if self._block_estimator is not None:
            block_errors = self._block_estimator.compute_step_errors(
                self._step_sizes, self._get_coupling_eps() * norms, relative_noise
            )
            adjoint = np.fmax(adjoint, block_errors.adjoint)
            feedback_rate = max(feedback_rate, block_errors.feedback_rate)
        if not self._needs_y0:
            adjoint[0] = 0.0
        return StepErrors(
            rules=self._rule_set.rules,
            rule_indices=self._rule_indices,
            adjoint=adjoint,
            parameters=self.get_parameter_errors(gradients),
            growth=growth,
            feedback_rate=feedback_rate,
        )

    def _get_relative_noise(self) -> float:
        """Return the rounding error of an estimate, relative to the adjoint."""
        return max(
            ROUNDING_MULTIPLE * self._layout.eps,
            _TERM_ROUNDING_MULTIPLE * self.parameter_estimator.eps,
        )

    def _get_coupling_eps(self) -> float:
        """Return the fraction of the whole adjoint that may reach any block as rounding error."""
        eps = max(self._layout.eps, _TERM_ROUNDING_MULTIPLE * self.parameter_estimator.eps)
        if self._config.tableau.is_implicit:  # A linear solver's tolerance is for the whole vector.
            return max(eps, self._config.get_newton_tolerance(self._layout).relative)
        return eps

    def get_parameter_errors(self, gradients: Gradients) -> np.ndarray:
        """Return `StepErrors.parameters`, from the result of `run_adjoint`. Collective."""
        return self.parameter_estimator.get_step_errors(self._select_parameter_grads(gradients))

    def measure_change(
        self,
        gradients: Gradients,
        other_gradients: Gradients,
        *,
        perturbation_scale: float = 1.0,
        y0_floor: float = 0.0,
    ) -> float:
        """Return the largest relative difference between the results of two passes. Collective.

        Args:
            gradients: The result of the observed pass.
            other_gradients: The result of another pass.
            perturbation_scale: The size of the perturbation that caused the difference. The result
                is divided by it.
            y0_floor: A gradient of y0 below this fraction of `adjoint_peak` does not count.
        """
        leaf_count = len(self._layout.leaves) if self._needs_y0 else 0
        y0_grads = gradients[:leaf_count]
        y0_changes = [
            None if gradient is None or other is None else gradient - other
            for gradient, other in zip(y0_grads, other_gradients, strict=False)
        ]
        norm = math.hypot(*(compute_norm(x) for x in y0_grads if x is not None))
        difference = math.hypot(*(compute_norm(x) for x in y0_changes if x is not None))
        if y0_floor and self._layout.communicator.max(norm) <= y0_floor * self.adjoint_peak:
            difference = 0.0
        # This magnitude makes the floor of y0's gradient `ADJOINT_FLOOR` times the peak.
        term_magnitude = self.adjoint_peak * ADJOINT_FLOOR / CANCELLATION_FLOOR
        change = self.parameter_estimator.measure_change(
            self._select_parameter_grads(gradients),
            self._select_parameter_grads(other_gradients),
            GradientDifference(norm, term_magnitude, difference),
            perturbation_scale,
        )
        if self._block_estimator is None or not self._needs_y0:
            return change
        block_change = self._block_estimator.measure_change(y0_grads, y0_changes, y0_floor)
        return max(change, block_change / perturbation_scale)

    def _select_parameter_grads(self, gradients: Gradients) -> Gradients:
        return gradients[len(gradients) - len(self._evaluator.parameters) :]


def normalize_adjoint_errors(
    errors: np.ndarray, incoming: np.ndarray, outgoing: np.ndarray, relative_noise: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `StepErrors.adjoint`, `StepErrors.growth` and the adjoint's peak, from its norms.

    The first axis of each array is the step. A second one indexes independent problems.
    """
    peaks = np.fmax.accumulate(incoming[::-1])[::-1]  # In the order of the backward pass.
    scales = incoming + ADJOINT_FLOOR * peaks + DIVISION_GUARD
    noise = relative_noise * (incoming + outgoing)
    adjoint = np.where(np.isfinite(outgoing), (errors - noise).clip(0) / scales, math.inf)
    # An adjoint that an unresolved step has inflated must not raise any floor.
    peak = np.fmin.reduce(np.where(adjoint > MAX_TOLERANCE, peaks, peaks[0]))
    return adjoint, outgoing / scales, peak


def _select_rule_indices(problem: Problem, records: Sequence[StepRecord]) -> np.ndarray:
    """Return 1 for each step whose slopes get cotangents from a dense output, and 0 for others."""
    indices = np.array([problem.has_dense_output(record) for record in records], int)
    for step_index, record in zip(range(len(records) - 1), records, strict=False):
        if record.interpolated_outputs and record.reuses_last_slope:
            indices[step_index + 1] = 1  # This dense output uses the next step's first slope.
    return indices
