"""The ways to compute the tangents of a finished solve and their adjoint, for double backward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pnode._core.results import SolverError, Stats
from pnode._core.state_vector import StateVector
from pnode._core.types import Leaves
from pnode._equations.double_backward_check import ContextFactory, select_tangent_context
from pnode._equations.problem_builder import build_problem
from pnode._equations.tangent import (
    make_single_direction_jvp,
    make_stacked_layout,
    make_tangent_system,
)
from pnode._integrator.forward import run_forward
from pnode._integrator.gradient_control.backward_pass import BackwardRequest
from pnode._integrator.gradient_control.refinement import (
    run_checked_adjoint,
    run_controlled_adjoint,
)
from pnode._integrator.gradient_control.tangent_error import TangentErrorEstimator
from pnode._integrator.linearized import run_linearized
from pnode._integrator.problem import Problem
from pnode._integrator.trajectory.trajectory import Trajectory
from pnode._petsc.ts import make_checksum_weights
from pnode._rhs.captures.side_effects import Snapshot
from pnode._rhs.compile.cache import Trace
from pnode._rhs.compile.counting_evaluator import CountingEvaluator
from pnode._rhs.compile.evaluator import CompiledEvaluator
from pnode._rhs.compile.guard import CallGuard
from pnode._rhs.eager.double_backward import SecondOrderPass, VjpGraphs
from pnode._rhs.functions import TraceKey
from pnode._rhs.graph.boundary import backprop_if_differentiable
from pnode._rhs.graph.proxies import Proxies, add_gradients

_PROBE_FRACTION = 0.381966  # f is probed at an arbitrary inner time, since it may be zero at t[0].

_tangent_contexts: WeakKeyDictionary[Trace, ContextFactory] = WeakKeyDictionary()

type Gradients = list[Tensor | None]


class OriginalSolve(NamedTuple):
    """The solve whose gradients are differentiated.

    Attributes:
        problem: Its problem.
        snapshot: f's random generators and buffers at its start.
        final_checksum: The checksum of its last state.
        integrate: The function that ran it and attached it to the autograd graph.
    """

    problem: Problem
    snapshot: Snapshot | None
    final_checksum: float
    integrate: Callable[[Problem, Leaves], list[Tensor]]


class SecondOrderInputs(NamedTuple):
    """The point and the direction of a second derivative.

    Attributes:
        cotangents: The cotangents of the outputs in the first backward pass.
        y0: The initial state.
        directions: One for each tensor of y0, and then for each parameter of f. None means zero.
    """

    cotangents: Gradients
    y0: Leaves
    directions: Gradients


class SecondOrderRun(Protocol):
    """The tangents of a solve in one direction, which its constructor computes.

    Attributes:
        has_unresolved_tangents: Whether the steps were too long for the tangents.
    """

    has_unresolved_tangents: bool

    def get_output_tangents(self) -> list[Tensor]:
        """Return the tangents of the outputs."""

    def run_adjoint(self, request: BackwardRequest) -> Gradients:
        """Return the second-order gradients, plus the gradients for the request's cotangents."""

    def close(self) -> None:
        """Free the run's memory, if `run_adjoint` will not be called."""


class RecordedRun:
    """Differentiates the graphs that the original solve and its backward pass have stored."""

    def __init__(
        self,
        original: OriginalSolve,
        inputs: SecondOrderInputs,
        trajectory: Trajectory,
        vjp_graphs: VjpGraphs,
        request: BackwardRequest,
    ) -> None:
        problem = original.problem
        leaf_count = len(inputs.y0)
        self._original = original
        self._inputs = inputs
        self._trajectory = trajectory
        self._pass = SecondOrderPass(vjp_graphs, inputs.directions[leaf_count:])
        estimator = TangentErrorEstimator.create_if_needed(problem, is_stack=False)
        with problem.evaluator.backward_context(
            recomputes_steps=False, needs_parameter_grads=request.needs_parameter_grads
        ):
            self._output_tangents = run_linearized(
                problem, trajectory, self._pass.apply_jvp, inputs.directions[:leaf_count], estimator
            )
            # The JVPs also produce some terms of the parameters' gradients.
            self._jvp_grads = [*[None] * leaf_count, *problem.evaluator.collect_gradients()]
        self._pass.finish_jvps()
        self.has_unresolved_tangents = estimator is not None and estimator.has_failed

    def get_output_tangents(self) -> list[Tensor]:
        """Return the tangents of the outputs."""
        return self._output_tangents

    def run_adjoint(self, request: BackwardRequest) -> Gradients:
        """Return the gradients, from a `TangentRun` if the stored graphs cannot give them."""
        # The first evaluation defers no linear layer, so its JVP produced none of its terms.
        recorded_request = request._replace(is_first_stage_special=True)
        with suppress(RuntimeError):  # Torch cannot differentiate a graph whose tensors changed.
            grads, failed_pass = run_checked_adjoint(
                self._original.problem, self._trajectory, recorded_request, self._pass.apply_vjp
            )
            if failed_pass is None:
                return list(map(add_gradients, zip(self._jvp_grads, grads, strict=True)))
        return TangentRun(self._original, self._inputs).run_adjoint(request)

    def close(self) -> None:
        """Do nothing, since the trajectory belongs to the original solve."""


class TangentRun:
    """Solves again, with each tensor of the state stacked on its tangent.

    It takes the original steps, unless `is_adaptive` lets it choose ones that resolve the tangents.
    """

    def __init__(
        self, original: OriginalSolve, inputs: SecondOrderInputs, *, is_adaptive: bool = False
    ) -> None:
        self._original = original
        self._tangent_cotangents = inputs.cotangents
        pairs = zip(inputs.y0, inputs.directions, strict=False)
        y0_stacks = [
            torch.stack([leaf, 0 * leaf if tangent is None else tangent]).requires_grad_()
            for leaf, tangent in pairs
        ]
        evaluator = original.problem.evaluator
        with evaluator.restore_forward_state(original.snapshot), torch.enable_grad():
            self._problem = self._build_problem(inputs, y0_stacks, is_adaptive=is_adaptive)
            self._trajectory = Trajectory(self._problem)
            try:
                estimator = TangentErrorEstimator.create_if_needed(self._problem, is_stack=True)
                self._stacks = run_forward(self._problem, self._trajectory, y0_stacks, estimator)
                self.has_unresolved_tangents = estimator is not None and estimator.has_failed
                if not is_adaptive:
                    _check_final_state(original, [stack[-1, 0] for stack in self._stacks])
                self._check_parameters()
            except BaseException:
                self.close()
                raise

    def _build_problem(
        self, inputs: SecondOrderInputs, y0_stacks: Leaves, *, is_adaptive: bool
    ) -> Problem:
        problem = self._original.problem
        evaluator = problem.evaluator
        layout = evaluator.layout
        config = problem.config.for_tangents(layout)
        time_grid = problem.time_grid
        if not is_adaptive:
            config = config.with_fixed_steps()
            time_grid = time_grid.with_fixed_steps(problem.step_starts)

        # f may see one parameter as several tensors, each of which moves in its direction.
        parameters = evaluator.parameters
        proxies = Proxies(parameters)
        proxies.substitute(parameters)
        self._aliases = [proxies.get_aliases(parameter) for parameter in parameters]
        aliases = [alias for group in self._aliases for alias in group]
        pairs = zip(self._aliases, inputs.directions[len(inputs.y0) :], strict=True)
        directions = [direction for group, direction in pairs for _ in group]
        with _activate_proxies(proxies, nullcontext):
            context = _get_tangent_context(problem, inputs.y0, aliases)
        jvp = make_single_direction_jvp(
            aliases, directions, partial(_activate_proxies, proxies, context)
        )
        trace_key = None
        if isinstance(evaluator, CompiledEvaluator):
            # The traces identify f, so they identify its tangents too.
            captured = [
                x for observation in evaluator.observations for x in observation.captured_tensors
            ]
            tensors = [*proxies.substitute(captured), *aliases, *directions]
            trace_key = TraceKey((tuple(evaluator.traces), context), tensors)
        return build_problem(
            make_tangent_system(problem.system, layout, jvp, trace_key=trace_key),
            make_stacked_layout(layout, 1),
            y0_stacks,
            time_grid,
            config,
            Stats(),
            extensions=[x for x in problem.extensions if not x.runs_callbacks],
            value_evaluator=evaluator,
        )

    def _check_parameters(self) -> None:
        """Raise unless this run depends on the same parameters as the original solve."""
        unmatched = {id(x): x for x in self._problem.evaluator.parameters}
        matches = [[unmatched.pop(id(x), None) is x for x in group] for group in self._aliases]
        # An additional leaf is a parameter that was frozen during the original solve.
        if not (all(map(any, matches)) and all(x.is_leaf for x in unmatched.values())):
            raise NotImplementedError(
                "f keeps a tensor that it computed in the first solve, so its second derivative "
                "would be incomplete. Compute that tensor before the solve, or at every call."
            )

    def get_output_tangents(self) -> list[Tensor]:
        """Return the tangents of the outputs."""
        return [stack[:, 1] for stack in self._stacks]

    def run_adjoint(self, request: BackwardRequest) -> Gradients:
        """Run one backward pass for the cotangents of the values and of the tangents together."""
        stack_cotangents = [torch.zeros_like(stack) for stack in self._stacks]
        triples = zip(stack_cotangents, request.cotangents, self._tangent_cotangents, strict=True)
        for stack_cotangent, *rows in triples:
            for row_index, cotangent in enumerate(rows):
                if cotangent is not None:
                    stack_cotangent[:, row_index] = cotangent
        stack_request = request._replace(cotangents=stack_cotangents, retain_graph=False)
        original = self._original
        try:
            with original.problem.evaluator.restore_forward_state(original.snapshot):
                grads = run_controlled_adjoint(self._problem, self._trajectory, stack_request)
        finally:
            self.close()

        leaf_count = len(self._stacks)
        parameter_ids = map(id, self._problem.evaluator.parameters)
        grads_by_id = dict(zip(parameter_ids, grads[leaf_count:], strict=True))
        y0_grads = [None if stack is None else stack[0] for stack in grads[:leaf_count]]
        return y0_grads + [
            add_gradients(grads_by_id.get(id(alias)) for alias in group) for group in self._aliases
        ]

    def close(self) -> None:
        """Free the trajectory, and add this run's work to the original solve's `stats`."""
        self._trajectory.close()
        self._original.problem.stats.add_work(self._problem.stats)


def differentiate_eager_solve(
    original: OriginalSolve, inputs: SecondOrderInputs, needs_input_grad: Sequence[bool]
) -> Gradients:
    """Return the gradients of `FirstDerivatives`, as if the default had not traced f.

    Tangents can fail where the graphs of an eager solve do not: at sqrt(0), they are 0 * inf.
    """
    problem = original.problem
    evaluator = problem.evaluator
    saved = [*inputs.cotangents, *inputs.y0]
    for tensor, is_needed in zip(saved, needs_input_grad, strict=False):
        if tensor is not None:
            tensor.requires_grad_(is_needed)
    config = replace(problem.config.with_fixed_steps(), compile=False)
    time_grid = problem.time_grid.with_fixed_steps(problem.step_starts)
    with evaluator.restore_forward_state(original.snapshot), torch.enable_grad():
        eager_problem = build_problem(
            problem.system, evaluator.layout, inputs.y0, time_grid, config, Stats()
        )
        ys = original.integrate(eager_problem, inputs.y0)
        _check_final_state(original, [outputs[-1].detach() for outputs in ys])
        # An unused first derivative may have no derivative itself, as that of a CSR matrix.
        pairs = zip([*inputs.y0, *evaluator.parameters], inputs.directions, strict=True)
        first_inputs = [None if direction is None else x for x, direction in pairs]
        first = backprop_optional(ys, inputs.cotangents, first_inputs, create_graph=True)
        second_inputs = [*saved, *evaluator.parameters]
        second = backprop_optional(first, inputs.directions, second_inputs, create_graph=False)
    problem.stats.add_work(eager_problem.stats)
    return second


def get_default_trace(problem: Problem) -> Trace | None:
    """Return f's trace if pnode chose to trace it, and None if it is eager or `compile` is True."""
    if problem.config.compile is None and isinstance(problem.evaluator, CompiledEvaluator):
        return problem.evaluator.traces[0]
    return None


@contextmanager
def _activate_proxies(proxies: Proxies, inner_context: ContextFactory) -> Iterator[None]:
    with proxies.activate() if proxies.captured else nullcontext(), inner_context():
        yield


def _get_tangent_context(problem: Problem, y0: Leaves, parameters: list[Tensor]) -> ContextFactory:
    """Return the context in which f's tangents are right, cached for a pure f."""
    # One trace identifies the equation only if it has a single function.
    trace = get_default_trace(problem) if len(problem.evaluator.functions) == 1 else None
    if trace is not None and trace in _tangent_contexts:
        return _tangent_contexts[trace]
    start, end = problem.time_grid.get_time_range()
    t = start + _PROBE_FRACTION * (end - start)
    calls = problem.system.get_example_calls(y0)
    evaluator = problem.evaluator
    # The probe must not count, since the second derivative of an eager solve has none.
    counters = evaluator.counters if isinstance(evaluator, CountingEvaluator) else []
    with CallGuard(counters, allows_assignment=True).intercept_call():
        context = select_tangent_context(
            calls, evaluator.layout, t, parameters, needs_second_order=True
        )
    # A tensor of zeros may have hidden a part of f from the probe.
    if trace is not None and all(map(Tensor.any, [*y0, *parameters])):
        _tangent_contexts[trace] = context
    return context


def backprop_optional(
    outputs: Sequence[Tensor | None],
    cotangents: Sequence[Tensor | None],
    inputs: Sequence[Tensor | None],
    *,
    create_graph: bool,
) -> Gradients:
    """Call `torch.autograd.grad` with entries that may be None or require no gradient."""
    pairs = [
        (output, cotangent)
        for output, cotangent in zip(outputs, cotangents, strict=True)
        if output is not None and cotangent is not None
    ]
    differentiable = [x for x in inputs if x is not None and x.requires_grad]
    grads = backprop_if_differentiable(
        [output for output, _ in pairs],
        [cotangent for _, cotangent in pairs],
        differentiable,
        create_graph=create_graph,
    )
    grads_by_id = dict(zip(map(id, differentiable), grads, strict=True))
    return [grads_by_id.get(id(x)) for x in inputs]


def _check_final_state(original: OriginalSolve, final_state: Leaves) -> None:
    layout = original.problem.evaluator.layout
    vector = StateVector(layout)
    vector.write(final_state)
    checksum = vector.flat.dot(make_checksum_weights(layout)).item()
    tolerance = original.problem.evaluator.get_eps() ** 0.5 * layout.norm(vector.flat) + 1e-300
    if not abs(checksum - original.final_checksum) <= tolerance:
        raise SolverError(
            "Repeating the solve for a second derivative gave a different result. f must not "
            "change between the passes. If it draws random numbers, it needs two or more fixed "
            "steps. If it is chaotic, the rounding of its trace may have grown: pass compile=False."
        )
