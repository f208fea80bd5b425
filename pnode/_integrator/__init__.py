"""The forward loop and the adjoint loop over PETSc's steps.

Both loops run a `Problem`. `forward.py` takes the steps and saves them in a `Trajectory`;
`adjoint.py` loads them in reverse and propagates cotangents. Every method, implicit ones included,
is an explicit Runge-Kutta tableau to PETSc, whose stage callbacks are in `stages.py`. Everything
else that happens in a step is a `StepExtension`.
"""
