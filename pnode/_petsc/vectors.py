"""The two kinds of Vec that can hold a state, and the rule that chooses between them."""

from dataclasses import replace
from typing import Any

import torch

from pnode._core.layout import HOST, Array, StateLayout
from pnode._core.lazy_vector import Combiner
from pnode._core.state_vector import StateVector
from pnode._petsc.callback_errors import CallbackErrorHandler
from pnode._petsc.options import TsOptions
from pnode._petsc.runtime import create_vector, is_debug_build
from pnode._petsc.torch_vec import TorchVecs, has_expected_operation_table

# From this many entries on a rank, a host state saves more in memory traffic than its Python
# callbacks cost.
MIN_TORCH_VECTOR_SIZE = 2**16


class PetscVectorsRequired(TypeError):
    """A solve on torch-backed Vecs has met an assembled matrix, and must start again."""


class PetscVecs:
    """Creates PETSc's own float64 Vecs on the host, which torch sees through DLPack.

    The methods are those of `TorchVecs`.
    """

    def __init__(self, layout: StateLayout) -> None:
        self._layout = layout
        self._vectors: dict[int, StateVector] = {}  # By the handle of the Vec.

    def create_vec(self) -> Any:
        """Create a Vec whose value is zero."""
        return create_vector(self._layout)

    def get_sizes(self) -> tuple[int, int]:
        """Return the local and the global size of a Vec."""
        return self._layout.size, self._layout.global_size

    def get_vector(self, vec: Any) -> StateVector:
        """Return the view of a Vec. It is cached, because the Vec's memory never moves."""
        vector = self._vectors.get(vec.handle)
        if vector is None:
            with torch.inference_mode(mode=False):
                # PETSc may have locked the Vec against writes.
                flat = torch.from_dlpack(vec.toDLPack("r")) if self._layout.size else None
                vector = self._vectors[vec.handle] = StateVector(self._layout, flat)
        return vector

    def read_array(self, vec: Any) -> Array:
        """Return this rank's entries of a Vec, for reading."""
        return vec.array_r

    def write_array(self, vec: Any, values: Array | float) -> None:
        """Overwrite this rank's entries of a Vec."""
        vec.array_w[:] = values

    def begin_pass(self, combine: Combiner | None) -> None:
        """Do nothing, because PETSc evaluates the sums."""

    def end_pass(self) -> None:
        """Do nothing, because the next pass reuses the memory."""


def make_vec_factory(
    layout: StateLayout, error_handler: CallbackErrorHandler
) -> PetscVecs | TorchVecs:
    """Return the object that creates the Vecs of `layout`."""
    return TorchVecs(layout, error_handler) if layout.has_torch_vectors else PetscVecs(layout)


def select_vectors(
    layout: StateLayout, options: TsOptions, *, is_implicit: bool, needs_arrays: bool
) -> StateLayout:
    """Return `layout` with the kind of Vec for a solve. All ranks choose the same. Collective.

    Args:
        layout: The layout of the state, with PETSc's own vectors.
        options: The PETSc options of the solve.
        is_implicit: Whether the method is implicit.
        needs_arrays: Whether a part of the solve needs PETSc's own vectors.
    """
    names = [name for name, _ in options.values]
    # These monitors and viewers read the entries of a Vec.
    if needs_arrays or any(name.startswith("ts_monitor_") or "solution" in name for name in names):
        return layout
    communicator = layout.communicator
    device = layout.leaves[0].device
    has_one_device = all(leaf.device == device for leaf in layout.leaves)
    if communicator.all(device != HOST):
        is_suitable = communicator.all(has_one_device)
    else:
        is_large = layout.max_local_size >= MIN_TORCH_VECTOR_SIZE and not is_implicit
        is_suitable = is_large and communicator.all(has_one_device and device == HOST)
    if is_suitable and has_expected_operation_table() and not (is_implicit and is_debug_build()):
        # A Krylov basis needs double precision, and half precision would lose the increments.
        min_dtype = torch.float64 if is_implicit else torch.float32
        dtype = torch.promote_types(layout.time_dtype, min_dtype)
        return replace(layout, vector_device=device, has_torch_vectors=True, vector_dtype=dtype)
    return layout
