"""A CDE as an ordinary equation with the slope `f(t, y) @ control.derivative(t)`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.types import Leaves
from pnode._equations.callbacks import has_callbacks
from pnode._equations.driven.inputs import StageInput, multiply_field
from pnode._equations.driven.types import CDE
from pnode._equations.signals.signal import Signal
from pnode._equations.system import System
from pnode._integrator.config import SolverConfig
from pnode._integrator.time_grid import TimeGrid
from pnode._methods.step_interval import StepInterval
from pnode._rhs.functions import CallSignature, StageFunction

# These controls of torchcde accept a vector of times, whose dimension precedes the channels.
_TORCHCDE_CLASS_NAMES = ("CubicSpline", "NaturalCubicSpline", "LinearInterpolation")
# One call of the control serves this many fixed steps, unless its result would be too large.
_MAX_BLOCK_STEPS = 16
_MAX_BLOCK_ELEMENTS = 2**16


@dataclass(frozen=True, kw_only=True)
class _ControlledSystem(System):
    """A system whose slope calls the control of `equation`."""

    equation: CDE


def make_controlled_system(equation: CDE) -> System:
    """Build the `System` of a CDE."""
    f = equation.f
    control = equation.control

    def compute_slope(layout: StateLayout, t: Tensor, y: Leaves) -> Leaves:
        return _apply_field(f, layout, t, y, control.derivative(t))

    user_functions = (_get_field_function(f), control.derivative)
    function = StageFunction(compute_slope, CallSignature.SLOPE, user_functions=user_functions)
    return _ControlledSystem(f, function, function, equation=equation)


def _get_field_function(f: Any) -> Callable[..., Any]:
    return getattr(f, "prod", f)


def _apply_field(f: Any, layout: StateLayout, t: Tensor, y: Leaves, derivative: Any) -> Leaves:
    state = layout.unflatten(y)
    if hasattr(f, "prod"):
        return layout.validate_rhs_output(f.prod(t, state, derivative), "f.prod")
    rates = [derivative]
    if not isinstance(derivative, Tensor):
        rates = layout.flatten(derivative, "control.derivative", "y")
    products = multiply_field(layout, f(t, state), rates, "f", "the control's derivative")
    return layout.validate_rhs_output(layout.unflatten(products))


def _apply_field_to_input(
    f: Any, layout: StateLayout, t: Tensor, y: Leaves, rates: Leaves
) -> Leaves:
    return _apply_field(f, layout, t, y, rates[0].detach())


def separate_control(
    system: System, layout: StateLayout, time_grid: TimeGrid, config: SolverConfig
) -> System:
    """Make the derivative of a CDE's control an input of the stages, if it needs no gradient.

    The control is then evaluated for many stages at once, and f can be traced without it. Any other
    system is returned unchanged, as is that of a control that may have side effects.
    """
    if (
        not isinstance(system, _ControlledSystem)
        or config.tableau.is_implicit
        or time_grid.requires_grad
        or has_callbacks(system.callback_owner)
    ):
        return system
    control = system.equation.control
    time_dimension = _get_time_dimension(control)
    if time_dimension is None:
        return system
    example = control.derivative(layout.make_time_tensor(time_grid.get_time_range()[0]))
    if layout.communicator.any(example.requires_grad):
        return system
    table = _DerivativeTable(
        control, time_dimension, example, layout, time_grid, config.interpolant.nodes
    )
    f = system.equation.f
    function = table.make_function(partial(_apply_field_to_input, f), (_get_field_function(f),))
    return System(f, function, function)


def _get_time_dimension(control: object) -> int | None:
    """Return the dimension of time in the derivative at a vector of times, if that is known."""
    cls = type(control)
    if "derivative" in getattr(control, "__dict__", ()):
        return None
    if cls is Signal:
        return 0
    if cls.__module__.startswith("torchcde.") and cls.__name__ in _TORCHCDE_CLASS_NAMES:
        return -2
    return None


class _DerivativeTable(StageInput):
    """The derivative of a control, which is computed for the stages of a block of steps at once."""

    def __init__(
        self,
        control: Any,
        time_dimension: int,
        example: Tensor,
        layout: StateLayout,
        time_grid: TimeGrid,
        nodes: Sequence[float],
    ) -> None:
        super().__init__([example])
        self._control = control
        self._time_dimension = time_dimension
        self._layout = layout
        self._time_grid = time_grid
        self._nodes = sorted(set(nodes))
        self._block_steps = 0  # Adaptive steps are not known in advance.
        if time_grid.step_count is not None:
            step_elements = len(self._nodes) * max(example.numel(), 1)
            self._block_steps = min(_MAX_BLOCK_STEPS, _MAX_BLOCK_ELEMENTS // step_elements)
        self._rows: dict[float, Tensor] = {}

    def select_stage(self, interval: StepInterval, t: float) -> None:
        """Take the derivative at the time `t` of a step."""
        if t not in self._rows:
            steps = [interval, *self._get_block(interval)]
            times = list({t, *(step.get_time(node) for step in steps for node in self._nodes)})
            layout = self._layout
            argument = torch.tensor(times, dtype=layout.time_dtype, device=layout.leaves[0].device)
            if isinstance(self._control, Signal) and self._control.times.dim() > 1:
                argument = argument.unsqueeze(-1)  # It broadcasts with the batch.
            derivatives = self._control.derivative(argument).movedim(self._time_dimension, 0)
            rows = derivatives.contiguous().unbind()
            self._rows = dict(zip(times, rows, strict=True))
        self.leaves = [self._rows[t]]

    def _get_block(self, interval: StepInterval) -> list[StepInterval]:
        """Return the fixed steps of the block that contains `interval`."""
        if not self._block_steps:
            return []
        points = self._time_grid.points
        first = interval.grid_indices[0] // self._block_steps * self._block_steps
        return [
            self._time_grid.make_interval(index, points.item(index), points.item(index + 1))
            for index in range(first, min(first + self._block_steps, len(points) - 1))
        ]
