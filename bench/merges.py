"""The workloads of the multi-task classes."""

import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import fastopt
from bench import models
from bench.contenders import (
    BACKENDS,
    COMPILED,
    KERNELS,
    REFERENCE,
    Contender,
    Runner,
    Workload,
    compiled_contenders,
    elements,
    image_batch,
    load,
    new_parameters,
)


def task_gradients(shapes: models.Shapes, tasks: int, device: torch.device) -> list[tuple[nn.Parameter, list]]:
    return [(p, [torch.randn_like(p) for _ in range(tasks)]) for p in new_parameters(shapes, device)]


def merging(algorithm: str, name: str, unreached: float = 0.0) -> Callable[[Any], Runner]:
    def build(pairs: list[tuple[nn.Parameter, list]]) -> Runner:
        params, tasks = [param for param, _ in pairs], len(pairs[0][1])
        backend = BACKENDS[name]
        if algorithm == "MetaBalance":
            method = fastopt.MetaBalance(params, backend=backend)
        else:
            method = getattr(fastopt, algorithm)(torch.optim.SGD(params), tasks, backend=backend)

        draw = random.Random(0)

        def loss(task: int) -> torch.Tensor:
            return GivenGradients.apply(
                [None if draw.random() < unreached else grads[task] for _, grads in pairs], *params
            )

        def prepare() -> None:
            method.zero_grad()
            method.backward(list(map(loss, range(tasks))))

        return Runner(method.merge, prepare)

    return build


class GivenGradients(torch.autograd.Function):
    """A loss whose gradients are already at hand."""

    @staticmethod
    def forward(ctx, grads, *params):
        ctx.grads = grads
        return params[0].new_zeros(())

    @staticmethod
    def backward(ctx, _):
        return None, *ctx.grads


def torchjd(name: str, pairs: list[tuple[nn.Parameter, list]]) -> Runner:
    jac_to_grad, aggregator = load("torchjd.autojac.jac_to_grad"), load(f"torchjd.aggregation.{name}")()
    params, jacobians = [param for param, _ in pairs], [torch.stack(grads) for _, grads in pairs]

    def prepare() -> None:
        for param, jacobian in zip(params, jacobians):
            param.grad, param.jac = None, jacobian

    return Runner(lambda: jac_to_grad(params, aggregator), prepare)


def merges(device: torch.device, shapes: models.Shapes, task_counts: tuple[int, ...]) -> Iterator[Workload]:
    for tasks in task_counts:
        moved, contenders = (8 * tasks + 4) * elements(shapes), []
        for algorithm in ("MetaBalance", "GradVac", "UPGrad"):
            contenders.append(Contender(algorithm, KERNELS, merging(algorithm, KERNELS), device.type == "cuda", moved))
            contenders += compiled_contenders(algorithm, merging(algorithm, COMPILED), device, moved)
            contenders.append(Contender(algorithm, REFERENCE, merging(algorithm, REFERENCE), brief=True))
        contenders += [Contender(name, "TorchJD", functools.partial(torchjd, name)) for name in ("GradVac", "UPGrad")]
        tensors = functools.partial(task_gradients, shapes, tasks, device)
        yield Workload("merge", f"ResNet-50, {tasks} tasks", tensors, contenders)


def _tables(rows: int, device: torch.device) -> tuple[nn.ModuleList, torch.Tensor]:
    """Two tables, and for each of 4 tasks the rows of its batch. Those are the same rows at any size."""
    tables = nn.ModuleList(nn.Embedding(rows, 64, sparse=True, device=device) for _ in range(2))
    batches = torch.randint(30_000, (4, 2, 1024), generator=torch.Generator().manual_seed(0))
    return tables, (batches % rows).to(device)


def _sparse(balances: bool, shared: tuple[nn.ModuleList, torch.Tensor]) -> Runner:
    """The backward passes too, since the plain sum has no other work."""
    (users, items), batches = shared
    method = fastopt.MetaBalance(shared[0].parameters())

    def run() -> None:
        losses = [(users(batch[0]) * items(batch[1])).sum(1).sigmoid().mean() for batch in batches]
        if balances:
            method.step(losses)
        else:
            sum(losses).backward()
            for table in (users, items):
                table.weight.grad = table.weight.grad.coalesce()  # as the merge does, and SparseAdam must

    return Runner(run, method.zero_grad)


def sparse_merges(device: torch.device, rows: int) -> Iterator[Workload]:
    for size in (rows, 10 * rows):
        contenders = [
            Contender("MetaBalance", REFERENCE, functools.partial(_sparse, True)),
            Contender("MetaBalance", "the plain sparse sum", functools.partial(_sparse, False)),
        ]
        tensors = functools.partial(_tables, size, device)
        yield Workload("sparse", f"2 tables of {size:,} rows, 4 tasks", tensors, contenders, passes=10, rounds=10)


def _task_batches(calls: list[list[int]] | None, shared: dict[str, Any]) -> Runner:
    model = models.resnet18(shared["width"]).to(shared["images"].device)
    method = fastopt.GradVac(model.parameters(), 4)

    def loss() -> torch.Tensor:
        return nn.functional.cross_entropy(model(shared["images"]), shared["labels"])

    def run() -> None:
        for tasks in calls:
            method.backward({task: loss() for task in tasks})
        method.merge()

    return Runner(run if calls else lambda: loss().backward(), method.zero_grad)


def task_memory(device: torch.device, width: int, batch: int) -> Iterator[Workload]:
    forms = {"a call for each task": [[0], [1], [2], [3]], "one call": [[0, 1, 2, 3]]}
    contenders = [Contender("GradVac", name, functools.partial(_task_batches, calls)) for name, calls in forms.items()]
    contenders.append(Contender("one task alone", "loss.backward()", functools.partial(_task_batches, None)))
    tensors = functools.partial(image_batch, batch, width, device)
    yield Workload("tasks", f"ResNet-18 of width {width}, 4 batches of {batch}", tensors, contenders, passes=1)
