"""A check that autograd differentiates the backward pass of f correctly.

A JVP by double backward takes two nested backward passes, and its gradient takes three. Some fused
kernels silently return wrong results for those, and a custom backward may not be differentiable.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pnode._core.layout import StateLayout
from pnode._core.types import Leaves
from pnode._equations.signals.breakpoints import probe_without_side_effects
from pnode._rhs.captures.generators import make_seeded_sampler
from pnode._rhs.functions import StageFunction
from pnode._rhs.graph.boundary import PROXY_NODE, backprop_if_differentiable
from pnode._rhs.process_flags import SharedOverride
from pnode._rhs.unfused_norms import UnfusedNorms

# Returns a context in which to evaluate f.
type ContextFactory = Callable[[], AbstractContextManager[Any]]

# The fraction of the first product's scale that every tolerance includes. The second derivatives
# of a linear f are pure rounding error, so their own scale is not a usable tolerance.
_SCALE_FLOOR = 1e-2

_use_math_attention = SharedOverride(lambda: sdpa_kernel(SDPBackend.MATH))


class _InnerProduct(NamedTuple):
    value: Tensor
    scale: float  # The 2-norm of the summed terms.


def select_tangent_context(
    calls: Sequence[tuple[StageFunction, Leaves]],
    layout: StateLayout,
    t: float,
    parameters: list[Tensor],
    *,
    needs_second_order: bool,
) -> ContextFactory:
    """Return a context in which double backward gives correct JVPs, with fused kernels if possible.

    Args:
        calls: The functions to check, each with its arguments.
        layout: The layout of the state.
        t: The time at which to evaluate the functions.
        parameters: The captured tensors with respect to which they are also differentiated.
        needs_second_order: Whether the gradients of the JVPs must be correct too.

    Raises:
        NotImplementedError: The check fails even without fused kernels.
    """
    cause = None
    for context in (nullcontext, _disable_fused_kernels):
        try:
            with (
                probe_without_side_effects([function.call for function, _ in calls], layout),
                torch.enable_grad(),
            ):
                if all(
                    _passes_adjoint_test(
                        function,
                        arguments,
                        layout,
                        t,
                        parameters,
                        context,
                        second_order=needs_second_order,
                    )
                    for function, arguments in calls
                ):
                    return context
        except RuntimeError as error:
            cause = error
    raise NotImplementedError(
        "Second derivatives and online sensitivities differentiate f's backward pass, which fails "
        "or gives incorrect results for this f. Replace any custom autograd.Function or fused "
        "kernel in f with standard torch operators."
    ) from cause


def _passes_adjoint_test(
    function: StageFunction,
    arguments: Leaves,
    layout: StateLayout,
    t: float,
    parameters: list[Tensor],
    context: ContextFactory,
    *,
    second_order: bool,
) -> bool:
    """Return whether `(J^T u) . v` equals `u . (J v)` for random u and v.

    With `second_order`, the derivatives of both sides in a random direction w must agree too.
    """
    sample_like = make_seeded_sampler()
    leaves = [argument.detach().requires_grad_() for argument in arguments]
    with context():
        time = layout.make_time_tensor(t)
        results = function.apply(layout, t, time, [leaf.clone() for leaf in leaves])
    # A factor of zero can hide the error of a fused norm at these arguments, so none is accepted.
    if second_order and _has_fused_norm(results):
        return False

    inputs = leaves + parameters
    u = [sample_like(result).requires_grad_() for result in results]
    v = list(map(sample_like, inputs))
    vjp = _compute_vjp(results, inputs, u)
    left = _compute_inner_product(vjp, v)
    right = _compute_inner_product(u, _compute_vjp(vjp, u, v))
    comparisons = [(left, right)]
    if second_order:
        w = list(map(sample_like, inputs))
        left_derivative = _differentiate_along(left.value, inputs, w)
        right_derivative = _differentiate_along(right.value, inputs, w)
        comparisons.append((left_derivative, right_derivative))

    eps = max([layout.eps, *(torch.finfo(parameter.dtype).eps for parameter in parameters)])
    min_scale = left.scale * _SCALE_FLOOR
    return not any(
        abs(a.value - b.value) > eps**0.5 * (a.scale + b.scale + min_scale) for a, b in comparisons
    )


def _compute_vjp(outputs: Leaves, inputs: Leaves, cotangents: Leaves) -> Leaves:
    """Compute a differentiable VJP, with zeros for the inputs that `outputs` do not depend on."""
    grads = backprop_if_differentiable(outputs, cotangents, inputs, create_graph=True)
    return [
        torch.zeros_like(tensor) if grad is None else grad
        for grad, tensor in zip(grads, inputs, strict=True)
    ]


def _compute_inner_product(left: Leaves, right: Leaves) -> _InnerProduct:
    terms = torch.cat([(a.conj() * b).real.reshape(-1) for a, b in zip(left, right, strict=True)])
    return _InnerProduct(terms.sum(), terms.detach().norm().item())


def _differentiate_along(scalar: Tensor, inputs: Leaves, direction: Leaves) -> _InnerProduct:
    gradient = _compute_vjp([scalar], inputs, [torch.ones_like(scalar)])
    return _compute_inner_product(gradient, direction)


def _has_fused_norm(results: Leaves) -> bool:
    """Return whether the graph of f has a normalization whose third derivative is unreliable."""
    pending: list[Any] = [result.grad_fn for result in results]
    visited = set()
    while pending:
        node = pending.pop()
        if node is None or node in visited or type(node) is PROXY_NODE:
            continue
        visited.add(node)
        name = type(node).__name__
        is_training = getattr(node, "_saved_training", False)
        if "LayerNorm" in name or "WeightNorm" in name or ("BatchNorm" in name and is_training):
            return True
        pending += [next_node for next_node, _ in node.next_functions]
    return False


@contextmanager
def _disable_fused_kernels() -> Iterator[None]:
    with UnfusedNorms(), _use_math_attention:
        yield
