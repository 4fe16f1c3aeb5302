"""The step that every first-order class shares: closures, loss scaling, counters and the sums between batches."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fastopt.compat.dynamo import never_compiled
from fastopt.compat.grad_scaler import leave_scaling_to, scale_and_overflow
from fastopt.core import backends, config, sharding
from fastopt.core.batch import Batch, Operands
from fastopt.core.declarations import Algorithm, Slot
from fastopt.core.optimizer import Group, Optimizer
from fastopt.core.plan import Plan
from fastopt.core.stages import Clipping, OverAllTensors, Stages, Step

_GRAD = attrgetter("grad")


class FirstOrderOptimizer(Optimizer):
    """A subclass names its `_algorithm`, and passes its settings on as `defaults`."""

    _algorithm: ClassVar[Algorithm]
    _switches: ClassVar[list[str]]  # the settings that turn slots on

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if hasattr(cls, "_algorithm"):
            cls._counter, cls._needs_whole_tensors = cls._algorithm.group_counter, cls._algorithm.needs_norms
            cls._switches = [slot.only_if for slot in cls._algorithm.slots if slot.only_if]

    def __init__(self, params: Any, defaults: Group, backend: str, compensate: bool, fused_amp: bool) -> None:
        super().__init__(params, defaults, backend, compensate)
        leave_scaling_to(self, fused_amp)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, after running `closure`, whose result is returned."""
        result = self._run_closure(closure)
        self._step()
        return result

    def _config(self, group: Group) -> Any:
        if group.get("differentiable"):
            raise ValueError("differentiable=True is not supported, as the step is in place. Use torch.optim's class.")
        return config.read(self._algorithm.config, group)

    def _slots(self, group: Group) -> Sequence[Slot]:
        slots = self._algorithm.slots
        return [slot for slot in slots if slot.kind != "group counter" and (not slot.only_if or group[slot.only_if])]

    def _clipping(self, plan: Plan, configs: list[Any]) -> Clipping | None:
        return None

    def _sum_over_all(self, plan: Plan, values: dict[Batch, Tensor]) -> Tensor:
        return plan.sum_over_all(values)

    @never_compiled  # addresses cannot be traced
    def _step(self) -> None:
        configs = config.read_each(self._algorithm.config, self.param_groups, self._config)
        params, groups = self._listing()
        operands = Operands(params, groups, {"grad": list(map(_GRAD, params))})
        switches = [bool(group[key]) for key in self._switches for group in self.param_groups]
        with torch.no_grad(), self._planned(operands, switches) as plan:
            clipping = self._clipping(plan, configs)
            plan.try_kernels(self.backend, lambda batch: _run_alone(self._stages(plan, batch, configs, clipping)))
            self._run(plan, {batch: self._stages(plan, batch, configs, clipping) for batch in plan.batches})
            for batch in plan.batches:
                increment_version(batch.having("grad", batch.params))

    def _stages(self, plan: Plan, batch: Batch, configs: list[Any], clipping: Clipping | None) -> Stages:
        device, advances, (grad_scale, found_inf) = batch.device, plan.advances[batch], scale_and_overflow(self)
        counters = plan.counters if all(advances) else [counter.to(device) for counter in plan.counters]
        scaling = _float_on(device, grad_scale), _float_on(device, found_inf)
        step = Step(config.with_rates_on(device, configs), counters, advances, *scaling, clipping)
        return backends.module(batch.backend, "first_order").take_step(batch, self._algorithm, step)

    def _run(self, plan: Plan, stages: dict[Batch, Stages]) -> None:
        """Take all batches through their stages together, answering what they ask for in between."""
        answers: dict[Batch, Any] = dict.fromkeys(stages)
        while True:
            requests = {}
            for batch, answer in answers.items():
                try:
                    requests[batch] = stages[batch].send(answer)
                except StopIteration:
                    continue
            if not requests:
                return
            values = {batch: request.values for batch, request in requests.items()}
            if any(isinstance(request, OverAllTensors) for request in requests.values()):
                total = self._sum_over_all(plan, values)
                answers = {batch: total if total is value else total.to(value) for batch, value in values.items()}
            else:
                answers = plan.sum_over_shards(values)


def _run_alone(stages: Stages) -> None:
    with suppress(StopIteration):
        request = next(stages)
        while True:
            request = stages.send(request.values)


def _float_on(device: torch.device, value: Any) -> Tensor | None:
    if value is None:
        return None
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=torch.float32, device=device) if value else None
    return sharding.local(value).to(device, torch.float32).reshape(())
