"""Halo exchanges and global sums inside Inductor's kernels."""

import pytest
import torch
from distributed_models import ON_FOUR_RANKS, ON_ONE_RANK, ON_THREE_RANKS, SLOW, WORLD
from reference import assert_same, integrate

import pnode
from pnode._petsc import vectors
from pnode._rhs.compile import cache
from pnode._rhs.compile.inductor import combination, kernels
from pnode.distributed import Grid, all_sum

SHAPE = (38, 40)
TIMES = torch.tensor([0, 0.1, 0.25], dtype=torch.float64)


@SLOW
@pytest.mark.parametrize(
    "generates_code",
    [True, pytest.param(False, marks=[ON_ONE_RANK, ON_THREE_RANKS, ON_FOUR_RANKS])],
)
def test_fused_collectives_match_serial_backpropagation(monkeypatch, generates_code):
    """The exchanges are independent of each other, and rank 1 discards the result of one."""
    monkeypatch.setattr(vectors, "MIN_TORCH_VECTOR_SIZE", 0)
    monkeypatch.setattr(cache, "_traces", [])
    combination.get_combiner.cache_clear()
    if not generates_code:  # Run the graphs that Inductor would receive.
        monkeypatch.setattr(combination, "compile_function", kernels.trace_function)
    grid = Grid(SHAPE, WORLD, periodic=True)
    rate = torch.tensor(0.7, requires_grad=True)
    global_u0 = torch.rand(SHAPE, requires_grad=True)
    weights = torch.randn(SHAPE)
    has_reaction = WORLD.rank != 1
    reaction_mask = grid.gather(torch.full(grid.local_shape, float(has_reaction)))

    def compute_local_slope(t, u):
        reaction = grid.with_halo(u.tanh())[2:, :-2]
        padded = grid.with_halo(u)
        mean = all_sum(u.sum(), WORLD) / weights.numel()
        slope = rate * (padded[:-2, 1:-1] + padded[1:-1, 2:] - 2 * u) - mean * u
        return slope + reaction if has_reaction else slope

    def compute_global_slope(t, u):
        reaction = reaction_mask * u.tanh().roll((-1, 1), (0, 1))
        return rate * (u.roll(1, 0) + u.roll(-1, 1) - 2 * u) - u.mean() * u + reaction

    expected_ys = integrate(compute_global_slope, global_u0, TIMES)
    expected_grads = torch.autograd.grad((weights * expected_ys**2).sum(), [global_u0, rate])
    for checkpoints in (None, pnode.Checkpoints(ram=1)):
        solution = pnode.solve(
            compute_local_slope,
            grid.local(global_u0),
            TIMES,
            method="rk4",
            comm=WORLD,
            compile=True,
            checkpoints=checkpoints,
        )
        assert solution.stats.compiler == "inductor"
        local_loss = (grid.local(weights) * solution.ys**2).sum()
        grads = [all_sum(x, WORLD) for x in torch.autograd.grad(local_loss, [global_u0, rate])]
        assert_same((solution.ys, grads), (grid.local(expected_ys), expected_grads))
