"""Stochastic and controlled equations with a distributed state."""

import pytest
import torch
from distributed_models import ON_THREE_RANKS, WORLD
from driven_models import TabulatedBrownian, assert_close

import pnode
from pnode.distributed import Grid

POINT_COUNT = 12


@ON_THREE_RANKS
def test_ranks_with_equal_seeds_have_independent_noise():
    scale = torch.tensor(1.0, requires_grad=True)
    equation = pnode.SDE(lambda t, y: 0 * y, lambda t, y: scale.expand_as(y))
    settings = {"step_size": 0.125, "checkpoints": pnode.Checkpoints(ram=1), "comm": WORLD}
    y = pnode.solve(equation, torch.zeros(4000), [0, 1], **settings).ys[-1]
    assert_close(torch.autograd.grad(y.sum(), scale)[0], y.sum())
    rows = torch.stack(WORLD.allgather(y.detach()))
    assert (rows @ rows.T / 4000 - torch.eye(WORLD.size)).abs().max() < 0.08


@pytest.mark.parametrize(
    ("method", "sde_type"), [("imex1", "ito"), ("milstein", "stratonovich"), ("rk4", None)]
)
def test_distributed_field_matches_serial_one(method, sde_type):
    y0 = torch.rand(POINT_COUNT)
    path = TabulatedBrownian(POINT_COUNT)
    control = pnode.Signal([0, 0.3, 1], torch.randn(3, 2))
    grid = Grid(POINT_COUNT, WORLD, periodic=True)
    sizes = WORLD.allgather(grid.local_shape[0])
    start = sum(sizes[: WORLD.rank])
    local = slice(start, start + sizes[WORLD.rank])

    def solve(pad, indices, comm):
        def diffuse(t, y):
            return pad(y).diff(2)

        settings = {"method": method, "step_size": 0.125, "comm": comm}
        if sde_type is None:
            equation = pnode.CDE(lambda t, y: torch.stack([diffuse(t, y), y.sin()], -1), control)
        else:
            drift = pnode.IMEX(diffuse, lambda t, y: -(y**3))
            equation = pnode.SDE(drift, lambda t, y: 0.5 * y.sin(), sde_type=sde_type)
            settings["brownian"] = lambda t0, t1: path(t0, t1)[indices]
        initial = y0[indices].clone().requires_grad_()
        y = pnode.solve(equation, initial, [0, 1], **settings).ys[-1]
        return y, torch.autograd.grad(y.square().sum(), initial)[0]

    expected = solve(lambda y: torch.cat([y[-1:], y, y[:1]]), slice(None), None)
    assert_close(solve(grid.with_halo, local, WORLD), tuple(x[local] for x in expected), 1e-8)
