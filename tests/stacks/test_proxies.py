"""Lightning's, Fabric's and accelerate's wrappers, which pass only reads on to the optimizer."""

import copy
from types import SimpleNamespace

import pytest
import torch

import fastopt
from tests.every_class import CLASSES, build, fit, process_group_for, tiny_model
from tests.support import DEVICE, assert_same, clones, each, randn

lightning = pytest.importorskip("lightning")


def in_fabric(optimizer):
    return lightning.Fabric(accelerator=DEVICE.type, devices=1).setup_optimizers(optimizer)


def in_lightning(optimizer):
    """The real proxy, with a mock of the strategy that a Trainer would give it."""
    proxy = lightning.pytorch.core.optimizer.LightningOptimizer(optimizer)
    proxy._strategy = SimpleNamespace(optimizer_step=lambda original, closure: original.step(closure=closure))
    return proxy


proxies = pytest.mark.parametrize("wrap", [in_fabric, in_lightning])


def run(cls, wrap):
    """It calls each method between steps, in an order that leaves stale whatever one would assign to a proxy."""
    optimizer = wrap(build(cls, model := tiny_model(torch.bfloat16)))
    optimizer.zero_grad()
    if cls is not fastopt.DistributedSecondOrderOptimizer:  # which takes none later
        fit(optimizer, model, range(1))
    optimizer.add_param_group({"params": [torch.nn.Parameter(randn(3, seed=0))]})
    saved, results = copy.deepcopy(optimizer.state_dict()), clones(fit(optimizer, model, range(1, 3)))
    optimizer.load_state_dict(saved)
    if hasattr(optimizer, "merge"):
        optimizer.backward(list(model(randn(5, 3, seed=9, dtype=torch.bfloat16)).mean(0)))
        optimizer.merge()
    results += clones(fit(optimizer, model, range(3, 6)))
    return results, optimizer.state_dict(), getattr(getattr(optimizer, "last_merge", None), "norms", None)


@proxies
@each(CLASSES)
def test_every_class_trains_and_resumes_as_it_does_bare(cls, wrap):
    with process_group_for(cls):
        assert_same(run(cls, wrap), run(cls, lambda optimizer: optimizer))


@proxies
def test_an_assigned_attribute_reaches_the_optimizer_and_a_scheduler_still_works(wrap):
    proxy = wrap(optimizer := build(fastopt.KFAC, model := tiny_model(), lr=1.0))
    proxy.curvature_interval = proxy.inverse_interval = 2
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (optimizer, proxy)]
    fit(proxy, model, range(1))
    schedulers[1].step()
    assert (optimizer.curvature_interval, optimizer.inverse_interval, optimizer.param_groups[0]["lr"]) == (2, 2, 0.5)


@proxies
def test_slow_weights_refuse_a_step_through_one(wrap):
    proxy = wrap(build(fastopt.RangerLars, tiny_model()))
    with proxy.using_slow_weights(), pytest.raises(RuntimeError, match="would undo step"):
        proxy.step()


def test_metabalances_step_takes_its_losses_through_fabric():
    grads = []
    for wrap in (in_fabric, lambda optimizer: optimizer):
        balance = wrap(build(fastopt.MetaBalance, model := tiny_model()))
        balance.step(list(model(randn(5, 3, seed=0)).mean(0)))
        grads.append([param.grad for param in model.parameters()])
    assert_same(*grads)
