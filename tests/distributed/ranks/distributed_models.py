"""Models that work on any number of ranks, and their comparison with a serial solve."""

import pytest
import torch
from mpi4py import MPI
from reference import assert_same
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import pnode
from pnode.distributed import Grid, all_sum

WORLD = MPI.COMM_WORLD
IS_LAST_RANK = WORLD.rank == WORLD.size - 1
FIXED_STEPS = {"method": "rk4", "step_size": 0.04}

# One rank takes the serial code path. Three ranks give unequal blocks, and distinct left and right
# neighbors. Four ranks give a 2 by 2 partition, and subcommunicators with two ranks each.
ON_ONE_RANK = pytest.mark.extra_job(rank_count=1)
ON_THREE_RANKS = pytest.mark.extra_job(rank_count=3)
ON_FOUR_RANKS = pytest.mark.extra_job(rank_count=4)
SLOW = pytest.mark.slow


class ReactionDiffusion(nn.Module):
    """Diffusion, a learned stencil, and damping by the mean square of the global field."""

    def __init__(self, grid):
        super().__init__()
        self.grid = grid
        self.stencil = nn.Parameter(0.3 * torch.randn(3))
        self.diffusivity = nn.Parameter(torch.tensor(3.0))
        self.damping = nn.Parameter(torch.tensor(0.5))

    def compute_diffusion(self, t, u):
        padded = self.grid.with_halo(u)
        return self.diffusivity * (padded[..., :-2] - 2 * u + padded[..., 2:])

    def compute_reaction(self, t, u):
        padded = self.grid.with_halo(u.tanh())
        convolution = sum(
            weight * padded[..., index : index + u.shape[-1]]
            for index, weight in enumerate(self.stencil)
        )
        mean_square = all_sum(u.square().sum(-1, keepdim=True), self.grid.comm) / self.grid.shape[0]
        return convolution * torch.cos(t) - self.damping * mean_square * u

    def forward(self, t, u):
        return self.compute_diffusion(t, u) + self.compute_reaction(t, u)


def make_ode(model, u0):
    return model, u0


def make_imex(model, u0):
    return pnode.IMEX(model.compute_diffusion, model.compute_reaction), u0


def _make_differential_mask(grid):
    """Return 0 for the first cell, which is algebraic and on rank 0, and 1 for the others."""
    return grid.local((torch.arange(grid.shape[0]) > 0).double())


def make_singular_mass_ode(model, u0):
    mass = _make_differential_mask(model.grid) * (1 + model.damping)
    return pnode.ODE(model, mass=mass), u0


def make_implicit(model, u0):
    mask = _make_differential_mask(model.grid)
    return pnode.Implicit(lambda t, u, du: mask * (du + 0.1 * du**3) - model(t, u)), u0


def make_dae(model, u0):
    def compute_constraint(t, q, r):
        return r + 0.1 * r**3 - model.compute_diffusion(t, r) - q

    equation = pnode.DAE(lambda t, q, r: model.compute_reaction(t, q) - r, compute_constraint)
    return equation, (u0, u0 / 2)


def solve_and_differentiate(comm, make_equation, cell_count=7, t=(0, 0.13, 0.3), **settings):
    """Return the global solution, the global gradients, and the number of steps.

    The gradients are those of the initial field, the parameters, and `t` if it is a tensor.
    """
    torch.manual_seed(3)
    grid = Grid(cell_count, comm, periodic=True)
    model = ReactionDiffusion(grid)
    global_u0 = torch.randn(2, cell_count, requires_grad=True)
    inputs = [global_u0, *model.parameters()]
    if isinstance(t, torch.Tensor):
        t = t.clone().requires_grad_()
        inputs.append(t)
    equation, y0 = make_equation(model, grid.local(global_u0))
    solution = pnode.solve(equation, y0, t, comm=comm, **settings)

    weights = grid.local(torch.arange(cell_count).cos())
    local_loss = sum((weights * leaf + 0.3 * leaf**2).sum() for leaf in tree_leaves(solution.ys))
    local_grads = torch.autograd.grad(local_loss, inputs, materialize_grads=True)
    ys = tree_map(lambda leaf: grid.gather(leaf.detach()), solution.ys)
    grads = [all_sum(grad, comm) for grad in local_grads]
    return ys, grads, torch.tensor(solution.stats.steps)


def assert_matches_serial(compute_results, tolerance, comm=WORLD):
    """Assert that `compute_results` returns the same tensors for `comm` as for None."""
    actual = compute_results(comm)
    expected = compute_results(None) if comm.rank == 0 else None
    assert_same(actual, comm.bcast(expected), tolerance)
