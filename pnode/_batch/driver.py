"""One batched call of `solve`: validate the input, run the segments, and build the `Solution`."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pnode._autograd.event_time import choose_event_dtype
from pnode._batch.chain import SegmentChain
from pnode._batch.cost import extend_equation, extend_events, make_initial_integral, separate_cost
from pnode._batch.equation import BatchEquation
from pnode._batch.events import make_condition_function
from pnode._batch.failures import SampleFailures
from pnode._batch.samples import (
    broadcast_to_samples,
    find_finite_samples,
    format_samples,
    get_sample_layout,
)
from pnode._batch.segment import BatchSettings
from pnode._batch.times import BatchTimes, has_sample_times, to_time_matrix
from pnode._core.communicator import Communicator
from pnode._core.layout import StateLayout
from pnode._core.results import Solution, Stats, format_unknown_name
from pnode._core.types import Leaves, State
from pnode._equations.callbacks import find_callbacks
from pnode._equations.event_types import make_events
from pnode._equations.signals.breakpoints import find_signal_breakpoints
from pnode._equations.signals.signal import (
    Signal,
    UnplannedSignal,
    enter_signal_context,
    live_signals,
)
from pnode._equations.system import get_default_method
from pnode._equations.time_resolution import are_steps_unresolved, check_time_sensitivity
from pnode._equations.types import IMEX, ODE, Equation
from pnode._integrator.config import SolverConfig, make_config
from pnode._integrator.time_grid import TimeGrid
from pnode._petsc.runtime import check_index_range
from pnode._rhs.graph.proxies import suspend_proxies
from pnode._rhs.inference_mode import allow_local_graphs

FAILURE_MODES = ["raise", "nan"]
_UNBATCHED_REMEDY = "Pass batched=False and times that the samples share"
_MIN_TIMES_PER_STEP = 32  # The resolution of t is not examined if every mean step has this many.


def is_batched_solve(t: Any, batched: object, on_failure: object) -> bool:
    """Validate the keywords `batched` and `on_failure`, and return whether the solve is batched."""
    if not isinstance(batched, bool):
        raise TypeError(f"batched must be True or False, not {batched!r}.")
    if on_failure not in FAILURE_MODES:
        raise ValueError(format_unknown_name("on_failure", on_failure, FAILURE_MODES))
    is_batched = batched or has_sample_times(t)
    if on_failure != "raise" and not is_batched:
        raise ValueError(
            f"on_failure={on_failure!r} applies to the samples of a batch. Pass batched=True, or "
            "catch pnode.SolverError."
        )
    return is_batched


class BatchDriver:
    """Runs a solve in which each sample has its own steps.

    The arguments are those of `solve`, except that `communicator` replaces `comm`.
    """

    def __init__(
        self,
        communicator: Communicator,
        on_failure: str,
        equation: Any,
        y0: State,
        t: Any,
        cost: Any = None,
        event: Any = None,
        *,
        dense_output: bool = False,
        **keywords: Any,
    ) -> None:
        _check_supported(communicator, equation)
        layout, leaves = _describe_state(y0)
        config = make_config(
            keywords,
            default_method=get_default_method(equation),
            is_split=isinstance(equation, IMEX),
            eps=layout.eps,
        )
        _check_config(config)
        self._grid = config.grid(equation, y0, t) if callable(config.grid) else config.grid
        self._events = make_events(event)
        self._has_cost = cost is not None
        if self._has_cost:
            _check_cost_config(config)
            times = to_time_matrix("t", t, len(leaves[0]))[:, :1].detach().flatten()
            times = times.to(leaves[0].device, layout.time_dtype, copy=True)
            zeros = make_initial_integral(cost, layout, leaves, times)
            equation = extend_equation(equation, cost, zeros)
            self._events = extend_events(self._events)
            layout, leaves = _describe_state((y0, zeros))
        self._samples = get_sample_layout(layout)
        self._conditions = make_condition_function(self._events, layout) if self._events else None
        self._equation = equation
        self._t = t
        self._config = config
        self._raises = on_failure == "raise"
        self._keeps_polynomials = dense_output
        self._stats = Stats()

        self._is_finite = find_finite_samples(leaves)
        if not self._is_finite.all():
            if self._raises:
                raise ValueError(
                    f"y0 contains NaN or infinity in "
                    f"{format_samples(np.flatnonzero(~self._is_finite))}. Check what produced it."
                )
            mask = torch.from_numpy(self._is_finite)
            leaves = [torch.where(broadcast_to_samples(mask, x) != 0, x, 0) for x in leaves]
        self._y0 = leaves

    def run(self) -> Solution:
        """Solve, and restart whenever f calls a Signal that the grid points did not include."""
        # Newton's method differentiates f even if the caller needs no gradient.
        needs_graphs = self._config.tableau.is_implicit and not torch.is_grad_enabled()
        unplanned_signals: list[Signal] = []
        while True:
            try:
                with (
                    suspend_proxies(),
                    enter_signal_context(),
                    allow_local_graphs((self._equation,)) if needs_graphs else nullcontext(),
                ):
                    solution = self._solve(self._make_settings(unplanned_signals))
                return separate_cost(solution) if self._has_cost else solution
            except UnplannedSignal as unplanned:
                unplanned_signals.append(unplanned.signal)
                self._stats = Stats(f_evals=self._stats.f_evals)

    def _make_settings(self, unplanned_signals: list[Signal]) -> BatchSettings:
        """Validate the times, and probe the user's functions."""
        config = self._config
        layout = self._samples.layout
        count = self._samples.count
        times = BatchTimes(self._t, config, self._grid, count, allows_infinity=bool(self._events))
        equation = BatchEquation(self._equation, self._samples, self._y0, config.tableau)
        time_ranges = times.get_time_ranges(layout.time_dtype)
        equation.check_independence(self._y0, time_ranges, self._conditions)

        consumers = []
        time_range = time_ranges.min().item(), time_ranges.max().item()
        if live_signals and time_range[0] < time_range[1]:
            consumers = equation.make_consumers(self._y0, time_range, self._conditions)
        try:
            breakpoints, _, untracked = find_signal_breakpoints(
                consumers, layout, unplanned_signals
            )
        except ValueError as error:
            error.add_note(
                "To find the knots of its Signals, a batched solve calls f for every sample at "
                f"times from {time_range[0]:g} to {time_range[1]:g}, which span all samples. If a "
                "Signal takes the time since a sample's start, solve on t - t[:, :1] instead."
            )
            raise
        if untracked and config.adaptive:
            raise NotImplementedError(
                "With adaptive steps, a batched solve must call each Signal in every evaluation, "
                "with a * t + b, where a and b do not depend on y. Pass step_size instead."
            )
        times.add_breakpoints(breakpoints)
        return BatchSettings(equation, times, config, self._stats, self._keeps_polynomials)

    def _solve(self, settings: BatchSettings) -> Solution:
        """Solve, and solve again without the samples that failed if their steps have a gradient.

        The graphs of a sample that blows up may hold values that a zero cotangent turns into NaN.
        """
        stats = self._stats
        failures = SampleFailures(self._samples.count)
        counts = np.zeros((2, self._samples.count), np.int64)
        mask = self._is_finite
        while True:
            chain = SegmentChain(settings, self._events, self._y0, mask)
            counts[:, mask] = chain.accepted_counts[mask], chain.rejected_counts[mask]
            failures.add_failures(chain.failures)
            mask = mask & ~failures.has_failed
            if self._raises or not (chain.requires_grad and chain.failures.has_failed.any()):
                break
            del chain
        stats.sample_steps, stats.sample_rejected_steps = torch.from_numpy(counts)
        if not self._events:
            self._check_resolution(settings, counts[0] * (mask | self._raises))

        layout = self._samples.layout
        if self._raises and not mask.all():
            ys = layout.unflatten([x.detach() for x in chain.take_outputs(keeps_failed=True)])
            del chain
            raise failures.make_error(self._config.method, stats, ys[0] if self._has_cost else ys)
        device = layout.leaves[0].device
        solution = Solution(
            layout.unflatten(chain.take_outputs(keeps_failed=False)),
            stats,
            success=torch.from_numpy(mask).to(device),
            _dense_output=chain.evaluate if self._keeps_polynomials else None,
        )
        if not self._events:
            return solution
        event_t, event_times, event_indices = chain.event_log.collect_results(~mask)
        dtype = self._choose_event_dtype(settings.times, event_times.detach().numpy())
        return replace(
            solution,
            event_t=event_t.to(device, dtype),
            event_times=event_times.to(device, dtype),
            event_indices=event_indices.to(device),
        )

    def _choose_event_dtype(self, times: BatchTimes, event_times: np.ndarray) -> torch.dtype:
        """Apply `choose_event_dtype` to the sample whose start is largest for its last event."""
        state_dtype = self._samples.layout.time_dtype
        if isinstance(self._t, torch.Tensor) and self._t.is_floating_point():
            return self._t.dtype
        starts = times.signs * times.outputs[:, 0]
        durations = np.fmax.reduce(np.abs(event_times - starts), axis=0, initial=0.0)
        if not durations.any():
            return state_dtype
        sample = (np.abs(starts) / np.where(durations > 0, durations, np.inf)).argmax()
        return choose_event_dtype(starts[sample], starts[sample] + durations[sample], state_dtype)

    def _check_resolution(self, settings: BatchSettings, step_counts: np.ndarray) -> None:
        """Check that the dtype of t resolves f for the sample with the fewest times per step."""
        equation, times, config, _, _ = settings
        layout = self._samples.layout
        ends = times.outputs[:, [0, -1]]
        durations = ends[:, 1] - ends[:, 0]
        resolutions = torch.finfo(layout.time_dtype).eps * np.abs(ends).max(axis=1)
        coarseness = resolutions * step_counts / np.where(durations > 0, durations, np.inf)
        sample = coarseness.argmax()
        if _MIN_TIMES_PER_STEP * coarseness[sample] < 1:
            return
        sign = times.signs[sample]
        jumps = sign * times.jumps[sample].detach()
        config = replace(config, jumps=jumps, stops=None, step_size=None, adaptive=False)
        time_grid = TimeGrid(sign * ends[sample], config, None, layout.time_dtype)
        offsets = np.linspace(
            time_grid.outputs[0], time_grid.outputs[-1], step_counts.item(sample) + 1
        ).tolist()
        if are_steps_unresolved(time_grid, offsets, layout):
            consumers = equation.make_consumers(self._y0, time_grid.get_time_range(), None)
            check_time_sensitivity(consumers, time_grid, offsets[-1], layout)


def _describe_state(y0: State) -> tuple[StateLayout, Leaves]:
    """Return the layout and the contiguous leaves of `y0`, which must have a batch dimension."""
    layout, leaves = StateLayout.from_state(y0)
    shapes = [tuple(leaf.shape) for leaf in leaves]
    if len({shape[:1] for shape in shapes}) > 1 or not shapes[0] or not layout.size:
        raise ValueError(
            "In a batched solve, the first dimension of every tensor of y0 is the sample, and "
            f"there must be at least one, but the shapes are {shapes}."
        )
    check_index_range(layout.size)
    return StateLayout.from_state(layout.unflatten([leaf.contiguous() for leaf in leaves]))


def _check_supported(communicator: Communicator, equation: Any) -> None:
    """Raise for an equation, a keyword or a mode of differentiation that a batch cannot have."""
    if not callable(equation):
        raise TypeError(f"The equation must be a callable f(t, y), not {type(equation).__name__}.")
    if torch.autograd.forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
        _reject("forward mode", f"{_UNBATCHED_REMEDY}, or use backward")
    if isinstance(equation, Equation) and not isinstance(equation, ODE | IMEX):
        _reject(f"the equation type {type(equation).__name__}", _UNBATCHED_REMEDY)
    if isinstance(equation, Equation) and getattr(equation, "mass", None) is not None:
        _reject("a mass matrix", f"{_UNBATCHED_REMEDY}, or solve for the slope inside f")
    if communicator.size > 1:
        _reject("comm", "Give each rank its own samples, and solve without comm")
    if find_callbacks(equation.f if isinstance(equation, ODE) else equation, is_adaptive=True):
        _reject("step callbacks", _UNBATCHED_REMEDY)


def _check_config(config: SolverConfig) -> None:
    if config.controller not in ("basic", "none"):
        _reject(f"-ts_adapt_type {config.controller}", "Remove that option")
    if config.perturb and not config.adaptive:
        _reject("perturb", "List the times in jumps")
    if callable(config.linear_solver):
        _reject("a function as linear_solver", 'Pass linear_solver="auto"')


def _check_cost_config(config: SolverConfig) -> None:
    has_scalar_tolerances = all(
        isinstance(x, int | float) or getattr(x, "ndim", 1) == 0 for x in (config.rtol, config.atol)
    )
    if config.norm is not None or not has_scalar_tolerances:
        _reject(
            "both cost and a norm or tolerances for each entry",
            "Pass numbers as rtol and atol and no norm, or make the cost a part of the state",
        )


def _reject(subject: str, remedy: str) -> None:
    raise NotImplementedError(f"A batched solve cannot be combined with {subject}. {remedy}.")
