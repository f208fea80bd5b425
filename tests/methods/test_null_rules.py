"""Null rules for tableaus with few distinct nodes."""

import math

import pytest
import torch

import pnode


@pytest.mark.parametrize("t", [[0, 1], [0, 0.4, 1]])
def test_imex_pair_with_one_weighted_node_controls_gradient_error(t):
    """All stages of ars122 with a nonzero weight lie at the midpoint of the step."""
    rate = torch.tensor(0.5, requires_grad=True)
    equation = pnode.IMEX(lambda t, y: -y, lambda t, y: -rate * y)
    options = {"rtol": 1e-3, "atol": 1e-5, "petsc_options": {"ts_arkimex_type": "ars122"}}
    solution = pnode.solve(equation, torch.tensor(1.0), t, method="imex", **options)
    (grad,) = torch.autograd.grad(solution.ys[-1], rate)
    assert grad.item() == pytest.approx(-math.exp(-1.5), rel=1e-3)
