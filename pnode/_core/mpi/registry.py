"""The unique `MpiCommunicator` of each mpi4py communicator.

It is stored as an MPI attribute of the user's communicator, and is closed when the user frees that
communicator or the script ends. Closing is collective, so garbage collection must never cause it.
"""

from functools import cache
from typing import Any

from pnode._core.communicator import SERIAL_COMMUNICATOR, Communicator
from pnode._core.mpi.communicator import CollectiveTag, MpiCommunicator
from pnode._core.mpi.process import get_mpi, wait_until

_EXIT_TAG = CollectiveTag("at the end of its script")

_open_communicators: list[MpiCommunicator] = []


def _to_intracomm(comm: Any) -> Any:
    """Return an mpi4py or petsc4py communicator as a valid mpi4py intracommunicator, or raise."""
    if hasattr(comm, "tompi4py"):
        comm = comm.tompi4py()
    # The first condition avoids initializing MPI only to reject an argument.
    if type(comm).__module__ != "mpi4py.MPI" or not isinstance(comm, get_mpi().Comm):
        raise TypeError(
            f"comm must be an mpi4py communicator, such as MPI.COMM_WORLD, not "
            f"{type(comm).__name__}."
        )
    if not comm or comm.Is_inter():
        raise ValueError(
            "comm is null, freed or an intercommunicator. Pass a valid intracommunicator. A rank "
            "for which Split returned MPI.COMM_NULL must skip this call."
        )
    return comm


def register_communicator(comm: Any) -> Communicator:
    """Return the `Communicator` for `comm`. The first call for each `comm` is collective.

    Args:
        comm: An mpi4py or petsc4py communicator, or None.

    Returns:
        `SERIAL_COMMUNICATOR` if `comm` is None or has one rank, and otherwise an `MpiCommunicator`.

    Raises:
        TypeError: `comm` is not a communicator.
        ValueError: `comm` is null, freed or an intercommunicator.
    """
    if comm is None:
        return SERIAL_COMMUNICATOR
    comm = _to_intracomm(comm)
    if comm.size == 1:
        return SERIAL_COMMUNICATOR
    communicator = comm.Get_attr(_get_attribute_key())
    if communicator is None:
        communicator = MpiCommunicator(comm)
        _open_communicators.append(communicator)
        comm.Set_attr(_get_attribute_key(), communicator)
    return communicator


@cache
def _get_attribute_key() -> int:
    return int(get_mpi().Comm.Create_keyval(delete_fn=_close_on_free))


def _close_on_free(comm: Any, key: int, communicator: MpiCommunicator) -> None:
    """Close `communicator`. MPI calls this when the user frees `comm`."""
    if communicator in _open_communicators:
        _open_communicators.remove(communicator)
        communicator.close()


def has_world_communicator() -> bool:
    """Return whether an open communicator contains all ranks of the job."""
    return any(
        communicator.size == get_mpi().COMM_WORLD.size for communicator in _open_communicators
    )


def close_communicators(*, has_exception: bool = False) -> bool:
    """Wait until all ranks of each open communicator call this, and then close them all.

    A rank that is in another reduction raises an error there, which says that this rank has ended.

    Args:
        has_exception: Whether this rank is exiting with the status of an uncaught exception.

    Returns:
        Whether any rank of these communicators passed `has_exception=True`.
    """
    # All reductions are pending at once, because the other ranks may wait on any communicator.
    pending = {
        communicator: communicator.start_reduction(_EXIT_TAG, [has_exception])
        for communicator in _open_communicators
    }
    exception_counts: list[float] = []

    def poll_reductions() -> bool:
        for communicator, reduction in list(pending.items()):
            if not reduction.is_complete():
                continue
            if reduction.is_matched():
                exception_counts.extend(reduction.get_values())
                del pending[communicator]
            else:
                communicator.gather_tags(_EXIT_TAG)
                pending[communicator] = communicator.start_reduction(_EXIT_TAG, [has_exception])
        return not pending

    wait_until(poll_reductions)
    while _open_communicators:
        _open_communicators.pop().close()
    return any(exception_counts)
