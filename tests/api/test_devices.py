"""States outside host memory: on a fake device, and on a GPU if there is one."""

import contextlib

import pytest
import torch
from device_scenarios import FEW_CHECKPOINTS, FIXED_STEPS, SCENARIOS, TensorFactory, move_to_cpu
from fake_device import (
    FAKE_DEVICE,
    FakeDefaultDeviceMode,
    FakeDeviceMode,
    requires_gpu,
)
from reference import VectorField, assert_same, with_gradients

import pnode
from pnode._checkpointing.actions import DISK, RAM
from pnode._checkpointing.storage import CheckpointDirectory, CheckpointKey, CheckpointStore
from pnode._core import system_memory
from pnode._core.layout import HOST
from pnode._petsc import ts_pool, vectors

SETTINGS = {
    "fixed": {"method": "rk4", "step_size": 0.1},
    "adaptive": {"method": "dopri8", "atol": torch.full((3,), 1e-6, dtype=torch.float64)},
    "disk": {"step_size": 0.1, "checkpoints": pnode.Checkpoints(ram=2, disk=2, stages=True)},
    "states": {"rtol": 1e-5, "checkpoints": pnode.Checkpoints(graphs=False)},
    "implicit": {"method": "cn", "step_size": 0.25},
    "cost": {"rtol": 1e-5, "cost": lambda t, y: ((9 * y).sin(), (t * y).sum().cpu())},
    "event": {"rtol": 1e-5, "event": lambda t, y: y.sin().mean() + 8 * t - 4},
}
# The fake device cannot create inference tensors.
FAKE_DEVICE_SCENARIOS = [name for name in SCENARIOS if name != "inference"]
FAST_SCENARIOS = ["entry_points", "stiff_dense", "delayed_algebraic", "cost", "penalty"]


def solve_on_device(device, **settings):
    """Return the outputs and the gradients, on the CPU, of a solve whose state is on `device`."""
    torch.manual_seed(0)
    weight = torch.randn(3, 3, requires_grad=True)
    y0 = torch.randn(4, 3, requires_grad=True)
    t = torch.tensor([0, 0.33, 0.71, 1], requires_grad=True)
    device_weight = weight.to(device)

    def f(t, y):
        return (y @ device_weight).tanh() * t.cos()

    solution = pnode.solve(f, y0.to(device), t, **settings)
    assert solution.ys.device.type == torch.device(device).type
    outputs = [solution.ys, *(solution.cost or ()), solution.event_t]
    host_outputs = [output.cpu() for output in outputs if output is not None]
    return with_gradients(host_outputs, [weight, y0, t])


def set_free_device_memory(monkeypatch, byte_count):
    function_name = system_memory.get_free_device_memory.__name__
    monkeypatch.setattr(system_memory, function_name, lambda device: byte_count)


@pytest.fixture
def small_device_memory(monkeypatch):
    set_free_device_memory(monkeypatch, 1000)
    yield
    ts_pool.clear_stepper_pool()


@pytest.mark.usefixtures("small_device_memory")
@pytest.mark.parametrize("name", SETTINGS)
def test_solve_on_fake_device_matches_cpu(name, monkeypatch):
    monkeypatch.setattr(vectors, "MIN_TORCH_VECTOR_SIZE", 0)  # For the same order of summation.
    expected = solve_on_device("cpu", compile=False, **SETTINGS[name])  # For the same kernels.
    with FakeDeviceMode():
        assert_same(solve_on_device(FAKE_DEVICE, **SETTINGS[name]), expected, 1e-12)
    expected_device = HOST if name == "implicit" else FAKE_DEVICE
    assert ts_pool._serial_pool[-1].layout.vector_device == expected_device


@pytest.mark.usefixtures("small_device_memory")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in FAST_SCENARIOS else pytest.mark.slow)
        for name in FAKE_DEVICE_SCENARIOS
    ],
)
def test_scenario_on_fake_device_matches_cpu(name):
    """The fake device is also PyTorch's default device."""
    expected = SCENARIOS[name](TensorFactory("cpu"))
    with FakeDeviceMode(), FakeDefaultDeviceMode():
        assert_same(move_to_cpu(SCENARIOS[name](TensorFactory(FAKE_DEVICE))), expected, 1e-9)


@pytest.mark.usefixtures("small_device_memory")
@pytest.mark.parametrize(
    "name",
    [
        "imex",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("singular_mass", "dae_and_residual", "flow_implicit", "penalty_implicit")
        ),
    ],
)
def test_matrix_free_implicit_solve_stays_on_fake_device(name):
    expected = SCENARIOS[name](TensorFactory("cpu"))
    ts_pool.clear_stepper_pool()
    with FakeDeviceMode():
        actual = SCENARIOS[name](TensorFactory(FAKE_DEVICE), linear_solver="gmres")
        assert_same(move_to_cpu(actual), expected, 1e-9)
    assert {stepper.layout.vector_device for stepper in ts_pool._serial_pool} == {FAKE_DEVICE}


@pytest.mark.usefixtures("small_device_memory")
@pytest.mark.parametrize("options", ["-ksp_type bcgs", "-snes_linesearch_type bt"])
def test_other_solvers_of_petsc_run_on_fake_device(options):
    settings = {**SETTINGS["implicit"], "linear_solver": "gmres", "petsc_options": options}
    expected = solve_on_device("cpu", **SETTINGS["implicit"])
    with FakeDeviceMode():
        assert_same(solve_on_device(FAKE_DEVICE, **settings), expected, 1e-9)
    assert ts_pool._serial_pool[-1].layout.vector_device == FAKE_DEVICE


@pytest.mark.usefixtures("small_device_memory")
def test_recomputation_restores_cpu_autocast_for_device_state():
    field = VectorField().float()
    y0 = torch.randn(4, 3).float()

    def compute_gradients(device):
        def f(t, y):
            return field(t.cpu(), y.cpu()).float().to(device)

        with torch.autocast("cpu"):
            ys = pnode.solve(
                f, y0.to(device), [0, 1], **FIXED_STEPS, checkpoints=FEW_CHECKPOINTS
            ).ys
        return with_gradients(ys.cpu(), list(field.parameters()))

    expected = compute_gradients("cpu")
    with FakeDeviceMode():
        assert_same(compute_gradients(FAKE_DEVICE), expected, 1e-6)


@pytest.mark.parametrize(
    "device", [FAKE_DEVICE, pytest.param("cuda", marks=[pytest.mark.gpu, requires_gpu])], ids=str
)
def test_checkpoints_move_from_device_to_host_to_disk(device, monkeypatch, tmp_path):
    # The store may use a quarter of the free memory: two vectors of 80 bytes.
    set_free_device_memory(monkeypatch, 4 * 2 * 80)
    store = CheckpointStore(CheckpointDirectory(tmp_path))
    keys = [CheckpointKey(index, is_stage_data=False, storage=RAM) for index in range(4)]
    with FakeDeviceMode() if device == FAKE_DEVICE else contextlib.nullcontext():
        for key in keys:
            store.save(key, [torch.full((10,), float(key.step_index), device=device)], None)
        assert [store._entries[key][0][0].is_cpu for key in keys] == [True, True, False, False]
        for index in (0, 3):
            store.move_to_disk(keys[index])
            keys[index] = keys[index]._replace(storage=DISK)
        target = torch.empty(10, device=device)
        for key in keys:
            store.load(key, [target])
            assert target.cpu().tolist() == [key.step_index] * 10


def test_autograd_multithreading_is_disabled_only_during_solve(eager):
    observed_flags = set()

    def f(t, y):
        observed_flags.add(torch.autograd.is_multithreading_enabled())
        y.register_hook(lambda _: observed_flags.add(torch.autograd.is_multithreading_enabled()))
        return -y

    y0 = torch.ones(2, requires_grad=True)
    pnode.solve(f, y0, [0, 1], method="rk4", step_size=0.25, **eager).ys.sum().backward()
    assert observed_flags == {False}
    assert torch.autograd.is_multithreading_enabled()


@pytest.mark.gpu
@requires_gpu
@pytest.mark.parametrize(
    ("name", "compile", "stream"),
    [
        ("fixed", False, "default"),
        ("fixed", True, "side"),
        ("adaptive", True, "default"),
        ("adaptive", False, "side"),
        ("disk", False, "side"),
        ("states", True, "default"),
        ("implicit", True, "side"),
        ("cost", False, "default"),
        ("event", True, "default"),
    ],
)
def test_solve_on_gpu_matches_cpu(name, compile, stream):
    with torch.cuda.stream(torch.cuda.Stream() if stream == "side" else None):
        actual = solve_on_device("cuda", compile=compile, **SETTINGS[name])
    assert_same(actual, solve_on_device("cpu", **SETTINGS[name]), 1e-9)


@pytest.mark.gpu
@requires_gpu
def test_recomputation_reproduces_dropout_on_gpu():
    results = []
    for checkpoints in (None, pnode.Checkpoints(ram=2)):
        torch.manual_seed(0)
        f = VectorField(torch.nn.Dropout()).float().cuda()
        y0 = torch.randn(5, 3).float().cuda()
        ys = pnode.solve(f, y0, [0, 1], method="rk4", step_size=0.1, checkpoints=checkpoints).ys
        results.append(with_gradients(ys.cpu(), f.parameters()))
    assert_same(*results, 1e-5)
