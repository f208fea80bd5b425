"""The adjoint loop: load the steps in reverse, and run PETSc's adjoint step for each."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._core.layout import Array, view_as_tensor
from pnode._core.state_vector import StateVector, prefers_numpy
from pnode._implicit.stage_cache import StageCache
from pnode._integrator.algebraic_error import subtract_algebraic_component
from pnode._integrator.extensions import StepCotangents
from pnode._integrator.gradient_control.adjoint_error import AdjointErrorEstimator
from pnode._integrator.implicit_stages import ImplicitStageAdjoint
from pnode._integrator.outputs import OutputTensors
from pnode._integrator.problem import Problem, StepRecord, StepTape
from pnode._integrator.time_gradients import TimeGradientCheck
from pnode._integrator.trajectory.trajectory import Trajectory
from pnode._petsc.ts import Stepper
from pnode._rhs.base import Tape
from pnode._rhs.graph.boundary import disable_autograd_threads

# (tape, cotangent): replace the cotangent of f's result with that of y, and return that of t.
type Vjp = Callable[[Tape, StateVector], float]


@disable_autograd_threads()
def run_adjoint(
    problem: Problem,
    trajectory: Trajectory,
    output_cotangents: Sequence[Tensor | None],
    *,
    retain_graph: bool,
    needs_parameter_grads: bool,
    apply_vjp: Vjp | None = None,
    estimator: AdjointErrorEstimator | None = None,
    perturbation: np.ndarray | None = None,
    stage_cache: StageCache | None = None,
) -> list[Tensor | None]:
    """Run one backward pass over the steps in `trajectory`.

    Args:
        problem: The solve to differentiate.
        trajectory: The result of its forward pass.
        output_cotangents: One for each tensor that `run_forward` returned.
        retain_graph: Whether another backward pass may follow.
        needs_parameter_grads: Whether to accumulate the gradients of the evaluator's parameters.
        apply_vjp: Replaces the evaluator's VJP in the stages.
        estimator: Observes each step, to estimate the error of the gradient.
        perturbation: Has a row for each step, which is added to the method's weights, in a pass
            that only estimates an error.
        stage_cache: Shares the factorizations of implicit stages between passes over `trajectory`.

    Returns:
        The gradients of y0's tensors, of `time_grid.offset_tensors` and of f's parameters.
    """
    evaluator = problem.evaluator
    backward_context = evaluator.backward_context(
        recomputes_steps=trajectory.recomputes_steps,
        needs_parameter_grads=needs_parameter_grads,
        projections=None if estimator is None else estimator.projections,
    )
    # NumPy would warn of a cotangent that is not finite, which torch propagates silently.
    error_state = np.errstate(over="ignore", invalid="ignore")
    with trajectory.acquire_stepper() as stepper, backward_context, error_state:
        trajectory.begin_backward(stepper, retain_graph=retain_graph)
        apply_vjp = apply_vjp or evaluator.apply_vjp
        loop = _AdjointLoop(
            problem, stepper, output_cotangents, apply_vjp, estimator, perturbation, stage_cache
        )
        loop.run(trajectory)
        return [*stepper.adjoint.read(), *loop.get_time_grads(), *evaluator.collect_gradients()]


class _InterpolatedCotangents(NamedTuple):
    """The cotangents of a step's interpolated outputs as flat rows, and their VJP to its slopes.

    Both are NumPy arrays if the layout `prefers_numpy`.
    """

    outputs: Array
    slopes: Array


def _ignore_stage(stage_index: int | None) -> None:
    """Do nothing. This replaces `AdjointErrorEstimator.begin_stage` if there is no estimator."""


class _AdjointLoop:
    """One backward pass. `stepper.adjoint` holds the cotangent of the state as it moves back."""

    _record: StepRecord  # The step that is being reversed.
    _tape: StepTape

    def __init__(
        self,
        problem: Problem,
        stepper: Stepper,
        output_cotangents: Sequence[Tensor | None],
        apply_vjp: Vjp,
        estimator: AdjointErrorEstimator | None,
        perturbation: np.ndarray | None,
        stage_cache: StageCache | None,
    ) -> None:
        self._problem = problem
        self._stepper = stepper
        self._time_grid = problem.time_grid
        self._interpolant = problem.config.interpolant
        self._apply_function_vjp = apply_vjp
        self._estimator = estimator
        self._begin_stage = _ignore_stage if estimator is None else estimator.begin_stage
        self._step_perturbations = perturbation
        self._perturbation: np.ndarray | None = None  # That of the step that is being reversed.
        self._prefers_numpy = prefers_numpy(stepper.layout)
        self._has_cotangents_in_all_steps = (
            bool(problem.differentiable_extensions) or perturbation is not None
        )
        self._implicit_adjoint = None
        if stepper.tableau.is_implicit:
            self._implicit_adjoint = ImplicitStageAdjoint(problem, stepper, apply_vjp, stage_cache)
        # An error estimate does not use the gradients of the times.
        checks_times = problem.checks_time_gradients and perturbation is None
        self._time_check = TimeGradientCheck(problem) if checks_times else None
        # A pass that only estimates an error is hidden from the user's code.
        self._observers = [
            x for x in problem.extensions if x.needs_end_state and perturbation is None
        ]

        self._output_time_grads = np.zeros(len(self._time_grid.outputs))
        self._point_grads: list[float] = []
        if self._time_grid.requires_grad:
            self._point_grads = [0.0] * len(self._time_grid.points)
        remaining = iter(output_cotangents)
        state_cotangents = list(islice(remaining, len(stepper.layout.leaves)))
        self._state_cotangents = OutputTensors(stepper.layout, state_cotangents)
        for extension in problem.differentiable_extensions:
            extension_cotangents = list(islice(remaining, extension.output_count))
            extension.begin_backward(extension_cotangents, self._output_time_grads)

    def run(self, trajectory: Trajectory) -> None:
        """Reverse all steps, and leave the cotangent of y0 in `stepper.adjoint`."""
        records = trajectory.records
        end_slope_index = self._interpolant.end_slope_index
        communicator = self._stepper.layout.communicator
        unrecorded_count = self._problem.stats.steps - len(records)
        self._stepper.adjoint.set_zero()
        record = records[-1]
        interpolated = None
        if record.interpolated_outputs:
            interpolated = self._read_interpolated_cotangents(record)
        for index in reversed(range(len(records))):
            self._record = record
            previous = None
            shared_cotangent = None
            if index and (record := records[index - 1]).interpolated_outputs:
                previous = self._read_interpolated_cotangents(record)
                # If that dense output uses this step's first slope, one VJP serves both steps.
                if record.reuses_last_slope and end_slope_index is not None:
                    shared_cotangent = previous.slopes[end_slope_index]
            if self._estimator is not None:
                self._estimator.begin_step(index)
            if self._step_perturbations is not None:
                self._perturbation = self._step_perturbations[index]
            self._tape = trajectory.load_step(index)
            self._reverse_step(unrecorded_count + index, interpolated, shared_cotangent)
            del self._tape  # Free its graphs before the next step is recomputed.
            communicator.check_consistent("in a solve")  # Detect another rank's failure early.
            interpolated = previous
        self._state_cotangents.add_to_vector(0, self._stepper.adjoint)
        if self._time_check is not None:
            self._point_grads = self._time_check.select_gradients(self._point_grads)

    def get_time_grads(self) -> list[Tensor]:
        """Return the gradients of the output times and of the grid points."""
        if not self._time_grid.requires_grad:
            return []
        point_grads = np.array(self._point_grads)
        return [torch.from_numpy(self._output_time_grads), torch.from_numpy(point_grads)]

    def _reverse_step(
        self,
        step_number: int,
        interpolated: _InterpolatedCotangents | None,
        shared_cotangent: Array | None,
    ) -> None:
        stepper = self._stepper
        record = self._record
        tape = self._tape
        interval = record.interval
        if record.end_output is not None:
            self._state_cotangents.add_to_vector(record.end_output, stepper.adjoint)
        for extension in self._observers:
            end_state = StateVector(stepper.layout, tape.end_state)
            extension.before_adjoint_step(interval, end_state, stepper.adjoint)
        cotangents = None
        if interpolated is not None or self._has_cotangents_in_all_steps:
            cotangents = self._collect_step_cotangents(interpolated)
        if self._time_check is not None:
            self._time_check.add_step_end(interval, tape, stepper.adjoint.value)
        if self._estimator is not None:
            self._estimator.record_incoming(stepper, cotangents)

        self._run_adjoint_step(step_number, cotangents, shared_cotangent)

        if cotangents is not None:
            stepper.adjoint.add_flat(self._view_as_operand(cotangents.start))
            if self._time_grid.requires_grad:
                self._accumulate_time_gradients(*cotangents.end_times)
        if self._estimator is not None:
            self._estimator.record_outgoing(stepper, cotangents)
        if self._time_check is not None:
            self._time_check.add_step_start(interval, tape, stepper.adjoint.value)

    def _run_adjoint_step(
        self, step_number: int, cotangents: StepCotangents | None, shared_cotangent: Array | None
    ) -> None:
        """Call PETSc's adjoint step, adding the further cotangents of each slope to PETSc's."""
        stepper = self._stepper
        interval = self._record.interval
        h = interval.size
        end_time = interval.sign * interval.signed_end
        if cotangents is None and shared_cotangent is None and self._tape.slopes is None:
            stepper.adjoint_step(step_number, end_time, h, self._apply_stage_vjp)
            return

        # A slope k enters its step only as h * k, so its cotangent also gives that of h.
        slopes = () if self._tape.slopes is None else self._tape.slopes.unbind()
        size_grad = 0.0
        slope_cotangents = None if cotangents is None else self._view_as_operand(cotangents.slopes)

        def reverse_stage(index: int, cotangent: StateVector) -> None:
            nonlocal size_grad
            if slope_cotangents is not None:
                cotangent.add_flat(slope_cotangents[index])
            if slopes:
                size_grad += cotangent.value.dot(slopes[index]).item() / h
            if index == 0 and shared_cotangent is not None:
                cotangent.add_flat(shared_cotangent)
            self._apply_stage_vjp(index, cotangent)
            if slopes and self._implicit_adjoint is not None:
                # The stage is evaluated at z + h * diagonal * k, which depends on h once more.
                diagonal = stepper.tableau.diagonal[index]
                size_grad += diagonal * cotangent.value.dot(slopes[index]).item()

        stepper.adjoint_step(step_number, end_time, h, reverse_stage)
        if slopes:
            self._accumulate_time_gradients(-size_grad, size_grad)

    def _apply_stage_vjp(self, index: int, cotangent: StateVector) -> None:
        """Replace the cotangent of slope `index` with that of the state it was evaluated at."""
        if self._estimator is not None:
            self._begin_stage(index if index <= self._problem.last_stage_index else None)
        tape = self._tape.tapes[index]
        if tape is None:
            cotangent.set_zero()
            return
        sign = self._time_grid.sign
        if sign < 0:
            cotangent.negate()
        if self._implicit_adjoint is None:
            time_grad = sign * self._apply_function_vjp(tape, cotangent)
        else:
            time_grad = sign * self._implicit_adjoint.apply_vjp(
                self._record.interval, index, tape, cotangent, self._tape.end_state
            )
        if time_grad:
            node = self._interpolant.nodes[index]
            self._accumulate_time_gradients((1 - node) * time_grad, node * time_grad)

    def _view_as_operand(self, tensor: Tensor) -> Array:
        """Return flat vectors as the kind of array that `StateVector.add_flat` takes."""
        return tensor.numpy() if self._prefers_numpy else tensor

    def _read_interpolated_cotangents(self, record: StepRecord) -> _InterpolatedCotangents:
        rows = self._state_cotangents.read_rows(record.interpolated_outputs)
        weights: Array = self._problem.compute_output_weights(record).T
        if not self._prefers_numpy:
            weights = self._stepper.layout.from_numpy(weights)
        return _InterpolatedCotangents(rows, weights @ rows)

    def _collect_step_cotangents(
        self, interpolated: _InterpolatedCotangents | None
    ) -> StepCotangents:
        """Return the cotangents that reach the step other than through its end state."""
        extensions = self._problem.differentiable_extensions
        if interpolated is not None:
            cotangents = self._reverse_interpolation(interpolated)
        else:
            layout = self._stepper.layout
            slopes = layout.new_zeros(len(self._interpolant.nodes), layout.size)
            start = layout.new_zeros(layout.size)
            cotangents = StepCotangents(start, slopes, np.zeros(2), self._begin_stage)
        cotangents.perturbation = self._perturbation
        for extension, output in zip(extensions, self._tape.extension_outputs, strict=True):
            extension.add_cotangents(self._record.interval, output, self._tape.slopes, cotangents)
        if self._perturbation is not None:
            self._add_perturbation(self._perturbation, interpolated, cotangents)
        if self._problem.needs_dense_adjoint(self._record):
            self._reverse_dense_slopes(cotangents)
        return cotangents

    def _reverse_interpolation(self, interpolated: _InterpolatedCotangents) -> StepCotangents:
        record = self._record
        start = view_as_tensor(interpolated.outputs.sum(0))
        slopes = view_as_tensor(interpolated.slopes)
        cotangents = StepCotangents(start, slopes, np.zeros(2), self._begin_stage)
        if self._time_grid.requires_grad:
            assert self._tape.slopes is not None
            fractions = record.get_output_fractions(self._time_grid)
            products = (view_as_tensor(interpolated.outputs) @ self._tape.slopes.t()).cpu().numpy()
            time_grads = (products * self._interpolant.get_derivative_weights(fractions)).sum(1)
            indices = record.interpolated_outputs
            self._output_time_grads[indices.start : indices.stop] += time_grads
            cotangents.end_times -= time_grads @ (1 - fractions), time_grads @ fractions
        end_slope_index = self._interpolant.end_slope_index
        if end_slope_index is not None and record.reuses_last_slope:
            # The next step has already applied this slope's VJP.
            self._accumulate_size_gradient(end_slope_index, interpolated.slopes[end_slope_index])
            interpolated.slopes[end_slope_index] = 0.0
        return cotangents

    def _add_perturbation(
        self,
        perturbation: np.ndarray,
        interpolated: _InterpolatedCotangents | None,
        cotangents: StepCotangents,
    ) -> None:
        """Add the adjoint of a combination of the slopes that perturbs the step's results.

        The end state receives all of it, and an interpolated output a part that is proportional to
        its distance from the step's start.
        """
        layout = self._stepper.layout
        weights = self._record.interval.size * perturbation
        total = self._stepper.scratch
        torch.add(self._stepper.adjoint.value, cotangents.start, out=total.overwrite())
        if interpolated is not None:
            remainders = layout.from_numpy(1 - self._record.get_output_fractions(self._time_grid))
            total.flat.addmv_(view_as_tensor(interpolated.outputs).T, remainders, alpha=-1)
        if self._problem.algebraic_projectors:
            subtract_algebraic_component(self._problem.algebraic_projectors, total)
        cotangents.slopes[: len(weights)].addr_(layout.from_numpy(weights), total.value)

    def _reverse_dense_slopes(self, cotangents: StepCotangents) -> None:
        """Backpropagate through the dense output's own slopes, which PETSc does not visit."""
        interpolant = self._interpolant
        cotangent = self._stepper.scratch
        h = self._record.interval.size
        for index in range(len(interpolant.nodes) - 1, self._problem.last_stage_index, -1):
            cotangent.overwrite().copy_(cotangents.slopes[index])
            self._accumulate_size_gradient(index, cotangent.value)
            self._apply_stage_vjp(index, cotangent)
            cotangents.start += cotangent.value
            weights = cotangent.layout.from_numpy(interpolant.a[index, :index])
            cotangents.slopes[:index].addr_(weights, cotangent.value, alpha=h)

    def _accumulate_size_gradient(self, slope_index: int, cotangent: Array) -> None:
        """Add the gradient of the step size through a slope that only the dense output uses."""
        if self._time_grid.requires_grad:
            assert self._tape.slopes is not None
            product = view_as_tensor(cotangent).dot(self._tape.slopes[slope_index]).item()
            size_grad = product / self._record.interval.size
            self._accumulate_time_gradients(-size_grad, size_grad)

    def _accumulate_time_gradients(self, start_grad: float, end_grad: float) -> None:
        """Add the gradients of the step's two ends to the grid points that they move with."""
        start_index, end_index = self._record.interval.grid_indices
        self._point_grads[start_index] += start_grad
        self._point_grads[end_index] += end_grad
