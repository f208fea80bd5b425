"""Subdivided solves at an equilibrium with a fast mode match independent references."""

import pytest
import torch
from reference import assert_same

import pnode

ROTATION = torch.tensor([[0.0, 1.0], [-1.0, 0.0]], dtype=torch.float64)


def solve_affine_system(matrix, forcing, y0, duration):
    """Return y(duration) for y' = matrix @ y + forcing, in closed form."""
    equilibrium = -torch.linalg.solve(matrix, forcing)
    return equilibrium + torch.matrix_exp(duration * matrix) @ (y0 - equilibrium)


@pytest.mark.parametrize("solver_config", ["graphs", "traced-few-states"], indirect=True)
def test_dict_state_gradients_match_closed_form(solver_config):
    forcing = torch.zeros(2, requires_grad=True)
    rate = torch.tensor(0.1, requires_grad=True)
    y0 = {"slow": torch.ones(3, requires_grad=True), "fast": torch.zeros(2, requires_grad=True)}
    matrix = 8 * ROTATION

    def rhs(t, y):
        return {"fast": matrix @ y["fast"] + forcing, "slow": -rate * y["slow"]}

    solution = pnode.solve(rhs, y0, [0, 2], **solver_config)
    loss = solution.ys["fast"][-1, 0] + solution.ys["slow"][-1].sum()
    exact_fast = solve_affine_system(matrix, forcing, y0["fast"], 2)
    exact_loss = exact_fast[0] + (torch.exp(-2 * rate) * y0["slow"]).sum()
    inputs = [*y0.values(), forcing, rate]
    assert_same(torch.autograd.grad(loss, inputs), torch.autograd.grad(exact_loss, inputs), 1e-5)
    assert solution.stats.refined_steps > 0


@pytest.mark.parametrize("solver_config", ["graphs", "traced-states"], indirect=True)
def test_learned_delay_gradients_match_method_of_steps(solver_config):
    """The equation is u' = -rate * u(t - delay) + v[0], where v is a stationary oscillator."""
    delay = torch.tensor([1.2], requires_grad=True)
    rate = torch.tensor(0.5, requires_grad=True)
    y0 = torch.tensor([1.0, 0.0, 0.0], requires_grad=True)
    frequency = 12
    end_time = 2.0

    def rhs(t, y, z):
        return torch.stack([-rate * z[0, 0] + y[1], frequency * y[2], -frequency * y[1]])

    equation = pnode.DDE(rhs, delay, torch.tensor([1.0, 0.0, 0.0]))
    solution = pnode.solve(equation, y0, [0, end_time], **solver_config)

    # Until the delay, u = u0 - rate * t + V(t), where V is the integral of v[0].
    u0, cosine_amplitude, sine_amplitude = y0
    remainder = end_time - delay[0]
    phase = frequency * torch.tensor(end_time)
    forcing_integral = (
        cosine_amplitude * phase.sin() + sine_amplitude * (1 - phase.cos())
    ) / frequency
    phase = frequency * remainder
    double_integral = (
        cosine_amplitude * (1 - phase.cos()) + sine_amplitude * (phase - phase.sin())
    ) / frequency**2
    delayed_integral = delay[0] + u0 * remainder - rate * remainder**2 / 2 + double_integral
    exact = u0 + forcing_integral - rate * delayed_integral

    inputs = [y0, delay, rate]
    actual = torch.autograd.grad(solution.ys[-1, 0], inputs)
    assert_same(actual, torch.autograd.grad(exact, inputs), 1e-5)
    assert solution.stats.refined_steps > 0


@pytest.mark.parametrize("is_chained", [False, True], ids=["independent", "chained"])
@pytest.mark.parametrize("compile", [False, True])
def test_solves_with_shared_parameters_match_closed_form(is_chained, compile):
    """The forcing is a non-leaf tensor, whose upstream graph both solves share."""
    weight = torch.zeros(2, requires_grad=True)
    forcing = 3 * weight.sin()
    y0 = torch.zeros(2, requires_grad=True)
    matrix = 8 * ROTATION - 0.1 * torch.eye(2)

    def rhs(t, y):
        return matrix @ y + forcing

    first = pnode.solve(rhs, y0, [0, 1], compile=compile)
    second = pnode.solve(rhs, first.ys[-1] if is_chained else y0, [0, 1.5], compile=compile)
    exact_first = solve_affine_system(matrix, forcing, y0, 1)
    exact_second = solve_affine_system(matrix, forcing, exact_first if is_chained else y0, 1.5)
    inputs = [y0, weight]
    expected = torch.autograd.grad(exact_first[1] + exact_second[0], inputs, retain_graph=True)
    assert_same(torch.autograd.grad(first.ys[-1, 1] + second.ys[-1, 0], inputs), expected, 1e-5)
    assert first.stats.refined_steps > 0
    assert second.stats.refined_steps > 0
