"""Flat vectors with a view for each leaf of a state."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnode._core.layout import Array, StateLayout
from pnode._core.scalars import DeviceScalar, compute_dot
from pnode._core.types import Leaves

# Up to this size, call overhead dominates an operation, and NumPy's is a third of PyTorch's.
_MAX_NUMPY_SIZE = 2**12


def prefers_numpy(layout: StateLayout) -> bool:
    """Return whether operations on this layout's flat vectors are faster in NumPy than in torch."""
    return layout.size <= _MAX_NUMPY_SIZE and not layout.has_torch_vectors


class StateVector:
    """A flat vector with a view for each leaf of the state.

    Attributes:
        layout: The layout of the state.
        flat: The vector, which may alias the array of a PETSc `Vec`. It defaults to zeros.
        value: `flat`, for code that only reads it.
        leaves: The real or complex views of `flat`, in the shapes of the leaves.
        leaf_count: The length of `leaves`.
        is_lazy: Whether this is, or contains, a `LazyVector`, whose views must not be cached.
        prefers_numpy: Whether operations are faster on `array` than on `flat`.
        caches_reads: Whether a `LazyVector` keeps the sum that `read` evaluates.
        boundary_readers: Like `readers`, but autograd tracks their results. The eager evaluator
            creates them on first use and caches them here.
    """

    is_lazy = False
    prefers_numpy = False
    caches_reads = False

    def __init__(self, layout: StateLayout, flat: Tensor | None = None) -> None:
        self.layout = layout
        self.flat = self.value = layout.new_zeros(layout.size) if flat is None else flat
        self.leaves = layout.get_views(self.flat)
        self.leaf_count = len(self.leaves)
        self.boundary_readers: Any = None
        self.prefers_numpy = prefers_numpy(layout)
        self._copiers = layout.copiers

    @cached_property
    def array(self) -> Array:
        """`flat`, as a NumPy array if it is on the host."""
        return self.layout.view_as_array(self.flat)

    @cached_property
    def leaf_arrays(self) -> list[np.ndarray]:
        """`leaves` as NumPy arrays, for a vector on the host that is not lazy."""
        return [leaf.numpy() for leaf in self.leaves]

    def compute_dot(self, other: StateVector) -> DeviceScalar:
        """Return the dot product of this rank's entries with those of `other`."""
        if self.prefers_numpy:
            return float(np.vdot(self.array, other.array))  # Unlike `dot`, it warns of no overflow.
        value = self.value
        return compute_dot(value, value if other is self else other.value)

    def get_squared_norm(self) -> DeviceScalar:
        """Return the squared 2-norm of this rank's entries."""
        return self.compute_dot(self)

    def new_like(self) -> StateVector:
        """Return uninitialized leaves with the same strides, for `read` and `write` only."""
        vector = ArgumentVectors(self)
        vector.leaves = [view.new_empty_strided(view.shape, view.stride()) for view in self.leaves]
        return vector

    def make_readers(self, views: Iterable[Tensor]) -> list[Callable[[], Tensor]]:
        """Return a function for each of `views` that copies it to its leaf's dtype and device."""
        return list(map(partial, self._copiers, views, strict=True))

    @cached_property
    def readers(self) -> list[Callable[[], Tensor]]:
        """For each leaf, a function that returns a copy of its current value."""
        return self.make_readers(self.leaves)

    def read(self) -> Leaves:
        """Return copies in the state's dtypes, which stay valid when PETSc overwrites `flat`."""
        return [read_leaf() for read_leaf in self.readers]

    def write(self, leaves: Sequence[Tensor | None]) -> None:
        """Overwrite the vector, with zeros for None. The caller must disable gradients."""
        for index, leaf in enumerate(leaves):
            if leaf is None:
                self.leaves[index].zero_()
            else:
                self.leaves[index].copy_(leaf)

    @cached_property
    def _array_readers(self) -> list[Callable[[], np.ndarray]]:
        pairs = zip(self.leaf_arrays, self.read(), strict=True)
        return [partial(array.astype, leaf.numpy().dtype) for array, leaf in pairs]

    def read_arrays(self) -> list[np.ndarray]:
        """`read` as NumPy arrays, for a state on the host. NumPy warns if a cast overflows."""
        if self.is_lazy:
            return [leaf.numpy() for leaf in self.read()]
        return [read_leaf() for read_leaf in self._array_readers]

    def write_arrays(self, arrays: Sequence[np.ndarray | None]) -> None:
        """`write` for NumPy arrays or scalars, which are broadcast to the shapes of the leaves."""
        if self.is_lazy:
            self.write([None if x is None else torch.from_numpy(np.array(x)) for x in arrays])
            return
        for destination, array in zip(self.leaf_arrays, arrays):  # noqa: B905
            destination[...] = 0 if array is None else array

    # The following operations avoid a pass over the data in a `LazyVector`.

    # adopt(leaves) is `write` for tensors that nobody modifies afterward.
    adopt = write

    def take(self, leaves: list) -> None:
        """`write` for a list that the caller no longer needs, and which may be emptied."""
        self.write(leaves)

    def evaluate(self) -> None:
        """Compute the value, if that is deferred."""

    def add_dither(self, step_index: int) -> None:
        """Make the rounding of a deferred float32 sum unbiased."""

    def get_leaves(self) -> Leaves:
        """Return `leaves`, for reading."""
        return self.leaves

    def get_terms(self) -> tuple[list[float], list[Leaves]]:
        """Return the coefficients and the immutable terms of a sum that equals the vector."""
        return [1.0], [self.read()]

    def overwrite(self) -> Tensor:
        """Return `flat`, for a caller that writes every entry."""
        return self.flat

    def copy_from(self, other: StateVector) -> None:
        """Overwrite the vector with the value of `other`."""
        if self.prefers_numpy and other.prefers_numpy:
            self.array[:] = other.array
        else:
            self.flat.copy_(other.value)

    def add_flat(self, values: Array) -> None:
        """Add a flat vector, which is a NumPy array if `prefers_numpy`, and otherwise a tensor."""
        if self.prefers_numpy:
            self.array += values
        else:
            self.flat.add_(values)

    def set_zero(self) -> None:
        """Overwrite the vector with zeros."""
        if self.prefers_numpy:
            self.array.fill(0)
        else:
            self.flat.zero_()

    def negate(self) -> None:
        """Change the sign of the vector."""
        if self.prefers_numpy:
            np.negative(self.array, self.array)
        else:
            self.flat.neg_()


class ArgumentVectors(StateVector):
    """The leaves of several vectors, such as a state and its slope, as one function's arguments.

    It aliases the memory of those vectors, and has no `flat` or `layout` attribute. If one of them
    is lazy, it has no `leaves` either.
    """

    def __init__(self, *vectors: StateVector) -> None:
        self.is_lazy = any(vector.is_lazy for vector in vectors)
        self.leaf_count = sum(vector.leaf_count for vector in vectors)
        self.boundary_readers = None
        self._vectors = vectors
        if not self.is_lazy:
            self.leaves = [view for vector in vectors for view in vector.leaves]
            self._copiers = [copier for vector in vectors for copier in vector._copiers]

    def read(self) -> Leaves:
        """Return copies of the leaves of all vectors."""
        if not self.is_lazy:
            return [read_leaf() for read_leaf in self.readers]
        return [leaf for vector in self._vectors for leaf in vector.read()]

    def read_arrays(self) -> list[np.ndarray]:
        """Return copies of the leaves of all vectors, as NumPy arrays."""
        if not self.is_lazy:
            return [read_leaf() for read_leaf in self._array_readers]
        return [array for vector in self._vectors for array in vector.read_arrays()]

    def write(self, leaves: Sequence[Tensor | None]) -> None:
        """Overwrite each vector with its part of `leaves`."""
        if not self.is_lazy:
            StateVector.write(self, leaves)
            return
        start = 0
        for vector in self._vectors:
            if start < len(leaves):
                vector.write(leaves[start : start + vector.leaf_count])
            start += vector.leaf_count

    adopt = write
