"""Learn the nonlinear term of Burgers' equation with an IMEX method, and forecast a new wave.

In u_t = viscosity u_xx - flux(u)_x, the diffusion term is known and stiff, so it is integrated
implicitly. The flux is a neural network, and is integrated explicitly.

    python examples/burgers.py -ts_arkimex_type ars443 -ts_time_step 0.01
"""

import math

import torch
from common import initialize_example, minimize_with_lbfgs, save_figure
from matplotlib.figure import Figure
from torch import nn

import pnode

POINT_COUNT = 256  # Of the periodic grid on [0, 1).
VISCOSITY = 0.01
NOISE_STD = 0.01
FORECAST_TIMES = [0, 0.2, 0.5, 1]


def compute_diffusion(t, u):
    """Return viscosity * u_xx, by central differences."""
    return VISCOSITY * POINT_COUNT**2 * (u.roll(1, -1) - 2 * u + u.roll(-1, -1))


def solve_burgers(flux, u0, t):
    """Return the solution at the times `t`, for the pointwise function `flux`."""

    def compute_advection(t, u):
        flux_values = flux(u.unsqueeze(-1)).squeeze(-1)
        return (flux_values.roll(1, -1) - flux_values.roll(-1, -1)) * (POINT_COUNT / 2)

    equation = pnode.IMEX(implicit=compute_diffusion, explicit=compute_advection)
    return pnode.solve(equation, u0, t, rtol=1e-4, atol=1e-4, compile=True).ys


def compute_true_flux(u):
    return u * u / 2


def sample_waves(x, wave_count):
    """Return random sums of the first three Fourier modes on the grid `x`, with amplitude 1."""
    wavenumbers = torch.arange(1, 4)[:, None]
    angles = 2 * math.pi * (wavenumbers * x + torch.rand(wave_count, 3, 1))
    u = (torch.randn(wave_count, 3, 1) / wavenumbers * angles.sin()).sum(1)
    return u / u.abs().amax(1, keepdim=True)


def plot_results(flux, x, true_solution, forecast):
    """Plot the learned flux and the forecast, each with its true counterpart."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    flux_axes, wave_axes = figure.subplots(1, 2)
    u = torch.linspace(-1, 1, 101)[:, None]
    flux_axes.plot(u, flux(u) - flux(torch.zeros(1)), label="learned")
    flux_axes.plot(u, compute_true_flux(u), "k:", label="true")
    flux_axes.set(xlabel="u", xticks=[-1, 0, 1], title="The flux, up to a constant")
    flux_axes.legend()
    for time, true_wave, learned_wave in zip(FORECAST_TIMES, true_solution, forecast, strict=True):
        wave_axes.plot(x, learned_wave, label=f"t = {time:g}")
        wave_axes.plot(x, true_wave, "k:")
    wave_axes.set(xlabel="x", title="A wave that training did not see (dotted: true)")
    wave_axes.legend()
    return figure


def main():
    arguments = initialize_example(__doc__, "burgers", iterations=80)
    torch.set_default_dtype(torch.float64)
    x = torch.arange(POINT_COUNT) / POINT_COUNT
    t = torch.linspace(0, 0.2, 5)
    train_u0 = sample_waves(x, wave_count=8)
    test_u0 = sample_waves(x, wave_count=1)[0]
    observations = solve_burgers(compute_true_flux, train_u0, t)
    observations = observations + NOISE_STD * torch.randn(observations.shape)
    # The equation depends only on differences of the flux, so an output bias would have no effect.
    flux = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1, bias=False))

    def compute_loss():
        return (solve_burgers(flux, train_u0, t) - observations).square().mean()

    minimize_with_lbfgs(compute_loss, flux.parameters(), arguments.iterations)
    with torch.no_grad():
        true_solution = solve_burgers(compute_true_flux, test_u0, FORECAST_TIMES)
        forecast = solve_burgers(flux, test_u0, FORECAST_TIMES)
        error = (forecast - true_solution)[1:].norm() / true_solution[1:].norm()
        print(f"Relative error of the forecast, five times as long as the data: {error:.2%}")
        save_figure(plot_results(flux, x, true_solution, forecast), arguments.plot)


if __name__ == "__main__":
    main()
