"""Propagation of exceptions from Python callbacks to the caller of PETSc."""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any

from pnode._core.communicator import Communicator
from pnode._petsc.runtime import get_petsc

ERROR_CODE = 83  # PETSC_ERR_USER
_C_CALLBACK_TYPE = ctypes.PYFUNCTYPE(ctypes.c_int)


class CallbackErrorHandler:
    """Stores an exception from a callback, and raises it after PETSc has returned.

    An exception that unwinds through PETSc is sometimes lost and leaves only an error code. So
    the first exception is stored, and the remaining callbacks of that PETSc call are skipped.
    With several ranks the exception also unwinds through PETSc, which must return immediately,
    before a reduction that the other ranks may never reach.

    Attributes:
        error: The stored exception, or None.
    """

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self.error: BaseException | None = None

    def wrap_callback(
        self, callback: Callable[..., Any], fallback: Callable[..., Any] | None = None
    ) -> Callable[..., Any]:
        """Wrap a callback so that its exception is stored.

        Args:
            callback: The function for PETSc to call.
            fallback: Replaces `callback` after an exception, to make an iterative solver stop.

        Returns:
            The function to register with PETSc.
        """

        def wrapped_callback(*args: Any) -> Any:
            if self.error is None:
                try:
                    return callback(*args)
                except BaseException as error:
                    self.error = error
                    self._communicator.broadcast_error(error)
            if self._communicator.size > 1:
                raise self.error
            return None if fallback is None else fallback(*args)

        return wrapped_callback

    def make_c_callback(self, callback: Callable[[], None]) -> Any:
        """Return a C function that ignores its arguments, and behaves like a wrapped `callback`.

        It saves the petsc4py objects that a wrapped callback receives, which cost as much as a
        small f. It must outlive its use by PETSc, is not reentrant, and fails after an exception.
        """
        error_codes = self._iter_error_codes(callback)
        next(error_codes)
        return _C_CALLBACK_TYPE(error_codes.__next__)

    def _iter_error_codes(self, callback: Callable[[], None]) -> Iterator[int]:
        """Run `callback` for each item after the first.

        A signal that arrives while PETSc runs is handled on entry to Python code, and ctypes would
        discard its KeyboardInterrupt. Unlike a function, a generator is entered inside a try block.
        """
        try:
            while True:
                yield 0
                if self.error is not None:
                    break
                callback()
        except BaseException as error:
            if isinstance(error, GeneratorExit) and not error.__traceback__.tb_next:  # type: ignore[union-attr]
                return  # The generator is being freed.
            self.error = error
            self._communicator.broadcast_error(error)
        while True:
            yield ERROR_CODE if self.error is None or self._communicator.size > 1 else 0

    def run(self, petsc_function: Callable[..., Any], *args: Any) -> None:
        """Call `petsc_function(*args)`, then raise the exception of any wrapped callback."""
        try:
            petsc_function(*args)
        except get_petsc().Error as error:
            # A KeyboardInterrupt can be raised in the wrapper, just outside its try block.
            self.error = self.error or error.__cause__ or error
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = None  # Break the reference cycle through the traceback.
