"""A small f runs on NumPy's kernels, and has the values and gradients of PyTorch's."""

import math
import warnings

import pytest
import torch
from reference import VectorField, assert_same, integrate, with_gradients
from torch import nn
from torch.nn import functional

import pnode
from pnode._rhs.compile import cache
from pnode._rhs.compile.arrays import kernels

TIMES = [0.0, 0.1, 0.25]
INDICES = torch.tensor([2, 0, 0, -1])


@pytest.fixture
def traces(monkeypatch):
    """The traces that are compiled during the test."""
    monkeypatch.setattr(cache, "_traces", [])
    return cache._traces


def apply_arithmetic(t, y, w):
    positive = y * y + 0.5
    powers = sum(positive**exponent for exponent in (1, 2, 3, 0.5, -0.5, -1, -2, 1.7)) / 30
    terms = torch.add(y, w, alpha=3) - torch.rsub(y, w, alpha=2) + torch.addcmul(t, y, w, value=0.3)
    return powers + terms / positive - (2 - y).abs() + positive.rsqrt() * positive.sqrt().log()


def apply_activations(t, y, w):
    activations = (
        functional.elu,
        functional.leaky_relu,
        functional.relu,
        functional.silu,
        functional.softplus,
        lambda x: functional.elu(x, alpha=0.5),
        lambda x: functional.leaky_relu(x, 0.2, inplace=True),
        lambda x: functional.leaky_relu(x, 2),
        lambda x: functional.softplus(x, beta=2),
        torch.sigmoid,
        torch.tanh,
    )
    return sum(activation(15 * y * w) * (index + 1) for index, activation in enumerate(activations))


def apply_comparisons(t, y, w):
    mask = (y > 0) & (y <= w) | (y == 0)
    bounded = y.clamp(-0.5, 0.7) + y.clamp_min(0.1) + y.clamp_max(0.2)
    return torch.where(mask, y, w) + bounded * mask + torch.maximum(y, w) * torch.minimum(y, t)


def apply_products(t, y, w):
    matrix = torch.outer(w, w.cos())
    batched = torch.bmm(y.view(3, 2, 2), y.view(3, 2, 2).mT).view(3, 4)
    vector_terms = torch.addmv(w, matrix, y[0]) + y[1].dot(w) + t.view(1, 1) @ w[None]
    return functional.linear(y, matrix, w) + batched + vector_terms


def apply_reductions(t, y, w):
    cube = (y * w).view(3, 2, 2)
    totals = y.sum(0) + y.sum(-1, keepdim=True) + cube.sum((0, 2)).sum() + cube.mean()
    return (totals * y.mean(1, keepdim=True)).sin()


def apply_copies(t, y, w):
    rolled = y.roll(1, 1) * y.roll(-4, 0) + y.roll((1, 2), (0, 1)).flip(0, 1)
    gathered = y[:, INDICES] * torch.div(1, 3) + (y * w).index_select(0, INDICES[:3])
    joined = torch.cat([t.expand(3, 1), y[:, ::2], w[:3, None]], -1)
    return rolled + gathered * joined + torch.stack([row.cos() for row in y.unbind()])


def apply_views(t, y, w):
    left, right = y.chunk(2, -1)
    first, remainder = (y * w).split([1, 2])
    permuted = y.view(3, 2, 2).permute(2, 0, 1).reshape(4, 3).T
    columns = torch.stack([left[:, 0] * right[:, 1], *permuted.unbind(1)[1:]], -1)
    return columns + first * remainder[-1] + torch.ones_like(y) * y.new_full((4,), 0.3)


def apply_scalar_arithmetic(t, y, w):
    entries = [y[0, 0] * w[1] - t, 2 / (1 + y[1, 2] ** 2), (t * y[2, 3]).exp(), functional.gelu(t)]
    return torch.stack(entries).expand(3, 4)


def overwrite_temporaries(t, y, w):
    hidden = y * w
    before = hidden.sin()
    hidden.neg_().add_(y * w)
    scale = (t + 1).mul_(2)
    zeros = torch.zeros_like(y).add_(y)
    return before.detach() + hidden.sin() * scale + zeros + (y * w).t_().cos().T


def assign_items(t, y, w):
    slope = torch.zeros_like(y)
    slope[:, 0] = y[:, 1] * w[0]
    slope[:, 1:3] = y[:, :2].sin() * slope[:, :1].clone()
    slope[1] += t * w
    slope.T[3, 0] = y.sum()
    product = (y * w).T
    product[::2, 1:] *= 3
    return slope + product.T.cos()


def overwrite_arguments(t, y, w):
    before = t + y
    t += 1
    y += w
    return (before * (t + y)).sin()


def pass_strided_tensors_to_torch(t, y, w):
    expanded = functional.gelu(y[0].expand(3, 4))
    transposed = functional.layer_norm((y.T * 2).contiguous(), (3,)).T
    return expanded * w + transposed + functional.gelu(y.T + y.T.contiguous()).T


def mix_dtypes(t, y, w):
    counts = (y > 0).long() + 1
    return (y * counts + counts / 2 + (counts < 1.5) + w.double().sum() * y).to(y.dtype)


FUNCTIONS = [
    apply_arithmetic,
    apply_activations,
    apply_comparisons,
    apply_products,
    apply_reductions,
    apply_copies,
    apply_views,
    apply_scalar_arithmetic,
    overwrite_temporaries,
    overwrite_arguments,
    assign_items,
    pass_strided_tensors_to_torch,
    mix_dtypes,
]
FLOAT32_FUNCTIONS = [apply_activations, apply_scalar_arithmetic, mix_dtypes]


@pytest.mark.parametrize(
    ("function", "dtype", "tolerance"),
    [
        *((function, torch.float64, 1e-12) for function in FUNCTIONS),
        *((function, torch.float32, 2e-5) for function in FLOAT32_FUNCTIONS),
    ],
)
def test_numpy_program_matches_backpropagation(function, dtype, tolerance, traces):
    y0 = torch.randn(3, 4, dtype=dtype, requires_grad=True)
    weight = torch.randn(4, dtype=dtype, requires_grad=True)
    times = torch.tensor(TIMES, dtype=dtype, requires_grad=True)

    def f(t, y):
        return 0.05 * function(t, y, weight)

    ys = pnode.solve(f, y0, times, method="rk4", compile=True).ys
    expected_ys = integrate(lambda t, y: f(t.clone(), y.clone()), y0, times)
    inputs = [y0, weight, times]
    assert_same(with_gradients(ys, inputs), with_gradients(expected_ys, inputs), tolerance)
    assert [trace.program.uses_numpy for trace in traces] == [True]


@pytest.mark.parametrize(
    "name", ["elu", "leaky_relu", "relu", "sigmoid", "silu", "softplus", "tanh"]
)
def test_activation_of_extreme_values_matches_torch_without_warning(name):
    activation = getattr(functional, name)
    bias = torch.tensor([-1e30, -200, -20, -1e-6, 0, 1e-6, 19.99, 20.01, 200, 1e30]).float()
    y0 = torch.zeros(len(bias), dtype=torch.float32)
    bias.requires_grad_()
    with warnings.catch_warnings(action="error"):
        solution = pnode.solve(lambda t, y: activation(y + bias), y0, [0, 1], method="euler")
        (gradient,) = torch.autograd.grad(solution.ys[1].sum(), bias)
    expected = activation(bias)
    assert solution.stats.compiler == "trace"
    torch.testing.assert_close(solution.ys[1], expected, rtol=1e-6, atol=1e-37)
    torch.testing.assert_close(gradient, *torch.autograd.grad(expected.sum(), bias))


def test_relu_masks_infinite_gradient():
    y0 = torch.tensor([-1.0, 4.0], requires_grad=True)
    solution = pnode.solve(lambda t, y: y.relu().sqrt(), y0, [0, 1], method="euler")
    assert solution.stats.compiler == "trace"
    assert torch.autograd.grad(solution.ys[1].sum(), y0)[0].tolist() == [1, 1.25]


def test_product_with_zero_propagates_nan():
    weight = torch.tensor([[math.nan, 1.0]])
    with pytest.raises(pnode.SolverError):
        pnode.solve(lambda t, y: t.view(1, 1) @ weight, torch.ones(1, 2), [0, 1], method="euler")


@pytest.mark.parametrize("index_count", [1, 3])
def test_negative_index_of_index_select_raises(index_count):
    table = torch.ones(3)

    def f(t, y):
        return y * table.index_select(0, -((t > 0.4) & (t < 0.6)).long().expand(index_count))

    assert pnode.solve(f, torch.ones(3), [0, 0.3]).stats.compiler == "trace"
    with pytest.raises(IndexError, match="out of range"):
        pnode.solve(f, torch.ones(3), [0, 0.5, 1], method="euler")


def test_operators_above_size_limit_share_memory_with_arrays(traces):
    f = VectorField(nn.Linear(8, kernels.MAX_SIZE // 4), nn.Linear(kernels.MAX_SIZE // 4, 8))
    y0 = torch.randn(5, 3, requires_grad=True)
    inputs = [y0, *f.parameters()]
    times = torch.tensor(TIMES)
    ys = pnode.solve(f, y0, times, method="rk4", compile=True).ys
    assert_same(with_gradients(ys, inputs), with_gradients(integrate(f, y0, times), inputs))
    assert traces[0].program.uses_numpy


@pytest.mark.parametrize("shape", [(300, 3), (700, 1, 3)], ids=str)
def test_gradients_of_large_batch_match_backpropagation(shape):
    """Each stage computes its own terms, and does not defer their operands."""
    f = VectorField(nn.Linear(8, 8))
    y0 = torch.randn(shape)
    times = torch.tensor(TIMES)
    solution = pnode.solve(f, y0, times, method="rk4")
    assert solution.stats.compiler == "trace"
    expected = with_gradients(integrate(f, y0, times), f.parameters())
    assert_same(with_gradients(solution.ys, f.parameters()), expected)


def test_captured_tensors_stay_resizable():
    f = VectorField()
    solution = pnode.solve(f, torch.randn(3), TIMES, method="rk4")
    solution.ys.sum().backward()
    assert solution.stats.compiler == "trace"
    assert all(parameter.untyped_storage().resizable() for parameter in f.parameters())
