"""Factorizations that several backward passes over the same steps share."""

from collections.abc import Hashable
from copy import copy

from pnode._implicit.preconditioner import Preconditioner

_MAX_BYTES = 2**26
_ENTRY_OVERHEAD_BYTES = 2**12  # For the Python objects of one entry.


class StageCache:
    """Keeps the inverted small blocks of each stage's Newton matrix, up to a limit on memory.

    An entry affects only the cost of a solve, whose residual is computed from the VJP of f. All
    ranks keep the same stages.
    """

    def __init__(self) -> None:
        self._preconditioners: dict[Hashable, Preconditioner] = {}
        self._byte_count = 0

    def get_preconditioner(self, key: Hashable) -> Preconditioner | None:
        """Return the preconditioner of the stage that `key` identifies, if it was stored."""
        return self._preconditioners.get(key)

    def store_preconditioner(self, key: Hashable, preconditioner: Preconditioner) -> None:
        """Store the current state of `preconditioner`, unless the cache is full."""
        entry_bytes = preconditioner.block_bytes + _ENTRY_OVERHEAD_BYTES
        if self._byte_count + entry_bytes <= _MAX_BYTES:
            self._byte_count += entry_bytes
            self._preconditioners[key] = copy(preconditioner)
