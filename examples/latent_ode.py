"""Train a latent ODE on series that each have their own start, length and irregular times.

The series are noisy damped oscillations. A recurrent encoder infers the latent state at a series'
first time, and one batched solve carries the states of all series to their own times.

    python examples/latent_ode.py --iterations 1500
"""

from typing import NamedTuple

import torch
from common import initialize_example, save_figure
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import pnode

MIN_LENGTH = 12
MAX_LENGTH = 20
MEAN_GAP = 0.3
NOISE_DEVIATION = 0.05
DAMPING = 0.15
LATENT_SIZE = 4
HIDDEN_SIZE = 32
TEST_SERIES_COUNT = 256
PLOTTED_SERIES = 4
FORECAST_DURATION = 2.0  # The plot continues this far beyond the last observation.


class Series(NamedTuple):
    """A batch of series, with one row for each. A shorter series repeats its last time."""

    times: torch.Tensor
    values: torch.Tensor
    is_observed: torch.Tensor
    coefficients: torch.Tensor  # The amplitude, frequency and phase, which the model never sees.


def compute_signal(coefficients, times):
    amplitude, frequency, phase = coefficients.T[..., None]
    elapsed = times - times[:, :1]
    return amplitude * (-DAMPING * elapsed).exp() * (frequency * elapsed + phase).sin()


def draw_series(count):
    is_observed = torch.arange(MAX_LENGTH) < torch.randint(MIN_LENGTH, MAX_LENGTH + 1, (count, 1))
    gaps = 2 * MEAN_GAP * torch.rand(count, MAX_LENGTH) * is_observed
    times = 3 * torch.rand(count, 1) + gaps.cumsum(dim=1)
    low, high = torch.tensor([[0.5, 1.0, 0.0], [1.5, 1.4, 2 * torch.pi]])
    coefficients = torch.lerp(low, high, torch.rand(count, 3))
    values = compute_signal(coefficients, times) + NOISE_DEVIATION * torch.randn_like(times)
    return Series(times, values, is_observed, coefficients)


class LatentDynamics(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(LATENT_SIZE, HIDDEN_SIZE), nn.Tanh(), nn.Linear(HIDDEN_SIZE, LATENT_SIZE)
        )

    def forward(self, t, z):
        return self.net(z)


class LatentODE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.GRU(3, HIDDEN_SIZE, batch_first=True)
        self.to_posterior = nn.Linear(HIDDEN_SIZE, 2 * LATENT_SIZE)
        self.layer = pnode.NeuralODE(LatentDynamics(), rtol=1e-3, atol=1e-4)
        self.decoder = nn.Linear(LATENT_SIZE, 1)

    def encode(self, series):
        """Return the posterior of the latent state at the first time, reading backward in time."""
        elapsed = series.times - series.times[:, :1]
        inputs = torch.stack([series.values, elapsed / 3, torch.ones_like(elapsed)], dim=2)
        _, hidden = self.encoder((inputs * series.is_observed[..., None]).flip(1))
        mean, log_deviation = self.to_posterior(hidden[0]).chunk(2, dim=1)
        return torch.distributions.Normal(mean, (log_deviation - 3).exp())

    def decode(self, z0, times):
        """Return the predicted values at `times`, whose shape `(batch, time)` they share."""
        return self.decoder(self.layer(z0, times))[..., 0].T


def compute_loss(model, series):
    """Return the negative evidence lower bound for each observation, up to a constant."""
    posterior = model.encode(series)
    residuals = (model.decode(posterior.rsample(), series.times) - series.values) / NOISE_DEVIATION
    divergence = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0.0, 1.0))
    misfit = residuals[series.is_observed].square().sum() / 2
    return (misfit + divergence.sum()) / series.is_observed.sum()


def train_model(model, iteration_count, batch_size):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iteration_count)
    progress = trange(iteration_count, desc="Training")
    for _ in progress:
        loss = compute_loss(model, draw_series(batch_size))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        optimizer.step()
        scheduler.step()
        progress.set_postfix(loss=f"{loss.item():.3g}", refresh=False)


def make_uniform_times(series, extra_duration):
    fractions = torch.linspace(0, 1, 100)
    return torch.lerp(series.times[:, :1], series.times[:, -1:] + extra_duration, fractions)


def plot_series(model, series, z0):
    figure = Figure(figsize=(9, 5), layout="constrained")
    times = make_uniform_times(series, FORECAST_DURATION)
    predictions = model.decode(z0, times)
    signals = compute_signal(series.coefficients, times)
    for index, axes in enumerate(figure.subplots(2, PLOTTED_SERIES // 2, sharex=True).flat):
        mask = series.is_observed[index]
        axes.plot(times[index], signals[index], color="0.7", label="signal")
        axes.plot(times[index], predictions[index], label="latent ODE")
        axes.plot(series.times[index, mask], series.values[index, mask], ".k", label="observations")
    figure.supxlabel("time")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def main():
    arguments = initialize_example(__doc__, "latent_ode", iterations=500, batch_size=64)
    model = LatentODE()
    train_model(model, arguments.iterations, arguments.batch_size)

    series = draw_series(TEST_SERIES_COUNT)
    with torch.no_grad():
        z0 = model.encode(series).mean
        times = make_uniform_times(series, 0.0)
        signals = compute_signal(series.coefficients, times)
        error = (model.decode(z0, times) - signals).norm() / signals.norm()
        print(f"Relative error between the observations of new series: {error:.1%}")
        save_figure(plot_series(model, series, z0), arguments.plot)


if __name__ == "__main__":
    main()
