"""Fit a neural ODE to the Hudson's Bay lynx and hare pelts, and forecast the held-out years.

PETSc's options can be mixed with the script's flags:

    python examples/lynx_hare.py --iterations 500 -ts_rk_type 3bs -log_view
"""

from pathlib import Path

import numpy as np
import torch
from common import initialize_example, save_figure
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import pnode

DATA_PATH = Path(__file__).parent / "data" / "lynx-hare.csv"
HELD_OUT_YEARS = 5  # The last years of the data are excluded from training.
WINDOW_YEARS = 4  # The length of the short solves in the first half of training.
EXTRAPOLATION_YEARS = 10  # The plot continues this far beyond the data.


class GrowthRates(nn.Module):
    """The right-hand side. The state is the log of both populations, so dy/dt is a growth rate."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))

    def forward(self, t, y):
        return self.net(y)


def train_model(layer, initial_state, observations, iteration_count):
    """Fit `layer` and `initial_state` to the yearly `observations`.

    The first half of the iterations fits short windows, because a fit of the whole series from
    random weights converges to a constant solution.
    """
    # Shape: (time, window, species).
    windows = observations.unfold(0, WINDOW_YEARS + 1, 1).permute(2, 0, 1)
    t = torch.arange(len(observations), dtype=observations.dtype)
    parameter_groups = [
        {"params": layer.parameters(), "weight_decay": 1e-3},
        {"params": [initial_state]},
    ]
    optimizer = torch.optim.Adam(parameter_groups, lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iteration_count)
    progress = trange(iteration_count, desc="Training")
    for iteration in progress:
        if iteration < iteration_count // 2:
            loss = (layer(windows[0], t[: WINDOW_YEARS + 1]) - windows).square().mean()
        else:
            loss = (layer(initial_state, t) - observations).square().mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(layer.parameters(), max_norm=1.0)
        optimizer.step()
        scheduler.step()
        progress.set_postfix(loss=f"{loss.item():.4f}", refresh=False)


def plot_forecast(years, pelts, times, predicted_pelts):
    """Plot the data at `years` and the model at `times`, and shade the forecast."""
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    train_count = len(years) - HELD_OUT_YEARS
    axes.axvspan(years[train_count - 1], times[-1], color="0.93", label="forecast")
    for i, (name, color) in enumerate([("lynx", "tab:orange"), ("hare", "tab:blue")]):
        counts = pelts[:, i]
        axes.plot(times, predicted_pelts[:, i], color=color, label=f"{name}, model")
        axes.plot(years[:train_count], counts[:train_count], "o", c=color, label=f"{name}, data")
        axes.plot(years[train_count:], counts[train_count:], "o", c=color, markerfacecolor="w")
    axes.set(xlabel="year", ylabel="pelts (thousands)", xlim=(times[0] - 0.3, times[-1]), ylim=0)
    axes.set_title("A neural ODE on the Hudson's Bay record (open circles were held out)")
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    return figure


def main():
    arguments = initialize_example(__doc__, "lynx_hare", iterations=1500)
    table = np.loadtxt(DATA_PATH, delimiter=",", skiprows=3, dtype=np.float32)
    years = table[:, 0]
    pelts = table[:, 1:]
    log_pelts = torch.from_numpy(pelts).log()
    log_mean = log_pelts[:-HELD_OUT_YEARS].mean(0)
    observations = log_pelts - log_mean

    layer = pnode.NeuralODE(GrowthRates(), method="rk4", step_size=0.5, compile=True)
    # The first observation is as noisy as the others, so the initial state is learned too.
    initial_state = nn.Parameter(observations[0].clone())
    train_model(layer, initial_state, observations[:-HELD_OUT_YEARS], arguments.iterations)

    with torch.no_grad():
        log_ratios = layer(initial_state, years - years[0]) - observations
        relative_errors = (log_ratios.exp() - 1).abs()
        times = np.linspace(years[0], years[-1] + EXTRAPOLATION_YEARS, 601)
        predicted_pelts = (layer(initial_state, times - years[0]) + log_mean).exp()
    train_error = relative_errors[:-HELD_OUT_YEARS].mean()
    test_error = relative_errors[-HELD_OUT_YEARS:].mean()
    print(
        f"Mean relative error: {train_error:.0%} on the training years, "
        f"{test_error:.0%} on the {HELD_OUT_YEARS} held out."
    )
    save_figure(plot_forecast(years, pelts, times, predicted_pelts.numpy()), arguments.plot)


if __name__ == "__main__":
    main()
