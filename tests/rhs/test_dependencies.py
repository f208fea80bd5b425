"""Every tensor that f depends on receives the gradient that backpropagation would give it."""

import dataclasses
import functools
import types
from collections import namedtuple

import pytest
import torch
from reference import (
    VectorField,
    assert_like_backprop,
    compute_loss,
    rk4,
    with_gradients,
)
from torch import nn

import pnode

TIMES = torch.linspace(0, 1, 5, dtype=torch.float64)
Pair = namedtuple("Pair", "first second")


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


@dataclasses.dataclass(frozen=True, slots=True)
class SlottedField:
    context: torch.Tensor

    def __call__(self, t, y):
        return torch.sin(y * self.context)


def capture_in_attribute(context):
    f = VectorField()
    f.context = context
    f.register_forward_hook(lambda module, args, output: output * module.context)
    return f


def capture_in_global(context):
    return eval("lambda t, y: (y * context).sin()", {"context": context})


def capture_in_containers(context):
    nested = {"a": [Pair(1, (context,))], "b": types.SimpleNamespace(c=context)}
    return lambda t, y: torch.sin(y * nested["a"][0].second[0]) + nested["b"].c


def capture_in_long_list(context):
    table = [None] * 1000 + [context]
    return lambda t, y: torch.sin(y * table[-1])


# Each function returns an f that captures the given tensor in a different way.
CAPTURES = {
    "closure": lambda context: lambda t, y: torch.sin(y * context),
    "default": lambda context: lambda t, y, c=context: torch.sin(y * c),
    "keyword": lambda context: functools.partial(lambda t, y, c: torch.sin(y * c), c=context),
    "custom_function": lambda context: lambda t, y: torch.sin(y * Square.apply(context)),
    "return_value": lambda context: lambda t, y: context,
    "attribute": capture_in_attribute,
    "global": capture_in_global,
    "containers": capture_in_containers,
    "slots": SlottedField,
    # The remaining two store it in a container that is too long to traverse, or is immutable.
    "long_list": capture_in_long_list,
    "partial": lambda context: functools.partial(lambda c, t, y: (y * c).sin(), context),
}


@pytest.mark.parametrize(
    ("capture", "solver_config"),
    [
        ("closure", "graphs"),
        ("closure", "petsc"),
        ("closure", "traced-graphs"),
        ("default", "states"),
        ("default", "traced-few-states"),
        ("keyword", "few-states"),
        ("keyword", "traced-states"),
        ("custom_function", "graphs"),
        ("custom_function", "stages"),
        ("custom_function", "traced-graphs"),
        ("return_value", "states"),
        ("return_value", "traced-graphs"),
        ("attribute", "few-states"),
        ("attribute", "traced-states"),
        ("global", "petsc"),
        ("global", "traced-few-states"),
        ("containers", "states"),
        ("containers", "traced-graphs"),
        ("slots", "stages"),
        ("slots", "traced-states"),
    ],
    indirect=["solver_config"],
)
def test_captured_encoder_output_receives_its_gradient_once(capture, solver_config):
    def run_scenario(solver):
        encoder = nn.Linear(2, 3)
        hook_arguments = []

        def record_and_clamp(gradient):
            hook_arguments.append(gradient)
            return gradient.clamp(-0.5, 0.5)

        context = encoder(torch.randn(2)).tanh()
        context.register_hook(record_and_clamp)
        context.retain_grad()
        compute_loss(solver(CAPTURES[capture](context), torch.randn(3), TIMES)).backward()
        assert len(hook_arguments) == 1
        return context.grad, encoder.weight.grad

    assert_like_backprop(run_scenario, solver_config)


@pytest.mark.parametrize(
    ("capture", "is_leaf", "solver_config"),
    [
        ("long_list", True, "graphs"),
        ("long_list", True, "few-states"),
        ("long_list", True, "traced-states"),
        ("long_list", False, "graphs"),
        ("long_list", False, "states"),
        ("long_list", False, "traced-graphs"),
        ("partial", True, "petsc"),
        ("partial", True, "traced-graphs"),
        ("partial", False, "stages"),
        ("partial", False, "traced-few-states"),
    ],
    indirect=["solver_config"],
)
def test_tensor_without_a_binding_receives_its_gradient(capture, is_leaf, solver_config):
    def run_scenario(solver):
        weight = torch.randn(6, requires_grad=True)
        context = weight[:3].detach().requires_grad_() if is_leaf else weight.exp().chunk(2)[1]
        context.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
        context.retain_grad()
        compute_loss(solver(CAPTURES[capture](context), torch.randn(3), TIMES)).backward()
        return [context.grad] if is_leaf else [context.grad, weight.grad]

    assert_like_backprop(run_scenario, solver_config)


@pytest.mark.parametrize(
    ("capture", "order", "solver_config"),
    [
        ("closure", 1, "states"),
        ("closure", 1, "traced-graphs"),
        ("closure", 2, "graphs"),
        ("closure", 2, "few-states"),
        ("closure", 2, "traced-graphs"),
        ("default", 1, "stages"),
        ("default", 2, "traced-states"),
        ("keyword", 1, "traced-few-states"),
        ("keyword", 2, "petsc"),
        ("custom_function", 1, "graphs"),
        ("custom_function", 1, "few-states"),
        ("custom_function", 1, "traced-states"),
        ("custom_function", 2, "graphs"),
        ("custom_function", 2, "states"),
        ("custom_function", 2, "traced-graphs"),
        ("return_value", 1, "petsc"),
        ("return_value", 1, "traced-graphs"),
        ("return_value", 2, "graphs"),
        ("return_value", 2, "traced-states"),
        ("attribute", 1, "traced-graphs"),
        ("attribute", 2, "stages"),
        ("global", 1, "graphs"),
        ("global", 2, "traced-few-states"),
        ("containers", 1, "traced-states"),
        ("containers", 2, "states"),
        ("slots", 1, "few-states"),
        ("slots", 2, "traced-graphs"),
        ("long_list", 1, "graphs"),
        ("long_list", 1, "states"),
        ("long_list", 1, "traced-graphs"),
        ("long_list", 2, "graphs"),
        ("long_list", 2, "few-states"),
        ("long_list", 2, "traced-states"),
        ("partial", 1, "traced-few-states"),
        ("partial", 2, "graphs"),
    ],
    indirect=["solver_config"],
)
def test_derived_tensor_is_counted_once_for_each_capture(capture, order, solver_config):
    def run_scenario(solver):
        weight = torch.randn(3, requires_grad=True)
        derived = weight.sin()
        field = CAPTURES[capture](derived)
        ys = solver(lambda t, y: field(t, y) + weight.square(), torch.randn(3), TIMES)
        if order == 2:
            ys = torch.autograd.grad(compute_loss(ys), [weight, derived], create_graph=True)
        return with_gradients(ys, [weight, derived])

    assert_like_backprop(run_scenario, solver_config)


@pytest.mark.parametrize("solver_config", ["graphs", "few-states", "traced-graphs"], indirect=True)
def test_chain_of_derived_tensors_is_counted_once(solver_config):
    def run_scenario(solver):
        a = torch.randn(3, 3, requires_grad=True)
        b = a @ a.T
        c = b.tanh()
        y0 = c[0] * a[1]
        ys = solver(lambda t, y: torch.sin(a @ y) - b @ y + c[2] * y0, y0, TIMES)
        return with_gradients(ys, [a, b, c])

    assert_like_backprop(run_scenario, solver_config)


def test_tensor_first_used_in_a_later_step_receives_its_gradient(eager):
    def run_scenario(solver):
        leaf = torch.randn(3, requires_grad=True)
        derived = leaf.exp()

        def f(t, y):
            if t < 0.6:
                return -y
            return y * leaf if t < 0.9 else y * derived

        return with_gradients(solver(f, torch.randn(3), TIMES), [leaf, derived])

    assert_like_backprop(run_scenario, eager)


@pytest.mark.parametrize("solver_config", ["graphs", "states", "traced-graphs"], indirect=True)
def test_unused_and_frozen_parameters_receive_no_gradient(solver_config):
    f = VectorField()
    f.unused = nn.Parameter(torch.ones(2))
    f.net[0].bias.requires_grad = False
    rk4(**solver_config)(f, torch.randn(3), TIMES).sum().backward()
    assert f.unused.grad is None
    assert f.net[0].bias.grad is None
    assert f.rate.grad != 0


@pytest.mark.parametrize("solver_config", ["graphs", "stages", "traced-states"], indirect=True)
def test_parameter_hooks_run_once_with_the_total_gradient(solver_config):
    def run_scenario(solver):
        f = VectorField()
        gradients = []

        def record_and_replace(gradient):
            gradients.append(gradient)
            return gradient.sign()

        f.net[0].weight.register_hook(record_and_replace)
        f.rate.register_post_accumulate_grad_hook(lambda rate: gradients.append(rate.grad.clone()))
        compute_loss(solver(f, torch.randn(4, 3), TIMES)).backward()
        return sorted(gradients, key=torch.numel), f.net[0].weight.grad

    assert_like_backprop(run_scenario, solver_config)


@pytest.mark.parametrize(
    ("hook_target", "solver_config"),
    [
        ("output", "graphs"),
        ("output", "few-states"),
        ("output", "petsc"),
        ("output", "traced-graphs"),
        ("transpose", "states"),
        ("transpose", "stages"),
        ("transpose", "traced-states"),
        ("transpose", "traced-few-states"),
    ],
    indirect=["solver_config"],
)
def test_hooks_registered_in_f_receive_exact_cotangents(hook_target, solver_config):
    def run_scenario(solver):
        layer = nn.Linear(3, 3)

        def f(t, y):
            transpose = layer.weight.t()
            output = torch.addmm(layer.bias, y, transpose)
            hooked = output if hook_target == "output" else transpose
            hooked.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
            return output.tanh()

        return with_gradients(solver(f, torch.randn(4, 3), TIMES), layer.parameters())

    assert_like_backprop(run_scenario, solver_config)


LAYER_USES = {
    "twice": lambda w, b, y: nn.functional.linear(nn.functional.linear(y, w, b).tanh(), w, b),
    "tied": lambda w, b, y: nn.functional.linear(y, w, b).tanh() @ w + b,
    "scaled": lambda w, b, y: torch.addmm(b, y, w.t(), alpha=0.5, beta=2).tanh(),
    "constant_input": lambda w, b, y: nn.functional.linear(torch.ones_like(y), w, b) * y,
    "three_dimensions": lambda w, b, y: nn.functional.linear(y[None].sin(), w, b)[0],
    "broadcast_bias": lambda w, b, y: torch.addmm(b[:1], y, w.t()).tanh(),
    "in_place": lambda w, b, y: nn.functional.linear(y, w, b).relu_().mul(0.5).sub_(1),
    "return_value": lambda w, b, y: nn.functional.linear(y.sin(), w, b),
}


@pytest.mark.parametrize(
    ("use", "dtype", "solver_config"),
    [
        # The eager and the compiled evaluator each have their own handling of linear layers.
        *((use, torch.float64, "graphs") for use in LAYER_USES),
        *((use, torch.float64, "traced-graphs") for use in LAYER_USES),
        ("in_place", torch.float64, "states"),
        ("twice", torch.complex128, "few-states"),
        ("tied", torch.complex128, "traced-states"),
        ("scaled", torch.complex128, "traced-few-states"),
        ("constant_input", torch.complex128, "stages"),
        ("three_dimensions", torch.complex128, "petsc"),
        ("broadcast_bias", torch.complex128, "states"),
        ("return_value", torch.complex128, "graphs"),
        ("return_value", torch.complex128, "traced-graphs"),
    ],
    indirect=["solver_config"],
    ids=str,
)
def test_linear_layer_gradients_match_for_each_use(use, dtype, solver_config):
    def run_scenario(solver):
        weight = (0.3 * torch.randn(3, 3, dtype=dtype)).requires_grad_()
        bias = (0.3 * torch.randn(3, dtype=dtype)).requires_grad_()
        y0 = torch.randn(4, 3, dtype=dtype, requires_grad=True)
        ys = solver(lambda t, y: LAYER_USES[use](weight, bias, y), y0, TIMES)
        return with_gradients(ys, [weight, bias, y0])

    assert_like_backprop(run_scenario, solver_config)


@pytest.mark.parametrize(
    ("batch_size", "width", "hidden_width", "solver_config"),
    [
        (600, 40, 200, "graphs"),
        (600, 40, 200, "traced-states"),
        (300, 200, 130, "few-states"),
        (300, 200, 130, "traced-graphs"),
    ],
    indirect=["solver_config"],
)
def test_wide_float32_layer_gradients_match(batch_size, width, hidden_width, solver_config):
    def run_scenario(solver):
        net = nn.Sequential(
            nn.Linear(width, hidden_width), nn.Tanh(), nn.Linear(hidden_width, width)
        ).float()
        y0 = torch.randn(batch_size, width).float().requires_grad_()
        ys = solver(lambda t, y: net(y), y0, TIMES.float())
        return with_gradients(ys, [y0, *net.parameters()])

    assert_like_backprop(run_scenario, solver_config, 1e-5)


@pytest.mark.parametrize("solver_config", ["graphs", "states", "traced-graphs"], indirect=True)
def test_sparse_operator_and_sparse_gradient_are_supported(solver_config):
    def run_scenario(solver):
        embedding = nn.Embedding(5, 3, sparse=True)
        matrix = torch.randn(2, 2).relu().to_sparse()
        indices = torch.tensor([1, 3])
        ys = solver(lambda t, y: (matrix @ y * embedding(indices)).tanh(), torch.randn(2, 3), TIMES)
        compute_loss(ys).backward()
        return ys, embedding.weight.grad.to_dense()

    assert_like_backprop(run_scenario, solver_config)


@pytest.mark.parametrize("solver_config", ["graphs", "petsc", "traced-graphs"], indirect=True)
def test_distribution_and_the_source_of_its_scale_receive_gradients(solver_config):
    def run_scenario(solver):
        mean, log_scale = torch.randn(2, 3, requires_grad=True).unbind()
        normal = torch.distributions.Normal(mean, log_scale.exp(), validate_args=False)
        ys = solver(lambda t, y: normal.log_prob(y).tanh() * log_scale, torch.randn(3), TIMES)
        return with_gradients(ys, [mean, log_scale])

    assert_like_backprop(run_scenario, solver_config)


def test_implicit_solve_differentiates_f_whose_only_parameters_are_deferred_layers():
    layer = torch.nn.Linear(3, 3)
    y0 = torch.randn(4, 3)

    def compute_gradients(f):
        ys = pnode.solve(f, y0, [0, 1], method="cn", step_size=0.5, compile=False).ys
        return torch.autograd.grad(ys[-1].sum(), list(layer.parameters()))

    actual = compute_gradients(lambda t, y: layer(y).tanh())
    expected = compute_gradients(lambda t, y: (y @ layer.weight.T + layer.bias).tanh())
    torch.testing.assert_close(actual, expected)
