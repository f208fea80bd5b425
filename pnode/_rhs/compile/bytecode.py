"""Static analysis of the operations that a function's bytecode can run on any of its branches."""

import dis
import functools
import itertools
import types
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pnode._rhs.compile.allowlist import LIST_MUTATION_METHODS
from pnode._rhs.compile.counters import COUNTER_TYPES

# These affect only the function's local variables, or call objects that the purity check visits.
_LOCAL_OPCODES = frozenset(
    """
    BINARY_OP BINARY_SLICE BUILD_LIST BUILD_MAP BUILD_SET BUILD_SLICE BUILD_STRING BUILD_TUPLE CALL
    CALL_FUNCTION_EX CALL_KW COMPARE_OP CONTAINS_OP CONVERT_VALUE COPY COPY_FREE_VARS DELETE_FAST
    DICT_MERGE DICT_UPDATE END_FOR FORMAT_SIMPLE FORMAT_WITH_SPEC FOR_ITER GET_ITER GET_LEN IS_OP
    JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD LIST_APPEND LIST_EXTEND
    LOAD_COMMON_CONSTANT LOAD_CONST LOAD_DEREF LOAD_FAST LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW
    LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_FAST_CHECK LOAD_FAST_LOAD_FAST LOAD_GLOBAL LOAD_SMALL_INT
    LOAD_SPECIAL MAKE_CELL MAKE_FUNCTION MAP_ADD MATCH_SEQUENCE NOP NOT_TAKEN POP_EXCEPT POP_ITER
    POP_JUMP_IF_FALSE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE POP_JUMP_IF_TRUE POP_TOP PUSH_EXC_INFO
    PUSH_NULL RAISE_VARARGS RERAISE RESUME RETURN_GENERATOR RETURN_VALUE SET_ADD
    SET_FUNCTION_ATTRIBUTE SET_UPDATE STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST SWAP
    TO_BOOL UNARY_INVERT UNARY_NEGATIVE UNARY_NOT UNPACK_EX UNPACK_SEQUENCE WITH_EXCEPT_START
    YIELD_VALUE
    """.split()  # noqa: SIM905
)
_ALLOWED_INTRINSICS = frozenset(
    {"INTRINSIC_LIST_TO_TUPLE", "INTRINSIC_STOPITERATION_ERROR", "INTRINSIC_UNARY_POSITIVE"}
)
_ITEM_ASSIGNMENT_OPCODES = frozenset({"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"})
_ATTRIBUTE_OPCODES = frozenset({"LOAD_ATTR", "LOAD_SUPER_ATTR"})
_CONSTANT_OPCODES = frozenset({"LOAD_CONST", "LOAD_SMALL_INT"})
# These are the instructions of an argument such as `(torch.Tensor, list)` or `int | float`.
_CLASS_ARGUMENT_OPCODES = frozenset({"LOAD_GLOBAL", "LOAD_ATTR", "BUILD_TUPLE", "BINARY_OP"})

type _Instructions = list[dis.Instruction]


class Site(NamedTuple):
    """An instruction, and the name of the variable or attribute that it accesses."""

    name: str
    code: types.CodeType
    offset: int
    line: int | None

    def format_location(self) -> str:
        """Return the file and the line."""
        return f"{self.code.co_filename}:{self.line or self.code.co_firstlineno}"


class VariableLoad(NamedTuple):
    """A load of a global or closure variable, and of a chain of attributes from it.

    Attributes:
        sites: The variable and then the attributes, as in `torch.linalg.norm`.
        is_global: Whether the variable is a global or a builtin, rather than in a closure.
        is_class_argument: Whether the value is only passed to `isinstance` or `super` as a class.
    """

    sites: list[Site]
    is_global: bool
    is_class_argument: bool


class Store(NamedTuple):
    """An assignment to an attribute, a global or a `nonlocal` variable.

    Attributes:
        site: The instruction.
        opname: Its opcode, which tells the three apart.
        operator: "+=" for `x += ...`, "+" for `x = x + number`, and otherwise None.
    """

    site: Site
    opname: str
    operator: str | None


@dataclass
class BytecodeSummary:
    """The instructions of a code object and its nested code that may have a side effect.

    Attributes:
        violations: The instructions that a pure f never runs, each with a description.
        variable_loads: The loads of globals, builtins and closure variables.
        attribute_loads: The loads of attributes from values other than those variables and `self`.
        self_loads: The loads of attributes from `self`.
        stores: The assignments to locations outside the function's frame, other than items.
        lazy_stores: The offset of the test in `if self.x is None: self.x = ...`, by its store.
        incremented_keys: The constant keys in statements such as `calls[0] += 1`.
        may_mutate_containers: Whether an instruction can modify a list or dict.
    """

    violations: list[tuple[Site, str]] = field(default_factory=list)
    variable_loads: list[VariableLoad] = field(default_factory=list)
    attribute_loads: list[Site] = field(default_factory=list)
    self_loads: list[Site] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    lazy_stores: dict[Site, int] = field(default_factory=dict)
    incremented_keys: set[Any] = field(default_factory=set)
    may_mutate_containers: bool = False


def summarize_bytecode(code: types.CodeType) -> BytecodeSummary:
    """Summarize `code` and the functions that it defines. The result must not be modified."""
    return _summarize_once(code, id(code))  # Distinct code objects can be equal.


@functools.lru_cache(maxsize=4096)
def _summarize_once(code: types.CodeType, _code_id: int) -> BytecodeSummary:
    summary = BytecodeSummary()
    _add_code(summary, code, frozenset(code.co_freevars))
    return summary


def find_entry_site(code: types.CodeType) -> Site:
    """Return the first instruction of the body of a function."""
    instructions = dis.get_instructions(code)
    next(instruction for instruction in instructions if instruction.opname == "RESUME")
    return Site(code.co_name, code, next(instructions).offset, code.co_firstlineno)


def _add_code(summary: BytecodeSummary, code: types.CodeType, closure: frozenset[str]) -> None:
    """Add the instructions of `code`. `closure` names the variables outside the outermost frame."""
    all_instructions = list(dis.get_instructions(code))
    jump_targets = {x.offset for x in all_instructions if x.is_jump_target}
    instructions = [x for x in all_instructions if x.opname != "EXTENDED_ARG"]
    opnames = [x.opname for x in instructions]
    if opnames.count("PUSH_EXC_INFO") != opnames.count("WITH_EXCEPT_START"):
        # An operator may fail for some states only, and a trace would not run the handler.
        summary.violations.append((find_entry_site(code), "it has a `try` statement"))

    def make_site(instruction: dis.Instruction) -> Site:
        return Site(instruction.argval, code, instruction.offset, instruction.line_number)

    class_offsets = _find_asserted_operands(instructions)
    chain: list[Site] | None = None
    for index, instruction in enumerate(instructions):
        opname = instruction.opname
        site = make_site(instruction)
        # At a jump target, the top of the stack may come from another branch.
        is_sequential = instruction.start_offset not in jump_targets
        if opname == "LOAD_ATTR" and chain is not None and is_sequential:
            chain.append(site)
            summary.may_mutate_containers |= _may_mutate_container(instruction)
            continue
        chain = None
        if opname == "LOAD_GLOBAL" and site.name in ("getattr", "hasattr", "isinstance"):
            argument = _find_second_argument(instructions, index)
            if site.name == "isinstance":
                if all(x.opname in _CLASS_ARGUMENT_OPCODES for x in argument):
                    class_offsets.update(x.offset for x in argument)
            elif [x.opname for x in argument] == ["LOAD_CONST"]:
                if site.name == "getattr":
                    summary.attribute_loads.append(make_site(argument[0]))
                    summary.may_mutate_containers |= argument[0].argval in LIST_MUTATION_METHODS
                continue
        if opname == "LOAD_GLOBAL" or (opname == "LOAD_DEREF" and site.name in closure):
            if site.name == "super" and opnames[index + 3 : index + 4] == ["LOAD_SUPER_ATTR"]:
                class_offsets.add(instructions[index + 1].offset)
            chain = [site]
            is_class = site.offset in class_offsets
            summary.variable_loads.append(VariableLoad(chain, opname == "LOAD_GLOBAL", is_class))
        elif opname in _ATTRIBUTE_OPCODES:
            is_on_self = is_sequential and _loads_self(instructions[index - 1], code)
            (summary.self_loads if is_on_self else summary.attribute_loads).append(site)
        elif opname in ("STORE_ATTR", "STORE_GLOBAL") or (
            opname == "STORE_DEREF" and site.name in closure
        ):
            summary.stores.append(Store(site, opname, _find_store_operator(instructions, index)))
        elif opname == "POP_JUMP_IF_NOT_NONE":
            for store in _find_lazy_stores(instructions, index, code):
                summary.lazy_stores[make_site(store)] = instructions[index - 1].offset
        elif opname == "STORE_SUBSCR":
            summary.incremented_keys.update(_find_incremented_key(instructions, index))
        elif not _is_allowed(instruction, closure):
            summary.violations.append((site, _describe_instruction(instruction)))
        summary.may_mutate_containers |= _may_mutate_container(instruction)

    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            _add_code(summary, constant, closure.intersection(constant.co_freevars))


def _is_allowed(instruction: dis.Instruction, closure: frozenset[str]) -> bool:
    opname = instruction.opname
    if opname in ("STORE_DEREF", "DELETE_DEREF"):
        return instruction.argval not in closure
    if opname == "CALL_INTRINSIC_1":
        return instruction.argrepr in _ALLOWED_INTRINSICS
    return opname in _LOCAL_OPCODES or opname in _ITEM_ASSIGNMENT_OPCODES


def _describe_instruction(instruction: dis.Instruction) -> str:
    if instruction.opname.startswith("IMPORT_"):
        return f"it imports {instruction.argval}"
    if instruction.opname.startswith("DELETE_"):
        return f"it deletes {instruction.argval}"
    return f"it runs the instruction {instruction.opname}, which is not on the allowlist"


def _loads_self(instruction: dis.Instruction, code: types.CodeType) -> bool:
    """Return whether `instruction` leaves the first argument of a method on top of the stack."""
    if code.co_varnames[: min(code.co_argcount, 1)] != ("self",):
        return False
    if "LOAD_FAST" not in instruction.opname and instruction.opname != "LOAD_DEREF":
        return False
    name = instruction.argval  # An instruction that accesses two variables has a tuple.
    return bool((name[-1] if isinstance(name, tuple) else name) == "self")


def _find_second_argument(instructions: _Instructions, index: int) -> _Instructions:
    """Return the instructions of the second argument of the global that is loaded at `index`.

    The list is empty unless the global is called at once, with no branch in its arguments.
    """
    if not (instructions[index].arg or 0) & 1:  # This bit pushes the NULL of a call.
        return []
    depth = 0  # The number of values above the callable.
    first_end = second_end = index
    for position in range(index + 1, len(instructions)):
        instruction = instructions[position]
        if instruction.jump_target is not None:
            return []
        depth += dis.stack_effect(instruction.opcode, instruction.arg)
        if depth < 0:  # This is the call itself.
            is_positional = instruction.opname == "CALL" and second_end > first_end
            return instructions[first_end + 1 : second_end + 1] if is_positional else []
        if depth == 1:
            first_end = position
        elif depth == 2:
            second_end = position
    return []


def _find_asserted_operands(instructions: _Instructions) -> set[int]:
    """Return the offsets of the loads that only feed an `assert` that pytest has rewritten.

    It assigns each operand, such as the class in `isinstance`, to a variable whose name has an @.
    """
    offsets = set()
    operand: list[int] = []
    for instruction in instructions:
        if instruction.opname in _CLASS_ARGUMENT_OPCODES:
            operand.append(instruction.offset)
            continue
        if instruction.opname.startswith("STORE_FAST") and instruction.argrepr.startswith("@"):
            offsets.update(operand)
        operand = []
    return offsets


def _is_constant_addition(instructions: _Instructions, operator: str) -> bool:
    """Return whether two instructions apply `operator` with a literal number as its right side."""
    return (
        len(instructions) == 2
        and instructions[0].opname in _CONSTANT_OPCODES
        and type(instructions[0].argval) in COUNTER_TYPES
        and (instructions[1].opname, instructions[1].argrepr) == ("BINARY_OP", operator)
    )


def _find_store_operator(instructions: _Instructions, index: int) -> str | None:
    """Return the `operator` of the `Store` at `index`."""
    store = instructions[index]
    start = index  # The first of the instructions that select the location.
    if store.opname == "STORE_ATTR":
        start -= 1
        while instructions[start].opname == "LOAD_ATTR":
            start -= 1
    if (instructions[start - 1].opname, instructions[start - 1].argrepr) == ("BINARY_OP", "+="):
        return "+="
    location = [x.argval for x in instructions[start : index + 1]]
    operand = instructions[max(start - 2 - len(location), 0) : start - 2]
    is_same_location = [x.argval for x in operand if x.opname.startswith("LOAD_")] == location
    if is_same_location and _is_constant_addition(instructions[start - 2 : start], "+"):
        return "+"
    return None


def _find_lazy_stores(
    instructions: _Instructions, index: int, code: types.CodeType
) -> _Instructions:
    """Return the stores in the block of `if self.x is None:` if it only sets `self.x`."""
    test = instructions[index - 1]
    if test.opname != "LOAD_ATTR" or not _loads_self(instructions[index - 2], code):
        return []
    end = instructions[index].jump_target or 0
    stores = []
    for previous, instruction in itertools.pairwise(instructions[index:]):
        opname = instruction.opname
        if instruction.offset >= end:
            break
        if opname == "STORE_ATTR" and instruction.argval == test.argval:
            if not _loads_self(previous, code):
                return []
            stores.append(instruction)
        elif opname.startswith(("STORE_", "DELETE_", "RETURN_", "POP_TOP")) or not (
            test.offset < (instruction.jump_target or end) <= end
        ):
            return []
    return stores


def _find_incremented_key(instructions: _Instructions, index: int) -> list[Any]:
    """Return the key if the item assignment at `index` is `x[constant] += number`."""
    if index < 8 or not _is_constant_addition(instructions[index - 4 : index - 2], "+="):
        return []
    key = instructions[index - 8]  # Two copies, the lookup, the addition and two swaps follow it.
    return [key.argval] if key.opname in _CONSTANT_OPCODES else []


def _may_mutate_container(instruction: dis.Instruction) -> bool:
    if instruction.opname in _ATTRIBUTE_OPCODES:
        return instruction.argval in LIST_MUTATION_METHODS
    if instruction.opname == "BINARY_OP":
        return instruction.argrepr.endswith("=")  # An augmented assignment, such as `+=`.
    return instruction.opname in _ITEM_ASSIGNMENT_OPCODES
