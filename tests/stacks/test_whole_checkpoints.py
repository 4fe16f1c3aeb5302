"""16-bit runs under FSDP1 and FSDP2, through every way in which their tools gather and scatter a checkpoint."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import FullOptimStateDictConfig, FullyShardedDataParallel, StateDictType
from torch.nn.parallel import DistributedDataParallel

import fastopt
from tests.every_class import build, fit, tiny_model
from tests.stacks import support
from tests.support import ALGORITHMS, DEVICE, assert_close, assert_same, through_disk

FORMATS = [{}, {"moments": "8bit"}, {"compensate": "stochastic"}]
WHOLE = StateDictOptions(full_state_dict=True)
FROM_RANK_0 = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, cpu_offload=True)
NCCL_LACKS = {torch.int16, torch.uint16}


def shards_of(model):
    return [(param.to_local() if hasattr(param, "to_local") else param).detach() for param in model.parameters()]


def steps(model, optimizer, numbers, inputs):
    for step in numbers:
        optimizer.zero_grad()
        rows = torch.randn(4, inputs, generator=torch.Generator().manual_seed(10 * step + dist.get_rank()))
        losses = (model(rows.to(DEVICE, torch.bfloat16)).float() - 1).square().mean(0)
        optimizer.backward(list(losses)) if hasattr(optimizer, "merge") else losses.sum().backward()
        optimizer.step()
    optimizer.zero_grad()
    return shards_of(model)


def check_resume(new_run, transfer, inputs=3):
    (model, optimizer), (twin, resumed) = new_run(), new_run()
    steps(model, optimizer, range(2), inputs)
    transfer(model, optimizer, twin, resumed)
    assert_same(steps(twin, resumed, range(2, 5), inputs), steps(model, optimizer, range(2, 5), inputs))
    assert {state["remainder"].dtype for state in resumed.state.values() if "remainder" in state} <= {torch.int16}


def through_one_file(options):
    def transfer(model, optimizer, twin, resumed):
        weights, state = through_disk(get_state_dict(model, optimizer, options=options))
        arrays = [value for own in state.get("state", {}).values() for value in own.values() if torch.is_tensor(value)]
        assert NCCL_LACKS.isdisjoint(array.dtype for array in arrays)
        loading = StateDictOptions(full_state_dict=True, broadcast_from_rank0=options.broadcast_from_rank0)
        set_model_state_dict(twin, weights, options=loading)
        set_optimizer_state_dict(twin, resumed, state, options=loading)

    return transfer


def check_fsdp2(cases):
    for (cls, settings), options in itertools.product(cases, (WHOLE, FROM_RANK_0)):

        def new_run(cls=cls, settings=settings):
            model = support.sharded(tiny_model(torch.bfloat16, inputs=1024), [])
            own = {"num_tasks": 2} if hasattr(cls, "merge") else {"lr": 0.01}
            return model, build(cls, model, fastopt.AdamW, **settings, **own)

        check_resume(new_run, through_one_file(options), inputs=1024)


def test_fsdp2_resumes_exactly_from_one_file(ranks):
    ranks(2, check_fsdp2, [*itertools.product(ALGORITHMS, FORMATS), (fastopt.GradVac, {}), (fastopt.MetaBalance, {})])


def check_ddp():
    for cls in (fastopt.Lamb, fastopt.KFAC):

        def new_run(cls=cls):
            model = DistributedDataParallel(tiny_model(torch.bfloat16))
            return model, build(cls, model)

        check_resume(new_run, through_one_file(FROM_RANK_0))


def test_ddp_resumes_exactly_from_rank_0s_file(ranks):
    ranks(2, check_ddp)


def check_remainders_under_ddp():
    optimizer = build(fastopt.AdamW, model := DistributedDataParallel(tiny_model(torch.bfloat16)))
    steps(model, optimizer, range(2), 3)
    plain, for_tools = optimizer.state_dict()["state"], get_state_dict(model, optimizer)[1]["state"]
    assert_same(list(plain.values()), list(for_tools.values()))
    assert_same(plain[0]["remainder"], optimizer.state[model.module[0].weight]["remainder"].float().cpu())


def test_on_several_ranks_a_remainder_is_float32_in_host_memory_whoever_asks(ranks):
    ranks(2, check_remainders_under_ddp)


def check_a_lenient_load(folder):
    model = support.sharded(tiny_model(inputs=1024), [])
    source, receiver = (build(fastopt.AdamW, model, moments=moments) for moments in ("8bit", "float32"))
    source.step(lambda: model(torch.ones(2, 1024)).sum().backward())
    dcp.save(get_state_dict(model, source)[1], checkpoint_id=folder)
    state = get_state_dict(model, receiver)[1]
    dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    with pytest.raises(ValueError, match="never filled in"):
        set_optimizer_state_dict(model, receiver, state)


def test_a_lenient_load_of_shards_without_their_moments_is_refused(ranks, tmp_path):
    ranks(2, check_a_lenient_load, tmp_path)


def load_from_one_process(path):
    model = support.sharded(tiny_model(torch.bfloat16), [])
    optimizer, (weights, state) = build(fastopt.AdamW, model), torch.load(path)
    for own in state["state"].values():  # as the manual says, since PyTorch cannot scatter int16
        own["remainder"] = own["remainder"].float()
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state, options=WHOLE)
    assert_same(get_state_dict(model, optimizer, options=WHOLE)[1]["state"], state["state"])


def test_one_processs_file_loads_under_fsdp2(ranks, tmp_path):
    optimizer = build(fastopt.AdamW, model := tiny_model(torch.bfloat16).cpu())
    fit(optimizer, model, range(2))
    torch.save(get_state_dict(model, optimizer), tmp_path / "run.pt")
    ranks(2, load_from_one_process, tmp_path / "run.pt")


def fsdp1(model, original):
    return FullyShardedDataParallel(model, device_id=DEVICE, use_orig_params=original)


def as_accelerate_does(model, optimizer, twin, resumed):
    twin.load_state_dict(model.state_dict())
    # FSDP1's move to the CPU is all that keeps its moments apart, and on a CPU it copies nothing.
    config = FullOptimStateDictConfig(offload_to_cpu=False)
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.FULL_STATE_DICT, optim_state_dict_config=config):
        state = through_disk(FullyShardedDataParallel.optim_state_dict(model, optimizer))
    resumed.load_state_dict(FullyShardedDataParallel.optim_state_dict_to_load(twin, resumed, state))


def through_sharded_files(folder):
    def transfer(model, optimizer, twin, resumed):
        dcp.save(dict(zip("mo", get_state_dict(model, optimizer))), checkpoint_id=folder)
        dcp.load(state := dict(zip("mo", get_state_dict(twin, resumed))), checkpoint_id=folder)
        set_state_dict(twin, resumed, model_state_dict=state["m"], optim_state_dict=state["o"])

    return transfer


def check_fsdp1(original, folder):
    transfers = (as_accelerate_does, through_one_file(WHOLE), through_sharded_files(folder))
    for name in ("AdamW", "RAdam"):
        model, single, cls = fsdp1(support.network(), original), support.network(), getattr(fastopt, name)
        support.fit(model, cls(model.parameters(), lr=0.05), range(8))
        expected = support.fit(single, getattr(torch.optim, name)(single.parameters(), 0.05), range(8), support.whole)
        with FullyShardedDataParallel.summon_full_params(model):
            assert_close(support.weights(model), expected, 2e-6)

        for compensate, transfer in itertools.product((True, "stochastic"), transfers):

            def new_run(cls=cls, compensate=compensate):
                model = fsdp1(tiny_model(torch.bfloat16), original)
                return model, cls(model.parameters(), lr=0.01, compensate=compensate)

            check_resume(new_run, transfer)

    model = fsdp1(tiny_model(torch.bfloat16, inputs=1024), original)
    with pytest.warns(UserWarning, match="If FSDP1 or"):
        steps(model, fastopt.AdamW(model.parameters(), moments="8bit"), range(1), 1024)


@pytest.mark.parametrize("original", [False, True], ids=["flat parameters", "original ones"])
def test_fsdp1_trains_as_one_process_does_and_resumes_exactly(original, ranks, tmp_path):
    ranks(2, check_fsdp1, original, tmp_path)
