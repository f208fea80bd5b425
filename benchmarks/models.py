"""The right-hand sides f(t, y) that the benchmarks integrate."""

from itertools import pairwise

import torch
from torch import nn


class AutonomousSequential(nn.Module):
    """A sequence of layers that is applied to `y` and ignores `t`."""

    def __init__(self, *layers):
        super().__init__()
        self.net = nn.Sequential(*layers)

    def forward(self, t, y):
        return self.net(y)


def make_mlp(*widths, activation=nn.Tanh):
    """Return an autonomous MLP with these layer widths, and no activation after the last layer."""
    layers = []
    for in_features, out_features in pairwise(widths):
        layers += [nn.Linear(in_features, out_features), activation()]
    return AutonomousSequential(*layers[:-1])


def make_conv_block(channels):
    """Return two repetitions of group normalization, ReLU and a 3 by 3 convolution."""

    def make_layers():
        return nn.GroupNorm(8, channels), nn.ReLU(), nn.Conv2d(channels, channels, 3, padding=1)

    return AutonomousSequential(*make_layers(), *make_layers())


class TimeDependentMlp(nn.Module):
    """An MLP that takes `t` as an additional input feature."""

    def __init__(self, state_size, *widths, activation):
        super().__init__()
        self.net = make_mlp(state_size + 1, *widths, activation=activation).net

    def forward(self, t, y):
        return self.net(torch.cat([y, t.reshape(-1, 1).expand(len(y), 1)], 1))


class NormalizingFlow(nn.Module):
    """A continuous normalizing flow, with Hutchinson's estimate of the divergence.

    The state is (points, log-density).
    """

    def __init__(self, batch_size, *widths, activation=nn.Softplus):
        super().__init__()
        self.velocity = TimeDependentMlp(*widths, activation=activation)
        self.register_buffer("noise", torch.randn(batch_size, widths[0]).sign())

    def forward(self, t, state):
        with torch.enable_grad():
            x = state[0].requires_grad_()
            velocity = self.velocity(t, x)
            (vjp,) = torch.autograd.grad(velocity, x, self.noise, create_graph=True)
        return velocity, -(vjp * self.noise).sum(1)


class LatentDynamics(nn.Module):
    """A second-order system with a learned acceleration. The state is (positions, velocities)."""

    def __init__(self, state_size, hidden_size):
        super().__init__()
        widths = (2 * state_size, hidden_size, hidden_size, state_size)
        self.net = make_mlp(*widths, activation=nn.ELU).net

    def forward(self, t, state):
        return state[1], self.net(torch.cat(state, 1)) - state[0]


class Stencil(nn.Module):
    """Diffusion and logistic growth on a periodic 2-D grid."""

    def __init__(self):
        super().__init__()
        self.diffusivity = nn.Parameter(torch.tensor(0.2))
        self.growth_rate = nn.Parameter(torch.tensor(0.1))

    def forward(self, t, u):
        neighbor_sum = u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1)
        return self.diffusivity * (neighbor_sum - 4 * u) + self.growth_rate * u * (1 - u)


class Attention(nn.Module):
    """The residual of a transformer encoder layer."""

    def __init__(self, feature_count):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(
            feature_count,
            nhead=4,
            dim_feedforward=4 * feature_count,
            dropout=0.0,
            activation="gelu",
            batch_first=True,
        )

    def forward(self, t, x):
        return self.layer(x) - x


class Lorenz96(nn.Module):
    """The Lorenz 96 system of 40 variables, with a learned forcing."""

    def __init__(self):
        super().__init__()
        self.forcing = nn.Parameter(torch.full((40,), 8.0))

    def forward(self, t, x):
        return (x.roll(-1, 1) - x.roll(2, 1)) * x.roll(1, 1) - x + self.forcing
