"""Record the results of a fixed set of solves, to check that a refactoring changes no bit of them.

    python ci/baseline.py record FILE    # Before the change.
    python ci/baseline.py compare FILE   # After it, on the same machine.

Each case contributes a digest of its outputs and derivatives, and its `stats`.
"""

import argparse
import dataclasses
import hashlib
import json
import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

import pnode

type Result = tuple[list[Tensor], pnode.Stats]

OUTPUT_TIMES = [0.0, 0.35, 0.6, 1.0]


class VectorField(nn.Module):
    """A small time-dependent network that also accepts a delayed state."""

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 2)
        )

    def forward(self, t: Tensor, y: Tensor, delayed: Tensor | None = None) -> Tensor:
        """Return dy/dt."""
        slope = self.layers(y) * torch.cos(t) - y
        return slope if delayed is None else slope + 0.5 * delayed[0]


class CallbackField(VectorField):
    """A vector field whose step callback changes it."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Buffer(torch.tensor(1.0))

    def forward(self, t: Tensor, y: Tensor, delayed: Tensor | None = None) -> Tensor:
        """Return dy/dt."""
        return self.gain.clone() * super().forward(t, y)

    def callback_step(self, t: Tensor, y: Tensor, dt: Tensor) -> None:
        """Decrease the gain."""
        self.gain *= 0.99


def make_equation(kind: str, f: VectorField, y0: Tensor) -> tuple[Any, Any, list[Tensor]]:
    """Return an equation of this kind, its initial state, and its additional learned tensors."""
    delay = torch.tensor([0.3], requires_grad=True)
    samples = torch.randn(6, 2, requires_grad=True)
    match kind:
        case "dict":
            return lambda t, y: {"a": f(t, y["b"]), "b": -y["a"]}, {"a": y0, "b": 2 * y0}, []
        case "imex":
            return pnode.IMEX(lambda t, y: -20 * y, f), y0, []
        case "residual":
            return pnode.Implicit(lambda t, y, slope: 2 * slope - f(t, y)), y0, []
        case "dae":
            dae = pnode.DAE(lambda t, x, z: f(t, x) + z, lambda t, x, z: z + 0.1 * z**3 - x)
            return dae, (y0, y0.detach()), []
        case "dde":
            return pnode.DDE(f, delay, lambda t: y0 * torch.cos(t)), y0, [delay]
        case "ddae":
            ddae = pnode.DDAE(f, lambda t, x, z: x + 0.3 * z[0], delay, torch.ones_like(y0))
            return ddae, y0, [delay]
        case "signal":
            signal = pnode.Signal(torch.linspace(0, 1, 6), samples)
            return lambda t, y: f(t, y) + signal(t), y0, [samples]
        case "equilibrium":
            rotation = torch.tensor([[0.0, 30.0], [-30.0, 0.0]])
            return lambda t, y: y @ rotation, y0 - y0.detach(), []
    return f, y0, []


def run_solve(
    kind: str = "ode",
    *,
    derivative: str = "reverse",
    make_field: Callable[[], VectorField] = VectorField,
    dtype: torch.dtype = torch.float64,
    learns_times: bool = False,
    times: list[float] = OUTPUT_TIMES,
    **settings: Any,
) -> Result:
    """Solve one equation, and differentiate it in "reverse", "forward" or "second" order."""
    f = make_field().to(dtype)
    y0 = torch.randn(3, 2, dtype=dtype, requires_grad=True)
    t = torch.tensor(times, requires_grad=learns_times)
    settings = {"rtol": 1e-5, "atol": 1e-7} | settings
    if derivative == "forward":
        with forward_ad.dual_level():
            equation, state, _ = make_equation(kind, f, forward_ad.make_dual(y0, y0.cos()))
            solution = pnode.solve(equation, state, t, **settings)
            duals = map(forward_ad.unpack_dual, tree_leaves(solution.ys))
            return [x for dual in duals for x in dual], solution.stats

    equation, state, learned = make_equation(kind, f, y0)
    solution = pnode.solve(equation, state, t, **settings)
    results = tree_leaves([solution.ys, solution.cost, solution.event_t])
    outputs = [x for x in results if x is not None]
    inputs = [x for x in (y0, t, *f.parameters(), *learned) if x.requires_grad]
    differentiate = partial(torch.autograd.grad, inputs=inputs, materialize_grads=True)
    loss = sum(x.sin().sum() for x in outputs)
    gradients = differentiate(loss, create_graph=derivative == "second")
    if derivative == "second":
        gradients += differentiate(sum(x.square().sum() for x in gradients))
    return [*outputs, *gradients], solution.stats


def run_online(kind: str) -> Result:
    """Advance an `OnlineSensitivity` twice."""
    f = VectorField()
    equation, y0, _ = make_equation(kind, f, torch.randn(3, 2))
    online = pnode.OnlineSensitivity(equation, y0, 0.0, [f.layers[-1].bias], rtol=1e-5)
    return tree_leaves([online.advance(0.4), online.advance(0.9)]), online.stats


def iter_cases() -> Iterator[tuple[str, Callable[[], Result]]]:
    """Yield the name and the function of each case."""
    fixed = {"method": "rk4", "step_size": 0.13}
    dropout = {"make_field": partial(VectorField, dropout=0.2), **fixed}
    bounded = {"checkpoints": pnode.Checkpoints(ram=2, disk=1)}
    cost = {"cost": lambda t, y: y.square().sum()}
    event = {"event": lambda t, y: y.square().sum() - 8 * t**2 + 0.1}
    cases: dict[str, dict[str, Any]] = {
        "default": {},
        "eager": {"compile": False, "method": "tsit5"},
        "traced float32": {"compile": True, "dtype": torch.float32, **fixed},
        "learned times": {"learns_times": True, "jumps": [0.5]},
        "reversed": {"times": [1.0, 0.4, 0.0], "learns_times": True, "method": "bosh3"},
        "dict": {"kind": "dict"},
        "dropout revolve": dropout | bounded,
        "adaptive online": bounded,
        "stages": {"checkpoints": pnode.Checkpoints(ram=3, stages=True), **fixed},
        "petsc trajectory": {"petsc_options": "-ts_trajectory_stride 3", **fixed},
        "callbacks": {"make_field": CallbackField} | bounded,
        "cost": cost | bounded | {"learns_times": True},
        "event": event,
        "fixed event": event | fixed | bounded,
        "unbounded event": event | {"times": [0.0, math.inf]},
        "signal": {"kind": "signal"},
        "equilibrium": {"kind": "equilibrium", "times": [0.0, 1.0]},
        "stiff": {"method": "stiff"},
        "gmres": {"method": "sdirk2", "step_size": 0.3, "linear_solver": "gmres"} | bounded,
        "imex": {"kind": "imex", "step_size": 0.25},
        "residual": {"kind": "residual", "step_size": 0.5},
        "dae": {"kind": "dae", "rtol": 1e-3},
        "dde": {"kind": "dde"} | cost,
        "dde revolve": {"kind": "dde", "learns_times": True} | fixed | bounded,
        "ddae": {"kind": "ddae"},
        "forward": {"derivative": "forward"},
        "forward imex": {"derivative": "forward", "kind": "imex", "step_size": 0.5},
        "second": {"derivative": "second"},
        "second revolve": {"derivative": "second"} | dropout | bounded,
        "second stiff": {"derivative": "second", "method": "sdirk2", "step_size": 0.5},
    }
    for name, settings in cases.items():
        yield name, partial(run_solve, **settings)
    for kind in ("ode", "dde"):
        yield f"online {kind}", partial(run_online, kind)


def summarize_case(run_case: Callable[[], Result]) -> dict[str, Any]:
    """Return the digest of a case's tensors, together with its `stats`."""
    torch.manual_seed(0)
    tensors, stats = run_case()
    content = b"".join(x.numpy(force=True).tobytes() for x in tensors)
    return {"digest": hashlib.sha256(content).hexdigest()[:16]} | dataclasses.asdict(stats)


def main() -> int:
    """Record or compare the baseline, and return the number of cases that differ."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)

    summaries = {name: summarize_case(run_case) for name, run_case in iter_cases()}
    if arguments.action == "record":
        arguments.file.write_text(json.dumps(summaries, indent=1))
        return 0
    expected = json.loads(arguments.file.read_text())
    # A field that `Stats` has gained since the recording is no difference.
    changed = [
        name
        for name, summary in summaries.items()
        if name not in expected or summary | expected[name] != summary
    ]
    for name in changed:
        print(f"{name}:\n  expected {expected.get(name)}\n  actual   {summaries[name]}")
    print(f"{len(summaries) - len(changed)} of {len(summaries)} cases are equal.")
    return len(changed)


if __name__ == "__main__":
    sys.exit(main())
