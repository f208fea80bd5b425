"""Estimating the error of each parameter's gradient, relative to the size of that gradient."""

import math
import zlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._core.scalars import MIN_FLOAT32_DOT
from pnode._integrator.gradient_control.tolerance import CANCELLATION_FLOOR, DIVISION_GUARD
from pnode._integrator.problem import Problem
from pnode._methods.rule_set import RuleSet
from pnode._rhs.projections import PROBE_COUNT, Projections

_JUMP_RESPONSE = 0.04  # The smallest estimate at a typical jump, relative to the step's terms.
# The rule that detects every jump also responds to outputs and stiff decay, so it counts for less.
_JUMP_RULE_WEIGHT = 0.1
_JUMP_RULE_EXPONENT = 4
MIN_ERROR_RATIO = 1e-5  # Below this forward error ratio, the solution did not limit the step.
MIN_SIGNAL_TO_NOISE = 16  # A smaller gradient may consist of rounding errors.
_MIN_PARAMETER_SCALE = 0.01

type Gradients = Sequence[Tensor | None]


class GradientDifference(NamedTuple):
    """The change of one gradient between two backward passes.

    Attributes:
        norm: The norm of the gradient.
        term_magnitude: The sum of the magnitudes of its terms.
        difference: The norm of the change.
    """

    norm: float
    term_magnitude: float
    difference: float


class ParameterErrorEstimator:
    """Reduces the projections of one backward pass to an error for each parameter and step.

    Args:
        problem: The solve that is reversed. The parameters are those of its evaluator.
        rule_set: The null rules.
        rule_indices: The index of the rule that each step uses.
        error_ratios: The error ratio of each step in the forward pass.

    Attributes:
        projections: Receives the terms. The tag of a term is the index of its step times the number
            of columns of the rules, plus the column of its stage.
        eps: The machine epsilon of the coarsest dtype in f.
    """

    def __init__(
        self,
        problem: Problem,
        rule_set: RuleSet,
        rule_indices: np.ndarray,
        error_ratios: np.ndarray,
    ) -> None:
        evaluator = problem.evaluator
        self._evaluator = evaluator
        self._ignored_keys: set[Hashable] = set()
        if problem.has_singular_mass:
            # A learned singular mass is derived from other tensors. In the directions that would
            # change its rank, which cancel upstream, its gradient has no limit for short steps.
            pairs = zip(evaluator.get_projection_keys(), evaluator.parameters, strict=True)
            self._ignored_keys = {key for key, tensor in pairs if not tensor.is_leaf}
        self._rule_set = rule_set
        self._rule_indices = rule_indices
        # A step whose size the solution did not limit may be too long for anything else, so its
        # estimate is not discounted.
        self._exponents = np.where(
            error_ratios > MIN_ERROR_RATIO, rule_set.exponents[rule_indices], 0.0
        )
        # After subdivision, a step's first term may be mostly the cotangent of a longer step.
        is_original = problem.time_grid.step_count is None
        self._jump_weights = rule_set.jump_weights if is_original else None
        self.projections = Projections()
        self.eps = evaluator.get_eps()
        self._step_errors: dict[Hashable, np.ndarray] = {}
        self._term_magnitudes: dict[Hashable, float] = {}
        self._noise_levels: dict[Hashable, float] = {}

    @np.errstate(all="ignore")
    def reduce_steps(self, start: int, end: int) -> None:
        """Replace the projections, which belong to the steps `start:end`, by error estimates."""
        self.projections.flush()
        entries = self.projections.entries
        if not entries:
            return
        terms = self._gather_terms(start, end)
        step_magnitudes = np.abs(terms).sum(axis=(2, 3)) / PROBE_COUNT
        errors = _apply_rule(self._rule_set.weights[self._rule_indices[start:end]], terms)
        jump_errors = None if self._jump_weights is None else _apply_rule(self._jump_weights, terms)
        errors = discount_errors(
            errors, jump_errors, step_magnitudes, self._exponents[start:end], self.eps
        )
        magnitudes = step_magnitudes.sum(axis=1).tolist()
        for key, key_errors, magnitude in zip(entries, errors, magnitudes, strict=True):
            if key not in self._step_errors:
                self._step_errors[key] = np.zeros(len(self._rule_indices))
            self._step_errors[key][start:end] = key_errors
            self._term_magnitudes[key] = self._term_magnitudes.get(key, 0.0) + magnitude
        entries.clear()

    def _gather_terms(self, start: int, end: int) -> np.ndarray:
        """Return the sums of the projections, indexed by parameter, step, column and probe."""
        entries = self.projections.entries
        column_count = self._rule_set.weights.shape[-1]
        tag_count = (end - start) * column_count
        values = _concatenate_projections(
            [batch for batches in entries.values() for _, batch in batches]
        )
        tags: list[int] = []
        row_offsets: list[int] = []
        for key_index, batches in enumerate(entries.values()):
            for batch_tags, _ in batches:
                tags += batch_tags
            row_offset = key_index * tag_count - start * column_count
            row_offsets += [row_offset] * (len(tags) - len(row_offsets))
        terms = np.zeros((len(entries) * tag_count, PROBE_COUNT), values.dtype)
        np.add.at(terms, np.add(tags, row_offsets), values)
        return terms.reshape(len(entries), end - start, column_count, PROBE_COUNT)

    def set_loss_noise(self, loss_noise: float) -> None:
        """Ignore errors that change the loss by less than `loss_noise`, the rounding of one step.

        Terms that cancel within a VJP, as for a conserved quantity, are accurate only to that.
        """
        pairs = zip(self._evaluator.get_projection_keys(), self._evaluator.parameters, strict=True)
        self._noise_levels = {key: loss_noise / get_typical_change(x) for key, x in pairs}

    def get_step_errors(self, gradients: Gradients) -> np.ndarray:
        """Return each step's largest relative error, from the parameters' final `gradients`."""
        keys = self._evaluator.get_projection_keys()
        norms = {
            key: compute_norm(gradient)
            for key, gradient in zip(keys, gradients, strict=True)
            if key in self._step_errors and gradient is not None and key not in self._ignored_keys
        }
        # An extension's inputs, such as the values read from a history, have no final gradient.
        for key in self._step_errors.keys() - set(keys):
            norms[key] = self._term_magnitudes[key]
        table = np.zeros((len(norms), 2 + len(self._rule_indices)))
        for row, (key, norm) in zip(table, norms.items(), strict=True):
            row[:2] = norm, self._term_magnitudes[key]
            row[2:] = (self._step_errors[key] - self._noise_levels.get(key, 0.0)).clip(0)
        errors = self._normalize_errors(table, gradients)
        return errors.max(axis=0, initial=0.0, where=np.isfinite(errors))

    def measure_change(
        self,
        gradients: Gradients,
        other_gradients: Gradients,
        y0_difference: GradientDifference,
        perturbation_scale: float,
    ) -> float:
        """Return the largest relative difference between the gradients of two passes.

        Args:
            gradients: The parameters' gradients from the observed pass.
            other_gradients: Those from another pass.
            y0_difference: The change of y0's gradient, which is included in the maximum.
            perturbation_scale: The size of the perturbation that caused the difference. The result
                is divided by it.
        """
        rows = [y0_difference]
        keys = self._evaluator.get_projection_keys()
        for key, gradient, other in zip(keys, gradients, other_gradients, strict=True):
            if gradient is None or key not in self._term_magnitudes or key in self._ignored_keys:
                continue
            norm = compute_norm(gradient)
            magnitude = self._term_magnitudes[key]
            noise = self._noise_levels.get(key, 0.0) * len(self._rule_indices) ** 0.5
            if norm > MIN_SIGNAL_TO_NOISE * noise:
                noise *= perturbation_scale  # Both passes share the rounding of the forward pass.
            difference = compute_norm(gradient if other is None else gradient - other)
            difference = max(difference - noise - self.eps * magnitude, 0.0)
            rows.append(GradientDifference(norm, magnitude, difference))
        changes = self._normalize_errors(np.array(rows), gradients)
        return float(np.nan_to_num(changes, nan=np.inf, posinf=np.inf).max()) / perturbation_scale

    @np.errstate(all="ignore")
    def _normalize_errors(self, table: np.ndarray, gradients: Gradients) -> np.ndarray:
        """Return relative errors. Each row of `table` has a norm, a term magnitude and errors."""
        if self._evaluator.is_distributed:
            table = self._combine_ranks(table, gradients)
        scales = np.maximum(table[:, :1], CANCELLATION_FLOOR * table[:, 1:2]) + DIVISION_GUARD
        return table[:, 2:] / scales

    def _combine_ranks(self, table: np.ndarray, gradients: Gradients) -> np.ndarray:
        """Add the ranks' tables in quadrature, as a single row if their parameters differ."""
        communicator = self._evaluator.layout.communicator
        shapes = [None if gradient is None else gradient.shape for gradient in gradients]
        digest = zlib.crc32(repr((len(table), shapes)).encode())
        max_digest, negated_min_digest = communicator.allreduce_max([digest, -digest])
        squares = np.square(table)
        if max_digest != -negated_min_digest:
            squares = squares.sum(axis=0, keepdims=True)
        return np.sqrt(communicator.allreduce_array(squares.ravel()).reshape(squares.shape))


def _apply_rule(weights: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Return the norm of a null rule's sums for each parameter and step."""
    return np.sqrt(np.square(np.abs(weights @ terms)).sum(axis=(2, 3)) / PROBE_COUNT)


def discount_errors(
    errors: np.ndarray,
    jump_errors: np.ndarray | None,
    step_magnitudes: np.ndarray,
    exponents: np.ndarray,
    eps: float,
) -> np.ndarray:
    """Return the estimate for each gradient and step, by which all arrays are indexed.

    A low-order rule is about right at a jump, and far too large where the terms vary smoothly. So
    an estimate below that at a typical jump is discounted by a power of their ratio.

    Args:
        errors: The norms of the sums of each step's rule.
        jump_errors: Those of `RuleSet.jump_weights`, if that rule applies.
        step_magnitudes: The sum of the magnitudes of each step's terms.
        exponents: The exponents of the discount of `errors`.
        eps: The relative rounding error of the terms.
    """
    jump_sizes = _JUMP_RESPONSE * _compute_neighborhood_max(step_magnitudes)
    errors = errors * np.fmin(errors / jump_sizes, 1.0) ** exponents
    if jump_errors is not None:
        discounts = np.fmin(jump_errors / jump_sizes, 1.0) ** _JUMP_RULE_EXPONENT
        errors = np.maximum(errors, _JUMP_RULE_WEIGHT * jump_errors * discounts)
    return errors - 2 * eps * step_magnitudes


def _compute_neighborhood_max(magnitudes: np.ndarray) -> np.ndarray:
    """Return the maximum over each step and its neighbors, since terms may pass through zero."""
    maxima = magnitudes.copy()
    np.maximum(maxima[:, 1:], magnitudes[:, :-1], out=maxima[:, 1:])
    np.maximum(maxima[:, :-1], magnitudes[:, 1:], out=maxima[:, :-1])
    return maxima


def get_typical_change(parameter: Tensor) -> float:
    """Return the root mean square of the entries, with a lower bound, or 1 if all are zero."""
    root_mean_square = compute_norm(parameter.detach()) / max(parameter.numel(), 1) ** 0.5
    return max(root_mean_square, _MIN_PARAMETER_SCALE) if root_mean_square else 1.0


def _concatenate_projections(batches: list[Tensor]) -> np.ndarray:
    """Return the batches in double precision, with a row per term and a column per probe."""
    is_complex = any(batch.is_complex() for batch in batches)
    dtype = torch.complex128 if is_complex else torch.float64
    if len({(batch.dtype, batch.device) for batch in batches}) > 1:
        batches = [batch.to("cpu", dtype) for batch in batches]
    return torch.cat(batches, 1).to("cpu", dtype).numpy(force=True).T


def compute_norm(tensor: Tensor) -> float:
    """Return the 2-norm of a dense or sparse tensor, with the exponent range of float64."""
    if tensor.layout != torch.strided:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    dtype = torch.float32 if tensor.itemsize < torch.float32.itemsize else None
    norm = torch.linalg.vector_norm(tensor, dtype=dtype).item()
    if MIN_FLOAT32_DOT < norm * norm < math.inf:
        return norm
    wide_dtype = torch.promote_types(tensor.dtype, torch.float64)
    return torch.linalg.vector_norm(tensor, dtype=wide_dtype).item()
