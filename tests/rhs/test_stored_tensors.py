"""Tensors that f computes in one call and stores: caches work, and escaped gradients raise."""

import itertools

import pytest
import torch
from reference import (
    VectorField,
    assert_like_backprop,
    assert_same,
    compute_loss,
    rk4,
    with_gradients,
)
from torch import nn

import pnode

TIMES = torch.linspace(0, 1, 5, dtype=torch.float64)
ESCAPED_TENSOR_ERROR = "computed in one call and stored.*part of the state"


class AccumulatingField(nn.Module):
    """Stores a running sum of its squared outputs, on which the output optionally depends."""

    def __init__(self, *, reads_total):
        super().__init__()
        self.field = VectorField()
        self.total = 0.0
        self.reads_total = reads_total

    def forward(self, t, y):
        slope = self.field(t, y)
        self.total = self.total + slope.square().sum()
        return slope / (1 + self.total) if self.reads_total else slope


def halve_gradient(gradient):
    return None if gradient is None else gradient / 2


def test_cached_parametrization_receives_its_gradient(eager):
    def run_scenario(solver):
        f = VectorField()
        nn.utils.parametrizations.weight_norm(f.net[0])
        with nn.utils.parametrize.cached():
            ys = solver(f, torch.randn(2, 3), TIMES)
        return with_gradients(ys, f.parameters())

    assert_like_backprop(run_scenario, eager)


@pytest.mark.parametrize(
    ("container", "eager"),
    [
        ("dict", "graphs"),
        ("dict", "few-states"),
        ("list", "stages"),
        ("list", "petsc"),
        ("nested", "states"),
    ],
    indirect=["eager"],
)
def test_tensor_cached_in_a_container_receives_its_gradient(container, eager):
    def run_scenario(solver):
        field = VectorField()
        dict_cache = {}
        list_cache = []
        nested = {"inner": dict_cache, "last output": torch.ones(1, requires_grad=True).exp()}

        def f(t, y):
            if container == "list":
                if not list_cache:
                    list_cache.append(field.rate.exp())
                return field(t, y) * list_cache[0]
            cache = nested["inner"] if container == "nested" else dict_cache
            return field(t, y) * cache.setdefault("gain", field.rate.exp())

        return with_gradients(solver(f, torch.randn(2, 3), TIMES), field.parameters())

    assert_like_backprop(run_scenario, eager)


@pytest.mark.parametrize(
    ("hook_call_index", "order", "eager"),
    [
        (0, 1, "graphs"),
        (0, 1, "few-states"),
        (0, 2, "graphs"),
        (5, 1, "states"),
        (5, 1, "petsc"),
        (5, 2, "graphs"),
        (None, 1, "stages"),
        (None, 2, "graphs"),
    ],
    indirect=["eager"],
)
def test_hook_on_a_cached_layer_output_is_applied(hook_call_index, order, eager):
    """The hook is registered in the given call of f, or after the solve if the index is None."""

    def run_scenario(solver):
        field = VectorField()
        layer = nn.Linear(2, 3)
        context = torch.randn(1, 2, requires_grad=True)
        y0 = torch.randn(2, 3, requires_grad=True)
        cache = []
        call_counter = itertools.count()

        def f(t, y):
            if not cache:
                cache.append(layer(context.sin()))
            if next(call_counter) == hook_call_index:
                cache[0].register_hook(halve_gradient)
            return field(t, y) * cache[0]

        ys = solver(f, y0, TIMES)
        if hook_call_index is None:
            cache[0].register_hook(halve_gradient)
        if order == 2:
            (ys,) = torch.autograd.grad(compute_loss(ys), y0, create_graph=True)
        return with_gradients(ys, [context, *layer.parameters(), *field.parameters()])

    assert_like_backprop(run_scenario, eager)


def test_reading_a_stored_tensor_in_a_later_call_raises(eager):
    with pytest.raises(RuntimeError, match=ESCAPED_TENSOR_ERROR):
        rk4(**eager)(AccumulatingField(reads_total=True), torch.randn(3), TIMES)


@pytest.mark.parametrize(
    ("entry_point", "eager"),
    [
        ("backward", "graphs"),
        ("backward", "few-states"),
        ("backward", "petsc"),
        ("grad", "graphs"),
        ("grad", "states"),
        ("grad", "stages"),
    ],
    indirect=["eager"],
)
def test_differentiating_a_stored_tensor_raises(entry_point, eager):
    f = AccumulatingField(reads_total=False)
    loss = rk4(**eager)(f, torch.randn(3), TIMES).sum() + f.total
    with pytest.raises(RuntimeError, match=ESCAPED_TENSOR_ERROR):
        if entry_point == "backward":
            loss.backward()
        else:
            torch.autograd.grad(loss, f.field.rate)


@pytest.mark.parametrize(
    ("initial_length", "eager"),
    [
        (0, "graphs"),
        (1000, "states"),
        pytest.param(0, "few-states", marks=pytest.mark.slow),
        pytest.param(1000, "stages", marks=pytest.mark.slow),
        pytest.param(1000, "petsc", marks=pytest.mark.slow),
    ],
    indirect=["eager"],
)
def test_differentiating_terms_appended_to_a_long_list_raises(initial_length, eager):
    field = VectorField()
    terms = [torch.zeros(())] * initial_length

    def f(t, y):
        slope = field(t, y)
        terms.append(slope.square().sum())
        return slope

    ys = pnode.odeint(f, torch.ones(3), [0, 1], method="rk4", step_size=1 / 70, **eager)
    with pytest.raises(RuntimeError, match=ESCAPED_TENSOR_ERROR):
        torch.autograd.grad(ys.sum() + sum(terms), field.rate)


def test_unused_running_sum_does_not_affect_gradients(eager):
    def run_scenario(solver):
        f = AccumulatingField(reads_total=False)
        return [with_gradients(solver(f, torch.randn(3), TIMES), f.parameters()) for _ in range(2)]

    assert_like_backprop(run_scenario, eager)


@pytest.mark.parametrize("method", ["rk4", "dopri5", "cn"])
def test_stored_activation_does_not_affect_gradients(method):
    def compute_gradient(*, stores_activation):
        rate = torch.tensor(0.7, requires_grad=True)
        log = {}

        def f(t, y):
            hidden = (rate * y).tanh()
            if stores_activation:
                log["hidden"] = hidden
            return -hidden

        ys = pnode.odeint(f, torch.ones(2), [0, 1], method=method, step_size=0.25)
        return torch.autograd.grad(ys.sum(), rate)

    assert_same(compute_gradient(stores_activation=True), compute_gradient(stores_activation=False))
