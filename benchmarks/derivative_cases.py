"""Benchmark cases: events, second derivatives and forward mode, against torchdiffeq.

Each `make_*_step` returns a function that takes the library (pnode or torchdiffeq) and the solver's
settings, and runs one step.
"""

from functools import partial

import torch
import torchdiffeq
from case import PNODE_COMPILED, PNODE_DEFAULT, REFERENCE, TORCHDIFFEQ, Case, make_compiled_label
from models import make_mlp
from torch.autograd import forward_ad

import pnode

RK4 = {"method": "rk4", "options": {"step_size": 0.05}}
RK4_CUBIC = {"method": "rk4", "options": {"step_size": 0.05, "interp": "cubic"}}
DOPRI5 = {"rtol": 1e-6, "atol": 1e-6}
BOUNCE_COUNT = 5


def make_event_step(dtype):
    """Return a step that differentiates the time of a ball's last bounce with respect to drag."""
    drag = torch.tensor(0.05, dtype=dtype, requires_grad=True)
    t0 = torch.zeros((), dtype=dtype)
    y0 = torch.tensor([5.0, 0.0], dtype=dtype)

    def compute_flight_rhs(t, y):
        return torch.stack([y[1], -9.81 - drag * y[1]])

    def run_step(library, f=compute_flight_rhs, **settings):
        t = t0
        y = y0
        for _ in range(BOUNCE_COUNT):
            t, ys = library.odeint_event(f, y, t, event_fn=lambda t, y: y[0], **settings)
            # Restart slightly above the floor, so that the same event does not trigger again.
            y = torch.stack([ys[-1, 0] + 1e-5, -0.8 * ys[-1, 1]])
        return [t], torch.autograd.grad(t, drag)

    run_step.compiled_rhs = torch.compile(compute_flight_rhs, dynamic=False)
    return run_step


def make_mlp_problem(widths, batch_size, dtype):
    """Return the right-hand side, the initial state and the output times."""
    torch.manual_seed(0)
    y0 = torch.randn(batch_size, widths[0]).to(dtype).requires_grad_()
    return make_mlp(*widths).to(dtype), y0, torch.tensor([0.0, 1.0], dtype=dtype)


def make_penalty_step(widths, batch_size, dtype):
    """Return a step that differentiates a gradient penalty, which takes second derivatives."""
    f, y0, t = make_mlp_problem(widths, batch_size, dtype)

    def run_step(library, **settings):
        ys = library.odeint(f, y0, t, **settings)
        (y0_grad,) = torch.autograd.grad(ys[-1].square().sum(), y0, create_graph=True)
        return [y0_grad], torch.autograd.grad(y0_grad.square().sum(), list(f.parameters()))

    return run_step


def make_jvp_step(widths, batch_size, dtype):
    """Return a step that propagates one tangent of the initial state in forward mode."""
    f, y0, t = make_mlp_problem(widths, batch_size, dtype)

    def run_step(library, **settings):
        with torch.no_grad(), forward_ad.dual_level():
            ys = library.odeint(f, forward_ad.make_dual(y0, y0.cos()), t, **settings)
            return [[forward_ad.unpack_dual(ys).tangent]]

    return run_step


def make_solvers(make_step, settings, dtype):
    """Return the runs of every solver by label, as `Case.make_solvers` does."""
    run_step = make_step(dtype)
    peer_runs = [partial(run_step, torchdiffeq, **settings)]
    solvers = {
        REFERENCE: peer_runs,
        PNODE_DEFAULT: [partial(run_step, pnode, **settings)],
        PNODE_COMPILED: [partial(run_step, pnode, **settings, compile=True)],
        TORCHDIFFEQ: peer_runs,
    }
    # Only the event step has one: torch.compile supports neither double backward nor forward mode.
    if hasattr(run_step, "compiled_rhs"):
        compiled_run = partial(run_step, torchdiffeq, run_step.compiled_rhs, **settings)
        solvers[make_compiled_label(TORCHDIFFEQ)] = [compiled_run]
    return solvers


# Each model is a pair (widths, batch_size).
SMALL_MLP = ((2, 50, 2), 20)
WIDE_MLP = ((64, 256, 256, 64), 256)
CASES = [
    Case(name, partial(make_solvers, make_step, settings))
    for name, make_step, settings in [
        ("Events: five bounces, rk4", make_event_step, RK4_CUBIC),
        ("Events: five bounces, dopri5", make_event_step, DOPRI5),
        ("Penalty, MLP 2-50-2, rk4", partial(make_penalty_step, *SMALL_MLP), RK4),
        ("Penalty, MLP 2-50-2, dopri5", partial(make_penalty_step, *SMALL_MLP), DOPRI5),
        ("Penalty, MLP 64-256-256-64, rk4", partial(make_penalty_step, *WIDE_MLP), RK4),
        ("Penalty, MLP 64-256-256-64, dopri5", partial(make_penalty_step, *WIDE_MLP), DOPRI5),
        # torchdiffeq's adaptive methods do not support forward mode.
        ("Forward mode, MLP 2-50-2, rk4", partial(make_jvp_step, *SMALL_MLP), RK4),
        ("Forward mode, MLP 64-256-256-64, rk4", partial(make_jvp_step, *WIDE_MLP), RK4),
    ]
]
