"""The time and state of an event, and their gradients."""

import math

import numpy as np
import pytest
import torch
import torchdiffeq
from delay_reference import assert_matches_finite_differences, leaves
from reference import VectorField, assert_same, compute_loss, with_gradients
from torch import nn

import pnode
from pnode._equations.event_search import _compute_max_misfit_ratio, compute_misfit_ratios

BOUNCE_COUNT = 4
METHOD_OPTIONS = {
    "dopri5": {},
    "rk4": {"method": "rk4", "options": {"step_size": 0.1}},
    "stiff": {"method": "stiff"},
    "dopri8": {"method": "dopri8"},
}


def simulate_bounces(height, gravity, restitution, floor, t0, **options):
    """Return the times of a ball's bounces, and its velocity after the last one."""

    def f(t, y):
        return torch.stack([y[1], -gravity])

    t = t0
    y = torch.stack([height, 0 * height])
    bounce_times = []
    for _ in range(BOUNCE_COUNT):
        t, ys = pnode.odeint_event(f, y, t, event_fn=lambda t, y: y[0] - floor, **options)
        y = torch.stack([ys[-1, 0], -restitution * ys[-1, 1]])
        bounce_times.append(t)
    return torch.stack(bounce_times), y[1]


@pytest.mark.parametrize(
    ("method", "solver_config"),
    [
        ("dopri5", "graphs"),
        ("dopri5", "petsc"),
        ("dopri5", "traced-few-states"),
        ("rk4", "few-states"),
        ("rk4", "petsc"),
        ("rk4", "traced-graphs"),
        ("stiff", "stages"),
        ("stiff", "traced-states"),
        ("dopri8", "states"),
        ("dopri8", "stages"),
    ],
    indirect=["solver_config"],
)
def test_bouncing_ball_matches_closed_form(method, solver_config):
    inputs = leaves(3.0, 9.8, 0.8, 0.4, 0.2)
    height, gravity, restitution, floor, t0 = inputs
    fall_time = (2 * (height - floor) / gravity).sqrt()
    times = t0 + fall_time * (2 * (restitution ** torch.arange(BOUNCE_COUNT)).cumsum(0) - 1)
    velocity = gravity * fall_time * restitution**BOUNCE_COUNT
    actual = simulate_bounces(*inputs, **METHOD_OPTIONS[method], **solver_config)
    assert_same(with_gradients(actual, inputs), with_gradients((times, velocity), inputs), 1e-8)


@pytest.mark.parametrize(
    ("method", "direction"),
    [("euler", 1), ("rk4", -1), ("dopri5", 1), ("cn", 1), ("stiff", -1)],
)
def test_gradient_matches_finite_differences(method, direction):
    f = VectorField()
    y0 = torch.randn(3, requires_grad=True)
    head = nn.Linear(3, 1)
    t = (direction * torch.tensor([0.03, 0.21, 3.0, 4.0])).requires_grad_()

    def event(t, y):
        return 0.1 * head(y).tanh() + 0.77 - direction * t

    def evaluate_loss():
        solution = pnode.solve(f, y0, t, method=method, step_size=0.1, event=event)
        assert len(solution.ys) == 3
        return compute_loss((solution.ys, solution.event_t))

    assert_matches_finite_differences(evaluate_loss, [y0, t, f.rate, head.weight])


class Rotation(nn.Module):
    def forward(self, t, y):
        return y[1], -y[0]


@pytest.mark.parametrize("interface", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize("reverse_time", [False, True])
def test_tuple_state_with_several_conditions_matches_torchdiffeq(interface, reverse_time):
    y0 = tuple(leaves([1.0], [0.3]))

    def compute_gradients(library):
        result = library.odeint_event(
            Rotation(),
            y0,
            torch.tensor(0.5),
            event_fn=lambda t, y: torch.cat([y[0] + 0.5, y[1] - 5]),
            reverse_time=reverse_time,
            odeint_interface=getattr(library, interface),
            rtol=1e-9,
        )
        return with_gradients(result, y0)

    assert_same(compute_gradients(pnode), compute_gradients(torchdiffeq), 1e-6)


def test_event_on_algebraic_variable_matches_closed_form():
    (k,) = leaves(0.8)
    equation = pnode.DAE(lambda t, q, r: -k * q, lambda t, q, r: r**2 - q)
    y0 = tuple(torch.ones(2))
    event_t, _ = pnode.odeint_event(equation, y0, 0, event_fn=lambda t, y: y[1] - 0.5)
    assert_same(with_gradients(event_t, [k]), with_gradients(math.log(4) / k, [k]), 1e-4)


def test_event_in_dde_matches_closed_form():
    (delay,) = leaves(0.8)
    equation = pnode.DDE(lambda t, y, z: -z[0], delay, 1.0)
    event_t = pnode.solve(equation, torch.ones(()), [0, 5], event=lambda t, y: y).event_t
    expected = delay + 1 - (2 * delay - 1).sqrt()
    assert_same(with_gradients(event_t, [delay]), with_gradients(expected, [delay]), 1e-7)


def test_first_of_two_zeros_in_one_step_is_found():
    def f(t, y):
        return torch.stack([y[1], -torch.ones(())])

    y0 = torch.tensor([0.0, 1.0])
    solution = pnode.solve(f, y0, [0, 7], first_step=7, event=lambda t, y: 0.499 - y[0])
    assert solution.stats.steps == 1
    assert solution.event_t.item() == pytest.approx(1 - 0.002**0.5)


def test_late_event_is_accurate_in_float32():
    y0 = torch.zeros(()).float().requires_grad_()
    event_t, ys = pnode.odeint_event(lambda t, y: 1 + 0 * y, y0, 0, event_fn=lambda t, y: y - 1000)
    assert event_t.dtype == torch.float32
    assert ys.tolist() == pytest.approx([0, 1000], rel=1e-6)
    assert torch.autograd.grad(event_t, y0)[0].item() == pytest.approx(-1, rel=1e-5)


def test_solve_returns_all_outputs_if_no_event_occurs():
    solution = pnode.solve(lambda t, y: -y, torch.ones(1), [0, 1, 2], event=lambda t, y: y + 1)
    assert solution.event_t is None
    assert len(solution.ys) == 3


@pytest.mark.parametrize("options", [{}, {"method": "euler", "step_size": 0.1}])
def test_odeint_event_raises_if_no_event_occurs(options):
    with pytest.raises(pnode.SolverError, match="had not fired by"):
        pnode.odeint_event(
            lambda t, y: -y,
            torch.ones(1),
            0,
            event_fn=lambda t, y: y + 1,
            max_steps=1000,
            **options,
        )


def test_event_at_initial_time_returns_initial_state():
    y0 = torch.ones(1)
    event_t, ys = pnode.odeint_event(lambda t, y: -y, y0, 2.0, event_fn=lambda t, y: y - 1)
    assert event_t == 2
    assert ys.tolist() == [[1], [1]]


def test_event_with_zero_derivative_has_time_but_no_gradient():
    y0 = torch.ones((), requires_grad=True)
    event_t, _ = pnode.odeint_event(lambda t, y: -y, y0, 0, event_fn=lambda t, y: (y - 0.5).sign())
    assert event_t.item() == pytest.approx(math.log(2), abs=1e-6)
    with pytest.raises(pnode.SolverError, match="only grazes"):
        event_t.backward()


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"event_fn": lambda t, y: y < 0.5}, TypeError, "changes sign"),
        ({"event_fn": lambda t, y: (y - 0.5).sqrt() + 1}, pnode.SolverError, "returned NaN"),
        ({"event_fn": 0.5}, TypeError, "must be a function"),
        ({"event_fn": lambda t, y: y, "method": "rk4"}, ValueError, "needs a step_size"),
    ],
)
def test_invalid_argument_raises(options, error_type, message):
    with pytest.raises(error_type, match=message):
        pnode.odeint_event(lambda t, y: -y, torch.ones(1), 0, **options)


def test_discontinuous_event_function_has_gradient_only_away_from_jump():
    (k,) = leaves(1.0)
    threshold = pnode.Signal([0, 1, 3], [5, 0.5], "hold")

    def find_event_time(rate):
        solution = pnode.solve(
            lambda t, y: rate * k + 0 * y,
            torch.zeros(()),
            [0, 3],
            event=lambda t, y: threshold(t) - y,
            jumps=[1],
        )
        return solution.event_t

    time_after_jump = find_event_time(0.25)
    time_at_jump = find_event_time(1.0)
    assert_same(with_gradients(time_after_jump, [k]), with_gradients(2 / k, [k]))
    assert time_at_jump.item() == pytest.approx(1)
    with pytest.raises(pnode.SolverError, match="jumps across"):
        time_at_jump.backward()


def test_event_with_discontinuous_algebraic_variable_is_unsupported():
    signal = pnode.Signal([0, 1, 3], [5, 0.5], "hold")
    equation = pnode.DAE(lambda t, q, r: r, lambda t, q, r: r - signal(t))
    y0 = (torch.zeros(()), torch.zeros(()))
    with pytest.raises(NotImplementedError, match="from each jump"):
        pnode.solve(equation, y0, [0, 3], event=lambda t, y: y[1] - 1)


@pytest.mark.parametrize(
    ("settings", "end", "solver_config"),
    [
        ({}, 9.0, "graphs"),
        ({}, math.inf, "traced-few-states"),
        ({"method": "rk4", "step_size": 0.05}, 9.0, "petsc"),
        pytest.param({"method": "stiff", "rtol": 1e-8}, 9.0, "stages", marks=pytest.mark.slow),
    ],
    indirect=["solver_config"],
)
def test_cost_up_to_event_matches_closed_form(settings, end, solver_config):
    inputs = leaves(2.0, 0.8, 0.5, 0.3, 1.7)
    y0, rate, level, t0, weight = inputs
    solution = pnode.solve(
        lambda t, y: -rate * y,
        y0,
        [t0, end],
        event=lambda t, y: y - level,
        cost=lambda t, y: (weight * y, t),
        **settings,
        **solver_config,
    )
    event_t = t0 + (y0 / level).log() / rate
    expected = weight * (y0 - level) / rate, (event_t**2 - t0**2) / 2
    assert_same(with_gradients(solution.cost, inputs), with_gradients(expected, inputs), 1e-5)


def test_gradient_of_cost_up_to_event_is_refined_at_equilibrium():
    y0, end = leaves(0.0, 2.5)
    solution = pnode.solve(
        lambda t, y: -3 * y, y0, [0, 9], event=lambda t, y: t - end, cost=lambda t, y: y + t
    )
    gradients = torch.autograd.grad(solution.cost, [y0, end])
    assert solution.stats.refined_steps > 0
    assert torch.stack(gradients).tolist() == pytest.approx([-math.expm1(-7.5) / 3, 2.5], rel=1e-4)


def test_stats_of_unbounded_interval_include_backward_pass():
    call_count = 0

    def decay(t, y):
        nonlocal call_count
        call_count += 1
        return -0.02 * y

    y0 = torch.ones((), requires_grad=True)
    solution = pnode.solve(
        decay, y0, [0, math.inf], event=lambda t, y: y - 0.1, checkpoints=pnode.Checkpoints(ram=2)
    )
    assert solution.stats.recomputed_steps == 0
    solution.event_t.backward()
    assert solution.stats.recomputed_steps > 0
    assert solution.stats.f_evals == call_count


@pytest.mark.parametrize("power", [1, 1.5, 4])
def test_shallow_dip_inside_one_step_is_found(power):
    for center in torch.linspace(0.02, 0.98, 13).tolist():
        solution = pnode.solve(
            lambda t, y: 1 + 0 * y,
            torch.zeros(()),
            [0, 1],
            first_step=1,
            event=lambda t, y, center=center: (y - center).abs() ** power - 0.002**power,
        )
        assert solution.event_t.item() == pytest.approx(center - 0.002)


@pytest.mark.parametrize("may_start_at_zero", [False, True])
def test_scalar_misfit_ratio_equals_vectorized_one(may_start_at_zero):
    generator = np.random.default_rng(0)
    nodes = np.linspace(0, 1, 5)[:, None]
    for scale in np.logspace(-6, 0, 200):
        coefficients = generator.normal(size=(2, 2))
        samples = coefficients[0] + coefficients[1] * nodes + scale * generator.normal(size=(5, 2))
        ratios = compute_misfit_ratios(samples, may_start_at_zero=may_start_at_zero)
        actual = _compute_max_misfit_ratio(samples, may_start_at_zero=may_start_at_zero)
        assert actual == pytest.approx(ratios.max())
