"""One call of `solve`: validate the input, build the `Problem`, and assemble the `Solution`."""

import cmath
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pnode._api.rank_consistency import describe_solve
from pnode._autograd.consistency import ConstraintSolver
from pnode._autograd.function import integrate
from pnode._core.communicator import Communicator
from pnode._core.layout import StateLayout
from pnode._core.results import Solution, SolverError, Stats
from pnode._core.state_vector import StateVector
from pnode._core.types import Leaves, State, StateFunction, Times
from pnode._equations.cost import RunningCost, make_running_cost
from pnode._equations.delay.breakpoints import InitialBreakpoints
from pnode._equations.delay.system import DelaySystem, limit_step_sizes, make_delay_system
from pnode._equations.delay.time_grid import DelayTimeGrid
from pnode._equations.discontinuities import check_distinct_jumps
from pnode._equations.driven.controlled import make_controlled_system
from pnode._equations.driven.stochastic import fill_sde_defaults, get_drift, make_stochastic_system
from pnode._equations.driven.types import CDE, SDE, JointSDE
from pnode._equations.problem_builder import build_problem
from pnode._equations.signals.breakpoints import SignalConsumer, find_signal_breakpoints
from pnode._equations.signals.monitor import SignalMonitor
from pnode._equations.signals.signal import (
    Signal,
    UnplannedSignal,
    enter_signal_context,
    live_signals,
)
from pnode._equations.system import System, get_default_method, make_system
from pnode._equations.time_resolution import are_steps_unresolved, check_time_sensitivity
from pnode._equations.types import DDAE, DDE, IMEX, Equation
from pnode._integrator.config import SolverConfig, make_config
from pnode._integrator.extensions import StepExtension
from pnode._integrator.problem import Problem
from pnode._integrator.short_time_grid import make_time_grid
from pnode._integrator.time_grid import Breakpoints, TimeGrid
from pnode._petsc.runtime import check_index_range
from pnode._petsc.vectors import PetscVectorsRequired, select_vectors
from pnode._rhs.graph.proxies import suspend_proxies
from pnode._rhs.inference_mode import allow_local_graphs


class Driver:
    """The validated arguments of a solve, and the set-up that reverse and forward mode share.

    The arguments are those of `solve`, except that `communicator` replaces `comm`, and that
    `origin` may fix the time from which the offsets of the time grid are measured. Only a
    `SegmentDriver` implements `event` and `dense_output`.

    Attributes:
        has_output_steps_only: Whether the solve takes fixed steps with no `step_size`.
    """

    def __init__(
        self,
        communicator: Communicator,
        equation: StateFunction | Equation,
        y0: State,
        t: Times,
        cost: StateFunction | None = None,
        event: object = None,
        origin: float | None = None,
        *,
        dense_output: bool = False,
        **keywords: Any,
    ) -> None:
        _check_supported(equation)
        layout, y0_leaves = StateLayout.from_state(y0)
        check_index_range(layout.size)
        _check_finite(y0_leaves)
        config = make_config(
            fill_sde_defaults(equation, keywords),
            default_method=get_default_method(equation),
            is_split=isinstance(get_drift(equation), IMEX),
            eps=layout.eps,
        )
        grid = config.grid(equation, y0, t) if callable(config.grid) else config.grid
        time_grid = make_time_grid(t, config, grid, layout.time_dtype, origin)
        if communicator.size > 1:
            description = describe_solve(equation, cost, layout, time_grid, config)
            communicator.check_consistent("in a solve", description)
            layout = layout.distribute(communicator)
        self._host_layout = layout
        layout = select_vectors(
            layout,
            config.ts_options,
            is_implicit=config.tableau.is_implicit,
            needs_arrays=_needs_petsc_arrays(config, communicator),
        )

        self._equation = equation
        self._cost_function = cost
        self._event = event
        self._t = t
        self._y0 = y0_leaves
        self._layout = layout
        self._config = config
        self._grid = grid
        self._base_time_grid = time_grid  # Without the breakpoints of Signals and delays.
        self._has_steps = len(time_grid.outputs) > 1
        self._stats = Stats()
        self._unplanned_signals: list[Signal] = []
        # `_make_system` sets these two.
        self._delay_system: DelaySystem | None = None
        self._cost: RunningCost | None = None
        # `_make_time_grid` sets these two.
        self._signal_jumps: list[Tensor] = []
        self._signal_monitors: list[StepExtension] = []
        self.has_output_steps_only = not config.adaptive and config.step_size is None

    def _run_with_restarts[Result](self, run_once: Callable[[], Result]) -> Result:
        """Call `run_once` again if it finds an unplanned Signal, or needs PETSc's own vectors."""
        while True:
            try:
                with suspend_proxies(), enter_signal_context():
                    return run_once()
            except UnplannedSignal as unplanned:
                self._unplanned_signals.append(unplanned.signal)
            except PetscVectorsRequired:
                if not self._layout.has_torch_vectors:
                    raise
                self._layout = self._host_layout
            self._stats = Stats(f_evals=self._stats.f_evals)

    def _make_system(self) -> System:
        """Convert the equation and the cost into the functions that the stages evaluate."""
        equation = self._equation
        layout = self._layout
        t0 = self._base_time_grid.get_clamped_time(0)
        if isinstance(equation, (DDE, DDAE)):
            self._delay_system = make_delay_system(
                equation, layout, self._y0, self._base_time_grid, self._config
            )
            system = self._delay_system.system
        elif isinstance(equation, (SDE, JointSDE)):
            system = make_stochastic_system(equation, layout, self._y0, t0, self._config)
        elif isinstance(equation, CDE):
            system = make_controlled_system(equation)
        else:
            system = make_system(equation, layout, self._y0, t0, self._config.tableau)
        if self._cost_function is not None:
            self._cost = make_running_cost(
                self._cost_function, system, self._delay_system, layout, self._y0, t0
            )
        return system

    def _make_time_grid(
        self, system: System, earlier_breakpoints: list[InitialBreakpoints] | None = None
    ) -> TimeGrid:
        """Return the time grid with the breakpoints of Signals and delays.

        This also replaces `_config` with one that has their limits on the step size.
        """
        time_grid = self._base_time_grid
        if not self._has_steps:
            return time_grid
        layout = self._layout
        delay_system = self._delay_system
        has_signals = layout.communicator.any(live_signals)
        consumers = self._get_consumers(system, self._y0) if has_signals else []
        breakpoints, signal_max_step, untracked = find_signal_breakpoints(
            consumers, layout, self._unplanned_signals
        )
        self._signal_jumps = [group.times for group in breakpoints if group.order == 0]
        self._limit_step_sizes(signal_max_step)
        config = self._config
        if breakpoints or delay_system or (time_grid.requires_grad and len(time_grid.user_jumps)):
            self._check_jumps(breakpoints)

        arguments = self._t, config, self._grid, layout.time_dtype, breakpoints, time_grid.origin
        if delay_system is not None:
            # The order of the first derivative that jumps at t[0], and its gain from each delay.
            start_order = 0 if delay_system.jumps_at_start else 1
            smoothing = 1 if delay_system.algebraic_function is None else 0
            time_grid = DelayTimeGrid(
                *arguments,
                delay_system.delays.lengths,
                delay_system.delay_rounding,
                start_order,
                smoothing,
                earlier_breakpoints,
            )
        elif breakpoints or signal_max_step < math.inf:
            time_grid = TimeGrid(*arguments)
        self._signal_monitors = []
        if untracked and config.adaptive:
            rtol, _ = config.get_min_tolerances(layout)
            self._signal_monitors.append(SignalMonitor(untracked, layout, time_grid, rtol))
        return time_grid

    def _limit_step_sizes(self, signal_max_step: float) -> None:
        config = self._config
        min_step = config.min_step
        max_step = config.max_step
        if self._delay_system is not None:
            min_step, max_step = limit_step_sizes(config, self._delay_system.shortest_delay)
        max_step = min(max_step, max(signal_max_step, min_step))
        if (min_step, max_step) != (config.min_step, config.max_step):
            self._config = replace(config, min_step=min_step, max_step=max_step)

    def _check_jumps(self, breakpoints: list[Breakpoints]) -> None:
        """Raise for a jump of f or of the history whose part of the gradient would be lost."""
        listed_jumps = self._base_time_grid.user_jumps

        def check_range(signal_jumps: list[Breakpoints], time_range: tuple[float, float]) -> None:
            times = torch.cat([listed_jumps, *(group.times for group in signal_jumps)])
            margin = max([0.0, *(group.margin for group in signal_jumps)])
            check_distinct_jumps(times, margin, time_range)

        jumps = [group for group in breakpoints if group.order == 0]
        time_range = self._base_time_grid.get_time_range()
        check_range([group for group in jumps if not group.is_history], time_range)
        delay_system = self._delay_system
        if delay_system and delay_system.history and delay_system.history.time_range:
            history_jumps = [group for group in jumps if group.is_history]
            check_range(history_jumps, delay_system.history.time_range)
            if not (history_jumps or (listed_jumps < time_range[0]).any()):
                delay_system.check_history(self._layout)

    def _get_consumers(self, system: System, y: Leaves) -> list[SignalConsumer]:
        """Return each of the user's functions, with arguments for a call at the state `y`."""
        time_range = self._base_time_grid.get_time_range()
        if self._delay_system is None:
            consumers = [
                SignalConsumer(function, time_range, arguments)
                for function, arguments in system.get_example_calls(y)
            ]
        else:
            consumers = self._delay_system.make_consumers(y, time_range)
        if self._cost is not None:
            consumers.append(self._cost.make_consumer(y, time_range))
        return consumers

    def _integrate(self, problem: Problem, y0: Leaves, value_system: System) -> list[Tensor]:
        """Take the steps, and check that the dtype of t could resolve them for f.

        `value_system` is the problem's system without tangents.
        """
        time_grid = problem.time_grid

        def check_resolution(ys: list[Tensor] | None, end_offset: float) -> None:
            offsets = [*problem.step_starts, end_offset]
            if not are_steps_unresolved(time_grid, offsets, self._layout):
                return
            final_state = self._y0
            if ys is not None:
                index = (-1, 0) if problem.config.has_tangents else -1
                final_state = [outputs.detach()[index] for outputs in ys]
            consumers = self._get_consumers(value_system, self._y0)
            consumers += self._get_consumers(value_system, final_state)
            check_time_sensitivity(consumers, time_grid, end_offset, self._layout)

        try:
            results = integrate(problem, y0)
        except SolverError as error:
            if error.t is not None and error.ys is not None:
                check_resolution(None, time_grid.to_offset(error.t))
            raise
        check_resolution(results[: len(y0)], time_grid.outputs.item(-1))
        return results


class SolveDriver(Driver):
    """Runs a solve whose results are differentiable in reverse mode."""

    def run(self) -> Solution:
        """Solve, and return the solution."""
        # Newton's and Milstein's methods differentiate f even if the caller needs no gradient.
        differentiates_f = self._config.tableau.is_implicit or self._config.method == "milstein"
        needs_graphs = differentiates_f and not torch.is_grad_enabled()
        functions = self._equation, self._cost_function

        def run_once() -> Solution:
            with allow_local_graphs(functions) if needs_graphs else nullcontext():
                return self._solve()

        return self._run_with_restarts(run_once)

    def _solve(self) -> Solution:
        layout = self._layout
        system = self._make_system()
        time_grid = self._make_time_grid(system)
        config = self._config
        y0 = self._y0
        constraint_solver = None
        if system.algebraic_projectors:
            constraint_solver = ConstraintSolver(system, layout, time_grid, config, self._stats)
            y0 = constraint_solver.correct_state(0, y0)
        extensions = self._make_extensions(system, time_grid, y0)
        if not self._has_steps:
            return self._make_initial_solution(y0)

        problem = build_problem(
            system,
            layout,
            y0,
            time_grid,
            config,
            self._stats,
            delay_system=self._delay_system,
            cost=self._cost,
            extensions=extensions,
        )
        results = self._integrate(problem, y0, system)

        if constraint_solver is not None:
            results[: len(y0)] = constraint_solver.correct_outputs(results[: len(y0)])
        return self._make_solution(results)

    def _make_extensions(
        self, system: System, time_grid: TimeGrid, y0: Leaves
    ) -> list[StepExtension]:
        """Return the extensions to pass to `build_problem`. A subclass may add its own."""
        return list(self._signal_monitors)

    def _make_initial_solution(self, y0: Leaves) -> Solution:
        """Return the solution for a `t` with only one entry."""
        leaves = y0
        if self._delay_system and self._delay_system.algebraic_function:
            leaves = y0 + self._delay_system.initial_value
        results = [leaf.unsqueeze(0).clone() for leaf in leaves]
        if self._cost is not None:
            results += StateVector(self._cost.layout).read()
        return self._make_solution(results)

    def _make_solution(self, results: list[Tensor]) -> Solution:
        """Unflatten `results`: the outputs of y, then those of a DDAE's r, then the cost."""
        ys = self._layout.unflatten(results)
        remaining = results[len(self._y0) :]
        if self._delay_system and self._delay_system.algebraic_function:
            r_layout = self._delay_system.delays.selector.layout
            ys = ys, r_layout.unflatten(remaining)
            remaining = remaining[len(r_layout.leaves) :]
        cost = None if self._cost is None else self._cost.layout.unflatten(remaining)
        return Solution(ys, self._stats, cost)


def _needs_petsc_arrays(config: SolverConfig, communicator: Communicator) -> bool:
    """Return whether a solve uses a TSTrajectory, or may assemble a matrix."""
    if config.checkpointing.petsc_options is not None:
        return True
    if not config.tableau.is_implicit:
        return False
    # If a custom preconditioner turns out to be a matrix, a serial solve starts again.
    is_custom = callable(config.linear_solver) and communicator.size == 1
    is_matrix_free = is_custom or config.linear_solver == "gmres"
    return not is_matrix_free or config.ts_options.solver.pc_type not in (None, "none")


def _check_supported(equation: object) -> None:
    if not callable(equation):
        raise TypeError(f"The equation must be a callable f(t, y), not {type(equation).__name__}.")
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            "OnlineSensitivity cannot run under a torch.func transform. Use pnode.solve."
        )


def _check_finite(y0: Leaves) -> None:
    for leaf in y0:
        # The sum is the faster test, but it can overflow even if all entries are finite.
        if not (cmath.isfinite(leaf.detach().sum().item()) or leaf.isfinite().all()):
            raise ValueError("y0 contains NaN or infinity. Check what produced it.")
