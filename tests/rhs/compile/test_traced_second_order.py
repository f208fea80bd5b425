"""Second derivatives of a solve whose f is traced."""

import types
from unittest import mock

import pytest
import torch
from reference import VectorField, assert_like_backprop, assert_same, integrate, rk4, with_gradients
from solver_configs import STATES_ONLY
from torch import nn

import pnode
from pnode._rhs.compile.evaluator import CompiledEvaluator

TIMES = torch.linspace(0, 1, 4, dtype=torch.float64)
STAGE_COUNT = 12  # Three steps of rk4.


@pytest.fixture
def traced_evaluate():
    """A spy that counts the stages that run from a trace."""
    with mock.patch.object(
        CompiledEvaluator, "evaluate", autospec=True, side_effect=CompiledEvaluator.evaluate
    ) as spy:
        yield spy


@pytest.mark.parametrize(
    ("mutation", "compile"),
    [
        ("number", None),
        ("number", False),
        ("context", None),
        ("context", True),
        ("buffer", None),
        ("buffer", False),
        ("freeze", True),
        ("unfreeze", None),
    ],
)
def test_second_derivative_ignores_later_mutation_of_f(mutation, compile):
    def compute_derivatives(solver, mutation):
        torch.manual_seed(0)
        field = VectorField()
        source = torch.rand(3, requires_grad=True)
        y0 = torch.rand(3)
        config = types.SimpleNamespace(number=0.7, context=source.sin(), buffer=torch.rand(3))
        field.rate.requires_grad = False
        inputs = [source, field.net[0].weight]

        def f(t, y):
            return config.number * field(t, y) * config.context + config.buffer

        loss = solver(f, y0, TIMES).square().sum()
        gradients = torch.autograd.grad(loss, inputs, create_graph=True)
        if mutation == "number":
            config.number = 2 * config.number
        elif mutation == "context":
            config.context = 2 * config.context
        elif mutation == "buffer":
            config.buffer += 1
        elif mutation == "freeze":
            field.net[-1].bias.requires_grad = False
        elif mutation == "unfreeze":
            field.rate.requires_grad = True
        return with_gradients(gradients, inputs)

    expected = compute_derivatives(integrate, mutation=None)
    assert_same(compute_derivatives(rk4(compile=compile), mutation), expected)


@pytest.mark.parametrize("times", [TIMES, TIMES[[0, -1]]], ids=["three steps", "one step"])
@pytest.mark.parametrize("nonlinearity", ["square root", "quadratic drag"])
def test_second_derivative_from_nondifferentiable_initial_state(
    nonlinearity, times, traced_evaluate
):
    def compute_derivatives(solver):
        k = torch.tensor(0.7, requires_grad=True)
        source = torch.rand(2, requires_grad=True)
        force = 1 + source.sin()
        source.register_hook(lambda gradient: 2 * gradient)

        def f(t, y):
            if nonlinearity == "square root":
                return force - k * y.sqrt()
            return force - k * (y * y.square().sum().sqrt())

        ys = solver(f, torch.zeros(2), times)
        gradients = torch.autograd.grad(ys.square().sum(), [k, source], create_graph=True)
        return with_gradients([ys, *gradients], [k, source])

    assert_like_backprop(compute_derivatives, {}, 1e-9)
    assert traced_evaluate.called


@pytest.mark.parametrize(
    "config",
    [{}, {"compile": True}, {"checkpoints": STATES_ONLY}],
    ids=["default", "compiled", "states"],
)
def test_second_derivative_of_float32_network_on_float64_state(config):
    def compute_derivatives(solver):
        field = VectorField().float()
        y0 = torch.rand(4, 3, requires_grad=True)
        ys = solver(lambda t, y: field(t.float(), y.float()).double(), y0, TIMES)
        gradients = torch.autograd.grad(ys.square().sum(), y0, create_graph=True)
        return with_gradients(gradients, [y0, *field.parameters()])

    assert_like_backprop(compute_derivatives, config, 1e-5)


@pytest.mark.parametrize("layer_type", ["convolution", "wide linear"])
def test_expensive_f_runs_eagerly_after_second_derivative(layer_type, traced_evaluate):
    layer = nn.Conv1d(128, 128, 1) if layer_type == "convolution" else nn.Linear(256, 256)
    y0 = torch.rand(128, 256, requires_grad=True)

    def compute_derivatives():
        ys = pnode.odeint(lambda t, y: layer(y).tanh(), y0, TIMES, method="rk4")
        gradients = torch.autograd.grad(ys.sum(), y0, create_graph=True)
        return with_gradients(gradients, [y0, layer.weight])

    traced_results = compute_derivatives()
    assert traced_evaluate.call_count == 2 * STAGE_COUNT
    eager_results = compute_derivatives()
    assert traced_evaluate.call_count == 2 * STAGE_COUNT
    assert_same(traced_results, eager_results)
