"""`sdeint` and `sdeint_adjoint` give the results of torchsde for the same arguments."""

from types import SimpleNamespace

import pytest
import torchsde
from driven_models import (
    BATCH_SIZE,
    NeuralSDE,
    TabulatedBrownian,
    assert_close,
    differentiate,
    make_initial_state,
)

import pnode

TIMES = [0.0, 0.3, 1.0]
STEP_SIZE = 1 / 8


def assert_matches_torchsde(sde, model, interface=pnode.sdeint, extra_channels=0, **keywords):
    y0 = make_initial_state()
    inputs = [y0, *model.parameters()]
    keywords |= {
        "bm": TabulatedBrownian(BATCH_SIZE, model.channel_count + extra_channels),
        "dt": STEP_SIZE,
    }
    expected = differentiate(torchsde.sdeint(sde, y0, TIMES, **keywords), inputs)
    assert_close(differentiate(interface(sde, y0, TIMES, **keywords), inputs), expected)


@pytest.mark.slow
@pytest.mark.parametrize("interface", [pnode.sdeint, pnode.sdeint_adjoint])
@pytest.mark.parametrize(
    ("noise_type", "sde_type", "method", "logqp"),
    [
        ("diagonal", "ito", "euler", True),
        ("diagonal", "stratonovich", "milstein", True),
        ("diagonal", "stratonovich", None, False),
        ("general", "ito", None, True),
        ("scalar", "stratonovich", "heun", True),
    ],
)
def test_results_and_gradients_match(interface, noise_type, sde_type, method, logqp):
    model = NeuralSDE(noise_type, sde_type)
    extra_channels = int(logqp and noise_type == "diagonal")
    assert_matches_torchsde(model, model, interface, extra_channels, method=method, logqp=logqp)


@pytest.mark.parametrize("noise_type", ["diagonal", "general"])
@pytest.mark.parametrize("method_names", [["f_and_g"], ["f", "g_prod"], ["f_and_g_prod"]])
def test_combined_methods_match(noise_type, method_names):
    model = NeuralSDE(noise_type)

    def g_prod(t, y, v):
        g = model.g(t, y)
        return g * v if noise_type == "diagonal" else (g @ v.unsqueeze(-1)).squeeze(-1)

    methods = {
        "f": model.f,
        "g_prod": g_prod,
        "f_and_g": lambda t, y: (model.f(t, y), model.g(t, y)),
        "f_and_g_prod": lambda t, y, v: (model.f(t, y), g_prod(t, y, v)),
    }
    attributes = {name: methods[name] for name in method_names}
    sde = SimpleNamespace(noise_type=noise_type, sde_type="ito", **attributes)
    assert_matches_torchsde(sde, model, method="euler")


def test_names_select_other_methods():
    model = NeuralSDE()
    names = {"drift": "h", "prior_drift": "f"}
    assert_matches_torchsde(model, model, extra_channels=1, method="euler", names=names, logqp=True)


def test_subclass_of_torchsde_base_class_runs_with_defaults():
    class Decay(torchsde.SDEIto):
        def f(self, t, y):
            return -y

        def g(self, t, y):
            return 0.5 * y

    sde = Decay("diagonal")
    y0 = make_initial_state()
    brownian = torchsde.BrownianInterval(0.0, 1.0, y0.shape)
    ys, extra_state = pnode.sdeint(sde, y0, TIMES, brownian, dt=STEP_SIZE, extra=True)
    assert_close(ys, torchsde.sdeint(sde, y0, TIMES, brownian, "milstein", STEP_SIZE))
    assert extra_state == ()


@pytest.mark.parametrize(
    ("noise_type", "keywords", "message"),
    [
        ("diagonal", {"method": "srk"}, "nearest is method='milstein'"),
        ("scalar", {"method": "srk"}, "nearest is method='euler'"),
        ("diagonal", {"method": "reversible_heun"}, "nearest .* method='heun'"),
        ("diagonal", {"method": "euler_heun"}, "nearest .* method='heun'"),
        ("general", {"method": "log_ode"}, "nearest .* method='midpoint'"),
        ("diagonal", {"adaptive": True}, "needs fixed steps"),
        ("diagonal", {"options": {"grad_free": True}}, "no derivative-free Milstein"),
        ("diagonal", {"names": {"diffusion": "absent"}}, "needs the methods f and g"),
        ("diagonal", {"names": {"prior_drift": "absent"}, "logqp": True}, "the prior drift"),
    ],
)
def test_unsupported_arguments_raise_value_error(noise_type, keywords, message):
    with pytest.raises(ValueError, match=message):
        pnode.sdeint(NeuralSDE(noise_type), make_initial_state(), TIMES, **keywords)
