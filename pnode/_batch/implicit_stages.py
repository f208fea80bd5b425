"""Implicit stages in which a sample that Newton's method cannot solve does not stop the others."""

import numpy as np

from pnode._batch.evaluator import BatchEvaluator
from pnode._batch.samples import get_sample_layout
from pnode._batch.time_grid import BatchStep, BatchTimeGrid
from pnode._core.results import FailureReason
from pnode._core.state_vector import StateVector
from pnode._integrator.implicit_stages import ImplicitStageSolver
from pnode._integrator.problem import Problem
from pnode._methods.step_interval import StepInterval
from pnode._petsc.ts import Stepper
from pnode._rhs.base import Tape

# With adaptive steps, all samples whose residual exceeds this fraction of the worst are dropped
# together. Dropping one needlessly only shortens its step, but it would fail a fixed step.
_MIN_RESIDUAL_FRACTION = 0.01


class SampleStageSolver(ImplicitStageSolver):
    """After a failure, drops the samples with the largest residuals and solves the stage again.

    Attributes:
        dropped: For each reason, the samples that it has removed from the current step.
        is_invalid: The samples for which an earlier stage was not finite. The tapes of that stage
            must not be kept.
        has_invalid_start: Those for which it was the first stage.
    """

    def __init__(self, problem: Problem, stepper: Stepper, *, takes_snapshots: bool) -> None:
        super().__init__(problem, stepper, takes_snapshots=takes_snapshots)
        self._samples = get_sample_layout(stepper.layout)
        self._floor = problem.config.get_newton_tolerance(stepper.layout).floor
        if problem.config.adaptive:  # A shorter step is cheaper than another strategy.
            self._strategies = self._strategies[:1]
        self.reset_samples()

    def reset_samples(self) -> None:
        """Forget the samples that earlier attempts have dropped."""
        self.dropped: dict[FailureReason, np.ndarray] = {}
        self.is_invalid = self.has_invalid_start = np.zeros(self._samples.count, bool)

    def _solve_stage(
        self, index: int, interval: StepInterval, z: StateVector, out: StateVector
    ) -> Tape:
        time_grid = self._problem.time_grid
        assert isinstance(time_grid, BatchTimeGrid)
        step = time_grid.get_step(interval)
        while True:
            tape = super()._solve_stage(index, interval, z, out)
            if self.failure is None:
                return tape
            mask = self._find_unconverged(step, index, z)
            if not mask.any():
                return None
            self.dropped[self.failure] = mask | self.dropped.get(self.failure, False)
            self.failure = None
            step.exclude_samples(mask)
            entries = self._samples.expand_to_entries(mask)
            z.array[entries] = self.stepper.stages[0].array[entries]
            for slope in self.stepper.slopes[:index]:
                slope.array[entries] = 0.0

    def _find_unconverged(self, step: BatchStep, index: int, z: StateVector) -> np.ndarray:
        """Return the samples that caused a failure, from the residual of the last iterate."""
        samples = self._samples
        if not np.isfinite(z.array).all():
            first_slope = self.stepper.slopes[0].array
            self.has_invalid_start = samples.find_any(~np.isfinite(first_slope))
            mask = samples.find_any(~np.isfinite(z.array))
            self.is_invalid = self.is_invalid | mask
            return mask
        evaluator = self._problem.evaluator
        assert isinstance(evaluator, BatchEvaluator)
        y, slope = (vector.array for vector in evaluator.latest_evaluation)
        residual = y - z.array - self.stepper.tableau.diagonal[index] * slope
        scale = np.abs(self.stepper.stages[0].array) + self._floor
        norms = samples.to_rows(np.abs(residual) / scale).max(axis=1)
        if step.excluded is not None:
            norms[step.excluded] = 0.0
        if not np.isfinite(norms).all():
            return ~np.isfinite(norms)
        is_moving = step.ends > step.starts
        fraction = _MIN_RESIDUAL_FRACTION if self._problem.config.adaptive else 1.0
        return is_moving & (norms >= fraction * norms.max(initial=0.0, where=is_moving))
