"""Forward sensitivities that are integrated together with the solution."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pnode._api.solve import check_keyword_names, fill_default_keywords
from pnode._api.tangent_driver import OnlineState, TangentDriver
from pnode._core.communicator import SERIAL_COMMUNICATOR
from pnode._core.layout import StateLayout
from pnode._core.results import Stats
from pnode._core.system_memory import get_available_memory
from pnode._core.types import Leaves, Scalar, State, StateFunction
from pnode._equations.tangent import compute_jacobians, compute_jvps
from pnode._equations.types import DDAE, DDE
from pnode._rhs.graph.hooks import suspend_hooks

# The peak memory of `advance` in float64 copies of G: PETSc's stages and the temporaries of a JVP.
_PEAK_COPY_COUNT = 40
_GIBIBYTE = 2**30
# The attributes that are rebuilt on loading. Only format 1 stores `_stream` and `_count`.
_DERIVED_ATTRIBUTES = frozenset({"_layout", "_online_state", "_stream", "_count"})


class OnlineSensitivity:
    """A solver for y together with G = dy/dp, whose memory does not grow with time.

    The parameters may be modified in place between calls of `advance`, as an optimizer does. An
    instance can be pickled or copied, except for a delay equation after the first `advance`.

    Args:
        equation: The equation, as for `solve`.
        y0: The initial state. It may be one of the parameters, or depend on them.
        t0: The initial time.
        params: The tensors p, each of which requires a gradient.
        directions: For each parameter p, a tensor of shape `(k, *p.shape)`. G then contains the k
            directional derivatives, and has the shape `(*y.shape, k)`.
        **settings: Keywords of `solve`, except `comm`, `cost`, `event` and `dense_output`.
            Adaptive steps control the error of G as well as that of y.

    Attributes:
        params: The parameters, as a list.
        t: The current time.
        stats: The total work of all calls of `advance`.

    Raises:
        TypeError: `settings` contains an unknown keyword.
        ValueError: `params` or `directions` is invalid, or G would not fit in memory.
        NotImplementedError: An excluded keyword is set, or `t0` requires a gradient.

    Examples:
        >>> rate = torch.tensor(1.0, requires_grad=True)
        >>> online = pnode.OnlineSensitivity(lambda t, y: -rate * y, torch.ones(()), 0, [rate])
        >>> y, (dy_drate,) = online.advance(2.0)
        >>> round(y.item(), 3), round(dy_drate.item(), 3)
        (0.135, -0.271)
    """

    def __init__(
        self,
        equation: StateFunction,
        y0: State,
        t0: Scalar,
        params: Iterable[Tensor] | Tensor,
        directions: Sequence[Tensor] | None = None,
        **settings: Any,
    ) -> None:
        check_keyword_names(settings)
        for name in ("comm", "cost", "event", "dense_output"):
            value = settings.pop(name, None)
            if value is not None and value is not False:
                raise NotImplementedError(f"OnlineSensitivity takes no {name}. Use solve.")
        self.params = [params] if isinstance(params, Tensor) else list(params)
        if not self.params or not all(getattr(p, "requires_grad", False) for p in self.params):
            raise ValueError("params must be one or more tensors that require a gradient.")
        self._equation = equation
        self._directions: Leaves | None = None
        if directions is not None:
            self._directions = _validate_directions(directions, self.params)
        elif any(p.is_complex() for p in self.params):
            raise ValueError(
                "params contains a complex tensor. Pass directions, or use its real and imaginary "
                "parts as separate parameters."
            )
        self._y0 = y0  # The state at `self.t`, from which the next solve starts.
        self._layout, leaves = StateLayout.from_state(y0)
        self._check_memory(leaves[0].device)
        self._stacks = self._stack_with_tangents(leaves)
        self._online_state = OnlineState(self.params, self._directions, self._stack_with_tangents)
        self.t = _validate_time(t0)
        self.stats = Stats()
        self._keywords = self._make_keywords(settings)

    def advance(self, t: Scalar) -> tuple[Any, Any]:
        """Integrate from the current time to `t`.

        Args:
            t: The new current time.

        Returns:
            The pair of y and G at `t`, without an autograd graph. G is a tuple with one entry for
            each parameter p, in the structure of y and with shapes `(*y.shape, *p.shape)`. With
            `directions`, G itself has the structure of y, with shapes `(*y.shape, k)`.

        Raises:
            SolverError: The solve could not reach `t`.
            NotImplementedError: `t` requires a gradient, or the equation uses a feature that
                forward sensitivities do not support.
        """
        end_time = _validate_time(t)
        times = [self.t] if end_time == self.t else [self.t, end_time]
        with SERIAL_COMMUNICATOR.solve_context(checked=True), self._enable_autograd():
            driver = TangentDriver(
                SERIAL_COMMUNICATOR, self._equation, self._y0, times, **self._keywords
            )
            outputs, stats = driver.run(self._stacks, self._online_state)
        stacks = [output[-1] for output in outputs]
        self._stacks = stacks[: len(self._layout.leaves)]
        self._y0 = self._layout.unflatten([stack[0] for stack in self._stacks])
        self.t = end_time
        self.stats.add_work(stats, steps=True)

        y = self._unflatten_output([stack[0].clone() for stack in stacks])
        jacobians = [stack[1:].movedim(0, -1).clone() for stack in stacks]
        if self._directions is not None:
            return y, self._unflatten_output(jacobians)
        return y, self._split_by_parameter(jacobians)

    def __getstate__(self) -> dict[str, Any]:
        if self._online_state.delay_system is not None:
            raise TypeError(
                "An OnlineSensitivity of a delay equation cannot be pickled or copied after "
                "advance. Store the equation instead."
            )
        return _drop_derived_attributes(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_drop_derived_attributes(state))
        self._layout, _ = StateLayout.from_state(self._y0)
        self._online_state = OnlineState(self.params, self._directions, self._stack_with_tangents)
        self._keywords = self._make_keywords(self._keywords)

    def _make_keywords(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return all keywords of `TangentDriver`. A delay equation must be at its initial time."""
        keywords = fill_default_keywords(settings)
        if isinstance(self._equation, DDE | DDAE):
            keywords["compile"] = False  # The tangents of the times change at each call of f.
            keywords["origin"] = self.t  # The history is stored as offsets from this time.
        return keywords

    def _count_tangents(self) -> int:
        """Return the number of columns of G."""
        if self._directions is not None:
            return len(self._directions[0])
        return sum(p.numel() for p in self.params)

    def _check_memory(self, device: torch.device) -> None:
        """Raise a ValueError if `advance` would need more memory than `device` has available."""
        tangent_count = self._count_tangents()
        stack_bytes = torch.float64.itemsize * self._layout.size * (1 + tangent_count)
        required_bytes = _PEAK_COPY_COUNT * stack_bytes
        available_bytes = get_available_memory(device)
        if required_bytes > available_bytes:
            raise ValueError(
                f"G has {self._layout.size:,} by {tangent_count:,} entries and requires "
                f"{required_bytes / _GIBIBYTE:,.1f} GiB, but {available_bytes / _GIBIBYTE:,.1f} "
                "GiB is available. Pass fewer params or a few directions. Or call solve and "
                "backward on each interval, which does not form G."
            )

    @contextmanager
    def _enable_autograd(self) -> Iterator[None]:
        """Record graphs in any grad mode, and keep the parameters' hooks from changing G."""
        with torch.inference_mode(mode=False), torch.enable_grad(), suspend_hooks(self.params):
            yield

    def _stack_with_tangents(self, tensors: Leaves) -> Leaves:
        """Return for each tensor a stack of its value, then its derivative in each direction."""
        with self._enable_autograd():
            tensors = [tensor.clone() for tensor in tensors]
            if self._directions is None:
                tangents = compute_jacobians(tensors, self.params, create_graph=False)
            else:
                tangents = compute_jvps(
                    tensors,
                    self.params,
                    self._directions,
                    self._count_tangents(),
                    create_graph=False,
                )
        return [
            torch.cat([tensor.detach()[None], rows])
            for tensor, rows in zip(tensors, tangents, strict=True)
        ]

    def _split_by_parameter(self, jacobians: Leaves) -> tuple[Any, ...]:
        """Split the last dimension of each leaf's Jacobian into one G for each parameter."""
        sizes = [p.numel() for p in self.params]
        blocks_by_leaf = [jacobian.split(sizes, -1) for jacobian in jacobians]
        blocks_by_parameter = zip(*blocks_by_leaf, strict=True)
        return tuple(
            self._unflatten_output([block.reshape(block.shape[:-1] + p.shape) for block in blocks])
            for blocks, p in zip(blocks_by_parameter, self.params, strict=True)
        )

    def _unflatten_output(self, leaves: Leaves) -> Any:
        """Return `leaves` in the structure of the state, or as the pair `(q, r)` for a DDAE."""
        state = self._layout.unflatten(leaves)
        delayed = self._online_state.delay_system
        if delayed is None or delayed.algebraic_function is None:
            return state
        algebraic_leaves = leaves[len(self._layout.leaves) :]
        return state, delayed.delays.selector.layout.unflatten(algebraic_leaves)


def _drop_derived_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in _DERIVED_ATTRIBUTES}


def _validate_directions(directions: Sequence[Tensor], params: Leaves) -> Leaves:
    """Return the directions, detached and with the dtypes and devices of their parameters."""
    stacks = [directions] if isinstance(directions, Tensor) else list(directions)
    shapes = [tuple(stack.shape) for stack in stacks]
    if not shapes or shapes != [(*shapes[0][:1], *p.shape) for p in params]:
        raise ValueError(
            "directions needs, for each parameter p, a tensor of shape (k, *p.shape). Its shapes "
            f"are {shapes}, and those of params are {[tuple(p.shape) for p in params]}."
        )
    return [stack.detach().to(p) for stack, p in zip(stacks, params, strict=True)]


def _validate_time(t: Scalar) -> float:
    """Return `t` as a float, unless it requires a gradient."""
    if getattr(t, "requires_grad", False):
        raise NotImplementedError(
            "OnlineSensitivity cannot differentiate with respect to its times, but t0 or t "
            "requires a gradient. Detach it."
        )
    return float(t)
