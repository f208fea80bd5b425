"""MPI support: checked reductions, differentiable collectives, and the life cycle of a rank.

- `communicator`, `reduction` and `registry` implement `Communicator` on mpi4py.
- `collectives` and `gradient_reduction` connect communication to autograd.
- `startup`, `launcher` and `threads` configure the process.
- `process`, `interrupts`, `termination` and `shutdown` end it without a deadlock.

Importing these modules does not import mpi4py, which a serial solve does not need.
"""
