"""The side of zero that each component of the event conditions is on.

A component that starts at zero, or that a reset leaves there, has no sign until it departs from
zero by more than its rounding error. Until then it cannot cross.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pnode._core.communicator import Communicator
from pnode._equations.event_search import Sample

# A departure is searched at fractions of the step that grow geometrically from its resolution.
_FIRST_DISTANCE = 16
_DEPARTURE_GROWTH = 4
_TANGENT_GROWTH = 16
_NOISE_MULTIPLE = 16  # The first nonzero value of a component may be off by this factor.


class Zeros(NamedTuple):
    """The components that are at zero when a solve ends, for the solve that continues it.

    Attributes:
        indices: The indices of those components.
        tolerances: For each, the magnitude up to which it counts as zero.
        sides: For each that has just triggered a reset, its sign before that. Otherwise 0.
    """

    indices: np.ndarray
    tolerances: np.ndarray
    sides: np.ndarray


class ComponentSigns:
    """Tracks the sign of each component. Every method that returns a decision is collective.

    Args:
        values: The components at the start of the solve.
        directions: The `Event.direction` of each.
        zeros: The components that were at zero before a reset, if this solve continues another.
        communicator: The ranks, each of which has its own components.

    Attributes:
        has_zeros: Whether a component on any rank has no sign.
    """

    def __init__(
        self,
        values: np.ndarray,
        directions: np.ndarray,
        zeros: Zeros | None,
        communicator: Communicator,
    ) -> None:
        self._directions = directions
        self._communicator = communicator
        self._signs = np.sign(values)
        self._tolerances = np.zeros(len(values))
        self._sides = np.zeros(len(values))
        if zeros is not None:
            is_still_zero = np.abs(values[zeros.indices]) <= zeros.tolerances
            indices = zeros.indices[is_still_zero]
            self._signs[indices] = 0
            self._tolerances[indices] = zeros.tolerances[is_still_zero]
            self._sides[indices] = zeros.sides[is_still_zero]
        self._update_zeros()

    def _update_zeros(self) -> None:
        self._is_zero = self._signs == 0
        self.has_zeros = self._communicator.any(self._is_zero.any())

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Return values that are positive until a component crosses, and 1 if it has no sign."""
        if self.has_zeros:
            return np.where(self._is_zero, 1.0, np.where(self._signs < 0, -values, values))
        return self._signs * values

    def get_signs(self) -> np.ndarray:
        """Return the sign of each component, or 0 if it has none."""
        return self._signs.copy()

    def get_armed(self) -> np.ndarray:
        """Return whether the next crossing of each component is in the direction of its event."""
        return self._directions * self._signs <= 0

    def pass_zero(self, signed_values: np.ndarray) -> np.ndarray:
        """Invert the signs of the components that have crossed, and return their new values."""
        self._signs *= np.sign(signed_values)
        self._update_zeros()
        return np.where(self._is_zero, 1.0, np.abs(signed_values))

    def has_departure(self, values: np.ndarray) -> bool:
        """Return whether a component without a sign has left zero in `values`."""
        return self.has_zeros and self._communicator.any(
            self._find_departed(values, self._tolerances).any()
        )

    def _find_departed(self, values: np.ndarray, tolerances: np.ndarray) -> np.ndarray:
        return self._is_zero & (np.abs(values) > tolerances)

    def find_departure(
        self,
        evaluate: Callable[[float], np.ndarray],
        start: float,
        end_values: np.ndarray,
        resolution: float,
    ) -> tuple[Sample, np.ndarray]:
        """Find the first sample of a step after `start` at which some component has left zero.

        Args:
            evaluate: Returns the components at a fraction of the step.
            start: The fraction from which to search.
            end_values: The components at the end of the step.
            resolution: The fraction of the step below which samples differ only by rounding.

        Returns:
            That sample or the step's end, and whether each component has departed there.
        """
        tolerances = self._tolerances.copy()
        distance = _FIRST_DISTANCE * resolution
        while start + distance < 1:
            values = evaluate(start + distance)
            # For an exact zero, the first nonzero value gives the size of the rounding errors.
            noise = np.minimum(
                _NOISE_MULTIPLE * np.abs(values), np.abs(end_values) / _NOISE_MULTIPLE
            )
            tolerances = np.where(tolerances > 0, tolerances, noise)
            is_departed = self._find_departed(values, tolerances)
            if self._communicator.any(is_departed.any()):
                return Sample(start + distance, values), is_departed
            distance *= _DEPARTURE_GROWTH
        return Sample(1.0, end_values), self._find_departed(end_values, self._tolerances)

    def find_rebounds(
        self, compute_change: Callable[[float], np.ndarray], resolution: float
    ) -> None:
        """Record which components a reset has turned back toward the side that they came from.

        Args:
            compute_change: Returns the change of the components along the tangent of the solution
                at its start, up to a fraction of the first step.
            resolution: The fraction of the step below which samples differ only by rounding.
        """
        is_pending = self._sides != 0
        changes = np.zeros(len(is_pending))
        fraction = _FIRST_DISTANCE * resolution
        is_last = False
        while not is_last and self._communicator.any(is_pending.any()):
            fraction = min(_TANGENT_GROWTH * fraction, 1.0)
            is_last = fraction == 1
            changes = np.where(is_pending, compute_change(fraction), changes)
            is_pending &= np.abs(changes) <= self._tolerances
        self._sides = np.where(np.sign(changes) == self._sides, self._sides, 0.0)

    def has_missed_rebound(self, values: np.ndarray, is_departed: np.ndarray) -> bool:
        """Return whether a component has rebounded and crossed again within its rounding error."""
        return self._communicator.any((np.sign(values) * self._sides)[is_departed].min(initial=0))

    def assign_signs(self, values: np.ndarray, is_departed: np.ndarray) -> None:
        """Give the departed components the signs of their `values`."""
        self._signs[is_departed] = np.sign(values[is_departed])
        self._tolerances[is_departed] = 0
        self._sides[is_departed] = 0
        self._update_zeros()

    def record_crossing(self, is_crossed: np.ndarray, tolerances: np.ndarray) -> None:
        """Treat the components that have crossed at the end of the solve as being at zero."""
        self._sides[is_crossed] = np.where(self.get_armed(), self._signs, 0.0)[is_crossed]
        self._tolerances[is_crossed] = tolerances[is_crossed]
        self._signs[is_crossed] = 0
        self._update_zeros()

    def get_zeros(self) -> Zeros:
        """Return the components that are at zero to within a positive tolerance."""
        indices = np.flatnonzero(self._tolerances)
        return Zeros(indices, self._tolerances[indices], self._sides[indices])
