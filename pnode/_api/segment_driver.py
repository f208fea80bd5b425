"""One solve with events or a dense output, which ends at the first event."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from pnode._api.driver import SolveDriver
from pnode._autograd.event_time import attach_event_gradient
from pnode._core.communicator import Communicator
from pnode._core.layout import StateLayout
from pnode._core.results import Solution, warn_user
from pnode._core.types import Leaves
from pnode._equations.callbacks import has_callbacks
from pnode._equations.cost_quadrature import CostQuadrature
from pnode._equations.dense_output import DenseOutputRecorder, StepPolynomials
from pnode._equations.event_types import Event
from pnode._equations.events import DetectorState, EventDetector
from pnode._equations.signals.breakpoints import SignalConsumer
from pnode._equations.system import System
from pnode._integrator.config import SolverConfig
from pnode._integrator.extensions import StepExtension
from pnode._integrator.problem import Problem
from pnode._integrator.time_grid import TimeGrid
from pnode._rhs.functions import CallSignature, StageFunction


class SegmentContext(NamedTuple):
    """How a solve relates to the other segments of its chain.

    Attributes:
        detector_state: The final state of the previous segment's detector, if there is one.
        dense_bytes: The memory of the other segments' dense output.
        may_be_recomputed: Whether the backward pass solves the segments again.
        is_recomputed: Whether this is such a solve.
    """

    detector_state: DetectorState | None
    dense_bytes: int
    may_be_recomputed: bool
    is_recomputed: bool


class SegmentDriver(SolveDriver):
    """Adds an `EventDetector` and a `DenseOutputRecorder` to a solve.

    The `event_t` of its solution is in float64, and may be the time of a reset. `run` sets these
    attributes.

    Attributes:
        detector: The detector, if there are events.
        polynomials: The dense output, if it was requested and the solve took a step.
        anchor: The result of the solve through which the dense output is differentiated.
        node: The autograd node of the solve, if it has one.
    """

    def __init__(
        self,
        communicator: Communicator,
        events: tuple[Event, ...],
        context: SegmentContext,
        **keywords: Any,
    ) -> None:
        super().__init__(communicator, **keywords)
        self._events = events
        self._context = context
        self._has_dense_output = keywords["dense_output"]
        self._has_algebraic_variables = False
        self._quadrature: CostQuadrature | None = None
        self.detector: EventDetector | None = None
        self.polynomials: StepPolynomials | None = None
        self.anchor: Tensor | None = None
        self.node: Any = None

    @property
    def layout(self) -> StateLayout:
        """The layout of the state."""
        return self._layout

    @property
    def config(self) -> SolverConfig:
        """The settings of the solve."""
        return self._config

    def get_detector_state(self, final_state: Leaves) -> DetectorState:
        """Return what the next segment's detector needs, given the last output of this solve."""
        assert self.detector is not None
        state = self.detector.get_state()
        crossing = self.detector.crossing
        if crossing is not None and self._has_algebraic_variables:
            return self.detector.widen_zeros(state, crossing.time, final_state)
        return state

    def _get_consumers(self, system: System, y: Leaves) -> list[SignalConsumer]:
        consumers = super()._get_consumers(system, y)
        time_range = self._base_time_grid.get_time_range()
        for event in self._events:
            consumers.append(SignalConsumer(_wrap_condition(event), time_range, y, is_event=True))
        return consumers

    def _make_extensions(
        self, system: System, time_grid: TimeGrid, y0: Leaves
    ) -> list[StepExtension]:
        self._check_system(system, time_grid)
        extensions = super()._make_extensions(system, time_grid, y0)
        layout = self._layout
        config = self._config
        context = self._context
        if self._events:
            self.detector = EventDetector(
                self._events, layout, config, time_grid, y0, context.detector_state
            )
            extensions.append(self.detector)
            self._has_steps &= self.detector.initial_event_index is None
        if self._has_dense_output and self._has_steps:
            is_first = context.detector_state is None
            if is_first and config.adaptive and config.interpolant.is_low_order:
                warn_user(
                    f"The dense output of method={config.method!r} is of a lower order than its "
                    'steps, and may miss the tolerance. Use method="stiff", or list the times in t.'
                )
            self.polynomials = StepPolynomials(layout, config, time_grid)
            recorder = DenseOutputRecorder(
                self.polynomials,
                config,
                time_grid,
                context.dense_bytes,
                stores_polynomials=not context.is_recomputed,
            )
            extensions.append(recorder)
        return extensions

    def _check_system(self, system: System, time_grid: TimeGrid) -> None:
        self._has_algebraic_variables = bool(system.algebraic_projectors)
        has_jumps = self._has_steps and (self._signal_jumps or len(time_grid.user_jumps))
        if self._has_algebraic_variables and has_jumps:
            feature = "An event" if self._events else "A dense output"
            raise NotImplementedError(
                f"{feature} cannot be combined with algebraic variables and jumps, including those "
                'of a Signal with kind="hold". Solve from each jump to the next.'
            )
        if self._context.may_be_recomputed and has_callbacks(system.callback_owner):
            raise NotImplementedError(
                "Step callbacks cannot be combined with both a reset and limits in checkpoints, "
                "because the backward pass would call them again. Remove one of the three."
            )

    def _integrate(self, problem: Problem, y0: Leaves, value_system: System) -> list[Tensor]:
        results = super()._integrate(problem, y0, value_system)
        self.node = results[0].grad_fn
        quadratures = (x for x in problem.extensions if isinstance(x, CostQuadrature))
        self._quadrature = next(quadratures, None)
        if self.polynomials is not None:
            self.anchor = results.pop()
            if self.node is not None:
                self.node.register_hook(self.polynomials.queue.clear)
        return results

    def _make_solution(self, results: list[Tensor]) -> Solution:
        if self.detector is None or self.detector.crossing is None:
            return super()._make_solution(results)
        leaf_count = len(self._y0)
        event_t, ys = attach_event_gradient(
            self.detector, results[:leaf_count], self._layout.time_dtype
        )
        costs = results[leaf_count:]
        if self._quadrature is not None and event_t.requires_grad:
            shift = event_t - event_t.detach()
            pairs = zip(costs, self._quadrature.get_final_rate(), strict=True)
            costs = [cost + shift.to(cost) * rate for cost, rate in pairs]
        return replace(super()._make_solution(ys + costs), event_t=event_t)

    def _make_initial_solution(self, y0: Leaves) -> Solution:
        solution = super()._make_initial_solution(y0)
        if self.detector is None or self.detector.initial_event_index is None:
            return solution
        ys = self._layout.unflatten([torch.stack([leaf, leaf]) for leaf in y0])
        event_t = torch.as_tensor(self._t[0], dtype=torch.float64).reshape(()).clone()
        return replace(solution, ys=ys, event_t=event_t)


def _wrap_condition(event: Event) -> StageFunction:
    condition = event.condition

    def call_condition(layout: StateLayout, t: Tensor, leaves: Leaves) -> Leaves:
        return tree_leaves(condition(t, layout.unflatten(leaves)))

    return StageFunction(call_condition, CallSignature.SLOPE)
