"""The step extension for Signals whose argument is not affine in t.

The breakpoints of such a Signal cannot be put on the time grid, so this limits each adaptive step
to about one of its samples instead.
"""

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch

from pnode._core.layout import StateLayout
from pnode._core.state_vector import StateVector
from pnode._equations.signals.breakpoints import SignalConsumer, record_signal_calls
from pnode._equations.signals.signal import Signal, get_knots
from pnode._integrator.config import SolverConfig
from pnode._integrator.extensions import StepExtension
from pnode._integrator.time_grid import TimeGrid
from pnode._methods.step_interval import StepInterval
from pnode._petsc.ts import Stepper
from pnode._rhs.captures.replay import collect_captures
from pnode._rhs.captures.side_effects import SideEffectState
from pnode._rhs.captures.versions import get_autocast_state

MAX_SAMPLES_PER_STEP = 1.5
# An argument that still advances too far in this fraction of the interval is discontinuous.
MIN_STEP_FRACTION = 1e-6


class _SignalPosition(NamedTuple):
    """The fractional sample indices at which one call read a Signal."""

    signal: Signal
    sample_indices: np.ndarray


class SignalMonitor(StepExtension):
    """Calls f at the end of each step to see how many samples each Signal's argument has passed.

    Args:
        untracked: Each function that calls such Signals, with those Signals.
        layout: The layout of the state, without tangents.
        time_grid: The solve's time grid.
        rtol: The accuracy to which a subset of the samples must determine the others.
    """

    def __init__(
        self,
        untracked: list[tuple[SignalConsumer, list[Signal]]],
        layout: StateLayout,
        time_grid: TimeGrid,
        rtol: float,
    ) -> None:
        self._layout = layout
        self._consumers = [consumer for consumer, _ in untracked if not consumer.is_history]
        self._sample_times = {
            signal: get_knots(signal).numpy() for _, signals in untracked for signal in signals
        }
        self._strides = {signal: _find_smooth_stride(signal, rtol) for signal in self._sample_times}
        captures = collect_captures(tuple(consumer.function.call for consumer in self._consumers))
        self._side_effects = SideEffectState.from_captures(captures, layout)
        self._autocast_states = [state for state in get_autocast_state(layout) if state[-1]]
        self._min_step = MIN_STEP_FRACTION * np.ptp(time_grid.outputs)
        # Both are keyed by the offsets of the latest attempt's two ends.
        self._positions: dict[float, list[_SignalPosition]] = {}
        self._advances: dict[float, list[np.ndarray]] = {}  # In the step that ends there.

    def estimate_error(
        self, interval: StepInterval, stepper: Stepper, config: SolverConfig
    ) -> float:
        """Return an error ratio that exceeds 1 if the step passes too many samples."""
        starts = self._positions.get(interval.start)
        if starts is None:
            starts = self._find_positions(interval.get_time(0), stepper.stages[0], config)
        ends = self._find_positions(interval.get_time(1), stepper.state, config)
        self._positions = {interval.start: starts, interval.end: ends}

        previous_advances = self._advances.get(interval.start, [])
        advances: list[np.ndarray] = []
        max_advance = 0.0
        for index, ((signal, start), (end_signal, end)) in enumerate(
            zip(starts, ends, strict=False)
        ):
            is_same_call = signal is end_signal and start.shape == end.shape
            advance = end - start if is_same_call else np.zeros(())
            if index < len(previous_advances) and previous_advances[index].shape == advance.shape:
                period = len(self._sample_times[signal]) - 1
                advance = _unwrap_advance(advance, previous_advances[index], period)
            advances.append(advance)
            max_advance = max(max_advance, np.abs(advance).max(initial=0.0) / self._strides[signal])
        self._advances = {interval.start: previous_advances, interval.end: advances}

        max_advance = self._layout.communicator.max(max_advance)
        if interval.size <= self._min_step:
            return 0.0
        return float(max_advance / MAX_SAMPLES_PER_STEP) ** config.tableau.order

    def _find_positions(
        self, t: float, state: StateVector, config: SolverConfig
    ) -> list[_SignalPosition]:
        layout = self._layout
        with ExitStack() as stack:
            for autocast_arguments in self._autocast_states:
                stack.enter_context(torch.autocast(*autocast_arguments))
            calls = stack.enter_context(record_signal_calls())
            for consumer in self._consumers:
                y = [leaf[0] for leaf in state.read()] if config.has_tangents else state.read()
                arguments = [*y, *(x.clone() for x in consumer.arguments[len(y) :])]
                with self._side_effects.probe_context():
                    consumer.function.apply(layout, t, layout.make_time_tensor(t), arguments)
        positions = []
        for signal, argument in calls:
            times = self._sample_times.get(signal)
            if times is not None:
                values = argument.double().numpy(force=True)
                sample_indices = np.interp(values, times, np.arange(len(times)))
                positions.append(_SignalPosition(signal, sample_indices))
        return positions


def _unwrap_advance(advance: np.ndarray, previous_advance: np.ndarray, period: int) -> np.ndarray:
    """Treat a reversal by over half of the samples as the wrap of a periodic argument."""
    is_wrap = (advance * previous_advance < 0) & (np.abs(advance) > period / 2)
    return np.where(is_wrap, advance + period * np.sign(previous_advance), advance)


def _find_smooth_stride(signal: Signal, rtol: float) -> int:
    """Return a stride whose samples determine all the others, to about `rtol` of their range."""
    values = signal.values
    if values.requires_grad or signal.kind == "hold" or values.is_complex():
        return 1
    if signal.times.dim() > 1:  # The stride would count the times of all samples together.
        return 1
    relative_tolerance = 100 * max(min(rtol, 1e-5), torch.finfo(values.dtype).eps)
    tolerance = relative_tolerance * (values.amax(0) - values.amin(0))
    stride = 1
    while len(values) > 16 * stride:
        differences = values  # The fourth differences bound the error of cubic interpolation.
        for _ in range(4):
            differences = differences[2 * stride :] - differences[: -2 * stride]
        if not (differences.abs() <= tolerance).all():
            break
        stride *= 2
    return stride
