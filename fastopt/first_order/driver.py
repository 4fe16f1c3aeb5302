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
from fastopt.first_order.declarations import Part, Stages, Step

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


class Run:
    """A step in two halves. Making it works out G² as `square`, if the step needs that, and changes no state."""

    def __init__(
        self, plan: Plan, parts: Mapping[str, Part], step: Step, sum_over_all: SumOverAll = Plan.sum_over_all
    ) -> None:
        self._plan, self.square = plan, None
        self._stages = {batch: _stages(plan, batch, parts, step) for batch in plan.batches}
        self._answers: dict[Batch, Any] = dict.fromkeys(self._stages)
        if step.clipping is not None:
            squares = {batch: next(stages).values for batch, stages in self._stages.items()}
            self.square = total = sum_over_all(plan, squares)
            self._answers = {batch: total if total is own else total.to(own) for batch, own in squares.items()}

    def finish(self) -> None:
        """Run the batches to their ends, and give them the sums over shards that they ask for on the way."""
        answers = self._answers
        while answers:
            values = {}
            for batch, answer in answers.items():
                try:
                    values[batch] = self._stages[batch].send(answer).values
                except StopIteration:
                    continue
            answers = self._plan.sum_over_shards(values, by_matrix=True) if values else {}
        for batch in self._plan.batches:
            increment_version(batch.having("grad", batch.params))


def _stages(plan: Plan, batch: Batch, parts: Mapping[str, Part], step: Step) -> Stages:
    """Start a batch's step on its backend, with the step's tensors on the batch's device."""
    device, advances = batch.device, plan.advances[batch]
    counters = plan.counters if all(advances) else [counter.to(device) for counter in plan.counters]
    grad_scale, found_inf = step.grad_scale, step.found_inf
    if grad_scale is not None or found_inf is not None:
        grad_scale, found_inf = _float_on(device, grad_scale), _float_on(device, found_inf)
    algorithm, configs = _part_of(batch, parts)
    on_device = Step(
        grad_scale, found_inf, step.clipping, step.averaging, step.shortcut, step.replicas, step.host_states,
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
