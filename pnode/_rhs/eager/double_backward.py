"""Second derivatives from the retained graphs of a backward pass, without evaluating f again.

The VJP of a stage is linear in its cotangent u, so its inner product with a direction v is
u . (J v). The gradient of that product with respect to u is the stage's tangent J v. Its gradient
with respect to y and the parameters is the stage's second-derivative term.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.nn.functional import linear

from pnode._core.state_vector import StateVector
from pnode._rhs.base import Evaluator
from pnode._rhs.eager.evaluator import EagerEvaluator
from pnode._rhs.eager.tape import EagerTape, get_edge

# A placeholder for a gradient that does not depend on u. It is a valid input for the engine.
_CONSTANT_GRAD = torch.zeros((), requires_grad=True)
# From this number of output elements of a stage's linear layers, a matrix product costs more than
# the hooks that avoid it.
_MIN_WIDE_NUMEL = 2**15

type _Roots = list[Any]  # The tensors or gradient edges from which the engine starts.
type _SeededRoots = tuple[_Roots, list[Tensor]]  # Roots, and the cotangent of each.


def can_record_vjp_graphs(evaluator: Evaluator) -> TypeGuard[EagerEvaluator]:
    """Return whether the VJP graphs of `evaluator` can be used for second derivatives.

    This requires an explicit method, and built-in nodes whose double backward is either correct or
    raises an error. In torch, the second derivative of the fused weight norm is wrong. So is the
    third derivative of the other norms, which is needed if f itself takes the first.
    """
    if not isinstance(evaluator, EagerEvaluator) or evaluator.is_implicit:
        return False
    return all(map(_has_reliable_double_backward, evaluator.node_types))


def _has_reliable_double_backward(node_type: type) -> bool:
    name = node_type.__name__
    is_builtin = getattr(torch._C._functions, name, None) is node_type
    return is_builtin and "WeightNorm" not in name and "NormBackwardBackward" not in name


@dataclass(slots=True)
class _VjpRecord:
    """The inputs and the differentiable results of one VJP.

    Attributes:
        cotangents: The cotangent u of each of the tape's outputs, as a leaf tensor.
        state_grads: The gradients of the leaves of y.
        layer_output_grads: The gradient of the output of each deferred linear layer.
        layer_input_grads: The gradient of the input of each deferred linear layer.
        dependency_edges: The edge of each direct dependency's gradient, or None for a constant.
            The values are not retained, because they are as large as the parameters.
    """

    cotangents: list[Tensor]
    state_grads: list[Tensor]
    layer_output_grads: list[Tensor]
    layer_input_grads: list[Tensor]
    dependency_edges: Sequence[GradientEdge | None]


class VjpGraphs:
    """Computes the VJPs of a backward pass with `create_graph=True`, and retains their graphs.

    Args:
        evaluator: The evaluator that created the tapes.
        reserve_memory: Called once, as `reserve_memory(self, growth)`. It returns whether the
            memory budget allows `growth` times the size of the tapes in addition.

    Attributes:
        records: The VJPs of each tape, or None once they are discarded. A tape that ends one step
            and starts the next may have two.
    """

    def __init__(
        self, evaluator: EagerEvaluator, reserve_memory: Callable[[VjpGraphs, float], bool]
    ) -> None:
        self.evaluator = evaluator
        self.records: dict[EagerTape, list[_VjpRecord]] | None = defaultdict(list)
        self._reserve_memory: Callable[[VjpGraphs, float], bool] | None = reserve_memory

    def apply_vjp(self, tape: EagerTape, cotangent: StateVector) -> float:
        """Compute the same result as `Evaluator.apply_vjp`, and record its graph."""
        evaluator = self.evaluator
        if evaluator.may_have_hooks:
            tape.disable_deferral()
        node_count = len(tape.nodes)
        inputs = tape.get_inputs(None if evaluator.needs_parameter_grads else node_count)
        if self.records is None or not (tape.outputs and inputs):
            return evaluator.apply_vjp(tape, cotangent)
        cotangents = [u.requires_grad_() for u in tape.select_cotangents(cotangent.read())]
        create_graph = True
        results = evaluator.backprop(
            tape.outputs, cotangents, inputs + tape.get_layer_input_edges(), create_graph
        )
        evaluator.finish_vjp(tape, list(results), cotangent)

        # The order is: arguments, layer outputs, direct dependencies, layer inputs.
        grads = [x if x is not None and x.requires_grad else _CONSTANT_GRAD for x in results]
        input_count = len(inputs)
        state_grads = grads[: tape.argument_count]
        layer_output_grads = grads[tape.argument_count : node_count]
        edges = [
            None if x is _CONSTANT_GRAD else get_edge(x) for x in grads[node_count:input_count]
        ]
        layer_input_grads = grads[input_count:]
        self.records[tape].append(
            _VjpRecord(cotangents, state_grads, layer_output_grads, layer_input_grads, edges)
        )
        if self._reserve_memory is not None:
            reserve_memory = self._reserve_memory
            self._reserve_memory = None
            total_bytes = evaluator.measure_graph_bytes([*tape.outputs, *map(get_edge, grads)])
            vjp_growth = total_bytes / evaluator.get_tape_bytes([tape]) - 1
            # The tangents that a `SecondOrderPass` retains may be as large as the VJP graphs.
            if not reserve_memory(self, 2 * vjp_growth):
                self.records = None
        return 0.0


class SecondOrderPass:
    """Differentiates a recorded backward pass in one direction.

    The caller runs `apply_jvp` on all stages in forward order, then `finish_jvps`, then `apply_vjp`
    in reverse order. Each of the two passes runs in its own `Evaluator.backward_context`, and adds
    terms to the parameter gradients.

    Args:
        vjp_graphs: The recorded backward pass.
        directions: The tangent of each of the evaluator's `parameters`, or None for zero.
    """

    def __init__(self, vjp_graphs: VjpGraphs, directions: Sequence[Tensor | None]) -> None:
        assert vjp_graphs.records is not None
        self._evaluator = vjp_graphs.evaluator
        self._records = vjp_graphs.records
        pairs = zip(self._evaluator.parameter_dependencies, directions, strict=True)
        self._directions = {dependency: x for dependency, x in pairs if x is not None}
        # The second-derivative terms, which `apply_jvp` prepares and `apply_vjp` backpropagates.
        self._pending: dict[EagerTape, _SeededRoots] = {}

    def apply_jvp(self, tape: EagerTape, tangent: StateVector, out: StateVector) -> None:
        """Write the tangent of the tape's result to `out`, given the `tangent` of y."""
        evaluator = self._evaluator
        state_tangents = tangent.read()
        result_tangents = None
        for record in self._records.get(tape, ()):
            roots = []
            seeds = []
            for i, grad in enumerate(record.state_grads):
                if grad is not _CONSTANT_GRAD:
                    roots.append(grad)
                    seeds.append(state_tangents[i])
            layer_input_roots = None
            if self._directions:
                layer_input_roots = self._add_parameter_directions(tape, record, roots, seeds)
            if not roots:
                continue
            # The VJP of a layer multiplies by its weight, and the cotangent of that product is the
            # tangent of the layer's input.
            inputs = (*record.layer_input_grads, *record.cotangents)
            if self._should_stop_at_layers(tape, record):
                tangents, (roots, seeds) = self._backprop_to_layers(tape, roots, seeds, inputs)
            else:
                tangents = evaluator.backprop(tuple(roots), seeds, inputs)
            for extra_roots, extra_seeds in filter(
                None, (layer_input_roots, self._pending.get(tape))
            ):
                roots += extra_roots
                seeds += extra_seeds
            self._pending[tape] = (roots, seeds)
            if evaluator.needs_parameter_grads:
                for i, output_grad in enumerate(record.layer_output_grads):
                    input_tangent = tangents[i]
                    if input_tangent is not None and output_grad is not _CONSTANT_GRAD:
                        weight, _ = tape.dependencies.layers[i]
                        evaluator.accumulator.add_layer((weight, None), input_tangent, output_grad)
            result_tangents = tangents[len(record.layer_input_grads) :]
        if result_tangents:
            out.write(tape.scatter_to_leaves(result_tangents, len(state_tangents)))
        else:
            out.write([None] * len(state_tangents))

    def finish_jvps(self) -> None:
        """Release the records, so that each `apply_vjp` can free the graph of its stage."""
        del self._records

    def apply_vjp(self, tape: EagerTape, cotangent: StateVector) -> float:
        """Compute the result of `Evaluator.apply_vjp` plus the stage's second-derivative term."""
        evaluator = self._evaluator
        pending = self._pending.pop(tape, None)
        inputs = tape.get_inputs(None if evaluator.needs_parameter_grads else tape.argument_count)
        if not (pending and inputs):
            return evaluator.apply_vjp(tape, cotangent)
        pending_roots, pending_seeds = pending
        roots = (*pending_roots, *tape.outputs)
        seeds = pending_seeds + tape.select_cotangents(cotangent.read())
        grads = list(evaluator.backprop(roots, seeds, inputs))
        return evaluator.finish_vjp(tape, grads, cotangent)

    def _should_stop_at_layers(self, tape: EagerTape, record: _VjpRecord) -> bool:
        """Return whether to use `_backprop_to_layers`.

        It is faster if linear layers or convolutions dominate the cost of f, and the direct
        dependencies are small.
        """
        numel = sum(map(Tensor.numel, record.layer_output_grads))
        is_wide = bool(tape.convolution_nodes) or numel >= _MIN_WIDE_NUMEL
        # A hook on a convolution's result would run in both `apply_jvp` and `apply_vjp`.
        return (
            is_wide
            and not self._evaluator.may_have_hooks
            and all(
                x.dim() != 2 and x.numel() <= self._evaluator.layout.size
                for x in tape.dependencies.tensors
            )
        )

    def _backprop_to_layers(
        self, tape: EagerTape, roots: _Roots, seeds: list[Tensor], inputs: tuple[Tensor, ...]
    ) -> tuple[tuple[Tensor | None, ...], _SeededRoots]:
        """Backpropagate through the VJP's graph, up to f's layers, arguments and dependencies.

        `apply_vjp` resumes from there instead of traversing the VJP's graph again, which saves one
        matrix product per layer.

        Returns:
            The gradients of `inputs`, and the roots and cotangents from which to resume.
        """
        frontier = (*tape.get_inputs(), *(GradientEdge(node, 0) for node in tape.convolution_nodes))
        with ExitStack() as stack:
            # The engine captures a node's cotangent before this hook discards it.
            for node in (*tape.layer_nodes, *tape.convolution_nodes):
                stack.enter_context(node.register_prehook(lambda _: (None,)))
            grads = self._evaluator.backprop(tuple(roots), seeds, inputs + frontier)
        frontier_roots = []
        frontier_seeds = []
        for root, seed in zip(frontier, grads[len(inputs) :], strict=True):
            if seed is not None:
                frontier_roots.append(root)
                frontier_seeds.append(seed)
        return grads[: len(inputs)], (frontier_roots, frontier_seeds)

    def _add_parameter_directions(
        self, tape: EagerTape, record: _VjpRecord, roots: _Roots, seeds: list[Tensor]
    ) -> _SeededRoots:
        """Append the inner products of parameter gradients and directions to `roots` and `seeds`.

        A deferred layer has no weight gradient in the graph. With the input x, the output gradient
        g and the directions dW and db, its inner product is g . (x @ dW.T + db). This function
        differentiates that product with respect to g and x.

        Returns:
            The roots x and their cotangents. Only `apply_vjp` needs them: x is independent of u.
        """
        get_direction = self._directions.get
        run_routed = self._evaluator.run_routed
        dependencies = tape.dependencies
        # There are no edges if the recorded pass did not compute parameter gradients.
        for dependency, edge in zip(dependencies.direct, record.dependency_edges, strict=False):
            if edge is not None and (direction := get_direction(dependency)) is not None:
                roots.append(edge)
                seeds.append(direction)
        input_roots = []
        input_seeds = []
        layers = zip(tape.layer_nodes, dependencies.layers, record.layer_output_grads, strict=True)
        for node, layer, output_grad in layers:
            if output_grad is _CONSTANT_GRAD:
                continue
            weight_direction, bias_direction = map(get_direction, layer)
            if weight_direction is not None:
                x = node._saved_mat1
                dense_x = x.detach().to_dense()
                dense_grad = output_grad.detach().to_dense()
                roots.append(output_grad)
                seeds.append(run_routed(linear, dense_x, weight_direction, bias_direction))
                input_roots.append(x)
                input_seeds.append(run_routed(torch.mm, dense_grad, weight_direction))
            elif bias_direction is not None:
                roots.append(output_grad)
                seeds.append(bias_direction.expand_as(output_grad))
        return input_roots, input_seeds
