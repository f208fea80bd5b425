"""A regular grid that is partitioned into one block for each rank."""

import math
import operator
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import Any

from torch import Tensor

from pnode._core.results import format_unknown_name
from pnode._petsc.parallel import get_communicator
from pnode.distributed._all_sum import all_sum
from pnode.distributed._halo import Axis, HaloExchange

_PADDING_MODES = ["zeros", "replicate", "reflect"]
_MAX_AXIS_COUNT = 3


class Grid:
    """A partition of the last dimensions of a field into one block for each rank of `comm`.

    All ranks must construct the grid with the same arguments. Leading dimensions of a field, such
    as the batch and the channels, are not partitioned. Blocks can differ in size or be empty.

    A grid can be pickled if its communicator can. If the job that loads it has another number of
    ranks, the grid gets the default partition for that number. `copy.deepcopy` returns the same
    object.

    Args:
        shape: The global number of cells along each of one, two or three axes.
        comm: An mpi4py communicator, or None for a single process.
        periodic: Whether the axes wrap around. Pass one value, or one for each axis.
        width: The number of ghost cells that `with_halo` adds on each side. Pass one value, or one
            for each axis.
        padding: The values of the ghost cells beyond the ends of a nonperiodic axis: "zeros",
            "replicate" or "reflect", as in the `padding_mode` of PyTorch's convolutions. Pass one
            value, or one for each axis.
        ranks: The number of blocks along each axis. Their product must be `comm.size`. The default
            minimizes the area of the interfaces between blocks.

    Attributes:
        shape: The global number of cells along each axis.
        comm: The communicator that was passed.
        periodic: Whether each axis wraps around.
        width: The number of ghost cells on each side of each axis.
        padding: The padding mode of each axis.
        ranks: The number of blocks along each axis.
        local_slice: For each axis, the slice of the global cells that this rank owns.
        local_shape: The shape of this rank's block, without ghost cells.

    Raises:
        TypeError: `shape`, `width` or `ranks` contains a value that is not an integer, or `comm`
            is not a communicator.
        ValueError: An argument is out of range or has the wrong number of entries, or `width`
            is too large for its axis.

    Examples:
        Solve the heat equation on a ring. Under `mpiexec`, use `comm = MPI.COMM_WORLD`.

        >>> from pnode.distributed import Grid
        >>> comm = None
        >>> grid = Grid(8, comm, periodic=True)
        >>> def f(t, u):
        ...     padded = grid.with_halo(u)
        ...     return padded[:-2] - 2 * u + padded[2:]
        >>> u0 = grid.local(torch.arange(8.0))
        >>> solution = pnode.solve(f, u0, [0, 1], comm=comm)
        >>> round(grid.gather(solution.ys[-1]).mean().item(), 3)
        3.5
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        comm: Any = None,
        periodic: bool | Sequence[bool] = False,  # noqa: FBT001, FBT002
        width: int | Sequence[int] = 1,
        *,
        padding: str | Sequence[str] = "zeros",
        ranks: Sequence[int] | None = None,
    ) -> None:
        self.shape = _validate_integers("shape", _to_tuple(shape, 1), minimum=1)
        if not 1 <= len(self.shape) <= _MAX_AXIS_COUNT:
            raise ValueError(
                f"shape must have 1, 2 or 3 axes, but {self.shape} has {len(self.shape)}. Omit "
                "the batch and channel dimensions."
            )
        self.periodic = tuple(map(bool, self._expand_to_axes("periodic", periodic)))
        self.width = _validate_integers("width", self._expand_to_axes("width", width), minimum=0)
        self.padding = self._expand_to_axes("padding", padding)
        boundaries = self._resolve_boundaries()

        self.comm = comm
        communicator = get_communicator(comm)
        self.ranks = self._resolve_block_counts(ranks, communicator.size)
        axes = tuple(
            Axis(_partition_axis(cell_count, block_count), ghost_count, boundary)
            for cell_count, block_count, ghost_count, boundary in zip(
                self.shape, self.ranks, self.width, boundaries, strict=True
            )
        )
        self._halo = communicator.get_cached(axes, lambda: HaloExchange(communicator, axes))
        self.local_slice: tuple[slice, ...] = self._halo.local_slice
        self.local_shape: tuple[int, ...] = self._halo.local_shape

    def with_halo(self, u: Tensor) -> Tensor:
        """Pad this rank's block with ghost cells, including the corners.

        The operation is collective and differentiable. A ghost cell holds the value of the
        neighboring block's cell, or the boundary value that `periodic` and `padding` define.

        Args:
            u: This rank's block, of shape `(..., *local_shape)`. The leading dimensions and the
                dtype must be the same on all ranks.

        Returns:
            A new tensor that is longer by `2 * width` along each axis of the grid. It has the dtype
            and device of `u`, and preserves a channels-last memory format.

        Raises:
            TypeError: `u` is not a tensor.
            ValueError: The shape of `u` does not end in `local_shape`, the arguments differ between
                the ranks, or f calls this method in a solve that did not receive `comm`.
            SolverError: Another rank has failed, or is in a different collective operation.

        Examples:
            >>> from pnode.distributed import Grid
            >>> Grid(3, periodic=True).with_halo(torch.tensor([1, 2, 3]))
            tensor([3, 1, 2, 3, 1])
            >>> Grid(3, width=2, padding="reflect").with_halo(torch.tensor([1, 2, 3]))
            tensor([3, 2, 1, 2, 3, 2, 1])
        """
        check_field(u, "u", self.local_shape, "this rank's block")
        return self._halo(u)

    def local(self, whole: Tensor) -> Tensor:
        """Copy this rank's block from a global field. This is differentiable and not collective.

        Args:
            whole: The global field, of shape `(..., *shape)`.

        Returns:
            A new tensor of shape `(..., *local_shape)`.

        Raises:
            TypeError: `whole` is not a tensor.
            ValueError: The shape of `whole` does not end in the grid's `shape`.
        """
        check_field(whole, "whole", self.shape, "the global grid")
        return whole[self._get_local_index()].clone()

    def gather(self, u: Tensor) -> Tensor:
        """Assemble the global field on every rank. This is collective and differentiable.

        Args:
            u: This rank's block, of shape `(..., *local_shape)`. The leading dimensions and the
                dtype must be the same on all ranks.

        Returns:
            A new tensor of shape `(..., *shape)`. A boolean field is returned as int64.

        Raises:
            TypeError: `u` is not a tensor.
            ValueError: The shape of `u` does not end in `local_shape`, or its leading dimensions or
                dtype differ between the ranks.
            SolverError: Another rank has failed, or is in a different collective operation.
        """
        check_field(u, "u", self.local_shape, "this rank's block")
        global_field = u.new_zeros(*u.shape[: -len(self.shape)], *self.shape)
        global_field[self._get_local_index()] = u
        return all_sum(global_field, self.comm)

    def _expand_to_axes(self, name: str, argument: object) -> tuple[Any, ...]:
        """Return one value of the argument `name` for each axis."""
        axis_count = len(self.shape)
        values = _to_tuple(argument, axis_count)
        if len(values) != axis_count:
            raise ValueError(
                f"{name} must be a single value or have one entry for each of the {axis_count} "
                f"axes, but {name}={argument!r} has {len(values)}."
            )
        return values

    def _resolve_boundaries(self) -> list[str]:
        """Validate `padding` and `width`, and return "periodic" or the padding of each axis."""
        for mode in self.padding:
            if mode not in _PADDING_MODES:
                raise ValueError(format_unknown_name("padding", mode, _PADDING_MODES))
        boundaries = [
            "periodic" if is_periodic else mode
            for is_periodic, mode in zip(self.periodic, self.padding, strict=True)
        ]
        for cell_count, width, boundary in zip(self.shape, self.width, boundaries, strict=True):
            # A reflection does not repeat the cell at the boundary.
            max_width = cell_count - 1 if boundary == "reflect" else cell_count
            if width > max_width:
                raise ValueError(
                    f"An axis of {cell_count} cells is too short for width={width}. With a "
                    f"{boundary!r} boundary, width must be at most {max_width}."
                )
        return boundaries

    def _resolve_block_counts(self, ranks: Sequence[int] | None, size: int) -> tuple[int, ...]:
        """Return the number of blocks along each axis, for a communicator of `size` ranks."""
        if ranks is None:
            return _select_block_counts(self.shape, size)
        block_counts = _validate_integers("ranks", self._expand_to_axes("ranks", ranks), minimum=1)
        if math.prod(block_counts) != size:
            raise ValueError(f"The product of ranks={ranks} must be comm.size, which is {size}.")
        return block_counts

    def __deepcopy__(self, memo: dict[int, Any]) -> Grid:
        """Return this grid, which holds no mutable state and shares its communicator."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Return the constructor's arguments, which are the same on all ranks."""
        names = "shape", "comm", "periodic", "width", "padding", "ranks"
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Construct the grid, with a new partition if the number of ranks has changed."""
        if math.prod(state["ranks"]) != get_communicator(state["comm"]).size:
            del state["ranks"]
        Grid.__init__(self, **state)

    def _get_local_index(self) -> tuple[EllipsisType | slice, ...]:
        """Return the index of this rank's block in a global field with any leading dimensions."""
        return ..., *self.local_slice

    def __repr__(self) -> str:
        return f"Grid(shape={self.shape}, ranks={self.ranks}, local_slice={self.local_slice})"


def check_field(field: object, name: str, shape: tuple[int, ...], description: str) -> None:
    """Raise unless the argument `name` is a tensor whose shape ends in `shape`."""
    if not isinstance(field, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(field).__name__}.")
    if field.shape[-len(shape) :] != shape:
        raise ValueError(
            f"{name} has shape {tuple(field.shape)}, which does not end in {shape}, the shape of "
            f"{description}. Put the batch and channel dimensions first. grid.local extracts a "
            "rank's block from a global field."
        )


def _to_tuple(argument: Any, repeat_count: int) -> tuple[Any, ...]:
    """Convert a sequence or an array to a tuple, or repeat a scalar `repeat_count` times."""
    if hasattr(argument, "ndim"):
        is_scalar = argument.ndim == 0
    else:
        is_scalar = isinstance(argument, str) or not hasattr(argument, "__len__")
    return (argument,) * repeat_count if is_scalar else tuple(argument)


def _validate_integers(name: str, values: tuple[Any, ...], minimum: int) -> tuple[int, ...]:
    """Return `values` as Python integers, or raise an error that names the argument."""
    try:
        integers = tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{name} must contain only integers, not {values}.") from None
    if min(integers, default=minimum) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {min(integers)}.")
    return integers


def _partition_axis(cell_count: int, block_count: int) -> tuple[int, ...]:
    """Return the first cell of each of `block_count` nearly equal blocks, then `cell_count`."""
    # The two negations make the integer division round up.
    return tuple(-(-index * cell_count // block_count) for index in range(block_count + 1))


def _select_block_counts(shape: tuple[int, ...], rank_count: int) -> tuple[int, ...]:
    """Return the default number of blocks along each axis.

    The partition has the fewest empty blocks, and then the smallest interface area. A tie is
    resolved by splitting the first axes, which keeps the rows contiguous.
    """

    def compute_sort_key(block_counts: tuple[int, ...]) -> tuple[int, ...]:
        nonempty_block_count = 1
        interface_area = 0
        for cell_count, block_count in zip(shape, block_counts, strict=True):
            nonempty_block_count *= min(cell_count, block_count)
            interface_area += (block_count - 1) * math.prod(shape) // cell_count
        return -nonempty_block_count, interface_area, *reversed(block_counts)

    return min(_iter_factorizations(rank_count, len(shape)), key=compute_sort_key)


def _iter_factorizations(product: int, factor_count: int) -> Iterator[tuple[int, ...]]:
    """Yield every tuple of `factor_count` positive integers that multiply to `product`."""
    if factor_count == 1:
        yield (product,)
        return
    for factor in range(1, product + 1):
        if product % factor == 0:
            for other_factors in _iter_factorizations(product // factor, factor_count - 1):
                yield factor, *other_factors
