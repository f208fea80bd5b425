"""The result of the purity analysis, which is computed once for each structure of a model."""

import types
from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from pnode._rhs.captures.bindings import Binding
from pnode._rhs.captures.replay import ReplayedValues, TraversalPlan
from pnode._rhs.captures.values import CapturedValues
from pnode._rhs.compile.allowed_values import is_user_function
from pnode._rhs.compile.allowlist import get_allowed_function_ids
from pnode._rhs.compile.bytecode import Site
from pnode._rhs.compile.counters import counter_lock
from pnode._rhs.compile.guard import CallGuard, CodeTraps, Traps
from pnode._rhs.compile.purity import ImpureError, PurityChecker


@dataclass(frozen=True)
class PurityReport:
    """The findings of a `PurityChecker`. They reference none of the objects that f captures.

    Attributes:
        traps: The instructions that a pure f does not run.
        initialization_traps: Those that f must not run even while it sets its lazy attributes.
        branch_error: The cause and location of the error of `check_all_branches`, if any.
        counters: The indices of the counters among the bindings of f's captures.
        containers: The indices of the lists and dicts that f must not modify.
        lazy_attributes: The indices of the attributes that f may initialize in its first call.
        library_members: The owners, names and values of the library functions that f may call.
    """

    traps: Traps
    initialization_traps: Traps
    branch_error: tuple[str, str | None] | None
    counters: list[int]
    containers: list[int]
    lazy_attributes: list[int]
    library_members: tuple[list[object], list[str], list[object]]

    def make_guard(self, captures: CapturedValues, *, initializes: bool = False) -> CallGuard:
        """Return the guard of a call of f, or with `initializes` that of its first call."""
        return CallGuard(
            [captures.bindings[index] for index in self.counters],
            self.initialization_traps if initializes else self.traps,
            [captures.bindings[index] for index in self.containers],
        )

    def check_all_branches(self) -> None:
        """Raise ImpureError if there is a trap, on whichever branch it is."""
        if self.branch_error is not None:
            raise ImpureError(self.branch_error[0], location=self.branch_error[1])

    def is_library_unpatched(self) -> bool:
        """Return whether the library functions are still those that the analysis has seen."""
        owners, names, values = self.library_members
        return list(map(getattr, owners, names, strict=True)) == values


_reports: WeakKeyDictionary[TraversalPlan, PurityReport] = WeakKeyDictionary()


def get_purity_report(
    root: object, captures: CapturedValues
) -> tuple[PurityReport, CapturedValues]:
    """Return the report for `root`, and the captures to whose bindings it refers.

    Args:
        root: A function, or a tuple of functions.
        captures: The result of `collect_captures(root)`.

    Raises:
        ImpureError: f uses a disallowed value in a way that no trap can intercept.
    """
    plan = None
    if isinstance(captures, ReplayedValues) and not captures.is_truncated:
        plan = captures.plan
        report = _reports.get(plan)
        if report is not None and report.is_library_unpatched():
            return report, captures

    with counter_lock:  # Another thread may have replaced a counter by its substitute.
        checker = PurityChecker(root)
    groups = checker.counters, checker.containers, checker.lazy_attributes
    paths = {binding.path for group in groups for binding in group}
    if plan is None or checker.depends_on_tensor_types or not paths.issubset(plan.binding_paths):
        known_paths = {binding.path for binding in checker.bindings}
        checker.bindings += [x for group in groups for x in group if x.path not in known_paths]
        return _make_report(checker, checker.bindings), checker
    report = _reports[plan] = _make_report(checker, captures.bindings)
    return report, captures


def _make_report(checker: PurityChecker, bindings: list[Binding]) -> PurityReport:
    indices = {binding.path: index for index, binding in enumerate(bindings)}

    def get_indices(selected: list[Binding]) -> list[int]:
        return sorted({indices[binding.path] for binding in selected})

    branch_error = None
    try:
        checker.check_all_branches()
    except ImpureError as error:
        branch_error = error.args[0], error.location
    initialization_ids = set(map(id, checker.initialization_sites))
    return PurityReport(
        _group_traps(checker.traps),
        _group_traps(trap for trap in checker.traps if id(trap[0]) not in initialization_ids),
        branch_error,
        get_indices(checker.counters),
        get_indices(checker.containers),
        get_indices(checker.lazy_attributes),
        _list_library_members(checker),
    )


def _group_traps(traps: Iterable[tuple[Site, str]]) -> Traps:
    groups: dict[int, CodeTraps] = {}
    for site, cause in traps:
        group = groups.setdefault(id(site.code), CodeTraps(site.code, {}))
        group.errors.setdefault(site.offset, (cause, site.format_location()))
    return groups


def _list_library_members(checker: PurityChecker) -> tuple[list[object], list[str], list[object]]:
    """Return the allowed functions that f's code or the code of its layers may call, by name."""
    members = dict.fromkeys(checker.library_members)
    allowed_ids = get_allowed_function_ids()
    bases = {base for cls in (Tensor, *checker.classes) for base in cls.__mro__}
    namespaces = [(owner, vars(owner)) for owner in (torch, nn.functional, *bases)]
    pending = list(checker.referenced_names)
    seen_names = set(pending)
    while pending:
        name = pending.pop()
        for owner, namespace in namespaces:
            value = namespace.get(name)
            if id(value) in allowed_ids:
                # The base class of `Tensor` is immutable, so a patch of its method is on `Tensor`.
                members[Tensor if owner is torch._C.TensorBase else owner, name] = None
            if isinstance(value, types.FunctionType) and not is_user_function(value):
                pending += set(value.__code__.co_names) - seen_names
                seen_names.update(value.__code__.co_names)
    return (
        [owner for owner, _ in members],
        [name for _, name in members],
        [getattr(owner, name) for owner, name in members],
    )
