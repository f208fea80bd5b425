"""The kernels of one function, and their binding to the captured tensors of a solve."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.lazy_vector import LazyVector
from pnode._core.results import warn_user
from pnode._core.state_vector import StateVector
from pnode._core.types import Leaves
from pnode._rhs.compile.inductor.combination import get_combiner
from pnode._rhs.compile.inductor.functional import functionalize_graph
from pnode._rhs.compile.inductor.kernels import Kernel, TensorSpec
from pnode._rhs.compile.inductor.partition import Subgraph, partition_graph
from pnode._rhs.compile.inductor.stencils import rewrite_stencils
from pnode._rhs.compile.joint_graph import JointGraph


class FusedProgram:
    """One kernel for a stage's combination and f, and one for a cotangent's and the VJP.

    Args:
        joint: The graph of f and its VJP, with deferred gradients.
        layout: The layout of the state.

    Attributes:
        combiner: Prepares the arguments of the kernels, and computes the other combinations.
        leaf_count: The number of leaves of the state.
        saved_leaf_indices: As in `Partition`.
        forward: The kernel of `Partition.forward`.
        backward: The kernel of `Partition.backward`, or None if the VJP computes nothing.
    """

    def __init__(self, joint: JointGraph, layout: StateLayout) -> None:
        self.combiner = get_combiner(layout.leaves, torch.get_num_threads())
        self.leaf_count = len(layout.leaves)
        functional = functionalize_graph(joint, self.combiner.leaf_specs)
        rewrite_stencils(functional)
        partition = partition_graph(functional)
        self._literals = list(joint.literals.values())
        self._compute_constants = partition.constants.module
        self._constant_specs = partition.forward.get_input_specs()[self.leaf_count : -1]
        self._backward_read_indices = partition.backward_read_indices
        self.saved_leaf_indices = partition.saved_leaf_indices
        self.forward = self._compile_subgraph(partition.forward)
        has_vjp = any([*functional.argument_grads, *functional.operands, functional.backward_token])
        self.backward = self._compile_subgraph(partition.backward) if has_vjp else None

    def _compile_subgraph(self, subgraph: Subgraph) -> Kernel:
        other_specs = subgraph.get_input_specs()[self.leaf_count :]
        return self.combiner.compile_with_combination(subgraph.module, other_specs)

    def bind_tensors(
        self, captured_tensors: list[Tensor], checked_indices: Collection[int]
    ) -> BoundKernels:
        """Compute the constants of one solve.

        Args:
            captured_tensors: The detached tensors that f captures, in the order of the joint graph.
            checked_indices: The indices of those that the backward pass checks for modifications.
                The VJP repeats work of f, and so may read others. Those are copied, because
                autograd allows the user to modify them before the backward pass.
        """
        tensors = [*captured_tensors, *self._literals]
        for index in self._backward_read_indices:
            if index not in checked_indices:
                tensors[index] = _copy_with_strides(tensors[index])
        constants = self._compute_constants(*tensors)
        matched = map(TensorSpec.match_strides, self._constant_specs, constants, strict=True)
        return BoundKernels(self, list(matched))


class BoundKernels(NamedTuple):
    """The kernels of `program`, with the `constants` of one solve. They modify no tensor."""

    program: FusedProgram
    constants: list[Tensor]

    def run_forward(self, time: Tensor, y: StateVector) -> tuple[Sequence[Any], Sequence[Any]]:
        """Return the slopes at `y`, and the tensors to save. `y` keeps its sum if that is saved."""
        program = self.program
        arguments = program.combiner.make_arguments(*y.get_terms())
        results = program.forward(*arguments, *self.constants, time)
        saved = results[program.leaf_count : -1]
        if program.saved_leaf_indices is not None and isinstance(y, LazyVector):
            y.adopt([saved[index] for index in program.saved_leaf_indices])
        return results[: program.leaf_count], saved

    def run_backward(
        self, saved: Sequence[Tensor], coefficients: list[float], terms: list[Leaves]
    ) -> tuple[Sequence[Any], tuple[Tensor, ...]]:
        """Return the gradients of `t` and the leaves, and the operands of the parameter gradients.

        The cotangent is the sum of `coefficients[i] * terms[i]`.
        """
        program = self.program
        argument_count = 1 + program.leaf_count
        if program.backward is None:
            return argument_count * [None], ()
        arguments = program.combiner.make_arguments(coefficients, terms)
        results = program.backward(*arguments, *self.constants, *saved)
        return results[:argument_count], tuple(results[argument_count:-1])


def compile_fused_program(joint: JointGraph, layout: StateLayout) -> FusedProgram | None:
    """Return the kernels of `joint`. If Inductor fails, issue a warning and return None."""
    try:
        return FusedProgram(joint, layout)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        warn_user(
            f"Inductor failed to compile f ({type(error).__name__}: {cause}), so f runs from a "
            "trace, which is slower. Check that torch.compile works on this machine, or set "
            "TORCH_COMPILE_DISABLE=1 to skip Inductor."
        )
        return None


def _copy_with_strides(tensor: Tensor) -> Tensor:
    """Return a copy with the strides of `tensor`, even if its elements overlap or have gaps."""
    if tensor.numel() == 0:
        return tensor
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    extent = 1 + sum((length - 1) * stride for length, stride in dimensions)
    return tensor.as_strided((extent,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
