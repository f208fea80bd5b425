"""The pickle format of the public classes, and loading of the files that earlier releases wrote.

A `state_dict` or a pickle from any release must load in every later version. A pickle contains the
module and name of each class and function, and the attribute names of each instance.

* Format 1 (commit f9f832f) names the private modules that defined the classes in that release.
  `_register_format_1_modules` makes those names importable. tests/data/format_1 has samples.
* Format 2 names only `pnode.<name>` and `pnode.distributed.<name>`, so private modules can move.

In both formats, the instance attributes of the public classes and of `_Listed` are part of the
format. After renaming or adding one, convert the stored state in a `__setstate__`. `Grid` and
`OnlineSensitivity` define their own; those of the other classes are in this module.

`torch.load(weights_only=True)` compares stored names with its allowlist before it imports them. For
a file in format 1, pass pairs such as `(pnode.Signal, "pnode._signal.Signal")` to
`torch.serialization.safe_globals`.
"""

import dataclasses
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from torch import nn

from pnode._core.results import FailureReason, Solution, SolverError, Stats
from pnode._equations.signals.signal import Signal
from pnode._equations.types import DDAE, DDE, _Listed

# The public names that each module of format 1 defined.
_FORMAT_1_PUBLIC_NAMES = {
    "pnode._bounded": ("Bounded",),
    "pnode._checkpoints.spec": ("Checkpoints",),
    "pnode._equations": ("DAE", "DDAE", "DDE", "IMEX", "ODE", "Implicit"),
    "pnode._neural_ode": ("NeuralODE",),
    "pnode._odeint": ("odeint", "odeint_adjoint", "odeint_event"),
    "pnode._online": ("OnlineSensitivity",),
    "pnode._results": ("Solution", "SolverError", "Stats", "TraceError"),
    "pnode._signal": ("Signal",),
    "pnode._solve": ("solve",),
    "pnode.distributed._grid": ("Grid",),
    "pnode.distributed._replicate": ("replicate",),
    "pnode.distributed._sum": ("all_sum",),
}
# The private names in an `OnlineSensitivity` of format 1. Its `__setstate__` discards these objects
# and rebuilds what it needs. The halos come from the cache of the serial communicator.
_FORMAT_1_DISCARDED_NAMES = {
    "pnode._ranks.base": ("Ranks",),
    "pnode._smoothness": ("_unfused",),
    "pnode._state": ("Layout", "Part", "_Container"),
    "pnode._tangent_call": ("Stream",),
    "pnode.distributed._halo": ("Axis", "Halo", "_Routes"),
}
_SIGNAL_TABLE_NAMES = frozenset(
    {"_tables", "_made_from", "_range", "_count", "_times", "_ends", "_rows", "_weights"}
)


def register_stored_formats(*public_modules: ModuleType) -> None:
    """Make pickles use format 2, and make format 1 loadable. `import pnode` calls this once.

    Args:
        *public_modules: The modules whose `__all__` lists the public names.
    """
    public_objects = {}
    for module in public_modules:
        for name in module.__all__:
            value = getattr(module, name)
            if not isinstance(value, ModuleType):
                value.__module__ = module.__name__
                public_objects[name] = value
    _register_format_1_modules(public_objects)

    # A model that also references `equation.delays` directly stores this class by name.
    _Listed.__module__ = "pnode._equations"
    for cls, method_name, method in (
        (DDE, "__getstate__", _get_delay_equation_state),
        (DDE, "__setstate__", _set_delay_equation_state),
        (DDAE, "__getstate__", _get_delay_equation_state),
        (DDAE, "__setstate__", _set_delay_equation_state),
        (Signal, "__getstate__", _get_signal_state),
        (Signal, "__setstate__", _set_signal_state),
        (Stats, "__setstate__", _set_dataclass_state),
        (Solution, "__setstate__", _set_dataclass_state),
        (SolverError, "__reduce__", _reduce_solver_error),
        (SolverError, "__setstate__", _set_solver_error_state),
    ):
        setattr(cls, method_name, method)


class _Discarded:
    """A placeholder for a private object of format 1, which accepts any arguments and state."""

    def __new__(cls, *args: object) -> _Discarded:
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass


def _register_format_1_modules(public_objects: dict[str, Any]) -> None:
    """Make each name that a pickle of format 1 can contain importable."""
    for module_name, names in _FORMAT_1_PUBLIC_NAMES.items():
        for name in names:
            _register_name(module_name, name, public_objects[name])
    for module_name, names in _FORMAT_1_DISCARDED_NAMES.items():
        for name in names:
            _register_name(module_name, name, _Discarded)
    _register_name("pnode._equations", "_Listed", _Listed)
    # The discarded `Stream` contains this bound method, which unpickling looks up by name.
    public_objects["OnlineSensitivity"]._stacks_of = None


def _register_name(module_name: str, name: str, value: object) -> None:
    """Define `name` in a module, unless the current package has a definition there."""
    vars(_get_or_create_module(module_name)).setdefault(name, value)


def _get_or_create_module(module_name: str) -> ModuleType:
    """Return an entry of `sys.modules`, after adding an empty module if there is none."""
    if module_name not in sys.modules:
        # If unpickling is what imports pnode, it imports each parent of the stored module first.
        _get_or_create_module(module_name.rpartition(".")[0])
        sys.modules[module_name] = module_from_spec(ModuleSpec(module_name, loader=None))
    return sys.modules[module_name]


def _get_delay_equation_state(equation: DDE | DDAE) -> dict[str, Any]:
    """Return the state of a delay equation, with a `_Listed` submodule replaced by its state."""
    state: dict[str, Any] = nn.Module.__getstate__(equation)
    delays = state["_modules"].get("delays")
    if type(delays) is _Listed:
        # The key remains, since its position determines the order of `parameters()`.
        state["_modules"] = state["_modules"] | {"delays": None}
        state["listed_delays_state"] = delays.__getstate__()
    return state


def _set_delay_equation_state(equation: DDE | DDAE, state: dict[str, Any]) -> None:
    """Restore the result of `_get_delay_equation_state`, or a state of format 1."""
    delays_state = state.pop("listed_delays_state", None)
    if delays_state is not None:
        delays = _Listed.__new__(_Listed)
        delays.__setstate__(delays_state)
        state["_modules"]["delays"] = delays
    nn.Module.__setstate__(equation, state)


def _get_signal_state(signal: Signal) -> dict[str, Any]:
    """Return the state of a Signal without its interpolation tables, which its next call builds."""
    return _drop_signal_tables(nn.Module.__getstate__(signal))


def _set_signal_state(signal: Signal, state: dict[str, Any]) -> None:
    """Restore a Signal, and ignore any tables that an earlier release has stored."""
    nn.Module.__setstate__(signal, _drop_signal_tables(state))


def _drop_signal_tables(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if name not in _SIGNAL_TABLE_NAMES}


def _set_dataclass_state(result: Stats | Solution, state: dict[str, Any]) -> None:
    """Restore a result, with defaults for the fields that an earlier release lacks."""
    defaults = {field.name: field.default for field in dataclasses.fields(result)}
    vars(result).update(defaults | state)


def _reduce_solver_error(error: SolverError) -> tuple[Any, ...]:
    """Reduce an error like any exception, but store the name of its private `FailureReason`."""
    reason_name = None if error.reason is None else error.reason.name
    return type(error), error.args, vars(error) | {"reason": reason_name}


def _set_solver_error_state(error: SolverError, state: dict[str, Any]) -> None:
    """Restore the state from `_reduce_solver_error`, or one of format 1, which has no reason."""
    vars(error).update(state)
    error.reason = FailureReason.__members__.get(state.get("reason") or "")
