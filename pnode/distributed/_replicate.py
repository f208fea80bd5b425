"""Replication of a module's parameters on all ranks."""

import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from pnode._core.mpi.communicator import MpiCommunicator
from pnode._core.mpi.gradient_reduction import GradientReducer
from pnode._core.results import format_unknown_name
from pnode._petsc.parallel import get_communicator

_REDUCTIONS = ["sum", "mean"]

# The replicated modules of each open communicator, including their submodules.
_replicated_modules: dict[MpiCommunicator, weakref.WeakSet[nn.Module]] = {}


def replicate[Module: nn.Module](module: Module, comm: Any, reduce: str) -> Module:
    """Copy rank 0's parameters and buffers to all ranks, and reduce gradients after `backward`.

    The call is collective, and so is every later `backward` that reaches the module. Only the
    increment from each backward pass is reduced, so gradient accumulation works. A parameter can
    be unused on some ranks, and sparse gradients become dense.

    It does not affect `torch.autograd.grad`, later changes to buffers, or copies of the module.
    If you add or replace a parameter, call `replicate` again. Until then, a backward pass that
    reaches the new parameter raises `RuntimeError`.

    Args:
        module: The module, which is modified in place. Its parameters and buffers must have the
            same names, shapes and dtypes on all ranks.
        comm: An mpi4py communicator, or None for a single process.
        reduce: "sum" if the ranks hold parts of one distributed state, or "mean" if each rank has
            its own samples.

    Returns:
        `module`.

    Raises:
        TypeError: `module` is not an `nn.Module`, or `comm` is not a communicator.
        ValueError: `reduce` is unknown, `module` has an uninitialized lazy tensor, or the
            arguments differ between the ranks.
        SolverError: Another rank has failed, or is in a different collective operation.

    Examples:
        Under `mpiexec`, use `comm = MPI.COMM_WORLD` to average the gradients over the ranks.

        >>> from pnode.distributed import replicate
        >>> comm = None
        >>> model = replicate(torch.nn.Linear(2, 1), comm, reduce="mean")
        >>> model(torch.ones(4, 2)).sum().backward()
        >>> model.bias.grad.item()
        4.0
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"module must be an nn.Module, not {type(module).__name__}. Wrap individual parameters "
            "in an nn.ParameterList."
        )
    if reduce not in _REDUCTIONS:
        raise ValueError(format_unknown_name("reduce", reduce, _REDUCTIONS))
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"{name} is an uninitialized lazy tensor, so it has no shape. Call the module once "
                "before replicate."
            )
    communicator = get_communicator(comm)
    if not isinstance(communicator, MpiCommunicator):
        return module

    with communicator.propagate_errors(), torch.no_grad():
        specs = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
        communicator.check_consistent(
            "in replicate", {"reduce": reduce, **specs, "the tensor names": list(specs)}
        )
        for tensor in tensors.values():
            _broadcast_tensor(tensor, communicator)
        reducer = GradientReducer.get(communicator)
        reducer.register_parameters(module.parameters(), average=reduce == "mean")
    _install_registration_hooks()
    _get_replicated_modules(communicator).update(module.modules())
    return module


def _broadcast_tensor(tensor: Tensor, communicator: MpiCommunicator) -> None:
    """Overwrite `tensor` with its value on rank 0."""
    if tensor.layout != torch.strided:
        tensor.copy_(communicator.broadcast_object(tensor.cpu()))
    elif tensor.numel():
        buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        communicator.broadcast(buffer.view(-1).view(torch.uint8).numpy())
        # A redundant copy would increment the version counter and invalidate existing graphs.
        if communicator.rank != 0 and not torch.equal(buffer, tensor.cpu()):
            tensor.copy_(buffer)


def _get_replicated_modules(communicator: MpiCommunicator) -> weakref.WeakSet[nn.Module]:
    """Return the set of replicated modules, which is dropped when `communicator` is closed."""
    if communicator not in _replicated_modules:
        _replicated_modules[communicator] = weakref.WeakSet()
        communicator.finalizers.append(lambda: _replicated_modules.__delitem__(communicator))
    return _replicated_modules[communicator]


@cache
def _install_registration_hooks() -> None:
    """Install PyTorch's global hooks for new parameters and submodules, once per process."""
    nn.modules.module.register_module_parameter_registration_hook(_guard_new_parameters)
    nn.modules.module.register_module_module_registration_hook(_guard_new_parameters)


def _guard_new_parameters(module: nn.Module, name: str, value: Tensor | nn.Module | None) -> None:
    """Guard a parameter or submodule that is assigned to a replicated module.

    A parameter that is added after `replicate` would silently keep its own rank's gradient.
    """
    if value is None:
        return
    for modules in _replicated_modules.values():
        if module not in modules:
            continue
        parameters: list[Tensor]
        if isinstance(value, nn.Module):
            modules.update(value.modules())
            parameters = list(value.parameters())
        else:
            parameters = [value]
        for parameter in parameters:
            if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                parameter.register_post_accumulate_grad_hook(_check_replicated)


def _check_replicated(parameter: Tensor) -> None:
    if not GradientReducer.is_registered(parameter):
        raise RuntimeError(
            f"A parameter of shape {tuple(parameter.shape)} was added to a replicated module, or "
            "replaced one of its parameters, so its gradient would not be reduced. "
            "Call replicate again after changing the module."
        )
