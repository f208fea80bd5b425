"""The limit on attempts to trace a model, which keeps their cost below the time that they save."""

import functools
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from pnode._core.results import Stats, TraceError
from pnode._rhs.captures.values import CapturedValues
from pnode._rhs.compile.allowed_values import IMMUTABLE_TYPES
from pnode._rhs.compile.reporting import find_error_location

# A trace saves the time of its compilation in about this many evaluations. Both times are
# proportional to the number of operators, and a count keeps the decision reproducible.
_TRACE_COST = 128
# A model may have this many traces that have not amortized their cost yet.
_MAX_NET_COST = 8
# A variant of a model is always traced after this many evaluations in eager mode.
_MAX_REQUIRED_WORK = 8 * _TRACE_COST
# The share of an evaluation in eager mode that may be spent on further attempts.
_EAGER_AMORTIZATION_RATE = 1 / 32
# A failure may be transient, so the attempt is repeated after this many solves.
_FAILURE_LIFETIME = 128
_MAX_VARIANTS = 512

_DEFERRED_CAUSE = (
    "its shapes or constants keep changing, and the current ones have not run often enough to "
    "amortize a trace"
)


@dataclass
class _Variant:
    """The history of one model with one set of shapes and constants.

    Attributes:
        eager_work: The number of evaluations in eager mode while the limiter refused a trace.
        has_trace: Whether it has been traced, so that a cache lookup is likely to succeed.
        failure: The cause and the location of the error with which tracing failed.
        remaining_solves: The number of solves for which `failure` is reported without an attempt.
    """

    eager_work: int = 0
    has_trace: bool = False
    failure: tuple[str, str | None] | None = None
    remaining_solves: int = 0


class RecompileLimiter:
    """The cost and the savings of tracing, for all models with the same code.

    Each compilation adds one to `net_cost`, and evaluations reduce it. Above `_MAX_NET_COST`, a
    variant is traced only once it has recurred, and each further unit doubles the evaluations that
    this takes. A variant that occurs once therefore costs no trace, and none is refused forever.

    Attributes:
        net_cost: The cost of the compilations that has not been amortized, in compilations.
        counter_paths: The paths of the counters, whose values do not distinguish variants.
        variants: The variants that have been traced or refused, in the order of their creation.
        has_failures: Whether any variant has failed.
    """

    def __init__(self) -> None:
        self.net_cost = 0.0
        self.counter_paths: set[str] = set()
        self.variants: dict[Hashable, _Variant] = {}
        self.has_failures = False
        # The fields of the latest solve's `Stats`, which must not stay alive itself, the initial
        # value of `f_evals`, and the variant if the solve was eager.
        self._latest: tuple[dict[str, Any], int, _Variant | None] | None = None

    def start_solve(self, stats: Stats, variant: _Variant | None) -> None:
        """Record a solve whose work `count_latest_work` will read. It is eager with a variant."""
        self._latest = vars(stats), stats.f_evals, variant

    def count_latest_work(self) -> int:
        """Account for the evaluations of the latest solve, and return their number."""
        latest = self._latest
        self._latest = None
        if latest is None:
            return 0
        fields, initial_count, variant = latest
        work = fields["f_evals"] - initial_count
        if variant is not None:
            variant.eager_work += work
        rate = 1 if variant is None else _EAGER_AMORTIZATION_RATE
        self.net_cost = max(0.0, self.net_cost - rate * work / _TRACE_COST)
        return work


@functools.lru_cache(maxsize=256)
def get_recompile_limiter(code_identity: Hashable) -> RecompileLimiter:
    """Return the limiter of the models that have this code."""
    return RecompileLimiter()


class TraceAttempt:
    """The decision of a limiter for one solve.

    Args:
        limiter: The limiter of the model.
        stats: The statistics of the solve.
        captures: The values that f captures.
        describe_solve: Returns the settings outside f on which its trace depends.

    Raises:
        TraceError: This variant has failed recently, or has no trace and would not amortize one.
    """

    def __init__(
        self,
        limiter: RecompileLimiter,
        stats: Stats,
        captures: CapturedValues,
        describe_solve: Callable[[], Hashable],
    ) -> None:
        self.limiter = limiter
        self._stats = stats
        self._captures = captures
        self._describe_solve = describe_solve
        expected_work = limiter.count_latest_work()
        if limiter.has_failures and self._variant.failure and self._variant.remaining_solves > 0:
            self._variant.remaining_solves -= 1
            cause, location = self._variant.failure
            raise TraceError(cause, location=location)
        self._may_compile = limiter.net_cost < _MAX_NET_COST or expected_work >= _TRACE_COST
        if not self._may_compile:
            required_work = min(2 ** min(limiter.net_cost - _MAX_NET_COST, 32), _MAX_REQUIRED_WORK)
            self._may_compile = self._variant.eager_work >= required_work
            if not (self._may_compile or self._variant.has_trace):
                self._defer_compilation()

    @functools.cached_property
    def _variant(self) -> _Variant:
        """The record of f's variant. Only a limiter near its limit, or with failures, needs it."""
        ignored_paths = self.limiter.counter_paths
        values = [
            (path, _describe_value(value))
            for _, _, value, path in self._captures.bindings
            if path not in ignored_paths
        ]
        key = self._describe_solve(), *values
        variants = self.limiter.variants
        if len(variants) >= _MAX_VARIANTS and key not in variants:
            variants.pop(next(iter(list(variants))), None)
        return variants.setdefault(key, _Variant())

    def ignore_counters(self, paths: set[str]) -> None:
        """Exclude the values at `paths` from the keys of the variants."""
        if not paths <= self.limiter.counter_paths:
            self.limiter.counter_paths |= paths
            vars(self).pop("_variant", None)

    def record_compilation(self) -> None:
        """Add the cost of a compilation to `net_cost`, or raise TraceError if it is refused."""
        if not self._may_compile:
            self._variant.has_trace = False
            self._defer_compilation()
        self.limiter.net_cost += 1
        self._variant.has_trace = True
        self._variant.eager_work = 0

    def __enter__(self) -> Self:
        """Enter the construction of the evaluator, whose outcome `__exit__` records."""
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        """Remember a TraceError for later solves of this variant, unless f itself has raised it."""
        if error is None:
            if self.limiter.net_cost >= _MAX_NET_COST:
                self._variant.has_trace = True
            self.limiter.start_solve(self._stats, None)
        elif isinstance(error, TraceError) and error.args[0] is not _DEFERRED_CAUSE:
            variant = self._variant
            variant.has_trace = False
            if error.__cause__ is None:
                variant.failure = error.args[0], find_error_location(error)
                variant.remaining_solves = _FAILURE_LIFETIME
                self.limiter.has_failures = True
            self.limiter.start_solve(self._stats, variant)

    def _defer_compilation(self) -> None:
        self.limiter.start_solve(self._stats, self._variant)
        raise TraceError(_DEFERRED_CAUSE)


def _describe_value(value: Any) -> object:
    """Return a key of a captured value that references no object of the user's."""
    cls = type(value)
    if cls in IMMUTABLE_TYPES:
        return repr(value) if cls is slice else value
    if cls is types.FunctionType:
        return id(value.__code__)
    if cls is types.BuiltinFunctionType:
        return value.__name__
    if cls in (Tensor, torch.nn.Parameter) and not value.is_nested:
        return value.shape, value.dtype, value.requires_grad
    return cls
