"""Weights that the user holds still, and layers that come and go."""

import copy
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import fastopt
from bench.counts import count
from tests.matrix.kfac.support import build, fit, loss_of, mlp, rows
from tests.matrix.kfac.test_never_silent import input_factor_of
from tests.support import DEVICE, assert_close, assert_same, randn, snapshot, through_disk

both_steps = pytest.mark.parametrize("orthogonalize", [False, True], ids=["grafted", "orthogonal"])


@both_steps
@pytest.mark.parametrize("structure", [(64, 64), (64, 1), (1, 64)], ids=["elements", "rows", "columns"])
@pytest.mark.parametrize("moments", ["float32", "8bit"])
def test_an_element_whose_gradient_is_masked_moves_only_by_its_decay(orthogonalize, structure, moments, backend):
    layer, kept = nn.Linear(64, 64, bias=False).to(DEVICE), (randn(*structure, seed=1) > 0).expand(64, 64)
    layer.weight.register_hook(lambda grad: grad * kept)
    start = layer.weight.detach().clone()
    optimizer = build(layer, lr=0.25, weight_decay=2.0, orthogonalize=orthogonalize, moments=moments, backend=backend)
    (weight,) = fit(optimizer, range(2), lambda model, step: loss_of(model, rows(step, (128, 64))).backward())
    assert_same(weight[~kept], start[~kept] / 4)
    assert (weight != start / 4)[kept].float().mean() > 0.99


def test_under_a_mask_the_step_keeps_adamws_length(backend):
    layer, kept = nn.Linear(4, 5, bias=False).to(DEVICE), randn(5, 4, seed=1) > 0
    layer.weight.register_hook(lambda grad: grad * kept)
    start = layer.weight.detach().clone()
    (weight,) = fit(build(layer, lr=0.1, weight_decay=0, backend=backend), [0])
    assert (weight - start).norm().item() == pytest.approx(0.1 * math.sqrt(kept.sum()), rel=1e-5)


@both_steps
def test_a_frozen_layer_that_still_has_a_gradient_steps_as_an_idle_one(orthogonalize, backend):
    runs = []
    for is_frozen in (False, True):
        fit(optimizer := build(mlp(), orthogonalize=orthogonalize, backend=backend), range(2))
        optimizer.model[2].requires_grad_(not is_frozen)
        for step in range(2, 5):
            optimizer.zero_grad(set_to_none=False)
            loss_of(optimizer.model[0], rows(step)).backward()
            optimizer.step()
        runs.append(snapshot(optimizer))
    assert_same(*runs)


def test_an_idle_orthogonalised_layer_comes_to_rest(backend):
    layer = nn.Linear(4, 4, bias=False).to(DEVICE)
    fit(optimizer := build(layer, weight_decay=0, orthogonalize=True, backend=backend), [0])
    optimizer.zero_grad(set_to_none=False)
    optimizer.state[layer.weight]["momentum_buffer"].mul_(0.95**1000)
    before = layer.weight.detach().clone()
    optimizer.step()
    assert (layer.weight - before).square().mean().sqrt() < 1e-3 * 0.2 * 0.05


@pytest.mark.parametrize(("width", "count"), [(512, 8), (512, 1), (64, 1)])
def test_float32s_rounding_does_not_take_over_with_few_rows(width, count):
    steps = []
    for dtype in (torch.float32, torch.float64):
        torch.manual_seed(0)
        layer = nn.Linear(width, width, bias=False).to(DEVICE, dtype)
        optimizer, start = fastopt.KFAC(layer, orthogonalize=True, backend="reference"), layer.weight.detach().clone()
        x, target = (randn(count, width, seed=seed).to(dtype) for seed in (1, 2))
        (layer(x.relu()) - target).square().mean().backward()
        optimizer.step()
        steps.append((layer.weight.detach() - start).double().flatten())
    assert torch.cosine_similarity(*steps, 0) > 0.95


# Heads that take turns


def with_heads(**options):
    torch.manual_seed(0)
    heads = nn.ModuleList(nn.Linear(4, 3) for _ in range(3)).to(DEVICE)
    return build(heads, **{"curvature_interval": 6, "inverse_interval": 6} | options)


def in_turn(heads, step):
    loss_of(heads[step % 3], rows(step)).backward()


@pytest.mark.parametrize("skip_nonfinite", [False, True])
def test_a_layer_that_misses_a_measuring_step_is_measured_at_its_next_call_only(skip_nonfinite):
    optimizer = with_heads(skip_nonfinite=skip_nonfinite)
    fit(optimizer, range(6), in_turn)
    for step, head in enumerate(optimizer.model):
        assert_close(optimizer.state[head.weight]["input_factor0"], input_factor_of(rows(step)))
    fit(optimizer, [6], in_turn)
    assert all(optimizer.state[head.weight]["has_inverses"] for head in optimizer.model)


def test_a_skipped_step_does_not_count_as_that_call():
    def with_a_bad_batch(heads, step):
        in_turn(heads, abs(step))
        if step < 0:
            heads[-step % 3].bias.grad.fill_(math.inf)

    runs = [with_heads(skip_nonfinite=True) for _ in range(2)]
    fit(runs[0], [0, -4, 1, -5, 2, 3, 4, -7, -8, 5, 6, 7], with_a_bad_batch)
    fit(runs[1], range(8), in_turn)
    assert_same(*map(snapshot, runs))


@pytest.mark.kernel
@pytest.mark.parametrize("skip_nonfinite", [False, True])
def test_that_call_needs_no_wait(skip_nonfinite):
    fit(optimizer := with_heads(skip_nonfinite=skip_nonfinite, backend="triton"), range(7), in_turn)
    before = optimizer.state[optimizer.model[1].weight]["input_factor0"]
    optimizer.zero_grad()
    in_turn(optimizer.model, 7)
    assert count(optimizer.step).reads == 0
    assert not torch.equal(optimizer.state[optimizer.model[1].weight]["input_factor0"], before)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("way", ["file", "distributed file", "gathered file", "copy"])
def test_a_run_resumes_exactly_while_layers_are_overdue(way, tmp_path):
    optimizer, resumed = with_heads(skip_nonfinite=True), with_heads(skip_nonfinite=True)
    fit(optimizer, range(2), in_turn)
    resumed.model.load_state_dict(optimizer.model.state_dict())
    if way == "copy":
        resumed = copy.deepcopy(optimizer)
    elif way == "file":
        resumed.load_state_dict(through_disk(optimizer.state_dict()))
    elif way == "gathered file":
        whole = StateDictOptions(full_state_dict=True)
        state = through_disk(get_optimizer_state_dict(optimizer.model, optimizer, options=whole))
        set_optimizer_state_dict(resumed.model, resumed, state, options=whole)
    else:
        pytest.importorskip("numpy")
        dcp.save(get_optimizer_state_dict(optimizer.model, optimizer), checkpoint_id=tmp_path, no_dist=True)
        dcp.load(state := get_optimizer_state_dict(resumed.model, resumed), checkpoint_id=tmp_path, no_dist=True)
        set_optimizer_state_dict(resumed.model, resumed, state)
    assert_same(fit(resumed, range(2, 9), in_turn), fit(optimizer, range(2, 9), in_turn))


def test_overdue_weights_that_do_not_exist_are_refused():
    state = (optimizer := with_heads()).state_dict()
    state["param_groups"][0]["updates"] = '{"count": 1, "overdue": [6]}'
    with pytest.raises(ValueError, match="name parameters that it does not have"):
        optimizer.load_state_dict(state)


@pytest.mark.parametrize("moments", ["float32", "8bit"])
def test_masks_hold_in_the_matrices_that_take_muons_step(moments, backend):
    attention = nn.MultiheadAttention(64, 2, bias=False).to(DEVICE)
    optimizer = build(attention, lr=0.25, weight_decay=2.0, orthogonalize=True, moments=moments, backend=backend)
    starts = {param: param.detach().clone() for param in attention.parameters()}
    for param in starts:
        param.grad = randn(*param.shape, seed=1).relu()
    optimizer.step()
    for param, start in starts.items():
        assert_same(param[param.grad == 0], start[param.grad == 0] / 2)
        assert (param != start / 2)[param.grad != 0].float().mean() > 0.99
