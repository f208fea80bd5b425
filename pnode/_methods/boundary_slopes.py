"""The slope of the solution at both ends of a step, as a combination of the stage slopes."""

from functools import cache

import numpy as np

from pnode._methods.interpolant import Interpolant
from pnode._methods.tableau import ButcherTableau, StageKind


@cache
def get_boundary_slope_weights(tableau: ButcherTableau, interpolant: Interpolant) -> np.ndarray:
    """Return the weights of the interpolant's slopes: one row for the start, one for the end.

    A slope that was evaluated at the boundary is preferred to the derivative of the interpolant.
    """
    weights = interpolant.get_derivative_weights(np.array([0.0, 1.0]))
    unit_weights = np.eye(len(interpolant.nodes))
    if not tableau.is_implicit:
        weights[0] = unit_weights[0]
        end_stages = [index for index, node in enumerate(tableau.nodes) if node == 1]
        if interpolant.end_slope_index is not None:
            weights[1] = unit_weights[interpolant.end_slope_index]
        elif end_stages:
            weights[1] = unit_weights[end_stages[-1]]
        return weights

    is_split = StageKind.EXPLICIT_TERM in tableau.stage_kinds
    # The kinds of the leading stages, if those evaluate every term at the start of the step.
    start_kinds = (StageKind.SLOPE, StageKind.EXPLICIT_TERM) if is_split else (StageKind.SLOPE,)
    if tableau.stage_kinds[: len(start_kinds)] == start_kinds:
        weights[0] = unit_weights[: len(start_kinds)].sum(axis=0)
    if tableau.stiffly_accurate and not is_split:
        weights[1] = unit_weights[-1]
    return weights
