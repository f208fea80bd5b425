"""The store that executes a checkpoint schedule, one action at a time."""

from collections.abc import Iterator, Sequence
from itertools import chain

from checkpoint_schedules import StorageType
from torch import Tensor

from pnode._checkpointing.actions import (
    DISK,
    RAM,
    WORK,
    Advance,
    CheckpointAction,
    DeleteState,
    DeleteStepData,
    MoveToDisk,
    Restore,
    Reverse,
)
from pnode._checkpointing.schedules import OnlineSchedule
from pnode._checkpointing.selection import select_schedule, warn_if_slow
from pnode._checkpointing.storage import CheckpointKey, CheckpointStore
from pnode._core.state_vector import StateVector
from pnode._integrator.problem import StepRecord, StepTape
from pnode._integrator.stages import StageSolver
from pnode._integrator.trajectory.base import StepLog, StepStore
from pnode._integrator.trajectory.graphs import TapeTable
from pnode._integrator.trajectory.recomputation import Recomputation
from pnode._petsc.ts import Stepper


class ScheduledStore(StepStore):
    """Follows one iterator of actions through the forward pass and the first backward pass.

    A store that has saved no step starts its backward pass by recomputing from the initial state.
    """

    _recomputation: Recomputation

    def __init__(self, log: StepLog) -> None:
        super().__init__(log)
        self._checkpoints = CheckpointStore(log.get_directory())
        self._tapes = TapeTable()
        self._actions: Iterator[CheckpointAction] = iter(())
        self._has_forward_checkpoints = False

    @classmethod
    def from_config(cls, log: StepLog) -> ScheduledStore:
        """Return a store with the schedule that the user's checkpoint settings select."""
        store = cls(log)
        name, store._actions = select_schedule(store._config, log.schedule_state)
        store._has_forward_checkpoints = True
        log.problem.stats.checkpointing = name
        return store

    @classmethod
    def from_graphs(cls, log: StepLog, tapes: TapeTable) -> ScheduledStore:
        """Return a store that takes over the `tapes` of all but the latest step in the log."""
        store = cls(log)
        stored_indices = range(len(log.records) - 1)
        for index in stored_indices:
            log.add_graph_checksum(log.records[index], tapes.get(index).tapes)
        past_actions = (Advance(index, None, WORK) for index in stored_indices)
        schedule = OnlineSchedule(log.schedule_state, past_actions)
        store._actions = schedule.iter_actions(keep_last=True)
        store._tapes = tapes
        store._has_forward_checkpoints = True
        log.problem.stats.checkpointing = "online"
        return store

    def get_stored_bytes(self) -> int:
        """Return the size of the graphs and of the checkpoints in memory."""
        checkpoints = self._checkpoints
        return self._tapes.byte_count + self._log.budget.get_vector_bytes(
            checkpoints.ram_vector_count, checkpoints.ram_checkpoint_count
        )

    def save_step(
        self,
        index: int,
        record: StepRecord,
        solver: StageSolver,
        slopes: Tensor | None,
        *,
        is_last: bool,
    ) -> None:
        """Execute the schedule's actions up to the one that advances over this step."""
        if is_last:
            warn_if_slow(self._log.schedule_state)
        while not isinstance(action := next(self._actions), Advance):
            self._execute_storage_action(action)
        self._log.add_graph_checksum(record, solver.tapes)
        tape = solver.take_tape(record, slopes) if action.data_storage is WORK else None
        self._store_step(action, solver, tape)
        self._log.records.compress_oldest()

    def begin_backward(self, stepper: Stepper, *, retain_graph: bool) -> None:
        """Start a pass, which consumes the checkpoints."""
        self._recomputation = Recomputation(self._problem, stepper)
        if not self._has_forward_checkpoints:
            self._checkpoints = CheckpointStore(self._log.get_directory())
            _, actions = select_schedule(self._config, self._log.schedule_state)
            self._actions = chain([Restore(0, None)], actions)
        self._has_forward_checkpoints = False

    def load_step(self, index: int) -> StepTape:
        """Execute the schedule's actions up to the one that reverses this step."""
        while not isinstance(action := next(self._actions), Reverse):
            if isinstance(action, Advance):
                self._recompute_step(action)
            elif isinstance(action, Restore):
                self._restore_state(action)
            else:
                self._execute_storage_action(action)
        self._print_action(action)
        tape = self._tapes.pop(index) if index in self._tapes else self._load_from_stages(index)
        if index == 0:
            self._recomputation.finish_checks()
        return tape

    def clear(self) -> None:
        """Free the graphs and the checkpoints."""
        self._tapes.clear()
        self._checkpoints = CheckpointStore(self._log.get_directory())

    def _recompute_step(self, action: Advance) -> None:
        record = self._log.records[action.step_index]
        tape = self._recomputation.run_step(record, needs_tape=action.data_storage is WORK)
        self._store_step(action, self._recomputation.solver, tape)

    def _store_step(self, action: Advance, solver: StageSolver, tape: StepTape | None) -> None:
        """Store what `action` asks for of the step that `solver` has just taken."""
        self._print_action(action)
        log = self._log
        index = action.step_index
        stepper = solver.stepper
        snapshot = solver.first_slope.snapshot
        if action.state_storage is not None:
            # The log already has a copy of the initial state.
            state = stepper.stages[0].value if index else log.initial_state
            key = _make_state_key(index, action.state_storage)
            self._checkpoints.save(key, [state], snapshot, self._get_history(index), copy=index > 0)
        if tape is not None:
            self._tapes.add(index, tape, log.budget.get_graph_bytes(len(tape.tapes)))
        elif action.data_storage is not None:
            key = _make_stage_key(index, action.data_storage)
            stage_values = [vector.value for vector in stepper.get_stage_values()]
            self._checkpoints.save(key, stage_values, snapshot, self._get_history(index))
        log.report_memory(self.get_stored_bytes(), len(stepper.stages))
        stats = self._problem.stats
        stats.peak_checkpoints = max(stats.peak_checkpoints, len(self._checkpoints))

    def _get_history(self, index: int) -> Sequence[Tensor]:
        extension = self._problem.history_extension
        return () if extension is None else extension.save_state(index)

    def _execute_storage_action(self, action: CheckpointAction) -> None:
        """Execute an action that evaluates nothing."""
        self._print_action(action)
        index = action.step_index
        if isinstance(action, DeleteState):
            self._checkpoints.delete(_make_state_key(index, action.storage))
        elif isinstance(action, MoveToDisk):
            self._checkpoints.move_to_disk(CheckpointKey(index, action.is_stage_data, RAM))
        elif index in self._tapes:
            self._tapes.pop(index)
        else:
            assert isinstance(action, DeleteStepData)
            self._checkpoints.delete(self._find_stage_key(index))

    def _find_stage_key(self, index: int) -> CheckpointKey:
        key = _make_stage_key(index, RAM)
        return key if key in self._checkpoints else _make_stage_key(index, DISK)

    def _restore_state(self, action: Restore) -> None:
        self._print_action(action)
        recomputation = self._recomputation
        if action.storage is None:
            recomputation.restart(self._log.initial_state, self._log.initial_snapshot)
        else:
            key = _make_state_key(action.step_index, action.storage)
            self._load_checkpoint(key, [recomputation.solver.stepper.state])

    def _load_checkpoint(self, key: CheckpointKey, destinations: Sequence[StateVector]) -> None:
        snapshot, history = self._checkpoints.load(key, [x.overwrite() for x in destinations])
        extension = self._problem.history_extension
        if extension is not None:
            extension.restore_state(key.step_index, history)
        self._recomputation.resume(snapshot)

    def _load_from_stages(self, index: int) -> StepTape:
        """Return the tape of a step whose stage values are stored."""
        recomputation = self._recomputation
        stepper = recomputation.solver.stepper
        record = self._log.records[index]
        key = self._find_stage_key(index)
        # A new stepper has no stage vectors before its first step. It then loads only the first
        # stage value, which is the state, and takes the whole step.
        has_stage_vectors = bool(stepper.stages)
        destinations = stepper.get_stage_values() if has_stage_vectors else [stepper.state]
        self._load_checkpoint(key, destinations)
        self._checkpoints.delete(key)
        if has_stage_vectors:
            tape = recomputation.evaluate_stored_stages(record, has_stored_slopes=True)
        else:
            tape = recomputation.run_step(record, needs_tape=True)
        assert tape is not None
        return tape


def _make_state_key(step_index: int, storage: StorageType) -> CheckpointKey:
    return CheckpointKey(step_index, is_stage_data=False, storage=storage)


def _make_stage_key(step_index: int, storage: StorageType) -> CheckpointKey:
    return CheckpointKey(step_index, is_stage_data=True, storage=storage)
