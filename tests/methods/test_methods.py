"""Gradients, convergence orders and interpolants of the explicit Runge-Kutta methods."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from reference import VectorField, assert_same, combine, stages, with_gradients

import pnode
from pnode._methods.catalog import EXPLICIT_METHODS
from pnode._methods.interpolant import get_interpolant
from pnode._petsc.runtime import read_rk_tableau
from pnode._petsc.ts_pool import clear_stepper_pool

ORDERS = {
    # Values of `method=`.
    "euler": 1,
    "midpoint": 2,
    "milstein": 1,
    "heun": 2,
    "heun2": 2,
    "heun3": 3,
    "rk4": 4,
    "rk4_classic": 4,
    "adaptive_heun": 2,
    "fehlberg2": 2,
    "bosh3": 3,
    "dopri5": 5,
    "tsit5": 5,
    "dopri8": 8,
    # Values of -ts_rk_type.
    "2b": 2,
    "3": 3,
    "5f": 5,
    "5dp": 5,
    "5bs": 5,
    "6vr": 6,
    "7vr": 7,
    "8vr": 8,
}


def select_method(name):
    """Return the keywords of `solve` that select the tableau `name`."""
    return {"method": name} if name in EXPLICIT_METHODS else {"petsc_options": {"ts_rk_type": name}}


def integrate_reference(name, f, y, t, grid, interp=None):
    """Integrate along `grid` with ordinary torch operations, and interpolate at the times `t`."""
    tableau = read_rk_tableau(EXPLICIT_METHODS.get(name, name))
    interpolant = get_interpolant(tableau, interp)
    rows = [row[:i] for i, row in enumerate(interpolant.a.tolist())]
    coefficients = torch.tensor(interpolant.coefficients)
    ys = [y]
    for start, end in pairwise(grid):
        h = end - start
        slopes = stages(f, rows, start, h, y)
        while len(ys) < len(t) and (t[len(ys)] - end) / h <= 1e-14:
            theta = (t[len(ys)] - start) / h
            weights = sum(theta**power * row for power, row in enumerate(coefficients))
            ys.append(combine(y, h, weights, slopes))
        y = combine(y, h, tableau.b.tolist(), slopes)
    return torch.stack(ys)


def make_problem(direction):
    """Return f, y0 and the output times, all of which require gradients."""
    t = direction * torch.tensor([0.1, 0.17, 0.23, 0.6, 0.72, 1.3])
    return VectorField(), torch.randn(2, 3, requires_grad=True), t.requires_grad_()


def rotation_rhs(t, y):
    """Evaluate a nonlinear, time-dependent f with a known solution."""
    return torch.stack([-y[1], y[0]]) * (y @ y) * (1 + t)


def rotation_solution(t):
    angle = t + t**2 / 2
    return torch.stack([angle.cos(), angle.sin()], dim=-1)


def compute_rotation_errors(name, t, **options):
    ys = pnode.odeint(rotation_rhs, rotation_solution(t[0]), t, **select_method(name), **options)
    return ys - rotation_solution(t)


def test_orders_cover_every_explicit_method():
    assert set(EXPLICIT_METHODS) <= set(ORDERS)


# Storage interacts with FSAL (bosh3, dopri5), a single stage (euler) and extra slopes for the
# interpolant (dopri8), so those methods run with every kind of storage.
@pytest.mark.parametrize(
    ("name", "direction", "solver_config"),
    [
        ("euler", 1, "graphs"),
        ("euler", -1, "states"),
        ("euler", 1, "few-states"),
        ("euler", -1, "stages"),
        ("euler", 1, "petsc"),
        ("euler", -1, "traced-graphs"),
        ("midpoint", 1, "stages"),
        ("midpoint", -1, "traced-states"),
        ("heun2", 1, "traced-few-states"),
        ("heun2", -1, "graphs"),
        ("heun3", 1, "states"),
        ("heun3", -1, "petsc"),
        ("rk4", -1, "graphs"),
        ("rk4", 1, "states"),
        ("rk4", -1, "few-states"),
        ("rk4", 1, "stages"),
        ("rk4", -1, "petsc"),
        ("rk4", 1, "traced-graphs"),
        ("rk4_classic", 1, "graphs"),
        ("rk4_classic", -1, "traced-few-states"),
        ("adaptive_heun", 1, "few-states"),
        ("adaptive_heun", -1, "stages"),
        ("fehlberg2", 1, "petsc"),
        ("fehlberg2", -1, "graphs"),
        ("bosh3", -1, "graphs"),
        ("bosh3", 1, "states"),
        ("bosh3", -1, "few-states"),
        ("bosh3", 1, "stages"),
        ("bosh3", -1, "petsc"),
        ("dopri5", 1, "graphs"),
        ("dopri5", -1, "states"),
        ("dopri5", 1, "few-states"),
        ("dopri5", -1, "stages"),
        ("dopri5", 1, "petsc"),
        ("dopri5", -1, "traced-graphs"),
        ("dopri5", 1, "traced-states"),
        ("dopri5", -1, "traced-few-states"),
        ("tsit5", 1, "traced-graphs"),
        ("tsit5", -1, "few-states"),
        ("dopri8", -1, "graphs"),
        ("dopri8", 1, "states"),
        pytest.param("dopri8", -1, "few-states", marks=pytest.mark.slow),
        ("dopri8", 1, "stages"),
        pytest.param("dopri8", -1, "petsc", marks=pytest.mark.slow),
        pytest.param("dopri8", 1, "traced-few-states", marks=pytest.mark.slow),
        ("2b", 1, "graphs"),
        ("3", -1, "states"),
        ("5f", 1, "few-states"),
        ("5dp", -1, "stages"),
        ("5bs", 1, "petsc"),
        ("6vr", -1, "traced-graphs"),
        ("6vr", 1, "stages"),
        ("7vr", 1, "traced-states"),
        ("8vr", -1, "graphs"),
    ],
    indirect=["solver_config"],
)
def test_fixed_step_gradients_equal_backpropagation(name, direction, solver_config):
    f, y0, t = make_problem(direction)
    inputs = [y0, t, *f.parameters()]
    ys = pnode.solve(f, y0, t, step_size=0.25, **select_method(name), **solver_config).ys
    grid = [t[0] + direction * 0.25 * k for k in range(5)] + [t[-1]]
    expected = integrate_reference(name, f, y0, t, grid)
    assert_same(with_gradients(ys, inputs), with_gradients(expected, inputs))


@pytest.mark.parametrize(
    ("name", "direction", "times_require_grad", "solver_config"),
    [
        ("adaptive_heun", 1, True, "graphs"),
        ("adaptive_heun", -1, False, "stages"),
        ("adaptive_heun", -1, True, "traced-states"),
        ("fehlberg2", 1, False, "graphs"),
        ("fehlberg2", -1, True, "few-states"),
        ("bosh3", 1, True, "states"),
        ("bosh3", -1, False, "petsc"),
        ("bosh3", 1, False, "traced-few-states"),
        ("dopri5", 1, True, "graphs"),
        ("dopri5", -1, False, "graphs"),
        ("dopri5", -1, True, "states"),
        ("dopri5", 1, False, "few-states"),
        ("dopri5", -1, True, "stages"),
        ("dopri5", 1, True, "petsc"),
        ("dopri5", 1, False, "traced-graphs"),
        ("dopri5", -1, False, "traced-states"),
        ("dopri5", -1, True, "traced-few-states"),
        ("tsit5", 1, False, "stages"),
        ("tsit5", -1, True, "traced-graphs"),
        ("dopri8", -1, True, "graphs"),
        pytest.param("dopri8", 1, False, "states", marks=pytest.mark.slow),
        pytest.param("dopri8", 1, True, "few-states", marks=pytest.mark.slow),
        pytest.param("dopri8", -1, False, "stages", marks=pytest.mark.slow),
        pytest.param("dopri8", -1, True, "petsc", marks=pytest.mark.slow),
        pytest.param("dopri8", 1, True, "traced-states", marks=pytest.mark.slow),
        ("5f", 1, True, "stages"),
        ("5f", -1, False, "few-states"),
        ("5dp", 1, False, "petsc"),
        pytest.param("5bs", -1, True, "graphs", marks=pytest.mark.slow),
        pytest.param("6vr", 1, True, "traced-few-states", marks=pytest.mark.slow),
        pytest.param("7vr", -1, False, "states", marks=pytest.mark.slow),
        pytest.param("8vr", 1, True, "traced-graphs", marks=pytest.mark.slow),
    ],
    indirect=["solver_config"],
)
def test_adaptive_gradients_equal_backpropagation(
    name, direction, times_require_grad, solver_config
):
    f, y0, t = make_problem(direction)
    inputs = [y0, *f.parameters()]
    if times_require_grad:
        inputs.append(t)
    else:
        t = t.detach()
    step_starts = []
    f.callback_accept_step = lambda t, y, dt: step_starts.append(t.item())
    tolerance = 1e-5 if name == "fehlberg2" else 10.0 ** (-1.4 * ORDERS[name] - 1)
    options = {"rtol": tolerance, "atol": tolerance, "first_step": 5.0}
    solution = pnode.solve(f, y0, t, **options, **select_method(name), **solver_config)
    assert solution.stats.rejected_steps > 0
    assert solution.stats.steps == len(step_starts) > 1
    grid = [t[0] + (start - t[0].item()) for start in step_starts] + [t[-1]]
    expected = integrate_reference(name, f, y0, t, grid)
    assert_same(with_gradients(solution.ys, inputs), with_gradients(expected, inputs))


@pytest.mark.parametrize(
    ("name", "interp", "solver_config"),
    [
        ("euler", "linear", "graphs"),
        ("euler", "linear", "petsc"),
        ("euler", "cubic", "stages"),
        ("euler", "cubic", "traced-states"),
        ("rk4", "linear", "few-states"),
        ("rk4", "linear", "traced-graphs"),
        ("rk4", "cubic", "states"),
        ("rk4", "cubic", "petsc"),
        ("dopri5", "linear", "stages"),
        ("dopri5", "linear", "traced-few-states"),
        ("dopri5", "cubic", "graphs"),
        ("dopri5", "cubic", "few-states"),
        ("dopri8", "linear", "states"),
        ("dopri8", "linear", "traced-states"),
        ("dopri8", "cubic", "traced-graphs"),
        ("dopri8", "cubic", "traced-few-states"),
    ],
    indirect=["solver_config"],
)
def test_requested_interpolant_gradients_equal_backpropagation(name, interp, solver_config):
    f, y0, t = make_problem(1)
    inputs = [y0, t, *f.parameters()]
    ys = pnode.solve(f, y0, t, method=name, step_size=0.35, interp=interp, **solver_config).ys
    grid = [t[0] + 0.35 * k for k in range(4)] + [t[-1]]
    expected = integrate_reference(name, f, y0, t, grid, interp)
    assert_same(with_gradients(ys, inputs), with_gradients(expected, inputs))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow) if name == "fehlberg2" else name
        for name in ORDERS
    ],
)
def test_method_converges_with_its_order(name):
    order = ORDERS[name]
    step_count = {1: 256, 2: 128, 3: 64, 4: 64, 5: 64, 6: 32, 7: 8, 8: 8}[order]
    if name == "fehlberg2":  # Its second-order error term is very small.
        step_count = 4096
    t = torch.tensor([0.0, 1.0])
    coarse_error = compute_rotation_errors(name, t, step_size=1 / step_count).norm()
    fine_error = compute_rotation_errors(name, t, step_size=0.5 / step_count).norm()
    assert order - 0.3 < math.log2(coarse_error / fine_error) < order + 1.2


@pytest.mark.parametrize("name", ORDERS)
def test_interpolant_preserves_convergence_order(name):
    errors = []
    for h in (0.1, 0.05):
        t = 0.3 + h * torch.linspace(0, 1, 12)
        errors.append(compute_rotation_errors(name, t, step_size=h).abs().max())
    assert math.log2(errors[0] / errors[1]) > ORDERS[name] - 0.3


@pytest.mark.parametrize(
    ("name", "extra_slope_count"), [("6vr", 1), ("7vr", 2), ("8vr", 5), ("dopri8", 6)]
)
@pytest.mark.slow
def test_interpolant_slope_count_is_insensitive_to_rounding(name, extra_slope_count):
    """Rounding errors differ between LAPACK implementations."""
    tableau = read_rk_tableau(name)
    generator = np.random.default_rng(0)
    for _ in range(10):
        a = tableau.a * (1 + 2e-16 * generator.standard_normal(tableau.a.shape))
        interpolant = get_interpolant(replace(tableau, a=a), None)
        assert len(interpolant.nodes) == interpolant.end_slope_index + 1 + extra_slope_count


@pytest.mark.parametrize("name", ["euler", "heun3", "rk4"])
def test_low_order_methods_use_cubic_hermite_interpolation(name):
    f = VectorField()
    t = torch.tensor([0.0, 0.25, 0.5])
    y0, y_middle, y1 = pnode.odeint(f, torch.randn(3), t, method=name, step_size=0.5)
    assert_same(y_middle, (y0 + y1) / 2 + 0.5 / 8 * (f(t[0], y0) - f(t[2], y1)), 1e-14)


@pytest.mark.parametrize(
    "name", ["bosh3", "dopri5", "tsit5", "dopri8", "5f", "5dp", "5bs", "6vr", "7vr", "8vr"]
)
def test_adaptive_outputs_meet_tolerance(name):
    errors = compute_rotation_errors(name, torch.linspace(0, 2, 300), rtol=1e-9, atol=1e-9)
    assert errors.abs().max() < 2e-7


@pytest.mark.parametrize("name", ORDERS)
def test_evaluation_count_is_independent_of_output_count(name):
    def count_evaluations(output_count):
        t = torch.linspace(0, 1, output_count)
        y0 = rotation_solution(t[0])
        return pnode.solve(rotation_rhs, y0, t, step_size=0.25, **select_method(name)).stats.f_evals

    assert count_evaluations(50) == count_evaluations(500)
    if ORDERS[name] <= 5:  # Interpolation adds at most the slope at the final time.
        assert count_evaluations(50) <= count_evaluations(2) + 1


@pytest.mark.parametrize(
    ("name", "stores_graphs", "forward_count", "backward_count"),
    [
        ("euler", True, 10, 0),
        ("euler", False, 10, 10),
        ("rk4", True, 40, 0),
        ("rk4", False, 40, 40),
        ("dopri5", True, 61, 0),
        ("dopri5", False, 61, 60),
    ],
)
def test_fixed_step_calls_f_once_per_stage(name, stores_graphs, forward_count, backward_count):
    call_times = []

    def f(t, y):
        call_times.append(t)
        return -y

    y0 = torch.ones(2, requires_grad=True)
    checkpoints = pnode.Checkpoints(graphs=stores_graphs)
    solution = pnode.solve(f, y0, [0, 1], method=name, step_size=0.1, checkpoints=checkpoints)
    assert len(call_times) == solution.stats.f_evals == forward_count
    solution.ys.sum().backward()
    assert len(call_times) == solution.stats.f_evals == forward_count + backward_count


@pytest.mark.slow
def test_gradients_pass_gradcheck(solver_config):
    def solve(y0, t, matrix):
        def f(t, y):
            return torch.sin(matrix @ y + t)

        return pnode.odeint(f, y0, t, method="dopri5", step_size=0.3, **solver_config)

    inputs = [torch.randn(2), torch.tensor([0.0, 0.4, 1.0]), torch.randn(2, 2)]
    assert torch.autograd.gradcheck(solve, [x.requires_grad_() for x in inputs])


def test_first_step_is_neither_too_small_nor_rejected():
    step_sizes = []
    f = VectorField()
    f.callback_step = lambda t, y, dt: step_sizes.append(dt.item())
    solution = pnode.solve(f, torch.randn(3), [0, 5])
    assert step_sizes[0] > 0.05 * np.median(step_sizes)
    assert step_sizes[1] > step_sizes[0]
    assert solution.stats.rejected_steps < solution.stats.steps / 3


def test_rejected_step_that_overflows_preserves_state():
    solution = pnode.solve(lambda t, y: -(y**3), torch.tensor(10.0), [0, 4], first_step=2.0)
    assert solution.stats.rejected_steps > 0
    assert solution.ys[-1].item() == pytest.approx((0.01 + 8) ** -0.5, rel=1e-6)


def test_step_outside_domain_of_f_is_retried_with_smaller_size():
    solution = pnode.solve(lambda t, y: -y.sqrt(), torch.tensor(1.0), [0, 1.9], first_step=1.9)
    assert solution.stats.rejected_steps > 0
    assert solution.ys[-1].item() == pytest.approx(0.05**2, rel=1e-5)


@pytest.mark.parametrize("name", ORDERS)
def test_new_and_reused_steppers_give_bitwise_equal_results(name):
    """PETSc caches a zero norm for a new vector, even if it is written through a view."""
    f = VectorField()
    y0 = torch.randn(5, 3, requires_grad=True)

    def solve():
        ys = pnode.odeint(f, y0, [0, 0.4, 1], rtol=1e-4, **select_method(name))
        return with_gradients(ys, [y0, f.rate])

    clear_stepper_pool()
    new_result = solve()
    reused_result = solve()
    assert_same(new_result, reused_result, 0)
