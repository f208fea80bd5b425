"""Conversion of an equation to the functions that the stages of a method evaluate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.types import Leaves, StateFunction
from pnode._equations.mass import Mass, make_dense_mass
from pnode._equations.matrix_operator import MatrixOperator
from pnode._equations.sparse_mass import make_operator_mass, make_sparse_tensor_mass
from pnode._equations.types import DAE, IMEX, ODE, Implicit
from pnode._implicit.projection import Projector, find_residual_projectors, project_algebraic
from pnode._methods.tableau import ButcherTableau, StageKind
from pnode._rhs.captures.replay import collect_captures
from pnode._rhs.captures.side_effects import SideEffectState
from pnode._rhs.functions import CallSignature, StageFunction

# Maps the layout, the time, the leaves of y and those of its slope to the leaves of a residual.
type _Residual = Callable[[StateLayout, Tensor, Leaves, Leaves], Leaves]


@dataclass(frozen=True)
class System:
    """An equation as one function for each `StageKind`.

    Attributes:
        callback_owner: The user's object, whose step callbacks the solve calls if it has any.
        slope: Gives the slope at a known state. It is a residual if the equation has no formula
            for its slope, as with algebraic variables.
        stage: The function in the equation of an implicit stage.
        explicit_term: The nonstiff term of an `IMEX` equation, if the method treats it separately.
        algebraic_projectors: For each leaf, the projector onto its algebraic variables. It is
            `None` if the equation has no algebraic variables.
        has_probed_projectors: Whether the projectors were computed from the Jacobian at `t[0]`, so
            that they may be invalid at a later time.
        has_singular_mass: Whether the projectors depend on the values of the user's tensors, and
            not only on the structure of the state.
    """

    callback_owner: Any
    slope: StageFunction
    stage: StageFunction
    explicit_term: StageFunction | None = None
    algebraic_projectors: Sequence[Projector] | None = None
    has_probed_projectors: bool = False
    has_singular_mass: bool = False

    def get_function(self, stage_kind: StageKind) -> StageFunction:
        """Return the function that a stage of this kind evaluates."""
        function = (self.slope, self.stage, self.explicit_term)[stage_kind]
        assert function is not None
        return function

    def get_example_calls(self, y: Leaves) -> list[tuple[StageFunction, Leaves]]:
        """Return functions that together call all of the user's, each with arguments at `y`."""
        calls = []
        for function in filter(None, (self.stage, self.explicit_term)):
            is_residual = function.signature is CallSignature.RESIDUAL
            slope = [torch.zeros_like(leaf) for leaf in y] if is_residual else []
            inputs = [] if function.extra_argument is None else function.extra_argument.read()
            calls.append((function, y + slope + inputs))
        return calls


def has_mass(equation: object) -> bool:
    """Return whether `equation` has a mass matrix."""
    return isinstance(equation, ODE | IMEX) and equation.mass is not None


def get_default_method(equation: StateFunction) -> str:
    """Return the name of the method for `method=None`."""
    if isinstance(equation, IMEX):
        return "imex4"
    if has_mass(equation) or isinstance(equation, Implicit | DAE):
        return "stiff"
    return "dopri5"


def make_system(
    equation: StateFunction, layout: StateLayout, y0: Leaves, t0: float, tableau: ButcherTableau
) -> System:
    """Build the `System` of an equation without delays.

    Raises:
        TypeError: The structure of `y0` does not suit the equation.
        ValueError: The mass is invalid, or the method is explicit and the equation is not.
    """
    if isinstance(equation, DAE):
        system = _make_dae_system(equation, layout, y0)
    elif isinstance(equation, Implicit):
        system = _make_implicit_system(equation, layout, y0, t0)
    elif isinstance(equation, ODE | IMEX) and equation.mass is not None:
        system = _make_mass_system(equation, layout, tableau)
    elif isinstance(equation, IMEX):
        if StageKind.EXPLICIT_TERM in tableau.stage_kinds:
            return _make_split_system(equation)
        function = _make_sum_of_terms(equation)
        return System(equation, function, function)
    else:
        f = equation.f if isinstance(equation, ODE) else equation
        return System(f, StageFunction(f), StageFunction(f))

    if system.slope.signature is CallSignature.RESIDUAL and not tableau.is_implicit:
        cause = "algebraic variables" if system.algebraic_projectors else "no formula for its slope"
        raise ValueError(
            f"This equation has {cause}, so an explicit method cannot solve it. Use an implicit "
            'method, such as method="stiff".'
        )
    return system


def _make_split_system(equation: IMEX) -> System:
    """Build the system for an IMEX method, which evaluates the two terms in separate stages."""
    implicit_term = StageFunction(equation.implicit)
    return System(equation, implicit_term, implicit_term, StageFunction(equation.explicit))


def _make_sum_of_terms(equation: IMEX) -> StageFunction:
    """Return the right-hand side for a method that does not separate the two terms."""

    def add_terms(layout: StateLayout, t: Tensor, y: Leaves) -> Leaves:
        # The first term receives a copy, because it may modify its argument in place.
        implicit_term = layout.validate_rhs_output(
            equation.implicit(t, layout.unflatten([leaf.clone() for leaf in y]))
        )
        explicit_term = layout.validate_rhs_output(equation.explicit(t, layout.unflatten(y)))
        return list(map(torch.add, implicit_term, explicit_term, strict=True))

    terms = (equation.implicit, equation.explicit)
    return StageFunction(add_terms, CallSignature.SLOPE, user_functions=terms)


def _make_residual_system(
    owner: Any,
    residual: _Residual,
    user_functions: tuple[object, ...],
    projectors: Sequence[Projector],
    layout: StateLayout,
) -> System:
    """Build the system of `residual(t, y, y') = 0`.

    The residual does not determine the slopes of algebraic variables. So in the equation for the
    slope at a known y, the algebraic components of the unknown are corrections of y instead.
    """
    projectors = tuple(projectors)
    stage = StageFunction(residual, CallSignature.RESIDUAL, user_functions=user_functions)
    if layout.communicator.all(all(projector is False for projector in projectors)):
        # Functions are identified by `id(call)`. The slope needs a callable of its own, because
        # its Jacobian and preconditioner differ from those of a stage.
        slope = stage._replace(call=lambda *arguments: residual(*arguments))
        return System(owner, slope, stage)

    def compute_slope_residual(
        layout: StateLayout, t: Tensor, y: Leaves, unknown: Leaves
    ) -> Leaves:
        correction = project_algebraic(projectors, unknown)
        corrected_y = list(map(torch.add, y, correction, strict=True))
        k = list(map(torch.sub, unknown, correction, strict=True))
        return residual(layout, t, corrected_y, k)

    slope = stage._replace(call=compute_slope_residual)
    return System(owner, slope, stage, algebraic_projectors=projectors)


def _make_mass_system(equation: ODE | IMEX, layout: StateLayout, tableau: ButcherTableau) -> System:
    """Build the system of an equation with a mass matrix, where y is one tensor."""
    apply_mass, apply_inverse, projector = _make_mass(
        equation, layout, is_implicit=tableau.is_implicit
    )
    is_singular = layout.communicator.any(projector is not False)
    is_split = StageKind.EXPLICIT_TERM in tableau.stage_kinds
    if isinstance(equation, ODE):
        owner = equation.f
        rhs = StageFunction(equation.f)
    else:
        owner = equation
        # A singular mass does not determine a slope for the explicit term alone.
        has_separate_terms = is_split and not is_singular
        rhs = (
            StageFunction(equation.implicit) if has_separate_terms else _make_sum_of_terms(equation)
        )

    def compute_residual(layout: StateLayout, t: Tensor, y: Leaves, k: Leaves) -> Leaves:
        return [apply_mass(k[0]) - rhs.call_on_leaves(layout, t, y)[0]]

    def list_user_functions(term: StageFunction) -> tuple[object, ...]:
        # The operations of a sparse mass call PETSc, so only a dense one is traced by default.
        mass = equation.mass
        is_dense = isinstance(mass, Tensor) and mass.layout == torch.strided
        return (*(term.user_functions or (term.call,)), mass) if is_dense else ()

    def make_slope_function(term: StageFunction) -> StageFunction:
        assert apply_inverse is not None

        def compute_slope(layout: StateLayout, t: Tensor, y: Leaves) -> Leaves:
            return [apply_inverse(term.call_on_leaves(layout, t, y)[0])]

        functions = list_user_functions(term)
        return StageFunction(compute_slope, CallSignature.SLOPE, user_functions=functions)

    user_functions = list_user_functions(rhs)
    if is_singular:
        system = _make_residual_system(owner, compute_residual, user_functions, [projector], layout)
        zero_term = None
        if is_split:
            zero_term = system.stage._replace(
                call=_compute_zero_slope, signature=CallSignature.SLOPE
            )
        return replace(system, explicit_term=zero_term, has_singular_mass=True)

    explicit_term = None
    if is_split and isinstance(equation, IMEX):
        explicit_term = make_slope_function(StageFunction(equation.explicit))
    stage = StageFunction(compute_residual, CallSignature.RESIDUAL, user_functions=user_functions)
    return System(owner, make_slope_function(rhs), stage, explicit_term)


def _make_mass(equation: ODE | IMEX, layout: StateLayout, *, is_implicit: bool) -> Mass:
    mass = equation.mass
    assert mass is not None
    if layout.tree is not None:
        raise TypeError("With a mass, y0 must be one tensor. For a nested state, use Implicit.")
    if isinstance(mass, MatrixOperator):
        return make_operator_mass(mass, layout)
    if mass.layout != torch.strided:
        return make_sparse_tensor_mass(mass, equation, layout)
    return make_dense_mass(mass, layout, is_implicit=is_implicit)


def _compute_zero_slope(layout: StateLayout, t: Tensor, y: Leaves) -> Leaves:
    return [0 * leaf for leaf in y]


def _make_dae_system(equation: DAE, layout: StateLayout, y0: Leaves) -> System:
    """Build the system of a `DAE`, whose leaves are those of q followed by those of r."""
    state = layout.unflatten(y0)
    if not isinstance(state, tuple | list) or len(state) != 2:
        raise TypeError(
            "A DAE's y0 must be the pair (q0, r0), where r0 is an initial guess for the algebraic "
            "variable."
        )
    _, q_leaves = StateLayout.from_state(state[0])
    q_leaf_count = len(q_leaves)

    def compute_residual(layout: StateLayout, t: Tensor, y: Leaves, k: Leaves) -> Leaves:
        # g receives a copy, because it may modify its arguments in place.
        slope = equation.g(t, *layout.unflatten([leaf.clone() for leaf in y]))
        constraint = equation.h(t, *layout.unflatten(y))
        try:
            values = layout.validate_rhs_output((slope, constraint))
        except (TypeError, ValueError) as error:
            error.add_note("In a DAE, g's result is shaped like q, and h's like r.")
            raise
        return [
            k[index] - value if index < q_leaf_count else -value
            for index, value in enumerate(values)
        ]

    projectors = [index >= q_leaf_count for index in range(len(y0))]
    user_functions = (equation.g, equation.h)
    return _make_residual_system(equation, compute_residual, user_functions, projectors, layout)


def _make_implicit_system(equation: Implicit, layout: StateLayout, y0: Leaves, t0: float) -> System:
    """Build the system of an `Implicit` equation, and find its algebraic variables at `t0`."""

    def compute_residual(layout: StateLayout, t: Tensor, y: Leaves, k: Leaves) -> Leaves:
        return layout.validate_rhs_output(
            equation.residual(t, layout.unflatten(y), layout.unflatten(k))
        )

    def compute_initial_residual(k: Leaves) -> Leaves:
        time = layout.make_time_tensor(t0)
        return compute_residual(layout, time, [leaf.clone() for leaf in y0], k)

    with SideEffectState.from_captures(collect_captures(equation.residual), layout).probe_context():
        projectors = find_residual_projectors(
            compute_initial_residual, y0, layout.eps, layout.communicator
        )
    residual = equation.residual
    system = _make_residual_system(residual, compute_residual, (residual,), projectors, layout)
    is_singular = system.algebraic_projectors is not None
    return replace(system, has_probed_projectors=is_singular, has_singular_mass=is_singular)
