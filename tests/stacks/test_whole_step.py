"""Clipping, skipping and the average of the weights, on several ranks."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import fastopt
from tests.stacks.support import assert_same_on_all_ranks, fit, joined, loss_of, network, own, weights, whole
from tests.stacks.test_first_order import OPTIONS, fsdp
from tests.support import ALGORITHMS, DEVICE, assert_close, assert_same, each, parameters, randn, tolerance_for

WHOLE = {"max_grad_norm": 0.5, "skip_nonfinite": True, "ema_decay": 0.75}


def fit_with_a_bad_step(model, optimizer):
    """Only one rank's batch is bad."""
    fit(model, optimizer, range(2))
    (loss_of(model, own(joined(0))) * (math.nan if dist.get_rank() else 1)).backward()
    optimizer.step()
    return fit(model, optimizer, range(2, 4))


def check_stack(cls, stack, backend):
    single = network()
    plain = cls(single.parameters(), **OPTIONS, **WHOLE, backend="reference")
    expected = fit(single, plain, range(4), whole)
    model = fsdp(2 if stack == "hsdp" else 1) if "sdp" in stack else DistributedDataParallel(network())
    make = functools.partial(cls, **WHOLE, backend=backend)
    optimizer = (
        ZeroRedundancyOptimizer(model.parameters(), make, **OPTIONS)
        if stack == "zero"
        else make(model.parameters(), **OPTIONS)
    )
    result, inner = fit_with_a_bad_step(model, optimizer), getattr(optimizer, "optim", optimizer)
    tolerance = tolerance_for(cls, backend, 2e-6)
    assert_close([*result, inner.grad_norm], [*expected, plain.grad_norm], tolerance)
    assert_same_on_all_ranks(result)
    if stack == "zero":
        for param, twin in zip(model.parameters(), single.parameters()):
            assert param not in inner.state or torch.allclose(
                inner.state[param]["ema"], plain.state[twin]["ema"], atol=tolerance
            )
        return
    with optimizer.using_ema_weights(), plain.using_ema_weights():
        assert_close(weights(model), weights(single), tolerance)


@each(ALGORITHMS)
@pytest.mark.parametrize(("stack", "size"), [("ddp", 2), ("fsdp", 2), ("hsdp", 4), ("zero", 4)])
def test_ranks_equal_one_process_on_the_joined_batch(cls, stack, size, backend, ranks):
    """Under ZeRO, one of the four ranks has no parameter."""
    ranks(size, check_stack, cls, stack, backend)


def check_resume(folder):
    runs = [(model, fastopt.AdamW(model.parameters(), **OPTIONS, **WHOLE)) for model in (fsdp(), fsdp())]
    fit(*runs[0], range(2))
    dcp.save(dict(zip("mo", get_state_dict(*runs[0]))), checkpoint_id=folder)
    dcp.load(state := dict(zip("mo", get_state_dict(*runs[1]))), checkpoint_id=folder)
    set_state_dict(*runs[1], model_state_dict=state["m"], optim_state_dict=state["o"])
    results = []
    for model, optimizer in runs:
        fit(model, optimizer, range(2, 4))
        with optimizer.using_ema_weights():
            results.append(weights(model))
    assert_same(*results)


def test_the_average_resumes_from_a_distributed_checkpoint(ranks, tmp_path):
    ranks(2, check_resume, tmp_path)


def check_validation():
    """FSDP2's root keeps its gathered weights after a forward pass that has no backward pass."""
    runs = [(model, fastopt.AdamW(model.parameters(), **OPTIONS, **WHOLE)) for model in (fsdp(), fsdp(), network())]
    outputs = []
    for (model, optimizer), part in zip(runs, (own, own, whole)):
        fit(model, optimizer, range(2), part)
    for model, optimizer in runs[1:]:
        with torch.no_grad():
            model(joined(0))
            with optimizer.using_ema_weights():
                outputs.append(model(joined(0)))
    assert_close(*outputs, 2e-6)
    assert_same(fit(*runs[0], range(2, 4)), fit(*runs[1], range(2, 4)))


def test_validating_on_the_average_under_fsdp2_sees_it_and_leaves_no_trace(ranks):
    ranks(2, check_validation)


def check_blocks_under_fsdp2():
    from diffusers.training_utils import EMAModel

    def fail(*_):
        raise torch.OutOfMemoryError

    model, single = fsdp(), network()
    optimizer = fastopt.AdamW(model.parameters(), **OPTIONS, ema_decay=0.9999)
    plain, average = torch.optim.AdamW(single.parameters(), **OPTIONS), EMAModel(single.parameters())
    for step in range(3):
        fit(model, optimizer, [step]), fit(single, plain, [step], whole)
        average.step(single.parameters())
    with torch.no_grad():
        with pytest.raises(torch.OutOfMemoryError), optimizer.using_ema_weights(), model[1].register_forward_hook(fail):
            taken = model.state_dict()
            model(joined(0))
        assert_close(model(joined(0)), single(joined(0)), 2e-6)
    assert_close([value.full_tensor() for value in taken.values()], average.shadow_params, 2e-6)


def test_under_fsdp2_the_average_is_diffusers_stays_taken_and_leaves_after_an_error(ranks):
    pytest.importorskip("diffusers")
    ranks(2, check_blocks_under_fsdp2)


def check_flat_parameters():
    single = network()
    expected = fit(single, fastopt.AdamW(single.parameters(), **OPTIONS, **WHOLE), range(4), whole)
    for original in (False, True):
        model = FullyShardedDataParallel(network(), device_id=DEVICE, use_orig_params=original)
        for options in ({"max_grad_norm": 1.0}, {"skip_nonfinite": True}):
            with pytest.raises(RuntimeError, match="as clip_group="):
                fastopt.AdamW(model.parameters(), **options).step()
        optimizer = fastopt.AdamW(model.parameters(), **OPTIONS, **WHOLE, clip_group=dist.group.WORLD)
        fit_with_a_bad_step(model, optimizer)
        with pytest.raises(RuntimeError, match="FSDP1 may keep gathered weights"):
            optimizer.using_ema_weights().__enter__()
        with FullyShardedDataParallel.summon_full_params(model):
            assert_close(weights(model), expected, 2e-6)
    optimizer = fastopt.RAdam(parameters(), max_grad_norm=1.0)
    optimizer.param_groups[0]["params"] = [torch.zeros(9, requires_grad=True)]
    with pytest.raises(RuntimeError, match="as clip_group="):
        optimizer.step()


def test_flat_parameters_need_a_clip_group(ranks):
    ranks(2, check_flat_parameters)


def check_shared_layers(dense, backend):
    """Each rank has an expert of its own, beside a layer that it shares with all ranks or with one other."""
    rank, size = dist.get_rank(), dist.get_world_size()
    shared, expert = parameters([(6, 4), (4,)])
    grad, squares = randn(6, 4, seed=9), sum(4 * (1 + other) ** 2 for other in range(size))
    shared.grad, expert.grad, copies = grad, torch.full((4,), 1.0 + rank), 1
    if dense != "replicated":
        mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("outer", "inner"))
        mesh, placements = {
            "sharded": (mesh, [Shard(0), Shard(1)]),
            "hybrid": (mesh, [Replicate(), Shard(0)]),
            "a whole DTensor": (mesh, [Replicate(), Replicate()]),
            "a stage's": (mesh["inner"], [Shard(0)]),
            "a replicated stage's": (mesh["inner"], [Shard(0)]),
        }[dense]
        shared = torch.nn.Parameter(distribute_tensor(shared.detach(), mesh, placements))
        shared.grad, copies = distribute_tensor(grad, mesh, placements), 2 if dense == "a stage's" else 1
    groups = [{"params": [shared], "replicated": "replicated" in dense}, {"params": [expert]}]
    optimizer = fastopt.AdamW(groups, max_grad_norm=1.0, clip_group=dist.group.WORLD, backend=backend)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx((copies * grad.square().sum().item() + squares) ** 0.5, rel=1e-6)
    if dense == "replicated":
        optimizer.param_groups[0]["replicated"] = False
        optimizer.step()
        assert optimizer.grad_norm.item() == pytest.approx((size * grad.square().sum().item() + squares) ** 0.5)


def check_each_gradient_counts_once(backend):
    for dense in ("replicated", "sharded", "hybrid", "a whole DTensor", "a stage's", "a replicated stage's"):
        check_shared_layers(dense, backend)
    with pytest.raises(ValueError, match='Leave out "replicated"'):
        ZeroRedundancyOptimizer([{"params": parameters(), "replicated": True}], fastopt.AdamW)


def test_a_gradient_that_several_ranks_of_the_clip_group_have_counts_once(backend, ranks):
    ranks(4, check_each_gradient_counts_once, backend)
