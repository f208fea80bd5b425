"""`solve`, through which every other entry point goes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from pnode._api.driver import SolveDriver
from pnode._api.forward_mode import solve_with_duals
from pnode._api.segments import solve_segments
from pnode._api.transforms.dispatch import solve_transformed
from pnode._batch.driver import BatchDriver, is_batched_solve
from pnode._checkpointing.checkpoints import Checkpoints
from pnode._core.results import Solution, format_unknown_name
from pnode._core.types import Scalar, State, StateFunction, Times, Tolerance
from pnode._equations.driven.stochastic import fill_sde_defaults
from pnode._equations.event_types import EventArgument
from pnode._equations.types import Equation
from pnode._integrator.config import check_method
from pnode._petsc.parallel import get_communicator

if TYPE_CHECKING:
    from mpi4py import MPI


def solve(
    equation: StateFunction | Equation,
    y0: State,
    t: Times,
    *,
    method: str | None = None,
    step_size: Scalar | None = None,
    grid: Times | Callable[..., Times] | None = None,
    rtol: Tolerance | None = None,
    atol: Tolerance | None = None,
    norm: Callable[..., Scalar] | None = None,
    jumps: Times | Scalar | None = (),
    stops: Times | Scalar | None = (),
    interp: str | None = None,
    perturb: bool = False,
    first_step: Scalar | None = None,
    min_step: Scalar | None = None,
    max_step: Scalar | None = None,
    safety: Scalar | None = None,
    ifactor: Scalar | None = None,
    dfactor: Scalar | None = None,
    max_steps: int | None = None,
    max_num_steps: int | None = None,
    refine: bool = True,
    cost: StateFunction | None = None,
    event: EventArgument | None = None,
    dense_output: bool = False,
    brownian: Callable[[float, float], Any] | None = None,
    batched: bool = False,
    on_failure: str = "raise",
    checkpoints: Checkpoints | None = None,
    linear_solver: str | Callable[..., Any] | None = None,
    jacobian_sparsity: Any = None,
    compile: bool | None = None,
    comm: "MPI.Intracomm | None" = None,  # noqa: UP037  # Importing mpi4py.MPI would start MPI.
    petsc_options: Mapping[str, object] | str | None = None,
    options_prefix: str | None = None,
) -> Solution:
    """Solve y' = equation(t, y) from y(t[0]) = y0, and return y at the times t.

    The result is differentiable with respect to y0, t, and every tensor that the equation uses. Its
    gradient is the exact derivative of the steps taken, with their sizes held constant. If adaptive
    steps are too long for the gradient, it is that of a solve with those steps subdivided.

    Args:
        equation: A callable f(t, y) that returns dy/dt in the structure of y, or an `ODE`, `IMEX`,
            `Implicit`, `DAE`, `DDE`, `DDAE`, `SDE` or `CDE`.
        y0: The initial state: a floating-point or complex tensor, or a tuple, list or dict of them.
        t: The output times, strictly increasing or strictly decreasing. The shape
            `(batch, time_count)` gives each sample its own times, and implies `batched`.
        method: The name of a Runge-Kutta method. The default is "dopri5"; it is "imex4" for an
            `IMEX` equation, and "stiff" for one with a mass matrix, a residual or a constraint. An
            `SDE` has its own defaults.
        step_size: The size of fixed steps. With neither this nor `grid`, steps are adaptive, or go
            from one output time to the next if the method has no error estimate.
        grid: The times of fixed steps, from t[0] to t[-1], or a function (f, y0, t) that returns
            them.
        rtol: The relative tolerance of adaptive steps: a number, a tensor, or one of those for each
            tensor of y0. The default is 1e-7, or 1e-5 for an implicit method in float32.
        atol: The absolute tolerance, in the same forms. The default is 1e-9, or 2e-7 for an
            implicit method in float32.
        norm: A function from the scaled error, in the structure of y, to a number. A step is
            accepted if that number is at most 1.
        jumps: The times at which f is not smooth. Steps end there, and each step evaluates f on its
            own side.
        stops: Further times at which steps must end.
        interp: "linear" or "cubic", to replace the default interpolant, which is as accurate as the
            method.
        perturb: Whether to treat every point of a fixed grid as a jump.
        first_step: The size of the first adaptive step. By default it is estimated.
        min_step: The smallest adaptive step. A step of this size is accepted whatever its error.
        max_step: The largest adaptive step.
        safety: The controller's safety factor. The default is 0.9.
        ifactor: The largest factor by which the step size grows. The default is 10.
        dfactor: The smallest factor by which it shrinks. The default is 0.2.
        max_steps: The limit on the total number of steps. The default is 100,000 adaptive or
            10,000,000 fixed steps.
        max_num_steps: The limit on the number of adaptive steps between two output times.
        refine: Whether to subdivide the adaptive steps that are too long for the gradient. If it is
            False, the gradient is that of backpropagation through the steps, however inaccurate.
        cost: A function q(t, y). Its integral from t[0] to t[-1] is the solution's `cost`.
        event: A function e(t, y), an `Event`, or a list of those. The solve stops when any entry of
            a function first reaches zero, at the solution's `event_t`, unless that is an `Event`
            with a reset. `t` may be a start time and an infinity.
        dense_output: Whether to store the interpolant of each step, for `Solution.evaluate`.
        brownian: For an `SDE`, a function (t0, t1) that returns W(t1) - W(t0), with the same result
            in every call. By default the noise follows torch's seed.
        batched: Whether the first dimension of every tensor of y0 indexes independent samples, each
            with its own steps and events. f and `event` then receive t with the shape `(batch,)`.
        on_failure: "raise", or "nan" to give each sample of a batch that fails NaN outputs and a
            zero gradient. The solution's `success` marks the other samples.
        checkpoints: What to store for the backward pass. By default, the autograd graphs of all
            steps are stored for as long as they fit in memory.
        linear_solver: For an implicit method: "auto", "sparse", "batched", "dense", "gmres", or a
            preconditioner. That is a function (t, y, a) that returns either a matrix close to
            mass - a * df/dy, or a function (v, transposed) that applies its approximate inverse.
        jacobian_sparsity: A PyTorch, NumPy, SciPy or PETSc matrix with the pattern of
            mass - a * df/dy, for the flattened state or for its last dimension. It selects
            linear_solver="sparse", which otherwise detects the pattern.
        compile: Whether to trace f and its VJP once, and run them without the autograd engine. By
            default a small f is traced if it provably has no side effects.
        comm: An mpi4py communicator, if y0 is this rank's part of a distributed state. All its
            ranks must make this call, and each backpropagates its own term of the loss.
        petsc_options: PETSc options. They override these keywords, and the command line overrides
            them.
        options_prefix: The prefix under which this solve reads options from the command line.

    Returns:
        A `Solution`, whose `ys` has the structure of y0 with time as the first dimension.

    Raises:
        SolverError: The solve could not reach t[-1].
        TraceError: `compile` is True, and f cannot be traced.
        TypeError: An argument, or a result of the equation, has the wrong type or structure.
        ValueError: An argument has an invalid value.
        NotImplementedError: Two of the requested features cannot be combined.

    Examples:
        >>> rate = torch.tensor(2.0, requires_grad=True)
        >>> solution = pnode.solve(lambda t, y: -rate * y, torch.ones(()), [0.0, 0.5, 1.0])
        >>> [round(y, 3) for y in solution.ys.tolist()]
        [1.0, 0.368, 0.135]
        >>> solution.ys[-1].backward()
        >>> round(rate.grad.item(), 3)
        -0.135
    """
    arguments = dict(locals())
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_dispatch_solve)(**arguments)
    return _dispatch_solve(**arguments)


def _dispatch_solve(
    comm: Any, *, batched: bool = False, on_failure: str = "raise", **arguments: Any
) -> Solution:
    """Run the driver that suits the differentiation mode and the time interval."""
    if torch._C._are_functorch_transforms_active():
        arguments |= {"batched": batched, "on_failure": on_failure}
        return solve_transformed(partial(_dispatch_solve, comm), get_communicator(comm), arguments)
    arguments = fill_sde_defaults(arguments["equation"], arguments)
    communicator = get_communicator(comm)
    if is_batched_solve(arguments["t"], batched, on_failure):
        with communicator.solve_context(checked=True):
            return BatchDriver(communicator, on_failure, **arguments).run()
    communicator.check_consistent("starting a solve")
    with communicator.solve_context(checked=True):
        if arguments["event"] is not None or arguments["dense_output"] is not False:
            solution = solve_segments(communicator, arguments)
        elif torch.autograd.forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
            solution = solve_with_duals(communicator, arguments)
        else:
            solution = SolveDriver(communicator, **arguments).run()
        communicator.check_consistent("ending a solve")
    return solution


def fill_default_keywords(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with the defaults of all other keywords of `solve`, for a `Driver`."""
    defaults = dict(solve.__kwdefaults__ or {})
    del defaults["comm"], defaults["batched"], defaults["on_failure"]
    return defaults | dict(settings)


def check_keyword_names(settings: Mapping[str, Any]) -> None:
    """Raise for a misspelled keyword or method in `settings`, which are meant for `solve`."""
    valid_names = solve.__kwdefaults__ or {}
    for name in settings:
        if name not in valid_names:
            raise TypeError(format_unknown_name("setting", name, list(valid_names)))
    if settings.get("method") is not None:
        check_method(settings["method"])
