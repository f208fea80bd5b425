"""Benchmark cases: training steps of delay equations with learned delays, against torchdde."""

from functools import partial

import torch
import torchdde
from case import PNODE_COMPILED, PNODE_DEFAULT, REFERENCE, Case, make_compiled_label
from torch import nn

import pnode

END_TIME = 6.0
OUTPUT_COUNT = 13
# The accuracy settings that each solver tries, from the loosest to the tightest.
STEP_SIZES = [0.5 / 1.25**power for power in range(14)]
TOLERANCES = [factor * 10.0**-power for power in range(2, 7) for factor in (3, 1)]
REFERENCE_TOLERANCE = 1e-8
TARGET_ERROR = 1e-4


class DelayModel(nn.Module):
    """An MLP of the current and delayed states. It also stores the delays and the initial state."""

    def __init__(self, state_size, hidden_size, delay_count, batch_size):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(
            nn.Linear(state_size * (1 + delay_count), hidden_size),
            nn.Tanh(),
            nn.Linear(hidden_size, state_size),
        )
        self.register_buffer("y0", torch.randn(batch_size, state_size))
        self.delays = nn.Parameter(0.6 + torch.rand(delay_count))

    def forward(self, t, y, z):
        return 3 * self.net(torch.cat([y, *z], -1)) - y

    def run_backward(self, ys):
        """Differentiate the loss, and return the outputs and the gradients to compare.

        The gradient of `delays`, the first parameter, is computed but not compared, because
        torchdde's converges slowly.
        """
        return [ys], torch.autograd.grad(ys.square().mean(), list(self.parameters()))[1:]


def run_pnode_step(model, accuracy_setting, method, end_time=END_TIME, **settings):
    """Run a training step. `accuracy_setting` is dopri5's tolerance, or else the step size."""
    if method == "dopri5":
        step_control = {"rtol": accuracy_setting, "atol": accuracy_setting}
    else:
        step_control = {"step_size": accuracy_setting}
    equation = pnode.DDE(model, model.delays, model.y0)
    t = torch.linspace(0, end_time, OUTPUT_COUNT)
    ys = pnode.odeint(equation, model.y0, t, method=method, **step_control, **settings)
    return model.run_backward(ys)


def run_torchdde_step(model, accuracy_setting, method):
    """Run the training step of `run_pnode_step` with torchdde and backpropagation."""
    if method == "dopri5":
        solver = torchdde.Dopri5()
        controller = torchdde.AdaptiveStepSizeController(accuracy_setting, accuracy_setting)
        first_step_size = 0.05
    else:
        solver = torchdde.RK4()
        controller = torchdde.ConstantStepSizeController()
        first_step_size = accuracy_setting
    t = torch.linspace(0, END_TIME, OUTPUT_COUNT).to(model.y0)
    ys = torchdde.integrate(
        lambda t, y, _, history: model(t, y, history),
        solver,
        t0=t[0],
        t1=t[-1],
        ts=t,
        y0=lambda t: model.y0,
        func_args=None,
        stepsize_controller=controller,
        dt0=t.new_tensor(first_step_size),
        delays=model.delays,
        discretize_then_optimize=True,
    )
    return model.run_backward(ys.transpose(0, 1))


def make_solvers(make_model, dtype):
    """Return the runs of every solver by label, as `Case.make_solvers` does."""
    model = make_model().to(dtype)
    compiled_model = make_model().to(dtype)
    compiled_model.compile(dynamic=False)
    reference_model = make_model().double()
    # torchdde's dopri5 works only in float32.
    tolerances = TOLERANCES if dtype == torch.float32 else []

    def make_rk4_runs(run_step, model, **settings):
        return [partial(run_step, model, step_size, "rk4", **settings) for step_size in STEP_SIZES]

    return {
        REFERENCE: [partial(run_pnode_step, reference_model, REFERENCE_TOLERANCE, "dopri5")],
        PNODE_DEFAULT: make_rk4_runs(run_pnode_step, model),
        PNODE_COMPILED: make_rk4_runs(run_pnode_step, model, compile=True),
        "torchdde, dopri5": [
            partial(run_torchdde_step, model, tolerance, "dopri5") for tolerance in tolerances
        ],
        "torchdde, rk4": make_rk4_runs(run_torchdde_step, model),
        make_compiled_label("torchdde, rk4"): make_rk4_runs(run_torchdde_step, compiled_model),
    }


def make_small_model():
    return DelayModel(state_size=2, hidden_size=32, delay_count=1, batch_size=16)


def make_large_model():
    return DelayModel(state_size=16, hidden_size=128, delay_count=3, batch_size=128)


CASES = [
    Case(name, partial(make_solvers, make_model), target_error=TARGET_ERROR)
    for name, make_model in [
        ("Delays: 2 states, 1 delay", make_small_model),
        ("Delays: 16 states, 3 delays", make_large_model),
    ]
]
