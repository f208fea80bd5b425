"""Validation and routing of PETSc's `-ts_*` options.

Each option is parsed into a pnode setting, forwarded to PETSc, or rejected. A TS never reads the
global options database. It has a private database with only the forwarded options, so an option
such as `-snes_mf`, which would replace the adjoint's Jacobian, cannot affect it.
"""

import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pnode._core.results import format_unknown_name, warn_user
from pnode._methods.catalog import BUILTIN_TABLEAUS
from pnode._petsc.command_line import format_options, parse_option_pairs
from pnode._petsc.option_help import print_help_if_requested
from pnode._petsc.option_values import (
    drop_disabled,
    make_choice_parser,
    make_count_parser,
    parse_flag,
    parse_limit,
)
from pnode._petsc.runtime import get_error_cause, get_petsc, read_rk_tableau
from pnode._petsc.solver_options import (
    SOLVER_PREFIXES,
    OptionPairs,
    SolverOptions,
    parse_solver_options,
)

_PETSC_RK_TYPES = ("1fe", "2a", "2b", "3", "3bs", "4", "5f", "5dp", "5bs", "6vr", "7vr", "8vr")


def _parse_rk_type(value: str) -> str:
    if read_rk_tableau(value) is None:
        names = [*_PETSC_RK_TYPES, *(tableau.name for tableau in BUILTIN_TABLEAUS)]
        raise ValueError(f"the tableaus are {', '.join(names)}")
    return value


def _parse_clip(value: str) -> tuple[float, float]:
    if value.count(",") != 1:
        raise ValueError("expected two factors, as in 0.2,10")
    min_factor, max_factor = map(float, value.split(","))
    return min_factor, max_factor


def _parse_save_trajectory(value: str) -> bool:
    if not parse_flag(value):
        raise ValueError("a gradient needs the trajectory; use torch.no_grad() to store none")
    return True


def _parse_theta(value: str) -> float:
    if not 0 < float(value) <= 1:
        raise ValueError("expected a number in (0, 1]")
    return float(value)


def _check_max_snes_failures(value: str) -> None:
    if value not in ("-1", "unlimited"):
        warn_user(
            "-ts_max_snes_failures has no effect: an adaptive method always tries a smaller step."
        )


def _parse_directory(value: str) -> str:
    if not value:
        raise ValueError("expected a directory")
    return value


def _parse_file_template(value: str) -> str:
    # PETSc passes the template to snprintf with one integer, and expands variables in the result.
    if not re.fullmatch(r"[\w.+-]{0,50}%\d{0,2}d[\w.+-]{0,50}", value) or ".gz" in value:
        raise ValueError("expected a file name with one integer field, as in TS-%06d.bin")
    return value


def _check_use_dram(value: str) -> None:
    warn_user("-ts_trajectory_use_dram has no effect: checkpoints use the default allocator.")


# The options that pnode implements, and their parsers.
_PARSERS: dict[str, Callable[[str], Any]] = {
    "ts_type": make_choice_parser("rk", "euler", "beuler", "cn", "theta", "arkimex", "dirk"),
    "ts_arkimex_type": str.lower,
    "ts_arkimex_fully_implicit": parse_flag,
    "ts_dirk_type": str.lower,
    "ts_theta_theta": _parse_theta,
    "ts_theta_endpoint": parse_flag,
    "ts_rk_type": _parse_rk_type,
    "ts_time_step": float,
    "ts_rtol": float,
    "ts_atol": float,
    "ts_max_steps": parse_limit,
    "ts_adapt_type": make_choice_parser("none", "basic", "dsp"),
    "ts_adapt_dt_min": float,
    "ts_adapt_dt_max": float,
    "ts_adapt_safety": float,
    "ts_adapt_clip": _parse_clip,
    "ts_adapt_wnormtype": make_choice_parser("2", "infinity"),
    "ts_exact_final_time": make_choice_parser("matchstep"),
    "ts_save_trajectory": _parse_save_trajectory,
    "ts_trajectory_type": make_choice_parser(
        "memory", "basic", error_prefix="the types that can be read back are"
    ),
    "ts_trajectory_solution_only": parse_flag,
    "ts_trajectory_max_cps_ram": make_count_parser(0),
    "ts_trajectory_max_cps_disk": make_count_parser(0),
    "ts_trajectory_max_units_ram": make_count_parser(0),
    "ts_trajectory_max_units_disk": make_count_parser(0),
    "ts_trajectory_stride": make_count_parser(1),
    "ts_trajectory_memory_type": make_choice_parser(
        "revolve", "cams", "petsc", error_prefix="expected one of"
    ),
    "ts_trajectory_revolve_online": parse_flag,
    "ts_trajectory_dirname": _parse_directory,
    "ts_trajectory_monitor": parse_flag,
    "ts_trajectory_save_stack": parse_flag,
    "ts_trajectory_file_template": _parse_file_template,
    "ts_trajectory_keep_files": parse_flag,
}
# The options of PETSc's tutorials that cause at most a warning.
_IGNORED_OPTIONS = {
    "ts_max_snes_failures": _check_max_snes_failures,
    "ts_trajectory_use_dram": _check_use_dram,
}
_ALIASES = {"ts_dt": "ts_time_step"}

# The options that PETSc reads: monitors, viewers and parameters of the step size controller.
_FORWARDED_OPTIONS = (
    "ts_view",
    "ts_view_solution",
    "ts_adjoint_view_solution",
    "ts_monitor",
    "ts_monitor_cancel",
    "ts_monitor_extreme",
    "ts_monitor_solution",
    "ts_monitor_solution_interval",
    "ts_monitor_wall_clock_time",
    "ts_adjoint_monitor",
    "ts_adapt_monitor",
    "ts_adapt_always_accept",
    "ts_adapt_reject_safety",
    "ts_adapt_dsp_filter",
    "ts_adapt_dsp_pid",
    "ts_adapt_dsp_kbeta",
    "ts_adapt_dsp_alpha",
)

# The reason for rejecting each option whose name starts with one of these strings.
_REJECTION_REASONS = {
    (
        "ts_max_time",
        "ts_init_time",
        "ts_time_span",
        "ts_eval_times",
        "ts_run_steps",
    ): "the argument t sets the interval and the outputs",
    (
        "ts_rk_multirate",
        "ts_rk_dtratio",
        "ts_use_splitrhsfunction",
    ): "multirate steps have no adjoint, so the gradient would be wrong",
    ("ts_adjoint_solve",): "backward() runs the adjoint",
    ("ts_fd_color",): "finite differences would make the gradient inexact",
    ("ts_rhs_jacobian_test",): "autograd gives the Jacobian; test f with torch.autograd.gradcheck",
    ("ts_adjoint_monitor_",): "use -ts_adjoint_monitor, or -ts_adjoint_view_solution",
}


@dataclass(frozen=True)
class TsOptions:
    """The options that are forwarded to PETSc for one solve.

    Attributes:
        prefix: The options prefix, which may be empty.
        values: The TS options, without the prefix.
        solver: The options of the nonlinear and linear solvers.
    """

    prefix: str
    values: OptionPairs
    solver: SolverOptions = field(default_factory=SolverOptions)

    def apply(self, ts: Any) -> None:
        """Call TSSetFromOptions on a TS whose private database contains `values`.

        Raises:
            ValueError: PETSc rejected a value.
        """
        try:
            ts.setFromOptions()
        except get_petsc().Error as error:
            raise ValueError(
                f"PETSc rejected a value in {format_options(self.values)}: {get_error_cause(error)}"
            ) from None


def read_options(
    petsc_options: Mapping[str, Any] | str | None, prefix: str | None
) -> tuple[dict[str, Any], TsOptions]:
    """Read the `-ts_*` options of a solve. The global database overrides `petsc_options`.

    Args:
        petsc_options: The `petsc_options` argument of `solve`.
        prefix: The `options_prefix` argument of `solve`.

    Returns:
        The parsed values of the options that pnode implements, by name without the prefix, and
        the options to forward to PETSc.

    Raises:
        TypeError: `petsc_options` is not a mapping, a string or None.
        ValueError: The prefix, an option or its value is invalid or unsupported.
    """
    prefix = prefix or ""
    if not isinstance(prefix, str) or not re.fullmatch(r"([A-Za-z][\w-]*)?", prefix):
        raise ValueError(f"options_prefix={prefix!r} must be a name, such as 'encoder_'.")
    print_help_if_requested(prefix)
    options = _normalize_options(petsc_options, prefix) | _read_global_options(prefix, ("ts_",))
    parsed_options = {}
    forwarded_options = []
    for name, value in drop_disabled(options).items():
        if name in _PARSERS:
            try:
                parsed_options[name] = _PARSERS[name](value or "")
            except ValueError as error:
                raise ValueError(f"Cannot use -{prefix}{name} {value or ''}: {error}.") from None
        elif name in _IGNORED_OPTIONS:
            _IGNORED_OPTIONS[name](value or "")
        elif name in _FORWARDED_OPTIONS:
            forwarded_options.append((name, value))
        elif not name.startswith(SOLVER_PREFIXES):
            raise ValueError(_format_unsupported_option(name, prefix))
    return parsed_options, TsOptions(prefix, tuple(forwarded_options))


def warn_about_unused_options(
    parsed_options: Mapping[str, Any], ts_options: TsOptions, controller: str, *, is_implicit: bool
) -> None:
    """Warn about each option that has no effect on this solve.

    Args:
        parsed_options: The first result of `read_options`.
        ts_options: The second result of `read_options`.
        controller: The TSAdapt type: "none", "basic" or "dsp".
        is_implicit: Whether the method is implicit. Newton's method then uses the tolerances.
    """
    names = [*parsed_options, *dict(ts_options.values)]
    for name in names:
        is_step_tolerance = name in ("ts_rtol", "ts_atol") and not is_implicit
        is_controller_option = name.startswith("ts_adapt_") and name != "ts_adapt_type"
        if (is_step_tolerance or is_controller_option) and controller == "none":
            reason = "on fixed steps"
        elif name.startswith("ts_adapt_dsp_") and controller != "dsp":
            reason = "without -ts_adapt_type dsp"
        elif name == "ts_adapt_reject_safety" and controller == "dsp":
            reason = "with -ts_adapt_type dsp"
        elif name == "ts_monitor_solution_interval" and "ts_monitor_solution" not in names:
            reason = "without -ts_monitor_solution"
        else:
            continue
        warn_user(f"-{ts_options.prefix}{name} has no effect {reason}.")


def read_solver_options(
    petsc_options: Mapping[str, Any] | str | None, prefix: str, *, is_implicit: bool
) -> SolverOptions | None:
    """Read the SNES, KSP and PC options. The global database overrides `petsc_options`.

    An explicit method warns about such options in `petsc_options`. It ignores those in the global
    database, which may be intended for another solve.

    Args:
        petsc_options: The `petsc_options` argument of `solve`.
        prefix: The options prefix.
        is_implicit: Whether the method is implicit.

    Returns:
        The parsed options, or None for an explicit method.
    """
    options = {
        name: value
        for name, value in _normalize_options(petsc_options, prefix).items()
        if name.startswith(SOLVER_PREFIXES)
    }
    if is_implicit:
        options |= _read_global_options(prefix, SOLVER_PREFIXES)
        return parse_solver_options(drop_disabled(options), prefix)
    for name in drop_disabled(options):
        warn_user(f"-{name} has no effect: explicit methods solve no system.")
    return None


def has_global_options() -> bool:
    """Return whether the global database has an option that a solve without a prefix reads."""
    names = get_petsc().Options().getAll()
    return any(name.lower().startswith(("ts_", *SOLVER_PREFIXES)) for name in names)


def _read_global_options(prefix: str, object_prefixes: tuple[str, ...]) -> dict[str, str | None]:
    """Return the global options that start with `prefix` and then one of `object_prefixes`."""
    database = get_petsc().Options()
    options = {}
    for key in database.getAll():
        name = key[len(prefix) :].lower()
        if key.lower().startswith(prefix.lower()) and name.startswith(object_prefixes):
            # Unlike getAll, getString preserves spaces in a value and marks the option as used
            # for -options_left.
            options[_ALIASES.get(name, name)] = database.getString(key, "") or None
    return options


def _normalize_options(
    petsc_options: Mapping[str, Any] | str | None, prefix: str
) -> dict[str, str | None]:
    """Convert `petsc_options` to lowercase names without dash or prefix, and string values."""
    if isinstance(petsc_options, str):
        petsc_options = _parse_options_string(petsc_options)
    if not isinstance(petsc_options, Mapping | None):
        raise TypeError(
            'petsc_options must be a dict or a string such as "-ts_rk_type 3bs", not '
            f"{type(petsc_options).__name__}."
        )
    options = {}
    for key, value in (petsc_options or {}).items():
        name = key.lstrip("-").lower()
        if not name.startswith(("ts_", *SOLVER_PREFIXES)):
            name = name.removeprefix(prefix.lower())
        # False omits an option, unless it is a boolean that pnode parses or a solver option.
        accepts_false = _PARSERS.get(name) is parse_flag or name.startswith(SOLVER_PREFIXES)
        if value is not False or accepts_false:
            options[_ALIASES.get(name, name)] = _format_value(value)
    return options


def _parse_options_string(text: str) -> dict[str, str | None]:
    arguments = shlex.split(text)
    options = dict(parse_option_pairs(arguments))
    for argument in arguments:
        if argument[1:] not in options and argument not in options.values():
            raise ValueError(
                f"petsc_options has {argument!r} where a name like -ts_rtol is expected."
            )
    return options


def _format_value(value: object) -> str | None:
    if value is None or value is True:
        return None
    if isinstance(value, tuple | list):
        return ",".join(map(str, value))
    return str(value)


def _format_unsupported_option(name: str, prefix: str) -> str:
    for name_prefixes, reason in _REJECTION_REASONS.items():
        if name.startswith(name_prefixes):
            return f"Remove -{prefix}{name}: {reason}."
    message = format_unknown_name("PETSc option", name, [*_PARSERS, *_ALIASES, *_FORWARDED_OPTIONS])
    if not name.startswith("ts_"):
        message += " Options for the whole process, such as -log_view, go on the command line."
    return message
