"""A run that goes on in a wider dtype keeps what it has learned into its remainders."""

import pytest
import torch
from torch import nn

import fastopt
from tests.every_class import build, fit, tiny_model
from tests.support import DEVICE, assert_same, each, through_disk

pytestmark = pytest.mark.filterwarnings("ignore:These layers get no curvature")
CLASSES = [fastopt.AdamW, fastopt.Lamb, fastopt.Muon, fastopt.KFAC, fastopt.SecondOrderOptimizer]


def model_in(dtype):
    """Its LayerNorm's ones and zeros are the same in every dtype."""
    return tiny_model(dtype).append(nn.LayerNorm(2).to(DEVICE, dtype))


def trained(cls, dtype=torch.bfloat16):
    fit(optimizer := build(cls, model := model_in(dtype), lr=1e-5), model, range(3))
    exact = optimizer.float32_state_dict(model)
    assert any((exact[name] != param.float()).any() for name, param in model.named_parameters())
    return model, optimizer, exact


def after_a_step_at_rate_zero(model, optimizer):
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    fit(optimizer, model, [3])
    assert not any("remainder" in state for state in optimizer.state.values())
    return {name: param.detach().float() for name, param in model.named_parameters()}


@each(CLASSES)
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("wide", [torch.float32, torch.float64])
def test_after_a_cast(cls, half, wide):
    model, optimizer, exact = trained(cls, half)
    assert_same(after_a_step_at_rate_zero(model.to(wide), optimizer), exact)


@each(CLASSES)
@pytest.mark.parametrize("order", ["model first", "optimizer first", "exported weights", "saved again", "stepped"])
def test_after_a_load(cls, order):
    model, optimizer, exact = trained(cls)
    weights, state = exact if order == "exported weights" else model.state_dict(), through_disk(optimizer.state_dict())
    wide = model_in(torch.float32)
    receiver = build(cls, wide)
    fit(receiver, wide, range(order == "stepped"))
    if order != "optimizer first":
        wide.load_state_dict(weights)
    receiver.load_state_dict(state)
    if order == "saved again":
        receiver.load_state_dict(through_disk(receiver.state_dict()))
    wide.load_state_dict(weights)
    assert_same(after_a_step_at_rate_zero(wide, receiver), exact)


@each([fastopt.AdamW, fastopt.SecondOrderOptimizer])
def test_the_export_has_them_before_any_step(cls):
    model, optimizer, exact = trained(cls)
    assert_same(optimizer.float32_state_dict(model.float()), exact)


def test_a_frozen_weight_gets_its_remainder_too():
    model, optimizer, exact = trained(fastopt.AdamW)
    model[0].requires_grad_(False)
    assert_same(after_a_step_at_rate_zero(model.float(), optimizer), exact)


def test_a_remainder_of_another_shape_is_refused():
    _, optimizer, _ = trained(fastopt.AdamW)
    state = through_disk(optimizer.state_dict())
    state["state"][0]["remainder"] = torch.ones(7, dtype=torch.int16)
    with pytest.raises(ValueError, match="remainder"):
        build(fastopt.AdamW, model_in(torch.float32)).load_state_dict(state)


@pytest.mark.parametrize("optimizer_first", [False, True])
def test_a_float32_run_goes_on_in_16_bits_in_either_order(optimizer_first):
    wide, narrow = model_in(torch.float32), model_in(torch.bfloat16)
    fit(source := build(fastopt.AdamW, wide), wide, range(2))
    receiver = build(fastopt.AdamW, narrow)
    if optimizer_first:
        receiver.load_state_dict(source.state_dict())
    receiver.load_float32_state_dict(narrow, wide.state_dict())
    if not optimizer_first:
        receiver.load_state_dict(source.state_dict())
    torch.testing.assert_close(receiver.float32_state_dict(narrow), wide.state_dict(), rtol=2**-23, atol=0)
