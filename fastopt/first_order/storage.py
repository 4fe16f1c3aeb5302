"""The smaller formats as an optimizer sees them: their slots, their random bits, and their checkpoints."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastopt.core import checkpoint, checks, formats, places, saving
from fastopt.core.batch import Operands, Signature
from fastopt.core.blocks import BLOCK
from fastopt.core.declarations import STEP, Slot
from fastopt.core.groups import Group
from fastopt.core.plan import Plan
from fastopt.first_order import conversion, savings, seeds
from fastopt.first_order.algorithms import WithAlgorithms


class WithFormats(WithAlgorithms):
    _compensations = (True, False, formats.STOCHASTIC)

    def _set_up_formats(self, moments: str) -> None:
        self.moments, self._seeds = moments, seeds.Seeds()

    def _check_group(self, group: Group) -> None:
        self._moments_of(group)
        super()._check_group(group)

    def _moments_of(self, group: Group) -> str:
        return checks.choice("moments", group.get("moments", self.moments), formats.MOMENTS)

    def _all_slots(self, param: Tensor, group: Group) -> tuple[Slot, ...]:
        slots = super()._all_slots(param, group)
        is_coded = self._has_8_bit_moments(param, group)
        has_count = any(slot.key == STEP.key for slot in self._algorithm_of(param, group).slots)
        if (is_coded or self._is_stochastic(param)) and not has_count:
            slots += (STEP._replace(optional=True),)  # random bits need a count
        return formats.in_8_bits(slots) if is_coded else slots

    def _has_8_bit_moments(self, param: Tensor, group: Group) -> bool:
        if self._moments_of(group) != "8bit" or not formats.suits_8_bits(param):
            return False
        # A tensor's matrices are stepped apart, so no block may span two.
        return not self._has_many_matrices(param, group) or param.shape[-2:].numel() % BLOCK == 0

    def _as_loaded(self, saved: dict[str, Any], slots: Sequence[Slot]) -> dict[str, Any]:
        return conversion.without_placeholders(saved, self._declared_slots, slots)

    def _saved_slots(self, saved: dict[str, Any], param: Tensor, group: Group) -> Sequence[Slot]:
        slots = super()._all_slots(param, group)
        coded = formats.in_8_bits(slots)
        return coded if any(slot.kind == "codes" and slot.key in saved for slot in coded) else slots

    def _conform(self, param: Tensor, state: dict[str, Any], slots: Sequence[Slot], taken: set[int]) -> dict[str, Any]:
        state = self._without_other_algorithms(state, slots)
        # ZeRO loads by assigning to `state`, so a seed that a scalar carries may first be met here.
        if self._is_stochastic(param) and (not state or not self._seeds.is_settled(param) or seeds.carried_by(state)):
            self._take_seed(param, state, slots)
        return super()._conform(param, conversion.converted(param, state, self._declared_slots, slots), slots, taken)

    def _hand_over(self, old: Tensor, new: Tensor) -> None:
        super()._hand_over(old, new)
        self._seeds.hand_over(old, new)

    def _take_seed(self, param: Tensor, state: dict[str, Any], slots: Sequence[Slot]) -> None:
        """A run that is under way without one, as from an older checkpoint, goes on with 0."""
        seed = seeds.carried_by(state)
        self._seeds.assign(param, seed if seed or saving.shows_steps(state, slots) else None)

    # Checkpoints

    def _own_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        states = state_dict.get("state", {})
        for group, saved in zip(self.param_groups, state_dict.get("param_groups", ())):
            for param, key in zip(group["params"], saved["params"]):
                if not self._is_stochastic(param) or key not in states:
                    continue
                has_stepped = saving.shows_steps(states[key], self._all_slots(param, group))
                if has_stepped:
                    self._seeds.settle([param])  # a CUDA graph's replays have used the one that was there
                # One that has not stepped makes room too, for `dcp.load` to fill in.
                if (seed := self._seeds.number_of(param)) or not has_stepped:
                    states[key] = seeds.carrying(states[key], seed)
        return state_dict

    def _load(self, state_dict: dict[str, Any]) -> None:
        super()._load(state_dict)
        saved_states = checkpoint.saved_states(self.param_groups, state_dict)
        for (param, saved), group in zip(saved_states, self._params_and_groups()[1]):
            if self._is_stochastic(param):
                self._take_seed(param, saved, self._all_slots(param, self.param_groups[group]))

    # Plans

    def _make_plan(self, operands: Operands, earlier: dict[int, Signature]) -> Plan:
        self._warn_of_lost_savings(operands)
        plan = super()._make_plan(operands, earlier)
        self._seeds.give_to(plan, self.state)
        return plan

    def _members(self, operands: Operands, earlier: dict[int, Signature]) -> dict[int, Signature]:
        """The members come in an order that all ranks share, if sums or matrices are exchanged by it."""
        members = super()._members(operands, earlier)
        has_sums = self._needs_whole_tensors or self.compensate == formats.STOCHASTIC
        is_sharded = any(signature.mesh is not None for signature in members.values())
        if not (has_sums and is_sharded) and self._replicas is None:
            return members
        return {index: members[index] for index in self._agreed_order(operands.params) if index in members}

    def _agreed_order(self, params: list[Tensor]) -> list[int]:
        return places.agreed_order(params, self.param_groups, None)

    def _warn_of_lost_savings(self, operands: Operands) -> None:
        asks = [self._moments_of(group) == "8bit" for group in self.param_groups]
        if message := savings.lost_8_bits([p for p, group in zip(operands.params, operands.groups) if asks[group]]):
            self._notices.say(message, subject="8bit")
        is_unused = self.compensate == formats.STOCHASTIC and not any(map(self._is_stochastic, operands.params))
        if is_unused and not self._needs_whole_tensors and self._has_flat_buffers():
            self._notices.say(savings.FLOAT32_COPIES)
