"""Snapshots of the RNG state and the buffers that f reads and modifies.

Dropout advances a generator, and batch normalization updates its running statistics. A
recomputation must start from the original values, and must not change the values that the user
observes afterward.

In a single-threaded process, every generator and small tensor that f captures can be saved and
restored without visible effect. If other threads exist, or the tensors are expensive to copy, the
first call of f is observed instead, and only the values that f uses are copied or written.
"""

import ctypes
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pnode._core.layout import StateLayout
from pnode._rhs.captures.generators import RngAdapter, StatefulGenerator, identify_generator
from pnode._rhs.captures.observer import AccessObserver, observe_method_calls, push_mode
from pnode._rhs.captures.values import CapturedValues
from pnode._rhs.captures.versions import get_versions, raise_modified_error
from pnode._rhs.graph.saved_bytes import get_storage_id

# A tensor with more elements than both this limit and the state is never copied.
MAX_COPIED_ELEMENTS = 2**18
# Up to this total size, copying every tensor costs less than observing f.
MAX_UNOBSERVED_BYTES = 2**18


class Snapshot(NamedTuple):
    """The state of f's generators and buffers. Snapshots share the copies of unchanged values.

    Attributes:
        generators: The serialized state of each generator.
        tensors: A copy of each buffer that f was known to use when the snapshot was taken.
    """

    generators: list[bytes]
    tensors: list[Tensor]

    def count_unshared_bytes(self, other: Snapshot) -> int:
        """Return the size of the values that have changed since the earlier snapshot `other`."""
        pairs = zip(self.tensors, other.tensors, strict=False)
        byte_count = sum(copy.nbytes for copy, other_copy in pairs if copy is not other_copy)
        if self.generators is not other.generators:
            byte_count += sum(map(len, self.generators))
        return byte_count


class SideEffectState:
    """Saves and restores the generators and tensors on which f has side effects.

    A tensor is in one of three groups:

    - Copied: snapshots contain it, and `restore` writes to it.
    - Unread: it could be copied, but f has not been observed to use it. Its first observed use
      moves it to the copied group.
    - Uncopied: it is a parameter, or is too large or otherwise unsuitable for copying.

    For unread and uncopied tensors only the version counter is recorded. If such a tensor is
    modified after the forward pass, using it in a recomputation is an error.

    A generator may be shared with another thread, whose random numbers would repeat if it were
    rewound. If other threads exist, rewinding is therefore deferred until f draws from it.

    Args:
        generators: The generators that f may draw from.
        tensors: The tensors that f may read or write.
        state_size: The number of elements in the state.
        is_observable: Whether the generators and tensors that f uses can be observed. If not, f is
            assumed to use all of them.
        has_unversioned_writes: Whether f may write to a tensor without incrementing its version,
            as batch normalization does.

    Attributes:
        has_counters: Whether a trace of f adds to Python counters, which are never restored.
    """

    has_counters = False

    def __init__(
        self,
        generators: Sequence[StatefulGenerator],
        tensors: Iterable[Tensor],
        state_size: int,
        *,
        is_observable: bool,
        has_unversioned_writes: bool,
    ) -> None:
        self._is_observable = is_observable
        self._has_unversioned_writes = has_unversioned_writes
        self._last_snapshot: Snapshot | None = None

        # Generators are identified by their indices in this sequence.
        self._generators = generators
        self._used_generators: set[int] = set()  # f is known to draw from these.
        self._idle_generators: set[int] = set()  # The forward pass did not advance these.
        self._initial_states: list[bytes] = []
        self._pending_states: dict[int, bytes] = {}  # Set when f next draws from the generator.

        copyable_tensors: list[Tensor] = []
        self._uncopied_tensors: list[Tensor] = []
        for tensor in tensors:
            if _is_copyable(tensor, state_size):
                copyable_tensors.append(tensor)
            elif tensor.is_leaf and (is_observable or not tensor.requires_grad):
                self._uncopied_tensors.append(tensor)

        is_large = sum(tensor.nbytes for tensor in copyable_tensors) > MAX_UNOBSERVED_BYTES
        self._observes_first_calls = is_observable and (is_large or has_other_threads())
        self._observes_all_calls = False
        self._observed_functions: set[int] = set()

        self._copied_tensors: list[Tensor] = []
        self._unread_by_storage: dict[int, list[Tensor]] = defaultdict(list)
        if self._observes_first_calls:
            for tensor in copyable_tensors:
                self._unread_by_storage[get_storage_id(tensor)].append(tensor)
        else:
            self._copied_tensors = copyable_tensors
        self._initial_copies: list[Tensor] = []
        self._copied_versions: list[int] = []
        self._unread_versions = self._get_unread_versions()

        # The uncopied and unread tensors, as of the end of the forward pass.
        self._checked_tensors: list[Tensor] = []
        self._checked_versions: list[int] = []
        # Those that were modified afterward, so that their original values are unavailable.
        self._modified_by_storage: dict[int, Tensor] = {}

    @staticmethod
    def from_captures(captures: CapturedValues, layout: StateLayout) -> SideEffectState:
        """Create the state for an eager f, from its captured values and the default generators."""
        generators: list[StatefulGenerator] = [
            torch.default_generator,
            *captures.generators,
            *captures.rng_adapters.values(),
        ]
        # f may draw numbers on the devices of its tensors as well as on those of the state.
        devices = {tensor.device for tensor in captures.tensors.values() if tensor.is_cuda}
        devices |= {leaf.device for leaf in layout.leaves if leaf.device.type == "cuda"}
        generators += [torch.cuda.default_generators[device.index] for device in devices]
        return SideEffectState(
            generators,
            captures.tensors.values(),
            layout.size,
            is_observable=not captures.has_compiled_code,
            has_unversioned_writes=any("running_" in path for path in captures.tensors),
        )

    def run_function(self, key: int, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args)`, and observe the call if necessary.

        Args:
            key: Identifies the function among those of the equation. The first call with each key
                after the first snapshot is the one that is observed.
            function: Evaluates that function.
            *args: The arguments of `function`.
        """
        is_first_call = (
            self._observes_first_calls
            and self._last_snapshot is not None
            and key not in self._observed_functions
        )
        if not (is_first_call or self._observes_all_calls or self._pending_states):
            return function(*args)
        self._observed_functions.add(key)
        with self._observe_accesses():
            return function(*args)

    @contextmanager
    def _observe_accesses(self) -> Iterator[None]:
        """Report each use of a tensor or generator on this thread, before the use."""
        with ExitStack() as stack:
            observer = AccessObserver.create(self._record_tensor_use, self._record_generator_use)
            stack.enter_context(push_mode(observer))
            if has_other_threads() and any(
                isinstance(generator, RngAdapter) and index not in self._used_generators
                for index, generator in enumerate(self._generators)
            ):
                stack.enter_context(observe_method_calls(self._record_generator_use))
            yield

    def _record_tensor_use(self, tensor: Tensor) -> None:
        """Copy the unread tensors that share the storage of `tensor`, before f can modify them."""
        storage_id = get_storage_id(tensor)
        if storage_id in self._modified_by_storage:
            raise_modified_error(self._modified_by_storage[storage_id])
        if storage_id in self._unread_by_storage:
            self._copied_tensors += self._unread_by_storage.pop(storage_id)
            self._unread_versions = self._get_unread_versions()
            self._copy_new_tensors()

    def include_unobserved_tensors(self, other: SideEffectState) -> None:
        """Copy the tensors of a solve whose calls of f, such as those of a trace, are not seen."""
        if not other._is_observable:
            for tensor in other._copied_tensors:
                self._record_tensor_use(tensor)

    def _record_generator_use(self, candidate: object) -> None:
        """If `candidate` is one of the generators, mark it as used and apply its pending state."""
        candidate_id = identify_generator(candidate)
        for index, generator in enumerate(self._generators):
            if index not in self._used_generators and identify_generator(generator) == candidate_id:
                self._used_generators.add(index)
                if index in self._pending_states:
                    _set_generator_state(generator, self._pending_states.pop(index))

    def _get_unread_versions(self) -> list[int]:
        return [tensor._version for group in self._unread_by_storage.values() for tensor in group]

    def _copy_new_tensors(self) -> None:
        """Save the initial values of the tensors that have joined the copied group."""
        new_tensors = self._copied_tensors[len(self._initial_copies) :]
        self._initial_copies += [tensor.detach().clone() for tensor in new_tensors]
        self._copied_versions += get_versions(new_tensors)

    def _get_tensor_copies(self, snapshot: Snapshot) -> list[Tensor]:
        """Return the snapshot's copies, and the initial values of the tensors first used later."""
        return snapshot.tensors + self._initial_copies[len(snapshot.tensors) :]

    def _get_generator_states(self) -> list[bytes]:
        """Return the state from which f would next draw, for each generator."""
        return [
            self._pending_states.get(index) or _get_generator_state(generator)
            for index, generator in enumerate(self._generators)
        ]

    def take_snapshot(self, *, exact: bool = False) -> Snapshot:
        """Return the current state, which is the previous snapshot if nothing has changed.

        Args:
            exact: Whether to detect writes that do not increment a tensor's version, such as
                updates of running statistics. This compares the values of all copied tensors.
        """
        if (
            not (self._generators or self._copied_tensors or self._unread_by_storage)
            and self._last_snapshot is not None
        ):
            return self._last_snapshot
        return self._update_snapshot(compare_values=exact and self._has_unversioned_writes)

    def _update_snapshot(self, *, compare_values: bool) -> Snapshot:
        """Return a snapshot that copies only the values that differ from the previous snapshot."""
        states = self._get_generator_states()
        snapshot = self._last_snapshot
        if snapshot is None:
            self._copy_new_tensors()
            self._initial_states = states
            snapshot = Snapshot(states, [])
            compare_values = False
        if self._unread_by_storage and not self._observes_all_calls:
            # Only observation can tell whether f or another thread writes to an unread tensor.
            self._observes_all_calls = self._get_unread_versions() != self._unread_versions
        if states != snapshot.generators:
            snapshot = Snapshot(states, snapshot.tensors)
        versions = [tensor._version for tensor in self._copied_tensors]
        has_new_tensors = len(snapshot.tensors) < len(versions)
        if compare_values or has_new_tensors or versions != self._copied_versions:
            copies = self._get_tensor_copies(snapshot)
            for index, tensor in enumerate(self._copied_tensors):
                is_modified = versions[index] != self._copied_versions[index]
                if is_modified or (compare_values and not _are_equal(tensor, copies[index])):
                    copies[index] = tensor.clone()
            snapshot = Snapshot(snapshot.generators, copies)
            self._copied_versions = versions
        self._last_snapshot = snapshot
        return snapshot

    def restore(self, target: Snapshot, *, exact: bool = False) -> None:
        """Reset the generators and copied tensors to `target`. See `take_snapshot` for `exact`."""
        self._apply_differences(self.take_snapshot(exact=exact), target)

    def _apply_differences(self, current: Snapshot, target: Snapshot) -> None:
        """Write the values of `target` that differ from the up-to-date snapshot `current`."""
        if current is target:
            return
        for index, state in enumerate(target.generators):
            if state != current.generators[index]:
                self._rewind_generator(index, state)
        for tensor, current_copy, target_copy in zip(
            self._copied_tensors, current.tensors, self._get_tensor_copies(target), strict=True
        ):
            if current_copy is not target_copy and not _are_equal(tensor, target_copy):
                tensor.data.copy_(target_copy)  # `.data` keeps graphs that saved the tensor valid.
        self._last_snapshot = target

    def _rewind_generator(self, index: int, state: bytes) -> None:
        """Set a generator's state, or defer that if another thread may be its only user."""
        if index in self._used_generators or not (self._is_observable and has_other_threads()):
            self._used_generators.add(index)
            self._pending_states.pop(index, None)
            _set_generator_state(self._generators[index], state)
        elif index not in self._idle_generators:
            self._pending_states[index] = state

    @contextmanager
    def preserve_state(self) -> Iterator[None]:
        """On exit, undo the side effects of the calls of `run_function` inside the context."""
        initial = self._update_snapshot(compare_values=True)
        try:
            yield
        finally:
            self._apply_differences(self._update_snapshot(compare_values=True), initial)

    @contextmanager
    def probe_context(self) -> Iterator[None]:
        """On exit, undo the side effects of direct calls of f, which bypass `run_function`.

        The entire context may be observed, which is slow, so it should contain only a few calls.
        """
        with self.preserve_state(), ExitStack() as stack:
            if self._observes_first_calls:
                stack.enter_context(self._observe_accesses())
            yield

    def end_forward_pass(self) -> None:
        """Record which generators stayed idle, and the versions of the tensors without a copy."""
        if self._last_snapshot is None:
            return
        for index, state in enumerate(self._initial_states):
            if _get_generator_state(self._generators[index]) == state:
                self._idle_generators.add(index)
        self._pending_states.clear()
        unread_tensors = chain.from_iterable(self._unread_by_storage.values())
        self._checked_tensors = [*self._uncopied_tensors, *unread_tensors]
        self._checked_versions = get_versions(self._checked_tensors)

    def has_consumed_random_numbers(self) -> bool:
        """Return whether the forward pass consumed random numbers."""
        if self._observes_first_calls:
            return not self._used_generators.issubset(self._idle_generators)
        return len(self._idle_generators) < len(self._generators)

    @contextmanager
    def recomputation_context(self) -> Iterator[None]:
        """Prepare for recomputing f in a backward pass, and undo its side effects on exit.

        Raises:
            RuntimeError: f uses a tensor that has no copy and was modified after the forward pass.
                If f is not observable, any such tensor raises the error on entry.
        """
        versions = get_versions(self._checked_tensors)
        for tensor, version, expected_version in zip(
            self._checked_tensors, versions, self._checked_versions, strict=True
        ):
            if version != expected_version:
                if not self._is_observable:
                    raise_modified_error(tensor)
                self._modified_by_storage[get_storage_id(tensor)] = tensor
                self._observes_all_calls = True
        try:
            with self.preserve_state():
                yield
        finally:
            self._pending_states.clear()
            # A write by f itself must not fail the next backward pass.
            self._checked_versions = get_versions(self._checked_tensors)


def has_other_threads() -> bool:
    """Return whether the process has more than one Python thread."""
    return threading.active_count() > 1


def _is_copyable(tensor: Tensor, state_size: int) -> bool:
    """Return whether `tensor` is a buffer that is cheap to copy and can be overwritten in place."""
    return (
        not (tensor.requires_grad or isinstance(tensor, nn.Parameter))
        and tensor.layout == torch.strided
        and tensor.numel() <= max(MAX_COPIED_ELEMENTS, state_size)
        and not tensor.is_inference()
        and 0 not in tensor.stride()  # `copy_` rejects an expanded tensor as its destination.
    )


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors are exactly equal, treating NaN as equal to NaN."""
    if torch.equal(first, second):
        return True
    if first.shape != second.shape:
        return False
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def _get_generator_state(generator: StatefulGenerator) -> bytes:
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.nbytes)  # `numpy` takes three times as long.


def _set_generator_state(generator: StatefulGenerator, state: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
