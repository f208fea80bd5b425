"""The families of benchmark cases, and the saved results of each case."""

import importlib
import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from compare import SolverResult

RESULTS_DIRECTORY = Path(__file__).parent.parent / "output" / "benchmarks"


class Family(NamedTuple):
    """One table of the docs. Each of `module_names` defines a list `CASES`."""

    title: str
    module_names: tuple[str, ...]


FAMILIES = {
    "untuned": Family("Untuned models", ("untuned_cases",)),
    "applications": Family("Applications", ("application_cases", "time_series_cases")),
    "small": Family("Small MLPs, flows and latent ODEs", ("small_cases",)),
    "kernels": Family("Products, convolutions, single steps and eager f", ("kernel_cases",)),
    "stiff": Family("Stiff, algebraic and delay equations", ("stiff_cases", "delay_cases")),
    "derivatives": Family("Penalties, forward mode and events", ("derivative_cases",)),
    "large": Family("Large states", ("large_states",)),
    "multigrid": Family("Stiff PDEs", ("multigrid",)),
    "batches": Family("Steps for each sample", ("batches",)),
    "sde-cde": Family("SDEs and CDEs", ("sde_cde",)),
}


def load_cases(family_name):
    module_names = FAMILIES[family_name].module_names
    return [case for name in module_names for case in importlib.import_module(name).CASES]


def get_result_path(directory, family_name, case):
    file_stem = re.sub(r"\W+", "-", case.name.lower()).strip("-")
    return directory / family_name / f"{file_stem}.json"


def save_row(path, row):
    """Write a dict from solver labels to `SolverResult`s. An empty dict records a failure."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({label: asdict(result) for label, result in row.items()}, indent=1))


def load_row(path):
    """Return the dict that `save_row` wrote to `path`, or None if the file does not exist."""
    if not path.exists():
        return None
    fields_by_label = json.loads(path.read_text())
    return {label: SolverResult(**fields) for label, fields in fields_by_label.items()}
