"""Checks for installation errors that would otherwise crash the process or go undetected."""

import ctypes
import os
import sys
from functools import cache
from typing import Any

import numpy as np
import torch

from pnode._core.mpi.launcher import is_worker
from pnode._core.mpi.process import INSTALL_HELP, get_mpi, is_mpi4py_running

# Substrings of the loader's error when libstdc++ is too old.
_LIBSTDCXX_ERROR_MARKERS = ("GLIBCXX_", "CXXABI_", "symbol: _ZNSt")


def load_petsc() -> Any:
    """Load petsc4py's extension module without initializing PETSc or MPI.

    Raises:
        ModuleNotFoundError: petsc4py is not installed.
        ImportError: A shared library that petsc4py needs cannot be loaded.
    """
    try:
        import petsc4py.lib

        return petsc4py.lib.ImportPETSc()
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "petsc4py":
            raise ModuleNotFoundError(
                f"pnode needs petsc4py, which {sys.executable} does not have. Run `conda install "
                "-c conda-forge petsc4py 'petsc=*=real*'`, or `pip install petsc4py`, which "
                f"compiles PETSc. {INSTALL_HELP}",
                name="petsc4py",
            ) from error
        remedy = "Make its PETSc and MPI available (`module load` on a cluster), or reinstall it."
        if any(marker in str(error) for marker in _LIBSTDCXX_ERROR_MARKERS):
            remedy = (
                "An older C++ library was loaded first, as pip's torch does in a conda "
                "environment. Start Python with LD_PRELOAD=$CONDA_PREFIX/lib/libstdc++.so.6."
            )
        raise ImportError(
            f"petsc4py cannot load PETSc: {error}. {remedy} {INSTALL_HELP}"
        ) from error


def check_scalar_type(scalar_type: type[np.generic]) -> None:
    """Raise a `RuntimeError` unless `scalar_type`, the type of a PetscScalar, is float64."""
    if scalar_type is not np.float64:
        raise RuntimeError(
            f"This PETSc computes in {np.dtype(scalar_type)}. pnode needs a real, double-precision "
            "build, which supports states of every dtype. Run `conda install -c conda-forge "
            "'petsc=*=real*'`, or rebuild PETSc and petsc4py without --with-scalar-type and "
            f"--with-precision. {INSTALL_HELP}"
        )


@cache
def check_same_mpi(petsc_file: str, mpi4py_file: str) -> None:
    """Check that PETSc and mpi4py are linked to the same MPI library.

    Passing a communicator of one library to another crashes the process, even if both are builds
    of the same MPI implementation.

    Args:
        petsc_file: The path of the `petsc4py.PETSc` extension module.
        mpi4py_file: The path of the `mpi4py.MPI` extension module.

    Raises:
        RuntimeError: PETSc has no MPI library, or a different one.
    """
    petsc_mpi = _find_mpi_library(petsc_file)
    mpi4py_mpi = _find_mpi_library(mpi4py_file)
    if petsc_mpi is None:
        raise RuntimeError(
            "This PETSc was built without MPI, so it cannot run in a script that uses mpi4py. "
            f"Install an MPI, and rebuild PETSc and petsc4py with its mpicc on PATH. {INSTALL_HELP}"
        )
    if petsc_mpi != mpi4py_mpi:
        raise RuntimeError(
            f"PETSc and mpi4py use different MPI libraries: {petsc_mpi} and {mpi4py_mpi}. With "
            "the mpicc of PETSc's MPI on PATH, run `pip install --force-reinstall --no-cache-dir "
            "--no-binary mpi4py mpi4py`. With conda, install both from conda-forge. "
            f"{INSTALL_HELP}"
        )


def _find_mpi_library(extension_file: str) -> str | None:
    """Return the path of the MPI library that an extension module is linked to, if any."""
    # A profiler may interpose MPI_Init, but not PMPI_Init.
    function = getattr(ctypes.CDLL(extension_file), "PMPI_Init", None)
    if function is None:
        return None
    info = (ctypes.c_char_p * 4)()  # A Dl_info, whose first field is the file's name.
    ctypes.CDLL("libdl.so.2" if sys.platform == "linux" else None).dladdr(function, info)
    return os.path.realpath(os.fsdecode(info[0] or extension_file))


def check_launcher(*, has_comm: bool) -> None:
    """Check that the launcher belongs to mpi4py's MPI implementation.

    Under the launcher of another implementation, each process is a separate job of one rank.

    Args:
        has_comm: Whether the script has passed a communicator to pnode.

    Raises:
        RuntimeError: The launcher started several processes, but MPI_COMM_WORLD has size 1.
    """
    if "mpi4py.MPI" not in sys.modules:
        return
    name = _find_size_variable(has_comm=has_comm)
    if name is None or not is_mpi4py_running() or get_mpi().COMM_WORLD.size > 1:
        return
    if "TORCHELASTIC_RUN_ID" in os.environ or is_worker():
        return
    remedy = "Use the mpiexec of"
    if name == "SLURM_STEP_NUM_TASKS":
        remedy = "Pass srun the --mpi= plugin (see `srun --mpi=list`), or use the mpiexec, of"
    raise RuntimeError(
        f"The launcher started {os.environ[name]} processes ({name}), but each is an MPI job of "
        f"one rank. {remedy} mpi4py's MPI, which is {get_mpi().get_vendor()[0]} in "
        f"{_find_mpi_library(get_mpi().__file__)}. If a Python wrapper starts the script, import "
        f"mpi4py before the first solve. For separate jobs, unset {name}. {INSTALL_HELP}"
    )


def _find_size_variable(*, has_comm: bool) -> str | None:
    """Return the name of the variable by which the launcher reports several processes, if any."""
    names = [name for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE") if name in os.environ]
    # srun also starts mpiexec, an interactive shell, and torch.distributed jobs in which only a
    # library imports mpi4py.
    if not names and "SLURM_STEP_NUM_TASKS" in os.environ and "SLURM_PTY_PORT" not in os.environ:
        uses_torch = torch.distributed.is_available() and torch.distributed.is_initialized()
        if has_comm or not uses_torch:
            names.append("SLURM_STEP_NUM_TASKS")
    for name in names:
        if os.environ[name].isdecimal() and int(os.environ[name]) > 1:
            return name
    return None
