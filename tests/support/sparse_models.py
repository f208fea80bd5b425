"""Stiff reaction-diffusion equations on a grid, for the tests of sparse Jacobians."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

import pnode
from pnode.distributed import Grid, all_sum


def apply_laplacian(grid, u):
    """Return the Laplacian of this rank's block `u`, on the unit cube."""
    padded = grid.with_halo(u)
    axis_count = len(grid.shape)
    result = 0
    for axis, length in enumerate(grid.shape):
        for side in (slice(None, -2), slice(2, None)):
            index = [side if other == axis else slice(1, -1) for other in range(axis_count)]
            result = result + length**2 * (padded[..., *index] - u)
    return result


def make_allen_cahn(grid, rates, u0):
    equation = pnode.IMEX(
        lambda t, u: rates[0] * apply_laplacian(grid, u), lambda t, u: rates[1] * (u - u**3)
    )
    return equation, u0[0]


def make_nonlinear_advection(grid, rates, u0):
    """Return an equation whose Jacobian is neither constant nor symmetric."""

    def f(t, u):
        upstream = grid.with_halo(u)[*[slice(None, -2)] * len(grid.shape)]
        advection = grid.shape[0] * (upstream - u)
        return rates[0] * apply_laplacian(grid, u + 0.3 * u**3) + rates[1] * advection

    return f, u0[0]


def make_two_fields(grid, rates, u0):
    """Return coupled fields, whose state is a tuple."""

    def f(t, y):
        u, v = y
        return (
            rates[0] * apply_laplacian(grid, u) + rates[1] * (u - u**3 - v),
            3 * rates[0] * apply_laplacian(grid, v) + u - v,
        )

    return f, tuple(u0)


def make_stacked_fields(grid, rates, u0):
    """Return the same fields as the channels of a batch of three."""
    f, _ = make_two_fields(grid, rates, u0)
    batch = torch.stack([u0, -u0, u0 / 2])
    return lambda t, y: torch.stack(f(t, y.unbind(1)), 1), batch


def solve_model(make_model, shape, comm=None, *, padding=None, dtype=torch.float64, **settings):
    """Return the global outputs with the gradients of the rates and of the start, and the stats.

    The grid is periodic unless `padding` is given.
    """
    torch.manual_seed(0)
    grid = Grid(shape, comm, periodic=padding is None, padding=padding or "zeros")
    rates = torch.tensor([0.1, 1.0], dtype=dtype, requires_grad=True)
    global_u0 = (2 * torch.rand(2, *grid.shape) - 1).to(dtype).requires_grad_()
    equation, y0 = make_model(grid, rates, grid.local(global_u0))
    defaults = {"method": "imex2" if isinstance(equation, pnode.IMEX) else "beuler"}
    settings = defaults | {"step_size": 0.1} | settings
    solution = pnode.solve(equation, y0, [0, 0.2], comm=comm, **settings)
    weights = grid.local(torch.rand(grid.shape).to(dtype))
    local_loss = sum((weights * ys[-1] + ys[-1] ** 2).sum() for ys in tree_leaves(solution.ys))
    grads = [all_sum(grad, comm) for grad in torch.autograd.grad(local_loss, [rates, global_u0])]
    ys = tree_map(lambda leaf: grid.gather(leaf.detach()), solution.ys)
    return (ys, grads), solution.stats
