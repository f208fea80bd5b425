"""A replicated module receives the gradient of the loss of all ranks."""

import copy

import pytest
import torch
from distributed_models import ON_FOUR_RANKS, ON_ONE_RANK, ON_THREE_RANKS, WORLD
from reference import VectorField, assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import pnode
from pnode.distributed import replicate


def make_replicated(make_module, reduce):
    """Replicate a module whose initial weights differ between the ranks."""
    torch.manual_seed(WORLD.rank)
    return replicate(make_module(), WORLD, reduce)


def get_grads(module):
    return [parameter.grad for parameter in module.parameters()]


@ON_THREE_RANKS
def test_parameters_and_buffers_are_broadcast_from_rank_zero():
    def make_module():
        module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        module(torch.randn(5, 3))
        return module

    module = make_replicated(make_module, "mean")
    torch.manual_seed(0)
    assert_same(module.state_dict(), make_module().state_dict(), 0)


@pytest.mark.parametrize(
    "reduce", [pytest.param("sum", marks=ON_ONE_RANK), pytest.param("mean", marks=ON_THREE_RANKS)]
)
def test_gradients_accumulate_when_ranks_take_different_steps(reduce):
    layer = make_replicated(lambda: pnode.NeuralODE(VectorField(), rtol=1e-5), reduce)
    serial_layer = copy.deepcopy(layer)
    replicate(layer, WORLD, reduce)  # A second call, as after loading weights, is harmless.

    def compute_loss(module, rank, batch_index):
        return module(torch.full((2, 3), 0.5 + batch_index), [0, 1 + 2 * rank]).square().sum()

    divisor = WORLD.size if reduce == "mean" else 1
    for batch_index in range(2):
        compute_loss(layer, WORLD.rank, batch_index).backward()
        total = sum(compute_loss(serial_layer, rank, batch_index) for rank in range(WORLD.size))
        (total / divisor).backward()
    assert len(set(WORLD.allgather(layer.stats.steps))) == WORLD.size
    assert_same(get_grads(layer), get_grads(serial_layer))
    assert_same(get_grads(layer), WORLD.bcast(get_grads(layer)), 0)


@ON_FOUR_RANKS
def test_unused_unfrozen_sparse_and_recast_parameters_match_serial():
    def make_module():
        layers = [nn.Embedding(4, 2, sparse=True), *(nn.Linear(2, 2) for _ in range(3))]
        return nn.ModuleList(layers).requires_grad_(requires_grad=False)

    def compute_loss(module, rank):
        embedding, shared_layer, rank_zero_layer, _ = module
        hidden = shared_layer(embedding(torch.tensor([rank])))
        if rank == 0:
            hidden = checkpoint(rank_zero_layer, hidden, use_reentrant=True)
        return shared_layer(hidden).square().sum()

    module = make_replicated(make_module, "sum")
    serial_module = copy.deepcopy(module).float().requires_grad_()
    module.float().requires_grad_()
    compute_loss(module, WORLD.rank).backward()
    sum(compute_loss(serial_module, rank) for rank in range(WORLD.size)).backward()
    assert get_grads(module[-1]) == [None, None]
    actual = [grad.to_dense() for grad in get_grads(module[:-1])]
    expected = [grad.to_dense() for grad in get_grads(serial_module[:-1])]
    assert_same(actual, expected, 1e-6)


def test_autograd_grad_and_failed_backward_pass_reduce_nothing():
    module = make_replicated(lambda: nn.Linear(1, 1), "sum")
    x = torch.ones(1, requires_grad=True)
    if WORLD.rank == 0:
        assert torch.autograd.grad(module(x), module.bias)[0].item() == 1
    x.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError) as error_info:
        module(x).backward()
    module.zero_grad()
    module(x.detach()).backward()
    assert module.bias.grad.item() == WORLD.size
    assert error_info.value  # Its traceback keeps the frames of the failed pass alive.


@pytest.mark.skipif(WORLD.size == 1, reason="One rank reduces nothing.")
@pytest.mark.parametrize(
    "replace_parameters",
    [
        lambda module: module.load_state_dict(copy.deepcopy(module.state_dict()), assign=True),
        nn.utils.parametrizations.weight_norm,
    ],
    ids=["assign", "weight_norm"],
)
def test_replaced_parameter_raises_until_replicated_again(replace_parameters):
    module = make_replicated(lambda: nn.Linear(2, 1), "sum")
    replace_parameters(module)
    with pytest.raises(RuntimeError, match="Call replicate again"):
        module(torch.ones(2)).backward()
    replicate(module, WORLD, "sum").zero_grad()
    module(torch.ones(2)).backward()
    assert module.bias.grad.item() == WORLD.size


def test_infinite_gradient_of_unused_module_is_unchanged():
    unused_module = make_replicated(lambda: nn.Linear(1, 1), "sum")
    module = make_replicated(lambda: nn.Linear(1, 1), "sum")
    unused_module.bias.grad = torch.tensor([torch.inf])
    module(torch.ones(1)).backward()
    assert unused_module.bias.grad.item() == torch.inf


@ON_FOUR_RANKS
def test_sum_within_groups_composes_with_mean_across_groups():
    group_count = 2 if WORLD.size % 2 == 0 else 1
    state_comm = WORLD.Split(WORLD.rank % group_count)
    data_comm = WORLD.Split(WORLD.rank // group_count)
    module = replicate(replicate(nn.Linear(1, 1), state_comm, "sum"), data_comm, "mean")
    for _ in range(2):
        (module(torch.ones(1)) * WORLD.rank).backward()
    assert module.bias.grad.item() == 2 * sum(range(WORLD.size)) / group_count

    def f(t, y):
        return 0 * y + (module.bias * WORLD.rank if state_comm.rank == 0 else 0)

    module.zero_grad()
    pnode.solve(f, torch.zeros(1), [0, 1], comm=state_comm).ys[-1].backward()
    assert module.bias.grad.item() == pytest.approx(sum(range(group_count)) / group_count)
    state_comm.Free()
    data_comm.Free()
