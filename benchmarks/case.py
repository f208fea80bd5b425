"""The definition of a benchmark case, and the labels of the solvers that it compares."""

import importlib.util
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch

PNODE_DEFAULT = "pnode"
PNODE_COMPILED = "pnode, compile=True"
TORCHDIFFEQ = "torchdiffeq"
TORCHDIFFEQ_ADJOINT = "torchdiffeq adjoint"
TORCHODE = "torchode"
TORCH_COMPILE = "torch.compile"  # Ends the label of a peer that runs under torch.compile.
DIFFRAX = "diffrax"
BARE_RHS = "bare f and VJP"  # As many evaluations of f and its VJP as pnode makes, with no solver.
REFERENCE = "reference"  # Defines the expected result, and is not timed.

# A solver whose label contains one of these runs only if the case or the command line requests it.
OPTIONAL_SOLVERS = (PNODE_COMPILED, TORCH_COMPILE, BARE_RHS)


@dataclass(frozen=True)
class Case:
    """One row of a benchmark table.

    A run is a function without arguments that performs one training step. It returns lists of
    arrays to compare with the reference's, such as the outputs and the gradients, or None.

    Attributes:
        name: The row's name.
        make_solvers: Maps a dtype to a dict from solver labels to iterables of runs. Each iterable
            goes from the loosest accuracy setting to the tightest. A solver with a single run uses
            the same method and setting as pnode. `PNODE_DEFAULT` is the first solver. Every label
            that this module does not define otherwise is a PyTorch peer.
        target_error: The largest acceptable error relative to the reference. If None, it is twice
            the error of pnode's default.
        dtype: The only dtype that the case supports, or None.
        extra_solvers: The elements of `OPTIONAL_SOLVERS` that run by default.
    """

    name: str
    make_solvers: Callable
    _: KW_ONLY
    target_error: float | None = None
    dtype: torch.dtype | None = None
    extra_solvers: tuple[str, ...] = ()


@dataclass(frozen=True)
class PartialRun:
    """A run that does only `fraction` of the work, so its time is extrapolated."""

    run: Callable
    fraction: float

    def __call__(self):
        self.run()


def make_compiled_label(label):
    return f"{label}, {TORCH_COMPILE}"


def is_pnode(label):
    return label.startswith(PNODE_DEFAULT)


def is_torch_peer(label):
    """Return whether `label` names a competing PyTorch solver."""
    return not is_pnode(label) and label not in (DIFFRAX, BARE_RHS, REFERENCE)


def is_installed(package):
    return importlib.util.find_spec(package) is not None
