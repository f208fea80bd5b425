"""Newton's method finds the root that continues the solution, in every component."""

import math

import pytest
import torch
from implicit_reference import assert_matches_finite_differences
from reference import assert_same, compute_loss, with_gradients

import pnode


@pytest.mark.parametrize("other_guess", [-0.3, 1.0, 5.0])
def test_root_of_sample_is_independent_of_batch(other_guess):
    equation = pnode.DAE(lambda t, q, r: r, lambda t, q, r: r * r - q)
    _, rs = pnode.odeint(equation, (torch.ones(2), torch.tensor([-0.3, other_guess])), [0, 1])
    assert_same(rs[:, 0], torch.tensor([-1, -0.5]), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "rtol", "end_time"),
    [("stiff", 1e-3, 10), ("stiff", 1e-7, -10), ("imex3", 1e-3, -10), ("imex5", 1e-7, 10)],
)
def test_algebraic_variable_stays_on_its_branch(method, rtol, end_time):
    """The differential variable has no error, so only the algebraic one limits the step size."""
    equation = pnode.DAE(lambda t, q, r: torch.ones_like(q), lambda t, q, r: (r - q * q).sin())
    t = torch.linspace(0, end_time, 6)
    _, rs = pnode.odeint(equation, (torch.zeros(()),) * 2, t, method=method, rtol=rtol)
    assert_same(rs, t * t, 1e-6)


@pytest.mark.parametrize("end_time", [1, -1])
@pytest.mark.parametrize(("is_declared", "max_attempts"), [(True, 15), (False, 80)])
def test_jump_of_algebraic_variable_takes_few_steps(is_declared, max_attempts, end_time):
    equation = pnode.DAE(lambda t, q, r: 1 + 0 * q, lambda t, q, r: r - (t.abs() > 0.3) * 1.0)
    jumps = [0.3 * end_time] if is_declared else []
    solution = pnode.solve(equation, (torch.zeros(()),) * 2, [0, end_time], jumps=jumps)
    assert_same(solution.ys[1], torch.tensor([0.0, 1]))
    assert solution.stats.steps + solution.stats.rejected_steps < max_attempts


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-5)])
@pytest.mark.parametrize("magnitude", [1e-6, 1e-15])
def test_fixed_steps_resolve_small_component(magnitude, dtype, tolerance):
    rate = torch.tensor(10.0, requires_grad=True)
    y0 = torch.tensor([1, magnitude], dtype=dtype)
    expected = 1
    for _ in range(4):  # The closed form of a backward Euler step.
        expected = ((1 + rate * expected).sqrt() - 1) * 2 / rate

    def f(t, y):
        return -rate * y * (y / y0) * torch.tensor([0, 1])

    ys = pnode.odeint(f, y0, [0, 1], method="beuler", step_size=0.25)
    actual = ys[1, 1].double() / magnitude
    assert_same(with_gradients(actual, [rate]), with_gradients(expected, [rate]), tolerance)


def test_default_float32_tolerances_exceed_rounding_noise():
    def solve_kuramoto_sivashinsky(dtype):
        x = torch.arange(128, dtype=dtype) * math.pi / 64
        k = torch.arange(65, dtype=dtype) / 3.5
        equation = pnode.IMEX(
            lambda t, u: torch.fft.irfft((k**2 - k**4) * torch.fft.rfft(u)),
            lambda t, u: torch.fft.irfft(-0.5j * k * torch.fft.rfft(u * u)),
        )
        return pnode.odeint(equation, x.cos() * (1 + x.sin()), [0, 1], max_steps=100).double()

    expected = solve_kuramoto_sivashinsky(torch.float64)
    assert_same(solve_kuramoto_sivashinsky(torch.float32), expected, 1e-4)


def test_solve_starts_where_jacobian_is_not_finite():
    drag = torch.tensor(0.5, requires_grad=True)

    def f(t, v):
        return torch.tensor([0, 9.8]) - drag * v * (v * v).sum().sqrt()

    speed = pnode.odeint(f, torch.zeros(2), [0, 1], method="stiff")[1, 1]
    expected = (9.8 / drag).sqrt() * (9.8 * drag).sqrt().tanh()
    assert_same(with_gradients(speed, [drag]), with_gradients(expected, [drag]), 1e-5)


def test_backward_reports_derivative_that_is_not_finite():
    y0 = torch.zeros(2, requires_grad=True)
    ys = pnode.odeint(lambda t, y: -y * (y * y).sum().sqrt(), y0, [0, 1], method="beuler")
    with pytest.raises(pnode.SolverError, match="derivative is NaN or infinite"):
        ys.sum().backward()


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("grad_mode", [torch.inference_mode, torch.no_grad])
def test_f_may_capture_inference_tensors(grad_mode, compile):
    with torch.inference_mode():
        rates = (torch.tensor([1.0, 2]),)
    with grad_mode():
        ys = pnode.odeint(
            lambda t, y: -y * rates[0], torch.ones(2), [0, 1], method="stiff", compile=compile
        )
    assert_same(ys[1], (-rates[0]).exp(), 1e-6)


@pytest.mark.parametrize(
    ("residual", "exact_solution"),
    [
        (lambda t, y, k: k * k.abs() - y, lambda t, y: (y.sqrt() + t / 2) ** 2),
        (lambda t, y, k: k * k.abs() + y, lambda t, y: (y.sqrt() - t / 2) ** 2),
        (lambda t, y, k: k**3 + y - 2, lambda t, y: 2 - ((2 - y) ** (2 / 3) - t / 1.5) ** 1.5),
        (lambda t, y, k: k.relu() - (-k).relu() / 2 + y, lambda t, y: y * (-2 * t).exp()),
    ],
    ids=["square-growth", "square-decay", "cube", "piecewise-linear"],
)
def test_residual_with_singular_jacobian_at_zero_slope_converges(residual, exact_solution):
    y0 = torch.tensor([1.0, 0.8], requires_grad=True)
    t = torch.tensor([0, 0.5, 1])
    ys = pnode.odeint(pnode.Implicit(residual), y0, t)
    expected = exact_solution(t[:, None], y0)
    assert_same(with_gradients(ys, [y0]), with_gradients(expected, [y0]), 1e-5)


VARYING_NULL_SPACE_RESIDUALS = {
    "zero-at-start": lambda t, y, k: t * k + y - 1 - 2 * t,
    "switched": lambda t, y, k: (t > 0.6) * k + y - 1,
    "rotating": lambda t, y, k: torch.stack([k[0] + 2 * y[1] * k[1] + y[0], y[1] - y[0]]),
}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("zero-at-start", {}),
        ("switched", {"method": "beuler"}),
        ("rotating", {}),
        ("rotating", {"compile": True}),
    ],
    ids=str,
)
def test_change_of_algebraic_variables_raises(name, options):
    equation = pnode.Implicit(VARYING_NULL_SPACE_RESIDUALS[name])
    with pytest.raises(pnode.SolverError, match=r"was algebraic at t\[0\]"):
        pnode.solve(equation, torch.ones(2), [0, 0.5, 1], **options)


def test_charge_formulation_has_constant_algebraic_variables():
    """A nonlinear capacitor is solvable once its charge is a separate variable."""

    def residual(t, y, k):
        return torch.stack([k[1] + y[0], y[1] - y[0] - y[0] ** 2])

    t = torch.linspace(0, 2, 5)
    voltage = pnode.odeint(pnode.Implicit(residual), torch.tensor([1.0, 2]), t)[:, 0]
    assert_same(voltage.log() + 2 * voltage, 2 - t, 1e-6)


def test_badly_scaled_mass_has_full_rank():
    mass = torch.tensor([[1, 1e-7], [1, 2e-7]]).float()
    y0 = torch.tensor([1, 1e7]).float()
    ys = pnode.odeint(pnode.ODE(lambda t, y: -y @ mass.T, mass), y0, [0, 1])
    assert_same((ys / y0).double(), torch.tensor([[1.0, 1], [1 / math.e] * 2]), 1e-4)


SINGULAR_MASS = [[0.1, 0.3], [0.7, 2.1]]


@pytest.mark.parametrize("mass", [SINGULAR_MASS, torch.tensor(SINGULAR_MASS, dtype=torch.float32)])
def test_rounded_singular_mass_counts_as_singular(mass):
    ys = pnode.odeint(pnode.ODE(lambda t, y: -y, mass), torch.tensor([1.0, 7]), [0, 1])
    assert_same(ys[1], torch.tensor([1.0, 7]) * math.exp(-1 / 2.2), 1e-6)


def test_zero_entry_of_diagonal_mass_has_zero_gradient():
    def loss_fn(mass):
        equation = pnode.ODE(lambda t, y: torch.stack([y[1] - y[0], y[0].sin() - 2 * y[1]]), mass)
        return compute_loss(pnode.odeint(equation, torch.ones(2), [0, 1], step_size=0.2))

    mass = torch.tensor([1.5, 0], requires_grad=True)
    (grad,) = torch.autograd.grad(loss_fn(mass), mass)
    assert grad[1] == 0
    assert_matches_finite_differences(lambda mass: loss_fn(mass * torch.tensor([1, 0])), [mass])
