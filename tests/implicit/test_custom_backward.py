"""Krylov solves for an f whose custom backward cannot be differentiated."""

import pytest
import torch
from reference import assert_same, with_gradients
from torch.autograd.function import once_differentiable

import pnode

SIZE = 12
MATRIX = 40 * (torch.eye(SIZE, dtype=torch.float64).roll(1, 0) - torch.eye(SIZE))


def compute_term(y):
    return y @ MATRIX.to(y).T - 5 * y**3


def compute_vjp(ctx, cotangent):
    (y,) = ctx.saved_tensors
    return cotangent @ MATRIX.to(y) - 15 * y**2 * cotangent


BACKWARD_FUNCTIONS = {
    "once_differentiable": once_differentiable(compute_vjp),
    "detach": lambda ctx, cotangent: compute_vjp(ctx, cotangent.detach()),
    "numpy": lambda ctx, cotangent: compute_vjp(ctx, torch.from_numpy(cotangent.numpy())),
}


def make_custom_term(kind):
    class CustomTerm(torch.autograd.Function):
        backward = staticmethod(BACKWARD_FUNCTIONS[kind])

        @staticmethod
        def forward(ctx, y):
            ctx.save_for_backward(y)
            return compute_term(y)

    return CustomTerm.apply


def make_ode(term, weight):
    return lambda t, y: term(y) + weight * (t + y).cos()


def make_dae(term, weight):
    return pnode.ODE(make_ode(term, weight), mass=torch.arange(SIZE).clamp(max=1))


def make_late_ode(term, weight):
    """The custom term is zero in the first step, so that the first check of a product passes."""
    return lambda t, y: (t > 0.15) * term(y) + weight * (t + y).cos()


def make_noisy_ode(term, weight):
    return lambda t, y: term(y) * (1 + torch.rand_like(y)) + weight


def solve_and_differentiate(make_equation, term, dtype=torch.float64, **settings):
    torch.manual_seed(0)
    y0 = torch.randn(SIZE, dtype=dtype, requires_grad=True)
    weight = torch.ones((), dtype=dtype, requires_grad=True)
    settings = {"method": "sdirk2", "linear_solver": "gmres"} | settings
    solution = pnode.solve(make_equation(term, weight), y0, [0, 0.1, 0.2], **settings)
    return with_gradients(solution.ys, [y0, weight]), torch.rand(())


@pytest.mark.parametrize(
    ("kind", "make_equation", "settings", "tolerance"),
    [
        ("once_differentiable", make_ode, {}, 1e-10),
        ("detach", make_ode, {"checkpoints": pnode.Checkpoints(ram=1)}, 1e-10),
        ("numpy", make_dae, {}, 1e-10),
        ("once_differentiable", make_late_ode, {}, 1e-10),
        ("detach", make_noisy_ode, {}, 1e-10),
        ("once_differentiable", make_ode, {"dtype": torch.float32}, 1e-4),
    ],
)
def test_solution_and_gradient_match_differentiable_f(kind, make_equation, settings, tolerance):
    actual = solve_and_differentiate(make_equation, make_custom_term(kind), **settings)
    expected = solve_and_differentiate(make_equation, compute_term, **settings)
    assert_same(actual, expected, tolerance)


def test_failure_names_backward_pass():
    term = make_custom_term("once_differentiable")
    with pytest.raises(pnode.SolverError, match="backward pass of f is not differentiable"):
        solve_and_differentiate(make_ode, term, petsc_options="-snes_max_it 1")


def test_lower_precision_inside_f_keeps_exact_products():
    def f(t, y):
        return 1e-6 * compute_term(y.float()).double() - y

    y0 = torch.linspace(1, 2, SIZE)
    stats = pnode.solve(f, y0, [0, 1], method="beuler", linear_solver="gmres").stats
    # Each check may try one difference. Using them would add two evaluations to each product.
    assert stats.f_evals <= 3 * (stats.newton_iterations + 1)
