"""The pass that joins the gradients of the slabs of a tensor, such as `y[:, 0]` and `y[:, 1]`.

Autograd pads each of them with zeros to the shape of `y`, and adds the results. One concatenation
replaces those calls.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import torch
from torch import fx

from pnode._rhs.compile.analysis import (
    are_in_same_pass,
    is_elementwise_sum,
    is_movable,
)
from pnode._rhs.compile.joint_graph import JointGraph
from pnode._rhs.compile.slabs import CallInserter, Slab, has_default_strides
from pnode._rhs.cpu_kernels import is_dense_cpu_tensor

aten = torch.ops.aten


def join_slab_gradients(joint: JointGraph) -> None:
    """Rewrite each sum that has several zero-padded slabs among its terms."""
    for node in list(joint.graph.nodes):
        if _is_sum(node, joint) and not _is_inner_term(node, joint):
            _rewrite_sum(node, joint)


def _is_sum(node: fx.Node, joint: JointGraph) -> bool:
    """Return whether `node` adds two distinct tensors that have its own shape and dtype."""
    return (
        node.target is aten.add.Tensor
        and not node.kwargs
        and len(node.all_input_nodes) == 2
        and is_elementwise_sum(node)
        and is_movable(node, joint)
        and all(
            is_dense_cpu_tensor(x.meta["value"], torch.float32, torch.float64)
            for x in node.all_input_nodes
        )
    )


def _is_inner_term(node: fx.Node, joint: JointGraph) -> bool:
    """Return whether the only user of `node` is a sum in the same pass."""
    if len(node.users) != 1:
        return False
    (user,) = node.users
    return _is_sum(user, joint) and are_in_same_pass(user, node)


def _iter_terms(total: fx.Node, joint: JointGraph) -> Iterator[fx.Node]:
    pending = list(total.all_input_nodes)
    while pending:
        node = pending.pop()
        if _is_sum(node, joint) and _is_inner_term(node, joint):
            pending += node.all_input_nodes
        else:
            yield node


def _get_padded_slab(node: Any) -> Slab | None:
    """Return the slab that `node` pads with zeros, if it does."""
    if node.target not in (aten.select_backward.default, aten.slice_backward.default):
        return None
    gradient, shape, dim, *bounds = node.args
    dim %= len(shape)
    if node.target is aten.select_backward.default:
        start = bounds[0] % shape[dim]
        slab = Slab(dim, start, start + 1, is_selection=True)
    else:
        start, stop, step = slice(*bounds).indices(shape[dim])
        if step != 1 or start >= stop:
            return None
        slab = Slab(dim, start, stop)
    lengths = [] if slab.is_selection else [slab.stop - slab.start]
    is_broadcast = list(gradient.meta["value"].shape) != [*shape[:dim], *lengths, *shape[dim + 1 :]]
    return None if is_broadcast else slab


def _rewrite_sum(total: fx.Node, joint: JointGraph) -> None:
    """Replace the terms of `total` that pad disjoint slabs of one dimension."""
    value = total.meta["value"]
    terms = list(_iter_terms(total, joint))
    terms_by_slab: dict[Slab, list[fx.Node]] = defaultdict(list)
    for term in terms:
        slab = _get_padded_slab(term)
        if slab is not None and is_movable(term, joint) and _is_inner_term(term, joint):
            terms_by_slab[slab].append(term)
    slabs: list[Slab] = []
    for slab in sorted(terms_by_slab):
        if not slabs or (slab.dim == slabs[-1].dim and slab.start >= slabs[-1].stop):
            slabs.append(slab)
    joined_terms = {term for slab in slabs for term in terms_by_slab[slab]}
    if len(joined_terms) < 2 or not has_default_strides(value):
        return

    inserter = CallInserter(total, is_backward=total.meta["is_backward"])
    add = partial(inserter.insert_call, aten.add.Tensor)
    dim = slabs[0].dim
    parts = []

    def append_zeros(length: int, reference_node: fx.Node) -> None:
        if length:
            shape = [*value.shape[:dim], length, *value.shape[dim + 1 :]]
            parts.append(inserter.insert_call(aten.new_zeros.default, reference_node, shape))

    stop = 0
    for slab in slabs:
        gradient = reduce(add, [term.all_input_nodes[0] for term in terms_by_slab[slab]])
        append_zeros(slab.start - stop, gradient)
        parts.append(inserter.restore_dimension(gradient, slab))
        stop = slab.stop
    append_zeros(value.shape[dim] - stop, gradient)
    other_terms = [term for term in terms if term not in joined_terms]
    result = reduce(add, other_terms, inserter.join_slabs(parts, dim))
    if result.meta["value"].stride() == value.stride():
        result.meta["value"] = value  # The views of the sum share its storage.
        total.replace_all_uses_with(result)
