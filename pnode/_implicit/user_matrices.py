"""Conversion of `jacobian_sparsity`, and of the results of a custom `linear_solver`.

The user's matrices number the unknowns by rank, then by leaf, and then in row-major order.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pnode._core.layout import StateLayout
from pnode._core.state_vector import StateVector
from pnode._core.types import State
from pnode._implicit.blocks import InverseOperator
from pnode._implicit.structure import get_flat_indices
from pnode._petsc.sparse import CooEntries, Partition, gather_integers
from pnode._petsc.user_matrix import is_mat, read_mat_entries


def wrap_user_inverse(
    solve: Callable[[State, bool], State], layout: StateLayout, *, transposed: bool
) -> InverseOperator:
    """Adapt the user's `solve(v, transposed)`, which maps states, to flat arrays."""
    vector = StateVector(layout)

    def apply_inverse(v: np.ndarray) -> np.ndarray:
        vector.array[:] = v
        result = solve(layout.unflatten(vector.read()), transposed)
        vector.write(layout.validate_rhs_output(result))
        return vector.array

    return apply_inverse


def read_user_matrix(matrix: Any, layout: StateLayout, partition: Partition) -> CooEntries:
    """Return the entries of the matrix that a custom `linear_solver` returned. Collective.

    Raises:
        ValueError: `matrix` is not a matrix of the state's size, or the state is complex.
    """
    if _is_complex(layout) or not _has_shape_of(matrix, partition):
        raise ValueError(
            "linear_solver(t, y, a) must return a function solve(v, transposed) or, for a real "
            f"state, a matrix of {_describe_size(partition)}. It returned "
            f"{_describe_matrix(matrix)}."
        )
    return _renumber_entries(_read_local_rows(matrix, partition), layout, partition)


def read_sparsity(sparsity: Any, layout: StateLayout, partition: Partition) -> CooEntries:
    """Return the pattern of the flat state that `jacobian_sparsity` describes. Collective.

    Raises:
        ValueError: `sparsity` is not a matrix of a valid size, or the state is complex.
    """
    if _is_complex(layout):
        raise ValueError(
            'jacobian_sparsity needs a real state. Pass linear_solver="sparse" without it, to '
            "detect the pattern."
        )
    communicator = layout.communicator
    if communicator.all(_has_shape_of(sparsity, partition)):
        return _renumber_entries(_read_local_rows(sparsity, partition), layout, partition)

    expected = _describe_size(partition)
    shape = layout.leaves[0].shape
    if len(layout.leaves) == 1 and len(shape) > 1:
        nodes = Partition.from_local_size(communicator, shape[-1])
        sample_count = shape[:-1].numel()
        has_equal_counts = np.array_equal(partition.starts, sample_count * nodes.starts)
        if communicator.all(has_equal_counts and _has_shape_of(sparsity, nodes)):
            pattern = _repeat_pattern(_read_local_rows(sparsity, nodes), nodes, sample_count)
            return _renumber_entries(pattern, layout, partition)
        expected += f", or of {nodes.global_size:,} for the last dimension of the state"
    raise ValueError(
        f"jacobian_sparsity must be a matrix of {expected}. It is {_describe_matrix(sparsity)}."
    )


def _repeat_pattern(pattern: CooEntries, nodes: Partition, sample_count: int) -> CooEntries:
    """Return the pattern of `sample_count` independent copies, which each rank stores in turn."""

    def expand_indices(indices: np.ndarray) -> np.ndarray:
        owners = nodes.starts.searchsorted(indices, "right") - 1
        owner_starts = nodes.starts[owners]
        sample_starts = np.outer(np.arange(sample_count), np.diff(nodes.starts)[owners])
        return (sample_count * owner_starts + sample_starts + indices - owner_starts).ravel()

    values = np.tile(pattern.values, sample_count)
    return CooEntries(expand_indices(pattern.rows), expand_indices(pattern.columns), values)


def _is_complex(layout: StateLayout) -> bool:
    return any(leaf.dtype.is_complex for leaf in layout.leaves)


def _get_shape(matrix: Any) -> tuple[int, ...]:
    return tuple(matrix.getSize() if is_mat(matrix) else getattr(matrix, "shape", ()))


def _has_shape_of(matrix: Any, partition: Partition) -> bool:
    """Return whether `matrix` is a whole matrix, this rank's rows, or its diagonal block."""
    local_size = partition.local_size
    global_size = partition.global_size
    if is_mat(matrix) and not (matrix and matrix.isAssembled()):
        return False
    if is_mat(matrix) and matrix.comm.size > 1:
        return matrix.getSizes() == ((local_size, global_size), (local_size, global_size))
    shapes = (global_size, global_size), (local_size, global_size), (local_size, local_size)
    return _get_shape(matrix) in shapes


def _describe_size(partition: Partition) -> str:
    description = f"{partition.global_size:,} rows and columns"
    if partition.communicator.size > 1:
        description += f" ({partition.local_size:,} on this rank)"
    return description


def _describe_matrix(matrix: Any) -> str:
    if is_mat(matrix):
        if not (matrix and matrix.isAssembled()):
            return "a Mat that is not assembled"
        return f"a Mat of shape {matrix.getSize()} and local shape {matrix.getLocalSize()}"
    shape = _get_shape(matrix)
    return f"{type(matrix).__name__} of shape {shape}" if shape else type(matrix).__name__


def _read_local_rows(matrix: Any, partition: Partition) -> CooEntries:
    """Return the stored entries of a sparse matrix, or the nonzeros of a dense one."""
    partition.communicator.check_consistent("reading a matrix")
    if is_mat(matrix):
        rows, columns, values, *_ = read_mat_entries(matrix)
    elif hasattr(matrix, "tocoo"):  # A SciPy sparse matrix.
        coo = matrix.tocoo()
        rows = coo.row
        columns = coo.col
        values = coo.data
    else:
        coo = torch.as_tensor(matrix).detach().cpu().to_sparse_coo().coalesce()
        rows, columns = coo.indices().numpy()
        values = coo.values().double().numpy()
    row_count, column_count = _get_shape(matrix)
    start = partition.start
    row_offset = 0 if row_count == partition.global_size else start
    column_offset = 0 if column_count == partition.global_size else start
    rows = rows.astype(np.int64) + row_offset
    entries = CooEntries(rows, columns.astype(np.int64) + column_offset, values.astype(float))
    return entries.select((rows >= start) & (rows < start + partition.local_size))


def _renumber_entries(entries: CooEntries, layout: StateLayout, partition: Partition) -> CooEntries:
    """Convert to the indices of the flat state, which has channels-last leaves in memory order."""
    if not layout.communicator.any(any(leaf.channels_last for leaf in layout.leaves)):
        return entries
    flat_indices = np.concatenate([indices.ravel() for indices in get_flat_indices(layout)])
    flat_indices += partition.start
    columns = gather_integers(flat_indices, entries.columns, partition)
    return CooEntries(flat_indices[entries.rows - partition.start], columns, entries.values)
