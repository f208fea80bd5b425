"""The local error estimates of parameters that have a slice for each sample.

A parameter may have such slices if one of its dimensions has the length of the batch. The shape
cannot tell that from a coincidence, so the caller tests it with `find_shared_slices` before an
estimate causes any subdivision.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._batch.time_grid import BatchTimeGrid
from pnode._integrator.gradient_control.parameter_error import (
    MIN_SIGNAL_TO_NOISE,
    Gradients,
    discount_errors,
    get_typical_change,
)
from pnode._integrator.gradient_control.tolerance import CANCELLATION_FLOOR, DIVISION_GUARD
from pnode._integrator.problem import Problem, StepRecord
from pnode._methods.rule_set import RuleSet
from pnode._rhs.projections import PROBE_COUNT, Projections

_CHUNK_SAMPLE_STEPS = 2**14  # The terms of this many steps of samples are reduced together.
_MIN_CHUNK_STEPS = 4
_PROBE_SEED = 2
_ENTRY_SEED = 3


class SliceKey(NamedTuple):
    """Identifies the slices of a parameter.

    Attributes:
        parameter_index: The negative index of the parameter, and of its result of `run_adjoint`.
        dim: Its dimension of the samples.
    """

    parameter_index: int
    dim: int


@dataclass
class ParameterSlices:
    """The slices of one parameter.

    Attributes:
        key: Identifies them.
        typical_change: The result of `get_typical_change` for the parameter.
        eps: The relative rounding error of the terms.
        errors: The absolute error estimate of each step and sample.
        magnitudes: For each sample, the sum of the magnitudes of its terms.
        terms: The projected terms of a chunk of steps, indexed by tag, probe and sample.
    """

    key: SliceKey
    typical_change: float
    eps: float
    errors: np.ndarray
    magnitudes: np.ndarray
    terms: Tensor | None = None

    def select_slices(self, gradients: Gradients) -> Tensor | None:
        """Return the parameter's gradient with the sample as its first dimension."""
        gradient = gradients[self.key.parameter_index]
        return None if gradient is None else gradient.to_dense().movedim(self.key.dim, 0)

    def compute_norms(self, gradients: Gradients, subtrahends: Gradients = ()) -> np.ndarray:
        """Return the norm of each slice of `gradients`, or of its difference from `subtrahends`."""
        slices = self.select_slices(gradients)
        if slices is None:
            return np.zeros_like(self.magnitudes)
        if subtrahends and (others := self.select_slices(subtrahends)) is not None:
            slices = slices - others
        dtype = torch.promote_types(slices.dtype, torch.float64)
        rows = slices.reshape(len(slices), -1)
        return torch.linalg.vector_norm(rows, dim=1, dtype=dtype).numpy(force=True)

    def _get_scales(self, norms: np.ndarray) -> np.ndarray:
        return np.maximum(norms, CANCELLATION_FLOOR * self.magnitudes) + DIVISION_GUARD

    def get_step_errors(self, gradients: Gradients, loss_noise: np.ndarray) -> np.ndarray:
        """Apply `ParameterErrorEstimator.get_step_errors` to each sample."""
        errors = self.errors - loss_noise / self.typical_change
        errors /= self._get_scales(self.compute_norms(gradients))
        errors[~np.isfinite(errors)] = 0.0
        return errors

    def measure_changes(
        self,
        gradients: Gradients,
        other_gradients: Gradients,
        loss_noise: np.ndarray,
        perturbation_scale: float,
    ) -> np.ndarray:
        """Return each sample's relative change, as `ParameterErrorEstimator` measures it."""
        norms = self.compute_norms(gradients)
        noise = loss_noise / self.typical_change * len(self.errors) ** 0.5
        noise[norms > MIN_SIGNAL_TO_NOISE * noise] *= perturbation_scale
        noise += self.eps * self.magnitudes
        differences = (self.compute_norms(gradients, other_gradients) - noise).clip(0)
        return np.nan_to_num(differences / self._get_scales(norms), nan=np.inf, posinf=np.inf)


def find_shared_slices(
    candidates: Sequence[ParameterSlices], gradients: Gradients, mask: np.ndarray
) -> set[SliceKey]:
    """Return the candidates whose other slices have a gradient from the samples in `mask`."""
    # A zero cotangent leaves NaN in the slice of a sample whose derivative is not finite.
    return {x.key for x in candidates if (x.compute_norms(gradients)[~mask] > 0).any()}


class SliceProjections(Projections):
    """Also projects each sample's slice of the terms, and reduces those to error estimates.

    Args:
        problem: The solve that is reversed.
        records: Its steps.
        rule_set: The null rules.
        rule_indices: The rule of each step and sample. The caller fills it during the pass.
        eps: The machine epsilon of the coarsest dtype in f.

    Attributes:
        candidates: The slices that have received any term.
        chunk_start: The first step whose terms can be added before the next `reduce_chunk`.
    """

    def __init__(
        self,
        problem: Problem,
        records: Sequence[StepRecord],
        rule_set: RuleSet,
        rule_indices: np.ndarray,
        eps: float,
    ) -> None:
        super().__init__()
        assert isinstance(problem.time_grid, BatchTimeGrid)
        self._steps = [problem.time_grid.get_step(record.interval) for record in records]
        self._rule_set = rule_set
        self._rule_indices = rule_indices
        self._eps = eps
        step_count, self._sample_count = rule_indices.shape
        self._column_count = rule_set.weights.shape[-1]
        self._rule_weights = rule_set.weights
        if rule_set.jump_weights is not None and problem.time_grid.step_count is None:
            self._rule_weights = np.concatenate([rule_set.weights, rule_set.jump_weights[None]])
        self._parameters = problem.evaluator.parameters
        keys = problem.evaluator.get_projection_keys() if self._sample_count > 1 else []
        self._parameter_indices = {key: index - len(keys) for index, key in enumerate(keys)}
        self._slices: dict[SliceKey, ParameterSlices] = {}
        self.candidates = self._slices.values()
        self._chunk_length = max(_CHUNK_SAMPLE_STEPS // self._sample_count, _MIN_CHUNK_STEPS)
        self._chunk_end = step_count
        self.chunk_start = max(step_count - self._chunk_length, 0)

    def _find_dims(self, key: Hashable, shape: Sequence[int]) -> list[tuple[SliceKey, int]]:
        """Return the candidates of a parameter, each with its dimension in a term of `shape`."""
        if self._sample_count not in shape or key not in self._parameter_indices:
            return []
        index = self._parameter_indices[key]
        parameter_shape = self._parameters[index].shape
        return [
            (SliceKey(index, dim), dim if shape == parameter_shape else shape.index(length))
            for dim, length in enumerate(parameter_shape)
            if length == self._sample_count
        ]

    def add_dense(self, key: Hashable, tags: Sequence[int], terms: Tensor) -> None:
        """Add the terms `terms[i]`."""
        super().add_dense(key, tags, terms)
        for slice_key, dim in self._find_dims(key, terms.shape[1:]):
            slices = terms.movedim(dim + 1, 1).reshape(len(terms), self._sample_count, -1)
            self._add_slices(slice_key, tags, self._project_slices(slices))

    def add_products(
        self, key: Hashable, tags: Sequence[int], left: Tensor, right: Tensor
    ) -> Tensor:
        """Add the terms `left[i].T @ right[i]`. Return the projections of the rows of `left`."""
        for slice_key, dim in self._find_dims(key, (left.shape[-1], right.shape[-1])):
            sliced, projected = (right, left) if dim else (left, right)
            self._add_slices(slice_key, tags, sliced.mT @ self._project_slices(projected))
        return super().add_products(key, tags, left, right)

    def add_rows(
        self, key: Hashable, tags: Sequence[int], row_count: int, indices: Tensor, rows: Tensor
    ) -> None:
        """Add terms of `row_count` rows, which are zero except for `rows[i]` at `indices[i]`."""
        super().add_rows(key, tags, row_count, indices, rows)
        for slice_key, dim in self._find_dims(key, (row_count, *rows.shape[2:])):
            # Each row is one slice, or else a part of every slice, as in the samples of a Signal.
            if dim == 0:
                slices = self._project_slices(rows.reshape(*indices.shape, rows.shape[2:].numel()))
                terms = slices.new_zeros(len(slices), row_count, slices.shape[-1])
                terms.scatter_add_(1, indices.long()[..., None].expand_as(slices), slices)
            else:
                parts = rows.movedim(dim + 1, 2).unsqueeze(-1).flatten(3)
                projections = self._project_last_dimension(parts, _ENTRY_SEED)
                row_probes = self._get_probes(row_count, _PROBE_SEED, rows)[:, indices, None]
                terms = (row_probes * projections).sum(2).movedim(0, -1) / PROBE_COUNT**0.5
            self._add_slices(slice_key, tags, terms)

    def _project_slices(self, terms: Tensor) -> Tensor:
        """Shorten the last dimension to at most `PROBE_COUNT`, and about preserve its norm."""
        if terms.shape[-1] <= PROBE_COUNT:
            return terms
        return self._project_last_dimension(terms, _PROBE_SEED).movedim(0, -1) / PROBE_COUNT**0.5

    def _add_slices(self, key: SliceKey, tags: Sequence[int], terms: Tensor) -> None:
        """Add `terms`, which are indexed by tag, sample and probe."""
        slices = self._slices.get(key)
        if slices is None:
            slices = self._slices[key] = ParameterSlices(
                key,
                get_typical_change(self._parameters[key.parameter_index]),
                self._eps,
                np.zeros(self._rule_indices.shape),
                np.zeros(self._sample_count),
            )
        if terms.is_complex():
            terms = torch.view_as_real(terms.resolve_conj()).flatten(2)
        terms = terms.mT.to("cpu", torch.float64)
        if slices.terms is None:
            tag_count = (self._chunk_end - self.chunk_start) * self._column_count
            slices.terms = terms.new_zeros(tag_count, *terms.shape[1:])
        elif slices.terms.shape[1] < terms.shape[1]:  # Other terms needed no projection.
            padding = terms.shape[1] - slices.terms.shape[1]
            slices.terms = torch.nn.functional.pad(slices.terms, (0, 0, 0, padding))
        positions = np.subtract(tags, self.chunk_start * self._column_count)
        slices.terms[:, : terms.shape[1]].index_add_(0, torch.from_numpy(positions), terms)

    @np.errstate(all="ignore")
    def reduce_chunk(self) -> None:
        """Replace the terms of the current chunk by error estimates, and start the previous one."""
        self.flush()
        chunk = slice(self.chunk_start, self._chunk_end)
        for slices in self.candidates:
            if slices.terms is not None:
                self._reduce_terms(slices, slices.terms.numpy(force=True), chunk)
                slices.terms = None
        self._chunk_end = self.chunk_start
        self.chunk_start = max(self._chunk_end - self._chunk_length, 0)

    def _reduce_terms(self, slices: ParameterSlices, terms: np.ndarray, chunk: slice) -> None:
        rule_indices = self._rule_indices[chunk]
        step_count, count = rule_indices.shape
        probe_count = terms.shape[1]
        terms = terms.reshape(step_count, self._column_count, -1)
        sums = self._rule_weights.reshape(-1, self._column_count) @ terms
        squares = np.square(sums, out=sums).reshape(step_count, len(self._rule_weights), -1, count)
        norms = np.sqrt(squares.sum(axis=2)).swapaxes(0, 1)
        magnitudes = np.abs(terms).reshape(step_count, -1, count).sum(axis=1) / probe_count**0.5
        exponents = self._rule_set.exponents.take(rule_indices)
        for step_exponents, step in zip(exponents, self._steps[chunk], strict=True):
            step_exponents *= step.is_limited_by_error
        slices.errors[chunk] = discount_errors(
            np.where(rule_indices, norms[1], norms[0]).T,
            norms[2].T if len(norms) > 2 else None,
            magnitudes.T,
            exponents.T,
            self._eps,
        ).T
        slices.magnitudes += magnitudes.sum(axis=0)
