"""A solve on plain tensors: for one sample, or for a batch with f under `vmap`.

A tensor's *batch shape* has one size for each dimension of the batch, which is 1 if all samples
along that dimension share the tensor. Such dimensions are absent from `BatchInput.tensor`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map

from pnode._api.transforms.substitution import (
    Environment,
    Substitution,
    list_tensors,
    map_tensors,
    remove_dead_wrappers,
)
from pnode._api.transforms.vectorizer import FUNCTION_NAMES, Vectorizer, read_ts_options
from pnode._batch.times import has_sample_times
from pnode._core.results import Solution, Stats
from pnode._equations.callbacks import has_callbacks
from pnode._equations.signals.signal import live_signals
from pnode._equations.types import IMEX, ODE, Equation

_ADJOINT_CALLBACK_NAMES = ("callback_step_adjoint", "callback_accept_step_adjoint")
# If one of these keywords is set, the samples cannot share their steps or their linear solver.
_LOOP_KEYWORDS = ("event", "batched", "jacobian_sparsity")


class BatchDim(NamedTuple):
    """A dimension of a batch, with the `randomness` argument of its `vmap`."""

    size: int
    randomness: str


class BatchInput(NamedTuple):
    """The plain tensor that replaces a transformed one, and its batch shape."""

    tensor: Tensor
    batch_shape: tuple[int, ...]

    @staticmethod
    def from_full_tensor(tensor: Tensor, dim_count: int) -> BatchInput:
        """Remove those of the first `dim_count` dimensions of `tensor` that have size 1."""
        batch_shape = tuple(tensor.shape[:dim_count])
        shared_dims = [dim for dim, size in enumerate(batch_shape) if size == 1]
        return BatchInput(tensor.squeeze(shared_dims).detach(), batch_shape)

    def get_batch_dims(self) -> list[int]:
        """Return the dimensions of the batch that `tensor` has."""
        return [dim for dim, size in enumerate(self.batch_shape) if size != 1]

    def get_full_shape(self) -> tuple[int, ...]:
        """Return the batch shape, followed by the shape of one sample."""
        return *self.batch_shape, *self.tensor.shape[len(self.get_batch_dims()) :]


class BatchResult(NamedTuple):
    """The solutions of a batch.

    Attributes:
        outputs: Their tensors, whose leading dimensions are those of the batch.
        tree: The structure of the fields of a `Solution`, except `stats`.
        values: The leaves of that structure, with `Tensor` itself for each of `outputs`.
        stats: The work for the whole batch.
        substitution: The context in which a backward pass must run, since it may evaluate f.
    """

    outputs: list[Tensor]
    tree: TreeSpec
    values: list[Any]
    stats: Stats
    substitution: Substitution

    @staticmethod
    def from_solution(solution: Solution, substitution: Substitution) -> BatchResult:
        """Flatten `solution`."""
        names = [field.name for field in fields(solution) if field.name != "stats"]
        leaves, tree = tree_flatten({name: getattr(solution, name) for name in names})
        if not all(isinstance(leaf, Tensor | int | float | str | None) for leaf in leaves):
            raise NotImplementedError(
                "Dense output is not supported under a torch.func transform. List the times in t."
            )
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        values = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return BatchResult(outputs, tree, values, solution.stats, substitution)

    def make_solution(self, outputs: Sequence[Tensor]) -> Solution:
        """Return a solution that has `outputs` as its tensors."""
        remaining = iter(outputs)
        leaves = [next(remaining) if value is Tensor else value for value in self.values]
        return Solution(stats=self.stats, **self.tree.unflatten(leaves))


@dataclass(frozen=True)
class SolveCall:
    """A call of `solve`, as a function of the transformed tensors that it reads.

    Attributes:
        run_solve: Takes `arguments`, and solves outside any transform.
        arguments: All arguments of `solve` except `comm`.
        environment: The locations that the user's functions read.
        tensors: The transformed tensors. Each method takes one `BatchInput` for each.
        is_first_order: Whether the transforms take at most one derivative, in reverse mode.
    """

    run_solve: Callable[..., Solution]
    arguments: dict[str, Any]
    environment: Environment
    tensors: list[Tensor]
    is_first_order: bool

    def _make_substitution(self, inputs: Sequence[BatchInput]) -> Substitution:
        """Return the substitution of `inputs` for `tensors`."""
        pairs = zip(self.tensors, inputs, strict=True)
        return Substitution(self.environment, {id(tensor): x.tensor for tensor, x in pairs})

    def solve_sample(self, inputs: Sequence[BatchInput], dim_count: int) -> BatchResult:
        """Solve for a batch whose `dim_count` dimensions all have size 1."""
        substitution = self._make_substitution(inputs)
        with substitution.activate():
            solution = self.run_solve(**map_tensors(substitution.substitute_tensor, self.arguments))
        result = BatchResult.from_solution(solution, substitution)
        return result._replace(outputs=[x[(None,) * dim_count] for x in result.outputs])

    def can_vectorize(self) -> bool:
        """Return whether the equation and the keywords allow samples to share their steps."""
        arguments = self.arguments
        equation = arguments["equation"]
        owners = [equation]
        if isinstance(equation, Equation):
            mass = getattr(equation, "mass", None)
            is_dense = mass is None or (isinstance(mass, Tensor) and mass.layout == torch.strided)
            if type(equation) not in FUNCTION_NAMES or not is_dense:
                return False
            owners += [getattr(equation, name) for name in FUNCTION_NAMES[type(equation)]]
        return not (
            any(_is_set(arguments.get(name)) for name in _LOOP_KEYWORDS)
            or arguments.get("on_failure", "raise") != "raise"
            or has_sample_times(arguments["t"])
            or any(callable(arguments[name]) for name in ("grid", "linear_solver"))
            or any(map(_has_any_callback, owners))
            or "ts_adapt_wnormtype" in read_ts_options(arguments)  # It would replace `norm`.
        )

    def find_settings(self) -> list[int]:
        """Return the indices of the `tensors` that samples must share to be solved together."""
        excluded = ("y0", "t") if self._allows_sample_times() else ("y0",)
        settings = [value for name, value in self.arguments.items() if name not in excluded]
        if isinstance(self.arguments["equation"], Equation):
            settings.append(getattr(self.arguments["equation"], "mass", None))
        # The solve reads the samples of a Signal outside f too.
        registries = {
            id(x) for signal in live_signals for x in (signal._buffers, signal._parameters)
        }
        settings += [x.value for x in self.environment.bindings if id(x.container) in registries]
        setting_ids = {id(remove_dead_wrappers(x)) for x in list_tensors(settings)}
        return [index for index, tensor in enumerate(self.tensors) if id(tensor) in setting_ids]

    def _allows_sample_times(self) -> bool:
        """Return whether `solve` supports this call with a row of `t` for each sample."""
        arguments = self.arguments
        equation = arguments["equation"]
        return (
            self.is_first_order
            and isinstance(arguments["t"], Tensor)
            and all(arguments[name] is None for name in ("cost", "norm", "grid"))
            and (
                not isinstance(equation, Equation)
                or (isinstance(equation, ODE | IMEX) and equation.mass is None)
            )
        )

    def solve_together(
        self, inputs: Sequence[BatchInput], dims: Sequence[BatchDim], *, has_equal_samples: bool
    ) -> BatchResult:
        """Solve for all samples at once. If they share `t`, they share their steps too.

        Args:
            inputs: The replacements of `tensors`.
            dims: The dimensions of the batch.
            has_equal_samples: Whether all samples have the same solution.
        """
        substitution = self._make_substitution(inputs)
        used_dims = [dim for dim in range(len(dims)) if dims[dim].size != 1]
        sizes = [dims[dim].size for dim in used_dims]
        inputs_by_id = dict(zip(map(id, self.tensors), inputs, strict=True))

        def expand_leaf(leaf: Tensor) -> Tensor:
            x = inputs_by_id.get(id(remove_dead_wrappers(leaf, inputs_by_id)))
            if x is None:
                x = BatchInput(substitution.substitute_tensor(leaf), (1,) * len(dims))
            sample_shape = x.get_full_shape()[len(dims) :]
            shape = [*(x.batch_shape[dim] for dim in used_dims), *sample_shape]
            return x.tensor.reshape(shape).expand((*sizes, *sample_shape))

        with substitution.activate():
            batch_dims = {
                key: list(map(used_dims.index, x.get_batch_dims()))
                for key, x in inputs_by_id.items()
            }
            levels = substitution.prepare_vmap([dims[dim] for dim in used_dims], batch_dims)
            arguments = map_tensors(substitution.substitute_tensor, self.arguments)
            arguments = arguments | {"y0": map_tensors(expand_leaf, self.arguments["y0"])}
            t_input = inputs_by_id.get(id(self.arguments["t"]))
            is_t_batched = t_input is not None and bool(t_input.get_batch_dims())
            vectorizer = Vectorizer(substitution, levels, sizes, has_sample_times=is_t_batched)
            if is_t_batched:
                arguments["t"] = expand_leaf(self.arguments["t"])
            solution = self.run_solve(
                **vectorizer.convert_arguments(arguments, has_equal_samples=has_equal_samples)
            )
        ys = tree_map(vectorizer.convert_outputs, solution.ys)
        result = BatchResult.from_solution(replace(solution, ys=ys, success=None), substitution)
        batch_shape = [dim.size for dim in dims]
        outputs = [x.reshape((*batch_shape, *x.shape[len(sizes) :])) for x in result.outputs]
        return result._replace(outputs=outputs)


def _is_set(value: object) -> bool:
    return value is not None and value is not False


def _has_any_callback(owner: object) -> bool:
    return has_callbacks(owner) or any(hasattr(owner, name) for name in _ADJOINT_CALLBACK_NAMES)
