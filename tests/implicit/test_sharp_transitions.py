"""Step size and gradient control of implicit methods where the solution changes abruptly."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import pnode
from pnode._integrator.gradient_control.cancellation import estimate_despite_cancellation

MU = 40.0
Y0 = [1.2, 0.0]


def compute_reference_sensitivities():
    """Return dy(5)/dy0 of van der Pol's equation, from SciPy's solution of its tangents."""

    def compute_slope(t, state):
        x, v = state[:2]
        jacobian = np.array([[0, 1], [-2 * MU * x * v - 1, MU * (1 - x * x)]])
        return [v, MU * (1 - x * x) * v - x, *(jacobian @ state[2:].reshape(2, 2)).ravel()]

    solution = solve_ivp(compute_slope, [0, 5], [*Y0, 1, 0, 0, 1], "LSODA", rtol=1e-10, atol=1e-12)
    return torch.from_numpy(solution.y[2:, -1].reshape(2, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rtol", "first_step"),
    [
        (1e-4, 5),
        # The signed estimate of these steps is within the bound, and their error is 14 times it.
        (2e-4, 0.02),
    ],
)
def test_gradient_through_a_relaxation_jump_is_within_the_bound(rtol, first_step):
    def van_der_pol(t, y):
        return torch.stack([y[1], MU * (1 - y[0] ** 2) * y[1] - y[0]])

    y0 = torch.tensor(Y0, requires_grad=True)
    settings = {"method": "stiff", "rtol": rtol, "atol": 1e-6, "first_step": first_step}
    pnode.solve(van_der_pol, y0, [0, 5], **settings).ys[-1, 0].backward()
    expected = compute_reference_sensitivities()[0]
    assert (y0.grad - expected).norm() < 31 * rtol ** (2 / 3) * expected.norm()


def test_cancelling_terms_do_not_hide_the_error():
    terms = np.sin(np.linspace(0, 2 * np.pi, 40)) + 1e-3
    assert abs(terms.sum()) < 0.1
    assert estimate_despite_cancellation(lambda signs: abs(signs @ terms), 40, 0.1) > 0.1


def test_conclusive_estimate_takes_one_pass():
    for estimate in (1e-4, 1.0):
        estimates = [estimate]
        assert estimate_despite_cancellation(lambda _, x=estimates: x.pop(), 40, 0.1) == estimate


def test_blow_up_fails_after_few_rejected_steps():
    with pytest.raises(pnode.SolverError, match="blows up") as caught:
        pnode.solve(lambda t, y: y * y, torch.ones(1), [0, 2], method="stiff")
    assert caught.value.t == pytest.approx(1, abs=1e-4)
    assert caught.value.stats.steps < 260
    assert caught.value.stats.rejected_steps < 20
