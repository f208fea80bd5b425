"""The state's dtype limits the precision of neither the times nor the gradient sums."""

import math

import pytest
import torch
from reference import assert_same
from torch import nn

import pnode
from pnode._rhs.running_sum import RunningSum

ONE_DAY = 86_400.0
UNIX_TIME = 1.7e9
START_TIMES = [ONE_DAY, UNIX_TIME, -UNIX_TIME]


def solve_autonomous(kind, dtype, t0):
    """Return the outputs, the gradients and the step count of a problem that starts at `t0`.

    The output times are exactly representable for each of `START_TIMES`.
    """
    rate = torch.tensor(1.0, dtype=dtype, requires_grad=True)
    delay = torch.tensor(0.3, requires_grad=True)

    def f(t, y):
        return -rate * y * y

    dde = pnode.DDE(lambda t, y, z: -rate * z[0], delay, 0.5)
    equation, options = {
        "adaptive": (f, {}),
        "fixed": (f, {"method": "rk4", "step_size": 0.01}),
        "stiff": (lambda t, y: -1e9 * rate * (y - 0.5) - y, {"method": "stiff"}),
        "cost": (f, {"cost": lambda t, y: y.sum()}),
        "event": (f, {"event": lambda t, y: y[0] - 0.4}),
        "delay": (dde, {}),
        "fixed-delay": (dde, {"method": "rk4", "step_size": 0.05}),
        "ddae": (pnode.DDAE(lambda t, q, z: -z[0], lambda t, q, z: rate * q, delay, 0.5), {}),
    }[kind]
    solution = pnode.solve(equation, torch.ones(2, dtype=dtype), [t0, t0 + 0.75, t0 + 2], **options)
    ys = torch.cat(solution.ys) if kind == "ddae" else solution.ys
    loss = ys.sum()
    if solution.cost is not None:
        loss = loss + solution.cost
    if solution.event_t is not None:
        loss = loss + solution.event_t
    gradients = torch.autograd.grad(loss, [rate, delay], materialize_grads=True)
    return ys, gradients, torch.tensor(solution.stats.steps)


@pytest.mark.parametrize(
    ("kind", "dtype", "t0"),
    [
        ("adaptive", torch.float32, UNIX_TIME),
        ("adaptive", torch.float64, ONE_DAY),
        ("fixed", torch.float32, ONE_DAY),
        ("fixed", torch.float64, -UNIX_TIME),
        ("stiff", torch.float32, -UNIX_TIME),
        ("stiff", torch.float64, UNIX_TIME),
        ("cost", torch.float32, UNIX_TIME),
        ("event", torch.float32, ONE_DAY),
        ("event", torch.float64, -UNIX_TIME),
        ("delay", torch.float32, -UNIX_TIME),
        ("delay", torch.float64, UNIX_TIME),
        ("fixed-delay", torch.float32, UNIX_TIME),
        ("fixed-delay", torch.float64, ONE_DAY),
    ],
    ids=str,
)
def test_autonomous_solve_is_independent_of_t0(kind, dtype, t0):
    assert_same(solve_autonomous(kind, dtype, t0), solve_autonomous(kind, dtype, 0.0), 1e-12)


@pytest.mark.parametrize(
    ("dtype", "t0"),
    [
        (torch.float32, UNIX_TIME),
        pytest.param(torch.float32, ONE_DAY, marks=pytest.mark.slow),
        pytest.param(torch.float64, -UNIX_TIME, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_autonomous_ddae_is_independent_of_t0(dtype, t0):
    ys, gradients, _ = solve_autonomous("ddae", dtype, t0)
    expected_ys, expected_gradients, _ = solve_autonomous("ddae", dtype, 0.0)
    assert_same((ys, gradients), (expected_ys, expected_gradients), 1e-5)


@pytest.mark.parametrize("t0", START_TIMES)
def test_event_time_is_accurate_for_float32_state(t0):
    y0 = torch.ones((), dtype=torch.float32)
    event_t, _ = pnode.odeint_event(lambda t, y: -y, y0, t0, event_fn=lambda t, y: y - 0.5)
    assert event_t.item() - t0 == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize("t0", START_TIMES)
def test_online_sensitivities_are_independent_of_t0(t0):
    def advance_from(start_time):
        delay = torch.tensor(0.3, requires_grad=True)
        equation = pnode.DDE(lambda t, y, z: -z[0], delay, 1.0)
        online = pnode.OnlineSensitivity(equation, torch.ones(1).float(), start_time, [delay])
        return [online.advance(start_time + elapsed) for elapsed in (0.5, 1.25)]

    assert_same(advance_from(t0), advance_from(0.0), 1e-12)


@pytest.mark.parametrize("direction", [1, -1])
def test_f_receives_grid_times_without_rounding(direction):
    grid = torch.linspace(0.1, 1.7, 23).tolist()[::direction]
    received_times = []

    def f(t, y):
        received_times.append(t.item())
        return -y

    pnode.odeint(f, torch.ones(1), grid, method="euler")
    assert received_times == grid[:-1]


def test_logarithmic_grid_toward_zero_keeps_relative_precision():
    t = torch.logspace(5, -14, 20)
    ys = pnode.odeint(lambda t, y: y / t, torch.tensor(1e5), t, atol=0, stops=t)
    assert torch.allclose(ys, t, rtol=1e-9, atol=0)


@pytest.mark.parametrize("t0", [0.0, 5.0])
def test_transient_below_precision_of_t0_is_resolved(t0):
    ys = pnode.odeint(lambda t, y: 1e60 / y, torch.tensor(1.0), [t0, t0 + 2])
    assert ys[-1].item() == pytest.approx(2e30, rel=1e-6)


@pytest.mark.parametrize(
    ("dependence", "t0", "options"),
    [
        ("slope", UNIX_TIME, {}),
        ("slope", UNIX_TIME, {"compile": True}),
        ("zero-amplitude", UNIX_TIME, {"method": "stiff"}),
        ("zero-amplitude", ONE_DAY, {"method": "rk4", "step_size": 0.01}),
        ("state-factor", UNIX_TIME, {}),
        ("cost", UNIX_TIME, {"compile": True}),
        ("python", ONE_DAY, {"method": "rk4", "step_size": 0.01, "compile": False}),
    ],
    ids=str,
)
def test_dependence_on_coarsely_rounded_time_raises(dependence, t0, options):
    amplitude = torch.zeros((), dtype=torch.float32, requires_grad=True)
    f = {
        "slope": lambda t, y: torch.cos(3 * (t - t0)),
        "zero-amplitude": lambda t, y: amplitude * torch.cos(3 * (t - t0)) - y,
        "state-factor": lambda t, y: 1 + y * torch.cos(3 * (t - t0)),
        "cost": lambda t, y: -y,
        "python": lambda t, y: math.cos(3 * (t.item() - t0)) - y,
    }[dependence]
    if dependence == "cost":
        options = {**options, "cost": lambda t, y: torch.cos(3 * (t - t0))}
    with pytest.raises(ValueError, match=r"reads t in torch.float32.*too coarse.*float64"):
        pnode.solve(f, torch.zeros((), dtype=torch.float32), [t0, t0 + 2], **options)


def test_time_dependence_that_dtype_resolves_is_accepted():
    y0 = torch.zeros((), dtype=torch.float32)
    t = [ONE_DAY, ONE_DAY + 2]
    ys = pnode.odeint(lambda t, y: t / ONE_DAY, y0, t, method="rk4", step_size=0.01)
    assert ys[-1].item() == pytest.approx(2 + 2 / ONE_DAY, rel=1e-6)
    adjacent_times = torch.tensor([0.5, 0.5 + 2**-24], dtype=torch.float32)
    assert pnode.odeint(lambda t, y: t, y0, adjacent_times)[-1].item() == pytest.approx(2**-25)


@pytest.mark.parametrize("source", ["jumps", "stops", "list", "signal"])
def test_float32_times_on_grid_add_no_steps(source):
    times = torch.linspace(0, 1, 51, dtype=torch.float32)
    signal = pnode.Signal(times, torch.ones(51), "hold")
    f, options = {
        "jumps": (lambda t, y: -y, {"jumps": times}),
        "stops": (lambda t, y: -y, {"stops": times}),
        "list": (lambda t, y: -y, {"jumps": list(times)}),
        "signal": (lambda t, y: signal(t) - y, {}),
    }[source]
    solution = pnode.solve(f, torch.ones(()), [0, 1], step_size=0.02, **options)
    assert solution.stats.steps == 50


@pytest.mark.parametrize(
    ("dtype", "compile"),
    [
        (torch.bfloat16, True),
        pytest.param(torch.bfloat16, False, marks=pytest.mark.slow),
        pytest.param(torch.float16, True, marks=pytest.mark.slow),
        pytest.param(torch.float16, False, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_half_precision_gradients_stay_accurate_over_many_steps(dtype, compile):
    def compute_gradients(dtype):
        layer = nn.Linear(2, 2).to(dtype)
        nn.init.constant_(layer.weight, -0.25)
        nn.init.constant_(layer.bias, 0.5)
        rate = torch.tensor(1.0, dtype=dtype, requires_grad=True)
        y0 = torch.ones(2**15, 2, dtype=dtype)

        def f(t, y):
            return layer(y) - rate * y

        ys = pnode.odeint(f, y0, [0, 1], method="euler", step_size=1 / 400, compile=compile)
        gradients = torch.autograd.grad(ys[-1, 0, 0], [rate, *layer.parameters()])
        return [gradient.double() for gradient in gradients]

    expected = compute_gradients(torch.float32)
    assert_same(compute_gradients(dtype), expected, 2 * torch.finfo(dtype).eps)


def test_long_float32_sum_stays_accurate():
    total = RunningSum()
    term = torch.tensor(0.1, dtype=torch.float32)
    for _ in range(200_000):
        total.add(term)
    assert total.get_result().dtype == torch.float32
    assert total.get_result().item() == pytest.approx(20_000, rel=2e-5)


@pytest.mark.parametrize("t0", [UNIX_TIME, UNIX_TIME + 50, -UNIX_TIME])
def test_switch_in_interval_below_time_resolution_raises(t0):
    def f(t, y):
        return (t > t0 + 1).to(y) - y

    with pytest.raises(ValueError, match="too coarse"):
        pnode.solve(f, torch.ones((), dtype=torch.float32), [t0, t0 + 3])


@pytest.mark.parametrize(
    ("time_dtype", "duration"),
    [(None, 3.0), (None, 40.1), (torch.float32, 16.5), (torch.float64, 3.0), (torch.float64, 40.1)],
    ids=str,
)
def test_event_dtype_is_independent_of_search_window(time_dtype, duration):
    t0 = 0.0 if time_dtype is None else torch.zeros((), dtype=time_dtype)
    y0 = torch.tensor(duration, dtype=torch.float32)
    event_t, _ = pnode.odeint_event(lambda t, y: -y.new_ones(()), y0, t0, event_fn=lambda t, y: y)
    assert event_t.dtype == (time_dtype or torch.float32)
    assert event_t.item() == pytest.approx(duration)


@pytest.mark.parametrize("switch_offset", [420, 660])
def test_switch_between_probes_of_coarse_time_raises(switch_offset):
    def f(t, y):
        return (t > UNIX_TIME + switch_offset).to(y)

    y0 = torch.zeros((), dtype=torch.float32)
    with pytest.raises(ValueError, match="too coarse"):
        pnode.solve(f, y0, [UNIX_TIME, UNIX_TIME + 1000], step_size=20.0)
