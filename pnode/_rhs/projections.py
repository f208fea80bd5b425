"""Random projections of each stage's term of a parameter gradient.

Gradient error control needs the norms of linear combinations of those terms. The terms of a linear
layer exist only as two factors, and are summed over many stages in one matrix product. A projection
onto a few fixed rank-one matrices (probes) can be computed from the factors, for many stages at
once, and its mean square estimates the squared norm of any combination of the terms.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from pnode._rhs.cpu_kernels import BATCH_BYTES, stack_terms

PROBE_COUNT = 4
MAX_CACHED_LENGTH = 2**16  # Longer probes are kept for one backward pass only.

# The seeds of the two vectors whose outer product is a rank-one probe.
_LEFT_SEED = 0
_RIGHT_SEED = 1
_NORM_GUARD = 1e-30  # Avoids a division by zero for an empty probe.


def _make_probes(length: int, seed: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return `PROBE_COUNT` random rows of `length` entries, each with a mean square of 1."""
    values = np.random.default_rng(seed).standard_normal((PROBE_COUNT, length), np.float32)
    squared_norms = np.square(values).sum(axis=1, keepdims=True)
    values *= (max(length, 1) / (squared_norms + _NORM_GUARD)) ** 0.5
    with torch.inference_mode(mode=False):  # The cache outlives the caller's inference mode.
        return torch.from_numpy(values).to(device, dtype)


_make_cached_probes = lru_cache(maxsize=128)(_make_probes)


class Projections:
    """The projections of one backward pass.

    In all methods, `key` identifies a parameter, and `tags[i]` is the stage that produced term i.

    Attributes:
        tag: Identifies the stage whose VJP is running. The caller sets it.
        entries: For each parameter, a list of batches. A batch is a sequence of tags and a tensor
            of projections with the shape `(PROBE_COUNT, len(tags))`.
    """

    def __init__(self) -> None:
        self.tag = 0
        self.entries: dict[Hashable, list[tuple[Sequence[int], Tensor]]] = defaultdict(list)
        self._large_probes: dict[tuple[object, ...], Tensor] = {}
        self._pending: dict[Hashable, list[tuple[int, Tensor]]] = defaultdict(list)
        self._pending_bytes = 0

    def _get_probes(self, length: int, seed: int, like: Tensor) -> Tensor:
        key = (length, seed, like.dtype, like.device)
        if length <= MAX_CACHED_LENGTH:
            return _make_cached_probes(*key)
        if key not in self._large_probes:
            self._large_probes[key] = _make_probes(*key)
        return self._large_probes[key]

    def _project_last_dimension(self, terms: Tensor, seed: int) -> Tensor:
        """Contract the last dimension of `terms` with each probe.

        The probes index the first dimension of the result. BLAS is twice as fast in this order.
        """
        *shape, length = terms.shape
        rows = terms.reshape(math.prod(shape), length)
        return self._get_probes(length, seed, terms).mm(rows.t()).view(PROBE_COUNT, *shape)

    def add_term(self, key: Hashable, tag: int, term: Tensor) -> None:
        """Add one term, which must not change until the next `flush`."""
        if term.is_sparse and term.sparse_dim() == 1:
            self.add_rows(key, [tag], len(term), term._indices(), term._values()[None])
            return
        term = term if term.layout is torch.strided else term.to_dense()
        self._pending[key].append((tag, term))
        self._pending_bytes += term.nbytes
        if self._pending_bytes > BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        """Project the terms that `add_term` has buffered, and append them to `entries`."""
        for key, tagged_terms in self._pending.items():
            tags, terms = zip(*tagged_terms, strict=True)
            self.add_dense(key, tags, stack_terms(terms))
        self._pending.clear()
        self._pending_bytes = 0

    def add_products(
        self, key: Hashable, tags: Sequence[int], left: Tensor, right: Tensor
    ) -> Tensor:
        """Add the terms `left[i].T @ right[i]`. Return the projections of the rows of `left`."""
        left_projections = self._project_last_dimension(left, _LEFT_SEED)
        products = left_projections * self._project_last_dimension(right, _RIGHT_SEED)
        self.entries[key].append((tags, products.sum(2)))
        return left_projections

    def add_dense(self, key: Hashable, tags: Sequence[int], terms: Tensor) -> None:
        """Add the terms `terms[i]`."""
        if terms.dim() < 3 or not terms.numel():
            vectors = terms.reshape(len(terms), terms.shape[1:].numel())
            projections = self._project_last_dimension(vectors, _LEFT_SEED)
        else:
            rows = self._project_last_dimension(terms.flatten(2), _RIGHT_SEED)
            left_probes = self._get_probes(terms.shape[1], _LEFT_SEED, terms)
            projections = (rows * left_probes[:, None]).sum(2)
        self.entries[key].append((tags, projections))

    def add_rows(
        self, key: Hashable, tags: Sequence[int], row_count: int, indices: Tensor, rows: Tensor
    ) -> None:
        """Add terms of `row_count` rows, which are zero except for `rows[i]` at `indices[i]`."""
        left_probes = self._get_probes(row_count, _LEFT_SEED, rows)[:, indices]
        if rows.dim() != 2:
            rows = self._project_last_dimension(rows.flatten(2), _RIGHT_SEED)
        self.entries[key].append((tags, (left_probes * rows).sum(2)))
