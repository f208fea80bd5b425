"""Learn the subgrid closure of a stiff 2-D phase-field equation, with multigrid in every stage.

The data are averages of an Allen-Cahn field over 2 by 2 cells, in a material whose diffusivity
varies from cell to cell. The coarse model cannot resolve that material. It learns an effective
diffusivity, and a network that corrects the reaction term:

    python examples/closure.py
    mpiexec -n 2 python examples/closure.py -pc_type gamg -ksp_converged_reason

Diffusion is implicit. pnode assembles its sparse Jacobian across the ranks, and PETSc preconditions
both passes with geometric multigrid, unless the command line selects another `-pc_type`.
"""

import torch
from common import initialize_example, save_figure
from matplotlib.figure import Figure
from mpi4py import MPI
from torch import nn
from tqdm import trange

import pnode
from pnode.distributed import Grid, all_sum, replicate

COMM = MPI.COMM_WORLD
IS_ROOT_RANK = COMM.rank == 0
MEAN_DIFFUSIVITY = 0.004
REFINEMENT = 2  # The fine cells along each side of a coarse cell.
STEP_SIZE = 0.5
TRAIN_TIMES = [0, 0.5, 1]
FORECAST_TIMES = [0, 1, 3, 6]


def solve_phase_field(grid, diffusivity, reaction, u0, t):
    """Solve u' = div(diffusivity grad u) + reaction(u) on the periodic unit square. Collective.

    `diffusivity` is a scalar, or this rank's block of a field.
    """
    padded_diffusivity = grid.with_halo(diffusivity.expand(grid.local_shape))
    interior = slice(1, -1)
    neighbors = [(side, interior) for side in (slice(None, -2), slice(2, None))]
    neighbors += [index[::-1] for index in neighbors]
    # The conductance of a face is the harmonic mean of the diffusivities on its two sides.
    conductances = [
        2 * grid.shape[0] ** 2 / (1 / diffusivity + 1 / padded_diffusivity[index])
        for index in neighbors
    ]

    def diffuse(t, u):
        padded = grid.with_halo(u)
        faces = zip(conductances, neighbors, strict=True)
        return sum(conductance * (padded[..., *index] - u) for conductance, index in faces)

    equation = pnode.IMEX(diffuse, lambda t, u: reaction(u))
    settings = {"method": "imex2", "step_size": STEP_SIZE, "petsc_options": "-pc_type mg"}
    return pnode.solve(equation, u0, t, comm=COMM, **settings)


class CoarseModel(nn.Module):
    """The equation on the coarse grid. Before training, it ignores the subgrid scales."""

    def __init__(self, grid):
        super().__init__()
        self.grid = grid
        self.log_diffusivity = nn.Parameter(torch.tensor(MEAN_DIFFUSIVITY).log())
        self.closure = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
        nn.init.zeros_(self.closure[-1].weight)
        nn.init.zeros_(self.closure[-1].bias)

    def compute_reaction(self, u):
        return u - u**3 + 0.1 * self.closure(u.unsqueeze(-1)).squeeze(-1)

    def forward(self, u0, t):
        diffusivity = self.log_diffusivity.exp()
        return solve_phase_field(self.grid, diffusivity, self.compute_reaction, u0, t)


def make_observations(coarse_grid, diffusivity, t):
    """Return this rank's block of the averages of a fine solution, from a random start.

    Every rank samples the whole field from the same seed, so the data does not depend on the number
    of ranks.
    """
    fine_grid = Grid(diffusivity.shape, COMM, periodic=True)
    spectrum = torch.randn(6, 6, dtype=torch.complex128)
    u0 = torch.fft.irfft2(spectrum, fine_grid.shape)
    u0 = fine_grid.local(u0 / u0.abs().max())
    solution = solve_phase_field(fine_grid, fine_grid.local(diffusivity), lambda u: u - u**3, u0, t)
    return coarse_grid.local(nn.functional.avg_pool2d(fine_grid.gather(solution.ys), REFINEMENT))


def train_model(model, observations, iteration_count):
    """Fit `model`, and return the solver's statistics in the last iteration."""
    replicate(model, COMM, reduce="sum")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1, betas=(0.7, 0.99))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iteration_count)
    global_size = all_sum(observations.numel(), COMM)
    progress = trange(iteration_count, desc="Training", disable=not IS_ROOT_RANK)
    for _ in progress:
        optimizer.zero_grad()
        solution = model(observations[0], TRAIN_TIMES)
        local_loss = (solution.ys - observations).square().sum() / global_size
        local_loss.backward()
        optimizer.step()
        scheduler.step()
        progress.set_postfix(loss=f"{all_sum(local_loss.detach(), COMM):.3g}", refresh=False)
    return solution.stats


def plot_fields(solutions):
    """Plot a row for each named solution, with a column for each forecast time."""
    figure = Figure(figsize=(9, 6.4), layout="constrained")
    panels = figure.subplots(
        len(solutions), len(FORECAST_TIMES), subplot_kw={"xticks": [], "yticks": []}
    )
    for row, (name, solution) in zip(panels, solutions.items(), strict=True):
        for axes, time, field in zip(row, FORECAST_TIMES, solution, strict=True):
            image = axes.imshow(field, vmin=-1, vmax=1, cmap="RdBu_r")
            axes.set_title(f"{name}, t = {time:g}")
    figure.colorbar(image, ax=panels, label="u, from a start not seen in training")
    return figure


def main():
    arguments = initialize_example(__doc__, "closure", iterations=40, cells=64)
    torch.set_default_dtype(torch.float64)
    grid = Grid((arguments.cells, arguments.cells), COMM, periodic=True)
    diffusivity = torch.randn(2 * [REFINEMENT * arguments.cells]).exp()
    diffusivity *= MEAN_DIFFUSIVITY / diffusivity.mean()
    observations = make_observations(grid, diffusivity, TRAIN_TIMES)
    test_observations = make_observations(grid, diffusivity, FORECAST_TIMES)
    model = CoarseModel(grid)

    @torch.no_grad()
    def make_forecast():
        return grid.gather(model(test_observations[0], FORECAST_TIMES).ys)

    true_solution = grid.gather(test_observations)
    forecasts = {"no closure": make_forecast()}
    stats = train_model(model, observations, arguments.iterations)
    forecasts["learned closure"] = make_forecast()
    if IS_ROOT_RANK:
        print(f"Krylov iterations in a training step: {stats.linear_iterations}")
        print(f"Diffusivity: learned {model.log_diffusivity.exp():.5f}, mean {MEAN_DIFFUSIVITY}")
        for name, forecast in forecasts.items():
            error = (forecast - true_solution)[1:].norm() / true_solution[1:].norm()
            print(f"Relative error of the forecast with {name}: {error:.2%}")
        save_figure(plot_fields({"averaged data": true_solution, **forecasts}), arguments.plot)


if __name__ == "__main__":
    main()
