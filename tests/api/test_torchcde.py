"""`cdeint` gives the results of torchcde for the same arguments."""

import importlib.util
import math
import sys

import pytest
import torch
import torchcde
from driven_models import (
    BATCH_SIZE,
    ControlledField,
    assert_close,
    differentiate,
    make_initial_state,
)

import pnode

SAMPLE_COUNT = 6
TIMES = torch.tensor([0.0, 2.0, 5.0], dtype=torch.float64)
FIXED_STEPS = {"method": "rk4", "options": {"step_size": 0.25}}


def make_samples():
    samples = 0.5 * torch.randn(BATCH_SIZE, SAMPLE_COUNT, 2)
    samples[0, 2, 0] = samples[1, 3:5, 1] = math.nan
    return samples


def make_spline(samples):
    coefficients = torchcde.hermite_cubic_coefficients_with_backward_differences(samples)
    return torchcde.CubicSpline(coefficients)


def make_linear_control(samples):
    return torchcde.LinearInterpolation(torchcde.linear_interpolation_coeffs(samples))


@pytest.mark.parametrize("make_control", [make_spline, make_linear_control])
@pytest.mark.parametrize(
    ("learns_samples", "adjoint", "keywords"),
    [
        (False, False, FIXED_STEPS),
        (False, True, FIXED_STEPS),
        (True, True, FIXED_STEPS),
        (False, True, {"backend": "torchsde", "dt": 0.375}),
    ],
)
def test_fixed_steps_match(make_control, learns_samples, adjoint, keywords):
    samples = make_samples().requires_grad_(learns_samples)
    field = ControlledField()
    z0 = make_initial_state()
    inputs = [z0, *field.parameters(), *[samples] * learns_samples]
    actual = pnode.cdeint(make_control(samples), field, z0, TIMES, adjoint, **keywords)
    expected = torchcde.cdeint(make_control(samples), field, z0, TIMES, adjoint=False, **keywords)
    assert_close(differentiate(actual, inputs), differentiate(expected, inputs))


@pytest.mark.slow
def test_signal_with_missing_values_matches_torchcde_with_jumps():
    samples = make_samples().requires_grad_()
    field = ControlledField()
    z0 = make_initial_state()
    inputs = [z0, samples, *field.parameters()]
    knots = torch.arange(float(SAMPLE_COUNT))
    tolerances = {"adjoint": False, "rtol": 1e-7, "atol": 1e-9}
    actual = pnode.cdeint(
        pnode.Signal(knots, samples.transpose(0, 1)), field, z0, TIMES, **tolerances
    )
    expected = torchcde.cdeint(
        make_linear_control(samples), field, z0, TIMES, options={"jump_t": knots}, **tolerances
    )
    assert_close(differentiate(actual, inputs), differentiate(expected, inputs), 1e-4)


@pytest.mark.slow
def test_default_adaptive_steps_meet_their_tolerance():
    control = make_spline(make_samples())
    field = ControlledField()
    z0 = make_initial_state()
    actual = pnode.cdeint(control, field, z0, TIMES, adjoint_params=(), adjoint_rtol=1)
    fine_steps = {"adjoint": False, "method": "rk4", "options": {"step_size": 1 / 16}}
    expected = torchcde.cdeint(control, field, z0, TIMES, **fine_steps)
    assert_close(differentiate(actual, z0), differentiate(expected, z0), 3e-2)


def test_tuple_state_and_product_method_match():
    control = torchcde.TupleControl(make_spline(make_samples()), make_spline(make_samples()))
    field = ControlledField()
    z0 = make_initial_state(), make_initial_state()

    def compute_fields(t, z):
        return field(t, z[1]), field(t, z[0])

    class Product:
        def prod(self, t, z, derivative):
            return z[1] * derivative[0][:, :1], -z[0] * derivative[1][:, 1:]

    for func in (compute_fields, Product()):
        actual, expected = (
            differentiate(cdeint(control, func, z0, TIMES, adjoint=False, **FIXED_STEPS), z0)
            for cdeint in (pnode.cdeint, torchcde.cdeint)
        )
        assert_close(actual, expected)


def test_absent_method_or_backend_raises_value_error():
    arguments = make_spline(make_samples()), ControlledField(), make_initial_state(), TIMES
    with pytest.raises(ValueError, match=r"nearest .* method='heun'"):
        pnode.cdeint(*arguments, backend="torchsde", method="reversible_heun", dt=1)
    with pytest.raises(ValueError, match="Unknown backend"):
        pnode.cdeint(*arguments, backend="diffrax")


def test_library_that_imports_torchdiffeq_runs_on_pnode(monkeypatch):
    """The library is a second copy of torchcde's solver module."""
    monkeypatch.setitem(sys.modules, "torchdiffeq", pnode)
    spec = importlib.util.find_spec("torchcde.solver")
    solver = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(solver)
    assert solver.torchdiffeq is pnode

    field = ControlledField()
    z0 = make_initial_state()
    arguments = make_spline(make_samples()), field, z0, TIMES
    actual = solver.cdeint(*arguments, **FIXED_STEPS)
    expected = torchcde.cdeint(*arguments, adjoint=False, **FIXED_STEPS)
    inputs = [z0, *field.parameters()]
    assert_close(differentiate(actual, inputs), differentiate(expected, inputs))
