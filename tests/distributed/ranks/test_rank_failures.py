"""A failure on one rank raises an exception on all ranks, and the next solve succeeds."""

import math
import signal
from functools import partial

import pytest
import torch
from distributed_models import (
    IS_LAST_RANK,
    ON_FOUR_RANKS,
    ON_THREE_RANKS,
    WORLD,
    assert_matches_serial,
    make_ode,
    solve_and_differentiate,
)
from torch import nn

import pnode
from pnode.distributed import Grid, all_sum, replicate

pytestmark = pytest.mark.skipif(WORLD.size == 1, reason="There is no other rank.")

METHOD_SETTINGS = [
    pytest.param({"method": "rk4", "step_size": 0.1}, id="fixed"),
    pytest.param({}, id="adaptive", marks=ON_THREE_RANKS),
    pytest.param({"method": "beuler", "step_size": 0.2}, id="implicit"),
]


@pytest.fixture(autouse=True)
def check_next_solve():
    """Check after each test that a distributed solve still matches a serial one."""
    yield
    compute_results = partial(solve_and_differentiate, make_equation=make_ode, method="euler")
    assert_matches_serial(compute_results, 1e-10)


def solve_on_world(f=lambda t, y: -y, y0=None, t=(0, 1), **settings):
    if y0 is None:
        y0 = torch.ones(2, requires_grad=True)
    return pnode.solve(f, y0, t, comm=WORLD, **settings).ys


def expect_error_from_last_rank(error_type, message):
    """Expect `error_type` on the last rank, and a SolverError that quotes it on the others."""
    return pytest.raises(error_type if IS_LAST_RANK else pnode.SolverError, match=message)


@pytest.mark.parametrize("settings", METHOD_SETTINGS)
def test_exception_in_f_is_raised_on_all_ranks(settings):
    def f(t, y):
        if IS_LAST_RANK and t > 0.5:
            raise KeyError("the original cause")
        return -y * all_sum(y.sum(), WORLD)

    with expect_error_from_last_rank(KeyError, "the original cause"):
        solve_on_world(f, **settings)


@pytest.mark.parametrize("settings", METHOD_SETTINGS)
def test_exception_in_backward_is_raised_on_all_ranks(settings):
    is_forward_complete = False  # An implicit method calls backward in the forward pass too.

    class FailingNegation(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            return -y

        @staticmethod
        def backward(ctx, cotangent):
            if is_forward_complete and IS_LAST_RANK:
                raise ZeroDivisionError("division by zero")
            return -cotangent

    ys = solve_on_world(lambda t, y: FailingNegation.apply(y), **settings)
    is_forward_complete = True
    with expect_error_from_last_rank(ZeroDivisionError, "division by zero"):
        ys.sum().backward()


@pytest.mark.parametrize("settings", METHOD_SETTINGS)
def test_nan_on_one_rank_stops_all_ranks_near_its_time(settings):
    def f(t, y):
        return y * (math.nan if IS_LAST_RANK and t > 0.5 else 1)

    with pytest.raises(pnode.SolverError, match="NaN or infinity") as error_info:
        solve_on_world(f, **settings)
    assert 0.39 < error_info.value.t < 0.51


@pytest.mark.parametrize("settings", METHOD_SETTINGS)
def test_sigint_before_halo_exchange_interrupts_all_ranks(settings):
    grid = Grid(2 * WORLD.size, WORLD)
    is_signal_sent = False

    def f(t, y):
        nonlocal is_signal_sent
        if IS_LAST_RANK and t > 0.5 and not is_signal_sent:
            is_signal_sent = True
            signal.raise_signal(signal.SIGINT)
        return -grid.with_halo(y)[2:]

    with pytest.raises(KeyboardInterrupt):
        solve_on_world(f, **settings)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("t", {"t": (0, 1 + 1e-15)}, marks=ON_FOUR_RANKS),
        ("method", {"method": "tsit5"}),
        ("rtol", {"rtol": 1e-3}),
        ("jumps", {"jumps": [0.5]}),
        ("checkpoints", {"checkpoints": pnode.Checkpoints(ram=3)}),
        ("PETSc.* options", {"petsc_options": "-ts_monitor"}),
        ("the structure of y0", {"y0": torch.ones(2, dtype=torch.float32)}),
    ],
)
def test_argument_that_differs_between_ranks_is_named(name, settings):
    local_settings = settings if IS_LAST_RANK else {}
    with pytest.raises(ValueError, match=f"disagree about .*{name}"):
        solve_on_world(**local_settings)


@ON_THREE_RANKS
def test_new_communicator_with_empty_local_states_is_usable_after_failure():
    comm = WORLD.Dup()
    y0 = torch.ones(1 if IS_LAST_RANK else 0)
    with pytest.raises(pnode.SolverError, match="NaN") as error_info:
        pnode.solve(lambda t, y: y * math.nan, y0, [0, 1], comm=comm)
    assert pnode.solve(lambda t, y: -y, y0, [0, 1], comm=comm).stats.steps > 0
    assert error_info.value  # Its traceback keeps the objects of the failed solve alive.
    comm.Free()


def test_invalid_y0_on_one_rank_is_reported_on_all_ranks():
    y0 = torch.tensor([math.nan if IS_LAST_RANK else 1.0])
    with expect_error_from_last_rank(ValueError, "y0 contains NaN"):
        solve_on_world(y0=y0)


@ON_FOUR_RANKS
def test_skipped_or_mismatched_backward_pass_raises():
    first_ys = solve_on_world()
    second_ys = solve_on_world()
    with pytest.raises(pnode.SolverError, match="Each must call backward"):
        if IS_LAST_RANK:
            solve_on_world()
        else:
            first_ys.sum().backward()
    ys = first_ys if IS_LAST_RANK else second_ys
    with pytest.raises(ValueError, match=r"disagree about .* in the backward pass of a solve"):
        ys.sum().backward()


@ON_THREE_RANKS
def test_mismatched_collectives_raise():
    grid = Grid(2 * WORLD.size, WORLD)
    mismatched_size = 2 if IS_LAST_RANK else 1
    with pytest.raises(pnode.SolverError, match="in with_halo"):
        solve_on_world(lambda t, y: y if IS_LAST_RANK else grid.with_halo(y)[2:])
    with pytest.raises(ValueError, match="the leading dimensions"):
        grid.with_halo(torch.ones(mismatched_size, 2))
    with pytest.raises(ValueError, match="the grid"):
        Grid(2 * WORLD.size, WORLD, periodic=IS_LAST_RANK).with_halo(torch.ones(2))
    with pytest.raises(ValueError, match="the shape"):
        all_sum(torch.ones(9 + mismatched_size), WORLD)
    with pytest.raises(ValueError, match="weight"):
        replicate(nn.Linear(mismatched_size, 1), WORLD, "sum")


def test_collective_in_solve_without_comm_raises():
    with pytest.raises(ValueError, match="as comm="):
        pnode.solve(lambda t, y: all_sum(y, WORLD), torch.ones(1), [0, 1])


def test_backward_on_freed_communicator_raises():
    comm = WORLD.Dup()
    ys = pnode.solve(lambda t, y: -y, torch.ones(1, requires_grad=True), [0, 1], comm=comm).ys
    comm.Free()
    with pytest.raises(RuntimeError, match="was freed"):
        ys.sum().backward()
