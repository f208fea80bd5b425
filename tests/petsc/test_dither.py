"""Float32 torch vectors keep increments that are smaller than half an ulp."""

import math

import pytest
import torch

import pnode
from pnode._core.dither import compute_dither
from pnode._petsc import vectors

EPSILON = torch.finfo(torch.float32).eps
STEP_COUNT = 250
SETTINGS = {
    "euler": {"method": "euler", "step_size": 1 / STEP_COUNT},
    "bosh3": {"method": "bosh3", "max_step": 1 / STEP_COUNT},
}


@pytest.fixture(autouse=True)
def select_float32_torch_vectors(monkeypatch, seeded_float64):
    monkeypatch.setattr(vectors, "MIN_TORCH_VECTOR_SIZE", 0)
    torch.set_default_dtype(torch.float32)


def test_dither_without_increment_changes_no_entry():
    magnitudes = torch.tensor([0.0, 1e-42, 2.0**-100, 1 - EPSILON / 2, 1, 1 + EPSILON, 300, 3e38])
    state = torch.cat([magnitudes, -magnitudes])
    for step_index in range(100):
        coefficient, (term,) = compute_dither([state], step_index)
        assert torch.equal(state + coefficient * term, state)


@pytest.mark.parametrize(
    ("method", "dtype"),
    [("euler", torch.float32), ("euler", torch.complex64), ("bosh3", torch.float32)],
)
def test_slow_drift_is_accumulated(method, dtype):
    """Each increment is below half an ulp, and some entries start at or cross a power of two."""
    start = torch.tensor([300.0, 1.0, -1.0, 1 - 10 * EPSILON, 1 + 5 * EPSILON])
    relative_slopes = EPSILON * STEP_COUNT * torch.tensor([[0.2], [0.06], [0.0], [-0.06], [-0.2]])
    y0 = start.expand(5, 5) * (1 - 1j if dtype.is_complex else 1)
    slope = y0 * relative_slopes
    ys = pnode.solve(lambda t, y: slope, y0, [0.0, 1.0], **SETTINGS[method]).ys
    torch.testing.assert_close(ys[-1], y0 + slope, rtol=3 * EPSILON, atol=0)
    assert torch.equal(ys[-1, 2], y0[2])


@pytest.mark.parametrize("method", SETTINGS)
def test_slow_decay_of_adjoint_is_accumulated(method):
    rate = -0.2 * EPSILON * STEP_COUNT
    y0 = torch.ones(3, requires_grad=True)
    pnode.solve(lambda t, y: rate * y, y0, [0.0, 1.0], **SETTINGS[method]).ys[-1].sum().backward()
    expected = torch.full((3,), math.exp(rate))
    torch.testing.assert_close(y0.grad, expected, rtol=3 * EPSILON, atol=0)


@pytest.mark.parametrize("method", ["rk4", "bosh3"])
@pytest.mark.parametrize("stages", [False, True])
def test_recomputed_steps_are_bitwise_equal(method, stages):
    def compute_gradient(checkpoints):
        y0 = torch.linspace(1, 9, 12).requires_grad_()
        settings = {"step_size": 0.05} if method == "rk4" else {"rtol": 1e-3, "refine": False}
        solution = pnode.solve(
            lambda t, y: (y.roll(-1) - y.roll(2)) * y.roll(1) - y + 8,
            y0,
            [0.0, 1.0],
            method=method,
            checkpoints=checkpoints,
            **settings,
        )
        return torch.autograd.grad(solution.ys[-1].square().sum(), y0)[0]

    budget = pnode.Checkpoints(ram=4, stages=stages)
    assert torch.equal(compute_gradient(budget), compute_gradient(None))


def test_event_is_found_in_slow_drift():
    slope = 0.2 * EPSILON * STEP_COUNT
    threshold = 1 + 25 * EPSILON
    solution = pnode.solve(
        lambda t, y: torch.full_like(y, slope),
        torch.ones(3),
        [0.0, 1.0],
        event=lambda t, y: y[0] - threshold,
        **SETTINGS["euler"],
    )
    assert solution.event_t.item() == pytest.approx(0.5, abs=3 * EPSILON / slope)


@pytest.mark.slow
def test_slow_decay_is_accumulated_in_fused_kernels():
    rate = -0.2 * EPSILON * STEP_COUNT
    y0 = torch.ones(2**16, requires_grad=True)
    solution = pnode.solve(lambda t, y: rate * y, y0, [0.0, 1.0], compile=True, **SETTINGS["euler"])
    solution.ys[-1].sum().backward()
    if solution.stats.compiler != "inductor":
        pytest.skip("Inductor needs a C++ compiler.")
    expected = torch.full_like(y0, math.exp(rate))
    torch.testing.assert_close(solution.ys[-1], expected, rtol=3 * EPSILON, atol=0)
    torch.testing.assert_close(y0.grad, expected, rtol=3 * EPSILON, atol=0)
