"""The signature of one evaluation of f: every operation that it ran, with every argument.

A traceable f has no branch on a tensor's values. Two evaluations with equal signatures therefore
compute the same function of their tensors, whichever Python state f read to select the operations.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode

from pnode._core.results import TraceError
from pnode._rhs.captures.generators import identify_generator
from pnode._rhs.captures.observer import find_generator
from pnode._rhs.compile.allowlist import CONDITIONALLY_PURE_NAMES, check_pure_call
from pnode._rhs.compile.counters import is_counter_tensor, is_tensor_increment
from pnode._rhs.compile.operators import get_written_arguments
from pnode._rhs.compile.tracing_mode import CAPTURED_WRITE_MESSAGE, TraceLimits, TracingMode
from pnode._rhs.graph.saved_bytes import get_storage_id

_LIFT_FRESH = torch.ops.aten.lift_fresh.default
_BINARY_OPERATORS = "add sub mul matmul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE_SPECIAL_METHODS = frozenset(
    {"__set__", "__setitem__", *(f"__i{name}__" for name in _BINARY_OPERATORS.split())}
)


class Signature:
    """A list of calls that compares by value, and refers to each tensor by a serial number.

    Attributes:
        entries: The encoded calls, and the metadata of the `captured_tensors`.
        captured_tensors: The tensors that are neither arguments of f nor results of its calls, in
            the order of their first use.
    """

    def __init__(self) -> None:
        self.entries: list[object] = []
        self.captured_tensors: list[Tensor] = []
        self._tensor_count = 0
        # The serial number of each tensor and a reference to it, by id. The references are weak so
        # that f frees its temporaries as usual, and they detect that an id has been reused.
        self._registry: dict[int, tuple[int, weakref.ref[Tensor]]] = {}
        # For each storage, the index of the first of `captured_tensors` that uses it.
        self._first_alias_indices: dict[int, int] = {}

    def register_tensors(self, value: object) -> None:
        """Assign serial numbers to the tensors in an argument of f or in the result of a call."""
        if isinstance(value, Tensor):
            self._registry[id(value)] = (self._tensor_count, weakref.ref(value))
            self._tensor_count += 1
        elif isinstance(value, tuple | list):
            for item in value:
                self.register_tensors(item)

    def add_call(self, function: object, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Append an entry for a call of a torch function or operator."""
        encoded_kwargs = {name: self._encode_value(value) for name, value in kwargs.items()}
        encoded_args = self._encode_value(args)
        autocast_dtype = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        modes = torch.is_grad_enabled(), autocast_dtype
        self.entries.append((function, modes, encoded_args, encoded_kwargs))

    def add_results(self, tensors: Sequence[Tensor | None]) -> None:
        """Append an entry for the results of f or of its VJP."""
        self.entries.append(self._encode_value(list(tensors)))

    def aliases_captured_tensor(self, value: object) -> bool:
        """Return whether `value` is a tensor that shares its storage with a captured tensor."""
        return isinstance(value, Tensor) and get_storage_id(value) in self._first_alias_indices

    def is_counter_increment(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Return whether a call adds a number to a captured counter, and to no other capture."""
        if not is_tensor_increment(name, args, kwargs):
            return False
        storage_id = get_storage_id(args[0])
        aliases = [x for x in self.captured_tensors if get_storage_id(x) == storage_id]
        return all(map(is_counter_tensor, aliases))

    def _add_captured_tensor(self, tensor: Tensor) -> None:
        strides = tensor.stride() if tensor.layout == torch.strided else _describe_sparsity(tensor)
        first_alias_index = self._first_alias_indices.setdefault(
            get_storage_id(tensor), len(self.captured_tensors)
        )
        metadata = (
            type(tensor),
            tensor.shape,
            strides,
            tensor.dtype,
            tensor.device,
            tensor.is_conj(),
            tensor.is_neg(),
            first_alias_index,
        )
        self.entries.append(metadata)
        self.captured_tensors.append(tensor)
        self.register_tensors(tensor)

    def _encode_value(self, value: Any) -> object:
        """Return a comparable form of `value`. An unregistered tensor is added as a capture."""
        if isinstance(value, Tensor):
            registration = self._registry.get(id(value))
            if registration is None or registration[1]() is not value:
                self._add_captured_tensor(value)
            return self._registry[id(value)][0], value.requires_grad
        if isinstance(value, tuple | list):
            return [type(value), *map(self._encode_value, value)]
        if isinstance(value, slice):
            return [slice, *map(self._encode_value, (value.start, value.stop, value.step))]
        if isinstance(value, torch.Generator):
            return identify_generator(value)
        if isinstance(value, np.ndarray):  # Its repr is rounded and abbreviated.
            return value.dtype, value.shape, value.tobytes()
        # Unlike the values, the reprs of 1, 1.0 and True differ, and those of two NaNs are equal.
        return repr(value)


def _describe_sparsity(tensor: Tensor) -> tuple[object, ...]:
    """Return the properties of a tensor without strides on which a trace may depend."""
    if tensor.is_mkldnn or tensor.is_nested:
        return (tensor.layout,)
    return tensor.layout, tensor._nnz(), tensor.is_sparse and tensor.is_coalesced()


class FunctionRecorder(TorchFunctionMode):
    """A mode that records a signature from the calls of torch functions.

    It costs a third as much as `OperatorRecorder`. The signature is complete only for a pure f,
    whose functions all depend on their arguments alone.
    """

    def __init__(self, signature: Signature) -> None:
        super().__init__()
        self._signature = signature
        self._original_counts: list[tuple[Tensor, Tensor]] = []

    def __exit__(self, *args: Any) -> None:
        """Undo the additions to counters, since only the evaluations of the trace count."""
        super().__exit__(*args)
        for counter, original_count in reversed(self._original_counts):
            counter.copy_(original_count)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        signature = self._signature
        signature.add_call(func, args, kwargs)
        name = func.__name__
        if name in CONDITIONALLY_PURE_NAMES:
            check_pure_call(name, args, kwargs)
        is_in_place = name in _IN_PLACE_SPECIAL_METHODS or (name[-1] == "_" and name[0] != "_")
        if args and (is_in_place or kwargs.get("inplace")):
            destinations = args[0]
        else:
            destinations = kwargs.get("out")
        if not isinstance(destinations, tuple | list):
            destinations = (destinations,)
        for destination in destinations:
            if signature.aliases_captured_tensor(destination):
                if not signature.is_counter_increment(name, args, kwargs):
                    raise TraceError(CAPTURED_WRITE_MESSAGE)
                self._original_counts.append((destination.data, destination.clone()))
        result = func(*args, **kwargs)
        signature.register_tensors(result)
        return result


class GeneratorState(NamedTuple):
    """A generator, and its state before f first drew from it."""

    generator: torch.Generator
    initial_state: Tensor


class OperatorRecorder(TracingMode):
    """A mode that records a signature from PyTorch's operators, and can undo their side effects.

    Attributes:
        signature: The signature recorded so far.
        written_tensors: The captured tensors that an operator wrote to.
        generator_states: The generators that f drew from, by the key of `identify_generator`.
    """

    def __init__(self, limits: TraceLimits) -> None:
        super().__init__(limits)
        self.signature = Signature()
        self.written_tensors: list[Tensor] = []
        self.generator_states: dict[int, GeneratorState] = {}
        # A pure f has no way to read a tensor's values that would leave the signature unchanged.
        self.checks_functions = not limits.is_pure
        self._original_values: list[tuple[Tensor, Tensor]] = []

    def add_inputs(self, tensors: Sequence[Tensor]) -> None:
        """Register the arguments of f or the cotangents, which are not captured tensors."""
        self.signature.register_tensors(tensors)

    def add_outputs(self, tensors: Sequence[Tensor | None]) -> None:
        """Add the results of f or of its VJP to the signature."""
        self.signature.add_results(tensors)

    def run_operator(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Add `op` to the signature, save the state that it modifies, and run it."""
        signature = self.signature
        if not torch.is_grad_enabled():
            self.may_run_python_in_backward = True
        if op is _LIFT_FRESH:  # A literal such as torch.tensor([1.0, 2.0]).
            literal = args[0]
            content = literal.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            signature.entries.append((literal.dtype, literal.device, literal.shape, bytes(content)))
            signature.register_tensors(literal)
        signature.add_call(op, args, kwargs)
        for tensor in get_written_arguments(op, args, kwargs):
            if signature.aliases_captured_tensor(tensor):
                if self.limits.is_pure and not signature.is_counter_increment(
                    op._opname, args, kwargs
                ):
                    raise TraceError(CAPTURED_WRITE_MESSAGE)
                self._save_before_write(tensor)
        generator = find_generator(op, args, kwargs)
        if generator is not None:
            key = identify_generator(generator)
            self.generator_states.setdefault(key, GeneratorState(generator, generator.get_state()))
        result = op._op(*args, **kwargs)
        signature.register_tensors(result)
        return result

    def _save_before_write(self, tensor: Tensor) -> None:
        storage_id = get_storage_id(tensor)
        for captured_tensor in self.signature.captured_tensors:
            if get_storage_id(captured_tensor) == storage_id:
                self.written_tensors.append(captured_tensor)
        self._original_values.append((tensor.data, tensor.detach().clone()))

    def undo_side_effects(self) -> None:
        """Restore the values of the captured tensors and the states of the generators."""
        for tensor, original_value in reversed(self._original_values):
            tensor.copy_(original_value)
        for generator, initial_state in self.generator_states.values():
            generator.set_state(initial_state)
