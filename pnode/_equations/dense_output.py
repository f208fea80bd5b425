"""The step extension behind `dense_output=True`, which stores the polynomial of each step.

The polynomials are not results of the solve's autograd node, because gradient control may
subdivide the steps that they belong to. The node has a scalar anchor as a result instead. The
backward pass of each evaluation depends on that anchor, and queues its times and cotangents. The
adjoint then treats those like interpolated outputs, on whichever steps it reverses.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.results import Stats
from pnode._integrator.config import SolverConfig
from pnode._integrator.extensions import (
    DifferentiableExtension,
    ExtensionOutput,
    StepCotangents,
    StepResult,
)
from pnode._integrator.time_grid import TimeGrid
from pnode._methods.step_interval import StepInterval


class CotangentQueue:
    """Passes cotangents to the backward pass of a solve, separately for each graph task.

    Attributes:
        inherited: Entries that belong to every graph task. They come from the queue of an earlier
            solve, of which this one is a recomputation.
    """

    def __init__(self) -> None:
        self.inherited: list[Any] = []
        self._entries_by_task: dict[int, list[Any]] = {}

    def push(self, entry: Any) -> None:
        """Add an entry for the running graph task."""
        self._entries_by_task.setdefault(torch._C._current_graph_task_id(), []).append(entry)

    def get(self) -> list[Any]:
        """Return the entries of the running graph task."""
        return self.inherited + self._entries_by_task.get(torch._C._current_graph_task_id(), [])

    def clear(self, *_: object) -> None:
        """Drop the entries of the running graph task. This can serve as a hook of a node."""
        self._entries_by_task.pop(torch._C._current_graph_task_id(), None)


class PointCotangents(NamedTuple):
    """The offsets at which a dense output was evaluated, and a flat cotangent for each."""

    offsets: np.ndarray
    rows: Tensor


class StepPolynomials:
    """The dense output of one solve: for each step, a polynomial in the fraction of that step.

    Attributes:
        layout: The layout of the state.
        queue: Receives the `PointCotangents` of its evaluations.
        sign: The direction of the solve.
        origin: The physical time of offset zero.
        step_bytes: The size of one polynomial, which is the largest on any rank.
    """

    def __init__(self, layout: StateLayout, config: SolverConfig, time_grid: TimeGrid) -> None:
        self.layout = layout
        self.queue = CotangentQueue()
        self.sign = time_grid.sign
        self.origin = time_grid.origin
        self._powers = config.interpolant.powers
        self.step_bytes = len(self._powers) * layout.vector_dtype.itemsize * layout.max_local_size
        self._boundaries: list[float] = []  # The start of each step, and the end of the last.
        self._boundary_array = np.zeros(0)
        self._coefficients: list[Tensor] = []

    @property
    def byte_count(self) -> int:
        """The size of all polynomials."""
        return len(self._coefficients) * self.step_bytes

    def append(self, interval: StepInterval, coefficients: Tensor) -> None:
        """Add the polynomial of the next step, with one row for each power."""
        self._boundaries[-1:] = interval.start, interval.end
        self._coefficients.append(coefficients)

    def evaluate(self, offsets: np.ndarray, *, derivative: bool = False) -> Tensor:
        """Return the flat states at increasing `offsets`, or their derivatives in the offset."""
        if len(self._boundary_array) != len(self._boundaries):
            self._boundary_array = np.array(self._boundaries)
        boundaries = self._boundary_array
        step_indices = boundaries[1:-1].searchsorted(offsets, "right")
        sizes = (boundaries[step_indices + 1] - boundaries[step_indices])[:, None]
        fractions = (offsets - boundaries[step_indices])[:, None] / sizes
        if derivative:
            monomials = self._powers * fractions ** (self._powers - 1).clip(0) / sizes
        else:
            monomials = fractions**self._powers
        weights = self.layout.from_numpy(monomials)
        rows = self.layout.new_rows(len(offsets))
        group_starts = np.flatnonzero(np.diff(step_indices, prepend=-1)).tolist()
        for start, end in pairwise([*group_starts, len(offsets)]):
            coefficients = self._coefficients[step_indices.item(start)]
            torch.mm(weights[start:end], coefficients, out=rows[start:end])
        return rows


class DenseOutputRecorder(DifferentiableExtension):
    """Fills `StepPolynomials`, and adds the cotangents of their evaluations to each step.

    Args:
        polynomials: The destination, whose queue has the cotangents.
        config: The settings.
        time_grid: The time grid of the solve.
        other_bytes: The size of the dense output of other segments, which counts against the
            budget too.
        stores_polynomials: False for a solve that is repeated only for its gradient.
    """

    second_order_error_subject = "a solve with dense_output=True"
    function_name = "f"
    output_count = 1
    needs_dense_slopes = True

    def __init__(
        self,
        polynomials: StepPolynomials,
        config: SolverConfig,
        time_grid: TimeGrid,
        other_bytes: int,
        *,
        stores_polynomials: bool,
    ) -> None:
        self._polynomials = polynomials
        self._layout = polynomials.layout
        self._config = config
        self._interpolant = config.interpolant
        self._time_grid = time_grid
        self._other_bytes = other_bytes
        self._stores_polynomials = stores_polynomials
        self._placeholder = ExtensionOutput(self._layout.new_zeros(0))
        self._step: StepResult | None = None
        self._points: PointCotangents | None = None
        checkpointing = config.checkpointing
        memory = None if checkpointing.is_budget_in_vectors else checkpointing.checkpoints.memory
        self._max_bytes = None if memory is None else int(memory)

    def rebuild(self, time_grid: TimeGrid, stats: Stats) -> DenseOutputRecorder:
        """Return an extension with the same queue, which stores nothing."""
        return DenseOutputRecorder(
            self._polynomials, self._config, time_grid, self._other_bytes, stores_polynomials=False
        )

    def get_retained_bytes(self) -> int:
        """Return the size of the polynomials. If the steps are known, that of all of them."""
        byte_count = self._polynomials.byte_count
        step_count = self._time_grid.step_count
        if self._stores_polynomials and step_count is not None:
            byte_count = step_count * self._polynomials.step_bytes
        return self._other_bytes + byte_count

    def evaluate_step(self, step: StepResult) -> ExtensionOutput:
        """Remember the step, whose polynomial is needed only if it is accepted."""
        self._step = step
        return self._placeholder

    def accept_step(
        self, interval: StepInterval, output: ExtensionOutput, *, is_recomputed: bool
    ) -> None:
        """Store the step's polynomial."""
        step = self._step
        self._step = None
        if is_recomputed or not self._stores_polynomials:
            return
        assert step is not None
        coefficients = self._interpolant.make_polynomial(step.start, interval.size, step.slopes)
        self._polynomials.append(interval, coefficients)
        if self._max_bytes is not None and self.get_retained_bytes() > self._max_bytes:
            raise ValueError(
                f"The dense output needs at least {self.get_retained_bytes()} bytes, more than "
                f"Checkpoints(memory={self._max_bytes}). Raise memory, or list the times in t "
                "instead of passing dense_output=True."
            )

    def collect_outputs(self) -> list[Tensor]:
        """Return the anchor."""
        return [self._layout.new_zeros()]

    def begin_backward(
        self, cotangents: Sequence[Tensor | None], output_time_grads: np.ndarray
    ) -> None:
        """Sort the queued cotangents by their offsets."""
        entries: list[PointCotangents] = self._polynomials.queue.get()
        self._points = entries[0] if entries else None
        if len(entries) > 1:
            offsets = np.concatenate([entry.offsets for entry in entries])
            order = offsets.argsort()
            rows = torch.cat([entry.rows for entry in entries])
            self._points = PointCotangents(offsets[order], rows[torch.from_numpy(order)])

    def add_cotangents(
        self,
        interval: StepInterval,
        output: ExtensionOutput,
        slopes: Tensor | None,
        cotangents: StepCotangents,
    ) -> None:
        """Backpropagate from the evaluations inside this step to its start and its slopes."""
        if self._points is None:
            return
        offsets, all_rows = self._points
        # The first and the last step also cover the times that rounding puts outside the solve.
        start, end = offsets.searchsorted([interval.start, interval.end]).tolist()
        if interval.start <= self._time_grid.outputs.item(0):
            start = 0
            self._points = None  # This is the last step of the pass.
        if interval.end >= self._time_grid.outputs.item(-1):
            end = len(offsets)
        if start == end:
            return
        rows = all_rows[start:end]
        fractions = (offsets[start:end] - interval.start) / interval.size
        weights = self._layout.from_numpy(self._interpolant.get_weights(fractions).T)
        cotangents.start += rows.sum(0)
        cotangents.slopes.addmm_(weights, rows, alpha=interval.size)
        if slopes is not None:
            products = (rows @ slopes.t()).cpu().numpy()
            time_grads = (products * self._interpolant.get_derivative_weights(fractions)).sum(1)
            cotangents.end_times -= time_grads @ (1 - fractions), time_grads @ fractions
