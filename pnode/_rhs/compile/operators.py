"""Properties of a call of a PyTorch operator that follow from its schema and its tags."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from pnode._core.results import TraceError

aten = torch.ops.aten

COMPOSITE_KEY = torch._C.DispatchKey.CompositeImplicitAutograd
CONVERSION_MESSAGE = (
    "it converts a tensor to a Python value (.item(), float(), torch.Tensor([...]), an `if` on t "
    "or y); use torch.stack to join tensors and torch.where for a branch"
)

# The kernels of the operators that `define_check` has defined.
PYTHON_CHECKS: dict[Any, Callable[..., None]] = {}
_library = torch.library.Library("pnode", "FRAGMENT")


def define_check(schema: str, check: Callable[..., None]) -> OpOverload:
    """Define an operator that calls `check`, so that a trace repeats it and raises its errors.

    Args:
        schema: The operator's name and parameters. It has no result.
        check: A function that modifies nothing. It may receive NumPy arrays in place of tensors.
    """
    name = _library.define(f"{schema} -> ()")
    _library.impl(name, check, "CompositeExplicitAutograd")
    op = getattr(torch.ops.pnode, name).default
    PYTHON_CHECKS[op] = check
    return op


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Return whether `op` is implemented by calling other operators.

    A dispatch mode receives such operators in inference mode, where autograd does not decompose
    them first.
    """
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return bool(has_kernel(COMPOSITE_KEY) and not has_kernel(torch._C.DispatchKey.CPU))


@functools.cache
def _may_write_arguments(op: OpOverload) -> bool:
    schema = op._schema
    return schema.is_mutable or any(
        argument.name == "running_mean" for argument in schema.arguments
    )


def get_written_arguments(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """Return the tensors, or graph nodes, among `args` and `kwargs` that `op` writes to."""
    if not _may_write_arguments(op):
        return []
    parameters = op._schema.arguments
    values = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)}
    values.update(kwargs)
    written_names = [
        parameter.name
        for parameter in parameters
        if parameter.alias_info and parameter.alias_info.is_write
    ]
    # The schema of batch normalization does not declare that it updates its statistics.
    if "running_mean" in values and values.get("training"):
        written_names += ["running_mean", "running_var"]
    return [
        leaf for name in written_names for leaf in tree_leaves(values.get(name)) if leaf is not None
    ]


@functools.cache
def _may_depend_on_data(op: OpOverload) -> bool:
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def check_data_independent(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise TraceError if the call's result is a Python value or has a data-dependent shape."""
    if not _may_depend_on_data(op):
        return
    if torch.Tag.data_dependent_output in op.tags:
        raise TraceError(CONVERSION_MESSAGE)
    if op is aten.index.Tensor:
        indices = (index for index in args[1] if isinstance(index, Tensor))
        has_dynamic_shape = any(index.dtype in (torch.bool, torch.uint8) for index in indices)
    else:
        has_dynamic_shape = "output_size" not in kwargs
    if has_dynamic_shape:
        raise TraceError(f"the shape that {op} returns depends on the data; use torch.where")
