"""A trace that reads and writes slabs of tensors has the results of backpropagation."""

import random

import pytest
import torch
from reference import assert_same, integrate, with_gradients
from torch.autograd import forward_ad
from torch.nn import functional

import pnode
from pnode._rhs.compile import cache, functionalization

TIMES = torch.tensor([0.0, 0.1, 0.2], dtype=torch.float64)
SHAPES = [(5,), (3, 4), (1, 4), (2, 3, 4), (2, 1, 3, 3)]
QUICK_CASE_COUNT = 10
SLOW_CASE_COUNT = 110


@pytest.fixture
def operator_names(monkeypatch):
    """The names of the operators of each graph that is compiled, before its lowering."""
    names = []
    lower_graph = cache.lower_graph

    def record_graph(joint, **options):
        names.extend(getattr(node.target, "_opname", None) for node in joint.graph.nodes)
        lower_graph(joint, **options)

    monkeypatch.setattr(cache, "_traces", [])
    monkeypatch.setattr(cache, "lower_graph", record_graph)
    return names


def check_trace(function, shape, **options):
    """Compare a traced solve of `function(t, y, weight)` with backpropagation through RK4."""
    y0 = torch.randn(shape, requires_grad=True)
    weight = torch.randn(shape, requires_grad=True)
    solution = pnode.solve(lambda t, y: function(t, y, weight), y0, TIMES, method="rk4", **options)
    expected_ys = integrate(lambda t, y: function(t, y, weight), y0, TIMES)
    assert (solution.stats.compiler, solution.stats.eager_reason) == ("trace", None)
    assert_same(
        with_gradients(solution.ys, [y0, weight]), with_gradients(expected_ys, [y0, weight])
    )


def make_random_index(rng, shape):
    """Return the source of an index, which usually selects a slab."""
    dim = rng.randrange(len(shape))
    start = rng.randrange(shape[dim])
    stop = rng.randint(start + 1, shape[dim])
    items = [":"] * len(shape)
    items[dim] = rng.choice([f"{start}", f"{start - shape[dim]}", f"{start}:{stop}", ":"])
    if rng.random() < 0.07:
        items[rng.randrange(len(shape))] = rng.choice(["::2", "0", "-1:"])
    return ", ".join(items)


def make_random_function(rng, shape):
    """Return a function that modifies two temporaries, and reads them through old and new views."""
    allocations = ["torch.zeros_like(y)", "y * w", "y.clone()", "w.clone()", "y.new_ones(y.shape)"]
    lines = [f"a = {rng.choice(allocations)}", f"b = {rng.choice(allocations)}", "total = y * w"]
    view_index = make_random_index(rng, shape)
    lines += [f"view = a[{view_index}]", "flat = b.flatten()"]
    for _ in range(rng.randint(2, 8)):
        index = make_random_index(rng, shape)
        target, other = rng.sample(["a", "b"], 2)
        source = rng.choice([f"y[{index}]", f"w[{index}]", f"{other}[{index}]", "t", "w.mean()"])
        statements = [
            f"{target}[{index}] = {source}",
            f"{target}[{index}] = ({source} + y[{index}]).sin()",
            f"{target}[{index}] = 0.5",
            f"{target}[{index}] += {source}",
            f"{target}[{index}] *= 0.3",
            f"{target}[{index}].zero_()",
            f"{target}.copy_({other})",
            f"{target}.sub_({other}, alpha=2)",
            f"total = total + ({target}[{index}] + 1).cos().mean()",
            f"total = total + ({target} + 1).cos() + y[{index}].cos().mean()",
            "total = total * (view + 2).mean().sin() + (flat[-1] + 1).sin()",
            f"total = total + sum((x + 1).sin().mean() for x in {target}.unbind(-1))",
        ]
        lines.append(rng.choice(statements))
    result = rng.choice(["a", "a + b", "(a + 1).sin() * total + b"])
    if rng.random() < 0.3:  # A float32 operator keeps the whole program in PyTorch.
        lines.append("total = total + torch.ones_like(t, dtype=torch.float32)")
    lines.append("return a.add_(total.atan())" if result == "a" else f"return {result} + total")
    namespace = {"torch": torch}
    exec("\n    ".join(["def function(t, y, w):", *lines]), namespace)
    return namespace["function"]


@pytest.mark.parametrize(
    "seed",
    [
        seed if seed < QUICK_CASE_COUNT else pytest.param(seed, marks=pytest.mark.slow)
        for seed in range(QUICK_CASE_COUNT + SLOW_CASE_COUNT)
    ],
)
def test_random_writes_match_backpropagation(seed):
    shape = SHAPES[seed % len(SHAPES)]
    check_trace(make_random_function(random.Random(seed), shape), shape, compile=True)


def assign_columns(t, y, weight):
    slope = torch.empty_like(y)
    slope[:, 0] = y[:, 1] * weight[:, 0]
    slope[:, 1] = -y[:, 0].sin() - y[:, 1]
    slope[:, 2:] = 1
    slope += weight
    return slope.tanh_()


def test_assignments_and_slab_gradients_become_concatenations(operator_names):
    check_trace(assign_columns, (3, 4))
    assert {"copy_", "add_", "tanh_", "as_strided"}.isdisjoint(operator_names)
    assert operator_names.count("cat") == 2  # The slope, and the gradient of y.
    # The gradient of the weight's first column has no other slab to join.
    assert operator_names.count("select_backward") == 1


def test_assignments_have_gradients_of_eager_mode_with_implicit_method():
    y0 = torch.randn(3, 4, requires_grad=True)
    weight = torch.randn(3, 4, requires_grad=True)

    def run_solve(compile):
        solution = pnode.solve(
            lambda t, y: assign_columns(t, y, weight), y0, TIMES, method="cn", compile=compile
        )
        return solution.stats.compiler, with_gradients(solution.ys, [y0, weight])

    compiler, results = run_solve(compile=None)
    _, expected = run_solve(compile=False)
    assert compiler == "trace"
    assert_same(results, expected, 1e-9)


@pytest.mark.parametrize("feature", ["budget", "batched", "forward mode", "second derivative"])
def test_assignments_with_a_feature_match_backpropagation(feature):
    y0 = torch.randn(3, 4, requires_grad=True)
    weight = torch.randn(1, 4, requires_grad=True)
    options = {"budget": {"checkpoints": pnode.Checkpoints(ram=1)}, "batched": {"batched": True}}

    def compute_slope(t, y):
        return assign_columns(t, y, weight)

    def solve_traced(f, y0, times):
        solution = pnode.solve(f, y0, times, method="rk4", **options.get(feature, {}))
        assert solution.stats.compiler == "trace"
        return solution.ys

    def compute_derivatives(solve):
        if feature == "forward mode":
            with torch.no_grad(), forward_ad.dual_level():
                dual = forward_ad.make_dual(y0, y0.cos())
                return forward_ad.unpack_dual(solve(compute_slope, dual, TIMES)).tangent
        result = solve(compute_slope, y0, TIMES)
        if feature == "second derivative":
            (result,) = torch.autograd.grad(result.square().sum(), y0, create_graph=True)
        return with_gradients(result, [y0, weight])

    assert_same(compute_derivatives(solve_traced), compute_derivatives(integrate))


@pytest.mark.slow
def test_writes_beyond_limit_stay_in_place(operator_names):
    length = functionalization._MAX_WRITE_COUNT + 1

    def assign_entries(t, y, weight):
        slope = torch.zeros_like(y)
        for index in range(length):
            slope[index] = y[index - 1] * weight[index]
        return slope

    check_trace(assign_entries, (length,), compile=True)
    assert "copy_" in operator_names


def test_parameter_that_f_copies_may_change_before_backward():
    weight = torch.tensor([2.0, 3.0], requires_grad=True)

    def f(t, y):
        factors = torch.zeros(2, 2)
        factors[0] = weight
        return factors[0] * y

    y0 = torch.ones(2, requires_grad=True)
    solution = pnode.solve(f, y0, [0, 1], method="euler")
    with torch.no_grad():
        weight.zero_()
    assert solution.stats.compiler == "trace"
    assert torch.autograd.grad(solution.ys[1].sum(), y0)[0].tolist() == [3, 4]


def read_slab_of_copy(t, y, weight):
    hidden = y.clone()
    hidden[0] = 0
    return hidden[1].clone().sin() * weight + hidden + torch.ones_like(t, dtype=torch.float32)


def read_strided_view_of_copy(t, y, weight):
    return y[1].clone().as_strided((1,), (1,), 0).sin() * weight


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (read_slab_of_copy, (3, 4)),
        (lambda t, y, weight: (1 * y).t().sin().t() * weight, (130, 130)),
        (lambda t, y, weight: y.clone().unbind()[0].sin() * weight, (1, 2**14 + 1)),
        (lambda t, y, weight: y.clone().flatten(0, 1)[:, :4] @ weight[0, :4], (1, 130, 130)),
        (read_strided_view_of_copy, (3, 4)),
    ],
)
def test_tape_keeps_view_of_copy_of_state(function, shape):
    """The trace omits the copy, so its tape must not alias a vector that later steps overwrite."""
    check_trace(lambda *arguments: function(*arguments).expand(shape), shape, compile=True)


def look_up_scaled_position(t, y, weight):
    position = y.detach().remainder(1)
    position *= 8
    return torch.arange(8.0)[position.long()] * y * weight


def compare_in_place(t, y, weight):
    mask = y.detach().clone().gt_(0)
    return (mask + mask - 1) * y * weight


def add_overlapping_slabs(t, y, weight):
    hidden = y * weight
    hidden[:, 1:] += hidden[:, :-1]
    return hidden


@pytest.mark.parametrize(
    "function", [look_up_scaled_position, compare_in_place, add_overlapping_slabs]
)
def test_unusual_write_matches_backpropagation(function):
    check_trace(function, (3, 40), compile=True)


def test_circular_padding_keeps_dtype_under_autocast():
    def f(t, y):
        return functional.pad(y.half(), (1, 0), mode="circular")[..., :-1].float()

    y0 = torch.tensor([[[1, 2, 4]]], dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        solution = pnode.solve(f, y0, [0, 1], method="euler")
    assert solution.stats.compiler == "trace"
    assert solution.ys[1].flatten().tolist() == [5, 3, 6]


@pytest.mark.parametrize("widths", [(1, 1, 1, 1), (2, 0, 0, 3), (0, 0, 0, 0), (1, -1, 0, 0)])
def test_circular_padding_matches_backpropagation(widths):
    def pad_state(t, y, weight):
        padded = functional.pad(y * weight, widths, mode="circular").view(2, -1)
        return (padded.sin().cumsum(1)[:, -12:]).view(2, 1, 3, 4)

    check_trace(pad_state, (2, 1, 3, 4))


def test_circular_padding_that_wraps_twice_raises():
    def f(t, y):
        return functional.pad(y, (4, 0), mode="circular")[..., :3]

    with pytest.raises(RuntimeError, match="wrapping around more than once"):
        pnode.solve(f, torch.ones(1, 1, 3), TIMES)
