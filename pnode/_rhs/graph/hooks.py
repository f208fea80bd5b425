"""Isolation of a stage's backward pass from the hooks and upstream graphs of f's tensors.

Both contexts affect only the calling thread, so other threads can use the model concurrently.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

_lock = threading.RLock()  # A KeyboardInterrupt can leave a lock held by its thread.


class _SuspendableHook:
    """Replaces a tensor hook while at least one thread has it suspended."""

    def __init__(self, hook: Callable[[Tensor], Tensor | None]) -> None:
        self.hook = hook
        self.suspended_threads: list[int] = []

    def __call__(self, gradient: Tensor) -> Tensor | None:
        if threading.get_ident() in self.suspended_threads:
            return None
        return self.hook(gradient)


@contextmanager
def _suspend_hook(hooks: dict[int, Any], key: int, hook: Any) -> Iterator[None]:
    """Suspend `hooks[key]` for this thread. The user may remove the hook at any time."""
    with _lock:
        wrapper = hooks.get(key, hook)
        if not isinstance(wrapper, _SuspendableHook):
            wrapper = _SuspendableHook(wrapper)
        wrapper.suspended_threads.append(threading.get_ident())
        if key in hooks:
            hooks[key] = wrapper
    try:
        yield
    finally:
        with _lock:
            wrapper.suspended_threads.remove(threading.get_ident())
            if not wrapper.suspended_threads and key in hooks:
                hooks[key] = wrapper.hook


@contextmanager
def suspend_hooks(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Disable the tensors' backward hooks, and restore the `.grad` of `retain_grad` on exit.

    Hooks and `retain_grad` must receive the total gradient once, in the caller's backward pass,
    instead of one term for each stage.
    """
    with ExitStack() as stack:
        for tensor in tensors:
            hooks = tensor._backward_hooks
            if hooks:
                for key, hook in list(hooks.items()):
                    stack.enter_context(_suspend_hook(hooks, key, hook))
            if tensor.retains_grad:
                stack.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = None
        yield


def is_plain_parameter(tensor: Tensor) -> bool:
    """Return whether `tensor` is a leaf that requires a gradient and has no hook."""
    return tensor.requires_grad and tensor.is_leaf and not tensor._backward_hooks


@contextmanager
def stop_gradients_at(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Make the autograd engine treat `tensors` as independent leaves without hooks.

    If one is derived from another, the engine returns the derived tensor's gradient and also
    propagates it upstream. The caller's backward pass would then count it twice.
    """
    tensors = list(tensors)
    thread_id = threading.get_ident()

    def discard_gradients(gradients: tuple[Tensor | None, ...]) -> tuple[None, ...] | None:
        # The engine captures a requested gradient before it runs the node's pre-hooks.
        return (None,) * len(gradients) if threading.get_ident() == thread_id else None

    with suspend_hooks(tensors), ExitStack() as stack:
        for node in {tensor.grad_fn for tensor in tensors}:
            if node is not None:
                stack.enter_context(node.register_prehook(discard_gradients))
        yield
