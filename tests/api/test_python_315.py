"""Values that f reads through a frozendict or a lazy import are captured like any others."""

import builtins
import random
import sys

import pytest
import torch
from reference import assert_like_backprop, assert_same, with_gradients

import pnode

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="Requires Python 3.15.")

TIMES = torch.linspace(0, 1, 5, dtype=torch.float64)


def define_rhs(source):
    """Execute `source`, which Python 3.14 could not parse as part of this file, and return f."""
    namespace = {"__name__": "script"}
    exec(source, namespace)
    return namespace["f"]


@pytest.mark.parametrize("solver_config", ["graphs", "few-states", "traced-states"], indirect=True)
def test_tensors_in_frozendict_receive_gradients(solver_config):
    def scenario(solver):
        k, shift = (torch.rand(3, requires_grad=True) for _ in range(2))
        parameters = builtins.frozendict(rate=k.exp(), shift=shift)
        ys = solver(
            lambda t, y: parameters["shift"] - parameters["rate"] * y.sin(), torch.ones(3), TIMES
        )
        return with_gradients(ys, [k, shift])

    assert_like_backprop(scenario, solver_config)


def test_compiled_f_detects_change_inside_frozendict():
    parameters = builtins.frozendict(rates=[1.0])

    def f(t, y):
        return -parameters["rates"][0] * y

    for rate in (1.0, 2.0):
        parameters["rates"][0] = rate
        actual = pnode.odeint(f, torch.ones(3), TIMES, compile=True)
        assert_same(actual, pnode.odeint(f, torch.ones(3), TIMES, compile=False), 1e-9)


def test_recomputation_restores_lazily_imported_generator(eager):
    def scenario(solver):
        random.seed(0)
        f = define_rhs("lazy from random import random\ndef f(t, y): return random() * y.sin()")
        y0 = torch.ones(3, requires_grad=True)
        return with_gradients(solver(f, y0, TIMES), [y0])

    assert_like_backprop(scenario, eager)


def test_lazily_imported_generator_prevents_tracing():
    f = define_rhs("lazy import random\ndef f(t, y): return y if random.random() < 0.999 else -y")
    with pytest.raises(pnode.TraceError, match="random numbers"):
        pnode.odeint(f, torch.ones(3), TIMES, compile=True)


def test_unused_lazy_import_may_be_missing():
    f = define_rhs("lazy import absent_module\ndef f(t, y): return absent_module if t > 9 else -y")
    assert_same(pnode.odeint(f, torch.ones(()), TIMES), (-TIMES).exp(), 1e-6)
