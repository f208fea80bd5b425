"""Measure the peak memory and the time of a training step under a memory budget.

Each measurement runs in its own process. Without arguments, this writes its tables and its plot to
the docs.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
import torchdiffeq
from delay_cases import make_large_model, run_pnode_step
from matplotlib.figure import Figure
from measure import MIB, get_wall_and_user_time, measure_peak_memory
from models import make_conv_block, make_mlp
from sde_cde import NeuralSDE
from tables import DOCS_DIRECTORY, is_default_run, publish_table

import pnode

BACKPROPAGATION = "torchdiffeq.odeint"
CONTINUOUS_ADJOINT = "torchdiffeq.odeint_adjoint"
PEERS = {BACKPROPAGATION: torchdiffeq.odeint, CONTINUOUS_ADJOINT: torchdiffeq.odeint_adjoint}
WARMUP_STEP_COUNT = 10


class Measurement(NamedTuple):
    peak_mib: float
    wall_seconds: float
    user_seconds: float


def run_ode_step(f, y0, method, step_count, solver):
    """Run a training step. `solver` is the name of a peer, or pnode's budget in MiB."""
    if solver in PEERS:
        odeint = PEERS[solver]
    else:
        odeint = partial(pnode.odeint, checkpoints=pnode.Checkpoints(solver * MIB))
    t = torch.tensor([0.0, 1.0])
    ys = odeint(f, y0, t, method=method, options={"step_size": 1 / step_count})
    ys[-1].square().mean().backward()


def run_mlp_step(step_count, solver):
    run_ode_step(make_mlp(16, 64, 64, 16), torch.randn(256, 16), "midpoint", step_count, solver)


def run_conv_step(step_count, solver):
    run_ode_step(make_conv_block(32), torch.randn(8, 32, 16, 16), "rk4", step_count, solver)


def run_delay_step(step_count, budget_mib):
    checkpoints = pnode.Checkpoints(budget_mib * MIB)
    model = make_large_model()
    run_pnode_step(model, 0.1, "midpoint", end_time=step_count / 10, checkpoints=checkpoints)


def run_sde_step(step_count, budget_mib):
    checkpoints = pnode.Checkpoints(budget_mib * MIB)
    settings = {"method": "euler", "dt": 1 / step_count, "checkpoints": checkpoints}
    ys = pnode.sdeint(NeuralSDE(16, [64]), torch.randn(256, 16), [0, 1], **settings)
    ys[-1].square().mean().backward()


# Each row is (name, training step, budget in MiB).
STEP_COUNT_ROWS = [
    ("MLP 16-64-64-16, batch 256, midpoint", run_mlp_step, 4),
    ("MLP 16-64-64-16, batch 256, midpoint", run_mlp_step, 32),
    ("16 states with 3 delays, midpoint", run_delay_step, 32),
    ("SDE 16-64-16, batch 256, euler", run_sde_step, 16),
]


def measure_step(run_step, step_count, solver):
    """Return the `Measurement` of one training step in this process."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    run_step(WARMUP_STEP_COUNT, solver)  # Loads the libraries' code, and initializes PETSc.
    durations = []

    def run_timed_step():
        start_times = get_wall_and_user_time()
        run_step(step_count, solver)
        durations.extend(get_wall_and_user_time() - start_times)

    peak_bytes = measure_peak_memory(run_timed_step)
    return Measurement(peak_bytes / MIB, *durations)


def measure_step_in_subprocess(run_step, step_count, solver):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure_step, run_step, step_count, solver).result()


def publish_step_count_table(step_counts):
    """Publish the peak memory, with a row for each budget and a column for each step count."""
    rows = []
    for name, run_step, budget_mib in STEP_COUNT_ROWS:
        measurements = [measure_step_in_subprocess(run_step, x, budget_mib) for x in step_counts]
        rows.append([name, budget_mib, *(f"{x.peak_mib:.0f}" for x in measurements)])
    header = ["Model", "Budget, MiB", *(f"Peak MiB, {count:,} steps" for count in step_counts)]
    publish_table("memory-steps", header, rows)


def publish_trade_off_table(measurements):
    """Publish the memory and the time of each solver.

    The comparison with backpropagation uses user time, which excludes its page faults.
    """
    rows = [
        [
            f"`{solver}`" if solver in PEERS else f"pnode, budget of {solver} MiB",
            f"{measurement.peak_mib:,.0f}",
            f"{measurement.user_seconds / measurements[BACKPROPAGATION].user_seconds:.2f}",
            f"{measurement.wall_seconds / measurements[CONTINUOUS_ADJOINT].wall_seconds:.2f}",
        ]
        for solver, measurement in measurements.items()
    ]
    header = [
        "Solver",
        "Peak MiB",
        "User CPU time relative to backpropagation",
        "Wall time relative to the continuous adjoint",
    ]
    publish_table("memory-time", header, rows)


def save_trade_off_plot(measurements, step_count, path):
    """Plot the user time of each solver against its peak memory, to `path`."""
    baseline_seconds = measurements[BACKPROPAGATION].user_seconds
    points = {
        solver: (measurement.peak_mib, measurement.user_seconds / baseline_seconds)
        for solver, measurement in measurements.items()
    }
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    pnode_points = [point for solver, point in points.items() if solver not in PEERS]
    axes.plot(*zip(*pnode_points, strict=True), "o-", label="pnode, Checkpoints(memory=...)")
    for name, marker in zip(PEERS, "s^", strict=True):
        axes.plot(*points[name], marker, markersize=9, label=name)
    axes.set(
        xscale="log", xlabel="peak memory (MiB)", ylabel="user time, relative to backpropagation"
    )
    axes.set(title=f"A convolutional block, {step_count} steps of rk4", ylim=(0, None))
    axes.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--lengths",
        type=int,
        nargs="*",
        default=[100, 1000, 10_000],
        help="step counts of the MLP, the delay equation and the SDE",
    )
    parser.add_argument("--steps", type=int, default=200, help="step count of the conv block")
    parser.add_argument(
        "--budgets",
        type=int,
        nargs="+",
        default=[12, 24, 48, 96],
        help="conv block budgets, in MiB",
    )
    parser.add_argument("--plot", help="output path of the plot")
    arguments = parser.parse_args()
    publish_step_count_table(arguments.lengths)
    measurements = {
        solver: measure_step_in_subprocess(run_conv_step, arguments.steps, solver)
        for solver in [*PEERS, *arguments.budgets]
    }
    publish_trade_off_table(measurements)
    plot_path = DOCS_DIRECTORY / "memory.png" if is_default_run() else arguments.plot
    if plot_path:
        save_trade_off_plot(measurements, arguments.steps, plot_path)


if __name__ == "__main__":
    main()
