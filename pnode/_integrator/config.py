"""The configuration of a solve: its keywords, validated and merged with PETSc's options."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from pnode._checkpointing.checkpoints import Checkpoints
from pnode._checkpointing.config import CheckpointConfig, resolve_checkpoint_config
from pnode._core.layout import StateLayout
from pnode._core.results import format_unknown_name, warn_user
from pnode._core.types import Scalar, State, Times, Tolerance
from pnode._implicit.convergence import NewtonTolerance
from pnode._implicit.preconditioner import LINEAR_SOLVERS
from pnode._methods.catalog import METHOD_NAMES, UNSUPPORTED_METHODS
from pnode._methods.dirk import ROOT_FINDING_TABLEAU
from pnode._methods.interpolant import Interpolant, get_interpolant
from pnode._methods.stiff_interpolant import get_stiff_interpolant
from pnode._methods.tableau import ButcherTableau
from pnode._petsc.options import (
    TsOptions,
    has_global_options,
    read_options,
    read_solver_options,
    warn_about_unused_options,
)
from pnode._petsc.tableaus import select_tableau
from pnode._petsc.trajectory import has_package

MAX_ADAPTIVE_STEPS = 100_000
MAX_FIXED_STEPS = 10_000_000

_CONTROLLER_DEFAULTS = {
    "first_step": None,
    "min_step": 0.0,
    "max_step": math.inf,
    "safety": 0.9,
    "ifactor": 10.0,
    "dfactor": 0.2,
}
# The PETSc options that override a keyword of `solve` without any conversion.
_KEYWORD_OF_OPTION = {
    "ts_rtol": "rtol",
    "ts_atol": "atol",
    "ts_max_steps": "max_steps",
    "ts_adapt_dt_min": "min_step",
    "ts_adapt_dt_max": "max_step",
    "ts_adapt_safety": "safety",
}

_IMMUTABLE_TYPES = frozenset({type(None), bool, int, float, str})

type _Fields = dict[str, Any]  # The fields of a SolverConfig under construction.


@dataclass(frozen=True, kw_only=True, eq=False)
class SolverConfig:
    """The settings of one solve, which `make_config` creates.

    The fields from `method` to `jacobian_sparsity` are the keywords of `solve`, which documents
    them, with defaults and PETSc's options applied.

    Attributes:
        tableau: The method's coefficients.
        interpolant: The method's dense output.
        controller: The TSAdapt type, which is "none" for fixed steps.
        adaptive: Whether a controller chooses the step sizes.
        refines_gradient: Whether the error of derivatives is controlled.
        norm_type: The value of -ts_adapt_wnormtype, if it is set.
        has_default_step_limit: Whether the user set neither `max_steps` nor `max_num_steps`.
        ts_options: The options that are passed on to PETSc's objects.
        checkpointing: What the solve may store for its backward pass.
        value_layout: The layout of the values alone, if each tensor of the state is a stack of a
            value and its tangents.
        sample_count: The number of samples of a `vmap` in the leading dimensions of each value.
            The error of derivatives is controlled for each.
    """

    method: str
    step_size: Scalar | None
    grid: Times | Callable[..., Times] | None
    rtol: Tolerance
    atol: Tolerance
    norm: Callable[[State], Scalar] | None
    jumps: Times | Scalar | None
    stops: Times | Scalar | None
    interp: str | None
    perturb: bool
    first_step: float | None
    min_step: float
    max_step: float
    safety: float
    ifactor: float
    dfactor: float
    max_steps: int
    max_num_steps: int | None
    compile: bool | None
    refine: bool
    brownian: Any
    linear_solver: str | Callable[..., Any] | None
    jacobian_sparsity: Any

    tableau: ButcherTableau
    interpolant: Interpolant
    controller: str
    adaptive: bool
    refines_gradient: bool
    norm_type: str | None
    has_default_step_limit: bool
    ts_options: TsOptions
    checkpointing: CheckpointConfig
    value_layout: StateLayout | None = None
    sample_count: int = 1

    @property
    def has_tangents(self) -> bool:
        """Whether each tensor of the state is a stack of a value and its tangents."""
        return self.value_layout is not None

    def get_min_tolerances(self, layout: StateLayout) -> tuple[float, float]:
        """Return the smallest entries of `rtol` and `atol` on any rank."""
        rtol = layout.communicator.min(_get_min_entry(self.rtol))
        atol = layout.communicator.min(_get_min_entry(self.atol))
        return rtol, atol

    def get_newton_tolerance(self, layout: StateLayout) -> NewtonTolerance:
        """Return a tolerance far below `rtol`, since the adjoint assumes exactly solved stages."""
        rtol, atol = self.get_min_tolerances(layout)
        relative = min(1e-9, 1e-3 * (rtol or 1)) if self.adaptive else 1e-12
        relative = max(min(relative, self.ts_options.solver.tolerance), 8 * layout.eps)
        floor = min(atol / rtol, 1.0) if atol and rtol else 1e-2
        return NewtonTolerance(
            relative, floor, layout.eps, resolve_small_components=not self.adaptive
        )

    def for_root_finding(self) -> SolverConfig:
        """Return the configuration of a one-step solve that corrects algebraic variables."""
        return replace(
            self.with_fixed_steps(),
            tableau=ROOT_FINDING_TABLEAU,
            interpolant=get_stiff_interpolant(ROOT_FINDING_TABLEAU, "linear"),
            refines_gradient=False,
            compile=False,
            perturb=False,
            step_size=None,
            grid=None,
            jumps=None,
            stops=None,
            checkpointing=CheckpointConfig(Checkpoints(graphs=self.checkpointing.is_default)),
        )

    def for_tangents(self, value_layout: StateLayout) -> SolverConfig:
        """Return the configuration of the equation extended by its tangents."""
        linear_solver = self.linear_solver
        is_general = linear_solver in ("dense", "gmres", "sparse")
        if self.tableau.is_implicit and (self.jacobian_sparsity is not None or not is_general):
            linear_solver = "auto"  # The user's structure or preconditioner ignores the tangents.
        return replace(
            self, value_layout=value_layout, linear_solver=linear_solver, jacobian_sparsity=None
        )

    def with_fixed_steps(self) -> SolverConfig:
        """Return the configuration for repeating known steps, without PETSc's monitors."""
        return replace(self, adaptive=False, ts_options=replace(self.ts_options, values=()))


def make_config(
    keywords: Mapping[str, Any], *, default_method: str, is_split: bool, eps: float
) -> SolverConfig:
    """Validate the keywords of `solve`, and apply defaults and PETSc's options.

    Args:
        keywords: All keyword-only arguments of `solve`, except `cost`, `event`, `dense_output`
            and `comm`.
        default_method: The equation's method if the keywords name none.
        is_split: Whether the equation has an implicit and an explicit term.
        eps: The machine epsilon of the state's coarsest dtype.
    """
    settings: dict[str, Any] = {"default_method": default_method, "is_split": is_split, "eps": eps}
    brownian = keywords["brownian"]
    if brownian is not None:  # It differs between solves, and no other field depends on it.
        return replace(make_config({**keywords, "brownian": None}, **settings), brownian=brownian)
    resolve = _resolve_keywords_cached if _is_cacheable(keywords) else _resolve_keywords
    config, warnings = resolve(**settings, **keywords)
    for message in warnings:
        warn_user(message)
    return config


def _is_cacheable(keywords: Mapping[str, Any]) -> bool:
    """Return whether `keywords` determine the configuration, and hold no object of the user's."""
    for value in keywords.values():
        kind = type(value)
        if kind in _IMMUTABLE_TYPES or (kind is tuple and not value):
            continue
        if kind is not Checkpoints or value.schedule or value.directory:
            return False
    has_arguments = keywords["petsc_options"] is not None or keywords["options_prefix"] is not None
    return not (has_arguments or has_global_options())


def _resolve_keywords(
    *, default_method: str, is_split: bool, eps: float, **fields: Any
) -> tuple[SolverConfig, list[str]]:
    """Return the result of `make_config`, and the warnings about keywords that have no effect."""
    warnings: list[str] = []
    fields["warnings"] = warnings
    _check_keyword_types(fields)
    if fields["method"] is None:
        fields["method"] = default_method
    check_method(fields["method"])
    petsc_options = fields.pop("petsc_options")
    options, fields["ts_options"] = read_options(petsc_options, fields.pop("options_prefix"))

    _resolve_method(fields, options, is_split=is_split)
    _resolve_linear_solver(fields, petsc_options)
    _resolve_tolerances(fields, eps)
    _resolve_adaptivity(fields, options)
    _resolve_controller(fields, options)
    _validate_step_sizes(fields)
    _resolve_step_limits(fields)
    tableau = fields["tableau"]
    warn_about_unused_options(
        options, fields["ts_options"], fields["controller"], is_implicit=tableau.is_implicit
    )
    fields["checkpointing"] = resolve_checkpoint_config(
        fields.pop("checkpoints"),
        options,
        tableau.stage_vector_count,
        has_package,
        is_adaptive=fields["adaptive"],
    )
    del fields["warnings"]
    return SolverConfig(**fields), warnings


_resolve_keywords_cached = lru_cache(maxsize=128, typed=True)(_resolve_keywords)


def check_method(method: object) -> None:
    """Raise unless `method` names a method that PETSc can differentiate."""
    if not isinstance(method, str):
        raise TypeError(format_unknown_name("method", method, list(METHOD_NAMES)))
    if method in UNSUPPORTED_METHODS:
        raise ValueError(
            f"PETSc cannot differentiate method {method!r}. "
            f"The nearest that it can is method={UNSUPPORTED_METHODS[method]!r}."
        )
    if method not in METHOD_NAMES:
        raise ValueError(format_unknown_name("method", method, list(METHOD_NAMES)))


def _check_keyword_types(fields: _Fields) -> None:
    if fields["step_size"] is not None and fields["grid"] is not None:
        raise ValueError("Pass step_size or grid, not both.")
    if fields["interp"] not in (None, "linear", "cubic"):
        raise ValueError(format_unknown_name("interp", fields["interp"], ["linear", "cubic"]))
    if not (fields["norm"] is None or callable(fields["norm"])):
        raise TypeError("norm must be a function of the scaled error, such as torch.norm.")
    if not isinstance(fields["checkpoints"], Checkpoints | None):
        raise TypeError("checkpoints must be a pnode.Checkpoints, or None for the default.")
    if not isinstance(fields["refine"], bool):
        raise TypeError(f"refine must be True or False, not {fields['refine']!r}.")
    solver = fields["linear_solver"]
    if not (callable(solver) or solver is None or solver in LINEAR_SOLVERS):
        raise ValueError(format_unknown_name("linear_solver", solver, list(LINEAR_SOLVERS)))


def _resolve_method(fields: _Fields, options: Mapping[str, Any], *, is_split: bool) -> None:
    tableau, is_from_options = select_tableau(fields["method"], options, is_split=is_split)
    get_dense_output = get_stiff_interpolant if tableau.is_implicit else get_interpolant
    fields["tableau"] = tableau
    fields["interpolant"] = get_dense_output(tableau, fields["interp"])
    if is_from_options:
        fields["method"] = tableau.name if tableau.is_implicit else f"-ts_rk_type {tableau.name}"
    elif not tableau.is_implicit:
        for name in ("linear_solver", "jacobian_sparsity"):
            if fields[name] is not None:
                fields["warnings"].append(f"{name} has no effect on an explicit method.")


def _resolve_linear_solver(fields: _Fields, petsc_options: Mapping[str, Any] | str | None) -> None:
    ts_options = fields["ts_options"]
    solver = read_solver_options(
        petsc_options, ts_options.prefix, is_implicit=fields["tableau"].is_implicit
    )
    if solver is None:
        return
    fields["ts_options"] = replace(ts_options, solver=solver)
    linear_solver = solver.linear_solver or fields["linear_solver"] or "auto"
    if fields["jacobian_sparsity"] is not None:
        if linear_solver in ("auto", "sparse"):
            linear_solver = "sparse"
        else:
            fields["warnings"].append(
                'jacobian_sparsity has no effect unless linear_solver is "auto" or "sparse".'
            )
            fields["jacobian_sparsity"] = None
    fields["linear_solver"] = linear_solver
    has_default_pc = callable(linear_solver) or linear_solver == "sparse"
    if solver.pc_options and solver.pc_type is None and not has_default_pc:
        warn_user(f"-{solver.pc_options[0][0]} has no effect without -pc_type.")


def _resolve_tolerances(fields: _Fields, eps: float) -> None:
    # An implicit stage has the rounding error of the state's dtype, however small the step is.
    noise = min(eps, 1e-3) if fields["tableau"].is_implicit else 0.0
    if fields["rtol"] is None:
        fields["rtol"] = max(1e-7, float(f"{80 * noise:.0e}"))
    if fields["atol"] is None:
        fields["atol"] = max(1e-9, float(f"{2 * noise:.0e}"))


def _resolve_adaptivity(fields: _Fields, options: Mapping[str, Any]) -> None:
    has_error_estimate = fields["tableau"].embedded is not None
    has_fixed_steps = fields["step_size"] is not None or fields["grid"] is not None
    default = "basic" if has_error_estimate and not has_fixed_steps else "none"
    controller = options.get("ts_adapt_type", default)
    if controller != "none" and not has_error_estimate:
        raise ValueError(
            f"-ts_adapt_type {controller} needs an error estimate, and {fields['method']} has "
            "none. Add -ts_rk_type 5dp, or -ts_type arkimex for a stiff equation."
        )
    fields["controller"] = controller
    fields["adaptive"] = controller != "none"
    fields["refines_gradient"] = fields["refine"] and fields["adaptive"]


def _resolve_controller(fields: _Fields, options: Mapping[str, Any]) -> None:
    if not (fields["adaptive"] or options):
        unused = [name for name in (*_CONTROLLER_DEFAULTS, "norm") if fields[name] is not None]
        if unused:
            fields["warnings"].append(f"{', '.join(unused)}: no effect on fixed steps.")
    for name, default in _CONTROLLER_DEFAULTS.items():
        if fields[name] is None:
            fields[name] = default
    for option, name in _KEYWORD_OF_OPTION.items():
        if option in options:
            fields[name] = options[option]
    if "ts_adapt_clip" in options:
        fields["dfactor"], fields["ifactor"] = options["ts_adapt_clip"]
    fields["norm_type"] = options.get("ts_adapt_wnormtype")
    if "ts_adapt_wnormtype" in options:
        fields["norm"] = None
    if "ts_time_step" in options:
        fields["step_size"] = options["ts_time_step"]
        fields["grid"] = None
    if fields["adaptive"] and fields["step_size"] is not None:
        fields["first_step"] = fields["step_size"]  # As PETSc treats -ts_time_step.
        fields["step_size"] = None


def _validate_step_sizes(fields: _Fields) -> None:
    if fields["step_size"] is not None:  # It is not converted, since it may be a learned tensor.
        _to_float("step_size", fields["step_size"], lambda x: 0 < x < math.inf, "positive")

    def convert(name: str, is_valid: Callable[[float], bool], requirement: str) -> None:
        fields[name] = _to_float(name, fields[name], is_valid, requirement)

    if fields["first_step"] is not None:
        convert("first_step", lambda x: x > 0, "positive")
    convert("min_step", lambda x: x >= 0, "zero or more")
    convert("max_step", lambda x: x > 0 and x >= fields["min_step"], "min_step or more")
    convert("safety", lambda x: 0 < x <= 1, "in (0, 1]")
    convert("ifactor", lambda x: x >= 1, "1 or more")
    convert("dfactor", lambda x: 0 < x < 1, "in (0, 1)")


def _resolve_step_limits(fields: _Fields) -> None:
    limits = [name for name in ("max_steps", "max_num_steps") if fields[name] is not None]
    for name in limits:
        _to_float(name, fields[name], lambda x: x >= 1, "1 or more")
    fields["has_default_step_limit"] = not limits
    if fields["max_steps"] is None:
        default = MAX_ADAPTIVE_STEPS if fields["adaptive"] else MAX_FIXED_STEPS
        fields["max_steps"] = max(default, fields["max_num_steps"] or 0)


def _get_min_entry(tolerance: Tolerance) -> float:
    """Return the smallest magnitude in a number, a tensor, or a container of them."""
    if isinstance(tolerance, int | float):
        return abs(tolerance)
    if isinstance(tolerance, Mapping):
        return min(map(_get_min_entry, tolerance.values()))
    if isinstance(tolerance, tuple | list):
        return min(map(_get_min_entry, tolerance))
    return float(np.abs(torch.as_tensor(tolerance).numpy(force=True)).min(initial=math.inf))


def _to_float(name: str, value: Any, is_valid: Callable[[float], bool], requirement: str) -> float:
    """Return the keyword `name` as a float, or raise an error that states the `requirement`."""
    try:
        scalar = value.item() if hasattr(value, "item") else value
        number = float(operator.pos(scalar))  # The unary plus rejects strings.
    except TypeError, ValueError, RuntimeError:
        raise TypeError(f"{name} must be one number, not {value!r}.") from None
    if not is_valid(number):
        raise ValueError(f"{name} must be {requirement}, not {number:g}.")
    return number
