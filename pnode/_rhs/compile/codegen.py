"""Generation of Python functions from a joint graph.

The generated source has three parts, which run once per solve, per evaluation and per VJP:

    def bind(*captured_tensors):
        ...  # The calls that depend only on captured tensors and literals.
        def forward(t, *leaves):
            ...
            return slopes, saved
        def backward(saved, *cotangents):
            ...
            return argument_grads, operands
        return forward, backward

For an implicit method, `bind` also returns a `differentiable_backward`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from pnode._rhs.compile.analysis import find_constants
from pnode._rhs.compile.joint_graph import JointGraph, get_recorded_values, get_storage_ids
from pnode._rhs.compile.operators import PYTHON_CHECKS
from pnode._rhs.graph.saved_bytes import count_tensor_bytes

# For these operators, the Python binding `torch.<name>` accepts the arguments of the operator's
# schema, and has half the overhead of a call through `torch.ops`.
_OPERATORS_WITH_BINDINGS = frozenset(
    """
    add addmm bmm cat cos div exp log mm mul neg pow relu roll rsub select sigmoid sin sqrt stack
    sub sum t tanh unsqueeze where
    """.split()  # noqa: SIM905
)
_INDENT = "    "


@dataclass(frozen=True)
class Program:
    """The generated code of a joint graph.

    Attributes:
        bind: Takes the captured tensors of one solve, and returns the functions `forward` and
            `backward`. `forward(t, *leaves)` returns the slopes and the tensors to save.
            `backward(saved, *cotangents)` returns the gradients of `t` and of the leaves, and the
            operands of the parameter gradients. A third function, if there is one, is like
            `backward` but returns only the former. It takes and returns tensors, and autograd and
            `torch.vmap` can transform it.
        captured_paths: The paths of the captured tensors, in the order of `bind`'s parameters.
        backward_read_indices: The indices in `captured_paths` of the tensors that `backward` reads.
        written_paths: The paths of the captured tensors that the program writes to.
        uses_time: Whether `forward` reads `t`.
        needs_state_copy: Whether the program saves or overwrites the leaves that it receives.
        can_share_tensors: Whether the program never modifies its arguments, its cotangents or the
            slopes that it has returned, and no slope aliases a captured tensor.
        uses_numpy: Whether `t`, the leaves, the slopes, the cotangents and the gradients are NumPy
            arrays or scalars. Each saved value and each operand is then an array or a tensor.
        saved_bytes: The memory that the saved values of one evaluation occupy.
    """

    bind: Callable[..., tuple[Callable[..., Any], ...]]
    captured_paths: list[str]
    backward_read_indices: list[int]
    written_paths: set[str]
    uses_time: bool
    needs_state_copy: bool
    can_share_tensors: bool
    uses_numpy: bool
    saved_bytes: int


class _SourceWriter:
    """A formatter of nodes and constants as Python source.

    Attributes:
        namespace: The globals of the generated code. All constants are passed through it by
            reference, so no string from the user ever becomes source code.
    """

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {}

    def format_value(self, value: Any) -> str:
        """Return an expression for a node, a constant, or a sequence of those."""
        if isinstance(value, fx.Node):
            return f"_{value.name}"
        if isinstance(value, list | tuple) and _collect_nodes(value):
            return f"({self.format_values(value)})"
        name = f"k{len(self.namespace)}"
        self.namespace[name] = tuple(value) if isinstance(value, list) else value
        return name

    def format_values(self, values: Iterable[Any]) -> str:
        """Return the expressions for `values`, each followed by a comma."""
        return "".join(f"{self.format_value(value)}, " for value in values)

    def format_calls(self, nodes: list[fx.Node], outputs: set[fx.Node], depth: int) -> list[str]:
        """Return one assignment per call, and delete each temporary after its last use.

        Args:
            nodes: The calls of one generated function, in execution order.
            outputs: The nodes whose results must not be deleted.
            depth: The indentation level.
        """
        last_users = {operand: node for node in nodes for operand in node.all_input_nodes}
        temporaries = set(nodes) - outputs
        lines = []
        for node in nodes:
            kernel = self.format_value(_select_kernel(node))
            arguments = self.format_values(node.args)
            for keyword, value in node.kwargs.items():
                arguments += f"{keyword}={self.format_value(value)}, "
            lines.append(f"{self.format_value(node)} = {kernel}({arguments})")
            dead_operands = [
                operand
                for operand in node.all_input_nodes
                if operand in temporaries and last_users[operand] is node
            ]
            if dead_operands:
                lines.append(f"del {self.format_values(dead_operands)}")
        return [_INDENT * depth + line for line in lines]


def _select_kernel(node: fx.Node) -> Any:
    """Return the callable with the least overhead that runs the target of `node`."""
    op = node.target
    if not isinstance(op, torch._ops.OpOverload):
        return op
    if op in PYTHON_CHECKS:
        return PYTHON_CHECKS[op]
    name = op.overloadpacket.__name__
    if op.namespace == "aten" and name in _OPERATORS_WITH_BINDINGS:
        return getattr(torch, name)
    return op._op


def _collect_nodes(arguments: Any) -> set[fx.Node]:
    nodes: set[fx.Node] = set()
    fx.map_arg(arguments, nodes.add)
    return nodes


def _collect_storages(arguments: Any) -> set[int]:
    return set().union(*map(get_storage_ids, _collect_nodes(arguments)))


def generate_program(joint: JointGraph) -> Program:
    """Generate and compile the Python source of `joint`."""
    slopes, argument_grads, operands = joint.output.args
    constants = find_constants(joint)
    calls = [node for node in joint.graph.nodes if node.op == "call_function"]
    constant_calls = [node for node in calls if node in constants]
    stage_calls = [node for node in calls if node not in constants]
    forward_calls = [node for node in stage_calls if not node.meta["is_backward"]]
    backward_calls = [node for node in stage_calls if node.meta["is_backward"]]

    # The name, the cotangents and the results of each function that computes the VJP.
    vjps = [("backward", joint.cotangents, (argument_grads, operands))]
    if joint.differentiable_output is not None:
        results: Any = joint.differentiable_output.args[0]
        vjps.append(("differentiable_backward", joint.differentiable_cotangents, results))
    backward_outputs = _collect_nodes([results for *_, results in vjps])
    backward_reads = backward_outputs.union(*(node.all_input_nodes for node in backward_calls))
    saved = [node for node in (*joint.arguments, *forward_calls) if node in backward_reads]
    forward_outputs = _collect_nodes((slopes, saved))

    writer = _SourceWriter()
    for node, literal in joint.literals.items():
        writer.namespace[writer.format_value(node)] = literal
    lines = [
        f"def bind({writer.format_values(joint.captured.values())}):",
        *writer.format_calls(constant_calls, constants, depth=1),
        f"    def forward({writer.format_values(joint.arguments)}):",
        *writer.format_calls(forward_calls, forward_outputs, depth=2),
        f"        return {writer.format_value(slopes)}, {writer.format_value(saved)}",
    ]
    for name, cotangents, results in vjps:
        is_differentiable = name != "backward"
        calls = [
            x for x in backward_calls if bool(x.meta.get("is_differentiable")) is is_differentiable
        ]
        lines += [
            f"    def {name}(saved, {writer.format_values(cotangents)}):",
            f"        ({writer.format_values(saved)}) = saved",
            *writer.format_calls(calls, backward_outputs, depth=2),
            f"        return {writer.format_value(results)}",
        ]
    lines.append(f"    return forward, {', '.join(name for name, *_ in vjps)}")
    exec(compile("\n".join(lines), "<pnode trace>", "exec"), writer.namespace)

    read_storages = _collect_storages(list(backward_reads))
    read_or_written_storages = read_storages | joint.written_storages
    time, *leaves = joint.arguments
    input_storages = _collect_storages((leaves, joint.cotangents))
    unstable_storages = joint.backward_written_storages | _collect_storages(joint.captured)
    return Program(
        bind=writer.namespace["bind"],
        captured_paths=list(joint.captured),
        backward_read_indices=[
            index
            for index, node in enumerate(joint.captured.values())
            if get_storage_ids(node) & read_storages
        ],
        written_paths={
            path
            for path, node in joint.captured.items()
            if get_storage_ids(node) & joint.written_storages
        },
        uses_time=bool(time.users),
        needs_state_copy=any(get_storage_ids(leaf) & read_or_written_storages for leaf in leaves),
        can_share_tensors=input_storages.isdisjoint(joint.written_storages)
        and unstable_storages.isdisjoint(_collect_storages(slopes)),
        uses_numpy=joint.uses_numpy,
        saved_bytes=count_tensor_bytes(
            get_recorded_values(saved), _collect_storages([*constants, joint.captured])
        ),
    )
