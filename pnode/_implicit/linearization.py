"""Products with the Jacobians of one evaluation of f, on flat arrays."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._core.mpi.collectives import disable_collectives, link_collectives
from pnode._core.results import SolverError
from pnode._core.state_vector import ArgumentVectors, StateVector
from pnode._core.types import Leaves
from pnode._implicit.differentiable_kernels import DifferentiableKernels
from pnode._rhs.base import Evaluator, Tape
from pnode._rhs.process_flags import SharedOverride

_MAX_BATCH_BYTES = 2**26  # For the intermediate values and the seeds of one vectorized VJP.
_BYTES_PER_SEED_ENTRY = 32  # For the float64 copies of a seed and of its results.
_MAX_UNBATCHED_SEEDS = 6  # Up to this many VJPs, a loop is faster than vmap.


@contextmanager
def _disable_vmap_fallback_warning() -> Iterator[None]:
    """Disable the warning for operators without a batching rule. The flag has no getter."""
    functorch: Any = torch._C._functorch
    try:
        functorch._set_vmap_fallback_warning_enabled(False)  # noqa: FBT003
        yield
    finally:
        functorch._set_vmap_fallback_warning_enabled(True)  # noqa: FBT003


_silence_vmap_fallback = SharedOverride(_disable_vmap_fallback_warning)


class DoubleBackwardError(SolverError):
    """Differentiating the backward pass of f raised an error."""


class _VjpGraph(NamedTuple):
    """The autograd graph of a VJP, from its cotangents to the gradients of f's arguments."""

    cotangents: Leaves
    grads: list[Tensor | None]


class Linearization:
    """Products with the Jacobians of one evaluation, and with the Newton matrix `A`.

    Args:
        evaluator: The evaluator that recorded `tape`.
        tape: The tape of `f(t, y)`, or of a residual `R(t, y, k)`.
        work_vectors: Three vectors that the products overwrite.
        is_residual: Whether the function is a residual.

    Attributes:
        argument_count: The number of Jacobians: one in `y` and, for a residual, one in `k`.
        has_checked_product: Whether `JacobianProducts` has compared `apply` with the VJP.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        tape: Tape,
        work_vectors: list[StateVector],
        *,
        is_residual: bool,
    ) -> None:
        self.argument_count = 2 if is_residual else 1
        self.has_checked_product = False
        self._evaluator = evaluator
        self._tape = tape
        self._work_vectors = work_vectors
        self._is_residual = is_residual
        self._communicator = evaluator.layout.communicator
        self._is_local = False

    @contextmanager
    def restrict_to_local_block(self) -> Iterator[None]:
        """Make `compute_vjps` use only this rank's diagonal block of the Jacobian.

        Inside the context, each rank may request a different number of VJPs. Since f may
        communicate without pnode's collectives, every rank must still run every VJP. A rank that
        has finished therefore runs VJPs of zero until no other rank announces one.
        """
        self._is_local = True
        try:
            with disable_collectives() if self._evaluator.is_distributed else nullcontext():
                yield
                self._is_local = False
                while self._communicator.any(False):  # noqa: FBT003
                    self._compute_vjp(np.zeros(self._evaluator.layout.size))
        finally:
            self._is_local = False

    def compute_vjps(self, seeds: np.ndarray) -> list[np.ndarray]:
        """Return `seeds @ J` for the function's Jacobian in `y` and, for a residual, in `k`."""
        results = [np.empty_like(seeds) for _ in range(self.argument_count)]
        completed_count = 0
        if len(seeds) > _MAX_UNBATCHED_SEEDS and not self._evaluator.is_distributed:
            completed_count = self._compute_batched_vjps(seeds, results)
        for index in range(completed_count, len(seeds)):
            for result, product in zip(results, self._compute_vjp(seeds[index]), strict=True):
                result[index] = product
        return results

    def is_detached(self) -> bool:
        """Return whether no autograd graph connects the function's result to its arguments."""
        grads = self._evaluator.compute_argument_grads(self._tape, self._work_vectors[0].read())
        return self._communicator.all(all(grad is None for grad in grads))

    def _compute_vjp(self, v: np.ndarray) -> list[np.ndarray]:
        """Return `v @ J` for each Jacobian, as views of the work vectors."""
        seed = self._work_vectors[0]
        seed.array[:] = v
        if self._is_local:
            # Announce the VJP to the ranks that wait in `restrict_to_local_block`.
            self._communicator.any(True)  # noqa: FBT003
        self._evaluator.write_argument_grads(self._tape, seed, self._vjp_vector)
        return [output.array for output in self._work_vectors[1 : 1 + self.argument_count]]

    @cached_property
    def _vjp_vector(self) -> StateVector:
        """The work vectors that receive a VJP, as one list of leaves."""
        vectors = self._work_vectors
        return ArgumentVectors(*vectors[1:]) if self._is_residual else vectors[1]

    def _compute_batched_vjps(self, seeds: np.ndarray, results: list[np.ndarray]) -> int:
        """Write the VJPs of `seeds` to `results` with `torch.vmap`.

        Returns:
            The number of leading seeds whose VJPs were written. It is less than `len(seeds)` if
            an operator does not support `vmap`.
        """
        layout = self._evaluator.layout
        tape_bytes = self._evaluator.get_tape_bytes([self._tape])
        bytes_per_seed = tape_bytes + _BYTES_PER_SEED_ENTRY * layout.size
        batch_size = max(_MAX_BATCH_BYTES // bytes_per_seed, 1)

        def compute_grads(*cotangents: Tensor) -> Leaves:
            grads = self._evaluator.compute_argument_grads(self._tape, list(cotangents))
            return [
                torch.zeros_like(cotangent) if grad is None else grad
                for grad, cotangent in zip(grads, cotangents * len(results), strict=True)
            ]

        for start in range(0, len(seeds), batch_size):
            batch = torch.from_numpy(seeds[start : start + batch_size])
            rows = layout.new_rows(len(batch)).copy_(batch)
            views = layout.get_views(rows)
            try:
                seed_leaves = [copy(view) for copy, view in zip(layout.copiers, views, strict=True)]
                with _silence_vmap_fallback:
                    batched_grads = iter(torch.vmap(compute_grads)(*seed_leaves))
            except RuntimeError, TypeError:
                return start
            for result in results:
                for view in views:
                    view.copy_(next(batched_grads))
                result[start : start + batch_size] = rows.numpy()
        return len(seeds)

    def apply_transpose(self, a: float, v: np.ndarray) -> np.ndarray:
        """Return `A^T v` for the Newton matrix `A = dR/dk + a dR/dy`."""
        vjps = self._compute_vjp(v)
        if self._is_residual:
            y_vjp, k_vjp = vjps
            return k_vjp + a * y_vjp
        return v - a * vjps[0]

    @cached_property
    def _vjp_graph(self) -> _VjpGraph:
        """The graph of a VJP. It is linear in the cotangents, so its own VJP is a JVP of f."""
        seed = self._work_vectors[0]
        seed.flat.zero_()
        cotangents = [leaf.requires_grad_() for leaf in seed.read()]
        kernel_mode = nullcontext() if self._evaluator.runs_user_code else DifferentiableKernels()
        with torch.enable_grad(), kernel_mode:
            grads = link_collectives(
                lambda: self._evaluator.compute_argument_grads(self._tape, cotangents),
                cotangents[0],
            )
        return _VjpGraph(cotangents, grads)

    def apply(self, a: float, v: np.ndarray) -> np.ndarray:
        """Return `A v` for the Newton matrix `A = dR/dk + a dR/dy`, by double backward.

        Raises:
            DoubleBackwardError: If the function does not support double backward.
        """
        seed, output = self._work_vectors[:2]
        products: Sequence[Tensor | None]
        try:
            cotangents, grads = self._vjp_graph
            seed.array[:] = v
            tangents = seed.read()
            if self._is_residual:
                tangents = [a * tangent for tangent in tangents] + tangents
            used_grads = []
            used_tangents = []
            for grad, tangent in zip(grads, tangents, strict=True):
                if grad is not None and grad.requires_grad:
                    used_grads.append(grad)
                    used_tangents.append(tangent)
            if used_grads:
                products = torch.autograd.grad(
                    used_grads, cotangents, used_tangents, retain_graph=True, allow_unused=True
                )
            else:
                products = [None] * len(cotangents)
        except SolverError:
            raise
        except RuntimeError as error:
            raise DoubleBackwardError(
                "Jacobian-vector products of f need its double backward, which failed. Pass "
                'linear_solver="dense" or "batched", with no -ksp_type and no line search.'
            ) from error
        output.write(products)
        return output.array if self._is_residual else v - a * output.array
