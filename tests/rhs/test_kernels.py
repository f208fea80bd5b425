"""Substitute CPU kernels and rewritten graphs give the same results as torch's operators."""

import random
from unittest import mock

import pytest
import torch
from reference import assert_like_backprop, assert_same, compute_loss, with_gradients
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import pnode
from pnode._rhs import cpu_kernels
from pnode._rhs.compile import cache
from pnode._rhs.eager import evaluator

aten = torch.ops.aten
TIMES = torch.tensor([0.0, 0.5, 1.0])
MEMORY_LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.t().contiguous().t(),
    "strided": lambda x: torch.cat([x, x], 1)[:, ::2],
    "broadcast": lambda x: x[:1].expand_as(x),
}
# These sizes exceed the thresholds for kernel routing.
BATCH_SIZE = 256
STATE_WIDTH = 96
HIDDEN_WIDTH = 384


@pytest.fixture(autouse=True)
def force_avx512(monkeypatch):
    """Enable the substitute kernels, which are correct on any CPU."""
    monkeypatch.setattr(cpu_kernels, "OUTPERFORMS_MKL", True)


@pytest.fixture
def onednn_calls(monkeypatch):
    """Select float32, and return a list that records the activation of each oneDNN product."""
    torch.set_default_dtype(torch.float32)
    calls = []
    original = cpu_kernels.onednn_linear

    def record_call(a, weight, bias, activation):
        calls.append(activation)
        return original(a, weight, bias, activation)

    monkeypatch.setattr(cpu_kernels, original.__name__, record_call)
    monkeypatch.setattr(cache, "_traces", [])  # A cached trace refers to the kernel directly.
    return calls


def make_wide_model():
    return nn.Sequential(
        nn.Linear(STATE_WIDTH, HIDDEN_WIDTH),
        nn.Tanh(),
        nn.Linear(HIDDEN_WIDTH, STATE_WIDTH, bias=False),
    )


def make_wide_state():
    return torch.randn(BATCH_SIZE, STATE_WIDTH)


@pytest.mark.parametrize(
    ("left_layout", "right_layout"),
    [
        ("contiguous", "contiguous"),
        ("contiguous", "transposed"),
        ("transposed", "contiguous"),
        ("transposed", "strided"),
        ("strided", "broadcast"),
        ("broadcast", "transposed"),
    ],
)
def test_product_kernels_match_operator_values_and_strides(left_layout, right_layout):
    a = MEMORY_LAYOUTS[left_layout](torch.randn(131, 203).float())
    b = MEMORY_LAYOUTS[right_layout](torch.randn(203, 97).float())
    bias = b[0].clone()
    for operator, args in [(aten.mm.default, (a, b)), (aten.addmm.default, (bias, a, b))]:
        substitute = cpu_kernels.SUBSTITUTES[operator]
        assert substitute.is_preferred(*args)
        actual = substitute.kernel(*args)
        expected = operator(*args)
        assert actual.stride() == expected.stride()
        assert_same(actual, expected, 1e-5)
    assert_same(cpu_kernels.sum_outer_products(a.t(), b), a @ b, 1e-5)


@pytest.mark.parametrize(
    ("row_count", "a_width", "b_width"), [(5, 3, 2), (300, 200, 100), (300, 100, 200)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sum_outer_products_adds_to_total(row_count, a_width, b_width, dtype):
    a = torch.randn(row_count, a_width).to(dtype)
    b = torch.randn(row_count, b_width).to(dtype)
    total = cpu_kernels.sum_outer_products(a, 2 * b)
    assert_same(cpu_kernels.sum_outer_products(a, b, total), 3 * a.t() @ b, 1e-5)


@pytest.mark.parametrize(
    ("case", "solver_config"),
    [
        ("mlp", "graphs"),
        ("mlp", "petsc"),
        ("mlp", "traced-graphs"),
        ("mlp", "traced-few-states"),
        ("inner gradient", "graphs"),
        ("inner gradient", "stages"),
        ("inner gradient", "traced-states"),
        ("gradient penalty", "graphs"),
        ("gradient penalty", "few-states"),
        pytest.param("gradient penalty", "traced-graphs", marks=pytest.mark.slow),
        pytest.param("torch.compile", "states", marks=pytest.mark.slow),
        pytest.param("torch.compile", "traced-graphs", marks=pytest.mark.slow),
        pytest.param("torch.cond", "graphs", marks=pytest.mark.slow),
        pytest.param("torch.cond", "few-states", marks=pytest.mark.slow),
    ],
    indirect=["solver_config"],
)
def test_wide_model_gradients_equal_backpropagation(case, solver_config, onednn_calls):
    def scenario(solver):
        model = make_wide_model()
        y0 = make_wide_state().requires_grad_()
        forward = torch.compile(model, backend="eager") if case == "torch.compile" else model

        def f(t, y):
            if case == "torch.cond":
                return torch.cond(t > 0.4, torch.sin, torch.cos, (model(y),))
            slope = forward(y)
            if case == "inner gradient":
                slope = slope + torch.autograd.grad(slope.sum(), y, create_graph=True)[0]
            return slope

        result = solver(f, y0, TIMES.float())
        if case == "gradient penalty":
            (result,) = torch.autograd.grad(compute_loss(result), y0, create_graph=True)
        return with_gradients(result, [y0, *model.parameters()])

    assert_like_backprop(scenario, solver_config, 2e-5)
    assert onednn_calls
    assert torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("compile", [False, None])
def test_wide_model_uses_onednn_without_gradients(context, compile, onednn_calls):
    model = make_wide_model()
    y0 = make_wide_state()
    with context():
        for _ in range(2):  # The first solve includes the products of tracing.
            onednn_calls.clear()
            ys = pnode.odeint(lambda t, y: model(y), y0, [0, 1], method="euler", compile=compile)
        assert len(onednn_calls) == 2
        assert_same(ys[1], y0 + model(y0), 1e-5)


@pytest.mark.parametrize("compile", [False, True])
def test_cpu_without_avx512_uses_default_kernels(compile, onednn_calls, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "OUTPERFORMS_MKL", False)
    model = make_wide_model()
    y0 = make_wide_state()
    with mock.patch.object(cpu_kernels.np, "tanh") as numpy_tanh:
        ys = pnode.odeint(lambda t, y: model(y), y0, [0, 1], method="euler", compile=compile)
        ys.sum().backward()
    assert not onednn_calls
    assert not numpy_tanh.called
    assert_same(ys[1], y0 + model(y0), 1e-5)


@pytest.mark.usefixtures("onednn_calls")
def test_user_dispatch_mode_receives_aten_operators():
    model = make_wide_model()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        pnode.odeint(lambda t, y: model(y), make_wide_state(), [0, 1], method="euler")
    assert counter.get_total_flops() == 4 * BATCH_SIZE * STATE_WIDTH * HIDDEN_WIDTH


@pytest.mark.usefixtures("onednn_calls")
def test_shape_mismatch_in_wide_model_raises_torch_error():
    model = make_wide_model()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        pnode.odeint(lambda t, y: model(y[:, 1:]), make_wide_state(), [0, 1])
    assert torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.usefixtures("onednn_calls")
def test_wide_model_supports_nested_and_resized_tensors():
    model = make_wide_model()
    y0 = make_wide_state()

    def f(t, y):
        tanh_input = 2 * y
        tanh_output = tanh_input.tanh()
        tanh_input.resize_(2 * BATCH_SIZE, STATE_WIDTH)
        tanh_output.resize_(2 * BATCH_SIZE, STATE_WIDTH)
        nested = torch.nested.as_nested_tensor([y[:50], y[50:]])
        return torch.cat(model[0](nested).unbind())[:, :STATE_WIDTH]

    with torch.inference_mode():
        assert_same(pnode.odeint(f, y0, [0, 1], method="euler")[1], y0 + f(0, y0), 1e-5)


@pytest.mark.parametrize(
    "case",
    ["cn", pytest.param("imex", marks=pytest.mark.slow), "delay", "cost", "event", "forward mode"],
)
def test_kernel_routing_preserves_derivatives(case, onednn_calls):
    model = make_wide_model()
    y0 = make_wide_state().requires_grad_()

    def f(t, y, z=(0,)):
        return model(y + z[0])

    equations = {"imex": pnode.IMEX(lambda t, y: -y, f), "delay": pnode.DDE(f, [0.2], 0.5)}
    options_by_case = {
        "cn": {"method": "cn", "linear_solver": "gmres"},
        "cost": {"cost": lambda t, y: model(y).square().mean()},
        "event": {"event": lambda t, y: 0.3 - t + 0.01 * y[0, 0]},
    }
    options = {"step_size": 0.2, **options_by_case.get(case, {})}

    def compute_derivatives():
        if case == "forward mode":
            with torch.no_grad(), forward_ad.dual_level():
                ys = pnode.odeint(f, forward_ad.make_dual(y0, y0.cos()), [0, 0.4], **options)
                return forward_ad.unpack_dual(ys).tangent
        solution = pnode.solve(equations.get(case, f), y0, [0, 0.4], **options)
        result = solution.cost if case == "cost" else solution.ys
        return with_gradients(result, [y0, *model.parameters()])

    actual = compute_derivatives()
    assert onednn_calls
    with mock.patch.object(evaluator, "make_router", return_value=None):
        assert_same(actual, compute_derivatives(), 2e-5)


OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: -a,
    lambda a, b: a - 0.3 * b,
    lambda a, b: a * b + a,
    lambda a, b: 1 - a,
    lambda a, b: a / 3,
    lambda a, b: a.t(),
    lambda a, b: a.roll(1, 0),
    lambda a, b: a.sin(),
    lambda a, b: a.relu(),
    lambda a, b: a[:1] + b,
    lambda a, b: a.sum() * 0.1 + b,
    lambda a, b: a[0].expand(3, 3),
    lambda a, b: a.sigmoid(),
    lambda a, b: a.detach(),
    lambda a, b: (a + 0).add_(b),
    lambda a, b: a @ b / 3,
    lambda a, b: a.reshape(-1).flip(0).view(3, 3),
    lambda a, b: a.sin() + a.sin(),
    lambda a, b: a.float().double().detach().round() - b,
    lambda a, b: a[:, :1] * b[:1] - a,
    lambda a, b: torch.sub(a, b, alpha=2),
    lambda a, b: a.index_select(0, torch.tensor([2, 0, 2])),
    lambda a, b: (a.t() + b * a).t(),
]


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 150))]
)
def test_compiled_random_expression_matches_eager_mode(seed):
    """Graph passes must preserve values that are reused, viewed or broadcast."""
    generator = random.Random(seed)
    # Each instruction applies an operation to two of the four most recent values.
    instructions = [
        (generator.choice(OPERATIONS), generator.randint(1, 4), generator.randint(1, 4))
        for _ in range(14)
    ]
    inputs = [torch.randn(3, 3).mul(0.3).requires_grad_() for _ in range(3)]
    y0, first_parameter, second_parameter = inputs

    def f(t, y):
        values = [first_parameter, second_parameter, y * t, y]
        for operation, a_offset, b_offset in instructions:
            values.append(operation(values[-a_offset], values[-b_offset]))
        return (values[-1] + values[-2] * values[-3] + values[7]).tanh()

    # With `detach`, autograd does not give the Jacobian that an implicit method needs.
    has_detach = any("detach" in operation.__code__.co_names for operation, *_ in instructions)
    method = "cn" if seed % 5 == 0 and not has_detach else "rk4"

    def solve(*, compile):
        ys = pnode.odeint(f, y0, TIMES / 4, method=method, compile=compile)
        loss = compute_loss(ys)
        first_grads = torch.autograd.grad(loss, inputs, retain_graph=True, materialize_grads=True)
        return first_grads, with_gradients(ys, inputs)

    assert_same(solve(compile=True), solve(compile=False), 1e-9)


@pytest.mark.parametrize("factor", [0.1, 4, torch.tensor(0.7)])
def test_compiled_difference_of_equal_products_is_zero(factor):
    y0 = torch.randn(8).repeat_interleave(8).requires_grad_()

    def f(t, y):
        difference = factor * y - factor * y.roll(1)
        return difference.sign() - difference.abs()

    def solve(*, compile):
        return with_gradients(pnode.odeint(f, y0, [0, 0.1], method="euler", compile=compile), [y0])

    assert_same(solve(compile=True), solve(compile=False))


def test_index_select_gradient_accumulates_exactly_in_bfloat16():
    table = torch.ones(4, dtype=torch.bfloat16, requires_grad=True)
    y0 = torch.zeros(1, dtype=torch.bfloat16)
    index = torch.tensor([2])
    options = {"method": "euler", "step_size": 2**-10, "compile": True}
    ys = pnode.odeint(lambda t, y: table.index_select(0, index), y0, [0, 1], **options)
    assert torch.autograd.grad(ys[-1], table)[0].tolist() == [0, 0, 1, 0]
