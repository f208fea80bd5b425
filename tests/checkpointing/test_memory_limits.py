"""Measurement of the available memory, and solves that reach a memory limit."""

import itertools
import time

import pytest
import torch
from reference import VectorField, assert_same, run_script, with_gradients
from torch import nn

import pnode
from pnode._core import system_memory
from pnode._integrator.trajectory.budget import MemoryBudget

FIXED_STEPS = {"step_size": 0.04}
ADAPTIVE_STEPS = {"method": "bosh3", "atol": 2e-4, "first_step": 1}
STATES_ONLY = pnode.Checkpoints(graphs=False)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(FIXED_STEPS | {"compile": False}, id="fixed-eager-graphs"),
        pytest.param(ADAPTIVE_STEPS | {"compile": True}, id="adaptive-compiled-graphs"),
        pytest.param(
            FIXED_STEPS | {"compile": True, "checkpoints": STATES_ONLY}, id="fixed-compiled-states"
        ),
        pytest.param(
            ADAPTIVE_STEPS | {"compile": False, "checkpoints": STATES_ONLY},
            id="adaptive-eager-states",
        ),
    ],
)
def test_low_memory_causes_recomputation_with_same_gradient(settings, monkeypatch):
    def run_solve():
        torch.manual_seed(2)
        f = VectorField(nn.Dropout(0.05))
        solution = pnode.solve(f, torch.randn(60, 3), torch.linspace(0, 1, 14), **settings)
        torch.autograd.grad(solution.ys.sum(), f.rate, retain_graph=True)
        return with_gradients(solution.ys, f.parameters()), solution.stats

    expected, unlimited_stats = run_solve()
    available_bytes = unlimited_stats.peak_bytes // 2
    with monkeypatch.context() as patch:
        # The clock advances one second per call, so the memory is measured after every step.
        patch.setattr(time, "monotonic", itertools.count(time.monotonic()).__next__)
        patch.setattr(system_memory, "get_used_memory", lambda device: 0)
        patch.setattr(system_memory, "get_available_memory", lambda device: available_bytes)
        result, stats = run_solve()
    assert_same(result, expected, 1e-12)
    assert stats.recomputed_steps > unlimited_stats.recomputed_steps
    if "checkpoints" in settings:  # The graphs of one step dominate peak_bytes.
        assert stats.peak_checkpoints == 8 < unlimited_stats.peak_checkpoints
    else:
        assert stats.peak_bytes < 0.6 * unlimited_stats.peak_bytes


@pytest.mark.slow
def test_solve_switches_to_online_schedule_under_address_space_limit(tmp_path):
    source = """
        import resource, psutil, torch, pnode
        torch.set_num_threads(1)
        rate = torch.ones(1, 500_000, requires_grad=True)

        def f(t, y):
            return -(y * rate).sin().asin().mean(1)

        pnode.solve(f, torch.ones(1) / 2, [0, 1], method="euler").ys.sum().backward()
        rate.grad = None
        limit = psutil.Process().memory_info().vms + 400 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        solution = pnode.solve(f, torch.ones(1) / 2, [0, 1], method="euler", step_size=1 / 300)
        solution.ys[-1].backward()
        print(solution.stats.checkpointing, rate.grad.sum().item() / solution.ys[-1].item())
    """
    schedule_name, relative_gradient = run_script(tmp_path, source).stdout.split()
    assert schedule_name == "online"
    assert float(relative_gradient) == pytest.approx(-300 / 299, rel=1e-4)


@pytest.mark.parametrize(
    ("membership", "cgroup_files"),
    [
        (
            "0::/job/step\n",
            {
                "job/step/memory.max": "max",
                "job/memory.max": "9000",
                "job/memory.current": "4000",
                "job/memory.stat": "anon 3000\nactive_file 700\ninactive_file 300",
            },
        ),
        (
            "5:cpu:/docker/x\n4:memory:/docker/x\n",
            {
                "memory/memory.limit_in_bytes": "8000",
                "memory/memory.usage_in_bytes": "2500",
                "memory/memory.stat": "active_file 1\ntotal_active_file 498\ntotal_inactive_file 2",
            },
        ),
    ],
    ids=["cgroup-v2", "cgroup-v1"],
)
def test_available_memory_respects_cgroup_and_ranks_on_node(
    membership, cgroup_files, tmp_path, monkeypatch
):
    for name, text in {"cgroup": membership, **cgroup_files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(system_memory, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(system_memory, "_CGROUP_ROOT", tmp_path)
    assert system_memory.get_available_memory(torch.device("cpu")) == 6000
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "3(x20),2")
    assert system_memory.get_available_memory(torch.device("cpu")) == 2000


@pytest.mark.mpi
def test_ranks_on_node_are_counted_under_mpiexec(tmp_path):
    source = """
        from pnode._core.mpi.threads import count_ranks_on_node
        print(count_ranks_on_node(), end="")
    """
    assert run_script(tmp_path, source, launcher=["mpiexec", "-n", "2"]).stdout == "22"


def test_heap_is_trimmed_once_if_process_does_not_grow(monkeypatch):
    trim_calls = []
    monkeypatch.setattr(MemoryBudget, "_bytes_after_trim", 0)
    monkeypatch.setattr(system_memory, "get_used_memory", lambda device: 2**30)
    monkeypatch.setattr(system_memory, "trim_heap", lambda: trim_calls.append(None))
    y0 = torch.randn(4096, requires_grad=True)
    checkpoints = pnode.Checkpoints("2MiB")
    for _ in range(3):
        ys = pnode.odeint(lambda t, y: y.sin(), y0, [0, 1], step_size=0.02, checkpoints=checkpoints)
        ys.sum().backward()
    assert len(trim_calls) == 1


@pytest.mark.parametrize(("method", "unit_count"), [("rk4", 4), ("dopri5", 7)])
def test_cams_limit_below_one_step_falls_back_to_mixed_schedule(method, unit_count, monkeypatch):
    def run_solve(options):
        y0 = torch.ones(2, requires_grad=True)
        settings = {"method": method, "step_size": 0.1, "petsc_options": options}
        solution = pnode.solve(lambda t, y: -y * y, y0, [0, 1], **settings)
        return with_gradients(solution.ys, [y0]), solution.stats.checkpointing

    monkeypatch.setattr("pnode._integrator.config.has_package", lambda name: True)
    options = {"ts_trajectory_memory_type": "cams", "ts_trajectory_max_units_ram": unit_count}
    result, schedule_name = run_solve(options)
    expected, _ = run_solve(None)
    assert schedule_name == "mixed with stages"
    assert_same(result, expected, 1e-12)
