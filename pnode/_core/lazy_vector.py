"""A state vector that is an unevaluated linear combination of tensors.

Copying, scaling and adding such vectors only changes their lists of terms. A slope is thus never
copied, and a stage value is computed once, in the state's dtype and on its device, when f needs it.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pnode._core.dither import compute_dither
from pnode._core.layout import Array, StateLayout
from pnode._core.state_vector import StateVector
from pnode._core.types import Leaves

# Called as combine(coefficients, terms). It returns the weighted sum in newly allocated tensors.
type Combiner = Callable[[list[float], list[Leaves]], Leaves]


def combine_terms(coefficients: list[float], terms: list[Leaves]) -> Leaves:
    """Return the weighted sum of at least one term. This is the default `Combiner`."""
    return [_combine_tensors(coefficients, tensors) for tensors in zip(*terms, strict=True)]


def _combine_tensors(coefficients: list[float], tensors: Sequence[Tensor]) -> Tensor:
    """Return the weighted sum, with one allocation and one pass for each addition.

    The first term is usually a state and the others are small increments. Adding it last rounds
    the sum only once at the magnitude of the state.
    """
    first_coefficient, *others = coefficients
    if not others:
        return tensors[0] * first_coefficient
    # Dividing by the largest coefficient saves multiplying its tensor.
    pivot = max(range(1, len(tensors)), key=lambda index: abs(coefficients[index]))
    increment = tensors[pivot]
    total = torch.empty_like(increment)
    for index in range(1, len(tensors)):
        if index != pivot:
            ratio = coefficients[index] / coefficients[pivot]
            increment = torch.add(increment, tensors[index], alpha=ratio, out=total)
    if abs(first_coefficient) >= abs(coefficients[pivot]) or first_coefficient == 1:
        scale = first_coefficient
        torch.add(tensors[0], increment, alpha=coefficients[pivot] / scale, out=total)
    else:
        scale = coefficients[pivot]
        torch.add(increment, tensors[0], alpha=first_coefficient / scale, out=total)
    return total if scale == 1 else total.mul_(scale)


class LazyVector(StateVector):
    """A `StateVector` that shares immutable tensors with other vectors, and copies on write.

    Unlike those of the base class, the tensors `flat`, `value` and `leaves` alias the vector only
    until its next operation. Reading `flat` or `leaves` copies shared tensors, so code that does
    not write should use `value` or `get_leaves`.

    Attributes:
        combine: Evaluates the terms.
    """

    is_lazy = True

    def __init__(self, layout: StateLayout, combine: Combiner = combine_terms) -> None:
        self.layout = layout
        self.leaf_count = len(layout.leaves)
        self.combine = combine
        self._coefficients: list[float] = []  # None of them is zero.
        self._terms: list[Leaves] = []
        self._is_private = False  # Whether there is one term, to which nothing else refers.
        self._flat: Tensor | None = None  # The memory of the only term, if that is known.

    def _set_terms(self, coefficients: list[float], terms: list[Leaves]) -> None:
        self._coefficients = coefficients
        self._terms = terms
        self._is_private = False
        self._flat = None

    def _set_private(self, leaves: Leaves, flat: Tensor | None = None) -> None:
        self._set_terms([1.0], [leaves])
        self._is_private = True
        self._flat = flat

    def _compute_sum(self) -> Leaves:
        """Return the value in newly allocated tensors."""
        if not self._terms:
            return [spec.new_empty(spec.shape).zero_() for spec in self.layout.stored_leaves]
        if self._coefficients == [1.0]:
            return [leaf.clone() for leaf in self._terms[0]]
        return self._convert(self.combine(self._coefficients, self._terms))

    def _convert(self, leaves: Sequence[Tensor | None], *, copy: bool = False) -> Leaves:
        """Return `leaves` with the dtypes, strides and device of a term."""
        converted = []
        for leaf, spec in zip(leaves, self.layout.stored_leaves, strict=True):
            if leaf is None:
                leaf = spec.new_empty(spec.shape).zero_()
            elif copy or not spec.describes(leaf):
                leaf = spec.new_empty(spec.shape).copy_(leaf.detach())
            converted.append(leaf)
        return converted

    def evaluate(self) -> None:
        """Replace the terms with their sum."""
        if self._coefficients != [1.0]:
            self._set_private(self._compute_sum())

    def get_terms(self) -> tuple[list[float], list[Leaves]]:
        """Return the coefficients and the terms, which nobody may modify from then on."""
        self._is_private = False
        return self._coefficients, self._terms

    def get_leaves(self) -> Leaves:
        """Return the evaluated leaves, for reading."""
        self.evaluate()
        return self._terms[0]

    @property
    def leaves(self) -> Leaves:  # type: ignore[override]
        """The evaluated leaves, for reading and writing."""
        if not self._is_private:
            self._set_private(self._compute_sum())
        return self._terms[0]

    @property
    def value(self) -> Tensor:  # type: ignore[override]
        """The evaluated flat vector, for reading."""
        leaves = self.get_leaves()
        if self._flat is None and len(leaves) == 1:
            self._flat = self.layout.leaves[0].get_flat_view(leaves[0])
        if self._flat is not None:
            return self._flat
        flat = self.overwrite()
        for view, leaf in zip(self._terms[0], leaves, strict=True):
            view.copy_(leaf)
        return flat

    @property
    def flat(self) -> Tensor:  # type: ignore[override]
        """The evaluated flat vector, for reading and writing."""
        if self.leaf_count == 1:
            _ = self.leaves
            return self.value
        value = self.value
        return value if self._is_private else self.overwrite().copy_(value)

    @property
    def array(self) -> Array:
        """`flat`, as a NumPy array if it is on the host."""
        return self.layout.view_as_array(self.flat)

    def overwrite(self) -> Tensor:
        """Discard the value, and return an uninitialized `flat`."""
        layout = self.layout
        flat = torch.empty(layout.size, dtype=layout.vector_dtype, device=layout.vector_device)
        self._set_private(layout.get_views(flat), flat)
        return flat

    def read(self) -> Leaves:
        """Return the value in newly allocated tensors with the state's dtypes."""
        if self.caches_reads:
            self.evaluate()
        pairs = zip(self._compute_sum(), self.layout.leaves, strict=True)
        return [leaf.to(spec.dtype) for leaf, spec in pairs]

    def write(self, leaves: Sequence[Tensor | None]) -> None:
        """Overwrite the vector with a copy of `leaves`, with zeros for None."""
        self._set_private(self._convert(leaves, copy=True))

    def adopt(self, leaves: Sequence[Tensor | None]) -> None:
        """Overwrite the vector without a copy. Nobody may modify `leaves` from then on."""
        if all(leaf is None for leaf in leaves):
            self.set_zero()
        else:
            self._set_terms([1.0], [self._convert(leaves)])

    def take(self, leaves: list) -> None:
        """Move the tensors out of the list `leaves`, and copy those that have another owner.

        User code may return a buffer that it overwrites in its next call.
        """
        aliases = [None if leaf is None else leaf.detach() for leaf in leaves]
        leaves.clear()
        self.adopt([x if x is None or _is_sole_owner(x) else x.clone() for x in aliases])

    def copy_from(self, other: StateVector) -> None:
        """Overwrite the vector with the value of `other`."""
        if other.is_lazy:
            self._set_terms(*other.get_terms())
        else:
            self.write(other.leaves)

    def set_zero(self) -> None:
        """Overwrite the vector with zeros, which releases its tensors."""
        self._set_terms([], [])

    def negate(self) -> None:
        """Change the sign of the vector."""
        self.scale(-1.0)

    def scale(self, factor: float) -> None:
        """Multiply the vector by `factor`."""
        coefficients, terms = self.get_terms()
        self.set_zero()
        self._append_terms(factor, coefficients, terms)

    def add_scaled(self, factor: float, other: LazyVector) -> None:
        """Add `factor * other`."""
        if factor:
            if self._terms and len(other._terms) > 1:
                other.evaluate()  # Otherwise repeated additions would multiply the terms.
            self._append_terms(factor, *other.get_terms())

    def add_dither(self, step_index: int) -> None:
        """Make the float32 rounding of this sum of a state and a step's increments unbiased."""
        # The dither of the first step is zero.
        if step_index and len(self._terms) > 1 and self.layout.vector_dtype is torch.float32:
            coefficient, term = compute_dither(self._terms[0], step_index)
            self._append_terms(self._coefficients[0], [coefficient], [term])

    def _append_terms(self, factor: float, coefficients: list[float], terms: list[Leaves]) -> None:
        new_coefficients = list(self._coefficients)
        new_terms = list(self._terms)
        for coefficient, term in zip(coefficients, terms, strict=True):
            if product := factor * coefficient:
                new_coefficients.append(product)
                new_terms.append(term)
        self._set_terms(new_coefficients, new_terms)


def _count_storage_references(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


_SOLE_OWNER_REFERENCE_COUNT = _count_storage_references(torch.empty(1, device="cpu"))


def _is_sole_owner(tensor: Tensor) -> bool:
    """Return whether torch allocated the memory of `tensor`, and no other tensor refers to it."""
    return (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and _count_storage_references(tensor) == _SOLE_OWNER_REFERENCE_COUNT
        and tensor.untyped_storage().resizable()
    )
