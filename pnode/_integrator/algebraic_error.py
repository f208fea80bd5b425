"""Step size control for the algebraic variables of a DAE.

The algebraic variables are determined by the differential ones, so `rtol` and `atol` do not apply
to them. However, a step that does not resolve them could end on another root of the constraint.
They therefore have their own error estimate, with a fixed tolerance.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch

from pnode._core.state_vector import StateVector
from pnode._implicit.convergence import TINY
from pnode._implicit.projection import Projector, project_algebraic
from pnode._methods.tableau import ButcherTableau, StageKind
from pnode._petsc.ts import Stepper

_ALGEBRAIC_RTOL = 1e-3
_FLOOR_FRACTION = 1e-2  # The tolerance is absolute below this fraction of a leaf's largest entry.
_NOISE_EPS_MULTIPLE = 1e3  # The rounding noise, relative to the largest entry of the state.
_MAX_FIT_DEGREE = 2
_NODE_DECIMALS = 9  # Nodes that agree to this many decimals count as one.


def subtract_algebraic_component(projectors: Sequence[Projector], vector: StateVector) -> None:
    """Subtract the algebraic component from `vector`, in place."""
    algebraic_leaves = project_algebraic(projectors, vector.leaves)
    for leaf, algebraic_leaf in zip(vector.leaves, algebraic_leaves, strict=True):
        leaf.sub_(algebraic_leaf)


def estimate_algebraic_error(
    projectors: Sequence[Projector], stepper: Stepper, h: float, sign: float, *, is_stack: bool
) -> float:
    """Estimate how well the latest step resolves the algebraic variables.

    The estimate fits a parabola to the implicit stage values, and measures by how much it misses
    the value at the step's start.

    Args:
        projectors: The algebraic projector for each leaf.
        stepper: Holds the stages, the slopes and the end state of the step.
        h: The step size.
        sign: The direction of the solve.
        is_stack: Whether each leaf stacks the value with its tangents, which are not measured.

    Returns:
        The error ratio. The step is acceptable if it is at most 1.
    """
    layout = stepper.layout
    weights = h * _get_extrapolation_weights(stepper.tableau)
    if stepper.tableau.stage_kinds[0] is StageKind.SLOPE:
        # The algebraic part of this slope holds the correction that makes the start consistent,
        # as is needed after a jump.
        weights[0] += sign
    error_leaves = stepper.combine_slopes(weights.tolist()).leaves
    start_leaves = stepper.stages[0].leaves
    end_leaves = stepper.state.leaves
    if is_stack:
        error_leaves = [stack[0] for stack in error_leaves]
        start_leaves = [stack[0] for stack in start_leaves]
        end_leaves = [stack[0] for stack in end_leaves]
    noise = _NOISE_EPS_MULTIPLE * layout.eps * max(map(layout.max_abs, end_leaves)) + TINY
    max_ratio = 0.0
    for error, start_value, end_value in zip(
        project_algebraic(projectors, error_leaves),
        project_algebraic(projectors, start_leaves),
        project_algebraic(projectors, end_leaves),
        strict=True,
    ):
        magnitude = torch.maximum(start_value.abs(), end_value.abs())
        floor = _FLOOR_FRACTION * layout.max_abs(magnitude)
        tolerance = _ALGEBRAIC_RTOL * (magnitude + floor) + noise
        max_ratio = max(max_ratio, layout.max_abs(error / tolerance))
    return max_ratio


@cache
def _get_extrapolation_weights(tableau: ButcherTableau) -> np.ndarray:
    """Return the weights of the slopes that give `(y(0) - p(0)) / h`.

    Here `y(0)` is the value at the step's start, and `p` is the least-squares polynomial through
    the values of the implicit stages.
    """
    is_implicit = np.array(tableau.stage_kinds) == StageKind.IMPLICIT
    nodes = np.array(tableau.nodes)[is_implicit]
    degree = min(_MAX_FIT_DEGREE, len(set(nodes.round(_NODE_DECIMALS))) - 1)
    start_weights = np.linalg.pinv(np.vander(nodes, degree + 1, increasing=True))[0]
    return -start_weights @ tableau.implicit_matrix[is_implicit]
