"""Ranks may list their parameters in different orders, and hold them in whatever other modules they like."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import fastopt
from fastopt.core.sharding import placed_like
from tests.stacks.support import assert_same_on_all_ranks, sharded, weights
from tests.support import assert_close, assert_same, randn

BUILDERS = {
    "Muon": (torch.float32, lambda params: fastopt.Muon(params, lr=0.02, process_group=dist.group.WORLD)),
    "8-bit": (torch.float32, lambda params: fastopt.AdamW(params, moments="8bit")),
    "stochastic": (torch.bfloat16, lambda params: fastopt.AdamW(params, compensate="stochastic")),
}


def twins(*widths):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for width in widths))


def in_own_order(params):
    return list(params)[:: -1 if dist.get_rank() else 1]


def step_on(optimizer, params, seeds):
    """Each parameter's gradient comes from its seed. With None it has none."""
    for param, seed in zip(params, seeds):
        param.grad = None if seed is None else placed_like(randn(*param.shape, seed=seed, dtype=param.dtype), param)
    optimizer.step()


def check_a_second_module(name):
    (dtype, build), runs = BUILDERS[name], []
    for is_untidy in (False, True):
        layers = twins(64, 64).to(dtype)
        export = nn.ModuleDict({"!b": layers[1], "!a": layers[0]} if is_untidy and dist.get_rank() == 0 else {})
        model = DistributedDataParallel(layers)
        optimizer = build(in_own_order(model.parameters()) if is_untidy else model.parameters())
        for step in range(3):
            optimizer.zero_grad()
            model(randn(16, 64, seed=step + 10 * dist.get_rank(), dtype=dtype)).square().mean().backward()
            optimizer.step()
        runs.append(weights(model))
        del export
    assert_same(*runs)
    assert_same_on_all_ranks(runs)


@pytest.mark.parametrize("name", BUILDERS)
def test_neither_the_order_nor_a_second_module_on_one_rank_changes_ddps_run(name, ranks):
    ranks(2, check_a_second_module, name)


def check_pairing():
    """The first two matrices start equal, and stay so for a step. The last two come late, one at a time."""
    schedule = [(1, 1, None, None), (2, 3, None, None), (None, None, 4, None), (None, 5, None, 6), (7, 8, 9, 10)]
    shared, alone = ([nn.Parameter(torch.zeros(6, 8)) for _ in range(4)] for _ in range(2))
    optimizer, single = fastopt.Muon(in_own_order(shared), process_group=dist.group.WORLD), fastopt.Muon(alone)
    for seeds in schedule:
        step_on(optimizer, shared, seeds), step_on(single, alone, seeds)
        assert_same(shared, alone)


def test_replicas_pair_matrices_that_are_equal_or_idle_at_first(ranks):
    ranks(2, check_pairing)


def check_models_of_their_own():
    params = [nn.Parameter(randn(6, 8, seed=dist.get_rank()))]
    with pytest.raises(RuntimeError, match="differ in their matrices"):
        step_on(fastopt.Muon(params, process_group=dist.group.WORLD), params, [0])
    assert_same(params[0].detach(), randn(6, 8, seed=dist.get_rank()))


def test_ranks_with_different_matrices_may_not_share_them_out(ranks):
    ranks(2, check_models_of_their_own)


def by_hand(model):
    mesh = init_device_mesh("cpu", (2,))
    for layer in model:
        layer.weight = nn.Parameter(distribute_tensor(layer.weight.detach(), mesh, [Shard(0)]))
    return model


def check_shards():
    gc.get_objects = None
    cases = {
        "FSDP2's own list": ((6, 6, 6), lambda model: sharded(model, list(model)).parameters()),
        "names": ((6, 6, 6), lambda model: by_hand(model).named_parameters()),
        "shapes": ((6, 7, 8), lambda model: by_hand(model).parameters()),
    }
    for cls in (fastopt.Lamb, fastopt.Muon):
        for widths, cut in cases.values():
            model, single = twins(*widths), twins(*widths)
            optimizer, plain = cls(in_own_order(cut(model)), lr=0.1), cls(single.parameters(), lr=0.1)
            step_on(optimizer, model.parameters(), (1, 2, 3)), step_on(plain, single.parameters(), (1, 2, 3))
            assert_close(weights(model), weights(single))


def test_shards_in_any_order_equal_one_process_if_anything_tells_them_apart(ranks):
    ranks(2, check_shards)
