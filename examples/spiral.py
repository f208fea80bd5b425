"""Learn a cubic spiral with explicit midpoint and with Crank-Nicolson, and compare their stability.

This is Figure 2 of the PNODE paper's supplement, at its full size. Each method takes PETSc's
options with its name as the prefix:

    python examples/spiral.py --runs 1 --clip 1 -cn_snes_converged_reason
"""

from math import inf

import numpy as np
import torch
from common import initialize_example, save_figure
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import pnode

TRUE_MATRIX = torch.tensor([[-0.1, 2.0], [-2.0, -0.1]], dtype=torch.float64)
STEP_SIZE = 0.1
TIMES = STEP_SIZE * torch.arange(160, dtype=torch.float64)
WINDOW_LENGTH = 11  # The number of output times in a training solve, which covers [0, 1].
BATCH_SIZE = 20
TEST_INTERVAL = 20  # In iterations.
METHOD_COLORS = {"midpoint": "tab:orange", "cn": "tab:blue"}


class CubicField(nn.Module):
    """The right-hand side dy/dt = matrix @ y^3, with a learned matrix."""

    def __init__(self, matrix):
        super().__init__()
        self.matrix = nn.Parameter(matrix.clone())

    def forward(self, t, y):
        return y**3 @ self.matrix.T


def make_layer(matrix, method):
    return pnode.NeuralODE(
        CubicField(matrix),
        method=method,
        step_size=STEP_SIZE,
        options_prefix=f"{method}_",
        compile=True,
    )


def compute_loss(layer, observations):
    """Return the mean absolute error, or infinity if the solve overflows or Newton diverges."""
    try:
        predictions = layer(observations[0], TIMES[: len(observations)])
    except pnode.SolverError:
        return torch.tensor(inf)
    return (predictions - observations).abs().mean()


def train_model(method, seed, observations, iteration_count, max_gradient_norm):
    """Train from a random matrix on random windows, and test on the whole trajectory.

    Returns:
        The training loss of every iteration, and a dict of test losses by iteration.
    """
    torch.manual_seed(seed)
    layer = make_layer(0.1 * torch.randn_like(TRUE_MATRIX), method)
    optimizer = torch.optim.RMSprop(layer.parameters(), lr=0.01)
    # Shape: (time, window, component).
    windows = observations.unfold(0, WINDOW_LENGTH, 1).permute(2, 0, 1)
    train_losses = []
    test_losses = {}
    progress = trange(1, iteration_count + 1, desc=f"{method}, seed {seed}")
    for iteration in progress:
        window_indices = torch.randperm(windows.shape[1])[:BATCH_SIZE]
        loss = compute_loss(layer, windows[:, window_indices])
        if loss.isfinite():
            optimizer.zero_grad()
            loss.backward()
            # A nearly divergent solve has a huge gradient, which stalls RMSprop for many steps.
            nn.utils.clip_grad_norm_(layer.parameters(), max_gradient_norm)
            optimizer.step()
        train_losses.append(loss.item())
        if iteration % TEST_INTERVAL == 0 or iteration == iteration_count:
            with torch.no_grad():
                test_losses[iteration] = compute_loss(layer, observations).item()
            progress.set_postfix(train=f"{loss.item():.4f}", test=f"{test_losses[iteration]:.4f}")
    return np.array(train_losses), test_losses


def print_summary(run_name, train_losses, test_losses):
    """Print the final losses of one run, and how many of its solves failed."""
    test_values = np.array(list(test_losses.values()))
    final_train_loss = np.median(train_losses[-len(train_losses) // 5 :])
    final_test_loss = np.median(test_values[-len(test_values) // 5 :])
    print(
        f"{run_name}: training loss {final_train_loss:.4f}, test loss {final_test_loss:.4f} "
        "(medians of the last fifth); "
        f"failed in {np.isinf(train_losses).sum()} of {len(train_losses)} batches "
        f"and {np.isinf(test_values).sum()} of {len(test_values)} tests"
    )


def plot_losses(losses_by_run, seeds):
    """Plot the training and test losses, with one column per seed."""
    figure = Figure(figsize=(1 + 3 * len(seeds), 5), layout="constrained")
    panels = figure.subplots(2, len(seeds), sharex=True, sharey="row", squeeze=False)
    for (method, seed), (train_losses, test_losses) in losses_by_run.items():
        train_axes, test_axes = panels[:, seeds.index(seed)]
        color = METHOD_COLORS[method]
        test_iterations, test_values = np.transpose(list(test_losses.items()))
        intervals = np.split(train_losses, test_iterations[:-1].astype(int))
        train_medians = [np.median(interval) for interval in intervals]
        train_axes.semilogy(test_iterations, train_medians, color=color, label=method)
        train_axes.set(title=f"seed {seed}")
        test_axes.semilogy(test_iterations, test_values, ".-", color=color)
        # Failed solves have no finite loss, so they are drawn near the top of the axes.
        failed_iterations = test_iterations[np.isinf(test_values)]
        heights = np.full_like(failed_iterations, 0.95)
        transform = test_axes.get_xaxis_transform()
        test_axes.plot(failed_iterations, heights, "x", color=color, transform=transform)
        test_axes.set(xlabel="iteration")
    panels[0, 0].set(ylabel="training loss")
    panels[1, 0].set(ylabel="test loss (x: the solve failed)")
    panels[0, 0].legend(frameon=False)
    return figure


def main():
    arguments = initialize_example(__doc__, "spiral", iterations=1000, runs=3, clip=inf)
    with torch.no_grad():
        y0 = TRUE_MATRIX.new_tensor([2, 0])
        observations = pnode.solve(
            CubicField(TRUE_MATRIX), y0, TIMES, method="dopri5", options_prefix="data_"
        ).ys

    seeds = range(arguments.seed, arguments.seed + arguments.runs)
    losses_by_run = {}
    for method in ("midpoint", "cn"):
        discretization_error = compute_loss(make_layer(TRUE_MATRIX, method), observations)
        print(f"{method} with the true matrix: test loss {discretization_error:.4f}")
        for seed in seeds:
            losses = train_model(method, seed, observations, arguments.iterations, arguments.clip)
            print_summary(f"{method}, seed {seed}", *losses)
            losses_by_run[method, seed] = losses
    save_figure(plot_losses(losses_by_run, seeds), arguments.plot)


if __name__ == "__main__":
    main()
