"""Evaluating a further user function inside a step, for a `DifferentiableExtension`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._core.communicator import Communicator
from pnode._core.layout import StateLayout
from pnode._core.results import Stats
from pnode._core.scalars import compute_dot, read_scalars
from pnode._core.state_vector import ArgumentVectors, StateVector
from pnode._integrator.error_norm import MAX_OUTLIER_RATIO, limit_outliers
from pnode._integrator.extensions import StepCotangents, StepResult
from pnode._methods.step_interval import StepInterval
from pnode._rhs.base import Evaluator, Tape, TapeMode


class SamplePoints(NamedTuple):
    """Points in a step. Point i has the state `start + h * weights[i] @ slopes`.

    Attributes:
        nodes: The time of each point, as a fraction of the step.
        weights: One row for each point.
        slope_indices: If set, the function takes a further argument: for each point, the slope of
            this stage, or zeros for None.
    """

    nodes: Sequence[float]
    weights: np.ndarray
    slope_indices: Sequence[int | None] | None = None


class StageSampler:
    """Evaluates one of the evaluator's functions at fixed points of each step.

    Attributes:
        noise: For each entry of the result, the largest change that was seen to come from rounding
            the state. No step size reduces it, so an error estimate must allow for it.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        function_index: int,
        result_layout: StateLayout,
        sign: float,
        stats: Stats,
        points: SamplePoints,
    ) -> None:
        self._evaluator = evaluator
        self._function_index = function_index
        self._result_layout = result_layout
        self._sign = sign
        self._stats = stats
        self._nodes = points.nodes
        self._weights = evaluator.layout.from_numpy(np.array(points.weights))
        self._slope_indices = points.slope_indices
        self._result = StateVector(result_layout)
        self._state = StateVector(evaluator.layout)
        self._arguments: StateVector = self._state
        if points.slope_indices is not None:
            self._slope = StateVector(evaluator.layout)
            self._arguments = ArgumentVectors(self._state, self._slope)
        self.noise = result_layout.new_zeros(result_layout.size)

    def update_noise(self, step: StepResult, values: Tensor) -> None:
        """Measure how much `values`, a result of `evaluate`, depend on the state's rounding."""
        layout = self._evaluator.layout
        signs = 1 - 2 * (torch.arange(layout.size, device=layout.vector_device) % 3 == 1)
        start = step.start + 4 * layout.eps * signs.to(step.start) * step.start
        perturbed, _ = self.evaluate(step._replace(start=start), len(values), tape_count=0)
        # The minimum over the points, because one of them may lie at a discontinuity.
        change = (perturbed - values).abs().amin(0).nan_to_num(0, 0)
        self.noise = torch.maximum(self.noise, change)

    def evaluate(
        self, step: StepResult, point_count: int, *, tape_count: int
    ) -> tuple[Tensor, list[Tape]]:
        """Return the values at the first `point_count` points, and the first `tape_count` tapes."""
        evaluator = self._evaluator
        interval = step.interval
        weights = self._weights[:point_count]
        slopes = step.slopes[: weights.shape[1]]
        states = torch.addmm(step.start, weights, slopes, alpha=interval.size)
        values = self._result_layout.new_zeros(point_count, self._result_layout.size)
        tapes = []
        # These evaluations must not change the random numbers that later steps draw.
        snapshot = evaluator.side_effects.take_snapshot(exact=True)
        for i in range(point_count):
            self._state.flat.copy_(states[i])
            if self._slope_indices is not None:
                stage = self._slope_indices[i]
                self._slope.flat[:] = 0 if stage is None else self._sign * step.slopes[stage]
            t = evaluator.enter_stage(interval, self._nodes[i])
            tape_mode = step.tape_mode if i < tape_count else TapeMode.NONE
            tapes.append(
                evaluator.evaluate(
                    t, self._arguments, self._result, tape_mode, self._function_index
                )
            )
            values[i] = self._result.flat
        evaluator.side_effects.restore(snapshot, exact=True)
        self._stats.f_evals += point_count
        return values, tapes[:tape_count]

    def add_cotangents(
        self,
        interval: StepInterval,
        tapes: Sequence[Tape],
        value_cotangents: Tensor,
        slopes: Tensor | None,
        cotangents: StepCotangents,
        stage_indices: Sequence[int] = (),
    ) -> Tensor:
        """Add the adjoint of `evaluate` to `cotangents`.

        Args:
            interval: The step's extent.
            tapes: The tapes that `evaluate` returned.
            value_cotangents: One row for each tape.
            slopes: The step's slopes, if the times require a gradient.
            cotangents: The step's cotangents, which are updated in place.
            stage_indices: The stage that each point is, if they are stages of the method.

        Returns:
            The cotangent of the state at each point.
        """
        state_cotangents = self._evaluator.layout.new_zeros(len(tapes), self._evaluator.layout.size)
        for i, tape in enumerate(tapes):
            if tape is None:
                continue
            cotangents.begin_stage(stage_indices[i] if stage_indices else None)
            self._result.flat.copy_(value_cotangents[i])
            time_grad = self._sign * self._evaluator.apply_vjp(tape, self._result, self._arguments)
            cotangents.end_times += (1 - self._nodes[i]) * time_grad, self._nodes[i] * time_grad
            state_cotangents[i] = self._state.flat
            stage = None if self._slope_indices is None else self._slope_indices[i]
            if stage is None:
                continue
            cotangents.slopes[stage] += self._sign * self._slope.flat
            if slopes is not None:
                # This slope enters without a factor of h, so cancel the gradient that implies one.
                size_grad = self._sign * self._slope.flat.dot(slopes[stage]).item() / interval.size
                cotangents.end_times += size_grad, -size_grad
        weights = self._weights[: len(tapes)]
        cotangents.start += state_cotangents.sum(0)
        cotangents.slopes[: weights.shape[1]].addmm_(
            weights.T, state_cotangents, alpha=interval.size
        )
        return state_cotangents


def compute_error_ratio(error: Tensor, tolerance: Tensor, communicator: Communicator) -> float:
    """Return the root mean square of `error / tolerance`, with `ErrorNorm`'s limit on outliers."""
    scaled = error.double() / (tolerance.double() + 1e-300)
    local_max = scaled.abs().max() if len(scaled) else 0.0
    local_square, max_entry = read_scalars([compute_dot(scaled, scaled), local_max])
    square_sum, count = communicator.allreduce_sum([local_square, len(scaled)])
    root_mean_square = (square_sum / max(count, 1)) ** 0.5
    if count <= MAX_OUTLIER_RATIO**2 or math.isnan(root_mean_square):
        return root_mean_square
    return limit_outliers(root_mean_square, communicator.max(max_entry))
