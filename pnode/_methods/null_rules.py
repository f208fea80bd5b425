"""Null rules: weighted sums of a step's stage terms that vanish up to some order in h.

An adjoint step adds one vector-Jacobian product per stage. A null rule applied to those terms
estimates the step's local error without any further evaluation of f. The same holds for the slopes
of a tangent.

A pattern is a vector with one entry per stage: the coefficients with which one elementary
differential appears in the stage terms. A rule cancels the differential if its weights are
orthogonal to the pattern. Rules are calibrated on the test equation y' = lambda * y, and on an
integrand with a jump between two nodes.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from pnode._methods.interpolant import Interpolant
from pnode._methods.rooted_trees import compute_elementary_weights, get_term_masks, get_trees
from pnode._methods.tableau import ButcherTableau

MAX_ORDER = 6  # The number of order conditions grows exponentially with the order.
MAX_RULE_COUNT = 2  # The maximum number of rows of `NullRule.weights`.

_STIFF_LIMIT = -1e7  # The value of h * lambda that represents infinite stiffness.
_SCALED_STEPS = np.geomspace(1e-7, 2.5, 400)  # The values of |h * lambda| in the test equation.
_SAMPLE_FRACTIONS = np.linspace(0.07, 0.93, 9)  # Generic values of theta for interpolated outputs.
_MIN_TOLERANCE = 1e-14  # Smaller error estimates are rounding noise.
_MIN_PATTERN_NORM = 1e-9
_RANK_TOLERANCE = 1e-5  # For the singular values of normalized patterns.
_NODE_DECIMALS = 9  # Nodes that agree to this many decimals are the same point.
_NODE_MARGIN = 1e-6  # Exceeds the error of rounding to `_NODE_DECIMALS`.

# A response is the norm of a rule's sums. The unit response is that at |h * lambda| = 1.
_MIN_RESPONSE = 1e-300  # Keeps the logarithm finite.
_MIN_JUMP_RESPONSE = 1e-3
_MIN_UNIT_RESPONSE = 1e-2  # Divided by factorial(order) ** 2.
_MAX_UNIT_RESPONSE = 0.5
_JUMP_ERROR = 0.1  # A jump causes an error of about this fraction of the step's contribution.

_MIN_PERTURBATION_ORDER = 4
_IMPLICIT_SAFETY_FACTOR = 4  # The errors of different steps may cancel.


@dataclass(frozen=True, eq=False)
class NullRule:
    """Rows of weights whose sums of the stage terms have a joint norm of O(h^`order`).

    Attributes:
        weights: One row for each sum and one column for each stage.
        order: The lowest power of h that the sums do not cancel.
        responses: The joint norm for the test equation with a unit state or adjoint, at each of
            `_SCALED_STEPS`. It is nondecreasing.
    """

    weights: np.ndarray
    order: int
    responses: np.ndarray

    def get_response(self, scaled_step: float) -> float:
        """Return the estimate for the test equation at |h * lambda| = `scaled_step`."""
        log_steps, log_responses = np.log([_SCALED_STEPS, self.responses])
        return float(np.exp(np.interp(np.log(scaled_step), log_steps, log_responses)))


@lru_cache(maxsize=256)
def find_scaled_step(tableau: ButcherTableau, tolerance: float) -> float:
    """Return the |h * lambda| at which the method's embedded error estimate reaches `tolerance`."""
    stage_count = len(tableau.b)
    rates = _get_test_rates(get_term_masks(tableau, stage_count))
    slopes = _solve_stages(_get_matrix(tableau, stage_count), rates, np.ones(stage_count))
    errors = np.maximum.accumulate(np.abs(slopes @ tableau.error_weights))
    index = errors.searchsorted(max(tolerance, _MIN_TOLERANCE))
    return float(_SCALED_STEPS[min(index, len(errors) - 1)])


@cache
def get_adjoint_rule(
    tableau: ButcherTableau, interpolant: Interpolant | None, *, ignores_stiff_decay: bool = False
) -> NullRule:
    """Return a rule for the vector-Jacobian products of an adjoint step's stages.

    With `interpolant` or `ignores_stiff_decay`, the rule may miss a jump between one pair of nodes.

    Args:
        tableau: The method.
        interpolant: If not None, the rule also holds when values of this interpolant add
            cotangents to the slopes.
        ignores_stiff_decay: Whether the rule should vanish for infinitely stiff components, which
            an L-stable method integrates correctly. It is ignored if there is no such rule.
    """
    stage_count = _count_adjoint_stages(tableau)
    matrix = _get_matrix(tableau, stage_count)
    masks = get_term_masks(tableau, stage_count)
    # The weights with which each output of the step passes its cotangent to the slopes.
    output_weights = [tableau.b[:stage_count]]
    if interpolant is not None:
        output_weights += list(interpolant.get_weights(_SAMPLE_FRACTIONS)[:, :stage_count])
    test_rates = _get_test_rates(masks)
    test_terms = np.array([_solve_stages(matrix.T, test_rates, row) for row in output_weights])
    jump_patterns = _get_jump_patterns(tableau, output_weights[0])
    max_order = min(tableau.order, MAX_ORDER)
    patterns_by_order = _get_adjoint_patterns(matrix, masks, output_weights, max_order)

    # Each alternative lists further patterns to cancel. The first that has a rule is used.
    alternatives: list[list[np.ndarray]] = [[]]
    if ignores_stiff_decay:
        stiff_rates = _STIFF_LIMIT * masks[0]
        stiff_patterns = [_solve_stages(matrix.T, stiff_rates, row) for row in output_weights]
        alternatives.insert(0, stiff_patterns)
    allows_gaps = ignores_stiff_decay or interpolant is not None
    for extra_patterns in alternatives:
        for order in range(max_order, 1, -1):
            patterns = patterns_by_order[order] + extra_patterns
            rule = _make_rule(patterns, order, jump_patterns, test_terms)
            if rule and _detects_jumps(rule, jump_patterns, masks, allows_gaps=allows_gaps):
                return rule
    # There are too few stages, so the estimate is of first order in h.
    weights = get_adjoint_rule(tableau, None).weights if interpolant else np.ones((1, stage_count))
    return NullRule(weights, 1, _compute_responses(weights, test_terms))


@cache
def get_tangent_rule(tableau: ButcherTableau) -> NullRule:
    """Return a rule for all slopes of a forward step, multiplied by h."""
    rule = _make_slope_rule(tableau, len(tableau.b))
    assert rule is not None
    return rule


@cache
def get_perturbation_weights(tableau: ButcherTableau) -> np.ndarray | None:
    """Return a perturbation of the weights `b` that estimates the local error of a forward step.

    It uses only the stages that an adjoint step visits. The result is None if an explicit method
    has too few of those for a rule of order `_MIN_PERTURBATION_ORDER`.
    """
    if tableau.is_implicit:
        return _IMPLICIT_SAFETY_FACTOR * np.array(tableau.error_weights)
    rule = _make_slope_rule(tableau, _count_adjoint_stages(tableau))
    if rule is None or rule.order < _MIN_PERTURBATION_ORDER:
        return None
    return rule.weights[0]


def _make_slope_rule(tableau: ButcherTableau, stage_count: int) -> NullRule | None:
    """Return a rule for the first `stage_count` slopes of a forward step, multiplied by h.

    For an explicit method, the rule has a lower order than the embedded estimate, which responds
    weakly to a discontinuity. For an implicit method, the embedded estimate is the only one that
    stays bounded for infinitely stiff components.
    """
    matrix = _get_matrix(tableau, stage_count)
    masks = get_term_masks(tableau, stage_count)
    test_terms = _solve_stages(matrix, _get_test_rates(masks), np.ones(stage_count))
    jump_patterns = _get_jump_patterns(tableau, np.ones(stage_count))
    if not tableau.is_implicit:
        max_order = min(max(tableau.order - 1, 2), MAX_ORDER)
        for order in range(max_order, 1, -1):
            patterns = []
            for power in range(1, order):
                patterns += _get_forward_patterns(matrix, masks, power)
            if rule := _make_rule(patterns, order, jump_patterns, test_terms):
                return rule
    if stage_count < len(tableau.b):
        return None
    weights = np.array([tableau.error_weights])
    rule = _normalize_rule(weights, tableau.order, jump_patterns, test_terms)
    return rule or NullRule(weights, tableau.order, _compute_responses(weights, test_terms))


def _make_rule(
    patterns: list[np.ndarray], order: int, jump_patterns: np.ndarray, test_terms: np.ndarray
) -> NullRule | None:
    """Return the rule that cancels `patterns` and responds most strongly to jumps.

    Args:
        patterns: The patterns to cancel, which include those of all terms below h^`order`.
        order: The order of the rule.
        jump_patterns: The result of `_get_jump_patterns`.
        test_terms: The stage terms of the test equation, with stages along the last axis.

    Returns:
        The rule, or None if every such rule would also cancel the error to be estimated.
    """
    _, complement = _compute_bases(patterns)
    # There are no jump patterns if all stages with a nonzero weight have the same node.
    if not len(complement) or not len(jump_patterns):
        return None
    directions, _, _ = np.linalg.svd(complement @ jump_patterns.T)
    weights = (directions.T @ complement)[:MAX_RULE_COUNT]
    return _normalize_rule(weights, order, jump_patterns, test_terms)


def _normalize_rule(
    weights: np.ndarray, order: int, jump_patterns: np.ndarray, test_terms: np.ndarray
) -> NullRule | None:
    """Scale `weights` to the error that a jump causes. Return None if they respond too weakly."""
    jump_response = np.median(np.linalg.norm(jump_patterns @ weights.T, axis=1))
    unit_response = _compute_responses(weights, test_terms)[_SCALED_STEPS.searchsorted(1.0)]
    min_unit_response = _MIN_UNIT_RESPONSE / math.factorial(order) ** 2
    if jump_response < _MIN_JUMP_RESPONSE or unit_response < min_unit_response:
        return None
    weights = weights * min(_JUMP_ERROR / jump_response, _MAX_UNIT_RESPONSE / unit_response)
    return NullRule(weights, order, _compute_responses(weights, test_terms))


def _detects_jumps(
    rule: NullRule, jump_patterns: np.ndarray, masks: list[np.ndarray], *, allows_gaps: bool
) -> bool:
    """Return whether `rule` responds to a jump in each term of the equation.

    It must respond for every pair of adjacent nodes, or with `allows_gaps` for at least one.
    """
    responses = [np.linalg.norm(jump_patterns * mask @ rule.weights.T, axis=1) for mask in masks]
    select = np.max if allows_gaps else np.min
    return all(select(term_responses) > _MIN_JUMP_RESPONSE for term_responses in responses)


def _compute_responses(weights: np.ndarray, test_terms: np.ndarray) -> np.ndarray:
    """Return `NullRule.responses`, as the maximum over the leading axis of `test_terms`, if any."""
    responses = np.linalg.norm(test_terms @ weights.T, axis=-1)
    responses = responses.reshape(-1, len(_SCALED_STEPS)).max(axis=0)
    return np.maximum.accumulate(np.maximum(responses, _MIN_RESPONSE))


def _get_jump_patterns(tableau: ButcherTableau, stage_weights: np.ndarray) -> np.ndarray:
    """Return the stage terms of a unit step function, with one row for each gap between nodes."""
    nodes = np.array(tableau.nodes[: len(stage_weights)])
    thresholds = np.unique(nodes[stage_weights != 0].round(_NODE_DECIMALS))[:-1]
    return stage_weights * (nodes > thresholds[:, None] + _NODE_MARGIN)


def _get_forward_patterns(
    matrix: np.ndarray, masks: list[np.ndarray], power: int
) -> list[np.ndarray]:
    """Return a basis for the patterns of the slopes' terms in h^(`power` - 1)."""
    patterns = []
    for tree in get_trees(power):
        patterns += compute_elementary_weights(tree, matrix, masks)
    if not np.any(patterns):
        return []
    span, _ = _compute_bases(patterns)
    return list(span)


def _get_adjoint_patterns(
    matrix: np.ndarray, masks: list[np.ndarray], output_weights: list[np.ndarray], max_order: int
) -> dict[int, list[np.ndarray]]:
    """Return, for each order up to `max_order`, the patterns that an adjoint rule must cancel.

    A stage's term is its cotangent times a derivative of f. Both factors are expanded in powers of
    h, and the patterns of the term are the products of their patterns.
    """
    derivative_patterns = [
        _get_forward_patterns(matrix, masks, power) for power in range(1, max_order)
    ]
    cotangent_patterns = [output_weights]
    patterns_by_order: dict[int, list[np.ndarray]] = {1: []}
    for power in range(1, max_order):
        pairs = zip(cotangent_patterns, reversed(derivative_patterns[:power]), strict=True)
        products = [x * y for factors in pairs for x, y in itertools.product(*factors)]
        span, _ = _compute_bases(products)
        cotangent_patterns.append([matrix.T @ pattern for pattern in span])
        patterns_by_order[power + 1] = patterns_by_order[power] + list(span)
    return patterns_by_order


def _compute_bases(patterns: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return orthonormal bases of the span of `patterns` and of its orthogonal complement."""
    rows = np.array(patterns)
    norms = np.linalg.norm(rows, axis=1)
    is_nonzero = norms > _MIN_PATTERN_NORM
    rows = rows[is_nonzero] / norms[is_nonzero, None]
    _, singular_values, basis = np.linalg.svd(np.linalg.qr(rows, mode="r"))
    rank = (singular_values > _RANK_TOLERANCE).sum()
    return basis[:rank], basis[rank:]


def _count_adjoint_stages(tableau: ButcherTableau) -> int:
    """Return the stage count without an FSAL stage, which does not affect the step's result."""
    return len(tableau.b) - 1 if tableau.fsal else len(tableau.b)


def _get_matrix(tableau: ButcherTableau, stage_count: int) -> np.ndarray:
    """Return the Runge-Kutta matrix of the first `stage_count` stages, including its diagonal."""
    matrix = tableau.implicit_matrix if tableau.is_implicit else tableau.a
    return matrix[:stage_count, :stage_count]


def _get_test_rates(masks: list[np.ndarray]) -> np.ndarray:
    """Return h * lambda for each of `_SCALED_STEPS` and each stage.

    Lambda is imaginary, and divided equally among the terms of the equation.
    """
    return np.outer(1j * _SCALED_STEPS, np.ones(len(masks[0])) / len(masks))


def _solve_stages(matrix: np.ndarray, rates: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Solve x = rates * (start + matrix @ x) for the stage terms x of a linear scalar equation."""
    systems = np.eye(len(matrix)) - rates[..., None] * matrix
    return np.linalg.solve(systems, (rates * start)[..., None])[..., 0]
