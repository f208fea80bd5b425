"""The choice of linear solver and preconditioner changes the cost, but not the gradient."""

import functools
from dataclasses import dataclass, field

import pytest
import scipy.sparse
import torch
from implicit_reference import assert_matches_finite_differences, make_inputs, solve_equation
from reference import assert_same, compute_loss, run_script, with_gradients
from torch import nn

import pnode
from pnode._implicit.blocks import BlockJacobian

SOLVER_OPTIONS = {
    "batched": {"linear_solver": "batched"},
    "dense": {"linear_solver": "dense"},
    "gmres": {"linear_solver": "gmres"},
    "eisenstat-walker": {"petsc_options": "-snes_ksp_ew -pc_type none"},
    "loose-jacobi": {"petsc_options": "-ksp_rtol 1e-2 -snes_rtol 1e-2 -pc_type jacobi"},
    "matrix-free": {"petsc_options": "-snes_mf"},
    "line-search": {"petsc_options": "-snes_linesearch_type bt"},
    "bcgs-ilu": {"petsc_options": "-ksp_type bcgs -pc_type ilu"},
    "lu": {"petsc_options": "-ksp_type preonly -pc_type lu"},
    "monitors": {"petsc_options": "-ksp_monitor -snes_monitor -snes_converged_reason"},
}


@pytest.mark.parametrize(
    ("solver", "kind", "compile"),
    [
        ("batched", "ode", False),
        pytest.param("batched", "dae", True, marks=pytest.mark.slow),
        pytest.param("dense", "imex", True, marks=pytest.mark.slow),
        ("dense", "residual", False),
        pytest.param("gmres", "ode", True, marks=pytest.mark.slow),
        ("gmres", "imex", False),
        pytest.param("gmres", "residual", True, marks=pytest.mark.slow),
        pytest.param("gmres", "dae", False, marks=pytest.mark.slow),
        ("eisenstat-walker", "ode", False),
        pytest.param("eisenstat-walker", "dae", False, marks=pytest.mark.slow),
        pytest.param("loose-jacobi", "imex", True, marks=pytest.mark.slow),
        pytest.param("loose-jacobi", "residual", False, marks=pytest.mark.slow),
        pytest.param("matrix-free", "imex", False, marks=pytest.mark.slow),
        pytest.param("line-search", "ode", True, marks=pytest.mark.slow),
        pytest.param("line-search", "residual", False, marks=pytest.mark.slow),
        pytest.param("line-search", "dae", False, marks=pytest.mark.slow),
        ("bcgs-ilu", "ode", False),
        pytest.param("bcgs-ilu", "dae", True, marks=pytest.mark.slow),
        ("lu", "imex", False),
        pytest.param("lu", "residual", False, marks=pytest.mark.slow),
        pytest.param("monitors", "ode", True, marks=pytest.mark.slow),
        pytest.param("monitors", "dae", False, marks=pytest.mark.slow),
    ],
)
def test_linear_solver_does_not_change_gradients(solver, kind, compile):
    def compute_gradients(**options):
        inputs = make_inputs()
        ys, _ = solve_equation(kind, *inputs, method="imex", step_size=0.3, **options)
        return with_gradients(ys, inputs)

    assert_same(compute_gradients(**SOLVER_OPTIONS[solver], compile=compile), compute_gradients())


@pytest.mark.parametrize(
    "option",
    [
        "-snes_lag_jacobian 3",
        "-snes_type ksponly",
        "-ts_max_snes_failures 1",
        "-pc_factor_levels 2",
    ],
)
def test_ignored_option_warns(option):
    inputs = make_inputs()
    with pytest.warns(UserWarning, match=f"{option.split()[0]} has no effect"):
        ys, _ = solve_equation("dae", *inputs, step_size=0.3, petsc_options=option)
    expected, _ = solve_equation("dae", *inputs, step_size=0.3)
    assert_same(with_gradients(ys, inputs), with_gradients(expected, inputs))


@dataclass
class JacobianLog:
    shapes: list = field(default_factory=list)  # The block count and the order of each Jacobian.
    factorization_count: int = 0


@pytest.fixture
def jacobian_log(monkeypatch):
    """Record each construction and each factorization of a `BlockJacobian`."""
    log = JacobianLog()
    original_init = BlockJacobian.__init__
    original_make_inverse = BlockJacobian.make_inverse

    def record_init(self, linearization, layout, block_indices, *, blocks_identical):
        group_count, order = block_indices.shape
        log.shapes.append((1 if blocks_identical else group_count, order))
        original_init(self, linearization, layout, block_indices, blocks_identical=blocks_identical)

    def record_make_inverse(*args, **kwargs):
        log.factorization_count += 1
        return original_make_inverse(*args, **kwargs)

    monkeypatch.setattr(BlockJacobian, "__init__", record_init)
    monkeypatch.setattr(BlockJacobian, "make_inverse", record_make_inverse)
    return log


def couple_two_samples(y):
    return y.flip(1) + y[3] * (torch.arange(40) == 17)[:, None]


@pytest.mark.parametrize(
    ("shape", "couple", "expected_shapes"),
    [
        pytest.param((5, 12), lambda y: y.roll(1, 1), {(5, 12)}, id="rows"),
        pytest.param((3, 7), lambda y: y.roll(1, 0), {(7, 3)}, id="columns"),
        pytest.param((2, 3, 4, 4), lambda y: y.roll(1, 1), {(32, 3)}, id="channels"),
        pytest.param((2000,), lambda y: y, {(2000, 1)}, id="pointwise"),
        pytest.param((4, 3), lambda y: y.mean(0) + y.roll(1, 1), {(1, 12)}, id="batch-mean"),
        pytest.param((40, 2), couple_two_samples, {(1, 80)}, id="one-coupled-pair"),
        pytest.param((1600,), lambda y: y.roll(1), set(), id="too-large"),
    ],
)
def test_auto_detects_block_structure(shape, couple, expected_shapes, jacobian_log):
    def loss_fn(y0, rate):
        def f(t, y):
            return rate * couple(y).tanh() - 30 * y

        return compute_loss(pnode.odeint(f, y0, [0, 0.05, 0.1], method="cn"))

    inputs = [torch.randn(shape, requires_grad=True), torch.tensor(9.0, requires_grad=True)]
    assert_matches_finite_differences(loss_fn, inputs)
    assert set(jacobian_log.shapes) == expected_shapes


@pytest.mark.parametrize("linear_solver", ["auto", "batched"])
def test_coupling_that_starts_during_solve_matches_dense_solver(linear_solver):
    def compute_gradients(linear_solver):
        y0 = torch.linspace(-1, 1, 12).view(4, 3).requires_grad_()
        weight = torch.zeros(3, 3, requires_grad=True)

        def f(t, y):
            return y.sin() @ weight - 40 * (t - 0.4).relu() * (y - y.roll(1, 0).tanh())

        options = {"method": "trbdf2", "step_size": 0.1, "linear_solver": linear_solver}
        return with_gradients(pnode.odeint(f, y0, [0, 1], **options), [y0, weight])

    assert_same(compute_gradients(linear_solver), compute_gradients("dense"))


GRID_SIZE = 100


def apply_laplacian(y):
    return (y.roll(1, -1) - 2 * y + y.roll(-1, -1)) * GRID_SIZE**2


@functools.cache
def get_gmres_result(shape):
    return solve_reaction_diffusion(shape, linear_solver="gmres")


def solve_reaction_diffusion(shape=(GRID_SIZE,), dtype=torch.float64, step_size=0.05, **options):
    """Return the outputs with their gradients, and the stats."""
    torch.manual_seed(0)
    rates = torch.tensor([0.1, 2.0], dtype=dtype, requires_grad=True)
    y0 = torch.rand(shape).to(dtype).requires_grad_()
    equation = pnode.IMEX(
        lambda t, y: rates[0] * apply_laplacian(y), lambda t, y: rates[1] * y * (1 - y)
    )
    solution = pnode.solve(equation, y0, [0, 0.2, 0.5], step_size=step_size, **options)
    return with_gradients(solution.ys.double(), [rates, y0]), solution.stats


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(GRID_SIZE,), (7, GRID_SIZE)], ids=str)
def test_linear_term_is_factored_once_per_pass(shape, jacobian_log):
    result, stats = solve_reaction_diffusion(shape)
    assert jacobian_log.shapes == [(1, GRID_SIZE)]
    assert jacobian_log.factorization_count == 2
    assert stats.newton_iterations <= 2 * 5 * stats.steps
    expected, _ = get_gmres_result(shape)
    assert_same(result, expected, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "memory", "is_factored"),
    [(1e-7, None, False), (1.0, None, True), (1e-2, "8MiB", False)],
)
def test_large_dense_jacobian_is_factored_only_if_gmres_is_slow_and_memory_suffices(
    rate, memory, is_factored, jacobian_log
):
    size = 1200
    eigenvalues = -((2 * size * torch.fft.rfftfreq(size)) ** 2)

    def f(t, y):
        return rate * torch.fft.irfft(eigenvalues * torch.fft.rfft(y))

    y0 = torch.randn(size, requires_grad=True)
    ys = pnode.odeint(f, y0, [0, 0.1], method="beuler", checkpoints=pnode.Checkpoints(memory))
    expected = torch.fft.irfft(torch.fft.rfft(y0) / (1 - 0.1 * rate * eigenvalues))
    assert_same(with_gradients(ys[1], [y0]), with_gradients(expected, [y0]), 1e-9)
    assert jacobian_log.shapes == ([(1, size)] if is_factored else [])


@pytest.mark.slow
@pytest.mark.parametrize("linear_solver", ["auto", "gmres"])
@pytest.mark.parametrize(
    "options", [{}, {"step_size": None}, {"method": "stiff"}], ids=["fixed", "adaptive", "stiff"]
)
def test_float32_converges_with_default_tolerances(linear_solver, options):
    (ys, grads), stats = solve_reaction_diffusion(
        dtype=torch.float32, linear_solver=linear_solver, **options
    )
    expected, _ = solve_reaction_diffusion(**options)
    assert_same((ys, [grad.double() for grad in grads]), expected, 1e-3)
    assert stats.steps < 200


def make_fft_inverse(t, y, a):
    eigenvalues = 0.1 * torch.fft.rfft(apply_laplacian(torch.eye(GRID_SIZE)[0])).real
    return lambda v, transposed: torch.fft.irfft(torch.fft.rfft(v) / (1 - a * eigenvalues))


def make_dense_matrix(t, y, a):
    return torch.eye(GRID_SIZE) - a * 0.1 * apply_laplacian(torch.eye(GRID_SIZE))


def make_sparse_matrix(t, y, a):
    return make_dense_matrix(t, y, a).to_sparse()


def make_scipy_matrix(t, y, a):
    return scipy.sparse.csr_array(make_dense_matrix(t, y, a).numpy())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("linear_solver", "petsc_options"),
    [
        (make_fft_inverse, ""),
        (make_sparse_matrix, "-pc_type lu"),
        (make_scipy_matrix, ""),
        (make_dense_matrix, "-pc_type gamg -mg_levels_ksp_max_it 3"),
        (make_dense_matrix, "-pc_type asm -sub_pc_type lu"),
    ],
)
def test_custom_preconditioner_reduces_linear_iterations(linear_solver, petsc_options):
    expected, gmres_stats = get_gmres_result((GRID_SIZE,))
    result, stats = solve_reaction_diffusion(
        linear_solver=linear_solver, petsc_options=petsc_options
    )
    assert_same(result, expected, 1e-9)
    assert stats.linear_iterations < gmres_stats.linear_iterations / 3


def test_custom_matrix_is_transposed_for_adjoint():
    identity = torch.eye(30)
    advection = 50 * (identity.roll(1, 1) - identity)
    y0 = torch.randn(30, requires_grad=True)
    solution = pnode.solve(
        lambda t, y: advection @ y,
        y0,
        [0, 1],
        method="beuler",
        linear_solver=lambda t, y, a: identity - a * advection,
        petsc_options="-pc_type lu",
    )
    forward_iterations = solution.stats.linear_iterations
    (grad,) = torch.autograd.grad(solution.ys[1, 0], y0)
    assert_same(grad, torch.linalg.inv(identity - advection)[0])
    assert solution.stats.linear_iterations - forward_iterations <= 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"linear_solver": "dense"}, "GiB are free.*gmres"),
        ({"petsc_options": "-pc_type lu"}, "GiB are free.*gmres.*jacobian_sparsity"),
        ({"linear_solver": "sparse"}, "no sparse pattern.*jacobian_sparsity"),
        ({"linear_solver": "lu"}, "valid ones"),
        ({"linear_solver": lambda t, y, a: torch.eye(2)}, r"1,000,000 rows.*shape \(2, 2\)"),
    ],
)
def test_unsuitable_linear_solver_raises(options, message):
    with pytest.raises(ValueError, match=message):
        pnode.solve(lambda t, y: y.cumsum(0), torch.randn(10**6), [0, 1], method="cn", **options)


def test_batched_solver_rejects_leaves_without_common_batch_dimension():
    y0 = (torch.ones(2), torch.ones(3))
    with pytest.raises(ValueError, match=r"shapes are \[\(2,\), \(3,\)\]"):
        pnode.solve(lambda t, y: y, y0, [0, 1], method="cn", linear_solver="batched")


def test_pc_type_rejects_custom_solve_function():
    with pytest.raises(ValueError, match="-pc_type lu needs linear_solver to return a matrix"):
        solve_reaction_diffusion(linear_solver=make_fft_inverse, petsc_options="-pc_type lu")


def test_option_that_petsc_does_not_read_warns():
    with pytest.warns(UserWarning, match="-ksp_rtoll has no effect"):
        solve_equation("ode", *make_inputs(), method="cn", petsc_options="-ksp_rtoll 1e-3")


def test_no_linear_solver_needs_double_backward():
    class NumpyCube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x.detach().numpy()
            return x**3

        @staticmethod
        def backward(ctx, grad):
            return torch.from_numpy(3 * ctx.x**2 * grad.numpy())

    def compute_gradients(cube, **options):
        y0 = torch.linspace(0, 1, 20, requires_grad=True)
        ys = pnode.odeint(lambda t, y: -cube(y.roll(1)), y0, [0, 1], method="cn", **options)
        return with_gradients(ys, [y0])

    expected = compute_gradients(lambda x: x**3)
    assert_same(compute_gradients(NumpyCube.apply), expected)
    assert_same(compute_gradients(NumpyCube.apply, linear_solver="gmres"), expected)


@pytest.mark.slow
def test_command_line_selects_method_and_solvers(tmp_path):
    source = """
        import torch, pnode
        y0 = torch.ones(3, dtype=torch.float64, requires_grad=True)
        pnode.odeint(lambda t, y: -y, y0, [0, 1], method="rk4", step_size=0.5)[1, 0].backward()
        print(round(y0.grad[0].item(), 12))
    """
    arguments = (
        "-ts_type cn -snes_converged_reason -ksp_type cg -ksp_view -pc_type jacobi -options_left"
    )
    output = run_script(tmp_path, source, *arguments.split()).stdout
    assert "0.36\n" in output
    assert "type: cg" in output
    assert "no unused options" in output
    assert output.count("Nonlinear solve converged") == 2


def test_equation_registers_mass_and_function_parameters():
    class LinearField(nn.Linear):
        def forward(self, t, y):
            return super().forward(y)

    layer = pnode.NeuralODE(pnode.ODE(LinearField(2, 2), nn.Parameter(torch.ones(2))))
    assert set(layer.state_dict()) == {"equation.mass", "equation.f.weight", "equation.f.bias"}
    layer(torch.randn(3, 2)).sum().backward()
    assert all(parameter.grad.abs().min() > 0 for parameter in layer.parameters())
