"""`compile=True` matches eager mode, never reuses a stale trace, and rejects an untraceable f."""

import copy
import random
import types
from unittest import mock

import numpy as np
import pytest
import torch
from reference import VectorField, assert_same, with_gradients
from torch import nn

import pnode
from pnode._rhs.compile import cache

TIMES = torch.tensor([0.0, 0.3, 1.0], dtype=torch.float64)
SCALE = 1.0


@pytest.fixture
def traces(monkeypatch):
    """The traces that are compiled during the test."""
    monkeypatch.setattr(cache, "_traces", [])
    return cache._traces


def assert_matches_eager(f, y0, config, parameters=()):
    """Compare the states and gradients under `config` with eager mode's. Return the states."""
    inputs = [y0.requires_grad_(), *(tensor for tensor in parameters if tensor.requires_grad)]

    def compute_results(options):
        torch.manual_seed(3)
        ys = pnode.odeint(f, y0, TIMES, method="rk4", step_size=0.25, **options)
        return with_gradients(ys, inputs)

    ys, gradients = compute_results(config)
    assert_same((ys, gradients), compute_results({"compile": False}), 1e-12)
    return ys


LAYER_FACTORIES = {
    "gelu": lambda: (nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 6, bias=False)),
    "in place": lambda: (
        nn.Linear(6, 9),
        nn.ReLU(inplace=True),
        nn.Linear(9, 6),
        nn.ELU(inplace=True),
    ),
    "softplus": lambda: (nn.Linear(6, 6), nn.Softplus(), nn.LayerNorm(6), nn.SiLU()),
    "convolution": lambda: (
        nn.Conv1d(4, 8, 3, padding=1),
        nn.GroupNorm(2, 8),
        nn.PReLU(),
        nn.Conv1d(8, 4, 3, padding=1, padding_mode="circular"),
    ),
    "attention": lambda: (nn.TransformerEncoderLayer(6, 2, 8, 0.1, batch_first=True),),
    "weight norm": lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)), nn.Tanh()),
    "wide tanh": lambda: (nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 6)),
}


@pytest.mark.parametrize(
    ("name", "traced"),
    [
        ("gelu", "traced-graphs"),
        ("in place", "traced-graphs"),
        ("in place", "traced-states"),
        ("softplus", "traced-few-states"),
        ("convolution", "traced-states"),
        ("attention", "traced-graphs"),
        ("attention", "traced-few-states"),  # The recomputation must repeat the dropout masks.
        ("weight norm", "traced-states"),
        ("wide tanh", "traced-graphs"),
    ],
    indirect=["traced"],
)
def test_traced_network_matches_eager(name, traced):
    net = nn.Sequential(*LAYER_FACTORIES[name]())
    y0 = torch.randn(3, 4, 6)
    assert_matches_eager(lambda t, y: net(y * t.cos()), y0, traced, net.parameters())


def fill_in_place(t, y):
    slope = torch.zeros_like(y)
    slope[:, 0] = y[:, 1]
    slope[:, 1:] += torch.tensor([1.0, 2.0]) * y[:, :1].sin()
    return slope


FUNCTIONS = {
    "identity": lambda t, y: y,
    "constant": lambda t, y: torch.ones(2, 3),
    "time only": lambda t, y: t.expand_as(y),
    "time as input": lambda t, y: torch.cat([t.expand(2, 1), y], 1)[:, :3].sin(),
    "filled in place": fill_in_place,
    "mutated literal": lambda t, y: torch.tensor([1.0, 2.0, 3.0]).mul_(t) * y,
    "unbind": lambda t, y: torch.stack([a * b for a, b in zip(y, y.flip(0), strict=True)]),
    "indexing": lambda t, y: y[:, [2, 0, 0]] * y.max(1, keepdim=True).values.tanh(),
    "fft": lambda t, y: torch.fft.irfft(torch.fft.rfft(y) * 1j, 3),
    "scalars": lambda t, y: (2 - y) / 3 + 1 / (2 + y**2) - 2**t * (-y),
    "reshaped in place": lambda t, y: y.sin().t_().unsqueeze_(0).cos()[0].t(),
    "linear solve": lambda t, y: torch.linalg.solve(torch.eye(2) + y @ y.T, y),
}


@pytest.mark.parametrize(
    ("name", "traced"),
    [
        ("identity", "traced-graphs"),
        ("identity", "traced-states"),
        ("constant", "traced-few-states"),
        ("time only", "traced-states"),
        ("time as input", "traced-graphs"),
        ("filled in place", "traced-graphs"),
        ("mutated literal", "traced-states"),
        ("unbind", "traced-few-states"),
        ("indexing", "traced-graphs"),
        ("fft", "traced-states"),
        ("scalars", "traced-graphs"),
        ("reshaped in place", "traced-few-states"),
        ("linear solve", "traced-few-states"),
    ],
    indirect=["traced"],
)
def test_traced_function_matches_eager(name, traced):
    assert_matches_eager(FUNCTIONS[name], torch.randn(2, 3), traced)


class ConfigurableField(VectorField):
    """A vector field that reads every kind of Python state that `MUTATIONS` modifies."""

    offset = 0.0

    def __init__(self):
        super().__init__(nn.Dropout(0.5), nn.LeakyReLU(0.1))
        self.gain = 1.0
        self.activation = torch.sin
        self.config = types.SimpleNamespace(power=1, table={"a": [0.5]})
        self.array = np.ones(3)
        self.vector = torch.ones(3)
        self.register_buffer("shift", torch.zeros(3))

    @property
    def scale(self):
        return SCALE * self.config.table["a"][-1] * float(self.array[0])

    def forward(self, t, y):
        hidden = self.activation(super().forward(t, y)) ** self.config.power
        scaled = hidden * self.gain * self.scale * self.vector
        return scaled + self.shift.exp() + self.offset + getattr(self, "extra", 0)


MUTATIONS = {
    "number": lambda f, patch: setattr(f, "gain", 2.0),
    "number to tensor": lambda f, patch: setattr(f, "gain", torch.tensor(2.0)),
    "function": lambda f, patch: setattr(f, "activation", torch.cos),
    "eval mode": lambda f, patch: f.eval(),
    "layer attribute": lambda f, patch: setattr(f.net[2], "negative_slope", 0.5),
    "replaced layer": lambda f, patch: f.net.__setitem__(3, nn.Sigmoid()),
    "added layer": lambda f, patch: f.net.append(nn.Tanh()),
    "removed bias": lambda f, patch: setattr(f.net[0], "bias", None),
    "hook": lambda f, patch: f.net[0].register_forward_hook(lambda layer, args, out: 2 * out),
    "config": lambda f, patch: setattr(f.config, "power", 2),
    "nested item": lambda f, patch: f.config.table["a"].append(3.0),
    "array": lambda f, patch: f.array.fill(2),
    "new tensor": lambda f, patch: setattr(f, "vector", torch.randn(3)),
    "tensor shape": lambda f, patch: setattr(f, "vector", torch.randn(4, 1)),
    "buffer in place": lambda f, patch: f.shift.add_(1),
    "weight through data": lambda f, patch: f.net[0].weight.data.mul_(2),
    "new attribute": lambda f, patch: setattr(f, "extra", 1.0),
    "shadowed class attribute": lambda f, patch: setattr(f, "offset", 1.0),
    "class attribute": lambda f, patch: patch.setattr(ConfigurableField, "offset", 1.0),
    "method": lambda f, patch: patch.setattr(
        VectorField, "forward", lambda self, t, y: y * self.rate
    ),
    "global": lambda f, patch: patch.setitem(globals(), "SCALE", 3.0),
}


@pytest.mark.parametrize(
    ("mutation", "traced"),
    [
        *((mutation, "traced-graphs") for mutation in MUTATIONS),
        # A recomputation restores generators and buffers, so it interacts with these.
        ("eval mode", "traced-states"),
        ("buffer in place", "traced-states"),
        ("weight through data", "traced-few-states"),
    ],
    indirect=["traced"],
)
def test_solve_reflects_mutation_of_f(mutation, traced, monkeypatch):
    f = ConfigurableField()
    y0 = torch.randn(4, 3)
    ys_before = assert_matches_eager(f, y0, traced, f.parameters())
    MUTATIONS[mutation](f, monkeypatch)
    ys_after = assert_matches_eager(f, y0, traced, f.parameters())
    assert not torch.allclose(ys_after, ys_before)


def test_solve_reflects_frozen_and_tied_parameters(traced):
    f = VectorField(nn.Linear(8, 8), nn.Linear(8, 8))
    y0 = torch.randn(4, 3)
    f.net[0].requires_grad_(requires_grad=False)
    assert_matches_eager(f, y0, traced, f.parameters())
    f.net[0].requires_grad_()
    assert_matches_eager(f, y0, traced, f.parameters())
    untied_weight = f.net[2].weight
    f.net[2].weight = f.net[1].weight
    assert_matches_eager(f, y0, traced, f.parameters())
    f.net[2].weight = untied_weight
    assert_matches_eager(f, y0, traced, f.parameters())


def test_training_loop_compiles_one_trace(traces):
    def condition_field(field, context):
        return lambda t, y: field(t, y) * context

    field = VectorField()
    encoder = nn.Linear(2, 3)
    optimizer = torch.optim.SGD([*field.parameters(), *encoder.parameters()], lr=0.1)
    for epoch in range(4):
        field.epoch = epoch  # f does not read this attribute.
        f = condition_field(field, encoder(torch.randn(2)))
        ys = pnode.odeint(f, torch.randn(4, 3), TIMES, compile=True)
        ys.square().mean().backward()
        optimizer.step()
        field = copy.deepcopy(field)
    assert len(traces) == 1


def test_signature_is_compared_once_per_solve(traces):
    f = VectorField()
    pnode.odeint(f, torch.randn(3), TIMES, compile=True)
    with mock.patch.object(
        cache.Trace, "matches_signature", autospec=True, side_effect=cache.Trace.matches_signature
    ) as matches_signature:
        pnode.odeint(f, torch.randn(3), TIMES, compile=True).sum().backward()
    assert matches_signature.call_count == 1


def test_trace_repeats_counter_updates_and_omits_log_updates(traces):
    def f(t, y):
        f.call_count += 1
        log.append("called")
        return -y

    f.call_count = 0
    log = []
    for _ in range(3):
        solution = pnode.solve(f, torch.ones(1), TIMES, compile=True)
    assert_same(solution.ys[:, 0], torch.exp(-TIMES), 1e-6)
    assert f.call_count == 3 * solution.stats.f_evals
    assert not log
    assert len(traces) == 1


class CounterReader(nn.Module):
    def __init__(self):
        super().__init__()
        self.call_count = 0

    def forward(self, t, y):
        self.call_count += 1
        return y if self.call_count > 10 else -y


class TensorStorer(nn.Module):
    def forward(self, t, y):
        self.latest = y.sin()
        return self.latest


class BufferOverwriter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(3))

    def forward(self, t, y):
        return y * self.gain.mul_(0.9)


def bypass_dispatcher(t, y):
    slope = torch.empty_like(y)
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        slope.copy_(y * 17.25)
    return slope


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda t, y: y if t < 0.5 else -y, "torch.where"),
        (lambda t, y: y * t.item(), r"\.item\(\)"),
        (lambda t, y: y * torch.full((3,), t), r"\.item\(\)"),
        (lambda t, y: y * y.tolist()[0], r"\.tolist\(\)"),
        (lambda t, y: torch.from_numpy(y.detach().numpy()), r"\.numpy\(\)"),
        (lambda t, y: y.new_tensor([y[1], y[2], y[0]]), "torch.stack"),
        (lambda t, y: y * y[y > 0].sum(), "depends on the data"),
        (lambda t, y: y * random.random(), "not torch's"),
        (lambda t, y: y * torch.tensor(np.random.rand(3)), "not torch's"),
        (CounterReader(), r"changes f\.call_count"),
        (TensorStorer(), r"stores a tensor in f\.latest"),
        (BufferOverwriter(), "overwrites.*gain"),
        (bypass_dispatcher, "outside torch's operators"),
    ],
)
def test_untraceable_f_raises_trace_error(f, message):
    with pytest.raises(pnode.TraceError, match=f"cannot trace f: .*{message}.*compile=False"):
        pnode.odeint(f, torch.ones(3), TIMES, compile=True)


@pytest.mark.parametrize("mutation", ["number", "new tensor", "buffer in place"])
def test_callback_that_mutates_f_raises_trace_error(mutation):
    f = ConfigurableField().eval()
    f.callback_step = lambda t, y, dt: MUTATIONS[mutation](f, None)
    with pytest.raises(pnode.TraceError, match="callback"):
        pnode.odeint(f, torch.ones(3), TIMES, compile=True)


def test_traced_solve_is_bitwise_reproducible(traced):
    f = VectorField(nn.Linear(8, 256), nn.Linear(256, 256), nn.Linear(256, 8)).float()
    y0 = torch.randn(64, 3).float()

    def compute_results():
        return with_gradients(pnode.odeint(f, y0, TIMES, method="rk4", **traced), f.parameters())

    assert_same(compute_results(), compute_results(), 0)
