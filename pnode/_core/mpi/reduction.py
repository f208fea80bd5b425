"""A fixed-size reduction that completes even if the ranks are in different operations.

MPI requires all ranks of a collective to pass the same operation, datatype and count. So every
message has the same layout, and one user-defined operation reduces it:

    [MAX_VALUE_COUNT values to sum | MAX_VALUE_COUNT values to maximize | digest | -digest]

The last two elements are maximized too, which gives the largest and the smallest digest.
"""

from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

from pnode._core.mpi.process import get_mpi

MAX_VALUE_COUNT = 6
_MESSAGE_LENGTH = 2 * MAX_VALUE_COUNT + 2
_ZERO_MESSAGE = array("d", [0.0] * _MESSAGE_LENGTH).tobytes()


def create_message_type() -> Any:
    """Create an MPI datatype for a whole message, so that MPI cannot reduce it in segments."""
    return get_mpi().DOUBLE.Create_contiguous(_MESSAGE_LENGTH).Commit()


def _combine_messages(source_buffer: Any, target_buffer: Any, datatype: Any) -> None:
    """Reduce one message into another. MPI calls this as the user-defined operation."""
    # NumPy would warn on overflow, and mpi4py aborts the job if that warning is an error.
    source = memoryview(source_buffer).cast("d").tolist()
    target = memoryview(target_buffer).cast("d")
    for index, value in enumerate(source):
        if index < MAX_VALUE_COUNT:
            target[index] += value
        elif value > target[index]:
            target[index] = value


@cache
def _get_operation() -> Any:
    return get_mpi().Op.Create(_combine_messages, commute=True)


class Reduction:
    """A nonblocking sum or maximum over the ranks, with a check that their digests are equal.

    Args:
        comm: The mpi4py communicator.
        message_type: The result of `create_message_type`.
        digest: A 32-bit hash of the operation that this rank is in.
        values: At most `MAX_VALUE_COUNT` values to reduce.
        use_max: Whether to take the maximum instead of the sum.

    Attributes:
        is_complete: Advances the MPI request, and returns whether it has completed. The other
            methods are valid only after that.
    """

    def __init__(
        self, comm: Any, message_type: Any, digest: int, values: Sequence[float], *, use_max: bool
    ) -> None:
        start = MAX_VALUE_COUNT if use_max else 0
        self._value_slice = slice(start, start + len(values))
        self._digest = digest
        self._message = array("d", _ZERO_MESSAGE)  # mpi4py's request does not keep it alive.
        self._message[self._value_slice] = array("d", values)
        self._message[-2] = digest
        self._message[-1] = -digest
        buffer = self._message, 1, message_type
        self.is_complete = comm.Iallreduce(get_mpi().IN_PLACE, buffer, _get_operation()).Test

    def is_matched(self) -> bool:
        """Return whether all ranks passed the same digest."""
        return self._message[-2] == self._digest == -self._message[-1]

    def get_values(self) -> Sequence[float]:
        """Return the reduced values, which are meaningful only if the digests match."""
        return self._message[self._value_slice]
