"""Long solves compress the records of their steps, and still recompute them exactly."""

import tracemalloc

import pytest
import torch

import pnode
from pnode._integrator.trajectory import record_list

BUDGET = pnode.Checkpoints(ram=9)


@pytest.fixture(autouse=True)
def shorten_blocks(monkeypatch):
    monkeypatch.setattr(record_list, "_BLOCK_LENGTH", 4)
    monkeypatch.setattr(record_list, "_MIN_UNCOMPRESSED_COUNT", 2)


@pytest.mark.parametrize(
    ("settings", "dropout"),
    [({"method": "rk4", "step_size": 0.1}, 0.3), ({"method": "bosh3", "rtol": 1e-5}, 0.0)],
)
def test_gradient_is_unchanged_by_compression(settings, dropout):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh(), torch.nn.Dropout(dropout))
    y0 = torch.randn(2, 3, requires_grad=True)
    t = torch.linspace(0, 3, 8)

    def compute_gradients(checkpoints):
        torch.manual_seed(1)
        solution = pnode.solve(
            lambda t, y: model(y) - y, y0, t, checkpoints=checkpoints, compile=False, **settings
        )
        assert solution.stats.steps > 20
        return torch.autograd.grad(solution.ys.square().sum(), [y0, *model.parameters()])

    torch.testing.assert_close(
        compute_gradients(BUDGET), compute_gradients(None), rtol=1e-12, atol=0
    )


def test_memory_for_each_step_is_small(monkeypatch):
    monkeypatch.setattr(record_list, "_BLOCK_LENGTH", 64)
    y0 = torch.ones(3, requires_grad=True)

    def measure_retained_bytes(step_count):
        tracemalloc.start()
        try:
            solution = pnode.solve(
                lambda t, y: -y,
                y0,
                [0, 1],
                method="euler",
                step_size=1 / step_count,
                checkpoints=BUDGET,
            )
            assert solution.stats.steps == step_count
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    pnode.solve(lambda t, y: -y, y0, [0, 1], method="euler", step_size=0.1, checkpoints=BUDGET)
    assert measure_retained_bytes(768) - measure_retained_bytes(256) < 150 * 512
