"""Batched solves, compared with closed forms and with solving each sample separately."""

import math

import pytest
import torch
from torch import nn

import pnode
from pnode import Checkpoints

# One sample runs backward, one repeats its last time, and one has no duration.
TIMES = [
    [0.0, 0.3, 0.9, 1.5],
    [2.0, 1.7, 1.1, 0.8],
    [-1.0, -0.35, 0.2, 0.2],
    [0.5, 0.5, 0.5, 0.5],
]


def make_inputs():
    """Return y0, t, a rate for each sample, and a shared matrix."""
    inputs = [torch.randn(4, 2), torch.tensor(TIMES), 0.5 + torch.rand(4), torch.randn(2, 2)]
    return [tensor.requires_grad_() for tensor in inputs]


def make_rhs(rate, weight):
    """Return a nonlinear f that depends on t, for a batch or for one sample."""

    def rhs(t, y):
        return torch.tanh(y @ weight) - rate[..., None] * y + torch.sin(3 * t)[..., None]

    return rhs


def solve_each_sample(y0, t, rate, weight, **settings):
    outputs = []
    for index, times in enumerate(t):
        length = len(times.unique())
        rhs = make_rhs(rate[index], weight)
        ys = pnode.solve(rhs, y0[index], times[:length], **settings).ys
        outputs.append(torch.cat([ys, ys[-1:].expand(len(times) - length, -1)]))
    return torch.stack(outputs, dim=1)


def compute_gradients(ys, inputs):
    weights = torch.linspace(-1, 2, ys.numel(), dtype=ys.dtype).view(ys.shape)
    return list(torch.autograd.grad((weights * ys).sum(), inputs))


def sum_repeated_times(time_grads):
    """Add the gradients of repeated last times, which stand for one variable."""
    sums = time_grads.clone()
    for row, times in zip(sums, TIMES, strict=True):
        last_index = times.index(times[-1])
        row[last_index] = row[last_index:].sum()
        row[last_index + 1 :] = 0
    return sums


def assert_matches_each_sample(tolerance, *, time_tolerance=None, **settings):
    inputs = make_inputs()
    y0, t, rate, weight = inputs
    solution = pnode.solve(make_rhs(rate, weight), y0, t, **settings)
    settings.pop("checkpoints", None)
    expected = solve_each_sample(*inputs, **settings | {"compile": False})
    torch.testing.assert_close(solution.ys, expected, rtol=0, atol=tolerance)
    gradients = compute_gradients(solution.ys, inputs)
    expected_gradients = compute_gradients(expected, inputs)
    torch.testing.assert_close(
        sum_repeated_times(gradients.pop(1)),
        expected_gradients.pop(1),
        rtol=0,
        atol=time_tolerance or 10 * tolerance,
    )
    torch.testing.assert_close(gradients, expected_gradients, rtol=0, atol=10 * tolerance)
    return solution


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "euler", "step_size": 0.25},
        {"method": "rk4", "step_size": 0.2, "jumps": [0.7], "stops": [1.05]},
        {"method": "midpoint"},
        {"method": "dopri5", "step_size": 0.4, "interp": "linear"},
        {"method": "sdirk2", "step_size": 0.4},
    ],
    ids=lambda settings: settings["method"],
)
def test_fixed_steps_equal_those_of_each_sample(settings):
    assert_matches_each_sample(1e-10, **settings)


@pytest.mark.parametrize(
    "method",
    [
        "dopri5",
        pytest.param("tsit5", marks=pytest.mark.slow),
        pytest.param("bosh3", marks=pytest.mark.slow),
        pytest.param("dopri8", marks=pytest.mark.slow),
        pytest.param("stiff", marks=pytest.mark.slow),
        pytest.param("imex5", marks=pytest.mark.slow),
    ],
)
def test_adaptive_steps_match_each_sample(method):
    assert_matches_each_sample(
        1e-6, time_tolerance=1e-4, method=method, rtol=1e-8 if method == "imex5" else None
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"checkpoints": Checkpoints(ram=2), "compile": False},
        {"checkpoints": Checkpoints(memory=60_000)},
        {"checkpoints": Checkpoints(ram=3, stages=True)},
        {"checkpoints": Checkpoints(ram=1, disk=2), "compile": True},
        {"checkpoints": Checkpoints(ram=2), "method": "rk4", "step_size": 0.1},
        {"options_prefix": "strided_", "method": "rk4", "step_size": 0.1},
        pytest.param(
            {"checkpoints": Checkpoints(ram=2), "method": "stiff"}, marks=pytest.mark.slow
        ),
        pytest.param(
            {"checkpoints": Checkpoints(ram=3, stages=True), "method": "stiff", "compile": True},
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_budget_does_not_change_results(settings):
    inputs = make_inputs()
    y0, t, rate, weight = inputs
    settings = settings | {"rtol": 1e-6}
    solution = pnode.solve(make_rhs(rate, weight), y0, t, **settings)
    gradients = compute_gradients(solution.ys, inputs)
    unlimited = settings | {"checkpoints": None, "options_prefix": None, "compile": False}
    expected = pnode.solve(make_rhs(rate, weight), y0, t, **unlimited).ys
    torch.testing.assert_close(solution.ys, expected, rtol=0, atol=1e-10)
    torch.testing.assert_close(gradients, compute_gradients(expected, inputs), rtol=0, atol=1e-7)
    assert solution.stats.recomputed_steps > 0
    if "checkpoints" in settings:
        assert solution.stats.peak_bytes <= (settings["checkpoints"].memory or math.inf)


def test_per_sample_steps_match_unbatched_solves():
    frequencies = torch.tensor([0.1, 1.0, 30.0])

    def make_oscillator(frequency):
        return lambda t, y: frequency[..., None] * y.flip(-1) * torch.tensor([1.0, -1.0])

    y0 = torch.tensor([[1.0, 0.0]]).repeat(3, 1)
    settings = {"rtol": 1e-5, "atol": 1e-7, "compile": False}
    solution = pnode.solve(make_oscillator(frequencies), y0, [0, 2], batched=True, **settings)
    for index, frequency in enumerate(frequencies):
        reference = pnode.solve(make_oscillator(frequency), y0[index], [0, 2], **settings)
        assert solution.stats.sample_steps[index] == reference.stats.steps
        assert solution.stats.sample_rejected_steps[index] == reference.stats.rejected_steps
        torch.testing.assert_close(solution.ys[:, index], reference.ys, rtol=0, atol=1e-9)
    attempt_counts = solution.stats.sample_steps + solution.stats.sample_rejected_steps
    assert solution.stats.steps == attempt_counts.max()
    assert solution.success.tolist() == [True] * 3


def test_time_gradients_match_closed_form_if_f_detaches_t():
    t = torch.tensor([[0.2, 0.7, 1.9], [1.0, 0.4, -0.5]], requires_grad=True)
    ys = pnode.solve(lambda t, y: t.detach().cos(), torch.zeros(2), t).ys
    ys[1:].sum().backward()
    expected = t.detach().cos() * torch.tensor([-2.0, 1.0, 1.0])
    torch.testing.assert_close(t.grad, expected, rtol=0, atol=1e-5)


def test_jumps_of_each_sample_have_gradients():
    """An infusion at unit rate ends at a learned time."""
    end_times = torch.tensor([0.4, 1.3, 5.0], requires_grad=True)

    def rhs(t, y):
        return (t < end_times).to(y.dtype) - y

    y_end = pnode.solve(rhs, torch.zeros(3), [0, 2], batched=True, jumps=end_times[:, None]).ys[-1]
    durations = end_times.clamp(max=2)
    expected = (durations - 2).exp() - math.exp(-2)
    torch.testing.assert_close(y_end, expected, rtol=0, atol=1e-7)
    gradients = [torch.autograd.grad(y.sum(), end_times) for y in (y_end, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-6)


def test_learned_step_size_passes_gradcheck():
    def solve(step_size, t):
        y0 = torch.ones(2)
        return pnode.solve(lambda t, y: -t * y, y0, t, method="heun2", step_size=step_size).ys

    t = torch.tensor([[0.0, 0.5, 1.0], [2.0, 1.55, 1.2]], requires_grad=True)
    assert torch.autograd.gradcheck(solve, (torch.tensor(0.3, requires_grad=True), t))


def test_steps_end_at_the_samples_of_a_signal():
    values = torch.tensor([1.0, -2.0, 3.0], requires_grad=True)
    signal = pnode.Signal([0.0, 1.0, 1.01, 3.0], values, kind="hold")
    ys = pnode.solve(lambda t, y: signal(t), torch.zeros(2), [[0.0, 3.0], [2.0, 0.5]]).ys
    durations = torch.tensor([[1.0, 0.01, 1.99], [-0.5, -0.01, -0.99]])
    torch.testing.assert_close(ys[-1], durations @ values, rtol=0, atol=1e-12)
    torch.testing.assert_close(torch.autograd.grad(ys[-1].sum(), values)[0], durations.sum(0))


def test_nested_state_with_mixed_dtypes():
    y0 = {
        "image": torch.ones(2, 3, 2, 2).to(memory_format=torch.channels_last).requires_grad_(),
        "rest": (torch.ones(2, dtype=torch.float32), torch.ones(2, 1, dtype=torch.complex128)),
    }
    frequency = torch.tensor(2.0, requires_grad=True)

    def rhs(t, y):
        return {"image": -y["image"], "rest": (t, 1j * frequency * y["rest"][1])}

    t = torch.tensor([[0.0, 0.5, 1.0], [0.0, 1.0, 3.0]])
    ys = pnode.solve(rhs, y0, t).ys
    phases = (1j * frequency * t.T).exp()
    torch.testing.assert_close(ys["rest"][0], (1 + t.T**2 / 2).float())
    torch.testing.assert_close(ys["rest"][1][..., 0], phases, rtol=0, atol=1e-6)
    (ys["image"][-1].sum() + ys["rest"][1].imag.sum()).backward()
    torch.testing.assert_close(y0["image"].grad[:, 1, 0, 1], (-t[:, -1]).exp(), rtol=0, atol=1e-6)
    torch.testing.assert_close(frequency.grad, (t * (2 * t).cos()).sum(), rtol=0, atol=1e-5)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, t, y):
        return self.layers(torch.cat([y, t[:, None]], dim=1))


def test_pure_float32_model_is_traced_by_default():
    model = Network().float()
    y0 = torch.randn(5, 2, dtype=torch.float32)
    t = torch.rand(5, 4, dtype=torch.float32).cumsum(dim=1)
    results = []
    for compiles, compiler in ((None, "trace"), (False, "eager")):
        layer = pnode.NeuralODE(model, rtol=1e-5, compile=compiles)
        ys = layer(y0, t)
        assert layer.stats.compiler == compiler
        assert ys.dtype == torch.float32 and torch.equal(ys[0], y0)
        results.append([ys, *compute_gradients(ys, list(model.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_dropout_has_the_same_gradient_under_a_budget():
    weight = torch.randn(2, 2, requires_grad=True)
    gradients = []
    for checkpoints in (None, Checkpoints(ram=2)):
        torch.manual_seed(1)
        solution = pnode.solve(
            lambda t, y: nn.functional.dropout(y @ weight, 0.2),
            torch.ones(4, 2),
            TIMES,
            rtol=0.02,
            checkpoints=checkpoints,
        )
        gradients.append(compute_gradients(solution.ys, [weight]))
    assert solution.stats.sample_rejected_steps.any()
    torch.testing.assert_close(*gradients, rtol=1e-10, atol=0)


def test_tolerances_and_norm_apply_to_each_sample():
    def count_steps(**settings):
        solution = pnode.solve(lambda t, y: -y, torch.ones(2, 1), [0, 5], batched=True, **settings)
        return solution.stats.sample_steps.tolist()

    loose, tight = count_steps(rtol=torch.tensor([[1e-3], [1e-8]]))
    assert 3 * loose < tight
    loose, tight = count_steps(rtol=1e-3, norm=lambda error: error[:, 0] * torch.tensor([1, 1e5]))
    assert 3 * loose < tight
    assert count_steps(min_step=0.5, max_step=0.5) == [10, 10]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_imex_equation_solves_without_gradients(mode):
    rates = torch.tensor([1.0, 1e4])
    equation = pnode.IMEX(lambda t, y: -rates * (y - t.cos()), lambda t, y: -t.sin())
    with mode():
        solution = pnode.solve(equation, torch.ones(2), [[0.0, 1.0], [0.0, 2.0]], rtol=1e-4)
    torch.testing.assert_close(solution.ys[-1], torch.tensor([1.0, 2.0]).cos(), rtol=0, atol=2e-3)


@pytest.mark.slow
def test_stiff_samples_recover_from_newton_failures():
    """The relaxation oscillations of the samples jump at different times."""
    damping = torch.tensor([1.0, 40.0, 100.0], requires_grad=True)
    y0 = torch.tensor([[2.0, 0.0], [1.2, 0.0], [1.1, 0.0]])

    def make_oscillator(mu):
        return lambda t, y: torch.stack(
            [y[..., 1], mu * (1 - y[..., 0] ** 2) * y[..., 1] - y[..., 0]], dim=-1
        )

    settings = {"method": "stiff", "rtol": 1e-4, "atol": 1e-6, "first_step": 5.0, "refine": False}
    solution = pnode.solve(make_oscillator(damping), y0, [0, 5], batched=True, **settings)
    (gradient,) = torch.autograd.grad(solution.ys[-1, :, 0].sum(), damping)
    for index in range(3):
        reference = pnode.solve(make_oscillator(damping[index]), y0[index], [0, 5], **settings)
        torch.testing.assert_close(solution.ys[-1, index], reference.ys[-1], rtol=0, atol=1e-3)
        expected = torch.autograd.grad(reference.ys[-1, 0], damping)[0][index]
        torch.testing.assert_close(gradient[index], expected, rtol=1e-3, atol=0)
        assert solution.stats.sample_steps[index] < 1.2 * reference.stats.steps


@pytest.mark.parametrize("settings", [{}, {"method": "rk4", "step_size": 0.2}], ids=str)
def test_dense_output_equals_the_outputs(settings):
    inputs = make_inputs()
    y0, t, rate, weight = inputs
    rhs = make_rhs(rate, weight)
    expected = pnode.solve(rhs, y0, t, **settings).ys
    solution = pnode.solve(rhs, y0, t[:, [0, -1]], dense_output=True, **settings)
    actual = solution.evaluate(t.flip(1)).flip(0)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)
    gradients = [compute_gradients(ys, inputs) for ys in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-10)


def test_dense_output_takes_shared_times_and_checks_the_interval():
    solution = pnode.solve(lambda t, y: -y, torch.ones(2), [[0, 1], [0, 2]], dense_output=True)
    torch.testing.assert_close(solution.evaluate(0.5), torch.full((2,), math.exp(-0.5)))
    assert solution.evaluate([0.1, 0.2, 0.3]).shape == (3, 2)
    with pytest.raises(ValueError, match=r"sample 0 runs from 0 to 1, but t is 1.5"):
        solution.evaluate(1.5)


def test_dense_output_counts_against_the_budget():
    y0 = torch.ones(4, 100, requires_grad=True)

    def solve(memory):
        settings = {"method": "rk4", "step_size": 0.02, "checkpoints": Checkpoints(memory=memory)}
        return pnode.solve(lambda t, y: -y, y0, [0, 1], batched=True, dense_output=True, **settings)

    polynomial_bytes = 50 * 4 * y0.nbytes
    solution = solve(polynomial_bytes + 50_000)
    solution.evaluate(0.51).sum().backward()
    torch.testing.assert_close(y0.grad, torch.full_like(y0, math.exp(-0.51)))
    assert polynomial_bytes <= solution.stats.peak_bytes <= polynomial_bytes + 50_000
    with pytest.raises(ValueError, match="dense output"):
        solve(polynomial_bytes // 2)


def test_reverse_mode_transforms_match_closed_form():
    t = torch.tensor([[0.0, 1.0], [0.5, 2.5]])

    def solve(rates):
        solution = pnode.solve(lambda t, y: -rates * y, torch.ones(2), t, on_failure="nan")
        return solution.ys[-1], solution.success

    def compute_expected(rates):
        return (-rates * t.diff()[:, 0]).exp()

    rates = torch.tensor([[0.5, 1.0], [2.0, 0.25]])
    jacobian, success = torch.func.jacrev(solve, has_aux=True)(rates[0])
    expected = torch.func.jacrev(compute_expected)(rates[0])
    torch.testing.assert_close(jacobian, expected, rtol=0, atol=1e-6)
    assert success.all()
    ys, success = torch.func.vmap(solve)(rates)
    torch.testing.assert_close(ys, compute_expected(rates), rtol=0, atol=1e-6)
    assert success.shape == (2, 2)
