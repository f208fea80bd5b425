"""A PETSc Vec whose operations run in torch, in the state's dtype and on its device.

Such a Vec has one unused entry on each rank. `VecSetOperation` replaces the entries of its
operation table with callbacks that act on a `LazyVector`, and `VecDuplicate` copies the table, so
the work vectors of a TS, a SNES or a KSP are of the same kind. An operation that has no replacement
fails when it asks for the array, so it cannot return a wrong number.
"""

import ctypes
import math
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from pnode._core.layout import Array, StateLayout
from pnode._core.lazy_vector import Combiner, LazyVector, combine_terms
from pnode._core.scalars import compute_dot, read_scalars
from pnode._petsc.callback_errors import ERROR_CODE, CallbackErrorHandler
from pnode._petsc.runtime import get_c_function, get_int_type, get_petsc, get_petsc_comm

_NORM_2 = 1  # Of the enumeration NormType.

# The C type of each parameter, by the letter that stands for it in `_Operation.parameters`.
_HANDLE = ctypes.c_void_p
_PARAMETER_TYPES: dict[str, Any] = {
    "v": _HANDLE,
    "V": ctypes.POINTER(_HANDLE),
    "s": ctypes.c_double,
    "S": ctypes.POINTER(ctypes.c_double),
    "e": ctypes.c_int,
    "p": ctypes.c_void_p,
}


class _Operation(NamedTuple):
    """An entry of `struct _VecOps`. PETSc's public enumeration lists few of the indices.

    Attributes:
        table_index: Its index in the table.
        function: A public function that calls the entry with its own arguments.
        parameters: A letter for each: "v" is a Vec, "s" a scalar, "n" a count, "e" an enumeration
            and "p" another pointer. An uppercase letter is an array.
        method: The name of the `TorchVecs` method that replaces it.
    """

    table_index: int
    function: str
    parameters: str
    method: str


_OPERATIONS = (
    _Operation(3, "VecDot", "vvS", "_compute_dot"),
    _Operation(4, "VecMDot", "vnVS", "_compute_dots"),
    _Operation(5, "VecNorm", "veS", "_compute_norm"),
    _Operation(6, "VecTDot", "vvS", "_compute_dot"),
    _Operation(8, "VecScale", "vs", "_scale"),
    _Operation(9, "VecCopy", "vv", "_copy"),
    _Operation(10, "VecSet", "vs", "_fill"),
    _Operation(12, "VecAXPY", "vsv", "_axpy"),
    _Operation(13, "VecAXPBY", "vssv", "_axpby"),
    _Operation(14, "VecMAXPY", "vnSV", "_maxpy"),
    _Operation(15, "VecAYPX", "vsv", "_aypx"),
    _Operation(16, "VecWAXPY", "vsvv", "_waxpy"),
    _Operation(17, "VecAXPBYPCZ", "vsssvv", "_axpbypcz"),
    _Operation(23, "VecGetArray", "vp", "_raise_unsupported"),
    _Operation(38, "VecNormBegin", "veS", "_compute_local_norm"),
    _Operation(61, "VecDotNorm2", "vvSS", "_compute_dot_and_square"),
)


def _get_callback_type(operation: _Operation) -> Any:
    types = _PARAMETER_TYPES | {"n": get_int_type()}
    return ctypes.PYFUNCTYPE(ctypes.c_int, *(types[letter] for letter in operation.parameters))


def _set_operation(vec: Any, index: int, callback: Any) -> None:
    get_c_function("VecSetOperation")(_HANDLE(vec.handle), ctypes.c_int(index), callback)


@cache
def has_expected_operation_table() -> bool:
    """Return whether each of PETSc's functions calls the table entry that `_OPERATIONS` lists."""
    return all(map(_is_called_at_index, _OPERATIONS))


def _is_called_at_index(operation: _Operation) -> bool:
    """Install a callback that ignores its arguments and fails, which is safe in any entry."""
    petsc = get_petsc()
    calls = []

    @ctypes.PYFUNCTYPE(ctypes.c_int)
    def callback() -> int:
        calls.append(operation)
        return ERROR_CODE

    vecs = [petsc.Vec().createSeq(1, comm=petsc.COMM_SELF) for _ in operation.parameters]
    arguments = []
    for letter, vec in zip(operation.parameters, vecs, strict=True):
        vec.array_w[:] = 1.0
        _set_operation(vec, operation.table_index, callback)
        arguments.append(_make_probe_argument(letter, vec))
    error_code = get_c_function(operation.function)(*arguments)
    if operation.function == "VecNormBegin" and not error_code:
        get_c_function("VecNormEnd")(*arguments)  # An open reduction would break all later ones.
    is_called = error_code == ERROR_CODE and len(calls) == 1
    for vec in vecs:
        # The entry could be the destructor, and the failure may have left the Vec locked.
        _set_operation(vec, operation.table_index, None)
        vec.destroy()
    return is_called


def _make_probe_argument(letter: str, vec: Any) -> Any:
    return {
        "v": _HANDLE(vec.handle),
        "V": (_HANDLE * 1)(vec.handle),
        "s": ctypes.c_double(2.0),
        "S": (ctypes.c_double * 1)(2.0),
        "n": get_int_type()(1),
        "e": ctypes.c_int(_NORM_2),
        "p": ctypes.pointer(_HANDLE()),
    }[letter]


class TorchVecs:
    """Creates the torch-backed Vecs of one layout, and holds their values.

    It must outlive every use of those Vecs, whose operation tables point to its callbacks.

    Args:
        layout: The layout of the state.
        error_handler: Receives the exceptions of the operations.
    """

    def __init__(self, layout: StateLayout, error_handler: CallbackErrorHandler) -> None:
        self._layout = layout
        self._error_handler = error_handler
        self._combine: Combiner = combine_terms
        self._vectors: dict[int, LazyVector] = {}  # By object id, since handles are reused.
        self._id = ctypes.c_int64()
        self._id_pointer = ctypes.pointer(self._id)
        self._get_id = get_c_function("PetscObjectGetId")
        self._callbacks = {
            operation.table_index: _get_callback_type(operation)(
                _guard_operation(getattr(self, operation.method), error_handler)
            )
            for operation in _OPERATIONS
        }

    def create_vec(self) -> Any:
        """Create a Vec whose value is zero."""
        communicator = self._layout.communicator
        vec = get_petsc().Vec().create(get_petsc_comm(communicator))
        vec.setSizes(self.get_sizes(), bsize=1)
        vec.setType("standard")
        for index, callback in self._callbacks.items():
            _set_operation(vec, index, callback)
        return vec

    def get_sizes(self) -> tuple[int, int]:
        """Return the local and the global size that PETSc sees."""
        return 1, self._layout.communicator.size

    def get_vector(self, vec: Any) -> LazyVector:
        """Return the value of a Vec."""
        return self._find_vector(vec.handle)

    def read_array(self, vec: Any) -> Array:
        """Return this rank's entries of a Vec, for reading."""
        return self._layout.view_as_array(self.get_vector(vec).value)

    def write_array(self, vec: Any, values: Array | float) -> None:
        """Overwrite this rank's entries of a Vec."""
        self._layout.view_as_array(self.get_vector(vec).overwrite())[:] = values
        vec.stateIncrease()

    def begin_pass(self, combine: Combiner | None) -> None:
        """Evaluate sums with `combine`, or by default with torch's eager operations."""
        _install_unraisable_hook()
        self._combine = combine or combine_terms
        for vector in self._vectors.values():
            vector.combine = self._combine

    def end_pass(self) -> None:
        """Release all tensors, and the function that `begin_pass` received."""
        self.begin_pass(None)
        for vector in self._vectors.values():
            vector.set_zero()

    def _find_vector(self, handle: int) -> LazyVector:
        self._get_id(_HANDLE(handle), self._id_pointer)
        vector = self._vectors.get(self._id.value)
        if vector is None:
            vector = self._vectors[self._id.value] = LazyVector(self._layout, self._combine)
        return vector

    def _scale(self, x: int, alpha: float) -> None:
        self._find_vector(x).scale(alpha)

    def _copy(self, source: int, destination: int) -> None:
        self._find_vector(destination).copy_from(self._find_vector(source))

    def _fill(self, x: int, value: float) -> None:
        vector = self._find_vector(x)
        if value == 0:
            vector.set_zero()
        elif math.isfinite(value):
            self._raise_unsupported()  # VecSet would cache the norm of the Vec's unused entries.
        else:
            vector.overwrite().fill_(value)

    def _axpy(self, y: int, alpha: float, x: int) -> None:
        self._find_vector(y).add_scaled(alpha, self._find_vector(x))

    def _axpby(self, y: int, alpha: float, beta: float, x: int) -> None:
        self._scale(y, beta)
        self._axpy(y, alpha, x)

    def _aypx(self, y: int, beta: float, x: int) -> None:
        self._axpby(y, 1.0, beta, x)

    def _waxpy(self, w: int, alpha: float, x: int, y: int) -> None:
        self._copy(y, w)
        self._axpy(w, alpha, x)

    def _axpbypcz(self, z: int, alpha: float, beta: float, gamma: float, x: int, y: int) -> None:
        self._axpby(z, alpha, gamma, x)
        self._axpy(z, beta, y)

    def _maxpy(self, y: int, count: int, alphas: Any, xs: Any) -> None:
        vector = self._find_vector(y)
        for alpha, x in zip(alphas[:count], xs[:count], strict=True):
            if alpha:
                vector.add_scaled(alpha, self._find_vector(x))

    def _compute_local_dots(self, x: int, ys: list[int]) -> list[float]:
        value = self._find_vector(x).value
        return read_scalars([compute_dot(value, self._find_vector(y).value) for y in ys])

    def _compute_dots(self, x: int, count: int, ys: Any, out: Any) -> None:
        products = self._compute_local_dots(x, ys[:count])
        for index, product in enumerate(self._layout.communicator.allreduce_sum(products)):
            out[index] = product

    def _compute_dot(self, x: int, y: int, out: Any) -> None:
        self._compute_dots(x, 1, [y], out)

    def _compute_dot_and_square(self, x: int, y: int, dot: Any, square: Any) -> None:
        self._compute_dot(x, y, dot)
        self._compute_dot(y, y, square)

    def _compute_local_norm(self, x: int, norm_type: int, out: Any) -> None:
        if norm_type != _NORM_2:
            self._raise_unsupported()
        out[0] = math.sqrt(self._compute_local_dots(x, [x])[0])

    def _compute_norm(self, x: int, norm_type: int, out: Any) -> None:
        self._compute_local_norm(x, norm_type, out)
        out[0] = math.sqrt(self._layout.communicator.sum(out[0] * out[0]))

    def _raise_unsupported(self, *_: Any) -> None:
        raise NotImplementedError(
            "A PETSc option selected a vector operation that needs the state's entries in a PETSc "
            "array, but they are in torch tensors. Remove that option, or solve on the CPU."
        )


def _guard_operation(
    operation: Callable[..., None], error_handler: CallbackErrorHandler
) -> Callable[..., int]:
    """Convert an exception to an error code, since ctypes would print it and continue."""

    def run_operation(*args: Any) -> int:
        try:
            operation(*args)
        except BaseException as error:
            error_handler.error = error_handler.error or error
            return ERROR_CODE
        return 0

    return run_operation


class _UnraisableHook:
    """Stores a KeyboardInterrupt that was raised in `run_operation` before its try block.

    A signal that arrives while PETSc runs is handled on entry to the next Python function.
    """

    def __init__(self, previous_hook: Callable[[Any], object]) -> None:
        self._previous_hook = previous_hook

    def __call__(self, unraisable: Any) -> None:
        frame = getattr(unraisable.exc_traceback, "tb_frame", None)
        if frame is not None and frame.f_globals is globals() and "error_handler" in frame.f_locals:
            frame.f_locals["error_handler"].error = unraisable.exc_value
        else:
            self._previous_hook(unraisable)


def _install_unraisable_hook() -> None:
    if not isinstance(sys.unraisablehook, _UnraisableHook):
        sys.unraisablehook = _UnraisableHook(sys.unraisablehook)
