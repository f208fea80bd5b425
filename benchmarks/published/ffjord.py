"""A flow after "FFJORD: Free-form Continuous Dynamics for Scalable Reversible Generative Models".

The paper is by Grathwohl, Chen, Bettencourt, Sutskever and Duvenaud (2019).
"""

import warnings
from itertools import pairwise

import torch
from torch import nn

warnings.filterwarnings("ignore", "To copy construct from a tensor")  # From torch.tensor(t).


class ConcatSquashLinear(nn.Module):
    """A linear layer with a gate and a bias that depend on t."""

    def __init__(self, input_size, output_size):
        super().__init__()
        self.linear = nn.Linear(input_size, output_size)
        self.time_gate = nn.Linear(1, output_size)
        self.time_bias = nn.Linear(1, output_size, bias=False)

    def forward(self, t, x):
        t = t.view(1, 1)
        return self.linear(x) * torch.sigmoid(self.time_gate(t)) + self.time_bias(t)


class VelocityNet(nn.Module):
    def __init__(self, *widths):
        super().__init__()
        self.layers = nn.ModuleList(ConcatSquashLinear(*sizes) for sizes in pairwise(widths))
        self.activations = nn.ModuleList(nn.Tanh() for _ in widths[2:])

    def forward(self, t, x):
        for index, layer in enumerate(self.layers):
            x = layer(t, x)
            if index < len(self.activations):
                x = self.activations[index](x)
        return x


class FlowField(nn.Module):
    """The velocity and Hutchinson's estimate of its divergence. The first call draws the noise."""

    def __init__(self, velocity_net):
        super().__init__()
        self.velocity_net = velocity_net
        self.noise = None
        self.register_buffer("evaluation_count", torch.tensor(0.0))

    def reset_state(self):
        self.noise = None
        self.evaluation_count.fill_(0)

    def forward(self, t, states):
        assert len(states) == 2
        x = states[0]
        self.evaluation_count += 1
        t = torch.tensor(t).type_as(x)
        if self.noise is None:
            self.noise = 2 * torch.randint(2, x.shape).to(x) - 1
        with torch.set_grad_enabled(True):
            x.requires_grad_()
            t.requires_grad_()
            velocity = self.velocity_net(t, x)
            vjp = torch.autograd.grad(velocity, x, self.noise, create_graph=True)[0]
            divergence = (vjp * self.noise).view(x.shape[0], -1).sum(dim=1, keepdim=True)
        return velocity, -divergence


class Ffjord(nn.Module):
    def __init__(self):
        super().__init__()
        self.odefunc = FlowField(VelocityNet(2, 64, 64, 64, 2))
        self.register_buffer("x", 2 * torch.randn(100, 2))

    def forward(self, odeint):
        torch.default_generator.manual_seed(0)  # Every solver receives the same noise.
        self.odefunc.reset_state()
        initial_state = (self.x.clone(), self.x.new_zeros(len(self.x), 1))
        times = torch.tensor([0.0, 1.0]).to(self.x)
        zs, log_density_changes = odeint(
            self.odefunc, initial_state, times, rtol=1e-5, atol=1e-5, method="dopri5"
        )
        log_density = -0.5 * zs[-1].square().sum(1, keepdim=True) - log_density_changes[-1]
        return -log_density.mean(), (zs[-1], log_density)
