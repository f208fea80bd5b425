"""Differential-equation layers for PyTorch with exact gradients, on PETSc's TSAdjoint.

`solve` integrates an equation and returns a differentiable `Solution`. `NeuralODE` wraps it as an
`nn.Module`, and `odeint`, `odeint_adjoint` and `odeint_event` give it torchdiffeq's interface.
`pnode.distributed` has the tools for training under MPI.
"""

import sys as _sys

from pnode import distributed
from pnode._api.bounded import Bounded
from pnode._api.neural_ode import NeuralODE
from pnode._api.online_sensitivity import OnlineSensitivity
from pnode._api.solve import solve
from pnode._api.stored_formats import register_stored_formats as _register_stored_formats
from pnode._api.torchcde import cdeint
from pnode._api.torchdiffeq import odeint, odeint_adjoint, odeint_event
from pnode._api.torchsde import sdeint, sdeint_adjoint
from pnode._checkpointing.checkpoints import Checkpoints
from pnode._core.mpi.startup import configure_process as _configure_process
from pnode._core.results import Solution, SolverError, SolverWarning, Stats, TraceError
from pnode._equations.driven.types import CDE, SDE
from pnode._equations.event_types import Event
from pnode._equations.matrix_operator import MatrixOperator
from pnode._equations.signals.signal import Signal
from pnode._equations.types import DAE, DDAE, DDE, IMEX, ODE, Implicit

__all__ = [
    "CDE",
    "DAE",
    "DDAE",
    "DDE",
    "IMEX",
    "ODE",
    "SDE",
    "Bounded",
    "Checkpoints",
    "Event",
    "Implicit",
    "MatrixOperator",
    "NeuralODE",
    "OnlineSensitivity",
    "Signal",
    "Solution",
    "SolverError",
    "SolverWarning",
    "Stats",
    "TraceError",
    "cdeint",
    "distributed",
    "odeint",
    "odeint_adjoint",
    "odeint_event",
    "sdeint",
    "sdeint_adjoint",
    "solve",
]

_configure_process()
_register_stored_formats(_sys.modules[__name__], distributed)
