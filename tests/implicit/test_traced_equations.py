"""Default tracing of implicit, delay and running-cost solves, compared with eager mode."""

import pytest
import torch
from implicit_reference import EQUATIONS, compute_slope, make_inputs, solve_equation
from reference import assert_same
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import pnode

FIXED_STEPS = {"method": "imex2", "step_size": 0.4}
QUICK_KINDS = ("imex", "dae")


def assert_traced_like_eager(run_scenario):
    """Compare the results of `run_scenario(compile=...)`, which returns tensors and `Stats`."""
    actual, traced_stats = run_scenario(compile=None)
    expected, eager_stats = run_scenario(compile=False)
    assert traced_stats.compiler == "trace", traced_stats.eager_reason
    assert traced_stats.steps == eager_stats.steps
    assert_same(actual, expected, 1e-9)
    return traced_stats, eager_stats


@pytest.mark.parametrize(
    "kind",
    [x if x in QUICK_KINDS else pytest.param(x, marks=pytest.mark.slow) for x in EQUATIONS],
)
def test_implicit_equation_is_traced_by_default(kind):
    def run_scenario(**settings):
        inputs = make_inputs()
        ys, stats = solve_equation(kind, *inputs, **FIXED_STEPS, **settings)
        return [ys, torch.autograd.grad(ys.sin().sum(), inputs)], stats

    assert_traced_like_eager(run_scenario)


@pytest.mark.parametrize(
    "kind", ["ode", *(pytest.param(x, marks=pytest.mark.slow) for x in ("imex", "mass", "dae"))]
)
def test_second_derivative_of_traced_implicit_solve_matches_eager_mode(kind):
    def run_scenario(**settings):
        y0, _, p, m = make_inputs()
        ys, stats = solve_equation(kind, y0, [0.1, 0.5], p, m, **FIXED_STEPS, **settings)
        (y0_grad,) = torch.autograd.grad(ys.sin().sum(), y0, create_graph=True)
        return torch.autograd.grad(y0_grad.square().sum(), [y0, p, m]), stats

    assert_traced_like_eager(run_scenario)


@pytest.mark.slow
def test_cached_trace_follows_the_mass():
    def f(t, y):
        return y.roll(1).sin() - 3 * y

    for diagonal in ([1.0, 2, 3], [3.0, 2, 1], [1.0, 2, 0], [0.0, 2, 1]):
        equation = pnode.ODE(f, torch.tensor(diagonal))

        def run_scenario(equation=equation, **settings):
            solution = pnode.solve(equation, torch.ones(3), [0, 0.4], **FIXED_STEPS, **settings)
            return solution.ys, solution.stats

        assert_traced_like_eager(run_scenario)


@pytest.mark.parametrize("name", ["silu", "mish", "group_norm"])
def test_traced_jacobian_products_need_no_differences(name):
    def run_scenario(**settings):
        y0, _, p, _ = make_inputs()
        arguments = (1,) if name == "group_norm" else ()
        activation = getattr(functional, name)

        def f(t, y):
            return activation(y @ p, *arguments) - y

        solution = pnode.solve(f, y0, [0, 0.2], method="beuler", linear_solver="gmres", **settings)
        return torch.autograd.grad(solution.ys.sin().sum(), [y0, p]), solution.stats

    traced_stats, eager_stats = assert_traced_like_eager(run_scenario)
    assert traced_stats.f_evals <= eager_stats.f_evals + 1


@pytest.mark.parametrize(
    "kind", ["ode", "dde", *(pytest.param(x, marks=pytest.mark.slow) for x in ("dae", "ddae"))]
)
def test_delays_and_running_cost_are_traced_by_default(kind):
    def run_scenario(**settings):
        y0, t, p, m = make_inputs()
        delays = torch.tensor([0.37], requires_grad=True)

        def history(t):
            return (m[:2] * t).cos()

        def compute_delayed_slope(t, y, z):
            return compute_slope(t, y, p) - z[0]

        equation, state = {
            "ode": (EQUATIONS["ode"](p, m), y0),
            "dae": (EQUATIONS["dae"](p, m), (y0[..., :2], y0[..., 2:])),
            "dde": (pnode.DDE(compute_delayed_slope, delays, history), y0),
            "ddae": (
                pnode.DDAE(compute_delayed_slope, lambda t, q, z: q + z[0] / 2, delays, history),
                y0,
            ),
        }[kind]

        def cost(t, y):
            return (y[1] * p[0, 0] + t).square().sum()

        solution = pnode.solve(equation, state, t, cost=cost, rtol=1e-3, atol=1e-3, **settings)
        loss = solution.cost + sum(ys.sin().sum() for ys in tree_leaves(solution.ys))
        gradients = torch.autograd.grad(loss, [y0, t, p, m, delays], materialize_grads=True)
        return [solution.ys, solution.cost, gradients], solution.stats

    assert_traced_like_eager(run_scenario)


def test_impure_term_cost_history_or_preconditioner_runs_in_eager_mode():
    calls = []

    def decay(t, y, *_):
        return -y

    def log_call(t, y=None):
        calls.append(t)
        return torch.ones(2)

    rate = torch.ones(())

    def make_inverse(t, y, a):
        rate.fill_(2)
        return lambda v, transposed: v / (1 + a)

    for equation, settings in [
        (pnode.IMEX(decay, log_call), {}),
        (pnode.DDE(decay, [0.5], log_call), {}),
        (decay, {"cost": log_call}),
        (lambda t, y: -rate * y, {"method": "beuler", "linear_solver": make_inverse}),
    ]:
        solution = pnode.solve(equation, torch.ones(2), [0, 0.1], step_size=0.1, **settings)
        assert solution.stats.compiler == "eager"
