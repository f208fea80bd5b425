"""`stats.eager_reason` and the logger "pnode" tell why f runs in eager mode, and where."""

import inspect
import logging
import pickle
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import pnode

TIMES = torch.tensor([0.0, 1.0], dtype=torch.float64)
OPTIONS = {"method": "euler", "step_size": 0.5}
STATE = types.SimpleNamespace(latest=0.0, table=np.ones(3), count=0)


def print_state(t, y):
    slope = -y
    print(end="")  # The cause.
    return slope


def store_state(t, y):
    STATE.latest = y  # The cause.
    return -y


def read_array(t, y):
    slope = -y
    return slope * STATE.table[0]  # The cause.


def draw_number(t, y):
    return y * random.random()  # The cause.


def branch_on_time(t, y):
    if t > 0.7:  # The cause.
        return y
    return -y


def read_counter(t, y):
    STATE.count += 1
    return y / STATE.count  # The cause.


def apply_dropout(t, y):
    return nn.functional.dropout(y)  # The cause.


def find_cause_location(function):
    lines, first_line = inspect.getsourcelines(function)
    offset = next(index for index, line in enumerate(lines) if "# The cause." in line)
    return f"({__file__}:{first_line + offset})"


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (print_state, "f uses print"),
        (store_state, "f assigns to .latest"),
        (read_array, "STATE.table is of the type ndarray"),
        (draw_number, "f uses random.random"),
        (branch_on_time, "f converts a tensor"),
        (read_counter, "depends on its value"),
        (apply_dropout, "dropout in training mode"),
    ],
)
def test_reason_names_the_cause_and_its_line_in_every_solve(f, cause):
    for _ in range(2):
        stats = pnode.solve(lambda t, y: f(t, y), torch.ones(3), TIMES, **OPTIONS).stats
        assert stats.compiler == "eager"
        assert cause in stats.eager_reason
        assert stats.eager_reason.endswith(find_cause_location(f))


def solve_transformed(f):
    layer = pnode.NeuralODE(f, TIMES, **OPTIONS)
    torch.func.grad(lambda y0: layer(y0).sum())(torch.ones(3))
    return layer.stats


def advance_online(f):
    weight = torch.ones(3, requires_grad=True)
    online = pnode.OnlineSensitivity(lambda t, y: weight * f(t, y), torch.ones(3), 0.0, [weight])
    online.advance(0.1)
    return online.stats


def solve_with(equation, y0=None, **options):
    y0 = torch.ones(2, 3) if y0 is None else y0
    return pnode.solve(equation, y0, TIMES, **options).stats


ENTRY_POINTS = {
    "batched": lambda f: solve_with(f, batched=True),
    "event": lambda f: solve_with(f, event=pnode.Event(lambda t, y: t - 0.3, reset=lambda t, y: y)),
    "sde": lambda f: solve_with(pnode.SDE(f, lambda t, y: y), step_size=0.5),
    "cde": lambda f: solve_with(
        pnode.CDE(lambda t, y: f(t, y)[..., None], pnode.Signal(TIMES, TIMES[:, None])), **OPTIONS
    ),
    "implicit": lambda f: solve_with(f, method="stiff", step_size=0.5),
    "torch.func": solve_transformed,
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_entry_point_reports_the_compiler_and_the_reason(name):
    stats = ENTRY_POINTS[name](lambda t, y: -y)
    assert (stats.compiler, stats.eager_reason) == ("trace", None)
    stats = ENTRY_POINTS[name](print_state)
    assert stats.compiler == "eager"
    assert stats.eager_reason.endswith(find_cause_location(print_state))


def test_online_sensitivity_reports_a_reason():
    assert advance_online(print_state).eager_reason


def test_policy_reports_the_definition_of_f():
    def f(t, y):  # The cause.
        return -y

    assert solve_with(f, compile=False).eager_reason == "the solve has compile=False"
    reason = solve_with(f, torch.ones(3, dtype=torch.complex128)).eager_reason
    assert "not float32 or float64" in reason
    assert reason.endswith(find_cause_location(f))


def test_reason_names_a_disallowed_layer():
    net = nn.Sequential(nn.Linear(3, 3), nn.RReLU())
    assert "net.1 is of the type RReLU" in solve_with(lambda t, y: net(y), **OPTIONS).eager_reason


def test_each_outcome_is_logged_once(caplog):
    def f(t, y):
        return print_state(t, y) if settings.is_verbose else -y

    settings = types.SimpleNamespace(is_verbose=True)
    pnode.odeint(f, torch.ones(3), TIMES, **OPTIONS)
    assert not caplog.records
    with caplog.at_level(logging.INFO, "pnode"):
        for settings.is_verbose in (True, True, False, False, True):
            pnode.odeint(f, torch.ones(3), TIMES, **OPTIONS)
    eager_message, traced_message = caplog.messages
    assert eager_message.endswith(find_cause_location(print_state))
    assert traced_message.endswith("'trace'")


def test_reason_survives_pickling():
    stats = solve_with(print_state, **OPTIONS)
    assert pickle.loads(pickle.dumps(stats)).eager_reason == stats.eager_reason


def test_large_intermediate_results_prevent_default_tracing(monkeypatch):
    monkeypatch.setattr("pnode._rhs.compile.conditions.MAX_RESULT_BYTES", 2**20)

    def solve_with_width(width):
        weight = torch.ones(1, width)
        return pnode.solve(
            lambda t, y: (y @ weight).sin().mean(1, keepdim=True),
            torch.ones(64, 1),
            [0, 1],
            method="euler",
        )

    assert solve_with_width(64).stats.compiler == "trace"
    assert "results take more than 1 MiB" in solve_with_width(2048).stats.eager_reason
