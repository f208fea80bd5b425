"""Second derivatives, as in gradient penalties, and backward passes for a subset of the inputs."""

import pytest
import torch
from equation_cases import (
    CASE_NAMES,
    FIXED_STEPS,
    OnceDifferentiableSquare,
    make_case,
    make_case_inputs,
    make_leaf,
)
from reference import (
    VectorField,
    assert_like_backprop,
    assert_same,
    compute_loss,
    integrate,
    rk4,
    with_gradients,
)
from torch import nn

import pnode


@pytest.mark.parametrize(
    "solver_config", ["graphs", "few-states", "stages", "petsc", "traced-graphs"], indirect=True
)
def test_gradient_penalty_matches_backprop(solver_config):
    def scenario(solver):
        f = VectorField()
        encoder = nn.Linear(3, 3)
        y0 = torch.randn(4, 3, requires_grad=True)
        t = torch.linspace(0, 1, 7)
        context = encoder(y0)
        ys = solver(lambda t, y: f(t, y * context), y0, t)
        inputs = [y0, *f.parameters(), *encoder.parameters()]
        grads = torch.autograd.grad(compute_loss(ys), inputs, create_graph=True)
        return torch.autograd.grad(compute_loss(grads) + ys.sum(), inputs)

    assert_like_backprop(scenario, solver_config)


@pytest.mark.slow
def test_cached_tangent_trace_matches_backprop_for_other_tensors_and_directions():
    def scenario(solver):
        results = []
        # Each case selects the gradients that the penalty contains, and the exponent in f.
        for indices, exponent in [([0], 2), ([0], 2), ([0], 3), ([1], 2), ([2], 2), ([1, 2], 2)]:
            inputs = y0, gain, offset = [torch.rand(3, requires_grad=True) for _ in range(3)]
            scale = gain.sin()

            def f(t, y, scale=scale, offset=offset, exponent=exponent):
                return offset * t - scale * y**exponent

            loss = compute_loss(solver(f, y0, torch.linspace(0, 1, 3)))
            selected = [inputs[index] for index in indices]
            grads = torch.autograd.grad(loss, selected, create_graph=True)
            # Both gradients of the last case receive one tensor as their direction.
            results.append(torch.autograd.grad(sum(grads).square().sum(), inputs))
        return results

    assert_like_backprop(scenario, {})


def test_penalty_of_traced_f_adds_nothing_to_its_counter():
    class CountingField(nn.Module):
        def __init__(self):
            super().__init__()
            self.call_count = 0

        def forward(self, t, y):
            self.call_count += 1
            return y.cos().sinh()

    f = CountingField()
    y0 = torch.randn(3, requires_grad=True)
    solution = pnode.solve(f, y0, [0, 1], method="rk4")
    (grad,) = torch.autograd.grad(solution.ys.sum(), y0, create_graph=True)
    grad.square().sum().backward()
    assert (solution.stats.compiler, f.call_count) == ("trace", 4)


@pytest.mark.parametrize("eager", ["graphs", "few-states", "petsc"], indirect=True)
def test_penalty_uses_forward_dropout_masks_and_rebound_noise(eager):
    def scenario(solver):
        f = VectorField(nn.Dropout())
        y0 = torch.randn(4, 3, requires_grad=True)
        state = {}
        state["noise"] = torch.randn(3)
        ys = solver(lambda t, y: f(t, y) * state["noise"], y0, torch.linspace(0, 1, 5))
        state["noise"] = torch.randn(3)
        (grad,) = torch.autograd.grad(compute_loss(ys), y0, create_graph=True)
        return torch.autograd.grad(compute_loss(grad), [y0, *f.parameters()]), torch.rand(1)

    assert_like_backprop(scenario, eager)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("rk4", "complex", "cn") else pytest.mark.slow)
        for name in CASE_NAMES
    ],
)
def test_second_derivatives_pass_gradgradcheck(name):
    def compute_outputs(*inputs):
        equation, y0, settings = make_case(name, *inputs)
        settings = {key: value for key, value in settings.items() if key != "rtol"} | FIXED_STEPS
        return pnode.odeint(equation, y0, [0, 0.2, 0.3], **settings)

    assert torch.autograd.gradgradcheck(
        compute_outputs, make_case_inputs(), fast_mode=True, atol=1e-7, rtol=1e-6
    )


def test_adaptive_hessian_vector_product_matches_closed_form():
    k = make_leaf(0.7)
    y0 = make_leaf(1.3)
    t = torch.tensor([0, 0.7, 2])

    def sum_numerical_solution(k, y0):
        return pnode.odeint(lambda t, y: -k * y**2, y0, t, rtol=1e-10, atol=1e-12).sum()

    def sum_exact_solution(k, y0):
        return (y0 / (1 + k * y0 * t)).sum()

    results = (
        torch.autograd.functional.vhp(f, (k, y0), (k, -y0))
        for f in (sum_numerical_solution, sum_exact_solution)
    )
    assert_same(*results, 1e-7)


def test_second_derivative_stays_within_memory_budget():
    f = VectorField()
    y0 = torch.randn(50, 3, requires_grad=True)
    budget = pnode.Checkpoints("1MB")
    solution = pnode.solve(f, y0, [0, 1], method="rk4", step_size=0.02, checkpoints=budget)
    (grad,) = torch.autograd.grad(solution.ys.square().sum(), y0, create_graph=True)
    grad.square().sum().backward()
    assert 0 < solution.stats.peak_bytes <= 1e6
    assert f.rate.grad


@pytest.mark.parametrize("make_norm", [lambda: nn.LayerNorm(8), lambda: nn.BatchNorm1d(8)])
@pytest.mark.parametrize("compile", [False, True])
def test_second_derivatives_through_fused_norms_match_backprop(make_norm, compile):
    def scenario(solver):
        f = VectorField(make_norm())
        y0 = torch.randn(4, 3, requires_grad=True)
        ys = solver(f, y0, torch.linspace(0, 1, 4))
        (grad,) = torch.autograd.grad(compute_loss(ys), y0, create_graph=True)
        return torch.autograd.grad(compute_loss(grad), [y0, f.rate, f.net[0].weight]), list(
            f.buffers()
        )

    assert_like_backprop(scenario, {"compile": compile}, 1e-9)


@pytest.mark.parametrize(
    ("case", "solver_config"),
    [
        ("two probes", "graphs"),
        ("two probes", "traced-graphs"),
        ("linear loss", "states"),
        ("linear loss", "traced-states"),
        ("stacked", "few-states"),
        ("stacked", "traced-few-states"),
        ("retained", "stages"),
        ("retained", "traced-graphs"),
        ("backward", "petsc"),
        ("backward", "traced-states"),
        ("retained", "graphs"),
    ],
    indirect=["solver_config"],
)
def test_penalty_and_other_losses_share_one_solve(case, solver_config):
    """One adjoint pass handles the cotangents of a penalty and of the outputs, in any order."""

    def scenario(solver):
        f = VectorField()
        y0 = torch.randn(4, 3, requires_grad=True)
        t = torch.linspace(0, 1, 4)
        inputs = [y0, *f.parameters()]
        ys = solver(f, y0, t)
        if case == "stacked":
            ys = solver(f, ys[-1].sin(), t)

        def compute_penalty(loss):
            return compute_loss(torch.autograd.grad(loss, y0, create_graph=True)[0])

        loss = compute_penalty(ys.sum() if case == "linear loss" else compute_loss(ys))
        if case == "two probes":
            loss = loss + ys.cos().sum() + compute_penalty(ys[1].sin().sum())
        if case == "backward":
            loss.backward()
            return [x.grad for x in inputs]
        first = torch.autograd.grad(loss, inputs, retain_graph=case == "retained")
        if case == "retained":
            return (
                first,
                torch.autograd.grad(loss, ys, retain_graph=True),
                with_gradients(ys, inputs),
            )
        return first

    if case != "retained":
        assert_like_backprop(scenario, solver_config)
        return
    torch.manual_seed(1)
    first, _, later = scenario(rk4(**solver_config))
    torch.manual_seed(1)
    assert_same((first, later), scenario(integrate)[::2])


@pytest.mark.parametrize("eager", ["graphs", "states", "stages"], indirect=True)
def test_penalty_uses_forward_noise_after_in_place_resampling(eager):
    def compute_gradients(*, resample):
        torch.manual_seed(1)
        f = VectorField()
        y0 = torch.randn(4, 3, requires_grad=True)
        noise = torch.randn(3)
        settings = {"method": "rk4", "step_size": 0.25, **eager}
        ys = pnode.odeint(lambda t, y: f(t, y) * noise, y0, [0, 1], **settings)
        (grad,) = torch.autograd.grad(compute_loss(ys), y0, create_graph=True)
        if resample:
            noise.normal_()
        return torch.autograd.grad(compute_loss(grad), [y0, *f.parameters()])

    assert_same(compute_gradients(resample=True), compute_gradients(resample=False))


@pytest.mark.parametrize("solver_config", ["graphs", "few-states", "traced-graphs"], indirect=True)
def test_backward_for_subset_of_inputs_leaves_others_available(solver_config):
    def scenario(solver):
        f = VectorField()
        y0 = torch.randn(4, 3, requires_grad=True)
        loss = compute_loss(solver(f, y0, torch.linspace(0, 1, 4)))
        grads = [torch.autograd.grad(loss, x, retain_graph=True) for x in (y0, f.rate)]
        loss.backward(inputs=[y0], retain_graph=True)
        loss.backward(inputs=[f.net[0].bias])
        return grads, y0.grad, f.net[0].bias.grad

    assert_like_backprop(scenario, solver_config)


def test_fused_norm_is_detected_behind_zero_weights():
    f = VectorField(nn.LayerNorm(8))
    y0 = torch.randn(4, 3, requires_grad=True)
    output_weight = f.net[-1].weight

    def compute_gradients(solver):
        ys = solver(f, y0, torch.linspace(0, 1, 4))
        (grad,) = torch.autograd.grad(compute_loss(ys), y0, create_graph=True)
        return torch.autograd.grad(compute_loss(grad), output_weight)

    def unfused_norm(x):
        return (x - x.mean(-1, keepdim=True)) / (
            x.var(-1, correction=0, keepdim=True) + 1e-5
        ).sqrt()

    nn.init.zeros_(output_weight)
    compute_gradients(rk4(compile=True))
    nn.init.normal_(output_weight)
    actual = compute_gradients(rk4(compile=True))
    f.net[1].forward = unfused_norm
    assert_same(actual, compute_gradients(integrate))


@pytest.mark.parametrize(
    ("case", "solver_config"),
    [
        ("retained", "graphs"),
        ("freed", "states"),
        ("raising", "few-states"),
        ("retained", "stages"),
        ("freed", "petsc"),
        ("raising", "traced-graphs"),
        ("retained", "traced-states"),
        ("freed", "traced-few-states"),
    ],
    indirect=["solver_config"],
)
def test_penalty_is_correct_after_nested_backward_in_hook(case, solver_config):
    def scenario(solver):
        k = make_leaf(0.5)
        y0 = make_leaf([1.0, 2.0])
        ys = solver(lambda t, y: -k * y.sin(), y0, torch.linspace(0, 1, 4))
        final_state = ys[-1]
        loss = final_state.square().sum()
        loss = loss + torch.autograd.grad(loss, y0, create_graph=True)[0].square().sum()

        def hook(_):
            torch.autograd.grad(ys, y0, torch.ones_like(ys), retain_graph=True)
            if case == "raising":
                raise KeyError

        handle = final_state.register_hook(hook)
        if case != "raising":
            return torch.autograd.grad(loss, k, retain_graph=case == "retained")
        with pytest.raises(KeyError):
            loss.backward()
        handle.remove()
        return torch.autograd.grad(ys.sum(), k)

    assert_like_backprop(scenario, solver_config)


@pytest.mark.parametrize("solver_config", ["graphs", "petsc", "traced-states"], indirect=True)
def test_penalty_differentiates_through_earlier_solve(solver_config):
    def scenario(solver):
        f = VectorField()
        y0 = torch.randn(4, 3, requires_grad=True)
        t = torch.linspace(0, 1, 4)
        first_ys = solver(f, y0, t)
        first_ys.retain_grad()
        ys = solver(lambda t, y: f(t, y) * first_ys[1], first_ys[-1], t)
        (grad,) = torch.autograd.grad(compute_loss(ys), y0, create_graph=True)
        first_ys.grad = None
        compute_loss(grad).backward()
        return first_ys.grad, y0.grad, f.rate.grad

    assert_like_backprop(scenario, solver_config)


@pytest.mark.parametrize("solver_config", ["graphs", "stages", "traced-graphs"], indirect=True)
def test_fused_norm_is_detected_when_inactive_at_start(solver_config):
    def scenario(solver):
        f = VectorField()
        y0 = torch.randn(4, 3, requires_grad=True)

        def norm(y):
            unfused = (y - y.mean(-1, keepdim=True)) / (
                y.var(-1, correction=0, keepdim=True) + 1e-5
            ).sqrt()
            return unfused if solver is integrate else nn.functional.layer_norm(y, [3])

        ys = solver(lambda t, y: f(t, norm(y)) * (t - 0.5).relu(), y0, torch.linspace(0, 1, 5))
        (grad,) = torch.autograd.grad(compute_loss(ys), y0, create_graph=True)
        return torch.autograd.grad(compute_loss(grad), [y0, *f.parameters()])

    assert_like_backprop(scenario, solver_config)


@pytest.mark.parametrize(
    ("name", "compile"),
    [
        ("rk4", False),
        ("adaptive", True),
        ("complex", False),
        ("cn", True),
        ("stiff", False),
        ("imex", True),
        ("mass", False),
        ("singular", True),
        ("implicit", False),
        ("dae", True),
        ("delay", False),
        ("cost", True),
        ("event", False),
        ("rk4", True),
        ("delay", True),
    ],
)
def test_gradient_of_only_y0_matches_full_backward(name, compile):
    k, w, scale = make_case_inputs()
    f, y0, settings = make_case(name if name in CASE_NAMES else "rk4", k, w, scale)
    equation = f
    if name == "delay":
        equation = pnode.DDE(lambda t, y, z: f(t, y) - z[0], [0.1], lambda t: k * t.cos())
    elif name == "cost":
        settings = settings | {"cost": lambda t, y: k * y**2}
    elif name == "event":
        settings = settings | {"event": lambda t, y: 0.4 * k - t}
    solution = pnode.solve(equation, y0, [0, 0.3], compile=compile, **settings)
    loss = compute_loss(solution.cost if name == "cost" else solution.ys)
    actual = torch.autograd.grad(loss, scale, retain_graph=True)
    assert_same(actual, torch.autograd.grad(loss, [scale, k])[:1])


@pytest.mark.parametrize("solver_config", ["graphs", "few-states", "traced-states"], indirect=True)
def test_second_derivatives_through_weight_norm_match_unfused(solver_config):
    """PyTorch's second derivative of the fused kernel is incorrect."""

    def scenario(solver):
        v, g, y0 = (torch.randn(n, m, requires_grad=True) for n, m in ((3, 3), (3, 1), (4, 3)))

        def f(t, y):
            unfused = v * g / v.norm(dim=1, keepdim=True)
            return (y @ (unfused if solver is integrate else torch._weight_norm(v, g, 0))).tanh()

        ys = solver(f, y0, torch.linspace(0, 1, 4))
        grads = torch.autograd.grad(compute_loss(ys), [v, g, y0], create_graph=True)
        return torch.autograd.grad(compute_loss(grads), [v, g, y0])

    assert_like_backprop(scenario, solver_config)


def test_create_graph_raises_for_delays_learned_times_and_third_derivatives():
    k = make_leaf(1.0)
    y0 = torch.ones(2)

    def f(t, y):
        return -k * y

    ys = pnode.odeint(pnode.DDE(lambda t, y, z: -k * z[0], 0.3, 1.0), y0, [0, 1])
    with pytest.raises(NotImplementedError, match="delay"):
        torch.autograd.grad(ys.sum(), k, create_graph=True)
    ys = pnode.odeint(f, y0, make_leaf([0.0, 1.0]))
    with pytest.raises(NotImplementedError, match="times"):
        torch.autograd.grad(ys.sum(), k, create_graph=True)
    (grad,) = torch.autograd.grad(pnode.odeint(f, y0, [0, 1]).sum(), k, create_graph=True)
    with pytest.raises(NotImplementedError, match="third"):
        torch.autograd.grad(grad, k, create_graph=True)


def test_second_derivative_that_would_be_incomplete_raises():
    k = make_leaf(0.6)
    cache = {}
    for f, method, message in (
        (lambda t, y: -k * OnceDifferentiableSquare.apply(y), "dopri5", "custom"),
        (lambda t, y: -cache.setdefault(0, k.exp()) * y, "stiff", "keeps"),
    ):
        ys = pnode.odeint(f, torch.ones(2), [0, 1], method=method)
        (grad,) = torch.autograd.grad(ys.sum(), k, create_graph=True)
        with pytest.raises(NotImplementedError, match=message):
            grad.backward()
