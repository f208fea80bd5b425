"""The evaluator of the equation in unit time, dy/ds = h f(t, y)."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from pnode._batch.equation import BatchEquation
from pnode._batch.samples import broadcast_to_samples, format_samples
from pnode._batch.time_grid import BatchStep, BatchTimeGrid, StepTimes
from pnode._core.results import SolverError
from pnode._core.state_vector import ArgumentVectors, StateVector
from pnode._methods.step_interval import StepInterval
from pnode._rhs.base import Evaluator, Tape, TapeMode
from pnode._rhs.graph.checksum import GraphChecksum
from pnode._rhs.projections import Projections
from pnode._rhs.wrapper import EvaluatorWrapper

# The inner tape, the step, the stage's fraction of it, and the value of f if the grid points
# require a gradient. Every stage creates one, so this is a plain tuple.
type _BatchTape = tuple[Tape, BatchStep, float, np.ndarray | None]


class BatchEvaluator(EvaluatorWrapper):
    """Wraps an evaluator whose functions take the times of the samples as a further argument.

    A VJP uses the step sizes that were finally accepted, so a rejected sample receives a zero
    cotangent. Zero times NaN would still reach the parameters, so a sample for which f is not
    finite is *excluded*: f receives its fallback state and time instead, and its slope is zero.

    The parameters are those of `inner`, followed by the grid points if they require a gradient.

    Args:
        inner: Evaluates the functions.
        equation: Provides the fallback state.
        time_grid: The steps.
        time_vector: The further argument of the functions.
        nodes: The fractions of a step at which the functions may be evaluated.

    Attributes:
        latest_evaluation: The vectors `y` and `out` of the latest call of `evaluate`.
    """

    latest_evaluation: tuple[StateVector, StateVector]
    _step: BatchStep
    _stage_ends: np.ndarray

    def __init__(
        self,
        inner: Evaluator,
        equation: BatchEquation,
        time_grid: BatchTimeGrid,
        time_vector: StateVector,
        nodes: Sequence[float],
    ) -> None:
        super().__init__(inner)
        self.needs_time_grad = False  # The unit time has no gradient.
        self._equation = equation
        self._samples = equation.samples
        self._fallback = equation.fallback
        self._time_grid = time_grid
        self._time_vector = time_vector
        self._arguments: dict[StateVector, ArgumentVectors] = {}  # (y, times), for each vector y.
        self._nodes = np.unique([0.0, 1.0, *nodes])
        self._node_indices = {node: index for index, node in enumerate(self._nodes.tolist())}
        self._interval: StepInterval | None = None  # The one that `_stage_times` belongs to.
        self._step_times: StepTimes | None = None
        self._scale_leaves: list[Tensor] | None = None
        self._is_undefined = np.zeros(self._samples.count, bool)  # f is NaN at the fallback too.

        points = time_grid.sample_points.tensor
        self._point_parameters = [] if points is None else [points]
        self.parameters = inner.parameters + self._point_parameters
        inner.requires_grad |= points is not None
        self.requires_grad = inner.requires_grad

    def rebuild(self, time_grid: BatchTimeGrid) -> BatchEvaluator:
        """Return an evaluator of the same functions on a subdivided grid."""
        nodes = list(self._node_indices)
        return BatchEvaluator(self._inner, self._equation, time_grid, self._time_vector, nodes)

    def _load_step(self, step: BatchStep) -> StepTimes:
        """Return the times of `step`, and set `_scale` to its signed sizes as a flat vector."""
        times = self._step_times
        if times is None or times.step is not step or times.ends is not step.ends:
            times = self._step_times = StepTimes(self._time_grid, step)
            self._scale = self._samples.expand_to_entries(times.physical_sizes)
            self._scale_leaves = None
            if step.excluded is not None:
                self._excluded_entries = self._samples.expand_to_entries(step.excluded)
        return times

    # The forward direction.

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        """Enter the forward pass, in which the loop tests for values that are not finite."""
        with self._inner.forward_context(), np.errstate(all="ignore"):
            yield
        self.parameters = self._inner.parameters + self._point_parameters
        self._release_vectors()

    def _release_vectors(self) -> None:
        self._arguments = {}
        vars(self).pop("latest_evaluation", None)

    def enter_stage(self, interval: StepInterval, node: float) -> float:
        """Set the times of all samples, and return that of the first for error messages."""
        if interval is not self._interval or self._step.ends is not self._stage_ends:
            self._interval = interval
            self._step = self._time_grid.get_step(interval)
            self._stage_ends = self._step.ends
            fractions = interval.start - interval.grid_indices[0] + self._nodes * interval.size
            self._fractions = fractions.tolist()
            self._stage_times = self._load_step(self._step).compute_times(fractions)
        elif self._step_times is None or self._step_times.step is not self._step:
            self._load_step(self._step)  # A VJP of another step has replaced `_scale`.
        index = self._node_indices[node]
        self._fraction = self._fractions[index]
        times = self._time_vector.array
        times[:] = self._stage_times[index]
        return times.item(0)

    def evaluate(
        self, t: float, y: StateVector, out: StateVector, tape_mode: TapeMode, function_index: int
    ) -> _BatchTape | None:
        """Write h f(t, y) to `out`."""
        step = self._step
        self.latest_evaluation = y, out
        if step.excluded is None:
            arguments = self._arguments.get(y)
            if arguments is None:
                arguments = self._arguments[y] = ArgumentVectors(y, self._time_vector)
            tape = self._inner.evaluate(t, arguments, out, tape_mode, function_index)
        else:
            tape = self._inner.evaluate(t, self._substitute(y), out, tape_mode, function_index)
            self._clear_excluded_slopes(out.array)
        values = None
        if self._point_parameters and tape_mode is TapeMode.GRADIENT:
            values = out.array.copy()
        out.array *= self._scale
        return None if tape is None else (tape, step, self._fraction, values)

    def _substitute(self, y: StateVector) -> ArgumentVectors:
        """Return the arguments of f, with the fallback for each excluded sample."""
        step = self._step
        assert step.excluded is not None
        self._load_step(step)
        np.copyto(self._time_vector.array, self._fallback.times, where=step.excluded)
        state = np.where(self._excluded_entries, self._fallback.state, y.array)
        return ArgumentVectors(StateVector(self.layout, torch.from_numpy(state)), self._time_vector)

    def _clear_excluded_slopes(self, slopes: np.ndarray) -> None:
        is_undefined = self._excluded_entries & ~np.isfinite(slopes)
        if is_undefined.any():
            self._is_undefined |= self._samples.find_any(is_undefined)
        slopes[self._excluded_entries] = 0.0

    def compute_argument_grads(
        self, tape: _BatchTape, cotangents: list[Tensor]
    ) -> list[Tensor | None]:
        """Return the cotangents of y. Newton's method treats the times as constants."""
        inner_tape, step, _, _ = tape
        times = self._load_step(step)
        if self._scale_leaves is None:
            sizes = torch.from_numpy(times.physical_sizes)
            self._scale_leaves = [broadcast_to_samples(sizes, x) for x in cotangents]
        scaled = list(map(torch.mul, cotangents, self._scale_leaves, strict=True))
        grads = self._inner.compute_argument_grads(inner_tape, scaled)[: len(cotangents)]
        if step.excluded is None:
            return grads
        return [
            None if grad is None else grad.masked_fill(scale == 0, 0)
            for grad, scale in zip(grads, self._scale_leaves, strict=True)
        ]

    # The backward direction.

    @contextmanager
    def backward_context(
        self,
        *,
        recomputes_steps: bool,
        needs_parameter_grads: bool,
        projections: Projections | None = None,
    ) -> Iterator[None]:
        """Enter a backward pass."""
        if self._point_parameters:
            self._point_grads = np.zeros(self._time_grid.sample_points.values.shape)
            self._time_cotangent = StateVector(self._time_vector.layout)
        inner_context = self._inner.backward_context(
            recomputes_steps=recomputes_steps,
            needs_parameter_grads=needs_parameter_grads,
            projections=projections,
        )
        try:
            with inner_context, np.errstate(all="ignore"):
                yield
        finally:
            self._release_vectors()

    def apply_vjp(
        self, tape: _BatchTape, cotangent: StateVector, out: StateVector | None = None
    ) -> float:
        """Apply the inner VJP, and accumulate the gradients of the grid points."""
        inner_tape, step, fraction, values = tape
        self._load_step(step)
        out = out or cotangent
        if values is None:
            cotangent.array *= self._scale
            self._inner.apply_vjp(inner_tape, cotangent, out)
        else:
            size_grads = np.sum(self._samples.sum_entries(cotangent.array * values), axis=0)
            cotangent.array *= self._scale
            self._inner.apply_vjp(inner_tape, cotangent, ArgumentVectors(out, self._time_cotangent))
            self._add_point_grads(step, fraction, size_grads)
        if step.excluded is not None:
            out.array[self._excluded_entries] = 0.0
        return 0.0

    def _add_point_grads(self, step: BatchStep, fraction: float, size_grads: np.ndarray) -> None:
        """Add the gradients of a stage's times and step sizes to the ends of its original step."""
        signs = self._time_grid.signs
        time_grads = signs * self._time_cotangent.array
        start_fractions, end_fractions = step.original_fractions
        widths = end_fractions - start_fractions
        end_grads = (start_fractions + fraction * widths) * time_grads + widths * signs * size_grads
        indices = np.flatnonzero(step.ends > step.starts)
        self._point_grads[indices, step.start_points[indices]] += (time_grads - end_grads)[indices]
        self._point_grads[indices, step.end_points[indices]] += end_grads[indices]

    def collect_gradients(self) -> list[Tensor | None]:
        """Return the inner gradients, followed by that of the grid points."""
        gradients = self._inner.collect_gradients()
        if self._is_undefined.any():
            gradients = [None if x is None else self._clear_undefined(x) for x in gradients]
        if self._point_parameters:
            gradients.append(torch.from_numpy(self._point_grads))
        return gradients

    def _clear_undefined(self, gradient: Tensor) -> Tensor:
        """Replace with zero the NaN that undefined samples leave in their rows of a parameter.

        Raises:
            SolverError: The parameter is shared, so the NaN has replaced the other samples' terms.
        """
        if gradient.layout != torch.strided or not gradient.isnan().any():
            return gradient
        if gradient.shape[:1] == self._is_undefined.shape:
            mask = torch.from_numpy(self._is_undefined).to(gradient.device)
            gradient = gradient.masked_fill(mask.view(-1, *[1] * (gradient.dim() - 1)), 0)
        if gradient.isnan().any():
            subject = format_samples(np.flatnonzero(self._is_undefined))
            raise SolverError(
                f"f returns NaN or infinity for {subject} at the initial state too, which makes "
                f"the gradient of a shared tensor of shape {tuple(gradient.shape)} NaN. Replace "
                "the invalid parameters of those samples, or remove the samples from the batch."
            )
        return gradient

    def get_projection_keys(self) -> list[Hashable]:
        """Return None for the grid points, whose gradient has no error estimate of its own."""
        return self._inner.get_projection_keys() + [None] * len(self._point_parameters)

    def get_tape_bytes(self, tapes: Iterable[_BatchTape | None]) -> int:
        """Return the size of the largest tape."""
        value_bytes = 8 * self.layout.size * len(self._point_parameters)
        return self._inner.get_tape_bytes(tape[0] for tape in tapes if tape) + value_bytes

    def compute_checksum(self, tape: _BatchTape | None) -> GraphChecksum | None:
        """Return the inner checksum, unless a recomputation skips samples that the tape has."""
        if tape is None or tape[1].has_rejections:
            return None
        return self._inner.compute_checksum(tape[0])
