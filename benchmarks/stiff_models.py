"""Stiff problems that run in both torch and JAX.

Each term of a right-hand side is a factory. It takes `xp`, which is `torch` or `jax.numpy`, and
returns a function of `(y, parameters)`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

POINT_COUNT = 512  # Of the periodic grid of Burgers' equation.


def make_robertson_kinetics(xp):
    """Return dy/dt of Robertson's reactions, with rates that a small network scales."""

    def compute_kinetics(y, parameters):
        a = y[:, 0]
        b = y[:, 1]
        c = y[:, 2]
        factors = xp.exp(xp.tanh(y @ parameters[0]) @ parameters[1])
        rate_1 = 0.04 * a * factors[:, 0]
        rate_2 = 3e7 * b * b * factors[:, 1]
        rate_3 = 1e4 * b * c * factors[:, 2]
        return xp.stack([rate_3 - rate_1, rate_1 - rate_2 - rate_3, rate_2], 1)

    return compute_kinetics


def make_diffusion(xp):
    """Return the diffusion term of Burgers' equation, with viscosity 0.01."""

    def compute_diffusion(y, parameters):
        return 0.01 * POINT_COUNT**2 * (xp.roll(y, 1, 1) - 2 * y + xp.roll(y, -1, 1))

    return compute_diffusion


def make_advection(xp):
    """Return the advection term of Burgers' equation, with a flux that a small network corrects."""

    def compute_advection(y, parameters):
        hidden = xp.tanh(y[..., None] * parameters[0][0] + parameters[0][1])
        flux = y * y / 2 + (hidden @ parameters[1])[..., 0]
        return (xp.roll(flux, 1, 1) - xp.roll(flux, -1, 1)) * (POINT_COUNT / 2)

    return compute_advection


@dataclass(frozen=True, kw_only=True)
class StiffProblem:
    """An initial value problem whose right-hand side is `stiff_term` plus `nonstiff_term`.

    Attributes:
        stiff_term: The term that is integrated implicitly.
        nonstiff_term: The term that an IMEX method integrates explicitly, or None.
        y0: The initial state, of shape (batch, components).
        parameters: The arrays that the loss is differentiated with respect to.
        t: The output times.
        output_scale: The loss divides each component of the solution by this.
        atol_factor: The ratio of `atol` to `rtol`.
        euler_step_count: The number of steps that explicit Euler needs for stability.
    """

    stiff_term: Callable
    nonstiff_term: Callable | None
    y0: np.ndarray
    parameters: list[np.ndarray]
    t: np.ndarray
    output_scale: np.ndarray
    atol_factor: float
    euler_step_count: int


def make_stiff_problems():
    """Return the Robertson problem and the Burgers problem."""
    rng = np.random.default_rng(0)
    initial_a = rng.uniform(0.8, 1, 64)
    phases = rng.uniform(0, 1, (4, 1))
    x = np.arange(POINT_COUNT) / POINT_COUNT
    robertson = StiffProblem(
        stiff_term=make_robertson_kinetics,
        nonstiff_term=None,
        y0=np.stack([initial_a, 0 * initial_a, 1 - initial_a], 1),
        parameters=[rng.normal(0, 0.3, (3, 16)), rng.normal(0, 0.3, (16, 3))],
        t=np.array([0.0, 0.1, 1.0, 10.0]),
        output_scale=np.array([1, 3e-5, 1]),
        atol_factor=1e-4,
        euler_step_count=10_000,
    )
    burgers = StiffProblem(
        stiff_term=make_diffusion,
        nonstiff_term=make_advection,
        y0=0.3 * np.sin(2 * np.pi * (x + phases)) + 0.1 * np.cos(4 * np.pi * x),
        parameters=[rng.normal(0, 1, (2, 8)), rng.normal(0, 0.02, (8, 1))],
        t=np.linspace(0, 2, 5),
        output_scale=np.array(1.0),
        atol_factor=1.0,
        euler_step_count=10_600,  # Reaching the target error would take three times as many.
    )
    return robertson, burgers
