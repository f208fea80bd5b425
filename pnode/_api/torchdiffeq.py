"""The functions of torchdiffeq, implemented as calls of `solve`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pnode._api.solve import check_keyword_names, solve
from pnode._checkpointing.checkpoints import Checkpoints
from pnode._core.results import format_unknown_name
from pnode._core.types import Scalar, State, StateFunction, Times, Tolerance

# The keyword of `solve` for each key of torchdiffeq's `options`.
_KEYWORD_BY_OPTION = {
    "step_size": "step_size",
    "first_step": "first_step",
    "min_step": "min_step",
    "max_step": "max_step",
    "safety": "safety",
    "ifactor": "ifactor",
    "dfactor": "dfactor",
    "max_num_steps": "max_num_steps",
    "norm": "norm",
    "perturb": "perturb",
    "interp": "interp",
    "grid_constructor": "grid",
    "step_t": "stops",
    "jump_t": "jumps",
}
_ADJOINT_CHECKPOINTS = Checkpoints(graphs=False)


def odeint(
    func: StateFunction,
    y0: State,
    t: Times,
    *,
    rtol: Tolerance | None = None,
    atol: Tolerance | None = None,
    method: str | None = None,
    options: Mapping[str, Any] | None = None,
    event_fn: StateFunction | None = None,
    **settings: Any,
) -> Any:
    """Solve y' = func(t, y) with the interface of `torchdiffeq.odeint`.

    Args:
        func: The equation, as for `solve`.
        y0: The state at `t[0]`.
        t: The output times. With `event_fn`, two times that give the start and the direction.
        rtol: The relative tolerance of adaptive steps.
        atol: The absolute tolerance of adaptive steps.
        method: The name of a Runge-Kutta method, as for `solve`.
        options: torchdiffeq's solver options. `grid_constructor`, `step_t` and `jump_t` set the
            keywords `grid`, `stops` and `jumps` of `solve`, and `dtype` has no effect. The others
            set the keyword of the same name.
        event_fn: A function e(t, y). The solve ends where one of its entries first reaches zero.
        **settings: Further keywords of `solve`, except `cost` and `event`.

    Returns:
        The states at `t`, in the structure of `y0` with time first. With `event_fn`, the pair of
        the event time and the states at `t[0]` and at that time.

    Raises:
        TypeError: `settings` contains an unknown keyword, `cost` or `event`.
        ValueError: An option is unknown, or is also passed as a keyword.
        SolverError: The solve could not reach `t[-1]`, or the event did not occur.

    Examples:
        >>> y0 = torch.tensor(1.0, requires_grad=True)
        >>> ys = pnode.odeint(lambda t, y: -y, y0, torch.tensor([0.0, 1.0]))
        >>> ys[-1].backward()
        >>> round(y0.grad.item(), 3)
        0.368
    """
    if settings.get("cost") is not None or settings.get("event") is not None:
        raise TypeError(
            "odeint returns only the outputs, so it takes no cost or event. Use "
            "pnode.solve(...).cost, or its event_t."
        )
    if settings.get("dense_output"):
        raise TypeError("odeint returns only the outputs. For a dense output, use pnode.solve.")
    # An unsupported method is reported first, since its options would be unknown too.
    check_keyword_names({"method": method, **settings})
    if options:
        _add_options(settings, options)
    settings |= {"rtol": rtol, "atol": atol, "method": method}
    if event_fn is None:
        return solve(func, y0, t, **settings).ys
    if len(t) != 2 or getattr(t, "ndim", 1) != 1 or t[0] == t[1]:
        raise ValueError(
            f"With event_fn, t must be the start and one more time for the direction, but t is {t}."
        )
    end_time = math.inf if t[1] > t[0] else -math.inf
    solution = solve(func, y0, [t[0], end_time], event=event_fn, **settings)
    return solution.event_t, solution.ys


def odeint_event(
    func: StateFunction,
    y0: State,
    t0: Scalar,
    *,
    event_fn: StateFunction,
    reverse_time: bool = False,
    odeint_interface: Callable[..., Any] = odeint,
    **keywords: Any,
) -> Any:
    """Solve until `event_fn` reaches zero, with the interface of `torchdiffeq.odeint_event`.

    Args:
        func: The equation, as for `solve`.
        y0: The state at `t0`.
        t0: The initial time.
        event_fn: A function e(t, y). The solve ends where one of its entries first reaches zero.
        reverse_time: Whether to integrate toward earlier times.
        odeint_interface: `odeint` or `odeint_adjoint`.
        **keywords: Further keywords of `odeint_interface`.

    Returns:
        The pair of the event time and the states at `t0` and at that time. Both are differentiable.

    Raises:
        SolverError: The solve failed, or the event did not occur within the step limit.

    Examples:
        >>> event_t, ys = pnode.odeint_event(
        ...     lambda t, y: -y, torch.tensor(1.0), 0.0, event_fn=lambda t, y: y - 0.5
        ... )
        >>> round(event_t.item(), 3)
        0.693
    """
    start_time = t0.reshape(()) if isinstance(t0, torch.Tensor) else t0
    end_time = -math.inf if reverse_time else math.inf
    return odeint_interface(func, y0, [start_time, end_time], event_fn=event_fn, **keywords)


def odeint_adjoint(
    func: StateFunction,
    y0: State,
    t: Times,
    *,
    rtol: Tolerance | None = None,
    atol: Tolerance | None = None,
    method: str | None = None,
    options: Mapping[str, Any] | None = None,
    event_fn: StateFunction | None = None,
    adjoint_rtol: Any = None,
    adjoint_atol: Any = None,
    adjoint_method: str | None = None,
    adjoint_options: Mapping[str, Any] | None = None,
    adjoint_params: Any = None,
    **settings: Any,
) -> Any:
    """Solve like `odeint`, but store one state for each step instead of autograd graphs.

    The gradient equals that of `odeint`. The backward pass is the discrete adjoint of the forward
    steps and finds the parameters itself, so the `adjoint_*` arguments of
    `torchdiffeq.odeint_adjoint` are accepted and ignored.

    Args:
        func: The equation, as for `solve`.
        y0: The state at `t[0]`.
        t: The output times. With `event_fn`, two times that give the start and the direction.
        rtol: The relative tolerance of adaptive steps.
        atol: The absolute tolerance of adaptive steps.
        method: The name of a Runge-Kutta method, as for `solve`.
        options: torchdiffeq's solver options, as for `odeint`.
        event_fn: An event function, as for `odeint`.
        adjoint_rtol: Ignored.
        adjoint_atol: Ignored.
        adjoint_method: Ignored.
        adjoint_options: Ignored.
        adjoint_params: Ignored.
        **settings: As for `odeint`. `checkpoints` defaults to `Checkpoints(graphs=False)`.

    Returns:
        The result of `odeint`, whose errors this function also raises.

    Examples:
        >>> rate = torch.tensor(1.0, requires_grad=True)
        >>> ys = pnode.odeint_adjoint(lambda t, y: -rate * y, torch.ones(()), [0.0, 1.0])
        >>> ys[-1].backward()
        >>> round(rate.grad.item(), 3)
        -0.368
    """
    if settings.get("checkpoints") is None:
        settings["checkpoints"] = _ADJOINT_CHECKPOINTS
    return odeint(
        func,
        y0,
        t,
        rtol=rtol,
        atol=atol,
        method=method,
        options=options,
        event_fn=event_fn,
        **settings,
    )


def _add_options(settings: dict[str, Any], options: Mapping[str, Any]) -> None:
    """Translate torchdiffeq's `options` to keywords of `solve`, and add them to `settings`."""
    for name, value in options.items():
        if name == "dtype":  # The dtype of times and step sizes, which pnode keeps in float64.
            if not (isinstance(value, torch.dtype) and value.is_floating_point):
                raise TypeError(f"options['dtype'] must be a floating dtype, not {value!r}.")
            continue
        keyword = _KEYWORD_BY_OPTION.get(name)
        if keyword is None:
            raise ValueError(format_unknown_name("option", name, [*_KEYWORD_BY_OPTION, "dtype"]))
        if keyword in settings:
            raise ValueError(f"Pass options[{name!r}] or {keyword}=, not both.")
        settings[keyword] = value
