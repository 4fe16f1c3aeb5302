"""The seed of each stochastic weight's random bits, which is a checksum of the weight before its first step.

Without it, every new optimizer would draw the bits of the last one, and a weight that those did not move would never
move. Seeds stay on the device, so that drawing one needs no wait, and a CUDA graph sees one that is loaded.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastopt.compat import fsdp
from fastopt.core import checkpoint, sharding
from fastopt.core.batch import Batch
from fastopt.core.plan import Plan
from fastopt.reference import pieces

KEY = "rounding_seeds"  # in a checkpoint's groups
_LARGEST = 2**28 - 1  # in a float64, this stays below half of float32's last bit
_CARRIERS = ("step", "weight_norm")  # LAMB counts its steps in the groups


class Seeds:
    def __init__(self) -> None:
        self._tensors: dict[Tensor, Tensor] = {}
        self._settled: set[Tensor] = set()  # the parameters whose seeds have been drawn or loaded
        self.are_due = False

    def number_of(self, param: Tensor) -> int:
        seed = self._tensors.get(param)
        return 0 if seed is None or seed.is_meta else int(seed)

    def assign(self, param: Tensor, seed: int | None) -> None:
        """With None, the next step draws one."""
        if seed is None:
            self._settled.discard(param)
            self.are_due = True
        else:
            self._tensor_of(param).fill_(seed)
            self._settled.add(param)

    def hand_over(self, old: Tensor, new: Tensor) -> None:
        self.assign(new, self.number_of(old) if old in self._settled else None)

    def give_to(self, plan: Plan, states: Mapping[Any, Any]) -> None:
        self._tensors = {param: seed for param, seed in self._tensors.items() if param in states}
        self._settled.intersection_update(self._tensors)
        for batch in plan.batches:
            batch.seeds = list(map(self._tensor_of, batch.params)) if batch.signature.stochastic else []
        self.are_due = bool(self._tensors)

    def draw(self, plan: Plan) -> None:
        """For the plan's members that have none yet."""
        due = {batch: places for batch in plan.batches if (places := self._unsettled_in(batch))}
        sums = {batch: torch.stack([_sums(batch, place) for place in places]) for batch, places in due.items()}
        sharded = {batch: own for batch, own in sums.items() if batch.mesh_sum is not None}
        for batch, totals in (sums | plan.sum_over_shards(sharded)).items():
            checksums = (totals[:, 0] & 0x3FFF) << 14 | totals[:, 1] & 0x3FFF
            for place, checksum in zip(due[batch], checksums):
                batch.seeds[place].copy_(checksum)
                self._settled.add(batch.params[place])
        self.are_due = False

    def _unsettled_in(self, batch: Batch) -> list[int]:
        return [place for place, param in enumerate(batch.params) if batch.seeds and param not in self._settled]

    def _tensor_of(self, param: Tensor) -> Tensor:
        if param not in self._tensors or self._tensors[param].device != param.device:
            with torch.inference_mode(False):
                self._tensors[param] = torch.full((), self.number_of(param), dtype=torch.int64, device=param.device)
        return self._tensors[param]


def _sums(batch: Batch, place: int) -> Tensor:
    """Of a shard's bits and their squares, which wrap around and so add up alike over any shards."""
    bits = batch.columns["weight"][place].detach().view(torch.int16)
    sums = torch.zeros(2, dtype=torch.int64, device=batch.device)
    # FSDP1 saves one count for all pieces of a parameter, so their seeds must agree.
    if batch.counted[place] and not fsdp.is_flattened(batch.params[place]):
        for span in pieces.spans(bits, None):
            piece = bits[span.elements]
            sums += torch.stack([piece.sum(dtype=torch.int16), (piece * piece).sum(dtype=torch.int16)])
    return sums


# In checkpoints


def taken_from(owner: str, saved: dict[str, Any]) -> list[int]:
    """Those of a checkpoint's group, out of which it takes them. Older formats have none, which means 0."""
    count = len(saved["params"])
    seeds = saved.pop(KEY, [0] * count)
    if checkpoint.difference(seeds, [0] * count, KEY) or max(seeds, default=0) > _LARGEST:
        raise checkpoint.refuse(owner, f"a group's {KEY!r} is not a list of {count} integers from 0 to {_LARGEST}")
    return list(seeds)


def carrying(state: dict[str, Any], seed: int) -> dict[str, Any]:
    """The state with one scalar in float64, whose lowest bits are the seed. Cast to float32, that is itself again.

    It is for the tools that would drop a new key, or miss it in an older file.
    """
    if (key := _carrier(state)) is None:
        return state
    return state | {key: (state[key].double().view(torch.int64) | seed).view(torch.float64)}


def carried_by(state: Mapping[str, Any]) -> int:
    if (key := _carrier(state)) is None or state[key].dtype != torch.float64 or state[key].is_meta:
        return 0
    return int(sharding.local(state[key]).view(torch.int64)) & _LARGEST


def _carrier(state: Mapping[str, Any]) -> str | None:
    return next((key for key in _CARRIERS if isinstance(state.get(key), Tensor) and state[key].numel() == 1), None)
