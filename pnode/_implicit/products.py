"""Products with the Newton matrix, for an f whose backward pass may not be differentiable.

An exact product differentiates the VJP of f. If a custom backward uses NumPy, detaches its argument
or is `once_differentiable`, that raises an error or silently omits terms. Central differences of f
then replace it. They affect only the rate of Newton's method, whose residual comes from f itself.
The adjoint solve needs only VJPs.
"""

import math
from functools import cached_property
from typing import NamedTuple

from pnode._core.layout import Array
from pnode._core.results import Stats
from pnode._core.state_vector import ArgumentVectors, StateVector
from pnode._implicit.linearization import DoubleBackwardError, Linearization
from pnode._implicit.structure import get_first_probe
from pnode._rhs.base import Evaluator, TapeMode
from pnode._rhs.captures.side_effects import Snapshot
from pnode._rhs.functions import CallSignature

_ROUNDING_EPS_MULTIPLE = 100  # A smaller relative mismatch with the VJP is rounding error.
_MIN_IMPROVEMENT = 10  # Differences must reduce the mismatch by this factor to be preferred.


class Iterate(NamedTuple):
    """A Newton iterate, at which the stage value is `y = z + a k`.

    Attributes:
        linearization: The derivatives of the function there.
        t: The physical time of the stage.
        z: The explicit part of the stage value.
        a: The coefficient of the slope in the stage value.
        k: The slope.
        snapshot: The generators and buffers with which each evaluation of the stage starts.
    """

    linearization: Linearization
    t: float
    z: Array
    a: float
    k: Array
    snapshot: Snapshot


class JacobianProducts:
    """Multiplies by the Newton matrix `A = dR/dk + a dR/dy` of one function.

    Args:
        evaluator: Evaluates the equation's functions.
        function_index: The index of the function in `evaluator.functions`.
        stats: Receives the count of the evaluations for differences.

    Attributes:
        needs_check: Whether to compare one product at each iterate with the VJP. The caller sets it
            after a failed solve, since the omitted terms may have been zero at the earlier checks.
        uses_differences: Whether the exact products have proved unusable.
    """

    def __init__(self, evaluator: Evaluator, function_index: int, stats: Stats) -> None:
        self.needs_check = True
        self.uses_differences = False
        self._evaluator = evaluator
        self._function_index = function_index
        self._stats = stats
        self._layout = evaluator.layout
        self._is_residual = evaluator.functions[function_index].signature is CallSignature.RESIDUAL

    def apply(self, iterate: Iterate, v: Array) -> Array:
        """Return `A v`. Collective."""
        if self.uses_differences:
            return self._compute_difference(iterate, v)
        linearization = iterate.linearization
        communicator = self._layout.communicator
        needs_check = self.needs_check and not linearization.has_checked_product
        product = None
        try:
            product = linearization.apply(iterate.a, v)
        except DoubleBackwardError:
            if communicator.size > 1 and not needs_check:
                raise  # The other ranks would not join the reduction below.
            needs_check = True
        if not needs_check:
            assert product is not None
            return product

        linearization.has_checked_product = True
        if communicator.any(product is None):
            self.uses_differences = True
            return self._compute_difference(iterate, v)
        assert product is not None
        return self._select_product(
            iterate, v, self._layout.array_library.asarray(product, copy=True)
        )

    def _select_product(self, iterate: Iterate, v: Array, product: Array) -> Array:
        """Return `product`, unless differences satisfy `u . (A v) = (A^T u) . v` much better."""
        communicator = self._layout.communicator
        u = get_first_probe(self._layout)
        terms = iterate.linearization.apply_transpose(iterate.a, u) * v
        expected, actual, magnitude = communicator.allreduce_sum(
            [float(terms.sum()), float(u @ product), float(abs(terms).sum())]
        )
        mismatch = abs(actual - expected)
        if not mismatch > _ROUNDING_EPS_MULTIPLE * self._layout.eps * magnitude:
            return product
        # The mismatch may also be rounding error, if f computes in a lower precision than the
        # state's. Differences are then worse.
        difference = self._compute_difference(iterate, v)
        difference_mismatch = abs(communicator.sum(float(u @ difference)) - expected)
        self.uses_differences = _MIN_IMPROVEMENT * difference_mismatch < mismatch
        return difference if self.uses_differences else product

    def _compute_difference(self, iterate: Iterate, v: Array) -> Array:
        """Approximate `A v` by a central difference."""
        max_abs = self._layout.communicator.max_abs
        v_size = max_abs(v)
        if not 0 < v_size < math.inf:
            return 0 * v
        y = iterate.z + iterate.a * iterate.k
        # The perturbation is relative to the argument that it changes: y, or else the slope.
        slope_scale = (max_abs(y) or 1) / abs(iterate.a) if iterate.a else max_abs(iterate.k) or 1
        step = self._layout.eps ** (1 / 3) * slope_scale
        k_change = step * (v / v_size)
        y_change = iterate.a * k_change
        upper = self._evaluate(iterate, y + y_change, iterate.k + k_change)
        lower = self._evaluate(iterate, y - y_change, iterate.k - k_change)
        derivative = (upper - lower) / (2 * step) * v_size
        return derivative if self._is_residual else v - derivative

    @cached_property
    def _vectors(self) -> tuple[StateVector, StateVector, StateVector]:
        """The vectors for y, the slope and the result. Newton's method still needs its own."""
        return StateVector(self._layout), StateVector(self._layout), StateVector(self._layout)

    def _evaluate(self, iterate: Iterate, y: Array, k: Array) -> Array:
        """Return the function's value, with the stage's random numbers and no side effects."""
        y_vector, k_vector, output = self._vectors
        y_vector.array[:] = y
        k_vector.array[:] = k
        arguments = ArgumentVectors(y_vector, k_vector) if self._is_residual else y_vector
        side_effects = self._evaluator.side_effects
        self._stats.f_evals += 1
        with side_effects.preserve_state():
            side_effects.restore(iterate.snapshot, exact=True)
            self._evaluator.evaluate(
                iterate.t, arguments, output, TapeMode.NONE, self._function_index
            )
        return self._layout.array_library.asarray(output.array, copy=True)
