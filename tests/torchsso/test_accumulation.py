"""Backward passes that are summed in `.grad` step as their joined batch does."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support import DEVICE, assert_close, assert_same
from tests.torchsso.support import batch, build, closure_for, mlp

SIZES = [6, 10, 8]
each_shape = pytest.mark.parametrize("shape", ["Kron", "Diag", ""])


def convnet():
    torch.manual_seed(0)
    layers = nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.LayerNorm(6), nn.Linear(6, 3)
    return nn.Sequential(*layers).to(DEVICE, torch.float64)


def passes_of(model, seed, sizes):
    """A function for each part of a batch, which adds its share of the mean loss's gradient."""
    data, target = batch(seed, torch.float64, size=sum(SIZES))
    parts = zip(data.split(sizes), target.split(sizes))
    return [lambda x=x, y=y: (F.cross_entropy(model(x), y, reduction="sum") / len(data)).backward() for x, y in parts]


def fit(shape, sizes, last_in_a_closure=False, before=lambda optimizer: optimizer.zero_grad()):
    optimizer = build(model := convnet(), shape=shape)
    for seed in range(2):
        before(optimizer)
        *earlier, last = passes_of(model, seed, sizes)
        for backward in earlier if last_in_a_closure else (*earlier, last):
            backward()
        optimizer.step(last if last_in_a_closure else None)
    return list(model.parameters())


@each_shape
@pytest.mark.parametrize("last_in_a_closure", [False, True], ids=["as Trainer", "as Lightning"])
def test_parts_of_any_size_equal_the_joined_batch(shape, last_in_a_closure):
    assert_close(fit(shape, SIZES, last_in_a_closure), fit(shape, [sum(SIZES)]), 1e-12)


@each_shape
def test_so_do_parts_whose_forward_passes_all_come_first(shape):
    optimizer = build(model := convnet(), shape=shape)
    for seed in range(2):
        optimizer.zero_grad()
        data, target = batch(seed, torch.float64, size=sum(SIZES))
        parts = zip(data.split(SIZES), target.split(SIZES))
        for loss in [F.cross_entropy(model(x), y, reduction="sum") for x, y in parts]:
            (loss / len(data)).backward()
        optimizer.step()
    assert_close(list(model.parameters()), fit(shape, [sum(SIZES)]), 1e-12)


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("owner", ["model", "optimizer"])
def test_batches_whose_gradients_were_cleared_do_not_count(owner, set_to_none):
    def after_dropped_batches(optimizer):
        for backward in passes_of(optimizer.model, 7, SIZES):
            backward()
        (optimizer.model if owner == "model" else optimizer).zero_grad(set_to_none)

    assert_close(fit("Kron", SIZES, before=after_dropped_batches), fit("Kron", [sum(SIZES)]), 1e-12)


def test_a_head_that_only_some_parts_reach_counts_the_others_as_zeros():
    runs = []
    for is_joined in (False, True):
        torch.manual_seed(0)
        heads = nn.ModuleList(nn.Linear(4, 3) for _ in range(2)).to(DEVICE, torch.float64)
        optimizer, (data, target) = build(heads, shape=""), batch(0, torch.float64)
        if is_joined:
            output = torch.where(torch.arange(8, device=DEVICE)[:, None] < 4, heads[0](data), heads[1](data))
            F.cross_entropy(output, target).backward()
        for head, x, y in zip(() if is_joined else heads, data.chunk(2), target.chunk(2)):
            (F.cross_entropy(head(x), y) / 2).backward()
        optimizer.step()
        runs.append(list(heads.parameters()))
    assert_close(*runs, 1e-12)


def test_two_passes_through_one_batch_are_refused_unless_the_first_was_cleared():
    optimizer, expected = build(mlp()), build(mlp())
    output = optimizer.model(batch(0)[0])
    output.mean().backward(retain_graph=True)
    output.square().mean().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match=r"cannot be joined.*Add the losses"):
        optimizer.step()
    optimizer.model.zero_grad(set_to_none=False)
    output.square().mean().backward()
    expected.model(batch(0)[0]).square().mean().backward()
    for each in (optimizer, expected):
        each.step()
    assert_same(list(optimizer.model.parameters()), list(expected.model.parameters()))


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_gauss_newton_matrix_of_only_the_last_part_is_refused():
    optimizer = build(model := mlp(), "Hessian")

    def closure():
        for seed in range(2):
            data, target = batch(seed)
            loss = F.cross_entropy(output := model(data), target) / 2
            loss.backward(create_graph=True)
        return loss, output

    with pytest.raises(RuntimeError, match="acc_steps"):
        optimizer.step(closure)
    optimizer.step(closure_for(optimizer, *batch(0)))
