"""Selection of the kernel that runs each operator of a joint graph."""

import warnings
from typing import Any

import torch
from torch import Tensor, fx

from pnode._rhs import cpu_kernels
from pnode._rhs.compile.analysis import (
    are_in_same_pass,
    find_constants,
    has_uniform_dtype,
    have_same_strides,
    is_immutable,
    is_movable,
    is_pure_call,
)
from pnode._rhs.compile.arrays.lowering import lower_to_numpy, supports_numpy
from pnode._rhs.compile.joint_graph import JointGraph, get_recorded_values, insert_call
from pnode._rhs.compile.passes import eliminate_dead_code

aten = torch.ops.aten

# For each arithmetic operator that accepts a Python number, the overload that takes two tensors.
_TENSOR_OVERLOADS = {
    aten.add.Tensor: aten.add.Tensor,
    aten.add.Scalar: aten.add.Tensor,
    aten.sub.Tensor: aten.sub.Tensor,
    aten.sub.Scalar: aten.sub.Tensor,
    aten.mul.Tensor: aten.mul.Tensor,
    aten.mul.Scalar: aten.mul.Tensor,
    aten.div.Tensor: aten.div.Tensor,
    aten.div.Scalar: aten.div.Tensor,
    aten.rsub.Scalar: aten.sub.Tensor,  # With the operands swapped.
}


def _overwrite_tanh_gradient(gradient: Tensor, result: Tensor) -> Tensor:
    return aten.tanh_backward.grad_input._op(gradient, result, grad_input=gradient)


_IN_PLACE_METHODS: dict[Any, Any] = {
    aten.add.Tensor: Tensor.add_,
    aten.sub.Tensor: Tensor.sub_,
    aten.mul.Tensor: Tensor.mul_,
    aten.div.Tensor: Tensor.div_,
    aten.addcmul.default: Tensor.addcmul_,
    aten.neg.default: Tensor.neg_,
    aten.relu.default: Tensor.relu_,
    aten.sigmoid.default: Tensor.sigmoid_,
    aten.exp.default: Tensor.exp_,
    aten.sin.default: Tensor.sin_,
    aten.cos.default: Tensor.cos_,
    aten.tanh.default: Tensor.tanh_,
    aten.tanh_backward.default: _overwrite_tanh_gradient,
}
# The position of the left factor among the arguments of each product that may be sparse.
_MATRIX_INDICES: dict[Any, int] = {
    aten.mm.default: 0,
    aten.mv.default: 0,
    aten.addmm.default: 1,
    aten._sparse_addmm.default: 1,
}
_MIN_COMPRESSED_ENTRIES = 2048
# Within these limits, about three products amortize a contiguous copy of their weight.
_MAX_CONTIGUOUS_ROWS = 256
_MAX_CONTIGUOUS_WEIGHT_SIZE = 2**16
_COMMUTATIVE_OPERATORS = (aten.add.Tensor, aten.mul.Tensor)
# These are known to return newly allocated storage, as pointwise operators do.
_ALLOCATING_OPERATORS = {
    aten.addmm.default,
    aten.cat.default,
    aten.convolution.default,
    aten.mm.default,
    aten.roll.default,
    aten.select_backward.default,
    aten.slice_backward.default,
    aten.stack.default,
    aten.sum.default,
    aten.sum.dim_IntList,
    cpu_kernels.onednn_linear,
}


def lower_graph(joint: JointGraph, *, is_implicit: bool) -> None:
    """Replace operators by faster or in-place kernels.

    Args:
        joint: The graph to modify.
        is_implicit: Whether the method is implicit. It then differentiates and vectorizes the VJP,
            which the lowered kernels do not support, so the graph gets an unlowered copy of it.
    """
    if is_implicit:
        _copy_vjp(joint)
    if supports_numpy(joint):
        lower_to_numpy(joint)

    def find_stage_calls() -> list[fx.Node]:
        """Return the calls to lower, which exclude those that run once per solve."""
        constants = find_constants(joint)
        return [
            node
            for node in joint.graph.nodes
            if node.op == "call_function"
            and node not in constants
            and not node.meta.get("is_differentiable")
        ]

    _compress_sparse_factors(joint, find_stage_calls())
    _pack_weights(joint, find_stage_calls())
    eliminate_dead_code(joint)
    _wrap_scalars(find_stage_calls())
    in_place_calls = _select_in_place_calls(joint, find_stage_calls())
    for node in find_stage_calls():
        _substitute_kernel(node, joint)
        if node in in_place_calls and node.target in _IN_PLACE_METHODS:
            node.target = _IN_PLACE_METHODS[node.target]


def _copy_vjp(joint: JointGraph) -> None:
    """Add the differentiable VJP: a copy that computes only the gradients of the arguments."""
    graph = joint.graph
    constants = find_constants(joint)
    copies: dict[fx.Node, fx.Node] = {}

    def get_copy(node: fx.Node) -> fx.Node:
        return copies.get(node, node)

    for node in list(graph.nodes):
        is_stage_call = node.op == "call_function" and node not in constants
        if node in joint.cotangents or (is_stage_call and node.meta["is_backward"]):
            copies[node] = graph.node_copy(node, get_copy)
            copies[node].meta["is_differentiable"] = True
    joint.differentiable_cotangents = [copies[node] for node in joint.cotangents]
    argument_grads = fx.map_arg(joint.output.args[1], get_copy)
    joint.differentiable_output = graph.create_node("output", "output", (argument_grads,))


def _compress_sparse_factors(joint: JointGraph, calls: list[fx.Node]) -> None:
    """Convert the constant sparse matrix of each product to CSR format, once per solve.

    PyTorch converts a CSC matrix, such as the transpose in a VJP, in every product. On a large COO
    matrix its kernel is three to five times as slow.
    """
    constants = find_constants(joint)
    for node in calls:
        matrix_index = _MATRIX_INDICES.get(node.target)
        if matrix_index is None:
            continue
        matrix, other = node.args[matrix_index:]
        value, other_value = get_recorded_values((matrix, other))
        is_slow = value.layout == torch.sparse_csc or (
            value.is_sparse and value._nnz() >= _MIN_COMPRESSED_ENTRIES
        )
        is_dense = cpu_kernels.is_dense_cpu_tensor(other_value, torch.float32, torch.float64)
        if not (is_slow and is_dense and matrix in constants):
            continue
        with warnings.catch_warnings():  # PyTorch calls its first CSR tensor a beta feature.
            warnings.filterwarnings("ignore", "Sparse CSR tensor support")
            compressed = value.detach().to_sparse_csr()
        node.update_arg(
            matrix_index, insert_call(node, Tensor.to_sparse_csr, (matrix,), compressed)
        )


def _substitute_kernel(node: fx.Node, joint: JointGraph) -> None:
    """Make `node` call a kernel of `cpu_kernels`, if one is faster for its arguments."""
    if node.target not in cpu_kernels.SUBSTITUTES or node.kwargs:
        return
    is_faster, kernel = cpu_kernels.SUBSTITUTES[node.target]
    if not is_faster(*get_recorded_values(node.args)):
        return
    # This variant forbids resizing its input and result, so neither may be modified in place.
    if node.target is aten.tanh.default and is_movable(node, joint):
        kernel = cpu_kernels.numpy_tanh_unresizable
    node.target = kernel


def _pack_weights(joint: JointGraph, calls: list[fx.Node]) -> None:
    """Run products with a constant right factor in oneDNN, and fuse a `tanh` that follows.

    The factor is converted to oneDNN's layout once per solve.
    """
    constants = find_constants(joint)
    for node in calls:
        if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
            continue
        bias = node.args[0] if node.target is aten.addmm.default else None
        a, b = node.args[-2:]
        if b not in constants:
            continue
        if not cpu_kernels.prefers_onednn(*get_recorded_values((a, b, bias))):
            _make_right_factor_contiguous(node)
            continue
        replaced_node = node
        activation = "none"
        users = list(node.users)
        if len(users) == 1 and users[0].target is aten.tanh.default and is_immutable(node, joint):
            replaced_node = users[0]
            activation = "tanh"
        row_count = len(get_recorded_values(a))
        weight = insert_call(
            node, cpu_kernels.pack_onednn_weight, (b, row_count), get_recorded_values(b)
        )
        product = insert_call(
            node,
            cpu_kernels.onednn_linear,
            (a, weight, bias, activation),
            replaced_node.meta["value"],
        )
        replaced_node.replace_all_uses_with(product)


def _make_right_factor_contiguous(product: fx.Node) -> None:
    """Copy a small transposed weight once per solve, which saves BLAS a fifth of each product."""
    a, b = get_recorded_values(product.args[-2:])
    is_small = len(a) <= _MAX_CONTIGUOUS_ROWS and b.numel() <= _MAX_CONTIGUOUS_WEIGHT_SIZE
    if is_small and has_uniform_dtype(product) and b.is_cpu and not b.is_contiguous():
        weight = insert_call(product, Tensor.contiguous, product.args[-1:], b.contiguous())
        product.update_arg(len(product.args) - 1, weight)


def _make_scalar_tensor(scalar: float, dtype: torch.dtype) -> Tensor:
    return torch.tensor(scalar, dtype=dtype, device="cpu")


def _wrap_scalars(calls: list[fx.Node]) -> None:
    """Convert the Python numbers in arithmetic operators to tensors, once per solve.

    PyTorch would convert them at every call, which doubles the cost of an operator on small
    tensors.
    """
    for node in calls:
        if node.target not in _TENSOR_OVERLOADS or len(node.args) != 2:
            continue
        operand = node.args[0]
        scalar: Any = node.args[1]
        if not (isinstance(operand, fx.Node) and type(scalar) in (int, float)):
            continue
        result = node.meta["value"]
        if not (has_uniform_dtype(node) and result.is_cpu):
            continue
        scalar_tensor = _make_scalar_tensor(scalar, result.dtype)
        scalar_node = insert_call(node, _make_scalar_tensor, (scalar, result.dtype), scalar_tensor)
        if node.target is aten.rsub.Scalar:
            node.args = (scalar_node, operand)
        else:
            node.args = (operand, scalar_node)
        node.target = _TENSOR_OVERLOADS[node.target]


def _allocates_result(node: fx.Node) -> bool:
    """Return whether `node` is a pure call whose result aliases none of its inputs."""
    op: Any = node.target
    is_pointwise = torch.Tag.pointwise in getattr(op, "tags", ()) and not op.is_view
    return is_pure_call(node) and (is_pointwise or op in _ALLOCATING_OPERATORS)


def _select_in_place_calls(joint: JointGraph, calls: list[fx.Node]) -> set[fx.Node]:
    """Return the calls that can write their result to their first argument.

    That argument must be a temporary that has no view and no later use. The operands of a
    commutative call are swapped if only the second one qualifies.
    """
    call_indices = {node: index for index, node in enumerate(calls)}

    def can_overwrite(operand: Any, node: fx.Node) -> bool:
        is_temporary = (
            operand in call_indices and _allocates_result(operand) and is_immutable(operand, joint)
        )
        if not (is_temporary and have_same_strides(operand, node)):
            return False
        return all(
            _allocates_result(user)
            and are_in_same_pass(user, operand)
            and call_indices[user] <= call_indices[node]
            for user in operand.users
        )

    in_place_calls = set()
    for node in calls:
        if node.target not in _IN_PLACE_METHODS:
            continue
        if not (has_uniform_dtype(node) and is_immutable(node, joint)):
            continue
        is_commutative = node.target in _COMMUTATIVE_OPERATORS and not node.kwargs
        if can_overwrite(node.args[0], node):
            in_place_calls.add(node)
        elif is_commutative and can_overwrite(node.args[1], node):
            node.args = node.args[::-1]
            in_place_calls.add(node)
    return in_place_calls
