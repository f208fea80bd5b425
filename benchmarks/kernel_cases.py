"""Benchmark cases: products, convolutions, single steps and an f that cannot be traced."""

from functools import partial

import numpy as np
import torch
from case import TORCH_COMPILE, Case
from models import Attention, NormalizingFlow, Stencil, make_conv_block, make_mlp
from published.flow_matching import FlowMatchingSampler
from published.graph_diffusion import GraphDiffusionNetwork
from small_cases import LONG_ADAPTIVE, SMALL_MLP
from torch import nn
from workloads import ModelWorkload, OdeWorkload, odeint_with_layer

BFLOAT16_TARGET_ERROR = 0.05


class AutocastModel(nn.Module):
    """An MLP field whose whole forward pass, including the solve, runs under bfloat16 autocast."""

    def __init__(self):
        super().__init__()
        self.f = make_mlp(32, 128, 128, 32)
        self.register_buffer("y0", torch.randn(64, 32))
        self.register_buffer("t", torch.linspace(0, 1, 9))

    def forward(self, odeint):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            ys = odeint(self.f, self.y0, self.t, method="rk4")
        return ys[-1].float().square().mean(), ys


class NumpyForcedField(nn.Module):
    """An MLP of the state and of an input that NumPy interpolates, which prevents tracing."""

    def __init__(self):
        super().__init__()
        self.net = make_mlp(5, 64, 4).net
        self.input_times = np.linspace(0, 1, 21)
        self.input_values = np.sin(9 * self.input_times)

    def forward(self, t, y):
        input_value = np.interp(t.item(), self.input_times, self.input_values)
        return self.net(torch.cat([y, y.new_full((len(y), 1), input_value)], 1))


# Each model is a pair (make_rhs, state_shape).
WIDE_MLP = (partial(make_mlp, 64, 256, 256, 64), (512, 64))
WIDE_GELU_MLP = (partial(make_mlp, 64, 256, 256, 64, activation=nn.GELU), (512, 64))
SMALL_BLOCK = (partial(make_conv_block, 16), (8, 16, 8, 8))
LARGE_BLOCK = (partial(make_conv_block, 32), (32, 32, 16, 16))
LARGE_FLOW = (partial(NormalizingFlow, 512, 43, 256, 256, 43), [(512, 43), (512,)])
ATTENTION = (partial(Attention, 96), (24, 40, 96))

LayerWorkload = partial(OdeWorkload, pnode_odeint=odeint_with_layer)

CASES = [
    Case("MLP 64-256-256-64, rk4", OdeWorkload(*WIDE_MLP, step_count=10)),
    Case("MLP 64-256-256-64, dopri5", OdeWorkload(*WIDE_GELU_MLP, **LONG_ADAPTIVE)),
    Case(
        "Inference, MLP 64-256-256-64, rk4",
        OdeWorkload(*WIDE_MLP, step_count=10, requires_grad=False),
    ),
    Case(
        "Budget of 32 MiB, MLP 64-256-256-64, rk4",
        OdeWorkload(*WIDE_MLP, step_count=20, memory_budget="32MiB"),
    ),
    Case("Flow in 43-D, rk4", OdeWorkload(*LARGE_FLOW, step_count=4)),
    Case("Conv block, small, rk4", LayerWorkload(*SMALL_BLOCK, step_count=4)),
    Case("Conv block, large, rk4", LayerWorkload(*LARGE_BLOCK, step_count=4)),
    Case("Attention, rk4", LayerWorkload(*ATTENTION, step_count=3), extra_solvers=(TORCH_COMPILE,)),
    Case(
        "Stencil, 64 by 64, rk4",
        OdeWorkload(Stencil, (64, 64), step_count=20),
        extra_solvers=(TORCH_COMPILE,),
    ),
    Case("Sparse graph diffusion, dopri5", ModelWorkload(GraphDiffusionNetwork, is_adaptive=True)),
    Case(
        "Flow-matching sampler with a UNet, midpoint",
        ModelWorkload(FlowMatchingSampler, is_adaptive=False, requires_grad=False),
    ),
    Case(
        "MLP 32-128-128-32 under bfloat16 autocast, rk4",
        ModelWorkload(AutocastModel, is_adaptive=False),
        target_error=BFLOAT16_TARGET_ERROR,
        dtype=torch.float32,
    ),
    Case("One Euler step, MLP 2-50-2", LayerWorkload(*SMALL_MLP, step_count=1, method="euler")),
    Case("One Euler step, large block", LayerWorkload(*LARGE_BLOCK, step_count=1, method="euler")),
    Case("An f that calls NumPy, rk4", OdeWorkload(NumpyForcedField, (32, 4), step_count=20)),
]
