"""Selection of the states to store when the number of steps is unknown.

This is the dynamic checkpointing algorithm of Wang, Moin and Iaccarino (2009). Each state has a
level, and becomes dispensable once a later state has a higher level. Whenever the solve ends, no
step is repeated more often than in the optimal schedule for that number of steps.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple


class _Checkpoint(NamedTuple):
    step_index: int
    level: float


class DynamicCheckpointing:
    """Decides which states to delete as new ones are added.

    Args:
        stored_indices: The indices of the states that are already stored, in increasing order.
    """

    def __init__(self, stored_indices: Iterable[int]) -> None:
        self._required: list[_Checkpoint] = []  # Their levels are non-increasing.
        self._dispensable: list[int] = []
        self._next_level = math.inf  # The first state never becomes dispensable.
        for step_index in stored_indices:
            self.add_state(step_index, math.inf)

    def add_state(self, step_index: int, max_states: float) -> list[int]:
        """Add the state at the start of a step.

        Returns:
            The indices of the states to delete so that at most `max_states` remain. They may
            include `step_index`.
        """
        newly_dispensable = []
        while self._required and self._required[-1].level < self._next_level:
            newly_dispensable.append(self._required.pop().step_index)
        self._dispensable += reversed(newly_dispensable)
        self._required.append(_Checkpoint(step_index, self._next_level))
        self._next_level = 0

        deleted_indices = []
        while len(self._required) + len(self._dispensable) > max_states:
            if self._dispensable:
                deleted_indices.append(self._dispensable.pop())
            else:
                latest = self._required.pop()
                deleted_indices.append(latest.step_index)
                self._next_level = latest.level + 1
        return deleted_indices
