"""The inverse of a sparse mass matrix, and its null space, without a dense matrix.

Let M be singular, and D a diagonal matrix whose rank is the dimension of M's null space. If M + D
is nonsingular, `(M + D)^-1 D` is a projector onto that null space: its rank is that of D, and it
maps each null vector to itself. So one sparse solver serves both cases.
"""

import ctypes
import math
import threading
from typing import Any, NamedTuple

import numpy as np

from pnode._core.array_map import ArrayMap, MatrixEntries
from pnode._core.communicator import Communicator
from pnode._core.mpi.communicator import MpiCommunicator
from pnode._core.results import SolverError
from pnode._petsc.finalization import check_not_finalized
from pnode._petsc.runtime import (
    call_petsc,
    create_matrix,
    get_int_type,
    get_petsc,
    get_petsc_comm,
    load_library,
)
from pnode._petsc.solver_options import override_options
from pnode._petsc.trajectory import has_package

# A larger matrix tries GMRES first, since the factors of a 3-D mesh grow faster than the matrix.
_MAX_LU_SIZE = 10_000
_GMRES_RTOL = 1e-14
_MAX_GMRES_ITERATIONS = 300
# Bounds on the error with which a solver recovers a random vector of magnitude 1 from its product.
_ACCURATE_ERROR = 1e-11  # No other solver is tried.
_MAX_ERROR = 1e-4  # Above this, the matrix is singular to working precision.
_NULL_PIVOT_RTOL = 1e-12
_ROUNDING_MULTIPLE = 16  # Of the machine epsilon of the entries.
_MUMPS_DETECT_NULL_PIVOTS = 24  # An index of ICNTL.
_MUMPS_NULL_PIVOT_THRESHOLD = 3  # An index of CNTL.

_GMRES_OPTIONS = {
    "ksp_type": "gmres",
    "ksp_rtol": str(_GMRES_RTOL),
    "ksp_max_it": str(_MAX_GMRES_ITERATIONS),
    "pc_type": "bjacobi",  # With ILU(0) on each rank.
}
_LU_OPTIONS = {"ksp_type": "preonly", "pc_type": "lu"}
_PIVOTING_PACKAGES = ("mumps", "superlu_dist")


class MassStructure(NamedTuple):
    """What a solve needs to know about a sparse mass matrix M.

    Attributes:
        inverse: The inverse of M + D. It is None if the zero columns span the null space.
        shift: This rank's part of the diagonal of D, or None if M is nonsingular. If `inverse` is
            None, its nonzero entries mark the zero columns.
    """

    inverse: MatrixInverse | None
    shift: np.ndarray | None


class MatrixInverse(ArrayMap):
    """Solves linear systems to working precision.

    Args:
        communicator: The ranks that share the matrix.
        ksp: The solver for the matrix after each row was divided by its scale.
        row_scales: Those scales.
    """

    name = "the solve with a sparse mass"

    def __init__(self, communicator: Communicator, ksp: Any, row_scales: np.ndarray) -> None:
        super().__init__(communicator, (len(row_scales), len(row_scales)))
        self._ksp = ksp
        self._row_scales = row_scales
        self._solution_vec, self._rhs_vec = ksp.getOperators()[0].createVecs()
        self._lock = threading.RLock()  # Concurrent solves may share one equation.

    def apply_to_vectors(self, vectors: np.ndarray, *, transposed: bool) -> np.ndarray:
        """Solve for each row of `vectors` as the right-hand side.

        Raises:
            SolverError: GMRES did not converge.
        """
        check_not_finalized()
        if self.is_disabled and self.communicator.size > 1:  # Only a preconditioner depends on it.
            return vectors / self._row_scales
        solutions = np.empty(vectors.shape)
        for index, vector in enumerate(vectors):
            solution = self.solve_scaled(
                vector if transposed else vector / self._row_scales, transposed=transposed
            )
            if solution is None:
                raise SolverError(
                    f"A solve with the sparse mass took over {_MAX_GMRES_ITERATIONS} iterations. "
                    "Write the equation as an Implicit, which does not invert the mass."
                )
            solutions[index] = solution
        return solutions / self._row_scales if transposed else solutions

    def solve_scaled(self, b: np.ndarray, *, transposed: bool = False) -> np.ndarray | None:
        """Solve one system with the scaled matrix, or return None on failure. Collective."""
        # Without normalization, the norm of a decayed cotangent would underflow in GMRES.
        scale = self.communicator.max_abs(b)
        if not 0 < scale < math.inf:
            return np.full(len(b), 0.0 if scale == 0 else math.nan)
        solve = self._ksp.solveTranspose if transposed else self._ksp.solve
        with self._lock:
            self._rhs_vec.array_w[:] = b / scale
            solve(self._rhs_vec, self._solution_vec)
            if self._ksp.getConvergedReason() < 0:
                return None
            return np.asarray(scale * self._solution_vec.array_r)


def analyze_mass(communicator: Communicator, entries: MatrixEntries, eps: float) -> MassStructure:
    """Find the inverse or the null space of a real square matrix. Collective.

    A matrix counts as singular if rounding its entries by the relative error `eps` can make it so.

    Raises:
        ValueError: The matrix is singular, and its null space could not be found.
    """
    if communicator.size > 1:  # Free the objects of earlier matrices.
        get_petsc().garbage_cleanup(get_petsc_comm(communicator))
    mass = _ScaledMass(communicator, entries, eps)
    zero_columns = mass.find_zero_columns()
    mask = mass.zero_rows | zero_columns
    inverse = mass.invert_shifted(mask)
    if inverse is None and has_package("mumps"):
        mask = mass.find_null_pivots()
        inverse = mass.invert_shifted(mask) if communicator.any(mask.any()) else None

    if inverse is None:
        # With the equations in another order than the variables, no diagonal shift is suitable.
        column_count = communicator.sum(int(zero_columns.sum()))
        if column_count and column_count == communicator.sum(int(mass.zero_rows.sum())):
            return MassStructure(None, zero_columns.astype(float))
        raise ValueError(
            "The sparse mass is singular, and its null space could not be found. Change variables "
            "or combine equations so that each constraint is a zero row, at the index of an "
            "algebraic variable."
        )
    if not communicator.any(mask.any()):
        return MassStructure(inverse, None)
    if communicator.all((mask == zero_columns).all()):
        return MassStructure(None, mask.astype(float))
    return MassStructure(inverse, mask * mass.row_scales)


class _ScaledMass:
    """A mass matrix in which the largest entry of each nonzero row has the magnitude 1.

    All methods are collective.

    Attributes:
        zero_rows: Whether each local row is zero.
        row_scales: The divisor of each local row.
    """

    def __init__(self, communicator: Communicator, entries: MatrixEntries, eps: float) -> None:
        self._communicator = communicator
        self._null_pivot_rtol = max(_NULL_PIVOT_RTOL, _ROUNDING_MULTIPLE * eps)
        self._entries = entries
        self._global_size = int(communicator.sum(entries.row_count))
        local_rows = entries.rows - entries.first_row
        self.row_scales = np.zeros(entries.row_count)
        np.maximum.at(self.row_scales, local_rows, np.abs(entries.values))
        self.zero_rows = self.row_scales == 0
        self.row_scales[self.zero_rows] = 1
        self._values = entries.values / self.row_scales[local_rows]
        self._probe = np.random.default_rng(communicator.rank).uniform(0.5, 1.5, entries.row_count)

    def _assemble_shifted(self, mask: np.ndarray) -> Any:
        """Return the Mat with `mask` added to its diagonal, all of which is then stored."""
        entries = self._entries
        index_type = get_petsc().IntType
        matrix = create_matrix("aij", entries.row_count, self._global_size, self._communicator)
        diagonal = entries.first_row + np.arange(entries.row_count)
        matrix.setPreallocationCOO(
            np.concatenate([entries.rows, diagonal]).astype(index_type),
            np.concatenate([entries.columns, diagonal]).astype(index_type),
        )
        matrix.setValuesCOO(np.concatenate([self._values, mask]))
        return matrix

    def _multiply_probe(self, matrix: Any, *, transposed: bool = False) -> np.ndarray:
        probe_vec, product_vec = matrix.createVecs()
        probe_vec.array_w[:] = self._probe
        (matrix.multTranspose if transposed else matrix.mult)(probe_vec, product_vec)
        return np.array(product_vec.array_r)

    def find_zero_columns(self) -> np.ndarray:
        """Return whether each local column is zero on all ranks."""
        matrix = self._assemble_shifted(np.zeros_like(self.zero_rows))
        product = self._multiply_probe(matrix, transposed=True)
        matrix.destroy()
        return np.asarray(product == 0)

    def invert_shifted(self, mask: np.ndarray) -> MatrixInverse | None:
        """Return the inverse of M + D, where `mask` is the diagonal of D after scaling.

        The result is None if that matrix is singular, or if `mask` has more nonzero entries than
        the null space of M has dimensions.
        """
        matrix = self._assemble_shifted(mask)
        product = self._multiply_probe(matrix)
        best_inverse = None
        min_error = _MAX_ERROR
        for options in self._list_solver_options():
            with override_options(options.items()):
                ksp = self._create_ksp(matrix)
                inverse = MatrixInverse(self._communicator, ksp, self.row_scales)
                error = self._measure_error(inverse.solve_scaled(product), slice(None))
            if error < min_error:
                best_inverse = inverse
                min_error = error
            if min_error <= _ACCURATE_ERROR:
                break
        if best_inverse is None:
            return None
        # The norm of the inverse is at least that of this solution, since the probe's is about 1.
        solution = best_inverse.solve_scaled(self._probe)
        if not self._measure_error(solution, slice(None)) * self._null_pivot_rtol < 1:
            return None
        # z = (M + D)^-1 D v is a null vector of M if and only if D z = D v.
        null_vector = best_inverse.solve_scaled(mask * self._probe)
        return best_inverse if self._measure_error(null_vector, mask) < _MAX_ERROR else None

    def _list_solver_options(self) -> list[dict[str, str]]:
        """Return the options of the solvers to try, from the cheapest to the most robust."""
        is_serial = self._communicator.size == 1
        candidates = []
        if not is_serial or self._global_size > _MAX_LU_SIZE:
            candidates.append(_GMRES_OPTIONS)
        if is_serial:
            candidates.append(_LU_OPTIONS)  # PETSc's own factorization does not pivot.
        for package in filter(has_package, _PIVOTING_PACKAGES):
            return [*candidates, _LU_OPTIONS | {"pc_factor_mat_solver_type": package}]
        return candidates

    def _create_ksp(self, matrix: Any) -> Any:
        ksp = get_petsc().KSP().create(get_petsc_comm(self._communicator))
        ksp.setOperators(matrix)
        ksp.setFromOptions()
        return ksp

    def _measure_error(self, solution: np.ndarray | None, index: np.ndarray | slice) -> float:
        """Return the largest difference between `solution` and the probe vector at `index`."""
        if solution is None:
            return math.inf
        error = self._communicator.max_abs((solution - self._probe)[index])
        return math.inf if math.isnan(error) else error

    def find_null_pivots(self) -> np.ndarray:
        """Return a mask of the local rows in which MUMPS finds a zero pivot."""
        communicator = self._communicator
        options = _LU_OPTIONS | {
            "pc_factor_mat_solver_type": "mumps",
            f"mat_mumps_icntl_{_MUMPS_DETECT_NULL_PIVOTS}": "1",
            f"mat_mumps_cntl_{_MUMPS_NULL_PIVOT_THRESHOLD}": str(self._null_pivot_rtol),
        }
        with override_options(options.items()):
            ksp = self._create_ksp(self._assemble_shifted(np.zeros_like(self.zero_rows)))
            ksp.setUp()
        count = get_int_type()()
        array = ctypes.POINTER(get_int_type())()
        factors = ksp.getPC().getFactorMatrix()
        call_petsc("MatMumpsGetNullPivots", factors, ctypes.byref(count), ctypes.byref(array))
        rows = array[: count.value]  # Only rank 0 receives them.
        _free_array(array)
        if isinstance(communicator, MpiCommunicator):
            rows = communicator.broadcast_object(rows)
        return np.isin(self._entries.first_row + np.arange(self._entries.row_count), rows)


def _free_array(array: Any) -> None:
    """Free memory from PetscMalloc. PetscFree is a macro that calls this function pointer."""
    function_type = ctypes.PYFUNCTYPE(
        ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p
    )
    address = ctypes.c_void_p.in_dll(load_library(), "PetscTrFree").value
    if array and address:
        function_type(address)(array, 0, b"find_null_pivots", b"pnode")
