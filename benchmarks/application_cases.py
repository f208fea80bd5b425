"""Benchmark cases for five applications of neural ODEs.

Each is written as research code for torchdiffeq would be, with synthetic data.
"""

import math

import torch
from torch import nn
from torch.nn import functional
from workloads import make_application_case


class TimeConv2d(nn.Module):
    """A convolution that receives t as an additional input channel."""

    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels + 1, channels, 3, padding=1)

    def forward(self, t, x):
        time_channel = torch.ones_like(x[:, :1]) * t
        return self.conv(torch.cat([time_channel, x], 1))


class ImageField(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norms = nn.ModuleList(nn.GroupNorm(channels // 2, channels) for _ in range(3))
        self.relu = nn.ReLU(inplace=True)
        self.conv1 = TimeConv2d(channels)
        self.conv2 = TimeConv2d(channels)
        self.nfe = 0

    def forward(self, t, x):
        self.nfe += 1
        out = self.conv1(t, self.relu(self.norms[0](x)))
        out = self.conv2(t, self.relu(self.norms[1](out)))
        return self.norms[2](out)


class ImageClassifier(nn.Module):
    """A digit classifier with one ODE block on downsampled feature maps."""

    def __init__(self, channels=32):
        super().__init__()
        self.downsample = nn.Sequential(
            nn.Conv2d(1, channels, 4, stride=2),
            nn.GroupNorm(channels // 2, channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 4, stride=2, padding=1),
        )
        self.odefunc = ImageField(channels)
        self.head = nn.Sequential(
            nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10)
        )
        self.register_buffer("images", torch.rand(32, 1, 28, 28))
        self.register_buffer("labels", torch.randint(10, (32,)))

    def forward(self, odeint):
        x = self.downsample(self.images)
        times = torch.tensor([0, 1]).type_as(x)
        logits = self.head(odeint(self.odefunc, x, times, rtol=1e-3, atol=1e-3)[1])
        return functional.cross_entropy(logits, self.labels), logits


class SeirField(nn.Module):
    """An SEIR model whose contact rate is a network of the time and of the compartments."""

    def __init__(self, day_count):
        super().__init__()
        self.day_count = day_count
        self.contact_net = nn.Sequential(
            nn.Linear(5, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
        )
        self.log_sigma = nn.Parameter(torch.tensor(math.log(1 / 5)))
        self.log_gamma = nn.Parameter(torch.tensor(math.log(1 / 7)))

    def forward(self, t, y):
        susceptible, exposed, infected = y[..., 0], y[..., 1], y[..., 2]
        time_feature = (t / self.day_count).expand(y.shape[0], 1)
        beta = torch.sigmoid(self.contact_net(torch.cat([y, time_feature], dim=-1))).squeeze(-1)
        infections = beta * susceptible * infected
        onsets = torch.exp(self.log_sigma) * exposed
        recoveries = torch.exp(self.log_gamma) * infected
        slopes = [-infections, infections - onsets, onsets - recoveries, recoveries]
        return torch.stack(slopes, dim=-1)


class EpidemicModel(nn.Module):
    """Fits the daily prevalence in 12 regions."""

    def __init__(self, day_count=90, region_count=12):
        super().__init__()
        self.func = SeirField(day_count)
        infected = 0.001 + 0.01 * torch.rand(region_count)
        y0 = torch.stack([1 - 3 * infected, 2 * infected, infected, 0 * infected], dim=-1)
        self.register_buffer("y0", y0)
        self.register_buffer("days", torch.arange(day_count).float())
        self.register_buffer("prevalence", 0.1 * torch.rand(day_count, region_count))

    def forward(self, odeint):
        ys = odeint(self.func, self.y0, self.days, method="dopri5", rtol=1e-5, atol=1e-7)
        return functional.mse_loss(ys[..., 2], self.prevalence), ys


class CartPole(nn.Module):
    """A cart with an inverted pendulum, in closed loop with a neural controller."""

    def __init__(self):
        super().__init__()
        self.controller = nn.Sequential(
            nn.Linear(5, 64), nn.Softplus(), nn.Linear(64, 64), nn.Softplus(), nn.Linear(64, 1)
        )
        self.cart_mass = 1.0
        self.pole_mass = 0.1
        self.length = 0.5
        self.gravity = 9.81
        self.max_force = 10.0

    def compute_force(self, state):
        x, velocity, angle, angular_velocity = state.split(1, dim=-1)
        features = torch.cat([x, velocity, angle.cos(), angle.sin(), angular_velocity], dim=-1)
        return self.max_force * torch.tanh(self.controller(features))

    def forward(self, t, state):
        force = self.compute_force(state)[:, 0]
        sin, cos = torch.sin(state[:, 2]), torch.cos(state[:, 2])
        total_mass = self.cart_mass + self.pole_mass
        push = (force + self.pole_mass * self.length * state[:, 3] ** 2 * sin) / total_mass
        inertia = self.length * (4 / 3 - self.pole_mass * cos**2 / total_mass)
        angular_acceleration = (self.gravity * sin - cos * push) / inertia
        slope = torch.zeros_like(state)
        slope[:, 0] = state[:, 1]
        slope[:, 1] = push - self.pole_mass * self.length * angular_acceleration * cos / total_mass
        slope[:, 2] = state[:, 3]
        slope[:, 3] = angular_acceleration
        return slope


class ControlModel(nn.Module):
    """Trains the controller on a quadratic cost, from 128 initial states."""

    def __init__(self):
        super().__init__()
        self.system = CartPole()
        self.register_buffer("initial_states", 0.3 * torch.randn(128, 4))
        self.register_buffer("times", torch.linspace(0, 1.5, 31))
        self.register_buffer("weights", torch.tensor([1.0, 0.1, 2.0, 0.1]))

    def forward(self, odeint):
        states = odeint(self.system, self.initial_states, self.times, method="rk4")
        effort = self.system.compute_force(states).pow(2).mean()
        return (self.weights * states.pow(2)).mean() + 1e-3 * effort, states


class CellField(nn.Module):
    """The velocity of cells in an embedding of gene expression, with a learned growth rate."""

    def __init__(self, size, hidden_size=64):
        super().__init__()
        self.trunk = nn.Sequential(
            nn.Linear(size + 1, hidden_size),
            nn.LeakyReLU(),
            nn.Linear(hidden_size, hidden_size),
            nn.LeakyReLU(),
        )
        self.velocity_head = nn.Linear(hidden_size, size)
        self.growth_head = nn.Linear(hidden_size, 1)

    def forward(self, t, states):
        z, _, _ = states
        hidden = self.trunk(torch.cat((t.repeat(z.size(0), 1), z), dim=1))
        velocity = self.velocity_head(hidden)
        return velocity, self.growth_head(hidden), velocity.pow(2).sum(dim=1, keepdim=True)


class CellTrajectoryModel(nn.Module):
    """Transports each snapshot of a cell population to the next, with a kinetic energy penalty."""

    def __init__(self, size=10, cell_count=200, snapshot_count=5):
        super().__init__()
        self.func = CellField(size)
        drift = 0.5 * torch.arange(snapshot_count).view(-1, 1, 1)
        self.register_buffer("snapshots", torch.randn(snapshot_count, cell_count, size) + drift)

    def forward(self, odeint):
        loss = 0
        predictions = []
        for day in range(len(self.snapshots) - 1):
            cells, targets = self.snapshots[day], self.snapshots[day + 1]
            zeros = torch.zeros(len(cells), 1).to(cells)
            times = torch.tensor([day, day + 1]).to(cells)
            z, log_mass, energy = odeint(
                self.func, (cells, zeros, zeros), times, method="dopri5", rtol=1e-5, atol=1e-5
            )
            mass = log_mass[-1].exp()
            attraction = (mass * torch.cdist(z[-1], targets)).mean()
            loss = loss + attraction + (mass.mean() - 1) ** 2 + 0.1 * energy[-1].mean()
            predictions.append(z[-1])
        return loss, predictions


class DeformationField(nn.Module):
    """The velocity of mesh vertices, from their positions and from image features there."""

    def __init__(self, feature_count, hidden_size=128):
        super().__init__()
        self.point_layer = nn.Linear(3, hidden_size)
        self.feature_layer = nn.Linear(feature_count, hidden_size)
        self.hidden_layer = nn.Linear(2 * hidden_size, hidden_size)
        self.output_layer = nn.Linear(hidden_size, 3)
        self.features = None

    def set_features(self, features):
        self.features = features

    def forward(self, t, vertices):
        grid = vertices[:, :, None, None]
        samples = functional.grid_sample(
            self.features, grid, padding_mode="border", align_corners=True
        )
        local = functional.leaky_relu(self.feature_layer(samples.flatten(2).transpose(1, 2)), 0.2)
        point = functional.leaky_relu(self.point_layer(vertices), 0.2)
        hidden = functional.leaky_relu(self.hidden_layer(torch.cat([point, local], 2)), 0.2)
        return self.output_layer(hidden)


class SurfaceModel(nn.Module):
    """Deforms a sphere to an organ's surface, conditioned on a 3-D scan."""

    def __init__(self, feature_count=8, vertex_count=2562):
        super().__init__()
        self.encoder = nn.Conv3d(1, feature_count, 3, padding=1)
        self.field = DeformationField(feature_count)
        sphere = 0.6 * functional.normalize(torch.randn(1, vertex_count, 3), dim=-1)
        self.register_buffer("scan", torch.randn(1, 1, 24, 24, 24))
        self.register_buffer("template", sphere)
        self.register_buffer("surface", sphere * torch.tensor([1.2, 0.9, 0.7]))
        self.register_buffer("times", torch.tensor([0.0, 1.0]))

    def forward(self, odeint):
        self.field.set_features(self.encoder(self.scan))
        vertices = odeint(
            self.field, self.template, self.times, method="euler", options={"step_size": 0.1}
        )[-1]
        return functional.mse_loss(vertices, self.surface), vertices


CASES = [
    make_application_case("Image classifier, dopri5", ImageClassifier),
    make_application_case("Epidemic with a learned contact rate, dopri5", EpidemicModel),
    make_application_case("Cart-pole controller, rk4", ControlModel),
    make_application_case("Single-cell trajectories, dopri5", CellTrajectoryModel),
    make_application_case("Surface reconstruction from a scan, euler", SurfaceModel),
]
