"""Storage of the delayed variable as one polynomial for each step, and lookup of a time in it.

Polynomial `n` belongs to step `n`. The index -1 stands for the user's history. All times are
offsets on the time grid.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pnode._core.layout import StateLayout

# A step is degenerate if it is shorter than this fraction of an adjacent step. The slope of its
# polynomial is then mostly rounding error.
_DEGENERATE_STEP_RATIO = 1e-4
# The relative shift that assigns a time on the boundary of two steps to the later one.
_BOUNDARY_SHIFT = 1e-14
# The range of step fractions at which a polynomial is evaluated, which limits extrapolation.
_MIN_FRACTION = -0.1
_MAX_FRACTION = 1.1
# A window extends over this multiple of the longest delay, and over this many further steps.
_LOOKBACK_FACTOR = 1.001
_WINDOW_PADDING = 2
_INITIAL_CAPACITY = 64


class SmoothIntervals:
    """For each grid interval and each delay, the two breakpoints that bracket `t - delay`.

    Comparing times cannot determine them, because times are rounded and breakpoints may coincide.

    Args:
        delay_count: The number of delays.
        point_count: The number of points in the time grid.
        delay_indices: For each edge of the propagated breakpoints, its delay.
        point_indices: For each edge, the grid point that is its target.
        source_times: For each edge, the time of its source.
    """

    def __init__(
        self,
        delay_count: int,
        point_count: int,
        delay_indices: np.ndarray,
        point_indices: np.ndarray,
        source_times: np.ndarray,
    ) -> None:
        # One sorted array serves all delays. Each has a block of keys: one for each grid point,
        # between two sentinels whose times are infinite.
        self._block_starts = np.arange(delay_count) * (point_count + 2)
        edge_keys = self._block_starts[delay_indices] + point_indices + 1
        keys = np.concatenate([self._block_starts, edge_keys, self._block_starts + point_count + 1])
        sentinels = np.full(delay_count, math.inf)
        times = np.concatenate([-sentinels, source_times, sentinels])
        sort_indices = np.lexsort((times, keys))
        self._keys = keys[sort_indices]
        self._times = times[sort_indices]

    def get_bounds(self, point_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each delay's lower and upper breakpoint in the interval after a grid point."""
        upper_indices = self._keys.searchsorted(self._block_starts + point_index + 1, "right")
        return self._times[upper_indices - 1], self._times[upper_indices]


class HistoryLookup(NamedTuple):
    """Where each delay reads the delayed variable.

    Attributes:
        times: The delayed times.
        step_indices: The indices of the steps that contain them, or -1 for the history.
        fractions: Their positions as fractions of those steps.
    """

    times: np.ndarray
    step_indices: np.ndarray
    fractions: np.ndarray


class HistoryIndex:
    """The extents of the steps, for mapping delayed times to step polynomials.

    The forward pass adds the steps. Recomputation and the backward pass only look them up.

    Attributes:
        delays: The delays, in one dimension.
        history_end: The offset at which the user's history ends.
        origin: The physical time at offset zero.
        step_count: The number of steps that have been added.
        step_starts: The start of each step, then the end of the last. Later entries are unused.
        step_sizes: The size of each step. Later entries are unused.
        max_window_length: The largest number of polynomials that any step's window contains.
        skips_degenerate_steps: Whether lookups replace a degenerate step with an adjacent one.
        lower_bounds: For each delay, the breakpoint that bounds its delayed times in the current
            step from below.
        upper_bounds: For each delay, the breakpoint that bounds them from above.
    """

    lower_bounds: np.ndarray
    upper_bounds: np.ndarray

    def __init__(
        self,
        delays: np.ndarray,
        smooth_intervals: SmoothIntervals,
        history_end: float,
        tolerance: float,
        origin: float,
    ) -> None:
        self.delays = delays
        self.history_end = history_end
        self.origin = origin
        self.step_count = 0
        self.step_starts = np.full(_INITIAL_CAPACITY, history_end)
        self.step_sizes = np.ones(_INITIAL_CAPACITY)
        self.max_window_length = 1
        self.skips_degenerate_steps = False
        self._smooth_intervals = smooth_intervals
        self._tolerance = tolerance
        self._lookback = _LOOKBACK_FACTOR * delays.max() + 2 * tolerance
        self._max_step_size = 0.0
        self._point_index = -1

    def copy_without_steps(self) -> HistoryIndex:
        """Return an empty index for another solve on the same time grid."""
        return HistoryIndex(
            self.delays, self._smooth_intervals, self.history_end, self._tolerance, self.origin
        )

    def add_step(self, start: float, end: float) -> None:
        """Append an accepted step."""
        step_index = self.step_count
        if step_index + 1 == len(self.step_starts):
            self.step_starts = np.tile(self.step_starts, 2)
            self.step_sizes = np.tile(self.step_sizes, 2)
        self.step_starts[step_index] = start
        self.step_starts[step_index + 1] = end
        self.step_sizes[step_index] = end - start
        self.step_count = step_index + 1
        self._max_step_size = max(self._max_step_size, end - start)
        self.max_window_length = max(self.max_window_length, len(self.get_window(self.step_count)))

    def plan_windows(self, step_starts: np.ndarray) -> None:
        """Set `max_window_length` for a solve whose steps are known in advance."""
        oldest_indices = step_starts.searchsorted(step_starts - self._lookback)
        window_starts = (oldest_indices - _WINDOW_PADDING).clip(0)
        self.max_window_length = int((np.arange(len(step_starts)) - window_starts).max())

    def resume(self, history_end: float, boundaries: np.ndarray, lookback_factor: float) -> None:
        """Continue from the last steps of an earlier solve.

        Args:
            history_end: The offset at which the first of the earlier solves began.
            boundaries: The starts of the retained steps, followed by the end of the last one.
            lookback_factor: The factor by which to lengthen each window.
        """
        self.history_end = history_end
        self._lookback = lookback_factor * self._lookback
        for start, end in pairwise(boundaries.tolist()):
            self.add_step(start, end)

    def find_step_index(self, start: float) -> int:
        """Return the index of the step that begins at `start`, or of the first that is later."""
        return int(self.step_starts[: self.step_count].searchsorted(start))

    def get_window(self, step_index: int) -> range:
        """Return the indices of the earlier polynomials that this step and later ones may read."""
        oldest_index = self.find_step_index(self.step_starts.item(step_index) - self._lookback)
        return range(max(oldest_index - _WINDOW_PADDING, 0), step_index)

    def begin_step(self, start: float, point_index: int) -> None:
        """Prepare the lookups of a step from `start`, in the grid interval after `point_index`."""
        if point_index != self._point_index:
            self._point_index = point_index
            self.lower_bounds, self.upper_bounds = self._smooth_intervals.get_bounds(point_index)
        earlier_starts = self.step_starts[: self.find_step_index(start)]
        self._earlier_starts = earlier_starts
        # For each delay, the range of steps between its two breakpoints.
        self._min_indices = np.minimum(
            earlier_starts.searchsorted(self.lower_bounds), len(earlier_starts) - 1
        )
        self._min_indices[self.lower_bounds < self.history_end] = -1
        self._max_indices = earlier_starts.searchsorted(self.upper_bounds) - 1

    def locate_delayed_times(self, t: float, *, at_start: bool) -> HistoryLookup:
        """Locate `t - delay` for each delay.

        Args:
            t: A time in the current step.
            at_start: Whether `t` is the start of the step. The lookup then excludes the previous
                step, so that it equals the lookup at the end of that step.
        """
        times = t - self.delays
        # Uniform steps put many times on a step boundary, where rounding must not decide the side.
        shifted_times = times + _BOUNDARY_SHIFT * (abs(t) + self.delays)
        step_indices = self._earlier_starts.searchsorted(shifted_times, "right") - 1
        step_indices = np.minimum(step_indices, self._max_indices)
        if at_start:
            step_indices = np.minimum(step_indices, max(len(self._earlier_starts) - 2, -1))
        step_indices = np.maximum(step_indices, self._min_indices)
        if (
            self.skips_degenerate_steps
            and self.step_sizes[step_indices].min() < _DEGENERATE_STEP_RATIO * self._max_step_size
        ):
            step_indices = self._replace_degenerate_steps(step_indices)
        fractions = (times - self.step_starts[step_indices]) / self.step_sizes[step_indices]
        fractions = np.minimum(np.maximum(fractions, _MIN_FRACTION), _MAX_FRACTION)
        return HistoryLookup(times, step_indices, fractions)

    def _replace_degenerate_steps(self, step_indices: np.ndarray) -> np.ndarray:
        """Replace each degenerate step with an adjacent step between the same breakpoints."""
        for neighbors in (step_indices - 1, step_indices + 1):
            is_allowed = (
                (step_indices >= 0)
                & (neighbors >= self._min_indices.clip(0))
                & (neighbors <= self._max_indices)
            )
            min_lengths = _DEGENERATE_STEP_RATIO * self.step_sizes[neighbors]
            is_degenerate = self.step_sizes[step_indices] < min_lengths
            step_indices = np.where(is_allowed & is_degenerate, neighbors, step_indices)
        return step_indices


class RingBuffer:
    """The polynomials of recent steps, copied into one array so that one gather serves all delays.

    The buffer also references the original tensors. They are never modified, so checkpoints can
    share them.

    Attributes:
        array: The coefficients, with shape `(capacity, term_count, variable_size)`. Step `n` is in
            slot `n % capacity`.
    """

    def __init__(self, term_count: int, layout: StateLayout) -> None:
        self._layout = layout
        self.array = layout.new_array(0, term_count, layout.size)
        self._polynomials: list[Tensor | None] = []
        self._step_indices = np.zeros(0, int)

    def reserve(self, min_capacity: int) -> None:
        """Grow the buffer geometrically to at least `min_capacity` slots, keeping its contents."""
        if min_capacity <= len(self._polynomials):
            return
        old_polynomials = self._polynomials
        old_step_indices = self._step_indices
        capacity = min_capacity + min_capacity // 4 + 1
        self.array = self._layout.new_array(capacity, *self.array.shape[1:])
        self._polynomials = [None] * capacity
        self._step_indices = np.zeros(capacity, int)
        for slot in old_step_indices.argsort():
            polynomial = old_polynomials[slot]
            if polynomial is not None:
                self.store_polynomial(old_step_indices.item(slot), polynomial)

    def store_polynomial(self, step_index: int, polynomial: Tensor) -> None:
        """Store the polynomial of a step, unless its slot already holds that tensor."""
        slot = step_index % len(self._polynomials)
        if self._polynomials[slot] is not polynomial:
            self._polynomials[slot] = polynomial
            self._step_indices[slot] = step_index
            self.array[slot] = self._layout.view_as_array(polynomial)

    def get_polynomials(self, window: range) -> Sequence[Tensor]:
        """Return the polynomials of consecutive steps, all of which must be in the buffer."""
        first_slot = window.start % len(self._polynomials)
        rotated = self._polynomials[first_slot:] + self._polynomials[:first_slot]
        return rotated[: len(window)]  # type: ignore[return-value]
