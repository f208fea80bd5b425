"""Recomputed steps see the random numbers, buffers and captured values of the forward pass."""

import random

import numpy as np
import pytest
import torch
from reference import (
    VectorField,
    assert_like_backprop,
    assert_same,
    compute_loss,
    rk4,
    with_gradients,
)
from torch import nn

import pnode

TIMES = torch.linspace(0, 1, 5, dtype=torch.float64)
STATES_ONLY = {"checkpoints": pnode.Checkpoints(graphs=False)}
RECOMPUTATION_ERROR = "Recomputing the step from t=.* gave a different result"


class NoisyField(VectorField):
    """Multiplies f by the attributes `noise` and `gain`, which each test sets."""

    def forward(self, t, y):
        return super().forward(t, y) * self.noise * self.gain


def make_stateful_field():
    """Return a module with batch normalization, dropout and a power iteration."""
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8), n_power_iterations=1)
    nn.init.normal_(layer.parametrizations.weight.original)
    f = VectorField(nn.BatchNorm1d(8), nn.Dropout(0.3), layer)
    f.net[0].bias = None  # The normalization would make its gradient zero.
    return f


def get_buffers(module):
    return [buffer.double() for buffer in module.buffers()]


@pytest.mark.parametrize(
    ("is_noise_learned", "solver_config"),
    [
        (True, "graphs"),
        (True, "states"),
        (False, "few-states"),
        (True, "stages"),
        (False, "petsc"),
        (False, "traced-graphs"),
        (False, "traced-states"),
        (True, "traced-few-states"),
    ],
    indirect=["solver_config"],
)
def test_backward_uses_the_noise_of_each_forward_pass(is_noise_learned, solver_config):
    def run_scenario(solver):
        f = NoisyField()
        scale = torch.ones(3, requires_grad=is_noise_learned)
        solutions = []
        for gain in (1.0, 0.5):
            f.noise = torch.randn(3) * scale
            f.gain = gain
            solutions.append(solver(f, torch.randn(3), TIMES))
        f.noise = None
        inputs = list(f.parameters())
        if is_noise_learned:
            inputs.append(scale)
        result = with_gradients(solutions, inputs)
        assert f.noise is None
        return result

    assert_like_backprop(run_scenario, solver_config)


def test_closure_over_a_loop_variable_keeps_its_forward_value(solver_config):
    def run_scenario(solver):
        f = VectorField()
        solutions = []
        for shift in torch.randn(2, 3):
            ys = solver(lambda t, y: f(t, y + shift), torch.randn(3), TIMES)  # noqa: B023
            solutions.append(ys)
        return with_gradients(solutions, f.parameters())

    assert_like_backprop(run_scenario, solver_config)


def test_noise_modified_in_place_keeps_its_forward_value(solver_config):
    def run_scenario(solver):
        f = VectorField()
        noise = torch.empty(3)
        solutions = []
        for _ in range(2):
            noise.normal_()
            solutions.append(solver(lambda t, y: f(t, y + noise), torch.randn(3), TIMES))
        return with_gradients(solutions, f.parameters()), noise

    assert_like_backprop(run_scenario, solver_config)


def test_noise_drawn_in_the_first_call_is_reused(eager):
    class LazyNoiseField(NoisyField):
        def forward(self, t, y):
            if self.noise is None:
                self.noise = torch.randn_like(y)
            return super().forward(t, y)

    def run_scenario(solver):
        f = LazyNoiseField()
        f.gain = 1.0
        solutions = []
        for _ in range(2):
            f.noise = None
            solutions.append(solver(f, torch.randn(3), TIMES))
        return with_gradients(solutions, f.parameters())

    assert_like_backprop(run_scenario, eager)


def test_dropout_and_batch_norm_match_backpropagation(solver_config):
    def run_scenario(solver):
        f = make_stateful_field()
        ys = solver(f, torch.randn(6, 3), TIMES)
        draws_before_backward = torch.rand(3)
        f.eval()
        result = with_gradients(ys, f.parameters())
        assert not f.net[2].training
        return result, get_buffers(f), draws_before_backward, torch.rand(3)

    assert_like_backprop(run_scenario, solver_config)


@pytest.mark.parametrize(
    ("method", "learns_times", "solver_config"),
    [
        ("euler", True, "states"),
        ("euler", False, "petsc"),
        ("euler", False, "traced-few-states"),
        pytest.param("adaptive_heun", True, "few-states", marks=pytest.mark.slow),
        pytest.param("adaptive_heun", False, "stages", marks=pytest.mark.slow),
        ("adaptive_heun", False, "traced-states"),
        ("bosh3", False, "graphs"),
        ("bosh3", False, "few-states"),
        ("bosh3", True, "stages"),
        ("bosh3", True, "petsc"),
        ("bosh3", True, "traced-states"),
        ("dopri5", False, "states"),
        ("dopri5", True, "few-states"),
        ("dopri5", False, "stages"),
        ("dopri5", False, "petsc"),
        ("dopri5", True, "traced-graphs"),
        pytest.param("dopri8", True, "states", marks=pytest.mark.slow),
        pytest.param("dopri8", False, "stages", marks=pytest.mark.slow),
        pytest.param("dopri8", False, "traced-few-states", marks=pytest.mark.slow),
    ],
    indirect=["solver_config"],
)
def test_random_f_is_reproduced_across_rejections_outputs_and_jumps(
    method, learns_times, solver_config
):
    is_adaptive = method != "euler"
    step_settings = {"step_size": 0.3}
    if is_adaptive:
        step_settings = {"atol": 1e-2 if method == "dopri8" else 1e-3, "first_step": 1}

    def run_solve(settings):
        torch.manual_seed(2)
        f = make_stateful_field()
        t = torch.linspace(0, 1, 9).requires_grad_(learns_times)
        y0 = torch.randn(6, 3)
        solution = pnode.solve(f, y0, t, method=method, jumps=[0.55], **step_settings, **settings)
        if is_adaptive:
            assert solution.stats.rejected_steps > 0
        inputs = list(f.parameters())
        if learns_times:
            inputs.append(t)
        return with_gradients(solution.ys, inputs), get_buffers(f), torch.rand(3)

    assert_same(run_solve(solver_config), run_solve({}))


@pytest.mark.parametrize(
    ("method", "solver_config"),
    [
        ("euler", "graphs"),
        ("rk4", "states"),
        ("dopri8", "few-states"),
        ("euler", "stages"),
        ("rk4", "petsc"),
        ("dopri8", "traced-graphs"),
        ("euler", "traced-states"),
        ("rk4", "traced-few-states"),
    ],
    indirect=["solver_config"],
)
def test_interpolated_outputs_do_not_change_random_numbers_or_buffers(method, solver_config):
    def run_solve(t):
        torch.manual_seed(2)
        f = make_stateful_field()
        ys = pnode.odeint(f, torch.randn(6, 3), t, method=method, step_size=0.25, **solver_config)
        return ys[-1], get_buffers(f), torch.rand(3)

    assert_same(run_solve(torch.linspace(0, 1, 14)), run_solve([0, 1]), 0)


def test_first_step_selection_does_not_update_buffers(solver_config):
    f = VectorField(nn.BatchNorm1d(8))
    solution = pnode.solve(f, torch.randn(6, 3), [0, 1], **solver_config)
    assert f.net[1].num_batches_tracked == solution.stats.f_evals - 1


def test_captured_torch_generator_is_restored(solver_config):
    def run_scenario(solver):
        f = VectorField()
        generator = torch.Generator().manual_seed(5)

        def compute_noisy_slope(t, y):
            return f(t, y) * torch.rand(3, generator=generator)

        ys = solver(compute_noisy_slope, torch.randn(3), TIMES)
        return with_gradients(ys, f.parameters()), torch.rand(3, generator=generator)

    assert_like_backprop(run_scenario, solver_config)


def test_chained_solves_allow_validation_and_a_second_backward(solver_config):
    def run_scenario(solver):
        f = VectorField(nn.Dropout(0.2))
        first_ys = solver(f, torch.randn(4, 3), TIMES)
        loss = compute_loss(solver(f, first_ys[-1], TIMES))
        with torch.no_grad():
            validation_ys = solver(f.eval(), torch.randn(4, 3), TIMES)
        with torch.inference_mode():
            inference_ys = solver(f, torch.ones(7, 3), TIMES)

        loss.backward(retain_graph=True)
        first_grads = [parameter.grad.clone() for parameter in f.parameters()]
        loss.backward()
        accumulated_grads = [parameter.grad for parameter in f.parameters()]
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        after_inference = with_gradients(solver(f, torch.ones(7, 3), TIMES), f.parameters())
        return validation_ys, inference_ys, first_grads, accumulated_grads, after_inference

    assert_like_backprop(run_scenario, solver_config)


def test_parameter_update_before_backward_raises(solver_config):
    f = VectorField()
    ys = rk4(**solver_config)(f, torch.randn(2, 3), TIMES)
    with torch.no_grad():
        f.net[0].weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        ys.sum().backward()


def test_nondeterministic_f_raises_and_leaves_no_gradient():
    f = VectorField()

    def compute_noisy_slope(t, y):
        return f(t, y) * random.SystemRandom().uniform(1, 1.001)

    ys = rk4(**STATES_ONLY)(compute_noisy_slope, torch.randn(3), TIMES)
    with pytest.raises(pnode.SolverError, match=RECOMPUTATION_ERROR):
        ys.sum().backward()
    assert f.rate.grad is None


@pytest.mark.parametrize(
    ("source", "eager"),
    [
        ("python", "graphs"),
        ("python", "states"),
        ("numpy", "few-states"),
        ("numpy", "petsc"),
        ("generator", "stages"),
        ("generator", "few-states"),
    ],
    indirect=["eager"],
)
def test_python_and_numpy_generators_are_restored(source, eager):
    """The layer's weight is zero, so the random numbers affect the gradient but not the outputs."""

    def run_scenario(solver):
        random.seed(0)
        np.random.seed(0)
        draw = {"python": random.random, "generator": np.random.default_rng(0).normal}.get(source)
        layer = nn.Linear(3, 3)
        nn.init.zeros_(layer.weight)

        def call_captured_generator(t, y):
            return layer(y * draw())

        def call_global_numpy_generator(t, y):
            return layer(y * np.random.randn())

        f = call_captured_generator if draw else call_global_numpy_generator
        result = with_gradients(solver(f, torch.ones(3), TIMES), layer.parameters())
        next_draws = [random.random(), np.random.rand(), draw() if draw else 0]
        return result, torch.tensor(next_draws)

    assert_like_backprop(run_scenario, eager)


@pytest.mark.parametrize("is_traced", [False, True])
def test_large_tensor_modified_before_recomputation_raises(is_traced):
    """A captured tensor of this size is not copied, so only its version can be checked."""
    weight = torch.zeros(3, requires_grad=True)
    noise = torch.randn(2**18 + 1)
    solver = rk4(**STATES_ONLY, compile=is_traced)
    ys = solver(lambda t, y: weight * noise[:3], torch.ones(3), TIMES)
    noise.normal_()
    with pytest.raises(RuntimeError, match="inplace"):
        ys.sum().backward()


def test_captures_may_be_deleted_and_layers_frozen_before_backward(solver_config):
    def run_scenario(solver):
        f = NoisyField()
        source = torch.randn(3, requires_grad=True)
        f.noise = source.sin()
        f.gain = 1.0
        contexts = [{"shift": source.cos()}]
        ys = solver(lambda t, y: f(t, y) + contexts[0]["shift"], torch.ones(3), TIMES)

        del f.noise
        contexts.pop().clear()
        f.net[0].requires_grad_(requires_grad=False)
        ys.square().sum().backward()
        assert not contexts
        assert not hasattr(f, "noise")
        assert not f.net[0].weight.requires_grad
        assert f.net[0].weight.grad is None
        return source.grad, f.rate.grad

    assert_like_backprop(run_scenario, solver_config)


def test_uncaptured_tensor_replaced_by_an_equal_one_raises():
    weight = torch.ones(3, requires_grad=True)
    weights = [weight] * 1000  # A list this long is not inspected for captured tensors.
    ys = rk4(**STATES_ONLY)(lambda t, y: y * weights[0], torch.randn(3), TIMES)
    weights[0] = torch.ones(3, requires_grad=True)
    with pytest.raises(pnode.SolverError, match=RECOMPUTATION_ERROR):
        ys.sum().backward()


def test_call_counter_counts_recomputed_evaluations():
    class CountingField(VectorField):
        def forward(self, t, y):
            self.call_count += 1
            return super().forward(t, y)

    f = CountingField()
    f.call_count = 0
    ys = rk4(**STATES_ONLY)(f, torch.randn(3), TIMES)
    assert f.call_count == 16
    f.call_count = 0
    ys.sum().backward()
    assert f.call_count == 16


def test_gradient_under_autocast_matches_backpropagation(solver_config):
    def run_scenario(solver):
        f = VectorField().float()
        inputs = torch.randn(4, 3).float()
        with torch.autocast("cpu"):
            ys = solver(f, f.net(inputs).float(), TIMES.float())
        return with_gradients(ys, [f.net[0].weight, f.net[2].weight])

    assert_like_backprop(run_scenario, solver_config, 4 * torch.finfo(torch.bfloat16).eps)


def test_recomputation_ignores_the_default_dtype_of_saved_python_scalars():
    torch.set_default_dtype(torch.float32)
    y0 = torch.ones(64, 3, dtype=torch.float64, requires_grad=True)

    def f(t, y):
        return 0.04 * y.sin() - 3e-7 * y * y

    def compute_gradient(checkpoints):
        ys = pnode.odeint(f, y0, [0, 1], step_size=0.01, compile=False, checkpoints=checkpoints)
        return torch.autograd.grad(ys.sum(), y0)

    assert_same(compute_gradient(None), compute_gradient(pnode.Checkpoints(ram=3)))
