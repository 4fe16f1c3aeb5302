"""The step that LAMB, RAdam and RangerLars share: closures, loss scaling, counters and the exchanges."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastopt.core import backends, checks, sharding
from fastopt.core.optimizer import Optimizer
from fastopt.core.plan import Part, Plan, Roster
from fastopt.core.rates import rates_on
from fastopt.core.state import Slot
from fastopt.reference.batch import Batch, Stages, Step, Total

_GRAD = attrgetter("grad")
MOMENTS = (Slot("exp_avg"), Slot("exp_avg_sq"))
STEP = Slot("step", (), torch.float32)
DIAGNOSTICS = (
    Slot("weight_norm", (), diagnostic=True),
    Slot("adam_norm", (), diagnostic=True),
    Slot("trust_ratio", (), initial=1.0, diagnostic=True),
)


def adam_settings(group: dict[str, Any]) -> tuple[Tensor | float, float, float, float, float]:
    """lr, β₁, β₂, ε and the weight decay."""
    return (
        checks.learning_rate(group["lr"]),
        *checks.betas(group["betas"]),
        checks.NON_NEGATIVE.check("eps", group["eps"], "epsilon value"),
        checks.NON_NEGATIVE.check("weight_decay", group["weight_decay"], "weight_decay value"),
    )


class FirstOrderOptimizer(Optimizer):
    _algorithm: ClassVar[str]  # the name of its module, and of the function there, in either backend
    _required_state: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq")

    def __init__(self, params: Any, defaults: dict[str, Any], backend: str, compensate: bool, fused_amp: bool) -> None:
        super().__init__(params, defaults, backend, compensate)
        self._step_supports_amp_scaling = fused_amp  # the name that GradScaler looks for

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, after running `closure`, whose result is returned."""
        result = self._run_closure(closure)
        self._step()
        return result

    @torch._disable_dynamo  # addresses cannot be traced
    def _step(self) -> None:
        settings = list(map(self._settings, self.param_groups))
        params, groups = self._listing()
        roster = Roster(params, groups, {"grad": list(map(_GRAD, params))})
        with torch.no_grad(), self._planned(roster) as plan:
            arguments = self._arguments(plan, settings)
            stages = [
                part.function(self._algorithm)(
                    part.batch, rates_on(part.batch.device, settings), self._scalars(part, advances), *arguments
                )
                for part, advances in zip(plan.parts, self._advances)
            ]
            self._run(plan, dict(enumerate(stages)))
            for part in plan.parts:
                torch.autograd.graph.increment_version(part.params)

    def _arguments(self, plan: Plan, settings: list[Any]) -> tuple:
        """What the algorithm's function takes after the step's scalars."""
        return ()

    def _complete_plan(self, plan: Plan, roster: Roster) -> None:
        """Have each counter advanced by the last part on its device, when the others have read it."""
        devices = [counter.device for counter in self._counters()]
        for device in dict.fromkeys(devices):
            if all(part.batch.device != device for part in plan.parts):
                plan.parts.append(Part(Batch(device, [], [], []), backends.REFERENCE, [], []))
        last = {part.batch.device: part for part in plan.parts}
        self._advances = [[last[device] is part for device in devices] for part in plan.parts]

    def _scalars(self, part: Part, advances: list[bool]) -> Step:
        device, counters = part.batch.device, self._counters()
        if not all(advances):
            counters = [counter.to(device) for counter in counters]
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        return Step(counters, advances, _float_on(device, scale), _float_on(device, found_inf))

    def _run(self, plan: Plan, stages: dict[int, Stages]) -> None:
        """Take all parts through their stages together, answering what they ask for in between."""
        answers: dict[int, Any] = dict.fromkeys(stages)
        while answers:
            requests = {}
            for place, answer in answers.items():
                try:
                    requests[place] = stages[place].send(answer)
                except StopIteration:
                    continue
            values = {place: request.values for place, request in requests.items()}
            if any(isinstance(request, Total) for request in requests.values()):
                total = self._total(plan, values)
                answers = {place: total.to(value) for place, value in values.items()}
            else:
                answers = plan.sum_over_shards(values)

    def _total(self, plan: Plan, values: dict[int, Tensor]) -> Tensor:
        return plan.total(values)


def _float_on(device: torch.device, value: Any) -> Tensor | None:
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=torch.float32, device=device) if value else None
    return sharding.local(value).to(device, torch.float32).reshape(())
