"""The noise of each step: from a seed, or from the user's Brownian motion."""

import hashlib
import math
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from pnode._core.layout import StateLayout
from pnode._core.types import Leaves
from pnode._equations.driven.inputs import StageInput
from pnode._methods.step_interval import StepInterval

# The noise of this many steps is drawn at once, unless it would have too many elements.
_MAX_BLOCK_STEPS = 32
_MAX_BLOCK_ELEMENTS = 2**14


class NoiseSeed(NamedTuple):
    """The default of `brownian`. It determines the noise of every step."""

    value: int

    @staticmethod
    def draw_seed() -> NoiseSeed:
        """Draw a seed from torch's default generator."""
        return NoiseSeed(int(torch.randint(2**62, (), device="cpu")))


type NoiseSource = NoiseSeed | Callable[[float, float], Any]


@lru_cache(maxsize=64)
def _make_scalar(value: float, dtype: torch.dtype) -> Tensor:
    """Return a factor for a tensor on any device. A number would be converted in each call."""
    return torch.scalar_tensor(value, dtype=dtype, device="cpu")


class StepNoise(StageInput):
    """The rate dW/dt of a Brownian path that is linear in each step.

    For Milstein's method, the iterated integral of W divided by the step size follows the rate.
    Both are functions of the step alone, so a recomputation needs nothing to be stored. `leaves`
    holds them for a step of size 1, and `read` scales them.

    Args:
        source: A seed, or the user's function from two times to the increment between them.
        example: A value with the structure, shapes, dtypes and devices of an increment.
        rank: The rank of this process among those that share the state.
        t0: The start time. A solve that continues another has its seed, and another start.
        milstein_shift: For Milstein's method, 1 for an Ito equation and 0 for a Stratonovich one.
    """

    def __init__(
        self, source: NoiseSource, example: Any, rank: int, t0: float, milstein_shift: float | None
    ) -> None:
        self._layout, examples = StateLayout.from_state(example)
        super().__init__(examples * (1 if milstein_shift is None else 2))
        self._source = source
        self._stream_key = struct.pack("qd", rank, t0)
        self._milstein_shift = milstein_shift
        self._scales = [1.0] * self.leaf_count
        self._interval: StepInterval | None = None
        self._block_steps = max(
            1, min(_MAX_BLOCK_STEPS, _MAX_BLOCK_ELEMENTS // (self._layout.size or 1))
        )
        self._block_index = -1
        self._block: list[tuple[Tensor, ...]] = []  # For each leaf, one row for each step.

    def read(self) -> Leaves:
        """Return the value in new tensors."""
        pairs = zip(self.leaves, self._scales, strict=True)
        return [leaf * _make_scalar(scale, leaf.dtype) for leaf, scale in pairs]

    def read_arrays(self) -> list[np.ndarray]:
        """Return the value in new NumPy arrays."""
        pairs = zip(self.leaves, self._scales, strict=True)
        return [np.multiply(leaf.numpy(), scale, out=...) for leaf, scale in pairs]

    def select_stage(self, interval: StepInterval, t: float) -> None:
        """Take the noise of a step, unless an earlier stage of the step has."""
        if interval is self._interval:
            return
        scale = 1 / math.sqrt(interval.size)
        if isinstance(self._source, NoiseSeed):
            block_index, row_index = divmod(interval.grid_indices[0], self._block_steps)
            if block_index != self._block_index:
                block = self._append_integrals(self._draw_block(self._source, block_index))
                self._block = [tensor.unbind() for tensor in block]
                self._block_index = block_index
            self.leaves = [rows[row_index] for rows in self._block]
        else:
            times = interval.sign * interval.signed_start, interval.sign * interval.signed_end
            increments = self._get_increments(self._source, *sorted(times))
            self.leaves = self._append_integrals([x.mul_(scale) for x in increments])
        rate_count = len(self._layout.leaves)
        self._scales = [scale] * rate_count + [interval.sign / 2] * (self.leaf_count - rate_count)
        self._interval = interval

    def _append_integrals(self, normals: Leaves) -> Leaves:
        if self._milstein_shift is None:
            return normals
        return normals + [normal.square().sub_(self._milstein_shift) for normal in normals]

    def _draw_block(self, seed: NoiseSeed, block_index: int) -> Leaves:
        """Return standard normal numbers that depend only on the seed, the stream and the block."""
        block = []
        for leaf_index, leaf in enumerate(self._layout.leaves):
            key = self._stream_key + struct.pack("qqq", seed.value, block_index, leaf_index)
            generator = torch.Generator(leaf.device)
            generator.manual_seed(int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()))
            shape = (self._block_steps, *leaf.shape)
            block.append(
                torch.randn(shape, dtype=leaf.dtype, device=leaf.device, generator=generator)
            )
        return block

    def _get_increments(
        self, brownian: Callable[[float, float], Any], start: float, end: float
    ) -> Leaves:
        """Return contiguous copies of the user's increments, in the dtypes of the noise."""
        with torch.enable_grad():  # This reveals an increment that needs a gradient.
            increments = self._layout.flatten(brownian(start, end), "brownian", "the noise")
        for increment, leaf in zip(increments, self._layout.leaves, strict=True):
            if increment.shape != leaf.shape or increment.is_complex():
                raise ValueError(
                    f"brownian returned shape {tuple(increment.shape)} and dtype "
                    f"{increment.dtype}, but this SDE needs real increments of shape "
                    f"{tuple(leaf.shape)}. Check the size of the Brownian motion, and noise_type."
                )
            if increment.requires_grad or forward_ad.unpack_dual(increment).tangent is not None:
                raise NotImplementedError(
                    "brownian returned an increment that requires a gradient, and an SDE has no "
                    "derivative for its noise. Move the learned factors into the diffusion, or "
                    "make the path the control of a CDE."
                )
        pairs = zip(self.leaves, increments, strict=False)
        return [torch.empty_like(leaf).copy_(increment) for leaf, increment in pairs]
