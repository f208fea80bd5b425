"""A sparse Jacobian and its preconditioners reduce the cost, and leave the gradient unchanged."""

import functools
import warnings

import numpy as np
import pytest
import scipy.sparse
import torch
from implicit_reference import assert_matches_finite_differences, make_inputs, solve_equation
from reference import assert_same, compute_loss, with_gradients
from sparse_models import (
    apply_laplacian,
    make_allen_cahn,
    make_nonlinear_advection,
    make_stacked_fields,
    make_two_fields,
    solve_model,
)
from torch import nn
from torch.autograd import forward_ad

import pnode
from pnode._implicit import sparse_jacobian
from pnode._petsc.pc import AssembledPc
from pnode._petsc.runtime import get_petsc
from pnode.distributed import Grid

SLOW = pytest.mark.slow


@pytest.fixture
def built_pcs(monkeypatch):
    """The list of the types of the PCs that are set up."""
    pc_types = []
    original_init = AssembledPc.__init__

    def record_init(self, *args):
        original_init(self, *args)
        pc_types.append(self.pc.getType())

    monkeypatch.setattr(AssembledPc, "__init__", record_init)
    return pc_types


@functools.cache
def get_gmres_result(make_model, shape, padding=None):
    return solve_model(make_model, shape, padding=padding, linear_solver="gmres")


def diffuse(t, y):
    return y.shape[-1] ** 2 * (y.roll(1, -1) - 2 * y + y.roll(-1, -1))


def make_ring_matrix(size, a=1.0):
    """Return the Newton matrix of `diffuse`."""
    return torch.eye(size) - a * diffuse(0, torch.eye(size))


def to_mat(dense):
    csr = scipy.sparse.csr_array(dense.numpy())
    petsc = get_petsc()
    arrays = csr.indptr, csr.indices, csr.data
    return petsc.Mat().createAIJ(csr.shape, csr=arrays, comm=petsc.COMM_SELF)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((24, 20), {"linear_solver": "sparse"}),
        ((64, 48), {}),
        ((3, 24, 20), {"petsc_options": "-pc_type gamg"}),
    ],
    ids=["sparse", "auto", "batch-gamg"],
)
def test_heat_equation_matches_closed_form(shape, settings, built_pcs):
    grid = Grid(shape[-2:], periodic=True)
    rate = torch.tensor(0.3, requires_grad=True)
    u0 = torch.randn(shape, requires_grad=True)

    def f(t, u):
        return rate * apply_laplacian(grid, u)

    ys = pnode.solve(f, u0, [0, 0.1, 0.2], method="beuler", **settings).ys
    impulse = torch.zeros(grid.shape)
    impulse[0, 0] = 1
    eigenvalues = torch.fft.fft2(apply_laplacian(grid, impulse)).real
    expected = torch.fft.ifft2(torch.fft.fft2(u0) / (1 - 0.1 * rate * eigenvalues) ** 2).real
    assert_same(with_gradients(ys[-1], [rate, u0]), with_gradients(expected, [rate, u0]))
    assert len(built_pcs) == 1  # The matrix is constant and symmetric.


@pytest.mark.parametrize(
    ("make_model", "shape", "padding", "options"),
    [
        (make_allen_cahn, (24, 20), None, "-pc_type hypre -pc_hypre_boomeramg_max_iter 2"),
        (make_allen_cahn, (24, 20), None, "-pc_type mg -mg_levels_ksp_max_it 3"),
        *(
            pytest.param(*case, marks=SLOW)
            for case in [
                (make_allen_cahn, (24, 20), None, "-pc_type ilu -pc_factor_levels 3"),
                (make_allen_cahn, (24, 20), None, "-pc_type asm -sub_pc_type lu"),
                (make_allen_cahn, (24, 20), None, "-ksp_type cg -pc_type gamg"),
                (make_allen_cahn, (23, 18), "zeros", "-pc_type mg -pc_mg_levels 3"),
                (make_allen_cahn, (200,), "reflect", "-pc_type mg"),
                (make_allen_cahn, (18, 2, 17), "replicate", "-pc_type mg"),
                (make_nonlinear_advection, (20, 18), None, "-pc_type gamg"),
                (make_nonlinear_advection, (20, 18), None, "-ksp_type preonly -pc_type lu"),
                (make_stacked_fields, (16, 14), None, "-pc_type mg"),
                (
                    make_stacked_fields,
                    (16, 14),
                    None,
                    "-pc_type fieldsplit -fieldsplit_0_pc_type lu -fieldsplit_1_pc_type gamg",
                ),
                (
                    make_two_fields,
                    (16, 14),
                    None,
                    "-pc_type fieldsplit -pc_fieldsplit_type schur -pc_fieldsplit_0_fields 1 "
                    "-pc_fieldsplit_1_fields 0 -fieldsplit_0_pc_type lu "
                    "-fieldsplit_1_ksp_rtol 1e-2",
                ),
                (
                    make_two_fields,
                    (16, 14),
                    None,
                    "-pc_type lu -pc_factor_mat_solver_type mumps -mat_mumps_icntl_14 50",
                ),
            ]
        ),
    ],
)
def test_pc_reads_its_options_and_reduces_iterations(make_model, shape, padding, options):
    expected, gmres_stats = get_gmres_result(make_model, shape, padding)
    with warnings.catch_warnings(action="error"):  # An option that PETSc does not read warns.
        result, stats = solve_model(make_model, shape, padding=padding, petsc_options=options)
    assert_same(result, expected, 1e-9)
    assert stats.linear_iterations < gmres_stats.linear_iterations / 2.5


@SLOW
@pytest.mark.parametrize(
    ("make_model", "pc_type"),
    [
        (make_allen_cahn, "gamg"),
        (make_allen_cahn, "hypre"),
        (make_allen_cahn, "mg"),
        (make_two_fields, "gamg"),
    ],
)
def test_multigrid_iterations_do_not_grow_with_grid(make_model, pc_type):
    coarse, fine = (
        solve_model(make_model, (length, length), petsc_options=f"-pc_type {pc_type}")[1]
        for length in (24, 96)
    )
    growth = fine.linear_iterations / coarse.linear_iterations
    assert growth < 1.5 * fine.newton_iterations / coarse.newton_iterations


@pytest.mark.parametrize(
    "kind",
    [
        "dae",
        *(
            pytest.param(kind, marks=SLOW)
            for kind in ("ode", "imex", "mass", "singular", "residual", "singular-residual")
        ),
    ],
)
def test_sparse_solver_matches_default_for_each_equation(kind):
    def compute_gradients(**settings):
        inputs = make_inputs()
        ys, _ = solve_equation(kind, *inputs, method="trbdf2", step_size=0.3, **settings)
        return with_gradients(ys, inputs)

    assert_same(compute_gradients(linear_solver="sparse"), compute_gradients())


@SLOW
@pytest.mark.parametrize(
    "settings",
    [
        {"compile": True},
        {"checkpoints": pnode.Checkpoints(ram=1)},
        {"method": "stiff", "step_size": None, "rtol": 1e-3, "atol": 1e-3},
        {"cost": lambda t, u: u.square().sum()},
    ],
    ids=["compiled", "recomputed", "adaptive", "cost"],
)
def test_sparse_solver_combines_with_setting(settings):
    def solve(linear_solver):
        return solve_model(
            make_nonlinear_advection, (8, 7), linear_solver=linear_solver, **settings
        )[0]

    assert_same(solve("sparse"), solve("dense"), 1e-7)


@SLOW
def test_float32_gradient_matches_float64():
    expected, _ = get_gmres_result(make_allen_cahn, (24, 20), None)
    (ys, grads), stats = solve_model(
        make_allen_cahn, (24, 20), dtype=torch.float32, linear_solver="sparse"
    )
    assert_same((ys.double(), [grad.double() for grad in grads]), expected, 1e-4)
    assert stats.linear_iterations < 40


@SLOW
@pytest.mark.parametrize("case", ["channels-last", "complex", "delay", "decreasing-time"])
def test_sparse_gradient_matches_finite_differences(case):
    convolution = nn.Conv2d(2, 2, 3, padding=1).requires_grad_(requires_grad=False)
    sign = -1 if case == "decreasing-time" else 1
    stats = []

    def loss_fn(y0, rate):
        def f(t, y, z=None):
            reaction = convolution(y).tanh() if case == "channels-last" else 0.3 * y**2
            delayed_term = 0 if z is None else z[0]
            return sign * (rate * diffuse(t, y) + reaction + delayed_term)

        equation = pnode.DDE(f, [0.12], lambda t: y0) if case == "delay" else f
        if case == "channels-last":
            y0 = y0.contiguous(memory_format=torch.channels_last)
        times = [0, sign * 0.2]
        solution = pnode.solve(
            equation, y0, times, method="beuler", step_size=0.1, linear_solver="sparse"
        )
        stats.append(solution.stats)
        return compute_loss(solution.ys)

    dtype = torch.complex128 if case == "complex" else torch.float64
    y0 = (0.5 * torch.randn(2, 2, 5, 12, dtype=dtype)).requires_grad_()
    assert_matches_finite_differences(loss_fn, [y0, torch.tensor(0.5, requires_grad=True)])
    assert stats[-1].linear_iterations <= 3 * stats[-1].newton_iterations


@SLOW
@pytest.mark.parametrize(
    "settings", [{"linear_solver": "sparse"}, {"jacobian_sparsity": make_ring_matrix(12)}], ids=str
)
def test_forward_mode_and_double_backward_match_dense_solver(settings):
    def compute_derivatives(**settings):
        def solve(y0):
            def f(t, y):
                return diffuse(t, y) - y**3

            return pnode.solve(f, y0, [0, 0.1], method="beuler", **settings).ys[-1]

        y0 = torch.linspace(-1, 2, 12).requires_grad_()
        (grad,) = torch.autograd.grad(compute_loss(solve(y0)), y0, create_graph=True)
        with forward_ad.dual_level():
            dual = solve(forward_ad.make_dual(y0.detach(), y0.detach().cos()))
            tangent = forward_ad.unpack_dual(dual).tangent
        return torch.autograd.grad(grad.square().sum(), y0), tangent

    assert_same(compute_derivatives(**settings), compute_derivatives(linear_solver="dense"), 1e-9)


def test_pattern_is_extended_when_coupling_starts():
    def f(t, y):
        return (t > 0.15) * diffuse(t, y) - y

    y0 = torch.randn(300)
    stats = pnode.solve(
        f, y0, [0, 0.4], method="beuler", step_size=0.1, linear_solver="sparse"
    ).stats
    assert stats.linear_iterations < 50


def test_pattern_is_reused_only_by_solves_that_have_it(monkeypatch):
    detections = []
    detect_entries = sparse_jacobian.detect_entries

    def record_detection(*args):
        detections.append(args)
        return detect_entries(*args)

    def solve(shift):
        def f(t, y):
            return 1e3 * (y.roll(shift) - y)

        y0 = torch.arange(211.0).sin()
        solution = pnode.solve(f, y0, [0, 1], method="beuler", linear_solver="sparse")
        assert solution.stats.linear_iterations <= 3
        return solution.ys

    monkeypatch.setattr(sparse_jacobian, "detect_entries", record_detection)
    assert torch.equal(solve(1), solve(1))
    assert len(detections) == 1
    solve(2)
    assert len(detections) == 2


def test_auto_keeps_gmres_while_it_is_fast(built_pcs):
    y0 = torch.randn(2000, requires_grad=True)
    pnode.solve(diffuse, y0, [0, 1e-6], method="beuler", step_size=2.5e-7).ys.sum().backward()
    assert built_pcs == []


@SLOW
def test_auto_uses_multigrid_in_three_dimensions(built_pcs):
    _, stats = solve_model(make_nonlinear_advection, (20, 20, 20))
    assert set(built_pcs) == {"hypre"}
    _, gmres_stats = get_gmres_result(make_nonlinear_advection, (20, 20, 20))
    assert stats.linear_iterations < gmres_stats.linear_iterations / 2


@SLOW
def test_default_pc_becomes_lu_if_multigrid_is_slow(built_pcs):
    grid = Grid((16, 16, 16), periodic=True)
    u0 = torch.randn(grid.shape, requires_grad=True)

    def f(t, u):  # The Newton matrix is indefinite.
        return apply_laplacian(grid, u) + 1000 * u

    ys = pnode.solve(f, u0, [0, 1], method="beuler", linear_solver="sparse").ys
    assert built_pcs == ["hypre", "lu"]
    assert_same(ys[1] - f(1, ys[1]), u0, 1e-9)


def test_pc_type_uses_dense_blocks_if_there_is_no_sparse_pattern(built_pcs):
    matrix = torch.randn(450, 450)
    y0 = torch.randn(450, requires_grad=True)
    settings = {"method": "beuler", "petsc_options": "-pc_type lu"}
    ys = pnode.solve(lambda t, y: matrix @ y, y0, [0, 0.01], **settings).ys
    expected = torch.linalg.solve(torch.eye(450) - 0.01 * matrix, y0)
    assert_same(with_gradients(ys[1], [y0]), with_gradients(expected, [y0]))
    assert built_pcs == ["lu", "lu"]


@pytest.mark.parametrize(
    ("shape", "convert"),
    [
        pytest.param((60,), lambda matrix: matrix != 0, id="boolean"),
        pytest.param((60,), lambda matrix: matrix.numpy(), id="numpy"),
        pytest.param((60,), to_mat, id="mat"),
        pytest.param((3, 60), lambda matrix: matrix.to_sparse(), id="last-dimension"),
        pytest.param(
            (3, 60),
            lambda matrix: scipy.sparse.kron(scipy.sparse.eye_array(3), matrix.numpy()),
            id="scipy",
        ),
        pytest.param((2, 3, 2, 60), lambda matrix: matrix, id="channels-last"),
    ],
)
def test_jacobian_sparsity_replaces_detection(shape, convert, monkeypatch):
    monkeypatch.delattr(sparse_jacobian, "detect_entries")
    y0 = torch.randn(shape)
    if len(shape) == 4:
        y0 = y0.contiguous(memory_format=torch.channels_last)
    y0.requires_grad_()
    matrix = make_ring_matrix(60)
    solution = pnode.solve(diffuse, y0, [0, 1], method="beuler", jacobian_sparsity=convert(matrix))
    expected = y0 @ torch.linalg.inv(matrix)
    assert_same(with_gradients(solution.ys[1], [y0]), with_gradients(expected, [y0]), 1e-9)
    assert solution.stats.linear_iterations <= 6


def test_wrong_jacobian_sparsity_leaves_gradient_unchanged():
    y0 = torch.randn(20, requires_grad=True)
    pattern = torch.eye(20).roll(5, 0)
    ys = pnode.solve(diffuse, y0, [0, 0.1], method="beuler", jacobian_sparsity=pattern).ys
    expected = torch.linalg.solve(make_ring_matrix(20, 0.1), y0)
    assert_same(with_gradients(ys[1], [y0]), with_gradients(expected, [y0]))


def make_dense_column(size):
    return scipy.sparse.coo_array((np.ones(size), (np.arange(size), [0] * size)), (size, size))


@pytest.mark.parametrize(
    ("y0", "settings", "message"),
    [
        (torch.ones(2, 5), {"jacobian_sparsity": torch.eye(3)}, r"10 rows.*5 for the last.*\(3, 3"),
        (torch.ones(5), {"jacobian_sparsity": "banded"}, "jacobian_sparsity must be.*It is str"),
        (torch.ones(5) * 1j, {"jacobian_sparsity": torch.eye(5)}, "needs a real state"),
        (torch.ones(3000), {"jacobian_sparsity": make_dense_column(3000)}, "has 3,000 entries"),
        (torch.ones(50), {"petsc_options": "-pc_type mg"}, "Grid.*gamg"),
        (torch.ones(50), {"petsc_options": "-pc_type fieldsplit"}, "fields as a tuple"),
        (
            torch.ones(2, 50),
            {"petsc_options": "-pc_type fieldsplit -pc_fieldsplit_0_fields 2"},
            "field indices from 0 to 1",
        ),
        (torch.ones(5), {"petsc_options": "-snes_lag_preconditioner 0"}, "positive integer"),
    ],
)
def test_invalid_setting_raises(y0, settings, message):
    with pytest.raises(ValueError, match=message):
        pnode.solve(diffuse, y0, [0, 1], method="beuler", **settings)


@pytest.mark.parametrize(
    "settings", [{"method": "rk4"}, {"method": "cn", "linear_solver": "gmres"}], ids=str
)
def test_unused_jacobian_sparsity_warns(settings):
    with pytest.warns(UserWarning, match="jacobian_sparsity has no effect"):
        pnode.solve(diffuse, torch.ones(3), [0, 1], jacobian_sparsity=torch.eye(3), **settings)


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [
        ("", 1),
        ("-snes_lag_preconditioner -1", 1),
        ("-snes_lag_preconditioner 1", None),
        ("-snes_lag_preconditioner 4 -snes_lag_preconditioner_persists", None),
    ],
)
def test_custom_matrix_is_kept_unless_lag_option_rebuilds_it(options, expected_count, built_pcs):
    equation = pnode.IMEX(diffuse, lambda t, y: y - y**3)
    y0 = torch.randn(40, requires_grad=True)
    settings = {"method": "imex2", "step_size": 0.01}
    solution = pnode.solve(
        equation,
        y0,
        [0, 0.04],
        linear_solver=lambda t, y, a: to_mat(make_ring_matrix(40, a)),
        petsc_options=f"-pc_type lu {options}",
        **settings,
    )
    if expected_count is None:
        lag = int(options.split()[1])
        assert len(built_pcs) == -(-solution.stats.newton_iterations // lag)
    expected = pnode.solve(equation, y0, [0, 0.04], **settings).ys
    assert_same(with_gradients(solution.ys, [y0]), with_gradients(expected, [y0]))
    assert expected_count in (None, len(built_pcs))


def test_custom_mat_keeps_block_size_and_near_null_space(capfd):
    def make_mat(t, y, a):
        mat = to_mat(make_ring_matrix(120, a))
        mat.setBlockSize(2)
        mat.setNearNullSpace(get_petsc().NullSpace().create(constant=True, comm=mat.comm))
        return mat

    settings = {"linear_solver": make_mat, "petsc_options": "-ksp_view_pmat ::ascii_info"}
    pnode.solve(diffuse, torch.randn(120), [0, 1], method="beuler", **settings)
    output = capfd.readouterr().out
    assert "rows=120, cols=120, bs=2" in output
    assert "has attached near null space" in output


def test_lag_option_applies_to_dense_blocks(built_pcs):
    inputs = make_inputs()
    options = "-snes_lag_preconditioner -1"
    ys, _ = solve_equation("ode", *inputs, method="cn", petsc_options=options)
    assert built_pcs == ["lu"]
    expected, _ = solve_equation("ode", *inputs, method="cn")
    assert_same(with_gradients(ys, inputs), with_gradients(expected, inputs))


def test_stale_pc_is_rebuilt(built_pcs):
    rates = torch.rand(200)

    def f(t, y):  # The rates change by factors up to 1e6.
        return 1e6 ** (t * rates) * diffuse(t, y) * 1e-3

    settings = {"method": "beuler", "step_size": 0.02, "linear_solver": "sparse"}
    stats = pnode.solve(f, torch.randn(200), [0, 1], **settings).stats
    assert 1 < len(built_pcs) < stats.steps / 2
    assert stats.linear_iterations < 8 * stats.newton_iterations


def test_ksp_view_shows_preconditioner(capfd):
    solve_model(make_allen_cahn, (12, 12), step_size=0.2, petsc_options="-pc_type gamg -ksp_view")
    views = capfd.readouterr().out.split("\nKSP Object")
    assert all("\nPC Object: 1 MPI process\n  type: gamg" in view for view in views)
    solve_model(make_allen_cahn, (3, 3), step_size=0.2, petsc_options="-ksp_view")
    assert "Preconditioner: dense LU" in capfd.readouterr().out
