"""Mass matrices of each kind of singularity, and their conversion to a petsc4py Mat."""

import numpy as np
import scipy.sparse

from pnode._petsc.runtime import get_petsc


def make_mat(matrix, comm=None, rows=slice(None)):
    """Return a dense or SciPy matrix as an AIJ Mat. With `comm`, this rank owns `rows`."""
    petsc = get_petsc()
    block = scipy.sparse.csr_array(matrix)[rows]
    size = block.shape
    if comm is not None:
        size = [(block.shape[0], matrix.shape[0])] * 2
    csr = block.indptr, block.indices, block.data
    return petsc.Mat().createAIJ(size, csr=csr, comm=petsc.COMM_SELF if comm is None else comm)


def make_mass_array(kind, size=5):
    """Return a dense mass for which `mass @ y' = -y + ...` has index 0 or 1."""
    mass = (4 * np.eye(size) + np.eye(size, k=1) + 0.5 * np.eye(size, k=-1)) / 6
    if kind == "zero diagonal":  # Its LU factorization needs pivoting.
        mass[:2, :2] = [[0, 1], [-1, 0]]
    elif kind == "zero row":  # As MatZeroRows leaves a Dirichlet boundary.
        mass[0] = 0
    elif kind == "zero row and column":
        mass[0] = 0
        mass[:, 0] = 0
    elif kind == "floating":  # A network of capacitors with no connection to the ground.
        differences = np.diff(np.eye(size), axis=0)
        mass = differences.T @ np.diag(np.linspace(0.3, 0.7, size - 1)) @ differences
    else:
        assert kind == "regular"
    return mass
