"""Running costs compared with an augmented state, closed forms and continuous adjoints."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from delay_reference import assert_matches_finite_differences, leaves
from reference import VectorField, assert_same, compute_loss, integrate, with_gradients
from scipy.integrate import quad, solve_ivp
from torch import nn

import pnode


class CostProblem(NamedTuple):
    equation: Callable
    y0: Any
    cost: Callable

    def integrate_cost(self, t, **options):
        return pnode.solve(self.equation, self.y0, t, cost=self.cost, **options).cost


@pytest.mark.parametrize(
    ("end", "solver_config"),
    [
        (1.0, "graphs"),
        (-1.0, "states"),
        (1.0, "few-states"),
        (-1.0, "stages"),
        (1.0, "petsc"),
        (-1.0, "traced-graphs"),
        (1.0, "traced-states"),
        (-1.0, "traced-few-states"),
    ],
    indirect=["solver_config"],
)
def test_cost_matches_backpropagation_through_augmented_state(end, solver_config):
    f = VectorField()
    head = nn.Linear(3, 1)
    y0 = torch.randn(4, 3, requires_grad=True)
    t = torch.linspace(0, end, 8).requires_grad_()
    inputs = [y0, t, *f.parameters(), *head.parameters()]

    def cost(t, y):
        return head(y).squeeze(1).square() * t

    solution = pnode.solve(f, y0, t, method="rk4", cost=cost, **solver_config)
    ys, costs = integrate(lambda t, y: (f(t, y[0]), cost(t, y[0])), (y0, torch.zeros(4)), t)
    actual = with_gradients((solution.ys, solution.cost), inputs)
    assert_same(actual, with_gradients((ys, costs[-1]), inputs))


@pytest.mark.parametrize(
    ("method", "eager"),
    [
        ("rk4", "graphs"),
        ("dopri5", "states"),
        ("rk4", "few-states"),
        ("dopri5", "stages"),
        ("dopri5", "petsc"),
    ],
    indirect=["eager"],
)
def test_recomputation_repeats_random_cost(method, eager):
    f = VectorField(nn.Dropout())
    problem = CostProblem(
        f, torch.randn(4, 3), lambda t, y: nn.functional.dropout(y).square().sum()
    )

    def compute_gradients(**options):
        torch.manual_seed(1)
        cost = problem.integrate_cost([0, 0.33, 1], method=method, step_size=0.1, **options)
        return with_gradients(cost, f.parameters())

    assert_same(compute_gradients(), compute_gradients(**eager))


@pytest.mark.parametrize("method", ["dopri5", pytest.param("stiff", marks=pytest.mark.slow)])
def test_adaptive_steps_resolve_cost_of_stationary_state(method):
    (frequency,) = leaves(9.0)
    problem = CostProblem(lambda t, y: 0 * y, torch.ones(1), lambda t, y: (frequency * t).sin())
    actual = problem.integrate_cost([0, 2], method=method)
    expected = (1 - (2 * frequency).cos()) / frequency
    assert_same(with_gradients(actual, [frequency]), with_gradients(expected, [frequency]), 1e-5)


def test_cancellation_in_float32_cost_does_not_shrink_steps():
    y0 = torch.full((), 100.0).float()
    solution = pnode.solve(
        lambda t, y: t.cos() + 0 * y, y0, [0, 20], cost=lambda t, y: y - 100 - t.sin()
    )
    assert solution.stats.steps < 300
    assert abs(solution.cost) < 1e-3


EQUATION_NAMES = ["imex", "mass", "implicit", "dae"]


def make_decay_problem(name, k):
    """Return a problem whose cost is exp(-k t) times a piecewise constant input.

    Except for "imex", that product is an algebraic variable.
    """
    gain = pnode.Signal([0, 0.45, 1], [1, 3], "hold")
    mass = torch.tensor([1.0, 0.0])
    y0 = torch.ones(2)

    def f(t, y):
        return torch.stack([-k * y[0], gain(t) * y[0] - y[1]])

    def get_algebraic_variable(t, y):
        return y[1]

    match name:
        case "imex":
            equation = pnode.IMEX(lambda t, y: -2 * k * y, lambda t, y: k * y)
            return CostProblem(equation, y0, lambda t, y: gain(t) * y[0])
        case "mass":
            return CostProblem(pnode.ODE(f, mass=mass.tolist()), y0, get_algebraic_variable)
        case "implicit":
            equation = pnode.Implicit(lambda t, y, dy: dy * mass - f(t, y))
            return CostProblem(equation, y0, get_algebraic_variable)
        case "dae":
            equation = pnode.DAE(lambda t, q, r: -k * q, lambda t, q, r: r - gain(t) * q)
            return CostProblem(equation, tuple(y0), get_algebraic_variable)


@pytest.mark.parametrize("name", EQUATION_NAMES)
def test_cost_matches_closed_form_for_each_equation_class(name):
    inputs = leaves(1.3, [0.02, 0.93])
    k, t = inputs
    problem = make_decay_problem(name, k)

    def integrate_cost():
        return problem.integrate_cost(t, step_size=0.1)

    expected = (1 + 2 * (k * (t[0] - 0.45)).exp() - 3 * (k * (t[0] - t[1])).exp()) / k
    assert_same(with_gradients(integrate_cost(), inputs), with_gradients(expected, inputs), 3e-5)
    assert_matches_finite_differences(integrate_cost, inputs)


@pytest.mark.parametrize("name", EQUATION_NAMES)
@pytest.mark.slow
def test_checkpoints_and_compilation_do_not_change_adaptive_cost(name):
    k, t = leaves(1.3, [0.02, 0.93])
    problem = make_decay_problem(name, k)

    def compute_gradients(**options):
        return with_gradients(problem.integrate_cost(t, rtol=1e-4, **options), [k, t])

    expected = compute_gradients()
    for checkpoints in (pnode.Checkpoints(ram=2), pnode.Checkpoints(graphs=False)):
        assert_same(compute_gradients(checkpoints=checkpoints), expected, 1e-7)
    assert_same(compute_gradients(compile=True), expected, 1e-7)


def test_peak_memory_is_independent_of_step_count():
    f = VectorField()
    checkpoints = pnode.Checkpoints(ram=8)
    peak_bytes = []
    for step_size in (0.05, 0.005):
        options = {"method": "euler", "step_size": step_size, "checkpoints": checkpoints}
        solution = pnode.solve(f, torch.ones(3), [0, 1], cost=lambda t, y: y @ y, **options)
        solution.cost.backward()
        peak_bytes.append(solution.stats.peak_bytes)
    assert peak_bytes[0] == peak_bytes[1]


def test_layer_learns_parameters_of_cost():
    layer = pnode.NeuralODE(VectorField(), cost=VectorField())
    compute_loss(layer.solve(torch.ones(3)).cost).backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())
    assert "cost.rate" in layer.state_dict()


def test_cost_is_zero_for_single_output_time():
    layer = pnode.NeuralODE(VectorField(), cost=VectorField())
    assert layer.solve(torch.ones(3), [0]).cost.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("cost", "error_type", "message"),
    [
        (1.0, TypeError, "cost must be a function"),
        (lambda t, y: 1.0, TypeError, "cost returned float"),
        (lambda t, y: y.sum() if t < 0.5 else y, ValueError, "cost returned shape"),
        (lambda t, y: (0.5 - t).log(), pnode.SolverError, "cost returned NaN"),
    ],
)
def test_invalid_cost_raises(cost, error_type, message):
    with pytest.raises(error_type, match=message):
        pnode.solve(lambda t, y: -y, torch.ones(2), [0, 1], step_size=0.1, cost=cost)


def test_odeint_rejects_cost():
    with pytest.raises(TypeError, match=r"solve\(...\).cost"):
        pnode.odeint(lambda t, y: -y, torch.ones(2), [0, 1], cost=lambda t, y: y)


# The continuous adjoints of Hermans et al. (2014), integrated by SciPy. As in that paper, a is the
# state and e is the adjoint. The cost is a**2 / 2.
END = 2.0
THETA = 0.8
DELAY = 0.7


def solve_with_scipy(slope, time_range, initial_value):
    """Return the solution of a scalar ODE as a function of time."""
    solution = solve_ivp(
        slope, time_range, [initial_value], "DOP853", dense_output=True, rtol=1e-12, atol=1e-13
    )
    return lambda t: solution.sol(t)[0]


def solve_by_method_of_steps(slope, breakpoints, initial_value, history):
    """Solve a scalar DDE whose `slope` takes the time and the solution so far."""
    segments = []

    def evaluate_solution(t):
        for time_range, segment_solution in segments:
            if min(time_range) <= t <= max(time_range):
                return segment_solution(t)
        return history(t)

    for time_range in pairwise(breakpoints):
        solution = solve_with_scipy(
            lambda t, y: slope(t, evaluate_solution), time_range, initial_value
        )
        segments.append((time_range, solution))
        initial_value = solution(time_range[1])
    return evaluate_solution


def integrate_piecewise(integrand, breakpoints=(0, END)):
    return sum(quad(integrand, a, b, epsabs=1e-12)[0] for a, b in pairwise(breakpoints))


def make_implicit_case(theta, delay):
    """Equation 22, for 2 a' + theta a**3 - sin t = 0."""
    a = solve_with_scipy(lambda t, a: (math.sin(t) - THETA * a**3) / 2, (0, END), 1.0)
    e = solve_with_scipy(lambda t, e: e * 3 * THETA * a(t) ** 2 / 2 - a(t), (END, 0), 0.0)
    theta_gradient = -integrate_piecewise(lambda t: e(t) * a(t) ** 3 / 2)
    equation = pnode.Implicit(lambda t, a, da: 2 * da + theta * a**3 - t.sin())
    return CostProblem(equation, torch.ones(()), lambda t, a: a**2 / 2), [theta_gradient]


def make_dae_case(theta, delay):
    """Equation 35, for q' = -theta r and 0 = exp(r) - 1 - theta q, with the cost on r."""
    q = solve_with_scipy(lambda t, q: -THETA * np.log1p(THETA * q), (0, END), 1.0)

    def r(t):
        return math.log1p(THETA * q(t))

    def dh_dr(t):
        return 1 + THETA * q(t)

    e = solve_with_scipy(lambda t, e: (THETA * e - r(t)) * THETA / dh_dr(t), (END, 0), 0.0)
    theta_gradient = integrate_piecewise(
        lambda t: -e(t) * r(t) + (r(t) - THETA * e(t)) * q(t) / dh_dr(t)
    )
    equation = pnode.DAE(lambda t, q, r: -theta * r, lambda t, q, r: r.exp() - 1 - theta * q)
    return CostProblem(equation, tuple(torch.ones(2)), lambda t, y: y[1] ** 2 / 2), [theta_gradient]


def make_dde_case(theta, delay):
    """Equation 44, for a' = -theta sin a(t - delay) with the history exp(t)."""
    forward_breakpoints = [0, DELAY, 2 * DELAY, END]
    adjoint_breakpoints = [END - t for t in forward_breakpoints]
    a = solve_by_method_of_steps(
        lambda t, a: -THETA * math.sin(a(t - DELAY - 1e-15)), forward_breakpoints, 1.0, math.exp
    )
    e = solve_by_method_of_steps(
        lambda t, e: THETA * math.cos(a(t)) * e(t + DELAY + 1e-15) - a(t),
        adjoint_breakpoints,
        0.0,
        lambda t: 0,
    )

    def da_dt(t):
        return -THETA * math.sin(a(t - DELAY)) if t > 0 else math.exp(t)

    breakpoints = sorted({*forward_breakpoints, *adjoint_breakpoints})
    theta_gradient = integrate_piecewise(lambda t: -e(t) * math.sin(a(t - DELAY)), breakpoints)
    delay_gradient = integrate_piecewise(
        lambda t: e(t) * THETA * math.cos(a(t - DELAY)) * da_dt(t - DELAY), breakpoints
    )
    equation = pnode.DDE(lambda t, a, z: -theta * z[0].sin(), delay, torch.exp)
    problem = CostProblem(equation, torch.ones(()), lambda t, a: a**2 / 2)
    return problem, [theta_gradient, delay_gradient]


@pytest.mark.parametrize("make_case", [make_implicit_case, make_dae_case, make_dde_case])
@pytest.mark.slow
def test_gradient_converges_to_continuous_adjoint(make_case):
    inputs = leaves(THETA, DELAY)
    problem, expected = make_case(*inputs)

    def measure_error(step_size):
        cost = problem.integrate_cost([0, END], method="stiff", step_size=step_size)
        grads = torch.autograd.grad(cost, inputs[: len(expected)])
        return np.abs(np.subtract(grads, expected)).max()

    coarse_error = measure_error(0.1)
    fine_error = measure_error(0.025)
    assert fine_error < 1e-7
    assert coarse_error > 50 * fine_error
