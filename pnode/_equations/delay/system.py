"""Conversion of a delay equation to the functions and values that a solve needs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.types import Leaves, State, StateFunction
from pnode._equations.delay.breakpoints import MAX_FIRST_GENERATION_KINKS
from pnode._equations.delay.evaluator import DelayEvaluator, Delays
from pnode._equations.delay.selector import DelaySelector
from pnode._equations.delay.validation import (
    broadcast_layout,
    check_sources,
    infer_history_layout,
    validate_history_value,
)
from pnode._equations.discontinuities import check_history_continuity, has_nonzero_gradient
from pnode._equations.signals.breakpoints import SignalConsumer, probe_without_side_effects
from pnode._equations.system import System
from pnode._equations.types import DDAE, DDE
from pnode._integrator.config import SolverConfig
from pnode._integrator.time_arrays import get_rounding_error
from pnode._integrator.time_grid import TimeGrid
from pnode._methods.step_interval import round_down_to_dtype, round_up_to_dtype
from pnode._rhs.functions import CallSignature, StageFunction

# The value of `Delays.history` for a history function, until `build_problem` assigns its index.
_UNASSIGNED_FUNCTION_INDEX = -1
# The relative rounding error that is tolerated in the number of steps that a delay implies.
_STEP_COUNT_TOLERANCE = 1e-9
# The tolerances within which the delayed variable is continuous at t[0], in machine epsilons. The
# absolute one is scaled by the largest delayed value.
_CONTINUITY_RTOL_IN_EPS = 64
_CONTINUITY_ATOL_IN_EPS = 8


@dataclass(frozen=True)
class DelaySystem:
    """A `DDE` or `DDAE`, prepared for one solve.

    Attributes:
        system: The differential equation, whose function takes the delayed values z after y.
        delays: The delays and what they read.
        history: The history if it is a function, and `None` if it is constant.
        algebraic_function: The function h of a `DDAE`, and `None` for a `DDE`.
        initial_z: The delayed values at t[0].
        initial_value: The delayed variable at t[0].
        jumps_at_start: Whether the delayed variable, or its sensitivity, is discontinuous at t[0].
        delay_rounding: The relative rounding error of the delays in the user's dtype.
        make_evaluator: The constructor of the evaluator that supplies z.
    """

    system: System
    delays: Delays
    history: StageFunction | None
    algebraic_function: StageFunction | None
    initial_z: Leaves
    initial_value: Leaves
    jumps_at_start: bool
    delay_rounding: float
    make_evaluator: Callable[..., DelayEvaluator] = DelayEvaluator

    @property
    def shortest_delay(self) -> float:
        """The smallest of the delays, which bounds the step size."""
        return self.delays.lengths.min().item()

    def make_consumers(self, y0: Leaves, time_range: tuple[float, float]) -> list[SignalConsumer]:
        """Describe how to call the user's functions in order to find the Signals that they read."""
        consumers = [
            SignalConsumer(self.system.stage, time_range, y0 + self.initial_z, smoothing=1)
        ]
        if self.algebraic_function is not None:
            consumers.append(
                SignalConsumer(
                    self.algebraic_function, time_range, y0 + self.initial_z, smoothing=0
                )
            )
        history = self.history
        if history is not None and history.time_range is not None:
            consumers.append(
                SignalConsumer(history, history.time_range, y0, smoothing=0, is_history=True)
            )
        return consumers

    def check_history(self, layout: StateLayout) -> None:
        """Check that a history function without known jumps is continuous, if delays are learned.

        Raises:
            ValueError: The history has a jump.
        """
        history = self.history
        assert history is not None and history.time_range is not None

        def evaluate_history(t: float) -> Leaves:
            return history.apply(layout, t, layout.make_time_tensor(t), [])

        if self.delays.lengths.requires_grad and torch.is_grad_enabled():
            with probe_without_side_effects(history.call, layout):
                check_history_continuity(evaluate_history, history.time_range, layout)


class StepSizeBounds(NamedTuple):
    """Values for the `min_step` and `max_step` of a `SolverConfig`."""

    min_step: float
    max_step: float


class _InitialValues(NamedTuple):
    """The delayed variable around t[0].

    Attributes:
        layout: The layout of the delayed variable.
        z: The delayed values at t[0].
        right_limit: The delayed variable at t[0].
        left_limit: The last value of the history.
    """

    layout: StateLayout
    z: Leaves
    right_limit: Leaves
    left_limit: Leaves


def make_delay_system(
    equation: DDE | DDAE, layout: StateLayout, y0: Leaves, time_grid: TimeGrid, config: SolverConfig
) -> DelaySystem:
    """Validate a delay equation, evaluate it at t[0], and build its `DelaySystem`.

    Raises:
        TypeError: The history or the sources have an invalid type.
        ValueError: The delays, history or sources are invalid, or `config` does not support them.
    """
    user_delays, sources = equation.get_delays_and_sources()
    lengths = user_delays.to("cpu", torch.float64).reshape(-1)
    layout.communicator.check_consistent(
        "in a solve",
        {"the delays": lengths.tolist(), "whether they are learned": lengths.requires_grad},
    )
    check_delay_config(lengths.min().item(), time_grid, config)

    first_sequence_nr = torch.autograd._get_sequence_nr()
    initial = _compute_initial_values(
        equation, user_delays.shape, lengths, sources, layout, y0, time_grid
    )
    if not all(leaf.isfinite().all() for leaf in initial.z):
        raise ValueError(
            "The history contains NaN or infinity at t[0] - delays. Make it finite on the whole "
            "interval that the delays reach."
        )
    selector = DelaySelector(initial.layout, user_delays.shape, sources)
    z_vector = selector.new_vector()
    with torch.no_grad():
        z_vector.write(initial.z)

    f = equation.f if isinstance(equation, DDE) else equation.g
    call = _wrap_slope(f, initial.layout)
    slope = StageFunction(call, CallSignature.EXTRA, z_vector, user_functions=(f,))
    h = None
    if isinstance(equation, DDAE):
        call = _wrap_algebraic(equation.h, initial.layout)
        h = StageFunction(
            call, CallSignature.EXTRA, z_vector, initial.layout, user_functions=(equation.h,)
        )
    history = None
    if callable(equation.history):
        history = _make_history_function(
            equation.history, initial.layout, lengths.max().item(), time_grid, layout.time_dtype
        )

    jumps_at_start = any(
        map(
            _differs_beyond_rounding,
            initial.right_limit,
            initial.left_limit,
            initial.z,
            strict=True,
        )
    )
    # A variable that is continuous at t[0] can have a discontinuous sensitivity. That matters only
    # with so many delays that the time grid may omit some of the propagated kinks.
    max_tracked_delays = MAX_FIRST_GENERATION_KINKS if h is None else 1
    if not jumps_at_start and torch.is_grad_enabled() and len(lengths) > max_tracked_delays:
        gaps = map(torch.sub, initial.right_limit, initial.left_limit, strict=True)
        jumps_at_start = any(has_nonzero_gradient(gap, first_sequence_nr) for gap in gaps)
    jumps_at_start = layout.communicator.any(jumps_at_start)

    history_source = initial.left_limit if history is None else _UNASSIGNED_FUNCTION_INDEX
    return DelaySystem(
        System(f, slope, slope),
        Delays(lengths, selector, z_vector, history_source),
        history,
        h,
        initial.z,
        initial.right_limit,
        jumps_at_start,
        get_rounding_error(user_delays),
    )


def check_delay_config(shortest_delay: float, time_grid: TimeGrid, config: SolverConfig) -> None:
    """Check that the output times and the solver's options support a delay equation.

    Raises:
        ValueError: Time decreases, the delay implies more than `max_steps` steps, or an option or
            the method is not supported.
    """
    if time_grid.sign < 0:
        raise ValueError(
            "A delay equation runs only forward in time, but t is decreasing. Make t increasing."
        )
    step_count = np.ptp(time_grid.outputs) / shortest_delay
    if step_count > config.max_steps * (1 + _STEP_COUNT_TOLERANCE):
        raise ValueError(
            f"No step is longer than the shortest delay, {shortest_delay:g}, so this solve would "
            f"take {step_count:,.0f} steps, and max_steps is {config.max_steps:,}. Replace so "
            "short a delayed value with y, bound a learned delay with pnode.Bounded, or increase "
            "max_steps."
        )
    has_learned_step_size = getattr(config.step_size, "requires_grad", False)
    if config.interp is not None or config.perturb or has_learned_step_size:
        raise ValueError(
            "A delay equation takes no interp, perturb or learned step_size, because the delays "
            "determine its steps and the method's interpolant gives its delayed values. Remove "
            "these options, or detach step_size."
        )
    if config.adaptive and config.interpolant.is_low_order:
        raise ValueError(
            f"The interpolant of {config.method} has too low an order to meet the tolerance in "
            'delayed values. Use method="stiff".'
        )


def limit_step_sizes(config: SolverConfig, shortest_delay: float) -> StepSizeBounds:
    """Return the step size bounds of `config`, reduced so that no step exceeds a delay."""
    return StepSizeBounds(
        min(config.min_step, shortest_delay), min(config.max_step, shortest_delay)
    )


def _compute_initial_values(
    equation: DDE | DDAE,
    delay_shape: torch.Size,
    lengths: Tensor,
    sources: Tensor | None,
    layout: StateLayout,
    y0: Leaves,
    time_grid: TimeGrid,
) -> _InitialValues:
    """Evaluate the history, and the h of a `DDAE`, at t[0]. The results are differentiable."""
    history = equation.history
    dtype = layout.time_dtype
    device = y0[0].device
    if time_grid.requires_grad:
        output_offsets = time_grid.offset_tensors[0]
    else:
        output_offsets = torch.from_numpy(time_grid.outputs)
    t0 = time_grid.to_time(output_offsets[0])
    history_end = t0.new_tensor(round_down_to_dtype(t0.item(), dtype, strictly=True))

    with probe_without_side_effects(equation, layout):
        if callable(history):
            times = (history_end, *(t0 - lengths).clamp(max=history_end))
            last_value, *delayed_values = [history(t.to(device, dtype)) for t in times]
        else:
            last_value = history
            delayed_values = [history]

        def compute_z(variable_layout: StateLayout) -> Leaves:
            check_sources(sources, variable_layout)
            selector = DelaySelector(variable_layout, delay_shape, sources)
            return selector.stack_values(
                [validate_history_value(value, variable_layout) for value in delayed_values]
            )

        if isinstance(equation, DDE):
            z = compute_z(layout)
            return _InitialValues(layout, z, y0, validate_history_value(last_value, layout))

        def compute_r(r_layout: StateLayout) -> State:
            # The time has the value that the first step uses, and the gradient of t[0].
            time = (time_grid.get_clamped_time(0) + (t0 - t0.detach())).to(device, dtype)
            q = layout.unflatten([leaf.clone() for leaf in y0])
            return equation.h(time, q, r_layout.unflatten(compute_z(r_layout)))

        # Only h reveals the layout of r, but h needs z. So its first call uses the history's.
        history_layout = infer_history_layout(last_value, layout)
        r = compute_r(history_layout)
        r_layout = broadcast_layout(history_layout, r)
        if r_layout != history_layout:
            r = compute_r(r_layout)
        r_leaves = r_layout.validate_rhs_output(r, "h", "r")
        z = compute_z(r_layout)
        return _InitialValues(r_layout, z, r_leaves, validate_history_value(last_value, r_layout))


def _wrap_slope(f: StateFunction, variable_layout: StateLayout) -> Callable[..., Leaves]:
    """Return the f of a `DDE`, or the g of a `DDAE`, as a function of leaves."""

    def compute_slope(layout: StateLayout, t: Tensor, y: Leaves, z: Leaves) -> Leaves:
        return layout.validate_rhs_output(f(t, layout.unflatten(y), variable_layout.unflatten(z)))

    return compute_slope


def _wrap_algebraic(h: StateFunction, r_layout: StateLayout) -> Callable[..., Leaves]:
    """Return the h of a `DDAE` as a function of leaves."""

    def compute_r(layout: StateLayout, t: Tensor, q: Leaves, z: Leaves) -> Leaves:
        r = h(t, layout.unflatten(q), r_layout.unflatten(z))
        return r_layout.validate_rhs_output(r, "h", "r")

    return compute_r


def _make_history_function(
    history: StateFunction,
    variable_layout: StateLayout,
    longest_delay: float,
    time_grid: TimeGrid,
    time_dtype: torch.dtype,
) -> StageFunction:
    """Wrap a history function, whose time range ends strictly before t[0]."""

    def evaluate_history(layout: StateLayout, t: Tensor, y: Leaves) -> Leaves:
        return validate_history_value(history(t), variable_layout)

    t0 = time_grid.to_time(time_grid.outputs.item(0))
    time_range = (
        round_up_to_dtype(t0 - longest_delay, strictly=False, dtype=time_dtype),
        round_down_to_dtype(t0, time_dtype, strictly=True),
    )
    return StageFunction(
        evaluate_history,
        CallSignature.SLOPE,
        result_layout=variable_layout,
        time_range=time_range,
        user_functions=(history,),
    )


def _differs_beyond_rounding(a: Tensor, b: Tensor, z: Tensor) -> bool:
    """Return whether `a` and `b` differ by more than rounding, on the scale of the values `z`."""
    finfo = torch.finfo(a.dtype)
    scale = z.abs().max().item() if z.numel() else 0.0
    rtol = _CONTINUITY_RTOL_IN_EPS * finfo.eps
    atol = _CONTINUITY_ATOL_IN_EPS * finfo.eps * scale + finfo.tiny
    return not torch.allclose(a, b, rtol, atol)
