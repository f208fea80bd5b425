"""A solve that carries tangents forward, and stores nothing for a backward pass.

Each tensor of its state is a stack: the value at index 0, followed by one tangent per direction.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._api.driver import Driver
from pnode._autograd.consistency import ConstraintSolver
from pnode._core.layout import StateLayout
from pnode._core.results import Stats
from pnode._core.types import Leaves
from pnode._equations.callbacks import has_callbacks
from pnode._equations.delay.breakpoints import (
    InitialBreakpoints,
    find_distinct_pairs,
    label_clusters,
)
from pnode._equations.delay.selector import DelaySelector
from pnode._equations.delay.system import DelaySystem, check_delay_config, validate_history_value
from pnode._equations.delay.tangent_evaluator import (
    GridTangents,
    HistoryWindow,
    TangentDelayEvaluator,
    TimeTangents,
)
from pnode._equations.delay.time_grid import DelayTimeGrid
from pnode._equations.double_backward_check import ContextFactory, select_tangent_context
from pnode._equations.problem_builder import build_problem
from pnode._equations.signals.signal import signal_context
from pnode._equations.system import System
from pnode._equations.tangent import (
    Jvp,
    compute_jacobians,
    jvp_forward_ad,
    make_double_backward_jvp,
    make_stacked_layout,
    make_tangent_system,
)
from pnode._equations.types import DDAE, DDE
from pnode._rhs.captures.side_effects import SideEffectState
from pnode._rhs.captures.values import CapturedValues
from pnode._rhs.functions import StageFunction
from pnode._rhs.inference_mode import allow_local_graphs

# The history is kept for this multiple of the longest delay, in case training lengthens that.
_HISTORY_LENGTH_FACTOR = 2.0
_MAX_BREAKPOINT_ORDER = 64
_EMPTY_WINDOW = HistoryWindow(np.zeros(0), (), np.zeros(0))


class RecentBreakpoints(NamedTuple):
    """The breakpoints that a following solve must propagate. Each array has one row for each."""

    times: np.ndarray
    tangents: np.ndarray
    orders: np.ndarray
    keys: np.ndarray


@dataclass
class OnlineState:
    """What one call of `OnlineSensitivity.advance` passes to the next.

    The attributes from `delay_system` on serve only a delay equation.

    Attributes:
        parameters: The tensors with respect to which the tangents are taken.
        directions: A stack of directions for each parameter, or None for the whole Jacobian.
        stack_with_tangents: Stacks each of some tensors on its derivatives.
        context: The context in which f has correct tangents, once that has been determined.
        delay_system: The equation's functions, without tangents.
        origin: The offset at which the first solve started.
        history: The stacks of a constant history.
        r: The stacks of a DDAE's r at the latest time.
        window: The last steps, which the next solve may read.
        breakpoints: The breakpoints within that window.
    """

    parameters: Leaves
    directions: Leaves | None
    stack_with_tangents: Callable[[list[Tensor]], list[Tensor]]
    context: ContextFactory | None = None
    delay_system: DelaySystem | None = None
    origin: float = 0.0
    history: Leaves = field(default_factory=list)
    r: Leaves = field(default_factory=list)
    window: HistoryWindow = _EMPTY_WINDOW
    breakpoints: RecentBreakpoints | None = None


class TangentDriver(Driver):
    """Runs a solve of the equation together with its tangents."""

    def run(
        self,
        y0_stacks: Leaves,
        online: OnlineState | None = None,
        side_effects: SideEffectState | None = None,
    ) -> tuple[list[Tensor], Stats]:
        """Return the stacks at the output times, and the work done.

        Args:
            y0_stacks: The initial state with its tangents.
            online: The parameters and the state of an `OnlineSensitivity`. Without it, the dual
                tensors that f captures give the one direction.
            side_effects: Observes f, for a caller that will undo this solve's side effects.
        """
        stacks = self._run_with_restarts(partial(self._solve, y0_stacks, online, side_effects))
        return stacks, self._stats

    def _solve(
        self, y0_stacks: Leaves, online: OnlineState | None, side_effects: SideEffectState | None
    ) -> list[Tensor]:
        if (
            self._cost_function
            or self._event
            or self._layout.communicator.size > 1
            or self._base_time_grid.requires_grad
        ):
            raise NotImplementedError(
                "Forward sensitivities do not support costs, events, comm or learned times. Use "
                "solve and backward."
            )
        stacked_layout = make_stacked_layout(self._layout, len(y0_stacks[0]) - 1)
        if not isinstance(self._equation, DDE | DDAE):
            with allow_local_graphs(self._equation):
                return self._solve_ordinary(y0_stacks, stacked_layout, online, side_effects)
        if online is None:
            raise NotImplementedError(
                "Forward mode does not support delay equations. Use OnlineSensitivity, or backward."
            )
        with allow_local_graphs(self._equation):
            return self._solve_delayed(self._equation, y0_stacks, stacked_layout, online)

    def _solve_ordinary(
        self,
        y0_stacks: Leaves,
        stacked_layout: StateLayout,
        online: OnlineState | None,
        side_effects: SideEffectState | None,
    ) -> list[Tensor]:
        with torch.enable_grad():  # A mass matrix may be learned.
            value_system = self._make_system()
            time_grid = self._make_time_grid(value_system)
        jvp = self._select_jvp(value_system, value_system.get_example_calls(self._y0), online)
        system = make_tangent_system(value_system, self._layout, jvp, side_effects)
        config = self._config.for_tangents(self._layout)
        stats = self._stats
        constraint_solver = None
        if system.algebraic_projectors:
            constraint_solver = ConstraintSolver(system, stacked_layout, time_grid, config, stats)
            y0_stacks = constraint_solver.correct_state(0, y0_stacks)
        if not self._has_steps:
            return [stack.unsqueeze(0) for stack in y0_stacks]
        problem = build_problem(
            system,
            stacked_layout,
            y0_stacks,
            time_grid,
            config,
            stats,
            extensions=self._signal_monitors,
        )
        if side_effects is not None:
            side_effects.include_unobserved_tensors(problem.evaluator.side_effects)
        stacks = self._integrate(problem, y0_stacks, value_system)
        return stacks if constraint_solver is None else constraint_solver.correct_outputs(stacks)

    def _select_jvp(
        self, system: System, calls: list[tuple[StageFunction, Leaves]], online: OnlineState | None
    ) -> Jvp:
        """Return the function that computes f's tangents. `calls` are examples to probe it with."""
        if has_callbacks(system.callback_owner):
            raise NotImplementedError("Forward sensitivities call no step callbacks. Use solve.")
        if online is None:
            signal_context.tracked = ()  # A held Signal then rejects a time that has a tangent.
            return jvp_forward_ad
        if any(times.requires_grad for times in self._signal_jumps):
            raise NotImplementedError(
                "Online sensitivities cannot follow the jumps of a held Signal with a learned lag. "
                'Use kind="linear", or solve and backward.'
            )
        if online.context is None:
            t0 = self._base_time_grid.get_clamped_time(0)
            online.context = select_tangent_context(
                calls, self._layout, t0, online.parameters, needs_second_order=False
            )
        if self._config.compile:
            # A trace would cut the path from a parameter to a tensor that was derived from it.
            captures = CapturedValues([function.call for function, _ in calls], complete=True)
            if any(tensor.grad_fn is not None for tensor in captures.tensors.values()):
                self._config = replace(self._config, compile=False)
        return make_double_backward_jvp(online.parameters, online.directions, online.context)

    def _solve_delayed(
        self,
        equation: DDE | DDAE,
        y0_stacks: Leaves,
        stacked_layout: StateLayout,
        online: OnlineState,
    ) -> list[Tensor]:
        delay_system = online.delay_system or self._start_history(online)
        if not self._has_steps:
            return [stack.unsqueeze(0) for stack in y0_stacks + online.r]

        # Everything that moves the time grid is made a linear function of `perturbation`, which has
        # one entry per direction. One Jacobian then gives the tangents of all times.
        direction_count = len(y0_stacks[0]) - 1
        perturbation = torch.zeros(
            direction_count, dtype=torch.float64, device="cpu", requires_grad=True
        )
        with torch.enable_grad():
            time_grid, delay_stack = self._make_perturbed_grid(equation, online, perturbation)
            points = torch.from_numpy(time_grid.points)
            if time_grid.requires_grad:
                points = time_grid.offset_tensors[1]
            breakpoint_times = torch.cat([group.times for group in time_grid.breakpoints])
            point_tangents, breakpoint_tangents = compute_jacobians(
                [points, breakpoint_times], [perturbation], create_graph=False
            )
        time_grid.requires_grad = False
        time_grid.offset_tensors = []
        time_grid.history_index.resume(online.origin, online.window.edges, _HISTORY_LENGTH_FACTOR)

        functions = filter(None, (delay_system.system.slope, delay_system.algebraic_function))
        calls = [(function, self._y0 + delay_system.initial_z) for function in functions]
        jvp = self._select_jvp(delay_system.system, calls, online)
        if delay_system.history is None:  # An optimizer may have updated a constant history.
            with torch.enable_grad():
                delayed_layout = delay_system.delays.selector.layout
                history = validate_history_value(equation.history, delayed_layout)
            online.history = online.stack_with_tangents(history)

        time_tangents = TimeTangents(direction_count)
        make_evaluator = partial(
            TangentDelayEvaluator,
            time_tangents,
            GridTangents(point_tangents.T.numpy(), delay_stack[1:].T.numpy()),
            online.window,
        )
        stacked_system = _add_delay_tangents(
            online, self._layout, delay_stack[0], jvp, time_tangents
        )
        stacked_system = replace(stacked_system, make_evaluator=make_evaluator)
        problem = build_problem(
            stacked_system.system,
            stacked_layout,
            y0_stacks,
            time_grid,
            self._config.for_tangents(self._layout),
            self._stats,
            delay_system=stacked_system,
            extensions=self._signal_monitors,
        )
        results = self._integrate(problem, y0_stacks, delay_system.system)

        assert isinstance(problem.evaluator, TangentDelayEvaluator)
        online.window = problem.evaluator.get_last_window()
        online.r = [outputs[-1] for outputs in results[len(y0_stacks) :]]
        history_length = _HISTORY_LENGTH_FACTOR * delay_stack[0].max().item()
        online.breakpoints = _select_recent_breakpoints(
            time_grid.breakpoints,
            breakpoint_tangents.T.numpy(),
            time_grid.outputs.item(-1) - history_length,
        )
        return results

    def _start_history(self, online: OnlineState) -> DelaySystem:
        """Initialize `online` for the first solve of a delay equation."""
        with torch.enable_grad():
            self._make_system()
            assert self._delay_system is not None
            online.delay_system = self._delay_system
            online.origin = self._base_time_grid.outputs.item(0)
            if self._delay_system.algebraic_function:
                online.r = online.stack_with_tangents(self._delay_system.initial_value)
        return self._delay_system

    def _make_perturbed_grid(
        self, equation: DDE | DDAE, online: OnlineState, perturbation: Tensor
    ) -> tuple[DelayTimeGrid, Tensor]:
        """Return the time grid as a function of `perturbation`, and the stack of the delays."""
        assert online.delay_system is not None
        delays = equation.get_delays_and_sources()[0].to("cpu", torch.float64).reshape(-1)
        (delay_stack,) = online.stack_with_tangents([delays])
        lengths = delay_stack[0]
        check_delay_config(lengths.min().item(), self._base_time_grid, self._config)
        earliest_lookup = self._base_time_grid.outputs.item(0) - lengths.max().item()
        if len(online.window.edges) and online.window.edges[0] > max(
            online.origin, earliest_lookup
        ):
            raise ValueError(
                f"A delay has grown to {lengths.max():g} since the last call, which is more than "
                "twice the longest delay in that call, and the history is not stored that far "
                "back. Change the delay in smaller increments."
            )
        if delays.requires_grad:
            lengths = lengths + perturbation @ delay_stack[1:]
        self._delay_system = replace(
            online.delay_system, delays=online.delay_system.delays._replace(lengths=lengths)
        )

        earlier_breakpoints = None
        if online.breakpoints is not None:
            time_values, tangents, orders, keys = online.breakpoints
            times = torch.from_numpy(time_values)
            if tangents.any():
                times = times + torch.from_numpy(tangents) @ perturbation
            earlier_breakpoints = [
                InitialBreakpoints(times[orders == order], order, keys[orders == order])
                for order in set(orders.tolist())
            ]
            # The breakpoints of the history are among those, so it needs no second probe.
            self._delay_system = replace(self._delay_system, history=None)
        time_grid = self._make_time_grid(self._delay_system.system, earlier_breakpoints)
        assert isinstance(time_grid, DelayTimeGrid)
        return time_grid, delay_stack


def _select_recent_breakpoints(
    groups: list[InitialBreakpoints], tangents: np.ndarray, min_offset: float
) -> RecentBreakpoints:
    """Return the distinct breakpoints from `min_offset` on."""
    times = np.concatenate([group.times.numpy(force=True) for group in groups])
    orders = np.concatenate([np.full(len(group.times), group.order) for group in groups])
    keys = np.concatenate(
        [np.zeros(len(group.times), int) if group.keys is None else group.keys for group in groups]
    )
    indices = np.flatnonzero(times >= min_offset)
    labels = label_clusters(times[indices], 0.0) * _MAX_BREAKPOINT_ORDER + orders[indices]
    indices = indices[find_distinct_pairs(labels, keys[indices])[0]]
    return RecentBreakpoints(times[indices], tangents[indices], orders[indices], keys[indices])


def _add_delay_tangents(
    online: OnlineState,
    value_layout: StateLayout,
    delay_lengths: Tensor,
    jvp: Jvp,
    time_tangents: TimeTangents,
) -> DelaySystem:
    """Return the delay equation on stacks, in which the time has tangents too."""
    delay_system = online.delay_system
    assert delay_system is not None
    value_selector = delay_system.delays.selector
    stacked_layout = make_stacked_layout(value_selector.layout, len(time_tangents.time))
    selector = DelaySelector(stacked_layout, value_selector.shape, value_selector.sources)
    z = selector.new_vector()

    def add_tangents(function: StageFunction, *, is_slope: bool = False) -> StageFunction:
        def call(_: StateLayout, t: Tensor, y: Leaves, z_stacks: Sequence[Tensor] = ()) -> Leaves:
            time_stack = torch.cat([t[None], torch.from_numpy(time_tangents.time).to(t)])
            stacks = [time_stack, *y, *(x.movedim(len(value_selector.shape), 0) for x in z_stacks)]
            results = jvp(lambda x: function.call_on_leaves(value_layout, x[0], x[1:]), stacks)
            if not is_slope:
                return results
            # A slope enters its step multiplied by the step size, which has tangents as well.
            factors = torch.from_numpy(np.append(0, time_tangents.log_step_size))
            return [x + torch.tensordot(factors.to(x), x[0], 0) for x in results]

        return function._replace(
            call=call,
            extra_argument=None if function.extra_argument is None else z,
            result_layout=None if function.result_layout is None else stacked_layout,
            user_functions=(),  # `call` reads `time_tangents`, which change between stages.
        )

    slope = add_tangents(delay_system.system.slope, is_slope=True)
    history = delay_system.history
    h = delay_system.algebraic_function
    return replace(
        delay_system,
        system=System(None, slope, slope),
        # `build_problem` replaces -1 with the index of the history function.
        delays=delay_system.delays._replace(
            lengths=delay_lengths, selector=selector, z=z, history=online.history or -1
        ),
        history=None if history is None else add_tangents(history),
        algebraic_function=None if h is None else add_tangents(h),
    )
