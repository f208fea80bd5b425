"""The solver function of torchcde, implemented as a call of `solve`."""

from typing import Any

from pnode._api.torchdiffeq import odeint, odeint_adjoint
from pnode._api.torchsde import check_solver_options
from pnode._core.layout import StateLayout
from pnode._core.results import format_unknown_name
from pnode._core.types import State, StateFunction, Times
from pnode._equations.driven.types import CDE

_BACKENDS = ["torchdiffeq", "torchsde"]
_DEFAULT_TOLERANCES: dict[str, Any] = {"rtol": 1e-4, "atol": 1e-6}


def cdeint(
    X: Any,
    func: StateFunction,
    z0: State,
    t: Times,
    adjoint: bool = True,  # noqa: FBT001, FBT002
    backend: str = "torchdiffeq",
    **keywords: Any,
) -> Any:
    """Solve dz = func(t, z) dX with the interface of `torchcde.cdeint`.

    Args:
        X: The control, as for `CDE`. torchcde's splines are accepted.
        func: The vector field, as for `CDE`.
        z0: The state at `t[0]`.
        t: The output times.
        adjoint: Whether to store one state for each step instead of autograd graphs, as
            `odeint_adjoint` does. The gradient is the same.
        backend: "torchdiffeq" or "torchsde", the library whose keywords follow. With "torchsde",
            steps have the fixed size `dt`, and the default method is "midpoint".
        **keywords: Keywords of `odeint` or `odeint_adjoint`, or those of torchsde's fixed steps.
            `rtol` defaults to 1e-4, and `atol` to 1e-6.

    Returns:
        The states at `t`, in the structure of `z0`, with time as the second to last dimension.

    Raises:
        TypeError: `X` has no method `derivative`, or a keyword is unknown.
        ValueError: The shapes do not match, or `backend` or the method is not supported.
        SolverError: The solve could not reach `t[-1]`.

    Examples:
        >>> control = pnode.Signal([0, 1], torch.tensor([[[0.0, 0.0]], [[1.0, 2.0]]]))
        >>> zs = pnode.cdeint(control, lambda t, z: torch.ones(1, 3, 2), torch.zeros(1, 3), [0, 1])
        >>> zs.round().tolist()
        [[[0.0, 0.0, 0.0], [3.0, 3.0, 3.0]]]
    """
    if backend not in _BACKENDS:
        raise ValueError(format_unknown_name("backend", backend, _BACKENDS))
    if backend == "torchsde":
        keywords = _convert_torchsde_keywords(keywords, func)
    interface = odeint_adjoint if adjoint else odeint
    zs = interface(CDE(func, X), z0, t, **_DEFAULT_TOLERANCES | keywords)
    layout, leaves = StateLayout.from_state(zs)
    return layout.unflatten([leaf.movedim(0, max(leaf.dim() - 2, 0)) for leaf in leaves])


def _convert_torchsde_keywords(keywords: dict[str, Any], func: object) -> dict[str, Any]:
    """Return the keywords of `odeint` that take the steps of torchsde, which has no noise here."""
    check_solver_options(
        keywords.pop("options", None),
        keywords.pop("extra_solver_state", None),
        adaptive=keywords.pop("adaptive", False),
    )
    for name in ("bm", "dt_min", "adjoint_adaptive"):
        keywords.pop(name, None)
    is_ito = getattr(func, "sde_type", None) == "ito"
    method = keywords.pop("method", None) or ("euler" if is_ito else "midpoint")
    return {"method": method, "step_size": keywords.pop("dt", 1e-3), "interp": "linear", **keywords}
