"""An optimizer that has the model refuses a run in which only newer parameters could learn."""

import inspect

import pytest
import torch
from torch import nn

import fastopt
from tests.every_class import CLASSES, build, fit, tiny_model
from tests.support import DEVICE, each, randn

STEPPING = [cls for cls in CLASSES if cls not in (fastopt.MetaBalance, fastopt.DistributedSecondOrderOptimizer)]


def told_of(model, cls):
    if next(iter(inspect.signature(cls).parameters)) == "model":
        return build(cls, model)
    return build(cls, model, model=model)


@each(STEPPING)
def test_adapters_that_come_after_the_optimizer_are_refused(cls):
    optimizer = told_of(model := tiny_model(), cls)
    model.requires_grad_(False).append(nn.Linear(2, 2).to(DEVICE))
    with pytest.raises(RuntimeError, match=r"would train nothing.*peft_config"):
        fit(optimizer, model, [0])


def test_so_are_replaced_parameters_and_stale_gradients_hide_nothing():
    optimizer = fastopt.AdamW((model := tiny_model()).parameters(), model=model)
    fit(optimizer, model, [0])
    model.requires_grad_(False).append(nn.Linear(2, 2).to(DEVICE))(randn(3)).sum().backward()
    with pytest.raises(RuntimeError, match="would train nothing"):
        optimizer.step()
    optimizer.add_param_group({"params": model[3].parameters()})
    optimizer.step()

    optimizer = fastopt.AdamW((model := tiny_model()).parameters(), model=model)
    model.load_state_dict(tiny_model().state_dict(), assign=True)
    with pytest.raises(RuntimeError, match="would train nothing"):
        fit(optimizer, model, [0])


@pytest.mark.parametrize("is_frozen", [False, True])
def test_two_optimizers_may_take_turns_on_one_model(is_frozen):
    model = tiny_model()
    idle, start = fastopt.AdamW(model[2].parameters(), model=model), model[2].weight.detach().clone()
    model[2].requires_grad_(not is_frozen)
    model[0](randn(3)).sum().backward()
    idle.step()
    assert torch.equal(model[2].weight, start)
