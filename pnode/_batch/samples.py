"""The entries of each sample in a flat vector.

A *row* holds the real entries of one sample, for all leaves in order.
"""

from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.types import Leaves

ALL_SAMPLES = slice(None)
_MAX_LISTED_SAMPLES = 8
_MIN_REPEATED_WIDTH = 8  # From this width on, `repeat` is faster than `take`.


class SampleLayout:
    """Converts between flat vectors, rows and leaves. No leaf may be in channels-last format.

    Attributes:
        layout: The layout of the whole batch.
        count: The number of samples.
        width: The length of a row.
        row_dtype: The dtype of interpolated rows, which is at least as wide as every leaf's.
        entry_samples: For each entry of a flat vector, the index of its sample.
    """

    def __init__(self, layout: StateLayout) -> None:
        self.layout = layout
        self.count = layout.leaves[0].shape[0]
        self._widths = [leaf.size // self.count for leaf in layout.leaves]
        self.width = sum(self._widths)
        self.row_dtype = torch.promote_types(layout.time_dtype, torch.float32)
        self._checksum_weights = np.random.default_rng(0).standard_normal(self.width)
        self._ones = [np.ones(width) for width in self._widths]
        views = layout.get_views(layout.new_zeros(layout.size))
        starts = [int(view.storage_offset()) * (2 if view.is_complex() else 1) for view in views]
        self._flat_slices = [
            slice(start, start + leaf.size)
            for start, leaf in zip(starts, layout.leaves, strict=True)
        ]
        self._row_slices = [
            slice(end - width, end)
            for end, width in zip(accumulate(self._widths), self._widths, strict=True)
        ]
        self.entry_samples = np.empty(layout.size, np.intp)
        for block in self.split_leaves(self.entry_samples):
            block[:] = np.arange(self.count)[:, None]

    def split_leaves(self, flat: np.ndarray) -> list[np.ndarray]:
        """View the last dimension of `flat` as one `(count, width)` block for each leaf."""
        if len(self._widths) == 1:
            return [flat.reshape(*flat.shape[:-1], self.count, self.width)]
        return [
            flat[..., entries].reshape(*flat.shape[:-1], self.count, width)
            for entries, width in zip(self._flat_slices, self._widths, strict=True)
        ]

    def expand_to_entries(self, values: np.ndarray) -> np.ndarray:
        """Return a flat vector in which each entry has the value of its sample."""
        if len(self._widths) == 1 and self.width >= _MIN_REPEATED_WIDTH:
            return values.repeat(self.width)
        return values.take(self.entry_samples)

    def to_rows(self, flat: np.ndarray, samples: np.ndarray | slice = ALL_SAMPLES) -> np.ndarray:
        """Rearrange the last dimension of `flat` to the rows of `samples`."""
        blocks = self.split_leaves(flat)
        if not isinstance(samples, slice):  # Unlike indexing, `take` keeps the dimensions' order.
            blocks = [block.take(samples, axis=-2) for block in blocks]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=-1)

    def set_rows(self, flat: np.ndarray, samples: np.ndarray | slice, rows: np.ndarray) -> None:
        """Write `rows` to the entries of `samples` in `flat`."""
        for block, columns in zip(self.split_leaves(flat), self._row_slices, strict=True):
            block[..., samples, :] = rows[..., columns]

    def to_leaves(self, rows: Tensor) -> Leaves:
        """Convert any number of rows to the state's shapes, dtypes and devices, differentiably."""
        leaves = []
        blocks = [rows] if len(self._widths) == 1 else rows.split(self._widths, dim=1)
        for block, spec in zip(blocks, self.layout.leaves, strict=True):
            shape = (len(rows), *spec.shape[1:])
            if spec.dtype.is_complex:
                leaf = torch.complex(*block.reshape(*shape, 2).unbind(-1))
            else:
                leaf = block.reshape(shape)
            leaves.append(leaf.to(spec.device, spec.dtype))
        return leaves

    def sum_entries(self, flat: np.ndarray) -> list[np.ndarray]:
        """Return, for each leaf, the sum of each sample's entries."""
        # A product is several times as fast as a reduction along a short axis.
        return list(map(np.dot, self.split_leaves(flat), self._ones, strict=True))

    def compute_checksums(self, flat: np.ndarray) -> np.ndarray:
        """Return the product of each row with a fixed pseudorandom vector, in single precision."""
        return self.to_rows(flat).dot(self._checksum_weights).astype(np.float32)

    def find_any(self, flags: np.ndarray) -> np.ndarray:
        """Return whether each sample has a true entry in one or more flat boolean vectors."""
        entry_flags = flags.reshape(-1, self.layout.size).any(axis=0)
        return self.to_rows(entry_flags).any(axis=1)


@lru_cache(maxsize=8)
def get_sample_layout(layout: StateLayout) -> SampleLayout:
    """Return the cached `SampleLayout` of `layout`."""
    return SampleLayout(layout)


def select_samples(leaves: Leaves, indices: np.ndarray) -> Leaves:
    """Index the first dimension of each leaf."""
    index = torch.from_numpy(indices)
    return [leaf.index_select(0, index.to(leaf.device)) for leaf in leaves]


def replace_samples(leaves: Leaves, indices: np.ndarray, new_leaves: Leaves) -> Leaves:
    """Return `leaves` with the samples at `indices` replaced by those of `new_leaves`."""
    index = torch.from_numpy(indices)
    return [
        leaf.index_copy(0, index.to(leaf.device), new_leaf)
        for leaf, new_leaf in zip(leaves, new_leaves, strict=True)
    ]


def broadcast_to_samples(values: Tensor, like: Tensor) -> Tensor:
    """Convert one real number for each sample so that it can multiply the leaf `like`."""
    return values.to(like.device, like.dtype.to_real()).view(-1, *[1] * (like.dim() - 1))


class _TimeShift(torch.autograd.Function):
    """Zeros with a derivative of one, for a linearization that has no second derivative."""

    @staticmethod
    def forward(ctx: Any, times: Tensor) -> Tensor:
        return torch.zeros_like(times)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "pnode has no second derivatives (create_graph=True) of the times of a batched "
                "solve. Detach the times, or evaluate f for the derivative of the solution."
            )
        return gradient


def add_time_shift(values: Leaves, times: Tensor, rates: Leaves | None) -> Leaves:
    """Return the same values, with the constant `rates` as their derivative in `times`."""
    if not (times.requires_grad and torch.is_grad_enabled()):
        return values
    assert rates is not None
    shifts = _TimeShift.apply(times)
    return [
        torch.addcmul(value, broadcast_to_samples(shifts, rate), rate)
        for value, rate in zip(values, rates, strict=True)
    ]


def find_finite_samples(leaves: Leaves) -> np.ndarray:
    """Return whether all entries of each sample are finite."""
    flags = [leaf.isfinite().unsqueeze(-1).flatten(1).all(dim=1).cpu().numpy() for leaf in leaves]
    return np.logical_and.reduce(flags)


def format_samples(indices: np.ndarray) -> str:
    """Return a phrase such as "samples 2, 5 and 7", which abbreviates a long list."""
    names = [str(index) for index in indices[:_MAX_LISTED_SAMPLES].tolist()]
    if len(indices) > _MAX_LISTED_SAMPLES:
        names.append(f"{len(indices) - _MAX_LISTED_SAMPLES:,} more")
    if len(names) == 1:
        return f"sample {names[0]}"
    return f"samples {', '.join(names[:-1])} and {names[-1]}"
