"""Print the relative error of each solver's gradient against the exact one, as a Markdown table.

All solvers use Dormand-Prince 5(4) in float64, with rtol=1e-7 and atol=1e-9. diffrax is included if
it is installed.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torchdiffeq
from case import is_installed
from tables import publish_table

import pnode

TOLERANCES = {"rtol": 1e-7, "atol": 1e-9}


class Problem(NamedTuple):
    """An ODE with a known gradient. The loss is the first component of y at `end_time`.

    `rhs` takes `(xp, t, y, parameter)` and `initial_state` takes `(xp, parameter)`, where `xp` is
    `torch` or `jax.numpy`.
    """

    rhs: Callable
    initial_state: Callable
    parameter: np.ndarray
    end_time: float
    exact_gradient: np.ndarray


def make_heat_problem(point_count=32, diffusion_rate=20.0):
    """Return a periodic heat equation whose parameter is its initial state, an equilibrium."""
    frequencies = 2 * np.pi * np.arange(point_count) / point_count
    eigenvalues = 2 * diffusion_rate * (np.cos(frequencies) - 1)
    end_time = 2.0
    return Problem(
        rhs=lambda xp, t, y, p: diffusion_rate * (xp.roll(y, 1) - 2 * y + xp.roll(y, -1)),
        initial_state=lambda xp, p: p,
        parameter=np.ones(point_count),
        end_time=end_time,
        exact_gradient=np.fft.ifft(np.exp(end_time * eigenvalues)).real,
    )


def select_control(xp, t, controls):
    """Return `controls[floor(t)]` for eight controls, without indexing by a traced value."""
    return (controls * (xp.clip(xp.floor(t), 0, 7) == xp.arange(8))).sum()


PROBLEMS = {
    "Heat equation from a uniform field": make_heat_problem(),
    "y' = 1 + w sin y, at w = 0": Problem(
        rhs=lambda xp, t, y, p: 1 + p * xp.sin(y),
        initial_state=lambda xp, p: xp.zeros(1),
        parameter=np.zeros(1),
        end_time=50.0,
        exact_gradient=np.array([1 - math.cos(50)]),
    ),
    "Piecewise-constant control, at zero": Problem(
        rhs=lambda xp, t, y, p: -0.1 * y + select_control(xp, t, p),
        initial_state=lambda xp, p: xp.ones(1),
        parameter=np.zeros(8),
        end_time=8.0,
        exact_gradient=10 * np.diff(np.exp(-0.1 * (8 - np.arange(9)))),
    ),
    "Moving oscillator, with respect to its frequency": Problem(
        rhs=lambda xp, t, y, p: xp.stack([y[1], -(p[0] ** 2) * y[0]]),
        initial_state=lambda xp, p: 1.0 - xp.arange(2),
        parameter=np.array([3.0]),
        end_time=10.0,
        exact_gradient=np.array([-10 * math.sin(30)]),
    ),
}


def differentiate_in_torch(odeint, problem):
    """Return the gradient of the loss of `problem`, computed through `odeint`."""
    parameter = torch.tensor(problem.parameter, requires_grad=True)
    keywords = {"adjoint_params": [parameter]} if odeint is torchdiffeq.odeint_adjoint else {}
    ys = odeint(
        lambda t, y: problem.rhs(torch, t, y, parameter),
        problem.initial_state(torch, parameter),
        torch.tensor([0.0, problem.end_time]),
        **TOLERANCES,
        **keywords,
    )
    return torch.autograd.grad(ys[-1, 0], parameter)[0].numpy()


def differentiate_in_diffrax(adjoint_name, problem):
    """Return the gradient of the loss of `problem`, with the diffrax adjoint of that name."""
    import diffrax
    import jax

    jax.config.update("jax_enable_x64", val=True)

    def compute_loss(parameter):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(partial(problem.rhs, jax.numpy)),
            diffrax.Dopri5(),
            t0=0.0,
            t1=problem.end_time,
            dt0=None,
            y0=problem.initial_state(jax.numpy, parameter),
            args=parameter,
            stepsize_controller=diffrax.PIDController(**TOLERANCES),
            adjoint=getattr(diffrax, adjoint_name)(),
        ).ys[-1, 0]

    return np.asarray(jax.grad(compute_loss)(jax.numpy.asarray(problem.parameter)))


def main():
    torch.set_default_dtype(torch.float64)
    solvers = {
        "pnode": partial(differentiate_in_torch, pnode.odeint),
        "pnode, `refine=False`": partial(
            differentiate_in_torch, partial(pnode.odeint, refine=False)
        ),
        "torchdiffeq `odeint`": partial(differentiate_in_torch, torchdiffeq.odeint),
        "torchdiffeq `odeint_adjoint`": partial(differentiate_in_torch, torchdiffeq.odeint_adjoint),
    }
    if is_installed("diffrax"):
        solvers["diffrax"] = partial(differentiate_in_diffrax, "RecursiveCheckpointAdjoint")
        solvers["diffrax `BacksolveAdjoint`"] = partial(
            differentiate_in_diffrax, "BacksolveAdjoint"
        )
    rows = []
    for name, problem in PROBLEMS.items():
        exact = problem.exact_gradient
        gradients = [differentiate(problem) for differentiate in solvers.values()]
        errors = [
            np.linalg.norm(gradient - exact) / np.linalg.norm(exact) for gradient in gradients
        ]
        rows.append([name, *(f"{error:.0e}" for error in errors)])
    publish_table("gradient-accuracy", ["Problem", *solvers], rows)


if __name__ == "__main__":
    main()
