"""A PETSc TS that takes single forward and adjoint steps on vectors shared with torch."""

import ctypes
from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from pnode._core.layout import StateLayout
from pnode._core.scalars import DeviceScalar
from pnode._core.state_vector import StateVector
from pnode._methods.tableau import ButcherTableau
from pnode._petsc.adapt import StepController
from pnode._petsc.callback_errors import CallbackErrorHandler
from pnode._petsc.finalization import is_finalized
from pnode._petsc.options import TsOptions
from pnode._petsc.runtime import (
    call_petsc,
    create_matrix,
    create_rk_ts,
    get_c_function,
    get_petsc,
    register_tableau,
)
from pnode._petsc.snes import SnesSolver
from pnode._petsc.vectors import make_vec_factory

# Called as callback(stage_index, y, out). It writes the slope at the stage value y to out.
type StageCallback = Callable[[int, StateVector, StateVector], None]
# Called as callback(stage_index, v), where v is the cotangent of the stage's slope. It overwrites
# v with J^T v.
type VjpCallback = Callable[[int, StateVector], None]

_MATOP_MULT_TRANSPOSE = 5  # Of the enumeration MatOperation.


def make_checksum_weights(layout: StateLayout) -> torch.Tensor:
    """Return the fixed pseudorandom vector whose dot product with a state is its checksum."""
    generator = np.random.default_rng(layout.communicator.rank)
    with torch.inference_mode(mode=False):
        return layout.from_numpy(generator.standard_normal(layout.size))


class Stepper:
    """Takes explicit Runge-Kutta steps on `state`, and their adjoint steps on `adjoint`.

    An implicit method runs as an explicit tableau whose stage callback solves for the slope. Step
    sizes must be positive, because PETSc supports no others. Call `configure` before the first
    step. After an exception, only `destroy` may be called.

    PETSc does not detect a write through a tensor view. It skips zeroing a Vec whose cached norm
    is zero, and copies inherit that cache. So each Vec is marked as changed before PETSc reads it.

    PETSc passes the same work vectors to the callbacks in every step. So the callbacks of the first
    step collect them through petsc4py, and then replace themselves with cheaper C callbacks.

    Attributes:
        layout: The layout of the state.
        tableau: The method, in explicit form.
        options: The options that are forwarded to PETSc.
        state: A view of the solution Vec.
        stages: Views of the stage values. PETSc allocates them, so the list is empty until the
            first step passes them to the right-hand side callback.
        slopes: Views of the stage slopes, which are also collected in the first step.
        vecs: Creates the Vecs, and gives their views.
        ts: The `PETSc.TS`.
        database: The private `PetscOptions` database of the TS.
        has_monitor: Whether the options set a `-ts_monitor*` monitor.
        error_handler: Propagates exceptions from the callbacks of the TS.
    """

    def __init__(self, layout: StateLayout, tableau: ButcherTableau, options: TsOptions) -> None:
        petsc = get_petsc()
        self.layout = layout
        self.tableau = tableau
        self.options = options
        self.stages: list[StateVector] = []
        self.slopes: list[StateVector] = []
        self.error_handler = CallbackErrorHandler(layout.communicator)
        self._slope_vecs: list[Any] = []
        self._adjoint_term_vecs: list[Any] = []  # In the order of the stages.
        self._adjoint_terms: list[StateVector] = []  # Their views.
        self._owned_objects: list[Any] = []  # Those that `destroy` must destroy.
        self.vecs = make_vec_factory(layout, self.error_handler)
        self._get_view = self.vecs.get_vector
        self._mark_changed = petsc.Vec.stateIncrease

        # The step in progress.
        self._callback: Any = None  # A StageCallback or a VjpCallback.
        self._stage_index = 0
        self._step_index = 0
        self._step_size = 0.0
        # TSAdjointStep multiplies the VJP of stage i by h b_i, or by h where b_i is zero.
        self._adjoint_weights = [b or 1.0 for b in tableau.b.tolist()]
        # The adjoint skips an FSAL last stage, on which the solution does not depend.
        self._adjoint_stage_count = len(tableau.b) - 1 if tableau.fsal else len(tableau.b)

        option_names = [name for name, _ in options.values]
        self.has_monitor = any(name.startswith("ts_monitor") for name in option_names)
        self._has_adjoint_monitor = "ts_adjoint_monitor" in option_names
        self.database = ctypes.c_void_p()
        call_petsc("PetscOptionsCreate", ctypes.byref(self.database))
        for name, value in options.values:
            call_petsc("PetscOptionsSetValue", self.database, f"-{options.prefix}{name}", value)

        if tableau.is_implicit:
            register_tableau(tableau)
        self.ts = create_rk_ts(tableau.name, layout.communicator)
        self._owned_objects.append(self.ts)
        call_petsc("PetscObjectSetOptions", self.ts, self.database)
        self.ts.setOptionsPrefix(options.prefix or None)
        self._u = self._create_vec()
        self.state = self._get_view(self._u)
        self.ts.setSolution(self._u)
        self.ts.setRHSFunction(self.error_handler.wrap_callback(self._collect_stage))
        self.ts.setMaxSteps(1)
        self.ts.setExactFinalTime(petsc.TS.ExactFinalTime.STEPOVER)

    def configure(self) -> None:
        """Apply the options, and disable the step size control of the TS.

        This is separate from the constructor so that the caller can `destroy` the stepper if PETSc
        rejects an option.
        """
        self.options.apply(self.ts)
        adapt = ctypes.c_void_p()
        call_petsc("TSGetAdapt", self.ts, ctypes.byref(adapt))
        call_petsc("TSAdaptSetType", adapt, "none")
        call_petsc("TSAdaptSetMonitor", adapt, False)  # noqa: FBT003

    def _create_vec(self) -> Any:
        vec = self.vecs.create_vec()
        self._owned_objects.append(vec)
        return vec

    @cached_property
    def _scratch_vec(self) -> Any:
        return self._create_vec()

    @cached_property
    def scratch(self) -> StateVector:
        """The vector that `combine_slopes` and `combine_adjoint_terms` overwrite."""
        return self._get_view(self._scratch_vec)

    @cached_property
    def work_vectors(self) -> tuple[StateVector, StateVector]:
        """Two vectors for the caller, which the stepper never modifies."""
        with torch.inference_mode(mode=False):
            return StateVector(self.layout), StateVector(self.layout)

    @cached_property
    def controller(self) -> StepController:
        """The step size controller."""
        communicator = self.layout.communicator
        controller = StepController(self.tableau, self.database, self.options, communicator)
        self._owned_objects.append(controller)
        return controller

    @cached_property
    def snes(self) -> SnesSolver:
        """The solver for the stages of an implicit method."""
        solver = SnesSolver(self.layout, self.options.solver)
        self._owned_objects.append(solver)
        return solver

    @cached_property
    def adjoint(self) -> StateVector:
        """The cotangent of the state.

        The first access sets up TSAdjoint, so a solve without a backward pass does not allocate it.
        """
        callback = self.error_handler.wrap_callback(self._collect_adjoint_stage)
        jacobian = create_matrix("python", *self.vecs.get_sizes(), self.layout.communicator)
        self._owned_objects.append(jacobian)
        jacobian.setPythonContext(SimpleNamespace(multTranspose=callback))
        jacobian.setUp()
        # The shell matrix needs no assembly, so it is declared constant. TSSetUp would try to copy
        # a constant Jacobian, so it must run first.
        self.ts.setUp()
        constant_jacobian = get_c_function("TSComputeRHSJacobianConstant")
        call_petsc("TSSetRHSJacobian", self.ts, jacobian, jacobian, constant_jacobian, None)
        self._lambda = self._create_vec()
        self.ts.setCostGradients(self._lambda, None)
        # TSAdjointSetUp requires a trajectory, but TSAdjointStep does not.
        self.ts.setSaveTrajectory()
        self.ts.adjointSetUp()
        self.ts.removeTrajectory()
        return self._get_view(self._lambda)

    @cached_property
    def _checksum_weights(self) -> StateVector:
        with torch.inference_mode(mode=False):
            return StateVector(self.layout, make_checksum_weights(self.layout))

    def prepare_step(
        self, t: float, h: float, stage_callback: StageCallback, step_index: int = 0
    ) -> None:
        """Prepare a step of size `h` from `t`, which calls `stage_callback` for each stage.

        `step_index` selects the dither of a float32 state, so a recomputation must repeat it.
        """
        self._stage_index = 0
        self._step_index = step_index
        self._step_size = h
        self._callback = stage_callback
        self._mark_changed(self._u)
        ts = self.ts
        ts.setTime(t)
        ts.setTimeStep(h)
        ts.restartStep()  # Otherwise an FSAL tableau would reuse a slope that may be stale.

    def step(self) -> None:
        """Advance `state` by the step that `prepare_step` has prepared."""
        if self.layout.has_torch_vectors:
            for stage in self.stages:
                stage.set_zero()  # Its terms would keep the previous step's slopes alive.
        self.error_handler.run(self.ts.step)
        self.finish_step()

    def finish_step(self) -> None:
        """Complete a prepared step that PETSc has taken, in `step` or in TSTrajectoryGet."""
        self._callback = None
        if self.tableau.fsal:
            # The solution and the last stage value differ by rounding. A recomputation of the next
            # step must start from the exact input of the slope that the forward pass reused.
            self.stages[-1].evaluate()
            self.state.copy_from(self.stages[-1])
        elif self.state.is_lazy:
            self.state.add_dither(self._step_index)
            self.state.evaluate()

    def get_stage_values(self) -> list[StateVector]:
        """Return the vectors from which `evaluate_stored_stages` can reconstruct the step.

        For an explicit method they are the stage values that the adjoint visits. For an implicit
        method they are the initial state and the slopes.
        """
        if self.tableau.is_implicit:
            return [self.stages[0], *self.slopes]
        return self.stages[: self.tableau.stage_vector_count]

    def evaluate_stored_stages(self) -> None:
        """Run the prepared step's callback on stored stages, instead of calling `step`.

        The caller must have restored the vectors that `get_stage_values` returns.
        """
        stage_count = self._adjoint_stage_count
        for i in range(stage_count):
            if i > 0 and self.tableau.is_implicit:
                self.stages[i].copy_from(self._reconstruct_state(self.tableau.a[i, :i]))
            self._callback(i, self.stages[i], self.slopes[i])
        self._reconstruct_state(self.tableau.b[:stage_count])
        if self.tableau.fsal:
            self.stages[-1].copy_from(self.state)
            self._callback(stage_count, self.stages[-1], self.slopes[-1])
        self._callback = None

    def _reconstruct_state(self, weights: np.ndarray) -> StateVector:
        """Set `state` to `stages[0] + h * sum(weights[i] * slopes[i])`, and return it."""
        self.state.copy_from(self.stages[0])
        self._u.maxpy(self._step_size * weights, self._slope_vecs[: len(weights)])
        self.state.add_dither(self._step_index)
        self.state.evaluate()
        return self.state

    def adjoint_step(self, step_index: int, t: float, h: float, vjp_callback: VjpCallback) -> None:
        """Propagate `adjoint` from the end of a step to its start.

        Args:
            step_index: The index of the step.
            t: The time at the end of the step.
            h: The positive size of the step.
            vjp_callback: Called for each stage from last to first, except an FSAL last stage.
        """
        self._stage_index = self._adjoint_stage_count
        self._step_size = h
        self._mark_changed(self._lambda)
        ts = self.ts
        ts.setTime(t)
        ts.setTimeStep(-h)
        ts.setStepNumber(step_index + 1)
        if self._has_adjoint_monitor:
            call_petsc("TSAdjointMonitor", ts, step_index + 1, t, self._u, 0, None, None)
        self._callback = vjp_callback
        self.error_handler.run(ts.adjointStep)
        if self.state.is_lazy:
            self.adjoint.add_dither(step_index)
            self.adjoint.evaluate()
        self._callback = None

    def _collect_stage(self, ts: Any, t: float, y: Any, out: Any) -> None:
        """Keep the vectors of the next stage, and evaluate it. This is the first RHSFunction."""
        self.stages.append(self._get_view(y))
        self.slopes.append(self._get_view(out))
        self._slope_vecs.append(out)
        self._owned_objects.append(out)
        # The last stage value of an FSAL tableau becomes the state.
        self.stages[-1].caches_reads = self._stage_index == self._adjoint_stage_count
        self._evaluate_stage()
        if len(self.stages) == len(self.tableau.b):
            self._rhs_function = self.error_handler.make_c_callback(self._evaluate_stage)
            call_petsc("TSSetRHSFunction", ts, None, self._rhs_function, None)

    def _evaluate_stage(self) -> None:
        """Evaluate the next stage."""
        index = self._stage_index
        self._stage_index = index + 1
        if index == self._adjoint_stage_count:
            self.stages[index].add_dither(self._step_index)
        self._callback(index, self.stages[index], self.slopes[index])
        self._mark_changed(self._slope_vecs[index])

    def _collect_adjoint_stage(self, jacobian: Any, v: Any, out: Any) -> None:
        """Keep the previous stage's vectors, and apply its VJP, as the first MatMultTranspose."""
        if not self._adjoint_terms:
            self._cotangent_vec = v
            self._owned_objects.append(v)
        assert v == self._cotangent_vec, "TSAdjointStep must use one cotangent Vec for all stages."
        self._adjoint_term_vecs.insert(0, out)
        self._adjoint_terms.insert(0, self._get_view(out))
        self._owned_objects.append(out)
        self._apply_vjp()
        if len(self._adjoint_terms) == self._adjoint_stage_count:
            self._vjp_function = self.error_handler.make_c_callback(self._apply_vjp)
            operation = ctypes.c_int(_MATOP_MULT_TRANSPOSE)
            call_petsc("MatSetOperation", jacobian, operation, self._vjp_function)

    def _apply_vjp(self) -> None:
        """Write J^T v for the previous stage to its adjoint term."""
        index = self._stage_index = self._stage_index - 1
        # The lists are filled from their ends.
        negative_index = index - self._adjoint_stage_count
        out = self._adjoint_term_vecs[negative_index]
        # PETSc multiplies the result by this weight. But a hook or a custom backward function in
        # f need not be linear, so the callback must receive the cotangent with the weight applied.
        weight = self._step_size * self._adjoint_weights[index]
        out.axpby(weight, 0.0, self._cotangent_vec)
        self._callback(index, self._adjoint_terms[negative_index])
        self._mark_changed(out)
        out.scale(1 / weight)

    def combine_slopes(self, weights: list[float]) -> StateVector:
        """Return a weighted sum of the step's first `len(weights)` slopes, in `scratch`."""
        return self._combine_vecs(weights, self._slope_vecs[: len(weights)])

    def combine_adjoint_terms(self, weights: list[float]) -> StateVector:
        """Return a weighted sum of the terms that the last adjoint step added, in `scratch`."""
        return self._combine_vecs(weights, self._adjoint_term_vecs)

    def _combine_vecs(self, weights: list[float], vecs: list[Any]) -> StateVector:
        self._mark_changed(self._scratch_vec)
        self._scratch_vec.zeroEntries()
        if weights:
            self._scratch_vec.maxpy(weights, vecs)
        return self.scratch

    def compute_checksum(self) -> DeviceScalar:
        """Return the dot product of this rank's part of `state` and `make_checksum_weights`."""
        return self.state.compute_dot(self._checksum_weights)

    def run_monitors(self, step_index: int, t: float, h: float) -> None:
        """Run the `-ts_monitor*` monitors on `state`, if the options set any."""
        if self.has_monitor:
            self._mark_changed(self._u)
            self.ts.setTimeStep(h)
            self.ts.monitor(step_index, t, self._u)

    def destroy(self) -> None:
        """Destroy the PETSc objects.

        Their callbacks refer to this object, so the garbage collector would never free them.
        """
        owned_objects = self._owned_objects
        database = self.database
        self.vecs.end_pass()
        # A view holds a reference to its Vec, so the views are released first.
        vars(self).clear()
        if is_finalized():
            return
        for owned_object in owned_objects:
            owned_object.destroy()
        call_petsc("PetscOptionsDestroy", ctypes.byref(database))
