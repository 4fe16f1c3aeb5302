"""The smaller formats that the first-order classes offer: which tensors get them, and converting state between them."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastopt.core import checks, sharding
from fastopt.core.declarations import BLOCK, STEP, Group, Slot
from fastopt.core.formats import HALVES, SEED, Formats, codes_and_scales, in_8_bits, suits_8_bits
from fastopt.core.state import conform
from fastopt.reference.engine import eight_bit, pieces

STOCHASTIC = "stochastic"


class FirstOrderFormats(Formats):
    _other_compensations = (STOCHASTIC,)

    def __init__(self, compensate: bool | str, moments: str, declared: Iterable[Slot]) -> None:
        """`declared` are the slots of all of the optimizer's algorithms."""
        super().__init__(compensate)
        self.moments = moments
        self._declared_moments = [slot for slot in declared if slot.moment]

    def moments_of(self, group: Group) -> str:
        allowed = ("float32", "8bit") if self._declared_moments else ("float32",)
        return checks.choice("moments", group.get("moments", self.moments), allowed)

    def slots_of_weight(self, param: Tensor) -> tuple[Slot, ...]:
        if self.compensate == STOCHASTIC:
            return (SEED,) if param.dtype in HALVES else ()
        return super().slots_of_weight(param)

    def has_8_bit_moments(self, param: Tensor, group: Group, has_many_matrices: bool | None = None) -> bool:
        if self.moments_of(group) != "8bit" or not suits_8_bits(param):
            return False
        # A tensor's matrices are stepped apart, so no block may span two.
        return not has_many_matrices or param.shape[-2:].numel() % BLOCK == 0

    def stored(self, param: Tensor, slots: Iterable[Slot], is_coded: bool, has_a_count: bool) -> tuple[Slot, ...]:
        """The slots in which that state of a parameter is stored, with those of its weight."""
        slots = (*slots, *self.slots_of_weight(param))
        if (is_coded or SEED in slots) and not has_a_count:
            slots += (STEP._replace(optional=True),)  # random bits need a count
        return in_8_bits(slots) if is_coded else slots

    def converted(self, param: Tensor, state: dict[str, Any], slots: Sequence[Slot]) -> dict[str, Any]:
        """The state with its moments encoded or decoded. A float32 one beside codes was assigned, and so wins."""
        state = self._without_other_algorithms(state, slots)
        for slot in self._declared_moments:
            codes, scales = codes_and_scales(slot)
            moment = state.pop(slot.key, None) if codes in slots else None
            if moment is not None:
                state[codes.key], state[scales.key] = (conform(param, None, part, set()) for part in (codes, scales))
                _encode(conform(param, moment, slot, set()), state[codes.key], state[scales.key])
            elif codes not in slots and codes.key in state:
                stored = state.pop(codes.key).to(codes.dtype), state.pop(scales.key)
                if state.get(slot.key) is None:
                    state[slot.key] = _decoded(*stored)
                if all(each.key != STEP.key for each in slots):
                    state.pop(STEP.key, None)  # it counted only for the random bits
        return state

    def _without_other_algorithms(self, state: dict[str, Any], slots: Sequence[Slot]) -> dict[str, Any]:
        """A parameter that has changed to an algorithm with other moments starts afresh, count and all."""
        wanted = {slot.stores or slot.key for slot in slots}
        others = [slot for slot in self._declared_moments if slot.key not in wanted and not slot.only_if]
        keys = {slot.key for slot in (*others, *in_8_bits(others))}
        stale = () if keys.isdisjoint(state) else keys | {STEP.key}
        return {key: value for key, value in state.items() if key not in stale}

    def as_saved(self, saved: dict[str, Any], slots: Sequence[Slot]) -> tuple[dict[str, Any], Sequence[Slot]]:
        """A checkpoint's state with each moment in one format, and the slots to check it against.

        `set_state_dict` lays a whole checkpoint over the optimizer's own, so of two formats, that one is stale.
        """
        saved, saved_slots = dict(saved), list(slots)
        for slot in self._declared_moments:
            coded = codes_and_scales(slot)
            wanted, other = (coded, (slot,)) if coded[0] in slots else ((slot,), coded)
            if wanted[0] in slots and other[0].key in saved:
                saved = {key: value for key, value in saved.items() if all(key != each.key for each in wanted)}
                saved_slots = [*(each for each in saved_slots if each not in wanted), *other]
        return saved, saved_slots


def lost_8_bits(params: list[Tensor]) -> str | None:
    """A warning, if most elements of the parameters that ask for 8-bit moments do not get them."""
    trained = [p for p in params if (p.requires_grad or p.grad is not None) and not nn.parameter.is_lazy(p)]
    total, coded = sum(map(Tensor.numel, trained)), sum(map(Tensor.numel, filter(suits_8_bits, trained)))
    if 2 * coded >= total:
        return None
    if all(param.dim() == 1 for param in trained):
        cause = "These are all vectors. If FSDP1 or DeepSpeed's ZeRO has flattened them, use FSDP2 or DDP instead"
    else:
        cause = (
            "It takes a real tensor of at most 32 bits, with two or more axes, at least 4,096 elements, and rows whose "
            'length is a multiple of 32. Give the others a group with "moments": "float32"'
        )
    return f'moments="8bit" applies to only {coded / total:.0%} of the elements, and the rest save no memory. {cause}.'


def _encode(*tensors: Tensor) -> None:
    moment, codes, scales = map(sharding.local, tensors)
    for _, elements, blocks in pieces.spans(moment, scales):
        eight_bit.encode(
            moment[elements], codes[elements], scales[blocks], uniform=torch.full_like(moment[elements], 0.5)
        )


def _decoded(codes: Tensor, scales: Tensor) -> Tensor:
    with torch.inference_mode(False):
        whole = torch.empty_like(codes, dtype=torch.float32)
    moment, codes, scales = map(sharding.local, (whole, codes, sharding.placed_like(scales, codes)))
    for _, elements, blocks in pieces.spans(moment, scales):
        moment[elements] = eight_bit.decode(codes[elements], scales[blocks].to(moment))
    return whole
