"""The `Event` class, and the conversion of the `event` argument of `solve` to a tuple of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pnode._core.types import State, StateFunction

type EventArgument = StateFunction | Event | Sequence[StateFunction | Event]


class Event(nn.Module):
    """A zero crossing that ends a solve or resets its state, for `solve(..., event=...)`.

    A condition that is zero at the start of the solve, or that a reset leaves at zero, has not
    crossed zero there. The event time is differentiable with respect to everything that the
    solution and `condition` depend on.

    Args:
        condition: A function `(t, y)` that returns a real tensor, or a tuple or list of them. The
            event occurs when any entry reaches zero.
        direction: 1 for crossings from negative to positive values in the order of the solve, -1
            for the opposite ones, and 0 for both.
        reset: A function `(t, y)` that returns the state from which the solve continues. In its
            `y`, the entry of `condition` has just reached or passed zero. With `None`, the solve
            ends at the event.

    Raises:
        TypeError: `condition` or `reset` is not callable.
        ValueError: `direction` is not -1, 0 or 1.

    Examples:
        A ball falls from a height of 1, and each bounce halves its speed.

        >>> def fall(t, y):
        ...     return torch.stack([y[1], torch.tensor(-2.0)])
        >>> bounce = pnode.Event(
        ...     lambda t, y: y[0], direction=-1, reset=lambda t, y: y * torch.tensor([1.0, -0.5])
        ... )
        >>> solution = pnode.solve(fall, torch.tensor([1.0, 0.0]), [0.0, 2.6], event=bounce)
        >>> [round(time, 3) for time in solution.event_times.tolist()]
        [1.0, 2.0, 2.5]
    """

    def __init__(
        self, condition: StateFunction, direction: int = 0, reset: StateFunction | None = None
    ) -> None:
        super().__init__()
        if not callable(condition) or isinstance(condition, Event):
            raise TypeError(
                f"Event's condition must be a function e(t, y), not {type(condition).__name__}."
            )
        if isinstance(direction, bool) or direction not in (-1, 0, 1):
            raise ValueError(
                f"direction must be 1 (rising), -1 (falling) or 0 (both), not {direction!r}."
            )
        if not (reset is None or callable(reset)):
            raise TypeError(
                "Event's reset must be None or a function (t, y) that returns the new state, not "
                f"{type(reset).__name__}."
            )
        self.condition = condition
        self.direction = int(direction)
        self.reset = reset

    def extra_repr(self) -> str:
        """Return the settings for `repr`."""
        return f"direction={self.direction}"


class FunctionEvent(Event):
    """A function that was passed as `event`. Unlike an `Event`, it occurs if it starts at zero."""


def make_events(event: EventArgument | None) -> tuple[Event, ...]:
    """Convert the `event` argument of `solve` to a tuple, which is empty if there is no event.

    Raises:
        TypeError: `event` is not a function, an `Event`, or a tuple or list of those.
    """
    if event is None:
        return ()
    is_sequence = isinstance(event, tuple | list | nn.ModuleList)
    entries: Any = event if is_sequence else [event]
    for entry in entries:
        if not callable(entry):
            raise TypeError(
                "The event must be a function e(t, y), an Event, or a list of them, not "
                f"{type(entry).__name__}."
            )
    return tuple(entry if isinstance(entry, Event) else FunctionEvent(entry) for entry in entries)


def evaluate_condition(event: Event, t: Tensor, y: State) -> Tensor:
    """Return the entries of an event's condition, as a tensor of any shape.

    Raises:
        TypeError: The condition did not return real tensors with at least one entry.
    """
    value = event.condition(t, y)
    if isinstance(value, tuple | list) and value and all(isinstance(x, Tensor) for x in value):
        value = torch.cat([component.reshape(-1) for component in value])
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.numel()):
        raise TypeError(
            f"The event function returned {getattr(value, 'dtype', type(value).__name__)}. "
            "Return a real tensor that changes sign at the event, such as y[0] - floor."
        )
    return value
