"""Effects of a solve on its process: sockets, environment, signals, MPI's lifetime and workers.

Importing torch takes seconds, so each script checks several cases, in forks where necessary.
"""

import gc
import os
import signal
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from reference import run_script

import pnode
from pnode._core.mpi.launcher import configure_mpi_start

PRELUDE = """
import os, signal, subprocess, sys, psutil, pytest, torch, pnode

def solve_decay(rhs=lambda t, y: -y, **settings):
    y0 = torch.ones(2, requires_grad=True)
    return pnode.solve(rhs, y0, [0, 1], method="euler", step_size=0.125, **settings).ys

def run_in_fork(function, *arguments):
    if (pid := os.fork()) == 0:
        function(*arguments)
        sys.exit()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
"""


def run_with_prelude(directory, source, *arguments, launcher=()):
    return run_script(directory, PRELUDE + textwrap.dedent(source), *arguments, launcher=launcher)


def solve_on_disk(directory):
    y0 = torch.ones(2, requires_grad=True)
    checkpoints = pnode.Checkpoints(disk=3, directory=directory)
    return pnode.solve(lambda t, y: -y, y0, [0, 1], step_size=0.2, checkpoints=checkpoints).ys


@pytest.fixture
def default_sigterm(monkeypatch):
    """Hide the directories of earlier tests' results, which may not have been collected yet."""
    gc.collect()
    monkeypatch.setattr("pnode._core.mpi.termination._directories", set())
    previous_handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGTERM, previous_handler)


def test_mpi_start_respects_and_restores_environment(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.delenv("OMPI_MCA_btl", raising=False)
    expected_environment = dict(os.environ)
    with pytest.raises(KeyError), configure_mpi_start():
        assert os.environ.items() >= {"UCX_TLS": "tcp", "OMPI_MCA_btl": "self"}.items()
        raise KeyError
    assert os.environ == expected_environment

    monkeypatch.setenv("PMI_RANK", "7")
    with configure_mpi_start():
        assert os.environ["PMI_RANK"] == "7"
        assert "OMPI_MCA_btl" not in os.environ
    monkeypatch.setenv("PMI_FD", "9999")  # A descriptor that the parent closed.
    with configure_mpi_start():
        assert not os.environ.keys() & {"PMI_RANK", "PMI_FD"}
    assert os.environ["PMI_FD"] == "9999"


@pytest.mark.slow
def test_serial_process_opens_no_port_and_can_finalize_mpi(tmp_path):
    source = """
        import atexit, importlib

        def finalize_after_solve(first_import, at_exit=False):
            if at_exit:
                atexit.register(lambda: sys.modules["mpi4py.MPI"].Finalize())
            importlib.import_module(first_import)
            options = "-ts_trajectory_dirname scratch"
            pending_outputs = [solve_decay(), solve_decay(petsc_options=options)]
            from mpi4py import MPI
            if at_exit:
                return
            # Parallel HDF5 also sets an attribute on MPI_COMM_SELF.
            MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(), "value")
            MPI.Finalize()
            for call in (solve_decay, *(ys.sum().backward for ys in pending_outputs)):
                with pytest.raises(RuntimeError, match="finalized.*after the last solve"):
                    call()

        def solve_after_finalize():
            from mpi4py import MPI
            MPI.Finalize()
            with pytest.raises(RuntimeError, match="finalized"):
                solve_decay(comm=MPI.COMM_WORLD)

        def check_ports():
            environment = dict(os.environ)
            solve_decay()
            connections = psutil.Process().net_connections("tcp")
            assert psutil.CONN_LISTEN not in {connection.status for connection in connections}
            assert os.environ == environment

        assert run_in_fork(check_ports) == 0
        for name in ("mpi4py.MPI", "petsc4py.PETSc", "pnode"):
            assert run_in_fork(finalize_after_solve, name) == 0, name
        assert run_in_fork(finalize_after_solve, "pnode", True) == 0
        assert run_in_fork(solve_after_finalize) == 0
    """
    process = run_with_prelude(tmp_path, source, "-log_view")
    assert process.returncode == 0, process.stderr
    assert not process.stderr
    assert process.stdout.count("\nTSStep ") == 5
    assert not list((tmp_path / "scratch").iterdir())


def test_signal_removes_checkpoints_and_terminates_process(tmp_path):
    source = """
        def solve_until_killed(signal_number, option):
            def rhs(t, y):
                if t > 0.8:
                    assert len(os.listdir("scratch")) == 2
                    os.kill(os.getpid(), signal_number)
                return -y

            options = f"-ts_trajectory_dirname scratch -ts_trajectory_{option}"
            pending_output = solve_decay(petsc_options=options)
            solve_decay(rhs, petsc_options=options)

        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup would have it ignored.
        for signal_number in (signal.SIGTERM, signal.SIGHUP):
            for option in ("max_cps_disk 3", "type basic"):
                assert run_in_fork(solve_until_killed, signal_number, option) == -signal_number
                assert not os.listdir("scratch")

        ys = solve_decay(checkpoints=pnode.Checkpoints(disk=3, directory="scratch"))
        assert run_in_fork(signal.raise_signal, signal.SIGTERM) == -signal.SIGTERM
        ys.sum().backward()  # The child process must not have removed the parent's files.
    """
    process = run_with_prelude(tmp_path, source)
    assert process.returncode == 0, process.stderr


@pytest.mark.usefixtures("default_sigterm")
def test_signal_handler_is_installed_only_while_directories_exist(tmp_path):
    first_ys = solve_on_disk(tmp_path)
    second_ys = solve_on_disk(tmp_path)
    first_ys.sum().backward()
    assert callable(signal.getsignal(signal.SIGTERM))
    del second_ys
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    with ThreadPoolExecutor(1) as executor:
        executor.submit(lambda: solve_on_disk(tmp_path).sum().backward()).result()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@pytest.mark.usefixtures("default_sigterm")
@pytest.mark.parametrize("is_installed_first", [False, True])
def test_user_signal_handler_is_preserved_with_checkpoints(is_installed_first, tmp_path):
    def handle_signal(*arguments):
        received_signals.append(arguments[0])
        if callable(previous_handler):
            previous_handler(*arguments)

    received_signals = []
    if is_installed_first:
        previous_handler = signal.signal(signal.SIGTERM, handle_signal)
        ys = solve_on_disk(tmp_path)
    else:
        ys = solve_on_disk(tmp_path)
        previous_handler = signal.signal(signal.SIGTERM, handle_signal)
    signal.raise_signal(signal.SIGTERM)
    ys.sum().backward()
    assert received_signals == [signal.SIGTERM]
    assert signal.getsignal(signal.SIGTERM) is handle_signal


@pytest.mark.mpi
def test_worker_processes_of_rank_solve_serially(tmp_path):
    source = """
        import multiprocessing

        def check_solve():
            assert solve_decay()[-1, 0].item() == pytest.approx(0.875**8)

        def run_worker(context):
            worker = multiprocessing.get_context(context).Process(target=check_solve)
            worker.start()
            worker.join()
            assert worker.exitcode == 0, context

        if sys.argv[1:]:
            check_solve()
        elif __name__ != "__main__":
            from mpi4py import MPI  # As at the top of a script that a spawned worker imports.
            assert MPI.COMM_WORLD.size == 1
        else:
            is_first_rank = "0" in (os.environ.get("PMI_RANK"), os.environ.get("PMIX_RANK"))
            if is_first_rank:  # Before MPI starts, with the launcher's descriptor inherited.
                assert os.system(f"{sys.executable} script.py worker") == 0
                assert run_in_fork(check_solve) == 0
            check_solve()
            from mpi4py import MPI
            if not is_first_rank:
                run_worker("spawn")
                run_worker("fork")
            print(pnode.distributed.all_sum(1, MPI.COMM_WORLD).item(), end="")
    """
    # The shell wraps each rank. The second command prevents it from calling exec.
    command = ["mpiexec", "-n", "2", "sh", "-c", f"{sys.executable} script.py; exit $?"]
    process = run_with_prelude(tmp_path, source, launcher=command)
    assert (process.returncode, process.stdout) == (0, "22"), process.stderr
