"""A solve does not modify the state of another thread, or any process-wide state."""

import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from reference import VectorField, assert_like_backprop, assert_same, compute_loss, with_gradients
from solver_configs import STATES_ONLY
from torch import nn

import pnode

TIMES = torch.linspace(0, 1, 5, dtype=torch.float64)


@pytest.fixture
def run_on_other_thread():
    """Run a function on a second thread and wait for it, so that a test controls the order."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # Start the thread before the test body runs.
        yield lambda function: pool.submit(function).result()


# These are lambdas so that the traversal of f finds the modules `random` and `np`.
SAMPLERS = {
    "torch": lambda: torch.rand(()).item(),
    "python": lambda: random.random(),
    "numpy": lambda: np.random.rand(),
}


def seed_generators():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


@pytest.mark.parametrize(
    ("library", "method"),
    [("torch", "dopri5"), ("torch", "stiff"), ("python", "forward_mode"), ("numpy", "dopri5")],
)
def test_generator_used_by_another_thread_is_not_rewound(library, method, run_on_other_thread):
    field = VectorField()
    samples = []

    def f(t, y):
        samples.append(run_on_other_thread(SAMPLERS[library]))
        return field(t, y)

    seed_generators()
    y0 = torch.ones(3)
    if method == "forward_mode":
        with torch.autograd.forward_ad.dual_level():
            pnode.odeint(f, torch.autograd.forward_ad.make_dual(y0, y0), [0, 1], rtol=1e-3)
    else:
        pnode.odeint_adjoint(f, y0, [0, 1], method=method, rtol=1e-3).sum().backward()
    samples.append(SAMPLERS[library]())
    seed_generators()
    assert samples == [SAMPLERS[library]() for _ in samples]


@pytest.mark.usefixtures("run_on_other_thread")
@pytest.mark.parametrize(
    ("library", "first_draw_time", "eager"),
    [
        ("torch", 0.0, "graphs"),
        ("torch", 0.0, "few-states"),
        ("torch", 0.6, "states"),
        ("torch", 0.6, "petsc"),
        ("python", 0.0, "states"),
        ("python", 0.6, "stages"),
        ("numpy", 0.0, "petsc"),
        ("numpy", 0.6, "few-states"),
    ],
    indirect=["eager"],
)
def test_random_numbers_of_f_are_reproduced_with_a_second_thread(library, first_draw_time, eager):
    def run_scenario(solver):
        seed_generators()
        weight = torch.zeros(3, requires_grad=True)

        def f(t, y):
            return weight * (SAMPLERS[library]() if t >= first_draw_time else 1.0) - y

        ys = solver(f, torch.ones(3), TIMES)
        sample_before_backward = SAMPLERS[library]()
        return with_gradients(ys, [weight]), torch.tensor(
            [sample_before_backward, SAMPLERS[library]()]
        )

    assert_like_backprop(run_scenario, eager)


@pytest.mark.usefixtures("run_on_other_thread")
@pytest.mark.parametrize(
    "solver_config", ["graphs", "few-states", "petsc", "traced-states"], indirect=True
)
def test_running_statistics_are_restored_with_a_second_thread(solver_config):
    def run_scenario(solver):
        f = VectorField(nn.BatchNorm1d(8), nn.Dropout(0.3))
        result = with_gradients(solver(f, torch.randn(6, 3), TIMES), [f.net[0].weight])
        return result, [buffer.double() for buffer in f.buffers()]

    assert_like_backprop(run_scenario, solver_config)


def test_buffer_written_by_another_thread_is_not_restored(run_on_other_thread):
    field = VectorField()
    buffers = [torch.ones(3), torch.zeros(())]
    call_count = 0

    def f(t, y):
        nonlocal call_count
        call_count += 1
        run_on_other_thread(lambda: buffers[1].add_(1))
        return field(t, y) * buffers[0]

    pnode.odeint_adjoint(f, torch.ones(3), [0, 1], method="stiff", rtol=1e-3).sum().backward()
    assert buffers[1] == call_count


@pytest.mark.parametrize("checkpoints", [None, STATES_ONLY], ids=["graphs", "states"])
def test_gradients_on_another_thread_are_unaffected_by_a_solve(checkpoints, run_on_other_thread):
    field = VectorField()
    source = torch.ones(3, requires_grad=True)
    field.rate.register_hook(lambda gradient: 2 * gradient)
    field.context = 3 * source
    field.unused = 5 * source
    other_thread_gradients = []

    def differentiate_model():
        loss = field.rate + field.context.sum() + field.unused.sum()
        gradients = torch.autograd.grad(loss, [field.rate, source], retain_graph=True)
        return gradients[0].item(), gradients[1][0].item()

    def record_other_thread_gradients(*_):
        other_thread_gradients.append(run_on_other_thread(differentiate_model))

    def f(t, y):
        record_other_thread_gradients()
        slope = field(t, y) * field.context
        slope.register_hook(record_other_thread_gradients)
        return slope

    ys = pnode.odeint(f, torch.ones(3), TIMES, method="rk4", checkpoints=checkpoints)
    torch.autograd.grad(ys.sum(), [field.rate, source], retain_graph=True)
    assert len(other_thread_gradients) >= 32
    assert set(other_thread_gradients) == {(2.0, 8.0)}


@pytest.mark.parametrize(
    "solver_config", ["graphs", "few-states", "petsc", "traced-graphs"], indirect=True
)
def test_concurrent_solves_share_a_model_with_hooks_and_a_context(solver_config):
    def clamp_gradient(gradient):
        return gradient.clamp(-0.1, 0.1)

    field = VectorField()
    source = torch.randn(3, requires_grad=True)
    field.rate.register_hook(clamp_gradient)
    context = source * field.rate

    def compute_gradients(_):
        def f(t, y):
            return field(t, y) * context

        ys = pnode.odeint(f, torch.ones(3), TIMES, method="rk4", **solver_config)
        return torch.autograd.grad(compute_loss(ys), [field.rate, source], retain_graph=True)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(compute_gradients, range(12)))
    assert_same(results, [compute_gradients(0)] * 12)
    assert list(field.rate._backward_hooks.values()) == [clamp_gradient]


def test_implicit_solve_never_replaces_the_warning_filters():
    layer = nn.Linear(8, 8)
    original_filters = warnings.filters
    observed_filters = []

    def f(t, y):
        slope = layer(y).tanh()
        if slope.requires_grad:
            slope.register_hook(lambda _: observed_filters.append(warnings.filters))
        return slope

    pnode.odeint(f, torch.randn(4, 8), [0, 1], method="stiff").sum().backward()
    assert observed_filters
    assert all(filters is original_filters for filters in observed_filters)


@pytest.mark.parametrize(
    ("y0_requires_grad", "has_context", "eager"),
    [
        (False, False, "stages"),
        (False, True, "graphs"),
        (False, True, "states"),
        (True, False, "petsc"),
        (True, True, "graphs"),
        (True, True, "few-states"),
    ],
    indirect=["eager"],
)
def test_f_can_compute_on_new_threads(y0_requires_grad, has_context, eager):
    def run_scenario(solver):
        field = VectorField()
        source = torch.randn(3, requires_grad=True)
        context = source.sin() if has_context else source

        def f(t, y):
            results = {}

            def evaluate_row(index):
                results[index] = field(t, y[index]) * context

            threads = [
                threading.Thread(target=evaluate_row, args=(index,)) for index in range(len(y))
            ]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            return torch.stack([results[index] for index in range(len(y))]) - y

        y0 = torch.randn(2, 3, requires_grad=y0_requires_grad)
        return with_gradients(solver(f, y0, TIMES), [source, context, *field.parameters()])

    assert_like_backprop(run_scenario, eager)


def test_solve_on_another_thread_finds_an_untraversed_tensor(eager, run_on_other_thread):
    def run_scenario(solver):
        source = torch.randn(3, requires_grad=True)
        table = [None] * 1000 + [source.sin()]

        def f(t, y):
            return y.cos() * table[-1]

        ys = run_on_other_thread(lambda: solver(f, torch.ones(3), TIMES))
        return with_gradients(ys, [source, table[-1]])

    assert_like_backprop(run_scenario, eager)
