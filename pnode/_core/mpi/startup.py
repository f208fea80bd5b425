"""The changes that `import pnode` makes to the process."""

from pnode._core.mpi.launcher import remove_connection_variables
from pnode._core.mpi.process import is_mpi4py_running
from pnode._core.mpi.shutdown import install_exit_handlers
from pnode._core.mpi.threads import limit_thread_counts


def configure_process() -> None:
    """Prepare the process to be one rank of a job. `import pnode` calls this once.

    It starts neither MPI nor PETSc. It makes these changes:

    1. If the launcher reports several ranks on this node, it limits the threads of PyTorch, OpenMP
       and BLAS to this rank's share of the cores, and sets `OMP_NUM_THREADS`. It skips this if
       `OMP_NUM_THREADS` or `MKL_NUM_THREADS` is already set.
    2. It registers an `atexit` handler that lets the ranks exit together, or aborts the job if
       this rank has failed and the others do not exit. The handler does nothing unless MPI is in
       use.
    3. If `PMI_RANK` or `PMIX_RANK` is set, it replaces `sys.exit` with a wrapper through which
       that handler observes the exit status.
    4. If a launcher started the process, and MPI is already initialized or the process is a
       worker of a rank, it unsets `PMI_FD`, `PMI_PORT`, `PMIX_NAMESPACE` and `PMIX_SERVER_URI*`.
       A worker that imports mpi4py would crash if it inherited them.

    Without a launcher, only the `atexit` handler is installed. Separately, importing `shutdown`
    and `termination` registers hooks that reset their state in a forked child, and importing
    `collectives` defines the operator `torch.ops.pnode.exchange`.
    """
    limit_thread_counts()
    install_exit_handlers()
    remove_connection_variables(is_mpi_started=is_mpi4py_running())
