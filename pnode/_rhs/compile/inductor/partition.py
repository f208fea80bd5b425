"""The partition of a functional graph into constants, f and its VJP.

A large state's time goes into memory traffic, so the VJP repeats the elementwise work of f instead
of reading its results. A tape saves only the arguments that the VJP needs, and the results of the
calls that are expensive or communicate.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from pnode._rhs.compile.inductor.functional import ORDERED_EXCHANGE, FunctionalGraph
from pnode._rhs.compile.inductor.kernels import TensorSpec

aten = torch.ops.aten

# If this entry of a node's `meta` is true, the VJP does not repeat the call.
IS_SAVED_KEY = "pnode_is_saved"

# Besides pointwise operators and views, these only move or fill elements.
_RECOMPUTED_OPERATORS = frozenset(
    getattr(aten, name)
    for name in """
    _to_copy _unsafe_view arange as_strided_scatter cat constant_pad_nd copy empty empty_like
    empty_strided fill flip full full_like index_select new_empty new_empty_strided new_full
    new_ones new_zeros ones ones_like roll scalar_tensor select_scatter slice_scatter stack zero
    zeros zeros_like
    """.split()  # noqa: SIM905
)


class Subgraph(NamedTuple):
    """A callable part of a graph.

    Attributes:
        module: Takes the values of `inputs`, and returns a list.
        inputs: The nodes of the whole graph at which the part starts.
    """

    module: fx.GraphModule
    inputs: list[fx.Node]

    def get_input_specs(self) -> list[TensorSpec]:
        """Return the specification of each argument of `module`."""
        return [TensorSpec.from_tensor(node.meta["val"]) for node in self.inputs]


class Partition(NamedTuple):
    """The parts of a functional graph.

    Attributes:
        constants: Maps the captured tensors to the constants, once per solve.
        forward: Maps the leaves, the constants and `t` to the slopes, the saved tensors and a
            token.
        backward: Maps the cotangents, the constants and the saved tensors to the gradients of the
            arguments, the operands of the parameter gradients and a token.
        saved_leaf_indices: The index among the saved tensors of each leaf, or None unless all
            leaves are saved.
        backward_read_indices: The indices of the captured tensors that `backward` depends on, other
            than through the saved tensors.
    """

    constants: Subgraph
    forward: Subgraph
    backward: Subgraph
    saved_leaf_indices: list[int] | None
    backward_read_indices: list[int]


def find_ancestors(
    outputs: Iterable[fx.Node | None], is_boundary: Callable[[fx.Node], bool] = lambda node: False
) -> set[fx.Node]:
    """Return `outputs` and the nodes that they depend on, up to and including a boundary."""
    pending = [node for node in outputs if node is not None]
    ancestors = set()
    while pending:
        node = pending.pop()
        if node not in ancestors:
            ancestors.add(node)
            pending += [] if is_boundary(node) else node.all_input_nodes
    return ancestors


def partition_graph(functional: FunctionalGraph) -> Partition:
    """Split `functional`, which must be topologically sorted."""
    nodes = list(functional.graph.nodes)
    hoisted = _find_hoisted_nodes(functional)
    forward_nodes = find_ancestors(
        [*functional.slopes, functional.forward_token], hoisted.__contains__
    )

    def is_saved(node: Any) -> bool:
        if node in hoisted:
            return False
        source = node.args[0] if node.target is operator.getitem else node
        return node in functional.arguments or (
            source in forward_nodes and not _is_recomputed(source)
        )

    backward_outputs = [*functional.argument_grads, *functional.operands, functional.backward_token]
    backward_nodes = find_ancestors(backward_outputs, lambda x: x in hoisted or is_saved(x))
    saved = [node for node in nodes if node in backward_nodes and is_saved(node)]
    constants = [node for node in nodes if node in hoisted & (forward_nodes | backward_nodes)]
    backward_sources = find_ancestors(hoisted & backward_nodes)

    time, *leaves = functional.arguments
    forward_outputs = [*functional.slopes, *saved, functional.forward_token]
    backward_inputs = [*functional.cotangents, *constants, *saved]
    return Partition(
        constants=_extract_subgraph(nodes, functional.captured, constants),
        forward=_extract_subgraph(nodes, [*leaves, *constants, time], forward_outputs),
        backward=_extract_subgraph(nodes, backward_inputs, backward_outputs),
        saved_leaf_indices=list(map(saved.index, leaves)) if set(leaves) <= set(saved) else None,
        backward_read_indices=[
            index for index, node in enumerate(functional.captured) if node in backward_sources
        ],
    )


def _find_hoisted_nodes(functional: FunctionalGraph) -> set[fx.Node]:
    """Return the nodes that depend on captured tensors alone.

    A call that depends on no tensor, such as `zeros`, is not hoisted, because it is free in a loop.
    """
    hoisted = set(functional.captured)
    constants = set(hoisted)
    for node in functional.graph.nodes:
        is_pure_call = node.op == "call_function" and node.target is not ORDERED_EXCHANGE
        if is_pure_call and constants.issuperset(node.all_input_nodes):
            constants.add(node)
            if not hoisted.isdisjoint(node.all_input_nodes):
                hoisted.add(node)
    return hoisted


def _is_recomputed(node: fx.Node) -> bool:
    """Return whether the VJP repeats the call `node` instead of reading its result."""
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or node.meta.get(IS_SAVED_KEY):
        return False
    return (
        op.is_view or torch.Tag.pointwise in op.tags or op.overloadpacket in _RECOMPUTED_OPERATORS
    )


def _extract_subgraph(
    nodes: list[Any], inputs: list[fx.Node], outputs: Sequence[fx.Node | None]
) -> Subgraph:
    """Copy the calls among `nodes` that compute `outputs` from `inputs`."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"x{index}") for index, node in enumerate(inputs)}
    ancestors = find_ancestors(outputs, copies.__contains__)
    for node in nodes:
        if node in ancestors and node not in copies:
            assert node.op == "call_function", node
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.call_function(node.target, args, kwargs)
    graph.output([None if node is None else copies[node] for node in outputs])
    return Subgraph(fx.GraphModule(torch.nn.Module(), graph), inputs)
