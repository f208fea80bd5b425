"""Benchmark cases that are held out from performance tuning: five applications of neural ODEs.

Each is written as research code for torchdiffeq would be, with synthetic data. Do not profile or
optimize pnode on them. Once that has happened, replace them.
"""

import math

import torch
from torch import nn
from torch.nn import functional
from workloads import make_application_case


class ModalField(nn.Module):
    """The slopes of the coefficients of a proper orthogonal decomposition."""

    def __init__(self, mode_count, hidden_size=256):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(mode_count, hidden_size),
            nn.ELU(),
            nn.Linear(hidden_size, hidden_size),
            nn.Tanh(),
            nn.Linear(hidden_size, mode_count),
        )

    def forward(self, t, coefficients):
        return self.net(coefficients)


class ReducedOrderModel(nn.Module):
    """Fits windows of the modal coefficients of a periodic wake, at the default tolerances."""

    def __init__(self, mode_count=8, window_count=32, window_length=40):
        super().__init__()
        self.func = ModalField(mode_count)
        times = 0.1 * torch.arange(window_length)
        modes = torch.arange(mode_count)
        harmonics = modes // 2 + 1
        phases = times[:, None, None] + 2 * math.pi * torch.rand(window_count, 1)
        windows = torch.sin(harmonics * phases + math.pi / 2 * (modes % 2)) / harmonics
        self.register_buffer("times", times)
        self.register_buffer("windows", windows)

    def forward(self, odeint):
        coefficients = odeint(self.func, self.windows[0], self.times)
        return torch.mean(torch.abs(coefficients - self.windows)), coefficients


class ReactionNetwork(nn.Module):
    """Mass-action kinetics with learned stoichiometry and Arrhenius parameters.

    The last component of the state is the temperature in kelvins, which is constant.
    """

    GAS_CONSTANT = 8.314e-3  # In kJ / (mol K).

    def __init__(self, species_count, reaction_count=6):
        super().__init__()
        self.stoichiometry = nn.Parameter(0.5 * torch.randn(species_count, reaction_count))
        self.log_prefactors = nn.Parameter(5 + 0.3 * torch.randn(reaction_count))
        self.activation_energies = nn.Parameter(20 + torch.randn(reaction_count))

    def forward(self, t, y):
        concentrations, temperature = y[:-1], y[-1]
        orders = torch.clamp(-self.stoichiometry, 0, 2.5)
        log_concentrations = torch.log(torch.clamp(concentrations, 1e-6, 10))
        barriers = self.activation_energies / (self.GAS_CONSTANT * temperature)
        rates = torch.exp(log_concentrations @ orders + self.log_prefactors - barriers)
        return torch.cat([self.stoichiometry @ rates, y.new_zeros(1)])


class KineticsModel(nn.Module):
    """Infers reaction pathways from concentration histories, with one solve per experiment."""

    def __init__(self, species_count=6, experiment_count=6, sample_count=50):
        super().__init__()
        self.func = ReactionNetwork(species_count)
        times = torch.linspace(0, 10, sample_count)
        initial, final = 0.5 + torch.rand(2, experiment_count, 1, species_count)
        self.register_buffer("times", times)
        self.register_buffer("histories", final + (initial - final) * (-0.3 * times[:, None]).exp())
        self.register_buffer("temperatures", 323 + 20 * torch.rand(experiment_count, 1))

    def forward(self, odeint):
        predictions = []
        for history, temperature in zip(self.histories, self.temperatures, strict=True):
            y0 = torch.cat([history[0], temperature])
            ys = odeint(self.func, y0, self.times, method="dopri5", rtol=1e-4, atol=1e-6)
            predictions.append(ys[:, :-1])
        predictions = torch.stack(predictions)
        scales = self.histories.std(dim=(0, 1))
        return functional.l1_loss(predictions / scales, self.histories / scales), predictions


class QuadrotorField(nn.Module):
    """Rigid-body dynamics with a learned residual acceleration, at constant rotor commands."""

    def __init__(self, hidden_size=64):
        super().__init__()
        self.residual_net = nn.Sequential(
            nn.Linear(14, hidden_size), nn.Tanh(), nn.Linear(hidden_size, 6)
        )
        self.mass = 0.75
        self.register_buffer("inertia", torch.tensor([2.5e-3, 2.1e-3, 4.3e-3]))
        self.register_buffer("gravity", torch.tensor([0.0, 0.0, -9.81]))
        self.commands = None

    def forward(self, t, state):
        _, velocity, attitude, body_rates = torch.split(state, [3, 3, 4, 3], dim=1)
        attitude = attitude / attitude.norm(dim=1, keepdim=True)
        w, x, y, z = attitude.unbind(1)
        thrust_axis = torch.stack(
            [2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x**2 + y**2)], dim=1
        )
        thrust, torque = self.commands[:, :1], self.commands[:, 1:]
        residual = self.residual_net(torch.cat([state[:, 3:], self.commands], dim=1))
        acceleration = self.gravity + thrust / self.mass * thrust_axis + residual[:, :3]
        gyroscopic_torque = torch.cross(body_rates, self.inertia * body_rates, dim=1)
        angular_acceleration = (torque - gyroscopic_torque) / self.inertia + residual[:, 3:]
        scalar_slope = -(attitude[:, 1:] * body_rates).sum(1, keepdim=True)
        vector_slope = w[:, None] * body_rates + torch.cross(attitude[:, 1:], body_rates, dim=1)
        slopes = [velocity, acceleration, 0.5 * scalar_slope, 0.5 * vector_slope]
        return torch.cat([*slopes, angular_acceleration], dim=1)


class QuadrotorModel(nn.Module):
    """Identifies unmodeled aerodynamics from segments of flight logs sampled at 50 Hz."""

    def __init__(self, segment_count=256, sample_count=21):
        super().__init__()
        self.func = QuadrotorField()
        states = 0.3 * torch.randn(segment_count, 13)
        states = states + 0.02 * torch.randn(sample_count, segment_count, 13).cumsum(0)
        states[..., 6] = 1
        states[..., 6:10] = functional.normalize(states[..., 6:10], dim=-1)
        thrusts = 7.4 + 0.5 * torch.randn(segment_count, 1)
        torques = 2e-3 * torch.randn(segment_count, 3)
        self.register_buffer("states", states)
        self.register_buffer("commands", torch.cat([thrusts, torques], dim=1))
        self.register_buffer("times", 0.02 * torch.arange(sample_count))

    def forward(self, odeint):
        self.func.commands = self.commands
        states = odeint(self.func, self.states[0], self.times, method="rk4")
        return functional.mse_loss(states[1:], self.states[1:]), states


class IntensityField(nn.Module):
    """The flow of a hidden state between events, and the total intensity that it determines."""

    def __init__(self, hidden_size, event_type_count):
        super().__init__()
        self.flow_net = nn.Sequential(
            nn.Linear(hidden_size, 64),
            nn.Softplus(),
            nn.Linear(64, 64),
            nn.Softplus(),
            nn.Linear(64, hidden_size),
        )
        self.intensity_net = nn.Sequential(nn.Linear(hidden_size, event_type_count), nn.Softplus())
        self.nfe = 0

    def forward(self, t, state):
        self.nfe += 1
        hidden, _, interval = state
        hidden_slope = (torch.tanh(self.flow_net(hidden)) - hidden) * interval.unsqueeze(-1)
        total_intensity = self.intensity_net(hidden).sum(-1)
        return hidden_slope, total_intensity * interval, torch.zeros_like(interval)


class PointProcessModel(nn.Module):
    """Maximizes the likelihood of marked event sequences, with each interval rescaled to [0, 1]."""

    def __init__(self, sequence_count=32, event_count=8, event_type_count=10, hidden_size=32):
        super().__init__()
        self.initial_hidden = nn.Parameter(torch.randn(hidden_size) / math.sqrt(hidden_size))
        self.func = IntensityField(hidden_size, event_type_count)
        self.embedding = nn.Embedding(event_type_count, 16)
        self.jump_cell = nn.GRUCell(16, hidden_size)
        shape = (sequence_count, event_count)
        lengths = torch.randint(event_count // 2, event_count + 1, (sequence_count, 1))
        self.register_buffer("mask", torch.arange(event_count) < lengths)
        self.register_buffer("intervals", torch.empty(shape).exponential_(2.0) * self.mask)
        self.register_buffer("event_types", torch.randint(event_type_count, shape))

    def forward(self, odeint):
        self.func.nfe = 0
        sequence_count, event_count = self.event_types.shape
        hidden = self.initial_hidden.expand(sequence_count, -1)
        compensator = hidden.new_zeros(sequence_count)
        times = torch.tensor([0.0, 1.0]).to(hidden)
        intensities = []
        for index in range(event_count):
            state = (hidden, compensator, self.intervals[:, index])
            solution = odeint(self.func, state, times, method="dopri5", rtol=1e-4, atol=1e-4)
            hidden, compensator, _ = (component[-1] for component in solution)
            intensities.append(self.func.intensity_net(hidden))
            hidden = self.jump_cell(self.embedding(self.event_types[:, index]), hidden)
        intensities = torch.stack(intensities, dim=1)
        log_intensities = intensities.gather(2, self.event_types.unsqueeze(-1)).squeeze(-1).log()
        log_likelihood = log_intensities[self.mask].sum() - compensator.sum()
        return -log_likelihood / self.mask.sum(), intensities


class ResidualBlock(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1)
        self.shortcut = nn.Conv2d(in_channels, out_channels, 1)
        self.activation = nn.LeakyReLU(0.3)

    def forward(self, x):
        return self.activation(self.conv2(self.activation(self.conv1(x)))) + self.shortcut(x)


class TransportField(nn.Module):
    """Advects each weather variable with its own velocity, whose acceleration is a network."""

    def __init__(self, variable_count, grid_shape, channels=32):
        super().__init__()
        self.variable_count = variable_count
        self.acceleration_net = nn.Sequential(
            ResidualBlock(5 * variable_count + 4, channels),
            ResidualBlock(channels, 2 * variable_count),
        )
        self.register_buffer("static_maps", torch.rand(1, 2, *grid_shape))

    def forward(self, t, state):
        batch_size, _, height, width = state.shape
        values, velocity_x, velocity_y = state.split(self.variable_count, dim=1)
        gradient_y, gradient_x = torch.gradient(values, dim=(2, 3))
        day_angle = (2 * math.pi * t).view(1, 1, 1, 1).expand(batch_size, 1, height, width)
        context = [day_angle.sin(), day_angle.cos(), self.static_maps.repeat(batch_size, 1, 1, 1)]
        features = torch.cat([state, gradient_x, gradient_y, *context], dim=1)
        divergence = torch.gradient(velocity_x, dim=3)[0] + torch.gradient(velocity_y, dim=2)[0]
        advection = velocity_x * gradient_x + velocity_y * gradient_y + values * divergence
        return torch.cat([-advection, self.acceleration_net(features)], dim=1)


class WeatherModel(nn.Module):
    """Forecasts a Gaussian distribution of 5 variables on a regional grid, every 6 hours."""

    def __init__(self, batch_size=2, variable_count=5, grid_shape=(16, 32), frame_count=5):
        super().__init__()
        self.func = TransportField(variable_count, grid_shape)
        self.emission_net = ResidualBlock(variable_count, 2 * variable_count)
        shape = (batch_size, variable_count, *grid_shape)
        self.register_buffer("frames", torch.rand(frame_count, *shape))
        self.register_buffer("velocities", 0.3 * torch.randn(2, *shape))
        self.register_buffer("days", 0.25 * torch.arange(frame_count))

    def forward(self, odeint):
        y0 = torch.cat([self.frames[0], *self.velocities], dim=1)
        states = odeint(self.func, y0, self.days, method="euler", options={"step_size": 0.0625})
        values = states[1:, :, : self.func.variable_count].flatten(0, 1)
        bias, raw_std = self.emission_net(values).chunk(2, dim=1)
        forecast = torch.distributions.Normal(values + bias, functional.softplus(raw_std) + 1e-3)
        return -forecast.log_prob(self.frames[1:].flatten(0, 1)).mean(), forecast.mean


CASES = [
    make_application_case("Reduced-order model of a flow, dopri5", ReducedOrderModel),
    make_application_case("Chemical reaction network, dopri5", KineticsModel),
    make_application_case("Quadrotor identification, rk4", QuadrotorModel),
    make_application_case("Temporal point process, dopri5", PointProcessModel),
    make_application_case("Weather forecasting, euler", WeatherModel),
]
