"""Learn a 2-D reaction-diffusion model on a grid that is distributed over MPI ranks.

Two fields follow FitzHugh-Nagumo kinetics. The model learns the reaction term, as a neural network,
and the two diffusivities. A second run resumes from the saved checkpoint, on any number of ranks:

    mpiexec -n 2 python examples/reaction_diffusion.py
    python examples/reaction_diffusion.py --iterations 3000
"""

from pathlib import Path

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
TRUE_DIFFUSIVITIES = [0.3, 1.5]
INITIAL_DIFFUSIVITIES = [0.6, 0.6]
TRAIN_TIMES = [0, 0.4, 0.8, 1.2]
FORECAST_TIMES = [0, 2, 6, 10]
CHECKPOINT_INTERVAL = 50  # In iterations.


class ReactionDiffusion(nn.Module):
    """The right-hand side, for fields of shape (batch, 2, x, y) on cells of size 1.

    `u` is this rank's block of the grid. The only communication is in `grid.with_halo`.
    """

    def __init__(self, grid, reaction, diffusivities):
        super().__init__()
        self.grid = grid
        self.reaction = reaction
        self.log_diffusivities = nn.Parameter(torch.tensor(diffusivities).log())

    def forward(self, t, u):
        padded = self.grid.with_halo(u)
        neighbor_sum = (
            padded[..., :-2, 1:-1]
            + padded[..., 2:, 1:-1]
            + padded[..., 1:-1, :-2]
            + padded[..., 1:-1, 2:]
        )
        diffusion = self.log_diffusivities.exp()[:, None, None] * (neighbor_sum - 4 * u)
        return diffusion + self.reaction(u.movedim(1, -1)).movedim(-1, 1)

    def solve(self, u0, t):
        """Return this rank's block of the solution at the times `t`. Collective."""
        return pnode.solve(self, u0, t, method="rk4", step_size=0.2, compile=True, comm=COMM).ys


def compute_true_reaction(u):
    """Return the FitzHugh-Nagumo reaction term. The last dimension of `u` has the two fields."""
    v, w = u.unbind(-1)
    return torch.stack([v - v**3 - w, 0.6 * (v - 0.7 * w)], -1)


def sample_initial_fields(grid, batch_size):
    """Return this rank's block of smooth random fields.

    Every rank samples the whole field from the same seed, so the data does not depend on the number
    of ranks.
    """
    coarse = torch.randn(batch_size, 2, *(size // 4 for size in grid.shape))
    return grid.local(1.2 * nn.functional.interpolate(coarse, grid.shape, mode="bicubic").tanh())


def save_checkpoint(path, model, optimizer, completed_iterations):
    """Replace the file at `path` atomically, so that a killed job leaves a valid checkpoint."""
    checkpoint = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "iterations": completed_iterations,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".partial")
    torch.save(checkpoint, temporary_path)
    temporary_path.replace(path)


def load_checkpoint(path, model, optimizer):
    """Restore `model` and `optimizer`, and return the number of completed iterations."""
    checkpoint = torch.load(path)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    return checkpoint["iterations"]


def train_model(model, compute_local_loss, iteration_count, checkpoint_path):
    """Minimize the sum of all ranks' local losses, resuming from `checkpoint_path` if it exists."""
    optimizer = torch.optim.Adam(model.parameters())
    completed_iterations = 0
    if checkpoint_path.exists():
        completed_iterations = load_checkpoint(checkpoint_path, model, optimizer)
        if IS_ROOT_RANK:
            print(f"Resuming after iteration {completed_iterations}, from {checkpoint_path}")
    replicate(model, COMM, reduce="sum")

    progress = trange(
        completed_iterations, iteration_count, desc="Training", disable=not IS_ROOT_RANK
    )
    for iteration in progress:
        # The rate does not depend on `iteration_count`, so a resumed run equals a continuous one.
        optimizer.param_groups[0]["lr"] = 0.04 / (1 + (iteration / 400) ** 2)
        optimizer.zero_grad()
        local_loss = compute_local_loss()
        local_loss.backward()
        optimizer.step()
        progress.set_postfix(loss=f"{all_sum(local_loss.detach(), COMM):.3g}", refresh=False)

        completed_iterations = iteration + 1
        is_last = completed_iterations == iteration_count
        if IS_ROOT_RANK and (is_last or completed_iterations % CHECKPOINT_INTERVAL == 0):
            save_checkpoint(checkpoint_path, model, optimizer, completed_iterations)


def plot_fields(true_solution, forecast):
    """Plot the first field at each forecast time: the true one above the learned one."""
    figure = Figure(figsize=(9, 4.4), layout="constrained")
    panels = figure.subplots(2, len(FORECAST_TIMES), subplot_kw={"xticks": [], "yticks": []})
    solutions = {"true": true_solution, "learned": forecast}
    for row, (name, solution) in zip(panels, solutions.items(), strict=True):
        for axes, time, fields in zip(row, FORECAST_TIMES, solution, strict=True):
            image = axes.imshow(fields[0, 0], vmin=-1.2, vmax=1.2, cmap="RdBu_r")
            axes.set_title(f"{name}, t = {time:g}")
    figure.colorbar(image, ax=panels, label="the first field, from a start not seen in training")
    return figure


def main():
    arguments = initialize_example(
        __doc__,
        "reaction_diffusion",
        iterations=1500,
        cells=48,
        save=Path("output/reaction_diffusion.pt"),
    )
    grid = Grid((arguments.cells, arguments.cells), COMM, periodic=True)
    train_u0 = sample_initial_fields(grid, batch_size=2)
    test_u0 = sample_initial_fields(grid, batch_size=1)
    true_model = ReactionDiffusion(grid, compute_true_reaction, TRUE_DIFFUSIVITIES)
    true_model.requires_grad_(requires_grad=False)
    observations = true_model.solve(train_u0, TRAIN_TIMES)
    global_size = all_sum(observations.numel(), COMM)

    reaction = nn.Sequential(nn.Linear(2, 24), nn.Tanh(), nn.Linear(24, 2))
    model = ReactionDiffusion(grid, reaction, INITIAL_DIFFUSIVITIES)

    def compute_local_loss():
        return (model.solve(train_u0, TRAIN_TIMES) - observations).square().sum() / global_size

    train_model(model, compute_local_loss, arguments.iterations, arguments.save)

    with torch.no_grad():
        true_solution = grid.gather(true_model.solve(test_u0, FORECAST_TIMES))
        forecast = grid.gather(model.solve(test_u0, FORECAST_TIMES))
        if IS_ROOT_RANK:
            diffusivities = model.log_diffusivities.exp()
            for learned, true in zip(diffusivities, TRUE_DIFFUSIVITIES, strict=True):
                print(f"Diffusivity: learned {learned:.3f}, true {true}")
            error = (forecast - true_solution)[1:].norm() / true_solution[1:].norm()
            print(f"Relative error of the forecast: {error:.2%}")
            save_figure(plot_fields(true_solution, forecast), arguments.plot)


if __name__ == "__main__":
    main()
