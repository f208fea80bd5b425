"""One difficult sample among easy ones must get as accurate a gradient as it does alone."""

import math

import pytest
import torch

import pnode

SAMPLE_COUNT = 64
SPECIAL_INDEX = 5
ERROR_BOUND = 7e-4  # At the default rtol.
slow = pytest.mark.slow


def make_column(value, special_value):
    column = torch.full((SAMPLE_COUNT,), value)
    column[SPECIAL_INDEX] = special_value
    return column


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def compute_special_gradients(rhs, y0, parameters, t, cotangent, **settings):
    """Return the special sample's gradients in the batch and alone, and the batch's statistics.

    `rhs(t, y, parameters)` takes a batch, and `cotangent` applies to each sample's last output.
    """
    results = []
    for selection in (slice(None), slice(SPECIAL_INDEX, SPECIAL_INDEX + 1)):
        inputs = [x[selection].clone().requires_grad_() for x in (y0, parameters)]
        is_batched = len(inputs[0]) > 1
        solution = pnode.solve(
            lambda t, y, inputs=inputs: rhs(t, y, inputs[1]),
            inputs[0],
            t,
            batched=is_batched,
            **settings,
        )
        weights = make_column(1.0, 1e-4)[selection]
        loss = weights @ (solution.ys[-1] @ cotangent)
        gradients = torch.autograd.grad(loss, inputs, materialize_grads=True)
        results.append([1e4 * x[SPECIAL_INDEX if is_batched else 0] for x in gradients])
        if is_batched:
            stats = solution.stats
    return *results, stats


def rotate_with_clock(t, y, frequencies):
    """An oscillator, and a decaying component that sets the step sizes."""
    return torch.stack([frequencies * y[:, 1], -frequencies * y[:, 0], -y[:, 2]], dim=1)


@pytest.mark.parametrize(
    ("frequency", "settings"),
    [
        (6.0, {}),
        pytest.param(4.0, {}, marks=slow),
        pytest.param(9.0, {"checkpoints": pnode.Checkpoints(ram=20), "rtol": 1e-4}, marks=slow),
        pytest.param(7.0, {"method": "bosh3", "rtol": 1e-4, "atol": 1e-6}, marks=slow),
        pytest.param(4.0, {"method": "stiff", "rtol": 1e-4}, marks=slow),
    ],
    ids=str,
)
def test_partial_equilibrium_with_a_moderate_error(frequency, settings):
    y0 = torch.ones(SAMPLE_COUNT, 3)
    y0[SPECIAL_INDEX, :2] = 0
    cotangent = torch.tensor([1.0, 0.0, 0.0])
    batched, unbatched, stats = compute_special_gradients(
        rotate_with_clock, y0, make_column(0.3, frequency), [0, 4], cotangent, **settings
    )
    expected = torch.tensor([math.cos(4 * frequency), math.sin(4 * frequency), 0])
    error, unbatched_error = (compute_relative_error(x[0], expected) for x in (batched, unbatched))
    assert error < 2 * unbatched_error
    assert 0 < stats.refined_steps <= stats.sample_steps[SPECIAL_INDEX]


def test_uniform_field():
    def advect(t, y, speeds):
        return speeds[:, None] * (y.roll(1, 1) - y.roll(-1, 1)) - 0.5 * y

    y0 = torch.randn(SAMPLE_COUNT, 8)
    y0[SPECIAL_INDEX] = 1
    cotangent = torch.eye(8)[0]
    batched, unbatched, _ = compute_special_gradients(
        advect, y0, make_column(0.1, 2.0), [0, 4], cotangent
    )
    matrix = advect(0, torch.eye(8), torch.full((8,), 2.0))
    expected = torch.matrix_exp(4 * matrix) @ cotangent
    assert compute_relative_error(batched[0], expected) < 0.1 * ERROR_BOUND
    assert compute_relative_error(batched[0], unbatched[0]) < 0.1 * ERROR_BOUND


@slow
def test_component_that_the_loss_weights_less():
    y0 = torch.ones(SAMPLE_COUNT, 3)
    y0[SPECIAL_INDEX, :2] = 0
    cotangent = torch.tensor([1e-6, 1e-6, 1.0])
    batched, _, _ = compute_special_gradients(
        rotate_with_clock, y0, make_column(0.3, 8.0), [0, 4], cotangent
    )
    cosine, sine = math.cos(32), math.sin(32)
    expected = 1e-6 * torch.tensor([cosine - sine, sine + cosine])
    assert compute_relative_error(batched[0][:2], expected) < ERROR_BOUND


SAMPLE_INDICES = torch.arange(SAMPLE_COUNT)
ROW_INDEX = torch.tensor([2])
MIXING = torch.eye(6)[:, :1]
# Each layout stores the amplitudes in a parameter, and reads them from it.
PARAMETER_LAYOUTS = {
    "vector": (lambda x: x, lambda p: p),
    "second dimension": (lambda x: torch.stack([x, x]), lambda p: p[1]),
    "product": (lambda x: x[:, None].repeat(1, 6), lambda p: (p @ MIXING.to(p))[:, 0]),
    "selected rows": (lambda x: x, lambda p: p.index_select(0, SAMPLE_INDICES)),
    "row of a table": (lambda x: x.repeat(5, 1), lambda p: p.index_select(0, ROW_INDEX)[0]),
}


@pytest.mark.parametrize(
    ("layout", "compiles"),
    [
        ("vector", False),
        *(pytest.param(name, True, marks=slow) for name in PARAMETER_LAYOUTS),
    ],
)
def test_zero_weight_in_a_moving_sample(layout, compiles):
    """The adjoint is constant, so only the sample's own slice of the parameter has an error."""
    store, read = PARAMETER_LAYOUTS[layout]
    parameter = store(make_column(1.0, 0.0)).requires_grad_()
    frequencies = make_column(0.5, 9.0)
    solution = pnode.solve(
        lambda t, y: 1 + read(parameter) * (frequencies * t).cos(),
        torch.ones(SAMPLE_COUNT),
        [0, 4],
        batched=True,
        compile=compiles,
    )
    weights = make_column(1.0, 1e-6)
    (gradient,) = torch.autograd.grad(weights @ solution.ys[-1], parameter)
    expected = weights * (4 * frequencies).sin() / frequencies
    torch.testing.assert_close(read(gradient), expected, rtol=ERROR_BOUND, atol=0)


@slow
def test_shared_parameter_with_the_length_of_the_batch():
    """The steps of the last sample are too long for its terms, which reach every entry."""
    amplitudes = torch.zeros(4, requires_grad=True)
    frequencies = torch.tensor([0.1, 0.1, 0.1, 9.0])
    inputs = torch.eye(4).roll(1, 1) + 0.5
    solution = pnode.solve(
        lambda t, y: 1 + (inputs @ amplitudes) * (frequencies * t).cos(),
        torch.ones(4),
        [0, 4],
        batched=True,
    )
    (gradient,) = torch.autograd.grad(solution.ys[-1].sum(), amplitudes)
    expected = ((4 * frequencies).sin() / frequencies) @ inputs
    assert compute_relative_error(gradient, expected) < ERROR_BOUND


@slow
def test_chaotic_samples_keep_their_steps():
    """Shorter steps would give the others another trajectory, and so another gradient."""
    is_special = torch.tensor([[False], [False], [True]])

    def rhs(t, state):
        x, y, z = state.unbind(1)
        lorenz = torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], dim=1)
        return torch.where(is_special, rotate_with_clock(t, state, 1.0), lorenz)

    y0 = torch.tensor([[1.0, 1.0, 20.0], [-3.0, 2.0, 25.0], [0.0, 0.0, 1.0]], requires_grad=True)

    def compute_gradient(*, refine):
        ys = pnode.solve(rhs, y0, [0, 20], batched=True, rtol=1e-4, atol=1e-6, refine=refine).ys
        return torch.autograd.grad(ys[-1, :, 0].sum(), y0)[0]

    gradient, unrefined = compute_gradient(refine=True), compute_gradient(refine=False)
    expected = torch.tensor([math.cos(20), math.sin(20), 0])
    assert compute_relative_error(unrefined[2], expected) > 0.1
    assert compute_relative_error(gradient[2], expected) < 1e-2
    torch.testing.assert_close(gradient[:2], unrefined[:2], rtol=1e-3, atol=0)


@slow
@pytest.mark.parametrize("direction", [1, -1])
def test_jump_and_event_of_a_subdivided_sample(direction):
    """A force starts at a learned jump, and the clock's event ends the solve."""
    frequencies = torch.tensor([0.3, 3.0])
    jumps = torch.tensor([[0.8], [1.1]], requires_grad=True)
    forces = torch.tensor([1.0, 0.0], requires_grad=True)

    def rhs(t, y):
        is_after_jump = direction * t > jumps[:, 0]
        acceleration = forces * is_after_jump - frequencies**2 * y[:, 0]
        return direction * torch.stack([y[:, 1], acceleration, 1.0 + is_after_jump], dim=1)

    solution = pnode.solve(
        rhs,
        torch.zeros(2, 3),
        [0, direction * 2.0, direction * 9.0],
        batched=True,
        jumps=direction * jumps,
        event=lambda t, y: y[:, 2] - 5,
    )
    end_times = torch.stack([torch.full((2,), 2.0), (5 + jumps[:, 0]) / 2])
    durations = end_times - jumps[:, 0]
    positions = forces * (1 - (frequencies * durations).cos()) / frequencies**2
    expected = positions + end_times + durations
    actual = solution.ys[1:, :, 0] + solution.ys[1:, :, 2]
    gradients, expected_gradients = (
        torch.autograd.grad(x.sum(), [jumps, forces]) for x in (actual, expected)
    )
    assert solution.stats.refined_steps > 0
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-4, atol=0)


def test_error_names_the_sample_that_needs_too_many_steps():
    y0 = torch.ones(SAMPLE_COUNT, 3)
    y0[SPECIAL_INDEX, :2] = 0
    with pytest.raises(pnode.SolverError, match=f"In sample {SPECIAL_INDEX}: .* max_steps") as info:
        compute_special_gradients(
            rotate_with_clock, y0, make_column(0.3, 100.0), [0, 4], torch.ones(3), max_steps=40
        )
    assert info.value.samples == [SPECIAL_INDEX]
