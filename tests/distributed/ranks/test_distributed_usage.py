"""Distributed solves with asymmetric ranks, subcommunicators, optimizers and limited memory."""

import copy
import gc
from functools import partial

import pytest
import torch
from distributed_models import (
    FIXED_STEPS,
    IS_LAST_RANK,
    ON_FOUR_RANKS,
    ON_ONE_RANK,
    ON_THREE_RANKS,
    SLOW,
    WORLD,
    ReactionDiffusion,
    assert_matches_serial,
    make_ode,
    solve_and_differentiate,
)
from mpi4py import MPI

import pnode
from pnode._core import system_memory
from pnode._integrator.trajectory import budget
from pnode.distributed import Grid, all_sum, replicate


@SLOW
@ON_FOUR_RANKS
def test_subcommunicators_solve_independently_and_can_be_freed():
    color = WORLD.rank % 2
    t = (0, 0.1 + 0.4 * color)
    compute_results = partial(solve_and_differentiate, make_equation=make_ode, t=t, rtol=1e-5)
    for _ in range(2):
        comm = WORLD.Split(color)
        assert_matches_serial(compute_results, 1e-10, comm)
        layer = pnode.NeuralODE(ReactionDiffusion(Grid(4, comm)), comm=comm)
        assert copy.deepcopy(layer).settings["comm"] is comm
        comm.Free()


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="default", marks=ON_THREE_RANKS),
        pytest.param({"compile": True}, id="compiled"),
        pytest.param({"method": "beuler"}, id="implicit"),
    ],
)
def test_ranks_with_different_autograd_graphs_match_serial(settings):
    """Only rank 0 has a parameter, uses the result of all_sum, and needs the gradient of y0."""

    def compute_results(comm):
        grid = Grid(5, comm, periodic=True)
        is_rank_zero = comm is None or comm.rank == 0
        source = torch.tensor(0.7, requires_grad=is_rank_zero)
        z0 = torch.ones(1 if is_rank_zero else 0, requires_grad=is_rank_zero)

        def f(t, y):
            u, z = y
            forcing = torch.zeros_like(u)
            if is_rank_zero:
                forcing[0] = source
            energy = all_sum(u.square().sum(), comm)
            du = grid.with_halo(forcing)[:-2] - u
            dz = -energy * z if is_rank_zero else torch.zeros(0)
            return du, dz

        y0 = grid.local(torch.linspace(1, 2, 5)), z0
        us, zs = pnode.solve(f, y0, [0, 0.2, 0.4], comm=comm, **settings).ys
        (zs.sum() + 0 * us.sum()).backward()
        local_grads = torch.stack([source.grad, z0.grad[0]]) if is_rank_zero else torch.zeros(2)
        grads = all_sum(local_grads, comm)
        assert grads.all()
        return grads, grid.gather(us.detach())

    assert_matches_serial(compute_results, 1e-10)


@ON_THREE_RANKS
def test_gradient_of_parameter_used_on_one_rank_reaches_all_ranks():
    parameters = replicate(torch.nn.ParameterList([torch.tensor(2.0)]), WORLD, "sum")

    def f(t, y):
        return parameters[0] + 0 * y if IS_LAST_RANK else -y

    solution = pnode.solve(f, torch.ones(1), [0, 3], comm=WORLD)
    solution.ys[-1].sum().backward()
    assert parameters[0].grad.item() == pytest.approx(3, rel=1e-12)


@ON_ONE_RANK
def test_nothing_is_stored_if_no_rank_requires_grad():
    grid = Grid(5, WORLD)
    u0 = grid.local(torch.ones(5))
    solution = pnode.solve(lambda t, u: grid.with_halo(u)[2:], u0, [0, 1], comm=WORLD)
    assert not solution.ys.requires_grad
    assert solution.stats.checkpointing == "none"


class RingShift(torch.autograd.Function):
    """Sends a tensor to the rank at a given distance, with mpi4py instead of pnode."""

    @staticmethod
    def forward(ctx, x, comm, distance):
        ctx.comm = comm
        ctx.distance = distance
        destination = (comm.rank + distance) % comm.size
        source = (comm.rank - distance) % comm.size
        return torch.from_numpy(comm.sendrecv(x.detach().numpy(), dest=destination, source=source))

    @staticmethod
    def backward(ctx, cotangent):
        return RingShift.apply(cotangent, ctx.comm, -ctx.distance), None, None


@ON_THREE_RANKS
def test_custom_communication_in_f_matches_serial():
    def compute_results(comm):
        grid = Grid(13, comm)
        speed = torch.tensor(4.0, requires_grad=True)

        def f(t, u):
            left_ghost = RingShift.apply(u[-1:], comm or MPI.COMM_SELF, 1)
            return speed * (torch.cat([left_ghost, u[:-1]]) - u) - u**3

        u0 = grid.local(torch.arange(13.0).sin())
        ys = pnode.solve(f, u0, [0, 0.2], method="beuler", comm=comm).ys
        (local_grad,) = torch.autograd.grad(ys.square().sum(), speed)
        return all_sum(local_grad, comm)

    assert_matches_serial(compute_results, 1e-7)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.complex128, 1e-10)])
def test_custom_norm_and_per_entry_tolerance_match_serial(dtype, tolerance):
    def compute_results(comm):
        grid = Grid(6, comm, periodic=True)
        rate = torch.tensor(0.5, requires_grad=True)
        ys = pnode.odeint(
            lambda t, y: {"u": rate * grid.with_halo(y["u"])[2:]},
            {"u": grid.local(torch.arange(6.0)).to(dtype)},
            [0, 2],
            rtol=1e-3,
            atol={"u": grid.local(torch.logspace(-4, -2, 6))},
            norm=lambda error: error["u"].abs().max(),
            comm=comm,
        )
        (local_grad,) = torch.autograd.grad(ys["u"].real.sum(), rate)
        return grid.gather(ys["u"].detach()), all_sum(local_grad, comm)

    assert_matches_serial(compute_results, tolerance)


def test_low_memory_on_one_rank_switches_all_ranks_to_online_schedule(monkeypatch):
    if IS_LAST_RANK:
        monkeypatch.setattr(system_memory, "get_available_memory", lambda device: 400_000)
        monkeypatch.setattr(budget, "MEMORY_CHECK_SECONDS", 0)
    grid = Grid(7, WORLD, periodic=True)
    u0 = grid.local(torch.ones(7))
    solution = pnode.solve(ReactionDiffusion(grid), u0, [0, 1], comm=WORLD, **FIXED_STEPS)
    solution.ys.sum().backward()
    assert solution.stats.checkpointing == "online"
    assert len(set(WORLD.allgather(solution.stats.recomputed_steps))) == 1


@SLOW
def test_garbage_collection_on_one_rank_does_not_communicate():
    """Discard solutions in reference cycles, with more layouts than the stepper pool holds."""
    gc.disable()
    try:
        for cell_count in range(4, 23):
            grid = Grid(cell_count, WORLD, periodic=True)
            model = ReactionDiffusion(grid)
            u0 = grid.local(torch.ones(cell_count))
            cycle = [grid, pnode.solve(model, u0, [0, 0.01], method="euler", comm=WORLD)]
            cycle.append(cycle)
            if cell_count % WORLD.size == WORLD.rank:
                gc.collect(1)
    finally:
        gc.enable()
    compute_results = partial(solve_and_differentiate, make_equation=make_ode, **FIXED_STEPS)
    assert_matches_serial(compute_results, 1e-10)


@SLOW
def test_lbfgs_with_two_solves_in_one_loss_matches_serial():
    def compute_results(comm):
        torch.manual_seed(0)
        grid = Grid(6, comm, periodic=True)
        model = replicate(ReactionDiffusion(grid), comm, "sum")
        u0 = grid.local(torch.arange(6.0).sin())
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

        def compute_loss():
            optimizer.zero_grad()
            local_loss = 0
            for initial_state in (u0, u0**2):
                ys = pnode.odeint(model, initial_state, [0, 0.1], comm=comm, **FIXED_STEPS)
                local_loss = local_loss + (ys[-1] - u0).square().sum()
            local_loss.backward()
            return all_sum(local_loss.detach(), comm)

        optimizer.step(compute_loss)
        return list(model.parameters())

    assert_matches_serial(compute_results, 1e-9)
