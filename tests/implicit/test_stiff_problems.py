"""Standard stiff problems with default settings, and the errors of solves that fail."""

import functools
import math

import pytest
import torch
from implicit_reference import assert_matches_finite_differences
from reference import assert_same, compute_loss
from scipy.integrate import solve_ivp

import pnode

ROBERTSON_RATES = [0.04, 3e7, 1e4]


def make_robertson_rhs(rates):
    def f(t, y):
        a, b, c = y.unbind(-1)
        r1 = rates[0] * a
        r2 = rates[1] * b * b
        r3 = rates[2] * b * c
        return torch.stack([r3 - r1, r1 - r2 - r3, r2], -1)

    return f


def make_robertson_dae(rates):
    """Replace the third equation with the conservation of mass."""
    f = make_robertson_rhs(rates)
    return pnode.ODE(lambda t, y: torch.cat([f(t, y)[:2], y.sum(0, keepdim=True) - 1]), [1, 1, 0])


def make_robertson_residual(rates):
    f = make_robertson_rhs(rates)
    return pnode.Implicit(lambda t, y, slope: slope - f(t, y))


ROBERTSON_FORMS = {
    "ode": make_robertson_rhs,
    "mass": make_robertson_dae,
    "residual": make_robertson_residual,
}


def solve_with_radau(f, y0, t):
    def numpy_rhs(t, y):
        return f(t, torch.from_numpy(y)).numpy()

    result = solve_ivp(numpy_rhs, (t[0], t[-1]), y0, "Radau", t, rtol=1e-10, atol=1e-14)
    return torch.from_numpy(result.y.T)


@functools.cache
def get_robertson_reference(times):
    return solve_with_radau(make_robertson_rhs(ROBERTSON_RATES), [1, 0, 0], times)


@pytest.mark.slow
@pytest.mark.parametrize("form", ROBERTSON_FORMS)
def test_robertson_matches_radau(form):
    t = torch.cat([torch.zeros(1), torch.logspace(-4, 5, 28)])
    y0 = torch.tensor([1.0, 0, 0])
    solution = pnode.solve(ROBERTSON_FORMS[form](ROBERTSON_RATES), y0, t, method="stiff")
    expected = get_robertson_reference(tuple(t.tolist()))
    torch.testing.assert_close(solution.ys[:, :2], expected[:, :2], rtol=1e-5, atol=1e-8)
    assert_same(solution.ys.sum(1), expected.sum(1))
    assert solution.stats.steps < 120


def compute_robertson_gradient(form, dtype, end_time=1e5, **options):
    """Return the gradient of log y[0] at `end_time` with respect to the logarithms of the rates."""
    log_rates = torch.tensor(ROBERTSON_RATES, dtype=dtype).log().requires_grad_()
    y0 = torch.tensor([1, 0, 0], dtype=dtype)
    equation = ROBERTSON_FORMS[form](log_rates.exp())
    ys = pnode.odeint(equation, y0, [0, end_time], method="stiff", **options)
    return torch.autograd.grad(ys[1, 0].log(), log_rates)[0].double()


@functools.cache
def get_robertson_finite_differences():
    def compute_log_concentration(rate_index, log_change):
        rates = list(ROBERTSON_RATES)
        rates[rate_index] *= math.exp(log_change)
        return solve_with_radau(make_robertson_rhs(rates), [1, 0, 0], [0, 1e5])[1, 0].log()

    differences = [
        compute_log_concentration(index, 1e-3) - compute_log_concentration(index, -1e-3)
        for index in range(3)
    ]
    return torch.stack(differences) / 2e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "linear_solver", "dtype"),
    [
        ("ode", "auto", torch.float64),
        ("ode", "auto", torch.float32),
        ("mass", "auto", torch.float32),
        ("residual", "auto", torch.float64),
        ("ode", "gmres", torch.float32),
        ("mass", "gmres", torch.float64),
        ("residual", "gmres", torch.float32),
    ],
    ids=str,
)
def test_robertson_gradient_matches_finite_differences(form, linear_solver, dtype):
    tolerance = 1e-5 if dtype == torch.float64 else 1e-3
    gradient = compute_robertson_gradient(form, dtype, linear_solver=linear_solver)
    assert_same(gradient, get_robertson_finite_differences(), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("first_step", [None, 1e-5, 2e-5, 3e-5])
def test_float32_gmres_conserves_mass_when_jacobian_products_are_inexact(first_step):
    y0 = torch.tensor([1, 0, 0], dtype=torch.float32)
    options = {"method": "stiff", "linear_solver": "gmres", "first_step": first_step}
    ys = pnode.odeint(make_robertson_rhs(ROBERTSON_RATES), y0, [0, 1e5], **options)
    assert ys[1].sum().item() == pytest.approx(1, abs=8e-6)


@pytest.mark.slow
def test_backward_raises_when_stiffness_exceeds_float32_precision():
    options = {"end_time": 1e11, "rtol": 1e-4, "atol": 1e-14}
    gradient = compute_robertson_gradient("ode", torch.float64, **options)
    assert_same(gradient, torch.tensor([-2.0, -1, 2]), 1e-3)
    with pytest.raises(pnode.SolverError, match="Use float64"):
        compute_robertson_gradient("ode", torch.float32, **options)


@pytest.mark.parametrize("method", ["beuler", "sdirk2", "stiff"])
def test_fixed_steps_longer_than_transient_stay_non_negative(method):
    f = make_robertson_rhs(ROBERTSON_RATES)
    ys = pnode.odeint(f, torch.tensor([1.0, 0, 0]), [0, 40], method=method, step_size=1)
    assert_same(ys, get_robertson_reference((0, 40)), 1e-2)
    assert (ys >= 0).all()


@pytest.mark.slow
def test_van_der_pol_matches_radau():
    def f(t, y):
        return torch.stack([y[1], 1000 * (1 - y[0] ** 2) * y[1] - y[0]])

    t = torch.linspace(0, 2000, 9)
    y0 = torch.tensor([2.0, 0])
    ys = pnode.odeint(f, y0, t, method="stiff")
    torch.testing.assert_close(ys, solve_with_radau(f, y0, t), rtol=1e-5, atol=1e-8)


def test_akzo_nobel_matches_published_solution():
    """The expected values are those of the Test Set for IVP Solvers."""

    def g(t, q, r):
        a, b, c, d, e = q
        r1 = 18.7 * a**4 * b.sqrt()
        r2 = 0.58 * c * d
        r3 = 0.58 * a * e / 34.4
        r4 = 0.09 * a * d**2
        r5 = 0.42 * r**2 * b.sqrt()
        inflow = 3.3 * (0.9 / 737 - b)
        return torch.stack(
            [
                -2 * r1 + r2 - r3 - r4,
                inflow - r1 / 2 - r4 - r5 / 2,
                r1 - r2 + r3,
                r3 - r2 - 2 * r4,
                r2 - r3 + r5,
            ]
        )

    equation = pnode.DAE(g, lambda t, q, r: 115.83 * q[0] * q[3] - r)
    q0 = torch.tensor([0.444, 0.00123, 0, 0.007, 0])
    qs, rs = pnode.odeint(equation, (q0, torch.zeros(())), [0, 180])
    expected = [
        0.1150794920661702,
        1.203831471567715e-3,
        0.1611562887407974,
        3.656156421249283e-4,
        1.708010885264404e-2,
        4.873531310307455e-3,
    ]
    assert rs[0].item() == pytest.approx(115.83 * 0.444 * 0.007, rel=1e-12)
    assert [*qs[1].tolist(), rs[1].item()] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("rate", [1e2, 1e5, 1e9])
def test_prothero_robinson_outputs_meet_tolerance(rate):
    def f(t, y):
        return -rate * (y - t.cos()) - t.sin()

    t = torch.linspace(0, 10, 300)
    solution = pnode.solve(f, torch.ones(()), t, method="stiff", rtol=1e-5, atol=1e-5)
    assert_same(solution.ys, t.cos(), 1e-4)
    assert solution.stats.steps < 200


@pytest.mark.parametrize("options", [{}, {"step_size": 0.02}], ids=["adaptive", "fixed"])
def test_jump_of_algebraic_variable_matches_closed_form(options):
    jump = torch.tensor(0.31, requires_grad=True)
    equation = pnode.DAE(lambda t, q, r: r - q, lambda t, q, r: r - torch.where(t < jump, 0, 1))
    y0 = (torch.zeros(1), torch.ones(1))
    qs, rs = pnode.odeint(equation, y0, [0, 0.2, 0.35, 1], jumps=jump, **options)
    assert_same(rs[:, 0], torch.tensor([0.0, 0, 1, 1]))
    assert_same(qs[-1, 0], 1 - (jump - 1).exp(), 1e-6)
    assert_same(torch.autograd.grad(qs[-1], jump)[0], -(jump - 1).exp(), 1e-6)


def test_consistent_state_at_single_time_is_differentiable():
    equation = pnode.DAE(lambda t, q, r: r, lambda t, q, r: r**3 + r - q * t)

    def loss_fn(q0, t):
        _, rs = pnode.odeint(equation, (q0, torch.zeros(2)), t)
        return compute_loss(rs)

    q0 = torch.tensor([1.0, 5], requires_grad=True)
    t = torch.tensor([2.0], requires_grad=True)
    assert_matches_finite_differences(loss_fn, [q0, t])


ONES = torch.ones(2, dtype=torch.float64)
INDEX_TWO_DAE = pnode.DAE(lambda t, q, r: r, lambda t, q, r: q - t.cos())
# The Jacobian of the constraint in r has rank 1, but only to within rounding error.
ROUNDED_INDEX_TWO_DAE = pnode.DAE(
    lambda t, q, r: r, lambda t, q, r: (r * ONES.cumsum(0)).sum() / 3 * ONES.cumsum(0).sqrt() + q
)
# Each entry holds the equation, y0, the options of `solve`, and a pattern for the message.
FAILING_SOLVES = {
    "index-two": (INDEX_TWO_DAE, (ONES, ONES), {}, "t=0.*index is above 1"),
    "index-two-rounded": (
        ROUNDED_INDEX_TWO_DAE,
        (ONES, ONES),
        {"method": "beuler"},
        "t=0.*index is above 1",
    ),
    "index-two-gmres": (
        INDEX_TWO_DAE,
        (2 * ONES, ONES),
        {"linear_solver": "gmres"},
        "No consistent.*index",
    ),
    "index-two-mass": (pnode.ODE(lambda t, y: y.flip(0), [1, 0]), ONES, {}, "index is above 1"),
    "no-initial-root": (
        pnode.DAE(lambda t, q, r: r, lambda t, q, r: r**2 + q),
        (ONES, 2 * ONES),
        {},
        "No consistent.*guess",
    ),
    "root-vanishes": (
        pnode.DAE(lambda t, q, r: -ONES, lambda t, q, r: r**2 - q),
        (ONES, ONES),
        {},
        r"t=(1|0\.9999\d*) ",
    ),
    "singular-newton-matrix": (
        lambda t, y: y,
        ONES,
        {"method": "beuler", "step_size": 1},
        "t=0 .*singular",
    ),
    "no-stage-root": (
        lambda t, y: y**2,
        ONES,
        {"method": "beuler", "step_size": 0.7},
        "Newton.*smaller steps",
    ),
    "blow-up": (lambda t, y: y**2, ONES, {"method": "stiff", "rtol": 1e-3}, r"t=(1|0\.99)"),
    "nan": (
        lambda t, y: (1 - t).sqrt() * y,
        ONES,
        {"method": "stiff"},
        r"t=(1|0\.9999\d*) .*NaN",
    ),
    "detached": (
        lambda t, y: -1e4 * y.detach(),
        ONES,
        {"method": "stiff"},
        "no autograd graph to y",
    ),
    "explicit-method": (
        lambda t, y: -1e7 * (y - t.cos()),
        ONES,
        {"max_steps": 1000},
        'try method="stiff"',
    ),
    # With the default max_steps, the solve stops once its progress extrapolates beyond the limit.
    "explicit-method-stalled": (lambda t, y: -1e7 * (y - t.cos()), ONES, {}, 'try method="stiff"'),
    "krylov-limit": (
        lambda t, y: -1e3 * (y - y.roll(1)) - y,
        torch.arange(40.0, dtype=torch.float64).sin(),
        {"method": "cn", "petsc_options": "-pc_type none -ksp_max_it 1"},
        "linear solver did not converge",
    ),
}
SLOW_FAILURES = ("root-vanishes", "blow-up", "explicit-method-stalled")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name in SLOW_FAILURES else ())
        for name in FAILING_SOLVES
    ],
)
def test_failure_reports_time_and_cause_and_next_solve_succeeds(name):
    equation, y0, options, message = FAILING_SOLVES[name]
    with pytest.raises(pnode.SolverError, match=message) as error_info:
        pnode.solve(equation, y0, [0, 2], **options)
    assert error_info.value.t is not None
    ys = pnode.odeint(lambda t, y: -y, ONES, [0, 1], method="stiff")
    assert ys[1, 0] == pytest.approx(1 / math.e)


def test_adaptive_method_reduces_step_after_newton_failure():
    options = {"method": "stiff", "first_step": 0.95, "rtol": 1e-9}
    solution = pnode.solve(lambda t, y: y**2, ONES, [0, 0.95], **options)
    assert_same(solution.ys[1], ONES * 20, 1e-5)
    assert solution.stats.rejected_steps > 0


def test_failed_adjoint_solve_raises_and_sets_no_gradient():
    def make_inverse_with_zero_transpose(t, y, a):
        return lambda v, transposed: torch.zeros_like(v) if transposed else v

    y0 = ONES.clone().requires_grad_()
    options = {"method": "cn", "linear_solver": make_inverse_with_zero_transpose}
    ys = pnode.odeint(lambda t, y: -(y**3), y0, [0, 1], **options)
    with pytest.raises(pnode.SolverError, match=r"backward pass stopped at t=1.*would be wrong"):
        ys.sum().backward()
    assert y0.grad is None


@pytest.mark.parametrize(
    ("make_equation", "y0", "message"),
    [
        (lambda f: pnode.ODE(f, torch.eye(3)), ONES, "last dimension"),
        (lambda f: pnode.ODE(f, torch.ones(2, 1)), ONES, "square"),
        (lambda f: pnode.ODE(f, ONES * math.nan), ONES, "finite"),
        (lambda f: pnode.ODE(f, ONES), (ONES, ONES), "Implicit"),
        (lambda f: pnode.ODE(f, f), ONES, "Implicit"),
        (lambda f: pnode.IMEX(f, None), ONES, "explicit must be a function"),
        (lambda f: pnode.DAE(f, f), ONES, r"pair \(q0, r0\)"),
        (lambda f: pnode.DAE(lambda t, q, r: q, lambda t, q, r: r.sum()), (ONES, ONES), "shape"),
    ],
)
def test_invalid_equation_raises(make_equation, y0, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pnode.solve(make_equation(lambda t, y: y), y0, [0, 1])
