"""The first solve under a transform, and its repetitions for derivatives.

The batch has a first dimension of *replicas*, which are copies of the same problem for different
cotangents or tangents. Its other dimensions are those of the `vmap` calls that batch an input. It
is solved in *tiles*: one for all samples, or one for each.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pnode._api.transforms.batch import BatchDim, BatchInput, BatchResult, SolveCall
from pnode._api.transforms.dependencies import find_dependencies
from pnode._api.transforms.substitution import Substitution, UnplannedTensor, list_tensors
from pnode._autograd.wrappers import NO_GRAD_LEVEL, UnwrappedTensor, is_wrapped
from pnode._core.layout import StateLayout
from pnode._core.results import SolverError, warn_user
from pnode._rhs.captures.side_effects import SideEffectState, Snapshot
from pnode._rhs.captures.values import CapturedValues
from pnode._rhs.captures.versions import get_autocast_state

# A repeated solve may differ from the first by this power of the machine epsilon.
_REPETITION_TOLERANCE_EXPONENT = 1 / 3


@dataclass
class Tile:
    """A part of the batch that one solve covers.

    Attributes:
        index: Its slice of each dimension after that of the replicas.
        snapshot: f's random generators and buffers at the start of the first solve.
        inputs: The replacements of the transformed tensors in the first solve.
        substitution: The context that makes f read `inputs`.
        outputs: The results of the first solve.
        used_indices: The inputs of the recording that the graph of `outputs` has reached.
        has_graph: Whether `outputs` still have their graph.
    """

    index: tuple[slice, ...]
    snapshot: Snapshot
    inputs: list[BatchInput]
    substitution: Substitution
    outputs: list[Tensor]
    used_indices: set[int] = field(default_factory=set)
    has_graph: bool = True


def select_tile(tensor: Tensor, index: Sequence[slice]) -> Tensor:
    """Index the leading dimensions of `tensor`, except those that broadcast."""
    pairs = zip(index, tensor.shape, strict=False)
    return tensor[tuple(slice(None) if size == 1 else part for part, size in pairs)]


class Recording:
    """Runs a solve with no transform active, and keeps what its derivatives need.

    Its inputs are the transformed tensors of `call`, followed by `untransformed_inputs`.

    Args:
        call: The call of `solve`.
        unwrapped: The result of `unwrap_tensor` for each of `call.tensors`.
        dims: The dimensions of the batch after that of the replicas, by their levels.
        captures: The values that the user's functions capture.

    Attributes:
        values: The value of each transformed tensor, with all dimensions of the batch.
        untransformed_inputs: The other tensors on which the graph of the outputs depends.
        tiles: The parts of the batch.
        result: The outputs of the whole batch, without a graph or a dimension of replicas.
        used_indices: The inputs on which the graph of any tile depends.
        can_replicate: Whether a tile may be solved for several replicas together.
    """

    def __init__(
        self,
        call: SolveCall,
        unwrapped: Sequence[UnwrappedTensor],
        dims: dict[int, BatchDim],
        captures: CapturedValues,
    ) -> None:
        self.call = call
        self.values = [x.align_levels(list(dims)).detach().unsqueeze(0) for x in unwrapped]
        self.untransformed_inputs: list[Tensor] = []
        self.tiles: list[Tile] = []
        self._dims = list(dims.values())
        self._grad_enabled = torch.is_grad_enabled()
        self._needs_grad = [self._grad_enabled and x.grad_level != NO_GRAD_LEVEL for x in unwrapped]
        # A `grad` inside a `vmap` needs the gradient of each sample, even for a shared tensor.
        self._initial_shapes = [
            (1, *(dim.size if level < x.grad_level else 1 for level, dim in dims.items()))
            for x in unwrapped
        ]
        self._setting_indices = call.find_settings()
        self.can_replicate = call.can_vectorize() and not any(
            unwrapped[index].vmap_levels or math.prod(self._initial_shapes[index]) > 1
            for index in self._setting_indices
        )

        known_tensors = [*captures.tensors.values(), *list_tensors(call.arguments)]
        self._candidates = [tensor for tensor in known_tensors if not is_wrapped(tensor)]
        buffers = [x.tensor for x in unwrapped if x.grad_level == NO_GRAD_LEVEL]
        devices = {x.device for x in known_tensors if x.is_cuda}
        self._side_effects = SideEffectState(
            [
                torch.default_generator,
                *(torch.cuda.default_generators[device.index] for device in devices),
                *captures.generators,
                *captures.rng_adapters.values(),
            ],
            [*(x for x in captures.tensors.values() if not is_wrapped(x)), *buffers],
            state_size=0,
            is_observable=False,
            has_unversioned_writes=any("running_" in path for path in captures.tensors),
        )
        initial_snapshot = self._side_effects.take_snapshot()
        try:
            self.result = self._record_batch(initial_snapshot)
        except UnplannedTensor:
            call.environment.undo_stored_tensors()
            self._side_effects.restore(initial_snapshot, exact=True)
            raise

        self._side_effects.end_forward_pass()
        self._is_random = self._side_effects.has_consumed_random_numbers()
        self.can_replicate &= not self._is_random
        self.used_indices = set().union(*(tile.used_indices for tile in self.tiles))
        self._layout, _ = StateLayout.from_state(self.result.make_solution(self.result.outputs).ys)
        self._autocast_state = get_autocast_state(self._layout)
        self._candidates = self.untransformed_inputs
        call.environment.end_recording([*call.tensors, *self.untransformed_inputs])

    def _record_batch(self, initial_snapshot: Snapshot) -> BatchResult:
        """Solve for all samples together if that works, and otherwise in a loop."""
        sample_count = math.prod(dim.size for dim in self._dims)
        if sample_count == 0:
            raise ValueError("vmap got a batch of size 0, but a solve needs at least one sample.")
        failure = None
        if self.can_replicate and sample_count > 1:
            try:
                index = tuple(slice(0, dim.size) for dim in self._dims)
                return self._stack_results([self._record_tile(index, initial_snapshot)])
            except Exception as error:  # The loop raises it again, unless the batch caused it.
                failure = str(error).strip().partition("\n")[0]
                self.can_replicate = False
                self.call.environment.undo_stored_tensors()
                self._side_effects.restore(initial_snapshot, exact=True)
        result = self._stack_results(list(self._record_samples()))
        if failure is not None:
            warn_user(f"vmap solved its {sample_count} samples in a loop, since: {failure}")
        return result

    def _record_samples(self) -> Iterator[BatchResult]:
        """Solve for each sample, with the random numbers that the `vmap` calls ask for."""
        generator_states: dict[tuple[int, ...], list[bytes]] = {}
        for index in itertools.product(*(range(dim.size) for dim in self._dims)):
            snapshot = self._side_effects.take_snapshot(exact=True)
            pairs = zip(index, self._dims, strict=True)
            key = tuple(i for i, dim in pairs if dim.randomness != "same")
            snapshot = snapshot._replace(
                generators=generator_states.setdefault(key, snapshot.generators)
            )
            self._side_effects.restore(snapshot)
            self.call.environment.undo_stored_tensors()
            try:
                result = self._record_tile(tuple(slice(i, i + 1) for i in index), snapshot)
            except Exception as error:
                if index:
                    error.add_note(f"pnode was solving the sample at index {index} of vmap.")
                raise
            if (
                any(dim.randomness == "error" for dim in self._dims)
                and self._side_effects.take_snapshot().generators != snapshot.generators
            ):
                raise RuntimeError(
                    'The solve draws random numbers, but vmap has randomness="error". Pass '
                    'randomness="different" or randomness="same" to vmap.'
                )
            yield result

    def _record_tile(self, index: tuple[slice, ...], snapshot: Snapshot) -> BatchResult:
        """Run the first solve of a tile, and append it to `tiles`."""
        tile_shape = (1, *(part.stop - part.start for part in index))
        shapes = [tuple(map(min, shape, tile_shape, strict=True)) for shape in self._initial_shapes]
        inputs = self.make_inputs(index, shapes)
        for x, needs_grad in zip(inputs, self._needs_grad, strict=True):
            x.tensor.requires_grad_(needs_grad)
        result, dependencies = self._solve(index, inputs, replica_count=1)
        known_ids = {id(x.tensor) for x in inputs} | set(map(id, self.untransformed_inputs))
        self.untransformed_inputs += [x for x in dependencies if id(x) not in known_ids]
        used_indices = self._get_used_indices(inputs, dependencies)
        self.tiles.append(
            Tile(index, snapshot, inputs, result.substitution, result.outputs, used_indices)
        )
        return result

    def _stack_results(self, results: list[BatchResult]) -> BatchResult:
        """Combine the results of the tiles."""
        first = results[0]
        shapes = [output.shape for output in first.outputs]
        for result in results[1:]:
            has_same_structure = (result.tree, result.values) == (first.tree, first.values)
            if not has_same_structure or [output.shape for output in result.outputs] != shapes:
                raise NotImplementedError(
                    "vmap needs results of one shape, but the events of the samples leave "
                    "different numbers of outputs, or occur in only some of them. Use "
                    "t=[t0, math.inf], or solve(..., batched=True) without vmap."
                )
            first.stats.add_work(result.stats, steps=True)
        batch_shape = [dim.size for dim in self._dims]
        outputs = []
        for shape, *parts in zip(shapes, *(result.outputs for result in results), strict=True):
            stack = torch.cat([part.detach() for part in parts])
            outputs.append(stack.view((*batch_shape, *shape[1 + len(batch_shape) :])))
        return first._replace(outputs=outputs)

    def make_inputs(
        self, index: Sequence[slice], min_shapes: Sequence[Sequence[int]]
    ) -> list[BatchInput]:
        """Return new leaves for a tile, whose batch shapes are at least `min_shapes`."""
        inputs = []
        for value, min_shape in zip(self.values, min_shapes, strict=True):
            tensor = select_tile(value, (slice(None), *index))
            shape = (
                *map(max, min_shape, tensor.shape, strict=False),
                *tensor.shape[len(min_shape) :],
            )
            if shape != tensor.shape:
                tensor = tensor.expand(shape).contiguous()
            inputs.append(BatchInput.from_full_tensor(tensor, len(min_shape)))
        return inputs

    def _solve(
        self, index: Sequence[slice], inputs: list[BatchInput], replica_count: int
    ) -> tuple[BatchResult, list[Tensor]]:
        """Return the result of a tile, and the tensors on which its graph depends."""
        dims = [BatchDim(replica_count, "same")]
        pairs = zip(self._dims, index, strict=True)
        dims += [dim._replace(size=part.stop - part.start) for dim, part in pairs]
        first_node = torch.autograd._get_sequence_nr()
        if all(dim.size == 1 for dim in dims):
            result = self.call.solve_sample(inputs, len(dims))
        elif any(inputs[index].get_batch_dims() for index in self._setting_indices):
            raise NotImplementedError(
                "Under vmap, a mass, a time or a Signal that all samples share cannot have a "
                "tangent for each sample. Use reverse mode, or give that tensor a batch dimension."
            )
        else:
            has_equal_samples = all(dim.size == 1 for dim in dims[1:])
            result = self.call.solve_together(inputs, dims, has_equal_samples=has_equal_samples)
        internal_nodes = range(first_node, torch.autograd._get_sequence_nr())
        return result, find_dependencies(result.outputs, self._candidates, internal_nodes)

    def _get_used_indices(self, inputs: list[BatchInput], dependencies: list[Tensor]) -> set[int]:
        used_ids = set(map(id, dependencies))
        tensors = [*(x.tensor for x in inputs), *self.untransformed_inputs]
        return {index for index, tensor in enumerate(tensors) if id(tensor) in used_ids}

    @contextmanager
    def repeat_tile(
        self, tile: Tile, inputs: list[BatchInput], replica_count: int
    ) -> Iterator[BatchResult]:
        """Solve a tile again with f in its initial state, and provide the result.

        Raises:
            SolverError: f is not the function that it was in the first solve.
        """
        side_effects = self._side_effects
        with side_effects.recomputation_context():
            snapshot = tile.snapshot
            if not self._is_random:  # Another thread may be using a generator.
                snapshot = snapshot._replace(generators=side_effects.take_snapshot().generators)
            side_effects.restore(snapshot)
            with ExitStack() as stack:
                if self._autocast_state != get_autocast_state(self._layout):
                    for state in self._autocast_state:
                        stack.enter_context(torch.autocast(*state))
                result, dependencies = self._solve(tile.index, inputs, replica_count)
            try:
                # Tangents can change the steps, but are computed before anything else changes f.
                if (
                    torch.is_grad_enabled()
                    or self._is_random
                    or self.call.environment.has_stored_tensors
                ):
                    self._check_repetition(tile, inputs, result.outputs, dependencies)
                yield result
            finally:
                self.result.stats.add_work(result.stats)

    def _check_repetition(
        self,
        tile: Tile,
        inputs: list[BatchInput],
        outputs: list[Tensor],
        dependencies: list[Tensor],
    ) -> None:
        missing = tile.used_indices - self._get_used_indices(inputs, dependencies)
        tensors = [*(x.tensor for x in inputs), *self.untransformed_inputs]
        is_complete = not (
            torch.is_grad_enabled() and any(tensors[i].requires_grad for i in missing)
        )
        tolerance = self._layout.eps**_REPETITION_TOLERANCE_EXPONENT
        if not (
            is_complete
            and len(outputs) == len(tile.outputs)
            and all(
                _are_close(actual.detach(), expected.detach(), tolerance)
                for actual, expected in zip(outputs, tile.outputs, strict=True)
            )
        ):
            raise SolverError(
                "Repeating the solve for a torch.func derivative gave a different result, or did "
                "not use the same tensors. f must not change between the passes, and must reach "
                "the transformed tensors through closure variables, attributes or containers."
            )

    def release_graphs(self) -> None:
        """Free the trajectories. Any later derivative repeats the solve."""
        for tile in self.tiles:
            tile.outputs = [output.detach() for output in tile.outputs]
            tile.has_graph = False


def _are_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Return whether each replica in `actual` is near `expected`, relative to its largest entry."""
    if actual.shape[1:] != expected.shape[1:]:
        return False
    if not (expected.numel() and (expected.is_floating_point() or expected.is_complex())):
        return True
    max_error = tolerance * expected.abs().nan_to_num(posinf=0.0).max().item()
    return bool(torch.isclose(actual, expected, rtol=0, atol=max_error, equal_nan=True).all())
