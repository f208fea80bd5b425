"""`Evaluator`, the interface through which the integrator calls f and its VJP."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from enum import IntEnum
from typing import Any

from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.lazy_vector import Combiner
from pnode._core.state_vector import StateVector
from pnode._methods.step_interval import StepInterval
from pnode._rhs.captures.side_effects import SideEffectState, Snapshot
from pnode._rhs.functions import StageFunction
from pnode._rhs.graph.checksum import GraphChecksum
from pnode._rhs.projections import Projections

# What one evaluation stores for its VJP, in a form that only its evaluator knows. It is None if
# there is nothing to differentiate.
type Tape = Any


class TapeMode(IntEnum):
    """Which tape an evaluation must return."""

    NONE = 0
    GRADIENT = 1  # One for `apply_vjp`, if anything requires a gradient.
    JACOBIAN = 2  # One for `compute_argument_grads`, even if nothing requires a gradient.


class Evaluator(ABC):
    """Evaluates the functions of one solve, in its forward pass and in its backward passes.

    Attributes:
        functions: The functions, which the methods refer to by index.
        layout: The layout of the state.
        parameters: The tensors that the functions read and that require a gradient. The list is
            complete once the forward pass has ended.
        side_effects: The random generators and the tensors that the functions modify.
        make_time_tensor: Converts a time to the tensor that the functions receive.
        grad_enabled: Whether autograd was enabled when the solve was called.
        requires_grad: Whether anything that was seen so far requires a gradient.
        needs_time_grad: Whether `apply_vjp` must compute the gradient with respect to t.
        is_distributed: Whether the state is distributed over several ranks.
        runs_user_code: Whether evaluations call Python code of the user's. Otherwise a repeated
            evaluation is certain to equal the original.
        compiler: How the functions run, as in `Stats.compiler`.
        combine_terms: A faster way than the default to evaluate a `LazyVector`, if there is one.
    """

    functions: Sequence[StageFunction]
    layout: StateLayout
    parameters: list[Tensor]
    side_effects: SideEffectState
    make_time_tensor: Callable[[float], Tensor]
    grad_enabled: bool
    requires_grad: bool
    needs_time_grad: bool
    is_distributed: bool
    runs_user_code = True
    compiler = "eager"
    combine_terms: Combiner | None = None

    @abstractmethod
    def forward_context(self) -> AbstractContextManager[None]:
        """Return the context of the forward pass."""

    @abstractmethod
    def backward_context(
        self,
        *,
        recomputes_steps: bool,
        needs_parameter_grads: bool,
        projections: Projections | None = None,
    ) -> AbstractContextManager[None]:
        """Return the context of one backward pass.

        Args:
            recomputes_steps: Whether `evaluate` may be called in it.
            needs_parameter_grads: Whether to accumulate the gradients of `parameters`.
            projections: Receives each term of those gradients, to estimate their error.
        """

    @abstractmethod
    def restore_forward_state(self, snapshot: Snapshot | None) -> AbstractContextManager[None]:
        """Return a context in which another solve sees f as this one did, from `snapshot` on."""

    # enter_stage(interval, node) prepares for evaluations at the fraction `node` of a step, and
    # returns the time to pass to them. The default is an alias, which saves a call in each stage.
    enter_stage: Callable[[StepInterval, float], float] = staticmethod(StepInterval.get_time)

    @abstractmethod
    def evaluate(
        self, t: float, y: StateVector, out: StateVector, tape_mode: TapeMode, function_index: int
    ) -> Tape:
        """Write the function's value at (t, y) to `out`, and return its tape.

        The caller has disabled autograd. `y` also holds any further argument of the function.
        """

    @abstractmethod
    def apply_vjp(
        self, tape: Tape, cotangent: StateVector, out: StateVector | None = None
    ) -> float:
        """Compute the vector-Jacobian product of one evaluation.

        The gradients of `parameters` are added to the totals of this backward pass.

        Args:
            tape: The value that `evaluate` returned.
            cotangent: The gradient with respect to the function's result.
            out: Receives the gradient with respect to its arguments. The default is `cotangent`.

        Returns:
            The gradient with respect to t.
        """

    @abstractmethod
    def compute_argument_grads(self, tape: Tape, cotangents: list[Tensor]) -> list[Tensor | None]:
        """Return the VJP for the arguments after t. It is differentiable, and accumulates nothing.

        This is the Jacobian product of Newton's method. Every tape of an implicit method allows it.
        """

    def write_argument_grads(self, tape: Tape, cotangent: StateVector, out: StateVector) -> None:
        """Write the result of `compute_argument_grads` to `out`, without an autograd graph."""
        out.write(self.compute_argument_grads(tape, cotangent.read())[: out.leaf_count])

    @abstractmethod
    def collect_gradients(self) -> list[Tensor | None]:
        """Return the gradient of each of `parameters`, summed over this backward pass."""

    @abstractmethod
    def flush_gradients(self) -> None:
        """Process the deferred terms of the gradients, so that the projections contain them."""

    @abstractmethod
    def get_projection_keys(self) -> list[Hashable]:
        """Return the key under which the terms of each of `parameters` are projected."""

    @abstractmethod
    def get_eps(self) -> float:
        """Return the machine epsilon of the coarsest dtype that f is known to compute in."""

    @abstractmethod
    def get_tape_bytes(self, tapes: Iterable[Tape]) -> int:
        """Return the memory that the largest of these tapes holds."""

    @abstractmethod
    def get_dependencies(self, tapes: Iterable[Tape]) -> frozenset[Any]:
        """Identify the tensors that these evaluations depend on."""

    @abstractmethod
    def has_dependencies(self, tapes: Iterable[Tape], dependencies: frozenset[Any]) -> bool:
        """Return whether recomputed evaluations match a result of `get_dependencies`."""

    @abstractmethod
    def compute_checksum(self, tape: Tape) -> GraphChecksum | None:
        """Summarize the values that a tape saved, if a recomputation could save other ones."""

    def has_reached_new_parameters(self) -> bool:
        """Return whether a recomputation has depended on a tensor that is not in `parameters`."""
        return False

    @abstractmethod
    def refresh_captures(self) -> None:
        """Account for user code that ran between two steps, and may have changed f."""
