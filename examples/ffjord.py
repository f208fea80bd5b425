"""Estimate a density with a continuous normalizing flow and Hutchinson's trace estimator.

The presets power, miniboone and bsds300 are Table 2 of the PNODE paper's supplement. The presets
ring and cancer are small, and need no download:

    python examples/ffjord.py --preset cancer -ts_rk_type tsit5
    mpiexec -n 16 python examples/ffjord.py --preset power --data-directory data
"""

import copy
import resource
from functools import partial
from pathlib import Path

import torch
from common import initialize_example, save_figure
from densities import LOADERS
from flow import ACTIVATIONS, Flow
from gradients import ODEINT_BY_GRADIENT
from matplotlib.figure import Figure
from parallel import (
    COMM,
    IS_ROOT_RANK,
    compute_global_mean,
    compute_mean_score,
    get_local_shard,
    iterate_batch_indices,
)
from tqdm import trange

from pnode.distributed import replicate

# Each of the `blocks` has `layers` hidden layers, `widen` times as wide as the data.
PRESET_OPTIONS = ("activation", "layers", "widen", "blocks", "batch", "lr", "iterations")
PRESET_VALUES = {
    "ring": ("tanh", 3, 32, 1, 256, 1e-2, 1000),
    "cancer": ("softplus", 2, 4, 1, 128, 1e-2, 600),
    "power": ("tanh", 3, 10, 5, 10_000, 1e-3, 50_000),
    "miniboone": ("softplus", 2, 10, 1, 1000, 1e-3, 10_000),
    "bsds300": ("softplus", 3, 20, 2, 10_000, 1e-3, 50_000),
}
PRESETS = {
    name: dict(zip(PRESET_OPTIONS, values, strict=True)) for name, values in PRESET_VALUES.items()
}
VALIDATIONS_PER_RUN = 20
MIN_VALIDATION_INTERVAL = 10  # In iterations.
MAX_PLOTTED_ROWS = 3000


def sample_rademacher_like(x):
    """Return random values of +1 or -1, with the shape and dtype of `x`."""
    return 2 * torch.randint_like(x, 2) - 1


def train_flow(flow, train_rows, validation_rows, arguments):
    """Train `flow`, and then restore the weights that had the lowest validation loss.

    Returns:
        The training loss of every iteration, and a dict of validation losses by iteration.
    """
    iteration_count = arguments.iterations
    batch_size = arguments.batch
    validation_interval = max(iteration_count // VALIDATIONS_PER_RUN, MIN_VALIDATION_INTERVAL)
    optimizer = torch.optim.Adam(flow.parameters(), lr=arguments.lr, weight_decay=1e-6)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iteration_count)
    # Fixed noise makes the validation losses of different iterations comparable.
    validation_noise = sample_rademacher_like(validation_rows)
    train_losses = []
    validation_losses = {}
    evaluation_count = 0

    progress = trange(1, iteration_count + 1, desc="Training", disable=not IS_ROOT_RANK)
    batches = iterate_batch_indices(len(train_rows), batch_size)
    for iteration, batch_indices in zip(progress, batches, strict=False):
        batch = train_rows[batch_indices]
        noise = sample_rademacher_like(batch)
        previous_evaluation_count = flow.count_evaluations()
        loss = -flow(get_local_shard(batch), get_local_shard(noise)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        evaluation_count += flow.count_evaluations() - previous_evaluation_count
        train_losses.append(compute_global_mean(loss))
        progress.set_postfix(loss=f"{train_losses[-1]:.3f}", refresh=False)

        # Counting from the end ensures that the last iteration is validated.
        if (iteration_count - iteration) % validation_interval == 0:
            validation_losses[iteration] = -compute_mean_score(
                flow, batch_size, validation_rows, validation_noise
            )
            if validation_losses[iteration] == min(validation_losses.values()):
                best_state = copy.deepcopy(flow.state_dict())

    flow.load_state_dict(best_state)
    if IS_ROOT_RANK:
        peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"Evaluations of f per iteration: {evaluation_count / iteration_count:.1f}")
        print(f"Peak memory of the process: {peak_mib:.0f} MiB")
    return train_losses, validation_losses


def plot_results(train_losses, validation_losses, rows, samples):
    """Plot the loss curves, and the first two columns of the data and of the flow's samples."""
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    loss_axes, data_axes, sample_axes = figure.subplots(1, 3)
    loss_axes.plot(range(1, len(train_losses) + 1), train_losses, linewidth=0.5, label="training")
    loss_axes.plot(
        list(validation_losses), list(validation_losses.values()), ".-", label="validation"
    )
    loss_axes.set(xlabel="iteration", ylabel="negative log-likelihood (nats)")
    loss_axes.legend(frameon=False)
    sample_axes.sharex(data_axes)
    sample_axes.sharey(data_axes)
    panels = [(data_axes, "data", rows), (sample_axes, "samples of the flow", samples)]
    for axes, title, points in panels:
        axes.plot(points[:, 0], points[:, 1], ".", markersize=2)
        axes.set(title=title, xlabel="first column", ylabel="second column")
    return figure


def main():
    arguments = initialize_example(
        __doc__,
        "ffjord",
        presets=PRESETS,
        choices={"gradient": ODEINT_BY_GRADIENT, "activation": ACTIVATIONS},
        gradient="pnode",
        tolerance=1e-5,
        data_directory=Path("data"),
        **PRESETS["ring"],
    )
    subsets = LOADERS[arguments.preset](arguments.data_directory)
    train_rows, validation_rows, test_rows = (
        torch.tensor(subset, dtype=torch.float32) for subset in subsets
    )

    odeint = partial(
        ODEINT_BY_GRADIENT[arguments.gradient],
        method="dopri5",
        rtol=arguments.tolerance,
        atol=arguments.tolerance,
    )
    column_count = train_rows.shape[1]
    hidden_sizes = [arguments.widen * column_count] * arguments.layers
    layer_sizes = [column_count, *hidden_sizes, column_count]
    flow = Flow(layer_sizes, arguments.activation, arguments.blocks, odeint)
    flow = replicate(flow, COMM, reduce="mean")
    train_losses, validation_losses = train_flow(flow, train_rows, validation_rows, arguments)

    test_loss = -compute_mean_score(flow, arguments.batch, test_rows)
    if IS_ROOT_RANK:
        covariance = train_rows.double().T.cov()
        gaussian = torch.distributions.MultivariateNormal(train_rows.mean(0), covariance)
        gaussian_loss = -gaussian.log_prob(test_rows.double()).mean()
        print(
            f"Test negative log-likelihood: flow {test_loss:.3f}, Gaussian {gaussian_loss:.3f} nats"
        )
        plotted_rows = train_rows[:MAX_PLOTTED_ROWS]
        samples = flow.map_to_data(torch.randn_like(plotted_rows))
        figure = plot_results(train_losses, validation_losses, plotted_rows, samples)
        save_figure(figure, arguments.plot)


if __name__ == "__main__":
    main()
