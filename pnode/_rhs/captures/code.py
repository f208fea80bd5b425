"""Static inspection of code: the names that it references, and whether it belongs to a library."""

import argparse
import dis
import functools
import sys
import sysconfig
import types
from typing import NamedTuple

from torch import nn

from pnode._core.results import Solution, Stats

_BINARY_OPERATORS = ("add", "sub", "mul", "matmul", "truediv", "pow")
# The attributes that Python or PyTorch may look up although f's code does not name them.
IMPLICITLY_REFERENCED_NAMES = frozenset(
    {"forward", "backward", "setup_context", "training"}
    | {f"__{name}__" for name in ("call", "wrapped", "getattr", "getitem", "get", "iter", "len")}
    | {f"__{name}__" for name in ("enter", "exit", "bool", "float", "neg", "contains")}
    | {f"__{prefix}{name}__" for name in _BINARY_OPERATORS for prefix in ("", "r")}
)
# Code that references one of these names can read any attribute.
REFLECTION_NAMES = frozenset({"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"})
_LIBRARY_PACKAGES = ("torch", "numpy", "pnode", "mpi4py", "petsc4py")
# Library classes, and modules of classes, whose methods do not read a subclass's attributes.
_PASSIVE_BASES = (object, nn.Module, argparse.Namespace, types.SimpleNamespace, Solution, Stats)
_PASSIVE_MODULES = ("abc", "typing")


class ClassHierarchy(NamedTuple):
    """The method resolution order of a class, divided into user code and library code.

    Attributes:
        user_classes: The classes that do not come from a library, including the class itself.
        is_read_by_library: Whether the methods of a library class may read instance attributes.
    """

    user_classes: tuple[type, ...]
    is_read_by_library: bool


@functools.lru_cache(maxsize=4096)
def get_referenced_names(code: types.CodeType) -> tuple[str, ...]:
    """Return the names of the globals and attributes that `code` and its nested code may use.

    String constants that are identifiers count too, since they may be arguments of `getattr`.
    """
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += get_referenced_names(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            names.append(constant)
    return tuple(dict.fromkeys(names))


@functools.lru_cache(maxsize=4096)
def get_imported_modules(code: types.CodeType) -> frozenset[str]:
    """Return the modules that `code` and its nested code import, and their top-level packages."""
    module_names = {
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname == "IMPORT_NAME"
    }
    nested_imports = (
        get_imported_modules(constant)
        for constant in code.co_consts
        if isinstance(constant, types.CodeType)
    )
    return frozenset(module_names.union(map(get_package_name, module_names), *nested_imports))


def get_package_name(module_name: str | None) -> str:
    """Return the top-level package of a module, or an empty string if `module_name` is None."""
    return (module_name or "").partition(".")[0]


def _get_package_file(package: str) -> str:
    """Return the `__file__` of an imported package, or an empty string if it has none."""
    return getattr(sys.modules.get(package), "__file__", None) or ""


@functools.cache
def is_installed(package: str) -> bool:
    """Return whether `package` was imported from site-packages or dist-packages."""
    return "-packages" in _get_package_file(package)


@functools.cache
def is_library(package: str) -> bool:
    """Return whether `package` is in the standard library, or is pnode or a core dependency."""
    if package not in sys.stdlib_module_names:
        return package in _LIBRARY_PACKAGES
    # A user's module may shadow a standard one, such as `wave` or `signal`.
    filename = _get_package_file(package)
    return not filename or filename.startswith(sysconfig.get_path("stdlib"))


@functools.lru_cache(maxsize=1024)
def get_user_base_classes(cls: type) -> ClassHierarchy:
    """Return the user's classes among the bases of `cls`, and whether a library reads instances."""
    user_classes = tuple(
        base for base in cls.__mro__ if not is_library(get_package_name(base.__module__))
    )
    is_read_by_library = any(
        base not in user_classes
        and base not in _PASSIVE_BASES
        and base.__module__ not in _PASSIVE_MODULES
        for base in cls.__mro__
    )
    return ClassHierarchy(user_classes, is_read_by_library)
