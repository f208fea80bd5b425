"""Events of each sample, compared with closed forms."""

import math

import pytest
import torch

import pnode
from pnode import Event


def make_fall(gravity):
    return lambda t, y: torch.stack([y[:, 1], -gravity * torch.ones_like(t)], dim=1)


def get_height(t, y):
    return y[:, 0]


def make_bounce(restitution, direction=-1):
    def reset(t, y):
        return torch.stack([y[:, 0], -restitution * y[:, 1]], dim=1)

    return Event(get_height, direction, reset)


def drop_from(heights):
    return torch.stack([heights, torch.zeros_like(heights)], dim=1)


def assert_same_gradients(actual, expected, inputs, tolerance):
    weights = torch.linspace(1, 2, actual.numel()).view(actual.shape)
    gradients = [
        torch.autograd.grad((weights * x).sum(), inputs, retain_graph=True, materialize_grads=True)
        for x in (actual, expected)
    ]
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
    torch.testing.assert_close(*gradients, rtol=0, atol=10 * tolerance)


@pytest.mark.parametrize(
    "settings",
    [{}, {"method": "rk4", "step_size": 0.3}, {"method": "stiff"}, {"compile": False}],
    ids=str,
)
def test_terminal_events_are_located_per_sample(settings):
    heights = torch.tensor([2.0, 5.0, 100.0], requires_grad=True)
    gravity = torch.tensor(2.0, requires_grad=True)
    floor = torch.tensor(1.0, requires_grad=True)
    t = torch.tensor([[0.0, 1.5, 3.0], [1.0, 2.5, 4.0], [0.0, 1.5, 3.0]], requires_grad=True)
    solution = pnode.solve(
        make_fall(gravity), drop_from(heights), t, event=lambda t, y: y[:, 0] - floor, **settings
    )
    inputs = [heights, gravity, floor, t]
    fall_times = (2 * (heights - floor) / gravity).sqrt()
    assert solution.event_t[2].isnan()
    assert_same_gradients(solution.event_t[:2], (t[:, 0] + fall_times)[:2], inputs, 1e-9)
    elapsed = torch.minimum(t.T - t[:, 0], fall_times)
    expected = torch.stack([heights - gravity * elapsed**2 / 2, -gravity * elapsed], dim=2)
    assert_same_gradients(solution.ys, expected, inputs, 1e-9)
    assert (solution.ys[-1, :, 0] > floor).all()
    assert solution.event_indices.tolist() == [[0, 0, -1]]


@pytest.mark.parametrize(("direction", "phase"), [(1, 2), (-1, 1), (0, 1)])
@pytest.mark.parametrize("sign", [1, -1])
def test_direction_selects_the_crossing(direction, phase, sign):
    """The condition starts at zero, and varies much faster than the state."""
    frequencies = torch.tensor([1.0, 7.0, 300.0])
    event = Event(lambda t, y: (sign * frequencies * t).sin(), direction)
    t = [0, sign * math.inf]
    solution = pnode.solve(lambda t, y: 0 * y, torch.ones(3), t, batched=True, event=event)
    torch.testing.assert_close(solution.event_t, sign * phase * math.pi / frequencies)


def test_first_of_several_events_ends_each_sample():
    velocities = torch.tensor([2.0, -1.0, 0.1, 1.0])
    events = [lambda t, y: (1 - y, y + 3), Event(lambda t, y: t - 4)]
    y0 = torch.tensor([0.0, 0.0, 0.0, 1.0])
    solution = pnode.solve(lambda t, y: velocities, y0, [0, 10], batched=True, event=events)
    torch.testing.assert_close(solution.event_t, torch.tensor([0.5, 3.0, 4.0, 0.0]))
    torch.testing.assert_close(solution.ys[-1], torch.tensor([1.0, -3.0, 0.4, 1.0]))
    assert solution.event_indices.tolist() == [[0, 0, 1, 0]]


@pytest.mark.parametrize(
    ("direction", "settings"),
    [
        (-1, {}),
        (0, {"checkpoints": pnode.Checkpoints(ram=2), "dense_output": True}),
        (0, {"method": "rk4", "step_size": 0.5}),
        pytest.param(-1, {"method": "stiff"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_bounces_match_closed_form(direction, settings):
    heights = torch.tensor([1.0, 2.5, 30.0], requires_grad=True)
    restitutions = torch.tensor([0.7, 0.5, 0.9], requires_grad=True)
    gravity = torch.tensor(2.0, requires_grad=True)
    t = torch.tensor([0.0, 1.2, 2.0, 3.7], requires_grad=True)
    event = make_bounce(restitutions, direction)
    solution = pnode.solve(
        make_fall(gravity), drop_from(heights), t, batched=True, event=event, **settings
    )
    inputs = [heights, restitutions, gravity, t]

    fall_times = (2 * heights / gravity).sqrt()
    speeds = gravity * fall_times * restitutions ** torch.arange(4)[:, None]
    bounce_times = t[0] + (2 * speeds / gravity).cumsum(dim=0) - fall_times
    has_occurred = bounce_times[:3] < t[-1]
    assert torch.equal(solution.event_times.isnan(), ~has_occurred)
    assert solution.event_t.isnan().all()
    actual_times = solution.event_times[has_occurred]
    assert_same_gradients(actual_times, bounce_times[:3][has_occurred], inputs, 1e-9)

    flights = (t[:, None, None] > bounce_times).sum(dim=1)
    remaining = bounce_times.gather(0, flights) - t[:, None]
    expected = speeds.gather(0, flights) * remaining - gravity * remaining**2 / 2
    ys = solution.evaluate(t) if "dense_output" in settings else solution.ys
    assert_same_gradients(ys[..., 0], expected, inputs, 1e-9)


def test_doses_at_the_times_of_each_sample():
    """The samples are stationary until their first dose. An output at a dose includes it."""
    dose_times = torch.tensor([[0.5, 2.0], [1.5, 9.0], [0.25, 0.3]], requires_grad=True)
    amounts = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    rates = torch.tensor([0.5, 1.0, 2.0], requires_grad=True)
    dose = Event(lambda t, y: t[:, None] - dose_times, reset=lambda t, y: y + amounts)
    t = torch.tensor([0.0, 1.0, 2.0, 3.0])
    solution = pnode.solve(lambda t, y: -rates * y, torch.zeros(3), t, batched=True, event=dose)
    elapsed = t[:, None, None] - dose_times
    expected = amounts * ((elapsed >= 0) * (-rates[:, None] * elapsed).exp()).sum(dim=2)
    assert_same_gradients(solution.ys, expected, [dose_times, amounts, rates], 1e-6)
    assert solution.event_indices.tolist() == [[0, 0, 0], [0, -1, 0]]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-5), (torch.float32, 1e-4)])
def test_spikes_continue_until_a_terminal_event(dtype, tolerance):
    """Each sample is a leaky integrator that counts its spikes, and ends half-way to its third."""
    currents = torch.tensor([1.5, 2.0, 4.0], dtype=dtype, requires_grad=True)

    def rhs(t, y):
        return {"voltage": currents - y["voltage"], "count": torch.zeros_like(t)}

    def reset(t, y):
        voltage = y["voltage"]
        return {"voltage": torch.where(voltage >= 1, 0, voltage), "count": y["count"] + 1}

    events = [
        Event(lambda t, y: y["voltage"] - 1, 1, reset),
        Event(lambda t, y: y["voltage"] - 0.5 + 10 * (y["count"] - 2), 1),
    ]
    y0 = {"voltage": torch.zeros(3, dtype=dtype), "count": torch.zeros(3, dtype=dtype)}
    solution = pnode.solve(rhs, y0, [0, math.inf], batched=True, event=events)
    expected = -2 * (1 - 1 / currents).log() - (1 - 0.5 / currents).log()
    assert_same_gradients(solution.event_t, expected, [currents], tolerance)
    assert solution.event_indices.tolist() == [[0] * 3, [0] * 3, [1] * 3]


@pytest.mark.parametrize(
    ("dtype", "restitution", "floor", "direction"),
    [
        (torch.float64, 0.05, 0.0, -1),
        (torch.float64, 1e-9, 1.0, -1),
        (torch.float32, 0.3, 1.0, 0),
        pytest.param(torch.float64, 0.7, 1.0, 0, marks=pytest.mark.slow),
        pytest.param(torch.float32, 0.8, 0.0, -1, marks=pytest.mark.slow),
    ],
)
def test_accumulating_events_fail_only_their_sample(dtype, restitution, floor, direction):
    restitutions = torch.tensor([1.0, restitution], dtype=dtype)
    event = Event(lambda t, y: y[:, 0] - floor, direction, make_bounce(restitutions).reset)
    y0 = drop_from(torch.full((2,), floor + 1, dtype=dtype))
    with pytest.raises(pnode.SolverError, match=r"Sample 1 .*events accumulate") as raised:
        pnode.solve(make_fall(2.0), y0, [0, 10], batched=True, event=event)
    assert raised.value.samples == [1]
    assert raised.value.t == pytest.approx((1 + restitution) / (1 - restitution), rel=0.01)
    assert raised.value.ys[-1, 0, 0].item() == pytest.approx(floor + 1, abs=1e-3)


def test_failed_sample_has_no_events_and_a_zero_gradient():
    restitutions = torch.tensor([0.9, 0.01], requires_grad=True)
    solution = pnode.solve(
        make_fall(2.0),
        drop_from(torch.ones(2)),
        [0, 3],
        batched=True,
        event=make_bounce(restitutions),
        on_failure="nan",
    )
    assert solution.success.tolist() == [True, False]
    assert solution.event_indices.tolist() == [[0, -1], [0, -1]]
    solution.event_times.nansum().backward()
    torch.testing.assert_close(restitutions.grad, torch.tensor([2.0, 0.0]))


def test_events_count_against_max_steps():
    event = Event(lambda t, y: y - 1, reset=lambda t, y: 0 * y)
    rates = torch.tensor([0.1, 1000.0])
    with pytest.raises(pnode.SolverError, match=r"Sample 1 .*max_steps=20"):
        pnode.solve(
            lambda t, y: rates, torch.zeros(2), [0, 1], batched=True, event=event, max_steps=20
        )


def test_unbounded_sample_without_an_event_fails():
    rates = torch.tensor([1.0, -1.0])
    with pytest.raises(pnode.SolverError, match=r"Sample 1 .*no event"):
        pnode.solve(
            lambda t, y: rates,
            torch.zeros(2),
            [0, math.inf],
            batched=True,
            event=lambda t, y: y - 1,
        )


def test_event_without_a_derivative_raises_only_if_the_loss_uses_it():
    y0 = torch.zeros(2, requires_grad=True)
    is_smooth = torch.tensor([True, False])

    def condition(t, y):
        return torch.where(is_smooth, y - 1, (y - 1).sign() + 0.5 + y / 10)

    event_t = pnode.solve(lambda t, y: t**0, y0, [0, 2], batched=True, event=condition).event_t
    torch.testing.assert_close(event_t, torch.ones(2))
    torch.testing.assert_close(torch.autograd.grad(event_t[0], y0)[0], torch.tensor([-1.0, 0.0]))
    event_t = pnode.solve(lambda t, y: t**0, y0, [0, 2], batched=True, event=condition).event_t
    with pytest.raises(pnode.SolverError, match="has no derivative"):
        event_t[1].backward()


@pytest.mark.parametrize(
    ("event", "error_type", "message"),
    [
        (lambda t, y: y[0], ValueError, r"returned shape \(2,\) for 3 samples"),
        (lambda t, y: y[:, 0] > 0, TypeError, "torch.bool"),
        (lambda t, y: y[:, 0] - y.mean(), ValueError, "condition couples the samples"),
        (lambda t, y: (0.5 - t).sqrt() + 1, pnode.SolverError, "condition returned NaN"),
        (Event(get_height, reset=lambda t, y: y / 0), pnode.SolverError, "reset returned NaN"),
        (Event(get_height, reset=lambda t, y: y[0]), ValueError, "reset returned shape"),
    ],
)
def test_invalid_event_raises(event, error_type, message):
    with pytest.raises(error_type, match=message):
        pnode.solve(make_fall(2.0), drop_from(torch.ones(3)), [0, 2], batched=True, event=event)


def test_float32_output_at_a_dose_time_includes_the_dose():
    t = 12.1 * torch.arange(7, dtype=torch.float32)
    dose = Event(lambda t_now, y: t_now[:, None] - t[1:6], reset=lambda t, y: y + 1)
    y0 = torch.ones(2, dtype=torch.float32)
    solution = pnode.solve(
        lambda t, y: -0.1 * y, y0, t, batched=True, event=dose, dense_output=True
    )
    elapsed = t[:, None] - t[:6]
    expected = ((elapsed >= 0) * (-0.1 * elapsed).exp()).sum(dim=1)
    for ys in (solution.ys, solution.evaluate(t)):
        torch.testing.assert_close(ys[:, 0], expected, rtol=0, atol=1e-4)
