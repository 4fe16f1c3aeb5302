"""Taking a plan's batches through an algorithm's step together, each on its own backend."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fastopt.core import backends, config, sharding
from fastopt.core.batch import Batch
from fastopt.core.declarations import Algorithm
from fastopt.core.plan import Plan
from fastopt.core.stages import OverAllTensors, Stages, Step

SumOverAll = Callable[[Plan, dict[Batch, Tensor]], Tensor]


def rehearse(plan: Plan, algorithm: Algorithm, step: Step, backend: str) -> None:
    """See `Plan.try_kernels`."""

    def run_alone(batch: Batch) -> None:
        stages = _stages(plan, batch, algorithm, step)
        with suppress(StopIteration):
            request = next(stages)
            while True:
                request = stages.send(request.values)

    flags = list(map(config.flags_of(algorithm.config), step.configs))
    selection = (flags, step.clipping is None, step.found_inf is None)
    plan.try_kernels(backend, run_alone, selection, has_shortcut=lambda batch: _has_shortcut(batch, step))


def run(plan: Plan, algorithm: Algorithm, step: Step, sum_over_all: SumOverAll = Plan.sum_over_all) -> None:
    """Answer what the batches ask for between their stages. The counters of `step` come from the plan."""
    stages, requests = {batch: _stages(plan, batch, algorithm, step) for batch in plan.batches}, {}
    for batch, own in stages.items():
        if (request := next(own, None)) is not None:
            requests[batch] = request
    while requests:
        answers = _answers(plan, requests, sum_over_all)
        requests = {}
        for batch, answer in answers.items():
            try:
                requests[batch] = stages[batch].send(answer)
            except StopIteration:
                continue
    for batch in plan.batches:
        increment_version(batch.having("grad", batch.params))


def _answers(plan: Plan, requests: dict[Batch, Any], sum_over_all: SumOverAll) -> dict[Batch, Tensor]:
    values = {batch: request.values for batch, request in requests.items()}
    if OverAllTensors not in map(type, requests.values()):
        return plan.sum_over_shards(values)
    total = sum_over_all(plan, values)
    return {batch: total if total is value else total.to(value) for batch, value in values.items()}


def _stages(plan: Plan, batch: Batch, algorithm: Algorithm, step: Step) -> Stages:
    """With the step's tensors on the batch's device."""
    device, advances = batch.device, plan.advances[batch]
    counters = plan.counters if all(advances) else [counter.to(device) for counter in plan.counters]
    grad_scale, found_inf = step.grad_scale, step.found_inf
    if grad_scale is not None or found_inf is not None:
        grad_scale, found_inf = _float_on(device, grad_scale), _float_on(device, found_inf)
    configs = config.with_rates_on(device, step.configs)
    own = Step(configs, counters, advances, grad_scale, found_inf, step.clipping, step.preconditioners, step.ema_decays)
    if step.shortcut is not None and _has_shortcut(batch, step):
        return step.shortcut.take_step(batch, own)
    return backends.module(batch.backend, "first_order").take_step(batch, algorithm, own)


def _has_shortcut(batch: Batch, step: Step) -> bool:
    return batch.backend == backends.REFERENCE and step.shortcut is not None and step.shortcut.can_take(batch, step)


def _float_on(device: torch.device, value: Any) -> Tensor | None:
    if value is None:
        return None
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=torch.float32, device=device) if value else None
    return sharding.local(value).to(device, torch.float32).reshape(())
