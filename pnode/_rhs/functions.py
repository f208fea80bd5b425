"""The functions that a solve evaluates: f, and others such as a residual, a history or a cost."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.state_vector import StateVector
from pnode._core.types import Leaves
from pnode._methods.step_interval import StepInterval


class CallSignature(Enum):
    """How a `StageFunction` is called. All but USER take and return lists of tensors."""

    USER = auto()  # f(t, y), with y in the user's containers.
    SLOPE = auto()  # (layout, t, y)
    RESIDUAL = auto()  # (layout, t, y, dy/dt)
    EXTRA = auto()  # (layout, t, y, another argument, such as the delayed values)


class TraceKey(NamedTuple):
    """Identifies the trace of a pure function, so that a cache lookup need not evaluate it.

    Attributes:
        identity: Compares equal only for functions that run the same operators on equal `tensors`.
        tensors: Every tensor that the function reads besides its arguments. An entry may be None.
    """

    identity: object
    tensors: list[Tensor | None]


class StageFunction(NamedTuple):
    """A callable, with what an evaluator must know to call and to trace it.

    Attributes:
        call: The callable.
        signature: Its arguments.
        extra_argument: An example of the last argument, for `CallSignature.EXTRA`.
        result_layout: The layout of its result, if that is not the state's.
        time_range: The times at which it is called, if those are not the solve's.
        fill_extra_argument: If it is set, `extra_argument` is an input that needs no gradient, such
            as noise. This function of the step and of the stage's time writes its value.
        user_functions: The user's callables that `call` combines, if it has no side effect of its
            own. It is then traced by default if they are pure.
        trace_key: Replaces the observation of `call`, which adds tangents to a traced function.
    """

    call: Callable[..., Any]
    signature: CallSignature = CallSignature.USER
    extra_argument: StateVector | None = None
    result_layout: StateLayout | None = None
    time_range: tuple[float, float] | None = None
    fill_extra_argument: Callable[[StepInterval, float], None] | None = None
    user_functions: tuple[object, ...] = ()
    trace_key: TraceKey | None = None

    def call_on_leaves(self, layout: StateLayout, time: Tensor, arguments: Leaves) -> Leaves:
        """Call the function with the tensors of y, followed by those of any further argument."""
        if self.signature is CallSignature.USER:
            return layout.validate_rhs_output(self.call(time, layout.unflatten(arguments)))
        if self.signature is CallSignature.SLOPE:
            return self.call(layout, time, arguments)
        leaf_count = len(layout.leaves)
        return self.call(layout, time, arguments[:leaf_count], arguments[leaf_count:])

    def apply(self, layout: StateLayout, t: float, time: Tensor, arguments: Leaves) -> Leaves:
        """Run `call_on_leaves`, and add the time `t` to any exception as a note."""
        try:
            return self.call_on_leaves(layout, time, arguments)
        except Exception as error:
            error.add_note(f"pnode was evaluating f at t={t:g}.")
            raise


def get_capture_root(functions: Sequence[StageFunction]) -> object:
    """Return the object from which to collect the values that `functions` capture."""
    if len(functions) == 1:
        return functions[0].call
    return tuple(function.call for function in functions)
