"""Backward passes for batched cotangents, as a loop over the batch.

`is_grads_batched=True` and `vectorize=True` batch them with PyTorch's legacy vmap. A `torch.vmap`
around `torch.autograd.grad` batches them with the wrappers of `torch.func`.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from pnode._autograd.wrappers import add_batch_dims, functorch, get_vmap_sizes, unwrap_tensor

_torch: Any = torch  # The type stubs lack the functions of the legacy vmap.
_LEGACY_VMAP_KEY = _torch._C._parse_dispatch_key("VmapMode")

type Gradients = Sequence[Tensor | None]
type _Backward = Callable[[Gradients], Gradients]


def is_legacy_vmap_active() -> bool:
    """Return whether this thread runs under `is_grads_batched=True` or `vectorize=True`."""
    return torch._C._dispatch_tls_is_dispatch_key_included(_LEGACY_VMAP_KEY)


def is_backward_transformed() -> bool:
    """Return whether the running backward pass may have batched cotangents."""
    return torch._C._are_functorch_transforms_active() or is_legacy_vmap_active()


def check_unbatched_backward(subject: str) -> None:
    """Raise NotImplementedError if the cotangents of `subject` may be batched."""
    if is_backward_transformed():
        raise NotImplementedError(
            f"The backward pass of {subject} takes one cotangent at a time. Use vectorize=False, "
            "or call torch.autograd.grad in a loop."
        )


def map_backward(backward: _Backward, cotangents: Gradients) -> Gradients:
    """Call `backward` with each sample of `cotangents`, outside all transforms.

    Raises:
        NotImplementedError: A transform other than `vmap` is active.
    """
    if is_legacy_vmap_active():
        return map_legacy_backward(lambda sample: map_backward(backward, sample), cotangents)
    vmap_sizes = get_vmap_sizes()
    if len(vmap_sizes) < functorch.get_dynamic_layer_stack_depth():
        raise NotImplementedError(
            "torch.func cannot differentiate the backward pass of a solve that ran outside the "
            "transform. Call solve inside the transformed function."
        )
    with temporarily_clear_interpreter_stack():
        unwrapped = [None if x is None else unwrap_tensor(x) for x in cotangents]
        levels = sorted({level for x in unwrapped if x is not None for level in x.vmap_levels})
        batches = [None if x is None else x.align_levels(levels) for x in unwrapped]
        grads = _loop_over_batch(backward, batches, [vmap_sizes[level] for level in levels])
        return [None if grad is None else add_batch_dims(grad, levels) for grad in grads]


def map_legacy_backward(backward: _Backward, cotangents: Gradients) -> Gradients:
    """Call `backward` with each sample of `cotangents` outside the legacy vmap."""
    batches = list(cotangents)
    batch_shape: list[int] = []  # The level of a dimension is its index plus 1.
    while any(x is not None and functorch.is_legacy_batchedtensor(x) for x in batches):
        dim = len(batch_shape)
        # A tensor that is not batched at this level gets a dimension of size 1.
        batches = [
            None if x is None else _torch._remove_batch_dim(x, dim + 1, 1, dim) for x in batches
        ]
        batch_shape.append(max(x.shape[dim] for x in batches if x is not None))

    def restore_levels(grad: Tensor) -> Tensor:
        for level, size in enumerate(batch_shape, start=1):
            grad = grad[0] if size == 1 else _torch._add_batch_dim(grad, 0, level)
        return grad

    # The legacy mode forbids random operators, which a recomputation of f may need.
    torch._C._dispatch_tls_set_dispatch_key_included(_LEGACY_VMAP_KEY, False)  # noqa: FBT003
    try:
        grads = _loop_over_batch(backward, batches, batch_shape)
    finally:
        torch._C._dispatch_tls_set_dispatch_key_included(_LEGACY_VMAP_KEY, True)  # noqa: FBT003
    return [None if grad is None else restore_levels(grad) for grad in grads]


def _loop_over_batch(backward: _Backward, batches: Gradients, batch_shape: list[int]) -> Gradients:
    """Stack the results of `backward`. The leading dimensions of `batches` broadcast to a shape."""
    if 0 in batch_shape:
        raise ValueError("The batch of cotangents is empty. Pass at least one cotangent.")
    dim_count = len(batch_shape)
    batches = [
        None if x is None else x.expand((*batch_shape, *x.shape[dim_count:])) for x in batches
    ]
    samples = [
        backward([None if x is None else x[index] for x in batches])
        for index in itertools.product(*map(range, batch_shape))
    ]
    stacks: list[Tensor | None] = []
    for grads in zip(*samples, strict=True):
        example = next((grad for grad in grads if grad is not None), None)
        if example is None:
            stacks.append(None)
            continue
        dense = [example.new_zeros(example.shape) if x is None else x.to_dense() for x in grads]
        stacks.append(torch.stack(dense).view((*batch_shape, *example.shape)))
    return stacks
