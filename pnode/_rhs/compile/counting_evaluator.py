"""The compiled evaluator of an f that has counters."""

from functools import cached_property
from typing import Any

import torch

from pnode._core.results import TraceError
from pnode._core.state_vector import StateVector
from pnode._rhs.base import Tape, TapeMode
from pnode._rhs.captures.bindings import Binding
from pnode._rhs.compile.counters import apply_increments
from pnode._rhs.compile.evaluator import CompiledEvaluator
from pnode._rhs.compile.limit_checks import LimitCheck


class CountingEvaluator(CompiledEvaluator):
    """A compiled evaluator that repeats the additions to f's counters in each evaluation."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.side_effects.has_counters = True

    @cached_property
    def counters(self) -> list[Binding]:
        """The counters of all functions."""
        assert self._limits.guard is not None
        return self._limits.guard.counters

    @cached_property
    def _updates(self) -> list[list[tuple[Binding, float | LimitCheck]]]:
        """For each function, the counters that one call checks and adds to."""
        counters_by_path = {counter.path: counter for counter in self.counters}
        return [
            [(counters_by_path[path], amount) for path, amount in observation.increments]
            for observation in self.observations
        ]

    def evaluate(
        self, t: float, y: StateVector, out: StateVector, tape_mode: TapeMode, function_index: int
    ) -> Tape:
        """Add to the counters, write f(t, y) to `out`, and return its tape."""
        if not apply_increments(self._updates[function_index]):
            with torch.enable_grad():  # This call raises the user's exception.
                self.call_function(t, self.make_time_tensor(t), y.read(), function_index)
            raise TraceError("it catches the exception that it raises at the limit of a counter")
        return super().evaluate(t, y, out, tape_mode, function_index)
