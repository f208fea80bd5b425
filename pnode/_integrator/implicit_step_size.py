"""Adjustments of the step size that PETSc's controller proposes for an implicit method."""

from pnode._integrator.config import SolverConfig

MIN_IMPLICIT_GROWTH = 1.25  # A smaller growth is ignored, so that a factorization is reused.
MIN_PREDICTIVE_RATIO = 0.01  # A smaller error ratio says little about the trend of the error.


class ImplicitStepLimiter:
    """Avoids rejected steps, each of which wastes the Newton solves of all its stages.

    The "basic" controller assumes that the error constant of the next step equals that of the
    last. Where the constant grows steadily, as before a sharp transition or a blow-up, it rejects
    every other step. Gustafsson's predictive controller extrapolates the constant instead.
    """

    def __init__(self, config: SolverConfig) -> None:
        self._config = config
        self._previous: tuple[float, float] | None = None  # A step's size and error ratio.

    def reset_history(self) -> None:
        """Forget the previous step, since a grid point and not the error has limited one."""
        self._previous = None

    def limit_step_size(
        self, h: float, next_h: float, error_ratio: float, *, follows_rejection: bool
    ) -> float:
        """Return the size of the step that follows an accepted one.

        Args:
            h: The size of the accepted step.
            next_h: The size that the controller proposes.
            error_ratio: The error estimate of the accepted step, divided by the tolerance.
            follows_rejection: Whether the attempt before the accepted one was rejected.
        """
        config = self._config
        if config.controller == "basic":
            error_ratio = max(error_ratio, MIN_PREDICTIVE_RATIO)
            max_size = h if follows_rejection else next_h
            if self._previous is not None and error_ratio > MIN_PREDICTIVE_RATIO:
                previous_h, previous_ratio = self._previous
                trend = (previous_ratio / error_ratio) ** (1 / config.tableau.order)
                max_size = min(max_size, next_h * trend * h / previous_h)
            self._previous = h, error_ratio
            next_h = min(next_h, max(max_size, config.dfactor * h, config.min_step))
        return h if h <= next_h < MIN_IMPLICIT_GROWTH * h else next_h
