"""The report of how f ran, in `Stats` and through the logger "pnode"."""

import contextlib
import functools
import logging
import re
import traceback
import types

from torch import nn

from pnode._core.results import LIBRARY_DIRECTORIES, Stats, TraceError

DISABLED_REASON = "the solve has compile=False"

_MAX_REMEMBERED_MESSAGES = 1024
_logger = logging.getLogger("pnode")


def format_eager_reason(error: TraceError, function: object) -> str:
    """Return the cause of `error`, with the file and line in the user's code if there is one.

    Args:
        error: Why `function` is not traced.
        function: The user's f, whose definition is the location of last resort.
    """
    cause = error.args[0]
    if cause.startswith("it "):
        cause = "f" + cause.removeprefix("it")
    location = find_error_location(error) or _find_definition(function)
    return f"{cause} ({location})" if location else cause


def format_path(path: str) -> str:
    """Return a path of the traversal as the expression that a user would write."""
    path = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", path)
    path = re.sub(r" \([\w.<>]+\)", "", path)
    return path.rpartition(": ")[2].removeprefix("global ")


def report_compiler(
    stats: Stats, compiler: str, eager_reason: str | None, function: object
) -> None:
    """Store how `function` runs in `stats`, and log that unless the same message was logged."""
    stats.compiler = compiler
    stats.eager_reason = eager_reason
    level = logging.DEBUG if eager_reason is DISABLED_REASON else logging.INFO
    if not _logger.isEnabledFor(level):
        return
    location = _find_definition(function)
    subject = f"f at {location}" if location else "f"
    if eager_reason is None:
        _log_once(level, f"{subject} runs with the compiler {compiler!r}")
    else:
        _log_once(level, f"{subject} runs in eager mode: {eager_reason}")


@functools.lru_cache(maxsize=_MAX_REMEMBERED_MESSAGES)
def _log_once(level: int, message: str) -> None:
    _logger.log(level, message)


def find_error_location(error: TraceError) -> str | None:
    """Return the location of `error`, or the innermost line of user code in its traceback."""
    if error.location:
        return error.location
    location = None
    for frame, line in traceback.walk_tb((error.__cause__ or error).__traceback__):
        if _is_user_code(frame.f_code):
            location = f"{frame.f_code.co_filename}:{line}"
    return location


def _find_definition(function: object) -> str | None:
    """Return the first line of the code that a call of `function` runs, if that is the user's."""
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, nn.Module):
        function = function.forward
    if isinstance(function, types.MethodType):
        function = function.__func__
    if not isinstance(function, types.FunctionType):
        function = type(function).__call__
    if isinstance(function, types.FunctionType) and _is_user_code(function.__code__):
        return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
    return None


def _is_user_code(code: types.CodeType) -> bool:
    filename = code.co_filename
    return not filename.startswith((*LIBRARY_DIRECTORIES, "<pnode", contextlib.__file__))
