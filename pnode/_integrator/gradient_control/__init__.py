"""Estimating the error of derivatives, and subdividing steps that are too long for them.

The step-size controller sees only the solution. At an equilibrium, or where a weight is zero, its
error estimate vanishes for any step size, but the error of the gradient does not. So the backward
pass of an adaptive solve escalates through three stages, and stops at the first that succeeds.

**The local estimate.** An adjoint step adds one vector-Jacobian product per stage. A null rule
(`pnode._methods.null_rules`) combines those terms into an estimate of the step's error, without any
further evaluation of f. `adjoint_error` applies it to the adjoint of the state, and
`parameter_error` to random projections of each parameter's terms. If every step is within the
tolerance, the gradient is returned. That is the common case. `block_error` repeats this estimate
and the next for parts of the state, so that a large adjoint does not hide the error of a small one.

**The perturbed pass.** A local error may be damped or amplified before it reaches the result. So
`backward_pass` reverses the same steps again, with the method's weights perturbed by a null rule.
The change of the gradients estimates their global error. Implicit methods always run this pass,
because their local estimates saturate. Some methods and extensions have no such estimate.

**Subdivision.** If the global estimate fails too, `subdivision` chooses a number of substeps for
each step from its local estimate, and `regrid` solves again on that grid, under the same checkpoint
schedule. `refinement` repeats this until the estimates pass or the gradient stops changing. The
outputs of the original solve do not change. Subdivision is impossible if the substeps would see a
different f or trajectory. The original gradient is then returned, unless it is unstable.

`tolerance` derives all bounds from the solve's `rtol` and `atol`. Tangents are integrated forward,
so they need no subdivision: `tangent_error` passes their local estimate to the controller.
"""
