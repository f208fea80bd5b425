"""`Checkpoints`, the public limits on what a solve stores for its backward pass."""

import math
import numbers
import os
import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

# A number, an optional SI prefix, an "i" for a binary prefix, and an optional "b".
_SIZE_PATTERN = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*")
_PREFIX_EXPONENTS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class Checkpoints:
    """Limits on what a solve stores for its backward pass, passed as `checkpoints=`.

    By default, a solve stores the autograd graphs of every step while memory allows. Under a
    limit, the backward pass recomputes steps from stored states. The gradient is the same in every
    case. `stats.checkpointing` names the schedule that was used, and `stats.recomputed_steps`
    counts its extra steps.

    Args:
        memory: The budget for stored states, stage values and graphs: a number of bytes, or a
            string such as "2GiB" or "500MB". The attribute is always the number of bytes.
        ram: The maximum number of checkpoints in memory.
        disk: The maximum number of checkpoints on disk.
        stages: Whether checkpoints store the stage values of a step instead of its autograd
            graphs. With None, an implicit method stores them when its graphs exceed the budget.
        directory: The directory in which to create a private subdirectory for checkpoints on
            disk. The default is the system's temporary directory.
        schedule: A function that takes the number of steps and returns a new schedule of the
            checkpoint_schedules library. It excludes `memory`, `ram`, `disk` and `stages`.
        graphs: If false, store states instead of autograd graphs, even if the graphs would fit.

    Raises:
        TypeError: `directory` is not a path, or `schedule` is not callable.
        ValueError: A limit is invalid or allows no checkpoint, or is combined with `schedule`.

    Examples:
        >>> y0 = torch.ones(3, requires_grad=True)
        >>> checkpoints = pnode.Checkpoints(ram=4)
        >>> solution = pnode.solve(
        ...     lambda t, y: -y, y0, [0, 1], method="rk4", step_size=0.05, checkpoints=checkpoints
        ... )
        >>> solution.ys[-1].sum().backward()
        >>> solution.stats.checkpointing, solution.stats.peak_checkpoints
        ('binomial', 4)
        >>> pnode.Checkpoints("2MiB").memory
        2097152
    """

    memory: int | float | str | None = None
    ram: int | None = None
    disk: int | None = None
    stages: bool | None = None
    directory: str | os.PathLike[str] | None = None
    schedule: Callable[[int], Any] | None = None
    _: KW_ONLY
    graphs: bool = True

    def __post_init__(self) -> None:
        if self.memory is not None:
            object.__setattr__(self, "memory", _parse_byte_count(self.memory))
        _check_count("ram", self.ram)
        _check_count("disk", self.disk)
        # A memory budget allows checkpoints in memory, unless ram=0 forbids them.
        allows_ram = bool(self.ram) or (self.ram is None and self.memory is not None)
        if self.is_limited and not allows_ram and not self.disk:
            raise ValueError(
                f"A solve needs at least one checkpoint, but ram={self.ram} and disk={self.disk}. "
                "Set ram=1 or disk=1."
            )
        if not isinstance(self.directory, str | os.PathLike | None):
            raise TypeError(f"directory must be a path, not {self.directory!r}.")
        if self.schedule is not None:
            if not callable(self.schedule):
                raise TypeError(
                    "schedule must be a function of the number of steps, as in "
                    "schedule=lambda n: HRevolve(n, 4, 10). Each solve needs a new schedule."
                )
            if self.is_limited or self.stages is not None:
                raise ValueError(
                    "schedule sets its own limits. Remove memory, ram, disk and stages."
                )

    @property
    def is_limited(self) -> bool:
        """Whether any of `memory`, `ram` and `disk` is set."""
        return (self.memory, self.ram, self.disk) != (None, None, None)


def _check_count(name: str, count: Any) -> None:
    if count is None:
        return
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 0:
        raise ValueError(
            f"{name} counts checkpoints, and must be a non-negative integer, not {count!r}. "
            "Pass a size in bytes as memory=."
        )


def _parse_byte_count(size: Any) -> int:
    """Convert a number, or a string such as "1.5 kB" or "2GiB", to a number of bytes."""
    if isinstance(size, str) and (match := _SIZE_PATTERN.fullmatch(size.lower())):
        number, prefix, binary_marker = match.groups()
        base = 1024 if binary_marker else 1000
        size = float(number) * base ** _PREFIX_EXPONENTS[prefix]
    is_number = isinstance(size, numbers.Real) and not isinstance(size, bool)
    if not is_number or not 0 <= float(size) < math.inf:
        raise ValueError(
            f'memory must be a number of bytes or a size such as "2GiB", not {size!r}.'
        )
    return int(float(size))
