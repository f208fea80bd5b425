"""One scenario for each feature, whose results must be equal on all devices.

A scenario takes a `TensorFactory` and keywords of `solve`, and returns the tensors to compare.
"""

from functools import partial

import torch
from reference import VectorField, compute_loss, with_gradients
from torch import nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import pnode

TIMES = [0, 0.33, 0.71, 1]
FIXED_STEPS = {"method": "rk4", "step_size": 0.125}
FEW_CHECKPOINTS = pnode.Checkpoints(ram=2)
SCENARIOS = {}


class TensorFactory:
    """Creates tensors and models on one device, with the same random values for any device."""

    def __init__(self, device, dtype=torch.float64):
        self.device = torch.device(device)
        self.dtype = dtype
        torch.manual_seed(0)

    def move(self, tensor_or_module):
        return tensor_or_module.to(self.device, self.dtype)

    def make_leaf(self, values):
        return self.move(torch.as_tensor(values)).requires_grad_()

    def make_random_leaf(self, *shape):
        return self.make_leaf(torch.randn(shape))

    def make_problem(self, *hidden_layers):
        """Return f, y0, and the tensors with respect to which to differentiate."""
        f = self.move(VectorField(*hidden_layers))
        y0 = self.make_random_leaf(4, 3)
        return f, y0, [y0, *f.parameters()]


def move_to_cpu(tensors):
    return tree_map(torch.Tensor.cpu, tensors)


def differentiate_on_cpu(ys, inputs):
    """Return the outputs, and the gradients of a loss that is computed from them on the CPU."""
    return with_gradients(move_to_cpu(ys), inputs)


def register_scenario(function):
    """Add a function `run_<name>` to `SCENARIOS` under `<name>`."""
    SCENARIOS[function.__name__.removeprefix("run_")] = function
    return function


def run_ode(factory, **settings):
    f, y0, inputs = factory.make_problem()
    return differentiate_on_cpu(pnode.solve(f, y0, TIMES, **settings).ys, inputs)


SCENARIOS |= {
    name: partial(run_ode, **settings)
    for name, settings in {
        "fixed": FIXED_STEPS,
        "adaptive": {"rtol": 1e-6, "first_step": 1.0},
        "budget": {"step_size": 0.03, "checkpoints": pnode.Checkpoints("128KiB")},
        "stages": {"step_size": 0.1, "checkpoints": pnode.Checkpoints(ram=3, stages=True)},
        "trajectory": {**FIXED_STEPS, "options_prefix": "strided_"},
        "stiff": {"method": "stiff", "step_size": 0.25},
        "stiff_adaptive": {"method": "stiff", "rtol": 1e-4, "atol": 1e-4},
        "stiff_dense": {"method": "cn", "step_size": 0.25, "linear_solver": "dense"},
        "stiff_gmres": {"method": "cn", "step_size": 0.25, "linear_solver": "gmres"},
    }.items()
}


@register_scenario
def run_entry_points(factory, **settings):
    f, y0, inputs = factory.make_problem()
    t = factory.move(torch.tensor(TIMES))
    options = {"method": "rk4", "options": {"step_size": 0.1}, **settings}
    ys = [odeint(f, y0, t, **options) for odeint in (pnode.odeint, pnode.odeint_adjoint)]
    return differentiate_on_cpu([*ys, pnode.NeuralODE(f, **FIXED_STEPS, **settings)(y0)], inputs)


@register_scenario
def run_inference(factory, **settings):
    f, y0, _ = factory.make_problem()
    with torch.inference_mode():
        return [
            pnode.solve(f, y0, TIMES, method=method, step_size=0.25, **settings).ys
            for method in ("rk4", "cn")
        ]


@register_scenario
def run_learned_times(factory, **settings):
    f, y0, inputs = factory.make_problem()
    times = factory.make_leaf(TIMES[::-1]), torch.tensor(TIMES, requires_grad=True)
    ys = [pnode.solve(f, y0, t, **FIXED_STEPS, **settings).ys for t in times]
    return differentiate_on_cpu(ys, [*inputs, *times])


@register_scenario
def run_tuple_with_complex_leaf(factory, **settings):
    w = factory.make_random_leaf(3, 3)
    x0 = factory.make_random_leaf(5)
    z0 = factory.make_random_leaf(4, 3, 2)

    def f(t, y):
        x, z = y
        return z.abs().mean() - x * t, 1j * z @ (w + 0.1j) * x.mean()

    ys = pnode.solve(f, (x0, torch.view_as_complex(z0)), TIMES, **FIXED_STEPS, **settings).ys
    return differentiate_on_cpu(ys, [w, x0, z0])


@register_scenario
def run_leaves_on_two_devices(factory, **settings):
    f, y0, inputs = factory.make_problem()
    x0 = torch.ones(3, dtype=factory.dtype, device="cpu", requires_grad=True)

    def coupled_f(t, y):
        return f(t, y[0]) * factory.move(y[1]), -y[0].mean(0).cpu() * y[1]

    return differentiate_on_cpu(
        pnode.solve(coupled_f, (y0, x0), TIMES, **FIXED_STEPS, **settings).ys, [*inputs, x0]
    )


@register_scenario
def run_cpu_state_with_f_on_the_device(factory, **settings):
    f, y0, inputs = factory.make_problem()
    ys = pnode.solve(
        lambda t, y: f(factory.move(t), factory.move(y)).cpu(),
        y0.cpu(),
        TIMES,
        **FIXED_STEPS,
        **settings,
    ).ys
    return differentiate_on_cpu(ys, inputs)


@register_scenario
def run_convolution_and_batch_norm(factory, **settings):
    layers = nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.Tanh()
    net = factory.move(nn.Sequential(*layers, nn.Conv2d(4, 2, 1)))
    y0 = factory.make_random_leaf(3, 2, 5, 5)
    start = y0.contiguous(memory_format=torch.channels_last)
    ys = pnode.solve(
        lambda t, y: net(y), start, [0, 1], **FIXED_STEPS, checkpoints=FEW_CHECKPOINTS, **settings
    ).ys
    return differentiate_on_cpu(ys, [y0, *net.parameters()]), net[1].running_var


def run_flow(factory, **settings):
    """As in a continuous normalizing flow, f itself calls autograd."""
    field, y0, inputs = factory.make_problem()

    def f(t, y):
        with torch.enable_grad():
            x = y[0].requires_grad_()
            velocity = field(t, x)
            (product,) = torch.autograd.grad(velocity.sum(), x, create_graph=True)
        return velocity, product.sum(1)

    ys = pnode.solve(f, (y0, factory.move(torch.zeros(4))), TIMES, **settings).ys
    return differentiate_on_cpu(ys, inputs)


SCENARIOS["flow"] = partial(run_flow, **FIXED_STEPS)
SCENARIOS["flow_recomputed"] = partial(run_flow, **FIXED_STEPS, checkpoints=FEW_CHECKPOINTS)
SCENARIOS["flow_implicit"] = partial(run_flow, method="cn", step_size=0.25)


@register_scenario
def run_adapted_weights(factory, **settings):
    """The graph of the weights has nodes that autograd created during a backward pass."""
    w = factory.make_random_leaf(3, 3)
    y0 = factory.make_random_leaf(4, 3)
    adapted = w - 0.1 * torch.autograd.grad((y0 @ w).sin().sum(), w, create_graph=True)[0]
    ys = pnode.solve(lambda t, y: (y @ adapted).tanh() @ w, y0, TIMES, **FIXED_STEPS, **settings).ys
    return differentiate_on_cpu(ys, [w, y0])


@register_scenario
def run_activation_checkpoint(factory, **settings):
    f, y0, inputs = factory.make_problem()
    layer = pnode.NeuralODE(f, **FIXED_STEPS, **settings)
    return differentiate_on_cpu(
        checkpoint(lambda y: layer(y).sin(), y0, use_reentrant=False), inputs
    )


@register_scenario
def run_reentrant_checkpoint(factory, **settings):
    """The whole solve then runs on autograd's thread for the device."""
    f, y0, inputs = factory.make_problem()
    layer = pnode.NeuralODE(f, **FIXED_STEPS, checkpoints=FEW_CHECKPOINTS, **settings)
    compute_loss(checkpoint(layer, y0, use_reentrant=True)).backward()
    return [x.grad for x in inputs]


@register_scenario
def run_equilibrium(factory, **settings):
    w = factory.make_random_leaf(3, 3)
    y0 = factory.make_leaf(torch.zeros(4, 3))
    ys = pnode.solve(lambda t, y: (y @ w).sin(), y0, TIMES, rtol=1e-5, **settings).ys
    return with_gradients(ys.cpu() + 1, [y0])


@register_scenario
def run_imex(factory, **settings):
    f, y0, inputs = factory.make_problem()
    k = factory.make_leaf([1.0, 10.0, 100.0])
    equation = pnode.IMEX(lambda t, y: -k * y, f)
    ys = pnode.solve(equation, y0, TIMES, step_size=0.25, **settings).ys
    return differentiate_on_cpu(ys, [*inputs, k])


@register_scenario
def run_singular_mass(factory, **settings):
    k = factory.make_leaf(0.7)
    y0 = factory.make_leaf([[1.0, 0.3], [2.0, 0.1]])
    mass = factory.move(torch.tensor([[1.0, 0.5], [0.0, 0.0]]))

    def f(t, y):
        return torch.stack([-k * y[:, 1], y[:, 0].sin() - 2 * y[:, 1]], 1)

    ys = pnode.solve(pnode.ODE(f, mass=mass), y0, TIMES, step_size=0.25, **settings).ys
    return differentiate_on_cpu(ys, [k, y0])


@register_scenario
def run_dae_and_residual(factory, **settings):
    k = factory.make_leaf(0.7)
    q0 = factory.make_leaf([2.0, 1.0])
    dae = pnode.DAE(lambda t, q, r: -k * r, lambda t, q, r: r**3 + r - q)
    residual = pnode.Implicit(lambda t, y, slope: (2 + y.sin()) * slope + k * y)
    pairs = (dae, (q0, factory.move(torch.zeros(2)))), (residual, q0)
    ys = [pnode.solve(*pair, TIMES, step_size=0.25, **settings).ys for pair in pairs]
    return differentiate_on_cpu(ys, [k, q0])


@register_scenario
def run_user_preconditioner(factory, **settings):
    k = factory.make_leaf([1.0, 10.0, 100.0])
    y0 = factory.make_random_leaf(3)
    rates = k.detach()
    preconditioners = (
        lambda t, y, a: torch.diag(1 + a * rates),
        lambda t, y, a: lambda v, transposed: v / (1 + a * rates),
    )
    solve = partial(pnode.solve, lambda t, y: y.sin() - k * y, y0, TIMES, **settings)
    ys = [solve(method="cn", step_size=0.25, linear_solver=solver).ys for solver in preconditioners]
    return differentiate_on_cpu(ys, [k, y0])


@register_scenario
def run_delays(factory, **settings):
    f, y0, inputs = factory.make_problem()
    lags = factory.make_leaf([0.3, 0.47])
    history_scale = factory.make_random_leaf(4, 3)
    equation = pnode.DDE(
        lambda t, y, z: f(t, z[0]) - y * z[1], lags, lambda t: history_scale * t.cos()
    )
    ys = pnode.solve(equation, y0, TIMES, **FIXED_STEPS, checkpoints=FEW_CHECKPOINTS, **settings).ys
    return differentiate_on_cpu(ys, [*inputs, lags, history_scale])


@register_scenario
def run_delayed_algebraic(factory, **settings):
    k = factory.make_leaf(0.7)
    q0 = factory.make_random_leaf(2)
    lags = factory.move(pnode.Bounded([0.3, 0.47], 0.1, 1.0))

    def g(t, q, z):
        return z.sum(0) - q

    def h(t, q, z):
        return k * (q + z[0]).tanh()

    equation = pnode.DDAE(g, h, lags, factory.move(torch.ones(2)), sources=[1, 0])
    ys = pnode.solve(equation, q0, TIMES, **FIXED_STEPS, **settings).ys
    return differentiate_on_cpu(ys, [k, q0, *lags.parameters()])


@register_scenario
def run_signals(factory, **settings):
    samples = torch.linspace(-1, 2, 11)
    lag = factory.make_leaf(0.13)
    y0 = factory.make_random_leaf(3)
    # The last Signal is wide enough that its gradient is accumulated by rows.
    widths = {"hold": 3, "cubic": 3, "linear": 3000}
    signals = [
        factory.move(pnode.Signal(samples, nn.Parameter(torch.randn(11, width)), kind))
        for kind, width in widths.items()
    ]
    hold, cubic, wide = signals

    def f(t, y):
        return hold(t - lag) + cubic(t) * y + wide(t).view(-1, 3).mean(0)

    ys = pnode.solve(f, y0, TIMES, **FIXED_STEPS, **settings).ys
    return differentiate_on_cpu(ys, [lag, y0, *(signal.values for signal in signals)])


@register_scenario
def run_controlled(factory, **settings):
    weight = factory.make_random_leaf(3, 2)
    y0 = factory.make_random_leaf(2, 3)
    values = torch.randn(5, 2, 2)
    values[2, 0, 1] = torch.nan
    control = factory.move(
        pnode.Signal([[-1, 0, 0.3, 1, 2], [-1, 0.1, 0.6, 1, 2]], values, "cubic")
    )
    equation = pnode.CDE(lambda t, y: y.sin().unsqueeze(-1) * weight, control)
    ys = pnode.solve(equation, y0, TIMES, **FIXED_STEPS, **settings).ys
    return differentiate_on_cpu(ys, [weight, y0])


@register_scenario
def run_stochastic(factory, **settings):
    scale = factory.make_leaf(0.5)
    y0 = factory.make_random_leaf(3)
    rates = torch.randn(3)
    equation = pnode.SDE(lambda t, y: -y, lambda t, y: scale * y.cos())
    settings |= {"method": "milstein", "brownian": lambda t0, t1: (t1**2 - t0**2) * rates}
    ys = pnode.solve(equation, y0, TIMES, step_size=0.125, **settings).ys
    return differentiate_on_cpu(ys, [scale, y0])


@register_scenario
def run_delays_with_a_cost_and_learned_times(factory, **settings):
    k = factory.make_leaf(0.7)
    y0 = factory.make_random_leaf(3)
    t = factory.make_leaf(TIMES)
    lag = factory.make_leaf([0.3])
    equation = pnode.DDE(lambda t, y, z: -k * z[0].sin(), lag, lambda t: y0 * t.cos())
    cost = {"cost": lambda t, y, *z: (t * y).square().sum()}
    solution = pnode.solve(equation, y0, t, **FIXED_STEPS, **cost, **settings)
    return differentiate_on_cpu([solution.ys, solution.cost], [k, y0, t, lag])


@register_scenario
def run_learned_jumps_and_step_size(factory, **settings):
    k = factory.make_leaf(0.7)
    y0 = factory.make_random_leaf(3)
    jump = factory.make_leaf([0.45])
    size = factory.make_leaf(0.13)

    def f(t, y):
        return torch.where(t < jump, k, -k) * y.sin()

    ys = pnode.solve(f, y0, TIMES, method="rk4", step_size=size, jumps=jump, **settings).ys
    return differentiate_on_cpu(ys, [k, y0, jump, size])


@register_scenario
def run_adaptive_with_a_norm(factory, **settings):
    f, y0, inputs = factory.make_problem()
    tolerances = {
        "rtol": 1e-5,
        "atol": factory.move(torch.full((3,), 1e-6)),
        "norm": lambda e: e.abs().max(),
    }
    return differentiate_on_cpu(pnode.solve(f, y0, TIMES, **tolerances, **settings).ys, inputs)


@register_scenario
def run_implicit_event_and_cost(factory, **settings):
    k = factory.make_leaf(2.0)
    y0 = factory.make_leaf([2.0, 1.0])
    solve = partial(pnode.solve, lambda t, y: -k * y, y0, method="cn", step_size=0.25, **settings)
    event_solution = solve([0, 1], event=lambda t, y: y[0] - 0.5)
    cost_solution = solve(TIMES, cost=lambda t, y: y.square().sum())
    return differentiate_on_cpu(
        [event_solution.ys, event_solution.event_t, cost_solution.cost], [k, y0]
    )


@register_scenario
def run_cost(factory, **settings):
    f, y0, inputs = factory.make_problem()
    weight = factory.make_random_leaf(3)
    t = factory.make_leaf(TIMES)
    solution = pnode.solve(
        f, y0, t, cost=lambda t, y: (y @ weight) ** 2 * t, **FIXED_STEPS, **settings
    )
    return differentiate_on_cpu([solution.ys, solution.cost], [*inputs, weight, t])


def run_event(factory, **settings):
    drag = factory.make_leaf(0.1)
    floor = factory.make_leaf(1.0)
    y0 = factory.make_leaf([5.0, 0.0])

    def f(t, y):
        return torch.stack([y[1], -9.81 - drag * y[1]])

    t = factory.move(torch.zeros(()))
    y = y0
    for _ in range(2):
        t, ys = pnode.odeint_event(f, y, t, event_fn=lambda t, y: y[0] - floor * t, **settings)
        y = ys[-1] * factory.move(torch.tensor([1.0, -0.8]))
    assert t.device.type == factory.device.type
    return differentiate_on_cpu([t, y], [drag, floor, y0])


SCENARIOS["event"] = partial(run_event, method="rk4", options={"step_size": 0.1})
SCENARIOS["event_adaptive"] = run_event


def run_penalty(factory, **settings):
    f, y0, inputs = factory.make_problem()
    ys = pnode.solve(f, y0, TIMES, **settings).ys
    grads = torch.autograd.grad(compute_loss(ys.cpu()), inputs, create_graph=True)
    return differentiate_on_cpu([ys, grads], inputs)


SCENARIOS["penalty"] = partial(run_penalty, **FIXED_STEPS)
SCENARIOS["penalty_recomputed"] = partial(run_penalty, **FIXED_STEPS, checkpoints=FEW_CHECKPOINTS)
SCENARIOS["penalty_adaptive"] = partial(run_penalty, rtol=1e-5)
SCENARIOS["penalty_implicit"] = partial(run_penalty, method="cn", step_size=0.25)


@register_scenario
def run_forward_mode(factory, **settings):
    primals = [factory.make_random_leaf(3, 3), factory.make_random_leaf(4, 3)]
    tangents = []
    for is_grad_enabled in (False, True):
        with torch.set_grad_enabled(is_grad_enabled), forward_ad.dual_level():
            w, y0 = (forward_ad.make_dual(x, x.detach().cos()) for x in primals)
            ys = pnode.solve(
                lambda t, y, w=w: (y @ w).tanh(), y0, TIMES, **FIXED_STEPS, **settings
            ).ys
            tangents.append(forward_ad.unpack_dual(ys).tangent.detach())
    return tangents


@register_scenario
def run_online(factory, **settings):
    f, y0, inputs = factory.make_problem()
    lag = factory.make_leaf([0.4])
    delayed = pnode.DDE(lambda t, y, z: f(t, z[0]), lag, 0.5)
    sensitivities = [
        pnode.OnlineSensitivity(f, y0, 0, inputs[:2], **FIXED_STEPS, **settings),
        pnode.OnlineSensitivity(delayed, y0, 0, [lag, f.rate], **FIXED_STEPS, **settings),
    ]
    return [sensitivity.advance(t) for sensitivity in sensitivities for t in (0.5, 1)]
