import functools
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import fastopt
from bench.counts import count
from tests.stacks.support import (
    assert_same_on_all_ranks,
    fit,
    joined,
    loss_of,
    network,
    own,
    sharded,
    weights,
    whole,
    zero_checkpoint,
)
from tests.support import (
    ALGORITHMS,
    ELEMENTWISE,
    arrays_of,
    assert_close,
    assert_same,
    clips_by_default,
    each,
    give_gradients,
    parameters,
    tolerance_for,
    train,
)

OPTIONS = {"lr": 0.05, "weight_decay": 0.1}


def fsdp(replicas=1):
    model = network()
    return sharded(model, [model[0]], replicas)


def one_process(cls, steps, **options):
    model = network()
    return fit(model, cls(model.parameters(), **OPTIONS, **options), range(steps), whole)


def check_stack(cls, stack, backend):
    options = {"caution": True} if cls is fastopt.Lamb and stack == "fsdp" else {}
    if stack in ("fsdp", "hsdp"):
        model = fsdp(2 if stack == "hsdp" else 1)
    else:
        model = DistributedDataParallel(network(), gradient_as_bucket_view=True)
    if stack.startswith("zero"):
        named = {"clip_group": dist.group.WORLD} if cls is fastopt.Lamb and stack == "zero" else {}
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), functools.partial(cls, backend=backend, **named), **OPTIONS
        )
    else:
        optimizer = cls(model.parameters(), **OPTIONS, **options, backend=backend)
    result = fit(model, optimizer, range(12))
    assert_close(result, one_process(cls, 12, **options), tolerance_for(cls, backend, 2e-6))
    assert_same_on_all_ranks(result)
    if stack == "fsdp":
        assert all(isinstance(optimizer.state[model[0].weight][key], DTensor) for key in arrays_of(cls))


@each(ALGORITHMS)
@pytest.mark.parametrize(("stack", "size"), [("ddp", 2), ("fsdp", 2), ("hsdp", 4), ("zero", 2)])
def test_ranks_equal_one_process_on_the_joined_batch(cls, stack, size, backend, ranks):
    ranks(size, check_stack, cls, stack, backend)


def test_zero_is_noticed_without_clip_group_and_may_leave_a_rank_without_parameters(ranks):
    ranks(4, check_stack, fastopt.NvLamb, "zero, unnamed", "reference")


def check_zero_resume(cls):
    def build():
        model = DistributedDataParallel(network())
        return model, ZeroRedundancyOptimizer(model.parameters(), cls, **OPTIONS)

    (model, optimizer), (resumed_model, resumed) = build(), build()
    fit(model, optimizer, range(3))
    resumed_model.load_state_dict(model.state_dict())
    resumed.load_state_dict(zero_checkpoint(optimizer))
    assert_same(fit(resumed_model, resumed, range(3, 7)), fit(model, optimizer, range(3, 7)))


@each(ALGORITHMS)
def test_zero_resumes_exactly(cls, ranks):
    ranks(2, check_zero_resume, cls)


def check_placements(cls, backend):
    mesh = init_device_mesh("cpu", (2, 2))
    placements = [(Shard(0), Shard(1)), (Replicate(), Shard(0)), (Shard(1), Replicate()), (Replicate(), Replicate())]
    expected = parameters([(3, 5)] * 5)
    expected[1].data = expected[1].data.bfloat16()
    params = [
        torch.nn.Parameter(distribute_tensor(p.detach().clone(), mesh, at)) for p, at in zip(expected, placements)
    ]
    params.append(torch.nn.Parameter(expected[4].detach().clone()))
    optimizer, plain = cls(params, **OPTIONS, backend=backend), cls(expected, **OPTIONS)
    for step in range(2):
        train(plain, expected, 1, step)
        for param, twin, at in zip(params, expected[:3], placements):
            param.grad = distribute_tensor(twin.grad, mesh, at)
        params[3].grad = DTensor.from_local(expected[3].grad / 2, mesh, (Partial(), Replicate()))
        params[4].grad = expected[4].grad
        optimizer.step()
    tolerance = tolerance_for(cls, backend)
    for param, twin in zip(weights(torch.nn.ParameterList(params)), expected):
        # A 16-bit weight may then be rounded the other way.
        assert_close(param, twin, 2**-7 if tolerance > 1e-6 and twin.dtype == torch.bfloat16 else tolerance)


@each(ALGORITHMS)
def test_any_placements_dtypes_and_plain_tensors_mix(cls, backend, ranks):
    ranks(4, check_placements, cls, backend)


def check_cost(cls, backend):
    costs = []
    for model in (network(), fsdp(2)):
        optimizer = cls(model.parameters(), backend=backend)
        for step in range(2):
            loss_of(model, joined(step)).backward()
            cost = count(optimizer.step)
        costs.append(cost)
    assert len(costs[1].collectives) == cls._algorithm.needs_norms + clips_by_default(cls)
    assert (costs[1].launches, costs[1].reads) == (costs[0].launches, 0)


@pytest.mark.kernel
@each(ELEMENTWISE)
def test_sharding_adds_two_collectives_at_most_and_no_launch(cls, ranks):
    ranks(4, check_cost, cls, "triton")


def check_overflow(cls, fused, backend):
    model, scaler = fsdp(), torch.amp.GradScaler("cpu", init_scale=16.0)
    optimizer = cls(model.parameters(), **OPTIONS, fused_amp=fused, backend=backend)
    for step in (0, None, 1):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, own(joined(step or 0)))).backward()
        if step is None and dist.get_rank() == 1:
            model[0].weight.grad.to_local().fill_(math.inf)
        scaler.step(optimizer)
        scaler.update()
    assert_close(weights(model), one_process(cls, 2))


@pytest.mark.parametrize("fused", [False, True])
def test_one_shards_overflow_skips_the_step_on_all(fused, backend, ranks):
    ranks(2, check_overflow, fastopt.Lamb, fused, backend)


def save_and_go_on(cls, folder, split):
    model = fsdp()
    optimizer = cls(model.parameters(), **OPTIONS)
    fit(model, optimizer, range(split))
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), checkpoint_id=folder / "saved")
    result = fit(model, optimizer, range(split, 8))
    undisturbed = fsdp()
    assert_same(result, fit(undisturbed, cls(undisturbed.parameters(), **OPTIONS), range(8)))
    torch.save(result, folder / f"expected{dist.get_rank()}.pt")


def load_and_go_on(cls, folder, split, tolerance, options):
    model = fsdp()
    optimizer = cls(model.parameters())
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    dcp.load(state, checkpoint_id=folder / "saved")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    if options is not None:
        model_state, optimizer_state = get_state_dict(model, optimizer, options=options)
        model = fsdp()
        optimizer = cls(model.parameters())
        set_state_dict(
            model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state, options=options
        )
    assert_close(fit(model, optimizer, range(split, 8)), torch.load(folder / "expected0.pt"), tolerance)


@each(ALGORITHMS)
@pytest.mark.parametrize("split", [0, 3])
def test_distributed_checkpoints_resume_exactly_and_on_other_ranks(cls, split, ranks, tmp_path):
    ranks(2, save_and_go_on, cls, tmp_path, split)
    ranks(2, load_and_go_on, cls, tmp_path, split, 0, StateDictOptions(flatten_optimizer_state_dict=True))
    ranks(3, load_and_go_on, cls, tmp_path, split, 2e-6, StateDictOptions(full_state_dict=True))


def check_flat_parameters():
    from torch.distributed.fsdp import FullyShardedDataParallel

    for original in (False, True):
        model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=original)
        params = list(model.parameters())
        give_gradients(params, 0)
        for cls in (fastopt.Lamb, fastopt.RangerLars):
            with pytest.raises(RuntimeError, match="Use FSDP2"):
                cls(params).step()
        with pytest.raises(RuntimeError, match="Use FSDP2"):
            fastopt.Muon.for_model(model)
        with pytest.raises(RuntimeError, match="Use FSDP2"):
            fastopt.MetaBalance(params).backward([params[0].sum()])
        with pytest.raises(RuntimeError, match="needs whole layers"):
            fastopt.SecondOrderOptimizer(model, "Cov", {}, {})


def test_fsdp1_is_refused_where_norms_matter(ranks):
    ranks(2, check_flat_parameters)


def check_orders():
    def twins():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))

    def own_order(model):
        first, bias, second, *others = model.parameters()
        return [second, bias, first, *others] if dist.get_rank() else [first, bias, second, *others]

    model, single = sharded(twins(), []), twins()
    expected = fit(single, fastopt.Lamb(single.parameters(), **OPTIONS), range(3), whole)
    assert_close(fit(model, fastopt.Lamb(own_order(model), **OPTIONS), range(3)), expected, 2e-6)
    for model in (sharded(twins(), []), DistributedDataParallel(twins())):
        with pytest.raises(RuntimeError, match="in different orders"):
            fastopt.MetaBalance(own_order(model), model=model).step([loss_of(model, joined(0))])


def test_ranks_that_list_their_parameters_in_different_orders_are_right_or_refused(ranks):
    ranks(2, check_orders)
