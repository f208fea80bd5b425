"""The pass that moves the calls on small tensors of a joint graph to NumPy."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from pnode._rhs.compile.analysis import find_constants, is_immutable, is_movable
from pnode._rhs.compile.arrays.builder import Array, ArrayBuilder, UnsupportedCall
from pnode._rhs.compile.arrays.kernels import DTYPES, KERNELS, MAX_SIZE, get_operators
from pnode._rhs.compile.joint_graph import (
    JointGraph,
    get_recorded_values,
    get_storage_ids,
    insert_call,
)
from pnode._rhs.compile.operators import PYTHON_CHECKS
from pnode._rhs.compile.passes import eliminate_dead_code
from pnode._rhs.cpu_kernels import is_dense_cpu_tensor

aten = torch.ops.aten

# The recorded result determines what these do.
_RESHAPES = get_operators("""
    _unsafe_view.default alias.default detach.default squeeze.default squeeze.dim squeeze.dims
    unsqueeze.default view.default
""")
_FACTORIES = get_operators("""
    full_like.default new_full.default new_ones.default new_zeros.default ones_like.default
    zeros_like.default
""")
_BUFFER_FACTORIES = get_operators("new_empty_strided.default new_zeros.default")
_SPLITS = get_operators("split.Tensor split_with_sizes.default")
# These address or reallocate a storage, which a tensor and an array do not share.
_STORAGE_OPERATORS = (aten.as_strided, aten.as_strided_, aten.resize_, aten.resize_as_, aten.set_)


def supports_numpy(joint: JointGraph) -> bool:
    """Return whether the program of `joint` should take and return NumPy arrays."""
    slopes, argument_grads, _ = joint.output.args
    interface = tree_leaves((joint.arguments, joint.cotangents, slopes, argument_grads))
    if not all(node is None or _is_small(node.meta["value"]) for node in interface):
        return False
    calls = [node for node in joint.graph.nodes if node.op == "call_function"]
    # The VJP of an item assignment views such a buffer with `as_strided`. It stays a tensor.
    buffers = [x for x in calls if x.target in _BUFFER_FACTORIES and not is_immutable(x, joint)]
    buffer_storages = set().union(*map(get_storage_ids, buffers))
    for node in calls:
        if node.target is aten.as_strided.default and get_storage_ids(node) <= buffer_storages:
            continue
        packet = getattr(node.target, "overloadpacket", None)
        if packet in _STORAGE_OPERATORS or "out" in node.kwargs:
            return False
    # Rounding to a lower precision than the state's would amplify the differences from PyTorch.
    state_eps = max(map(_get_eps, tree_leaves(slopes)))
    return all(_get_eps(node) <= state_eps for node in set(calls) - find_constants(joint))


def _get_eps(node: fx.Node) -> float:
    value = node.meta["value"]
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return torch.finfo(value.dtype).eps if is_float else 0.0


def lower_to_numpy(joint: JointGraph) -> None:
    """Replace each call that NumPy runs faster, and make the inputs and outputs arrays."""
    lowering = _NumpyLowering(joint)
    with np.errstate(all="ignore"):
        for node in list(joint.graph.nodes):
            if node in joint.arguments or node in joint.cotangents:
                lowering.lower_input(node)
            elif node.op == "call_function" and not node.meta.get("is_differentiable"):
                lowering.lower_call(node)
        lowering.lower_outputs()
    joint.uses_numpy = True
    eliminate_dead_code(joint)
    _delay_conversions(joint)


class _NumpyLowering:
    """Gives each node an equivalent array, where it can.

    A node keeps computing a tensor for the calls that stay in PyTorch, from its array if possible.
    Dead code elimination then removes whichever of the two forms is unused.
    """

    def __init__(self, joint: JointGraph) -> None:
        self._joint = joint
        self._builder = ArrayBuilder()
        self._arrays: dict[fx.Node, Array] = {}
        self._constants = find_constants(joint)
        self._captured_storages = set().union(*map(get_storage_ids, joint.captured.values()))

    def lower_input(self, placeholder: fx.Node) -> None:
        """Make `placeholder` an array, and give its users a tensor."""
        value = placeholder.meta["value"]
        conversion = insert_call(placeholder, _select_conversion(value), (), value)
        placeholder.replace_all_uses_with(conversion)
        placeholder.append(conversion)
        conversion.args = (placeholder,)
        if is_immutable(placeholder, self._joint):
            example = _get_example(value)
            self._arrays[conversion] = Array(self._builder, placeholder, example, is_constant=False)

    def lower_call(self, node: fx.Node) -> None:
        """Compute the result of `node` with NumPy, if there is a kernel for its arguments."""
        joint = self._joint
        self._builder.successor = node
        self._builder.merges_calls = is_movable(node, joint)
        value = node.meta["value"]
        try:
            if node.target in PYTHON_CHECKS:
                node.args = fx.map_arg(node.args, lambda x: self._get_array(x).node)
                return
            array = self._compute_array(node)
        except UnsupportedCall, IndexError:  # The example of an overwritten tensor is arbitrary.
            return
        if array.shape != value.shape or array.dtype != DTYPES[value.dtype]:
            return
        if not _is_view(node):
            array.node.meta["value"] = value  # The two forms share one storage.
        # The PyTorch calls that follow may rely on the recorded strides.
        if node not in self._constants and _has_strides(array.example, value):
            node.target = _select_conversion(value)
            node.args = (array.node,)
            node.kwargs = {}
        if is_immutable(node, joint):
            self._arrays[node] = array

    def lower_outputs(self) -> None:
        """Return arrays as the slopes and gradients, and as the operands that have one."""
        output = self._joint.output
        slopes, argument_grads, operands = output.args
        output.meta["is_backward"] = True
        self._builder.successor = output

        def convert_result(node: fx.Node) -> fx.Node:
            return self._get_array(node).node

        def convert_operand(node: fx.Node) -> fx.Node:
            is_cheap = node in self._constants and _is_small(node.meta["value"])
            return convert_result(node) if is_cheap or node in self._arrays else node

        slope_arrays: Any = fx.map_arg(slopes, convert_result)
        for node in slope_arrays:
            node.meta["is_backward"] = False  # The VJP may have requested the conversion first.
        output.args = (
            slope_arrays,
            fx.map_arg(argument_grads, convert_result),
            fx.map_arg(operands, convert_operand),
        )

    def _compute_array(self, node: Any) -> Array:
        """Insert the NumPy calls that compute the result of `node`, or raise UnsupportedCall."""
        op = node.target
        value = node.meta["value"]
        if not (_is_small(value) and node.all_input_nodes):
            raise UnsupportedCall
        # A result that is overwritten must be a new array in each evaluation.
        is_constant = op in _FACTORIES or self._has_constant_inputs(node)
        if (is_constant or _is_view(node)) and not is_immutable(node, self._joint):
            raise UnsupportedCall
        if op in _FACTORIES:
            # f may have overwritten the recorded result.
            constant = op(*get_recorded_values(node.args), **node.kwargs)
            return self._builder.make_literal(_get_example(constant).copy())
        if op in _RESHAPES:
            return self._get_array(node.args[0]).reshape(value.shape)
        if op is aten.expand.default:
            return self._get_array(node.args[0]).broadcast_to(value.shape)
        if op is operator.getitem:
            return self._compute_part(*node.args)
        if op not in KERNELS:
            raise UnsupportedCall
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._get_array)  # type: ignore[arg-type]
        return KERNELS[op](*args, **kwargs)

    def _compute_part(self, split: Any, index: int) -> Array:
        """Return one of the views that `unbind` or `split` returns."""
        if split.target is aten.unbind.int:
            dim = split.args[1] if len(split.args) > 1 else 0
            return self._get_array(split.args[0]).index_along(dim, index)
        if split.target not in _SPLITS:
            raise UnsupportedCall
        dim = split.args[2] if len(split.args) > 2 else 0
        lengths = [part.shape[dim] for part in split.meta["value"]]
        start = sum(lengths[:index])
        return self._get_array(split.args[0]).index_along(dim, slice(start, start + lengths[index]))

    def _get_array(self, node: fx.Node) -> Array:
        """Return the array of `node`, after inserting a conversion of its tensor if necessary."""
        if node in self._arrays:
            return self._arrays[node]
        value = node.meta["value"]
        if not _is_small(value):
            raise UnsupportedCall
        is_constant = node in self._constants
        successor = self._builder.successor
        if is_constant or not get_storage_ids(node).isdisjoint(self._captured_storages):
            example = _copy_to_array(value.detach(), DTYPES[value.dtype])
            conversion = insert_call(successor, _copy_to_array, (node, example.dtype), value)
        else:
            example = _get_example(value)
            conversion = insert_call(successor, Tensor.numpy, (node,), value)
        array = Array(self._builder, conversion, example, is_constant)
        if is_immutable(node, self._joint):
            self._arrays[node] = array
        return array

    def _has_constant_inputs(self, node: fx.Node) -> bool:
        return all(
            self._arrays[x].is_constant if x in self._arrays else x in self._constants
            for x in node.all_input_nodes
        )


def _is_view(node: fx.Node) -> bool:
    return any(get_storage_ids(node) & get_storage_ids(other) for other in node.all_input_nodes)


def _delay_conversions(joint: JointGraph) -> None:
    """Move each conversion to a tensor into a VJP, if only that VJP uses it."""
    for node in joint.graph.nodes:
        if node.target not in (torch.from_numpy, _convert_scalar) or not is_immutable(node, joint):
            continue
        passes = {(x.meta.get("is_backward"), x.meta.get("is_differentiable")) for x in node.users}
        if len(passes) == 1 and all(user.op != "output" for user in node.users):
            node.meta["is_backward"], node.meta["is_differentiable"] = passes.pop()


def _is_small(value: object) -> bool:
    """Return whether `value` is a tensor on which NumPy's kernels may run."""
    is_supported = isinstance(value, Tensor) and is_dense_cpu_tensor(value, *DTYPES)
    return is_supported and 0 < value.numel() <= MAX_SIZE  # type: ignore[attr-defined]


def _has_strides(example: Any, tensor: Tensor) -> bool:
    """Return whether an array has the strides of `tensor`, in the dimensions where they matter."""
    dimensions = zip(tensor.shape, tensor.stride(), example.strides, strict=True)
    return all(size == 1 or stride * tensor.itemsize == step for size, stride, step in dimensions)


def _get_example(tensor: Tensor) -> np.ndarray:
    return np.from_dlpack(tensor.detach())


def _select_conversion(value: Tensor) -> Any:
    return torch.from_numpy if value.dim() else _convert_scalar


def _convert_scalar(scalar: Any) -> Tensor:
    return torch.from_numpy(np.array(scalar))


def _copy_to_array(tensor: Tensor, dtype: np.dtype) -> np.ndarray:
    """Return a contiguous copy. `Tensor.numpy` would forbid resizing a tensor of the user's."""
    array = np.empty(tensor.shape, dtype)
    torch.from_numpy(array).copy_(tensor)
    return array
