"""PETSc's Newton (SNES) and Krylov (KSP) solvers, for operators on flat arrays."""

import ctypes
import math
from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from pnode._core.layout import Array, StateLayout
from pnode._core.state_vector import StateVector
from pnode._petsc.callback_errors import CallbackErrorHandler
from pnode._petsc.pc import AssembledPc
from pnode._petsc.runtime import call_petsc, create_matrix, get_petsc, get_petsc_comm
from pnode._petsc.solver_options import MONITOR_PREFIXES, SolverOptions, override_options
from pnode._petsc.vectors import make_vec_factory

# Maps this rank's entries of a vector to those of the result, or to None on failure.
type Operator = Callable[[Array], Array | None]

_WORK_VECTOR_COUNT = 6
_GMRES_RESTART = 60
_MAX_KRYLOV_ITERATIONS = 3000
_NEWTON_KSP_RTOL = 1e-4
# These values disable the absolute convergence test and the divergence test of a KSP.
_KSP_ATOL = 1e-300
_KSP_DIVTOL = 1e300
_CGS_REFINE_ALWAYS = 2  # KSP_GMRES_CGS_REFINE_ALWAYS
_PC_SIDE_DEFAULT = -1  # PC_SIDE_DEFAULT
# SNESSolve reads these options, and SNESSetFromOptions does not.
_VIEW_OPTIONS = ("snes_view", "snes_view_pre", "snes_view_solution")
# With an option that starts with one of these, GMRES is not replaced by flexible GMRES.
_KSP_TYPE_PREFIXES = ("ksp_type", "ksp_pc_side", "ksp_norm_type", "ksp_gmres_", "ksp_orthog")


class KrylovSetup(NamedTuple):
    """The preconditioner and the iteration limit of one linear solve.

    Attributes:
        pc: A PC for PETSc to apply, or None to call back for each application.
        max_iterations: The iteration limit, unless that of the KSP is lower.
        description: What the callback applies, for `-ksp_view`.
    """

    pc: AssembledPc | None
    max_iterations: float
    description: str = ""


class NonlinearSystem(Protocol):
    """A system F(k) = 0, with its preconditioner and its convergence test."""

    @property
    def needs_krylov(self) -> bool:
        """Whether the next linear solve needs GMRES, rather than one call of `precondition`."""

    def compute_residual(self, k: Array) -> Array | None:
        """Return F(k), or None if it cannot be evaluated."""

    def apply_jacobian(self, v: Array, *, transposed: bool) -> Array:
        """Multiply `v` by the Jacobian of F at the current iterate, or by its transpose."""

    def prepare_linear_solve(self, rtol: float) -> KrylovSetup:
        """Update the preconditioner for a linear solve at the current iterate."""

    def record_linear_solve(self, iteration_count: int, *, is_converged: bool) -> None:
        """Receive the result of that solve."""

    def precondition(self, v: Array) -> Array | None:
        """Apply an approximate inverse of the Jacobian to `v`, or return None on failure."""

    def accept_correction(self, k: Array, correction: Array) -> bool:
        """Return whether to subtract the Newton correction from the iterate `k`."""

    def is_converged(self) -> bool:
        """Return whether the current iterate is the solution."""

    def has_diverged(self) -> bool:
        """Return whether to stop iterating without a solution."""


class SnesResult(NamedTuple):
    """The statistics of one nonlinear solve.

    Attributes:
        iterations: The number of Newton iterations.
        linear_iterations: The total number of KSP iterations.
        has_linear_solve_failed: Whether the solve stopped because a linear solve failed.
    """

    iterations: int
    linear_iterations: int
    has_linear_solve_failed: bool


class GmresResult(NamedTuple):
    """The result of one linear solve."""

    solution: Array
    iterations: int
    is_converged: bool


class _NewtonSolvers(NamedTuple):
    """The SNES and the two KSPs that it alternates between."""

    snes: Any
    direct_ksp: Any  # Applies the preconditioner once.
    krylov_ksp: Any
    jacobian: Any


class SnesSolver:
    """Solves the stage equations of an implicit method, and the linear systems of their adjoints.

    The SNES and the KSPs are created on first use.

    Attributes:
        work_vectors: Scratch vectors for the callers. This class does not use them.
        has_ksp_options: Whether the options configure the KSP, so that every linear solve must use
            it.
        needs_jacobian_products: Whether any KSP option is set. Monitors also compute Jacobian
            products.
        has_line_search: Whether the options select a line search.
    """

    def __init__(self, layout: StateLayout, options: SolverOptions) -> None:
        self._layout = layout
        self._options = options
        self._comm = get_petsc_comm(layout.communicator)
        self._error_handler = CallbackErrorHandler(layout.communicator)
        self._vecs = make_vec_factory(layout, self._error_handler)
        self._vecs.begin_pass(None)
        self._petsc_objects: list[Any] = []  # Those that `destroy` must destroy.
        self._view_database = ctypes.c_void_p()
        self._active_ksp: Any = None
        self._max_ksp_iterations = _MAX_KRYLOV_ITERATIONS  # Of the forward pass.
        self._description = ""
        # A KSP that has an assembled PC, with its own shell PC and that assembled PC.
        self._attachment: tuple[Any, Any, AssembledPc] | None = None
        self._previous_matrix: Any = None
        # The callbacks read these, which are None between solves.
        self._system: Any = None
        self._adjoint_operator: Any = None
        self._adjoint_preconditioner: Any = None

        self.work_vectors = [StateVector(layout) for _ in range(_WORK_VECTOR_COUNT)]
        ksp_options = [name for name, _ in options.snes_options if "ksp_" in name]
        self.has_ksp_options = any(not name.startswith(MONITOR_PREFIXES) for name in ksp_options)
        self.needs_jacobian_products = bool(ksp_options)
        self._selects_ksp_type = not any(
            name.startswith(_KSP_TYPE_PREFIXES) for name in ksp_options
        )
        self._line_search_type = dict(options.snes_options).get("snes_linesearch_type") or "none"
        self.has_line_search = self._line_search_type not in ("none", "basic")
        self._solution_vec = self._register_object(self._vecs.create_vec())
        self._rhs_vec = self._register_object(self._vecs.create_vec())

    def solve(
        self,
        system: NonlinearSystem,
        guess: Array,
        max_iterations: int,
        *,
        damped: bool,
    ) -> SnesResult:
        """Run Newton's method until `system` reports convergence or divergence.

        Args:
            system: The equations. It records the iterates, so the solution is not returned.
            guess: The initial iterate.
            max_iterations: The iteration limit, unless `-snes_max_it` overrides it.
            damped: Whether to use a backtracking line search.
        """
        snes = self._newton_solvers.snes
        snes.setTolerances(max_it=self._options.max_iterations or max_iterations)
        if damped:
            snes.getLineSearch().setType("bt")
        self._vecs.write_array(self._solution_vec, guess)
        self._system = system
        try:
            self._error_handler.run(snes.solve, None, self._solution_vec)
        finally:
            self._system = None
            self._restore_jacobian()
            self._previous_matrix = None
            if damped:
                snes.getLineSearch().setType(self._line_search_type)
        reasons = get_petsc().SNES.ConvergedReason
        linear_failure = snes.getConvergedReason() == reasons.DIVERGED_LINEAR_SOLVE
        if linear_failure:
            system.record_linear_solve(self._active_ksp.getIterationNumber(), is_converged=False)
        return SnesResult(
            snes.getIterationNumber(), snes.getLinearSolveIterations(), linear_failure
        )

    def solve_gmres(
        self,
        b: Array,
        apply_operator: Operator,
        precondition: Operator,
        setup: KrylovSetup,
        tolerance: float,
    ) -> GmresResult:
        """Solve a linear system A x = b of the adjoint with flexible GMRES.

        Args:
            b: The right-hand side, which must not be zero on all ranks.
            apply_operator: Multiplies a vector by A.
            precondition: Applies an approximate inverse of A, unless `setup` has a PC.
            setup: The preconditioner and the iteration limit.
            tolerance: The relative tolerance of the residual norm.
        """
        ksp, operator = self._adjoint_solver
        scale = self._layout.communicator.max_abs(b)
        max_iterations = int(min(setup.max_iterations, _MAX_KRYLOV_ITERATIONS))
        ksp.setTolerances(rtol=tolerance, max_it=max_iterations)
        self._description = setup.description
        self._vecs.write_array(self._rhs_vec, b / scale)
        self._adjoint_operator = apply_operator
        self._adjoint_preconditioner = precondition
        try:
            if setup.pc is not None:
                self._attach_pc(ksp, setup.pc)
                ksp.setOperators(operator, setup.pc.matrix)
            self._error_handler.run(ksp.solve, self._rhs_vec, self._solution_vec)
        finally:
            self._detach_pc()
            self._adjoint_operator = None
            self._adjoint_preconditioner = None
        solution = scale * self._vecs.read_array(self._solution_vec)
        return GmresResult(solution, ksp.getIterationNumber(), ksp.getConvergedReason() > 0)

    def destroy(self) -> None:
        """Destroy the PETSc objects. The solver is unusable afterward."""
        self._vecs.end_pass()
        for petsc_object in self._petsc_objects:
            petsc_object.destroy()
        call_petsc("PetscOptionsDestroy", ctypes.byref(self._view_database))
        vars(self).clear()

    @cached_property
    def _newton_solvers(self) -> _NewtonSolvers:
        jacobian = self._create_shell_matrix(
            mult=lambda v: self._system.apply_jacobian(v, transposed=False),
            multTranspose=lambda v: self._system.apply_jacobian(v, transposed=True),
        )
        snes = self._create_snes(jacobian)
        direct_ksp = self._create_ksp("preonly", lambda v: self._system.precondition(v))
        krylov_ksp = self._create_ksp("gmres", lambda v: self._system.precondition(v))
        if "ksp_type" in dict(self._options.snes_options):
            krylov_ksp.setPCSide(_PC_SIDE_DEFAULT)  # Not every type supports the right side.
        else:
            krylov_ksp.setPCSide(get_petsc().PC.Side.RIGHT)
        snes.setKSP(krylov_ksp)
        self._active_ksp = krylov_ksp
        self._apply_snes_options(snes)
        self._apply_monitor_options(direct_ksp)
        self._max_ksp_iterations = krylov_ksp.max_it
        return _NewtonSolvers(snes, direct_ksp, krylov_ksp, jacobian)

    @cached_property
    def _adjoint_solver(self) -> tuple[Any, Any]:
        """The KSP of the adjoint, and its matrix-free operator."""
        ksp = self._create_ksp("fgmres", lambda v: self._adjoint_preconditioner(v))
        self._apply_monitor_options(ksp)
        operator = self._create_shell_matrix(mult=lambda v: self._adjoint_operator(v))
        ksp.setOperators(operator)
        return ksp, operator

    def _create_snes(self, jacobian: Any) -> Any:
        """Create a SNES whose callbacks delegate to the current `NonlinearSystem`."""
        petsc = get_petsc()
        reasons = petsc.SNES.ConvergedReason
        wrap_callback = self._error_handler.wrap_callback

        def check_convergence(*_: Any) -> int:
            if self._system.is_converged():
                return int(reasons.CONVERGED_SNORM_RELATIVE)
            return int(reasons.DIVERGED_DTOL if self._system.has_diverged() else reasons.ITERATING)

        def check_correction(x: Any, correction: Any) -> bool:
            """Zero a rejected correction, and return whether it was modified."""
            iteration_count = self._active_ksp.getIterationNumber()
            self._system.record_linear_solve(iteration_count, is_converged=True)
            if self._system.accept_correction(
                self._vecs.read_array(x), self._vecs.read_array(correction)
            ):
                return False
            self._vecs.write_array(correction, 0)
            return True

        snes = self._register_object(petsc.SNES().create(self._comm))
        snes.setType("newtonls")
        snes.setFunction(
            self._wrap_operator(lambda k: self._system.compute_residual(k)),
            self._register_object(self._solution_vec.duplicate()),
        )
        # The shell needs no assembly, but this callback runs before each linear solve.
        snes.setJacobian(wrap_callback(lambda *_: self._prepare_ksp()), jacobian)
        snes.setConvergenceTest(wrap_callback(check_convergence, lambda *_: reasons.DIVERGED_DTOL))
        snes.setLineSearchPreCheck(wrap_callback(check_correction, lambda *_: False))
        snes.setTolerances(stol=0.0)
        snes.getLineSearch().setType("none")
        return snes

    def _create_ksp(self, ksp_type: str, precondition: Operator) -> Any:
        ksp = self._register_object(get_petsc().KSP().create(self._comm))
        _set_ksp_type(ksp, ksp_type)
        ksp.setTolerances(
            rtol=_NEWTON_KSP_RTOL, atol=_KSP_ATOL, divtol=_KSP_DIVTOL, max_it=_MAX_KRYLOV_ITERATIONS
        )
        ksp.getPC().setType("python")
        context = SimpleNamespace(apply=self._wrap_operator(precondition), view=self._view_shell_pc)
        ksp.getPC().setPythonContext(context)
        return ksp

    def _view_shell_pc(self, _: Any, viewer: Any) -> None:
        if viewer.getType() == "ascii":
            viewer.printfASCII(f"  Preconditioner: {self._description}\n")

    def _create_shell_matrix(self, **operators: Operator) -> Any:
        """Create a matrix-free Mat. The keywords are petsc4py's names of its operations."""
        callbacks = {name: self._wrap_operator(operator) for name, operator in operators.items()}
        matrix = self._register_object(
            create_matrix("python", *self._vecs.get_sizes(), self._layout.communicator)
        )
        matrix.setPythonContext(SimpleNamespace(**callbacks))
        return matrix.setUp()

    def _wrap_operator(self, operator: Operator) -> Callable[..., Any]:
        """Make a callback on Vecs. After a failure or an exception it writes NaN to stop PETSc."""

        def apply_operator(_: Any, v: Any, out: Any) -> None:
            result = operator(self._vecs.read_array(v))
            self._vecs.write_array(out, math.nan if result is None else result)

        return self._error_handler.wrap_callback(
            apply_operator, lambda _, v, out: out.set(math.nan)
        )

    def _register_object(self, petsc_object: Any) -> Any:
        self._petsc_objects.append(petsc_object)
        return petsc_object

    def _apply_monitor_options(self, ksp: Any) -> None:
        monitor_options = [
            (name, value)
            for name, value in self._options.snes_options
            if name.startswith(MONITOR_PREFIXES)
        ]
        with override_options(monitor_options):
            ksp.setFromOptions()

    def _apply_snes_options(self, snes: Any) -> None:
        """Configure the SNES and its KSP, and give the SNES a database with the view options."""
        options = self._options.snes_options
        setup_options = [(name, value) for name, value in options if name not in _VIEW_OPTIONS]
        with override_options(setup_options, warn_if_unused=True):
            snes.setFromOptions()
        call_petsc("PetscOptionsCreate", ctypes.byref(self._view_database))
        for name, value in options:
            if name in _VIEW_OPTIONS:
                call_petsc("PetscOptionsSetValue", self._view_database, f"-{name}", value)
        call_petsc("PetscObjectSetOptions", snes, self._view_database)

    def _prepare_ksp(self) -> None:
        """Give the SNES the KSP and the preconditioner for its next linear solve."""
        snes, direct_ksp, krylov_ksp, jacobian = self._newton_solvers
        self._restore_jacobian()
        setup = self._system.prepare_linear_solve(krylov_ksp.rtol)
        self._description = setup.description
        ksp = krylov_ksp if self.has_ksp_options or self._system.needs_krylov else direct_ksp
        if ksp is not self._active_ksp:
            snes.setKSP(ksp)
            self._active_ksp = ksp
        if ksp is direct_ksp:
            return
        ksp.max_it = int(min(setup.max_iterations, self._max_ksp_iterations))
        # Flexible GMRES allows Krylov solvers inside the PC, and saves one application of it.
        ksp_type = "gmres" if setup.pc is None else "fgmres"
        if self._selects_ksp_type and ksp.getType() != ksp_type:
            _set_ksp_type(ksp, ksp_type)
        if setup.pc is not None:
            self._attach_pc(ksp, setup.pc)
            call_petsc("SNESSetJacobian", snes, jacobian, setup.pc.matrix, None, None)

    def _restore_jacobian(self) -> None:
        """Remove an assembled PC and its matrix from the SNES."""
        if self._attachment is not None:
            # SNESComputeJacobian still has a pointer to this matrix when its callback returns.
            self._previous_matrix = self._attachment[2].matrix
            self._detach_pc()
            snes, _, _, jacobian = self._newton_solvers
            call_petsc("SNESSetJacobian", snes, jacobian, jacobian, None, None)

    def _attach_pc(self, ksp: Any, pc: AssembledPc) -> None:
        self._attachment = ksp, ksp.getPC(), pc
        ksp.setPC(pc.pc)

    def _detach_pc(self) -> None:
        """Restore the shell PC, so that a pooled solver holds no matrix or factors."""
        if self._attachment is not None:
            ksp, shell_pc, pc = self._attachment
            self._attachment = None
            ksp.setPC(shell_pc)
            pc.pc.setOperators(pc.matrix, pc.matrix)


def _set_ksp_type(ksp: Any, ksp_type: str) -> None:
    ksp.setType(ksp_type)
    ksp.setGMRESRestart(_GMRES_RESTART)
    # With one pass of classical Gram-Schmidt, GMRES stagnates above a tight tolerance when the
    # preconditioner is nearly exact.
    call_petsc("KSPGMRESSetCGSRefinementType", ksp, ctypes.c_int(_CGS_REFINE_ALWAYS))
