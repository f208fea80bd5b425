"""The equation classes that `solve` accepts in addition to a function f(t, y).

Each class is an `nn.Module`, so the modules and parameters that it is constructed with appear in
its `parameters()` and `state_dict()`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from pnode._core.types import Scalar, StateFunction
from pnode._equations.matrix_operator import MatrixOperator, is_external_matrix

# The `delays` argument of a delay equation: the values, or a function that returns them.
type DelayValues = Scalar | np.ndarray | Sequence[DelayValues]
type DelaysArgument = DelayValues | Callable[[], DelayValues]


class Equation(nn.Module):
    """Base class of the equations. It stores each keyword argument as an attribute.

    Raises:
        TypeError: An argument is not callable, or is itself an `Equation`.
    """

    def __init__(self, **functions: StateFunction) -> None:
        super().__init__()
        for name, function in functions.items():
            if not callable(function) or isinstance(function, Equation):
                raise TypeError(
                    f"{type(self).__name__}'s {name} must be a function or a module with a "
                    f"forward method, not {type(function).__name__}."
                )
            setattr(self, name, function)


class ODE(Equation):
    """The equation `mass @ y' = f(t, y)`.

    With a mass, the default method is `"stiff"`. A singular mass makes the equation a
    differential-algebraic equation, which must have index 1 and needs an implicit method.

    Args:
        f: The right-hand side. It returns a value with the structure and shapes of `y`.
        mass: A constant matrix, a batch of matrices, or a vector that holds a diagonal. It acts on
            the last dimension of `y`, which must then be one tensor. It may be singular, and may
            require a gradient. A matrix may be sparse: a sparse tensor, a SciPy sparse array, a
            petsc4py `Mat` or a `MatrixOperator`. `None` means the identity.

    Raises:
        TypeError: `f` is not callable, or `mass` is callable.

    Examples:
        The second row of this system is the constraint `y[1] = 2 * y[0]`.

        >>> def f(t, y):
        ...     return torch.stack([-y[0], 2 * y[0] - y[1]])
        >>> equation = pnode.ODE(f, mass=[1.0, 0.0])
        >>> ys = pnode.solve(equation, torch.tensor([1.0, 2.0]), [0, 1]).ys
        >>> [round(value, 3) for value in ys[-1].tolist()]
        [0.368, 0.736]
    """

    f: StateFunction
    mass: Tensor | MatrixOperator | None

    def __init__(self, f: StateFunction, mass: Any = None) -> None:
        super().__init__(f=f)
        _register_mass(self, mass)


class IMEX(Equation):
    """The equation `mass @ y' = implicit(t, y) + explicit(t, y)`.

    An IMEX method, such as the default `"imex4"`, solves stage equations for the first term only.
    Any other method integrates the sum of the two terms.

    Args:
        implicit: The stiff term. It returns a value with the structure and shapes of `y`.
        explicit: The nonstiff term, which returns the same structure and shapes.
        mass: A mass matrix, in any form that `ODE` accepts. If it is singular, the constraints may
            involve both terms, so every method integrates their sum implicitly.

    Raises:
        TypeError: A term is not callable, or `mass` is callable.

    Examples:
        >>> equation = pnode.IMEX(lambda t, y: -100 * y, lambda t, y: 50 + 0 * y)
        >>> ys = pnode.solve(equation, torch.ones(1), [0, 1], step_size=0.02).ys
        >>> round(ys[-1].item(), 3)
        0.5
    """

    implicit: StateFunction
    explicit: StateFunction
    mass: Tensor | MatrixOperator | None

    def __init__(self, implicit: StateFunction, explicit: StateFunction, mass: Any = None) -> None:
        super().__init__(implicit=implicit, explicit=explicit)
        _register_mass(self, mass)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the equation. A pickle from an earlier release has no `mass`."""
        super().__setstate__(state)
        if not hasattr(self, "mass"):
            _register_mass(self, None)


class Implicit(Equation):
    """The equation `residual(t, y, y') = 0`, of index 0 or 1.

    It needs an implicit method. The default is `"stiff"`.

    Args:
        residual: A function of the time, the state and the state's derivative. It returns a value
            with the structure and shapes of `y`.

    Raises:
        TypeError: `residual` is not callable.

    Examples:
        >>> equation = pnode.Implicit(lambda t, y, dy: (1 + t) * dy + y)  # y = 1 / (1 + t)
        >>> ys = pnode.solve(equation, torch.ones(1), [0, 1]).ys
        >>> round(ys[-1].item(), 3)
        0.5
    """

    residual: StateFunction

    def __init__(self, residual: StateFunction) -> None:
        super().__init__(residual=residual)


class DAE(Equation):
    """The semi-explicit equation `q' = g(t, q, r)`, `0 = h(t, q, r)`, of index 1.

    The initial state is the pair `(q0, r0)`, where `r0` is an initial guess that the solve makes
    consistent. `Solution.ys` is the pair of the outputs of `q` and of `r`. The equation needs an
    implicit method. The default is `"stiff"`.

    Args:
        g: The derivative of the differential variable. It returns a value shaped like `q`.
        h: The constraint, which must determine the algebraic variable. It returns a value shaped
            like `r`.

    Raises:
        TypeError: An argument is not callable.

    Examples:
        >>> equation = pnode.DAE(lambda t, q, r: -r, lambda t, q, r: r - 2 * q)
        >>> qs, rs = pnode.solve(equation, (torch.ones(1), torch.zeros(1)), [0, 0.5]).ys
        >>> round(rs[0].item(), 3), round(qs[-1].item(), 3)
        (2.0, 0.368)
    """

    g: StateFunction
    h: StateFunction

    def __init__(self, g: StateFunction, h: StateFunction) -> None:
        super().__init__(g=g, h=h)


class _DelayEquation(Equation):
    """Base class of `DDE` and `DDAE`. It stores and validates the arguments that they share."""

    delays: Any
    history: Any
    sources: Tensor | None

    def __init__(
        self,
        delays: DelaysArgument,
        history: Any,
        sources: Tensor | ArrayLike | None,
        **functions: StateFunction,
    ) -> None:
        super().__init__(**functions)
        if callable(delays):
            self.delays = delays
        elif not (isinstance(delays, tuple | list) and _contains_instance(delays, Tensor)):
            register_tensor(self, "delays", delays)
        elif _contains_instance(delays, nn.Parameter):
            self.delays = _Listed(delays)
        else:
            self.delays = list(delays)

        if isinstance(history, list) and not _contains_instance(history, Tensor):
            history = np.array(history)
        if isinstance(history, Tensor | np.ndarray):
            register_tensor(self, "history", history)
        else:
            self.history = history

        register_tensor(self, "sources", sources)
        self.get_delays_and_sources()

    def get_delays_and_sources(self) -> tuple[Tensor, Tensor | None]:
        """Evaluate and validate the delays, which training may have changed.

        Returns:
            The delays and the sources, broadcast to one shape. The sources may be `None`.

        Raises:
            TypeError: The sources are not integers.
            ValueError: A delay is not positive and finite, or the shapes do not broadcast.
        """
        delays = self.delays() if callable(self.delays) else self.delays
        if isinstance(delays, list | tuple):
            delays = torch.stack([_to_tensor(delay).reshape(()).cpu().double() for delay in delays])
        delays = torch.atleast_1d(_to_tensor(delays))
        if delays.is_complex() or not delays.numel():
            raise ValueError(
                f"delays must be one or more real numbers, but has shape {tuple(delays.shape)} "
                f"and dtype {delays.dtype}."
            )
        is_invalid = ~((delays > 0) & delays.isfinite())
        if is_invalid.any():
            raise ValueError(
                f"A delay is {delays[is_invalid][0]:g}, and each must be positive and finite. For "
                "a delay of zero, use y instead of z. To constrain a learned delay, use "
                "pnode.Bounded."
            )

        sources = self.sources
        if sources is None:
            return delays, None
        if sources.is_floating_point() or sources.is_complex() or sources.dtype == torch.bool:
            raise TypeError(
                f"sources must be integer indices of components, but has dtype {sources.dtype}."
            )
        try:
            shape = torch.broadcast_shapes(delays.shape, sources.shape)
        except RuntimeError:
            raise ValueError(
                f"delays has shape {tuple(delays.shape)}, which does not broadcast with the shape "
                f"{tuple(sources.shape)} of sources. Pass one source for each delay."
            ) from None
        return delays.expand(shape), sources.cpu().long().expand(shape)


class _Listed(nn.Module):
    """A list of delays that contains parameters, as a module that registers them.

    Pickles and state dicts contain the names of this class and of its attributes.
    """

    def __init__(self, delays: Sequence[Any]) -> None:
        super().__init__()
        for index, delay in enumerate(delays):
            register_tensor(self, str(index), delay)
        self.count = len(delays)

    def forward(self) -> list[Tensor]:
        return [getattr(self, str(index)) for index in range(self.count)]


class DDE(_DelayEquation):
    """The delay differential equation `y' = f(t, y, z)`, where `z[k] = y(t - delays[k])`.

    The output times must increase, and no step is longer than the shortest delay.

    Args:
        f: The right-hand side. Each tensor of `z` has the dimensions of `delays`, followed by
            those of the corresponding tensor of `y`. A single delay counts as a list of one.
        delays: Positive numbers, a tensor, or a module or function without arguments that returns
            them, such as `pnode.Bounded`. They are constant during a solve, and may require a
            gradient.
        history: The value of `y` before `t[0]`: a constant, or a function or module of `t`. It is
            broadcast to the shape of `y`. `y0` may differ from its last value.
        sources: Indices along the last dimension of `y`, which must then be one tensor. They are
            broadcast with `delays`, and `z[k]` is `y(t - delays[k])[..., sources[k]]`.

    Raises:
        TypeError: `f` is not callable, or `sources` are not integers.
        ValueError: A delay is not positive and finite, or `sources` does not broadcast with
            `delays`.

    Examples:
        With the history 1, the solution of `y'(t) = -y(t - 1)` has the value -0.5 at `t = 2`.

        >>> equation = pnode.DDE(lambda t, y, z: -z[0], delays=1.0, history=1.0)
        >>> ys = pnode.solve(equation, torch.ones(1), [0, 2]).ys
        >>> round(ys[-1].item(), 3)
        -0.5
    """

    f: StateFunction

    def __init__(
        self,
        f: StateFunction,
        delays: DelaysArgument,
        history: Any,
        sources: Tensor | ArrayLike | None = None,
    ) -> None:
        super().__init__(delays, history, sources, f=f)


class DDAE(_DelayEquation):
    """The equation `q' = g(t, q, z)`, `r = h(t, q, z)`, where `z[k] = r(t - delays[k])`.

    The initial state is `q0` alone. `Solution.ys` is the pair of the outputs of `q` and of `r`.
    The output times must increase, and no step is longer than the shortest delay.

    Args:
        g: The derivative of the differential variable. It returns a value shaped like `q`.
        h: The function that returns the algebraic variable `r`.
        delays: The delays, in any form that `DDE` accepts.
        history: The value of `r` before `t[0]`: a constant, or a function or module of `t`. It is
            broadcast to the shape of the result of `h`.
        sources: Indices along the last dimension of `r`, which must then be one tensor. They are
            broadcast with `delays`, and `z[k]` is `r(t - delays[k])[..., sources[k]]`.

    Raises:
        TypeError: `g` or `h` is not callable, or `sources` are not integers.
        ValueError: A delay is not positive and finite, or `sources` does not broadcast with
            `delays`.

    Examples:
        Here `r(t) = 1 + r(t - 1) / 2`, and `q` integrates the delayed value of `r`.

        >>> equation = pnode.DDAE(
        ...     lambda t, q, z: z[0], lambda t, q, z: 1 + z[0] / 2, delays=1.0, history=0.0
        ... )
        >>> qs, rs = pnode.solve(equation, torch.tensor(0.0), [0, 2.5]).ys
        >>> round(qs[-1].item(), 3), round(rs[-1].item(), 3)
        (1.75, 1.75)
    """

    g: StateFunction
    h: StateFunction

    def __init__(
        self,
        g: StateFunction,
        h: StateFunction,
        delays: DelaysArgument,
        history: Any,
        sources: Tensor | ArrayLike | None = None,
    ) -> None:
        super().__init__(delays, history, sources, g=g, h=h)


def _register_mass(equation: Equation, mass: object) -> None:
    """Register `mass` as a submodule if it is a SciPy or PETSc matrix, and else as a tensor."""
    if is_external_matrix(mass):  # A Mat is callable too.
        mass = MatrixOperator(mass)
    if isinstance(mass, MatrixOperator):
        equation.register_module("mass", mass)
    elif callable(mass):
        raise TypeError(
            f"mass must be a tensor or a sparse matrix, not {type(mass).__name__}. For a mass that "
            "depends on t or y, use Implicit."
        )
    else:
        register_tensor(equation, "mass", mass)


def register_tensor(module: nn.Module, name: str, value: object) -> None:
    """Register `value` as a parameter if it is an `nn.Parameter`, and otherwise as a buffer."""
    if isinstance(value, nn.Parameter):
        module.register_parameter(name, value)
    else:
        module.register_buffer(name, None if value is None else _to_tensor(value))


def _to_tensor(value: object) -> Tensor:
    # The conversion goes through NumPy because torch would round Python floats to float32.
    return value if isinstance(value, Tensor) else torch.tensor(np.array(value))


def _contains_instance(items: Sequence[object], item_type: type) -> bool:
    return any(isinstance(item, item_type) for item in items)
