"""Each feature on a CUDA state, compared with the CPU, whose results the other files check."""

import gc
import math

import pytest
import torch
from device_scenarios import (
    FEW_CHECKPOINTS,
    FIXED_STEPS,
    SCENARIOS,
    TIMES,
    TensorFactory,
    differentiate_on_cpu,
    move_to_cpu,
)
from fake_device import requires_gpu
from reference import VectorField, assert_same, integrate
from torch import nn
from torch.utils._pytree import tree_leaves

import pnode
from pnode._petsc import ts_pool

pytestmark = [pytest.mark.gpu, requires_gpu]

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}


@pytest.fixture(autouse=True)
def disable_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", value=False)


def assert_matches_cpu(name, dtype, **settings):
    actual = SCENARIOS[name](TensorFactory("cuda", dtype), **settings)
    expected = SCENARIOS[name](TensorFactory("cpu", dtype), **settings)
    assert all(leaf.abs().sum() > 0 for leaf in tree_leaves(expected))
    assert_same(move_to_cpu(actual), expected, TOLERANCES[dtype])


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario_matches_cpu(name, compile):
    assert_matches_cpu(name, torch.float64, compile=compile)


@pytest.mark.parametrize("name", [name for name in SCENARIOS if "adaptive" not in name])
def test_scenario_matches_cpu_in_float32(name):
    """Adaptive scenarios are excluded, since rounding would change their steps."""
    assert_matches_cpu(name, torch.float32)


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario_matches_cpu_with_cuda_as_default_device(name):
    with torch.device("cuda"):
        assert_matches_cpu(name, torch.float64)


def run_with_pnode_and_backprop(run, device="cuda", **settings):
    """Return `run(solve)` for pnode, and for backpropagation through RK4 on the same device."""
    grid = torch.linspace(0, 1, 5, device=device)
    actual = run(lambda f, y0: pnode.solve(f, y0, grid, method="rk4", **settings).ys)
    expected = run(lambda f, y0: integrate(f, y0, grid))
    return actual, expected


@pytest.mark.parametrize(
    "solver_config", ["graphs", "few-states", "petsc", "traced-states"], indirect=True
)
def test_recomputation_reproduces_dropout_and_batch_norm(solver_config):
    def run(solve):
        f, y0, inputs = TensorFactory("cuda").make_problem(nn.Dropout(), nn.BatchNorm1d(8))
        result = differentiate_on_cpu(solve(f, y0), inputs)
        return result, f.net[2].running_mean, torch.rand(3, device="cuda")

    assert_same(*run_with_pnode_and_backprop(run, **solver_config))


@pytest.mark.parametrize("solver_config", ["states", "stages", "traced-few-states"], indirect=True)
def test_recomputation_reproduces_gpu_dropout_for_cpu_state(solver_config):
    def run(solve):
        factory = TensorFactory("cuda")
        f, y0, inputs = factory.make_problem(nn.Dropout())
        ys = solve(lambda t, y: f(factory.move(t), factory.move(y)).cpu(), y0.cpu())
        return differentiate_on_cpu(ys, inputs), torch.rand(3, device="cuda")

    assert_same(*run_with_pnode_and_backprop(run, "cpu", **solver_config))


@pytest.mark.parametrize(
    ("dtype", "solver_config"),
    [
        (torch.float16, "graphs"),
        (torch.float16, "few-states"),
        (torch.float16, "traced-states"),
        (torch.bfloat16, "states"),
        (torch.bfloat16, "stages"),
        (torch.bfloat16, "traced-graphs"),
    ],
    indirect=["solver_config"],
)
def test_recomputation_restores_autocast(dtype, solver_config):
    def run(solve):
        f, y0, inputs = TensorFactory("cuda", torch.float32).make_problem()
        with torch.autocast("cuda", dtype):
            ys = solve(f, y0)
        return differentiate_on_cpu(ys, inputs)

    assert_same(*run_with_pnode_and_backprop(run, **solver_config), 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("stream", ["default", "side"])
@pytest.mark.parametrize("checkpoints", [None, FEW_CHECKPOINTS], ids=["graphs", "states"])
def test_kernels_stay_ordered_when_device_lags_behind_host(stream, checkpoints):
    def run(solve):
        factory = TensorFactory("cuda")
        k = factory.make_leaf(0.7)
        y0 = torch.randn(2**21, device="cuda", requires_grad=True)

        def f(t, y):
            torch.cuda._sleep(2_000_000)  # Cycles.
            slope = (k * y + t).sin()
            slope.register_hook(lambda _: torch.cuda._sleep(2_000_000))
            return slope

        with torch.cuda.stream(torch.cuda.Stream() if stream == "side" else None):
            torch.cuda.synchronize()
            ys = solve(f, y0)
            grads = torch.autograd.grad(ys.cos().sum(), [k, y0])
        torch.cuda.synchronize()
        return ys, grads

    assert_same(*run_with_pnode_and_backprop(run, checkpoints=checkpoints))


def test_budget_bounds_device_memory():
    factory = TensorFactory("cuda", torch.float32)
    peaks = []
    results = []
    f = factory.move(VectorField(width=64))
    y0 = factory.make_random_leaf(4096, 64)
    for checkpoints in (None, pnode.Checkpoints("32MiB")):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        ys = pnode.solve(f, y0, [0, 1], method="rk4", step_size=0.02, checkpoints=checkpoints).ys
        results.append(torch.autograd.grad(ys.square().sum(), list(f.parameters())))
        peaks.append((torch.cuda.max_memory_allocated() - before) / 2**20)
    assert peaks[0] > 200
    assert peaks[1] < 32 + 16  # 16 MiB is for outputs and temporaries.
    assert_same(*results, 1e-5)


@pytest.mark.parametrize("name", ["adaptive", "budget", "stiff", "flow", "event", "penalty"])
def test_training_does_not_leak_device_memory(name):
    def measure_usage():
        for _ in range(3):
            SCENARIOS[name](TensorFactory("cuda"))
        gc.collect()
        return torch.cuda.memory_allocated(), len(ts_pool._serial_pool)

    assert measure_usage() == measure_usage()


def test_gpu_is_usable_after_failed_solve():
    y0 = torch.ones(3, device="cuda")
    with pytest.raises(pnode.SolverError, match="NaN or infinity"):
        pnode.solve(lambda t, y: y * math.nan, y0, [0, 1])
    with pytest.raises(ZeroDivisionError):
        pnode.solve(lambda t, y: y * (1 / (t.item() < 0.5)), y0, [0, 1], **FIXED_STEPS)
    assert_matches_cpu("fixed", torch.float64)


@pytest.mark.parametrize("method", ["rk4", "dopri5"])
def test_overflowed_gradient_does_not_affect_next_solve(method):
    """A GradScaler skips the optimizer step after an overflow, and training continues."""
    f, y0, inputs = TensorFactory("cuda").make_problem()

    def compute_gradients(scale):
        ys = pnode.solve(f, y0, TIMES, method=method, step_size=0.25).ys
        return torch.autograd.grad(scale * ys.sum(), inputs)

    before = compute_gradients(1)
    overflowed = compute_gradients(math.inf)
    assert not overflowed[0].isfinite().any()
    assert_same(compute_gradients(1), before, 0)
