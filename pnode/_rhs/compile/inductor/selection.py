"""The fixed rule that selects Inductor or the tracer for a joint graph."""

import operator

import torch
from torch import Tensor, fx, nn
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from pnode._core.layout import StateLayout
from pnode._rhs.compile.analysis import find_constants, is_immutable
from pnode._rhs.compile.inductor.functional import EXCHANGE
from pnode._rhs.compile.joint_graph import JointGraph

aten = torch.ops.aten

# These dominate the time of an f on a CPU. Inductor calls PyTorch's kernels for them, which are at
# best as fast as the tracer's.
_PRODUCTS = frozenset(
    {
        aten._scaled_dot_product_flash_attention_for_cpu,
        aten.addbmm,
        aten.addmm,
        aten.addmv,
        aten.baddbmm,
        aten.bmm,
        aten.convolution,
        aten.mkldnn_rnn_layer,
        aten.mm,
        aten.mv,
    }
)


def prefers_inductor(joint: JointGraph, layout: StateLayout) -> bool:
    """Return whether Inductor can compile `joint` here, and is expected to outperform the tracer.

    Args:
        joint: The graph of a function from `t` and the state to a slope.
        layout: The layout of the state.
    """
    device = layout.vector_device
    # The terms of a vector have the state's dtypes only if those are all float32 or all float64.
    if not layout.has_torch_vectors or layout.stored_leaves != list(layout.leaves):
        return False
    if not all(is_immutable(node, joint) for node in joint.captured.values()):
        return False
    nodes = [node for node in joint.graph.nodes if node.op != "output"]
    if not all(_is_supported_call(node) and _has_supported_result(node, device) for node in nodes):
        return False
    if device.type == "cpu" and _has_stage_product(joint):
        return False
    return _has_compiler(device)


def _is_supported_call(node: fx.Node) -> bool:
    """Return whether `node` has no effect that reordering or repeating it would change."""
    op = node.target
    if node.op == "placeholder" or op in (operator.getitem, EXCHANGE):
        return True
    return (
        isinstance(op, OpOverload)
        and op.namespace == "aten"
        and torch.Tag.nondeterministic_seeded not in op.tags
        and node.meta["value"] is not None  # An operator without a result is a check that raises.
    )


def _has_supported_result(node: fx.Node, device: torch.device) -> bool:
    """Return whether the tensors of `node` are dense and real, and on `device` or scalars."""
    return all(
        type(value) in (Tensor, nn.Parameter)
        and value.layout == torch.strided
        and (value.device == device or (value.is_cpu and value.dim() == 0))
        and not (value.is_complex() or value.is_neg() or value._is_zerotensor())
        for value in tree_leaves(node.meta["value"])
        if isinstance(value, Tensor)
    )


def _has_stage_product(joint: JointGraph) -> bool:
    """Return whether every evaluation of f computes a matrix product or a convolution."""
    constants = find_constants(joint)
    return any(
        isinstance(node.target, OpOverload)
        and node.target.overloadpacket in _PRODUCTS
        and not (node.meta["is_backward"] or node in constants)
        for node in joint.graph.nodes
    )


def _has_compiler(device: torch.device) -> bool:
    """Return whether Inductor is enabled, and has a compiler for `device`."""
    if device.type not in ("cpu", "cuda"):
        return False
    from torch._dynamo import config
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InvalidCxxCompiler
    from torch.utils._triton import has_triton

    if config.disable:  # TORCH_COMPILE_DISABLE=1 sets this.
        return False
    if device.type == "cuda":
        return has_triton()
    try:
        get_cpp_compiler()
    except InvalidCxxCompiler:
        return False
    return True
