"""Traversal of the Python values that f can read: attributes, closure variables, globals and items.

No traversal of Python objects can find everything, so correctness must not depend on this one. It
finds the values to restore before a recomputation, whose result is verified, and the candidates
for the tensors and generators that observation of f then confirms.
"""

import builtins
import functools
import random
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pnode._core.layout import StateLayout
from pnode._core.results import Solution, Stats
from pnode._rhs.captures.bindings import (
    MAX_CONTAINER_LENGTH,
    MISSING,
    Binding,
    is_copyable_container,
)
from pnode._rhs.captures.code import (
    IMPLICITLY_REFERENCED_NAMES,
    REFLECTION_NAMES,
    get_imported_modules,
    get_package_name,
    get_referenced_names,
    get_user_base_classes,
    is_installed,
    is_library,
)
from pnode._rhs.captures.generators import (
    ADAPTED_GENERATOR_TYPES,
    AdaptedGenerator,
    RngAdapter,
    get_global_generator,
)

# Immutable types whose instances reference nothing that the traversal looks for.
ATOMIC_TYPES = frozenset(
    {bool, int, float, complex, str, bytes, type(None), range, slice}
    | {torch.dtype, torch.device, torch.Size, types.GetSetDescriptorType, StateLayout}
)
_STATELESS_DESCRIPTOR_TYPES = (types.MethodDescriptorType, types.MemberDescriptorType)
WEAK_REFERENCE_TYPES = (weakref.ref, weakref.ProxyType, weakref.CallableProxyType)
# The read-only attributes in which each kind of callable wrapper stores its contents.
_WRAPPER_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.partial: ("func", "args", "keywords"),
}
# Python 3.14 has neither `frozendict` nor lazy imports.
_MAPPING_TYPES: Any = (dict, types.MappingProxyType, getattr(builtins, "frozendict", dict))
_LAZY_IMPORT_TYPE = getattr(types, "LazyImportType", None)
# A bound built-in method, such as `tensor.mul`, is followed to its receiver for these types.
_RECEIVER_TYPES: Any = (Tensor, np.ndarray, list, _MAPPING_TYPES, *ADAPTED_GENERATOR_TYPES)

# The attributes in which an `nn.Module` stores its hooks.
MODULE_HOOK_ATTRIBUTES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
)
# The attributes that `nn.Module` itself defines, and those among them that are always visited.
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_MODULE_CONTENTS = ("_parameters", "_buffers", "_modules", *MODULE_HOOK_ATTRIBUTES)
# Library code reads the attributes of these types, so all are visited, whether referenced or not.
_FULLY_VISITED_TYPES = (nn.Module, torch.distributions.Distribution, torch.distributions.Transform)

# These read no attribute of the user's.
_PASSIVE_REPRS = (object.__repr__, nn.Module.__repr__)

# A larger call graph usually consists of a framework's internals. Only a complete traversal
# inspects more functions than this.
_MAX_FUNCTION_COUNT = 128


class _Namespace(NamedTuple):
    """The attributes of an object, class or module, each visited once some code references it.

    Attributes:
        container: The `container` of the attributes' bindings.
        attributes: The attributes by name.
        path: The path of the object, class or module.
        unvisited_names: The names of the attributes that have not been queued.
    """

    container: Any
    attributes: Mapping[str, Any]
    path: str
    unvisited_names: set[str]


def read_attribute(owner: object, name: str) -> Any:
    """Return an attribute, or `MISSING` if it does not exist or is an empty closure cell."""
    try:
        return getattr(owner, name, MISSING)
    except ValueError:
        return MISSING


def _read_global(global_variables: dict[str, Any], name: str) -> Any:
    return global_variables.get(name, MISSING)


def _get_referent(reference: Any) -> Any:
    """Return the target of a weak reference or weak proxy, or None if it has been collected."""
    try:
        if type(reference) is weakref.ref:
            return reference()
        return reference.__repr__.__self__  # A proxy forwards this lookup to its target.
    except ReferenceError:
        return None


class CapturedValues:
    """The values that are reachable from f, found by a breadth-first traversal.

    An attribute of a user's object is visited only if some reachable code references its name. A
    model that also stores its trainer or its data set therefore does not capture those.

    Code that runs in every solve calls `collect_captures`, which replays the `reads` of an earlier
    traversal. A traversal must therefore log each read on which its result depends.

    Args:
        f: The root of the traversal: a callable, or a container of callables.
        complete: Whether to include long containers, large call graphs and all attributes of
            library objects.

    Attributes:
        bindings: The assignable locations that were visited, with their values.
        tensors: The tensors, by path.
        generators: The `torch.Generator` objects.
        caches: The functions that `functools.lru_cache` wraps. Their entries are not visited.
        rng_adapters: Adapters of the Python and NumPy generators, by the id of the generator.
        pinned_ids: The ids of the objects that are referenced through a read-only location, such as
            the receiver of a bound method.
        untraceable_reason: Why f cannot be traced, or None if the traversal found no reason.
        has_compiled_code: Whether f may call a result of `torch.compile`.
        is_truncated: Whether a container or a function was skipped because `complete` is False.
        has_opaque_values: Whether a visited value has state that the traversal cannot see.
        has_records: Whether a namespace or a dataclass was visited, whose unvisited attributes may
            hold tensors.
        referenced_names: The names of the globals and attributes that the visited code uses.
        visited_ids: The ids of the visited values that are not atomic.
        container_lengths: Each visited container and its length at that time, by id.
        empty_containers: The containers that were not visited because they are empty.
        skipped_ids: The ids of the containers whose items were not visited because of their number.
        reads: For each read, `(getter, owner, key, value)` with `getter(owner, key)` as the value.
            The getter is None for a binding and for an item of a sequence.
    """

    # These hold no value of the user's, and are equal for all traversals with the same plan.
    STRUCTURAL_ATTRIBUTES = (
        "untraceable_reason",
        "has_compiled_code",
        "is_truncated",
        "has_records",
        "referenced_names",
    )

    def __init__(self, f: object, *, complete: bool = False) -> None:
        self.bindings: list[Binding] = []
        self.tensors: dict[str, Tensor] = {}
        self.generators: list[torch.Generator] = []
        self.caches: list[Any] = []
        self.rng_adapters: dict[int, RngAdapter] = {}
        self.pinned_ids = {id(f)}
        self.untraceable_reason: str | None = None
        self.has_compiled_code = False
        self.is_truncated = False
        self.has_opaque_values = False
        self.has_records = False
        self.empty_containers: list[Any] = []
        self.skipped_ids: set[int] = set()
        self.reads: list[tuple[Callable[[Any, Any], Any] | None, Any, Any, Any]] = []
        self._is_complete = complete
        self._user_packages = {get_package_name(getattr(f, "__module__", None))}
        self._function_count = 0
        self._uses_numpy = False
        self.container_lengths: dict[int, tuple[Any, int]] = {}
        self.visited_ids: set[int] = set()
        self._visited_class_ids: set[int] = set()
        self.referenced_names = set(IMPLICITLY_REFERENCED_NAMES)
        self._namespaces: list[_Namespace] = []
        self._compared_namespaces: list[_Namespace] = []  # `==` or `repr` reads all attributes.
        self._queue: deque[tuple[Any, str]] = deque([(f, "f")])  # Values and their paths.

        # Visiting a function adds names, which may make more attributes reachable.
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            self._add_referenced_attributes()
        self._read_compared_attributes()
        if self._uses_numpy and "random" in self.referenced_names:
            self._add_rng_adapter(get_global_generator("numpy.random"))

    def has_visited(self, value: object) -> bool:
        """Return whether the traversal visited `value`."""
        return id(value) in self.visited_ids

    def references_any(self, names: frozenset[str]) -> bool:
        """Return whether reachable code references a global or attribute with one of `names`."""
        return not self.referenced_names.isdisjoint(names)

    def has_changed(self) -> bool:
        """Return whether a binding or the length of a container has changed since the traversal."""
        return self.has_resized_container() or self._has_reassigned_binding()

    def has_resized_container(self) -> bool:
        """Return whether the length of a container has changed since the traversal."""
        return any(len(x) != length for x, length in self.container_lengths.values())

    def _has_reassigned_binding(self) -> bool:
        return any(binding.get() is not binding.value for binding in self.bindings)

    def may_hold_graphs(self) -> bool:
        """Return whether the values of `bindings` may contain a tensor that has a `grad_fn`."""
        return self.has_records or not all(tensor.is_leaf for tensor in self.tensors.values())

    def is_replay_of(self, root: object) -> bool:
        """Return whether these values are a result of `collect_captures(root)` with a plan."""
        return False

    def compute_fingerprint(self, ignored_paths: frozenset[str] = frozenset()) -> Hashable | None:
        """Return a key of all captured state except the elements of tensors, or None if unknown.

        Args:
            ignored_paths: The paths of the bindings whose numbers to leave out, such as counters.
        """
        return None

    def get_added_items(self) -> list[Any]:
        """Return the items appended to containers since the traversal, including to long ones."""
        added_items: list[Any] = []
        for container, original_length in self.container_lengths.values():
            if len(container) > original_length:
                items = container.values() if isinstance(container, Mapping) else container
                added_items += list(items)[original_length:]
        return added_items

    def get_original_length(self, container: object) -> int:
        """Return the length that `container` had when the traversal visited it."""
        _, length = self.container_lengths[id(container)]
        return length

    def _should_inspect(self, module_name: str | None) -> bool:
        """Return whether to inspect the code and the globals of a module.

        An installed package is treated as a stateless library, unless it defines f or the class of
        a visited object. Reaching `_MAX_FUNCTION_COUNT` sets `is_truncated`.
        """
        package = get_package_name(module_name)
        if is_library(package):
            return False
        if self._function_count > _MAX_FUNCTION_COUNT and not self._is_complete:
            self.is_truncated = True
            return False
        return package in self._user_packages or not is_installed(package)

    def _read_attribute(self, owner: object, name: str) -> Any:
        """Return an attribute or `MISSING`, and log the read."""
        value = read_attribute(owner, name)
        self.reads.append((read_attribute, owner, name, value))
        return value

    def _read_instance_dict(self, owner: object) -> dict[str, Any] | None:
        """Return the `__dict__` of an object, or None if its type has none."""
        return self._read_attribute(owner, "__dict__") if hasattr(owner, "__dict__") else None

    def _add_binding(self, container: Any, key: Any, value: Any, path: str) -> None:
        """Record the binding of an assignable location, and queue its value."""
        if type(value) is _LAZY_IMPORT_TYPE:
            # If the import fails, f raises the same error when it uses the name.
            with suppress(Exception):
                resolved = value.resolve()
                container[key] = resolved
                value = resolved
        self.bindings.append(Binding(container, key, value, path))
        self.reads.append((None, container, key, value))
        self._queue.append((value, path))

    def _add_pinned(self, value: object, path: str) -> None:
        """Queue the value of a read-only location."""
        self.pinned_ids.add(id(value))
        self._queue.append((value, path))

    def _add_rng_adapter(self, generator: AdaptedGenerator) -> None:
        self.has_opaque_values = True
        if not isinstance(generator, random.SystemRandom):  # It has no state to save.
            self.rng_adapters[id(generator)] = RngAdapter(generator)

    def _add_namespace(
        self, container: Any, attributes: Mapping[str, Any], path: str, names: set[str]
    ) -> None:
        """Register the attributes in `names`, to be visited once some code references them."""
        self.container_lengths[id(attributes)] = (attributes, len(attributes))
        self._namespaces.append(_Namespace(container, attributes, path, names))

    def _add_instance_dict(self, value: object, path: str) -> None:
        """Register the attributes that the user has set on a tensor or a container, if any."""
        attributes = self._read_instance_dict(value)
        if attributes:
            self._add_namespace(attributes, attributes, path, set(attributes))
        elif attributes is not None:
            self.empty_containers.append(attributes)

    def _add_referenced_attributes(self) -> None:
        """Queue each unvisited attribute whose name the code that was visited so far references."""
        uses_reflection = not self.referenced_names.isdisjoint(REFLECTION_NAMES)
        for container, attributes, path, unvisited_names in self._namespaces:
            names = unvisited_names & self.referenced_names
            if uses_reflection:
                names |= {name for name in unvisited_names if not name.startswith("__")}
            if names:
                unvisited_names -= names
                for name in sorted(names):
                    self._add_binding(container, name, attributes[name], f"{path}.{name}")

    def _read_compared_attributes(self) -> None:
        """Log the unvisited attributes that `==` or `repr` may read without naming them."""
        for container, attributes, _, unvisited_names in self._compared_namespaces:
            for name in sorted(unvisited_names):
                if type(attributes[name]) in ATOMIC_TYPES:
                    self.reads.append((None, container, name, attributes[name]))
                else:
                    self.has_opaque_values = True

    def _visit(self, value: Any, path: str) -> None:
        """Record `value`, and queue the values that it references."""
        value_type = type(value)
        if value_type in ATOMIC_TYPES or id(value) in self.visited_ids:
            return
        self.visited_ids.add(id(value))
        # `isinstance` would also accept a weak proxy of a tensor.
        if issubclass(value_type, Tensor):
            self._visit_tensor(value, path)
        elif value_type in WEAK_REFERENCE_TYPES:
            self._add_pinned(_get_referent(value), f"{path}()")
        elif isinstance(value, (tuple, list, deque, _MAPPING_TYPES)):
            self._visit_items(value, path)
            self._visit_class(value_type, path)
            self._add_instance_dict(value, path)
        elif value_type is types.FunctionType:
            self._visit_function(value, path)
        elif value_type in _WRAPPER_ATTRIBUTES:
            for name in _WRAPPER_ATTRIBUTES[value_type]:
                self._add_pinned(self._read_attribute(value, name), f"{path}.{name}")
        elif isinstance(value, nn.Module):
            self._visit_object(value, path)
        else:
            self._visit_other(value, path)

    def _visit_tensor(self, tensor: Tensor, path: str) -> None:
        if nn.parameter.is_lazy(tensor):
            self.untraceable_reason = (
                f"{path} is lazy; call f once before the solve to initialize it"
            )
        else:
            self.tensors[path] = tensor
            self._add_instance_dict(tensor, path)

    def _visit_items(self, container: Any, path: str) -> None:
        """Queue the items of a sequence, or the keys and values of a mapping."""
        self.container_lengths[id(container)] = (container, len(container))
        if len(container) > MAX_CONTAINER_LENGTH and not self._is_complete:
            self.is_truncated = True
            self.skipped_ids.add(id(container))
            return
        items = container.items() if isinstance(container, _MAPPING_TYPES) else enumerate(container)
        for index, (key, value) in enumerate(items):
            if type(key) in ATOMIC_TYPES:
                item_path = f"{path}[{key!r}]"
            else:  # The key's repr may run the user's code, and need not be unique.
                item_path = f"{path}[key {index}]"
                self._add_pinned(key, f"key {index} of {path}")
            if isinstance(container, (dict, list)):
                self._add_binding(container, key, value, item_path)
            else:
                self.reads.append((None, container, key, value))
                self._queue.append((value, item_path))

    def _visit_function(self, function: types.FunctionType, path: str) -> None:
        """Queue a function's closure, and for user code also its globals, imports and defaults."""
        code = self._read_attribute(function, "__code__")
        attributes = self._read_attribute(function, "__dict__")
        if "_torchdynamo_orig_callable" in attributes:
            self.has_compiled_code = True
        closure = self._read_attribute(function, "__closure__")
        for index, name in enumerate(code.co_freevars):
            cell = closure[index]
            self.reads.append((None, closure, index, cell))
            value = self._read_attribute(cell, "cell_contents")
            if value is not MISSING and name != "__class__":
                self._add_binding(cell, "cell_contents", value, f"{path}: {name}")
        global_variables = self._read_attribute(function, "__globals__")
        if self._should_inspect(global_variables.get("__name__")):
            self._function_count += 1
            names = get_referenced_names(code)
            self.referenced_names.update(names)
            for name in names:
                if name in global_variables:
                    value = global_variables[name]
                    self._add_binding(global_variables, name, value, f"{path}: global {name}")
                else:
                    self.reads.append((_read_global, global_variables, name, MISSING))
            for name in get_imported_modules(code):
                module = sys.modules.get(name)
                self.reads.append((dict.get, sys.modules, name, module))
                self._queue.append((module, f"{path}: import {name}"))
            for name in ("__defaults__", "__kwdefaults__"):
                defaults = self._read_attribute(function, name)
                if defaults:
                    self._add_binding(function, name, defaults, f"{path}.{name}")
        self._add_namespace(attributes, attributes, path, set(attributes))

    def _visit_other(self, value: Any, path: str) -> None:
        """Visit a class, a Python module, a built-in method, a generator or a generic object."""
        value_type: Any = type(value)
        if value_type is functools._lru_cache_wrapper:
            self.caches.append(value)
            self.has_opaque_values = True
        if isinstance(value, type):
            if self._should_inspect(value.__module__):  # f may instantiate the class.
                self.referenced_names.update(("__init__", "__post_init__"))
                self._visit_class(value, path)
        elif isinstance(value, types.ModuleType):
            self._visit_python_module(value, path)
        elif isinstance(value, types.BuiltinMethodType):
            if isinstance(value.__self__, _RECEIVER_TYPES):
                self._add_pinned(value.__self__, f"{path}.__self__")
        elif isinstance(value, ADAPTED_GENERATOR_TYPES):
            self._add_rng_adapter(value)
        elif isinstance(value, torch.Generator):
            self.generators.append(value)
            self.has_opaque_values = True
        elif isinstance(value, Solution | Stats):
            self._visit_object(value, path)
        elif get_package_name(value_type.__module__) == "pnode":
            # The buffers of pnode's other objects must not be saved and restored with f's.
            self.has_opaque_values |= not isinstance(value, Enum)
        elif isinstance(value, Enum | np.ndarray | np.generic | set | frozenset):
            self.has_opaque_values |= not isinstance(value, np.number)
        elif hasattr(value, "__dict__") or get_user_base_classes(value_type).user_classes:
            self._visit_object(value, path)
        else:
            self.has_opaque_values |= value_type not in _STATELESS_DESCRIPTOR_TYPES

    def _visit_python_module(self, module: types.ModuleType, path: str) -> None:
        if module is np:
            self._uses_numpy = True
        if module is random or module is np.random:
            self._add_rng_adapter(get_global_generator(module.__name__))
        if self._should_inspect(module.__name__):
            attributes = self._read_attribute(module, "__dict__")
            self._add_namespace(attributes, attributes, path, set(attributes))

    def _visit_object(self, value: Any, path: str) -> None:
        """Visit the `__dict__`, the `__slots__` and the class of an object."""
        value_type: Any = type(value)
        self.has_records |= is_copyable_container(value)
        instance_dict = self._read_instance_dict(value)
        attributes = {} if instance_dict is None else instance_dict
        names = set(attributes)
        user_classes, is_read_by_library = get_user_base_classes(value_type)
        unconditional_names: list[str] = []  # These are visited even if no code references them.
        if isinstance(value, nn.Module):
            names -= _MODULE_INTERNALS
            for name in _MODULE_CONTENTS:
                contents = attributes.get(name)
                if contents:
                    unconditional_names.append(name)
                elif contents is not None:
                    self.reads.append((None, attributes, name, contents))
                    self.empty_containers.append(contents)
            if "dynamo_ctx" in attributes or "_compiled_call_impl" in attributes:
                self.has_compiled_code = True
        if isinstance(value, torch.jit.ScriptModule):
            self.untraceable_reason = (
                f"{path} is a TorchScript module, in which changes of attributes cannot be detected"
            )
        if is_read_by_library and (self._is_complete or isinstance(value, _FULLY_VISITED_TYPES)):
            unconditional_names += sorted(names)
            self.container_lengths[id(attributes)] = (attributes, len(attributes))
        elif instance_dict is not None:
            self.has_opaque_values |= is_read_by_library
            self._add_namespace(attributes, attributes, path, names)
            if value_type.__eq__ is not object.__eq__ or value_type.__repr__ not in _PASSIVE_REPRS:
                self._compared_namespaces.append(self._namespaces[-1])
        for name in unconditional_names:
            self._add_binding(attributes, name, attributes[name], f"{path}.{name}")
        for base in user_classes:
            if "__slots__" not in vars(base):
                continue
            for name, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType):
                    slot_value = self._read_attribute(value, name)
                    if slot_value is not MISSING:
                        self._add_binding(value, name, slot_value, f"{path}.{name}")
        self._visit_class(value_type, path)

    def _visit_class(self, cls: Any, path: str) -> None:
        """Register the methods and class attributes of the user's classes among `cls`'s bases."""
        user_classes, is_read_by_library = get_user_base_classes(cls)
        for base in user_classes:
            self._user_packages.add(get_package_name(base.__module__))
            if id(base) in self._visited_class_ids:
                continue
            self._visited_class_ids.add(id(base))
            attributes = vars(base)
            if is_read_by_library:
                # A library base class may use any class attribute and any overridden method, but
                # not a method that the subclass introduces.
                for name, value in attributes.items():
                    if name.startswith("__"):
                        continue
                    if type(value) is not types.FunctionType or hasattr(super(base, base), name):
                        self.referenced_names.add(name)
            self._add_namespace(base, attributes, f"{path} ({base.__qualname__})", set(attributes))
