"""The tolerances of the gradient's error estimates, derived from those of the solution."""

from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import Self

from pnode._core.layout import StateLayout
from pnode._integrator.config import SolverConfig
from pnode._methods.null_rules import NullRule, find_scaled_step
from pnode._methods.tableau import ButcherTableau

MAX_TOLERANCE = 0.3  # A relative estimate saturates near 1, however long the step.
ROUNDING_MULTIPLE = 8  # A local estimate below this many eps is rounding error.
ADJOINT_FLOOR = 1e-6  # A derivative that has decayed below this fraction of its peak is negligible.
# A gradient counts as at least this fraction of the sum of its terms' magnitudes.
CANCELLATION_FLOOR = 1e-3
DIVISION_GUARD = 1e-300  # Is added to a scale that may be zero.

_MIN_RTOL = 1e-13
_MAX_RTOL_FROM_ATOL = 1e-5  # Up to this value, an `atol` above `rtol` replaces it.
# The global bound is the response of a third-order rule: a factor times a power of the tolerance.
_GLOBAL_BOUND_FACTOR = 0.7
_GLOBAL_BOUND_EXPONENT = 2 / 3
# The bound for a discontinuity admits the smooth steps of a level divided by one of these.
_LENIENT_LEVEL_DIVISOR = 5
_STRICT_LEVEL_DIVISOR = 30


class ToleranceLevel(Enum):
    """Multiples of the solve's tolerance, for the local error of a derivative."""

    DETECT = 300.0  # If all steps are within this, none is subdivided.
    ACCEPT = 10.0  # Once any step is subdivided, all must be within this.
    TARGET = 2.0  # Substeps are sized for this.


@dataclass(frozen=True)
class GradientTolerance:
    """Converts the solve's tolerance to bounds on the relative error estimates of a derivative."""

    tableau: ButcherTableau
    rtol: float
    atol: float

    @classmethod
    def from_config(cls, config: SolverConfig, layout: StateLayout) -> Self:
        """Derive the tolerance from the smallest entries of `rtol` and `atol`. Collective."""
        rtol, atol = config.get_min_tolerances(layout)
        return cls(config.tableau, max(rtol, min(atol, _MAX_RTOL_FROM_ATOL), _MIN_RTOL), atol)

    def get_scaled_step(self, multiple: float) -> float:
        """Return the |h * lambda| at which the local error is this `multiple` of the tolerance."""
        return find_scaled_step(self.tableau, multiple * self.rtol)

    @lru_cache(maxsize=256)  # noqa: B019
    def get_local_bound(self, rule: NullRule, level: ToleranceLevel) -> float:
        """Return the largest estimate of `rule` that a step within `level` may have.

        For a smooth problem, that is the rule's response at the step size of `level`. At a
        discontinuity the estimate is the actual error, whatever the rule's order. So the bound is
        at most the global one, unless ordinary smooth steps would exceed that.
        """
        smooth_bound = rule.get_response(self.get_scaled_step(level.value))
        # A false alarm costs another pass, which an implicit solve can afford more easily.
        is_lenient = level is ToleranceLevel.DETECT and not self.tableau.is_implicit
        divisor = _LENIENT_LEVEL_DIVISOR if is_lenient else _STRICT_LEVEL_DIVISOR
        ordinary_response = rule.get_response(self.get_scaled_step(level.value / divisor))
        discontinuous_bound = max(self.get_global_bound(level), ordinary_response)
        return min(smooth_bound, discontinuous_bound, MAX_TOLERANCE)

    def get_global_bound(self, level: ToleranceLevel) -> float:
        """Return the relative error that `level` allows in a final gradient."""
        bound = _GLOBAL_BOUND_FACTOR * (level.value * self.rtol) ** _GLOBAL_BOUND_EXPONENT
        return min(bound, MAX_TOLERANCE)
