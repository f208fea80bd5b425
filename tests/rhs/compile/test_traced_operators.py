"""Common layers and operators are traced by default, with the results and errors of eager mode."""

from functools import partial

import numpy as np
import pytest
import torch
from reference import assert_same, compute_loss, integrate
from torch import nn
from torch.nn import functional

import pnode
from pnode._rhs.compile import cache

pytestmark = [
    pytest.mark.filterwarnings("ignore:Sparse CSR tensor support"),
    pytest.mark.filterwarnings("ignore:Sparse invariant checks"),
    pytest.mark.filterwarnings("ignore:To copy construct"),
    pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad"),
]

TIMES = torch.tensor([0.0, 0.5, 1.0], dtype=torch.float64)
SLOW = pytest.mark.slow
STATE_SHAPE = (4, 6)
SOURCES = torch.tensor([0, 1, 2, 3, 1])
TARGETS = torch.tensor([1, 2, 3, 0, 0])


def solve_rk4(f, y0, **options):
    return pnode.solve(f, y0, TIMES, method="rk4", **options)


def compute_results(ys, inputs):
    gradients = torch.autograd.grad(compute_loss(ys), inputs)
    return ys, [gradient.to_dense() for gradient in gradients]


# Each of these factories returns f and its parameters.


def make_layer_field(layer, call=lambda layer, y: layer(y)):
    return lambda t, y: call(layer, y), list(layer.parameters())


def make_signal_field(kind, *, is_learned, has_gap=False):
    values = torch.randn(3, 6)
    if has_gap:
        values[1, 2] = torch.nan
    signal = pnode.Signal(TIMES, values.requires_grad_(is_learned), kind)
    return lambda t, y: signal(t) * y.cos(), is_learned * [values]


def make_table_field():
    knots = torch.tensor([0.0, 0.2, 0.7])
    table = torch.randn(4, 6, requires_grad=True)

    def f(t, y):
        index = torch.searchsorted(knots, t)
        return table[index] * y.sin() + table[index - 1, None, ..., index] + y[..., index, None]

    return f, [table]


def make_grid_sample_field():
    image = torch.randn(1, 2, 5, 5, requires_grad=True)

    def f(t, y):
        points = y.tanh().view(1, 4, 3, 2)
        return functional.grid_sample(image, points, align_corners=True).view(4, 6)

    return f, [image]


def make_time_copy_field():
    def f(t, y):
        slope = torch.tensor(t) * y + torch.tensor([[t, 0.5], [1, y[0, 0]]]).sum()
        return slope / torch.tensor(np.prod(y.shape[1:]), dtype=y.dtype)

    return f, []


def make_linear_solve_field():
    matrix = (3 * torch.eye(4) + torch.randn(4, 4)).requires_grad_()
    return lambda t, y: torch.linalg.solve(matrix + t * torch.eye(4), y), [matrix]


def make_hamiltonian_field():
    energy = nn.Sequential(nn.Linear(6, 8), nn.Softplus(), nn.Linear(8, 1, bias=False))

    def f(t, y):
        with torch.enable_grad():
            if not y.requires_grad:
                y = y.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(energy(y).sum(), y, create_graph=True)
        return torch.cat([gradient[:, 3:], -gradient[:, :3]], 1)

    return f, list(energy.parameters())


def make_flow_field():
    """Return FFJORD's field. The last column of the state is the log-density."""
    net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 5))
    noise = torch.randn(4, 5)

    def f(t, y):
        t = torch.tensor(t).type_as(y)
        with torch.set_grad_enabled(True):
            x = y[:, :5].clone().requires_grad_()
            velocity = net(torch.cat([x, t.requires_grad_().expand(4, 1)], 1))
            (vjp,) = torch.autograd.grad(velocity, x, noise, create_graph=True)
        return torch.cat([velocity, -(vjp * noise).sum(1, keepdim=True)], 1)

    return f, list(net.parameters())


def make_sparse_field(layout, multiply, *, is_learned):
    matrix = torch.randn(4, 4).tril().to_sparse(layout=layout).requires_grad_(is_learned)
    return lambda t, y: multiply(matrix, y).tanh(), is_learned * [matrix]


def make_edge_weight_field():
    edges = torch.stack([TARGETS, SOURCES])
    weights = torch.randn(5, requires_grad=True)

    def f(t, y):
        return torch.sparse.mm(torch.sparse_coo_tensor(edges, weights * t.cos(), (4, 4)), y)

    return f, [weights]


def make_message_passing_field():
    weights = torch.randn(5, 1, requires_grad=True)

    def f(t, y):
        messages = weights * y[SOURCES].sin()
        scattered = torch.zeros_like(y).scatter_add(0, TARGETS[:, None].expand(-1, 6), messages)
        return torch.zeros_like(y).index_add_(0, TARGETS, messages) * scattered

    return f, [weights]


def make_spectral_field():
    weight = torch.randn(4, 4, 2, requires_grad=True)

    def f(t, y):
        spectrum = torch.fft.fftshift(torch.fft.rfftn(y), 0) * torch.view_as_complex(weight)
        return torch.fft.irfftn(spectrum * torch.fft.rfftfreq(6)).tanh()

    return f, [weight]


def make_matrix_function_field():
    matrix = (2 * torch.eye(4) + torch.randn(4, 4) / 4).requires_grad_()

    def f(t, y):
        factors = [torch.linalg.pinv(matrix), torch.linalg.matrix_power(matrix, -2), y.flipud()]
        return torch.linalg.multi_dot(factors) / torch.linalg.matrix_norm(y)

    return f, [matrix]


def make_attention_field():
    return make_layer_field(
        nn.Linear(6, 18),
        lambda layer, y: functional.scaled_dot_product_attention(
            *layer(y)[None, None].chunk(3, -1), is_causal=True
        )[0, 0],
    )


def make_encoder_field(dropout, *, is_training, **options):
    layer = nn.TransformerEncoderLayer(6, 2, 8, dropout, batch_first=True, **options)
    mask = torch.tensor([[False, False], [False, True]])
    return make_layer_field(
        layer.train(is_training),
        lambda layer, y: layer(y.view(2, 2, 6), src_key_padding_mask=mask).flatten(0, 1),
    )


FACTORIES = {
    "signal": partial(make_signal_field, "linear", is_learned=False),
    "learned signal": partial(make_signal_field, "cubic", is_learned=True),
    "signal with a gap": partial(make_signal_field, "linear", is_learned=True, has_gap=True),
    "table": make_table_field,
    "grid sample": make_grid_sample_field,
    "copy of t": make_time_copy_field,
    "linear solve": make_linear_solve_field,
    "hamiltonian": make_hamiltonian_field,
    "flow": make_flow_field,
    "coo": partial(make_sparse_field, torch.sparse_coo, torch.sparse.mm, is_learned=False),
    "learned coo": partial(make_sparse_field, torch.sparse_coo, torch.sparse.mm, is_learned=True),
    "csr": partial(make_sparse_field, torch.sparse_csr, torch.matmul, is_learned=False),
    "learned csr": partial(make_sparse_field, torch.sparse_csr, torch.sparse.mm, is_learned=True),
    "edge weights": make_edge_weight_field,
    "message passing": make_message_passing_field,
    "eval mode": lambda: make_layer_field(
        nn.Sequential(nn.Linear(6, 6), nn.Dropout(), nn.BatchNorm1d(6)).eval()
    ),
    "instance norm": lambda: make_layer_field(nn.InstanceNorm1d(4, affine=True)),
    "padding layers": lambda: make_layer_field(
        nn.Sequential(
            nn.ReflectionPad1d(1),
            nn.ReplicationPad1d((1, 0)),
            nn.ZeroPad1d(1),
            nn.Conv1d(4, 4, 3, padding=1, padding_mode="circular"),
            nn.AdaptiveAvgPool1d(6),
            nn.LogSoftmax(0),
        )
    ),
    "spectral convolution": make_spectral_field,
    "matrix functions": make_matrix_function_field,
    "rms norm": lambda: make_layer_field(nn.RMSNorm(6)),
    "gru cell": lambda: make_layer_field(nn.GRUCell(6, 6), lambda cell, y: cell(y.cos(), y) - y),
    "attention": make_attention_field,
    "multihead attention": lambda: make_layer_field(
        nn.MultiheadAttention(6, 2), lambda layer, y: layer(y, y, y)[0]
    ),
    "encoder": partial(make_encoder_field, 0.0, is_training=True),
    "encoder in eval mode": partial(
        make_encoder_field, 0.1, is_training=False, norm_first=True, activation="gelu"
    ),
}
FAST_NAMES = ["learned signal", "table", "linear solve", "flow", "learned csr", "attention"]


@pytest.mark.parametrize(
    ("name", "compile"),
    [
        pytest.param(name, compile, marks=() if compile is None and name in FAST_NAMES else SLOW)
        for name in FACTORIES
        for compile in (None, True)
    ],
)
def test_traced_field_matches_backpropagation(name, compile):
    f, parameters = FACTORIES[name]()
    y0 = torch.randn(STATE_SHAPE, requires_grad=True)
    inputs = [y0, *parameters]
    expected_ys = integrate(f, y0, TIMES)
    solution = solve_rk4(f, y0, compile=compile)
    assert (solution.stats.compiler, solution.stats.eager_reason) == ("trace", None)
    assert_same(compute_results(solution.ys, inputs), compute_results(expected_ys, inputs))
    with torch.no_grad():
        solution = solve_rk4(f, y0, compile=compile)
    assert solution.stats.compiler == "trace"
    assert_same(solution.ys, expected_ys)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["learned signal", "table", "linear solve", "coo", "csr", "message passing", "rms norm"],
)
def test_second_derivative_of_traced_field_matches_backpropagation(name):
    f, parameters = FACTORIES[name]()
    y0 = torch.randn(STATE_SHAPE, requires_grad=True)

    def differentiate_twice(ys):
        (gradient,) = torch.autograd.grad(compute_loss(ys), y0, create_graph=True)
        return compute_results(gradient, [y0, *parameters])

    solution = solve_rk4(f, y0)
    assert solution.stats.compiler == "trace"
    assert_same(differentiate_twice(solution.ys), differentiate_twice(integrate(f, y0, TIMES)))


@pytest.mark.parametrize(
    ("make_layer", "reason"),
    [
        (nn.Dropout, "dropout in training mode"),
        pytest.param(lambda: nn.BatchNorm1d(6), "batch normalization in training mode", marks=SLOW),
        (lambda: nn.InstanceNorm1d(4, track_running_stats=True), "instance normalization"),
        pytest.param(lambda: nn.TransformerEncoderLayer(6, 2, 8), "dropout", marks=SLOW),
    ],
)
def test_training_mode_runs_eagerly_between_traced_solves(make_layer, reason):
    def run_solves(compile):
        torch.manual_seed(0)
        layer = make_layer()
        y0 = torch.randn(STATE_SHAPE)
        solutions = []
        for is_training in (False, True, False):
            layer.train(is_training)
            solutions.append(solve_rk4(lambda t, y: layer(y), y0, compile=compile))
        results = [x.ys for x in solutions], layer.state_dict(), torch.rand(1)
        return results, [x.stats for x in solutions]

    results, stats = run_solves(compile=None)
    assert [x.compiler for x in stats] == ["trace", "eager", "trace"]
    assert reason in stats[1].eager_reason
    assert_same(results, run_solves(compile=False)[0])


@pytest.mark.parametrize("compile", [None, True])
def test_singular_matrix_at_inner_stage_raises(compile):
    def f(t, y):
        return torch.linalg.solve((t - 0.5) * torch.eye(2), y)

    assert pnode.solve(f, torch.ones(2), [0, 0.4], compile=compile).stats.compiler == "trace"
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        solve_rk4(f, torch.ones(2), compile=compile)


@pytest.mark.parametrize("compile", [None, True])
def test_signal_out_of_range_at_inner_stage_raises(compile):
    signal = pnode.Signal([0, 1], [1.0, 2.0])

    def f(t, y):
        return signal(5 * t * (1 - t))

    y0 = torch.ones(())
    assert pnode.solve(f, y0, [0, 0.2], compile=compile).stats.compiler == "trace"
    with pytest.raises(ValueError, match=r"called with t=1\.1.*samples run from 0 to 1"):
        solve_rk4(f, y0, compile=compile)


def test_signals_with_other_times_share_one_trace(monkeypatch):
    monkeypatch.setattr(cache, "_traces", [])
    for end_time in (1.0, 2.0, 4.0):
        signal = pnode.Signal([0, end_time], [0.0, 2.0])
        solution = pnode.solve(lambda t, y, u=signal: u(t), torch.zeros(()), [0, end_time])
        assert solution.ys[-1].item() == pytest.approx(end_time)
    assert len(cache._traces) == 1


@pytest.mark.parametrize("power", [1, pytest.param(2, marks=SLOW)])
def test_traced_signal_limits_steps_as_in_eager_mode(power):
    """The pulse lies between two samples of zero, so a solve without step limits misses it."""
    values = torch.zeros(21).index_fill(0, torch.tensor(13), 1).requires_grad_()
    signal = pnode.Signal(torch.linspace(0, 1, 21), values)

    def f(t, y):
        return signal(t**power)

    traced, eager = (
        pnode.solve(f, torch.zeros(()), [0, 1], rtol=1e-6, atol=1e-6, compile=compile)
        for compile in (None, False)
    )
    times = torch.linspace(0, 1, 10_001)
    integral = torch.trapezoid(signal(times**power), times)
    assert traced.stats.compiler == "trace"
    assert traced.ys[-1].item() == pytest.approx(integral.item(), rel=1e-2)
    assert traced.stats.f_evals == eager.stats.f_evals
    assert_same(compute_results(traced.ys, [values]), compute_results(eager.ys, [values]))


def test_text_of_tensor_is_not_traced():
    rate = torch.ones(())
    solution = solve_rk4(lambda t, y: y * str(rate).count("1"), torch.ones(1))
    assert "converts a tensor" in solution.stats.eager_reason


def test_write_through_scalar_tensor_index_is_not_traced():
    def f(t, y):
        slope = -y
        row = slope[torch.searchsorted(TIMES, t)]
        row += 1
        return slope

    y0 = torch.ones(3, 2)
    solution = solve_rk4(f, y0)
    assert "indexes with a scalar tensor" in solution.stats.eager_reason
    assert_same(solution.ys, integrate(f, y0, TIMES))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["csr", "learned signal", "attention"])
@pytest.mark.parametrize("linear_solver", ["auto", "gmres"])
def test_traced_implicit_step_satisfies_its_equation(name, linear_solver):
    """The two solvers transform the VJP with vmap and with double backward."""
    f, _ = FACTORIES[name]()
    y0 = torch.randn(STATE_SHAPE)
    solution = pnode.solve(f, y0, [0, 0.1], method="beuler", linear_solver=linear_solver)
    assert solution.stats.compiler == "trace"
    y1 = solution.ys[1]
    assert_same(y1, y0 + 0.1 * f(torch.tensor(0.1), y1), 1e-7)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_large_sparse_matrix_is_read_in_each_solve(layout):
    matrix = (torch.randn(70, 70).tril() / 10).to_sparse(layout=layout)
    y0 = torch.randn(70, 2, requires_grad=True)

    def f(t, y):
        return torch.sparse.mm(matrix, y)

    for _ in range(2):
        solution = solve_rk4(f, y0)
        assert solution.stats.compiler == "trace"
        expected_ys = integrate(f, y0, TIMES)
        assert_same(compute_results(solution.ys, [y0]), compute_results(expected_ys, [y0]))
        matrix.values().mul_(2)


@pytest.mark.parametrize("compile", [None, True])
@pytest.mark.parametrize("scope", ["solve", "f"])
def test_bfloat16_autocast_matches_backpropagation(scope, compile):
    net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6)).float()
    y0 = torch.randn(STATE_SHAPE).float().requires_grad_()
    inputs = [y0, *net.parameters()]

    def apply_net(t, y):
        return net(y).float()

    def apply_net_in_autocast(t, y):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_enabled):
            return net(y).float()

    f = apply_net if scope == "solve" else apply_net_in_autocast
    for is_enabled in (True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_enabled and scope == "solve"):
            expected_ys = integrate(f, y0, TIMES.float())
            solution = solve_rk4(f, y0, compile=compile)
        assert solution.stats.compiler == "trace"
        assert_same(solution.ys, expected_ys, 1e-5)  # Autocast changes the states by 1e-3.
        tolerance = 2e-2 if is_enabled else 1e-5
        actual = compute_results(solution.ys, inputs)
        assert_same(actual, compute_results(expected_ys, inputs), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["autocast", "learned csr"])
def test_gradient_penalty_matches_eager_mode(name):
    is_autocast = name == "autocast"
    f, parameters = make_layer_field(nn.Sequential(nn.Linear(6, 6), nn.Tanh()).float())
    y0 = torch.randn(STATE_SHAPE).float()
    if not is_autocast:
        f, parameters = FACTORIES[name]()
        y0 = y0.double()
    y0.requires_grad_()

    def differentiate_twice(compile, expected_compiler):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_autocast):
            solution = solve_rk4(f, y0, compile=compile)
        assert solution.stats.compiler == expected_compiler
        (gradient,) = torch.autograd.grad(compute_loss(solution.ys), y0, create_graph=True)
        return compute_results(gradient, [y0, *parameters])

    expected = differentiate_twice(compile=False, expected_compiler="eager")
    actual = differentiate_twice(compile=None, expected_compiler="trace")
    assert_same(actual, expected, 3e-2 if is_autocast else 1e-10)


@pytest.mark.slow
def test_large_weight_under_autocast_is_traced_by_default():
    net = nn.Sequential(nn.Linear(130, 140), nn.Tanh(), nn.Linear(140, 130)).float()
    y0 = torch.randn(2, 130).float()
    with torch.autocast("cpu", torch.bfloat16):
        expected_ys = integrate(lambda t, y: net(y).float(), y0, TIMES.float())
        solution = solve_rk4(lambda t, y: net(y), y0)
    assert solution.stats.compiler == "trace"
    parameters = list(net.parameters())
    actual = compute_results(solution.ys, parameters)
    assert_same(actual, compute_results(expected_ys, parameters), 2e-2)
