"""Linear maps across ranks, as one PyTorch operator that can be traced and differentiated.

`torch.ops.pnode.exchange(x, collective_id, transposed)` applies a `Collective` or its transpose.
Because the map is linear, the backward pass is the same operator with `transposed` inverted, and
derivatives of any order follow.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from pnode._core.communicator import Communicator, active_solve
from pnode._core.mpi.communicator import CollectiveTag, MpiCommunicator

# An extra input that makes the result of an autograd function require a gradient, so that a rank
# takes part in the backward pass even if none of its real inputs requires one.
GRADIENT_ANCHOR = torch.zeros((), requires_grad=True)

_collective_ids = count()
_collectives: weakref.WeakValueDictionary[int, Collective] = weakref.WeakValueDictionary()
_recordings: dict[int, list[Collective]] = {}  # The lists of `record_collectives`, by id.


class Collective(ABC):
    """A differentiable linear map between tensors that are distributed over ranks.

    A traced graph refers to a collective only by its `id`. So an instance must belong to an object
    that f captures, or come from `Communicator.get_cached`.

    Attributes:
        name: The name of the public function, for error messages.
        pads_input: Whether the result is the input with equal margins on both sides of each axis.
        is_disabled: Whether `disable_collectives` is active. If so, `apply` must not communicate.
        communicator: The ranks that take part.
        id: The identifier that the operator receives.
    """

    name: ClassVar[str]
    pads_input: ClassVar[bool] = False
    is_disabled: ClassVar[bool] = False

    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self.id = next(_collective_ids)
        _collectives[self.id] = self

    @abstractmethod
    def apply(self, x: Tensor, *, transposed: bool) -> Tensor:
        """Apply the map or its transpose to `x`, without autograd, and return a new tensor."""

    def __call__(self, x: Tensor, *, transposed: bool = False) -> Tensor:
        """Apply the map or its transpose to `x` through the differentiable operator."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._check_and_dispatch)(x, transposed=transposed)
        return self._check_and_dispatch(x, transposed=transposed)

    def _check_and_dispatch(self, x: Tensor, *, transposed: bool) -> Tensor:
        solve_communicator = active_solve.communicator
        if solve_communicator is not None and solve_communicator.size < self.communicator.size:
            raise ValueError(
                f"f calls {self.name} on {self.communicator.size} ranks, but the solve runs on "
                f"{solve_communicator.size}, so the ranks would choose different steps. Pass the "
                "same communicator to the solve, as comm=."
            )
        for transform in torch._C._functorch.get_interpreter_stack() or ():
            if transform.key() == torch._C._functorch.TransformType.Vmap:
                continue
            if self.communicator.size > 1:
                raise NotImplementedError(
                    f"On several ranks, {self.name} supports no torch.func transform other than "
                    "vmap. Use torch.autograd.grad."
                )
            return _TransformableFunction.apply(x, self, transposed)
        return _operator(x, self.id, transposed)


def get_collective(collective_id: int) -> Collective:
    """Return the collective that a call of the operator refers to."""
    try:
        return _collectives[collective_id]
    except KeyError:
        raise RuntimeError(
            "A traced f uses a MatrixOperator or a communicator that has been freed. Keep it until "
            "after the backward pass."
        ) from None


@contextmanager
def disable_collectives() -> Iterator[None]:
    """Make every collective apply only this rank's diagonal block, without communication."""
    was_disabled = Collective.is_disabled
    Collective.is_disabled = True
    try:
        yield
    finally:
        Collective.is_disabled = was_disabled


@contextmanager
def record_collectives() -> Iterator[list[Collective]]:
    """Provide a list that receives each collective that is applied inside the context."""
    recording: list[Collective] = []
    _recordings[id(recording)] = recording
    try:
        yield recording
    finally:
        del _recordings[id(recording)]


class _LinkContext:
    """The state of one call of `link_collectives`.

    Attributes:
        current: The innermost active context.
        anchor: The extra input of each collective.
        tokens: The extra, empty output of each collective that requires a gradient.
    """

    current: ClassVar[_LinkContext | None] = None

    def __init__(self, anchor: Tensor) -> None:
        self.anchor = anchor
        self.tokens: list[Tensor] = []


def link_collectives(function: Callable[[], list[Any]], anchor: Tensor) -> list[Any]:
    """Call `function` so that the backward pass visits all of its collectives, on every rank.

    Autograd skips a collective on a rank that does not use the result, or whose input requires no
    gradient. The other ranks would then wait for that rank forever. So each collective takes
    `anchor` as an extra input, and the first result depends on an empty output of each collective.

    Args:
        function: Returns a list whose first element is a tensor like `anchor`, or None for zeros.
        anchor: A tensor with respect to which the results are differentiated, usually the first
            leaf of the state.

    Returns:
        The results of `function`, with those dependencies added to the first.
    """
    previous = _LinkContext.current
    context = _LinkContext(anchor)
    _LinkContext.current = context
    try:
        results = function()
    finally:
        _LinkContext.current = previous
    if not context.tokens:
        return results
    first = torch.zeros_like(anchor) if results[0] is None else results[0]
    return [add_backward_dependency(first, *context.tokens), *results[1:]]


def add_backward_dependency(x: Tensor, *dependencies: Tensor) -> Tensor:
    """Return an alias of `x` whose backward pass also visits the graphs of `dependencies`."""
    return _BackwardDependency.apply(x, *dependencies)


class _BackwardDependency(torch.autograd.Function):
    """The identity on the first input, with graph edges to the others that carry no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *dependencies: Tensor) -> Tensor:
        with torch.enable_grad():  # See `_CollectiveFunction`.
            return x.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return cotangent, *[None] * (len(ctx.needs_input_grad) - 1)


class _CollectiveFunction(torch.autograd.Function):
    """The autograd node of the operator, with the anchor and the token of `link_collectives`.

    `call_id` is None inside a solve. Otherwise the backward pass uses it to check that all ranks
    differentiate the same call.

    `forward` restores the caller's grad mode. The tracer takes an operator that runs without it for
    a custom function of the user's, and would then evaluate f's VJP at the start of every solve.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        anchor: Tensor | None,
        collective_id: int,
        transposed: bool,  # noqa: FBT001
        call_id: int | None,
        is_grad_enabled: bool,  # noqa: FBT001
    ) -> tuple[Tensor, Tensor]:
        ctx.collective = get_collective(collective_id)  # The graph keeps it alive.
        ctx.transposed = transposed
        ctx.call_id = call_id
        with torch._C._AutoDispatchBelowAutograd(), torch.set_grad_enabled(is_grad_enabled):
            return _operator(x, collective_id, transposed), x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor, token_cotangent: Tensor) -> Any:
        collective = ctx.collective
        if ctx.call_id is not None:
            collective.communicator.check_consistent(
                f"in the backward pass of {collective.name}", {"the call index": ctx.call_id}
            )
        return _operator(cotangent, collective.id, not ctx.transposed), *[None] * 5

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: object) -> Any:
        return _operator(tangent, ctx.collective.id, ctx.transposed), tangent.new_empty(0)


class _TransformableFunction(torch.autograd.Function):
    """A serial map under `torch.func.grad` or `jvp`, which cannot enter the operator's kernel."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, collective: Collective, transposed: bool) -> Tensor:  # noqa: FBT001
        return _operator(x, collective.id, transposed)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.collective, ctx.transposed = inputs

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return ctx.collective(cotangent, transposed=not ctx.transposed), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return ctx.collective(tangent, transposed=ctx.transposed)


def _autograd_kernel(x: Tensor, collective_id: int, transposed: bool) -> Tensor:  # noqa: FBT001
    """Record the operator in the autograd graph, either on all ranks or on none."""
    collective = get_collective(collective_id)
    communicator = collective.communicator
    link_context = _LinkContext.current if communicator.size > 1 else None
    anchor = None if link_context is None else link_context.anchor
    call_id = None
    if isinstance(communicator, MpiCommunicator) and not MpiCommunicator.is_solving:
        # Outside a solve there is no state to anchor to, so ask whether any rank needs a gradient.
        needs_grad = np.array([torch.is_grad_enabled() and x.requires_grad], float)
        with communicator.propagate_errors():
            communicator.allreduce_in_place(needs_grad, CollectiveTag(f"in {collective.name}"))
        anchor = GRADIENT_ANCHOR if needs_grad[0] else None
        call_id = communicator.next_call_id()
    result, token = _CollectiveFunction.apply(
        x, anchor, collective_id, transposed, call_id, torch.is_grad_enabled()
    )
    if link_context is not None and token.requires_grad:
        link_context.tokens.append(token)
    return result


@torch.no_grad()
def _backend_kernel(x: Tensor, collective_id: int, transposed: bool) -> Tensor:  # noqa: FBT001
    """Apply the collective, below autograd."""
    collective = get_collective(collective_id)
    communicator = collective.communicator
    for recording in list(_recordings.values()):
        recording.append(collective)
    if isinstance(communicator, MpiCommunicator) and not MpiCommunicator.skips_checks:
        with communicator.propagate_errors():
            return collective.apply(x, transposed=transposed)
    return collective.apply(x, transposed=transposed)


def _vmap_rule(
    info: object, batch_dims: tuple[int, ...], x: Tensor, *arguments: object
) -> tuple[Tensor, int]:
    """Move the batch dimension to the front, where every collective accepts extra dimensions."""
    return _operator(x.movedim(batch_dims[0], 0), *arguments), 0


_library = torch.library.Library("pnode", "DEF")
_library.define("exchange(Tensor x, int collective_id, bool transposed) -> Tensor")
_library.impl("exchange", _backend_kernel, "CompositeExplicitAutograd")
_library.impl("exchange", _autograd_kernel, "Autograd")
torch.library.register_vmap("pnode::exchange", _vmap_rule, lib=_library)
_operator = torch.ops.pnode.exchange.default
