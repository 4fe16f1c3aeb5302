"""Losses that were joined in a tensor give the gradients that they give in a list, or are refused."""

import pytest
import torch
from torch import nn

import fastopt
from tests.support import DEVICE, assert_close, randn

WEIGHTS = (2.0, 0.5, 3.0)


def weights():
    return torch.tensor(WEIGHTS, device=DEVICE)


JOINED = {
    "a weighted stack": lambda losses: weights() * torch.stack(losses),
    "a concatenation": lambda losses: torch.cat([loss.view(1) for loss in losses]) / (1 / weights()),
    "a cast column": lambda losses: (torch.stack([loss[None] for loss in losses]).double().squeeze(1) * weights()) + 1,
    "unbound": lambda losses: list(weights() * torch.stack(losses)),
    "indexed": lambda losses: {task: w * torch.stack(losses)[task - 3] for task, w in enumerate(WEIGHTS)},
}


def gradients(join, from_outputs=False, cls=fastopt.PCGrad, **options):
    torch.manual_seed(0)
    trunk, heads = nn.Linear(4, 5).to(DEVICE), nn.ModuleList(nn.Linear(5, 1) for _ in WEIGHTS).to(DEVICE)
    params, hidden = [*trunk.parameters(), *heads.parameters()], trunk(randn(6, 4, seed=1))
    outputs = [head(hidden) for head in heads]
    method = cls(params, num_tasks=3, **options)
    method.backward(join(outputs if from_outputs else [output.square().mean() for output in outputs]))
    method.merge()
    return [param.grad for param in params]


def assigned(losses):
    joined = torch.zeros(len(losses), device=DEVICE)
    for task, loss in enumerate(losses):
        joined[task] = loss
    return joined


def listed(losses):
    return [weight * loss for weight, loss in zip(WEIGHTS, losses)]


@pytest.mark.parametrize("form", JOINED)
@pytest.mark.parametrize(
    "options", [{"reduction": "mean"}, {"reduction": "sum"}, {"cls": fastopt.MetaBalance}], ids=["mean", "sum", "norms"]
)
def test_they_equal_the_list(form, options):
    assert_close(gradients(JOINED[form], **options), gradients(listed, **options))


def test_with_a_loss_scale_a_function_of_each_and_a_constant():
    options = {"reduction": "mean", "scaler": torch.amp.GradScaler(DEVICE.type, init_scale=4.0)}
    constant = torch.ones((), device=DEVICE)
    joined = gradients(lambda losses: torch.stack([*losses[:2], constant]).log(), **options)
    assert_close(joined, gradients(lambda losses: [losses[0].log(), losses[1].log(), constant], **options))


@pytest.mark.parametrize(
    ("join", "from_outputs"),
    [
        (lambda losses: weights().requires_grad_().exp() * torch.stack(losses), False),
        (lambda losses: torch.stack(losses).flip(0), False),
        (lambda outputs: torch.cat(outputs, 1).square().mean(0), True),
        (lambda outputs: [column.square().mean() for column in torch.stack(outputs).split(1)], True),
        (assigned, False),
        (lambda losses: torch.stack([*losses, losses[0]])[:3], False),
        (lambda outputs: torch.cat(outputs).view(3, -1).square().mean(1), True),
    ],
    ids=["learned weights", "reordered", "joined outputs", "split outputs", "assigned", "sliced", "reshaped outputs"],
)
def test_a_mean_is_refused_where_the_heads_cannot_be_told_apart(join, from_outputs):
    with pytest.raises(RuntimeError, match=r"torch\.stack or torch\.cat hides"):
        gradients(join, from_outputs, reduction="mean")
    assert all(grad.any() for grad in gradients(join, from_outputs))


@pytest.mark.parametrize(
    "case", ["a shared penalty", "two batches", "inside the trunk", "flat parameters", "two parameters"]
)
def test_other_stacks_are_no_obstacle(case):
    first, second, head = (nn.Linear(4, size).to(DEVICE) for size in (2, 2, 2))
    x, params = randn(6, 4), [*first.parameters(), *second.parameters(), *head.parameters()]
    if case == "a shared penalty":
        losses = first(x).square().mean(0) + torch.stack([param.norm() for param in params]).sum()
    elif case == "flat parameters":
        losses = (randn(2, 30) * torch.cat([param.flatten() for param in params])).sum(-1)
    elif case == "two parameters":
        losses = (randn(2, 10) * torch.cat([first.weight.flatten(), first.bias])).sum(-1)
    elif case == "two batches":
        losses = torch.cat([first(x), first(2 * x)]).square().mean(0)
    else:
        losses = head(torch.cat([first(x), second(x)], 1)).square().mean(0)
    (expected,) = torch.autograd.grad(losses.mean(), first.weight, retain_graph=True)
    method = fastopt.GradientSurgery(params, 2, lambda gram: [1, 1], reduction="mean")
    method.backward(losses)
    method.merge()
    assert_close(first.weight.grad, expected)
