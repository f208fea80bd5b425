"""Measure how far the continuous adjoint is from the exact gradient of the discrete solve.

By Proposition 1 of the PNODE paper, the gap for one Euler step is h^2 times a term in f's Hessian.
Here each gradient with respect to the initial state is compared with backpropagation's, in float64:

    python examples/adjoint_gap.py --halvings 6 -log_view
"""

import torch
from common import initialize_example, save_figure
from gradients import ODEINT_BY_GRADIENT
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

# Each case is (title, method, whether the solve ends after one step).
CASES = [
    ("One Euler step", "euler", True),
    ("Euler on [0, 1]", "euler", False),
    ("RK4 on [0, 1]", "rk4", False),
]
MIN_PLOTTED_GAP = 1e-17  # A logarithmic axis cannot show zero.


class VectorField(nn.Module):
    """An autonomous MLP with one hidden layer."""

    def __init__(self, state_size):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(state_size, 32), nn.Tanh(), nn.Linear(32, state_size))

    def forward(self, t, y):
        return 4 * self.net(y)


def compute_gradient_gaps(f, y0, weights, method, step_size, end_time):
    """Return the distances of the continuous adjoint and of pnode from backpropagation's gradient.

    The loss is `weights @ y(end_time)`. It is linear, so every gradient method starts its backward
    pass from the same adjoint, `weights`.
    """

    def compute_gradient(gradient_name):
        odeint = ODEINT_BY_GRADIENT[gradient_name]
        t = torch.tensor([0, end_time])
        ys = odeint(f, y0, t, method=method, options={"step_size": step_size})
        return torch.autograd.grad(weights @ ys[-1], y0)[0]

    exact_gradient = compute_gradient("backprop")
    return {
        name: (compute_gradient(name) - exact_gradient).norm().item()
        for name in ("continuous", "pnode")
    }


def compute_hessian_term(f, y0, weights):
    """Return the norm of (H f)^T weights, the proposition's coefficient of h^2 as h goes to 0."""
    _, product = torch.autograd.functional.hvp(lambda y: weights @ f(0, y), y0, f(0, y0))
    return product.norm().item()


def plot_gaps(step_sizes, gaps_by_title):
    """Plot the gaps against the step size, with one panel per case."""
    figure = Figure(figsize=(10, 3.5), layout="constrained")
    panels = figure.subplots(1, len(gaps_by_title), sharey=True)
    for axes, (title, rows) in zip(panels, gaps_by_title.items(), strict=True):
        for name in rows[0]:
            style = "k:" if name == "proposition" else "o-"
            gaps = [max(row[name], MIN_PLOTTED_GAP) for row in rows]
            axes.loglog(step_sizes, gaps, style, label=name)
        axes.set(title=title, xlabel="step size")
    panels[0].set_ylabel(f"gap from backpropagation (0 is at {MIN_PLOTTED_GAP})")
    panels[0].legend(frameon=False)
    return figure


def main():
    arguments = initialize_example(__doc__, "adjoint_gap", halvings=8, size=8)
    torch.set_default_dtype(torch.float64)
    f = VectorField(arguments.size)
    y0 = torch.randn(arguments.size, requires_grad=True)
    weights = nn.functional.normalize(torch.randn(arguments.size), dim=0)
    step_sizes = [0.5**i for i in range(arguments.halvings + 1)]
    hessian_term = compute_hessian_term(f, y0, weights)

    gaps_by_title = {}
    for title, method, is_single_step in CASES:
        rows = []
        for step_size in tqdm(step_sizes, desc=title):
            end_time = step_size if is_single_step else 1.0
            row = compute_gradient_gaps(f, y0, weights, method, step_size, end_time)
            if is_single_step:
                row["proposition"] = step_size**2 * hessian_term
            rows.append(row)
        print(title)
        for step_size, row in zip(step_sizes, rows, strict=True):
            columns = ", ".join(f"{name} {gap:.2e}" for name, gap in row.items())
            print(f"  h = 1/{1 / step_size:<5.0f} {columns}")
        gaps_by_title[title] = rows
    save_figure(plot_gaps(step_sizes, gaps_by_title), arguments.plot)


if __name__ == "__main__":
    main()
