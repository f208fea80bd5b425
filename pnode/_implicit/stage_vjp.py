"""The VJP of an implicit stage's function, for the solution of its transposed linear system."""

from collections.abc import Callable, Sequence

import numpy as np

from pnode._core.layout import Array
from pnode._core.state_vector import ArgumentVectors, StateVector
from pnode._rhs.base import Tape


class StageVjp:
    """Accumulates the gradients of one stage for the solution `x` of `A^T x = b`.

    The same VJP gives `A^T x`, and so the residual of `x`. If `x` is corrected afterward, the VJP
    of the correction is added.

    Args:
        apply_vjp: `Evaluator.apply_vjp`, or a replacement, which receives no `out` argument
            unless the stage `is_precise`.
        work_vectors: Two vectors that nothing else may write to during a stage.
        is_residual: Whether the function is a residual `R(t, y, k)`, and not a slope.

    Attributes:
        is_precise: Whether the unnormalized VJP is accurate enough for a residual.
        time_grad: The gradient with respect to `t`.
        y_grad: The gradient with respect to `y`.
    """

    y_grad: Array
    _k_grad: Array

    def __init__(
        self,
        apply_vjp: Callable[..., float],
        work_vectors: Sequence[StateVector],
        *,
        is_residual: bool,
    ) -> None:
        self._apply_vjp = apply_vjp
        self._is_residual = is_residual
        self._y_vector, self._k_vector = work_vectors
        self._both_vectors = ArgumentVectors(*work_vectors)
        self.begin_stage(None, 1.0, is_precise=False)

    def begin_stage(self, tape: Tape, scale: float, *, is_precise: bool) -> None:
        """Start a stage whose cotangent is `scale * b`."""
        self.is_precise = is_precise
        self.time_grad = 0.0
        self._tape = tape
        self._scale = -scale if self._is_residual else scale
        self._solution: Array | None = None

    def accumulate_solution(self, solution: Array) -> None:
        """Bring the gradients to those of `solution`, which must not be modified afterward."""
        previous = self._solution
        if solution is previous:
            return
        self._solution = solution
        change = solution if previous is None else solution - previous
        y_vector = self._y_vector
        earlier_grads = None
        if previous is not None:  # Only host arrays are precise, and so get a correction.
            earlier_grads = np.array([self.y_grad, self._k_grad])
        y_vector.array[:] = change * self._scale
        if self._is_residual and self.is_precise:
            self.time_grad += self._apply_vjp(self._tape, y_vector, self._both_vectors)
        else:
            self.time_grad += self._apply_vjp(self._tape, y_vector)
        self.y_grad = y_vector.array
        self._k_grad = self._k_vector.array
        if earlier_grads is not None:
            self.y_grad += earlier_grads[0]
            if self._is_residual:
                self._k_grad += earlier_grads[1]

    def get_slope_term(self) -> Array:
        """Return `(dR/dk)^T x` for a residual, if the stage `is_precise`."""
        return self._k_grad / self._scale

    def get_product(self, a: float) -> Array:
        """Return `A^T x` for the Newton matrix `A = dR/dk + a dR/dy`."""
        y_term = self.y_grad * (a / self._scale)
        return self.get_slope_term() + y_term if self._is_residual else self._solution - y_term
