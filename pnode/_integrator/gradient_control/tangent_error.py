"""Error control for the tangents that forward mode and second derivatives carry in the state."""

import math
from typing import Self

import numpy as np
import torch

from pnode._core.layout import Array
from pnode._core.state_vector import StateVector
from pnode._integrator.algebraic_error import subtract_algebraic_component
from pnode._integrator.gradient_control.tolerance import (
    ADJOINT_FLOOR,
    DIVISION_GUARD,
    ROUNDING_MULTIPLE,
    GradientTolerance,
    ToleranceLevel,
)
from pnode._integrator.problem import Problem
from pnode._methods.null_rules import get_tangent_rule
from pnode._petsc.ts import Stepper

_MIN_STEP_FRACTION = 1e-9  # Of the interval. Shorter steps are accepted whatever their estimate.


class TangentErrorEstimator:
    """Measures the local error of each direction, relative to the norm of its tangent.

    A tensor of the state whose initial tangent is nonzero is also measured relative to itself, so
    that a much larger tangent of another tensor does not hide its error.

    Until a step exceeds `ToleranceLevel.DETECT`, the estimate does not affect the step sizes. They
    are then those of a solve without tangents, whose backward pass gives the same derivative.

    Args:
        problem: The solve that carries the tangents.
        is_stack: Whether each tensor of the state is a stack of a value and its tangents.
            Otherwise the state is one tangent.

    Attributes:
        has_failed: Whether any step so far has exceeded `ToleranceLevel.DETECT`.
    """

    def __init__(self, problem: Problem, *, is_stack: bool) -> None:
        self._problem = problem
        self._is_stack = is_stack
        self._layout = problem.evaluator.layout
        self._rule = get_tangent_rule(problem.config.tableau)
        value_layout = problem.config.value_layout or self._layout
        tolerance = GradientTolerance.from_config(problem.config, value_layout)
        self._detect_bound = tolerance.get_local_bound(self._rule, ToleranceLevel.DETECT)
        self._accept_bound = tolerance.get_local_bound(self._rule, ToleranceLevel.ACCEPT)
        self._atol = tolerance.atol
        # Where a tangent of zero gets a discontinuous slope, no step has a small relative error.
        self._min_step = _MIN_STEP_FRACTION * np.abs(problem.time_grid.outputs).max()
        self._peaks: np.ndarray | None = None
        self._leaf_peaks: np.ndarray | None = None
        self.has_failed = False

    @classmethod
    def create_if_needed(cls, problem: Problem, *, is_stack: bool) -> Self | None:
        """Return an estimator, or None if the solve does not control the error of derivatives."""
        return cls(problem, is_stack=is_stack) if problem.config.refines_gradient else None

    @np.errstate(all="ignore")
    def estimate_error(self, stepper: Stepper, step_size: float) -> float:
        """Return the error ratio of the step that was just taken, for the controller."""
        start_leaf_norms = self._compute_leaf_norms(stepper.stages[0])
        start_norms = np.hypot.reduce(start_leaf_norms)
        peaks = start_norms if self._peaks is None else np.maximum(self._peaks, start_norms)
        self._peaks = peaks
        leaf_errors = np.zeros(start_leaf_norms.shape)
        for weights in (step_size * self._rule.weights).tolist():
            error = stepper.combine_slopes(weights)
            if self._problem.algebraic_projectors:
                subtract_algebraic_component(self._problem.algebraic_projectors, error)
            leaf_errors = np.hypot(leaf_errors, self._compute_leaf_norms(error))
        end_leaf_norms = self._compute_leaf_norms(stepper.state)
        end_norms = np.hypot.reduce(end_leaf_norms)
        if not len(end_norms) or not np.isfinite(start_norms).all():
            return 0.0  # The tangents are not finite at any step size, and the caller reports that.

        # A tangent that starts from zero has no scale yet, so `atol` serves as one.
        initial_floors = np.where(peaks > 0, peaks, self._atol)
        floors = np.where(peaks > self._atol, ADJOINT_FLOOR * peaks, initial_floors)
        scales = np.maximum(start_norms, end_norms) + floors + DIVISION_GUARD
        noise = ROUNDING_MULTIPLE * self._layout.eps
        relative_error = max((np.hypot.reduce(leaf_errors) / scales).max().item() - noise, 0.0)
        if len(start_leaf_norms) > 1:
            errors = leaf_errors - noise * scales
            leaf_error = self._measure_leaf_errors(errors, start_leaf_norms, end_leaf_norms)
            relative_error = max(relative_error, leaf_error)
        self.has_failed |= not relative_error <= self._detect_bound
        if not self.has_failed or step_size <= self._min_step:
            return 0.0
        # The controller expects a ratio of the method's order in the step size.
        exponent = self._problem.config.tableau.order / self._rule.order
        return (relative_error / self._accept_bound) ** exponent

    def _measure_leaf_errors(
        self, errors: np.ndarray, start_norms: np.ndarray, end_norms: np.ndarray
    ) -> float:
        """Return the largest of `errors`, relative to the peak of its leaf's tangent so far."""
        peaks = start_norms if self._leaf_peaks is None else self._leaf_peaks
        # A leaf that starts from zero is skipped, since its first steps have no meaningful scale.
        is_measured = peaks > 0
        self._leaf_peaks = np.where(is_measured, np.maximum(peaks, start_norms), 0.0)
        scales = np.maximum(self._leaf_peaks, end_norms)
        return np.where(is_measured, errors / scales, 0.0).max().item()

    def _compute_leaf_norms(self, vector: StateVector) -> np.ndarray:
        """Return the norms of the tangents, with a row per leaf and a column per direction."""
        leaves: list[Array] = vector.leaf_arrays if vector.prefers_numpy else vector.get_leaves()
        stacks = [leaf[1:] if self._is_stack else leaf[None] for leaf in leaves]
        count = self._problem.config.sample_count  # Each sample counts as a direction.
        rows = [x.reshape(len(x) * count, math.prod(x.shape[1:]) // count) for x in stacks]
        return np.array([_compute_row_norms(row) for row in rows])


def _compute_row_norms(rows: Array) -> np.ndarray:
    """Return the norms in float64, in which the squares of float32 entries cannot underflow."""
    if isinstance(rows, np.ndarray):
        return np.sqrt(np.vecdot(rows, rows).real)
    dtype = torch.promote_types(rows.dtype, torch.float64)
    return torch.linalg.vector_norm(rows, dim=1, dtype=dtype).numpy(force=True)
