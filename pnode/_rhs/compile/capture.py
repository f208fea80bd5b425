"""Capture of the operators that one evaluation of f and its VJP run, as a joint graph."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from pnode._core.results import TraceError
from pnode._rhs.captures.generators import identify_generator
from pnode._rhs.captures.observer import find_generator
from pnode._rhs.compile.counters import is_tensor_increment
from pnode._rhs.compile.joint_graph import JointGraph
from pnode._rhs.compile.operators import get_written_arguments
from pnode._rhs.compile.tracing_mode import CAPTURED_WRITE_MESSAGE, TraceLimits, TracingMode
from pnode._rhs.graph.saved_bytes import get_storage_id

aten = torch.ops.aten


class GraphRecorder(TracingMode):
    """A mode that adds a node to a joint graph for each operator.

    Args:
        captured_tensors: The tensors that f captures, by path.
        limits: The restrictions on f.

    Attributes:
        joint: The graph recorded so far. It is complete after the second call of `add_outputs`.
    """

    def __init__(self, captured_tensors: dict[str, Tensor], limits: TraceLimits) -> None:
        super().__init__(limits)
        self.joint = JointGraph()
        self._is_backward = False
        self._captured_tensors = captured_tensors
        self._paths_by_id = {id(tensor): path for path, tensor in captured_tensors.items()}
        # Each node keeps its tensor alive, so Python cannot reuse these ids.
        self._nodes_by_id: dict[int, fx.Node] = {}
        self._slope_nodes: list[fx.Node | None] = []
        self._used_generator_states: set[tuple[int, bytes]] = set()
        self._storage_ids: set[int] = set()
        self._result_bytes = 0

    def record_result(self, node: fx.Node, value: Any) -> fx.Node:
        """Record `value` as the result of `node`, and return `node`.

        If `value` is a sequence, each of its tensors gets a `getitem` node.
        """
        node.meta.update(value=value, is_backward=self._is_backward)
        if isinstance(value, Tensor):
            self._nodes_by_id[id(value)] = node
            self._count_storage(value, is_input=node.op == "placeholder")
        elif isinstance(value, tuple | list):
            for index, item in enumerate(value):
                if isinstance(item, Tensor):
                    self.record_result(
                        self.joint.graph.call_function(operator.getitem, (node, index)), item
                    )
        return node

    def _count_storage(self, tensor: Tensor, *, is_input: bool) -> None:
        """Raise TraceError if the storages that the operators have allocated exceed the limit."""
        storage_id = get_storage_id(tensor)
        if not (is_input or storage_id in self._storage_ids) and torch._C._has_storage(tensor):
            self._result_bytes += tensor.untyped_storage().nbytes()
        self._storage_ids.add(storage_id)
        if self._result_bytes > self.limits.max_bytes:
            raise TraceError(
                f"its intermediate results take more than {self.limits.max_bytes / 2**20:g} MiB"
            )

    def _add_placeholder(self, tensor: Tensor) -> fx.Node:
        return self.record_result(
            self.joint.graph.placeholder(f"x{len(self._nodes_by_id)}"), tensor
        )

    def _get_node(self, tensor: Tensor) -> fx.Node:
        """Return the node of `tensor`. The first use of a captured tensor adds its placeholder."""
        if id(tensor) not in self._nodes_by_id:
            if id(tensor) not in self._paths_by_id:
                raise TraceError(
                    f"each call uses a new tensor of shape {tuple(tensor.shape)} that no torch "
                    "operator has computed; create the tensor before the solve"
                )
            self.joint.captured[self._paths_by_id[id(tensor)]] = self._add_placeholder(tensor)
        return self._nodes_by_id[id(tensor)]

    def add_inputs(self, tensors: Sequence[Tensor]) -> None:
        """Add placeholders for the arguments of f, or in the second call for the cotangents."""
        placeholders = self.joint.cotangents if self._is_backward else self.joint.arguments
        placeholders.extend(map(self._add_placeholder, tensors))

    def add_outputs(self, tensors: Sequence[Tensor | None]) -> None:
        """Store the nodes of the slopes, or in the second call create the output node."""
        joint = self.joint
        nodes = [None if tensor is None else self._get_node(tensor) for tensor in tensors]
        if not self._is_backward:
            self._is_backward = True
            self._slope_nodes = nodes
            return
        argument_count = len(joint.arguments)
        captured_grads = {
            path: node
            for path, node in zip(self._captured_tensors, nodes[argument_count:], strict=True)
            if node is not None
        }
        outputs = (self._slope_nodes, nodes[:argument_count], captured_grads)
        joint.output = joint.graph.create_node("output", "output", outputs)

    def run_operator(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run `op`, add its node to the graph, and return its result."""
        joint = self.joint
        if self._is_backward and op is aten.detach.default and not self._is_known(args[0]):
            # An autograd node between two captured tensors unpacks its saved tensors with
            # `detach`, but receives no gradient.
            return op(*args)
        if op is aten.lift_fresh.default:  # A literal such as torch.tensor([1.0, 2.0]).
            literal = args[0].clone()
            joint.literals[self._add_placeholder(literal)] = literal
            op = aten.clone.default  # f may modify the result in place.
            args = (literal,)
        node_args, node_kwargs = tree_map_only(Tensor, self._get_node, (args, kwargs))
        written_storages = set(map(get_storage_id, get_written_arguments(op, args, kwargs)))
        captured_storages = map(get_storage_id, self._captured_tensors.values())
        may_write = not self.limits.is_pure or is_tensor_increment(op._opname, args, kwargs)
        if not (may_write or written_storages.isdisjoint(captured_storages)):
            raise TraceError(CAPTURED_WRITE_MESSAGE)
        generator = find_generator(op, args, kwargs)
        if torch.Tag.inplace_view in op.tags:
            # This changes the shape or the strides of the tensor, but not of its earlier node.
            node_args[0].meta["value"] = args[0].detach()
        with nullcontext() if generator is None else self._reject_repeated_draw(generator):
            result = op(*args, **kwargs)
        joint.written_storages |= written_storages
        if self._is_backward:
            joint.backward_written_storages |= written_storages
        self.record_result(joint.graph.call_function(op, node_args, node_kwargs), result)
        return result

    def _is_known(self, tensor: Tensor) -> bool:
        return id(tensor) in self._nodes_by_id or id(tensor) in self._paths_by_id

    @contextmanager
    def _reject_repeated_draw(self, generator: torch.Generator) -> Iterator[None]:
        """Raise TraceError if the body draws from a state of `generator` that was used before.

        A graph does not record `set_state`, so its second draw would give different numbers.
        """
        state = generator.get_state()
        yield
        if torch.equal(state, generator.get_state()):
            return
        key = (identify_generator(generator), bytes(state.numpy()))
        if key in self._used_generator_states:
            raise TraceError(
                "it rewinds a random generator, as torch.utils.checkpoint does around dropout; "
                "pass checkpoints= to the solve instead"
            )
        self._used_generator_states.add(key)
