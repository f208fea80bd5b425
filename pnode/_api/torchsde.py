"""The functions of torchsde, implemented as calls of `solve`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pnode._api.solve import check_keyword_names, solve
from pnode._checkpointing.checkpoints import Checkpoints
from pnode._core.results import format_unknown_name
from pnode._core.types import Scalar, Times
from pnode._equations.driven.types import JointSDE, StochasticTerms
from pnode._methods.catalog import UNSUPPORTED_METHODS

# For each key of torchsde's `names`, the default name of the method.
_METHOD_NAMES = {
    "drift": "f",
    "diffusion": "g",
    "prior_drift": "h",
    "diffusion_prod": "g_prod",
    "drift_and_diffusion": "f_and_g",
    "drift_and_diffusion_prod": "f_and_g_prod",
}
_MIN_DIFFUSION = 1e-7  # The log-ratio divides by at least this magnitude.


def sdeint(
    sde: Any,
    y0: Tensor,
    ts: Times,
    bm: Any = None,
    method: str | None = None,
    dt: Scalar = 1e-3,
    adaptive: bool = False,  # noqa: FBT001, FBT002
    rtol: Any = None,
    atol: Any = None,
    dt_min: Any = None,
    options: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
    logqp: bool = False,  # noqa: FBT001, FBT002
    extra: bool = False,  # noqa: FBT001, FBT002
    extra_solver_state: Sequence[Tensor] | None = None,
    **settings: Any,
) -> Any:
    """Solve dy = f(t, y) dt + g(t, y) dW with the interface of `torchsde.sdeint`.

    Args:
        sde: An object with the attributes `noise_type` and `sde_type` of an `SDE`, and with the
            methods `f` and `g`, or torchsde's `f_and_g`, `g_prod` or `f_and_g_prod`.
        y0: The state at `ts[0]`.
        ts: The output times.
        bm: A function from two times to the increment of W, such as `torchsde.BrownianInterval`.
            By default the noise follows torch's seed.
        method: "euler", "milstein", "midpoint", "heun", or another method that suits an `SDE`. The
            default is "midpoint" for a Stratonovich equation. For an Ito equation it is "milstein"
            with diagonal noise, and otherwise "euler".
        dt: The step size.
        adaptive: Must be False.
        rtol: Ignored, as it is by torchsde with fixed steps.
        atol: Ignored.
        dt_min: Ignored.
        options: torchsde's solver options. Its only key is `grad_free`, which must be False.
        names: Other names for the methods of `sde`, by torchsde's keys, such as "drift".
        logqp: Whether to return the KL divergence from the SDE whose drift is the method `h`.
        extra: Whether to return the solver's extra state, which is an empty tuple.
        extra_solver_state: Must be None or empty.
        **settings: Further keywords of `solve`, except `cost` and `event`.

    Returns:
        The states at `ts`, with time first. With `logqp` or `extra`, a tuple that continues with
        the divergence over each interval of `ts`, and then with the extra state.

    Raises:
        TypeError: `y0` is not a tensor, or `settings` contains an invalid keyword.
        ValueError: `sde` lacks an attribute, or the method or the steps are not supported.
        SolverError: The solve could not reach `ts[-1]`.

    Examples:
        >>> class Growth:
        ...     noise_type = "diagonal"
        ...     sde_type = "ito"
        ...     def f(self, t, y):
        ...         return y
        ...     def g(self, t, y):
        ...         return 0.1 * y
        >>> ys = pnode.sdeint(Growth(), torch.ones(4000, 1), [0, 1], dt=0.01)
        >>> round(ys[-1].mean().item(), 1)
        2.7
    """
    if not isinstance(y0, Tensor):
        raise TypeError(f"y0 must be a tensor, not {type(y0).__name__}. Otherwise use pnode.SDE.")
    if settings.get("cost") is not None or settings.get("event") is not None:
        raise TypeError("sdeint takes no cost or event. Use pnode.solve with a pnode.SDE.")
    for name in ("noise_type", "sde_type"):
        if not hasattr(sde, name):
            raise ValueError(f"sde needs the attribute {name}, with a value as for pnode.SDE.")
    check_solver_options(options, extra_solver_state, adaptive=adaptive)

    methods = _find_methods(sde, names or {})
    if logqp:
        terms = _make_log_ratio_terms(methods, is_diagonal=sde.noise_type == "diagonal")
        y0 = _append_zeros(y0, -1)
    else:
        terms = _make_terms(methods, bm, is_diagonal=sde.noise_type == "diagonal")
    equation = JointSDE(terms, sde.noise_type, sde.sde_type)
    method = _select_method(method, equation)
    check_keyword_names({"method": method, **settings})
    ys = solve(equation, y0, ts, method=method, step_size=dt, brownian=bm, **settings).ys

    results = (ys[..., :-1], ys[..., -1].diff(dim=0)) if logqp else (ys,)
    if extra:
        return *results, ()
    return results if logqp else ys


def sdeint_adjoint(
    sde: Any,
    y0: Tensor,
    ts: Times,
    bm: Any = None,
    method: str | None = None,
    adjoint_method: str | None = None,
    dt: Scalar = 1e-3,
    adaptive: bool = False,  # noqa: FBT001, FBT002
    adjoint_adaptive: Any = None,
    rtol: Any = None,
    adjoint_rtol: Any = None,
    atol: Any = None,
    adjoint_atol: Any = None,
    dt_min: Any = None,
    options: Mapping[str, Any] | None = None,
    adjoint_options: Mapping[str, Any] | None = None,
    adjoint_params: Any = None,
    names: Mapping[str, str] | None = None,
    logqp: bool = False,  # noqa: FBT001, FBT002
    extra: bool = False,  # noqa: FBT001, FBT002
    extra_solver_state: Sequence[Tensor] | None = None,
    **settings: Any,
) -> Any:
    """Solve like `sdeint`, but store one state for each step instead of autograd graphs.

    The gradient equals that of `sdeint`. The backward pass is the discrete adjoint of the forward
    steps and finds the parameters itself, so the `adjoint_*` arguments of
    `torchsde.sdeint_adjoint` are accepted and ignored.

    Args:
        sde: The equation, as for `sdeint`.
        y0: The state at `ts[0]`.
        ts: The output times.
        bm: The Brownian motion, as for `sdeint`.
        method: The method, as for `sdeint`.
        adjoint_method: Ignored.
        dt: The step size.
        adaptive: Must be False.
        adjoint_adaptive: Ignored.
        rtol: Ignored.
        adjoint_rtol: Ignored.
        atol: Ignored.
        adjoint_atol: Ignored.
        dt_min: Ignored.
        options: As for `sdeint`.
        adjoint_options: Ignored.
        adjoint_params: Ignored.
        names: As for `sdeint`.
        logqp: As for `sdeint`.
        extra: As for `sdeint`.
        extra_solver_state: As for `sdeint`.
        **settings: As for `sdeint`. `checkpoints` defaults to `Checkpoints(graphs=False)`.

    Returns:
        The result of `sdeint`, whose errors this function also raises.

    Examples:
        >>> from types import SimpleNamespace
        >>> sde = SimpleNamespace(noise_type="diagonal", sde_type="ito")
        >>> sde.f = lambda t, y: -y
        >>> sde.g = lambda t, y: torch.ones_like(y)
        >>> y0 = torch.ones(1, 1, requires_grad=True)
        >>> pnode.sdeint_adjoint(sde, y0, [0, 1], dt=0.01)[-1].backward()
        >>> round(y0.grad.item(), 3)
        0.366
    """
    if settings.get("checkpoints") is None:
        settings["checkpoints"] = Checkpoints(graphs=False)
    return sdeint(
        sde,
        y0,
        ts,
        bm,
        method,
        dt,
        adaptive,
        options=options,
        names=names,
        logqp=logqp,
        extra=extra,
        extra_solver_state=extra_solver_state,
        **settings,
    )


def check_solver_options(
    options: Mapping[str, Any] | None, extra_solver_state: object, *, adaptive: bool
) -> None:
    """Raise ValueError for an argument of torchsde that selects a scheme that pnode lacks."""
    if adaptive:
        raise ValueError(
            "adaptive=True is not supported, because an SDE needs fixed steps. Pass a smaller dt."
        )
    for name, value in (options or {}).items():
        if name != "grad_free":
            raise ValueError(format_unknown_name("option", name, ["grad_free"]))
        if value:
            raise ValueError(
                "There is no derivative-free Milstein method. The nearest is method='milstein' "
                "without options['grad_free']."
            )
    if extra_solver_state:
        raise ValueError("No method has an extra_solver_state. Pass None.")


def _select_method(method: str | None, equation: JointSDE) -> str | None:
    """Return the method of `solve`, where None is its default for the equation."""
    is_ito = equation.sde_type == "ito"
    has_milstein = equation.noise_type == "diagonal" and equation.terms.evaluate_terms is not None
    if method == "srk":  # The nearest method depends on the equation.
        nearest = UNSUPPORTED_METHODS[method] if has_milstein else "euler" if is_ito else "heun"
        raise ValueError(f"There is no method 'srk'. The nearest is method={nearest!r}.")
    return "milstein" if method is None and is_ito and has_milstein else method


def _find_methods(sde: Any, names: Mapping[str, str]) -> dict[str, Any]:
    """Return the methods that `sde` has, by their default names."""
    methods = {}
    for key, default_name in _METHOD_NAMES.items():
        name = names.get(key, default_name)
        if hasattr(sde, name):
            methods[default_name] = getattr(sde, name)
    return methods


def _make_terms(methods: dict[str, Any], bm: Any, *, is_diagonal: bool) -> StochasticTerms:
    """Combine the methods, with torchsde's preference for those that compute more at once."""
    f, g, g_prod = map(methods.get, ("f", "g", "g_prod"))
    evaluate_terms = methods.get("f_and_g")
    if evaluate_terms is None and f is not None and g is not None:

        def evaluate_terms(t: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            return f(t, y), g(t, y)

    evaluate_product = methods.get("f_and_g_prod")
    if evaluate_product is None and f is not None and g_prod is not None:

        def evaluate_product(t: Tensor, y: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
            return f(t, y), g_prod(t, y, noise)

    if evaluate_terms is None and evaluate_product is None:
        raise ValueError(
            "sde needs the methods f and g, or f and g_prod, or f_and_g, or f_and_g_prod, and has "
            f"{list(methods)}. Define them, or pass their names in names."
        )
    channel_count = None
    if evaluate_terms is None and not is_diagonal:
        if not hasattr(bm, "shape"):
            raise ValueError(
                "sde has no method g, so the number of noise channels is unknown. Define g, or "
                "pass a bm that has a shape."
            )
        channel_count = bm.shape[-1]
    user_functions = tuple(method for name, method in methods.items() if name != "h")
    return StochasticTerms(user_functions, evaluate_terms, evaluate_product, channel_count)


def _make_log_ratio_terms(methods: dict[str, Any], *, is_diagonal: bool) -> StochasticTerms:
    """Return the terms of a state whose last entry integrates |u|^2 / 2, where g u = f - h."""
    f, g, h = map(methods.get, "fgh")
    if f is None or g is None or h is None:
        raise ValueError(
            f"logqp=True needs f, g and h, the prior drift, and sde has {list(methods)}. "
            "Define them, or pass their names in names."
        )

    def evaluate_terms(t: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        y = state[..., :-1]
        drift = f(t, y)
        difference = drift - h(t, y)
        diffusion = g(t, y)
        if is_diagonal:
            u = difference / torch.where(
                diffusion.abs() > _MIN_DIFFUSION, diffusion, _MIN_DIFFUSION
            )
        else:
            u = (diffusion.pinverse() @ difference.unsqueeze(-1)).squeeze(-1)
        rate = u.square().sum(-1, keepdim=True) / 2
        return torch.cat([drift, rate], -1), _append_zeros(diffusion, -1 if is_diagonal else -2)

    return StochasticTerms((f, g, h), evaluate_terms)


def _append_zeros(tensor: Tensor, dim: int) -> Tensor:
    """Add one entry to the dimension `dim`, which counts from the end."""
    return torch.nn.functional.pad(tensor, (0, 0) * (-1 - dim) + (0, 1))
