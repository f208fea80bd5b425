"""Time grids, jumps, and gradients with respect to times."""

import numpy as np
import pytest
import torch
from reference import VectorField, assert_like_backprop, assert_same, integrate, with_gradients

import pnode

MIDPOINT_TABLEAU = ([[], [0.5]], [0, 1])
STEP_OPTIONS = {
    "adaptive": {},
    "dopri8": {"method": "dopri8"},
    "8vr": {"petsc_options": "-ts_rk_type 8vr"},
    "heun2-step-size": {"method": "heun2", "step_size": 0.25},
    "rk4-step-size": {"method": "rk4", "step_size": 0.3},
    "rk4-output-grid": {"method": "rk4"},
}


@pytest.mark.parametrize(
    ("direction", "solver_config"),
    [
        (1, "graphs"),
        (-1, "graphs"),
        (-1, "states"),
        (1, "few-states"),
        (-1, "stages"),
        (1, "petsc"),
        (-1, "traced-graphs"),
        (1, "traced-states"),
        (-1, "traced-few-states"),
    ],
    indirect=["solver_config"],
)
def test_output_time_gradients_match_backpropagation(direction, solver_config):
    def compute_gradients(solver):
        f = VectorField()
        t = (direction * torch.tensor([0.1, 0.3, 0.8, 1.0])).requires_grad_()
        return with_gradients(solver(f, torch.randn(3), t), [t, *f.parameters()])

    assert_like_backprop(compute_gradients, solver_config)


@pytest.mark.parametrize(
    ("stepping", "solver_config"),
    [
        ("adaptive", "graphs"),
        ("fixed", "graphs"),
        ("fixed", "states"),
        ("adaptive", "few-states"),
        ("adaptive", "stages"),
        ("fixed", "petsc"),
        ("fixed", "traced-graphs"),
        ("adaptive", "traced-states"),
        ("adaptive", "traced-few-states"),
    ],
    indirect=["solver_config"],
)
def test_time_gradients_match_closed_form(stepping, solver_config):
    options = {"rtol": 1e-11} if stepping == "adaptive" else {"method": "rk4", "step_size": 1 / 256}
    t = torch.tensor([0.25, 0.5, 0.6, 1.0], requires_grad=True)  # 0.5 is on the fixed grid.
    y0 = torch.tensor(2.0)
    ys = pnode.odeint(lambda t, y: t * y, y0, t, atol=1e-12, **options, **solver_config)
    expected = 2 * torch.exp((t**2 - t[0] ** 2) / 2)
    assert_same(with_gradients(ys, [t]), with_gradients(expected, [t]), 1e-7)


def test_step_size_and_grid_gradients_match_backpropagation(solver_config):
    f = VectorField()
    y0 = torch.randn(3)
    step_size = torch.tensor(0.3, requires_grad=True)

    def make_grid():
        return torch.cat([step_size * torch.arange(4), torch.ones(1)])

    expected = with_gradients(integrate(f, y0, make_grid(), MIDPOINT_TABLEAU)[-1], [step_size])
    for options in ({"step_size": step_size}, {"grid": make_grid()}):
        ys = pnode.odeint(f, y0, [0, 1], method="midpoint", **options, **solver_config)
        assert_same(with_gradients(ys[-1], [step_size]), expected)


@pytest.mark.parametrize(
    ("stepping", "comparison", "direction", "dtype", "solver_config"),
    [
        ("adaptive", "lt", 1, torch.float32, "graphs"),
        ("adaptive", "le", 1, torch.float32, "states"),
        ("adaptive", "lt", -1, torch.float32, "traced-graphs"),
        ("adaptive", "le", -1, torch.float32, "stages"),
        ("adaptive", "lt", 1, torch.float64, "petsc"),
        ("adaptive", "le", 1, torch.float64, "traced-few-states"),
        ("adaptive", "lt", -1, torch.float64, "few-states"),
        ("adaptive", "le", -1, torch.float64, "traced-states"),
        ("heun2-step-size", "lt", 1, torch.float32, "traced-states"),
        ("heun2-step-size", "le", -1, torch.float32, "few-states"),
        ("heun2-step-size", "le", 1, torch.float64, "graphs"),
        ("heun2-step-size", "lt", -1, torch.float64, "stages"),
        ("rk4-output-grid", "le", 1, torch.float32, "traced-graphs"),
        ("rk4-output-grid", "lt", -1, torch.float32, "petsc"),
        ("rk4-output-grid", "lt", 1, torch.float64, "states"),
        ("rk4-output-grid", "le", -1, torch.float64, "graphs"),
    ],
    indirect=["solver_config"],
    ids=str,
)
def test_each_step_evaluates_f_on_one_side_of_jump(
    stepping, comparison, direction, dtype, solver_config
):
    jump = torch.tensor(0.3, requires_grad=True)
    rate = torch.tensor(2.0, requires_grad=True)
    compare = getattr(torch, comparison)

    def f(t, y):
        return torch.where(compare(t, 0.3), rate, -1.0) + 0 * y

    t = [0.0, 0.2, 0.3, 0.45, 1.0][::direction]
    options = STEP_OPTIONS[stepping] | solver_config
    solution = pnode.solve(f, torch.zeros((), dtype=dtype), t, jumps=[jump, 7.0], **options)
    expected = torch.tensor([0, 0.4, 0.6, 0.45, -0.1], dtype=dtype)
    if direction < 0:
        expected = expected.flip(0) + 0.1
    tolerance = 10 * torch.finfo(dtype).eps
    assert_same(solution.ys, expected, tolerance)
    assert solution.stats.rejected_steps == 0
    grads = torch.autograd.grad(solution.ys[-1], [jump, rate])
    assert_same(torch.stack(grads), direction * torch.tensor([3.0, 0.3]), tolerance)


def test_jumps_at_interval_ends_are_one_sided():
    def f(t, y):
        return ((t > 0) & (t < 1)).to(y.dtype)

    ys = pnode.odeint(f, torch.tensor(0.0), [0, 1], method="rk4", jumps=[0, 1])
    assert ys[-1].item() == pytest.approx(1, abs=1e-15)


@pytest.mark.parametrize(
    ("t", "step_size", "step_count", "solver_config"),
    [
        (torch.tensor([0, 0.3], dtype=torch.float32), 0.1, 3, "graphs"),
        (torch.tensor([0, 0.7, 1.1], dtype=torch.float32), 0.1, 11, "few-states"),
        (torch.linspace(0, 2.2, 23, dtype=torch.float32), 0.1, 22, "petsc"),
        (torch.tensor([1900, 1900.3], dtype=torch.float32), 0.1, 3, "states"),
        (torch.linspace(0, 1, 8, dtype=torch.float32), 0.3, 4, "stages"),
        (np.array([0, 0.3], dtype=np.float32), 0.1, 3, "traced-graphs"),
        ([0, 1], torch.tensor(0.01, dtype=torch.float32), 100, "traced-states"),
        ([0, 0.1 + 0.2], 0.1, 3, "traced-few-states"),
        ([0, 1], 5.0, 1, "graphs"),
        ([0, 1], 5.0, 1, "few-states"),
        ([0, 1], 5.0, 1, "petsc"),
    ],
    indirect=["solver_config"],
)
def test_rounded_times_add_no_step_and_lose_no_output(t, step_size, step_count, solver_config):
    y0 = torch.zeros((), requires_grad=True)
    solution = pnode.solve(
        lambda t, y: 1 + 0 * y, y0, t, method="rk4", step_size=step_size, **solver_config
    )
    times = torch.as_tensor(t).double()
    assert solution.stats.steps == step_count
    assert_same(solution.ys, times - times[0])
    assert torch.autograd.grad(solution.ys.sum(), y0)[0] == len(times)


@pytest.mark.parametrize(
    ("stepping", "t", "dtype", "eager"),
    [
        ("adaptive", (0.7, 0.75, 1.1), torch.float32, "graphs"),
        ("adaptive", (1.1, 0.8, 0.7), torch.float64, "states"),
        ("adaptive", (0.7, 0.7001), torch.float32, "petsc"),
        ("dopri8", (0.7, 0.75, 1.1), torch.float64, "few-states"),
        ("dopri8", (1.1, 0.8, 0.7), torch.float32, "stages"),
        ("dopri8", (0.7, 0.7001), torch.float64, "graphs"),
        ("rk4-step-size", (0.7, 0.75, 1.1), torch.float32, "states"),
        ("rk4-step-size", (1.1, 0.8, 0.7), torch.float32, "petsc"),
        ("rk4-step-size", (0.7, 0.7001), torch.float64, "stages"),
        ("8vr", (0.7, 0.75, 1.1), torch.float64, "petsc"),
        ("8vr", (1.1, 0.8, 0.7), torch.float32, "graphs"),
        ("8vr", (0.7, 0.7001), torch.float32, "few-states"),
    ],
    indirect=["eager"],
    ids=str,
)
def test_f_is_called_only_inside_interval(stepping, t, dtype, eager):
    received_times = []

    def f(time, y):
        received_times.append(time.item())
        return -1e-3 * y

    y0 = torch.ones(2, dtype=dtype, requires_grad=True)
    pnode.odeint(f, y0, t, **STEP_OPTIONS[stepping], **eager).sum().backward()
    assert min(received_times) >= min(t)
    assert max(received_times) <= max(t)


def test_single_output_time_returns_copy_of_y0(solver_config):
    y0 = torch.randn(3, requires_grad=True)
    ys = pnode.odeint(VectorField(), y0, torch.tensor([0.5]), **solver_config)
    assert torch.equal(ys, y0[None])
    assert ys.data_ptr() != y0.data_ptr()
    assert torch.equal(torch.autograd.grad(ys.sum(), y0)[0], torch.ones(3))


@pytest.mark.parametrize(
    "t",
    [range(3), np.array([2, 1, 0])[::-1], torch.arange(3), [torch.tensor(0.0), 1, 2]],
    ids=["range", "negative-stride", "integer-tensor", "mixed-list"],
)
def test_times_may_be_any_real_sequence(t):
    ys = pnode.odeint(lambda t, y: -y, torch.tensor(1.0), t)
    assert_same(ys, torch.exp(-torch.arange(3.0)), 1e-6)


@pytest.mark.parametrize(("start", "length"), [(0, 1e-12), (0, 1e12), (1e9, 1), (-1e9, -1)])
def test_accuracy_is_independent_of_time_scale(start, length):
    ys = pnode.odeint(lambda t, y: -y / length, torch.tensor(1.0), [start, start + length])
    assert ys[-1].item() == pytest.approx(np.exp(-1), rel=1e-6)


@pytest.mark.parametrize(
    ("seed", "eager"),
    list(enumerate(["graphs", "states", "few-states", "stages", "petsc"] * 5)),
    indirect=["eager"],
)
def test_gradients_on_random_time_grid_match_finite_differences(seed, eager):
    generator = np.random.default_rng(seed)
    direction = generator.choice([1, -1])
    method = str(generator.choice(["euler", "midpoint", "bosh3", "rk4", "dopri5", "dopri8"]))
    uses_output_grid = seed % 3 == 0 and method in ("euler", "rk4")
    step_size = None if uses_output_grid else generator.uniform(0.05, 0.6)
    f = VectorField()
    y0 = torch.randn(3)

    def solve_on_grid(t, jumps, stops):
        return pnode.odeint(
            f, y0, t, method=method, step_size=step_size, jumps=jumps, stops=stops, **eager
        )

    t = np.sort(generator.uniform(size=generator.integers(2, 7)))
    jumps = generator.uniform(size=2)
    stops = generator.uniform(size=1)
    inputs = [torch.tensor(direction * times, requires_grad=True) for times in (t, jumps, stops)]
    assert torch.autograd.gradcheck(solve_on_grid, inputs, atol=1e-8, rtol=1e-6, fast_mode=True)
