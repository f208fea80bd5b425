"""The options `-ts_view`, `-ts_view_solution` and `-ts_adjoint_view_solution`.

TSView would describe the TS that takes single steps of an explicit tableau. The method, the step
size control and the counts of a solve are not in that object, so they are printed here instead.
"""

import math
import numbers
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pnode._core.types import Tolerance
from pnode._integrator.problem import Problem
from pnode._methods.tableau import StageKind
from pnode._petsc.views import view_state, view_text


def view_forward_pass(problem: Problem, ys: Sequence[Tensor]) -> None:
    """Apply `-ts_view` and `-ts_view_solution` to a solve with the outputs `ys`. Collective."""
    options = problem.config.ts_options
    for name, _ in options.values:
        if name == "ts_view":
            view_text(options, name, problem.evaluator.layout, _describe_solve(problem))
        elif name == "ts_view_solution":
            _view_values(problem, name, [outputs[-1] for outputs in ys])


def view_backward_pass(problem: Problem, gradients: Sequence[Tensor | None]) -> None:
    """Apply `-ts_adjoint_view_solution` to `gradients`, which start with y0's. Collective."""
    for name, _ in problem.config.ts_options.values:
        if name == "ts_adjoint_view_solution":
            _view_values(problem, name, gradients[: len(problem.evaluator.layout.leaves)])


def _view_values(problem: Problem, name: str, leaves: Sequence[Tensor | None]) -> None:
    """View a state without its tangents."""
    config = problem.config
    if config.has_tangents:
        leaves = [None if stack is None else stack[0] for stack in leaves]
    view_state(config.ts_options, name, config.value_layout or problem.evaluator.layout, leaves)


def _describe_solve(problem: Problem) -> list[str]:
    """Return the lines of `-ts_view`, in the format of TSView."""
    prefix = problem.config.ts_options.prefix
    rank_count = problem.evaluator.layout.communicator.size
    name = f" ({prefix})" if prefix else ""
    processes = "1 MPI process" if rank_count == 1 else f"{rank_count} MPI processes"
    sections = _describe_method, _describe_times, _describe_work, _describe_control
    lines = [line for describe_section in sections for line in describe_section(problem)]
    return [f"TS Object:{name} {processes}", *(f"  {line}" for line in lines)]


def _describe_method(problem: Problem) -> list[str]:
    tableau = problem.config.tableau
    order = f"  Order: {tableau.order}"
    if not tableau.is_implicit:
        fsal = f"  FSAL property: {_format_flag(tableau.fsal)}"
        return ["type: rk", f"  RK type {tableau.name}", order, fsal]

    # The name is "<type> <subtype>" with an optional suffix, or that of a built-in DIRK method.
    name, _, suffix = tableau.name.partition(", ")
    ts_type, _, subtype = name.rpartition(" ")
    ts_type = ts_type or "dirk"
    if ts_type == "theta":
        details = [f"  Theta={float(subtype):g}", f"  Endpoint: {_format_flag(suffix)}"]
    else:
        details = [f"  {ts_type.upper()} type {subtype}"]
    if ts_type == "arkimex":
        is_split = StageKind.EXPLICIT_TERM in tableau.stage_kinds and not problem.has_singular_mass
        details.append(f"  Fully implicit: {_format_flag(not is_split)}")
    return [f"type: {ts_type}", *details, order]


def _describe_times(problem: Problem) -> list[str]:
    if problem.is_batched:  # Its time grid is in unit time.
        return ["each sample has its own time steps; the counts are those of the whole batch"]
    time_grid = problem.time_grid
    end_offset = time_grid.outputs.item(-1)
    step_sizes = np.diff([*problem.step_starts, end_offset])
    start_time = time_grid.to_time(time_grid.outputs.item(0))
    return [
        f"time interval=[{start_time:g}, {time_grid.to_time(end_offset):g}]",
        f"initial time step={step_sizes[0]:g}",
        f"smallest time step={step_sizes.min():g}, largest time step={step_sizes.max():g}",
    ]


def _describe_work(problem: Problem) -> list[str]:
    config = problem.config
    stats = problem.stats
    lines = []
    if config.max_steps < math.inf:
        lines.append(f"maximum steps={config.max_steps:.0f}")
    lines += [
        f"total number of steps={stats.steps}",
        f"total number of rejected steps={stats.rejected_steps}",
        f"total number of RHS function evaluations={stats.f_evals}",
    ]
    if config.tableau.is_implicit:
        tolerance = config.get_newton_tolerance(problem.evaluator.layout).relative
        lines += [
            f"total number of nonlinear solver iterations={stats.newton_iterations}",
            f"total number of linear solver iterations={stats.linear_iterations}",
            f"relative tolerance of the nonlinear solver={tolerance:g}",
        ]
    lines.append(f"checkpointing={stats.checkpointing}")
    return lines


def _describe_control(problem: Problem) -> list[str]:
    config = problem.config
    if not config.adaptive:
        return ["TSAdapt Object:", "  type: none"]
    relative_tolerance = _describe_tolerance("relative", config.rtol)
    absolute_tolerance = _describe_tolerance("absolute", config.atol)
    forwarded_options = [
        f"  -{name} {value or ''}".rstrip()
        for name, value in config.ts_options.values
        if name.startswith("ts_adapt_") and name != "ts_adapt_monitor"
    ]
    # The configuration of a batched problem does not have the user's `min_step`.
    min_step = [] if problem.is_batched else [f"  minimum allowed timestep {config.min_step:g}"]
    return [
        f"{relative_tolerance}, {absolute_tolerance}",
        "TSAdapt Object:",
        f"  type: {config.controller}",
        f"  safety factor {config.safety:g}",
        f"  clip fastest increase {config.ifactor:g}",
        f"  clip fastest decrease {config.dfactor:g}",
        f"  maximum allowed timestep {config.max_step:g}",
        *min_step,
        *forwarded_options,
    ]


def _describe_tolerance(kind: str, tolerance: Tolerance) -> str:
    if isinstance(tolerance, numbers.Real) or getattr(tolerance, "ndim", None) == 0:
        value = torch.as_tensor(tolerance, dtype=torch.float64).item()
        return f"using {kind} error tolerance of {value:g}"
    return f"using vector of {kind} error tolerances"


def _format_flag(value: object) -> str:
    return "yes" if value else "no"
