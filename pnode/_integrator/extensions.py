"""The interface through which delays, costs, events and callbacks take part in a step.

The two loops call these hooks and know no particular extension. To add one, subclass
`StepExtension`, or `DifferentiableExtension` if it computes something that needs a gradient, and
pass an instance to `build_problem`.

In the forward pass, the hooks of one step run in this order:

    before_attempt, begin_step, (the stages), estimate_error, may_stop_in, evaluate_step,
    then after_rejection, or find_stop, accept_step, after_acceptance.

`begin_step` also runs once before the first step, if the size of that step is estimated. An
attempt that has already failed an error estimate skips the hooks up to `after_rejection`. If
`find_stop` ends the solve, `evaluate_step` runs again, with the stop as the last output time.

A recomputed step runs only `begin_step` and, if it keeps its tape or the extension `has_history`,
`evaluate_step` and `accept_step`. `save_state` and `restore_state` run for each checkpoint of an
extension that `has_history`, and `collect_outputs` runs after the last step.

A backward pass starts with `begin_backward`, and the adjoint of each step with
`before_adjoint_step` and `add_cotangents`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pnode._core.results import Stats
from pnode._core.state_vector import StateVector
from pnode._core.types import Leaves
from pnode._integrator.config import SolverConfig
from pnode._integrator.time_grid import TimeGrid
from pnode._methods.step_interval import StepInterval
from pnode._petsc.ts import Stepper
from pnode._rhs.base import Tape, TapeMode


class StopPoint(NamedTuple):
    """The time inside a step, as an offset, and the state with which an extension ends a solve."""

    offset: float
    state: Leaves


class StepExtension:
    """Observes or limits the steps of a solve. Every hook does nothing by default.

    Attributes:
        second_order_error_subject: None if a solve with this extension has second derivatives.
            Otherwise it completes the error message "pnode has no second derivatives of".
        user_functions: The user's functions that it calls between steps. f is traced by default
            only if these are pure too.
        may_stop: Whether it implements `may_stop_in` and `find_stop`. At most one extension of a
            problem may.
        runs_callbacks: Whether it calls user code with side effects, in either pass. Each step then
            takes its own snapshots of f's random generators and buffers.
        may_change_f: Whether such code runs between the steps of the forward pass.
        may_change_f_before_step: Whether it does so in `before_attempt`.
        needs_end_state: Whether it implements `before_adjoint_step`.
    """

    second_order_error_subject: str | None = None
    user_functions: tuple[Callable[..., object], ...] = ()
    may_stop = False
    runs_callbacks = False
    may_change_f = False
    may_change_f_before_step = False
    needs_end_state = False

    def before_attempt(self, interval: StepInterval, state: StateVector) -> None:
        """Observe the state from which the forward pass is about to try a step."""

    def begin_step(self, interval: StepInterval) -> None:
        """Prepare for evaluations of f in this step, in the forward pass or a recomputation."""

    def estimate_error(
        self, interval: StepInterval, stepper: Stepper, config: SolverConfig
    ) -> float:
        """Return an error ratio for the adaptive step in `stepper`. Above 1 it is rejected."""
        return 0.0

    def may_stop_in(self, interval: StepInterval, end_state: StateVector) -> bool:
        """Return whether `find_stop` must inspect this step, which may yet be rejected."""
        return False

    def find_stop(self, interval: StepInterval, start: Tensor, slopes: Tensor) -> StopPoint | None:
        """Return the point in an accepted step at which the solve ends, if there is one."""
        return None

    def after_rejection(self, interval: StepInterval, state: StateVector) -> None:
        """Observe a rejected step of the forward pass, and the state at its start."""

    def after_acceptance(
        self, interval: StepInterval, state: StateVector, end_state: StateVector
    ) -> None:
        """Observe an accepted step of the forward pass, and the states at its two ends."""

    def before_adjoint_step(
        self, interval: StepInterval, end_state: StateVector, adjoint: StateVector
    ) -> None:
        """Observe the state and its cotangent at the end of a step, once in each backward pass."""


class StepResult(NamedTuple):
    """A step that PETSc has just taken.

    Attributes:
        interval: The step's extent.
        start: The flat state at its start, in a vector that the next step overwrites.
        slopes: One row for each stage, followed by those of the dense output if the step uses it.
            They are derivatives with respect to the offset, so they are negated if t decreases.
        tape_mode: Whether further evaluations of user functions must keep tapes.
        needs_error: Whether the controller needs an error estimate.
    """

    interval: StepInterval
    start: Tensor
    slopes: Tensor
    tape_mode: TapeMode
    needs_error: bool


class ExtensionOutput(NamedTuple):
    """What a `DifferentiableExtension` computed from one step.

    Attributes:
        values: The result. The backward pass has it only if the times require a gradient.
        tapes: The tapes of the evaluations that produced it.
        error: Its error estimate, as a multiple of the tolerance.
        boundary_values: Values at the step's two ends, if a time there requires a gradient.
    """

    values: Tensor | None
    tapes: Sequence[Tape] = ()
    error: float = 0.0
    boundary_values: Tensor | None = None


@dataclass
class StepCotangents:
    """The cotangents that interpolated outputs and extensions contribute to one step.

    The last four attributes serve the estimate of the adjoint's error.

    Attributes:
        start: The cotangent of the state at the step's start.
        slopes: The cotangent of each slope k, including the factor h of its term h * k. The loop
            derives the gradient of that h from it; any other dependence on h belongs in
            `end_times`. The rows after the weighted stages are read only if the extension
            `needs_dense_slopes` or `has_history`, or if the step has interpolated outputs.
        end_times: The cotangents of the step's start time and end time.
        begin_stage: Must be called with a stage's index, or None, before each VJP.
        stage_terms: Stage indices, and the cotangent that was added to the value of each.
        feedback: The part of `start` that comes from later steps reading this one's history.
        perturbation: The change of the method's weights, in a pass that estimates an error.
    """

    start: Tensor
    slopes: Tensor
    end_times: np.ndarray
    begin_stage: Callable[[int | None], None]
    stage_terms: tuple[Sequence[int], Tensor] | None = None
    feedback: Tensor | None = None
    perturbation: np.ndarray | None = None


class DifferentiableExtension(StepExtension, ABC):
    """Computes values from the start and the slopes of each step, and propagates their cotangents.

    Attributes:
        function_name: The user's name for the function that it evaluates, for error messages.
        output_count: The length of the list that `collect_outputs` returns.
        evaluation_count: How many evaluations in each step keep a tape.
        value_bytes: The size of one step's `ExtensionOutput.values`.
        needs_dense_slopes: Whether every step must evaluate the slopes of its dense output, and
            backpropagate through them. `has_history` implies it.
        has_history: Whether later steps read what it computes from a step's dense output. It then
            runs in every recomputed step, and checkpoints include the result of `save_state`. At
            most one extension of a problem may have a history.
        min_feedback_delay: The shortest time after which its history is read.
        invalidates_first_slope: Whether each attempt must evaluate its first slope again.
        has_inexact_end_rate: Whether `get_hamiltonian` may miss the tolerance at t[-1].
        has_independent_error: Whether it has an error that perturbing the method's weights does not
            reveal.
    """

    second_order_error_subject: str | None = "a solve with this extension"
    function_name: str
    output_count = 0
    evaluation_count = 0
    value_bytes = 0
    needs_dense_slopes = False
    has_history = False
    min_feedback_delay = math.inf
    invalidates_first_slope = False
    has_inexact_end_rate = False
    has_independent_error = False

    @abstractmethod
    def evaluate_step(self, step: StepResult) -> ExtensionOutput:
        """Compute this extension's values for a step that may yet be rejected."""

    @abstractmethod
    def accept_step(
        self, interval: StepInterval, output: ExtensionOutput, *, is_recomputed: bool
    ) -> None:
        """Commit the result of `evaluate_step`."""

    def rebuild(self, time_grid: TimeGrid, stats: Stats) -> DifferentiableExtension:
        """Return a new instance for the solve on subdivided steps that refines a gradient.

        An extension that is passed to `build_problem` must implement this for adaptive steps.
        """
        raise NotImplementedError(
            f"Refining the gradient needs {type(self).__name__}.rebuild, which is not implemented."
        )

    def collect_outputs(self) -> list[Tensor]:
        """Return the tensors that this extension adds to the results of the solve."""
        return []

    def save_state(self, step_index: int) -> Sequence[Tensor]:
        """Return the history that a checkpoint needs to recompute this step and all later ones."""
        return ()

    def restore_state(self, step_index: int, saved: Sequence[Tensor]) -> None:
        """Reinstate the result of `save_state`."""

    def get_state_bytes(self) -> int:
        """Return the largest size that a result of `save_state` has had so far."""
        return 0

    def get_retained_bytes(self) -> int:
        """Return the memory that its results hold, which counts against the budget.

        The value must be equal on all ranks.
        """
        return 0

    def begin_backward(
        self, cotangents: Sequence[Tensor | None], output_time_grads: np.ndarray
    ) -> None:
        """Start a backward pass.

        Args:
            cotangents: One for each tensor of `collect_outputs`.
            output_time_grads: The gradient of the output times, to which the extension may add.
        """

    def get_hamiltonian(self, output: ExtensionOutput, side: int) -> float:
        """Return its term of the loss's time derivative at a step's start (`side` 0) or end (1)."""
        return 0.0

    @abstractmethod
    def add_cotangents(
        self,
        interval: StepInterval,
        output: ExtensionOutput,
        slopes: Tensor | None,
        cotangents: StepCotangents,
    ) -> None:
        """Add the adjoint of `evaluate_step` to `cotangents`.

        `output.values` and `slopes` are None unless the times require a gradient.
        """
