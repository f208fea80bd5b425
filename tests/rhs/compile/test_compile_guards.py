"""A trace is recompiled or rejected when f has indirect state or side effects."""

import random
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from reference import VectorField, assert_same, run_script, with_gradients
from torch import nn
from torch.utils.checkpoint import checkpoint

import pnode


def solve(f, **options):
    y0 = torch.tensor([1.0, 0.5, 0.2])
    return pnode.odeint(f, y0, [0, 1], method="rk4", step_size=0.25, **options)


class DictWithAttributes(dict):
    pass


@pytest.mark.parametrize("access", ["dict", "tensor", "ref", "proxy", "mapping", "import"])
def test_change_of_indirectly_read_number_recompiles(access, monkeypatch):
    if access == "tensor":
        owner = torch.ones(1)
    elif access == "import":
        owner = types.ModuleType("user_config")
        monkeypatch.setitem(sys.modules, "user_config", owner)
    else:
        owner = DictWithAttributes()
    reference = weakref.ref(owner)
    proxy = weakref.proxy(owner)
    mapping = types.MappingProxyType(vars(owner))

    def read_imported_rate(t, y):
        import user_config

        return -user_config.rate * y

    f = {
        "dict": lambda t, y: -owner.rate * y,
        "tensor": lambda t, y: -owner.rate * y,
        "ref": lambda t, y: -reference().rate * y,
        "proxy": lambda t, y: -proxy.rate * y,
        "mapping": lambda t, y: -mapping["rate"] * y,
        "import": read_imported_rate,
    }[access]
    for rate in (1.0, 3.0):
        owner.rate = rate
        assert_same(solve(f, compile=True), solve(f, compile=False))


def test_change_of_lazily_created_array_recompiles():
    class LazyField:
        def __init__(self):
            self.rates = None

        def __call__(self, t, y):
            if self.rates is None:
                self.rates = np.ones(3)
            return -torch.as_tensor(self.rates) * y

    f = LazyField()
    assert_same(solve(f, compile=True), solve(f, compile=False))
    f.rates = 3 * f.rates
    assert_same(solve(f, compile=True), solve(f, compile=False))


def test_change_in_user_module_that_shadows_standard_library_recompiles(tmp_path):
    (tmp_path / "wave.py").write_text("def f(t, y):\n    return speed + 0 * y\n")
    source = """
        import torch, pnode, wave
        for speed in (1.0, 3.0):
            wave.speed = speed
            ys = pnode.odeint(wave.f, torch.zeros(()), [0, 1], method="euler", compile=True)
            print(ys[1].item())
    """
    assert run_script(tmp_path, source).stdout.split() == ["1.0", "3.0"]


def make_untraceable_functions():
    """Return functions that cannot be traced, by the expected fragment of the error message."""
    weight = torch.ones(3)
    index = torch.tensor([1])
    log = []
    scripted_layer = torch.jit._script.script(nn.Dropout())
    lazy_layer = nn.LazyLinear(3)

    def assign_data(t, y):
        weight.data = weight.data.clamp(min=0)
        return weight * y

    def seed_generator(t, y):
        torch.manual_seed(0)
        return torch.rand(3) * y

    return {
        "torch.Tensor": lambda t, y: torch.Tensor([y[1], -y[0], y[2]]),
        "list of tensors to __getitem__": lambda t, y: y[..., [y.argmin(), 0, 1]],
        "list of tensors to sparse": lambda t, y: torch.sparse_coo_tensor(
            [[index[0]]], y[:1], (3,), check_invariants=True
        ).to_dense(),
        "random numbers": lambda t, y: y if random.random() < 0.99 else -y,
        "not torch's": lambda t, y: y if np.random.rand() < 0.99 else -y,
        "tensor_split": lambda t, y: torch.cat(y.tensor_split(index)[::-1]),
        "depends on its value": lambda t, y: log.append(1) or (y if len(log) < 8 else -y),
        "TorchScript": lambda t, y: scripted_layer(y),
        "lazy": lambda t, y: lazy_layer(y),
        "assigns to .data": assign_data,
        "seeds a generator": seed_generator,
    }


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_value_that_trace_would_treat_as_constant_raises_trace_error():
    for message, f in make_untraceable_functions().items():
        torch.manual_seed(0)
        with pytest.raises(pnode.TraceError, match=message):
            solve(f, compile=True)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_trace_under_checkpoint_and_anomaly_detection_matches_eager():
    f = VectorField(nn.Softplus(1.2345))  # No cached trace has this constant.
    with torch.autograd.detect_anomaly():
        ys = checkpoint(lambda: solve(f, compile=True).sin(), use_reentrant=False)
        actual = with_gradients(ys, f.parameters())
    assert_same(actual, with_gradients(solve(f, compile=False).sin(), f.parameters()))


@pytest.mark.parametrize(
    "solver_config", ["graphs", "few-states", "traced-graphs"], indirect=["solver_config"]
)
def test_torch_compiled_f_matches_original(solver_config):
    torch.compiler.reset()
    field = VectorField()
    compiled_field = torch.compile(field, backend="aot_eager", dynamic=True)

    def compute_results(f, y0):
        ys = pnode.odeint(f, y0, [0, 0.5, 1], method="rk4", **solver_config)
        return with_gradients(ys, [y0, field.rate])

    for batch_size in (2, 5):
        y0 = torch.randn(batch_size, 3, requires_grad=True)
        # This compiles a backward pass that overwrites its saved tensors (donated buffers).
        compiled_field(torch.tensor(0.0), y0).sum().backward()
        assert_same(compute_results(compiled_field, y0), compute_results(field, y0))
