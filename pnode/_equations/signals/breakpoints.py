"""Detection of the times at which the Signals that an equation reads are not smooth.

The equation is evaluated at three times. If it calls a Signal with an affine argument a * t + b,
the breakpoints are the times at which that argument equals a sample time. The breakpoints of a
Signal with kind="hold", or of a derivative that has jumps, are differentiable in a and b.
"""

import math
import statistics
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._core.communicator import Communicator
from pnode._core.layout import StateLayout
from pnode._core.mpi.communicator import MpiCommunicator
from pnode._core.types import Leaves
from pnode._equations.signals.signal import (
    Signal,
    get_discontinuity_order,
    get_knots,
    live_signals,
    signal_context,
)
from pnode._integrator.time_arrays import get_rounding_error
from pnode._integrator.time_grid import Breakpoints
from pnode._rhs.captures.replay import collect_captures
from pnode._rhs.captures.side_effects import SideEffectState
from pnode._rhs.captures.values import CapturedValues
from pnode._rhs.functions import StageFunction

# The fractions of the time range at which to test whether a Signal's argument is affine.
_PROBE_FRACTIONS = (0.0, 0.381966, 1.0)
# Those at which to measure the rate of any other argument. They avoid round times.
_RATE_PROBE_FRACTIONS = (0.0137, 0.381966, 0.9713)
# The finite-difference step of that rate: in rounding errors of t, and at most as a fraction.
_RATE_STEP_IN_EPS = 1e2
_MAX_RATE_STEP = 0.01
# The largest number of steps that a Signal can force if no probe shows a call of it.
_MAX_STEPS_FOR_UNCALLED_SIGNAL = 1024
# The smallest typical spacing of breakpoints, in rounding errors of t.
_MIN_SPACING_IN_EPS = 8


class SignalConsumer(NamedTuple):
    """One of the user's functions that may call Signals, with what is needed to probe it.

    Attributes:
        function: The function.
        time_range: The first and the last time at which the solve may call it.
        arguments: The leaves of its arguments after t.
        smoothing: By how many orders the delayed variable is smoother than a Signal that the
            function reads. It is `None` if the function does not determine a delayed variable.
        is_history: Whether it is the history of a delay equation.
        is_event: Whether it is the event function.
    """

    function: StageFunction
    time_range: tuple[float, float]
    arguments: Leaves
    smoothing: int | None = None
    is_history: bool = False
    is_event: bool = False


class SignalBreakpoints(NamedTuple):
    """The result of `find_signal_breakpoints`.

    Attributes:
        breakpoints: The breakpoints that were found.
        max_step: Adaptive steps up to this size do not skip a breakpoint that was not found.
        untracked: The functions that may have such breakpoints, each with the Signals concerned.
    """

    breakpoints: list[Breakpoints]
    max_step: float
    untracked: list[tuple[SignalConsumer, list[Signal]]]


class _SignalCall(NamedTuple):
    signal: Signal
    argument: Tensor
    depends_on_state: bool


class _Probe(NamedTuple):
    """One evaluation of a function: its time in float64, and the calls of Signals that it made."""

    time: Tensor
    calls: list[_SignalCall]


@contextmanager
def record_signal_calls() -> Iterator[list[tuple[Signal, Tensor]]]:
    """Yield a list that receives each Signal that is called in the context, with its argument."""
    calls: list[tuple[Signal, Tensor]] = []
    outer_calls = signal_context.calls
    signal_context.calls = calls
    try:
        yield calls
    finally:
        signal_context.calls = outer_calls


@contextmanager
def probe_without_side_effects(
    function: object, layout: StateLayout
) -> Iterator[list[tuple[Signal, Tensor]]]:
    """Restore on exit the RNG state and buffers that `function` captures.

    Args:
        function: A function, or a container of functions, that will be called in the context.
        layout: The layout of the state.

    Yields:
        A list that receives each Signal that is called in the context, with its argument.
    """
    with (
        record_signal_calls() as calls,
        SideEffectState.from_captures(collect_captures(function), layout).probe_context(),
    ):
        yield calls


def find_signal_breakpoints(
    consumers: Sequence[SignalConsumer], layout: StateLayout, unplanned_signals: Collection[Signal]
) -> SignalBreakpoints:
    """Probe each function that can reach a Signal, and store the outcome in `signal_context`.

    Args:
        consumers: The user's functions.
        layout: The layout of the state.
        unplanned_signals: The Signals whose unexpected calls restarted this solve.

    Raises:
        ValueError: The dtype of t cannot resolve a Signal's samples, or learned breakpoints differ
            between ranks.
    """
    breakpoints: list[Breakpoints] = []
    planned: set[Signal] = set()
    untracked = []
    max_step = math.inf
    communicator = layout.communicator
    # One rank cannot restart alone, so a distributed solve searches all captures from the start.
    is_exhaustive = bool(unplanned_signals) or communicator.size > 1
    for consumer in consumers:
        root = consumer.function.call
        captures = CapturedValues(root, complete=True) if is_exhaustive else collect_captures(root)
        reachable = [*filter(captures.has_visited, live_signals), *unplanned_signals]
        if not communicator.any(reachable):
            continue
        probes = [_probe_consumer(consumer, layout, fraction) for fraction in _PROBE_FRACTIONS]
        called = [call.signal for probe in probes for call in probe.calls]
        incomplete = []
        for signal in dict.fromkeys(called + reachable):
            if signal in planned and not (captures.has_visited(signal) or signal in called):
                continue  # An unplanned Signal that an earlier function has accounted for.
            groups, is_complete = _locate_breakpoints(signal, consumer, probes)
            _check_resolution(groups, consumer.time_range, layout)
            breakpoints += map(_convert_to_stops, groups) if consumer.is_event else groups
            planned.add(signal)
            if not is_complete:
                incomplete.append(signal)
        if communicator.any(incomplete):
            max_step = min(max_step, _estimate_max_step(incomplete, consumer, layout))
            untracked.append((consumer, incomplete))

    signal_context.calls = None
    signal_context.planned = planned if communicator.size == 1 else None
    signal_context.tracked = planned.difference(*(signals for _, signals in untracked))
    if not consumers:
        return SignalBreakpoints([], max_step, [])
    breakpoints = _merge_across_ranks(breakpoints, communicator)
    return SignalBreakpoints(breakpoints, communicator.min(max_step), untracked)


def _convert_to_stops(group: Breakpoints) -> Breakpoints:
    """Return breakpoints at which steps end although f is smooth, as for an event function."""
    return Breakpoints(
        group.times.detach(), margin=0.0, order=2, smoothing=None, rounding=group.rounding
    )


def _probe_consumer(consumer: SignalConsumer, layout: StateLayout, fraction: float) -> _Probe:
    """Evaluate a function at a fraction of its time range, and record its calls of Signals."""
    first, last = consumer.time_range
    time = torch.tensor(first + fraction * (last - first), dtype=layout.time_dtype, device="cpu")
    leaves = [leaf.detach().requires_grad_(torch.is_grad_enabled()) for leaf in consumer.arguments]

    def depends_on_state(argument: Tensor) -> bool:
        if not argument.requires_grad:
            return False
        grads = torch.autograd.grad(argument.sum(), leaves, retain_graph=True, allow_unused=True)
        return any(grad is not None for grad in grads)

    with probe_without_side_effects(consumer.function.call, layout) as calls:
        time_copy = time.to(layout.leaves[0].device, copy=True)
        consumer.function.apply(layout, time.item(), time_copy, [leaf.clone() for leaf in leaves])
    signal_calls = [
        _SignalCall(signal, argument, depends_on_state(argument)) for signal, argument in calls
    ]
    return _Probe(time.double(), signal_calls)


def _locate_breakpoints(
    signal: Signal, consumer: SignalConsumer, probes: list[_Probe]
) -> tuple[list[Breakpoints], bool]:
    """Return the breakpoints that one Signal causes in one function, and whether that is all."""
    sample_times = get_knots(signal)
    unshifted = Breakpoints(
        sample_times,
        margin=0.0,
        order=get_discontinuity_order(signal),
        smoothing=consumer.smoothing,
        is_history=consumer.is_history,
        rounding=get_rounding_error(signal.times),
    )
    calls_by_probe = [[call for call in probe.calls if call.signal is signal] for probe in probes]
    if not calls_by_probe[0] or len(set(map(len, calls_by_probe))) > 1:
        return [unshifted], False  # The Signal is called only at some times, or never.

    # t0, t1 and t2 are the times of the probes, and s0, s1 and s2 the Signal's arguments there.
    t0, t1, t2 = (probe.time for probe in probes)
    groups = []
    is_complete = True
    for calls in zip(*calls_by_probe, strict=True):
        first_argument = calls[0].argument
        if any(
            call.depends_on_state or call.argument.shape != first_argument.shape for call in calls
        ):
            is_complete = False
            continue
        s0, s1, s2 = (call.argument.to("cpu", torch.float64).reshape(-1) for call in calls)
        is_identity = ((s0 == t0) & (s1 == t1) & (s2 == t2)).all()
        if is_identity and not s0.requires_grad:
            groups.append(unshifted)
            continue

        rate = (s2 - s0) / (t2 - t0)
        dtype = first_argument.dtype if first_argument.is_floating_point() else torch.float32
        eps = torch.finfo(dtype).eps
        # A bound on how far rounding can move a breakpoint, in units of t.
        margins = 4 * eps * (t0.abs() + t2.abs() + (s0.abs() + s2.abs()) / rate.abs())
        is_affine = (rate != 0) & (((s1 - s0) / rate - (t1 - t0)).abs() <= 2 * margins)
        if not is_affine.all():
            is_complete = False
        if is_affine.any():
            times = t0 + (sample_times[:, None] - s0[is_affine]) / rate[is_affine]
            if unshifted.order > 0:
                # Where f is continuous, moving a breakpoint does not contribute to the gradient.
                times = times.detach()
            margin = margins[is_affine].max().item()
            groups.append(unshifted._replace(times=times.view(-1), margin=margin))
    return groups, is_complete


def _estimate_max_step(
    signals: list[Signal], consumer: SignalConsumer, layout: StateLayout
) -> float:
    """Estimate the step size in which the arguments of `signals` pass at most one sample.

    The rates of the arguments are finite differences at three times. Their median discards one
    that straddles the wraparound of a periodic argument. If no probe calls a Signal, f may still
    do so in a short time window, which steps must not skip.
    """
    first, last = consumer.time_range
    duration = abs(last - first)
    increment = _RATE_STEP_IN_EPS * layout.eps * (abs(first) + abs(last)) / duration
    increment = min(increment, _MAX_RATE_STEP)
    estimates = []
    uncalled = set(signals)
    for fraction in _RATE_PROBE_FRACTIONS:
        before = _probe_consumer(consumer, layout, fraction)
        after = _probe_consumer(consumer, layout, fraction + increment)
        time_change = abs(after.time - before.time).item()
        step_sizes = []
        for (signal, s0, _), (next_signal, s1, _) in zip(before.calls, after.calls, strict=False):
            is_same_call = signal is next_signal and s0.shape == s1.shape
            if is_same_call and signal in signals and (s0 != s1).any():
                min_spacing = get_knots(signal).diff().min().item()
                step_sizes.append(min_spacing * time_change / (s1 - s0).abs().max().item())
        if step_sizes:
            estimates.append(min(step_sizes))
        uncalled -= {call.signal for call in before.calls}

    spacings = (get_knots(signal).diff().median().item() for signal in uncalled)
    spacing = min(spacings, default=math.inf)
    uncalled_limit = max(spacing, duration / _MAX_STEPS_FOR_UNCALLED_SIGNAL)
    return min(statistics.median_high(estimates or [math.inf]), uncalled_limit)


def _check_resolution(
    groups: list[Breakpoints], time_range: tuple[float, float], layout: StateLayout
) -> None:
    """Check that the dtype of t resolves the median spacing of each group of breakpoints."""
    resolution = torch.finfo(layout.time_dtype).eps * max(map(abs, time_range))
    for group in groups:
        times = group.times.detach().unique()
        spacing = times.diff().median().item() if len(times) > 1 else math.inf
        if spacing < max(_MIN_SPACING_IN_EPS * resolution, 2 * group.margin):
            raise ValueError(
                f"f receives t in {layout.time_dtype}, which near t={time_range[1]:g} cannot "
                f"resolve a Signal's samples {spacing:g} apart. Measure time from the start of "
                "the solve, or use float64 for y0."
            )


def _merge_across_ranks(groups: list[Breakpoints], communicator: Communicator) -> list[Breakpoints]:
    """Return the union of the breakpoints of all ranks, since all ranks take the same steps."""
    if not isinstance(communicator, MpiCommunicator):
        return groups
    # A hashable form of each group: its times, whether they are learned, and its other fields.
    local_entries = [
        (group.times.numpy(force=True).tobytes(), group.times.requires_grad, *group[1:])
        for group in groups
    ]
    if communicator.is_equal_on_all_ranks(local_entries):
        return groups
    entries_by_rank = communicator.comm.allgather(local_entries)
    union = dict.fromkeys(entry for entries in entries_by_rank for entry in entries)
    if any(requires_grad for _, requires_grad, *_ in union):
        raise ValueError(
            'A Signal with kind="hold" and a learned delay needs the same Signals, with the same '
            'times and delays, on all ranks. Make them equal on all ranks, or use kind="linear".'
        )
    return [
        Breakpoints(torch.from_numpy(np.frombuffer(time_bytes).copy()), *fields)
        for time_bytes, _, *fields in union
    ]
