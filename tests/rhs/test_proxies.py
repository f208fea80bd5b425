"""The proxies of captured non-leaf tensors change neither f's attributes nor its gradients."""

import gc
import math
from unittest import mock

import pytest
import torch
from reference import assert_like_backprop, rk4, with_gradients
from torch import nn

TIMES = torch.linspace(0, 1, 5, dtype=torch.float64)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


@pytest.mark.parametrize("solver_config", ["graphs", "states", "traced-graphs"], indirect=True)
def test_reassigning_a_captured_tensor_does_not_store_its_proxy(solver_config):
    class ConditionedField(nn.Module):
        def forward(self, t, y):
            self.context = self.context.to(y)
            return y * self.context

    def run_scenario(solver):
        weight = torch.randn(3, requires_grad=True)
        context = weight.sin()
        f = ConditionedField()
        f.context = context
        ys = solver(f, torch.ones(3), TIMES)
        assert f.context is context
        return with_gradients(ys, [weight])

    assert_like_backprop(run_scenario, solver_config)


@pytest.mark.parametrize(
    "eager",
    [
        "states",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("graphs", "few-states", "stages", "petsc")
        ),
    ],
    indirect=True,
)
def test_torch_compiled_f_can_capture_a_non_leaf_tensor(eager):
    def run_scenario(solver):
        weight = torch.randn(3, requires_grad=True)
        derived = weight.sin()
        f = torch.compile(
            lambda t, y: derived * y.cos() + weight, backend="aot_eager", fullgraph=True
        )
        return with_gradients(solver(f, torch.ones(3), TIMES), [weight, derived])

    torch.compiler.reset()
    assert_like_backprop(run_scenario, eager)


def use_in_inference_mode_first(z, y):
    with torch.inference_mode():
        z.abs()
    return z * y


def differentiate_custom_function(z, y):
    return y * torch.autograd.grad((Square.apply(z) + z).sin().sum(), z, create_graph=True)[0]


CAPTURED_TENSOR_USES = {
    "grad": lambda z, y: torch.func.grad(lambda x: (x * z).sin().sum())(y),
    "vmap": lambda z, y: torch.func.vmap(lambda x: (x * z).sin().sum())(y),
    "vmap_argument": lambda z, y: torch.func.vmap(lambda a, b: (a * b * z).sum())(y, z),
    "jvp": lambda z, y: torch.func.jvp(lambda x: (x * z).sin(), (y,), (z,))[1],
    "inference_mode": use_in_inference_mode_first,
    "custom_function": differentiate_custom_function,
}


@pytest.mark.parametrize(
    ("use", "is_compiled"),
    [
        *((use, False) for use in CAPTURED_TENSOR_USES),
        ("grad", True),
        ("vmap_argument", True),
        ("inference_mode", True),
        ("custom_function", True),
    ],
)
def test_f_can_transform_and_differentiate_a_captured_non_leaf_tensor(use, is_compiled):
    def run_scenario(solver):
        weight = torch.randn(3, requires_grad=True)
        z = weight.tanh()
        ys = solver(lambda t, y: CAPTURED_TENSOR_USES[use](z, y), torch.randn(3), TIMES)
        return with_gradients(ys, [weight])

    assert_like_backprop(run_scenario, {"compile": is_compiled})


@pytest.mark.parametrize(
    "square", [Square.apply, torch.func.vmap(torch.square)], ids=["custom_function", "vmap"]
)
def test_trace_stops_at_a_derived_tensor_that_bypasses_its_proxy(square):
    def run_scenario(solver):
        weight = torch.randn(3, requires_grad=True)
        z = weight.tanh()
        derived = z.exp()
        ys = solver(lambda t, y: (square(derived) * y).sin() + z, torch.randn(3), TIMES)
        return with_gradients(ys, [weight])

    for _ in range(2):  # The second solve may reuse the trace.
        assert_like_backprop(run_scenario, {"compile": True})


def test_autograd_grad_in_f_applies_its_options_to_an_unused_captured_tensor():
    z = torch.ones(3, requires_grad=True).exp()

    def solve_with_grad_options(**options):
        def f(t, y):
            return torch.autograd.grad(y.sum(), z, **options)[0]

        return rk4()(f, torch.ones(3, requires_grad=True), TIMES)

    assert (solve_with_grad_options(materialize_grads=True) == 1).all()
    with pytest.raises(RuntimeError, match="allow_unused=True"):
        solve_with_grad_options()


def test_long_list_of_non_leaf_tensors_needs_one_heap_search(eager):
    def run_scenario(solver):
        weight = torch.randn(3, requires_grad=True)
        controls = [weight * math.sin(index) for index in range(300)]
        with mock.patch.object(gc, "get_objects", wraps=gc.get_objects) as get_objects:
            ys = solver(lambda t, y: y * controls[int(299 * t)] - weight, torch.ones(3), TIMES)
        assert get_objects.call_count <= 1
        return with_gradients(ys, [weight, controls[0], controls[-1]])

    assert_like_backprop(run_scenario, eager)


def test_heap_search_ignores_an_unrelated_stale_view():
    unrelated = torch.ones(2, requires_grad=True)
    stale_views = unrelated.unbind()
    with torch.no_grad():
        unrelated.add_(1)

    def run_scenario(solver):
        rate = torch.tensor(1.0, requires_grad=True)
        long_list = [2 * rate] * 300
        return with_gradients(solver(lambda t, y: -long_list[0] * y, torch.ones(3), TIMES), [rate])

    assert_like_backprop(run_scenario, {})
    del stale_views
