"""A continuous normalizing flow, after FFJORD (Grathwohl et al., 2019)."""

from itertools import pairwise

import torch
from torch import nn

ACTIVATIONS = {"tanh": torch.tanh, "softplus": nn.functional.softplus}


class TimeGatedLinear(nn.Module):
    """A linear layer whose outputs are gated and shifted by learned functions of `t`."""

    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)
        self.time_projection = nn.Linear(1, 2 * out_features)

    def forward(self, t, z):
        gate, shift = self.time_projection(t.reshape(1)).chunk(2)
        return torch.addcmul(shift, gate.sigmoid(), self.linear(z))


class VelocityField(nn.Module):
    """An MLP of `TimeGatedLinear` layers that computes dz/dt."""

    def __init__(self, layer_sizes, activation):
        super().__init__()
        self.layers = nn.ModuleList(TimeGatedLinear(*sizes) for sizes in pairwise(layer_sizes))
        self.activation = ACTIVATIONS[activation]

    def forward(self, t, z):
        for layer in self.layers[:-1]:
            z = self.activation(layer(t, z))
        return self.layers[-1](t, z)


class FlowBlock(nn.Module):
    """The right-hand side for the state (points, log-determinant of the flow's Jacobian).

    The log-determinant's derivative is the divergence of the velocity. It is computed as the sum of
    `p^T J p` over the vectors `p` in `probes`, which the caller sets before each solve.
    """

    def __init__(self, velocity_field):
        super().__init__()
        self.velocity_field = velocity_field
        self.probes = None
        self.evaluation_count = 0

    def forward(self, t, state):
        self.evaluation_count += 1
        z = state[0]
        grad_enabled = torch.is_grad_enabled()
        with torch.enable_grad():  # The divergence needs autograd even when the solve does not.
            if not (grad_enabled and z.requires_grad):
                z = z.detach().requires_grad_()
            velocity = self.velocity_field(t, z)
            divergence = 0
            for probe in self.probes:
                (vjp,) = torch.autograd.grad(
                    velocity, z, probe, retain_graph=True, create_graph=grad_enabled
                )
                divergence = divergence + (vjp * probe).sum(1)
        if grad_enabled:
            return velocity, divergence
        return velocity.detach(), divergence.detach()


class Flow(nn.Module):
    """A sequence of blocks, each integrated over [0, 1], that maps data to a standard normal."""

    def __init__(self, layer_sizes, activation, block_count, odeint):
        super().__init__()
        self.blocks = nn.ModuleList(
            FlowBlock(VelocityField(layer_sizes, activation)) for _ in range(block_count)
        )
        self.odeint = odeint

    def forward(self, x, noise=None):
        """Return the log-density of each row of `x`.

        With `noise`, which has the shape of `x`, the result is Hutchinson's estimate. Without it,
        the result is exact and costs one VJP per column. The noise is constant during a solve,
        because resampling it would make the right-hand side discontinuous and the steps tiny.
        """
        if noise is None:
            # The unit vectors, each repeated for every row.
            probes = torch.eye(x.shape[1]).to(x)[:, None].expand(-1, *x.shape)
        else:
            probes = noise[None]
        state = (x, x.new_zeros(len(x)))
        for block in self.blocks:
            block.probes = probes
            trajectories = self.odeint(block, state, x.new_tensor([0, 1]))
            state = tuple(trajectory[-1] for trajectory in trajectories)
        z, log_determinant = state
        return torch.distributions.Normal(0, 1).log_prob(z).sum(1) + log_determinant

    @torch.no_grad()
    def map_to_data(self, z):
        """Map standard normal samples `z` to the data space, by integrating backward in time."""
        for block in reversed(self.blocks):
            z = self.odeint(block.velocity_field, z, z.new_tensor([1, 0]))[-1]
        return z

    def count_evaluations(self):
        """Return the total number of right-hand side evaluations since construction."""
        return sum(block.evaluation_count for block in self.blocks)
