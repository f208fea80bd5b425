"""Learn online from a data stream whose dynamics drift.

The stiffness and damping of a driven oscillator change slowly. A model is integrated alongside the
stream, with no backward pass. After each sample, its forward sensitivities give a Gauss-Newton step
for its parameters.
"""

import torch
from common import initialize_example, save_figure
from matplotlib.figure import Figure
from tqdm import trange

import pnode

SAMPLE_INTERVAL = 0.25
SOLVER_OPTIONS = {"method": "rk4", "step_size": 0.125}
NOISE_STD = 0.02
LEARNING_RATE = 0.06
CURVATURE_UPDATE_RATE = 0.03  # The weight of a new sample in the moving average of J^T J.
CURVATURE_REGULARIZATION = 1e-3


def compute_oscillator_rhs(t, y, stiffness, damping):
    """Return dy/dt of a driven Duffing oscillator, for y = (position, velocity)."""
    forcing = torch.sin(1.3 * t) + torch.sin(2.1 * t) + torch.sin(0.7 * t)
    return torch.stack([y[1], forcing - stiffness * y[0] - damping * y[1] - 0.3 * y[0] ** 3])


def compute_true_parameters(t):
    """Return the true stiffness and damping at `t`, stacked along the first dimension."""
    return torch.stack([3 + torch.sin(t / 40), 1 + 0.4 * torch.cos(t / 60)])


def compute_true_rhs(t, y):
    return compute_oscillator_rhs(t, y, *compute_true_parameters(t))


def plot_estimates(t, estimates):
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(t, estimates, label=["stiffness", "damping"])
    axes.plot(t, compute_true_parameters(t).T, "k:")
    axes.set(xlabel="t", title="Learned from noisy positions, one at a time (dotted: true)")
    axes.legend()
    return figure


def main():
    arguments = initialize_example(__doc__, "drift", iterations=1200)
    t = SAMPLE_INTERVAL * torch.arange(arguments.iterations + 1)
    y0 = torch.zeros(2)
    observed_positions = pnode.odeint(compute_true_rhs, y0, t, **SOLVER_OPTIONS)[:, 0]
    observed_positions += NOISE_STD * torch.randn_like(observed_positions)

    parameters = torch.tensor([1.5, 2.0], requires_grad=True)  # Stiffness and damping.

    def compute_model_rhs(t, y):
        return compute_oscillator_rhs(t, y, *parameters)

    model = pnode.OnlineSensitivity(compute_model_rhs, y0, 0, [parameters], **SOLVER_OPTIONS)
    curvature = 0.1 * torch.eye(2)
    estimates = []
    for i in trange(1, len(t), desc="Streaming"):
        y, (sensitivity,) = model.advance(t[i])
        jacobian = sensitivity[0]  # Of the position, which is the only observed component.
        sample_curvature = jacobian.outer(jacobian) + CURVATURE_REGULARIZATION * torch.eye(2)
        curvature += CURVATURE_UPDATE_RATE * (sample_curvature - curvature)
        with torch.no_grad():
            residual = y[0] - observed_positions[i]
            parameters -= LEARNING_RATE * torch.linalg.solve(curvature, jacobian * residual)
        estimates.append(parameters.detach().clone())

    estimates = torch.stack(estimates)
    relative_errors = estimates / compute_true_parameters(t[1:]).T - 1
    mean_error = relative_errors[len(t) // 2 :].abs().mean()
    print(f"Mean error of the parameters over the second half: {mean_error:.1%}")
    save_figure(plot_estimates(t[1:], estimates), arguments.plot)


if __name__ == "__main__":
    main()
