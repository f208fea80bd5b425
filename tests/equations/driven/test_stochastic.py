"""`SDE`: convergence, agreement with torchsde, its noise, and its use with other features."""

import copy
import math
import pickle
import threading

import numpy as np
import pytest
import torch
import torchsde
from driven_models import (
    BATCH_SIZE,
    STATE_SIZE,
    NeuralSDE,
    TabulatedBrownian,
    assert_close,
    differentiate,
    differentiate_twice,
    make_initial_state,
)
from torch.autograd import forward_ad

import pnode

STEP_SIZE = 1 / 16
TIMES = torch.tensor([0.0, 0.25, 0.6, 1.0], dtype=torch.float64)  # 0.6 lies inside a step.
GROWTH_RATE = 1.0
VOLATILITY = 0.5


def make_problem(noise_type="diagonal", sde_type="ito"):
    """Return a model, an initial state, a Brownian path, and the tensors that need gradients."""
    model = NeuralSDE(noise_type, sde_type)
    y0 = make_initial_state()
    return model, y0, TabulatedBrownian(BATCH_SIZE, model.channel_count), [y0, *model.parameters()]


def solve(equation, y0, t=TIMES, **settings):
    return pnode.solve(equation, y0, t, step_size=STEP_SIZE, **settings).ys


def solve_with_torchsde(model, y0, brownian, method):
    return torchsde.sdeint(model, y0, TIMES, brownian, method, dt=STEP_SIZE)


def make_geometric_motion(sde_type):
    """Return the equation whose solution is exp((rate - volatility^2 / 2) t + volatility W)."""
    rate = GROWTH_RATE if sde_type == "ito" else GROWTH_RATE - VOLATILITY**2 / 2
    return pnode.SDE(lambda t, y: rate * y, lambda t, y: VOLATILITY * y, sde_type=sde_type)


def fit_order(step_counts, errors):
    return -np.polyfit(np.log(step_counts), np.log(errors), 1)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "sde_type", "order"),
    [
        ("euler", "ito", 0.5),
        ("milstein", "ito", 1),
        ("milstein", "stratonovich", 1),
        ("midpoint", "stratonovich", 1),
        ("heun", "stratonovich", 1),
    ],
)
def test_strong_order_on_geometric_brownian_motion(method, sde_type, order):
    brownian = TabulatedBrownian(2000, step_count=512)
    exact = torch.exp(GROWTH_RATE - VOLATILITY**2 / 2 + VOLATILITY * brownian(0, 1))
    step_counts = [64, 128, 256, 512]
    errors = []
    for step_count in step_counts:
        settings = {"method": method, "step_size": 1 / step_count, "brownian": brownian}
        ys = pnode.solve(make_geometric_motion(sde_type), torch.ones(2000), [0, 1], **settings).ys
        errors.append((ys[-1] - exact).abs().mean())
    assert fit_order(step_counts, errors) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize(
    ("method", "sde_type"),
    [("euler", "ito"), ("milstein", "ito"), ("midpoint", "stratonovich"), ("heun", "stratonovich")],
)
def test_weak_order_on_geometric_brownian_motion_is_one(method, sde_type):
    """The steps multiply y by independent factors, whose moments Gauss quadrature gives exactly."""
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(8))
    step_counts = [64, 128, 256, 512]
    errors = []
    for step_count in step_counts:
        factors = pnode.solve(
            make_geometric_motion(sde_type),
            torch.ones(8),
            [0, 1 / step_count],
            method=method,
            brownian=lambda t0, t1: nodes * math.sqrt(t1 - t0),
        ).ys[-1]
        second_moment = (factors.square() @ weights / weights.sum()) ** step_count
        errors.append(abs(second_moment - math.exp(2 * GROWTH_RATE + VOLATILITY**2)))
    assert fit_order(step_counts, errors) == pytest.approx(1, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("sde_type", ["ito", "stratonovich"])
def test_default_noise_gives_moments_of_geometric_brownian_motion(sde_type):
    ys = pnode.solve(make_geometric_motion(sde_type), torch.ones(20_000), [0, 1], step_size=0.01).ys
    assert ys[-1].mean() == pytest.approx(math.exp(GROWTH_RATE), rel=0.02)
    assert ys[-1].log().std() == pytest.approx(VOLATILITY, rel=0.03)


@pytest.mark.parametrize(
    ("noise_type", "sde_type", "method"),
    [
        ("diagonal", "ito", "euler"),
        ("diagonal", "ito", "milstein"),
        ("diagonal", "stratonovich", "milstein"),
        ("diagonal", "stratonovich", "midpoint"),
        ("scalar", "ito", "euler"),
        ("scalar", "stratonovich", "heun"),
        ("additive", "ito", "milstein"),
        ("additive", "stratonovich", "midpoint"),
        ("general", "ito", "euler"),
        ("general", "stratonovich", "heun"),
    ],
)
def test_default_trace_matches_backpropagation_through_torchsde(noise_type, sde_type, method):
    model, y0, brownian, inputs = make_problem(noise_type, sde_type)
    solution = pnode.solve(
        model.make_equation(), y0, TIMES, method=method, step_size=STEP_SIZE, brownian=brownian
    )
    expected = differentiate(solve_with_torchsde(model, y0, brownian, method), inputs)
    assert_close(differentiate(solution.ys, inputs), expected)
    assert solution.stats.compiler == "trace"


@pytest.mark.slow
@pytest.mark.parametrize(("sde_type", "method"), [("ito", "milstein"), ("stratonovich", "heun")])
def test_every_storage_matches_torchsde(sde_type, method, solver_config):
    model, y0, brownian, inputs = make_problem("diagonal", sde_type)
    ys = solve(model.make_equation(), y0, method=method, brownian=brownian, **solver_config)
    expected = differentiate(solve_with_torchsde(model, y0, brownian, method), inputs)
    assert_close(differentiate(ys, inputs), expected)


def test_memory_budget_with_brownian_interval_matches_torchsde():
    model, y0, _, inputs = make_problem("general")
    brownian = torchsde.BrownianInterval(0.0, 1.0, (BATCH_SIZE, 2), cache_size=4)
    settings = {"brownian": brownian, "checkpoints": pnode.Checkpoints(ram=2)}
    solution = pnode.solve(model.make_equation(), y0, TIMES, step_size=STEP_SIZE, **settings)
    actual = differentiate(solution.ys, inputs)
    assert_close(actual, differentiate(solve_with_torchsde(model, y0, brownian, "euler"), inputs))
    assert solution.stats.recomputed_steps > solution.stats.steps


def record_default_noise(shape, seed):
    """Return the default noise of `solve` for a seed, as a function for `brownian`."""
    grid = torch.arange(0, 1 + STEP_SIZE, STEP_SIZE)
    equation = pnode.SDE(lambda t, y: 0 * y, lambda t, y: torch.ones_like(y))
    brownian = TabulatedBrownian(*shape)
    torch.manual_seed(seed)
    brownian.path = solve(equation, torch.zeros(shape), grid)
    return brownian


def test_recomputed_steps_have_the_same_default_noise(solver_config):
    model, y0, _, inputs = make_problem()
    brownian = record_default_noise(y0.shape, seed=5)
    torch.manual_seed(5)
    ys = solve(model.make_equation(), y0, **solver_config)
    expected = differentiate(solve_with_torchsde(model, y0, brownian, "euler"), inputs)
    assert_close(differentiate(ys, inputs), expected)


def test_default_noise_is_white_and_differs_between_solves():
    first, second = (record_default_noise((4000,), seed).path.diff(dim=0) for seed in (1, 2))
    increments = torch.cat([first, second]) / STEP_SIZE**0.5
    assert (increments @ increments.T / 4000 - torch.eye(32)).abs().max() < 0.08
    equation = pnode.SDE(lambda t, y: 0 * y, lambda t, y: torch.ones_like(y))
    long_path = solve(equation, torch.zeros(2), torch.arange(0, 10, STEP_SIZE))
    assert len(long_path.diff(dim=0).round(decimals=10).unique()) == 2 * (len(long_path) - 1)
    assert not solve(equation, torch.ones(2)).equal(solve(equation, torch.ones(2)))


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("euler", {}),
        ("euler", {"compile": True}),
        ("milstein", {}),
        ("euler", {"compile": False, "checkpoints": pnode.Checkpoints(ram=2)}),
    ],
)
def test_second_derivative_sees_the_same_default_noise(method, settings):
    model, y0, _, inputs = make_problem()
    brownian = record_default_noise(y0.shape, seed=5)
    torch.manual_seed(5)
    actual = differentiate_twice(
        solve(model.make_equation(), y0, method=method, **settings), inputs
    )
    expected = differentiate_twice(solve_with_torchsde(model, y0, brownian, method), inputs)
    assert_close(actual, expected)


@pytest.mark.parametrize("method", ["euler", "milstein"])
def test_forward_mode_sees_the_same_default_noise_while_another_thread_runs(method):
    model, y0, _, _ = make_problem()
    brownian = record_default_noise(y0.shape, seed=5)
    direction = torch.randn_like(y0)
    expected = torch.autograd.functional.jvp(
        lambda y: solve_with_torchsde(model, y, brownian, method), y0, direction
    )
    is_finished = threading.Event()
    thread = threading.Thread(target=is_finished.wait)
    thread.start()
    torch.manual_seed(5)
    try:
        with forward_ad.dual_level():
            dual = solve(model.make_equation(), forward_ad.make_dual(y0, direction), method=method)
            assert_close(tuple(forward_ad.unpack_dual(dual)), expected)
    finally:
        is_finished.set()
        thread.join()


def test_online_sensitivity_matches_torchsde():
    model, y0, brownian, _ = make_problem()
    online = pnode.OnlineSensitivity(
        model.make_equation(), y0.detach(), 0, model.scale, step_size=STEP_SIZE, brownian=brownian
    )
    online.advance(0.5)
    y, (jacobian,) = online.advance(1.0)
    expected = solve_with_torchsde(model, y0, brownian, "euler")[-1]
    assert_close(y, expected)
    assert_close(jacobian.sum((0, 1)), torch.autograd.grad(expected.sum(), model.scale)[0])


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("compile", [None, False])
def test_milstein_keeps_its_term_without_gradients(context, compile):
    model, y0, brownian, _ = make_problem()
    expected = solve_with_torchsde(model, y0, brownian, "milstein")
    with context():
        ys = solve(model.make_equation(), y0, method="milstein", brownian=brownian, compile=compile)
    assert_close(ys, expected)


def test_milstein_gives_parameter_gradients_for_a_constant_initial_state():
    model, y0, brownian, (_, *parameters) = make_problem()
    settings = {"method": "milstein", "brownian": brownian, "compile": False}
    actual = differentiate(solve(model.make_equation(), y0.detach(), **settings), parameters)
    expected = differentiate(solve_with_torchsde(model, y0, brownian, "milstein"), parameters)
    assert_close(actual, expected)


def make_stiff_equation(diffusivity, volatility, sde_type="ito"):
    """Return a stochastic heat equation on 12 points, and the matrix of its stiff term."""
    identity = torch.eye(12)
    laplacian = 144 * (identity.roll(1, 0) - 2 * identity + identity.roll(-1, 0))
    drift = pnode.IMEX(lambda t, y: diffusivity * y @ laplacian, lambda t, y: y - y**3)
    return pnode.SDE(drift, lambda t, y: volatility * y, sde_type=sde_type), laplacian


@pytest.mark.slow
@pytest.mark.parametrize("solver_config", ["graphs", "few-states", "traced-graphs"], indirect=True)
def test_imex_drift_matches_semi_implicit_euler_maruyama(solver_config):
    inputs = [torch.tensor(x, requires_grad=True) for x in (2.0, 0.5, np.linspace(0, 1, 12))]
    diffusivity, volatility, y = inputs
    equation, laplacian = make_stiff_equation(diffusivity, volatility)
    brownian = TabulatedBrownian(12)
    actual = solve(equation, y, [0, 1], brownian=brownian, **solver_config)[-1]
    matrix = torch.eye(12) - STEP_SIZE * diffusivity * laplacian
    for t in torch.arange(0, 1, STEP_SIZE):
        noise_term = volatility * y * brownian(t, t + STEP_SIZE)
        y = torch.linalg.solve(matrix, y + STEP_SIZE * (y - y**3) + noise_term)
    assert_close(differentiate(actual, inputs), differentiate(y, inputs), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, "implicit_midpoint", "rk4"])
def test_stratonovich_imex_drift_converges(method):
    rate = torch.tensor(-2.0, requires_grad=True)
    drift = pnode.IMEX(lambda t, y: rate * y, lambda t, y: y)
    equation = pnode.SDE(drift, lambda t, y: 0.5 * y, sde_type="stratonovich")
    brownian = TabulatedBrownian(4)
    settings = {"method": method, "step_size": 1 / 64, "brownian": brownian}
    actual = pnode.solve(equation, torch.ones(4), [0, 1], **settings).ys[-1]
    expected = torch.exp(rate + 1 + 0.5 * brownian(0, 1))
    assert_close(differentiate(actual, rate), differentiate(expected, rate), 5e-3)


@pytest.mark.slow
def test_imex1_has_order_one_without_noise():
    equation = pnode.IMEX(lambda t, y: -3 * y, lambda t, y: y * t.cos())
    t = torch.tensor([0, 0.33, 1])
    step_counts = [32, 64, 128]
    errors = [
        pnode.solve(equation, torch.ones(()), t, method="imex1", step_size=1 / step_count).ys
        - torch.exp(t.sin() - 3 * t)
        for step_count in step_counts
    ]
    assert fit_order(step_counts, [x.norm() for x in errors]) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("method", ["euler", "milstein"])
def test_decreasing_time_equals_the_reflected_equation(method):
    model, y0, brownian, inputs = make_problem()
    reflected = pnode.SDE(lambda t, y: -model.f(-t, y), lambda t, y: -model.g(-t, y))
    ys = solve(reflected, y0, -TIMES, method=method, brownian=lambda t0, t1: brownian(-t1, -t0))
    expected = differentiate(solve_with_torchsde(model, y0, brownian, method), inputs)
    assert_close(differentiate(ys, inputs), expected)


@pytest.mark.parametrize(("noise_type", "method"), [("diagonal", "milstein"), ("general", "euler")])
def test_nested_state_equals_the_concatenated_one(noise_type, method):
    model, y0, brownian, inputs = make_problem(noise_type)

    def split(x):
        return {"q": x[:, :1], "p": x[:, 1:]}

    def wrap(function):
        return lambda t, y: split(function(t, torch.cat([y["q"], y["p"]], 1)))

    def get_increment(t0, t1):
        return split(brownian(t0, t1)) if noise_type == "diagonal" else brownian(t0, t1)

    equation = pnode.SDE(wrap(model.f), wrap(model.g), noise_type)
    ys = solve(equation, split(y0), method=method, brownian=get_increment)
    expected = differentiate(solve_with_torchsde(model, y0, brownian, method), inputs)
    assert_close(differentiate(torch.cat([ys["q"], ys["p"]], -1), inputs), expected)


def test_float32_matches_torchsde():
    torch.set_default_dtype(torch.float32)
    model, y0, brownian, inputs = make_problem("general", "stratonovich")
    ys = solve(model.make_equation(), y0, brownian=brownian)
    expected = torchsde.sdeint(model, y0, TIMES.float(), brownian, dt=STEP_SIZE)
    assert_close(differentiate(ys, inputs), differentiate(expected, inputs), 2e-5)


def test_complex_state_has_real_noise():
    equation = pnode.SDE(lambda t, y: 0 * y, lambda t, y: 1j * y, sde_type="stratonovich")
    ys = solve(equation, torch.ones(5, dtype=torch.complex128), [0, 1], method="rk4")
    assert_close(ys.abs(), torch.ones(2, 5), 1e-3)
    assert ys[-1].angle().std() > 0.1


def test_cost_equals_an_additional_state():
    model, y0, brownian, inputs = make_problem(sde_type="stratonovich")
    settings = {"step_size": STEP_SIZE, "method": "heun"}
    cost = pnode.solve(
        model.make_equation(), y0, [0, 1], brownian=brownian, cost=lambda t, y: y**2, **settings
    ).cost
    extended = pnode.SDE(
        lambda t, y: (model.f(t, y[0]), y[0] ** 2),
        lambda t, y: (model.g(t, y[0]), 0 * y[1]),
        sde_type="stratonovich",
    )
    settings["brownian"] = lambda t0, t1: (brownian(t0, t1),) * 2
    _, integrals = pnode.solve(extended, (y0, 0 * y0), [0, 1], **settings).ys
    assert_close(differentiate(cost, inputs), differentiate(integrals[-1], inputs))


@pytest.mark.parametrize("end_time", [50, math.inf])
def test_first_passage_time_has_the_gradient_of_finite_differences(end_time):
    def compute_passage_time(rate):
        torch.manual_seed(3)
        equation = pnode.SDE(lambda t, y: rate + 0 * y, lambda t, y: 0.3 * y.cos())
        settings = {"step_size": STEP_SIZE, "event": lambda t, y: y - 1}
        return pnode.solve(equation, torch.zeros(()), [0, end_time], **settings).event_t

    assert torch.autograd.gradcheck(compute_passage_time, torch.tensor(0.7, requires_grad=True))


def test_noise_after_a_reset_is_independent_of_the_noise_before_it():
    equation = pnode.SDE(lambda t, y: 0 * y, lambda t, y: torch.ones_like(y))
    event = pnode.Event(lambda t, y: t - 0.5, reset=lambda t, y: y)
    ys = solve(equation, torch.zeros(4000), [0, 0.25, 0.75, 1], event=event)
    assert (ys.diff(dim=0).cov() - torch.tensor([0.25, 0.5, 0.25]).diag()).abs().max() < 0.04


def test_dense_output_equals_the_outputs_of_the_same_noise():
    model, y0, brownian, inputs = make_problem(sde_type="stratonovich")
    settings = {"step_size": STEP_SIZE, "brownian": brownian, "dense_output": True}
    actual = pnode.solve(model.make_equation(), y0, [0, 1], **settings).evaluate(TIMES)
    expected = solve_with_torchsde(model, y0, brownian, "midpoint")
    assert_close(differentiate(actual, inputs), differentiate(expected, inputs))


def test_signal_in_the_drift_splits_steps_and_receives_gradients():
    values = torch.randn(2, requires_grad=True)
    signal = pnode.Signal([0, 0.3, 1], values, "hold")
    brownian = TabulatedBrownian()
    equation = pnode.SDE(lambda t, y: signal(t), lambda t, y: torch.ones_like(y))
    actual = solve(equation, torch.zeros(()), [0, 1], brownian=brownian)[-1]
    expected = 0.3 * values[0] + 0.7 * values[1] + brownian(0, 1)
    assert_close(differentiate(actual, values), differentiate(expected, values))


def test_layer_with_sde_survives_copying_and_pickling():
    model, y0, _, _ = make_problem()
    layer = pnode.NeuralODE(model.make_equation(), method="milstein", step_size=STEP_SIZE)
    results = []
    for duplicate in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        torch.manual_seed(1)
        results.append(duplicate(y0))
    assert results[0].equal(results[1]) and results[0].equal(results[2])


@pytest.mark.parametrize(
    ("noise_type", "sde_type", "settings", "message"),
    [
        ("diagonal", "ito", {"method": "heun"}, "converges to the solution for .*'stratonovich'"),
        ("general", "stratonovich", {"method": "euler"}, "Use method='midpoint'"),
        ("diagonal", "ito", {"method": "beuler"}, "converges to another equation"),
        ("diagonal", "ito", {"method": "imex1"}, "converges to another equation"),
        ("diagonal", "ito", {"petsc_options": "-ts_rk_type 4"}, "Use method='euler'"),
        ("general", "ito", {"method": "milstein"}, "milstein needs diagonal"),
        ("additive", "ito", {"method": "dopri5"}, "reuses the last slope"),
        ("additive", "ito", {"method": "adaptive_heun", "step_size": None}, "needs fixed steps"),
        ("diagonal", "ito", {"interp": "cubic"}, 'interp must be "linear"'),
        ("diagonal", "ito", {"method": "srk"}, "nearest .* method='milstein'"),
        ("diagonal", "ito", {"brownian": lambda t0, t1: torch.zeros(3)}, "increments of shape"),
    ],
)
def test_unsuitable_settings_raise_value_error(noise_type, sde_type, settings, message):
    model, y0, _, _ = make_problem(noise_type, sde_type)
    with pytest.raises(ValueError, match=message):
        pnode.solve(model.make_equation(), y0, TIMES, **{"step_size": STEP_SIZE} | settings)


def test_additive_noise_has_either_calculus_only_if_its_diffusion_ignores_the_state():
    model, y0, brownian, _ = make_problem("additive", "stratonovich")
    expected = solve_with_torchsde(model, y0, brownian, "heun")
    equation = pnode.SDE(model.f, model.g, "additive", "ito")
    assert_close(solve(equation, y0, method="heun", brownian=brownian), expected)
    equation = pnode.SDE(model.f, lambda t, y: y[..., None], "additive", "ito")
    with pytest.raises(ValueError, match="the diffusion reads y although"):
        solve(equation, y0, method="heun")


def test_default_method_needs_more_than_one_step():
    equation = make_geometric_motion("ito")
    assert pnode.solve(equation, torch.ones(1), TIMES).stats.steps == 3
    with pytest.raises(ValueError, match="Pass step_size or grid"):
        pnode.NeuralODE(equation)(torch.ones(1))


def test_stratonovich_milstein_rejects_a_coupled_diffusion():
    equation = pnode.SDE(lambda t, y: -y, lambda t, y: y.flip(0), sde_type="stratonovich")
    with pytest.raises(ValueError, match="depends on other entries"):
        solve(equation, torch.zeros(2), method="milstein")


@pytest.mark.parametrize(
    ("noise_type", "shape", "message"),
    [
        ("diagonal", (2, 3, 1), "diffusion returned shape"),
        ("general", (2, 3), "add a last dimension"),
        ("scalar", (2, 3, 2), "Scalar noise has one channel"),
        ("diagonl", (2, 3), "Did you mean 'diagonal'"),
    ],
)
def test_wrong_diffusion_raises_value_error(noise_type, shape, message):
    with pytest.raises(ValueError, match=message):
        solve(
            pnode.SDE(lambda t, y: y, lambda t, y: torch.ones(shape), noise_type), torch.ones(2, 3)
        )


def test_gradients_of_times_and_noise_raise_not_implemented_error():
    model, y0, _, _ = make_problem()
    with pytest.raises(NotImplementedError, match="no gradient for its times"):
        solve(model.make_equation(), y0, TIMES.clone().requires_grad_())
    with pytest.raises(NotImplementedError, match="increment that requires a gradient"):
        solve(model.make_equation(), y0, brownian=lambda t0, t1: (t1 - t0) * y0)


def test_brownian_that_is_not_repeatable_fails_recomputation():
    model, y0, _, _ = make_problem()
    generator = np.random.default_rng(0)
    ys = solve(
        model.make_equation(),
        y0,
        brownian=lambda t0, t1: torch.from_numpy(generator.normal(size=(BATCH_SIZE, STATE_SIZE))),
        checkpoints=pnode.Checkpoints(graphs=False),
    )
    with pytest.raises(pnode.SolverError, match="gave a different result"):
        ys.sum().backward()


def test_brownian_without_sde_raises_type_error():
    with pytest.raises(TypeError, match="brownian needs an equation with noise"):
        solve(lambda t, y: y, torch.ones(1), brownian=TabulatedBrownian(1))
