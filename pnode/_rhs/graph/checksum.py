"""Checksums of the values that an autograd graph saved for its backward pass.

A recomputation of f can reproduce the original result and still have a different derivative. For
example, `weight * factor` is independent of `factor` where `weight` is zero. Comparing states
cannot detect that, but comparing the saved values can.
"""

import functools
import math
from array import array
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._rhs.graph.saved_bytes import get_storage_id, iter_saved_values

_SCALAR_TYPES = (int, float, np.floating, np.integer)


class GraphChecksum(NamedTuple):
    """A summary of the floating-point tensors and the numbers that a graph's nodes saved.

    Attributes:
        structure: A hash of the nodes' types.
        values: Two consecutive numbers for each saved value: the sum of its elements, and a norm.
        device_values: The same numbers for the tensors that are not on the host, in flat tensors.
            They are read only for a comparison.
        eps: The machine epsilon of the least precise dtype among the saved values.
    """

    structure: int
    values: array[float]
    device_values: list[Tensor]
    eps: float

    @staticmethod
    def from_nodes(nodes: Sequence[Any], shared: Collection[int]) -> GraphChecksum:
        """Compute the checksum of a graph.

        Args:
            nodes: The graph's autograd nodes, in a reproducible order.
            shared: The ids of the storages of f's captured tensors. These are skipped, because
                their version counters are checked instead.
        """
        values = array("d")
        device_values: dict[torch.device, list[Tensor]] = defaultdict(list)
        eps = math.ulp(1.0)
        for node in nodes:
            node_type: Any = type(node)
            scalars = [getattr(node, name) for name in _get_scalar_names(node_type)]
            for value in (*scalars, *iter_saved_values(node, _get_unused_names(node))):
                if isinstance(value, _SCALAR_TYPES):
                    values.extend((float(value), abs(float(value))))
                elif isinstance(value, np.ndarray) and value.dtype.kind == "f":
                    values.extend((value.sum(), np.abs(value).sum()))
                elif _is_summable(value) and get_storage_id(value) not in shared:
                    eps = max(eps, torch.finfo(value.dtype).eps)
                    if value.is_cpu:
                        values.extend(_summarize_tensor(value))
                    else:
                        summary = value.sum().real, torch.linalg.vector_norm(value)
                        device_values[value.device] += summary
        stacks = list(map(torch.stack, device_values.values()))
        return GraphChecksum(hash(tuple(map(type, nodes))), values, stacks, eps)

    def _read_values(self) -> array[float]:
        if not self.device_values:
            return self.values
        return self.values + array("d", [x for stack in self.device_values for x in stack.tolist()])

    def differs_from(self, other: GraphChecksum, drift: float) -> bool:
        """Return whether the graphs differ by more than rounding errors and `drift` explain.

        Graphs of different structure, as when f fills a cache in its first call, are not compared.

        Args:
            other: The checksum of another evaluation at the same point.
            drift: The relative difference between the states of the two evaluations.
        """
        values = self._read_values()
        other_values = other._read_values()
        if values == other_values:
            return False
        if self.structure != other.structure or len(values) != len(other_values):
            return False
        first = np.array(values).reshape(-1, 2)
        second = np.array(other_values).reshape(-1, 2)
        with np.errstate(invalid="ignore"):
            scale = np.maximum(np.abs(first), np.abs(second)).max(axis=1, keepdims=True)
            tolerance = math.sqrt(self.eps + drift) * scale
            if drift:  # A saved value may be a difference that cancels almost completely.
                tolerance += math.sqrt(drift) * np.nanmax(scale)
            return bool((np.abs(first - second) > tolerance).any())


def _get_unused_names(node: Any) -> tuple[str, ...]:
    """Return the names of saved tensors that the VJP ignores and a recomputation may change."""
    if getattr(node, "_saved_training", True):
        return "_raw_saved_running_mean", "_raw_saved_running_var"
    return ("_raw_saved_noise",)  # RReLU leaves it uninitialized in evaluation mode.


def _summarize_tensor(tensor: Tensor) -> tuple[float, float]:
    """Return the real part of the sum of the elements, and their 2-norm."""
    # A dispatch mode would turn a saved Python scalar, which is a 0-dim tensor, back into a number.
    with torch._C._DisableTorchDispatch():
        if tensor.dim() == 0:  # `sum` of a saved Python scalar is partly uninitialized memory.
            return tensor.item().real, abs(tensor.item())
        return tensor.sum().item().real, torch.linalg.vector_norm(tensor).item()


def _is_summable(value: Any) -> bool:
    """Return whether `value` is a dense floating-point or complex tensor of at least 16 bits."""
    return (
        type(value) in (Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and (value.is_floating_point() or value.is_complex())
        and value.itemsize > 1
    )


@functools.lru_cache(maxsize=1024)
def _get_scalar_names(node_type: Any) -> list[str]:
    """Return a node's non-tensor `_saved_*` attributes. Reading a tensor would run its hooks."""
    names = dir(node_type)
    return [name for name in names if name.startswith("_saved_") and f"_raw{name}" not in names]
