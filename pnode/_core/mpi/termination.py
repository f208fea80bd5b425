"""The removal of checkpoint directories when SIGTERM, SIGHUP or an abort ends the process.

The signal handlers are installed only while a directory is registered, and only for signals that
have their default action.
"""

import ctypes
import os
import shutil
import signal
import threading
import time
from pathlib import Path
from types import FrameType
from typing import NoReturn

from pnode._core.communicator import active_solve
from pnode._core.mpi.launcher import is_launched

SIGNAL_STATUS_OFFSET = 128  # A shell reports termination by signal n as the status 128 + n.

_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_MAX_DEFERRAL_SECONDS = 1.0
_LINGER_SECONDS = 1.0  # The time that the other ranks get to remove their directories.

# Unlike the signal module, these see a handler that C code installed, and work in any thread.
_get_disposition = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
    ("PyOS_getsig", ctypes.pythonapi)
)
_set_disposition = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)

_directories: set[Path] = set()
_deferred_signal: int | None = None


def register_directory(path: Path) -> None:
    """Register `path` for removal if the process is terminated before `remove_directory`."""
    _directories.add(path)
    _update_handlers()


def remove_directory(path: Path) -> None:
    """Remove `path` if this process registered it. A forked child inherits no registrations."""
    if path in _directories:
        shutil.rmtree(path, ignore_errors=True)
        _directories.discard(path)
        _update_handlers()


def remove_all_directories() -> None:
    """Remove all registered directories, just before the process is terminated."""
    for path in list(_directories):
        shutil.rmtree(path, ignore_errors=True)


def deliver_deferred_signal() -> None:
    """Terminate the process if a signal was deferred during a distributed solve."""
    if _deferred_signal is not None:
        _terminate_process(_deferred_signal)


def _update_handlers() -> None:
    """Install the handlers if a directory is registered, and uninstall them otherwise."""
    if threading.current_thread() is not threading.main_thread():
        return  # Python lets only the main thread change a handler.
    for signal_number in _SIGNALS:
        if _directories and _get_disposition(signal_number) is None:  # SIG_DFL is a null pointer.
            signal.signal(signal_number, _handle_signal)
        elif not _directories and signal.getsignal(signal_number) is _handle_signal:
            signal.signal(signal_number, signal.SIG_DFL)


def _handle_signal(signal_number: int, frame: FrameType | None) -> None:
    """Terminate the process, or defer the first signal that arrives in a distributed solve."""
    global _deferred_signal
    if signal.getsignal(signal_number) is not _handle_signal:
        return  # The script's handler has called the one that it replaced.
    if (
        _deferred_signal is not None
        or active_solve.communicator is None
        or active_solve.communicator.size == 1
    ):
        _terminate_process(signal_number)
    # A rank that waits for this one in a halo exchange cannot run its own handler, so continue to
    # the next reduction. The timer repeats the signal if none comes in time.
    _deferred_signal = signal_number
    arguments = threading.get_ident(), signal_number
    threading.Timer(_MAX_DEFERRAL_SECONDS, signal.pthread_kill, arguments).start()


def _terminate_process(signal_number: int) -> NoReturn:
    """Remove the directories, and then perform the default action of the signal."""
    try:
        remove_all_directories()
        if is_launched():  # When one rank dies, the launcher kills the others with SIGKILL.
            _set_disposition(signal_number, signal.SIG_IGN)
            time.sleep(_LINGER_SECONDS)
    finally:
        _set_disposition(signal_number, None)
        signal.raise_signal(signal_number)
        # The default action does not terminate process 1 of a container.
        os._exit(SIGNAL_STATUS_OFFSET + signal_number)


def _reset_after_fork() -> None:
    global _deferred_signal
    _deferred_signal = None
    _directories.clear()
    _update_handlers()


os.register_at_fork(after_in_child=_reset_after_fork)
