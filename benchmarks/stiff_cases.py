"""Benchmark cases: training steps of stiff ODEs, IMEX equations and DAEs.

The PyTorch peer is torchdiffeq with explicit Euler at its stability limit.
"""

from dataclasses import replace
from functools import partial

import torch
import torchdiffeq
from case import (
    DIFFRAX,
    PNODE_COMPILED,
    PNODE_DEFAULT,
    REFERENCE,
    TORCH_COMPILE,
    TORCHDIFFEQ,
    Case,
    PartialRun,
    is_installed,
    make_compiled_label,
)
from stiff_models import make_stiff_problems

import pnode

# The values of rtol that each implicit solver tries, from the loosest to the tightest.
TOLERANCES = [factor * 10.0**-power for power in range(2, 7) for factor in (3, 1)]
REFERENCE_TOLERANCE = 1e-8
TARGET_ERROR = 1e-4
EULER_FRACTION = 1 / 20  # Of the interval. The time of the remaining steps is extrapolated.


def run_training_step(problem, solve, accuracy_setting):
    """Return the scaled solution of `problem` and the gradients of its mean square.

    `solve(stiff_rhs, nonstiff_rhs, y0, t, accuracy_setting)` computes the solution.
    """
    parameters = [torch.tensor(array, requires_grad=True) for array in problem.parameters]

    def evaluate_term(term, t, y):
        return term(y, parameters)

    stiff_rhs = partial(evaluate_term, problem.stiff_term(torch))
    nonstiff_rhs = None
    if problem.nonstiff_term is not None:
        nonstiff_rhs = partial(evaluate_term, problem.nonstiff_term(torch))
    y0 = torch.tensor(problem.y0)
    t = torch.tensor(problem.t)
    output_scale = torch.tensor(problem.output_scale)
    ys = solve(stiff_rhs, nonstiff_rhs, y0, t, accuracy_setting) / output_scale
    return [ys], torch.autograd.grad(ys.square().mean(), parameters)


def solve_with_euler(stiff_rhs, nonstiff_rhs, y0, t, step_count):
    """Take `EULER_FRACTION` of the steps with torchdiffeq.

    Stability limits the step size, so the cheapest method is the fastest.
    """

    def sum_terms(t, y):
        return stiff_rhs(t, y) + nonstiff_rhs(t, y)

    f = stiff_rhs if nonstiff_rhs is None else sum_terms
    options = {"step_size": t[-1].item() / step_count}
    return torchdiffeq.odeint(f, y0, EULER_FRACTION * t, method="euler", options=options)


def solve_as_ode(stiff_rhs, nonstiff_rhs, y0, t, **settings):
    """Solve with pnode's default stiff method, or with IMEX if there is a nonstiff term."""
    if nonstiff_rhs is None:
        return pnode.odeint(stiff_rhs, y0, t, method="stiff", **settings)
    return pnode.odeint(pnode.IMEX(stiff_rhs, nonstiff_rhs), y0, t, **settings)


def solve_as_dae(stiff_rhs, nonstiff_rhs, y0, t, **settings):
    """Solve Robertson's problem with the last species determined by conservation of mass."""

    def compute_differential_rhs(t, differential, algebraic):
        return stiff_rhs(t, torch.cat([differential, algebraic], 1))[:, :-1]

    def compute_mass_residual(t, differential, algebraic):
        return differential.sum(1, keepdim=True) + algebraic - 1

    equation = pnode.DAE(compute_differential_rhs, compute_mass_residual)
    return torch.cat(pnode.odeint(equation, (y0[:, :-1], y0[:, -1:]), t, **settings), -1)


def compile_problem(problem):
    """Return `problem` with the sum of its terms as a single `torch.compile` graph."""
    terms = [
        make_term(torch) for make_term in (problem.stiff_term, problem.nonstiff_term) if make_term
    ]

    @torch.compile(dynamic=False)
    def sum_terms(y, parameters):
        return sum(term(y, parameters) for term in terms)

    return replace(problem, stiff_term=lambda xp: sum_terms, nonstiff_term=None)


def make_solvers(problem, solve, dtype):
    """Return the runs of every solver by label. `dtype` is unused: the problems are float64."""

    def solve_with_pnode(stiff_rhs, nonstiff_rhs, y0, t, rtol, **settings):
        atol = rtol * problem.atol_factor
        return solve(stiff_rhs, nonstiff_rhs, y0, t, rtol=rtol, atol=atol, **settings)

    def make_runs(problem, solve, accuracy_settings):
        return [
            partial(run_training_step, problem, solve, setting) for setting in accuracy_settings
        ]

    def make_euler_runs(problem):
        run = partial(run_training_step, problem, solve_with_euler, problem.euler_step_count)
        return [PartialRun(run, EULER_FRACTION)]

    def generate_diffrax_runs():
        from diffrax_peer import make_stiff_runs

        yield from make_stiff_runs(problem, TOLERANCES)

    solvers = {
        REFERENCE: make_runs(problem, solve_with_pnode, [REFERENCE_TOLERANCE]),
        PNODE_DEFAULT: make_runs(problem, solve_with_pnode, TOLERANCES),
        PNODE_COMPILED: make_runs(problem, partial(solve_with_pnode, compile=True), TOLERANCES),
        TORCHDIFFEQ: make_euler_runs(problem),
        make_compiled_label(TORCHDIFFEQ): make_euler_runs(compile_problem(problem)),
    }
    # diffrax factors a dense Jacobian, which suits only the small systems.
    if is_installed("diffrax") and problem.nonstiff_term is None:
        solvers[DIFFRAX] = generate_diffrax_runs()
    return solvers


ROBERTSON, BURGERS = make_stiff_problems()
CASES = [
    Case(
        name,
        partial(make_solvers, problem, solve),
        target_error=TARGET_ERROR,
        dtype=torch.float64,
        extra_solvers=(TORCH_COMPILE,),
    )
    for name, problem, solve in [
        ("Stiff: 64 Robertson systems", ROBERTSON, solve_as_ode),
        ("DAE: 64 Robertson systems", ROBERTSON, solve_as_dae),
        ("IMEX: Burgers, 4 by 512 points", BURGERS, solve_as_ode),
    ]
]
