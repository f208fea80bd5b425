"""Validation of a history and of source indices against the layout of the delayed variable."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.types import Leaves, State


def validate_history_value(value: object, layout: StateLayout) -> Leaves:
    """Convert a value of the history to the shapes, dtypes and device of the delayed variable.

    Raises:
        TypeError: `value` contains something other than numbers, arrays and tensors.
        ValueError: `value` does not broadcast to the delayed variable, or only `value` is complex.
    """
    tensors = _convert_to_tensors(value, layout.time_dtype, layout.leaves[0].device)
    if isinstance(tensors, Tensor) and tensors.dim() == 0:
        leaves = [tensors] * len(layout.leaves)  # A scalar broadcasts to every tensor.
    else:
        leaves = layout.flatten(tensors, "The history", "the delayed variable")
    for leaf, spec in zip(leaves, layout.leaves, strict=True):
        loses_imaginary_part = leaf.is_complex() and not spec.dtype.is_complex
        if loses_imaginary_part or not _is_broadcastable(leaf.shape, spec.shape):
            raise ValueError(
                f"The history has shape {tuple(leaf.shape)} and dtype {leaf.dtype}, but the "
                f"delayed variable has shape {tuple(spec.shape)} and dtype {spec.dtype}. Pass a "
                "history that broadcasts to it. For samples over time, use a pnode.Signal."
            )
    return [
        leaf.to(spec.device, spec.dtype).expand(spec.shape)
        for leaf, spec in zip(leaves, layout.leaves, strict=True)
    ]


def infer_history_layout(value: object, state_layout: StateLayout) -> StateLayout:
    """Return the layout of a value of the history, with the precision and device of the state."""
    real_dtype = state_layout.time_dtype
    device = state_layout.leaves[0].device
    layout, _ = StateLayout.from_state(_convert_to_tensors(value, real_dtype, device))
    specs = []
    for spec in layout.leaves:
        dtype = real_dtype.to_complex() if spec.dtype.is_complex else real_dtype
        specs.append(replace(spec, dtype=dtype, device=device))
    return replace(layout, leaves=tuple(specs)).with_vectors_of(state_layout)


def broadcast_layout(history_layout: StateLayout, r: State) -> StateLayout:
    """Return the layout of a `DDAE`'s variable `r`, which may be larger than its history's.

    The history may be real where `r` is complex, and may have shapes that broadcast to `r`.

    Raises:
        ValueError: The history does not broadcast to `r`.
    """
    specs = []
    r_leaves = history_layout.flatten(r, "h", "r")
    for spec, leaf in zip(history_layout.leaves, r_leaves, strict=True):
        if not _is_broadcastable(spec.shape, leaf.shape):
            raise ValueError(
                f"The history has shape {tuple(spec.shape)}, and h returned {tuple(leaf.shape)}. "
                "A DDAE's history is that of r, so it must broadcast to the shape of r."
            )
        dtype = spec.dtype.to_complex() if leaf.is_complex() else spec.dtype
        specs.append(replace(spec, shape=leaf.shape, dtype=dtype, channels_last=False))
    return replace(history_layout, leaves=tuple(specs))


def check_sources(sources: Tensor | None, layout: StateLayout) -> None:
    """Check that `sources` index the last dimension of a delayed variable with this layout.

    Raises:
        ValueError: The variable is nested or a scalar, or an index is out of range.
    """
    if sources is None:
        return
    if layout.tree is not None or not layout.leaves[0].shape:
        raise ValueError(
            "sources needs a delayed variable that is one tensor, with its components along the "
            "last dimension."
        )
    component_count = layout.leaves[0].shape[-1]
    if not -component_count <= sources.min() <= sources.max() < component_count:
        raise ValueError(
            f"sources range from {sources.min()} to {sources.max()}, but the delayed variable has "
            f"{component_count} components along its last dimension."
        )


def _convert_to_tensors(value: Any, dtype: torch.dtype, device: torch.device) -> State:
    """Convert the numbers and arrays in a nested value to tensors, and integers to `dtype`."""
    if isinstance(value, Mapping):
        return {key: _convert_to_tensors(item, dtype, device) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_convert_to_tensors(item, dtype, device) for item in value]
        return getattr(value, "_make", type(value))(items)  # A named tuple has `_make`.
    if isinstance(value, int | float | complex | np.number | np.ndarray):
        value = torch.as_tensor(np.array(value), device=device)
    if not isinstance(value, Tensor):
        raise TypeError(f"The history must be a tensor, or return one, not {type(value).__name__}.")
    return value if value.is_floating_point() or value.is_complex() else value.to(dtype)


def _is_broadcastable(shape: torch.Size, target_shape: torch.Size) -> bool:
    return len(shape) <= len(target_shape) and all(
        size in (1, target_size)
        for size, target_size in zip(shape[::-1], target_shape[::-1], strict=False)
    )
