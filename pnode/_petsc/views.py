"""Output to the PETSc viewers that the `-ts_*view*` options select."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from pnode._core.layout import HOST, StateLayout
from pnode._core.state_vector import StateVector
from pnode._petsc.options import TsOptions
from pnode._petsc.runtime import (
    call_petsc,
    create_vector,
    get_error_cause,
    get_petsc,
    get_petsc_comm,
)


@contextmanager
def _open_viewer(options: TsOptions, name: str, petsc_object: Any) -> Iterator[ctypes.c_void_p]:
    """Provide the viewer of the option `name`, on the communicator of `petsc_object`.

    Raises:
        ValueError: The option's value is invalid, or its file cannot be written.
    """
    value = dict(options.values)[name]
    database = ctypes.c_void_p()
    viewer = ctypes.c_void_p()
    comm = ctypes.c_void_p()  # An MPI_Comm is an int or a pointer.
    viewer_format = ctypes.c_int()
    call_petsc("PetscOptionsCreate", ctypes.byref(database))
    try:
        call_petsc("PetscOptionsSetValue", database, f"-{name}", value)
        call_petsc("PetscObjectGetComm", petsc_object, ctypes.byref(comm))
        outputs = ctypes.byref(viewer), ctypes.byref(viewer_format), None
        call_petsc("PetscOptionsCreateViewer", comm, database, None, f"-{name}", *outputs)
        call_petsc("PetscViewerPushFormat", viewer, viewer_format)
        try:
            yield viewer
            call_petsc("PetscViewerFlush", viewer)
        finally:
            call_petsc("PetscViewerPopFormat", viewer)
    except get_petsc().Error as error:
        raise ValueError(
            f"PETSc rejected -{options.prefix}{name} {value or ''}: {get_error_cause(error)}"
        ) from None
    finally:
        call_petsc("PetscViewerDestroy", ctypes.byref(viewer))
        call_petsc("PetscOptionsDestroy", ctypes.byref(database))


def view_text(options: TsOptions, name: str, layout: StateLayout, lines: list[str]) -> None:
    """Print rank 0's `lines` to the ASCII viewer of the option `name`. Collective."""
    vec = get_petsc().Vec().create(get_petsc_comm(layout.communicator))
    with _open_viewer(options, name, vec) as viewer:
        for line in lines:
            call_petsc("PetscViewerASCIIPrintf", viewer, "%s\n", line)
    vec.destroy()


def view_state(
    options: TsOptions, name: str, layout: StateLayout, leaves: Sequence[torch.Tensor | None]
) -> None:
    """View a state as one flat Vec, with the viewer of the option `name`. Collective."""
    layout = replace(layout, vector_device=HOST, has_torch_vectors=False)
    vector = StateVector(layout)
    with torch.no_grad():
        vector.write(leaves)
    vec = create_vector(layout)
    vec.array_w[:] = vector.array
    with _open_viewer(options, name, vec) as viewer:
        call_petsc("VecView", vec, viewer)
    vec.destroy()
