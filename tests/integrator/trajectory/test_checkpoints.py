"""Every checkpoint setting gives the same gradient, within its limits on memory and work."""

import functools
import re
from typing import NamedTuple

import checkpoint_schedules as schedules
import pytest
import torch
from reference import VectorField, assert_same, compute_loss, run_script, with_gradients
from torch import nn

import pnode
from pnode import Checkpoints
from pnode._petsc.runtime import get_petsc

pytestmark = pytest.mark.filterwarnings("ignore:Numba not available")


def make_options(text):
    """Return the keyword `petsc_options`, with "ts_trajectory_" before each option's name."""
    return {"petsc_options": re.sub(r"-(?=\w)", "-ts_trajectory_", text)}


def make_checkpoints(*args, **kwargs):
    """Return the keyword `checkpoints`."""
    return {"checkpoints": Checkpoints(*args, **kwargs)}


class Strategy(NamedTuple):
    """Keywords of `solve`, and the expected `stats.checkpointing` for fixed and adaptive steps."""

    settings: dict
    fixed_name: str
    adaptive_name: str


def use_schedule(make_schedule):
    return Strategy(make_checkpoints(schedule=make_schedule), "schedule", "schedule")


STRATEGIES = {
    "states": Strategy(make_checkpoints(graphs=False), "states", "states"),
    "stages": Strategy(make_checkpoints(stages=True), "stages", "stages"),
    "one-state": Strategy(make_checkpoints(ram=1), "binomial", "online"),
    "ram": Strategy(make_checkpoints(ram=3), "binomial", "online"),
    "disk": Strategy(make_checkpoints(disk=3), "binomial", "online"),
    "ram-disk-stages": Strategy(
        make_checkpoints(ram=2, disk=2, stages=True), "binomial with stages", "online with stages"
    ),
    "bytes": Strategy(make_checkpoints("800kB"), "mixed", "online"),
    "bytes-disk": Strategy(make_checkpoints("800kB", ram=1, disk=2), "mixed", "online"),
    "bytes-stages": Strategy(
        make_checkpoints("30kB", stages=True), "mixed with stages", "online with stages"
    ),
    "revolve": use_schedule(lambda n: schedules.Revolve(n, 3)),
    "h-revolve": use_schedule(lambda n: schedules.HRevolve(n, 1, 3)),
    "periodic": use_schedule(lambda n: schedules.PeriodicDiskRevolve(n, 1)),
    "two-level": use_schedule(lambda n: schedules.TwoLevelCheckpointSchedule(5, 1)),
    "mixed": use_schedule(lambda n: schedules.MixedCheckpointSchedule(n, 3)),
    "single-memory": use_schedule(lambda n: schedules.SingleMemoryStorageSchedule()),
    "petsc-memory": Strategy(make_options("-type memory"), "PETSc memory", "PETSc memory"),
    "petsc-memory-states": Strategy(
        make_options("-type memory -solution_only"), "PETSc memory", "PETSc memory"
    ),
    "petsc-basic": Strategy(make_options("-type basic"), "PETSc basic", "PETSc basic"),
    "petsc-basic-states": Strategy(make_options("-solution_only 1"), "PETSc basic", "PETSc basic"),
    "petsc-stride": Strategy(make_options("-stride 4"), "PETSc stride", "two-level"),
    "petsc-stride-states": Strategy(
        make_options("-stride 4 -solution_only"), "PETSc stride", "two-level"
    ),
    "petsc-stride-ram": Strategy(
        make_options("-stride 6 -max_cps_ram 2 -solution_only"), "two-level", "two-level"
    ),
    "petsc-cps": Strategy(
        make_options("-max_cps_ram 2 -max_cps_disk 1 -solution_only"), "binomial", "online"
    ),
    "petsc-units": Strategy(
        make_options("-max_units_ram 20"), "mixed with stages", "online with stages"
    ),
    "petsc-online": Strategy(
        make_options("-max_cps_ram 3 -revolve_online -solution_only"), "online", "online"
    ),
}
# The first two take fixed steps. The others are adaptive, and reject their first step.
METHOD_SETTINGS = {
    "rk4": {"method": "rk4", "step_size": 0.07},
    "tsit5": {"method": "tsit5", "step_size": 0.07, "jumps": [0.55]},
    "bosh3": {"method": "bosh3", "atol": 3e-4, "first_step": 1},
    "dopri8": {
        "method": "dopri8",
        "atol": 3e-3,
        "first_step": 1,
        "max_step": 0.15,
        "jumps": [0.55],
    },
}


def train_stateful_model(settings, *, learns_times=False, backward_count=1):
    """Differentiate a model with dropout and batch normalization.

    Returns:
        The outputs, the gradients, the buffers and the next random numbers; and the solve's stats.
    """
    torch.manual_seed(2)
    f = VectorField(nn.BatchNorm1d(8), nn.Dropout(0.05))
    f.net[0].bias = None  # The normalization would make its gradient zero.
    y0 = torch.randn(6, 3, requires_grad=True)
    t = torch.linspace(1, 0, 40).requires_grad_(learns_times)
    solution = pnode.solve(f, y0, t, **settings)
    inputs = [y0, *f.parameters()]
    if learns_times:
        inputs.append(t)
    loss = compute_loss(solution.ys)
    gradients = [
        torch.autograd.grad(loss, inputs, retain_graph=index < backward_count - 1)
        for index in range(backward_count)
    ]
    buffers = [buffer.double() for buffer in f.buffers()]
    return (solution.ys, gradients, buffers, torch.rand(3)), solution.stats


@functools.cache
def train_with_stored_graphs(method, **kwargs):
    result, _ = train_stateful_model(METHOD_SETTINGS[method], **kwargs)
    return result


def solve_decay(end_time, **settings):
    """Return the outputs and gradient of y' = -y^2, by default with unit steps; and the stats."""
    y0 = torch.ones(5, requires_grad=True)
    settings = {"method": "rk4", "step_size": 1} | settings
    solution = pnode.solve(lambda t, y: -y * y, y0, [0, end_time], **settings)
    return with_gradients(solution.ys, [y0]), solution.stats


@pytest.mark.parametrize(
    ("strategy_name", "method"),
    [
        ("states", "tsit5"),
        pytest.param("stages", "dopri8", marks=pytest.mark.slow),
        ("one-state", "rk4"),
        ("ram", "tsit5"),
        pytest.param("ram", "bosh3", marks=pytest.mark.slow),
        ("disk", "bosh3"),
        ("ram-disk-stages", "rk4"),
        pytest.param("ram-disk-stages", "bosh3", marks=pytest.mark.slow),
        ("bytes", "tsit5"),
        pytest.param("bytes", "dopri8", marks=pytest.mark.slow),
        ("bytes-disk", "rk4"),
        ("bytes-stages", "tsit5"),
        pytest.param("bytes-stages", "bosh3", marks=pytest.mark.slow),
        pytest.param("revolve", "dopri8", marks=pytest.mark.slow),
        ("h-revolve", "rk4"),
        ("periodic", "tsit5"),
        pytest.param("two-level", "bosh3", marks=pytest.mark.slow),
        ("mixed", "tsit5"),
        ("single-memory", "rk4"),
        ("petsc-memory", "rk4"),
        pytest.param("petsc-memory", "dopri8", marks=pytest.mark.slow),
        ("petsc-memory-states", "bosh3"),
        ("petsc-basic", "bosh3"),
        ("petsc-basic-states", "tsit5"),
        ("petsc-stride", "tsit5"),
        pytest.param("petsc-stride", "dopri8", marks=pytest.mark.slow),
        ("petsc-stride-states", "rk4"),
        pytest.param("petsc-stride-ram", "bosh3", marks=pytest.mark.slow),
        ("petsc-cps", "rk4"),
        pytest.param("petsc-cps", "dopri8", marks=pytest.mark.slow),
        ("petsc-units", "tsit5"),
        ("petsc-online", "rk4"),
    ],
)
def test_checkpointed_gradient_equals_that_from_stored_graphs(strategy_name, method):
    strategy = STRATEGIES[strategy_name]
    training = {
        "learns_times": method in ("tsit5", "bosh3"),
        "backward_count": 2 if method in ("rk4", "bosh3") else 1,
    }
    result, stats = train_stateful_model(METHOD_SETTINGS[method] | strategy.settings, **training)
    assert_same(result, train_with_stored_graphs(method, **training), 1e-12)
    assert stats.steps > 6
    if "step_size" in METHOD_SETTINGS[method]:
        assert stats.checkpointing == strategy.fixed_name
    else:
        assert stats.checkpointing == strategy.adaptive_name
        assert stats.rejected_steps > 0


@pytest.mark.parametrize(
    "strategy_name", ["bytes", "ram-disk-stages", "mixed", "petsc-memory", "petsc-stride-states"]
)
def test_checkpoints_do_not_change_the_gradient_of_a_traced_function(strategy_name):
    settings = METHOD_SETTINGS["tsit5"] | {"compile": True}
    actual, _ = train_stateful_model(settings | STRATEGIES[strategy_name].settings)
    expected, _ = train_stateful_model(settings)
    assert_same(actual, expected, 1e-12)


@pytest.mark.parametrize("storage_option", ["", "-solution_only"])
def test_petsc_trajectory_is_correct_for_each_step_count(storage_option):
    modes = ["-type memory", "-type basic", "-stride 2", "-stride 3", "-stride 5"]
    for step_count in range(1, 12):
        expected, _ = solve_decay(step_count)
        for mode in modes:
            actual, _ = solve_decay(step_count, **make_options(f"{mode} {storage_option}"))
            assert_same(actual, expected, 1e-12)


@pytest.mark.slow
def test_petsc_memory_trajectory_grows_during_an_adaptive_solve():
    settings = {"method": "bosh3", "step_size": None, "max_step": 1e-3}
    actual, _ = solve_decay(1.1, **settings, **make_options("-type memory"))
    expected, _ = solve_decay(1.1, **settings)
    assert_same(actual, expected, 1e-12)


def count_recomputed_steps(step_count, settings):
    """Return `stats.recomputed_steps`, after checking it against PETSc's count of TSStep calls."""
    log = get_petsc().Log
    solve_decay(1)  # Creating a TS registers the event.
    log.begin()
    event = log.Event("TSStep")
    initial_count = event.getPerfInfo()["count"]
    _, stats = solve_decay(step_count, **settings)
    assert event.getPerfInfo()["count"] - initial_count == step_count + stats.recomputed_steps
    return stats.recomputed_steps


@pytest.mark.parametrize(
    ("settings", "expected_count"),
    [
        (make_checkpoints(ram=3), 15),
        (make_checkpoints(ram=3, stages=True), 6),
        (make_options("-max_cps_ram 3 -solution_only 1"), 15),
        (make_options("-max_cps_ram 3"), 6),
        (make_checkpoints(graphs=False), 10),
        (make_options("-type memory -solution_only"), 9),
        ({}, 0),
    ],
)
def test_ten_steps_need_the_expected_recomputations(settings, expected_count):
    assert count_recomputed_steps(10, settings) == expected_count


@pytest.mark.parametrize(
    ("step_count", "settings", "max_count"),
    [
        (100, make_checkpoints(15 * 40, stages=True), 162),  # One state takes 40 bytes.
        (100, make_checkpoints(60 * 40, stages=True), 86),
        (100, make_options("-max_units_ram 15 -memory_type cams"), 162),
        (100, make_options("-max_units_ram 60"), 86),
        pytest.param(
            1000,
            make_options("-max_cps_ram 20 -revolve_online -solution_only"),
            4801 - 1000,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_recomputations_of_a_long_solve_are_bounded(step_count, settings, max_count):
    assert count_recomputed_steps(step_count, settings) <= max_count


@pytest.mark.parametrize("stores_stages", [False, True])
def test_adaptive_solve_stays_within_its_checkpoint_count(stores_stages):
    checkpoints = Checkpoints(ram=4, disk=1, stages=stores_stages)
    _, stats = solve_decay(
        2, method="bosh3", step_size=None, max_step=0.01, checkpoints=checkpoints
    )
    assert stats.steps >= 200
    assert stats.peak_checkpoints == 5


def test_larger_memory_budget_recomputes_fewer_steps():
    expected, unlimited_stats = solve_decay(60)
    recomputed_counts = []
    for fraction in (0.05, 0.2, 0.6, 1.0):
        budget = int(fraction * unlimited_stats.peak_bytes)
        result, stats = solve_decay(60, checkpoints=Checkpoints(budget))
        assert_same(result, expected, 1e-12)
        assert budget / 2 < stats.peak_bytes <= budget
        recomputed_counts.append(stats.recomputed_steps)
    assert 60 > recomputed_counts[0] > recomputed_counts[1] > recomputed_counts[2] > 0
    assert recomputed_counts[3] == 0


@pytest.mark.parametrize(
    ("method", "is_traced"),
    [
        ("rk4", False),
        ("tsit5", True),
        pytest.param("bosh3", False, marks=pytest.mark.slow),
        pytest.param("dopri8", True, marks=pytest.mark.slow),
    ],
)
def test_insufficient_budget_error_names_the_minimum(method, is_traced):
    settings = METHOD_SETTINGS[method] | {"compile": is_traced}
    with pytest.raises(ValueError, match="too small for one step") as raised:
        train_stateful_model(settings | make_checkpoints("1kB"))
    min_bytes = int(re.search(r"at least memory=(\d+)", str(raised.value))[1])

    result, stats = train_stateful_model(settings | make_checkpoints(min_bytes))
    expected, _ = train_stateful_model(settings)
    assert_same(result, expected, 1e-12)
    assert stats.peak_bytes <= min_bytes
    with pytest.raises(ValueError, match="too small"):
        train_stateful_model(settings | make_checkpoints(min_bytes - 1))


def test_graphs_that_grow_during_the_solve_stay_within_the_budget():
    def f(t, y):
        layer_count = 5 if t > 0.6 else 1
        for _ in range(layer_count):
            y = y.sin()
        return y

    def run_solve(**settings):
        y0 = torch.linspace(0, 1, 1000, requires_grad=True)
        solution = pnode.solve(f, y0, [0, 1], method="rk4", step_size=0.02, **settings)
        return with_gradients(solution.ys, [y0]), solution.stats

    result, stats = run_solve(checkpoints=Checkpoints("1MB"))
    expected, unlimited_stats = run_solve()
    assert_same(result, expected, 1e-12)
    assert stats.peak_bytes <= 10**6 < unlimited_stats.peak_bytes


class Square(torch.autograd.Function):
    """Stores a tensor as an attribute of `ctx`, bypassing `save_for_backward`."""

    @staticmethod
    def forward(ctx, x):
        ctx.derivative = 2 * x
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.derivative


@pytest.mark.parametrize("activation", [torch.sin, Square.apply, lambda x: x.clone()[:].relu_()])
def test_peak_bytes_counts_saved_activations(activation):
    width = 100_000
    weight = torch.randn(2, width, requires_grad=True)

    def f(t, y):
        return activation(y @ weight).mean().expand(2)

    solution = pnode.solve(f, torch.ones(2), [0, 1, 2], method="euler")
    saved_bytes = 2 * 8 * width  # Each of two steps saves one float64 activation.
    # The estimate also allows for heap fragmentation.
    assert saved_bytes < solution.stats.peak_bytes < 2.1 * saved_bytes


def test_schedule_with_excessive_recomputation_warns():
    y0 = torch.ones(1, requires_grad=True)
    with pytest.warns(UserWarning, match="more than 100 times"):
        pnode.solve(lambda t, y: -y, y0, [0, 200], step_size=1, checkpoints=Checkpoints(ram=1))


@pytest.mark.parametrize(
    ("size", "expected"), [("2GiB", 2**31), ("1.5 kB", 1500), ("64M", 64 * 10**6), (2e3, 2000)]
)
def test_memory_size_is_converted_to_bytes(size, expected):
    assert Checkpoints(size).memory == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"memory": "lots"}, "2GiB"),
        ({"memory": -1}, "2GiB"),
        ({"ram": "2GiB"}, "memory="),
        ({"ram": 0}, "at least one"),
        ({"memory": "1GB", "ram": 0}, "at least one"),
        ({"schedule": schedules.Revolve(4, 2)}, "function of the number of steps"),
        ({"schedule": print, "ram": 2}, "its own limits"),
        ({"directory": 3}, "a path"),
    ],
)
def test_invalid_checkpoints_arguments_raise(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Checkpoints(**arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-type visualization", "memory, basic"),
        ("-type basic -max_cps_ram 3", "use the type memory"),
        ("-memory_type petsc -max_cps_ram 3", "revolve or cams"),
        ("-max_cps_ram 3 -max_units_ram 9", "one of the two"),
        ("-revolve_online", "need a limit"),
        ("-max_cps_ram 0", "no checkpoint"),
        ("-max_units_ram 3 -memory_type revolve", "5 unit"),
        ("-stride x", "whole number"),
        ("-solution_only maybe", "one of"),
        ("-keep_file", "valid ones"),
    ],
)
def test_invalid_trajectory_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        solve_decay(3, **make_options(options))


def test_unused_directory_option_warns():
    with pytest.warns(UserWarning, match="nothing goes to disk"):
        solve_decay(3, checkpoints=Checkpoints(ram=2), **make_options("-dirname unused"))


@pytest.mark.slow
def test_command_line_overrides_the_checkpoints_keyword(tmp_path):
    source = """
        import torch
        import pnode

        y0 = torch.ones(2, requires_grad=True)
        settings = {"step_size": 0.1, "checkpoints": pnode.Checkpoints(ram=2)}
        solution = pnode.solve(lambda t, y: -y * y, y0, [0, 1], **settings)
        solution.ys.sum().backward()
        print(solution.stats.checkpointing)
    """
    process = run_script(tmp_path, source, "-ts_trajectory_stride", "4", "-ts_trajectory_monitor")
    assert "PETSc stride" in process.stdout
    assert "Load stack from file" in process.stdout

    process = run_script(tmp_path, source, "-ts_trajectory_monitor", "-options_left")
    assert "binomial" in process.stdout
    assert "Reverse(step_index=9)" in process.stdout
    assert "no unused options" in process.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]
