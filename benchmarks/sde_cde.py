"""Benchmark cases: neural SDEs and CDEs, against both modes of torchsde and of torchcde.

All solvers of a case use the same method and setting. Their results are not compared here, because
the libraries draw different noise and have different splines. The tests compare them.
"""

from functools import partial

import torch
import torchcde
import torchsde
from case import PNODE_COMPILED, PNODE_DEFAULT, Case
from models import make_mlp
from torch import nn

import pnode


class NeuralSDE(nn.Module):
    def __init__(self, size, widths, sde_type="ito", channel_count=None):
        super().__init__()
        self.sde_type = sde_type
        self.noise_type = "diagonal" if channel_count is None else "general"
        self.diffusion_shape = (size,) if channel_count is None else (size, channel_count)
        self.drift = make_mlp(size, *widths, size).net
        self.diffusion = make_mlp(size, *widths, size * (channel_count or 1)).net

    def f(self, t, y):
        return self.drift(y)

    def g(self, t, y):
        return self.diffusion(y).sigmoid().unflatten(-1, self.diffusion_shape)

    def h(self, t, y):
        return -y


class VectorField(nn.Module):
    def __init__(self, size, widths, channel_count):
        super().__init__()
        self.field_shape = (size, channel_count)
        self.net = make_mlp(size, *widths, size * channel_count).net

    def forward(self, t, z):
        return self.net(z).tanh().unflatten(-1, self.field_shape)


def run_training_step(solve, model):
    model.zero_grad()
    outputs = solve()
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    sum(output.square().mean() for output in outputs).backward()


def make_sde_solvers(
    batch_size, size, widths, step_count, method, dtype, *, logqp=False, **options
):
    """Return the runs of an SDE by label. `options` are those of `NeuralSDE`."""
    torch.manual_seed(0)
    model = NeuralSDE(size, widths, **options).to(dtype)
    arguments = model, torch.randn(batch_size, size).to(dtype), torch.linspace(0, 1, 5).to(dtype)
    keywords = {"method": method, "dt": 1 / step_count, "logqp": logqp}
    solvers = {
        PNODE_DEFAULT: pnode.sdeint,
        PNODE_COMPILED: partial(pnode.sdeint, compile=True),
        "torchsde": torchsde.sdeint,
        "torchsde adjoint": torchsde.sdeint_adjoint,
    }
    return {
        label: [partial(run_training_step, partial(solver, *arguments, **keywords), model)]
        for label, solver in solvers.items()
    }


def make_cde_solvers(
    batch_size, size, widths, channel_count, sample_count, method, dtype, *, has_gaps=False
):
    """Return the runs of a CDE by label.

    pnode's control is torchcde's spline or, with `has_gaps`, a `Signal` with missing values.
    """
    torch.manual_seed(0)
    model = VectorField(size, widths, channel_count).to(dtype)
    samples = 0.1 * torch.randn(batch_size, sample_count, channel_count).cumsum(1).to(dtype)
    if has_gaps:
        samples[:, 1:-1][torch.rand_like(samples[:, 1:-1]) < 0.3] = torch.nan
    coefficients = torchcde.hermite_cubic_coefficients_with_backward_differences(samples)
    spline = torchcde.CubicSpline(coefficients)
    control = spline
    if has_gaps:
        control = pnode.Signal(spline.grid_points, samples.transpose(0, 1), "cubic")
    keywords = {"func": model, "z0": torch.randn(batch_size, size).to(dtype), "t": spline.interval}
    if method == "rk4":
        keywords |= {"method": method, "options": {"step_size": 1.0}}
    solvers = {
        PNODE_DEFAULT: partial(pnode.cdeint, control, adjoint=False),
        PNODE_COMPILED: partial(pnode.cdeint, control, adjoint=False, compile=True),
        "torchcde": partial(torchcde.cdeint, spline, adjoint=False),
        "torchcde adjoint": partial(torchcde.cdeint, spline, adjoint=True),
    }
    return {
        label: [partial(run_training_step, partial(solver, **keywords), model)]
        for label, solver in solvers.items()
    }


make_small_sde = partial(make_sde_solvers, 32, 4, [32], 128)
make_small_cde = partial(make_cde_solvers, 32, 8, [64], 3)
CASES = [
    Case("SDE 4-32-4, 128 steps, euler", partial(make_small_sde, "euler")),
    Case("SDE 4-32-4, euler with logqp", partial(make_small_sde, "euler", logqp=True)),
    Case("SDE 4-32-4, milstein", partial(make_small_sde, "milstein")),
    Case(
        "SDE 4-32-4, general noise, midpoint",
        partial(make_small_sde, "midpoint", sde_type="stratonovich", channel_count=3),
    ),
    Case(
        "SDE 64-256-256-64, 16 steps, euler",
        partial(make_sde_solvers, 512, 64, [256, 256], 16, "euler"),
    ),
    Case("CDE 8-64-24, 50 samples, rk4", partial(make_small_cde, 50, "rk4")),
    Case("CDE 8-64-24, Signal with gaps, rk4", partial(make_small_cde, 50, "rk4", has_gaps=True)),
    Case("CDE 8-64-24, 12 samples, dopri5", partial(make_small_cde, 12, "dopri5")),
    Case(
        "CDE 64-256-1024, 8 samples, rk4", partial(make_cde_solvers, 256, 64, [256], 16, 8, "rk4")
    ),
]
