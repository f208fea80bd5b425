"""Chains of solves, in which each segment starts from the end of the previous one.

`run_stored_segments` leaves each segment its own autograd node. `run_checkpointed_segments` bounds
the whole chain by one `Checkpoints`. It keeps only the starts of some segments, chosen by the
schedule that chooses the states of an adaptive solve, and its backward pass solves each segment
again under the rest of the limits.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from pnode._checkpointing.actions import (
    RAM,
    WORK,
    Advance,
    CheckpointAction,
    DeleteState,
    MoveToDisk,
    Restore,
    Reverse,
)
from pnode._checkpointing.checkpoints import Checkpoints
from pnode._checkpointing.schedules import UNLIMITED, Capacity, OnlineSchedule, ScheduleState
from pnode._checkpointing.storage import CheckpointDirectory, CheckpointKey, CheckpointStore
from pnode._core.communicator import Communicator
from pnode._core.layout import StateLayout
from pnode._core.mpi.communicator import MpiCommunicator
from pnode._core.mpi.gradient_reduction import GradientReducer
from pnode._core.results import SolverError, Stats
from pnode._core.state_vector import StateVector
from pnode._equations.dense_output import CotangentQueue
from pnode._rhs.captures.side_effects import Snapshot
from pnode._rhs.eager.evaluator import EagerEvaluator
from pnode._rhs.functions import StageFunction
from pnode._rhs.graph.boundary import backprop_if_differentiable, disable_autograd_threads
from pnode._rhs.graph.proxies import add_gradients, suspend_proxies

# The starts of segments get one part in this many of a memory budget, and of a number of states.
_MEMORY_DIVISOR = 4
_COUNT_DIVISOR = 2


class Segment(NamedTuple):
    """The outcome of one solve of a chain.

    Attributes:
        results: The tensors that the caller of the chain receives.
        end: The start of the next segment, with the shapes and dtypes of every other start.
        next_plan: All else that determines the next segment, or None if this one is the last.
        stats: The counters of its solve.
        node: The autograd node of its solve, if it has one.
        queue: The cotangents of its dense output, if it has one.
        metadata: Anything else that the caller needs. It must hold no graph and no state.
    """

    results: list[Tensor]
    end: list[Tensor]
    next_plan: Any
    stats: Stats
    node: Any = None
    queue: CotangentQueue | None = None
    metadata: Any = None


class SegmentFunction(Protocol):
    """Solves one segment. Equal arguments must give equal results."""

    def __call__(
        self, plan: Any, start: list[Tensor], limits: Checkpoints | None, *, is_recomputed: bool
    ) -> Segment:
        """Solve from `start`. `limits` replace the user's `checkpoints`, unless they are None."""


class _StatsLink:
    """Adds a segment's counters to the total, and later what each backward pass has added."""

    def __init__(self, total: Stats, part: Stats) -> None:
        self._total = total
        self._part = part
        self._added: dict[str, int] = {}

    def __call__(self, *_: object) -> None:
        for name, value in vars(self._part).items():
            if isinstance(value, int):
                increment = value - self._added.get(name, 0)
                self._added[name] = value
                setattr(self._total, name, getattr(self._total, name) + increment)


def _copy_labels(total: Stats, part: Stats) -> None:
    """Copy the fields that are not counters, such as the name of the schedule."""
    vars(total).update({x: value for x, value in vars(part).items() if not isinstance(value, int)})


def run_stored_segments(
    run_segment: SegmentFunction,
    plan: Any,
    start: list[Tensor],
    segments: list[Segment],
    stats: Stats,
) -> None:
    """Append each segment to `segments`, and add its work in both passes to `stats`."""
    while plan is not None:
        segment = run_segment(plan, start, None, is_recomputed=False)
        link = _StatsLink(stats, segment.stats)
        link()
        _copy_labels(stats, segment.stats)
        if segment.node is not None:
            segment.node.register_hook(link)
        segments.append(segment._replace(end=[]))
        plan = segment.next_plan
        start = segment.end


def run_checkpointed_segments(
    run_segment: SegmentFunction,
    plan: Any,
    start: list[Tensor],
    segments: list[Segment],
    stats: Stats,
    checkpoints: Checkpoints,
    capture_root: object,
    communicator: Communicator,
) -> None:
    """Do the same as `run_stored_segments`, within the limits of `checkpoints`.

    Args:
        run_segment: Solves one segment.
        plan: The plan of the first segment.
        start: Its start.
        segments: Receives the segments.
        stats: The counters of the whole chain.
        checkpoints: The limits for the whole chain.
        capture_root: The user's functions and tensors that `run_segment` reads.
        communicator: The ranks of the solve.
    """
    with suspend_proxies():
        trajectory = _SegmentTrajectory(
            run_segment, start, stats, checkpoints, capture_root, communicator
        )
        trajectory.run_forward(plan, [x.requires_grad for x in start], segments)
        results = [x for segment in segments for x in segment.results]
        attached = iter(_ChainFunction.apply((trajectory, results), *start, *trajectory.parameters))
    segments[:] = [x._replace(results=list(islice(attached, len(x.results)))) for x in segments]


class _SegmentEvaluator(EagerEvaluator):
    """Finds the tensors that the segments depend on, and restores f's state for a recomputation."""

    def track_dependencies(self, outputs: Sequence[Tensor], start: Sequence[Tensor]) -> None:
        """Traverse the graph of one segment."""
        roots = [get_gradient_edge(x) for x in outputs if x.requires_grad]
        argument_nodes = [get_gradient_edge(x).node for x in start if x.requires_grad]
        self._tracker.traverse_graph(roots, argument_nodes)

    def enter_autocast(self, stack: ExitStack) -> None:
        """Restore the autocast state of the forward pass until `stack` is closed."""
        if self._restores_autocast:
            for state in self._autocast_state:
                stack.enter_context(torch.autocast(*state))


class _SegmentRecord(NamedTuple):
    """What is kept of every segment: how to repeat it, and how to recognize its results."""

    plan: Any
    requires_grad: list[bool]
    result_count: int
    checksum: tuple[int, float, float]
    queue: CotangentQueue | None


class _SegmentTrajectory:
    """Executes a checkpoint schedule whose steps are whole segments.

    Attributes:
        parameters: The tensors that the segments depend on, other than the first start.
    """

    def __init__(
        self,
        run_segment: SegmentFunction,
        start: list[Tensor],
        stats: Stats,
        checkpoints: Checkpoints,
        capture_root: Any,
        communicator: Communicator,
    ) -> None:
        self._run_segment = run_segment
        self._stats = stats
        self._communicator = communicator
        self._layout, _ = StateLayout.from_state(start)
        self._state_bytes = 8 * int(communicator.max(self._layout.size))
        capacity, self._limits = _split_limits(checkpoints, self._state_bytes)
        self._schedule_state = ScheduleState(capacity, None)
        self._actions = OnlineSchedule(self._schedule_state).iter_actions(keep_last=False)
        self._directory = CheckpointDirectory(checkpoints.directory)
        self._store = CheckpointStore(self._directory)
        self._records: list[_SegmentRecord] = []
        self._evaluator = _SegmentEvaluator(
            [StageFunction(capture_root)],
            self._layout,
            start,
            needs_time_grad=False,
            is_implicit=False,
        )
        self._initial_state = self._to_vector(start)
        self._initial_snapshot = self._evaluator.side_effects.take_snapshot(exact=True)
        self.parameters: list[Tensor] = []

    @torch.no_grad()
    def _to_vector(self, tensors: Sequence[Tensor]) -> StateVector:
        vector = StateVector(self._layout)
        vector.write(tensors)
        return vector

    def _solve(
        self, plan: Any, state: StateVector, requires_grad: list[bool], *, is_recomputed: bool
    ) -> tuple[list[Tensor], Segment]:
        """Return a start with the values of `state`, and the segment that is solved from it."""
        pairs = zip(state.read(), requires_grad, strict=True)
        start = [x.requires_grad_(is_required) for x, is_required in pairs]

        def solve() -> Segment:
            return self._run_segment(plan, start, self._limits, is_recomputed=is_recomputed)

        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            self._evaluator.enter_autocast(stack)
            return start, self._evaluator.side_effects.run_function(0, solve)

    def run_forward(self, plan: Any, requires_grad: list[bool], segments: list[Segment]) -> None:
        """Solve all segments, and append them to `segments` without their graphs."""
        state = self._initial_state
        with ExitStack() as stack:
            stack.callback(self._clear_after_failure)
            stack.enter_context(self._evaluator.forward_context())
            while plan is not None:
                snapshot = self._evaluator.side_effects.take_snapshot(exact=True)
                start, segment = self._solve(plan, state, requires_grad, is_recomputed=False)
                self._evaluator.track_dependencies([*segment.results, *segment.end], start)
                results = [x.detach() for x in segment.results]
                checksum = _compute_checksum(segment)
                self._records.append(
                    _SegmentRecord(plan, requires_grad, len(results), checksum, segment.queue)
                )
                segments.append(segment._replace(results=results, end=[], node=None))
                self._add_stats(segment.stats, is_recomputed=False)
                plan = segment.next_plan
                requires_grad = [x.requires_grad for x in segment.end]
                next_state = state if plan is None else self._to_vector(segment.end)
                del start, segment  # Free the graph before the next one is built.

                if plan is None:
                    self._schedule_state.step_count = len(self._records)
                while not isinstance(action := next(self._actions), Advance):
                    self._execute_storage_action(action)
                self._save_state(action, state, snapshot)
                state = next_state
        self.parameters = self._evaluator.parameters

    def _clear_after_failure(self) -> None:
        if self._schedule_state.step_count is None:
            self._directory.remove()

    def _save_state(self, action: Advance, state: StateVector, snapshot: Snapshot) -> None:
        if action.state_storage is not None:
            key = _make_key(action.step_index, action.state_storage)
            self._store.save(key, [state.flat], snapshot, copy=False)

    def _execute_storage_action(self, action: CheckpointAction) -> None:
        if isinstance(action, MoveToDisk):
            self._store.move_to_disk(_make_key(action.step_index, RAM))
        else:
            assert isinstance(action, DeleteState)
            self._store.delete(_make_key(action.step_index, action.storage))

    def _add_stats(self, part: Stats, *, is_recomputed: bool) -> None:
        stats = self._stats
        stats.add_work(part, steps=not is_recomputed)
        if is_recomputed:
            stats.recomputed_steps += part.steps + part.recomputed_steps
        else:
            _copy_labels(stats, part)
        # Every solve keeps its initial state, whatever its limits.
        initial_count = int(_make_key(0, RAM) in self._store)
        state_bytes = (self._store.ram_vector_count - initial_count) * self._state_bytes
        state_count = len(self._store) - initial_count
        stats.peak_bytes = max(stats.peak_bytes, state_bytes + part.peak_bytes)
        stats.peak_checkpoints = max(stats.peak_checkpoints, state_count + part.peak_checkpoints)

    @disable_autograd_threads()
    def run_backward(self, cotangents: Sequence[Tensor]) -> list[Tensor | None]:
        """Return the gradients of the first start and of `parameters`."""
        remaining = iter(cotangents)
        result_cotangents = [list(islice(remaining, x.result_count)) for x in self._records]
        context = self._evaluator.backward_context(
            recomputes_steps=True, needs_parameter_grads=True
        )
        try:
            with context, suspend_proxies(), self._communicator.solve_context(checked=False):
                return self._reverse_segments(result_cotangents)
        finally:
            # A later pass has no checkpoints, and starts by solving from the initial state.
            self._store = CheckpointStore(self._directory)
            self._directory.remove()
            schedule = OnlineSchedule(self._schedule_state)
            self._actions = chain([Restore(0, None)], schedule.iter_actions(keep_last=False))

    def _reverse_segments(self, result_cotangents: list[list[Tensor]]) -> list[Tensor | None]:
        side_effects = self._evaluator.side_effects
        start_grads: Sequence[Tensor | None] = []
        parameter_grads: list[Tensor | None] = [None] * len(self.parameters)
        state = self._initial_state
        for action in self._actions:
            if isinstance(action, Restore):
                state = self._restore_state(action)
            elif isinstance(action, Advance):
                index = action.step_index
                self._save_state(action, state, side_effects.take_snapshot(exact=True))
                start, segment = self._recompute_segment(index, state)
                if action.data_storage is WORK:  # The schedule reverses this segment next.
                    start_grads, terms = self._differentiate_segment(
                        index, start, segment, [*result_cotangents[index], *start_grads]
                    )
                    parameter_grads = list(
                        map(add_gradients, zip(parameter_grads, terms, strict=True))
                    )
                elif segment.end:
                    state = self._to_vector(segment.end)
                self._add_stats(segment.stats, is_recomputed=True)
                del start, segment
            elif not isinstance(action, Reverse):
                self._execute_storage_action(action)
        return [*start_grads, *parameter_grads]

    def _restore_state(self, action: Restore) -> StateVector:
        state = self._initial_state
        snapshot = self._initial_snapshot
        if action.storage is not None:
            state = StateVector(self._layout)
            key = _make_key(action.step_index, action.storage)
            snapshot, _ = self._store.load(key, [state.flat])
        self._evaluator.side_effects.restore(snapshot, exact=True)
        return state

    def _recompute_segment(self, index: int, state: StateVector) -> tuple[list[Tensor], Segment]:
        record = self._records[index]
        start, segment = self._solve(record.plan, state, record.requires_grad, is_recomputed=True)
        size, total, magnitude = _compute_checksum(segment)
        expected_size, expected_total, expected_magnitude = record.checksum
        difference = abs(total - expected_total) + abs(magnitude - expected_magnitude)
        is_same = size == expected_size and difference <= self._layout.eps**0.5 * magnitude
        if not self._communicator.all(is_same):
            raise SolverError(
                f"Solving again after event {index} in the backward pass gave a different result, "
                "so its gradient would be wrong. f, a condition or a reset depends on state that "
                "cannot be restored, such as a counter or an attribute that a reset assigns. Make "
                "that a part of y, or pass checkpoints=None.",
                stats=self._stats,
            )
        return start, segment

    def _differentiate_segment(
        self, index: int, start: list[Tensor], segment: Segment, cotangents: list[Tensor | None]
    ) -> tuple[list[Tensor | None], list[Tensor | None]]:
        """Return the gradients of `start` and of `parameters`, for one segment."""
        queue = self._records[index].queue
        if queue is not None and segment.queue is not None:
            segment.queue.inherited = queue.get()
            queue.clear()
        outputs = [*segment.results, *segment.end]
        pairs = zip(outputs, cotangents, strict=True)
        dense_cotangents = [torch.zeros_like(x) if grad is None else grad for x, grad in pairs]
        inputs = [x for x in start if x.requires_grad] + self.parameters
        grads: Iterator[Tensor | None] = iter(
            backprop_if_differentiable(outputs, dense_cotangents, inputs, create_graph=False)
        )
        return [next(grads) if x.requires_grad else None for x in start], list(grads)

    def schedule_reduction(self) -> None:
        """Sum the gradients of replicated parameters after `backward()`, as a single solve does."""
        if (
            isinstance(self._communicator, MpiCommunicator)
            and torch.autograd._is_checkpoint_valid()
        ):
            GradientReducer.get(self._communicator).schedule_reduction()


class _ChainFunction(torch.autograd.Function):
    """Maps the first start and the parameters to results that have already been computed."""

    @staticmethod
    def forward(
        ctx: Any, finished_chain: tuple[_SegmentTrajectory, list[Tensor]], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.trajectory, results = finished_chain
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "An event has first derivatives only, but this backward pass has create_graph=True."
            )
        grads = ctx.trajectory.run_backward(cotangents)
        ctx.trajectory.schedule_reduction()
        return None, *grads


def _make_key(index: int, storage: Any) -> CheckpointKey:
    return CheckpointKey(index, is_stage_data=False, storage=storage)


@torch.no_grad()
def _compute_checksum(segment: Segment) -> tuple[int, float, float]:
    """Return the number, the sum and the sum of the magnitudes of a segment's values."""
    tensors = [
        torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
        for x in (*segment.results, *segment.end)
    ]
    total = sum(x.sum(dtype=torch.float64).item() for x in tensors)
    magnitude = sum(x.abs().sum(dtype=torch.float64).item() for x in tensors)
    return sum(x.numel() for x in tensors), total, magnitude


def _split_limits(checkpoints: Checkpoints, state_bytes: int) -> tuple[Capacity, Checkpoints]:
    """Return the capacity for the starts of segments, and the limits for each segment's solve."""
    memory = checkpoints.memory
    ram_count = 0 if memory is None else UNLIMITED
    if checkpoints.ram is not None:
        ram_count = checkpoints.ram // _COUNT_DIVISOR
    if memory is not None:
        ram_count = min(ram_count, int(memory) // _MEMORY_DIVISOR // state_bytes)
    disk_count = (checkpoints.disk or 0) // _COUNT_DIVISOR
    limits = dataclasses.replace(
        checkpoints,
        memory=None if memory is None else int(memory) - ram_count * state_bytes,
        ram=None if checkpoints.ram is None else checkpoints.ram - ram_count,
        disk=None if checkpoints.disk is None else checkpoints.disk - disk_count,
    )
    # Unless it is moved to disk, the initial state is a checkpoint that takes no further memory.
    return Capacity(ram_count + (disk_count == 0), disk_count), limits
