"""States of every structure, shape and dtype."""

from collections import namedtuple

import pytest
import torch
from reference import VectorField, assert_like_backprop, assert_same, integrate, rk4, with_gradients
from torch.utils._pytree import tree_leaves, tree_map, tree_structure

import pnode
from pnode._petsc import ts_pool

TIMES = torch.linspace(0, 1, 4, dtype=torch.float64)
Pair = namedtuple("Pair", "q p")


def make_random_complex(*shape):
    return torch.randn(shape, dtype=torch.complex128)


STATE_FACTORIES = {
    "scalar": lambda: torch.randn(()),
    "transposed": lambda: torch.randn(2, 3).t(),
    "strided": lambda: torch.randn(4, 6)[1::2, ::3],
    "expanded": lambda: torch.randn(3).expand(2, 3),
    "channels last": lambda: torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
    "complex": lambda: make_random_complex(2, 3),
    "conjugate": lambda: make_random_complex(3).conj(),
    "complex scalar": lambda: make_random_complex(),
    "tuple": lambda: (torch.randn(3), torch.randn(()), torch.randn(2, 2)),
    "list": lambda: [torch.randn(3), torch.randn(1, 2)],
    "dict": lambda: {"x": torch.randn(3), "v": torch.randn(2)},
    "nested": lambda: {"pair": Pair(torch.randn(3), torch.randn(2)), "rest": [torch.randn(1)]},
    "real and complex": lambda: (torch.randn(3), make_random_complex(1), make_random_complex(2, 1)),
    "with an empty leaf": lambda: (torch.randn(0, 2), torch.randn(2)),
}


def make_coupled_rhs(rate):
    def f(t, y):
        total = sum(leaf.abs().square().sum() for leaf in tree_leaves(y))
        return tree_map(lambda leaf: torch.sin(rate * leaf.conj() + t) / (1 + total), y)

    return f


@pytest.mark.parametrize(
    ("name", "solver_config"),
    [
        ("scalar", "graphs"),
        ("scalar", "traced-graphs"),
        ("transposed", "states"),
        ("transposed", "traced-states"),
        ("strided", "few-states"),
        ("strided", "traced-few-states"),
        ("expanded", "stages"),
        ("expanded", "traced-graphs"),
        ("channels last", "petsc"),
        ("channels last", "traced-states"),
        ("complex", "graphs"),
        ("complex", "traced-few-states"),
        ("conjugate", "states"),
        ("conjugate", "traced-graphs"),
        ("complex scalar", "few-states"),
        ("complex scalar", "traced-states"),
        ("tuple", "stages"),
        ("tuple", "traced-few-states"),
        ("list", "petsc"),
        ("list", "traced-graphs"),
        ("dict", "graphs"),
        ("dict", "traced-states"),
        ("nested", "states"),
        ("nested", "traced-few-states"),
        ("real and complex", "few-states"),
        ("real and complex", "traced-graphs"),
        ("with an empty leaf", "stages"),
        ("with an empty leaf", "traced-states"),
    ],
    indirect=["solver_config"],
)
def test_fixed_step_gradients_match_backprop(name, solver_config):
    def scenario(solver):
        y0 = tree_map(lambda x: x.requires_grad_(), STATE_FACTORIES[name]())
        rate = torch.tensor(0.7, requires_grad=True)
        t = TIMES.clone().requires_grad_()
        ys = solver(make_coupled_rhs(rate), y0, t)
        assert tree_structure(ys) == tree_structure(y0)
        return with_gradients(ys, [rate, t, *tree_leaves(y0)])

    assert_like_backprop(scenario, solver_config)


@pytest.mark.parametrize(
    ("name", "eager"),
    [
        pytest.param("scalar", "few-states", marks=pytest.mark.slow),
        ("transposed", "stages"),
        pytest.param("strided", "petsc", marks=pytest.mark.slow),
        pytest.param("expanded", "graphs", marks=pytest.mark.slow),
        pytest.param("channels last", "states", marks=pytest.mark.slow),
        pytest.param("complex", "few-states", marks=pytest.mark.slow),
        ("conjugate", "stages"),
        pytest.param("complex scalar", "petsc", marks=pytest.mark.slow),
        pytest.param("tuple", "graphs", marks=pytest.mark.slow),
        pytest.param("list", "states", marks=pytest.mark.slow),
        pytest.param("dict", "few-states", marks=pytest.mark.slow),
        ("nested", "stages"),
        pytest.param("real and complex", "petsc", marks=pytest.mark.slow),
        pytest.param("with an empty leaf", "graphs", marks=pytest.mark.slow),
    ],
    indirect=["eager"],
)
def test_adaptive_gradients_match_fine_reference(name, eager):
    y0 = tree_map(lambda x: x.requires_grad_(), STATE_FACTORIES[name]())
    rate = torch.tensor(0.7, requires_grad=True)
    inputs = [rate, *tree_leaves(y0)]
    ys = pnode.odeint(make_coupled_rhs(rate), y0, TIMES, rtol=1e-10, atol=1e-12, **eager)
    expected_ys = tree_map(
        lambda x: x[::20], integrate(make_coupled_rhs(rate), y0, torch.linspace(0, 1, 61))
    )
    assert_same(with_gradients(ys, inputs), with_gradients(expected_ys, inputs), 1e-7)


@pytest.mark.parametrize(
    ("dtype", "solver_config"),
    [
        (torch.float32, "graphs"),
        (torch.bfloat16, "states"),
        (torch.float16, "few-states"),
        (torch.complex64, "stages"),
        (torch.float32, "petsc"),
        (torch.bfloat16, "traced-graphs"),
        (torch.float16, "traced-states"),
        (torch.complex64, "traced-few-states"),
    ],
    indirect=["solver_config"],
)
def test_low_precision_state_keeps_dtype_and_accuracy(dtype, solver_config):
    double_dtype = torch.complex128 if dtype.is_complex else torch.float64
    y0 = torch.randn(4, dtype=dtype).requires_grad_()

    def f(t, y):
        assert t.dtype == y.dtype.to_real()
        return torch.sin(y) * t

    ys, (grad,) = with_gradients(rk4(**solver_config)(f, y0, TIMES), [y0])
    assert ys.dtype == grad.dtype == dtype
    y0 = y0.detach().to(double_dtype).requires_grad_()
    expected = with_gradients(integrate(f, y0, TIMES), [y0])
    assert_same((ys.to(double_dtype), grad.to(double_dtype)), expected, 8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("solver_config", ["graphs", "traced-states"], indirect=True)
def test_leaves_keep_their_dtypes(solver_config):
    y0 = torch.ones(2).float(), torch.ones(1)
    ys = pnode.odeint(lambda t, y: (-y[0], -y[1]), y0, [0, 1], **solver_config)
    assert [leaf.dtype for leaf in ys] == [torch.float32, torch.float64]
    assert_same(ys[1][-1], torch.tensor([-1.0]).exp(), 1e-6)


@pytest.mark.parametrize("solver_config", ["graphs", "traced-graphs"], indirect=True)
def test_dict_slope_may_have_any_key_order(solver_config):
    y0 = {"x": torch.ones(()), "v": torch.zeros(())}
    ys = pnode.odeint(lambda t, y: {"v": -y["x"], "x": y["v"]}, y0, [0, 1], **solver_config)
    assert_same(ys["x"][-1], torch.tensor(1.0).cos(), 1e-6)


@pytest.mark.parametrize("solver_config", ["graphs", "stages", "traced-states"], indirect=True)
def test_gradient_reaches_leaf_with_constant_slope(solver_config):
    def scenario(solver):
        y0 = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
        ys = solver(lambda t, y: (y[0] * y[1], torch.zeros(3)), y0, TIMES)
        return with_gradients(ys[0], y0)

    assert_like_backprop(scenario, solver_config)


@pytest.mark.parametrize(
    "solver_config", ["graphs", "few-states", "petsc", "traced-states"], indirect=True
)
def test_batch_size_may_change_between_solves(solver_config):
    def scenario(solver):
        f = VectorField()
        ys = [solver(f, torch.randn(n, 3), TIMES) for n in (4, 1, 0, 7, 4)]
        return with_gradients(ys, f.parameters())

    assert_like_backprop(scenario, solver_config)


def test_adaptive_solve_accepts_empty_batch():
    assert pnode.odeint(VectorField(), torch.randn(0, 3), TIMES).shape == (4, 0, 3)


def test_arguments_stored_by_f_are_not_overwritten():
    arguments = []

    def f(t, y):
        arguments.append(y)
        return -y

    with torch.no_grad():
        ys = pnode.odeint(f, torch.ones(2), TIMES, method="euler")
    assert torch.equal(torch.stack(arguments), ys[:-1])


def test_state_leaves_share_memory_with_petsc_vector():
    pnode.odeint(lambda t, y: -y, torch.ones(5), TIMES)
    stepper = ts_pool._serial_pool[-1]
    assert stepper.state.leaves[0].data_ptr() == stepper.ts.getSolution().array_r.ctypes.data


@pytest.mark.parametrize("solver_config", ["states", "few-states", "traced-graphs"], indirect=True)
def test_dissipative_system_gradients_match_backprop(solver_config):
    def scenario(solver):
        conductivity = torch.tensor(1.0, requires_grad=True)
        u0 = torch.rand(32, requires_grad=True)

        def heat(t, u):
            return conductivity * 32**2 * (u.roll(1) - 2 * u + u.roll(-1))

        u = solver(heat, u0, torch.linspace(0, 0.05, 101))[-1]
        return with_gradients(u, [conductivity, u0])

    assert_like_backprop(scenario, solver_config)


@pytest.mark.parametrize("solver_config", ["graphs", "stages", "traced-states"], indirect=True)
def test_f_receives_channels_last_state(solver_config):
    conv = torch.nn.Conv2d(3, 3, 3, padding=1)

    def f(t, y):
        assert y.is_contiguous(memory_format=torch.channels_last)
        return conv(y).tanh()

    y0 = STATE_FACTORIES["channels last"]().requires_grad_()
    actual, expected = (solver(f, y0, TIMES) for solver in (rk4(**solver_config), integrate))
    assert_same(*(with_gradients(ys, [y0, conv.weight]) for ys in (actual, expected)))


def test_scalar_result_for_tuple_state_raises_type_error():
    with pytest.raises(TypeError, match="must return a tuple of 2 elements"):
        pnode.odeint(lambda t, y: y[0].sum(), (torch.ones(2), torch.ones(2)), [0, 1])
