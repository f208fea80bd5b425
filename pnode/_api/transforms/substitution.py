"""Replacement of the transformed tensors that an equation captures by plain tensors.

The attributes and variables that a traversal finds are reassigned, which also serves custom
`autograd.Function`s and traces. Unless the equation is then provably pure, a function mode observes
the whole solve. It replaces the tensors in all other locations, and reports the unknown ones.
"""

import gc
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from pnode._autograd.wrappers import DEAD_LEVEL, add_batch_dims, functorch, is_wrapped
from pnode._rhs.captures.bindings import MISSING, Binding, drop_stale_graphs, override_bindings
from pnode._rhs.captures.values import CapturedValues
from pnode._rhs.compile.purity import ImpureError, PurityChecker


def map_tensors(function: Callable[[Tensor], Any], value: Any, *, tuples_only: bool = False) -> Any:
    """Apply `function` to the tensors in nested containers, and copy only those that change.

    With `tuples_only`, lists and mappings are not entered, so that no mutable object is copied.
    """
    if isinstance(value, Tensor):
        return function(value)
    if not isinstance(value, tuple if tuples_only else tuple | list | Mapping):
        return value
    items = list(value.values() if isinstance(value, Mapping) else value)
    results = [map_tensors(function, item, tuples_only=tuples_only) for item in items]
    if all(result is item for result, item in zip(results, items, strict=True)):
        return value
    if isinstance(value, Mapping):
        return dict(zip(value, results, strict=True))
    return getattr(value, "_make", type(value))(results)  # A named tuple has `_make`.


def list_tensors(value: Any, *, tuples_only: bool = False) -> list[Tensor]:
    """Return the tensors that `map_tensors` visits."""
    tensors: list[Tensor] = []

    def append_tensor(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(append_tensor, value, tuples_only=tuples_only)
    return tensors


def remove_dead_wrappers(tensor: Tensor, known_ids: Collection[int] = ()) -> Tensor:
    """Remove the wrappers of finished transforms, until the tensor's id is among `known_ids`."""
    while id(tensor) not in known_ids and functorch.maybe_get_level(tensor) == DEAD_LEVEL:
        tensor = functorch.get_unwrapped(tensor)
    return tensor


class UnplannedTensor(BaseException):
    """The equation read a transformed tensor that has no replacement, so the solve must restart.

    It does not derive from `Exception`, so that `except Exception` in f does not catch it.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class EscapedTensor:
    """Replaces a tensor that f stored, whose derivatives and batch dimensions are not valid."""

    def _raise_error(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "A tensor that f computed and stored under a torch.func transform is used outside "
            "that solve, where its derivatives and batch dimensions would be missing. Compute it "
            "before the solve or in every call of f, or make it a part of the state."
        )

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        cls()._raise_error()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # The protocols of `copy` and `pickle` test for attributes.
            raise AttributeError(name)
        self._raise_error()

    __neg__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _raise_error
    __truediv__ = __rtruediv__ = __pow__ = __matmul__ = __getitem__ = __float__ = _raise_error


class Environment:
    """The locations that an equation reads, with their values when `solve` was called.

    Attributes:
        roots: The user's functions and modules.
        bindings: The assignable locations.
        is_recorded: Whether the first solve has ended. Later ones reinstate all `bindings`, since
            `functional_call` may have returned.
        has_dead_wrappers: Whether the first solve used a wrapper of a finished transform, as f does
            if it calls `torch.func.vjp`. Otherwise such a wrapper is an unknown input.
        has_stored_tensors: Whether f has assigned a tensor to a location.
        transform_depth: The number of transforms around the solve.
    """

    def __init__(self, roots: object, captures: CapturedValues, transform_depth: int) -> None:
        self.roots = roots
        self.bindings = captures.bindings
        self.is_recorded = False
        self.has_dead_wrappers = False
        self.has_stored_tensors = False
        self.transform_depth = transform_depth
        self._pinned_ids = captures.pinned_ids
        self._added_bindings: dict[tuple[int, Any], Binding] = {}

    def end_recording(self, used_tensors: Sequence[Tensor]) -> None:
        """Keep the bindings with which later solves start in the state of the first.

        A location to which f has assigned anything but a tensor is a counter, and is omitted.
        """
        bindings = [
            binding
            for binding in self.bindings
            if binding.get() is binding.value or _holds_tensor(binding.get())
        ]
        used_ids = set(map(id, used_tensors))
        self.bindings = drop_stale_graphs(bindings, used_ids, range(0), self._pinned_ids)
        self.bindings += self._added_bindings.values()
        self.is_recorded = True

    def undo_stored_tensors(self) -> None:
        """Reset the locations in which f has stored tensors, before the first solve restarts."""
        for binding in (*self.bindings, *self._added_bindings.values()):
            if binding.get() is not binding.value and _holds_tensor(binding.get()):
                binding.set(binding.value)

    def invalidate_stored_tensors(self, before: CapturedValues) -> None:
        """Replace the tensors that f has stored since `before`, if they may depend on an input."""
        known_ids = set(map(id, before.tensors.values()))
        known_locations = {(id(binding.container), binding.key) for binding in before.bindings}
        for binding in CapturedValues(self.roots).bindings:
            tensors = list_tensors(binding.value, tuples_only=True)
            stored = [tensor for tensor in tensors if id(tensor) not in known_ids]
            if not stored:
                continue
            self.has_stored_tensors = True
            location = id(binding.container), binding.key
            if location not in known_locations and isinstance(binding.container, dict):
                self._added_bindings[location] = binding._replace(value=MISSING)
            if any(map(_has_derivative_or_batch, stored)):
                binding.set(EscapedTensor())


def _holds_tensor(value: object) -> bool:
    return isinstance(value, EscapedTensor) or bool(list_tensors(value, tuples_only=True))


def _has_derivative_or_batch(tensor: Tensor) -> bool:
    if is_wrapped(tensor) or tensor.grad_fn is not None:
        return True
    return forward_ad.unpack_dual(tensor).tangent is not None


class Substitution(TorchFunctionMode):
    """The replacements for one solve and its backward passes.

    Args:
        environment: The locations to reassign.
        replacements: The plain tensor for each transformed one, by the id of the latter.

    Attributes:
        is_suspended: Whether a solve inside f is running, whose levels would be misinterpreted.
    """

    def __init__(self, environment: Environment, replacements: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._environment = environment
        self._replacements = replacements
        self.is_suspended = False
        self._is_observing = False
        self._min_internal_level = 1  # An active level from this one on is inside the solve.
        # Wrappers whose level is both that of a transform in f and that of one around the solve.
        self._ambiguous_wrappers: list[weakref.ref[Tensor]] = []
        # `prepare_vmap` sets the remaining attributes.
        self._first_vmap_level = 1
        self._batched_replacements: Mapping[int, Tensor] = {}
        self._batched_bindings: list[Binding] = []
        self._vmap_arguments: list[tuple[int, str]] = []

    def substitute_tensor(self, tensor: Tensor) -> Any:
        """Return the replacement of `tensor`, or a plain tensor itself."""
        tensor = remove_dead_wrappers(tensor, self._replacements)
        if id(tensor) in self._replacements:
            return self._replacements[id(tensor)]
        return EscapedTensor() if is_wrapped(tensor) else tensor

    def _substitute_bindings(self) -> list[Binding]:
        """Return the environment's bindings with the replacements as their values."""
        bindings = []
        for binding in self._environment.bindings:
            value = map_tensors(self.substitute_tensor, binding.value, tuples_only=True)
            if value is not binding.value:
                binding = binding._replace(value=value)
            elif not self._environment.is_recorded:
                continue
            bindings.append(binding)
        return bindings

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make the equation read the replacements in the context."""
        environment = self._environment
        with suspend_substitution(), override_bindings(self._substitute_bindings()):
            self._is_observing = not _is_pure_and_unwrapped(environment.roots)
            if not self._is_observing:
                yield
                return
            before = CapturedValues(environment.roots)
            miss_counts = [cache.cache_info().misses for cache in before.caches]
            try:
                with self:
                    yield
            finally:
                for cache, miss_count in zip(before.caches, miss_counts, strict=True):
                    # A new entry may derive from a replacement, which is valid only in here.
                    has_new_entries = cache.cache_info().misses != miss_count
                    if has_new_entries and list_tensors(gc.get_referents(cache)):
                        cache.cache_clear()
                if before.has_changed():
                    environment.invalidate_stored_tensors(before)

    def prepare_vmap(
        self, vmap_arguments: Sequence[tuple[int, str]], batch_dims: Mapping[int, Sequence[int]]
    ) -> list[int]:
        """Set up `enter_vmap` inside `activate`, and return the levels that it will enter.

        Args:
            vmap_arguments: The batch size and the randomness of each level, outermost first.
            batch_dims: For the id of a transformed tensor, the indices into `vmap_arguments` of its
                replacement's leading dimensions.
        """
        # Unused outer levels make an unknown wrapper distinguishable from those of the solve.
        padding_depth = self._environment.transform_depth if self._is_observing else 0
        self._vmap_arguments = [*[(1, "same")] * padding_depth, *vmap_arguments]
        levels = list(range(padding_depth + 1, len(self._vmap_arguments) + 1))
        self._first_vmap_level = levels[0]
        unbatched_replacements = self._replacements
        self._batched_replacements = {
            key: add_batch_dims(tensor, [levels[dim] for dim in batch_dims[key]])
            for key, tensor in unbatched_replacements.items()
        }
        self._replacements = self._batched_replacements
        self._batched_bindings = [
            binding
            for binding in self._substitute_bindings()
            if any(map(is_wrapped, list_tensors(binding.value, tuples_only=True)))
        ]
        self._replacements = unbatched_replacements
        return levels

    @contextmanager
    def enter_vmap(self) -> Iterator[None]:
        """Enter the levels of `prepare_vmap`, in which the replacements are batched."""
        unbatched_replacements = self._replacements
        with ExitStack() as stack:
            for batch_size, randomness in self._vmap_arguments:
                functorch._vmap_increment_nesting(batch_size, randomness)
                stack.callback(functorch._vmap_decrement_nesting)
            stack.enter_context(override_bindings(self._batched_bindings))
            try:
                self._replacements = self._batched_replacements
                self._min_internal_level = self._first_vmap_level
                yield
            finally:
                self._replacements = unbatched_replacements
                self._min_internal_level = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_suspended or torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        if self._ambiguous_wrappers and not functorch.get_dynamic_layer_stack_depth():
            self._check_ambiguous_wrappers()
        if not kwargs:
            return func(*map(self.substitute_argument, args))
        kwargs = {name: self.substitute_argument(value) for name, value in kwargs.items()}
        return func(*map(self.substitute_argument, args), **kwargs)

    def _check_ambiguous_wrappers(self) -> None:
        """Raise `UnplannedTensor` for a wrapper that has outlived all transforms in f."""
        references = self._ambiguous_wrappers
        self._ambiguous_wrappers = []
        for reference in references:
            tensor = reference()
            if tensor is not None and functorch.maybe_get_level(tensor) != DEAD_LEVEL:
                raise UnplannedTensor(tensor)

    def substitute_argument(self, value: Any) -> Any:
        """Return an argument of a torch function with the replacements.

        Raises:
            UnplannedTensor: It has a wrapper that is unknown and not from inside the solve.
        """
        if type(value) in (tuple, list):
            return type(value)(map(self.substitute_argument, value))
        if not (isinstance(value, Tensor) and is_wrapped(value)):
            return value
        environment = self._environment
        tensor = remove_dead_wrappers(value, self._replacements)
        if id(tensor) in self._replacements:
            return self._replacements[id(tensor)]
        if tensor is not value and not environment.has_dead_wrappers:
            if environment.is_recorded:
                raise UnplannedTensor(value)
            environment.has_dead_wrappers = True
        level = functorch.maybe_get_level(tensor)
        is_internal = self._min_internal_level <= level <= functorch.get_dynamic_layer_stack_depth()
        if 1 <= level <= environment.transform_depth:
            if not is_internal:
                raise UnplannedTensor(tensor)
            self._ambiguous_wrappers.append(weakref.ref(tensor))
        return value


def get_active_substitution() -> Substitution | None:
    """Return the substitution that is observing an enclosing solve, if there is one."""
    modes = reversed(_get_current_function_mode_stack())
    return next((x for x in modes if isinstance(x, Substitution) and not x.is_suspended), None)


@contextmanager
def suspend_substitution() -> Iterator[None]:
    """Suspend the substitution of an enclosing solve."""
    substitution = get_active_substitution()
    if substitution is None:
        yield
        return
    try:
        substitution.is_suspended = True
        yield
    finally:
        substitution.is_suspended = False


def _is_pure_and_unwrapped(roots: object) -> bool:
    """Return whether the equation provably has no side effect and reads no transformed tensor."""
    try:
        checker = PurityChecker(roots)
    except ImpureError:
        return False
    has_side_effects = checker.traps or checker.containers
    return not (has_side_effects or any(map(is_wrapped, checker.tensors.values())))
