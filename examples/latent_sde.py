"""Learn a bistable stochastic process from noisy observations, with a latent SDE.

The model is that of Li et al., "Scalable Gradients for Stochastic Differential Equations" (2020).
A posterior SDE reads an encoding of the observations, and shares its diffusion with a prior SDE.
Training maximizes the likelihood of the posterior's paths, less their KL divergence from the prior.
The data are simulated from dy = 2 (y - y^3) dt + 0.5 dW.
"""

import torch
from common import initialize_example, save_figure
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import pnode

TIMES = torch.linspace(0, 2, 17)
STEP_SIZE = 1 / 32
TRUE_DIFFUSION = 0.5
OBSERVATION_NOISE = 0.2
CONTEXT_SIZE = 8
SERIES_COUNT = 1024
PLOTTED_PATH_COUNT = 40


def compute_true_drift(t, y):
    return 2 * (y - y**3)


def simulate_true_process(path_count):
    equation = pnode.SDE(compute_true_drift, lambda t, y: torch.full_like(y, TRUE_DIFFUSION))
    return pnode.solve(equation, torch.zeros(path_count, 1), TIMES, step_size=STEP_SIZE).ys


def make_mlp(input_size):
    return nn.Sequential(nn.Linear(input_size, 32), nn.Tanh(), nn.Linear(32, 1))


class LatentSDE(nn.Module):
    """The posterior drift `f`, the prior drift `h` and the diffusion `g`, in torchsde's terms."""

    noise_type = "diagonal"
    sde_type = "ito"

    def __init__(self):
        super().__init__()
        self.encoder = nn.GRU(1, CONTEXT_SIZE)
        self.correction = make_mlp(1 + CONTEXT_SIZE)
        self.prior_drift = make_mlp(1)
        self.log_diffusion = nn.Parameter(torch.tensor(-1.0))
        self.context = None

    def f(self, t, y):
        return self.h(t, y) + self.correction(torch.cat([y, self.context(t)], -1))

    def h(self, t, y):
        return self.prior_drift(y)

    def g(self, t, y):
        return self.log_diffusion.exp().expand_as(y)

    def compute_loss(self, observations):
        """Return the negative evidence lower bound of a batch, up to a constant."""
        # The encoder runs backward in time, so each interval's context summarizes what follows it.
        context = self.encoder(observations[1:].flip(0))[0].flip(0)
        self.context = pnode.Signal(TIMES, context, "hold")
        y0 = torch.zeros_like(observations[0])
        settings = {"method": "euler", "dt": STEP_SIZE, "compile": True}
        ys, divergence = pnode.sdeint(self, y0, TIMES, logqp=True, **settings)
        misfit = ((ys - observations) / OBSERVATION_NOISE).square() / 2
        return (misfit.sum() + divergence.sum()) / len(y0)

    def sample_prior(self, path_count):
        equation = pnode.SDE(self.h, self.g)
        return pnode.solve(equation, torch.zeros(path_count, 1), TIMES, step_size=STEP_SIZE).ys


def train_model(model, observations, iteration_count, batch_size):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iteration_count)
    progress = trange(iteration_count, desc="Training")
    for _ in progress:
        loss = model.compute_loss(observations[:, torch.randint(SERIES_COUNT, (batch_size,))])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=10.0)
        optimizer.step()
        scheduler.step()
        progress.set_postfix(loss=f"{loss.item():.2f}", refresh=False)


def plot_results(model, observations, prior_paths):
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    data_axes, prior_axes, drift_axes = figure.subplots(1, 3)
    for axes, paths, title, color in (
        (data_axes, observations, "Noisy observations", "0.4"),
        (prior_axes, prior_paths, "Samples of the learned prior", "tab:blue"),
    ):
        axes.plot(TIMES, paths[:, :PLOTTED_PATH_COUNT, 0], color=color, alpha=0.5, linewidth=0.8)
        axes.set(title=title, xlabel="t", ylabel="y", ylim=(-2, 2))
    y = torch.linspace(-1.4, 1.4, 100)[:, None]
    drift_axes.plot(y, compute_true_drift(0, y), "--", color="0.4", label="true")
    drift_axes.plot(y, model.h(0, y), color="tab:blue", label="learned")
    drift_axes.set(title="Drift", xlabel="y")
    drift_axes.legend(frameon=False)
    return figure


def main():
    arguments = initialize_example(__doc__, "latent_sde", iterations=300, batch_size=128)
    true_paths = simulate_true_process(SERIES_COUNT)
    observations = true_paths + OBSERVATION_NOISE * torch.randn_like(true_paths)
    model = LatentSDE()
    train_model(model, observations, arguments.iterations, arguments.batch_size)

    with torch.no_grad():
        prior_paths = model.sample_prior(SERIES_COUNT)
        distance = (prior_paths[-1].sort(0).values - true_paths[-1].sort(0).values).abs().mean()
        print(f"Diffusion: learned {model.log_diffusion.exp():.3f}, true {TRUE_DIFFUSION}")
        print(f"Wasserstein distance of the final states from the true ones: {distance:.3f}")
        save_figure(plot_results(model, observations, prior_paths), arguments.plot)


if __name__ == "__main__":
    main()
