"""For a random f and random settings, a traced solve equals an eager one in every respect.

Each seed selects blocks for f, counters, a method and a checkpoint budget. The blocks also cycle
with the seed, so that any ten consecutive seeds cover all of them.
"""

import random
import threading

import pytest
import torch
from reference import assert_same, compute_loss
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

import pnode

WIDTH = 4
QUICK_CASE_COUNT = 5
SLOW_CASE_COUNT = 45
KNOTS = torch.linspace(-0.5, 1.5, 5, dtype=torch.float64)


class Block(nn.Module):
    """Calls `function(layer, t, y)`, where `layer` is a module or a tensor."""

    def __init__(self, function, layer):
        super().__init__()
        self.function = function
        self.layer = layer

    def forward(self, t, y):
        return self.function(self.layer, t, y)


def make_layer_block(*layers):
    return Block(lambda net, t, y: net(y), nn.Sequential(*layers).eval())


def make_parameter(*shape):
    return nn.Parameter(torch.randn(shape) / 2)


def differentiate_energy(net, t, y):
    with torch.enable_grad():
        y = y if y.requires_grad else y.detach().requires_grad_()
        return torch.autograd.grad(net(y).tanh().sum(), y, create_graph=True)[0]


def look_up_table(table, t, y):
    return y * table[torch.searchsorted(KNOTS, t.to(KNOTS)) - 1]


def solve_linear_system(factor, t, y):
    return torch.linalg.solve(factor @ factor.T + torch.eye(WIDTH), y.T).T


def fill_in_place(weight, t, y):
    result = torch.zeros_like(y)
    result[:, 0] = y[:, 1] * weight[0]
    result[:, 1:] += y[:, :-1].sin()
    return result


BLOCK_FACTORIES = [
    lambda: make_layer_block(nn.Linear(WIDTH, 6), nn.Softplus(), nn.Linear(6, WIDTH)),
    lambda: make_layer_block(nn.Linear(WIDTH, WIDTH), nn.ELU(inplace=True), nn.Dropout(0.5)),
    lambda: make_layer_block(nn.LayerNorm(WIDTH), nn.GELU()),
    lambda: make_layer_block(nn.RMSNorm(WIDTH), nn.SiLU()),
    lambda: make_layer_block(nn.BatchNorm1d(WIDTH)),
    lambda: make_layer_block(nn.Unflatten(1, (1, WIDTH)), nn.Conv1d(1, 2, 3), nn.Flatten()),
    lambda: Block(
        lambda linear, t, y: functional.scaled_dot_product_attention(
            *linear(y)[None].chunk(3, dim=-1)
        )[0],
        nn.Linear(WIDTH, 3 * WIDTH),
    ),
    lambda: Block(differentiate_energy, nn.Linear(WIDTH, 3)),
    lambda: Block(lambda gate, t, y: y * gate(t.view(1, 1)).sigmoid(), nn.Linear(1, WIDTH)),
    lambda: Block(
        lambda signal, t, y: y + signal(t), pnode.Signal(KNOTS, torch.randn(5, WIDTH), kind="cubic")
    ),
    lambda: Block(
        lambda signal, t, y: y * signal(t), pnode.Signal(KNOTS, make_parameter(5, WIDTH))
    ),
    lambda: Block(look_up_table, 1 + 1e-3 * torch.randn(5, WIDTH)),
    lambda: Block(solve_linear_system, make_parameter(WIDTH, WIDTH)),
    lambda: Block(
        lambda matrix, t, y: torch.sparse.mm(matrix, y.T).T,
        torch.randn(WIDTH, WIDTH).tril().to_sparse(),
    ),
    lambda: Block(fill_in_place, make_parameter(2)),
    lambda: Block(lambda weight, t, y: y.roll(1, -1) * weight - y.mean(0), make_parameter(WIDTH)),
    lambda: Block(
        lambda weight, t, y: torch.einsum("bi,ij->bj", y.cos(), weight),
        make_parameter(WIDTH, WIDTH),
    ),
    lambda: Block(
        lambda weight, t, y: y * torch.tensor([t.detach(), 1.0, 0.5, 2.0]) + weight,
        make_parameter(1),
    ),
    lambda: Block(
        lambda weight, t, y: torch.fft.irfft(torch.fft.rfft(y) * weight), make_parameter(3)
    ),
]
METHODS = [
    {"method": "euler", "step_size": 0.2},
    {"method": "midpoint", "step_size": 0.25},
    {"method": "rk4", "step_size": 0.25},
    {"method": "rk4", "step_size": 0.25},
    {"method": "dopri5", "rtol": 1e-3, "atol": 1e-3},
    {"method": "tsit5", "rtol": 1e-3, "atol": 1e-3},
]
# A budget in bytes is absent: a trace stores less, and so it recomputes fewer steps.
BUDGETS = [None, None, {"ram": 1}, {"ram": 2}, {"ram": 2, "stages": True}, {"graphs": False}]


class AttributeCounter(nn.Module):
    def __init__(self):
        super().__init__()
        self.nfe = 0

    def forward(self):
        self.nfe += 1


class BufferCounter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("nfe_buffer", torch.tensor(0))

    def forward(self):
        self.nfe_buffer += 1


class RandomField(nn.Module):
    def __init__(self, seed, rng):
        super().__init__()
        indices = [2 * seed, 2 * seed + 1, rng.randrange(len(BLOCK_FACTORIES))]
        factories = [BLOCK_FACTORIES[index % len(BLOCK_FACTORIES)] for index in indices]
        self.blocks = nn.ModuleList(factory() for factory in rng.sample(factories, 3))
        counter_types = rng.sample([AttributeCounter, BufferCounter], rng.randrange(3))
        self.counters = nn.ModuleList(cls() for cls in counter_types)
        self.noise = None

    def forward(self, t, y):
        for counter in self.counters:
            counter()
        if self.noise is None:
            self.noise = torch.randn_like(y)
        hidden = y
        for block in self.blocks:
            hidden = block(t, hidden)
        return hidden.tanh() + 0.1 * self.noise

    def get_side_effects(self):
        counts = [getattr(counter, "nfe", None) for counter in self.counters]
        buffers = [buffer.tolist() for buffer in self.buffers()]
        return counts, buffers, self.noise.tolist(), torch.get_rng_state().tolist()


def run_case(seed, compile, *, presets_noise):
    """Return the stats, the tensors and the side effects of two training steps."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    f = RandomField(seed, rng)
    options = rng.choice(METHODS)
    budget = rng.choice(BUDGETS)
    checkpoints = None if budget is None else pnode.Checkpoints(**budget)
    times = torch.tensor(rng.choice([[0.0, 0.3, 1.0], [1.0, 0.6, 0.0]]))
    times.requires_grad_(rng.random() < 0.3)
    batch_size = rng.choice([1, 3])
    stats, tensors, side_effects = [], [], []
    for _ in range(2):
        y0 = torch.randn(batch_size, WIDTH, requires_grad=True)
        f.noise = torch.randn_like(y0) if presets_noise else None
        solution = pnode.solve(f, y0, times, checkpoints=checkpoints, compile=compile, **options)
        side_effects.append(f.get_side_effects())
        inputs = [x for x in (y0, times, *f.parameters()) if x.requires_grad]
        gradients = torch.autograd.grad(compute_loss(solution.ys), inputs, materialize_grads=True)
        side_effects.append(f.get_side_effects())
        stats.append(solution.stats)
        tensors += solution.ys, torch.cat([gradient.flatten() for gradient in gradients])
        with torch.no_grad():
            for parameter in f.parameters():
                parameter.mul_(0.9)
    return stats, tensors, side_effects


@pytest.mark.parametrize(
    "seed",
    [
        seed if seed < QUICK_CASE_COUNT else pytest.param(seed, marks=pytest.mark.slow)
        for seed in range(QUICK_CASE_COUNT + SLOW_CASE_COUNT)
    ],
)
def test_traced_solve_equals_eager_solve(seed):
    compile = True if seed % 5 == 4 else None
    presets_noise = compile or seed % 3 > 0  # compile=True rejects an f that stores a tensor.
    stats, tensors, side_effects = run_case(seed, compile, presets_noise=presets_noise)
    _, expected_tensors, expected_side_effects = run_case(
        seed, compile=False, presets_noise=presets_noise
    )
    assert [(x.compiler, x.eager_reason) for x in stats] == [("trace", None)] * 2
    assert_same(tensors, expected_tensors, 1e-9)
    assert side_effects == expected_side_effects


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))]
)
def test_traced_float32_solve_equals_eager_solve(seed):
    """Float32 has NumPy kernels of its own. Fixed steps keep the step counts equal."""

    def run_solve(compile):
        torch.manual_seed(seed)
        f = RandomField(seed, random.Random(seed))
        y0 = torch.randn(3, WIDTH, requires_grad=True)
        solution = pnode.solve(f, y0, [0.0, 0.3, 1.0], method="rk4", compile=compile)
        inputs = [y0, *f.parameters()]
        gradients = torch.autograd.grad(compute_loss(solution.ys), inputs, materialize_grads=True)
        tensors = solution.ys, torch.cat([gradient.flatten() for gradient in gradients])
        return solution.stats, tensors, f.get_side_effects()

    torch.set_default_dtype(torch.float32)
    stats, tensors, side_effects = run_solve(compile=None)
    _, expected_tensors, expected_side_effects = run_solve(compile=False)
    assert (stats.compiler, stats.eager_reason) == ("trace", None)
    assert_same(tensors, expected_tensors, 1e-4)
    assert side_effects == expected_side_effects


def run_feature(seed, feature, compile):
    """Return the stats, the tensors and the side effects of one solve that uses `feature`."""
    torch.manual_seed(seed)
    f = RandomField(seed, random.Random(seed))
    f.counters = nn.ModuleList([AttributeCounter(), BufferCounter()])
    f.noise = torch.randn(3, WIDTH)
    y0 = torch.randn(3, WIDTH, requires_grad=True)
    options = {"method": "rk4", "step_size": 0.25, "compile": compile} | {
        "implicit": {"method": "stiff"},
        "cost": {"cost": lambda t, y: f(t, y).square().sum()},
        "reset": {"event": pnode.Event(lambda t, y: t - 0.4, reset=lambda t, y: y / 2)},
        "disk": {"checkpoints": pnode.Checkpoints(ram=1, disk=1)},
        "sde": {"method": "euler"},
    }.get(feature, {})
    times = [0.0, 0.3, 1.0]
    if feature == "forward mode":
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(y0.detach(), torch.ones_like(y0))
            solution = pnode.solve(f, dual, times, **options)
            return solution.stats, tuple(forward_ad.unpack_dual(solution.ys)), f.get_side_effects()
    equation = pnode.SDE(f, lambda t, y: 0.1 * y) if feature == "sde" else f
    solution = pnode.solve(equation, y0, times, **options)
    loss = compute_loss(solution.ys) + (solution.cost if feature == "cost" else 0)
    (gradient,) = torch.autograd.grad(loss, y0, create_graph=feature == "second derivative")
    if feature == "second derivative":
        (gradient,) = torch.autograd.grad(gradient.square().sum(), y0)
    return solution.stats, (solution.ys, gradient), f.get_side_effects()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 4, 8])
@pytest.mark.parametrize(
    "feature", ["implicit", "cost", "reset", "disk", "sde", "forward mode", "second derivative"]
)
def test_traced_solve_with_a_feature_equals_eager_solve(feature, seed):
    stats, tensors, side_effects = run_feature(seed, feature, compile=None)
    _, expected_tensors, expected_side_effects = run_feature(seed, feature, compile=False)
    assert (stats.compiler, stats.eager_reason) == ("trace", None)
    assert_same(tensors, expected_tensors, 1e-7)  # Newton's method stops at its tolerance.
    assert side_effects == expected_side_effects


def test_forward_mode_restores_counter_buffer_while_another_thread_runs():
    """With another thread, only the buffers that f is known to use are restored."""
    is_finished = threading.Event()
    thread = threading.Thread(target=is_finished.wait)
    thread.start()
    try:
        stats, _, side_effects = run_feature(0, "forward mode", compile=None)
        _, _, expected_side_effects = run_feature(0, "forward mode", compile=False)
    finally:
        is_finished.set()
        thread.join()
    assert stats.compiler == "trace"
    assert side_effects == expected_side_effects
