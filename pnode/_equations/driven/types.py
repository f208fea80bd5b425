"""`SDE` and `CDE`, the equations that a Brownian motion or a control drives."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from pnode._core.results import format_unknown_name
from pnode._core.types import State, StateFunction
from pnode._equations.signals.signal import Signal, check_differentiable
from pnode._equations.types import IMEX, Equation

NOISE_TYPES = ("diagonal", "scalar", "additive", "general")
SDE_TYPES = ("ito", "stratonovich")


class StochasticTerms(NamedTuple):
    """The drift and the diffusion of an SDE that evaluates them together.

    Attributes:
        user_functions: The user's callables that the two functions below call.
        evaluate_terms: Maps t and y to the drift and the diffusion.
        evaluate_product: Maps t, y and a vector of noise to the drift and the product of the
            diffusion with that vector. It replaces `evaluate_terms` where that suffices.
        channel_count: The size of the last dimension of the noise, if `evaluate_terms` is None.
    """

    user_functions: tuple[object, ...]
    evaluate_terms: Callable[[Tensor, Any], tuple[State, State]] | None
    evaluate_product: Callable[[Tensor, Any, Any], tuple[State, State]] | None = None
    channel_count: int | None = None


class SDE(Equation):
    """The stochastic differential equation `dy = drift(t, y) dt + diffusion(t, y) dW`.

    A solve takes fixed steps. Its noise follows torch's seed, unless it is given a `brownian`.
    The default method is `"euler"` for an Ito equation and `"midpoint"` for a Stratonovich one.
    With an `IMEX` drift, the defaults are `"imex1"` and `"imex2"`.

    Args:
        drift: A function that returns a value with the structure and shapes of `y`, or an `IMEX`
            equation, whose explicit term the noise then joins.
        diffusion: For diagonal noise, it returns a value with the structure and shapes of `y`.
            Otherwise each tensor has a further last dimension, for the channels of W.
        noise_type: With `"diagonal"`, each entry of `y` has its own Brownian motion. With
            `"general"`, W has the shape `(*y.shape[:-1], channels)`. `"scalar"` is general noise
            with one channel, and `"additive"` is general noise whose diffusion does not read `y`.
        sde_type: `"ito"` or `"stratonovich"`, the meaning of the integral over W.

    Raises:
        TypeError: `drift` or `diffusion` is not callable.
        ValueError: `noise_type` or `sde_type` is unknown.

    Examples:
        The variance of this Ornstein-Uhlenbeck process tends to 0.5.

        >>> equation = pnode.SDE(lambda t, y: -y, lambda t, y: torch.ones_like(y))
        >>> ys = pnode.solve(equation, torch.zeros(10_000), [0, 4], step_size=0.02).ys
        >>> round(ys[-1].var().item(), 1)
        0.5
    """

    drift: StateFunction
    diffusion: StateFunction

    def __init__(
        self,
        drift: StateFunction | IMEX,
        diffusion: StateFunction,
        noise_type: str = "diagonal",
        sde_type: str = "ito",
    ) -> None:
        if isinstance(drift, IMEX):
            super().__init__(diffusion=diffusion)
            self.drift = drift
        else:
            super().__init__(drift=drift, diffusion=diffusion)
        check_noise_names(noise_type, sde_type)
        self.noise_type = noise_type
        self.sde_type = sde_type


class JointSDE(Equation):
    """An SDE that is given by `StochasticTerms`, as torchsde's interface allows."""

    def __init__(self, terms: StochasticTerms, noise_type: str, sde_type: str) -> None:
        super().__init__()
        check_noise_names(noise_type, sde_type)
        self.terms = terms
        self.noise_type = noise_type
        self.sde_type = sde_type


def check_noise_names(noise_type: str, sde_type: str) -> None:
    """Raise ValueError unless both arguments are valid for an `SDE`."""
    if noise_type not in NOISE_TYPES:
        raise ValueError(format_unknown_name("noise_type", noise_type, list(NOISE_TYPES)))
    if sde_type not in SDE_TYPES:
        raise ValueError(format_unknown_name("sde_type", sde_type, list(SDE_TYPES)))


class CDE(Equation):
    """The controlled differential equation `dy = f(t, y) dX`, where X is the control.

    It is solved as the ordinary equation `y' = f(t, y) @ control.derivative(t)`, with any method.
    Gradients reach every tensor that the control uses.

    Args:
        f: The vector field. It returns the structure of `y`, and each tensor has a further last
            dimension, for the channels of the control. If f has a method `prod(t, y, derivative)`,
            that is called instead, and returns the product.
        control: A `Signal`, or an object with a method `derivative(t)`. The derivative has the
            shape `(*y.shape[:-1], channels)`, or one that broadcasts to it. For a nested state it
            is one tensor, or has the structure of `y`.

    Raises:
        TypeError: `f` is not callable, or `control` has no method `derivative`.
        ValueError: `control` is a `Signal` with `kind="hold"`, which has jumps and no derivative.

    Examples:
        The solution of `dy = y dX` is `exp(X(t) - X(0))`.

        >>> control = pnode.Signal([0, 1, 2], [[0.0], [3.0], [1.0]])
        >>> equation = pnode.CDE(lambda t, y: y.unsqueeze(-1), control)
        >>> round(pnode.solve(equation, torch.ones(1), [0, 2]).ys[-1].item(), 3)
        2.718
    """

    f: StateFunction
    control: Any

    def __init__(self, f: StateFunction, control: Any) -> None:
        if hasattr(f, "prod") and not (callable(f) or isinstance(f, Tensor)):
            super().__init__()
            self.f = f
        else:
            super().__init__(f=f)
        if not callable(getattr(control, "derivative", None)):
            raise TypeError(
                "A CDE's control must be a Signal or have a method derivative(t), and "
                f"{type(control).__name__} has none. For samples, use pnode.Signal(times, values)."
            )
        if isinstance(control, Signal):
            check_differentiable(control)
        self.control = control
