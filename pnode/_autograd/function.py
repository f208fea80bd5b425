"""The autograd node of one solve, which owns that solve's trajectory."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pnode._autograd.batched_cotangents import (
    Gradients,
    check_unbatched_backward,
    is_backward_transformed,
    map_backward,
)
from pnode._autograd.second_order import (
    FirstDerivatives,
    check_second_order_support,
    needs_parameter_grads,
)
from pnode._autograd.second_order_runs import OriginalSolve, SecondOrderRun
from pnode._core.mpi.collectives import GRADIENT_ANCHOR
from pnode._core.mpi.communicator import MpiCommunicator
from pnode._core.mpi.gradient_reduction import GradientReducer
from pnode._core.types import Leaves
from pnode._integrator.forward import run_forward
from pnode._integrator.gradient_control.backward_pass import BackwardRequest
from pnode._integrator.gradient_control.refinement import run_controlled_adjoint
from pnode._integrator.gradient_control.tangent_error import TangentErrorEstimator
from pnode._integrator.problem import Problem
from pnode._integrator.trajectory.trajectory import Trajectory
from pnode._rhs.captures.versions import check_unmodified, get_versions


def integrate(problem: Problem, y0: Leaves) -> list[Tensor]:
    """Return the results of `run_forward`, attached to the autograd graph.

    The steps run before the node is created, because only they reveal which tensors f depends on.
    """
    trajectory = Trajectory(problem, allows_petsc_store=True)
    try:
        estimator = None
        if problem.config.has_tangents:
            estimator = TangentErrorEstimator.create_if_needed(problem, is_stack=True)
        ys = run_forward(problem, trajectory, y0, estimator)
    except BaseException:
        trajectory.close()
        raise
    if trajectory.records:
        inputs = [*y0, *problem.time_grid.offset_tensors, *problem.evaluator.parameters]
        communicator = problem.evaluator.layout.communicator
        finished_solve = problem, trajectory, ys
        if not isinstance(communicator, MpiCommunicator):
            return list(SolveFunction.apply(finished_solve, *inputs))
        if communicator.any(any(x.requires_grad for x in inputs)):
            return list(DistributedSolveFunction.apply(finished_solve, *inputs, GRADIENT_ANCHOR))
    trajectory.close()
    return ys


class SolveFunction(torch.autograd.Function):
    """Maps y0, the times and f's parameters to outputs that have already been computed.

    Its `ctx` has these attributes, of which the first three are None after a backward pass that did
    not retain the graph:

    - `problem` and `trajectory`: the solve.
    - `inputs` and `versions`: the input tensors and their version counters, for double backward.
    - `deferred_runs`: for each graph task that has reached this node, None; and for one that has
      yet to, a `SecondOrderRun` whose adjoint this node is to compute together with its own.
    """

    @staticmethod
    def forward(
        ctx: Any, finished_solve: tuple[Problem, Trajectory, list[Tensor]], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the outputs of `finished_solve`."""
        ctx.problem, ctx.trajectory, ys = finished_solve
        ctx.inputs = list(inputs)
        ctx.versions = get_versions(inputs)
        ctx.deferred_runs = {}
        ctx.set_materialize_grads(value=False)
        return tuple(ys)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        """Run the adjoint loop, and make its result differentiable if `create_graph` is set."""
        if torch.autograd.forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
            raise NotImplementedError(
                "The backward pass of a solve carries no forward-mode tangents. Leave dual_level "
                "first; for a second derivative use create_graph=True or torch.func.hessian."
            )
        retain_graph = torch._C._autograd._get_current_graph_task_keep_graph()
        if not is_backward_transformed():
            return None, *SolveFunction._compute_grads(ctx, cotangents, retain_graph=retain_graph)
        grads = map_backward(
            partial(SolveFunction._compute_grads, ctx, retain_graph=True), cotangents
        )
        if not retain_graph:
            ctx.trajectory.close()
            ctx.problem = ctx.trajectory = ctx.inputs = None
        return None, *grads

    @staticmethod
    def _compute_grads(ctx: Any, cotangents: Gradients, *, retain_graph: bool) -> Gradients:
        """Return the gradients of the input tensors for one set of cotangents."""
        dense_cotangents = [
            x if x is None or x.layout is torch.strided else x.to_dense() for x in cotangents
        ]
        task_id = torch._C._current_graph_task_id()
        deferred_run: SecondOrderRun | None = ctx.deferred_runs.get(task_id)
        ctx.deferred_runs[task_id] = None
        if ctx.problem is None:
            raise RuntimeError(
                "Trying to backward through a solve a second time, after its steps were freed. "
                "Pass retain_graph=True to the first backward call."
            )
        problem: Problem = ctx.problem
        trajectory: Trajectory = ctx.trajectory
        inputs = ctx.inputs

        original = None
        vjp_graphs = None
        if torch.is_grad_enabled():
            check_second_order_support(problem)
            check_unmodified(inputs, ctx.versions)
            vjp_graphs = trajectory.make_vjp_graphs() if retain_graph else None
            checksum = trajectory.records[-1].state_checksum
            original = OriginalSolve(problem, trajectory.get_start_snapshot(), checksum, integrate)
        if not retain_graph:
            ctx.problem = ctx.trajectory = ctx.inputs = None
            ctx.deferred_runs = {task_id: None}

        try:
            request = BackwardRequest(
                dense_cotangents,
                retain_graph=retain_graph,
                needs_parameter_grads=needs_parameter_grads(ctx, problem),
            )
            if deferred_run is not None:
                return deferred_run.run_adjoint(request)
            request = request._replace(needs_y0=_needs_initial_adjoint(ctx, problem))
            apply_vjp = None if vjp_graphs is None else vjp_graphs.apply_vjp
            with nullcontext() if original is None else torch.no_grad():
                grads = run_controlled_adjoint(problem, trajectory, request, apply_vjp)
        finally:
            if retain_graph:
                trajectory.release()
            else:
                trajectory.close()
        if original is None:
            return grads
        first_pass = original, vjp_graphs
        return FirstDerivatives.apply(ctx, first_pass, grads, *dense_cotangents, *inputs)


class DistributedSolveFunction(torch.autograd.Function):
    """`SolveFunction` for a state on several ranks, which checks that they all run backward.

    Its last input makes a rank take part even if none of its own tensors requires a gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, finished_solve: tuple[Problem, Trajectory, list[Tensor]], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the outputs of `finished_solve`."""
        ctx.communicator = finished_solve[0].evaluator.layout.communicator
        ctx.solve_id = ctx.communicator.next_call_id()
        return SolveFunction.forward(ctx, finished_solve)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        """Run the backward pass on all ranks together."""
        check_unbatched_backward("a solve with comm")
        communicator: MpiCommunicator = ctx.communicator
        with communicator.solve_context(checked=False):
            communicator.check_consistent(
                "in the backward pass of a solve", {"which one": ctx.solve_id}
            )
            grads = SolveFunction.backward(ctx, *cotangents)
            communicator.check_consistent("ending the backward pass of a solve")
        if torch.autograd._is_checkpoint_valid():  # True in backward(), and false in grad().
            GradientReducer.get(communicator).schedule_reduction()
        return *grads, None


def _needs_initial_adjoint(ctx: Any, problem: Problem) -> bool:
    """Return whether y0, the times or a history may need a gradient."""
    layout = problem.evaluator.layout
    needs_grad = ctx.needs_input_grad[1 : 1 + len(layout.leaves)]
    if problem.algebraic_projectors:  # No step depends on the start of an algebraic leaf.
        pairs = zip(needs_grad, problem.algebraic_projectors, strict=True)
        needs_grad = [is_needed for is_needed, projector in pairs if projector is not True]
    needs_y0 = layout.communicator.any(any(needs_grad))
    if problem.config.sample_count > 1:
        return True  # The error of each sample is measured in the gradient of y0.
    return needs_y0 or problem.time_grid.requires_grad or problem.history_extension is not None
