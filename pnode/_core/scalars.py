"""Reductions of vectors to scalars, and reading those from a device with few synchronizations.

A reduction of a host tensor gives a float. That of a device tensor gives a zero-dimensional float64
tensor, because reading its value makes the host wait for all kernels that it has launched.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

type DeviceScalar = float | Tensor

# Below this, a float32 dot product may consist of terms that have underflowed.
MIN_FLOAT32_DOT = 1e-24
_MAX_PENDING_READS = 128


def compute_dot(first: Tensor, second: Tensor) -> DeviceScalar:
    """Return the dot product of two flat vectors, with the exponent range of float64."""
    if not first.is_cpu:
        wide = first.double()
        return wide.dot(wide if second is first else second.double())
    product = first.dot(second).item()
    if first.dtype is torch.float64 or MIN_FLOAT32_DOT < abs(product) < math.inf:
        return product
    return first.double().dot(second.double()).item()


def read_scalars(scalars: Sequence[DeviceScalar]) -> list[float]:
    """Return the values of `scalars`, with one transfer for all of them."""
    tensors = [scalar.double() for scalar in scalars if isinstance(scalar, Tensor)]
    values = iter(torch.stack(tensors).tolist() if tensors else ())
    return [next(values) if isinstance(scalar, Tensor) else scalar for scalar in scalars]


class DeferredReads:
    """Calls functions with the values of scalars, which it reads from their device in batches."""

    def __init__(self) -> None:
        self._pending: list[tuple[Callable[..., object], tuple[DeviceScalar, ...]]] = []

    def submit(self, callback: Callable[..., object], *scalars: DeviceScalar) -> None:
        """Call `callback(*values)`: immediately if the first scalar is a float, or by `flush`."""
        if not isinstance(scalars[0], Tensor):
            callback(*scalars)
            return
        self._pending.append((callback, scalars))
        if len(self._pending) >= _MAX_PENDING_READS:
            self.flush()

    def accumulate(self, array: np.ndarray, index: tuple[int, ...], scalar: DeviceScalar) -> None:
        """Add `scalar` to an entry of `array`: immediately if it is a float, or by `flush`."""
        if isinstance(scalar, float):
            array[index] += scalar
        else:
            self.submit(partial(self.accumulate, array, index), scalar)

    def flush(self) -> None:
        """Read the pending scalars, and call their callbacks in the order of submission."""
        pending = self._pending
        if not pending:
            return
        self._pending = []
        values = iter(read_scalars([scalar for _, scalars in pending for scalar in scalars]))
        for callback, scalars in pending:
            callback(*islice(values, len(scalars)))
