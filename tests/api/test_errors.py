"""Invalid input and failed solves raise errors that name the cause, and later solves work."""

import gc
import math
import pickle
import shutil
import signal
import sys
import traceback
import weakref

import pytest
import torch
from reference import VectorField, assert_like_backprop, with_gradients

import pnode
from pnode._petsc import ts_pool

NAN = math.nan


def decay(t, y):
    return -y


@pytest.fixture(autouse=True)
def check_next_solve():
    """After each test, check that a fixed-step and an adaptive solve give correct results."""
    yield

    def scenario(solver):
        y0 = torch.ones(3, requires_grad=True)
        return with_gradients(solver(VectorField(), y0, torch.linspace(0, 1, 3)), [y0])

    assert_like_backprop(scenario, {})
    assert pnode.odeint(decay, torch.ones(3), [0, 1])[-1, 0] == pytest.approx(math.exp(-1))


@pytest.mark.parametrize(
    ("overrides", "error_type", "message"),
    [
        ({"t": [0, 2, 1]}, ValueError, r"t\[1\] = 2 and t\[2\] = 1"),
        ({"t": [0, 1, 1]}, ValueError, "strictly"),
        ({"t": [0, 1, 0]}, ValueError, "strictly"),
        ({"t": []}, ValueError, "empty"),
        ({"t": [0, NAN]}, ValueError, "finite"),
        ({"t": [0, math.inf]}, ValueError, "finite"),
        ({"t": torch.zeros(2, 2)}, ValueError, r"t has shape \(2, 2\), but y0 has 3 samples"),
        ({"t": 1.0}, ValueError, "one-dimensional"),
        ({"t": "01"}, TypeError, "sequence of times"),
        ({"t": torch.tensor([0j, 1j])}, TypeError, "real"),
        ({"y0": torch.tensor([1, NAN])}, ValueError, "y0 contains NaN"),
        ({"y0": torch.tensor([1, NAN]), "compile": True}, ValueError, "y0 contains NaN"),
        ({"y0": torch.tensor([1, NAN]), "t": [0]}, ValueError, "y0 contains NaN"),
        ({"y0": torch.tensor([1, 2])}, TypeError, r"torch.int64.*\.float\(\)"),
        ({"y0": [1.0, 2.0]}, TypeError, "as_tensor"),
        ({"y0": ()}, ValueError, "no tensor"),
        ({"y0": torch.eye(2).to_sparse()}, TypeError, "to_dense"),
        ({"func": None}, TypeError, "callable"),
        ({"func": lambda t, y: y[:2]}, ValueError, r"shape \(2,\) for a state of shape \(3,\)"),
        ({"func": lambda t, y: y[None], "compile": True}, ValueError, r"shape \(1, 3\)"),
        ({"func": lambda t, y: y.sum()}, ValueError, "expand_as"),
        ({"func": lambda t, y: None}, TypeError, "returned NoneType"),
        ({"func": lambda t, y: 1j * y}, TypeError, "Make y0 complex"),
        ({"func": lambda t, y: y[:1], "y0": (torch.ones(1),) * 2}, TypeError, "tuple of 2"),
        ({"func": lambda t, y: {"b": y["a"]}, "y0": {"a": torch.ones(1)}}, TypeError, "keys"),
        ({"method": "dopri"}, ValueError, "Did you mean 'dopri.'.*bosh3.*tsit5"),
        ({"method": "explicit_adams", "options": {"max_order": 4}}, ValueError, "nearest.*'rk4'"),
        ({"method": "radauIIA5"}, ValueError, "nearest.*'stiff'"),
        ({"method": "gl6"}, ValueError, "nearest.*'stiff'"),
        ({"method": "scipy_solver"}, ValueError, "nearest.*'stiff'"),
        ({"options": {"stepsize": 0.1}}, ValueError, "Did you mean 'step_size'.*first_step"),
        ({"options": {"step_size": 0.1}, "step_size": 0.1}, ValueError, "not both"),
        ({"options": {"dtype": torch.int32}}, TypeError, "floating dtype"),
        ({"stepsize": 0.1}, TypeError, "Did you mean 'step_size'.*first_step"),
        ({"interp": "quadratic"}, ValueError, "cubic, linear"),
        ({"step_size": 0}, ValueError, "step_size must be positive"),
        ({"step_size": NAN}, ValueError, "step_size must be positive"),
        ({"step_size": "0.1"}, TypeError, "one number"),
        ({"step_size": 1e-12}, ValueError, "1,000,000,000,000 steps.*max_steps"),
        ({"step_size": 5e-324}, ValueError, "max_steps"),
        ({"step_size": 0.1, "grid": [0, 1]}, ValueError, "not both"),
        ({"grid": [0, 0.5]}, ValueError, r"to t\[-1\] = 1"),
        ({"grid": [0, 0.6, 0.5, 1]}, ValueError, "strictly"),
        ({"jumps": [NAN]}, ValueError, "jumps contains NaN"),
        ({"rtol": -1}, ValueError, "rtol must be finite"),
        ({"rtol": 0, "atol": 0}, ValueError, "both zero"),
        ({"atol": torch.ones(2)}, ValueError, r"broadcasts to \(3,\)"),
        ({"atol": (1, 1, 1), "y0": (torch.ones(1),) * 2}, ValueError, "each of the 2"),
        ({"safety": 2}, ValueError, "safety"),
        ({"min_step": 0.5, "max_step": 0.1}, ValueError, "max_step"),
        ({"norm": 3}, TypeError, "norm must be a function"),
        ({"norm": abs}, ValueError, "one number"),
        ({"method": ["rk4"]}, TypeError, "valid ones"),
        ({"options_prefix": 3}, ValueError, "must be a name"),
        ({"max_step": 1e-12}, ValueError, "max_step"),
        ({"checkpoints": "2GiB"}, TypeError, "pnode.Checkpoints"),
        ({"event": decay}, TypeError, "its event_t"),
    ],
)
def test_invalid_input_raises_with_cause(overrides, error_type, message):
    with pytest.raises(error_type, match=message):
        pnode.odeint(**{"func": decay, "y0": torch.ones(3), "t": [0, 1]} | overrides)


@pytest.mark.parametrize(
    ("settings", "dtype", "solver_config"),
    [
        ({}, torch.float32, "graphs"),
        ({}, torch.float64, "few-states"),
        ({}, torch.float64, "traced-graphs"),
        ({}, torch.float32, "traced-few-states"),
        ({"method": "rk4", "step_size": 0.01}, torch.float32, "states"),
        ({"method": "rk4", "step_size": 0.01}, torch.float64, "stages"),
        ({"method": "rk4", "step_size": 0.01}, torch.float64, "petsc"),
        ({"method": "rk4", "step_size": 0.01}, torch.float32, "traced-states"),
    ],
    indirect=["solver_config"],
)
def test_blow_up_raises_with_partial_results(settings, dtype, solver_config):
    y0 = torch.ones(1, dtype=dtype, requires_grad=True)
    with pytest.raises(pnode.SolverError, match="blows up") as caught:
        pnode.solve(lambda t, y: y * y, y0, [0, 0.5, 2], **settings, **solver_config)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.t == pytest.approx(1, abs=0.03)
    assert error.stats.steps > 0
    assert error.ys.flatten().tolist() == pytest.approx([1, 2], rel=1e-5)


def test_overflow_of_state_dtype_raises():
    with pytest.raises(pnode.SolverError, match="blows up"):
        y0 = torch.zeros(1, dtype=torch.float16)
        pnode.solve(lambda t, y: torch.full_like(y, 6e4), y0, [0, 2], method="euler")


@pytest.mark.parametrize(
    ("direction", "start", "settings", "solver_config"),
    [
        (1, -1, {}, "graphs"),
        (1, 0.5, {}, "traced-graphs"),
        (-1, 0.5, {}, "few-states"),
        (-1, -1, {}, "traced-states"),
        (1, -1, {"method": "euler", "step_size": 0.1}, "stages"),
        (1, 0.5, {"method": "euler", "step_size": 0.1}, "petsc"),
        (-1, 0.5, {"method": "euler", "step_size": 0.1}, "traced-few-states"),
        (1, 0.5, {"min_step": 0.01}, "states"),
        (-1, -1, {"min_step": 0.01}, "graphs"),
        (-1, 0.5, {"min_step": 0.01}, "traced-graphs"),
    ],
    indirect=["solver_config"],
)
def test_nan_from_f_raises_at_its_time(direction, start, settings, solver_config):
    def f(t, y):
        return torch.where(direction * t > start, NAN, -y)

    with pytest.raises(pnode.SolverError, match="NaN") as caught:
        pnode.solve(
            f, torch.ones(3, requires_grad=True), [0, direction], **settings, **solver_config
        )
    assert caught.value.t == pytest.approx(direction * max(start, 0), abs=0.11)


def test_nan_in_slope_used_only_for_interpolation_raises():
    def f(t, y):
        return torch.where(t == 1, NAN, -y)

    with pytest.raises(pnode.SolverError, match="NaN"):
        pnode.solve(f, torch.ones(3), [0, 0.9, 1], method="euler", step_size=0.5)


def test_stiff_problem_raises_before_exhausting_default_max_steps():
    def stiff(t, y):
        return -1e9 * y

    with pytest.raises(pnode.SolverError, match=r"500 steps, \d+% rejected.*stiff.*max_steps"):
        pnode.solve(stiff, torch.ones(3), [0, 1], max_steps=500)
    with pytest.raises(pnode.SolverError, match=r"stiff.*max_steps") as caught:
        pnode.solve(stiff, torch.ones(3), [0, 1])
    assert caught.value.stats.steps < 10_000


class UserError(Exception):
    pass


@pytest.mark.parametrize(
    ("method", "error_type", "eager"),
    [
        ("rk4", UserError, "graphs"),
        ("rk4", KeyboardInterrupt, "petsc"),
        ("rk4", UserError, "stages"),
        ("dopri5", UserError, "states"),
        ("dopri5", KeyboardInterrupt, "few-states"),
    ],
    indirect=["eager"],
)
def test_exception_from_f_keeps_traceback_and_cause(method, error_type, eager):
    def failing_rhs(t, y):
        if t > 0.5:
            raise error_type("injected") from ZeroDivisionError()
        return -y

    with pytest.raises(error_type, match="injected") as caught:
        pnode.solve(failing_rhs, torch.ones(3), [0, 1], method=method, **eager)
    assert traceback.extract_tb(caught.tb)[-1].name == "failing_rhs"
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    if error_type is not KeyboardInterrupt:
        assert "at t=0." in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("error_type", "eager"),
    [
        (UserError, "graphs"),
        (KeyboardInterrupt, "states"),
        (UserError, "few-states"),
        (KeyboardInterrupt, "stages"),
        (UserError, "petsc"),
    ],
    indirect=["eager"],
)
def test_exception_in_backward_propagates_and_restores_hooks(error_type, eager):
    def raise_error(grad):
        raise error_type("injected")

    def f(t, y):
        y.register_hook(raise_error)
        return y * weight

    weight = torch.ones(3, requires_grad=True)
    weight.register_hook(lambda grad: 2 * grad)
    ys = pnode.odeint(f, torch.ones(3, requires_grad=True), [0, 1], method="rk4", **eager)
    with pytest.raises(error_type, match="injected"):
        ys.sum().backward()
    assert torch.autograd.grad(weight.sum(), weight)[0][0] == 2


@pytest.mark.parametrize(
    ("delay", "solver_config"),
    [
        (0.002, "graphs"),
        (0.008, "graphs"),
        (0.004, "states"),
        (0.01, "states"),
        (0.006, "few-states"),
        (0.012, "few-states"),
        (0.008, "stages"),
        (0.014, "stages"),
        (0.01, "petsc"),
        (0.016, "petsc"),
        (0.012, "traced-graphs"),
        (0.002, "traced-graphs"),
        (0.014, "traced-states"),
        (0.004, "traced-states"),
        (0.016, "traced-few-states"),
        (0.006, "traced-few-states"),
    ],
    indirect=["solver_config"],
)
def test_keyboard_interrupt_propagates_from_any_point(delay, solver_config):
    f = VectorField()
    y0 = torch.ones(3)
    pnode.odeint(f, y0, [0, 1], **solver_config)
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay)
            for _ in range(1000):
                pnode.odeint(f, y0, [0, 1], **solver_config).sum().backward()
    finally:
        signal.signal(signal.SIGALRM, previous_handler)
        # The interrupt can occur inside torch's grad-mode context managers.
        torch.set_grad_enabled(mode=True)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"method": "stiff"},
        {"method": "stiff", "linear_solver": lambda t, y, a: torch.eye(3)},
    ],
)
def test_petsc4py_raises_no_internal_exception_during_solve(settings):
    """Its Cython frames run only to build a traceback, and would discard a KeyboardInterrupt."""
    filenames = set()
    ts_pool.clear_stepper_pool()
    sys.setprofile(lambda frame, *_: filenames.add(frame.f_code.co_filename))
    try:
        pnode.odeint(decay, torch.ones(3, requires_grad=True), [0, 1], **settings).sum().backward()
    finally:
        sys.setprofile(None)
    assert __file__ in filenames
    assert not [name for name in filenames if name.endswith((".pxi", ".pyx"))]


@pytest.mark.parametrize(("module", "name"), [(weakref, "finalize"), (shutil, "rmtree")])
def test_interrupt_during_directory_creation_or_removal_leaves_no_files(
    module, name, monkeypatch, tmp_path
):
    def interrupt(*_, **__):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(module, name, interrupt)
    checkpoints = pnode.Checkpoints(ram=1, disk=2, directory=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        pnode.odeint(
            VectorField(), torch.ones(3), [0, 1], step_size=0.1, checkpoints=checkpoints
        ).sum().backward()
    gc.collect()
    assert not list(tmp_path.iterdir())
