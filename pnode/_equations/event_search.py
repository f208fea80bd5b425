"""Root finding for an event function that is positive at the start of an interval."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from pnode._core.communicator import SERIAL_COMMUNICATOR, Communicator

# The largest misfit of a panel's parabola, relative to the distance from zero or to the slope.
_MAX_MISFIT = 0.1
_MIN_DIP_DEPTH = 0.01  # Of the change over a panel. A smaller value would resolve rounding errors.
_INITIAL_WIDTH = 0.25  # As a fraction of the first step.
# A panel is extended to the end of the step if that is within this multiple of its width.
_MAX_EXTENSION = 1.5
# The controller of the panel width: its safety factor, its largest factor from one panel to the
# next, its factor after a panel of the minimum width, and a guard against division by zero.
_SAFETY = 0.8
_MAX_GROWTH = 10.0
_UNRESOLVED_GROWTH = 2.0
_MIN_MISFIT_RATIO = 1e-9
_MAX_MAGNITUDE = 1e300  # Samples are clipped to this, so that their weighted sums are finite.
# Up to this many components, Python's arithmetic on each is faster than NumPy's on all.
_MAX_SCALAR_COMPONENTS = 8
_SCALAR_LIBRARY = SimpleNamespace(
    maximum=max, minimum=min, where=lambda condition, a, b: a if condition else b
)

_NODES = (0.0, 0.25, 0.5, 0.75, 1.0)
_GAP_COUNT = len(_NODES) - 1
# Weights for the samples at `_NODES`. They describe the parabola through the nodes 0, 1/2 and 1.
_PANEL_WEIGHTS = np.array(
    [
        [-3 / 8, 1, -3 / 4, 0, 1 / 8],  # Its misfit at 1/4.
        [1 / 8, 0, -3 / 4, 1, -3 / 8],  # Its misfit at 3/4.
        [2, 0, -4, 0, 2],  # Its quadratic coefficient.
        [3, 0, -4, 0, 1],  # Its rate of decrease at 0.
    ]
)


class Sample(NamedTuple):
    """The components of the event function at a fraction of the step."""

    fraction: float
    values: np.ndarray


class RootScanner:
    """Divides each step into panels on which a parabola resolves the event function.

    The panel width carries over from step to step and grows gradually. So it follows the event
    function's time scale, which may be much shorter than that of the state. Each rank of
    `communicator` has its own components, and all ranks sample the same fractions.

    Attributes:
        bracket_width: The duration of the panel that contained the latest zero. If it is passed to
            the constructor, the first panel is at most twice as wide.
    """

    def __init__(
        self, communicator: Communicator = SERIAL_COMMUNICATOR, bracket_width: float = np.inf
    ) -> None:
        self.bracket_width = bracket_width
        self._communicator = communicator
        self._width: float | None = None  # In units of time.

    def find_bracket(
        self,
        evaluate: Callable[[float], np.ndarray],
        start_values: np.ndarray,
        end_values: np.ndarray,
        step_size: float,
        resolution: float,
        span: tuple[float, float] = (0.0, 1.0),
    ) -> tuple[Sample, Sample] | None:
        """Find two samples that enclose the first zero in a part of a step, and no other.

        Args:
            evaluate: Returns the components of the event function at a fraction of the step.
            start_values: The components at the start of `span`, which are all positive.
            end_values: The components at the end of `span`.
            step_size: The length of the step in units of time.
            resolution: The fraction of the step below which samples differ only by rounding.
            span: The fractions of the step between which to search.

        Returns:
            The samples before and after the zero, or `None` if `span` contains no zero.
        """
        if self._width is None:
            width = min(_INITIAL_WIDTH, 2 * self.bracket_width / step_size)
        else:
            width = self._width / step_size
        min_width = _GAP_COUNT * resolution
        start, span_end = span
        may_start_at_zero = self._width is None or start > 0
        cache = {start: start_values, span_end: end_values}
        while start < span_end:
            width = max(width, min_width)
            end = span_end if start + _MAX_EXTENSION * width >= span_end else start + width
            while True:
                fractions = [start + (end - start) * node for node in _NODES[:-1]] + [end]
                for fraction in fractions:
                    if fraction not in cache:
                        cache[fraction] = evaluate(fraction)
                samples = np.array([cache[fraction] for fraction in fractions])
                misfit_ratio = self._communicator.max(
                    _compute_max_misfit_ratio(samples, may_start_at_zero=may_start_at_zero)
                )
                if misfit_ratio < 1 or end - start <= 2 * min_width:
                    break
                end = fractions[2]  # Halve the panel.
                width = end - start
            if self._communicator.any(samples.min() <= 0):
                is_crossed = self._communicator.allreduce_max((samples.min(axis=1) <= 0).tolist())
                index = is_crossed.index(True)
                self.bracket_width = (end - start) * step_size
                self._width = max(width, end - start) * step_size
                low = Sample(fractions[index - 1], samples[index - 1])
                return low, Sample(fractions[index], samples[index])

            growth = _UNRESOLVED_GROWTH
            if misfit_ratio < 1:
                # The misfit grows with the cube of the width.
                growth = _SAFETY * (misfit_ratio + _MIN_MISFIT_RATIO) ** (-1 / 3)
                growth = min(max(growth, 1.0), _MAX_GROWTH)
            width = max(width, growth * (end - start))
            cache = {fraction: cache[fraction] for fraction in cache if fraction >= end}
            start = end
            may_start_at_zero = False
        self._width = width * step_size
        return None


def compute_misfit_ratios(samples: np.ndarray, *, may_start_at_zero: bool = True) -> np.ndarray:
    """Return a ratio for each column, less than 1 if it is bounded away from zero or monotonic.

    Args:
        samples: Five rows of components, at equally spaced times.
        may_start_at_zero: Whether the first row may be zero up to rounding, as after a bounce.
    """
    misfit, tolerance = _compute_misfit_bounds(
        np, *_summarize_samples(samples), may_start_at_zero=may_start_at_zero
    )
    return np.divide(misfit, tolerance, out=np.full_like(misfit, np.inf), where=tolerance > 0)


def _compute_max_misfit_ratio(samples: np.ndarray, *, may_start_at_zero: bool) -> float:
    """Return the largest of `compute_misfit_ratios`."""
    if samples.shape[1] > _MAX_SCALAR_COMPONENTS:
        return float(compute_misfit_ratios(samples, may_start_at_zero=may_start_at_zero).max())
    parabolas, min_samples = _summarize_samples(samples)
    max_ratio = 0.0
    for parabola, min_sample in zip(parabolas.T.tolist(), min_samples.tolist(), strict=True):
        misfit, tolerance = _compute_misfit_bounds(
            _SCALAR_LIBRARY, parabola, min_sample, may_start_at_zero=may_start_at_zero
        )
        max_ratio = max(max_ratio, misfit / tolerance if tolerance > 0 else math.inf)
    return max_ratio


def _summarize_samples(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the product with `_PANEL_WEIGHTS`, and the minimum of each column."""
    samples = np.minimum(np.maximum(samples, -_MAX_MAGNITUDE), _MAX_MAGNITUDE)
    return _PANEL_WEIGHTS.dot(samples), np.minimum.reduce(samples)


def _compute_misfit_bounds(
    library: Any, parabola: Any, min_sample: Any, *, may_start_at_zero: bool
) -> tuple[Any, Any]:
    """Return the misfit and its tolerance, as arrays or numbers, whichever `library` takes."""
    left_misfit, right_misfit, curvature, initial_decrease = parabola
    misfit = library.maximum(abs(left_misfit), abs(right_misfit))
    # Between two samples, the parabola is at most curvature / 64 below its chord.
    clearance = min_sample - abs(curvature) / 64
    final_decrease = initial_decrease - 2 * curvature
    min_decrease = library.minimum(initial_decrease, final_decrease)
    # After a bounce, a column rises from a value that rounding errors can exceed. Subdividing that
    # panel would find a zero in the noise. A cubic term changes the slope by up to 11 misfits, so
    # only half of the increase counts.
    min_increase = -library.maximum(initial_decrease, final_decrease) / 2
    # The misfit may come from a minimum between the two samples at the lower end. Unless it is
    # small compared with their values too, that minimum may be negative.
    min_change = library.maximum(min_decrease, min_increase)
    end_limit = library.where(min_sample > 0, min_sample + _MIN_DIP_DEPTH * min_change, math.inf)
    min_change = library.minimum(min_change, end_limit)
    if may_start_at_zero:
        min_change = library.maximum(min_change, min_increase)
    return misfit, _MAX_MISFIT * library.maximum(clearance, min_change)


def refine_bracket(
    f: Callable[[float], float],
    low: tuple[float, float],
    high: tuple[float, float],
    tolerance: float,
) -> tuple[float, float]:
    """Narrow a bracket by the secant method, with bisection where that converges slowly.

    Args:
        f: The function whose zero is enclosed.
        low: The left end and its value, which is positive.
        high: The right end and its value, which is zero or negative.
        tolerance: The largest width of the result.

    Returns:
        Two points `a < b` with `f(a) > 0 >= f(b)`.
    """
    low_x, previous_value = low
    high_x, latest_value = high
    previous_x = low_x
    latest_x = high_x
    widths = [np.inf] * 3
    while (width := high_x - low_x) > tolerance:
        x = (low_x + high_x) / 2
        has_halved = width < widths[-3] / 2  # Within the last three iterations.
        if has_halved and math.isfinite(change := latest_value - previous_value) and change != 0:
            secant_x = latest_x - latest_value * (latest_x - previous_x) / change
            if low_x - tolerance < secant_x < high_x + tolerance:
                x = min(max(secant_x, low_x + tolerance / 2), high_x - tolerance / 2)
        widths.append(width)
        previous_x = latest_x
        previous_value = latest_value
        latest_x = x
        latest_value = f(x)
        if latest_value > 0:
            low_x = x
        else:
            high_x = x
    return low_x, high_x
