"""The tensors on which the outputs of a solve depend, read from their autograd graph."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from pnode._autograd.function import SolveFunction
from pnode._autograd.wrappers import is_wrapped

_SOLVE_NODE = SolveFunction._backward_cls


def find_dependencies(
    outputs: Sequence[Tensor], candidates: Iterable[Tensor], internal_nodes: range
) -> list[Tensor]:
    """Return the leaves, and the tensors from before the solve, at which the graph ends.

    Args:
        outputs: The results of a solve.
        candidates: Tensors from before the solve that it may have used outside f.
        internal_nodes: The sequence numbers of the nodes that were created during the solve.

    Raises:
        NotImplementedError: The graph includes a transformed tensor, or one that cannot be found.
    """
    non_leaves = {(x.grad_fn, x.output_nr): x for x in candidates if x.grad_fn is not None}
    edges: list[tuple[Any, int]] = [(x.grad_fn, x.output_nr) for x in outputs]
    visited = {None}
    dependencies: dict[int, Tensor] = {}
    for edge in edges:  # Breadth-first: the loop appends to `edges`.
        node = edge[0]
        if node in visited:
            continue
        is_leaf = type(node).__name__ == "AccumulateGrad"
        if edge in non_leaves or is_leaf or node._sequence_nr() not in internal_nodes:
            tensor = node.variable if is_leaf else non_leaves.get(edge)
            if tensor is None or is_wrapped(tensor):
                raise NotImplementedError(
                    "A tensor that requires a gradient reaches this solve by a path that pnode "
                    "cannot follow under a torch.func transform, such as a custom "
                    "autograd.Function or a compiled function. Store it in a closure variable or "
                    "a module attribute of the function that uses it."
                )
            dependencies[id(tensor)] = tensor
            continue
        visited.add(node)
        edges += node.next_functions
        if type(node) is _SOLVE_NODE:  # Its inputs are all tensors that f was seen to use.
            for tensor in node.inputs:
                if tensor.grad_fn and tensor.grad_fn._sequence_nr() not in internal_nodes:
                    non_leaves[tensor.grad_fn, tensor.output_nr] = tensor
    return list(dependencies.values())
