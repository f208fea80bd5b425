"""Parameter gradients that are summed over a batch of stages at once.

The sum of `g_i^T x_i` over stages is one product of the stacked `g_i` and `x_i`, and the sum of the
gradients of a bias is one reduction. The VJP of a stage therefore returns only these operands, and
a batch of stages costs a few large kernels instead of many small ones. Where the operands are
much larger than the gradient, stacking them would cost more, so each stage computes its term.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from pnode._rhs.compile.analysis import is_elementwise_sum, is_strided_tensor
from pnode._rhs.compile.joint_graph import (
    JointGraph,
    get_recorded_values,
    get_storage_ids,
    insert_call,
)
from pnode._rhs.cpu_kernels import BATCH_BYTES, stack_terms
from pnode._rhs.projections import Projections
from pnode._rhs.running_sum import RunningSum

aten = torch.ops.aten

_MAX_BATCH_SIZE = 256
# Copying this many elements of operands costs as much as the call that would reduce them.
_MIN_REDUCED_OPERAND_SIZE = 2**11
_MAX_REDUCED_GRADIENT_SIZE = 2**14
_RESHAPE_METHODS: dict[Any, Callable[..., Tensor]] = {
    aten.t.default: Tensor.t,
    aten.permute.default: Tensor.permute,
    aten.transpose.int: Tensor.transpose,
    aten.view.default: Tensor.reshape,
    aten._unsafe_view.default: Tensor.reshape,
}


class _Reshape(NamedTuple):
    """A call `method(tensor, *args)` that changes only the shape, the strides or the dtype."""

    method: Callable[..., Tensor]
    args: tuple[Any, ...]


_TRANSPOSE = _Reshape(Tensor.t, ())


class _Summand(NamedTuple):
    """A node whose result, after `reshapes`, is added to the gradient of a parameter."""

    node: fx.Node
    reshapes: tuple[_Reshape, ...]


class _Operands(NamedTuple):
    """The nodes from which a summand is computed later. See `GradientTerm` for the other fields."""

    nodes: list[fx.Node]
    sum_dims: tuple[int, ...] = (0,)
    is_scatter: bool = False


@dataclass(frozen=True)
class GradientTerm:
    """One summand of the gradient of a parameter.

    A term with one operand is a sum of that operand. A term with two operands `a` and `b` is the
    product `a.T @ b`, unless it is a scatter.

    Attributes:
        path: The path of the parameter.
        operand_indices: The indices of its operands among those that the VJP returns.
        sum_dims: The dimensions over which a single operand is summed, after the stages have been
            stacked along dimension 0.
        shape: The shape of the term before `reshapes`.
        reshapes: The calls that convert the accumulated term to the shape of the parameter.
        is_scatter: Whether the two operands are row indices and the rows to add at those indices.
        is_dense: Whether the term is a single dense operand, which each stage computes in full.
    """

    path: str
    operand_indices: tuple[int, ...]
    sum_dims: tuple[int, ...]
    shape: torch.Size
    reshapes: tuple[_Reshape, ...]
    is_scatter: bool
    is_dense: bool


def defer_gradients(joint: JointGraph, *, defers_sums: bool) -> list[GradientTerm]:
    """Make `joint` return the operands of its parameter gradients instead of the gradients.

    Args:
        joint: The graph to modify.
        defers_sums: Whether to defer additions and reductions, and not only products and scatters.
            A compiler that fuses them with the VJP never writes their operands to memory.

    Returns:
        The terms that compute the gradients from those operands.
    """
    slopes, argument_grads, captured_grads = joint.output.args
    assert isinstance(captured_grads, dict)
    operand_nodes: list[fx.Node] = []
    terms = []
    for path, gradient in captured_grads.items():
        summands = list(_find_summands(gradient, (), joint))
        selections = [_select_operands(x.node, joint, defers_sums=defers_sums) for x in summands]
        if defers_sums:
            is_computed_per_stage = _has_large_operands(gradient, selections)
        else:
            is_computed_per_stage = all(len(operands.nodes) == 1 for operands in selections)
        if is_computed_per_stage:
            summands = [_Summand(gradient, ())]
            selections = [_Operands([gradient])]
        for summand, operands in zip(summands, selections, strict=True):
            shape = summand.node.meta["value"].shape
            reshapes = summand.reshapes
            is_product = len(operands.nodes) == 2 and not operands.is_scatter
            if is_product and reshapes[:1] == (_TRANSPOSE,):
                # Swapping gives the strides of the parameter, so that autograd makes no copy.
                operands.nodes.reverse()
                shape = shape[::-1]
                reshapes = reshapes[1:]
            first_index = len(operand_nodes)
            operand_nodes.extend(operands.nodes)
            term = GradientTerm(
                path=path,
                operand_indices=tuple(range(first_index, len(operand_nodes))),
                sum_dims=operands.sum_dims,
                shape=shape,
                reshapes=reshapes,
                is_scatter=operands.is_scatter,
                is_dense=len(operands.nodes) == 1 and is_strided_tensor(summand.node.meta["value"]),
            )
            terms.append(term)
    joint.output.args = (slopes, argument_grads, operand_nodes)
    return terms


def _has_large_operands(gradient: Any, selections: list[_Operands]) -> bool:
    """Return whether a small `gradient` is cheaper to compute than its operands are to stack."""
    size = gradient.meta["value"].numel()
    operand_size = sum(node.meta["value"].numel() for x in selections for node in x.nodes)
    min_operand_size = max(2 * size, _MIN_REDUCED_OPERAND_SIZE)
    return size <= _MAX_REDUCED_GRADIENT_SIZE and operand_size >= min_operand_size


def _find_summands(
    node: Any, reshapes: tuple[_Reshape, ...], joint: JointGraph
) -> Iterator[_Summand]:
    """Yield the summands of `node`, by recursing through additions and reshapes."""
    is_deferrable = _is_deferrable(node, joint)
    if is_deferrable and node.target in _RESHAPE_METHODS:
        reshape = _Reshape(_RESHAPE_METHODS[node.target], node.args[1:])
        cancels = reshape == _TRANSPOSE and reshapes[:1] == (_TRANSPOSE,)
        reshapes = reshapes[1:] if cancels else (reshape, *reshapes)
        yield from _find_summands(node.args[0], reshapes, joint)
    elif _is_cast_of_large_product(node):
        cast = _Reshape(Tensor.to, (node.meta["value"].dtype,))
        yield from _find_summands(node.args[0], (cast, *reshapes), joint)
    elif is_deferrable and node.target is aten.add.Tensor and is_elementwise_sum(node):
        for operand in node.args:
            yield from _find_summands(operand, reshapes, joint)
    else:
        yield _Summand(node, reshapes)


def _is_cast_of_large_product(node: Any) -> bool:
    """Return whether `node` casts the bfloat16 gradient of a large weight back after autocast."""
    if node.target is not aten._to_copy.default:
        return False
    result, source = get_recorded_values((node, node.args[0]))
    return (
        source.dtype == torch.bfloat16
        and source.device == result.device
        and source.dim() == 2
        and source.numel() > _MAX_REDUCED_GRADIENT_SIZE
    )


def _select_operands(node: Any, joint: JointGraph, *, defers_sums: bool) -> _Operands:
    """Return the inputs of `node` if its operator can be batched, and otherwise `node` itself."""
    if not _is_deferrable(node, joint):
        return _Operands([node])
    if node.target is aten.mm.default:
        left, right = node.args
        left_transposed = insert_call(node, aten.t.default, (left,), left.meta["value"].t())
        return _Operands([left_transposed, right])
    if node.target is aten.index_add.default and _is_row_scatter(*node.args):
        return _Operands(list(node.args[2:]), is_scatter=True)
    if defers_sums and node.target is aten.sum.dim_IntList and node.args[1]:
        source, dims = node.args[:2]
        source_value = source.meta["value"]
        if source_value.dtype == node.meta["value"].dtype:
            ndim = source_value.dim()
            stacked_dims = [dim % ndim + 1 for dim in dims] if ndim else []
            return _Operands([source], sum_dims=(0, *stacked_dims))
    return _Operands([node])


def _is_deferrable(node: fx.Node, joint: JointGraph) -> bool:
    """Return whether `node` has no keywords, and dense tensors that the VJP never overwrites."""
    return not node.kwargs and all(
        is_strided_tensor(other.meta["value"])
        and get_storage_ids(other).isdisjoint(joint.backward_written_storages)
        for other in (node, *node.all_input_nodes)
    )


def _is_row_scatter(base: fx.Node, dim: int, index: fx.Node, rows: fx.Node) -> bool:
    """Return whether these arguments of `index_add` compute the gradient of a table lookup."""
    return (
        base.target is aten.new_zeros.default
        and dim == 0
        and index.meta["value"].dim() == 1
        and rows.meta["value"].dim() > 0
    )


class DeferredAccumulator:
    """The sums of the gradient terms of one trace over one backward pass.

    Args:
        terms: The terms to accumulate.
        projection_keys: For each term, the key under which `projections` receives it.
        projections: Receives the contribution of each stage to each term, unless it is None.
    """

    def __init__(
        self,
        terms: list[GradientTerm],
        projection_keys: Sequence[Hashable],
        projections: Projections | None,
    ) -> None:
        self._terms = terms
        self._projection_keys = projection_keys
        self._projections = projections
        self._running_sums = [RunningSum() for _ in terms]
        self._pending_operands: list[tuple[Tensor, ...]] = []
        self._pending_tags: list[int] = []
        self._batch_size = 0  # The first call of `add_operands` sets it.

    def add_operands(self, operands: tuple[Tensor, ...]) -> None:
        """Queue the operands of one stage, and flush the queue when it holds a full batch."""
        if not self._batch_size:
            self._batch_size = _select_batch_size(operands)
        if self._batch_size == 1 and self._projections is None:
            self._add_stage(operands)
            return
        self._pending_operands.append(operands)
        if self._projections is not None:
            self._pending_tags.append(self._projections.tag)
        if len(self._pending_operands) == self._batch_size:
            self.flush()

    def _add_stage(self, operands: tuple[Any, ...]) -> None:
        """Add the terms of one stage to the running sums, without stacking its operands."""
        tensors = [x if isinstance(x, Tensor) else torch.from_numpy(np.array(x)) for x in operands]
        for term, running_sum in zip(self._terms, self._running_sums, strict=True):
            first, *others = (tensors[index] for index in term.operand_indices)
            if term.is_scatter:
                running_sum.add_rows(term.shape, first, *others)
            elif others:
                running_sum.add_product(first, *others)
            else:
                dims = [dim - 1 for dim in term.sum_dims[1:]]
                running_sum.add(first.sum(dims) if dims else first)

    def flush(self) -> None:
        """Add the terms of the queued stages to the running sums."""
        if not self._pending_operands:
            return
        columns = list(zip(*self._pending_operands, strict=True))
        projections = self._projections
        tags = self._pending_tags
        self._pending_operands = []
        self._pending_tags = []
        # The weight and the bias of a layer share an operand, which is stacked only once.
        stacks: dict[int, Tensor] = {}
        for column in columns:
            if id(column[0]) not in stacks:
                stacks[id(column[0])] = _stack_operands(column)
        for term, key, running_sum in zip(
            self._terms, self._projection_keys, self._running_sums, strict=True
        ):
            first, *others = (stacks[id(columns[index][0])] for index in term.operand_indices)
            if term.is_scatter:
                running_sum.add_rows(term.shape, first.flatten(), others[0].flatten(0, 1))
                if projections is not None:
                    projections.add_rows(key, tags, term.shape[0], first, others[0])
            elif others:
                running_sum.add_product(first.flatten(0, 1), others[0].flatten(0, 1))
                if projections is not None:
                    projections.add_products(key, tags, first, others[0])
            elif first.layout != torch.strided:
                assert projections is not None  # Otherwise `_add_stage` adds a sparse term.
                running_sum.add(first)
                projections.add_term(key, tags[0], first)
            elif projections is None:
                running_sum.adopt(first.sum(term.sum_dims))
            else:
                inner_dims = term.sum_dims[1:]
                stage_terms = first.sum(inner_dims) if inner_dims else first
                running_sum.adopt(stage_terms.sum(0))
                projections.add_dense(key, tags, stage_terms)

    def collect_gradients(self) -> dict[str, Tensor]:
        """Flush the queue, and return the accumulated gradients by parameter path."""
        self.flush()
        gradients: dict[str, Tensor] = {}
        for term, running_sum in zip(self._terms, self._running_sums, strict=True):
            gradient = running_sum.get_result()
            if gradient is None:
                continue
            if gradient.shape != term.shape:
                gradient = gradient.reshape(term.shape)
            for method, args in term.reshapes:
                gradient = method(gradient, *args)
            if term.path in gradients:
                gradient = gradient + gradients[term.path]
            gradients[term.path] = gradient
        return gradients


def _stack_operands(operands: Sequence[Any]) -> Tensor:
    """Stack one operand of several stages. A sparse one has a single stage, and is not stacked."""
    first = operands[0]
    if isinstance(first, Tensor):
        return stack_terms(operands) if first.layout == torch.strided else first
    return torch.from_numpy(np.array(operands))


def _select_batch_size(operands: tuple[Any, ...]) -> int:
    """Return the number of stages whose operands fit in `BATCH_BYTES`, or 1 if any is sparse."""
    if any(isinstance(operand, Tensor) and operand.layout != torch.strided for operand in operands):
        return 1
    stage_bytes = sum({id(operand): operand.nbytes for operand in operands}.values())
    return max(1, min(_MAX_BATCH_SIZE, BATCH_BYTES // (stage_bytes + 1)))
