"""Backpropagation through Runge-Kutta steps, as the reference for pnode's gradients."""

import subprocess
import sys
import textwrap
from itertools import pairwise

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import pnode

# The 3/8 rule, which is method="rk4": the rows of its matrix, and its weights.
RK4 = [[], [1 / 3], [-1 / 3, 1], [1, -1, 1]], [1 / 8, 3 / 8, 3 / 8, 1 / 8]
SCRIPT_TIMEOUT_SECONDS = 900


def combine(y, h, weights, slopes):
    """Return `y + h * sum(weights[i] * slopes[i])` for each tensor of the state."""
    if not slopes:
        return y

    def combine_leaf(leaf, *leaf_slopes):
        terms = (weight * k for weight, k in zip(weights, leaf_slopes, strict=False))
        return leaf + h * sum(terms)

    return tree_map(combine_leaf, y, *slopes)


def stages(f, rows, t, h, y):
    """Return the slopes of one step from (t, y), given the `rows` of an explicit tableau."""
    slopes = []
    for row in rows:
        slopes.append(f(t + sum(row) * h, combine(y, h, row, slopes)))
    return slopes


def integrate(f, y, grid, tableau=RK4):
    """Take one step between each two times of `grid`, and return the stacked states."""
    rows, b = tableau
    ys = [y]
    for t, end in pairwise(grid):
        slopes = stages(f, rows, t, end - t, ys[-1])
        ys.append(combine(ys[-1], end - t, b, slopes))
    return tree_map(lambda *leaves: torch.stack(leaves), *ys)


def rk4(**settings):
    """Return a function like `integrate` that calls `pnode.solve` with these keywords."""
    return lambda f, y, t: pnode.solve(f, y, t, method="rk4", **settings).ys


def compute_loss(ys):
    """Return a quadratic loss in which every entry of `ys` has a different weight."""
    total = 0
    for leaf in tree_leaves(ys):
        values = torch.view_as_real(leaf) if leaf.is_complex() else leaf
        weights = torch.arange(values.numel(), dtype=values.dtype, device=values.device).cos()
        total = total + (weights.view(values.shape) * values + 0.3 * values**2).sum()
    return total


def with_gradients(ys, inputs):
    """Return `ys`, and the gradients of `compute_loss(ys)` with respect to `inputs`."""
    return ys, torch.autograd.grad(compute_loss(ys), list(inputs), materialize_grads=True)


def assert_same(actual, expected, tolerance=1e-10):
    """Assert that each tensor agrees to `tolerance`, relative to its largest expected entry."""
    for actual_leaf, expected_leaf in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        scale = expected_leaf.abs().max().item() if expected_leaf.numel() else 0.0
        torch.testing.assert_close(actual_leaf, expected_leaf, rtol=0, atol=tolerance * scale)


def assert_like_backprop(scenario, settings, tolerance=1e-10):
    """Assert that `scenario` gives the same tensors with pnode as with backpropagation.

    Args:
        scenario: Receives a solver with the signature of `integrate`. It builds a model,
            differentiates it, and returns the tensors to compare. Both runs have the same seed.
        settings: Keywords of `pnode.solve`.
        tolerance: The tolerance of `assert_same`.
    """
    torch.manual_seed(1)
    actual = scenario(rk4(**settings))
    torch.manual_seed(1)
    expected = scenario(integrate)
    assert any(leaf.abs().sum() > 0 for leaf in tree_leaves(expected))
    assert_same(actual, expected, tolerance)


class VectorField(nn.Module):
    """A nonlinear, time-dependent f. `hidden_layers` act on the 8 units of its first layer."""

    def __init__(self, *hidden_layers, width=3):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(width, 8), *hidden_layers, nn.Tanh(), nn.Linear(8, width)
        )
        self.rate = nn.Parameter(torch.tensor(1.3))

    def forward(self, t, y):
        return self.net(y) * torch.cos(self.rate * t) - 0.2 * t * y


def run_script(directory, source, *arguments, env=None, launcher=()):
    """Write `source` to script.py in `directory`, run it there, and return the finished process."""
    script = directory / "script.py"
    script.write_text(textwrap.dedent(source))
    return subprocess.run(
        [*launcher, sys.executable, script, *arguments],
        cwd=directory,
        env=env,
        capture_output=True,
        text=True,
        timeout=SCRIPT_TIMEOUT_SECONDS,
    )
