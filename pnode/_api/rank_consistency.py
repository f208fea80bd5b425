"""The properties of a distributed solve that must be equal on all ranks."""

import dataclasses
import numbers
import zlib
from collections.abc import Mapping

import numpy as np
import torch

from pnode._core.layout import StateLayout
from pnode._core.types import StateFunction, Tolerance
from pnode._equations.system import has_mass
from pnode._equations.types import Equation
from pnode._integrator.config import SolverConfig
from pnode._integrator.time_grid import TimeGrid

# The fields of `SolverConfig` whose reprs can be compared directly.
_SCALAR_FIELDS = (
    "method",
    "controller",
    "interp",
    "perturb",
    "norm_type",
    "compile",
    "first_step",
    "min_step",
    "max_step",
    "safety",
    "ifactor",
    "dfactor",
    "max_steps",
    "max_num_steps",
    "refine",
)
_MAX_LISTED_TIMES = 4


def describe_solve(
    equation: StateFunction,
    cost: StateFunction | None,
    layout: StateLayout,
    time_grid: TimeGrid,
    config: SolverConfig,
) -> dict[str, str]:
    """Return the repr of each property that the ranks compare, by its name in error messages.

    The first difference is reported, so a cause precedes the properties that are derived from it.
    Local shapes, per-entry tolerances and checkpoint directories may differ between ranks.
    """
    checkpointing = config.checkpointing
    checkpoint_limits = dataclasses.replace(
        checkpointing.checkpoints, directory=None, schedule=None
    )
    equation_kind = type(equation).__name__ if isinstance(equation, Equation) else "ODE"
    dtypes = [leaf.dtype for leaf in layout.leaves]
    properties = {
        "the kind of equation": equation_kind,
        "whether there is a mass": has_mass(equation),
        "whether there is a cost": cost is not None,
        "the structure of y0": layout.unflatten(dtypes),  # type: ignore[arg-type]
        "t": _describe_times(time_grid.to_time(time_grid.outputs)),
        **{name: getattr(config, name) for name in _SCALAR_FIELDS},
        "the tableau": config.tableau.name,
        "rtol": _describe_tolerance(config.rtol),
        "atol": _describe_tolerance(config.atol),
        "whether there is a norm": config.norm is not None,
        "linear_solver": "a function" if callable(config.linear_solver) else config.linear_solver,
        "whether there is a jacobian_sparsity": config.jacobian_sparsity is not None,
        "checkpoints": (
            checkpoint_limits,
            checkpointing.checkpoints.schedule is not None,
            checkpointing.name,
            checkpointing.is_online,
        ),
        "PETSc's options": config.ts_options,
        "whether gradients are enabled": torch.is_grad_enabled(),
        "whether the times require a gradient": time_grid.requires_grad,
    }
    if len(time_grid.outputs) > 1:
        grid_times = time_grid.to_time(time_grid.points)
        jump_times = time_grid.to_time(time_grid.points[time_grid.is_jump])
        properties["step_size, grid, jumps or stops"] = _describe_times(grid_times)
        properties["jumps"] = _describe_times(jump_times)
    return {name: repr(value) for name, value in properties.items()}


def _describe_times(times: np.ndarray) -> object:
    """Return a list of a few times, or an abbreviated list and a checksum of many."""
    if len(times) <= _MAX_LISTED_TIMES:
        return times.tolist()
    abbreviated_times = [*times[:2].tolist(), ..., times.item(-1)]
    return abbreviated_times, f"digest {zlib.crc32(times.tobytes()):x}"


def _describe_tolerance(tolerance: Tolerance | None) -> object:
    """Return the scalars in a tolerance, with a placeholder for each per-entry tensor."""
    if isinstance(tolerance, Mapping):
        return [_describe_tolerance(item) for item in tolerance.values()]
    if isinstance(tolerance, tuple | list):
        return [_describe_tolerance(item) for item in tolerance]
    if isinstance(tolerance, numbers.Real) or getattr(tolerance, "ndim", None) == 0:
        return float(tolerance)  # type: ignore[arg-type]
    return "one for each entry"
