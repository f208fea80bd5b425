"""Interception of the side effects of f while a probe evaluates it."""

import operator
import sys
import threading
import types
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pnode._core.results import TraceError
from pnode._rhs.captures.bindings import Binding
from pnode._rhs.captures.values import CapturedValues
from pnode._rhs.compile.counters import Increments, counter_lock, substitute_counters
from pnode._rhs.compile.reporting import format_path

# Python assigns the other ids to debuggers, coverage tools, profilers and optimizers.
_MONITORING_TOOL_IDS = (3, 4)


class CodeTraps(NamedTuple):
    """The instructions of one code object that f must not run.

    Attributes:
        code: The code object.
        errors: The cause and the location of a `TraceError`, by the offset of the instruction.
    """

    code: types.CodeType
    errors: dict[int, tuple[str, str]]


# The key is the id of a code object, because distinct code objects can be equal.
type Traps = Mapping[int, CodeTraps]


@dataclass
class CallGuard:
    """The locations that an evaluation of f must leave unchanged, and the code it must not run.

    The control flow of a traceable f does not depend on the values of tensors. What one evaluation
    does under this guard therefore holds for all stages of the solve.

    Attributes:
        counters: The numbers that f may increment, but not read.
        traps: The instructions that raise TraceError instead of running.
        containers: The bindings of the lists and dicts that f must not modify.
        allows_assignment: Whether f may overwrite one of `counters` with an unrelated value.
        increments: The additions to `counters` that the latest evaluation attempted.
    """

    counters: list[Binding] = field(default_factory=list)
    traps: Traps = field(default_factory=dict)
    containers: Sequence[Binding] = ()
    allows_assignment: bool = False
    increments: Increments = ()

    @contextmanager
    def intercept_call(self) -> Iterator[None]:
        """Return the context of one evaluation of f, which sets `increments`.

        Raises:
            TraceError: f runs a trapped instruction, reads a counter or modifies a container.
        """
        if not (self.counters or self.traps or self.containers):
            yield
            return
        with counter_lock, ExitStack() as stack:
            stack.enter_context(_preserve_containers(self.containers))
            increments = stack.enter_context(
                substitute_counters(self.counters, allows_assignment=self.allows_assignment)
            )
            if self.traps:
                stack.enter_context(_install_traps(self.traps))
            yield
        self.increments = tuple(increments)

    def match_counters(self, captures: CapturedValues) -> dict[str, str]:
        """Return the path in `counters` of each counter in `captures`, by its path there."""
        if not self.counters:
            return {}
        paths = {(id(x.container), x.key): x.path for x in self.counters}
        keys = {x.key for x in self.counters}
        return {
            path: paths[id(container), key]
            for container, key, _, path in captures.bindings
            if key in keys and (id(container), key) in paths
        }


@contextmanager
def _preserve_containers(bindings: Sequence[Binding]) -> Iterator[None]:
    """Restore each list or dict that the body modifies, and then raise TraceError."""
    originals = [binding.value.copy() for binding in bindings]
    modified_paths = []
    try:
        yield
    finally:
        for (_, _, container, path), original in zip(bindings, originals, strict=True):
            if not _have_same_items(container, original):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(original)
                modified_paths.append(path)
    if modified_paths:
        raise TraceError(f"it modifies {format_path(modified_paths[0])}")


def _have_same_items(first: Any, second: Any) -> bool:
    if len(first) != len(second):
        return False
    if isinstance(first, dict) and not all(
        map(operator.is_, first.values(), second.values(), strict=True)
    ):
        return False
    return all(map(operator.is_, first, second, strict=True))


def _emit_event() -> None:
    """Do nothing. A call tests whether Python delivers the events of instructions."""


@contextmanager
def _install_traps(traps: Traps) -> Iterator[None]:
    """Raise TraceError in this thread before it runs one of the instructions in `traps`."""
    monitoring = sys.monitoring
    thread_id = threading.get_ident()
    has_received_event = False
    failure = None

    def check_instruction(code: types.CodeType, offset: int) -> None:
        nonlocal has_received_event, failure
        if threading.get_ident() != thread_id:
            return
        has_received_event = True
        if code is not _emit_event.__code__ and offset in traps[id(code)].errors:
            failure = traps[id(code)].errors[offset]
            raise TraceError(failure[0], location=failure[1])

    tool_id = next((x for x in _MONITORING_TOOL_IDS if monitoring.get_tool(x) is None), None)
    if tool_id is None:
        raise TraceError("other tools use the ids of sys.monitoring that its purity check needs")
    monitoring.use_tool_id(tool_id, "pnode")
    try:
        monitoring.register_callback(tool_id, monitoring.events.INSTRUCTION, check_instruction)
        for code in (_emit_event.__code__, *(entry.code for entry in traps.values())):
            monitoring.set_local_events(tool_id, code, monitoring.events.INSTRUCTION)
        _emit_event()
        if not has_received_event:  # Python suppresses events while a debugger's callback runs.
            raise TraceError("its purity cannot be checked at the prompt of a debugger")
        yield
    finally:
        for code in (_emit_event.__code__, *(entry.code for entry in traps.values())):
            monitoring.set_local_events(tool_id, code, 0)
        monitoring.register_callback(tool_id, monitoring.events.INSTRUCTION, None)
        monitoring.free_tool_id(tool_id)
    if failure:  # An `__exit__` method has suppressed the error.
        raise TraceError(failure[0], location=failure[1])
