"""Benchmark cases for five applications that fit neural ODEs to observations over time.

Each is written as research code for torchdiffeq would be, with synthetic data.
"""

import math

import torch
from torch import nn
from torch.nn import functional
from workloads import make_application_case


class CompartmentField(nn.Module):
    """A two-compartment model of an oral drug, whose clearance has a learned correction."""

    def __init__(self, embedding_size):
        super().__init__()
        self.log_rates = nn.Parameter(torch.tensor([1.0, 0.15, 0.3, 0.2]).log())
        self.clearance_net = nn.Sequential(
            nn.Linear(1 + embedding_size, 32), nn.SELU(), nn.Linear(32, 32), nn.SELU()
        )
        self.output_layer = nn.Linear(32, 1)

    def forward(self, t, y):
        depot, central, peripheral, embedding = y[:, 0:1], y[:, 1:2], y[:, 2:3], y[:, 3:]
        ka, ke, k12, k21 = self.log_rates.exp()
        correction = self.output_layer(self.clearance_net(torch.cat([central, embedding], dim=1)))
        absorption = ka * depot
        elimination = ke * torch.exp(correction) * central
        exchange = k12 * central - k21 * peripheral
        slopes = [-absorption, absorption - elimination - exchange, exchange]
        return torch.cat([*slopes, torch.zeros_like(embedding)], dim=1)


class PharmacokineticModel(nn.Module):
    """Fits the plasma concentrations of 48 patients, with one solve per dosing interval."""

    def __init__(self, patient_count=48, dose_count=2, embedding_size=4):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, embedding_size))
        self.func = CompartmentField(embedding_size)
        self.log_volume = nn.Parameter(torch.zeros(()))
        sample_hours = torch.tensor([0.0, 0.5, 1.0, 2.0, 4.0, 8.0, 12.0])
        self.register_buffer("sample_hours", sample_hours)
        self.register_buffer("covariates", torch.randn(patient_count, 6))
        self.register_buffer("doses", 0.5 * torch.randint(1, 4, (dose_count, patient_count)))
        self.register_buffer("concentrations", torch.rand(6 * dose_count, patient_count))

    def forward(self, odeint):
        embedding = self.encoder(self.covariates)
        state = torch.cat([embedding.new_zeros(len(embedding), 3), embedding], dim=1)
        amounts = []
        for index, dose in enumerate(self.doses):
            state = state.clone()
            state[:, 0] += dose
            hours = 12 * index + self.sample_hours
            states = odeint(self.func, state, hours, rtol=1e-3, atol=1e-4)
            amounts.append(states[1:, :, 1])
            state = states[-1]
        predictions = torch.cat(amounts) / self.log_volume.exp()
        return functional.mse_loss(predictions, self.concentrations).sqrt(), predictions


class ReactionDiffusionField(nn.Module):
    """Diffusion with learned coefficients on a periodic grid, plus a convolutional reaction."""

    def __init__(self, grid_size, channels=16):
        super().__init__()
        self.dx = 2 / grid_size
        self.diffusion_logits = nn.Parameter(torch.tensor([-2.0, 0.0]))
        stencil = torch.tensor([[0.0, 1.0, 0.0], [1.0, -4.0, 1.0], [0.0, 1.0, 0.0]])
        self.register_buffer("stencil", stencil.view(1, 1, 3, 3))
        self.reaction_net = nn.Sequential(
            nn.Conv2d(2, channels, 3, padding=1, padding_mode="circular"),
            nn.ReLU(),
            nn.Conv2d(channels, channels, 3, padding=1, padding_mode="circular"),
            nn.ReLU(),
            nn.Conv2d(channels, 2, 3, padding=1, padding_mode="circular"),
        )

    def compute_laplacian(self, field):
        padded = functional.pad(field, (1, 1, 1, 1), mode="circular")
        return functional.conv2d(padded, self.stencil) / self.dx**2

    def forward(self, t, state):
        u, v = state.chunk(2, dim=1)
        coefficients = 1e-2 * torch.sigmoid(self.diffusion_logits)
        du = coefficients[0] * self.compute_laplacian(u)
        dv = coefficients[1] * self.compute_laplacian(v)
        return torch.cat([du, dv], dim=1) + self.reaction_net(state)


class PdeForecaster(nn.Module):
    """Forecasts two chemical species on a 32 x 32 grid, with a penalty on the learned reaction."""

    def __init__(self, batch_size=2, grid_size=32, frame_count=6):
        super().__init__()
        self.func = ReactionDiffusionField(grid_size)
        self.register_buffer("frames", torch.rand(frame_count, batch_size, 2, grid_size, grid_size))
        self.register_buffer("times", 0.1 * torch.arange(frame_count))

    def forward(self, odeint):
        forecast = odeint(self.func, self.frames[0], self.times, method="rk4")
        penalty = self.func.reaction_net(self.frames[0]).pow(2).mean()
        return functional.mse_loss(forecast, self.frames) + 0.1 * penalty, forecast


class HazardField(nn.Module):
    """The slope of the cumulative hazard, with each subject's follow-up rescaled to [0, 1]."""

    def __init__(self, feature_count, hidden_size=128):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(feature_count + 2, hidden_size),
            nn.ReLU(),
            nn.Linear(hidden_size, hidden_size),
            nn.ReLU(),
            nn.Linear(hidden_size, 1),
            nn.Softplus(),
        )
        self.features = None
        self.durations = None

    def set_batch(self, features, durations):
        self.features = features
        self.durations = durations

    def compute_hazard(self, times, cumulative_hazard):
        inputs = [cumulative_hazard.view(-1, 1), times.view(-1, 1), self.features]
        return self.net(torch.cat(inputs, dim=1)).squeeze(1)

    def forward(self, t, cumulative_hazard):
        return self.durations * self.compute_hazard(t * self.durations, cumulative_hazard)


class SurvivalModel(nn.Module):
    """Maximizes the likelihood of right-censored survival times."""

    def __init__(self, subject_count=512, feature_count=26):
        super().__init__()
        self.func = HazardField(feature_count)
        self.register_buffer("features", torch.randn(subject_count, feature_count))
        self.register_buffer("durations", torch.empty(subject_count).exponential_(0.7))
        self.register_buffer("is_observed", torch.rand(subject_count) < 0.7)

    def forward(self, odeint):
        self.func.set_batch(self.features, self.durations)
        y0 = torch.zeros_like(self.durations)
        times = torch.tensor([0.0, 1.0]).to(y0)
        cumulative_hazard = odeint(self.func, y0, times, rtol=1e-4, atol=1e-8)[-1]
        hazard = self.func.compute_hazard(self.durations, cumulative_hazard)
        loss = cumulative_hazard - self.is_observed * torch.log(hazard + 1e-8)
        return loss.mean(), cumulative_hazard


class BatteryField(nn.Module):
    """An equivalent circuit with a learned resistance, driven by a sampled current."""

    def __init__(self, hours, currents):
        super().__init__()
        self.resistance_net = nn.Sequential(nn.Linear(3, 50), nn.Tanh(), nn.Linear(50, 1))
        self.capacity = nn.Parameter(torch.tensor(2.5))
        self.log_capacitance = nn.Parameter(torch.tensor(math.log(2.0)))
        self.cooling_rate = nn.Parameter(torch.tensor(3.0))
        self.heat_capacity = 0.02
        self.register_buffer("hours", hours)
        self.register_buffer("currents", currents)

    def interpolate_current(self, t):
        index = torch.searchsorted(self.hours, t.reshape(1)).clamp(1, len(self.hours) - 1).item()
        weight = (t - self.hours[index - 1]) / (self.hours[index] - self.hours[index - 1])
        return (1 - weight) * self.currents[index - 1] + weight * self.currents[index]

    def forward(self, t, state):
        charge, polarization, temperature = state.unbind(-1)
        current = self.interpolate_current(t)
        features = torch.stack([charge, current / self.capacity, temperature / 10], dim=-1)
        resistance = 0.1 * functional.softplus(self.resistance_net(features)).squeeze(-1)
        slopes = [
            -current / self.capacity,
            (current - polarization / resistance) / self.log_capacitance.exp(),
            current * polarization / self.heat_capacity - self.cooling_rate * temperature,
        ]
        return torch.stack(slopes, dim=-1)


class BatteryModel(nn.Module):
    """Fits the terminal voltage and the temperature rise in 8 discharge experiments."""

    def __init__(self, experiment_count=8, sample_count=121):
        super().__init__()
        hours = torch.linspace(0, 1, sample_count)
        phases = 2 * math.pi * (3 * hours[:, None] + torch.rand(experiment_count))
        currents = (0.5 + torch.rand(experiment_count)) * (1 + 0.8 * torch.sin(phases))
        self.func = BatteryField(hours, currents)
        self.open_circuit_net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
        self.series_resistance = nn.Parameter(torch.tensor(0.03))
        self.register_buffer("y0", torch.tensor([1.0, 0.0, 0.0]).repeat(experiment_count, 1))
        self.register_buffer("voltages", 4.1 - 0.5 * hours[:, None] - 0.08 * currents)
        self.register_buffer("temperatures", 2 * hours[:, None].sqrt() * currents.mean(0))

    def forward(self, odeint):
        states = odeint(self.func, self.y0, self.func.hours, method="dopri5", rtol=1e-3, atol=1e-5)
        open_circuit_voltages = 3.7 + self.open_circuit_net(states[..., :1]).squeeze(-1)
        overpotentials = states[..., 1] + self.series_resistance * self.func.currents
        voltages = open_circuit_voltages - overpotentials
        thermal_loss = functional.mse_loss(states[..., 2], self.temperatures)
        return functional.mse_loss(voltages, self.voltages) + 0.1 * thermal_loss, voltages


class GruField(nn.Module):
    """A continuous-time GRU without input, which evolves the hidden state between visits."""

    def __init__(self, hidden_size):
        super().__init__()
        self.reset_layer = nn.Linear(hidden_size, hidden_size)
        self.update_layer = nn.Linear(hidden_size, hidden_size)
        self.candidate_layer = nn.Linear(hidden_size, hidden_size)

    def forward(self, t, hidden):
        reset = torch.sigmoid(self.reset_layer(hidden))
        update = torch.sigmoid(self.update_layer(hidden))
        candidate = torch.tanh(self.candidate_layer(reset * hidden))
        return (1 - update) * (candidate - hidden)


class HealthRecordModel(nn.Module):
    """Predicts sparse laboratory values at irregular times, and updates its state after each."""

    def __init__(self, patient_count=100, visit_count=24, variable_count=20, hidden_size=64):
        super().__init__()
        self.covariate_net = nn.Sequential(nn.Linear(8, hidden_size), nn.Tanh())
        self.func = GruField(hidden_size)
        self.cell = nn.GRUCell(2 * variable_count, hidden_size)
        self.readout = nn.Linear(hidden_size, 2 * variable_count)
        shape = (visit_count, patient_count, variable_count)
        intervals = 0.05 + 0.3 * torch.rand(visit_count)
        self.register_buffer("times", torch.cat([torch.zeros(1), intervals.cumsum(0)]))
        self.register_buffer("covariates", torch.randn(patient_count, 8))
        self.register_buffer("values", torch.randn(shape))
        self.register_buffer("masks", (torch.rand(shape) < 0.1).float())

    def forward(self, odeint):
        hidden = self.covariate_net(self.covariates)
        loss = 0
        means = []
        for index, (values, mask) in enumerate(zip(self.values, self.masks, strict=True)):
            interval = self.times[index : index + 2]
            hidden = odeint(
                self.func, hidden, interval, method="euler", options={"step_size": 0.05}
            )[-1]
            mean, log_variance = self.readout(hidden).chunk(2, dim=-1)
            error = (values - mean) / torch.exp(0.5 * log_variance)
            loss = loss + 0.5 * (mask * (error.pow(2) + log_variance)).sum()
            updated = self.cell(torch.cat([mask * error, mask], dim=-1), hidden)
            hidden = torch.where(mask.sum(dim=-1, keepdim=True) > 0, updated, hidden)
            means.append(mean)
        return loss / self.masks.sum(), torch.stack(means)


CASES = [
    make_application_case("Pharmacokinetics with repeated doses, dopri5", PharmacokineticModel),
    make_application_case("Reaction-diffusion forecasting, rk4", PdeForecaster),
    make_application_case("Survival analysis, dopri5", SurvivalModel),
    make_application_case("Battery with a measured current, dopri5", BatteryModel),
    make_application_case("GRU-ODE on health records, euler", HealthRecordModel),
]
