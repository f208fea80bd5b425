"""The gradient of an event's time and state, from the implicit function theorem.

The event time T satisfies e(T, y(T)) = 0. If the inputs change the value of e at a fixed time by
de, then T changes by dT = -de / (de/dt), where de/dt is the total derivative along the solution.
The state at the event changes by an additional y'(T) dT.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnode._core.communicator import Communicator
from pnode._core.mpi.collectives import GRADIENT_ANCHOR, add_backward_dependency, link_collectives
from pnode._core.results import SolverError
from pnode._core.types import Leaves, Scalar
from pnode._equations.events import Crossing, EventDetector
from pnode._equations.signals.signal import enter_signal_context
from pnode._rhs.graph.boundary import backprop_if_differentiable

# If |t[0]| exceeds the elapsed time by this factor, rounding the event time loses four more bits.
_MAX_START_TO_DURATION_RATIO = 16


def choose_event_dtype(start: Scalar, event_time: float, state_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of `Solution.event_t`.

    It is the dtype of the initial time `start` if that is a floating-point tensor. Otherwise it is
    `state_dtype`, or float64 if `start` is large compared with the time until the event.
    """
    if isinstance(start, Tensor) and start.is_floating_point():
        return start.dtype
    duration = abs(event_time - float(start))
    if abs(float(start)) > _MAX_START_TO_DURATION_RATIO * duration:
        return torch.float64
    return state_dtype


def attach_event_gradient(
    detector: EventDetector, ys: Leaves, dtype: torch.dtype
) -> tuple[Tensor, Leaves]:
    """Make the event time differentiable, and add its contribution to the last output.

    Args:
        detector: The detector, after it has found the event.
        ys: The outputs. The last is at the event time, which its graph treats as a constant.
        dtype: The dtype in which the event function receives the time.

    Returns:
        The event time in float64, and outputs with the values of `ys`.
    """
    crossing = detector.crossing
    assert crossing is not None
    communicator = detector.layout.communicator
    time = torch.scalar_tensor(crossing.time, dtype=torch.float64, device=ys[0].device)
    if not torch.is_grad_enabled():
        return time, ys
    state = [output[-1].clone() for output in ys]
    event_value = _evaluate_component(detector, crossing, time.to(dtype, copy=True), state)
    if not communicator.any(event_value.requires_grad):
        return time, ys
    if communicator.size > 1:
        event_value = add_backward_dependency(event_value, ys[0], GRADIENT_ANCHOR)
    rate = _compute_crossing_rate(detector, crossing, time, ys, dtype)
    host_rate, host_time = torch.tensor([rate, crossing.time], dtype=torch.float64, device="cpu")
    shift = shift_event_time(event_value, host_rate, host_time, is_tied=crossing.is_tied)
    if communicator.size > 1:
        shift = _SumCotangents.apply(shift, communicator)
    return time + shift, [
        torch.cat([output[:-1], output[-1:] + shift.to(output.dtype) * slope])
        for output, slope in zip(ys, crossing.slope, strict=True)
    ]


def _evaluate_component(
    detector: EventDetector, crossing: Crossing, time: Tensor, y: Leaves
) -> Tensor:
    """Return the entry that defines the event time. On a rank without it, return a zero term."""

    def evaluate() -> list[Tensor]:
        conditions = detector.evaluate_conditions(time, y, crossing.event_indices)
        entries = conditions[0].reshape(-1)
        if crossing.is_tied:  # The result must require a gradient if any of the tied entries does.
            entries = torch.cat([x.reshape(-1) for x in conditions])
        index = crossing.component_index
        return [entries[:0].sum() if index is None else entries[index]]

    if detector.layout.communicator.size > 1:
        return link_collectives(evaluate, y[0])[0]
    return evaluate()[0]


def _compute_crossing_rate(
    detector: EventDetector, crossing: Crossing, time: Tensor, ys: Leaves, dtype: torch.dtype
) -> float:
    """Return de/dt along the solution at the event, or zero if e is discontinuous there."""
    time_offset = torch.zeros_like(time, requires_grad=True)
    state = [
        output[-1].detach() + time_offset * slope
        for output, slope in zip(ys, crossing.slope, strict=True)
    ]
    # In a new context, a "hold" Signal accepts a time that requires a gradient. Its derivative is
    # zero, so its jumps need not be tracked.
    with enter_signal_context():
        event_value = _evaluate_component(detector, crossing, (time + time_offset).to(dtype), state)
    (rate,) = backprop_if_differentiable(
        [event_value], [torch.ones_like(event_value)], [time_offset], create_graph=False
    )
    if not crossing.is_continuous:
        return 0.0
    return detector.layout.communicator.sum(0.0 if rate is None else rate.item())


def shift_event_time(
    event_value: Tensor, crossing_rate: Tensor, event_time: Tensor, *, is_tied: bool = False
) -> Tensor:
    """Return the change of event times as a function of e: zeros, with derivative -1 / (de/dt).

    The tensors have one shape, and each entry is a separate event. The backward pass raises
    `SolverError` if an entry with a nonzero cotangent has no derivative.

    Args:
        event_value: The value of e at the event, with its graph.
        crossing_rate: de/dt along the solution, in float64. It is zero where e jumps.
        event_time: The event times, for error messages.
        is_tied: Whether another crossing triggers a reset at the same time. The backward pass then
            raises `SolverError`, since `event_value` describes only one of the times.
    """
    return _EventTimeShift.apply(event_value, crossing_rate, event_time.detach(), is_tied)


class _EventTimeShift(torch.autograd.Function):
    """The autograd node of `shift_event_time`."""

    @staticmethod
    def forward(
        ctx: Any,
        event_value: Tensor,
        crossing_rate: Tensor,
        event_time: Tensor,
        is_tied: bool,  # noqa: FBT001
    ) -> Tensor:
        ctx.crossing_rate = crossing_rate
        ctx.event_time = event_time
        ctx.is_tied = is_tied
        ctx.dtype = event_value.dtype
        return torch.zeros_like(event_value, dtype=torch.float64)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "An event has first derivatives only, but this backward pass has create_graph=True."
            )
        if ctx.is_tied:
            t = ctx.event_time.flatten()[0].item()
            raise SolverError(
                f"Several entries of the event conditions trigger resets at t={t:.6g}, and pnode "
                "cannot differentiate their times separately. Make the times differ by more than "
                "rounding error, solve independent samples with batched=True, or pass one "
                "function as the condition of events that always coincide.",
                t,
            )
        rate = ctx.crossing_rate
        rates = rate.numpy(force=True)
        if not (rates.all() and np.isfinite(rates).all()):
            is_singular = (rate == 0) | ~rate.isfinite()
            failed_times = ctx.event_time[is_singular & (grad != 0).to(rate.device)]
            if len(failed_times):
                t = failed_times[0].item()
                raise SolverError(
                    f"The event at t={t:.6g} has no derivative: the event function only grazes "
                    "zero there, or jumps across it. Use one that crosses zero with a finite, "
                    "nonzero slope.",
                    t,
                )
            rate = rate.masked_fill(is_singular, 1.0)
        return (grad / -rate).to(ctx.dtype), None, None, None


class _SumCotangents(torch.autograd.Function):
    """The identity on a number that all ranks share, whose cotangent is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, communicator: Communicator) -> Tensor:
        ctx.communicator = communicator
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_tensor(ctx.communicator.sum(grad.item())), None
