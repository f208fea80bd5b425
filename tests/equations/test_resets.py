"""Events with directions and resets, against closed forms, with and without a budget."""

import math
import pickle
import threading

import pytest
import torch
from delay_reference import assert_matches_finite_differences, leaves
from reference import VectorField, assert_same, compute_loss, with_gradients
from torch import nn

import pnode
from pnode._api import segment_driver

FEW_STATES = pnode.Checkpoints(ram=4)
BUDGETS = [None, FEW_STATES]
TIGHT = {"rtol": 1e-9, "atol": 1e-11}


def make_ball(gravity, restitution, floor, direction=-1):
    """Return f and the event of a ball, whose state is its height and its velocity."""

    def fall(t, y):
        return torch.stack([y[1], -gravity + 0 * y[1]])

    def bounce(t, y):
        return torch.stack([y[0], -restitution * y[1]])

    return fall, pnode.Event(lambda t, y: y[0] - floor, direction, bounce)


def compute_exact_ball(height, gravity, restitution, floor, t):
    """Return the states at `t` of a ball that is dropped at t[0], and the times of its bounces."""
    fall_time = (2 * (height - floor) / gravity).sqrt()
    speed = gravity * fall_time
    bounce_times = [t[0] - fall_time]  # It reaches its height at the top of a flight.
    states = []
    for time in t:
        while time >= bounce_times[-1] + 2 * speed / gravity:
            bounce_times.append(bounce_times[-1] + 2 * speed / gravity)
            speed = speed * restitution
        elapsed = time - bounce_times[-1]
        position = floor + speed * elapsed - gravity * elapsed**2 / 2
        states.append(torch.stack([position, speed - gravity * elapsed]))
    return torch.stack(states), torch.stack(bounce_times[1:])


def decay(t, y):
    return -y


def make_periodic_kick(period):
    """Return an event that adds 1 to the state after each period."""
    return pnode.Event(lambda t, y: torch.sin(math.pi * t / period), reset=lambda t, y: y + 1)


@pytest.mark.parametrize(
    ("settings", "direction", "solver_config"),
    [
        ({}, -1, "graphs"),
        ({}, 0, "few-states"),
        ({}, 0, "traced-graphs"),
        pytest.param({}, -1, "petsc", marks=pytest.mark.slow),
        ({"method": "rk4", "step_size": 0.1}, 0, "states"),
        pytest.param(
            {"method": "rk4", "step_size": 0.7}, -1, "traced-few-states", marks=pytest.mark.slow
        ),
        ({"method": "rk4"}, -1, "graphs"),
        ({"method": "rk4", "grid": lambda f, y, t: torch.linspace(0.2, 4.7, 31)}, 0, "few-states"),
        pytest.param({"method": "stiff"}, -1, "stages", marks=pytest.mark.slow),
        pytest.param({"method": "dopri8"}, 0, "graphs", marks=pytest.mark.slow),
    ],
    indirect=["solver_config"],
)
def test_bouncing_ball_matches_closed_form(settings, direction, solver_config):
    inputs = leaves(3.0, 9.8, 0.8, 0.4, [0.2, 0.5, 1.3, 1.4, 3.0, 4.7])
    height, gravity, restitution, floor, t = inputs
    if "grid" in settings:
        t = inputs.pop().detach()
    f, event = make_ball(gravity, restitution, floor, direction)
    y0 = torch.stack([height, 0 * height])
    solution = pnode.solve(f, y0, t, event=event, **settings, **solver_config)
    expected = compute_exact_ball(height, gravity, restitution, floor, t)
    assert solution.event_t is None
    assert solution.event_indices.tolist() == [0] * 5
    actual = solution.ys, solution.event_times
    assert_same(with_gradients(actual, inputs), with_gradients(expected, inputs), 1e-8)


@pytest.mark.parametrize(
    ("method", "checkpoints"),
    [
        ("dopri5", None),
        pytest.param("dopri5", FEW_STATES, marks=pytest.mark.slow),
        pytest.param("stiff", None, marks=pytest.mark.slow),
    ],
)
def test_doses_and_their_cost_match_closed_form(method, checkpoints):
    inputs = leaves(0.7, [1.0, 2.0, 0.5], [0.5, 1.25, 3.0], [0.0, 1.0, 2.0, 4.0])
    rate, amounts, dose_times, t = inputs
    events = [
        pnode.Event(lambda t, y, i=i: t - dose_times[i], reset=lambda t, y, i=i: y + amounts[i])
        for i in (2, 0, 1)
    ]
    solution = pnode.solve(
        lambda t, y: -rate * y,
        torch.zeros(()),
        t,
        event=events,
        cost=lambda t, y: y,
        method=method,
        checkpoints=checkpoints,
        **(TIGHT if method == "dopri5" else {"rtol": 1e-7}),
    )
    elapsed = t[:, None] - dose_times
    ys = ((elapsed >= 0) * amounts * (-rate * elapsed).exp()).sum(1)
    area = (amounts.sum() - ys[-1]) / rate
    assert solution.event_indices.tolist() == [1, 2, 0]
    assert_same(
        with_gradients((solution.ys, solution.cost, solution.event_times), inputs),
        with_gradients((ys, area, dose_times), inputs),
        1e-7 if method == "dopri5" else 1e-5,
    )


@pytest.mark.slow
@pytest.mark.parametrize("checkpoints", BUDGETS)
def test_integrate_and_fire_neurons_match_closed_form(checkpoints):
    inputs = leaves([1.5, 2.1, 3.3], 0.8, 1.0, 0.1)
    currents, time_constant, threshold, rest = inputs
    spike = pnode.Event(
        lambda t, y: y["v"] - threshold,
        direction=1,
        reset=lambda t, y: {"v": torch.where(y["v"] >= threshold, rest, y["v"])},
    )
    solution = pnode.solve(
        lambda t, y: {"v": (currents - y["v"]) / time_constant},
        {"v": rest.expand(3)},
        [0, 2],
        event=spike,
        checkpoints=checkpoints,
        **TIGHT,
    )
    periods = time_constant * ((currents - rest) / (currents - threshold)).log()
    times = (periods[:, None] * torch.arange(1, 20)).flatten().sort().values
    final = (
        currents
        + (rest - currents) * (-(2 - (2 / periods).floor() * periods) / time_constant).exp()
    )
    assert_same(
        with_gradients((solution.event_times, solution.ys["v"][-1]), inputs),
        with_gradients((times[times < 2], final), inputs),
        1e-6,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "sign", "checkpoints"),
    [("euler", 1, None), ("rk4", -1, FEW_STATES), ("cn", -1, None)],
)
def test_fixed_step_gradient_matches_finite_differences(method, sign, checkpoints):
    f = VectorField()
    y0 = torch.randn(3, requires_grad=True)
    head = nn.Linear(3, 1)
    jump = nn.Linear(3, 3)
    t = (sign * torch.tensor([0.03, 0.21, 0.93, 1.52])).requires_grad_()
    event = pnode.Event(
        lambda t, y: 0.1 * head(y).tanh() + (7 * t).cos(), -1, lambda t, y: y + t * jump(y)
    )

    def evaluate_loss():
        solution = pnode.solve(
            f,
            y0,
            t,
            method=method,
            step_size=0.1,
            event=event,
            cost=lambda t, y: t * y.sin(),
            checkpoints=checkpoints,
        )
        assert len(solution.event_times) >= 2
        return compute_loss((solution.ys, solution.event_times, solution.cost))

    assert_matches_finite_differences(evaluate_loss, [y0, t, f.rate, head.weight, jump.weight])


@pytest.mark.parametrize(
    ("direction", "sign", "expected"),
    [(1, 1, [2, 4]), (-1, 1, [1, 3]), (0, 1, [1, 2, 3, 4]), (1, -1, [-1, -3])],
)
@pytest.mark.parametrize("settings", [{}, {"method": "rk4", "step_size": 0.3}])
def test_direction_selects_crossings_after_zero_at_start(direction, sign, expected, settings):
    event = pnode.Event(lambda t, y: (math.pi * y).sin(), direction, reset=lambda t, y: y)
    solution = pnode.solve(
        lambda t, y: 1 + 0 * y, torch.zeros(()), [0, sign * 4.5], event=event, **settings
    )
    assert solution.event_times.tolist() == pytest.approx(expected)


def test_terminal_event_ignores_other_direction_within_one_step():
    event = pnode.Event(lambda t, y: (y - 1) * (y - 2), direction=1)
    solution = pnode.solve(
        lambda t, y: 1 + 0 * y, torch.zeros(()), [0, 9], first_step=9, event=event
    )
    assert solution.stats.steps == 1
    assert solution.event_t.item() == pytest.approx(2)


@pytest.mark.parametrize("checkpoints", BUDGETS)
@pytest.mark.parametrize("end", [math.inf, 50.0])
def test_terminal_event_ends_solve_with_resets(end, checkpoints):
    inputs = leaves(1.0, 2.0, 0.5, 2.6)
    height, gravity, restitution, end_time = inputs
    f, bounce = make_ball(gravity, restitution, 0.0)
    events = [bounce, lambda t, y: t - end_time]
    y0 = torch.stack([height, 0 * height])
    solution = pnode.solve(f, y0, [0, end], event=events, checkpoints=checkpoints)
    ys, times = compute_exact_ball(
        height, gravity, restitution, 0.0, torch.stack([0 * end_time, end_time])
    )
    assert solution.event_indices.tolist() == [0, 0, 0, 1]
    assert_same(
        with_gradients((solution.ys, solution.event_times, solution.event_t), inputs),
        with_gradients((ys, torch.cat([times, end_time[None]]), end_time), inputs),
        1e-8,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("settings", [{}, {"method": "rk4", "step_size": 0.05}])
def test_output_at_event_time_is_state_after_reset(dtype, settings):
    t = torch.arange(8, dtype=dtype) * 0.3
    dose_times = t[1:].clone().requires_grad_()
    dose = pnode.Event(lambda t, y: t - dose_times, reset=lambda t, y: y + y.new_tensor([1, 0]))
    solution = pnode.solve(
        lambda t, y: y.new_tensor([0, 1]), t.new_zeros(2), t, event=dose, **settings
    )
    assert solution.ys[:, 0].tolist() == pytest.approx(list(range(8)))
    assert solution.event_times.dtype == dtype
    # The second entry of the state is the time, whenever the doses are.
    (gradient,) = torch.autograd.grad(solution.ys[:, 1].sum(), dose_times)
    assert gradient.tolist() == pytest.approx([0] * 7, abs=1e-5)


def test_simultaneous_resets_run_in_list_order():
    (k,) = leaves(2.0)

    def condition(t, y):
        return y[0] - 1

    events = [
        pnode.Event(condition, reset=lambda t, y: y * torch.tensor([0.0, 2.0])),
        pnode.Event(condition, reset=lambda t, y: y + torch.tensor([0.0, 1.0])),
    ]
    solution = pnode.solve(
        lambda t, y: k * torch.tensor([1.0, 0.0]), torch.zeros(2), [0, 1.2], event=events
    )
    assert solution.event_indices.tolist() == [0, 1, 0, 1]
    expected = torch.stack([1.2 * k - 2, 3 + 0 * k])
    assert_same(with_gradients(solution.ys[-1], [k]), with_gradients(expected, [k]))


def test_tied_resets_have_values_but_no_gradient():
    y0 = torch.zeros(2, requires_grad=True)
    spike = pnode.Event(lambda t, y: y - 1, reset=lambda t, y: torch.where(y >= 1, 0, y))
    solution = pnode.solve(lambda t, y: 1 + 0 * y, y0, [0, 1.5], event=spike)
    assert solution.ys[-1].tolist() == pytest.approx([0.5, 0.5])
    with pytest.raises(pnode.SolverError, match="differentiate their times separately"):
        solution.ys[-1, 1].backward()


@pytest.mark.slow
def test_reset_of_dae_matches_closed_form():
    (k,) = leaves(0.8)
    equation = pnode.DAE(
        lambda t, y, r: torch.stack([-k * y[0], 0 * k]), lambda t, y, r: r**2 - y[0]
    )
    count = pnode.Event(
        lambda t, y: y[1] - 0.5, reset=lambda t, y: (y[0] + torch.tensor([0.0, 1.0]), y[1])
    )
    refill = pnode.Event(
        lambda t, y: y[1] - 0.4, reset=lambda t, y: (y[0] * torch.tensor([6.25, 1.0]), y[1])
    )
    y0 = torch.tensor([1.0, 0.0]), torch.ones(())
    solution = pnode.solve(equation, y0, [0, 4.2], event=[count, refill], rtol=1e-6)
    expected = torch.tensor([4, 6.25, 25]).log() / k
    assert_same(with_gradients(solution.event_times, [k]), with_gradients(expected, [k]), 1e-3)


@pytest.mark.parametrize(
    ("dtype", "restitution", "floor", "settings"),
    [
        pytest.param(torch.float64, 0.5, 1.0, {}, marks=pytest.mark.slow),
        pytest.param(torch.float64, 0.3, 0.0, {}, marks=pytest.mark.slow),
        (torch.float64, 0.01, 1.0, {"method": "rk4", "step_size": 0.1}),
        (torch.float32, 0.5, 1.0, {}),
        (torch.float32, 0.1, 0.0, {"method": "rk4", "step_size": 0.1}),
        (torch.float32, 0.05, 1.0, {"method": "stiff"}),
    ],
)
@pytest.mark.parametrize("direction", [-1, 0])
def test_ball_that_comes_to_rest_raises(dtype, restitution, floor, settings, direction):
    f, event = make_ball(2.0, restitution, floor, direction)
    y0 = torch.tensor([floor + 1, 0], dtype=dtype)
    with pytest.raises(pnode.SolverError, match="events accumulate") as info:
        pnode.solve(f, y0, [0, 0.5, 1.001, 9], event=event, **settings)
    assert info.value.t == pytest.approx((1 + restitution) / (1 - restitution), rel=1e-2)
    assert len(info.value.ys) == 3


def test_timer_with_shrinking_period_raises():
    timer = pnode.Event(lambda t, y: y[0] - y[1], reset=lambda t, y: y * torch.tensor([0.0, 0.25]))
    with pytest.raises(pnode.SolverError, match=r"events accumulate at t=1\.333"):
        pnode.solve(
            lambda t, y: torch.tensor([1.0, 0]), torch.tensor([0, 1.0]), [0, 2], event=timer
        )


def test_events_that_would_never_finish_raise(monkeypatch):
    monkeypatch.setattr("pnode._api.segment_limits._MIN_EVENTS_TO_EXTRAPOLATE", 16)
    timer = pnode.Event(lambda t, y: y - 1e-8, reset=lambda t, y: 0 * y)
    with pytest.raises(pnode.SolverError, match="were 1e-08 apart on average"):
        pnode.solve(lambda t, y: 1 + 0 * y, torch.zeros(()), [0, 1], event=timer)


def test_crossings_much_shorter_than_step_are_all_found():
    solution = pnode.solve(
        lambda t, y: 0 * y, torch.zeros(()), [0, 1], first_step=1, event=make_periodic_kick(0.047)
    )
    assert solution.event_times.tolist() == pytest.approx([0.047 * i for i in range(1, 22)])


def test_max_steps_limits_all_segments_together():
    with pytest.raises(pnode.SolverError, match="raise max_steps") as info:
        pnode.solve(decay, torch.ones(()), [0, 9], event=make_periodic_kick(0.1), max_steps=20)
    assert 20 <= info.value.stats.steps < 30


@pytest.mark.slow
@pytest.mark.parametrize(
    "checkpoints",
    [
        pnode.Checkpoints(ram=1),
        pnode.Checkpoints(ram=6),
        pnode.Checkpoints(ram=0, disk=4),
        pnode.Checkpoints(ram=2, disk=3),
        pnode.Checkpoints(memory=400_000),
    ],
)
def test_budget_bounds_whole_solve(checkpoints):
    (rate,) = leaves(0.3)
    scale = rate.exp()  # f reads both a tensor and one that is derived from it.
    y0 = torch.randn(1000, requires_grad=True)
    event_count = 4 if checkpoints.ram == 1 else 12

    def differentiate(checkpoints):
        solution = pnode.solve(
            lambda t, y: -scale * y.tanh() + rate,
            y0,
            [0, 0.25 * event_count + 0.1],
            method="midpoint",
            step_size=0.1,
            event=make_periodic_kick(0.25),
            checkpoints=checkpoints,
            compile=False,
        )
        loss = compute_loss(solution.ys)
        first, second = (torch.autograd.grad(loss, [y0, rate], retain_graph=True) for _ in range(2))
        assert_same(first, second, 0)
        return first, solution.stats

    expected, unlimited_stats = differentiate(None)
    actual, stats = differentiate(checkpoints)
    assert_same(actual, expected)
    assert stats.steps == unlimited_stats.steps < stats.recomputed_steps
    if checkpoints.memory is None:
        assert 0 < stats.peak_checkpoints <= checkpoints.ram + (checkpoints.disk or 0)
    else:
        assert stats.peak_bytes <= checkpoints.memory < unlimited_stats.peak_bytes / 2


@pytest.mark.slow
@pytest.mark.parametrize("has_thread", [False, True])
def test_budget_reproduces_random_numbers_and_buffers(has_thread):
    def differentiate(checkpoints):
        torch.manual_seed(1)
        network = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2), nn.Dropout(0.3))
        kick = pnode.Event(lambda t, y: (10 * t).cos(), reset=lambda t, y: y + torch.rand(4, 2))
        ys = pnode.solve(
            lambda t, y: network(y),
            torch.randn(4, 2),
            [0, 1.5],
            method="euler",
            step_size=0.1,
            event=kick,
            checkpoints=checkpoints,
        ).ys
        torch.rand(3)
        return (
            with_gradients(ys, list(network.parameters())),
            network[1].running_mean,
            torch.rand(1),
        )

    is_done = threading.Event()
    thread = threading.Thread(target=is_done.wait, args=(60 * has_thread,))
    thread.start()
    try:
        if not has_thread:
            thread.join()
        assert_same(differentiate(FEW_STATES), differentiate(None))
    finally:
        is_done.set()
        thread.join()


def test_budget_detects_reset_that_cannot_be_repeated():
    amounts = iter(range(1, 99))
    kick = pnode.Event(lambda t, y: (5 * t).cos(), reset=lambda t, y: y + next(amounts))
    y0 = torch.ones(1, requires_grad=True)
    ys = pnode.solve(decay, y0, [0, 2], event=kick, checkpoints=FEW_STATES).ys
    with pytest.raises(pnode.SolverError, match="gave a different result"):
        ys.sum().backward()


@pytest.mark.slow
def test_segments_receive_only_nearby_times(monkeypatch):
    """The total length of their time grids is linear in the number of events."""
    point_counts = []
    integrate = segment_driver.SolveDriver._integrate

    def count_points(driver, problem, *arguments):
        point_counts.append(len(problem.time_grid.points) + len(problem.time_grid.outputs))
        return integrate(driver, problem, *arguments)

    monkeypatch.setattr(segment_driver.SolveDriver, "_integrate", count_points)
    t = torch.linspace(0, 19.95, 201)
    solution = pnode.solve(
        decay,
        torch.ones(()),
        t,
        method="rk4",
        step_size=0.05,
        stops=t.flip(0) + 0.01,
        event=make_periodic_kick(0.2),
    )
    elapsed = t[:, None] - 0.2 * torch.arange(100)
    assert_same(solution.ys, ((elapsed >= 0) * (-elapsed).exp()).sum(1), 1e-6)
    assert max(point_counts[1:]) < point_counts[0] / 3


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"method": "rk4", "step_size": 0.02}, {"method": "rk4"}])
def test_windows_after_early_reset_cover_all_outputs(settings):
    inputs = leaves(0.7, 0.013, torch.linspace(0, 3, 76).tolist())
    rate, dose_time, t = inputs
    dose = pnode.Event(lambda t, y: t - dose_time, reset=lambda t, y: y + 1)
    solution = pnode.solve(
        lambda t, y: -rate * y, torch.zeros(()), t, event=dose, jumps=[1.01, 0.5], **settings
    )
    expected = (t > dose_time) * (-rate * (t - dose_time)).exp()
    assert_same(with_gradients(solution.ys, inputs), with_gradients(expected, inputs), 1e-5)


def test_event_is_module_with_parameters():
    event = pnode.Event(nn.Bilinear(1, 1, 1), direction=1, reset=nn.Bilinear(1, 1, 1))
    restored = pickle.loads(pickle.dumps(event))
    assert restored.direction == 1
    assert len(list(restored.parameters())) == 4


@pytest.mark.parametrize("checkpoints", BUDGETS)
def test_second_derivative_raises(checkpoints):
    y0 = torch.ones((), requires_grad=True)
    ys = pnode.solve(decay, y0, [0, 1], event=make_periodic_kick(0.7), checkpoints=checkpoints).ys
    with pytest.raises(NotImplementedError, match="event"):
        torch.autograd.grad(ys[-1], y0, create_graph=True)


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ((0.5,), TypeError, "condition must be a function"),
        ((decay, 2), ValueError, "direction must be"),
        ((decay, 0, 1.0), TypeError, "reset must be None or a function"),
    ],
)
def test_invalid_event_raises(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        pnode.Event(*arguments)


@pytest.mark.parametrize(
    ("equation", "end", "reset", "error_type", "message"),
    [
        (decay, 2, lambda t, y: y[0], ValueError, "reset returned shape"),
        (decay, 2, lambda t, y: None, TypeError, "reset returned NoneType"),
        (decay, 2, lambda t, y: y / 0, pnode.SolverError, "reset of event 0 returned NaN"),
        (decay, math.inf, decay, ValueError, "would never end"),
        (pnode.DDE(lambda t, y, z: -z[0], 1.0, 1.0), 2, decay, NotImplementedError, "a DDE"),
    ],
)
def test_invalid_reset_raises(equation, end, reset, error_type, message):
    with pytest.raises(error_type, match=message):
        pnode.solve(
            equation, torch.ones(2), [0, end], event=pnode.Event(lambda t, y: t - 1, reset=reset)
        )


def test_sde_has_resets_but_no_gradient_for_their_times():
    (drift,) = leaves(2.0)
    equation = pnode.SDE(lambda t, y: drift + 0 * y, lambda t, y: 0.01 + 0 * y)
    spike = pnode.Event(lambda t, y: y - 1, 1, lambda t, y: 0 * y)
    arguments = equation, torch.zeros(1), [0, 1.75]
    with torch.no_grad():
        solution = pnode.solve(*arguments, step_size=0.05, event=spike)
    assert solution.event_times.tolist() == pytest.approx([0.5, 1, 1.5], abs=0.03)
    with pytest.raises(NotImplementedError, match="time of a reset"):
        pnode.solve(*arguments, step_size=0.05, event=spike)
    ys = pnode.solve(*arguments, step_size=0.05, event=make_periodic_kick(0.62)).ys
    assert torch.autograd.grad(ys[-1], drift)[0].item() == pytest.approx(1.75)


def test_float32_state_at_late_time_with_hold_signal_matches_closed_form():
    (rate,) = leaves(1.0)
    signal = pnode.Signal([1000, 1000.5, 1002], [1.0, 3.0], "hold")
    spike = pnode.Event(lambda t, y: y - 0.3, 1, lambda t, y: 0 * y * signal(t))
    solution = pnode.solve(
        lambda t, y: rate * signal(t) + 0 * y, torch.zeros(()).float(), [1000, 1001], event=spike
    )
    expected = [0.3, *(0.5 + (0.1 + 0.3 * i) / 3 for i in range(5))]
    assert (solution.event_times - 1000).tolist() == pytest.approx(expected, abs=1e-5)
    assert torch.autograd.grad(solution.ys[-1], rate)[0].item() == pytest.approx(2, rel=1e-4)


def test_transformed_gradient_of_event_times_matches_closed_form():
    refill = pnode.Event(lambda t, y: y - 0.5, -1, lambda t, y: 2 * y)

    def sum_times(rate):
        solution = pnode.solve(lambda t, y: -rate * y, torch.ones(()), [0, 2], event=refill)
        return solution.event_times.sum()

    assert torch.func.grad(sum_times)(torch.tensor(1.0)).item() == pytest.approx(-3 * math.log(2))


@pytest.mark.parametrize("settings", [{}, {"method": "rk4", "step_size": 0.02}])
def test_output_at_reset_has_gradient_of_state_after_reset(settings):
    inputs = leaves([0.5, 1.0], [0.0, 0.5, 1.0])
    dose_times, t = inputs
    dose = pnode.Event(lambda t, y: t - dose_times, reset=lambda t, y: y + 1)
    ys = pnode.solve(decay, torch.ones(()), t, event=dose, **settings).ys
    elapsed = t[:, None] - dose_times
    expected = (t[0] - t).exp() + ((elapsed >= 0) * (-elapsed).exp()).sum(1)
    assert_same(with_gradients(ys, inputs), with_gradients(expected, inputs), 1e-5)
