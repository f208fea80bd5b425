"""Tangents of the outputs, from the Jacobians of the tapes that a solve has stored."""

import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from pnode._core.results import Stats
from pnode._core.state_vector import StateVector
from pnode._integrator.gradient_control.tangent_error import TangentErrorEstimator
from pnode._integrator.outputs import OutputTensors
from pnode._integrator.problem import Problem
from pnode._integrator.stages import StageSolver
from pnode._integrator.trajectory.trajectory import Trajectory
from pnode._petsc.ts import Stepper
from pnode._rhs.base import Tape

# (tape, v, out): write the product of the tape's Jacobian and v to out.
type TapeJvp = Callable[[Tape, StateVector, StateVector], None]


def run_linearized(
    problem: Problem,
    trajectory: Trajectory,
    apply_jvp: TapeJvp,
    y0_tangent: Sequence[Tensor | None],
    estimator: TangentErrorEstimator | None,
) -> list[Tensor]:
    """Repeat the steps of an explicit solve with f replaced by its Jacobian.

    The trajectory must hold the graphs of all steps. An `estimator` observes each step.
    """
    with trajectory.acquire_stepper() as stepper, torch.no_grad(), np.errstate(over="ignore"):
        solver = _LinearizedStageSolver(problem, stepper, apply_jvp)
        stepper.state.write(y0_tangent)
        output_count = len(problem.time_grid.outputs)
        ys = [leaf.new_zeros(output_count, *leaf.shape) for leaf in stepper.state.read()]
        outputs = OutputTensors(stepper.layout, ys)
        outputs.write_state(0, stepper.state)
        first_slope = None
        for index, record in enumerate(trajectory.records):
            solver.stored_tapes = dict(enumerate(trajectory.get_tapes(index)))
            if record.reuses_last_slope:
                end_tape = trajectory.get_tapes(index + 1)[0]
                solver.stored_tapes[problem.last_stage_index + 1] = end_tape
            solver.prepare_step(record.interval, first_slope)
            stepper.step()
            if estimator is not None:
                estimator.estimate_error(stepper, record.interval.size)
            if record.interpolated_outputs:
                solver.write_interpolated(outputs, record, solver.collect_slopes(record))
            if record.end_output is not None:
                outputs.write_state(record.end_output, stepper.state)
            first_slope = solver.end_slope if record.reuses_last_slope else None
        return ys


class _LinearizedStageSolver(StageSolver):
    """Its slopes are JVPs of `stored_tapes`, which are keyed by the index of the slope."""

    def __init__(self, problem: Problem, stepper: Stepper, apply_jvp: TapeJvp) -> None:
        super().__init__(problem, stepper, takes_snapshots=False)
        self.stored_tapes: dict[int, Tape] = {}
        self._stats = Stats()  # A JVP does not count as an evaluation of f.
        solver = weakref.proxy(self)  # A reference cycle would keep the tapes alive.

        def evaluate_jvp(t: float, y: StateVector, out: StateVector, *_: object) -> None:
            apply_jvp(solver.stored_tapes.get(len(solver.tapes)), y, out)

        self._evaluate = evaluate_jvp
