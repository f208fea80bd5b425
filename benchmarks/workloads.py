"""Training steps that call `odeint`, and the runs of each solver for them."""

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial

import torch
import torchdiffeq
from case import (
    BARE_RHS,
    DIFFRAX,
    PNODE_COMPILED,
    PNODE_DEFAULT,
    REFERENCE,
    TORCH_COMPILE,
    TORCHDIFFEQ,
    TORCHDIFFEQ_ADJOINT,
    TORCHODE,
    Case,
    is_installed,
    make_compiled_label,
)
from models import AutonomousSequential
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import pnode

# A peer with a different step size controller reaches a different accuracy at the same tolerance.
# So it is tried at these multiples of the tolerance, from the loosest to the tightest.
PEER_TOLERANCE_FACTORS = (3, 1, 0.3, 0.1)
REFERENCE_TOLERANCE_FACTOR = 0.01
REFERENCE_FIRST_STEP_FRACTION = 0.01  # Of the interval.


def odeint_with_solve(f, y0, t, options=None, **settings):
    """Call `pnode.solve` with the arguments of `odeint`."""
    return pnode.solve(f, y0, t, **settings, **(options or {})).ys


def odeint_with_layer(f, y0, t, options=None, **settings):
    """Construct and call a `pnode.NeuralODE` with the arguments of `odeint`."""
    return pnode.NeuralODE(f, **settings, **(options or {}))(y0, t)


def odeint_with_torchode(f, y0, t, *, rtol, atol, method="dopri5", is_batched, **settings):
    """Call torchode with the arguments of `odeint`, or torchdiffeq if `method` is not dopri5.

    torchode needs a state of shape (batch, features), so other states are flattened. With
    `is_batched`, the first dimension has independent samples and f receives a time for each.
    Otherwise the whole state is one sample.
    """
    import torchode

    if method != "dopri5":
        return torchdiffeq.odeint(f, y0, t, method=method, **settings)
    leaves = tree_leaves(y0)
    sample_count = len(leaves[0]) if is_batched else 1
    feature_counts = [leaf.numel() // sample_count for leaf in leaves]

    def unflatten_state(flat_state):
        pieces = flat_state.split(feature_counts, -1) if len(leaves) > 1 else [flat_state]
        pieces = [
            piece.reshape(*piece.shape[:-2], *leaf.shape)
            for piece, leaf in zip(pieces, leaves, strict=True)
        ]
        return tuple(pieces) if isinstance(y0, tuple) else pieces[0]

    def flatten_state(state):
        columns = [leaf.reshape(sample_count, -1) for leaf in tree_leaves(state)]
        return torch.cat(columns, 1) if len(columns) > 1 else columns[0]

    def compute_flat_rhs(t, flat_state):
        return flatten_state(f(t if is_batched else t[0], unflatten_state(flat_state)))

    term = torchode.ODETerm(compute_flat_rhs)
    controller = torchode.IntegralController(atol, rtol, term=term)
    solver = torchode.AutoDiffAdjoint(
        torchode.Dopri5(term), controller, backprop_through_step_size_control=False
    )
    problem = torchode.InitialValueProblem(flatten_state(y0), t_eval=t.expand(sample_count, -1))
    return unflatten_state(solver.solve(problem).ys.transpose(0, 1))


def scale_tolerances(odeint, factor):
    """Return an `odeint` whose tolerances, which default to torchdiffeq's, are `factor` times."""

    def call_odeint(f, y0, t, *, rtol=1e-7, atol=1e-9, **settings):
        return odeint(f, y0, t, rtol=factor * rtol, atol=factor * atol, **settings)

    return call_odeint


def odeint_with_constant_first_step(f, y0, t, *, method="dopri5", **settings):
    """Call torchdiffeq with a constant first step, because it differentiates its own estimate."""
    if method == "dopri5":
        first_step = REFERENCE_FIRST_STEP_FRACTION * abs(t[-1] - t[0]).item()
        settings["options"] = {"first_step": first_step, **settings.get("options", {})}
    return torchdiffeq.odeint(f, y0, t, method=method, **settings)


def compile_rhs(odeint):
    """Return an `odeint` that applies `torch.compile` to f."""
    get_compiled_rhs = functools.cache(torch.compile)

    def call_odeint(f, y0, t, **settings):
        return odeint(get_compiled_rhs(f), y0, t, **settings)

    return call_odeint


def run_training_step(model, odeint):
    """Return the outputs of `model` and, unless its loss is None, its parameters' gradients."""
    loss, outputs = model(odeint)
    if loss is None:
        return [tree_leaves(outputs)]
    return tree_leaves(outputs), torch.autograd.grad(loss, list(model.parameters()))


@dataclass(frozen=True)
class ModelWorkload:
    """A training step of a model that calls `odeint`. It is the `make_solvers` of a `Case`.

    Attributes:
        make_model: Returns a module that holds its data in buffers. Its `forward` takes the
            `odeint` function to use, and returns the loss and the outputs.
        is_adaptive: Whether the model solves with dopri5.
        requires_grad: If false, the workload is inference, and the model's loss is None.
        is_batched: The argument of `odeint_with_torchode`.
        pnode_odeint: The pnode entry point to time, with the signature of `odeint`.
        memory_budget: pnode's checkpoint budget. If set, the continuous adjoint is the only peer,
            because backpropagation cannot limit its memory.
    """

    make_model: Callable[[], nn.Module]
    _: KW_ONLY
    is_adaptive: bool
    requires_grad: bool = True
    is_batched: bool = False
    pnode_odeint: Callable = pnode.odeint
    memory_budget: str | None = None

    def __call__(self, dtype):
        return self.make_solvers(self.make_seeded_model(dtype))

    def make_seeded_model(self, dtype):
        torch.manual_seed(0)
        return self.make_model().to(dtype)

    def make_solvers(self, model):
        """Return the runs of every solver by label, in the order in which they are evaluated."""
        pnode_odeint = self.pnode_odeint
        if self.memory_budget:
            pnode_odeint = partial(pnode_odeint, checkpoints=pnode.Checkpoints(self.memory_budget))
        odeints = {PNODE_DEFAULT: pnode_odeint, PNODE_COMPILED: partial(pnode_odeint, compile=True)}
        if not self.memory_budget:
            odeints[TORCHDIFFEQ] = torchdiffeq.odeint
        if self.requires_grad:
            odeints[TORCHDIFFEQ_ADJOINT] = torchdiffeq.odeint_adjoint
        main_peer = TORCHDIFFEQ_ADJOINT if self.memory_budget else TORCHDIFFEQ
        odeints[make_compiled_label(main_peer)] = compile_rhs(odeints[main_peer])

        make_run = partial(partial, run_training_step, model)
        solvers = {label: [make_run(odeint)] for label, odeint in odeints.items()}
        if not self.is_adaptive:
            return solvers | {REFERENCE: solvers.get(TORCHDIFFEQ, [make_run(torchdiffeq.odeint)])}
        if is_installed("torchode"):
            odeint = partial(odeint_with_torchode, is_batched=self.is_batched)
            solvers[TORCHODE] = [
                make_run(scale_tolerances(odeint, factor)) for factor in PEER_TOLERANCE_FACTORS
            ]
        reference_model = self.make_seeded_model(torch.float64)
        reference_odeint = scale_tolerances(
            odeint_with_constant_first_step, REFERENCE_TOLERANCE_FACTOR
        )
        solvers[REFERENCE] = [partial(run_training_step, reference_model, reference_odeint)]
        return solvers


def make_application_case(name, model_class):
    """Return a case whose `name` ends with its method, and in which a peer may compile f."""
    workload = ModelWorkload(model_class, is_adaptive=name.endswith("dopri5"))
    return Case(name, workload, extra_solvers=(TORCH_COMPILE,))


class SingleSolveModel(nn.Module):
    """The model of an `OdeWorkload`: one solve, whose loss is the mean square of its outputs."""

    def __init__(self, workload):
        super().__init__()
        self.f = workload.make_rhs()
        self.settings = workload.make_settings()
        self.is_trained = workload.requires_grad
        self.has_tuple_state = isinstance(workload.state_shape, list)
        shapes = workload.state_shape if self.has_tuple_state else [workload.state_shape]
        self.leaf_names = [f"leaf_{index}" for index in range(len(shapes))]
        for name, shape in zip(self.leaf_names, shapes, strict=True):
            self.register_buffer(name, 2 * torch.rand(shape) - 0.5)
        self.register_buffer("t", torch.linspace(0, workload.end_time, workload.output_count))

    def get_initial_state(self):
        leaves = tuple(getattr(self, name) for name in self.leaf_names)
        return leaves if self.has_tuple_state else leaves[0]

    def forward(self, odeint):
        with torch.set_grad_enabled(self.is_trained):
            ys = odeint(self.f, self.get_initial_state(), self.t, **self.settings)
        if not self.is_trained:
            return None, ys
        return sum(output[1:].square().mean() for output in tree_leaves(ys)), ys


@dataclass(frozen=True)
class OdeWorkload:
    """A training step of one solve over [0, `end_time`]. It is the `make_solvers` of a `Case`.

    Attributes:
        make_rhs: Returns the right-hand side.
        state_shape: The shape of the state, or a list of shapes for a tuple state.
        step_count: The number of fixed steps of `method`. Set either this or `tolerance`.
        method: The fixed-step method.
        tolerance: Both `rtol` and `atol` of an adaptive dopri5 solve.
        end_time: The last output time.
        output_count: The number of evenly spaced output times, including t = 0.
        pnode_odeint: As in `ModelWorkload`.
        requires_grad: As in `ModelWorkload`.
        memory_budget: As in `ModelWorkload`.
    """

    make_rhs: Callable[[], nn.Module]
    state_shape: tuple | list
    _: KW_ONLY
    step_count: int | None = None
    method: str = "rk4"
    tolerance: float | None = None
    end_time: float = 1.0
    output_count: int = 2
    pnode_odeint: Callable = pnode.odeint
    requires_grad: bool = True
    memory_budget: str | None = None

    def __call__(self, dtype):
        workload = ModelWorkload(
            partial(SingleSolveModel, self),
            is_adaptive=self.tolerance is not None,
            requires_grad=self.requires_grad,
            is_batched=True,
            pnode_odeint=self.pnode_odeint,
            memory_budget=self.memory_budget,
        )
        model = workload.make_seeded_model(dtype)
        solvers = workload.make_solvers(model)
        if self.memory_budget:
            return solvers
        solvers[BARE_RHS] = self.generate_bare_runs(model)
        # diffrax_peer can translate only a sequence of standard layers to JAX.
        is_translatable = type(model.f) is AutonomousSequential
        if is_translatable and self.requires_grad and model.t.is_cpu and is_installed("diffrax"):
            solvers[DIFFRAX] = self.generate_diffrax_runs(model)
        return solvers

    def make_settings(self, tolerance_factor=1):
        """Return the keyword arguments of `odeint`."""
        if self.tolerance:
            tolerance = tolerance_factor * self.tolerance
            return {"method": "dopri5", "rtol": tolerance, "atol": tolerance}
        return {"method": self.method, "options": {"step_size": self.end_time / self.step_count}}

    def generate_diffrax_runs(self, model):
        from diffrax_peer import make_explicit_runs

        tolerance_factors = PEER_TOLERANCE_FACTORS if self.tolerance else [1]
        candidate_settings = [self.make_settings(factor) for factor in tolerance_factors]
        y0 = model.get_initial_state()
        yield from make_explicit_runs(model.f.net, y0, model.t, candidate_settings)

    def generate_bare_runs(self, model):
        """Yield a run that evaluates f as often as pnode's forward pass does."""
        y0 = model.get_initial_state()
        settings = self.make_settings()
        options = settings.pop("options", {})
        with torch.no_grad():
            stats = pnode.solve(model.f, y0, model.t, **options, **settings).stats
        yield partial(self.run_bare_evaluations, model.f, y0, model.t[0], stats.f_evals)

    def run_bare_evaluations(self, f, y0, t, evaluation_count):
        """Evaluate f and its VJP `evaluation_count` times, without a solver."""
        y0 = tree_map(lambda leaf: leaf.detach().requires_grad_(), y0)
        if not self.requires_grad:
            with torch.no_grad():
                for _ in range(evaluation_count):
                    f(t, y0)
            return
        slopes = tree_leaves([f(t, y0) for _ in range(evaluation_count)])
        cotangents = [slope.detach() for slope in slopes]
        torch.autograd.grad(slopes, [tree_leaves(y0)[0], *f.parameters()], cotangents)
