"""Autograd calls, nested solves, activation checkpoints and in-place operations inside f."""

import pytest
import torch
from reference import VectorField, assert_like_backprop, rk4, with_gradients
from torch import nn
from torch.utils.checkpoint import checkpoint

import pnode

TIMES = torch.linspace(0, 1, 5, dtype=torch.float64)


@pytest.mark.parametrize("solver_config", ["graphs", "few-states", "traced-states"], indirect=True)
def test_normalizing_flow_can_call_autograd_in_f(solver_config):
    def run_scenario(solver):
        field = VectorField()
        noise = torch.randn(4, 3)

        def f(t, state):
            with torch.enable_grad():
                z = state[0].requires_grad_()
                dz = field(t.requires_grad_(), z)
                (vjp,) = torch.autograd.grad(dz, z, noise, create_graph=True)
            return dz, -(vjp * noise).sum(1)

        y0 = (torch.randn(4, 3), torch.zeros(4))
        with torch.no_grad():
            validation_ys = solver(f, y0, TIMES)
        return validation_ys, with_gradients(solver(f, y0, TIMES), field.parameters())

    assert_like_backprop(run_scenario, solver_config)


def test_f_can_differentiate_a_leaf_that_it_creates(eager):
    def run_scenario(solver):
        energy = VectorField()

        def f(t, y):
            x = y.detach().requires_grad_()
            f.latest_leaf = x
            return torch.autograd.grad(energy(t, x).sum(), x, create_graph=True)[0] - y

        return with_gradients(solver(f, torch.randn(3), TIMES), [energy.net[0].weight])

    assert_like_backprop(run_scenario, eager)


def test_nested_solve_gradients_match(eager):
    def run_scenario(solver):
        inner_field = VectorField()
        y0 = torch.randn(3, requires_grad=True)

        def f(t, y):
            return solver(lambda s, z: inner_field(s, z) * y, y.sin(), TIMES[:3])[-1]

        return with_gradients(solver(f, y0, TIMES[:3]), [y0, *inner_field.parameters()])

    assert_like_backprop(run_scenario, eager)


@pytest.mark.parametrize("solver_config", ["graphs", "stages", "traced-graphs"], indirect=True)
def test_argument_and_result_can_be_modified_in_place(solver_config):
    """The argument is modified by f, and the result by the caller."""
    field = VectorField()
    y0 = torch.randn(3, requires_grad=True)
    inputs = [y0, *field.parameters()]
    actual = rk4(**solver_config)(lambda t, y: field(t, y.relu_()), y0, TIMES).mul_(2)
    expected = 2 * rk4()(lambda t, y: field(t, y.relu()), y0, TIMES)
    torch.testing.assert_close(with_gradients(actual, inputs), with_gradients(expected, inputs))


@pytest.mark.parametrize(
    ("checkpointed", "eager"),
    [
        ("f", "graphs"),
        ("f", "states"),
        ("f", "petsc"),
        ("solve", "graphs"),
        ("solve", "few-states"),
        ("solve", "stages"),
    ],
    indirect=["eager"],
)
def test_activation_checkpointing_preserves_gradients(checkpointed, eager):
    def run_scenario(solver):
        field = VectorField()
        y0 = torch.randn(2, 3, requires_grad=True)
        if checkpointed == "f":
            ys = solver(lambda t, y: checkpoint(field, t, y, use_reentrant=False), y0, TIMES)
        else:
            ys = checkpoint(solver, field, y0, TIMES, use_reentrant=False)
        return with_gradients(ys, [y0, *field.parameters()])

    assert_like_backprop(run_scenario, eager)


def test_reentrant_checkpoint_in_f_raises_with_a_remedy(eager):
    layer = nn.Linear(3, 3)
    y0 = torch.ones(3, requires_grad=True)
    with pytest.raises(NotImplementedError, match="Pass use_reentrant=False"):
        rk4(**eager)(lambda t, y: checkpoint(layer, y, use_reentrant=True), y0, TIMES)


def test_f_can_use_numpy_if_no_gradient_is_required():
    solution = pnode.solve(lambda t, y: torch.from_numpy(-y.numpy()), torch.ones(2), [0, 1])
    assert not solution.ys.requires_grad
    assert solution.ys[-1, 0].item() == pytest.approx(0.36787944117, rel=1e-6)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("norm_class", "eager"),
    [
        (nn.LayerNorm, "graphs"),
        (nn.LayerNorm, "few-states"),
        (nn.BatchNorm1d, "states"),
        (nn.BatchNorm1d, "petsc"),
        (nn.InstanceNorm1d, "stages"),
    ],
    indirect=["eager"],
)
def test_jvp_through_a_normalization_layer_has_correct_gradients(norm_class, eager):
    """PyTorch's own gradient of this JVP is incorrect, so the reference is a finite difference."""
    if norm_class is nn.LayerNorm:
        layer = norm_class(4)
    else:
        layer = norm_class(4, affine=True, track_running_stats=False)
    direction = torch.randn(2, 4, 4)
    y0 = torch.randn(2, 4, 4, requires_grad=True)

    def f(t, y):
        return torch.func.jvp(layer, (y,), (direction,))[1]

    def solve(y0):
        return pnode.odeint(f, y0, [0, 0.1], method="heun2", step_size=0.05, **eager)

    assert torch.autograd.gradcheck(solve, y0, fast_mode=True)
