"""Training under `mpiexec`: distributed grids, transposes, sums over ranks, replicated modules.

These functions are collective: all ranks of the communicator must call them in the same order.
With `comm=None` they work in a single process, without mpi4py.
"""

from pnode.distributed._all_sum import all_sum
from pnode.distributed._grid import Grid
from pnode.distributed._replicate import replicate
from pnode.distributed._transpose import transpose

__all__ = ["Grid", "all_sum", "replicate", "transpose"]
