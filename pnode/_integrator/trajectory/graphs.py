"""The default store, which keeps the autograd graphs of every step and recomputes nothing."""

from torch import Tensor

from pnode._checkpointing.actions import WORK, Advance, Reverse
from pnode._integrator.problem import StepRecord, StepTape
from pnode._integrator.stages import StageSolver
from pnode._integrator.trajectory.base import StepLog, StepStore
from pnode._petsc.ts import Stepper


class TapeTable:
    """The tapes of some steps, by step index, with their total size in `byte_count`."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[StepTape, int]] = {}
        self.byte_count = 0

    def __contains__(self, index: int) -> bool:
        return index in self._entries

    def add(self, index: int, tape: StepTape, byte_count: int) -> None:
        """Store the tape of step `index`."""
        self._entries[index] = tape, byte_count
        self.byte_count += byte_count

    def get(self, index: int) -> StepTape:
        """Return the tape of step `index`."""
        return self._entries[index][0]

    def pop(self, index: int) -> StepTape:
        """Remove and return the tape of step `index`."""
        tape, byte_count = self._entries.pop(index)
        self.byte_count -= byte_count
        return tape

    def clear(self) -> None:
        """Remove all tapes."""
        self._entries.clear()
        self.byte_count = 0


class GraphStore(StepStore):
    """Keeps the tape of every step in `tapes`."""

    recomputes_steps = False

    def __init__(self, log: StepLog) -> None:
        super().__init__(log)
        self.tapes = TapeTable()
        self._retain_graph = False

    def get_stored_bytes(self) -> int:
        """Return the size of the graphs."""
        return self.tapes.byte_count

    def save_step(
        self,
        index: int,
        record: StepRecord,
        solver: StageSolver,
        slopes: Tensor | None,
        *,
        is_last: bool,
    ) -> None:
        """Keep the step's tape."""
        log = self._log
        if self._is_monitored:
            self._print_action(Advance(index, None, WORK))
        tape = solver.take_tape(record, slopes)
        self.tapes.add(index, tape, log.budget.get_graph_bytes(len(tape.tapes)))
        log.report_memory(self.tapes.byte_count, len(solver.stepper.stages))

    def begin_backward(self, stepper: Stepper, *, retain_graph: bool) -> None:
        """Start a pass that frees each tape after its use, unless `retain_graph` is set."""
        self._retain_graph = retain_graph

    def load_step(self, index: int) -> StepTape:
        """Return the stored tape."""
        if self._is_monitored:
            self._print_action(Reverse(index))
        return self.tapes.get(index) if self._retain_graph else self.tapes.pop(index)

    def clear(self) -> None:
        """Free the graphs."""
        self.tapes.clear()
