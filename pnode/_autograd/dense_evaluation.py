"""`Solution.evaluate`: differentiable values of the dense output of one or more segments."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from pnode._autograd.batched_cotangents import check_unbatched_backward
from pnode._core.layout import StateLayout
from pnode._core.types import Leaves, Scalar, State, Times
from pnode._equations.dense_output import PointCotangents, StepPolynomials
from pnode._integrator.time_arrays import get_rounding_error, to_time_array, to_time_tensor
from pnode._rhs.graph.boundary import is_node_needed


class DenseSegment(NamedTuple):
    """The dense output of one segment of a solve.

    Attributes:
        polynomials: Those of its steps.
        anchor: The result of its solve through which gradients flow.
        end_time: The physical time from which the next segment applies, or at which the solve ends.
    """

    polynomials: StepPolynomials
    anchor: Tensor
    end_time: float

    def evaluate(self, times: Tensor) -> Sequence[Tensor]:
        """Return the leaves of the states at `times`, which are in the order of the solve."""
        return _EvaluateSegment.apply(self.anchor, times, self.polynomials)


class FinalReset(NamedTuple):
    """The dense output from a reset at t[-1], which no step follows.

    Attributes:
        state: The state after the reset, as a function of the inputs at a fixed time.
        slope: Its derivative with respect to t, or None if the equation is an SDE.
        end_time: The physical time at which the solve ends.
    """

    state: Leaves
    slope: Leaves | None
    end_time: float

    def evaluate(self, times: Tensor) -> Sequence[Tensor]:
        """Return `state` for each of `times`, which equal `end_time` up to rounding."""
        if self.slope is None and times.requires_grad:
            raise NotImplementedError(
                "The solution of an SDE has no derivative in time at a reset at t[-1]. Detach the "
                "times that evaluate receives."
            )
        return repeat_state(self.state, self.slope, times)


def repeat_state(state: Leaves, slope: Leaves | None, times: Tensor) -> Leaves:
    """Return a copy of `state` for each of `times`, whose derivative in that time is `slope`."""
    if slope is None:
        return [leaf.expand(len(times), *leaf.shape).clone() for leaf in state]
    zeros = times - times.detach()
    return [
        leaf + zeros.to(leaf).view(len(times), *[1] * leaf.dim()) * leaf_slope
        for leaf, leaf_slope in zip(state, slope, strict=True)
    ]


class DenseOutput:
    """Evaluates consecutive segments. A time between two of them belongs to the later one.

    Args:
        layout: The layout of the state.
        segments: The segments, in the order of the solve.
        final_reset: The reset that follows the last one, if it ends in a reset.
        start_time: The physical time at which the first one starts.
        time_eps: The relative rounding error of the times of the solve.
    """

    def __init__(
        self,
        layout: StateLayout,
        segments: Sequence[DenseSegment],
        final_reset: FinalReset | None,
        start_time: float,
        time_eps: float,
    ) -> None:
        self._layout = layout
        self._segments: list[DenseSegment | FinalReset] = list(segments)
        if final_reset is not None:
            self._segments.append(final_reset)
        self._sign = segments[0].polynomials.sign if segments else 1.0
        self._boundaries = np.array([start_time, *(x.end_time for x in self._segments)])
        self._time_eps = time_eps

    def __call__(self, t: Times | Scalar) -> State:
        """Return the state at the times `t`, whose dimensions come first."""
        if not self._segments:
            raise ValueError(
                "This solve took no step, so it has no dense output. Its state is solution.ys."
            )
        if torch._C._are_functorch_transforms_active() or (
            torch.autograd.forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()
        ):
            raise NotImplementedError(
                "evaluate cannot run under a torch.func transform or in forward mode. Pass all "
                "times in one tensor, and use torch.autograd.grad."
            )
        time_tensor, times = _convert_times(t)
        self._check_range(times, max(self._time_eps, get_rounding_error(t)))
        signed_times = self._sign * times
        order = signed_times.argsort(kind="stable")
        # In a coarser dtype, an event time must select the segment that starts there.
        dtype = t.dtype if isinstance(t, Tensor) and t.is_floating_point() else torch.float64
        boundaries = torch.tensor(self._boundaries[1:-1], device="cpu").to(dtype).double().numpy()
        signed_boundaries = np.maximum.accumulate(self._sign * boundaries)
        segment_indices = signed_boundaries.searchsorted(signed_times[order], "right")
        used_indices, counts = np.unique(segment_indices, return_counts=True)

        sorted_times = time_tensor.reshape(-1)[torch.from_numpy(order)]
        parts = [
            segment.evaluate(segment_times)
            for segment, segment_times in zip(
                [self._segments[index] for index in used_indices.tolist() or [0]],
                sorted_times.split(counts.tolist() or [0]),
                strict=True,
            )
        ]
        inverse = torch.from_numpy(order.argsort())
        leaves = [
            (torch.cat(rows) if len(rows) > 1 else rows[0])[inverse]
            for rows in zip(*parts, strict=True)
        ]
        return self._layout.unflatten(
            [x.reshape((*time_tensor.shape, *x.shape[1:])) for x in leaves]
        )

    def _check_range(self, times: np.ndarray, eps: float) -> None:
        start = self._boundaries.item(0)
        end = self._boundaries.item(-1)
        margin = 2 * eps * (abs(start) + abs(end))
        is_outside = (times < min(start, end) - margin) | (times > max(start, end) + margin)
        if is_outside.any():
            raise ValueError(
                f"evaluate received t={times[is_outside][0]:.9g}, but the solution runs from "
                f"{start:.9g} to {end:.9g}. Solve over a longer interval, or clamp the times."
            )

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Solution with a dense output cannot be pickled or deep-copied. Store the result of "
            "its evaluate method instead."
        )


def _convert_times(t: Times | Scalar) -> tuple[Tensor, np.ndarray]:
    """Validate times of any shape, and return them as a float64 tensor and as a flat array."""
    message = f"evaluate needs real times, but this {type(t).__name__} cannot be converted to them."
    if isinstance(t, Tensor) and t.is_complex():
        raise TypeError(message)
    try:
        time_tensor = to_time_tensor(t)
    except TypeError, ValueError, RuntimeError:
        raise TypeError(message) from None
    return time_tensor, to_time_array("t", time_tensor.reshape(-1))


class _EvaluateSegment(torch.autograd.Function):
    """Maps a segment's anchor, and times in the order of the solve, to the leaves of the states."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, times: Tensor, polynomials: StepPolynomials
    ) -> tuple[Tensor, ...]:
        layout = polynomials.layout
        ctx.polynomials = polynomials
        ctx.offsets = polynomials.sign * (times.numpy(force=True) - polynomials.origin)
        ctx.set_materialize_grads(value=False)
        views = layout.get_views(polynomials.evaluate(ctx.offsets))
        pairs = zip(views, layout.leaves, strict=True)
        return tuple(view.to(leaf.device, leaf.dtype) for view, leaf in pairs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor, Tensor | None, None]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "A dense output has first derivatives only, but this backward pass has "
                "create_graph=True. List the times in t instead."
            )
        check_unbatched_backward("a dense output")
        polynomials: StepPolynomials = ctx.polynomials
        rows = polynomials.layout.new_rows(len(ctx.offsets))
        for view, cotangent in zip(polynomials.layout.get_views(rows), cotangents, strict=True):
            if cotangent is not None:
                view.copy_(cotangent)
        if is_node_needed(ctx.next_functions[0][0]):
            polynomials.queue.push(PointCotangents(ctx.offsets, rows))
        time_grads = None
        if ctx.needs_input_grad[1]:
            slopes = polynomials.evaluate(ctx.offsets, derivative=True)
            time_grads = polynomials.sign * torch.linalg.vecdot(rows, slopes).cpu()
        # The anchor's cotangent is zero, or NaN to tell the solve that the cotangents overflowed.
        return 0 * rows.sum(), time_grads, None
