"""Transfer of the script's command line to PETSc's global options database."""

import ctypes
import re
import sys
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from pnode._core.results import warn_user

# An option's name without the dash, and its value. A flag has the value None.
type OptionPair = tuple[str, str | None]

# Only PetscInitialize reads these options.
_INITIALIZATION_OPTIONS = re.compile(
    r"(info|malloc|on_error|device|debug|debugger|omp|blas|start_in|stop_for)(_|$)"
    r"|log_(?!view$)|(memory_view|objects_dump|fp_trap|no_signal_handler|skip_petscrc)$"
    r"|options_monitor|use_gpu_aware_mpi"
)
# Options of a solver object, with or without an options prefix.
_SOLVER_OPTIONS = re.compile(r"(^|_)(ts|snes|ksp|pc|sub|mg)_")


def parse_option_pairs(arguments: Iterable[str]) -> list[OptionPair]:
    """Return the `-name value` and `-flag` entries of a command line."""
    pairs: list[OptionPair] = []
    # The sentinel makes a name in the last position a flag.
    for argument, next_argument in pairwise([*arguments, "-end"]):
        if _is_option_name(argument):
            is_flag = _is_option_name(next_argument) or next_argument.startswith("--")
            pairs.append((argument[1:], None if is_flag else next_argument))
    return pairs


def _is_option_name(argument: str) -> bool:
    return argument[:1] == "-" and argument[1:2].isalpha() and " " not in argument


def read_command_line() -> list[OptionPair]:
    """Return the entries of `sys.argv` that are PETSc options.

    Names without an underscore count as the script's flags, except `-help` and `-info`. PETSc
    would report each of the script's flags at exit as a possible misspelling.
    """
    pairs = parse_option_pairs(sys.argv[1:])
    return [(name, value) for name, value in pairs if "_" in name or name in ("help", "info")]


def format_arguments(pairs: Iterable[OptionPair]) -> list[str]:
    """Convert options to command-line arguments."""
    return [argument for name, value in pairs for argument in (f"-{name}", value) if argument]


def format_options(pairs: Iterable[OptionPair]) -> str:
    """Format options for an error message."""
    return " ".join(f"-{name} {value or ''}" for name, value in pairs)


def insert_command_line(petsc: Any, rank_count: int) -> None:
    """Apply the command line to a PETSc that the script has already initialized.

    By default, petsc4py initializes PETSc without the command line.

    Args:
        petsc: The `petsc4py.PETSc` module.
        rank_count: The number of ranks that are known to make this call.

    Raises:
        RuntimeError: PETSc cannot parse the options, or cannot read an `-options_file`.
    """
    library = ctypes.PyDLL(petsc.__file__)
    database = petsc.Options()
    initial_pairs = _get_initial_options(library)
    had_log_view = database.hasName("log_view")
    pairs = read_command_line()
    if initial_pairs and set(pairs) <= set(initial_pairs):
        # The script called petsc4py.init(sys.argv), which has applied the process-wide options.
        pairs = [(name, value) for name, value in pairs if _SOLVER_OPTIONS.search(name)]
    previous_names = set(database.getAll())
    arguments = format_arguments(pairs)
    quoted_arguments = (f'"{argument}"' if " " in argument else argument for argument in arguments)
    try:
        # Unlike setValue, insertString expands -options_file and -prefix_push.
        database.insertString(" ".join(quoted_arguments))
    except petsc.Error as error:
        raise RuntimeError(
            f"PETSc cannot read the options {' '.join(arguments)}. Check the files that they name."
        ) from error
    for name in sorted(database.getAll().keys() - previous_names):
        if _INITIALIZATION_OPTIONS.match(name):
            _discard_option(database, name, "PETSc reads this option only during initialization")
    if database.hasName("log_view") and not had_log_view:
        if rank_count < petsc.COMM_WORLD.size:
            reason = "this option needs every rank, but the first solve's comm= does not have all"
            _discard_option(database, "log_view", reason)
        else:
            _begin_logging(library, database.getString("log_view", ""))


def _get_initial_options(library: ctypes.PyDLL) -> list[OptionPair]:
    """Return the options in the arguments of PetscInitialize."""
    argc = ctypes.c_int()
    argv = ctypes.POINTER(ctypes.c_char_p)()
    library.PetscGetArgs(ctypes.byref(argc), ctypes.byref(argv))
    return parse_option_pairs(argv[index].decode() for index in range(1, argc.value))


def _discard_option(database: Any, name: str, reason: str) -> None:
    database.delValue(name)
    warn_user(
        f"-{name} has no effect: the script initialized PETSc without the command line, and "
        f"{reason}. Put it in PETSC_OPTIONS, or call petsc4py.init(sys.argv) before importing "
        "PETSc."
    )


def _begin_logging(library: ctypes.PyDLL, viewers: str) -> None:
    """Start the log handler that each viewer's format needs, as PetscInitialize would have."""
    for viewer in viewers.split(","):
        if re.search(r":ascii_(xml|flamegraph)", viewer, re.IGNORECASE):
            library.PetscLogNestedBegin()
        else:
            library.PetscLogDefaultBegin()
