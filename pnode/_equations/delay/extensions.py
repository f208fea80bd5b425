"""The step extensions that record the history of a delay equation.

Each step adds one polynomial of the delayed variable, in powers of the fraction of the step. The
`DelayEvaluator` reads those polynomials in later steps, and accumulates their cotangents.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.results import Stats
from pnode._equations.delay.evaluator import DelayEvaluator
from pnode._equations.delay.tangent_evaluator import get_stack_indices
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

# A DDAE's history is the parabola through a step's two ends and its middle. Each round trip through
# a delay samples it again at shifted times, which amplifies no frequency. Cubics and quartics on
# Gauss or Lobatto nodes amplify some. The fourth node is where the parabola's error is largest.
PARABOLA_TERM_COUNT = 3
_NODES = np.array([0, 0.5, 1, 0.2113])
# From the values at the first three nodes to the coefficients, and from all four to the error.
_FIT_MATRIX = np.linalg.inv(np.vander(_NODES[:3], increasing=True))
_ERROR_WEIGHTS = np.append(_NODES[3] ** np.arange(3) @ _FIT_MATRIX, -1)


class _HistoryExtension(DifferentiableExtension):
    """Passes each step's polynomial, which is the values of its output, to the evaluator."""

    second_order_error_subject = "a delay equation"
    has_history = True

    def __init__(self, evaluator: DelayEvaluator) -> None:
        self._evaluator = evaluator
        self.value_bytes = evaluator.polynomial_bytes
        self.min_feedback_delay = evaluator.history_index.delays.min()
        self.invalidates_first_slope = evaluator.invalidates_first_slope

    def begin_step(self, interval: StepInterval) -> None:
        """Select the part of the history that this step reads."""
        self._evaluator.begin_step(interval)

    def accept_step(
        self, interval: StepInterval, output: ExtensionOutput, *, is_recomputed: bool
    ) -> None:
        """Add the step's polynomial to the history."""
        assert output.values is not None
        if not is_recomputed:
            self._evaluator.history_index.add_step(interval.start, interval.end)
        self._evaluator.add_polynomial(interval.start, output.values)

    def save_state(self, step_index: int) -> Sequence[Tensor]:
        """Return the polynomials that this step and later ones may read."""
        return self._evaluator.get_window(step_index)

    def restore_state(self, step_index: int, saved: Sequence[Tensor]) -> None:
        """Put the result of `save_state` back into the history."""
        self._evaluator.restore_window(step_index, saved)

    def get_state_bytes(self) -> int:
        """Return the size of the longest window of polynomials so far."""
        return self._evaluator.history_index.max_window_length * self.value_bytes

    def _take_polynomial_cotangent(
        self, interval: StepInterval, cotangents: StepCotangents
    ) -> Tensor:
        cotangent, end_time_grads = self._evaluator.take_cotangent(interval.start)
        cotangents.end_times += end_time_grads
        return cotangent


class StateHistory(_HistoryExtension):
    """The history of a DDE, which is the method's dense output."""

    function_name = "f"

    def __init__(self, evaluator: DelayEvaluator, config: SolverConfig) -> None:
        super().__init__(evaluator)
        self._interpolant = config.interpolant
        self._coefficients = evaluator.layout.from_numpy(config.interpolant.coefficients)

    def evaluate_step(self, step: StepResult) -> ExtensionOutput:
        """Return the coefficients of the dense output."""
        polynomial = self._interpolant.make_polynomial(step.start, step.interval.size, step.slopes)
        return ExtensionOutput(polynomial)

    def add_cotangents(
        self,
        interval: StepInterval,
        output: ExtensionOutput,
        slopes: Tensor | None,
        cotangents: StepCotangents,
    ) -> None:
        """Backpropagate from the coefficients to the step's start and slopes."""
        cotangent = self._take_polynomial_cotangent(interval, cotangents)
        cotangents.feedback = cotangent[0]
        cotangents.start += cotangents.feedback
        cotangents.slopes.addmm_(self._coefficients[1:].T, cotangent[1:], alpha=interval.size)


class AlgebraicHistory(_HistoryExtension):
    """The history of a DDAE: parabolas through values of h, which also give the outputs of r."""

    function_name = "h"
    evaluation_count = PARABOLA_TERM_COUNT
    has_inexact_end_rate = True  # The rate is only the slope of a parabola.
    has_independent_error = True

    def __init__(
        self,
        evaluator: DelayEvaluator,
        function_index: int,
        r_layout: StateLayout,
        config: SolverConfig,
        time_grid: TimeGrid,
        stats: Stats,
    ) -> None:
        super().__init__(evaluator)
        evaluator.history_index.skips_degenerate_steps = True
        points = SamplePoints(_NODES.tolist(), config.interpolant.get_weights(_NODES))
        self._sampler = StageSampler(evaluator, function_index, r_layout, 1.0, stats, points)
        self._r_layout = r_layout
        self._fit_matrix = r_layout.from_numpy(_FIT_MATRIX)
        self._error_weights = r_layout.from_numpy(_ERROR_WEIGHTS)
        self._time_grid = time_grid
        self._rtol, self._atol = config.get_min_tolerances(evaluator.layout)
        self._eps = max(r_layout.eps, evaluator.layout.eps)
        # The entries of r that count for the error, which excludes tangents.
        self._value_indices: np.ndarray | slice = slice(None)
        if config.has_tangents:
            self._value_indices = get_stack_indices(r_layout)[0]
        # The largest magnitude of r and its total variation, before and with the latest attempt.
        self._max_abs = self._pending_max_abs = 0.0
        self._variation = self._pending_variation = 0.0
        self._end_rate = 0.0
        self.output_count = len(r_layout.leaves)
        self._outputs = [
            torch.empty((len(time_grid.outputs), *leaf.shape), dtype=leaf.dtype, device=leaf.device)
            for leaf in r_layout.leaves
        ]

    def evaluate_step(self, step: StepResult) -> ExtensionOutput:
        """Return the coefficients of the parabola."""
        point_count = len(_NODES) if step.needs_error else PARABOLA_TERM_COUNT
        values, tapes = self._sampler.evaluate(step, point_count, tape_count=PARABOLA_TERM_COUNT)
        polynomial = self._fit_matrix @ values[:PARABOLA_TERM_COUNT]
        error = self._estimate_fit_error(step.interval, values) if step.needs_error else 0.0
        if error > 1:
            self._sampler.update_noise(step, values)
            error = self._estimate_fit_error(step.interval, values)
        return ExtensionOutput(polynomial, tapes, error)

    def _estimate_fit_error(self, interval: StepInterval, values: Tensor) -> float:
        """Return the parabola's error ratio, allowing for rounding that no step size reduces.

        That is the rounding of r, of q, and of t, which acts at r's mean rate of change.
        """
        layout = self._evaluator.layout
        values = values[:, self._value_indices]
        scale = values.abs().amax(0)
        self._pending_max_abs = max(self._max_abs, layout.max_abs(scale))
        change = layout.max_abs(values[PARABOLA_TERM_COUNT - 1] - values[0])
        self._pending_variation = self._variation + change
        mean_rate = self._pending_variation / (interval.end - self._time_grid.outputs.item(0))
        rounding = self._eps * (32 * self._pending_max_abs + 4 * mean_rate * abs(interval.end))
        noise = rounding + self._sampler.noise[self._value_indices]
        tolerance = self._rtol * scale + self._atol + noise
        return compute_error_ratio(self._error_weights @ values, tolerance, layout.communicator)

    def _find_outputs(self, interval: StepInterval) -> tuple[slice, np.ndarray]:
        """Return the indices of the outputs in a step, and the powers of their fractions.

        An output at the end belongs to the next step, so at a jump it has the value after it.
        """
        offsets = self._time_grid.outputs
        start, stop = offsets.searchsorted([interval.start, interval.end]).tolist()
        if interval.end == offsets.item(-1):
            stop += 1
        fractions = (offsets[start:stop] - interval.start) / interval.size
        return slice(start, stop), fractions[:, None] ** np.arange(PARABOLA_TERM_COUNT)

    def accept_step(
        self, interval: StepInterval, output: ExtensionOutput, *, is_recomputed: bool
    ) -> None:
        """Add the parabola to the history, and write the outputs of r in this step."""
        super().accept_step(interval, output, is_recomputed=is_recomputed)
        self._max_abs = self._pending_max_abs
        self._variation = self._pending_variation
        if is_recomputed:
            return
        indices, powers = self._find_outputs(interval)
        if len(powers):
            assert output.values is not None
            rows = self._r_layout.new_rows(len(powers))
            rows.copy_(self._r_layout.from_numpy(powers) @ output.values)
            for outputs, view in zip(self._outputs, self._r_layout.get_views(rows), strict=True):
                outputs[indices] = view

    def collect_outputs(self) -> list[Tensor]:
        """Return r at the output times."""
        outputs = self._outputs
        self._outputs = []  # Their grad_fn will refer to this object, which would form a cycle.
        return outputs

    def begin_backward(
        self, cotangents: Sequence[Tensor | None], output_time_grads: np.ndarray
    ) -> None:
        """Store the cotangents of r's outputs."""
        self._output_cotangents = cotangents
        self._output_time_grads = output_time_grads

    def get_hamiltonian(self, output: ExtensionOutput, side: int) -> float:
        """Return the product of dr/dt and the cotangent of an output at the step's end."""
        return side * self._end_rate

    def add_cotangents(
        self,
        interval: StepInterval,
        output: ExtensionOutput,
        slopes: Tensor | None,
        cotangents: StepCotangents,
    ) -> None:
        """Backpropagate from later steps and from r's outputs, through the parabola and h."""
        cotangent = self._take_polynomial_cotangent(interval, cotangents)
        indices, powers = self._find_outputs(interval)
        self._end_rate = 0.0
        if len(powers):
            rows = self._r_layout.new_rows(len(powers))
            views = self._r_layout.get_views(rows)
            for view, output_cotangent in zip(views, self._output_cotangents, strict=True):
                if output_cotangent is not None:
                    view.copy_(output_cotangent[indices])
            cotangent += self._r_layout.from_numpy(powers).T @ rows
            if output.values is not None:
                fractions = powers[:, 1]
                products = (rows @ output.values[1:].T).numpy(force=True)
                time_grads = (products[:, 0] + 2 * fractions * products[:, 1]) / interval.size
                self._end_rate = time_grads[fractions == 1].sum()
                time_grads[fractions == 1] = 0  # The last output moves with the end of its step.
                self._output_time_grads[indices] += time_grads
                cotangents.end_times -= time_grads @ (1 - fractions), time_grads @ fractions
        state_cotangents = self._sampler.add_cotangents(
            interval, output.tapes, self._fit_matrix.T @ cotangent, slopes, cotangents
        )
        cotangents.feedback = state_cotangents.sum(0)
