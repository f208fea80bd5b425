"""How often a solve makes the host wait for a device, and the checks that are deferred for that."""

import itertools

import pytest
import torch
from fake_device import FAKE_DEVICE, FakeDeviceMode, FakeDeviceTensor
from reference import assert_same

import pnode
from pnode._core import system_memory

STEP_COUNTS = (8, 24)


@pytest.fixture(autouse=True)
def fake_device_mode(monkeypatch):
    monkeypatch.setattr(system_memory, "get_free_device_memory", lambda device: 2**30)
    with FakeDeviceMode():
        yield


def count_synchronizations(step_count, *, is_adaptive=False, delay=None, outputs=2, **settings):
    """Return the synchronizations of the forward pass and of the backward pass."""
    weight = torch.randn(3, 3).to(FAKE_DEVICE).requires_grad_()
    y0 = [torch.randn(20, 3).to(FAKE_DEVICE) for _ in range(2)]

    def f(t, y, z=None):
        feedback = y[1] if z is None else z[1][0]
        return [0.1 * (feedback @ weight).tanh(), -0.1 * y[0] * t.cos()]

    size = 1 / step_count
    if is_adaptive:
        settings |= {"first_step": size, "max_step": size, "rtol": 1e-4, "atol": 1e-4}
    else:
        settings |= {"step_size": size}
    equation = f if delay is None else pnode.DDE(f, [delay], y0)
    t = torch.linspace(0, 1, 2 * step_count if outputs == "dense" else outputs)
    counts = [FakeDeviceTensor.synchronization_count]
    solution = pnode.solve(equation, y0, t, **settings)
    counts.append(FakeDeviceTensor.synchronization_count)
    loss = solution.ys[0].square().sum() + (0 if solution.cost is None else solution.cost)
    loss.backward()
    counts.append(FakeDeviceTensor.synchronization_count)
    assert (solution.stats.steps, solution.stats.refined_steps) == (step_count, 0)
    return [after - before for before, after in itertools.pairwise(counts)]


def count_synchronizations_per_step(**settings):
    count_synchronizations(STEP_COUNTS[0], **settings)  # Fills the caches.
    short, long = (count_synchronizations(count, **settings) for count in STEP_COUNTS)
    extra_steps = STEP_COUNTS[1] - STEP_COUNTS[0]
    return [(more - fewer) / extra_steps for fewer, more in zip(short, long, strict=True)]


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="graphs"),
        pytest.param({"outputs": "dense"}, id="interpolated"),
        pytest.param({"checkpoints": pnode.Checkpoints(ram=12, graphs=False)}, id="recomputed"),
        pytest.param({"cost": lambda t, y: y[0].square().sum()}, id="cost"),
        pytest.param({"delay": 0.25}, id="delay"),
    ],
)
def test_fixed_step_does_not_synchronize(settings):
    assert count_synchronizations_per_step(method="rk4", **settings) == [0, 0]


def test_adaptive_step_synchronizes_once_and_its_adjoint_in_batches():
    forward, backward = count_synchronizations_per_step(is_adaptive=True)
    assert forward == 1
    assert backward <= 0.15


def test_deferred_check_reports_first_non_finite_step():
    def solve_until_failure(device):
        with pytest.raises(pnode.SolverError, match="f returned NaN or infinity") as caught:
            y0 = torch.ones(3).to(device)
            t = torch.linspace(0, 1, 101)
            pnode.solve(lambda t, y: y * (0.305 - t).sqrt(), y0, t, method="rk4")
        return caught.value

    actual = solve_until_failure(FAKE_DEVICE)
    expected = solve_until_failure("cpu")
    assert actual.t == expected.t == pytest.approx(0.3)
    assert_same(actual.ys.cpu(), expected.ys)


def test_deferred_check_reports_overflow_of_half_precision_state():
    y0 = torch.full((3,), 6e4, dtype=torch.float16).to(FAKE_DEVICE)
    with pytest.raises(pnode.SolverError, match="NaN or infinity"):
        pnode.solve(lambda t, y: y, y0, [0, 1], method="euler")


def test_deferred_check_reports_different_recomputation():
    calls = itertools.count()
    y0 = torch.ones(3).to(FAKE_DEVICE).requires_grad_()
    checkpoints = pnode.Checkpoints(ram=2)
    ys = pnode.solve(
        lambda t, y: y * 0.01 * next(calls), y0, [0, 1], step_size=0.1, checkpoints=checkpoints
    ).ys
    with pytest.raises(pnode.SolverError, match="gave a different result"):
        ys.sum().backward()
