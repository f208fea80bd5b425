"""The forward loop of a batch, which accepts or rejects the step of each sample."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from pnode._batch.controller import SampleController
from pnode._batch.event_search import Crossings, EventSearch
from pnode._batch.failures import SampleFailures
from pnode._batch.implicit_stages import SampleStageSolver
from pnode._batch.output_writer import OutputWriter
from pnode._batch.samples import get_sample_layout
from pnode._batch.step_limits import SampleStepLimits
from pnode._batch.time_grid import BatchStep, BatchTimeGrid
from pnode._core.state_vector import StateVector
from pnode._integrator.config import SolverConfig
from pnode._integrator.forward import CompletedStep, ForwardLoop
from pnode._integrator.gradient_control.parameter_error import MIN_ERROR_RATIO
from pnode._integrator.gradient_control.tangent_error import TangentErrorEstimator
from pnode._integrator.implicit_stages import REMEDIES
from pnode._integrator.problem import Problem
from pnode._integrator.trajectory.trajectory import Trajectory
from pnode._methods.step_interval import StepInterval
from pnode._petsc.ts import Stepper

_SHORT_STEP_FRACTION = 1e-4  # Of a sample's interval. It is the first step of an implicit method.
_MAX_SHORT_STEP_INTERVAL = 1e6  # Stands for a longer interval, such as an unbounded one.
# A rejected step whose error exceeds this fraction of the state may have overflowed inside f.
_MAX_SAFE_ERROR = 0.5
_MIN_LIMITING_RATIO = 1e-12  # Below this error ratio, a step could have been far longer.
_STATIONARY_ROUNDING_MULTIPLE = 64  # A stationary state may drift by this many eps.

_NON_FINITE_CAUSE = (
    "f returned NaN or infinity. If the solution blows up, take smaller steps or end the interval "
    "earlier; otherwise check f for a logarithm, root or division outside its domain"
)
_UNDERFLOW_CAUSE = (
    "the step size fell below the resolution of t. The solution blows up here, or f is singular or "
    "returns NaN. Check f near this time, or end the interval earlier"
)


@dataclass
class SegmentProgress:
    """What the forward loop of a segment needs besides the `Problem`, and what it reports.

    Attributes:
        config: The user's settings, whose step sizes are in physical time.
        writer: Interpolates the outputs.
        search: Finds the events, if there are any.
        limits: Counts and limits the steps.
        failures: The samples that have failed in this segment.
        releases_checkpoints: Whether to free the checkpoints at the end, because another segment
            needs the budget. The loop sets it if an event has a reset.
        crossings: The events that were found, in the order of the steps.
        is_stationary: Which samples have ended within `atol` of their start.
    """

    config: SolverConfig
    writer: OutputWriter
    search: EventSearch | None
    limits: SampleStepLimits
    failures: SampleFailures
    releases_checkpoints: bool
    crossings: list[Crossings] = field(default_factory=list)
    is_stationary: np.ndarray = field(init=False)


class BatchLoop(ForwardLoop):
    """Takes steps of the whole batch until every sample has ended, failed or reached an event."""

    _time_grid: BatchTimeGrid

    def __init__(
        self,
        progress: SegmentProgress,
        problem: Problem,
        trajectory: Trajectory,
        stepper: Stepper,
        ys: list[Tensor],
    ) -> None:
        super().__init__(problem, trajectory, stepper, ys)
        self._progress = progress
        self._samples = get_sample_layout(stepper.layout)
        self._rtol, self._atol = self._config.get_min_tolerances(stepper.layout)
        self._controller: SampleController | None = None
        self._implicit_solver = None
        if stepper.tableau.is_implicit:
            self._solver = self._implicit_solver = SampleStageSolver(
                problem, stepper, takes_snapshots=trajectory.needs_snapshots
            )
        self._no_samples = np.zeros(self._samples.count, bool)
        self._points = self._time_grid.sample_points
        self._point_indices = np.zeros(self._samples.count, np.int32)
        self._times = self._points.get_values(self._point_indices)
        # The next grid point of each sample. It equals `_times` once the sample has stopped.
        self._limits = self._points.get_values(self._point_indices + 1)
        self._excluded: np.ndarray | None = None

    def run_adaptive(self, tangent_estimator: TangentErrorEstimator | None) -> None:
        """Take the steps that the controller chooses for each sample."""
        config = self._progress.config
        controller = self._controller = SampleController(config, self._samples)
        sizes = config.first_step or self._estimate_first_sizes(controller)
        controller.set_first_sizes(sizes, self._times)
        self.run_fixed(None)

    def run_fixed(self, tangent_estimator: TangentErrorEstimator | None) -> None:
        """Take steps until all samples have stopped. Without a controller they join grid points."""
        initial_state = self._stepper.state.array.copy()
        while not self._is_done():
            self._run_monitors(len(self._time_grid.steps), 1.0)
            self._advance_samples()
        self._run_monitors(len(self._time_grid.steps), 1.0)
        progress = self._progress
        progress.writer.flush()
        rounding = _STATIONARY_ROUNDING_MULTIPLE * self._stepper.layout.eps * np.abs(initial_state)
        has_changed = np.abs(self._stepper.state.array - initial_state) > self._atol + rounding
        progress.is_stationary = ~self._samples.find_any(has_changed)
        if progress.releases_checkpoints and not self._config.checkpointing.is_default:
            self._trajectory.release()

    def _run_monitors(self, offset: float, h: float) -> None:
        if self._stepper.has_monitor:
            self._stepper.run_monitors(self._stats.steps, float(offset), h)

    def _check_extension_outputs(self, interval: StepInterval) -> None:
        """Do nothing, since `_take_step` has checked the slopes of the outputs."""

    def _append_step(self, ends: np.ndarray) -> tuple[BatchStep, StepInterval]:
        index = len(self._time_grid.steps)
        points = self._point_indices
        step = BatchStep(self._times, ends, points, points, self._excluded)
        self._time_grid.steps.append(step)
        return step, self._time_grid.make_interval(index, float(index), index + 1.0)

    def _estimate_first_sizes(self, controller: SampleController) -> np.ndarray:
        stepper = self._stepper
        if stepper.tableau.is_implicit:  # A stiff problem's first slopes do not predict its steps.
            durations = self._points.values[:, -1] - self._times
            return _SHORT_STEP_FRACTION * np.minimum(durations, _MAX_SHORT_STEP_INTERVAL)
        slope, change = stepper.work_vectors

        def evaluate_slope(
            sizes: np.ndarray, node: float, y: StateVector, out: StateVector
        ) -> None:
            step, interval = self._append_step(self._times + sizes)
            with self._problem.evaluator.side_effects.preserve_state():
                self._solver.evaluate(interval, node, y, out)
            out.array /= self._samples.expand_to_entries(step.ends - step.starts)
            self._time_grid.steps.pop()

        def compute_slope_change(sizes: np.ndarray) -> StateVector:
            increment = np.nan_to_num(
                self._samples.expand_to_entries(sizes) * slope.array, posinf=0, neginf=0
            )
            np.add(stepper.state.array, increment, out=stepper.scratch.array)
            evaluate_slope(sizes, 1.0, stepper.scratch, change)
            change.array -= slope.array
            return change

        distances = self._limits - self._times
        evaluate_slope(distances, 0.0, stepper.state, slope)
        return controller.estimate_first_sizes(
            stepper.state, slope, distances, compute_slope_change
        )

    def _advance_samples(self) -> None:
        """Take one step of the batch, and move the samples whose steps are accepted."""
        controller = self._controller
        progress = self._progress
        ends = self._limits
        if controller is not None:
            ends = controller.propose_ends(self._times, self._limits)
        step, interval = self._append_step(ends)
        attempted_sizes = ends - self._times
        completed, ratios = self._take_step(step, interval, attempted_sizes)

        has_moved = step.ends > step.starts
        is_rejected = step.ends < ends
        is_at_limit = step.ends == self._limits
        self._times = step.ends
        progress.limits.count_attempts(has_moved, is_rejected)
        if np.count_nonzero(has_reached_point := has_moved & is_at_limit):
            self._point_indices = step.end_points = self._point_indices + has_reached_point
            next_points = self._points.get_values(self._point_indices + 1)
            self._limits = np.where(has_reached_point, next_points, self._limits)
        if controller is None:
            self._fail_rejected(is_rejected, _NON_FINITE_CAUSE, "")
        else:
            controller.update_sizes(ratios, attempted_sizes, is_rejected, is_at_limit)
            underflows = controller.find_underflow(self._times)
            self._fail_rejected(underflows, _UNDERFLOW_CAUSE, ", however small the step")
            step.is_limited_by_error = ratios > MIN_ERROR_RATIO
            # The gradient's estimate needs to know if any step was not limited by its own error.
            is_informative = has_moved & (~is_at_limit | (ratios < _MIN_LIMITING_RATIO))
            completed.record.error_ratio = ratios[is_informative].min(initial=1.0).item()
        assert completed.slopes is not None
        self._write_outputs(step, completed.slopes)
        if controller is not None:
            for mask, cause in progress.limits.check_limits(self._times, progress.writer.cursors):
                self._fail_samples(mask, cause)

        is_active = self._limits > self._times
        if step.excluded is not None:
            is_excluded = step.excluded & ~is_active
            self._excluded = is_excluded if is_excluded.any() else None
        if not np.count_nonzero(is_active):
            self._time_grid.set_last_output()
            completed.record.end_output = 1
        self._accept_step(completed)

    def _take_step(
        self, step: BatchStep, interval: StepInterval, attempted_sizes: np.ndarray
    ) -> tuple[CompletedStep, np.ndarray]:
        """Attempt `step` until no tape has a value that is not finite, and undo rejected samples.

        Returns:
            The step and the error ratios, which are infinite for the samples that were excluded.
        """
        stepper = self._stepper
        ratios = np.zeros(self._samples.count)
        if self._implicit_solver is not None:
            self._implicit_solver.reset_samples()
        while True:
            self._attempt_step(interval)
            if failure := self._solver.failure:
                self._fail(interval.start, f"{failure.value}. {REMEDIES[failure]}", failure)
            is_rejected, is_invalid = self._judge_attempt(ratios, attempted_sizes)
            if not np.count_nonzero(is_invalid):
                if np.count_nonzero(is_rejected):
                    self._undo_samples(step, is_rejected)
                step.has_dense_output = self._progress.writer.needs_dense_output(step)
                completed = self._complete_step(interval)
                assert completed.slopes is not None
                dense_slopes = completed.slopes.numpy()[self._problem.last_stage_index + 1 :]
                if np.isfinite(dense_slopes).all():
                    return completed, ratios
                is_invalid = self._samples.find_any(~np.isfinite(dense_slopes))
            self._fail_invalid_starts()
            step.exclude_samples(is_invalid)
            ratios[is_invalid] = np.inf
            self._stats.rejected_steps += 1
            self._stores_snapshots = True
            stepper.state.copy_from(stepper.stages[0])

    def _judge_attempt(
        self, ratios: np.ndarray, attempted_sizes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Raise `ratios` to those of this attempt, and return the rejected and invalid samples."""
        stepper = self._stepper
        is_rejected = is_invalid = self._no_samples
        is_finite = np.abs(stepper.state.array) <= self._max_finite
        if not is_finite.all():
            is_invalid = self._samples.find_any(~is_finite)
        if self._controller is not None:
            error = stepper.combine_slopes(stepper.tableau.error_weights)
            new_ratios = self._controller.norm.compute_ratios(
                error, stepper.stages[0], stepper.state
            )
            if not new_ratios.max() <= 1:
                is_rejected = self._controller.find_rejected(new_ratios, attempted_sizes)
                is_unsafe = ~np.isfinite(new_ratios)
                if self._problem.evaluator.requires_grad and self._rtol:
                    is_unsafe |= new_ratios > _MAX_SAFE_ERROR / self._rtol
                is_invalid = is_invalid | (is_rejected & is_unsafe)
            np.fmax(ratios, new_ratios, out=ratios)
        if (solver := self._implicit_solver) is not None:
            for is_dropped in solver.dropped.values():
                is_rejected = is_rejected | is_dropped
                ratios[is_dropped] = np.inf
            is_invalid = is_invalid | solver.is_invalid
            solver.is_invalid = self._no_samples
        return is_rejected, is_invalid

    def _undo_samples(self, step: BatchStep, mask: np.ndarray) -> None:
        """Make the stepper's vectors those of a step whose size is zero for these samples."""
        stepper = self._stepper
        step.reject_samples(mask)
        entries = np.flatnonzero(self._samples.expand_to_entries(mask))
        stepper.state.array[entries] = stepper.stages[0].array[entries]
        if stepper.tableau.is_implicit:  # Its checkpoints may store the slopes.
            for slope in stepper.slopes:
                slope.array[entries] = 0.0

    def _write_outputs(self, step: BatchStep, slopes: Tensor) -> None:
        """Find the events of an accepted step, and interpolate the outputs before them."""
        progress = self._progress
        if not progress.writer.needs_polynomial(step):
            return
        start = self._stepper.stages[0].array
        crossings = None
        if progress.writer.uses_every_step:
            polynomial = progress.writer.extension.make_polynomial(start, slopes.numpy())
            progress.writer.extension.keep_polynomial(polynomial)
        if progress.search is not None:
            crossings = progress.search.find_crossings(step, polynomial, progress.failures)
            is_stopped = progress.failures.has_failed.copy()
            if crossings is not None:
                progress.crossings.append(crossings)
                progress.releases_checkpoints |= not crossings.is_terminal.all()
                is_stopped[crossings.samples] = True
            self._limits = np.where(is_stopped, self._times, self._limits)
        step_index = len(self._time_grid.steps) - 1
        progress.writer.write_step(step_index, step, start, slopes.numpy(), crossings)

    def _fail_samples(self, mask: np.ndarray, cause: str) -> None:
        """Stop the samples in `mask` that are still active."""
        mask = mask & (self._limits > self._times)
        self._progress.failures.add_samples(mask, self._time_grid.signs * self._times, cause)
        self._limits = np.where(mask, self._times, self._limits)

    def _fail_rejected(self, mask: np.ndarray, cause: str, newton_suffix: str) -> None:
        """Stop samples whose step cannot be retried, with Newton's reason if there is one."""
        if not np.count_nonzero(mask):
            return
        if self._implicit_solver is not None:
            for reason, is_dropped in self._implicit_solver.dropped.items():
                newton_cause = f"{reason.value}{newton_suffix}. {REMEDIES[reason]}"
                self._fail_samples(mask & is_dropped, newton_cause)
        self._fail_samples(mask, cause)

    def _fail_invalid_starts(self) -> None:
        """Stop the samples for which f is not finite at the start of the step."""
        mask = self._samples.find_any(~np.isfinite(self._stepper.slopes[0].array))
        if self._implicit_solver is not None:
            mask |= self._implicit_solver.has_invalid_start
        self._fail_samples(mask, _NON_FINITE_CAUSE)
