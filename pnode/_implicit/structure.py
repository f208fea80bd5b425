"""Detection of groups of unknowns that do not interact, such as the samples of a batch."""

from collections.abc import Collection
from functools import lru_cache

import numpy as np
import torch

from pnode._core.layout import Array, StateLayout
from pnode._core.state_vector import StateVector
from pnode._implicit.linearization import Linearization

# Two products with a probe vector count as equal within this relative tolerance, plus this
# multiple of the machine epsilon times their largest entry.
PROBE_RTOL = 1e-3
ROUNDING_EPS_MULTIPLE = 16

# 1/8, -1/8, 1/4, -1/4, ..., 8, -8. Scaling by a power of two has no rounding error.
_SCALE_FACTORS = np.outer(2.0 ** np.arange(-3, 4), [1, -1]).ravel()


def get_candidate_dims(layout: StateLayout) -> list[int]:
    """Return the leading dimensions that all leaves share and whose size exceeds 1."""
    dims = []
    for dim, sizes in enumerate(zip(*(leaf.shape for leaf in layout.leaves), strict=False)):
        if len(set(sizes)) > 1:
            break
        if sizes[0] > 1:
            dims.append(dim)
    return dims


def _broadcast_along_dim(layout: StateLayout, dim: int, values: np.ndarray) -> np.ndarray:
    """Return a flat state whose entries at index `i` of dimension `dim` equal `values[i]`."""
    vector = StateVector(layout)
    for leaf in vector.leaves:
        trailing_shape = [1] * (leaf.dim() - dim - 1)
        column = torch.from_numpy(values).reshape(-1, *trailing_shape)
        leaf.copy_(column * (1 + 1j) if leaf.is_complex() else column)
    return vector.array


def get_flat_indices(layout: StateLayout) -> list[np.ndarray]:
    """Return the index in the flat state of each entry, as one array in the shape of each leaf.

    A complex leaf has two arrays, for its real and its imaginary parts.
    """
    indices = []
    for view in layout.get_views(torch.arange(layout.size, dtype=torch.float64, device="cpu")):
        parts = (view.real, view.imag) if view.is_complex() else (view,)
        indices += [part.long().numpy() for part in parts]
    return indices


@lru_cache(maxsize=8)
def get_probe_vectors(layout: StateLayout) -> np.ndarray:
    """Return pseudo-random flat states for testing a Jacobian, as the rows of a shared array.

    The entries of row 0 have random signs and magnitudes between 0.5 and 1.5. Row `i + 1` is row 0
    scaled along the `i`-th candidate dimension.
    """
    generator = np.random.default_rng(layout.communicator.rank)
    probe = generator.uniform(0.5, 1.5, layout.size) * generator.choice([-1, 1], layout.size)
    rows = [probe]
    for dim in get_candidate_dims(layout):
        size = layout.leaves[0].shape[dim]
        # The first factors are all distinct, and the remaining ones are random.
        factors = np.concatenate([_SCALE_FACTORS, generator.choice(_SCALE_FACTORS, size)])[:size]
        rows.append(probe * _broadcast_along_dim(layout, dim, factors))
    return np.array(rows)


@lru_cache(maxsize=8)
def get_first_probe(layout: StateLayout) -> Array:
    """Return row 0 of `get_probe_vectors`, on the device of the layout's vectors."""
    host_layout = StateLayout(layout.tree, layout.leaves, communicator=layout.communicator)
    return layout.to_array(get_probe_vectors(layout if layout.is_on_host else host_layout)[0])


def find_independent_dims(linearization: Linearization, layout: StateLayout) -> frozenset[int]:
    """Return the candidate dimensions along which the unknowns do not interact.

    Scaling along such a dimension commutes with the Jacobian.
    """
    probes = get_probe_vectors(layout)
    vjps = linearization.compute_vjps(probes)
    dims = set()
    for row, dim in enumerate(get_candidate_dims(layout), start=1):
        inverse_factors = probes[0] / probes[row]
        if all(
            is_close(vjp[row] * inverse_factors, vjp[0], PROBE_RTOL * np.abs(vjp[0]), layout)
            for vjp in vjps
        ):
            dims.add(dim)
    return frozenset(dims)


def is_close(
    actual: np.ndarray, expected: np.ndarray, tolerance: np.ndarray | float, layout: StateLayout
) -> bool:
    """Return whether two arrays agree to the absolute `tolerance` plus rounding error.

    A NaN counts as close, so that the Newton solve reports it.
    """
    rounding_error = ROUNDING_EPS_MULTIPLE * layout.eps * np.abs(expected).max()
    return not (np.abs(actual - expected) > tolerance + rounding_error).any()


def get_block_indices(layout: StateLayout, dims: Collection[int]) -> np.ndarray:
    """Return the flat indices of the unknowns, with one row for each index along `dims`."""
    return _make_block_indices(layout, tuple(sorted(dims)))


@lru_cache(maxsize=8)
def _make_block_indices(layout: StateLayout, dims: tuple[int, ...]) -> np.ndarray:
    group_ids = np.zeros(layout.size)
    group_count = 1
    for dim in dims:
        size = layout.leaves[0].shape[dim]
        coordinates = _broadcast_along_dim(layout, dim, np.arange(size, dtype=float))
        group_ids = group_ids * size + coordinates
        group_count *= size
    return group_ids.argsort(kind="stable").reshape(group_count, -1)
