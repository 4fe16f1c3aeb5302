"""Names, absent tasks, sparse and complex gradients and the user's weightings, on several ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import fastopt
from tests.multi_task.forms import NAMES, Mixed, Run, a_batch_a_task, batch
from tests.multi_task.support import KINDS, statistics_of
from tests.stacks.support import assert_same_on_all_ranks, own, sharded
from tests.support import assert_close, assert_same, each


def model_in(stack):
    """FSDP takes neither sparse nor complex gradients, so it is given only the trunk."""
    model = Mixed()
    if stack == "ddp":
        return DistributedDataParallel(model)
    sharded(model.trunk, [])
    return model


def check_stack(cls, stack, backend):
    run, single = Run(cls, model_in(stack), backend=backend), Run(cls, Mixed(sparse=False), process_group=False)
    result = run.fit(range(3), functools.partial(a_batch_a_task, part=own))
    assert_close([result, statistics_of(run.method)], [single.fit(range(3)), statistics_of(single.method)], 3e-6)
    assert_same_on_all_ranks([result, statistics_of(run.method), run.method.last_merge.weights])


@each(KINDS)
@pytest.mark.parametrize("stack", ["ddp", "fsdp"])
def test_ranks_equal_one_process_on_the_joined_batch(cls, stack, backend, ranks):
    ranks(2, check_stack, cls, stack, backend)


def check_a_task_a_rank(stack):
    """Two of the three tasks at each step, one on each rank."""

    def on_ranks(method, model, step):
        task = (step + dist.get_rank()) % 3
        method.backward({NAMES[task]: model(batch(step, task), task)})

    def alone(method, model, step):
        method.backward({task: model(batch(step, task), task) / 2 for task in (step % 3, (step + 1) % 3)})

    run, single = Run(fastopt.MetaBalance, model_in(stack)), Run(fastopt.MetaBalance, Mixed(), process_group=False)
    assert_close(run.fit(range(3), on_ranks), single.fit(range(3), alone))
    assert_close(statistics_of(run.method), statistics_of(single.method))


@pytest.mark.parametrize("stack", ["ddp", "fsdp"])
def test_a_task_is_absent_only_if_no_rank_has_it(stack, ranks):
    ranks(2, check_a_task_a_rank, stack)


def check_tables():
    """A table that only one rank reaches, one that is dense on one rank, and one that only the optimizer has."""
    rank, model = dist.get_rank(), nn.ParameterList(torch.zeros(4, 1) for _ in range(3))
    method = fastopt.PCGrad([model[0], outside := nn.Parameter(torch.zeros(4, 1))], 1, model=model)
    rows = functools.partial(F.embedding, torch.tensor([[1, 1, 3], [3]][rank]), sparse=True)
    parts = [rows(outside), rows(model[1]) if rank else model[1], *([rows(model[0]), rows(model[2])] if rank else [])]
    method.backward([2 * sum(part.sum() for part in parts)])
    method.merge()
    found = [(table.grad.is_sparse, table.grad.to_dense().flatten().tolist()) for table in (*model, outside)]
    assert found == [(True, [0, 0, 0, 1]), (False, [1, 1, 1, 2]), (True, [0, 0, 0, 1]), (True, [0, 2, 0, 2])]
    torch.optim.SparseAdam([model[2], outside]).step()


def check_random_weighting():
    for stack in ("ddp", "fsdp"):
        model = model_in(stack)
        method = fastopt.GradientSurgery(model.parameters(), NAMES, lambda gram: torch.rand(len(gram)), model=model)
        torch.manual_seed(dist.get_rank())
        a_batch_a_task(method, model, 0)
        method.merge()
        assert_same_on_all_ranks(method.last_merge.weights)


def check_hooks_under_fsdp():
    model, seen = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)), []
    params = list(sharded(model, []).parameters())
    for index, param in enumerate(params):
        param.register_post_accumulate_grad_hook(lambda _, index=index: seen.append(index))
    method = fastopt.UPGrad(params[:1], 2, model=model)
    method.backward(list(model(torch.ones(2))))
    method.merge()
    assert sorted(seen) == [0, 1]


def check_refusals():
    (param,) = holder = nn.ParameterList([torch.ones(2)])
    balance = fastopt.MetaBalance([param], model=holder)
    with pytest.raises(RuntimeError, match="same num_tasks on all ranks"):
        balance.step({NAMES[dist.get_rank()]: param.sum()})

    class Heads(nn.Sequential):
        def forward(self, x):
            return [head(x).sum() for head in self]

    model = sharded(Heads(nn.Linear(2, 2), nn.Linear(2, 2)), [])
    method = fastopt.UPGrad(model.parameters(), 2, model=model)
    with pytest.raises(RuntimeError, match="same tasks in each call"):
        method.backward({dist.get_rank(): model(torch.ones(2))[dist.get_rank()]})


@pytest.mark.parametrize("check", [check_tables, check_random_weighting, check_hooks_under_fsdp, check_refusals])
def test_on_two_ranks(check, ranks):
    ranks(2, check)


def check_checkpoint(cls, folder):
    results = []
    for saves in (True, False):
        run = Run(cls, model_in("fsdp"))
        run.fit(range(2 * saves))
        state = dict(zip(("model", "method"), get_state_dict(run.model, run.method)))
        (dcp.save if saves else dcp.load)(state, checkpoint_id=folder)
        set_state_dict(run.model, run.method, model_state_dict=state["model"], optim_state_dict=state["method"])
        results.append(run.fit([2, 3]))
    assert_same(*results)


@each(KINDS)
def test_a_distributed_checkpoint_resumes_them_exactly(cls, ranks, tmp_path):
    ranks(2, check_checkpoint, cls, tmp_path)
