"""`NeuralODE`, a module that calls `solve`."""

import copy
import operator
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map

from pnode._api.solve import check_keyword_names, solve
from pnode._core.results import Solution, Stats
from pnode._core.types import State, StateFunction, Times
from pnode._equations.event_types import make_events


class NeuralODE(nn.Module):
    """A layer that solves a differential equation from its input.

    `layer(y0)` returns the state at the layer's last time, and `layer(y0, t)` the states at `t`.

    Args:
        equation: The equation, as for `solve`. If it is a module, it becomes a submodule.
        t: The default output times. Pass an `nn.Parameter` to learn them.
        **settings: Keywords of `solve`. A value that is an `nn.Parameter`, and a `cost` or `event`
            that is a module, is registered under the keyword's name so that it is learned.

    Attributes:
        settings: The keywords that are not registered as parameters or submodules.
        stats: The work of the most recent call.

    Raises:
        TypeError: `settings` contains an unknown keyword.
        ValueError: `method` is unknown.

    Examples:
        >>> layer = pnode.NeuralODE(lambda t, y: -y, method="rk4", step_size=0.1)
        >>> round(layer(torch.ones(())).item(), 3)
        0.368
        >>> layer(torch.ones(8, 2), t=[0.0, 0.5, 1.0]).shape
        torch.Size([3, 8, 2])
    """

    def __init__(self, equation: StateFunction, t: Times = (0, 1), **settings: Any) -> None:
        super().__init__()
        check_keyword_names(settings)
        self.equation = equation
        self.t = t
        event = settings.get("event")
        if isinstance(event, tuple | list) and any(isinstance(x, nn.Module) for x in event):
            settings["event"] = nn.ModuleList(make_events(event))
        # The names of the registered settings.
        self._learned = [
            name for name, value in settings.items() if isinstance(value, nn.Parameter)
        ]
        self._learned += [
            name for name in ("cost", "event") if isinstance(settings.get(name), nn.Module)
        ]
        for name in self._learned:
            setattr(self, name, settings.pop(name))
        self.settings = settings
        self.stats = Stats()

    def solve(self, y0: State, t: Times | None = None, **overrides: Any) -> Solution:
        """Solve the equation, and return the whole `Solution`, including its cost and event time.

        Args:
            y0: The initial state.
            t: The output times, or None for the layer's.
            **overrides: Keywords of `solve` that replace the layer's for this call.
        """
        learned_settings = {name: getattr(self, name) for name in self._learned}
        settings = self.settings | learned_settings | overrides
        solution = solve(self.equation, y0, self.t if t is None else t, **settings)
        self.stats = solution.stats
        return solution

    def forward(self, y0: State, t: Times | None = None) -> Any:
        """Return the final state, or the states at `t` with time first. No cost is integrated.

        Args:
            y0: The initial state.
            t: The output times, or None for only the state at the layer's last time.
        """
        ys = self.solve(y0, t, cost=None, dense_output=False).ys
        if t is not None:
            return ys
        if isinstance(ys, Tensor):
            return ys[-1]
        return tree_map(operator.itemgetter(-1), ys)

    def __deepcopy__(self, memo: dict[int, Any]) -> NeuralODE:
        """Copy the layer, but share its communicator, which mpi4py cannot copy."""
        comm = self.settings.get("comm")
        memo[id(comm)] = comm
        duplicate = type(self).__new__(type(self))
        memo[id(self)] = duplicate
        duplicate.__setstate__(copy.deepcopy(vars(self), memo))
        return duplicate

    def extra_repr(self) -> str:
        """Return the settings, for the module's `repr`."""
        return ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
