"""The step that every first-order class shares: its settings, closures and formats."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastopt.compat import callers
from fastopt.compat.dynamo import never_compiled
from fastopt.compat.grad_scaler import leave_scaling_to, scale_and_overflow
from fastopt.core import checkpoint, checks, config, driver, formats, places, saving
from fastopt.core.batch import Batch, Operands, Signature
from fastopt.core.declarations import STEP, Algorithm, Slot
from fastopt.core.optimizer import Group, Optimizer
from fastopt.core.plan import Plan
from fastopt.core.stages import Clipping, Step
from fastopt.core.state import has_form
from fastopt.first_order import conversion, float32_weights, savings, seeds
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
        self._seeds, self._reader = seeds.Seeds(), config.Reader(self._algorithm.config)
        self._places: tuple[list[int], list[int]] = ([], [])  # the ids of a listing, and its agreed places
        super().__init__(params, defaults, backend, compensate)
        self._fused_amp = checks.flag("fused_amp", fused_amp)
        leave_scaling_to(self, self._fused_amp)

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

    def _as_loaded(self, saved: dict[str, Any], slots: Sequence[Slot]) -> dict[str, Any]:
        return conversion.without_placeholders(saved, self._algorithm.slots, slots)

    def _saved_slots(self, saved: dict[str, Any], param: Tensor, group: Group) -> Sequence[Slot]:
        slots = super()._all_slots(param, group)
        coded = formats.in_8_bits(slots)
        return coded if any(slot.kind == "codes" and slot.key in saved for slot in coded) else slots

    def _fit(self, param: Tensor, state: dict[str, Any], slots: Sequence[Slot], taken: set[int]) -> dict[str, Any]:
        # ZeRO loads by assigning to `state`, so a seed that a scalar carries may first be met here.
        if self._is_stochastic(param) and (not state or seeds.carried_by(state)):
            self._seeds.assign(param, seeds.carried_by(state) or None)
        return super()._fit(param, conversion.converted(param, state, self._algorithm.slots, slots), slots, taken)

    def _hand_over(self, old: Tensor, new: Tensor) -> None:
        super()._hand_over(old, new)
        self._seeds.hand_over(old, new)

    # Checkpoints

    def _is_sharded(self) -> bool:
        return self._is_a_partition or super()._is_sharded()

    def _has_used_its_seed(self, param: Tensor, group: Group) -> bool:
        return self._is_stochastic(param) and saving.shows_steps(
            self.state.get(param, {}), self._all_slots(param, group)
        )

    def _own_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        for group, saved in zip(self.param_groups, state_dict.get("param_groups", ())):
            own = [self._seeds.number_of(p) if self._has_used_its_seed(p, group) else 0 for p in group["params"]]
            if any(own):
                saved[seeds.KEY] = own
        return state_dict

    def _portable(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        states = state_dict.get("state", {})
        for group, saved in zip(self.param_groups, state_dict.get("param_groups", ())):
            for param, key, seed in zip(group["params"], saved["params"], seeds.taken_from(self._name, saved)):
                if self._is_stochastic(param) and key in states:
                    states[key] = seeds.carrying(states[key], seed)
        return super()._portable(state_dict)

    def _load(self, state_dict: dict[str, Any]) -> None:
        checkpoint.check_groups(self._name, self.param_groups, state_dict)
        groups = [dict(group) for group in state_dict["param_groups"]]
        listed = [seed for group in groups for seed in seeds.taken_from(self._name, group)]
        super()._load(state_dict | {"param_groups": groups})
        saved_states = checkpoint.saved_states(self.param_groups, state_dict)
        for (param, saved), seed, index in zip(saved_states, listed, self._listing()[1]):
            is_used = self._has_used_its_seed(param, self.param_groups[index])
            self._seeds.assign(param, (seed or seeds.carried_by(saved)) if is_used else None)

    # Steps

    def _make_plan(self, operands: Operands, earlier: dict[int, Signature]) -> Plan:
        self._warn_of_lost_savings(operands)
        plan = super()._make_plan(operands, earlier)
        self._seeds.give_to(plan, self.state)
        for batch in filter(attrgetter("needs_noise"), plan.batches):
            batch.places = list(map(self._agreed_places(operands).__getitem__, batch.indices))
        return plan

    def _members(self, operands: Operands, earlier: dict[int, Signature]) -> dict[int, Signature]:
        """Shards come in an order that all ranks share, since their sums are added up by it."""
        members = super()._members(operands, earlier)
        has_sums = self._needs_whole_tensors or self.compensate == formats.STOCHASTIC
        if not has_sums or all(signature.mesh is None for signature in members.values()):
            return members
        return {index: members[index] for index in sorted(members, key=self._agreed_places(operands).__getitem__)}

    def _agreed_places(self, operands: Operands) -> list[int]:
        if (listing := list(map(id, operands.params))) != self._places[0]:
            self._places = listing, places.agreed_places(operands.params, operands.groups)
        return self._places[1]

    def _warn_of_lost_savings(self, operands: Operands) -> None:
        asks = [self._moments_of(group) == "8bit" for group in self.param_groups]
        if message := savings.lost_8_bits([p for p, group in zip(operands.params, operands.groups) if asks[group]]):
            self._notices.say(message, subject="8bit")
        is_unused = self.compensate == formats.STOCHASTIC and not any(map(self._is_stochastic, operands.params))
        if is_unused and not self._needs_whole_tensors and self._has_flat_buffers():
            self._notices.say(savings.FLOAT32_COPIES)

    def _read_groups(self) -> list[Any]:
        return self._reader(self.param_groups, self._config)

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
        configs = self._read_groups()
        params, groups = self._listing()
        operands = Operands(params, groups, {"grad": list(map(_GRAD, params))})
        switches = [bool(group[key]) for key in self._switches for group in self.param_groups]
        moments = [group.get("moments", self.moments) for group in self.param_groups]
        with torch.set_grad_enabled(False), self._planned(operands, switches, moments) as plan:
            if cuda.is_in_a_capture():
                self._refuse_a_partial_capture(plan)
            elif self._seeds.are_due:
                self._seeds.draw(plan)
            step = Step(configs, [], [], *scale_and_overflow(self), self._clipping(plan, configs))
            driver.rehearse(plan, self._algorithm, step, self.backend)
            driver.run(plan, self._algorithm, step, self._sum_over_all)
