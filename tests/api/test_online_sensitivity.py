"""`OnlineSensitivity` agrees with the adjoint, and rejects unsupported problems."""

import pytest
import torch
from equation_cases import (
    CASE_NAMES,
    FIXED_STEPS,
    OnceDifferentiableSquare,
    make_case,
    make_case_inputs,
    make_leaf,
)
from reference import VectorField, assert_same
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import pnode

DISTINCT_DELAYS = [0.313, 0.471]
EQUAL_DELAYS = [0.25, 0.25]


class Attention(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]


def make_delay_equation(kind, f, delays, history, sources=None):
    """Return a DDE of `f`, or a DDAE that uses `f` as both g and h."""
    if kind is pnode.DDAE:
        return pnode.DDAE(f, f, delays, history, sources)
    return pnode.DDE(f, delays, history, sources)


@pytest.mark.parametrize("name", CASE_NAMES)
def test_sensitivities_match_adjoint(name):
    inputs = make_case_inputs()
    equation, y0, settings = make_case(name, *inputs)
    sensitivity = pnode.OnlineSensitivity(equation, y0, 0, inputs, **settings)
    y = y0
    for interval in ([0, 0.3], [0.3, 0.5]):
        y = tree_map(lambda x: x[-1], pnode.odeint(equation, y, interval, **settings))
        value, sensitivities = sensitivity.advance(interval[1])
    output = tree_leaves(y)[-1][1]
    actual = [tree_leaves(x)[-1][1].real for x in sensitivities]
    assert_same((value, actual), (y, torch.autograd.grad(output.real, inputs)), 1e-9)


def test_tangents_do_not_change_adaptive_steps_of_dae():
    inputs = make_case_inputs()[:2]
    equation, y0, _ = make_case("dae", *inputs, scale=1)
    sensitivity = pnode.OnlineSensitivity(equation, y0, 0, inputs, rtol=1e-4)
    solution = pnode.solve(equation, y0, [0, 1], rtol=1e-4)
    _, sensitivities = sensitivity.advance(1)
    assert sensitivity.stats.steps == solution.stats.steps
    grads = torch.autograd.grad(solution.ys[1][-1, 0], inputs)
    assert_same([x[1][0] for x in sensitivities], grads, 1e-7)  # Newton's tolerance is 1e-9 here.


@pytest.mark.parametrize(
    ("kind", "history", "delays", "method"),
    [
        (pnode.DDE, "constant", DISTINCT_DELAYS, "rk4"),
        (pnode.DDE, "function", EQUAL_DELAYS, "dopri5"),
        pytest.param(pnode.DDE, "function", DISTINCT_DELAYS, "cn", marks=pytest.mark.slow),
        pytest.param(pnode.DDAE, "function", EQUAL_DELAYS, "rk4", marks=pytest.mark.slow),
        (pnode.DDAE, "constant", DISTINCT_DELAYS, "dopri5"),
        pytest.param(pnode.DDAE, "constant", EQUAL_DELAYS, "cn", marks=pytest.mark.slow),
    ],
)
def test_delay_sensitivities_match_adjoint(kind, history, delays, method):
    """The solution jumps at the start, f reads a Signal, and the steps depend on the delays."""
    k, w, _ = make_case_inputs()
    lags = make_leaf(delays)
    level = make_leaf([0.2, -0.1])
    y0 = make_leaf([0.7, -0.4])
    inputs = [k, w, lags, level, y0]
    drive = pnode.Signal([0, 0.17, 2], [0, 1, 0])

    def f(t, y, z):
        return (w @ z).tanh() * t.cos() - k * y * drive(t)

    histories = {"constant": level, "function": lambda t: level * (k * t).exp()}
    equation = make_delay_equation(kind, f, lags, histories[history], sources=[1, 0])
    settings = {"method": method, "step_size": 0.12}
    times = [0.0, 0.23, 0.71, 1.19]
    sensitivity = pnode.OnlineSensitivity(equation, y0, 0, inputs, **settings)
    value, sensitivities = [sensitivity.advance(t) for t in times][-1]
    ys = pnode.odeint(equation, y0, times[::3], stops=times[1:3], **settings)
    expected = torch.autograd.grad(tree_leaves(ys)[-1][-1, 0], inputs)
    assert_same(value, tree_map(lambda x: x[-1], ys))
    assert_same([tree_leaves(x)[-1][0] for x in sensitivities], expected, 1e-9)


@pytest.mark.parametrize("kind", [pnode.DDE, pnode.DDAE])
def test_adaptive_delay_sensitivities_match_adjoint(kind):
    k = make_leaf(0.6)
    delay = make_leaf(0.37)
    inputs = [k, delay]
    equation = make_delay_equation(kind, lambda t, y, z: (y - k * z[0]).sin(), delay, 0.3)
    y0 = torch.ones(2, dtype=torch.complex128)
    _, sensitivities = pnode.OnlineSensitivity(equation, y0, 0, inputs, rtol=1e-5).advance(1.3)
    y = tree_leaves(pnode.odeint(equation, y0, [0, 1.3], rtol=1e-5))[-1][-1, 0].real
    assert_same(
        [tree_leaves(x)[-1][0].real for x in sensitivities], torch.autograd.grad(y, inputs), 1e-9
    )


def test_stored_history_stays_bounded_while_delay_is_learned():
    delay = make_leaf(0.5)
    stored_counts = []
    equation = pnode.DDAE(lambda t, q, z: -z[0], lambda t, q, z: q + z[0] / 2, delay, 0.0)
    sensitivity = pnode.OnlineSensitivity(
        equation, torch.ones(()), 0, delay, method="heun2", step_size=0.1
    )
    for i in range(1, 60):
        sensitivity.advance(0.3 * i)
        delay.data += 0.01 * (-1) ** i
        state = sensitivity._online_state
        stored_counts.append(len(state.window.polynomials) + len(state.breakpoints[0]))
    assert max(stored_counts[30:]) <= max(stored_counts[:30]) + 2
    delay.data *= 3
    with pytest.raises(ValueError, match="more than twice"):
        sensitivity.advance(20)


def test_directional_and_full_sensitivities_match_closed_form():
    k = make_leaf([0.5, 2.0])
    y0 = torch.rand(5, 2)
    directions = torch.tensor([[1.0, 0], [1, 1], [0, -2]])

    def f(t, y):
        return -k * y

    y, directional = pnode.OnlineSensitivity(f, y0, 0, k, directions).advance(1.5)
    _, (jacobian,) = pnode.OnlineSensitivity(f, y0, 0, k).advance(1.5)
    assert_same(
        (directional, jacobian),
        (-1.5 * y[..., None] * directions.T, torch.diag_embed(-1.5 * y)),
        1e-6,
    )


def test_parameters_may_change_between_calls():
    k = make_leaf(1.0)
    sensitivity = pnode.OnlineSensitivity(lambda t, y: -k * y, torch.ones(()), 0, [k])
    sensitivity.advance(1)
    k.data += 1
    y, (dy_dk,) = sensitivity.advance(2)
    assert_same((y, dy_dk), (torch.tensor(-3.0).exp(), -2 * torch.tensor(-3.0).exp()), 1e-6)
    assert sensitivity.advance(2)[0] == y
    assert not y.requires_grad


@pytest.mark.parametrize(
    "case", ["derived", "cached", "hook", "inference", "attention", "hold_signal"]
)
def test_sensitivities_match_adjoint_in_special_contexts(case):
    k = make_leaf(0.6)
    y0 = torch.randn(4, 3)
    field = VectorField(Attention())
    rate = k.exp()
    hold_signal = pnode.Signal([0, 0.4, 1], [1, 2], "hold")
    cache = {}
    equations = {
        "attention": lambda t, y: -k * rate * field(t, y),
        "cached": lambda t, y: -k * cache.setdefault(0, k.exp()) * y,
        "hold_signal": pnode.DDE(lambda t, y, z: -k * hold_signal(t) * z[0], 0.3, 1.0),
    }
    equation = equations.get(case, lambda t, y: -k * rate * y)
    (expected,) = torch.autograd.grad(
        pnode.odeint(equation, k * y0, [0, 1], **FIXED_STEPS)[-1, 0, 0], k, retain_graph=True
    )
    cache.clear()
    if case == "hook":
        k.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    scaled_y0 = k * y0
    with torch.inference_mode(case == "inference"):
        sensitivity = pnode.OnlineSensitivity(
            equation, scaled_y0, 0, k, compile=case in ("derived", "cached"), **FIXED_STEPS
        )
        assert_same(sensitivity.advance(1)[1][0][0, 0], expected)


def test_learned_history_may_change_between_calls():
    level = make_leaf(1.0)
    sensitivity = pnode.OnlineSensitivity(
        pnode.DDE(lambda t, y, z: z[0], 1.0, level), torch.zeros(()), 0, level
    )
    sensitivity.advance(0.5)
    level.data += 1
    assert sensitivity.advance(1)[0].item() == pytest.approx(1.5)


def test_hold_signal_with_learned_lag_raises():
    lag = make_leaf(1.0)
    signal = pnode.Signal([-2, -0.5, 2], [0, 1], "hold")
    sensitivity = pnode.OnlineSensitivity(lambda t, y: signal(t - lag) - y, torch.ones(2), 0, [lag])
    with pytest.raises(NotImplementedError, match="learned lag"):
        sensitivity.advance(1)


def test_sensitivity_matrix_that_exceeds_memory_raises():
    parameter = torch.ones(10**6, requires_grad=True)
    with pytest.raises(ValueError, match="a few directions"):
        pnode.OnlineSensitivity(lambda t, y: -y, torch.ones(10**6), 0, parameter)


@pytest.mark.parametrize("directions", [[], [torch.ones(3, 4)]], ids=["empty", "wrong_shape"])
def test_invalid_directions_raise(directions):
    with pytest.raises(ValueError, match=r"shape \(k, \*p.shape\)"):
        pnode.OnlineSensitivity(
            lambda t, y: -y, torch.ones(2), 0, make_leaf([1.0, 2.0]), directions
        )


def test_once_differentiable_function_learned_time_and_callback_raise():
    k = make_leaf(0.6)
    y0 = torch.ones(2)

    def f(t, y):
        return -k * OnceDifferentiableSquare.apply(y)

    with pytest.raises(NotImplementedError, match="custom"):
        pnode.OnlineSensitivity(f, y0, 0, k).advance(1)
    with pytest.raises(NotImplementedError, match="its times"):
        pnode.OnlineSensitivity(f, y0, k, k)
    f.callback_step = print
    with pytest.raises(NotImplementedError, match="callbacks"):
        pnode.OnlineSensitivity(f, y0, 0, k).advance(1)
