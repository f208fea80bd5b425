"""By default a pure f is traced, and no behavior that the user can observe depends on that."""

import dataclasses
import functools
import math
import random
import time
import types
from collections import namedtuple
from unittest import mock

import numpy as np
import pytest
import torch
from reference import VectorField, assert_like_backprop, assert_same, integrate, with_gradients
from torch import nn
from torch.nn import functional
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import pnode
from pnode._rhs.compile import cache, validation
from pnode._rhs.compile.evaluator import CompiledEvaluator

TIMES = torch.linspace(0, 1, 4, dtype=torch.float64)
STAGE_COUNT = 12  # Three steps of rk4.
RATE = 0.5
LOG = []


def solve(f, y0=None, **options):
    if y0 is None:
        y0 = torch.tensor([1.0, 0.5, 0.2], requires_grad=True)
    return pnode.odeint(f, y0, TIMES, method="rk4", **options)


@pytest.fixture
def traced_evaluate():
    """A spy that counts the stages that run from a trace."""
    with mock.patch.object(
        CompiledEvaluator, "evaluate", autospec=True, side_effect=CompiledEvaluator.evaluate
    ) as spy:
        yield spy


@pytest.fixture
def make_trace():
    """A spy that counts the compilations."""
    with mock.patch.object(cache, "_make_trace", wraps=cache._make_trace) as spy:
        yield spy


@dataclasses.dataclass(frozen=True)
class Rates:
    decay: float = 0.3


class LayerListField(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 3), nn.LayerNorm(3)])
        self.activation = torch.tanh
        self.rates = Rates()

    def forward(self, t, y):
        outputs = []
        for layer in self.layers:
            outputs.append(self.activation(layer(y)))
        return sum(outputs) - self.rates.decay * y


def scale_softplus(y, factor=2.0):
    return factor * functional.softplus(y)


def fill_in_place(t, y):
    slope = torch.zeros_like(y)
    slope[0] = y[1] * math.pi
    slope[1:] += y[:2].sin() * np.pi
    return slope


def differentiate_potential(t, y):
    with torch.enable_grad():
        (force,) = torch.autograd.grad(y.requires_grad_().cos().sum(), y, create_graph=True)
    return force


def iterate_sine(t, y, iteration_count=1):
    for _ in range(iteration_count):
        y = y.sin()
    return y


PURE_FUNCTION_FACTORIES = {
    "module": VectorField,
    "layer list": LayerListField,
    "helper function": lambda: lambda t, y: -RATE * scale_softplus(y),
    "partial": lambda: functools.partial(lambda k, t, y: k * y.square(), torch.rand(3)),
    "in place": lambda: fill_in_place,
    "gradient flow": lambda: differentiate_potential,
}


@pytest.mark.parametrize("name", PURE_FUNCTION_FACTORIES)
def test_pure_f_is_traced_for_first_and_second_derivatives(name, traced_evaluate):
    def compute_derivatives(solver):
        f = PURE_FUNCTION_FACTORIES[name]()
        y0 = torch.rand(3, requires_grad=True)
        inputs = [y0, *f.parameters()] if isinstance(f, nn.Module) else [y0]
        loss = solver(f, y0, TIMES).square().sum()
        gradients = torch.autograd.grad(loss, inputs, create_graph=True)
        return gradients, with_gradients(gradients, inputs)

    assert_like_backprop(compute_derivatives, {}, 1e-9)
    assert traced_evaluate.call_count == 2 * STAGE_COUNT


def make_side_effect_cases():
    """Return pairs of an f with a side effect and a function that counts its occurrences."""
    namespace = types.SimpleNamespace(count=0)
    count = 0
    iterator = iter(range(1000))
    counter_tensor = torch.zeros(2**18 + 1)
    counter_dict = {}
    counter_array = np.zeros(1)
    append_to_log = LOG.append
    hooked_layer = nn.Linear(3, 3)
    hooked_layer.register_forward_hook(lambda *_: LOG.append(0))

    def assign_attribute(t, y):
        namespace.count = 1 + namespace.count
        return -y

    def assign_nonlocal(t, y):
        nonlocal count
        count -= 1
        return -y

    def add_dict_item(t, y):
        counter_dict[len(counter_dict)] = None
        return -y

    def increment_tensor(t, y):
        counter_tensor[0] += 1
        return -y

    def increment_array(t, y):
        counter_array[0] += 1
        return -y

    def register_tensor_hook(t, y):
        y.register_hook(lambda _: LOG.append(0))
        return -y

    class ComparisonLogger:
        def __lt__(self, other):
            LOG.append(0)

    logger = ComparisonLogger()
    return {
        "attribute": (assign_attribute, lambda: namespace.count),
        "nonlocal": (assign_nonlocal, lambda: -count),
        "dict item": (add_dict_item, counter_dict.__len__),
        "tensor": (increment_tensor, lambda: counter_tensor[0].item()),
        "array": (increment_array, lambda: counter_array[0]),
        "iterator": (lambda t, y: 0 * next(iterator) - y, lambda: next(iterator)),
        "global list": (lambda t, y: LOG.append(0) or -y, LOG.__len__),
        "bound method": (lambda t, y: append_to_log(0) or -y, LOG.__len__),
        "layer hook": (lambda t, y: hooked_layer(y), LOG.__len__),
        "tensor hook": (register_tensor_hook, LOG.__len__),
        "comparison method": (lambda t, y: (logger < 0) or -y, LOG.__len__),
    }


@pytest.mark.parametrize("name", make_side_effect_cases())
def test_side_effect_occurs_once_per_stage(name, traced_evaluate):
    LOG.clear()
    f, count_side_effects = make_side_effect_cases()[name]
    solve(f).sum().backward()
    assert count_side_effects() == STAGE_COUNT
    assert not traced_evaluate.called


def test_print_runs_once_per_stage(capsys):
    solve(lambda t, y: print("stage") or -y)
    assert capsys.readouterr().out == "stage\n" * STAGE_COUNT


def test_f_with_exception_handler_runs_eagerly(traced_evaluate):
    """The handler would catch the TraceError of `float(t)`, and a trace would record its branch."""

    def f(t, y):
        try:
            return -y * abs(float(t))
        except RuntimeError:
            return y

    solve(f).sum().backward()
    assert not traced_evaluate.called


def make_untraceable_functions():
    """Return functions whose operations depend on external state or on the values of tensors."""
    weight = torch.ones(3, requires_grad=True)
    weight.grad = torch.ones(3)
    dropout = nn.Dropout()
    time_module = time
    return {
        "clock": lambda t, y: y * (time.time() > 0),
        "captured module": lambda t, y: y * (time_module.time() > 0),
        "python generator": lambda t, y: y * (random.random() < 2),
        "torch generator": lambda t, y: y * torch.rand(3),
        "dropout": lambda t, y: dropout(y),
        "torch setting": lambda t, y: y * torch.get_num_threads(),
        "grad attribute": lambda t, y: y * weight.grad,
        "branch": lambda t, y: y if t < 0.5 else -y,
        "boolean mask": lambda t, y: y * y[y > 0.3].sum(),
        "index list": lambda t, y: -3 * y[..., [y.argmax(), 0, 1]],
    }


@pytest.mark.parametrize("name", make_untraceable_functions())
def test_f_with_external_or_data_dependence_runs_eagerly(name, traced_evaluate):
    f = make_untraceable_functions()[name]

    def compute_results(compile):
        torch.manual_seed(0)
        return solve(f, compile=compile), torch.rand(1)

    assert_same(compute_results(compile=None), compute_results(compile=False), 0)
    assert not traced_evaluate.called


def patch_with_wrapper(owner, name):
    original = getattr(owner, name)
    return mock.patch.object(owner, name, functools.wraps(original)(lambda *args: original(*args)))


INTERCEPTORS = {
    "function mode": BaseTorchFunctionMode,
    "dispatch mode": lambda: FlopCounterMode(display=False),
    "saved-tensor hooks": torch.autograd.graph.save_on_cpu,
    "anomaly detection": lambda: torch.autograd.set_detect_anomaly(mode=True),
    "global hook": lambda: nn.modules.module.register_module_forward_hook(lambda *_: None),
    "patched function": lambda: patch_with_wrapper(functional, "linear"),
    "patched layer": lambda: patch_with_wrapper(nn.Tanh, "forward"),
}


@pytest.mark.parametrize("name", INTERCEPTORS)
def test_active_interceptor_disables_tracing(name, traced_evaluate):
    f = VectorField()
    solve(f)
    assert traced_evaluate.call_count == STAGE_COUNT
    with INTERCEPTORS[name]():
        solve(f)
    assert traced_evaluate.call_count == STAGE_COUNT


def test_event_that_changes_attribute_of_f_matches_eager():
    def compute_states(compile):
        config = types.SimpleNamespace(rate=1.0)

        def f(t, y):
            return -config.rate * y

        def event(t, y):
            config.rate = 1 + t.item()
            return y[0] + 1

        return pnode.solve(f, torch.ones(1), TIMES, event=event, compile=compile).ys

    assert_same(compute_states(compile=None), compute_states(compile=False), 0)


def test_event_that_writes_to_tensor_of_f_matches_eager():
    def compute_states(compile):
        rate = torch.zeros(1)

        def f(t, y):
            return -y * (2 * rate + 1)

        def event(t, y):
            rate[:] = y.detach()
            return y + 1

        return pnode.solve(f, torch.ones(1), TIMES, event=event, compile=compile).ys

    assert_same(compute_states(compile=None), compute_states(compile=False), 0)


def test_method_of_named_tuple_state_matches_eager():
    config = types.SimpleNamespace()

    class State(namedtuple("State", "q")):
        def scale_position(self):
            return config.rate * self.q

    def f(t, y):
        return (y.scale_position(),)

    for rate in (1.0, 2.0):
        config.rate = rate
        assert_same(solve(f, State(TIMES)), solve(f, State(TIMES), compile=False), 0)


def test_error_in_f_propagates_with_its_time():
    with pytest.raises(RuntimeError, match="cannot be multiplied") as caught:
        solve(lambda t, y: y @ torch.ones(2, 2))
    assert "pnode was evaluating f at t=0." in caught.value.__notes__


@pytest.mark.parametrize("mask_source", ["state", "captured tensor"])
def test_data_dependent_shape_is_detected_in_inference_mode(mask_source):
    uses_captured_mask = mask_source == "captured tensor"
    with torch.inference_mode():
        mask = torch.zeros(3)

        def f(t, y):
            return y * len(torch.where(mask if uses_captured_mask else y > 1.2)[0]) + 1

        for _ in range(2):
            y0 = torch.tensor([1.0, 0.5, 0.2])
            assert_same(solve(f, y0), integrate(f, y0, TIMES))
            mask += 1
        with pytest.raises(pnode.TraceError, match="depends on the data"):
            solve(f, compile=True)


@pytest.mark.parametrize("compile", [None, True])
def test_change_of_attribute_read_by_library_layer_recompiles(compile):
    config = types.SimpleNamespace()

    class ClassAttributeReLU(nn.LeakyReLU):
        inplace = False

        def __init__(self):
            nn.Module.__init__(self)

    class PropertySoftplus(nn.Softplus):
        beta = property(lambda self: config.beta, lambda self, value: None)

    net = nn.Sequential(ClassAttributeReLU(), PropertySoftplus())

    def f(t, y):
        return net(-y)

    for negative_slope, beta in [(0.1, 1.0), (0.5, 1.0), (0.5, 2.0)]:
        ClassAttributeReLU.negative_slope = negative_slope
        config.beta = beta
        assert_same(solve(f, compile=compile), solve(f, compile=False))


@pytest.mark.parametrize("compile", [None, True])
def test_new_global_that_shadows_builtin_recompiles(compile, monkeypatch):
    def f(t, y):
        return -y * round(1.4)

    solve(f, compile=compile)
    monkeypatch.setitem(globals(), "round", lambda number: number)
    assert_same(solve(f, compile=compile), solve(f, compile=False))


def test_tracing_does_not_undo_concurrent_random_draws(traced_evaluate, monkeypatch):
    """A draw before each capture simulates another thread that uses the default generator."""
    samples = []
    capture_graph = validation.capture_graph

    def draw_and_capture(*args):
        samples.append(torch.rand(()))
        return capture_graph(*args)

    monkeypatch.setattr(cache, "_traces", [])
    monkeypatch.setattr(validation, "capture_graph", draw_and_capture)
    y0 = torch.ones(7, requires_grad=True)
    (gradient,) = torch.autograd.grad(solve(iterate_sine, y0).sum(), y0, create_graph=True)
    gradient.sum().backward()
    samples.append(torch.rand(()))
    torch.manual_seed(0)
    assert traced_evaluate.call_count == 2 * STAGE_COUNT
    assert samples == [torch.rand(()) for _ in range(5)]


def test_unprofitable_f_runs_eagerly(traced_evaluate, make_trace):
    """The limits on gradient size and operator count take one attempt each to detect."""
    large_parameter = torch.rand(2**15, 3, requires_grad=True)
    large_constant = torch.zeros(2**22 + 1)
    functions = [
        lambda t, y: y * large_parameter[3],
        lambda t, y: y + large_constant[:3],
        functools.partial(iterate_sine, iteration_count=400),
    ]
    for f in 2 * functions:
        solve(f)
    assert make_trace.call_count == 2
    assert not traced_evaluate.called
