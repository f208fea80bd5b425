"""The `Communicator` of a distributed solve, on top of mpi4py.

Every reduction starts with a fixed-size `Reduction` that carries a digest of the operation that
its rank is in. Ranks that call different operations therefore still complete a common MPI call.
They detect the mismatch, gather each other's `CollectiveTag`, and raise instead of deadlocking.
A rank reports an exception in the same way, with the traceback in its tag.
"""

import ctypes
import math
import pickle
import traceback
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pnode._core.communicator import Communicator
from pnode._core.mpi.interrupts import interrupt_handler
from pnode._core.mpi.process import (
    ABORT_TIMEOUT_SECONDS,
    abort_job,
    get_exit_status,
    get_mpi,
    wait_until,
)
from pnode._core.mpi.reduction import MAX_VALUE_COUNT, Reduction, create_message_type
from pnode._core.results import SolverError

_MAX_MESSAGE_BYTES = 2**30  # Before MPI 4, which Open MPI 5 lacks, a count is a 32-bit integer.


class CollectiveTag(NamedTuple):
    """Identifies the collective call that a rank is in. All ranks must pass equal tags.

    Attributes:
        operation: A phrase that completes "Rank 0 is ...", such as "in all_sum". If `error` is
            set, it is the name of the exception's type.
        values: What must be equal on all ranks, by its name in the error message.
        error: The formatted traceback, if the rank is reporting an exception.
    """

    operation: str
    values: Mapping[str, object] | None = None
    error: str | None = None


_MAX_TAG = CollectiveTag("in a solve")
_SUM_TAG = CollectiveTag("in a solve's sum")


def _split_message(values: np.ndarray) -> list[np.ndarray]:
    """Split a one-dimensional array into views that each fit in one MPI message."""
    chunk_size = _MAX_MESSAGE_BYTES // values.itemsize
    return [values[start : start + chunk_size] for start in range(0, values.size, chunk_size)]


class MpiCommunicator(Communicator):
    """The ranks of an mpi4py communicator with more than one rank.

    Use `register_communicator` to get the unique instance for an mpi4py communicator.

    Attributes:
        is_solving: Whether a forward or backward pass of a distributed solve is running.
        skips_checks: Whether the collectives in f currently skip their consistency checks.
        finalizers: Functions that run in reverse order when the user frees the communicator or
            the script ends.
        reduction_counters: PETSc's counters, through which `-log_view` counts these reductions.
    """

    # These belong to the process, not to an instance or a thread: f may use other communicators
    # than its solve, and autograd runs the backward pass of CUDA tensors in other threads.
    is_solving: ClassVar[bool] = False
    skips_checks: ClassVar[bool] = False

    def __init__(self, comm: Any) -> None:
        super().__init__()
        self.size = comm.size
        self.rank = comm.rank
        self._comm = comm.Dup()
        self._message_type = create_message_type()
        self.finalizers: list[Callable[[], None]] = [self._comm.Free, self._message_type.Free]
        self.reduction_counters: list[ctypes.c_double] = []
        self._halo_exchange_count = 0
        self._call_count = 0
        self._is_error_propagated = False  # Whether every rank is known to be raising.
        self._has_pending_request = False  # It stays true if an exception interrupts a wait.

    @property
    def comm(self) -> Any:
        """A private duplicate of the mpi4py communicator, which carries no user messages."""
        if not self._comm:
            raise RuntimeError(
                "The communicator was freed by comm.Free() or MPI.Finalize(). Make that call "
                "after the last solve, backward pass and halo exchange that use the communicator."
            )
        return self._comm

    def close(self) -> None:
        """Run the finalizers and drop the cached objects. Collective."""
        while self.finalizers:
            finalize = self.finalizers.pop()
            finalize()
        self._cache.clear()

    def record_halo_exchange(self) -> None:
        """Count a halo exchange. The next reduction checks that all ranks made the same number."""
        _ = self.comm  # Raises if the communicator was freed.
        self._halo_exchange_count += 1
        self._is_error_propagated = False

    def next_call_id(self) -> int:
        """Return a new index by which the ranks can check that they differentiate the same call."""
        self._call_count += 1
        return self._call_count

    def allreduce_max(self, values: Sequence[float]) -> Sequence[float]:
        """Return the elementwise maximum over the ranks, with infinity for NaN."""
        # A maximum by comparison would drop a NaN.
        comparable = np.array([math.inf if math.isnan(value) else value for value in values], float)
        return self.allreduce_in_place(comparable, _MAX_TAG, use_max=True).tolist()

    def allreduce_sum(self, values: Sequence[float]) -> Sequence[float]:
        """Return the elementwise sum over the ranks."""
        return self.allreduce_array(np.array(values, float)).tolist()

    def allreduce_array(self, values: np.ndarray) -> np.ndarray:
        """Overwrite a one-dimensional array with its sum over the ranks, and return it."""
        return self.allreduce_in_place(values, _SUM_TAG)

    def max(self, value: float) -> float:
        """Return the maximum over the ranks, with infinity for NaN."""
        return self.allreduce_max([value])[0]

    def sum(self, value: float) -> float:
        """Return the sum over the ranks."""
        return self.allreduce_sum([value])[0]

    def check_consistent(self, operation: str, values: Mapping[str, object] | None = None) -> None:
        """Check that all ranks are in `operation` with equal `values`, by an empty reduction."""
        self.allreduce_in_place(np.empty(0), CollectiveTag(operation, values))

    def is_equal_on_all_ranks(self, value: object) -> bool:
        """Return whether `repr(value)` has the same digest on all ranks."""
        digest = zlib.crc32(repr(value).encode())
        max_digest, negated_min_digest = self.allreduce_max([digest, -digest])
        return max_digest == -negated_min_digest

    def allreduce_in_place(
        self, values: np.ndarray, tag: CollectiveTag, *, use_max: bool = False
    ) -> np.ndarray:
        """Check that all ranks pass the same tag, and reduce `values` over the ranks.

        Args:
            values: A one-dimensional array, which is overwritten.
            tag: Identifies the call.
            use_max: Whether to take the maximum instead of the sum.

        Returns:
            `values`.

        Raises:
            SolverError: Another rank has failed, or is in a different operation.
            ValueError: The ranks are in the same operation, but `tag.values` differs.
            KeyboardInterrupt: This rank or another one received SIGINT.
        """
        interrupt_handler.raise_if_pending()
        self._is_error_propagated = False
        # A few floats travel in the same message as the digest.
        is_inline = values.size <= MAX_VALUE_COUNT and values.dtype.kind == "f"
        reduction = self.start_reduction(tag, values.tolist() if is_inline else (), use_max=use_max)
        self._wait_for_request(reduction.is_complete)
        if not reduction.is_matched():
            raise self._make_mismatch_error(self.gather_tags(tag), tag)
        if is_inline:
            values[:] = reduction.get_values()
            return values
        operation = get_mpi().MAX if use_max else get_mpi().SUM
        for chunk in _split_message(values):
            self._record_reduction()
            request = self.comm.Iallreduce(get_mpi().IN_PLACE, chunk, operation)
            self._wait_for_request(request.Test)
        return values

    def start_reduction(
        self, tag: CollectiveTag, values: Sequence[float] = (), *, use_max: bool = False
    ) -> Reduction:
        """Start a nonblocking reduction of at most `MAX_VALUE_COUNT` values."""
        digest = zlib.crc32(repr((*tag, self._halo_exchange_count)).encode())
        self._record_reduction()
        return Reduction(self.comm, self._message_type, digest, values, use_max=use_max)

    def broadcast(self, values: np.ndarray) -> None:
        """Overwrite a one-dimensional array with that of rank 0."""
        for chunk in _split_message(values):
            self.comm.Bcast(chunk)

    def broadcast_object[Value](self, value: Value) -> Value:
        """Return the `value` of rank 0. Unlike mpi4py's bcast, this takes a pickle of any size."""
        data = pickle.dumps(value) if self.rank == 0 else b""
        buffer = bytearray(self.comm.bcast(len(data)))
        buffer[: len(data)] = data
        self.broadcast(np.frombuffer(buffer, np.uint8))
        return pickle.loads(buffer)

    def _record_reduction(self) -> None:
        for counter in self.reduction_counters:
            counter.value += 1

    def _wait_for_request(self, is_complete: Callable[[], bool]) -> None:
        self._has_pending_request = True
        wait_until(is_complete)
        self._has_pending_request = False

    def gather_tags(self, tag: CollectiveTag, exit_status: int = 1) -> list[CollectiveTag]:
        """Return the tags of all ranks. Every rank must call this after a digest mismatch.

        If the ranks have made different numbers of halo exchanges, this aborts the job, because
        the next exchange could receive a stale message.

        Args:
            tag: The tag that this rank passed to the reduction.
            exit_status: The status of the job if it is aborted.
        """
        self._is_error_propagated = True
        gathered = self.comm.allgather((tag, self._halo_exchange_count))
        tags, exchange_counts = zip(*gathered, strict=True)
        if len(set(exchange_counts)) > 1:
            reason = (
                f"has made {self._halo_exchange_count} halo exchanges, but the counts of the ranks "
                f"range from {min(exchange_counts)} to {max(exchange_counts)}"
            )
            if tag.error:
                reason = f"has failed:\n{tag.error}\nIt {reason}"
            abort_job(reason, exit_status)
        return list(tags)

    def _make_mismatch_error(self, tags: list[CollectiveTag], tag: CollectiveTag) -> BaseException:
        """Return the exception that explains how `tags` differ from this rank's `tag`."""
        for rank, other in enumerate(tags):
            if other.error is not None:
                message = f"Rank {rank} of {self.size} failed:\n{other.error}"
                if other.operation == KeyboardInterrupt.__name__:
                    return KeyboardInterrupt(message)
                return SolverError(message)
        for rank, other in enumerate(tags):
            if other.operation != tag.operation:
                return SolverError(
                    f"Rank {self.rank} is {tag.operation}, while rank {rank} is {other.operation}. "
                    "All ranks of a communicator must make the same calls in the same order. Each "
                    "must call backward, even if only on 0 * ys.sum()."
                )
        for rank, other in enumerate(tags):
            for name, value in (tag.values or {}).items():
                other_value = (other.values or {}).get(name)
                if other_value != value:
                    return ValueError(
                        f"The ranks disagree about {name} {tag.operation}: rank {self.rank} has "
                        f"{value}, and rank {rank} has {other_value}. Use the same value on all "
                        "ranks."
                    )
        return SolverError(
            f"The ranks made mismatched collective calls {tag.operation}. All ranks of a "
            "communicator must make the same calls in the same order."
        )

    def broadcast_error(self, error: BaseException) -> None:
        """Make the other ranks raise too, or abort the job if they cannot be notified.

        The other ranks receive the error in their next reduction. If they do not reach one within
        `ABORT_TIMEOUT_SECONDS`, they are assumed to be blocked.
        """
        if self._is_error_propagated or not self._comm:
            return
        formatted_error = "".join(traceback.format_exception(error))
        tag = CollectiveTag(type(error).__name__, error=formatted_error)
        exit_status = get_exit_status(error) or 1
        # After an interrupted reduction, a new one would not match the call of the other ranks.
        if not self._has_pending_request:
            reduction = self.start_reduction(tag)
            if wait_until(reduction.is_complete, ABORT_TIMEOUT_SECONDS):
                self._is_error_propagated = True
                if not reduction.is_matched():
                    self.gather_tags(tag, exit_status)
                return
        abort_job(
            f"cannot reach the other ranks, and has failed:\n{formatted_error}\n"
            "The other ranks would deadlock",
            exit_status,
        )

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Make all ranks raise if the body raises on this one, and defer SIGINT to a reduction."""
        with interrupt_handler.defer_interrupts():
            try:
                yield
            except BaseException as error:
                self.broadcast_error(error)
                raise

    @contextmanager
    def solve_context(self, *, checked: bool) -> Iterator[None]:
        """Enter a forward or backward pass, in which exceptions propagate to all ranks."""
        was_solving = MpiCommunicator.is_solving
        skipped_checks = MpiCommunicator.skips_checks
        MpiCommunicator.is_solving = True
        MpiCommunicator.skips_checks = not checked
        self._is_error_propagated = False
        try:
            with super().solve_context(checked=checked), self.propagate_errors():
                yield
        finally:
            MpiCommunicator.is_solving = was_solving
            MpiCommunicator.skips_checks = skipped_checks

    def skip_consistency_checks(self) -> None:
        """Stop checking the collectives in f until the current pass ends."""
        MpiCommunicator.skips_checks = True
