"""Traceable equivalents of the torch functions that read a tensor as a Python number."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

_INDEX_DTYPES = (torch.int64, torch.int32)


def select_by_tensors(source: Tensor, index: Any) -> tuple[Tensor, Any]:
    """Return a tensor and an index that select `source[index]` without scalar tensor indices.

    PyTorch reads such an index, as in `table[torch.searchsorted(times, t)]`, with `item`. Here it
    selects one entry with `index_select`, so the result is a copy and not a view of `source`.
    """
    items = list(index) if type(index) is tuple else [index]
    if not all(map(_is_supported_item, items)):
        return source, index
    index_count = sum(item is not None and item is not Ellipsis for item in items)
    if index_count > source.dim():  # PyTorch raises the IndexError.
        return source, index
    dim = 0
    for position, item in enumerate(items):
        if isinstance(item, Tensor) and item.dim() == 0:
            # Unlike `index_select`, this lookup accepts a negative index.
            entries = torch.arange(source.shape[dim], device=source.device)
            source = source.index_select(dim, entries[item.unsqueeze(0)])
            items[position] = 0
        if item is Ellipsis:
            dim += source.dim() - index_count
        elif item is not None:
            dim += 1
    return source, tuple(items)


def _is_supported_item(item: object) -> bool:
    """Return whether `item` indexes one dimension, or is None or an ellipsis."""
    if isinstance(item, Tensor):
        return item.dtype in _INDEX_DTYPES
    return item is None or item is Ellipsis or type(item) in (int, slice)


def stack_list_items(
    constructor: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor:
    """Return the result of a call such as `torch.tensor([t, 1.0])`, which has no gradient."""
    with _disable_current_modes():
        example = constructor(*args, **kwargs)
    entries = [
        torch.as_tensor(item, dtype=example.dtype, device=example.device).detach().reshape(-1)
        for item in tree_leaves(args[0])
    ]
    return torch.cat(entries).view(example.shape).detach().requires_grad_(example.requires_grad)
