"""The first and second derivatives of a recorded solve, for batches of cotangents and tangents.

Here every tensor is plain, and has the dimension of replicas followed by the recording's batch
dimensions. Each of those broadcasts if its size is 1, and a gradient is summed over it then.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pnode._api.transforms.batch import BatchInput, BatchResult
from pnode._api.transforms.recording import Recording, Tile, select_tile
from pnode._api.transforms.substitution import UnplannedTensor
from pnode._autograd.second_order_runs import backprop_optional
from pnode._rhs.graph.hooks import stop_gradients_at

type Tensors = Sequence[Tensor | None]

# Replicas share the overhead of each operator. These limit their size, and their stored graphs.
_MAX_REPLICATED_ELEMENTS = 2**20
_MAX_REPLICATED_BYTES = 2**28
_MIN_REPLICAS_PER_SOLVE = 8  # If fewer fit, the kernels dominate and a loop is as fast.


class Kind(Enum):
    """A quantity to compute for a solve S(x) with Jacobian J."""

    VALUE = auto()  # S(x)
    VJP = auto()  # J^T u
    JVP = auto()  # J v
    HVP = auto()  # The gradient of <J^T u, v> + <S(x), w> with respect to x and u.


# The fewest replicas for which one solve under `vmap` is faster than a loop. A VJP in a loop needs
# no solve, since it reverses the recorded one.
_MIN_REPLICA_COUNTS = {Kind.VJP: 8, Kind.JVP: 3, Kind.HVP: 3}


class Operands(NamedTuple):
    """The tensors in the definitions of `Kind`. None stands for zero.

    Attributes:
        x: One for each input of the recording. Only its shape is used, as that of its gradient.
        u: A cotangent for each output.
        v: A tangent for each input.
        w: A second cotangent for each output.
    """

    x: Tensors
    u: Tensors
    v: Tensors
    w: Tensors

    def flatten(self) -> list[Tensor | None]:
        """Return all tensors. A *slot* is an index into this list."""
        return [*self.x, *self.u, *self.v, *self.w]

    @staticmethod
    def unflatten(tensors: Tensors, input_count: int) -> Operands:
        """Invert `flatten`."""
        half = len(tensors) // 2
        x = tensors[:input_count]
        u = tensors[input_count:half]
        return Operands(x, u, tensors[half : half + input_count], tensors[half + input_count :])


def compute_derivative(
    recording: Recording, kind: Kind, slots: Sequence[int], operands: Operands, replica_count: int
) -> list[Tensor]:
    """Return the tangents of all outputs for a JVP, and otherwise the gradients of `slots`.

    Raises:
        NotImplementedError: f reads a transformed tensor that it did not read in the first solve.
    """
    compute = partial(_compute_in_chunks, recording, kind, slots, operands, replica_count)
    chunk_size = _select_chunk_size(recording, kind, slots, operands, replica_count)
    try:
        if chunk_size > 1:
            try:
                return compute(chunk_size)
            except Exception:  # The loop raises it again, unless vmap cannot run f.
                recording.can_replicate = False
        return compute(1)
    except UnplannedTensor as unplanned:
        raise NotImplementedError(
            "To compute a derivative, f read a transformed tensor of shape "
            f"{tuple(unplanned.tensor.shape)} that it did not read in the solve itself. Store that "
            "tensor in a closure variable or an attribute of f."
        ) from None


def _select_chunk_size(
    recording: Recording, kind: Kind, slots: Sequence[int], operands: Operands, replica_count: int
) -> int:
    """Return the number of replicas to solve together."""
    if not recording.can_replicate or replica_count < _MIN_REPLICA_COUNTS[kind]:
        return 1
    inputs = [operands.x[slot] if slot in slots else v for slot, v in enumerate(operands.v)]
    if any(x is not None and len(x) > 1 for x in inputs[len(recording.values) :]):
        return 1  # A plain input is not substituted, so the replicas would share its gradient.
    tensors = [*(x[0] for x in inputs if x is not None and len(x) > 1), *recording.result.outputs]
    max_count = min(
        _MAX_REPLICATED_ELEMENTS // max(sum(map(Tensor.numel, tensors)), 1),
        _MAX_REPLICATED_BYTES // max(recording.result.stats.peak_bytes, 1),
    )
    return min(max_count, replica_count) if max_count >= _MIN_REPLICAS_PER_SOLVE else 1


def _compute_in_chunks(
    recording: Recording,
    kind: Kind,
    slots: Sequence[int],
    operands: Operands,
    replica_count: int,
    chunk_size: int,
) -> list[Tensor]:
    tensors = operands.flatten()
    if kind is Kind.JVP:
        totals = [x.new_zeros((replica_count, *x.shape)) for x in recording.result.outputs]
    else:
        totals = [x.new_zeros(x.shape) for slot in slots if (x := tensors[slot]) is not None]
    for start in range(0, replica_count, chunk_size):
        replicas = slice(start, min(start + chunk_size, replica_count))
        for tile in recording.tiles:
            index = (replicas, *tile.index)
            parts = [None if x is None else select_tile(x, index) for x in tensors]
            tile_operands = Operands.unflatten(parts, len(operands.x))
            count = replicas.stop - start
            if kind is Kind.JVP:
                terms = _compute_tangents(recording, tile, tile_operands.v, count)
            else:
                terms = _compute_gradients(recording, tile, slots, tile_operands, count)
            for total, term in zip(totals, terms, strict=True):
                if term is not None:
                    part = select_tile(total, index)
                    part += term.sum_to_size(part.shape)
    return totals


def _get_batch_shape(tile: Tile, *tensors: Tensor | None) -> tuple[int, ...]:
    """Return the broadcast batch shape of `tensors`."""
    dim_count = 1 + len(tile.index)
    shapes = [x.shape[:dim_count] for x in tensors if x is not None]
    return tuple(max(sizes) for sizes in zip((1,) * dim_count, *shapes, strict=True))


def _compute_tangents(
    recording: Recording, tile: Tile, tangents: Tensors, replica_count: int
) -> Tensors:
    """Solve a tile in forward mode. `torch.func.jvp` has entered the dual level."""
    tangents = tangents[: len(recording.values)]  # A plain input has no tangent.
    inputs = recording.make_inputs(tile.index, [_get_batch_shape(tile, v) for v in tangents])
    with torch.no_grad(), forward_ad._set_fwd_grad_enabled(mode=True):
        for index, (x, tangent) in enumerate(zip(inputs, tangents, strict=True)):
            if tangent is not None:
                dual = forward_ad.make_dual(x.tensor.clone(), _match_input(tangent, x).clone())
                inputs[index] = x._replace(tensor=dual)
        with recording.repeat_tile(tile, inputs, replica_count) as result:
            return [forward_ad.unpack_dual(output).tangent for output in result.outputs]


def _match_input(tangent: Tensor, x: BatchInput) -> Tensor:
    return tangent.expand(x.get_full_shape()).reshape(x.tensor.shape)


def _compute_gradients(
    recording: Recording, tile: Tile, slots: Sequence[int], operands: Operands, replica_count: int
) -> Tensors:
    """Reverse the recorded solve of a tile if its graph suffices, and otherwise a new one."""
    # The batch shape that each input needs, if it must require a gradient.
    shapes = {
        slot: _get_batch_shape(tile, operands.x[slot] if slot in slots else None, operands.v[slot])
        for slot in range(len(recording.values))
        if slot in slots or operands.v[slot] is not None
    }
    inputs = tile.inputs
    result: Tile | BatchResult = tile
    is_sufficient = all(
        inputs[slot].tensor.requires_grad
        and all(map(int.__ge__, inputs[slot].batch_shape, shape, strict=True))
        for slot, shape in shapes.items()
    )
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(forward_ad._set_fwd_grad_enabled(mode=False))
        if not (replica_count == 1 and tile.has_graph and is_sufficient):
            shared_shape = _get_batch_shape(tile)
            min_shapes = [shapes.get(slot, shared_shape) for slot in range(len(inputs))]
            inputs = recording.make_inputs(tile.index, min_shapes)
            for slot in shapes:
                inputs[slot].tensor.requires_grad_()
            result = stack.enter_context(recording.repeat_tile(tile, inputs, replica_count))
        stack.enter_context(result.substitution.activate())
        stack.enter_context(stop_gradients_at(recording.untransformed_inputs))
        inputs = inputs + [
            BatchInput(x, _get_batch_shape(tile)) for x in recording.untransformed_inputs
        ]
        return _backprop_operands(inputs, result.outputs, slots, operands)


def _backprop_operands(
    inputs: list[BatchInput], outputs: list[Tensor], slots: Sequence[int], operands: Operands
) -> Tensors:
    """Return a VJP, or an HVP if there is a tangent."""

    def expand_cotangents(cotangents: Tensors) -> list[Tensor | None]:
        pairs = zip(cotangents, outputs, strict=True)
        return [None if x is None else x.expand(output.shape) for x, output in pairs]

    u = [
        None if x is None else x.detach().requires_grad_(slot in slots)
        for slot, x in enumerate(operands.u, start=len(inputs))
    ]
    leaves = [*(x.tensor for x in inputs), *u]
    roots: Tensors = outputs
    cotangents = expand_cotangents(u)
    directed = [(x, v) for x, v in zip(inputs, operands.v, strict=True) if v is not None]
    if directed:
        directed_leaves = [x.tensor for x, _ in directed]
        first = backprop_optional(outputs, cotangents, directed_leaves, create_graph=True)
        roots = [*first, *outputs]
        cotangents = [*(_match_input(v, x) for x, v in directed), *expand_cotangents(operands.w)]
    grads = backprop_optional(
        roots, cotangents, [leaves[slot] for slot in slots], create_graph=False
    )
    return [
        grad
        if grad is None or slot >= len(inputs)
        else grad.to_dense().reshape(inputs[slot].get_full_shape())
        for slot, grad in zip(slots, grads, strict=True)
    ]
