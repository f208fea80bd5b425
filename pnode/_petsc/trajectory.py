"""PETSc's checkpointing (TSTrajectory), adapted to a loop of single steps."""

import ctypes
import math
import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pnode._core.results import SolverError
from pnode._petsc.runtime import call_petsc, get_petsc
from pnode._petsc.ts import Stepper

_INITIAL_STACK_SIZE = 1024  # For an unknown step count. PETSc doubles the stack when it is full.
_MAX_DIRECTORY_BYTES = 850  # PETSc appends file names in a buffer of fixed size.


def has_package(name: str) -> bool:
    """Return whether PETSc was built with an external package, such as "revolve" or "cams"."""
    return bool(get_petsc().Sys.hasExternalPackage(name))


def make_persistent_path(parent: Path) -> Path:
    """Create `parent`, and return an unused name in it for `-ts_trajectory_keep_files`.

    Raises:
        SolverError: `parent` cannot be created.
    """
    try:
        parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SolverError(
            f"Cannot create a directory for checkpoints in {parent}: {error.strerror}. Set another "
            "one with -ts_trajectory_dirname."
        ) from None
    return parent.absolute() / f"TS-data-{uuid.uuid4().hex[:12]}"


def is_valid_directory_name(path: Path) -> bool:
    """Return whether TSTrajectory interprets `path` literally.

    PETSc uses the name as a format string, expands variables in it, splits it at a colon or a
    comma, and treats ".gz" as a request for compression.
    """
    name = os.fsencode(path)
    has_special_syntax = bool(set(name) & set(b"%$:,")) or b".gz" in name
    return len(name) < _MAX_DIRECTORY_BYTES and not has_special_syntax


class TsTrajectory:
    """A TSTrajectory for one forward pass and one backward pass.

    Args:
        stepper: A stepper that nothing else uses. Destroying it destroys the trajectory.
        options: The `-ts_trajectory_*` options, by name without that prefix.
        step_count: The number of steps, or None if it is unknown.
        directory: Where to write checkpoint files, or None if all are in memory. PETSc creates
            the directory, and removes it with all its contents when the trajectory is destroyed,
            unless the option `keep_files` is set.
    """

    def __init__(
        self,
        stepper: Stepper,
        options: Mapping[str, Any],
        step_count: int | None,
        directory: Path | None,
    ) -> None:
        self._stepper = stepper
        self._ts = stepper.ts
        # The last step is still in the TS when the backward pass begins. Unless it completes a
        # stride, PETSc would push it on the stack anyway, restore it instead of the previous step,
        # and overrun the stack. So it is never passed to a strided trajectory.
        self._first_skipped_index = math.inf
        if step_count is not None and "stride" in options:
            self._first_skipped_index = step_count - 1 if "solution_only" in options else step_count
        _ = stepper.adjoint  # Set up the adjoint first, because that removes any trajectory.
        self._ts.setMaxSteps(step_count or _INITIAL_STACK_SIZE)
        self._ts.setSaveTrajectory()
        self._handle = ctypes.c_void_p()
        call_petsc("TSGetTrajectory", self._ts, ctypes.byref(self._handle))
        for name, value in {"solution_only": False, "use_history": False, **options}.items():
            call_petsc(
                "PetscOptionsSetValue", stepper.database, f"-ts_trajectory_{name}", str(value)
            )
        call_petsc("PetscObjectSetOptions", self._handle, stepper.database)
        call_petsc("PetscObjectSetOptionsPrefix", self._handle, None)
        call_petsc("TSTrajectorySetFromOptions", self._handle, self._ts)
        if directory is not None:
            call_petsc("TSTrajectorySetDirname", self._handle, os.fsencode(directory))
        call_petsc("TSTrajectorySetUp", self._handle, self._ts)

    def save_state(self, state_index: int, t: float, *, is_last: bool) -> None:
        """Pass the stepper's state and stage values to TSTrajectorySet, which may store them.

        Args:
            state_index: The number of steps taken so far.
            t: The time of the state.
            is_last: Whether this is the final state.
        """
        if state_index >= self._first_skipped_index:
            return
        reasons = get_petsc().TS.ConvergedReason
        self._ts.setConvergedReason(
            reasons.CONVERGED_ITS if is_last else reasons.CONVERGED_ITERATING
        )
        self._ts.setStepNumber(state_index)
        state = self._ts.getSolution()
        state.stateIncrease()
        call_petsc("TSTrajectorySet", self._handle, self._ts, state_index, t, state)

    def restore_state(
        self, state_index: int, before_step: Callable[[int], None], after_step: Callable[[], None]
    ) -> None:
        """Restore a state and its stage values into the stepper, recomputing steps if necessary.

        Args:
            state_index: The index under which the state was saved.
            before_step: Called with the step index before each step that PETSc recomputes.
            after_step: Called after each such step.
        """
        # The memory type restores nothing while the converged reason of the last step is set.
        self._ts.setConvergedReason(get_petsc().TS.ConvergedReason.CONVERGED_ITERATING)
        self._ts.monitorCancel()
        error_handler = self._stepper.error_handler
        self._ts.setMonitor(
            error_handler.wrap_callback(lambda ts, step_index, *_: before_step(step_index))
        )
        self._ts.setPostStep(error_handler.wrap_callback(lambda _: after_step()))
        time_output = ctypes.byref(ctypes.c_double())
        try:
            error_handler.run(
                call_petsc, "TSTrajectoryGet", self._handle, self._ts, state_index, time_output
            )
        finally:
            self._ts.monitorCancel()
            self._ts.setPostStep(None)
