"""The step that every first-order class shares: its settings, closures and formats."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastopt.compat import callers
from fastopt.compat.dynamo import never_compiled
from fastopt.compat.grad_scaler import leave_scaling_to, scale_and_overflow
from fastopt.core import checks, config, driver, formats
from fastopt.core.batch import Batch, Operands
from fastopt.core.declarations import STEP, Algorithm, Slot
from fastopt.core.optimizer import Group, Optimizer
from fastopt.core.plan import Plan
from fastopt.core.stages import Clipping, Step
from fastopt.core.state import has_form
from fastopt.first_order import conversion, float32_weights
from fastopt.kernels import cuda

_GRAD = attrgetter("grad")


class FirstOrderOptimizer(Optimizer):
    """A subclass names its `_algorithm`, and passes its settings on as `defaults`."""

    _algorithm: ClassVar[Algorithm]
    _compensations = (True, False, formats.STOCHASTIC)
    _switches: ClassVar[list[str]]  # the settings that turn slots on

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if hasattr(cls, "_algorithm"):
            cls._counter, cls._needs_whole_tensors = cls._algorithm.group_counter, cls._algorithm.needs_norms
            cls._switches = [slot.only_if for slot in cls._algorithm.slots if slot.only_if]

    def __init__(
        self,
        params: Any,
        defaults: Group,
        backend: str,
        compensate: bool | str,
        fused_amp: bool,
        moments: str = "float32",
    ) -> None:
        self.moments = moments
        self._is_a_partition = (group := callers.zero_group()) is not None and group.size() > 1
        super().__init__(params, defaults, backend, compensate)
        leave_scaling_to(self, checks.flag("fused_amp", fused_amp))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. `.grad` is left as it is.

        Returns:
            What `closure` returned, or `None`.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.AdamW(model.parameters())
            >>> model(torch.randn(4, 8)).square().mean().backward()
            >>> optimizer.step()
        """
        result = self._run_closure(closure)
        self._step()
        return result

    @never_compiled
    def float32_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """Return `model.state_dict()` with each 16-bit parameter in float32, including what rounding dropped from it.

        Args:
            model: The module whose parameters the optimizer trains.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2, dtype=torch.bfloat16)
            >>> optimizer = fastopt.AdamW(model.parameters())
            >>> optimizer.float32_state_dict(model)["weight"].dtype
            torch.float32
        """
        self._refuse_a_partition("float32_state_dict")
        self._follow_swapped_parameters()
        with torch.no_grad():
            return float32_weights.state_dict(model, self._float32_weight)

    @never_compiled
    def load_float32_state_dict(self, model: nn.Module, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load weights as `model.load_state_dict` does, and keep what rounding to 16 bits drops from trained ones.

        Args:
            model: The module whose parameters the optimizer trains.
            state_dict: The model's weights, usually in float32.
            strict: Whether a missing or extra name is an error.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2, dtype=torch.bfloat16)
            >>> optimizer = fastopt.AdamW(model.parameters())
            >>> optimizer.load_float32_state_dict(model, torch.nn.Linear(8, 2).state_dict())
            <All keys matched successfully>
        """
        self._follow_swapped_parameters()
        groups = {param: group for group in self.param_groups for param in group["params"]}

        def remainder_of(param: Tensor) -> Tensor | None:
            state = self.state.get(param) or {}
            if param not in groups or not self._has_remainder(param) or not (param.requires_grad or state):
                return None
            slots = self._all_slots(param, groups[param])
            if not has_form(param, state, slots):
                self._store({param: self._fit(param, state, slots, set())})
            return self.state[param][formats.REMAINDER.key]

        with torch.no_grad():
            return float32_weights.load(model, state_dict, strict, remainder_of)

    def _float32_weight(self, param: Tensor) -> Tensor:
        return float32_weights.exact(param, self.state.get(param, {}).get(formats.REMAINDER.key))

    def _refuse_a_partition(self, method: str) -> None:
        if self._is_a_partition:
            raise RuntimeError(
                f"Under ZeroRedundancyOptimizer each rank has the state of only some parameters, so {method}() would "
                "mix two kinds of weights. Load the consolidated state_dict() into a plain optimizer, and use that."
            )

    def _check_group(self, group: Group) -> None:
        self._moments_of(group)
        super()._check_group(group)

    def _moments_of(self, group: Group) -> str:
        return checks.choice("moments", group.get("moments", self.moments), formats.MOMENTS)

    def _config(self, group: Group) -> Any:
        if checks.flag("differentiable", group.get("differentiable")):
            raise ValueError("differentiable=True is not supported, as the step is in place. Use torch.optim's class.")
        return config.read(self._algorithm.config, group)

    def _slots(self, group: Group) -> Sequence[Slot]:
        slots = self._algorithm.slots
        return [slot for slot in slots if slot.kind != "group counter" and (not slot.only_if or group[slot.only_if])]

    def _all_slots(self, param: Tensor, group: Group) -> tuple[Slot, ...]:
        slots = super()._all_slots(param, group)
        is_coded = self._moments_of(group) == "8bit" and formats.suits_8_bits(param)
        if (is_coded or self._is_stochastic(param)) and all(slot.key != STEP.key for slot in self._algorithm.slots):
            slots += (STEP._replace(optional=True),)  # random bits need a count
        return formats.in_8_bits(slots) if is_coded else slots

    def _saved_slots(self, saved: dict[str, Any], param: Tensor, group: Group) -> Sequence[Slot]:
        slots = super()._all_slots(param, group)
        coded = formats.in_8_bits(slots)
        return coded if any(slot.kind == "codes" and slot.key in saved for slot in coded) else slots

    def _fit(self, param: Tensor, state: dict[str, Any], slots: Sequence[Slot], taken: set[int]) -> dict[str, Any]:
        return super()._fit(param, conversion.converted(param, state, self._algorithm.slots, slots), slots, taken)

    def _clipping(self, plan: Plan, configs: list[Any]) -> Clipping | None:
        return None

    def _sum_over_all(self, plan: Plan, values: dict[Batch, Tensor]) -> Tensor:
        return plan.sum_over_all(values)

    def _refuse_a_partial_capture(self, plan: Plan) -> None:
        for batch in plan.batches:
            if not cuda.is_capturing(batch.device):
                raise RuntimeError(
                    f"{self._name} has parameters on {batch.device}, which a replay of this CUDA graph would not step. "
                    "Give them an optimizer of their own, and step that outside the graph."
                )

    @never_compiled  # addresses cannot be traced
    def _step(self) -> None:
        configs = config.read_each(self._algorithm.config, self.param_groups, self._config)
        params, groups = self._listing()
        operands = Operands(params, groups, {"grad": list(map(_GRAD, params))})
        switches = [bool(group[key]) for key in self._switches for group in self.param_groups]
        moments = [group.get("moments", self.moments) for group in self.param_groups]
        with torch.set_grad_enabled(False), self._planned(operands, switches, moments) as plan:
            if cuda.is_in_a_capture():
                self._refuse_a_partial_capture(plan)
            step = Step(configs, [], [], *scale_and_overflow(self), self._clipping(plan, configs))
            driver.rehearse(plan, self._algorithm, step, self.backend)
            driver.run(plan, self._algorithm, step, self._sum_over_all)
