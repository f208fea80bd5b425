"""Differentiable correction of algebraic variables, so that a state satisfies its constraints."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pnode._autograd.function import integrate
from pnode._core.layout import StateLayout
from pnode._core.mpi.collectives import add_backward_dependency
from pnode._core.results import FailureReason, SolverError, Stats
from pnode._core.types import Leaves
from pnode._equations.problem_builder import build_problem
from pnode._equations.system import System
from pnode._implicit.projection import COUPLED_VARIABLES_HINT, project_algebraic
from pnode._integrator.config import SolverConfig
from pnode._integrator.time_grid import TimeGrid
from pnode._rhs.functions import CallSignature, StageFunction

_LINEAR_SOLVER_HINT = 'Or use linear_solver="dense", with no -ksp_ or -pc_ options'


class ConstraintSolver:
    """Solves for the algebraic variables of a state, with its differential variables fixed.

    Each correction is a solve of one implicit step of unit length, whose slope is the root. The
    adjoint of that step makes the correction differentiable.

    Args:
        system: The equation, which has algebraic variables.
        layout: The layout of the state.
        time_grid: The time grid of the main solve.
        config: The configuration of the main solve.
        stats: The statistics to which the work of each correction is added.
    """

    def __init__(
        self,
        system: System,
        layout: StateLayout,
        time_grid: TimeGrid,
        config: SolverConfig,
        stats: Stats,
    ) -> None:
        self._system = system
        self._layout = layout
        self._time_grid = time_grid
        self._stats = stats
        # A step of a stiffly accurate method ends on the constraint. If the times require a
        # gradient, every output is corrected, so that its time derivative is consistent too.
        self._are_step_ends_consistent = (
            config.tableau.stiffly_accurate and not time_grid.requires_grad
        )
        self._config = config.for_root_finding()
        self._unit_grid = TimeGrid((0.0, 1.0), self._config, None, layout.time_dtype)

    def correct_outputs(self, ys: Leaves) -> Leaves:
        """Correct the outputs after the first that may violate the constraints.

        These include all interpolated outputs.
        """
        is_step_end = np.isin(self._time_grid.outputs, self._time_grid.points)
        is_consistent = is_step_end & self._are_step_ends_consistent
        if is_consistent[1:].all():
            return ys
        states = [list(leaves) for leaves in zip(*(y.unbind() for y in ys), strict=True)]
        for output_index in np.flatnonzero(~is_consistent[1:]) + 1:
            states[output_index] = self.correct_state(int(output_index), states[output_index])
        return [torch.stack(leaf_outputs) for leaf_outputs in zip(*states, strict=True)]

    def correct_state(self, output_index: int, y: Leaves) -> Leaves:
        """Return `y` with algebraic variables that satisfy the constraints at an output time.

        Args:
            output_index: The index of the time in `t`.
            y: The state, whose algebraic variables are the initial guess.

        Raises:
            SolverError: Newton's method found no solution.
        """
        t = self._time_grid.get_clamped_time(output_index)
        time = self._make_time_tensor(t, output_index, y[0].device)
        evaluate_slope_residual = self._system.slope.call

        def compute_residual(
            layout: StateLayout, _: Tensor, state: Leaves, unknowns: Leaves
        ) -> Leaves:
            return list(evaluate_slope_residual(layout, time, state, unknowns))

        system = replace(
            self._system,
            callback_owner=None,
            slope=StageFunction(compute_residual, CallSignature.RESIDUAL),
            has_probed_projectors=False,
        )
        stats = Stats()
        try:
            problem = build_problem(system, self._layout, y, self._unit_grid, self._config, stats)
            outputs = integrate(problem, y)
        except SolverError as error:
            if error.reason is None:
                raise
            message = self._format_failure(t, output_index, error.reason)
            raise SolverError(message, t, self._stats) from None
        finally:
            self._stats.add_work(stats)

        projectors = self._system.algebraic_projectors
        assert projectors is not None
        guesses = project_algebraic(projectors, y)
        roots = project_algebraic(projectors, [output[1] for output in outputs])
        corrected = [
            leaf - guess + root for leaf, guess, root in zip(y, guesses, roots, strict=True)
        ]
        if self._layout.communicator.size > 1:
            # The adjoint is collective, so a rank without algebraic variables must run it too.
            return [add_backward_dependency(leaf, *outputs) for leaf in corrected]
        return corrected

    def _make_time_tensor(self, t: float, output_index: int, device: torch.device) -> Tensor:
        """Return a tensor with the value `t` and the gradient of that output time."""
        time_grid = self._time_grid
        time = torch.scalar_tensor(t, dtype=torch.float64, device="cpu")
        if time_grid.requires_grad:
            signed_offset = time_grid.sign * time_grid.offset_tensors[0][output_index]
            time = time + (signed_offset - signed_offset.detach())
        return time.to(device, self._layout.time_dtype)

    def _format_failure(self, t: float, output_index: int, reason: FailureReason) -> str:
        """Return the error message for a correction that failed."""
        origin = "given" if output_index == 0 else "interpolated"
        message = (
            f"No consistent algebraic variables were found at t={t:.6g}, from the values {origin}: "
            f"{reason.value}. Give a guess that is nearer to a solution of the constraint. If "
            "there is none, or the Jacobian is singular there, the equation's index is above 1: "
            "differentiate the constraint until it determines them."
        )
        if reason is FailureReason.KRYLOV:
            message += f" {_LINEAR_SOLVER_HINT}."
        if self._system.has_probed_projectors:
            message += f" {COUPLED_VARIABLES_HINT}."
        return message
