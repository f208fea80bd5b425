"""The implementation that the eager and the compiled evaluator share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.mpi.collectives import link_collectives
from pnode._core.types import Leaves
from pnode._rhs.base import Evaluator
from pnode._rhs.captures.bindings import drop_stale_graphs, get_final_bindings, override_bindings
from pnode._rhs.captures.side_effects import Snapshot
from pnode._rhs.captures.values import CapturedValues
from pnode._rhs.captures.versions import check_unmodified, get_autocast_state, get_versions
from pnode._rhs.functions import StageFunction, get_capture_root
from pnode._rhs.graph.boundary import force_requires_grad
from pnode._rhs.graph.hooks import stop_gradients_at
from pnode._rhs.graph.saved_bytes import get_storage_id
from pnode._rhs.unfused_norms import FORWARD_MODE_NAMES, UnfusedNorms


def _apply_with_unfused_norms(
    function: StageFunction, layout: StateLayout, t: float, time: Tensor, arguments: Leaves
) -> Leaves:
    with UnfusedNorms(only_in_forward_mode=True):
        return function.apply(layout, t, time, arguments)


class DirectEvaluator(Evaluator):
    """An evaluator that runs the functions itself, rather than wrapping another evaluator.

    Attributes:
        is_implicit: Whether the method is implicit.
        capture_root: The object from which `captures` were collected.
        captures: The values that the functions capture, until the forward pass has ended.
    """

    def __init__(
        self,
        functions: Sequence[StageFunction],
        layout: StateLayout,
        captures: CapturedValues,
        *,
        needs_time_grad: bool,
        is_implicit: bool,
    ) -> None:
        self.functions = functions
        self.layout = layout
        self.parameters = []
        self.make_time_tensor = layout.make_time_tensor
        self.grad_enabled = torch.is_grad_enabled()
        self.requires_grad = False
        self.needs_time_grad = needs_time_grad
        self.is_distributed = layout.communicator.size > 1
        self.is_implicit = is_implicit
        self.capture_root = get_capture_root(functions)
        self.captures = captures
        self._autocast_state = get_autocast_state(layout)
        self._appliers: list[Callable[..., Leaves]] = [function.apply for function in functions]
        if captures.references_any(FORWARD_MODE_NAMES):
            self._appliers = [partial(_apply_with_unfused_norms, x) for x in functions]

    @cached_property
    def _shared_storages(self) -> set[int]:
        """The storages that exist whatever the tapes hold, and do not count toward their size."""
        return set(map(get_storage_id, self.captures.tensors.values()))

    def call_function(self, t: float, time: Tensor, arguments: Leaves, index: int) -> Leaves:
        """Call one of the functions, whose `time` argument is `t` as a tensor."""
        apply = self._appliers[index]
        if self.is_distributed:
            return link_collectives(lambda: apply(self.layout, t, time, arguments), arguments[0])
        return apply(self.layout, t, time, arguments)

    def get_eps(self) -> float:
        """Return the largest machine epsilon among the state, the parameters and autocast."""
        dtypes = {dtype for _, dtype, is_enabled in self._autocast_state if is_enabled}
        dtypes.update(tensor.dtype for tensor in self.parameters)
        epsilons = [torch.finfo(dtype).eps for dtype in dtypes]
        return self.layout.communicator.max(max([self.layout.eps, *epsilons]))

    def _record_bindings(self, used_tensors: list[Tensor], solve_nodes: range) -> bool:
        """Record f's bindings for recomputation, and return whether f has changed its captures.

        Args:
            used_tensors: The tensors that f's graphs depend on.
            solve_nodes: The sequence numbers of the nodes that f has created.
        """
        captures = self.captures
        has_changed = captures.has_changed()
        bindings = get_final_bindings(captures.bindings) if has_changed else captures.bindings
        if has_changed or captures.may_hold_graphs():
            used_ids = set(map(id, used_tensors))
            bindings = drop_stale_graphs(bindings, used_ids, solve_nodes, captures.pinned_ids)
        self._final_bindings = bindings
        self._parameter_versions = get_versions(self.parameters)
        return has_changed

    def _release_captures(self) -> None:
        """End the forward pass. `captures` may hold an earlier solve, which must not stay alive."""
        self.side_effects.end_forward_pass()
        del self.captures

    @contextmanager
    def restore_forward_state(self, snapshot: Snapshot | None) -> Iterator[None]:
        """Restore f's bindings and autocast, and with a `snapshot` its generators and buffers."""
        check_unmodified(self.parameters, self._parameter_versions)
        with ExitStack() as stack:
            stack.enter_context(force_requires_grad(self.parameters))
            stack.enter_context(stop_gradients_at(self.parameters))
            stack.enter_context(override_bindings(self._final_bindings))
            for state in set(self._autocast_state).difference(get_autocast_state(self.layout)):
                stack.enter_context(torch.autocast(*state))
            if snapshot is not None:
                stack.enter_context(self.side_effects.preserve_state())
                self.side_effects.restore(snapshot)
            yield
