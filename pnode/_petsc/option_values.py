"""Parsers for the values of PETSc options.

A parser raises a `ValueError` that describes the valid values. The caller adds the option's name.
"""

import math
import re
from collections.abc import Callable, Mapping

MAX_INT32 = 2**31 - 1  # The largest PetscInt that every build supports.

_TRUE_VALUES = ("1", "true", "yes", "on")
_FALSE_VALUES = ("0", "false", "no", "off")
_UNLIMITED_VALUES = ("unlimited", "petsc_unlimited", "-1", "-3")  # -3 is PETSC_UNLIMITED.

# Options that are disabled by default, so that a false value is equivalent to omitting them.
_DISABLED_BY_DEFAULT = re.compile(
    r"\w+_(monitor|view|converged_reason)(_\w+)?(?<!_interval)"
    r"|snes_(mf|mf_operator|fd|fd_color|ksp_ew|lag_\w+_persists)"
    r"|ts_(rk_multirate|use_splitrhsfunction|fd_color|adjoint_solve|adapt_always_accept)"
    r"|ts_trajectory_(revolve_online|keep_files|use_dram)"
)


def parse_flag(value: str) -> bool:
    """Parse a boolean. The empty string, which is a flag without a value, is true."""
    normalized = value.lower() or "true"
    if normalized not in _TRUE_VALUES + _FALSE_VALUES:
        raise ValueError(f"expected one of {', '.join(_TRUE_VALUES + _FALSE_VALUES)}")
    return normalized in _TRUE_VALUES


def parse_limit(value: str) -> float:
    """Parse a positive integer, or return infinity for no limit."""
    if value.lower() in _UNLIMITED_VALUES:
        return math.inf
    if not value.isdecimal() or int(value) < 1:
        raise ValueError("expected a positive integer, or unlimited")
    return int(value)


def make_choice_parser(
    *choices: str, error_prefix: str = "pnode can differentiate only"
) -> Callable[[str], str]:
    """Make a case-insensitive parser for `choices`, which its error lists after `error_prefix`."""

    def parse_choice(value: str) -> str:
        if value.lower() not in choices:
            raise ValueError(f"{error_prefix} {', '.join(choices)}")
        return value.lower()

    return parse_choice


def make_count_parser(min_count: int) -> Callable[[str], int]:
    """Make a parser for the integers from `min_count` to `MAX_INT32`."""

    def parse_count(value: str) -> int:
        if not (value.isdecimal() and min_count <= int(value) <= MAX_INT32):
            raise ValueError(f"expected a whole number from {min_count} to {MAX_INT32}")
        return int(value)

    return parse_count


def drop_disabled(options: Mapping[str, str | None]) -> dict[str, str | None]:
    """Remove each option that is disabled by default and has a false value.

    PETSc would interpret the false value of a monitor or viewer option as a viewer type.
    """
    return {
        name: value
        for name, value in options.items()
        if not ((value or "").lower() in _FALSE_VALUES and _DISABLED_BY_DEFAULT.fullmatch(name))
    }
