"""The reduction of the gradients of replicated parameters at the end of a backward pass."""

import weakref
from collections.abc import Iterable
from itertools import count
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakTensorKeyDictionary

from pnode._core.mpi.communicator import CollectiveTag, MpiCommunicator

_OPERATION = "reducing the gradients of replicated modules"
_MAX_BUCKET_SIZE = 2**22  # Elements in one reduction. A larger parameter is a bucket by itself.


class _Registration(NamedTuple):
    """How a reducer handles one parameter.

    Attributes:
        parameter_id: Identifies the parameter across the ranks.
        divisor: The number of ranks for a mean, or 1 for a sum.
    """

    parameter_id: int
    divisor: int


class _GradientSnapshot(NamedTuple):
    """A parameter, with a copy of its gradient from before the current backward pass."""

    parameter: Tensor
    grad: Tensor | None
    divisor: int

    def compute_increment(self) -> Tensor | None:
        """Return what the backward pass has added to the gradient, or None if it is unchanged."""
        current = self.parameter.grad
        if current is None or self.grad is None:
            return current
        current = current.to_dense()
        previous = self.grad.to_dense()
        # Subtracting would turn an unchanged infinite gradient into NaN.
        if torch.allclose(current, previous, rtol=0, atol=0, equal_nan=True):
            return None
        return current - previous


class GradientReducer:
    """Reduces the gradients of the replicated parameters of one communicator.

    Only the increment that a backward pass adds to `.grad` is reduced, so that gradients can
    accumulate over several passes. Each parameter has a permanent id, because the ranks
    garbage-collect discarded parameters at different times.

    Attributes:
        creation_index: Orders the reducers in the same way on all ranks.
    """

    _creation_indices = count()
    _instances: ClassVar[weakref.WeakSet[GradientReducer]] = weakref.WeakSet()

    def __init__(self, communicator: MpiCommunicator) -> None:
        self.creation_index = next(self._creation_indices)
        self._communicator = communicator
        self._registrations = WeakTensorKeyDictionary()  # Maps a parameter to its _Registration.
        self._id_count = 0
        self._hook_handles: list[RemovableHandle] = []
        # The reducers that share a parameter with this one. Each reduces the previous one's result.
        self._linked_reducers = {self}
        self._instances.add(self)
        communicator.finalizers.append(self._close)

    @staticmethod
    def get(communicator: MpiCommunicator) -> GradientReducer:
        """Return the reducer of `communicator`, which is created on first use."""
        return communicator.get_cached(GradientReducer, lambda: GradientReducer(communicator))

    @classmethod
    def is_registered(cls, parameter: Tensor) -> bool:
        """Return whether any reducer handles `parameter`."""
        return bool(cls._find_reducers(parameter))

    @classmethod
    def _find_reducers(cls, parameter: Tensor) -> list[GradientReducer]:
        return [reducer for reducer in cls._instances if parameter in reducer._registrations]

    def register_parameters(self, parameters: Iterable[Tensor], *, average: bool) -> None:
        """Reduce the gradients of `parameters` after each backward pass.

        Args:
            parameters: The parameters, in the same order on all ranks. Registering one again
                replaces its earlier registration.
            average: Whether to divide the sum by the number of ranks.
        """
        divisor = self._communicator.size if average else 1
        for parameter in parameters:
            if not (parameter.is_floating_point() or parameter.is_complex()):
                continue
            for other in self._find_reducers(parameter):
                self._linked_reducers.add(other)
                other._linked_reducers.add(self)
            if parameter not in self._registrations:
                self._register_hooks(parameter)
            self._registrations[parameter] = _Registration(self._id_count, divisor)
            self._id_count += 1

    def _register_hooks(self, parameter: Tensor) -> None:
        # A frozen parameter may be unfrozen later, but accepts hooks only while it requires grad.
        requires_grad = parameter.requires_grad
        parameter.requires_grad_()
        self._hook_handles += [
            parameter.register_hook(self._snapshot_gradients),
            parameter.register_post_accumulate_grad_hook(self.schedule_reduction),
        ]
        parameter.requires_grad_(requires_grad)

    def _close(self) -> None:
        self._instances.discard(self)
        for other in list(self._linked_reducers):
            other._linked_reducers.discard(self)
        for handle in self._hook_handles:
            handle.remove()

    def _snapshot_gradients(self, *hook_arguments: object) -> None:
        """Copy all gradients, once per backward pass, before the pass accumulates into any."""
        backward_pass = _BackwardPass.get_current()
        if self in backward_pass.snapshots:
            return
        snapshots = {}
        for parameter, (parameter_id, divisor) in self._registrations.items():
            grad = None if parameter.grad is None else parameter.grad.clone()
            snapshots[parameter_id] = _GradientSnapshot(parameter, grad, divisor)
        backward_pass.snapshots[self] = snapshots

    def schedule_reduction(self, *hook_arguments: object) -> None:
        """Reduce when the running backward pass ends, since it may add a gradient on some rank."""
        if self._id_count == 0:
            return
        for reducer in self._linked_reducers:
            reducer._snapshot_gradients()
            _BackwardPass.get_current().scheduled_reducers.add(reducer)

    def reduce_gradients(self, snapshots: dict[int, _GradientSnapshot]) -> None:
        """Reduce the increment of each gradient that changed on at least one rank. Collective.

        Args:
            snapshots: The gradients before the backward pass, by parameter id.
        """
        with self._communicator.propagate_errors(), torch.no_grad():
            change_counts = np.zeros(self._id_count, np.float32)
            for parameter_id, snapshot in snapshots.items():
                if snapshot.compute_increment() is not None:
                    change_counts[parameter_id] = 1
            self._communicator.allreduce_in_place(change_counts, CollectiveTag(_OPERATION))

            bucket: list[_GradientSnapshot] = []
            bucket_size = 0
            for parameter_id in np.flatnonzero(change_counts).tolist():
                snapshot = snapshots[parameter_id]
                parameter = snapshot.parameter
                if bucket and (
                    bucket_size + parameter.numel() > _MAX_BUCKET_SIZE
                    or parameter.dtype != bucket[0].parameter.dtype
                ):
                    self._reduce_bucket(bucket)
                    bucket = []
                    bucket_size = 0
                bucket.append(snapshot)
                bucket_size += parameter.numel()
            if bucket:
                self._reduce_bucket(bucket)

    def _reduce_bucket(self, bucket: list[_GradientSnapshot]) -> None:
        """Reduce the increments of parameters that have the same dtype, in one flat buffer."""
        sizes = [snapshot.parameter.numel() for snapshot in bucket]
        buffer_dtype = torch.promote_types(bucket[0].parameter.dtype, torch.float32)
        buffer = torch.zeros(sum(sizes), dtype=buffer_dtype, device="cpu")
        chunks = buffer.split(sizes)
        for snapshot, chunk in zip(bucket, chunks, strict=True):
            increment = snapshot.compute_increment()
            if increment is not None:
                chunk.view(increment.shape).copy_(increment.to_dense())

        tag = CollectiveTag(_OPERATION, {"the parameter sizes": sizes, "the dtype": buffer_dtype})
        self._communicator.allreduce_in_place(buffer.numpy(), tag)

        for (parameter, previous_grad, divisor), chunk in zip(bucket, chunks, strict=True):
            reduced = (chunk / divisor).view(parameter.shape).to(parameter.device, parameter.dtype)
            if parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = torch.empty_like(parameter)
            elif parameter.grad.requires_grad:
                raise NotImplementedError(
                    "replicate cannot reduce the gradients of backward(create_graph=True). Compute "
                    "them with torch.autograd.grad, and reduce them with all_sum."
                )
            parameter.grad.copy_(reduced if previous_grad is None else reduced + previous_grad)


class _BackwardPass:
    """The state of the outermost running backward pass, which nested passes share.

    Only the autograd engine holds a strong reference, through the queued callback. So the state of
    a pass that raises is discarded with it.

    Attributes:
        snapshots: For each reducer, its gradients before the pass, by parameter id.
        scheduled_reducers: The reducers that run when the pass ends.
    """

    _running: ClassVar[weakref.WeakSet[_BackwardPass]] = weakref.WeakSet()

    def __init__(self) -> None:
        self.snapshots: dict[GradientReducer, dict[int, _GradientSnapshot]] = {}
        self.scheduled_reducers: set[GradientReducer] = set()

    @classmethod
    def get_current(cls) -> _BackwardPass:
        """Return the state of the running backward pass, which is created on first use."""
        backward_pass = next(iter(cls._running), None)
        if backward_pass is None:
            backward_pass = cls()
            cls._running.add(backward_pass)
            backward_pass._queue_final_callback()
        return backward_pass

    def _queue_final_callback(self) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._run_reducers)

    def _run_reducers(self) -> None:
        """Run the scheduled reducers, unless the pass that has ended is a nested one."""
        outer_node = torch._C._current_autograd_node()
        if outer_node is not None:
            # A node of an outer pass, such as a reentrant checkpoint, started the nested pass.
            # Queue the callback on the outer pass once that node returns.
            def requeue_callback(*hook_arguments: object) -> None:
                handle.remove()
                self._queue_final_callback()

            handle = outer_node.register_hook(requeue_callback)
            return
        self._running.discard(self)
        for reducer in sorted(self.scheduled_reducers, key=lambda reducer: reducer.creation_index):
            reducer.reduce_gradients(self.snapshots[reducer])
