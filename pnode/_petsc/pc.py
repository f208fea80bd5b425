"""PETSc's preconditioners (PC) for an assembled, distributed matrix."""

import math
import re
from functools import cache
from typing import Any, Protocol

import numpy as np

from pnode._petsc.command_line import OptionPair
from pnode._petsc.runtime import get_petsc
from pnode._petsc.solver_options import OptionPairs, override_options
from pnode._petsc.sparse import (
    CooEntries,
    Partition,
    assemble_matrix,
    compute_local_bandwidth,
    destroy_on_exit,
    has_zero_diagonal,
)

# The bandwidth estimates the size of the largest separator in nested dissection, and its cube the
# work of LU. Up to this work for each nonzero, LU is preferred to algebraic multigrid. That covers
# 1-D grids, 2-D grids up to about 512^2, and 3-D grids up to about 12^3.
_MAX_LU_WORK_PER_NONZERO = 1000
# The factors need about this much memory for each nonzero, plus for each entry of the separator.
_LU_BYTES_PER_NONZERO = 320
_LU_BYTES_PER_SEPARATOR_ENTRY = 160

_DEFAULT_OPTIONS: dict[str | None, OptionPairs] = {
    "mg": (("pc_mg_galerkin", "both"),),
    # Without a threshold, aggregates would mix the fields that a reaction term couples weakly.
    "gamg": (("pc_gamg_threshold", "0.01"),),
}

_SPLIT_FIELDS_OPTION = re.compile(r"pc_fieldsplit_(\d+)_fields")
# With one of these options, PETSc defines the splits itself.
_SPLIT_DEFINITION_OPTIONS = ("pc_fieldsplit_block_size", "pc_fieldsplit_detect_saddle_point")


class StateStructure(Protocol):
    """The information about the unknowns that some PC types need in addition to the matrix."""

    def get_fields(self) -> list[np.ndarray]:
        """Return this rank's global indices of each field, for `-pc_type fieldsplit`."""

    def make_interpolations(
        self, level_count: int | None
    ) -> list[tuple[CooEntries, Partition, Partition]]:
        """Return each interpolation with its fine and coarse partitions, from the finest on."""


class AssembledPc:
    """A PC that is set up for one matrix. Construction is collective.

    Args:
        matrix: An AIJ Mat, which must not be modified afterward.
        options: Select and configure the PC. They must include `pc_type`.
        structure: Provides the fields and the grid hierarchy, if the type needs them.

    Attributes:
        matrix: The argument of that name.
        pc: The PC.
        is_factorization: Whether it is a complete or an incomplete LU factorization.
        has_failed: Whether the setup broke down, as at a zero pivot.

    Raises:
        ValueError: PETSc rejected the options.
    """

    def __init__(self, matrix: Any, options: OptionPairs, structure: StateStructure) -> None:
        petsc = get_petsc()
        self.matrix = matrix
        values = dict(options)
        self.is_factorization = values["pc_type"] in ("lu", "ilu")
        if matrix.comm.size > 1:
            values = _adapt_to_parallel_matrix(values)
            # The garbage collector defers the destruction of parallel objects to this call.
            petsc.garbage_cleanup(matrix.comm)
        split_fields = {}
        defines_splits = values["pc_type"] == "fieldsplit" and values.keys().isdisjoint(
            _SPLIT_DEFINITION_OPTIONS
        )
        if defines_splits:
            names = filter(_SPLIT_FIELDS_OPTION.fullmatch, sorted(values))
            split_fields = {name: values.pop(name) or "" for name in names}

        with override_options(values.items(), _get_default_options(values), warn_if_unused=True):
            self.pc = petsc.PC().create(matrix.comm)
            self.pc.setOperators(matrix, matrix)
            if defines_splits:
                self._define_splits(structure.get_fields(), split_fields)
            if values["pc_type"] == "mg":
                self._define_levels(structure)
            self.pc.setFromOptions()
            self.pc.setUp()
            self.pc.setUpOnBlocks()
            # Nested solvers read their options only when they are first applied.
            with (
                destroy_on_exit(matrix.createVecRight()) as vector,
                destroy_on_exit(vector.duplicate()) as result,
            ):
                vector.set(1)
                self.pc.apply(vector, result)
                self.has_failed = not math.isfinite(result.norm())

    def _define_splits(self, fields: list[np.ndarray], split_fields: dict[str, str]) -> None:
        """Make a split for each `-pc_fieldsplit_<i>_fields` option, or else for each field."""
        petsc = get_petsc()
        groups = [[field] for field in fields]
        if split_fields:
            groups = [_select_fields(fields, *option) for option in split_fields.items()]
        self.pc.setType("fieldsplit")
        for split_index, group in enumerate(groups):
            indices = np.sort(np.concatenate(group)).astype(petsc.IntType)
            with destroy_on_exit(petsc.IS().createGeneral(indices, self.matrix.comm)) as index_set:
                self.pc.setFieldSplitIS((str(split_index), index_set))

    def _define_levels(self, structure: StateStructure) -> None:
        """Set the levels of geometric multigrid. The coarse matrices are Galerkin products."""
        level_count = get_petsc().Options().getInt("pc_mg_levels", 0)
        interpolations = structure.make_interpolations(level_count or None)
        self.pc.setType("mg")
        self.pc.setMGLevels(len(interpolations) + 1)
        for level, arguments in enumerate(reversed(interpolations), start=1):
            with destroy_on_exit(assemble_matrix(*arguments)) as interpolation:
                self.pc.setMGInterpolation(level, interpolation)


def _select_fields(fields: list[np.ndarray], name: str, value: str) -> list[np.ndarray]:
    """Return the fields that the option `name` lists."""
    items = value.split(",")
    if not all(item.isdecimal() and int(item) < len(fields) for item in items):
        raise ValueError(
            f"Cannot use -{name} {value}: expected field indices from 0 to {len(fields) - 1}, "
            "separated by commas."
        )
    return [fields[int(item)] for item in items]


def _adapt_to_parallel_matrix(values: dict[str, str | None]) -> dict[str, str | None]:
    """Replace a serial factorization by MUMPS, or by a PC that runs it on each rank."""
    pc_type = values["pc_type"]
    if "pc_factor_mat_solver_type" in values:
        return values
    if pc_type in ("ilu", "icc"):
        outer_type = "bjacobi"
        prefix = "sub_"
    elif pc_type in ("lu", "cholesky"):
        if _find_package("mumps"):
            return values | {"pc_factor_mat_solver_type": "mumps"}
        outer_type = "redundant"
        prefix = "redundant_"
    else:
        return values
    renamed = {
        prefix + name if name.startswith("pc_") else name: value for name, value in values.items()
    }
    return renamed | {"pc_type": outer_type}


def _get_default_options(values: dict[str, str | None]) -> list[OptionPair]:
    """Return the options that pnode sets unless `values` does."""
    defaults = list(_DEFAULT_OPTIONS.get(values["pc_type"], ()))
    for prefix in ("", "sub_", "redundant_"):
        if values.get(f"{prefix}pc_type") in ("lu", "ilu"):
            # PETSc's factorizations do not pivot, so a zero pivot must be shifted.
            defaults.append((f"{prefix}pc_factor_shift_type", "nonzero"))
    return defaults


@cache
def _find_package(*names: str) -> str | None:
    """Return the first of the external packages `names` that this build of PETSc has."""
    return next(filter(get_petsc().Sys.hasExternalPackage, names), None)


def select_default_pcs(
    matrix: Any, partition: Partition, max_bytes: float
) -> tuple[OptionPairs, OptionPairs]:
    """Choose the PCs for a matrix if there is no `-pc_type`. Collective.

    Args:
        matrix: A square AIJ Mat.
        partition: The distribution of its rows.
        max_bytes: The memory that the factors may take on this rank.

    Returns:
        The options of algebraic multigrid, which are empty if a factorization is preferable; and
        those of the factorization.
    """
    communicator = partition.communicator
    rank_count = communicator.size
    nonzero_count = matrix.getInfo()["nz_used"]  # Summed over the ranks.
    # On a 3-D grid, a separator grows with the number of unknowns to the power 2/3.
    separator_size = communicator.max(compute_local_bandwidth(matrix)) * rank_count ** (2 / 3)
    lu_bytes = _LU_BYTES_PER_NONZERO * nonzero_count
    lu_bytes += _LU_BYTES_PER_SEPARATOR_ENTRY * separator_size**2
    fits_memory = communicator.all(lu_bytes / rank_count <= max_bytes)
    is_lu_cheap = separator_size**3 <= _MAX_LU_WORK_PER_NONZERO * nonzero_count

    # These packages pivot, which the constraints of a DAE may need.
    package = _find_package("umfpack", "mumps") if rank_count == 1 else _find_package("mumps")
    lu_options: OptionPairs = (("pc_type", "lu"),)
    if package is not None:
        lu_options += (("pc_factor_mat_solver_type", package),)
    factorization = lu_options if fits_memory else (("pc_type", "ilu"),)
    if (fits_memory and is_lu_cheap) or has_zero_diagonal(matrix):
        return (), factorization
    return (("pc_type", _find_package("hypre") or "gamg"),), factorization
