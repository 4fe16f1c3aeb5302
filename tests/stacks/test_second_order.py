import copy
import inspect
import math
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import fastopt
from bench.counts import count
from fastopt.curvature import factorise
from tests.stacks.support import assert_same_on_all_ranks, sharded, weights
from tests.support import TORCHSSO_BACKENDS, assert_close, assert_same, through_disk
from tests.torchsso.support import EVERYTHING, batch, build, closure_for, mlp, run


def distributed(model, *arguments, **options):
    return build(model, *arguments, cls=fastopt.DistributedSecondOrderOptimizer, **options)


def own_seeds(calls, first=0):
    return [dist.get_world_size() * call + dist.get_rank() for call in range(first, first + calls)]


def check_equal(curv_type, shape, acc_steps, backend):
    size, options = dist.get_world_size(), EVERYTHING | {"curvature_interval": 2}
    optimizer = distributed(mlp(), curv_type, shape, acc_steps=acc_steps, **options, backend=backend)
    single = build(mlp(), curv_type, shape, acc_steps=size * acc_steps, **options)
    result = run(optimizer, own_seeds(3 * acc_steps))
    assert_close(result, run(single, range(3 * size * acc_steps)), 2e-6)
    assert_same_on_all_ranks(weights(optimizer.model))
    layers = int(dist.get_rank() < 2)  # so a third rank owns none
    assert (len(optimizer.local_param_groups), len(optimizer.state_dict()["state"])) == (layers, 2 * layers)


@pytest.mark.parametrize(
    ("size", "curv_type", "shape", "acc_steps"),
    [(2, "Cov", "Kron", 2), (3, "Fisher", "Diag", 1), (3, "Hessian", "", 1)],
)
@pytest.mark.parametrize("backend", TORCHSSO_BACKENDS)
def test_ranks_equal_one_process_that_accumulates(size, curv_type, shape, acc_steps, backend, ranks):
    ranks(size, check_equal, curv_type, shape, acc_steps, backend)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.branches = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        return self.branches[len(x) % 2](x)  # the last is never used


def check_without_closure():
    optimizer, single = distributed(Branches(), shape="Diag"), build(Branches(), shape="Diag", acc_steps=2)
    closure_for(optimizer, *batch(0, size=7 + dist.get_rank()))()
    optimizer.step()
    for size in (7, 8):
        single.step(closure_for(single, *batch(0, size=size)))
    assert_close(weights(optimizer.model), weights(single.model))


def test_a_step_without_a_closure_averages_too_and_ranks_may_reach_different_layers(ranks):
    ranks(2, check_without_closure)


def check_collectives():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20)))
    optimizer = distributed(model, acc_steps=2, inverse_interval=2)
    costs = [count(lambda: run(optimizer, [0])) for _ in range(4)]
    assert [len(cost.collectives) for cost in costs] == [1, 2, 0, 2]  # the first compares the weights
    assert [cost.reads for cost in costs[1:]] == [1, 0, 0]


def test_an_update_is_two_collectives(ranks):
    ranks(2, check_collectives)


def check_one_ranks_trouble():
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    optimizer, plain = distributed(mlp(), scaler=scaler), distributed(mlp())
    data, target = batch(0)
    optimizer.step(closure_for(optimizer, data * (math.inf if dist.get_rank() == 2 else 1), target))
    assert scaler.get_scale() == 32
    assert_same(run(optimizer, own_seeds(2)), run(plain, own_seeds(2)))

    def failing(matrices, dampings):
        return matrices, torch.zeros(len(matrices), dtype=torch.bool)

    warnings.simplefilter("error")
    if dist.get_rank() == 1:
        with mock.patch.object(factorise, "_invert_stack", failing), pytest.raises(UserWarning, match="layer '2'"):
            run(optimizer, own_seeds(1))
    else:
        run(optimizer, own_seeds(1))
    assert_same_on_all_ranks([param.detach() for param in run(optimizer, own_seeds(1))])


def test_one_ranks_overflow_or_failed_factorisation_harms_no_other(ranks):
    ranks(3, check_one_ranks_trouble)


def check_balanced():
    def deep():
        torch.manual_seed(0)
        return nn.Sequential(*map(nn.Linear, [4, 2, 2, 9, 8], [2, 2, 9, 8, 3]))

    size, rank = dist.get_world_size(), dist.get_rank()
    optimizer, resumed = (distributed(deep(), placement="balanced", **EVERYTHING) for _ in range(2))
    # The layers' sums of n³ are 133, 35, 756, 1,512 and 756.
    owned = [[[0, 3], [1, 2, 4]], [[3], [0, 2], [1, 4]]][size - 2][rank]
    assert list(map(id, optimizer.local_param_groups)) == [id(optimizer.param_groups[index]) for index in owned]
    run(optimizer, own_seeds(2))
    in_order = distributed(deep(), **EVERYTHING)
    for each, saved in ((resumed, optimizer.state_dict()), (in_order, optimizer.full_state_dict())):
        each.model.load_state_dict(optimizer.model.state_dict())
        each.load_state_dict(through_disk(saved))
    result = run(optimizer, own_seeds(1, 2))
    assert_same(run(resumed, own_seeds(1, 2)), result)
    assert_close(run(in_order, own_seeds(1, 2)), result)
    assert_close(run(build(deep(), acc_steps=size, **EVERYTHING), range(3 * size)), result, 1e-5)


@pytest.mark.parametrize("size", [2, 3])
def test_balanced_placement_gives_the_same_updates_and_resumes(size, ranks):
    ranks(size, check_balanced)


def test_the_distributed_class_shows_the_same_signature():
    classes = (fastopt.SecondOrderOptimizer, fastopt.DistributedSecondOrderOptimizer)
    one, several = (dict(inspect.signature(cls).parameters) for cls in classes)
    del several["process_group"], several["placement"]
    assert list(several.values()) == list(one.values())


def resumable(cls=fastopt.DistributedSecondOrderOptimizer):
    """An update is six batches on any number of ranks."""
    size = 1 if cls is fastopt.SecondOrderOptimizer else dist.get_world_size()
    return build(mlp(), cls=cls, acc_steps=6 // size, inverse_interval=2, **EVERYTHING)


def save_full(folder):
    optimizer, resumed = resumable(), resumable()
    run(optimizer, own_seeds(3))
    saved = {"model": optimizer.model.state_dict(), "optimizer": optimizer.full_state_dict()}
    dcp.save(saved, checkpoint_id=folder / "saved")
    run(optimizer, own_seeds(1, 3))
    with pytest.raises(RuntimeError, match="is_updated"):
        optimizer.full_state_dict()
    resumed.model.load_state_dict(optimizer.model.state_dict())
    resumed.load_state_dict(through_disk(optimizer.state_dict()))  # its own share, part-way through a cycle
    assert_same(run(resumed, own_seeds(5, 4)), run(optimizer, own_seeds(5, 4)))
    with pytest.raises(ValueError, match="full_state_dict"):
        resumable(fastopt.SecondOrderOptimizer).load_state_dict(optimizer.state_dict())
    torch.save(weights(optimizer.model), folder / f"expected{dist.get_rank()}.pt")


def load_full(folder, tolerance):
    optimizer, single = resumable(), resumable(fastopt.SecondOrderOptimizer)
    saved = {"model": optimizer.model.state_dict(), "optimizer": optimizer.full_state_dict()}
    dcp.load(saved, checkpoint_id=folder / "saved")
    single.model.load_state_dict(saved["model"])
    for each in (optimizer, single):
        each.load_state_dict(saved["optimizer"])
    calls, expected = optimizer.acc_steps, torch.load(folder / "expected0.pt")
    assert_close(run(optimizer, own_seeds(2 * calls, calls)), expected, tolerance)
    assert_close(run(single, range(6, 18)), expected, 2e-6)


def test_a_checkpoint_resumes_exactly_and_on_other_ranks(ranks, tmp_path):
    ranks(2, save_full, tmp_path)
    ranks(2, load_full, tmp_path, 0)
    ranks(3, load_full, tmp_path, 2e-6)


def test_one_process_resumes_through_distributed_checkpoint(tmp_path):
    optimizer, resumed = (resumable(fastopt.SecondOrderOptimizer) for _ in range(2))
    run(optimizer, range(8))
    dcp.save(dict(zip("mo", get_state_dict(optimizer.model, optimizer))), checkpoint_id=tmp_path)
    state = dict(zip("mo", get_state_dict(resumed.model, resumed)))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(resumed.model, resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_same(run(resumed, range(8, 18)), run(optimizer, range(8, 18)))


def check_wrappers():
    model = mlp()
    optimizer, wrapped = build(model), DistributedDataParallel(model)
    with pytest.raises(RuntimeError, match="Use DistributedSecondOrderOptimizer"):
        optimizer.step(lambda: wrapped(batch(0)[0]).mean().backward())
    with pytest.raises(RuntimeError, match="whole layers"):
        distributed(sharded(mlp(), []))
    with pytest.raises(TypeError, match="takes the model"):
        ZeroRedundancyOptimizer(
            model.parameters(), fastopt.SecondOrderOptimizer, curv_type="Cov", curv_shapes={}, curv_kwargs={}
        )
    under_ddp = distributed(DistributedDataParallel(mlp()), "Fisher")
    assert_close(run(under_ddp, own_seeds(3)), run(distributed(mlp(), "Fisher"), own_seeds(3)))


def test_wrappers_that_cannot_be_right_are_refused(ranks):
    ranks(2, check_wrappers)


def check_export():
    torch.manual_seed(0)
    single = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
    model = copy.deepcopy(single).bfloat16()
    optimizer = fastopt.DistributedSecondOrderOptimizer(model, "Cov", {}, {"damping": 0.1})
    optimizer.load_float32_state_dict(model, single.state_dict())
    assert len(optimizer.state) == 2
    assert_same(optimizer.float32_state_dict(model), single.state_dict())


def test_every_rank_exports_the_remainders_of_all(ranks):
    ranks(2, check_export)
