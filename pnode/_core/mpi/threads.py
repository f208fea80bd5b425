"""The division of a node's cores among its ranks."""

import os
import re

import psutil
import torch
from threadpoolctl import threadpool_limits

# The variables in which launchers report the number of ranks on a node.
_LOCAL_SIZE_VARIABLES = (
    "MPI_LOCALNRANKS",  # MPICH
    "OMPI_COMM_WORLD_LOCAL_SIZE",  # Open MPI
    "MV2_COMM_WORLD_LOCAL_SIZE",  # MVAPICH
    "PALS_LOCAL_SIZE",  # Cray PALS
    "LOCAL_WORLD_SIZE",  # torchrun
    "SLURM_STEP_TASKS_PER_NODE",  # Slurm
)


def count_ranks_on_node() -> int:
    """Return the number of ranks on this node according to the launcher, or 1 without one.

    Slurm lists the counts of all nodes, as in "4(x2),3". The largest count is used.
    """
    text = ",".join(os.environ.get(name, "") for name in _LOCAL_SIZE_VARIABLES)
    counts = map(int, re.findall(r"(?:^|,)(\d+)", text))
    return max([1, *counts])


def limit_thread_counts() -> None:
    """Limit all thread pools to this rank's share of the cores, unless the user set a limit."""
    rank_count = count_ranks_on_node()
    if rank_count == 1 or os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}:
        return
    # The launcher may have bound this rank to a subset of the CPUs. Its own affinity covers the
    # CPUs of all ranks on the node.
    rank_cpus = os.sched_getaffinity(0)
    job_cpus = rank_cpus | os.sched_getaffinity(os.getppid())
    physical_core_count = psutil.cpu_count(logical=False) or 1
    cpus_per_core = max(psutil.cpu_count() // physical_core_count, 1)
    cores_per_rank = len(job_cpus) // (rank_count * cpus_per_core)
    thread_count = max(min(len(rank_cpus), cores_per_rank, torch.get_num_threads()), 1)
    os.environ["OMP_NUM_THREADS"] = str(thread_count)  # For libraries that are loaded later.
    threadpool_limits(thread_count)
    torch.set_num_threads(thread_count)
