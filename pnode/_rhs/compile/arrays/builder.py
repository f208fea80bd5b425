"""Symbolic NumPy arrays, whose operations add calls to a joint graph."""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx

from pnode._rhs.compile.joint_graph import insert_call


class UnsupportedCall(Exception):
    """NumPy would compute this call more slowly than PyTorch, or with other semantics."""


@dataclass(eq=False, frozen=True)
class Array:
    """The result of a NumPy call in the generated program.

    Attributes:
        builder: The builder that adds the calls on this array.
        node: The node that computes it.
        example: Its value for the recorded inputs. A result without dimensions may be a scalar.
        is_constant: Whether it is computed once per solve.
    """

    builder: ArrayBuilder
    node: fx.Node
    example: Any
    is_constant: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each dimension."""
        return self.example.shape

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return self.example.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.example.size

    @property
    def dtype(self) -> np.dtype:
        """The type of the elements."""
        return self.example.dtype

    def call(self, function: Callable[..., Any], *args: Any) -> Array:
        """Return `function(self, *args)`."""
        return self.builder.call(function, self, *args)

    def call_method(self, name: str, *args: Hashable) -> Array:
        """Return the result of a method with constant arguments. Scalars have methods too."""
        method = operator.methodcaller(name, *args)
        return self.builder.call(method, self, key=(name, args))

    def apply(self, function: Callable[..., Any], *others: Array | float) -> Array:
        """Return the elementwise `function(self, *others)`."""
        return self.builder.apply(function, self, *others)

    def reshape(self, shape: Sequence[int]) -> Array:
        """Return a view with this shape, or a copy if the strides allow no view."""
        return self if self.shape == tuple(shape) else self.call_method("reshape", tuple(shape))

    def broadcast_to(self, shape: Sequence[int]) -> Array:
        """Return an array of this shape, without the zero strides that slow NumPy's loops."""
        if self.shape == tuple(shape):
            return self
        return self.call(_copy_broadcast, tuple(shape), self.dtype)

    def index_along(self, dim: int, index: int | slice) -> Array:
        """Return the view at `index` along the dimension `dim`."""
        full_index = make_index(dim % self.ndim, index)
        return self.builder.call(operator.itemgetter(full_index), self, key=full_index)

    def __neg__(self) -> Array:
        return self.apply(operator.neg)

    def __add__(self, other: Array | float) -> Array:
        return self.apply(operator.add, other)

    def __sub__(self, other: Array | float) -> Array:
        return self.apply(operator.sub, other)

    def __mul__(self, other: Array | float) -> Array:
        return self.apply(operator.mul, other)

    def __truediv__(self, other: Array | float) -> Array:
        return self.apply(operator.truediv, other)

    def __rsub__(self, other: float) -> Array:
        return self.builder.apply(operator.sub, other, self)

    def __rtruediv__(self, other: float) -> Array:
        return self.builder.apply(operator.truediv, other, self)

    __radd__ = __add__
    __rmul__ = __mul__


class ArrayBuilder:
    """Inserts NumPy calls into a joint graph, and merges identical ones.

    Attributes:
        successor: The node before which calls are inserted, in the same pass.
        merges_calls: Whether a call may share its result with an identical one. That is wrong if
            the graph overwrites its inputs or its result.
    """

    successor: fx.Node

    def __init__(self) -> None:
        self.merges_calls = True
        self._results: dict[Hashable, Array] = {}

    def call(self, function: Callable[..., Any], *args: Any, key: Hashable = None) -> Array:
        """Insert a call, and evaluate it for the examples of its arguments.

        Args:
            function: A function without side effects.
            *args: Arrays, tuples of arrays, and hashable constants.
            key: Identifies `function` if that is a new object for each call.
        """
        call_key = (function if key is None else key, args)
        if self.merges_calls and call_key in self._results:
            return self._results[call_key]
        inputs: list[Array] = []
        _map_arrays(args, inputs.append)
        example = function(*_map_arrays(args, lambda array: array.example))
        is_constant = all(array.is_constant for array in inputs)
        node_args = _map_arrays(args, lambda array: array.node)
        result = self._insert_node(function, node_args, example, is_constant=is_constant)
        for array in inputs:
            if np.may_share_memory(example, array.example):
                result.node.meta["value"] = array.node.meta["value"]
        if self.merges_calls:
            self._results[call_key] = result
        return result

    def make_literal(self, values: Any) -> Array:
        """Return a constant with these values, an array or a scalar that all solves share."""
        key = (np.isscalar(values), values.dtype, values.shape, values.tobytes())
        if key not in self._results:
            self._results[key] = self._insert_node(_get_value, (values,), values, is_constant=True)
        return self._results[key]

    def apply(self, function: Callable[..., Any], *operands: Array | float) -> Array:
        """Insert an elementwise call. Numbers take the dtype of the arrays, as in PyTorch.

        Raises:
            UnsupportedCall: The operands need a type promotion, other than that of a mask.
        """
        arrays = [operand for operand in operands if isinstance(operand, Array)]
        dtype, *other_dtypes = {x.dtype for x in arrays if x.dtype != bool} or {np.dtype(bool)}
        if other_dtypes:
            raise UnsupportedCall
        shape = np.broadcast_shapes(*(array.shape for array in arrays))

        def prepare_operand(operand: Array | float) -> Array:
            if isinstance(operand, Array):
                # Broadcasting a constant once per solve halves the time of each call.
                is_broadcast = operand.is_constant and operand.ndim > 0
                return operand.broadcast_to(shape) if is_broadcast else operand
            if not np.can_cast(type(operand), dtype, "same_kind"):
                raise UnsupportedCall
            if function in (np.maximum, np.minimum):  # These have no SIMD loop for a scalar.
                return self.make_literal(np.full(shape, operand, dtype))
            # An operation is fastest between two arrays, or between two scalars.
            return self.make_literal(np.array(operand, dtype) if shape else dtype.type(operand))

        return self.call(function, *map(prepare_operand, operands))

    def _insert_node(
        self, function: Callable[..., Any], args: tuple, example: Any, *, is_constant: bool
    ) -> Array:
        # Of a node's recorded value, the analyses of the graph need only the storage.
        node = insert_call(self.successor, function, args, torch.from_numpy(np.array(example)))
        return Array(self, node, example, is_constant)


def make_index(dim: int, index: int | slice) -> tuple[int | slice, ...]:
    """Return the tuple that applies `index` to the nonnegative dimension `dim`."""
    return (*dim * [slice(None)], index)


def _map_arrays(value: Any, function: Callable[[Array], Any]) -> Any:
    if isinstance(value, tuple):
        return tuple(_map_arrays(item, function) for item in value)
    return function(value) if isinstance(value, Array) else value


def _get_value(value: Any) -> Any:
    return value


def _copy_broadcast(x: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    result = np.empty(shape, dtype)
    result[...] = x
    return result
