"""The gradients, the order and the accuracy of each implicit method on each kind of equation."""

import functools
import math
from typing import NamedTuple

import numpy as np
import pytest
import torch
from implicit_reference import (
    assert_matches_finite_differences,
    compute_constraint,
    compute_dae_rhs,
    compute_slope,
    make_inputs,
    solve_equation,
)
from reference import assert_same, compute_loss
from scipy.integrate import solve_ivp
from scipy.optimize import newton

import pnode
from pnode._petsc.runtime import get_petsc


class Method(NamedTuple):
    options: dict
    order: int


def make_petsc_method(petsc_options, order):
    return Method({"petsc_options": petsc_options}, order)


NAMED_ORDERS = {
    "beuler": 1,
    "implicit_euler": 1,
    "cn": 2,
    "trapezoid": 2,
    "theta": 2,
    "implicit_midpoint": 2,
    "sdirk2": 2,
    "trbdf2": 2,
    "stiff": 4,
    "imex": 3,
    "imex2": 2,
    "imex3": 3,
    "imex4": 4,
    "imex5": 5,
    "rk4": 4,
    "dopri5": 5,
}
ARKIMEX_ORDERS = {
    "1bee": 1,
    "a2": 2,
    "l2": 2,
    "ars122": 2,
    "2c": 2,
    "2d": 2,
    "prssp2": 2,
    "ars443": 3,
}
DIRK_ORDERS = {
    "s212": 2,
    "es122sal": 1,
    "es213sal": 2,
    "es324sal": 3,
    "es325sal": 3,
    "657a": 6,
    "658a": 6,
    "s659a": 6,
    "7510sal": 7,
    "759a": 7,
    "8614a": 8,
    "8616sal": 8,
    "es8516sal": 8,
}
METHODS = {
    **{name: Method({"method": name}, order) for name, order in NAMED_ORDERS.items()},
    **{
        f"arkimex-{name}": make_petsc_method(f"-ts_type arkimex -ts_arkimex_type {name}", order)
        for name, order in ARKIMEX_ORDERS.items()
    },
    **{
        f"dirk-{name}": make_petsc_method(f"-ts_type dirk -ts_dirk_type {name}", order)
        for name, order in DIRK_ORDERS.items()
    },
    "arkimex-bpr3": make_petsc_method(
        "-ts_type arkimex -ts_arkimex_fully_implicit -ts_arkimex_type bpr3", 3
    ),
    "theta-0.7": make_petsc_method("-ts_type theta -ts_theta_theta 0.7", 1),
    "theta-0.7-endpoint": make_petsc_method(
        "-ts_type theta -ts_theta_theta 0.7 -ts_theta_endpoint", 1
    ),
}


def expand_cases(kinds_by_method, fast_methods):
    """Return the `(method, kind)` cases, marked as slow unless the method is in `fast_methods`."""
    return [
        pytest.param(method, kind, marks=() if method in fast_methods else pytest.mark.slow)
        for method, kinds in kinds_by_method.items()
        for kind in kinds
    ]


# PETSc's additional tableaus run the same code as the named methods, so each takes one equation.
GRADIENT_CASES = {
    "beuler": ["ode", "singular", "residual"],
    "cn": ["imex", "mass", "singular-residual", "dae"],
    "theta": ["diagonal", "singular-diagonal"],
    "sdirk2": ["mass", "dae"],
    "trbdf2": ["ode", "singular"],
    "stiff": ["ode", "singular-diagonal", "residual", "dae"],
    "imex": ["imex", "singular-residual"],
    "imex2": ["imex", "residual"],
    "imex4": ["imex", "diagonal"],
    "imex5": ["imex", "singular"],
    "rk4": ["imex", "mass"],
    "dopri5": ["ode", "diagonal"],
    "theta-0.7": ["dae"],
    "theta-0.7-endpoint": ["singular"],
    "arkimex-bpr3": ["imex"],
    "arkimex-1bee": ["imex"],
    "arkimex-a2": ["dae"],
    "arkimex-l2": ["imex"],
    "arkimex-ars122": ["singular-diagonal"],
    "arkimex-2c": ["mass"],
    "arkimex-2d": ["residual"],
    "arkimex-prssp2": ["imex"],
    "arkimex-ars443": ["singular-residual"],
    "dirk-s212": ["singular"],
    "dirk-es122sal": ["dae"],
    "dirk-es213sal": ["residual"],
    "dirk-es324sal": ["singular-residual"],
    "dirk-es325sal": ["singular-diagonal"],
    "dirk-657a": ["dae"],
    "dirk-658a": ["mass"],
    "dirk-s659a": ["diagonal"],
    "dirk-7510sal": ["imex"],
    "dirk-759a": ["ode"],
    "dirk-8614a": ["ode"],
    "dirk-8616sal": ["diagonal"],
    "dirk-es8516sal": ["ode"],
}


@pytest.mark.parametrize(("method", "kind"), expand_cases(GRADIENT_CASES, ["beuler", "cn", "imex"]))
def test_gradients_match_finite_differences(method, kind):
    def loss_fn(*inputs):
        ys, _ = solve_equation(kind, *inputs, step_size=0.3, **METHODS[method].options)
        return compute_loss(ys)

    assert_matches_finite_differences(loss_fn, make_inputs())


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        ("rk4", "singular-diagonal"),
        ("dopri5", "singular"),
        ("rk4", "residual"),
        ("dopri5", "singular-residual"),
        ("rk4", "dae"),
    ],
)
def test_explicit_method_rejects_implicit_equation(method, kind):
    with pytest.raises(ValueError, match='method="stiff"'):
        solve_equation(kind, *make_inputs(), method=method, step_size=0.3)


@pytest.mark.parametrize(
    ("method", "kind"),
    expand_cases(
        {
            "cn": ["ode", "singular", "residual", "dae"],
            "stiff": ["imex", "diagonal", "mass", "singular-diagonal", "singular-residual"],
        },
        fast_methods=["cn"],
    ),
)
def test_gradients_match_finite_differences_on_decreasing_grid(method, kind):
    def loss_fn(y0, t, p, m):
        ys, _ = solve_equation(kind, y0, t.flip(0), p, m, method=method, grid=t.flip(0))
        return compute_loss(ys)

    assert_matches_finite_differences(loss_fn, make_inputs())


@functools.cache
@torch.no_grad()
def get_reference_solution(kind):
    ys, _ = solve_equation(kind, *make_inputs(), method="imex5", rtol=1e-13, atol=1e-13)
    return ys


ORDER_CASES = {
    "beuler": ["imex", "dae"],
    "implicit_euler": ["residual"],
    "cn": ["mass", "singular"],
    "trapezoid": ["dae"],
    "theta": ["singular"],
    "implicit_midpoint": ["residual"],
    "sdirk2": ["dae"],
    "trbdf2": ["singular"],
    "stiff": ["imex", "mass", "residual", "singular", "dae"],
    "imex": ["imex", "dae"],
    "imex2": ["imex"],
    "imex3": ["singular"],
    "imex4": ["imex"],
    "imex5": ["imex", "residual"],
    "theta-0.7": ["dae"],
    "theta-0.7-endpoint": ["singular"],
    "arkimex-bpr3": ["residual"],
    "arkimex-1bee": ["imex"],
    "arkimex-a2": ["imex"],
    "arkimex-l2": ["imex"],
    "arkimex-ars122": ["imex"],
    "arkimex-2c": ["imex"],
    "arkimex-2d": ["imex"],
    "arkimex-prssp2": ["imex"],
    "arkimex-ars443": ["imex"],
    "dirk-s212": ["residual"],
    "dirk-es122sal": ["mass"],
    "dirk-es213sal": ["singular"],
    "dirk-es324sal": ["residual"],
    "dirk-es325sal": ["dae"],
    "dirk-657a": ["singular"],
    "dirk-658a": ["residual"],
    "dirk-s659a": ["dae"],
    "dirk-7510sal": ["imex"],
    "dirk-759a": ["residual"],
    "dirk-8614a": ["mass"],
    "dirk-8616sal": ["singular"],
    "dirk-es8516sal": ["residual"],
}


@pytest.mark.parametrize(("method", "kind"), expand_cases(ORDER_CASES, ["imex2", "imex4"]))
@torch.no_grad()
def test_method_converges_with_its_order(method, kind):
    options, order = METHODS[method]

    def compute_error(step_count):
        ys, _ = solve_equation(kind, *make_inputs(), step_size=0.8 / step_count, **options)
        return (ys[-1] - get_reference_solution(kind)[-1]).norm()

    if order > 5:  # These methods reach rounding error before the asymptotic regime.
        step_count = 2
        min_order = order - 1
    else:
        step_count = 8 if order > 2 else 20
        min_order = order - 0.25
    assert math.log2(compute_error(step_count) / compute_error(2 * step_count)) > min_order


@pytest.mark.slow
@torch.no_grad()
def test_reference_solutions_match_scipy():
    y0, output_times, p, m = make_inputs()
    inverse_mass = torch.linalg.inv(torch.eye(3) + 0.3 * m)

    def mass_rhs(t, y):
        slope = compute_slope(torch.tensor(t), torch.from_numpy(y).view(2, 3), p)
        return (slope @ inverse_mass.T).flatten()

    def reduced_dae_rhs(t, q):
        q = torch.from_numpy(q).view(2, 2)
        r = newton(
            lambda r: compute_constraint(t, q, torch.from_numpy(r), p).numpy(),
            np.zeros((2, 1)),
            tol=1e-13,
        )
        y = torch.cat([q, torch.from_numpy(r)], -1)
        return compute_slope(torch.tensor(t), y, p * m)[:, :2].flatten()

    def solve_with_scipy(f, y0):
        result = solve_ivp(
            f, (0.1, 0.9), y0.flatten(), "DOP853", output_times, rtol=1e-12, atol=1e-12
        )
        return torch.from_numpy(result.y.T).view(-1, *y0.shape)

    assert_same(get_reference_solution("mass"), solve_with_scipy(mass_rhs, y0))
    assert_same(
        get_reference_solution("dae")[..., :2], solve_with_scipy(reduced_dae_rhs, y0[:, :2])
    )
    assert_same(get_reference_solution("singular-residual"), get_reference_solution("singular"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ode", {"method": "stiff"}),
        ("imex", {}),
        ("imex", {"petsc_options": "-ts_type dirk"}),
        ("diagonal", {}),
        ("mass", {"petsc_options": "-ts_dirk_type 657a"}),
        ("singular-diagonal", {"petsc_options": "-ts_type dirk"}),
        ("singular", {"method": "stiff"}),
        ("residual", {}),
        ("singular-residual", {"method": "stiff"}),
        ("dae", {}),
        ("dae", {"petsc_options": "-ts_dirk_type 657a"}),
    ],
    ids=str,
)
def test_adaptive_steps_meet_tolerance_at_every_output(kind, options):
    inputs = make_inputs()
    ys, stats = solve_equation(kind, *inputs, rtol=1e-6, atol=1e-6, **options)
    assert_same(ys, get_reference_solution(kind), 1e-4)
    fixed_step_ys, _ = solve_equation(kind, *inputs, method="imex5", step_size=0.05)
    grads = torch.autograd.grad(compute_loss(ys), inputs)
    expected_grads = torch.autograd.grad(compute_loss(fixed_step_ys), inputs)
    assert_same(grads, expected_grads, 3e-3)
    assert stats.steps < 150


@pytest.mark.parametrize("method", ["beuler", "cn", "theta", "stiff"])
def test_every_output_satisfies_constraint(method):
    y0, _, p, m = make_inputs()
    t = torch.linspace(0, 1, 14)
    ys, _ = solve_equation("singular-diagonal", y0, t, p, m, method=method, step_size=0.25)
    assert_same(ys[0, :, :2], y0[:, :2], 0)
    for time, y in zip(t, ys, strict=True):
        assert compute_dae_rhs(time, y, p)[:, 2].abs().max() < 1e-10


def take_petsc_step(ts_type, tableau_name):
    """Take one step from y = 0.7 with PETSc's native implementation, and return the result."""
    petsc = get_petsc()
    ts = petsc.TS().create(petsc.COMM_SELF)
    ts.setType(ts_type)
    if ts_type == "dirk":
        ts.setDIRKType(tableau_name)
    elif ts_type == "arkimex":
        ts.setARKIMEXType(tableau_name)
        ts.setRHSFunction(lambda ts, t, y, out: out.setArray(np.sin(y.array_r + t)))
    matrix = petsc.Mat().createDense((1, 1), comm=petsc.COMM_SELF).setUp()
    y = matrix.createVecRight()
    y.set(0.7)

    def assemble_jacobian(ts, t, y, k, shift, matrix, _):
        matrix[0, 0] = shift + 3 * (1 + t) * y.array_r[0] ** 2
        matrix.assemble()

    ts.setIFunction(lambda ts, t, y, k, out: out.setArray(k.array_r + (1 + t) * y.array_r**3))
    ts.setIJacobian(assemble_jacobian, matrix)
    ts.getSNES().setTolerances(rtol=1e-14, stol=1e-14)
    ts.setTimeStep(0.25)
    ts.setMaxSteps(1)
    ts.setTolerances(1e9, 1e9)
    ts.solve(y)
    ts.destroy()
    return y[0]


@pytest.mark.parametrize(
    ("ts_type", "tableau_name"),
    [
        ("arkimex", "3"),
        ("arkimex", "l2"),
        ("arkimex", "5"),
        ("cn", None),
        ("theta", None),
        ("dirk", "s212"),
    ],
)
def test_step_matches_native_petsc_integrator(ts_type, tableau_name):
    def f(t, y):
        return -(1 + t) * y**3

    expected = take_petsc_step(ts_type, tableau_name)
    equation = pnode.IMEX(f, lambda t, y: torch.sin(y + t)) if ts_type == "arkimex" else f
    options = f"-ts_type {ts_type}"
    if tableau_name is not None:
        options += f" -ts_{ts_type}_type {tableau_name}"
    ys = pnode.odeint(equation, torch.tensor(0.7), [0, 0.25], step_size=0.25, petsc_options=options)
    assert ys[1].item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("petsc_options", "message"),
    [
        ("-ts_type bdf", "arkimex"),
        ("-ts_type rosw", "arkimex"),
        ("-ts_arkimex_type 6", "valid ones"),
        ("-ts_arkimex_type bpr3", "ars443"),
        ("-ts_dirk_type es648sa", "s659a"),
        ("-ts_dirk_type es7510sa", "s659a"),
        ("-ts_dirk_type s7511sal", "s659a"),
        ("-ts_theta_theta 0", r"\(0, 1\]"),
        ("-ts_type cn -ts_adapt_type basic", "arkimex"),
        ("-snes_type ngmres", "newtonls"),
        ("-snes_grid_sequence 2", "valid ones"),
        ("-ksp_type nonsense", "PETSc rejected"),
        ("-pc_type nonsense", "PETSc rejected"),
    ],
)
def test_unsupported_option_raises_and_next_solve_succeeds(petsc_options, message):
    with pytest.raises(ValueError, match=message):
        solve_equation("imex", *make_inputs(), petsc_options=petsc_options)
    _, stats = solve_equation("imex", *make_inputs())
    assert stats.newton_iterations > 0
