"""`Solution.evaluate`: its values, its gradients and its memory."""

import copy
import gc
import math

import pytest
import torch
from delay_reference import compute_exact_decay, leaves
from reference import VectorField, assert_same, compute_loss, with_gradients
from torch.autograd import forward_ad

import pnode


def decay(t, y):
    return -y


@pytest.mark.parametrize(
    ("settings", "sign", "tolerance", "solver_config"),
    [
        ({}, 1, 1e-5, "graphs"),
        pytest.param({}, -1, 1e-5, "few-states", marks=pytest.mark.slow),
        ({}, 1, 1e-5, "traced-graphs"),
        pytest.param(
            {"method": "dopri8", "rtol": 1e-10, "atol": 1e-12},
            -1,
            1e-7,
            "traced-states",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"method": "rk4", "step_size": 0.02}, 1, 1e-5, "petsc", marks=pytest.mark.slow
        ),
        pytest.param({"method": "stiff", "rtol": 1e-6}, -1, 1e-3, "graphs", marks=pytest.mark.slow),
    ],
    indirect=["solver_config"],
)
def test_oscillator_matches_closed_form(settings, sign, tolerance, solver_config):
    queries = [[1.7, 0.1, 0.33], [2.0, 0.33, 1.2]]
    inputs = leaves(1.3, 0.6, [sign * 0.1, sign * 2.0], (sign * torch.tensor(queries)).tolist())
    frequency, amplitude, t, times = inputs

    def rotate(t, y):
        return {"x": frequency * y["v"], "v": -frequency * y["x"]}

    y0 = {"x": amplitude, "v": torch.zeros(())}
    solution = pnode.solve(rotate, y0, t, dense_output=True, **settings, **solver_config)
    angles = frequency * (times - t[0])
    expected = {"x": amplitude * angles.cos(), "v": -amplitude * angles.sin()}
    assert_same(
        with_gradients(solution.evaluate(times), inputs),
        with_gradients(expected, inputs),
        tolerance,
    )


@pytest.mark.parametrize("method", ["euler", "rk4", "dopri5", "cn"])
def test_evaluations_equal_interpolated_outputs(method):
    f = VectorField()
    y0 = torch.randn(2, 3, requires_grad=True)
    t = torch.tensor([0.03, 0.21, 0.22, 0.7, 1.0], requires_grad=True)
    inputs = [y0, t, *f.parameters()]
    settings = {"method": method, "step_size": 0.1, "cost": lambda t, y: y.sin().sum()}
    expected = pnode.solve(f, y0, t, **settings)
    solution = pnode.solve(f, y0, t[[0, -1]], dense_output=True, **settings)
    rows = [
        solution.ys[:1],
        solution.evaluate(t[1])[None],
        solution.evaluate(t[2:4]),
        solution.ys[1:],
    ]
    assert_same(
        with_gradients((torch.cat(rows), solution.cost), inputs),
        with_gradients((expected.ys, expected.cost), inputs),
    )


def test_gradient_is_refined_at_equilibrium():
    y0, rate = leaves(0.0, 3.0)
    solution = pnode.solve(lambda t, y: -rate * y, y0, [0, 10], dense_output=True)
    times = torch.tensor([0.5, 1.5, 2.5])
    for time in times:  # Each backward pass receives only its own cotangents.
        (gradient,) = torch.autograd.grad(solution.evaluate(time), y0, retain_graph=True)
        assert gradient.item() == pytest.approx(math.exp(-3 * time), rel=1e-3)
    assert solution.stats.refined_steps > 0


def test_time_only_gradient_leaves_no_queued_cotangent():
    y0, time = leaves(1.0, 0.4)
    solution = pnode.solve(decay, y0, [0, 1], dense_output=True)
    (slope,) = torch.autograd.grad(solution.evaluate(time), time)
    assert slope.item() == pytest.approx(-math.exp(-0.4), rel=1e-5)
    assert torch.autograd.grad(solution.ys[-1], y0)[0].item() == pytest.approx(math.exp(-1))


@pytest.mark.parametrize(
    "checkpoints", [None, pnode.Checkpoints(ram=4), pnode.Checkpoints(memory="100kB")]
)
def test_evaluation_across_resets_matches_closed_form(checkpoints):
    inputs = leaves(0.7, 2.0, [0.5, 1.25, 3.0], 3.5, [3.4, 0.2, 1.0, 2.9, 0.6])
    rate, amount, dose_times, end_time, times = inputs
    events = [
        pnode.Event(lambda t, y: t - dose_times, reset=lambda t, y: y + amount),
        lambda t, y: t - end_time,
    ]
    solution = pnode.solve(
        lambda t, y: -rate * y,
        torch.zeros(()),
        [0, 9],
        event=events,
        dense_output=True,
        checkpoints=checkpoints,
    )
    elapsed = torch.cat([times, dose_times, end_time[None]])[:, None] - dose_times
    expected = ((elapsed >= 0) * amount * (-rate * elapsed).exp()).sum(1)
    actual = solution.evaluate(torch.cat([times, solution.event_times]))
    assert_same(with_gradients(actual, inputs), with_gradients(expected, inputs), 1e-5)
    with pytest.raises(ValueError, match=r"runs from 0 to 3\.5"):
        solution.evaluate(3.6)


@pytest.mark.parametrize(
    ("sign", "checkpoints"), [(1, None), (-1, None), (1, pnode.Checkpoints(ram=4))]
)
def test_evaluation_at_final_reset_equals_last_output(sign, checkpoints):
    inputs = leaves(0.7, 2.0, sign * 1.0, [0.0, sign * 1.0], [sign * 1.0, sign * 0.4])
    rate, amount, dose_time, t, times = inputs
    dose = pnode.Event(lambda t, y: t - dose_time, reset=lambda t, y: y + amount)
    solution = pnode.solve(
        lambda t, y: -rate * y,
        torch.ones(()),
        t,
        event=dose,
        dense_output=True,
        checkpoints=checkpoints,
    )
    actual = solution.evaluate(times)
    assert actual[0] == solution.ys[-1]
    doses = amount * (rate * (dose_time - times)).exp() * torch.tensor([1, 0])
    expected = (rate * (t[0] - times)).exp() + doses
    assert_same(with_gradients(actual, inputs), with_gradients(expected, inputs), 1e-5)


def test_final_reset_of_sde_has_value_but_no_time_derivative():
    solution = pnode.solve(
        pnode.SDE(decay, decay),
        torch.ones(2),
        [0, 1],
        step_size=0.25,
        event=pnode.Event(lambda t, y: t - 1, reset=lambda t, y: y + 1),
        dense_output=True,
    )
    assert torch.equal(solution.evaluate(1.0), solution.ys[-1])
    with pytest.raises(NotImplementedError, match="Detach the times"):
        solution.evaluate(torch.ones((), requires_grad=True))


def test_evaluation_covers_all_windows_of_unbounded_interval():
    (rate,) = leaves(0.02)
    solution = pnode.solve(
        lambda t, y: -rate * y,
        torch.ones(()),
        [0, math.inf],
        event=lambda t, y: y - 0.1,
        dense_output=True,
    )
    times = torch.tensor([3.0, 16.0, 50.0, 110.0])
    assert_same(
        with_gradients(solution.evaluate(times), [rate]),
        with_gradients((-rate * times).exp(), [rate]),
        1e-5,
    )


def test_delay_equation_matches_closed_form():
    inputs = leaves(0.9, 0.8, 1.0, 0.5)
    a, delay, history, y0 = inputs
    equation = pnode.DDE(lambda t, y, z: -a * z[0], delay, history)
    solution = pnode.solve(equation, y0, [0, 3], dense_output=True)
    times = torch.tensor([0.3, 1.1, 2.9])
    assert_same(
        with_gradients(solution.evaluate(times), inputs),
        with_gradients(compute_exact_decay(a, delay, history, y0, times), inputs),
        1e-5,
    )


@pytest.mark.slow
def test_dae_matches_closed_form():
    (k,) = leaves(0.8)
    equation = pnode.DAE(lambda t, q, r: -k * q, lambda t, q, r: r**2 - q)
    solution = pnode.solve(equation, tuple(torch.ones(2)), [0, 2], dense_output=True, rtol=1e-6)
    times = torch.tensor([0.01, 0.7, 1.9])
    expected = (-k * times).exp(), (-k * times / 2).exp()
    assert_same(with_gradients(solution.evaluate(times), [k]), with_gradients(expected, [k]), 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_result_has_dtype_of_state_and_shape_of_times(dtype):
    rate = torch.tensor(2j if dtype.is_complex else -2.0, dtype=dtype, requires_grad=True)
    y0 = torch.ones(3, dtype=dtype)
    solution = pnode.solve(lambda t, y: rate * y, y0, [0, 0.3], dense_output=True)
    times = torch.linspace(0, 0.3, 4, dtype=torch.float32)  # The last exceeds 0.3 by rounding.
    expected = (rate * times).exp()[:, None] * y0
    assert_same(
        with_gradients(solution.evaluate(times), [rate]), with_gradients(expected, [rate]), 1e-4
    )
    assert solution.evaluate(0.1).shape == (3,)
    assert solution.evaluate([]).shape == (0, 3)
    assert solution.evaluate([0.2, 0.1]).dtype == dtype


@pytest.mark.parametrize("settings", [{"method": "rk4", "step_size": 0.1}, {"max_step": 0.1}])
def test_dense_output_counts_against_budget(settings):
    y0 = torch.randn(1000, requires_grad=True)

    def differentiate(memory):
        checkpoints = pnode.Checkpoints(memory=memory)
        solution = pnode.solve(
            lambda t, y: y.sin(), y0, [0, 2], dense_output=True, checkpoints=checkpoints, **settings
        )
        loss = compute_loss(solution.evaluate([0.55, 1.85]))
        return torch.autograd.grad(loss, y0), solution.stats

    expected, unlimited_stats = differentiate(None)
    actual, stats = differentiate(1_100_000)
    assert_same(actual, expected)
    dense_bytes = 4 * y0.nbytes * stats.steps  # The polynomials are at least cubic.
    assert dense_bytes < stats.peak_bytes <= 1_100_000 < unlimited_stats.peak_bytes
    for is_grad_enabled in (True, False):
        with torch.set_grad_enabled(is_grad_enabled), pytest.raises(ValueError, match="dense out"):
            differentiate(500_000)


def count_live_bytes():
    """Return the size of the storages of all tensors that have a Python object."""
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor and torch._C._has_storage(x))
    storages = (x.untyped_storage() for x in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.slow
def test_dense_output_of_all_segments_counts_against_budget():
    y0 = torch.randn(4000, requires_grad=True)
    dose_times = torch.arange(1, 8) / 4 + 0.01
    live_bytes = []

    def add_dose(t, y):
        live_bytes.append(count_live_bytes())
        return y + 0.1

    def differentiate(memory):
        live_bytes.clear()
        solution = pnode.solve(
            lambda t, y: y.sin(),
            y0,
            [0, 2],
            method="rk4",
            step_size=0.025,
            event=pnode.Event(lambda t, y: t - dose_times, reset=add_dose),
            dense_output=True,
            checkpoints=pnode.Checkpoints(memory=memory),
        )
        loss = compute_loss(solution.evaluate([0.55, 1.85]))
        return torch.autograd.grad(loss, y0), solution.stats

    expected, unlimited_stats = differentiate(None)
    budget = 480 * y0.nbytes
    gc.collect()
    initial_bytes = count_live_bytes()
    actual, stats = differentiate(budget)
    assert_same(actual, expected)
    dense_bytes = 4 * y0.nbytes * stats.steps  # The polynomials are cubic.
    assert dense_bytes < max(live_bytes) - initial_bytes <= budget
    assert dense_bytes < stats.peak_bytes <= budget < unlimited_stats.peak_bytes
    # This budget holds the dense output of several segments, but not of all.
    for is_grad_enabled in (True, False):
        with torch.set_grad_enabled(is_grad_enabled), pytest.raises(ValueError, match="dense out"):
            differentiate(dense_bytes // 2)


@pytest.mark.parametrize(
    ("time", "error_type", "message"),
    [
        (1.001, ValueError, "runs from 0 to 1"),
        ([-0.1], ValueError, "runs from 0 to 1"),
        (math.nan, ValueError, "NaN"),
        ("start", TypeError, "real times"),
    ],
)
def test_invalid_time_raises(time, error_type, message):
    with pytest.raises(error_type, match=message):
        pnode.solve(decay, torch.ones(1), [0, 1], dense_output=True).evaluate(time)


def test_unsupported_uses_raise():
    y0 = torch.ones((), requires_grad=True)
    with pytest.raises(ValueError, match="Pass dense_output=True"):
        pnode.solve(decay, y0, [0, 1]).evaluate(0.5)
    with pytest.raises(ValueError, match="took no step"):
        pnode.solve(decay, y0, [0], dense_output=True).evaluate(0)
    with pytest.raises(TypeError, match="True or False"):
        pnode.solve(decay, y0, [0, 1], dense_output="yes")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="Forward mode"):
        pnode.solve(decay, y0, [0, 1], dense_output=True)
    solution = pnode.solve(decay, y0, [0, 1], dense_output=True)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        torch.autograd.grad(solution.evaluate(0.5), y0, create_graph=True)
    with pytest.raises(TypeError, match="cannot be pickled"):
        copy.deepcopy(pnode.solve(decay, y0.detach(), [0, 1], dense_output=True))
