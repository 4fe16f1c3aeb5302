"""Taking a plan's batches through a step together, each with its own algorithm and backend."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fastopt.core import backends, config, cuda, sharding
from fastopt.core.batch import Batch
from fastopt.core.plan import Plan
from fastopt.first_order.declarations import OverAllTensors, Part, Stages, Step

SumOverAll = Callable[[Plan, dict[Batch, Tensor]], Tensor]


def check_streams(owner: str, plan: Plan, is_capturing: bool) -> None:
    """Refuse a CUDA graph whose replays would be wrong."""
    for batch in plan.batches if is_capturing else ():
        if not cuda.is_capturing(batch.device):
            raise RuntimeError(
                f"{owner} has parameters on {batch.device}, which a replay of this CUDA graph would not step. Give "
                "them an optimizer of their own, and step that outside the graph."
            )
    for batch in plan.batches:
        if batch.matrices and batch.device.type == "cuda" and batch.having("grad", batch.params):
            cuda.check_stream_for_products(owner, batch.device)


def dry_run(plan: Plan, parts: Mapping[str, Part], step: Step, backend: str) -> None:
    """Take each batch through a step in which its kernels or loops are built, and none runs."""

    def run_alone(batch: Batch) -> None:
        stages = _stages(plan, batch, parts, step)
        with suppress(StopIteration):
            request = next(stages)
            while True:
                request = stages.send(request.values)

    def has_shortcut(batch: Batch) -> bool:
        return _has_shortcut(batch, step._replace(configs=_part_of(batch, parts).configs))

    def build(batch: Batch) -> None:
        algorithm, configs = _part_of(batch, parts)
        if not has_shortcut(batch):
            backends.module(batch.backend, "first_order").prepare(batch, algorithm, step._replace(configs=configs))

    plan.try_compiling(backend, build)
    flags = [list(map(config.flags_of(algorithm.config), configs)) for algorithm, configs in parts.values()]
    plan.try_kernels(backend, run_alone, (flags, step.clipping is None, step.found_inf is None), has_shortcut)


def run(plan: Plan, parts: Mapping[str, Part], step: Step, sum_over_all: SumOverAll = Plan.sum_over_all) -> None:
    """Answer what the batches ask for between their stages."""
    stages, requests = {batch: _stages(plan, batch, parts, step) for batch in plan.batches}, {}
    for batch, batch_stages in stages.items():
        request = next(batch_stages, None)  # which runs the step up to its first sum, or to its end
        if request is not None:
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
        return plan.sum_over_shards(values, by_matrix=True)
    total = sum_over_all(plan, values)
    return {batch: total if total is value else total.to(value) for batch, value in values.items()}


def _stages(plan: Plan, batch: Batch, parts: Mapping[str, Part], step: Step) -> Stages:
    """Start a batch's step on its backend, with the step's tensors on the batch's device."""
    device, advances = batch.device, plan.advances[batch]
    counters = plan.counters if all(advances) else [counter.to(device) for counter in plan.counters]
    grad_scale, found_inf = step.grad_scale, step.found_inf
    if grad_scale is not None or found_inf is not None:
        grad_scale, found_inf = _float_on(device, grad_scale), _float_on(device, found_inf)
    algorithm, configs = _part_of(batch, parts)
    on_device = Step(
        grad_scale, found_inf, step.clipping, step.ema_decays, step.shortcut, step.replicas, step.host_states,
        config.with_rates_on(device, configs), counters, advances,
    )  # fmt: skip
    if step.shortcut is not None and _has_shortcut(batch, on_device):
        return step.shortcut.take_step(batch, on_device)
    return backends.module(batch.backend, "first_order").take_step(batch, algorithm, on_device)


def _part_of(batch: Batch, parts: Mapping[str, Part]) -> Part:
    """The batch's algorithm and settings. Any will do for an empty batch."""
    return parts.get(batch.signature.algorithm) or next(iter(parts.values()))


def _has_shortcut(batch: Batch, step: Step) -> bool:
    return batch.backend != backends.KERNELS and step.shortcut is not None and step.shortcut.can_take(batch, step)


def _float_on(device: torch.device, value: Any) -> Tensor | None:
    if value is None:
        return None
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=torch.float32, device=device) if value else None
    return sharding.local(value).to(device, torch.float32).reshape(())
