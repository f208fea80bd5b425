"""Extraction of PETSc's ARKIMEX and DIRK tableaus.

PETSc has no function that returns these coefficients. This module takes one step of size 1 from
y = 0, on an equation whose every stage slope is a different unit vector. Each stage value is then
a row of the matrices A, and the solution is the weights b.
"""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pnode._methods.dirk import Dirk
from pnode._methods.tableau import ButcherTableau
from pnode._petsc.runtime import call_petsc, create_matrix, get_int_type, get_petsc
from pnode._petsc.solver_options import override_options

# Implicit slopes are the first _MAX_STAGES unit vectors, and explicit slopes are the others.
_MAX_STAGES = 32
_ZERO_TOLERANCE = 1e-13  # Smaller coefficients are rounding errors of the stage solves.
_EMBEDDED_TOLERANCE = 1e-12  # Embedded weights this close to b give no error estimate.


class _Coefficients(NamedTuple):
    """The results of the step. The last dimension of each array has `2 * _MAX_STAGES` entries."""

    order: int
    a: np.ndarray
    b: np.ndarray
    embedded: np.ndarray | None

    def make_tableau(self, name: str, first_column: int) -> ButcherTableau:
        """Make the tableau whose coefficients start at `first_column`."""
        columns = slice(first_column, first_column + len(self.a))
        embedded = None if self.embedded is None else self.embedded[columns]
        return ButcherTableau(name, self.order, self.a[:, columns], self.b[columns], embedded)


def list_dirk_names(ts_type: str) -> list[str]:
    """Return the names of PETSc's tableaus for the type "arkimex" or "dirk"."""
    ts_class = get_petsc().TS
    names = ts_class.ARKIMEXType if ts_type == "arkimex" else ts_class.DIRKType
    return sorted(value for key, value in vars(names).items() if not key.startswith("_"))


@cache
def read_dirk(ts_type: str, name: str) -> Dirk:
    """Return PETSc's method `name` of the type "arkimex" or "dirk"."""
    with override_options([]):
        coefficients = _measure_coefficients(ts_type, name)
    tableau_name = f"{ts_type} {name}"
    implicit_tableau = coefficients.make_tableau(tableau_name, 0)
    if ts_type != "arkimex":
        return Dirk(implicit_tableau, None)
    return Dirk(implicit_tableau, coefficients.make_tableau(tableau_name, _MAX_STAGES))


def _measure_coefficients(ts_type: str, name: str) -> _Coefficients:
    """Take one step whose slopes are unit vectors."""
    petsc = get_petsc()
    unit_vectors = np.eye(2 * _MAX_STAGES)
    stage_index = -1

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_double)
    def begin_stage(*_: Any) -> int:
        nonlocal stage_index
        stage_index += 1
        return 0

    def compute_residual(ts: Any, t: float, y: Any, slope: Any, out: Any) -> None:
        # An explicit first stage is evaluated before the first call of begin_stage.
        out.array = slope.array_r - unit_vectors[max(stage_index, 0)]

    def compute_jacobian(
        ts: Any, t: float, y: Any, slope: Any, shift: float, matrix: Any, _: Any
    ) -> None:
        matrix.zeroEntries()
        matrix.shift(shift)

    def compute_explicit_slope(ts: Any, t: float, y: Any, out: Any) -> None:
        out.array = unit_vectors[_MAX_STAGES + stage_index]

    ts = petsc.TS().create(petsc.COMM_SELF)
    ts.setType(ts_type)
    if ts_type == "arkimex":
        ts.setARKIMEXType(name)
    else:
        ts.setDIRKType(name)
    jacobian = create_matrix("dense", len(unit_vectors), len(unit_vectors))
    jacobian.setPreallocationDense(unit_vectors.copy())
    solution, work_vec = jacobian.createVecs()
    ts.setIFunction(compute_residual)
    ts.setIJacobian(compute_jacobian, jacobian)
    if ts_type == "arkimex":
        ts.setRHSFunction(compute_explicit_slope)
    ts.getSNES().setType("ksponly")
    ts.getSNES().getKSP().setType("preonly")
    ts.getSNES().getKSP().getPC().setType("lu")
    call_petsc("TSSetPreStage", ts, begin_stage)
    ts.setSolution(solution)
    ts.setTimeStep(1.0)
    ts.setMaxSteps(1)
    ts.setExactFinalTime(petsc.TS.ExactFinalTime.STEPOVER)
    adapt = ctypes.c_void_p()
    call_petsc("TSGetAdapt", ts, ctypes.byref(adapt))
    call_petsc("TSAdaptSetType", adapt, "none")
    ts.step()
    coefficients = _read_coefficients(ts, adapt, solution, work_vec)
    ts.destroy()
    return coefficients


def _read_coefficients(
    ts: Any, adapt: ctypes.c_void_p, solution: Any, work_vec: Any
) -> _Coefficients:
    """Read the order, the stage values and both solutions from a TS that has taken its step."""
    orders = ctypes.POINTER(get_int_type())()
    call_petsc("TSAdaptCandidatesGet", adapt, None, ctypes.byref(orders), None, None, None)
    order = orders[0]

    stage_count = get_int_type()()
    stage_vecs = ctypes.POINTER(ctypes.c_void_p)()
    call_petsc("TSGetStages", ts, ctypes.byref(stage_count), ctypes.byref(stage_vecs))
    stage_values = []
    for stage_index in range(stage_count.value):
        call_petsc("VecCopy", ctypes.c_void_p(stage_vecs[stage_index]), work_vec)
        stage_values.append(work_vec.array_r.copy())

    has_embedded = ctypes.c_int()
    call_petsc("TSEvaluateStep", ts, order - 1, work_vec, ctypes.byref(has_embedded))
    rows = np.array([*stage_values, solution.array_r, work_vec.array_r])
    rows[np.abs(rows) < _ZERO_TOLERANCE] = 0
    b, embedded = rows[-2:]
    if not has_embedded.value or np.allclose(embedded, b, rtol=0, atol=_EMBEDDED_TOLERANCE):
        embedded = None
    return _Coefficients(order, rows[:-2], b, embedded)
