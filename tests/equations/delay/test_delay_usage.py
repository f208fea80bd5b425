"""Delay equations with layers, nested states, memory budgets and invalid arguments."""

import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
from delay_reference import (
    assert_matches_finite_differences,
    compute_exact_decay,
    compute_exact_feedback_loop,
    leaves,
    solve_decay,
)
from reference import assert_same, compute_loss, with_gradients
from torch import nn

import pnode


class DelayedField(nn.Module):
    def __init__(self, *hidden_layers):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 6), *hidden_layers, nn.Tanh(), nn.Linear(6, 3))

    def forward(self, t, y, z):
        return self.net(z[0] - z[1]) - y


class LearnedHistory(nn.Linear):
    def forward(self, t):
        return super().forward(t[None]).sin()


def test_layer_learns_bounded_delays_and_history():
    delays = pnode.Bounded([0.33, 0.52], 0.1, 1.0)
    layer = pnode.NeuralODE(pnode.DDE(DelayedField(), delays, LearnedHistory(1, 3)), step_size=0.1)
    y0 = torch.randn(4, 3)
    assert_matches_finite_differences(lambda: compute_loss(layer(y0)), list(layer.parameters()))
    assert len(list(layer.parameters())) == 7
    for layer_copy in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(layer_copy(y0), layer(y0))
    with torch.no_grad():
        delays.logit.copy_(torch.tensor([-1e9, 1e9]))
    assert delays().tolist() == [0.1, 1.0]


def test_parameters_in_list_of_delays_are_learned():
    delays = [nn.Parameter(torch.tensor(0.37)), 0.5]
    equation = pnode.DDE(DelayedField(), delays, [1.0, 2.0, 3.0])

    def evaluate_loss():
        return compute_loss(pnode.odeint(equation, torch.ones(3), [0, 1], step_size=0.1))

    assert_matches_finite_differences(evaluate_loss, list(equation.delays.parameters()))
    assert {"delays.0", "delays.1", "history"} <= equation.state_dict().keys()


@pytest.mark.parametrize(
    ("input_name", "solver_config"),
    [
        ("a", "graphs"),
        ("a", "traced-states"),
        ("delay", "graphs"),
        ("delay", "few-states"),
        ("delay", "petsc"),
        ("delay", "traced-graphs"),
        ("history", "states"),
        ("history", "traced-few-states"),
        ("y0", "stages"),
        ("y0", "traced-graphs"),
    ],
    indirect=["solver_config"],
)
def test_gradient_is_exact_if_only_one_input_requires_it(input_name, solver_config):
    values = {"a": 0.9, "delay": 0.7, "history": 1.0, "y0": 0.4}
    inputs = {name: torch.tensor(value) for name, value in values.items()}
    learned = [inputs[input_name].requires_grad_()]
    t = torch.tensor([0, 1.0, 2.0])
    actual = solve_decay(**inputs, t=t, step_size=0.2, **solver_config)
    expected = compute_exact_decay(**inputs, t=t)
    assert_same(with_gradients(actual, learned), with_gradients(expected, learned), 1e-9)


def test_float32_dict_state_solves_in_inference_mode():
    def f(t, y, z):
        return {"u": -z["u"][0], "w": 1j * y["w"] + z["u"][0].sum()}

    y0 = {"u": torch.ones(3).float(), "w": torch.ones(()).cfloat()}
    with torch.inference_mode():
        ys = pnode.solve(pnode.DDE(f, 1.0, y0), y0, [0, 10], rtol=1e-6).ys
    assert ys["w"].dtype == torch.cfloat
    assert ys["u"][-1].tolist() == pytest.approx([0.020241] * 3, abs=1e-5)


@pytest.mark.parametrize(
    ("equation_class", "method", "eager"),
    [
        (pnode.DDE, "rk4", "graphs"),
        (pnode.DDE, "rk4", "petsc"),
        (pnode.DDE, "dopri5", "states"),
        (pnode.DDE, "dopri5", "stages"),
        (pnode.DDAE, "rk4", "stages"),
        (pnode.DDAE, "dopri5", "few-states"),
        (pnode.DDAE, "dopri5", "petsc"),
    ],
    indirect=["eager"],
)
def test_dropout_gives_same_gradient_in_repeated_backward_passes(equation_class, method, eager):
    f = DelayedField(nn.Dropout())
    y0 = torch.randn(4, 3)
    functions = [f] if equation_class is pnode.DDE else [f, f]
    equation = equation_class(*functions, [0.3, 0.5], 0 * y0)

    def compute_gradients_twice(**options):
        torch.manual_seed(1)
        ys = pnode.odeint(equation, y0, [0, 0.77, 1.5], method=method, step_size=0.1, **options)
        loss = compute_loss(ys)
        parameters = list(f.parameters())
        return [torch.autograd.grad(loss, parameters, retain_graph=True) for _ in range(2)]

    default_first, default_second = compute_gradients_twice()
    first, second = compute_gradients_twice(**eager)
    assert_same(default_first, second)
    assert_same(default_second, first)


@pytest.mark.parametrize(
    "options", [{"method": "rk4", "step_size": 0.1}, {"rtol": 1e-3}], ids=["fixed", "adaptive"]
)
def test_memory_budget_holds_for_short_and_long_solves(options):
    f = DelayedField()
    y0 = torch.randn(50, 3)
    equation = pnode.DDE(f, [0.3, 0.5], y0)
    budget = pnode.Checkpoints("1MB")
    for end in (2, 12):
        unlimited = pnode.solve(equation, y0, [0, end], **options)
        limited = pnode.solve(equation, y0, [0, end], checkpoints=budget, **options)
        assert_same(
            with_gradients(unlimited.ys, f.parameters()), with_gradients(limited.ys, f.parameters())
        )
        assert limited.stats.peak_bytes <= 1e6
    assert limited.stats.recomputed_steps


@pytest.mark.slow
def test_many_delays_with_smooth_start_take_few_steps():
    """Steps end at each delay, but not at the sums of delays."""
    (delays,) = leaves((0.5 + torch.rand(60)).tolist())
    weights = torch.rand(60) / 60
    equation = pnode.DDAE(
        lambda t, q, z: weights @ z, lambda t, q, z: t.sin() ** 2 + weights @ z, delays, 0.0
    )
    coarse = pnode.solve(equation, torch.zeros(()), [0, 4], method="rk4", step_size=0.1)
    fine = pnode.solve(equation, torch.zeros(()), [0, 4], method="rk4", step_size=0.02)
    assert coarse.stats.steps < 110
    assert_same(with_gradients(coarse.ys[0], [delays]), with_gradients(fine.ys[0], [delays]), 1e-3)

    discontinuous = pnode.DDAE(equation.g, equation.h, delays, 1.0)
    with pytest.raises(ValueError, match="propagate a jump to more than 20,000 times"):
        pnode.solve(discontinuous, torch.zeros(()), [0, 4])


def test_real_scalar_history_broadcasts_to_complex_batch():
    equation = pnode.DDAE(lambda t, q, z: z[0].abs(), lambda t, q, z: 1j * q + z[0], 0.5, 0)
    qs, rs = pnode.solve(equation, torch.ones(2, 3), [0, 0.75]).ys
    assert_same(rs, torch.tensor([1j, 2.25j]).view(2, 1, 1).expand(2, 2, 3), 1e-9)
    assert_same(pnode.solve(equation, torch.ones(2, 3), [0]).ys, (qs[:1], rs[:1]))


def test_jump_of_h_raises_if_unlisted_and_has_gradient_if_listed():
    (jump_time,) = leaves(0.3)
    equation = pnode.DDAE(
        lambda t, q, z: z[0], lambda t, q, z: (t > jump_time).double() + z[0] / 2, 1.0, 0
    )
    with pytest.raises(pnode.SolverError, match="a jump that is not listed"):
        pnode.solve(equation, torch.zeros(()), [0, 3])
    qs, _ = pnode.solve(equation, torch.zeros(()), [0, 3], jumps=jump_time).ys
    assert torch.autograd.grad(qs[-1], jump_time)[0].item() == pytest.approx(-1.5)


def test_deleted_solution_is_freed_without_garbage_collector():
    equation = pnode.DDAE(DelayedField(), DelayedField(), [0.3, 0.5], torch.zeros(3))
    gc.disable()
    try:
        solution = pnode.solve(
            equation, torch.ones(3), [0, 1], step_size=0.1, cost=lambda t, y: y[1]
        )
        stats_reference = weakref.ref(solution.stats)
        del solution
        assert stats_reference() is None
    finally:
        gc.enable()


def solve_simple_dde(delays=1.0, history=0.0, sources=None, t=(0, 1), **options):
    equation = pnode.DDE(lambda t, y, z: -y, delays, history, sources)
    return pnode.solve(equation, torch.ones(4, 2), t, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"delays": [1, 0]}, "A delay is 0, and each must be positive"),
        ({"delays": -1.0}, "A delay is -1"),
        ({"delays": math.nan}, "A delay is nan"),
        ({"delays": []}, "one or more"),
        ({"delays": 1e-9}, "would take 1,000,000,000 steps"),
        ({"delays": 1e-9, "step_size": 0.1}, "shortest delay, 1e-09"),
        ({"history": torch.ones(3)}, r"history has shape \(3,\)"),
        ({"history": lambda t: torch.ones(5, 4, 2)}, "history has shape"),
        ({"history": torch.tensor(1j)}, "history has shape .* dtype"),
        ({"history": "zeros"}, "history must be a tensor"),
        ({"history": math.nan}, "history .*NaN"),
        ({"history": pnode.Signal([-0.5, 0], [0, 0])}, "samples run from -0.5 to 0"),
        ({"sources": [2]}, "has 2 components"),
        ({"sources": [0.5]}, "indices"),
        ({"delays": [1, 2], "sources": [0, 1, 0]}, "one source for each delay"),
        ({"t": (1, 0)}, "only forward in time"),
        ({"interp": "linear"}, "takes no interp"),
    ],
)
def test_invalid_argument_raises(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve_simple_dde(**arguments)


@pytest.mark.parametrize("options", [{}, {"min_step": 0.5}, {"min_step": 0.5, "max_step": 2.0}])
def test_adaptive_steps_do_not_exceed_shortest_delay(options):
    """The solution is constant, so only the delay limits the step size."""
    equation = pnode.DDE(lambda t, y, z: z[0] - y, 0.125, 1.0)
    solution = pnode.solve(equation, torch.ones(()), [0, 5], **options)
    assert solution.stats.steps >= 5 / 0.125


def test_delay_that_became_negative_raises():
    equation = pnode.DDE(lambda t, y, z: -z[0], nn.Parameter(torch.ones(1)), 1.0)
    equation.delays.data -= 2
    with pytest.raises(ValueError, match=r"pnode\.Bounded"):
        pnode.solve(equation, torch.ones(()), [0, 1])


def test_bounded_delay_on_its_bound_raises():
    with pytest.raises(ValueError, match="low < initial < high"):
        pnode.Bounded(1.0, 1.0, 2.0)


@pytest.mark.parametrize("time_unit", [1e-9, 1e-3, 1.0, 86400.0])
def test_float32_ddae_is_accurate_in_any_time_unit(time_unit):
    equation = pnode.DDAE(
        lambda t, q, z: z[0] / time_unit, lambda t, q, z: 0.6 * z[0] - 0.8 * q, 0.7 * time_unit, 0
    )
    t = torch.tensor([0, 2.9, 5.13])
    solution = pnode.solve(equation, torch.ones(()).float(), t * time_unit)
    expected = compute_exact_feedback_loop(0.6, -0.8, 0.7, 1.0, t)
    assert_same([outputs.double() for outputs in solution.ys], expected, 2e-5)
    assert solution.stats.steps < 500


@pytest.mark.slow
def test_gradient_is_correct_if_only_sensitivity_jumps_at_start():
    """With q0 = 0 the solution is continuous, but its derivative in the history is not."""
    (history,) = leaves(0.0)
    delays = 1 + 0.3 * torch.rand(8)

    def compute_gradient(q0):
        equation = pnode.DDAE(
            lambda t, q, z: z.mean(), lambda t, q, z: q + z.mean() / 2, delays, history
        )
        qs, _ = pnode.odeint(equation, torch.tensor(q0), [0, 4.4], method="rk4", step_size=0.5)
        return torch.autograd.grad(qs[-1], history)

    assert_same(compute_gradient(0.0), compute_gradient(1.0))


def test_tiny_initial_jump_contributes_to_gradient_of_delays():
    (delays,) = leaves([1.0, 1.0])
    weights = torch.tensor([1.0, 2.0]).float()
    equation = pnode.DDE(lambda t, y, z: weights @ z, delays, 0.0)
    ys = pnode.odeint(equation, torch.tensor(1e-9).float(), [0, 1.5], method="rk4")
    (gradient,) = torch.autograd.grad(ys[-1], delays)
    assert gradient.tolist() == pytest.approx([-1e-9, -2e-9], rel=1e-4)


def test_float32_delay_is_accurate_at_large_start_time():
    t = torch.linspace(0, 3, 31)
    delay = torch.tensor(0.71).float()
    ys = solve_decay(1.0, delay, 1.0, torch.tensor(0.3), 1e5 + t, rtol=1e-10, atol=1e-12)
    assert_same(ys, compute_exact_decay(1.0, delay.double(), 1.0, 0.3, t), 1e-8)


def test_jump_of_history_raises_if_unlisted_and_has_gradient_if_listed():
    (delay,) = leaves(1.0)
    equation = pnode.DDE(lambda t, y, z: z[0], delay, lambda t: (t > -0.37).double() + t / 10)
    with pytest.raises(ValueError, match=r"history jumps near t=-0\.37"):
        pnode.solve(equation, torch.zeros(()), [0, 0.9])
    ys = pnode.odeint(equation, torch.zeros(()), [0, 0.9], jumps=-0.37)
    assert torch.autograd.grad(ys[-1], delay)[0].item() == pytest.approx(-1.09)


def test_scalar_history_broadcasts_to_each_tensor_of_the_state():
    history = torch.tensor(2.0, requires_grad=True)
    equation = pnode.DDE(lambda t, y, z: (-z[0][0], 3 * z[1][0]), [1.0], history)
    first, second = pnode.odeint(equation, (torch.zeros(2), torch.zeros(3)), [0, 0.5])
    torch.testing.assert_close(first[-1], torch.full((2,), -1.0))
    torch.testing.assert_close(second[-1], torch.full((3,), 3.0))
    (gradient,) = torch.autograd.grad(first[-1].sum() + second[-1].sum(), history)
    assert gradient.item() == pytest.approx(2 * -0.5 + 3 * 1.5)
