"""The callbacks that give PETSc the slopes of a step, in the forward pass and in recomputation."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pnode._core.layout import Array
from pnode._core.results import FailureReason
from pnode._core.state_vector import StateVector
from pnode._integrator.extensions import ExtensionOutput, StepResult
from pnode._integrator.outputs import OutputTensors
from pnode._integrator.problem import Problem, StepRecord, StepTape
from pnode._methods.step_interval import StepInterval
from pnode._petsc.ts import Stepper
from pnode._rhs.base import Tape, TapeMode
from pnode._rhs.captures.side_effects import Snapshot


@dataclass(slots=True)
class Slope:
    """An evaluation of f, with the state of its random generators and buffers just before."""

    value: StateVector
    tape: Tape
    snapshot: Snapshot | None


class StageSolver:
    """Evaluates f for the stages of an explicit method, and for its dense output.

    A step is `prepare_step`, then `stepper.step()`, during which PETSc calls back for each stage,
    then optionally `collect_slopes` and the extensions, and last `take_tape`. Times are offsets
    that always increase, so slopes are negated if t decreases.

    Attributes:
        stepper: The PETSc TS that takes the steps.
        tape_mode: Set by the caller: whether evaluations keep tapes.
        has_stored_slopes: Set by the caller: whether the stepper already holds the solutions of the
            implicit stages.
        failure: Why an implicit stage of the latest step failed, if one did.
        residual_norm: The largest residual of the latest step's implicit stages.
        tapes: The tapes of the latest step's evaluations of f.
        first_slope: The latest step's first evaluation.
        end_slope: The evaluation at its end state, if there was one.
        snapshot_after_first: The snapshot after its first slope, if one was requested.
        extension_outputs: What the differentiable extensions computed from it.
    """

    def __init__(self, problem: Problem, stepper: Stepper, *, takes_snapshots: bool) -> None:
        self._problem = problem
        self._stats = problem.stats
        self._interpolant = problem.config.interpolant
        self._nodes = self._interpolant.nodes
        self._sign = problem.time_grid.sign
        self._evaluate: Callable[..., Tape] = problem.evaluator.evaluate
        self._enter_stage = problem.evaluator.enter_stage
        self._take_snapshot: Callable[[], Snapshot | None] = (
            problem.evaluator.side_effects.take_snapshot if takes_snapshots else lambda: None
        )
        self._ignores_first_slope = any(
            x.invalidates_first_slope for x in problem.differentiable_extensions
        )
        # The last stage of an FSAL tableau is the slope at the step's end, and has no weight.
        self._weighted_stage_count = problem.last_stage_index + 1

        self.stepper = stepper
        self.tape_mode = TapeMode.GRADIENT
        self.has_stored_slopes = False
        self.failure: FailureReason | None = None
        self.residual_norm = 0.0
        self.tapes: list[Tape] = []
        self.first_slope: Slope
        self.end_slope: Slope | None = None
        self.snapshot_after_first: Snapshot | None = None
        self.extension_outputs: list[ExtensionOutput] = []

    def begin_step(self, interval: StepInterval) -> None:
        """Tell the extensions that the following evaluations belong to this step."""
        for extension in self._problem.extensions:
            extension.begin_step(interval)

    def prepare_step(
        self,
        interval: StepInterval,
        first_slope: Slope | None,
        *,
        restore_after_first: Snapshot | None = None,
        snapshots_after_first: bool = False,
        skips_end_slope: bool = False,
    ) -> None:
        """Install the stage callback for the stepper's next step.

        Args:
            interval: The step's extent.
            first_slope: Its first slope, if an earlier step or attempt has evaluated it.
            restore_after_first: A snapshot to restore after the first slope.
            snapshots_after_first: Whether to take `snapshot_after_first`.
            skips_end_slope: Whether to leave out the last stage of an FSAL tableau.
        """
        if self._problem.extensions:
            self.begin_step(interval)
            if self._ignores_first_slope:
                first_slope = None
        tapes = self.tapes = []
        self.end_slope = None
        self.snapshot_after_first = None

        def evaluate_stage(index: int, y: StateVector, out: StateVector) -> None:
            if 0 < index < self._weighted_stage_count:
                # This is `self.evaluate`, inlined because it runs for most stages.
                self._stats.f_evals += 1
                t = self._enter_stage(interval, self._nodes[index])
                tapes.append(self._evaluate(t, y, out, self.tape_mode, 0))
                if self._sign < 0:
                    out.negate()
            elif index == 0:
                slope = first_slope or self.evaluate_slope(interval, 0.0, y, out)
                if slope.value is not out:
                    out.copy_from(slope.value)
                    slope = Slope(out, slope.tape, slope.snapshot)
                self.first_slope = slope
                tapes.append(slope.tape)
                if restore_after_first is not None:
                    self._problem.evaluator.side_effects.restore(restore_after_first)
                if snapshots_after_first:
                    self.snapshot_after_first = self._take_snapshot()
            elif skips_end_slope:
                out.set_zero()
            else:
                self.end_slope = self.evaluate_slope(interval, 1.0, y, out)
                tapes.append(self.end_slope.tape)

        self.stepper.prepare_step(
            interval.start, interval.size, evaluate_stage, interval.step_index
        )

    def evaluate(
        self,
        interval: StepInterval,
        node: float,
        y: StateVector,
        out: StateVector,
        function_index: int = 0,
    ) -> Tape:
        """Write the slope at the fraction `node` of a step and the state `y` to `out`."""
        self._stats.f_evals += 1
        t = self._enter_stage(interval, node)
        tape = self._evaluate(t, y, out, self.tape_mode, function_index)
        if self._sign < 0:
            out.negate()
        return tape

    def evaluate_slope(
        self, interval: StepInterval, node: float, y: StateVector, out: StateVector
    ) -> Slope:
        """Call `evaluate` for a slope from which a recomputation may have to start."""
        snapshot = self._take_snapshot()
        return Slope(out, self.evaluate(interval, node, y, out), snapshot)

    def collect_slopes(self, record: StepRecord, *, needs_dense_output: bool = False) -> Tensor:
        """Return the latest step's slopes as rows, evaluating those that its dense output adds."""
        problem = self._problem
        stepper = self.stepper
        interpolant = self._interpolant
        interval = record.interval
        known_count = row_count = len(stepper.slopes)
        if (
            needs_dense_output
            or problem.has_dense_output(record)
            or problem.needs_end_slope(record)
        ):
            row_count = len(interpolant.nodes)
        rows = _stack_vectors(stepper.slopes, row_count)
        if known_count == row_count:
            return rows

        if known_count == interpolant.end_slope_index and record.reuses_last_slope:
            out = stepper.work_vectors[0]
            self.end_slope = self.evaluate_slope(interval, 1.0, stepper.state, out)
            self.tapes.append(self.end_slope.tape)
            rows[known_count] = out.value
            known_count += 1
        # No step uses the other slopes, so they must not change the random numbers of later steps.
        side_effects = problem.evaluator.side_effects
        with side_effects.preserve_state() if known_count < row_count else nullcontext():
            for i in range(known_count, row_count):
                weights = stepper.layout.from_numpy(interpolant.a[i, :i] * interval.size)
                y = stepper.scratch
                out = stepper.work_vectors[1]
                torch.addmv(stepper.stages[0].value, rows[:i].t(), weights, out=y.overwrite())
                self.tapes.append(self.evaluate(interval, self._nodes[i], y, out))
                rows[i] = out.value
        return rows

    def write_interpolated(
        self, outputs: OutputTensors, record: StepRecord, slopes: Tensor
    ) -> Array:
        """Write the outputs inside the latest step, and return them as flat rows."""
        weights = self._problem.compute_output_weights(record)
        start = self.stepper.stages[0]
        return outputs.write_interpolated(record.interpolated_outputs, start, weights, slopes)

    def have_algebraic_variables_changed(self, interval: StepInterval) -> bool:
        """Return whether the equation now contains the derivative of an algebraic variable."""
        return False

    def evaluate_extensions(
        self, interval: StepInterval, slopes: Tensor, *, needs_error: bool
    ) -> None:
        """Set `extension_outputs` for the latest step."""
        step = StepResult(
            interval, self.stepper.stages[0].value, slopes, self.tape_mode, needs_error
        )
        extensions = self._problem.differentiable_extensions
        self.extension_outputs = [extension.evaluate_step(step) for extension in extensions]

    def accept_extension_outputs(self, interval: StepInterval, *, is_recomputed: bool) -> None:
        """Commit the results of `evaluate_extensions`."""
        extensions = self._problem.differentiable_extensions
        for extension, output in zip(extensions, self.extension_outputs, strict=True):
            extension.accept_step(interval, output, is_recomputed=is_recomputed)

    def get_stage_tapes(self) -> list[Tape]:
        """Return the tapes that every recomputation of the latest step creates again."""
        return self.tapes[: self._weighted_stage_count]

    def get_all_tapes(self) -> list[Tape]:
        """Return the tapes of the latest step, including those of the extensions."""
        if not self.extension_outputs:
            return self.tapes
        return self.tapes + [tape for output in self.extension_outputs for tape in output.tapes]

    def take_tape(self, record: StepRecord, slopes: Tensor | None) -> StepTape:
        """Return what the adjoint of the latest step needs, and drop all references to it."""
        problem = self._problem
        tapes = self.tapes
        if slopes is None or not problem.needs_dense_adjoint(record):
            del tapes[self._weighted_stage_count :]
        self.tapes = []
        self.end_slope = None
        self.first_slope.tape = None
        end_state = self.stepper.state.value.clone() if problem.keeps_end_states else None
        if slopes is None:  # The step has no extension outputs either.
            return StepTape(tapes, None, end_state, ())
        outputs = self.extension_outputs
        self.extension_outputs = []
        if problem.needs_slopes(record):
            return StepTape(tapes, slopes, end_state, outputs)
        return StepTape(tapes, None, end_state, [x._replace(values=None) for x in outputs])


def _stack_vectors(vectors: list[StateVector], row_count: int) -> Tensor:
    """Return `row_count` flat rows, of which those after `vectors` are uninitialized."""
    first = vectors[0]
    if first.prefers_numpy:
        arrays = [vector.array for vector in vectors]
        return torch.from_numpy(np.array(arrays + arrays[:1] * (row_count - len(arrays))))
    rows = first.value.new_empty(row_count, first.layout.size)
    torch.stack([vector.value for vector in vectors], out=rows[: len(vectors)])
    return rows
