"""The base of the evaluators that supply a further argument to another evaluator's functions."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from pnode._rhs.base import Evaluator, Tape
from pnode._rhs.captures.side_effects import Snapshot
from pnode._rhs.graph.checksum import GraphChecksum


class EvaluatorWrapper(Evaluator):
    """Delegates to `inner`. Each of its tapes is None, or a tuple that begins with an inner one."""

    def __init__(self, inner: Evaluator) -> None:
        self._inner = inner
        self.functions = inner.functions
        self.layout = inner.layout
        self.side_effects = inner.side_effects
        self.make_time_tensor = inner.make_time_tensor
        self.grad_enabled = inner.grad_enabled
        self.is_distributed = inner.is_distributed
        self.needs_time_grad = inner.needs_time_grad
        self.runs_user_code = inner.runs_user_code
        self.compiler = inner.compiler

    def get_dependencies(self, tapes: Iterable[Tape]) -> frozenset[Any]:
        """Return the dependencies of the inner tapes."""
        return self._inner.get_dependencies(tape[0] for tape in tapes if tape)

    def has_dependencies(self, tapes: Iterable[Tape], dependencies: frozenset[Any]) -> bool:
        """Return whether the inner tapes have these dependencies."""
        return self._inner.has_dependencies((tape[0] for tape in tapes if tape), dependencies)

    def compute_checksum(self, tape: Tape) -> GraphChecksum | None:
        """Return the checksum of the inner tape."""
        return self._inner.compute_checksum(None if tape is None else tape[0])

    def get_eps(self) -> float:
        """Return the inner evaluator's machine epsilon."""
        return self._inner.get_eps()

    def restore_forward_state(self, snapshot: Snapshot | None) -> AbstractContextManager[None]:
        """Return the inner evaluator's context for solving again."""
        return self._inner.restore_forward_state(snapshot)

    def flush_gradients(self) -> None:
        """Flush the inner evaluator's deferred terms."""
        self._inner.flush_gradients()

    def has_reached_new_parameters(self) -> bool:
        """Return whether the inner evaluator has."""
        return self._inner.has_reached_new_parameters()

    def refresh_captures(self) -> None:
        """Refresh the inner evaluator's captured values."""
        self._inner.refresh_captures()
