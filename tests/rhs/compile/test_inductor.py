"""Inductor's kernels for large states: their gradients, their tapes, and when they are selected.

Compiling takes seconds, so most tests run the graphs that Inductor would receive, uncompiled.
"""

import random
from functools import partial
from unittest import mock

import pytest
import torch
import torchdiffeq
from reference import assert_same, compute_loss, integrate, with_gradients
from torch import nn
from torch.nn.functional import pad, softplus
from torch.utils.checkpoint import checkpoint

import pnode
from pnode._core.layout import LeafSpec
from pnode._core.state_vector import StateVector
from pnode._petsc import vectors
from pnode._rhs.base import TapeMode
from pnode._rhs.compile import cache
from pnode._rhs.compile.inductor import combination, kernels, selection
from pnode.distributed import Grid

SHAPE = (29, 35)  # Neither length is a multiple of the SIMD width.
TIMES = torch.tensor([0, 0.1, 0.25, 0.3], dtype=torch.float64)


class Field(nn.Module):
    """An f that passes itself, with a scalar, a row and a field as parameters, to a function."""

    def __init__(self, compute_slope):
        super().__init__()
        self.compute_slope = compute_slope
        self.rate = nn.Parameter(torch.tensor(0.7))
        self.row = nn.Parameter(torch.randn(SHAPE[1]))
        self.field = nn.Parameter(torch.randn(SHAPE))
        self.register_buffer("offset", torch.randn(SHAPE[1]))

    def forward(self, t, u):
        return self.compute_slope(self, t, u)


def compute_rolls(f, t, u):
    neighbors = u.roll(1, 0) + 2 * u.roll(-1, 0) + 3 * u.roll(2, 1) - u.roll(-1, -1)
    return f.rate * (neighbors - 4 * u) + torch.cos(t) * f.row * u.tanh() + softplus(f.field)


def compute_irregular_rolls(f, t, u):
    flux = f.field * u.sin()
    rolled = flux.roll(SHAPE[1] + 3, 1) - flux.roll(-200, 1) + u.roll(0, 1)
    return rolled + u.roll((1, 2), (0, 1)) * u.roll(5) + u.flatten().roll(-3).view(SHAPE)


def compute_halo_slices(f, t, u):
    reaction = f.row * u * (1 - u)
    padded = Grid(SHAPE, periodic=(True, False), width=(1, 2)).with_halo(u)
    return reaction + f.rate * (padded[:-2, 2:-2] + 2 * padded[1:-1, 4:] - padded[2:, :-4])


def compute_checkpointed_halo(f, t, u):
    """The VJP of this slope repeats the exchange."""
    return u.sin() + checkpoint(partial(compute_halo_slices, f, t), u, use_reentrant=False)


def compute_zero_padded_slices(f, t, u):
    padded = pad(f.rate * u, (2, 1, 0, 1))
    interior = u[1:-1, :-2] / 3 - u[2:, 1:-1] * u[:-2, 2:] - u[1:-1, 1:-1]
    unusual = pad(u[:, ::2], (0, 17), value=1.0) + pad(2 / (u + 2), (1, -1))
    return padded[1:, :-3] - padded[:-1, 3:] + pad(interior, (1, 1, 1, 1)) + unusual


def compute_with_assignments(f, t, u):
    padded = pad(u[None], (1, 1, 1, 1), mode="circular")[0]
    slope = (f.rate * padded[2:, :-2] * u).sin().clone()
    slope[0] = f.row
    slope[:, 1:] *= torch.tensor([0.5])
    return slope


def compute_with_reductions(f, t, u):
    normalized = nn.functional.layer_norm(u, SHAPE[1:], f.row)
    return normalized * u.mean(0) + u.max(1, keepdim=True).values * u.softmax(0)


SLOPE_FUNCTIONS = {
    "rolls": compute_rolls,
    "irregular-rolls": compute_irregular_rolls,
    "halo": compute_halo_slices,
    "checkpointed-halo": compute_checkpointed_halo,
    "zero-padded-slices": compute_zero_padded_slices,
    "assignments": compute_with_assignments,
    "reductions": compute_with_reductions,
    "identity": lambda f, t, u: u,
    "parameter": lambda f, t, u: f.field,
    "broadcast": lambda f, t, u: (t * f.row).expand(SHAPE),
    "transposed": lambda f, t, u: (f.rate * u.T.contiguous().cos()).T,
    "constant-product": lambda f, t, u: u.sin() * (f.field @ f.row)[:, None] / 16,
}


@pytest.fixture(autouse=True)
def small_size_threshold(monkeypatch):
    """Treat states of `SHAPE` as large."""
    monkeypatch.setattr(vectors, "MIN_TORCH_VECTOR_SIZE", 512)


@pytest.fixture
def empty_caches(monkeypatch):
    """Keep the traces and the kernels of a test apart from those of other tests."""
    monkeypatch.setattr(cache, "_traces", [])
    combination.get_combiner.cache_clear()
    yield
    combination.get_combiner.cache_clear()


@pytest.fixture
def mock_compiler(monkeypatch, empty_caches):
    """Replace Inductor's code generation with the graph that it would receive."""
    compile_function = mock.Mock(side_effect=kernels.trace_function)
    monkeypatch.setattr(combination, "compile_function", compile_function)
    monkeypatch.setattr(selection, "_has_compiler", lambda device: True)
    return compile_function


def solve_fused(f, y0, t, compiler="inductor", **settings):
    """Return the outputs of a solve with compile=True, after checking how f ran."""
    solution = pnode.solve(f, y0, t, **{"method": "rk4", "compile": True, **settings})
    assert solution.stats.compiler == compiler
    return solution.ys


def make_state(dtype=torch.float64):
    return torch.rand(SHAPE, dtype=dtype, requires_grad=True)


def assert_like_reference(f, y0, t=TIMES, tolerance=1e-10, **settings):
    inputs = [y0, *f.parameters(), *([t] if t.requires_grad else [])]
    expected = with_gradients(integrate(f, y0, t), inputs)
    assert_same(with_gradients(solve_fused(f, y0, t, **settings), inputs), expected, tolerance)


@pytest.mark.parametrize("name", SLOPE_FUNCTIONS)
def test_partitioned_graphs_match_backpropagation(mock_compiler, name):
    assert_like_reference(Field(SLOPE_FUNCTIONS[name]), make_state())


def make_random_stencil(seed):
    """Return a slope that composes random shifts, scalings, sums and products."""

    def compute_slope(f, t, u):
        generator = random.Random(seed)
        fields = [u, f.field]
        for _ in range(10):
            a, b = generator.choices(fields, k=2)
            shift = generator.randint(1, 3)
            operations = [
                partial(torch.roll, a, generator.choice([shift, -shift]), generator.choice([0, 1])),
                partial(pad, a[:, shift:], (0, shift)),
                partial(pad, a[:-1, :-shift], (shift, 0, 1, 0)),
                partial(torch.mul, a, generator.choice([f.rate, t, -0.5, b.mean(), b.tanh()])),
                partial(torch.div, a, f.rate),
                partial(torch.sub, a, b),
            ]
            fields.append(generator.choice(operations)())
        return sum(fields[2:]) * u.cos() / 8

    return compute_slope


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_rewritten_random_stencil_matches_backpropagation(mock_compiler, seed):
    assert_like_reference(Field(make_random_stencil(seed)), make_state(), TIMES[:2])


def test_argument_modified_in_place_does_not_change_the_state(mock_compiler):
    f = Field(lambda f, t, u: f.rate * u.mul_(2).sin())
    y0 = make_state()
    expected = with_gradients(integrate(lambda t, u: f(t, u.clone()), y0, TIMES), [y0, f.rate])
    assert_same(with_gradients(solve_fused(f, y0, TIMES), [y0, f.rate]), expected)


def test_tracer_does_not_share_a_modified_argument_or_a_reused_buffer():
    buffer = torch.zeros(SHAPE)

    def f(t, u):
        return buffer.copy_(u.mul_(2).sin())

    y0 = torch.rand(SHAPE)
    expected = integrate(lambda t, u: (2 * u).sin(), y0, TIMES)
    with torch.no_grad():
        assert_same(solve_fused(f, y0, TIMES, compiler="trace"), expected)


def test_nested_channels_last_state_in_decreasing_time(mock_compiler):
    rate = torch.tensor(0.7, requires_grad=True)

    def f(t, y):
        return {"q": y["p"], "p": -rate * y["q"].roll(1, 3).sin(), "clock": torch.ones(1)}

    q0 = torch.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last).requires_grad_()
    y0 = {"q": q0, "p": torch.randn(2, 3, 8, 8, requires_grad=True), "clock": torch.zeros(1)}
    inputs = [q0, y0["p"], rate]
    expected = with_gradients(integrate(f, y0, -TIMES), inputs)
    assert_same(with_gradients(solve_fused(f, y0, -TIMES), inputs), expected)


def test_second_derivative_matches_backpropagation(mock_compiler):
    f = Field(lambda f, t, u: f.rate * u.roll(1, 1).sin())
    y0 = make_state()

    def differentiate_twice(solve):
        (gradient,) = torch.autograd.grad(compute_loss(solve(f, y0, TIMES)), y0, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), [y0, f.rate])

    assert_same(differentiate_twice(solve_fused), differentiate_twice(integrate))


@pytest.mark.parametrize(
    ("extension", "result_name"),
    [
        ({"cost": lambda t, u: u.square().mean()}, "cost"),
        ({"event": lambda t, u: u.mean() - 0.25}, "event_t"),
    ],
)
def test_cost_and_event_match_eager_mode(mock_compiler, extension, result_name):
    f = Field(lambda f, t, u: -f.rate * u - u.roll(1, 1).square())
    y0 = make_state()

    def solve_and_differentiate(**settings):
        solution = pnode.solve(f, y0, [0, 1], step_size=0.25, **extension, **settings)
        results = (solution.ys, getattr(solution, result_name))
        return solution.stats.compiler, with_gradients(results, [y0, f.rate])

    compiler, actual = solve_and_differentiate(compile=True)
    assert compiler == "inductor"
    assert_same(actual, solve_and_differentiate(compile=False)[1])


def test_buffer_modified_before_backward_keeps_its_forward_value(mock_compiler):
    """The VJP repeats the addition, whereas autograd saves the result of tanh."""
    f = Field(lambda f, t, u: (u + f.offset).tanh())
    y0 = make_state()
    expected = with_gradients(integrate(f, y0, TIMES), [y0])
    ys = solve_fused(f, y0, TIMES)
    f.offset.zero_()
    assert_same(with_gradients(ys, [y0]), expected)


@pytest.mark.parametrize(
    ("name", "expected_shapes"), [("rolls", [(), (29, 38)]), ("halo", [(31, 39)])]
)
def test_tape_of_a_stencil_holds_only_t_and_the_padded_state(mock_compiler, name, expected_shapes):
    ys = solve_fused(Field(SLOPE_FUNCTIONS[name]), make_state(), TIMES)
    problem = ys.grad_fn.problem
    y = StateVector(problem.evaluator.layout)
    with torch.no_grad():
        _, saved = problem.evaluator.evaluate(0.0, y, y, TapeMode.GRADIENT, 0)
    assert [tensor.shape for tensor in saved] == expected_shapes


@pytest.mark.parametrize(
    ("compute_slope", "settings"),
    [
        pytest.param(lambda f, t, u: (u @ f.field.T) @ f.field / 1e4, {}, id="product"),
        pytest.param(lambda f, t, u: u * torch.rand_like(u), {}, id="random"),
        pytest.param(lambda f, t, u: u * f.offset.mul_(0.9), {}, id="buffer-update"),
        pytest.param(lambda f, t, u: torch.fft.ifft(torch.fft.fft(u)).real, {}, id="complex"),
        pytest.param(lambda f, t, u: -u, {"method": "beuler"}, id="implicit"),
    ],
)
def test_tracer_runs_where_inductor_is_slower_or_unsupported(
    mock_compiler, compute_slope, settings
):
    with torch.no_grad():
        solve_fused(Field(compute_slope), make_state(), [0, 0.1], compiler="trace", **settings)
    mock_compiler.assert_not_called()


def test_small_state_and_default_settings_do_not_use_inductor(mock_compiler):
    solve_fused(lambda t, u: -u, torch.ones(4, 4), TIMES, compiler="trace")
    assert pnode.solve(lambda t, u: -u, make_state(), TIMES).stats.compiler != "inductor"
    assert (
        pnode.solve(lambda t, u: -u, make_state(), TIMES, compile=False).stats.compiler == "eager"
    )
    mock_compiler.assert_not_called()


def test_tracer_runs_without_a_cpp_compiler(empty_caches, tmp_path):
    from torch._inductor import config

    with config.patch("cpp.cxx", (str(tmp_path / "missing"),)):
        assert_like_reference(Field(compute_rolls), make_state(), compiler="trace")


def test_tracer_runs_if_torch_compile_is_disabled(empty_caches):
    from torch._dynamo import config

    with config.patch(disable=True):
        solve_fused(Field(compute_rolls), make_state(), TIMES, compiler="trace")


def test_failed_compilation_warns_and_runs_the_tracer(mock_compiler):
    mock_compiler.side_effect = RuntimeError("Python.h: No such file\nin kernel.cpp")
    with pytest.warns(pnode.SolverWarning, match=r"Inductor failed.*Python\.h: No such file\)"):
        assert_like_reference(Field(compute_rolls), make_state(), compiler="trace")


@pytest.mark.parametrize("term_count", [0, 1, 7, 8, 15])
def test_combination_accepts_any_number_of_terms_and_any_strides(mock_compiler, term_count):
    combiner = combination.Combiner((LeafSpec.from_tensor(torch.empty(3, 5)),))
    coefficients = torch.randn(term_count)
    terms = torch.randn(term_count, 5, 3).mT
    (actual,) = combiner.combine_terms(coefficients.tolist(), [[term] for term in terms])
    assert actual.is_contiguous()
    assert_same(actual, torch.einsum("i,ijk->jk", coefficients, terms), 1e-14)


@pytest.mark.slow
def test_float64_kernels_compile_once_for_all_steps_methods_and_budgets(empty_caches):
    f = Field(compute_rolls)
    y0 = make_state()
    inputs = [y0, *f.parameters()]
    with mock.patch.object(
        combination, "compile_function", side_effect=kernels.compile_function
    ) as compile_function:
        assert_like_reference(f, y0)
        assert_like_reference(f, y0, -TIMES)
        assert_like_reference(f, y0, checkpoints=pnode.Checkpoints(ram=1))
        assert_like_reference(f, y0, checkpoints=pnode.Checkpoints(ram=2, stages=True))
        ys = torchdiffeq.odeint(f, y0, TIMES, rtol=1e-11, atol=1e-11)
        expected = with_gradients(ys, inputs)
        for settings in (
            {"method": "dopri5", "checkpoints": pnode.Checkpoints("400kB")},
            {"method": "dopri5", "checkpoints": pnode.Checkpoints(ram=2)},
            {"method": "dopri8"},
        ):
            ys = solve_fused(f, y0, TIMES, rtol=1e-9, atol=1e-9, **settings)
            assert_same(with_gradients(ys, inputs), expected, 1e-5)
    assert compile_function.call_count == 3  # The combination, f and the VJP.


@pytest.mark.slow
@pytest.mark.parametrize("name", ["zero-padded-slices", "assignments"])
def test_float32_kernels_match_backpropagation_with_time_gradients(name):
    def compute_slope(f, t, u):
        return torch.cos(t) * SLOPE_FUNCTIONS[name](f, t, u).float()

    times = TIMES.float().requires_grad_()
    assert_like_reference(Field(compute_slope).float(), make_state(torch.float32), times, 1e-4)


@pytest.mark.slow
def test_gradient_error_control_refines_a_fused_solve_at_an_equilibrium():
    """The forward controller sees no error at y = 0, so only the backward pass can resolve it."""
    rate = torch.tensor(-3.0, requires_grad=True)
    source = torch.tensor(0.0, requires_grad=True)
    solution = pnode.solve(
        lambda t, u: rate * u + source, torch.zeros(SHAPE), [0, 4], rtol=1e-6, compile=True
    )
    (gradient,) = torch.autograd.grad(solution.ys[-1].mean(), source)
    assert solution.stats.compiler == "inductor"
    assert solution.stats.refined_steps > 0
    torch.testing.assert_close(gradient, torch.expm1(4 * rate) / rate, rtol=1e-3, atol=0)
