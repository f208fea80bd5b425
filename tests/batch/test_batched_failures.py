"""Samples that fail, invalid arguments, and the features that a batched solve rejects."""

import math

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import pnode


def decay(t, y):
    return -y


def test_error_names_the_samples_that_blow_up():
    y0 = torch.tensor([0.1, 1.0, 0.2, 2.0])
    with pytest.raises(pnode.SolverError, match="Samples 1 and 3 stopped") as raised:
        pnode.solve(lambda t, y: y**2, y0, [0, 0.25, 2], batched=True, rtol=1e-3)
    error = raised.value
    assert error.samples == [1, 3]
    assert error.t == pytest.approx(1, abs=0.01)
    assert error.ys.isnan().nonzero().tolist() == [[2, 1], [2, 3]]


@pytest.mark.parametrize(
    "settings",
    [
        {"rtol": 1e-4},
        {"rtol": 1e-4, "checkpoints": pnode.Checkpoints(ram=2), "compile": False},
        {"method": "rk4", "step_size": 0.05},
        pytest.param({"method": "stiff", "rtol": 1e-5, "max_steps": 40}, marks=pytest.mark.slow),
        pytest.param({"method": "trbdf2", "step_size": 0.04}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_failed_samples_get_nan_outputs_and_zero_gradients(settings):
    y0 = torch.tensor([0.1, 1.0, 0.2, math.nan], requires_grad=True)
    rate = torch.tensor(1.0, requires_grad=True)
    t = torch.tensor([0.0, 2.0], requires_grad=True)
    solution = pnode.solve(
        lambda t, y: rate * y**2, y0, t, batched=True, on_failure="nan", **settings
    )
    assert solution.success.tolist() == [True, False, True, False]
    assert solution.ys[:, ~solution.success].isnan().all()
    starts = y0[solution.success]
    expected = starts / (1 - rate * starts * (t[1] - t[0]))
    torch.testing.assert_close(solution.ys[-1, solution.success], expected, rtol=1e-3, atol=0)
    # The cotangents of the failed samples are NaN.
    gradients = torch.autograd.grad(solution.ys[-1].square().sum(), [y0, rate, t])
    expected_gradients = torch.autograd.grad(expected.square().sum(), [y0, rate, t])
    torch.testing.assert_close(gradients, expected_gradients, rtol=5e-3, atol=0)


@pytest.mark.parametrize("method", ["dopri5", "stiff"])
def test_sample_outside_the_domain_of_f_does_not_reach_shared_gradients(method):
    rate = torch.tensor(0.5, requires_grad=True)
    y0 = torch.tensor([-1.0, 4.0])
    solution = pnode.solve(
        lambda t, y: rate * y.sqrt(), y0, [0, 1], batched=True, on_failure="nan", method=method
    )
    assert solution.success.tolist() == [False, True]
    solution.ys[-1, 1].backward()
    assert rate.grad.item() == pytest.approx(2.25, abs=1e-5)


def test_invalid_parameter_gets_a_zero_gradient_or_an_error():
    rates = torch.tensor([-1.0, 4.0], requires_grad=True)
    scale = torch.tensor(1.0)

    def solve():
        return pnode.solve(
            lambda t, y: -scale * rates.sqrt() * y,
            torch.ones(2),
            [0, 1],
            batched=True,
            on_failure="nan",
        ).ys[-1, 1]

    solve().backward()
    torch.testing.assert_close(rates.grad, torch.tensor([0, -math.exp(-2) / 4]))
    scale.requires_grad_()
    with pytest.raises(pnode.SolverError, match="for sample 0 at the initial state too"):
        solve().backward()


def test_rejected_step_with_nan_stages_does_not_reach_the_gradient():
    rate = torch.tensor(1.0, requires_grad=True)
    y0 = torch.tensor([1.0, 100.0])
    solution = pnode.solve(
        lambda t, y: -rate * y.sqrt(), y0, [0, 1.9], batched=True, first_step=1.9
    )
    assert solution.stats.rejected_steps > 0
    solution.ys[-1].sum().backward()
    assert rate.grad.item() == pytest.approx(-1.9 * (y0.sqrt() - 0.95).sum().item(), abs=1e-5)


def test_singularity_at_the_end_of_a_finished_sample_does_not_reach_the_gradient():
    scale = torch.tensor(1.0, requires_grad=True)
    t = torch.tensor([[0.0, 1.0], [2.0, 4.0]])
    ys = pnode.solve(
        lambda t, y: scale / (t - 1), torch.zeros(2), t, method="euler", step_size=0.5
    ).ys
    ys[-1].sum().backward()
    assert scale.grad.item() == pytest.approx(-1.5 + 0.5 * (1 + 1 / 1.5 + 1 / 2 + 1 / 2.5))


@pytest.mark.parametrize("keyword", ["max_steps", "max_num_steps"])
def test_step_limit_applies_to_each_sample(keyword):
    rates = torch.tensor([1.0, 1e5])
    with pytest.raises(pnode.SolverError, match=f'Sample 1 .*{keyword}=30.*method="stiff"'):
        pnode.solve(lambda t, y: -rates * y, torch.ones(2), [0, 1], batched=True, **{keyword: 30})


@pytest.mark.slow
def test_stalled_sample_fails_long_before_the_default_step_limit():
    rates = torch.tensor([1.0, 1e10])
    solution = pnode.solve(
        lambda t, y: -rates * y, torch.ones(2), [0, 1], batched=True, on_failure="nan"
    )
    assert solution.success.tolist() == [True, False]
    assert solution.stats.steps < 10_000


def test_batch_norm_is_rejected_only_in_training_mode():
    norm = nn.BatchNorm1d(2)
    y0 = torch.randn(16, 2)
    with pytest.raises(ValueError, match=r"f couples the samples.*BatchNorm"):
        pnode.solve(lambda t, y: norm(y), y0, [0, 1], batched=True)
    assert norm.num_batches_tracked == 0
    norm.eval()
    ys = pnode.solve(lambda t, y: norm(y), y0, [0, 1], batched=True).ys
    torch.testing.assert_close(ys[-1], math.e * y0, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "rhs",
    [
        lambda t, y: y.mean(dim=0) - y,
        lambda t, y: y.roll(1, dims=0),
        lambda t, y: t * y,
        lambda t, y: t[0] + y,
    ],
    ids=["mean", "neighbor", "misaligned t", "first t"],
)
def test_coupled_samples_are_rejected(rhs):
    with pytest.raises(ValueError, match="f couples the samples"):
        pnode.solve(rhs, torch.ones(3, 3), [0, 1], batched=True)


def test_error_in_f_explains_the_shape_of_t():
    with pytest.raises(RuntimeError, match=r"t has the shape \(3,\)"):
        pnode.solve(lambda t, y: t * y, torch.ones(3, 2), [0, 1], batched=True)


def test_unresolved_float32_time_is_rejected():
    t = [[0.0, 1.0], [1e7, 1e7 + 4]]
    y0 = torch.zeros(2, dtype=torch.float32)
    with pytest.raises(ValueError, match="too coarse"):
        pnode.solve(lambda t, y: t.cos(), y0, t, method="rk4", step_size=0.25)
    ys = pnode.solve(decay, y0 + 1, t).ys
    torch.testing.assert_close(ys[-1], torch.tensor([-1.0, -4.0]).exp().float())


@pytest.mark.parametrize(
    ("y0", "t", "settings", "error_type", "message"),
    [
        (torch.ones(()), [0, 1], {}, ValueError, "first dimension"),
        ((torch.ones(2), torch.ones(3)), [0, 1], {}, ValueError, "first dimension"),
        (torch.ones(0, 2), [0, 1], {}, ValueError, "at least one"),
        (torch.ones(3), torch.zeros(2, 3), {}, ValueError, "y0 has 3 samples"),
        (torch.ones(2), [[0, 1], [0, 1, 2]], {}, TypeError, "repeats its last time"),
        (torch.ones(2), [[0, 1, 2], [0, 2, 1]], {}, ValueError, r"t\[1, 1\] = 2"),
        (torch.ones(2), [[0, 1], [0, math.nan]], {}, ValueError, "NaN for sample 1"),
        (torch.ones(2), [0, math.inf], {}, ValueError, "infinite"),
        (torch.tensor([1, math.inf]), [0, 1], {}, ValueError, "infinity in sample 1"),
        (torch.ones(2), [0, 1], {"on_failure": "skip"}, ValueError, "Unknown on_failure"),
        (torch.ones(2), [0, 1], {"batched": 1}, TypeError, "True or False"),
        (
            torch.ones(2),
            [0, 1],
            {"batched": False, "on_failure": "nan"},
            ValueError,
            "batched=True",
        ),
        (torch.ones(2), [0, 1], {"norm": torch.norm}, ValueError, "one number for each sample"),
        (torch.ones(2), [0, 1], {"step_size": 1e-9}, ValueError, "max_steps"),
    ],
)
def test_invalid_argument_raises(y0, t, settings, error_type, message):
    with pytest.raises(error_type, match=message):
        pnode.solve(decay, y0, t, **{"batched": True} | settings)


class DecayWithCallback(nn.Module):
    def forward(self, t, y):
        return -y

    def callback_step(self, t, y, dt):
        pass


@pytest.mark.parametrize(
    ("equation", "settings", "message"),
    [
        (decay, {"cost": decay, "norm": torch.abs}, "cost"),
        (decay, {"method": "rk4", "perturb": True}, "perturb"),
        (decay, {"petsc_options": "-ts_adapt_type dsp"}, "dsp"),
        (decay, {"method": "stiff", "linear_solver": lambda t, y, a: None}, "linear_solver"),
        (pnode.ODE(decay, mass=[1.0, 2.0]), {}, "mass"),
        (pnode.Implicit(lambda t, y, k: k + y), {}, "Implicit"),
        (pnode.DDE(lambda t, y, z: -z[0], [1.0], history=1.0), {}, "DDE"),
        (DecayWithCallback(), {}, "callbacks"),
    ],
)
def test_unsupported_feature_raises(equation, settings, message):
    with pytest.raises(NotImplementedError, match=message):
        pnode.solve(equation, torch.ones(2), [0, 1], batched=True, **settings)


def test_unsupported_derivatives_raise():
    def solve(y0):
        return pnode.solve(decay, y0, [0, 1], batched=True).ys.sum()

    y0 = torch.ones(2, requires_grad=True)
    with pytest.raises(NotImplementedError, match=r"second derivatives.*batched"):
        torch.autograd.grad(solve(y0), y0, create_graph=True)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        solve(forward_ad.make_dual(torch.ones(2), torch.ones(2)))
    with pytest.raises(NotImplementedError, match="batched"):
        torch.func.jvp(solve, (torch.ones(2),), (torch.ones(2),))
    with pytest.raises(NotImplementedError, match="batched"):
        torch.func.hessian(solve)(torch.ones(2))


def test_dense_output_rejects_unsupported_derivatives():
    solution = pnode.solve(decay, torch.ones(2), [0, 1], batched=True, dense_output=True)
    time = torch.tensor(0.5)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        solution.evaluate(forward_ad.make_dual(time, torch.ones(())))
    with pytest.raises(NotImplementedError, match="transform"):
        torch.func.grad(lambda t: solution.evaluate(t).sum())(time)
    time.requires_grad_()
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(solution.evaluate(time).sum(), time, create_graph=True)
