"""Replay of a traversal of f's captured values, at a fraction of the cost of repeating it.

A traversal is determined by the types of the values that it reads, by the keys and lengths of their
containers, by which of them are the same object, and by the identity of code. A `TraversalPlan`
repeats the reads from a new root and checks those conditions. It references no instance of the
user's, so it also serves a new closure of the same code, and another model of the same structure.
"""

import builtins
import functools
import operator
import random
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import chain
from typing import Any

import numpy as np
import torch

from pnode._rhs.captures.bindings import MAX_CONTAINER_LENGTH, MISSING, Binding
from pnode._rhs.captures.generators import RngAdapter
from pnode._rhs.captures.values import (
    ATOMIC_TYPES,
    WEAK_REFERENCE_TYPES,
    CapturedValues,
    read_attribute,
)
from pnode._rhs.graph.saved_bytes import get_storage_id

_MAX_PLANS_PER_ROOT = 8
_INDEXABLE_TYPES = frozenset({dict, OrderedDict, types.MappingProxyType, list, tuple})
# Equal values of these types can differ, as 0.0 and -0.0 do, and NaN is not equal to itself.
_TYPES_COMPARED_BY_REPR = (float, complex, slice, range, np.number)
_IDENTITY_TYPES = (type, types.CodeType, types.ModuleType, types.MethodDescriptorType, Enum)
# A traversal reaches these without a read: the attributes of a class, and the global generators.
_GLOBAL_TYPES = (types.MappingProxyType, random.Random, np.random.RandomState)

_make_binding = functools.partial(tuple.__new__, Binding)

type _Getter = Callable[[Any, Any], Any]
type _Selector = Callable[[Sequence[Any]], Sequence[Any]]


class _UnsupportedValueError(Exception):
    """A plan cannot repeat one of the reads of a traversal."""


def _make_selector(slots: Iterable[int]) -> _Selector:
    """Return a function that returns the items of a list at the indices `slots`."""
    slots = list(slots)
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _get_class_attribute(cls: type, name: str) -> Any:
    return vars(cls)[name]


def _select_getter(container: object) -> _Getter:
    """Return the function that reads the location of a binding, or an item of a sequence."""
    if type(container) in _INDEXABLE_TYPES:
        return operator.getitem
    if isinstance(container, tuple):
        return tuple.__getitem__
    if isinstance(container, Mapping | list | deque):
        raise _UnsupportedValueError  # Reading an item may run the user's code.
    return _get_class_attribute if isinstance(container, type) else getattr


def _is_bound_builtin(value: Any) -> bool:
    """Return whether `value` is a built-in method of an instance, such as `tensor.mul`."""
    return type(value) is types.BuiltinFunctionType and not isinstance(
        value.__self__, types.ModuleType | type | None
    )


def _is_compared_by_identity(value: object) -> bool:
    return type(value) is types.BuiltinFunctionType or isinstance(value, _IDENTITY_TYPES)


class _PlanBuilder:
    """Assigns a slot, which is an index in the list of a replay's values, to each value.

    Attributes:
        values: The value of each slot in the traversal. The root has slot 0.
        constant_slots: The slots whose values a plan stores, such as code objects and classes.
        reads: The fields of `TraversalPlan._reads`.
        object_slots: The first slot of each value that is not atomic, by its id.
        alias_slots: Pairs of slots that hold the same object.
        atom_slots: The slots of numbers, strings and other immutable values.
    """

    def __init__(self, root: object) -> None:
        self.values: list[Any] = [root]
        self.constant_slots: list[int] = []
        self.reads: list[tuple[int, _Getter, int, Any, type]] = []
        self.object_slots: dict[int, int] = {}
        self.alias_slots: list[tuple[int, int]] = []
        self.atom_slots: list[int] = []
        self._read_slots: dict[tuple[_Getter, int, Any], int] = {}
        self._classify_slot(0)

    def get_slot(self, value: object) -> int:
        """Return the slot of an object. One that no read has returned becomes a constant."""
        if id(value) not in self.object_slots:
            is_global = isinstance(value, _GLOBAL_TYPES) or value is sys.modules
            if not (is_global or _is_compared_by_identity(value)):
                raise _UnsupportedValueError
            self.object_slots[id(value)] = len(self.values)
            self.constant_slots.append(len(self.values))
            self.values.append(value)
        return self.object_slots[id(value)]

    def add_read(self, getter: _Getter | None, owner: Any, key: Any, value: Any) -> int:
        """Add a read of `CapturedValues.reads` unless it is a duplicate, and return its slot."""
        if getter is None:
            getter = _select_getter(owner)
        if getter is read_attribute and value is not MISSING:
            getter = getattr
        location = getter, self.get_slot(owner), key
        if location not in self._read_slots:
            slot = self._read_slots[location] = len(self.values)
            self.values.append(value)
            self.reads.append((slot, *location, type(value)))
            self._classify_slot(slot)
        return self._read_slots[location]

    def _classify_slot(self, slot: int) -> None:
        value = self.values[slot]
        if type(value) in WEAK_REFERENCE_TYPES or _is_bound_builtin(value):
            raise _UnsupportedValueError
        if type(value) in ATOMIC_TYPES or isinstance(value, np.number):
            self.atom_slots.append(slot)
        elif _is_compared_by_identity(value) or id(value) in self.object_slots:
            self.alias_slots.append((slot, self.get_slot(value)))
        else:
            self.object_slots[id(value)] = slot

    def add_module_members(self, names: Collection[str]) -> None:
        """Read the members with these names of each module, even one that was not inspected."""
        modules = [builtins, *(x for x in self.values if type(x) is types.ModuleType)]
        modules = list(dict.fromkeys(modules))
        for module in modules:  # The loop appends submodules.
            for name in sorted(vars(module).keys() & names):
                member = vars(module)[name]
                if name.startswith("__") or _is_bound_builtin(member):
                    continue
                self.add_read(getattr, module, name, member)
                if type(member) is types.FunctionType:
                    self.add_read(getattr, member, "__code__", member.__code__)
                elif type(member) is types.ModuleType and member not in modules:
                    modules.append(member)


class TraversalPlan:
    """The reads of one traversal, and the conditions under which another would make the same.

    Args:
        root: The root of the traversal.
        captures: Its result.

    Attributes:
        attributes: The attributes of `CapturedValues` that the conditions determine.
        is_exhaustive: Whether the reads cover all Python state that is reachable from f's code.
    """

    def __init__(self, root: object, captures: CapturedValues) -> None:
        builder = _PlanBuilder(root)
        for read in captures.reads:
            builder.add_read(*read)
        self.attributes = {
            name: getattr(captures, name) for name in CapturedValues.STRUCTURAL_ATTRIBUTES
        }
        self.is_exhaustive = not (captures.is_truncated or captures.has_opaque_values)
        if self.is_exhaustive:
            builder.add_module_members(captures.referenced_names)

        def select_objects(objects: Iterable[object]) -> _Selector:
            return _make_selector(map(builder.get_slot, objects))

        def select_ids(object_ids: set[int]) -> _Selector:
            return _make_selector(
                slot for x, slot in builder.object_slots.items() if x in object_ids
            )

        bindings = captures.bindings
        binding_slots = [builder.add_read(None, *binding[:3]) for binding in bindings]
        self.binding_getters = [_select_getter(binding.container) for binding in bindings]
        self.binding_keys = [binding.key for binding in bindings]
        self.binding_paths = [binding.path for binding in bindings]
        self.select_binding_containers = select_objects(binding.container for binding in bindings)
        self.select_binding_values = _make_selector(binding_slots)
        self.tensor_paths = list(captures.tensors)
        self.select_tensors = select_objects(captures.tensors.values())
        self.select_generators = select_objects(captures.generators)
        self.select_caches = select_objects(captures.caches)
        self.select_adapted = select_objects(
            adapter.wrapped for adapter in captures.rng_adapters.values()
        )
        self.select_pinned = select_ids(captures.pinned_ids)
        self.select_visited = select_ids(captures.visited_ids)
        self.select_measured = select_objects(x for x, _ in captures.container_lengths.values())
        self._init_container_checks(builder, captures)

        self._root_type = type(root)
        self._reads = builder.reads
        self._template: list[Any] = [None] * len(builder.values)
        for slot in builder.constant_slots:
            self._template[slot] = builder.values[slot]
        self._select_objects = _make_selector(builder.object_slots.values())
        self._select_aliases = _make_selector(slot for slot, _ in builder.alias_slots)
        self._select_originals = _make_selector(slot for _, slot in builder.alias_slots)
        self._slots_by_path = dict(zip(self.binding_paths, binding_slots, strict=True))
        self._is_compared_by_repr = {
            slot: isinstance(builder.values[slot], _TYPES_COMPARED_BY_REPR)
            for slot in builder.atom_slots
        }
        self._atom_selectors: dict[frozenset[str], tuple[_Selector, _Selector]] = {}

    def _init_container_checks(self, builder: _PlanBuilder, captures: CapturedValues) -> None:
        """Store the lengths and the keys of the containers that the traversal has read."""
        containers = [container for container, _ in captures.container_lengths.values()]
        containers = [x for x in containers if id(x) not in captures.skipped_ids]
        containers += captures.empty_containers
        mappings = [x for x in containers if hasattr(x, "keys") and len(x)]
        self._keys = list(chain.from_iterable(mappings))
        key_types = set(map(type, self._keys))
        if not key_types <= {str, int}:
            raise _UnsupportedValueError
        self.is_exhaustive &= int not in key_types  # The key 1 is equal to 1.0 and to True.
        self._lengths = list(map(len, containers))
        self._select_containers = _make_selector(map(builder.get_slot, containers))
        self._select_mappings = _make_selector(map(builder.get_slot, mappings))
        self._select_skipped = _make_selector(builder.object_slots[x] for x in captures.skipped_ids)

    def read_values(self, root: object) -> list[Any] | None:
        """Return the value of each slot, or None if a traversal from `root` could differ."""
        if type(root) is not self._root_type:
            return None
        values = self._template.copy()
        values[0] = root
        try:
            for slot, getter, owner_slot, key, expected_type in self._reads:
                value = values[slot] = getter(values[owner_slot], key)
                if type(value) is not expected_type:
                    return None
        except LookupError, AttributeError, ValueError:  # An empty cell raises ValueError.
            return None
        objects = self._select_objects(values)
        aliases = self._select_aliases(values)
        is_match = (
            list(map(len, self._select_containers(values))) == self._lengths
            and list(chain.from_iterable(self._select_mappings(values))) == self._keys
            and all(map(operator.is_, aliases, self._select_originals(values), strict=True))
            and len(set(map(object.__hash__, objects))) == len(objects)
            and all(len(x) > MAX_CONTAINER_LENGTH for x in self._select_skipped(values))
        )
        return values if is_match else None

    def get_atoms(self, values: list[Any], ignored_paths: frozenset[str]) -> tuple[Hashable, ...]:
        """Return the immutable items of `values`, except the bindings with `ignored_paths`."""
        if ignored_paths not in self._atom_selectors:
            ignored_slots = set(map(self._slots_by_path.get, ignored_paths))
            kinds = [x for x in self._is_compared_by_repr.items() if x[0] not in ignored_slots]
            self._atom_selectors[ignored_paths] = (
                _make_selector(slot for slot, needs_repr in kinds if not needs_repr),
                _make_selector(slot for slot, needs_repr in kinds if needs_repr),
            )
        select_exact, select_inexact = self._atom_selectors[ignored_paths]
        return (*select_exact(values), *map(repr, select_inexact(values)))


class ReplayedValues(CapturedValues):
    """The result that a traversal would have, from the values that a plan has read.

    Attributes:
        plan: The plan. Two results with the same one have the same code, classes, attribute names,
            types of values and aliases.
    """

    def __init__(self, plan: TraversalPlan, values: list[Any]) -> None:
        self.plan = plan
        self._values = values
        self._lengths = list(map(len, plan.select_measured(values)))
        vars(self).update(plan.attributes)
        self.tensors = dict(zip(plan.tensor_paths, plan.select_tensors(values), strict=True))
        self.generators = list(plan.select_generators(values))
        self.caches = list(plan.select_caches(values))
        self.rng_adapters = {id(x): RngAdapter(x) for x in plan.select_adapted(values)}

    @functools.cached_property
    def bindings(self) -> list[Binding]:  # type: ignore[override]
        """The assignable locations, with their values at the time of the replay."""
        plan = self.plan
        containers = plan.select_binding_containers(self._values)
        values = plan.select_binding_values(self._values)
        fields = zip(containers, plan.binding_keys, values, plan.binding_paths, strict=True)
        return list(map(_make_binding, fields))

    @functools.cached_property
    def pinned_ids(self) -> set[int]:  # type: ignore[override]
        """The ids of the objects that are referenced through a read-only location."""
        return set(map(id, self.plan.select_pinned(self._values)))

    @functools.cached_property
    def visited_ids(self) -> set[int]:  # type: ignore[override]
        """The ids of the visited values."""
        return set(map(id, self.plan.select_visited(self._values)))

    @functools.cached_property
    def container_lengths(self) -> dict[int, tuple[Any, int]]:  # type: ignore[override]
        """Each container and its length at the time of the replay, by id."""
        containers = self.plan.select_measured(self._values)
        return {id(x): (x, length) for x, length in zip(containers, self._lengths, strict=True)}

    def has_resized_container(self) -> bool:
        """Return whether the length of a container has changed since the replay."""
        return list(map(len, self.plan.select_measured(self._values))) != self._lengths

    def _has_reassigned_binding(self) -> bool:
        plan = self.plan
        locations = plan.select_binding_containers(self._values), plan.binding_keys
        current = map(operator.call, plan.binding_getters, *locations, strict=True)
        original = plan.select_binding_values(self._values)
        try:
            return any(map(operator.is_not, current, original, strict=True))
        except LookupError, AttributeError, ValueError:
            return True

    def is_replay_of(self, root: object) -> bool:
        """Return whether the plan has read these values from `root`."""
        return self._values[0] is root

    def compute_fingerprint(self, ignored_paths: frozenset[str] = frozenset()) -> Hashable | None:
        """Return the plan, the immutable values and the metadata of the tensors."""
        if not self.plan.is_exhaustive:
            return None
        metadata: list[Hashable] = []
        tensors = self.tensors.values()
        for x in tensors:
            if x.layout is not torch.strided or x.is_nested or x._backward_hooks:
                return None
            metadata += x.shape, x.stride(), x.dtype, x.device, x.requires_grad
            metadata += x.is_neg(), x.is_conj()
        if not all(x.requires_grad for x in tensors):  # f may write to one, and so to its aliases.
            first_indices: dict[int, int] = {}
            storage_ids = enumerate(map(get_storage_id, tensors))
            metadata += [first_indices.setdefault(key, index) for index, key in storage_ids]
        return self.plan, self.plan.get_atoms(self._values, ignored_paths), *metadata


@dataclass
class _PlanGroup:
    """The plans of the roots with one key, and the number of consecutive traversals without one."""

    plans: list[TraversalPlan] = field(default_factory=list)
    miss_count: int = 0


@functools.lru_cache(maxsize=256)
def _get_plan_group(root_key: Hashable) -> _PlanGroup:
    return _PlanGroup()


def make_root_key(root: Any) -> Hashable:
    """Return a key that is equal for all roots with the same code or class."""
    if type(root) is tuple:
        return tuple(map(make_root_key, root))
    if type(root) is types.MethodType:
        return make_root_key(root.__func__)
    key: Any = root.__code__ if type(root) is types.FunctionType else type(root)
    return key


def collect_captures(root: object) -> CapturedValues:
    """Return the equivalent of `CapturedValues(root)`, from a replay if a plan matches."""
    group = _get_plan_group(make_root_key(root))
    for plan in group.plans:
        values = plan.read_values(root)
        if values is not None:
            group.miss_count = 0
            return ReplayedValues(plan, values)
    captures = CapturedValues(root)
    group.miss_count += 1
    # A structure that changes in every solve, such as a growing log, gets a plan ever more rarely.
    if group.miss_count.bit_count() > 1:
        return captures
    try:
        plan = TraversalPlan(root, captures)
    except _UnsupportedValueError:
        return captures
    values = plan.read_values(root)
    if values is None:
        return captures
    group.plans = [plan, *group.plans[: _MAX_PLANS_PER_ROOT - 1]]
    return ReplayedValues(plan, values)
