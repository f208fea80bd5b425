"""Pools of idle steppers. Creating a stepper costs more than a short solve."""

import atexit
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pnode._core.layout import StateLayout
from pnode._core.lazy_vector import Combiner
from pnode._core.mpi.communicator import MpiCommunicator
from pnode._methods.tableau import ButcherTableau
from pnode._petsc.finalization import check_not_finalized
from pnode._petsc.options import TsOptions
from pnode._petsc.runtime import get_petsc, get_petsc_comm
from pnode._petsc.ts import Stepper

_MAX_POOL_SIZE = 16
_MAX_POOL_BYTES = 256 * 2**20  # The most recently used stepper does not count toward this limit.
_VECTORS_PER_STAGE = 3  # The stage value, the slope and the adjoint term.
_VECTORS_PER_STEPPER = 6  # The state, its cotangent and work vectors.

# The pool for serial solves. Each pool is ordered from least to most recently used.
_serial_pool: list[Stepper] = []
_pool_lock = threading.RLock()  # A KeyboardInterrupt can leave a lock held by its thread.


@contextmanager
def acquire_stepper(
    layout: StateLayout,
    tableau: ButcherTableau,
    options: TsOptions,
    combine: Combiner | None = None,
) -> Iterator[Stepper]:
    """Provide a configured stepper for exclusive use, so that solves can nest or run concurrently.

    The stepper returns to the pool on a normal exit, and is destroyed after an exception. Each MPI
    communicator has a separate pool, whose contents are the same on all its ranks. `combine`
    evaluates the sums of torch-backed Vecs.
    """
    check_not_finalized()
    communicator = layout.communicator
    if isinstance(communicator, MpiCommunicator):
        pool = communicator.get_cached(acquire_stepper, lambda: _create_pool(communicator))
    else:
        pool = _serial_pool
    stepper = _pop_matching_stepper(pool, layout, tableau, options)
    try:
        if stepper is None:
            if communicator.size > 1:
                communicator.check_consistent("making PETSc's stepper")
                # Free the Vecs that tensor views still referenced when their steppers were
                # destroyed. This is collective.
                get_petsc().garbage_cleanup(get_petsc_comm(communicator))
            stepper = Stepper(layout, tableau, options)
            stepper.configure()
        stepper.vecs.begin_pass(combine)
        yield stepper
        stepper.vecs.end_pass()
    except BaseException as error:
        communicator.broadcast_error(error)
        if stepper is not None:
            stepper.destroy()
        raise
    with _pool_lock:
        pool.append(stepper)
        while len(pool) > _MAX_POOL_SIZE or sum(map(_estimate_bytes, pool[:-1])) > _MAX_POOL_BYTES:
            pool.pop(0).destroy()


def _create_pool(communicator: MpiCommunicator) -> list[Stepper]:
    pool: list[Stepper] = []
    communicator.finalizers.append(lambda: clear_stepper_pool(pool))
    return pool


def _pop_matching_stepper(
    pool: list[Stepper], layout: StateLayout, tableau: ButcherTableau, options: TsOptions
) -> Stepper | None:
    with _pool_lock:
        for stepper in reversed(pool):
            if (stepper.tableau, stepper.layout, stepper.options) == (tableau, layout, options):
                pool.remove(stepper)
                return stepper
    return None


def _estimate_bytes(stepper: Stepper) -> int:
    """Estimate the memory of a stepper's vectors. The result is the same on every rank."""
    layout = stepper.layout
    vector_count = _VECTORS_PER_STEPPER
    if not layout.has_torch_vectors:  # Otherwise the stages hold no memory between passes.
        vector_count += _VECTORS_PER_STAGE * len(stepper.tableau.b)
    return layout.vector_dtype.itemsize * layout.max_local_size * vector_count


@atexit.register
def clear_stepper_pool(pool: list[Stepper] = _serial_pool) -> None:
    """Destroy the idle steppers in a pool, by default the serial one."""
    while pool:
        pool.pop().destroy()
