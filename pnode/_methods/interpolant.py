"""Continuous extensions of explicit methods, derived from the order conditions.

Within a step, y(t + theta * h) = y + h * sum_i w_i(theta) * k_i. The slopes k are those of the
method's stages, then the slope at the step's end, then as many extra slopes as the order requires.
Deriving the polynomials w_i gives an interpolant to every tableau that PETSc provides.
"""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
from numpy.polynomial import polynomial
from torch import Tensor

from pnode._methods.rooted_trees import compute_density, compute_elementary_weights, get_trees
from pnode._methods.tableau import ButcherTableau

MAX_COEFFICIENT = 500  # Larger coefficients lose digits to cancellation.

_HERMITE_ORDER = 3
# The coefficients of theta^2 (1 - theta)^2. Adding a multiple of it changes neither the value nor
# the derivative at either end of the step.
_BUBBLE_POLYNOMIAL = np.array([0.0, 0, 1, -2, 1])
_EXTRA_NODES = (0.5, 0.25, 0.75, 0.1, 0.9, 0.4, 0.6, 0.2, 0.8)  # In the order of their use.
_RANK_TOLERANCE = 1e-11  # Relative to the largest singular value.
# Rounding leaves a residual of up to 1e-10, and a missing slope leaves one above 1e-4.
_RESIDUAL_TOLERANCE = 1e-7
_REGULARIZATION = 1e-5


@dataclass(frozen=True, eq=False)
class Interpolant:
    """The polynomials w_i(theta) of a continuous extension, and the slopes that they multiply.

    Attributes:
        a: The Runge-Kutta matrix of all slopes: slope i is evaluated at y + h * a[i] @ k.
        nodes: The time of each slope as a fraction of the step.
        coefficients: Entry `[m, i]` is the coefficient of theta^m in w_i.
        end_slope_index: The index of the slope at the step's end, or None if it is not used.
        is_low_order: Whether the order is more than one below the order of the method.
    """

    a: np.ndarray
    nodes: list[float]
    coefficients: np.ndarray
    end_slope_index: int | None
    is_low_order: bool = False

    @cached_property
    def powers(self) -> np.ndarray:
        """The exponent of theta for each row of `coefficients`."""
        return np.arange(float(len(self.coefficients)))

    def get_weights(self, theta: np.ndarray) -> np.ndarray:
        """Return w(theta), with one row for each entry of `theta`."""
        return theta[:, None] ** self.powers @ self.coefficients

    def get_derivative_weights(self, theta: np.ndarray) -> np.ndarray:
        """Return dw/dtheta, with one row for each entry of `theta`."""
        return self.powers[1:] * theta[:, None] ** self.powers[:-1] @ self.coefficients[1:]

    def make_polynomial(self, start: Tensor, h: float, slopes: Tensor) -> Tensor:
        """Return the coefficients of y over one step, with one row for each power of theta.

        Args:
            start: The flat state at the start of the step.
            h: The step size.
            slopes: One row for each slope.
        """
        rows = torch.from_numpy(h * self.coefficients).to(slopes, non_blocking=True) @ slopes
        rows[0] = start
        return rows


@cache
def get_interpolant(tableau: ButcherTableau, kind: str | None) -> Interpolant:
    """Return a continuous extension of an explicit method.

    Args:
        tableau: The method.
        kind: "linear", "cubic" for Hermite interpolation, or None for an interpolant that is at
            least cubic and whose error has the order of the method's global error.
    """
    if kind == "linear":
        return Interpolant(tableau.a, tableau.nodes, np.outer([0, 1], tableau.b), None)
    a = tableau.a
    nodes = list(tableau.nodes)
    if not tableau.fsal:
        a = _append_stage(a, tableau.b)
        nodes.append(1.0)
    end_slope_index = len(a) - 1
    b = np.pad(tableau.b, (0, len(a) - len(tableau.b)))
    start, end = np.eye(len(a))[[0, end_slope_index]]
    hermite = np.array([0 * b, start, 3 * b - 2 * start - end, start + end - 2 * b])

    # Interpolation errors do not accumulate over steps, so the order may be one below the method's.
    target_order = tableau.order - 1 if kind is None else _HERMITE_ORDER
    coefficients = hermite
    extra_nodes = iter(_EXTRA_NODES)
    for order in range(_HERMITE_ORDER + 1, target_order + 1):
        while (corrected := _correct_hermite(a, hermite, order)) is None:
            # Add a slope, evaluated on the interpolant of the previous order.
            nodes.append(next(extra_nodes))
            a = _append_stage(a, np.asarray(polynomial.polyval(nodes[-1], coefficients)))
        coefficients = corrected
    return Interpolant(a, nodes, coefficients, end_slope_index)


def _append_stage(a: np.ndarray, row: np.ndarray) -> np.ndarray:
    a = np.pad(a, (0, 1))
    a[-1, : len(row)] = row
    return a


def _correct_hermite(a: np.ndarray, hermite: np.ndarray, order: int) -> np.ndarray | None:
    """Add the multiple of `_BUBBLE_POLYNOMIAL` that raises the Hermite interpolant to `order`.

    Returns:
        The coefficients, or None if the slopes of `a` do not suffice for that order.
    """
    lhs, rhs = _make_order_conditions(a, range(1, order + 1), order)
    u, singular_values, vt = np.linalg.svd(lhs)
    rank = int((singular_values > _RANK_TOLERANCE * singular_values[0]).sum())
    correction = vt[:rank].T @ (u[:, :rank].T @ rhs / singular_values[:rank, None])
    if np.abs(lhs @ correction - rhs).max() > _RESIDUAL_TOLERANCE:
        return None
    if np.abs(correction).max() > MAX_COEFFICIENT:
        return None

    # Minimize the error terms of the next order over the null space. Tikhonov regularization keeps
    # the coefficients small.
    null_space = vt[rank:].T
    nullity = null_space.shape[1]
    lhs, rhs = _make_order_conditions(a, range(order + 1, order + 2), order + 1)
    # The correction lacks the highest power of theta. Replace that by its value at theta = 1/2.
    rhs[:, 0] += rhs[:, -1] * 0.5 ** (order - _HERMITE_ORDER)
    regularized_lhs = np.vstack([lhs @ null_space, _REGULARIZATION * np.eye(nullity)])
    residual = np.pad(rhs[:, :-1] - lhs @ correction, ((0, nullity), (0, 0)))
    correction += null_space @ np.linalg.lstsq(regularized_lhs, residual)[0]

    coefficients = np.array([np.convolve(_BUBBLE_POLYNOMIAL, row) for row in correction]).T
    coefficients[: len(hermite), : hermite.shape[1]] += hermite
    return coefficients


def _make_order_conditions(
    a: np.ndarray, node_counts: range, order: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the linear system for the polynomials that multiply `_BUBBLE_POLYNOMIAL`.

    The condition of a tree with r nodes is w(theta) @ elementary_weights = theta^r / density. The
    Hermite interpolant supplies the remainder of that polynomial on division by
    `_BUBBLE_POLYNOMIAL`, so the correction must supply the quotient.

    Args:
        a: The Runge-Kutta matrix of all slopes.
        node_counts: The sizes of the trees to include.
        order: The degree of the interpolant.

    Returns:
        The matrix, with one row per tree and one column per slope, and the right-hand sides, with
        one column per power of theta.
    """
    lhs = []
    rhs = []
    for node_count in node_counts:
        monomial = np.eye(node_count + 1)[node_count]
        quotient = polynomial.polydiv(monomial, _BUBBLE_POLYNOMIAL)[0]
        quotient = np.pad(quotient, (0, order - _HERMITE_ORDER - len(quotient)))
        for tree in get_trees(node_count):
            lhs += compute_elementary_weights(tree, a, [np.ones(len(a))])
            rhs.append(quotient / compute_density(tree))
    return np.array(lhs), np.array(rhs)
