"""Estimating the error of each block of the state's adjoint, relative to that block.

In the norm of the whole adjoint, a large part hides any error of a much smaller one. So two kinds
of block are also measured separately: each tensor of a state that has several, and each group of a
tensor's slices whose output cotangents are far smaller than those of its other slices.

A block differs from the whole adjoint in that it exchanges values with other blocks. It may start
from zero, pass through zero, or consist of their rounding errors. Its scales allow for that.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._core.layout import Array, StateLayout
from pnode._core.scalars import DeferredReads, compute_dot
from pnode._core.state_vector import StateVector, prefers_numpy
from pnode._integrator.extensions import StepCotangents
from pnode._integrator.gradient_control.tolerance import (
    CANCELLATION_FLOOR,
    DIVISION_GUARD,
    MAX_TOLERANCE,
)
from pnode._integrator.outputs import can_view_in_numpy

# Slices form a group if no other slice's cotangent is within this factor of theirs. Homogeneous
# data seldom has such a gap, so a typical state of one tensor has no blocks, and no cost per step.
MIN_GAP = 100.0
_MAX_GROUP_COUNT = 8  # Along one axis. The last group takes all remaining slices.
_MAX_AXIS_LENGTH = 2**14  # Sorting the slices of a longer axis would take measurable time.
_MAX_NUMPY_SIZE = 2**16  # Up to this many cotangent entries, NumPy finds their maxima faster.

type Block = slice | Tensor  # Indexes the flat vector.


class BlockErrors(NamedTuple):
    """The local estimates of the worst block, as in `StepErrors`."""

    adjoint: np.ndarray
    feedback_rate: float


class BlockFloors(NamedTuple):
    """For each block, the peak of its adjoint, and the rounding error that others may add to it."""

    peaks: np.ndarray
    noise: np.ndarray

    def normalize_changes(
        self, norms: np.ndarray, differences: np.ndarray, y0_floor: float
    ) -> np.ndarray:
        """Return the relative change of each block of y0's gradient, from the norms of both.

        A block whose gradient is below `y0_floor` times its peak does not count.
        """
        differences = (differences - self.noise).clip(0)
        if y0_floor:
            differences[norms <= y0_floor * self.peaks] = 0.0
        scales = np.maximum(norms, CANCELLATION_FLOOR * self.peaks) + DIVISION_GUARD
        return np.nan_to_num(differences / scales, nan=np.inf, posinf=np.inf)


def normalize_block_errors(
    errors: np.ndarray,
    incoming: np.ndarray,
    outgoing: np.ndarray,
    shared_noise: np.ndarray,
    relative_noise: float,
) -> tuple[np.ndarray, BlockFloors]:
    """Return the relative errors and the floors. The arrays are indexed by step and block.

    Args:
        errors: The norms of the null rule's sums.
        incoming: The norms of the adjoint before each step.
        outgoing: The norms after it.
        shared_noise: The rounding error that a block may receive from others. It may broadcast.
        relative_noise: The rounding error of an estimate, relative to the block itself.
    """
    norms = np.maximum(incoming, outgoing)
    # The backward pass visits the steps in descending order of their indices.
    past_peaks = np.fmax.accumulate(incoming[::-1])[::-1]
    future_peaks = np.fmax.accumulate(norms)

    # A block may be coupled to the others or not. It counts in full if any of its errors is too
    # large to be their rounding, and otherwise only its change beyond that rounding counts.
    exceeds_noise = (errors > shared_noise).any(axis=0)
    global_noise = np.where(exceeds_noise, 0.0, np.linalg.norm(shared_noise, axis=0))
    errors = exceeds_noise * (errors - relative_noise * (incoming + outgoing)).clip(0)

    # An adjoint that an unresolved step has inflated must not raise the floor of the gradient.
    is_unresolved = (errors > MAX_TOLERANCE * past_peaks) & (past_peaks > 0)
    peaks = np.where(is_unresolved, past_peaks, norms.max(axis=0)).min(axis=0)

    # A block that is small only because it has yet to grow needs no small relative error.
    scales = np.maximum(future_peaks, CANCELLATION_FLOOR * past_peaks) + DIVISION_GUARD
    return errors / scales, BlockFloors(peaks, global_noise)


class BlockErrorEstimator:
    """Records the norms of the blocks in one backward pass, for `AdjointErrorEstimator`."""

    def __init__(
        self, layout: StateLayout, blocks: Sequence[Block], step_count: int, extra_count: int = 0
    ) -> None:
        block_count = len(blocks) + extra_count  # A subclass measures the extra blocks.
        self._layout = layout
        self._uses_numpy = prefers_numpy(layout)
        self._blocks = blocks
        self._numpy_blocks: list[slice | np.ndarray] = []
        if self._uses_numpy:
            self._numpy_blocks = [x.numpy() if isinstance(x, Tensor) else x for x in blocks]
        # The squared norms for each step and block, in one array for a single reduction.
        self._squares = np.zeros((4, step_count, block_count))
        self._errors, self._incoming, self._outgoing, self._feedback = self._squares
        self._reads = DeferredReads()
        self._floors = BlockFloors(np.zeros(block_count), np.zeros(block_count))

    def record_incoming(
        self, step_index: int, adjoint: StateVector, cotangents: StepCotangents | None
    ) -> None:
        """Record the size of the cotangents that enter a step."""
        self._add_squares(self._incoming[step_index], adjoint.value)
        if cotangents is not None:
            self._add_squares(self._incoming[step_index], cotangents.start)
            if cotangents.feedback is not None:
                self._add_squares(self._feedback[step_index], cotangents.feedback)

    def add_error(self, step_index: int, error: StateVector) -> None:
        """Add one of the sums of a step's null rule."""
        self._add_squares(self._errors[step_index], error.value)

    def record_outgoing(self, step_index: int, adjoint: StateVector) -> None:
        """Record the size of the adjoint that leaves a step."""
        self._add_squares(self._outgoing[step_index], adjoint.value)

    def compute_step_errors(
        self, step_sizes: np.ndarray, shared_noise: np.ndarray, relative_noise: float
    ) -> BlockErrors:
        """Return the local estimates. Collective.

        Args:
            step_sizes: The size of each step.
            shared_noise: For each step, the rounding error that a block may receive from others.
            relative_noise: The rounding error of an estimate, relative to the block itself.
        """
        self._reads.flush()
        squares = self._layout.communicator.allreduce_array(self._squares.ravel())
        errors, incoming, outgoing, feedback = np.sqrt(squares).reshape(self._squares.shape)
        adjoint, self._floors = normalize_block_errors(
            errors, incoming, outgoing, shared_noise[:, None], relative_noise
        )
        norms = np.maximum(incoming, outgoing)
        feedback_sums = (feedback - shared_noise[:, None]).clip(0).sum(axis=0)
        feedback_rates = feedback_sums / (step_sizes @ norms + DIVISION_GUARD)
        return BlockErrors(
            np.fmax.reduce(adjoint, axis=1), np.fmax.reduce(feedback_rates, initial=0.0)
        )

    @np.errstate(all="ignore")
    def measure_change(
        self, y0_grads: Sequence[Tensor | None], changes: Sequence[Tensor | None], y0_floor: float
    ) -> float:
        """Return the largest of the blocks of `changes`, relative to `y0_grads`. Collective.

        A block whose gradient is below `y0_floor` times its peak does not count.
        """
        vector = StateVector(self._layout)
        squares = np.zeros((2, len(self._floors.peaks)))
        for row, leaves in zip(squares, (y0_grads, changes), strict=True):
            vector.write(leaves)
            self._add_squares(row, vector.flat)
        self._reads.flush()
        sums = self._layout.communicator.allreduce_array(squares.ravel())
        norms, differences = np.sqrt(sums).reshape(2, -1)
        return float(self._floors.normalize_changes(norms, differences, y0_floor).max())

    def _add_squares(self, row: np.ndarray, flat: Tensor) -> None:
        """Add the squared norm of this rank's entries of each block to `row`, by the next flush."""
        if self._uses_numpy:
            row += [x.dot(x) for x in map(flat.numpy().__getitem__, self._numpy_blocks)]
            return
        for index, x in enumerate(map(flat.__getitem__, self._blocks)):
            self._reads.accumulate(row, (index,), compute_dot(x, x))


def find_blocks(layout: StateLayout, output_cotangents: Sequence[Tensor | None]) -> list[Block]:
    """Return the blocks to measure, from the cotangents of the tensors of `run_forward`."""
    blocks: list[Block] = []
    if len(layout.leaves) > 1:
        blocks += layout.leaf_slices
    if layout.communicator.size > 1:
        return blocks  # Each rank would find different groups of slices.
    for leaf_index, cotangent in enumerate(output_cotangents[: len(layout.leaves)]):
        if cotangent is None or len(cotangent) < 2 or not cotangent.numel():
            continue
        for axis, indices in _find_slice_groups(cotangent):
            blocks.append(_get_flat_indices(layout, leaf_index, axis, indices))
    return blocks


def _find_slice_groups(cotangents: Tensor) -> list[tuple[int, np.ndarray]]:
    """Return the axis and the indices of each group, from one cotangent for each output time."""
    shape = cotangents.shape[1:]
    axes = [axis for axis, length in enumerate(shape) if 1 < length <= _MAX_AXIS_LENGTH]
    if not axes:
        return []
    magnitudes = _compute_max_magnitudes(cotangents)
    groups = []
    for axis in axes:
        maxima = magnitudes
        if other_axes := tuple(other for other in range(len(shape)) if other != axis):
            is_tensor = isinstance(magnitudes, Tensor)
            maxima = magnitudes.amax(other_axes) if is_tensor else magnitudes.max(other_axes)
        if isinstance(maxima, Tensor):
            maxima = maxima.double().numpy(force=True)
        groups += [(axis, x) for x in split_at_gaps(maxima.astype(float))]
    return groups


def _compute_max_magnitudes(cotangents: Tensor) -> Array:
    """Return the maximum over the outputs but the first, y0, which passes through no step."""
    if cotangents.numel() <= _MAX_NUMPY_SIZE and can_view_in_numpy(cotangents):
        return np.abs(cotangents.numpy(force=True)[1:]).max(0)
    cotangents = cotangents[1:]
    if cotangents.is_complex():
        return cotangents.abs().amax(0)
    # Unlike `abs`, this does not copy the cotangents of all outputs.
    return torch.maximum(cotangents.amax(0), cotangents.amin(0).neg_())


def split_at_gaps(magnitudes: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each cluster of nonzero `magnitudes`, except the largest cluster."""
    if magnitudes.item(magnitudes.argmax()) < MIN_GAP * magnitudes.item(magnitudes.argmin()):
        return []
    ascending = np.sort(magnitudes[magnitudes > 0])
    is_below_gap = ascending[:-1] < ascending[1:] / MIN_GAP
    if not is_below_gap.any():
        return []
    limits = [0.0, *ascending[:-1][is_below_gap][-_MAX_GROUP_COUNT:]]
    return [
        np.flatnonzero((magnitudes > lower) & (magnitudes <= upper))
        for lower, upper in pairwise(limits)
    ]


def _get_flat_indices(
    layout: StateLayout, leaf_index: int, axis: int, indices: np.ndarray
) -> Tensor:
    """Return the indices in a flat vector of the slices `indices` along a leaf's `axis`."""
    mask = StateVector(layout)
    view = mask.leaves[leaf_index]
    real_view = torch.view_as_real(view) if view.is_complex() else view
    real_view.index_fill_(axis, layout.from_numpy(indices), 1.0)
    return mask.flat.nonzero().squeeze(1)
