"""Second derivatives from the graphs that the forward and the first backward pass retain.

`odeint` uses those graphs if f runs eagerly. `odeint_adjoint` retains none and integrates again, so
it serves as a reference.
"""

import gc
import weakref

import pytest
import torch
from reference import VectorField, assert_like_backprop, assert_same, compute_loss
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import pnode
from pnode._core import system_memory
from pnode._integrator.trajectory import budget
from pnode._rhs.eager import double_backward

EAGER = {"compile": False}
TIMES = torch.linspace(0, 1, 4, dtype=torch.float64)


@pytest.fixture(params=["narrow", "wide"], autouse=True)
def width(request, monkeypatch):
    """Select the code path for narrow or for wide linear layers, whatever their actual size."""
    threshold = 0 if request.param == "wide" else 2**60
    monkeypatch.setattr(double_backward, "_MIN_WIDE_NUMEL", threshold)
    return request.param


def compute_second_derivatives(ys, first_inputs, second_inputs):
    """Differentiate a loss that includes the gradients with respect to `first_inputs`."""
    grads = torch.autograd.grad(
        compute_loss(ys), first_inputs, create_graph=True, materialize_grads=True
    )
    loss = compute_loss(grads) + compute_loss(ys)
    return torch.autograd.grad(loss, second_inputs, materialize_grads=True)


def add_doubling_hook(x):
    x.register_hook(lambda grad: None if grad is None else 2 * grad)
    return x


class LinearLayers(nn.Module):
    """Three linear layers, combined as `case` specifies. Their weight gradients can be deferred."""

    def __init__(self, case):
        super().__init__()
        self.case = case
        self.cache = {}
        self.a = nn.Linear(3, 3)
        self.b = nn.Linear(3, 3)
        self.c = nn.Linear(3, 3)
        self.context = nn.Parameter(torch.randn(4, 3))
        self.gain = nn.Parameter(torch.randn(3))
        self.c.bias.requires_grad_(case != "frozen bias")

    def forward(self, t, y):
        a = self.a
        b = self.b
        c = self.c
        match self.case:
            case "deep" | "frozen bias":
                return c(b(a(y).tanh()).sin() * t)
            case "consecutive":
                return c(b(a(y))).tanh()
            case "reused":
                return a(a(y).tanh()).sin()
            case "branches":
                return a(y).tanh() * b(y) + y * c(y.sin())
            case "tied":
                return a(y).tanh() @ a.weight + b(y)
            case "parameter input":
                return a(y).tanh() * b(self.context).sin()
            case "gain":
                return c((b(a(y).tanh()) * self.gain.exp()).sin()) * (self.gain * y).cos()
            case "3d input":
                return b(a(y.view(2, 2, 3)).tanh()).view(4, 3)
            case "detached":
                return a(y).sign() * b(y).tanh() + c(y).detach()
            case "independent of y":
                return a(self.context * t).tanh()
            case "cached":
                return a(y).tanh() * self.cache.setdefault(0, b(self.context).exp())
            case "checkpointed":
                return checkpoint(lambda y: b(a(y).tanh()), y, use_reentrant=False)
            case "hooked":
                return b(add_doubling_hook(a(y).tanh()))
            case "inner gradient":
                y = y if y.requires_grad else y.requires_grad_()
                return torch.autograd.grad(b(a(y).tanh()).sin().sum(), y, create_graph=True)[0]


@pytest.mark.parametrize(
    ("case", "first_inputs", "width"),
    [
        ("deep", "y0", "narrow"),
        ("deep", "y0", "wide"),
        ("deep", "all", "narrow"),
        ("deep", "all", "wide"),
        ("deep", "weights", "narrow"),
        ("deep", "weights", "wide"),
        ("deep", "biases", "narrow"),
        ("deep", "biases", "wide"),
        ("deep", "parameters", "narrow"),
        ("deep", "parameters", "wide"),
        ("frozen bias", "all", "wide"),
        ("frozen bias", "biases", "narrow"),
        ("consecutive", "all", "wide"),
        ("consecutive", "y0", "wide"),
        ("consecutive", "weights", "narrow"),
        ("reused", "all", "wide"),
        ("reused", "parameters", "narrow"),
        ("branches", "all", "narrow"),
        ("branches", "y0", "wide"),
        ("tied", "all", "wide"),
        ("tied", "weights", "narrow"),
        ("parameter input", "all", "wide"),
        ("parameter input", "parameters", "narrow"),
        ("detached", "all", "wide"),
        ("detached", "biases", "narrow"),
        ("3d input", "all", "narrow"),
        ("3d input", "weights", "wide"),
        ("independent of y", "all", "wide"),
        ("independent of y", "y0", "narrow"),
        ("independent of y", "parameters", "wide"),
        ("cached", "all", "wide"),
        ("cached", "y0", "wide"),
        ("cached", "biases", "narrow"),
        ("checkpointed", "all", "wide"),
        ("checkpointed", "y0", "narrow"),
        ("hooked", "all", "wide"),
        ("hooked", "y0", "narrow"),
        ("inner gradient", "all", "narrow"),
        ("inner gradient", "y0", "wide"),
        ("inner gradient", "parameters", "wide"),
        ("gain", "all", "wide"),
        ("gain", "y0", "wide"),
        ("gain", "parameters", "narrow"),
    ],
    indirect=["width"],
)
def test_linear_layer_second_derivatives_equal_backpropagation(case, first_inputs):
    def scenario(solver):
        f = LinearLayers(case)
        y0 = torch.randn(4, 3, requires_grad=first_inputs != "parameters")
        inputs = [x for x in (y0, *f.parameters()) if x.requires_grad]
        subsets = {"y0": [y0], "weights": [f.a.weight], "biases": [f.a.bias, f.b.bias]}
        ys = solver(f, y0, TIMES)
        return compute_second_derivatives(ys, subsets.get(first_inputs, inputs), inputs)

    assert_like_backprop(scenario, EAGER)


@pytest.mark.parametrize(
    ("case", "first_inputs", "width"),
    [
        ("block", "y0", "wide"),
        ("block", "all", "narrow"),
        ("consecutive", "y0", "narrow"),
        ("reused", "all", "wide"),
        ("computed weight", "all", "narrow"),
        ("linear head", "y0", "narrow"),
        ("linear head", "all", "wide"),
        ("cached", "y0", "wide"),
        ("hooked", "y0", "wide"),
        ("hooked", "all", "narrow"),
    ],
    indirect=["width"],
)
def test_convolution_second_derivatives_equal_backpropagation(case, first_inputs):
    def scenario(solver):
        a = nn.Conv1d(2, 2, 3, padding=1)
        b = nn.ConvTranspose1d(2, 2, 1)
        norm = nn.GroupNorm(1, 2)
        head = nn.Linear(5, 5)
        y0 = torch.randn(3, 2, 5, requires_grad=True)
        context = torch.randn(3, 2, 5, requires_grad=True)
        cache = {}
        f = {
            "block": lambda t, y: b(norm(a(y)).tanh()),
            "consecutive": lambda t, y: b(a(y)).sin() * y,
            "reused": lambda t, y: a(a(y).tanh()),
            "computed weight": lambda t, y: torch.conv1d(y.sin(), a.weight.tanh(), padding=1).sin(),
            "linear head": lambda t, y: b(head(a(y).sin()).tanh()),
            "cached": lambda t, y: a(y).tanh() * cache.setdefault(0, b(context)),
            "hooked": lambda t, y: b(add_doubling_hook(a(y)).square().tanh()),
        }[case]
        inputs = [y0, context, *nn.ModuleList([a, b, norm, head]).parameters()]
        ys = solver(f, y0, TIMES)
        return compute_second_derivatives(ys, [y0] if first_inputs == "y0" else inputs, inputs)

    assert_like_backprop(scenario, EAGER)


@pytest.mark.parametrize("case", ["leaf", "non-leaf", "frozen after solve"])
def test_hooked_dependency_outside_layers_equals_backpropagation(case):
    def scenario(solver):
        f = LinearLayers("deep")
        y0 = torch.randn(4, 3, requires_grad=True)
        gain = f.gain.exp() if case == "non-leaf" else f.gain
        gain.register_hook(lambda grad: 3 * grad)
        ys = solver(lambda t, y: (gain * f(t, y)).sin(), y0, TIMES)
        if case == "frozen after solve":
            f.gain.requires_grad = False
        inputs = [x for x in (y0, f.gain, f.a.weight) if x.requires_grad]
        return compute_second_derivatives(ys, [y0], inputs)

    assert_like_backprop(scenario, EAGER)


def test_wide_layers_need_six_products_each(width):
    layers = LinearLayers(None)
    y0 = torch.randn(4, 3, requires_grad=True)

    def f(t, y):  # Calling a module instead of its `forward` would run the counter's hooks.
        return layers.c.forward(layers.b.forward(layers.a.forward(y).tanh()).tanh())

    def count_products(t):
        formulas = {torch.ops.aten.addmm_: lambda total, a, b, **_: 2 * a.numel() * b[1]}
        with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
            ys = pnode.odeint(f, y0, t, method="euler", **EAGER)
            compute_second_derivatives(ys, [y0], list(layers.parameters()))
        return counter.get_total_flops() / (2 * 4 * 3 * 3)

    products_per_step = count_products([0, 1, 2]) - count_products([0, 1])
    assert products_per_step == {"wide": 18, "narrow": 20}[width]


@pytest.mark.parametrize(
    ("method", "case", "width"),
    [
        ("euler", "fixed", "narrow"),
        ("euler", "jumps", "wide"),
        ("euler", "linear", "wide"),
        ("midpoint", "adaptive", "narrow"),
        ("midpoint", "reversed", "wide"),
        ("rk4", "fixed", "wide"),
        pytest.param("rk4", "jumps", "narrow", marks=pytest.mark.slow),
        ("rk4", "linear", "narrow"),
        pytest.param("bosh3", "adaptive", "wide", marks=pytest.mark.slow),
        ("bosh3", "linear", "wide"),
        ("bosh3", "reversed", "narrow"),
        pytest.param("dopri5", "fixed", "wide", marks=pytest.mark.slow),
        ("dopri5", "adaptive", "narrow"),
        pytest.param("dopri5", "jumps", "wide", marks=pytest.mark.slow),
        pytest.param("dopri8", "fixed", "narrow", marks=pytest.mark.slow),
        pytest.param("dopri8", "adaptive", "wide", marks=pytest.mark.slow),
        pytest.param("dopri8", "reversed", "wide", marks=pytest.mark.slow),
    ],
    indirect=["width"],
)
def test_retained_graphs_match_reintegration_without_calling_f(method, case):
    model = VectorField()
    y0 = (torch.randn(4, 3, requires_grad=True), torch.randn(2, dtype=torch.cdouble))
    inputs = [y0[0], *model.parameters()]
    t = torch.tensor([0, 0.1, 0.15, 0.6, 0.7, 1])
    if case == "reversed":
        t = -t
    options_by_case = {
        "adaptive": {"step_size": None, "rtol": 1e-4},
        "jumps": {"jumps": [0.3, 0.65]},
        "linear": {"interp": "linear"},
    }
    options = {"method": method, "step_size": 0.3, **EAGER, **options_by_case.get(case, {})}
    call_times = []

    def f(t, y):
        call_times.append(t)
        return model(t, y[0]) * y[1].abs().sum(), 1j * y[1] * y[0].mean() * (t > 0.3)

    expected = compute_second_derivatives(pnode.odeint_adjoint(f, y0, t, **options), inputs, inputs)
    ys = pnode.odeint(f, y0, t, **options)
    call_times.clear()
    assert_same(compute_second_derivatives(ys, inputs, inputs), expected)
    assert not call_times


def test_leaves_and_steps_without_graph_equal_backpropagation():
    def scenario(solver):
        rate = torch.tensor(0.7, requires_grad=True)
        y0 = (torch.ones(2), torch.ones(3))

        def f(t, y):
            slope = (rate * y[1]).sin() * y[0][0] if t > 0.4 else -y[1]
            return torch.ones(2), slope

        return compute_second_derivatives(solver(f, y0, torch.linspace(0, 1, 7)), [rate], [rate])

    assert_like_backprop(scenario, EAGER)


@pytest.mark.parametrize(
    ("case", "width"),
    [
        ("freed in between", "narrow"),
        ("not retained", "wide"),
        pytest.param("hessian", "narrow", marks=pytest.mark.slow),
        ("hessian", "wide"),
        ("y0 only", "wide"),
    ],
    indirect=["width"],
)
def test_backward_pass_sequences_match_reintegration(case):
    f = VectorField()
    y0 = torch.randn(4, 3, requires_grad=True)
    inputs = [y0] if case == "y0 only" else [y0, *f.parameters()]

    def differentiate(solver):
        loss = solver(f, y0, [0, 1], method="rk4", step_size=0.3, **EAGER).sum()
        retain_graph = case != "not retained"
        (grad,) = torch.autograd.grad(loss, y0, create_graph=True, retain_graph=retain_graph)
        if case == "freed in between":
            torch.autograd.grad(loss, y0)
        outputs = grad[0] if case == "hessian" else [compute_loss(grad)]
        return [torch.autograd.grad(output, inputs, retain_graph=True) for output in outputs]

    assert_same(differentiate(pnode.odeint), differentiate(pnode.odeint_adjoint))


def test_weight_modified_between_backward_passes_raises():
    f = VectorField()
    y0 = torch.randn(4, 3, requires_grad=True)
    (grad,) = torch.autograd.grad(pnode.odeint(f, y0, [0, 1], **EAGER).sum(), y0, create_graph=True)
    with torch.no_grad():
        f.net[0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        grad.square().sum().backward()


def test_insufficient_memory_falls_back_to_reintegration(monkeypatch):
    f = VectorField()
    y0 = torch.randn(4, 3, requires_grad=True)

    def differentiate(available_bytes):
        solution = pnode.solve(f, y0, [0, 1], method="rk4", step_size=0.1, **EAGER)
        forward_peak_bytes = solution.stats.peak_bytes
        with monkeypatch.context() as patch:
            patch.setattr(budget, "MEMORY_CHECK_BYTES", 0)
            patch.setattr(system_memory, "get_available_memory", lambda _: available_bytes)
            (grad,) = torch.autograd.grad(compute_loss(solution.ys), y0, create_graph=True)
        peak_ratio = solution.stats.peak_bytes / forward_peak_bytes
        grads = torch.autograd.grad(compute_loss(grad), list(f.parameters()))
        return grads, peak_ratio, solution.stats.f_evals

    expected, peak_ratio, evaluation_count = differentiate(2**40)
    assert peak_ratio > 2
    assert evaluation_count == 40
    actual, peak_ratio, evaluation_count = differentiate(0)
    assert peak_ratio == 1
    assert evaluation_count == 80
    assert_same(actual, expected)


@pytest.mark.parametrize("runs_second_pass", [False, True])
def test_graphs_are_freed_without_garbage_collector(runs_second_pass):
    f = VectorField()
    y0 = torch.randn(4, 3, requires_grad=True)
    saved_refs = []

    def pack(x):
        copy = x.detach().clone()
        saved_refs.append(weakref.ref(copy))
        return copy

    gc.disable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            ys = pnode.odeint(f, y0, [0, 1], method="rk4", step_size=0.25, **EAGER)
            grads = torch.autograd.grad(compute_loss(ys), y0, create_graph=True)
        assert sum(ref() is not None for ref in saved_refs) > 100
        if runs_second_pass:
            grads[0].sum().backward()
        else:
            del ys, grads
        assert all(ref() is None for ref in saved_refs)
    finally:
        gc.enable()


def test_f_without_graph_is_differentiable_after_solve_is_freed():
    y0 = torch.ones(3, requires_grad=True)
    ys = pnode.odeint(lambda t, y: t.cos().expand(3), y0, [0, 1], **EAGER)
    (grad,) = torch.autograd.grad(ys.sum(), y0, create_graph=True)
    ys.sum().backward()
    assert_same(torch.autograd.grad(grad @ y0, y0)[0], torch.full((3,), 2.0))


@pytest.mark.parametrize("method_name", ["apply_jvp", "apply_vjp"])
def test_unimplemented_derivative_falls_back_to_reintegration(method_name, monkeypatch):
    original = getattr(double_backward.SecondOrderPass, method_name)
    call_count = 0

    def fail_on_sixth_call(*args):
        nonlocal call_count
        call_count += 1
        if call_count == 6:
            raise NotImplementedError("derivative is not implemented")
        return original(*args)

    def scenario(solver):
        f = VectorField()
        y0 = torch.randn(4, 3, requires_grad=True)
        inputs = [y0, *f.parameters()]
        return compute_second_derivatives(solver(f, y0, TIMES), inputs, inputs)

    monkeypatch.setattr(double_backward.SecondOrderPass, method_name, fail_on_sixth_call)
    assert_like_backprop(scenario, EAGER)
    assert call_count == 6
