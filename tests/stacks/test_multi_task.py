import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fastopt
from bench.counts import count
from tests.multi_task.support import KINDS, TWO_KINDS, build, statistics_of
from tests.stacks.support import assert_same_on_all_ranks, joined, own, sharded, weights, whole
from tests.support import DEVICE, assert_close, each, takes


class Heads(nn.Module):
    def __init__(self, reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.trunk = nn.Linear(4, 3, bias=False), nn.Linear(3, 3, bias=False)
        self.heads = nn.ModuleList(nn.Linear(3, 1, bias=False) for _ in range(3))
        self.reentrant = reentrant
        self.to(DEVICE)

    def forward(self, rows, heads=(0, 1, 2)):
        x = self.stem(rows).tanh()
        x = checkpoint(self.trunk, x, use_reentrant=True) if self.reentrant else self.trunk(x)
        return [(self.heads[head](x) - (-1) ** head * rows[:, :1]).square().mean() for head in heads]


def method_for(cls, model, tasks=3, **options):
    """The last two heads are left to another optimizer."""
    return build(cls, list(model.parameters())[:3], tasks, lr=0.02, **{"model": model} | options)


def fit(model, method, steps, losses_of):
    params = list(model.parameters())
    rest = torch.optim.SGD(params if isinstance(method, fastopt.MetaBalance) else params[3:], lr=0.02)
    for step in steps:
        method.backward(losses_of(step))
        method.step()
        rest.step()
        rest.zero_grad()
    return weights(model)


def on(model, part):
    return lambda step: model(part(joined(step)))


def check_stack(cls, stack, backend):
    model, single = Heads(reentrant="reentrant" in stack), Heads()
    if stack.startswith("ddp"):
        model = DistributedDataParallel(model, find_unused_parameters=stack == "ddp, unused")
    elif stack != "bare":
        sharded(model, [model.trunk, model.heads[1]], 2 if stack == "hsdp" else 1)
    method, expected = method_for(cls, model, backend=backend), method_for(cls, single, process_group=False)
    with model.no_sync() if stack == "ddp, reentrant" else contextlib.nullcontext():
        result = fit(model, method, range(12), on(model, own))
    assert_close(result, fit(single, expected, range(12), on(single, whole)), 2e-6)
    assert_close(statistics_of(method), statistics_of(expected), 1e-5)
    assert_same_on_all_ranks([result, statistics_of(method)])


@each(TWO_KINDS)
@pytest.mark.parametrize("stack", ["ddp", "fsdp"])
def test_ranks_equal_one_process_on_the_joined_batch(cls, stack, backend, ranks):
    ranks(2, check_stack, cls, stack, backend)


@each(TWO_KINDS)
@pytest.mark.parametrize("stack", ["bare", "ddp, unused", "ddp, reentrant", "fsdp, reentrant", "hsdp"])
def test_other_set_ups_do_too(cls, stack, ranks):
    ranks(4 if stack == "hsdp" else 2, check_stack, cls, stack, "reference")


def check_different_heads(cls):
    model, single = DistributedDataParallel(Heads()), Heads()
    heads = [(0, 1), (1, 2)]

    def joined_losses(step):
        halves = [single(rows, used) for rows, used in zip(joined(step).chunk(2), heads)]
        return [(first + second) / 2 for first, second in zip(*halves)]

    result = fit(model, method_for(cls, model, 2), range(4), lambda s: model(own(joined(s)), heads[dist.get_rank()]))
    assert_close(result, fit(single, method_for(cls, single, 2, process_group=False), range(4), joined_losses))
    assert_same_on_all_ranks(result)


@each(TWO_KINDS)
def test_ranks_may_reach_different_heads(cls, ranks):
    ranks(2, check_different_heads, cls)


def check_cost():
    params = list(model := nn.ParameterList(torch.ones(3) for _ in range(40)))
    method = build(fastopt.GradVac, params, 3, model=model)
    for _ in range(2):
        method.backward([torch.stack(params).pow(power).sum() for power in (1, 2, 3)])
        cost = count(method.merge)
    assert (len(cost.collectives), cost.reads) == (2, 1)


def test_a_merge_reduces_in_buckets(ranks):
    ranks(2, check_cost)


def check_refusals():
    rows = own(joined(0))
    for message, wrap in {
        "no_sync": lambda: DistributedDataParallel(Heads(reentrant=True)),
        "static_graph": lambda: DistributedDataParallel(Heads(), static_graph=True),
        "process_group=": lambda: DistributedDataParallel(Heads(), process_group=dist.new_subgroups(1)[0]),
        "set_requires_gradient_sync": lambda: sharded(Heads(), []),
    }.items():
        model = wrap()
        method = method_for(fastopt.GradVac, model)
        if message.startswith("set"):
            model.set_requires_gradient_sync(False)
        with pytest.raises(RuntimeError, match=message):
            method.backward(model(rows))


def test_set_ups_that_would_lose_a_gradient_are_refused(ranks):
    ranks(2, check_refusals)


def check_checkpoint(cls, folder, saves, tolerance):
    model = Heads()
    method = method_for(cls, sharded(model, [model.trunk]), **({"seed": saves} if takes(cls, "seed") else {}))
    if saves:
        fit(model, method, range(3), on(model, own))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, method)))
    if saves:
        dcp.save(state, checkpoint_id=folder / "saved")
        torch.save(fit(model, method, range(3, 6), on(model, own)), folder / f"expected{dist.get_rank()}.pt")
        return
    dcp.load(state, checkpoint_id=folder / "saved")
    set_state_dict(model, method, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_close(fit(model, method, range(3, 6), on(model, own)), torch.load(folder / "expected0.pt"), tolerance)


@each(KINDS)
def test_distributed_checkpoints_resume_exactly_and_on_other_ranks(cls, ranks, tmp_path):
    ranks(2, check_checkpoint, cls, tmp_path, 1, 0)
    ranks(2, check_checkpoint, cls, tmp_path, 0, 0)
    ranks(3, check_checkpoint, cls, tmp_path, 0, 2e-6)


def check_zero(cls):
    runs = []
    for make in (
        lambda params: ZeroRedundancyOptimizer(params, fastopt.Lamb, lr=0.02),
        lambda p: fastopt.Lamb(p, 0.02),
    ):
        model = Heads()
        optimizer = make(list(model.parameters()))
        method = cls(model.parameters(), model=model) if cls is fastopt.MetaBalance else cls(optimizer, 3, model=model)
        for step in range(3):
            optimizer.zero_grad()
            method.backward(model(own(joined(step))))
            method.step()
            if cls is fastopt.MetaBalance:
                optimizer.step()
        runs.append(weights(model))
    assert_close(*runs)
    assert_same_on_all_ranks(runs[0])
    with pytest.raises(RuntimeError, match="Give ZeRO the optimizer after it"):
        ZeroRedundancyOptimizer(model.parameters(), fastopt.MetaBalance)


@each(TWO_KINDS)
def test_the_optimizer_may_be_zero(cls, ranks):
    ranks(2, check_zero, cls)


def test_metabalance_without_num_tasks_does_not_silently_lose_its_norms(tmp_path):
    model = Heads()
    dcp.save({"method": method_for(fastopt.MetaBalance, model).state_dict()}, checkpoint_id=tmp_path)
    fresh = method_for(fastopt.MetaBalance, model, None)
    state = {"method": fresh.state_dict()}
    dcp.load(state, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="num_tasks"):
        fresh.load_state_dict(state["method"])


def check_an_idle_rank():
    model, single = Heads(), Heads()
    methods = [method_for(fastopt.GradVac, model, 2), method_for(fastopt.GradVac, single, 2, process_group=False)]
    for method, stem, factor in zip(methods, (model.stem, single.stem), (2, 1)):
        rows = stem(joined(0))
        losses = [factor * rows.square().mean(), factor * rows.sin().mean()]
        method.backward([loss.detach() for loss in losses] if stem is model.stem and dist.get_rank() else losses)
        method.merge()
    assert_close(model.stem.weight.grad, single.stem.weight.grad)


def test_a_rank_without_gradients_joins_the_merge(ranks):
    ranks(2, check_an_idle_rank)
