"""Implicit methods with checkpoints, tracing, a random f and each kind of state."""

import functools
import itertools

import checkpoint_schedules
import pytest
import torch
from implicit_reference import assert_matches_finite_differences, make_inputs, solve_equation
from reference import VectorField, assert_same, compute_loss, with_gradients
from torch import nn

import pnode
from pnode import Checkpoints

STORAGE_CONFIGS = {
    "graphs": {},
    "stages": {"checkpoints": Checkpoints(graphs=False)},
    "states": {"checkpoints": Checkpoints(graphs=False, stages=False)},
    "counts": {"checkpoints": Checkpoints(ram=1, disk=1)},
    "counts-with-stages": {"checkpoints": Checkpoints(ram=2, stages=True)},
    "bytes": {"checkpoints": Checkpoints(6000, stages=True)},
    "schedule": {
        "checkpoints": Checkpoints(schedule=lambda n: checkpoint_schedules.HRevolve(n, 1, 2))
    },
    "petsc-memory": {"petsc_options": "-ts_trajectory_type memory"},
    "petsc-stride": {"petsc_options": "-ts_trajectory_stride 3 -ts_trajectory_solution_only"},
    "traced": {"compile": True},
    "traced-stages": {"compile": True, "checkpoints": Checkpoints(graphs=False)},
}
STEP_CONFIGS = {
    "fixed": {"step_size": 0.11},
    "adaptive": {"rtol": 1e-4, "atol": 1e-4, "first_step": 1},
}


@functools.cache
def solve_with_storage(kind, stepping, storage):
    inputs = make_inputs()
    options = STEP_CONFIGS[stepping] | STORAGE_CONFIGS[storage]
    ys, _ = solve_equation(kind, *inputs, method="imex", **options)
    return with_gradients(ys, inputs)


@pytest.mark.parametrize(
    ("storage", "kind", "stepping"),
    [
        ("stages", "ode", "fixed"),
        pytest.param("stages", "imex", "adaptive", marks=pytest.mark.slow),
        pytest.param("stages", "singular", "fixed", marks=pytest.mark.slow),
        pytest.param("stages", "residual", "adaptive", marks=pytest.mark.slow),
        pytest.param("stages", "dae", "adaptive", marks=pytest.mark.slow),
        ("states", "imex", "fixed"),
        pytest.param("states", "mass", "adaptive", marks=pytest.mark.slow),
        pytest.param("states", "residual", "fixed", marks=pytest.mark.slow),
        pytest.param("states", "dae", "adaptive", marks=pytest.mark.slow),
        pytest.param("counts", "ode", "adaptive", marks=pytest.mark.slow),
        pytest.param("counts", "singular", "adaptive", marks=pytest.mark.slow),
        ("counts", "dae", "fixed"),
        pytest.param("counts-with-stages", "imex", "adaptive", marks=pytest.mark.slow),
        pytest.param("counts-with-stages", "residual", "fixed", marks=pytest.mark.slow),
        pytest.param("bytes", "mass", "fixed", marks=pytest.mark.slow),
        pytest.param("bytes", "dae", "adaptive", marks=pytest.mark.slow),
        pytest.param("schedule", "ode", "adaptive", marks=pytest.mark.slow),
        pytest.param("schedule", "singular", "fixed", marks=pytest.mark.slow),
        ("petsc-memory", "imex", "fixed"),
        pytest.param("petsc-memory", "residual", "adaptive", marks=pytest.mark.slow),
        pytest.param("petsc-memory", "dae", "fixed", marks=pytest.mark.slow),
        pytest.param("petsc-stride", "mass", "fixed", marks=pytest.mark.slow),
        pytest.param("petsc-stride", "singular", "adaptive", marks=pytest.mark.slow),
        ("traced", "ode", "fixed"),
        pytest.param("traced", "imex", "adaptive", marks=pytest.mark.slow),
        pytest.param("traced", "singular", "adaptive", marks=pytest.mark.slow),
        pytest.param("traced", "residual", "fixed", marks=pytest.mark.slow),
        pytest.param("traced-stages", "mass", "adaptive", marks=pytest.mark.slow),
        pytest.param("traced-stages", "dae", "fixed", marks=pytest.mark.slow),
    ],
)
def test_storage_does_not_change_gradients(storage, kind, stepping):
    tolerance = 1e-9 if "traced" in storage else 1e-12
    expected = solve_with_storage(kind, stepping, "graphs")
    assert_same(solve_with_storage(kind, stepping, storage), expected, tolerance)


@pytest.mark.parametrize("checkpoints", [Checkpoints(graphs=False), Checkpoints("1MB")])
def test_stored_stages_avoid_newton_iterations_in_backward(checkpoints):
    f = VectorField()
    solution = pnode.solve(
        f, torch.randn(20, 3), [0, 1], method="stiff", step_size=0.02, checkpoints=checkpoints
    )
    forward_iterations = solution.stats.newton_iterations
    solution.ys.sum().backward()
    assert solution.stats.newton_iterations == forward_iterations
    assert "stages" in solution.stats.checkpointing
    assert solution.stats.peak_bytes <= 10**6


@pytest.mark.parametrize("storage", ["stages", "counts"])
def test_recomputation_tolerates_jacobian_reuse_across_steps(storage):
    def compute_gradients(**options):
        torch.manual_seed(0)
        f = VectorField(width=50)
        ys = pnode.odeint(f, torch.randn(50), [0, 2], method="cn", step_size=0.2, **options)
        return with_gradients(ys, f.parameters())

    assert_same(compute_gradients(**STORAGE_CONFIGS[storage]), compute_gradients(), 1e-11)


@pytest.mark.parametrize("storage", STORAGE_CONFIGS)
def test_side_effects_occur_once_per_stage(storage):
    """Dropout and batch norm act once per stage, however many Newton iterations it takes."""

    def run_model(solver):
        torch.manual_seed(1)
        f = VectorField(nn.BatchNorm1d(8), nn.Dropout(0.3))
        f.net[0].bias = None
        results = with_gradients(solver(f, torch.randn(6, 3)), f.parameters())
        return results, [buffer.double() for buffer in f.buffers()], torch.rand(2)

    def solve_by_fixed_point_iteration(f, y):
        for t in torch.tensor([0.02, 0.04, 0.06]):
            y_start = y
            rng_state = torch.get_rng_state()
            saved_buffers = [buffer.clone() for buffer in f.buffers()]
            for _ in range(30):
                torch.set_rng_state(rng_state)
                for buffer, saved in zip(f.buffers(), saved_buffers, strict=True):
                    buffer.data.copy_(saved)
                y = y_start + 0.02 * f(t, y)
        return y

    def solve_with_pnode(f, y):
        options = STORAGE_CONFIGS[storage]
        return pnode.odeint(f, y, [0, 0.06], method="beuler", step_size=0.02, **options)[1]

    assert_same(run_model(solve_with_pnode), run_model(solve_by_fixed_point_iteration))


@pytest.mark.parametrize("method", ["sdirk2", "stiff"])
@pytest.mark.parametrize("storage", ["stages", "states"])
def test_change_of_f_before_backward_raises(method, storage):
    rates = [1.0] * 1000  # Too long for pnode to record and restore its items.
    y0 = torch.ones(2, requires_grad=True)
    options = {"method": method, "step_size": 0.5, **STORAGE_CONFIGS[storage]}
    ys = pnode.odeint(lambda t, y: -rates[0] * y, y0, [0, 1], **options)
    rates[0] = 1.001
    with pytest.raises(pnode.SolverError, match="gave a different result"):
        ys.sum().backward()


LEAF_FACTORIES = {
    "scalar": lambda: torch.tensor(0.3),
    "complex": lambda: torch.randn(3, 9, dtype=torch.complex128) / 3,
    "channels-last": lambda: torch.randn(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
}


@pytest.mark.parametrize(
    ("leaf_kind", "linear_solver", "form"),
    [
        ("scalar", "auto", "residual"),
        ("complex", "auto", "ode"),
        pytest.param("complex", "gmres", "residual", marks=pytest.mark.slow),
        pytest.param("channels-last", "auto", "residual", marks=pytest.mark.slow),
        pytest.param("channels-last", "gmres", "ode", marks=pytest.mark.slow),
    ],
)
def test_gradients_of_dict_state_match_finite_differences(leaf_kind, linear_solver, form):
    def f(t, y):
        a = y["a"]
        b = y["b"]
        return {
            "a": -a * a.abs() ** 2 - 3 * a.flatten().roll(1).view(a.shape).conj() * b[0],
            "b": -b * a.abs().mean(),
        }

    def residual(t, y, k):
        return {key: 2 * k[key] - slope for key, slope in f(t, y).items()}

    def loss_fn(a, b):
        equation = f if form == "ode" else pnode.Implicit(residual)
        options = {"method": "trbdf2", "step_size": 0.2, "linear_solver": linear_solver}
        return compute_loss(pnode.odeint(equation, {"a": a, "b": b}, [0, 0.3, 0.6], **options))

    inputs = [LEAF_FACTORIES[leaf_kind]().requires_grad_(), torch.rand(3, requires_grad=True)]
    assert_matches_finite_differences(loss_fn, inputs)


def test_gradient_of_batched_complex_singular_mass_matches_finite_differences():
    def loss_fn(y0, column):
        equation = pnode.ODE(lambda t, y: 0.1 * y * y - 1j * y, column * column.mH)
        return compute_loss(pnode.odeint(equation, y0, [0, 0.1, 0.4], step_size=0.2))

    y0 = torch.randn(2, 2, dtype=torch.complex128, requires_grad=True)
    column = torch.randn(2, 2, 1, dtype=torch.complex128, requires_grad=True)
    assert_matches_finite_differences(loss_fn, [y0, column])


@pytest.mark.parametrize(
    ("kind", "compile"),
    [
        ("ode", True),
        ("imex", False),
        pytest.param("diagonal", False, marks=pytest.mark.slow),
        pytest.param("mass", True, marks=pytest.mark.slow),
        pytest.param("singular-diagonal", False, marks=pytest.mark.slow),
        pytest.param("singular", False, marks=pytest.mark.slow),
        pytest.param("residual", True, marks=pytest.mark.slow),
        pytest.param("singular-residual", False, marks=pytest.mark.slow),
        pytest.param("dae", True, marks=pytest.mark.slow),
    ],
)
def test_solve_without_gradients_returns_detached_outputs(kind, compile):
    options = {"method": "imex", "step_size": 0.3, "compile": compile}
    expected, _ = solve_equation(kind, *make_inputs(), **options)
    with torch.inference_mode():
        inference_ys = pnode.solve(lambda t, y: -y, torch.ones(2), [0, 1], **options).ys
    ys, _ = solve_equation(kind, *(tensor.detach() for tensor in make_inputs()), **options)
    assert not ys.requires_grad
    assert not inference_ys.requires_grad
    assert_same(ys, expected.detach())
    assert_same(inference_ys[1], torch.full((2,), -1.0).exp(), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("solver_config", ["graphs", "petsc", "traced-states"], indirect=True)
def test_hook_on_tensor_captured_by_explicit_term_fires_once(solver_config):
    def compute_gradients(**options):
        torch.manual_seed(0)
        encoder = nn.Linear(3, 3)
        context = encoder(torch.ones(3))
        hook_calls = []
        context.register_hook(hook_calls.append)
        equation = pnode.IMEX(lambda t, y: -2 * y, lambda t, y: (y * context).sin())
        ys = pnode.odeint(equation, torch.ones(3), [0, 1], step_size=0.01, **options)
        results = with_gradients(ys, encoder.parameters())
        assert len(hook_calls) == 1
        return results

    assert_same(compute_gradients(**solver_config), compute_gradients(method="dopri8"), 1e-7)


def test_gradients_match_finite_differences_when_f_calls_autograd():
    def loss_fn(y0, scale):
        def f(t, y):
            with torch.enable_grad():
                y = y if y.requires_grad else y.requires_grad_()
                return -torch.autograd.grad((scale * y).cosh().sum(), y, create_graph=True)[0]

        return compute_loss(pnode.odeint(f, y0, [0, 0.5, 1], method="implicit_midpoint"))

    inputs = [torch.rand(3, requires_grad=True) for _ in range(2)]
    assert_matches_finite_differences(loss_fn, inputs)


@pytest.mark.parametrize(
    ("failing_call", "linear_solver"),
    [(1, "auto"), (2, "gmres"), (3, "auto"), (9, "gmres"), (30, "auto")],
)
def test_exception_from_f_propagates_through_snes(failing_call, linear_solver):
    call_counter = itertools.count()

    def f(t, y):
        if next(call_counter) == failing_call:
            raise ZeroDivisionError
        return -(y**3)

    with pytest.raises(ZeroDivisionError):
        pnode.solve(f, torch.ones(2), [0, 9], method="stiff", linear_solver=linear_solver)
