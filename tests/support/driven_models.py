"""Small stochastic and controlled equations, and a Brownian path that is stored in a table."""

import torch
from torch import nn

import pnode

BATCH_SIZE = 4
STATE_SIZE = 3
CHANNEL_COUNTS = {"diagonal": STATE_SIZE, "scalar": 1, "additive": 2, "general": 2}


class TabulatedBrownian:
    """A Brownian path on [0, 1] that is linear between the points of a uniform grid."""

    levy_area_approximation = "none"  # torchsde reads this and `shape`.

    def __init__(self, *shape, step_count=256):
        self.shape = shape
        increments = torch.randn(step_count, *shape) / step_count**0.5
        self.path = torch.cat([torch.zeros(1, *shape), increments.cumsum(0)])

    def get_value(self, t):
        position = float(t) * (len(self.path) - 1)
        index = min(int(position), len(self.path) - 2)
        return self.path[index].lerp(self.path[index + 1], position - index)

    def __call__(self, t0, t1):
        return self.get_value(t1) - self.get_value(t0)


class NeuralSDE(nn.Module):
    """A time-dependent, nonlinear SDE with torchsde's interface."""

    def __init__(self, noise_type="diagonal", sde_type="ito"):
        super().__init__()
        self.noise_type = noise_type
        self.sde_type = sde_type
        self.channel_count = CHANNEL_COUNTS[noise_type]
        self.drift_layer = nn.Linear(STATE_SIZE, STATE_SIZE)
        self.scale = self.diffusion_layer = None
        if noise_type == "diagonal":
            self.scale = nn.Parameter(torch.rand(STATE_SIZE))
        else:
            self.diffusion_layer = nn.Linear(STATE_SIZE, STATE_SIZE * self.channel_count)

    def f(self, t, y):
        return self.drift_layer(y).tanh() * (1 + t)

    def g(self, t, y):
        if self.noise_type == "diagonal":
            return 0.6 + 0.5 * torch.sin(self.scale * y + t)
        features = t + torch.ones_like(y) if self.noise_type == "additive" else y
        return self.diffusion_layer(features).sigmoid().unflatten(-1, (STATE_SIZE, -1))

    def h(self, t, y):
        return -y

    def make_equation(self):
        return pnode.SDE(self.f, self.g, self.noise_type, self.sde_type)


class ControlledField(nn.Module):
    """The vector field of a CDE."""

    def __init__(self, channel_count=2):
        super().__init__()
        self.layer = nn.Linear(STATE_SIZE, STATE_SIZE * channel_count)

    def forward(self, t, y):
        return torch.tanh(self.layer(y) + t).unflatten(-1, (STATE_SIZE, -1))


def make_initial_state():
    return torch.randn(BATCH_SIZE, STATE_SIZE, requires_grad=True)


def differentiate(outputs, inputs):
    """Return `outputs`, followed by the gradients of a fixed nonlinear loss of them."""
    outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    loss = sum((x + 0.3).sin().sum() for x in outputs)
    return [*outputs, *torch.autograd.grad(loss, inputs)]


def differentiate_twice(outputs, inputs):
    """Return the gradients of a penalty on the gradients of a loss."""
    grads = torch.autograd.grad(outputs.sin().sum(), inputs, create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)


def assert_close(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
