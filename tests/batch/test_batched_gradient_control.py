"""The gradient of a sample whose steps are too long for it, compared with closed forms.

In each case the other samples outnumber it, and the loss weights them far more.
"""

import pytest
import torch

import pnode

SAMPLE_COUNT = 64
SPECIAL_INDEX = 5
END_TIME = 4.0


def make_loss_weights():
    weights = torch.ones(SAMPLE_COUNT)
    weights[SPECIAL_INDEX] = 1e-4
    return weights


def assert_special_sample_is_accurate(actual, expected, parameter, tolerance):
    weights = make_loss_weights()
    gradient, expected_gradient = (
        torch.autograd.grad((weights * y).sum(), parameter)[0][SPECIAL_INDEX]
        for y in (actual, expected)
    )
    assert (gradient - expected_gradient).norm() < tolerance * expected_gradient.norm()


def rotate(frequencies, y):
    return frequencies[:, None] * torch.stack([y[:, 1], -y[:, 0]], dim=1)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"checkpoints": pnode.Checkpoints(ram=8)}, marks=pytest.mark.slow),
        {"dense_output": True},
        pytest.param({"method": "stiff", "rtol": 1e-5}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_oscillator_at_its_equilibrium(settings):
    y0 = torch.randn(SAMPLE_COUNT, 2)
    y0[SPECIAL_INDEX] = 0
    y0.requires_grad_()
    frequencies = torch.full((SAMPLE_COUNT,), 0.1)
    frequencies[SPECIAL_INDEX] = 2.0
    t = torch.tensor([0.0, 3.0, END_TIME])
    solution = pnode.solve(lambda t, y: rotate(frequencies, y), y0, t, batched=True, **settings)
    ys = solution.evaluate(t) if "dense_output" in settings else solution.ys
    angles = t[1:, None] * frequencies
    expected = y0[:, 0] * angles.cos() + y0[:, 1] * angles.sin()
    tolerance = 1e-2 if "rtol" in settings else 1e-4
    assert_special_sample_is_accurate(ys[1:, :, 0], expected, y0, tolerance)
    assert solution.stats.refined_steps > 0


@pytest.mark.parametrize("method", ["dopri5", pytest.param("stiff", marks=pytest.mark.slow)])
def test_rate_of_a_sample_at_its_steady_state(method):
    rates = torch.full((SAMPLE_COUNT,), 0.2)
    rates[SPECIAL_INDEX] = 4.0
    rates.requires_grad_()
    y0 = torch.ones(SAMPLE_COUNT)
    y0[SPECIAL_INDEX] = 0.25
    t = torch.tensor([0.0, 0.5, END_TIME])
    ys = pnode.solve(lambda t, y: 1 - rates * y, y0, t, batched=True, method=method).ys
    expected = 1 / rates + (y0 - 1 / rates) * (-rates * t[:, None]).exp()
    assert_special_sample_is_accurate(ys, expected, rates, 1e-4)


def test_zero_weight_of_an_oscillating_input():
    amplitudes = torch.ones(SAMPLE_COUNT)
    amplitudes[SPECIAL_INDEX] = 0
    amplitudes.requires_grad_()
    y0 = torch.zeros(SAMPLE_COUNT)
    ys = pnode.solve(lambda t, y: amplitudes * (2 * t).cos(), y0, [0, END_TIME], batched=True).ys
    expected = amplitudes * torch.tensor(2 * END_TIME).sin() / 2
    assert_special_sample_is_accurate(ys[-1], expected, amplitudes, 1e-4)


@pytest.mark.parametrize("differentiates_y0", [True, False])
def test_equilibrium_of_some_components(differentiates_y0):
    """The third component is a clock, so the sample is not stationary."""
    forces = torch.ones(SAMPLE_COUNT)
    forces[SPECIAL_INDEX] = 0
    forces.requires_grad_()
    frequencies = torch.full((SAMPLE_COUNT,), 0.1)
    frequencies[SPECIAL_INDEX] = 2.0

    def rhs(t, y):
        acceleration = forces - frequencies**2 * y[:, 0]
        return torch.stack([y[:, 1], acceleration, torch.ones_like(t)], dim=1)

    y0 = torch.zeros(SAMPLE_COUNT, 3, requires_grad=differentiates_y0)
    t = torch.tensor([0.0, 2.5, END_TIME])
    solution = pnode.solve(rhs, y0, t, batched=True)
    expected = forces * (1 - (frequencies * t[:, None]).cos()) / frequencies**2
    assert_special_sample_is_accurate(solution.ys[..., 0], expected, forces, 1e-3)
    assert solution.stats.refined_steps > 0


def test_refine_false_returns_the_derivative_of_the_steps():
    y0 = torch.tensor([[0.0, 0.0], [1.0, 0.0]], requires_grad=True)
    frequencies = torch.tensor([3.0, 3.0])
    solution = pnode.solve(
        lambda t, y: rotate(frequencies, y), y0, [0, END_TIME], batched=True, refine=False
    )
    solution.ys[-1, :, 0].sum().backward()
    assert y0.grad[0].norm() > 100
    assert y0.grad[1].norm().item() == pytest.approx(1, abs=1e-5)
