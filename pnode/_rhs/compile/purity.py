"""Static analysis that finds each instruction at which f could have a side effect.

Such an instruction becomes a *trap*. Code on a branch that f does not take, such as a call of
`print` behind a flag, therefore does not prevent tracing: f is pure if a call of it under its
`CallGuard` reaches no trap. The only side effects that remain are additions to counters.
"""

import types
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from pnode._core.results import TraceError
from pnode._rhs.captures.bindings import MISSING, Binding
from pnode._rhs.captures.code import IMPLICITLY_REFERENCED_NAMES, get_user_base_classes
from pnode._rhs.captures.values import CapturedValues
from pnode._rhs.compile.allowed_values import (
    CONTAINER_TYPES,
    IMMUTABLE_TYPES,
    defines_method,
    describe_disallowed_value,
    is_library_constant,
    is_user_function,
    unwrap_grad_mode,
)
from pnode._rhs.compile.allowlist import (
    ALLOWED_ATTRIBUTES,
    get_allowed_function_ids,
    is_library_attribute,
)
from pnode._rhs.compile.bytecode import (
    Site,
    Store,
    VariableLoad,
    find_entry_site,
    summarize_bytecode,
)
from pnode._rhs.compile.counters import COUNTER_TYPES
from pnode._rhs.compile.reporting import format_path

# The paths of the lists and dicts that only library code accesses have these suffixes.
_REGISTRY_SUFFIXES = ("._parameters", "._buffers", "._modules")
_LIBRARY_CONTAINER_SUFFIXES = (
    *_REGISTRY_SUFFIXES,
    "_padding_repeated_twice",
    ".keywords",
    ".__kwdefaults__",
)
_MODULE_ATTRIBUTES = frozenset(dir(nn.Module()))
# These yield only tensors, so they reach no submodule that the traversal has rejected.
_MODULE_ITERATORS = ("parameters", "buffers")
_SAMPLING_FUNCTIONS = [
    getattr(torch, f"{name}{suffix}")
    for name in ("rand", "randint", "randn")
    for suffix in ("", "_like")
]
_MAX_VISITED_VALUES = 8192

# How code reaches a value: through the value with this id, by loading an attribute of this name,
# or at these instructions. It is None for f itself.
type _Referrer = int | str | list[Site] | None


class ImpureError(TraceError):
    """The static analysis cannot prove that f is pure."""


class PurityChecker(CapturedValues):
    """A traversal of the values that a pure f can use, which finds the traps in its code.

    Args:
        f: The function to check, or a tuple of functions.

    Attributes:
        traps: The instructions that a pure f does not run, each with the reason.
        initialization_sites: The traps that draw random numbers or assign to `lazy_attributes`.
        lazy_attributes: The attributes that are None, and that f may assign to.
        counters: The numbers that f may increment.
        containers: The lists and dicts that f may modify.
        library_members: The library functions that the code references, as `(owner, name)`.
        classes: The classes of the visited objects.
        depends_on_tensor_types: Whether a trap is due to the dtype, layout or device of a tensor.

    Raises:
        ImpureError: f uses a disallowed value in a way that no trap can intercept.
    """

    def __init__(self, f: object) -> None:
        self.traps: list[tuple[Site, str]] = []
        self.initialization_sites: list[Site] = []
        self.lazy_attributes: list[Binding] = []
        self.counters: list[Binding] = []
        self.containers: list[Binding] = []
        self.library_members: set[tuple[object, str]] = set()
        self.classes: set[type] = set()
        self.depends_on_tensor_types = False
        self._allowed_function_ids = get_allowed_function_ids()
        if not self._allowed_function_ids:
            raise ImpureError("a function of torch is patched")
        self._violations: dict[int, str] = {}  # The reason for each disallowed value, by its id.
        self._referrers: dict[int, list[_Referrer]] = defaultdict(list)
        self._referrers_by_path: dict[str, _Referrer] = {}  # For the values in the queue.
        self._attribute_loads: list[Site] = []
        self._self_loads: list[Site] = []
        self._attribute_stores: list[Store] = []
        self._lazy_stores: dict[Site, int] = {}
        self._incremented_keys: set[object] = set()
        self._may_mutate_containers = False
        self._mutable_containers: dict[int, str] = {}  # The path of each, by its id.
        self._registry_ids: set[int] = set()
        self._user_only_object_ids: set[int] = set()
        self._objects: list[tuple[Any, str]] = []
        self._names_read_by_library = set(IMPLICITLY_REFERENCED_NAMES)
        super().__init__(f, complete=True)

        attributes = defaultdict(list)
        for binding in self.bindings:
            is_registered = id(binding.container) in self._registry_ids
            if is_registered or binding.path.endswith(f".{binding.key}"):
                attributes[binding.key].append(binding)
        self._check_attribute_loads(attributes.keys())
        for store in self._attribute_stores:
            self._check_attribute_store(store, attributes.get(store.site.name, []))
        if self._may_mutate_containers:
            self._collect_containers()
        self._trap_disallowed_values()

    def check_all_branches(self) -> None:
        """Raise ImpureError if there is a trap, on whichever branch it is."""
        for site, cause in self.traps:
            raise ImpureError(cause, location=site.format_location())

    def _add_binding(self, container: Any, key: Any, value: Any, path: str) -> None:
        self._referrers_by_path[path] = key  # `_visit` replaces it unless it is an attribute name.
        super()._add_binding(container, key, value, path)

    def _visit(self, value: Any, path: str) -> None:
        referrer = self._referrers_by_path.pop(path, None)
        if type(value) in IMMUTABLE_TYPES or id(value) in self._allowed_function_ids:
            return
        self._referrers[id(value)].append(referrer)
        if self.has_visited(value) or id(value) in self._violations:
            return
        if len(self._referrers) > _MAX_VISITED_VALUES:
            raise ImpureError(f"it references more than {_MAX_VISITED_VALUES} objects")
        if (decorated := unwrap_grad_mode(value)) is not None:
            self._referrers_by_path[f"{path}: func"] = id(value)
            self._visit(decorated, f"{path}: func")
            return
        description = self._describe_violation(value)
        if description is not None:
            self._violations[id(value)] = f"{format_path(path)} is {description}"
            self.depends_on_tensor_types |= isinstance(value, Tensor)
            return

        queue_length = len(self._queue)
        binding_count = len(self.bindings)
        if isinstance(value, type):  # The base class would visit the `__init__` of all objects.
            self.visited_ids.add(id(value))
            self._visit_class(value, path)
            constructor = value.__init__  # type: ignore[misc]
            if is_user_function(constructor):
                cause = f"it creates an instance of {value.__name__}"
                self.traps.append((find_entry_site(constructor.__code__), cause))
            return
        super()._visit(value, path)
        child_paths = [child_path for _, child_path in islice(self._queue, queue_length, None)]
        if isinstance(value, types.FunctionType):
            self._referrers_by_path |= {child_path: [] for child_path in child_paths}
            self._check_function(value, self.bindings[binding_count:])
            return
        # Only code that names a submodule can reach it, unless its parent is a container layer.
        is_read_by_name = path.endswith("._modules") and referrer in self._user_only_object_ids
        if not is_read_by_name:
            self._referrers_by_path |= dict.fromkeys(child_paths, id(value))
        self._record_value(value, path)

    def _describe_violation(self, value: Any) -> str | None:
        if isinstance(value, types.FunctionType):
            is_inspected = self._should_inspect(value.__globals__.get("__name__"))
            return None if is_inspected else "a function that is not on the allowlist"
        if isinstance(value, types.ModuleType):
            is_inspected = self._should_inspect(value.__name__)
            return None if is_inspected else "a library module that is used as a value"
        if isinstance(value, types.BuiltinFunctionType):
            return "a function that is not on the allowlist"
        return describe_disallowed_value(value)

    def _record_value(self, value: Any, path: str) -> None:
        """Record what the checks after the traversal need to know about an allowed value."""
        cls: Any = type(value)
        if cls in CONTAINER_TYPES:
            if path.endswith(_REGISTRY_SUFFIXES):
                self._registry_ids.add(id(value))
            elif cls is not tuple and not path.endswith(_LIBRARY_CONTAINER_SUFFIXES):
                self._mutable_containers[id(value)] = path
            return
        user_classes, is_read_by_library = get_user_base_classes(cls)
        if isinstance(value, nn.Module):
            self.classes.add(cls)
        if user_classes:
            self._objects.append((value, path))
        if is_read_by_library:
            self._names_read_by_library.update(*map(vars, user_classes))
        else:
            self._user_only_object_ids.add(id(value))

    def _check_function(self, function: types.FunctionType, bindings: list[Binding]) -> None:
        """Check the code of `function`, whose variables and defaults are `bindings`."""
        code = function.__code__
        summary = summarize_bytecode(code)
        self.traps += summary.violations
        self._attribute_loads += summary.attribute_loads
        self._self_loads += summary.self_loads
        self._lazy_stores |= summary.lazy_stores
        self._incremented_keys |= summary.incremented_keys
        self._may_mutate_containers |= summary.may_mutate_containers

        cell_names = dict(zip(map(id, function.__closure__ or ()), code.co_freevars, strict=True))
        variables = {}  # By whether the variable is a global, and its name.
        for binding in bindings:
            if binding.container is function:  # The defaults of the arguments.
                self._referrers_by_path[binding.path] = [find_entry_site(code)]
            else:
                name = cell_names.get(id(binding.container), binding.key)
                variables[binding.container is function.__globals__, name] = binding
        for load in summary.variable_loads:
            name = load.sites[0].name
            if name != "__class__":
                self._check_variable_load(load, variables.get((load.is_global, name)), function)
        for store in summary.stores:
            if store.opname == "STORE_ATTR":
                self._attribute_stores.append(store)
            else:
                variable = variables.get((store.opname == "STORE_GLOBAL", store.site.name))
                self._check_increment(store, [variable] if variable else [])

    def _check_variable_load(
        self, load: VariableLoad, variable: Binding | None, function: Any
    ) -> None:
        """Check a load of a builtin or a library's member, which the traversal does not visit."""
        site, *attribute_sites = load.sites
        value = (
            function.__builtins__.get(site.name, MISSING) if variable is None else variable.value
        )
        is_visited = variable is not None
        while (
            attribute_sites
            and isinstance(value, types.ModuleType)
            and not self._should_inspect(value.__name__)
        ):
            name = attribute_sites.pop(0).name
            module = value
            value = vars(module).get(name, MISSING)
            if value is not MISSING:
                self.library_members.add((module, name))
            is_visited = False
        self._attribute_loads += attribute_sites
        # The metaclass of a user's class may define `__instancecheck__`.
        is_class = isinstance(value, type) and not get_user_base_classes(type(value)).user_classes
        if load.is_class_argument and is_class and not attribute_sites:
            return
        if variable is not None and is_visited:
            sites = self._referrers_by_path[variable.path]
            assert isinstance(sites, list)
            sites.append(site)
        elif not (id(value) in self._allowed_function_ids or is_library_constant(value)):
            name = ".".join(x.name for x in load.sites)
            if any(value is sampler for sampler in _SAMPLING_FUNCTIONS):
                self.initialization_sites.append(site)
                self.traps.append((site, f"it draws random numbers with {name}"))
            else:
                self.traps.append((site, f"it uses {name}, which is not on the allowlist"))

    def _check_attribute_loads(self, attribute_names: Iterable[object]) -> None:
        """Trap the loads of attributes that are neither allowed nor defined by the user."""
        user_names = set(attribute_names)
        disallowed = [
            site
            for site in self._self_loads
            if site.name not in user_names or site.name in _MODULE_ATTRIBUTES
        ]
        # Any other receiver may be a tensor or a layer with an attribute of the same name.
        disallowed += [
            site
            for site in self._attribute_loads
            if site.name not in user_names or is_library_attribute(site.name)
        ]
        self.traps += [
            (site, f"it uses .{site.name}, which is not on the allowlist")
            for site in disallowed
            if site.name not in ALLOWED_ATTRIBUTES and site.name not in _MODULE_ITERATORS
        ]

    def _check_attribute_store(self, store: Store, bindings: list[Binding]) -> None:
        """Check an assignment to an attribute. `bindings` are all attributes of its name."""
        site = store.site
        if any(defines_method(type(x), ("__getattr__", "__setattr__")) for x, _ in self._objects):
            self._check_increment(store, [])
            return
        # The first assignment to an attribute of a class creates an attribute of the instance.
        inherited = [
            Binding(vars(value), site.name, binding.value, f"{path}.{site.name}")
            for binding in bindings
            if isinstance(binding.container, type)
            for value, path in self._objects
            if site.name not in vars(value)
            and binding.container is _find_defining_class(type(value), site.name)
        ]
        bindings = bindings + inherited
        if self._is_lazy_store(site) and all(
            x.value is None or isinstance(x.value, Tensor) for x in bindings
        ):
            self.initialization_sites.append(site)
            self.lazy_attributes += [
                x for x in bindings if x.value is None and not isinstance(x.container, type)
            ]
        self._check_increment(store, bindings)

    def _is_lazy_store(self, site: Site) -> bool:
        """Return whether `site` sets an attribute that no other code can see while it is None."""
        test_offset = self._lazy_stores.get(site)
        return test_offset is not None and all(
            load.code is site.code and load.offset >= test_offset
            for load in (*self._self_loads, *self._attribute_loads)
            if load.name == site.name
        )

    def _check_increment(self, store: Store, bindings: list[Binding]) -> None:
        """Add the possible targets of `store` to the counters, or else trap it."""
        numbers = [binding for binding in bindings if type(binding.value) in COUNTER_TYPES]
        # `+=` modifies a tensor in place, which the recorders of the operators check.
        tensors = [x for x in bindings if isinstance(x.value, Tensor) and store.operator == "+="]
        if store.operator and bindings and len(numbers) + len(tensors) == len(bindings):
            self.counters += numbers
        else:
            prefix = "." if store.opname == "STORE_ATTR" else ""
            self.traps.append((store.site, f"it assigns to {prefix}{store.site.name}"))

    def _collect_containers(self) -> None:
        """Find the lists and dicts for the guard to compare, and the counters among their items."""
        unguarded = dict(self._mutable_containers)
        # These methods also modify a ModuleList or a Sequential, which the guard cannot restore.
        may_reorder = any(site.name in ("insert", "pop") for site in self._attribute_loads)
        for binding in self.bindings:
            if may_reorder and isinstance(binding.value, nn.ModuleList | nn.Sequential):
                unguarded[id(binding.value)] = binding.path
                continue
            # The `_keys` of a ParameterDict do not reveal an assignment to one of its items.
            if binding.key != "_keys" and unguarded.pop(id(binding.value), None):
                self.containers.append(binding)
            if (
                id(binding.container) in self._mutable_containers
                and type(binding.value) in COUNTER_TYPES
                and binding.key in self._incremented_keys
            ):
                self.counters.append(binding)
        for container_id, path in unguarded.items():
            self._violations[container_id] = f"it may modify {format_path(path)}"

    def _trap_disallowed_values(self) -> None:
        """Trap each instruction that loads a disallowed value, or an object that contains one."""
        loads = defaultdict(list)
        for site in (*self._attribute_loads, *self._self_loads):
            loads[site.name].append(site)
        pending = list(self._violations.items())
        seen_ids = set(self._violations)
        while pending:
            value_id, cause = pending.pop()
            for referrer in self._referrers[value_id]:
                if isinstance(referrer, int):
                    if referrer not in seen_ids:
                        seen_ids.add(referrer)
                        pending.append((referrer, cause))
                elif isinstance(referrer, list):
                    self.traps += [(site, cause) for site in referrer]
                elif referrer is None or referrer in self._names_read_by_library:
                    raise ImpureError(cause)
                else:
                    self.traps += [(site, cause) for site in loads[referrer]]


def _find_defining_class(cls: type, name: str) -> type | None:
    return next((base for base in cls.__mro__ if name in vars(base)), None)
