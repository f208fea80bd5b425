"""A fake GPU. Its tensors cannot be combined with host tensors, or be viewed as NumPy arrays."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available.")

FAKE_DEVICE = torch.device("meta")
aten = torch.ops.aten
# As on a GPU, these operators accept indices from the host.
_INDEXING_OPERATORS = (aten.index.Tensor, aten.index_put.default)
_READING_OPERATORS = (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default)


def _is_synchronizing(op, args, kwargs):
    """Return whether an operator reads a device's value, or makes a blocking transfer."""
    if op is aten._to_copy.default:
        source = args[0].device
        destination = kwargs.get("device") or source
        is_blocking = not kwargs.get("non_blocking")
    elif op is aten.copy_.default:
        destination = args[0].device
        source = args[1].device if isinstance(args[1], torch.Tensor) else destination
        is_blocking = not any(args[2:])
    else:
        return op in _READING_OPERATORS and isinstance(args[0], FakeDeviceTensor)
    return source != destination and (is_blocking or source == FAKE_DEVICE)


class FakeDeviceTensor(torch.Tensor):
    """A tensor that reports `FAKE_DEVICE`, and keeps its values in `host_tensor`.

    Attributes:
        synchronization_count: The operations so far for which a host would wait for a GPU.
    """

    synchronization_count = 0
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host_tensor):
        tensor = cls._make_wrapper_subclass(
            cls,
            host_tensor.shape,
            dtype=host_tensor.dtype,
            device=FAKE_DEVICE,
            strides=host_tensor.stride(),
            storage_offset=host_tensor.storage_offset(),
        )
        torch._C._set_conj(tensor, host_tensor.is_conj())
        torch._C._set_neg(tensor, host_tensor.is_neg())
        tensor.host_tensor = host_tensor
        return tensor

    def tolist(self):
        FakeDeviceTensor.synchronization_count += 1
        return self.host_tensor.tolist()

    def numpy(self, *, force=False):
        return self.detach().cpu().numpy() if force else super().numpy()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        is_on_device = any(isinstance(tensor, FakeDeviceTensor) for tensor in tensors)
        accepts_host_tensors = op is aten.copy_.default or (
            op in _INDEXING_OPERATORS and isinstance(args[0], FakeDeviceTensor)
        )
        has_host_tensor = any(tensor.is_cpu and tensor.dim() > 0 for tensor in tensors)
        if is_on_device and has_host_tensor and not accepts_host_tensors:
            raise RuntimeError(f"{op} got tensors on two devices")
        FakeDeviceTensor.synchronization_count += _is_synchronizing(op, args, kwargs)
        if kwargs.get("device") is not None:
            is_on_device = kwargs["device"] == FAKE_DEVICE
            kwargs = kwargs | {"device": torch.device("cpu")}
        host_args, host_kwargs = tree_map_only(
            FakeDeviceTensor, lambda tensor: tensor.host_tensor, (args, kwargs)
        )
        result = op(*host_args, **host_kwargs)
        if op._schema.is_mutable:
            return kwargs["out"] if "out" in kwargs else args[0]
        return tree_map_only(torch.Tensor, FakeDeviceTensor, result) if is_on_device else result


class FakeDeviceMode(TorchDispatchMode):
    """A mode in which tensors can be created on `FAKE_DEVICE` and moved to it."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return FakeDeviceTensor.__torch_dispatch__(op, types, args, kwargs)


class FakeDefaultDeviceMode(TorchFunctionMode):
    """Emulates `torch.set_default_device(FAKE_DEVICE)`, under which `torch.tensor` has no data."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func not in _device_constructors() or kwargs.get("device") not in (None, FAKE_DEVICE):
            return func(*args, **kwargs)
        if args and isinstance(args[0], FakeDeviceTensor):
            return func(*args, **kwargs)
        host_tensor = func(*args, **kwargs | {"device": "cpu"})
        if not kwargs.get("requires_grad"):
            return host_tensor.to(FAKE_DEVICE)
        return host_tensor.detach().to(FAKE_DEVICE).requires_grad_()
