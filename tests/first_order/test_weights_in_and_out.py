"""Float32 export and import, RangerLars's slow weights, and groups without layer adaptation."""

import copy

import pytest
import torch
from torch import nn

import fastopt
from tests import every_class
from tests.support import (
    ALGORITHMS,
    DEVICE,
    assert_close,
    assert_same,
    clones,
    each,
    parameters,
    snapshot,
    through_disk,
    train,
)

BF16 = torch.bfloat16


def network(dtype=BF16):
    """With a tied weight, a frozen one, a float32 one, and buffers."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).to(DEVICE, BF16).to(dtype)
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    model[1].weight.data = model[1].weight.data.float()
    return model


def fit(optimizer, model, steps, first=0):
    trained = [param for param in model.parameters() if param.requires_grad]
    for step in range(first, first + steps):
        for place, param in enumerate(trained):
            param.grad = (
                torch.arange(param.numel(), device=DEVICE)
                .add(step + place)
                .remainder(5)
                .sub(2)
                .view_as(param)
                .to(param)
            )
        optimizer.step()


@each(ALGORITHMS)
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_the_export_is_the_float32_runs_weights(cls, dtype, backend):
    model, single = network(dtype), network(torch.float32)
    optimizer = cls(model.parameters(), lr=1e-4, backend=backend)
    fit(optimizer, model, 3), fit(cls(single.parameters(), lr=1e-4, backend=backend), single, 3)
    exported, plain = optimizer.float32_state_dict(model), model.state_dict()
    assert list(exported) == list(plain) and exported._metadata == plain._metadata
    assert exported["0.weight"] is exported["2.weight"] and not any(value.requires_grad for value in exported.values())
    for name, value in exported.items():
        if name in dict(model.named_buffers()):
            assert_same(value, plain[name])
        else:
            assert_close(value, single.state_dict()[name], 2e-7)


@each(ALGORITHMS)
def test_an_import_before_the_first_step_goes_on_as_float32_would(cls, backend):
    model, single = network(), network(torch.float32)
    for param in single.parameters():
        param.data.mul_(1.001)
    optimizer = cls(model.parameters(), backend=backend)
    optimizer.load_float32_state_dict(model, through_disk(single.state_dict()))
    assert_same(model[2].bias, single[2].bias.bfloat16())
    assert model[2].bias not in optimizer.state
    torch.testing.assert_close(optimizer.float32_state_dict(model)["2.weight"], single[2].weight, rtol=2**-23, atol=0)
    fit(optimizer, model, 2), fit(cls(single.parameters(), backend=backend), single, 2)
    assert_close(optimizer.float32_state_dict(model)["0.weight"], single[0].weight.detach(), 2e-7)


@pytest.mark.parametrize("compensate", [True, False, "stochastic"])
def test_an_import_replaces_earlier_remainders_under_a_wrappers_names(compensate):
    model = network()
    optimizer, wrapped = fastopt.AdamW(model.parameters(), compensate=compensate), nn.ModuleDict({"module": model})
    start = copy.deepcopy(optimizer.float32_state_dict(wrapped))
    fit(optimizer, model, 2)
    optimizer.load_float32_state_dict(wrapped, start)
    assert_same(optimizer.float32_state_dict(wrapped), start)


def test_hooks_that_copy_or_rename_lose_no_remainder():
    old = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)).to(DEVICE)
    saved, model = old.state_dict(), copy.deepcopy(old).bfloat16()
    legacy = dict(zip(("bias", "weight_g", "weight_v"), saved.values()))
    optimizer = fastopt.AdamW(model.parameters())
    optimizer.load_float32_state_dict(model, legacy)
    model.register_state_dict_post_hook(lambda _, entries, *__: entries.update(bias=entries["bias"].detach().clone()))
    assert_close(optimizer.float32_state_dict(model), saved, 1e-7)
    model.register_state_dict_post_hook(lambda _, entries, *__: entries.update(bias=2 * entries["bias"]))
    with pytest.raises(RuntimeError, match=r"hook.*'bias'"):
        optimizer.float32_state_dict(model)


def test_weights_that_were_overwritten_are_exported_as_they_stand():
    model = network()
    optimizer = fastopt.AdamW(model.parameters())
    fit(optimizer, model, 2)
    model[0].weight.data[:2], model[0].weight.data[2:] = 0, -torch.inf
    assert_same(optimizer.float32_state_dict(model)["0.weight"], model[0].weight.detach().float())


def test_an_import_that_does_not_fit_changes_nothing():
    model = network()
    optimizer = fastopt.AdamW(model.parameters())
    fit(optimizer, model, 1)
    ones = {name: torch.ones_like(value) for name, value in optimizer.float32_state_dict(model).items()}
    before, one = snapshot(optimizer), {"0.bias": ones["0.bias"]}
    for bad, message in (
        (one, "Missing"),
        (ones | {"x": 1}, "Unexpected"),
        (ones | {"2.bias": ones["0.weight"]}, "size"),
    ):
        with pytest.raises(ValueError, match=message):
            optimizer.load_float32_state_dict(model, bad)
    assert_same(snapshot(optimizer), before)
    assert "0.weight" in optimizer.load_float32_state_dict(model, one, strict=False).missing_keys
    assert_same(optimizer.float32_state_dict(model)["0.bias"], one["0.bias"])


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_slow_weights_go_in_and_everything_comes_back(dtype, backend):
    model, twin = network(dtype), network(dtype)
    optimizer, unbroken = (
        fastopt.RangerLars(each.parameters(), lr=0.1, k=2, backend=backend) for each in (model, twin)
    )
    fit(unbroken, twin, 2)
    slow = copy.deepcopy(unbroken.float32_state_dict(twin))  # Lookahead has just synchronised
    fit(unbroken, twin, 1, 2), fit(optimizer, model, 3)
    late = nn.Parameter(torch.ones(2, device=DEVICE))
    optimizer.add_param_group({"params": [late]})
    before = snapshot(optimizer)
    with pytest.raises(ZeroDivisionError), optimizer.using_slow_weights():
        exported = optimizer.float32_state_dict(model)
        assert_same([model[0].weight.detach(), late.tolist()], [slow["0.weight"].to(dtype), [1, 1]])
        for refused in (optimizer.step, lambda: optimizer.load_float32_state_dict(model, slow)):
            with pytest.raises(RuntimeError, match="outside that block"):
                refused()
        raise ZeroDivisionError
    assert_same([snapshot(optimizer), exported], [before, slow])
    fit(optimizer, model, 1, 3), fit(unbroken, twin, 1, 3)
    assert_same(model.state_dict(), twin.state_dict())


def test_slow_weights_reach_a_forward_pass_under_autocast():
    layer, rows = nn.Linear(4, 4).to(DEVICE), torch.ones(1, 4, device=DEVICE)
    optimizer = fastopt.RangerLars(layer.parameters(), lr=0.5)
    with torch.autocast(DEVICE.type):
        slow = layer(rows)
    train(optimizer, list(layer.parameters()), 1)
    with torch.autocast(DEVICE.type):
        fast = layer(rows)
        with optimizer.using_slow_weights():
            assert_same(layer(rows), slow)
        assert_same(layer(rows), fast)


@pytest.mark.parametrize("name", ["Lamb", "RangerLars"])
def test_without_layer_adaptation_a_group_steps_as_its_inner_optimizer_does(name, backend):
    params = parameters()
    params[0].data.mul_(1e-3)
    expected, options = clones(params), {"lr": 0.1, "eps": 1e-12, "weight_decay": 0.1}
    own = {"max_grad_norm": None} if name == "Lamb" else {"k": 100}
    groups = [{"params": params[:1], "layer_adaptation": False}, {"params": params[1:]}]
    optimizer = getattr(fastopt, name)(groups, **options, **own, backend=backend)
    inner = torch.optim.AdamW if name == "Lamb" else torch.optim.RAdam
    train(optimizer, params, 7)
    train(inner(expected, **options, **({} if name == "Lamb" else {"decoupled_weight_decay": True})), expected, 7)
    assert_close(params[0], expected[0])
    assert [optimizer.state[param]["trust_ratio"] == 1 for param in params] == [True, False]
    resumed = getattr(fastopt, name)([{"params": [param]} for param in params])
    resumed.load_state_dict(optimizer.state_dict())
    assert resumed.param_groups[0]["layer_adaptation"] is False


def test_an_export_of_the_slow_weights_shares_nothing_with_the_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4).requires_grad_(False)).to(DEVICE)
    train(optimizer := fastopt.RangerLars(model.parameters()), list(model[:2].parameters()), 1)
    with optimizer.using_slow_weights():
        exported = optimizer.float32_state_dict(model)
    expected = copy.deepcopy(exported)
    for tensor in model.state_dict().values():
        tensor.add_(1)
    assert_same(exported, expected)


def test_loading_inside_using_slow_weights_is_refused():
    train(optimizer := fastopt.RangerLars(params := parameters()), params, 1)
    before = snapshot(optimizer)
    with optimizer.using_slow_weights(), pytest.raises(RuntimeError, match=r"would undo load_state_dict\(\)"):
        optimizer.load_state_dict(fastopt.RangerLars(params).state_dict())
    assert_same(snapshot(optimizer), before)


@each([fastopt.AdamW, fastopt.SecondOrderOptimizer])
@pytest.mark.parametrize("optimizer_is_loaded", ["never", "before", "after"])
def test_an_export_never_joins_one_steps_weights_to_anothers_remainders(cls, optimizer_is_loaded):
    optimizer = every_class.build(cls, model := every_class.tiny_model(BF16), lr=1e-4)
    every_class.fit(optimizer, model, [0])
    weights, state, exact = copy.deepcopy(
        (model.state_dict(), optimizer.state_dict(), optimizer.float32_state_dict(model))
    )
    every_class.fit(optimizer, model, [1, 2])
    if optimizer_is_loaded == "before":
        optimizer.load_state_dict(state)
    model.load_state_dict(weights)
    if optimizer_is_loaded == "after":
        optimizer.load_state_dict(state)
    expected = {name: weight.float() for name, weight in weights.items()} if optimizer_is_loaded == "never" else exact
    for each_model, each_optimizer in ((model, optimizer), copy.deepcopy((model, optimizer))):
        assert_same(each_optimizer.float32_state_dict(each_model), expected)
    assert_same(optimizer.float32_state_dict(model.float()), expected)


def test_only_the_weight_that_was_overwritten_loses_its_remainder():
    fit(optimizer := fastopt.AdamW((model := network()).parameters(), lr=1e-4, ema_decay=0.5), model, 2)
    exact = copy.deepcopy(optimizer.float32_state_dict(model))
    with optimizer.using_ema_weights():
        model.load_state_dict(model.state_dict())
    with torch.no_grad():
        model[0].bias.copy_(model[0].bias.clone())
    assert_same(optimizer.float32_state_dict(model), exact | {"0.bias": model[0].bias.detach().float()})


@pytest.mark.parametrize("way", ["frozen for a step", "in a copy"])
def test_an_overwritten_weight_stands_until_it_is_stepped(way):
    fit(optimizer := fastopt.AdamW((model := network()).parameters(), lr=1e-4), model, 2)
    if way == "in a copy":
        model, optimizer = copy.deepcopy((model, optimizer))
    model.load_state_dict(network().state_dict())
    if way == "frozen for a step":
        model[0].requires_grad_(False).zero_grad()
        fit(optimizer, model, 1)
    assert_same(optimizer.float32_state_dict(model)["0.weight"], network()[0].weight.detach().float())
