"""The backward pass of a batch, which controls the error of each sample's gradients.

A sample whose estimates fail gets a `Refinement` of its own, so it is subdivided exactly when it
would be alone. Those run in lockstep, and one solve of the batch serves a request of each. The
other samples keep their steps. A last `Refinement` of the whole batch then covers the tensors that
the samples share.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnode._batch.gradient_error import SampleErrorEstimator
from pnode._batch.parameter_slices import SliceKey, find_shared_slices
from pnode._batch.samples import get_sample_layout
from pnode._batch.time_grid import BatchTimeGrid, SampleTimeGrid
from pnode._core.results import SolverError
from pnode._core.state_vector import StateVector
from pnode._integrator.adjoint import run_adjoint
from pnode._integrator.config import SolverConfig
from pnode._integrator.gradient_control.adjoint_error import StepErrors
from pnode._integrator.gradient_control.backward_pass import (
    LOSS_ROUNDING_MULTIPLE,
    BackwardPass,
    BackwardRequest,
    EstimatedPass,
)
from pnode._integrator.gradient_control.refinement import (
    UNSTABLE_ERROR,
    Gradients,
    PassRequests,
    Refinement,
    get_first_pass_limits,
    has_finite_cotangents,
    resume_requests,
)
from pnode._integrator.gradient_control.subdivision import SubdivisionPlanner
from pnode._integrator.gradient_control.tolerance import MAX_TOLERANCE, ToleranceLevel
from pnode._integrator.problem import Problem
from pnode._integrator.trajectory.trajectory import Trajectory
from pnode._rhs.base import Tape


def run_batch_adjoint(
    config: SolverConfig, problem: Problem, trajectory: Trajectory, request: BackwardRequest
) -> Gradients:
    """Implement `run_controlled_adjoint`. The step sizes of `config` are in physical time."""
    first_pass = BackwardPass(problem, trajectory, request)
    estimates = _BatchEstimates(first_pass, config, request)
    samples = estimates.find_unresolved_samples()
    if len(samples) and estimates.exclude_shared_slices():
        samples = estimates.find_unresolved_samples()
    if len(samples):
        gradients = _SampleRefinements(estimates, samples).compute_gradients()
        if gradients is not None:
            return gradients
    return _refine_whole_batch(first_pass, request)


def _refine_whole_batch(backward_pass: BackwardPass, request: BackwardRequest) -> Gradients:
    problem = backward_pass.problem
    if backward_pass.is_trusted or not has_finite_cotangents(problem, request):
        return backward_pass.gradients
    return Refinement(problem, backward_pass.trajectory, request, backward_pass).compute_gradients()


class _BatchEstimates:
    """The estimates of all samples in one backward pass.

    Args:
        backward_pass: The pass.
        config: The user's settings.
        request: The arguments of the pass.
        original: The estimates of the original steps, unless these are.
    """

    def __init__(
        self,
        backward_pass: BackwardPass,
        config: SolverConfig,
        request: BackwardRequest,
        original: _BatchEstimates | None = None,
    ) -> None:
        estimator = backward_pass.estimator
        time_grid = backward_pass.problem.time_grid
        assert isinstance(estimator, SampleErrorEstimator) and isinstance(time_grid, BatchTimeGrid)
        self.backward_pass = backward_pass
        self.config = config
        self.request = request
        self.time_grid = time_grid
        self._estimator = estimator
        self._layout = backward_pass.problem.evaluator.layout
        self._samples = get_sample_layout(self._layout)
        self._max_errors = np.fmax.reduce(estimator.sample_errors)
        # An unresolved adjoint spoils the sample's part of every gradient, so it always counts.
        self._needs_y0: np.ndarray = request.needs_y0 | (self._max_errors > MAX_TOLERANCE)
        self._shared_keys: set[SliceKey] = set()
        if original is not None:
            self._needs_y0 = original._needs_y0
            self._shared_keys = original._shared_keys
        self._select_slices()

    @np.errstate(all="ignore")
    def _select_slices(self) -> None:
        """Compute the local estimates of the parameters that are not known to be shared."""
        candidates = self._estimator.slices.candidates
        self._slices = [x for x in candidates if x.key not in self._shared_keys]
        self._changes: dict[tuple[BackwardPass | None, float], np.ndarray] = {}
        self._parameter_errors = np.broadcast_to(0.0, self._estimator.sample_errors.shape)
        for slices in self._slices:
            errors = slices.get_step_errors(self.backward_pass.gradients, self._loss_noise)
            self._parameter_errors = np.maximum(errors, self._parameter_errors, out=errors)

    @cached_property
    def _loss_noise(self) -> np.ndarray:
        """How much the loss changes if the state of each sample is rounded."""
        log = self.backward_pass.trajectory.log
        magnitudes = torch.maximum(log.initial_state.abs(), log.final_state.abs()).numpy()
        rows = self._samples.to_rows(magnitudes)
        cotangent_rows = self._samples.to_rows(self._estimator.cotangent_magnitudes)
        vector = StateVector(self._layout)
        vector.write(self.backward_pass.gradients[: len(self._layout.leaves)])
        through_y0 = np.fmin(
            np.vecdot(np.abs(self._samples.to_rows(vector.array)), rows),
            self._estimator.sample_peaks * np.linalg.norm(rows, axis=1),
        )
        sensitivities = np.vecdot(cotangent_rows, rows) + through_y0
        return LOSS_ROUNDING_MULTIPLE * self._layout.eps * sensitivities

    def find_unresolved_samples(self) -> np.ndarray:
        """Return the samples whose own `Refinement` might not accept this pass at once."""
        backward_pass = self.backward_pass
        estimator = self._estimator
        tolerance = backward_pass.planner.tolerance
        if backward_pass.problem.evaluator.side_effects.has_consumed_random_numbers():
            mask = self._max_errors > UNSTABLE_ERROR
        elif tolerance.tableau.is_implicit and backward_pass.has_global_estimate:
            mask = np.ones(self._samples.count, bool)
        else:
            level = ToleranceLevel.DETECT
            rule_bounds = np.array([tolerance.get_local_bound(x, level) for x in estimator.rules])
            bounds = rule_bounds.take(estimator.sample_rule_indices)
            has_failed = estimator.sample_errors > bounds
            has_failed[0] &= self._needs_y0
            if self._slices:
                has_failed |= self._parameter_errors > bounds.clip(
                    max=tolerance.get_global_bound(level)
                )
            mask = has_failed.any(axis=0)
        if not self._slices:
            mask &= self._needs_y0  # The others have no gradient of their own.
        if mask.any():
            mask &= ~self._samples.find_any(~np.isfinite(estimator.cotangent_magnitudes))
        if mask.any() and backward_pass.has_global_estimate:
            max_error, y0_floor = get_first_pass_limits(tolerance)
            mask &= self.measure_changes(None, y0_floor) > max_error
        return np.flatnonzero(mask)

    def exclude_shared_slices(self) -> bool:
        """Reverse half of the samples to find the slices that are shared. Return whether any is."""
        if not self._slices:
            return False
        problem = self.backward_pass.problem
        mask = np.zeros(self._samples.count, bool)
        mask[np.flatnonzero(self._estimator.sample_peaks)[::2]] = True
        other_entries = ~self._samples.expand_to_entries(mask)

        def apply_masked_vjp(tape: Tape, cotangent: StateVector) -> float:
            np.copyto(cotangent.array, 0.0, where=other_entries)
            return problem.evaluator.apply_vjp(tape, cotangent)

        self.backward_pass.trajectory.release()
        gradients = run_adjoint(
            problem,
            self.backward_pass.trajectory,
            self.request.cotangents,
            retain_graph=True,
            needs_parameter_grads=True,
            apply_vjp=apply_masked_vjp,
        )
        self._shared_keys = find_shared_slices(self._slices, gradients, mask)
        if self._shared_keys:
            self._select_slices()
        return bool(self._shared_keys)

    def measure_changes(self, other: BackwardPass | None, y0_floor: float = 0.0) -> np.ndarray:
        """Return each sample's largest relative difference from `other`, or its global estimate."""
        if (other, y0_floor) not in self._changes:
            compare = partial(self._compare_gradients, y0_floor)
            if other is None:
                self._changes[other, y0_floor] = self.backward_pass.run_perturbed_passes(compare)
            else:
                self._changes[other, y0_floor] = compare(other.gradients, 1.0)
        return self._changes[other, y0_floor]

    @np.errstate(all="ignore")
    def _compare_gradients(
        self, y0_floor: float, others: Sequence[Tensor | None], perturbation_scale: float
    ) -> np.ndarray:
        gradients = self.backward_pass.gradients
        changes = self._estimator.measure_y0_changes(gradients, others, y0_floor)
        changes[~self._needs_y0] = 0.0
        for slices in self._slices:
            slice_changes = slices.measure_changes(
                gradients, others, self._loss_noise, perturbation_scale
            )
            np.maximum(changes, slice_changes, out=changes)
        return changes / perturbation_scale

    @cached_property
    def _step_tables(self) -> tuple[np.ndarray, np.ndarray]:
        """The step times and the checksums of each sample."""
        columns: list[Any] = [step.checksums for step in self.time_grid.steps]
        checksums = np.stack(columns, axis=1)
        # `Refinement` expects the rounding noise of a state with the size of the whole batch.
        return self.time_grid.get_step_times(), checksums * self._samples.count**0.5

    @cached_property
    def _sample_gradients(self) -> list[Tensor | None]:
        """The gradients whose first dimension is the sample."""
        gradients = self.backward_pass.gradients
        y0_grads = gradients[: len(self._layout.leaves)]
        return [*y0_grads, *(x.select_slices(gradients) for x in self._slices)]

    def make_sample_pass(self, sample: int) -> _SamplePass:
        """Return the part of this pass that belongs to `sample`."""
        backward_pass = self.backward_pass
        estimator = self._estimator
        times, checksums = (table[sample] for table in self._step_tables)
        steps = np.flatnonzero(times[1:] > times[:-1])
        offsets = np.append(times[steps], times[-1])
        errors = StepErrors(
            estimator.rules,
            estimator.sample_rule_indices[steps, sample],
            estimator.sample_errors[steps, sample],
            self._parameter_errors[steps, sample],
            estimator.sample_growth[steps, sample],
            feedback_rate=0.0,
        )
        needs_y0 = self._needs_y0.item(sample)
        if not needs_y0:
            errors.adjoint[0] = 0.0
        time_grid = SampleTimeGrid(offsets, self.time_grid.signs.item(sample))
        problem = replace(backward_pass.problem, time_grid=time_grid, config=self.config)
        return _SamplePass(
            self,
            sample,
            problem,
            self.request._replace(needs_y0=needs_y0),
            [None if x is None else x[sample] for x in self._sample_gradients],
            offsets,
            checksums[steps].tolist(),
            SubdivisionPlanner(problem, errors, offsets),
            backward_pass.eps,
            backward_pass.must_resolve_decay,
            backward_pass.has_global_estimate,
        )


@dataclass(eq=False)
class _SamplePass:
    """The `EstimatedPass` of one sample. Its offsets are signed times."""

    estimates: _BatchEstimates
    sample: int
    problem: Problem
    request: BackwardRequest
    gradients: Gradients
    offsets: np.ndarray
    checksums: list[float]
    planner: SubdivisionPlanner
    eps: float
    must_resolve_decay: bool
    has_global_estimate: bool

    def measure_change(self, other: _SamplePass) -> float:
        """Return the largest relative difference from the gradients of `other`."""
        return self.estimates.measure_changes(other.estimates.backward_pass).item(self.sample)

    def estimate_global_error(self, y0_floor: float) -> float:
        """Return the largest relative error of the gradients."""
        return self.estimates.measure_changes(None, y0_floor).item(self.sample)


class _SampleRefinements:
    """Runs the `Refinement` of each of `samples`, from the estimates of the original steps."""

    def __init__(self, original: _BatchEstimates, samples: np.ndarray) -> None:
        self._original = original
        self._tolerance = original.backward_pass.planner.tolerance
        self._pending: dict[int, PassRequests[EstimatedPass]] = {}
        self._step_times: dict[int, np.ndarray] = {}  # Of each sample that is subdivided.
        self._needs_solve = False
        for sample in samples.tolist():
            first_pass = original.make_sample_pass(sample)
            trajectory = original.backward_pass.trajectory
            refinement = Refinement(first_pass.problem, trajectory, first_pass.request, first_pass)
            self._pending[sample] = refinement.select_pass()
            self._resume_sample(sample, None)

    def compute_gradients(self) -> Gradients | None:
        """Return the gradients of the batch, or None if every sample keeps its original steps."""
        original = self._original
        first_pass = original.backward_pass
        request = original.request
        refinement = Refinement(first_pass.problem, first_pass.trajectory, request, first_pass)
        while self._step_times:
            time_grid = original.time_grid.subdivide_samples(self._step_times)
            with refinement.solve_and_reverse(time_grid, time_grid.points) as backward_pass:
                estimates = _BatchEstimates(backward_pass, original.config, request, original)
                self._needs_solve = False
                for sample in list(self._pending):
                    self._resume_sample(sample, estimates.make_sample_pass(sample))
                if self._step_times and not self._needs_solve:
                    return _refine_whole_batch(backward_pass, request)
        return None

    def _resume_sample(self, sample: int, latest_pass: _SamplePass | None) -> None:
        """Pass the latest results to the refinement of `sample`, and record what it needs."""
        try:
            result = resume_requests(self._pending[sample], latest_pass)
        except SolverError as error:
            error.args = (f"In sample {sample}: {error.args[0]}", *error.args[1:])
            error.samples = [sample]
            raise
        if isinstance(result, np.ndarray):
            self._step_times[sample] = result
            self._needs_solve = True
            return
        del self._pending[sample]
        if latest_pass is not None and result is not latest_pass:  # It keeps its original steps.
            assert isinstance(result, _SamplePass)
            del self._step_times[sample]
            bound = self._tolerance.get_global_bound(ToleranceLevel.ACCEPT)
            self._needs_solve |= not latest_pass.measure_change(result) <= bound
