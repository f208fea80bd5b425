"""Compilation of Python functions of tensors with Inductor, without Dynamo and its guards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import _disable_current_modes

type Kernel = Callable[..., Sequence[Any]]


class TensorSpec(NamedTuple):
    """The metadata of a tensor, on all of which a kernel specializes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def from_tensor(tensor: Tensor) -> TensorSpec:
        """Describe a real or a fake tensor."""
        return TensorSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def new_empty(self) -> Tensor:
        """Return an uninitialized tensor with this metadata."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def match_strides(self, tensor: Tensor) -> Tensor:
        """Return `tensor` if it has these strides, and otherwise a copy that has them."""
        return tensor if tensor.stride() == self.strides else self.new_empty().copy_(tensor)


@contextmanager
def _isolate_compilation() -> Iterator[None]:
    """Exclude other threads' compilations, and disable the caller's modes."""
    from torch._dynamo.convert_frame import compile_lock
    from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr

    with (
        compile_lock,
        torch_function_mode_stack_state_mgr,
        _disable_current_modes(),
        torch.inference_mode(mode=False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
    ):
        yield


def trace_function(function: Callable[..., Any], specs: Sequence[TensorSpec]) -> fx.GraphModule:
    """Return the graph of the operators that `function` runs on fake tensors with these `specs`."""
    from torch.fx.experimental.proxy_tensor import make_fx

    with _isolate_compilation():
        return make_fx(function, tracing_mode="fake")(*(spec.new_empty() for spec in specs))


def compile_function(function: Callable[..., Any], specs: Sequence[TensorSpec]) -> Kernel:
    """Compile `function`, which must return a flat sequence, for arguments with these `specs`.

    The kernel never writes to its arguments, which may therefore alias each other. Each result is
    a new tensor or a view of an argument.
    """
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx

    # A CUDA graph reuses its output buffers, whereas tapes and vectors keep a kernel's results.
    options = {"triton.cudagraphs": False}
    if specs[0].device.type == "cpu":
        # These passes optimize products and attention, and take seconds to initialize.
        options |= {"pattern_matcher": False, "use_joint_graph_passes": False}
    if config.cpp.vec_isa_ok is None:
        # Skip a test program for each instruction set of the CPU. If the compiler lacks support for
        # it, the kernel itself fails to compile.
        options["cpp.vec_isa_ok"] = True
    module = trace_function(function, specs)
    with _isolate_compilation():
        kernel: Any = compile_fx(
            module, [spec.new_empty() for spec in specs], config_patches=options
        )
    return kernel
