"""The attributes, items and variables that f reads, and temporary assignments to them.

The user may reassign an attribute of f between the forward and the backward pass. The evaluator
therefore records the bindings after the forward pass, and reinstates them while it recomputes f.
"""

import copy
import types
import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

# The value of a binding whose attribute, item or variable does not exist.
MISSING = object()
# A longer container usually holds data or a log, so only a complete traversal visits its items.
MAX_CONTAINER_LENGTH = 256
# The number of nested containers that `drop_stale_graphs` copies to replace a tensor.
_MAX_COPY_DEPTH = 3
# The dicts of an `nn.Module` that `drop_stale_graphs` never replaces by a copy.
_MODULE_REGISTRIES = ("_parameters", "_modules")


class Binding(NamedTuple):
    """An assignable location, and a value for it.

    Attributes:
        container: The dict, list, class, closure cell or other object that stores the value.
        key: The dict key, list index or attribute name.
        value: The value when the binding was recorded.
        path: A description of the location for error messages, such as `f.net.weight`.
    """

    container: Any
    key: Any
    value: Any
    path: str

    def get(self) -> Any:
        """Return the current value of the location, or `MISSING`."""
        try:
            if isinstance(self.container, (dict, list)):
                return self.container[self.key]
            if isinstance(self.container, type):
                return vars(self.container)[self.key]
            return getattr(self.container, self.key)
        except LookupError, AttributeError, ValueError:  # An empty cell raises ValueError.
            return MISSING

    def set(self, value: Any) -> None:
        """Assign `value` to the location, or delete the location if `value` is `MISSING`."""
        if isinstance(self.container, list):
            # Slice assignment appends the item if the list has become shorter than its index.
            self.container[self.key : self.key + 1] = [] if value is MISSING else [value]
        elif isinstance(self.container, dict):
            self.container[self.key] = value
            if value is MISSING:
                del self.container[self.key]
        elif value is MISSING:
            delattr(self.container, self.key)
        elif isinstance(self.container, type):
            setattr(self.container, self.key, value)
        else:
            # Unlike `setattr`, this also works on a frozen dataclass.
            object.__setattr__(self.container, self.key, value)


@contextmanager
def override_bindings(bindings: Iterable[Binding]) -> Iterator[None]:
    """Assign each binding's value to its location for the duration of the context.

    A location that f assigns inside the context keeps f's value on exit. A location that still
    holds the original of a copy from `drop_stale_graphs` is not overridden.
    """
    overridden = []
    try:
        for binding in bindings:
            current = binding.get()
            if current is not binding.value and not _is_detached_copy(binding.value, current):
                overridden.append((binding, current))
                binding.set(binding.value)
        yield
    finally:
        for binding, previous in reversed(overridden):
            if binding.get() is binding.value:
                binding.set(previous)


def _is_detached_copy(duplicate: Any, original: Any, max_depth: int = _MAX_COPY_DEPTH) -> bool:
    """Return whether `drop_stale_graphs` could have made `duplicate` from `original`."""
    if isinstance(duplicate, Tensor):
        reference = getattr(duplicate, "_pnode_original", None)
        # An expired weak reference returns None, which must not match a value of None.
        return reference is not None and original is not None and reference() is original
    if type(duplicate) is not type(original):
        return False
    if not (is_copyable_container(duplicate) and is_copyable_container(original)):
        return False
    copied_items = _get_items(duplicate)
    original_items = _get_items(original)
    if copied_items.keys() != original_items.keys():
        return False
    changed_keys = [key for key in original_items if original_items[key] is not copied_items[key]]
    if not changed_keys or max_depth == 0:
        return False
    return all(
        _is_detached_copy(copied_items[key], original_items[key], max_depth - 1)
        for key in changed_keys
    )


def get_final_bindings(initial_bindings: list[Binding]) -> list[Binding]:
    """Return the bindings that a recomputation reinstates, given those from before the solve.

    If f has assigned a tensor to a location, the new tensor is recorded: it may be noise that f
    drew in its first call. A location that f has assigned any other value is omitted. It is a
    counter or a log, and f continues to update it during a recomputation.
    """
    final_bindings = []
    for binding in initial_bindings:
        current = binding.get()
        if current is binding.value:
            final_bindings.append(binding)
        elif isinstance(current, Tensor):
            final_bindings.append(binding._replace(value=current))
    return final_bindings


def drop_stale_graphs(
    bindings: list[Binding],
    used_ids: Collection[int],
    solve_nodes: range,
    pinned_ids: Collection[int],
) -> list[Binding]:
    """Return `bindings` without references to autograd graphs that the solve did not use.

    A model may store its latest output in an attribute. If the recorded bindings referenced that
    tensor, each solve would keep the graph of the previous solve alive. Such a tensor is replaced
    by a detached one, and each container around it by a shallow copy. f itself is not modified.

    Args:
        bindings: The result of `get_final_bindings`.
        used_ids: The ids of the tensors that f's graphs depend on.
        solve_nodes: The sequence numbers of the autograd nodes that f created during the solve.
            Their tensors, such as the entries of a cache, are not detached.
        pinned_ids: The ids of the objects that f references through a read-only location. They are
            not copied, because a copy could not be assigned there.
    """
    detacher = _GraphDetacher(used_ids, solve_nodes, pinned_ids)
    detached_bindings = []
    for binding in bindings:
        value = binding.value
        if binding.key not in _MODULE_REGISTRIES and (
            is_copyable_container(value) or (isinstance(value, Tensor) and not value.is_leaf)
        ):
            binding = binding._replace(value=detacher.detach(value, _MAX_COPY_DEPTH))
        detached_bindings.append(binding)
    # A binding of an item would keep the original container alive, and with it the stale graph.
    return [
        binding for binding in detached_bindings if id(binding.container) not in detacher.copied_ids
    ]


class _GraphDetacher:
    """Copies nested containers for `drop_stale_graphs`, which documents the arguments.

    Attributes:
        copied_ids: The ids of the containers that were copied, and of their `__dict__`s.
    """

    def __init__(
        self, used_ids: Collection[int], solve_nodes: range, pinned_ids: Collection[int]
    ) -> None:
        self._used_ids = used_ids
        self._solve_nodes = solve_nodes
        self._pinned_ids = pinned_ids
        self._results: dict[int, Any] = {}  # By the id of a container, to preserve aliasing.
        self.copied_ids: set[int] = set()

    def detach(self, value: Any, max_depth: int) -> Any:
        """Return a copy of `value` with its stale tensors detached, or `value` if it has none."""
        value_id = id(value)
        if isinstance(value, Tensor):
            node = value.grad_fn
            if node is None or node._sequence_nr() in self._solve_nodes:
                return value
            if value_id in self._used_ids:
                return value
            detached: Any = value.detach()
            detached._pnode_original = weakref.ref(value)
            return detached
        if value_id in self._results:
            return self._results[value_id]
        if value_id in self._pinned_ids or max_depth == 0 or not is_copyable_container(value):
            return value
        self._results[value_id] = value  # This ends the recursion in a reference cycle.
        items = _get_items(value)
        new_items = {key: self.detach(item, max_depth - 1) for key, item in items.items()}
        if any(new_items[key] is not item for key, item in items.items()):
            self._results[value_id] = _copy_with_items(value, new_items)
            self.copied_ids.update((value_id, id(getattr(value, "__dict__", value))))
        return self._results[value_id]


def is_copyable_container(value: Any) -> bool:
    """Return whether `value` is a short container, a namespace or a non-callable dataclass."""
    if isinstance(value, (tuple, list, dict)):
        return len(value) <= MAX_CONTAINER_LENGTH
    value_type = type(value)
    if value_type is types.SimpleNamespace:
        return True
    return (
        hasattr(value_type, "__dataclass_fields__")
        and hasattr(value, "__dict__")
        and not callable(value)
    )


def _get_items(container: Any) -> dict[Any, Any]:
    """Return the contents of a container by index, key or attribute name."""
    if isinstance(container, tuple | list):
        return dict(enumerate(container))
    return container if isinstance(container, dict) else vars(container)


def _copy_with_items(container: Any, items: dict[Any, Any]) -> Any:
    """Return a container of the same type whose contents are `items`."""
    if isinstance(container, tuple | list):
        construct = getattr(container, "_make", type(container))  # A named tuple has `_make`.
        return construct(items.values())
    duplicate = copy.copy(container)
    for key, item in items.items():
        _get_items(duplicate)[key] = item
    return duplicate
