from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

from bench.counts import count
from fastopt.curvature import factorise
from tests.matrix.kfac.support import build, fit, loss_of, mlp, rows
from tests.stacks.support import assert_same_on_all_ranks, own, sharded
from tests.support import DEVICE, assert_close, assert_same, snapshot


class Routed(nn.Module):
    """Only the batch's first three rows, and so only the first rank, reach the expert."""

    def __init__(self):
        super().__init__()
        self.trunk, self.expert = mlp(), nn.Linear(3, 3, device=DEVICE)

    def forward(self, x):
        chosen, output = x[:, 0] == 0, self.trunk(x)
        return output.index_put((chosen,), self.expert(output[chosen])) if chosen.any() else output


def backward_on(part):
    def backward(model, step):
        x = rows(step)
        x[:3, 0] = 0
        loss_of(model, part(x)).backward()

    return backward


def under_ddp(**options):
    return build(DistributedDataParallel(Routed(), find_unused_parameters=True), max_factor_size=3, **options)


def check_equal(folder, backend):
    optimizer, resumed = under_ddp(backend=backend), under_ddp(backend=backend)
    fit(optimizer, range(2), backward_on(own))
    dcp.save(dict(zip("mo", get_state_dict(optimizer.model, optimizer))), checkpoint_id=folder)
    state = dict(zip("mo", get_state_dict(resumed.model, resumed)))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(resumed.model, resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
    result = fit(optimizer, range(2, 5), backward_on(own))
    assert_same_on_all_ranks([result, optimizer.state_dict()])
    # DDP rebuilds its buckets after its first pass, and a sum over three ranks then has another order.
    assert_close(fit(resumed, range(2, 5), backward_on(own)), result, 0 if dist.get_world_size() == 2 else 1e-6)
    single = build(Routed(), max_factor_size=3, process_group=False)
    assert_close(result, fit(single, range(5), backward_on(lambda x: x)), 2e-6)


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_equal_one_process_on_the_joined_batch_and_resume(size, backend, ranks, tmp_path):
    ranks(size, check_equal, tmp_path, backend)


def check_more_damping(orthogonalize):
    """Under autocast the expert has too few rows, and only the first rank sees that its gradient is rounded."""

    def backward(model, step):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(rows(dist.get_rank(), (2, 4))).float().square().mean()
        loss.backward()

    class WideExpert(nn.Sequential):
        def forward(self, x):
            return self[0](x) if dist.get_rank() else self[1](self[0](x))

    model = DistributedDataParallel(WideExpert(nn.Linear(4, 96), nn.Linear(96, 96)), find_unused_parameters=True)
    optimizer = build(model, orthogonalize=orthogonalize, max_grad_norm=0.1, skip_nonfinite=True)
    fit(optimizer, [0], backward)
    assert optimizer.state[model.module[1].weight]["input_inverse0"].diagonal().max() < 2  # and not 1 / 0.1
    assert_same_on_all_ranks([fit(optimizer, range(1, 4), backward), optimizer.state_dict()])


@pytest.mark.parametrize("orthogonalize", [False, True])
def test_ranks_agree_on_more_damping_for_a_layer_that_only_one_has_reached(orthogonalize, ranks):
    ranks(2, check_more_damping, orthogonalize)


def check_cost():
    optimizer, costs = under_ddp(), []
    with mock.patch.object(factorise, "invert", side_effect=factorise.invert) as invert:
        for step in range(4):
            optimizer.zero_grad()
            backward_on(own)(optimizer.model, step)
            costs.append(len(count(optimizer.step).collectives))
    assert costs == [3, 0, 1, 1]  # the first also compares the weights
    # The factors' sides are five 3s and four 2s.
    assert sum(len(each.matrix) ** 3 for each in invert.call_args.args[0]) == [81, 86][dist.get_rank()]

    def refuses(matrices, dampings):
        return matrices, torch.zeros(len(matrices), dtype=torch.bool)

    optimizer = under_ddp()
    failing = mock.patch.object(factorise, "_invert_stack", refuses if dist.get_rank() else factorise._invert_stack)
    with failing, pytest.warns(UserWarning, match="could not be inverted"):
        assert_same_on_all_ranks(fit(optimizer, [0], backward_on(own)))


def check_refusals():
    with pytest.raises(RuntimeError, match="whole layers"):
        build(sharded(mlp(), []))
    optimizer = build(mlp())
    sharded(optimizer.model, [])
    with pytest.raises(RuntimeError, match="whole layers"):
        fit(optimizer, [0])
    group = dist.new_subgroups(1)[0]
    with pytest.raises(RuntimeError, match="process_group="):
        fit(build(DistributedDataParallel(mlp(), process_group=group)), [0])


@pytest.mark.parametrize("check", [check_cost, check_refusals])
def test_on_two_ranks(check, ranks):
    ranks(2, check)


class Turns(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.heads = nn.ModuleList(nn.Linear(4, 3) for _ in range(2)).to(DEVICE)

    def forward(self, x, step):
        return self.heads[step % 2](x)


def check_turns():
    def backward_on(part):
        return lambda model, step: (model(part(rows(step)), step) - 1).square().mean().backward()

    optimizer = build(DistributedDataParallel(Turns(), find_unused_parameters=True), skip_nonfinite=True)
    result = fit(optimizer, range(6), backward_on(own))
    assert all(optimizer.state[head.weight]["has_inverses"] for head in optimizer.model.module.heads)
    assert_same_on_all_ranks([result, optimizer.state_dict()])
    assert_close(result, fit(build(Turns(), process_group=False), range(6), backward_on(lambda x: x)), 2e-6)


def check_skip_from_another_rank():
    optimizer = build(mlp(), process_group=False, skip_nonfinite=True, clip_group=dist.group.WORLD)
    before = snapshot(optimizer)
    fit(
        optimizer, [0], lambda model, step: (loss_of(model, rows(0)) * (torch.inf if dist.get_rank() else 1)).backward()
    )
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("check", [check_turns, check_skip_from_another_rank])
def test_ranks_agree_on_overdue_layers_and_on_skipped_steps(check, ranks):
    ranks(2, check)
