"""Learned values that stay between a lower and an upper bound."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn


class Bounded(nn.Module):
    """A learned tensor between two bounds, for use as the `delays` of a `DDE` or `DDAE`.

    Calling the module returns `low + (high - low) * sigmoid(logit)`, where `logit` is its only
    parameter.

    Args:
        initial: The initial values.
        low: The lower bound: a number, or a tensor with the shape of `initial`.
        high: The upper bound, in the same form.

    Raises:
        ValueError: A bound is not finite, or `low < initial < high` is false for some entry.

    Examples:
        >>> delays = pnode.Bounded([0.5, 1.5], low=0.1, high=2.0)
        >>> [round(delay, 3) for delay in delays().tolist()]
        [0.5, 1.5]
        >>> equation = pnode.DDE(lambda t, y, z: -z.sum(0), delays, history=1.0)
        >>> [name for name, _ in equation.named_parameters()]
        ['delays.logit']
    """

    low: Tensor
    high: Tensor

    def __init__(
        self, initial: Tensor | ArrayLike, low: Tensor | ArrayLike, high: Tensor | ArrayLike
    ) -> None:
        super().__init__()
        values = torch.as_tensor(initial).detach()
        if not values.is_floating_point():
            values = values.to(torch.get_default_dtype())
        self.register_buffer("low", torch.as_tensor(low, dtype=values.dtype, device=values.device))
        self.register_buffer(
            "high", torch.as_tensor(high, dtype=values.dtype, device=values.device)
        )
        self.logit = nn.Parameter(((values - self.low) / (self.high - self.low)).logit())
        if not (self.logit.isfinite() & (self.low < self.high)).all():
            raise ValueError(
                "Bounded requires finite bounds with low < initial < high in every entry, but got "
                f"low={low!r}, initial={initial!r} and high={high!r}."
            )

    def forward(self) -> Tensor:
        """Return the current values."""
        return torch.lerp(self.low, self.high, self.logit.sigmoid())
