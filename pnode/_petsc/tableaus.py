"""Selection of the Butcher tableau from the `method` argument and PETSc's options."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pnode._core.results import format_unknown_name, warn_user
from pnode._methods.catalog import EXPLICIT_METHODS, IMPLICIT_METHODS
from pnode._methods.dirk import BUILTIN_DIRKS, Dirk, make_theta_method, to_explicit_form
from pnode._methods.tableau import ButcherTableau
from pnode._petsc.dirk_tableaus import list_dirk_names, read_dirk
from pnode._petsc.runtime import read_rk_tableau


class _MethodSpec(NamedTuple):
    """A method in PETSc's terms.

    Attributes:
        ts_type: "rk", "arkimex", "dirk", "theta", or the family of pnode's built-in DIRK methods.
        subtype: The name of a tableau, or the value of theta.
        is_endpoint: Whether a theta method uses the endpoint form instead of the midpoint form.
    """

    ts_type: str
    subtype: Any
    is_endpoint: bool = False


# For each TS type, the option that selects its subtype, and the default of that option.
_SUBTYPE_OPTIONS = {
    "rk": "ts_rk_type",
    "arkimex": "ts_arkimex_type",
    "dirk": "ts_dirk_type",
    "theta": "ts_theta_theta",
}
_DEFAULT_SUBTYPES: dict[str, str | float] = {
    "rk": "dopri5",
    "arkimex": "3",
    "dirk": "es213sal",
    "theta": 0.5,
}
# Values of -ts_type that determine the subtype too.
_TYPE_ALIASES = {
    "euler": _MethodSpec("rk", "1fe"),
    "beuler": _MethodSpec("theta", 1.0),
    "cn": _MethodSpec("theta", 0.5, is_endpoint=True),
}


def select_tableau(
    method: str, options: Mapping[str, Any], *, is_split: bool
) -> tuple[ButcherTableau, bool]:
    """Select the tableau of a solve. PETSc's options override `method`.

    Args:
        method: The name of a method in the catalog.
        options: The parsed `-ts_*` options.
        is_split: Whether the equation is an IMEX equation, with an implicit and an explicit term.

    Returns:
        The tableau, in explicit form for an implicit method, and whether an option selected it.

    Raises:
        ValueError: The options select an unknown or unsupported tableau.
    """
    spec = _resolve_method(method, options)
    is_selected_by_options = bool(options.keys() & {"ts_type", *_SUBTYPE_OPTIONS.values()})
    if spec.ts_type == "rk":
        tableau = read_rk_tableau(str(spec.subtype))
        assert tableau is not None
        return tableau, is_selected_by_options
    # The method "stiff" uses only the implicit tableau of an IMEX pair.
    is_stiff_default = method == "stiff" and not is_selected_by_options
    is_split = is_split and not is_stiff_default and not options.get("ts_arkimex_fully_implicit")
    dirk = _get_dirk(spec, is_split=is_split)
    return to_explicit_form(dirk, is_split=is_split), is_selected_by_options


def _resolve_method(method: str, options: Mapping[str, Any]) -> _MethodSpec:
    """Apply the options to `method`, and warn about those that belong to another TS type."""
    ts_type, subtype = (
        IMPLICIT_METHODS[method] if method in IMPLICIT_METHODS else ("rk", EXPLICIT_METHODS[method])
    )
    is_endpoint = method in ("cn", "trapezoid")
    configured_types = [name for name, option in _SUBTYPE_OPTIONS.items() if option in options]
    unused_options = [_SUBTYPE_OPTIONS[name] for name in configured_types]

    if "ts_type" in options:
        requested_type = options["ts_type"]
    elif configured_types and ts_type not in configured_types:
        requested_type = configured_types[0]  # A subtype option implies its TS type.
    else:
        requested_type = ts_type

    if requested_type in _TYPE_ALIASES:
        ts_type, subtype, is_endpoint = _TYPE_ALIASES[requested_type]
    else:
        if requested_type in configured_types:
            subtype = options[_SUBTYPE_OPTIONS[requested_type]]
            unused_options.remove(_SUBTYPE_OPTIONS[requested_type])
        elif requested_type != ts_type:
            subtype = _DEFAULT_SUBTYPES[requested_type]
        ts_type = requested_type

    if ts_type != "theta" and "ts_theta_endpoint" in options:
        unused_options.append("ts_theta_endpoint")
    for option in unused_options:
        warn_user(f"-{option} has no effect with the type {requested_type}.")
    return _MethodSpec(ts_type, subtype, options.get("ts_theta_endpoint", is_endpoint))


def _get_dirk(spec: _MethodSpec, *, is_split: bool) -> Dirk:
    """Return the implicit method that `spec` describes, if pnode supports it."""
    ts_type, subtype, is_endpoint = spec
    if ts_type == "theta":
        return make_theta_method(subtype, endpoint=is_endpoint)
    if ts_type not in ("arkimex", "dirk"):
        return BUILTIN_DIRKS[subtype]
    valid_names = list_dirk_names(ts_type)
    if subtype not in valid_names:
        raise ValueError(format_unknown_name(f"-ts_{ts_type}_type", subtype, valid_names))
    dirk = read_dirk(ts_type, subtype)
    if not all(0 <= node <= 1 for node in dirk.implicit.nodes):
        raise ValueError(
            f"-ts_dirk_type {subtype} has stages outside its step, where f need not be defined or "
            "smooth. Use -ts_dirk_type s659a or 7510sal."
        )
    if is_split and subtype == "bpr3":
        raise ValueError(
            "PETSc's tableau bpr3 is only of first order for an IMEX equation. "
            "Use -ts_arkimex_type ars443 or 3."
        )
    return dirk
