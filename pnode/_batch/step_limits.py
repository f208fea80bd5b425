"""The counts of each sample's steps in one segment, and the limits of `StepLimits` on them."""

from collections.abc import Iterator

import numpy as np

from pnode._integrator.config import SolverConfig

# Progress is extrapolated at each power of two from this many attempts on.
_MIN_ATTEMPTS_TO_EXTRAPOLATE = 2048
# A sample stops early if it is on course to exceed the default `max_steps` by this factor.
_STALL_FACTOR = 100


class SampleStepLimits:
    """Enforces `max_steps` and `max_num_steps` for each sample.

    Every sample that is still active has made one attempt in each step of the segment.

    Args:
        config: The settings.
        earlier_attempts: The attempts of each sample in earlier segments.
        time_ranges: The signed start and end of each sample, or None if an event may end it.

    Attributes:
        accepted_counts: The number of accepted steps of each sample.
        rejected_counts: The number of its rejected steps.
    """

    def __init__(
        self, config: SolverConfig, earlier_attempts: np.ndarray, time_ranges: np.ndarray | None
    ) -> None:
        self._config = config
        self._remaining_attempts = config.max_steps - earlier_attempts
        self._min_remaining_attempts = self._remaining_attempts.min()
        self._time_ranges = time_ranges if config.has_default_step_limit else None
        self._times_at_half_attempts = None if time_ranges is None else time_ranges[:, 0]
        self._attempt_count = 0
        self._cursors: np.ndarray | int = -1
        self._attempts_at_last_output = np.zeros_like(earlier_attempts)
        self.accepted_counts = np.zeros_like(earlier_attempts)
        self.rejected_counts = np.zeros_like(earlier_attempts)

    def count_attempts(self, is_accepted: np.ndarray, is_rejected: np.ndarray) -> None:
        """Count one step of the batch."""
        self._attempt_count += 1
        self.accepted_counts += is_accepted
        self.rejected_counts += is_rejected

    def check_limits(
        self, times: np.ndarray, cursors: np.ndarray
    ) -> Iterator[tuple[np.ndarray, str]]:
        """Yield masks of samples that must stop if they are active, each with the cause.

        Args:
            times: The signed time of each sample.
            cursors: The index of its next output.
        """
        count = self._attempt_count
        if self._config.max_num_steps is not None:
            if count > 1:
                self._attempts_at_last_output[cursors != self._cursors] = count
            self._cursors = cursors.copy()
            recent_attempts = count - self._attempts_at_last_output
            yield recent_attempts >= self._config.max_num_steps, self._get_cause("max_num_steps")
        if count >= self._min_remaining_attempts:
            yield count >= self._remaining_attempts, self._get_cause("max_steps")
        is_due = count >= _MIN_ATTEMPTS_TO_EXTRAPOLATE and count.bit_count() == 1
        if is_due and self._time_ranges is not None:
            yield self._find_stalled(times, self._time_ranges), self._get_cause("max_steps")

    def _find_stalled(self, times: np.ndarray, time_ranges: np.ndarray) -> np.ndarray:
        """Return whose steps have stopped growing, and are far too short to reach the end."""
        first_half_progress = self._times_at_half_attempts - time_ranges[:, 0]
        second_half_progress = times - self._times_at_half_attempts
        self._times_at_half_attempts = times
        recent_sizes = 2 * second_half_progress / self._attempt_count
        max_distances = _STALL_FACTOR * recent_sizes * self._config.max_steps
        is_too_slow = time_ranges[:, 1] - times > max_distances
        return is_too_slow & (second_half_progress < 2 * first_half_progress)

    def _get_cause(self, keyword: str) -> str:
        hint = 'The problem looks stiff: try method="stiff". Otherwise'
        if self._config.tableau.is_implicit:
            hint = "Either"
        return (
            f"the steps would exceed {keyword}={getattr(self._config, keyword):,}. {hint} f is not "
            "smooth, or the tolerances are too tight. Loosen rtol and atol, list the jumps of f, "
            f"or raise {keyword}"
        )
