"""The ways to time an optimizer's step: eagerly, with changing tensors, compiled, or replayed from a graph."""

import itertools
import random
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import nn

from bench.contenders import A_GROUP_EACH, ONE_GROUP, ONE_REPLACED, SOME_MISSING, Runner, load


def _warmed_up(cls: Any, params: list[nn.Parameter], change: str = ONE_GROUP, **options) -> torch.optim.Optimizer:
    groups = [{"params": [p]} for p in params] if change == A_GROUP_EACH else params
    optimizer = (load(cls) if isinstance(cls, str) else cls)(groups, **{"lr": 1e-3} | options)
    optimizer.step()
    for holder in (*optimizer.state.values(), *optimizer.param_groups):
        if "step" in holder:
            holder["step"] += 99  # past RAdam's cheaper first steps
    return optimizer


def _scheduler(optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    rates = itertools.cycle([1e-3, 0.9e-3, 0.8e-3])

    def new_rate() -> None:
        rate = next(rates)
        for group in optimizer.param_groups:
            group["lr"] = rate if isinstance(group["lr"], float) else group["lr"].fill_(rate)

    return new_rate


def stepping(cls: Any, **options) -> Callable[[Any], Runner]:
    """An optimizer's step, with a new learning rate each time. `cls` may be the path of a class to import."""

    def build(params: list[nn.Parameter]) -> Runner:
        optimizer = _warmed_up(cls, params, **options)
        new_rate = _scheduler(optimizer)
        return Runner(lambda: (new_rate(), optimizer.step()), optimizer=optimizer)

    return build


def changing(cls: Any, change: str, **options) -> Callable[[Any], Runner]:
    """The same with new gradient tensors too, and the change that is named."""

    def build(params: list[nn.Parameter]) -> Runner:
        grads, draw = [0.01 * torch.randn_like(param) for param in params], random.Random(0)
        for param, grad in zip(params, grads):
            param.grad = grad
        optimizer = _warmed_up(cls, params, change, **options)
        new_rate = _scheduler(optimizer)

        def prepare() -> None:
            new_rate()
            for param, grad in zip(params, grads):
                param.grad = grad.clone()
            for param in draw.sample(params, len(params) // 10) if change == SOME_MISSING else ():
                param.grad = None
            if change == ONE_REPLACED:
                param = draw.choice(params)
                param.data = param.data.clone()

        return Runner(optimizer.step, prepare)

    return build


def python_of_fused_adamw(change: str) -> Callable[[Any], Runner]:
    """Without its two list operations, whose loops over CPU tensors a GPU run does not have."""

    def without_operations() -> Any:
        return mock.patch.multiple(torch, _fused_adamw_=lambda *_, **__: None, _foreach_add_=lambda *_: None)

    return lambda params: changing("torch.optim.AdamW", change, fused=True)(params)._replace(context=without_operations)


def replaying(cls: Any, **options) -> Callable[[Any], Runner]:
    """A step that is captured in a CUDA graph, which leaves the device's time alone."""

    def build(params: list[nn.Parameter]) -> Runner:
        optimizer = _warmed_up(cls, params, **{"lr": torch.tensor(1e-3, device=params[0].device)} | options)
        return replay_of(optimizer.step)

    return build


def replay_of(step: Callable[[], object]) -> Runner:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # which gives the stream its workspace for cuBLAS
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return Runner(lambda: (step, graph.replay()))  # which keeps alive the optimizer that the graph writes to


def compiled(path: str) -> Callable[[Any], Runner]:
    def build(params: list[nn.Parameter]) -> Runner:
        lr = torch.tensor(1e-3, device=params[0].device)
        return Runner(torch.compile(_warmed_up(path, params, lr=lr, capturable=True).step))

    return build
