"""The user's equation in a batched solve, and the checks that probe it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._batch.samples import (
    ALL_SAMPLES,
    SampleLayout,
    broadcast_to_samples,
    find_finite_samples,
)
from pnode._core.layout import StateLayout
from pnode._core.state_vector import StateVector
from pnode._core.types import Leaves
from pnode._equations.signals.breakpoints import (
    SignalConsumer,
    probe_without_side_effects,
    record_signal_calls,
)
from pnode._equations.system import System, make_system
from pnode._methods.tableau import ButcherTableau
from pnode._rhs.captures.replay import collect_captures
from pnode._rhs.captures.side_effects import SideEffectState
from pnode._rhs.functions import CallSignature, StageFunction

_PERTURBATION = 2.0**-6  # Of the state, and of the duration, in the test for coupled samples.
_PERTURBED_ZERO = 0.00618  # It is unrelated to `_PERTURBATION`, so that the changes do not cancel.
_ROUNDING_MULTIPLE = 64  # A change of a result below this many eps is rounding error.

# Maps the times and the leaves of a state to tensors whose first dimension is the sample.
type BatchFunction = Callable[[Tensor, Leaves], Sequence[Tensor]]


class Fallback(NamedTuple):
    """A flat state and physical times at which f is finite, if there are any."""

    state: np.ndarray
    times: np.ndarray


class BatchEquation:
    """Calls an explicit ODE, or the two terms of an `IMEX` equation, with a time for each sample.

    Attributes:
        samples: The layout of the samples.
        fallback: Replaces the arguments of excluded samples. `check_independence` sets it.
    """

    fallback: Fallback

    def __init__(
        self, equation: Any, samples: SampleLayout, y0: Leaves, tableau: ButcherTableau
    ) -> None:
        self.samples = samples
        self._layout = samples.layout
        self._equation = equation
        self._system = make_system(equation, samples.layout, y0, 0.0, tableau)
        self._terms = [function for function, _ in self._system.get_example_calls(y0)]

    def make_time_tensor(self, times: np.ndarray | Tensor) -> Tensor:
        """Copy physical times to the dtype and the device in which the user's code takes them."""
        layout = self._layout
        tensor = times if isinstance(times, Tensor) else torch.from_numpy(times)
        return tensor.to(layout.leaves[0].device, layout.time_dtype, copy=True)

    def make_system(
        self, example_times: np.ndarray, *, needs_time_grad: bool
    ) -> tuple[System, StateVector]:
        """Return functions that take the times as a further argument, and a vector for those."""
        time_layout, _ = StateLayout.from_state(self.make_time_tensor(example_times))
        time_vector = StateVector(time_layout, torch.from_numpy(example_times.copy()))
        adapters = {
            id(term.call): _add_time_argument(term, time_vector, needs_time_grad=needs_time_grad)
            for term in self._terms
        }
        system = self._system
        explicit_term = system.explicit_term and adapters[id(system.explicit_term.call)]
        stage = adapters[id(system.stage.call)]
        adapted = replace(
            system, callback_owner=None, slope=stage, stage=stage, explicit_term=explicit_term
        )
        return adapted, time_vector

    def _call_terms(self, t: Tensor, y: Leaves) -> Leaves:
        """Return the sum of the terms."""
        results = [
            term.call_on_leaves(self._layout, t.clone(), [leaf.clone() for leaf in y])
            for term in self._terms
        ]
        return [sum(values[1:], values[0]).detach() for values in zip(*results, strict=True)]

    def compute_rates(self, signed_times: np.ndarray, signs: np.ndarray, y: Leaves) -> Leaves:
        """Return the derivative of y in signed time, with no graph, no side effect and no NaN."""
        time = self.make_time_tensor(signs * signed_times)
        with probe_without_side_effects(self._equation, self._layout):
            slopes = self._call_terms(time, [leaf.detach() for leaf in y])
        return [
            torch.where(slope.isfinite(), slope, 0)
            * broadcast_to_samples(torch.from_numpy(signs), slope)
            for slope in slopes
        ]

    def check_independence(
        self, y0: Leaves, time_ranges: np.ndarray, conditions: BatchFunction | None
    ) -> None:
        """Check that no sample's result depends on another sample, and set `fallback`.

        Args:
            y0: The initial state.
            time_ranges: For each sample, the first and the last physical time for f.
            conditions: Evaluates the conditions of the events, if there are any.

        Raises:
            ValueError: f or a condition couples the samples.
        """
        y0 = [leaf.detach() for leaf in y0]
        slopes = self._check_function("f", self._call_terms, self._equation, y0, time_ranges)
        if conditions is not None:
            self._check_function("An event's condition", conditions, conditions, y0, time_ranges)
        vector = StateVector(self._layout)
        vector.write(y0)
        is_finite = find_finite_samples(slopes)
        sources = np.where(is_finite, np.arange(len(is_finite)), is_finite.argmax())
        state = np.zeros(self._layout.size)
        self.samples.set_rows(state, ALL_SAMPLES, self.samples.to_rows(vector.array, sources))
        self.fallback = Fallback(state, time_ranges[sources, 0])

    def _check_function(
        self, name: str, function: BatchFunction, owner: object, y0: Leaves, time_ranges: np.ndarray
    ) -> Leaves:
        """Perturb each half of the samples in turn, and compare the results of the other half."""
        count = self.samples.count
        start_times = time_ranges[:, 0]
        moved_times = start_times + _PERTURBATION * (time_ranges[:, 1] - start_times)
        moved_state = [torch.where(x == 0, _PERTURBED_ZERO, x * (1 - _PERTURBATION)) for x in y0]
        is_in_first_half = _choose_half(count)

        side_effects = SideEffectState.from_captures(collect_captures(owner), self._layout)

        def call_function(is_moved: np.ndarray) -> Leaves:
            times = self.make_time_tensor(np.where(is_moved, moved_times, start_times))
            mask = torch.from_numpy(is_moved)
            y = [
                torch.where(mask.to(x.device).view(-1, *[1] * (x.dim() - 1)), moved, x)
                for moved, x in zip(moved_state, y0, strict=True)
            ]
            try:
                with record_signal_calls(), side_effects.probe_context():
                    return [result.detach() for result in function(times, y)]
            except Exception as error:
                error.add_note(
                    f"In a batched solve, t has the shape ({count},), and the first dimension of y "
                    "is the sample. Use t[:, None] to broadcast t against y."
                )
                raise

        expected = call_function(np.zeros(count, bool))
        for is_moved in (is_in_first_half, ~is_in_first_half) if count > 1 else ():
            for actual, original in zip(call_function(is_moved), expected, strict=True):
                if (_find_changed_samples(actual, original) & ~is_moved).any():
                    raise ValueError(
                        f"{name} couples the samples: its result for one sample changes with t or "
                        "y of another, so they cannot have their own steps. BatchNorm in training "
                        "mode does that; call eval() on it, or use LayerNorm or GroupNorm. So does "
                        "a reduction or an index along the first dimension, and t * y in place of "
                        "t[:, None] * y. For coupled samples, pass batched=False and one row of t."
                    )
        return expected

    def make_consumers(
        self, y0: Leaves, time_range: tuple[float, float], conditions: BatchFunction | None
    ) -> list[SignalConsumer]:
        """Return the user's functions as functions of one time that all samples share."""
        count = self.samples.count

        def make_consumer(function: BatchFunction, *, is_event: bool) -> SignalConsumer:
            def call(layout: StateLayout, t: Tensor, y: Leaves) -> Leaves:
                return list(function(t.repeat(count), y))

            stage_function = StageFunction(call, CallSignature.SLOPE)
            return SignalConsumer(stage_function, time_range, y0, is_event=is_event)

        def bind_term(term: StageFunction) -> BatchFunction:
            return lambda t, y: term.call_on_leaves(self._layout, t, y)

        consumers = [make_consumer(bind_term(term), is_event=False) for term in self._terms]
        if conditions is not None:
            consumers.append(make_consumer(conditions, is_event=True))
        return consumers


@lru_cache(maxsize=8)
def _choose_half(count: int) -> np.ndarray:
    """Return a fixed pseudorandom mask that selects sample 0 and not sample 1."""
    mask = np.random.default_rng(0).random(count) < 0.5
    mask[:2] = (True, False)[:count]
    return mask


def _add_time_argument(
    function: StageFunction, time_vector: StateVector, *, needs_time_grad: bool
) -> StageFunction:
    """Return a function that ignores the unit time, and takes the samples' times after y."""

    def call(layout: StateLayout, unit_time: Tensor, y: Leaves, times: Leaves) -> Leaves:
        return function.call_on_leaves(
            layout, times[0] if needs_time_grad else times[0].detach(), y
        )

    user_functions = (function.call,) if function.signature is CallSignature.USER else ()
    return StageFunction(call, CallSignature.EXTRA, time_vector, user_functions=user_functions)


def _find_changed_samples(actual: Tensor, expected: Tensor) -> np.ndarray:
    """Return which samples differ by more than rounding error. A NaN counts as no change."""
    if torch.equal(actual, expected):
        return np.zeros(len(expected), bool)
    changes = (actual - expected).abs().reshape(len(expected), -1).amax(dim=1)
    magnitudes = expected.abs().reshape(len(expected), -1).amax(dim=1)
    tolerance = _ROUNDING_MULTIPLE * min(torch.finfo(expected.dtype).eps, 2.0**-16)
    return (changes > tolerance * magnitudes).cpu().numpy()
