"""`MatrixOperator` gives the values and all derivatives of the product with a dense tensor."""

import copy
import gc
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import torch
from reference import assert_same, integrate, with_gradients
from sparse_matrices import make_mat
from torch.autograd import forward_ad

import pnode
from pnode._petsc.runtime import get_petsc

RECTANGULAR = np.array([[1.0, 0, 2, 0], [0, -3, 0, 0.5], [4, 0, 0, -1]])
SQUARE = np.array([[-2.0, 1, 0], [0.5, -1, 0.3], [0, 2, -3]])
TIMES = [0, 0.1, 0.2, 0.3]


def make_shell(array, **operations):
    def multiply(_, x, out):
        out.array_w[:] = array @ x.array_r

    def multiply_transpose(_, x, out):
        out.array_w[:] = array.T @ x.array_r

    petsc = get_petsc()
    context = SimpleNamespace(
        **(operations or {"multTranspose": multiply_transpose}), mult=multiply
    )
    return petsc.Mat().createPython(array.shape, context, comm=petsc.COMM_SELF).setUp()


MATRIX_FACTORIES = {"scipy": scipy.sparse.coo_matrix, "aij": make_mat, "shell": make_shell}


@pytest.mark.parametrize("kind", MATRIX_FACTORIES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_derivatives_match_finite_differences(kind, dtype):
    operator = pnode.MatrixOperator(MATRIX_FACTORIES[kind](RECTANGULAR))
    x = torch.randn(2, 4, dtype=dtype, requires_grad=True)
    assert_same(operator(x), x @ torch.tensor(RECTANGULAR, dtype=dtype).T, 1e-15)
    assert torch.autograd.gradcheck(operator, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(
        lambda x: operator(x.sin()).square(), x, check_fwd_over_rev=True, fast_mode=True
    )


def test_complex_matrix_backpropagates_its_conjugate_transpose():
    array = RECTANGULAR + 1j * RECTANGULAR[::-1]
    operator = pnode.MatrixOperator(scipy.sparse.csr_array(array))
    x = torch.randn(4, dtype=torch.complex128, requires_grad=True)
    assert_same(with_gradients(operator(x), [x]), with_gradients(torch.tensor(array) @ x, [x]))
    with pytest.raises(TypeError, match="Make x complex"):
        operator(x.real)


def test_third_derivative_under_torch_func():
    def differentiate(multiply):
        hessian = torch.func.hessian(lambda x: multiply(x.sin()).tanh().sum())
        return torch.func.vmap(torch.func.jacrev(hessian))(torch.arange(8.0).view(2, 4))

    actual = differentiate(pnode.MatrixOperator(make_mat(RECTANGULAR)))
    assert_same(actual, differentiate(torch.tensor(RECTANGULAR).mv))


@pytest.mark.parametrize("kind", ["scipy", "aij"])
def test_result_keeps_dtype_and_leading_dimensions(kind):
    operator = pnode.MatrixOperator(MATRIX_FACTORIES[kind](RECTANGULAR))
    assert operator.shape == (3, 4)
    assert operator(torch.ones(0, 2, 4)).shape == (0, 2, 3)
    x = torch.randn(4, 5, dtype=torch.float32).T
    assert_same(operator(x), x @ torch.tensor(RECTANGULAR).float().T, 1e-6)


def test_graph_keeps_operator_and_destroyed_mat_alive():
    mat = make_mat(SQUARE)
    x = torch.ones(3, requires_grad=True)
    result = pnode.MatrixOperator(mat)(x)
    mat.destroy()
    gc.collect()
    result.sum().backward()
    assert_same(x.grad, torch.tensor(SQUARE).sum(0))


def make_rhs(multiply, weight):
    return lambda t, y: multiply((weight * y).tanh()) - y


def multiply_dense(y):
    return y @ torch.tensor(SQUARE).T


def test_solve_matches_backpropagation(solver_config):
    y0 = torch.randn(2, 3, requires_grad=True)
    weight = torch.randn(3, requires_grad=True)
    f = make_rhs(pnode.MatrixOperator(make_mat(SQUARE)), weight)
    ys = pnode.solve(f, y0, TIMES, method="rk4", **solver_config).ys
    expected = integrate(make_rhs(multiply_dense, weight), y0, TIMES)
    assert_same(with_gradients(ys, [y0, weight]), with_gradients(expected, [y0, weight]))


@pytest.mark.parametrize(
    "settings",
    [{"method": "rk4"}, {"method": "cn"}, {"method": "beuler", "linear_solver": "gmres"}],
    ids=str,
)
def test_solve_has_second_derivatives_and_tangents(settings):
    y0 = torch.randn(3, 3, requires_grad=True)
    weight = torch.randn(3, requires_grad=True)

    def differentiate(multiply):
        ys = pnode.solve(make_rhs(multiply, weight), y0, TIMES, **settings).ys
        (grad,) = torch.autograd.grad(ys.square().sum(), y0, create_graph=True)
        with forward_ad.dual_level(), torch.no_grad():
            dual = forward_ad.make_dual(weight, torch.ones(3))
            duals = pnode.solve(make_rhs(multiply, dual), y0, TIMES, **settings).ys
            tangents = forward_ad.unpack_dual(duals).tangent
        return with_gradients(grad, [y0, weight]), tangents

    operator = pnode.MatrixOperator(scipy.sparse.csr_array(SQUARE))
    assert_same(differentiate(operator), differentiate(multiply_dense), 1e-9)


@pytest.mark.parametrize(
    "settings", [{}, {"compile": True}, {"checkpoints": pnode.Checkpoints(ram=1)}], ids=str
)
def test_modified_mat_applies_to_later_solves_and_invalidates_earlier_ones(settings):
    mat = make_mat(SQUARE)
    operator = pnode.MatrixOperator(mat)
    y0 = torch.ones(3, requires_grad=True)

    def run_solve():
        return pnode.solve(lambda t, y: operator(y), y0, TIMES, method="rk4", **settings).ys

    earlier_ys = run_solve()
    mat.scale(2)
    with pytest.raises(RuntimeError, match="modified between a product and its backward"):
        earlier_ys.sum().backward()
    expected = integrate(lambda t, y: 2 * multiply_dense(y), y0, TIMES)
    assert_same(with_gradients(run_solve(), [y0]), with_gradients(expected, [y0]))


def test_scipy_operator_is_a_picklable_copy():
    matrix = scipy.sparse.csr_array(SQUARE)
    operator = pnode.MatrixOperator(matrix)
    matrix.data[:] = 0
    data = pickle.dumps(operator)
    assert b"pnode._" not in data
    assert_same(pickle.loads(data)(torch.eye(3)), torch.tensor(SQUARE).T, 0)


def test_deepcopy_shares_shell():
    duplicate = copy.deepcopy(torch.nn.Sequential(pnode.MatrixOperator(make_shell(SQUARE))))
    assert_same(duplicate(torch.eye(3)), torch.tensor(SQUARE).T, 0)


def test_shell_without_transpose_names_missing_operation():
    operator = pnode.MatrixOperator(make_shell(SQUARE, multTranspose=None))
    result = operator(torch.ones(3, requires_grad=True))
    with pytest.raises(RuntimeError, match="needs the operations mult and multTranspose"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (lambda _: pnode.MatrixOperator(torch.eye(2)), TypeError, "petsc4py Mat or a SciPy"),
        (lambda _: pnode.MatrixOperator(scipy.sparse.coo_array([1.0])), ValueError, "two dim"),
        (lambda _: pnode.MatrixOperator(get_petsc().Mat()), ValueError, "not assembled"),
        (lambda operator: operator(torch.ones(3, 4)), ValueError, "has 3 columns"),
        (lambda operator: operator(torch.ones(())), ValueError, "has 3 columns"),
        (lambda operator: operator(torch.arange(3)), TypeError, "floating-point"),
        (lambda operator: operator(np.ones(3)), TypeError, "not ndarray"),
    ],
)
def test_invalid_argument_raises(call, error_type, message):
    with pytest.raises(error_type, match=message):
        call(pnode.MatrixOperator(make_mat(SQUARE)))
