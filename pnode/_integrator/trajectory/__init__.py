"""Storing the steps of a forward pass, and providing them to the adjoint loop in reverse.

The loops use a `Trajectory`. It logs a small record of every step, and delegates the large data to
a `StepStore`: `GraphStore` keeps all autograd graphs, `ScheduledStore` executes a checkpoint
schedule, and `PetscStore` uses PETSc's TSTrajectory.
"""
