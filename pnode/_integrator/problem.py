"""The description of a solve that both loops share, and the record of each of its steps."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from pnode._core.results import Stats
from pnode._implicit.preconditioner import Preconditioner
from pnode._implicit.projection import Projector
from pnode._integrator.config import SolverConfig
from pnode._integrator.extensions import DifferentiableExtension, ExtensionOutput, StepExtension
from pnode._integrator.time_grid import TimeGrid
from pnode._methods.step_interval import StepInterval
from pnode._rhs.base import Evaluator, Tape
from pnode._rhs.captures.side_effects import Snapshot
from pnode._rhs.graph.checksum import GraphChecksum


@dataclass(slots=True)
class StepRecord:
    """The few numbers that are stored for every accepted step, whatever the checkpoint schedule.

    Attributes:
        interval: The step's extent.
        interpolated_outputs: The indices of the outputs that its dense output gives.
        end_output: The index of the output that is its end state, if any.
        reuses_last_slope: Whether the slope at its end is the next step's first slope.
        state_checksum: The checksum of its end state, which a recomputation must reproduce.
        dependencies: The tensors that its graphs reach, which a recomputation must reproduce.
        graph_checksum: The checksum of its last stage's graph, if it may be recomputed.
        error_ratio: The controller's error estimate, as a multiple of the tolerance.
        residual_norm: The largest residual of its implicit stages.
        snapshot_before_first: f's random generators and buffers before its first slope. It is
            stored only if repeating the earlier steps would not reproduce them, as after a
            rejected step or a callback.
        snapshot_after_first: The same, after its first slope.
    """

    interval: StepInterval
    interpolated_outputs: range
    end_output: int | None
    reuses_last_slope: bool
    state_checksum: float
    dependencies: frozenset[Any] = frozenset()
    graph_checksum: GraphChecksum | None = None
    error_ratio: float = 1.0
    residual_norm: float = 0.0
    snapshot_before_first: Snapshot | None = None
    snapshot_after_first: Snapshot | None = None

    def get_output_fractions(self, time_grid: TimeGrid) -> np.ndarray:
        """Return the times of the interpolated outputs, as fractions of the step."""
        indices = self.interpolated_outputs
        offsets = time_grid.outputs[indices.start : indices.stop]
        return (offsets - self.interval.start) / self.interval.size


@dataclass(slots=True)
class StepTape:
    """The large data that the adjoint of a step needs, which is stored or recomputed.

    Attributes:
        tapes: One for each evaluation of f, in the order of the slopes.
        slopes: The values of the slopes, if `Problem.needs_slopes`.
        end_state: The flat state at the step's end, if `Problem.keeps_end_states`.
        extension_outputs: One for each of `Problem.differentiable_extensions`.
    """

    tapes: list[Tape]
    slopes: Tensor | None
    end_state: Tensor | None
    extension_outputs: Sequence[ExtensionOutput]


def _get_only[Extension](extensions: list[Extension]) -> Extension | None:
    assert len(extensions) <= 1, f"A problem supports only one of {extensions}."
    return extensions[0] if extensions else None


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Everything that the forward pass and the backward passes of one solve have in common.

    Attributes:
        evaluator: Evaluates the equation's functions and their VJPs.
        time_grid: The output times, and the times on which steps must end.
        config: The method, the tolerances and the other settings.
        extensions: The step extensions, whose hooks both loops call.
        stats: The counters that each pass adds to.
        stage_functions: For an implicit method, the index of each stage's function.
        preconditioners: One for each function that a stage solves for, by the function's index.
        algebraic_projectors: For each tensor of the state, the projector on its algebraic
            variables. None if the equation has none.
        has_probed_projectors: Whether those were detected at t[0], and may not hold later.
        has_singular_mass: Whether they depend on the values of the user's tensors.
        rebuild: Returns a problem with the same f on another time grid, for refining the gradient.
            It has new instances of the differentiable extensions, and none of the others.
        system: The `System` that it was built from. The integrator does not read it.
        step_starts: The offset at which each accepted step starts, logged by the forward pass.
        loop_type: Replaces `ForwardLoop`, and takes the same arguments.
        estimator_type: Replaces `AdjointErrorEstimator`, and takes the same arguments.
        run_controlled_adjoint: Replaces the function of that name if the gradient is refined, and
            takes its first three arguments.
        is_batched: Whether each sample has its own step sizes. A recomputed step then leaves out
            the samples that the original step rejected.
    """

    evaluator: Evaluator
    time_grid: TimeGrid
    config: SolverConfig
    extensions: Sequence[StepExtension]
    stats: Stats
    stage_functions: list[int]
    preconditioners: dict[int, Preconditioner]
    algebraic_projectors: Sequence[Projector] | None
    has_probed_projectors: bool
    has_singular_mass: bool
    rebuild: Callable[[TimeGrid, Stats], Problem]
    system: Any
    step_starts: array[float] = field(default_factory=lambda: array("d"))
    loop_type: Callable[..., Any] | None = None
    estimator_type: Callable[..., Any] | None = None
    run_controlled_adjoint: Callable[..., list[Tensor | None]] | None = None
    is_batched: ClassVar[bool] = False

    @cached_property
    def differentiable_extensions(self) -> list[DifferentiableExtension]:
        """The extensions that compute values in each step."""
        return [x for x in self.extensions if isinstance(x, DifferentiableExtension)]

    @cached_property
    def history_extension(self) -> DifferentiableExtension | None:
        """The extension whose history later steps read. A problem has at most one."""
        return _get_only([x for x in self.differentiable_extensions if x.has_history])

    @cached_property
    def needs_dense_slopes(self) -> bool:
        """Whether an extension reads the dense output of every step."""
        return any(x.needs_dense_slopes or x.has_history for x in self.differentiable_extensions)

    @cached_property
    def stopping_extension(self) -> StepExtension | None:
        """The extension that may end the solve early. A problem has at most one."""
        return _get_only([x for x in self.extensions if x.may_stop])

    @cached_property
    def may_change_f(self) -> bool:
        """Whether user code may change f between the steps of the forward pass."""
        return any(x.may_change_f for x in self.extensions)

    @cached_property
    def keeps_end_states(self) -> bool:
        """Whether user code receives the end state of each step in the backward pass."""
        has_user_preconditioner = callable(self.config.linear_solver)
        return has_user_preconditioner or any(x.needs_end_state for x in self.extensions)

    @cached_property
    def checks_time_gradients(self) -> bool:
        """Whether to compare the gradients of the grid points with the exact solution's."""
        return self.time_grid.requires_grad and self.config.adaptive

    @cached_property
    def may_need_slopes(self) -> bool:
        """Whether `needs_slope_collection` can hold for a step without interpolated outputs."""
        return bool(self.differentiable_extensions) or self.time_grid.requires_grad

    @cached_property
    def last_stage_index(self) -> int:
        """The index of the last stage that PETSc's adjoint step visits."""
        return len(self.config.tableau.b) - self.config.tableau.fsal - 1

    def compute_output_weights(self, record: StepRecord) -> np.ndarray:
        """Return the weight of each slope (column) in each interpolated output (row) of a step."""
        weights = self.config.interpolant.get_weights(record.get_output_fractions(self.time_grid))
        weights *= record.interval.size
        return weights

    def has_dense_output(self, record: StepRecord) -> bool:
        """Return whether anything is interpolated inside a step."""
        return self.needs_dense_slopes or bool(record.interpolated_outputs)

    def needs_dense_adjoint(self, record: StepRecord) -> bool:
        """Return whether a step's adjoint goes through slopes that PETSc's does not visit."""
        interpolant = self.config.interpolant
        if interpolant.end_slope_index is None:
            return False
        if self.needs_dense_slopes:
            return True
        if not self.has_dense_output(record):
            return False
        has_further_slopes = interpolant.end_slope_index < len(interpolant.nodes) - 1
        return has_further_slopes or not record.reuses_last_slope

    def needs_slopes(self, record: StepRecord) -> bool:
        """Return whether the gradient of the times needs the values of a step's slopes."""
        time_grid = self.time_grid
        if not time_grid.requires_grad:
            return False
        interval = record.interval
        if record.interpolated_outputs or self.differentiable_extensions:
            return True
        if time_grid.has_variable_size(interval):
            return True
        is_boundary = time_grid.starts_at_discontinuity(interval) or not interval.has_smooth_end
        return self.checks_time_gradients and is_boundary

    def needs_end_slope(self, record: StepRecord) -> bool:
        """Return whether the gradient of the times needs the slope at a step's end."""
        return self.checks_time_gradients and not record.interval.has_smooth_end

    def needs_slope_collection(self, record: StepRecord) -> bool:
        """Return whether a step's adjoint needs the work of `StageSolver.collect_slopes`."""
        if self.differentiable_extensions:
            return True
        return self.needs_slopes(record) or self.needs_dense_adjoint(record)
