"""Rewrites that make a stencil read slices of a single padded tensor.

Inductor's C++ code gathers a roll of the last dimension element by element, and computes a mask for
each load of a tensor whose last dimension is zero-padded. A slice costs nothing. So on a CPU the
shifted copies of a tensor become slices of one padded copy. The tensor's other users read the
interior of that copy, so that neither the loops nor the tape need the unpadded tensor.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from pnode._core.mpi.collectives import get_collective
from pnode._rhs.compile.inductor.functional import ORDERED_EXCHANGE, FunctionalGraph
from pnode._rhs.compile.inductor.partition import IS_SAVED_KEY, find_ancestors

aten = torch.ops.aten

_SCALING_OPERATORS = (
    aten.neg.default,
    aten.mul.Tensor,
    aten.mul.Scalar,
    aten.div.Tensor,
    aten.div.Scalar,
)
_MAX_ZERO_PADDING_RATIO = 1.25  # Of the sizes of a padded tensor and of its interior.

# The numbers of elements that are added before and after each dimension.
type _Widths = list[tuple[int, int]]


class _Window(NamedTuple):
    """A node that equals a padded or cropped `base`, multiplied by scalars.

    Attributes:
        node: The node to replace.
        base: The tensor to pad.
        widths: The padding of `base`. A negative width crops it.
        scalings: The calls that multiply by a scalar, in the order of their application.
    """

    node: fx.Node
    base: fx.Node
    widths: _Widths
    scalings: list[fx.Node]


def rewrite_stencils(functional: FunctionalGraph) -> None:
    """Rewrite the halo exchanges, the rolls and the zero paddings of a functional graph."""
    from torch._inductor.pattern_matcher import stable_topological_sort

    graph = functional.graph
    forward_nodes = find_ancestors([functional.forward_token])
    for exchange in graph.find_nodes(op="call_function", target=ORDERED_EXCHANGE):
        if exchange in forward_nodes:  # f must not come to depend on an exchange of the VJP.
            _share_halo_interior(exchange)
    rolls = filter(None, map(_match_roll, graph.nodes))
    for windows in _group_by_base(list(rolls)):
        _replace_windows(windows, is_periodic=True)
    for windows in _group_by_base(_find_zero_paddings(graph)):
        if sum(len(window.node.users) for window in windows) > 1:
            _replace_windows(windows, is_periodic=False)
    stable_topological_sort(graph)


def _match_roll(node: Any) -> _Window | None:
    """Return the window of a roll of the last dimension alone."""
    if node.target is not aten.roll.default:
        return None
    source, shifts, *optional_dims = node.args
    shape = source.meta["val"].shape
    dims = list(*optional_dims) or ([0] if len(shape) == 1 else [])
    if not shape or not shape.numel() or dims not in ([-1], [len(shape) - 1]):
        return None
    half_length = shape[-1] // 2
    shift = (shifts[0] + half_length) % shape[-1] - half_length  # The smallest equivalent one.
    return _make_window(node, source, [*[(0, 0)] * (len(shape) - 1), (shift, -shift)])


def _find_zero_paddings(graph: fx.Graph) -> list[_Window]:
    """Return the windows of the narrow zero paddings, each merged with those that it contains."""
    windows: dict[fx.Node, _Window] = {}
    for node in graph.nodes:
        widths = _get_zero_padding(node)
        if widths is None:
            continue
        source = node.args[0]
        if inner := windows.get(source):
            widths = [(a + c, b + d) for (a, b), (c, d) in zip(widths, inner.widths, strict=True)]
            windows[node] = inner._replace(node=node, widths=widths)
        else:
            windows[node] = _make_window(node, source, widths)
    return [
        window
        for node, window in windows.items()
        if not node.users.keys() <= windows.keys()
        and 0
        < node.meta["val"].numel()
        <= _MAX_ZERO_PADDING_RATIO * window.base.meta["val"].numel()
    ]


def _get_zero_padding(node: Any) -> _Widths | None:
    """Return the widths of a call that only adds zeros, such as the VJP of a slice."""
    if node.target not in (aten.slice_backward.default, aten.constant_pad_nd.default):
        return None
    shape = node.args[0].meta["val"].shape
    widths = [(0, 0)] * len(shape)
    if node.target is aten.slice_backward.default:
        _, padded_shape, dim, start, end, step = node.args
        start, _, _ = slice(start, end).indices(padded_shape[dim])
        widths[dim] = (start, padded_shape[dim] - shape[dim] - start)
        return widths if step == 1 else None
    _, amounts, *fill_value = node.args
    for index in range(len(amounts) // 2):
        widths[-1 - index] = (amounts[2 * index], amounts[2 * index + 1])
    return None if any(fill_value) or node.kwargs or min(amounts, default=0) < 0 else widths


def _make_window(node: fx.Node, source: fx.Node, widths: _Widths) -> _Window:
    """Return the window of `source` before its scalings, which commute with padding."""
    scalings: list[fx.Node] = []
    while source.target in _SCALING_OPERATORS:
        tensors = [operand for operand in source.args if _is_array(operand)]
        is_divisor = source.target is aten.div.Tensor and tensors != [source.args[0]]
        if len(tensors) != 1 or is_divisor:
            break
        operand: Any = tensors[0]
        if operand.meta["val"].dtype != source.meta["val"].dtype:
            break
        scalings.insert(0, source)
        source = operand
    return _Window(node, source, widths, scalings)


def _is_array(argument: object) -> bool:
    return isinstance(argument, fx.Node) and argument.meta["val"].dim() > 0


def _group_by_base(windows: list[_Window]) -> list[list[_Window]]:
    """Group the windows of each contiguous CPU tensor, with the groups in reverse graph order.

    A base may be another group's window, which must be replaced after the base has been padded.
    """
    groups = defaultdict(list)
    for window in windows:
        values: list[Tensor] = [window.base.meta["val"], window.node.meta["val"]]
        if all(value.is_cpu and value.dim() and value.is_contiguous() for value in values):
            groups[window.base].append(window)
    return [groups[base] for base in sorted(groups, reverse=True)]


def _replace_windows(windows: list[_Window], *, is_periodic: bool) -> None:
    """Replace the windows of one base by slices of a tensor with a padded last dimension."""
    base = windows[0].base
    graph = base.graph
    *outer_shape, length = base.meta["val"].shape
    left, right = (max(0, *(x.widths[-1][side] for x in windows)) for side in (0, 1))
    if not (left or right):
        return
    before = _add_margin(base, length - left, left, is_periodic=is_periodic)
    after = _add_margin(base, 0, right, is_periodic=is_periodic)
    padded = _add_call(graph, aten.cat.default, [*before, base, *after], -1)
    padded.meta[IS_SAVED_KEY] = base.op == "placeholder"
    outer_starts = [0] * len(outer_shape)
    for window in windows:
        *outer_widths, (window_left, window_right) = window.widths
        shape = [*outer_shape, window_left + length + window_right]
        result = _add_block(padded, [*outer_starts, left - window_left], shape)
        amounts = [0, 0, *chain.from_iterable(reversed(outer_widths))]
        if any(amounts):  # The masks of the outer dimensions are scalars, which cost little.
            result = _add_call(graph, aten.constant_pad_nd.default, result, amounts)
        for scaling in window.scalings:
            args = [result if _is_array(argument) else argument for argument in scaling.args]
            result = _add_call(graph, scaling.target, *args)
        window.node.replace_all_uses_with(result)
    _redirect_users(base, padded, [*outer_starts, left])


def _add_margin(base: fx.Node, start: int, width: int, *, is_periodic: bool) -> list[fx.Node]:
    """Return `width` columns of zeros, or of `base` from `start` on, unless `width` is zero."""
    if not width:
        return []
    graph = base.graph
    value = base.meta["val"]
    with value.fake_mode:
        if is_periodic:
            # A slice would fix the layout of `base`, which Inductor would then have to copy.
            indices = _add_call(graph, aten.arange.start, start, start + width, device=value.device)
            return [_add_call(graph, aten.index_select.default, base, -1, indices)]
        shape = [*value.shape[:-1], width]
        return [_add_call(graph, aten.zeros.default, shape, dtype=value.dtype, device=value.device)]


def _share_halo_interior(exchange: Any) -> None:
    source, _, collective_id, transposed, *_ = exchange.args
    if transposed or not get_collective(collective_id).pads_input:
        return
    for padded in list(exchange.users):
        if padded.target is operator.getitem and padded.args[1] == 0:
            lengths = zip(source.meta["val"].shape, padded.meta["val"].shape, strict=True)
            _redirect_users(source, padded, [(outer - inner) // 2 for inner, outer in lengths])


def _redirect_users(source: fx.Node, padded: fx.Node, starts: list[int]) -> None:
    """Make the users of `source` read it from `padded`, unless `padded` depends on them."""
    # `as_strided` on a view can read other elements of its base.
    if getattr(source.target, "is_view", False) or not source.meta["val"].is_contiguous():
        return
    interior = _add_block(padded, starts, source.meta["val"].shape)
    ancestors = find_ancestors([interior])
    source.replace_all_uses_with(
        interior, lambda user: user not in ancestors and user.op != "output"
    )


def _add_block(node: fx.Node, starts: list[int], shape: Sequence[int]) -> fx.Node:
    """Append a block of `node`, as a contiguous copy that Inductor fuses into its users."""
    for dim, (start, length) in enumerate(zip(starts, shape, strict=True)):
        node = _add_call(node.graph, aten.slice.Tensor, node, dim, start, start + length)
    return _add_call(node.graph, aten.clone.default, node, memory_format=torch.contiguous_format)


def _add_call(graph: fx.Graph, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Append a call with its fake result. The graph must be sorted afterward."""
    with graph.inserting_before(graph.output_node()):
        node = graph.call_function(op, args, kwargs)
    node.meta["val"] = op(*fx.map_arg(args, lambda argument: argument.meta["val"]), **kwargs)
    return node
