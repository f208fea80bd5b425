"""Detection of the sparsity pattern of a matrix from products with its transpose.

The rows are hashed into buckets by their global index modulo a prime. The product with a seed that
is nonzero on one bucket gives, for each column, a weighted sum of that bucket's entries. If the sum
has a single term, then further seeds that encode the digits of the row index identify its row. The
entries that are known are subtracted, and the next round uses another prime to separate the rest.

The number of products grows with the entries in a row, and only logarithmically with the size of
the matrix. Nothing is assumed about the geometry or the partition. All functions are collective.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import count

import numpy as np

from pnode._implicit.convergence import TINY
from pnode._petsc.sparse import CooEntries, Partition

# Multiplies this rank's part of a vector by the transposed matrix, and returns finite values.
type TransposeProduct = Callable[[np.ndarray], np.ndarray]

MAX_ROW_ENTRIES = 400  # A matrix with more entries in a typical row counts as dense.
_SAMPLED_ROW_COUNT = 7
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # Its multiples spread the sampled rows evenly.
_MIN_SAMPLED_ENTRY = 1e-5  # Relative to the largest entry of its row.

# An entry is negligible below both of these bounds, relative to its column.
_MAX_NEGLIGIBLE_ENTRY = 1e-8
_NEGLIGIBLE_EPS_MULTIPLE = 64
# An incomplete pattern is still useful if few columns have a large relative error.
_LARGE_ERROR = 1e-2
_MAX_INACCURATE_FRACTION = 0.01

_MAX_DIGIT_BASE = 128
_MAX_DIGIT_ERROR = 0.1
_CHECK_RTOL = 1e-3  # For the product that confirms a decoded row.

_BUCKETS_PER_ENTRY = 1.5
_MIN_BUCKET_COUNT = 5
_MAX_BUCKET_GROWTH = 8  # Relative to the first round.
_MAX_ROWS_PER_DIRECT_BUCKET = 4  # Up to this, a separate bucket for each row is cheaper.
_MAX_ROUNDS = 16
_MAX_STALLED_ROUNDS = 2
_STALL_RATE = 0.9  # A round has stalled if it leaves this fraction of the error.


def estimate_row_entries(apply_transpose: TransposeProduct, partition: Partition) -> int:
    """Return the number of significant entries in a long row, but not in a single dense one."""
    communicator = partition.communicator
    indices = partition.get_indices()
    entry_counts = []
    for sample in range(1, _SAMPLED_ROW_COUNT + 1):
        row_index = int(sample * _GOLDEN_RATIO % 1 * partition.global_size)
        row = np.abs(apply_transpose((indices == row_index).astype(float)))
        threshold = _MIN_SAMPLED_ENTRY * communicator.max_abs(row)
        entry_counts.append(communicator.sum(float(np.count_nonzero(row > threshold))))
    return max(int(sorted(entry_counts)[-2]), 1)


def get_negligible_error(eps: float) -> float:
    """Return the relative error of a column up to which it counts as exact."""
    return max(_MAX_NEGLIGIBLE_ENTRY, _NEGLIGIBLE_EPS_MULTIPLE * eps)


def _hash_to_weights(rows: np.ndarray, salt: int) -> np.ndarray:
    """Return a pseudo-random weight of magnitude 0.5 to 1.5 for each global row index."""
    bits = (rows.astype(np.uint64) + np.uint64(salt << 40)) * np.uint64(0x9E3779B97F4A7C15)
    bits ^= bits >> np.uint64(32)
    bits *= np.uint64(0xD6E8FEB86659FD93)
    uniform = (bits >> np.uint64(41)).astype(float) / 2**22 - 1
    return uniform + np.copysign(0.5, uniform)


def _sum_columns(entries: CooEntries, terms: np.ndarray, partition: Partition) -> np.ndarray:
    """Return the sum of `terms`, one for each entry, over each local column."""
    return np.bincount(entries.columns - partition.start, terms, partition.local_size)


class ColumnCheck:
    """Compares entries in this rank's columns with one random product of the true matrix."""

    def __init__(self, apply_transpose: TransposeProduct, partition: Partition) -> None:
        self._partition = partition
        self._product = apply_transpose(_hash_to_weights(partition.get_indices(), salt=0))

    def compute_scales(self, entries: CooEntries) -> np.ndarray:
        """Return an estimate of the 1-norm of each local column."""
        norms = _sum_columns(entries, np.abs(entries.values), self._partition)
        return np.maximum(norms, np.abs(self._product)) + TINY

    def compute_errors(self, entries: CooEntries) -> np.ndarray:
        """Return the relative error of each local column."""
        terms = entries.values * _hash_to_weights(entries.rows, salt=0)
        differences = self._product - _sum_columns(entries, terms, self._partition)
        return np.abs(differences) / self.compute_scales(entries)


def detect_entries(
    apply_transpose: TransposeProduct, partition: Partition, row_entry_count: int, eps: float
) -> CooEntries | None:
    """Find the entries in this rank's columns.

    Args:
        apply_transpose: The products of the matrix.
        partition: The distribution of its rows and columns.
        row_entry_count: The result of `estimate_row_entries`.
        eps: The machine epsilon of the products.

    Returns:
        The entries, or None if too many columns remain inaccurate. A few dense columns, and weak
        couplings among all unknowns, are omitted.
    """
    communicator = partition.communicator
    size = partition.global_size
    tolerance = get_negligible_error(eps)
    check = ColumnCheck(apply_transpose, partition)
    entries = CooEntries(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))
    result = None
    previous_error = float(size)
    stalled_rounds = 0
    used_primes: list[int] = []
    bucket_count = _find_unused_prime(_BUCKETS_PER_ENTRY * row_entry_count, used_primes)
    max_bucket_count = _MAX_BUCKET_GROWTH * bucket_count

    for round_index in range(1, _MAX_ROUNDS + 1):
        used_primes.append(bucket_count)
        if size <= _MAX_ROWS_PER_DIRECT_BUCKET * bucket_count:
            bucket_count = size
        decoder = _BucketDecoder(apply_transpose, partition, bucket_count, round_index)
        new_entries = decoder.decode_all(entries, tolerance * check.compute_scales(entries))
        entries = _sum_duplicates(entries.concatenate(*new_entries), size)
        # A misidentified entry is canceled by its negative in a later round.
        thresholds = tolerance * check.compute_scales(entries)
        is_significant = np.abs(entries.values) > thresholds[entries.columns - partition.start]
        entries = entries.select(is_significant)

        errors = check.compute_errors(entries)
        if bucket_count == size or communicator.max_abs(errors) <= tolerance:
            return entries
        error = communicator.sum(float(errors[errors > tolerance].sum()))
        inaccurate_count = communicator.sum(float(np.count_nonzero(errors > _LARGE_ERROR)))
        if inaccurate_count <= _MAX_INACCURATE_FRACTION * size:
            if result is None or error < _STALL_RATE * previous_error:
                result = entries
                stalled_rounds = 0
            else:
                stalled_rounds += 1
        previous_error = error
        # A bucket that could not be decoded has at least two entries.
        requested_count = 2 * _BUCKETS_PER_ENTRY * decoder.get_mean_collision_count()
        bucket_count = _find_unused_prime(min(requested_count, 2 * bucket_count), used_primes)
        if stalled_rounds == _MAX_STALLED_ROUNDS or bucket_count > max_bucket_count:
            break
    return result


def _find_unused_prime(minimum: float, used_primes: list[int]) -> int:
    return next(
        number
        for number in count(max(math.ceil(minimum), _MIN_BUCKET_COUNT))
        if number not in used_primes
        and all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
    )


def _sum_duplicates(entries: CooEntries, size: int) -> CooEntries:
    keys, key_indices = np.unique(entries.columns * size + entries.rows, return_inverse=True)
    columns, rows = np.divmod(keys, size)
    return CooEntries(rows, columns, np.bincount(key_indices, entries.values, len(keys)))


class _BucketDecoder:
    """One round, in which the bucket of a row is its index modulo `bucket_count`."""

    def __init__(
        self,
        apply_transpose: TransposeProduct,
        partition: Partition,
        bucket_count: int,
        round_index: int,
    ) -> None:
        self._apply_transpose = apply_transpose
        self._partition = partition
        self._bucket_count = bucket_count
        self._get_weights = partial(_hash_to_weights, salt=2 * round_index)
        self._get_check_weights = partial(_hash_to_weights, salt=2 * round_index + 1)
        self._collision_counts = np.zeros(partition.local_size)
        rows_per_bucket = math.ceil(partition.global_size / bucket_count)
        self._digit_count = math.ceil(math.log(rows_per_bucket, _MAX_DIGIT_BASE))
        self._base = math.floor(rows_per_bucket ** (1 / max(self._digit_count, 1))) + 1

    def decode_all(self, known: CooEntries, thresholds: np.ndarray) -> list[CooEntries]:
        """Return the entries that each bucket adds to `known`, above a threshold per column."""
        buckets = (known.rows % self._bucket_count).astype(np.uint16)  # For a radix sort.
        ends = np.bincount(buckets, minlength=self._bucket_count).cumsum()
        groups = np.split(buckets.argsort(kind="stable"), ends[:-1])
        return [
            self._decode_bucket(bucket, known.select(group), thresholds)
            for bucket, group in enumerate(groups)
        ]

    def get_mean_collision_count(self) -> float:
        """Return the mean number of undecodable buckets of the columns that have any."""
        counts = self._collision_counts
        sums = [float(counts.sum()), float(np.count_nonzero(counts))]
        collision_count, column_count = self._partition.communicator.allreduce_sum(sums)
        return collision_count / max(column_count, 1)

    def _decode_bucket(self, bucket: int, known: CooEntries, thresholds: np.ndarray) -> CooEntries:
        partition = self._partition
        sums = self._sum_unknown_entries(bucket, known, self._get_weights)
        columns = np.flatnonzero(np.abs(sums) > thresholds)
        sums = sums[columns]
        if not partition.communicator.any(len(columns)):
            return CooEntries(columns, columns, sums)

        rows = np.full(len(columns), bucket)
        is_single = np.ones(len(columns), bool)
        for digit_index in range(self._digit_count):
            stride = self._bucket_count * self._base**digit_index
            get_weights = partial(self._get_digit_weights, stride=stride)
            ratios = self._sum_unknown_entries(bucket, known, get_weights)[columns] / sums
            digits = np.rint(ratios.clip(0, self._base - 1))
            is_single &= np.abs(ratios - digits) <= _MAX_DIGIT_ERROR
            rows += stride * digits.astype(np.int64)
        values = sums / self._get_weights(rows)
        if self._digit_count:
            check_sums = self._sum_unknown_entries(bucket, known, self._get_check_weights)[columns]
            differences = check_sums - values * self._get_check_weights(rows)
            is_single &= np.abs(differences) <= _CHECK_RTOL * np.abs(values)
            is_single &= rows < partition.global_size
        self._collision_counts[columns[~is_single]] += 1
        return CooEntries(rows, columns + partition.start, values).select(is_single)

    def _get_digit_weights(self, rows: np.ndarray, stride: int) -> np.ndarray:
        return self._get_weights(rows) * (rows // stride % self._base)

    def _sum_unknown_entries(
        self, bucket: int, known: CooEntries, get_weights: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Return each column's weighted sum of the bucket's entries that are not in `known`."""
        partition = self._partition
        first_index = (bucket - partition.start) % self._bucket_count
        indices = np.arange(first_index, partition.local_size, self._bucket_count)
        seed = np.zeros(partition.local_size)
        seed[indices] = get_weights(indices + partition.start)
        known_sums = _sum_columns(known, known.values * get_weights(known.rows), partition)
        return self._apply_transpose(seed) - known_sums
