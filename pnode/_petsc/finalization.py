"""Finalization of PETSc when the script calls `MPI.Finalize()`.

PetscFinalize needs MPI, so it cannot run after MPI_Finalize. But MPI_Finalize first deletes the
attributes of MPI_COMM_SELF, newest first, while MPI still works. This module sets an attribute
whose delete callback finalizes PETSc.

The attribute is set through ctypes, because the script may import mpi4py after its first solve.
"""

import atexit
import ctypes
import sys
from functools import cache
from typing import Any, NamedTuple

from pnode._core.mpi.registry import close_communicators

_POINTER = ctypes.c_void_p  # Also for MPI_Comm, which is an int or a pointer.
_CopyFunction = ctypes.CFUNCTYPE(
    ctypes.c_int, _POINTER, ctypes.c_int, _POINTER, _POINTER, _POINTER, ctypes.POINTER(ctypes.c_int)
)
_DeleteFunction = ctypes.CFUNCTYPE(ctypes.c_int, _POINTER, ctypes.c_int, _POINTER, _POINTER)

_RESERVED_ATTRIBUTE_COUNT = 32  # Several times as many as PetscFinalize sets with -log_view.


class _Attribute(NamedTuple):
    """An MPI attribute that this module has set."""

    comm: ctypes.c_void_p
    key: ctypes.c_int


# The attributes that are still set, oldest first: the reserved ones, a placeholder, and the one
# whose deletion finalizes PETSc.
_attributes: list[_Attribute] = []


def is_finalized() -> bool:
    """Return whether PETSc or MPI has been finalized, without importing either."""
    # Another thread may be in the middle of importing either module.
    petsc: Any = sys.modules.get("petsc4py.PETSc")
    if hasattr(petsc, "_finalize") and petsc.Sys.isFinalized():
        return True
    mpi: Any = sys.modules.get("mpi4py.MPI")
    return hasattr(mpi, "Is_finalized") and mpi.Is_finalized()


def check_not_finalized() -> None:
    """Raise a `RuntimeError` if PETSc or MPI has been finalized."""
    if is_finalized():
        raise RuntimeError(
            "MPI or PETSc has been finalized, and pnode needs both, even in a serial solve. Call "
            "MPI.Finalize() after the last solve and backward pass, or remove the call."
        )


def install_finalize_callback(petsc: Any) -> None:
    """Set the attributes whose deletion finalizes PETSc.

    PetscFinalize reads and deletes an attribute of MPI_COMM_SELF while MPICH is traversing that
    list. MPICH holds a pointer to the next entry, so a placeholder precedes PETSc's. It also leaves
    deleted entries linked, such as those of MPI-IO or HDF5. So the callback first releases reserved
    entries, which MPICH then reuses instead of those.

    Args:
        petsc: The `petsc4py.PETSc` module.
    """
    library = _get_library()
    if not hasattr(library, "MPI_Comm_create_keyval"):  # A PETSc without MPI.
        return
    inner_comm = petsc.COMM_SELF.duplicate()  # Sets PETSc's attribute, and keeps it set.
    self_comm = _convert_comm(petsc.COMM_SELF)
    for comm in [_convert_comm(inner_comm)] * _RESERVED_ATTRIBUTE_COUNT + [self_comm] * 2:
        key = ctypes.c_int()
        library.MPI_Comm_create_keyval(_skip_copy, _handle_delete, ctypes.byref(key), None)
        library.MPI_Comm_set_attr(comm, key, None)
        _attributes.append(_Attribute(comm, key))
    # atexit releases the arguments after its last handler, which may still call MPI.Finalize().
    atexit.register(id, _AttributeOwner(inner_comm))


class _AttributeOwner:
    """Deletes the attributes at exit, so that MPI_Finalize cannot call a finalized interpreter."""

    def __init__(self, inner_comm: Any) -> None:
        self._inner_comm = inner_comm

    def __del__(self) -> None:
        _delete_attributes(len(_attributes))


def _delete_attributes(count: int) -> None:
    """Disable the callback, and delete the `count` oldest attributes."""
    attributes = _attributes[:count]
    _attributes.clear()
    for comm, key in attributes:
        _get_library().MPI_Comm_delete_attr(comm, key)


@cache
def _get_library() -> ctypes.PyDLL:
    return ctypes.PyDLL(sys.modules["petsc4py.PETSc"].__file__)


def _convert_comm(comm: Any) -> ctypes.c_void_p:
    """Return the MPI_Comm of a petsc4py communicator."""
    convert = getattr(_get_library(), "MPI_Comm_f2c", None)
    if convert is None:  # In MPICH it may be a macro, for the identity.
        return _POINTER(comm.fortran)
    convert.restype = _POINTER
    return _POINTER(convert(comm.fortran))


@_CopyFunction
def _skip_copy(comm: Any, keyval: int, state: Any, value: Any, copy: Any, is_copied: Any) -> int:
    """Prevent MPI_Comm_dup from copying the attribute."""
    is_copied[0] = 0
    return 0


@_DeleteFunction
def _handle_delete(comm: Any, keyval: int, value: Any, state: Any) -> int:
    """Finalize PETSc if MPI_Finalize is deleting the newest attribute."""
    if not _attributes:
        return 0
    if keyval != _attributes[-1].key.value:
        # The script has called PetscFinalize, which is freeing the communicator that has the
        # reserved attributes.
        del _attributes[:_RESERVED_ATTRIBUTE_COUNT]
        _delete_attributes(len(_attributes))
        return 0
    _delete_attributes(_RESERVED_ATTRIBUTE_COUNT)
    close_communicators()
    sys.stdout.flush()  # The output of -log_view must follow the script's output.
    # Prevent PetscFinalize from calling MPI_Finalize recursively.
    ctypes.c_bool.in_dll(_get_library(), "PetscBeganMPI").value = False
    sys.modules["petsc4py.PETSc"]._finalize()
    return 0
