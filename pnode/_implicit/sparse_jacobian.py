"""Assembly of the Newton matrix from one VJP for each color of its rows. All of it is collective.

The rows of one color have no common column, so the VJP of their sum contains each of their entries.
A rank obtains the entries of its own columns, including those in the rows of other ranks.
"""

from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from pnode._core.layout import StateLayout
from pnode._implicit.linearization import Linearization
from pnode._implicit.sparsity import (
    MAX_ROW_ENTRIES,
    ColumnCheck,
    TransposeProduct,
    detect_entries,
    estimate_row_entries,
    get_negligible_error,
)
from pnode._implicit.user_matrices import read_sparsity
from pnode._petsc.sparse import CooEntries, Partition, color_rows, gather_integers, sort_by_column

_MAX_COLUMN_ENTRIES = 2000  # Each entry of a column needs another color.
_MAX_CACHED_PATTERNS = 4
# A pattern of an earlier solve must be exact, to within this multiple of the negligible error. It
# must also have this fraction of nonzero values, or it probably belongs to another function.
_ROUNDING_ERROR_MULTIPLE = 16
_MIN_NONZERO_FRACTION = 0.5
# Within a solve, a pattern is extended if many more columns than at first have this relative error.
_INACCURATE_ERROR = 1e-3


class ColoredPattern:
    """A sparsity pattern with a coloring of its rows.

    Raises:
        ValueError: A column has too many entries.
    """

    def __init__(self, pattern: CooEntries, partition: Partition) -> None:
        communicator = partition.communicator
        self._partition = partition
        pattern = sort_by_column(pattern, partition)
        max_entries = communicator.max_abs(np.bincount(pattern.columns - partition.start))
        if max_entries > _MAX_COLUMN_ENTRIES:
            raise ValueError(
                f"A column of jacobian_sparsity has {max_entries:,.0f} entries, and each needs a "
                f"separate VJP. Omit couplings so that no column has more than "
                f'{_MAX_COLUMN_ENTRIES:,}, or pass linear_solver="gmres" instead.'
            )
        self._row_colors = color_rows(pattern, partition)
        color_count = int(communicator.max_abs(self._row_colors)) + 1
        entry_colors = gather_integers(self._row_colors, pattern.rows, partition)
        order = entry_colors.argsort(kind="stable")
        self._rows = pattern.rows[order]
        self._columns = pattern.columns[order]
        self._color_ends = np.bincount(entry_colors, minlength=color_count).cumsum()

    def compute_entries(self, apply_transpose: TransposeProduct) -> CooEntries:
        """Return the entries in this rank's columns."""
        values = np.empty(len(self._rows))
        start = 0
        for color, end in enumerate(self._color_ends.tolist()):
            product = apply_transpose((self._row_colors == color).astype(float))
            values[start:end] = product[self._columns[start:end] - self._partition.start]
            start = end
        return CooEntries(self._rows, self._columns, values)


class _DetectedPattern(NamedTuple):
    """A pattern, and the number of inaccurate columns above which it is detected again."""

    pattern: ColoredPattern
    max_inaccurate_count: float


def _apply_finite(linearization: Linearization, a: float, v: np.ndarray) -> np.ndarray:
    """Return `A^T v`, with the entries of `v` where a derivative is infinite or undefined."""
    product = linearization.apply_transpose(a, v)
    is_finite = np.isfinite(product)
    return product if is_finite.all() else np.where(is_finite, product, v)


class SparseJacobian:
    """Computes the entries of the Newton matrix `dR/dk + a dR/dy` of one function.

    Args:
        layout: The layout of the state.
        sparsity: The `jacobian_sparsity` argument of `solve`, or None to detect the pattern.
    """

    def __init__(self, layout: StateLayout, sparsity: Any) -> None:
        self._layout = layout
        self._sparsity = sparsity
        # The key is whether `a` is zero, since `dR/dk` alone is usually much sparser.
        self._patterns: dict[bool, _DetectedPattern] = {}

    @cached_property
    def partition(self) -> Partition:
        """The distribution of the unknowns."""
        return Partition.from_local_size(self._layout.communicator, self._layout.size)

    @cached_property
    def _user_pattern(self) -> ColoredPattern:
        pattern = read_sparsity(self._sparsity, self._layout, self.partition)
        return ColoredPattern(pattern, self.partition)

    def estimate_row_entries(self, linearization: Linearization, a: float) -> int:
        """Return the number of entries in a long row, from a few VJPs."""
        return estimate_row_entries(partial(_apply_finite, linearization, a), self.partition)

    def compute_entries(self, linearization: Linearization, a: float) -> CooEntries | None:
        """Return the entries in this rank's columns, or None if no sparse pattern is found."""
        apply_transpose = partial(_apply_finite, linearization, a)
        if self._sparsity is not None:
            return self._user_pattern.compute_entries(apply_transpose)

        check = ColumnCheck(apply_transpose, self.partition)
        detected = self._patterns.get(a == 0)
        cache: dict[Any, ColoredPattern] = self._layout.communicator.get_cached(
            SparseJacobian, dict
        )
        cache_key = self._layout, linearization.argument_count, a == 0
        entries = None
        if detected is not None:
            entries = detected.pattern.compute_entries(apply_transpose)
            inaccurate_count = self._count_errors(check, entries, _INACCURATE_ERROR)
            if inaccurate_count <= detected.max_inaccurate_count:
                return entries
        elif (cached_pattern := cache.get(cache_key)) is not None:
            cached_entries = cached_pattern.compute_entries(apply_transpose)
            if self._is_exact(check, cached_entries):
                self._patterns[a == 0] = _DetectedPattern(cached_pattern, 0)
                return cached_entries

        # An entry may be zero at one point only, so the new pattern includes the previous one.
        pattern = self._detect_pattern(apply_transpose, entries)
        if pattern is None:
            if detected is not None:
                self._patterns[a == 0] = detected._replace(max_inaccurate_count=np.inf)
            return entries
        entries = pattern.compute_entries(apply_transpose)
        inaccurate_count = self._count_errors(check, entries, _INACCURATE_ERROR)
        self._patterns[a == 0] = _DetectedPattern(pattern, 2 * inaccurate_count)
        cache[cache_key] = pattern
        for old_key in list(cache)[:-_MAX_CACHED_PATTERNS]:
            cache.pop(old_key, None)
        return entries

    def _detect_pattern(
        self, apply_transpose: TransposeProduct, previous: CooEntries | None
    ) -> ColoredPattern | None:
        partition = self.partition
        row_entry_count = estimate_row_entries(apply_transpose, partition)
        if row_entry_count > MAX_ROW_ENTRIES:
            return None
        entries = detect_entries(apply_transpose, partition, row_entry_count, self._layout.eps)
        if entries is None:
            return None
        if previous is not None:
            entries = entries.concatenate(previous)
        column_lengths = np.bincount(entries.columns - partition.start)
        if partition.communicator.max_abs(column_lengths) >= _MAX_COLUMN_ENTRIES:
            return None
        return ColoredPattern(entries, partition)

    def _count_errors(self, check: ColumnCheck, entries: CooEntries, tolerance: float) -> float:
        """Return the number of columns whose relative error exceeds `tolerance` and rounding."""
        rounding_error = _ROUNDING_ERROR_MULTIPLE * get_negligible_error(self._layout.eps)
        is_inaccurate = check.compute_errors(entries) > max(tolerance, rounding_error)
        return self._layout.communicator.sum(float(np.count_nonzero(is_inaccurate)))

    def _is_exact(self, check: ColumnCheck, entries: CooEntries) -> bool:
        """Return whether `entries` has all nonzeros of the matrix, and not many zeros."""
        counts = [float(np.count_nonzero(entries.values)), float(len(entries.values))]
        nonzero_count, entry_count = self._layout.communicator.allreduce_sum(counts)
        is_tight = nonzero_count >= _MIN_NONZERO_FRACTION * entry_count
        return is_tight and not self._count_errors(check, entries, tolerance=0)
