"""Muon on several real processes, against the iteration in float64."""

import datetime
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fastopt
from bench.counts import count
from fastopt.core import matrices
from fastopt.core.sharding import placed_like
from tests.matrix.support import assert_near, first_step, zeros
from tests.stacks.support import assert_same_on_all_ranks, sharded, weights
from tests.support import DEVICE, assert_close, assert_same, give_gradients, randn

FORGETFUL = {"lr": 1, "momentum": 0, "weight_decay": 1}  # each step replaces the weight by its own


def step_and_check(optimizer, params, backend, step=0, idle=(), stacked=False):
    """Returns the step's counts."""
    plain, before = zeros(param.shape for param in params), weights(nn.ParameterList(params))
    give_gradients(plain, step)
    for index, (param, twin) in enumerate(zip(params, plain)):
        param.grad = None if index in idle else placed_like(twin.grad, param)
    counts = count(optimizer.step)
    for index, (weight, twin) in enumerate(zip(weights(nn.ParameterList(params)), plain)):
        shape = (-1, *weight.shape[-2:]) if stacked else (1, len(weight), -1)
        if index in idle:
            assert_same(weight, before[index])
        for matrix, grad in zip(weight.reshape(shape), twin.grad.view(shape)) if index not in idle else ():
            assert_near(matrix, first_step(grad), backend)
    return counts


def distributed(shapes, mesh, placements):
    return [nn.Parameter(distribute_tensor(p.detach(), mesh, placements, src_data_rank=None)) for p in zeros(shapes)]


def check_rows(backend):
    """Five shapes, with more matrices than ranks and fewer, uneven shards and empty ones."""
    shapes = [(7, 20), (1, 9), (7, 20), (9, 1), (7, 20), (20, 7), (7, 20), (5, 3, 2, 2)]
    params = distributed(shapes, init_device_mesh(DEVICE.type, (dist.get_world_size(),)), [Shard(0)])
    optimizer = fastopt.Muon([{"params": params, "matrices": "flatten"}], **FORGETFUL, backend=backend)
    step_and_check(optimizer, params, backend)
    counts, norms = step_and_check(optimizer, params, backend, 1), int(backend == "triton")
    assert sorted(counts.collectives) == ["allreduce_"] * norms + ["alltoall_base_"] * 2 * 5
    assert counts.reads == 0 or backend != "triton"
    step_and_check(optimizer, params, backend, 2, idle=(1, 2))

    with mock.patch.object(matrices, "LARGEST_SHARE", 1):  # so that each rank takes one matrix of a stack
        optimizer = fastopt.Muon(params[::2], **FORGETFUL, backend=backend)
        step_and_check(optimizer, params[::2], backend, 3)
        assert step_and_check(optimizer, params[::2], backend, 4).collectives.count("alltoall_base_") == 4


def check_splits(backend):
    """With 21 rows on two ranks, a shard ends inside a part."""

    def attention():
        torch.manual_seed(0)
        return nn.ModuleList(nn.MultiheadAttention(7, 1, bias=False) for _ in range(3)).to(DEVICE)

    for way in ("sharded", "sharded afterwards", "shared out"):
        model, options = attention(), FORGETFUL | {"backend": backend}
        if way == "shared out":
            options["process_group"] = dist.group.WORLD
        optimizer = fastopt.Muon.for_model(model, **options)
        if way != "shared out":
            for layer in model:
                fully_shard(layer, mesh=init_device_mesh(DEVICE.type, (dist.get_world_size(),)))
            optimizer.param_groups[0]["params"] = list(model.parameters())  # as accelerate does
        optimizer = fastopt.Muon.for_model(model, **options) if way == "sharded" else optimizer
        grads = [
            randn(21, 7, seed=seed) * torch.logspace(-6, 0, 3, device=DEVICE).repeat_interleave(7)[:, None]
            for seed in range(3)
        ]
        for layer, grad in zip(model, grads):
            layer.in_proj_weight.grad = placed_like(grad, layer.in_proj_weight)
        optimizer.step()
        for weight, grad in zip(weights(model)[::2], grads):
            for part, own in zip(weight.chunk(3), grad.chunk(3)):
                assert_near(part, first_step(own, "match_rms_adamw", eps=1e-15), backend)
    with pytest.raises(ValueError, match="no model="):
        ZeroRedundancyOptimizer((model := attention()).parameters(), functools.partial(fastopt.Muon, model=model))


def test_fused_projections_are_split_where_a_shard_ends_inside_a_part(backend, ranks):
    ranks(2, check_splits, backend)


def check_offloaded_shards():
    """It needs GPUs, so test_gpus.py calls it."""
    model = nn.Linear(20, 7, bias=False, device=DEVICE)
    fully_shard(model, mesh=init_device_mesh("cuda", (2,)), offload_policy=CPUOffloadPolicy())
    (model(torch.eye(20, device=DEVICE)) * randn(20, 7, seed=0)).sum().backward()
    fastopt.Muon(model.parameters(), **FORGETFUL).step()
    shard, expected = model.weight.to_local(), first_step(randn(20, 7, seed=0).T).cpu()
    assert shard.is_cpu
    assert_near(shard, expected.chunk(2)[dist.get_rank()], "reference")


@pytest.mark.parametrize("size", [2, 3])
def test_each_matrix_is_orthogonalised_whole_with_two_collectives_a_stack(size, backend, ranks):
    ranks(size, check_rows, backend)


def check_meshes(backend):
    mesh = DeviceMesh("cpu", [[0, 2], [1, 3]])
    for *placements, cuts in [(Shard(0), Shard(1), 2), (Replicate(), Shard(0), 1), (Shard(1), Shard(1), 2)]:
        params = distributed([(7, 19)] * 3, mesh, placements)
        optimizer = fastopt.Muon(params, **FORGETFUL, backend=backend)
        assert step_and_check(optimizer, params, backend).collectives.count("alltoall_base_") == 2 * cuts
        assert_same_on_all_ranks(weights(nn.ParameterList(params)))

    # The last rank has none of the three experts.
    for placements, exchanges in [((Shard(0), Shard(0)), 0), ((Replicate(), Shard(0)), 0), ((Shard(0), Shard(1)), 2)]:
        params = distributed([(3, 7, 19)], mesh, placements)
        optimizer = fastopt.Muon([{"params": params, "matrices": "batch"}], **FORGETFUL, backend=backend)
        step_and_check(optimizer, params, backend, stacked=True)
        collectives = step_and_check(optimizer, params, backend, 1, stacked=True).collectives
        assert len(collectives) == exchanges + (exchanges > 0 and backend == "triton")


def test_two_dimensional_meshes_and_experts(backend, ranks):
    ranks(4, check_meshes, backend)


def check_fsdp_over_tensor_parallelism(shape):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard", "tensor"))
    model = nn.Sequential(nn.Linear(5, 12, bias=False), nn.Linear(12, 5, bias=False))
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    params = list(fully_shard(model, mesh=mesh["replicate", "shard"]).parameters())
    step_and_check(fastopt.Muon(params, **FORGETFUL), params, "reference")


@pytest.mark.parametrize("shape", [(1, 2, 2), (2, 2, 2)], ids=["the world", "two replicas"])
def test_fsdp2_over_tensor_parallelism(shape, ranks):
    ranks(4 * shape[0], check_fsdp_over_tensor_parallelism, shape)


def check_a_later_group():
    """The last rank is a pipeline stage with no matrix that is cut twice."""
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]])
    params = distributed([(4, 6)], mesh, [Shard(0), Shard(1)]) if dist.get_rank() < 4 else zeros([(4, 6)])
    step_and_check(fastopt.Muon(params, **FORGETFUL), params, "reference")
    group = dist.new_group([0, 4], timeout=datetime.timedelta(seconds=20))
    if dist.get_rank() in (0, 4):
        dist.all_reduce(total := torch.ones(()), group=group)
        assert total == 2


def test_a_step_on_some_ranks_spoils_no_group_that_is_made_later(ranks):
    ranks(5, check_a_later_group)


def check_replicas(backend):
    model = nn.ParameterList(zeros([(7, 20)] * 4 + [(20, 7)]))
    params = list(model)[:: -1 if dist.get_rank() else 1]
    optimizer = fastopt.Muon(params, **FORGETFUL, process_group=dist.group.WORLD, backend=backend)
    step_and_check(optimizer, list(model), backend)
    shared = step_and_check(optimizer, list(model), backend, 1)
    assert_same_on_all_ranks(weights(model))
    alone = fastopt.Muon(params, **FORGETFUL, backend=backend)
    step_and_check(alone, list(model), backend)
    whole = step_and_check(alone, list(model), backend, 1)
    assert (shared.collectives, whole.collectives) == (["allreduce_"] * 2, [])
    if dist.get_rank() == 2:  # which has one of the four, and not the fifth
        products = [sum("mm" in name for name in counts.operations) for counts in (shared, whole)]
        assert 0 < products[0] <= products[1] / 2


def test_replicas_share_the_matrices_out_whatever_order_they_list_them_in(backend, ranks):
    ranks(3, check_replicas, backend)


def check_join():
    model = DistributedDataParallel(nn.Linear(4, 4))
    optimizer = fastopt.Muon(model.parameters(), process_group=dist.group.WORLD, model=model, output_layers=())
    with Join([model]), pytest.warns(UserWarning, match="Join"):
        model(randn(2, 4)).sum().backward()
        optimizer.step()


def test_sharing_the_matrices_out_under_join_is_warned_of(ranks):
    ranks(2, check_join)


def deep(dtype):
    torch.manual_seed(0)
    layers = [nn.Linear(64, 67), nn.Tanh(), nn.Linear(67, 64), nn.Tanh(), nn.Linear(64, 67), nn.Linear(67, 1)]
    return nn.Sequential(*layers).to(DEVICE, dtype)


def fit(model, optimizer, steps):
    """On given gradients, which the number of ranks does not round differently."""
    for step in steps:
        for index, param in enumerate(model.parameters()):
            grad = randn(*param.shape, seed=100 * step + index, dtype=param.dtype)
            param.grad = placed_like(grad, param)
        optimizer.step()
    return weights(model)


FORMATS = {"float32": (torch.float32, {}), "small": (torch.bfloat16, {"moments": "8bit", "compensate": "stochastic"})}


def build(form, backend, is_sharded=True):
    dtype, options = FORMATS[form]
    model = deep(dtype)
    model = sharded(model, [model[0]]) if is_sharded else model
    return model, fastopt.Muon.for_model(model, lr=0.01, max_grad_norm=0.1, **options, backend=backend)


def save_and_go_on(form, backend, folder):
    run = build(form, backend)
    fit(*run, range(2))
    dcp.save(dict(zip("mo", get_state_dict(*run))), checkpoint_id=folder / "saved")
    result = fit(*run, range(2, 4))
    assert_equal_to_rounding(result, fit(*build(form, backend, is_sharded=False), range(4)), backend)
    torch.save(result, folder / f"expected{dist.get_rank()}.pt")


def assert_equal_to_rounding(actual, expected, backend):
    """The norms' sums are added in another order, so a float16 product or a 16-bit weight may round the other way."""
    for one, other in zip(actual, expected, strict=True):
        if one.dtype == torch.float32:
            assert_close(one, other, 1e-4 if backend == "triton" else 1e-6)
        else:
            assert (one != other).float().mean() < 0.05
            torch.testing.assert_close(one, other, rtol=2**-6, atol=1e-3)


def load_and_go_on(form, backend, folder):
    run = build(form, backend)
    dcp.load(state := dict(zip("mo", get_state_dict(*run))), checkpoint_id=folder / "saved")
    set_state_dict(*run, model_state_dict=state["m"], optim_state_dict=state["o"])
    result, expected = fit(*run, range(2, 4)), torch.load(folder / "expected0.pt")
    assert_same(result, expected) if dist.get_world_size() == 2 else assert_equal_to_rounding(result, expected, backend)


@pytest.mark.parametrize("form", FORMATS)
def test_fsdp2_equals_one_process_and_resumes_exactly_and_on_other_ranks(form, backend, ranks, tmp_path):
    ranks(2, save_and_go_on, form, backend, tmp_path)
    for size in (2, 3):
        ranks(size, load_and_go_on, form, backend, tmp_path)
