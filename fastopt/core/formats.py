"""The ways to store a value, and the slots that each takes. The equations see float32 whatever the format."""

import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastopt.core import checks, sharding
from fastopt.core.declarations import BLOCK, Slot, blocked_axis, scales_shape, working_dtype

HALVES = (torch.bfloat16, torch.float16)

_FEWEST_ELEMENTS = 4096  # smaller tensors hold too little of a model's memory to be worth 8 bits
LARGEST_UNIT = 2.0**127  # of an 8-bit code. It stands in for an infinite one, so that a code of zero still means zero
LARGEST_SEED = 2**28 - 1
SEED_STRIDE = 0x9E3779B  # added to a seed at step 1, so that a count that is reset in place draws new bits too

REMAINDER = Slot("remainder", dtype=torch.int16, kind="remainder", optional=True, stores="weight")
SEED = Slot("seed", (), torch.int64, kind="seed", optional=True)  # of a stochastic weight; 0 until it is drawn
AVERAGE_UPDATES = Slot("ema_updates", (), torch.int64, optional=True)  # of the average of a weight


class Formats:
    """The formats that an optimizer has been asked for. Every class can keep remainders, and a family may add more."""

    _other_compensations: ClassVar[tuple[str, ...]] = ()

    def __init__(self, compensate: bool | str) -> None:
        self.compensate = compensate

    def check(self) -> None:
        if isinstance(self.compensate, str):
            checks.choice("compensate", self.compensate, (True, False, *self._other_compensations))
        else:
            checks.flag("compensate", self.compensate)

    def slots_of_weight(self, param: Tensor) -> tuple[Slot, ...]:
        return (REMAINDER,) if self.compensate and param.dtype in HALVES else ()

    def converted(self, param: Tensor, state: dict[str, Any], slots: Sequence[Slot]) -> dict[str, Any]:
        """The state in the formats of those slots. `state` stays as it is."""
        return state

    def as_saved(self, saved: dict[str, Any], slots: Sequence[Slot]) -> tuple[dict[str, Any], Sequence[Slot]]:
        """A checkpoint's state for a parameter with those slots, and the slots of the formats that it came in."""
        return saved, slots


def has_a_stray_remainder(param: Tensor, state: dict[str, Any]) -> bool:
    """Whether the parameter has left 16 bits, and its remainder has not yet been added to it."""
    return param.dtype in (torch.float32, torch.float64) and isinstance(state.get(REMAINDER.key), Tensor)


def codes_and_scales(slot: Slot) -> tuple[Slot, Slot]:
    """The two slots of an 8-bit moment. They have new keys, or `dcp.load` would take codes for moments."""
    dtype = torch.int8 if slot.moment == 1 else torch.uint8
    return (
        Slot(f"{slot.key}_codes", dtype=dtype, kind="codes", stores=slot.key),
        Slot(f"{slot.key}_scales", dtype=torch.float32, kind="scales", stores=slot.key),
    )


def suits_8_bits(param: Tensor) -> bool:
    return working_dtype(param.dtype) == torch.float32 and _divides_into_blocks(param)


def _divides_into_blocks(param: Tensor) -> bool:
    """Whether each shard holds whole blocks. That is judged by the whole tensor, so that all ranks agree."""
    axis = blocked_axis(param.shape)
    if not axis or param.numel() < _FEWEST_ELEMENTS:
        return False
    cuts = [(dim, parts) for dim, parts in sharding.cuts(param) if dim >= axis]
    if not cuts:
        return True
    (dim, parts), *others = cuts
    shard = math.ceil(param.shape[axis] / parts) * math.prod(param.shape[axis + 1 :])
    return dim == axis and not others and shard == math.ceil(scales_shape(param.shape)[-1] / parts) * BLOCK


def in_8_bits(slots: Iterable[Slot]) -> tuple[Slot, ...]:
    return tuple(part for slot in slots for part in (codes_and_scales(slot) if slot.moment else (slot,)))


def part_of(slots: Iterable[Slot], column: str, kind: str) -> str:
    """The key of the slot of that kind which helps to store a column, or "" if there is none."""
    return next((slot.key for slot in slots if (slot.stores, slot.kind) == (column, kind)), "")


def noise_factor(column: str) -> int:
    """An odd number that turns an element's one hash into random bits of that column's own."""
    return zlib.crc32(column.encode()) >> 1 | 1
