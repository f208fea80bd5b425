"""Adaptive solves control the error of their derivatives, measured against exact ones."""

import math
import random

import pytest
import torch
from pytest import approx
from reference import assert_same
from torch import nn
from torch.autograd import forward_ad

import pnode

OSCILLATOR = torch.tensor([[0.0, 1.0], [-9.0, -0.2]], dtype=torch.float64)


def oscillator_rhs(t, y):
    return y @ OSCILLATOR.T


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def make_heat_matrix(size=12):
    laplacian = -2 * torch.eye(size) + torch.eye(size).roll(1, 0) + torch.eye(size).roll(-1, 0)
    return 4 * laplacian


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "initial_state"),
    [
        ("dopri5", "zero"),
        ("dopri5", "random"),
        ("tsit5", "uniform"),
        ("dopri8", "zero"),
        ("bosh3", "uniform"),
        ("fehlberg2", "zero"),
        ("adaptive_heun", "uniform"),
        ("stiff", "zero"),
        ("stiff", "random"),
        ("imex4", "uniform"),
    ],
)
def test_linear_system_gradients_match_matrix_exponential(method, initial_state):
    """The system is y' = A y + b, whose augmented matrix exponential autograd differentiates."""
    generator = random.Random(f"{method} {initial_state}")
    is_high_order = method in ("dopri5", "tsit5", "dopri8")
    for _ in range(6 if is_high_order else 1):
        torch.manual_seed(generator.randrange(2**31))
        size = generator.randint(2, 5)
        end_time = generator.uniform(1, 4) if is_high_order else generator.uniform(0.3, 0.6)
        skew = torch.randn(size, size)
        coupling = torch.rand(size, size)
        matrix = skew - skew.T + generator.uniform(0, 3) * (coupling + coupling.T)
        matrix = (matrix - matrix.sum(1).diag()).requires_grad_()  # Uniform states are stationary.
        forcing = torch.zeros(size, requires_grad=True)
        factories = {"zero": torch.zeros, "uniform": torch.ones, "random": torch.randn}
        y0 = factories[initial_state](size)
        inputs = y0.requires_grad_(), forcing, matrix
        cotangent = torch.randn(size)

        augmented = nn.functional.pad(torch.cat([matrix, forcing[:, None]], 1), (0, 0, 0, 1))
        exact = torch.matrix_exp(end_time * augmented)[:size] @ torch.cat([y0, torch.ones(1)])
        expected = torch.autograd.grad(exact, inputs, cotangent)

        def rhs(t, y, matrix=matrix, forcing=forcing):
            return matrix @ y + forcing

        equation = rhs
        if method == "imex4":
            equation = pnode.IMEX(lambda t, y: rhs(t, y) / 2, lambda t, y: rhs(t, y) / 2)
        result = pnode.odeint(equation, y0, [0, end_time], method=method)[-1]
        pairs = zip(torch.autograd.grad(result, inputs, cotangent), expected, strict=True)
        for actual, exact_gradient in pairs:
            assert (actual - exact_gradient).norm() <= 1e-3 * exact_gradient.norm()


@pytest.mark.slow
def test_float32_van_der_pol_gradient_matches_reference():
    """The expected value is from the sensitivity equations, solved by LSODA with rtol=1e-12."""
    mu = torch.tensor(100.0, dtype=torch.float32, requires_grad=True)

    def rhs(t, y):
        return torch.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])

    y0 = torch.tensor([2.0, 0.0], dtype=torch.float32)
    result = pnode.odeint(rhs, y0, [0, 100], method="stiff", compile=True)[-1, 0]
    assert torch.autograd.grad(result, mu)[0].item() == approx(-0.00742386, rel=0.02)


def test_uniform_heat_equation_is_subdivided_to_exact_gradient(solver_config):
    matrix = make_heat_matrix()
    y0 = torch.ones(len(matrix), requires_grad=True)
    solution = pnode.solve(lambda t, y: matrix @ y, y0, [0, 3], **solver_config)
    (gradient,) = torch.autograd.grad(solution.ys[-1, 0], y0)
    assert_same(gradient, torch.matrix_exp(3 * matrix)[0], 1e-5)
    assert 0 < solution.stats.refined_steps <= solution.stats.steps


@pytest.mark.slow
def test_fast_mode_at_equilibrium_has_exact_gradient():
    target = torch.zeros((), requires_grad=True)

    def rhs(t, y):
        return torch.stack([-y[0], -3000 * (y[1] - target)])

    result = pnode.odeint(rhs, torch.tensor([1.0, 0.0]), [0, 1])[-1, 1]
    assert torch.autograd.grad(result, target)[0].item() == approx(1, rel=1e-6)


@pytest.mark.slow
def test_zero_amplitude_forcing_is_resolved_over_many_periods():
    amplitude = torch.zeros((), requires_grad=True)

    def rhs(t, y):
        return -0.01 * y + amplitude * torch.sin(2 * math.pi * t)

    result = pnode.odeint(rhs, torch.zeros(()), [0, 50])[-1]
    expected = 2 * math.pi * (math.exp(-0.5) - 1) / (1e-4 + 4 * math.pi**2)
    assert torch.autograd.grad(result, amplitude)[0].item() == approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["imex3", "imex4"])
@pytest.mark.parametrize("is_implicit", [True, False])
def test_zero_weight_in_either_imex_term_has_exact_gradient(is_implicit, method):
    weight = torch.zeros((), requires_grad=True)
    terms = [lambda t, y: weight * (5 * t).cos() + 0 * y, lambda t, y: 0 * y]
    equation = pnode.IMEX(*(terms if is_implicit else reversed(terms)))
    result = pnode.odeint(equation, torch.zeros(()), [0, 2], method=method, rtol=1e-5)[-1]
    assert torch.autograd.grad(result, weight)[0].item() == approx(math.sin(10) / 5, rel=1e-3)


@pytest.mark.slow
def test_zero_weight_in_cost_has_exact_gradient():
    weight = torch.zeros((), requires_grad=True)
    solution = pnode.solve(
        lambda t, y: 0 * y, torch.ones(()), [0, 5], cost=lambda t, y: weight * y * (10 * t).cos()
    )
    assert torch.autograd.grad(solution.cost, weight)[0].item() == approx(math.sin(50) / 10, 1e-4)


def test_zero_weight_of_signal_has_exact_gradient():
    weight = torch.zeros((), requires_grad=True)
    ramp = pnode.Signal(torch.tensor([0.0, 2.0, 4.0]), torch.tensor([0.0, 2.0, 0.0]))
    result = pnode.odeint(lambda t, y: weight * ramp(t) * (5 * t).cos(), torch.zeros(()), [0, 4])
    expected = (2 * math.cos(10) - 1 - math.cos(20)) / 25
    assert torch.autograd.grad(result[-1], weight)[0].item() == approx(expected, rel=1e-4)


@pytest.mark.parametrize("end_time", [6.0, -6.0])
def test_interpolated_outputs_and_learned_times_have_exact_gradients(end_time):
    y0 = torch.tensor([[0.0, 0.0, 1.0]], requires_grad=True)
    times = torch.linspace(0, end_time, 7, requires_grad=True)
    matrix = torch.block_diag(OSCILLATOR, torch.tensor([[-0.01]]))
    ys = pnode.odeint(lambda t, y: y @ matrix.T, y0, times)
    exact = y0 @ torch.matrix_exp((times - times[0])[:, None, None] * matrix).mT
    cotangent = torch.randn_like(ys)
    actual, expected = (torch.autograd.grad(x, [y0, times], cotangent) for x in (ys, exact))
    assert_same(actual[0], expected[0], 1e-4)
    assert_same(actual[1], expected[1], 1e-4)


@pytest.mark.parametrize("switch_time", [1.5, 3.0, 4.2, 5.5, 7.0, 8.3, 9.5])
def test_jump_is_detected_in_step_with_interpolated_outputs(switch_time):
    weight = torch.zeros((), requires_grad=True)
    times = torch.linspace(0, 10, 21)
    ys = pnode.odeint(lambda t, y: weight * (t > switch_time) - 0.1 * y, torch.ones(()), times)
    expected = -10 * (-0.1 * (times - switch_time).clamp(min=0)).expm1().sum().item()
    assert torch.autograd.grad(ys.sum(), weight)[0].item() == approx(expected, rel=2e-3)


def test_learned_mass_needs_no_subdivision():
    mass = torch.ones(2, requires_grad=True)
    solution = pnode.solve(pnode.ODE(oscillator_rhs, mass), torch.ones(2), [0, 0.3])
    exact = torch.matrix_exp(0.3 * OSCILLATOR / mass[:, None]).sum()
    assert_same(*(torch.autograd.grad(x, mass) for x in (solution.ys[-1].sum(), exact)), 1e-5)
    assert solution.stats.recomputed_steps == 0


def test_parameter_used_only_in_later_steps_has_exact_gradient():
    weight = torch.zeros((), requires_grad=True)

    def rhs(t, y):
        return weight * (10 * t).cos() + 0 * y if t > 1 else 0 * y

    result = pnode.odeint(rhs, torch.zeros(()), [0, 0.5, 3], jumps=[1])[-1]
    expected = (math.sin(30) - math.sin(10)) / 10
    assert torch.autograd.grad(result, weight)[0].item() == approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "sparse", "complex"])
def test_dense_sparse_and_complex_gradients_are_resolved(kind):
    dtype = torch.complex128 if kind == "complex" else torch.float64
    table = torch.zeros(3, 2, dtype=dtype, requires_grad=True)

    def rhs(t, y):
        if kind == "complex":
            return table[1] * (10 * t).cos()
        row = nn.functional.embedding(torch.tensor(1), table, sparse=kind == "sparse")
        return row * (10 * t).cos()

    ys = pnode.odeint(rhs, torch.zeros(2, dtype=dtype), [0, 5])
    (gradient,) = torch.autograd.grad(ys[-1].real.sum(), table)
    assert gradient.to_dense()[1].tolist() == approx([math.sin(50) / 10] * 2, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dopri5", "stiff"])
@pytest.mark.parametrize("mode", ["forward", "online", "second"])
def test_forward_and_second_derivatives_of_zero_weight_are_resolved(mode, method):
    weight = torch.zeros((), requires_grad=True)
    y0 = torch.ones(())
    expected = math.sin(10) / 5

    def make_rhs(amplitude):
        return lambda t, y: amplitude * (5 * t).cos() * y

    if mode == "forward":
        with torch.no_grad(), forward_ad.dual_level():
            dual = forward_ad.make_dual(weight, torch.ones(()))
            result = pnode.odeint(make_rhs(dual), y0, [0, 2], method=method)[-1]
            actual = forward_ad.unpack_dual(result).tangent
    elif mode == "online":
        online = pnode.OnlineSensitivity(make_rhs(weight), y0, 0, [weight], method=method)
        actual = online.advance(2)[1][0]
    else:
        result = pnode.odeint(make_rhs(weight), y0, [0, 2], method=method)[-1]
        (first,) = torch.autograd.grad(result, weight, create_graph=True)
        assert first.item() == approx(expected, rel=1e-4)
        (actual,) = torch.autograd.grad(first, weight)
        expected **= 2
    assert actual.item() == approx(expected, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("compile", [False, True])
def test_second_derivative_is_resolved_on_shorter_steps_than_gradient(compile):
    y0 = torch.zeros((), requires_grad=True)
    result = pnode.odeint(lambda t, y: (10 * t).cos() * y * y, y0, [0, 5], compile=compile)[-1]
    (first,) = torch.autograd.grad(result, y0, create_graph=True)
    assert torch.autograd.grad(first, y0)[0].item() == approx(math.sin(50) / 5, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 32])
def test_relu_network_gradient_matches_short_fixed_steps(batch_size):
    net = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 4))
    y0 = torch.randn(batch_size, 4)

    def compute_gradient(**settings):
        solution = pnode.solve(lambda t, y: net(y), y0, [0, 2], **settings)
        gradients = torch.autograd.grad(solution.ys[-1].square().sum(), list(net.parameters()))
        return nn.utils.parameters_to_vector(gradients), solution.stats

    gradient, stats = compute_gradient()
    assert compute_relative_error(gradient, compute_gradient(step_size=1e-3)[0]) < 1e-3
    assert stats.recomputed_steps < 20 * stats.steps


@pytest.mark.parametrize("case", ["small-parameter", "large-entry"])
def test_scales_of_other_tensors_do_not_hide_float32_error(case):
    weight = torch.zeros((), dtype=torch.float32, requires_grad=True)
    rate = torch.tensor(1e-5, dtype=torch.float32, requires_grad=case == "small-parameter")
    y0 = torch.tensor([1.0, 1e5 if case == "large-entry" else 1.0], dtype=torch.float32)
    ys = pnode.odeint(lambda t, y: -1e4 * rate * y + weight * (8 * t).cos(), y0, [0, 3])
    ys[-1, 0].backward()
    expected = (0.1 * math.cos(24) + 8 * math.sin(24) - 0.1 * math.exp(-0.3)) / 64.01
    assert weight.grad.item() == approx(expected, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("drift_rate", [0.0, 1.0], ids=["stationary", "partly-stationary"])
@pytest.mark.parametrize("method", ["imex3", "imex4", "stiff"])
def test_implicit_method_does_not_damp_oscillating_gradient(method, drift_rate):
    def rotation_rhs(t, y):
        return torch.stack([3 * y[1], -3 * y[0], drift_rate + 0 * t])

    equation = rotation_rhs if method == "stiff" else pnode.IMEX(rotation_rhs, lambda t, y: 0 * y)
    y0 = torch.zeros(3, requires_grad=True)
    result = pnode.odeint(equation, y0, [0, 3], method=method, rtol=1e-4)[-1, 0]
    assert torch.autograd.grad(result, y0)[0][0].item() == approx(math.cos(9), rel=0.07)


@pytest.mark.slow
def test_stationary_implicit_step_over_many_periods_is_subdivided():
    y0 = torch.zeros(2, requires_grad=True)
    settings = {"method": "stiff", "rtol": 1e-4, "first_step": 30.0, "compile": True}
    result = pnode.odeint(lambda t, y: 3 * torch.stack([y[1], -y[0]]), y0, [0, 30], **settings)
    assert torch.autograd.grad(result[-1, 0], y0)[0][0].item() == approx(math.cos(90), abs=0.02)


@pytest.mark.slow
def test_stationary_stiff_decay_is_resolved_in_few_substeps():
    target = torch.zeros((), requires_grad=True)
    solution = pnode.solve(lambda t, y: 1e6 * (target - y), torch.zeros(()), [0, 1], method="stiff")
    assert torch.autograd.grad(solution.ys[-1], target)[0].item() == approx(1, rel=1e-6)
    assert solution.stats.recomputed_steps < 2000


@pytest.mark.parametrize("mode", ["forward", "second"])
def test_zero_tangent_with_discontinuous_slope_is_resolved(mode):
    weight = torch.ones((), requires_grad=True)
    expected = 1e4 * -math.expm1(1.234 - 3)

    def solve_final_state(amplitude):
        def rhs(t, y):
            return -y + 1e4 * torch.where(t > 1.234, amplitude, 0)

        return pnode.odeint(rhs, torch.zeros(()), [0, 3])[-1]

    if mode == "forward":
        with torch.no_grad(), forward_ad.dual_level():
            result = solve_final_state(forward_ad.make_dual(weight, torch.ones(())))
            assert forward_ad.unpack_dual(result).tangent.item() == approx(expected, rel=1e-5)
    else:
        (first,) = torch.autograd.grad(solve_final_state(weight) ** 2, weight, create_graph=True)
        assert torch.autograd.grad(first, weight)[0].item() == approx(2 * expected**2, rel=1e-5)


@pytest.mark.parametrize("method", ["dopri5", "bosh3"])
def test_small_oscillation_is_detected_in_steps_with_interpolated_outputs(method):
    weight = torch.zeros((), requires_grad=True)
    times = torch.linspace(0, 10, 11)

    def rhs(t, y):
        return weight * (1 + 0.05 * (5 * t).cos()) + 0 * y

    ys = pnode.odeint(rhs, torch.zeros(()), times, method=method)
    expected = (times + 0.01 * (5 * times).sin()).sum().item()
    assert torch.autograd.grad(ys.sum(), weight)[0].item() == approx(expected, rel=1e-3)
