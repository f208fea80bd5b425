"""The step extension that integrates a running cost by the method's own quadrature.

The result equals that of one more state variable, but takes no part in Newton's method or in the
user's norm. If an event ends the solve inside a step, the part before the event is integrated by
Gauss-Lobatto quadrature along the step's dense output.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numpy.polynomial import Legendre
from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.results import Stats
from pnode._core.state_vector import StateVector
from pnode._core.types import Leaves
from pnode._integrator.config import SolverConfig
from pnode._integrator.extensions import (
    DifferentiableExtension,
    ExtensionOutput,
    StepCotangents,
    StepResult,
)
from pnode._integrator.stage_sampler import SamplePoints, StageSampler, compute_error_ratio
from pnode._integrator.time_grid import TimeGrid
from pnode._methods.step_interval import StepInterval
from pnode._methods.tableau import StageKind
from pnode._rhs.base import Evaluator


@cache
def _get_lobatto_rule(node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and the weights of the Gauss-Lobatto rule on [0, 1]."""
    polynomial = Legendre.basis(node_count - 1)
    nodes = np.concatenate([[-1.0], polynomial.deriv().roots().real, [1.0]])
    weights = 1 / (node_count * (node_count - 1) * polynomial(nodes) ** 2)
    return (nodes + 1) / 2, weights


class CostQuadrature(DifferentiableExtension):
    """Evaluates the cost at the stages. The values of its output are the mean over the step.

    With `has_algebraic_variables`, the slope of an explicit stage holds the correction of those
    variables, so the cost function receives it as a further argument.
    """

    second_order_error_subject = "a running cost; make the cost a part of the state"
    function_name = "cost"

    def __init__(
        self,
        evaluator: Evaluator,
        function_index: int,
        cost_layout: StateLayout,
        config: SolverConfig,
        time_grid: TimeGrid,
        stats: Stats,
        *,
        has_algebraic_variables: bool,
    ) -> None:
        tableau = config.tableau
        self._sign = time_grid.sign
        self._time_grid = time_grid
        self._cost_layout = cost_layout
        self._communicator = evaluator.layout.communicator
        self._rtol, self._atol = config.get_min_tolerances(evaluator.layout)
        self._total = StateVector(cost_layout)
        # Each rank's scalar cost is a term of one sum, whose error is what matters.
        self._is_partial_sum = evaluator.is_distributed and self._communicator.all(
            cost_layout.size == 1
        )

        # The stages with a weight come first, followed by those that only the error estimate uses.
        kinds = np.array(tableau.stage_kinds or [StageKind.SLOPE] * len(tableau.b))
        is_sampled = kinds != StageKind.EXPLICIT_TERM
        error_weights = np.array(tableau.error_weights) if config.adaptive else 0 * tableau.b
        weighted_stages = np.flatnonzero(is_sampled & (tableau.b != 0))
        error_stages = np.flatnonzero(is_sampled & (tableau.b == 0) & (error_weights != 0))
        stages = np.append(weighted_stages, error_stages)
        self._stage_indices = weighted_stages.tolist()
        self._weights = cost_layout.from_numpy(tableau.b[weighted_stages])
        self._error_weights = cost_layout.from_numpy(error_weights[stages])

        sign = self._sign  # A closure over `self` would form a reference cycle.

        def make_sampler(
            nodes: list[float], weights: np.ndarray, stage_indices: Sequence[int | None]
        ) -> StageSampler:
            slope_indices = None
            if has_algebraic_variables:
                slope_indices = [
                    i if i is not None and kinds[i] == StageKind.SLOPE else None
                    for i in stage_indices
                ]
            points = SamplePoints(nodes, weights, slope_indices)
            return StageSampler(evaluator, function_index, cost_layout, sign, stats, points)

        self._make_sampler = make_sampler
        self._interpolant = config.interpolant
        # This rule is far more accurate than the step, so that its derivative with respect to the
        # end of the integral is the integrand there.
        self._final_node_count = tableau.order // 2 + 4
        matrix = tableau.implicit_matrix if tableau.is_implicit else tableau.a
        nodes = [tableau.nodes[i] for i in stages]
        self._sampler = make_sampler(nodes, matrix[stages], stages.tolist())
        self._boundary_sampler = None
        if time_grid.requires_grad and config.adaptive:
            boundary_weights = np.outer([0, 1], tableau.b)
            self._boundary_sampler = make_sampler([0.0, 1.0], boundary_weights, [0, None])

        self.evaluation_count = len(weighted_stages)
        self.output_count = len(cost_layout.leaves)
        self.value_bytes = int(self._communicator.max(8 * cost_layout.size))

    def evaluate_step(self, step: StepResult) -> ExtensionOutput:
        """Return the mean of the cost over the step."""
        if self._contains_stop(step.interval):
            return self._evaluate_final_step(step)
        point_count = len(self._error_weights) if step.needs_error else self.evaluation_count
        values, tapes = self._sampler.evaluate(step, point_count, tape_count=self.evaluation_count)
        mean = self._weights @ values[: self.evaluation_count]
        error = self._estimate_quadrature_error(step, values, mean) if step.needs_error else 0.0
        if error > 1:
            self._sampler.update_noise(step, values)
            error = self._estimate_quadrature_error(step, values, mean)

        boundary_values = None
        interval = step.interval
        if self._boundary_sampler is not None and (
            not interval.has_smooth_end or self._time_grid.starts_at_discontinuity(interval)
        ):
            boundary_values, _ = self._boundary_sampler.evaluate(step, 2, tape_count=0)
        return ExtensionOutput(mean, tapes, error, boundary_values)

    def _contains_stop(self, interval: StepInterval) -> bool:
        return self._time_grid.is_truncated and interval.end >= self._time_grid.outputs.item(-1)

    def _make_final_rule(self, interval: StepInterval) -> tuple[float, StageSampler, Tensor]:
        """Return the fraction of a step before the stop, and a sampler and weights for it."""
        fraction = (self._time_grid.outputs.item(-1) - interval.start) / interval.size
        nodes, weights = _get_lobatto_rule(self._final_node_count)
        nodes = fraction * nodes
        state_weights = self._interpolant.get_weights(nodes)
        sampler = self._make_sampler(nodes.tolist(), state_weights, [None] * len(nodes))
        return fraction, sampler, self._cost_layout.from_numpy(fraction * weights)

    def _evaluate_final_step(self, step: StepResult) -> ExtensionOutput:
        """Return the mean over the step of a cost that is zero after the stop.

        The boundary values are those at the step's two ends, followed by that at the stop.
        """
        _, sampler, weights = self._make_final_rule(step.interval)
        values, tapes = sampler.evaluate(step, len(weights), tape_count=len(weights))
        boundary_values = torch.stack([values[0], torch.zeros_like(values[0]), values[-1]])
        self._final_rate = values[-1].clone()
        return ExtensionOutput(weights @ values, tapes, 0.0, boundary_values)

    def get_final_rate(self) -> Leaves:
        """Return the integrand at the point at which an event has ended the solve."""
        return StateVector(self._cost_layout, self._final_rate).read()

    def _estimate_quadrature_error(self, step: StepResult, values: Tensor, mean: Tensor) -> float:
        h = step.interval.size
        total_before = self._total.flat
        total_after = total_before + self._sign * h * mean
        error = h * self._error_weights @ values
        rows = torch.stack([error, h * self._sampler.noise, total_before, total_after])
        if self._is_partial_sum:
            rows = rows.new_tensor(self._communicator.allreduce_sum(rows[:, 0].tolist()))[:, None]
        tolerance = self._rtol * rows[2:].abs().amax(0) + self._atol + rows[1]
        return compute_error_ratio(rows[0], tolerance, self._communicator)

    def accept_step(
        self, interval: StepInterval, output: ExtensionOutput, *, is_recomputed: bool
    ) -> None:
        """Add the step's integral to the total."""
        if not is_recomputed and output.values is not None:
            self._total.flat.add_(output.values, alpha=self._sign * interval.size)

    def collect_outputs(self) -> list[Tensor]:
        """Return the integral over all steps."""
        return self._total.read()

    def begin_backward(
        self, cotangents: Sequence[Tensor | None], output_time_grads: np.ndarray
    ) -> None:
        """Store the cotangent of the integral, which is the same for every step."""
        self._cotangent = StateVector(self._cost_layout)
        self._cotangent.write(cotangents)
        self._cotangent.flat.mul_(self._sign)
        self._has_cotangent = self._communicator.any(any(x is not None for x in cotangents))

    def get_hamiltonian(self, output: ExtensionOutput, side: int) -> float:
        """Return the product of the cotangent and the cost at one end of the step."""
        assert output.boundary_values is not None
        return self._cotangent.flat.dot(output.boundary_values[side]).item()

    def add_cotangents(
        self,
        interval: StepInterval,
        output: ExtensionOutput,
        slopes: Tensor | None,
        cotangents: StepCotangents,
    ) -> None:
        """Backpropagate through the quadrature of one step."""
        if not self._has_cotangent:
            return
        if self._contains_stop(interval):
            self._reverse_final_step(interval, output, slopes, cotangents)
        else:
            self._reverse_stages(interval, output, slopes, cotangents)
        if output.values is not None:
            size_grad = self._cotangent.flat.dot(output.values).item()
            cotangents.end_times += -size_grad, size_grad

    def _reverse_final_step(
        self,
        interval: StepInterval,
        output: ExtensionOutput,
        slopes: Tensor | None,
        cotangents: StepCotangents,
    ) -> None:
        fraction, sampler, weights = self._make_final_rule(interval)
        value_cotangents = torch.outer(interval.size * weights, self._cotangent.flat)
        sampler.add_cotangents(interval, output.tapes, value_cotangents, slopes, cotangents)
        # The time of the stop is a constant, so its fraction changes when the step moves.
        assert output.boundary_values is not None
        rate = self._cotangent.flat.dot(output.boundary_values[2]).item()
        cotangents.end_times -= (1 - fraction) * rate, fraction * rate

    def _reverse_stages(
        self,
        interval: StepInterval,
        output: ExtensionOutput,
        slopes: Tensor | None,
        cotangents: StepCotangents,
    ) -> None:
        indices = self._stage_indices
        weights = self._weights
        if cotangents.perturbation is not None:
            weights = weights + self._cost_layout.from_numpy(cotangents.perturbation[indices])
        value_cotangents = torch.outer(interval.size * weights, self._cotangent.flat)
        stage_terms = self._sampler.add_cotangents(
            interval, output.tapes, value_cotangents, slopes, cotangents, indices
        )
        cotangents.stage_terms = indices, stage_terms
