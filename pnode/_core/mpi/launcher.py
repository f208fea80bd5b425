"""Detection of MPI launchers, and the environment in which MPI is initialized.

A rank's descendants inherit the launcher's variables, but only one process can connect as that
rank. A shell or a profiler between the launcher and the script is a wrapper, which does not use the
connection. A Python process may need the connection itself, so its descendants do not use it. They
are workers, and initialize MPI as singletons, that is, as jobs of one rank.
"""

import multiprocessing
import os
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# The variables that launchers set for each process that they start.
_RANK_VARIABLES = (
    "PMI_RANK",  # MPICH
    "PMI_ID",
    "PMIX_RANK",  # Open MPI
    "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_RANK",  # MVAPICH
    "PALS_RANKID",  # Cray PALS
    "ALPS_APP_PE",  # Cray ALPS
    "SLURM_STEP_ID",  # srun
    "SLURM_STEP_NUM_TASKS",
)
_CONNECTION_PREFIXES = ("PMI_FD", "PMI_PORT", "PMIX_NAMESPACE", "PMIX_SERVER_URI")
_LAUNCHER_PREFIXES = ("PMI_", "PMIX_", "OMPI_", "PRTE_", "MV2_", "PALS_", "ALPS_", "SLURM_")
_LAUNCHER_PROGRAMS = ("hydra", "mpiexec", "mpirun", "prte", "orte", "slurmstepd")
# By default UCX, libfabric and Open MPI listen on every network interface, even for one rank.
_SINGLETON_SETTINGS = {
    "UCX_TLS": "self,sm",
    "FI_PROVIDER": "shm",
    "OMPI_MCA_btl": "self",
    "OMPI_MCA_ess_singleton_isolated": "1",  # Open MPI 4 would start a daemon.
}


def is_launched() -> bool:
    """Return whether a launcher started this process or one of its ancestors."""
    return any(name in os.environ for name in (*_RANK_VARIABLES, "PMI_FD", "PMI_PORT"))


def is_worker() -> bool:
    """Return whether this process is certainly not a rank, even if it has a rank's variables."""
    if multiprocessing.parent_process() is not None:
        return True
    # A spawned worker imports the script's main module before it has a parent_process().
    if any(argument.startswith("from multiprocessing.") for argument in sys.orig_argv):
        return True
    return any(
        "TORCHELASTIC_RUN_ID" in os.environ or _has_loaded_mpi(ancestor)
        for ancestor in _find_python_ancestors()
    )


def _find_python_ancestors() -> list[psutil.Process]:
    """Return the Python processes between the launcher and this one."""
    if not is_launched():
        return []
    ancestors = []
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if parent.name().startswith(_LAUNCHER_PROGRAMS) or not _has_same_rank(parent):
                break
            ancestors.append(parent)
    with suppress(psutil.Error):  # A background job of a shell that has exited has only this link.
        group_leader = psutil.Process(os.getpgrp())
        if group_leader.pid != os.getpid() and _has_same_rank(group_leader):
            ancestors.append(group_leader)
    return [ancestor for ancestor in ancestors if _is_python(ancestor)]


def _has_same_rank(process: psutil.Process) -> bool:
    environment = process.environ()
    return all(environment.get(name) == os.environ.get(name) for name in _RANK_VARIABLES)


def _is_python(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return Path(process.exe()).name.startswith("python")
    return False


def _has_loaded_mpi(process: psutil.Process) -> bool:
    """Return whether `process` has mapped the extension module of mpi4py or petsc4py."""
    with suppress(OSError):
        mappings = Path(f"/proc/{process.pid}/maps").read_bytes()
        return b"/mpi4py/MPI." in mappings or b"/petsc4py/lib/" in mappings
    return False


def _has_closed_connection() -> bool:
    """Return whether `PMI_FD` is set to a descriptor that is not an open socket."""
    descriptor = os.environ.get("PMI_FD", "")
    try:
        return descriptor.isdecimal() and not stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode)
    except OSError:
        return True


def remove_connection_variables(*, is_mpi_started: bool) -> None:
    """Unset the launcher's address once neither this process nor a descendant can use it.

    A worker that imports mpi4py then starts as a singleton. With the variables set, it would crash
    in `MPI_Init`.

    Args:
        is_mpi_started: Whether this process has initialized MPI.
    """
    if is_launched() and (is_mpi_started or is_worker()):
        for name in [name for name in os.environ if name.startswith(_CONNECTION_PREFIXES)]:
            del os.environ[name]


@contextmanager
def configure_mpi_start() -> Iterator[None]:
    """Set the environment in which pnode loads and starts MPI, and restore it afterwards."""
    defaults = {"UCX_DEBUG_SIGNO": "0"}  # UCX would install a handler that swallows SIGHUP.
    hidden_names: list[str] = []
    if not is_launched():
        defaults |= _SINGLETON_SETTINGS
    elif _has_closed_connection() or is_worker() or _find_python_ancestors():
        defaults |= _SINGLETON_SETTINGS
        hidden_names = [name for name in os.environ if name.startswith(_LAUNCHER_PREFIXES)]
    changes: dict[str, str | None] = dict.fromkeys(hidden_names)
    changes |= {
        name: defaults[name] for name in defaults if name in hidden_names or name not in os.environ
    }
    previous = {name: os.environ.get(name) for name in changes}
    try:
        _update_environment(changes)
        yield
    finally:
        _update_environment(previous)


def _update_environment(changes: Mapping[str, str | None]) -> None:
    """Set each variable to its value, or unset it if the value is None."""
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
