"""Delay equations with closed-form solutions, and a finite-difference check of gradients."""

import math

import torch

import pnode


def leaves(*values):
    """Return each value as a float64 leaf tensor that requires a gradient."""
    return [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in values]


def compute_truncated_power(t, power):
    """Return t**power / power! for t >= 0, and zero elsewhere."""
    is_nonnegative = t >= 0
    return torch.where(is_nonnegative, t, 0) ** power * is_nonnegative / math.factorial(power)


def solve_decay(a, delay, history, y0, t, **options):
    """Solve the DDE u' = -a u(t - delay)."""
    equation = pnode.DDE(lambda t, u, z: -a * z[0], delay, history)
    return pnode.solve(equation, y0, t, **options).ys


def compute_exact_decay(a, delay, history, y0, t):
    """Return the solution that `solve_decay` approximates, for a constant history before t = 0."""
    powers = range(int(t.max() / delay) + 2)
    continuous = sum((-a) ** k * compute_truncated_power(t - (k - 1) * delay, k) for k in powers)
    jump_response = sum((-a) ** k * compute_truncated_power(t - k * delay, k) for k in powers)
    return history * continuous + (y0 - history) * jump_response


def solve_feedback_loop(a, b, delay, q0, t, **options):
    """Solve the DDAE q' = r(t - delay), r = a r(t - delay) + b q, with a history of zero.

    The variable r jumps at each multiple of the delay.
    """
    equation = pnode.DDAE(lambda t, q, z: z[0], lambda t, q, z: a * z[0] + b * q, delay, 0.0)
    return pnode.solve(equation, q0, t, **options).ys


def compute_exact_feedback_loop(a, b, delay, q0, t):
    """Return the solution that `solve_feedback_loop` approximates.

    It is the inverse of the Laplace transform, expanded in powers of exp(-s * delay).
    """
    powers = range(int(t.max() / delay) + 1)

    def sum_series(shift):
        return sum(
            math.comb(max(n + m - 1 + shift, 0), m)
            * a**m
            * b**n
            * compute_truncated_power(t - (n + m) * delay, n)
            for n in powers
            for m in powers
        )

    return q0 * sum_series(0), q0 * b * sum_series(1)


def assert_matches_finite_differences(evaluate_loss, inputs, tolerance=1e-7, step=1e-6):
    """Compare the gradient with a central difference along a random direction of each input."""
    grads = torch.autograd.grad(evaluate_loss(), inputs)
    scale = max(grad.abs().max().item() for grad in grads)
    for tensor, grad in zip(inputs, grads, strict=True):
        direction = torch.randn_like(tensor)
        original = tensor.detach().clone()
        losses = []
        with torch.no_grad():
            for sign in (1, -1):
                tensor.copy_(original + sign * step * direction)
                losses.append(evaluate_loss().item())
            tensor.copy_(original)
        actual = (grad.conj() * direction).real.sum().item()
        expected = (losses[0] - losses[1]) / (2 * step)
        assert actual != 0
        assert abs(actual - expected) <= tolerance * scale
