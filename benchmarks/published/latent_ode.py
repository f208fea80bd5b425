"""After "Latent ODEs for Irregularly-Sampled Time Series" (Rubanova, Chen and Duvenaud, 2019).

The encoder is an ODE-RNN. It runs backward in time, and makes one short Euler solve between each
two observations. The decoder makes one dopri5 solve.
"""

import torch
from torch import nn

BATCH_SIZE = 50
TIME_COUNT = 30
OBSERVED_SIZE = 4
ENCODER_SIZE = 20
LATENT_SIZE = 10
HIDDEN_SIZE = 100
POSTERIOR_SAMPLE_COUNT = 3
ENCODER_STEP_COUNT = 100  # Approximately, over the whole interval.


def make_network(input_size, output_size, hidden_layer_count=1):
    layers = [nn.Linear(input_size, HIDDEN_SIZE), nn.Tanh()]
    for _ in range(hidden_layer_count - 1):
        layers += [nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(HIDDEN_SIZE, output_size))


class OdeFunc(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.gradient_net = make_network(size, size, hidden_layer_count=2)

    def compute_gradient(self, t, y):
        return self.gradient_net(y)

    def forward(self, t, y, backwards=False):  # noqa: FBT002
        gradient = self.compute_gradient(t, y)
        if backwards:
            gradient = -gradient
        return gradient


class DiffeqSolver(nn.Module):
    """Maps states of shape (samples, batch, size) to (samples, batch, times, size)."""

    def __init__(self, size, method):
        super().__init__()
        self.ode_func = OdeFunc(size)
        self.method = method

    def forward(self, odeint, first_point, times):
        ys = odeint(self.ode_func, first_point, times, rtol=1e-3, atol=1e-4, method=self.method)
        return ys.permute(1, 2, 0, 3)


class GruUpdate(nn.Module):
    """Updates the hidden state of the series that have an observation at this time."""

    def __init__(self):
        super().__init__()
        input_size = ENCODER_SIZE + 2 * OBSERVED_SIZE
        self.update_gate = nn.Sequential(make_network(input_size, ENCODER_SIZE), nn.Sigmoid())
        self.reset_gate = nn.Sequential(make_network(input_size, ENCODER_SIZE), nn.Sigmoid())
        self.candidate_net = make_network(input_size, ENCODER_SIZE)

    def forward(self, hidden, values, mask):
        inputs = torch.cat([hidden, values, mask], -1)
        update = self.update_gate(inputs)
        reset = self.reset_gate(inputs)
        candidate = self.candidate_net(torch.cat([reset * hidden, values, mask], -1))
        is_observed = mask.sum(-1, keepdim=True) > 0
        return torch.where(is_observed, (1 - update) * candidate + update * hidden, hidden)


class OdeRnnEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.solver = DiffeqSolver(ENCODER_SIZE, "euler")
        self.gru_update = GruUpdate()
        self.posterior_net = make_network(ENCODER_SIZE, 2 * LATENT_SIZE)

    def forward(self, odeint, values, mask, times):
        hidden = values.new_zeros(1, BATCH_SIZE, ENCODER_SIZE)
        min_step = (times[-1] - times[0]) / ENCODER_STEP_COUNT
        previous_time = times[-1] + 0.01
        for index in reversed(range(len(times))):
            point_count = max(2, int((previous_time - times[index]) / min_step))
            grid = torch.linspace(previous_time, times[index], point_count, dtype=times.dtype)
            hidden = self.solver(odeint, hidden, grid)[:, :, -1]
            hidden = self.gru_update(hidden, values[None, :, index], mask[None, :, index])
            previous_time = times[index]
        mean, std = self.posterior_net(hidden).chunk(2, -1)
        return mean, nn.functional.softplus(std)


class LatentOde(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = OdeRnnEncoder()
        self.solver = DiffeqSolver(LATENT_SIZE, "dopri5")
        self.decoder = nn.Linear(LATENT_SIZE, OBSERVED_SIZE)
        data_shape = (BATCH_SIZE, TIME_COUNT, OBSERVED_SIZE)
        self.register_buffer("times", (0.2 + torch.rand(TIME_COUNT)).cumsum(0) * 5 / TIME_COUNT)
        self.register_buffer("mask", (torch.rand(data_shape) < 0.5).float())
        self.register_buffer("values", torch.randn(data_shape) * self.mask)
        self.register_buffer("noise", torch.randn(POSTERIOR_SAMPLE_COUNT, BATCH_SIZE, LATENT_SIZE))

    def forward(self, odeint):
        mean, std = self.encoder(odeint, self.values, self.mask, self.times)
        prediction = self.decoder(self.solver(odeint, mean + std * self.noise, self.times))
        squared_error = (self.mask * (prediction - self.values) ** 2).sum((2, 3)).mean()
        divergence = (0.5 * (mean**2 + std**2 - 1) - std.log()).sum(-1).mean()
        return squared_error + divergence, prediction
