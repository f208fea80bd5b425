"""Interpolation by Signals, and solves that have Signals as inputs."""

import copy
import math

import pytest
import torch
from delay_reference import assert_matches_finite_differences, leaves
from reference import assert_same, with_gradients
from torch import nn

import pnode
from pnode import Signal
from pnode._rhs.compile import cache

TIMES = torch.tensor([-1.0, -0.3, 0.0, 0.25, 0.4, 0.9, 1.0, 1.7, 2.0], dtype=torch.float64)


@pytest.mark.parametrize("kind", ["hold", "linear", "cubic"])
def test_signal_interpolates_samples_of_any_shape(kind):
    values = torch.randn(9, 4, 2, dtype=torch.complex128)
    signal = Signal(TIMES, values, kind)
    assert_same(signal(TIMES), values, 1e-14)
    assert_same(signal(0.25), values[3], 1e-14)
    assert signal(torch.rand(5, 3)).shape == (5, 3, 4, 2)


def test_values_between_samples_match_kind():
    t = torch.linspace(-1, 2, 50)
    assert_same(Signal(TIMES, TIMES**3 - TIMES, "cubic")(t), t**3 - t, 1e-13)
    assert_same(Signal(TIMES[:3], TIMES[:3] ** 2, "cubic")(-0.5), torch.tensor(0.25), 1e-13)
    assert Signal([0, 1, 3], [2, 4, 0])(torch.tensor([0.5, 2.5])).tolist() == [3, 1]
    assert Signal([0, 1, 3], [2, 4], "hold")(torch.tensor([0.99, 1, 3])).tolist() == [2, 4, 4]


@pytest.mark.parametrize("kind", ["linear", "cubic"])
def test_signal_passes_gradcheck(kind):
    values = torch.randn(9, 2, requires_grad=True)
    (t,) = leaves([-0.5, 0.3, 1.9])
    assert torch.autograd.gradcheck(lambda values, t: Signal(TIMES, values, kind)(t), (values, t))


def test_cubic_signal_has_continuous_slope():
    t = (TIMES[1:-1, None] + torch.tensor([-1e-9, 1e-9])).requires_grad_()
    (slopes,) = torch.autograd.grad(Signal(TIMES, torch.randn(9), "cubic")(t).sum(), t)
    assert_same(slopes[:, 0], slopes[:, 1], 1e-6)


def integrate_signal(signal, start, end):
    """Apply two-point Gauss quadrature to each piece, which is exact up to cubics."""
    bounds = torch.cat([start[None], TIMES[(start < TIMES) & (end > TIMES)], end[None]])
    widths = bounds.diff()[:, None]
    nodes = bounds[:-1, None] + widths * (0.5 + torch.tensor([-1, 1]) / 12**0.5)
    return (widths * signal(nodes)).sum() / 2


METHOD_OPTIONS = {
    "rk4": {"method": "rk4", "step_size": 0.3},
    "dopri5": {},
    "stiff": {"method": "stiff"},
}


@pytest.mark.parametrize(
    ("kind", "method", "solver_config"),
    [
        ("hold", "rk4", "graphs"),
        ("hold", "rk4", "petsc"),
        ("hold", "rk4", "traced-few-states"),
        ("hold", "dopri5", "few-states"),
        ("hold", "dopri5", "traced-graphs"),
        ("hold", "stiff", "stages"),
        ("hold", "stiff", "traced-states"),
        ("linear", "rk4", "states"),
        ("linear", "rk4", "traced-graphs"),
        ("linear", "dopri5", "stages"),
        ("linear", "dopri5", "traced-states"),
        ("linear", "stiff", "petsc"),
        ("cubic", "rk4", "few-states"),
        pytest.param("cubic", "dopri5", "petsc", marks=pytest.mark.slow),
        ("cubic", "dopri5", "traced-few-states"),
        pytest.param("cubic", "stiff", "graphs", marks=pytest.mark.slow),
    ],
    indirect=["solver_config"],
)
def test_solve_finds_breakpoints_of_delayed_and_scaled_signal(kind, method, solver_config):
    values = torch.randn(9, requires_grad=True)
    delay, rate = leaves(0.37, 1.1)
    inputs = [values, delay, rate]
    signal = Signal(TIMES, values, kind)
    options = METHOD_OPTIONS[method] | solver_config
    ys = pnode.solve(lambda t, y: signal(rate * t - delay), torch.zeros(()), [0, 2], **options).ys
    expected = integrate_signal(signal, -delay, 2 * rate - delay) / rate
    assert_same(with_gradients(ys[-1], inputs), with_gradients(expected, inputs), 1e-9)


@pytest.mark.parametrize("delay", [0.0, 0.3, 0.1234])
def test_float32_stages_read_correct_side_of_each_jump(delay):
    times = torch.linspace(-1, 3, 41).float()
    values = torch.randn(41).float().requires_grad_()
    signal = Signal(times, values, "hold")
    y0 = torch.zeros(()).float()
    ys = pnode.solve(lambda t, y: signal(t - delay), y0, [0, 2.5], method="rk4").ys
    widths = (times + delay).clamp(0, 2.5).diff()
    assert_same(torch.autograd.grad(ys[-1], values)[0][:-1], widths, 1e-4)


def test_reverse_time_solve_resolves_narrow_pulse():
    pulse = Signal([0, 5, 5.001, 5.002, 10], [0, 0, 1000, 0, 0])
    ys = pnode.odeint(lambda t, y: pulse(t), torch.zeros(()), [10, 0])
    assert ys[-1].item() == pytest.approx(-1)


def make_hold_signal_and_delay():
    """Return a piecewise constant Signal and a delay, both of which require a gradient."""
    return Signal(TIMES, torch.randn(9, requires_grad=True), "hold"), *leaves(0.93)


def assert_same_with_gradients(actual, expected, inputs):
    assert_same(with_gradients(actual, inputs), with_gradients(expected, inputs), 1e-9)


def test_dde_propagates_jumps_of_input():
    signal, delay = make_hold_signal_and_delay()
    end = torch.tensor(1.8)
    equation = pnode.DDE(lambda t, y, z: (signal(t), z[0][0]), delay, (0.0, 0.0))
    _, ys = pnode.solve(equation, (torch.zeros(()),) * 2, [0, end], method="heun2").ys
    remaining_times = (end - delay - TIMES[2:]).relu()
    expected = -(signal.values[2:-1] * (remaining_times**2 / 2).diff()).sum()
    assert_same_with_gradients(ys[-1], expected, [signal.values, delay])


def test_dde_propagates_jumps_of_history():
    signal, delay = make_hold_signal_and_delay()
    end = torch.tensor(0.8)
    equation = pnode.DDE(lambda t, y, z: z[0], delay, signal)
    ys = pnode.solve(equation, torch.zeros(()), [0, end], method="euler").ys
    expected = integrate_signal(signal, -delay, end - delay)
    assert_same_with_gradients(ys[-1], expected, [signal.values, delay])


def test_ddae_propagates_jumps_of_input():
    signal, delay = make_hold_signal_and_delay()
    end = torch.tensor(1.8)
    equation = pnode.DDAE(lambda t, q, z: z[0], lambda t, q, z: signal(t), delay, 0.0)
    qs, _ = pnode.solve(equation, torch.zeros(()), [0, end], method="euler").ys
    expected = integrate_signal(signal, 0 * delay, end - delay)
    assert_same_with_gradients(qs[-1], expected, [signal.values, delay])


def test_ddae_propagates_jumps_of_history():
    signal, delay = make_hold_signal_and_delay()
    end = torch.tensor(0.8)
    equation = pnode.DDAE(lambda t, q, z: z[0], lambda t, q, z: 0 * t, delay, signal)
    qs, _ = pnode.solve(equation, torch.zeros(()), [0, end], method="euler").ys
    expected = integrate_signal(signal, -delay, end - delay)
    assert_same_with_gradients(qs[-1], expected, [signal.values, delay])


def test_gradient_reaches_network_that_computed_long_signal(solver_config):
    encoder = nn.Linear(1, 40)
    times = torch.linspace(0, 1, 501)
    signal = Signal(times, encoder(times[:, None].sin()))
    solution = pnode.solve(
        lambda t, y: signal(t), torch.zeros(40), [0, 0.1], method="heun2", **solver_config
    )
    parameters = list(encoder.parameters())
    expected = torch.trapezoid(encoder(times[:51, None].sin()), times[:51], dim=0)
    assert_same(with_gradients(solution.ys[-1], parameters), with_gradients(expected, parameters))


class ControlledField(nn.Module):
    def __init__(self, times):
        super().__init__()
        self.control = Signal(times, nn.Parameter(torch.randn(9)), "hold")

    def forward(self, t, y):
        return self.control(t) - y


def test_layer_with_learned_control_supports_state_dict_and_deepcopy():
    layer = pnode.NeuralODE(ControlledField(TIMES), method="rk4")
    restored = pnode.NeuralODE(ControlledField(2 * TIMES), method="rk4")
    restored.load_state_dict(layer.state_dict())
    y0 = torch.ones(())
    assert layer(y0) == restored(y0) == copy.deepcopy(layer)(y0)
    assert_matches_finite_differences(lambda: layer(y0), list(layer.parameters()))


def test_new_signal_with_same_times_reuses_trace():
    def solve_and_get_trace(scale):
        signal = Signal(TIMES.clone(), scale * TIMES)
        ys = pnode.solve(lambda t, y: signal(t), torch.zeros(()), [0, 2], compile=True).ys
        assert ys[-1].item() == pytest.approx(2 * scale)
        return cache._traces[-1]

    assert solve_and_get_trace(1.0) is solve_and_get_trace(2.0)


def test_solve_converges_with_nonaffine_argument():
    signal = Signal([0, 0.5, 1], [0, 1, 0])
    ys = pnode.solve(lambda t, y: signal(t % 1), torch.zeros(()), [0, 3.2]).ys
    assert ys[-1].item() == pytest.approx(1.54, abs=1e-4)


@pytest.mark.parametrize("compile", [False, True])
def test_jumps_without_computable_gradient_raise(compile):
    signal = Signal(TIMES, torch.randn(9), "hold")
    a, b = leaves(0.2, 0.2)

    def solve(f):
        return pnode.solve(f, torch.zeros((), requires_grad=True), [0, 1], compile=compile).ys[-1]

    for f in (lambda t, y: signal(t - y), lambda t, y: signal((t - a).sin())):
        with pytest.raises(ValueError, match="cannot follow its jumps"):
            solve(f)
    with pytest.raises(ValueError, match="coincide"):
        solve(lambda t, y: signal(t - a) + signal(t - b))

    # Coincident jumps that depend on the same parameter are supported.
    doubled = solve(lambda t, y: signal(t - a) + signal(t - a))
    single = solve(lambda t, y: signal(t - a))
    assert_same(with_gradients(doubled, [a]), with_gradients(2 * single, [a]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Signal([0, 2, 1], [0, 0, 0]), r"strictly increasing, but times\[1\] = 2"),
        (lambda: Signal([0, math.nan], [0, 0]), "finite"),
        (lambda: Signal([0], [0]), "two or more"),
        (lambda: Signal([0, 1], torch.ones(3, 2)), "first dimension"),
        (lambda: Signal([0, 1], [0, 0], "spline"), "cubic, hold, linear"),
        (lambda: Signal(*leaves([0, 1], [0, 0])), "cannot be learned"),
        (lambda: Signal([0, 1], [0, 0])(1.001), "t=1.001, and its samples run from 0 to 1"),
        (lambda: Signal([0, 1], [0, 0])(math.nan), "t=nan"),
    ],
)
def test_invalid_argument_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("compile", [False, True])
def test_solve_beyond_last_sample_raises(compile):
    signal = Signal([0, 1], [0, 0])
    with pytest.raises(ValueError, match="samples run from 0 to 1"):
        pnode.solve(lambda t, y: signal(t), torch.zeros(()), [0, 2], compile=compile)
    with pytest.raises((ValueError, RuntimeError), match="samples run from 0 to 1"):
        pnode.solve(lambda t, y: 2 + signal(y), torch.zeros(()), [0, 1], compile=compile)


@pytest.mark.parametrize("options", [{}, {"method": "rk4", "step_size": 0.25}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_learned_jump_at_kink_of_other_signal_has_gradient(options, dtype):
    ramp = Signal([0, 1, 2], torch.tensor([0, 1, 0], dtype=dtype))
    step = Signal([-1, 0.7, 3], torch.tensor([0, 1], dtype=dtype), "hold")
    delay = torch.tensor(0.3, dtype=dtype, requires_grad=True)
    y0 = torch.zeros((), dtype=dtype)
    ys = pnode.odeint(lambda t, y: ramp(t) + step(t - delay), y0, [0, 2], **options)
    assert torch.autograd.grad(ys[-1], delay)[0].item() == pytest.approx(-1, abs=1e-5)


def test_coincident_listed_jumps_raise_only_inside_interval():
    (jump_times,) = leaves([1.0, 1.0])

    def f(t, y):
        return (t > jump_times).double() @ torch.tensor([1.0, 2.0])

    with pytest.raises(ValueError, match="coincide at t=1"):
        pnode.solve(f, torch.zeros(()), [0, 2], jumps=jump_times)
    assert pnode.odeint(f, torch.zeros(()), [0, 0.5], jumps=jump_times)[-1] == 0


@pytest.mark.parametrize(
    "read_signal",
    [
        lambda signals, t: signals[0](t.clamp(max=4)),
        lambda signals, t: signals[0](t - 1) if t > 1 else 0 * t,
        lambda signals, t: signals[0](2 * t % 5),
        lambda signals, t: signals[-1](t),
    ],
    ids=["clamped", "conditional", "periodic", "long-list"],
)
def test_adaptive_steps_do_not_skip_pulse(read_signal):
    signals = [Signal([0, 2.3, 2.4, 2.5, 5], [0, 0, 10, 0, 0])] * 300
    ys = pnode.odeint(
        lambda t, y: read_signal(signals, t), torch.zeros(()), [0, 5], rtol=1e-5, atol=1e-7
    )
    assert ys[-1].item() == pytest.approx(1, abs=1e-3)


def test_signal_constructed_inside_f_raises():
    with pytest.raises(ValueError, match="Construct the Signal before the solve"):
        pnode.solve(lambda t, y: Signal([0, 1], [0, 1])(t), torch.zeros(()), [0, 1])


def test_samples_below_float32_resolution_raise():
    timestamps = 1.7e9 + 60 * torch.arange(10.0)
    signal = Signal(timestamps, torch.ones(10).float())
    with pytest.raises(ValueError, match="cannot resolve"):
        pnode.solve(lambda t, y: signal(t), torch.zeros(()).float(), timestamps)


def test_implicit_equation_has_gradient_of_signal_delay():
    signal = Signal([-1, 0.5, 3], [0, 1], "hold")
    (delay,) = leaves(0.3)
    equation = pnode.Implicit(lambda t, y, dy: dy - signal(t - delay))
    ys = pnode.odeint(equation, torch.zeros(()), [0, 2])
    assert torch.autograd.grad(ys[-1], delay)[0].item() == pytest.approx(-1)
