"""DDP's `Join`, which stands in for a rank's collectives only if they are DDP's own."""

import warnings

import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import fastopt
from tests.every_class import build, tiny_model
from tests.support import randn

COMMUNICATING = [fastopt.MetaBalance, fastopt.GradVac, fastopt.KFAC, fastopt.DistributedSecondOrderOptimizer]


def times_warned(cls, steps=2, throws=False, is_wrapped_later=False, **settings):
    model = DistributedDataParallel(tiny_model())
    optimizer = build(cls, model.module if is_wrapped_later else model, **settings)
    with warnings.catch_warnings(record=True) as caught, Join([model], throw_on_early_termination=throws):
        warnings.simplefilter("always")
        for _ in range(steps):
            optimizer.zero_grad()
            losses = model(randn(4, 3)).square().mean(0)
            optimizer.backward(list(losses)) if hasattr(optimizer, "merge") else losses.sum().backward()
            optimizer.step()
    return sum("pass throw_on_early_termination=True to Join" in str(each.message) for each in caught)


def check_join():
    assert times_warned(fastopt.Lamb, throws=True, clip_group=dist.group.WORLD) == 0
    assert times_warned(fastopt.Lamb, clip_group=dist.group.WORLD) == 1
    for cls, settings in {
        fastopt.Muon: {"process_group": dist.group.WORLD},
        fastopt.GradVac: {},
        fastopt.KFAC: {},
    }.items():
        assert times_warned(cls, is_wrapped_later=True, **settings) == 1, cls
    for cls in COMMUNICATING:
        assert [times_warned(cls, throws=throws) for throws in (False, True)] == [1, 0], cls
    assert times_warned(fastopt.Lamb, steps=1 + dist.get_rank()) == 0
    assert times_warned(fastopt.KFAC, process_group=False) == 0


def test_a_class_that_communicates_warns_once_and_even_inputs_still_work(ranks):
    ranks(2, check_join)
