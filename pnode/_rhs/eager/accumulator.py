"""Summation of parameter gradients over the stages of one backward pass."""

from collections import defaultdict

import torch
from torch import Tensor

from pnode._rhs.cpu_kernels import BATCH_BYTES
from pnode._rhs.eager.dependencies import Dependency
from pnode._rhs.projections import Projections
from pnode._rhs.running_sum import RunningSum

type Layer = tuple[Dependency, Dependency | None]  # The weight and the bias.
# The stage's tag, the layer's input and the cotangent of its output. One is created for each layer
# at each stage, so it is not a NamedTuple, whose constructor is slower.
type _LayerCall = tuple[int, Tensor, Tensor]


class GradientAccumulator:
    """The gradient of each dependency of f, summed over stages.

    The gradients of linear layers are deferred, so that one large matrix product replaces a small
    one at each stage.

    Args:
        projections: If not None, it receives every term of the sums.
    """

    def __init__(self, projections: Projections | None = None) -> None:
        self._projections = projections
        self._sums: dict[Dependency, RunningSum] = defaultdict(RunningSum)
        # The key includes the batch size, because the operands of one entry are stacked.
        self._pending_calls: dict[tuple[Layer, int], list[_LayerCall]] = {}
        self._pending_bytes = 0

    def add(self, dependency: Dependency, grad: Tensor) -> None:
        """Add `grad` to the gradient of `dependency`."""
        self._sums[dependency].add(grad)
        projections = self._projections
        if projections is not None:
            projections.add_term(dependency, projections.tag, grad)

    def add_rows(self, dependency: Dependency, like: Tensor, index: Tensor, rows: Tensor) -> None:
        """Add a gradient with the shape of `like` that is zero except for `rows` at `index`."""
        self._sums[dependency].add_rows(like.shape, index, rows)
        projections = self._projections
        if projections is not None:
            projections.add_rows(dependency, [projections.tag], len(like), index[None], rows[None])

    def add_layer(self, layer: Layer, x: Tensor, cotangent: Tensor) -> None:
        """Defer the gradients of `layer`, given the `cotangent` of `x @ weight.T + bias`."""
        if not (x.layout is cotangent.layout is torch.strided):
            x = x.to_dense()
            cotangent = cotangent.to_dense()
        tag = 0 if self._projections is None else self._projections.tag
        self._pending_calls.setdefault((layer, x.shape[0]), []).append((tag, x, cotangent))
        self._pending_bytes += x.nbytes + cotangent.nbytes
        if self._pending_bytes > BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        """Compute the deferred gradients of linear layers and add them to the sums."""
        projections = self._projections
        for ((weight, bias), row_count), calls in self._pending_calls.items():
            tags, *operands = zip(*calls, strict=True)
            inputs, cotangents = [torch.cat(x) if len(x) > 1 else x[0] for x in operands]
            self._sums[weight].add_product(cotangents, inputs)
            if bias is not None:
                self._sums[bias].adopt(cotangents.sum(0))
            if projections is not None:
                stacks = [x.unflatten(0, (len(tags), row_count)) for x in (cotangents, inputs)]
                row_projections = projections.add_products(weight, tags, *stacks)
                if bias is not None:
                    projections.entries[bias].append((tags, row_projections.sum(2)))
        self._pending_calls.clear()
        self._pending_bytes = 0

    def collect_gradients(self) -> dict[Dependency, Tensor]:
        """Return the total gradient of each dependency that received a term."""
        self.flush()
        gradients = {}
        for dependency, running_sum in self._sums.items():
            gradient = running_sum.get_result()
            if gradient is not None:
                gradients[dependency] = gradient
        return gradients
