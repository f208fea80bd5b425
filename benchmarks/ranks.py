"""Time a training step on a large grid on one rank and on two, or count each step's MPI messages.

The script launches itself under mpiexec for each measurement.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from functools import partial

import numpy as np
import torch
import torchdiffeq
from measure import MIB, compute_speedup, measure_peak_memory, time_interleaved
from tables import publish_table
from torch import nn

import pnode
from pnode.distributed import Grid, replicate

STEP_SIZE = 0.125
METHOD_SETTINGS = {
    "rk4": {"method": "rk4", "step_size": STEP_SIZE},
    # These tolerances accept every step, so dopri5 takes as many steps as the other methods.
    "dopri5": {
        "method": "dopri5",
        "first_step": STEP_SIZE,
        "max_step": STEP_SIZE,
        "rtol": 1,
        "atol": 1,
    },
    "cn": {"method": "cn", "step_size": STEP_SIZE, "linear_solver": "gmres"},
}
POLL_INTERVAL_SECONDS = 1e-4

# Messages are counted on 3 by 3 ranks, each with 64 by 64 cells.
MESSAGE_RANK_COUNT = 9
MESSAGE_GRID_SHAPE = (192, 192)
MESSAGE_STEP_COUNTS = (4, 12)
LOG_VIEW_FIELDS = ("MPI Msg Count", r"MPI Msg Len \(bytes\)", "MPI Reductions")


class HaloConvolution(nn.Module):
    """A small convolutional network on this rank's block of `grid`, padded with its halo."""

    def __init__(self, grid):
        super().__init__()
        self.grid = grid
        self.net = nn.Sequential(nn.Conv2d(2, 16, 3), nn.Tanh(), nn.Conv2d(16, 2, 1))

    def forward(self, t, u):
        return self.net(self.grid.with_halo(u))


def make_pnode_run(comm, shape, step_count=8, method="rk4"):
    """Return a function that runs a training step, and returns the first layer's gradient.

    With `comm=None` the run is serial.
    """
    torch.manual_seed(0)
    grid = Grid(shape, comm, periodic=True)
    f = replicate(HaloConvolution(grid), comm, reduce="sum")
    u0 = grid.local(torch.randn(1, 2, *shape))

    def run_step():
        f.zero_grad()
        ys = pnode.solve(
            f, u0, [0, step_count * STEP_SIZE], comm=comm, **METHOD_SETTINGS[method]
        ).ys
        ys[-1].square().sum().backward()
        return f.net[0].weight.grad

    return run_step


def make_torchdiffeq_run(shape):
    """Return a function that runs the same training step in torchdiffeq, on two threads."""
    torch.manual_seed(0)
    f = HaloConvolution(Grid(shape, None, periodic=True))
    u0 = torch.randn(1, 2, *shape)

    def run_step():
        torch.set_num_threads(2)
        ys = torchdiffeq.odeint(
            f, u0, torch.arange(2.0), method="rk4", options={"step_size": STEP_SIZE}
        )
        ys[-1].square().sum().backward()
        torch.set_num_threads(1)

    return run_step


def do_nothing():
    """The run of a rank that is idle during a serial measurement."""


def run_and_synchronize(comm, run):
    """Call `run`, then wait for all ranks. Unlike `Barrier`, this does not spin on a core."""
    run()
    request = comm.Ibarrier()
    while not request.Test():
        time.sleep(POLL_INTERVAL_SECONDS)


def time_synchronized(comm, runs, round_count):
    """Time `runs` as `time_interleaved` does, with each lasting until all ranks have finished."""
    synchronized = {name: partial(run_and_synchronize, comm, run) for name, run in runs.items()}
    return time_interleaved(synchronized, round_count)


def print_scaling_row(comm, cells_per_side, round_count):
    """Print a JSON comparison of serial and distributed runs in a job of two ranks. Collective."""
    is_root_rank = comm.rank == 0
    shape = (cells_per_side, cells_per_side)
    serial_run = make_pnode_run(None, shape) if is_root_rank else do_nothing
    distributed_run = make_pnode_run(comm, shape)
    # Each rank solves half of the grid without communication, which bounds the speedup.
    independent_run = make_pnode_run(None, (cells_per_side // 2, cells_per_side))

    warmup_run = make_pnode_run(comm, (8, 8))
    warmup_run()  # Loads the libraries' code.
    distributed_memory = max(comm.allgather(measure_peak_memory(distributed_run)))
    serial_memory = measure_peak_memory(serial_run)
    distributed_gradient = distributed_run()
    serial_gradient = serial_run()
    run_and_synchronize(comm, independent_run)

    runs = {"serial": serial_run, "distributed": distributed_run, "independent": independent_run}
    times = time_synchronized(comm, runs, round_count)
    peer_run = make_torchdiffeq_run(shape) if is_root_rank else do_nothing
    peer_times = time_synchronized(comm, {"pnode": distributed_run, "peer": peer_run}, round_count)

    if is_root_rank:
        gradient_difference = (distributed_gradient - serial_gradient).abs().max()
        cells = [
            f"{cells_per_side} by {cells_per_side}",
            f"{np.median(times['serial']):.2g}",
            f"{compute_speedup(times['distributed'], times['serial']):.2f}",
            f"{compute_speedup(times['independent'], times['serial']):.2f}",
            f"{compute_speedup(peer_times['pnode'], peer_times['peer']):.2f}",
            f"{serial_memory / MIB:,.0f}",
            f"{distributed_memory / max(serial_memory, 1):.2f}",
        ]
        relative_difference = (gradient_difference / serial_gradient.abs().max()).item()
        print(json.dumps([cells, relative_difference]))


def publish_scaling_table(sizes, round_count):
    rows = []
    for cells_per_side in sizes:
        output = launch_job(2, "scaling", cells_per_side, round_count)
        cells, relative_difference = json.loads(output.splitlines()[-1])
        print(f"{cells[0]}: the gradients differ by {relative_difference:.0e}", flush=True)
        rows.append(cells)
    header = [
        "Grid",
        "Seconds on 1 rank",
        "Speed-up on 2 ranks",
        "Upper limit",
        "2 ranks against torchdiffeq on 2 threads",
        "Peak MiB on 1 rank",
        "Fraction of that on each of 2 ranks",
    ]
    publish_table("ranks", header, rows)


def launch_job(rank_count, *task, petsc_options=()):
    """Call `run_task(*task)` on `rank_count` ranks under mpiexec, and return the job's stdout."""
    command = ["mpiexec", "-n", str(rank_count), sys.executable, __file__]
    command += ["--work", json.dumps(task), *petsc_options]
    return subprocess.check_output(command, text=True)


def print_message_row(method):
    """Print the messages, bytes and reductions per step, from PETSc's `-log_view`.

    The difference between a long and a short solve excludes the communication during setup.
    """
    totals = []
    for step_count in MESSAGE_STEP_COUNTS:
        task = ("step", MESSAGE_GRID_SHAPE, step_count, method)
        log = launch_job(MESSAGE_RANK_COUNT, *task, petsc_options=["-log_view"])
        totals.append([float(re.search(rf"{name}:\s+(\S+)", log)[1]) for name in LOG_VIEW_FIELDS])
    per_step = np.diff(totals, axis=0)[0] / np.diff(MESSAGE_STEP_COUNTS)
    message_count, byte_count, reduction_count = per_step
    print(f"{method:>8}{message_count:10.0f}{byte_count:10.0f}{reduction_count:12.0f}", flush=True)


def run_task(task_name, *arguments):
    """Run the task "scaling" or "step" on one rank of a job that `launch_job` started."""
    from mpi4py import MPI  # Importing it initializes MPI, which only the ranks need.

    torch.set_num_threads(1)
    if task_name == "scaling":
        print_scaling_row(MPI.COMM_WORLD, *arguments)
    else:
        run_step = make_pnode_run(MPI.COMM_WORLD, *arguments)
        run_step()


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--cells", type=int, nargs="*", default=[64, 256, 512], help="cells per side of each grid"
    )
    parser.add_argument("--rounds", type=int, default=5, help="timing rounds for each grid")
    parser.add_argument(
        "--messages", action="store_true", help="count messages on 9 ranks, instead of timing"
    )
    parser.add_argument("--work", type=json.loads, help=argparse.SUPPRESS)
    arguments, _ = parser.parse_known_args()  # The remaining arguments are PETSc's.
    if arguments.work:
        run_task(*arguments.work)
    elif arguments.messages:
        print("Each step with its adjoint, for one of 9 ranks with 64 by 64 cells")
        print(f"{'':8}{'messages':>10}{'bytes':>10}{'reductions':>12}")
        for method in METHOD_SETTINGS:
            print_message_row(method)
    else:
        publish_scaling_table(arguments.cells, arguments.rounds)


if __name__ == "__main__":
    main()
