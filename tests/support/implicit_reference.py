"""One small test problem for each kind of equation, and a finite-difference gradient check.

The state has the shape (2, 3), and each equation depends on two 3 by 3 parameter matrices, `p` and
`m`. In the DAEs, the last of the three components is algebraic.
"""

import torch

import pnode

OUTPUT_TIMES = (0.1, 0.33, 0.5, 0.9)


def compute_slope(t, y, p):
    return (y @ p).tanh() * torch.cos(t) - (1 + t) * y + 0.3 * y.roll(1, -1) ** 2


def compute_constraint(t, q, r, p):
    return 2 * r + 0.3 * r**3 - (q * p[0, :2]).sin().sum(-1, keepdim=True) - t


def compute_dae_rhs(t, y, p):
    """Return two slopes and the constraint: the right-hand side for the mass diag(1, 1, 0)."""
    constraint = compute_constraint(t, y[..., :2], y[..., 2:], p)
    return torch.cat([compute_slope(t, y, p)[..., :2], constraint], -1)


def _make_coupled_dae(p, m):
    """Return the mass and the right-hand side of the DAE with mixed variables and equations."""
    left = torch.eye(3) + 0.3 * m
    right = torch.eye(3) + 0.2 * m.T
    mass = left @ torch.diag(torch.tensor([1.0, 1.0, 0.0])) @ right
    return mass, lambda t, y: compute_dae_rhs(t, y @ right.T, p) @ left.T


def _make_ode(p, m):
    return lambda t, y: compute_slope(t, y, p * m)


def _make_imex(p, m):
    return pnode.IMEX(lambda t, y: compute_slope(t, y, p), lambda t, y: (y @ m + t).sin())


def _make_diagonal_mass(p, m):
    return pnode.ODE(lambda t, y: compute_slope(t, y, p), 1 + m[0] ** 2)


def _make_dense_mass(p, m):
    return pnode.ODE(lambda t, y: compute_slope(t, y, p), torch.eye(3) + 0.3 * m)


def _make_singular_diagonal_mass(p, m):
    mass = (1 + m[0] ** 2) * torch.tensor([1, 1, 0])
    return pnode.ODE(lambda t, y: compute_dae_rhs(t, y, p), mass)


def _make_singular_mass(p, m):
    mass, f = _make_coupled_dae(p, m)
    return pnode.ODE(f, mass)


def _make_residual(p, m):
    def residual(t, y, k):
        mass = torch.eye(3) + 0.2 * m * torch.sin(t + y * p[1]).unsqueeze(-1)
        return (mass @ k.unsqueeze(-1)).squeeze(-1) + 0.1 * k**3 - compute_slope(t, y, p)

    return pnode.Implicit(residual)


def _make_singular_residual(p, m):
    mass, f = _make_coupled_dae(p, m)
    return pnode.Implicit(lambda t, y, k: k @ mass.T - f(t, y))


def _make_dae(p, m):
    return pnode.DAE(
        lambda t, q, r: compute_slope(t, torch.cat([q, r], -1), p * m)[..., :2],
        lambda t, q, r: compute_constraint(t, q, r, p),
    )


EQUATIONS = {
    "ode": _make_ode,
    "imex": _make_imex,
    "diagonal": _make_diagonal_mass,
    "mass": _make_dense_mass,
    "singular-diagonal": _make_singular_diagonal_mass,
    "singular": _make_singular_mass,
    "residual": _make_residual,
    "singular-residual": _make_singular_residual,
    "dae": _make_dae,
}


def make_inputs():
    """Return `[y0, t, p, m]`, which all require a gradient. `y0` violates the constraint."""
    generator = torch.Generator().manual_seed(3)
    y0 = 0.5 * torch.randn(2, 3, generator=generator)
    p = 0.5 * torch.randn(3, 3, generator=generator)
    m = 0.5 * torch.randn(3, 3, generator=generator)
    t = torch.tensor(OUTPUT_TIMES, dtype=torch.float64)
    return [tensor.requires_grad_() for tensor in (y0, t, p, m)]


def solve_equation(kind, y0, t, p, m, **options):
    """Solve `EQUATIONS[kind]`, and return the outputs as one tensor together with the stats."""
    equation = EQUATIONS[kind](p, m)
    if kind == "dae":
        solution = pnode.solve(equation, (y0[..., :2], y0[..., 2:]), t, **options)
        return torch.cat(solution.ys, -1), solution.stats
    solution = pnode.solve(equation, y0, t, **options)
    return solution.ys, solution.stats


def assert_matches_finite_differences(loss_fn, inputs, tolerance=1e-7, step=3e-5):
    """Check each input's gradient against a central difference along a random direction."""
    grads = torch.autograd.grad(loss_fn(*inputs), inputs)
    for index, (value, grad) in enumerate(zip(inputs, grads, strict=True)):
        direction = torch.randn_like(value)
        direction /= direction.norm()
        with torch.no_grad():
            upper = loss_fn(*inputs[:index], value + step * direction, *inputs[index + 1 :])
            lower = loss_fn(*inputs[:index], value - step * direction, *inputs[index + 1 :])
        expected = (upper - lower) / (2 * step)
        actual = (grad.conj() * direction).real.sum()
        assert grad.norm() > 0, f"The gradient of input {index} is zero."
        assert abs(actual - expected) < tolerance * grad.norm(), f"Mismatch for input {index}."
