"""Outputs and their cotangents, which pass through NumPy for a small state and torch otherwise."""

import math

import pytest
import torch

import pnode

TIMES = torch.tensor([0.0, 0.03, 0.1, 0.14, 0.17, 0.3], dtype=torch.float64)
SETTINGS = {"method": "dopri5", "step_size": 0.1, "compile": False}


def decay(t, y):
    return tuple(-leaf for leaf in y)


@pytest.mark.parametrize(
    ("shape", "dtype", "memory_format"),
    [
        ((), torch.float64, torch.contiguous_format),
        ((3, 2), torch.float32, torch.contiguous_format),
        ((3,), torch.complex128, torch.contiguous_format),
        ((2, 3, 2, 2), torch.float64, torch.channels_last),
        ((5000,), torch.float64, torch.contiguous_format),
    ],
    ids=["scalar", "float32", "complex", "channels_last", "large"],
)
def test_outputs_and_gradients_match_closed_form(shape, dtype, memory_format):
    leaf = torch.randn(shape, dtype=dtype).contiguous(memory_format=memory_format)
    y0 = (torch.randn(3, requires_grad=True), leaf.requires_grad_(), torch.ones(0))
    _, ys, _ = pnode.solve(decay, y0, TIMES, **SETTINGS).ys
    expected = (-TIMES).exp().to(dtype).view(-1, *[1] * len(shape)) * leaf
    torch.testing.assert_close(ys, expected, rtol=1e-6, atol=0)
    # The first leaf has no cotangent, and the second has one with a stride of zero.
    cotangent = torch.randn(shape, dtype=dtype).expand_as(ys)
    unused_grad, grad = torch.autograd.grad(ys, y0[:2], cotangent)
    (expected_grad,) = torch.autograd.grad(expected, leaf, cotangent)
    torch.testing.assert_close(grad, expected_grad, rtol=1e-5, atol=0)
    assert not unused_grad.any()


@pytest.mark.filterwarnings("error")
def test_infinite_cotangents_propagate_without_warning():
    y0 = torch.ones(2, requires_grad=True)
    (ys,) = pnode.solve(decay, (y0,), TIMES, **SETTINGS).ys
    cotangent = torch.ones_like(ys)
    cotangent[1:, 0] = torch.tensor([1, -1, 1, -1, 1]) * math.inf
    (grad,) = torch.autograd.grad(ys, y0, cotangent)
    assert grad[0].isnan()
    assert grad[1].item() == pytest.approx((-TIMES).exp().sum().item(), rel=1e-5)
