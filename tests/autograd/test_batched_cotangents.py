"""`is_grads_batched`, `vectorize=True`, and `vmap` around `torch.autograd.grad`."""

import pytest
import torch
from reference import integrate
from torch.autograd import functional
from torch.testing import assert_close

import pnode

TIMES = [0.0, 0.25, 0.5]


def make_function(solver):
    return lambda w, y0: solver(lambda t, y: (w * y.flip(0)).sin(), y0, TIMES)


def make_solver(**settings):
    return lambda *args: pnode.odeint(*args, method="rk4", **settings)


@pytest.mark.parametrize("solver_config", ["graphs", "few-states", "traced-states"], indirect=True)
def test_vectorized_jacobian_and_hessian_match_backpropagation(solver_config):
    inputs = torch.randn(2), torch.randn(2)

    def compute_derivatives(solve):
        return (
            functional.jacobian(solve, inputs, vectorize=True),
            functional.hessian(lambda *args: solve(*args).cos().sum(), inputs, vectorize=True),
        )

    actual = compute_derivatives(make_function(make_solver(**solver_config)))
    assert_close(actual, compute_derivatives(make_function(integrate)))


def test_vectorized_jacobian_is_differentiable():
    def compute_gradient(solve):
        w = torch.tensor([0.5, -1.0], requires_grad=True)
        jacobian = functional.jacobian(
            lambda y0: solve(w, y0), torch.ones(2), vectorize=True, create_graph=True
        )
        return torch.autograd.grad(jacobian.square().sum(), w)

    actual = compute_gradient(make_function(make_solver(compile=False)))
    assert_close(actual, compute_gradient(make_function(integrate)))


def test_vectorized_jacobian_of_a_vmap():
    inputs = torch.randn(3, 2), torch.randn(3, 2)
    actual = functional.jacobian(torch.vmap(make_function(make_solver())), inputs, vectorize=True)
    assert_close(actual, functional.jacobian(torch.vmap(make_function(integrate)), inputs))


def test_vmap_around_autograd_grad():
    w = torch.randn(2, requires_grad=True)
    cotangents = torch.randn(3, 4, 2, 2)

    def compute_gradients(solver):
        ys = make_function(solver)(w, torch.ones(2))
        return torch.vmap(torch.vmap(lambda u: torch.autograd.grad(ys, w, u), 1), 3)(cotangents)

    assert_close(compute_gradients(make_solver(compile=False)), compute_gradients(integrate))


@pytest.mark.parametrize("batch_size", [1, 3])
def test_batched_gradients_recompute_random_numbers_and_free_the_solve(batch_size):
    y0 = torch.ones(3, requires_grad=True)
    solver = make_solver(checkpoints=pnode.Checkpoints(ram=1))
    y = solver(lambda t, y: torch.rand(3) * y, y0, TIMES)[-1]
    (actual,) = torch.autograd.grad(y, y0, torch.eye(3)[:batch_size], is_grads_batched=True)
    assert_close(actual, y.diag()[:batch_size])
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()


def test_transform_of_only_the_backward_pass_raises():
    w = torch.randn(2, requires_grad=True)
    ys = make_function(make_solver(compile=False))(w, torch.ones(2))
    with pytest.raises(NotImplementedError, match="inside the transformed function"):
        torch.func.grad(lambda u: torch.autograd.grad(ys, w, u)[0].sum())(torch.ones(3, 2))
