"""Data parallelism over MPI.

All ranks draw the same batches from the same seed, and each rank processes its shard of the rows.
"""

import sys

import torch
from mpi4py import MPI

COMM = MPI.COMM_WORLD
IS_ROOT_RANK = COMM.rank == 0


def iterate_batch_indices(row_count, batch_size):
    """Yield the row indices of shuffled batches indefinitely, dropping incomplete batches."""
    if not COMM.size <= batch_size <= row_count:
        sys.exit(
            f"--batch must be from {COMM.size} (the number of ranks) "
            f"to {row_count} (the number of rows), not {batch_size}."
        )
    rows_per_epoch = row_count - row_count % batch_size
    while True:
        yield from torch.randperm(row_count)[:rows_per_epoch].split(batch_size)


def get_local_shard(rows):
    """Return the rows that this rank processes."""
    return rows[COMM.rank :: COMM.size]


def compute_global_mean(local_values):
    """Return the mean of the elements of all ranks' `local_values`. Collective."""
    return COMM.allreduce(local_values.sum().item()) / COMM.allreduce(local_values.numel())


@torch.no_grad()
def compute_mean_score(compute_scores, batch_size, *tensors):
    """Return the mean score of the rows of `tensors`, evaluated in batches. Collective.

    `compute_scores` takes one batch of each tensor, and returns one score per row.
    """
    local_batch_size = batch_size // COMM.size
    splits = [get_local_shard(tensor).split(local_batch_size) for tensor in tensors]
    scores = [compute_scores(*batch) for batch in zip(*splits, strict=True)]
    return compute_global_mean(torch.cat(scores))
