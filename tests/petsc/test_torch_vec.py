"""The Vec whose operations run in torch: its gradients, its memory and its safeguards."""

import ctypes
import gc
import itertools
import math
import operator
import signal
import weakref

import numpy as np
import pytest
import torch
from reference import VectorField, assert_like_backprop, assert_same, integrate, with_gradients

import pnode
from pnode._core.layout import StateLayout
from pnode._core.lazy_vector import LazyVector
from pnode._petsc import torch_vec, ts_pool, vectors
from pnode._petsc.callback_errors import CallbackErrorHandler

GRID = [0.0, 0.1, 0.25, 0.3, 0.5, 0.7]
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5}


@pytest.fixture
def torch_vectors(monkeypatch):
    """Select the torch-backed Vec for states of any size, and check that a solve used it."""
    monkeypatch.setattr(vectors, "MIN_TORCH_VECTOR_SIZE", 0)
    ts_pool.clear_stepper_pool()
    yield
    assert any(stepper.layout.has_torch_vectors for stepper in ts_pool._serial_pool)


def get_last_layout():
    return ts_pool._serial_pool[-1].layout


def make_layout(y0):
    layout, _ = StateLayout.from_state(y0)
    return StateLayout(
        layout.tree, layout.leaves, has_torch_vectors=True, vector_dtype=layout.time_dtype
    )


@pytest.mark.usefixtures("torch_vectors")
@pytest.mark.parametrize(
    ("dtype", "solver_config", "sign"),
    [
        (torch.float64, "graphs", 1),
        (torch.float64, "few-states", -1),
        (torch.float64, "traced-graphs", -1),
        (torch.float32, "graphs", -1),
        (torch.float32, "states", 1),
        (torch.float32, "stages", 1),
        (torch.float32, "traced-few-states", 1),
    ],
    indirect=["solver_config"],
)
def test_gradient_matches_backpropagation(dtype, solver_config, sign):
    def scenario(solve):
        f = VectorField().to(dtype)
        y0 = torch.randn(4, 3, dtype=dtype, requires_grad=True)
        t = (sign * torch.tensor(GRID, dtype=dtype)).requires_grad_()
        return with_gradients(solve(f, y0, t), [y0, t, *f.parameters()])

    assert_like_backprop(scenario, solver_config, TOLERANCES[dtype])


@pytest.mark.usefixtures("torch_vectors")
@pytest.mark.parametrize("eager", ["graphs", "few-states"], indirect=True)
def test_nested_state_with_complex_and_channels_last_leaves(eager):
    def scenario(solve):
        rate = torch.tensor(0.7, requires_grad=True)
        image = torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last).requires_grad_()
        phase = torch.randn(3, dtype=torch.complex128, requires_grad=True)

        def f(t, y):
            return y[0].sin() * y[1].real.mean(), 1j * rate * y[1].conj() + y[0].mean()

        return with_gradients(solve(f, (image, phase), torch.tensor(GRID)), [rate, image, phase])

    assert_like_backprop(scenario, eager)


def compute_event_and_cost(f, y0, **settings):
    cost = pnode.solve(f, y0, GRID, cost=lambda t, y: y.square().sum(), **settings).cost
    return cost, pnode.solve(f, y0, [0, 1], event=lambda t, y: y.sum() + 50 * t - 20).event_t


def solve_delay(f, y0, **settings):
    equation = pnode.DDE(lambda t, y, z: f(t, y) - z[0] * z[1], [0.2, 0.33], y0)
    return pnode.solve(equation, y0, [0, 0.4, 1], **settings).ys


def solve_ode(f, y0, **settings):
    return pnode.solve(f, y0, GRID, **settings).ys


@pytest.mark.parametrize(
    ("run", "dtype", "settings"),
    [
        (solve_ode, torch.float64, {"method": "dopri5", "first_step": 0.7}),
        (solve_ode, torch.float32, {"method": "tsit5", "step_size": 0.2}),
        (solve_ode, torch.float32, {"step_size": 0.1, "checkpoints": pnode.Checkpoints(ram=2)}),
        (solve_delay, torch.float64, {"rtol": 1e-5}),
        (solve_delay, torch.float32, {"step_size": 0.1, "checkpoints": pnode.Checkpoints(disk=3)}),
        (compute_event_and_cost, torch.float64, {}),
        (compute_event_and_cost, torch.float32, {"method": "rk4"}),
    ],
)
def test_both_kinds_of_vector_give_same_gradient(run, dtype, settings, monkeypatch):
    f = VectorField().to(dtype)
    y0 = torch.randn(4, 3, dtype=dtype, requires_grad=True)
    results = []
    for min_size in (0, math.inf):
        monkeypatch.setattr(vectors, "MIN_TORCH_VECTOR_SIZE", min_size)
        results.append(with_gradients(run(f, y0, **settings), [y0, *f.parameters()]))
        assert get_last_layout().has_torch_vectors == (min_size == 0)
    assert_same(*results, 1e-10 if dtype is torch.float64 else 1e-5)


@pytest.mark.usefixtures("torch_vectors")
@pytest.mark.parametrize("loss_scale", [1e-25, 1e25])
def test_gradient_is_refined_at_any_scale_in_float32(loss_scale):
    """At an equilibrium only the adjoint limits the steps, and its squares leave float32."""
    y0 = torch.zeros(2, dtype=torch.float32, requires_grad=True)
    solution = pnode.solve(lambda t, y: 6 * torch.stack([y[1], -y[0]]), y0, [0, 5], rtol=1e-5)
    (gradient,) = torch.autograd.grad(loss_scale * solution.ys[-1, 0], y0)
    assert_same(gradient.double() / loss_scale, torch.tensor([math.cos(30), math.sin(30)]), 2e-3)


class _ReusedBuffers(torch.autograd.Function):
    """Computes sin(y) as a wrapper of a C library might, into the same two arrays in each call."""

    value = np.zeros(5)
    gradient = torch.zeros(5, dtype=torch.float64)

    @staticmethod
    def forward(ctx, y):
        ctx.save_for_backward(y)
        return torch.from_numpy(np.sin(y.detach().numpy(), out=_ReusedBuffers.value))

    @staticmethod
    def backward(ctx, cotangent):
        return torch.mul(cotangent, ctx.saved_tensors[0].cos(), out=_ReusedBuffers.gradient)


@pytest.mark.usefixtures("torch_vectors")
def test_f_may_return_buffers_that_it_overwrites():
    y0 = torch.randn(5, requires_grad=True)
    actual = pnode.solve(lambda t, y: _ReusedBuffers.apply(y), y0, GRID, method="rk4").ys
    expected = integrate(lambda t, y: y.sin(), y0, GRID)
    assert_same(with_gradients(actual, [y0]), with_gradients(expected, [y0]))


@pytest.mark.usefixtures("torch_vectors")
@pytest.mark.parametrize("method", ["rk4", "dopri5"])
def test_f_may_modify_and_return_its_argument(method):
    y0 = torch.randn(5, requires_grad=True)
    actual = pnode.solve(lambda t, y: y.mul_(-2), y0, GRID, method=method).ys
    expected = pnode.solve(lambda t, y: -2 * y, y0, GRID, method=method).ys
    assert_same(with_gradients(actual, [y0]), with_gradients(expected, [y0]))


def test_new_result_is_taken_without_copy():
    vector = LazyVector(make_layout(torch.ones(4)))
    results = [torch.ones(4)]
    address = results[0].data_ptr()
    vector.take(results)
    assert vector.value.data_ptr() == address


@pytest.mark.usefixtures("torch_vectors")
def test_half_precision_state_is_accumulated_in_float32():
    y0 = torch.ones(3, dtype=torch.bfloat16)
    ys = pnode.solve(lambda t, y: torch.ones_like(y), y0, [0, 1], method="euler", step_size=1e-3).ys
    assert ys[-1].tolist() == [2.0] * 3  # A bfloat16 sum would stay at 1.


@pytest.mark.usefixtures("torch_vectors")
def test_idle_stepper_keeps_no_tensor_alive():
    references = []

    def f(t, y):
        slope = -y
        references.append(weakref.ref(slope.untyped_storage()))
        return slope

    pnode.solve(f, torch.ones(3), GRID, method="rk4", compile=False)
    gc.collect()
    assert references and not any(reference() for reference in references)


def test_large_float32_state_has_twice_as_many_checkpoints(monkeypatch):
    size = vectors.MIN_TORCH_VECTOR_SIZE
    y0 = torch.ones(size, dtype=torch.float32, requires_grad=True)
    checkpoints = pnode.Checkpoints(memory=20 * 8 * size, graphs=False)
    counts = []
    for min_size in (size, size + 1):
        monkeypatch.setattr(vectors, "MIN_TORCH_VECTOR_SIZE", min_size)
        settings = {"method": "euler", "step_size": 0.02, "checkpoints": checkpoints}
        solution = pnode.solve(lambda t, y: -y, y0, [0, 1], **settings)
        solution.ys[-1].sum().backward()
        counts.append(solution.stats.peak_checkpoints)
    assert counts[0] >= 2 * counts[1] > 30


def test_random_operations_match_petsc_vectors():
    size = 6
    layout = make_layout((torch.ones(2), torch.ones(size - 2)))
    factories = [
        torch_vec.TorchVecs(layout, CallbackErrorHandler(layout.communicator)),
        vectors.PetscVecs(StateLayout(layout.tree, layout.leaves)),
    ]
    operations = [
        lambda a, x, y, z: x.axpy(a, y),
        lambda a, x, y, z: x.aypx(a, y),
        lambda a, x, y, z: x.axpby(a, 0.5, y),
        lambda a, x, y, z: x.waxpy(a, y, z),
        lambda a, x, y, z: x.maxpy([a, 0.3], [y, z]),
        lambda a, x, y, z: x.scale(a),
        lambda a, x, y, z: y.copy(x),
        lambda a, x, y, z: x.set(0),
        lambda a, x, y, z: x.axpy(math.tanh(y.dot(z) + y.norm() + x.mDot([y, z])[1]), y),
    ]
    results = []
    for factory in factories:
        generator = np.random.default_rng(0)
        first = factory.create_vec()
        vecs = [first, *(first.duplicate() for _ in range(3))]
        values = []
        for _ in range(400):
            x, y, z = (vecs[index] for index in generator.permutation(4)[:3])
            operations[generator.integers(len(operations))](generator.choice([0, 1, -0.7]), x, y, z)
            if generator.random() < 0.3:
                factory.get_vector(y).flat.add_(torch.from_numpy(generator.normal(size=size)))
                y.stateIncrease()
            if generator.random() < 0.2:
                values.append(factory.get_vector(z).value.clone())
        results.append(torch.stack(values))
    assert_same(*results, 1e-12)


@pytest.mark.parametrize("operation", [lambda vec: vec.max(), lambda vec: vec.set(2.0)])
def test_operation_without_replacement_raises(operation):
    layout = make_layout(torch.ones(3))
    handler = CallbackErrorHandler(layout.communicator)
    factory = torch_vec.TorchVecs(layout, handler)
    with pytest.raises(NotImplementedError, match="needs the state's entries"):
        handler.run(operation, factory.create_vec())


def test_interrupt_on_entry_to_operation_is_raised():
    """The C functions that send the signal and scale the Vec are called with no Python between."""
    layout = make_layout(torch.ones(3))
    handler = CallbackErrorHandler(layout.communicator)
    factory = torch_vec.TorchVecs(layout, handler)
    factory.begin_pass(None)
    vec = factory.create_vec()
    # A second ctypes call would run any audit hook, which would then receive the interrupt.
    calls = [(ctypes.PyDLL(None)["raise"], signal.SIGINT), (vec.scale, 2.0)]
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            handler.run(list, itertools.starmap(operator.call, calls))
    finally:
        signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.parametrize("shift", [-1, 1])
def test_different_operation_table_selects_petsc_vectors(shift, monkeypatch):
    shifted = [x._replace(table_index=x.table_index + shift) for x in torch_vec._OPERATIONS]
    assert not any(map(torch_vec._is_called_at_index, shifted))
    monkeypatch.setattr(torch_vec, "_OPERATIONS", shifted)
    uncached = torch_vec.has_expected_operation_table.__wrapped__
    monkeypatch.setattr(vectors, "has_expected_operation_table", uncached)
    y0 = torch.ones(vectors.MIN_TORCH_VECTOR_SIZE)
    ys = pnode.solve(lambda t, y: -y, y0, [0, 1]).ys
    assert not get_last_layout().has_torch_vectors
    assert_same(ys[-1], y0 / math.e, 1e-6)
    stiff_ys = pnode.solve(lambda t, y: -y, y0[:2], [0, 1], method="beuler").ys
    assert_same(stiff_ys[-1], y0[:2] / 2)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, True),
        ({"petsc_options": "-ts_monitor"}, True),
        ({"petsc_options": "-ts_monitor_extreme"}, False),
        ({"options_prefix": "strided_"}, False),
        ({"method": "beuler", "linear_solver": "gmres"}, False),
    ],
)
def test_large_host_state_keeps_petsc_vectors_where_arrays_are_needed(settings, expected):
    y0 = torch.ones(vectors.MIN_TORCH_VECTOR_SIZE, requires_grad=True)
    ys = pnode.solve(lambda t, y: -y, y0, [0, 1], step_size=0.5, **settings).ys
    assert ys.grad_fn.problem.evaluator.layout.has_torch_vectors == expected
