"""`Signal`, a sampled input or control, and the state that connects it to the running solve."""

import threading
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from pnode._core.communicator import active_solve
from pnode._core.results import format_unknown_name
from pnode._core.types import Times
from pnode._equations.signals.interpolation import SharedKnots
from pnode._equations.signals.tables import SignalTables
from pnode._equations.signals.time_range import check_time_range
from pnode._equations.types import register_tensor
from pnode._rhs.compile.allowlist import allow_class

# For each kind of Signal, the order of the lowest derivative that is discontinuous at a sample.
_DISCONTINUITY_ORDERS = {"hold": 0, "linear": 1, "cubic": 2}

# Every Signal that exists. While there is none, a solve does not search f for Signals.
live_signals: weakref.WeakSet[Signal] = weakref.WeakSet()


class _SignalContext(threading.local):
    """What the running solve knows about Signals, for each thread.

    Attributes:
        calls: While f is probed, receives each Signal that is called, with its argument.
        tracked: The Signals whose breakpoints are all on the time grid, and move with their
            parameters.
        differentiated: The Signals whose derivative a probe has called, or `None` outside a solve.
        created: The Signals that were constructed during the solve, or `None` outside a solve.
        planned: The Signals that the time grid accounts for. Calling another one restarts the
            solve. It is `None` if the solve cannot restart.
    """

    calls: list[tuple[Signal, Tensor]] | None = None
    tracked: Collection[Signal] = ()
    differentiated: set[Signal] | None = None
    created: set[Signal] | None = None
    planned: Collection[Signal] | None = None


signal_context = _SignalContext()


class UnplannedSignal(BaseException):
    """f called a Signal that the time grid does not account for, so the solve must restart.

    It does not derive from `Exception`, so that `except Exception` in f does not catch it.
    """

    def __init__(self, signal: Signal) -> None:
        self.signal = signal


@contextmanager
def enter_signal_context() -> Iterator[None]:
    """Give a solve its own `signal_context`, and restore that of any enclosing solve on exit.

    Calls of Signals count as probes until `find_signal_breakpoints` returns.
    """
    outer_calls = signal_context.calls
    outer_followed = signal_context.tracked
    outer_differentiated = signal_context.differentiated
    outer_created = signal_context.created
    outer_planned = signal_context.planned
    signal_context.calls = []
    signal_context.tracked = ()
    signal_context.differentiated = set()
    signal_context.created = set()
    signal_context.planned = None
    try:
        yield
    finally:
        signal_context.calls = outer_calls
        signal_context.tracked = outer_followed
        signal_context.differentiated = outer_differentiated
        signal_context.created = outer_created
        signal_context.planned = outer_planned


class Signal(nn.Module):
    """A function of time that interpolates samples, for use as an input, a control or a history.

    A Signal is differentiable with respect to `values` and to its argument. A solve finds the
    Signals that the equation calls, and ends a step at each of their samples. Construct a Signal
    before the solve, not inside f.

    An entry of `values` that is NaN is missing. Each component is interpolated through its other
    samples, is constant before the first and after the last of them, and is zero if it has none.

    Args:
        times: Two or more strictly increasing sample times. They cannot require a gradient. The
            shape `(batch, time_count)` gives each sample of a batch its own times, and a shorter
            row is padded at its end with NaN or with its last time.
        values: The samples, with time as the first dimension, and any batch of `times` as the
            second. Pass an `nn.Parameter` to learn them.
        kind: The interpolation. `"linear"` is piecewise linear. `"cubic"` is piecewise cubic with
            a continuous slope. `"hold"` has the value `values[i]` from `times[i]` until
            `times[i + 1]`, and the last value may be omitted.

    Raises:
        ValueError: `kind` is unknown, `times` is invalid, or the length of `values` does not match
            that of `times`.

    Examples:
        >>> signal = pnode.Signal([0, 1, 3], [2.0, 4.0, 0.0])
        >>> signal(torch.tensor([0.5, 2.5])).tolist()
        [3.0, 1.0]
        >>> ys = pnode.solve(lambda t, y: signal(t), torch.tensor(0.0), [0, 3]).ys
        >>> round(ys[-1].item(), 3)
        7.0
        >>> signal.derivative(2.5).item()
        -2.0
    """

    times: Tensor
    values: Tensor
    _tables: SignalTables | None = None  # Pickles omit it.

    def __new__(cls, *args: Any, **kwargs: Any) -> Signal:
        """Register the instance. Unlike `__init__`, this also runs for copying and unpickling."""
        signal = super().__new__(cls)
        live_signals.add(signal)
        if signal_context.created is not None:
            signal_context.created.add(signal)
        return signal

    def __init__(self, times: Times, values: Tensor | ArrayLike, kind: str = "linear") -> None:
        super().__init__()
        if kind not in _DISCONTINUITY_ORDERS:
            raise ValueError(format_unknown_name("kind", kind, list(_DISCONTINUITY_ORDERS)))
        self.kind = kind
        register_tensor(self, "times", times)
        samples = values if isinstance(values, Tensor) else torch.tensor(values)
        if not (samples.is_floating_point() or samples.is_complex()):
            samples = samples.to(torch.get_default_dtype())
        register_tensor(self, "values", samples)
        self._get_tables()

    def _get_tables(self) -> SignalTables:
        """Return the tables, after updating them if `times` or `values` has changed."""
        tables = self._tables
        times = self.times
        values = self.values
        if tables is None or not tables.are_current(times, values):
            # These operators are no part of f, so a tracer must not see them.
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                if tables is None or not tables.adopt_values(times, values):
                    tables = self._tables = SignalTables(times, values, self.kind)
        return tables

    def forward(self, t: Tensor | ArrayLike) -> Tensor:
        """Interpolate the samples.

        Args:
            t: A time, or a tensor of times of any shape. If each sample has its own times, the last
                dimension of `t` is broadcast with the batch.

        Returns:
            A tensor of shape `t.shape + values.shape[1:]`. With times for each sample, the shape
            is `t.shape[:-1] + values.shape[1:]`.

        Raises:
            ValueError: A time is before the first or after the last of all `times`, or the running
                solve cannot account for this Signal.
        """
        return self._evaluate_samples(t, is_derivative=False)

    def derivative(self, t: Tensor | ArrayLike) -> Tensor:
        """Return the derivative of the interpolant in time, from the right at a sample.

        Args:
            t: The times, as for `forward`.

        Returns:
            A tensor with the shape of the result of `forward`.

        Raises:
            ValueError: `kind` is "hold", or `forward` would raise.
        """
        check_differentiable(self)
        return self._evaluate_samples(t, is_derivative=True)

    def _evaluate_samples(self, t: Tensor | ArrayLike, *, is_derivative: bool) -> Tensor:
        tables = self._get_tables()
        if not isinstance(t, Tensor):
            t = torch.tensor(t, dtype=torch.float64, device="cpu")
        self._report_call(t, is_derivative=is_derivative)
        values = self.values
        times = t.to("cpu", torch.float64).reshape(-1)
        eps = max(
            torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0.0
            for tensor in (t, self.times)
        )
        check_time_range(times.detach(), tables.time_range, eps)
        shape = t.shape
        if not isinstance(tables.interpolator, SharedKnots):
            column_count = 1
            if self.times.dim() == 2 and t.dim():
                column_count = shape[-1]
                shape = shape[:-1]
                if column_count not in (1, len(self.times)):
                    raise ValueError(
                        f"A Signal with times for each of {len(self.times)} samples was called "
                        f"with t of shape {tuple(t.shape)}. Pass one time for each sample, or "
                        "t[..., None] for the same times in all."
                    )
            series_count = values.shape[1:].numel()
            times = times.view(shape.numel(), column_count, 1)
            times = times.expand(-1, -1, series_count // column_count).flatten(1)
        result = tables.interpolator.interpolate_values(values, times, is_derivative=is_derivative)
        return result.reshape((*shape, *values.shape[1:]))

    def _report_call(self, t: Tensor, *, is_derivative: bool) -> None:
        """Record the call in a probe, or check that the running solve accounts for it.

        A nonnegative graph task id means that a backward pass is running. It only recomputes
        calls that the forward pass has checked.
        """
        if signal_context.calls is not None:
            signal_context.calls.append((self, t))
            if is_derivative and signal_context.differentiated is not None:
                signal_context.differentiated.add(self)
        elif signal_context.created and self in signal_context.created:
            raise ValueError(
                "f makes a Signal during the solve, so steps cannot end at its samples. Construct "
                "the Signal before the solve."
            )
        elif (
            signal_context.planned is not None
            and self not in signal_context.planned
            and torch._C._current_graph_task_id() < 0
        ):
            raise UnplannedSignal(self)
        elif (
            (is_derivative or self.kind == "hold")
            and (t.requires_grad or forward_ad.unpack_dual(t).tangent is not None)
            and active_solve.communicator is not None
            and _get_smoothness(self) == is_derivative
            and (self not in signal_context.tracked or get_discontinuity_order(self) > 0)
            and torch._C._current_graph_task_id() < 0
        ):
            subject = "The derivative of a Signal" if is_derivative else 'A Signal with kind="hold"'
            remedy = (
                'kind="cubic" with shared times and no NaN' if is_derivative else 'kind="linear"'
            )
            raise ValueError(
                f"{subject} was called with a time that requires a gradient, and the solve cannot "
                "follow its jumps. Call it in every evaluation of f with a * t + b, where a and b "
                f"do not depend on y, or use {remedy}."
            )

    def extra_repr(self) -> str:
        """Return the sample count and the kind, for the module's `repr`."""
        return f"{self.times.shape[-1]} samples, kind={self.kind!r}"


allow_class(Signal, "forward", "derivative")
allow_class(SignalTables)


def check_differentiable(signal: Signal) -> None:
    """Raise ValueError if the Signal itself has jumps, which a derivative would omit."""
    if signal.kind == "hold":
        raise ValueError(
            'A Signal with kind="hold" changes only by jumps, so it has no derivative and cannot '
            'be the control of a CDE. Use kind="linear" or "cubic".'
        )


def get_knots(signal: Signal) -> Tensor:
    """Return the distinct sample times in increasing order, as a float64 tensor on the CPU."""
    return signal._get_tables().knots


def _get_smoothness(signal: Signal) -> int:
    """Return the order of the lowest derivative of the Signal that may be discontinuous."""
    order = _DISCONTINUITY_ORDERS[signal.kind]
    if isinstance(signal._get_tables().interpolator, SharedKnots):
        return order
    return min(order, 1)  # The slope jumps to zero where the observations of a series end.


def get_discontinuity_order(signal: Signal) -> int:
    """Return that order for what the running solve reads: the Signal, or its derivative."""
    return _get_smoothness(signal) - (signal in (signal_context.differentiated or ()))
