"""Continuous extensions of implicit methods, which use only the slopes of the method's stages.

An extra evaluation of f would multiply the error of a stiff component by |h * lambda|.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from pnode._methods.interpolant import MAX_COEFFICIENT, Interpolant
from pnode._methods.rooted_trees import (
    compute_density,
    compute_elementary_weights,
    get_term_masks,
    get_trees,
)
from pnode._methods.tableau import ButcherTableau, StageKind

_MAX_ORDER = 5
_RANK_TOLERANCE = 1e-12  # For the singular values of the Runge-Kutta matrix.
_CONDITION_TOLERANCE = 1e-9  # For the residuals and the singular values of the conditions.


class _Condition(NamedTuple):
    """The linear condition `row @ w(theta) == factor * theta**power`."""

    row: np.ndarray
    power: int
    factor: float


@cache
def get_stiff_interpolant(tableau: ButcherTableau, kind: str | None) -> Interpolant:
    """Return a continuous extension of an implicit method.

    Args:
        tableau: The explicit form of the method.
        kind: "linear" for linear interpolation. Otherwise the order is one below the method's, as
            far as its stages allow, and at most `_MAX_ORDER`. A method of order 1 or 2 keeps it.
    """
    linear_coefficients = np.outer([0, 1], tableau.b)
    if kind == "linear":
        return Interpolant(tableau.a, tableau.nodes, linear_coefficients, None)
    max_order = min(max(tableau.order - 1, 2), tableau.order, _MAX_ORDER)
    for order in range(max_order, 0, -1):
        coefficients = _find_coefficients(tableau, order)
        if coefficients is not None:
            break
    else:
        coefficients = linear_coefficients
    is_low_order = order < tableau.order - 1
    return Interpolant(tableau.a, tableau.nodes, coefficients, None, is_low_order)


def _find_coefficients(tableau: ButcherTableau, order: int) -> np.ndarray | None:
    """Return an interpolant of `order` that is as accurate as possible in the stiff limit."""
    boundedness_conditions, exactness_conditions = _make_stiff_conditions(tableau)
    conditions = boundedness_conditions + _make_order_conditions(tableau, order)
    coefficients = _solve_conditions(conditions, tableau.b)
    if coefficients is None:
        return None
    for condition in exactness_conditions:
        conditions.append(condition)
        improved = _solve_conditions(conditions, tableau.b)
        if improved is None:
            break
        coefficients = improved
    return coefficients


def _make_order_conditions(tableau: ButcherTableau, order: int) -> list[_Condition]:
    term_masks = get_term_masks(tableau, len(tableau.b))
    return [
        _Condition(row, node_count, 1 / compute_density(tree))
        for node_count in range(1, order + 1)
        for tree in get_trees(node_count)
        for row in compute_elementary_weights(tree, tableau.implicit_matrix, term_masks)
    ]


def _make_stiff_conditions(tableau: ButcherTableau) -> tuple[list[_Condition], list[_Condition]]:
    """Return the conditions for infinitely stiff components that the method meets at theta = 1.

    Returns:
        The conditions that keep the interpolant bounded, and those that make it exact for the
        solutions t^2 and t^3.
    """
    is_implicit_term = np.array(tableau.stage_kinds) != StageKind.EXPLICIT_TERM
    a = tableau.implicit_matrix[is_implicit_term][:, is_implicit_term]
    nodes = np.array(tableau.nodes)[is_implicit_term]
    to_all_stages = np.eye(len(is_implicit_term))[is_implicit_term]
    _, singular_values, vt = np.linalg.svd(a)
    null_space = vt[singular_values < _RANK_TOLERANCE]
    inverse = np.linalg.pinv(a, _RANK_TOLERANCE)
    boundedness = [_Condition(row @ to_all_stages, 1, 0.0) for row in null_space]
    exactness = [_Condition(inverse @ nodes**power @ to_all_stages, power, 1.0) for power in (2, 3)]

    def holds_at_end(condition: _Condition) -> bool:
        return abs(condition.row @ tableau.b - condition.factor) < _CONDITION_TOLERANCE

    return list(filter(holds_at_end, boundedness)), list(filter(holds_at_end, exactness))


def _solve_conditions(conditions: list[_Condition], b: np.ndarray) -> np.ndarray | None:
    """Return the minimum-norm coefficients that meet `conditions`, adjusted so that w(1) = `b`.

    The result is None if there is no solution, or if it exceeds `MAX_COEFFICIENT`.
    """
    rows, powers, factors = map(np.array, zip(*conditions, strict=True))
    targets = np.eye(powers.max() + 1)[powers] * factors[:, None]
    coefficients = np.linalg.lstsq(rows, targets, rcond=_CONDITION_TOLERANCE)[0].T
    coefficients[1] += b - coefficients.sum(0)
    if np.abs(rows @ coefficients.T - targets).max() > _CONDITION_TOLERANCE:
        return None
    if np.abs(coefficients).max() > MAX_COEFFICIENT:
        return None
    return coefficients
