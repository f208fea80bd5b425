"""A part of the state with a small derivative is resolved next to a part with a large one."""

import pytest
import torch
from reference import assert_same
from torch import nn
from torch.autograd import forward_ad

import pnode

ROTATION = torch.tensor([[0.0, 1.0], [-1.0, 0.0]], dtype=torch.float64)
DECAY_RATE = 0.1


def compute_oscillator_gradient(frequency, weight, dtype=torch.float64, **settings):
    """Return d loss / d a0 for a stationary oscillator a, next to b with the cotangent `weight`."""
    matrix = (frequency * ROTATION).to(dtype)
    a0 = torch.zeros(2, dtype=dtype, requires_grad=True)
    b0 = torch.ones((), dtype=dtype, requires_grad=True)
    a, b = pnode.odeint(
        lambda t, y: (matrix @ y[0], -DECAY_RATE * y[1]), (a0, b0), [0, 2], **settings
    )
    return torch.autograd.grad(a[-1, 0] + weight * b[-1], a0)[0].double()


@pytest.mark.parametrize(
    ("frequency", "weight", "dtype", "settings", "tolerance"),
    [
        (3, 1e5, torch.float64, {}, 1e-4),
        (5, 1e5, torch.float64, {}, 1e-4),
        (5, 1e12, torch.float64, {"compile": False}, 1e-3),
        pytest.param(40, 1e9, torch.float64, {}, 1e-4, marks=pytest.mark.slow),
        (5, 1e5, torch.float32, {}, 1e-2),
        (3, 1e8, torch.float64, {"method": "bosh3", "rtol": 1e-5}, 2e-3),
        (3, 1e8, torch.float64, {"method": "stiff", "rtol": 1e-5}, 1e-2),
    ],
)
def test_small_tensor_matches_matrix_exponential(frequency, weight, dtype, settings, tolerance):
    gradient = compute_oscillator_gradient(frequency, weight, dtype, **settings)
    assert_same(gradient, torch.matrix_exp(2 * frequency * ROTATION)[0], tolerance)


@pytest.mark.parametrize("shape", [(3,), (50, 3)], ids=["entries", "columns"])
def test_small_components_of_one_tensor_match_matrix_exponential(shape):
    matrix = torch.block_diag(5 * ROTATION, torch.tensor([[-DECAY_RATE]]))
    y0 = torch.tensor([0.0, 0.0, 1.0]).expand(shape).clone().requires_grad_()
    cotangent = torch.randn(shape) * torch.tensor([1.0, 0.0, 1e7])
    y_end = pnode.odeint(lambda t, y: y @ matrix.T, y0, [0, 2])[-1]
    (gradient,) = torch.autograd.grad(y_end, y0, cotangent)
    expected = cotangent @ torch.matrix_exp(2 * matrix)
    assert_same(gradient[..., :2], expected[..., :2], 1e-4)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_sample_with_small_loss_weight_matches_matrix_exponential(dtype):
    frequencies = torch.tensor([[0.1], [5.0], [0.1]])
    rotation = ROTATION.to(dtype)
    y0 = torch.tensor([[1, 0], [0, 0], [0, 1]], dtype=dtype, requires_grad=True)
    y_end = pnode.odeint(lambda t, y: frequencies * y @ rotation.T, y0, [0, 2])[-1]
    loss = y_end[:, 0].real @ torch.tensor([1.0, 1e-7, 1.0])
    (gradient,) = torch.autograd.grad(loss, y0)
    assert_same(gradient[1], 1e-7 * torch.matrix_exp(10 * rotation)[0], 1e-4)


def test_tensor_reached_through_weak_coupling_matches_matrix_exponential():
    """The loss does not depend on the oscillator directly."""
    matrix = torch.block_diag(5 * ROTATION, torch.tensor([[-DECAY_RATE]]))
    matrix[2, 0] = 1e-7
    a0 = torch.zeros(2, requires_grad=True)

    def rhs(t, y):
        return (matrix @ torch.cat(y)).split(2)

    _, b = pnode.odeint(rhs, (a0, torch.ones(1)), [0, 2])
    assert_same(torch.autograd.grad(b[-1], a0)[0], torch.matrix_exp(2 * matrix)[2, :2], 1e-4)


def test_small_tangent_matches_matrix_exponential():
    with torch.no_grad(), forward_ad.dual_level():
        a0 = forward_ad.make_dual(torch.zeros(2), torch.tensor([1.0, 0.0]))
        b0 = forward_ad.make_dual(torch.ones(()), torch.tensor(1e8))
        a, _ = pnode.odeint(
            lambda t, y: (5 * ROTATION @ y[0], -DECAY_RATE * y[1]), (a0, b0), [0, 2]
        )
        tangent = forward_ad.unpack_dual(a).tangent[-1]
    assert_same(tangent, torch.matrix_exp(10 * ROTATION)[:, 0], 1e-4)


@pytest.mark.parametrize(
    ("dtype", "weight"), [(torch.float64, 0.0), (torch.float64, 1e-6), (torch.float32, 1e-3)]
)
def test_resolved_state_of_several_tensors_costs_no_extra_work(dtype, weight):
    """The adjoints start from zero, stay zero, stay constant or differ widely in size."""
    net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3)).to(dtype)
    y0 = [torch.randn(4, 3, dtype=dtype, requires_grad=True) for _ in range(5)]

    def rhs(t, y):
        position, velocity, context, _, unused = y
        acceleration = net(torch.cat([position, context], 1))
        return velocity, acceleration, 0 * context, velocity.square(), -unused

    all_stats = []
    for refine in (True, False):
        solution = pnode.solve(rhs, y0, [0, 1, 2], refine=refine, compile=False)
        position, _, _, energy, _ = solution.ys
        torch.autograd.grad(position[-1].square().sum() + weight * energy.sum(), y0)
        all_stats.append(solution.stats)
    assert all_stats[0] == all_stats[1]


@pytest.mark.parametrize(
    ("dtype", "method"),
    [(torch.float32, "dopri5"), (torch.float64, "dopri5"), (torch.float64, "stiff")],
)
def test_adjoint_made_of_rounding_errors_needs_no_subdivision(dtype, method):
    """The loss is conserved, so the terms of the rate's adjoint cancel."""
    rate = torch.tensor(0.7, dtype=dtype, requires_grad=True)

    def rhs(t, y):
        field, rate = y
        flux = rate * field.sin()
        return 0.3 * flux.roll(1) - flux + 0.7 * flux.roll(-1), 0 * rate

    solution = pnode.solve(rhs, (torch.randn(8, dtype=dtype), rate), [0, 1], method=method)
    (gradient,) = torch.autograd.grad(1.1 * solution.ys[0][-1].sum(), rate)
    assert abs(gradient) < 1e3 * torch.finfo(dtype).eps
    assert solution.stats.recomputed_steps == 0
