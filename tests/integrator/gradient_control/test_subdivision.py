"""When steps are subdivided, what subdivision preserves, and when it raises an error."""

import math

import numpy as np
import pytest
import torch
from pytest import approx
from reference import assert_same
from torch import nn

import pnode

OSCILLATOR = torch.tensor([[0.0, 1.0], [-9.0, -0.2]], dtype=torch.float64)


def oscillator_rhs(t, y):
    return y @ OSCILLATOR.T


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def solve_with_piecewise_control(**settings):
    """Return the solution, the controls, and the exact gradient of the final state."""
    controls = torch.zeros(8, requires_grad=True)

    def rhs(t, y):
        return -0.1 * y + controls[t.long().clamp(max=7)]

    expected = 10 * torch.exp(-0.1 * (8 - torch.arange(9.0))).diff()
    return pnode.solve(rhs, torch.ones(()), [0, 8], **settings), controls, expected


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dopri5", "tsit5", "dopri8"])
def test_piecewise_constant_control_has_exact_gradient(method):
    solution, controls, expected = solve_with_piecewise_control(method=method)
    (gradient,) = torch.autograd.grad(solution.ys[-1], controls)
    assert gradient.tolist() == approx(expected.tolist(), rel=2e-3)


def test_resolved_gradient_equals_backpropagation_without_extra_evaluations():
    net = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 3))
    y0 = torch.randn(8, 3)
    gradients = {}
    stats = {}
    for refine in (True, False):
        solution = pnode.solve(lambda t, y: net(y), y0, [0, 1, 2], refine=refine, compile=False)
        gradients[refine] = torch.autograd.grad(solution.ys.square().sum(), list(net.parameters()))
        stats[refine] = solution.stats
    assert all(map(torch.equal, gradients[True], gradients[False], strict=True))
    assert stats[True] == stats[False]
    assert stats[True].refined_steps == 0


@pytest.mark.parametrize(
    "settings", [{"refine": False}, {"step_size": 1.3}, {"min_step": 1.3, "max_step": 1.3}]
)
def test_fixed_or_unrefined_steps_are_not_subdivided(settings):
    solution, controls, expected = solve_with_piecewise_control(**settings)
    (gradient,) = torch.autograd.grad(solution.ys[-1], controls)
    assert solution.stats.refined_steps == solution.stats.recomputed_steps == 0
    assert compute_relative_error(gradient, expected) > 0.01


def test_non_boolean_refine_raises():
    with pytest.raises(TypeError, match="refine must be True or False, not 'no'"):
        pnode.solve(oscillator_rhs, torch.zeros(2), [0, 1], refine="no")


@pytest.mark.slow
def test_subdivision_allows_second_backward_pass(solver_config):
    y0 = torch.zeros(2, requires_grad=True)
    result = pnode.odeint(oscillator_rhs, y0, [0, 3], **solver_config)[-1]
    rows = [torch.autograd.grad(entry, y0, retain_graph=True)[0] for entry in result]
    assert_same(torch.stack(rows), torch.matrix_exp(3 * OSCILLATOR), 1e-5)


@pytest.mark.parametrize("retain_graph", [False, True])
def test_subdivision_stays_within_memory_budget(retain_graph):
    y0 = torch.zeros(100, 2, requires_grad=True)
    checkpoints = pnode.Checkpoints(memory=200_000)
    solution = pnode.solve(oscillator_rhs, y0, [0, 10], checkpoints=checkpoints)
    (gradient,) = torch.autograd.grad(solution.ys[-1, 0, 0], y0, retain_graph=retain_graph)
    assert_same(gradient[0], torch.matrix_exp(10 * OSCILLATOR)[0], 1e-5)
    assert solution.stats.refined_steps > 0
    assert solution.stats.peak_bytes <= 200_000


@pytest.mark.slow
def test_hook_is_called_once_with_refined_gradient():
    solution, controls, expected = solve_with_piecewise_control()
    received = []
    controls.register_hook(received.append)
    solution.ys[-1].backward()
    assert len(received) == 1
    assert compute_relative_error(received[0], expected) < 1e-3


def test_stiff_gradient_beyond_max_steps_raises_without_subdividing():
    y0 = torch.zeros((), requires_grad=True)
    solution = pnode.solve(lambda t, y: -1e7 * y, y0, [0, 1])
    with pytest.raises(pnode.SolverError, match=r'max_steps=100,000 .*method="stiff".* jumps'):
        solution.ys[-1].backward()
    assert y0.grad is None
    assert solution.stats.recomputed_steps <= solution.stats.steps


def test_dropout_keeps_gradient_of_original_steps():
    net = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.3), nn.Linear(8, 3))
    y0 = torch.randn(5, 3)
    gradients = []
    for refine in (True, False):
        torch.manual_seed(1)
        solution = pnode.solve(lambda t, y: net(y), y0, [0, 1], rtol=1e-3, atol=1e-3, refine=refine)
        gradients += torch.autograd.grad(solution.ys[-1].sum(), net[0].weight)
        assert solution.stats.refined_steps == 0
    assert torch.equal(*gradients)


def test_dropout_with_unstable_adjoint_raises():
    y0 = torch.zeros(4, requires_grad=True)
    ys = pnode.odeint(lambda t, y: -100 * nn.functional.dropout(y, 0.1), y0, [0, 1])
    with pytest.raises(pnode.SolverError, match=r"draws random numbers.*max_step"):
        ys[-1].sum().backward()


def test_substeps_use_buffers_written_by_callback():
    class SwitchedOscillator(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.ones(()))
            self.call_count = 0

        def callback_step(self, t, y, dt):
            self.call_count += 1
            self.gain.fill_(1.0 if t < 2 else 2.0)

        def forward(self, t, y):
            return self.gain.clone() * oscillator_rhs(t, y)

    rhs = SwitchedOscillator()
    y0 = torch.zeros(2, requires_grad=True)
    solution = pnode.solve(rhs, y0, [0, 3], jumps=[2])
    (gradient,) = torch.autograd.grad(solution.ys[-1, 0], y0)
    assert_same(gradient, torch.matrix_exp(4 * OSCILLATOR)[0], 1e-5)
    assert rhs.call_count == solution.stats.steps


def test_array_modified_before_backward_raises():
    frequency = np.ones(1)
    y0 = torch.zeros(2, requires_grad=True)
    ys = pnode.odeint(
        lambda t, y: frequency.item() * oscillator_rhs(t, y), y0, [0, 3], compile=False
    )
    frequency[0] = 2
    with pytest.raises(pnode.SolverError, match="no longer returns"):
        ys[-1, 0].backward()


@pytest.mark.parametrize("kind", ["leaves", "unbind-outputs"])
def test_tensor_used_only_by_substeps_raises(kind):
    controls = [torch.zeros((), requires_grad=True) for _ in range(40)]
    if kind != "leaves":
        controls = torch.zeros(40, requires_grad=True).unbind()
    ys = pnode.odeint(lambda t, y: controls[min(int(t), 39)] + 0 * y, torch.zeros(()), [0, 40])
    with pytest.raises(pnode.SolverError, match=r"never reached.*jumps="):
        ys[-1].backward()


def test_infinite_cotangent_is_propagated():
    y0 = torch.zeros(2, requires_grad=True)
    (math.inf * pnode.odeint(oscillator_rhs, y0, [0, 3])[-1, 0]).backward()
    assert not y0.grad.isfinite().any()


@pytest.mark.parametrize("size", [0.1, 0.002])
def test_small_unlisted_history_jump_raises(size):
    def history(t):
        return torch.sin(5 * t) + size * (t > -0.37)

    equation = pnode.DDE(lambda t, y, z: -z[0], torch.ones(1, requires_grad=True), history)
    with pytest.raises(ValueError, match=r"history jumps near t=-0\.37"):
        pnode.solve(equation, torch.ones(1), [0, 2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rate", [0.0, 0.05, 5.0])
def test_zero_gradient_of_conserved_quantity_needs_no_subdivision(rate, dtype):
    rate = torch.tensor(rate, dtype=dtype, requires_grad=True)
    y0 = torch.randn(32, dtype=dtype)
    solution = pnode.solve(lambda t, y: rate * (y.roll(1) - 2 * y + y.roll(-1)), y0, [0, 1, 2])
    (gradient,) = torch.autograd.grad(solution.ys.sum(), rate)
    assert abs(gradient) < 1e3 * torch.finfo(dtype).eps
    assert solution.stats.recomputed_steps == 0


def test_nan_derivative_of_f_is_returned_without_subdivision():
    y0 = torch.ones(2, requires_grad=True)
    solution = pnode.solve(lambda t, y: torch.where(y > 0, -y, (-y).sqrt()), y0, [0, 1])
    assert torch.autograd.grad(solution.ys[-1].sum(), y0)[0].isnan().all()
    assert solution.stats.recomputed_steps == 0


@pytest.mark.slow
def test_chaotic_solve_keeps_gradient_of_original_steps():
    rho = torch.tensor(28.0, requires_grad=True)

    def lorenz_rhs(t, y):
        x, v, z = y
        return torch.stack([10 * (v - x), x * (rho - z) - v, x * v - 8 / 3 * z])

    def compute_gradient(*, refine):
        ys = pnode.odeint(lorenz_rhs, torch.ones(3), [0, 40], rtol=1e-3, atol=1e-3, refine=refine)
        return torch.autograd.grad(ys[-1].square().sum(), rho)[0]

    assert compute_gradient(refine=True) == compute_gradient(refine=False)


def test_subdivision_ignores_autocast_rounding():
    layer = nn.Linear(2, 2, dtype=torch.float32)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    with torch.autocast("cpu", torch.bfloat16):
        y0 = torch.ones(1, 2, dtype=torch.float32)
        solution = pnode.solve(lambda t, y: layer(y).float() * (8 * t).cos(), y0, [0, 3])
    (gradient,) = torch.autograd.grad(solution.ys[-1].sum(), layer.bias)
    assert gradient.tolist() == approx([math.sin(24) / 8] * 2, rel=0.05)
    assert solution.stats.recomputed_steps < 1000


def test_vanishing_y0_gradient_at_steady_state_needs_no_subdivision():
    y0 = torch.zeros((), requires_grad=True)
    solution = pnode.solve(lambda t, y: 1 - 2 * y, y0, [0, 400])
    assert abs(torch.autograd.grad(solution.ys[-1], y0)[0]) < 1e-6
    assert solution.stats.recomputed_steps == 0
