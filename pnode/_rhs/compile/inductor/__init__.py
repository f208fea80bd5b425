"""Kernels from TorchInductor that fuse each Runge-Kutta combination with f, or with its VJP.

A validated joint graph passes through the modules in this order:

1. `selection` decides whether Inductor or the tracer runs it.
2. `functional` removes its in-place operators, and fixes the order of its collectives.
3. `stencils` rewrites shifted reads of a tensor so that they vectorize.
4. `partition` splits it into f, its VJP and constants, and so selects what a tape saves.
5. `program` adds the combinations and binds the kernels to a solve, and `kernels` compiles them.

Importing Inductor takes seconds, so only the functions that need it import it.
"""
