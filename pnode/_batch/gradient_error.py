"""The error estimates of each sample's gradients, which equal those of solving it alone.

The arrays of this module are indexed by the step of the batch and then by the sample.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from pnode._batch.outputs import OutputExtension
from pnode._batch.parameter_slices import SliceProjections
from pnode._batch.samples import SampleLayout
from pnode._core.state_vector import StateVector
from pnode._integrator.extensions import StepCotangents
from pnode._integrator.gradient_control.adjoint_error import (
    AdjointErrorEstimator,
    StepErrors,
    normalize_adjoint_errors,
)
from pnode._integrator.gradient_control.block_error import (
    MIN_GAP,
    normalize_block_errors,
    split_at_gaps,
)
from pnode._integrator.gradient_control.parameter_error import Gradients
from pnode._integrator.gradient_control.tolerance import ADJOINT_FLOOR, DIVISION_GUARD
from pnode._integrator.problem import Problem, StepRecord
from pnode._petsc.ts import Stepper


class _SampleBlocks:
    """Sums the squares of each sample, and then of each block that `find_blocks` would find in it.

    Args:
        samples: The layout of the samples.
        magnitudes: For each entry of a flat vector, the size of its output cotangents.

    Attributes:
        owners: The sample of each sum.
    """

    def __init__(self, samples: SampleLayout, magnitudes: np.ndarray) -> None:
        self._samples = samples
        leaf_count = len(samples.layout.leaves)
        groups = _find_slice_groups(samples, magnitudes)
        self.owners = np.concatenate(
            [np.arange(samples.count)] * (1 if leaf_count == 1 else 1 + leaf_count)
            + [samples.entry_samples[group[:1]] for group in groups]
        )
        self._group_entries = np.concatenate(groups) if groups else None
        self._group_starts = np.cumsum([0, *map(len, groups[:-1])])

    def sum_squares(self, flat: np.ndarray) -> np.ndarray:
        """Return one sum for each entry of `owners`."""
        squares = np.square(flat)
        sums = self._samples.sum_entries(squares)
        if len(sums) > 1:
            sums.insert(0, np.sum(sums, axis=0))
        if self._group_entries is not None:
            sums.append(np.add.reduceat(squares[self._group_entries], self._group_starts))
        return sums[0] if len(sums) == 1 else np.concatenate(sums)


def _find_slice_groups(samples: SampleLayout, magnitudes: np.ndarray) -> list[np.ndarray]:
    """Return the flat indices of each group of a sample's slices that has small cotangents."""
    groups = []
    leaf_indices = samples.split_leaves(np.arange(len(magnitudes)))
    for spec, block, indices in zip(
        samples.layout.leaves, samples.split_leaves(magnitudes), leaf_indices, strict=True
    ):
        if not spec.size:
            continue
        shape = (*spec.shape, -1)  # The last axis has the parts of a complex number.
        for axis in range(1, len(spec.shape)):
            other_axes = tuple(other for other in range(1, len(shape)) if other != axis)
            maxima = block.reshape(shape).max(axis=other_axes)
            ascending = np.sort(maxima, axis=1)
            is_below_gap = (ascending[:, :-1] > 0) & (
                MIN_GAP * ascending[:, :-1] < ascending[:, 1:]
            )
            for sample in np.flatnonzero(is_below_gap.any(axis=1)):
                entries = indices.reshape(shape)[sample]
                groups += [entries.take(x, axis - 1).ravel() for x in split_at_gaps(maxima[sample])]
    return groups


class SampleErrorEstimator(AdjointErrorEstimator):
    """Adds the estimates of each sample. The arguments are those of the base class.

    `compute_step_errors` sets the last three attributes.

    Attributes:
        rules: The null rules.
        slices: Estimates the errors of the parameters that have a slice for each sample.
        cotangent_magnitudes: For each entry of a flat vector, the sum of the magnitudes of its
            output cotangents.
        sample_rule_indices: The index of the rule that each sample used in each step.
        sample_errors: `StepErrors.adjoint` of each sample.
        sample_growth: `StepErrors.growth` of each sample.
        sample_peaks: `adjoint_peak` of each sample.
    """

    sample_errors: np.ndarray
    sample_growth: np.ndarray
    sample_peaks: np.ndarray

    def __init__(
        self,
        problem: Problem,
        records: Sequence[StepRecord],
        output_cotangents: Sequence[Tensor | None],
        *,
        needs_y0: bool,
        ignores_stiff_decay: bool,
    ) -> None:
        super().__init__(
            problem, records, [], needs_y0=needs_y0, ignores_stiff_decay=ignores_stiff_decay
        )
        self._block_estimator = None  # The blocks of the samples subdivide its blocks.
        (outputs,) = problem.differentiable_extensions
        assert isinstance(outputs, OutputExtension)
        self._outputs = outputs
        self._samples = outputs.samples
        self.rules = self._rule_set.rules
        self.cotangent_magnitudes = outputs.sum_cotangent_magnitudes(
            output_cotangents[len(self._layout.leaves) :]
        )
        self._blocks = _SampleBlocks(self._samples, self.cotangent_magnitudes)
        shape = len(records), len(self._blocks.owners)
        self._error_squares, self._incoming_squares, self._outgoing_squares = np.zeros((3, *shape))
        self._is_interpolated = np.zeros((len(records), self._samples.count), bool)
        self.sample_rule_indices = self._is_interpolated.view(np.uint8)
        self.slices = SliceProjections(
            problem, records, self._rule_set, self.sample_rule_indices, self.parameter_estimator.eps
        )
        self.projections = self.parameter_estimator.projections = self.slices

    def begin_step(self, step_index: int) -> None:
        """Start to observe a step, after reducing the terms of a full chunk of steps."""
        if step_index < self.slices.chunk_start:
            self._evaluator.flush_gradients()
            self.slices.reduce_chunk()
        super().begin_step(step_index)

    def record_incoming(self, stepper: Stepper, cotangents: StepCotangents | None) -> None:
        """Record the cotangents of the outputs. The adjoint was recorded by the next step."""
        interpolated_samples = self._outputs.get_interpolated_samples()
        if interpolated_samples is not None:
            assert cotangents is not None
            index = self._step_index
            self._incoming_squares[index] = self._blocks.sum_squares(cotangents.start.numpy())
            self._is_interpolated[index, interpolated_samples] = self._rule_indices.item(index)

    def record_outgoing(self, stepper: Stepper, cotangents: StepCotangents | None) -> None:
        """Apply each sample's null rule to the stage terms of the step that was just taken."""
        index = self._step_index
        is_interpolated = self._is_interpolated[index]
        interpolated_count = np.count_nonzero(is_interpolated)
        squares = self._error_squares[index]
        if interpolated_count < len(is_interpolated):
            squares[:] = self._apply_rule(stepper, 0)
        if interpolated_count:
            mask = is_interpolated.take(self._blocks.owners)
            np.copyto(squares, self._apply_rule(stepper, 1), where=mask)
        self._outgoing_squares[index] = self._blocks.sum_squares(stepper.adjoint.array)

    def _apply_rule(self, stepper: Stepper, rule_index: int) -> np.ndarray:
        first, *others = (
            self._blocks.sum_squares(stepper.combine_adjoint_terms(weights).array)
            for weights in self._rule_set.weight_lists[rule_index]
        )
        return sum(others, first)

    @np.errstate(all="ignore")
    def compute_step_errors(self, gradients: Gradients) -> StepErrors:
        """Return the local estimates of the batch, whose adjoint has its worst sample's errors."""
        self.slices.reduce_chunk()
        self.parameter_estimator.reduce_steps(0, self._chunk_end)
        count = self._samples.count
        self._incoming_squares[:-1] += self._outgoing_squares[1:]
        squares = self._error_squares, self._incoming_squares, self._outgoing_squares
        del self._error_squares, self._incoming_squares, self._outgoing_squares
        noise = self._get_relative_noise()
        total_errors, total_in, total_out = (np.sqrt(x[:, :count].sum(axis=1)) for x in squares)
        _, growth, peak = normalize_adjoint_errors(total_errors, total_in, total_out, noise)
        self.adjoint_peak = peak.item()

        errors, incoming, outgoing = (np.sqrt(x, out=x) for x in squares)
        self.sample_errors, self.sample_growth, self.sample_peaks = normalize_adjoint_errors(
            errors[:, :count], incoming[:, :count], outgoing[:, :count], noise
        )
        owners = self._blocks.owners[count:]
        if len(owners):
            norms = np.maximum(incoming[:, owners], outgoing[:, owners])
            block_errors, self._block_floors = normalize_block_errors(
                errors[:, count:],
                incoming[:, count:],
                outgoing[:, count:],
                self._get_coupling_eps() * norms,
                noise,
            )
            np.fmax.at(self.sample_errors.T, owners, block_errors.T)
        adjoint = np.fmax.reduce(self.sample_errors, axis=1)
        if not self._needs_y0:
            adjoint[0] = 0.0
        parameters = self.get_parameter_errors(gradients)
        return StepErrors(self.rules, self._rule_indices, adjoint, parameters, growth, 0.0)

    @np.errstate(all="ignore")
    def measure_y0_changes(
        self, gradients: Gradients, other_gradients: Gradients, y0_floor: float
    ) -> np.ndarray:
        """Return each sample's largest relative change of y0's gradient, as in `measure_change`."""
        leaf_count = len(self._layout.leaves)
        count = self._samples.count
        vector = StateVector(self._layout)
        other = StateVector(self._layout)
        vector.write(gradients[:leaf_count])
        other.write(other_gradients[:leaf_count])
        norms = np.sqrt(self._blocks.sum_squares(vector.array))
        differences = np.sqrt(self._blocks.sum_squares(other.array - vector.array))
        scales = np.maximum(norms[:count], ADJOINT_FLOOR * self.sample_peaks) + DIVISION_GUARD
        changes = np.nan_to_num(differences[:count] / scales, nan=np.inf, posinf=np.inf)
        if y0_floor:
            changes[norms[:count] <= y0_floor * self.sample_peaks] = 0.0
        if len(norms) > count:
            block_changes = self._block_floors.normalize_changes(
                norms[count:], differences[count:], y0_floor
            )
            np.maximum.at(changes, self._blocks.owners[count:], block_changes)
        return changes
