"""An equation and its tangent linear model, combined into one equation for the same integrator.

Each leaf of the combined state is a stack: index 0 holds the value, and each further index holds
the derivative in one direction. A Runge-Kutta step of the combined equation is exactly the step of
the original equation together with the derivative of that step.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode

from pnode._core.layout import StateLayout
from pnode._core.types import Leaves
from pnode._equations.system import System
from pnode._rhs.captures.side_effects import SideEffectState
from pnode._rhs.compile.tracing_mode import TracingMode
from pnode._rhs.functions import CallSignature, StageFunction, TraceKey
from pnode._rhs.graph.boundary import backprop, backprop_if_differentiable
from pnode._rhs.graph.proxies import suspend_proxies

# Maps a function and the stacks of its arguments to the stacks of its results.
type Jvp = Callable[[Callable[[Leaves], Leaves], Leaves], Leaves]
type _ContextFactory = Callable[[], AbstractContextManager[Any]]

_DUAL_LEVEL = 0  # PyTorch does not support nested levels.
# The public wrappers in `torch.autograd.forward_ad` take three times as long.
_make_dual = torch._make_dual
_unpack_dual = torch._unpack_dual
_unbind_copy: Any = torch.unbind_copy  # Its type stub says that it returns None.
_are_transforms_active = torch._C._are_functorch_transforms_active


def make_stacked_layout(layout: StateLayout, direction_count: int) -> StateLayout:
    """Return the layout of stacks that hold a value and `direction_count` tangents."""
    leaves = (
        replace(leaf, shape=torch.Size([1 + direction_count, *leaf.shape]), channels_last=False)
        for leaf in layout.leaves
    )
    return replace(layout, leaves=tuple(leaves))


def make_tangent_system(
    system: System,
    layout: StateLayout,
    jvp: Jvp,
    side_effects: SideEffectState | None = None,
    trace_key: TraceKey | None = None,
) -> System:
    """Return the system that propagates stacks of values and tangents.

    Args:
        system: The system of the values.
        layout: The layout of the values, without the stack dimension.
        jvp: Evaluates a function together with its tangents.
        side_effects: The RNG state and buffers of a caller that restores them after this solve.
        trace_key: What determines the operators of all functions with their tangents, if known.
    """
    # Stage kinds that share a function must still share one, since `id(call)` identifies it.
    converted: dict[int, StageFunction] = {}

    def convert_function(function: StageFunction) -> StageFunction:
        key = id(function.call)
        if key not in converted:
            call = _make_stacked_call(function, layout, jvp)
            if side_effects is not None:
                call = partial(_call_observed, side_effects, key, call)
            is_user = function.signature is CallSignature.USER
            signature = CallSignature.SLOPE if is_user else function.signature
            # Dual tensors add only operators to f's, so the result is pure if f is.
            user_functions = (function.call,) if is_user and jvp is jvp_forward_ad else ()
            converted[key] = function._replace(
                call=call, signature=signature, user_functions=user_functions, trace_key=trace_key
            )
        return converted[key]

    return System(
        None,
        convert_function(system.slope),
        convert_function(system.stage),
        None if system.explicit_term is None else convert_function(system.explicit_term),
        system.algebraic_projectors,
        has_singular_mass=system.has_singular_mass,
    )


def _call_observed(
    side_effects: SideEffectState, key: int, call: Callable[..., Leaves], *args: Any
) -> Leaves:
    """Let `side_effects` observe a call, unless the tracer is checking that it has none."""
    return call(*args) if _is_tracing() else side_effects.run_function(key, call, *args)


def _is_tracing() -> bool:
    return isinstance(_get_current_dispatch_mode(), TracingMode)


def _make_stacked_call(
    function: StageFunction, layout: StateLayout, jvp: Jvp
) -> Callable[..., Leaves]:
    def call_on_stacks(_: StateLayout, time: Tensor, *arguments: Leaves) -> Leaves:
        stacks = [stack for argument in arguments for stack in argument]
        return jvp(lambda values: function.call_on_leaves(layout, time, values), stacks)

    def call_with_input(_: StateLayout, time: Tensor, stacks: Leaves, inputs: Leaves) -> Leaves:
        return jvp(lambda values: function.call_on_leaves(layout, time, values + inputs), stacks)

    return call_on_stacks if function.fill_extra_argument is None else call_with_input


def jvp_forward_ad(function: Callable[[Leaves], Leaves], stacks: Leaves) -> Leaves:
    """Compute a JVP in one direction with dual tensors.

    The direction includes the tangents of any dual tensors that `function` captures.
    """
    if _is_tracing():
        # The tracer removes the clones that f does not need, which it cannot for `unbind_copy`.
        duals = [_make_dual(stack[0].clone(), stack[1].clone(), _DUAL_LEVEL) for stack in stacks]
        # Its proxy of a captured non-leaf tensor would have no tangent.
        with suspend_proxies(), _ConstantLinearMode():
            return list(map(stack_dual, function(duals)))
    duals = [
        _make_dual(value, tangent, _DUAL_LEVEL) for value, tangent in map(_unbind_copy, stacks)
    ]
    # A user's function mode would mistake the product with a tangent for a call of the layer.
    has_user_mode = any(
        type(mode) is not DeviceContext for mode in _get_current_function_mode_stack()
    )
    with nullcontext() if has_user_mode else _ConstantLinearMode():
        results = function(duals)
    return [stack_dual(result) for result in results]


class _ConstantLinearMode(TorchFunctionMode):
    """Evaluates a linear layer whose parameters have no tangent with two matrix products.

    PyTorch's forward-mode formula adds a third product, with a weight tangent of zeros.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs:
            return func(*args, **kwargs)
        if func is not linear or types or torch.is_grad_enabled() or _are_transforms_active():
            return func(*args)
        value, tangent = _unpack_dual(args[0], _DUAL_LEVEL)
        if tangent is None or any(map(_has_tangent, args[1:])):
            return func(*args)
        weight = args[1]
        dual = _make_dual(linear(value, *args[1:]), linear(tangent, weight), _DUAL_LEVEL)
        return dual.clone()  # The dual is a view, on which some in-place operations fail.


def _has_tangent(tensor: Tensor | None) -> bool:
    return tensor is not None and _unpack_dual(tensor, _DUAL_LEVEL)[1] is not None


def stack_dual(dual: Tensor) -> Tensor:
    """Return the stack of a dual tensor's value and tangent. A missing tangent is zero."""
    value, tangent = _unpack_dual(dual, _DUAL_LEVEL)
    return torch.stack([value, torch.zeros_like(value) if tangent is None else tangent.to(value)])


def make_double_backward_jvp(
    parameters: list[Tensor], directions: Sequence[Tensor | None] | None, context: _ContextFactory
) -> Jvp:
    """Return a JVP in several directions that uses two backward passes.

    A VJP is linear in its cotangent, so its VJP with respect to that cotangent is a JVP.

    Args:
        parameters: The tensors that the function captures and that may have tangents.
        directions: For each parameter, its tangents along a leading dimension, or `None` for zero.
            If the argument itself is `None`, each entry of each parameter is one direction.
        context: Returns the context in which the function runs.
    """

    def apply_jvp(function: Callable[[Leaves], Leaves], stacks: Leaves) -> Leaves:
        create_graph = torch.is_grad_enabled() and any(stack.requires_grad for stack in stacks)
        with torch.enable_grad():
            values = [
                stack[0]
                if create_graph and stack.requires_grad
                else stack[0].detach().requires_grad_()
                for stack in stacks
            ]
            with context():
                results = function([value.clone() for value in values])
            tangents: list[Tensor | None] = [stack[1:] for stack in stacks]
            direction_count = len(stacks[0]) - 1
            if directions is None:
                state_terms = compute_jvps(
                    results, values, tangents, direction_count, create_graph=create_graph
                )
                parameter_terms = compute_jacobians(results, parameters, create_graph=create_graph)
                result_tangents = list(map(torch.add, state_terms, parameter_terms, strict=True))
            else:
                tangents += directions
                result_tangents = compute_jvps(
                    results,
                    values + parameters,
                    tangents,
                    direction_count,
                    create_graph=create_graph,
                )
        return [
            torch.cat([result.unsqueeze(0), tangent])
            for result, tangent in zip(results, result_tangents, strict=True)
        ]

    return apply_jvp


def make_single_direction_jvp(
    parameters: Leaves, directions: Sequence[Tensor | None], context: _ContextFactory
) -> Jvp:
    """Return a JVP like that of `make_double_backward_jvp`, for exactly one direction.

    Here `directions` have the shapes of the parameters. Slicing a dimension of directions would
    take as long as evaluating a small f.
    """

    def apply_jvp(function: Callable[[Leaves], Leaves], stacks: Leaves) -> Leaves:
        create_graph = torch.is_grad_enabled() and all(stack.requires_grad for stack in stacks)
        with torch.enable_grad():
            pairs = [
                (stack if create_graph else stack.detach().requires_grad_()).unbind()
                for stack in stacks
            ]
            values, tangents = map(list, zip(*pairs, strict=True))
            with context():
                results = function([value.clone() for value in values])
            result_tangents = compute_jvps(
                results,
                values + parameters,
                [*tangents, *directions],
                None,
                create_graph=create_graph,
            )
        return list(map(torch.stack, zip(results, result_tangents, strict=True)))

    return apply_jvp


def compute_jvps(
    results: Leaves,
    inputs: Leaves,
    tangents: Sequence[Tensor | None],
    direction_count: int | None,
    *,
    create_graph: bool,
) -> Leaves:
    """Multiply the Jacobian of `results` with tangents of `inputs`, by two backward passes.

    Args:
        results: The outputs of an autograd graph.
        inputs: The tensors with respect to which `results` are differentiated.
        tangents: For each input, its tangents, or `None` for zero.
        direction_count: The size of the leading dimension of the tangents. It is `None` if there
            is one direction and no such dimension.
        create_graph: Whether to record the graph of the products, so that they are differentiable.

    Returns:
        The tangents of each result, which are zero if it does not depend on the inputs.
    """
    outputs = [result for result in results if result.requires_grad]
    active = [pair for pair in zip(inputs, tangents, strict=True) if pair[1] is not None]
    cotangents = [torch.zeros_like(output, requires_grad=True) for output in outputs]
    products: Sequence[Tensor | None] = [None] * len(outputs)
    if outputs and active:
        vjps = backprop(tuple(outputs), cotangents, tuple(x for x, _ in active), create_graph=True)
        used_vjps = []
        used_tangents: list[Any] = []
        for vjp, (_, tangent) in zip(vjps, active, strict=True):
            if vjp is not None:
                used_vjps.append(vjp)
                used_tangents.append(tangent)
        products = _compute_batched_vjps(
            used_vjps, cotangents, used_tangents, direction_count, create_graph=create_graph
        )

    remaining_products = iter(products)
    leading_shape = () if direction_count is None else (direction_count,)
    result_tangents = []
    for result in results:
        product = next(remaining_products) if result.requires_grad else None
        if product is None:
            product = result.new_zeros((*leading_shape, *result.shape))
        result_tangents.append(product)
    return result_tangents


def compute_jacobians(results: Leaves, parameters: Leaves, *, create_graph: bool) -> Leaves:
    """Compute the Jacobians of `results` by JVPs or by VJPs, whichever needs fewer products.

    Args:
        results: The outputs of an autograd graph.
        parameters: The tensors with respect to which `results` are differentiated.
        create_graph: Whether to record the graph of the Jacobians, so that they are differentiable.

    Returns:
        For each result, a tensor of shape `(n, *result.shape)`, where `n` is the total number of
        entries in `parameters`.
    """
    sizes = [parameter.numel() for parameter in parameters]
    direction_count = sum(sizes)
    if sum(result.numel() for result in results) > direction_count:
        identity_blocks = torch.eye(direction_count).split(sizes, 1)
        tangents = [
            block.to(parameter).reshape(direction_count, *parameter.shape)
            for block, parameter in zip(identity_blocks, parameters, strict=True)
        ]
        return compute_jvps(
            results, parameters, tangents, direction_count, create_graph=create_graph
        )

    def compute_by_vjps(result: Tensor) -> Tensor:
        if result.is_complex():
            return torch.complex(compute_by_vjps(result.real), compute_by_vjps(result.imag))
        row_count = result.numel()
        cotangents = torch.eye(row_count).to(result).view(row_count, *result.shape)
        grads = _compute_batched_vjps(
            [result], parameters, [cotangents], row_count, create_graph=create_graph
        )
        blocks = [
            result.new_zeros(row_count, size) if grad is None else grad.reshape(row_count, size)
            for grad, size in zip(grads, sizes, strict=True)
        ]
        jacobian = torch.cat([block.to(result) for block in blocks], 1)
        return jacobian.T.reshape(direction_count, *result.shape)

    return list(map(compute_by_vjps, results))


def _compute_batched_vjps(
    outputs: Leaves,
    inputs: Leaves,
    cotangents: Leaves,
    batch_size: int | None,
    *,
    create_graph: bool,
) -> list[Tensor | None]:
    """Compute VJPs for cotangents with a leading dimension of `batch_size`, or none if `None`."""
    if batch_size is None:
        return list(
            backprop_if_differentiable(outputs, cotangents, inputs, create_graph=create_graph)
        )
    pairs = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
    if not pairs or batch_size == 0:
        return [None] * len(inputs)
    is_batched = batch_size > 1  # A batch of one runs without vmap.
    grads = torch.autograd.grad(
        [output for output, _ in pairs],
        inputs,
        tuple(cotangent if is_batched else cotangent[0] for _, cotangent in pairs),
        retain_graph=True,
        create_graph=create_graph,
        allow_unused=True,
        is_grads_batched=is_batched,
    )
    return [grad if grad is None or is_batched else grad.unsqueeze(0) for grad in grads]
