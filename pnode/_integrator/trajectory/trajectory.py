"""`Trajectory`, through which the two loops store and load the steps of a solve."""

from contextlib import AbstractContextManager
from weakref import WeakKeyDictionary

from torch import Tensor

from pnode._integrator.problem import Problem, StepRecord, StepTape
from pnode._integrator.stages import StageSolver
from pnode._integrator.trajectory.base import StepLog, StepStore
from pnode._integrator.trajectory.graphs import GraphStore
from pnode._integrator.trajectory.petsc import PetscStore
from pnode._integrator.trajectory.recomputation import Recomputation
from pnode._integrator.trajectory.scheduled import ScheduledStore
from pnode._petsc.ts import Stepper
from pnode._rhs.base import Tape
from pnode._rhs.captures.side_effects import Snapshot
from pnode._rhs.eager.double_backward import VjpGraphs, can_record_vjp_graphs
from pnode._rhs.graph.boundary import disable_autograd_threads


class Trajectory:
    """The steps of one solve. It chooses their store, and replaces it when that is necessary.

    By default it starts with a `GraphStore`, and switches to a `ScheduledStore` when memory runs
    short. Checkpoints serve one backward pass, so any later pass uses a new `ScheduledStore`.

    Attributes:
        log: The records of the steps, and the first and last states.
        records: The same list as `log.records`. It is empty if nothing needs a gradient.
        needs_snapshots: Whether any step may be recomputed.
        restores_any_step: Whether each step needs its own snapshots.
    """

    def __init__(self, problem: Problem, *, allows_petsc_store: bool = False) -> None:
        self._problem = problem
        self.log = StepLog(problem)
        store = PetscStore.create_if_supported(self.log) if allows_petsc_store else None
        self._store: StepStore = store or GraphStore(self.log)
        # The graphs that backward passes have recorded for second derivatives, with their sizes.
        self._vjp_graphs: WeakKeyDictionary[VjpGraphs, int] | None = None
        self.records = self.log.records
        self.needs_snapshots = self.log.needs_snapshots
        self.restores_any_step = self._store.restores_any_step

    @property
    def recomputes_steps(self) -> bool:
        """Whether a backward pass evaluates f again."""
        return self._store.recomputes_steps

    def acquire_stepper(self) -> AbstractContextManager[Stepper]:
        """Return a context that provides the stepper for one pass."""
        return self._store.acquire_stepper()

    def begin_forward(self, stepper: Stepper) -> None:
        """Start the forward pass. The stepper holds the initial state."""
        self._store.begin_forward(stepper)

    def save_step(
        self, record: StepRecord, solver: StageSolver, slopes: Tensor | None, *, is_last: bool
    ) -> None:
        """Save the step that `solver` has just taken."""
        store = self._store
        index = len(self.records)
        if index == 0 and type(store) is GraphStore and not self._needs_gradient(solver):
            return
        self.log.add_record(index, record, solver, store.get_stored_bytes(), is_last=is_last)
        if type(store) is GraphStore:
            # Unless this step is the last, the next one needs memory for its graphs too.
            required_count = index if is_last else index + 1
            if index == 0 and not self._problem.config.checkpointing.is_default:
                self._store = ScheduledStore.from_config(self.log)
            elif required_count > self.log.budget.max_graph_steps:
                self._store = ScheduledStore.from_graphs(self.log, store.tapes)
        self._store.save_step(index, record, solver, slopes, is_last=is_last)

    def _needs_gradient(self, solver: StageSolver) -> bool:
        """Return whether to start recording at this step. Earlier steps have nothing to reverse."""
        problem = self._problem
        if problem.differentiable_extensions and problem.evaluator.grad_enabled:
            return True  # Extensions count steps from the start of the solve.
        return any(solver.tapes)

    def begin_backward(self, stepper: Stepper, *, retain_graph: bool) -> None:
        """Start a backward pass. Another one may follow if `retain_graph` is set."""
        self._store.begin_backward(stepper, retain_graph=retain_graph)

    def load_step(self, index: int) -> StepTape:
        """Return the tape of a step. Steps must be loaded from the last to the first."""
        return self._store.load_step(index)

    def get_tapes(self, index: int) -> list[Tape]:
        """Return the tapes of a step's stages, if the trajectory recomputes no step."""
        assert isinstance(self._store, GraphStore)
        return self._store.tapes.get(index).tapes

    def get_start_snapshot(self) -> Snapshot | None:
        """Return f's random generators and buffers at t[0], if they were stored."""
        is_complete = self.needs_snapshots and len(self.records) == self._problem.stats.steps
        return self.log.initial_snapshot if is_complete else None

    def get_callback_snapshots(self) -> dict[float, Snapshot]:
        """Return f's random generators and buffers after each step's callbacks, by its start."""
        snapshots: dict[float, Snapshot] = {}
        if self._problem.may_change_f:
            for record in self.records:
                snapshot = record.snapshot_after_first or record.snapshot_before_first
                if snapshot is not None:
                    snapshots[record.interval.start] = snapshot
        return snapshots

    def make_vjp_graphs(self) -> VjpGraphs | None:
        """Return a recorder of the next backward pass, if that can serve a second derivative."""
        problem = self._problem
        if not problem.config.checkpointing.is_default or self.recomputes_steps:
            return None
        if problem.keeps_end_states or not can_record_vjp_graphs(problem.evaluator):
            return None
        return VjpGraphs(problem.evaluator, self._reserve_memory)

    def _reserve_memory(self, vjp_graphs: VjpGraphs, growth: float) -> bool:
        """Return whether `vjp_graphs` may take `growth` times the memory of the stored graphs."""
        if self._vjp_graphs is None:
            self._vjp_graphs = WeakKeyDictionary()
        graph_bytes = self._store.get_stored_bytes()
        stored_bytes = graph_bytes + sum(self._vjp_graphs.values())
        requested_bytes = int(growth * graph_bytes)
        if not self.log.budget.allows(stored_bytes, requested_bytes):
            return False
        self._vjp_graphs[vjp_graphs] = requested_bytes
        stats = self._problem.stats
        stats.peak_bytes = max(stats.peak_bytes, stored_bytes + requested_bytes)
        return True

    def drop_graphs(self) -> None:
        """Free all but the initial state, from which later backward passes recompute the steps.

        Raises:
            SolverError: The graphs were stored, and f no longer reproduces them.
        """
        if not self.recomputes_steps:
            self._check_reproducible()
        self._reset_store()
        self._clear_vjp_graphs()

    @disable_autograd_threads()
    def _check_reproducible(self) -> None:
        for index, record in enumerate(self.records):
            self.log.add_graph_checksum(record, self.get_tapes(index))
        evaluator = self._problem.evaluator
        # A trace needs no check, but its counters must end with the values of an eager solve.
        if not (evaluator.runs_user_code or evaluator.side_effects.has_counters):
            return
        with (
            self.acquire_stepper() as stepper,
            evaluator.backward_context(recomputes_steps=True, needs_parameter_grads=False),
        ):
            recomputation = Recomputation(self._problem, stepper)
            recomputation.restart(self.log.initial_state, self.log.initial_snapshot)
            for record in self.records:
                recomputation.run_step(record, needs_tape=True)
            recomputation.finish_checks()

    def release(self) -> None:
        """Free the checkpoints and their files after a backward pass. Stored graphs remain."""
        if self.recomputes_steps:
            self._reset_store()

    def _reset_store(self) -> None:
        self._store.clear()
        self._store = ScheduledStore(self.log)
        self.log.remove_directory()

    def close(self) -> None:
        """Free everything, since a traceback may keep this object alive."""
        self.release()
        self._store.clear()
        self.records.clear()
        self._clear_vjp_graphs()

    def _clear_vjp_graphs(self) -> None:
        for vjp_graphs in self._vjp_graphs or ():
            vjp_graphs.records = None
