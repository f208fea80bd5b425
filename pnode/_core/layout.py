"""The mapping between the user's state and a flat vector.

A state is a tensor, or nested tuples, lists and dicts of tensors. Those tensors are its leaves.
PETSc sees the state as one real vector, in which a complex entry takes two elements.
"""

import operator
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnode._core.communicator import SERIAL_COMMUNICATOR, Communicator
from pnode._core.scalars import compute_dot
from pnode._core.types import Leaves, State

type Array = Any  # A NumPy array on the host, or a tensor on another device.

HOST = torch.device("cpu")

# The key is the number of dimensions.
_CHANNELS_LAST_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def view_as_tensor(array: Array) -> Tensor:
    """Invert `StateLayout.view_as_array`."""
    return array if isinstance(array, Tensor) else torch.from_numpy(array)


@dataclass(frozen=True)
class LeafSpec:
    """The metadata of one tensor of the state.

    Attributes:
        shape: The shape of the tensor on this rank.
        dtype: The dtype in which f receives the tensor.
        device: The device on which f receives the tensor.
        channels_last: Whether the tensor has a channels-last memory format. The format is
            preserved because it makes the convolutions in f faster.
    """

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    channels_last: bool

    @staticmethod
    def from_tensor(tensor: Tensor) -> LeafSpec:
        """Describe `tensor`. If it is contiguous in both memory formats, use the default one."""
        channels_last = (
            tensor.dim() in _CHANNELS_LAST_FORMATS
            and tensor.is_contiguous(memory_format=_CHANNELS_LAST_FORMATS[tensor.dim()])
            and not tensor.is_contiguous()
        )
        return LeafSpec(tensor.shape, tensor.dtype, tensor.device, channels_last)

    @property
    def size(self) -> int:
        """The number of real elements that the leaf takes in a flat vector."""
        return self.shape.numel() * (2 if self.dtype.is_complex else 1)

    def _get_memory_format(self, dimension_count: int) -> torch.memory_format:
        if self.channels_last:
            return _CHANNELS_LAST_FORMATS[dimension_count]
        return torch.contiguous_format

    def new_empty(self, shape: Sequence[int]) -> Tensor:
        """Return an uninitialized tensor with this leaf's dtype, device and memory format."""
        memory_format = self._get_memory_format(len(shape))
        return torch.empty(shape, dtype=self.dtype, device=self.device, memory_format=memory_format)

    def describes(self, tensor: Tensor) -> bool:
        """Return whether `tensor` is dense in memory, with this leaf's metadata and no graph."""
        return (
            (tensor.dtype, tensor.shape, tensor.device) == (self.dtype, self.shape, self.device)
            and tensor.is_contiguous(memory_format=self._get_memory_format(len(self.shape)))
            and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
        )

    def get_flat_view(self, tensor: Tensor) -> Tensor:
        """Invert `get_view` for a tensor in this leaf's memory format."""
        if self.channels_last:
            tensor = tensor.movedim(1, -1)
        return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).view(-1)

    def get_view(self, flat: Tensor) -> Tensor:
        """View the last dimension of a real tensor in this leaf's shape and memory format.

        Args:
            flat: A tensor of shape `(*batch, self.size)`.

        Returns:
            A real or complex view of shape `(*batch, *self.shape)`.
        """
        shape = list(self.shape)
        if self.channels_last:
            shape.append(shape.pop(1))
        shape = [*flat.shape[:-1], *shape]
        if self.dtype.is_complex:
            pairs = flat.view(*shape, 2)
            # view_as_complex requires even strides, but that of a singleton dimension is arbitrary.
            strides = [
                stride if length > 1 else 2
                for length, stride in zip(shape, pairs.stride(), strict=False)
            ]
            view = torch.view_as_complex(pairs.as_strided(pairs.shape, (*strides, 1)))
        else:
            view = flat.view(shape)
        return view.movedim(-1, flat.dim()) if self.channels_last else view

    def make_copier(self, stored: LeafSpec) -> Callable[[Tensor], Tensor]:
        """Return the cheapest function that copies a view to this leaf's dtype and device.

        Args:
            stored: Describes the views that the function will receive.
        """
        if self.device == stored.device:
            if self.dtype == stored.dtype:
                return Tensor.clone
            if self.dtype == torch.float32:
                return Tensor.float
        return operator.methodcaller("to", self.device, self.dtype, copy=True)


@dataclass(frozen=True)
class _Container:
    """A node in the tree of containers that holds the leaves of a state.

    Attributes:
        kind: Constructs the container from an iterable of children, or of key-child pairs.
        keys: The keys of a dict, or None for a sequence.
        children: One subtree for each element. None represents a leaf.
        key_types: The type of each key, since a string equals a member of a `StrEnum`.
    """

    kind: Callable[[Any], Any]
    keys: tuple[Hashable, ...] | None
    children: tuple[_Container | None, ...]
    key_types: tuple[type, ...] = ()


def _infer_tree(state: object, leaves: Leaves) -> _Container | None:
    """Return the tree of containers of `state`, and append its tensors to `leaves`."""
    if isinstance(state, Tensor):
        leaves.append(state)
        return None
    if isinstance(state, Mapping):
        children = tuple(_infer_tree(child, leaves) for child in state.values())
        return _Container(dict, tuple(state), children, tuple(map(type, state)))
    if isinstance(state, tuple | list):
        sequence_type = list if isinstance(state, list) else tuple
        constructor = getattr(state, "_make", sequence_type)  # A named tuple has `_make`.
        return _Container(constructor, None, tuple(_infer_tree(child, leaves) for child in state))
    raise TypeError(
        f"y0 must be a tensor, or a tuple, list or dict of tensors; found {type(state).__name__}. "
        "Convert it with torch.as_tensor."
    )


def _unflatten_tree(tree: _Container | None, leaves: Iterator[Tensor]) -> Any:
    """Build the containers of `tree` around the next tensors of `leaves`."""
    if tree is None:
        return next(leaves)
    children = [_unflatten_tree(child, leaves) for child in tree.children]
    return tree.kind(children if tree.keys is None else zip(tree.keys, children, strict=True))


def _flatten_tree(
    tree: _Container | None, value: Any, leaves: Leaves, function_name: str, state_name: str
) -> None:
    """Append the tensors of `value` to `leaves`. Raise TypeError unless it matches `tree`."""
    if tree is None:
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{function_name} returned {type(value).__name__} where {state_name} has a tensor. "
                f"Return the structure of {state_name}, with torch.zeros_like for a zero tensor."
            )
        leaves.append(value)
        return
    if isinstance(value, Iterator):
        value = tuple(value)
    if tree.keys is not None:
        if not isinstance(value, Mapping) or value.keys() != set(tree.keys):
            raise TypeError(
                f"{function_name} must return a dict with the keys of {state_name}, "
                f"{list(tree.keys)}."
            )
        value = [value[key] for key in tree.keys]
    # A stacked tensor is accepted too, because iterating over it yields the elements.
    elif (
        not isinstance(value, tuple | list | Tensor)
        or (isinstance(value, Tensor) and value.dim() == 0)
        or len(value) != len(tree.children)
    ):
        raise TypeError(
            f"{function_name} must return a tuple of {len(tree.children)} elements, one for each "
            f"element of {state_name}."
        )
    for child, element in zip(tree.children, value, strict=True):
        _flatten_tree(child, element, leaves, function_name, state_name)


@dataclass(frozen=True)
class StateLayout:
    """The structure, shapes and dtypes of a state. Equal layouts can share vectors.

    Two layouts of distributed states compare equal on all ranks or on none, so a cache that is
    keyed by the layout hits on all ranks or misses on all ranks.

    Attributes:
        tree: The containers that hold the leaves, or None if the state is a single tensor.
        leaves: The metadata of each leaf. For a distributed state, it describes this rank's part.
        vector_device: The device of the flat vectors, which can differ from that of the leaves.
        communicator: The ranks over which the state is distributed.
        has_torch_vectors: Whether PETSc's operations on the state run in torch, on a `LazyVector`.
            Otherwise they run on PETSc's own float64 arrays on the host.
        vector_dtype: The real dtype of the flat vectors.
    """

    tree: _Container | None
    leaves: tuple[LeafSpec, ...]
    vector_device: torch.device = HOST
    communicator: Communicator = SERIAL_COMMUNICATOR
    # Empty for a serial state. Otherwise (digest, max_local_size, *global_counts), where the
    # digest covers the leaves of all ranks and makes comparisons agree across them.
    _whole: tuple[int, ...] = ()
    has_torch_vectors: bool = False
    vector_dtype: torch.dtype = torch.float64

    @staticmethod
    def from_state(y0: State) -> tuple[StateLayout, Leaves]:
        """Return the layout of an initial state, and its leaves in order.

        Raises:
            TypeError: A leaf is not a dense floating-point or complex tensor.
            ValueError: `y0` has no leaf.
        """
        leaves: Leaves = []
        tree = _infer_tree(y0, leaves)
        if not leaves:
            raise ValueError("y0 contains no tensor. Pass a state with at least one tensor.")
        for leaf in leaves:
            if not (leaf.dtype.is_floating_point or leaf.dtype.is_complex):
                raise TypeError(
                    f"y0 has dtype {leaf.dtype}, but a state must be floating-point or complex. "
                    "Convert it with .float() or .double()."
                )
            if leaf.layout != torch.strided:
                raise TypeError(
                    f"y0 has layout {leaf.layout}, but a state must be dense. Convert it with "
                    ".to_dense()."
                )
        return _get_shared_layout(tree, tuple(map(LeafSpec.from_tensor, leaves))), leaves

    def distribute(self, communicator: Communicator) -> StateLayout:
        """Return the layout of the state that has this one as a rank's part. Collective."""
        description = repr((communicator.rank, self.leaves, self.vector_device))
        local_digest = zlib.crc32(description.encode())
        sums = communicator.allreduce_sum([local_digest, *self.global_counts])
        digest, *global_counts = map(int, sums)
        max_local_size = int(communicator.max(self.size))
        return replace(
            self, communicator=communicator, _whole=(digest, max_local_size, *global_counts)
        )

    @cached_property
    def size(self) -> int:
        """The length of a flat vector on this rank."""
        return sum(leaf.size for leaf in self.leaves)

    @cached_property
    def global_counts(self) -> tuple[int, ...]:
        """The number of entries of each leaf, summed over the ranks."""
        if self._whole:
            return self._whole[2:]
        return tuple(leaf.shape.numel() for leaf in self.leaves)

    @cached_property
    def global_size(self) -> int:
        """The length of a flat vector, summed over the ranks."""
        return sum(
            2 * count if leaf.dtype.is_complex else count
            for count, leaf in zip(self.global_counts, self.leaves, strict=True)
        )

    @property
    def max_local_size(self) -> int:
        """The largest `size` of any rank."""
        return self._whole[1] if self._whole else self.size

    @cached_property
    def devices(self) -> frozenset[torch.device]:
        """The devices of the leaves."""
        return frozenset(leaf.device for leaf in self.leaves)

    @cached_property
    def time_dtype(self) -> torch.dtype:
        """The dtype in which f receives t: the widest real dtype of the leaves."""
        return max((leaf.dtype.to_real() for leaf in self.leaves), key=lambda dtype: dtype.itemsize)

    @cached_property
    def make_time_tensor(self) -> Callable[[float], Tensor]:
        """The function that converts a time to the scalar tensor that f receives."""
        return partial(torch.scalar_tensor, dtype=self.time_dtype, device=self.leaves[0].device)

    @cached_property
    def eps(self) -> float:
        """The machine epsilon of the least precise leaf."""
        return max(torch.finfo(leaf.dtype).eps for leaf in self.leaves)

    @cached_property
    def is_on_host(self) -> bool:
        """Whether the flat vectors are in host memory, so that reading them waits for nothing."""
        return self.vector_device == HOST

    @cached_property
    def tiny(self) -> float:
        """A positive number that guards a division by zero in `vector_dtype`."""
        return 1e-300 if self.vector_dtype is torch.float64 else torch.finfo(self.vector_dtype).tiny

    @cached_property
    def stored_leaves(self) -> list[LeafSpec]:
        """The metadata of the leaves' views of a flat vector."""
        dtype = self.vector_dtype
        return [
            replace(
                leaf,
                dtype=dtype.to_complex() if leaf.dtype.is_complex else dtype,
                device=self.vector_device,
            )
            for leaf in self.leaves
        ]

    @cached_property
    def copiers(self) -> list[Callable[[Tensor], Tensor]]:
        """For each leaf, the function that copies its view to the leaf's dtype and device."""
        return list(map(LeafSpec.make_copier, self.leaves, self.stored_leaves, strict=True))

    def unflatten(self, leaves: Sequence[Tensor]) -> Any:
        """Return `leaves` in the containers of the user's state."""
        return leaves[0] if self.tree is None else _unflatten_tree(self.tree, iter(leaves))

    def flatten(self, value: object, function_name: str, state_name: str) -> Leaves:
        """Return the leaves of a user function's result, without checking shapes or dtypes.

        Args:
            value: The result of the function.
            function_name: The name of the function in error messages.
            state_name: The name of the state in error messages.

        Raises:
            TypeError: `value` does not have the structure of the state.
        """
        leaves: Leaves = []
        _flatten_tree(self.tree, value, leaves, function_name, state_name)
        return leaves

    def validate_rhs_output(
        self, value: object, function_name: str = "f", state_name: str = "y"
    ) -> Leaves:
        """Return the leaves of a user function's result, in the state's shapes and dtypes.

        Args:
            value: The result of the function.
            function_name: The name of the function in error messages.
            state_name: The name of the state in error messages.

        Raises:
            TypeError: `value` has another structure, or is complex where the state is real.
            ValueError: A leaf has another shape than the state's.
        """
        if self.tree is None and isinstance(value, Tensor):
            (spec,) = self.leaves
            if value.shape == spec.shape and value.dtype == spec.dtype:
                return [value]
            return [self._convert_leaf(value, spec, function_name, state_name)]
        leaves = self.flatten(value, function_name, state_name)
        for index, spec in enumerate(self.leaves):
            leaf = leaves[index]
            if leaf.shape != spec.shape or leaf.dtype != spec.dtype:
                leaves[index] = self._convert_leaf(leaf, spec, function_name, state_name)
        return leaves

    def _convert_leaf(
        self, leaf: Tensor, spec: LeafSpec, function_name: str, state_name: str
    ) -> Tensor:
        """Reshape and cast `leaf` to `spec`, or raise if the two are incompatible."""
        if leaf.is_complex() and not spec.dtype.is_complex:
            raise TypeError(
                f"{function_name} returned {leaf.dtype} for a state of dtype {spec.dtype}. "
                "Make y0 complex."
            )
        # torchdiffeq flattens the elements of a tuple, so its users return (n,) for (n, 1).
        squeezed_shape = tuple(length for length in spec.shape if length != 1)
        flat_shape = (spec.shape.numel(),)
        can_reshape = self.tree is not None and leaf.squeeze().shape in (squeezed_shape, flat_shape)
        if leaf.shape != spec.shape and not can_reshape:
            raise ValueError(
                f"{function_name} returned shape {tuple(leaf.shape)} for a state of shape "
                f"{tuple(spec.shape)}. Return the shape of {state_name}; to broadcast the result, "
                "use .expand_as."
            )
        return leaf.reshape(spec.shape).to(spec.dtype)

    @cached_property
    def leaf_slices(self) -> list[slice]:
        """The entries of each leaf in a flat vector."""
        slices: dict[int, slice] = {}
        start = 0
        # Complex leaves are stored first, because a complex view must start at an even index.
        storage_order = sorted(
            enumerate(self.leaves), key=lambda entry: not entry[1].dtype.is_complex
        )
        for index, spec in storage_order:
            slices[index] = slice(start, start + spec.size)
            start += spec.size
        return [slices[index] for index in range(len(slices))]

    def get_views(self, flat: Tensor) -> Leaves:
        """Return each leaf's view of the last dimension of the real tensor `flat`."""
        pairs = zip(self.leaves, self.leaf_slices, strict=True)
        return [spec.get_view(flat[..., entries]) for spec, entries in pairs]

    def new_rows(self, row_count: int) -> Tensor:
        """Return zeros for `row_count` flat states, with the even stride of complex views."""
        return self.new_zeros(row_count, self.size + self.size % 2)[:, : self.size]

    def new_zeros(self, *shape: int) -> Tensor:
        """Return zeros with the dtype and the device of the flat vectors."""
        return torch.zeros(shape, dtype=self.vector_dtype, device=self.vector_device)

    def from_numpy(self, array: np.ndarray) -> Tensor:
        """Return `array` on the device of the flat vectors, and in their dtype if it is real."""
        tensor = torch.from_numpy(array)
        if tensor.dtype is self.vector_dtype and self.is_on_host:
            return tensor
        dtype = self.vector_dtype if tensor.is_floating_point() else tensor.dtype
        # A blocking transfer would wait for all kernels that have been launched.
        return tensor.to(dtype).to(self.vector_device, non_blocking=True)

    def view_as_array(self, tensor: Tensor) -> Array:
        """Return a host tensor as a NumPy view, whose operations have less overhead."""
        return tensor.numpy() if self.is_on_host else tensor

    def to_array(self, array: np.ndarray) -> Array:
        """Convert `array` to the kind, the dtype and the device of `StateVector.array`."""
        return self.view_as_array(self.from_numpy(array)) if self.has_torch_vectors else array

    def new_array(self, *shape: int) -> Array:
        """Return zeros of the kind, the dtype and the device of `StateVector.array`."""
        return self.view_as_array(self.new_zeros(*shape))

    @property
    def array_library(self) -> Any:
        """The module whose functions apply to `StateVector.array`."""
        return np if self.is_on_host else torch

    def with_vectors_of(self, other: StateLayout) -> StateLayout:
        """Return this layout with the kind, the device and the dtype of the vectors of `other`."""
        return replace(
            self,
            vector_device=other.vector_device,
            has_torch_vectors=other.has_torch_vectors,
            vector_dtype=other.vector_dtype,
        )

    def test_finite(self, flat: Tensor) -> list[Tensor]:
        """Return for each leaf whether its entries in `flat` are finite in the leaf's dtype."""
        pairs = zip(self.get_views(flat), self.leaves, strict=True)
        return [view.to(leaf.dtype).isfinite().all() for view, leaf in pairs]

    def max_abs(self, values: Tensor) -> float:
        """Return the largest magnitude in `values` on any rank. Collective."""
        return self.communicator.max(values.abs().max().item() if values.numel() else 0.0)

    def norm(self, vector: Tensor) -> float:
        """Return the 2-norm of a flat vector over all ranks. Collective."""
        return self.communicator.sum(float(compute_dot(vector, vector))) ** 0.5


# Solves share a layout, so that its cached properties are computed once and it compares quickly.
_get_shared_layout = lru_cache(maxsize=128)(StateLayout)
