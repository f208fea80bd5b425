"""Each torch.func transform, and their compositions, against references that do not use pnode's."""

import math

import pytest
import torch
from equation_cases import CASE_NAMES, make_case, make_case_inputs
from reference import integrate
from torch.autograd import functional
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import pnode
from pnode._api.transforms import derivatives

TIMES = [0.0, 0.25, 0.5]
BOTH = (0, 1)
slow = pytest.mark.slow


def make_field(w):
    return lambda t, y: (w @ y).tanh() * math.cos(1.0) - y**3 * (1 + t)


def solve_by_backpropagation(w, y0):
    return integrate(make_field(w), y0, TIMES)


def make_solver(**settings):
    return lambda w, y0: pnode.solve(make_field(w), y0, TIMES, method="rk4", **settings).ys


def to_loss(solve):
    return lambda w, y0: solve(w, y0).sin().sum()


def scale(x, count):
    return torch.stack([x * (1 + 0.1 * i) for i in range(count)])


def compute_pullback(solve, w, y0):
    ys, pullback = vjp(solve, w, y0)
    return ys, pullback(ys.cos()), pullback(ys)


def sum_squares(tensors):
    return sum(x.square().sum() for x in tree_leaves(tensors))


COMPOSITIONS = {
    "grad": lambda s, w, y: grad(to_loss(s), BOTH)(w, y),
    "vjp": compute_pullback,
    "jvp": lambda s, w, y: jvp(s, (w, y), (w.cos(), y.sin())),
    "jacrev": lambda s, w, y: jacrev(s, BOTH)(w, y),
    "jacrev_chunks": lambda s, w, y: jacrev(s, BOTH, chunk_size=4)(w, y),
    "jacfwd": lambda s, w, y: jacfwd(s, BOTH)(w, y),
    "hessian": lambda s, w, y: hessian(to_loss(s), BOTH)(w, y),
    "vmap_y0": lambda s, w, y: vmap(s, (None, 0))(w, scale(y, 3)),
    "vmap_weights": lambda s, w, y: vmap(s, (2, None), 1)(scale(w, 4).movedim(0, 2), y),
    "vmap_of_one": lambda s, w, y: vmap(grad(to_loss(s)))(w[None], y[None]),
    "vmap_vmap": lambda s, w, y: vmap(vmap(s, (None, 0)), (0, None))(scale(w, 2), scale(y, 4)),
    "vmap_grad": lambda s, w, y: vmap(grad(to_loss(s), BOTH), (None, 0))(w, scale(y, 3)),
    "grad_vmap": lambda s, w, y: grad(to_loss(vmap(s, (None, 0))), BOTH)(w, scale(y, 3)),
    "vmap_jacrev": lambda s, w, y: vmap(jacrev(s, BOTH), (None, 0))(w, scale(y, 2)),
    "jacrev_vmap": lambda s, w, y: jacrev(vmap(s, (None, 0)), BOTH)(w, scale(y, 2)),
    "vmap_jacfwd": lambda s, w, y: vmap(jacfwd(s, BOTH), (0, None))(scale(w, 2), y),
    "jacfwd_vmap": lambda s, w, y: jacfwd(vmap(s, (0, None)), BOTH)(scale(w, 2), y),
    "vmap_hessian": lambda s, w, y: vmap(hessian(to_loss(s)), (None, 0))(w, scale(y, 2)),
    "hessian_vmap": lambda s, w, y: hessian(to_loss(vmap(s, (None, 0))))(w, scale(y, 2)),
    "grad_grad": lambda s, w, y: grad(lambda w: sum_squares(grad(to_loss(s), 1)(w, y)))(w),
    "grad_jacrev": lambda s, w, y: grad(lambda w: sum_squares(jacrev(s, 1)(w, y)))(w),
    "grad_jvp": lambda s, w, y: grad(lambda w: sum_squares(jvp(s, (w, y), (w * w, w[0]))))(w),
    "jacrev_jacrev": lambda s, w, y: jacrev(jacrev(s, 1))(w, y),
    "jacrev_jacfwd": lambda s, w, y: jacrev(jacfwd(s, 1))(w, y),
    "jacfwd_jacrev": lambda s, w, y: jacfwd(jacrev(s, 1))(w, y),
    "grad_vmap_grad": lambda s, w, y: grad(
        lambda w: sum_squares(vmap(grad(to_loss(s)), (None, 0))(w, scale(y, 3)))
    )(w),
    "vmap_over_cotangents": lambda s, w, y: vmap(lambda u: grad(lambda w: (s(w, y) * u).sum())(w))(
        scale(y, 9)
    ),
}


@pytest.fixture
def point():
    return torch.randn(2, 2), torch.randn(2) / 2


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_composition_matches_backpropagation(name, point):
    actual = COMPOSITIONS[name](make_solver(compile=False), *point)
    expected = COMPOSITIONS[name](solve_by_backpropagation, *point)
    assert_close(actual, expected, rtol=1e-9, atol=1e-11)


@slow
@pytest.mark.parametrize("name", ["grad", "jacfwd", "vmap_grad", "vmap_jacrev", "hessian"])
def test_composition_with_each_store(name, point, solver_config):
    actual = COMPOSITIONS[name](make_solver(**solver_config), *point)
    expected = COMPOSITIONS[name](solve_by_backpropagation, *point)
    assert_close(actual, expected, rtol=1e-9, atol=1e-11)


@slow
@pytest.mark.parametrize("name", ["jacrev_vmap", "jacfwd", "grad_jacrev", "jacfwd_jacrev"])
@pytest.mark.parametrize("max_elements", [1, 50])
def test_replicas_in_chunks_and_in_a_loop(name, max_elements, point, monkeypatch):
    monkeypatch.setattr(derivatives, "_MAX_REPLICATED_ELEMENTS", max_elements)
    monkeypatch.setattr(derivatives, "_MIN_REPLICAS_PER_SOLVE", 2)
    actual = COMPOSITIONS[name](make_solver(compile=False), *point)
    assert_close(actual, COMPOSITIONS[name](solve_by_backpropagation, *point))


@pytest.mark.parametrize("name", ["vmap_vmap", "vmap_grad", "jacrev_vmap", "hessian_vmap"])
def test_samples_in_a_loop(name, point):
    solve = make_solver(
        grid=lambda f, y0, t: t, compile=False
    )  # A function prevents vectorization.
    actual = COMPOSITIONS[name](solve, *point)
    assert_close(actual, COMPOSITIONS[name](solve_by_backpropagation, *point))


@pytest.mark.parametrize("name", ["grad", "jvp", "vmap_y0", "vmap_grad", "vmap_jacrev", "jacfwd"])
def test_result_is_differentiable_by_autograd(name, point):
    def compute_gradients(solve):
        w, y0, gain = (x.clone().requires_grad_() for x in (*point, torch.tensor(0.8)))
        bias = gain.exp() * torch.ones(2)  # f reads a tensor, and another that is derived from it.

        def solve_with_untransformed_tensors(w, y0):
            return solve(lambda t, y: gain * (w @ y + bias).tanh(), y0, TIMES)

        sum_squares(COMPOSITIONS[name](solve_with_untransformed_tensors, w, y0)).backward()
        return w.grad, y0.grad, gain.grad

    actual = compute_gradients(lambda *args: pnode.odeint(*args, method="rk4", compile=False))
    assert_close(actual, compute_gradients(integrate), rtol=1e-9, atol=1e-11)


def make_case_loss(name, **overrides):
    def compute_loss(k, w, scale):
        equation, y0, settings = make_case(name, k, w, scale)
        ys = pnode.solve(equation, y0, [0, 0.2, 0.3], **settings | overrides).ys
        return sum(x.sin().abs().sum() for x in tree_leaves(ys))

    return compute_loss


@slow
@pytest.mark.parametrize("name", CASE_NAMES)
def test_equation_matches_autograd_in_a_loop(name):
    compute_loss = make_case_loss(name, **{"rtol": 1e-9} if name == "adaptive" else {})
    inputs = tuple(x.detach() for x in make_case_inputs())
    everything = (0, 1, 2)
    tolerances = {"rtol": 1e-6, "atol": 1e-7}
    expected = functional.jacobian(compute_loss, inputs)
    assert_close(grad(compute_loss, everything)(*inputs), expected, **tolerances)
    assert_close(jacfwd(compute_loss, everything)(*inputs), expected, **tolerances)
    expected_hessian = functional.hessian(compute_loss, inputs)
    assert_close(hessian(compute_loss, everything)(*inputs), expected_hessian, **tolerances)

    k, w, y_scale = inputs
    other = functional.jacobian(compute_loss, (1.1 * k, w, y_scale))
    actual = vmap(grad(compute_loss, everything), (0, None, None))(scale(k, 2), w, y_scale)
    assert_close(actual, tuple(map(torch.stack, zip(expected, other, strict=True))), **tolerances)


@slow
@pytest.mark.parametrize("method", ["dopri5", "stiff"])
@pytest.mark.parametrize("checkpoints", [None, pnode.Checkpoints(ram=2)], ids=["graphs", "budget"])
def test_adaptive_derivatives_match_a_closed_form(method, checkpoints):
    t = torch.tensor([1.0, 0.7, 0.4, 0.0])  # The time decreases.
    rates = torch.tensor([0.5, -1.0, 1.5])

    def solve(rate):
        settings = {"method": method, "checkpoints": checkpoints, "rtol": 1e-7}
        return pnode.odeint(lambda t, y: rate * y, torch.ones_like(rate), t, **settings)

    def evaluate_closed_form(rate):
        return torch.exp(rate * (t - 1).view(-1, *[1] * rate.dim()))

    for transform in (
        jacrev,
        jacfwd,
        lambda f: vmap(grad(lambda rate: f(rate).sum())),
        lambda f: hessian(lambda rate: f(rate).sum()),
    ):
        expected = transform(evaluate_closed_form)(rates)
        assert_close(transform(solve)(rates), expected, rtol=1e-5, atol=1e-7)


def test_vmap_takes_the_steps_of_its_hardest_sample():
    frequencies = torch.cat([torch.full((199,), 0.1), torch.tensor([20.0])])
    statistics = []

    def solve(frequency):
        def f(t, y):
            return frequency * torch.stack([y[1], -y[0]])

        solution = pnode.solve(f, torch.tensor([0.0, 1.0]), [0, 1], rtol=1e-5, compile=False)
        statistics.append(solution.stats)
        return solution.ys[-1, 0]

    ys = vmap(solve)(frequencies)
    assert_close(ys[-1], solve(frequencies[-1]), rtol=1e-8, atol=0)
    assert statistics[0].f_evals == statistics[1].f_evals
    assert_close(ys, frequencies.sin(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda f, y0, rates: vmap(grad(f))(y0, rates),
        lambda f, y0, rates: vmap(jacfwd(f))(y0, rates),
        lambda f, y0, rates: jacrev(f)(y0, rates).diagonal(),
    ],
    ids=["vmap_grad", "vmap_jacfwd", "jacrev"],
)
def test_derivative_of_one_sample_at_an_equilibrium_is_resolved(differentiate):
    rates = torch.tensor([-3.0] + [0.3] * 99)
    y0 = (rates > 0).double()  # The solution of the first sample is zero, and limits no step.

    def solve(y0, rate):
        return pnode.odeint(lambda t, y: rate * y, y0, [0, 1], rtol=1e-5)[-1]

    assert_close(differentiate(solve, y0, rates), rates.exp(), rtol=2e-3, atol=0)


def test_vmap_applies_a_custom_norm_to_each_sample():
    def solve(rate):
        def compute_norm(error):
            assert error.shape == (2,)
            return error[0].abs()

        return pnode.odeint(lambda t, y: -rate * y, torch.ones(2), [0, 1], norm=compute_norm)[-1]

    rates = torch.tensor([0.1, 3.0])
    assert_close(vmap(solve)(rates)[1], solve(rates[1]), rtol=1e-10, atol=0)


def test_nested_float32_state_with_a_cost():
    def compute_cost(rate):
        def f(t, y):
            return {"a": -rate * y["a"], "b": (y["a"].sum(),)}

        y0 = {"a": torch.ones(2, dtype=torch.float32), "b": (torch.zeros((), dtype=torch.float32),)}
        solution = pnode.solve(f, y0, [0, 1], cost=lambda t, y: rate * y["a"].sum(), rtol=1e-6)
        return solution.cost + solution.ys["b"][0][-1]

    rates = torch.tensor([0.5, 2.0], dtype=torch.float32)
    expected = vmap(grad(lambda k: 2 * (1 + 1 / k) * (1 - torch.exp(-k))))(rates)
    assert_close(vmap(grad(compute_cost))(rates), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("transform", [jacrev, jacfwd, lambda f: vmap(jacrev(f, 0), (None, 0))])
def test_diagonal_mass_is_not_mistaken_for_a_matrix(transform):
    def solve(mass, y0):
        return pnode.odeint(pnode.ODE(lambda t, y: -y, mass), y0, TIMES, method="rk4")

    def solve_reference(mass, y0):
        return integrate(lambda t, y: -y / mass, y0, TIMES)

    inputs = torch.tensor([1.0, 2.0, 3.0]), torch.randn(3, 3)
    assert_close(transform(solve)(*inputs), transform(solve_reference)(*inputs))


def test_times_for_each_sample_have_gradients():
    def solve(t):
        return pnode.odeint(lambda t, y: -y, torch.tensor(1.0), t)[-1]

    t = torch.tensor([[0.0, 1.0], [2.0, 0.5]])
    expected = vmap(grad(lambda t: torch.exp(t[0] - t[1])))(t)
    assert_close(vmap(grad(solve))(t), expected, rtol=1e-5, atol=0)


@slow
@pytest.mark.parametrize("method", ["dopri5", "stiff"])
def test_per_sample_times_use_one_batched_solve(method):
    settings = {"method": method, "rtol": 1e-10, "atol": 1e-10}
    statistics = []

    def solve(rate, t):
        solution = pnode.solve(lambda t, y: rate * t * y, torch.ones(2), t, **settings)
        statistics.append(solution.stats)
        return solution.ys

    def evaluate_closed_form(rate, t):
        return torch.exp(rate * (t**2 - t[0] ** 2) / 2)[:, None].expand(-1, 2)

    def transform(f):
        return vmap(vmap(grad(to_loss(f), BOTH), (None, 0)), (0, None))

    inputs = torch.tensor([0.5, -1.0]), torch.tensor([[0, 0.3, 1], [1, 0.8, 0.1], [-1, 0, 0.5]])
    expected = transform(evaluate_closed_form)(*inputs)
    assert_close(transform(solve)(*inputs), expected, rtol=1e-5, atol=1e-6)
    assert statistics[0].sample_steps.shape == (6,)


def test_batched_solve_under_transforms():
    def solve(rates):
        return pnode.odeint(lambda t, y: -rates * y, torch.ones(2), [[0, 1], [0, 2]])[-1]

    rates = torch.tensor([[0.5, 1.0], [2.0, 0.1]])
    expected = vmap(jacrev(lambda rates: torch.exp(-rates * torch.tensor([1, 2]))))(rates)
    assert_close(vmap(jacrev(solve))(rates), expected, rtol=1e-5, atol=0)
    actual = functional.jacobian(solve, rates[0], vectorize=True)
    assert_close(actual, expected[0], rtol=1e-5, atol=0)


def test_event_times_of_each_sample_have_gradients():
    def find_event_time(rate, level):
        y0 = torch.tensor(1.0)
        return pnode.odeint_event(lambda t, y: -rate * y, y0, 0.0, event_fn=lambda t, y: y - level)[
            0
        ]

    inputs = torch.tensor([1.0, 2.0]), torch.tensor([0.5, 0.2])
    expected = vmap(grad(lambda rate, level: -level.log() / rate, BOTH))(*inputs)
    assert_close(vmap(grad(find_event_time, BOTH))(*inputs), expected, rtol=1e-5, atol=0)


def test_event_with_a_reset_has_gradients_for_each_sample():
    def solve(level):
        event = pnode.Event(lambda t, y: y - level, reset=lambda t, y: 0 * y)
        return pnode.solve(lambda t, y: 1 + y, torch.zeros(()), [0, 1], event=event).ys[-1]

    levels = torch.tensor([0.8, 1.2])
    expected = vmap(grad(lambda level: math.e / (1 + level) - 1))(levels)
    assert_close(vmap(grad(solve))(levels), expected, rtol=1e-5, atol=0)


def test_delay_equation_has_gradients_for_each_sample():
    def solve(gain, delay):
        equation = pnode.DDE(lambda t, y, z: -gain * z[0], delays=lambda: delay, history=1.0)
        return pnode.solve(equation, torch.tensor(1.0), [0, 1.5]).ys[-1]

    inputs = torch.tensor([0.5, 1.0]), torch.tensor(1.0)
    closed_form = grad(lambda k, delay: 1 - 1.5 * k + (k * (1.5 - delay)) ** 2 / 2, BOTH)
    expected = vmap(closed_form, (0, None))(*inputs)
    assert_close(vmap(grad(solve, BOTH), (0, None))(*inputs), expected, rtol=1e-5, atol=1e-7)


def solve_decay(rate, **settings):
    return pnode.solve(lambda t, y: -rate * y, torch.ones(()), [0, 0.2, 1], **settings).ys[-1]


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (jacfwd(jacfwd(solve_decay)), r"Use torch\.func\.hessian"),
        (grad(grad(grad(solve_decay))), "no third derivatives"),
        (jacrev(hessian(solve_decay)), "no third derivatives"),
        (lambda k: torch.func.linearize(solve_decay, k), r"Use torch\.func\.jvp"),
        (grad(lambda k: solve_decay(k, dense_output=True)), "List the times in t"),
        (torch.func.functionalize(solve_decay), "before and after the solve"),
        (jacfwd(lambda k: solve_decay(k, cost=lambda t, y: y)), "backward"),
        (jacfwd(lambda h: solve_decay(1.0, step_size=h)), "Use backward"),
        (
            lambda k: vmap(lambda k: solve_decay(k, event=lambda t, y: y - 0.5))(scale(k, 2) ** 30),
            "one shape",
        ),
        (
            lambda k: functional.jacobian(solve_decay, k, vectorize=True, strategy="forward-mode"),
            r"torch\.func\.jacfwd",
        ),
    ],
)
def test_unsupported_combination_names_a_remedy(function, remedy):
    with pytest.raises(NotImplementedError, match=remedy):
        function(torch.tensor(1.0))


def test_transform_inside_a_dual_level_raises():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        vmap(solve_decay)(torch.ones(2))


def test_failure_names_the_sample():
    with pytest.raises(pnode.SolverError) as error:
        vmap(lambda k: solve_decay(k, max_steps=12))(torch.tensor([1.0, 1e4]))
    assert "index (1,)" in "".join(error.value.__notes__)
