"""Repeating steps in the backward pass, and checking that they give the same results."""

import math
from functools import partial
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from pnode._core.results import FailureReason, SolverError
from pnode._core.scalars import DeferredReads, DeviceScalar, compute_dot, read_scalars
from pnode._integrator.implicit_stages import make_stage_solver
from pnode._integrator.problem import Problem, StepRecord, StepTape
from pnode._integrator.stages import Slope
from pnode._petsc.ts import Stepper
from pnode._rhs.base import TapeMode
from pnode._rhs.captures.side_effects import Snapshot
from pnode._rhs.graph.checksum import GraphChecksum

_STEP_ROUNDING_MULTIPLE = 18  # Of the vectors' machine epsilon, relative to the state's norm.


class _Graphs(NamedTuple):
    """Whether recomputed graphs reach the original tensors, and a summary of what they saved."""

    has_same_dependencies: bool
    checksum: GraphChecksum | None


class Recomputation:
    """Repeats recorded steps on a stepper.

    Attributes:
        solver: Evaluates the stages, and holds the results of the latest step.
    """

    def __init__(self, problem: Problem, stepper: Stepper) -> None:
        self._problem = problem
        self._stepper = stepper
        self._has_history = problem.history_extension is not None
        self._next_first_slope: Slope | None = None
        # How far rounding may have moved the recomputed states from the original ones.
        self._drift = 0.0
        self._rounding = _STEP_ROUNDING_MULTIPLE * torch.finfo(stepper.layout.vector_dtype).eps
        if stepper.tableau.is_implicit:
            # Newton's method may use another Jacobian, and stop at another iterate.
            self._rounding = stepper.layout.eps**0.5
        self._reads = DeferredReads()
        self.solver = make_stage_solver(problem, stepper, takes_snapshots=True)

    def resume(self, snapshot: Snapshot | None) -> None:
        """Continue from a checkpoint whose state or stage values are in the stepper."""
        assert snapshot is not None
        self._problem.evaluator.side_effects.restore(snapshot)
        self._next_first_slope = None

    def restart(self, state: Tensor, snapshot: Snapshot | None) -> None:
        """Continue from a flat state."""
        self._stepper.state.overwrite().copy_(state)
        self.resume(snapshot)

    def run_step(self, record: StepRecord, *, needs_tape: bool) -> StepTape | None:
        """Repeat a step from the stepper's state, and return its tape if that is needed."""
        self.begin_step(record, needs_tape=needs_tape)
        self._stepper.step()
        return self.finish_step(record, needs_tape=needs_tape)

    def evaluate_stored_stages(
        self, record: StepRecord, *, has_stored_slopes: bool
    ) -> StepTape | None:
        """Return a step's tape by evaluating f at the stage values that the stepper holds.

        With `has_stored_slopes`, an implicit method also skips its Newton solves.
        """
        solver = self.solver
        layout = self._stepper.layout
        self._prepare_step(record, needs_tape=True)
        solver.has_stored_slopes = has_stored_slopes
        self._stepper.evaluate_stored_stages()
        solver.has_stored_slopes = False
        # Stored slopes always reproduce the end state, so only their residual reveals a changed f.
        if solver.residual_norm > 100 * record.residual_norm:
            max_slope = max(layout.norm(slope.value) for slope in self._stepper.slopes)
            if has_stored_slopes and solver.residual_norm > 1e3 * layout.eps * max_slope:
                solver.failure = FailureReason.NEWTON
        return self.finish_step(record, needs_tape=True)

    def begin_step(self, record: StepRecord, *, needs_tape: bool) -> None:
        """Prepare for PETSc to take the step."""
        self._problem.stats.recomputed_steps += 1
        self._prepare_step(record, needs_tape=needs_tape)

    def _prepare_step(self, record: StepRecord, *, needs_tape: bool) -> None:
        side_effects = self._problem.evaluator.side_effects
        first_slope = self._next_first_slope
        self._next_first_slope = None
        lacks_tape = needs_tape and self.solver.tape_mode is TapeMode.NONE
        if first_slope and first_slope.snapshot and lacks_tape:
            side_effects.restore(first_slope.snapshot)
            first_slope = None
        if record.snapshot_before_first is not None:
            side_effects.restore(record.snapshot_before_first)
        self.solver.tape_mode = TapeMode.GRADIENT if needs_tape else TapeMode.NONE
        is_used = needs_tape or self._has_history
        self.solver.prepare_step(
            record.interval,
            first_slope,
            restore_after_first=record.snapshot_after_first,
            skips_end_slope=not (is_used and self._problem.needs_slope_collection(record)),
        )

    def finish_step(self, record: StepRecord, *, needs_tape: bool) -> StepTape | None:
        """Check the step that PETSc has just taken, and return its tape if that is needed.

        Raises:
            SolverError: The step differs from the original.
        """
        problem = self._problem
        solver = self.solver
        self._check_step(record, needs_tape=needs_tape)
        if not (needs_tape or self._has_history):
            return None
        slopes = None
        if problem.needs_slope_collection(record):
            slopes = solver.collect_slopes(record)
            if problem.differentiable_extensions:
                solver.evaluate_extensions(record.interval, slopes, needs_error=False)
                solver.accept_extension_outputs(record.interval, is_recomputed=True)
        self._next_first_slope = solver.end_slope if record.reuses_last_slope else None
        return solver.take_tape(record, slopes) if needs_tape else None

    def finish_checks(self) -> None:
        """Complete the checks of the steps on a device, before their gradient is used.

        Raises:
            SolverError: A step differs from the original.
        """
        self._reads.flush()

    def _check_step(self, record: StepRecord, *, needs_tape: bool) -> None:
        """Compare the step with the original, or on a device collect what that will need."""
        evaluator = self._problem.evaluator
        solver = self.solver
        if solver.failure:
            self._fail(record)
        graphs = None
        if needs_tape:
            checksum = None
            if record.graph_checksum is not None:
                checksum = evaluator.compute_checksum(solver.tapes[self._problem.last_stage_index])
            tapes = solver.get_stage_tapes()
            graphs = _Graphs(evaluator.has_dependencies(tapes, record.dependencies), checksum)
        squares = () if self._stepper.layout.is_on_host else self._compute_squared_norms()
        callback = partial(self._compare_step, record, graphs)
        self._reads.submit(callback, self._stepper.compute_checksum(), *squares)

    def _compute_squared_norms(self) -> tuple[DeviceScalar, DeviceScalar]:
        """Return this rank's squared norms of the step's increment and of its end state."""
        end = self._stepper.state.value
        increment = end - self._stepper.stages[0].value
        return compute_dot(increment, increment), compute_dot(end, end)

    def _compare_step(
        self, record: StepRecord, graphs: _Graphs | None, local_checksum: float, *squares: float
    ) -> None:
        """Fail unless the step is equal up to the rounding of nondeterministic kernels."""
        layout = self._stepper.layout
        communicator = layout.communicator
        difference = abs(communicator.sum(local_checksum) - record.state_checksum)
        relative_drift = 0.0
        if difference != 0 or self._drift:
            sums = communicator.allreduce_sum(
                read_scalars(squares or self._compute_squared_norms())
            )
            increment_norm, end_norm = map(math.sqrt, sums)
            if difference != 0:
                # The difference carries over to later steps, so the allowance accumulates.
                self._drift += 16 * layout.eps * increment_norm + self._rounding * end_norm
                if not difference <= self._drift < math.inf:
                    self._fail(record)
            relative_drift = self._drift / (end_norm + 1e-300)
        if graphs is None:
            return
        is_same = graphs.has_same_dependencies
        if is_same and graphs.checksum is not None and record.graph_checksum is not None:
            is_same = not graphs.checksum.differs_from(record.graph_checksum, relative_drift)
        if not communicator.all(is_same):
            self._fail(record)

    def _fail(self, record: StepRecord) -> NoReturn:
        t = self._problem.time_grid.to_time(record.interval.start)
        raise SolverError(
            f"Recomputing the step from t={t:.6g} in the backward pass gave a different "
            "result, so its gradient would be wrong. Unless a checkpoint file was modified, f "
            "depends on state that cannot be restored, such as random numbers from another "
            "library, a call counter, or a NumPy array modified in place. Make f "
            "deterministic, or pass checkpoints=None to store all autograd graphs.",
            t,
            self._problem.stats,
        )
