"""The first call of an f that sets attributes lazily, as a normalizing flow draws its noise."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.results import TraceError
from pnode._core.types import Leaves
from pnode._rhs.captures.bindings import Binding
from pnode._rhs.compile.guard import CallGuard
from pnode._rhs.compile.probe import Observation
from pnode._rhs.compile.signature import FunctionRecorder, Signature
from pnode._rhs.functions import StageFunction


@contextmanager
def initialize_attributes(
    function: StageFunction,
    layout: StateLayout,
    t: float,
    y0: Leaves,
    guard: CallGuard,
    attributes: Sequence[Binding],
) -> Iterator[Callable[[Observation], None]]:
    """Call f as the first stage would, so that it sets `attributes`, and undo that on any error.

    If f is pure afterward, this call has had all side effects of an eager solve except for those
    on counters, and the body of the context can trace f.

    Args:
        function: The user's f.
        layout: The layout of the state.
        t: The initial time.
        y0: The leaves of the initial state.
        guard: Lets f draw random numbers and assign to `attributes`, and intercepts all else.
        attributes: The attributes that are None, and that f may set.

    Yields:
        A function that raises TraceError unless a later call of f counts as this one does.

    Raises:
        TraceError: f has another side effect, or stores anything but a constant tensor.
    """
    signature = Signature()

    def check_counts(observation: Observation) -> None:
        first_counts = guard.increments, _list_additions(signature.entries)
        if first_counts != (observation.increments, _list_additions(observation.signature)):
            raise TraceError("its first call changes its counters differently from later calls")

    generator_state = torch.default_generator.get_state()
    originals = [attribute.get() for attribute in attributes]
    has_drawn = False
    try:
        try:
            _call_function(function, layout, t, y0, guard, signature)
        finally:
            has_drawn = not generator_state.equal(torch.default_generator.get_state())
        for attribute, original in zip(attributes, originals, strict=True):
            value = attribute.get()
            if value is not original and (type(value) is not Tensor or value.requires_grad):
                raise TraceError(f"it stores a value other than a constant in .{attribute.key}")
        yield check_counts
    except BaseException:
        for attribute, original in zip(attributes, originals, strict=True):
            attribute.set(original)
        if has_drawn:
            torch.default_generator.set_state(generator_state)
        raise


def _list_additions(entries: list[Any]) -> list[str]:
    """Return the numbers that the calls in a signature add to tensors in place."""
    return [
        amount
        for entry in entries
        if isinstance(entry, tuple) and getattr(entry[0], "__name__", "") in ("add_", "__iadd__")
        for amount in entry[2]
        if isinstance(amount, str)
    ]


def _call_function(
    function: StageFunction,
    layout: StateLayout,
    t: float,
    y0: Leaves,
    guard: CallGuard,
    signature: Signature,
) -> None:
    time = layout.make_time_tensor(t)
    # A stored value that depends on the arguments must reveal that by requiring a gradient.
    arguments = [
        x.detach().clone().requires_grad_(torch.is_grad_enabled()).clone() for x in (time, *y0)
    ]
    signature.register_tensors(arguments)
    state = layout.unflatten(arguments[1:])
    try:
        with guard.intercept_call(), FunctionRecorder(signature):
            function.call(arguments[0], state)
    except TraceError:
        raise
    except Exception as error:
        raise TraceError(f"it raises {type(error).__name__} at the initial time") from error
