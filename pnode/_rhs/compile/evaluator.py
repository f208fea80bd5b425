"""The evaluator that runs f and its VJP from a trace, without the autograd engine."""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.lazy_vector import LazyVector
from pnode._core.results import TraceError
from pnode._core.state_vector import StateVector
from pnode._core.types import Leaves
from pnode._rhs.base import TapeMode
from pnode._rhs.captures.side_effects import SideEffectState
from pnode._rhs.captures.values import CapturedValues
from pnode._rhs.captures.versions import check_unmodified, get_versions
from pnode._rhs.compile.cache import Trace, get_trace
from pnode._rhs.compile.deferred_gradients import DeferredAccumulator
from pnode._rhs.compile.inductor.program import BoundKernels
from pnode._rhs.compile.probe import Observation, Probe
from pnode._rhs.compile.tracing_mode import TraceLimits
from pnode._rhs.direct import DirectEvaluator
from pnode._rhs.functions import StageFunction, get_capture_root
from pnode._rhs.graph.proxies import add_gradients
from pnode._rhs.graph.saved_bytes import OBJECT_BYTES, count_tensor_bytes, get_storage_id
from pnode._rhs.projections import Projections

_NO_LIMITS = TraceLimits()
_NO_DEPENDENCIES: frozenset[Any] = frozenset()  # Each step stores it, so it is shared.


class _BoundTrace:
    """The trace of one function, bound to the captured tensors of one solve.

    Attributes:
        trace: The compiled function.
        observation: The observation that selected `trace`.
        tensors_by_path: The captured tensors of `observation`.
        program_inputs: The captured tensors that the program takes, in its order.
        versions: The version counters of `program_inputs`, updated when the forward pass ends.
        uses_time: Whether `forward` reads `t`.
        uses_numpy: Whether `forward` and `backward` take and return NumPy arrays.
        make_time_scalar: Converts a time to the NumPy scalar that such a `forward` takes.
        accepts_views: Whether `forward` can take views of a state vector instead of copies.
        shares_tensors: Whether the program and lazy vectors can exchange tensors without copies.
        kernels: Inductor's kernels, which run instead of `forward` and `backward` if they exist.
        tape_bytes: The size of a tape, or None until one has been measured.
        accumulator: The sums of the parameter gradients. It exists only during a backward pass.
        forward: The program's function for f.
        backward: The program's function for the VJP.
        differentiable_backward: The VJP that autograd and vmap can transform, or None.
    """

    accumulator: DeferredAccumulator

    def __init__(
        self, trace: Trace, observation: Observation, layout: StateLayout, function: StageFunction
    ) -> None:
        program = trace.program
        self.trace = trace
        self.observation = observation
        self.tensors_by_path = dict(
            zip(trace.captured_paths, observation.captured_tensors, strict=True)
        )
        self.program_inputs = [self.tensors_by_path[path] for path in program.captured_paths]
        self.versions = get_versions(self.program_inputs)
        self.uses_time = program.uses_time
        self.uses_numpy = program.uses_numpy and trace.fused_program is None
        self.make_time_scalar = np.float32 if layout.time_dtype == torch.float32 else np.float64
        leaf_types = [(leaf.dtype, leaf.device) for leaf in layout.leaves]
        self.accepts_views = (
            leaf_types == [(torch.float64, layout.vector_device)]
            and not layout.has_torch_vectors
            and not program.needs_state_copy
            and function.extra_argument is None
        )
        self.shares_tensors = (
            layout.has_torch_vectors
            and layout.stored_leaves == list(layout.leaves)
            and program.can_share_tensors
            and function.result_layout is None
        )
        self.tape_bytes: int | None = None
        self.kernels: BoundKernels | None = None
        with torch._C._DisableAutocast(), torch.no_grad(), np.errstate(all="ignore"):
            inputs = [tensor.detach() for tensor in self.program_inputs]
            if trace.fused_program is None:
                self.forward, self.backward, *others = program.bind(*inputs)
                self.differentiable_backward = others[0] if others else None
                self.tape_bytes = program.saved_bytes + OBJECT_BYTES
            else:
                self.kernels = trace.fused_program.bind_tensors(
                    inputs, program.backward_read_indices
                )

    def matches_observation(self, observation: Observation) -> bool:
        """Return whether f still runs the operators of this trace, on the same tensors."""
        if not self.trace.matches_signature(observation):
            return False
        bound_tensors = self.observation.captured_tensors
        return all(map(operator.is_, observation.captured_tensors, bound_tensors, strict=True))


# The trace that ran, and the tensors that it saved. Every stage creates one, so this is a plain
# tuple, which is cheaper to construct than a named tuple.
type _Tape = tuple[_BoundTrace, Sequence[Any]]


class CompiledEvaluator(DirectEvaluator):
    """An evaluator that runs one trace for each function of the equation.

    Args:
        functions: The functions to trace.
        layout: The layout of the state.
        y0: The leaves of the initial state, which serve as example inputs.
        time_range: The start and end times of the solve.
        captures: The values that `functions` capture, or None to collect them.
        limits: The restrictions on `functions`.
        before_tracing: Is called before each compilation, and may raise TraceError to prevent it.
        needs_time_grad: Whether the VJP must compute the gradient with respect to `t`.
        is_implicit: Whether the method is implicit, and so needs Jacobian products.

    Attributes:
        traces: The trace of each function.
        observations: The observation that selected each trace.
        terms: The gradient terms of all traces.

    Raises:
        TraceError: A function cannot be traced.
    """

    runs_user_code = False
    compiler = "trace"

    def __init__(
        self,
        functions: Sequence[StageFunction],
        layout: StateLayout,
        y0: Leaves,
        time_range: tuple[float, float],
        captures: CapturedValues | None = None,
        limits: TraceLimits = _NO_LIMITS,
        before_tracing: Callable[[Observation], None] = lambda _: None,
        *,
        needs_time_grad: bool,
        is_implicit: bool,
    ) -> None:
        if captures is None:
            captures = CapturedValues(get_capture_root(functions))
        super().__init__(
            functions, layout, captures, needs_time_grad=needs_time_grad, is_implicit=is_implicit
        )
        self._time_range = time_range
        self._example_state = [leaf.detach() for leaf in y0]
        self._limits = limits
        with torch.set_grad_enabled(self.grad_enabled or is_implicit):
            lookups = [
                get_trace(self._make_probe(captures, function_index), before_tracing)
                for function_index in range(len(functions))
            ]
        self._bound_traces = [
            _BoundTrace(trace, observation, layout, function)
            for (trace, observation), function in zip(lookups, functions, strict=True)
        ]
        self.traces = [bound.trace for bound in self._bound_traces]
        self.observations = [bound.observation for bound in self._bound_traces]
        self.terms = [term for trace in self.traces for term in trace.terms]
        if fused_program := self.traces[0].fused_program:
            self.compiler = "inductor"
            self.combine_terms = fused_program.combiner.combine_terms

        program_inputs = _remove_duplicates(
            tensor for bound in self._bound_traces for tensor in bound.program_inputs
        )
        generators = [
            generator for bound in self._bound_traces for generator in bound.observation.generators
        ]
        self._shared_storages = set(map(get_storage_id, program_inputs))
        self.side_effects = SideEffectState(
            generators,
            program_inputs,
            layout.size,
            is_observable=False,
            has_unversioned_writes=any(trace.program.written_paths for trace in self.traces),
        )
        if self.grad_enabled:
            self.parameters = _remove_duplicates(
                bound.tensors_by_path[term.path]
                for bound in self._bound_traces
                for term in bound.trace.terms
            )
            self.requires_grad = layout.communicator.any(
                bool(self.parameters) or needs_time_grad or any(leaf.requires_grad for leaf in y0)
            )

    def _make_probe(self, captures: CapturedValues, function_index: int) -> Probe:
        return Probe(
            self, captures, function_index, self._time_range, self._example_state, self._limits
        )

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        """Disable autocast for the forward pass, and then record what the backward pass checks."""
        # The trace already contains the casts. PyTorch does not warn of an overflow either.
        with torch._C._DisableAutocast(), np.errstate(all="ignore"):
            yield
        for bound in self._bound_traces:
            bound.versions = get_versions(bound.program_inputs)
        if self.requires_grad:
            program_inputs = [
                tensor for bound in self._bound_traces for tensor in bound.program_inputs
            ]
            self._record_bindings(program_inputs, range(0))  # A trace creates no autograd nodes.
        self._release_captures()

    @contextmanager
    def backward_context(
        self,
        *,
        recomputes_steps: bool,
        needs_parameter_grads: bool,
        projections: Projections | None = None,
    ) -> Iterator[None]:
        """Check that the captured tensors are unmodified, and create the gradient accumulators."""
        self._accumulates_gradients = needs_parameter_grads
        for bound in self._bound_traces:
            inputs = bound.program_inputs
            if recomputes_steps:
                indices = [index for index, tensor in enumerate(inputs) if tensor.requires_grad]
            else:
                indices = bound.trace.program.backward_read_indices
            check_unmodified(
                [inputs[index] for index in indices], [bound.versions[index] for index in indices]
            )
            terms = bound.trace.terms
            projection_keys = [id(bound.tensors_by_path[term.path]) for term in terms]
            bound.accumulator = DeferredAccumulator(terms, projection_keys, projections)
        with (
            torch._C._DisableAutocast(),
            np.errstate(all="ignore"),
            self.side_effects.recomputation_context() if recomputes_steps else nullcontext(),
        ):
            yield

    def evaluate(
        self, t: float, y: StateVector, out: StateVector, tape_mode: TapeMode, function_index: int
    ) -> _Tape | None:
        """Write f(t, y) to `out`, and return a tape if `tape_mode` requires one."""
        bound = self._bound_traces[function_index]
        try:
            if bound.uses_numpy:
                time_scalar = bound.make_time_scalar(t) if bound.uses_time else None
                slopes, saved = bound.forward(time_scalar, *y.read_arrays())
                out.write_arrays(slopes)
            elif bound.kernels is not None:
                slopes, saved = bound.kernels.run_forward(self.make_time_tensor(t), y)
                out.adopt(slopes)
            else:
                time = self.make_time_tensor(t) if bound.uses_time else None
                if bound.shares_tensors:
                    slopes, saved = bound.forward(time, *_share_leaves(y))
                    out.adopt(slopes)
                else:
                    leaves = y.leaves if bound.accepts_views else y.read()
                    slopes, saved = bound.forward(time, *leaves)
                    out.write(slopes)
        except Exception as error:
            error.add_note(f"pnode was evaluating f at t={t:g}.")
            raise
        if tape_mode and (self.requires_grad or tape_mode is TapeMode.JACOBIAN):
            return bound, saved
        return None

    def get_tape_bytes(self, tapes: Iterable[_Tape | None]) -> int:
        """Return the size in bytes of the largest of `tapes`.

        No shape in a trace depends on the data, so only one tape per trace is measured.
        """
        if len(self._bound_traces) == 1 and self._bound_traces[0].tape_bytes is not None:
            return self._bound_traces[0].tape_bytes
        max_bytes = 0
        for bound, saved in filter(None, tapes):
            if bound.tape_bytes is None:
                bound.tape_bytes = count_tensor_bytes(saved, self._shared_storages) + OBJECT_BYTES
            max_bytes = max(max_bytes, bound.tape_bytes)
        return max_bytes

    def compute_argument_grads(self, tape: _Tape, cotangents: Leaves) -> list[Tensor | None]:
        """Return the gradients with respect to the arguments after `t`, and accumulate nothing."""
        bound, saved = tape
        if bound.kernels is not None:
            argument_grads, _ = bound.kernels.run_backward(saved, [1.0], [cotangents])
        elif bound.differentiable_backward is not None and (
            torch.is_grad_enabled() or torch._C._are_functorch_transforms_active()
        ):
            argument_grads = bound.differentiable_backward(saved, *cotangents)
        elif bound.uses_numpy:
            arrays, _ = bound.backward(saved, *(x.numpy(force=True) for x in cotangents))
            return [None if x is None else torch.from_numpy(np.array(x)) for x in arrays[1:]]
        else:
            argument_grads, _ = bound.backward(saved, *cotangents)
        return list(argument_grads[1:])

    def write_argument_grads(self, tape: _Tape, cotangent: StateVector, out: StateVector) -> None:
        """Write the gradients of the arguments after `t` to `out`, and accumulate nothing."""
        bound, saved = tape
        if bound.uses_numpy:
            grads, _ = bound.backward(saved, *cotangent.read_arrays())
            out.write_arrays(grads[1 : 1 + out.leaf_count])
        else:
            super().write_argument_grads(tape, cotangent, out)

    def apply_vjp(
        self, tape: _Tape, cotangent: StateVector, out: StateVector | None = None
    ) -> float:
        """Compute the VJP of one evaluation, and accumulate its parameter gradients.

        Args:
            tape: The value that `evaluate` returned.
            cotangent: The gradient with respect to the result of f.
            out: Receives the gradients with respect to the arguments after `t`. It defaults to
                `cotangent`.

        Returns:
            The gradient with respect to `t`.
        """
        bound, saved = tape
        if out is None:
            out = cotangent
        if bound.uses_numpy:
            grads, operands = bound.backward(saved, *cotangent.read_arrays())
            out.write_arrays(grads[1 : 1 + out.leaf_count])
        elif bound.kernels is not None:
            grads, operands = bound.kernels.run_backward(saved, *cotangent.get_terms())
            out.adopt(grads[1:])
        elif bound.shares_tensors:
            grads, operands = bound.backward(saved, *_share_leaves(cotangent))
            out.adopt(grads[1 : 1 + out.leaf_count])
        else:
            grads, operands = bound.backward(saved, *cotangent.read())
            out.write(grads[1 : 1 + out.leaf_count])
        if operands and self._accumulates_gradients:
            bound.accumulator.add_operands(operands)
        return 0.0 if grads[0] is None else float(grads[0])

    def flush_gradients(self) -> None:
        """Accumulate the queued gradient terms, so that the projections include them."""
        for bound in self._bound_traces:
            bound.accumulator.flush()

    def get_projection_keys(self) -> list[Hashable]:
        """Return the key under which the terms of each of `parameters` are projected."""
        return list(map(id, self.parameters))

    def collect_gradients(self) -> list[Tensor | None]:
        """Return the gradients of `parameters`, and release the accumulators."""
        gradients_by_id = defaultdict(list)
        for bound in self._bound_traces:
            for path, gradient in bound.accumulator.collect_gradients().items():
                gradients_by_id[id(bound.tensors_by_path[path])].append(gradient)
            del bound.accumulator
        return [add_gradients(gradients_by_id[id(parameter)]) for parameter in self.parameters]

    def get_dependencies(self, tapes: Iterable[_Tape | None]) -> frozenset[Any]:
        """Return an empty set, because the dependencies of a bound trace cannot change."""
        return _NO_DEPENDENCIES

    def has_dependencies(self, tapes: Iterable[_Tape | None], dependencies: frozenset[Any]) -> bool:
        """Return True, because a recomputation reads the same bound tensors."""
        return True

    def compute_checksum(self, tape: _Tape | None) -> None:
        """Return None, because a recomputation runs the same program and needs no checksum."""

    def refresh_captures(self) -> None:
        """Check that the traces are still valid after a step callback has run.

        Raises:
            TraceError: The callback has modified a captured tensor or the signature of f.
        """
        for bound in self._bound_traces:
            program = bound.trace.program
            new_versions = get_versions(bound.program_inputs)
            for path, old, new in zip(
                program.captured_paths, bound.versions, new_versions, strict=True
            ):
                if new != old and path not in program.written_paths:
                    raise TraceError(f"a step callback modifies {path} during the solve")
        captures = CapturedValues(self.capture_root)
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad_enabled or self.is_implicit))
            for device_type, dtype, is_enabled in self._autocast_state:
                if is_enabled:
                    stack.enter_context(torch.autocast(device_type, dtype))
            for function_index, bound in enumerate(self._bound_traces):
                observation = self._make_probe(captures, function_index).observe_function()
                if not bound.matches_observation(observation):
                    raise TraceError(
                        "a step callback changes its operations or tensors during the solve"
                    )


def _share_leaves(vector: StateVector) -> Leaves:
    """Return the value of `vector` in tensors that stay valid, and that nobody may modify."""
    if not isinstance(vector, LazyVector):
        return vector.read()
    vector.evaluate()
    _, (leaves,) = vector.get_terms()
    return leaves


def _remove_duplicates(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return the distinct tensor objects, in the order of their first occurrence."""
    return list({id(tensor): tensor for tensor in tensors}.values())
