"""Benchmark cases: batched solves against torchode, and per-sample events against a loop.

As a script, this measures how time and memory grow with the numbers of samples and of outputs.
"""

import argparse
import time
from functools import partial

import torch
from case import (
    PNODE_DEFAULT,
    REFERENCE,
    TORCH_COMPILE,
    TORCHODE,
    Case,
    PartialRun,
    make_compiled_label,
)
from measure import MIB, measure_peak_memory
from tables import publish_table
from torch import nn
from workloads import PEER_TOLERANCE_FACTORS, REFERENCE_TOLERANCE_FACTOR

import pnode

LOOP_STRIDE = 16  # The loop solves one in this many samples, and its time is extrapolated.


class LatentDynamics(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16))

    def forward(self, t, y):
        return self.net(y)


class VanDerPol(nn.Module):
    def __init__(self, damping):
        super().__init__()
        self.damping = nn.Parameter(damping)

    def forward(self, t, y):
        position, velocity = y.unbind(dim=1)
        acceleration = self.damping * (1 - position * position) * velocity - position
        return torch.stack([velocity, acceleration], dim=1)


def make_series(sample_count=256, time_count=50):
    """Return a model, y0, t and tolerances for series with irregular times."""
    torch.manual_seed(0)
    gaps = torch.empty(sample_count, time_count).uniform_(0.2, 1.8)
    t = gaps.cumsum(dim=1) * (10 / time_count)
    return LatentDynamics(), torch.randn(sample_count, 16), t, {"rtol": 1e-5, "atol": 1e-6}


def make_oscillators(sample_count=1024):
    """Return the same for van der Pol oscillators with a damping from 0.1 to 10, in float64."""
    torch.manual_seed(0)
    model = VanDerPol(torch.logspace(-1, 1, sample_count, dtype=torch.float64))
    phases = 2 * torch.pi * torch.rand(sample_count, dtype=torch.float64)
    y0 = 2 * torch.stack([phases.cos(), phases.sin()], dim=1)
    t = torch.linspace(0, 20, 5, dtype=torch.float64).repeat(sample_count, 1)
    return model, y0, t, {"rtol": 1e-6, "atol": 1e-8}


def run_training_step(solve, model, y0):
    """Return the outputs of `solve(y0)`, and the gradients of their mean square."""
    y0 = y0.detach().requires_grad_()
    ys = solve(y0)
    return [ys], torch.autograd.grad(ys.square().mean(), [y0, *model.parameters()])


def make_pnode_step(model, y0, t, **settings):
    return partial(run_training_step, lambda y: pnode.solve(model, y, t, **settings).ys, model, y0)


def make_torchode_step(model, y0, t, tolerances, *, compiles):
    import torchode

    term = torchode.ODETerm(model)
    solver = torchode.AutoDiffAdjoint(
        torchode.Dopri5(term),
        torchode.IntegralController(**tolerances, term=term),
        backprop_through_step_size_control=False,
    )
    solve = torch.compile(solver.solve) if compiles else solver.solve

    def solve_outputs(y):
        return solve(torchode.InitialValueProblem(y0=y, t_eval=t)).ys.transpose(0, 1)

    return partial(run_training_step, solve_outputs, model, y0)


def make_batch_solvers(make_problem, dtype, **settings):
    """Return the runs of every solver by label, as `Case.make_solvers` does."""
    tolerances = make_problem()[-1]

    def make_inputs(dtype):
        return [value.to(dtype) for value in make_problem()[:-1]]

    def scale_tolerances(factor):
        return {name: factor * tolerance for name, tolerance in tolerances.items()}

    def generate_torchode_runs(*, compiles):
        for factor in PEER_TOLERANCE_FACTORS:
            yield make_torchode_step(*inputs, scale_tolerances(factor), compiles=compiles)

    inputs = make_inputs(dtype)
    reference_tolerances = scale_tolerances(REFERENCE_TOLERANCE_FACTOR)
    return {
        REFERENCE: [
            make_pnode_step(*make_inputs(torch.float64), **reference_tolerances, refine=False)
        ],
        PNODE_DEFAULT: [make_pnode_step(*inputs, **tolerances, **settings)],
        TORCHODE: generate_torchode_runs(compiles=False),
        make_compiled_label(TORCHODE): generate_torchode_runs(compiles=True),
    }


def make_event_solvers(dtype, sample_count=256):
    """Return the runs that differentiate the times at which bodies with drag reach the ground."""
    torch.manual_seed(0)
    heights = 1 + 9 * torch.rand(sample_count, dtype=dtype)
    y0 = torch.stack([heights, torch.zeros_like(heights)], dim=1)
    drag = torch.tensor(0.1, dtype=dtype, requires_grad=True)

    def fall(t, y):
        velocity = y[..., 1]
        return torch.stack([velocity, drag * velocity * velocity - 9.81], dim=-1)

    def get_event_time(y, **settings):
        return pnode.solve(fall, y, [0, 10], event=lambda t, y: y[..., 0], **settings).event_t

    def run_step(compute_times):
        times = compute_times()
        return [times], torch.autograd.grad(times.sum(), drag)

    def compute_exact_times():
        return (drag * heights).exp().acosh() / (9.81 * drag).sqrt()

    def compute_times_in_loop():
        return torch.stack([get_event_time(y) for y in y0[::LOOP_STRIDE]])

    return {
        REFERENCE: [partial(run_step, compute_exact_times)],
        PNODE_DEFAULT: [partial(run_step, partial(get_event_time, y0, batched=True))],
        "loop of pnode solves": [
            PartialRun(partial(run_step, compute_times_in_loop), 1 / LOOP_STRIDE)
        ],
    }


CASES = [
    Case(
        "256 series of 50 irregular times, dopri5",
        partial(make_batch_solvers, make_series),
        extra_solvers=(TORCH_COMPILE,),
    ),
    Case(
        "1,024 van der Pol oscillators, dopri5",
        partial(make_batch_solvers, make_oscillators),
        dtype=torch.float64,
        extra_solvers=(TORCH_COMPILE,),
    ),
    # torchode returns the gradient of its steps too. The default is more accurate for some samples,
    # which `measure_refinement` shows.
    Case(
        "1,024 van der Pol oscillators, dopri5, refine=False",
        partial(make_batch_solvers, make_oscillators, refine=False),
        dtype=torch.float64,
        extra_solvers=(TORCH_COMPILE,),
    ),
    Case("Events of 256 samples, dopri5", make_event_solvers, dtype=torch.float64),
]


def measure_refinement():
    """Time one training step on the oscillators, and find the error of each damping's gradient."""
    model, y0, t, tolerances = make_oscillators()

    def scale_tolerances(factor):
        return {name: factor * tolerance for name, tolerance in tolerances.items()}

    _, (_, expected) = make_pnode_step(model, y0, t, **scale_tolerances(1e-4), refine=False)()
    runs = {
        "pnode": make_pnode_step(model, y0, t, **tolerances),
        "pnode, refine=False": make_pnode_step(model, y0, t, **tolerances, refine=False),
    }
    for factor in (1, 0.01):
        scaled = scale_tolerances(factor)
        label = f"torchode, rtol={scaled['rtol']:g}"
        runs[label] = make_torchode_step(model, y0, t, scaled, compiles=False)
    rows = []
    for label, run in runs.items():
        start_time = time.perf_counter()
        _, (_, gradient) = run()
        seconds = time.perf_counter() - start_time
        errors = (gradient / expected - 1).abs()
        rows.append([label, f"{seconds:.1f}", f"{errors.median():.0e}", f"{errors.max():.0e}"])
    header = ["Solver", "Training step, s", "Median error of a sample", "Largest error"]
    publish_table("batch-refinement", header, rows)


def measure_growth():
    rows = []
    for sample_count, time_count in ((256, 50), (1024, 50), (4096, 50), (256, 200), (256, 800)):
        model, y0, t, tolerances = make_series(sample_count, time_count)
        run = make_pnode_step(model, y0, t, **tolerances)
        run()
        start_time = time.perf_counter()
        run()
        milliseconds = 1e3 * (time.perf_counter() - start_time)
        peak_mib = measure_peak_memory(run) / MIB
        rows.append([f"{sample_count:,}", time_count, f"{milliseconds:,.0f}", f"{peak_mib:,.0f}"])
    publish_table("batch-growth", ["Samples", "Times", "Training step, ms", "Peak MiB"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--refinement", action="store_true", help="measure the cost of the gradient's error control"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.refinement:
        measure_refinement()
    else:
        measure_growth()


if __name__ == "__main__":
    main()
