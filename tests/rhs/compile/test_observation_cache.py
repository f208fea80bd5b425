"""A traced f is not evaluated in a solve that repeats its state, and never gives a stale result."""

from unittest import mock

import pytest
import torch
from torch import nn

import pnode
from pnode._rhs.compile.probe import Probe

GLOBAL_FACTOR = 1.0


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 2)
        self.second = nn.Linear(2, 2)
        self.activation = nn.Softplus()
        self.scale = 1.0

    def forward(self, t, y):
        slope = self.second(self.activation(self.first(y))) * self.scale * GLOBAL_FACTOR
        return slope if self.training else -slope


def solve_with_gradients(f, model, t=(0, 1), **settings):
    solution = pnode.solve(f, torch.ones(3, 2), t, method="midpoint", **settings)
    parameters = [x for x in model.parameters() if x.requires_grad]
    gradients = torch.autograd.grad(solution.ys[-1].square().sum(), parameters)
    return (solution.ys, *gradients), solution.stats


def solve_until_cached(f, model):
    """Solve until a solve is traced without an evaluation of f."""
    for index in range(64):
        with mock.patch.object(
            Probe, "_observe_pure_function", autospec=True, side_effect=Probe._observe_pure_function
        ) as observe:
            _, stats = solve_with_gradients(f, model, (index, index + 1), step_size=1 / 64)
        if stats.compiler == "trace" and not observe.called:
            return
    raise AssertionError("Each solve evaluated f.")


CHANGES = {
    "attribute": lambda f, patch: setattr(f, "scale", 0.5),
    "attribute of a layer": lambda f, patch: setattr(f.activation, "beta", 2.0),
    "global": lambda f, patch: patch.setitem(globals(), "GLOBAL_FACTOR", 2.0),
    "training": lambda f, patch: f.eval(),
    "parameter": lambda f, patch: setattr(f.first, "bias", nn.Parameter(torch.ones(2))),
    "tied parameter": lambda f, patch: setattr(f.first, "weight", f.second.weight),
    "requires_grad": lambda f, patch: f.first.requires_grad_(requires_grad=False),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_change_after_cached_solve_gives_eager_result(change, monkeypatch):
    f = Field()
    solve_until_cached(f, f)
    change(f, monkeypatch)
    actual, _ = solve_with_gradients(f, f)
    expected, _ = solve_with_gradients(f, f, compile=False)
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-14)


def test_new_closure_binds_new_variables():
    def make_closure(model, factor):
        return lambda t, y: factor * model(t, y)

    first_model = Field()
    solve_until_cached(make_closure(first_model, 1.0), first_model)
    for factor in (1.0, 2.0):
        model = Field()
        actual, _ = solve_with_gradients(make_closure(model, factor), model)
        expected, _ = solve_with_gradients(make_closure(model, factor), model, compile=False)
        torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-14)
