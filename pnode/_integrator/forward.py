"""The forward loop: take the steps, write the outputs, and save each step in the trajectory."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from pnode._core.layout import StateLayout, view_as_tensor
from pnode._core.results import FailureReason, SolverError
from pnode._core.scalars import DeferredReads
from pnode._core.state_vector import StateVector
from pnode._core.types import Leaves
from pnode._integrator.algebraic_error import estimate_algebraic_error, subtract_algebraic_component
from pnode._integrator.error_norm import ErrorNorm, select_first_step
from pnode._integrator.extensions import StopPoint
from pnode._integrator.gradient_control.tangent_error import TangentErrorEstimator
from pnode._integrator.implicit_stages import REMEDIES, make_stage_solver
from pnode._integrator.implicit_step_size import ImplicitStepLimiter
from pnode._integrator.outputs import OutputTensors
from pnode._integrator.problem import Problem, StepRecord
from pnode._integrator.stages import Slope
from pnode._integrator.step_limits import StepLimits
from pnode._integrator.trajectory.trajectory import Trajectory
from pnode._integrator.views import view_forward_pass
from pnode._methods.step_interval import StepInterval
from pnode._petsc.ts import Stepper
from pnode._rhs.graph.boundary import disable_autograd_threads

MIN_STEP = 1e-150  # Its square and the square of its reciprocal are finite and nonzero.
_SHORT_STEP_FRACTION = 1e-4  # Of the whole interval.
# A step is lengthened by up to this factor to end on a grid point, leaving no degenerate step.
MAX_LENGTHENING = 1.01


@disable_autograd_threads()
def run_forward(
    problem: Problem,
    trajectory: Trajectory,
    y0: Leaves,
    tangent_estimator: TangentErrorEstimator | None = None,
) -> list[Tensor]:
    """Solve `problem` from `y0`, and save its steps in `trajectory`.

    A `tangent_estimator` limits adaptive steps, and only observes fixed ones.

    Returns:
        For each tensor of the state, its values at the output times. The outputs of the extensions
        follow.

    Raises:
        SolverError: The solve could not reach the last output time.
    """
    forward_context = problem.evaluator.forward_context
    with trajectory.acquire_stepper() as stepper, forward_context(), torch.no_grad():
        ys = [leaf.new_empty(len(problem.time_grid.outputs), *leaf.shape) for leaf in y0]
        stepper.state.write(y0)
        loop = (problem.loop_type or ForwardLoop)(problem, trajectory, stepper, ys)
        if problem.config.adaptive:
            loop.run_adaptive(tangent_estimator)
        else:
            loop.run_fixed(tangent_estimator)
    view_forward_pass(problem, loop.ys)
    extensions = problem.differentiable_extensions
    return loop.ys + [output for extension in extensions for output in extension.collect_outputs()]


@dataclass(slots=True)
class CompletedStep:
    """A step with all its evaluations done, which may yet be rejected.

    Attributes:
        record: What is stored of it if it is accepted.
        slopes: Its slopes as rows, if its dense output or an extension needs them.
        may_stop: Whether an extension may end the solve inside it.
    """

    record: StepRecord
    slopes: Tensor | None
    may_stop: bool


class ForwardLoop:
    """Steps from the stepper's state to the last output time, and writes the outputs to `ys`.

    Each step goes through `_attempt_step`, `_complete_step`, and `_accept_step` or `_reject_step`.
    """

    def __init__(
        self, problem: Problem, trajectory: Trajectory, stepper: Stepper, ys: list[Tensor]
    ) -> None:
        self._problem = problem
        self._trajectory = trajectory
        self._stepper = stepper
        self._time_grid = problem.time_grid
        self._config = problem.config
        self._stats = problem.stats
        self._extensions = problem.extensions
        self._communicator = stepper.layout.communicator
        self._solver = make_stage_solver(
            problem, stepper, takes_snapshots=trajectory.needs_snapshots
        )
        self._max_finite = min(torch.finfo(leaf.dtype).max for leaf in stepper.layout.leaves)
        self._needs_error = problem.config.adaptive
        self._reads = DeferredReads()

        # An FSAL method reuses the slope at a step's end by definition. Another one does so only
        # to save an evaluation, which it must not if f may change in between.
        may_change_f = any(x.may_change_f_before_step for x in self._extensions)
        tableau = stepper.tableau
        self._can_reuse_slopes = tableau.fsal or not (tableau.is_implicit or may_change_f)
        self._next_first_slope: Slope | None = None

        # A step stores snapshots of f's side effects if repeating the steps before it would not
        # reproduce them.
        runs_callbacks = any(x.runs_callbacks for x in self._extensions)
        self._always_stores_snapshots = trajectory.restores_any_step or runs_callbacks
        self._stores_snapshots = self._always_stores_snapshots

        self.ys = ys
        self._outputs = OutputTensors(stepper.layout, ys)
        self._output_count = 0
        trajectory.begin_forward(stepper)
        self._write_state()

    def run_fixed(self, tangent_estimator: TangentErrorEstimator | None) -> None:
        """Take one step between each two points of the time grid."""
        points = self._time_grid.points
        end = points.item(0)
        for index in range(len(points) - 1):
            start = end
            end = points.item(index + 1)
            interval = self._time_grid.make_interval(index, start, end)
            if self._stepper.has_monitor:
                self._run_monitors(start, interval.size)
            self._take_fixed_step(interval)
            if tangent_estimator is not None:
                tangent_estimator.estimate_error(self._stepper, interval.size)
            if self._is_done():
                break
        self._run_monitors(interval.end, interval.size)

    def _take_fixed_step(self, interval: StepInterval) -> None:
        self._attempt_step(interval)
        failure = self._solver.failure
        if failure:
            self._check_first_slope(interval, self._solver.first_slope)
            self._fail(interval.start, f"{failure.value}. {REMEDIES[failure]}", failure)
        self._accept_step(self._complete_step(interval))

    def run_adaptive(self, tangent_estimator: TangentErrorEstimator | None) -> None:
        """Take the steps that PETSc's controller chooses, ending one on each point of the grid."""
        config = self._config
        stepper = self._stepper
        norm = ErrorNorm(config, stepper.layout)
        limits = StepLimits(self._problem)
        limiter = ImplicitStepLimiter(config) if stepper.tableau.is_implicit else None
        stepper.controller.configure(
            config.controller,
            config.safety,
            (config.dfactor, config.ifactor),
            (config.min_step, config.max_step),
        )
        points = self._time_grid.points.tolist()
        point_index = 0  # The next step lies between this point and the following one.
        offset = points[0]
        h = config.first_step or self._select_first_step(norm)
        h = min(max(h, config.min_step, 4 * _get_resolution(offset)), config.max_step)
        error_ratio = 0.0
        is_accepted = True

        while not self._is_done():
            max_size = h
            if is_accepted:
                max_size = min(MAX_LENGTHENING * h, config.max_step * (1 + 1e-12))
            next_point = points[point_index + 1]
            end = next_point if offset + max_size >= next_point else offset + h
            interval = self._time_grid.make_interval(point_index, offset, end)
            if h < _get_resolution(offset):
                self._fail_step_underflow(offset, error_ratio)
            if cause := limits.check_limits(offset, self._output_count):
                self._fail(offset, cause)
            if is_accepted and stepper.has_monitor:
                self._run_monitors(offset, interval.size)

            self._attempt_step(interval)
            error_ratio, step = self._estimate_step_error(interval, norm, tangent_estimator)
            t = self._time_grid.to_time(offset)
            follows_rejection = not is_accepted
            is_accepted, next_h = stepper.controller.choose_step(
                self._stats.steps, t, min(h, interval.size), error_ratio
            )
            if is_accepted:
                step = step or self._complete_step(interval)
                step.record.error_ratio = error_ratio
                self._accept_step(step)
                offset = interval.end
                if interval.grid_indices[1] > point_index:
                    point_index += 1
                    next_h = max(next_h, h)  # A grid point limited this step, not its error.
                    if limiter is not None:
                        limiter.reset_history()
                elif limiter is not None:
                    next_h = limiter.limit_step_size(
                        h, next_h, error_ratio, follows_rejection=follows_rejection
                    )
            else:
                self._reject_step(interval)
            h = next_h
        self._run_monitors(offset, h)

    def _is_done(self) -> bool:
        return self._output_count == len(self._time_grid.outputs)

    def _select_first_step(self, norm: ErrorNorm) -> float:
        stepper = self._stepper
        solver = self._solver
        if stepper.tableau.is_implicit:  # A stiff problem's first slopes do not predict its steps.
            return self._get_short_step()
        interval = self._time_grid.make_interval(0, *self._time_grid.points[:2].tolist())
        solver.begin_step(interval)
        first_slope = solver.evaluate_slope(interval, 0.0, stepper.state, stepper.work_vectors[0])
        self._next_first_slope = first_slope
        self._check_first_slope(interval, first_slope)

        def compute_slope_change(h: float) -> StateVector:
            change = stepper.work_vectors[1]
            trial_state = stepper.scratch.overwrite()
            torch.add(stepper.state.value, first_slope.value.value, alpha=h, out=trial_state)
            with self._problem.evaluator.side_effects.preserve_state():
                solver.evaluate(interval, h / interval.size, stepper.scratch, change)
            change.flat.sub_(first_slope.value.value)
            return change

        order = stepper.tableau.order
        return select_first_step(
            norm, order, stepper.state, first_slope.value, interval.size, compute_slope_change
        )

    def _get_short_step(self) -> float:
        points = self._time_grid.points
        return _SHORT_STEP_FRACTION * (points.item(-1) - points.item(0))

    def _attempt_step(self, interval: StepInterval) -> None:
        interval.step_index = self._stats.steps
        for extension in self._extensions:
            extension.before_attempt(interval, self._stepper.state)
        self._solver.prepare_step(
            interval, self._next_first_slope, snapshots_after_first=self._stores_snapshots
        )
        self._stepper.step()

    def _estimate_step_error(
        self,
        interval: StepInterval,
        norm: ErrorNorm,
        tangent_estimator: TangentErrorEstimator | None,
    ) -> tuple[float, CompletedStep | None]:
        """Return the largest error ratio, and the completed step if that was needed to find it.

        Each further estimate is computed only while the step is still acceptable.
        """
        ratio = self._estimate_state_error(norm, interval.size)
        if tangent_estimator is not None and ratio <= 1:
            ratio = max(ratio, tangent_estimator.estimate_error(self._stepper, interval.size))
        for extension in self._extensions:
            if ratio <= 1:
                ratio = max(ratio, extension.estimate_error(interval, self._stepper, self._config))
        if not (self._problem.differentiable_extensions and ratio <= 1):
            return ratio, None
        step = self._complete_step(interval)
        for output in self._solver.extension_outputs:
            ratio = max(ratio, math.inf if math.isnan(output.error) else output.error)
        return ratio, step

    def _estimate_state_error(self, norm: ErrorNorm, h: float) -> float:
        if self._solver.failure:
            return math.inf
        stepper = self._stepper
        error = stepper.combine_slopes([h * weight for weight in stepper.tableau.error_weights])
        projectors = self._problem.algebraic_projectors
        if not projectors:
            return norm(error, stepper.stages[0], stepper.state)
        subtract_algebraic_component(projectors, error)
        ratio = norm(error, stepper.stages[0], stepper.state)
        if h <= 2 * self._get_short_step():
            return ratio  # Algebraic variables that are not smooth at this scale have a jump.
        algebraic_ratio = estimate_algebraic_error(
            projectors, stepper, h, self._time_grid.sign, is_stack=self._config.has_tangents
        )
        return max(ratio, algebraic_ratio)

    def _reject_step(self, interval: StepInterval) -> None:
        self._stats.rejected_steps += 1
        self._stepper.state.copy_from(self._stepper.stages[0])
        self._next_first_slope = self._solver.first_slope
        self._stores_snapshots = True
        self._check_first_slope(interval, self._next_first_slope)
        for extension in self._extensions:
            extension.after_rejection(interval, self._stepper.state)

    def _complete_step(self, interval: StepInterval) -> CompletedStep:
        """Validate the step that PETSc took, and evaluate its dense output and its extensions."""
        problem = self._problem
        stepper = self._stepper
        solver = self._solver
        interpolated, end_output = self._time_grid.find_outputs(interval, self._output_count)
        reuses_last_slope = interval.has_smooth_end and self._can_reuse_slopes
        record = StepRecord(interval, interpolated, end_output, reuses_last_slope, math.nan)
        record.residual_norm = solver.residual_norm
        self._check_state(record)
        if problem.has_probed_projectors and solver.have_algebraic_variables_changed(interval):
            self._fail(
                interval.start,
                "the residual now depends on the derivative of a combination of y that was "
                "algebraic at t[0]. If its mass matrix is singular only at t[0], start slightly "
                "later. Otherwise make the differentiated quantity, such as a charge, a variable "
                "of its own",
            )

        stopping = problem.stopping_extension
        may_stop = stopping is not None and stopping.may_stop_in(interval, stepper.state)
        slopes = None
        needs_slopes = problem.may_need_slopes and problem.needs_slope_collection(record)
        if interpolated or may_stop or needs_slopes:
            slopes = solver.collect_slopes(record, needs_dense_output=may_stop)
            if problem.differentiable_extensions:
                solver.evaluate_extensions(interval, slopes, needs_error=self._needs_error)
        return CompletedStep(record, slopes, may_stop)

    def _check_state(self, record: StepRecord) -> None:
        """Set the checksum of `record`, and fail if the step's end state is not finite."""
        stepper = self._stepper
        checksum = stepper.compute_checksum()
        if not isinstance(checksum, float):
            self._reads.submit(partial(self._set_checksum, record), checksum)
            self._defer_finiteness_check(record.interval, stepper.layout, stepper.state.value)
            return
        record.state_checksum = self._communicator.sum(checksum)
        # An entry that overflows the state's dtype almost certainly makes the checksum large.
        is_small = abs(record.state_checksum) < 1e-9 * self._max_finite
        if not (is_small or self._is_finite(stepper.state)):
            self._check_first_slope(record.interval, self._solver.first_slope)
            self._fail_non_finite(record.interval)

    def _set_checksum(self, record: StepRecord, local_checksum: float) -> None:
        record.state_checksum = self._communicator.sum(local_checksum)

    def _defer_finiteness_check(
        self,
        interval: StepInterval,
        layout: StateLayout | None,
        values: Tensor,
        function_name: str = "f",
    ) -> None:
        """Test flat vectors on their device, in the dtypes of `layout`. Fail in a later flush."""
        output_count = self._output_count

        def check_flags(*flags: float) -> None:
            if not self._communicator.all(all(flags)):
                self._output_count = output_count
                self._fail_non_finite(interval, function_name=function_name, has_state=False)

        flags = [values.isfinite().all()] if layout is None else layout.test_finite(values)
        self._reads.submit(check_flags, *flags)

    def _accept_step(self, step: CompletedStep) -> None:
        record = step.record
        slopes = step.slopes
        stepper = self._stepper
        solver = self._solver
        interval = record.interval
        stop = self._truncate_at_stop(step) if step.may_stop else None
        self._problem.step_starts.append(interval.start)
        if self._stores_snapshots:
            record.snapshot_before_first = solver.first_slope.snapshot
            record.snapshot_after_first = solver.snapshot_after_first
        discards_end_slope = stepper.tableau.fsal and not record.reuses_last_slope
        self._stores_snapshots = self._always_stores_snapshots or discards_end_slope
        if self._problem.differentiable_extensions:
            self._check_extension_outputs(interval)
            solver.accept_extension_outputs(interval, is_recomputed=False)

        if record.interpolated_outputs:
            assert slopes is not None
            self._write_interpolated(record, slopes)
        if stop is not None:  # Bit for bit, so that a solve restarted there has not passed it.
            for outputs, leaf in zip(self.ys, stop.state, strict=True):
                outputs[-1] = leaf
        if record.end_output is not None:
            self._write_state()

        self._stats.steps += 1
        self._next_first_slope = solver.end_slope if record.reuses_last_slope else None
        is_last = self._is_done()
        if is_last:
            self._reads.flush()
        self._trajectory.save_step(record, solver, slopes, is_last=is_last)
        self._communicator.skip_consistency_checks()
        for extension in self._extensions:
            extension.after_acceptance(interval, stepper.stages[0], stepper.state)

    def _truncate_at_stop(self, step: CompletedStep) -> StopPoint | None:
        """If an extension ends the solve inside this step, make that point the last output."""
        record = step.record
        slopes = step.slopes
        extension = self._problem.stopping_extension
        assert extension is not None and slopes is not None
        stop = extension.find_stop(record.interval, self._stepper.stages[0].value, slopes)
        if stop is not None:
            record.interpolated_outputs = self._time_grid.truncate(stop.offset, self._output_count)
            record.end_output = None
            record.reuses_last_slope = False
            self.ys = [outputs[: record.interpolated_outputs.stop].clone() for outputs in self.ys]
            self._outputs = OutputTensors(self._stepper.layout, self.ys)
            if self._problem.differentiable_extensions:  # A cost covers only a part of this step.
                self._solver.evaluate_extensions(record.interval, slopes, needs_error=False)
        return stop

    def _write_state(self) -> None:
        self._outputs.write_state(self._output_count, self._stepper.state)
        self._output_count += 1

    def _write_interpolated(self, record: StepRecord, slopes: Tensor) -> None:
        layout = self._stepper.layout
        rows = self._solver.write_interpolated(self._outputs, record, slopes)
        if not layout.is_on_host:
            self._defer_finiteness_check(record.interval, layout, rows)
        elif not (
            self._communicator.max_abs(rows) <= self._max_finite
            or self._communicator.all(all(layout.test_finite(view_as_tensor(rows))))
        ):
            self._fail_non_finite(record.interval)
        self._output_count = record.interpolated_outputs.stop

    def _run_monitors(self, offset: float, h: float) -> None:
        time_grid = self._time_grid
        self._stepper.run_monitors(self._stats.steps, time_grid.to_time(offset), time_grid.sign * h)

    def _is_finite(self, vector: StateVector) -> bool:
        return self._communicator.all(all(vector.layout.test_finite(vector.value)))

    def _check_first_slope(self, interval: StepInterval, slope: Slope) -> None:
        total = self._communicator.sum(slope.value.value.sum().item())
        if not math.isfinite(total) and not self._is_finite(slope.value):
            self._fail_non_finite(interval, location="there")

    def _check_extension_outputs(self, interval: StepInterval) -> None:
        extensions = self._problem.differentiable_extensions
        for extension, output in zip(extensions, self._solver.extension_outputs, strict=True):
            assert output.values is not None
            if not output.values.is_cpu:
                self._defer_finiteness_check(interval, None, output.values, extension.function_name)
            elif not math.isfinite(self._communicator.sum(output.values.sum().item())):
                self._fail_non_finite(interval, function_name=extension.function_name)

    def _get_max_abs_state(self) -> float:
        stepper = self._stepper
        state = stepper.stages[0] if stepper.stages else stepper.state
        return stepper.layout.max_abs(state.value)

    def _fail_step_underflow(self, offset: float, error_ratio: float) -> NoReturn:
        failure = self._solver.failure
        if failure:
            cause = f"{failure.value}, however small the step. {REMEDIES[failure]}"
            self._fail(offset, cause, failure)
        names = [extension.function_name for extension in self._problem.differentiable_extensions]
        functions = " or ".join(dict.fromkeys(["f", *names]))
        if not math.isfinite(error_ratio):
            cause = f"{functions} returns NaN or infinity"
        elif functions == "f":
            cause = "f is singular"
        else:
            cause = f"{functions} is singular or has a jump that is not listed"
        self._fail(
            offset,
            f"the step size fell below the resolution of t, with |y| up to "
            f"{self._get_max_abs_state():.3g}. The solution blows up here, or {cause}. Check f "
            "near this time, or end the interval earlier",
        )

    def _fail_non_finite(
        self,
        interval: StepInterval,
        location: str = "in the next step",
        function_name: str = "f",
        *,
        has_state: bool = True,
    ) -> NoReturn:
        if has_state:
            location += f", with |y| up to {self._get_max_abs_state():.3g}"
        self._fail(
            interval.start,
            f"{function_name} returned NaN or infinity {location}. If the solution blows up, take "
            f"smaller steps or end the interval earlier; otherwise check {function_name} for a "
            "logarithm, root or division outside its domain",
        )

    def _fail(self, offset: float, cause: str, reason: FailureReason | None = None) -> NoReturn:
        """Raise a SolverError that carries the outputs written so far."""
        self._reads.flush()  # An earlier step may have failed.
        t = self._time_grid.to_time(offset)
        end_time = self._time_grid.to_time(self._time_grid.outputs.item(-1))
        written = [outputs[: self._output_count].clone() for outputs in self.ys]
        message = f"{self._config.method} stopped at t={t:.6g} of {end_time:.6g}: {cause}."
        ys = self._stepper.layout.unflatten(written)
        raise SolverError(message, t, self._stats, ys, reason=reason)


def _get_resolution(offset: float) -> float:
    """Return the smallest step that advances the time measurably at `offset`."""
    return max(4 * math.ulp(offset), MIN_STEP)
