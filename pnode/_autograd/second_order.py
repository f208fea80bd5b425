"""The autograd node that makes the gradients of a solve differentiable.

The VJP of the gradients in some direction is the adjoint of the solve's tangents in that direction.
`second_order_runs.py` has the ways to compute those.
"""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pnode._autograd.batched_cotangents import Gradients, is_backward_transformed, map_backward
from pnode._autograd.second_order_runs import (
    OriginalSolve,
    RecordedRun,
    SecondOrderInputs,
    SecondOrderRun,
    TangentRun,
    differentiate_eager_solve,
    get_default_trace,
)
from pnode._core.results import SolverError
from pnode._integrator.gradient_control.backward_pass import BackwardRequest
from pnode._integrator.problem import Problem
from pnode._integrator.trajectory.trajectory import Trajectory
from pnode._rhs.eager.double_backward import VjpGraphs
from pnode._rhs.graph.boundary import is_node_needed

_NON_TENSOR_GRADS = (None, None, None)  # For the first three arguments of `FirstDerivatives`.


def check_second_order_support(problem: Problem) -> None:
    """Raise NotImplementedError if this solve has no second derivatives."""
    subjects = [extension.second_order_error_subject for extension in problem.extensions]
    if problem.evaluator.is_distributed:
        subjects.append("a state that is distributed over ranks")
    if problem.time_grid.requires_grad:
        subjects.append("learned times, jumps or lags; detach those")
    for subject in filter(None, subjects):
        raise NotImplementedError(
            f"pnode has no second derivatives (create_graph=True) of {subject}."
        )


def needs_parameter_grads(solve_node: Any, problem: Problem) -> bool:
    """Return whether the running graph task needs the gradient of any of f's parameters."""
    if problem.evaluator.is_distributed:
        return True  # Another rank may need them.
    nodes = [node for node, _ in solve_node.next_functions]
    first_parameter = len(problem.evaluator.layout.leaves) + len(problem.time_grid.offset_tensors)
    return not any(nodes[:first_parameter]) or any(map(is_node_needed, nodes[first_parameter:]))


class FirstDerivatives(torch.autograd.Function):
    """The gradients of a solve, as a function of its cotangents, of y0 and of f's parameters."""

    @staticmethod
    def forward(
        ctx: Any,
        solve_node: Any,
        first_pass: tuple[OriginalSolve, VjpGraphs | None],
        grads: list[Tensor | None],
        *inputs: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        """Return `grads`, which the backward pass of `solve_node` has computed."""
        ctx.solve_node = solve_node
        ctx.original, ctx.vjp_graphs = first_pass
        leaf_count = len(first_pass[0].problem.evaluator.layout.leaves)
        ctx.save_for_backward(*inputs[: 2 * leaf_count])
        ctx.set_materialize_grads(value=False)
        return tuple(grads)

    @staticmethod
    def backward(ctx: Any, *directions: Tensor | None) -> tuple[Tensor | None, ...]:
        """Compute the tangents in these `directions`, and their adjoint."""
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "pnode has no third derivatives. Take the second without create_graph=True; for a "
                "Hessian-vector product use torch.autograd.functional.vhp."
            )
        if is_backward_transformed():
            compute_grads = partial(FirstDerivatives._compute_grads, ctx, is_only_call=False)
            grads = map_backward(compute_grads, directions)
        else:
            grads = FirstDerivatives._compute_grads(ctx, directions, is_only_call=True)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.vjp_graphs = None
        return *_NON_TENSOR_GRADS, *grads

    @staticmethod
    def _compute_grads(ctx: Any, directions: Gradients, *, is_only_call: bool) -> Gradients:
        """Return the gradients of the input tensors for one set of directions.

        If `is_only_call`, the node of the solve may compute those of y0 and the parameters instead.
        """
        original: OriginalSolve = ctx.original
        solve_node = ctx.solve_node
        leaf_count = len(original.problem.evaluator.layout.leaves)
        saved: list[Any] = [None if x is None else x.detach() for x in ctx.saved_tensors]
        dense_directions = [None if x is None else x.to_dense() for x in directions]
        inputs = SecondOrderInputs(saved[:leaf_count], saved[leaf_count:], dense_directions)
        needs_input_grad = ctx.needs_input_grad[len(_NON_TENSOR_GRADS) :]
        request = BackwardRequest(
            [None] * leaf_count,
            retain_graph=True,
            needs_parameter_grads=needs_parameter_grads(solve_node, original.problem),
        )
        run = _start_run(original, inputs, request, solve_node.trajectory, ctx.vjp_graphs)
        if run is None:
            return differentiate_eager_solve(original, inputs, needs_input_grad)
        output_tangents = run.get_output_tangents()
        grads: list[Tensor | None] = [None] * len(directions)
        task_id = torch._C._current_graph_task_id()
        if not any(is_node_needed(node) for node, _ in solve_node.next_functions):
            run.close()
        elif (
            is_only_call and task_id not in solve_node.deferred_runs and is_node_needed(solve_node)
        ):
            # The engine has yet to run the solve's node. One adjoint pass there serves both.
            solve_node.deferred_runs[task_id] = run
        else:
            grads = run.run_adjoint(request)
        pairs = zip([*output_tangents, *grads], needs_input_grad, strict=True)
        return [grad if is_needed else None for grad, is_needed in pairs]


def _start_run(
    original: OriginalSolve,
    inputs: SecondOrderInputs,
    request: BackwardRequest,
    trajectory: Trajectory | None,
    vjp_graphs: VjpGraphs | None,
) -> SecondOrderRun | None:
    """Compute the tangents by the cheapest run that works. None asks for an eager solve."""
    problem = original.problem
    run: SecondOrderRun | None = None
    if trajectory is not None and vjp_graphs is not None and vjp_graphs.records is not None:
        # Torch raises RuntimeError for an operator without a double backward, and for a saved
        # tensor that has changed. A TangentRun needs neither, and raises any other error again.
        with suppress(RuntimeError):
            run = RecordedRun(original, inputs, trajectory, vjp_graphs, request)
    try:
        run = run or TangentRun(original, inputs)
        is_step_specific = (
            problem.may_change_f or problem.evaluator.side_effects.has_consumed_random_numbers()
        )
        if run.has_unresolved_tangents and not is_step_specific:
            run.close()
            run = TangentRun(original, inputs, is_adaptive=True)
    except SolverError, NotImplementedError:
        if get_default_trace(problem) is None:
            raise
        return None
    return run
