"""A trace is correct even if f reads Python state that the traversal of its values cannot find."""

import dataclasses
import math
import os
import types
from unittest import mock

import numpy as np
import pytest
import torch
from reference import assert_same, with_gradients
from torch import nn
from torch.utils.checkpoint import checkpoint

import pnode
from pnode._rhs.compile import allowlist, cache, passes
from pnode._rhs.compile.bytecode import summarize_bytecode
from pnode._rhs.compile.capture import GraphRecorder
from pnode._rhs.compile.evaluator import CompiledEvaluator

TIMES = torch.linspace(0, 1, 5, dtype=torch.float64)


def solve(f, y0=None, **options):
    if y0 is None:
        y0 = torch.tensor([1.0, 0.5, 0.2])
    return pnode.odeint(f, y0, TIMES, method="rk4", **options)


def is_traced(ys):
    return isinstance(ys.grad_fn.problem.evaluator, CompiledEvaluator)


class Key:
    def __init__(self, value):
        self.value = value


@dataclasses.dataclass
class Config:
    value: float


class ScaleGradient(torch.autograd.Function):
    """The identity, whose backward method multiplies by `get_factor()`."""

    @staticmethod
    def forward(ctx, x, get_factor):
        ctx.get_factor = get_factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.get_factor(), None


def scale_gradient_by_hook(x, get_factor):
    x.register_hook(lambda gradient: gradient * get_factor())
    return x


def make_hidden_value(storage, monkeypatch):
    """Return a getter and a setter of a number that a traversal of f's attributes would miss."""
    key = Key(1.0)
    table = {key: 0}
    members = {key}
    config = Config(1.0)
    default_config = Config(1.0)
    object_array = np.array([key], object)
    monkeypatch.setenv("PNODE_TEST_VALUE", "1.0")

    def set_key_value(value):
        key.value = value

    return {
        "dict_key": (lambda: sum(item.value for item in table), set_key_value),
        "set_member": (lambda: max(item.value for item in members), set_key_value),
        "object_array": (lambda: object_array[0].value, set_key_value),
        "equality": (
            lambda: 1.0 if config == default_config else 0.4,
            lambda value: setattr(config, "value", value),
        ),
        "environment": (
            lambda: float(os.environ["PNODE_TEST_VALUE"]),
            lambda value: monkeypatch.setenv("PNODE_TEST_VALUE", str(value)),
        ),
    }[storage]


# Each function takes the getter of a hidden value and a weight, and returns f.
HIDDEN_VALUE_USES = {
    "factor": lambda get, weight: lambda t, y: -get() * weight * y,
    # For the next two, the slope at the initial time does not depend on the value.
    "threshold": lambda get, weight: lambda t, y: torch.where(t < get() - 0.1, -weight * y, y),
    "zero_term": lambda get, weight: lambda t, y: (weight - 1) * get() - y,
    "detached_weight": lambda get, weight: (
        lambda t, y: -y * weight * (weight if get() < 1 else weight.detach())
    ),
    "hook": lambda get, weight: lambda t, y: scale_gradient_by_hook(-y * weight, get),
    "custom_backward": lambda get, weight: lambda t, y: -y * ScaleGradient.apply(weight, get),
}


@pytest.mark.parametrize(
    ("storage", "use", "compile"),
    [
        ("dict_key", "factor", None),
        ("dict_key", "threshold", None),
        ("dict_key", "zero_term", None),
        ("dict_key", "detached_weight", None),
        ("dict_key", "hook", True),
        ("set_member", "factor", True),
        ("set_member", "threshold", None),
        ("set_member", "custom_backward", True),
        ("object_array", "threshold", True),
        ("object_array", "zero_term", None),
        ("object_array", "hook", None),
        ("equality", "zero_term", True),
        ("equality", "detached_weight", None),
        ("equality", "custom_backward", None),
        ("environment", "factor", None),
        ("environment", "detached_weight", True),
        ("environment", "hook", True),
    ],
)
def test_trace_reflects_a_change_of_hidden_state(storage, use, compile, monkeypatch):
    get_value, set_value = make_hidden_value(storage, monkeypatch)
    weight = torch.ones(3, requires_grad=True)
    f = HIDDEN_VALUE_USES[use](get_value, weight)
    gradients = []
    for value in (1.0, 0.4):
        set_value(value)
        actual = with_gradients(solve(f, compile=compile), [weight])
        expected = with_gradients(solve(f, compile=False), [weight])
        assert_same(actual, expected)
        _, (gradient,) = actual
        gradients.append(gradient)
    assert not torch.allclose(*gradients)


@pytest.mark.parametrize("compile", [None, True])
def test_trace_binds_to_the_tensor_that_f_currently_reads(compile):
    key = Key(None)
    table = {key: 0}
    weights = [torch.ones(3), torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)]
    for weight in weights:
        key.value = weight
        ys = solve(lambda t, y: -y * sum(item.value for item in table), compile=compile)
        if weight.requires_grad:
            ys[-1, 0].backward()
            assert weight.grad[0].item() == pytest.approx(-math.exp(-1), rel=1e-3)


def test_reading_a_previously_write_only_counter_raises():
    state = types.SimpleNamespace(call_count=0, has_schedule=False)

    def f(t, y):
        state.call_count += 1
        return y if state.has_schedule and state.call_count > 10 else -y

    solve(f, compile=True)
    state.has_schedule = True
    with pytest.raises(pnode.TraceError, match="call_count"):
        solve(f, compile=True)


@pytest.mark.parametrize(
    ("owner", "function"),
    [(passes, passes.eliminate_dead_code), (GraphRecorder, GraphRecorder.record_result)],
    ids=["pass", "recorder"],
)
def test_internal_tracer_error_propagates_with_a_remedy(owner, function, monkeypatch):
    monkeypatch.setattr(cache, "_traces", [])
    monkeypatch.setattr(owner, function.__name__, mock.Mock(side_effect=KeyError("injected")))
    with pytest.raises(KeyError, match="injected") as exception_info:
        solve(lambda t, y: -y)
    assert "compile=False" in exception_info.value.__notes__[-1]


def test_f_that_fails_only_at_a_validation_point_runs_eagerly():
    table = torch.tensor([2.0])
    ys = pnode.odeint(lambda t, y: table[t.long().view(1)], torch.zeros(1), [0, 1], method="euler")
    assert ys[-1].item() == 2


def iter_operator_calls():
    """Yield the source of several calls, not all valid, of each operator in the allowlist."""
    for name in sorted(allowlist._OPERATOR_NAMES):
        for extra_arguments in ("", "y", "0", "0, 1"):
            if hasattr(torch.Tensor, name):
                yield f"y.{name}({extra_arguments})"
            elif hasattr(nn.functional, name):
                yield f"torch.nn.functional.{name}(y, {extra_arguments})"


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(), (3, 3), (0, 3)], ids=str)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_allowed_operator_is_traced_or_runs_eagerly(shape):
    """Internal errors of the tracer propagate, so no operator in the allowlist may cause one."""
    options = {"method": "euler", "step_size": 1e-4}
    traced_count = 0
    for call in iter_operator_calls():
        f = eval(f"lambda t, y: {call}.sum() - y", {"torch": torch, "__name__": __name__})
        y0 = (0.2 + 0.1 * torch.rand(shape)).requires_grad_()
        generator_state = torch.get_rng_state()  # Dropout must draw the same masks twice.
        try:
            ys = pnode.odeint(f, y0, [0, 2e-4], compile=False, **options)
            expected = with_gradients(ys, [y0])
        except Exception:
            continue  # The call is invalid.
        _, (expected_gradient,) = expected
        if not expected_gradient.isfinite().all():
            continue
        torch.set_rng_state(generator_state)
        ys = pnode.odeint(f, y0, [0, 2e-4], **options)
        if is_traced(ys):
            traced_count += 1
        assert_same(with_gradients(ys, [y0]), expected)
    assert traced_count > 50


@pytest.mark.parametrize(
    "source", ["async def f(t, y): await y", "def f(t, y): yield from y", "def f(t, y): t'{y}'"]
)
def test_instruction_outside_the_allowlist_is_impure(source):
    namespace = {}
    exec(source, namespace)
    assert summarize_bytecode(namespace["f"].__code__).violations


def test_attribute_outside_the_allowlist_is_impure(tmp_path):
    number = np.float64(1)
    path = str(tmp_path / "log")
    ys = solve(lambda t, y: number.tofile(path) or -y, torch.ones(3, requires_grad=True))
    assert not is_traced(ys)


def test_tracing_dropout_inside_a_checkpoint_raises():
    def f(t, y):
        return checkpoint(lambda x: nn.functional.dropout(x).sin(), y, use_reentrant=False)

    with pytest.raises(pnode.TraceError, match="rewinds a random generator"):
        solve(f, torch.ones(3, requires_grad=True), compile=True)


def test_inverting_a_captured_mask_is_traced_by_default():
    mask = torch.tensor([True, False, True])
    with mock.patch.object(
        CompiledEvaluator, "evaluate", autospec=True, side_effect=CompiledEvaluator.evaluate
    ) as evaluate:
        solve(lambda t, y: y * ~mask)
    assert evaluate.called
