"""For each kind of equation and method, a distributed solve matches a serial or exact one."""

from functools import partial

import pytest
import torch
from distributed_models import (
    FIXED_STEPS,
    ON_FOUR_RANKS,
    ON_ONE_RANK,
    ON_THREE_RANKS,
    SLOW,
    WORLD,
    ReactionDiffusion,
    assert_matches_serial,
    make_dae,
    make_imex,
    make_implicit,
    make_ode,
    make_singular_mass_ode,
    solve_and_differentiate,
)
from reference import assert_same, integrate
from torch.utils._pytree import tree_leaves

import pnode
from pnode.distributed import Grid, all_sum

STEP_SETTINGS = {"fixed": FIXED_STEPS, "adaptive": {"rtol": 1e-5}}
CHECKPOINTS = {
    "unlimited": None,
    "budget": pnode.Checkpoints("320kB"),
    "one-state": pnode.Checkpoints(ram=1),
}
# The function that builds each equation, its settings, and the tolerance of the comparison.
EQUATIONS = {
    "explicit": (make_ode, {"method": "tsit5", "rtol": 1e-6}, 1e-10),
    "cn": (make_ode, {"method": "cn", "step_size": 0.1}, 1e-7),
    "imex": (make_imex, {"rtol": 1e-3, "first_step": 0.1}, 1e-7),
    "mass": (make_singular_mass_ode, {"step_size": 0.15}, 1e-7),
    "implicit": (make_implicit, {"method": "beuler", "step_size": 0.1}, 1e-7),
    "dae": (make_dae, {"rtol": 1e-3, "first_step": 0.1}, 1e-7),
}
LINEAR_SOLVER_SETTINGS = {
    "gmres": {"linear_solver": "gmres"},
    "dense": {"linear_solver": "dense"},
    "batched": {"linear_solver": "batched"},
    "custom": {"linear_solver": lambda t, y, a: lambda vector, transposed: vector / (1 + 6 * a)},
    "ilu": {"petsc_options": "-pc_type ilu -ksp_type bcgs"},
    "compiled": {"compile": True},
    "recomputed": {"checkpoints": CHECKPOINTS["one-state"]},
}
DELAY_SETTINGS = {
    "adaptive": {"rtol": 1e-3},
    "implicit": {"method": "cn"},
    "recomputed": {**FIXED_STEPS, "checkpoints": pnode.Checkpoints(ram=2)},
}


@pytest.mark.parametrize(
    ("steps", "solver_config"),
    [
        pytest.param("adaptive", "graphs", marks=ON_THREE_RANKS),
        pytest.param("fixed", "states", marks=SLOW),
        pytest.param("adaptive", "few-states", marks=ON_FOUR_RANKS),
        pytest.param("fixed", "stages", marks=SLOW),
        pytest.param("fixed", "petsc", marks=ON_ONE_RANK),
        pytest.param("fixed", "traced-graphs", marks=ON_THREE_RANKS),
        pytest.param("adaptive", "traced-states", marks=SLOW),
        pytest.param("fixed", "traced-few-states", marks=SLOW),
    ],
    indirect=["solver_config"],
)
def test_explicit_method_matches_serial(steps, solver_config):
    settings = STEP_SETTINGS[steps] | solver_config
    compute_results = partial(solve_and_differentiate, make_equation=make_ode, **settings)
    assert_matches_serial(compute_results, 1e-10)


@ON_ONE_RANK
@ON_FOUR_RANKS
def test_gradients_match_backpropagation_through_global_field():
    ys, grads, _ = solve_and_differentiate(WORLD, make_ode, t=(0, 0.1, 0.2), method="rk4")
    torch.manual_seed(3)
    model = ReactionDiffusion(grid=None)
    u0 = torch.randn(2, 7, requires_grad=True)

    def f(t, u):
        convolution = sum(
            weight * u.tanh().roll(1 - index, -1) for index, weight in enumerate(model.stencil)
        )
        diffusion = model.diffusivity * (u.roll(1, -1) - 2 * u + u.roll(-1, -1))
        mean_square = u.square().mean(-1, keepdim=True)
        return diffusion + convolution * t.cos() - model.damping * mean_square * u

    expected_ys = integrate(f, u0, torch.tensor([0, 0.1, 0.2]))
    loss = (torch.arange(7).cos() * expected_ys + 0.3 * expected_ys**2).sum()
    expected_grads = torch.autograd.grad(loss, [u0, *model.parameters()])
    assert_same((ys, grads), (expected_ys, expected_grads))


@pytest.mark.parametrize(  # On more than two ranks, two cells leave some blocks empty.
    ("equation", "cell_count", "checkpoints"),
    [
        pytest.param("explicit", 2, "one-state", marks=SLOW),
        pytest.param("explicit", 7, "budget"),
        pytest.param("cn", 7, "budget", marks=SLOW),
        pytest.param("imex", 7, "unlimited", marks=SLOW),
        pytest.param("mass", 2, "unlimited", marks=[SLOW, ON_THREE_RANKS]),
        pytest.param("implicit", 2, "one-state", marks=[SLOW, ON_FOUR_RANKS]),
        pytest.param("dae", 2, "unlimited", marks=[SLOW, ON_FOUR_RANKS]),
        pytest.param("dae", 7, "budget", marks=SLOW),
    ],
)
def test_equation_matches_serial(equation, cell_count, checkpoints):
    make_equation, settings, tolerance = EQUATIONS[equation]
    compute_results = partial(
        solve_and_differentiate,
        make_equation=make_equation,
        cell_count=cell_count,
        checkpoints=CHECKPOINTS[checkpoints],
        **settings,
    )
    assert_matches_serial(compute_results, tolerance)


@pytest.mark.parametrize(
    ("linear_solver", "cell_count"),
    [
        pytest.param("gmres", 7),
        pytest.param("dense", 2, marks=[SLOW, ON_THREE_RANKS]),
        pytest.param("batched", 2, marks=[SLOW, ON_FOUR_RANKS]),
        pytest.param("custom", 7, marks=SLOW),
        pytest.param("ilu", 2, marks=[SLOW, ON_THREE_RANKS]),
        pytest.param("compiled", 7, marks=SLOW),
        pytest.param("recomputed", 7, marks=SLOW),
    ],
)
def test_linear_solver_matches_serial(linear_solver, cell_count):
    compute_results = partial(
        solve_and_differentiate,
        make_equation=make_ode,
        cell_count=cell_count,
        method="beuler",
        **LINEAR_SOLVER_SETTINGS[linear_solver],
    )
    assert_matches_serial(compute_results, 1e-7)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(FIXED_STEPS, id="fixed"),
        pytest.param({"rtol": 1e-4}, id="adaptive"),
        pytest.param({"method": "cn"}, id="implicit", marks=SLOW),
    ],
)
def test_gradients_of_decreasing_times_match_serial(settings):
    t = torch.tensor([0.1, 0.08, 0.05])
    compute_results = partial(solve_and_differentiate, make_equation=make_ode, t=t, **settings)
    assert_matches_serial(compute_results, 1e-10)


def test_distributed_batch_shares_steps_and_has_exact_block_preconditioner():
    def compute_results(comm):
        grid = Grid(6, comm)
        stiffness = torch.tensor(50.0, requires_grad=True)
        y0 = grid.local(torch.linspace(1, 2, 12).view(2, 6)).T

        def f(t, y):
            return torch.stack([y[:, 1], -stiffness * (y[:, 1] + y[:, 0] ** 3)], 1)

        solution = pnode.solve(f, y0, [0, 0.2], method="stiff", rtol=1e-3, comm=comm)
        assert solution.stats.linear_iterations == solution.stats.newton_iterations
        (grad,) = torch.autograd.grad(solution.ys.sum(), stiffness)
        return grid.gather(solution.ys.detach().mT), all_sum(grad, comm)

    assert_matches_serial(compute_results, 1e-7)


@pytest.mark.parametrize(
    ("equation_type", "steps", "cell_count"),
    [
        pytest.param(pnode.DDE, "adaptive", 5),
        pytest.param(pnode.DDE, "implicit", 2, marks=[SLOW, ON_THREE_RANKS]),
        pytest.param(pnode.DDAE, "adaptive", 2, marks=[SLOW, ON_FOUR_RANKS]),
        pytest.param(pnode.DDAE, "recomputed", 5, marks=SLOW),
    ],
)
def test_delay_with_cost_and_signal_on_one_rank_matches_serial(equation_type, steps, cell_count):
    def compute_results(comm):
        torch.manual_seed(0)
        grid = Grid(cell_count, comm, periodic=True)
        delay = torch.tensor(0.17, requires_grad=True)
        model = ReactionDiffusion(grid)
        history = torch.randn(cell_count, requires_grad=True)
        first_cell_mask = grid.local(torch.eye(cell_count)[0])
        pulse = None
        if grid.local_slice[0].start == 0:
            pulse = pnode.Signal([0, 0.11, 1], [1, 0], "hold")

        def f(t, u, z):
            forcing = 0 if pulse is None else first_cell_mask * pulse(t)
            return model.compute_reaction(t, u + z[0]) + forcing

        def compute_cost(t, y):
            return tree_leaves(y)[-1].square().sum()

        functions = [f, f] if equation_type is pnode.DDAE else [f]
        equation = equation_type(*functions, delay, grid.local(history))
        u0 = grid.local(torch.ones(cell_count))
        solution = pnode.solve(
            equation, u0, [0, 0.2, 0.4], cost=compute_cost, comm=comm, **DELAY_SETTINGS[steps]
        )
        leaves = tree_leaves(solution.ys)
        local_loss = solution.cost + leaves[0].sum()
        local_grads = torch.autograd.grad(local_loss, [delay, history, model.stencil])
        ys = [grid.gather(leaf.detach()) for leaf in leaves]
        return ys, [all_sum(grad, comm) for grad in local_grads]

    assert_matches_serial(compute_results, 1e-10)


@pytest.mark.parametrize(
    ("cell_count", "checkpoints"),
    [
        pytest.param(2, "unlimited", marks=[SLOW, ON_THREE_RANKS]),
        pytest.param(7, "unlimited"),
        pytest.param(7, "one-state", marks=SLOW),
    ],
)
def test_steps_are_subdivided_for_gradient_of_uniform_field(cell_count, checkpoints):
    grid = Grid(cell_count, WORLD, periodic=True)
    model = ReactionDiffusion(grid)
    global_u0 = torch.ones(cell_count, requires_grad=True)
    solution = pnode.solve(
        model.compute_diffusion,
        grid.local(global_u0),
        [0, 1],
        comm=WORLD,
        checkpoints=CHECKPOINTS[checkpoints],
    )
    identity = torch.eye(cell_count)
    (local_grad,) = torch.autograd.grad(solution.ys[-1], global_u0, grid.local(identity[0]))
    jacobian = 3 * (identity.roll(1, 0) - 2 * identity + identity.roll(-1, 0))
    assert_same(all_sum(local_grad, WORLD), torch.matrix_exp(jacobian)[0], 1e-5)
    assert solution.stats.refined_steps > 0


def compute_advection(grid, u):
    padded = grid.with_halo(u)
    return (padded[2:] - padded[:-2]).sin()


def assert_gradient_matches_linearized_advection(grid, u0, final_u):
    """Check the gradient of the first of three cells at t=4, for a zero initial field."""
    identity = torch.eye(3)
    (final_u * grid.local(identity[0])).sum().backward()
    jacobian = identity.roll(1, 1) - identity.roll(-1, 1)
    assert_same(grid.gather(u0.grad), torch.matrix_exp(4 * jacobian)[0], 1e-3)


@pytest.mark.parametrize(
    ("method", "compile"),
    [
        pytest.param("dopri5", False, marks=ON_FOUR_RANKS),  # One of the four blocks is empty.
        pytest.param("dopri5", True, marks=SLOW),
        pytest.param("stiff", False, marks=SLOW),
        pytest.param("stiff", True, marks=SLOW),
    ],
)
def test_gradient_at_equilibrium_matches_linearization(method, compile):
    grid = Grid(3, WORLD, periodic=True)
    speed = torch.tensor(1.0, requires_grad=True)
    u0 = grid.local(torch.zeros(3)).requires_grad_()

    def f(t, u):
        return speed * compute_advection(grid, u)

    ys = pnode.odeint(f, u0, [0, 4], method=method, rtol=1e-5, compile=compile, comm=WORLD)
    assert_gradient_matches_linearized_advection(grid, u0, ys[-1])


@SLOW
@pytest.mark.parametrize("method", ["dopri5", "stiff"])
def test_gradient_at_equilibrium_is_accurate_with_moving_leaf_on_one_rank(method):
    grid = Grid(3, WORLD, periodic=True)
    u0 = grid.local(torch.zeros(3)).requires_grad_()
    initial_clock = torch.zeros(1 if WORLD.rank == 0 else 0)

    def f(t, y):
        u, clock = y
        return compute_advection(grid, u), torch.ones_like(clock)

    us, _ = pnode.odeint(f, (u0, initial_clock), [0, 4], method=method, rtol=1e-5, comm=WORLD)
    assert_gradient_matches_linearized_advection(grid, u0, us[-1])
