"""Time a training step of pnode and of its peers, for families of benchmark cases.

Each case runs in its own process, and saves its results as it finishes. With the default
measurement options, the results go to output/benchmarks, and each family that is complete there
is written to docs/benchmarks.md. torchode and diffrax are included if they are installed.
"""

import argparse
import ctypes
import gc
import importlib
import multiprocessing
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import report
import torch
import torch._inductor.config
from case import DIFFRAX, OPTIONAL_SOLVERS, TORCH_COMPILE, TORCHODE, is_installed
from compare import compare_solvers
from families import FAMILIES, RESULTS_DIRECTORY, get_result_path, load_cases, load_row, save_row
from measure import get_cpu_name
from tables import DOCS_DIRECTORY, replace_docs_table

import pnode

# A run that changes one of these options does not produce the figures of the docs.
MEASUREMENT_OPTIONS = ("extra_solvers", "without", "dtype", "threads", "seconds")


def limit_threads(thread_count):
    """Bind this process to its current core and `thread_count - 1` others.

    XLA uses every available core, so only the affinity limits it.
    """
    current_core = ctypes.CDLL(None).sched_getcpu()
    cores = sorted(os.sched_getaffinity(0), key=lambda core: core != current_core)
    os.sched_setaffinity(0, cores[:thread_count])
    torch.set_num_threads(thread_count)


def measure_case(case, result_path, arguments):
    """Compare the solvers of `case` and save the results. This runs in a dedicated process."""
    limit_threads(arguments.threads)
    pnode.odeint(lambda t, y: -y, torch.ones(1), [0, 1], compile=False)  # Initializes PETSc.
    row = compare_solvers(
        case,
        getattr(torch, arguments.dtype),
        arguments.seconds,
        extra_solvers=arguments.extra_solvers,
        excluded_solvers=arguments.without,
    )
    print(report.format_details(row))
    save_row(result_path, row)


def import_optional_peers(excluded_solvers):
    """Import the peers once, so that the forked process of each case does not."""
    for label, module_name in ((TORCHODE, "torchode"), (DIFFRAX, "diffrax_peer")):
        if is_installed(label) and label not in excluded_solvers:
            importlib.import_module(module_name)


def initialize_inductor():
    """Compile a trivial function, so that each forked process does not repeat Inductor's setup.

    The function has no gradient, because autograd refuses to run after a fork once it has started.
    """
    torch.set_num_threads(1)
    with torch._inductor.config.patch(compile_threads=1):  # A worker pool does not survive a fork.
        torch.compile(lambda x: x.sin())(torch.ones(64))


def select_cases(directory, arguments):
    """Return the cases to run, each with the path of its results in `directory`."""
    selected_cases = []
    for family_name in arguments.families:
        for case in load_cases(family_name):
            path = get_result_path(directory, family_name, case)
            if re.search(arguments.only, case.name) and not (arguments.resume and load_row(path)):
                selected_cases.append((case, path))
    return selected_cases


def run_cases(directory, arguments):
    """Run the selected cases, save their results in `directory`, and return the failed names."""
    selected_cases = select_cases(directory, arguments)
    import_optional_peers(arguments.without)
    compiles = any(TORCH_COMPILE in case.extra_solvers for case, _ in selected_cases)
    if compiles and TORCH_COMPILE not in arguments.without:
        initialize_inductor()
    gc.freeze()  # A collection in a child would otherwise copy the parent's pages.
    failed_names = []
    for case, path in selected_cases:
        print(f"\n{case.name}", flush=True)
        save_row(path, {})  # Remains if the process fails.
        # Forking is safe, because this process starts neither MPI nor a thread pool.
        process = multiprocessing.get_context("fork").Process(
            target=measure_case, args=(case, path, arguments)
        )
        start_time = time.perf_counter()
        process.start()
        process.join()
        seconds = time.perf_counter() - start_time
        print(f"  Exit status {process.exitcode} after {seconds:.0f} s", flush=True)
        if not load_row(path):
            failed_names.append(case.name)
    return failed_names


def load_rows(directory, family_name):
    """Return the saved rows of a family by case name, and whether every case has one."""
    rows = {
        case.name: load_row(get_result_path(directory, family_name, case))
        for case in load_cases(family_name)
    }
    saved_rows = {name: row for name, row in rows.items() if row is not None}
    return saved_rows, len(saved_rows) == len(rows)


def render_results(directory, arguments, *, updates_docs):
    """Print the tables of the selected families, and write the complete families to the docs."""
    saved_families = [name for name in FAMILIES if (directory / name).exists()]
    rows_by_family = {}
    complete_count = 0
    for name in saved_families:
        rows, is_complete = load_rows(directory, name)
        rows_by_family[name] = rows
        complete_count += is_complete
        table = report.format_family_table(rows, compares_eager_peer=name == "large")
        if name in arguments.families:
            print(f"\n{FAMILIES[name].title}\n\n{table}")
        if updates_docs and is_complete:
            replace_docs_table(name, table)

    summary = report.format_summary_table(rows_by_family)
    print(f"\n{summary}")
    if arguments.plot:
        report.save_speedup_plot(rows_by_family, arguments.plot)
    if updates_docs and complete_count == len(FAMILIES):
        replace_docs_table("summary", f"{summary}\n\nMeasured on {get_cpu_name()}.")
        report.save_speedup_plot(rows_by_family, DOCS_DIRECTORY / "speed.png")


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", choices=FAMILIES, help="default: all families")
    parser.add_argument("--only", default="", help="regular expression that selects cases by name")
    parser.add_argument("--resume", action="store_true", help="skip cases that have saved results")
    parser.add_argument("--render", action="store_true", help="only render the saved results")
    parser.add_argument("--plot", help="an additional output path for the plot")
    parser.add_argument(
        "--with",
        dest="extra_solvers",
        nargs="+",
        default=[],
        choices=OPTIONAL_SOLVERS,
        help="optional solvers to run in every case that has them",
    )
    parser.add_argument(
        "--without", nargs="+", default=[], help="skip solvers whose label contains one of these"
    )
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=2.0, help="timing duration for each case")
    return parser


def main():
    parser = make_parser()
    arguments = parser.parse_args()
    arguments.families = arguments.families or list(FAMILIES)
    is_default = all(getattr(arguments, x) == parser.get_default(x) for x in MEASUREMENT_OPTIONS)
    print(f"{get_cpu_name()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = RESULTS_DIRECTORY if is_default else Path(temporary_directory)
        failed_names = [] if arguments.render else run_cases(directory, arguments)
        render_results(directory, arguments, updates_docs=is_default)
    if failed_names:
        sys.exit(f"These cases failed: {'; '.join(failed_names)}")


if __name__ == "__main__":
    main()
