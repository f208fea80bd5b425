"""Discovery of the tensors that f depends on, by traversing the graph of each evaluation.

The traversal starts at f's results. It stops at f's arguments and at terminals: leaf tensors,
proxies, and non-leaf tensors that were computed before the solve. It also finds the linear layers
whose weight gradients `GradientAccumulator` can defer.
"""

import gc
import weakref
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils.checkpoint import CheckpointFunction

from pnode._rhs.graph.boundary import ARGUMENT_NODE, ESCAPED_TENSOR_MESSAGE, PROXY_NODE
from pnode._rhs.graph.proxies import Proxies

type Node = Any  # An autograd node. torch's stubs lack the attributes of the concrete node types.
type _Edge = tuple[Node, int]  # A node and an `output_nr`.

_node_types: Any = torch._C._functions
_LEAF_NODE = _node_types.AccumulateGrad
_ADDMM_NODE = _node_types.AddmmBackward0
_TRANSPOSE_NODE = _node_types.TBackward0
_CONVOLUTION_NODE = _node_types.ConvolutionBackward0
_REENTRANT_CHECKPOINT_NODE = CheckpointFunction._backward_cls
_BOUNDARY_NODES = {_LEAF_NODE, ARGUMENT_NODE, PROXY_NODE}  # Never internal to f's graph.
_ALL_SEQUENCE_NUMBERS = range(2**63 - 1)


class Dependency:
    """A tensor that requires a gradient and that f depends on, other than its arguments.

    Attributes:
        tensor_ref: A weak reference to the tensor. It is weak because f may create a new leaf in
            each call, in order to compute a gradient itself.
        is_confirmed: False while the tensor could be a temporary of one call. A tensor is confirmed
            if f captures it, or once it is reached a second time.
    """

    __slots__ = ("is_confirmed", "tensor_ref")

    def __init__(self, tensor: Tensor, *, is_confirmed: bool = True) -> None:
        self.tensor_ref = weakref.ref(tensor)
        self.is_confirmed = is_confirmed


@dataclass(eq=False, slots=True)
class _Terminal:
    """A point at which the traversal stops.

    Attributes:
        dependency: The dependency that receives the gradient.
        tensor: The input to pass to the autograd engine: the dependency's tensor or its proxy.
    """

    dependency: Dependency
    tensor: Tensor


type _LayerTerminals = tuple[_Terminal, _Terminal]  # The weight and the bias of a linear layer.


class GraphDependencies(NamedTuple):
    """The dependencies of one evaluation of f.

    Attributes:
        direct: The dependencies whose gradients the autograd engine computes.
        tensors: For each of `direct`, the input to pass to the engine.
        layers: The weight and the bias of each linear layer whose gradients are deferred.
        without_deferral: The same dependencies with all of them in `direct`, if there are `layers`.
    """

    direct: tuple[Dependency, ...]
    tensors: tuple[Tensor, ...]
    layers: tuple[tuple[Dependency, Dependency], ...]
    without_deferral: GraphDependencies | None = None

    def list_all(self) -> list[Dependency]:
        """Return the direct dependencies, followed by those of the layers."""
        return [*self.direct, *(dependency for layer in self.layers for dependency in layer)]


NO_DEPENDENCIES = GraphDependencies((), (), ())


class DependencyTracker:
    """The dependencies of f during one solve.

    A node is internal to f if its sequence number was issued during the solve. Each thread has its
    own sequence, so any other node is looked up among the live tensors.

    Args:
        captured_tensors: The tensors that are reachable from f's closure, attributes and globals.

    Attributes:
        proxies: The detached proxies of the non-leaf dependencies.
        node_types: The types of the internal nodes seen so far, except those of linear layers.
    """

    def __init__(self, captured_tensors: Collection[Tensor]) -> None:
        tensors = [x for x in captured_tensors if x.requires_grad]
        self.proxies = Proxies(tensors)
        self.node_types: set[type] = set()

        self._frozen_ids = {id(x) for x in captured_tensors if not x.requires_grad}
        self._captured_leaves = {id(x): x for x in tensors if x.is_leaf}
        self._captured_non_leaves = {(x.grad_fn, x.output_nr): x for x in tensors if not x.is_leaf}
        # The value None marks the node of a non-leaf tensor that is reached without its proxy. Such
        # a node may have several outputs, so its terminals are in `_undetached_terminals`.
        self._terminals: dict[Node, _Terminal | None] = {
            node: None for node, _ in self._captured_non_leaves
        }
        self._undetached_terminals: dict[_Edge, _Terminal] = {}
        self._non_leaf_dependencies: dict[int, Dependency] = {}  # By the id of the tensor.
        self._uncaptured_leaves: dict[int, Dependency] = {}  # By the id of the tensor.
        self._live_tensors: dict[_Edge, Tensor] | None = None
        self._independent_nodes: set[Node] = {None}  # Known not to depend on f's arguments.
        self._first_sequence_number = torch.autograd._get_sequence_nr()
        self._reached: dict[Dependency, None] = {}  # An ordered set.

        # The terminals and layers of the previous traversal, and the result for them.
        self._cache_key: tuple[list[_Terminal | None], list[_LayerTerminals]] | None = None
        self._cached_dependencies = NO_DEPENDENCIES

        self._is_discovering = True
        self._discovered_count = 0  # The size of `_reached` at `end_discovery`.
        # Uncaptured tensors that were first reached after `end_discovery`.
        self._late_leaves: dict[int, Dependency] = {}
        self._has_late_non_leaf = False

    def get_sequence_range(self) -> range:
        """Return the sequence numbers of the nodes that are internal to f without a lookup."""
        if self._is_discovering:
            return range(self._first_sequence_number, torch.autograd._get_sequence_nr())
        # Recomputation adds no dependency, and may run on a thread with another sequence.
        return _ALL_SEQUENCE_NUMBERS

    def traverse_graph(
        self, roots: Sequence[GradientEdge], argument_nodes: list[Node]
    ) -> tuple[GraphDependencies, list[Node], int, tuple[Node, ...]]:
        """Find the dependencies of one evaluation of f.

        Args:
            roots: The edges of f's results.
            argument_nodes: The nodes of f's arguments, at which the traversal stops.

        Returns:
            The dependencies, the nodes of the deferred linear layers, the number of edges, and the
            nodes of the convolutions. This runs at every stage, so the tuple is a plain one.

        Raises:
            NotImplementedError: If f uses reentrant activation checkpointing.
            RuntimeError: If the graph includes a tensor from an earlier call of f.
        """
        terminals: list[_Terminal | None] = []
        layers: list[_LayerTerminals] = []
        layer_nodes = []
        convolution_nodes: tuple[Node, ...] = ()
        known_terminals = self._terminals
        node_types = self.node_types
        sequence_range = self.get_sequence_range()
        visited = {None, *argument_nodes}
        edges: list[_Edge] = [root[:2] for root in roots]
        for node, output_nr in edges:  # Breadth-first: the loop appends to `edges`.
            if node in known_terminals:
                terminals.append(
                    known_terminals[node] or self._get_undetached_terminal(node, output_nr)
                )
            elif node not in visited:
                visited.add(node)
                node_type = type(node)
                may_be_terminal = (
                    node_type in _BOUNDARY_NODES or node._sequence_nr() not in sequence_range
                )
                if may_be_terminal and self._add_terminal(
                    node, output_nr, argument_nodes, terminals
                ):
                    continue
                if node_type is _ADDMM_NODE and (match := self._match_layer(node, sequence_range)):
                    layer, input_edge = match
                    layers.append(layer)
                    layer_nodes.append(node)
                    edges.append(input_edge)
                else:
                    node_types.add(node_type)
                    edges += node.next_functions
                    if node_type is _CONVOLUTION_NODE:
                        convolution_nodes += (node,)
        # Most evaluations have the same dependencies as the previous one.
        if (terminals, layers) != self._cache_key:
            self._update_dependencies(terminals, layers)
        dependencies = self._cached_dependencies
        if not dependencies.layers:
            layer_nodes = []
        return dependencies, layer_nodes, len(edges), convolution_nodes

    def list_nodes(self, roots: Iterable[GradientEdge]) -> list[Node]:
        """Return the nodes internal to f that are reachable from `roots`."""
        pending: list[Node | None] = [root[0] for root in roots]
        nodes: dict[Node, None] = {}  # An ordered set.
        while pending:
            node = pending.pop()
            if node is None or node in nodes:
                continue
            if node in self._terminals or type(node) in _BOUNDARY_NODES:
                continue
            nodes[node] = None
            pending += [edge[0] for edge in node.next_functions]
        return list(nodes)

    def end_discovery(self) -> dict[Dependency, Tensor]:
        """End the forward pass, and return the dependencies whose tensors are still alive."""
        self._is_discovering = False
        self._discovered_count = len(self._reached)
        self._cache_key = None
        self._cached_dependencies = NO_DEPENDENCIES
        parameters = {}
        for dependency in self._reached:
            tensor = dependency.tensor_ref()
            if tensor is not None:
                parameters[dependency] = tensor
        # An unused tensor, such as a stored output, must not keep its upstream graph alive.
        self._captured_non_leaves = {
            (x.grad_fn, x.output_nr): x for x in parameters.values() if not x.is_leaf
        }
        used_nodes = {node for node, _ in self._captured_non_leaves}
        self._terminals = {
            node: terminal
            for node, terminal in self._terminals.items()
            if terminal is not None or node in used_nodes
        }
        self._live_tensors = {}
        self._independent_nodes = {None}
        self.proxies.discard_unused()
        return parameters

    def has_new_dependencies(self) -> bool:
        """Return whether an evaluation after `end_discovery` has reached a new dependency."""
        return (
            len(self._reached) > self._discovered_count
            or self._has_late_non_leaf
            or any(dependency.is_confirmed for dependency in self._late_leaves.values())
        )

    def _update_dependencies(
        self, terminals: list[_Terminal | None], layers: list[_LayerTerminals]
    ) -> None:
        """Cache the dependencies of a graph that differs from the previous one."""
        if _REENTRANT_CHECKPOINT_NODE in self.node_types:
            raise NotImplementedError(
                "f calls torch.utils.checkpoint with use_reentrant=True, which hides the "
                "tensors inside it from autograd.grad, so their gradients would be missing. "
                "Pass use_reentrant=False, or remove it and pass checkpoints= to the solve."
            )
        self._cached_dependencies = _make_graph_dependencies(terminals, layers)
        self._cache_key = (terminals, layers)
        self._reached.update(dict.fromkeys(self._cached_dependencies.list_all()))

    def _match_layer(
        self, node: Node, sequence_range: range
    ) -> tuple[_LayerTerminals, _Edge] | None:
        """Match an addmm `node` against `x @ weight.T + bias` with known terminals.

        Returns:
            The terminals of the weight and the bias, and the edge of x. None if it does not match.
        """
        (bias_node, _), input_edge, (transpose_node, _) = node.next_functions
        terminals = self._terminals
        if input_edge[0] is None:
            return None
        if type(transpose_node) is not _TRANSPOSE_NODE or transpose_node in terminals:
            return None
        weight_node = transpose_node.next_functions[0][0]
        weight = terminals.get(weight_node) or self._add_captured_terminal(weight_node)
        bias = terminals.get(bias_node) or self._add_captured_terminal(bias_node)
        is_internal = transpose_node._sequence_nr() in sequence_range
        if weight and bias and is_internal and node._saved_alpha == node._saved_beta == 1:
            return (weight, bias), input_edge
        return None

    def _add_terminal(
        self,
        node: Node,
        output_nr: int,
        argument_nodes: list[Node],
        terminals: list[_Terminal | None],
    ) -> bool:
        """Append the terminal for `node` to `terminals`. Return False for an internal node."""
        if type(node) is ARGUMENT_NODE:  # It belongs to an argument of an earlier call.
            raise RuntimeError(ESCAPED_TENSOR_MESSAGE)
        if type(node) is _LEAF_NODE:
            terminals.append(self._get_leaf_terminal(node))
        elif node in self.proxies.originals:
            original, proxy = self.proxies.originals[node]
            self._terminals[node] = _Terminal(self._get_non_leaf_dependency(original), proxy)
            terminals.append(self._terminals[node])
        elif self._find_live_tensor(node, output_nr) is None or self._depends_on_arguments(
            node, argument_nodes
        ):
            return False  # f created the node on another thread.
        else:
            self._terminals[node] = None
            terminals.append(self._get_undetached_terminal(node, output_nr))
        return True

    def _add_captured_terminal(self, node: Node) -> _Terminal | None:
        """Create the terminal of `node` if it is the AccumulateGrad node of a captured leaf."""
        if type(node) is not _LEAF_NODE or id(node.variable) not in self._captured_leaves:
            return None
        terminal = self._terminals[node] = _Terminal(Dependency(node.variable), node.variable)
        return terminal

    def _get_leaf_terminal(self, node: Node) -> _Terminal | None:
        """Return the terminal for an AccumulateGrad node, or None for a late uncaptured leaf."""
        terminal = self._add_captured_terminal(node)
        if terminal is not None:
            return terminal
        tensor = node.variable
        # This terminal is not cached, since that would keep a temporary leaf alive.
        dependency = self._uncaptured_leaves.get(id(tensor))
        if dependency is not None and dependency.tensor_ref() is tensor:
            dependency.is_confirmed = True
        elif self._is_discovering:
            dependency = Dependency(tensor, is_confirmed=False)
            self._uncaptured_leaves[id(tensor)] = dependency
        else:
            self._add_late_leaf(tensor)
            return None
        return _Terminal(dependency, tensor)

    def _add_late_leaf(self, tensor: Tensor) -> None:
        """Record an uncaptured leaf that was first reached after `end_discovery`."""
        dependency = self._late_leaves.get(id(tensor))
        if dependency is not None and dependency.tensor_ref() is tensor:
            dependency.is_confirmed = True
        elif id(tensor) not in self._frozen_ids:
            self._late_leaves[id(tensor)] = Dependency(tensor, is_confirmed=False)

    def _get_undetached_terminal(self, node: Node, output_nr: int) -> _Terminal | None:
        """Return the terminal for a non-leaf tensor that a graph reaches without its proxy."""
        edge = (node, output_nr)
        if edge in self._undetached_terminals:
            terminal = self._undetached_terminals[edge]
            terminal.dependency.is_confirmed = True
            return terminal
        tensor = self._captured_non_leaves.get(edge)
        if tensor is None and not self._is_discovering:
            self._has_late_non_leaf = True
            return None
        if tensor is None:
            tensor = self._find_live_tensor(node, output_nr)
        if tensor is None:
            raise RuntimeError(ESCAPED_TENSOR_MESSAGE)
        self.proxies.add(tensor)
        terminal = _Terminal(self._get_non_leaf_dependency(tensor), tensor)
        self._undetached_terminals[edge] = terminal
        return terminal

    def _get_non_leaf_dependency(self, tensor: Tensor) -> Dependency:
        """Return the dependency that a non-leaf `tensor` and its proxy share."""
        if id(tensor) not in self._non_leaf_dependencies:
            # An uncaptured tensor may be an intermediate result of f on another thread.
            is_captured = (tensor.grad_fn, tensor.output_nr) in self._captured_non_leaves
            self._non_leaf_dependencies[id(tensor)] = Dependency(tensor, is_confirmed=is_captured)
        return self._non_leaf_dependencies[id(tensor)]

    def _find_live_tensor(self, node: Node, output_nr: int) -> Tensor | None:
        """Return the tensor that is this output of `node`, if it exists.

        Autograd has no map from nodes to tensors, so the first call in a solve searches the heap.
        """
        if self._live_tensors is None:
            objects = gc.get_objects()
            tensors = compress(objects, map(Tensor.__subclasscheck__, map(type, objects)))
            self._live_tensors = {}
            with torch._C.DisableTorchFunction():
                for tensor in tensors:
                    # `grad_fn` raises for some views whose base was modified in place.
                    with suppress(RuntimeError):
                        if tensor.grad_fn is not None:
                            self._live_tensors[tensor.grad_fn, tensor.output_nr] = tensor
        return self._live_tensors.get((node, output_nr))

    def _depends_on_arguments(self, node: Node, argument_nodes: list[Node]) -> bool:
        """Return whether one of `argument_nodes` is reachable from `node`."""
        pending = [node]
        visited = set()
        while pending:
            node = pending.pop()
            if node in argument_nodes:
                return True
            if not (node in visited or node in self._independent_nodes or node in self._terminals):
                visited.add(node)
                pending += [edge[0] for edge in node.next_functions]
        self._independent_nodes |= visited
        return False


def may_belong_to_layer(x: Tensor) -> bool:
    """Return whether `x` may be the result of a linear layer or convolution, or a `weight.T`."""
    return type(x.grad_fn) in (_ADDMM_NODE, _TRANSPOSE_NODE, _CONVOLUTION_NODE)


def _make_graph_dependencies(
    terminals: list[_Terminal | None], layers: list[_LayerTerminals]
) -> GraphDependencies:
    """Defer the gradients of all `layers` if that is valid for each of them, and otherwise none."""
    direct_terminals = dict.fromkeys(terminal for terminal in terminals if terminal is not None)
    layer_terminals = dict.fromkeys(terminal for layer in layers for terminal in layer)
    without_deferral = GraphDependencies(*_unzip_terminals(direct_terminals | layer_terminals), ())
    # The engine's gradient for a tensor includes the terms of layers, so deferring a layer whose
    # weight or bias has another use would count those terms twice.
    can_defer = direct_terminals.keys().isdisjoint(layer_terminals) and all(
        _is_dense_layer(weight.tensor, bias.tensor) for weight, bias in layers
    )
    if not (layers and can_defer):
        return without_deferral
    deferred_layers = tuple((weight.dependency, bias.dependency) for weight, bias in layers)
    return GraphDependencies(*_unzip_terminals(direct_terminals), deferred_layers, without_deferral)


def _unzip_terminals(
    terminals: Collection[_Terminal],
) -> tuple[tuple[Dependency, ...], tuple[Tensor, ...]]:
    dependencies = tuple(terminal.dependency for terminal in terminals)
    tensors = tuple(terminal.tensor for terminal in terminals)
    return dependencies, tensors


def _is_dense_layer(weight: Tensor, bias: Tensor) -> bool:
    return (
        weight.is_floating_point()
        and weight.layout == torch.strided
        and type(weight) in (Tensor, torch.nn.Parameter)
        and bias.shape == weight.shape[:1]
    )
