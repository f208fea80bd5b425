"""The results of a solve: its solution, its statistics, its exceptions and its warnings."""

import difflib
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

import torch

from pnode._core.types import Scalar, Times

# The package directories of pnode and PyTorch, whose frames a warning skips.
LIBRARY_DIRECTORIES = (
    f"{Path(__file__).parents[1]}{os.sep}",
    f"{Path(torch.__file__).parent}{os.sep}",
)


@dataclass
class Stats:
    """The work counters of one solve. Each backward pass adds its work in place.

    Attributes:
        steps: The number of accepted steps of the forward pass.
        rejected_steps: The number of rejected steps of the forward pass.
        f_evals: The number of evaluations of f, of a running cost and of a DDAE's h, including
            those in backward passes.
        newton_iterations: The number of Newton iterations in implicit stages.
        linear_iterations: The number of iterations of the linear solver in implicit stages,
            including those of the adjoint's linear solves.
        recomputed_steps: The number of forward steps that backward passes took, including substeps.
        peak_checkpoints: The largest number of checkpoints that existed at once, including those
            on disk.
        peak_bytes: The peak memory of the stored autograd graphs and checkpoints.
        checkpointing: The name of the checkpoint schedule, such as "graphs" or "online". It is
            "none" if nothing was stored for a backward pass.
        refined_steps: The number of steps that backward passes subdivided to control the error
            of the gradient.
        compiler: How f ran: "eager", "trace" or "inductor".
        eager_reason: Why f ran in eager mode, with the file and line of the cause where there is
            one. It is None if f was traced, or if the solve took no step.
        sample_steps: For a batched solve, the number of accepted steps of each sample. `steps` then
            counts the steps of the whole batch, and `rejected_steps` those that it repeated.
        sample_rejected_steps: For a batched solve, the number of rejected steps of each sample.

    Examples:
        >>> y0 = torch.ones(3, requires_grad=True)
        >>> solution = pnode.solve(lambda t, y: -y, y0, [0, 1], method="rk4", step_size=0.25)
        >>> solution.stats.steps, solution.stats.rejected_steps, solution.stats.checkpointing
        (4, 0, 'graphs')
    """

    steps: int = 0
    rejected_steps: int = 0
    f_evals: int = 0
    newton_iterations: int = 0
    linear_iterations: int = 0
    recomputed_steps: int = 0
    peak_checkpoints: int = 0
    peak_bytes: int = 0
    checkpointing: str = "none"
    refined_steps: int = 0
    compiler: str = "eager"
    sample_steps: torch.Tensor | None = field(default=None, compare=False)
    sample_rejected_steps: torch.Tensor | None = field(default=None, compare=False)
    eager_reason: str | None = field(default=None, compare=False)

    def add_work(self, other: Stats, *, steps: bool = False) -> None:
        """Add the evaluations, iterations and refined steps of another solve, in place.

        `peak_bytes` becomes the larger of the two values.

        Args:
            other: The statistics of an auxiliary solve, or of one segment of this solve.
            steps: Whether to add the accepted and rejected steps too, as for a segment. If there
                are any, `compiler` and `eager_reason` become those of `other`.
        """
        if steps:
            self.steps += other.steps
            self.rejected_steps += other.rejected_steps
            if other.steps:
                self.compiler = other.compiler
                self.eager_reason = other.eager_reason
        self.refined_steps += other.refined_steps
        self.f_evals += other.f_evals
        self.newton_iterations += other.newton_iterations
        self.linear_iterations += other.linear_iterations
        self.peak_bytes = max(self.peak_bytes, other.peak_bytes)


@dataclass(frozen=True)
class Solution:
    """The result of `pnode.solve`.

    Attributes:
        ys: The states at the output times. It has the structure of `y0`, and each tensor has a
            leading time dimension. If an event ended the solve, it holds the outputs before that
            event, followed by the state at `event_t`.
        stats: The work counters, which backward passes update.
        cost: The integral of the running cost, or None if the solve had no `cost`.
        event_t: The time of the event that ended the solve, as a scalar tensor, or None.
        event_times: The times of all events in their order, including one that ended the solve. It
            is None if the solve had no `event`.
        event_indices: For each of `event_times`, the index of its event in the list `event`.
        success: For a batched solve, whether each sample has succeeded. Its `ys` has all output
            times, and repeats the state at a sample's `event_t` from that time on. Its `event_t`,
            `event_times` and `event_indices` have the sample as their last dimension, and are NaN
            or -1 where there is no event.

    Examples:
        >>> y0 = {"position": torch.ones(3), "velocity": torch.zeros(3)}
        >>> def f(t, y):
        ...     return {"position": y["velocity"], "velocity": -y["position"]}
        >>> solution = pnode.solve(f, y0, [0, 1])
        >>> solution.ys["position"].shape
        torch.Size([2, 3])
        >>> solution.event_t is None
        True
    """

    # The arguments of the solve determine these types. With a union, every use would need a cast.
    ys: Any
    stats: Stats
    cost: Any = None
    event_t: Any = None
    event_times: Any = None
    event_indices: Any = None
    success: Any = None
    _dense_output: Callable[[Any], Any] | None = field(default=None, repr=False)

    def evaluate(self, t: Times | Scalar) -> Any:
        """Return the solution at any times in its interval. This needs `dense_output=True`.

        The result is as accurate as `ys`, and is differentiable with respect to `t` and to all
        inputs of the solve. At the time of a reset, it is the state after the reset.

        Args:
            t: A time, or a sequence or tensor of times in any order. For a batched solve, the shape
                `(batch, time_count)` gives each sample its own times, as in `solve`.

        Returns:
            A state whose tensors have the dimensions of `t` first.

        Raises:
            ValueError: The solve had no `dense_output=True`, or a time is outside its interval.
        """
        if self._dense_output is None:
            raise ValueError("This solution has no dense output. Pass dense_output=True to solve.")
        return self._dense_output(t)


class FailureReason(Enum):
    """Why the solve of an implicit stage failed. The value is a clause for error messages."""

    NEWTON = "Newton's method did not converge"
    KRYLOV = "the linear solver did not converge"
    DIFFERENCES = (
        "Newton's method did not converge with finite differences of f, which it used because the "
        "backward pass of f is not differentiable"
    )
    SINGULAR = "the Jacobian is singular"
    PRECISION = "the problem is too stiff or ill-conditioned for the state's dtype"
    NAN = "f returned NaN or infinity in Newton's method"
    NO_DERIVATIVE = "f's derivative is NaN or infinite"


class SolverError(RuntimeError):
    """A solve or its backward pass failed.

    In a distributed solve, it also reports a failure on another rank. Each attribute is None if
    its value was not available where the failure occurred.

    Attributes:
        t: The time that the solve reached.
        stats: The work done before the failure.
        ys: The outputs up to `t`, detached from the autograd graph.
        samples: For a batched solve, the indices of the samples that failed. `t` belongs to the
            first of them, and `ys` is NaN at the outputs that they did not reach.

    Examples:
        The solution of y' = y**2 with y(0) = 1 diverges at t = 1.

        >>> try:
        ...     pnode.solve(lambda t, y: y**2, torch.ones(1), [0, 0.5, 2])
        ... except pnode.SolverError as error:
        ...     print(f"Stopped at t={error.t:.2f} with {len(error.ys)} outputs.")
        Stopped at t=1.00 with 2 outputs.
    """

    samples: list[int] | None = None

    def __init__(
        self,
        message: str,
        t: float | None = None,
        stats: Stats | None = None,
        ys: Any = None,
        *,
        reason: FailureReason | None = None,
    ) -> None:
        super().__init__(message)
        self.t = t
        self.stats = stats
        self.ys = ys
        self.reason = reason  # Internal: lets pnode identify the cause without parsing `message`.


class TraceError(RuntimeError):
    """A solve with `compile=True` cannot represent f as a static graph.

    The message names the cause, such as control flow that depends on the values of a tensor.
    `args[0]` holds the cause alone. Pass `compile=False` to run f in eager mode.
    """

    location: str | None = None  # Internal: a "file:line" that the traceback does not contain.

    def __init__(self, *args: object, location: str | None = None) -> None:
        super().__init__(*args)
        self.location = location

    def __str__(self) -> str:
        return (
            f"compile=True cannot trace f: {self.args[0]}. Pass compile=False to run f in eager "
            "mode."
        )


class SolverWarning(UserWarning):
    """A setting has no effect, or a solve will be much slower than it could be.

    Use it as the `category` of `warnings.filterwarnings` to ignore pnode's warnings, or to turn
    them into errors.
    """


def warn_user(message: str) -> None:
    """Issue a `SolverWarning` that points at the innermost caller outside pnode and PyTorch."""
    warnings.warn(message, SolverWarning, stacklevel=2, skip_file_prefixes=LIBRARY_DIRECTORIES)


def format_unknown_name(kind: str, name: object, valid_names: list[str]) -> str:
    """Return the error message for an unknown name, with the closest valid name as a suggestion.

    Args:
        kind: What the name should identify, such as "method".
        name: The value that the user passed.
        valid_names: All accepted names.
    """
    matches = difflib.get_close_matches(str(name), valid_names, n=1)
    suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
    choices = ", ".join(sorted(valid_names))
    return f"Unknown {kind} {name!r}.{suggestion} The valid ones are: {choices}."
