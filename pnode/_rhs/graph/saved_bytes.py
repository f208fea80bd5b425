"""Estimates of the memory that the tape of an evaluation keeps allocated."""

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

# The approximate overhead of one autograd node or one tensor, excluding its elements.
OBJECT_BYTES = 768
# glibc allocates a block of at least this size with mmap, which does not fragment the heap.
_MMAP_THRESHOLD_BYTES = 2**25
# Freed temporaries leave gaps between saved tensors on the heap, about as large as the tensors.
_HEAP_FRAGMENTATION_FACTOR = 2
_SPARSE_INDEX_BYTES = 8


def get_storage_id(tensor: Tensor) -> int:
    """Return a key that all views of a storage share, or the id of a tensor without a storage."""
    if torch._C._has_storage(tensor):
        return tensor.untyped_storage()._cdata
    if tensor.layout in (torch.sparse_coo, torch.sparse_csr):  # `values()` returns a view.
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return get_storage_id(tensor._values() if tensor.is_sparse else tensor.values())
    return id(tensor)


def count_tensor_bytes(values: Iterable[object], shared: Collection[int]) -> int:
    """Estimate the memory of the tensors among `values`, counting each storage once.

    Args:
        values: Tensors, and other objects, which are ignored.
        shared: The ids of storages to exclude, because they exist independently of the tape.
    """
    storage_bytes = {
        get_storage_id(value): _estimate_storage_bytes(value)
        for value in values
        if isinstance(value, Tensor)
    }
    return sum(
        byte_count + OBJECT_BYTES
        for storage_id, byte_count in storage_bytes.items()
        if storage_id not in shared
    )


def _estimate_storage_bytes(tensor: Tensor) -> int:
    """Estimate the memory of a tensor's entire storage, including heap fragmentation."""
    if tensor.layout == torch.strided:
        byte_count = tensor.untyped_storage().nbytes()
        if tensor.is_cpu and byte_count < _MMAP_THRESHOLD_BYTES:
            return _HEAP_FRAGMENTATION_FACTOR * byte_count
        return byte_count
    if tensor.layout == torch.sparse_coo:
        return tensor._values().nbytes + tensor._indices().nbytes
    if tensor.is_sparse_csr:
        return tensor.values().nbytes + _SPARSE_INDEX_BYTES * tensor._nnz()
    return tensor.numel() * tensor.element_size()


def count_graph_bytes(nodes: Sequence[Any], shared: Collection[int]) -> int:
    """Estimate the memory of autograd nodes and their saved tensors, except `shared` storages."""
    byte_count = (len(nodes) + 1) * OBJECT_BYTES
    for node in nodes:
        # CopySlices wraps the node of an in-place operation on a view, whose saved tensors are
        # inaccessible. Assume that it saves one tensor of the size of the view's base.
        if type(node).__name__ == "CopySlices":
            metadata = node._input_metadata[0]
            byte_count += torch.Size(metadata.shape).numel() * metadata.dtype.itemsize
    saved_values = (value for node in nodes for value in iter_saved_values(node))
    return byte_count + count_tensor_bytes(saved_values, shared)


def iter_saved_values(node: Any, excluded_names: Collection[str] = ()) -> Iterator[Any]:
    """Yield the tensors that an autograd node saved, and the attributes of a custom function's ctx.

    The tensors are read through `_raw_saved_*`, so that no unpack hook of the user's runs. Under
    saved-tensor hooks, the yielded value is therefore the result of the pack hook.

    Args:
        node: The autograd node.
        excluded_names: The `_raw_saved_*` attributes to skip.
    """
    node_type: Any = type(node)
    for name in _get_saved_tensor_names(node_type):
        if name in excluded_names:
            continue
        value = getattr(node, name)
        for item in value if isinstance(value, tuple) else (value,):
            yield getattr(item, "data", None)
    for value in getattr(node, "__dict__", {}).values():
        yield from value if isinstance(value, tuple | list) else (value,)


@functools.lru_cache(maxsize=1024)
def _get_saved_tensor_names(node_type: Any) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]
