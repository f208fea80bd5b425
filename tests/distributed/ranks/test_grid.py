"""Halo exchanges and sums over ranks, compared with operations on the global field."""

import copy
import pickle
import random

import pytest
import torch
from distributed_models import ON_FOUR_RANKS, ON_ONE_RANK, ON_THREE_RANKS, WORLD
from reference import assert_same
from torch.nn import functional

from pnode.distributed import Grid, all_sum

pytestmark = [ON_ONE_RANK, ON_FOUR_RANKS]


def pad_global_field(field, grid):
    """Pad each axis of the grid in turn, with PyTorch's own padding."""
    for axis in range(len(grid.shape)):
        if grid.periodic[axis]:
            mode = "circular"
        elif grid.padding[axis] == "zeros":
            mode = "constant"
        else:
            mode = grid.padding[axis]
        dim = axis - len(grid.shape)
        rows = field.movedim(dim, -1)
        padded = functional.pad(rows.reshape(-1, rows.shape[-1]), [grid.width[axis]] * 2, mode)
        field = padded.view(*rows.shape[:-1], -1).movedim(-1, dim)
    return field


def get_padded_slice(grid):
    """Return the slices of this rank's block and its ghost cells in the padded global field."""
    return [
        slice(cells.start, cells.stop + 2 * width)
        for cells, width in zip(grid.local_slice, grid.width, strict=True)
    ]


@pytest.mark.parametrize(
    "seed", [*(pytest.param(seed, marks=ON_THREE_RANKS) for seed in range(9)), *range(9, 30)]
)
def test_halo_and_its_two_derivatives_match_global_padding(seed):
    generator = random.Random(seed)
    shape = [generator.randint(2, 6) for _ in range(seed % 3 + 1)]
    grid = Grid(
        shape,
        WORLD,
        periodic=[generator.random() < 0.5 for _ in shape],
        width=[generator.randint(0, cell_count - 1) for cell_count in shape],
        padding=[generator.choice(["zeros", "replicate", "reflect"]) for _ in shape],
    )
    dtype = generator.choice([torch.float64, torch.complex128])
    leading_shape = (2, 3)[: generator.randint(0, 2)]
    field = torch.randn(*leading_shape, *shape, dtype=dtype, requires_grad=True)

    def compute_derivatives(padded):
        local_loss = (padded * padded.conj()).real.square().sum() * (1 + WORLD.rank)
        (first,) = torch.autograd.grad(local_loss, field, create_graph=True)
        first = all_sum(first, WORLD)
        (second,) = torch.autograd.grad((first * first).real.sum(), field)
        return padded, first, all_sum(second, WORLD)

    expected = compute_derivatives(pad_global_field(field, grid)[..., *get_padded_slice(grid)])
    actual = compute_derivatives(grid.with_halo(grid.local(field)))
    assert_same(actual, expected, 1e-13)
    assert torch.equal(grid.gather(grid.local(field)), field)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.bool])
def test_halo_preserves_dtype_and_memory_format(dtype):
    grid = Grid((8, 6), WORLD)
    field = (3 * torch.randn(2, 3, 8, 6)).to(dtype)
    u = grid.local(field).contiguous(memory_format=torch.channels_last)
    with torch.inference_mode():
        padded = grid.with_halo(u)
    assert torch.equal(padded, functional.pad(field, [1] * 4)[..., *get_padded_slice(grid)])
    assert padded.is_contiguous(memory_format=torch.channels_last)


@ON_THREE_RANKS
def test_default_partition_minimizes_interface_area():
    assert Grid((100, 2), WORLD).ranks == (WORLD.size, 1)
    assert Grid((2, 100), WORLD).ranks == (1, WORLD.size)
    expected_for_square = (2, 2) if WORLD.size == 4 else (WORLD.size, 1)
    assert Grid((9, 9), WORLD).ranks == expected_for_square


def test_explicit_partition_is_used_and_copied():
    grid = Grid((12, 12), WORLD, ranks=(1, WORLD.size))
    assert grid.local_shape == (12, 12 // WORLD.size)
    assert copy.deepcopy(grid) is grid
    assert copy.copy(grid).ranks == grid.ranks


def test_unpickled_grid_has_the_same_block():
    grid = Grid(7, WORLD)
    assert pickle.loads(pickle.dumps(grid)).local_slice == grid.local_slice


@ON_THREE_RANKS
def test_all_sum_gradient_reaches_the_only_rank_that_requires_it():
    x = torch.full((9,), 1.0 + WORLD.rank, requires_grad=WORLD.rank == 0)
    total = all_sum(x, WORLD)
    (total.square().sum() / WORLD.size).backward()
    expected = WORLD.size * (WORLD.size + 1) / 2
    assert total.tolist() == [expected] * 9
    if WORLD.rank == 0:
        assert x.grad.tolist() == pytest.approx([2 * expected] * 9)
    else:
        assert x.grad is None


def test_all_sum_preserves_dtypes_and_large_integers():
    assert all_sum(2**60 + 1, WORLD).item() == WORLD.size * (2**60 + 1)
    assert all_sum(0.1, WORLD).dtype == torch.float64
    assert all_sum(torch.tensor([1j]), WORLD).item() == WORLD.size * 1j
    assert all_sum(torch.ones(2, dtype=torch.bfloat16), WORLD).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Grid((2, 2, 2, 2), WORLD), "1, 2 or 3 axes"),
        (lambda: Grid((4, 0), WORLD), "shape must be at least 1"),
        (lambda: Grid(4.0, WORLD), "shape must contain only integers"),
        (lambda: Grid((4, 4), WORLD, [True]), "periodic must .* one entry for each"),
        (lambda: Grid(4, WORLD, width=5), "too short"),
        (lambda: Grid(4, WORLD, padding="mirror"), "reflect"),
        (lambda: Grid(4, WORLD, ranks=[5]), "must be comm.size"),
        (lambda: Grid(4, "world"), "mpi4py communicator"),
        (lambda: Grid(4, WORLD).with_halo(torch.ones(5)), "this rank's block"),
    ],
)
def test_invalid_argument_raises(call, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        call()


def test_torch_func_differentiates_halo_only_on_one_rank():
    jacobian = torch.func.jacrev(Grid(2, periodic=True).with_halo)(torch.ones(2))
    assert jacobian.equal(torch.eye(2)[[1, 0, 1, 0]])
    if WORLD.size > 1:
        with pytest.raises(NotImplementedError, match=r"Use torch\.autograd\.grad"):
            torch.func.jacrev(Grid(WORLD.size, WORLD).with_halo)(torch.ones(1))
