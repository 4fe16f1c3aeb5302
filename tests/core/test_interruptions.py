"""A step that fails part-way: the next one is right or refused, and a skipped one spoils nothing."""

import copy
import itertools
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastopt
from tests.every_class import CLASSES, build, fit, tiny_model
from tests.support import FIRST_ORDER, assert_same, each, randn, snapshot

STEPPING = [cls for cls in CLASSES if cls not in (fastopt.MetaBalance, fastopt.DistributedSecondOrderOptimizer)]


class InterruptedAt(TorchDispatchMode):
    """Raises in place of the n-th operator, whether or not that writes."""

    def __init__(self, n):
        super().__init__()
        self.left = n

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.left -= 1
        if self.left == -1:
            raise KeyboardInterrupt
        return function(*args, **(kwargs or {}))


def backward(optimizer, model, scale=1.0):
    optimizer.zero_grad()
    first = model[0].weight
    losses = scale * (model(randn(6, first.shape[1], seed=9).to(first)).float() - 1).square().mean(0)
    optimizer.backward(list(losses)) if hasattr(optimizer, "merge") else losses.sum().backward()


def interrupted(run, stride, scale=1.0):
    """Copies of a model and its optimizer, whose next step was interrupted at one operator after another."""
    for n in itertools.count(0, stride):
        model, optimizer = copy.deepcopy(run)
        backward(optimizer, model, scale)
        try:
            with InterruptedAt(n):
                optimizer.step()
        except KeyboardInterrupt:
            yield model, optimizer
        else:
            return


@each(STEPPING)
def test_a_step_that_is_tried_again_is_right_or_refused(cls):
    model = tiny_model()
    optimizer = build(cls, model, **({"max_grad_norm": 0.1} if cls in FIRST_ORDER else {}))
    fit(optimizer, model, range(1))
    outcomes = []
    for twin, twins_optimizer in interrupted((model, optimizer), stride=11):
        try:
            twins_optimizer.step()
        except RuntimeError as error:
            assert "zero_grad" in str(error)
            twins_optimizer.zero_grad()
            assert all(each.isfinite().all() for each in fit(twins_optimizer, twin, [2]))
            outcomes.append(None)
        else:
            outcomes.append(list(twin.parameters()))
    backward(optimizer, model)
    optimizer.step()
    repeated = [weights for weights in outcomes if weights is not None]
    assert_same(repeated, [list(model.parameters())] * len(repeated))
    assert 0 < len(repeated) < len(outcomes)


@each([fastopt.AdamW, fastopt.Lamb, fastopt.Muon, fastopt.KFAC])
@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_an_interrupt_in_a_skipped_step_spoils_nothing(cls, earlier_steps):
    model = tiny_model(torch.bfloat16)
    formats = {"compensate": "stochastic", "ema_decay": 0.5}
    optimizer = build(cls, model, skip_nonfinite=True, **formats)
    fit(optimizer, model, range(earlier_steps))
    before, count = snapshot(optimizer), 0
    for twin, twins_optimizer in interrupted((model, optimizer), stride=23, scale=math.inf):
        twins_optimizer.step()
        assert_same(snapshot(twins_optimizer), before)
        assert_same(list(twin.parameters()), before[0])
        count += 1
    assert count > 5


def test_a_load_or_a_copy_of_an_interrupted_run():
    model = tiny_model()
    fit(optimizer := build(fastopt.AdamW, model), model, range(1))
    *_, (twin, twins_optimizer) = interrupted((model, optimizer), stride=20)
    with pytest.raises(RuntimeError, match="interrupted AdamW's last step"):
        copy.deepcopy(twins_optimizer).step()
    with pytest.raises(RuntimeError, match="interrupted AdamW's last step"):
        twins_optimizer.step(lambda: backward(twins_optimizer, twin))
    twin.load_state_dict(model.state_dict())
    twins_optimizer.load_state_dict(optimizer.state_dict())
    backward(optimizer, model)
    for each_optimizer in (optimizer, twins_optimizer):
        each_optimizer.step()
    assert_same(list(twin.parameters()), list(model.parameters()))
