"""A differentiable sum over ranks."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pnode._core.mpi.collectives import Collective
from pnode._core.mpi.communicator import CollectiveTag, MpiCommunicator
from pnode._petsc.parallel import get_communicator


def all_sum(x: Tensor | ArrayLike, comm: Any) -> Tensor:
    """Sum `x` elementwise over the ranks of `comm`, and return the result on every rank.

    The operation is collective and differentiable. The loss of a job is the sum of the values on
    which its ranks call `backward`. So if all ranks compute the same term, for example from this
    result alone, divide that term by `comm.size`.

    Args:
        x: A dense tensor, an array or a number, with the same shape and dtype on all ranks. A
            Python float is converted to float64.
        comm: An mpi4py communicator, or None for a single process.

    Returns:
        A new tensor with the shape, dtype and device of `x`. Booleans are summed as int64.

    Raises:
        TypeError: `x` is sparse, or `comm` is not a communicator.
        ValueError: The shape or dtype of `x` differs between the ranks, or f calls this function
            in a solve that did not receive `comm`.
        SolverError: Another rank has failed, or is in a different collective operation.

    Examples:
        Under `mpiexec`, pass `MPI.COMM_WORLD` to get the mean over all ranks.

        >>> from pnode.distributed import all_sum
        >>> comm = None
        >>> x = torch.tensor([1.0, 3.0], requires_grad=True)
        >>> local_loss = x.square().sum() / all_sum(x.numel(), comm)
        >>> local_loss.backward()
        >>> all_sum(local_loss.detach(), comm).item()
        5.0
    """
    tensor = x if isinstance(x, Tensor) else torch.tensor(np.array(x))
    if tensor.layout != torch.strided:
        raise TypeError(
            f"all_sum requires a dense tensor, but x has layout {tensor.layout}. Convert it with "
            ".to_dense()."
        )
    communicator = get_communicator(comm)
    if tensor.dtype == torch.bool:
        tensor = tensor.long()
    if not isinstance(communicator, MpiCommunicator):
        return tensor.clone()
    collective = communicator.get_cached(_AllSum, lambda: _AllSum(communicator))
    return collective(tensor)


class _AllSum(Collective):
    """The sum over ranks, which is its own transpose."""

    name = "all_sum"
    communicator: MpiCommunicator

    def apply(self, x: Tensor, *, transposed: bool) -> Tensor:
        if x.is_floating_point() or x.is_complex():
            buffer_dtype = torch.promote_types(x.dtype, torch.float32)  # MPI has no 16-bit floats.
        else:
            buffer_dtype = torch.int64
        buffer = torch.empty(x.shape, dtype=buffer_dtype, device="cpu").copy_(x.detach())
        if not self.is_disabled:
            tag = CollectiveTag("in all_sum", {"the shape": tuple(x.shape), "the dtype": x.dtype})
            self.communicator.allreduce_in_place(buffer.view(-1).numpy(), tag)
        return buffer.to(x.device, x.dtype)
