"""The log that every trajectory keeps, and the interface of a store for the steps' large data."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from torch import Tensor

from pnode._checkpointing.actions import CheckpointAction
from pnode._checkpointing.schedules import ScheduleState
from pnode._checkpointing.storage import CheckpointDirectory
from pnode._integrator.problem import Problem, StepRecord, StepTape
from pnode._integrator.stages import StageSolver
from pnode._integrator.trajectory.budget import MemoryBudget
from pnode._integrator.trajectory.record_list import RecordList
from pnode._petsc.ts import Stepper
from pnode._petsc.ts_pool import acquire_stepper
from pnode._rhs.base import Tape
from pnode._rhs.captures.side_effects import Snapshot


class StepLog:
    """What is known of a forward pass whichever store holds its data. It outlives each store.

    All attributes after `needs_snapshots` are set by the first recorded step.

    Attributes:
        problem: The solve.
        records: One for each step, from the first that needs a gradient.
        needs_snapshots: Whether any step may be recomputed.
        budget: The sizes of states and graphs, and the memory limit.
        schedule_state: The capacity and the step count, which the schedule reads as they change.
        initial_state: The flat state at the start of the first record, if `needs_snapshots`.
        initial_snapshot: f's random generators and buffers there.
        final_state: The flat state at the end, if the gradient's error is controlled.
    """

    budget: MemoryBudget
    schedule_state: ScheduleState
    initial_state: Tensor
    initial_snapshot: Snapshot | None
    final_state: Tensor

    def __init__(self, problem: Problem) -> None:
        config = problem.config
        self.problem = problem
        self.records = RecordList()
        self.needs_snapshots = problem.evaluator.grad_enabled and (
            problem.time_grid.step_count != 1
            or not config.checkpointing.is_default
            or config.refines_gradient
        )
        self._directory: CheckpointDirectory | None = None

    def add_record(
        self,
        index: int,
        record: StepRecord,
        solver: StageSolver,
        stored_bytes: int,
        *,
        is_last: bool,
    ) -> None:
        """Log the step that `solver` has just taken, when the store holds `stored_bytes`."""
        if index == 0:
            self._start(solver)
        self.records.append(record)
        evaluator = self.problem.evaluator
        if self.needs_snapshots and evaluator.runs_user_code:
            record.dependencies = evaluator.get_dependencies(solver.get_stage_tapes())
        self.budget.update(solver, stored_bytes)
        self.schedule_state.capacity = self.budget.capacity
        if is_last:
            self.schedule_state.step_count = index + 1
            if self.problem.config.refines_gradient:
                self.final_state = solver.stepper.state.value.clone()

    def _start(self, solver: StageSolver) -> None:
        stats = self.problem.stats
        step_count = self.problem.time_grid.step_count
        if step_count is not None:
            step_count -= stats.steps - 1  # Earlier steps needed no gradient.
        self.budget = MemoryBudget(self.problem, solver, step_count)
        self.schedule_state = ScheduleState(self.budget.capacity, step_count)
        stats.checkpointing = "graphs"
        if self.needs_snapshots:
            self.initial_state = solver.stepper.stages[0].value.clone()
            self.initial_snapshot = solver.first_slope.snapshot

    def add_graph_checksum(self, record: StepRecord, tapes: list[Tape]) -> None:
        """Summarize a step's graphs before they are freed, to validate its recomputation."""
        last_tape = tapes[self.problem.last_stage_index]
        record.graph_checksum = self.problem.evaluator.compute_checksum(last_tape)

    def report_memory(self, stored_bytes: int, stage_count: int) -> None:
        """Account for a store that holds `stored_bytes` after saving a step."""
        self.budget.trim_heap_if_needed(stored_bytes, stage_count)
        stats = self.problem.stats
        total_bytes = stored_bytes + self.budget.retained_bytes
        if total_bytes > stats.peak_bytes:
            stats.peak_bytes = total_bytes

    def get_directory(self) -> CheckpointDirectory:
        """Return the directory for checkpoints, which is created when a file is first written."""
        if self._directory is None:
            parent = self.problem.config.checkpointing.checkpoints.directory
            self._directory = CheckpointDirectory(parent)
        return self._directory

    def remove_directory(self) -> None:
        """Delete all checkpoint files."""
        if self._directory is not None:
            self._directory.remove()


class StepStore(ABC):
    """Holds what is needed to provide each step's `StepTape` in the backward pass.

    Attributes:
        recomputes_steps: Whether `load_step` evaluates f again.
        restores_any_step: Whether a recomputation may start at any step, so that each step needs
            its own snapshots.
    """

    recomputes_steps = True
    restores_any_step = False

    def __init__(self, log: StepLog) -> None:
        self._log = log
        self._problem = log.problem
        self._config = log.problem.config.checkpointing
        self._is_monitored = (
            self._config.monitor and log.problem.evaluator.layout.communicator.rank == 0
        )

    def acquire_stepper(self) -> AbstractContextManager[Stepper]:
        """Return a context that provides the stepper for one pass."""
        config = self._problem.config
        evaluator = self._problem.evaluator
        return acquire_stepper(
            evaluator.layout, config.tableau, config.ts_options, evaluator.combine_terms
        )

    def begin_forward(self, stepper: Stepper) -> None:  # noqa: B027
        """Start the forward pass. The stepper holds the initial state."""

    @abstractmethod
    def get_stored_bytes(self) -> int:
        """Return the memory that the store holds."""

    @abstractmethod
    def save_step(
        self,
        index: int,
        record: StepRecord,
        solver: StageSolver,
        slopes: Tensor | None,
        *,
        is_last: bool,
    ) -> None:
        """Store the step that `solver` has just taken, which is the last one in the log."""

    @abstractmethod
    def begin_backward(self, stepper: Stepper, *, retain_graph: bool) -> None:
        """Start a backward pass. Another one may follow if `retain_graph` is set."""

    @abstractmethod
    def load_step(self, index: int) -> StepTape:
        """Return the tape of a step. Steps are loaded from the last to the first."""

    @abstractmethod
    def clear(self) -> None:
        """Free everything that the store holds."""

    def _print_action(self, action: CheckpointAction) -> None:
        """Implement -ts_trajectory_monitor."""
        if self._is_monitored:
            print(f"Checkpoints: {action}")
