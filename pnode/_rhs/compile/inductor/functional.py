"""Conversion of a joint graph to a graph whose only constraints are its data dependencies.

Inductor reorders and removes calls, and the partition repeats them. In-place operators are
therefore replaced by functional ones. All ranks must run the same collectives in the same order,
even one whose result is unused, so each collective takes a token that the previous one returns.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

import pnode._core.mpi.collectives  # noqa: F401 (defines the operator `pnode::exchange`)
from pnode._rhs.compile.analysis import is_immutable
from pnode._rhs.compile.inductor.kernels import TensorSpec, trace_function
from pnode._rhs.compile.joint_graph import JointGraph

EXCHANGE = torch.ops.pnode.exchange.default


def _run_ordered_exchange(
    x: Tensor,
    token: Tensor | None,
    collective_id: int,
    transposed: bool,  # noqa: FBT001
    shape: list[int],
    strides: list[int],
) -> tuple[Tensor, Tensor]:
    """Apply a collective, and return its result with these `strides` and the next token."""
    spec = TensorSpec(tuple(shape), tuple(strides), x.dtype, x.device)
    return spec.match_strides(EXCHANGE(x, collective_id, transposed)), x.new_empty(())


def _make_fake_results(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    shape, strides = arguments[-2:]
    return x.new_empty_strided(shape, strides), x.new_empty(())


_library = torch.library.Library("pnode", "FRAGMENT")
_library.define(
    "ordered_exchange(Tensor x, Tensor? token, int collective_id, bool transposed, int[] shape, "
    "int[] strides) -> (Tensor, Tensor)"
)
_library.impl("ordered_exchange", _run_ordered_exchange, "CompositeExplicitAutograd")
_library.impl("ordered_exchange", _make_fake_results, "Meta")
ORDERED_EXCHANGE = torch.ops.pnode.ordered_exchange.default


@dataclass(frozen=True)
class FunctionalGraph:
    """A joint graph without in-place operators. Each node has a fake result in `meta["val"]`.

    Attributes:
        graph: The FX graph.
        arguments: The placeholders of `t` and of the leaves of the state.
        cotangents: The placeholders of the cotangents of the slopes.
        captured: The placeholders of the captured tensors, followed by those of the literals.
        slopes: The results of f.
        argument_grads: The gradient of each of `arguments`, or None.
        operands: The operands of the parameter gradients.
        forward_token: The token of the last collective of f, if it has any.
        backward_token: The token of the last collective of the VJP, if it has any.
    """

    graph: fx.Graph
    arguments: list[fx.Node]
    cotangents: list[fx.Node]
    captured: list[fx.Node]
    slopes: list[fx.Node]
    argument_grads: list[fx.Node | None]
    operands: list[fx.Node]
    forward_token: fx.Node | None
    backward_token: fx.Node | None


def functionalize_graph(joint: JointGraph, leaf_specs: list[TensorSpec]) -> FunctionalGraph:
    """Return the functional form of `joint`, whose gradients must have been deferred.

    Args:
        joint: The graph to convert. It is not modified.
        leaf_specs: The specification of each leaf of the state, which the slopes and the gradients
            of the state are converted to.
    """
    placeholders = [*joint.arguments, *joint.cotangents, *joint.captured.values(), *joint.literals]

    def run_graph(*inputs: Tensor) -> list[Tensor | None]:
        values: dict[fx.Node, Any] = {
            node: tensor if is_immutable(node, joint) else tensor.clone()
            for node, tensor in zip(placeholders, inputs, strict=True)
        }
        tokens = _run_calls(joint, values)
        outputs: Any = fx.map_arg(joint.output.args, values.__getitem__)
        slopes, (time_grad, *leaf_grads), operands = outputs
        slopes, leaf_grads = (_match_leaf_strides(x, leaf_specs) for x in (slopes, leaf_grads))
        return [*tokens, *slopes, time_grad, *leaf_grads, *operands]

    specs = [TensorSpec.from_tensor(node.meta["value"]) for node in placeholders]
    leaf_count = len(leaf_specs)
    cotangents_end = 1 + 2 * leaf_count
    specs[1:cotangents_end] = 2 * leaf_specs  # f may have changed the recorded shapes in place.
    graph = trace_function(torch.func.functionalize(run_graph), specs).graph
    inputs = list(graph.find_nodes(op="placeholder"))
    results: Any = graph.output_node().args[0]
    forward_token, backward_token, *outputs = results
    return FunctionalGraph(
        graph=graph,
        arguments=inputs[: 1 + leaf_count],
        cotangents=inputs[1 + leaf_count : cotangents_end],
        captured=inputs[cotangents_end:],
        slopes=outputs[:leaf_count],
        argument_grads=outputs[leaf_count:cotangents_end],
        operands=outputs[cotangents_end:],
        forward_token=forward_token,
        backward_token=backward_token,
    )


def _run_calls(joint: JointGraph, values: dict[fx.Node, Any]) -> list[Tensor | None]:
    """Add the result of each call to `values`, and return the last tokens of f and of the VJP."""
    tokens: list[Tensor | None] = [None, None]
    for node in joint.graph.nodes:
        if node.op != "call_function":
            continue
        arguments: Any = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        args, kwargs = arguments
        if node.target is not EXCHANGE:
            values[node] = node.target(*args, **kwargs)
            continue
        x, collective_id, transposed = args
        result = node.meta["value"]
        pass_index = int(node.meta["is_backward"])
        values[node], tokens[pass_index] = ORDERED_EXCHANGE(
            x, tokens[pass_index], collective_id, transposed, result.shape, result.stride()
        )
    return tokens


def _match_leaf_strides(
    leaves: list[Tensor | None], specs: list[TensorSpec]
) -> list[Tensor | None]:
    return [
        None if leaf is None else spec.match_strides(leaf)
        for leaf, spec in zip(leaves, specs, strict=True)
    ]
