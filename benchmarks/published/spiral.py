"""A spiral field, after "Neural Ordinary Differential Equations" (Chen et al., 2018)."""

import torch
from torch import nn


class SpiralField(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 2))
        for parameter in self.net.parameters():
            nn.init.normal_(parameter, std=0.1)
        self.nfe = 0

    def forward(self, t, y):
        self.nfe += 1
        return self.net(y**3)


class SpiralModel(nn.Module):
    """Fits 20 trajectory segments of 10 samples each, with the solver's default tolerances."""

    def __init__(self, method):
        super().__init__()
        self.method = method
        self.func = SpiralField()
        self.register_buffer("batch_t", 0.025 * torch.arange(10))
        self.register_buffer("batch_y0", torch.randn(20, 1, 2))
        self.register_buffer("batch_y", torch.randn(10, 20, 1, 2))

    def forward(self, odeint):
        self.func.nfe = 0
        prediction = odeint(self.func, self.batch_y0, self.batch_t, method=self.method)
        return torch.mean(torch.abs(prediction - self.batch_y)), prediction
