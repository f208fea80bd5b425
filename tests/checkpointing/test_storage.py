"""Checkpoint files: their lifetime, and the errors from writing and reading them."""

import gc
import os

import pytest
import torch
from reference import assert_same, run_script, with_gradients

import pnode
from pnode._petsc.runtime import get_petsc

# Each function returns the keywords of `solve` that write checkpoints under a directory.
DISK_CONFIGS = {
    "states": lambda path: {"checkpoints": pnode.Checkpoints(disk=4, directory=path)},
    "stages": lambda path: {"checkpoints": pnode.Checkpoints(disk=4, stages=True, directory=path)},
    "basic": lambda path: {"petsc_options": {"ts_trajectory_dirname": path}},
    "stride": lambda path: {
        "petsc_options": {"ts_trajectory_dirname": path, "ts_trajectory_stride": 3}
    },
}


def run_solve(settings, f=lambda t, y: -y * y):
    """Return the outputs of ten rk4 steps, and the inputs to differentiate."""
    y0 = torch.linspace(1, 2, 200, requires_grad=True)
    return pnode.solve(f, y0, [0, 1], method="rk4", step_size=0.1, **settings).ys, [y0]


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


@pytest.mark.parametrize("config_name", DISK_CONFIGS)
def test_files_are_removed_after_backward_deletion_or_exception(config_name, tmp_path):
    """The cleanup needs no garbage collection, and leaves the user's files."""

    def interrupt_solve(t, y):
        if t > 0.8:
            assert list_files(tmp_path) != [user_file]
            raise KeyboardInterrupt
        return -y

    settings = DISK_CONFIGS[config_name](tmp_path)
    user_file = tmp_path / "user.txt"
    user_file.write_text("user data")
    gc.disable()
    try:
        first_result = run_solve(settings)
        second_result = run_solve(settings)
        assert len(list(tmp_path.iterdir())) == 3
        assert_same(with_gradients(*first_result), with_gradients(*run_solve({})), 1e-12)
        assert len(list(tmp_path.iterdir())) == 2
        del second_result
        assert list(tmp_path.iterdir()) == [user_file]
        with pytest.raises(KeyboardInterrupt) as raised:
            run_solve(settings, interrupt_solve)
        assert list(tmp_path.iterdir()) == [user_file]
        assert raised.tb is not None  # The traceback still references the frames of the solve.
    finally:
        gc.enable()


@pytest.mark.parametrize("options", ["-ts_trajectory_stride 3 -ts_trajectory_solution_only", ""])
def test_exception_in_recomputation_propagates_and_removes_files(options, tmp_path):
    class FailingRhs:
        """Divides by zero in call 55. The forward pass makes 40 calls."""

        call_count = 0

        def __call__(self, t, y):
            self.call_count += 1
            divisor = 1 if self.call_count < 55 else 0
            return -y * y * (1 / divisor)

    ys, _ = run_solve({"petsc_options": options} | DISK_CONFIGS["states"](tmp_path), FailingRhs())
    with pytest.raises(ZeroDivisionError):
        ys.sum().backward()
    assert not list(tmp_path.iterdir())


def truncate_file(path):
    os.truncate(path, 900)


def overwrite_bytes(path):
    data = bytearray(path.read_bytes())
    for index in range(len(data) // 16, len(data), 61):
        data[index] = 0x3F
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("config_name", "corrupt_file"),
    [
        ("states", os.remove),
        ("stages", truncate_file),
        ("states", overwrite_bytes),
        ("stages", overwrite_bytes),
        ("basic", os.remove),
        ("stride", truncate_file),
        ("basic", overwrite_bytes),
    ],
)
def test_corrupted_file_raises_solver_error(config_name, corrupt_file, tmp_path):
    ys, (y0,) = run_solve(DISK_CONFIGS[config_name](tmp_path))
    for path in list_files(tmp_path):
        if path.suffix != ".info":
            corrupt_file(path)
    with pytest.raises(pnode.SolverError, match="checkpoint"):
        ys.sum().backward()
    assert y0.grad is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("config_name", DISK_CONFIGS)
def test_uncreatable_directory_raises_solver_error(config_name, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(pnode.SolverError, match=r"Cannot create a directory.*directory="):
        run_solve(DISK_CONFIGS[config_name](tmp_path / "file" / "subdirectory"))


@pytest.mark.parametrize(
    ("config_name", "directory_name"),
    [
        ("basic", "100%s %n"),
        ("stride", "${HOME}"),
        ("basic", "a:b, c; rm"),
        ("stride", "übung.gz"),
        ("basic", "two words"),
        ("states", "${HOME}"),
        ("stages", "100%s %n"),
    ],
)
def test_directory_name_is_interpreted_literally(config_name, directory_name, tmp_path):
    directory = tmp_path / directory_name
    ys, inputs = run_solve(DISK_CONFIGS[config_name](directory))
    assert list_files(directory)
    assert_same(with_gradients(ys, inputs), with_gradients(*run_solve({})), 1e-12)
    assert list(tmp_path.rglob("*")) == [directory]


@pytest.mark.slow
def test_full_disk_raises_solver_error_and_removes_files(tmp_path):
    source = """
        import os, resource, signal, torch, pnode
        y0 = torch.ones(50_000, requires_grad=True)
        pnode.solve(lambda t, y: -y, y0, [0, 1])  # Initialize PETSc before the limit applies.
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        for option in ("max_cps_disk 3", "type basic", "stride 2"):
            options = f"-ts_trajectory_dirname scratch -ts_trajectory_{option}"
            try:
                pnode.solve(lambda t, y: -y, y0, [0, 1], step_size=0.1, petsc_options=options)
            except pnode.SolverError as error:
                print("Free some space" in str(error), os.listdir("scratch"))
    """
    assert run_script(tmp_path, source).stdout == "True []\n" * 3


def test_error_of_memory_trajectory_does_not_mention_disk(monkeypatch):
    def raise_petsc_error(*args, **kwargs):
        raise get_petsc().Error(75)  # PETSC_ERR_ARG_INCOMP

    monkeypatch.setattr("pnode._petsc.trajectory.TsTrajectory.__init__", raise_petsc_error)
    with pytest.raises(pnode.SolverError, match=r"(?s)checkpoint in memory.*-ts_trajectory_max"):
        run_solve({"petsc_options": "-ts_trajectory_type memory"})
