"""The parts of a fused projection step as separate layers would."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import fastopt
from bench import models, muon
from tests.matrix.support import assert_near, error_of, first_step, language_model, zeros
from tests.support import DEVICE, assert_same, exact, randn, through_disk

GAINS = (1e-6, 0.03, 1.0)


def uneven_gradient(shape, sizes, axis, seed=0):
    parts = randn(*shape, seed=seed).split(sizes, axis)
    return torch.cat([gain * part for gain, part in zip(GAINS, parts)], axis)


@pytest.mark.parametrize("adjustment", [None, "match_rms_adamw", "spectral_unclamped"])
@pytest.mark.parametrize(
    ("shape", "matrices", "sizes"),
    [
        ((24, 8), None, (8, 8, 8)),
        ((20, 6), None, [14, 3, 3]),
        ((9, 2, 3), "flatten", (4, 5)),
        ((3, 10, 4), "batch", (5, 5)),
    ],
)
def test_each_part_is_normalised_orthogonalised_and_scaled_by_itself(shape, matrices, sizes, adjustment, backend):
    params, axis = zeros([shape, shape]), int(matrices == "batch")
    for seed, param in enumerate(params):
        param.grad = uneven_gradient(shape, sizes, axis, seed)
    group = {"params": params, "matrices": matrices, "split_sizes": sizes}
    fastopt.Muon([group], lr=1, eps=1e-15, adjust_lr_fn=adjustment, backend=backend).step()
    for param in params:
        for weight, grad in zip(param, param.grad) if axis else [(param.flatten(1), param.grad.flatten(1))]:
            for part, own in zip(weight.split(sizes), grad.split(sizes)):
                assert_near(part, first_step(own, adjustment, eps=1e-15), backend)


@pytest.mark.parametrize(
    ("family", "head", "name", "axis", "sizes"),
    [
        ("GPT2", "LMHeadModel", "transformer.h.1.attn.c_attn.weight", 1, (32, 32, 32)),
        ("Phi3", "ForCausalLM", "model.layers.0.self_attn.qkv_proj.weight", 0, (32, 16, 16)),
        ("Mixtral", "ForCausalLM", "model.layers.0.mlp.experts.gate_up_proj", 1, (48, 48)),
    ],
)
@pytest.mark.parametrize("split", [True, False])
def test_a_models_projections_are_cut_along_their_own_axis(family, head, name, axis, sizes, split, backend):
    param = (model := language_model(family, head).to(DEVICE)).get_parameter(name)
    param.data.zero_()
    # As one matrix, the uneven gradient is too ill-conditioned for the float16 iteration's usual bound.
    param.grad = uneven_gradient(param.shape, sizes, axis) if split else randn(*param.shape)
    fastopt.Muon.for_model(model, lr=1, split=split, backend=backend).step()
    for part, grad in zip(param.split(sizes, axis), param.grad.split(sizes, axis)) if split else [(param, param.grad)]:
        part, grad = (part[1], grad[1]) if param.dim() == 3 else (part, grad)
        assert_near(part, first_step(grad, "match_rms_adamw", eps=1e-15), backend)


@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [
        (torch.float32, {"nesterov": False, "cautious_wd": True}, 0.02),
        (torch.bfloat16, {"max_grad_norm": 1.0, "ema_decay": 0.5}, 0.02),
        (torch.float16, {"moments": "8bit"}, 0.15),
        (torch.bfloat16, {"moments": "8bit", "compensate": "stochastic"}, 0.15),
    ],
)
def test_in_every_format_a_run_follows_that_of_separate_layers_and_resumes(dtype, options, tolerance, backend):
    def build():
        torch.manual_seed(0)
        layer = nn.MultiheadAttention(64, 2, bias=False).to(DEVICE, dtype)
        return layer, fastopt.Muon.for_model(layer, lr=0.05, **options, backend=backend)

    def fit(layer, optimizer, steps):
        for step in steps:
            layer.in_proj_weight.grad = (
                randn(192, 64, seed=step) * torch.logspace(-2, 0, 3, device=DEVICE).repeat_interleave(64)[:, None]
            ).to(dtype)
            optimizer.step()

    (layer, optimizer), (twin, resumed) = build(), build()
    start = layer.in_proj_weight.detach().float().clone()
    parts = [nn.Parameter(part.clone()) for part in start.chunk(3)]
    settings = {key: options[key] for key in options.keys() - {"moments", "compensate"}}
    separate = fastopt.Muon(parts, lr=0.05, adjust_lr_fn="match_rms_adamw", eps=1e-15, **settings, backend="reference")
    for step in range(3):
        if step == 2:
            twin.load_state_dict(layer.state_dict())
            resumed.load_state_dict(through_disk(optimizer.state_dict()))
            fit(twin, resumed, [step])
        fit(layer, optimizer, [step])
        for part, grad in zip(parts, layer.in_proj_weight.grad.chunk(3)):
            part.grad = grad.float()
        separate.step()
    assert_same(twin.in_proj_weight, layer.in_proj_weight)
    for moved, part, first in zip((exact(optimizer, layer.in_proj_weight) - start).chunk(3), parts, start.chunk(3)):
        assert error_of(moved, (part.detach() - first).double()) < tolerance


def test_a_checkpoint_and_a_copy_carry_the_splits_without_the_model():
    layer = nn.MultiheadAttention(4, 2, bias=False).to(DEVICE)
    optimizer = fastopt.Muon.for_model(layer)
    whole = fastopt.Muon([{"params": layer.parameters(), "matrices": "flatten"}])
    whole.load_state_dict(saved := through_disk(optimizer.state_dict()))
    assert all("(4 + 4 + 4) × 4" in each.summary() for each in (whole, copy.deepcopy(optimizer)))
    for damaged in ("[[0, 0, [4, 4]]]", "[[7, 0, [4, 4, 4]]]", "3", "[["):
        saved["param_groups"][0]["matrices"] = f'{{"matrices": "flatten", "splits": {damaged}}}'
        with pytest.raises(ValueError, match="cannot load"):
            whole.load_state_dict(saved)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("has_model", [True, False], ids=["with the model", "without it"])
def test_a_gathered_checkpoint_carries_the_splits(has_model):
    layer, whole = nn.MultiheadAttention(4, 2, bias=False).to(DEVICE), StateDictOptions(full_state_dict=True)
    saved = through_disk(get_optimizer_state_dict(layer, fastopt.Muon.for_model(layer), options=whole))
    resumed = fastopt.Muon.for_model(layer) if has_model else fastopt.Muon(layer.parameters())
    set_optimizer_state_dict(layer, resumed, saved, options=whole)
    assert "(4 + 4 + 4) × 4" in resumed.summary()


@pytest.mark.parametrize("sizes", [(4, 4), (13, -1), (), 3, "6,6", (6.5, 5.5)], ids=str)
def test_sizes_that_do_not_make_up_the_rows_are_refused(sizes):
    with pytest.raises(ValueError, match="split_sizes"):
        fastopt.Muon([{"params": zeros([(12, 4)]), "split_sizes": sizes}])


def test_gpt2s_step_stays_within_120_launches_and_needs_no_wait():
    pytest.importorskip("triton")
    ours, theirs = (
        muon.counted_step(muon.with_qkv_apart, shapes := models.MATRICES["GPT-2"]),
        muon.counted_step(torch.optim.Muon, shapes),
    )
    assert ours.launches <= 120 and ours.waits == 0
    assert 0.8 * theirs.operations < ours.operations <= 0.875 * theirs.operations


@pytest.mark.parametrize("edit", [lambda params: params[1:], lambda params: params[::-1]], ids=["filtered", "reversed"])
def test_the_splits_follow_their_parameters_when_a_groups_list_is_edited(edit):
    runs = []
    for is_edited in (False, True):
        torch.manual_seed(0)
        layers = nn.Linear(8, 8).requires_grad_(False), nn.MultiheadAttention(8, 2), nn.Linear(8, 24), nn.Linear(8, 24)
        optimizer = fastopt.Muon.for_model(model := nn.Sequential(*layers).to(DEVICE), output_layers=())
        if is_edited:
            optimizer.param_groups[0]["params"] = edit(optimizer.param_groups[0]["params"])
        for seed, param in enumerate(model[1:].parameters()):
            param.grad = randn(*param.shape, seed=seed)
        optimizer.step()
        runs.append(list(model.parameters()))
    assert_same(*runs)
