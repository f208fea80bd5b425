"""Solves under `torch.autograd.forward_ad`."""

from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from pnode._api.driver import SolveDriver
from pnode._api.tangent_driver import TangentDriver
from pnode._autograd.batched_cotangents import is_legacy_vmap_active
from pnode._core.communicator import Communicator
from pnode._core.layout import StateLayout
from pnode._core.results import Solution, Stats
from pnode._core.types import Leaves
from pnode._equations.tangent import stack_dual
from pnode._rhs.captures.replay import collect_captures
from pnode._rhs.captures.side_effects import SideEffectState

_TIME_KEYWORDS = ("t", "step_size", "grid", "jumps", "stops")


def solve_with_duals(communicator: Communicator, keywords: dict[str, Any]) -> Solution:
    """Solve inside a dual level, and return the outputs as dual tensors.

    The solve that computes the tangents stores nothing for a backward pass. If gradients are
    enabled, its side effects are undone, and a second solve computes differentiable primal outputs.

    Args:
        communicator: The communicator of the solve.
        keywords: All arguments of `solve` except `comm`.

    Raises:
        NotImplementedError: There is an event, or a time has a tangent.
    """
    _check_supported(keywords)
    # `make_dual` loads the JVP decompositions, but the stages create dual tensors without it.
    forward_ad._maybe_load_decompositions()
    layout, y0 = StateLayout.from_state(keywords["y0"])
    if keywords["compile"] is True:  # Only a pure f is traced, and any other runs in eager mode.
        keywords = keywords | {"compile": None}

    def solve_tangents(side_effects: SideEffectState | None) -> tuple[Leaves, Stats]:
        """Return stacks whose second dimension has the primal at 0 and the tangent at 1."""
        with torch.no_grad():
            driver = TangentDriver(communicator, **keywords)
            return driver.run([stack_dual(leaf) for leaf in y0], None, side_effects)

    if not torch.is_grad_enabled():
        stacks, stats = solve_tangents(None)
        duals = [forward_ad.make_dual(stack[:, 0].clone(), stack[:, 1].clone()) for stack in stacks]
        return Solution(layout.unflatten(duals), stats)

    side_effects = SideEffectState.from_captures(collect_captures(keywords["equation"]), layout)
    with side_effects.preserve_state():
        stacks, _ = solve_tangents(side_effects)
    with forward_ad._set_fwd_grad_enabled(mode=False):
        solution = SolveDriver(communicator, **keywords).run()
    _, primals = StateLayout.from_state(solution.ys)
    duals = [
        forward_ad.make_dual(primal, _NonDifferentiableTangent.apply(primal, [stack[:, 1].clone()]))
        for primal, stack in zip(primals, stacks, strict=True)
    ]
    return replace(solution, ys=layout.unflatten(duals))


def _check_supported(keywords: dict[str, Any]) -> None:
    """Raise a NotImplementedError for what forward mode does not support."""
    if is_legacy_vmap_active():
        raise NotImplementedError(
            'Forward mode takes one tangent at a time, so strategy="forward-mode" is not '
            "supported. Use torch.func.jacfwd or torch.func.hessian."
        )
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
        raise NotImplementedError(
            "A solve cannot be traced by torch.func.linearize. Use torch.func.jvp."
        )
    if keywords["event"] is not None:
        raise NotImplementedError("Forward mode does not cover events. Use backward.")
    for name in _TIME_KEYWORDS:
        for time in tree_leaves(keywords[name]):
            if isinstance(time, Tensor) and forward_ad.unpack_dual(time).tangent is not None:
                raise NotImplementedError(
                    "Forward mode cannot differentiate with respect to the times of a solve, but "
                    f"{name} has a tangent. Use backward."
                )


class _NonDifferentiableTangent(torch.autograd.Function):
    """Makes backpropagation through a tangent raise an error instead of omitting its gradient.

    The tangent depends on the inputs of the solve, but no graph records how. It is passed in a list
    so that autograd does not treat it as an input.
    """

    @staticmethod
    def forward(ctx: Any, primal: Tensor, boxed_tangent: list[Tensor]) -> Tensor:
        return boxed_tangent[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise NotImplementedError(
            "A forward-mode tangent of a solve cannot be differentiated. For a second derivative "
            "use torch.autograd.grad with create_graph=True."
        )
