"""The cost of an implicit stage's adjoint, and its response to a change of the block structure."""

import torch
from implicit_reference import assert_matches_finite_differences

import pnode


def test_error_control_reuses_the_jacobians_of_the_first_pass():
    vjp_times = []

    def f(t, y):
        slope = y.roll(1, 1).sin() - y
        slope.register_hook(lambda _: vjp_times.append(t))
        return slope

    y0 = torch.rand(4, 3, requires_grad=True)
    solution = pnode.solve(f, y0, [0, 0.3], method="stiff", rtol=1e-3, first_step=0.3)
    assert solution.stats.steps == 1
    vjp_times.clear()
    solution.ys[-1].sum().backward()
    # Five implicit stages need three Jacobian rows once. Each pass has one VJP for each stage.
    assert len(vjp_times) == 5 * 3 + 2 * 6


def test_coupling_in_a_single_stage_is_differentiated():
    def loss_fn(y0, rate):
        def f(t, y):
            # The Jacobians of the forward pass, at the first implicit stage, do not see it.
            coupling = torch.where((t > 0.1) & (t < 0.2), rate * y.roll(1, 0), 0)
            return y.roll(1, 1).sin() - y + coupling

        return pnode.solve(f, y0, [0, 1], method="stiff", step_size=0.5).ys[-1].sin().sum()

    inputs = [torch.rand(4, 3, requires_grad=True), torch.tensor(0.3, requires_grad=True)]
    assert_matches_finite_differences(loss_fn, inputs)
