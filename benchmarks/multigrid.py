"""Benchmark cases: a stiff PDE, the Allen-Cahn equation, against explicit peers.

As a script, this counts the Krylov iterations of each preconditioner, by grid size and rank count.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import allen_cahn
import numpy as np
import torch
import torchdiffeq
from allen_cahn import END_TIME, PARAMETERS, StepResult, run_training_step
from case import (
    DIFFRAX,
    PNODE_DEFAULT,
    REFERENCE,
    TORCH_COMPILE,
    TORCHDIFFEQ,
    Case,
    PartialRun,
    is_installed,
    make_compiled_label,
)
from measure import measure_peak_memory
from tables import publish_table

REPOSITORY_ROOT = Path(__file__).parent.parent
PC_TYPES = ("gamg", "hypre", "mg")
EULER_STABILITY_MARGIN = 0.99
# The peers take this many of their thousands of steps, and the time of the rest is extrapolated.
PEER_STEP_COUNT = 128
# The field is smooth, so the gradient on this grid is a sufficient reference for finer grids.
REFERENCE_LENGTH = 128
TARGET_ERROR = 0.02


def count_euler_steps(length):
    """Return the fewest steps with which Euler's method is stable."""
    diffusivity, rate = PARAMETERS
    spectral_radius = 8 * diffusivity * length**2 + 2 * rate
    return math.ceil(END_TIME * spectral_radius / (2 * EULER_STABILITY_MARGIN))


def make_torchdiffeq_run(length, step_count, compute_slope=allen_cahn.compute_slope):
    """Return a training step of `step_count` Euler steps at the stability limit."""
    parameters = torch.tensor(PARAMETERS, dtype=torch.float64, requires_grad=True)
    u0 = torch.from_numpy(allen_cahn.make_initial_field(length))
    step_size = END_TIME / count_euler_steps(length)
    t = torch.tensor([0, step_count * step_size], dtype=torch.float64)

    def compute_rhs(t, u):
        return compute_slope(torch.roll, u, parameters)

    def run_step():
        ys = torchdiffeq.odeint(
            compute_rhs, u0, t, method="euler", options={"step_size": step_size}
        )
        return [torch.autograd.grad(ys[-1].square().mean(), parameters)]

    return run_step


def make_diffrax_run(length, step_count):
    """Return the run of `make_torchdiffeq_run` in diffrax.

    Its implicit methods are no candidates. Their gradient needs a dense Jacobian even if the root
    finder uses a Krylov solver, which for Sil3 at 256^2 is an allocation of 128 GiB.
    """
    import jax.numpy as jnp
    from diffrax_peer import make_function_runs

    def compute_rhs(t, u, parameters):
        return allen_cahn.compute_slope(jnp.roll, u, parameters)

    u0 = torch.from_numpy(allen_cahn.make_initial_field(length))
    step_size = END_TIME / count_euler_steps(length)
    t = torch.tensor([0, step_count * step_size], dtype=torch.float64)
    settings = {"method": "euler", "options": {"step_size": step_size}}
    (run,) = make_function_runs(compute_rhs, jnp.array(PARAMETERS), u0, t, [settings])
    return run


def make_solvers(length, dtype):
    """Return the runs of every solver by label. `dtype` is unused: the problem is float64."""

    def run_pnode_step():
        return [[run_training_step(length, uses_grid=False, method="imex4").gradient]]

    def generate_peer_runs(make_run, *arguments):
        run = make_run(length, PEER_STEP_COUNT, *arguments)
        yield PartialRun(run, PEER_STEP_COUNT / count_euler_steps(length))

    compiled_slope = torch.compile(allen_cahn.compute_slope)
    solvers = {
        REFERENCE: [make_torchdiffeq_run(REFERENCE_LENGTH, count_euler_steps(REFERENCE_LENGTH))],
        PNODE_DEFAULT: [run_pnode_step],
        TORCHDIFFEQ: generate_peer_runs(make_torchdiffeq_run),
        make_compiled_label(TORCHDIFFEQ): generate_peer_runs(make_torchdiffeq_run, compiled_slope),
    }
    if is_installed("diffrax"):
        solvers[DIFFRAX] = generate_peer_runs(make_diffrax_run)
    return solvers


CASES = [
    Case(
        f"Allen-Cahn, {length} by {length}, imex4",
        partial(make_solvers, length),
        target_error=TARGET_ERROR,
        dtype=torch.float64,
        extra_solvers=(TORCH_COMPILE,),
    )
    for length in (128, 256)
]


def run_on_ranks(length, rank_count):
    """Return the `StepResult` of each of `PC_TYPES` under mpiexec."""
    jobs = [{"length": length, "petsc_options": f"-pc_type {pc_type}"} for pc_type in PC_TYPES]
    command = ["mpiexec", "-n", str(rank_count), sys.executable, allen_cahn.__file__]
    # If there are more ranks than cores, a waiting rank must yield its core.
    variables = {"PYTHONPATH": str(REPOSITORY_ROOT), "MPIR_CVAR_POLLS_BEFORE_YIELD": "1"}
    output = subprocess.check_output([*command, json.dumps(jobs)], env=os.environ | variables)
    return [StepResult(*fields) for fields in json.loads(output.splitlines()[-1])]


def measure_step(length, pc_type):
    """Return the result of a training step, and its peak memory in bytes."""
    results = []
    options = f"-pc_type {pc_type}"
    peak_bytes = measure_peak_memory(
        lambda: results.append(run_training_step(length, petsc_options=options))
    )
    return results[0], peak_bytes


def publish_iteration_table(arguments):
    """Publish the iterations per solve, and print the memory and the gradients' differences."""
    for pc_type in PC_TYPES:  # Load the libraries, so that their memory is not counted.
        run_training_step(16, petsc_options=f"-pc_type {pc_type}")
    gmres_results = {
        length: run_training_step(length, linear_solver="gmres")
        for length in {*arguments.sizes, arguments.rank_size}
        if length <= arguments.max_gmres_size
    }
    columns = {}
    differences = []

    def add_column(title, length, results):
        columns[title] = [f"{result.iterations_per_solve:.1f}" for result in results]
        if length in gmres_results:
            expected = gmres_results[length].gradient
            differences.extend(np.abs(np.divide(x.gradient, expected) - 1).max() for x in results)

    for length in arguments.sizes:
        results, peaks = zip(*(measure_step(length, x) for x in PC_TYPES), strict=True)
        add_column(f"{length}²", length, results)
        bytes_per_cell = ", ".join(f"{peak_bytes / length**2:.0f}" for peak_bytes in peaks)
        print(f"{length}²: {bytes_per_cell} bytes for each cell", flush=True)
    for rank_count in arguments.ranks:
        length = arguments.rank_size
        add_column(f"{length}² on {rank_count} ranks", length, run_on_ranks(length, rank_count))
    print(f"The gradients differ from serial GMRES's by {max(differences, default=math.nan):.0e}.")

    gmres_cells = [
        f"{gmres_results[length].iterations_per_solve:.1f}" if length in gmres_results else ""
        for length in arguments.sizes
    ]
    rows = [["`none`", *gmres_cells, *[""] * len(arguments.ranks)]]
    rows += zip((f"`{pc_type}`" for pc_type in PC_TYPES), *columns.values(), strict=True)
    publish_table("iterations", ["`-pc_type`", *columns], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[32, 64, 128, 256, 512])
    parser.add_argument("--max-gmres-size", type=int, default=128)
    parser.add_argument("--ranks", nargs="*", type=int, default=[2, 4])
    parser.add_argument("--rank-size", type=int, default=64)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    publish_iteration_table(arguments)


if __name__ == "__main__":
    main()
