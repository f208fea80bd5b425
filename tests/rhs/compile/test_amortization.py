"""Changing shapes and constants cost a bounded number of traces, and never turn tracing off."""

import types
from unittest import mock

import pytest
import torch

import pnode
from pnode._rhs.compile import cache

MAX_NET_COST = 8


@pytest.fixture
def make_trace(monkeypatch):
    """A spy that counts the compilations, starting from an empty cache."""
    monkeypatch.setattr(cache, "_traces", type(cache._traces)())
    with mock.patch.object(cache, "_make_trace", wraps=cache._make_trace) as spy:
        yield spy


class Decay:
    def __call__(self, t, y):
        return -y


def get_compiler(f, batch_size, step_count=1):
    options = {"method": "rk4", "step_size": 1 / step_count}
    return pnode.solve(f, torch.ones(batch_size), [0, 1], **options).stats.compiler


def test_shapes_that_occur_once_cost_few_traces_and_leave_tracing_on(make_trace):
    compilers = [get_compiler(Decay(), size) for size in range(1, 41)]
    assert make_trace.call_count == compilers.count("trace") <= MAX_NET_COST + 1
    assert get_compiler(Decay(), 1) == "trace"
    assert [get_compiler(Decay(), 50) for _ in range(3)] == ["eager", "trace", "trace"]


@pytest.mark.slow
def test_long_solves_are_traced_for_every_new_shape():
    assert {get_compiler(Decay(), size, step_count=64) for size in range(1, 20)} == {"trace"}


@pytest.mark.slow
def test_shapes_that_recur_are_all_traced_eventually(make_trace):
    for _ in range(30):
        compilers = {get_compiler(Decay(), size, step_count=4) for size in range(1, 19)}
        if compilers == {"trace"}:
            break
    assert compilers == {"trace"}
    assert make_trace.call_count == 18


def test_changing_constant_costs_few_traces(make_trace):
    config = types.SimpleNamespace()
    for index in range(40):
        config.rate = 1 + index / 40
        solution = pnode.solve(
            lambda t, y: -config.rate * y, torch.ones(()), [0, 1], method="euler"
        )
        assert solution.ys[1].item() == pytest.approx(1 - config.rate, abs=1e-14)
    assert make_trace.call_count <= MAX_NET_COST + 1
    assert "keep changing" in solution.stats.eager_reason


def test_failure_is_remembered_only_for_its_variant(make_trace):
    class Switch:
        def __init__(self, *, has_branch):
            self.has_branch = has_branch

        def __call__(self, t, y):
            return y if self.has_branch and t > 0.5 else -y

    for _ in range(3):
        assert get_compiler(Switch(has_branch=True), 2) == "eager"
        assert get_compiler(Switch(has_branch=False), 2) == "trace"
    assert make_trace.call_count == 2
