"""Snapshots and recomputation are correct even where the traversal of f's values is incomplete."""

import copy
import itertools
import math
from unittest import mock

import numpy as np
import pytest
import torch
from reference import assert_like_backprop, rk4, run_script, with_gradients
from solver_configs import STATES_ONLY
from torch import nn

import pnode
from pnode._core import system_memory
from pnode._integrator.trajectory import budget

TIMES = torch.linspace(0, 1, 5, dtype=torch.float64)
SERIES_LENGTH = 2**16  # Small enough to be copied, and large enough for f to be observed.


class ScaleGradient(torch.autograd.Function):
    """The identity, whose backward method multiplies by a number that is stored on `ctx`."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


@pytest.mark.parametrize(
    "solver_config", ["graphs", "states", "petsc", "traced-few-states"], indirect=True
)
def test_only_tensors_that_f_reads_are_copied_and_restored(solver_config):
    cloned_sizes = []

    def record_clone(tensor, **kwargs):
        cloned_sizes.append(tensor.numel())
        return torch.clone(tensor, **kwargs)

    def run_scenario(solver):
        weight = torch.randn(3, requires_grad=True)
        dataset = [torch.randn(SERIES_LENGTH) for _ in range(20)]
        with mock.patch.object(torch.Tensor, "clone", record_clone):
            ys = solver(lambda t, y: weight * (y + dataset[0][:3]), torch.ones(3), TIMES)
        assert cloned_sizes.count(SERIES_LENGTH) <= 1
        for series in dataset:
            series.normal_()
        return with_gradients(ys, [weight]), dataset

    assert_like_backprop(run_scenario, solver_config)


def test_modifying_a_tensor_first_read_in_a_later_step_raises():
    weight = torch.zeros(3, requires_grad=True)
    dataset = [torch.randn(SERIES_LENGTH) for _ in range(3)]
    solver = rk4(checkpoints=STATES_ONLY)
    ys = solver(lambda t, y: weight * dataset[int(t > 0.5)][:3], torch.ones(3), TIMES)
    dataset[1].normal_()
    with pytest.raises(RuntimeError, match="inplace"):
        ys.sum().backward()


@pytest.mark.slow
def test_read_only_tensor_is_never_written(tmp_path):
    """A write to the read-only memory map would crash the process, so this uses a subprocess."""
    source = """
        import numpy as np, torch, pnode
        np.save("table.npy", np.array([0.5, np.nan], "float32"))
        table = torch.from_numpy(np.load("table.npy", mmap_mode="r"))
        rate = torch.tensor(1.0, requires_grad=True)
        for method in ("dopri5", "stiff"):
            for compile in (False, True):
                f = lambda t, y: -rate * table[0] * y
                ys = pnode.odeint_adjoint(f, torch.ones(()), [0, 1], method=method, compile=compile)
                print(torch.autograd.grad(ys[-1], rate)[0].item())
    """
    process = run_script(tmp_path, source)
    actual = [float(line) for line in process.stdout.split()]
    expected = [-0.5 * math.exp(-0.5)] * 4
    assert actual == pytest.approx(expected, rel=1e-3), process.stderr


@pytest.mark.parametrize(
    ("use", "policy"),
    [
        ("scalar", "states"),
        ("tensor", "states"),
        ("time_dependent", "low_memory"),
        ("ctx_attribute", "states"),
        ("ctx_attribute", "low_memory"),
    ],
)
def test_recomputation_detects_a_change_that_affects_only_the_gradient(use, policy, monkeypatch):
    weight = torch.zeros(3, requires_grad=True)
    factors = np.ones(41)
    f = {
        "scalar": lambda t, y: weight * float(factors[0]) - y,
        "tensor": lambda t, y: weight * torch.tensor(factors[:1]) - y,
        "time_dependent": lambda t, y: weight * float(factors[int(40 * t)]) - y,
        "ctx_attribute": lambda t, y: ScaleGradient.apply(weight, factors[0]) - y,
    }[use]
    if policy == "low_memory":
        options = {}
        monkeypatch.setattr(system_memory, "get_available_memory", lambda device: 2**12)
        monkeypatch.setattr(budget, "MEMORY_CHECK_BYTES", 0)
    else:
        options = {"checkpoints": STATES_ONLY}
    ys = pnode.odeint(f, torch.ones(3), [0, 1], method="rk4", step_size=1 / 40, **options)
    factors[:3] = -1
    with pytest.raises(pnode.SolverError, match="gave a different result"):
        ys.sum().backward()


@pytest.mark.parametrize(
    "make_layer",
    [lambda: nn.BatchNorm1d(50), lambda: nn.RReLU().eval()],
    ids=["batch_norm", "rrelu"],
)
def test_recomputation_ignores_saved_tensors_that_the_vjp_does_not_read(make_layer):
    def run_scenario(solver):
        layers = [make_layer()] * 300  # The traversal skips a list of this length.
        y0 = torch.randn(4, 50, requires_grad=True)
        return with_gradients(solver(lambda t, y: layers[0](y.sin()), y0, TIMES), [y0])

    assert_like_backprop(run_scenario, {"checkpoints": STATES_ONLY})


def test_copying_a_signal_in_f_raises_instead_of_restarting_forever():
    signal = pnode.Signal(TIMES, torch.rand(5))
    call_counter = itertools.count()

    def f(t, y):
        assert next(call_counter) < 100
        return copy.deepcopy(signal)(t) - y

    with pytest.raises(ValueError, match="makes a Signal"):
        rk4()(f, torch.ones(3), TIMES)
