"""torchdiffeq's step callbacks, which are methods of f, as a step extension."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from pnode._core.results import warn_user
from pnode._core.state_vector import StateVector
from pnode._equations.signals.signal import enter_signal_context
from pnode._integrator.extensions import StepExtension
from pnode._methods.step_interval import StepInterval
from pnode._rhs.base import Evaluator

_FORWARD_NAMES = ("callback_step", "callback_accept_step", "callback_reject_step")
_ADJOINT_NAMES = tuple(f"{name}_adjoint" for name in _FORWARD_NAMES)

type _Callback = Callable[..., object]


def has_callbacks(f: object) -> bool:
    """Return whether f defines a callback for the forward pass."""
    return _may_have_callbacks(f) and any(hasattr(f, name) for name in _FORWARD_NAMES)


def _may_have_callbacks(f: object) -> bool:
    """Rule out callbacks without `nn.Module.__getattr__`, whose exceptions are slow."""
    cls = type(f)
    if getattr(cls, "__getattr__", None) is not nn.Module.__getattr__:
        return True
    attributes = vars(f)
    for name in (*_FORWARD_NAMES, *_ADJOINT_NAMES):
        if name in attributes or name in attributes.get("_modules", ()) or hasattr(cls, name):
            return True
    return False


def find_callbacks(f: object, *, is_adaptive: bool) -> dict[str, _Callback]:
    """Return the callbacks of f by name, and warn about each that this solve would never call."""
    callbacks: dict[str, _Callback] = {}
    if not _may_have_callbacks(f):
        return callbacks
    for name in (*_FORWARD_NAMES, *_ADJOINT_NAMES):
        callback = getattr(f, name, None)
        if callback is None:
            continue
        if name == "callback_reject_step_adjoint":
            warn_user(f"{name} is never called: the backward pass rejects no steps.")
        elif not is_adaptive and not name.startswith("callback_step"):
            warn_user(f"{name} is never called: fixed steps are neither accepted nor rejected.")
        else:
            callbacks[name] = callback
    return callbacks


class StepCallbacks(StepExtension):
    """Calls each callback as `callback(t, y, dt)`, with the physical time t and a positive dt."""

    runs_callbacks = True

    def __init__(self, callbacks: dict[str, _Callback], evaluator: Evaluator) -> None:
        self._callbacks = callbacks
        self._evaluator = evaluator
        self._adjoint_callbacks = [callbacks[name] for name in _ADJOINT_NAMES if name in callbacks]
        self.may_change_f = any(name in callbacks for name in _FORWARD_NAMES)
        self.may_change_f_before_step = "callback_step" in callbacks
        self.needs_end_state = bool(self._adjoint_callbacks)

    def before_attempt(self, interval: StepInterval, state: StateVector) -> None:
        """Call `callback_step`."""
        self._run_forward_callback("callback_step", interval, state)

    def after_acceptance(
        self, interval: StepInterval, state: StateVector, end_state: StateVector
    ) -> None:
        """Call `callback_accept_step`."""
        self._run_forward_callback("callback_accept_step", interval, state)

    def after_rejection(self, interval: StepInterval, state: StateVector) -> None:
        """Call `callback_reject_step`."""
        self._run_forward_callback("callback_reject_step", interval, state)

    def before_adjoint_step(
        self, interval: StepInterval, end_state: StateVector, adjoint: StateVector
    ) -> None:
        """Call the adjoint callbacks with the three entries of torchdiffeq's augmented state."""
        unflatten = end_state.layout.unflatten
        t = interval.sign * interval.signed_end
        for callback in self._adjoint_callbacks:
            state = _make_scalar(0.0), unflatten(end_state.read()), unflatten(adjoint.read())
            callback(_make_scalar(t), state, _make_scalar(interval.size))

    def _run_forward_callback(self, name: str, interval: StepInterval, state: StateVector) -> None:
        callback = self._callbacks.get(name)
        if callback is None:
            return
        t = _make_scalar(interval.sign * interval.signed_start)
        # In a context of its own, a Signal that the callback reads does not affect the steps.
        with enter_signal_context():
            callback(t, state.layout.unflatten(state.read()), _make_scalar(interval.size))
        self._evaluator.refresh_captures()


def _make_scalar(value: float) -> Tensor:
    return torch.scalar_tensor(value, dtype=torch.float64)
