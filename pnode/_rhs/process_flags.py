"""Thread-safe temporary changes of process-wide settings, such as PyTorch's global flags."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack


class SharedOverride:
    """A reference-counted context: the first thread to enter applies it, and the last undoes it.

    If threads entered `make_context()` separately, one could save the other's override as the
    original value and restore it permanently.

    Args:
        make_context: Returns the context manager that applies the override and undoes it.
    """

    def __init__(self, make_context: Callable[[], AbstractContextManager[object]]) -> None:
        self._make_context = make_context
        self._lock = threading.RLock()
        self._entry_count = 0
        self._stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._entry_count == 0:
                self._stack.enter_context(self._make_context())
            self._entry_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if self._entry_count == 0:
                self._stack.close()
