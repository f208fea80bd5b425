"""One small equation of each kind, for the tests of forward and second derivatives."""

from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map

import pnode

FIXED_STEPS = {"step_size": 0.15}
CASE_NAMES = [
    "rk4",
    "adaptive",
    "complex",
    "cn",
    "stiff",
    "imex",
    "mass",
    "singular",
    "implicit",
    "dae",
]


class EquationCase(NamedTuple):
    equation: Any
    y0: Any
    settings: dict[str, Any]


def make_leaf(values):
    return torch.tensor(values, requires_grad=True)


def make_case_inputs():
    """Return the arguments `k`, `w` and `scale` of `make_case`, which require gradients."""
    return make_leaf(0.6), make_leaf([[0.3, -0.8], [0.5, 0.1]]), make_leaf(1.1)


def make_case(name, k, w, scale):
    """Return an equation with the parameters `k` and `w`, whose y0 is multiplied by `scale`."""

    def f(t, y):
        return (w @ y).tanh() * t.cos() - k * y**3

    def complex_f(t, y):
        return 1j * k * y * y.conj() + w[0] * y * (1 + 1j)

    y0 = torch.tensor([0.7, -0.4])
    singular = pnode.ODE(lambda t, y: f(t, y) - 3 * y, mass=torch.tensor([1.0, 0.0]) * k)
    implicit = pnode.Implicit(lambda t, y, slope: slope + k * slope**3 - f(t, y))
    dae = pnode.DAE(lambda t, q, r: f(t, r), lambda t, q, r: r + k * r**3 - q)
    equation, y0, settings = {
        "rk4": (f, y0, {"method": "rk4", **FIXED_STEPS}),
        "adaptive": (f, y0, {"rtol": 1e-4}),
        "complex": (complex_f, y0 + 0.2j, FIXED_STEPS),
        "cn": (f, y0, {"method": "cn", **FIXED_STEPS}),
        "stiff": (f, y0, {"method": "stiff", **FIXED_STEPS}),
        "imex": (pnode.IMEX(lambda t, y: -k * y, f), y0, FIXED_STEPS),
        "mass": (pnode.ODE(f, mass=torch.eye(2) + w * w), y0, {"method": "rk4", **FIXED_STEPS}),
        "singular": (singular, y0, FIXED_STEPS),
        "implicit": (implicit, y0, FIXED_STEPS),
        "dae": (dae, (y0, y0), FIXED_STEPS),
    }[name]
    return EquationCase(equation, tree_map(lambda leaf: leaf * scale, y0), settings)


class OnceDifferentiableSquare(torch.autograd.Function):
    """A custom function whose backward pass cannot be differentiated."""

    @staticmethod
    def forward(ctx, x):
        ctx.x = x.detach().clone()
        return x * x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return 2 * ctx.x * grad
