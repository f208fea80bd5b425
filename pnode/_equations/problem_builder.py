"""Building the `Problem` that the loops run, from a `System` and the features of a solve."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pnode._core.layout import StateLayout
from pnode._core.results import Stats
from pnode._core.types import Leaves
from pnode._equations.callbacks import StepCallbacks, find_callbacks, has_callbacks
from pnode._equations.cost import RunningCost
from pnode._equations.cost_quadrature import CostQuadrature
from pnode._equations.delay.evaluator import DelayEvaluator
from pnode._equations.delay.extensions import PARABOLA_TERM_COUNT, AlgebraicHistory, StateHistory
from pnode._equations.delay.system import DelaySystem
from pnode._equations.delay.time_grid import DelayTimeGrid
from pnode._equations.driven.controlled import separate_control
from pnode._equations.driven.inputs import supply_inputs
from pnode._equations.system import System
from pnode._implicit.preconditioner import Preconditioner
from pnode._integrator.config import SolverConfig
from pnode._integrator.extensions import DifferentiableExtension, StepExtension
from pnode._integrator.problem import Problem
from pnode._integrator.time_grid import TimeGrid
from pnode._methods.tableau import StageKind
from pnode._rhs.base import Evaluator
from pnode._rhs.compile.policy import select_evaluator
from pnode._rhs.functions import CallSignature, StageFunction


def build_problem(
    system: System,
    layout: StateLayout,
    y0: Leaves,
    time_grid: TimeGrid,
    config: SolverConfig,
    stats: Stats,
    *,
    delay_system: DelaySystem | None = None,
    cost: RunningCost | None = None,
    extensions: Sequence[StepExtension] = (),
    value_evaluator: Evaluator | None = None,
) -> Problem:
    """Choose the evaluator of `system`, and assemble the problem with its extensions.

    Args:
        system: The functions that the stages evaluate.
        layout: The layout of the state.
        y0: The initial state.
        time_grid: The output times, and the times on which steps must end.
        config: The settings.
        stats: The counters that the solve adds to.
        delay_system: The delays and the history, for a delay equation.
        cost: A running cost to integrate.
        extensions: Further step extensions. The step callbacks of `system` are added to them.
        value_evaluator: If `system` adds tangents to an earlier solve, that solve's evaluator.
    """
    system = separate_control(system, layout, time_grid, config)
    kinds = config.tableau.stage_kinds
    stage_functions = {
        kind: system.get_function(kind) for kind in dict.fromkeys(kinds or [StageKind.SLOPE])
    }
    table = _FunctionTable()
    indices = {kind: table.add(function) for kind, function in stage_functions.items()}
    if delay_system is not None:
        for function in filter(None, (delay_system.algebraic_function, delay_system.history)):
            table.add(function)
    if cost is not None:
        table.add(cost.function)

    preconditioners = {
        indices[kind]: _make_preconditioner(kind, layout, config)
        for kind, function in stage_functions.items()
        if kind is StageKind.IMPLICIT or function.signature is CallSignature.RESIDUAL
    }

    callbacks = find_callbacks(system.callback_owner, is_adaptive=config.adaptive)
    step_functions = [function for x in extensions for function in x.user_functions]
    if config.norm is not None:
        step_functions.append(config.norm)
    if preconditioners and callable(config.linear_solver):
        step_functions.append(config.linear_solver)
    direct_evaluator = select_evaluator(
        table.functions,
        layout,
        y0,
        time_grid.get_time_range(),
        stats,
        compile=config.compile,
        needs_time_grad=time_grid.requires_grad,
        is_implicit=bool(kinds),
        has_callbacks=bool(callbacks) and has_callbacks(system.callback_owner),
        step_functions=tuple(step_functions),
        value_evaluator=value_evaluator,
    )
    evaluator = supply_inputs(direct_evaluator)

    if callbacks:
        extensions = [*extensions, StepCallbacks(callbacks, evaluator)]
    if any(extension.may_stop for extension in extensions):
        time_grid.step_count = None  # The solve may end at any step.
    stage_indices = [indices[kind] for kind in kinds]
    template = _ProblemTemplate(
        system,
        config,
        evaluator,
        table,
        stage_indices,
        preconditioners,
        delay_system,
        cost,
        [x for x in extensions if isinstance(x, DifferentiableExtension)],
    )
    return template.instantiate(time_grid, stats, extensions)


def _make_preconditioner(
    kind: StageKind, layout: StateLayout, config: SolverConfig
) -> Preconditioner:
    checkpointing = config.checkpointing
    memory = checkpointing.checkpoints.memory
    max_bytes = math.inf if memory is None or checkpointing.is_budget_in_vectors else float(memory)
    linear_solver = config.linear_solver
    if kind is not StageKind.IMPLICIT and callable(linear_solver):
        linear_solver = "auto"  # The user's preconditioner approximates an implicit stage's matrix.
    return Preconditioner(
        layout, linear_solver, config.ts_options.solver, max_bytes, config.jacobian_sparsity
    )


class _FunctionTable:
    """Numbers the distinct functions of a solve. An evaluator refers to them by these indices."""

    def __init__(self) -> None:
        self.functions: list[StageFunction] = []
        self._indices: dict[int, int] = {}

    def add(self, function: StageFunction) -> int:
        """Append `function` unless its callable is already present, and return its index."""
        index = self._indices.setdefault(id(function.call), len(self.functions))
        if index == len(self.functions):
            self.functions.append(function)
        return index

    def get_index(self, function: StageFunction) -> int:
        """Return the index of a function that was added."""
        return self._indices[id(function.call)]


@dataclass
class _ProblemTemplate:
    """The parts of a problem that do not depend on its time grid."""

    system: System
    config: SolverConfig
    evaluator: Evaluator
    table: _FunctionTable
    stage_functions: list[int]
    preconditioners: dict[int, Preconditioner]
    delay_system: DelaySystem | None
    cost: RunningCost | None
    other_differentiable_extensions: list[DifferentiableExtension]

    def rebuild(self, time_grid: TimeGrid, stats: Stats) -> Problem:
        """Return a problem on `time_grid`, with new instances of the differentiable extensions."""
        others = [x.rebuild(time_grid, stats) for x in self.other_differentiable_extensions]
        return self.instantiate(time_grid, stats, others)

    def instantiate(
        self, time_grid: TimeGrid, stats: Stats, other_extensions: Sequence[StepExtension]
    ) -> Problem:
        """Return a problem on `time_grid`, with a new history and a new cost integral."""
        evaluator = self.evaluator
        extensions: list[StepExtension] = []
        if self.delay_system is not None:
            evaluator, history = self._make_delay_parts(self.delay_system, time_grid, stats)
            extensions.append(history)
        if self.cost is not None:
            quadrature = CostQuadrature(
                evaluator,
                self.table.get_index(self.cost.function),
                self.cost.layout,
                self.config,
                time_grid,
                stats,
                has_algebraic_variables=bool(self.system.algebraic_projectors),
            )
            extensions.append(quadrature)
        return Problem(
            evaluator=evaluator,
            time_grid=time_grid,
            config=self.config,
            extensions=[*extensions, *other_extensions],
            stats=stats,
            stage_functions=self.stage_functions,
            preconditioners=self.preconditioners,
            algebraic_projectors=self.system.algebraic_projectors,
            has_probed_projectors=self.system.has_probed_projectors,
            has_singular_mass=self.system.has_singular_mass,
            rebuild=self.rebuild,
            system=self.system,
        )

    def _make_delay_parts(
        self, delay_system: DelaySystem, time_grid: TimeGrid, stats: Stats
    ) -> tuple[DelayEvaluator, StepExtension]:
        """Return the evaluator that reads the history, and the extension that writes it."""
        assert isinstance(time_grid, DelayTimeGrid)
        config = self.config
        delays = delay_system.delays
        if delay_system.history is not None:
            delays = delays._replace(history=self.table.get_index(delay_system.history))
        h = delay_system.algebraic_function
        term_count = len(config.interpolant.coefficients) if h is None else PARABOLA_TERM_COUNT
        evaluator = delay_system.make_evaluator(
            self.evaluator, delays, time_grid.history_index, term_count, time_grid.jump_margin
        )
        if h is None:
            return evaluator, StateHistory(evaluator, config)
        r_layout = delays.selector.layout
        history = AlgebraicHistory(
            evaluator, self.table.get_index(h), r_layout, config, time_grid, stats
        )
        return evaluator, history
