"""A running cost for each sample, compared with closed forms."""

import pytest
import torch

import pnode


def compute_gradients(value, inputs):
    return torch.autograd.grad(value.sum(), inputs)


@pytest.mark.parametrize(
    "settings",
    [
        {"dense_output": True},
        {"method": "rk4", "step_size": 0.05, "checkpoints": pnode.Checkpoints(ram=10)},
        pytest.param({"method": "imex4", "rtol": 1e-6}, marks=pytest.mark.slow),
    ],
    ids=["dense output", "checkpoints", "imex"],
)
def test_cost_has_the_interval_of_each_sample(settings):
    rates = torch.tensor([0.5, 2.0], requires_grad=True)
    weight = torch.tensor(3.0, requires_grad=True)
    y0 = torch.tensor([1.0, 2.0], requires_grad=True)
    t = torch.tensor([[0.0, 1.0], [2.0, 1.5]], requires_grad=True)

    def decay(t, y):
        return -rates * y

    equation = decay
    if settings.get("method") == "imex4":
        equation = pnode.IMEX(lambda t, y: 2 * decay(t, y), lambda t, y: -decay(t, y))
    solution = pnode.solve(equation, y0, t, cost=lambda t, y: {"a": weight * y}, **settings)
    end_state = y0 * (-rates * t.diff()[:, 0]).exp()
    expected = weight * (y0 - end_state) / rates
    inputs = [rates, weight, y0, t]
    torch.testing.assert_close(solution.ys[-1], end_state, rtol=1e-4, atol=0)
    torch.testing.assert_close(solution.cost["a"], expected, rtol=1e-4, atol=0)
    if "dense_output" in settings:
        torch.testing.assert_close(solution.evaluate(t), solution.ys)
    torch.testing.assert_close(
        compute_gradients(solution.cost["a"], inputs),
        compute_gradients(expected, inputs),
        rtol=1e-3,
        atol=0,
    )


def test_cost_continues_through_a_reset_and_ends_at_an_event():
    speeds = torch.tensor([1.0, 2.0], requires_grad=True)
    reset = pnode.Event(lambda t, y: y - 1, 1, lambda t, y: y + 1)
    solution = pnode.solve(
        lambda t, y: speeds + 0 * y,
        torch.zeros(2),
        [0, torch.inf],
        batched=True,
        cost=lambda t, y: y,
        event=[reset, lambda t, y: y - 3],
    )
    expected = (0.5 + 2.5) / speeds
    torch.testing.assert_close(solution.cost, expected)
    torch.testing.assert_close(
        compute_gradients(solution.cost, speeds), compute_gradients(expected, speeds)
    )


def test_failed_sample_has_no_cost():
    arguments = (lambda t, y: y**2, torch.tensor([0.25, torch.nan]), [0, 2])
    solution = pnode.solve(*arguments, batched=True, cost=lambda t, y: y, on_failure="nan")
    expected = torch.tensor([2.0, torch.nan]).log()
    torch.testing.assert_close(solution.cost, expected, equal_nan=True, rtol=1e-6, atol=0)
    with pytest.raises(pnode.SolverError) as info:
        pnode.solve(
            lambda t, y: -y, torch.ones(3), [0, 9], batched=True, cost=lambda t, y: y, max_steps=2
        )
    assert info.value.ys.shape == (2, 3)


@pytest.mark.parametrize(
    ("cost", "error_type", "message"),
    [
        (lambda t, y: y.sum(), ValueError, "first dimension of the result of cost"),
        (lambda t, y: y - y.mean(), ValueError, "couples the samples"),
        (lambda t, y: y.long(), TypeError, "cost returned torch.int64"),
        (1.0, TypeError, "cost must be a function"),
    ],
)
def test_invalid_cost_raises(cost, error_type, message):
    with pytest.raises(error_type, match=message):
        pnode.solve(lambda t, y: -y, torch.ones(3), [0, 1], batched=True, cost=cost)
