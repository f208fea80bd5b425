"""The Butcher tableau that represents both explicit and diagonally implicit methods."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

_END_NODE_TOLERANCE = 1e-10  # A node this close to 1 differs from it by rounding only.
_COEFFICIENT_TOLERANCE = 1e-12


class StageKind(IntEnum):
    """What a stage computes from its input z = y + h sum_j a[i, j] k_j.

    Attributes:
        SLOPE: The slope at z. For an IMEX equation, this is the implicit term.
        IMPLICIT: The slope k at z + h * diagonal[i] * k, which requires a nonlinear solve. For an
            IMEX equation, this is the implicit term.
        EXPLICIT_TERM: The explicit term of an IMEX equation at z.
    """

    SLOPE = 0
    IMPLICIT = 1
    EXPLICIT_TERM = 2


@dataclass(frozen=True, eq=False)
class ButcherTableau:
    """The coefficients of a Runge-Kutta method.

    Tableaus are hashed by identity, so they can be keys of caches. The last three attributes are
    set by `dirk.to_explicit_form`, and are empty for an explicit method.

    Attributes:
        name: The name for messages and, for an explicit method, its -ts_rk_type.
        order: The order of accuracy.
        a: The Runge-Kutta matrix. It is strictly lower triangular, except in a `Dirk`.
        b: The weights of the solution.
        embedded: The weights of the embedded solution, whose order is one lower, if there is one.
        diagonal: The diagonal coefficient of each stage.
        stage_kinds: The kind of each stage.
        stage_times: The node of each stage, which is not the row sum of `a` in an explicit form.
    """

    name: str
    order: int
    a: np.ndarray
    b: np.ndarray
    embedded: np.ndarray | None = None
    diagonal: tuple[float, ...] = ()
    stage_kinds: tuple[StageKind, ...] = ()
    stage_times: tuple[float, ...] = ()

    @staticmethod
    def from_rows(
        name: str,
        order: int,
        rows: Sequence[Sequence[float]],
        b: Sequence[float],
        embedded: Sequence[float] | None = None,
    ) -> ButcherTableau:
        """Create an explicit tableau from the `rows` below the diagonal, from the second stage."""
        a = np.zeros((len(b), len(b)))
        for i, row in enumerate(rows, start=1):
            a[i, :i] = row
        embedded_weights = None if embedded is None else np.array(embedded, dtype=float)
        return ButcherTableau(name, order, a, np.array(b, dtype=float), embedded_weights)

    @cached_property
    def nodes(self) -> list[float]:
        """The time of each stage as a fraction of the step, and exactly 1 at the step's end."""
        nodes = self.stage_times or self.a.sum(axis=1).tolist()
        return [1.0 if abs(c - 1) < _END_NODE_TOLERANCE else c for c in nodes]

    @cached_property
    def error_weights(self) -> list[float]:
        """The weights of the local error estimate. The method must have `embedded` weights."""
        assert self.embedded is not None
        return (self.b - self.embedded).tolist()

    @cached_property
    def is_implicit(self) -> bool:
        """Whether this is the explicit form of an implicit method."""
        return bool(self.stage_kinds)

    @cached_property
    def implicit_matrix(self) -> np.ndarray:
        """The Runge-Kutta matrix of an implicit method, including its diagonal."""
        return self.a + np.diag(self.diagonal)

    @cached_property
    def stiffly_accurate(self) -> bool:
        """Whether the result of an implicit method equals the value of its last stage."""
        return np.allclose(self.implicit_matrix[-1], self.b, rtol=0, atol=_COEFFICIENT_TOLERANCE)

    @cached_property
    def stage_vector_count(self) -> int:
        """The number of vectors to store so that a step's adjoint needs no recomputation."""
        count = len(self.b)
        if self.is_implicit:
            count += 1
        if self.fsal:
            count -= 1
        return count

    @cached_property
    def fsal(self) -> bool:
        """Whether the last stage is evaluated at the step's result ("first same as last")."""
        return bool((self.a[-1] == self.b).all())
