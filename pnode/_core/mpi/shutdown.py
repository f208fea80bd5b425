"""The end of a script: the ranks exit together, or the job is aborted with the script's status."""

import atexit
import os
import sys
import threading
from typing import Any, NoReturn

from pnode._core.mpi.process import (
    ABORT_TIMEOUT_SECONDS,
    abort_job,
    get_exit_status,
    get_mpi,
    is_mpi4py_running,
)
from pnode._core.mpi.registry import close_communicators, has_world_communicator

_CREATE_GROUP_TAG = 28_270  # Any value that the script's own MPI_Comm_create_group does not use.
_EXCEPTION_STATUS = 1  # Python's exit status after an uncaught exception.
_OUTPUT_DELAY_SECONDS = 1.0  # The time for the launcher to forward the other ranks' tracebacks.

_inherits_mpi = False  # Whether this is a fork of a process that had initialized MPI.


def install_exit_handlers() -> None:
    """Register the exit handler, and wrap `sys.exit` if an MPI launcher started this process.

    The handler must run before PETSc's, which blocks until every rank exits. Handlers run in
    reverse order of registration, so call this again after PETSc is initialized.
    """
    atexit.unregister(_finalize_at_exit)
    atexit.register(_finalize_at_exit)
    if os.environ.keys() & {"PMI_RANK", "PMIX_RANK"}:
        sys.exit = _exit_with_recorded_status


class _RecordedExit(SystemExit):
    """A `SystemExit` that records its status if nothing catches it.

    Python does not pass the exit status to `atexit` handlers. But it reads the `code` of an
    uncaught `SystemExit` with no Python frame on the stack, which identifies that read.
    """

    uncaught: SystemExit | None = None

    def __getattribute__(self, name: str) -> Any:
        if name == "code" and sys._getframe().f_back is None:
            _RecordedExit.uncaught = SystemExit(*self.args)
        return super().__getattribute__(name)


def _exit_with_recorded_status(status: object = None, /) -> NoReturn:
    """Exit like `sys.exit`, and make an error status visible to the exit handler."""
    if status:
        raise _RecordedExit(status)
    raise SystemExit(status)


def _is_mpi_in_use() -> bool:
    """Return whether mpi4py is running, or PETSc is running on several ranks."""
    if "mpi4py.MPI" in sys.modules:
        return is_mpi4py_running()
    petsc = sys.modules.get("petsc4py.PETSc")
    return petsc is not None and petsc.Sys.isInitialized() and petsc.COMM_WORLD.size > 1


def _get_uncaught_exception() -> BaseException | None:
    """Return the exception that is ending the script, if there is one."""
    if sys.flags.interactive or hasattr(sys, "ps1"):
        return None  # An interactive session continues after it sets sys.last_value.
    return _RecordedExit.uncaught or getattr(sys, "last_value", None)


def _finalize_at_exit() -> None:
    """Close the communicators together with the other ranks."""
    if _inherits_mpi or not _is_mpi_in_use():
        return
    error = _get_uncaught_exception()
    exit_status = 0 if error is None else get_exit_status(error)
    if exit_status == 0 or get_mpi().COMM_WORLD.size == 1:
        close_communicators()
    else:
        _finalize_after_error(f"has stopped with {type(error).__name__}", exit_status)


def _finalize_after_error(reason: str, exit_status: int) -> None:
    """Return if every rank ends within `ABORT_TIMEOUT_SECONDS`. Otherwise abort the job."""
    message = f"{reason}, and not every rank has ended within {ABORT_TIMEOUT_SECONDS:g} seconds"
    abort_timer = threading.Timer(ABORT_TIMEOUT_SECONDS, abort_job, (message, exit_status))
    abort_timer.start()
    synchronizes_all_ranks = has_world_communicator()
    has_any_exception = close_communicators(has_exception=exit_status == _EXCEPTION_STATUS)
    if not synchronizes_all_ranks:
        # Unlike a barrier on COMM_WORLD, this cannot match a call that the script has pending.
        world = get_mpi().COMM_WORLD
        world.Create_group(world.group, _CREATE_GROUP_TAG).Free()
    abort_timer.cancel()
    abort_timer.join()
    if has_any_exception and exit_status != _EXCEPTION_STATUS:
        # This rank's exit raised an exception on the others. Without an abort, the launcher would
        # combine their status of 1 with the script's status.
        abort_job(reason, exit_status, delay=_OUTPUT_DELAY_SECONDS)


def _record_fork() -> None:
    global _inherits_mpi
    _inherits_mpi = _is_mpi_in_use()


os.register_at_fork(after_in_child=_record_fork)
