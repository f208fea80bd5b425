"""The rate of a driving path as an argument of each stage, and its product with a vector field."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, cast

import numpy as np
from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.state_vector import ArgumentVectors, StateVector
from pnode._core.types import Leaves
from pnode._methods.step_interval import StepInterval
from pnode._rhs.base import Evaluator, Tape, TapeMode
from pnode._rhs.functions import CallSignature, StageFunction

_MAX_CACHED_ARGUMENTS = 64  # More than the stage vectors of any method.
# For smaller matrices, torch's batched product and its VJP use a loop that is slower than a sum.
_MIN_BLAS_MATRIX_SIZE = 400


class _InputEvaluator:
    """Passes each function the input that its `fill_extra_argument` writes.

    An input is an argument, and not a tensor that the function captures, so that one trace serves
    all steps. It has no gradient, so tapes and every other attribute are those of `inner`.
    """

    _interval: StepInterval

    def __init__(self, inner: Evaluator) -> None:
        self._inner = inner
        self._get_arguments = lru_cache(_MAX_CACHED_ARGUMENTS)(ArgumentVectors)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def enter_stage(self, interval: StepInterval, node: float) -> float:
        """Remember the step, and return the stage's time."""
        self._interval = interval
        return self._inner.enter_stage(interval, node)

    def evaluate(
        self, t: float, y: StateVector, out: StateVector, tape_mode: TapeMode, function_index: int
    ) -> Tape:
        """Write the function's value at t, y and the stage's input to `out`."""
        function = self._inner.functions[function_index]
        if function.fill_extra_argument is not None:
            function.fill_extra_argument(self._interval, t)
            y = self._get_arguments(y, function.extra_argument)
        return self._inner.evaluate(t, y, out, tape_mode, function_index)

    def compute_argument_grads(self, tape: Tape, cotangents: Leaves) -> list[Tensor | None]:
        """Return the cotangents of y. No function of a driven equation is a residual."""
        return self._inner.compute_argument_grads(tape, cotangents)[: len(cotangents)]


def supply_inputs(evaluator: Evaluator) -> Evaluator:
    """Return an evaluator that also writes the inputs of the functions, if any has one.

    Raises:
        NotImplementedError: There is an input, and the times require a gradient.
    """
    if all(function.fill_extra_argument is None for function in evaluator.functions):
        return evaluator
    if evaluator.needs_time_grad:
        raise NotImplementedError(
            "A Brownian path has no derivative in time, so an SDE has no gradient for its times. "
            "Detach t, step_size, grid, jumps, stops and the lag of any Signal with jumps."
        )
    return cast(Evaluator, _InputEvaluator(evaluator))


class StageInput(StateVector):
    """An `extra_argument` whose value is rebound, and not written, so that a stage copies it once.

    It has no `flat`. Until the first step it holds ones, which hide no term from a probe.

    Args:
        examples: Tensors with the shapes, dtypes and devices of its leaves.

    Attributes:
        leaves: Contiguous tensors, which nothing modifies.
    """

    is_lazy = True

    def __init__(self, examples: Leaves) -> None:
        self.leaves = [example.new_ones(example.shape) for example in examples]
        self.leaf_count = len(examples)

    def read(self) -> Leaves:
        """Return the value in new tensors."""
        return [leaf.clone() for leaf in self.leaves]

    def read_arrays(self) -> list[np.ndarray]:
        """Return the value in new NumPy arrays."""
        return [leaf.numpy().copy() for leaf in self.leaves]

    def select_stage(self, interval: StepInterval, t: float) -> None:
        """Take the value at the time `t` of a step."""
        raise NotImplementedError

    def make_function(
        self, call: Callable[..., Leaves], user_functions: tuple[object, ...]
    ) -> StageFunction:
        """Return the stage function that passes this input to `call`, after t and y."""
        return StageFunction(
            call,
            CallSignature.EXTRA,
            self,
            fill_extra_argument=self.select_stage,
            user_functions=user_functions,
        )


def multiply_field(
    layout: StateLayout, field: object, rates: Sequence[Tensor], function_name: str, path_name: str
) -> Leaves:
    """Return the product of a vector field with the rate of a path, for each leaf of the state.

    Args:
        layout: The layout of the state.
        field: The result of the user's function, whose tensors have shapes `(*y.shape, channels)`.
        rates: One tensor of shape `(*y.shape[:-1], channels)` for all leaves, or one for each.
        function_name: The name of the function in error messages.
        path_name: The name of the rates in error messages.

    Raises:
        ValueError: The shapes do not match.
    """
    products = []
    for index, matrix in enumerate(layout.flatten(field, function_name, "y")):
        rate = rates[index if len(rates) > 1 else 0]
        shape = layout.leaves[index].shape
        if not (rate.dim() and _can_broadcast(rate.shape[:-1], shape[:-1])):
            raise ValueError(
                f"{path_name} has shape {tuple(rate.shape)} for a state of shape {tuple(shape)}. "
                "It must have the state's batch dimensions, followed by one for the channels."
            )
        if matrix.shape != (*shape, rate.shape[-1]):
            raise ValueError(
                f"{function_name} returned shape {tuple(matrix.shape)} for a state of shape "
                f"{tuple(shape)}, and {path_name} has shape {tuple(rate.shape)}. Return the shape "
                f"{(*shape, rate.shape[-1])}."
            )
        if matrix.shape[-2:].numel() >= _MIN_BLAS_MATRIX_SIZE and matrix.dtype == rate.dtype:
            products.append((matrix @ rate.unsqueeze(-1)).squeeze(-1))
        else:
            products.append((matrix * (rate.unsqueeze(-2) if rate.dim() > 1 else rate)).sum(-1))
    return products


def _can_broadcast(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, other) for size, other in pairs)
