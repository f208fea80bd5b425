"""The wrappers that `torch.func` transforms put around tensors."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

functorch: Any = torch._C._functorch  # Its type stub is incomplete.
is_wrapped = functorch.is_functorch_wrapped_tensor

NO_GRAD_LEVEL = -1
DEAD_LEVEL = -2  # The level of a wrapper whose `grad`, `vjp` or `jvp` has returned.


class UnwrappedTensor(NamedTuple):
    """A tensor without its wrappers.

    Attributes:
        tensor: The underlying tensor, with one leading dimension for each of `vmap_levels`.
        vmap_levels: The levels at which the tensor is batched, from the outermost `vmap` inward.
        grad_level: The innermost level at which it requires a gradient. That of ordinary autograd
            is 0, and `NO_GRAD_LEVEL` means none.
    """

    tensor: Tensor
    vmap_levels: tuple[int, ...]
    grad_level: int

    def align_levels(self, levels: Sequence[int]) -> Tensor:
        """Return `tensor` with a dimension for each of `levels`, of size 1 if it is not batched."""
        tensor = self.tensor
        for dim, level in enumerate(levels):
            if level not in self.vmap_levels:
                tensor = tensor.unsqueeze(dim)
        return tensor


def unwrap_tensor(tensor: Tensor) -> UnwrappedTensor:
    """Remove all wrappers from `tensor`. No transform may be active."""
    dim_levels = [math.inf] * tensor.dim()
    grad_level = NO_GRAD_LEVEL
    while is_wrapped(tensor):
        level = functorch.maybe_get_level(tensor)
        if functorch.is_batchedtensor(tensor):
            dim_levels.insert(functorch.maybe_get_bdim(tensor), level)
        elif tensor.requires_grad:
            grad_level = max(grad_level, level)
        tensor = functorch.get_unwrapped(tensor)
    if tensor.requires_grad:
        grad_level = max(grad_level, 0)
    vmap_levels = tuple(sorted(int(level) for level in dim_levels if level != math.inf))
    if vmap_levels:
        tensor = tensor.permute(sorted(range(tensor.dim()), key=dim_levels.__getitem__))
    return UnwrappedTensor(tensor, vmap_levels, grad_level)


def add_batch_dims(tensor: Tensor, levels: Sequence[int]) -> Tensor:
    """Turn the leading dimensions of `tensor` into the batch dimensions of ascending `levels`."""
    for level in levels:
        tensor = functorch._add_batch_dim(tensor, 0, level)
    return tensor


def get_vmap_sizes() -> dict[int, int]:
    """Return the batch size of each active `vmap` by its level, from the outermost inward."""
    return {
        interpreter.level(): functorch.CVmapInterpreterPtr(interpreter).batchSize()
        for interpreter in functorch.get_interpreter_stack() or ()
        if interpreter.key() == functorch.TransformType.Vmap
    }


def is_escaped(tensor: UnwrappedTensor, vmap_sizes: Mapping[int, int]) -> bool:
    """Return whether `tensor` is batched by a `vmap` that is not among `vmap_sizes`."""
    sizes = zip(tensor.vmap_levels, tensor.tensor.shape, strict=False)
    return any(vmap_sizes.get(level) != size for level, size in sizes)
