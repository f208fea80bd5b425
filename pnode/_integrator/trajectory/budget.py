"""Converting a memory limit into the number of states and graphs that a solve may store."""

import math
import time

from pnode._checkpointing.actions import RAM, WORK
from pnode._checkpointing.schedules import UNLIMITED, Capacity
from pnode._core import system_memory
from pnode._core.layout import HOST
from pnode._integrator.problem import Problem
from pnode._integrator.stages import StageSolver

# A solve without a limit takes this fraction of the available memory, and at least this many
# states, which is less than PETSc's work vectors take.
DEFAULT_MEMORY_FRACTION = 0.5
MIN_STATE_COUNT = 8
# The available memory is first read once a solve holds this many bytes or has run this long.
MEMORY_CHECK_BYTES = 2**25
MEMORY_CHECK_SECONDS = 0.05
# The size of the process is read after each this many bytes of graphs.
HEAP_CHECK_BYTES = 2**20
# The cost of malloc_trim grows with the heap. For less than 1/128 of the resident memory, it runs
# only after 50 times the duration of its previous call.
MIN_TRIM_DIVISOR = 128
TRIM_INTERVAL_FACTOR = 50


class MemoryBudget:
    """Tracks the sizes of a solve's states and graphs, and derives its `capacity`.

    Each size is the largest seen in any step and on any rank, and the limit is the smallest on any
    rank, so that all ranks follow one schedule.

    Args:
        problem: The solve.
        solver: Holds the first step that needs a gradient.
        step_count: The number of steps from that one on, if it is known.

    Attributes:
        capacity: What a schedule may store.
        max_graph_steps: The number of steps whose graphs fit if no state is stored.
        retained_bytes: The size of the extensions' results, such as a dense output.
    """

    _bytes_after_trim = 0  # The size of the process after the latest trim by any solve.
    _next_trim_time = 0.0

    def __init__(self, problem: Problem, solver: StageSolver, step_count: int | None) -> None:
        evaluator = problem.evaluator
        self._problem = problem
        self._step_count = step_count
        self._checkpoints = problem.config.checkpointing.checkpoints
        self._communicator = evaluator.layout.communicator
        self._device = evaluator.layout.leaves[0].device

        layout = evaluator.layout
        self._vector_bytes = max(layout.vector_dtype.itemsize * layout.max_local_size, 1)
        # What a StepTape holds besides graphs: for each evaluation of f, and once.
        self._slope_bytes = 0
        self._step_value_bytes = self._vector_bytes if problem.keeps_end_states else 0
        extensions = problem.differentiable_extensions
        if problem.time_grid.requires_grad:
            self._slope_bytes = self._vector_bytes
            self._step_value_bytes += sum(extension.value_bytes for extension in extensions)
        self._extension_evaluation_count = sum(x.evaluation_count for x in extensions)
        # What a checkpoint holds besides vectors.
        self._history_bytes = 0
        self._snapshot_bytes = 0
        first_snapshot = solver.first_slope.snapshot
        if self._checkpoints.memory is not None and first_snapshot is not None:
            snapshot = evaluator.side_effects.take_snapshot()
            snapshot_bytes = snapshot.count_unshared_bytes(first_snapshot)
            self._snapshot_bytes = int(self._communicator.max(snapshot_bytes))
        self.retained_bytes = 0
        self._evaluation_bytes = 0  # Of the graph of one evaluation.
        self._overhead_factor = 1.0  # How much more the process grows than the graphs account for.

        memory = self._checkpoints.memory
        self._max_bytes = None if memory is None else int(memory)
        self._next_memory_check = math.inf
        if not self._checkpoints.is_limited:
            self._next_memory_check = time.monotonic() + MEMORY_CHECK_SECONDS
        # Up to this stored size, only a larger tape or a due check can change the capacity.
        self._max_unchecked_bytes = -1
        self._baseline_bytes: int | None = None  # The size of the process without stored steps.
        self._capacity_inputs: tuple[float | None, ...] | None = None
        self._allocated_bytes = 0  # Of all graphs created under a limit, including freed ones.
        self._next_heap_check = 4 * HEAP_CHECK_BYTES
        self._trim_threshold = 0
        self.capacity = Capacity()
        self.max_graph_steps = 0

    def get_graph_bytes(self, evaluation_count: int) -> int:
        """Return the size of a `StepTape` with this many evaluations of f."""
        total_count = evaluation_count + self._extension_evaluation_count
        graph_bytes = int(total_count * self._evaluation_bytes * self._overhead_factor)
        return graph_bytes + evaluation_count * self._slope_bytes + self._step_value_bytes

    def get_vector_bytes(self, vector_count: int, checkpoint_count: int) -> int:
        """Return the size of `checkpoint_count` checkpoints with `vector_count` vectors in all."""
        metadata_bytes = self._snapshot_bytes + self._history_bytes
        return vector_count * self._vector_bytes + checkpoint_count * metadata_bytes

    def update(self, solver: StageSolver, stored_bytes: int) -> None:
        """Measure the latest step. `capacity` is replaced only if its value changes."""
        local_bytes = self._problem.evaluator.get_tape_bytes(solver.get_all_tapes())
        is_check_due = time.monotonic() >= self._next_memory_check
        tape_bytes, is_due_anywhere = self._communicator.allreduce_max((local_bytes, is_check_due))
        if (
            is_due_anywhere
            or tape_bytes > self._evaluation_bytes
            or stored_bytes > self._max_unchecked_bytes
        ):
            self._evaluation_bytes = max(self._evaluation_bytes, int(tape_bytes))
            self._update_capacity(solver, stored_bytes, is_check_due=bool(is_due_anywhere))

    def _update_capacity(
        self, solver: StageSolver, stored_bytes: int, *, is_check_due: bool
    ) -> None:
        if self._problem.history_extension is not None:
            self._history_bytes = self._problem.history_extension.get_state_bytes()
        if self._problem.needs_dense_slopes:
            extensions = self._problem.differentiable_extensions
            self.retained_bytes = sum(x.get_retained_bytes() for x in extensions)
        is_large = (
            self._max_bytes is None
            and stored_bytes + self.get_graph_bytes(len(solver.tapes)) > MEMORY_CHECK_BYTES
        )
        if not self._checkpoints.is_limited and (is_large or is_check_due):
            self._check_system_memory(stored_bytes)

        sizes = self._evaluation_bytes, self._history_bytes, self.retained_bytes
        inputs = *sizes, self._max_bytes, self._overhead_factor
        if inputs != self._capacity_inputs:
            self._capacity_inputs = inputs
            capacity = self._compute_capacity()
            if capacity != self.capacity:
                self.capacity = capacity
                self.max_graph_steps = capacity.count_step_data(0)
        if self._problem.needs_dense_slopes:
            return  # The extensions' results may grow in any step.
        self._max_unchecked_bytes = UNLIMITED
        if self._max_bytes is None:
            step_bytes = self.get_graph_bytes(len(self._problem.config.interpolant.nodes))
            self._max_unchecked_bytes = MEMORY_CHECK_BYTES - step_bytes

    def allows(self, stored_bytes: int, additional_bytes: int) -> bool:
        """Return whether a finished solve without a limit may store `additional_bytes`."""
        total_bytes = stored_bytes + additional_bytes
        if total_bytes <= MEMORY_CHECK_BYTES:
            return True
        available_bytes = system_memory.get_available_memory(self._device)
        return total_bytes <= DEFAULT_MEMORY_FRACTION * (available_bytes + stored_bytes)

    def trim_heap_if_needed(self, stored_bytes: int, evaluation_count: int) -> None:
        """After a step, keep heap fragmentation from taking the process past the limit."""
        if self._max_bytes is None:
            return
        step_bytes = self.get_graph_bytes(evaluation_count)
        self._allocated_bytes += step_bytes
        if self._allocated_bytes < max(self._max_bytes // 2, self._next_heap_check):
            return
        self._next_heap_check = self._allocated_bytes + HEAP_CHECK_BYTES
        used_bytes = system_memory.get_used_memory(HOST)
        allowed_growth = max(self._max_bytes - stored_bytes, 0) + step_bytes + HEAP_CHECK_BYTES
        if not self._trim_threshold:
            # A large heap is slow to trim, so start from the result of an earlier solve's trim.
            self._trim_threshold = min(used_bytes, MemoryBudget._bytes_after_trim) + allowed_growth
        start_time = time.monotonic()
        is_trim_due = start_time >= MemoryBudget._next_trim_time
        if used_bytes - self._trim_threshold > (
            0 if is_trim_due else used_bytes // MIN_TRIM_DIVISOR
        ):
            system_memory.trim_heap()
            duration = time.monotonic() - start_time
            MemoryBudget._next_trim_time = start_time + TRIM_INTERVAL_FACTOR * duration
            MemoryBudget._bytes_after_trim = system_memory.get_used_memory(HOST)
            self._trim_threshold = MemoryBudget._bytes_after_trim + allowed_growth

    def _check_system_memory(self, stored_bytes: int) -> None:
        """Set the default limit at first, and later correct the sizes by the process's growth."""
        used_bytes = system_memory.get_used_memory(self._device)
        if self._baseline_bytes is None or self._max_bytes is None:
            self._baseline_bytes = used_bytes - stored_bytes
            available = self._communicator.min(system_memory.get_available_memory(self._device))
            self._max_bytes = int(DEFAULT_MEMORY_FRACTION * (available + stored_bytes))
        else:
            growth = self._communicator.max(used_bytes - self._baseline_bytes)
            if growth > 1.25 * self._max_bytes and stored_bytes:
                self._overhead_factor *= growth / stored_bytes
                # Memory that is freed from now on may stay resident.
                self._baseline_bytes = used_bytes - self._max_bytes
        self._next_memory_check = time.monotonic() + MEMORY_CHECK_SECONDS

    def _compute_capacity(self) -> Capacity:
        checkpoints = self._checkpoints
        config = self._problem.config
        max_bytes = self._max_bytes
        ram = UNLIMITED if checkpoints.ram is None else checkpoints.ram
        disk = checkpoints.disk or 0
        if checkpoints.is_limited and max_bytes is None:
            return Capacity(checkpoints.ram or 0, disk)
        stage_count = config.tableau.stage_vector_count
        if config.checkpointing.is_budget_in_vectors:
            assert max_bytes is not None
            return Capacity(ram, disk, max_bytes, 1, stage_count, RAM)

        # A step's data are its graphs or its stage values. `working_bytes` are reserved for the
        # graphs of the step that is being reversed.
        state_bytes = self.get_vector_bytes(1, 1)
        working_bytes = 0 if checkpoints.stages else self._get_max_step_bytes()
        if checkpoints.stages or self._prefers_stage_values(working_bytes):
            data_bytes = self.get_vector_bytes(stage_count, 1)
            data_storage = RAM
        else:
            data_bytes = working_bytes
            data_storage = WORK if checkpoints.graphs else None

        if max_bytes is None:
            available_bytes = UNLIMITED
        elif checkpoints.memory is None:
            available_bytes = max(max_bytes - working_bytes, MIN_STATE_COUNT * state_bytes)
        else:
            required_bytes = working_bytes + (0 if disk or self._step_count == 1 else state_bytes)
            required_bytes += self.retained_bytes
            if max_bytes < required_bytes:
                suffix = " and its dense output so far" if self.retained_bytes else ""
                raise ValueError(
                    f"Checkpoints(memory={max_bytes}) is too small for one step of this solve"
                    f"{suffix}. Pass at least memory={required_bytes}, or use a smaller batch."
                )
            available_bytes = max_bytes - working_bytes - self.retained_bytes
        return Capacity(ram, disk, available_bytes, state_bytes, data_bytes, data_storage)

    def _get_max_step_bytes(self) -> int:
        """Return the size of the graphs of one step, with its dense output if any step has one."""
        problem = self._problem
        has_dense_output = self._max_bytes is not None and (
            problem.needs_dense_slopes or problem.time_grid.needs_interpolation
        )
        config = problem.config
        nodes = config.interpolant.nodes if has_dense_output else config.tableau.nodes
        return max(self.get_graph_bytes(len(nodes)), 1)

    def _prefers_stage_values(self, step_bytes: int) -> bool:
        """Return whether to store stage values, which save an implicit method its Newton solves."""
        checkpoints = self._checkpoints
        if not self._problem.config.tableau.is_implicit or checkpoints.stages is not None:
            return False
        total_bytes = step_bytes * (self._step_count or UNLIMITED)
        do_all_graphs_fit = checkpoints.memory is None or total_bytes <= (self._max_bytes or 0)
        return not (checkpoints.graphs and do_all_graphs_fit)
