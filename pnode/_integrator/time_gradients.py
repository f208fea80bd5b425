"""Checking an adaptive solve's gradients of t[0], t[-1] and the jumps.

The derivative of the steps needs df/dt, since the steps move with those times. Autograd misses it
if f detaches t or converts it to a number. The exact solution's derivative needs no df/dt: it is
the jump of the Hamiltonian, the product of the adjoint and the slope.
"""

import numpy as np
from torch import Tensor

from pnode._integrator.problem import Problem, StepTape
from pnode._methods.boundary_slopes import get_boundary_slope_weights
from pnode._methods.step_interval import StepInterval


class TimeGradientCheck:
    """Accumulates the jump of the Hamiltonian at each point of the grid, in a backward pass."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._extensions = problem.differentiable_extensions
        self._layout = problem.evaluator.layout
        config = problem.config
        self._slope_weights = get_boundary_slope_weights(config.tableau, config.interpolant)
        self._gradients = np.zeros(len(problem.time_grid.points))
        self._magnitude = 0.0  # The largest sum of the magnitudes of a Hamiltonian's terms.

    def add_step_end(self, interval: StepInterval, tape: StepTape, adjoint: Tensor) -> None:
        """Add the Hamiltonian at a step's end, if that is t[-1] or a jump."""
        if not interval.has_smooth_end:
            self._gradients[interval.grid_indices[1]] += self._compute_hamiltonian(tape, adjoint, 1)

    def add_step_start(self, interval: StepInterval, tape: StepTape, adjoint: Tensor) -> None:
        """Subtract the Hamiltonian at a step's start, if that is t[0] or a jump."""
        if self._problem.time_grid.starts_at_discontinuity(interval):
            self._gradients[interval.grid_indices[0]] -= self._compute_hamiltonian(tape, adjoint, 0)

    def _compute_hamiltonian(self, tape: StepTape, adjoint: Tensor, side: int) -> float:
        assert tape.slopes is not None
        weights = self._layout.from_numpy(self._slope_weights[side, : len(tape.slopes)])
        terms = (weights @ tape.slopes) * adjoint
        pairs = zip(self._extensions, tape.extension_outputs, strict=True)
        extension_term = sum(extension.get_hamiltonian(output, side) for extension, output in pairs)
        self._magnitude = max(self._magnitude, terms.abs().sum().item() + abs(extension_term))
        return terms.sum().item() + extension_term

    def select_gradients(self, step_gradients: list[float]) -> list[float]:
        """Return the derivative of the steps, unless discretization cannot explain its error."""
        communicator = self._layout.communicator
        rtol, _ = self._problem.config.get_min_tolerances(self._layout)
        local_differences = (self._gradients - step_gradients).tolist()
        differences = np.abs(communicator.allreduce_sum(local_differences))
        if any(extension.has_inexact_end_rate for extension in self._extensions):
            differences = differences[:-1]
        tolerance = 4 * max(rtol, self._layout.eps) ** (2 / 3) * communicator.sum(self._magnitude)
        return self._gradients.tolist() if differences.max() > tolerance else step_gradients
