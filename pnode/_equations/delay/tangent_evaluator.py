"""A delay equation with tangents, whose steps move with the delays as they do in the adjoint."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.state_vector import StateVector
from pnode._equations.delay.evaluator import DelayedValues, DelayEvaluator, Delays
from pnode._equations.delay.history import HistoryIndex
from pnode._rhs.base import Evaluator, Tape, TapeMode


class TimeTangents:
    """The tangents of the times of the current evaluation, which the stacked functions read.

    Attributes:
        time: The tangent of the function's argument t, in each direction.
        log_step_size: The tangent of the logarithm of the step size, in each direction.
    """

    def __init__(self, direction_count: int) -> None:
        self.time = np.zeros(direction_count)
        self.log_step_size = np.zeros(direction_count)


class GridTangents(NamedTuple):
    """The tangents of the grid points and of the delays, with one column for each direction."""

    points: np.ndarray
    delays: np.ndarray


class HistoryWindow(NamedTuple):
    """The last steps of one solve, from which the next solve continues.

    Attributes:
        edges: The offsets at which the steps start, and at which the last one ends.
        polynomials: One for each step.
        end_tangents: For each step, the tangents of its start time and of its end time.
    """

    edges: np.ndarray
    polynomials: Sequence[Tensor]
    end_tangents: np.ndarray


def get_stack_indices(layout: StateLayout) -> np.ndarray:
    """Return the flat indices of a stacked state: a row for the values, and one per direction."""
    vector = StateVector(layout)
    row_count = layout.leaves[0].shape[0]
    for leaf in vector.leaves:
        for row in range(row_count):
            leaf[row].fill_(row + 1j * row if leaf.is_complex() else row)
    return vector.flat.numpy(force=True).argsort(kind="stable").reshape(row_count, -1)


class TangentDelayEvaluator(DelayEvaluator):
    """Adds to the tangents of z the effect of the moving times at which it is read.

    Args:
        time_tangents: Is updated before each evaluation.
        grid_tangents: How the grid and the delays move.
        window: The history from the previous solve.
        inner: As for `DelayEvaluator`, like the remaining arguments.
    """

    invalidates_first_slope = True  # A slope's tangent depends on the size of its own step.

    def __init__(
        self,
        time_tangents: TimeTangents,
        grid_tangents: GridTangents,
        window: HistoryWindow,
        inner: Evaluator,
        delays: Delays,
        history_index: HistoryIndex,
        term_count: int,
        margin: float,
    ) -> None:
        super().__init__(inner, delays, history_index, term_count, margin)
        self._needs_rates = True
        self._time_tangents = time_tangents
        self._grid_tangents = grid_tangents
        self._stack_indices = self._to_array(get_stack_indices(self._z.layout))
        # A ring like that of the polynomials.
        self._end_tangents = np.zeros((len(self._ring.array), 2, len(time_tangents.time)))
        for index, polynomial in enumerate(window.polynomials):
            self._store_step(index, polynomial, window.end_tangents[index])

    def _store_step(self, step_index: int, polynomial: Tensor, end_tangents: np.ndarray) -> None:
        self._ring.reserve(self._get_ring_capacity())
        capacity = len(self._ring.array)
        old_ring = self._end_tangents
        if len(old_ring) != capacity:
            stored = np.arange(max(step_index - len(old_ring), 0), step_index)
            self._end_tangents = np.zeros((capacity, *old_ring.shape[1:]))
            self._end_tangents[stored % capacity] = old_ring[stored % len(old_ring)]
        self._ring.store_polynomial(step_index, polynomial)
        self._end_tangents[step_index % capacity] = end_tangents

    def _get_step_end_tangents(self) -> np.ndarray:
        return self._grid_tangents.points[list(self._interval.grid_indices)]

    def add_polynomial(self, start: float, polynomial: Tensor) -> None:
        """Store the polynomial of the current step, with the tangents of its two ends."""
        step_index = self.history_index.find_step_index(start)
        self._store_step(step_index, polynomial, self._get_step_end_tangents())

    def get_last_window(self) -> HistoryWindow:
        """Return the steps that a following solve may read."""
        window = self.history_index.get_window(self.history_index.step_count)
        return HistoryWindow(
            self.history_index.step_starts[window.start : window.stop + 1],
            self._ring.get_polynomials(window),
            self._end_tangents[np.array(window) % len(self._end_tangents)],
        )

    def _free_history(self) -> None:
        """Keep the history for `get_last_window`."""

    def evaluate(
        self, t: float, y: StateVector, out: StateVector, tape_mode: TapeMode, function_index: int
    ) -> Tape:
        """Set the tangents of the stage's time and step size, and evaluate the function."""
        start, end = self._get_step_end_tangents()
        self._stage_time_tangent = start + self._node * (end - start)
        self._time_tangents.time = self._stage_time_tangent
        self._time_tangents.log_step_size = (end - start) / self._interval.size
        return super().evaluate(t, y, out, tape_mode, function_index)

    def _fill_z(self, y: StateVector, tape_mode: TapeMode) -> DelayedValues:
        values = super()._fill_z(y, tape_mode)
        assert values.rates is not None
        self._time_tangents.time = self._stage_time_tangent  # A history call has changed it.
        lookup = values.lookup
        start, end = self._end_tangents[lookup.step_indices % len(self._end_tangents)].swapaxes(
            0, 1
        )
        # How each time t - delay moves relative to the step that it falls in.
        lookup_tangents = self._stage_time_tangent - self._grid_tangents.delays
        shifts = lookup_tangents - start - lookup.fractions[:, None] * (end - start)
        value_rates = values.rates[:, None, self._stack_indices[0]]
        self._z.array[:, self._stack_indices[1:]] += (
            self._to_array(shifts)[:, :, None] * value_rates
        )
        return values

    def _evaluate_history(
        self, delay_index: int, t: float, y: StateVector, tape_mode: TapeMode
    ) -> Tape:
        delay_tangent = self._grid_tangents.delays[delay_index]
        self._time_tangents.time = self._stage_time_tangent - delay_tangent
        return super()._evaluate_history(delay_index, t, y, tape_mode)
