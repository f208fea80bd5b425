"""Tensor versions and autocast state, which a recomputation of f must find unchanged."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NoReturn

import torch
from torch import Tensor

from pnode._core.layout import StateLayout


def get_autocast_state(layout: StateLayout) -> list[tuple[str, torch.dtype, bool]]:
    """Return the arguments `(device_type, dtype, enabled)` of `torch.autocast` that are in effect.

    The CPU and CUDA are always included, since f may compute on another device than the state's.
    """
    return [
        (device_type, torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type))
        for device_type in _list_autocast_devices(layout.devices)
    ]


@lru_cache(maxsize=64)
def _list_autocast_devices(devices: frozenset[torch.device]) -> list[str]:
    device_types = {"cpu", "cuda", *(device.type for device in devices)}
    return sorted(filter(torch.amp.is_autocast_available, device_types))


def get_versions(tensors: Iterable[Tensor]) -> list[int]:
    """Return the version counter of each tensor, or 0 for an inference tensor, which has none."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def check_unmodified(tensors: list[Tensor], versions: list[int]) -> None:
    """Check that no tensor was modified in place since `get_versions` returned `versions`.

    Raises:
        RuntimeError: The version of a tensor has changed.
    """
    for tensor, actual, expected in zip(tensors, get_versions(tensors), versions, strict=True):
        if actual != expected:
            raise_modified_error(tensor)


def raise_modified_error(tensor: Tensor) -> NoReturn:
    """Raise the RuntimeError for a tensor whose value from the forward pass was overwritten."""
    raise RuntimeError(
        f"A tensor of shape {tuple(tensor.shape)} that f uses was modified by an inplace "
        "operation between the solve and its backward pass, which needs the original value. "
        "Call backward() before optimizer.step(), or assign a new tensor instead of modifying it."
    )
