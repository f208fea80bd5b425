"""Normalization layers decomposed into elementary operators.

PyTorch's fused layer, batch and instance norms have incorrect third derivatives, and incorrect
gradients of their forward-mode tangents. Its fused weight norm has an incorrect second derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# The functions with which f can start forward-mode differentiation.
FORWARD_MODE_NAMES = frozenset({"jvp", "jacfwd", "hessian", "linearize", "dual_level"})


class UnfusedNorms(TorchFunctionMode):
    """Replaces the fused normalization functions by their decompositions.

    Args:
        only_in_forward_mode: Whether to replace them only inside a forward-mode dual level.
    """

    def __init__(self, *, only_in_forward_mode: bool = False) -> None:
        super().__init__()
        self._only_in_forward_mode = only_in_forward_mode

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._only_in_forward_mode or forward_ad._current_level >= 0:
            func = _DECOMPOSITIONS.get(func, func)
        return func(*args, **(kwargs or {}))


def _normalize(
    x: Tensor, dims: list[int], eps: float, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Return `(x - mean) / sqrt(variance + eps) * weight + bias`, with statistics over `dims`."""
    centered = x - x.mean(dims, keepdim=True)
    variance = centered.square().mean(dims, keepdim=True)
    result = centered * (variance + eps).rsqrt()
    if weight is not None:
        result = result * weight
    if bias is not None:
        result = result + bias
    return result


def _apply_layer_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _normalize(x, list(range(-len(normalized_shape), 0)), eps, weight, bias)


def _apply_batch_norm(x: Tensor, *running_statistics: Any, **kwargs: Any) -> Tensor:
    # The fused function runs in any case, because it updates the running statistics.
    fused_result = functional.batch_norm(x, *running_statistics, **kwargs)
    if not kwargs["training"]:
        return fused_result
    weight, bias = _get_affine_parameters(x, kwargs)
    return _normalize(x, [0, *range(2, x.dim())], kwargs["eps"], weight, bias)


def _apply_instance_norm(x: Tensor, **kwargs: Any) -> Tensor:
    # The fused function runs in any case, because it updates the running statistics.
    fused_result = functional.instance_norm(x, **kwargs)
    if not kwargs["use_input_stats"]:
        return fused_result
    weight, bias = _get_affine_parameters(x, kwargs)
    return _normalize(x, list(range(2, x.dim())), kwargs["eps"], weight, bias)


def _get_affine_parameters(x: Tensor, kwargs: dict[str, Any]) -> list[Tensor | None]:
    """Return the weight and the bias, reshaped to broadcast along the channel dimension of `x`."""
    shape = (-1, *[1] * (x.dim() - 2))
    parameters = (kwargs["weight"], kwargs["bias"])
    return [None if parameter is None else parameter.view(shape) for parameter in parameters]


def _apply_weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


_DECOMPOSITIONS: dict[Any, Callable[..., Tensor]] = {
    functional.layer_norm: _apply_layer_norm,
    functional.batch_norm: _apply_batch_norm,
    functional.instance_norm: _apply_instance_norm,
    torch._weight_norm: _apply_weight_norm,
}
