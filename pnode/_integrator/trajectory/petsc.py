"""The store that leaves the checkpoints to PETSc's TSTrajectory."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor

from pnode._checkpointing.storage import READ_REMEDY, WRITE_REMEDY, CheckpointDirectory
from pnode._core.results import SolverError
from pnode._integrator.problem import StepRecord, StepTape
from pnode._integrator.stages import StageSolver
from pnode._integrator.trajectory.base import StepLog, StepStore
from pnode._integrator.trajectory.recomputation import Recomputation
from pnode._petsc.finalization import check_not_finalized
from pnode._petsc.runtime import get_error_cause, get_petsc
from pnode._petsc.trajectory import TsTrajectory, is_valid_directory_name, make_persistent_path
from pnode._petsc.ts import Stepper

# PETSc's optional packages Revolve and CAMS keep one schedule for the whole process.
_package_lock = threading.Lock()


def _destroy_resources(
    stepper: Stepper, directory: CheckpointDirectory, *, holds_lock: bool
) -> None:
    try:
        stepper.destroy()
    finally:
        directory.remove()
        if holds_lock:
            _package_lock.release()


class PetscStore(StepStore):
    """Owns a stepper with a TSTrajectory attached, which serves one backward pass."""

    restores_any_step = True
    _recomputation: Recomputation

    @classmethod
    def create_if_supported(cls, log: StepLog) -> PetscStore | None:
        """Return a store if the options select a TSTrajectory, and that can serve this solve."""
        problem = log.problem
        evaluator = problem.evaluator
        config = problem.config.checkpointing
        if (
            config.petsc_options is not None
            and evaluator.grad_enabled
            and evaluator.layout.size
            and not problem.differentiable_extensions
            and problem.stopping_extension is None
            # The garbage collector may destroy the stepper, which must not be a collective call.
            and not evaluator.is_distributed
            and is_valid_directory_name(log.get_directory().parent.absolute())
            and (config.required_package is None or _package_lock.acquire(blocking=False))
        ):
            return cls(log)
        if evaluator.grad_enabled:
            config.warn_about_file_options()
        return None

    def __init__(self, log: StepLog) -> None:
        super().__init__(log)
        options = self._config.petsc_options
        assert options is not None
        self._options = options
        has_disk_limit = not options.keys().isdisjoint({"stride", "max_cps_disk"})
        self._is_on_disk = options["type"] == "basic" or has_disk_limit
        self._needs_gradient = False
        config = log.problem.config
        self._stepper = Stepper(log.problem.evaluator.layout, config.tableau, config.ts_options)
        self._destroy = weakref.finalize(
            self,
            _destroy_resources,
            self._stepper,
            log.get_directory(),
            holds_lock=self._config.required_package is not None,
        )

    def acquire_stepper(self) -> AbstractContextManager[Stepper]:
        """Return a context that provides the stepper to which the TSTrajectory belongs."""
        check_not_finalized()
        return nullcontext(self._stepper)

    @contextmanager
    def _translate_errors(self, verb: str, disk_remedy: str) -> Iterator[None]:
        try:
            yield
        except get_petsc().Error as error:
            location = "memory"
            remedy = "Change the -ts_trajectory_max limits, or use checkpoints= instead"
            if self._is_on_disk:
                location = str(self._log.get_directory().parent)
                remedy = disk_remedy
            raise SolverError(
                f"PETSc cannot {verb} a checkpoint in {location}: "
                f"{get_error_cause(error).rstrip('.')}. {remedy}."
            ) from None

    def begin_forward(self, stepper: Stepper) -> None:
        """Create the TSTrajectory, and save the initial state."""
        time_grid = self._problem.time_grid
        directory = None
        if self._is_on_disk and "keep_files" in self._options:
            directory = make_persistent_path(self._log.get_directory().parent)
        elif self._is_on_disk:
            directory = self._log.get_directory().path / "trajectory"
        options = {**self._options, "monitor": self._config.monitor}
        stepper.configure()
        with self._translate_errors("write", WRITE_REMEDY):
            self._trajectory = TsTrajectory(stepper, options, time_grid.step_count, directory)
            self._trajectory.save_state(
                0, time_grid.sign * time_grid.outputs.item(0), is_last=False
            )

    def get_stored_bytes(self) -> int:
        """Return zero, since PETSc does not report its memory."""
        return 0

    def save_step(
        self,
        index: int,
        record: StepRecord,
        solver: StageSolver,
        slopes: Tensor | None,
        *,
        is_last: bool,
    ) -> None:
        """Pass the step to the TSTrajectory."""
        self._log.add_graph_checksum(record, solver.tapes)
        self._needs_gradient |= any(tape is not None for tape in solver.tapes)
        end_time = self._problem.time_grid.sign * record.interval.end
        with self._translate_errors("write", WRITE_REMEDY):
            self._trajectory.save_state(index + 1, end_time, is_last=is_last)
        if is_last and self._needs_gradient:
            self._update_stats(len(solver.stepper.stages))
        elif is_last:
            self._log.records.clear()
            self._problem.stats.checkpointing = "none"

    def _update_stats(self, stage_count: int) -> None:
        """Report the upper bounds that the options set, in place of PETSc's actual usage."""
        options = self._options
        package = self._config.required_package
        step_count = len(self._log.records)
        mode = package or ("stride" if "stride" in options else options["type"])
        ram_count = 0 if mode == "basic" else min(step_count, options.get("stride", step_count))
        ram_count = min(ram_count, options.get("max_cps_ram", step_count))
        if "solution_only" in options:
            vectors_per_checkpoint = 1
        else:
            vectors_per_checkpoint = stage_count + 1 if mode == "revolve" else stage_count
        vector_count = ram_count * vectors_per_checkpoint
        vector_count = min(vector_count, options.get("max_units_ram", vector_count))

        stats = self._problem.stats
        stats.checkpointing = f"PETSc {mode}"
        stats.peak_checkpoints = step_count
        if package:
            stats.peak_checkpoints = ram_count + options.get("max_cps_disk", 0)
        stats.peak_bytes = self._log.budget.get_vector_bytes(vector_count, 0)

    def begin_backward(self, stepper: Stepper, *, retain_graph: bool) -> None:
        """Start the pass."""
        self._recomputation = Recomputation(self._problem, stepper)

    def load_step(self, index: int) -> StepTape:
        """Let PETSc restore the step, which calls back around each step that it recomputes."""
        recomputation = self._recomputation
        records = self._log.records
        current_index = index
        tape = None

        def begin_step(step_index: int) -> None:
            nonlocal current_index
            current_index = step_index
            recomputation.resume(records[step_index].snapshot_before_first)
            recomputation.begin_step(records[step_index], needs_tape=step_index == index)

        def finish_step() -> None:
            nonlocal tape
            self._stepper.finish_step()
            needs_tape = current_index == index
            tape = recomputation.finish_step(records[current_index], needs_tape=needs_tape)

        # The basic type with states only restores the step's start. The others restore its stages.
        is_state_only = self._options["type"] == "basic" and "solution_only" in self._options
        with self._translate_errors("read", READ_REMEDY):
            self._trajectory.restore_state(
                index if is_state_only else index + 1, begin_step, finish_step
            )
        if tape is None:
            recomputation.resume(records[index].snapshot_before_first)
            if is_state_only:
                tape = recomputation.run_step(records[index], needs_tape=True)
            else:
                tape = recomputation.evaluate_stored_stages(records[index], has_stored_slopes=False)
        assert tape is not None
        return tape

    def clear(self) -> None:
        """Destroy the stepper and its TSTrajectory."""
        self._destroy()
