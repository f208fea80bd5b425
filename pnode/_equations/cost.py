"""Conversion of a running cost to a function that a solve can evaluate at its stages."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.state_vector import StateVector
from pnode._core.types import Leaves, State, StateFunction
from pnode._equations.delay.system import DelaySystem
from pnode._equations.signals.breakpoints import SignalConsumer, probe_without_side_effects
from pnode._equations.system import System
from pnode._implicit.projection import Projector, project_algebraic
from pnode._rhs.functions import CallSignature, StageFunction

# Maps the layout, the time, the leaves of y and those of any extra argument to the state that the
# user's cost receives.
type _StateBuilder = Callable[..., State]


class RunningCost(NamedTuple):
    """The integrand of `solve(..., cost=...)`.

    Attributes:
        function: The integrand. With algebraic variables it takes an extra argument after y: their
            correction, or the delayed values z of a `DDAE`.
        layout: The layout of the integrand's result.
        example_extra_argument: The leaves of an example of the extra argument, if there is one.
    """

    function: StageFunction
    layout: StateLayout
    example_extra_argument: Leaves

    def make_consumer(self, y0: Leaves, time_range: tuple[float, float]) -> SignalConsumer:
        """Describe how to call the cost in order to find the Signals that it reads."""
        return SignalConsumer(self.function, time_range, y0 + self.example_extra_argument)


def make_running_cost(
    cost: StateFunction,
    system: System,
    delay_system: DelaySystem | None,
    layout: StateLayout,
    y0: Leaves,
    t0: float,
) -> RunningCost:
    """Wrap the user's cost, and call it once at `t0` to find the layout of its result.

    Raises:
        TypeError: `cost` is not callable, or does not return floating-point tensors.
    """
    if not callable(cost):
        raise TypeError(f"cost must be a function q(t, y), not {type(cost).__name__}.")
    extra_argument = None
    user_functions: tuple[object, ...] = (cost,)
    build_state: _StateBuilder = _unflatten_state
    if delay_system is not None and delay_system.algebraic_function is not None:
        h = delay_system.algebraic_function
        extra_argument = h.extra_argument
        user_functions += h.user_functions
        build_state = _make_ddae_state_builder(h.call, delay_system.delays.selector.layout)
    elif system.algebraic_projectors:
        extra_argument = StateVector(layout)
        build_state = _make_corrected_state_builder(system.algebraic_projectors)
    extra_leaves = [] if extra_argument is None else extra_argument.read()

    time = torch.scalar_tensor(t0, dtype=layout.time_dtype, device=y0[0].device)
    with probe_without_side_effects((cost, build_state), layout):
        copies = [[leaf.clone() for leaf in leaves] for leaves in (y0, extra_leaves) if leaves]
        value = cost(time, build_state(layout, time.clone(), *copies))
    try:
        cost_layout, _ = StateLayout.from_state(value)
    except TypeError:
        value_type = getattr(value, "dtype", type(value).__name__)
        raise TypeError(f"cost returned {value_type}. Return a floating-point tensor.") from None
    cost_layout = replace(cost_layout, vector_device=layout.vector_device)

    def evaluate_cost(layout: StateLayout, t: Tensor, *arguments: Leaves) -> Leaves:
        result = cost(t, build_state(layout, t, *arguments))
        return cost_layout.validate_rhs_output(result, "cost", "its first result")

    signature = CallSignature.SLOPE if extra_argument is None else CallSignature.EXTRA
    function = StageFunction(
        evaluate_cost, signature, extra_argument, cost_layout, user_functions=user_functions
    )
    return RunningCost(function, cost_layout, extra_leaves)


def _unflatten_state(layout: StateLayout, t: Tensor, y: Leaves) -> State:
    return layout.unflatten(y)


def _make_corrected_state_builder(projectors: Sequence[Projector]) -> _StateBuilder:
    """Return a builder that adds the correction of the algebraic variables to y."""

    def build_state(layout: StateLayout, t: Tensor, y: Leaves, correction: Leaves) -> State:
        algebraic_correction = project_algebraic(projectors, correction)
        return layout.unflatten(list(map(torch.add, y, algebraic_correction, strict=True)))

    return build_state


def _make_ddae_state_builder(h: Callable[..., Leaves], r_layout: StateLayout) -> _StateBuilder:
    """Return a builder that evaluates h to form the pair (q, r)."""

    def build_state(layout: StateLayout, t: Tensor, q: Leaves, z: Leaves) -> State:
        # h receives copies, because it may modify its arguments in place.
        r = h(layout, t.clone(), [leaf.clone() for leaf in q], z)
        return layout.unflatten(q), r_layout.unflatten(r)

    return build_state
