"""The convergence test of Newton's method, which also decides when to refresh the Jacobian.

The test measures the correction of each component. The norm of the residual says little if the
equation is stiff or its unknowns differ in scale.
"""

import math
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from pnode._core.communicator import Communicator
from pnode._core.layout import Array

TINY = 1e-300  # Keeps a denominator positive.

# The contraction rate is the ratio of the norms of two successive corrections.
_SLOW_RATE = 0.2  # From this rate on, the Jacobian is refreshed.
_STAGNATION_RATE = 0.75  # From this rate on, the iteration does not count as contracting.
_DIVERGENCE_RATE = 2
# With a stale Jacobian, a larger relative correction could lead to another root.
_MAX_STALE_CORRECTION = 0.1
# The error after the first correction must be below this fraction of the tolerance.
_FIRST_ITERATION_SAFETY = 0.1
# The remaining error is estimated as the last correction times `_RATE_SAFETY * rate`, with that
# factor limited to `_MAX_ERROR_FACTOR`.
_RATE_SAFETY = 10
_MAX_ERROR_FACTOR = 3
_SMALL_COMPONENT_FLOOR = 1e-20  # Scales the floor if small components are to be resolved.

# Multiples of the machine epsilon up to which a correction counts as rounding noise.
_FRESH_NOISE_MULTIPLE = 1e8  # Relative to each component, with a fresh Jacobian.
_STALE_NOISE_MULTIPLE = 1e4  # Relative to each component, with an older Jacobian.
_GLOBAL_NOISE_MULTIPLE = 100  # Relative to the largest component.


class NewtonTolerance(NamedTuple):
    """The accuracy of a stage value: `relative * (|y| + floor)`, or the noise of its dtype.

    Attributes:
        relative: The relative tolerance.
        floor: The magnitude below which the tolerance becomes absolute.
        eps: The machine epsilon of the state's dtype.
        resolve_small_components: Whether components far below `floor` must meet the relative
            tolerance too, unless rounding noise prevents it.
    """

    relative: float
    floor: float
    eps: float
    resolve_small_components: bool


class ConvergenceStatus(Enum):
    """The result of testing one Newton correction."""

    ITERATING = auto()
    # Apply the correction, and refresh the Jacobian.
    REFRESH = auto()
    # Discard the correction, and refresh the Jacobian.
    DISCARD = auto()
    CONVERGED = auto()
    # Converged, if the next residual confirms the contraction rate of an earlier stage.
    LIKELY_CONVERGED = auto()
    # Converged to the rounding error of f, if the linear solve was accurate.
    STALLED = auto()
    DIVERGED = auto()


class ConvergenceMonitor:
    """Tests the successive corrections of one Newton solve.

    Args:
        tolerance: The accuracy to reach.
        rate: The worst contraction rate of the step's earlier stages, or None if there is none.
        communicator: Reduces the norms over all ranks.
        is_damped: Whether a line search may shorten the corrections.

    Attributes:
        rate: The worst contraction rate in the step so far, or None.
        error_ratio: The norm of the latest correction, divided by the tolerance.
    """

    def __init__(
        self,
        tolerance: NewtonTolerance,
        rate: float | None,
        communicator: Communicator,
        *,
        is_damped: bool,
    ) -> None:
        self.rate = rate
        self.error_ratio = math.inf
        self._tolerance = tolerance
        self._is_damped = is_damped
        self._communicator = communicator
        self._previous_correction: Array | None = None
        self._had_fast_contraction = rate is not None and rate < _SLOW_RATE

    def _get_max(self, magnitudes: Array) -> float:
        """Return the largest entry on any rank. NumPy's `argmax` has less overhead than `max`."""
        if isinstance(magnitudes, np.ndarray) and magnitudes.size:
            return self._communicator.max(magnitudes.item(magnitudes.argmax()))
        return self._communicator.max_abs(magnitudes)

    def check_convergence(
        self, correction: Array, magnitude: Array, jacobian_age: int | None
    ) -> ConvergenceStatus:
        """Test one Newton correction.

        Args:
            correction: The change of the stage value.
            magnitude: The magnitude of each component of the corrected stage value.
            jacobian_age: The number of iterations since the Jacobian was computed, or None if it
                is from an earlier solve.
        """
        rtol, floor, eps, resolve_small_components = self._tolerance
        correction = abs(correction)
        max_magnitude = self._get_max(magnitude)
        scale = magnitude + (min(floor, max_magnitude) + TINY)
        coarse_error = self._get_max(correction / scale)
        error = coarse_error
        if resolve_small_components:
            scale = magnitude + (_SMALL_COMPONENT_FLOOR * min(floor, max_magnitude) + TINY)
            error = self._get_max(correction / scale)
        if not coarse_error < math.inf:
            return ConvergenceStatus.DIVERGED

        previous_correction = self._previous_correction
        # Neither a current Jacobian nor a line search protects this correction.
        is_unsafe = jacobian_age != 0 and not self._is_damped
        if is_unsafe and error > _MAX_STALE_CORRECTION and previous_correction is not None:
            return ConvergenceStatus.DISCARD
        self.error_ratio = error / rtol
        self._previous_correction = correction
        if previous_correction is None:
            if self.error_ratio <= _FIRST_ITERATION_SAFETY:
                return ConvergenceStatus.CONVERGED
            if (
                self.rate is not None
                and not self._is_damped
                and self.rate * self.error_ratio <= _FIRST_ITERATION_SAFETY
            ):
                return ConvergenceStatus.LIKELY_CONVERGED
            return ConvergenceStatus.ITERATING

        rate = error / (self._get_max(previous_correction / scale) + TINY)
        if rate < _STAGNATION_RATE:
            self.rate = max(rate, self.rate or 0.0)
            self._had_fast_contraction = rate < _SLOW_RATE
            remaining_error_ratio = self.error_ratio
            # The rate predicts the remaining error only near the root and without damping.
            if error * error <= rtol and not self._is_damped:
                # The first rates are optimistic, because the Jacobian has aged least.
                remaining_error_ratio *= min(_RATE_SAFETY * self.rate, _MAX_ERROR_FACTOR)
            if remaining_error_ratio <= 1:
                return ConvergenceStatus.CONVERGED
            return ConvergenceStatus.ITERATING if rate < _SLOW_RATE else ConvergenceStatus.REFRESH

        # Corrections that an accurate Jacobian cannot shrink are the rounding error of f.
        is_fresh = jacobian_age is not None and jacobian_age <= 1
        if resolve_small_components and not is_fresh and error > math.sqrt(eps):
            return ConvergenceStatus.REFRESH
        if coarse_error <= rtol:
            return ConvergenceStatus.CONVERGED
        if is_fresh or self._had_fast_contraction:
            noise_multiple = _FRESH_NOISE_MULTIPLE if is_fresh else _STALE_NOISE_MULTIPLE
            if (
                coarse_error <= min(math.sqrt(eps), eps * noise_multiple)
                or self._get_max(correction) <= _GLOBAL_NOISE_MULTIPLE * eps * max_magnitude
            ):
                return ConvergenceStatus.STALLED
        if is_unsafe and rate > _DIVERGENCE_RATE:
            return ConvergenceStatus.DIVERGED
        return ConvergenceStatus.REFRESH
