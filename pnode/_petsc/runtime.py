"""Initialization of PETSc, ctypes access to its C interface, and constructors of its objects."""

import ctypes
import os
import sys
import threading
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch

from pnode._core.communicator import SERIAL_COMMUNICATOR, Communicator
from pnode._core.layout import StateLayout
from pnode._core.mpi.communicator import MpiCommunicator
from pnode._core.mpi.launcher import configure_mpi_start, remove_connection_variables
from pnode._core.mpi.process import INSTALL_HELP, get_mpi, is_mpi4py_running
from pnode._core.mpi.shutdown import install_exit_handlers
from pnode._methods.catalog import BUILTIN_TABLEAUS
from pnode._methods.tableau import ButcherTableau
from pnode._petsc.command_line import format_arguments, insert_command_line, read_command_line
from pnode._petsc.finalization import install_finalize_callback
from pnode._petsc.installation import check_same_mpi, check_scalar_type, load_petsc
from pnode._petsc.option_values import MAX_INT32

# Functions that PETSc 3.26 renamed. A deprecated name exists only in the headers, not as a symbol.
_RENAMED_FUNCTIONS = {"KSPGMRESSetCGSRefinementType": "KSPOrthogonalizationSetCGSRefinementType"}

_is_started = False
_start_lock = threading.RLock()


@cache
def get_petsc() -> Any:
    """Return the `petsc4py.PETSc` module, initializing PETSc if necessary."""
    with _start_lock:
        if not _is_started:
            # Initialization is collective, and the other ranks of an MPI script may never solve.
            start_petsc(get_mpi().COMM_SELF if is_mpi4py_running() else None)
    return sys.modules["petsc4py.PETSc"]


def is_started() -> bool:
    """Return whether `start_petsc` has succeeded in this process."""
    return _is_started


def start_petsc(world: Any, rank_count: int = 1) -> None:
    """Initialize PETSc unless the script has done so, and apply the command line.

    Args:
        world: The mpi4py communicator to use as PETSC_COMM_WORLD, on which `-log_view` reports.
            With None, PETSc initializes MPI too.
        rank_count: The number of ranks that are known to make this call.

    Raises:
        ImportError: petsc4py is missing or cannot load PETSc.
        RuntimeError: The PETSc build is unsupported, or the options are invalid.
    """
    global _is_started
    with configure_mpi_start() if world is None else nullcontext():
        petsc = load_petsc()
        is_started_by_script = petsc.Sys.isInitialized()
        if not is_started_by_script:
            _initialize_petsc(petsc, world)
    check_scalar_type(petsc.ScalarType)
    if is_started_by_script:
        insert_command_line(petsc, rank_count)
    # Mark the option as used, or a build without CUDA would report it at exit.
    petsc.Options().hasName("device_select_cuda")
    _is_started = True
    remove_connection_variables(is_mpi_started=True)
    install_finalize_callback(petsc)
    install_exit_handlers()


def _initialize_petsc(petsc: Any, world: Any) -> None:
    """Call PetscInitialize with the PETSc options on the script's command line."""
    import petsc4py

    if world is not None:
        check_same_mpi(petsc.__file__, get_mpi().__file__)
    arguments = format_arguments(read_command_line())
    # By default a CUDA build would also allocate memory on a GPU that belongs to another rank.
    user_options = " ".join([*arguments, os.environ.get("PETSC_OPTIONS", "")])
    if torch.cuda.is_initialized() and "-device_select" not in user_options:
        arguments += ["-device_select_cuda", str(torch.cuda.current_device())]
    program_name = sys.argv[0].lstrip("-") or "python"
    try:
        # PETSc's signal handlers would turn SIGTERM or SIGPIPE into MPI_Abort.
        petsc4py.init([program_name, *arguments, "-no_signal_handler"], comm=world)
    except RuntimeError as error:
        raise RuntimeError(
            f"PETSc did not start with the options {' '.join(arguments) or 'in PETSC_OPTIONS'}. "
            "Its error message is above; check the files and values in those options."
        ) from error


def get_petsc_comm(communicator: Communicator) -> Any:
    """Return the `PETSc.Comm` of a communicator."""
    if not isinstance(communicator, MpiCommunicator):
        return get_petsc().COMM_SELF
    # The script may have imported mpi4py after PETSc's initialization.
    check_same_mpi(get_petsc().__file__, get_mpi().__file__)
    return get_petsc().Comm(communicator.comm)


@cache
def load_library() -> ctypes.PyDLL:
    """Return a ctypes handle that resolves the symbols of libpetsc."""
    # PETSc is not thread-safe, and PyDLL holds the GIL during a call.
    return ctypes.PyDLL(get_petsc().__file__)


@cache
def is_debug_build() -> bool:
    """Return whether PETSc has its debugging checks, which read the array of a SNES's Vecs."""
    return hasattr(load_library(), "petscstack")  # Only such a build tracks its call stack.


@cache
def get_int_type() -> Any:
    """Return the ctypes type of PetscInt, whose width depends on the build."""
    return np.ctypeslib.as_ctypes_type(get_petsc().IntType)


@cache
def get_c_function(name: str) -> Any:
    """Return PETSc's C function `name`, or its replacement if this version has renamed it."""
    library = load_library()
    if not hasattr(library, name):
        name = _RENAMED_FUNCTIONS.get(name, name)
    return getattr(library, name)


def call_petsc(function_name: str, *args: Any) -> None:
    """Call a C function of PETSc that petsc4py does not wrap.

    Args:
        function_name: The name of the function.
        *args: A float is passed as a PetscReal, an int as a PetscInt, a string as a C string, an
            array as a pointer to its data, and a petsc4py object as its handle. Other values are
            passed to ctypes unchanged.

    Raises:
        PETSc.Error: The function returned a nonzero error code.
    """
    error_code = get_c_function(function_name)(*map(_convert_argument, args))
    if error_code:
        raise get_petsc().Error(error_code)


def _convert_argument(argument: Any) -> Any:
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    if isinstance(argument, int):
        return get_int_type()(argument)
    if isinstance(argument, str):
        return argument.encode()
    if isinstance(argument, np.ndarray):
        return argument.ctypes
    return ctypes.c_void_p(argument.handle) if hasattr(argument, "handle") else argument


def get_error_cause(error: Exception) -> str:
    """Return the message of a `PETSc.Error` without the C traceback that precedes it."""
    return str(error).splitlines()[-1].removeprefix("[0] ")


def check_index_range(entry_count: int, description: str = "The state") -> None:
    """Check that a PetscInt can represent `entry_count`.

    Args:
        entry_count: The number of entries of a vector.
        description: The vector's name, as the subject of the error message.

    Raises:
        OverflowError: The count exceeds the largest PetscInt of this build.
    """
    if entry_count <= MAX_INT32:  # The common case does not initialize PETSc.
        return
    max_index = np.iinfo(get_petsc().IntType).max
    if entry_count > max_index:
        raise OverflowError(
            f"{description} has {entry_count:,} entries, but the largest index in this PETSc is "
            f"{max_index:,}. Use a PETSc built --with-64-bit-indices, or solve a smaller batch. "
            f"{INSTALL_HELP}"
        )


def create_vector(layout: StateLayout) -> Any:
    """Create a Vec whose local entries are this rank's flattened state."""
    check_index_range(layout.global_size)
    vec = get_petsc().Vec().create(get_petsc_comm(layout.communicator))
    vec.setSizes((layout.size, layout.global_size), bsize=1)
    vec.setType("standard")
    return vec


def create_matrix(
    mat_type: str,
    local_size: int,
    global_size: int,
    communicator: Communicator = SERIAL_COMMUNICATOR,
) -> Any:
    """Create a square Mat, which the caller must set up."""
    matrix = get_petsc().Mat().create(get_petsc_comm(communicator))
    # Without a pair of block sizes, petsc4py raises and catches an internal exception, and it
    # discards a KeyboardInterrupt that arrives at that time.
    matrix.setSizes(((local_size, global_size), (local_size, global_size)), bsize=(1, 1))
    matrix.setType(mat_type)
    return matrix


@cache
def register_tableau(tableau: ButcherTableau) -> None:
    """Register a tableau with TSRK under its name, once per process."""
    a = np.ascontiguousarray(tableau.a)
    b = np.ascontiguousarray(tableau.b)
    # PETSc computes the nodes from `a`. No interpolation coefficients are registered.
    call_petsc(
        "TSRKRegister", tableau.name, tableau.order, len(b), a, b, None, tableau.embedded, 0, None
    )


def create_rk_ts(rk_type: str, communicator: Communicator = SERIAL_COMMUNICATOR) -> Any:
    """Create a TS of type rk with a registered tableau, which may be one of pnode's."""
    for tableau in BUILTIN_TABLEAUS:
        register_tableau(tableau)
    ts = get_petsc().TS().create(get_petsc_comm(communicator))
    ts.setType("rk")
    ts.setRKType(rk_type)
    return ts


@cache
def read_rk_tableau(rk_type: str) -> ButcherTableau | None:
    """Return the coefficients that TSRK uses for `rk_type`, or None for an unknown name."""
    try:
        ts = create_rk_ts(rk_type)
    except get_petsc().Error:
        return None
    order = get_int_type()()
    call_petsc("TSRKGetOrder", ts, ctypes.byref(order))
    stage_count = get_int_type()()
    a, b, embedded = (ctypes.POINTER(ctypes.c_double)() for _ in range(3))
    call_petsc(
        "TSRKGetTableau",
        ts,
        ctypes.byref(stage_count),
        ctypes.byref(a),
        ctypes.byref(b),
        None,  # Nodes.
        ctypes.byref(embedded),
        None,  # Interpolation order.
        None,  # Interpolation coefficients.
        None,  # FSAL flag.
    )
    ts.destroy()
    s = stage_count.value
    return ButcherTableau(
        rk_type,
        order.value,
        np.array(a[: s * s]).reshape(s, s),
        np.array(b[:s]),
        np.array(embedded[:s]) if embedded else None,
    )
