"""Parallel Mats as operators and masses, the all-to-all transpose, and views on several ranks."""

import numpy as np
import pytest
import torch
from distributed_models import ON_FOUR_RANKS, ON_THREE_RANKS, SLOW, WORLD, assert_matches_serial
from reference import assert_same
from sparse_matrices import make_mass_array, make_mat

import pnode
from pnode.distributed import Grid, all_sum, transpose

NEEDS_SEVERAL_RANKS = pytest.mark.skipif(WORLD.size == 1, reason="One rank is a serial solve.")


def differentiate_solve(comm, grid, make_equation, **settings):
    """Return the global solution, and the global gradients of the initial field and a weight."""
    torch.manual_seed(0)
    global_u0 = torch.randn(2, *grid.shape, requires_grad=True)
    weight = torch.tensor(0.7, requires_grad=True)
    ys = pnode.solve(
        make_equation(weight), grid.local(global_u0), [0, 0.2], comm=comm, **settings
    ).ys
    grads = torch.autograd.grad(ys.sin().sum(), [global_u0, weight], materialize_grads=True)
    return grid.gather(ys.detach()), [all_sum(grad, comm) for grad in grads]


def make_stiffness_array(size):
    return 3 * (np.eye(size, k=1) + 0.6 * np.eye(size, k=-1) - 2 * np.eye(size))


def test_parallel_mat_has_product_and_second_derivative_of_dense_matrix():
    grid = Grid(7, WORLD)
    array = make_stiffness_array(7)
    operator = pnode.MatrixOperator(make_mat(array, WORLD, *grid.local_slice))
    x = torch.randn(2, 7, requires_grad=True)
    local_x = grid.local(x)
    (grad,) = torch.autograd.grad(operator(local_x).sin().sum(), local_x, create_graph=True)
    (second_grad,) = torch.autograd.grad(grad.square().sum(), local_x)
    loss = (x @ torch.tensor(array).T).sin().sum()
    (expected_grad,) = torch.autograd.grad(loss, x, create_graph=True)
    (expected_second_grad,) = torch.autograd.grad(expected_grad.square().sum(), x)
    assert_same((grad, second_grad), (grid.local(expected_grad), grid.local(expected_second_grad)))


@pytest.mark.parametrize(
    ("kind", "size", "settings"),
    [
        ("regular", 7, {"method": "rk4", "compile": True}),
        ("regular", 7, {"method": "imex2"}),
        pytest.param("regular", 2, {"method": "cn"}, marks=ON_THREE_RANKS),
        pytest.param("zero row", 7, {"method": "trbdf2"}, marks=ON_THREE_RANKS),
        pytest.param("zero row and column", 7, {"method": "imex2"}, marks=SLOW),
        pytest.param("floating", 7, {"method": "beuler"}, marks=SLOW),
        pytest.param("zero diagonal", 3, {"method": "euler"}, marks=SLOW),
    ],
    ids=str,
)
def test_parallel_mass_matches_serial_dense_mass(kind, size, settings):
    def compute_results(comm):
        grid = Grid(size, comm)
        mass = make_mass_array(kind, size)
        stiffness = make_stiffness_array(size)
        if comm is None:
            apply_stiffness = torch.tensor(stiffness).T.__rmatmul__
        else:
            mass = make_mat(mass, comm, *grid.local_slice)
            apply_stiffness = pnode.MatrixOperator(make_mat(stiffness, comm, *grid.local_slice))

        def make_equation(weight):
            return pnode.IMEX(
                lambda t, u: apply_stiffness(u), lambda t, u: (weight * u + t).sin(), mass
            )

        return differentiate_solve(comm, grid, make_equation, step_size=0.1, **settings)

    assert_matches_serial(compute_results, 1e-8)


@ON_THREE_RANKS
def test_sparse_tensor_mass_acts_on_local_entries():
    def compute_results(comm):
        grid = Grid(2, comm)
        diagonal = grid.local(torch.tensor([2.0, 0.0]))
        mass = diagonal if comm is None else diagonal.diag().to_sparse()

        def make_equation(weight):
            return pnode.ODE(lambda t, u: weight * grid.with_halo(u)[..., :-2] - 2 * u, mass)

        return differentiate_solve(comm, grid, make_equation, method="beuler")

    assert_matches_serial(compute_results, 1e-9)


@NEEDS_SEVERAL_RANKS
def test_parallel_mat_needs_comm_in_solve():
    grid = Grid(6, WORLD)
    mat = make_mat(np.eye(6), WORLD, *grid.local_slice)
    operator = pnode.MatrixOperator(mat)
    for equation in (lambda t, u: operator(u), pnode.ODE(lambda t, u: -u, mat)):
        with pytest.raises(ValueError, match="as comm="):
            pnode.solve(equation, torch.ones(grid.local_shape), [0, 1])


@pytest.mark.parametrize(
    ("shape", "source_axis", "target_axis"),
    [
        pytest.param((5, 7), 0, 1, marks=[ON_THREE_RANKS, ON_FOUR_RANKS]),
        pytest.param((1, 4), 1, 0, marks=ON_THREE_RANKS),  # All blocks but one become empty.
        pytest.param((4, 5, 3), None, 2, marks=ON_FOUR_RANKS),
        ((4, 3), 0, 0),
    ],
)
def test_transpose_and_its_gradient_move_blocks(shape, source_axis, target_axis):
    def make_grid(axis):
        ranks = [WORLD.size if index == axis else 1 for index in range(len(shape))]
        return Grid(shape, WORLD, ranks=None if axis is None else ranks)

    source = make_grid(source_axis)
    target = make_grid(target_axis)
    field, cotangent = torch.randn(2, 3, *shape, dtype=torch.complex64)
    u = source.local(field).requires_grad_()
    result = transpose(u.conj(), source, target)
    assert result.equal(target.local(field).conj())
    result.backward(target.local(cotangent))
    assert u.grad.equal(source.local(cotangent).conj())


def test_transpose_rejects_mismatched_arguments():
    grid = Grid((4, 4), WORLD)
    u = torch.ones(grid.local_shape)
    with pytest.raises(ValueError, match="same shape and comm"):
        transpose(u, grid, Grid((4, 5), WORLD))
    with pytest.raises(ValueError, match="block of source"):
        transpose(torch.ones(9, 9), grid, grid)
    with pytest.raises(TypeError, match="target must be a Grid"):
        transpose(u, grid, WORLD)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"method": "dopri5", "rtol": 1e-5}, marks=ON_THREE_RANKS),
        {"method": "rk4", "step_size": 0.1, "compile": True},
        pytest.param({"method": "imex2", "step_size": 0.1}, marks=SLOW),
    ],
    ids=str,
)
def test_spectral_solve_matches_serial_fft(settings):
    shape = (5, 6)
    symbol = -0.2 * (torch.fft.fftfreq(5, 1 / 5)[:, None] ** 2 + torch.fft.rfftfreq(6, 1 / 6) ** 2)

    def compute_results(comm):
        size = 1 if comm is None else comm.size
        grid = Grid(shape, comm, ranks=(size, 1))
        rows = Grid(symbol.shape, comm, ranks=(size, 1))
        columns = Grid(symbol.shape, comm, ranks=(1, size))
        local_symbol = columns.local(symbol)

        def compute_diffusion(t, u):
            if comm is None:
                return torch.fft.irfft2(symbol * torch.fft.rfft2(u))
            spectrum = torch.fft.fft(transpose(torch.fft.rfft(u), rows, columns), dim=-2)
            product = torch.fft.ifft(local_symbol * spectrum, dim=-2)
            return torch.fft.irfft(transpose(product, columns, rows))

        def make_equation(weight):
            return pnode.IMEX(compute_diffusion, lambda t, u: weight * u - u**3)

        return differentiate_solve(comm, grid, make_equation, **settings)

    assert_matches_serial(compute_results, 1e-9)


def test_views_print_once_with_global_state(tmp_path):
    directory = WORLD.bcast(tmp_path)
    options = f"-ts_view :{directory}/view.txt -ts_adjoint_view_solution :{directory}/gradient.txt"
    y0 = torch.ones(1, requires_grad=True)
    solution = pnode.solve(
        lambda t, y: y, y0, [0, 1], method="euler", comm=WORLD, petsc_options=options
    )
    ((WORLD.rank + 1) * solution.ys[-1]).sum().backward()
    if WORLD.rank == 0:
        assert (directory / "view.txt").read_text().count(f"TS Object: {WORLD.size} MPI") == 1
        lines = (directory / "gradient.txt").read_text().splitlines()
        values = [float(line) for line in lines if line[0].isdigit()]
        assert values == [2.0 * (rank + 1) for rank in range(WORLD.size)]
