"""Measure the cost of the gradient's error control: the time with refine=True over refine=False.

By default this runs the cases of training_step.py that have adaptive steps and a derivative.
"""

import argparse
import re
import statistics
import timeit
from functools import partial

import torch
from case import PNODE_DEFAULT
from families import load_cases
from measure import compute_speedup, time_interleaved
from stiff_cases import TOLERANCES
from tables import publish_table

import pnode

ADAPTIVE_CASE_PATTERN = r"^(?!Inference).*(dopri5|Latent|Stiff|DAE|IMEX)"
FAMILY_NAMES = ("small", "kernels", "stiff", "derivatives")
# The error control of these cases runs a second backward pass.
SECOND_PASS_CASE_PATTERN = r"^(Stiff|DAE|IMEX|Events)"
STIFF_RTOL = 1e-4
MIN_ROUND_COUNT = 3


def run_with_refine(run, *, refine):
    """Call `run` with another default for `refine`, since the cases do not take that argument."""
    pnode.solve.__kwdefaults__["refine"] = refine
    return run()


def measure_refine_overhead(case, timing_seconds):
    """Return the time of pnode's default run of `case`, divided by its time with refine=False."""
    dtype = case.dtype or torch.float32
    candidate_runs = case.make_solvers(dtype)[PNODE_DEFAULT]
    # Of the adaptive cases, only the stiff ones have a run for each tolerance.
    run_index = TOLERANCES.index(STIFF_RTOL) if len(candidate_runs) > 1 else 0
    run = candidate_runs[run_index]
    round_seconds = 2 * timeit.timeit(run, number=1)  # This is also the warm-up.
    round_count = max(MIN_ROUND_COUNT, int(timing_seconds / round_seconds))
    variants = {
        "refined": partial(run_with_refine, run, refine=True),
        "unrefined": partial(run_with_refine, run, refine=False),
    }
    times = time_interleaved(variants, round_count)
    return compute_speedup(times["unrefined"], baseline_times=times["refined"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        default=ADAPTIVE_CASE_PATTERN,
        help="regular expression that selects cases by name",
    )
    parser.add_argument("--seconds", type=float, default=2.0, help="timing duration for each case")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    explicit_ratios = []
    second_pass_ratios = []
    for case in (case for name in FAMILY_NAMES for case in load_cases(name)):
        if re.search(arguments.only, case.name):
            ratio = measure_refine_overhead(case, arguments.seconds)
            has_second_pass = re.search(SECOND_PASS_CASE_PATTERN, case.name)
            (second_pass_ratios if has_second_pass else explicit_ratios).append(ratio)
            print(f"{case.name:45} {ratio:.2f}", flush=True)
    groups = {
        "Explicit methods": explicit_ratios,
        "Implicit methods, and events": second_pass_ratios,
        "All": explicit_ratios + second_pass_ratios,
    }
    aggregates = (statistics.geometric_mean, min, max)
    rows = [
        [title, len(ratios), *(f"{aggregate(ratios):.2f}" for aggregate in aggregates)]
        for title, ratios in groups.items()
        if ratios
    ]
    publish_table("error-control", ["Cases", "Count", "Geometric mean", "Lowest", "Highest"], rows)


if __name__ == "__main__":
    main()
