"""The models that are stored in tests/data/format_1, and the computations that are compared.

The stored pickles refer to this module and its classes by name, so do not rename them. The module
uses only pnode's public interface, since it also runs on the release that wrote the files. All
steps are fixed, which makes the results independent of the step-size controller.
"""

import dataclasses
from collections import namedtuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import pnode
from pnode.distributed import Grid, all_sum, replicate

RK4 = {"method": "rk4", "step_size": 0.125}
IMPLICIT_STEPS = {"step_size": 0.25}
TIMES = (0.0, 0.5)

Pair = namedtuple("Pair", "q p")


class Field(nn.Module):
    """A right-hand side, which adds an optional Signal and any further arguments to y."""

    def __init__(self, signal=None):
        super().__init__()
        self.linear = nn.Linear(2, 2)
        self.signal = signal

    def forward(self, t, y, *extra_arguments):
        argument = y + sum(extra.reshape(-1, 2).sum(0) for extra in extra_arguments)
        if self.signal is not None:
            argument = argument + self.signal(t)
        return 0.5 * self.linear(argument).tanh() - y


class Residual(Field):
    def forward(self, t, y, slope):
        return slope + 0.1 * slope**3 - super().forward(t, y)


class Constraint(Field):
    def forward(self, t, q, r):
        return 2 * r + r**3 - super().forward(t, q)


class Cost(Field):
    def forward(self, t, y):
        return super().forward(t, y).square().sum()


class NestedField(Field):
    def forward(self, t, y):
        return {"pair": Pair(y["pair"].p, super().forward(t, y["pair"].q))}


class Attention(Field):
    """A fused kernel, for which OnlineSensitivity stores a function that disables it."""

    def forward(self, t, y):
        tokens = super().forward(t, y).view(1, 1, 2, 1)
        return nn.functional.scaled_dot_product_attention(tokens, tokens, tokens).view(2)


class Diffusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.grid = Grid(2, periodic=True)
        self.rate = nn.Parameter(torch.tensor(0.3))

    def forward(self, t, u):
        padded = self.grid.with_halo(u)
        return self.rate * (padded[:-2] - 2 * u + padded[2:])


def make_parameter(values):
    return nn.Parameter(torch.tensor(values))


def make_initial_state():
    return torch.tensor([0.7, -0.4])


def make_signal_layer(kind):
    signal = pnode.Signal([-0.1, 0.1, 0.2, 0.35, 0.4, 0.6], nn.Parameter(torch.randn(6, 2)), kind)
    return pnode.NeuralODE(Field(signal), TIMES, **RK4)


def make_layers():
    """Return a NeuralODE for each kind of equation, Signal and setting, by name."""
    mass = make_parameter([[1.0, 0.2], [0.1, 1.5]])
    listed_delays = [make_parameter(0.21), 0.33]
    bounded_delays = pnode.Bounded([0.21, 0.33], 0.15, 1.0)
    history = pnode.Signal([-1.0, 0.0], nn.Parameter(torch.randn(2, 2)))
    dde = pnode.DDE(Field(), listed_delays, make_parameter([0.1, 0.2]))
    ddae = pnode.DDAE(Field(), Field(), bounded_delays, history, sources=[1, 0])
    listed_ddae = pnode.DDAE(Field(), Field(), [0.3, make_parameter(0.22)], [0.1, 0.2])
    checkpoints = pnode.Checkpoints("1MiB", ram=2, stages=True)
    return {
        "checkpoints": pnode.NeuralODE(Field(), TIMES, checkpoints=checkpoints, **RK4),
        "learned_settings": pnode.NeuralODE(
            Field(), make_parameter([0.0, 0.45]), jumps=make_parameter(0.2), cost=Cost(), **RK4
        ),
        "mass": pnode.NeuralODE(pnode.ODE(Field(), mass), TIMES, **IMPLICIT_STEPS),
        "imex": pnode.NeuralODE(pnode.IMEX(Field(), Field()), TIMES, **IMPLICIT_STEPS),
        "implicit": pnode.NeuralODE(pnode.Implicit(Residual()), TIMES, **IMPLICIT_STEPS),
        "dae": pnode.NeuralODE(pnode.DAE(Field(), Constraint()), TIMES, **IMPLICIT_STEPS),
        "dde": pnode.NeuralODE(dde, TIMES, **RK4),
        "ddae": pnode.NeuralODE(ddae, TIMES, **RK4),
        "listed_ddae": pnode.NeuralODE(listed_ddae, TIMES, **RK4),
        "hold": make_signal_layer("hold"),
        "linear": make_signal_layer("linear"),
        "cubic": make_signal_layer("cubic"),
        "grid": pnode.NeuralODE(Diffusion(), TIMES, **RK4),
    }


def evaluate_layer(layer):
    """Return the outputs of `layer`, and their gradients with respect to y0 and its parameters."""
    y0 = make_initial_state().requires_grad_()
    solution = layer.solve((y0, torch.zeros(2)) if isinstance(layer.equation, pnode.DAE) else y0)
    outputs = tree_leaves(solution.ys)
    if solution.cost is not None:
        outputs.append(solution.cost)
    loss = sum(output.sin().sum() for output in outputs)
    gradients = torch.autograd.grad(loss, [y0, *layer.parameters()])
    return [output.detach() for output in outputs] + list(gradients)


def make_sensitivity(equation, y0, t0=0.0, *, directions=None, advance_to=None):
    params = list(equation.parameters())
    sensitivity = pnode.OnlineSensitivity(equation, y0, t0, params, directions, **RK4)
    if advance_to is not None:
        sensitivity.advance(advance_to)
    return sensitivity


def make_sensitivities():
    """Return an OnlineSensitivity in each state that the release can pickle, by name."""
    y0 = make_initial_state()
    directions = [torch.randn(3, 2, 2), torch.randn(3, 2)]
    dde = pnode.DDE(Field(), [make_parameter(0.21), 0.33], 0.1)
    return {
        "new": make_sensitivity(Field(), y0),
        "advanced": make_sensitivity(Field(), y0, advance_to=0.25),
        "directions": make_sensitivity(Field(), y0, directions=directions, advance_to=0.25),
        "nested": make_sensitivity(NestedField(), {"pair": Pair(y0, -y0)}, advance_to=0.25),
        "fused_kernel": make_sensitivity(Attention(), y0, advance_to=0.25),
        "new_dde": make_sensitivity(dde, y0, t0=0.125),
    }


def evaluate_sensitivity(sensitivity):
    """Advance twice, and return y and G at both times."""
    return tree_leaves([sensitivity.advance(0.5), sensitivity.advance(0.75)])


def make_values():
    """Return the public results, exceptions and functions, and a Grid and a Checkpoints."""
    stats = pnode.Stats(1, 2, 3, 4, 5, 6, 7, 8, "all graphs")
    ys = {"x": make_initial_state()}
    return {
        "stats": stats,
        "solution": pnode.Solution(ys, stats, torch.tensor(1.5), torch.tensor(0.25)),
        "solver_error": pnode.SolverError("The solve failed.", 0.5, stats, ys),
        "trace_error": pnode.TraceError("it branches on y"),
        "checkpoints": pnode.Checkpoints("2MB", 3, 4, directory="scratch", graphs=False),
        "grid": Grid((4, 6), periodic=(True, False), width=(1, 2), padding="reflect"),
        "functions": [
            pnode.solve,
            pnode.odeint,
            pnode.odeint_adjoint,
            pnode.odeint_event,
            all_sum,
            replicate,
        ],
    }


def describe_value(value):
    """Return the public contents of an entry of `make_values`, in a form that supports `==`."""
    if dataclasses.is_dataclass(value):
        # A field that a pickle lacks has its default.
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return type(value), describe_value(fields)
    if isinstance(value, Exception):
        return type(value), str(value), describe_value(vars(value))
    if isinstance(value, Grid):
        return {name: item for name, item in vars(value).items() if not name.startswith("_")}
    if isinstance(value, dict):
        return {name: describe_value(item) for name, item in value.items()}
    return tree_map(lambda leaf: leaf.tolist() if torch.is_tensor(leaf) else leaf, value)
