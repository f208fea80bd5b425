"""Choosing how many substeps each step needs, from the local estimates of a backward pass."""

import math

import numpy as np

from pnode._integrator.gradient_control.adjoint_error import StepErrors
from pnode._integrator.gradient_control.tolerance import GradientTolerance, ToleranceLevel
from pnode._integrator.problem import Problem

_MAX_SUBSTEPS = 16  # Of one step in one pass, unless stability needs more.
_UNSTABLE_GROWTH = 10.0  # A step in which the adjoint grows by more is taken to be unstable.
_MIN_SUBSTEP_ULPS = 64  # A substep must be much longer than the rounding error of its times.
_MAX_ERROR_RATIO = 1e100  # Keeps the arithmetic on an overflowed estimate finite.
_ISOLATED_ERROR_FACTOR = 30  # An error this far above both its neighbors marks a discontinuity.
_FEEDBACK_LEVEL_DIVISOR = 256  # Tightens the levels ACCEPT and TARGET for a history's feedback.


class SubdivisionPlanner:
    """Compares the local estimates of one backward pass with the tolerance.

    Args:
        problem: The solve that was reversed.
        errors: The estimates of its steps.
        offsets: The start of each step, and the end of the last one.
    """

    def __init__(self, problem: Problem, errors: StepErrors, offsets: np.ndarray) -> None:
        self._problem = problem
        self.errors = errors
        self._offsets = offsets
        self._step_sizes = np.diff(offsets)
        self.tolerance = GradientTolerance.from_config(problem.config, problem.evaluator.layout)
        resolution = math.ulp(max(abs(offsets.item(0)), abs(offsets.item(-1))))
        min_size = max(problem.config.min_step, _MIN_SUBSTEP_ULPS * resolution)
        self._max_counts = np.maximum(self._step_sizes // min_size, 1)

    def is_within(self, level: ToleranceLevel) -> bool:
        """Return whether every step that can be subdivided is within `level`."""
        return bool(self._get_error_ratios(level).max() <= 1)

    def get_worst_offset(self) -> float:
        """Return the start of the step with the largest error."""
        return self._offsets.item(self._get_error_ratios(ToleranceLevel.DETECT).argmax())

    def can_reach_target(self) -> bool:
        """Return whether one subdivision is expected to bring every step within the target."""
        return bool(self._get_substep_counts(ToleranceLevel.ACCEPT).max() < _MAX_SUBSTEPS)

    def subdivide_steps(self, level: ToleranceLevel, *, is_uniform: bool) -> np.ndarray | None:
        """Return the offsets of the next solve, or None if it would exceed `max_steps`.

        Args:
            level: The steps that exceed it are subdivided.
            is_uniform: Whether to halve all other steps.
        """
        counts = np.maximum(self._get_substep_counts(level), 2 if is_uniform else 1)
        counts = np.minimum(counts, self._max_counts)

        # If the counts exceed `max_steps`, interpolate between them and the fewest that can work.
        max_steps = self._problem.config.max_steps
        is_required = is_uniform | (self._get_error_ratios(ToleranceLevel.DETECT) > 1)
        min_counts = np.where(is_required, np.maximum(self._get_stable_counts() // 2, 2), 1)
        min_counts = np.minimum(min_counts, counts)
        if min_counts.sum() > max_steps:
            return None
        if counts.sum() > max_steps:
            fraction = (max_steps - min_counts.sum()) / (counts - min_counts).sum()
            counts = min_counts + np.floor(fraction * (counts - min_counts))
        return self._make_offsets(counts)

    def _make_offsets(self, counts: np.ndarray) -> np.ndarray:
        """Return the offsets that divide each step into its count of equal substeps."""
        step_indices = np.repeat(np.arange(len(counts)), counts.astype(int))
        substep_indices = np.arange(len(step_indices)) - step_indices.searchsorted(step_indices)
        fractions = substep_indices / counts[step_indices]
        starts = self._offsets[step_indices] + self._step_sizes[step_indices] * fractions
        offsets = np.append(starts, self._offsets[-1])
        # An extension may have stopped the solve before the last substep.
        return offsets[: offsets.searchsorted(self._problem.time_grid.outputs[-1]) + 1]

    @np.errstate(all="ignore")
    def _get_error_ratios(self, level: ToleranceLevel) -> np.ndarray:
        """Return each step's error as a multiple of its bound, or 0 if it cannot be subdivided."""
        errors = self.errors
        bounds = np.array([self.tolerance.get_local_bound(rule, level) for rule in errors.rules])
        step_bounds = bounds[errors.rule_indices]
        parameter_bounds = np.minimum(step_bounds, self.tolerance.get_global_bound(level))
        ratios = np.fmax(errors.adjoint / step_bounds, errors.parameters / parameter_bounds)
        if errors.feedback_rate > 0:
            ratios = np.fmax(ratios, self._get_feedback_counts(level) ** self._get_orders())
        return np.where((self._max_counts > 1) & (ratios > 0), ratios, 0.0)

    def _get_orders(self) -> np.ndarray:
        """Return the order of each step's null rule."""
        return np.array([rule.order for rule in self.errors.rules], float)[self.errors.rule_indices]

    def _get_feedback_counts(self, level: ToleranceLevel) -> np.ndarray:
        """Return the substep counts that resolve a history's feedback, which df/dy does not show.

        However strong the feedback is, its fastest-growing mode has a period of two delays.
        """
        history = self._problem.history_extension
        assert history is not None
        rate = min(self.errors.feedback_rate, math.pi / history.min_feedback_delay)
        # The rate is a mean and not a bound, so its tolerances are stricter.
        if level is ToleranceLevel.DETECT:
            multiple = ToleranceLevel.ACCEPT.value
        else:
            multiple = level.value / _FEEDBACK_LEVEL_DIVISOR
        return self._step_sizes * rate / self.tolerance.get_scaled_step(multiple)

    def _get_stable_counts(self) -> np.ndarray:
        """Return the substep counts that make an explicit method stable, within a factor of 2."""
        if self._problem.config.tableau.is_implicit:
            return np.ones(len(self._step_sizes))
        # The growth in an unstable step is a polynomial of this degree in h * lambda.
        degree = self._problem.last_stage_index + 1
        growth = np.nan_to_num(self.errors.growth, nan=1.0, posinf=1.0)
        return np.where(growth > _UNSTABLE_GROWTH, np.ceil(growth ** (1 / degree)), 1.0)

    def _get_substep_counts(self, level: ToleranceLevel) -> np.ndarray:
        """Return the substep counts that reach the target, with 1 for each step within `level`."""
        ratios = self._get_error_ratios(ToleranceLevel.TARGET).clip(max=_MAX_ERROR_RATIO)
        padded = np.pad(ratios, 1, mode="reflect")
        is_isolated = ratios > _ISOLATED_ERROR_FACTOR * np.maximum(padded[:-2], padded[2:])
        # At a discontinuity, the error is of first order in the step size.
        orders = np.where(is_isolated, 1.0, self._get_orders())
        counts = np.ceil(ratios ** (1 / orders)).clip(2, _MAX_SUBSTEPS)
        counts = np.maximum(counts, self._get_stable_counts())
        return np.where(self._get_error_ratios(level) > 1, counts, 1.0)
