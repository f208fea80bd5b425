"""Optimization passes that reduce the number of operators in a joint graph."""

from typing import Any

import torch
from torch import fx

from pnode._rhs.compile.analysis import (
    are_in_same_pass,
    find_constants,
    has_uniform_dtype,
    have_same_strides,
    is_immutable,
    is_movable,
    is_pure_call,
    is_same_view,
    is_strided_tensor,
)
from pnode._rhs.compile.joint_graph import JointGraph, get_storage_ids, replace_node

aten = torch.ops.aten

_SECOND_OPERAND_SIGNS = {aten.add.Tensor: 1, aten.sub.Tensor: -1}
_SCALING_OPERATORS = (aten.neg.default, aten.mul.Tensor, aten.mul.Scalar)
_COPY_OPERATORS = (aten.clone.default, aten._to_copy.default)
_OPERATORS_WITH_UNIT_IDENTITY = (
    aten.div.Scalar,
    aten.div.Tensor,
    aten.mul.Scalar,
    aten.mul.Tensor,
    aten.pow.Tensor_Scalar,
)
# Multiplication by a power of two has no rounding error.
_EXACT_FACTORS = {2.0**exponent for exponent in range(8)}


def eliminate_dead_code(joint: JointGraph) -> None:
    """Erase the pure calls whose results are unused."""
    for node in reversed(joint.graph.nodes):
        if not node.users and is_pure_call(node):
            joint.graph.erase_node(node)


def bypass_identity_calls(joint: JointGraph) -> None:
    """Bypass the calls whose result equals their input: `detach`, `x.t().t()` or `1 * x`."""
    # `as_strided` addresses a storage, in which a copy and its source may have different offsets.
    strided_views = joint.graph.find_nodes(op="call_function", target=aten.as_strided.default)
    addressed_storages = set().union(*map(get_storage_ids, strided_views))
    for node in joint.graph.nodes:
        base: Any = node
        if _is_redundant_copy(node, joint) and addressed_storages.isdisjoint(get_storage_ids(node)):
            replace_node(node, base.args[0])
        while _is_strided_view(base) and is_immutable(base, joint):
            base = base.args[0]
            if is_same_view(base.meta["value"], node.meta["value"]):
                node.replace_all_uses_with(base)
                break


def _is_redundant_copy(node: Any, joint: JointGraph) -> bool:
    """Return whether `node` copies its first argument, and nothing overwrites either tensor."""
    is_copy = node.target in _COPY_OPERATORS or (
        node.target in _OPERATORS_WITH_UNIT_IDENTITY and node.args[1] == 1
    )
    if not (is_copy and is_movable(node, joint) and has_uniform_dtype(node)):
        return False
    source = node.args[0]
    if not isinstance(source, fx.Node) or source.meta["value"].is_neg():
        return False
    # The user may modify a captured tensor before the backward pass if f has copied it.
    is_captured = any(get_storage_ids(source) & get_storage_ids(x) for x in joint.captured.values())
    return have_same_strides(source, node) and not is_captured


def _is_strided_view(node: fx.Node) -> bool:
    if not getattr(node.target, "is_view", False):
        return False
    base = node.args[0]
    return (
        isinstance(base, fx.Node)
        and is_strided_tensor(node.meta["value"])
        and is_strided_tensor(base.meta["value"])
    )


def eliminate_common_subexpressions(joint: JointGraph) -> None:
    """Merge identical calls within f, and within its VJP.

    A call in the VJP is never merged with one in f, because the tape would have to store its
    result, which costs memory.
    """
    first_calls: dict[tuple[object, ...], fx.Node] = {}
    for node in list(joint.graph.nodes):
        if not is_movable(node, joint):
            continue
        key = (node.target, repr((node.args, node.kwargs)), node.meta["is_backward"])
        first_call = first_calls.setdefault(key, node)
        if first_call is not node:
            replace_node(node, first_call)
            joint.graph.erase_node(node)


def fold_scalar_factors(joint: JointGraph) -> None:
    """Rewrite `a - 4 * b` as `add(a, b, alpha=-4)`, which makes a single pass over memory.

    The kernel does not round the product, so only factors with an exact product are folded.
    Otherwise `k * a - k * b` would be a rounding error of either sign, not zero, where `a == b`.
    """
    constants = find_constants(joint)
    for node in joint.graph.nodes:
        is_sum = node.target in _SECOND_OPERAND_SIGNS and not node.kwargs
        if is_sum and len(node.all_input_nodes) == 2 and has_uniform_dtype(node):
            _fold_into_sum(node, constants, joint)
    eliminate_dead_code(joint)


def _fold_into_sum(sum_node: Any, constants: set[fx.Node], joint: JointGraph) -> None:
    """Fold the factor of one operand of an addition or subtraction into `alpha`, if possible."""
    sign = _SECOND_OPERAND_SIGNS[sum_node.target]
    operand_orders = [sum_node.args]
    if sign > 0:
        operand_orders.append(sum_node.args[::-1])
    for first, second in operand_orders:
        # The first operand determines the strides of the result, on which later views depend.
        if not have_same_strides(first, sum_node) or 0 in first.meta["value"].stride():
            continue
        if second in constants or not are_in_same_pass(second, sum_node):
            continue
        factor = _get_exact_factor(second, joint)
        if factor is None:
            continue
        alpha = sign * factor
        sum_node.target = aten.add.Tensor
        sum_node.args = (first, second.args[0])
        sum_node.kwargs = {} if alpha == 1 else {"alpha": alpha}
        return


def _get_exact_factor(node: fx.Node, joint: JointGraph) -> float | None:
    """Return `k` if `node` computes `k * x` exactly and has a single user, and otherwise None."""
    if node.target not in _SCALING_OPERATORS or len(node.users) != 1:
        return None
    if not (is_movable(node, joint) and has_uniform_dtype(node)):
        return None
    factor: Any = -1 if node.target is aten.neg.default else node.args[1]
    if type(factor) in (int, float) and abs(factor) in _EXACT_FACTORS:
        return factor
    return None
