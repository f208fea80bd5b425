"""Process-wide MPI operations: importing mpi4py, waiting for a request, and aborting the job."""

import math
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from pnode._core.mpi.termination import (
    SIGNAL_STATUS_OFFSET,
    deliver_deferred_signal,
    remove_all_directories,
)

ABORT_TIMEOUT_SECONDS = 3.0  # How long a rank that has failed waits for the others.
INSTALL_HELP = "See docs/install.md in pnode's repository."

_SPIN_SECONDS = 1.0  # A wait polls without sleeping for this long, to keep the latency low.
_POLL_INTERVAL_SECONDS = 1e-3
_EXIT_STATUS_MODULUS = 256  # POSIX reports only the low byte of an exit status.


def get_mpi() -> Any:
    """Return the module `mpi4py.MPI`. Its first import initializes MPI.

    Raises:
        ImportError: mpi4py is not installed, or cannot load an MPI library.
    """
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # A wheel raises RuntimeError if it finds no MPI.
        raise ImportError(
            f"pnode needs mpi4py on several ranks, and cannot import it: {error}. Run `conda "
            "install -c conda-forge mpi4py`, or, with the mpicc of PETSc's MPI on PATH, `pip "
            f"install --force-reinstall --no-cache-dir --no-binary mpi4py mpi4py`. {INSTALL_HELP}"
        ) from error
    return MPI


def is_mpi4py_running() -> bool:
    """Return whether mpi4py is imported, and MPI is initialized and not finalized."""
    return (
        "mpi4py.MPI" in sys.modules and get_mpi().Is_initialized() and not get_mpi().Is_finalized()
    )


def wait_until(condition: Callable[[], bool], timeout: float = math.inf) -> bool:
    """Poll `condition` until it is true.

    Unlike `MPI_Wait`, this can time out, handles signals, and yields the core to other ranks.

    Args:
        condition: Usually the `Test` method of an MPI request.
        timeout: The maximum time to wait, in seconds.

    Returns:
        Whether `condition` became true before the timeout.
    """
    start_time = time.monotonic()
    deliver_deferred_signal()
    while not condition():
        deliver_deferred_signal()
        elapsed = time.monotonic() - start_time
        if elapsed > timeout:
            return False
        if elapsed > _SPIN_SECONDS:
            time.sleep(_POLL_INTERVAL_SECONDS)
        else:
            os.sched_yield()
    return True


def get_exit_status(error: BaseException) -> int:
    """Return the status with which Python exits if nothing catches `error`."""
    if isinstance(error, KeyboardInterrupt):
        return SIGNAL_STATUS_OFFSET + signal.SIGINT
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return (error.code or 0) % _EXIT_STATUS_MODULUS
    return 1


def abort_job(reason: str, exit_status: int = 1, delay: float = 0.2) -> NoReturn:
    """Remove this rank's checkpoint directories, print `reason`, and call `MPI_Abort`.

    Args:
        reason: A phrase that completes "rank 0 ...".
        exit_status: The exit status of the job.
        delay: The seconds to wait first, so that the launcher forwards the output of the ranks.
    """
    remove_all_directories()
    world = get_mpi().COMM_WORLD
    print(f"pnode: rank {world.rank} {reason}. Aborting the job.", file=sys.stderr, flush=True)
    sys.stdout.flush()
    time.sleep(delay)
    world.Abort(exit_status)
    time.sleep(ABORT_TIMEOUT_SECONDS)  # MPICH's MPI_Abort returns, and its launcher kills the rank.
    os._exit(exit_status)
