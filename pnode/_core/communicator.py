"""The interface to the ranks of a solve, and its implementation for a single process."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np


class _ActiveSolve(threading.local):
    """The communicator of the innermost solve that this thread is running, if there is one."""

    communicator: Communicator | None = None


active_solve = _ActiveSolve()


class Communicator:
    """The collective operations that a solve needs.

    Every branch that depends on the values of the state must take its condition from one of these
    reductions, so that all ranks take the same branch. This base class is the serial
    implementation, in which a reduction returns its argument. `MpiCommunicator` is the parallel
    one.

    Attributes:
        size: The number of ranks.
        rank: The index of this process among them.
    """

    size = 1
    rank = 0

    def __init__(self) -> None:
        self._cache: dict[Hashable, Any] = {}

    def get_cached[Value](self, key: Hashable, factory: Callable[[], Value]) -> Value:
        """Return the value for `key`, which is created once and lives as long as this object."""
        if key not in self._cache:
            self._cache[key] = factory()
        return self._cache[key]

    def allreduce_max(self, values: Sequence[float]) -> Sequence[float]:
        """Return the elementwise maximum over the ranks. A NaN may be returned as infinity."""
        return values

    def allreduce_sum(self, values: Sequence[float]) -> Sequence[float]:
        """Return the elementwise sum over the ranks."""
        return values

    def allreduce_array(self, values: np.ndarray) -> np.ndarray:
        """Overwrite a one-dimensional array with its sum over the ranks, and return it."""
        return values

    def max(self, value: float) -> float:
        """Return the maximum over the ranks. A NaN may be returned as infinity."""
        return value

    def sum(self, value: float) -> float:
        """Return the sum over the ranks."""
        return value

    def min(self, value: float) -> float:
        """Return the minimum over the ranks. A NaN may be returned as negative infinity."""
        return -self.max(-value)

    def any(self, condition: object) -> bool:
        """Return whether `condition` is true on at least one rank."""
        return bool(self.max(bool(condition)))

    def all(self, condition: object) -> bool:
        """Return whether `condition` is true on every rank."""
        return not self.any(not condition)

    def max_abs(self, values: Any) -> float:
        """Return the largest magnitude in an array or a tensor on any rank, or 0 for none."""
        return self.max(0.0 if 0 in values.shape else float(abs(values).max()))

    def check_consistent(self, operation: str, values: Mapping[str, object] | None = None) -> None:
        """Check that all ranks are in the same operation, with equal values.

        Args:
            operation: A phrase that completes "Rank 0 is ...", such as "in with_halo".
            values: What must be equal on all ranks, by its name in the error message. The values
                must be picklable, and their reprs are compared.

        Raises:
            SolverError: Another rank is in a different operation, or has failed.
            ValueError: One of `values` differs between the ranks.
        """

    def broadcast_error(self, error: BaseException) -> None:
        """Make the other ranks raise too, or abort the job if they cannot be notified."""

    @contextmanager
    def solve_context(self, *, checked: bool) -> Iterator[None]:
        """Make this the communicator of `active_solve` during a forward or backward pass.

        Args:
            checked: Whether each collective in f checks that all ranks call it with matching
                arguments, until `skip_consistency_checks` is called.
        """
        previous = active_solve.communicator
        active_solve.communicator = self
        try:
            yield
        finally:
            active_solve.communicator = previous

    def skip_consistency_checks(self) -> None:
        """Stop checking the collectives in f, once a complete step has shown that they match."""


SERIAL_COMMUNICATOR = Communicator()
