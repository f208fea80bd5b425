"""Long adaptive steps miss no event, hard sample, Signal pulse or gradient in a time."""

import math

import numpy as np
import pytest
import torch
from reference import assert_same, with_gradients
from torch import nn

import pnode
from pnode._equations.event_search import RootScanner


def unit_slope(t, y):
    return 1 + 0 * y


@pytest.mark.parametrize("seed", range(20))
def test_event_is_first_root_of_oscillating_function(seed):
    generator = np.random.default_rng(seed)
    frequency = 10 ** generator.uniform(-0.5, 1.5)
    offset = generator.uniform(0.2, 3)
    direction = generator.choice([1, -1])
    method = str(generator.choice(["dopri5", "dopri8", "bosh3", "stiff"]))

    def f(t, y):
        return direction * torch.ones_like(y)

    def event(t, y):
        return torch.stack([100 - y, (frequency * y).cos() + offset - y / 10])

    solution = pnode.solve(f, torch.zeros(()), [0, direction * 60], event=event, method=method)
    samples = torch.linspace(0, 60, 600_001)
    expected = samples[(event(None, samples)[1] <= 0).nonzero()[0]].item()
    assert direction * solution.event_t.item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"first_step": 10}, {"step_size": 10}], ids=str)
def test_event_is_first_of_three_roots_in_one_step(options):
    def event(t, y):
        return (2 - y) * (2.5 - y) * (9 - y)

    solution = pnode.solve(unit_slope, torch.zeros(()), [0, 10], event=event, **options)
    assert solution.event_t.item() == pytest.approx(2)


def test_unresolvable_event_function_raises(monkeypatch):
    def event(t, y):
        return (1e5 * y).cos() + 1.01

    monkeypatch.setattr("pnode._equations.events.MAX_SAMPLES", 500)
    with pytest.raises(pnode.SolverError, match="still unresolved"):
        pnode.solve(unit_slope, torch.zeros(()), [0, 10], event=event)


def test_event_on_short_signal_pulse_is_found():
    pulse = pnode.Signal([0, 70, 70.01, 70.02, 100], [0, 0, 2, 0, 0])
    solution = pnode.solve(
        lambda t, y: 0 * y, torch.zeros(()), [0, 100], event=lambda t, y: 1 - pulse(t)
    )
    assert solution.event_t.item() == pytest.approx(70.005)


@pytest.mark.parametrize(
    ("shape", "rtol", "amplitude"),
    [
        ((1000,), 1e-4, 1.0),
        ((1000,), 1e-7, 1e-3),
        ((1000, 2), 1e-7, 1.0),
        ((1000, 2), 1e-4, 1e-3),
        ((2, 1000), 1e-4, 1e-3),
        ((30, 30, 2), 1e-7, 1e-3),
    ],
    ids=str,
)
def test_hard_sample_in_easy_batch_stays_accurate(shape, rtol, amplitude):
    t = torch.linspace(0, 3, 31)

    def compute_error(shape):
        hard_sample = tuple(slice(None) if size == 2 else 0 for size in shape)
        frequencies = torch.full(shape, 0.01)
        frequencies[hard_sample] = 20
        y0 = torch.ones(shape)
        y0[hard_sample] = amplitude

        def f(t, y):
            return frequencies * torch.cos(frequencies * t) * y

        ys = pnode.odeint(f, y0, t, rtol=rtol, atol=1e-14).flatten(1)[:, 0]
        return (ys / amplitude - (20 * t).sin().exp()).abs().max()

    assert compute_error(shape) < 5.5 * compute_error((1,))


def test_hard_cost_in_easy_batch_stays_accurate():
    def compute_error(sample_count):
        frequencies = torch.full((sample_count,), 0.01)
        frequencies[0] = 20

        def cost(t, y):
            return 2 + torch.cos(frequencies * t)

        solution = pnode.solve(lambda t, y: -y, torch.ones(1), [0, 3], cost=cost, rtol=1e-5)
        return abs(solution.cost[0] - 6 - math.sin(60) / 20)

    assert compute_error(10_000) < 5 * max(compute_error(1), 6e-5)


@pytest.mark.parametrize("model", ["oscillator", "tanh", "relu"])
@torch.no_grad()
def test_outlier_limit_adds_few_steps_for_homogeneous_batch(model):
    activation = nn.ReLU() if model == "relu" else nn.Tanh()
    net = nn.Sequential(nn.Linear(8, 32), activation, nn.Linear(32, 8))
    y0 = torch.randn(500, 8)

    def f(t, y):
        return y.roll(1, 1) - y.roll(-1, 1) if model == "oscillator" else net(y)

    default_stats = pnode.solve(f, y0, [0, 10]).stats
    mean_only_stats = pnode.solve(f, y0, [0, 10], petsc_options="-ts_adapt_wnormtype 2").stats
    assert default_stats.steps <= 1.1 * mean_only_stats.steps


TIME_DETACHERS = {
    "detach": lambda t: t.detach(),
    "item": lambda t: t.item(),
    "partial": lambda t: (t + t.detach()) / 2,
}


@pytest.mark.parametrize(
    ("detacher", "method", "direction", "eager"),
    [
        ("detach", "bosh3", 1, "graphs"),
        pytest.param("item", "bosh3", -1, "states", marks=pytest.mark.slow),
        ("detach", "dopri5", -1, "few-states"),
        ("item", "dopri5", 1, "stages"),
        ("partial", "dopri5", 1, "petsc"),
        ("partial", "dopri5", -1, "graphs"),
        ("detach", "dopri8", 1, "states"),
        pytest.param("item", "dopri8", -1, "petsc", marks=pytest.mark.slow),
        pytest.param("partial", "dopri8", 1, "few-states", marks=pytest.mark.slow),
        pytest.param("detach", "stiff", -1, "stages", marks=pytest.mark.slow),
        ("item", "stiff", 1, "graphs"),
        pytest.param("partial", "stiff", 1, "states", marks=pytest.mark.slow),
        pytest.param("detach", "imex4", 1, "petsc", marks=pytest.mark.slow),
        pytest.param("item", "imex4", -1, "graphs", marks=pytest.mark.slow),
        pytest.param("partial", "imex4", -1, "stages", marks=pytest.mark.slow),
    ],
    indirect=["eager"],
)
def test_time_gradients_are_accurate_when_f_detaches_t(detacher, method, direction, eager):
    t = torch.tensor([0.3, 0.8, 1.4][::direction], requires_grad=True)
    jump = torch.tensor(1.0, requires_grad=True)

    def compute_rate(time):
        return TIME_DETACHERS[detacher](time) * (1 + (time > 1))

    def integrate_rate(time):
        return (time**2 + torch.maximum(time, jump) ** 2 - jump**2) / 2

    def f(t, y):
        return compute_rate(t) * y

    def cost(t, y):
        return compute_rate(t) + 0 * y

    equation = f
    if method == "imex4":
        equation = pnode.IMEX(lambda t, y: -f(t, y), lambda t, y: 2 * f(t, y))
    solution = pnode.solve(
        equation, torch.ones(()), t, method=method, jumps=jump, cost=cost, **eager
    )
    exponents = integrate_rate(t) - integrate_rate(t[0])
    expected = with_gradients((exponents.exp(), exponents[-1]), [t, jump])
    assert_same(with_gradients((solution.ys, solution.cost), [t, jump]), expected, 1e-4)


@pytest.mark.parametrize("kind", ["dde", "ddae"])
def test_delay_gradient_is_accurate_when_f_detaches_t(kind):
    def compute_gradients(transform_time):
        delay = torch.tensor(0.7, requires_grad=True)
        t = torch.tensor([0.1, 2.0], requires_grad=True)

        def f(t, y, z):
            return -transform_time(t) * z[0]

        if kind == "dde":
            equation = pnode.DDE(f, delay, 0.5)
        else:
            equation = pnode.DDAE(f, lambda t, q, z: q.sin(), delay, 0.5)
        return with_gradients(pnode.odeint(equation, torch.ones(()), t), [delay, t])

    expected = compute_gradients(lambda t: t)
    assert_same(compute_gradients(torch.Tensor.detach), expected, 1e-4)


@pytest.mark.parametrize(
    ("get_argument", "area"),
    [
        pytest.param(lambda t, y: t.clamp(50, 52), 1, id="time"),
        pytest.param(lambda t, y: (40 * t - 1990).clamp(50, 52), 1 / 40, id="scaled-time"),
        pytest.param(lambda t, y: y[1].clamp(50, 52), 1, id="state"),
    ],
)
@pytest.mark.parametrize("compile", [False, True])
def test_pulse_with_clamped_argument_is_integrated(get_argument, area, compile):
    """The Signal's argument is constant at each time at which the solver probes f."""
    pulse = pnode.Signal([50.0, 51, 52], torch.tensor([0.0, 1, 0], requires_grad=True))

    def f(t, y):
        return torch.stack([pulse(get_argument(t, y)), torch.ones(())])

    solution = pnode.solve(f, torch.zeros(2), [0, 100], compile=compile)
    (gradient,) = torch.autograd.grad(solution.ys[-1, 0], pulse.values)
    assert solution.ys[-1, 0].item() == pytest.approx(area, rel=1e-4)
    assert gradient[1].item() == pytest.approx(area, rel=1e-4)
    assert solution.stats.steps < 100


def test_pulse_read_only_in_time_window_is_integrated():
    pulse = pnode.Signal([0.0, 1, 2], [0.0, 1, 0])

    def f(t, y):
        return pulse(t - 70) if 70 < t < 72 else 0 * y

    assert pnode.odeint(f, torch.zeros(()), [0, 100])[-1].item() == pytest.approx(1, rel=1e-4)


def test_signal_in_opaque_container_is_integrated():
    container = np.empty(1, object)
    container[0] = pnode.Signal([0, 5, 5.001, 5.002, 10], [0, 0, 1000, 0, 0])
    solution = pnode.solve(lambda t, y: container[0](t), torch.zeros(()), [0, 10])
    assert solution.ys[-1].item() == pytest.approx(1)


def test_signal_unused_by_f_adds_no_steps_or_attribute_accesses():
    accessed_names = []

    class AccessRecorder:
        def __getattribute__(self, name):
            accessed_names.append(name)
            return super().__getattribute__(name)

    items = [0.5, *(AccessRecorder() for _ in range(1000))]
    signal = pnode.Signal([0, 0.3, 1], [0.0, 1, 0])

    def f(t, y):
        return -items[0] * y

    f.callback_step = lambda t, y, dt: signal(t)
    solution = pnode.solve(f, torch.ones(1), [0, 1], method="rk4")
    assert solution.stats.steps == 1
    assert solution.stats.f_evals == 4
    assert accessed_names == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rounding_does_not_repeat_event_after_bounce(dtype):
    normal = torch.tensor([0.6, 0.8], dtype=dtype)
    gravity = torch.tensor([0, -9.8], dtype=dtype)
    for seed in range(4):
        torch.manual_seed(seed)
        y = torch.cat([torch.rand(2, dtype=dtype) + 1, torch.randn(2, dtype=dtype)])
        for bounce_index in range(10):
            expected = 2 * (y[2:] @ normal) / -(gravity @ normal)
            solution = pnode.solve(
                lambda t, y: torch.cat([y[2:], gravity]),
                y,
                [0, 100],
                event=lambda t, y: y[:2] @ normal - 0.3,
            )
            if bounce_index:
                assert solution.event_t.item() == pytest.approx(expected.item(), rel=1e-3)
            position, velocity = solution.ys[-1].chunk(2)
            y = torch.cat([position, velocity - 1.9 * (velocity @ normal) * normal])


def test_coarse_resolution_keeps_event_samples_inside_step():
    def evaluate_event(fraction):
        assert 0 <= fraction <= 1
        return np.ones(1)

    assert RootScanner().find_bracket(evaluate_event, np.ones(1), np.ones(1), 1.0, 0.3) is None


def test_smooth_lookup_table_of_state_does_not_limit_steps_to_its_spacing():
    angles = torch.linspace(-2, 2, 10_001)
    table = pnode.Signal(angles, angles.sin(), "cubic")
    y0 = torch.tensor([1.0, 0])
    solution = pnode.solve(lambda t, y: torch.stack([y[1], -table(y[0])]), y0, [0, 3])
    expected = pnode.odeint(lambda t, y: torch.stack([y[1], -y[0].sin()]), y0, [0, 3])
    assert_same(solution.ys, expected, 1e-6)
    assert solution.stats.steps < 100


@pytest.mark.slow
def test_periodic_signal_argument_causes_few_rejections():
    wave = pnode.Signal(torch.linspace(0, 1, 5), torch.tensor([0.0, 1, 0, -1, 0]))

    def f(t, y):
        return wave(t % 1) - y

    solution = pnode.solve(f, torch.ones(()), [0, 20], rtol=1e-4, atol=1e-6)
    assert_same(solution.ys, pnode.odeint(f, torch.ones(()), [0, 20], step_size=1 / 32), 2e-2)
    assert solution.stats.rejected_steps < solution.stats.steps
