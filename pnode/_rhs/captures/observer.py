"""Observation of the tensors and random number generators that the calling thread uses.

A dispatch mode observes PyTorch's operators, and `sys.monitoring` observes calls of Python's and
NumPy's generators. Neither reports the activity of another thread.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pnode._rhs.process_flags import SharedOverride

# The tool ids of `sys.monitoring` in order of preference. Python reserves none for 4 and 3; the
# others are intended for optimizers, profilers, coverage tools and debuggers.
_MONITORING_TOOL_IDS = (4, 3, 5, 2, 1, 0)


class TransparentMode(TorchDispatchMode):
    """A dispatch mode under which f, including its compiled parts, behaves as usual."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Keep `torch.compile` enabled. By default, compiled code runs eagerly under a mode."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo, which takes seconds. See `create`.

    @classmethod
    def create(cls, *args: Any) -> Any:
        """Create an instance whose handler Dynamo does not compile, if Dynamo is loaded."""
        mode_class: Any = cls
        if "torch._dynamo" in sys.modules:
            mode_class = _make_dynamo_disabled_subclass(mode_class)
        return mode_class(*args)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args)` under this mode, with less overhead than `push_mode`."""
        depth = torch._C._len_torch_dispatch_stack()
        try:
            torch._C._push_on_torch_dispatch_stack(self)
            return function(*args)
        finally:
            _pop_modes(depth)


@cache
def _make_dynamo_disabled_subclass(mode_class: Any) -> Any:
    """Return a subclass whose `__torch_dispatch__` is wrapped in `torch.compiler.disable`."""
    handler = torch.compiler.disable(mode_class.__torch_dispatch__)
    return type(mode_class.__name__, (mode_class,), {"__torch_dispatch__": handler})


@contextmanager
def push_mode(mode: TorchDispatchMode) -> Iterator[None]:
    """Activate `mode` on this thread.

    `with mode` would also set a process-wide flag, which is not thread-safe.
    """
    depth = torch._C._len_torch_dispatch_stack()
    try:
        torch._C._push_on_torch_dispatch_stack(mode)
        yield
    finally:
        _pop_modes(depth)


def _pop_modes(depth: int) -> None:
    """Pop dispatch modes until `depth` remain.

    Popping exactly one would be wrong if a KeyboardInterrupt had prevented a push or an inner pop.
    """
    while torch._C._len_torch_dispatch_stack() > depth:
        torch._C._pop_torch_dispatch_stack(None)


def is_observed() -> bool:
    """Return whether operators are being traced, or passed to a dispatch mode of the user's."""
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return not all(isinstance(mode, TransparentMode) for mode in modes)


@cache
def _is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


def find_generator(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> torch.Generator | None:
    """Return the generator that an operator call draws from, or None if it is deterministic."""
    if not _is_random(operator):
        return None
    values = tree_leaves((args, kwargs))
    for value in values:
        if isinstance(value, torch.Generator):
            return value
    if "attention" in operator.name():  # These are tagged as random even without dropout.
        names = (argument.name for argument in operator._schema.arguments)
        arguments = dict(zip(names, args, strict=False)) | dict(kwargs)
        if not arguments.get("dropout_p"):
            return None
    devices = (value.device for value in values if isinstance(value, Tensor))
    device = torch.device(kwargs.get("device") or next(devices, "cpu"))
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()
    device_index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[device_index]


class AccessObserver(TransparentMode):
    """Reports the tensors and the generator of each operator call before the operator runs.

    Args:
        on_tensor: Called with each tensor argument, including those in a list or tuple.
        on_generator: Called with the generator of a random operator.
    """

    def __init__(
        self, on_tensor: Callable[[Tensor], None], on_generator: Callable[[torch.Generator], None]
    ) -> None:
        super().__init__()
        self._on_tensor = on_tensor
        self._on_generator = on_generator

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for value in (*args, *kwargs.values()):
            for item in value if isinstance(value, list | tuple) else (value,):
                if isinstance(item, Tensor):
                    self._on_tensor(item)
        generator = find_generator(op, args, kwargs)
        if generator is not None:
            self._on_generator(generator)
        return op(*args, **kwargs)


class _CallListeners(threading.local):
    """The callbacks of this thread's active `observe_method_calls` contexts."""

    callbacks: tuple[Callable[[Any], None], ...] = ()


_call_listeners = _CallListeners()


def _report_call(code: CodeType, offset: int, function: object, first_argument: object) -> None:
    """Handle a CALL event. The receiver is the first argument, unless the method is bound."""
    for callback in _call_listeners.callbacks:
        callback(first_argument)
        if "method" in type(function).__name__:
            callback(getattr(function, "__self__", None))


@contextmanager
def _monitor_calls() -> Iterator[None]:
    """Send the CALL events of all threads to `_report_call`."""
    monitoring = sys.monitoring
    tool_id = next(tool for tool in _MONITORING_TOOL_IDS if monitoring.get_tool(tool) is None)
    monitoring.use_tool_id(tool_id, "pnode")
    try:
        monitoring.register_callback(tool_id, monitoring.events.CALL, _report_call)
        monitoring.set_events(tool_id, monitoring.events.CALL)
        yield
    finally:
        monitoring.free_tool_id(tool_id)


_call_monitoring = SharedOverride(_monitor_calls)


@contextmanager
def observe_method_calls(callback: Callable[[Any], None]) -> Iterator[None]:
    """Pass `callback` the receiver of each method that this thread calls, before the call.

    This detects draws from Python's and NumPy's generators, which bypass PyTorch's dispatcher.
    `callback` also receives the first argument of every other call, and must ignore those.
    """
    previous = _call_listeners.callbacks
    try:
        _call_listeners.callbacks = (*previous, callback)
        with _call_monitoring:
            yield
    finally:
        _call_listeners.callbacks = previous
