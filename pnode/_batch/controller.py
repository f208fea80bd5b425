"""The error norm and the step-size controller, applied to each sample.

PETSc's `TSAdapt` returns one step size. This is its `basic` controller, with the rules of
`ForwardLoop.run_adaptive`, on arrays.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch

from pnode._batch.samples import SampleLayout
from pnode._core.state_vector import StateVector
from pnode._integrator.config import SolverConfig
from pnode._integrator.error_norm import (
    MAX_OUTLIER_RATIO,
    OUTLIER_BASE_LIMIT,
    OUTLIER_RMS_FACTOR,
    ErrorNorm,
)
from pnode._integrator.forward import MAX_LENGTHENING, MIN_STEP
from pnode._integrator.implicit_step_size import MIN_IMPLICIT_GROWTH, MIN_PREDICTIVE_RATIO

_MIN_RELATIVE_STEP = 2.0**-50  # Of the time, which a shorter step would not advance measurably.
_REJECTION_SAFETY = 0.5  # Multiplies the safety factor after two consecutive rejections.
_MIN_ERROR_RATIO = 1e-100  # Keeps a negative power finite.
_MIN_STEP_TOLERANCE = 1e-8  # A step within this relative distance of `min_step` is accepted.


class SampleErrorNorm(ErrorNorm):
    """Measures each sample as `ErrorNorm` measures a whole state."""

    def __init__(self, config: SolverConfig, samples: SampleLayout) -> None:
        super().__init__(config, samples.layout)
        self._sample_count = samples.count
        self._may_limit_outliers = config.norm_type is None

    def compute_ratios(
        self, error: StateVector, start: StateVector, end: StateVector
    ) -> np.ndarray:
        """Return the error ratio of each sample. The arguments are those of `ErrorNorm`."""
        scaled_errors = []
        views = zip(*map(self._get_views, (error, start, end)), strict=True)
        for index, (leaf_error, start_value, end_value) in enumerate(views):
            magnitude = self._library.maximum(abs(start_value), abs(end_value))
            scaled_errors.append(leaf_error / self._make_scale(magnitude, index))
        if self._custom_norm is not None:
            return self._call_custom_norm(scaled_errors)
        blocks = [np.asarray(x).reshape(self._sample_count, -1) for x in scaled_errors]
        blocks = [abs(x) if x.dtype.kind == "c" else x for x in blocks if x.size]
        if self._is_max_norm:
            return np.max([abs(block).max(axis=1) for block in blocks], axis=0)
        mean_squares = [np.square(x).dot(_get_mean_weights(x.shape[1])) for x in blocks]
        ratios = np.sqrt(mean_squares[0] if len(blocks) == 1 else np.max(mean_squares, axis=0))
        wide_blocks = [block for block in blocks if block.shape[1] > MAX_OUTLIER_RATIO**2]
        if wide_blocks and self._may_limit_outliers and end is not start:
            worst = np.max([abs(block).max(axis=1) for block in wide_blocks], axis=0)
            return np.maximum(ratios, (worst - OUTLIER_RMS_FACTOR * ratios) / OUTLIER_BASE_LIMIT)
        return ratios

    def _call_custom_norm(self, scaled_errors: list[np.ndarray]) -> np.ndarray:
        assert self._custom_norm is not None
        leaves = [
            torch.as_tensor(error).to(leaf.device, leaf.dtype)
            for error, leaf in zip(scaled_errors, self._layout.leaves, strict=True)
        ]
        norms = torch.as_tensor(self._custom_norm(self._layout.unflatten(leaves)))
        if norms.shape != (self._sample_count,):
            raise ValueError(
                f"In a batched solve, norm must return shape ({self._sample_count},), with one "
                f"number for each sample, but it returned {tuple(norms.shape)}. Reduce over the "
                "other dimensions only."
            )
        return norms.abs().double().numpy(force=True)


class SampleController:
    """Proposes the step size of each sample, and accepts or rejects it.

    Attributes:
        norm: The error norm.
        sizes: The proposed step sizes.
    """

    sizes: np.ndarray

    def __init__(self, config: SolverConfig, samples: SampleLayout) -> None:
        self._config = config
        self.norm = SampleErrorNorm(config, samples)
        self._was_rejected = np.zeros(samples.count, bool)
        # The size and the error ratio of each sample's previous step, or NaN after a grid point.
        self._previous_sizes = np.full(samples.count, np.nan)
        self._previous_ratios = np.ones(samples.count)

    def set_first_sizes(self, sizes: np.ndarray | float, times: np.ndarray) -> None:
        """Start with these step sizes at these signed times."""
        min_sizes = np.maximum(self._config.min_step, 4 * _get_resolutions(times))
        self.sizes = np.minimum(np.maximum(sizes, min_sizes), self._config.max_step)

    def estimate_first_sizes(
        self,
        y: StateVector,
        slope: StateVector,
        max_trial_sizes: np.ndarray,
        compute_slope_change: Callable[[np.ndarray], StateVector],
    ) -> np.ndarray:
        """Apply `select_first_step`, whose arguments these are, to each sample."""
        state_norms = self.norm.compute_ratios(y, y, y)
        slope_norms = self.norm.compute_ratios(slope, y, y)
        has_scale = np.minimum(state_norms, slope_norms) > 1e-5
        has_scale &= np.isfinite(state_norms + slope_norms)
        trial_sizes = np.where(has_scale, 0.01 * state_norms / slope_norms, 1e-6)
        trial_sizes = np.minimum(trial_sizes, max_trial_sizes)
        change_norms = self.norm.compute_ratios(compute_slope_change(trial_sizes), y, y)
        derivative_norms = np.maximum(slope_norms, change_norms / trial_sizes)
        sizes = np.minimum(
            100 * trial_sizes, (0.01 / derivative_norms) ** (1 / self._config.tableau.order)
        )
        sizes = np.where(derivative_norms <= 1e-15, np.maximum(1e-6, 1e-3 * trial_sizes), sizes)
        return np.where(np.isfinite(derivative_norms), sizes, trial_sizes)

    def propose_ends(self, starts: np.ndarray, limits: np.ndarray) -> np.ndarray:
        """Return the ends of the next steps, which do not pass `limits`."""
        lengthened = np.minimum(MAX_LENGTHENING * self.sizes, self._config.max_step * (1 + 1e-12))
        np.copyto(lengthened, self.sizes, where=self._was_rejected)
        ends = starts + self.sizes
        np.copyto(ends, limits, where=starts + lengthened >= limits)
        return ends

    def find_rejected(self, ratios: np.ndarray, attempted_sizes: np.ndarray) -> np.ndarray:
        """Return which samples must repeat their step."""
        is_rejected = ~(ratios <= 1)
        if self._config.min_step:
            sizes = np.minimum(self.sizes, attempted_sizes)
            can_shrink = sizes > (1 + _MIN_STEP_TOLERANCE) * self._config.min_step
            is_rejected &= can_shrink | ~np.isfinite(ratios)
        return is_rejected

    def update_sizes(
        self,
        ratios: np.ndarray,
        attempted_sizes: np.ndarray,
        is_rejected: np.ndarray,
        is_at_limit: np.ndarray,
    ) -> None:
        """Choose the next step sizes.

        Args:
            ratios: The error ratios, which are infinite for a step that could not be completed.
            attempted_sizes: The sizes of the steps.
            is_rejected: Which steps were rejected.
            is_at_limit: Which samples have reached their entry of `limits`.
        """
        config = self._config
        factors = np.maximum(ratios, _MIN_ERROR_RATIO) ** (-1 / config.tableau.order)
        factors *= config.safety
        factors[is_rejected & self._was_rejected] *= _REJECTION_SAFETY
        sizes = np.minimum(np.maximum(factors, config.dfactor), config.ifactor)
        sizes *= np.minimum(self.sizes, attempted_sizes)
        np.minimum(sizes, config.max_step, out=sizes)
        if config.min_step:  # A step that is not finite may shrink further, until it fails.
            np.maximum(sizes, config.min_step, out=sizes, where=np.isfinite(ratios))
        if config.tableau.is_implicit:
            self._limit_implicit_sizes(sizes, ratios, ~(is_rejected | is_at_limit))
            self._previous_sizes[is_at_limit] = np.nan
            is_small_growth = (sizes >= self.sizes) & (sizes < MIN_IMPLICIT_GROWTH * self.sizes)
            np.copyto(sizes, self.sizes, where=is_small_growth & ~is_at_limit)
        # A grid point limited these steps, not their error.
        np.maximum(sizes, self.sizes, out=sizes, where=is_at_limit)
        self.sizes = sizes
        self._was_rejected = is_rejected

    def _limit_implicit_sizes(
        self, sizes: np.ndarray, ratios: np.ndarray, mask: np.ndarray
    ) -> None:
        """Apply the prediction of `ImplicitStepLimiter` to the `sizes` that `mask` selects."""
        config = self._config
        ratios = np.maximum(ratios, MIN_PREDICTIVE_RATIO)
        trends = (self._previous_ratios / ratios) ** (1 / config.tableau.order)
        predicted = sizes * trends * self.sizes / self._previous_sizes
        predicted[ratios == MIN_PREDICTIVE_RATIO] = np.nan
        max_sizes = np.fmin(np.where(self._was_rejected, self.sizes, sizes), predicted)
        min_sizes = np.maximum(config.dfactor * self.sizes, config.min_step)
        np.minimum(sizes, np.maximum(max_sizes, min_sizes), out=sizes, where=mask)
        np.copyto(self._previous_sizes, self.sizes, where=mask)
        np.copyto(self._previous_ratios, ratios, where=mask)

    def find_underflow(self, times: np.ndarray) -> np.ndarray:
        """Return which proposed steps are too short to advance these signed times."""
        return self.sizes < _get_resolutions(times)


@lru_cache(maxsize=8)
def _get_mean_weights(width: int) -> np.ndarray:
    return np.full(width, 1 / width)


def _get_resolutions(times: np.ndarray) -> np.ndarray:
    return _MIN_RELATIVE_STEP * np.abs(times) + MIN_STEP
