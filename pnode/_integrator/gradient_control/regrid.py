"""Solving again on a finer grid, for the backward pass alone."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from pnode._integrator.forward import CompletedStep, ForwardLoop
from pnode._integrator.problem import Problem, StepRecord
from pnode._integrator.trajectory.trajectory import Trajectory
from pnode._rhs.captures.side_effects import Snapshot
from pnode._rhs.graph.boundary import disable_autograd_threads


@disable_autograd_threads()
def run_on_grid(
    problem: Problem, trajectory: Trajectory, original: Trajectory, offsets: np.ndarray
) -> None:
    """Fill `trajectory` with steps between `offsets`, from the initial state of `original`."""
    snapshot = original.log.initial_snapshot
    assert snapshot is not None
    context = problem.evaluator.backward_context(recomputes_steps=True, needs_parameter_grads=False)
    with trajectory.acquire_stepper() as stepper, context, torch.no_grad():
        stepper.state.overwrite().copy_(original.log.initial_state)
        problem.evaluator.side_effects.restore(snapshot)
        _GridLoop(problem, trajectory, stepper, []).run(offsets, original.get_callback_snapshots())


class _GridLoop(ForwardLoop):
    """Takes prescribed steps. It only counts the outputs, since their cotangents are known."""

    def run(self, offsets: np.ndarray, snapshots: Mapping[float, Snapshot]) -> None:
        """Step between `offsets`. `snapshots` reproduce the callbacks' changes at some of them."""
        time_grid = self._time_grid
        self._needs_error = False
        self._output_count = int(time_grid.outputs.searchsorted(offsets[0], "right"))
        point_indices = (time_grid.points.searchsorted(offsets[:-1], "right") - 1).tolist()
        for index, (start, end) in zip(point_indices, pairwise(offsets.tolist()), strict=True):
            if start in snapshots:
                self._problem.evaluator.side_effects.restore(snapshots[start])
                self._next_first_slope = None
                self._stores_snapshots = True
            self._ends_at_callback = end in snapshots
            self._take_fixed_step(time_grid.make_interval(index, start, end))

    def _accept_step(self, step: CompletedStep) -> None:
        # After an event, the last output lies inside the last step.
        is_last = step.record.interval.end >= self._time_grid.outputs.item(-1)
        if self._ends_at_callback or is_last:
            step.record.reuses_last_slope = False
        super()._accept_step(step)

    def _write_state(self) -> None:
        self._output_count += 1

    def _write_interpolated(self, record: StepRecord, slopes: Tensor) -> None:
        self._output_count = record.interpolated_outputs.stop
