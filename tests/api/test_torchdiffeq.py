"""A program written for torchdiffeq runs after changing its import."""

import pytest
import torch
import torchdiffeq
from reference import VectorField, assert_same, with_gradients

import pnode

FIXED_GRID_OPTIONS = {
    "outputs": None,
    "step_size": {"step_size": 0.125},
    "perturb": {"step_size": 0.125, "perturb": True},
    "linear": {"step_size": 0.3, "interp": "linear"},
    "cubic": {"step_size": 0.3, "interp": "cubic"},
    "grid": {"grid_constructor": lambda f, y0, t: torch.linspace(t[0], t[-1], 9)},
}
ADAPTIVE_METHODS = [
    pytest.param("adaptive_heun", marks=pytest.mark.slow),
    "fehlberg2",
    "bosh3",
    "dopri5",
    "dopri8",
]


def add_jumps(f):
    return lambda t, y: f(t, y) + (t > 0.5) - 2.0 * (t >= 0.75)


@pytest.mark.parametrize(
    ("options_name", "method", "direction", "odeint"),
    [
        ("outputs", "euler", 1, pnode.odeint),
        ("outputs", "midpoint", -1, pnode.odeint_adjoint),
        ("outputs", "heun2", 1, pnode.odeint),
        ("step_size", "heun3", 1, pnode.odeint_adjoint),
        ("step_size", "rk4", -1, pnode.odeint),
        ("step_size", "euler", -1, pnode.odeint_adjoint),
        ("perturb", "midpoint", 1, pnode.odeint),
        ("perturb", "heun2", -1, pnode.odeint_adjoint),
        ("perturb", "heun3", 1, pnode.odeint),
        ("linear", "rk4", 1, pnode.odeint_adjoint),
        ("linear", "euler", -1, pnode.odeint),
        ("linear", "midpoint", -1, pnode.odeint_adjoint),
        ("cubic", "heun2", 1, pnode.odeint),
        ("cubic", "heun3", -1, pnode.odeint_adjoint),
        ("cubic", "rk4", 1, pnode.odeint),
        ("grid", "euler", 1, pnode.odeint_adjoint),
        ("grid", "midpoint", -1, pnode.odeint),
        ("grid", "heun2", -1, pnode.odeint_adjoint),
    ],
)
def test_fixed_grid_results_match_torchdiffeq(options_name, method, direction, odeint):
    options = FIXED_GRID_OPTIONS[options_name]
    f = VectorField()
    y0 = torch.randn(2, 3, requires_grad=True)
    t = torch.tensor([0.0, 0.25, 0.5, 1.0][::direction])
    inputs = [y0, *f.parameters()]
    actual, expected = (
        with_gradients(solve(add_jumps(f), y0, t, method=method, options=options), inputs)
        for solve in (odeint, torchdiffeq.odeint)
    )
    assert_same(actual, expected, 1e-12)


@pytest.mark.parametrize("method", ["bosh3", "dopri5", "dopri8"])
def test_adaptive_tableaus_match_torchdiffeq(method):
    f = VectorField()
    y0 = torch.randn(3)
    t = torch.tensor([0.0, 1.0])
    fixed_step_options = {"first_step": 0.25, "min_step": 0.25, "max_step": 0.25}
    actual, expected = (
        library.odeint(f, y0, t, method=method, options=fixed_step_options)
        for library in (pnode, torchdiffeq)
    )
    assert_same(actual, expected, 1e-12)


@pytest.mark.parametrize("method", ADAPTIVE_METHODS)
def test_equal_tolerances_give_similar_step_counts(method):
    f = VectorField()
    t = torch.tensor([0.0, 4.0])
    y0 = (torch.randn(50, 3), torch.randn(1))
    steps = []

    def tuple_rhs(t, y):
        return f(t, y[0]), torch.cos(6 * t) * y[1]

    tuple_rhs.callback_accept_step = lambda t, y, dt: steps.append(dt)
    torchdiffeq.odeint(tuple_rhs, y0, t, method=method, rtol=1e-5, atol=1e-5)
    expected = len(steps)
    actual = pnode.solve(tuple_rhs, y0, t, method=method, rtol=1e-5, atol=1e-5).stats.steps
    assert actual == pytest.approx(expected, rel=0.15, abs=2)


class RecordingField(VectorField):
    def __init__(self):
        super().__init__()
        self.attempted = []
        self.accepted = []
        self.rejected = []

    def callback_step(self, t0, y0, dt):
        self.attempted.append((t0.item(), dt.item()))

    def callback_accept_step(self, t0, y0, dt):
        self.accepted.append((t0.item(), dt.item(), y0))

    def callback_reject_step(self, t0, y0, dt):
        self.rejected.append((t0.item(), dt.item()))


def record_steps(**options):
    f = RecordingField()
    pnode.odeint(f, torch.ones(3), torch.tensor([0.0, 3.0]), options=options)
    return f


def record_step_sizes(**options):
    return [dt for _, dt, _ in record_steps(**options).accepted]


def test_step_size_options_control_the_steps():
    assert record_step_sizes(first_step=0.01)[0] == 0.01
    assert max(record_step_sizes(max_step=0.05)) <= 0.05 * (1 + 1e-11)
    assert record_step_sizes(min_step=1.0) == [1, 1, 1]
    assert record_step_sizes(first_step=1e-4, ifactor=2)[:3] == pytest.approx([1e-4, 2e-4, 4e-4])
    assert [dt for _, dt in record_steps(first_step=3, dfactor=0.5).attempted[:3]] == [3, 1.5, 0.75]
    assert len(record_step_sizes(safety=0.2)) > 2 * len(record_step_sizes(dtype=torch.float32))
    f = record_steps(step_t=torch.tensor([0.7, 5.0]), jump_t=torch.tensor([1.1]))
    assert {0.7, 1.1} < {t for t, _, _ in f.accepted}


def test_max_num_steps_counts_between_outputs():
    f = VectorField()
    y0 = torch.ones(3)
    options = {"max_step": 0.1, "max_num_steps": 8}
    assert pnode.odeint(f, y0, torch.linspace(0, 3, 13), options=options).shape == (13, 3)
    with pytest.raises(pnode.SolverError, match="max_num_steps"):
        pnode.odeint(f, y0, torch.tensor([0.0, 3.0]), options=options)


def slow_and_fast(t, y):
    return -y[0], torch.cos(50 * t).expand_as(y[1])


@pytest.mark.parametrize(
    "relaxed_settings",
    [
        {"rtol": (1e-7, 1.0), "atol": (1e-9, 1e3)},
        {"atol": [torch.full((2,), 1e-9), torch.tensor(1e3)]},
        {"norm": lambda y: y[0].abs().max()},
    ],
)
def test_per_leaf_tolerance_or_norm_relaxes_error_control(relaxed_settings):
    y0 = torch.ones(2), torch.zeros(1)
    strict, loose = (
        pnode.solve(slow_and_fast, y0, [0, 1], **settings) for settings in ({}, relaxed_settings)
    )
    assert loose.stats.steps < strict.stats.steps / 5
    assert_same(loose.ys[0], strict.ys[0], 1e-6)


def test_per_element_tolerance_relaxes_error_control():
    def f(t, y):
        return torch.stack(slow_and_fast(t, y))

    strict, loose = (
        pnode.solve(f, torch.ones(2), [0, 1], atol=atol)
        for atol in (1e-9, torch.tensor([1e-9, 1e3]))
    )
    assert loose.stats.steps < strict.stats.steps / 5


@pytest.mark.parametrize(
    ("direction", "solver_config"),
    [
        (1, "graphs"),
        pytest.param(-1, "states", marks=pytest.mark.slow),
        (1, "few-states"),
        pytest.param(-1, "stages", marks=pytest.mark.slow),
        (1, "petsc"),
        (-1, "traced-graphs"),
        (1, "traced-states"),
        pytest.param(-1, "traced-few-states", marks=pytest.mark.slow),
    ],
    indirect=["solver_config"],
)
def test_callbacks_receive_each_step(direction, solver_config):
    f = RecordingField()
    y0 = torch.randn(3, requires_grad=True)
    adjoint_calls = []
    f.callback_step_adjoint = lambda t, state, dt: adjoint_calls.append(
        (t.item(), dt.item(), state)
    )
    solution = pnode.solve(f, y0, [0, 3 * direction], first_step=3, **solver_config)
    assert len(f.accepted) == solution.stats.steps
    assert len(f.rejected) == solution.stats.rejected_steps > 0
    assert sorted(f.attempted) == sorted(f.rejected + [step[:2] for step in f.accepted])
    assert torch.equal(f.accepted[0][2], y0)
    assert not adjoint_calls

    solution.ys[-1].sum().backward()
    ends = [t + direction * dt for t, dt, _ in reversed(f.accepted)]
    assert [t for t, _, _ in adjoint_calls] == pytest.approx(ends)
    assert_same(adjoint_calls[0][2][1:], (solution.ys[-1], torch.ones(3)))


def test_callback_may_change_f_between_fixed_steps():
    def run(odeint):
        def f(t, y):
            return f.rate * y

        f.callback_step = lambda t, y, dt: setattr(f, "rate", t.item())
        t = torch.tensor([0.0, 0.3, 1.0])
        options = {"step_size": 0.25, "interp": "cubic"}
        return odeint(f, torch.ones(1), t, method="rk4", options=options)

    assert_same(run(pnode.odeint), run(torchdiffeq.odeint))


@pytest.mark.parametrize(
    ("name", "method"),
    [("accept_step", "rk4"), ("reject_step", "euler"), ("reject_step_adjoint", "dopri5")],
)
def test_inapplicable_callback_warns(name, method):
    f = VectorField()
    setattr(f, f"callback_{name}", pytest.fail)
    with pytest.warns(UserWarning, match=f"callback_{name} is never called"):
        pnode.odeint_adjoint(f, torch.ones(3), [0, 1], method=method).sum().backward()


def test_inapplicable_option_warns():
    with pytest.warns(UserWarning, match="first_step: no effect"):
        pnode.odeint(
            VectorField(), torch.ones(3), [0, 1], method="rk4", options={"first_step": 0.1}
        )


def test_adjoint_arguments_are_ignored():
    f = VectorField()
    y0 = torch.randn(3)
    t = torch.tensor([0.0, 1.0])
    ys = pnode.odeint_adjoint(
        f,
        y0,
        t,
        adjoint_rtol=1.0,
        adjoint_atol=1.0,
        adjoint_method="euler",
        adjoint_options={"norm": "seminorm"},
        adjoint_params=tuple(f.parameters()),
    )
    expected = with_gradients(pnode.odeint(f, y0, t), f.parameters())
    assert_same(with_gradients(ys, f.parameters()), expected, 1e-13)


def test_slope_of_tuple_leaf_may_omit_singleton_dimension():
    def f(t, y):
        return (-y[0], y[0].sum(1))

    arguments = f, (torch.ones(4, 2), torch.zeros(4, 1)), torch.tensor([0.0, 1.0])
    assert_same(*(library.odeint(*arguments, method="rk4") for library in (pnode, torchdiffeq)))
