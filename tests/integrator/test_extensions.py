"""The interface of step extensions: the order of the hooks, and gradients through an extension."""

import math
import re

import pytest
import torch
from reference import VectorField, assert_same, with_gradients
from reference import integrate as integrate_by_backprop

import pnode
from pnode._api.solve import fill_default_keywords
from pnode._autograd.function import integrate
from pnode._core.layout import StateLayout
from pnode._core.results import Stats
from pnode._equations.problem_builder import build_problem
from pnode._equations.system import make_system
from pnode._integrator.config import make_config
from pnode._integrator.extensions import DifferentiableExtension, ExtensionOutput, StepExtension
from pnode._integrator.short_time_grid import make_time_grid

FORWARD_HOOKS = [
    "before_attempt",
    "begin_step",
    "estimate_error",
    "may_stop_in",
    "evaluate_step",
    "find_stop",
    "accept_step",
    "save_state",
    "after_acceptance",
]
ADJOINT_HOOKS = ["before_adjoint_step", "add_cotangents"]


class HookLogger(StepExtension):
    """Appends the name of each hook to `log`, and returns `error_ratios` for the first attempts."""

    may_stop = True
    needs_end_state = True

    def __init__(self, log, error_ratios=()):
        self._log = log
        self._error_ratios = iter(error_ratios)

    def before_attempt(self, interval, state):
        self._log.append("before_attempt")

    def begin_step(self, interval):
        self._log.append("begin_step")

    def estimate_error(self, interval, stepper, config):
        self._log.append("estimate_error")
        return next(self._error_ratios, 0.0)

    def may_stop_in(self, interval, end_state):
        self._log.append("may_stop_in")
        return True

    def find_stop(self, interval, start, slopes):
        self._log.append("find_stop")

    def after_rejection(self, interval, state):
        self._log.append("after_rejection")

    def after_acceptance(self, interval, state, end_state):
        self._log.append("after_acceptance")

    def before_adjoint_step(self, interval, end_state, adjoint):
        self._log.append("before_adjoint_step")


class StateIntegral(DifferentiableExtension):
    """Integrates the flat state over increasing time, by an explicit method's own quadrature.

    The weighted mean of a step's stage values is `start + h * (b @ a) @ slopes`.
    """

    function_name = "the integral of the state"
    output_count = 1

    def __init__(self, tableau, size):
        self._tableau = tableau
        self._weights = torch.from_numpy(tableau.b @ tableau.a)
        self._total = torch.zeros(size)
        self.value_bytes = self._total.nbytes

    def rebuild(self, time_grid, stats):
        return StateIntegral(self._tableau, len(self._total))

    def evaluate_step(self, step):
        slopes = step.slopes[: len(self._weights)]  # Further rows belong to the dense output.
        return ExtensionOutput(step.start + step.interval.size * self._weights @ slopes)

    def accept_step(self, interval, output, *, is_recomputed):
        if not is_recomputed:
            self._total += interval.size * output.values

    def collect_outputs(self):
        return [self._total.clone()]

    def begin_backward(self, cotangents, output_time_grads):
        (self._cotangent,) = cotangents

    def add_cotangents(self, interval, output, slopes, cotangents):
        if self._cotangent is None:
            return
        mean_cotangent = interval.size * self._cotangent
        cotangents.start += mean_cotangent
        slope_cotangents = torch.outer(interval.size * self._weights, mean_cotangent)
        cotangents.slopes[: len(self._weights)] += slope_cotangents
        if output.values is not None:
            # The loop differentiates the factor h of the slopes. This is the other factor h.
            size_grad = self._cotangent.dot(output.values).item()
            cotangents.end_times += -size_grad, size_grad


class LoggingIntegral(StateIntegral):
    """Appends the name of each hook to `log`, and returns `error_ratios` for the first attempts."""

    has_history = True  # Only such an extension receives `save_state` and `restore_state`.

    def __init__(self, tableau, size, log, error_ratios=()):
        super().__init__(tableau, size)
        self._log = log
        self._error_ratios = iter(error_ratios)

    def evaluate_step(self, step):
        self._log.append("evaluate_step")
        return super().evaluate_step(step)._replace(error=next(self._error_ratios, 0.0))

    def accept_step(self, interval, output, *, is_recomputed):
        self._log.append("accept_step")
        super().accept_step(interval, output, is_recomputed=is_recomputed)

    def save_state(self, step_index):
        self._log.append("save_state")
        return ()

    def restore_state(self, step_index, saved):
        self._log.append("restore_state")

    def add_cotangents(self, interval, output, slopes, cotangents):
        self._log.append("add_cotangents")
        super().add_cotangents(interval, output, slopes, cotangents)


def solve_with_extensions(f, y0, t, make_extensions, **settings):
    """Solve with the extensions `make_extensions(tableau)`, and return the results and problem."""
    keywords = fill_default_keywords(settings)
    del keywords["cost"], keywords["event"], keywords["dense_output"]
    layout, leaves = StateLayout.from_state(y0)
    config = make_config(keywords, default_method="rk4", is_split=False, eps=layout.eps)
    time_grid = make_time_grid(t, config, config.grid, layout.time_dtype, origin=None)
    system = make_system(f, layout, leaves, time_grid.get_clamped_time(0), config.tableau)
    extensions = make_extensions(config.tableau)
    problem = build_problem(
        system, layout, leaves, time_grid, config, Stats(), extensions=extensions
    )
    return integrate(problem, leaves), problem


def log_hooks(*, logger_errors=(), integral_errors=(), **settings):
    """Solve over [0, 1], and return the hooks of the forward and backward passes and the stats."""
    log = []
    y0 = torch.ones(3, requires_grad=True)

    def make_extensions(tableau):
        return [HookLogger(log, logger_errors), LoggingIntegral(tableau, 3, log, integral_errors)]

    results, problem = solve_with_extensions(
        lambda t, y: -0.01 * y, y0, [0.0, 1.0], make_extensions, refine=False, **settings
    )
    forward_log = log.copy()
    log.clear()
    with_gradients(results, [y0])
    return forward_log, log, problem.stats


def get_forward_hooks(*excluded):
    return [hook for hook in FORWARD_HOOKS if hook not in excluded]


def test_fixed_steps_call_the_hooks_in_order():
    forward_log, backward_log, _ = log_hooks(step_size=0.25)
    assert forward_log == 4 * get_forward_hooks("estimate_error", "save_state")
    assert backward_log == 4 * ADJOINT_HOOKS


def test_adaptive_steps_with_checkpoints_call_all_hooks_in_order():
    forward_log, _, stats = log_hooks(
        method="dopri5", first_step=0.25, max_step=0.25, checkpoints=pnode.Checkpoints(graphs=False)
    )
    assert stats.steps == 4
    assert forward_log == 4 * FORWARD_HOOKS


@pytest.mark.parametrize(
    ("errors", "last_hook"),
    [({"logger_errors": [2.0]}, "estimate_error"), ({"integral_errors": [2.0]}, "evaluate_step")],
)
def test_error_ratio_above_one_rejects_the_step(errors, last_hook):
    forward_log, backward_log, stats = log_hooks(method="dopri5", first_step=0.5, **errors)
    attempt_hooks = FORWARD_HOOKS[: FORWARD_HOOKS.index(last_hook) + 1]
    accepted_hooks = stats.steps * get_forward_hooks("save_state")
    assert stats.rejected_steps == 1
    assert forward_log == [*attempt_hooks, "after_rejection", *accepted_hooks]
    assert backward_log == stats.steps * ADJOINT_HOOKS


def test_recomputed_steps_call_only_the_recomputation_hooks():
    _, backward_log, stats = log_hooks(step_size=0.125, checkpoints=pnode.Checkpoints(ram=2))
    recomputation = "(restore_state )?begin_step evaluate_step accept_step (save_state )?"
    adjoint = "before_adjoint_step add_cotangents "
    text = "".join(f"{hook} " for hook in backward_log)
    assert re.fullmatch(f"(({recomputation})*{adjoint}){{8}}", text)
    assert "restore_state" in backward_log
    assert backward_log.count("evaluate_step") == stats.recomputed_steps > 8


def integrate_augmented_state(f, y0, grid, tableau):
    """Return the states on `grid` and their integral, which is computed as a second variable."""
    rows = [tableau.a[index, :index].tolist() for index in range(len(tableau.b))]
    ys, integrals = integrate_by_backprop(
        lambda t, state: (f(t, state[0]), state[0]),
        (y0, torch.zeros_like(y0)),
        grid,
        (rows, tableau.b.tolist()),
    )
    return ys, integrals[-1]


def make_integral(tableau):
    return [StateIntegral(tableau, 3)]


@pytest.mark.parametrize(
    ("method", "solver_config"),
    [
        ("rk4", "graphs"),
        ("dopri5", "graphs"),
        ("rk4", "states"),
        ("dopri5", "few-states"),
        ("dopri5", "stages"),
        ("rk4", "petsc"),
        ("rk4", "traced-few-states"),
    ],
    indirect=["solver_config"],
)
def test_extension_gradient_matches_backpropagation(method, solver_config):
    f = VectorField()
    y0 = torch.randn(3, requires_grad=True)
    t = torch.linspace(0, 1, 7, requires_grad=True)
    inputs = [y0, t, *f.parameters()]
    results, problem = solve_with_extensions(
        f, y0, t, make_integral, method=method, grid=t, **solver_config
    )
    expected = integrate_augmented_state(f, y0, t, problem.config.tableau)
    assert_same(with_gradients(results, inputs), with_gradients(expected, inputs))


@pytest.mark.parametrize("solver_config", ["graphs", "few-states"], indirect=True)
def test_extension_gradient_ignores_rejected_steps(solver_config):
    f = VectorField()
    y0 = torch.randn(3, requires_grad=True)
    inputs = [y0, *f.parameters()]
    settings = {"method": "dopri5", "first_step": 1, "refine": False}
    (ys, integral), problem = solve_with_extensions(
        f, y0, [0.0, 1.0], make_integral, **settings, **solver_config
    )
    assert problem.stats.rejected_steps > 0

    grid = torch.tensor([*problem.step_starts, 1.0])
    expected_ys, expected_integral = integrate_augmented_state(f, y0, grid, problem.config.tableau)
    assert_same(
        with_gradients([ys[-1], integral], inputs),
        with_gradients([expected_ys[-1], expected_integral], inputs),
    )


def test_extension_gradient_survives_subdivision():
    y0 = torch.zeros(3, requires_grad=True)  # At this equilibrium, the steps are far too long.
    (_, integral), problem = solve_with_extensions(
        lambda t, y: -3 * y, y0, [0, 5], make_integral, method="dopri5"
    )
    (gradient,) = torch.autograd.grad(integral.sum(), y0)
    assert problem.stats.refined_steps > 0
    assert gradient.tolist() == pytest.approx([(1 - math.exp(-15)) / 3] * 3, rel=1e-4)


def test_second_derivative_of_a_differentiable_extension_raises():
    y0 = torch.randn(3, requires_grad=True)
    (_, integral), _ = solve_with_extensions(VectorField(), y0, [0.0, 1.0], make_integral)
    with pytest.raises(NotImplementedError, match="a solve with this extension"):
        torch.autograd.grad(integral.sum(), y0, create_graph=True)
