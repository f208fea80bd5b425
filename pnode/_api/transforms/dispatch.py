"""`solve` under a `torch.func` transform."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._functorch.pyfunctorch import (
    VmapInterpreter,
    retrieve_all_functorch_interpreters,
    temporarily_clear_interpreter_stack,
)
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from pnode._api.transforms.batch import BatchDim, SolveCall
from pnode._api.transforms.derivatives import Kind
from pnode._api.transforms.function import Operation
from pnode._api.transforms.recording import Recording
from pnode._api.transforms.substitution import (
    Environment,
    UnplannedTensor,
    get_active_substitution,
    list_tensors,
    remove_dead_wrappers,
    suspend_substitution,
)
from pnode._autograd.wrappers import (
    add_batch_dims,
    functorch,
    is_escaped,
    is_wrapped,
    unwrap_tensor,
)
from pnode._checkpointing.checkpoints import Checkpoints
from pnode._core.communicator import Communicator
from pnode._core.results import Solution
from pnode._rhs.captures.values import CapturedValues

_MAX_RESTARTS = 64
_DATA_TYPES = (Tensor, np.ndarray, Number, str, Checkpoints, type(None))


def solve_transformed(
    run_solve: Callable[..., Solution], communicator: Communicator, arguments: dict[str, Any]
) -> Solution:
    """Solve with the transforms suspended, and then attach the results to them.

    Args:
        run_solve: Takes `arguments`, and solves outside any transform.
        communicator: The communicator of the solve.
        arguments: All arguments of `solve` except `comm`.

    Raises:
        NotImplementedError: The solve is distributed, or a transform is not supported.
    """
    interpreters = retrieve_all_functorch_interpreters()
    transform_types = [interpreter.key() for interpreter in interpreters]
    has_jvp = functorch.TransformType.Jvp in transform_types
    if communicator.size > 1:
        raise NotImplementedError(
            "A solve with comm cannot run under a torch.func transform. Use torch.autograd.grad."
        )
    if functorch.TransformType.Functionalize in transform_types:
        raise NotImplementedError(
            "A solve cannot run under torch.func.functionalize. Apply that transform only to the "
            "code before and after the solve."
        )
    if forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled() and not has_jvp:
        raise NotImplementedError(
            "A solve cannot run under both a torch.func transform and forward_ad.dual_level. Use "
            "torch.func.jvp."
        )
    dims = {
        interpreter.level(): BatchDim(interpreter.batch_size(), interpreter.randomness())
        for interpreter in interpreters
        if isinstance(interpreter, VmapInterpreter)
    }
    recording, tensors = _record_with_restarts(run_solve, arguments, dims, transform_types)
    # The backward pass must not enter the graph of an unused tensor, which may have been freed.
    inputs = [
        tensor if has_jvp or index in recording.used_indices else tensor.detach()
        for index, tensor in enumerate(tensors)
    ]
    outputs = Operation(recording).apply(Kind.VALUE, inputs + recording.untransformed_inputs)
    return recording.result.make_solution(outputs)


def _record_with_restarts(
    run_solve: Callable[..., Solution],
    arguments: dict[str, Any],
    dims: dict[int, BatchDim],
    transform_types: list[Any],
) -> tuple[Recording, list[Tensor]]:
    """Solve, and start again whenever f reads a transformed tensor that is not yet an input.

    Returns:
        The recording, and the tensors that are its transformed inputs.
    """
    roots = tuple(x for x in tree_leaves(arguments) if not isinstance(x, _DATA_TYPES))
    vmap_sizes = {level: dim.size for level, dim in dims.items()}
    derivative_types = [x for x in transform_types if x != functorch.TransformType.Vmap]
    is_first_order = derivative_types in ([], [functorch.TransformType.Grad])
    outer_substitution = get_active_substitution()
    # With randomness="different", the samples differ even if no tensor of the solve is batched.
    with _suspend_transforms():
        extra_tensors = [
            add_batch_dims(torch.zeros(dim.size, device="cpu"), [level])
            for level, dim in dims.items()
            if dim.randomness == "different"
        ]
    captures = CapturedValues(roots)
    for _ in range(_MAX_RESTARTS):
        candidates = [*list_tensors(arguments), *captures.tensors.values(), *extra_tensors]
        captured = [
            *{id(x): x for x in map(remove_dead_wrappers, candidates) if is_wrapped(x)}.values()
        ]
        tensors = captured
        if outer_substitution is not None:
            tensors = outer_substitution.substitute_argument(captured)
        with _suspend_transforms():
            unwrapped = list(map(unwrap_tensor, tensors))
            is_valid = [not is_escaped(x, vmap_sizes) for x in unwrapped]
            unwrapped = list(compress(unwrapped, is_valid))
            levels = sorted({level for x in unwrapped for level in x.vmap_levels})
            environment = Environment(roots, captures, len(transform_types))
            call = SolveCall(
                run_solve,
                arguments,
                environment,
                list(compress(captured, is_valid)),
                is_first_order,
            )
            try:
                recording = Recording(call, unwrapped, {x: dims[x] for x in levels}, captures)
            except UnplannedTensor as unplanned:
                if any(tensor is unplanned.tensor for tensor in captured):
                    raise NotImplementedError(
                        "f reads a tensor that has escaped from a vmap that has returned. Compute "
                        "it again inside the transformed function."
                    ) from None
                extra_tensors.append(unplanned.tensor)
            else:
                return recording, list(compress(tensors, is_valid))
        captures = CapturedValues(roots, complete=True)
    raise NotImplementedError(
        f"f reads more than {_MAX_RESTARTS} transformed tensors that pnode can only find by "
        "restarting the solve. Store them in closure variables, attributes, lists or dicts."
    )


@contextmanager
def _suspend_transforms() -> Iterator[None]:
    with (
        suspend_substitution(),
        temporarily_clear_interpreter_stack(),
        forward_ad._set_fwd_grad_enabled(mode=False),
    ):
        yield
