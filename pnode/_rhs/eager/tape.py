"""The data that one eager evaluation of f retains for its VJP."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from pnode._rhs.eager.dependencies import GraphDependencies, Node

# Takes (node, output_nr, ownership_token). GradientEdge's constructor costs three times as much.
_make_edge = partial(tuple.__new__, GradientEdge)


@dataclass(slots=True, eq=False)
class EagerTape:
    """The autograd graph of one evaluation of f.

    It holds edges instead of tensors, so that values that the VJP does not read are freed. It uses
    few containers, because the cost of garbage collection grows with the number that are alive.

    Attributes:
        leaf_indices: The indices of the result's leaves that require a gradient, or None for all.
        outputs: The edges of those leaves.
        nodes: The nodes of f's arguments that require a gradient (the leaves of y, then t),
            followed by the nodes of the deferred linear layers.
        argument_count: The number of `nodes` that belong to arguments.
        dependencies: The other tensors that the graph depends on.
        size_key: Tapes with equal keys are assumed to have similar sizes in bytes. It is the number
            of edges in the graph, or `-1 - function_index` if the graph was not traversed.
        convolution_nodes: The nodes of the convolutions in the graph.
    """

    leaf_indices: list[int] | None
    outputs: tuple[GradientEdge, ...]
    nodes: list[Node]
    argument_count: int
    dependencies: GraphDependencies
    size_key: int
    convolution_nodes: tuple[Node, ...] = ()

    @property
    def layer_nodes(self) -> list[Node]:
        """The addmm nodes of the deferred linear layers."""
        return self.nodes[self.argument_count :]

    def get_inputs(self, node_count: int | None = None) -> tuple[Any, ...]:
        """Return the `inputs` to pass to the autograd engine.

        Args:
            node_count: Select the edges of this many leading `nodes`. If None, select the edges of
                all nodes, followed by the tensors of `dependencies`.
        """
        if node_count is None:
            return (
                *[_make_edge((node, 0, None)) for node in self.nodes],
                *self.dependencies.tensors,
            )
        return tuple([_make_edge((node, 0, None)) for node in self.nodes[:node_count]])

    def get_layer_input_edges(self) -> tuple[GradientEdge, ...]:
        """Return the edge of x for each deferred layer `x @ weight.T + bias`."""
        return tuple([_make_edge((*node.next_functions[1], None)) for node in self.layer_nodes])

    def disable_deferral(self) -> None:
        """Make the autograd engine compute the gradients of the linear layers too."""
        if self.dependencies.without_deferral is not None:
            self.dependencies = self.dependencies.without_deferral
            self.nodes = self.nodes[: self.argument_count]

    def select_cotangents(self, cotangents: list[Tensor]) -> list[Tensor]:
        """Return the cotangents of `outputs`, given one cotangent for each leaf of the result."""
        if self.leaf_indices is None:
            return cotangents
        return [cotangents[i] for i in self.leaf_indices]

    def scatter_to_leaves(
        self, values: Sequence[Tensor | None], leaf_count: int
    ) -> Sequence[Tensor | None]:
        """Invert `select_cotangents`, with None for the leaves that require no gradient."""
        if self.leaf_indices is None:
            return values
        values_by_index = dict(zip(self.leaf_indices, values, strict=True))
        return list(map(values_by_index.get, range(leaf_count)))


def get_edge(x: Tensor) -> GradientEdge:
    """Return the gradient edge of `x`, faster than `get_gradient_edge` for a built-in node."""
    node = x.grad_fn
    # A built-in node is kept alive by its Python object. That of a custom Function is not, so its
    # edge needs an ownership token.
    if node is None or isinstance(node, torch._C._FunctionBase):
        return get_gradient_edge(x)
    return _make_edge((node, x.output_nr, None))
