"""The one read of a counter that a trace can repeat: `if self.nfe > limit: raise ...`."""

import dis
import functools
import operator
import types
from typing import NamedTuple

_BRANCH_OPCODES = {"POP_JUMP_IF_FALSE": False, "POP_JUMP_IF_TRUE": True}


class LimitCheck(NamedTuple):
    """A comparison of a counter with a number, one outcome of which makes f raise an exception.

    Attributes:
        offset: What f has added to the counter earlier in the same call.
        method_name: The comparison, such as "__gt__", with the counter on its left.
        limit: The number on its right.
        raising_outcome: The outcome after which f raises.
    """

    offset: float
    method_name: str
    limit: float
    raising_outcome: bool

    def is_exceeded(self, value: float) -> bool:
        """Return whether f raises in a call at whose start the counter has `value`."""
        outcome = getattr(operator, self.method_name)(value + self.offset, self.limit)
        return bool(outcome) is self.raising_outcome


@functools.lru_cache(maxsize=256)
def find_raising_outcome(code: types.CodeType, offset: int) -> bool | None:
    """Return the outcome of the comparison at `offset` that leads straight to `raise`, if any."""
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    index = next((i for i, x in enumerate(instructions) if x.offset == offset), None)
    if index is None or instructions[index].opname != "COMPARE_OP":
        return None
    branch = instructions[index + 1]
    if branch.opname not in _BRANCH_OPCODES or branch.jump_target is None:
        return None
    jump_outcome = _BRANCH_OPCODES[branch.opname]
    for start, outcome in (
        (branch.jump_target, jump_outcome),
        (branch.end_offset, not jump_outcome),
    ):
        block_end = next(
            x
            for x in instructions
            if x.offset >= start
            and (x.jump_target is not None or x.opname.startswith(("RETURN", "RAISE", "RERAISE")))
        )
        if block_end.opname == "RAISE_VARARGS":
            return outcome
    return None
