"""The interpolated values of a segment, and their adjoint.

Each value is the polynomial of one sample in one step, at a constant fraction of that step. The
gradients of the times are attached outside the solve's autograd node, from the polynomial's rate.
"""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pnode._batch.samples import ALL_SAMPLES, SampleLayout
from pnode._batch.time_grid import BatchTimeGrid, Locations
from pnode._core.results import Stats
from pnode._core.state_vector import StateVector
from pnode._equations.dense_output import CotangentQueue
from pnode._integrator.extensions import (
    DifferentiableExtension,
    ExtensionOutput,
    StepCotangents,
    StepResult,
)
from pnode._integrator.time_grid import TimeGrid
from pnode._methods.interpolant import Interpolant
from pnode._methods.step_interval import StepInterval

_CHUNK_ENTRIES = 2**12  # The cotangents of this many entries of samples are computed together.


def _compute_powers(fractions: np.ndarray, term_count: int) -> np.ndarray:
    """Return one row for each exponent from 0 to `term_count - 1`."""
    powers = np.ones((term_count, len(fractions)))
    for exponent in range(1, term_count):
        np.multiply(powers[exponent - 1], fractions, out=powers[exponent])
    return powers


def interpolate_rows(
    polynomials: Tensor, locations: Locations, *, sizes: np.ndarray | None = None
) -> Tensor:
    """Evaluate polynomials of shape `(step_count, term_count, sample_count, width)`.

    With the step size of each location in `sizes`, the result is the derivative in signed time.
    """
    _, term_count, sample_count, width = polynomials.shape
    exponents = np.arange(term_count)
    weights = _compute_powers(locations.fractions, term_count)
    if sizes is not None:
        weights = np.roll(weights, 1, axis=0) * (exponents[:, None] / sizes)
    first_indices = locations.steps * (term_count * sample_count) + locations.samples
    indices = first_indices[:, None] + sample_count * exponents
    offsets = np.arange(0, indices.size, term_count)
    return _sum_bags(polynomials.view(-1, width), indices.ravel(), offsets, weights.T.ravel())


def _sum_bags(
    rows: Tensor, indices: np.ndarray, offsets: np.ndarray, weights: np.ndarray
) -> Tensor:
    """Multiply `rows` by the sparse matrix that these arrays describe in CSR format."""
    weight_tensor = torch.from_numpy(weights).to(rows.dtype)
    bags = torch.from_numpy(indices), torch.from_numpy(offsets)
    return torch.embedding_bag(rows, *bags, per_sample_weights=weight_tensor)[0]


class _CotangentGroups:
    """The cotangents of one backward pass, in a group for each sample and step that has any.

    Args:
        locations: Their locations in the steps of that pass.
        rows: Their values.
        samples: The layout of the samples.
        coefficients: Those of the interpolant.

    Attributes:
        samples: The sample of each group. The groups are sorted by step and then by sample.
        is_interpolated: Whether each group has a location before the end of its step.
    """

    def __init__(
        self, locations: Locations, rows: Tensor, samples: SampleLayout, coefficients: np.ndarray
    ) -> None:
        keys = locations.steps * samples.count + locations.samples
        self._row_indices = keys.argsort(kind="stable")
        self._rows = rows
        self._fractions = locations.fractions[self._row_indices]
        keys = keys[self._row_indices]
        firsts = np.flatnonzero(np.diff(keys, prepend=-1))
        self._bounds = np.append(firsts, len(keys))
        self._steps, self.samples = np.divmod(keys[firsts], samples.count)
        self.is_interpolated = np.minimum.reduceat(self._fractions, firsts) < 1
        constant, linear = np.eye(2, len(coefficients))
        self._matrix = np.vstack([constant, constant - linear, coefficients.T])
        self._chunk_length = _CHUNK_ENTRIES // samples.width
        self._chunk_start = len(firsts)

    def find_groups(self, step_index: int) -> slice:
        """Return the groups of a step."""
        return slice(*self._steps.searchsorted((step_index, step_index + 1)).tolist())

    def compute_terms(self, groups: slice) -> np.ndarray:
        """Return sums of the cotangents of these groups. They must be requested in reverse order.

        The first index selects the cotangent of the start, the sum weighted by the remaining
        fractions of the step, and the cotangent of each slope in a step of size 1.
        """
        if groups.start < self._chunk_start:
            self._chunk_start = max(min(groups.start, groups.stop - self._chunk_length), 0)
            self._chunk = self._compute_chunk(self._chunk_start, groups.stop)
        return self._chunk[:, groups.start - self._chunk_start : groups.stop - self._chunk_start]

    def _compute_chunk(self, start: int, stop: int) -> np.ndarray:
        # Each bag sums the cotangents of one group, weighted by one power of their fractions.
        term_count = self._matrix.shape[1]
        first, last = self._bounds[[start, stop]]
        offsets = (last - first) * np.arange(term_count)[:, None] + self._bounds[start:stop] - first
        weights = _compute_powers(self._fractions[first:last], term_count)
        indices = np.concatenate([self._row_indices[first:last]] * term_count)
        sums = _sum_bags(self._rows, indices, offsets.ravel(), weights.ravel())
        terms = self._matrix @ sums.double().numpy().reshape(term_count, -1)
        return terms.reshape(len(terms), stop - start, -1)


class OutputExtension(DifferentiableExtension):
    """Collects the values that the forward loop interpolates, and propagates their cotangents.

    Its outputs are the rows of those values, and an empty tensor on which the results of the dense
    output depend. Their cotangents arrive through `queue`, with their locations, so that they can
    be attributed to the substeps of a refined solve.

    Args:
        samples: The layout of the samples.
        time_grid: The steps.
        interpolant: The method's dense output.
        retained_bytes: None, or the size of the earlier segments' polynomials if all polynomials
            are to be kept.
        needs_checksums: Whether to set `BatchStep.checksums`.

    Attributes:
        locations: The location of each row, after the forward pass.
        queue: Receives `Locations`, each with the cotangents of their rows.
    """

    second_order_error_subject = (
        "a batched solve; solve with batched=False and times that the samples share"
    )
    function_name = "f"
    output_count = 2
    locations: Locations

    def __init__(
        self,
        samples: SampleLayout,
        time_grid: BatchTimeGrid,
        interpolant: Interpolant,
        retained_bytes: int | None,
        *,
        needs_checksums: bool,
    ) -> None:
        self.samples = samples
        self._time_grid = time_grid
        self._needs_checksums = needs_checksums
        self._groups: _CotangentGroups | None = None
        self._interpolated_samples: np.ndarray | None = None
        self._coefficients = interpolant.coefficients.astype(float)
        self._retained_bytes = retained_bytes or 0
        self.needs_dense_slopes = retained_bytes is not None
        self._polynomials: list[Tensor] = []
        self.queue = CotangentQueue()
        self._location_groups: list[Locations] = []
        self._row_groups = [self.to_row_dtype(np.zeros((0, samples.width)))]
        self._empty_output = ExtensionOutput(samples.layout.new_zeros(0))

    def make_polynomial(
        self, start: np.ndarray, slopes: np.ndarray, samples: np.ndarray | slice = ALL_SAMPLES
    ) -> np.ndarray:
        """Return a step's polynomial for `samples`, indexed by the term, the sample and the entry.

        Without the slopes of the dense output, it is valid only at the two ends of the step.
        """
        rows = self.samples.to_rows(slopes, samples)
        terms = self._coefficients[:, : len(rows)] @ rows.reshape(len(rows), -1)
        terms = terms.reshape(len(terms), *rows.shape[1:])
        terms[0] = self.samples.to_rows(start, samples)
        return terms

    def to_row_dtype(self, values: np.ndarray) -> Tensor:
        """Convert rows or polynomials to the dtype in which they are interpolated."""
        return torch.from_numpy(values).to(self.samples.row_dtype)

    def keep_polynomial(self, polynomial: np.ndarray) -> None:
        """Store the polynomial of the next step, if there is a dense output."""
        if self.needs_dense_slopes:
            self._polynomials.append(self.to_row_dtype(polynomial)[None])
            self._retained_bytes += self._polynomials[-1].nbytes

    def get_polynomials(self) -> Tensor:
        """Return the polynomials of all steps as one tensor, if they were kept."""
        polynomials = self._polynomials
        if len(polynomials) > 1:
            joined = polynomials[0].new_empty(len(polynomials), *polynomials[0].shape[1:])
            while polynomials:  # Free each one before the pages of the next are touched.
                joined[len(polynomials) - 1] = polynomials[-1][0]
                polynomials.pop()
            polynomials.append(joined)
        return polynomials[0]

    def add_rows(self, locations: Locations, rows: Tensor) -> None:
        """Append the values at `locations` to the first output."""
        self._location_groups.append(locations)
        self._row_groups.append(rows)

    def evaluate_step(self, step: StepResult) -> ExtensionOutput:
        """Return no values, because the adjoint needs only the locations."""
        return self._empty_output

    def accept_step(
        self, interval: StepInterval, output: ExtensionOutput, *, is_recomputed: bool
    ) -> None:
        """Do nothing. The forward loop calls `add_rows`."""

    def after_acceptance(
        self, interval: StepInterval, state: StateVector, end_state: StateVector
    ) -> None:
        """Record the checksums, by which a sample's refined solution is compared with this one."""
        if self._needs_checksums and self._time_grid.offsets is None:
            step = self._time_grid.get_step(interval)
            step.checksums = self.samples.compute_checksums(end_state.array)

    def rebuild(self, time_grid: TimeGrid, stats: Stats) -> OutputExtension:
        """Return an extension for the same values on a subdivided grid, and mark their steps."""
        assert isinstance(time_grid, BatchTimeGrid)
        if time_grid.offsets is None:
            steps, _, fractions = time_grid.map_locations(self.locations)
            indices = range(len(time_grid.steps))
            for index in indices if self.needs_dense_slopes else np.unique(steps[fractions < 1]):
                time_grid.steps[index].has_dense_output = True
        other = copy.copy(self)
        other._time_grid = time_grid
        return other

    def get_retained_bytes(self) -> int:
        """Return the size of the polynomials that are kept."""
        return self._retained_bytes

    def collect_outputs(self) -> list[Tensor]:
        """Return the rows and the empty tensor."""
        self.locations = Locations.concatenate(self._location_groups)
        rows = torch.cat(self._row_groups)
        self._location_groups = []
        self._row_groups = []
        return [rows, rows.new_zeros(0)]

    def _gather_cotangents(self, cotangents: Sequence[Tensor | None]) -> tuple[Locations, Tensor]:
        """Return all cotangents of the running backward pass, with their original locations."""
        groups = list(self.queue.get())
        if cotangents[0] is not None:
            groups.append((self.locations, cotangents[0]))
        all_rows = [rows for _, rows in groups] or [
            torch.zeros(0, self.samples.width, device="cpu")
        ]
        rows = all_rows[0].contiguous() if len(all_rows) == 1 else torch.cat(all_rows)
        return Locations.concatenate([locations for locations, _ in groups]), rows

    def sum_cotangent_magnitudes(self, cotangents: Sequence[Tensor | None]) -> np.ndarray:
        """Return a flat vector of the magnitudes of the cotangents, summed over the times."""
        locations, rows = self._gather_cotangents(cotangents)
        samples = self.samples
        sums = rows.new_zeros(samples.count, samples.width)
        indices = torch.from_numpy(locations.samples)[:, None].expand_as(rows)
        sums.scatter_add_(0, indices, rows.abs())
        flat = np.zeros(samples.layout.size)
        samples.set_rows(flat, ALL_SAMPLES, sums.numpy())
        return flat

    def begin_backward(
        self, cotangents: Sequence[Tensor | None], output_time_grads: np.ndarray
    ) -> None:
        """Group the cotangents by step and sample."""
        locations, rows = self._gather_cotangents(cotangents)
        self._groups = None
        if len(rows):
            locations = self._time_grid.map_locations(locations)
            self._groups = _CotangentGroups(locations, rows, self.samples, self._coefficients)

    def add_cotangents(
        self,
        interval: StepInterval,
        output: ExtensionOutput,
        slopes: Tensor | None,
        cotangents: StepCotangents,
    ) -> None:
        """Backpropagate through the values in one step, whose `cotangents` are still zero."""
        self._interpolated_samples = None
        all_groups = self._groups
        if all_groups is None:
            return
        if interval.start == 0:
            self._groups = None
        groups = all_groups.find_groups(self._time_grid.get_step_index(interval))
        if groups.start == groups.stop:
            return
        terms = all_groups.compute_terms(groups)
        samples = all_groups.samples[groups]
        self._interpolated_samples = samples[all_groups.is_interpolated[groups]]
        selection = ALL_SAMPLES if len(samples) == self.samples.count else samples
        slope_terms = terms[2:] if interval.size == 1 else interval.size * terms[2:]
        if cotangents.perturbation is not None:
            # The loop perturbs these values in full, but only their fraction of the step counts.
            weights = interval.size * cotangents.perturbation
            slope_terms[: len(weights)] -= np.multiply.outer(weights, terms[1])
        self.samples.set_rows(cotangents.start.numpy(), selection, terms[0])
        self.samples.set_rows(cotangents.slopes.numpy(), selection, slope_terms)

    def get_interpolated_samples(self) -> np.ndarray | None:
        """Return the samples with a cotangent before the end of the step that is being reversed.

        The result is None if that step has no cotangent at all.
        """
        return self._interpolated_samples
