"""`CDE` against closed forms and backpropagation, and its use with other features."""

import math

import pytest
import torch
from driven_models import (
    BATCH_SIZE,
    ControlledField,
    assert_close,
    differentiate,
    differentiate_twice,
    make_initial_state,
)
from reference import integrate
from torch.autograd import forward_ad

import pnode

KNOTS = torch.tensor([0.0, 0.25, 0.375, 0.75, 0.875, 1.0], dtype=torch.float64)
FINE_STEPS = {"method": "dopri5", "step_size": 1 / 64}


def make_problem(*, learns_samples):
    """Return a field, samples, an initial state, and the tensors that need gradients."""
    field = ControlledField()
    samples = torch.randn(len(KNOTS), BATCH_SIZE, 2, requires_grad=learns_samples)
    y0 = make_initial_state()
    return field, samples, y0, [y0, *field.parameters(), *[samples] * learns_samples]


def solve(field, control, y0, t=KNOTS, **settings):
    return pnode.solve(pnode.CDE(field, control), y0, t, **{"method": "rk4"} | settings).ys


def integrate_pieces(field, samples, y0, knots=KNOTS):
    """Take one step of the 3/8 rule on each piece of the linear interpolant of `samples`."""
    ys = [y0]
    for index, slope in enumerate(samples.diff(dim=0) / knots.diff()[:, None, None]):

        def f(t, y, slope=slope):
            return torch.einsum("bij,bj->bi", field(t, y), slope)

        ys.append(integrate(f, ys[-1], knots[index : index + 2])[-1])
    return torch.stack(ys)


@pytest.mark.slow
@pytest.mark.parametrize("learns_samples", [False, True])
def test_every_storage_matches_backpropagation(learns_samples, solver_config):
    field, samples, y0, inputs = make_problem(learns_samples=learns_samples)
    ys = solve(field, pnode.Signal(KNOTS, samples), y0, **solver_config)
    expected = differentiate(integrate_pieces(field, samples, y0), inputs)
    assert_close(differentiate(ys, inputs), expected)


def test_default_trace_follows_new_samples_in_every_solve():
    field, _, y0, inputs = make_problem(learns_samples=False)
    for _ in range(2):
        samples = torch.randn(len(KNOTS), BATCH_SIZE, 2)
        solution = pnode.solve(
            pnode.CDE(field, pnode.Signal(KNOTS, samples)), y0, KNOTS, method="rk4"
        )
        expected = differentiate(integrate_pieces(field, samples, y0), inputs)
        assert_close(differentiate(solution.ys, inputs), expected)
        assert solution.stats.compiler == "trace"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout", "learns_samples", "settings", "tolerance"),
    [
        ("linear", "shared", False, FINE_STEPS, 1e-6),
        ("linear", "shared", True, {"rtol": 1e-6}, 1e-4),
        ("cubic", "shared", False, {"rtol": 1e-6}, 1e-4),
        ("cubic", "shared", True, FINE_STEPS, 1e-6),
        ("cubic", "missing", False, FINE_STEPS, 1e-6),
        ("linear", "missing", True, FINE_STEPS, 1e-6),
        ("linear", "separate", False, {"rtol": 1e-6}, 1e-4),
        ("cubic", "separate", False, FINE_STEPS, 1e-5),
        ("linear", "shared", True, {"method": "stiff", "step_size": 1 / 16}, 1e-3),
    ],
)
def test_commuting_linear_equation_matches_closed_form(
    kind, layout, learns_samples, settings, tolerance
):
    """The solution of dy = y (rates @ dX) is y0 exp(rates @ (X(t) - X(0)))."""
    times = KNOTS
    samples = 0.3 * torch.randn(len(KNOTS), 2, 2)
    if layout == "missing":
        samples[0, 0, 0] = samples[2, 1, 0] = samples[3:, 1, 1] = math.nan
    elif layout == "separate":
        times = torch.stack([KNOTS, 0.1 + 0.8 * KNOTS**2])
    control = pnode.Signal(times, samples.requires_grad_(learns_samples), kind)
    rates = torch.randn(3, 2, requires_grad=True)
    inputs = [rates, *[samples] * learns_samples]
    equation = pnode.CDE(lambda t, y: y.unsqueeze(-1) * rates, control)
    ys = pnode.solve(equation, torch.ones(2, 3), [0, 0.5, 1], **settings).ys
    expected = torch.stack([torch.exp((control(t) - control(0)) @ rates.T) for t in (0, 0.5, 1)])
    assert_close(differentiate(ys, inputs), differentiate(expected, inputs), tolerance)


@pytest.mark.parametrize("control_shape", [(25,), (2, 25)])
def test_wide_constant_field_gives_its_product_with_the_increment(control_shape):
    matrix = torch.randn(2, 20, 25, requires_grad=True)
    samples = torch.randn(len(KNOTS), *control_shape)
    actual = solve(lambda t, y: matrix, pnode.Signal(KNOTS, samples), torch.zeros(2, 20))[-1]
    expected = torch.einsum("bij,bj->bi", matrix, (samples[-1] - samples[0]).expand(2, 25))
    assert_close(differentiate(actual, matrix), differentiate(expected, matrix))


class Circle:
    """A control that is not a Signal."""

    def __init__(self, radius):
        self.radius = radius

    def derivative(self, t):
        return self.radius * torch.stack([-t.sin(), t.cos()])


def test_iterated_integral_of_a_circle_is_its_area():
    radius = torch.tensor(1.5, requires_grad=True)

    def field(t, y):
        return {"x": torch.tensor([[1.0, 0]]), "area": torch.stack([0 * y["x"], y["x"]], -1)}

    y0 = {"x": torch.zeros(1), "area": torch.zeros(1)}
    solution = pnode.solve(pnode.CDE(field, Circle(radius)), y0, [0, math.tau], step_size=0.1)
    expected = differentiate(math.pi * radius**2, radius)
    assert_close(differentiate(solution.ys["area"][-1, 0], radius), expected, 1e-7)
    assert solution.stats.compiler == "trace"


@pytest.mark.parametrize("learns_samples", [False, True])
def test_second_derivative_matches_backpropagation(learns_samples):
    field, samples, y0, inputs = make_problem(learns_samples=learns_samples)
    actual = differentiate_twice(solve(field, pnode.Signal(KNOTS, samples), y0), inputs)
    assert_close(actual, differentiate_twice(integrate_pieces(field, samples, y0), inputs))


def test_forward_mode_has_the_tangent_of_the_samples():
    field, samples, y0, _ = make_problem(learns_samples=False)
    direction = torch.randn_like(samples)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(samples, direction)
        actual = forward_ad.unpack_dual(solve(field, pnode.Signal(KNOTS, dual), y0))
        expected = forward_ad.unpack_dual(integrate_pieces(field, dual, y0))
        assert_close(tuple(actual), tuple(expected))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linear", "cubic"])
def test_gradients_of_output_times_and_of_a_lag_match_closed_form(kind):
    signal = pnode.Signal(KNOTS, torch.randn(len(KNOTS), 1), kind)
    lag = torch.tensor(0.07, requires_grad=True)
    t = torch.tensor([0.1, 0.5, 0.97], requires_grad=True)

    class Lagged:
        def derivative(self, t):
            return signal.derivative(t - lag)

    for control, shift, inputs in ((signal, 0, [t]), (Lagged(), lag, [t, lag])):
        equation = pnode.CDE(lambda t, y: y.unsqueeze(-1), control)
        ys = pnode.solve(equation, torch.ones(1), t, rtol=1e-8, refine=False).ys
        expected = torch.exp(signal(t - shift) - signal(t[0] - shift))
        assert_close(differentiate(ys, inputs), differentiate(expected, inputs), 1e-5)


def test_decreasing_time_matches_backpropagation():
    field, samples, y0, inputs = make_problem(learns_samples=False)
    ys = solve(field, pnode.Signal(KNOTS, samples), y0, KNOTS.flip(0))
    expected = integrate_pieces(field, samples.flip(0), y0, KNOTS.flip(0))
    assert_close(differentiate(ys, inputs), differentiate(expected, inputs))


def test_float32_steps_stay_on_their_side_of_each_knot():
    torch.set_default_dtype(torch.float32)
    knots = torch.linspace(0, 1, 40)
    field, _, y0, inputs = make_problem(learns_samples=False)
    samples = 0.2 * torch.randn(40, BATCH_SIZE, 2)
    ys = solve(field, pnode.Signal(knots, samples), y0, knots, checkpoints=pnode.Checkpoints(ram=3))
    expected = differentiate(integrate_pieces(field, samples, y0, knots), inputs)
    assert_close(differentiate(ys, inputs), expected, 1e-4)


def test_cost_and_event_match_closed_form():
    rate = torch.tensor(0.5, requires_grad=True)
    control = pnode.Signal([0, 1, 2], [[0.0], [1.0], [4.0]])
    equation = pnode.CDE(lambda t, y: rate * torch.ones(1, 1), control)
    cost = pnode.solve(equation, torch.zeros(1), [0, 2], cost=lambda t, y: y.sum()).cost
    assert_close(differentiate(cost, rate), differentiate(3 * rate, rate))
    event_t = pnode.solve(equation, torch.zeros(1), [0, 2], event=lambda t, y: y - 1).event_t
    assert_close(differentiate(event_t, rate), differentiate(1 + (1 / rate - 1) / 3, rate))


def test_samples_that_change_before_a_recomputation_raise_an_error():
    field, _, y0, _ = make_problem(learns_samples=False)
    control = pnode.Signal(torch.linspace(0, 1, 40), torch.randn(40, BATCH_SIZE, 2))
    ys = solve(field, control, y0, [0, 1], checkpoints=pnode.Checkpoints(graphs=False))
    control.values.mul_(2)
    with pytest.raises(pnode.SolverError, match="gave a different result"):
        ys.sum().backward()


@pytest.mark.parametrize(
    ("sample_shape", "message"),
    [
        ((BATCH_SIZE, 5), r"Return the shape \(4, 3, 5\)"),
        ((7, 2), "must have the state's batch dimensions"),
        ((), "followed by one for the channels"),
    ],
)
def test_mismatched_control_raises_value_error(sample_shape, message):
    control = pnode.Signal(KNOTS, torch.randn(len(KNOTS), *sample_shape))
    with pytest.raises(ValueError, match=message):
        solve(ControlledField(), control, make_initial_state())


def test_control_without_a_derivative_is_rejected():
    with pytest.raises(TypeError, match="method derivative"):
        pnode.CDE(ControlledField(), torch.randn(5, 2))
    with pytest.raises(ValueError, match="changes only by jumps"):
        pnode.CDE(ControlledField(), pnode.Signal(KNOTS, torch.randn(6, 2), "hold"))
