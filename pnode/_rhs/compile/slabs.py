"""Slabs of a tensor, and the calls that select and join them in a joint graph.

A slab is the part of a tensor in a range of indices of one dimension, such as `y[:, 2]`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from pnode._rhs.compile.joint_graph import insert_call

aten = torch.ops.aten


class Slab(NamedTuple):
    """The indices from `start` up to `stop` in the dimension `dim`.

    Attributes:
        dim: The nonnegative dimension.
        start: The first index.
        stop: The index after the last one.
        is_selection: Whether the slab has one index and lacks the dimension `dim`.
    """

    dim: int
    start: int
    stop: int
    is_selection: bool = False


def find_slab(view: Tensor, base: Tensor) -> Slab | None:
    """Return the slab of `base` that `view` is, if any. The two must share a storage."""
    offset = view.storage_offset() - base.storage_offset()
    for dim, (length, stride) in enumerate(zip(base.shape, base.stride(), strict=True)):
        start, remainder = divmod(int(offset), stride)
        is_selection = view.dim() != base.dim()
        stop = start + (1 if is_selection else view.shape[dim])
        if remainder or not 0 <= start < stop <= length:
            continue
        slab = base.select(dim, start) if is_selection else base.narrow(dim, start, stop - start)
        if slab.shape == view.shape and slab.stride() == view.stride():
            return Slab(dim, start, stop, is_selection)
    return None


def has_default_strides(tensor: Tensor) -> bool:
    """Return whether `tensor` has the strides of a new one, even in dimensions of length 1."""
    return tensor.stride() == torch.empty(tensor.shape, device="meta").stride()


class CallInserter:
    """Inserts calls before `successor`, and evaluates them for the recorded values.

    Attributes:
        is_backward: Whether the calls belong to the VJP.
    """

    def __init__(self, successor: fx.Node, *, is_backward: bool) -> None:
        self._successor = successor
        self.is_backward = is_backward

    def insert_call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Insert a call of an operator that has no side effects."""
        examples: Any = fx.map_arg((args, kwargs), lambda node: node.meta["value"])
        with torch.no_grad(), torch._C._DisableAutocast():
            value = op(*examples[0], **examples[1])
        node = insert_call(self._successor, op, args, value)
        node.kwargs = kwargs
        node.meta["is_backward"] = self.is_backward
        return node

    def select_slab(self, source: fx.Node, slab: Slab) -> fx.Node:
        """Return a view of `source`."""
        if slab.is_selection:
            return self.insert_call(aten.select.int, source, slab.dim, slab.start)
        if slab.stop - slab.start == source.meta["value"].shape[slab.dim]:
            return source
        return self.insert_call(aten.slice.Tensor, source, slab.dim, slab.start, slab.stop)

    def restore_dimension(self, source: fx.Node, slab: Slab) -> fx.Node:
        """Return the values `source` of `slab` with all dimensions of the whole tensor."""
        if slab.is_selection:
            return self.insert_call(aten.unsqueeze.default, source, slab.dim)
        return source

    def join_slabs(self, parts: Sequence[Any], dim: int) -> fx.Node:
        """Return the concatenation of `parts`, as a new tensor with the default strides."""
        if all(part.target is aten.unsqueeze.default and part.args[1] == dim for part in parts):
            result = self.insert_call(aten.stack.default, [part.args[0] for part in parts], dim)
        else:
            result = self.insert_call(aten.cat.default, list(parts), dim)
        return result if has_default_strides(result.meta["value"]) else self.copy_tensor(result)

    def copy_tensor(self, source: fx.Node) -> fx.Node:
        """Return a copy of `source` with the default strides."""
        return self.insert_call(aten.clone.default, source, memory_format=torch.contiguous_format)
