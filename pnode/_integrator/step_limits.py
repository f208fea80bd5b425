"""The limits on the number of steps that an adaptive solve may attempt."""

from pnode._integrator.problem import Problem

# Progress is extrapolated at each power of two from this many attempts on.
_MIN_ATTEMPTS_TO_EXTRAPOLATE = 2048
# The solve stops early if it is on course to exceed the default `max_steps` by this factor.
_STALL_FACTOR = 100


class StepLimits:
    """Enforces `max_steps` and `max_num_steps` during one forward pass."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._config = problem.config
        self._offset_at_half_attempts = problem.time_grid.outputs[0]
        self._output_count = 0
        self._attempts_at_last_output = 0

    def check_limits(self, offset: float, output_count: int) -> str | None:
        """Return why the solve must stop at `offset`, after `output_count` outputs, if it must."""
        config = self._config
        stats = self._problem.stats
        attempt_count = stats.steps + stats.rejected_steps
        if output_count != self._output_count:
            self._output_count = output_count
            self._attempts_at_last_output = attempt_count
        recent_attempts = attempt_count - self._attempts_at_last_output
        if config.max_num_steps is not None and recent_attempts >= config.max_num_steps:
            keyword = "max_num_steps"
        elif attempt_count >= config.max_steps or self._is_stalled(offset, attempt_count):
            keyword = "max_steps"
        else:
            return None
        hint = 'The problem looks stiff: try method="stiff". Otherwise'
        if config.tableau.is_implicit:
            hint = "Either"
        return (
            f"{attempt_count:,} steps, {stats.rejected_steps / attempt_count:.0%} rejected. "
            f"{hint} f is not smooth, or the tolerances are too tight. Loosen rtol and atol, "
            f"list the jumps of f, or raise {keyword}"
        )

    def _is_stalled(self, offset: float, attempt_count: int) -> bool:
        """Return whether the steps have stopped growing, and are far too short to reach t[-1]."""
        if attempt_count < _MIN_ATTEMPTS_TO_EXTRAPOLATE or attempt_count.bit_count() != 1:
            return False
        # A solve that may stop early need not reach t[-1].
        if not self._config.has_default_step_limit or self._problem.stopping_extension is not None:
            return False
        first, last = self._problem.time_grid.outputs[[0, -1]]
        first_half_progress = self._offset_at_half_attempts - first
        second_half_progress = offset - first - first_half_progress
        self._offset_at_half_attempts = offset
        recent_step_size = second_half_progress / attempt_count * 2
        is_too_slow = (last - offset) / _STALL_FACTOR > recent_step_size * self._config.max_steps
        return bool(second_half_progress < 2 * first_half_progress and is_too_slow)
