"""Recover the delay and the rates of the Mackey-Glass equation from a noisy, chaotic time series.

The gradient of a long chaotic solve grows exponentially, and is useless for optimization. So the
series is cut into short segments, and each uses the samples before it as its history.
"""

import torch
from common import initialize_example, save_figure
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import pnode

TRUE_PARAMETERS = {"delay": 17.0, "gain": 0.2, "decay": 0.1}
NOISE_STD = 0.01
# These count samples, which are one unit of time apart.
SIMULATION_LENGTH = 1000
TRANSIENT_LENGTH = 200  # Discarded from the start of the simulation.
TRAIN_LENGTH = 600
HISTORY_LENGTH = 30  # Also the upper bound of the learned delay.
FORECAST_LENGTH = 20
SEGMENT_STRIDE = 10


class MackeyGlass(nn.Module):
    """The right-hand side, with learned positive rates. `z[0]` is the delayed state."""

    def __init__(self, gain, decay):
        super().__init__()
        self.log_rates = nn.Parameter(torch.tensor([gain, decay]).log())

    def forward(self, t, y, z):
        gain, decay = self.log_rates.exp()
        return gain * z[0] / (1 + z[0] ** 10) - decay * y


@torch.no_grad()
def generate_series():
    """Return noisy samples of the true equation's solution, after its initial transient."""
    f = MackeyGlass(TRUE_PARAMETERS["gain"], TRUE_PARAMETERS["decay"])
    equation = pnode.DDE(f, TRUE_PARAMETERS["delay"], history=1.2)
    ys = pnode.odeint(equation, torch.tensor(1.2), torch.arange(SIMULATION_LENGTH), rtol=1e-6)
    series = ys[TRANSIENT_LENGTH:]
    return series + NOISE_STD * torch.randn_like(series)


def compute_forecast(f, delay, samples):
    """Predict `samples[HISTORY_LENGTH:]`, using the samples up to there as the history."""
    history = pnode.Signal(torch.arange(-HISTORY_LENGTH, 1), samples[: HISTORY_LENGTH + 1])
    t = torch.arange(len(samples) - HISTORY_LENGTH)
    return pnode.odeint(pnode.DDE(f, delay, history), samples[HISTORY_LENGTH], t, method="heun2")


def plot_results(test_series, forecast, delay_estimates):
    """Plot the delay during training, and the forecast of the held-out series."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    delay_axes, series_axes = figure.subplots(1, 2, width_ratios=[1, 2])
    delay_axes.plot(delay_estimates, label="learned")
    delay_axes.axhline(TRUE_PARAMETERS["delay"], color="k", linestyle=":", label="true")
    delay_axes.set(xlabel="iteration", title="The delay")
    delay_axes.legend()
    times = range(-HISTORY_LENGTH, len(test_series) - HISTORY_LENGTH)
    series_axes.plot(times, test_series, "k.", markersize=3, label="record")
    series_axes.plot(forecast, label="forecast")
    series_axes.set(xlabel="t", title="A part of the record that training did not see")
    series_axes.legend(loc="lower right")
    return figure


def main():
    arguments = initialize_example(__doc__, "mackey_glass", iterations=200)
    series = generate_series()
    test_series = series[TRAIN_LENGTH:]
    segment_length = HISTORY_LENGTH + 1 + FORECAST_LENGTH
    # Shape: (time, segment).
    segments = series[:TRAIN_LENGTH].unfold(0, segment_length, SEGMENT_STRIDE).T

    f = MackeyGlass(gain=0.1, decay=0.05)
    delay = pnode.Bounded([11.0], low=5, high=HISTORY_LENGTH)
    optimizer = torch.optim.Adam([*f.parameters(), *delay.parameters()], lr=0.05)
    delay_estimates = []
    progress = trange(arguments.iterations, desc="Training")
    for _ in progress:
        optimizer.zero_grad()
        loss = (compute_forecast(f, delay, segments) - segments[HISTORY_LENGTH:]).square().mean()
        loss.backward()
        optimizer.step()
        delay_estimates.append(delay().item())
        progress.set_postfix(loss=f"{loss.item():.3g}", refresh=False)

    with torch.no_grad():
        learned_values = [*delay(), *f.log_rates.exp()]
        for name, learned in zip(TRUE_PARAMETERS, learned_values, strict=True):
            print(f"{name}: learned {learned:.4g}, true {TRUE_PARAMETERS[name]}")
        forecast = compute_forecast(f, delay, test_series)
        save_figure(plot_results(test_series, forecast, delay_estimates), arguments.plot)


if __name__ == "__main__":
    main()
