"""Autograd for f inside `torch.inference_mode`.

Newton's method differentiates f even if the caller needs no gradient, and f may itself call
`torch.autograd.grad`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_any_only, tree_map_only

from pnode._rhs.captures.replay import collect_captures


class _CopyInferenceTensors(TorchFunctionMode):
    """Clones the inference tensors among the arguments of each function that autograd records.

    Autograd cannot save an inference tensor for the backward pass, but it can save a clone.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        arguments = (args, kwargs)
        if torch.is_grad_enabled() and tree_any_only(Tensor, _requires_grad, arguments):
            args, kwargs = tree_map_only(Tensor, _clone_if_inference, arguments)
        return func(*args, **kwargs)


def _requires_grad(tensor: Tensor) -> bool:
    return tensor.requires_grad


def _clone_if_inference(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor


@contextmanager
def allow_local_graphs(f: object) -> Iterator[None]:
    """Replace inference mode by `torch.no_grad`, in which `torch.enable_grad` works for `f`.

    Cloning slows every torch function, so it is enabled only if `f` may capture inference tensors.
    """
    captures = collect_captures(f)
    needs_clones = captures.is_truncated or any(
        tensor.is_inference() for tensor in captures.tensors.values()
    )
    clone_mode = _CopyInferenceTensors() if needs_clones else nullcontext()
    with torch.inference_mode(mode=False), torch.no_grad(), clone_mode:
        yield
