"""Evaluation of f outside the time steps, to compute its signature or to capture its graph."""

import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pnode._core.results import TraceError
from pnode._core.state_vector import ArgumentVectors, StateVector
from pnode._core.types import Leaves
from pnode._rhs.captures.generators import identify_generator
from pnode._rhs.captures.observer import observe_method_calls
from pnode._rhs.captures.replay import collect_captures
from pnode._rhs.captures.side_effects import has_other_threads
from pnode._rhs.captures.values import CapturedValues
from pnode._rhs.captures.versions import get_autocast_state
from pnode._rhs.compile.counters import Increments, reset_counters
from pnode._rhs.compile.guard import CallGuard
from pnode._rhs.compile.signature import FunctionRecorder, OperatorRecorder, Signature
from pnode._rhs.compile.tracing_mode import TraceLimits, TracingMode, run_with_vjp
from pnode._rhs.direct import DirectEvaluator
from pnode._rhs.functions import CallSignature
from pnode._rhs.process_flags import SharedOverride

INCONSISTENT_CALLS_MESSAGE = (
    "two calls ran different operations, so it depends on Python state that changes, on random "
    "numbers that are not torch's, or on Python values converted from a tensor"
)

_force_eager = SharedOverride(lambda: torch.compiler.set_stance("force_eager"))
_disable_anomaly_detection = SharedOverride(lambda: torch.autograd.set_detect_anomaly(mode=False))


class Observation(NamedTuple):
    """The signature of f in its current state, and the objects that a trace of it binds to.

    Attributes:
        signature: The entries of the `Signature`.
        captured_tensors: The tensors that f read, other than its arguments and temporaries.
        written_tensors: The captured tensors that f wrote to.
        generators: The generators that f drew from.
        may_run_python_in_backward: Whether the VJP may call a hook or a custom backward method.
        increments: The additions to the counters of the probe's guard.
    """

    signature: list[object]
    captured_tensors: list[Tensor]
    written_tensors: list[Tensor]
    generators: list[torch.Generator]
    may_run_python_in_backward: bool = False
    increments: Increments = ()


_MAX_CACHED_OBSERVATIONS = 256

# Observations without their tensors, each with the indices of those in `CapturedValues.tensors`.
_observations: dict[Hashable, tuple[Observation, list[int]]] = {}
_observations_lock = threading.RLock()  # A KeyboardInterrupt can leave a lock held by its thread.


class Probe:
    """A means to evaluate one of an evaluator's functions on example inputs.

    Args:
        evaluator: The evaluator that owns the function.
        captures: The values that its functions capture.
        function_index: The index of the function in `evaluator.functions`.
        time_range: The start and end times of the solve.
        y0: The leaves of the initial state.
        limits: The restrictions on the function.

    Attributes:
        function: The function to evaluate.
        time_range: Two times at which the function is defined.
    """

    def __init__(
        self,
        evaluator: DirectEvaluator,
        captures: CapturedValues,
        function_index: int,
        time_range: tuple[float, float],
        y0: Leaves,
        limits: TraceLimits,
    ) -> None:
        self.evaluator = evaluator
        self.captures = captures
        self.function = evaluator.functions[function_index]
        self.function_index = function_index
        self.time_range = self.function.time_range or time_range
        self.limits = limits
        self._y0 = y0
        self._guard = limits.guard or CallGuard(allows_assignment=True)

    @cached_property
    def leaves(self) -> Leaves:
        """Example values for the leaves of the function's arguments after `t`."""
        leaves = [leaf.detach() for leaf in self._y0]
        if self.function.signature is CallSignature.RESIDUAL:
            leaves += [leaf / 2 for leaf in leaves]  # The example slope is arbitrary.
        if self.function.extra_argument is not None:
            leaves += self.function.extra_argument.read()
        return leaves

    def make_arguments(self, t: float, leaves: Leaves) -> list[Tensor]:
        """Return copies of `t` and `leaves` that have a `grad_fn` and the strides of a stage."""
        layout = self.evaluator.layout
        if len(leaves) == len(layout.leaves):
            buffers = [spec.new_empty(spec.shape) for spec in layout.leaves]
        else:
            extra_argument = self.function.extra_argument
            if extra_argument is None:
                second_vector = StateVector(layout)
            else:
                second_vector = extra_argument.new_like()
            buffers = ArgumentVectors(StateVector(layout), second_vector).read()
        time = self.evaluator.make_time_tensor(t).requires_grad_(self.evaluator.needs_time_grad)
        arguments = [time.clone()]
        for buffer, leaf in zip(buffers, leaves, strict=True):
            source = leaf.clone() if leaf.is_inference() else leaf.detach()
            arguments.append(buffer.copy_(source.requires_grad_(torch.is_grad_enabled())))
        return arguments

    def run_function(
        self,
        mode: TracingMode | None,
        t: float,
        leaves: Leaves,
        captured_tensors: Sequence[Tensor] | None,
    ) -> None:
        """Evaluate f under `mode`, and also its VJP unless `captured_tensors` is None."""

        def call_function(time: Tensor, argument_leaves: Leaves) -> Leaves:
            return self.evaluator.call_function(t, time, argument_leaves, self.function_index)

        with (
            nullcontext() if mode is None else self._classify_errors(t, leaves, captured_tensors),
            self._isolate_evaluation(),
            self._guard.intercept_call(),
        ):
            arguments = self.make_arguments(t, leaves)
            run_with_vjp(call_function, arguments, captured_tensors, self._make_cotangents, mode)

    @contextmanager
    def _classify_errors(
        self, t: float, leaves: Leaves, captured_tensors: Sequence[Tensor] | None
    ) -> Iterator[None]:
        """Convert an error that a pure f also raises without the tracer to a TraceError.

        The solve then runs f in eager mode, where it may succeed on the inputs of the actual
        stages. Any other error propagates.
        """
        try:
            yield
        except TraceError:
            raise
        except Exception as error:
            if self.limits.is_pure and self._fails_without_mode(t, leaves, captured_tensors):
                raise TraceError(f"it raises {type(error).__name__} at t={t:g}") from error
            raise

    def _fails_without_mode(
        self, t: float, leaves: Leaves, captured_tensors: Sequence[Tensor] | None
    ) -> bool:
        try:
            self.run_function(None, t, leaves, captured_tensors)
        except Exception:
            return True
        return False

    def _make_cotangents(self) -> Leaves:
        result_layout = self.function.result_layout or self.evaluator.layout
        return [leaf.fill_(1) for leaf in StateVector(result_layout).read()]

    @contextmanager
    def _isolate_evaluation(self) -> Iterator[None]:
        """Disable torch.compile, anomaly detection, saved-tensor hooks and non-torch generators."""
        if self.limits.is_pure:  # The policy and the purity check have excluded all of these.
            yield
            return
        foreign_generators = self.captures.rng_adapters

        def check_receiver(receiver: object) -> None:
            if id(receiver) in foreign_generators:
                raise TraceError(
                    "it draws random numbers that are not torch's; use torch.rand or a similar "
                    "function"
                )

        with ExitStack() as stack:
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            if "torch._dynamo" in sys.modules:  # Importing it takes seconds.
                stack.enter_context(_force_eager)
            if torch.is_anomaly_enabled():
                stack.enter_context(_disable_anomaly_detection)
            if has_saved_tensor_hooks():
                hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
                stack.enter_context(hooks)
            if foreign_generators:
                stack.enter_context(observe_method_calls(check_receiver))
            yield

    def observe_function(self) -> Observation:
        """Return the signature of f in its current state, and leave no side effect of f.

        Raises:
            TraceError: f runs an untraceable operation, or reads a counter that it updates.
        """
        if self.limits.is_pure:
            return self._get_pure_observation()
        observation = self._observe_with_backward()
        has_changed = self.captures.has_changed()
        if has_changed:
            self._guard.counters += reset_counters(self.captures, self.evaluator.capture_root)
        if self.evaluator.layout.communicator.any(has_changed):
            return check_same_signature(observation, self._observe_with_backward)
        return observation

    def _get_pure_observation(self) -> Observation:
        """Return the observation of a pure f, from the cache if f has had this state before.

        The calls of a pure f depend only on the values that it captures, other than the elements
        of tensors, and on the metadata of its arguments. A fingerprint covers all of those values.
        """
        function = self.function
        if function.trace_key is not None:
            identity, key_tensors = function.trace_key
            signature = Signature()
            signature.add_call((identity, self.function_index), key_tensors, {})
            return Observation(signature.entries, signature.captured_tensors, [], [])
        captures = self.captures
        if function.user_functions:  # pnode's code may reach these by names that no traversal sees.
            captures = collect_captures((function.call, *function.user_functions))
        elif not captures.is_replay_of(function.call):
            captures = collect_captures(function.call)
        counter_paths = self._guard.match_counters(captures)
        fingerprint = captures.compute_fingerprint(frozenset(counter_paths))
        if fingerprint is None:
            return self._observe_pure_function()
        key = fingerprint, *counter_paths.items(), *self._describe_call()
        tensors = list(captures.tensors.values())
        if torch.autograd.forward_ad._current_level >= 0:  # No traversal sees a tensor's tangent.
            tangents = [torch._unpack_dual(tensor, 0)[1] for tensor in tensors]
            key += _describe_tangents(tensors, tangents), torch._C._is_fwd_grad_enabled()
            tensors += [tangent for tangent in tangents if tangent is not None]
        entry = _observations.get(key)
        if entry is not None:
            observation, indices = entry
            return observation._replace(captured_tensors=[tensors[index] for index in indices])

        observation = self._observe_pure_function()
        indices_by_id = {id(tensor): index for index, tensor in enumerate(tensors)}
        indices = [indices_by_id.get(id(tensor), -1) for tensor in observation.captured_tensors]
        if not (-1 in indices or observation.written_tensors or observation.generators):
            with _observations_lock:
                if len(_observations) >= _MAX_CACHED_OBSERVATIONS:
                    del _observations[next(iter(_observations))]
                _observations[key] = observation._replace(captured_tensors=[]), indices
        return observation

    def _describe_call(self) -> tuple[Hashable, ...]:
        """Return the metadata of the arguments, and the modes of torch that f can read."""
        function = self.function
        layout = self.evaluator.layout
        extra_leaves = () if function.extra_argument is None else function.extra_argument.leaves
        return (
            layout,
            function.signature,
            function.result_layout,
            *[counter.path for counter in self._guard.counters],
            self.evaluator.needs_time_grad,
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.get_default_dtype(),
            *get_autocast_state(layout),
            *[(leaf.shape, leaf.stride(), leaf.dtype) for leaf in extra_leaves],
        )

    def _observe_pure_function(self) -> Observation:
        if self.function.signature is CallSignature.USER:
            return self._observe_torch_functions()
        # A tangent function also calls the autograd engine, which a function mode cannot see.
        return self._observe_operators(None)

    def _observe_torch_functions(self) -> Observation:
        """Record the signature of a pure f from its calls of torch functions."""
        layout = self.evaluator.layout
        start_time = self.time_range[0]
        arguments = self.make_arguments(start_time, self.leaves)
        time, *leaves = arguments
        signature = Signature()
        signature.register_tensors(arguments)
        with self._classify_errors(start_time, self.leaves, None):
            with self._guard.intercept_call(), FunctionRecorder(signature):
                result = self.function.call(time, layout.unflatten(leaves))
            signature.add_results(layout.flatten(result, "f", "y"))
        increments = self._guard.increments
        return Observation(
            signature.entries, signature.captured_tensors, [], [], increments=increments
        )

    def _observe_with_backward(self) -> Observation:
        """Record the operators of f, and those of its VJP if that may read Python state."""
        observation = self._observe_operators(None)
        communicator = self.evaluator.layout.communicator
        if torch.is_grad_enabled() and communicator.any(observation.may_run_python_in_backward):
            joint_observation = self._observe_operators(observation.captured_tensors)
            return joint_observation._replace(increments=observation.increments)
        return observation

    def _observe_operators(self, captured_tensors: list[Tensor] | None) -> Observation:
        """Record the operators of f, and those of its VJP unless `captured_tensors` is None."""
        recorder = OperatorRecorder(self.limits)
        # If a generator's state changes between here and f's first draw, then f has seeded it.
        # That does not follow if another thread can draw from the generator.
        states_before_call = {}
        if not (self.limits.is_pure or has_other_threads()):
            for generator in (torch.default_generator, *self.captures.generators):
                states_before_call[identify_generator(generator)] = generator.get_state()
        try:
            self.run_function(recorder, self.time_range[0], self.leaves, captured_tensors)
        finally:
            recorder.undo_side_effects()
        generators = []
        for key, (generator, state_before_draw) in recorder.generator_states.items():
            state_before_call = states_before_call.get(key)
            if state_before_call is not None and not state_before_call.equal(state_before_draw):
                generator.set_state(state_before_call)
                raise TraceError("it seeds a generator; seed the generator before the solve")
            generators.append(generator)
        return Observation(
            recorder.signature.entries,
            recorder.signature.captured_tensors,
            recorder.written_tensors,
            generators,
            recorder.may_run_python_in_backward,
            self._guard.increments,
        )


def _describe_tangents(tensors: list[Tensor], tangents: Sequence[Tensor | None]) -> Hashable:
    """Return the metadata of each tangent, and which other tensor or tangent it is, if any."""
    indices_by_id = {id(x): index for index, x in enumerate([*tangents, *tensors])}
    return tuple(
        None
        if x is None
        else (indices_by_id[id(x)], x.stride(), x.dtype, x.requires_grad, x._is_zerotensor())
        for x in tangents
    )


def has_saved_tensor_hooks() -> bool:
    """Return whether a `torch.autograd.graph.saved_tensors_hooks` context is active."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None  # noqa: FBT003


def check_same_signature(expected: Observation, observe: Callable[[], Observation]) -> Observation:
    """Return `observe()`, or raise TraceError unless that has the signature of `expected`."""
    observation = observe()
    if observation.signature != expected.signature:
        raise TraceError(INCONSISTENT_CALLS_MESSAGE)
    return observation
