"""A training step on the Allen-Cahn equation, u' = diffusivity * Laplacian(u) + rate * (u - u^3).

`multigrid.py` imports this module, and runs it as a script under mpiexec.
"""

import json
import sys
from typing import NamedTuple

import numpy as np
import torch

import pnode
from pnode.distributed import Grid, all_sum

PARAMETERS = (0.02, 1.0)  # The diffusivity and the reaction rate.
END_TIME = 1.0
STEP_COUNT = 4
MODE_COUNT = 4  # Along each axis of the initial field.


class StepResult(NamedTuple):
    """The outcome of a training step."""

    gradient: list[float]
    iterations_per_solve: float  # In the forward pass.


def make_initial_field(length):
    """Return a smooth random field on the periodic unit square, the same for every `length`."""
    generator = np.random.default_rng(0)
    x = 2 * np.pi * np.arange(length) / length
    field = np.zeros((length, length))
    for k in range(MODE_COUNT):
        for m in range(1 - MODE_COUNT, MODE_COUNT):
            phase = generator.uniform(0, 2 * np.pi)
            field += generator.normal() * np.cos(k * x[:, None] + m * x + phase) / (1 + k + abs(m))
    return field / np.abs(field).max()


def compute_diffusion(roll, u, parameters):
    """Return the diffusion term of a whole field, with the `roll` of `torch` or `jax.numpy`."""
    neighbor_sum = roll(u, 1, 0) + roll(u, -1, 0) + roll(u, 1, 1) + roll(u, -1, 1)
    return parameters[0] * len(u) ** 2 * (neighbor_sum - 4 * u)


def compute_reaction(u, parameters):
    return parameters[1] * (u - u**3)


def compute_slope(roll, u, parameters):
    return compute_diffusion(roll, u, parameters) + compute_reaction(u, parameters)


def run_training_step(length, comm=None, *, uses_grid=True, **settings):
    """Solve, by default with `imex2`, and differentiate the mean square of the final field."""
    grid = Grid((length, length), comm, periodic=True)
    parameters = torch.tensor(PARAMETERS, dtype=torch.float64, requires_grad=True)
    u0 = grid.local(torch.from_numpy(make_initial_field(length)))

    def diffuse(t, u):
        if not uses_grid:
            return compute_diffusion(torch.roll, u, parameters)
        padded = grid.with_halo(u)
        neighbor_sum = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
        return parameters[0] * length**2 * (neighbor_sum - 4 * u)

    equation = pnode.IMEX(diffuse, lambda t, u: compute_reaction(u, parameters))
    settings = {"method": "imex2", "step_size": END_TIME / STEP_COUNT, "comm": comm} | settings
    solution = pnode.solve(equation, u0, [0, END_TIME], **settings)
    stats = solution.stats
    iterations_per_solve = stats.linear_iterations / stats.newton_iterations
    (gradient,) = torch.autograd.grad(solution.ys[-1].square().sum() / length**2, parameters)
    gradient = all_sum(gradient, comm).tolist()
    return StepResult(gradient, iterations_per_solve)


def main():
    """Run a step for each dict of arguments in the JSON list `sys.argv[1]`, and print a list."""
    from mpi4py import MPI

    torch.set_num_threads(1)
    comm = MPI.COMM_WORLD
    results = [run_training_step(comm=comm, **case) for case in json.loads(sys.argv[1])]
    if comm.rank == 0:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
