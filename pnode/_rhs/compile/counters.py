"""Counters and logs that f updates at each call.

A probe evaluates f with substitutes that record the additions to its counters, and each evaluation
of the trace repeats those additions. That is correct only if f never reads a counter. A counter in
a tensor needs no substitute, because its addition is an operator of the trace.
"""

import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from pnode._core.results import TraceError
from pnode._rhs.captures.bindings import MISSING, Binding
from pnode._rhs.captures.values import CapturedValues
from pnode._rhs.compile.limit_checks import LimitCheck, find_raising_outcome
from pnode._rhs.compile.reporting import format_path

COUNTER_TYPES = (int, float)
_ORDERING_METHODS = ("__ge__", "__gt__", "__le__", "__lt__")
_READING_METHODS = """
    abs and bool contains divmod eq float floordiv format ge getitem gt hash index int iter le len
    lt mod mul ne neg or pos pow rand repr rfloordiv rmod rmul round rpow rshift rsub rtruediv str
    sub truediv xor
"""

# One thread at a time replaces counters by their substitutes, or increments them for a trace.
counter_lock = threading.RLock()

# The path of a counter with an amount or a check, for each addition and check in one call of f.
type Increment = tuple[str, float | LimitCheck]
type Increments = tuple[Increment, ...]


class _WriteOnlyValue:
    """A substitute for a counter or a log that records additions, and raises TraceError if read.

    In any other thread it behaves like the value that it replaces.

    Args:
        path: The path of the counter.
        value: The value that this object replaces.
        checks: Receives each comparison with a limit, which is the only read that is allowed.
        amounts: The numbers that f has added to it.
    """

    def __init__(
        self, path: str, value: Any, checks: list[Increment], amounts: tuple[float, ...] = ()
    ) -> None:
        self.path = path
        self.value = value
        self.checks = checks
        self.amounts = amounts
        self.thread_id = threading.get_ident()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # `isinstance` must select the branch that the real value would.

    def __add__(self, other: Any) -> Any:
        if threading.get_ident() != self.thread_id:
            return self.value + other
        if type(self.value) is list:
            return self
        if type(other) not in COUNTER_TYPES:
            self.raise_error()
        return _WriteOnlyValue(self.path, self.value, self.checks, (*self.amounts, other))

    __radd__ = __add__

    def __getattr__(self, name: str) -> Any:
        if threading.get_ident() != self.thread_id:
            return getattr(self.value, name)
        if name in ("append", "extend"):
            return lambda _: None
        self.raise_error()

    @classmethod
    def __torch_function__(cls, *_: object) -> NoReturn:
        raise TraceError("it passes a counter that it changes at each call to a torch function")

    def check_limit(self, method_name: str, limit: Any, frame: types.FrameType) -> bool:
        """Record a comparison in `frame`, and return the outcome for which f does not raise."""
        raising_outcome = find_raising_outcome(frame.f_code, frame.f_lasti)
        if raising_outcome is None or type(limit) not in COUNTER_TYPES:
            self.raise_error()
        check = LimitCheck(sum(self.amounts), method_name, limit, raising_outcome)
        self.checks.append((self.path, check))
        return not raising_outcome

    def raise_error(self) -> NoReturn:
        name = format_path(self.path)
        raise TraceError(f"it changes {name} at each call and depends on its value")


def _make_reading_method(name: str) -> Callable[..., Any]:
    def read_value(self: _WriteOnlyValue, *args: object) -> Any:
        if threading.get_ident() == self.thread_id:
            if name in _ORDERING_METHODS:
                return self.check_limit(name, args[0], sys._getframe(1))
            self.raise_error()
        result = getattr(self.value, name)(*args)
        if result is NotImplemented and type(self.value) is int:  # The operand may be a float.
            return getattr(float(self.value), name)(*args)
        return result

    return read_value


for _name in _READING_METHODS.split():
    setattr(_WriteOnlyValue, f"__{_name}__", _make_reading_method(f"__{_name}__"))


@contextmanager
def substitute_counters(
    counters: Sequence[Binding], *, allows_assignment: bool
) -> Iterator[list[Increment]]:
    """Return a context in which f can increment `counters` without effect, but cannot read them.

    Args:
        counters: The locations. If one does not exist, its `value` is inherited from a class.
        allows_assignment: Whether a counter may receive an unrelated value, which it then keeps.

    Yields:
        A list that receives the `Increments` on exit.

    Raises:
        TraceError: f reads a counter, or assigns to one although that is not allowed.
    """
    # Several paths can lead to one location, such as a variable of two closures.
    counters = list({(id(x.container), x.key): x for x in counters}.values())
    originals = [counter.get() for counter in counters]
    increments: list[Increment] = []
    for counter, original in zip(counters, originals, strict=True):
        value = counter.value if original is MISSING else original
        counter.set(_WriteOnlyValue(counter.path, value, increments))
    try:
        yield increments
    finally:
        results = [counter.get() for counter in counters]
        for counter, original, result in zip(counters, originals, results, strict=True):
            if type(result) is _WriteOnlyValue:
                counter.set(original)
    for counter, result in zip(counters, results, strict=True):
        if type(result) is not _WriteOnlyValue:
            if not allows_assignment:
                name = format_path(counter.path)
                raise TraceError(f"it or another thread assigns to the counter {name}")
        elif result.path != counter.path:
            result.raise_error()
        else:
            increments += [(counter.path, amount) for amount in result.amounts]


def apply_increments(updates: Sequence[tuple[Binding, float | LimitCheck]]) -> bool:
    """Update the counters as one call of f would, and return whether that call would succeed.

    The checks precede the amounts in `updates`, so a failed check leaves all counters unchanged.
    """
    with counter_lock:
        for counter, amount in updates:
            value = counter.get()
            if value is MISSING:
                value = counter.value
            if not isinstance(amount, LimitCheck):
                counter.set(value + amount)
            elif amount.is_exceeded(value):
                return False
    return True


def is_counter_tensor(value: object) -> bool:
    """Return whether `value` is a tensor that can serve as a counter."""
    return (
        isinstance(value, Tensor)
        and value.numel() == 1
        and value.layout == torch.strided
        and not value.requires_grad
    )


def is_tensor_increment(function_name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether a call of a torch function or operator adds a number to a scalar in place."""
    return (
        function_name in ("add_", "__iadd__")
        and len(args) == 2
        and not kwargs
        and type(args[1]) in COUNTER_TYPES
        and is_counter_tensor(args[0])
    )


def reset_counters(captures: CapturedValues, root: object) -> list[Binding]:
    """Reset the numbers and lists that f has changed since `captures` was collected.

    Args:
        captures: The values that f captured before it was called.
        root: The object at which the traversal of `captures` started.

    Returns:
        The bindings that were reset.

    Raises:
        TraceError: f has stored a tensor.
    """
    _check_no_new_tensors(captures, root)
    counters = _reset_inherited_counters(captures)
    for binding in captures.bindings:
        original = binding.value
        current = binding.get()
        if type(current) in COUNTER_TYPES and current is not original and current != original:
            binding.set(original)
            counters.append(binding)
        elif type(current) is list and current is original:
            original_length = captures.get_original_length(current)
            if len(current) != original_length:
                del current[original_length:]
                counters.append(binding)
        elif type(current) is list and type(original) is list and len(current) != len(original):
            binding.set(original)
            counters.append(binding)
    return counters


def _check_no_new_tensors(captures: CapturedValues, root: object) -> None:
    """Raise TraceError if a tensor that is not in `captures` is reachable from `root`."""
    known_ids = set(map(id, captures.tensors.values()))
    reachable_tensors = list(CapturedValues(root).tensors.items())
    # The traversal from `root` skips long containers, so their new items are traversed separately.
    for tensor in CapturedValues(captures.get_added_items(), complete=True).tensors.values():
        reachable_tensors.append(("a container", tensor))
    for path, tensor in reachable_tensors:
        if id(tensor) not in known_ids:
            raise TraceError(f"it stores a tensor in {path}, which a trace would not update")


def _reset_inherited_counters(captures: CapturedValues) -> list[Binding]:
    """Delete the new instance attributes that override a number of a class, and return them."""
    defaults = {
        binding.key: binding
        for binding in captures.bindings
        if isinstance(binding.container, type) and type(binding.value) in COUNTER_TYPES
    }
    counters: list[Binding] = []
    for attributes, original_length in captures.container_lengths.values():
        if type(attributes) is not dict:
            continue
        for name in list(attributes)[original_length:]:
            if name in defaults and type(attributes[name]) in COUNTER_TYPES:
                del attributes[name]
                path = f"{defaults[name].path} of instance {len(counters)}"
                counters.append(Binding(attributes, name, defaults[name].value, path))
    return counters
