"""The pass that replaces writes to small temporary tensors by calls that return new ones.

The other passes cannot move, merge or translate a call whose tensors are overwritten. After this
one, `h += x` is a sum, and assignments such as `slope[:, 0] = x` are one concatenation.
"""

import operator
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from pnode._rhs.compile.analysis import are_in_same_pass, is_immutable, is_same_view
from pnode._rhs.compile.arrays.kernels import KERNELS, MAX_SIZE
from pnode._rhs.compile.joint_graph import JointGraph, get_storage_ids
from pnode._rhs.compile.operators import get_written_arguments
from pnode._rhs.compile.slabs import CallInserter, Slab, find_slab, has_default_strides
from pnode._rhs.cpu_kernels import is_dense_cpu_tensor

aten = torch.ops.aten

# The time of this pass is quadratic in the number of writes to one tensor.
_MAX_WRITE_COUNT = 64
_DTYPES = (torch.float32, torch.float64)
_COPIES = (aten.copy_.default, aten.fill_.Tensor)
_FILLS = {aten.zero_.default: aten.zeros_like.default, aten.fill_.Scalar: aten.full_like.default}


class _Part(NamedTuple):
    """The indices from `start` up to `stop` of `source`, in the dimension of a concatenation."""

    source: fx.Node
    start: int
    stop: int


def functionalize_writes(joint: JointGraph) -> None:
    """Replace the writes to each storage for which `_can_functionalize` holds."""
    nodes_by_storage: dict[int, list[fx.Node]] = defaultdict(list)
    writers_by_storage: dict[int, list[fx.Node]] = defaultdict(list)
    for node in joint.graph.nodes:
        if node is not joint.output:
            for storage_id in get_storage_ids(node) & joint.written_storages:
                nodes_by_storage[storage_id].append(node)
            for target in _get_written_nodes(node):
                for storage_id in get_storage_ids(target):
                    writers_by_storage[storage_id].append(node)

    bases: dict[fx.Node, fx.Node] = {}
    writers: set[fx.Node] = set()
    for storage_id, nodes in nodes_by_storage.items():
        if isinstance(nodes[0].meta["value"], tuple | list):
            del nodes[0]  # The next one selects the tensor from this operator's results.
        if _can_functionalize(nodes, writers_by_storage[storage_id]):
            bases |= dict.fromkeys(nodes, nodes[0])
            writers.update(writers_by_storage[storage_id])
            joint.written_storages.discard(storage_id)
            joint.backward_written_storages.discard(storage_id)
    if bases:
        _Functionalizer(joint, bases).rewrite_graph(writers)


def _get_written_nodes(node: fx.Node) -> list[fx.Node]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return []
    return get_written_arguments(node.target, node.args, node.kwargs)


def _get_functional_operator(op: Any) -> Any:
    """Return the operator that returns what `op` writes, if it has a NumPy kernel."""
    if op in _FILLS:
        return _FILLS[op]
    if op.namespace != "aten" or not op._opname.endswith("_") or torch.Tag.inplace_view in op.tags:
        return None
    functional_op = getattr(getattr(aten, op._opname[:-1], None), op._overloadname, None)
    return functional_op if functional_op in KERNELS else None


def _is_base_or_slab(view: Tensor, base: Tensor) -> bool:
    return is_same_view(view, base) or find_slab(view, base) is not None


def _can_functionalize(nodes: list[Any], writers: list[Any]) -> bool:
    """Return whether a storage holds a small temporary, and each write is to it or to a slab.

    Args:
        nodes: The call that allocates the storage, followed by its views and `writers`.
        writers: The calls that write to the storage.
    """
    base, *aliases = nodes
    value = base.meta["value"]
    if base.op != "call_function" or base in writers or len(writers) > _MAX_WRITE_COUNT:
        return False
    is_small = is_dense_cpu_tensor(value, *_DTYPES) and 0 < value.numel() <= MAX_SIZE
    if not (is_small and has_default_strides(value) and set(writers) <= set(aliases)):
        return False
    return all(
        node.args
        and node.args[0] in nodes
        and (_is_supported_write if node in writers else _is_supported_view)(node, base)
        for node in aliases
    )


def _is_supported_view(node: Any, base: fx.Node) -> bool:
    """Return whether the call `node` can be repeated on another version of `base`."""
    view = node.meta["value"]
    if isinstance(view, Tensor) and not is_dense_cpu_tensor(view, base.meta["value"].dtype):
        return False
    if node.target is aten.as_strided.default:
        return _is_base_or_slab(view, base.meta["value"])
    return node.target in (operator.getitem, aten._unsafe_view.default) or node.target.is_view


def _is_supported_write(writer: fx.Node, base: fx.Node) -> bool:
    """Return whether `_Functionalizer` can replace `writer`, which writes to a view of `base`."""
    view = writer.meta["value"]
    inputs = writer.all_input_nodes
    # The result of `h[:, 1:] += h[:, :-1]` depends on the order in which the kernel visits entries.
    aliases = [x.meta["value"] for x in inputs if get_storage_ids(x) & get_storage_ids(base)]
    return (
        (writer.target in _COPIES or _get_functional_operator(writer.target) is not None)
        and are_in_same_pass(writer, base)
        and all(is_dense_cpu_tensor(x.meta["value"], base.meta["value"].dtype) for x in inputs)
        and all(is_same_view(alias, view) for alias in aliases)
        and _is_base_or_slab(view, base.meta["value"])
    )


class _Functionalizer:
    """Makes each call read the current versions of its arguments, with their recorded strides.

    Args:
        joint: The graph to modify.
        bases: For each alias of a tensor to functionalize, the call that allocates it.
    """

    _inserter: CallInserter

    def __init__(self, joint: JointGraph, bases: dict[fx.Node, fx.Node]) -> None:
        self._joint = joint
        self._bases = bases
        self._versions = {base: base for base in bases.values()}
        # The parts of each version that is a concatenation or a copy, by that node and `dim`.
        self._parts: dict[tuple[fx.Node, int], list[_Part]] = {}
        self._captured_storages = set().union(*map(get_storage_ids, joint.captured.values()))

    def rewrite_graph(self, writers: set[fx.Node]) -> None:
        """Rewrite the calls and the output, and erase the aliases, which include `writers`."""
        output = self._joint.output
        aliases = [node for node, base in self._bases.items() if node is not base]
        for node in list(self._joint.graph.nodes):
            if node.op != "call_function":
                continue
            self._inserter = CallInserter(node, is_backward=node.meta["is_backward"])
            if node in writers:
                self._rewrite_write(node)
            elif self._bases.get(node, node) is node:
                node.args = fx.map_arg(node.args, self._read_node)
                node.kwargs = fx.map_arg(node.kwargs, self._read_node)

        results = []
        output.meta["is_backward"] = True
        for index, group in enumerate(output.args):  # The first group is the slopes.
            self._inserter = CallInserter(output, is_backward=index > 0)
            results.append(fx.map_arg(group, self._read_node))
        output.args = tuple(results)
        for node in sorted(aliases, reverse=True):
            self._joint.graph.erase_node(node)

    def _read_node(self, node: Any) -> fx.Node:
        """Return the node whose result is the current value of `node`."""
        base = self._bases.get(node)
        if base is None:
            return node
        version = self._versions[base]
        view = node.meta["value"]
        if isinstance(view, Tensor):
            if is_same_view(view, base.meta["value"]):
                return version
            if slab := find_slab(view, base.meta["value"]):
                result = self._read_slab(version, slab)
                if result.meta["value"].stride() == view.stride():
                    return result
                return self._inserter.select_slab(version, slab)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._read_node)
        return self._inserter.insert_call(node.target, *args, **kwargs)

    def _read_slab(self, version: fx.Node, slab: Slab) -> fx.Node:
        """Return the values of `slab` with any strides, from one part of `version` if possible."""
        parts = self._get_parts(version, slab.dim, slab.start, slab.stop)
        if len(parts) == 1:
            version, start, stop = parts[0]
            slab = slab._replace(start=start, stop=stop)
        return self._inserter.select_slab(version, slab)

    def _get_parts(self, version: fx.Node, dim: int, start: int, stop: int) -> list[_Part]:
        """Return the parts that make up the indices from `start` up to `stop` of `version`."""
        all_parts = [_Part(version, 0, version.meta["value"].shape[dim])]
        # If the VJP read the parts of a version from f, the tape would store both.
        if version.meta["is_backward"] == self._inserter.is_backward:
            all_parts = self._parts.get((version, dim), all_parts)
        parts = []
        position = 0
        for part in all_parts:
            shift = part.start - position
            position += part.stop - part.start
            parts.append(
                _Part(part.source, max(part.start, start + shift), min(part.stop, stop + shift))
            )
        return [part for part in parts if part.start < part.stop]

    def _rewrite_write(self, writer: Any) -> None:
        """Compute the next version of the tensor that `writer` modifies."""
        inserter = self._inserter
        base = self._bases[writer]
        version = self._versions[base]
        view = writer.meta["value"]
        slab = (
            None if is_same_view(view, base.meta["value"]) else find_slab(view, base.meta["value"])
        )
        args, kwargs = fx.map_arg((writer.args[1:], writer.kwargs), self._read_node)
        if writer.target in _COPIES:
            result = self._preserve_value(args[0])
            if result.meta["value"].shape != view.shape:
                result = inserter.insert_call(aten.expand.default, result, list(view.shape))
        else:
            target = version if slab is None else self._read_slab(version, slab)
            op = _get_functional_operator(writer.target)
            result = inserter.insert_call(op, target, *args, **kwargs)
            if result.meta["value"].dtype != view.dtype:  # A comparison such as `gt_`.
                result = inserter.insert_call(aten._to_copy.default, result, dtype=view.dtype)

        if slab is not None:
            self._versions[base] = self._replace_slab(version, slab, result)
        elif writer.target in _COPIES or not has_default_strides(result.meta["value"]):
            copy = self._versions[base] = inserter.copy_tensor(result)
            for dim, length in enumerate(view.shape):
                self._parts[copy, dim] = self._get_parts(result, dim, 0, length)
        else:
            self._versions[base] = result

    def _preserve_value(self, node: fx.Node) -> fx.Node:
        """Return `node`, or a copy if the graph or the user may modify its result later."""
        is_captured = get_storage_ids(node) & self._captured_storages
        if is_immutable(node, self._joint) and not is_captured:
            return node
        return self._inserter.copy_tensor(node)

    def _replace_slab(self, version: fx.Node, slab: Slab, values: fx.Node) -> fx.Node:
        """Return a tensor that has `values` in `slab`, and equals `version` elsewhere."""
        inserter = self._inserter
        dim = slab.dim
        parts = [
            *self._get_parts(version, dim, 0, slab.start),
            _Part(inserter.restore_dimension(values, slab), 0, slab.stop - slab.start),
            *self._get_parts(version, dim, slab.stop, version.meta["value"].shape[dim]),
        ]
        views = [inserter.select_slab(x.source, Slab(dim, x.start, x.stop)) for x in parts]
        result = inserter.join_slabs(views, dim)
        self._parts[result, dim] = parts
        return result
