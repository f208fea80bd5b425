"""Compilation of traces, and the process-wide LRU cache that stores them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch

from pnode._core.results import TraceError
from pnode._rhs.captures.versions import get_autocast_state, get_versions
from pnode._rhs.compile import passes
from pnode._rhs.compile.codegen import Program, generate_program
from pnode._rhs.compile.deferred_gradients import GradientTerm, defer_gradients
from pnode._rhs.compile.functionalization import functionalize_writes
from pnode._rhs.compile.inductor.program import FusedProgram, compile_fused_program
from pnode._rhs.compile.inductor.selection import prefers_inductor
from pnode._rhs.compile.lowering import lower_graph
from pnode._rhs.compile.probe import Observation, Probe, check_same_signature
from pnode._rhs.compile.slab_gradients import join_slab_gradients
from pnode._rhs.compile.validation import capture_validated_graph
from pnode._rhs.cpu_kernels import has_onednn

_MAX_CACHED_TRACES = 128


@dataclass(frozen=True, eq=False)
class Trace:
    """A compiled program that is valid for any f with an equal `context_key` and `signature`.

    Attributes:
        context_key: The settings outside f on which the program depends.
        signature: The entries of the signature of f.
        captured_paths: The program's path for each of the `captured_tensors` of an `Observation`.
        program: The generated code.
        terms: The terms of the parameter gradients, whose operands the program returns.
        fused_program: Inductor's kernels, which run instead of `program` unless this is None.
    """

    context_key: tuple[object, ...]
    signature: list[object]
    captured_paths: list[str]
    program: Program
    terms: list[GradientTerm]
    fused_program: FusedProgram | None

    def matches_signature(self, observation: Observation) -> bool:
        """Return whether the observed f runs the operators that this trace was compiled from."""
        return self.signature == observation.signature


_traces: list[Trace] = []  # The most recently used trace is last.
_traces_lock = threading.RLock()


def get_trace(
    probe: Probe, before_tracing: Callable[[Observation], None]
) -> tuple[Trace, Observation]:
    """Observe f, and return the cached trace with its signature or compile a new one.

    Args:
        probe: Evaluates f.
        before_tracing: Is called on a cache miss, and may raise TraceError to prevent compilation.

    Returns:
        The trace, and the observation that holds the tensors to bind it to.

    Raises:
        TraceError: f cannot be traced.
    """
    if probe.captures.untraceable_reason:
        raise TraceError(probe.captures.untraceable_reason)
    context_key = _make_context_key(probe)
    observation = probe.observe_function()
    cached_trace = _find_cached_trace(context_key, observation)
    trace = cached_trace
    # Tracing calls f, which may communicate, so all ranks must trace if any rank does.
    if probe.evaluator.layout.communicator.any(cached_trace is None):
        before_tracing(observation)
        trace = _make_trace(probe, observation, context_key)
    assert trace is not None
    with _traces_lock:
        if cached_trace in _traces:
            _traces.remove(cached_trace)
        _traces.append(trace)
        del _traces[:-_MAX_CACHED_TRACES]
    return trace, observation


def _make_context_key(probe: Probe) -> tuple[object, ...]:
    """Return the settings that affect the compiled program but are not in the signature."""
    evaluator = probe.evaluator
    extra_argument = probe.function.extra_argument
    extra_metadata = None
    if extra_argument is not None:
        extra_metadata = [(leaf.shape, leaf.stride(), leaf.dtype) for leaf in extra_argument.leaves]
    return (
        evaluator.layout,
        torch.is_grad_enabled(),
        evaluator.needs_time_grad,
        torch.get_default_dtype(),
        evaluator.is_implicit,
        probe.function.result_layout,
        probe.limits.is_pure,
        extra_metadata,
        *get_autocast_state(evaluator.layout),
        has_onednn(),
        torch.backends.cuda.flash_sdp_enabled(),  # It selects the attention kernel of a CPU too.
        torch.get_num_threads(),
    )


def _find_cached_trace(context_key: tuple[object, ...], observation: Observation) -> Trace | None:
    with _traces_lock:
        for trace in reversed(_traces):
            if trace.context_key == context_key and trace.matches_signature(observation):
                return trace
    return None


def _make_trace(probe: Probe, observation: Observation, context_key: tuple[object, ...]) -> Trace:
    """Capture the joint graph of f, optimize it, and generate its program."""
    check_same_signature(observation, probe.observe_function)
    paths_by_id = {id(tensor): path for path, tensor in probe.captures.tensors.items()}
    captured_tensors = {
        paths_by_id.get(id(tensor), f"captured tensor {index}"): tensor
        for index, tensor in enumerate(observation.captured_tensors)
    }
    old_versions = get_versions(captured_tensors.values())
    joint = capture_validated_graph(probe, observation, captured_tensors)
    new_versions = get_versions(captured_tensors.values())
    overwritten_paths = {
        path
        for path, old, new in zip(captured_tensors, old_versions, new_versions, strict=True)
        if old != new
    }

    layout = probe.evaluator.layout
    uses_inductor = _allows_inductor(probe) and prefers_inductor(joint, layout)
    if not uses_inductor:
        functionalize_writes(joint)
        passes.eliminate_dead_code(joint)
        join_slab_gradients(joint)
    terms = defer_gradients(joint, defers_sums=not uses_inductor)
    passes.bypass_identity_calls(joint)
    passes.eliminate_dead_code(joint)
    passes.eliminate_common_subexpressions(joint)
    passes.fold_scalar_factors(joint)
    fused_program = compile_fused_program(joint, layout) if uses_inductor else None
    lower_graph(joint, is_implicit=probe.evaluator.is_implicit)
    program = generate_program(joint)

    conflicting_paths = overwritten_paths.intersection(
        program.captured_paths[index] for index in program.backward_read_indices
    )
    if conflicting_paths:
        raise TraceError(
            f"it overwrites {min(conflicting_paths)}, which its gradient needs; use a clone"
        )
    paths = list(captured_tensors)
    return Trace(context_key, observation.signature, paths, program, terms, fused_program)


def _allows_inductor(probe: Probe) -> bool:
    """Return whether the function is the slope of an explicit ODE, in a solve with compile=True."""
    function = probe.function
    is_automatic = probe.limits.is_pure
    is_slope = function.extra_argument is None and function.result_layout is None
    return is_slope and not (is_automatic or probe.evaluator.is_implicit)
