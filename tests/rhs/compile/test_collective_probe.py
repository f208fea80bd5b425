"""The call that selects a trace evaluates the VJP only for the user's custom functions."""

from unittest import mock

import torch

import pnode
from pnode.distributed import Grid
from pnode.distributed._halo import HaloExchange


def test_halo_exchange_is_not_transposed_to_select_trace():
    grid = Grid((6,), periodic=True)
    y0 = torch.randn(6, requires_grad=True)

    def compute_rhs(t, y):
        return grid.with_halo(y)[2:] - y

    pnode.solve(compute_rhs, y0, [0, 1], method="euler", compile=True)
    with mock.patch.object(
        HaloExchange, "apply", autospec=True, side_effect=HaloExchange.apply
    ) as apply:
        pnode.solve(compute_rhs, y0, [0, 1], method="euler", compile=True)
    assert {call.kwargs["transposed"] for call in apply.call_args_list} == {False}


def test_custom_function_around_halo_exchange_is_traced_again():
    grid = Grid((6,), periodic=True)
    y0 = torch.randn(6, requires_grad=True)

    class ScaledGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            return grid.with_halo(y)

        @staticmethod
        def backward(ctx, cotangent):
            return scale * cotangent[1:-1]

    for scale in (2.0, 3.0):
        solution = pnode.solve(
            lambda t, y: ScaledGradient.apply(y)[1:-1], y0, [0, 1], method="euler", compile=True
        )
        (gradient,) = torch.autograd.grad(solution.ys[-1].sum(), y0)
        assert gradient.tolist() == [1 + scale] * 6
