"""Events, resets and dense output of a distributed state match those of a serial solve."""

import pytest
import torch
from distributed_models import (
    ON_THREE_RANKS,
    SLOW,
    WORLD,
    ReactionDiffusion,
    assert_matches_serial,
)

import pnode
from pnode.distributed import Grid, all_sum

CELL_COUNT = 7
FEW_STATES = pnode.Checkpoints(ram=4)


def solve_with_events(comm, **settings):
    """Return the global results and gradients of a solve with local and global conditions."""
    torch.manual_seed(3)
    grid = Grid(CELL_COUNT, comm, periodic=True)
    model = ReactionDiffusion(grid)
    global_u0 = torch.rand(CELL_COUNT, requires_grad=True)
    threshold = torch.tensor(1.0, requires_grad=True)
    drive = grid.local(torch.linspace(2, 4, CELL_COUNT))

    def compute_mean(u):
        return all_sum(u.sum(), comm) / CELL_COUNT

    spike = pnode.Event(
        lambda t, u: u - threshold,
        direction=1,
        reset=lambda t, u: torch.where(u >= threshold, -0.1 * compute_mean(u), u),
    )
    solution = pnode.solve(
        lambda t, u: drive + 0.2 * model(t, u),
        grid.local(global_u0),
        [0, 0.07, 2],
        event=[spike, lambda t, u: t - 0.15 - 0.1 * compute_mean(u)],
        cost=lambda t, u: u.square().sum(),
        dense_output=True,
        comm=comm,
        **settings,
    )
    assert solution.event_indices.tolist() == [0, 0, 0, 0, 1]
    states = torch.cat([solution.ys, solution.evaluate([0.03, 0.14])])
    rank_count = 1 if comm is None else comm.size
    shared_loss = solution.event_times.square().sum() / rank_count
    local_loss = (drive * states.sin()).sum() + solution.cost + shared_loss
    inputs = [global_u0, threshold, *model.parameters()]
    local_grads = torch.autograd.grad(local_loss, inputs, materialize_grads=True)
    totals = [all_sum(x.detach(), comm) for x in (solution.cost, *local_grads)]
    return grid.gather(states.detach()), solution.event_times.detach(), totals


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"method": "rk4", "step_size": 0.04}, marks=ON_THREE_RANKS),
        pytest.param({"rtol": 1e-5, "checkpoints": FEW_STATES}, marks=SLOW),
        pytest.param({"method": "cn", "step_size": 0.04}, marks=SLOW),
    ],
    ids=["fixed", "adaptive-budget", "implicit"],
)
def test_events_match_serial(settings):
    assert_matches_serial(lambda comm: solve_with_events(comm, **settings), 1e-7)


def test_accumulation_on_one_rank_raises_on_all():
    height = 1.0 if WORLD.rank == WORLD.size - 1 else 100.0
    bounce = pnode.Event(lambda t, y: y[0] - 0.5, -1, lambda t, y: y * torch.tensor([1, -0.01]))
    with pytest.raises(pnode.SolverError, match="events accumulate"):
        pnode.solve(
            lambda t, y: torch.stack([y[1], -torch.ones(())]),
            torch.tensor([height, 0.0]),
            [0, 2],
            event=bounce,
            comm=WORLD,
        )
