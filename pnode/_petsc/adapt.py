"""PETSc's step size controller (TSAdapt), driven by an error ratio that pnode computes."""

import ctypes
import math
from functools import partial
from typing import Any

from pnode._core.communicator import Communicator
from pnode._methods.tableau import ButcherTableau
from pnode._petsc.options import TsOptions
from pnode._petsc.runtime import call_petsc, get_c_function, get_petsc

_MAX_STEP_LIMIT = 1e300  # PETSc requires finite step size limits.
_MAX_ERROR_RATIO = 1e100  # Replaces larger ratios and NaN, on which TSAdaptChoose would raise.


class _ErrorRatioContext:
    """The Python context of a scalar TS whose local error estimate equals `error_ratio`.

    The solution of that TS is zero and its absolute tolerance is one. PETSc dictates the names
    and the parameters of the methods.
    """

    error_ratio = 0.0

    def evaluatestep(self, ts: Any, order: int, embedded_solution: Any) -> bool:
        """Write the embedded solution, and report that it is available."""
        embedded_solution.set(self.error_ratio)
        return True

    def step(self, ts: Any) -> None:
        """Leave the solution unchanged."""


class StepController:
    """Accepts or rejects a step and proposes the next step size.

    The TSAdapt belongs to a separate scalar TS. On the TS that takes the steps, it would support
    only PETSc's two error norms, raise on a NaN without trying a smaller step, and undo a rejected
    step by subtraction, which loses the state if the step overflowed.

    Args:
        tableau: The method, whose order determines the controller's exponents.
        database: The stepper's private `PetscOptions` database.
        options: The options in `database`.
        communicator: The ranks of the solve. Only rank 0 prints `-ts_adapt_monitor`.
    """

    def __init__(
        self,
        tableau: ButcherTableau,
        database: ctypes.c_void_p,
        options: TsOptions,
        communicator: Communicator,
    ) -> None:
        petsc = get_petsc()
        self._context = _ErrorRatioContext()
        self._options = options
        self._ts = petsc.TS().create(petsc.COMM_SELF)
        call_petsc("PetscObjectSetOptions", self._ts, database)
        self._ts.setOptionsPrefix(options.prefix or None)
        self._ts.setType("python")
        self._ts.setPythonContext(self._context)
        solution = petsc.Vec().createSeq(1, comm=petsc.COMM_SELF)
        self._ts.setSolution(solution)
        solution.destroy()  # The TS holds a reference.
        self._ts.setTolerances(rtol=0.0, atol=1.0)
        self._ts.setExactFinalTime(petsc.TS.ExactFinalTime.STEPOVER)

        self._adapt = ctypes.c_void_p()
        call_petsc("TSGetAdapt", self._ts, ctypes.byref(self._adapt))
        call_petsc("PetscObjectSetOptions", self._adapt, database)
        call_petsc("TSAdaptSetOptionsPrefix", self._adapt, options.prefix or None)
        # PETSc stores a pointer to the name, so the buffer must outlive the call.
        self._method_name = ctypes.create_string_buffer(tableau.name.encode())
        call_petsc(
            "TSAdaptCandidateAdd",
            self._adapt,
            self._method_name,
            tableau.order,
            1,  # Stage order.
            1.0,  # CFL coefficient.
            1.0,  # Relative cost.
            True,  # In use.  # noqa: FBT003
        )
        self._is_accepted = ctypes.c_int()
        self._next_step_size = ctypes.c_double()
        # Converting these arguments in each step would cost more than the call.
        self._step_size = ctypes.c_double()
        self._adapt_choose = partial(
            get_c_function("TSAdaptChoose"),
            self._adapt,
            ctypes.c_void_p(self._ts.handle),
            self._step_size,
            None,
            ctypes.byref(self._next_step_size),
            ctypes.byref(self._is_accepted),
        )
        self._adapt_type: str | None = None
        self._disables_monitor = communicator.rank > 0

    def configure(
        self, kind: str, safety: float, clip: tuple[float, float], limits: tuple[float, float]
    ) -> None:
        """Reset the controller for a new solve.

        Args:
            kind: The `TSAdaptType`, "basic" or "dsp".
            safety: The factor that multiplies each proposed step size.
            clip: The minimum and maximum ratio of consecutive step sizes.
            limits: The minimum and maximum step size.
        """
        if kind != self._adapt_type or kind != "basic":
            self._reset_type(kind)
        call_petsc("TSAdaptSetSafety", self._adapt, safety, float(get_petsc().CURRENT))
        call_petsc("TSAdaptSetClip", self._adapt, *clip)
        min_step, max_step = (min(limit, _MAX_STEP_LIMIT) for limit in limits)
        # PETSc requires the maximum to be strictly greater than the minimum.
        self._ts.setStepLimits(min_step, max(max_step, math.nextafter(min_step, math.inf)))
        self._is_accepted.value = 1

    def _reset_type(self, adapt_type: str) -> None:
        """Set the controller's type and clear its step history."""
        # Only a change of type clears the history, which every type but "basic" stores.
        call_petsc("TSAdaptSetType", self._adapt, "none")
        call_petsc("TSAdaptSetType", self._adapt, adapt_type)
        self._options.apply(self._ts)
        if self._disables_monitor:
            call_petsc("TSAdaptSetMonitor", self._adapt, False)  # noqa: FBT003
        if adapt_type == "dsp":
            # A TS counts as restarted until its first step, and in that state dsp clears its
            # history at every call.
            self._ts.setMaxSteps(1)
            self._ts.step()
        self._adapt_type = adapt_type

    def choose_step(
        self, step_index: int, t: float, h: float, error_ratio: float
    ) -> tuple[bool, float]:
        """Decide on a step of size `h` from time `t`.

        Args:
            step_index: The number of steps accepted so far.
            t: The time that `-ts_adapt_monitor` prints.
            h: The step size.
            error_ratio: The norm of the local error estimate divided by the tolerance. It may be
                infinite or NaN.

        Returns:
            Whether the step is accepted, and the step size to try next.
        """
        is_in_range = error_ratio < _MAX_ERROR_RATIO  # False for NaN.
        self._context.error_ratio = error_ratio if is_in_range else _MAX_ERROR_RATIO
        self._ts.setTime(t)
        self._ts.setStepNumber(step_index)
        self._step_size.value = h
        if error_code := self._adapt_choose():
            raise get_petsc().Error(error_code)
        return bool(self._is_accepted.value), self._next_step_size.value

    def destroy(self) -> None:
        """Destroy the TS and its TSAdapt."""
        self._ts.destroy()
