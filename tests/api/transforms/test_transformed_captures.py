"""The ways in which f can reach a transformed tensor, and the side effects that it can have."""

import copy
import functools
import gc
import itertools
import weakref

import pytest
import torch
from reference import integrate
from torch import nn
from torch.func import functional_call, grad, jacfwd, jacrev, stack_module_state, vjp, vmap
from torch.testing import assert_close

import pnode

TIMES = [0.0, 0.25, 0.5]
RECOMPUTE = {"checkpoints": pnode.Checkpoints(ram=1)}


class Field(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), *layers, nn.Linear(3, 2))

    def forward(self, t, y):
        return self.net(y)


class CountingField(Field):
    call_count = 0

    def forward(self, t, y):
        self.call_count += 1
        return self.net(y)


def solve_rk4(f, y0, t=TIMES, **settings):
    return pnode.odeint(f, y0, t, method="rk4", **settings)


def compute_reference_gradients(field, y0):
    loss = integrate(field, y0, TIMES)[-1].square().sum()
    return torch.autograd.grad(loss, list(field.parameters()))


@pytest.mark.parametrize("field_type", [Field, CountingField])
@pytest.mark.parametrize("settings", [{}, RECOMPUTE], ids=["graphs", "recompute"])
def test_functional_call_with_per_sample_gradients(field_type, settings):
    layer = pnode.NeuralODE(field_type(), TIMES, method="rk4", **settings)
    other = field_type()  # Its weights differ from those to which functional_call resets the layer.
    parameters = {f"equation.{name}": x.detach() for name, x in other.named_parameters()}
    original_parameters = list(layer.parameters())
    y0 = torch.randn(3, 2)

    def compute_loss(parameters, y0):
        return functional_call(layer, parameters, y0).square().sum()

    total = grad(compute_loss)(parameters, y0)
    assert_close(tuple(total.values()), compute_reference_gradients(other, y0))
    per_sample = vmap(grad(compute_loss), (None, 0))(parameters, y0)
    for index, sample in enumerate(y0):
        actual = tuple(x[index] for x in per_sample.values())
        assert_close(actual, compute_reference_gradients(other, sample))
    jacobian = jacrev(lambda p: functional_call(layer, p, (y0, TIMES)).square())(parameters)
    assert_close({name: x[-1].sum((0, 1)) for name, x in jacobian.items()}, total)
    assert_close(jacfwd(compute_loss)(parameters, y0), total)
    assert all(x is y for x, y in zip(layer.parameters(), original_parameters, strict=True))
    assert all(x.grad is None for x in original_parameters)


@pytest.mark.parametrize("settings", [{}, RECOMPUTE], ids=["graphs", "recompute"])
def test_ensemble_trains_by_backward(settings):
    layers = [pnode.NeuralODE(Field(), TIMES, method="rk4", **settings) for _ in range(3)]
    parameters, buffers = stack_module_state(layers)
    base = copy.deepcopy(layers[0]).to("meta")
    y0 = torch.randn(4, 2)
    vmap(lambda p, b: functional_call(base, (p, b), y0))(
        parameters, buffers
    ).square().sum().backward()
    for index, layer in enumerate(layers):
        actual = tuple(x.grad[index] for x in parameters.values())
        assert_close(actual, compute_reference_gradients(layer.equation, y0))


def test_vmap_of_a_layer_calls_the_hooks_of_its_parameters_once():
    field = Field()
    gradients = []
    field.net[0].weight.register_hook(gradients.append)
    y0 = torch.randn(3, 1, 1, 1, 2)
    vmap(pnode.NeuralODE(field, TIMES, method="rk4"))(y0).square().sum().backward()
    assert len(gradients) == 1
    assert_close(tuple(x.grad for x in field.parameters()), compute_reference_gradients(field, y0))


class Multiply(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(a, b):
        return a * b

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        return gradient * b, gradient * a

    @staticmethod
    def jvp(ctx, a_tangent, b_tangent):
        a, b = ctx.saved_tensors
        return a_tangent * b + a * b_tangent


def hide(value):
    """Return a function that returns `value`, from a location that no traversal can reach."""
    values = {0: value}.values()
    return lambda: next(iter(values))


def make_late_hidden_field(w):
    get_late = hide(2 * w)
    return lambda t, y: get_late() * y if t > 0.3 else w * y.sin()


def make_long_list_field(w):
    table = [w * (1 + i / 300) for i in range(300)]
    return lambda t, y: table[int(t * 500)] * y


def make_tuple_field(w):
    pair = (w, w.cos())
    return lambda t, y: Multiply.apply(pair[0], y) + pair[1]


def make_caching_field(w):
    cache = {}

    def f(t, y):
        if "square" not in cache:
            cache["square"] = w * w
        return cache["square"] * y + w

    return f


FIELDS = {
    "branch": lambda w: lambda t, y: w * y if t > 0.3 else -y,
    "partial": lambda w: functools.partial(lambda w, t, y: w * y.sin(), w),
    "returned": lambda w: functools.partial(lambda w, t, y: w, w),
    "late_hidden": make_late_hidden_field,
    "long_list": make_long_list_field,
    "custom_function": make_tuple_field,
    "cache": make_caching_field,
    "inner_vjp": lambda w: lambda t, y: vjp(lambda x: (w * x).sin(), y)[1](y)[0],
    "inner_vmap": lambda w: lambda t, y: vmap(lambda x: (w * x).sin().sum())(y),
}


@pytest.mark.parametrize("name", FIELDS)
def test_captured_tensor_has_its_derivatives(name):
    y0 = torch.tensor([0.5, -1.0])
    w = torch.tensor([[0.3, 0.8], [-0.4, 0.1], [1.0, 0.2]])

    def compute_derivatives(solve):
        def compute_loss(w):
            return solve(FIELDS[name](w), y0, TIMES).square().sum()

        return (
            grad(compute_loss)(w[0]),
            jacfwd(compute_loss)(w[0]),
            vmap(grad(compute_loss))(w),
            jacrev(vmap(compute_loss))(w),
        )

    actual = compute_derivatives(functools.partial(solve_rk4, **RECOMPUTE))
    assert_close(actual, compute_derivatives(integrate))


def test_hidden_untransformed_tensor_receives_its_gradient():
    leaf = torch.tensor(0.5, requires_grad=True)
    rate = leaf.exp()
    get_rate = hide(rate)
    y0 = torch.tensor([1.0, 2.0])
    actual = vmap(lambda y0: solve_rk4(lambda t, y: get_rate() * y, y0))(y0).sum()
    expected = integrate(lambda t, y: rate * y, y0, TIMES).sum()
    assert_close(torch.autograd.grad(actual, rate), torch.autograd.grad(expected, rate))


def test_hidden_tensor_in_a_custom_function_raises():
    def compute_loss(w):
        get_w = hide(w)
        return solve_rk4(lambda t, y: Multiply.apply(get_w(), y), torch.ones(())).sum()

    with pytest.raises(NotImplementedError, match="closure variable"):
        grad(compute_loss)(torch.tensor(0.5))


def test_hidden_module_that_functional_call_has_reset_raises():
    field = Field().requires_grad_(requires_grad=False)
    get_field = hide(field)

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.field = field

        def forward(self, y0):
            return solve_rk4(lambda t, y: get_field()(t, y), y0, **RECOMPUTE)

    layer = Layer()
    with pytest.raises(pnode.SolverError):
        grad(lambda p: functional_call(layer, p, torch.ones(2)).sum())(
            dict(layer.named_parameters())
        )


def test_tensor_that_f_stored_cannot_be_used_after_the_solve():
    def compute_loss(w):
        stored = {}

        def f(t, y):
            stored["penalty"] = w * w
            return w * y

        return solve_rk4(f, torch.ones(())).sum() + stored["penalty"]

    for transform in (grad, jacfwd):
        with pytest.raises(NotImplementedError, match="before the solve"):
            transform(compute_loss)(torch.tensor(0.5))


def test_f_that_vmap_cannot_run_is_solved_in_a_loop():
    def solve(y0):
        return solve_rk4(lambda t, y: -y if y.sum() > 0 else y.sin(), y0)

    y0 = torch.tensor([[1.0, 2.0, 3.0], [-1.0, -2.0, 1.0]])
    with pytest.warns(pnode.SolverWarning, match="in a loop"):
        actual = vmap(solve)(y0)
    assert_close(actual, torch.stack([solve(sample) for sample in y0]))
    assert_close(jacrev(solve)(y0[0]), torch.autograd.functional.jacobian(solve, y0[0]))


def solve_with_noise(y0, **settings):
    return solve_rk4(lambda t, y: torch.rand(3) * y, y0, **settings)[-1]


@pytest.mark.parametrize("settings", [{}, {"grid": lambda f, y0, t: t}], ids=["together", "loop"])
def test_vmap_follows_its_randomness_argument(settings):
    solve = functools.partial(solve_with_noise, **settings, **RECOMPUTE)
    y0 = torch.ones(2, 3)
    same = vmap(solve, randomness="same")(y0)
    assert torch.equal(same[0], same[1])
    different = vmap(lambda _: solve(y0[0]), randomness="different")(y0)
    assert (different[0] != different[1]).all()
    # The solution is linear in y0, so it equals its derivative if both use the same numbers.
    jacobian, ys = vmap(jacfwd(lambda y: (solve(y),) * 2, has_aux=True), randomness="different")(y0)
    assert_close(jacobian, torch.diag_embed(ys))
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(solve)(y0)


def test_derivatives_of_a_stochastic_equation_use_the_noise_of_the_solve():
    def solve(y0):
        equation = pnode.SDE(lambda t, y: -y, lambda t, y: y / 2)
        return (pnode.solve(equation, y0, [0, 1], step_size=0.25).ys[-1],) * 2

    for transform in (jacrev, jacfwd):
        differentiate = vmap(transform(solve, has_aux=True), randomness="different")
        jacobians, ys = differentiate(torch.ones(2, 3))
        assert_close(jacobians, torch.diag_embed(ys))
        assert (ys[0] != ys[1]).all()


def test_derivatives_update_running_statistics_once():
    field = Field(nn.BatchNorm1d(3))
    y0 = torch.randn(4, 2)
    expected = torch.autograd.functional.jacobian(lambda y: integrate(field, y, TIMES), y0)
    for transform in (jacrev, jacfwd):
        field.net[2].reset_running_stats()
        assert_close(transform(functools.partial(solve_rk4, field))(y0), expected)
        assert field.net[2].num_batches_tracked == 4 * (len(TIMES) - 1)


def test_derivatives_do_not_advance_the_generator():
    torch.manual_seed(1)
    expected = solve_with_noise(torch.ones(3)).diag(), torch.rand(())
    for transform in (jacrev, jacfwd):
        torch.manual_seed(1)
        assert_close((transform(solve_with_noise)(torch.ones(3)), torch.rand(())), expected)


def test_pullback_uses_the_values_from_the_time_of_the_solve():
    field = Field()
    field.gain = 1.0
    y0 = torch.randn(5, 2)

    def solve(solver, y0):
        return solver(lambda t, y: field.gain * field(t, y), y0, TIMES)[-1]

    cotangents = torch.randn(9, 5, 2)
    _, pullback = vjp(functools.partial(solve, solve_rk4), y0)
    expected = vmap(vjp(functools.partial(solve, integrate), y0)[1])(cotangents)
    field.gain = 2.0
    assert_close(vmap(pullback)(cotangents), expected)


def test_signal_values_have_derivatives_for_each_sample():
    def integrate_square(values):
        signal = pnode.Signal([0.0, 1.0, 3.0], values)
        return pnode.odeint(lambda t, y: signal(t) ** 2, torch.zeros(()), [0, 3])[-1]

    def evaluate_closed_form(x):
        return (x[0] ** 2 + x[0] * x[1] + x[1] ** 2 + 2 * (x[1] ** 2 + x[1] * x[2] + x[2] ** 2)) / 3

    values = torch.randn(2, 3)
    for transform in (grad, jacfwd):
        expected = vmap(transform(evaluate_closed_form))(values)
        assert_close(vmap(transform(integrate_square))(values), expected)


@pytest.mark.parametrize("name", ["branch", "partial"])
def test_solve_inside_a_vectorized_f(name):
    def solve(solver, w):
        inner_field = FIELDS[name](w)
        return solver(lambda t, y: solver(inner_field, y, [0, 0.4])[-1], w, [0, 0.5])

    w = torch.tensor([0.5, 1.0])
    actual = vmap(grad(lambda w: solve(solve_rk4, w).sum()))(w)
    assert_close(actual, vmap(grad(lambda w: solve(integrate, w).sum()))(w))


def test_solve_is_freed_without_the_cycle_collector():
    references = []

    def compute_loss(w):
        def f(t, y):
            slope = (w * y).tanh()
            references.append(weakref.ref(slope.untyped_storage()))
            return slope

        return solve_rk4(f, torch.ones(2)).sum()

    gc.disable()
    try:
        grad(compute_loss)(torch.ones(2))
        assert references
        assert all(reference() is None for reference in references)
    finally:
        gc.enable()


def compute_loss_with_cached_tensor(solve, w):
    get_rate = functools.lru_cache(lambda: 2 * w)
    outputs = [solve(lambda t, y: -get_rate() * y, torch.ones(2), TIMES) for _ in range(2)]
    return sum(outputs).sum() + get_rate()


def compute_loss_with_hidden_tensor_in_inner_grad(solve, w):
    weights = itertools.repeat(w)  # No traversal finds its element.
    compute_force = grad(lambda y: -(next(weights) * y * y).sum())
    return solve(lambda t, y: compute_force(y), torch.ones(2), TIMES).sum()


def compute_loss_with_hidden_tensor_in_inner_vmap(solve, w):
    weights = itertools.repeat(w)
    compute_slopes = vmap(lambda y: -next(weights) * y)
    return solve(lambda t, y: compute_slopes(y), torch.ones(2), TIMES).sum()


@pytest.mark.parametrize(
    ("compute_loss", "transform"),
    [
        (compute_loss_with_cached_tensor, grad),
        (compute_loss_with_cached_tensor, jacfwd),
        (compute_loss_with_cached_tensor, vmap),
        (compute_loss_with_hidden_tensor_in_inner_grad, grad),
        (compute_loss_with_hidden_tensor_in_inner_vmap, grad),
        (compute_loss_with_hidden_tensor_in_inner_vmap, vmap),
    ],
)
def test_tensor_outside_all_bindings_matches_backpropagation(compute_loss, transform):
    w = torch.tensor([0.7, 0.2]) if transform is vmap else torch.tensor(0.7)
    actual = transform(functools.partial(compute_loss, solve_rk4))(w)
    assert_close(actual, transform(functools.partial(compute_loss, integrate))(w))
