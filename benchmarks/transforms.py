"""Time torch.func transforms of a solve against the loops that they replace.

The last column applies the same transform to torchdiffeq, which cannot run under some of them.

    python benchmarks/transforms.py [--rounds 3] [--samples 128]
"""

import argparse
import copy
from functools import partial

import numpy as np
import torch
import torchdiffeq
from measure import time_interleaved
from torch import nn
from torch.autograd import functional
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, stack_module_state, vmap

import pnode

STATE_SIZE = 16
ENSEMBLE_SIZE = 32
TIMES = torch.tensor([0.0, 1.0], dtype=torch.float64)
SETTINGS = {
    "rk4": {"method": "rk4", "options": {"step_size": 0.05}},
    "dopri5": {"rtol": 1e-7, "atol": 1e-9},
}


class Field(nn.Module):
    """An MLP with one hidden layer."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(STATE_SIZE, 32), nn.Tanh(), nn.Linear(32, STATE_SIZE))

    def forward(self, t, y):
        """Return the slope."""
        return self.net(y)


class Block(nn.Module):
    """Maps an initial state to the final one."""

    def __init__(self, odeint):
        super().__init__()
        self.field = Field()
        self.odeint = odeint

    def forward(self, y0):
        """Solve from `y0`."""
        return self.odeint(self.field, y0, TIMES)[-1]


def make_cases(odeint, sample_count):
    """Return for each case a function with a transform, and an equivalent one without."""
    torch.manual_seed(0)
    blocks = [Block(odeint) for _ in range(ENSEMBLE_SIZE)]
    block = blocks[0]
    frozen = copy.deepcopy(block).requires_grad_(requires_grad=False)
    parameters = dict(frozen.named_parameters())
    stacked, _ = stack_module_state(blocks)
    y0 = torch.randn(sample_count, STATE_SIZE)

    def compute_loss(parameters, y):
        return functional_call(block, parameters, y).square().sum()

    def compute_gradients(block, y):
        return torch.autograd.grad(block(y).square().sum(), list(block.parameters()))

    def compute_state_loss(y):
        return frozen(y).square().sum()

    return {
        "`grad`": (
            lambda: grad(compute_loss)(parameters, y0),
            lambda: compute_gradients(block, y0),
        ),
        f"`vmap(grad)`, {sample_count} samples": (
            lambda: vmap(grad(compute_loss), (None, 0))(parameters, y0),
            lambda: [compute_gradients(block, y) for y in y0],
        ),
        f"Ensemble of {ENSEMBLE_SIZE}, with backward": (
            lambda: vmap(compute_loss, (0, None))(stacked, y0[:8]).sum().backward(),
            lambda: [compute_gradients(member, y0[:8]) for member in blocks],
        ),
        "`jacrev`": (lambda: jacrev(frozen)(y0[0]), lambda: functional.jacobian(frozen, y0[0])),
        "`jacfwd`": (lambda: jacfwd(frozen)(y0[0]), lambda: functional.jacobian(frozen, y0[0])),
        "`hessian`": (
            lambda: hessian(compute_state_loss)(y0[0]),
            lambda: functional.hessian(compute_state_loss, y0[0]),
        ),
    }


def can_run(function):
    """Return whether `function` runs without an error from a transform."""
    try:
        function()
    except RuntimeError:
        return False
    return True


def main():
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--samples", type=int, default=128)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    print("| Case | Method | Transform (ms) | torch.autograd (ms) | torchdiffeq (ms) |")
    print("|---|---|--:|--:|--:|")
    for method, settings in SETTINGS.items():
        cases = make_cases(partial(pnode.odeint, **settings), arguments.samples)
        peer_cases = make_cases(partial(torchdiffeq.odeint, **settings), arguments.samples)
        for name, (run_transform, run_loop) in cases.items():
            runs = {"transform": run_transform, "loop": run_loop}
            if can_run(peer_cases[name][0]):
                runs["peer"] = peer_cases[name][0]
            times = time_interleaved(runs, 1 + arguments.rounds)  # The first round warms up.
            cells = [f"{1e3 * np.median(x[1:]):.0f}" for x in times.values()]
            print("|", " | ".join([name, method, *cells, "fails"][:5]), "|", flush=True)


if __name__ == "__main__":
    main()
