"""A sampler after "Flow Matching for Generative Modeling" (Lipman et al., 2023).

Training such a model needs no solver, so the workload is inference.
"""

import math

import torch
from torch import nn
from torch.nn import functional

EMBEDDING_SIZE = 64
GROUP_COUNT = 8


def embed_time(times):
    """Return the sinusoidal features of a vector of times."""
    frequency_count = EMBEDDING_SIZE // 2
    exponents = torch.arange(frequency_count, dtype=times.dtype) / frequency_count
    angles = times[:, None] * torch.exp(-math.log(10_000) * exponents)[None]
    return torch.cat([torch.cos(angles), torch.sin(angles)], dim=-1)


class ResidualBlock(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.input_layers = nn.Sequential(
            nn.GroupNorm(GROUP_COUNT, in_channels),
            nn.SiLU(),
            nn.Conv2d(in_channels, out_channels, 3, padding=1),
        )
        self.time_layers = nn.Sequential(nn.SiLU(), nn.Linear(EMBEDDING_SIZE, out_channels))
        self.output_layers = nn.Sequential(
            nn.GroupNorm(GROUP_COUNT, out_channels),
            nn.SiLU(),
            nn.Dropout(0.1),
            nn.Conv2d(out_channels, out_channels, 3, padding=1),
        )
        self.shortcut = nn.Identity()
        if in_channels != out_channels:
            self.shortcut = nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, x, embedding):
        hidden = self.input_layers(x) + self.time_layers(embedding)[..., None, None]
        return self.shortcut(x) + self.output_layers(hidden)


class AttentionBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm = nn.GroupNorm(GROUP_COUNT, channels)
        self.qkv = nn.Linear(channels, 3 * channels)
        self.projection = nn.Linear(channels, channels)

    def forward(self, x):
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(*self.qkv(tokens).chunk(3, dim=-1))
        return x + self.projection(attended).transpose(1, 2).reshape(x.shape)


class UNet(nn.Module):
    """Two resolutions, with attention at the lower one."""

    def __init__(self, channels=16):
        super().__init__()
        self.time_net = nn.Sequential(
            nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE),
            nn.SiLU(),
            nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE),
        )
        self.stem = nn.Conv2d(1, channels, 3, padding=1)
        self.down_block = ResidualBlock(channels, channels)
        self.downsample = nn.Conv2d(channels, channels, 3, stride=2, padding=1)
        self.middle_block = ResidualBlock(channels, 2 * channels)
        self.attention = AttentionBlock(2 * channels)
        self.up_block = ResidualBlock(3 * channels, channels)
        self.head = nn.Sequential(
            nn.GroupNorm(GROUP_COUNT, channels), nn.SiLU(), nn.Conv2d(channels, 1, 3, padding=1)
        )

    def forward(self, x, times):
        embedding = self.time_net(embed_time(times))
        skip = self.down_block(self.stem(x), embedding)
        hidden = self.attention(self.middle_block(self.downsample(skip), embedding))
        hidden = functional.interpolate(hidden, scale_factor=2, mode="nearest")
        return self.head(self.up_block(torch.cat([hidden, skip], dim=1), embedding))


class VelocityWrapper(nn.Module):
    """Adapts the UNet to the solver's signature, and counts the evaluations."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.nfe = 0

    def forward(self, t, x, **extras):
        self.nfe += 1
        if t.dim() == 0:
            t = t.repeat(x.shape[0])
        return self.model(x, t, **extras)


class FlowMatchingSampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.velocity = VelocityWrapper(UNet()).eval()
        self.register_buffer("noise", torch.randn(4, 1, 28, 28))
        self.register_buffer("times", torch.tensor([0.0, 1.0]))

    @torch.no_grad()
    def forward(self, odeint):
        self.velocity.nfe = 0
        options = {"step_size": 0.125}
        samples = odeint(self.velocity, self.noise, self.times, method="midpoint", options=options)
        return None, samples[-1]
