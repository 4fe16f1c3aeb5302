"""The average's warm-up, BatchNorm's statistics, and what is taken from the model inside a block."""

import copy
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fastopt
from bench.counts import count
from tests.core.test_interruptions import InterruptedAt
from tests.support import (
    ALGORITHMS,
    DEVICE,
    assert_close,
    assert_same,
    each,
    parameters,
    randn,
    snapshot,
    through_disk,
    train,
)


def diffusers_average(params, decay):
    return pytest.importorskip("diffusers.training_utils").EMAModel(params, decay)


@each(ALGORITHMS)
@pytest.mark.parametrize("decay", [0.3, 0.9999])
def test_by_default_the_average_is_that_of_diffusers(cls, decay, backend):
    params = parameters()
    optimizer, expected = cls(params, lr=0.1, ema_decay=decay, backend=backend), diffusers_average(params, decay)
    for step in range(5):
        expected.step(train(optimizer, params, 1, step))
        assert_close([optimizer.state[param]["ema"] for param in params], expected.shadow_params, 3e-7)


def test_each_tensor_counts_its_own_updates_and_no_skipped_step(backend):
    early, late = params = [nn.Parameter(torch.zeros(1, device=DEVICE)) for _ in range(2)]
    optimizer = fastopt.AdamW(params, 11.0, (0.0, 0.0), 0.0, 0.0, ema_decay=0.9, skip_nonfinite=True, backend=backend)
    for grads in ([-1, None], [math.inf, -1], [-1, -1], [None, -1]):
        for param, grad in zip(params, grads):
            param.grad = None if grad is None else torch.full_like(param, grad)
        optimizer.step()
    for param in (early, late):  # 2/11 · 11 + 9/11 · 22
        assert (optimizer.state[param]["ema"].item(), optimizer.state[param]["ema_updates"]) == (pytest.approx(20), 2)


@pytest.mark.parametrize("how", ["lacks the count", "was loaded in part"])
def test_an_average_of_an_earlier_release_goes_on_at_its_full_decay(how, backend):
    train(optimizer := fastopt.AdamW(params := parameters(), lr=0.1, ema_decay=0.999, backend=backend), params, 1)
    saved = through_disk(optimizer.state_dict())
    for state in saved["state"].values():
        state.pop("ema_updates") if how == "lacks the count" else state["ema_updates"].zero_()
    optimizer.load_state_dict(saved)
    expected = params[0].detach().clone()
    for step in (1, 2):
        expected.lerp_(train(optimizer, params, 1, step)[0].detach(), 0.001)
        optimizer.load_state_dict(through_disk(optimizer.state_dict()))
    assert_close(optimizer.state[params[0]]["ema"], expected, 2e-7)


def test_a_delayed_average_is_not_validated_before_it_exists():
    optimizer = fastopt.AdamW(params := parameters(), lr=0.1)
    optimizer.param_groups[0]["ema_decay"] = None
    expected = train(optimizer, params, 2)[0].detach().clone()
    with optimizer.using_ema_weights():
        assert_same(params[0].detach(), expected)


# BatchNorm's statistics


def network(norms=2):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), *(nn.BatchNorm1d(4) for _ in range(norms)), nn.Linear(4, 2)).to(DEVICE)


def fit(model, optimizer, steps, scale=1.0):
    for step in steps:
        optimizer.zero_grad()
        (scale * model(step + randn(8, 4, seed=step)).square().mean()).backward()
        optimizer.step()


def averaged(model, optimizer):
    with optimizer.using_ema_weights():
        return {name: value for name, value in model.state_dict().items() if value.is_floating_point()}


def with_model(model, **options):
    return fastopt.AdamW(model.parameters(), lr=0.1, model=model, **{"ema_decay": 0.75} | options)


@pytest.mark.parametrize("build", [with_model, fastopt.Muon.for_model, fastopt.KFAC], ids=["AdamW", "Muon", "KFAC"])
def test_with_a_model_its_statistics_are_averaged_as_by_averaged_model(build):
    optimizer = build(model := network(), ema_decay=0.75, ema_warmup=False)
    expected = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.75), use_buffers=True)
    for step in range(3):
        fit(model, optimizer, [step])
        expected.update_parameters(model)
    found = averaged(model, optimizer)
    assert_close(found, {name: expected.module.state_dict()[name] for name in found})


def test_they_warm_up_and_pass_over_steps_that_are_skipped_or_empty():
    optimizer = with_model(model := network(), skip_nonfinite=True)
    assert_same(averaged(model, optimizer)["1.running_var"], model[1].running_var)
    fit(model, optimizer, [0])
    first = model[1].running_mean.clone()
    fit(model, optimizer, [1], scale=math.inf)
    optimizer.zero_grad()
    optimizer.step()
    fit(model, optimizer, [2])
    assert_close(averaged(model, optimizer)["1.running_mean"], first.lerp(model[1].running_mean, 9 / 11))


@pytest.mark.kernel
def test_they_take_a_few_launches_for_any_number_of_layers_and_no_wait():
    costs = []
    for norms in (0, 1, 20):
        optimizer = with_model(model := network(norms), max_grad_norm=1.0, backend="triton")
        fit(model, optimizer, range(2))
        costs.append(count(optimizer.step))
    assert costs[0].launches == 5 < costs[1].launches == costs[2].launches <= 14
    assert not any(cost.reads for cost in costs)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("way", ["file", "distributed file", "flattened"])
def test_they_resume_exactly(way, tmp_path):
    (model, optimizer), (twin, resumed) = ((each, with_model(each)) for each in (network(), network()))
    fit(model, optimizer, range(2))
    twin.load_state_dict(model.state_dict())
    if way == "file":
        resumed.load_state_dict(through_disk(optimizer.state_dict()))
    else:
        pytest.importorskip("numpy")
        options = StateDictOptions(flatten_optimizer_state_dict=way == "flattened")
        dcp.save(get_optimizer_state_dict(model, optimizer, options=options), checkpoint_id=tmp_path, no_dist=True)
        dcp.load(
            state := get_optimizer_state_dict(twin, resumed, options=options), checkpoint_id=tmp_path, no_dist=True
        )
        set_optimizer_state_dict(twin, resumed, state, options=options)
    fit(model, optimizer, [2]), fit(twin, resumed, [2])
    assert_same(averaged(twin, resumed), averaged(model, optimizer))


def test_they_go_on_in_a_copy_of_the_model_and_the_optimizer():
    fit(model := network(), optimizer := with_model(model), range(2))
    twin, copied = copy.deepcopy((model, optimizer))
    fit(model, optimizer, [2]), fit(twin, copied, [2])
    assert_same(averaged(twin, copied), averaged(model, optimizer))
    assert_same(twin.state_dict(), model.state_dict())


def test_a_checkpoint_without_them_starts_them_afresh_and_one_of_another_model_is_refused():
    optimizer = with_model(model := network())
    fit(model, optimizer, range(2))
    saved = through_disk(optimizer.state_dict())
    with pytest.warns(UserWarning, match="Build it with model="):
        fastopt.AdamW(model.parameters()).load_state_dict(saved)
    saved["param_groups"][0]["ema_buffers"] = torch.zeros(3)
    with pytest.raises(ValueError, match="ema_buffers"):
        optimizer.load_state_dict(saved)
    optimizer.load_state_dict(fastopt.AdamW(model.parameters(), ema_decay=0.75).state_dict())
    fit(model, optimizer, [2])
    assert_same(averaged(model, optimizer)["1.running_mean"], model[1].running_mean)


# Inside a block

each_block = pytest.mark.parametrize("block", ["using_ema_weights", "using_slow_weights"])


def rangerlars():
    model = network()
    fit(model, optimizer := fastopt.RangerLars(model.parameters(), lr=0.1, ema_decay=0.9, model=model), range(3))
    return model, optimizer


@each_block
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_what_is_taken_inside_stays_and_the_model_gets_everything_back(block, mode):
    (model, optimizer), (twin, unbroken) = rangerlars(), rangerlars()
    addresses = [tensor.data_ptr() for tensor in model.state_dict().values()]
    with mode(), getattr(optimizer, block)():
        model(randn(8, 4))  # which changes the statistics
        taken, expected = model.state_dict(), copy.deepcopy(model.state_dict())
        model[2].running_var = torch.zeros(4, device=DEVICE)
    assert [tensor.data_ptr() for tensor in model.state_dict().values()] == addresses
    fit(model, optimizer, [3]), fit(twin, unbroken, [3])
    assert_same([taken, model.state_dict()], [expected, twin.state_dict()])


@each_block
def test_a_checkpoint_inside_is_refused(block):
    _, optimizer = rangerlars()
    with getattr(optimizer, block)(), pytest.raises(RuntimeError, match=rf"could not resume.*inside {block}"):
        optimizer.state_dict()


@pytest.mark.parametrize("is_captured", [False, True])
def test_an_interrupt_anywhere_leaves_the_models_own_weights(is_captured):
    model, optimizer = rangerlars()
    before, optimizer._planner.is_captured, n = snapshot(optimizer), is_captured, 0
    while True:
        try:
            with InterruptedAt(n := n + 3), optimizer.using_ema_weights():
                pass
        except KeyboardInterrupt:
            assert_same(snapshot(optimizer), before)
        else:
            break
    assert n > 30 and all(param.requires_grad for param in model.parameters())
