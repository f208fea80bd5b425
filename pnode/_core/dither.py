"""Unbiased rounding of a float32 state at the end of each step.

Rounding to nearest discards every increment below half an ulp, so a slow drift would vanish however
many steps it takes. A dither of less than half an ulp, added before the rounding, makes the state
advance by a whole ulp in the right fraction of the steps. Unlike the remainder of a compensated
sum, it depends only on the state and the step's index, so a step that is recomputed from a float32
checkpoint is bitwise equal to the original.
"""

import math

import torch
from torch import Tensor

from pnode._core.types import Leaves

# The multiples of this ratio fill the unit interval evenly: the count of the first n that fall in
# any subinterval is within O(log n) of its expected value.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_EPSILON = torch.finfo(torch.float32).eps
_SIGN_AND_EXPONENT_MASK = -(2**23)


def compute_dither(state: Leaves, step_index: int) -> tuple[float, Leaves]:
    """Return a coefficient and a term whose product is the dither of a float32 or complex64 state.

    The dither alone never changes an entry.
    """
    ulp_fraction = (step_index * _GOLDEN_RATIO + 0.5) % 1 - 0.5
    term = [_truncate_to_power_of_two(leaf, strictly=ulp_fraction < 0) for leaf in state]
    return ulp_fraction * _EPSILON, term


def _truncate_to_power_of_two(values: Tensor, *, strictly: bool) -> Tensor:
    """Return the nearest signed power of two toward zero, for each real or imaginary part.

    Multiplied by the machine epsilon, that is the distance to the next float away from zero. With
    `strictly`, a power of two is halved, which gives the distance to the next float toward zero.
    """
    result = torch.empty_like(values)
    source, destination = (torch.view_as_real(x) if x.is_complex() else x for x in (values, result))
    if strictly:
        source = torch.mul(source, 1 - _EPSILON / 2, out=destination)
    bits = source.view(torch.int32)
    torch.bitwise_and(bits, _SIGN_AND_EXPONENT_MASK, out=destination.view(torch.int32))
    return result
