"""The samples that failed, and the error that names them."""

from typing import Any

import numpy as np

from pnode._batch.samples import format_samples
from pnode._core.results import SolverError, Stats


class SampleFailures:
    """The first failure of each sample.

    Attributes:
        has_failed: Whether each sample has failed.
    """

    def __init__(self, sample_count: int) -> None:
        self.has_failed = np.zeros(sample_count, bool)
        self._times = np.zeros(sample_count)
        self._masks_by_cause: dict[str, np.ndarray] = {}

    def add_samples(self, mask: np.ndarray, times: np.ndarray, cause: str) -> None:
        """Record that the samples in `mask` stopped at their entries of the physical `times`."""
        mask = mask & ~self.has_failed
        if mask.any():
            self._masks_by_cause[cause] = mask | self._masks_by_cause.get(cause, False)
            self._times[mask] = times[mask]
            self.has_failed = self.has_failed | mask

    def add_failures(self, other: SampleFailures) -> None:
        """Add the failures of `other`."""
        for cause, mask in other._masks_by_cause.items():
            self.add_samples(mask, other._times, cause)

    def make_error(self, method: str, stats: Stats, ys: Any) -> SolverError:
        """Return the error that names the failed samples, with one sentence for each cause."""
        failed_indices = np.flatnonzero(self.has_failed)
        sentences = [f"{method} failed for {len(failed_indices)} of {len(self._times)} samples."]
        for cause, mask in self._masks_by_cause.items():
            indices = np.flatnonzero(mask)
            subject = format_samples(indices).capitalize()
            separator = ", the first" if len(indices) > 1 else ""
            time = self._times[indices[0]]
            sentences.append(f"{subject} stopped{separator} at t={time:.6g}: {cause}.")
        sentences.append('Pass on_failure="nan" to keep the results of the other samples.')
        error = SolverError(" ".join(sentences), self._times.item(failed_indices[0]), stats, ys)
        error.samples = failed_indices.tolist()
        return error
