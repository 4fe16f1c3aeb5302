import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.utils._pytree import tree_map_only

import fastopt
from tests.support import (
    ALGORITHMS,
    DEVICE,
    INTERPRETED,
    assert_close,
    assert_same,
    clones,
    each,
    parameters,
    randn,
    through_disk,
    train,
)

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def constant_steps(params, lr, backend):
    """An optimizer that moves each weight by −lr times its gradient's sign."""
    return fastopt.AdamW(
        params, lr, betas=(0.0, 0.0), eps=1e-30, weight_decay=0, compensate="stochastic", backend=backend
    )


@HALVES
def test_updates_far_below_the_spacing_add_up_on_average(dtype, backend):
    size, steps = (
        (8192, 20) if backend == "triton" and INTERPRETED else (100_000, 1000 if dtype == torch.bfloat16 else 50)
    )
    param = nn.Parameter(torch.ones(size, dtype=dtype, device=DEVICE))
    optimizer, param.grad = constant_steps([param], 1e-4, backend), torch.ones_like(param)
    for _ in range(steps):
        optimizer.step()
    # Each step is a draw with the chance 1e-4 / spacing. Both bounds hold only if draws are independent.
    spacing = torch.finfo(dtype).eps / 2
    deviation, values = (steps * 1e-4 * (spacing - 1e-4)) ** 0.5, param.detach().double()
    assert abs(values.mean() - (1 - steps * 1e-4)) < 4 * deviation / size**0.5
    assert values.std().item() == pytest.approx(deviation, rel=0.05)
    assert "remainder" not in optimizer.state[param]


@HALVES
@pytest.mark.parametrize("start", [3.0, -3.0, 0.0], ids=["positive", "negative", "subnormal"])
def test_a_weight_becomes_one_of_its_two_neighbours(dtype, start, backend):
    info = torch.finfo(dtype)
    spacing = info.eps * (2 if start else info.tiny)
    params = [nn.Parameter(torch.full((4096,), start, dtype=dtype, device=DEVICE)) for _ in range(2)]
    for param, grad in zip(params, (1.0, 1 + 2**-7)):  # which give the same step, and different seeds
        param.grad = torch.full_like(param, grad)
    constant_steps(params, 1.25 * spacing, backend).step()
    first, second = ((start - param.detach().double()) / spacing for param in params)
    assert first.unique().tolist() == [1, 2] and first.mean().item() == pytest.approx(1.25, abs=0.03)
    assert (first != second).double().mean().item() == pytest.approx(2 * 0.25 * 0.75, abs=0.03)


@HALVES
def test_what_needs_no_rounding_gets_none(dtype, backend):
    every = torch.arange(-32768, 32768, dtype=torch.int32).short().view(dtype).to(DEVICE)
    param = nn.Parameter(every.clone())
    param.grad = torch.zeros_like(param)
    constant_steps([param], 1e-3, backend).step()
    assert_same(param.detach(), every)


@each(ALGORITHMS)
def test_a_run_resumes_exactly_and_float32_weights_are_left_alone(cls, backend):
    runs = []
    for resumes in (False, True):
        params = [*parameters([(40,)], torch.bfloat16), *parameters([(5,)])]
        optimizer = cls(params, lr=0.01, compensate="stochastic", backend=backend)
        train(optimizer, params, 2)
        if resumes:
            saved, optimizer = optimizer.state_dict(), cls(params, compensate="stochastic", backend=backend)
            optimizer.load_state_dict(saved)
        runs.append(train(optimizer, params, 2, 2))
    assert_same(*runs)
    plain = [*parameters([(40,)], torch.bfloat16), *parameters([(5,)])]
    assert_close(params[1], train(cls(plain, lr=0.01), plain, 4)[1])


@HALVES
@pytest.mark.parametrize("anew", ["optimizer", "model too", "blank checkpoint", "cleared state", "zeroed state"])
def test_every_weight_follows_the_float32_run_when_the_count_keeps_starting_again(dtype, anew, backend):
    """Half the gradients point each way, so that a plain sum of the weights would often stay the same."""
    rounds, spacing = 10 if backend == "triton" and INTERPRETED else 60, torch.finfo(dtype).eps
    param = nn.Parameter(torch.full((4096,), 1.5, dtype=dtype, device=DEVICE))
    signs, optimizer = torch.tensor([1, -1]).repeat(2048).to(param), constant_steps([param], spacing / 32, backend)
    blank = optimizer.state_dict()
    for _ in range(rounds):
        param = nn.Parameter(param.detach().clone()) if anew == "model too" else param
        if anew == "blank checkpoint":
            optimizer.load_state_dict(blank)
        elif anew == "cleared state":
            optimizer.state.clear()
        elif anew == "zeroed state":
            torch._foreach_zero_(list(optimizer.state[param].values()))
        else:
            optimizer = constant_steps([param], spacing / 32, backend)
        param.grad = signs
        optimizer.step()
        optimizer.step()
    moved, draws = (1.5 - param.detach().double()) / spacing * signs, 2 * rounds
    assert moved.mean().item() == pytest.approx(draws / 32, rel=0.08)
    assert moved.std().item() == pytest.approx((draws / 32 * 31 / 32) ** 0.5, rel=0.08)


def test_so_does_a_small_tensor_that_most_rounds_leave_as_it_was():
    param = nn.Parameter(torch.full((8,), 1.5, dtype=torch.bfloat16, device=DEVICE))
    for step in range(800):
        param.grad = 2 + randn(8, seed=step, dtype=torch.bfloat16).tanh()
        constant_steps([param], 2**-7 / 32, "reference").step()
    assert ((1.5 - param.detach().double()) / 2**-7).mean().item() == pytest.approx(25, abs=6)


def stochastic_run(cls, start="stochastic"):
    model = nn.ParameterList(parameters([(300,), (200,)], torch.bfloat16))
    train(optimizer := cls(model, lr=0.01, compensate=start), model, 2)
    optimizer.compensate = "stochastic"
    return model, optimizer


@pytest.mark.parametrize("way", ["a file", "get_state_dict", "distributed files", "a copy", "a swap", "a cast"])
@pytest.mark.parametrize("start", ["stochastic", True], ids=["from the start", "from the save on"])
@each([fastopt.AdamW, fastopt.Lamb])
def test_the_seeds_go_wherever_the_state_does(cls, way, start, tmp_path):
    (model, optimizer), (expected, unbroken) = stochastic_run(cls, start), stochastic_run(cls, start)
    saved, fresh = through_disk(optimizer.state_dict()), cls(model, compensate="stochastic")
    if way == "a copy":
        model, fresh = copy.deepcopy((model, optimizer))
    elif way == "a swap":
        optimizer.param_groups[0]["params"] = model = clones(model)
        fresh = optimizer
    elif way == "a cast":
        fresh.load_state_dict(tree_map_only(torch.Tensor, lambda t: t.float() if t.is_floating_point() else t, saved))
    elif way == "a file":
        fresh.load_state_dict(saved)
    elif way == "distributed files":
        dcp.save(saved, checkpoint_id=tmp_path)
        dcp.load(loaded := fresh.state_dict(), checkpoint_id=tmp_path)
        fresh.load_state_dict(loaded)
    else:
        dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
        dcp.load(loaded := get_optimizer_state_dict(model, fresh), checkpoint_id=tmp_path)
        set_optimizer_state_dict(model, fresh, loaded)
    assert_same(list(train(fresh, model, 2, 2)), list(train(unbroken, expected, 2, 2)))


def test_the_seeds_do_not_depend_on_the_loss_scale_or_a_skipped_step(backend):
    ours, theirs = parameters([(300,)], torch.bfloat16), parameters([(300,)], torch.bfloat16)
    optimizer, plain = (constant_steps(params, 0.01, backend) for params in (ours, theirs))
    for step, overflows in ((5, 1.0), (0, 0.0), (1, 0.0)):
        optimizer.grad_scale, optimizer.found_inf = torch.tensor([64.0, overflows], device=DEVICE)
        train(optimizer, ours, 1, step, scale=64)
        assert bool(optimizer.state[ours[0]]["seed"]) != overflows
    assert_same(ours, train(plain, theirs, 2))
