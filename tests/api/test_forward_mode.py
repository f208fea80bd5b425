"""Solves under `torch.autograd.forward_ad`."""

import pytest
import torch
from equation_cases import (
    make_case,
    make_case_inputs,
    make_leaf,
)
from reference import VectorField, assert_like_backprop, assert_same, compute_loss
from torch import nn
from torch.autograd import forward_ad
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import pnode

LINEAR_LAYERS = {
    "plain": lambda y, w, b: linear(y, w, b),
    "no bias": lambda y, w, b: linear(y, w) * b,
    "keywords": lambda y, w, b: linear(y, w, bias=b),
    "in place": lambda y, w, b: linear(linear(y, w, b).relu_(), w, None).mul_(y),
    "detached": lambda y, w, b: linear(y, w, b).detach_() * linear(y, w),
    "three dimensions": lambda y, w, b: linear(y.view(2, 2, 3), w, b).view(4, 3),
    "one dimension": lambda y, w, b: linear(y[0], w, b) * y,
    "of a constant": lambda y, w, b: linear(torch.ones(3), w, b) * y,
    "weights from y": lambda y, w, b: linear(y, w * y[:3], b) + linear(y, w, y[0]),
    "complex": lambda y, w, b: linear(y * (1 + 2j), w * 1j, b + 1j).abs(),
    "vmap": lambda y, w, b: torch.vmap(lambda x: linear(x, w, b))(y),
}


@pytest.mark.parametrize(
    ("name", "is_grad_enabled"),
    [
        ("rk4", True),
        ("adaptive", False),
        ("complex", True),
        ("cn", False),
        ("stiff", True),
        ("imex", False),
        ("mass", True),
        ("singular", False),
        ("implicit", True),
        ("dae", False),
        ("rk4", False),
        ("adaptive", True),
        ("dae", True),
    ],
)
def test_directional_derivative_matches_adjoint(name, is_grad_enabled):
    def solve_for_loss(*inputs):
        equation, y0, settings = make_case(name, *inputs)
        return compute_loss(pnode.odeint(equation, y0, [0, 0.2, 0.5], **settings))

    inputs = make_case_inputs()
    grads = torch.autograd.grad(solve_for_loss(*inputs), inputs)
    directions = [torch.randn_like(tensor) for tensor in inputs]
    with forward_ad.dual_level(), torch.set_grad_enabled(is_grad_enabled):
        duals = map(forward_ad.make_dual, inputs, directions, strict=True)
        loss, tangent = forward_ad.unpack_dual(solve_for_loss(*duals))
    expected = sum(
        (grad * direction).sum() for grad, direction in zip(grads, directions, strict=True)
    )
    assert_same(tangent, expected, 1e-9)
    if is_grad_enabled:
        assert_same(torch.autograd.grad(loss, inputs, retain_graph=True), grads)
        with pytest.raises(NotImplementedError, match="create_graph=True"):
            tangent.backward()


@pytest.mark.parametrize(
    ("case", "dual_indices"),
    [
        ("plain", (0,)),
        ("plain", (0, 1)),
        ("plain", (0, 2)),
        ("plain", (1,)),
        ("no bias", (0,)),
        ("no bias", (0, 1)),
        ("keywords", (0,)),
        ("keywords", (0, 2)),
        ("in place", (0,)),
        ("in place", (1,)),
        ("detached", (0,)),
        ("detached", (0, 1)),
        ("three dimensions", (0,)),
        ("three dimensions", (0, 2)),
        ("one dimension", (0,)),
        ("one dimension", (1,)),
        ("of a constant", (0,)),
        ("of a constant", (0, 1)),
        ("weights from y", (0,)),
        ("weights from y", (0, 2)),
        ("complex", (0,)),
        ("complex", (1,)),
        ("vmap", (0,)),
        ("vmap", (0, 1)),
    ],
)
def test_tangents_through_linear_layers_match_reference(case, dual_indices):
    def scenario(solver):
        primals = torch.randn(4, 3), torch.randn(3, 3), torch.randn(3)
        with torch.no_grad(), forward_ad.dual_level():
            y0, w, b = (
                forward_ad.make_dual(primal, primal.cos()) if index in dual_indices else primal
                for index, primal in enumerate(primals)
            )
            ys = solver(
                lambda t, y: LINEAR_LAYERS[case](y, w, b).sin(), y0, torch.linspace(0, 1, 3)
            )
            return tuple(forward_ad.unpack_dual(ys))

    assert_like_backprop(scenario, {})


PURE_FUNCTIONS = {
    "layers": lambda t, y, w, b: linear(linear(y, w, b).tanh(), w) * t.cos(),
    "scalars": lambda t, y, w, b: 2 * y.sin() / (1 + b**2) - 0.5 + (3 - y) / 4,
    "constant": lambda t, y, w, b: torch.ones_like(y),
    "detached": lambda t, y, w, b: y.detach() * b + y @ w.detach(),
    "in place": lambda t, y, w, b: torch.nn.functional.relu(linear(y, w, b), inplace=True),
    "concatenation": lambda t, y, w, b: torch.cat([y[:, 1:] * b[0], t.expand(4, 1)], 1),
    "selection": lambda t, y, w, b: torch.where(y > 0, y * b, 0.3) + y.clamp(-1, 1).softmax(1),
}


@pytest.mark.parametrize(
    ("name", "is_grad_enabled"),
    [
        ("layers", True),
        *(pytest.param(name, False, marks=pytest.mark.slow) for name in PURE_FUNCTIONS),
    ],
)
def test_traced_tangents_equal_eager_ones(name, is_grad_enabled):
    function = PURE_FUNCTIONS[name]

    def solve(primals, dual_indices, compile):
        with torch.set_grad_enabled(is_grad_enabled), forward_ad.dual_level():
            y0, w, b = (
                forward_ad.make_dual(primal, primal.cos()) if index in dual_indices else primal
                for index, primal in enumerate(primals)
            )
            solution = pnode.solve(
                lambda t, y: function(t, y, w, b), y0, [0, 0.2, 0.5], method="rk4", compile=compile
            )
            assert solution.stats.compiler == ("eager" if compile is False else "trace")
            return tuple(forward_ad.unpack_dual(solution.ys))

    # The second solve reuses the first one's trace with other values and tangents.
    for dual_indices in (0, 1, 2), (0, 1, 2), (0,), (2,):
        primals = torch.randn(4, 3), torch.randn(3, 3, requires_grad=True), torch.randn(3)
        assert_same(solve(primals, dual_indices, None), solve(primals, dual_indices, compile=False))


@pytest.mark.slow
def test_cached_trace_distinguishes_shared_and_separate_tangents():
    def scenario(solver):
        results = []
        for is_shared in True, True, False, False, True:
            y0, a, b, first, second = map(torch.clone, torch.rand(5, 3))
            with torch.no_grad(), forward_ad.dual_level():
                a = forward_ad.make_dual(a, first)
                b = forward_ad.make_dual(b, first if is_shared else second)
                ys = solver(lambda t, y, a=a, b=b: a - b * y, y0, torch.linspace(0, 1, 3))
                results.append(tuple(forward_ad.unpack_dual(ys)))
        return results

    assert_like_backprop(scenario, {})


@pytest.mark.slow
def test_untraceable_tangents_run_eagerly_and_leave_other_solves_traced():
    weight = torch.randn(3)

    def f(t, y):
        return torch.nn.functional.layer_norm(y, (3,), weight)

    def scenario(solver):
        y0 = torch.randn(4, 3)
        with torch.no_grad(), forward_ad.dual_level():
            ys = solver(f, forward_ad.make_dual(y0, y0.cos()), torch.linspace(0, 1, 3))
            return tuple(forward_ad.unpack_dual(ys))

    assert_like_backprop(scenario, {})
    assert pnode.solve(f, torch.randn(4, 3), [0, 0.1]).stats.compiler == "trace"


@pytest.mark.parametrize("compile", [None, True])
def test_random_f_has_same_draws_for_values_and_tangents(compile):
    def f(t, y):
        return torch.nn.functional.dropout(y, 0.5)

    y0 = torch.randn(20)
    with forward_ad.dual_level():
        ys = pnode.odeint(f, forward_ad.make_dual(y0, y0), [0, 1], method="rk4", compile=compile)
        assert_same(*forward_ad.unpack_dual(ys))


def test_tangents_respect_torch_function_mode():
    class Clipping(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            args = (args[0].clamp(-0.5, 0.5), *args[1:]) if func is linear else args
            return func(*args, **(kwargs or {}))

    def scenario(solver):
        f = VectorField()
        y0 = torch.randn(4, 3)
        with torch.no_grad(), forward_ad.dual_level(), Clipping():
            ys = solver(f, forward_ad.make_dual(y0, y0.cos()), torch.linspace(0, 1, 3))
            return tuple(forward_ad.unpack_dual(ys))

    assert_like_backprop(scenario, {})


def test_linear_layer_costs_two_matrix_products():
    net = nn.Linear(3, 3)
    y0 = torch.randn(4, 3)
    with torch.no_grad(), forward_ad.dual_level(), FlopCounterMode(display=False) as counter:
        pnode.odeint(lambda t, y: net(y), forward_ad.make_dual(y0, y0), [0, 1], method="euler")
    assert counter.get_total_flops() == 2 * (2 * 4 * 3 * 3)


def test_tangent_of_output_times_raises():
    t = make_leaf([0.0, 1.0])
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="times"):
        pnode.odeint(lambda t, y: -y, torch.ones(2), forward_ad.make_dual(t, t))


def test_delay_equation_raises():
    equation = pnode.DDE(lambda t, y, z: -z[0], 0.3, 1.0)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="delay equations"):
        pnode.odeint(equation, torch.ones(2), [0, 1])


def test_backward_inside_dual_level_raises():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="Leave dual_level"):
        dual = forward_ad.make_dual(make_leaf(0.6), torch.ones(()))
        pnode.odeint(lambda t, y: -dual * y, torch.ones(2), [0, 1]).sum().backward()
