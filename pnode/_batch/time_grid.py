"""The steps of a batch in unit time, and the times of the samples that they stand for."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pnode._batch.times import GridPoints, search_rows
from pnode._integrator.time_grid import TimeGrid
from pnode._methods.step_interval import StepInterval


class Locations(NamedTuple):
    """For each of several values: its step, its sample, and its fraction of the step."""

    steps: np.ndarray
    samples: np.ndarray
    fractions: np.ndarray

    @staticmethod
    def concatenate(groups: Sequence[Locations]) -> Locations:
        """Join any number of groups."""
        if len(groups) == 1:
            return groups[0]
        empty = Locations(np.zeros(0, int), np.zeros(0, int), np.zeros(0))
        return Locations(*map(np.concatenate, zip(empty, *groups, strict=True)))


class _Substeps(NamedTuple):
    """The steps of the samples in a subdivided grid, sorted by sample and then by time.

    Attributes:
        original_step_count: The number of steps of the original grid.
        end_keys: The result of `make_keys` for the end of each substep in its original step.
        steps: The index of each in the subdivided grid.
        fractions: The fractions of its original step at which it starts and ends, as two rows.
    """

    original_step_count: int
    end_keys: np.ndarray
    steps: np.ndarray
    fractions: np.ndarray

    @staticmethod
    def make_keys(locations: Locations, step_count: int) -> np.ndarray:
        """Return numbers that have the order of the substeps, and differ between steps."""
        return 2 * (locations.samples * step_count + locations.steps) + locations.fractions


@dataclass(slots=True, eq=False)
class BatchStep:
    """One step of the batch. Its arrays are never modified in place, since steps share them.

    Attributes:
        starts: The signed time at which each sample starts.
        ends: The signed time at which it ends. It equals `starts` if the sample does not move.
        start_points: The index of the last grid point that is not after `starts`.
        end_points: The same for `ends`, once the step is accepted.
        excluded: None, or a mask of samples that do not move and whose state f must not receive.
        has_dense_output: Whether anything is interpolated inside the step.
        has_rejections: Whether `ends` changed after some stages were evaluated.
        original_fractions: If the samples take substeps, the fractions of their original steps at
            which those start and end. The indices of the grid points belong to the original steps.
        is_limited_by_error: Whether the error estimate of each sample has limited its step size.
        checksums: A projection of each sample's end state, if the gradient's error is controlled.
    """

    starts: np.ndarray
    ends: np.ndarray
    start_points: np.ndarray
    end_points: np.ndarray
    excluded: np.ndarray | None
    has_dense_output: bool = False
    has_rejections: bool = False
    original_fractions: np.ndarray | tuple[float, float] = (0.0, 1.0)
    is_limited_by_error: np.ndarray | bool = True
    checksums: np.ndarray | None = None

    def get_times(self, fractions: np.ndarray) -> np.ndarray:
        """Return the signed time of each sample at its fraction of the step."""
        inner_times = self.starts + fractions * (self.ends - self.starts)
        return np.where(fractions == 1, self.ends, np.minimum(inner_times, self.ends))

    def reject_samples(self, mask: np.ndarray) -> None:
        """Give the samples in `mask` a step size of zero."""
        self.ends = np.where(mask, self.starts, self.ends)
        self.has_rejections = True

    def exclude_samples(self, mask: np.ndarray) -> None:
        """Reject the samples in `mask`, and keep their states from reaching f."""
        self.reject_samples(mask)
        self.excluded = mask if self.excluded is None else mask | self.excluded


class BatchTimeGrid(TimeGrid):
    """A time grid whose offset is the unit time. The forward pass appends its steps.

    The equation in unit time has a jump at every integer, and no time that needs a gradient.

    Attributes:
        sample_points: The grid points of each sample.
        signs: The direction of each sample.
        has_negative_sign: Whether the time of any sample decreases.
        steps: The accepted steps, followed by any attempt that is in progress.
        offsets: The unit times between which `with_steps` has put the substeps, or None.
    """

    def __init__(self, sample_points: GridPoints, signs: np.ndarray) -> None:
        self.sample_points = sample_points
        self.signs = signs
        self.has_negative_sign = bool(signs.min() < 0)
        self.steps: list[BatchStep] = []
        self.sign = 1.0
        self.origin = 0.0
        self.outputs = self.points = np.array([0.0, math.inf])
        self.step_count = None
        self.requires_grad = False
        self.offset_tensors = []
        self.needs_interpolation = True
        self.offsets: np.ndarray | None = None
        self._substeps: _Substeps | None = None

    def set_last_output(self) -> None:
        """Make the end of the latest step the last output."""
        self.points = np.arange(len(self.steps) + 1.0)
        self.outputs = self.points[[0, -1]]

    def make_interval(self, point_index: int, start: float, end: float) -> StepInterval:
        """Return the interval of the step `point_index`, or of one of its substeps."""
        indices = point_index, point_index
        has_smooth_end = False  # No slope is reused, since the step sizes scale the slopes.
        return StepInterval(start, end, indices, has_smooth_end, 1.0, start, end, (start, end))

    def get_step(self, interval: StepInterval) -> BatchStep:
        """Return the step that contains `interval`."""
        return self.steps[interval.grid_indices[0]]

    def get_step_index(self, interval: StepInterval) -> int:
        """Return the index of `interval` among the steps or substeps that the batch takes."""
        if self.offsets is None:
            return interval.grid_indices[0]
        return int(self.offsets.searchsorted(interval.start))

    def get_step_times(self) -> np.ndarray:
        """Return, for each sample, the start of each step and the end of the last one."""
        starts = self.sample_points.values[:, 0]
        return np.stack([starts, *(step.ends for step in self.steps)], axis=1)

    def get_point_indices(self) -> np.ndarray:
        """Return the grid points with which each step starts and ends, by end, step and sample."""
        steps = self.steps
        return np.array([[x.start_points for x in steps], [x.end_points for x in steps]])

    def with_steps(self, offsets: np.ndarray) -> BatchTimeGrid:
        """Return a copy in which all samples take the substeps between the unit times `offsets`."""
        other = copy.copy(self)
        other.step_count = len(offsets) - 1
        other.offsets = offsets
        return other

    def subdivide_samples(self, times_by_sample: Mapping[int, np.ndarray]) -> BatchTimeGrid:
        """Return a grid without rejected steps, in which some samples have further step times.

        A sample with fewer steps than another waits at its start, where f has been evaluated. The
        caller must set `has_dense_output` of the new steps.
        """
        original_times = self.get_step_times()
        original_count = len(self.steps)
        has_moved = original_times[:, 1:] > original_times[:, :-1]
        remaining_counts = has_moved[:, ::-1].cumsum(axis=1)[:, ::-1]
        step_count = max(
            [int(remaining_counts.max()), *(len(x) - 1 for x in times_by_sample.values())]
        )
        times = original_times[:, :1].repeat(step_count + 1, axis=1)
        new_columns = step_count + 1 - remaining_counts[has_moved]
        times[has_moved.nonzero()[0], new_columns] = original_times[:, 1:][has_moved]
        for sample, sample_times in times_by_sample.items():
            times[sample, -len(sample_times) :] = sample_times

        parents = (search_rows(original_times, times[:, 1:], "left") - 1).clip(0).T
        samples = np.arange(len(original_times))
        times = np.ascontiguousarray(times.T)
        is_moving = times[1:] > times[:-1]
        parent_starts = original_times[samples, parents]
        parent_sizes = np.where(is_moving, original_times[samples, parents + 1] - parent_starts, 1)
        fractions = (np.stack([times[:-1], times[1:]]) - parent_starts) / parent_sizes
        start_points, end_points = self.get_point_indices()[:, parents, samples]

        grid = BatchTimeGrid(self.sample_points, self.signs)
        for index in range(step_count):
            excluded = self.steps[0].excluded
            if excluded is not None:
                excluded = excluded & ~is_moving[index]
            step = BatchStep(
                times[index], times[index + 1], start_points[index], end_points[index], excluded
            )
            step.original_fractions = fractions[:, index]
            grid.steps.append(step)
        grid.set_last_output()
        grid.step_count = len(grid.steps)
        samples, steps = is_moving.T.nonzero()
        fractions = fractions[:, steps, samples]
        ends = Locations(parents[steps, samples], samples, fractions[1])
        keys = _Substeps.make_keys(ends, original_count)
        grid._substeps = _Substeps(original_count, keys, steps, fractions)
        return grid

    def map_locations(self, locations: Locations) -> Locations:
        """Convert locations in the original steps to the indices of `get_step_index`."""
        steps, samples, fractions = locations
        if (substeps := self._substeps) is not None:
            keys = _Substeps.make_keys(locations, substeps.original_step_count)
            indices = substeps.end_keys.searchsorted(keys)
            steps = substeps.steps[indices]
            fractions = _rescale_fractions(fractions, *substeps.fractions[:, indices])
        if (offsets := self.offsets) is not None:
            first_indices = offsets.searchsorted(steps)
            indices = np.maximum(offsets.searchsorted(steps + fractions) - 1, first_indices)
            starts = offsets[indices] - steps
            fractions = _rescale_fractions(fractions, starts, offsets[indices + 1] - steps)
            steps = indices
        return Locations(steps, samples, fractions)

    def get_time_range(self) -> tuple[float, float]:
        """Return the unit times of the first step."""
        return 0.0, 1.0

    def to_time(self, offsets: Any) -> Any:
        """Return a physical time for messages: that of the sample with the longest step."""
        step = self.steps[int(min(offsets, len(self.steps) - 1))]
        sample = (step.ends - step.starts).argmax()
        return float(self.signs[sample] * step.starts[sample])


def _rescale_fractions(fractions: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    return ((fractions - starts) / (ends - starts)).clip(0, 1)


class SampleTimeGrid(TimeGrid):
    """As much of a time grid as a `Refinement` reads. Its offsets are one sample's signed times."""

    def __init__(self, step_times: np.ndarray, sign: float) -> None:
        self.outputs = step_times[[0, -1]]
        self.sign = sign

    def to_time(self, offsets: Any) -> Any:
        """Return the physical time."""
        return self.sign * offsets


class StepTimes:
    """The step sizes and the stage times of one `BatchStep`.

    Attributes:
        step: The step.
        ends: The value of `step.ends` from which this was computed.
        physical_sizes: The step size of each sample, with the sign of its direction.
    """

    def __init__(self, time_grid: BatchTimeGrid, step: BatchStep) -> None:
        self.step = step
        self.ends = step.ends
        self._sizes = self.physical_sizes = step.ends - step.starts
        if time_grid.has_negative_sign:
            self.physical_sizes = self._sizes * time_grid.signs
        self._time_grid = time_grid

    def compute_times(self, fractions: np.ndarray) -> np.ndarray:
        """Return the physical times that f receives, with a row for each ascending fraction."""
        step = self.step
        lower, upper = self._time_grid.sample_points.get_bounds(step.start_points)
        times = np.multiply.outer(fractions, self._sizes)
        times += step.starts
        if fractions.item(-1) == 1:
            times[-1] = self.ends
        if np.count_nonzero(step.starts < lower) or np.count_nonzero(self.ends > upper):
            np.maximum(times, lower, out=times)
            np.minimum(times, upper, out=times)
        if self._time_grid.has_negative_sign:
            times *= self._time_grid.signs
        return times
