"""The evaluator that turns a delay equation into an ordinary one, by supplying z from the history.

No step is longer than the shortest delay, so every delayed value is known when a step starts.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnode._core.layout import Array, view_as_tensor
from pnode._core.state_vector import ArgumentVectors, StateVector
from pnode._core.types import Leaves
from pnode._equations.delay.history import HistoryIndex, HistoryLookup, RingBuffer
from pnode._equations.delay.selector import DelaySelector
from pnode._methods.step_interval import StepInterval, round_down_to_dtype, round_up_to_dtype
from pnode._rhs.base import Evaluator, Tape, TapeMode
from pnode._rhs.graph.saved_bytes import OBJECT_BYTES
from pnode._rhs.projections import Projections
from pnode._rhs.wrapper import EvaluatorWrapper

_NO_ARGUMENTS = ArgumentVectors()  # Discards the cotangent of y, which the history does not read.


class Delays(NamedTuple):
    """The delays of an equation, and what they read.

    Attributes:
        lengths: The delays, as a one-dimensional float64 tensor on the host.
        selector: Which entries of the delayed variable each delay reads.
        z: The vector that receives the delayed values.
        history: The tensors of a constant history, or the index of the history function.
    """

    lengths: Tensor
    selector: DelaySelector
    z: StateVector
    history: Leaves | int


class HistoryCall(NamedTuple):
    """One evaluation of the user's history function, and the index of the delay that it served."""

    delay_index: int
    tape: Tape


class DelayedValues(NamedTuple):
    """How z was computed for one stage, which is what its VJP needs.

    Attributes:
        lookup: The polynomial that each delay reads, and the fraction of its step.
        powers: The powers of those fractions; zero for a delay that reads before t[0].
        rates: dz/dt, if the times require a gradient.
        history_calls: The evaluations of the history function.
    """

    lookup: HistoryLookup
    powers: Array
    rates: Array | None
    history_calls: list[HistoryCall]


class _DelayTape(NamedTuple):
    inner: Tape
    delayed_values: DelayedValues | None


class DelayEvaluator(EvaluatorWrapper):
    """Wraps an evaluator whose functions take z as a further argument.

    Its parameters are those of `inner`, followed by the delays and by a constant history.

    Args:
        inner: Evaluates the functions.
        delays: The delays, and what they read.
        history_index: Locates a time among the recorded steps.
        term_count: The number of coefficients of each step's polynomial.
        margin: How far rounding may have moved a jump of the history.

    Attributes:
        polynomial_bytes: The size of one step's polynomial.
        invalidates_first_slope: Whether each attempt must evaluate its first slope again.
    """

    invalidates_first_slope = False

    def __init__(
        self,
        inner: Evaluator,
        delays: Delays,
        history_index: HistoryIndex,
        term_count: int,
        margin: float,
    ) -> None:
        super().__init__(inner)
        self.history_index = history_index

        delayed_layout = delays.selector.layout
        communicator = inner.layout.communicator
        local_bytes = delayed_layout.vector_dtype.itemsize * term_count * delayed_layout.size
        self.polynomial_bytes = int(communicator.max(local_bytes)) + OBJECT_BYTES
        self._delays = delays
        self._selector = delays.selector
        self._z = delays.z
        self._to_array = delayed_layout.to_array
        self._library = delayed_layout.array_library
        self._margin = margin
        self._exponents = np.arange(term_count)
        self._needs_rates = inner.needs_time_grad
        self._ring = RingBuffer(term_count, delayed_layout)
        self._ring.reserve(self._get_ring_capacity())
        self._history_value = StateVector(delayed_layout)
        self._arguments: dict[StateVector, ArgumentVectors] = {}  # (y, z), for each vector y.
        self._latest_values: DelayedValues | None = None
        self._latest_node = math.nan

        self._delay_parameters = [delays.lengths]
        self._constant_history: Array | None = None
        if not isinstance(delays.history, int):
            self._delay_parameters += delays.history
            with torch.no_grad():
                self._history_value.write(delays.history)
            self._constant_history = delayed_layout.view_as_array(self._history_value.flat.clone())
        self.parameters = inner.parameters + self._delay_parameters
        is_learned = communicator.any(any(x.requires_grad for x in self._delay_parameters))
        inner.requires_grad |= inner.grad_enabled and is_learned
        self.requires_grad = inner.requires_grad

    # The history, which a `_HistoryExtension` maintains.

    def _get_ring_capacity(self) -> int:
        return self.history_index.max_window_length + 2

    def begin_step(self, interval: StepInterval) -> None:
        """Prepare for evaluations in this step."""
        self.history_index.begin_step(interval.start, interval.grid_indices[0])
        self._interval = interval
        self._latest_values = None

    def add_polynomial(self, start: float, polynomial: Tensor) -> None:
        """Store the polynomial of the step that starts at the offset `start`."""
        self._ring.reserve(self._get_ring_capacity())
        self._ring.store_polynomial(self.history_index.find_step_index(start), polynomial)

    def get_window(self, step_index: int) -> Sequence[Tensor]:
        """Return the polynomials that this step and later ones may read."""
        return self._ring.get_polynomials(self.history_index.get_window(step_index))

    def restore_window(self, step_index: int, polynomials: Sequence[Tensor]) -> None:
        """Reinstate a result of `get_window`."""
        window = self.history_index.get_window(step_index)
        for index, polynomial in zip(window, polynomials, strict=True):
            self._ring.store_polynomial(index, polynomial)

    def take_cotangent(self, start: float) -> tuple[Tensor, list[float]]:
        """Return and reset the cotangents of a step's polynomial and of its two end times.

        All steps that read the polynomial must have been reversed.
        """
        row = self.history_index.find_step_index(start) % len(self._polynomial_cotangents)
        cotangent = view_as_tensor(self._polynomial_cotangents[row]).clone()
        end_time_grads = self._end_time_grads[:, row].tolist()
        self._polynomial_cotangents[row] = 0
        self._end_time_grads[:, row] = 0
        return cotangent, end_time_grads

    def _free_history(self) -> None:
        self._ring = RingBuffer(len(self._exponents), self._selector.layout)
        self._latest_values = None
        self._arguments = {}

    # The forward direction.

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        """Enter the forward pass, and free the history after it."""
        with self._inner.forward_context():
            yield
        self.parameters = self._inner.parameters + self._delay_parameters
        self._free_history()

    def enter_stage(self, interval: StepInterval, node: float) -> float:
        """Remember the stage's position for the lookup of z, and return its time."""
        self._node = node
        return interval.get_time(node)

    def evaluate(
        self, t: float, y: StateVector, out: StateVector, tape_mode: TapeMode, function_index: int
    ) -> Tape:
        """Write f(t, y, z) to `out`."""
        if self.functions[function_index].extra_argument is None:
            tape = self._inner.evaluate(t, y, out, tape_mode, function_index)
            return None if tape is None else _DelayTape(tape, None)
        values = self._latest_values
        # Newton's iterations share z. The tapes of history calls serve only one VJP.
        if values is None or self._latest_node != self._node or values.history_calls:
            history_mode = TapeMode.GRADIENT if tape_mode is TapeMode.GRADIENT else TapeMode.NONE
            values = self._latest_values = self._fill_z(y, history_mode)
            self._latest_node = self._node
        if y not in self._arguments:
            self._arguments[y] = ArgumentVectors(y, self._z)
        tape = self._inner.evaluate(t, self._arguments[y], out, tape_mode, function_index)
        return None if tape is None else _DelayTape(tape, values)

    def _fill_z(self, y: StateVector, tape_mode: TapeMode) -> DelayedValues:
        offset = self._interval.get_offset(self._node)
        lookup = self.history_index.locate_delayed_times(offset, at_start=self._node == 0)
        powers = lookup.fractions[:, None] ** self._exponents
        reads_initial_history = lookup.step_indices.min() < 0
        if reads_initial_history:
            powers[lookup.step_indices < 0] = 0
        coefficients = self._selector.gather(self._ring.array, lookup.step_indices)
        weights = self._to_array(powers)
        self._z.array[:, None] = weights[:, None] @ coefficients
        rates = None
        if self._needs_rates:
            step_sizes = self.history_index.step_sizes[lookup.step_indices, None]
            derivative_weights = powers[:, :-1] * self._exponents[1:] / step_sizes
            rates = (self._to_array(derivative_weights)[:, None] @ coefficients[:, 1:])[:, 0]
        calls = self._fill_initial_history(lookup, y, tape_mode) if reads_initial_history else []
        return DelayedValues(lookup, weights, rates, calls)

    def _fill_initial_history(
        self, lookup: HistoryLookup, y: StateVector, tape_mode: TapeMode
    ) -> list[HistoryCall]:
        """Fill the rows of z whose delays reach back before t[0]."""
        early_indices = np.flatnonzero(lookup.step_indices < 0)
        z = self._z.array
        if self._constant_history is not None:
            indices = self._to_array(early_indices)
            z[indices] = self._selector.select_rows(self._constant_history, indices)
            return []
        calls = []
        for delay_index in early_indices.tolist():
            t = self._get_history_time(delay_index, lookup.times.item(delay_index))
            tape = self._evaluate_history(delay_index, t, y, tape_mode)
            calls.append(HistoryCall(delay_index, tape))
            rows = slice(delay_index, delay_index + 1)
            z[rows] = self._selector.select_rows(self._history_value.array, rows)
        return calls

    def _get_history_time(self, delay_index: int, offset: float) -> float:
        """Return the physical time of `offset`, on this step's side of the history's jumps."""
        index = self.history_index
        dtype = self.layout.time_dtype
        low = index.lower_bounds.item(delay_index)
        high = min(index.upper_bounds.item(delay_index), index.history_end)
        margin = self._margin
        if index.origin:  # Converting a jump's time to an offset and back may have rounded it.
            margin += 2 * math.ulp(abs(index.origin) + index.delays.item(delay_index))
        earliest = round_up_to_dtype(index.origin + low + margin, dtype, strictly=True)
        latest = round_down_to_dtype(high - margin + index.origin, dtype, strictly=True)
        return min(max(index.origin + offset, earliest), latest)

    def _evaluate_history(
        self, delay_index: int, t: float, y: StateVector, tape_mode: TapeMode
    ) -> Tape:
        assert isinstance(self._delays.history, int)
        return self._inner.evaluate(t, y, self._history_value, tape_mode, self._delays.history)

    # The backward direction.

    @contextmanager
    def backward_context(
        self,
        *,
        recomputes_steps: bool,
        needs_parameter_grads: bool,
        projections: Projections | None = None,
    ) -> Iterator[None]:
        """Enter a backward pass, with a ring of cotangents that mirrors the ring of polynomials."""
        capacity = self._get_ring_capacity()
        self._projections = projections
        self._polynomial_cotangents = self._selector.layout.new_array(
            capacity, *self._ring.array.shape[1:]
        )
        self._end_time_grads = np.zeros((2, capacity))
        self._delay_grads = np.zeros_like(self.history_index.delays)
        self._z_cotangent = self._selector.new_vector()
        self._constant_history_grad = StateVector(self._selector.layout)
        self._ring.reserve(capacity if recomputes_steps else 0)
        try:
            with self._inner.backward_context(
                recomputes_steps=recomputes_steps,
                needs_parameter_grads=needs_parameter_grads,
                projections=projections,
            ):
                yield
        finally:
            del self._polynomial_cotangents, self._projections
            self._free_history()

    def apply_vjp(
        self, tape: _DelayTape, cotangent: StateVector, out: StateVector | None = None
    ) -> float:
        """Apply the inner VJP, and propagate the cotangent of z to the history and the delays."""
        if tape.delayed_values is None:
            return self._inner.apply_vjp(tape.inner, cotangent, out)
        arguments = ArgumentVectors(out or cotangent, self._z_cotangent)
        time_grad = self._inner.apply_vjp(tape.inner, cotangent, arguments)
        lookup, powers, rates, history_calls = tape.delayed_values
        z_cotangent = self._z_cotangent.array
        if self._projections is not None:
            self._projections.add_term("z", self._projections.tag, self._z_cotangent.flat.clone())
        terms = powers[:, :, None] * z_cotangent[:, None]
        self._selector.scatter(self._polynomial_cotangents, lookup.step_indices, terms)

        if rates is not None:
            # The gradients of the times t - delay at which z was read.
            products = self._library.einsum("ij,ij->i", z_cotangent, rates)
            lookup_grads = np.array(products.tolist())
            self._delay_grads -= lookup_grads
            time_grad += lookup_grads.sum()
            capacity = len(self._polynomial_cotangents)
            rows = lookup.step_indices % capacity
            start_weights = lookup_grads * (1 - lookup.fractions)
            self._end_time_grads[0] -= np.bincount(rows, start_weights, capacity)
            self._end_time_grads[1] -= np.bincount(rows, lookup_grads * lookup.fractions, capacity)
        if self._constant_history is not None and lookup.step_indices.min() < 0:
            indices = self._to_array(np.flatnonzero(lookup.step_indices < 0))
            grad = self._constant_history_grad.array
            self._selector.accumulate_rows(grad, indices, z_cotangent[indices])
        for delay_index, history_tape in history_calls:
            if history_tape is not None:
                indices = slice(delay_index, delay_index + 1)
                self._history_value.flat.zero_()
                self._selector.accumulate_rows(
                    self._history_value.array, indices, z_cotangent[indices]
                )
                lookup_grad = self._inner.apply_vjp(
                    history_tape, self._history_value, _NO_ARGUMENTS
                )
                self._delay_grads[indices] -= lookup_grad
                time_grad += lookup_grad
        return time_grad

    def collect_gradients(self) -> list[Tensor | None]:
        """Return the inner gradients, followed by those of the delays and a constant history."""
        gradients = [*self._inner.collect_gradients(), torch.from_numpy(self._delay_grads)]
        if self._constant_history is not None:
            gradients += self._constant_history_grad.read()
        return gradients

    def get_projection_keys(self) -> list[Hashable]:
        """Return None for the delays and the history, whose terms derive from z's cotangent."""
        return self._inner.get_projection_keys() + [None] * len(self._delay_parameters)

    def compute_argument_grads(
        self, tape: _DelayTape, cotangents: list[Tensor]
    ) -> list[Tensor | None]:
        """Return the cotangents of y. Newton's method treats z as a constant."""
        return self._inner.compute_argument_grads(tape.inner, cotangents)[: len(cotangents)]

    def get_tape_bytes(self, tapes: Iterable[_DelayTape | None]) -> int:
        """Return the size of the largest tape, with its delayed values."""
        present = [tape for tape in tapes if tape is not None]
        all_values = (tape.delayed_values for tape in present if tape.delayed_values)
        value_bytes = max(map(self._count_value_bytes, all_values), default=0)
        return self._inner.get_tape_bytes(tape.inner for tape in present) + value_bytes

    def _count_value_bytes(self, values: DelayedValues) -> int:
        byte_count = 2 * OBJECT_BYTES + 2 * values.powers.nbytes
        if values.rates is not None:
            byte_count += values.rates.nbytes
        call_bytes = self._inner.get_tape_bytes(call.tape for call in values.history_calls[:1])
        return byte_count + len(values.history_calls) * call_bytes
