"""PETSc's options for the nonlinear and linear solvers of an implicit method."""

import ctypes
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from pnode._core.results import warn_user
from pnode._petsc.command_line import OptionPair, format_options
from pnode._petsc.option_values import MAX_INT32, parse_flag, parse_limit
from pnode._petsc.runtime import call_petsc, get_error_cause, get_petsc, load_library

type OptionPairs = tuple[OptionPair, ...]

_FACTORIZATION_PACKAGES = (
    "cholmod",
    "klu",
    "mkl",
    "mumps",
    "pastix",
    "strumpack",
    "superlu",
    "umfpack",
)
# The other `-mat_*` options are for the script's own matrices.
_PC_PREFIXES = (
    *("pc_", "sub_", "mg_", "fieldsplit_", "redundant_", "redistribute_", "telescope_"),
    *(f"mat_{package}_" for package in _FACTORIZATION_PACKAGES),
)
SOLVER_PREFIXES = ("snes_", "ksp_", *_PC_PREFIXES)
MONITOR_PREFIXES = ("ksp_monitor", "ksp_converged_reason", "ksp_view")
_FORWARDED_SNES_PREFIXES = (
    "snes_monitor",
    "snes_converged_reason",
    "snes_view",
    "snes_linesearch_",
    "snes_ksp_ew",
)
_IGNORED_SNES_PREFIXES = ("snes_lag_jacobian", "snes_max_linear_solve_fail")
# The value of `linear_solver` that each of these flags selects.
_LINEAR_SOLVER_FLAGS = {"snes_mf": "gmres", "snes_fd": "dense", "snes_fd_color": "auto"}


@dataclass(frozen=True)
class SolverOptions:
    """The SNES, KSP and PC options of one solve.

    Attributes:
        snes_options: The options to forward to the SNES and its KSP.
        pc_options: The options to forward to the PC of an assembled matrix.
        pc_type: The value of `-pc_type`.
        linear_solver: The `linear_solver` that `-snes_mf`, `-snes_fd` or `-snes_fd_color` selects.
        tolerance: The minimum of `-snes_rtol`, `-snes_stol` and `-snes_atol`.
        max_iterations: The value of `-snes_max_it`.
        preconditioner_lag: The value of `-snes_lag_preconditioner`: the number of linear solves
            that a preconditioner serves, or a negative number to keep the first one.
        lag_persists: The value of `-snes_lag_preconditioner_persists`.
        is_preonly: Whether the KSP only applies the preconditioner.
    """

    snes_options: OptionPairs = ()
    pc_options: OptionPairs = ()
    pc_type: str | None = None
    linear_solver: str | None = None
    tolerance: float = math.inf
    max_iterations: int | None = None
    preconditioner_lag: int | None = None
    lag_persists: bool = False
    is_preonly: bool = False


def parse_solver_options(options: Mapping[str, str | None], prefix: str) -> SolverOptions:
    """Validate the solver options, and group them by the object that reads them.

    Args:
        options: The options, by name without dash or prefix.
        prefix: The options prefix, for messages.

    Raises:
        ValueError: An option or its value is unsupported.
    """
    snes_options = []
    pc_options = []
    linear_solver = None
    tolerance = math.inf
    max_iterations = None
    preconditioner_lag = None
    for name, value in options.items():
        is_ksponly = name == "snes_type" and value == "ksponly"
        try:
            if name.startswith(_PC_PREFIXES):
                pc_options.append((name, value))
            elif name.startswith(("ksp_", *_FORWARDED_SNES_PREFIXES)):
                snes_options.append((name, value))
            elif name in _LINEAR_SOLVER_FLAGS:
                parse_flag(value or "")
                if linear_solver is not None:
                    warn_user(
                        f'-{prefix}{name} overrides an option for linear_solver="{linear_solver}".'
                    )
                linear_solver = _LINEAR_SOLVER_FLAGS[name]
            elif name in ("snes_mf_operator", "snes_lag_preconditioner_persists"):
                parse_flag(value or "")
            elif name in ("snes_rtol", "snes_stol", "snes_atol"):
                tolerance = min(tolerance, float(value or ""))
            elif name == "snes_max_it":
                max_iterations = int(min(parse_limit(value or ""), MAX_INT32))
            elif name == "snes_lag_preconditioner":
                preconditioner_lag = _parse_lag(value or "")
            elif name.startswith(_IGNORED_SNES_PREFIXES) or is_ksponly:
                warn_user(
                    f"-{prefix}{name} has no effect: Newton's method always runs to convergence, "
                    "and pnode decides when to update the Jacobian."
                )
            elif name == "snes_type":
                if value != "newtonls":
                    raise ValueError("the gradient needs a converged stage, so use newtonls")
            else:
                raise ValueError(f"the valid ones are {', '.join(_list_snes_options())}")
        except ValueError as error:
            raise ValueError(f"Cannot use -{prefix}{name} {value or ''}: {error}.") from None
    return SolverOptions(
        snes_options=tuple(snes_options),
        pc_options=tuple(pc_options),
        pc_type=options.get("pc_type"),
        linear_solver=linear_solver,
        tolerance=tolerance,
        max_iterations=max_iterations,
        preconditioner_lag=preconditioner_lag,
        lag_persists="snes_lag_preconditioner_persists" in options,
        is_preonly=options.get("ksp_type") in ("preonly", "none"),
    )


def _parse_lag(value: str) -> int:
    if value not in ("-1", "-2") and not (value.isdecimal() and int(value) > 0):
        raise ValueError("expected a positive integer, or -1 or -2 to build it only once")
    return int(value)


def _list_snes_options() -> list[str]:
    return [
        "snes_rtol",
        *(f"{name_prefix}*" for name_prefix in _FORWARDED_SNES_PREFIXES),
        *_LINEAR_SOLVER_FLAGS,
        "snes_mf_operator",
        "snes_type",
        "snes_max_it",
        "snes_lag_preconditioner",
        "snes_lag_preconditioner_persists",
    ]


@contextmanager
def override_options(
    options: Iterable[OptionPair],
    defaults: Iterable[OptionPair] = (),
    *,
    warn_if_unused: bool = False,
) -> Iterator[None]:
    """Temporarily replace PETSc's global options database.

    Unlike an object's private database, this also applies to objects that PETSc creates
    internally.

    Args:
        options: The only options that PETSc can read inside the context, apart from `defaults`.
        defaults: Values that apply unless `options` has the same name, and cause no warning.
        warn_if_unused: Whether to warn at exit about each option that PETSc did not read.

    Raises:
        ValueError: PETSc raised an error inside the context, and `options` is not empty.
    """
    options = list(options)
    database = ctypes.c_void_p()
    call_petsc("PetscOptionsCreate", ctypes.byref(database))
    # These bypass call_petsc. A KeyboardInterrupt can be raised on entry to any Python function,
    # and would leave a push without its pop.
    push_database = load_library().PetscOptionsPush
    pop_database = load_library().PetscOptionsPop
    try:
        push_database(database)
        for name, value in (*defaults, *options):
            call_petsc("PetscOptionsSetValue", database, f"-{name}", value)
        yield
        if warn_if_unused:
            _warn_about_unread_options(database, options)
    except get_petsc().Error as error:
        if not options:
            raise
        message = f"PETSc rejected {format_options(options)}: {get_error_cause(error)}"
        raise ValueError(message) from None
    finally:
        pop_database()
        call_petsc("PetscOptionsDestroy", ctypes.byref(database))


def _warn_about_unread_options(database: ctypes.c_void_p, options: Iterable[OptionPair]) -> None:
    for name, _ in options:
        is_used = ctypes.c_int()
        call_petsc("PetscOptionsUsed", database, name, ctypes.byref(is_used))
        if not is_used.value:
            warn_user(f"-{name} has no effect: PETSc did not read it.")
