"""Clipping, skipping and the average of the weights, inside the step."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fastopt
from bench.counts import count, peak_bytes
from tests.support import (
    ALGORITHMS,
    DEVICE,
    arrays_of,
    assert_close,
    assert_same,
    clones,
    each,
    exact,
    give_gradients,
    moments_for,
    parameters,
    randn,
    snapshot,
    takes,
    through_disk,
    tolerance_for,
    train,
)

SHAPES = [(64, 64), (7,), (0,), ()]
OPTIONS = {"lr": 0.02, "weight_decay": 0.1}
WHOLE = OPTIONS | {"max_grad_norm": 0.5, "skip_nonfinite": True, "ema_decay": 0.75}
FORMATS = {
    "float32": (torch.float32, {}),
    "bfloat16": (torch.bfloat16, {}),
    "float16, 8 bits": (torch.float16, {"moments": "8bit"}),
    "stochastic, 8 bits": (torch.bfloat16, {"moments": "8bit", "compensate": "stochastic"}),
    "uncompensated": (torch.bfloat16, {"compensate": False}),
}
SAMPLE = list(
    zip(itertools.cycle(ALGORITHMS), FORMATS)
)  # each format costs compilations, so each class gets one or two
in_each_format = pytest.mark.parametrize(
    ("cls", "form"),
    [
        pytest.param(
            cls, form, marks=() if (cls, form) in SAMPLE else pytest.mark.exhaustive, id=f"{cls.__name__}-{form}"
        )
        for cls, form in itertools.product(ALGORITHMS, FORMATS)
    ],
)


def build(cls, form, **options):
    dtype, own = FORMATS[form]
    params = parameters(SHAPES, dtype)
    return params, cls(
        [{"params": params, "moments": moments_for(cls, own.get("moments", "float32"))}],
        **options,
        compensate=own.get("compensate", True),
    )


def averages(optimizer, params):
    return [optimizer.state[param]["ema"] for param in params]


# Clipping and skipping


@each(ALGORITHMS)
def test_clipping_equals_clip_grad_norm_and_then_the_plain_step(cls, backend):
    ours, theirs = parameters(SHAPES), parameters(SHAPES)
    optimizer = cls([{"params": ours[:1]}, {"params": ours[1:]}], **OPTIONS, max_grad_norm=20, backend=backend)
    plain = cls(theirs, **OPTIONS, max_grad_norm=None, backend="reference")
    for step, scale in enumerate((1, 0.1, 3, 0.2)):  # the norm is about 64 times the scale
        for params in (ours, theirs):
            give_gradients(params, step, scale)
        grads, norm = [param.grad.clone() for param in ours], nn.utils.clip_grad_norm_(theirs, 20)
        optimizer.step()
        plain.step()
        assert_close(optimizer.grad_norm, norm)
        assert_same([param.grad for param in ours], grads)
    assert_close(ours, theirs, tolerance_for(cls, backend))
    assert_close(*(own.state[params[0]][arrays_of(cls)[0]] for own, params in ((optimizer, ours), (plain, theirs))))


@each([fastopt.AdamW, fastopt.RAdam])
def test_the_groups_stay_those_of_torch_optim(cls):
    ours = cls(parameters(), max_grad_norm=1.0, skip_nonfinite=True)
    assert (
        ours.state_dict()["param_groups"]
        == getattr(torch.optim, cls.__name__)(parameters()).state_dict()["param_groups"]
    )


@each(ALGORITHMS)
def test_an_infinite_limit_only_measures_and_the_attribute_may_change(cls, backend):
    ours, theirs = parameters(), parameters()
    optimizer, plain = (cls(params, **OPTIONS, max_grad_norm=None, backend=backend) for params in (ours, theirs))
    assert optimizer.grad_norm is None
    optimizer.max_grad_norm = math.inf
    assert_close(train(optimizer, ours, 2, scale=100), train(plain, theirs, 2, scale=100))
    assert_close(optimizer.grad_norm, torch.cat([param.grad.flatten() for param in ours]).norm())
    optimizer.max_grad_norm = -1
    with pytest.raises(ValueError, match="max_grad_norm must be > 0"):
        optimizer.step()


@in_each_format
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_step_whose_norm_is_not_finite_changes_nothing(cls, form, bad, backend):
    params, optimizer = build(cls, form, **WHOLE, backend=backend)
    for step in range(2):  # the first of all, and a later one
        before = snapshot(optimizer)
        give_gradients(params, step)
        params[1].grad[3] = bad
        optimizer.step()
        assert_same(snapshot(optimizer), before)
        assert not optimizer.grad_norm.isfinite()
        train(optimizer, params, 1, step)
    twins, unbroken = build(cls, form, **WHOLE, backend=backend)
    train(unbroken, twins, 2)
    assert_same(snapshot(optimizer), snapshot(unbroken))


@each(ALGORITHMS)
def test_a_step_without_any_gradient_moves_nothing(cls):
    before = clones(params := parameters())
    optimizer = cls(params, **WHOLE)
    for _ in range(2):
        optimizer.step()
    assert_same(clones(params), before)
    assert optimizer.grad_norm == 0 and len(optimizer.state) == 0
    assert not torch.equal(train(optimizer, params, 1)[0], before[0])


@each(ALGORITHMS)
@pytest.mark.parametrize("fused", [False, True])
def test_clipping_follows_unscaling_and_an_overflow_leaves_the_average_alone(cls, fused, backend):
    ours, theirs, scaler = parameters(), parameters(), torch.amp.GradScaler(DEVICE.type, init_scale=256.0)
    optimizer, plain = cls(ours, **WHOLE, fused_amp=fused, backend=backend), cls(theirs, **WHOLE, backend="reference")
    for step in (None, 0, None, 1):
        give_gradients(ours, step or 0, math.inf if step is None else scaler.get_scale())
        scaler.scale(torch.ones((), device=DEVICE))
        scaler.step(optimizer)
        scaler.update()
    train(plain, theirs, 2)
    assert_close([*ours, *averages(optimizer, ours)], [*theirs, *averages(plain, theirs)], tolerance_for(cls, backend))
    assert_close(optimizer.grad_norm, plain.grad_norm)


# The average


@each(ALGORITHMS)
def test_the_average_is_that_of_averaged_model(cls, backend):
    model = nn.ParameterList(parameters(SHAPES))
    optimizer = cls(
        model, **OPTIONS, ema_decay=0.75, ema_warmup=False, **{"k": 2} if takes(cls, "k") else {}, backend=backend
    )
    expected = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.75))
    for step in range(3):
        train(optimizer, model, 1, step)
        expected.update_parameters(model)
        assert_close(averages(optimizer, model), list(expected.parameters()), 2e-7)


@in_each_format
def test_it_follows_the_float32_value_and_changes_no_step(cls, form, backend):
    (params, optimizer), (twins, plain) = (
        build(cls, form, **OPTIONS, ema_decay=d, ema_warmup=False, backend=backend) for d in (0.75, None)
    )
    for own in (params, twins):
        own[0].data = own[0].data.T  # which the smaller formats walk by its indices
    history = []
    for step in range(3):
        assert_same(train(optimizer, params, 1, step), train(plain, twins, 1, step))
        history.append([exact(optimizer, param).clone() for param in params])
    expected = [0.75 * (0.75 * first + 0.25 * second) + 0.25 * third for first, second, third in zip(*history)]
    assert_close(averages(optimizer, params), expected, 3e-7)
    assert "ema" not in plain.state[twins[0]] and "ema_decay" not in plain.param_groups[0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
def test_a_wider_weight_has_an_average_of_its_own_dtype(dtype):
    optimizer = fastopt.AdamW(params := parameters(dtype=dtype), ema_decay=0.5, ema_warmup=False)
    first, second = (train(optimizer, params, 1, step)[0].detach().clone() for step in range(2))
    assert_close(optimizer.state[params[0]]["ema"], (first + second) / 2, 4 * torch.finfo(dtype).eps)


def test_each_group_has_its_own_decay_and_each_tensor_its_own_start(backend):
    early, late, never = params = [nn.Parameter(torch.tensor([8.0, -math.inf], device=DEVICE)) for _ in range(3)]
    groups = [{"params": [early, late]}, {"params": [never], "ema_decay": None}]
    optimizer = fastopt.AdamW(groups, 1.0, (0.0, 0.0), 0.0, 0.0, ema_decay=0.5, ema_warmup=False, backend=backend)
    found = []
    for decay, moving in ((0.5, [early, never]), (0.75, params), (None, params), (0.5, [late]), (0.0, [early])):
        optimizer.param_groups[0]["ema_decay"] = decay
        for param in params:
            param.grad = torch.ones_like(param) if any(param is each for each in moving) else None
        optimizer.step()
        found.append([optimizer.state.get(param, {}).get("ema", torch.zeros(1))[0].item() for param in params])
    assert found == [[7, 0, 0], [6.75, 7, 0], [6.75, 7, 0], [6.75, 6, 0], [4, 6, 0]]
    assert optimizer.state[late]["ema"][1] == -math.inf


@pytest.mark.parametrize("decay", [-0.1, 1.5, math.nan, "0.9"])
def test_a_bad_decay_is_refused(decay):
    with pytest.raises(ValueError, match="ema_decay"):
        fastopt.AdamW(parameters(), ema_decay=decay)
    optimizer = fastopt.AdamW(params := parameters())
    optimizer.param_groups[0]["ema_decay"] = decay
    with pytest.raises(ValueError, match="ema_decay"):
        train(optimizer, params, 1)


@in_each_format
def test_a_run_resumes_exactly(cls, form, backend):
    params, optimizer = build(cls, form, **WHOLE, backend=backend)
    train(optimizer, params, 2)
    twins, resumed = build(cls, form, max_grad_norm=0.5, backend=backend)
    for twin, param in zip(twins, params):
        twin.data.copy_(param)
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    train(optimizer, params, 1, 2)
    train(resumed, twins, 1, 2)
    assert_same([twins, averages(resumed, twins)], [params, averages(optimizer, params)])


def test_a_checkpoint_without_an_average_starts_it_afresh(backend):
    optimizer = fastopt.AdamW(params := parameters(), ema_decay=0.9, backend=backend)
    train(optimizer, params, 2)
    train(old := torch.optim.AdamW(params), params, 1)
    optimizer.load_state_dict(old.state_dict())
    assert_same(clones(train(optimizer, params, 1)), clones(averages(optimizer, params)))


def test_one_that_has_lost_its_average_is_refused():
    """As `dcp.load` leaves it, for a group that was built with an ema_decay of None."""
    train(optimizer := fastopt.AdamW(params := parameters()), params, 1)
    saved = optimizer.state_dict()
    saved["param_groups"][0]["ema_decay"] = 0.9
    with pytest.raises(ValueError, match="has an ema_decay but no average"):
        optimizer.load_state_dict(saved)


@each(ALGORITHMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_using_ema_weights_puts_it_in_the_model_and_everything_back(cls, dtype):
    model = nn.ParameterList(parameters([(4, 3), (5,), (2,)], dtype))
    optimizer = cls(model, **OPTIONS, ema_decay=0.75)
    train(optimizer, model[:2], 3)
    before, expected = snapshot(optimizer), [*averages(optimizer, model[:2]), model[2].detach().float()]
    with pytest.raises(KeyError), optimizer.using_ema_weights():
        assert_same(clones(model), clones([each.to(dtype) for each in expected]))
        exported = optimizer.float32_state_dict(model)
        for refused in (optimizer.step, lambda: optimizer.load_state_dict(before[1])):
            with pytest.raises(RuntimeError, match=r"Leaving using_ema_weights\(\) would undo"):
                refused()
        raise KeyError
    assert_same(snapshot(optimizer), before)
    expected = copy.deepcopy(expected)
    train(optimizer, model, 1)
    assert_same(list(exported.values()), expected)


def test_the_slow_weights_and_the_average_nest():
    (param,) = model = nn.ParameterList(parameters([(5,)]))
    train(optimizer := fastopt.RangerLars(model, lr=0.1, ema_decay=0.5), model, 2)
    with optimizer.using_ema_weights():
        with optimizer.using_slow_weights():
            assert_same(optimizer.float32_state_dict(model)["0"], optimizer.state[param]["slow_buffer"])
        assert_same(param.detach(), optimizer.state[param]["ema"])


def test_using_an_average_that_is_not_kept_is_refused():
    with pytest.raises(RuntimeError, match="Build it with an ema_decay"):
        fastopt.AdamW(parameters()).using_ema_weights()


@each(ALGORITHMS)
def test_the_reference_never_waits_for_the_device(cls):
    params = [nn.Parameter(torch.ones(3, device="meta"))]
    params[0].grad = torch.ones(3, device="meta")
    assert count(cls(params, **WHOLE).step).reads == 0
    assert count(cls(params, lr=torch.ones((), device="meta")).step).reads == 0


# Stepping inside the backward pass


@each(ALGORITHMS)
def test_an_optimizer_for_each_parameter_steps_inside_the_backward_pass_and_frees_the_gradients(cls, backend):
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(16))).to(DEVICE)
    usual, options = copy.deepcopy(model), OPTIONS | {"max_grad_norm": None, "backend": backend}
    optimizers, whole = (
        {param: cls([param], **options) for param in model.parameters()},
        cls(usual.parameters(), **options),
    )

    def step_now(param):
        optimizers[param].step()
        param.grad = None

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(step_now)
    for step in range(2):
        model(randn(2, 32, seed=step)).square().sum().backward()
        whole.zero_grad()
        usual(randn(2, 32, seed=step)).square().sum().backward()
        whole.step()
    assert_close(list(model.parameters()), list(usual.parameters()))
    assert all(param.grad is None for param in model.parameters())


def test_the_manuals_peak_memory_of_stepping_inside_the_backward_pass():
    peaks = []
    for inside in (False, True):
        model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(16))).to(DEVICE)
        optimizers = {param: fastopt.AdamW([param]) for param in model.parameters()}

        def step_now(param, optimizers=optimizers):
            optimizers[param].step()
            param.grad = None

        def train_once(model=model, inside=inside, step_now=step_now):
            model(randn(8, 512)).sum().backward()
            for param in () if inside else model.parameters():
                step_now(param)

        for param in model.parameters() if inside else ():
            param.register_post_accumulate_grad_hook(step_now)
        train_once()
        peaks.append(round(peak_bytes(train_once) / 1e6, 1))
    assert peaks == [16.8, 1.3]
