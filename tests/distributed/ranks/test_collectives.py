"""The arguments that pnode passes to MPI's collectives."""

import math
from typing import Any, NamedTuple

import pytest
import torch
from distributed_models import ON_THREE_RANKS, WORLD
from mpi4py import MPI
from torch import nn

import pnode
from pnode._core.mpi.registry import register_communicator
from pnode.distributed import all_sum, replicate

pytestmark = [
    pytest.mark.skipif(WORLD.size == 1, reason="One rank calls no collective."),
    ON_THREE_RANKS,
]


class MpiCall(NamedTuple):
    buffer: Any  # An array, or a tuple of the memory, the count and the datatype.
    operation: MPI.Op | None


@pytest.fixture
def mpi_calls(monkeypatch):
    """Record each Iallreduce and Bcast on pnode's duplicate of `WORLD`."""
    calls = []

    class RecordingComm(MPI.Intracomm):
        def Iallreduce(self, source, target, operation):
            calls.append(MpiCall(target, operation))
            return super().Iallreduce(source, target, operation)

        def Bcast(self, buffer):
            calls.append(MpiCall(buffer, None))
            return super().Bcast(buffer)

    all_sum(0, WORLD)  # The first use of a communicator makes additional calls.
    communicator = register_communicator(WORLD)
    monkeypatch.setattr(communicator, "_comm", RecordingComm(communicator.comm))
    return calls


def test_sums_maxima_and_errors_use_the_same_mpi_signature(mpi_calls):
    communicator = register_communicator(WORLD)
    assert communicator.allreduce_sum([1, 1e308]) == [WORLD.size, math.inf]
    value = 0.0 if WORLD.rank == 0 else math.nan
    assert communicator.allreduce_max([-1 - WORLD.rank, value]) == [-1, math.inf]
    expected_error = KeyError if WORLD.rank == 0 else pnode.SolverError
    with pytest.raises(expected_error, match="the cause"), communicator.propagate_errors():
        if WORLD.rank == 0:
            raise KeyError("the cause")
        communicator.max(1.0)
    assert len(mpi_calls) == 3
    signatures = {
        (count, datatype.handle, operation.handle) for (_, count, datatype), operation in mpi_calls
    }
    assert len(signatures) == 1


def test_long_messages_are_split(mpi_calls, monkeypatch):
    def make_module(seed):
        torch.manual_seed(seed)
        module = nn.Linear(9, 7)
        module.register_buffer("adjacency", torch.randn(4, 4).to_sparse())
        return module

    monkeypatch.setattr("pnode._core.mpi.communicator._MAX_MESSAGE_BYTES", 200)
    module = replicate(make_module(WORLD.rank), WORLD, "sum")
    torch.testing.assert_close(module.state_dict(), make_module(0).state_dict(), rtol=0, atol=0)
    module(torch.ones(9)).sum().backward()
    assert module.weight.grad.eq(WORLD.size).all()
    assert all_sum(torch.arange(60), WORLD).equal(WORLD.size * torch.arange(60))
    arrays = [call.buffer for call in mpi_calls if not isinstance(call.buffer, tuple)]
    assert max(array.nbytes for array in arrays) == 200
