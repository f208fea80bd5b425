"""Sparse mass matrices, and IMEX equations with a mass."""

import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from implicit_reference import assert_matches_finite_differences
from reference import assert_same, integrate, with_gradients
from sparse_matrices import make_mass_array, make_mat
from torch.autograd import forward_ad

import pnode
from pnode._equations import sparse_mass

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR tensor support|invariant checks)")

TIMES = [0, 0.1, 0.25, 0.3]
CONVERTERS = {
    "dense": torch.tensor,
    "coo": lambda array: torch.tensor(array).to_sparse(),
    "csr": lambda array: torch.tensor(array).to_sparse_csr(),
    "scipy": scipy.sparse.csc_array,
    "mat": make_mat,
    "operator": lambda array: pnode.MatrixOperator(make_mat(array).convert("baij")),
}


def compute_damping(t, y):
    return 0.3 * y.roll(1, -1) - (2 + t) * y


def compute_reaction(t, y, weight):
    return (weight * y + t).sin()


def make_ode(mass, weight):
    return pnode.ODE(lambda t, y: compute_damping(t, y) + compute_reaction(t, y, weight), mass)


def make_imex(mass, weight):
    return pnode.IMEX(compute_damping, lambda t, y: compute_reaction(t, y, weight), mass)


def make_inputs(dtype=torch.float64):
    """Return y0, the output times and a weight, which all require a gradient."""
    torch.manual_seed(0)
    y0 = torch.randn(2, 5, dtype=torch.float64).to(dtype)
    weight = 0.5 * torch.rand(5, dtype=torch.float64).to(dtype)
    return [tensor.requires_grad_() for tensor in (y0, torch.tensor(TIMES), weight)]


def solve_and_differentiate(make_equation, mass, dtype=torch.float64, **settings):
    y0, t, weight = inputs = make_inputs(dtype)
    return with_gradients(pnode.solve(make_equation(mass, weight), y0, t, **settings).ys, inputs)


@pytest.mark.parametrize("converter", CONVERTERS)
def test_explicit_method_matches_backpropagation(converter):
    array = make_mass_array("regular")
    actual = solve_and_differentiate(make_imex, CONVERTERS[converter](array), method="rk4")
    y0, t, weight = inputs = make_inputs()
    f = make_ode(None, weight).f
    inverse = torch.tensor(np.linalg.inv(array))
    assert_same(actual, with_gradients(integrate(lambda t, y: f(t, y) @ inverse.T, y0, t), inputs))


@pytest.mark.parametrize(
    ("converter", "settings"),
    [
        ("dense", {"step_size": 0.1}),
        ("coo", {"method": "imex2", "step_size": 0.1, "compile": True}),
        pytest.param("scipy", {"method": "imex3", "rtol": 1e-4}, marks=pytest.mark.slow),
        ("mat", {"step_size": 0.1, "checkpoints": pnode.Checkpoints(ram=1), "compile": True}),
        ("mat", {"step_size": 0.1, "petsc_options": "-ts_arkimex_type ars443"}),
    ],
    ids=str,
)
def test_imex_matches_equation_with_inverted_mass(converter, settings):
    array = make_mass_array("regular")
    inverse = torch.tensor(np.linalg.inv(array))

    def make_inverted_imex(_, weight):
        return pnode.IMEX(
            lambda t, y: compute_damping(t, y) @ inverse.T,
            lambda t, y: compute_reaction(t, y, weight) @ inverse.T,
        )

    actual = solve_and_differentiate(make_imex, CONVERTERS[converter](array), **settings)
    assert_same(actual, solve_and_differentiate(make_inverted_imex, None, **settings), 1e-7)


def test_imex_evaluates_explicit_term_once_for_each_stage():
    times = []

    def compute_explicit_term(t, y):
        times.append(t.item())
        return y.sin()

    mass = scipy.sparse.csr_array(make_mass_array("regular"))
    equation = pnode.IMEX(compute_damping, compute_explicit_term, mass)
    pnode.solve(equation, torch.ones(5), [0, 1], method="imex2", step_size=0.5)
    assert len(times) == 2 * 3


@pytest.mark.parametrize(
    ("kind", "converter", "settings"),
    [
        ("regular", "csr", {"method": "cn", "linear_solver": "gmres"}),
        ("zero diagonal", "scipy", {"method": "trbdf2"}),
        ("zero row", "mat", {"method": "trbdf2"}),
        ("zero row", "coo", {"method": "beuler", "compile": True}),
        ("zero row and column", "scipy", {"method": "sdirk2", "step_size": 0.15}),
        ("floating", "operator", {"method": "cn"}),
    ],
    ids=str,
)
def test_implicit_method_matches_dense_mass(kind, converter, settings):
    array = make_mass_array(kind)
    actual = solve_and_differentiate(make_ode, CONVERTERS[converter](array), **settings)
    assert_same(actual, solve_and_differentiate(make_ode, torch.tensor(array), **settings), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "converter"), [("zero row", "mat"), ("floating", "dense")])
def test_imex_with_singular_mass_converges_to_sum_of_terms(kind, converter):
    array = make_mass_array(kind)
    actual = solve_and_differentiate(make_imex, CONVERTERS[converter](array), rtol=1e-6)
    assert_same(actual, solve_and_differentiate(make_ode, torch.tensor(array), rtol=1e-6), 1e-5)
    ys = actual[0]
    left_null_vector = torch.tensor(np.linalg.svd(array)[0][:, -1])
    values = make_ode(None, make_inputs()[2]).f(torch.tensor(TIMES).view(-1, 1, 1), ys)
    assert (values @ left_null_vector).abs().max() < 1e-8


def test_constraint_may_be_at_another_index_than_its_variable():
    mass = scipy.sparse.csr_array([[0.0, 1.0], [0.0, 0.0]])
    equation = pnode.ODE(lambda t, y: torch.stack([-y[0], 2 * y[1] - y[0]]), mass)
    ys = pnode.solve(equation, torch.tensor([0.0, 1.0]), [0, 1]).ys
    assert_same(ys, torch.tensor([[2.0, 1.0]]) * torch.tensor([[0.0], [-2.0]]).exp(), 1e-6)


@pytest.mark.parametrize(
    ("kind", "make_equation", "settings"),
    [
        ("regular", make_ode, {"method": "rk4"}),
        ("regular", make_ode, {"method": "midpoint", "compile": True}),
        ("regular", make_imex, {"method": "imex2", "checkpoints": pnode.Checkpoints(ram=1)}),
        ("zero row and column", make_ode, {"method": "beuler"}),
    ],
)
def test_learned_mass_matches_finite_differences(kind, make_equation, settings):
    mass = torch.tensor(make_mass_array(kind)).to_sparse()
    y0, _, weight = make_inputs()

    def compute_loss(values, y0):
        learned_mass = torch.sparse_coo_tensor(mass.indices(), values, mass.shape)
        equation = make_equation(learned_mass, weight)
        return pnode.solve(equation, y0, [0, 0.3], step_size=0.1, **settings).ys.sin().sum()

    assert_matches_finite_differences(compute_loss, [mass.values().requires_grad_(), y0])


@pytest.mark.parametrize(
    ("kind", "make_equation", "settings"),
    [
        ("regular", make_ode, {"method": "rk4"}),
        ("regular", make_imex, {"method": "imex2", "step_size": 0.15}),
        ("zero row and column", make_ode, {"method": "beuler"}),
    ],
)
def test_second_derivatives_and_tangents_match_dense_mass(kind, make_equation, settings):
    array = torch.tensor(make_mass_array(kind))
    y0, _, weight = make_inputs()

    def differentiate(parameter, make_mass):
        def run_solve(weight):
            equation = make_equation(make_mass(parameter), weight)
            return pnode.solve(equation, y0, [0, 0.3], **settings).ys

        loss = run_solve(weight).square().sum()
        y0_grad, mass_grad = torch.autograd.grad(loss, [y0, parameter], create_graph=True)
        grads = y0_grad, mass_grad.to_dense()
        _, second_grads = with_gradients(grads, [y0, weight, parameter])
        with forward_ad.dual_level(), torch.no_grad():
            duals = run_solve(forward_ad.make_dual(weight, torch.ones(5)))
            tangents = forward_ad.unpack_dual(duals).tangent
        return grads, [grad.to_dense() for grad in second_grads], tangents

    actual = differentiate(array.to_sparse().requires_grad_(), lambda mass: mass)
    expected = differentiate(array.clone().requires_grad_(), lambda mass: mass * (array != 0))
    assert_same(actual, expected, 1e-8)


def test_online_sensitivity_matches_dense_mass():
    array = make_mass_array("zero row")
    y0, _, weight = make_inputs()

    def advance(mass):
        equation = make_imex(mass, weight)
        online = pnode.OnlineSensitivity(equation, y0.detach(), 0, weight, method="beuler")
        return online.advance(0.1)

    assert_same(advance(make_mat(array)), advance(torch.tensor(array)), 1e-9)


def test_second_derivative_through_sparse_constructor_raises():
    values = torch.ones(2, requires_grad=True)
    mass = torch.sparse_coo_tensor([[0, 1], [0, 1]], values)
    ys = pnode.solve(pnode.ODE(compute_damping, mass), torch.ones(2), [0, 1], method="euler").ys
    with pytest.raises(NotImplementedError, match="sparse tensor itself the parameter"):
        torch.autograd.grad(ys.sum(), values, create_graph=True)


def test_sparse_parameter_is_learned_with_adaptive_steps_and_complex_state():
    array = torch.tensor(make_mass_array("regular"))
    masses = [torch.nn.Parameter(array.to_sparse()), torch.nn.Parameter(array)]
    y0 = torch.randn(5, dtype=torch.complex128)
    for mass in masses:
        layer = pnode.NeuralODE(pnode.ODE(compute_damping, mass), method="dopri5", rtol=1e-5)
        assert list(layer.parameters()) == [mass]
        layer(y0).abs().sum().backward()
    assert_same(masses[0].grad.to_dense(), masses[1].grad * (array != 0), 1e-8)


@pytest.mark.parametrize("kind", ["regular", "zero row"])
def test_float32_state_with_cost_and_decreasing_time(kind):
    array = make_mass_array(kind)

    def differentiate(mass, dtype):
        y0, _, weight = make_inputs(dtype)
        equation = make_imex(mass, weight)
        solution = pnode.solve(equation, y0, [0.1, 0], step_size=0.05, cost=lambda t, y: y.square())
        return with_gradients((solution.ys.double(), solution.cost.double()), [y0, weight])

    values, grads = differentiate(make_mat(array), torch.float32)
    expected = differentiate(torch.tensor(array), torch.float64)
    assert_same((values, [grad.double() for grad in grads]), expected, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("has_constraint", [False, True])
def test_large_mass_is_not_densified(has_constraint):
    """A dense matrix of this size has 320 GB. Each sine is an eigenvector of the mass."""
    size = 200_000
    mass = scipy.sparse.diags_array([1 / 6, 4 / 6, 1 / 6], offsets=[-1, 0, 1], shape=(size, size))
    angle = 50_000 * np.pi / (size + 1)
    y0 = torch.sin(angle * torch.arange(1, size + 1))
    z = -0.1 / ((2 + np.cos(angle)) / 3)
    settings = {"method": "euler"}
    growth = 1 + z
    if has_constraint:
        mass = scipy.sparse.block_diag([mass, [[0.0]]])
        y0 = torch.cat([y0, torch.zeros(1)])
        settings = {"method": "beuler", "linear_solver": "gmres"}
        growth = 1 / (1 - z)
    ys = pnode.solve(pnode.ODE(lambda t, y: -y, mass), y0.requires_grad_(), [0, 0.1], **settings).ys
    ys[-1].square().sum().backward()
    assert_same((ys[-1], y0.grad), (growth * y0, 2 * growth**2 * y0), 1e-9)


@pytest.mark.parametrize("converter", ["coo", "mat"])
def test_analysis_is_repeated_only_after_mass_changes(converter, monkeypatch):
    analyze_mass = sparse_mass.analyze_mass
    calls = []
    monkeypatch.setattr(
        sparse_mass, "analyze_mass", lambda *args: calls.append(args) or analyze_mass(*args)
    )
    mass = CONVERTERS[converter](np.eye(2))
    equation = pnode.ODE(lambda t, y: torch.ones(2), mass)

    def get_final_value():
        return pnode.solve(equation, torch.zeros(2), [0, 1], method="euler").ys[-1, 0].item()

    assert (get_final_value(), get_final_value(), len(calls)) == (1, 1, 1)
    if converter == "mat":
        mass.scale(2)
    else:
        mass.values().data.mul_(2)
    assert (get_final_value(), len(calls)) == (0.5, 2)


def test_imex_state_without_mass_loads():
    state = pickle.loads(pickle.dumps(pnode.IMEX(compute_damping, compute_damping).__getstate__()))
    del state["_buffers"]["mass"]
    equation = pnode.IMEX.__new__(pnode.IMEX)
    equation.__setstate__(state)
    assert equation.mass is None


@pytest.mark.parametrize(
    ("make_mass", "error_type", "message"),
    [
        (lambda: scipy.sparse.eye_array(3), ValueError, r"shape \(3, 3\), but must act"),
        (lambda: torch.ones(2).to_sparse(), ValueError, "one square sparse matrix"),
        (lambda: torch.eye(2).to_sparse(1), ValueError, "dense dimension"),
        (lambda: 1j * scipy.sparse.eye_array(2), ValueError, "finite and real"),
        (lambda: (torch.eye(2) / 0).to_sparse(), ValueError, "finite and real"),
        (lambda: make_mat(np.diag([1.0, 0.0])), ValueError, "explicit method cannot"),
        (lambda: torch.ones(2, 2).to_sparse().requires_grad_(), NotImplementedError, "zero col"),
        (lambda: torch.nn.Linear(2, 2), TypeError, "use Implicit"),
    ],
)
def test_invalid_mass_raises(make_mass, error_type, message):
    with pytest.raises(error_type, match=message):
        pnode.solve(pnode.ODE(compute_damping, make_mass()), torch.ones(2), [0, 1], method="rk4")


@pytest.mark.parametrize("capacitances", [(0.1, 0.2), (0.3, 0.7)])
def test_mass_that_is_singular_up_to_float32_rounding_matches_float64(capacitances):
    def solve(dtype):
        a, b = torch.tensor(capacitances, dtype=dtype).tolist()
        mass = torch.tensor([[a, -a, 0], [-a, a + b, -b], [0, -b, b]], dtype=dtype)
        equation = pnode.ODE(lambda t, y: -y, mass.to_sparse() if dtype == torch.float32 else mass)
        y0 = torch.tensor([1.0, 0.5, 0.0], dtype=dtype)
        return pnode.solve(equation, y0, [0, 0.5], step_size=0.1).ys.double()

    torch.testing.assert_close(solve(torch.float32), solve(torch.float64), rtol=0, atol=1e-5)
