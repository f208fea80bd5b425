"""Diagonally implicit Runge-Kutta (DIRK) methods, and their conversion to explicit form.

Stage i of a DIRK method has the slope k = f(z + h * gamma_i * k), where z depends on earlier stages
only. The method therefore equals the explicit method with the strictly lower triangle of its
matrix, applied to the map from z to k. This explicit form lets one time-stepping loop serve all
methods. The explicit form of an IMEX pair has two stages per original stage, one for each term.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, lru_cache

import numpy as np

from pnode._methods.tableau import ButcherTableau, StageKind

_MAX_EXTRAPOLATION_POINTS = 3
_MAX_EXTRAPOLATION_WEIGHT = 8  # Larger Lagrange weights amplify the errors of earlier stages.
_NODE_DECIMALS = 9  # Nodes that agree to this many decimals are the same point.


@dataclass(frozen=True, eq=False)
class Dirk:
    """A DIRK method or an IMEX pair in its published form.

    Attributes:
        implicit: The implicit tableau, whose `a` includes the diagonal.
        explicit: The explicit tableau of an IMEX pair.
    """

    implicit: ButcherTableau
    explicit: ButcherTableau | None = None


def _make_dirk(name: str, order: int, a: list[list[float]], b: list[float]) -> Dirk:
    return Dirk(ButcherTableau(name, order, np.array(a, float), np.array(b, float)))


@lru_cache(maxsize=64)
def make_theta_method(theta: float, *, endpoint: bool) -> Dirk:
    """Return PETSc's theta method.

    Args:
        theta: The value of -ts_theta_theta.
        endpoint: Whether to evaluate f at both ends of the step, as the trapezoidal rule does,
            instead of at the fraction `theta`, as the midpoint rule does.
    """
    name = f"theta {theta!r}, endpoint" if endpoint else f"theta {theta!r}"
    order = 2 if theta == 0.5 else 1
    if endpoint and theta != 1:
        return _make_dirk(name, order, [[0, 0], [1 - theta, theta]], [1 - theta, theta])
    return _make_dirk(name, order, [[theta]], [1])


_GAMMA = 1 - math.sqrt(0.5)  # The diagonal coefficient that makes both methods L-stable.
_SDIRK2_B = [1 - _GAMMA, _GAMMA]
_TRBDF2_B = [math.sqrt(2) / 4, math.sqrt(2) / 4, _GAMMA]
BUILTIN_DIRKS = {
    "sdirk2": _make_dirk("sdirk2", 2, [[_GAMMA, 0], _SDIRK2_B], _SDIRK2_B),
    "trbdf2": _make_dirk("trbdf2", 2, [[0, 0, 0], [_GAMMA, _GAMMA, 0], _TRBDF2_B], _TRBDF2_B),
    # Backward Euler for the implicit term, and forward Euler for the explicit term.
    "imex1": Dirk(
        ButcherTableau("imex1", 1, np.array([[0.0, 0], [0, 1]]), np.array([0.0, 1])),
        ButcherTableau.from_rows("imex1", 1, [[1]], [1, 0]),
    ),
}
# One Euler step whose slope is the root of a residual. It computes consistent algebraic variables.
ROOT_FINDING_TABLEAU = ButcherTableau(
    name="root",
    order=1,
    a=np.zeros((1, 1)),
    b=np.ones(1),
    diagonal=(0.0,),
    stage_kinds=(StageKind.SLOPE,),
    stage_times=(0.0,),
)


@cache
def to_explicit_form(method: Dirk, *, is_split: bool) -> ButcherTableau:
    """Return the explicit form of `method`, without the stages that affect no result.

    Args:
        method: A DIRK method or an IMEX pair.
        is_split: Whether the equation has an implicit and an explicit term. If it does and `method`
            is a pair, the stages of the two tableaus alternate. Otherwise only the implicit
            tableau is used.
    """
    tableaus = [method.implicit]
    name = method.implicit.name
    if is_split and method.explicit is not None:
        tableaus.append(method.explicit)
        name += ", both terms"
    term_count = len(tableaus)
    stage_count = term_count * len(method.implicit.b)
    a = np.zeros((stage_count, stage_count))
    b = np.zeros(stage_count)
    embedded = np.zeros(stage_count)
    nodes = np.zeros(stage_count)
    for term_index, tableau in enumerate(tableaus):
        stages = slice(term_index, None, term_count)
        a[:, stages] = tableau.a.repeat(term_count, axis=0)
        b[stages] = tableau.b
        nodes[stages] = tableau.nodes
        if tableau.embedded is not None:
            embedded[stages] = tableau.embedded

    is_used = np.ones(stage_count, bool)
    for i in reversed(range(stage_count)):
        is_used[i] = b[i] or embedded[i] or (a[i + 1 :, i] * is_used[i + 1 :]).any()
    stage_kinds = []
    for i in np.flatnonzero(is_used).tolist():
        if i % term_count:
            stage_kinds.append(StageKind.EXPLICIT_TERM)
        elif a[i, i]:
            stage_kinds.append(StageKind.IMPLICIT)
        else:
            stage_kinds.append(StageKind.SLOPE)
    return ButcherTableau(
        name=name,
        order=method.implicit.order,
        a=np.tril(a, -1)[is_used][:, is_used],
        b=b[is_used],
        embedded=None if method.implicit.embedded is None else embedded[is_used],
        diagonal=tuple(a.diagonal()[is_used].tolist()),
        stage_kinds=tuple(stage_kinds),
        stage_times=tuple(nodes[is_used].tolist()),
    )


class InitialGuess(IntEnum):
    """The initial guess for Newton's method at an implicit stage.

    Attributes:
        EXTRAPOLATED: The stage value lies on a polynomial through the nearest earlier values.
        START: The stage value equals the state at the start of the step.
        SLOPE: The slope equals that of the previous stage. This is a poor guess for stiff
            components, whose slopes vary widely between stages.
    """

    EXTRAPOLATED = 0
    START = 1
    SLOPE = 2


@cache
def get_predictors(tableau: ButcherTableau) -> list[list[list[float]]]:
    """Return the initial guesses for the slopes of an implicit method.

    Returns:
        A list whose entry `[i][guess]` holds the weights of the slopes before stage i. They are
        empty for a stage whose diagonal coefficient is zero.
    """
    # A stage value y + h * sum_j w_j k_j is represented by its weights w.
    values_by_node = {0.0: np.zeros(len(tableau.b))}
    predictors: list[list[list[float]]] = []
    for i, (gamma, node) in enumerate(zip(tableau.diagonal, tableau.nodes, strict=True)):
        if not gamma:
            predictors.append([[] for _ in InitialGuess])
            continue
        # The stage value is z + h * gamma * k, and z has the weights a[i].
        extrapolated = (_extrapolate_value(values_by_node, node) - tableau.a[i]) / gamma
        start = (0 - tableau.a[i]) / gamma
        previous_slope = [float(j == i - 1) for j in range(i)]
        predictors.append([extrapolated[:i].tolist(), start[:i].tolist(), previous_slope])
        values_by_node[round(node, _NODE_DECIMALS)] = tableau.implicit_matrix[i]
    return predictors


def _extrapolate_value(values_by_node: dict[float, np.ndarray], node: float) -> np.ndarray:
    """Evaluate at `node` the Lagrange polynomial of highest degree whose weights are moderate."""
    nodes_by_distance = sorted(values_by_node, key=lambda c: abs(c - node))
    for point_count in range(_MAX_EXTRAPOLATION_POINTS, 0, -1):
        points = nodes_by_distance[:point_count]
        weights = [math.prod((node - d) / (c - d) for d in points if d != c) for c in points]
        if max(map(abs, weights)) < _MAX_EXTRAPOLATION_WEIGHT:
            break
    return np.asarray(sum(w * values_by_node[c] for w, c in zip(weights, points, strict=True)))
