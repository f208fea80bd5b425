"""Deferral of SIGINT (Ctrl-C) to the next reduction, where the other ranks can be notified.

A rank that raised `KeyboardInterrupt` at once could leave its neighbors blocked in a halo exchange.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from pnode._core.mpi.process import ABORT_TIMEOUT_SECONDS

# It is shorter than the time for which another interrupted rank waits before it aborts the job.
_MAX_DEFERRAL_SECONDS = ABORT_TIMEOUT_SECONDS / 2


class InterruptHandler:
    """Records a SIGINT, and raises `KeyboardInterrupt` for it at a safe point."""

    def __init__(self) -> None:
        self._timer: threading.Timer | None = None  # It is set while an interrupt is pending.

    @contextmanager
    def defer_interrupts(self) -> Iterator[None]:
        """Defer SIGINT until `raise_if_pending` is called or the context exits.

        This does nothing outside the main thread, or if SIGINT has a handler other than Python's
        default. So only the outermost of several nested contexts has an effect.
        """
        has_default_handler = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if not (has_default_handler and threading.current_thread() is threading.main_thread()):
            yield
            return
        signal.signal(signal.SIGINT, self._handle_signal)
        try:
            yield
        except BaseException:
            self._clear_pending()
            raise
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        self.raise_if_pending()

    def raise_if_pending(self) -> None:
        """Raise `KeyboardInterrupt` if a SIGINT was deferred."""
        if self._timer is not None:
            self._clear_pending()
            raise KeyboardInterrupt

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        # A second SIGINT is not deferred. The timer sends one if no reduction starts in time.
        self.raise_if_pending()
        arguments = threading.get_ident(), signal.SIGINT
        self._timer = threading.Timer(_MAX_DEFERRAL_SECONDS, signal.pthread_kill, arguments)
        self._timer.start()

    def _clear_pending(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


interrupt_handler = InterruptHandler()
