"""The FX graph of one evaluation of f and of its VJP."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from pnode._rhs.graph.saved_bytes import get_storage_id


@dataclass
class JointGraph:
    """The operators that one evaluation of f and its VJP ran.

    Each node stores its recorded result in `meta["value"]`, and whether it belongs to the VJP in
    `meta["is_backward"]`. The nodes of the differentiable VJP, a copy that is never lowered, also
    have `meta["is_differentiable"]`.

    Attributes:
        graph: The FX graph.
        arguments: The placeholders of `t` and of the leaves of f's other arguments.
        cotangents: The placeholders of the cotangents of f's results.
        captured: The placeholders of the tensors that f captures, by path.
        literals: The placeholders and values of literals such as `torch.tensor([1.0, 2.0])`.
        written_storages: The ids of the storages that any operator writes to.
        backward_written_storages: The ids of the storages that the VJP writes to.
        output: The output node. Its arguments are the slopes, the gradients of `arguments`, and
            the gradients of `captured` by path. `defer_gradients` replaces the last by a list of
            operands.
        differentiable_cotangents: The placeholders of the differentiable VJP, if there is one.
        differentiable_output: Its output node, whose argument is the gradients of `arguments`.
        uses_numpy: Whether the arguments, cotangents and their results are NumPy arrays.
    """

    graph: fx.Graph = field(default_factory=fx.Graph)
    arguments: list[fx.Node] = field(default_factory=list)
    cotangents: list[fx.Node] = field(default_factory=list)
    captured: dict[str, fx.Node] = field(default_factory=dict)
    literals: dict[fx.Node, Tensor] = field(default_factory=dict)
    written_storages: set[int] = field(default_factory=set)
    backward_written_storages: set[int] = field(default_factory=set)
    output: fx.Node = field(init=False)
    differentiable_cotangents: list[fx.Node] = field(default_factory=list)
    differentiable_output: fx.Node | None = None
    uses_numpy: bool = False

    def is_equivalent(self, other: JointGraph) -> bool:
        """Return whether `other` has the same operators, captured paths and literal values."""
        if str(self.graph) != str(other.graph) or list(self.captured) != list(other.captured):
            return False
        literal_pairs = zip(self.literals.values(), other.literals.values(), strict=False)
        return all(
            a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)
            for a, b in literal_pairs
        )


def get_storage_ids(node: fx.Node) -> set[int]:
    """Return the ids of the storages of the tensors in the recorded result of `node`."""
    leaves = tree_leaves(node.meta["value"])
    return {get_storage_id(leaf) for leaf in leaves if isinstance(leaf, Tensor)}


def get_recorded_values(arguments: Any) -> Any:
    """Return `arguments`, a node or a container, with each node replaced by its recorded result."""
    return fx.map_arg(arguments, lambda node: node.meta["value"])


def replace_node(node: fx.Node, replacement: fx.Node) -> None:
    """Make the users of `node` read `replacement`, which has the same shape and strides.

    The analyses identify aliases by their recorded storage, so the views of `node` are recorded
    again. Nothing may write to either result.
    """
    old_storages = get_storage_ids(node) - get_storage_ids(replacement)
    pending = node.replace_all_uses_with(replacement)
    views: set[Any] = set()
    while pending:
        user = pending.pop()
        if (
            user.op == "call_function"
            and user not in views
            and get_storage_ids(user) & old_storages
        ):
            views.add(user)
            pending += user.users
    with torch.no_grad(), torch._C._DisableAutocast():
        for view in sorted(views):
            args, kwargs = get_recorded_values((view.args, view.kwargs))
            view.meta["value"] = view.target(*args, **kwargs)


def insert_call(successor: fx.Node, target: Any, args: tuple[Any, ...], value: Any) -> fx.Node:
    """Insert a call of `target` before `successor`, in the same pass (forward or backward).

    Args:
        successor: The node that will follow the new node.
        target: The operator or function to call.
        args: The positional arguments of the call.
        value: The recorded result of the new node.

    Returns:
        The new node.
    """
    with successor.graph.inserting_before(successor):
        node = successor.graph.call_function(target, args, name="call")
    node.meta.update(value=value, is_backward=successor.meta["is_backward"])
    return node
