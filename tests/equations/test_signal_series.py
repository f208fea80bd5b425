"""The derivative of a Signal, its missing values, and times for each sample."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from driven_models import assert_close, differentiate

import pnode

KINDS = ["hold", "linear", "cubic"]


def make_times(*shape):
    """Return rows of irregular times from 0 to 1."""
    times = (0.2 + torch.rand(shape)).cumsum(-1)
    times = times - times[..., :1]
    return times / times[..., -1:]


def interpolate_series(times, values, kind, t, *, is_derivative):
    """Evaluate one series with a Signal of only its observed samples."""
    is_observed = ~(times.isnan() | values.isnan())
    times = times[is_observed]
    values = values[is_observed]
    if len(times) < 2:
        return (values.sum() * (not is_derivative)).expand(t.shape)
    signal = pnode.Signal(times, values, kind)
    clamped = t.clamp(times[0], times[-1])
    return signal.derivative(clamped) * (clamped == t) if is_derivative else signal(clamped)


@pytest.mark.parametrize(("kind", "degree"), [("linear", 1), ("cubic", 3)])
def test_derivative_of_a_polynomial_is_exact(kind, degree):
    polynomial = np.polynomial.Polynomial(torch.randn(degree + 1).numpy())
    times = make_times(9)
    t = torch.cat([torch.rand(20), times])
    actual = pnode.Signal(times, polynomial(times.numpy()), kind).derivative(t)
    assert_close(actual, torch.from_numpy(polynomial.deriv()(t.numpy())))


@pytest.mark.parametrize("kind", ["linear", "cubic"])
@pytest.mark.parametrize("has_gap", [False, True])
def test_derivative_equals_the_gradient_of_the_value(kind, has_gap):
    times = make_times(8)
    values = torch.randn(8)
    if has_gap:
        values[[0, 4]] = math.nan
    signal = pnode.Signal(times, values, kind)
    t = torch.cat([torch.rand(20), times]).requires_grad_()
    assert_close(signal.derivative(t), torch.autograd.grad(signal(t).sum(), t)[0])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("has_sample_times", [False, True])
def test_interpolation_passes_through_observations_of_each_series(kind, has_sample_times):
    sample_count, batch_size, channel_count = 9, 5, 2
    times = make_times(batch_size, sample_count) if has_sample_times else make_times(sample_count)
    if has_sample_times:
        times[1, 6:] = math.nan
        times[2] = 0.2 + 0.5 * times[2]
    values = torch.randn(batch_size, sample_count, channel_count).transpose(0, 1)
    # The series have from none to all of their samples.
    for index, series in enumerate(values.permute(1, 2, 0).unbind()):
        for channel in range(channel_count):
            series[channel, torch.randperm(sample_count)[: 2 * index + channel]] = math.nan
    values.requires_grad_()
    signal = pnode.Signal(times, values, kind)
    t = torch.rand(30)
    for is_derivative in (False, True)[: 1 if kind == "hold" else 2]:
        function = signal.derivative if is_derivative else signal
        actual = function(t[:, None] if has_sample_times else t)
        columns = [
            interpolate_series(row, values[:, index, channel], kind, t, is_derivative=is_derivative)
            for index, row in enumerate(times.expand(batch_size, -1))
            for channel in range(channel_count)
        ]
        expected = torch.stack(columns, -1).view(-1, batch_size, channel_count)
        assert_close(differentiate(actual, values), differentiate(expected, values))


def test_times_for_each_sample_broadcast_with_the_argument():
    signal = pnode.Signal([[0, 1, 2], [0, 2, 4]], [[0.0, 0.0], [1.0, 1.0], [0.0, 0.0]])
    assert signal(1).tolist() == [1, 0.5]
    assert signal([0.5, 3]).tolist() == [0.5, 0.5]
    assert signal.derivative([[0.5], [3]]).tolist() == [[1, 0.5], [0, -0.5]]
    with pytest.raises(ValueError, match="Pass one time for each sample"):
        signal([1, 2, 3])
    with pytest.raises(ValueError, match="samples run from 0 to 4"):
        signal(5)


def test_repeats_of_a_last_time_are_padding():
    signal = pnode.Signal([[0, 1, 2, 3], [0, 2, 2, 2]], torch.arange(8.0).view(4, 2))
    assert signal([[1], [3]]).tolist() == [[2, 2], [6, 3]]


def test_hold_with_times_for_each_sample_may_omit_its_last_value():
    signal = pnode.Signal([[0, 1, 2], [0, 2, 4]], [[1.0, 2.0], [3.0, 4.0]], "hold")
    ys = pnode.solve(lambda t, y: signal(t), torch.zeros(2), [0, 4], method="euler").ys
    assert ys[-1].tolist() == [10, 12]


def test_missing_values_follow_changes_of_the_samples():
    signal = pnode.Signal([0, 1, 2], [0.0, 5.0, 2.0])
    signal.values[1] = math.nan
    assert signal(1) == 1
    signal.values[2] = 4
    assert signal(1) == 2
    signal.values = torch.tensor([math.nan, 7, 0])
    for duplicate in (signal, copy.deepcopy(signal), pickle.loads(pickle.dumps(signal))):
        assert duplicate(0.5) == 7
    assert b"_equations" not in pickle.dumps(signal)


@pytest.mark.parametrize("solver_config", ["graphs", "states", "traced-graphs"], indirect=True)
def test_solve_gives_a_large_signal_with_gaps_its_gradient(solver_config):
    values = torch.randn(6, 3000)
    values[1:-1][torch.rand(4, 3000) < 0.3] = math.nan
    signal = pnode.Signal(make_times(6), values.requires_grad_())
    settings = {"method": "midpoint", **solver_config}
    actual = pnode.solve(lambda t, y: signal(t), torch.zeros(3000), [0, 1], **settings).ys[-1]
    expected = torch.trapezoid(signal(signal.times), signal.times, dim=0)
    assert_close(differentiate(actual, values), differentiate(expected, values))


def test_signal_can_be_made_under_vmap():
    values = torch.randn(4, 2)
    assert_close(torch.vmap(lambda x: pnode.Signal([0, 1], x)(0.5))(values), values.mean(1))


def test_signal_with_a_gap_can_be_made_under_grad():
    def interpolate(values):
        return pnode.Signal(torch.tensor([0.0, 1, 4]), values)(1.0)

    assert torch.func.grad(interpolate)(torch.tensor([1, math.nan, 2])).tolist() == [0.75, 0, 0.25]


def test_derivative_with_untracked_jumps_rejects_a_learned_argument():
    signal = pnode.Signal([0, 1, 2], [0.0, 1.0, 0.0])
    rate = torch.tensor(1.5, requires_grad=True)
    with pytest.raises(ValueError, match="The derivative of a Signal was called with a time"):
        pnode.solve(lambda t, y: signal.derivative(rate * t**2), torch.zeros(()), [0, 1])


@pytest.mark.parametrize(
    ("times", "shape", "message"),
    [
        ([[0, 1, 2], [0, 1, 3]], (2, 3), r"must be \(batch, time_count\) and"),
        ([[0, 1, 2], [0, 2, 1]], (3, 2), r"times\[1, 1\] = 2 and times\[1, 2\] = 1"),
        ([[0, 1, 2], [0, math.nan, 1]], (3, 2), "may end in NaN"),
        ([0, 1, math.nan], (3,), "finite numbers"),
    ],
)
def test_invalid_times_raise_value_error(times, shape, message):
    with pytest.raises(ValueError, match=message):
        pnode.Signal(times, torch.zeros(shape))
