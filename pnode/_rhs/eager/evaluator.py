"""The evaluator that calls the user's f directly and differentiates it with the autograd engine."""

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from pnode._core.layout import StateLayout
from pnode._core.state_vector import StateVector
from pnode._core.types import Leaves
from pnode._rhs.base import TapeMode
from pnode._rhs.captures.bindings import override_bindings
from pnode._rhs.captures.replay import collect_captures
from pnode._rhs.captures.side_effects import SideEffectState
from pnode._rhs.captures.values import CapturedValues
from pnode._rhs.captures.versions import check_unmodified, get_autocast_state
from pnode._rhs.direct import DirectEvaluator
from pnode._rhs.eager.accumulator import GradientAccumulator
from pnode._rhs.eager.dependencies import (
    NO_DEPENDENCIES,
    Dependency,
    DependencyTracker,
    GraphDependencies,
    Node,
    may_belong_to_layer,
)
from pnode._rhs.eager.kernel_routing import find_routed_dtypes, make_router
from pnode._rhs.eager.tape import EagerTape, get_edge
from pnode._rhs.functions import StageFunction, get_capture_root
from pnode._rhs.graph.boundary import (
    backprop,
    forbid_escaped_gradient,
    force_requires_grad,
    make_argument_boundary,
    track_argument,
)
from pnode._rhs.graph.checksum import GraphChecksum
from pnode._rhs.graph.hooks import is_plain_parameter, stop_gradients_at
from pnode._rhs.graph.row_gradients import RowGradients, row_gradient_sink
from pnode._rhs.graph.saved_bytes import count_graph_bytes
from pnode._rhs.projections import Projections

_set_grad_enabled = torch._C._set_grad_enabled  # The context manager costs ten times as much.
# A graph of this size is always measured, since measuring it is cheap compared with building it.
_LARGE_GRAPH_BYTES = 2**22
# Smaller graphs are measured once in this many tapes. It is prime, so that every stage is sampled.
_MEASUREMENT_PERIOD = 61


class EagerEvaluator(DirectEvaluator):
    """Evaluates f in eager mode, with a separate autograd graph for each evaluation.

    The tensors that need gradients are discovered by traversing those graphs, so f need not declare
    its parameters.

    Args:
        functions: The functions that make up f.
        layout: The layout of the state.
        y0: The leaves of the initial state.
        needs_time_grad: Whether the times require a gradient.
        is_implicit: Whether the method is implicit.

    Attributes:
        may_have_hooks: Whether a tensor in a layer may have a gradient hook, now or later. The
            engine captures a node's cotangent before its hooks run, so no layer is deferred then.
        run_routed: `run_routed(function, *args)` calls `function` with kernel routing, if enabled.
        backprop: `boundary.backprop`, with kernel routing if that speeds up the VJP.
        accumulator: The parameter gradients of the current backward pass.
        needs_parameter_grads: Whether the current backward pass computes parameter gradients.
    """

    accumulator: GradientAccumulator
    needs_parameter_grads: bool

    def __init__(
        self,
        functions: Sequence[StageFunction],
        layout: StateLayout,
        y0: Leaves,
        *,
        needs_time_grad: bool,
        is_implicit: bool,
    ) -> None:
        captures = collect_captures(get_capture_root(functions))
        super().__init__(
            functions, layout, captures, needs_time_grad=needs_time_grad, is_implicit=is_implicit
        )
        # As in backpropagation, y requires a gradient only once something upstream of it does.
        self.requires_grad = needs_time_grad or layout.communicator.any(
            any(y.requires_grad for y in y0)
        )
        self.side_effects = SideEffectState.from_captures(captures, layout)
        self.may_have_hooks = False
        self._restores_autocast = False

        routed_dtypes = find_routed_dtypes(captures.tensors.values(), layout)
        router = make_router() if routed_dtypes else None
        self.run_routed: Callable[..., Any] = router or operator.call
        self.backprop: Callable[..., tuple[Tensor | None, ...]] = backprop
        # In float64 only tanh has a substitute kernel, and its derivative does not call it.
        if router and torch.float32 in routed_dtypes:
            self.backprop = partial(router, backprop)

        self._make_time_argument = self.make_time_tensor
        if needs_time_grad:
            # One addition gives each time its own node, and is cheaper than a new boundary.
            zero = make_argument_boundary(self.make_time_tensor(0.0))
            one = self.make_time_tensor(1.0)
            self._make_time_argument = lambda t: torch.add(zero, one, alpha=t)

        self._tracker = DependencyTracker(captures.tensors.values() if self.grad_enabled else ())
        self._proxies = self._tracker.proxies
        self._parameters_by_dependency: dict[Dependency, Tensor] = {}
        self._tape_bytes_by_key: dict[int, int] = {}
        self._sized_tape_count = 0
        # The input and the result of the previous `get_dependencies`.
        self._last_graph_dependencies: list[GraphDependencies] = []
        self._last_dependency_set: frozenset[Dependency] = frozenset()

    @property
    def parameter_dependencies(self) -> list[Dependency]:
        """The dependency of each of `parameters`."""
        return list(self._parameters_by_dependency)

    @property
    def node_types(self) -> set[type]:
        """The types of the nodes in f's graphs, except those of linear layers."""
        return self._tracker.node_types

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        """Run the forward pass, and set `parameters` to the dependencies that it discovers."""
        if not self.grad_enabled:
            yield
            return
        if any(is_enabled for *_, is_enabled in self._autocast_state):
            # A cached cast of a weight would be a non-leaf tensor from before the solve.
            torch.clear_autocast_cache()
        next_hook_id = RemovableHandle.next_id  # Registering any hook increments it.
        yield
        sequence_range = self._tracker.get_sequence_range()
        self._parameters_by_dependency = self._tracker.end_discovery()
        self.parameters = list(self._parameters_by_dependency.values())
        has_changed = self._record_bindings(self.parameters, sequence_range)
        self.may_have_hooks = RemovableHandle.next_id != next_hook_id
        if has_changed:
            self._guard_escaped_tensors()
        self._release_captures()

    def _guard_escaped_tensors(self) -> None:
        """Forbid gradients through the tensors that f has stored during the forward pass."""
        known_ids = set(map(id, self.captures.tensors.values()))
        tensors = list(collect_captures(self.capture_root).tensors.values())
        if self.captures.has_resized_container():
            additions = CapturedValues(self.captures.get_added_items(), complete=True)
            tensors += additions.tensors.values()
        for tensor in tensors:
            if id(tensor) not in known_ids:
                known_ids.add(id(tensor))
                forbid_escaped_gradient(tensor)
                # The user can register a hook on a stored tensor before the backward pass.
                self.may_have_hooks |= may_belong_to_layer(tensor)

    @contextmanager
    def backward_context(
        self,
        *,
        recomputes_steps: bool,
        needs_parameter_grads: bool,
        projections: Projections | None = None,
    ) -> Iterator[None]:
        """Run a backward pass with a new accumulator, restoring f's state if f is recomputed."""
        self.accumulator = GradientAccumulator(projections)
        self.needs_parameter_grads = needs_parameter_grads
        with ExitStack() as stack:
            if not all(map(is_plain_parameter, self.parameters)):
                stack.enter_context(force_requires_grad(self.parameters))
                stack.enter_context(stop_gradients_at(self.parameters))
            if recomputes_steps:
                check_unmodified(self.parameters, self._parameter_versions)
                self._restores_autocast = self._autocast_state != get_autocast_state(self.layout)
                stack.enter_context(override_bindings(self._final_bindings))
                stack.enter_context(self.side_effects.recomputation_context())
            yield

    def evaluate(
        self, t: float, y: StateVector, out: StateVector, tape_mode: TapeMode, function_index: int
    ) -> EagerTape | None:
        """Write f(t, y) to `out`, and return its tape if one is requested and needed.

        This is the per-stage path, which is one function in order to avoid call overhead.
        """
        run = self.side_effects.run_function
        if not (self.grad_enabled or tape_mode is TapeMode.JACOBIAN):
            time = self.make_time_tensor(t)
            call: Callable[..., Leaves] = self.call_function
            out.take(
                [*self.run_routed(run, function_index, call, t, time, y.read(), function_index)]
            )
            return None

        # Gradients are enabled even for TapeMode.NONE, because f may cache a tensor that the graph
        # of a later evaluation includes.
        _set_grad_enabled(True)  # noqa: FBT003
        y_requires_grad = self.requires_grad or self.is_implicit or self.is_distributed
        try:
            time = self._make_time_argument(t)
            if not y_requires_grad:
                leaves = y.read()
            elif y.is_lazy:
                leaves = list(map(track_argument, y.read()))
            else:
                if y.boundary_readers is None:
                    y.boundary_readers = y.make_readers(map(make_argument_boundary, y.leaves))
                leaves = [read() for read in y.boundary_readers]
            # The nodes are read before the call, because f may modify its arguments in place.
            nodes: list[Node] = [leaf.grad_fn for leaf in leaves] if y_requires_grad else []
            if self.needs_time_grad:
                nodes.append(time.grad_fn)
            needs_context = self._restores_autocast or self._proxies.captured
            call = self._call_in_context if needs_context else self.call_function
            results = [*self.run_routed(run, function_index, call, t, time, leaves, function_index)]
        finally:
            _set_grad_enabled(False)  # noqa: FBT003
        if not tape_mode:
            out.take(results)
            return None

        outputs = tuple([get_edge(result) for result in results if result.requires_grad])
        leaf_indices = None
        if len(outputs) < len(results):
            leaf_indices = [i for i, result in enumerate(results) if result.requires_grad]
        out.take(results)
        if tape_mode is TapeMode.JACOBIAN:
            size_key = -1 - function_index
            return EagerTape(leaf_indices, outputs, nodes, len(nodes), NO_DEPENDENCIES, size_key)
        argument_nodes = nodes
        if not y_requires_grad or (time.requires_grad and not self.needs_time_grad):
            # A normalizing flow calls requires_grad_ on its arguments. They are not dependencies.
            argument_nodes = nodes + [
                get_gradient_edge(x).node for x in (time, *leaves) if x.requires_grad and x.is_leaf
            ]
        dependencies, layer_nodes, edge_count, convolution_nodes = self._tracker.traverse_graph(
            outputs, argument_nodes
        )
        has_dependencies = dependencies.direct or dependencies.layers
        if not (self.requires_grad or self.layout.communicator.any(has_dependencies)):
            return None
        self.requires_grad = True
        return EagerTape(
            leaf_indices,
            outputs,
            nodes + layer_nodes,
            len(nodes),
            dependencies,
            edge_count,
            convolution_nodes,
        )

    def _call_in_context(
        self, t: float, time: Tensor, leaves: Leaves, function_index: int
    ) -> Leaves:
        """Call f with the autocast state of the forward pass and proxies for non-leaf tensors."""
        with ExitStack() as stack:
            if self._restores_autocast:
                for state in self._autocast_state:
                    stack.enter_context(torch.autocast(*state))
            if self._proxies.captured:
                stack.enter_context(self._proxies.activate())
            results = self.call_function(t, time, leaves, function_index)
        return self._proxies.substitute(results)

    def compute_argument_grads(self, tape: EagerTape, cotangents: Leaves) -> list[Tensor | None]:
        """Return the gradients of the arguments after t, with a graph if grad mode is enabled."""
        leaf_count = tape.argument_count - 1 if self.needs_time_grad else tape.argument_count
        if not tape.outputs:
            return [None] * leaf_count
        create_graph = torch.is_grad_enabled()
        cotangents = tape.select_cotangents(cotangents)
        inputs = tape.get_inputs(leaf_count)
        return list(self.backprop(tape.outputs, cotangents, inputs, create_graph))

    def apply_vjp(
        self, tape: EagerTape, cotangent: StateVector, into: StateVector | None = None
    ) -> float:
        """Run the autograd engine on the graph of `tape`. See `Evaluator.apply_vjp`."""
        if self.may_have_hooks:
            tape.disable_deferral()
        out = cotangent if into is None else into
        inputs = tape.get_inputs(None if self.needs_parameter_grads else tape.argument_count)
        if not (tape.outputs and inputs):
            out.adopt([None] * out.leaf_count)
            return 0.0
        dependencies = tape.dependencies
        # `select_rows` appends its sparse gradients to `rows` instead of returning dense ones.
        rows: RowGradients = []
        outer_sink = (
            row_gradient_sink.destination
        )  # It is in use if this solve is nested in another f.
        row_gradient_sink.destination = (
            dependencies.tensors if self.needs_parameter_grads else (),
            rows,
        )
        try:
            grads = list(
                self.backprop(tape.outputs, tape.select_cotangents(cotangent.read()), inputs)
            )
        finally:
            row_gradient_sink.destination = outer_sink
        for i, index, values in rows:
            self.accumulator.add_rows(
                dependencies.direct[i], dependencies.tensors[i], index, values
            )
        return self.finish_vjp(tape, grads, out)

    def finish_vjp(self, tape: EagerTape, grads: list[Tensor | None], out: StateVector) -> float:
        """Pass the results of the autograd engine to `out` and to the accumulator.

        Args:
            tape: The tape that was differentiated.
            grads: The gradients in the order of `tape.get_inputs()`. Those after the arguments are
                read only if `needs_parameter_grads`. The list is consumed.
            out: Receives the gradient with respect to y.

        Returns:
            The gradient with respect to t.
        """
        i = tape.argument_count
        time_grad = grads[i - 1] if self.needs_time_grad else None
        if self.needs_parameter_grads:
            for layer in tape.dependencies.layers:
                grad = grads[i]
                if grad is not None:
                    self.accumulator.add_layer(layer, tape.nodes[i]._saved_mat1.data, grad)
                i += 1
            for dependency in tape.dependencies.direct:
                grad = grads[i]
                if grad is not None:
                    self.accumulator.add(dependency, grad)
                i += 1
        del grads[out.leaf_count :]
        out.take(grads if tape.argument_count else [None] * out.leaf_count)
        return 0.0 if time_grad is None else time_grad.item()

    def flush_gradients(self) -> None:
        """Compute the deferred gradients of linear layers."""
        self.accumulator.flush()

    def get_projection_keys(self) -> list[Hashable]:
        """Return the dependency of each of `parameters`, which is the key of its projections."""
        return list(self._parameters_by_dependency)

    def has_reached_new_parameters(self) -> bool:
        """Return whether f has reached a new dependency since the forward pass."""
        return self._tracker.has_new_dependencies()

    def collect_gradients(self) -> list[Tensor | None]:
        """Return the gradients of `parameters`, and release the accumulator."""
        gradients = self.accumulator.collect_gradients()
        del self.accumulator
        return [gradients.get(dependency) for dependency in self._parameters_by_dependency]

    def get_dependencies(self, tapes: Iterable[EagerTape | None]) -> frozenset[Dependency]:
        """Return the dependencies of `tapes`. Consecutive steps share the set if it is equal."""
        current = [tape.dependencies for tape in tapes if tape]
        last = self._last_graph_dependencies
        if len(current) != len(last) or any(map(operator.is_not, current, last, strict=True)):
            dependency_set = frozenset(x for graph in current for x in graph.list_all())
            if dependency_set != self._last_dependency_set:
                self._last_dependency_set = dependency_set
            self._last_graph_dependencies = current
        return self._last_dependency_set

    def has_dependencies(
        self, tapes: Iterable[EagerTape | None], expected: frozenset[Dependency]
    ) -> bool:
        """Return whether recomputed `tapes` reach each confirmed parameter in `expected`."""
        missing = expected - self.get_dependencies(tapes)
        return not any(x.is_confirmed and x in self._parameters_by_dependency for x in missing)

    def get_tape_bytes(self, tapes: Iterable[EagerTape | None]) -> int:
        """Return the size of the largest of `tapes`.

        A graph is measured if it is large or has a new `size_key`, and otherwise periodically.
        """
        max_bytes = 0
        for tape in filter(None, tapes):
            byte_count = self._tape_bytes_by_key.get(tape.size_key, _LARGE_GRAPH_BYTES)
            self._sized_tape_count += 1
            if (
                byte_count >= _LARGE_GRAPH_BYTES
                or self._sized_tape_count % _MEASUREMENT_PERIOD == 0
            ):
                byte_count = self.measure_graph_bytes(tape.outputs)
                self._tape_bytes_by_key[tape.size_key] = byte_count
            if byte_count > max_bytes:
                max_bytes = byte_count
        return max_bytes

    def measure_graph_bytes(self, roots: Iterable[GradientEdge]) -> int:
        """Return the bytes that the graph of `roots` retains, excluding f's captured tensors."""
        return count_graph_bytes(self._tracker.list_nodes(roots), self._shared_storages)

    def compute_checksum(self, tape: EagerTape | None) -> GraphChecksum | None:
        """Return a checksum of the values that the graph of `tape` has saved."""
        if tape is None:
            return None
        return GraphChecksum.from_nodes(
            self._tracker.list_nodes(tape.outputs), self._shared_storages
        )

    def refresh_captures(self) -> None:
        """Do nothing, because each evaluation reads f's captured values anew."""
