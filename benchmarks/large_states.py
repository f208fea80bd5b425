"""Benchmark cases: stencils of 1,024 by 1,024 cells, and a large convolutional block."""

from functools import partial
from itertools import product

import torch
import torchdiffeq
from case import (
    DIFFRAX,
    PNODE_COMPILED,
    PNODE_DEFAULT,
    REFERENCE,
    TORCH_COMPILE,
    TORCHDIFFEQ,
    Case,
    is_installed,
    make_compiled_label,
)
from models import Stencil, make_conv_block
from torch.nn.functional import pad
from workloads import compile_rhs

import pnode
from pnode.distributed import Grid

GRID_SHAPE = (1024, 1024)
IMAGE_SHAPE = (16, 32, 32, 32)
END_TIME = 0.5
STEP_COUNT = 4
TOLERANCE = 1e-4
METHOD_SETTINGS = {
    "rk4": {"method": "rk4", "options": {"step_size": END_TIME / STEP_COUNT}},
    "dopri5": {"method": "dopri5", "rtol": TOLERANCE, "atol": TOLERANCE},
}
DTYPES = {"float32": torch.float32, "float64": torch.float64}
MAX_GRADIENT_DIFFERENCE = 0.02  # Adaptive solvers take different steps.


class HaloStencil(Stencil):
    """The equation of `Stencil`, written with slices of the field that `add_halo` pads."""

    def __init__(self, add_halo):
        super().__init__()
        self.add_halo = add_halo

    def forward(self, t, u):
        return compute_halo_slope(u, self.add_halo(u), self.diffusivity, self.growth_rate)


def compute_halo_slope(u, padded, diffusivity, growth_rate):
    neighbor_sum = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
    return diffusivity * (neighbor_sum - 4 * u) + growth_rate * u * (1 - u)


def pad_periodically(u):
    return pad(u[None], (1, 1, 1, 1), mode="circular")[0]


def make_rhs(model_name, *, uses_grid):
    """Return f. With `uses_grid`, a halo comes from pnode's `Grid`."""
    torch.manual_seed(0)
    if model_name == "convolution":
        return make_conv_block(IMAGE_SHAPE[1])
    if model_name == "roll":
        return Stencil()
    return HaloStencil(Grid(GRID_SHAPE, periodic=True).with_halo if uses_grid else pad_periodically)


def generate_diffrax_runs(model_name, f, y0, t, settings):
    import jax.numpy as jnp
    from diffrax_peer import make_explicit_runs, make_function_runs

    def compute_rhs(t, u, parameters):
        diffusivity, growth_rate = parameters
        if model_name == "halo":
            return compute_halo_slope(u, jnp.pad(u, 1, mode="wrap"), diffusivity, growth_rate)
        neighbor_sum = sum(jnp.roll(u, shift, axis) for axis in (0, 1) for shift in (1, -1))
        return diffusivity * (neighbor_sum - 4 * u) + growth_rate * u * (1 - u)

    if model_name == "convolution":
        (run,) = make_explicit_runs(f.net, y0, t, [settings])
    else:
        parameters = [jnp.asarray(parameter.detach().numpy()) for parameter in f.parameters()]
        (run,) = make_function_runs(compute_rhs, parameters, y0, t, [settings])
    yield lambda: run()[1:]


def make_solvers(model_name, method, dtype):
    """Return the runs of every solver by label. All have one setting, and return the gradient."""
    pnode_rhs = make_rhs(model_name, uses_grid=True).to(dtype)
    peer_rhs = make_rhs(model_name, uses_grid=False).to(dtype)
    y0 = torch.rand(IMAGE_SHAPE if model_name == "convolution" else GRID_SHAPE).to(dtype)
    t = torch.tensor([0, END_TIME], dtype=dtype)
    settings = METHOD_SETTINGS[method]

    def run_training_step(odeint, f):
        ys = odeint(f, y0, t, **settings)
        return [torch.autograd.grad(ys[-1].square().mean(), list(f.parameters()))]

    eager_peer_runs = [partial(run_training_step, torchdiffeq.odeint, peer_rhs)]
    solvers = {
        REFERENCE: eager_peer_runs,
        PNODE_DEFAULT: [partial(run_training_step, pnode.odeint, pnode_rhs)],
        PNODE_COMPILED: [
            partial(run_training_step, partial(pnode.odeint, compile=True), pnode_rhs)
        ],
        TORCHDIFFEQ: eager_peer_runs,
        make_compiled_label(TORCHDIFFEQ): [
            partial(run_training_step, compile_rhs(torchdiffeq.odeint), peer_rhs)
        ],
    }
    if is_installed("diffrax"):
        solvers[DIFFRAX] = generate_diffrax_runs(model_name, peer_rhs, y0, t, settings)
    return solvers


CASES = [
    Case(
        f"Stencil with {model_name}, {method}, {dtype_name}",
        partial(make_solvers, model_name, method),
        target_error=MAX_GRADIENT_DIFFERENCE,
        dtype=DTYPES[dtype_name],
        extra_solvers=(PNODE_COMPILED, TORCH_COMPILE),
    )
    for model_name, method, dtype_name in product(["roll", "halo"], METHOD_SETTINGS, DTYPES)
]
CASES.append(
    Case(
        "Conv block, rk4",
        partial(make_solvers, "convolution", "rk4"),
        target_error=MAX_GRADIENT_DIFFERENCE,
        extra_solvers=(PNODE_COMPILED,),
    )
)
