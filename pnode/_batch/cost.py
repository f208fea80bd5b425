"""A running cost for each sample, as a further part of the state.

The functions of this module take the user's functions of y, and return functions of (y, integral).
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.results import Solution
from pnode._core.types import Leaves, State, StateFunction
from pnode._equations.event_types import Event
from pnode._equations.signals.breakpoints import probe_without_side_effects
from pnode._equations.types import IMEX, ODE


def make_initial_integral(cost: Any, layout: StateLayout, y0: Leaves, times: Tensor) -> State:
    """Return zeros like the result of `cost`, which is called once at the start of each sample.

    Raises:
        TypeError: `cost` is not callable, or does not return floating-point tensors.
        ValueError: The first dimension of a result is not the sample.
    """
    if not callable(cost):
        raise TypeError(f"cost must be a function q(t, y), not {type(cost).__name__}.")
    with probe_without_side_effects(cost, layout):
        value = cost(times, layout.unflatten([leaf.detach().clone() for leaf in y0]))
    try:
        cost_layout, leaves = StateLayout.from_state(value)
    except TypeError:
        value_type = getattr(value, "dtype", type(value).__name__)
        raise TypeError(f"cost returned {value_type}. Return a floating-point tensor.") from None
    shapes = [tuple(leaf.shape) for leaf in leaves]
    if any(shape[:1] != times.shape for shape in shapes):
        raise ValueError(
            f"In a batched solve, the first dimension of the result of cost is the sample, so it "
            f"must have the length {len(times)}, but the shapes are {shapes}. Sum solution.cost "
            "over the samples instead."
        )
    return cost_layout.unflatten(list(map(torch.zeros_like, leaves)))


def extend_equation(equation: Any, cost: StateFunction, zeros: State) -> Any:
    """Return the equation of (y, integral). An `IMEX` method treats the cost explicitly."""

    def extend_term(term: StateFunction, integrand: StateFunction) -> StateFunction:
        return lambda t, state: (term(t, state[0]), integrand(t, state[0]))

    if isinstance(equation, IMEX):
        implicit = extend_term(equation.implicit, lambda t, y: zeros)
        return IMEX(implicit, extend_term(equation.explicit, cost))
    return extend_term(equation.f if isinstance(equation, ODE) else equation, cost)


def extend_events(events: Sequence[Event]) -> tuple[Event, ...]:
    """Return events of (y, integral), whose resets do not change the integral."""

    def extend_event(event: Event) -> Event:
        condition = event.condition
        reset = event.reset
        return type(event)(
            lambda t, state: condition(t, state[0]),
            event.direction,
            None if reset is None else lambda t, state: (reset(t, state[0]), state[1]),
        )

    return tuple(map(extend_event, events))


def separate_cost(solution: Solution) -> Solution:
    """Move the last output of the integral to `cost`, and leave the user's state elsewhere."""
    ys, integrals = solution.ys
    layout, leaves = StateLayout.from_state(integrals)
    evaluate = solution._dense_output
    return replace(
        solution,
        ys=ys,
        cost=layout.unflatten([leaf[-1] for leaf in leaves]),
        _dense_output=None if evaluate is None else lambda t: evaluate(t)[0],
    )
