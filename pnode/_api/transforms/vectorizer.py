"""Conversion of the arguments of `solve` for one sample to those for a batch."""

import copy
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pnode._api.transforms.substitution import (
    Substitution,
    list_tensors,
    map_tensors,
)
from pnode._autograd.wrappers import add_batch_dims, functorch
from pnode._core.layout import StateLayout
from pnode._core.types import State, StateFunction
from pnode._equations.system import get_default_method
from pnode._equations.types import DAE, IMEX, ODE, Equation, Implicit
from pnode._integrator.config import check_method
from pnode._integrator.error_norm import OUTLIER_BASE_LIMIT, OUTLIER_RMS_FACTOR
from pnode._petsc.options import read_options
from pnode._petsc.tableaus import select_tableau

# The attributes that hold the functions of each equation type that can be vectorized.
FUNCTION_NAMES: dict[type, tuple[str, ...]] = {
    ODE: ("f",),
    IMEX: ("implicit", "explicit"),
    Implicit: ("residual",),
    DAE: ("g", "h"),
}


class Vectorizer:
    """Converts functions of one sample to functions of a state with leading batch dimensions.

    Args:
        substitution: Enters the `vmap` levels.
        levels: The level of each batch dimension.
        sizes: The size of each.
        has_sample_times: Whether `t` has the batch dimensions too. The solve then gives each sample
            its own steps, and needs those dimensions flattened into one.
    """

    def __init__(
        self,
        substitution: Substitution,
        levels: list[int],
        sizes: list[int],
        *,
        has_sample_times: bool,
    ) -> None:
        self._substitution = substitution
        self._levels = levels
        self._sizes = sizes
        self._has_sample_times = has_sample_times

    def convert_arguments(
        self, arguments: dict[str, Any], *, has_equal_samples: bool
    ) -> dict[str, Any]:
        """Return the arguments for the batch, given those in which only tensors are batched."""
        equation = arguments["equation"]
        first_index = (0,) * len(self._sizes)
        sample = map_tensors(lambda leaf: leaf.detach()[first_index], arguments["y0"])
        if isinstance(equation, Equation):
            equation = copy.copy(equation)
            results = sample if isinstance(equation, DAE) else itertools.repeat(sample)
            for name, result in zip(FUNCTION_NAMES[type(equation)], results, strict=False):
                # The copy shares its registry of submodules, which `setattr` would modify.
                function = self._vectorize_function(getattr(equation, name), result)
                object.__setattr__(equation, name, function)
        else:
            equation = self._vectorize_function(equation, sample)
        changes: dict[str, Any] = {"equation": equation, "compile": False}
        if self._has_sample_times:
            tensors = {name: arguments[name] for name in ("y0", "t")}
            return arguments | changes | map_tensors(self._flatten_batch, tensors)
        changes["sample_count"] = math.prod(self._sizes)
        if arguments["cost"] is not None:
            changes["cost"] = self._vectorize_function(arguments["cost"], None)
        if arguments["norm"] is not None:
            changes["norm"] = self._vectorize_norm(arguments["norm"])
        elif not has_equal_samples and _may_be_adaptive(arguments):
            changes["norm"] = self._compute_worst_norm
        return arguments | changes

    def convert_outputs(self, outputs: Tensor) -> Tensor:
        """Move the time dimension of a tensor of `Solution.ys` behind the batch dimensions."""
        if self._has_sample_times:
            outputs = outputs.unflatten(1, self._sizes)
        return outputs.movedim(0, len(self._sizes))

    def _vectorize_function(
        self, function: StateFunction, example_result: State | None
    ) -> StateFunction:
        layout = None if example_result is None else StateLayout.from_state(example_result)[0]

        def call_on_batch(t: Tensor, *states: State) -> State:
            with self._substitution.enter_vmap():
                if self._has_sample_times:
                    t = self._add_batch_dims(t)
                result = function(t, *map_tensors(self._add_batch_dims, states))
                # f may return a captured tensor without applying a torch function to it.
                result = map_tensors(self._substitution.substitute_argument, result)
                if layout is not None:
                    result = layout.unflatten(layout.validate_rhs_output(result))
                return map_tensors(self._remove_batch_dims, result)

        return call_on_batch

    def _vectorize_norm(self, norm: Callable[[State], Any]) -> Callable[[State], Tensor]:
        def compute_worst_norm(error: State) -> Tensor:
            with self._substitution.enter_vmap():
                value = norm(map_tensors(self._add_batch_dims, error))
                norms = self._remove_batch_dims(torch.as_tensor(value).reshape(()))
            return norms.abs().max()

        return compute_worst_norm

    def _compute_worst_norm(self, error: State) -> Tensor:
        """Return the largest value of the default norm among the samples."""
        sample_count = math.prod(self._sizes)
        leaves = [x.reshape(sample_count, -1).abs() for x in list_tensors(error) if x.numel()]
        if not leaves:
            return torch.zeros(())
        norms = [torch.linalg.vector_norm(x, dim=1) / math.sqrt(x.shape[1]) for x in leaves]
        root_mean_squares = torch.stack([x.to(norms[0]) for x in norms]).amax(0)
        worst = torch.stack([x.amax(1).to(norms[0]) for x in leaves]).amax(0)
        outlier_ratios = (worst - OUTLIER_RMS_FACTOR * root_mean_squares) / OUTLIER_BASE_LIMIT
        return torch.maximum(root_mean_squares, outlier_ratios).max()

    def _add_batch_dims(self, tensor: Tensor) -> Tensor:
        if self._has_sample_times:
            tensor = tensor.unflatten(0, self._sizes)
        return add_batch_dims(tensor, self._levels)

    def _remove_batch_dims(self, tensor: Tensor) -> Tensor:
        for level, size in zip(reversed(self._levels), reversed(self._sizes), strict=True):
            tensor = functorch._remove_batch_dim(tensor, level, size, 0)
        return self._flatten_batch(tensor) if self._has_sample_times else tensor

    def _flatten_batch(self, tensor: Tensor) -> Tensor:
        return tensor.flatten(0, len(self._sizes) - 1)


def read_ts_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the PETSc options that apply to a solve with these arguments."""
    options, _ = read_options(arguments["petsc_options"], arguments["options_prefix"])
    return dict(options)


def _may_be_adaptive(arguments: dict[str, Any]) -> bool:
    """Return False if the steps are certainly fixed, so that a `norm` would cause a warning."""
    if read_ts_options(arguments):
        return True
    if arguments["step_size"] is not None or arguments["grid"] is not None:
        return False
    equation = arguments["equation"]
    method = arguments["method"] or get_default_method(equation)
    check_method(method)
    tableau, _ = select_tableau(method, {}, is_split=isinstance(equation, IMEX))
    return tableau.embedded is not None
