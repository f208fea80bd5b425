"""Row indexing of a large tensor with a sparse gradient.

A `Signal` reads a few rows of its samples at each stage. Autograd would allocate a dense gradient
for each read, so the backward pass would cost time proportional to stages times samples. Here the
backward method passes the rows' gradients directly to the evaluator, which accumulates them.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from pnode._rhs.captures.observer import is_observed

# Each item has the index of a tensor in the sink, the indices of its rows, and their gradients.
type RowGradients = list[tuple[int, Tensor, Tensor]]
# Up to this number of elements, the cost of a dense gradient is negligible.
_MAX_DENSE_ELEMENTS = 2**14


class _RowGradientSink(threading.local):
    """The destination of row gradients, which the evaluator sets for the duration of a VJP.

    Attributes:
        destination: The tensors whose gradients the VJP accumulates, and the list that receives the
            gradients of their rows. Any other tensor gets a dense gradient.
    """

    destination: tuple[Sequence[Tensor], RowGradients] = ((), [])


row_gradient_sink = _RowGradientSink()


def select_rows(tensor: Tensor, indices: Tensor) -> Tensor:
    """Return `tensor[indices]` for 1-D `indices`, with a sparse gradient if `tensor` is large."""
    if tensor.requires_grad and tensor.numel() > _MAX_DENSE_ELEMENTS and not is_observed():
        if has_torch_function_unary(tensor):  # `apply` would bypass the substitution of a proxy.
            return handle_torch_function(select_rows, (tensor,), tensor, indices)
        return _SelectRows.apply(tensor, indices)
    return tensor.index_select(0, indices)


def gather_rows(tensor: Tensor, indices: Tensor) -> Tensor:
    """Return `tensor.gather(0, indices)`, with a gradient for only the range of rows it reads."""
    is_large = tensor.numel() > _MAX_DENSE_ELEMENTS
    if tensor.requires_grad and is_large and indices.numel() and not is_observed():
        first, last = map(int, indices.aminmax())
        tensor = select_rows(tensor, torch.arange(first, last + 1, device=tensor.device))
        indices = indices - first
    return tensor.gather(0, indices)


class _SelectRows(torch.autograd.Function):
    """An `index_select` along dimension 0 that sends its gradient to `row_gradient_sink`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, indices: Tensor) -> Tensor:
        ctx.tensor_id = id(tensor)
        ctx.shape = tensor.shape
        ctx.indices = indices
        return tensor.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None]:
        tensors, row_gradients = row_gradient_sink.destination
        for tensor_index, tensor in enumerate(tensors):
            if id(tensor) == ctx.tensor_id:
                row_gradients.append((tensor_index, ctx.indices, gradient))
                return None, None
        return gradient.new_zeros(ctx.shape).index_add(0, ctx.indices, gradient), None
