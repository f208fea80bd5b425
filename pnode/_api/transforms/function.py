"""The `autograd.Function` of a transformed solve and of its derivatives.

Each rule applies the same function to another `Operation`. PyTorch removes one transform for each
rule, and calls `forward` with plain tensors when none is left.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from pnode._api.transforms.derivatives import Kind, Operands, Tensors, compute_derivative
from pnode._api.transforms.recording import Recording
from pnode._autograd.batched_cotangents import is_legacy_vmap_active, map_legacy_backward


class LeadingDim(NamedTuple):
    """A dimension that a `vmap` has added. If it batches no input, its samples are replicas."""

    size: int
    has_replicas: bool


@dataclass(frozen=True)
class Operation:
    """A quantity of a recorded solve.

    Attributes:
        recording: The solve.
        kind: The quantity.
        slots: For a VJP or an HVP, the operands whose gradients are the results.
        dims: The leading dimensions of every result. An operand has size 1 in those that it shares.
    """

    recording: Recording
    kind: Kind = Kind.VALUE
    slots: tuple[int, ...] = ()
    dims: tuple[LeadingDim, ...] = ()

    def unflatten(self, tensors: Tensors) -> Operands:
        """Return the operands that `Operands.flatten` has turned into `tensors`."""
        input_count = len(self.recording.values) + len(self.recording.untransformed_inputs)
        return Operands.unflatten(tensors, input_count)

    def apply(
        self,
        kind: Kind,
        x: Tensors,
        *,
        u: Tensors = (),
        v: Tensors = (),
        w: Tensors = (),
        slots: Sequence[int] = (),
    ) -> tuple[Tensor, ...]:
        """Compute a quantity of the same solve under the active transforms."""
        if kind in (Kind.VJP, Kind.HVP) and not slots:
            return ()
        zeros = [None] * len(self.recording.result.outputs)
        operands = Operands(x, u or zeros, v or [None] * len(x), w or zeros)
        operation = replace(self, kind=kind, slots=tuple(slots))
        return TransformedSolve.apply(operation, *operands.flatten())

    def evaluate(self, tensors: Tensors) -> list[Tensor]:
        """Return the results for plain operands."""
        if self.kind is Kind.VALUE:
            return [output.detach() for output in self.recording.result.outputs]
        replica_dims = tuple(i for i, dim in enumerate(self.dims) if dim.has_replicas)
        replica_shape = tuple(self.dims[i].size for i in replica_dims)
        front_dims = tuple(range(len(replica_dims)))

        def merge_replica_dims(tensor: Tensor) -> Tensor:
            tensor = tensor.movedim(replica_dims, front_dims)
            sample_shape = tensor.shape[len(front_dims) :]
            if any(size != 1 for size in tensor.shape[: len(front_dims)]):
                tensor = tensor.expand((*replica_shape, *sample_shape))
            return tensor.reshape((math.prod(tensor.shape[: len(front_dims)]), *sample_shape))

        def split_replica_dim(tensor: Tensor) -> Tensor:
            shape = (1,) * len(front_dims) if len(tensor) == 1 else replica_shape
            return tensor.view((*shape, *tensor.shape[1:])).movedim(front_dims, replica_dims)

        operands = self.unflatten([None if x is None else merge_replica_dims(x) for x in tensors])
        results = compute_derivative(
            self.recording, self.kind, self.slots, operands, math.prod(replica_shape)
        )
        results = list(map(split_replica_dim, results))
        for index, slot in enumerate(self.slots):
            operand = tensors[slot]
            assert operand is not None
            results[index] = results[index].sum_to_size(operand.shape)
        return [result.detach() for result in results]


class TransformedSolve(torch.autograd.Function):
    """Maps an `Operation` and its flattened `Operands` to its results."""

    @staticmethod
    def forward(operation: Operation, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        """Evaluate the operation."""
        return tuple(operation.evaluate(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        """Save the operation and its operands."""
        ctx.operation, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(value=False)

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[int | None, ...], operation: Operation, *tensors: Tensor | None
    ) -> tuple[tuple[Tensor, ...], int]:
        """Add a leading dimension to all operands and results."""
        operands: list[Tensor | None] = []
        for slot, (tensor, dim) in enumerate(zip(tensors, in_dims[1:], strict=True)):
            if tensor is not None:
                tensor = tensor.unsqueeze(0) if dim is None else tensor.movedim(dim, 0)
                if slot in operation.slots:  # Each sample has its own gradient.
                    tensor = tensor.expand(info.batch_size, *tensor.shape[1:])
            operands.append(tensor)
        has_replicas = all(dim is None for dim in in_dims[1 : 1 + len(operation.recording.values)])
        dims = (LeadingDim(info.batch_size, has_replicas), *operation.dims)
        return TransformedSolve.apply(replace(operation, dims=dims), *operands), 0

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        """Return the gradients of the operands."""
        operation: Operation = ctx.operation
        needs_grad = ctx.needs_input_grad[1:]
        compute_grads = partial(_compute_grads, operation, ctx.saved_tensors, needs_grad)
        if is_legacy_vmap_active():
            grads = map_legacy_backward(compute_grads, cotangents)
        else:
            grads = compute_grads(cotangents)
        may_run_again = torch._C._autograd._get_current_graph_task_keep_graph()
        if operation.kind is Kind.VALUE and not (may_run_again or torch.is_grad_enabled()):
            operation.recording.release_graphs()
        return None, *grads

    @staticmethod
    def jvp(
        ctx: Any, operation_tangent: None, *tangents: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        """Return the tangents of the results."""
        operation: Operation = ctx.operation
        x, u, _, _ = operation.unflatten(ctx.saved_tensors)
        x_tangents, u_tangents, v_tangents, _ = operation.unflatten(tangents)
        has_x_tangent = any(tangent is not None for tangent in x_tangents)
        if operation.kind is Kind.HVP:
            _raise_third_order_error()
        if operation.kind is Kind.VJP:
            if not has_x_tangent:
                return operation.apply(Kind.VJP, x, u=u_tangents, slots=operation.slots)
            # The Hessian is symmetric, so its JVP is its VJP.
            return operation.apply(
                Kind.HVP, x, u=u, v=x_tangents, w=u_tangents, slots=operation.slots
            )
        if operation.kind is Kind.JVP and has_x_tangent:
            raise NotImplementedError(
                "A solve has no forward-mode derivative of a forward-mode derivative. Use "
                "torch.func.hessian, or make one of the two transforms jacrev, vjp or grad."
            )
        v = x_tangents if operation.kind is Kind.VALUE else v_tangents
        results = operation.apply(Kind.JVP, x, v=v)
        return tuple(x if x.is_floating_point() or x.is_complex() else None for x in results)


def _compute_grads(
    operation: Operation, tensors: Tensors, needs_grad: Sequence[bool], cotangents: Tensors
) -> Tensors:
    """Return the gradient of each operand of `operation`."""
    grads: list[Tensor | None] = [None] * len(tensors)
    if all(cotangent is None for cotangent in cotangents):
        return grads
    if operation.kind is Kind.HVP:
        _raise_third_order_error()
    x, u, v, _ = operation.unflatten(tensors)
    x_slots = [slot for slot in sorted(operation.recording.used_indices) if needs_grad[slot]]

    def add_grads(kind: Kind, slots: list[int], first_slot: int = 0, **operands: Tensors) -> None:
        for slot, grad in zip(
            slots, operation.apply(kind, x, slots=slots, **operands), strict=True
        ):
            grads[first_slot + slot] = grad

    v_start = len(x) + len(u)
    if operation.kind is Kind.VALUE:
        add_grads(Kind.VJP, x_slots, u=cotangents)
    elif operation.kind is Kind.VJP:
        directions = dict(zip(operation.slots, cotangents, strict=True))
        u_slots = [slot for slot in range(len(x), v_start) if needs_grad[slot]]
        add_grads(Kind.HVP, x_slots + u_slots, u=u, v=[*map(directions.get, range(len(x)))])
    else:
        add_grads(Kind.HVP, x_slots, u=cotangents, v=v)
        # The gradient of a tangent has the tangent's batch shape, which may differ from that of x.
        v_slots = [slot for slot in range(len(x)) if needs_grad[v_start + slot]]
        x = [_broadcast_like(x[slot], v[slot]) for slot in range(len(x))]
        add_grads(Kind.VJP, v_slots, v_start, u=cotangents)
    return grads


def _broadcast_like(tensor: Tensor | None, other: Tensor | None) -> Tensor | None:
    if tensor is None or other is None:
        return tensor
    return tensor.expand(torch.broadcast_shapes(tensor.shape, other.shape))


def _raise_third_order_error() -> NoReturn:
    raise NotImplementedError(
        "pnode has no third derivatives. Nest at most two of grad, vjp, jvp, jacrev and jacfwd "
        "around a solve, where hessian counts as two, and detach the result."
    )
