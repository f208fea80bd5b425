"""The purity analysis accepts models in the style of research code, and only if that is safe."""

import logging
import math
import sys
import types

import numpy as np
import pytest
import torch
from reference import assert_same, with_gradients
from torch import nn
from torch.nn import functional

import pnode

TIMES = torch.tensor([0.0, 0.5, 1.0], dtype=torch.float64)
LOGGER = logging.getLogger(__name__)


def check_finite(tensor):
    if torch.isnan(tensor).any():
        raise FloatingPointError


class LatentDynamics(nn.Module):
    """Helper methods, a wrapper module, and debugging code behind a flag."""

    def __init__(self):
        super().__init__()
        self.func = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
        self.args = types.SimpleNamespace(debug=False, mode="forward", history=np.zeros(2))
        self.criterion = nn.MSELoss()

    def compute_gradient(self, t, y):
        assert isinstance(y, (torch.Tensor, np.ndarray)), f"Unexpected {type(y)}"
        assert y.size(-1) == self.func[0].in_features
        return self.func(y)

    def forward(self, t, y, *, backwards=False):
        gradient = self.compute_gradient(t, y)
        if self.args.debug:
            import pdb

            check_finite(gradient)
            LOGGER.info("%s %s", self.args.history, self.criterion(gradient, y))
            pdb.set_trace()
        return -gradient if backwards else gradient


class PoissonDynamics(LatentDynamics):
    def forward(self, t, y):
        gradient = super(PoissonDynamics, self).forward(t, y)  # noqa: UP008
        return gradient * self.get_scale()

    @staticmethod
    def get_scale():
        return np.sqrt(2) / math.pi


class Classifier(nn.Module):
    """Its f is a method, and the rest of the model is not traceable."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.GRU(4, 4)
        self.mode = "residual"
        self.widths = [4, 4]
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.nfe = 0

    def compute_slope(self, t, y):
        self.nfe += 1
        hidden = y.to(next(self.parameters()).device)
        outputs = []
        for width, layer in zip(self.widths, self.layers, strict=True):
            hidden = functional.softplus(layer(hidden))
            hidden = hidden / width * getattr(layer, "in_features", 1)
            if self.mode == "residual" and hasattr(layer, "bias"):
                hidden += y
            outputs.append(hidden)
        return torch.stack(outputs).mean(0)

    @torch.no_grad()
    def forward(self, x):
        self.hidden, _ = self.encoder(x)
        return pnode.odeint(self.compute_slope, self.hidden, TIMES)


class ConcatSquashLinear(nn.Module):
    def __init__(self, input_size, output_size):
        super().__init__()
        self._layer = nn.Linear(input_size, output_size)
        self._gate = nn.Linear(1, output_size)
        self._bias = nn.Linear(1, output_size, bias=False)

    def forward(self, t, x):
        return self._layer(x) * torch.sigmoid(self._gate(t.view(1, 1))) + self._bias(t.view(1, 1))


def estimate_divergence(f, y, e=None):
    vjp = torch.autograd.grad(f, y, e, create_graph=True)[0]
    return (vjp * e).view(y.shape[0], -1).sum(dim=1)


def sample_rademacher_like(y):
    return torch.randint(low=0, high=2, size=y.shape).to(y) * 2 - 1


class FlowField(nn.Module):
    """A continuous normalizing flow, whose first call draws the noise unless it is given."""

    def __init__(self):
        super().__init__()
        self.diffeq = ConcatSquashLinear(4, 4)
        self.divergence_fn = estimate_divergence
        self.register_buffer("_num_evals", torch.tensor(0.0))
        self._e = None

    def forward(self, t, states):
        assert len(states) >= 2
        y = states[0]
        self._num_evals += 1
        t = t.detach().clone().type_as(y)
        if self._e is None:
            if self.training:
                self._e = sample_rademacher_like(y)
            else:
                self._e = torch.randn_like(y)
        with torch.set_grad_enabled(True):
            y.requires_grad_(True)  # noqa: FBT003
            t.requires_grad_(True)  # noqa: FBT003
            dy = self.diffeq(t, y).tanh()
            divergence = self.divergence_fn(dy, y, e=self._e).view(y.shape[0], 1)
        divergence -= torch.ones_like(divergence) * float(np.prod(y.shape[1:]))
        return tuple([dy, -divergence] + [torch.zeros_like(state) for state in states[2:]])


class HamiltonianField(nn.Module):
    def __init__(self):
        super().__init__()
        self.H = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1, bias=False))
        self.nfe = 0

    @torch.enable_grad()
    def forward(self, t, x):
        self.nfe += 1
        if not x.requires_grad:
            x = x.requires_grad_()
        (gradient,) = torch.autograd.grad(self.H(x).sum(), x, create_graph=self.training)
        dq, dp = gradient.chunk(2, dim=-1)
        return torch.cat([dp, -dq], dim=-1)


class GraphDiffusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.options = {"add_source": True, "max_nfe": 1000}
        self.adjacency = (torch.rand(5, 5) * (torch.rand(5, 5) < 0.5)).to_sparse()
        self.alpha = nn.Parameter(torch.tensor(0.1))
        self.x0 = torch.rand(5, 4)
        self.nfe = 0

    def forward(self, t, x):
        if self.nfe > self.options["max_nfe"]:
            raise StopIteration
        self.nfe += 1
        slope = torch.sigmoid(self.alpha) * (torch.sparse.mm(self.adjacency, x) - x)
        if self.options["add_source"]:
            slope += self.x0
        return slope


def run_model(cls, compile, prepare=None):
    """Return the stats, the results and the visible state after two training steps."""
    torch.manual_seed(0)
    model = cls()
    f = getattr(model, "compute_slope", model)
    results = []
    for _ in range(2):
        y0 = x0 = torch.rand(5, 4, requires_grad=True)
        if isinstance(model, FlowField):
            y0 = x0, torch.zeros(5, 1)
            model._e = prepare and prepare(x0)
            model.first_slope = model.noise = None
        solution = pnode.solve(f, y0, TIMES, method="rk4", compile=compile)
        ys = solution.ys if isinstance(solution.ys, torch.Tensor) else torch.cat(solution.ys, -1)
        parameters = [x for name, x in model.named_parameters() if "encoder" not in name]
        results.append(with_gradients(ys, [x0, *parameters]))
    state = [torch.tensor(getattr(model, "nfe", 0)), *model.buffers(), torch.rand(1)]
    return solution.stats, (results, state)


@pytest.mark.parametrize(
    ("cls", "prepare"),
    [
        (LatentDynamics, None),
        (PoissonDynamics, None),
        (Classifier, None),
        (FlowField, torch.randn_like),
        (FlowField, None),
        (HamiltonianField, None),
        (GraphDiffusion, None),
    ],
)
def test_model_is_traced_and_matches_eager(cls, prepare):
    stats, actual = run_model(cls, None, prepare)
    assert (stats.compiler, stats.eager_reason) == ("trace", None)
    assert_same(actual, run_model(cls, False, prepare)[1], 1e-12)  # noqa: FBT003


class NoisyFlow(FlowField):
    def forward(self, t, states):
        dy, divergence = super().forward(t, states)
        return dy + torch.randn_like(dy), divergence


class CachingFlow(FlowField):
    def __init__(self):
        super().__init__()
        self.first_slope = None

    def forward(self, t, states):
        if self.first_slope is None:
            self.first_slope = torch.rand(4) * self.diffeq(t, states[0])
        return super().forward(t, states)


class DrawCountingFlow(FlowField):
    nfe = 0
    noise = None

    def forward(self, t, states):
        if self.noise is None:
            self.noise = self.draw_noise()
        return super().forward(t, states)

    def draw_noise(self):
        self.nfe += 1
        return torch.rand(1)


class BufferCountingFlow(DrawCountingFlow):
    def draw_noise(self):
        self._num_evals += 1
        return torch.rand(1)


@pytest.mark.parametrize("cls", [NoisyFlow, CachingFlow, DrawCountingFlow, BufferCountingFlow])
def test_rejected_initialization_is_reverted(cls):
    stats, actual = run_model(cls, None)
    assert stats.compiler == "eager"
    assert_same(actual, run_model(cls, False)[1], 0)  # noqa: FBT003


class InheritedNoise:
    noise = None

    def __call__(self, t, y):
        if self.noise is None:
            self.noise = torch.randn_like(y)
        return self.noise - y


class FirstCallDiffers(InheritedNoise):
    def __call__(self, t, y):
        if self.noise is None:
            self.noise = torch.randn_like(y)
            return y
        return self.noise - y


class NoiseReadEarly(InheritedNoise):
    def __call__(self, t, y):
        slope = y if self.noise is None else self.noise - y
        if self.noise is None:
            self.noise = torch.randn_like(y)
        return slope


class RunningSum(InheritedNoise):
    def __call__(self, t, y):
        self.noise = y.detach() if self.noise is None else self.noise + y.detach()
        return self.noise - y


@pytest.mark.parametrize("cls", [InheritedNoise, FirstCallDiffers, NoiseReadEarly, RunningSum])
def test_lazy_attribute_is_traced_only_if_the_first_call_is_like_the_others(cls):
    def solve(compile):
        torch.manual_seed(0)
        return pnode.solve(cls(), torch.ones(3), TIMES, method="rk4", compile=compile)

    solution = solve(compile=None)
    assert solution.stats.compiler == ("trace" if cls is InheritedNoise else "eager")
    assert_same(solution.ys, solve(compile=False).ys)


def test_f_that_rotates_its_layers_matches_eager():
    def compute_states(compile):
        layers = nn.ModuleList([nn.Tanh(), nn.Sigmoid(), nn.Softplus()])

        def f(t, y):
            layers.append(layers.pop(0))
            return layers[0](y)

        return pnode.odeint(f, torch.ones(3), TIMES, method="rk4", compile=compile)

    assert_same(compute_states(compile=None), compute_states(compile=False), 0)


def test_enabling_a_side_effect_ends_tracing(capsys):
    settings = types.SimpleNamespace(is_verbose=False)

    def f(t, y):
        if settings.is_verbose:
            print("stage")
        return -y

    for settings.is_verbose in (False, True, False):
        stats = pnode.solve(f, torch.ones(3), TIMES, method="euler").stats
        assert stats.compiler == ("eager" if settings.is_verbose else "trace")
    assert capsys.readouterr().out == "stage\n" * 2


def test_context_manager_cannot_suppress_a_trap(capsys):
    class Suppressor:
        def __enter__(self):
            pass

        def __exit__(self, *_):
            return True

    suppressor = Suppressor()

    def f(t, y):
        with suppressor:
            print("stage")
        return -y

    pnode.solve(f, torch.ones(3), TIMES, method="euler")
    assert capsys.readouterr().out == "stage\n" * 2


def test_f_with_traps_runs_eagerly_while_python_suppresses_events():
    """A debugger runs the commands at its prompt inside a trace function."""
    reasons = []

    def f(t, y):
        return -y * torch.rand(3)

    def solve_in_trace_function(*_):
        reasons.append(pnode.solve(f, torch.ones(3), TIMES, method="euler").stats.eager_reason)

    previous = sys.gettrace()
    sys.settrace(solve_in_trace_function)
    try:
        (lambda: None)()
    finally:
        sys.settrace(previous)
    assert "debugger" in reasons[0]
