"""The gradient methods that the PNODE paper compares, as functions with `odeint`'s signature."""

import torchdiffeq

import pnode

ODEINT_BY_GRADIENT = {
    # The discrete adjoint, storing the autograd graph of every stage.
    "pnode": pnode.odeint,
    # The same gradient, storing only the state of every step and recomputing the graphs.
    "pnode-states": pnode.odeint_adjoint,
    # Backpropagation through the solver's operations.
    "backprop": torchdiffeq.odeint,
    # The continuous adjoint equation, integrated backward in time.
    "continuous": torchdiffeq.odeint_adjoint,
}
