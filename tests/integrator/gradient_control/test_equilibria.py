"""Adaptive steps resolve the derivatives of a solution that is wholly or partly stationary."""

import math

import pytest
import torch
from reference import assert_same
from torch import nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

import pnode

# The Jacobian of `pendulum_rhs` at its equilibrium.
JACOBIAN = torch.tensor([[0.0, 1.0], [-9.0, -0.2]], dtype=torch.float64)


def pendulum_rhs(t, y):
    return torch.stack([y[1], -9 * y[0].sin() - 0.2 * y[1]])


EQUATIONS = {
    "dopri5": (pendulum_rhs, {}),
    "bosh3": (pendulum_rhs, {"method": "bosh3"}),
    "stiff": (pendulum_rhs, {"method": "stiff"}),
    "imex": (pnode.IMEX(lambda t, y: -y, lambda t, y: pendulum_rhs(t, y) + y), {}),
    "implicit": (pnode.Implicit(lambda t, y, dy: 2 * (dy - pendulum_rhs(t, y))), {}),
    "delay": (pnode.DDE(lambda t, y, z: pendulum_rhs(t, y) + z[0] ** 2, [3.0], 0.0), {}),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "offset", "solver_config"),
    [
        ("dopri5", 0, "graphs"),
        ("dopri5", 0, "petsc"),
        ("dopri5", 1e-13, "traced-few-states"),
        ("dopri5", 0, "stages"),
        ("bosh3", 0, "traced-graphs"),
        ("bosh3", 1e-13, "states"),
        ("stiff", 0, "graphs"),
        ("stiff", 1e-13, "few-states"),
        ("stiff", 0, "traced-states"),
        ("imex", 0, "stages"),
        ("imex", 1e-13, "traced-graphs"),
        ("implicit", 0, "petsc"),
        ("implicit", 1e-13, "traced-graphs"),
        ("delay", 0, "graphs"),
        ("delay", 1e-13, "few-states"),
        ("delay", 0, "traced-states"),
        ("delay", 0, "petsc"),
    ],
    indirect=["solver_config"],
)
def test_pendulum_at_equilibrium_has_linearized_gradient(name, offset, solver_config):
    equation, settings = EQUATIONS[name]
    y0 = torch.full((2,), float(offset), requires_grad=True)
    y = pnode.odeint(equation, y0, [0, 4], rtol=1e-5, **settings, **solver_config)[-1]
    assert_same(torch.autograd.grad(y[0], y0)[0], torch.matrix_exp(4 * JACOBIAN)[0], 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("end", [-2, 10])
def test_stationary_dae_is_as_accurate_as_moving_dae(end):
    equation = pnode.DAE(lambda t, q, r: r, lambda t, q, r: r - JACOBIAN @ q)
    errors = []
    for start in (0.0, 0.01):
        q0 = torch.tensor([start, 0], requires_grad=True)
        qs, _ = pnode.odeint(equation, (q0, torch.zeros(2)), [0, end])
        (gradient,) = torch.autograd.grad(qs[-1, 0], q0)
        errors.append((gradient - torch.matrix_exp(end * JACOBIAN)[0]).norm())
    assert errors[0] < 2 * errors[1] < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "solver_config"),
    [
        ("dopri5", "graphs"),
        ("dopri5", "few-states"),
        ("dopri5", "stages"),
        ("dopri5", "petsc"),
        ("dopri5", "traced-states"),
        ("dopri5", "traced-few-states"),
        ("stiff", "states"),
        ("stiff", "traced-graphs"),
    ],
    indirect=["solver_config"],
)
def test_zero_initialized_control_has_exact_gradient(method, solver_config):
    layer = nn.Linear(1, 1)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)

    def f(t, y):
        return layer((10 * t).cos().view(1, 1))[0]

    y = pnode.odeint(f, torch.zeros(1), [0, 5], method=method, **solver_config)[-1]
    assert torch.autograd.grad(y, layer.weight)[0].item() == pytest.approx(math.sin(50) / 10, 0.02)


def test_equilibrium_ended_by_forcing_has_exact_gradient():
    y0 = torch.zeros(2, requires_grad=True)
    y = pnode.odeint(lambda t, y: JACOBIAN @ y + (t > 6), y0, [0, 7], jumps=[6])[-1]
    assert_same(torch.autograd.grad(y[0], y0)[0], torch.matrix_exp(7 * JACOBIAN)[0], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dopri5", "stiff"])
def test_tangents_at_equilibrium_match_matrix_exponential(method):
    with torch.no_grad(), forward_ad.dual_level():
        y0 = forward_ad.make_dual(torch.zeros(2), torch.tensor([1.0, 0]))
        tangent = forward_ad.unpack_dual(
            pnode.odeint(pendulum_rhs, y0, [0, 10], method=method)
        ).tangent
    assert_same(tangent[-1], torch.matrix_exp(10 * JACOBIAN)[:, 0], 1e-4)


@pytest.mark.slow
def test_unstable_equilibrium_has_exact_gradient():
    y0 = torch.zeros(1, requires_grad=True)
    y = pnode.odeint(lambda t, y: y + y**2, y0, [0, 40])[-1]
    assert torch.autograd.grad(y, y0)[0].item() == pytest.approx(math.exp(40), 1e-4)


@pytest.mark.parametrize("f", [lambda t, y: -y.sign(), lambda t, y: y.sqrt()], ids=["sign", "sqrt"])
def test_nondifferentiable_equilibrium_takes_few_steps(f):
    solution = pnode.solve(f, torch.zeros(1, requires_grad=True), [0, 1])
    assert solution.stats.steps < 10
    assert not solution.ys.any()


def test_stationary_forward_pass_has_no_extra_side_effects():
    net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    nn.init.zeros_(net[3].weight)
    nn.init.zeros_(net[3].bias)
    hook_calls = []
    net[1].weight.register_hook(hook_calls.append)
    solution = pnode.solve(lambda t, y: net(y), torch.randn(5, 3), [0, 1], rtol=1e-3)
    attempt_count = solution.stats.steps + solution.stats.rejected_steps
    assert not hook_calls
    assert attempt_count < 200
    assert net[1].num_batches_tracked == 6 * attempt_count + 1
    solution.ys.sum().backward()
    assert len(hook_calls) == 1


def test_forward_pass_has_no_extra_evaluations():
    for y0 in (torch.ones(2, requires_grad=True), torch.zeros(2)):
        stats = pnode.solve(pendulum_rhs, y0, [0, 1]).stats
        assert stats.f_evals == 6 * (stats.steps + stats.rejected_steps) + 2


def test_equilibrium_with_large_values_and_atol_is_resolved():
    y0 = torch.tensor([1e6, 0], requires_grad=True)
    y = pnode.odeint(lambda t, y: JACOBIAN @ (y - y0.detach()), y0, [0, 4], atol=1.0)[-1]
    assert_same(torch.autograd.grad(y[0], y0)[0], torch.matrix_exp(4 * JACOBIAN)[0], 2e-2)


def compute_derivative(case, start, *, compile):
    """Return a derivative of a linear problem, which is therefore the same for any `start`."""
    y0 = torch.tensor([start, 0.0], requires_grad=True)
    settings = {"compile": compile}

    def f(t, y):
        return JACOBIAN @ y

    if case == "online":
        return pnode.OnlineSensitivity(f, y0, 0, [y0], **settings).advance(3)[1][0][0]
    equation = f
    end = torch.tensor(3.0, requires_grad=case == "learned end")
    if case == "mass":
        equation = pnode.ODE(f, mass=torch.tensor([[2.0, 1.0], [0.0, 1.0]]))
    elif case == "singular mass":
        equation = pnode.ODE(
            lambda t, y: JACOBIAN @ y - y, mass=torch.tensor([[1.0, 1.0], [0.0, 0.0]])
        )
    elif case == "DDAE":
        equation = pnode.DDAE(
            lambda t, q, z: JACOBIAN @ q + z[0], lambda t, q, z: q / 2, [1.0], 0.0
        )
    settings |= {
        "cost": {"cost": lambda t, y: y[0]},
        "event": {"event": lambda t, y: 2.5 - t},
        "gmres": {"method": "stiff", "linear_solver": "gmres"},
        "preconditioner": {
            "method": "stiff",
            "linear_solver": lambda t, y, a: torch.eye(2) - a * JACOBIAN,
        },
    }.get(case, {})
    solution = pnode.solve(equation, y0, [0.0, end], **settings)
    ys = solution.ys[0] if case == "DDAE" else solution.ys
    result = solution.cost if case == "cost" else ys[-1, 0]
    if case == "second":
        result = torch.autograd.grad(result**2, y0, create_graph=True)[0][0]
    return torch.autograd.grad(result, y0)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "compile"),
    [
        ("mass", True),
        ("singular mass", False),
        ("DDAE", False),
        ("cost", True),
        ("event", False),
        ("gmres", True),
        ("preconditioner", False),
        ("learned end", True),
        ("second", False),
        ("second", True),
        ("online", False),
    ],
)
def test_derivative_at_equilibrium_matches_moving_solution(case, compile):
    stationary = compute_derivative(case, 0.0, compile=compile)
    assert_same(stationary, compute_derivative(case, 1.0, compile=False), 1e-4)


def compute_delayed_decay(a, t):
    """Return y(t) / y(0) for y' = -a y(t - 1) with a history of zero, by the method of steps."""
    return sum((-a * (t - k)) ** k / math.factorial(k) for k in range(math.floor(t) + 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("a", "kind", "compile"),
    [
        (1, "DDE", False),
        (5, "DDE", True),
        (5, "DDAE", False),
        (1, "stiff", True),
        (5, "partly-stationary", False),
    ],
)
def test_delayed_feedback_at_equilibrium_matches_method_of_steps(a, kind, compile):
    drift = torch.tensor([0.0, 1.0 if kind == "partly-stationary" else 0.0])
    y0 = torch.zeros(2, requires_grad=True)
    equation = pnode.DDE(lambda t, y, z: drift - a * z[0] * (1 - drift), [1.0], 0.0)
    if kind == "DDAE":
        equation = pnode.DDAE(lambda t, q, z: -1e3 * a * z[0], lambda t, q, z: q / 1e3, [1.0], 0.0)
    settings = {"method": "stiff", "rtol": 1e-6} if kind == "stiff" else {}
    y = tree_leaves(pnode.odeint(equation, y0, [0, 9.5], compile=compile, **settings))[0][-1, 0]
    assert torch.autograd.grad(y, y0)[0][0].item() == pytest.approx(
        compute_delayed_decay(a, 9.5), 1e-5
    )


@pytest.mark.slow
def test_delayed_feedback_of_decayed_mode_is_resolved():
    damped_rotation = torch.tensor([[-6.0, 30.0], [-30.0, -6.0]])
    equation = pnode.DDE(lambda t, y, z: damped_rotation @ y + 6 * z[0], [4.0], 0.0)
    grads = []
    for start in (0.0, 1.0):
        y0 = torch.tensor([start, 0], requires_grad=True)
        grads += torch.autograd.grad(pnode.odeint(equation, y0, [0, 8.4], rtol=1e-6)[-1, 0], y0)
    assert_same(*grads, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "solver_config"),
    [
        ("dopri5", "states"),
        ("dopri5", "few-states"),
        ("dopri5", "stages"),
        ("dopri5", "petsc"),
        ("dopri5", "traced-graphs"),
        ("dopri5", "traced-few-states"),
        ("stiff", "graphs"),
        ("stiff", "traced-states"),
    ],
    indirect=["solver_config"],
)
def test_stationary_tensor_of_moving_state_has_exact_gradient(method, solver_config):
    y0 = torch.zeros(2, requires_grad=True)

    def f(t, y):
        return (pendulum_rhs(t, y[0]), 1 + 0 * y[1])

    ys, _ = pnode.odeint(f, (y0, torch.zeros(3)), [0, 4], method=method, rtol=1e-6, **solver_config)
    assert_same(torch.autograd.grad(ys[-1, 0], y0)[0], torch.matrix_exp(4 * JACOBIAN)[0], 2e-4)


def test_stationary_sample_in_batch_has_exact_tangent():
    rates = torch.tensor([[0.01], [1.0]])
    with torch.no_grad(), forward_ad.dual_level():
        y0 = forward_ad.make_dual(torch.tensor([[1.0, 0], [0, 0]]), torch.eye(2))
        ys = pnode.odeint(lambda t, y: rates * y @ JACOBIAN.T, y0, [0, 10])
        assert_same(
            forward_ad.unpack_dual(ys).tangent[-1, 1], torch.matrix_exp(10 * JACOBIAN)[:, 1], 1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize("speed", [0.0, 1.0], ids=["stationary", "partly-stationary"])
def test_zero_control_is_resolved_after_transient_decays(speed):
    weight = torch.zeros((), dtype=torch.float32, requires_grad=True)

    def f(t, y):
        return torch.stack([weight * (5 * t).cos() - 3 * y[0], speed + 0 * t])

    y = pnode.odeint(f, torch.zeros(2, dtype=torch.float32), [0, 40])[-1, 0]
    exact = (3 * math.cos(200) + 5 * math.sin(200)) / 34
    assert torch.autograd.grad(y, weight)[0].item() == pytest.approx(exact, abs=1e-4)


@pytest.mark.parametrize("case", ["constant", "front"])
def test_stationary_entries_add_few_forward_evaluations(case):
    rate = torch.ones((), requires_grad=True)
    y0 = torch.zeros(200)
    y0[95:105] = 1

    def f(t, y):
        return -rate * y * y0 if case == "constant" else rate * (y.roll(1) - y.roll(-1))

    grad_stats = pnode.solve(f, y0, [0, 10]).stats
    with torch.no_grad():
        no_grad_stats = pnode.solve(f, y0.requires_grad_(), [0, 10]).stats
    assert no_grad_stats.f_evals == 6 * (no_grad_stats.steps + no_grad_stats.rejected_steps) + 2
    assert grad_stats.f_evals < 1.1 * no_grad_stats.f_evals


def test_late_rate_change_of_stationary_entry_is_resolved():
    y0 = torch.tensor([1.0, 0.0], requires_grad=True)
    rates = torch.tensor([0.0, 40.0])
    y = pnode.odeint(lambda t, y: -y * (1 + rates * (t > 0.75)), y0, [0, 1], jumps=[0.75])[-1, 1]
    assert torch.autograd.grad(y, y0)[0][1].item() == pytest.approx(math.exp(-11), 1e-4)


def test_entry_stationary_by_cancellation_has_exact_gradient():
    k = torch.tensor(1.0, requires_grad=True)

    def f(t, y):
        return torch.stack([k, 1 + 0 * t, y[3], y[0] - y[1] - 9 * y[2]])

    y = pnode.odeint(f, torch.zeros(4), [0, 10])[-1, 2]
    assert torch.autograd.grad(y, k)[0].item() == pytest.approx((10 - math.sin(30) / 3) / 9, 1e-5)


@pytest.mark.parametrize("learns_y0", [False, True], ids=["y0 fixed", "y0 learned"])
@pytest.mark.parametrize("compile", [False, True])
def test_zero_padding_with_large_jacobian_takes_few_steps(learns_y0, compile):
    k = torch.tensor(0.1, requires_grad=True)
    y0 = torch.tensor([[0.0, 0.0], [3.0, 4.0]])

    def f(t, y):
        return -k * nn.functional.normalize(y)

    solution = pnode.solve(f, y0.requires_grad_(learns_y0), [0, 1], compile=compile)
    assert solution.stats.steps < 10
    assert torch.autograd.grad(solution.ys[-1, 1].norm(), k)[0].item() == pytest.approx(-1)


def test_gradient_beyond_max_steps_raises():
    y0 = torch.zeros(2, requires_grad=True)

    def f(t, y):
        return (JACOBIAN @ y[0], 1 + 0 * y[1])

    solution = pnode.solve(f, (y0, torch.zeros(1)), [0, 30], max_steps=100)
    assert solution.ys[1][-1].item() == pytest.approx(30)
    with pytest.raises(pnode.SolverError, match=r'max_steps=100 .*method="stiff".* jumps'):
        solution.ys[0][-1, 0].backward()


@pytest.mark.parametrize("case", ["constant", "zero"])
def test_dropout_with_stationary_entries_takes_few_steps(case):
    net = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.1), nn.Linear(8, 3))
    y0 = torch.randn(5, 3)
    y0[0, 0] = 0

    def f(t, y):
        return net(y) * (y if case == "zero" else y0 != 0)

    assert pnode.solve(f, y0.requires_grad_(), [0, 1], rtol=1e-2, atol=1e-2).stats.steps < 20


@pytest.mark.parametrize("start", [[0.0, 0.0], [0.0, 1.0]])
def test_nondifferentiable_f_raises_only_in_backward(start):
    y0 = torch.tensor(start, requires_grad=True)
    ys = pnode.odeint(lambda t, y: y * torch.special.zeta(y + 2, 1.0), y0, [0, 0.1])
    with pytest.raises(RuntimeError, match="zeta"):
        ys.sum().backward()


def test_stationary_sample_is_resolved_within_tight_max_steps():
    y0 = torch.tensor([[1.0, 0], [0, 0]], requires_grad=True)
    solution = pnode.solve(lambda t, y: y @ JACOBIAN.T, y0, [0, 10], max_steps=300)
    assert solution.stats.steps > 150
    (grad,) = torch.autograd.grad(solution.ys[-1, 1, 0], y0)
    assert_same(grad[1], torch.matrix_exp(10 * JACOBIAN)[0], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "end"), [("imex", -2), ("mass", 4), ("implicit", -2), ("dae", 4)])
def test_partly_stationary_implicit_equations_have_exact_gradients(kind, end):
    def f(t, y):
        return torch.cat([pendulum_rhs(t, y), 1 + 0 * y[2:]])

    equation = {
        "imex": pnode.IMEX(lambda t, y: -y, lambda t, y: f(t, y) + y),
        "mass": pnode.ODE(lambda t, y: 2 * f(t, y), mass=2 * torch.eye(3)),
        "implicit": pnode.Implicit(lambda t, y, dy: dy - f(t, y)),
        "dae": pnode.DAE(lambda t, q, r: r, lambda t, q, r: r - f(t, q)),
    }[kind]
    y0 = torch.zeros(3, requires_grad=True)
    ys = pnode.odeint(equation, (y0, torch.zeros(3)) if kind == "dae" else y0, [0, end])
    (grad,) = torch.autograd.grad(tree_leaves(ys)[0][-1, 0], y0)
    assert_same(grad[:2], torch.matrix_exp(end * JACOBIAN)[0], 1e-4)
