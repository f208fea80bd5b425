"""After "Hamiltonian Neural Networks" (Greydanus, Dzamba and Yosinski, 2019).

It is trained through the solver, as in "Symplectic ODE-Net" (Zhong, Dey and Chakraborty, 2020).
"""

import torch
from torch import nn


class EnergyNet(nn.Module):
    def __init__(self, state_size, hidden_size):
        super().__init__()
        self.linear1 = nn.Linear(state_size, hidden_size)
        self.linear2 = nn.Linear(hidden_size, hidden_size)
        self.linear3 = nn.Linear(hidden_size, 1, bias=False)
        self.nonlinearity = torch.tanh

    def forward(self, x):
        hidden = self.nonlinearity(self.linear1(x))
        return self.linear3(self.nonlinearity(self.linear2(hidden)))


class HamiltonianField(nn.Module):
    """The symplectic gradient of a learned energy. The state's columns are q and p."""

    def __init__(self):
        super().__init__()
        self.energy_net = EnergyNet(2, 64)
        self.register_buffer("symplectic_matrix", torch.tensor([[0.0, 1.0], [-1.0, 0.0]]))
        self.nfe = 0

    def forward(self, t, x):
        self.nfe += 1
        with torch.enable_grad():
            if not x.requires_grad:
                x = x.detach().requires_grad_()
            energy = self.energy_net(x)
            energy_gradient = torch.autograd.grad(energy.sum(), x, create_graph=True)[0]
        return energy_gradient @ self.symplectic_matrix.t()


class HamiltonianModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.field = HamiltonianField()
        self.register_buffer("times", 0.1 * torch.arange(11))
        self.register_buffer("trajectories", torch.randn(11, 64, 2))

    def forward(self, odeint):
        prediction = odeint(self.field, self.trajectories[0], self.times, method="rk4")
        return (prediction - self.trajectories).pow(2).mean(), prediction
