"""Gradients that come and go, and tensors that move: the results are right, and the plan is not rebuilt."""

import itertools
import random
import sys

import pytest
import torch
from torch import nn

import fastopt
from fastopt.core.optimizer import Optimizer
from fastopt.core.plan import Plan
from fastopt.kernels.tuning import TUNING
from tests.multi_task.support import build, merged, statistics_of
from tests.support import (
    ALGORITHMS,
    DEVICE,
    TORCHSSO_BACKENDS,
    assert_close,
    assert_same,
    clones,
    each,
    give_gradients,
    parameters,
    randn,
    replaced_class,
    train,
)
from tests.torchsso.support import batch
from tests.torchsso.support import build as build_second_order

FLOAT, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
DTYPES_IN_TURN = [FP16, FLOAT, BF16, FLOAT, FLOAT, FLOAT, FLOAT, FLOAT, FP16]


def spread_widely(param, seed):
    """A gradient whose chunks' sums have unlike sizes, so that the order of adding them shows."""
    return (randn(*param.shape, seed=seed) * 3.0 ** -(seed % 9)).to(param)


@pytest.fixture
def plans(monkeypatch):
    """The optimizers that have made a plan, once for each time."""
    made, make = [], Optimizer._new_plan
    monkeypatch.setattr(Optimizer, "_new_plan", lambda self, *arguments: made.append(self) or make(self, *arguments))
    return made


def always_planning(optimizer):
    optimizer._planner.bound = lambda *_: None
    return optimizer


@each(ALGORITHMS)
def test_gradients_come_and_go_and_tensors_move_under_one_plan(cls, backend, plans):
    runs = []
    for wrap in (always_planning, lambda optimizer: optimizer):
        params, draw = parameters([(2, 3), (3,), (5,)]), random.Random(0)
        optimizer = wrap(cls(params, lr=0.1, weight_decay=0.1, backend=backend))
        for step in range(6):
            give_gradients(params, step)
            for param in draw.sample(params, step % 4):
                param.grad = None
            if params[0].grad is not None and step % 2:
                params[0].grad = params[0].grad.T.contiguous().T
            moved = draw.choice(params)
            moved.data = moved.data.clone()
            optimizer.step()
        runs.append([params, optimizer.state_dict()])
    assert_same(*runs)
    assert plans.count(optimizer) == 1


@pytest.mark.parametrize("name", ["AdamW", "RAdam", "Lamb"])
def test_parameters_that_take_turns_follow_the_replaced_class(name, backend):
    runs = []
    for cls, extra in ((replaced_class(name), {}), (getattr(fastopt, name), {"backend": backend})):
        params = parameters([(3,)] * 4)
        optimizer = cls(params, lr=0.1, weight_decay=0.1, **extra)
        for step, reached in enumerate([(0,), (1,), (0, 2), (1,), (2,), (0, 1)]):
            give_gradients(params, step)
            for place, param in enumerate(params):
                param.grad = param.grad if place in reached else None
            optimizer.step()
        runs.append(params)
    assert_close(*runs)
    assert len(optimizer.state) == 3


@each(ALGORITHMS)
@pytest.mark.parametrize("change", ["forgotten", "offloaded", "cast to float8", "expanded"])
def test_a_parameter_without_a_gradient_is_left_alone_whatever_becomes_of_it(cls, change, backend):
    params = parameters()
    optimizer, idle = cls(params, backend=backend), params[1]
    train(optimizer, params, 1)
    idle.grad = None
    if change == "forgotten":
        del optimizer.state[idle]
    elif change == "offloaded":
        optimizer.state[idle] = {key: value.to("meta") for key, value in optimizer.state[idle].items()}
    else:
        idle.data = idle.data[:1].expand(5) if change == "expanded" else idle.data.to(torch.float8_e4m3fn)
    state, before = dict(optimizer.state.get(idle, {})), idle.detach().float().clone()
    train(optimizer, params[:1], 2)
    assert list(map(id, optimizer.state.get(idle, {}).values())) == list(map(id, state.values()))
    assert_same(idle.detach().float(), before)


@pytest.mark.parametrize("name", ["AdamW", "Lamb"])
def test_weights_that_come_to_share_memory_are_then_stepped_in_turn(name, backend):
    runs = []
    for cls, extra in ((replaced_class(name), {"foreach": False}), (getattr(fastopt, name), {"backend": backend})):
        params, buffer = parameters([(8,), (8,)]), randn(12, seed=0)
        optimizer = cls(params, lr=0.1, weight_decay=0.1, **extra)
        train(optimizer, params, 1)
        params[0].data, params[1].data = buffer[4:], buffer[:8]
        train(optimizer, params, 2, 1)
        runs.append(buffer)
    assert_close(*runs)


def test_state_that_comes_to_be_shared_is_set_apart(backend):
    runs = []
    for share in (torch.Tensor.clone, torch.Tensor.detach):
        params = parameters([(8,), (8,)])
        optimizer = fastopt.AdamW(params, backend=backend)
        train(optimizer, params, 1)
        optimizer.state[params[1]]["exp_avg"] = share(optimizer.state[params[0]]["exp_avg"])
        runs.append(train(optimizer, params, 2, 1))
    assert_same(*runs)


@pytest.mark.parametrize("cls", [fastopt.MetaBalance, fastopt.GradVac])
def test_tasks_may_reach_other_tensors_at_each_merge(cls, backend, plans):
    """The last two parameters are not managed."""
    runs = []
    for wrap in (always_planning, lambda method: method):
        params, draw, results = parameters([(4,)] * 5), random.Random(0), []
        method = build(cls, params[:3], 3, backend=backend)
        merger = wrap(getattr(method, "_merger", method))
        for step in range(8):
            grads = [[randn(4, seed=draw.randrange(999)) for _ in params] for _ in range(3)]
            for task in grads if step > 1 else ():
                for place in draw.sample(range(5), 3):
                    task[place] = None
            results.append(merged(method, params, grads))
        runs.append([results, statistics_of(method)])
    assert_close(*runs)
    assert plans.count(merger) == 1


def test_a_merge_that_reaches_nothing_is_not_counted(backend):
    params = parameters()
    method = build(fastopt.GradVac, params, 2, backend=backend)
    merged(method, params, [params, params])
    method.backward([randn(1).requires_grad_().sum()] * 2)
    method.merge()
    assert statistics_of(method)[1] == 1


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("cls", "terms"), [(fastopt.Lamb, 4096), *itertools.product([fastopt.MetaBalance, fastopt.GradVac], [4096, 32])]
)
def test_sums_do_not_depend_on_which_tensors_were_active_before(cls, terms, monkeypatch):
    """A resumed run has no idle tensors in its table, and the run that it must equal has."""
    monkeypatch.setattr(TUNING, "min_chunk", 1024)
    monkeypatch.setattr(TUNING, "max_programs", 8)
    monkeypatch.setattr("fastopt.kernels.sums.TERMS_PER_PROGRAM", terms)  # with 32, a merge adds in two stages
    totals, add_up = [], Plan.sum_over_all
    monkeypatch.setattr(Plan, "sum_over_all", lambda *call: totals.append(add_up(*call)) or totals[-1])
    runs = []
    for history in ([range(9)], []):
        sizes = [9, 9000, 9, 70000, 70, 9, 50, 2100, 9]
        params = [nn.Parameter(randn(size, seed=size, dtype=dtype)) for size, dtype in zip(sizes, DTYPES_IN_TURN)]
        optimizer = (
            cls(params, lr=0, backend="triton") if cls is fastopt.Lamb else build(cls, params, 2, backend="triton")
        )
        for reached in [*history, (1, 2, 4, 6, 7, 8)]:
            grads = [
                [spread_widely(p, 9 * task + i) if i in reached else None for i, p in enumerate(params)]
                for task in (0, 1)
            ]
            if cls is fastopt.Lamb:
                for param, grad in zip(params, grads[0]):
                    param.grad = grad
                optimizer.step()
            else:
                merged(optimizer, params, grads)
        runs.append(totals[-1])
    assert_same(*runs)


@each(ALGORITHMS)
def test_state_may_be_moved_in_place_one_parameter_at_a_time(cls, backend):
    runs = []
    for moves in (False, True):
        params = parameters()
        optimizer = cls(params, backend=backend)
        train(optimizer, params, 1)
        for value in optimizer.state[params[1]].values() if moves else ():
            value.data = value.data.clone()
        runs.append([train(optimizer, params, 1, 1), optimizer.state_dict()])
    assert_same(*runs)


@pytest.mark.parametrize("name", ["AdamW", "RAdam"])
def test_a_tensor_without_elements_counts_its_steps(name, backend):
    params = parameters([(0, 3), (2,)])
    optimizer = getattr(fastopt, name)(params, backend=backend)
    train(optimizer, params, 2)
    assert [optimizer.state[param]["step"] for param in params] == [2, 2]


@pytest.mark.parametrize("shape", ["Kron", "Diag"])
@pytest.mark.parametrize("backend", TORCHSSO_BACKENDS)
def test_experts_may_take_turns_under_a_second_order_optimizer(shape, backend, plans):
    runs = []
    for wrap in (always_planning, lambda optimizer: optimizer):
        torch.manual_seed(0)
        experts = nn.ModuleList(nn.Linear(4, 3, bias=False) for _ in range(3)).to(DEVICE)
        options = {"momentum": 0.5, "weight_decay": 0.1, "kl_clip": 1e-3, "inverse_interval": 3, "backend": backend}
        optimizer = wrap(build_second_order(experts, shape=shape, **options))
        for step, reached in enumerate([(0, 1, 2), (0,), (1, 2), (2,), (0, 1)]):
            optimizer.zero_grad()
            sum(experts[index](batch(step)[0]) for index in reached).square().mean().backward()
            optimizer.step()
        runs.append([list(experts.parameters()), optimizer.state_dict()["state"]])
    assert_close(*runs)
    assert plans.count(optimizer) == 1


@pytest.mark.parametrize("listing", [[[2]], [[2, 1, 0]], [[1], [2, 0]]], ids=["others left", "reversed", "regrouped"])
def test_a_copy_takes_over_its_state_wherever_it_is_listed(listing):
    params = parameters([(3,)] * 3)
    groups = [{"params": params[: 4 - len(listing)]}, {"params": params[2:]}][: len(listing)]
    train(optimizer := fastopt.AdamW(groups), params, 1)
    moments, copies = [optimizer.state[param]["exp_avg"].clone() for param in params], clones(params)
    for group, own in zip(optimizer.param_groups, listing):
        group["params"] = [copies[index] for index in own]
    for copy in copies:
        copy.grad = torch.zeros_like(copy)
    optimizer.step()
    for index in itertools.chain(*listing):
        assert_close(optimizer.state[copies[index]]["exp_avg"], 0.9 * moments[index])


@pytest.mark.parametrize("order", [1, -1], ids=["in order", "reversed"])
@pytest.mark.parametrize("share", [1, 0], ids=["distinct", "equal"])
def test_following_copies_takes_linear_work(order, share):
    def calls_for(number):
        params = [nn.Parameter(torch.full((2, 2), 1.0 * share * value)) for value in range(number)]
        optimizer, calls = fastopt.AdamW(params), itertools.count()
        assert optimizer.state
        optimizer.param_groups[0]["params"] = clones(params)[::order]
        sys.setprofile(lambda *_: next(calls))
        assert optimizer.state
        sys.setprofile(None)
        assert len(optimizer.state) == number
        return next(calls)

    assert calls_for(200) < 11 * calls_for(20)
