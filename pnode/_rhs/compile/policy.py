"""The choice between the compiled and the eager evaluator, and the policy for `compile=None`."""

from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch.overrides import _get_current_function_mode

from pnode._core.layout import StateLayout
from pnode._core.results import Stats, TraceError
from pnode._core.types import Leaves
from pnode._rhs.base import Evaluator
from pnode._rhs.captures.code import get_package_name
from pnode._rhs.captures.replay import collect_captures, make_root_key
from pnode._rhs.captures.values import CapturedValues
from pnode._rhs.compile import conditions
from pnode._rhs.compile.amortization import TraceAttempt, get_recompile_limiter
from pnode._rhs.compile.counters import counter_lock
from pnode._rhs.compile.counting_evaluator import CountingEvaluator
from pnode._rhs.compile.evaluator import CompiledEvaluator
from pnode._rhs.compile.guard import CallGuard
from pnode._rhs.compile.initialization import initialize_attributes
from pnode._rhs.compile.probe import Observation
from pnode._rhs.compile.purity import ImpureError
from pnode._rhs.compile.purity_report import get_purity_report
from pnode._rhs.compile.reporting import DISABLED_REASON, format_eager_reason, report_compiler
from pnode._rhs.compile.tracing_mode import TraceLimits
from pnode._rhs.direct import DirectEvaluator
from pnode._rhs.eager.evaluator import EagerEvaluator
from pnode._rhs.functions import CallSignature, StageFunction, get_capture_root
from pnode._rhs.graph.saved_bytes import get_storage_id

_STEP_FUNCTION = "the event, norm or linear_solver function"


def select_evaluator(
    functions: Sequence[StageFunction],
    layout: StateLayout,
    y0: Leaves,
    time_range: tuple[float, float],
    stats: Stats,
    *,
    compile: bool | None,
    needs_time_grad: bool,
    is_implicit: bool,
    has_callbacks: bool,
    step_functions: tuple[object, ...],
    value_evaluator: Evaluator | None,
) -> DirectEvaluator:
    """Return a compiled or an eager evaluator, and report the choice and its reason in `stats`.

    Args:
        functions: The functions of the equation.
        layout: The layout of the state.
        y0: The leaves of the initial state.
        time_range: The start and end times of the solve.
        stats: Receives `compiler` and `eager_reason`.
        compile: The keyword of `solve`.
        needs_time_grad: Whether the times require a gradient.
        is_implicit: Whether the method is implicit.
        has_callbacks: Whether f has step callbacks.
        step_functions: The user's functions that run between stages, such as `event` and `norm`.
            They must be pure too, because they could otherwise modify f.
        value_evaluator: If `functions` add tangents to an earlier solve, that solve's evaluator.

    Raises:
        TraceError: `compile` is True, and f cannot be traced.
    """
    compiler = _Compiler(functions, layout, y0, time_range, stats, needs_time_grad, is_implicit)
    user_function = (functions[0].user_functions or (functions[0].call,))[0]
    evaluator: DirectEvaluator | None = None
    eager_reason = None
    if compile:
        evaluator = compiler.compile_always()
    elif compile is False:
        eager_reason = DISABLED_REASON
    else:
        try:
            if isinstance(value_evaluator, CompiledEvaluator):
                evaluator = compiler.compile_like(value_evaluator)
            elif has_callbacks:
                raise TraceError("it has a step callback, which could modify it")
            else:
                evaluator = compiler.compile_if_pure(step_functions)
        except TraceError as error:
            eager_reason = format_eager_reason(error, user_function)
    if evaluator is None:
        evaluator = EagerEvaluator(
            functions, layout, y0, needs_time_grad=needs_time_grad, is_implicit=is_implicit
        )
    report_compiler(stats, evaluator.compiler, eager_reason, user_function)
    return evaluator


@dataclass
class _Compiler:
    """Builds the compiled evaluator of one solve. `select_evaluator` documents the attributes."""

    functions: Sequence[StageFunction]
    layout: StateLayout
    y0: Leaves
    time_range: tuple[float, float]
    stats: Stats
    needs_time_grad: bool
    is_implicit: bool

    def compile_always(self) -> CompiledEvaluator:
        """Return the evaluator for `compile=True`, or raise TraceError."""
        guard = CallGuard(allows_assignment=True)
        limits = TraceLimits(guard=guard)
        root = get_capture_root(self.functions)
        evaluator = self._make_evaluator(CompiledEvaluator, _collect_captures(root), limits, None)
        if self.layout.communicator.any(guard.counters):
            # The probes have found counters, which none of the functions may read.
            evaluator = self._make_evaluator(
                CountingEvaluator, _collect_captures(root), limits, None
            )
        return evaluator

    def compile_if_pure(self, step_functions: tuple[object, ...]) -> CompiledEvaluator:
        """Return a compiled evaluator, or raise TraceError unless that is safe and profitable."""
        functions = self.functions
        if not all(x.signature is CallSignature.USER or x.user_functions for x in functions):
            raise TraceError("this equation type or differentiation mode needs compile=True")
        roots = tuple([x.user_functions or x.call for x in functions])
        root = roots[0] if len(roots) == 1 else roots
        conditions.check_layout(self.layout)
        _check_transform(root)
        conditions.check_no_interceptors()
        captures = _collect_captures(root)
        if any(tensor._backward_hooks for tensor in captures.tensors.values()):
            raise TraceError("it holds a tensor that has a gradient hook")
        # Forward mode has its own limiter, so that its cost leaves f's other solves traced.
        code_identity = make_root_key(root), torch.autograd.forward_ad._current_level
        attempt = self._start_attempt(code_identity, captures)
        report, captures = get_purity_report(root, captures)
        guard = report.make_guard(captures)
        attempt.ignore_counters({counter.path for counter in guard.counters})
        if step_functions:
            _check_step_functions(step_functions, captures, guard)

        with attempt, ExitStack() as stack:
            check_counts = None
            if report.lazy_attributes and self._starts_with_user_function():
                arguments = functions[0], self.layout, self.time_range[0], self.y0
                attributes = [captures.bindings[index] for index in report.lazy_attributes]
                guard = report.make_guard(captures, initializes=True)
                initialization = initialize_attributes(*arguments, guard, attributes)
                check_counts = stack.enter_context(initialization)
                report, captures = get_purity_report(root, _collect_captures(root))
                guard = report.make_guard(captures)
            limits = TraceLimits(
                is_pure=True,
                max_operators=conditions.MAX_OPERATORS,
                max_bytes=conditions.MAX_RESULT_BYTES,
                guard=guard,
            )
            evaluator_type = CountingEvaluator if guard.counters else CompiledEvaluator
            evaluator = self._make_evaluator(evaluator_type, captures, limits, attempt)
            conditions.check_profitable(evaluator)
            if check_counts is not None:
                check_counts(evaluator.observations[0])
        return evaluator

    def compile_like(self, primal: CompiledEvaluator) -> CompiledEvaluator:
        """Return an evaluator of functions that add tangents to the pure, traced f of `primal`.

        It does not count, because the second derivative of an eager solve reuses stored graphs.
        """
        conditions.second_order_traces.update(primal.traces)
        conditions.check_no_interceptors()
        captures = CapturedValues(())  # The `trace_key` of each function lists its tensors.
        guard = CallGuard(primal.counters if isinstance(primal, CountingEvaluator) else [])
        limits = TraceLimits(is_pure=True, guard=guard)
        code_identity = tuple(trace.program.bind.__code__ for trace in primal.traces)
        with self._start_attempt(code_identity, captures) as attempt:
            return self._make_evaluator(CompiledEvaluator, captures, limits, attempt)

    def _starts_with_user_function(self) -> bool:
        """Return whether the first evaluation of the solve is f at the initial time and state."""
        signatures = [function.signature for function in self.functions]
        return signatures == [CallSignature.USER] and not self.is_implicit

    def _start_attempt(self, code_identity: Hashable, captures: CapturedValues) -> TraceAttempt:
        limiter = get_recompile_limiter(code_identity)
        return TraceAttempt(limiter, self.stats, captures, self._describe_solve)

    def _describe_solve(self) -> Hashable:
        return (
            self.layout,
            self.needs_time_grad,
            self.is_implicit,
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cpu"),
            *[function.signature for function in self.functions],
        )

    def _make_evaluator(
        self,
        evaluator_type: type[CompiledEvaluator],
        captures: CapturedValues,
        limits: TraceLimits,
        attempt: TraceAttempt | None,
    ) -> CompiledEvaluator:
        """Construct the evaluator. `attempt` is None for `compile=True`, which has no limits."""

        def before_tracing(observation: Observation) -> None:
            if attempt is not None:
                if self.functions[0].trace_key is None:
                    conditions.check_tensors(observation.captured_tensors, self.layout)
                attempt.record_compilation()

        try:
            return evaluator_type(
                self.functions,
                self.layout,
                self.y0,
                self.time_range,
                captures,
                limits,
                before_tracing,
                needs_time_grad=self.needs_time_grad,
                is_implicit=self.is_implicit,
            )
        except Exception as error:
            if attempt is not None and not isinstance(error, TraceError):
                error.add_note(
                    "This is an internal error in pnode's tracer. Pass compile=False to run f "
                    "eagerly."
                )
            raise


def _collect_captures(root: object) -> CapturedValues:
    with counter_lock:  # Another thread may have replaced a counter by its substitute.
        return collect_captures(root)


def _check_transform(root: object) -> None:
    """Raise TraceError with the cause if a torch.func transform observes f with a function mode."""
    if not torch._C._len_torch_function_stack():
        return
    if get_package_name(type(_get_current_function_mode()).__module__) == "pnode":
        cause = "a torch.func transform observes f, which is not pure on all of its branches"
        try:
            get_purity_report(root, _collect_captures(root))[0].check_all_branches()
        except ImpureError as error:
            raise TraceError(f"{cause}: {error.args[0]}", location=error.location) from None


def _check_step_functions(
    step_functions: tuple[object, ...], f_captures: CapturedValues, f_guard: CallGuard
) -> None:
    """Raise TraceError if a function that runs between the stages could modify what f reads.

    Its control flow may depend on the state, so it must have no trap on any branch.
    """
    try:
        report, captures = get_purity_report(step_functions, _collect_captures(step_functions))
        report.check_all_branches()
    except ImpureError as error:
        cause = f"{_STEP_FUNCTION} could modify f, because {error.args[0]}"
        raise TraceError(cause, location=error.location) from None
    # The static analysis cannot tell whether a step function writes to a tensor of f.
    storage_ids = set(map(get_storage_id, captures.tensors.values()))
    if storage_ids and not storage_ids.isdisjoint(map(get_storage_id, f_captures.tensors.values())):
        raise TraceError(f"it shares a tensor with {_STEP_FUNCTION}")
    guard = report.make_guard(captures)
    # The guard of f prevents it from reading its own counters.
    shared_counters = guard.match_counters(f_captures).keys() - f_guard.match_counters(f_captures)
    if shared_counters or any(f_captures.has_visited(x.value) for x in guard.containers):
        raise TraceError(f"{_STEP_FUNCTION} may modify a number, list or dict that f references")
