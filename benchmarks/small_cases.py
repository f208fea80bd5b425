"""Benchmark cases: small MLPs, flows and latent ODEs, whose time goes to the solver's overhead."""

from functools import partial

from case import TORCH_COMPILE, Case
from models import LatentDynamics, Lorenz96, NormalizingFlow, TimeDependentMlp, make_mlp
from published.ffjord import Ffjord
from published.hamiltonian import HamiltonianModel
from published.latent_ode import LatentOde
from published.spiral import SpiralModel
from torch import nn
from workloads import ModelWorkload, OdeWorkload, odeint_with_layer, odeint_with_solve

# Each model is a pair (make_rhs, state_shape).
SMALL_MLP = (partial(make_mlp, 2, 50, 2), (20, 2))
MLP_WITH_TIME = (partial(TimeDependentMlp, 16, 64, 64, 16, activation=nn.SiLU), (64, 16))
SMALL_FLOW = (partial(NormalizingFlow, 64, 2, 32, 32, 2), [(64, 2), (64,)])
SECOND_ORDER = (partial(LatentDynamics, 4, 20), [(16, 4), (16, 4)])

LONG_ADAPTIVE = {"tolerance": 1e-6, "end_time": 10.0}

CASES = [
    Case("MLP 2-50-2, rk4", OdeWorkload(*SMALL_MLP, step_count=100)),
    Case("MLP 2-50-2, dopri5", OdeWorkload(*SMALL_MLP, **LONG_ADAPTIVE)),
    Case(
        "MLP 17-64-64-16 with t, rk4",
        OdeWorkload(*MLP_WITH_TIME, step_count=50, pnode_odeint=odeint_with_solve),
    ),
    Case(
        "MLP 17-64-64-16 with t, dopri5",
        OdeWorkload(*MLP_WITH_TIME, **LONG_ADAPTIVE, pnode_odeint=odeint_with_layer),
    ),
    Case(
        "Inference, MLP 2-50-2, dopri5",
        OdeWorkload(*SMALL_MLP, **LONG_ADAPTIVE, requires_grad=False),
    ),
    Case(
        "Budget of 1 MiB, MLP 2-50-2, rk4",
        OdeWorkload(*SMALL_MLP, step_count=100, memory_budget="1MiB"),
    ),
    Case("Flow in 2-D, dopri5", OdeWorkload(*SMALL_FLOW, tolerance=1e-5, end_time=4.0)),
    Case(
        "Second-order ODE with 200 outputs, dopri5",
        OdeWorkload(*SECOND_ORDER, tolerance=1e-5, end_time=5.0, output_count=200),
    ),
    Case(
        "Lorenz 96, dopri5",
        OdeWorkload(Lorenz96, (8, 40), tolerance=1e-6, end_time=1.5, output_count=10),
        extra_solvers=(TORCH_COMPILE,),
    ),
    Case(
        "Spiral with a counter, rk4", ModelWorkload(partial(SpiralModel, "rk4"), is_adaptive=False)
    ),
    Case(
        "Spiral with a counter, dopri5",
        ModelWorkload(partial(SpiralModel, "dopri5"), is_adaptive=True),
    ),
    Case("Latent ODE with an ODE-RNN encoder", ModelWorkload(LatentOde, is_adaptive=True)),
    Case("FFJORD in 2-D, dopri5", ModelWorkload(Ffjord, is_adaptive=True)),
    Case("Hamiltonian network, rk4", ModelWorkload(HamiltonianModel, is_adaptive=False)),
]
