"""Learn Robertson's kinetics from noisy concentrations over ten decades of time.

Three of the five candidate reactions occur. Their rate constants span nine orders of magnitude.

    python examples/robertson.py -ts_arkimex_type 3
"""

import torch
from common import initialize_example, minimize_with_lbfgs, save_figure
from matplotlib.figure import Figure
from torch import nn

import pnode

SPECIES = "ABC"
# The change of each species in each candidate reaction.
STOICHIOMETRY = {
    "A -> B": [-1, 1, 0],
    "2B -> B + C": [0, -1, 1],
    "B + C -> A + C": [1, -1, 0],
    "A -> C": [-1, 0, 1],
    "A + B -> 2A": [1, -1, 0],
}
TRUE_RATE_CONSTANTS = [0.04, 3e7, 1e4, 0.0, 0.0]
INITIAL_RATE_CONSTANTS = [1e-3, 1e6, 1e6, 1e-3, 1e2]
CONCENTRATION_SCALES = [1.0, 3e-5, 1.0]  # The typical magnitude of each species.
NOISE_STD = 0.01  # Relative to those scales.


class Kinetics(nn.Module):
    """Mass-action kinetics of the candidate reactions, with learned rate constants."""

    def __init__(self, rate_constants):
        super().__init__()
        self.log_rate_constants = nn.Parameter(torch.tensor(rate_constants).log())
        dtype = self.log_rate_constants.dtype
        self.register_buffer("stoichiometry", torch.tensor([*STOICHIOMETRY.values()], dtype=dtype))

    def forward(self, t, y):
        a, b, c = y.unbind(-1)
        rates = self.log_rate_constants.exp() * torch.stack([a, b * b, b * c, a, a * b], -1)
        return rates @ self.stoichiometry


def solve_scaled_concentrations(kinetics, times):
    """Return the concentrations at `times`, divided by their scales, from pure A at t = 0."""
    y0 = torch.tensor([1.0, 0, 0])
    t = [0, *times.tolist()]
    scales = torch.tensor(CONCENTRATION_SCALES)
    solution = pnode.solve(
        kinetics, y0, t, method="stiff", rtol=1e-4, atol=1e-6 * scales, compile=True
    )
    return solution.ys[1:] / scales


def plot_concentrations(times, observations, plot_times, initial_curves, learned_curves):
    """Plot the scaled concentrations in their original units, with one panel per species."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for i, axes in enumerate(figure.subplots(1, len(SPECIES))):
        scale = CONCENTRATION_SCALES[i]
        axes.semilogx(times, observations[:, i] * scale, "k.", label="data")
        axes.semilogx(plot_times, initial_curves[:, i] * scale, ":", c="0.5", label="first guess")
        axes.semilogx(plot_times, learned_curves[:, i] * scale, label="learned")
        axes.set(xlabel="time", title=SPECIES[i], ylim=(-0.05 * scale, 1.5 * scale))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def main():
    arguments = initialize_example(__doc__, "robertson", iterations=100)
    torch.set_default_dtype(torch.float64)
    times = torch.logspace(-5, 5, 41)
    plot_times = torch.logspace(-5, 5, 201)
    model = Kinetics(INITIAL_RATE_CONSTANTS)
    with torch.no_grad():
        observations = solve_scaled_concentrations(Kinetics(TRUE_RATE_CONSTANTS), times)
        observations += NOISE_STD * torch.randn_like(observations)
        initial_curves = solve_scaled_concentrations(model, plot_times)

    def compute_loss():
        predictions = solve_scaled_concentrations(model, times)
        return nn.functional.smooth_l1_loss(predictions, observations, beta=0.02)

    minimize_with_lbfgs(compute_loss, model.parameters(), arguments.iterations)
    learned_values = model.log_rate_constants.exp()
    for name, learned, true in zip(STOICHIOMETRY, learned_values, TRUE_RATE_CONSTANTS, strict=True):
        print(f"{name:16} learned {learned:9.3g}, true {true:g}")
    with torch.no_grad():
        learned_curves = solve_scaled_concentrations(model, plot_times)
    figure = plot_concentrations(times, observations, plot_times, initial_curves, learned_curves)
    save_figure(figure, arguments.plot)


if __name__ == "__main__":
    main()
