"""The contents of the distributions, and the error messages of a broken installation."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import textwrap
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import pnode
from pnode._core.mpi.process import get_mpi
from pnode._petsc import installation
from pnode._petsc.runtime import create_vector, get_c_function, get_petsc

REPOSITORY_ROOT = Path(__file__).parents[2]

SCRIPT_PRELUDE = """
import os, shutil, sys, numpy, pytest, torch, pnode

def solve_decay(**settings):
    return pnode.solve(lambda t, y: -y, torch.ones(1), [0, 1], **settings).ys[-1].item()
"""


def assert_solves_after(source, directory, launcher=()):
    """Run `source` in a new process, and check that a solve succeeds afterward.

    PETSc is initialized once per process, so each script checks several errors before that solve.
    """
    script = SCRIPT_PRELUDE + textwrap.dedent(source) + "print(f'{solve_decay():.4f}', flush=True)"
    command = [*launcher, sys.executable, "-c", script]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=60)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "0.3679" in process.stdout, process.stdout + process.stderr
    assert "Traceback" not in process.stderr


def test_missing_petsc4py_and_unsupported_scalar_types_raise(tmp_path):
    source = """
    sys.modules["mpi4py"] = None  # A serial solve does not need it.
    original_path = sys.path
    sys.path = [entry for entry in sys.path if not os.path.isdir(entry + "/petsc4py")]
    with pytest.raises(ModuleNotFoundError, match="pnode needs petsc4py.*conda install"):
        solve_decay()
    sys.path = original_path

    from petsc4py import PETSc

    for scalar_type in (numpy.complex128, numpy.float32):
        PETSc.ScalarType = scalar_type
        with pytest.raises(RuntimeError, match=f"in {scalar_type.__name__}.*conda install"):
            solve_decay()
    PETSc.ScalarType = numpy.float64
    """
    assert_solves_after(source, tmp_path)


def test_mismatched_mpi_library_and_launcher_raise(tmp_path):
    source = """
    from mpi4py import MPI
    from pnode._petsc.installation import _find_mpi_library

    original_file = MPI.__file__
    MPI.__file__ = shutil.copy(_find_mpi_library(original_file), os.path.abspath("other.so"))
    with pytest.raises(RuntimeError, match="different MPI libraries: .*libmpi.* and .*other.so"):
        solve_decay()
    MPI.__file__ = original_file

    for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        os.environ[name] = "4"
        with pytest.raises(RuntimeError, match=f"started 4 processes .{name}.*libmpi"):
            solve_decay(comm=MPI.COMM_WORLD)
        os.environ[name] = "1"
    """
    assert_solves_after(source, tmp_path)


def test_srun_without_mpi_plugin_raises_unless_jobs_are_separate(monkeypatch):
    def solve_one_step(**settings):
        return pnode.solve(lambda t, y: -y, torch.ones(1), [0, 1], method="euler", **settings)

    solve_one_step()  # Initialize PETSc before the first communicator.
    world = get_mpi().COMM_WORLD
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    for settings in ({}, {"comm": world}):
        with pytest.raises(RuntimeError, match=r"4 processes .SLURM_STEP_NUM_TASKS.*--mpi="):
            solve_one_step(**settings)

    for name in ("TORCHELASTIC_RUN_ID", "PMI_SIZE", "SLURM_PTY_PORT"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "1")
            assert solve_one_step(comm=world).stats.steps == 1
    with monkeypatch.context() as patch:
        patch.setattr(torch.distributed, "is_initialized", lambda: True)
        assert solve_one_step().stats.steps == 1
    monkeypatch.delitem(sys.modules, "mpi4py.MPI")
    assert solve_one_step().stats.steps == 1


@pytest.mark.mpi
def test_mismatched_mpi_library_imported_after_first_solve_raises(tmp_path):
    source = """
    solve_decay()
    from mpi4py import MPI
    from pnode._petsc.installation import _find_mpi_library

    other_library = os.path.abspath(f"other{MPI.COMM_WORLD.rank}.so")
    MPI.__file__ = shutil.copy(_find_mpi_library(MPI.__file__), other_library)
    with pytest.raises(RuntimeError, match="different MPI libraries"):
        solve_decay(comm=MPI.COMM_WORLD)
    """
    assert_solves_after(source, tmp_path, ["mpiexec", "-n", "2"])


@pytest.mark.skipif(np.dtype(get_petsc().IntType).itemsize > 4, reason="PETSc has 64-bit indices.")
def test_state_too_large_for_32_bit_indices_raises():
    message = "2,147,483,648 entries.*--with-64-bit-indices"
    for y0 in (torch.ones(1).expand(2**31), torch.ones(1, dtype=torch.cfloat).expand(2**30)):
        with pytest.raises(OverflowError, match=message):
            pnode.solve(lambda t, y: -y, y0, [0, 1])
    with pytest.raises(OverflowError, match=message):  # Only the global size is too large.
        create_vector(SimpleNamespace(size=1, global_size=2**31))


def test_petsc_without_mpi_rejects_mpi4py():
    extension_without_mpi = np.random.mtrand.__file__
    with pytest.raises(RuntimeError, match=r"built without MPI.*mpicc"):
        installation.check_same_mpi(extension_without_mpi, get_petsc().__file__)


@pytest.mark.parametrize(
    ("cause", "remedy"),
    [
        ("libmpich.so.12: cannot open shared object file", "module load"),
        ("libpetsc.so: undefined symbol: _ZNSt7__cxx1112basic_string", "LD_PRELOAD"),
        ("libstdc++.so.6: version `GLIBCXX_3.4.32' not found", "LD_PRELOAD"),
    ],
)
def test_load_error_reports_cause_and_remedy(cause, remedy, monkeypatch):
    def raise_import_error():
        raise ImportError(cause)

    monkeypatch.setattr("petsc4py.lib.ImportPETSc", raise_import_error)
    with pytest.raises(ImportError, match=remedy) as raised:
        installation.load_petsc()
    assert cause in str(raised.value)


def test_missing_mpi4py_raises_with_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match=r"pnode needs mpi4py.*--no-binary mpi4py"):
        get_mpi()


def test_petsc_exports_every_function_that_pnode_calls():
    source = "".join(path.read_text() for path in (REPOSITORY_ROOT / "pnode").rglob("*.py"))
    function_names = set(re.findall(r'\b(?:call_petsc|get_c_function)[(,]\s*"(\w+)"', source))
    assert {"KSPGMRESSetCGSRefinementType", "TSTrajectoryGet"} <= function_names
    assert all(map(get_c_function, function_names))


def build_distribution(kind, source_directory, output_directory):
    """Build an "sdist" or a "wheel", and return its path."""
    call = f"build_meta.build_{kind}({os.fspath(output_directory)!r})"
    command = [sys.executable, "-c", f"from setuptools import build_meta; {call}"]
    subprocess.run(command, cwd=source_directory, check=True, capture_output=True)
    (distribution,) = output_directory.iterdir()
    return distribution


def test_wheel_built_from_sdist_contains_package_and_license(tmp_path):
    ignore_outputs = shutil.ignore_patterns(".*", "*.egg-info", "build", "dist", "output")
    checkout = shutil.copytree(REPOSITORY_ROOT, tmp_path / "checkout", ignore=ignore_outputs)
    with tarfile.open(build_distribution("sdist", checkout, tmp_path / "sdist")) as sdist:
        sdist.extractall(tmp_path / "unpacked", filter="data")
    (source_directory,) = (tmp_path / "unpacked").iterdir()
    assert (source_directory / "CHANGELOG.md").exists()
    assert (source_directory / "docs/install.md").exists()

    wheel_path = build_distribution("wheel", source_directory, tmp_path / "wheel")
    with zipfile.ZipFile(wheel_path) as wheel:
        file_names = set(wheel.namelist())
    metadata = {name for name in file_names if ".dist-info/" in name}
    module_paths = (REPOSITORY_ROOT / "pnode").rglob("*.py")
    modules = {path.relative_to(REPOSITORY_ROOT).as_posix() for path in module_paths}
    assert file_names - metadata == modules | {"pnode/py.typed"}
    assert any(name.endswith("/LICENSE") for name in metadata)
