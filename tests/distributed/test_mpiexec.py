"""Jobs under mpiexec and torchrun, with timeouts. Some of them run the tests in ranks/."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

import pytest
from paper_data import write_tables

pytestmark = pytest.mark.mpi

ROOT = Path(__file__).parents[2]
RANK_TESTS = Path(__file__).parent / "ranks"
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests" / "support")]),
    # If there are more ranks than cores, a waiting rank must yield its core.
    "MPIR_CVAR_POLLS_BEFORE_YIELD": "1",
}

SCRIPT_PREAMBLE = """
import os, signal, sys, time, torch, pnode
from mpi4py import MPI
from pnode.distributed import Grid, all_sum, replicate

comm = MPI.COMM_WORLD
y0 = torch.ones(3, requires_grad=True)

def solve(inject_failure=lambda: None, **settings):
    grid = Grid(3 * comm.size, comm)

    def f(t, y):
        if t > 0.5 and comm.rank == 1:
            inject_failure()
        return -grid.with_halo(y)[2:]

    return pnode.solve(f, y0, [0, 1], step_size=0.25, comm=comm, **settings).ys
"""


class JobResult(NamedTuple):
    exit_status: int
    output: str  # The standard output and standard error of all ranks.


def start_job(rank_count, *python_arguments, cwd, env=ENVIRONMENT):
    command = ["mpiexec", "-n", str(rank_count), sys.executable, *python_arguments]
    return subprocess.Popen(
        command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def wait_for_job(job, timeout=60):
    try:
        output, _ = job.communicate(timeout=timeout)
    finally:
        job.terminate()
    return JobResult(job.returncode, output)


def start_script(source, *arguments, cwd, env=ENVIRONMENT):
    """Start `SCRIPT_PREAMBLE` followed by `source` on two ranks."""
    script = SCRIPT_PREAMBLE + textwrap.dedent(source)
    return start_job(2, "-c", script, *arguments, cwd=cwd, env=env)


def run_script(source, *arguments, cwd, env=ENVIRONMENT):
    return wait_for_job(start_script(source, *arguments, cwd=cwd, env=env))


def run_example(rank_count, name, *arguments, cwd):
    """Run an example, check that exactly one rank wrote its figure, and return the output."""
    job = start_job(rank_count, ROOT / "examples" / name, *arguments, cwd=cwd)
    exit_status, output = wait_for_job(job, timeout=120)
    assert exit_status == 0, output
    assert output.count("Wrote") == 1, output
    return output


@pytest.mark.parametrize(
    ("rank_count", "marker_expression"),
    [
        pytest.param(2, "not slow", id="2-fast"),
        pytest.param(2, "slow", id="2-slow", marks=pytest.mark.slow),
        pytest.param(1, "extra_job(rank_count=1)", id="1", marks=pytest.mark.slow),
        pytest.param(3, "extra_job(rank_count=3)", id="3", marks=pytest.mark.slow),
        pytest.param(4, "extra_job(rank_count=4)", id="4", marks=pytest.mark.slow),
    ],
)
def test_rank_tests_pass_on_every_rank(rank_count, marker_expression):
    options = "-x", "-p", "no:cacheprovider", "-m", marker_expression
    job = start_job(rank_count, "-m", "pytest", *options, RANK_TESTS, cwd=ROOT)
    exit_status, output = wait_for_job(job, timeout=800)
    assert exit_status == 0, output
    assert output.count(" passed") == rank_count, output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "expected_message", "expected_status"),
    [
        pytest.param(
            "solve(lambda: 1 / 0, method='beuler')",
            "ZeroDivisionError",
            1,
            id="exception-in-newton",
        ),
        pytest.param(
            "solve(lambda: (signal.raise_signal(signal.SIGINT), time.sleep(99)))",
            "KeyboardInterrupt",
            130,
            id="sigint-in-blocked-f",
        ),
        pytest.param(
            "solve(); sys.exit(42) if comm.rank == 0 else comm.Barrier()",
            "not every rank has ended",
            42,
            id="exit-during-user-barrier",
        ),
        pytest.param(
            "solve(); sys.exit() if comm.rank == 0 else solve()",
            "rank 0 is at the end of its script",
            1,
            id="normal-exit-during-solve",
        ),
        pytest.param(
            "solve(); sys.exit(2) if comm.rank == 0 else solve()",
            "rank 0 is at the end of its script",
            2,
            id="error-exit-during-solve",
        ),
        pytest.param(
            "sys.exit('no data') if comm.rank == 0 else solve()",
            "no data",
            1,
            id="exit-before-first-solve",
        ),
    ],
)
def test_failure_on_one_rank_ends_the_job(source, expected_message, expected_status, tmp_path):
    exit_status, output = run_script(source, cwd=tmp_path)
    assert exit_status == expected_status, output
    assert expected_message in output, output


@pytest.mark.slow
def test_failure_before_halo_exchange_aborts_and_removes_local_checkpoints(tmp_path):
    source = """
        checkpoints = pnode.Checkpoints(disk=2, directory=f"scratch{comm.rank}")
        solve(lambda: sys.exit(5), method="rk4", checkpoints=checkpoints)
    """
    exit_status, output = run_script(source, cwd=tmp_path)
    assert exit_status == 5, output
    assert "cannot reach the other ranks" in output, output
    assert "Aborting the job" in output, output
    assert not list((tmp_path / "scratch1").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    ["solve()\nif comm.rank == 1:\n    sys.exit(99)", "sys.exit(99)"],
    ids=["one-rank", "all-ranks"],
)
def test_exit_status_is_preserved_without_abort_if_all_ranks_end(source, tmp_path):
    exit_status, output = run_script(source, cwd=tmp_path)
    assert exit_status == 99, output
    assert "Aborting the job" not in output, output


@pytest.mark.slow
def test_mpi_finalize_prints_log_and_makes_later_calls_raise(tmp_path):
    source = """
        import pytest

        ys = solve(method="beuler")
        MPI.Finalize()
        for call in (lambda: all_sum(1, comm), ys.sum().backward):
            with pytest.raises(RuntimeError, match=r"MPI.Finalize\\(\\)"):
                call()
    """
    exit_status, output = run_script(source, "-log_view", cwd=tmp_path)
    assert exit_status == 0, output
    assert output.count("PETSc Performance Summary") == 1, output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signal_number", "expected_files"),
    [(signal.SIGINT, ["interrupted0", "interrupted1"]), (signal.SIGTERM, [])],
    ids=["sigint", "sigterm"],
)
def test_signal_reaches_every_rank_and_removes_checkpoints(signal_number, expected_files, tmp_path):
    source = """
        grid = Grid(6, comm)
        checkpoints = pnode.Checkpoints(ram=1, disk=500, directory="scratch")
        f = lambda t, y: -grid.with_halo(y)[2:]
        try:
            pnode.solve(f, y0, [0, 1], step_size=2e-6, checkpoints=checkpoints, comm=comm)
        except KeyboardInterrupt:
            open(f"interrupted{comm.rank}", "w").close()
    """
    job = start_script(source, cwd=tmp_path)
    deadline = time.monotonic() + 60
    while len(list(tmp_path.glob("scratch/*/*"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.05)
    job.send_signal(signal_number)
    _, output = wait_for_job(job)
    names = sorted(path.name for path in tmp_path.rglob("*"))
    assert names == [*expected_files, "scratch"], output


@pytest.mark.slow
def test_serial_solve_can_precede_distributed_solve_and_threads_are_limited(tmp_path):
    source = """
        import threadpoolctl

        if comm.rank == 0:
            pnode.solve(lambda t, y: -y, y0, [0, 1])
        comm.Barrier()
        solve().sum().backward()
        pool_sizes = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        total_thread_count = comm.allreduce(max(torch.get_num_threads(), *pool_sizes))
        assert total_thread_count <= max(len(os.sched_getaffinity(0)), 2)
    """
    env = {name: value for name, value in ENVIRONMENT.items() if not name.endswith("NUM_THREADS")}
    assert run_script(source, cwd=tmp_path, env=env) == JobResult(exit_status=0, output="")


@pytest.mark.slow
def test_monitor_and_log_print_once_and_log_counts_messages(tmp_path):
    options = "-ts_monitor", "-log_view", "-objects_dump"
    exit_status, output = run_script("solve(method='rk4').sum().backward()", *options, cwd=tmp_path)
    assert exit_status == 0, output
    assert len(re.findall(r"^\d+ TS dt", output, re.MULTILINE)) == 5
    assert output.count("PETSc Performance Summary") == 1
    # -objects_dump lists the objects that were never destroyed.
    assert not re.search(r"^\[\d\] (Vec|TS|Mat|PetscSF) ", output, re.MULTILINE)

    columns = re.search(r"^TSAdjointStep .*", output, re.MULTILINE)[0].split()
    message_count, mean_message_bytes, reduction_count = map(float, columns[7:10])
    assert message_count == 32  # Each of 4 stages of 4 steps sends one cell in each direction.
    assert mean_message_bytes == 4
    assert reduction_count == 0


@pytest.mark.slow
def test_scaling_benchmark_reports_equal_gradients(tmp_path):
    arguments = "--cells=32", "--rounds=1"
    command = [sys.executable, ROOT / "benchmarks/ranks.py", *arguments]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=120)
    gradient_difference = float(re.search(r"gradients differ by (\S+)", output)[1])
    assert gradient_difference < 1e-5


@pytest.mark.slow
def test_distributed_data_parallel_under_torchrun_matches_serial(tmp_path):
    source = """
        import copy, torch, pnode
        from reference import VectorField, assert_same

        torch.distributed.init_process_group("gloo")
        torch.set_default_dtype(torch.float64)
        rank = torch.distributed.get_rank()
        for checkpoints in (None, pnode.Checkpoints(ram=2)):
            layer = pnode.NeuralODE(VectorField(), checkpoints=checkpoints)
            parallel_layer = torch.nn.parallel.DistributedDataParallel(layer)
            serial_layer = copy.deepcopy(layer)
            for _ in range(2):
                parallel_layer(torch.ones(3), [0, 1 + 3 * rank]).sum().backward()
                sum(serial_layer(torch.ones(3), [0, end]).sum() / 2 for end in (1, 4)).backward()
            actual = [parameter.grad for parameter in layer.parameters()]
            expected = [parameter.grad for parameter in serial_layer.parameters()]
            assert_same(actual, expected)
        print(f"took {layer.stats.steps} steps")
        torch.distributed.destroy_process_group()
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = ["torchrun", "--nproc-per-node=2", *rendezvous, "train.py"]
    env = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    assert len(set(re.findall(r"took (\d+) steps", result.stdout))) == 2


@pytest.mark.slow
def test_reaction_diffusion_example_resumes_on_different_rank_count(tmp_path):
    def train_model(rank_count, iteration_count, output_directory):
        arguments = ["--cells", "16", "--iterations", str(iteration_count)]
        arguments += ["--save", f"{output_directory}/model.pt"]
        return run_example(rank_count, "reaction_diffusion.py", *arguments, cwd=tmp_path)

    def parse_error(output):
        return float(re.search(r"error of the forecast: (\S+)%", output)[1])

    partial_error = parse_error(train_model(2, 10, "resumed"))
    output = train_model(1, 30, "resumed")
    assert "Resuming after iteration 10" in output
    resumed_error = parse_error(output)
    assert resumed_error < partial_error
    uninterrupted_error = parse_error(train_model(2, 30, "uninterrupted"))
    assert resumed_error == pytest.approx(uninterrupted_error, rel=1e-2)
    assert (tmp_path / "output/reaction_diffusion.png").exists()


@pytest.mark.slow
def test_ffjord_example_has_same_losses_on_two_ranks_as_on_one(tmp_path):
    def compute_final_losses(rank_count):
        arguments = "--preset", "power", "--iterations", "3", "--batch", "16", "--lr", "0.02"
        output = run_example(rank_count, "ffjord.py", *arguments, cwd=tmp_path)
        return [float(loss) for loss in re.findall(r"(?:loss=|flow )(-?[\d.]+)", output)[-2:]]

    write_tables(tmp_path / "data")
    assert compute_final_losses(2) == pytest.approx(compute_final_losses(1), abs=2e-3)


@pytest.mark.slow
def test_finite_elements_example_recovers_diffusivity_on_one_and_two_ranks(tmp_path):
    for rank_count in (1, 2):
        arguments = "--nodes", "150", "--iterations", "40"
        output = run_example(rank_count, "finite_elements.py", *arguments, cwd=tmp_path)
        diffusivity = float(re.search(r"Diffusivity: learned (\S+),", output)[1])
        assert diffusivity == pytest.approx(0.02, rel=0.1)
    assert (tmp_path / "output/finite_elements.png").exists()


@pytest.mark.slow
def test_closure_example_improves_forecast_equally_on_one_rank_and_two(tmp_path):
    def compute_errors(rank_count):
        arguments = "--cells", "32", "--iterations", "12"
        output = run_example(rank_count, "closure.py", *arguments, cwd=tmp_path)
        return [float(error) for error in re.findall(r"closure: (\S+)%", output)]

    untrained_error, trained_error = compute_errors(1)
    assert trained_error < 0.6 * untrained_error
    assert compute_errors(2) == pytest.approx([untrained_error, trained_error], abs=0.02)
