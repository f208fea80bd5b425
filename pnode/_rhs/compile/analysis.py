"""Properties of the nodes of a joint graph that determine which optimizations are valid."""

import operator

import torch
from torch import Tensor, fx

from pnode._rhs.compile.joint_graph import JointGraph, get_recorded_values, get_storage_ids
from pnode._rhs.compile.operators import get_written_arguments
from pnode._rhs.graph.saved_bytes import get_storage_id


def is_pure_call(node: fx.Node) -> bool:
    """Return whether `node` is a call whose only effect is to compute a result from its inputs."""
    if node.op != "call_function":
        return False
    if not isinstance(node.target, torch._ops.OpOverload):
        return True
    return (
        node.target.namespace == "aten"
        and torch.Tag.nondeterministic_seeded not in node.target.tags
        and not get_written_arguments(node.target, node.args, dict(node.kwargs))
        and node.meta["value"] is not None  # An operator without a result is a check that raises.
    )


def is_immutable(node: fx.Node, joint: JointGraph) -> bool:
    """Return whether no operator of `joint` writes to the storage of the result of `node`."""
    return get_storage_ids(node).isdisjoint(joint.written_storages)


def is_movable(node: fx.Node, joint: JointGraph) -> bool:
    """Return whether `node` is a pure call whose inputs and result are never overwritten.

    Such a call has the same result at any position in the graph.
    """
    return is_pure_call(node) and all(
        is_immutable(other, joint) for other in (node, *node.all_input_nodes)
    )


def has_uniform_dtype(node: fx.Node) -> bool:
    """Return whether the inputs and result are dense, on one device, and all float32 or float64.

    No type promotion occurs in such a call.
    """
    values = get_recorded_values([node, *node.all_input_nodes])
    if not all(map(is_strided_tensor, values)):
        return False
    tensor_types = {(tensor.dtype, tensor.device) for tensor in values}
    return len(tensor_types) == 1 and values[0].dtype in (torch.float32, torch.float64)


def is_elementwise_sum(node: fx.Node) -> bool:
    """Return whether the addition `node` needs neither broadcasting nor type promotion."""
    result = node.meta["value"]
    return all(
        isinstance(operand, fx.Node)
        and operand.meta["value"].shape == result.shape
        and operand.meta["value"].dtype == result.dtype
        for operand in node.args
    )


def is_strided_tensor(value: object) -> bool:
    """Return whether `value` is a tensor with the dense, strided layout."""
    return isinstance(value, Tensor) and value.layout == torch.strided


def is_same_view(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors are interchangeable views of one storage."""
    first_metadata, second_metadata = (
        (
            get_storage_id(x),
            x.storage_offset(),
            x.shape,
            x.stride(),
            x.dtype,
            x.is_conj(),
            x.is_neg(),
        )
        for x in (first, second)
    )
    return first_metadata == second_metadata


def have_same_strides(first: fx.Node, second: fx.Node) -> bool:
    """Return whether the results of two nodes have equal shapes and equal strides."""
    a = first.meta["value"]
    b = second.meta["value"]
    return bool(a.shape == b.shape and a.stride() == b.stride())


def are_in_same_pass(first: fx.Node, second: fx.Node) -> bool:
    """Return whether both nodes belong to f, or both to its VJP."""
    return bool(first.meta["is_backward"] == second.meta["is_backward"])


def find_constants(joint: JointGraph) -> set[fx.Node]:
    """Return the nodes whose result is the same at every evaluation of a solve."""
    placeholders = (*joint.captured.values(), *joint.literals)
    constants = {node for node in placeholders if is_immutable(node, joint)}
    for node in joint.graph.nodes:
        if not (is_pure_call(node) and constants.issuperset(node.all_input_nodes)):
            continue
        if node.target is operator.getitem or is_immutable(node, joint):
            constants.add(node)
    return constants
