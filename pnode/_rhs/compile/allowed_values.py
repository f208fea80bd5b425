"""The Python values that a pure f may use, judged by their types and not by their contents."""

import abc
import dataclasses
import functools
import inspect
import types
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnode._rhs.captures.bindings import MAX_CONTAINER_LENGTH
from pnode._rhs.captures.code import (
    IMPLICITLY_REFERENCED_NAMES,
    get_package_name,
    get_user_base_classes,
    is_library,
)
from pnode._rhs.captures.values import MODULE_HOOK_ATTRIBUTES
from pnode._rhs.compile.allowlist import ALLOWED_BASE_CLASSES, is_allowed_tensor

IMMUTABLE_TYPES = frozenset(
    {bool, int, float, str, type(None), range, slice, np.float32, np.float64, np.int64}
    | {torch.dtype, torch.device, torch.Size}
)
CONTAINER_TYPES = (tuple, list, dict)
# The traversal continues with the function that each of these wraps.
_WRAPPER_TYPES = frozenset(
    {types.MethodType, staticmethod, classmethod, property, functools.partial}
)
_GRAD_MODE_TYPES = (torch.enable_grad, torch.no_grad, torch.inference_mode)
_GRAD_MODE_WRAPPER_CODE = torch.no_grad()(lambda: None).__code__
# An override of one of these changes what a call of an `nn.Module` runs.
_MODULE_CALL_METHODS = frozenset({"_call_impl", "_compiled_call_impl", "_slow_forward"})
_UNCALLED_METHODS = """
    annotate_func copy deepcopy delattr getstate init init_subclass post_init reduce repr setattr
    setstate str
"""
# The traversal checks the implicitly called methods, and a pure f has no use for the others.
_ALLOWED_SPECIAL_METHODS = IMPLICITLY_REFERENCED_NAMES | {
    f"__{name}__" for name in _UNCALLED_METHODS.split()
}


def describe_disallowed_value(value: Any) -> str | None:
    """Return why a pure f must not use `value`, as a noun phrase, or None if it may.

    A function or a Python module is not judged here, and neither is what `value` references.
    """
    cls = type(value)
    if cls in _WRAPPER_TYPES:
        return None
    if cls in CONTAINER_TYPES:
        is_long = len(value) > MAX_CONTAINER_LENGTH
        return f"a {cls.__name__} of more than {MAX_CONTAINER_LENGTH} items" if is_long else None
    if issubclass(cls, Tensor):
        is_allowed = not torch.nn.parameter.is_lazy(value) and is_allowed_tensor(value)
        return None if is_allowed else "a tensor of an unsupported type, dtype, layout or device"
    if issubclass(cls, type):
        # The `__init__` of a layer draws random numbers. That of a user's class gets a trap.
        is_allowed = _is_allowed_class(value) and (
            value.__init__ is object.__init__ or is_user_function(value.__init__)
        )
        return None if is_allowed else "a class that is not on the allowlist"
    if not (_is_allowed_class(cls) and hasattr(value, "__dict__")):
        return f"of the type {cls.__name__}, which is not on the allowlist"
    attributes = vars(value)
    if any(map(attributes.get, MODULE_HOOK_ATTRIBUTES)):
        return "a module with a hook"
    return None if _MODULE_CALL_METHODS.isdisjoint(attributes) else "a compiled module"


def is_user_function(value: object) -> bool:
    """Return whether `value` is a Python function from outside the core libraries."""
    return isinstance(value, types.FunctionType) and not is_library(
        get_package_name(value.__globals__.get("__name__"))
    )


def unwrap_grad_mode(value: object) -> object | None:
    """Return the function that `value` wraps if it results from a decorator such as `no_grad()`."""
    if not isinstance(value, types.FunctionType) or is_user_function(value):
        return None
    if value.__code__.co_code != _GRAD_MODE_WRAPPER_CODE.co_code:  # Each has a renamed copy.
        return None
    variables = inspect.getclosurevars(value).nonlocals
    context = getattr(variables.get("ctx_factory"), "__self__", None)
    return variables["func"] if type(context) in _GRAD_MODE_TYPES else None


def is_library_constant(value: object) -> bool:
    """Return whether `value` is a dtype, a layout, `newaxis` or a mathematical constant."""
    if value is None or type(value) in (torch.dtype, torch.layout, torch.memory_format):
        return True
    return type(value) is float and value in (np.pi, 2 * np.pi, np.e, np.inf)


def defines_method(cls: type, names: Collection[str]) -> bool:
    """Return whether the user has written one of these methods in `cls` or in a base class."""
    return any(
        name in vars(base) and not _is_generated_by_dataclass(vars(base)[name])
        for base in get_user_base_classes(cls).user_classes
        for name in names
    )


def _is_allowed_class(cls: Any) -> bool:
    """Return whether `cls` has only allowed bases, and no method that the traversal would miss."""
    if type(cls) not in (type, abc.ABCMeta):
        return False
    user_bases, _ = get_user_base_classes(cls)
    if not all(base in ALLOWED_BASE_CLASSES or base in user_bases for base in cls.__mro__):
        return False
    for base in user_bases:
        for name, member in vars(base).items():
            if name in _MODULE_CALL_METHODS:
                return False
            is_unchecked = name[:2] == "__" and name not in _ALLOWED_SPECIAL_METHODS
            if is_unchecked and _is_executable(member) and not _is_generated_by_dataclass(member):
                return False
    return True


def _is_generated_by_dataclass(method: Any) -> bool:
    filename = getattr(getattr(method, "__code__", None), "co_filename", None)
    if filename == "<string>":
        # `dataclass` compiles a method from a string, and then replaces its `__qualname__`.
        return bool(method.__qualname__ != method.__code__.co_qualname)
    return filename == dataclasses.__file__


def _is_executable(member: object) -> bool:
    return callable(member) or isinstance(member, classmethod | property)
