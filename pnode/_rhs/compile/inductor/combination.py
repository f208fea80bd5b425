"""Linear combinations of states, as kernels and as the first part of other kernels.

Every kernel takes `TERM_COUNT` terms, and their coefficients in a tensor, so one compilation serves
all stages, methods and step sizes. A shorter combination is padded with aliases of its first term
and zero coefficients, which adds no memory traffic. A padded entry is NaN only where the first term
is not finite, and there the combination is not finite either.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pnode._core.layout import LeafSpec
from pnode._core.types import Leaves
from pnode._rhs.compile.inductor.kernels import Kernel, TensorSpec, compile_function

TERM_COUNT = 7  # The state and the six slopes of a fifth-order method.


class Combiner:
    """Compiles and calls kernels that start with a linear combination of states.

    Args:
        leaves: The leaves of the state, which have one real dtype and one device.

    Attributes:
        leaf_specs: The specification of each leaf in the arguments and results of the kernels.
    """

    def __init__(self, leaves: tuple[LeafSpec, ...]) -> None:
        self.leaf_specs = [TensorSpec.from_tensor(leaf.new_empty(leaf.shape)) for leaf in leaves]
        self._dtype = leaves[0].dtype
        self._device = leaves[0].device
        self._kernel = self.compile_with_combination(lambda *leaves: leaves, [])

    def compile_with_combination(
        self, function: Callable[..., Any], other_specs: Sequence[TensorSpec]
    ) -> Kernel:
        """Compile `function(*combined_leaves, *others)`.

        Returns:
            A kernel that takes the result of `make_arguments`, followed by the other arguments.
        """
        leaf_count = len(self.leaf_specs)
        terms_end = TERM_COUNT * leaf_count

        def run_function(coefficients: Tensor, *tensors: Tensor) -> Any:
            leaves = [
                _sum_terms(coefficients, tensors[index:terms_end:leaf_count])
                for index in range(leaf_count)
            ]
            leaves = list(map(TensorSpec.match_strides, self.leaf_specs, leaves, strict=True))
            return function(*leaves, *tensors[terms_end:])

        coefficient_spec = TensorSpec((TERM_COUNT,), (1,), self._dtype, self._device)
        specs = [coefficient_spec, *TERM_COUNT * self.leaf_specs, *other_specs]
        return compile_function(run_function, specs)

    def make_arguments(self, coefficients: list[float], terms: list[Leaves]) -> list[Tensor]:
        """Return the first arguments of a kernel: the coefficients, and the leaves of each term."""
        if not terms:
            coefficients = [0.0]
            terms = [[spec.new_empty().zero_() for spec in self.leaf_specs]]
        elif len(terms) > TERM_COUNT:
            kept_count = TERM_COUNT - 1
            remainder = self.combine_terms(coefficients[kept_count:], terms[kept_count:])
            coefficients = [*coefficients[:kept_count], 1.0]
            terms = [*terms[:kept_count], remainder]
        padding_count = TERM_COUNT - len(terms)
        padded = torch.tensor(coefficients + padding_count * [0.0], dtype=self._dtype, device="cpu")
        leaves = [
            spec.match_strides(leaf)
            for term in terms
            for spec, leaf in zip(self.leaf_specs, term, strict=True)
        ]
        first_term = leaves[: len(self.leaf_specs)]
        return [padded.to(self._device, non_blocking=True), *leaves, *padding_count * first_term]

    def combine_terms(self, coefficients: list[float], terms: list[Leaves]) -> Leaves:
        """Return the sum of `coefficients[i] * terms[i]` in new tensors."""
        return list(self._kernel(*self.make_arguments(coefficients, terms)))


@functools.lru_cache(maxsize=32)
def get_combiner(leaves: tuple[LeafSpec, ...], thread_count: int) -> Combiner:
    """Return the combiner for these `leaves`, whose C++ kernel is specific to `thread_count`."""
    return Combiner(leaves)


def _sum_terms(coefficients: Tensor, terms: Sequence[Tensor]) -> Tensor:
    """Sum from the last term to the first, so that the increments are added to the state once."""
    products = [coefficients[index] * term for index, term in enumerate(terms)]
    return functools.reduce(torch.add, reversed(products))
