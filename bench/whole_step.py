"""AdamW with clipping, and with an average of the weights too, beside the separate calls that PyTorch takes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

import fastopt
from bench import models
from bench.contenders import (
    KERNELS,
    REFERENCE,
    REPLAYED,
    SEPARATE_CALLS,
    WHOLE_STEPS,
    Contender,
    Runner,
    Workload,
    compiled_contenders,
    elements,
    new_parameters,
)
from bench.steppers import replay_of


class SeparateCalls(torch.optim.AdamW):
    """The fastest form of each call. `AveragedModel` would add its own loop over the parameters, and a wait."""

    def __init__(self, params: list[nn.Parameter], max_grad_norm: float, ema_decay: float | None = None, **options):
        super().__init__(params, fused=True, **options)
        self._params, self._max_grad_norm = params, max_grad_norm
        self._averages = [param.detach().clone() for param in params] if ema_decay else []
        self._average = get_ema_multi_avg_fn(ema_decay) if ema_decay else None

    def whole_step(self) -> None:
        nn.utils.clip_grad_norm_(self._params, self._max_grad_norm, foreach=True)
        self.step()
        if self._average is not None:
            self._average(self._averages, self._params, None)


def _step_of(cls: Any, params: list[nn.Parameter], **options: Any) -> Callable[[], object]:
    optimizer = cls(params, **options)
    step = getattr(optimizer, "whole_step", optimizer.step)
    step()
    return step


def _eager(cls: Any, **options: Any) -> Callable[[Any], Runner]:
    return lambda params: Runner(_step_of(cls, params, **options))


def _replayed(cls: Any, **options: Any) -> Callable[[Any], Runner]:
    def build(params: list[nn.Parameter]) -> Runner:
        step = _step_of(cls, params, lr=torch.tensor(1e-3, device=params[0].device), capturable=True, **options)
        return replay_of(step)

    return build


def _eager_contenders(algorithm: str, options: dict[str, Any], times_kernels: bool) -> list[Contender]:
    return [
        Contender(algorithm, KERNELS, _eager(fastopt.AdamW, **options, backend="triton"), timed=times_kernels),
        Contender(algorithm, SEPARATE_CALLS, _eager(SeparateCalls, **options)),
    ]


def whole_steps(device: torch.device, name: str, shapes: models.Shapes) -> Iterator[Workload]:
    on_gpu = device.type == "cuda"
    for algorithm, (options, traffic) in WHOLE_STEPS.items():
        contenders, moved = _eager_contenders(algorithm, options, on_gpu), traffic * elements(shapes)
        if on_gpu:
            ours, theirs = _replayed(fastopt.AdamW, **options, backend="triton"), _replayed(SeparateCalls, **options)
            contenders.append(Contender(algorithm, KERNELS + REPLAYED, ours, bytes_moved=moved, visible=False))
            contenders.append(Contender(algorithm, SEPARATE_CALLS + REPLAYED, theirs, visible=False))
        else:
            contenders += compiled_contenders(
                algorithm, _eager(fastopt.AdamW, **options, backend="compiled"), device, moved
            )
            uncompiled = _eager(fastopt.AdamW, **options, backend="reference")
            contenders.append(Contender(algorithm, REFERENCE, uncompiled, brief=True))
        tensors = functools.partial(new_parameters, shapes, device)
        yield Workload("whole", f"{name}, float32", tensors, contenders, passes=10, burst=10 if on_gpu else 1)


def whole_steps_on_the_host(device: torch.device) -> Workload:
    contenders = [each for name, (options, _) in WHOLE_STEPS.items() for each in _eager_contenders(name, options, True)]
    tensors = functools.partial(new_parameters, [(1,)] * 161, device)
    return Workload("whole", "161 tensors of one element", tensors, contenders, passes=15, rounds=18)
