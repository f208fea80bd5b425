"""Storage of checkpoints in memory and on disk."""

import os
import tempfile
import uuid
import weakref
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from checkpoint_schedules import StorageType
from torch import Tensor

from pnode._checkpointing.actions import DISK
from pnode._core import system_memory
from pnode._core.mpi.termination import register_directory, remove_directory
from pnode._core.results import SolverError

# Checkpoints use at most this fraction of a GPU's free memory. The remainder is for the autograd
# graphs, which cannot move to the host.
_MAX_DEVICE_FRACTION = 0.25
WRITE_REMEDY = (
    "Free some space, allow fewer checkpoints on disk, or set another directory in "
    "Checkpoints(directory=) or -ts_trajectory_dirname"
)
READ_REMEDY = (
    "The file was removed or modified after the forward pass. Solve again, and set "
    "Checkpoints(directory=) or -ts_trajectory_dirname to a directory that no other process cleans"
)


class CheckpointDirectory:
    """A private temporary directory, which is created on first use.

    It is removed by `remove`, when this object is garbage collected, or on SIGTERM.

    Attributes:
        parent: The directory that contains it, by default the system's temporary directory.
    """

    def __init__(self, parent: str | os.PathLike[str] | None) -> None:
        self.parent = Path(tempfile.gettempdir() if parent is None else parent).expanduser()
        self._path: Path | None = None

    @property
    def path(self) -> Path:
        """The absolute path. Reading it creates the directory, or raises a `SolverError`."""
        if self._path is None:
            path = self.parent.absolute() / f"pnode-{uuid.uuid4().hex[:16]}"
            # The finalizer is registered before the directory exists and detached after it is
            # removed, so a KeyboardInterrupt at any point cannot leak the directory.
            self._finalizer = weakref.finalize(self, remove_directory, path)
            register_directory(path)
            try:
                self.parent.mkdir(parents=True, exist_ok=True)
                path.mkdir(mode=0o700)
            except OSError as error:
                self._finalizer()
                raise SolverError(
                    f"Cannot create a directory for checkpoints in {self.parent}: "
                    f"{error.strerror}. {WRITE_REMEDY}."
                ) from None
            self._path = path
        return self._path

    def remove(self) -> None:
        """Remove the directory and its contents. Reading `path` again creates a new one."""
        if self._path is not None:
            remove_directory(self._path)
            self._finalizer.detach()
            self._path = None


class CheckpointKey(NamedTuple):
    """Identifies the state at the start of a step, or the stage values of that step."""

    step_index: int
    is_stage_data: bool
    storage: StorageType


class _Entry(NamedTuple):
    """The part of a checkpoint that is in memory.

    For a checkpoint on disk, `vectors` is empty and `history_window` consists of meta tensors.
    """

    vectors: Sequence[Tensor]
    snapshot: Any
    history_window: Sequence[Tensor]


class CheckpointStore:
    """The checkpoints of one solve.

    A checkpoint consists of vectors, a snapshot of the RNG state and f's buffers, and for a delay
    equation a window of the history. The snapshot always stays in memory. The tensors of a window
    have one shape and are immutable, so checkpoints in memory share them.

    The newest checkpoints in memory stay on a GPU up to a fraction of its free memory, and older
    ones move to the host.

    `len(store)` counts the stage values of a step and the state at its end as one checkpoint.

    Attributes:
        ram_vector_count: The number of vectors in memory.
        ram_checkpoint_count: The number of keys whose vectors are in memory.
    """

    def __init__(self, directory: CheckpointDirectory) -> None:
        self._directory = directory
        self._entries: dict[CheckpointKey, _Entry] = {}
        # The number of entries for each state index. Stage values count toward their end state.
        self._entry_counts: Counter[int] = Counter()
        self._device_bytes: dict[CheckpointKey, int] = {}  # The entries on a GPU, oldest first.
        self._available_device_bytes: int | None = None  # None until the first entry on a GPU.
        self.ram_vector_count = 0
        self.ram_checkpoint_count = 0

    def __contains__(self, key: CheckpointKey) -> bool:
        return key in self._entries

    def __len__(self) -> int:
        return len(self._entry_counts)

    def save(
        self,
        key: CheckpointKey,
        vectors: Sequence[Tensor],
        snapshot: Any,
        history_window: Sequence[Tensor] = (),
        *,
        copy: bool = True,
    ) -> None:
        """Store a checkpoint, replacing any that has the same key.

        Args:
            key: Identifies the checkpoint and selects its storage.
            vectors: The state, or the stage values.
            snapshot: Any object, which `load` returns.
            history_window: The history that a delay equation needs to resume at this step.
            copy: Whether to clone `vectors`. If false, the caller must not modify them.

        Raises:
            SolverError: The file cannot be written.
        """
        if key in self._entries:
            self.delete(key)
        if key.storage is DISK:
            _write_tensors(self._get_path(key), [*history_window, *vectors])
            vectors = []
            if history_window:
                history_window = [history_window[0].to("meta")] * len(history_window)
        vectors = [vector.clone() if copy else vector for vector in vectors]
        self._entries[key] = _Entry(vectors, snapshot, history_window)
        if vectors:
            if not vectors[0].is_cpu:
                self._reserve_device_memory(key, vectors)
            self.ram_vector_count += len(vectors)
            self.ram_checkpoint_count += 1
        state_index = key.step_index + 1 if key.is_stage_data else key.step_index
        self._entry_counts[state_index] += 1

    def load(
        self, key: CheckpointKey, destinations: Sequence[Tensor]
    ) -> tuple[Any, Sequence[Tensor]]:
        """Copy the first `len(destinations)` vectors of a checkpoint, which remains stored.

        Returns:
            The snapshot and the history window.

        Raises:
            SolverError: The file is missing or truncated.
        """
        vectors, snapshot, history_window = self._entries[key]
        if key.storage is DISK:
            history_window = [
                torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                for tensor in history_window
            ]
            _read_tensors(self._get_path(key), [*history_window, *destinations])
        for destination, vector in zip(destinations, vectors, strict=False):
            destination.copy_(vector)
        return snapshot, history_window

    def move_to_disk(self, key: CheckpointKey) -> None:
        """Move a checkpoint from memory to disk, which changes the `storage` of its key."""
        self.save(key._replace(storage=DISK), *self._entries[key])
        self.delete(key)

    def delete(self, key: CheckpointKey) -> None:
        """Delete a checkpoint and its file, if it has one."""
        self.ram_vector_count -= len(self._entries.pop(key).vectors)
        if self._available_device_bytes is not None:
            self._available_device_bytes += self._device_bytes.pop(key, 0)
        state_index = key.step_index + 1 if key.is_stage_data else key.step_index
        self._entry_counts[state_index] -= 1
        if not self._entry_counts[state_index]:
            del self._entry_counts[state_index]
        if key.storage is DISK:
            self._get_path(key).unlink(missing_ok=True)
        else:
            self.ram_checkpoint_count -= 1

    def _reserve_device_memory(self, key: CheckpointKey, vectors: Sequence[Tensor]) -> None:
        """Account for a new entry on a GPU, and move the oldest ones to the host if necessary."""
        if self._available_device_bytes is None:
            free_bytes = system_memory.get_free_device_memory(vectors[0].device)
            self._available_device_bytes = int(_MAX_DEVICE_FRACTION * free_bytes)
        self._device_bytes[key] = sum(vector.nbytes for vector in vectors)
        self._available_device_bytes -= self._device_bytes[key]
        while self._available_device_bytes < 0:
            oldest_key = next(iter(self._device_bytes))
            self._available_device_bytes += self._device_bytes.pop(oldest_key)
            entry = self._entries[oldest_key]
            host_vectors = [vector.cpu() for vector in entry.vectors]
            self._entries[oldest_key] = entry._replace(vectors=host_vectors)

    def _get_path(self, key: CheckpointKey) -> Path:
        content = "stages" if key.is_stage_data else "state"
        return self._directory.path / f"{content}-{key.step_index}"


def _write_tensors(path: Path, tensors: Sequence[Tensor]) -> None:
    """Write the raw bytes of `tensors` to a file."""
    try:
        with path.open("wb") as file:
            for tensor in tensors:
                file.write(tensor.cpu().numpy().data)
    except OSError as error:
        message = f"Cannot write the checkpoint {path}: {error.strerror}. {WRITE_REMEDY}."
        raise SolverError(message) from None


def _read_tensors(path: Path, destinations: Sequence[Tensor]) -> None:
    """Fill `destinations` from a file that `_write_tensors` wrote."""
    try:
        with path.open("rb") as file:
            for destination in destinations:
                host_tensor = destination.cpu()
                if file.readinto(host_tensor.numpy().data) != host_tensor.nbytes:
                    raise SolverError(f"The checkpoint {path} is truncated. {READ_REMEDY}.")
                destination.copy_(host_tensor)  # A no-op if the destination is on the host.
    except OSError as error:
        message = f"Cannot read the checkpoint {path}: {error.strerror}. {READ_REMEDY}."
        raise SolverError(message) from None
