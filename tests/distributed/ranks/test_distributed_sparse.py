"""A sparse Jacobian couples the ranks, so its preconditioners converge as they do on one rank."""

import pytest
import scipy.sparse
import torch
from distributed_models import ON_FOUR_RANKS, ON_THREE_RANKS, SLOW, WORLD
from reference import assert_same
from sparse_models import (
    make_allen_cahn,
    make_nonlinear_advection,
    make_stacked_fields,
    make_two_fields,
    solve_model,
)

import pnode
from pnode._petsc.runtime import get_petsc
from pnode.distributed import Grid

RING_SIZE = 101
# Unlike the default SOR, this smoother does not depend on the partition.
JACOBI_MULTIGRID = "-pc_type mg -mg_levels_pc_type jacobi"


def compare_with_serial(make_model, shape, **settings):
    """Check the results against a serial solve, and return the iterations of both solves."""
    result, stats = solve_model(make_model, shape, WORLD, **settings)
    serial = solve_model(make_model, shape, **settings) if WORLD.rank == 0 else None
    expected, serial_stats = WORLD.bcast(serial)
    assert_same(result, expected, 1e-9)
    return stats.linear_iterations, serial_stats.linear_iterations


@pytest.mark.parametrize(
    ("make_model", "shape", "options"),
    [
        pytest.param(make_allen_cahn, (25, 22), "-pc_type gamg", marks=ON_FOUR_RANKS),
        pytest.param(make_allen_cahn, (25, 22), "-pc_type hypre", marks=SLOW),
        pytest.param(
            make_allen_cahn, (25, 22), JACOBI_MULTIGRID, marks=[SLOW, ON_THREE_RANKS, ON_FOUR_RANKS]
        ),
        pytest.param(make_allen_cahn, (1,), "-pc_type lu", marks=[SLOW, ON_THREE_RANKS]),
        pytest.param(make_allen_cahn, (48, 40), "", marks=SLOW),
        pytest.param(make_allen_cahn, (7, 6, 5), "-pc_type ilu -pc_factor_levels 0", marks=SLOW),
        pytest.param(
            make_nonlinear_advection,
            (13, 12),
            "-pc_type lu -pc_factor_mat_solver_type mumps -mat_mumps_icntl_14 50",
            marks=SLOW,
        ),
        pytest.param(make_stacked_fields, (13, 12), JACOBI_MULTIGRID, marks=SLOW),
        pytest.param(
            make_two_fields,
            (13, 12),
            "-pc_type fieldsplit -fieldsplit_0_pc_type lu -fieldsplit_1_pc_type hypre",
            marks=SLOW,
        ),
    ],
)
def test_parallel_pc_matches_serial(make_model, shape, options):
    iterations, serial_iterations = compare_with_serial(make_model, shape, petsc_options=options)
    max_growth = 2 if "ilu" in options else 1.3
    assert iterations <= max_growth * serial_iterations


def make_ring_matrix(a):
    offsets = [1 - RING_SIZE, -1, 0, 1, RING_SIZE - 1]
    shape = RING_SIZE, RING_SIZE
    laplacian = scipy.sparse.diags_array([1.0, 1, -2, 1, 1], offsets=offsets, shape=shape)
    return (scipy.sparse.eye_array(RING_SIZE) - a * RING_SIZE**2 * laplacian).tocsr()


def make_parallel_mat(rows):
    sizes = rows.shape[0], RING_SIZE
    csr = rows.indptr, rows.indices, rows.data
    return get_petsc().Mat().createAIJ((sizes, sizes), csr=csr, comm=WORLD)


@pytest.mark.parametrize(
    ("keyword", "form", "leading_shape"),
    [
        pytest.param("linear_solver", "mat", (), marks=ON_THREE_RANKS),
        ("linear_solver", "rows", ()),
        ("jacobian_sparsity", "whole", ()),
        pytest.param("jacobian_sparsity", "mat", (2,), marks=ON_THREE_RANKS),
        ("jacobian_sparsity", "rows", (2, 3, 2)),
    ],
)
def test_user_matrix_couples_ranks(keyword, form, leading_shape):
    grid = Grid(RING_SIZE, WORLD, periodic=True)

    def get_matrix(a):
        whole = make_ring_matrix(a)
        rows = whole[grid.local_slice[0]]
        return make_parallel_mat(rows) if form == "mat" else {"whole": whole, "rows": rows}[form]

    def f(t, u):
        padded = grid.with_halo(u)
        return RING_SIZE**2 * (padded[..., :-2] - 2 * u + padded[..., 2:])

    global_u0 = torch.randn(*leading_shape, RING_SIZE)
    u0 = grid.local(global_u0)
    if u0.dim() == 4:
        u0 = u0.contiguous(memory_format=torch.channels_last)
    u0.requires_grad_()
    value = get_matrix(1) if keyword == "jacobian_sparsity" else lambda t, y, a: get_matrix(a)
    settings = {keyword: value, "method": "beuler", "petsc_options": "-pc_type lu"}
    solution = pnode.solve(f, u0, [0, 1], comm=WORLD, **settings)
    (grad,) = torch.autograd.grad(solution.ys[1].square().sum(), u0)
    inverse = torch.linalg.inv(torch.from_numpy(make_ring_matrix(1).toarray()))
    assert_same(grid.gather(grad), 2 * global_u0 @ inverse @ inverse, 1e-9)
    assert solution.stats.linear_iterations <= 6


def test_invalid_matrix_on_one_rank_raises_on_all():
    def get_matrix(t, y, a):
        return torch.eye(7 * WORLD.size if WORLD.rank == 0 else 3)

    settings = {"method": "cn", "linear_solver": get_matrix, "comm": WORLD}
    with pytest.raises((ValueError, pnode.SolverError), match="must return a function"):
        pnode.solve(lambda t, y: -y, torch.ones(3), [0, 1], **settings)
