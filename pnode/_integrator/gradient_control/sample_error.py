"""Estimating the adjoint's error for each sample of a `vmap`, whose samples share their steps."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pnode._integrator.gradient_control.block_error import Block, BlockErrorEstimator
from pnode._integrator.problem import Problem


class SampleErrorEstimator(BlockErrorEstimator):
    """Measures each sample of each tensor of the state as a block, in addition to `blocks`."""

    def __init__(self, problem: Problem, blocks: Sequence[Block], step_count: int) -> None:
        layout = problem.evaluator.layout
        self._sample_count = problem.config.sample_count
        self._has_tangents = problem.config.has_tangents
        super().__init__(layout, blocks, step_count, self._sample_count * len(layout.leaves))

    def _add_squares(self, row: np.ndarray, flat: Tensor) -> None:
        block_count = len(self._blocks)
        super()._add_squares(row[:block_count], flat)
        norms = []
        for leaf in self._layout.get_views(flat):
            stack = leaf if self._has_tangents else leaf[None]
            sample_size = stack.shape[1:].numel() // self._sample_count
            samples = stack.reshape(len(stack), self._sample_count, sample_size)
            dtype = torch.promote_types(leaf.dtype, torch.float64)
            norms.append(torch.linalg.vector_norm(samples, dim=(0, 2), dtype=dtype))
        row[block_count:] += np.square(torch.cat(norms).numpy(force=True))
