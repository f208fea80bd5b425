"""Delay equations compared with closed forms, jitcdde and finite differences."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from checkpoint_schedules import HRevolve
from delay_reference import (
    assert_matches_finite_differences,
    compute_exact_decay,
    compute_exact_feedback_loop,
    leaves,
    solve_decay,
    solve_feedback_loop,
)
from reference import assert_same, compute_loss, with_gradients
from torch.utils._pytree import tree_leaves

import pnode
from pnode import DDAE, DDE

DELAY = 0.7
HISTORY = 1.0
# Initial values of the decay equation that do and do not match its history.
CONTINUOUS_Y0 = HISTORY
DISCONTINUOUS_Y0 = 0.3
FEEDBACK_LOOP_VALUES = (0.6, -0.8, DELAY, 1.2)


def get_max_difference(actual, expected):
    pairs = zip(tree_leaves(actual), tree_leaves(expected), strict=True)
    return max((a - b).abs().max().item() for a, b in pairs)


def measure_errors(solve, compute_exact, values, t=(0.0, 0.83, 2.9, 5.13), **options):
    """Return the error of the outputs, and that of the gradients of `values` and of `t[1:]`."""
    inputs = leaves(*values, t)

    def compute_gradients(function):
        ys, (*value_grads, time_grad) = with_gradients(function(*inputs), inputs)
        return ys, [*value_grads, time_grad[1:]]  # The closed forms always start at t = 0.

    expected_ys, expected_grads = compute_gradients(compute_exact)
    ys, grads = compute_gradients(partial(solve, **options))
    return get_max_difference(ys, expected_ys), get_max_difference(grads, expected_grads)


def measure_orders(solve, compute_exact, values, method, steps_per_delay=6):
    """Return the orders of the outputs and the gradients when the step size is divided by 4."""
    coarse, fine = (
        measure_errors(
            solve, compute_exact, values, [0.0, 4.55], method=method, step_size=DELAY / count
        )
        for count in (steps_per_delay, 4 * steps_per_delay)
    )
    return np.log2(np.divide(coarse, fine)) / 2


def test_decay_matches_reference_value():
    ys = solve_decay(1.0, 1.0, 1.0, torch.tensor(1.0), [0, 10], rtol=1e-11, atol=1e-12)
    assert ys[-1].item() == pytest.approx(0.020241126543, abs=1e-11)


def solve_transformed_decay(a, delay, history, y0, t, **options):
    """Solve the decay equation for u = y exp(-t), since methods integrate low powers exactly."""
    gain = torch.exp(-delay)
    equation = DDE(
        lambda t, u, z: -u - a * gain * z[0], delay, lambda s: history * (t[0] - s).exp()
    )
    return pnode.solve(equation, y0, t, **options).ys * (t - t[0]).exp()


# The interpolants of "cn" and "stiff" have kinks, where their slopes lose one order.
@pytest.mark.parametrize(
    ("method", "order", "gradient_order", "y0"),
    [
        pytest.param("euler", 1, 1, CONTINUOUS_Y0, marks=pytest.mark.slow),
        pytest.param("heun2", 2, 2, DISCONTINUOUS_Y0, marks=pytest.mark.slow),
        pytest.param("bosh3", 3, 3, CONTINUOUS_Y0, marks=pytest.mark.slow),
        ("rk4", 4, 4, DISCONTINUOUS_Y0),
        pytest.param("dopri5", 5, 5, CONTINUOUS_Y0, marks=pytest.mark.slow),
        ("dopri5", 5, 5, DISCONTINUOUS_Y0),
        pytest.param("beuler", 1, 1, DISCONTINUOUS_Y0, marks=pytest.mark.slow),
        pytest.param("cn", 2, 1, CONTINUOUS_Y0, marks=pytest.mark.slow),
        pytest.param("stiff", 4, 3, DISCONTINUOUS_Y0, marks=pytest.mark.slow),
    ],
)
def test_dde_converges_at_order_of_method(method, order, gradient_order, y0):
    observed_order, observed_gradient_order = measure_orders(
        solve_transformed_decay,
        compute_exact_decay,
        (0.9, DELAY, HISTORY, y0),
        method,
        steps_per_delay=6 if order > 2 else 24,
    )
    assert observed_order > order - 0.3
    assert observed_gradient_order > gradient_order - 0.3


@pytest.mark.parametrize(
    ("method", "y0"),
    [
        ("dopri5", CONTINUOUS_Y0),
        ("dopri5", DISCONTINUOUS_Y0),
        ("tsit5", CONTINUOUS_Y0),
        ("dopri8", DISCONTINUOUS_Y0),
        pytest.param("bosh3", CONTINUOUS_Y0, marks=pytest.mark.slow),
        pytest.param("stiff", DISCONTINUOUS_Y0, marks=pytest.mark.slow),
    ],
)
def test_adaptive_dde_matches_closed_form(method, y0):
    output_error, gradient_error = measure_errors(
        solve_decay, compute_exact_decay, (0.9, DELAY, HISTORY, y0), method=method, rtol=1e-8
    )
    assert output_error < 1e-6
    assert gradient_error < 1e-4


@pytest.mark.parametrize(
    ("method", "order", "gradient_order"),
    [
        ("euler", 1, 1),
        pytest.param("cn", 2, 1, marks=pytest.mark.slow),
        ("heun2", 2, 2),
        ("rk4", 3, 2),
        pytest.param("stiff", 3, 2, marks=pytest.mark.slow),
    ],
)
def test_ddae_converges_at_up_to_third_order(method, order, gradient_order):
    """The derivative of r in the delay is the slope of a parabola, which is second order."""
    observed_order, observed_gradient_order = measure_orders(
        solve_feedback_loop, compute_exact_feedback_loop, FEEDBACK_LOOP_VALUES, method
    )
    assert observed_order > order - 0.3
    assert observed_gradient_order > gradient_order - 0.3


@pytest.mark.slow
def test_adaptive_ddae_matches_closed_form():
    output_error, gradient_error = measure_errors(
        solve_feedback_loop, compute_exact_feedback_loop, FEEDBACK_LOOP_VALUES, rtol=1e-8
    )
    assert output_error < 1e-6
    assert gradient_error < 1e-3


def test_output_at_jump_is_right_continuous():
    t = torch.arange(9) / 4
    inputs = leaves(0.5, 1.0, 0.5, 1.0)
    actual = solve_feedback_loop(*inputs, t, step_size=0.05)
    assert_same(actual, compute_exact_feedback_loop(*inputs, t), 1e-6)


@pytest.mark.parametrize(
    ("delay_values", "options"),
    [
        ([1.0, 1.0], {}),
        ([0.5, 1.0], {"method": "stiff"}),
        ([0.5, 0.5, 1.0], {"method": "rk4", "step_size": 0.05}),
        ([0.5, 0.5, 1.0], {}),
    ],
    ids=str,
)
def test_coincident_jumps_have_separate_gradients(delay_values, options):
    """Since r is 1 plus its weighted delayed values, q is a sum over all sequences of delays."""
    (delays,) = leaves(delay_values)
    weights = torch.tensor([0.5, -0.3, 0.2])[: len(delay_values)]
    end = 2.7
    equation = DDAE(lambda t, q, z: weights @ z, lambda t, q, z: 1 + weights @ z, delays, 0.0)
    qs, _ = pnode.solve(equation, torch.tensor(0.0), [0, end], **options).ys

    jump_times = torch.zeros(1)
    jump_sizes = torch.ones(1)
    expected = 0
    for _ in range(5):
        jump_times = (jump_times[:, None] + delays).flatten()
        jump_sizes = (jump_sizes[:, None] * weights).flatten()
        expected = expected + jump_sizes @ (end - jump_times).relu()
    assert_same(with_gradients(qs[-1], [delays]), with_gradients(expected, [delays]), 1e-9)


@pytest.mark.slow
def test_feedback_with_gain_near_one_is_stable():
    """If the step size does not divide the delay, r is resampled in every pass through the loop."""

    def history(t):
        return torch.sin(40 * math.pi * t) * t * (t + 1)

    equation = DDAE(lambda t, q, z: 0 * q, lambda t, q, z: 0.99 * z[0], [1.0, 1.0371], history)
    t = torch.linspace(0, 120, 601)
    _, rs = pnode.solve(equation, torch.zeros(()), t, method="euler", step_size=0.09).ys
    assert rs.abs().max() <= 0.3


@pytest.mark.slow
def test_mackey_glass_matches_jitcdde():
    jitcdde = pytest.importorskip("jitcdde")
    delayed = jitcdde.y(0, jitcdde.t - 17)
    slope = 0.2 * delayed / (1 + delayed**10) - 0.1 * jitcdde.y(0)
    integrator = jitcdde.jitcdde([slope], verbose=False)
    integrator.constant_past([1.2])
    integrator.generate_lambdas()
    integrator.set_integration_parameters(rtol=1e-10, atol=1e-12, first_step=1e-3, max_step=0.25)
    integrator.adjust_diff(1e-8)
    t = np.arange(0, 151, 10.0)
    expected = [integrator.integrate(time)[0] for time in t[1:]]

    equation = DDE(lambda t, y, z: 0.2 * z[0] / (1 + z[0] ** 10) - 0.1 * y, 17.0, 1.2)
    ys = pnode.solve(equation, torch.tensor(1.2), t, rtol=1e-10, atol=1e-12).ys
    assert ys[1:].tolist() == pytest.approx(expected, abs=1e-6)


class DelayedNetwork:
    """A batch with a delay for each connection, a learned history, an initial jump and a cost."""

    def __init__(self, equation_class, dtype=torch.float64):
        self.equation_class = equation_class
        self.weights = (0.4 * torch.randn(2, 2, dtype=dtype)).requires_grad_()
        self.y0 = torch.randn(3, 2, dtype=dtype, requires_grad=True)
        self.amplitude = torch.randn(3, 2, dtype=dtype, requires_grad=True)
        self.delays, self.t = leaves([[0.413, 0.571], [0.667, 0.829]], [0.1, 0.52, 1.23])
        self.inputs = [self.weights, self.y0, self.amplitude, self.delays, self.t]

    def apply_weights(self, z):
        return torch.einsum("ij,ijb->bi", self.weights, z)

    def evaluate_loss(self, *, has_constant_history=False, **options):
        def f(t, y, z):
            return (self.apply_weights(z) - y * t).sin() / 2

        def h(t, q, z):
            return self.apply_weights(z).tanh() + q * t.cos()

        def cost(t, y):
            return (tree_leaves(y)[-1].abs() ** 2 * t).sum(1)

        history = self.amplitude if has_constant_history else lambda t: self.amplitude * t.cos()
        functions = (f,) if self.equation_class is DDE else (f, h)
        equation = self.equation_class(*functions, self.delays, history, sources=[0, 1])
        solution = pnode.solve(equation, self.y0, self.t, cost=cost, **options)
        return compute_loss((solution.ys, solution.cost))

    def compute_gradients(self, **options):
        return with_gradients(self.evaluate_loss(**options), self.inputs)

    def assert_matches_finite_differences(self, **options):
        assert_matches_finite_differences(partial(self.evaluate_loss, **options), self.inputs)


@pytest.mark.parametrize(
    ("equation_class", "method", "has_constant_history"),
    [
        (DDE, "euler", False),
        (DDE, "rk4", True),
        pytest.param(DDE, "dopri8", False, marks=pytest.mark.slow),
        (DDE, "tsit5", False),
        (DDE, "beuler", False),
        pytest.param(DDE, "stiff", False, marks=pytest.mark.slow),
        pytest.param(DDE, "trbdf2", False, marks=pytest.mark.slow),
        (DDAE, "rk4", True),
        pytest.param(DDAE, "dopri5", False, marks=pytest.mark.slow),
        (DDAE, "cn", True),
        pytest.param(DDAE, "theta", False, marks=pytest.mark.slow),
        pytest.param(DDAE, "imex3", False, marks=pytest.mark.slow),
    ],
)
def test_gradient_matches_finite_differences(equation_class, method, has_constant_history):
    DelayedNetwork(equation_class).assert_matches_finite_differences(
        has_constant_history=has_constant_history, method=method, step_size=0.2
    )


@pytest.mark.parametrize("equation_class", [DDE, DDAE])
@pytest.mark.slow
def test_gradient_without_step_size_matches_finite_differences(equation_class):
    DelayedNetwork(equation_class).assert_matches_finite_differences(method="rk4")


@pytest.mark.parametrize(
    ("equation_class", "linear_solver"),
    [(DDE, "gmres"), (DDAE, lambda t, y, a: lambda vector, _: vector)],
    ids=["dde-gmres", "ddae-identity-preconditioner"],
)
@pytest.mark.slow
def test_gradient_with_krylov_solver_matches_finite_differences(equation_class, linear_solver):
    DelayedNetwork(equation_class).assert_matches_finite_differences(
        method="cn", step_size=0.2, linear_solver=linear_solver
    )


@pytest.mark.parametrize("equation_class", [DDE, pytest.param(DDAE, marks=pytest.mark.slow)])
def test_gradient_of_complex_state_matches_finite_differences(equation_class):
    network = DelayedNetwork(equation_class, torch.complex128)
    network.assert_matches_finite_differences(method="rk4", step_size=0.2)


STEP_OPTIONS = {
    "fixed": {"method": "rk4", "step_size": 0.15},
    "adaptive": {"rtol": 1e-3},
    "implicit": {"method": "cn", "step_size": 0.2},
}


@pytest.mark.parametrize(
    ("equation_class", "stepping", "solver_config"),
    [
        (DDE, "fixed", "few-states"),
        (DDE, "fixed", "traced-graphs"),
        (DDE, "adaptive", "graphs"),
        (DDE, "adaptive", "petsc"),
        (DDE, "adaptive", "traced-few-states"),
        (DDE, "implicit", "states"),
        (DDE, "implicit", "stages"),
        (DDAE, "fixed", "petsc"),
        (DDAE, "fixed", "stages"),
        (DDAE, "adaptive", "few-states"),
        (DDAE, "adaptive", "traced-graphs"),
        (DDAE, "implicit", "few-states"),
        (DDAE, "implicit", "traced-states"),
    ],
    indirect=["solver_config"],
)
def test_solver_config_does_not_change_gradient(equation_class, stepping, solver_config):
    network = DelayedNetwork(equation_class)
    options = STEP_OPTIONS[stepping]
    assert_same(
        network.compute_gradients(**options), network.compute_gradients(**options, **solver_config)
    )


@pytest.mark.parametrize("equation_class", [DDE, DDAE])
@pytest.mark.parametrize("method", ["dopri8", "stiff"])
@pytest.mark.slow
def test_schedules_and_stored_stages_do_not_change_gradient(equation_class, method):
    compute_gradients = partial(
        DelayedNetwork(equation_class).compute_gradients, method=method, step_size=0.2
    )
    expected = compute_gradients()
    for checkpoints in (
        pnode.Checkpoints(schedule=lambda step_count: HRevolve(step_count, 2, 3)),
        pnode.Checkpoints(ram=1, disk=3, stages=True),
        pnode.Checkpoints("1MB", stages=True),
    ):
        assert_same(compute_gradients(checkpoints=checkpoints), expected, 1e-9)
