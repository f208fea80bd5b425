"""Measure how the time of a training step grows when one problem size increases tenfold."""

import argparse

import torch
from measure import compute_speedup, time_interleaved
from models import make_mlp
from tables import publish_table

import pnode

GROWTH_FACTOR = 10


def make_mlp_run(*, steps=20, outputs=2, batch=128, hidden=128):
    """Return a training step of an MLP with fixed steps."""
    torch.manual_seed(0)
    f = make_mlp(16, hidden, 16)
    y0 = torch.randn(batch, 16)
    t = torch.linspace(0, 1, outputs)

    def run_step():
        ys = pnode.odeint(f, y0, t, method="rk4", step_size=1 / steps)
        ys.square().mean().backward()

    return run_step


def make_signal_run(*, samples):
    """Return a training step of a learned input `Signal`, with one solver step per sample."""
    values = torch.randn(samples, 256, requires_grad=True)
    y0 = torch.zeros(256)
    signal = pnode.Signal(torch.linspace(0, 1, samples), values)

    def run_step():
        ys = pnode.odeint(lambda t, y: signal(t) - y, y0, [0, 1], method="heun2")
        ys.sum().backward()

    return run_step


def make_delay_run(*, delays=10, steps=50):
    """Return a training step of a network in which each connection has a learned delay."""
    torch.manual_seed(0)
    delay_values = (0.5 + torch.rand(delays)).requires_grad_()
    sources = torch.randint(32, (delays,))
    weights = torch.randn(delays, 32) / delays**0.5
    y0 = torch.randn(8, 32)
    equation = pnode.DDE(lambda t, y, z: (z.T @ weights).tanh() - y, delay_values, y0, sources)

    def run_step():
        ys = pnode.odeint(equation, y0, [0, steps / 20], method="rk4", step_size=0.05)
        ys[-1].sum().backward()

    return run_step


# Each row is (dimension, run factory, the factory's keyword to increase, its initial value).
ROWS = [
    ("Steps of an MLP", make_mlp_run, "steps", 50),
    ("Outputs", make_mlp_run, "outputs", 200),
    ("Batch", make_mlp_run, "batch", 512),
    ("Hidden units, and so parameters", make_mlp_run, "hidden", 512),
    ("Samples of a learned `Signal`", make_signal_run, "samples", 200),
    ("Steps of a delay equation", make_delay_run, "steps", 100),
    ("Learned delays", make_delay_run, "delays", 1000),
]


def measure_growth(make_run, size_name, base_size, round_count):
    """Return the time at `GROWTH_FACTOR` times `base_size`, divided by the time at `base_size`.

    The median over the rounds discards the first, which includes tracing.
    """
    runs = {
        "small": make_run(**{size_name: base_size}),
        "large": make_run(**{size_name: GROWTH_FACTOR * base_size}),
    }
    times = time_interleaved(runs, round_count)
    return compute_speedup(times["small"], baseline_times=times["large"])


def publish_online_sensitivity_cost(round_count):
    """Publish the time of a full forward sensitivity, as a multiple of one adjoint gradient's."""
    f = make_mlp(2, 50, 2)
    y0 = torch.randn(2)
    settings = {"method": "rk4", "step_size": 0.05}
    runs = {
        "online": lambda: pnode.OnlineSensitivity(f, y0, 0, f.parameters(), **settings).advance(1),
        "adjoint": lambda: pnode.odeint(f, y0, [0, 1], **settings).sum().backward(),
    }
    times = time_interleaved(runs, round_count)
    ratio = compute_speedup(times["adjoint"], baseline_times=times["online"])
    header = ["Online sensitivities", "Time relative to one gradient"]
    publish_table("online", header, [["2 states by 252 parameters", f"{ratio:.1f}"]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="timing rounds for each row")
    parser.add_argument("--only", default="", help="run only the sizes whose name contains this")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    for dimension, make_run, size_name, base_size in ROWS:
        if arguments.only in size_name:
            ratio = measure_growth(make_run, size_name, base_size, arguments.rounds)
            rows.append([dimension, f"{base_size:,}", f"{ratio:.1f}"])
    publish_table("growth", ["Dimension", "Initial size", "Growth of the time"], rows)
    publish_online_sensitivity_cost(2 * arguments.rounds)


if __name__ == "__main__":
    main()
