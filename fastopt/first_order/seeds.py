"""Drawing the seed of each stochastic weight's random bits, which is a checksum of the weight and its first gradient.

Without it, every new optimizer would draw the bits of the last one, and a weight that those did not move would never
move. Seeds stay on the device.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastopt.compat import fsdp
from fastopt.compat.tensors import version_of
from fastopt.core.batch import Batch
from fastopt.core.formats import LARGEST_SEED, SEED
from fastopt.core.plan import Plan
from fastopt.core.state import differs
from fastopt.reference.engine import pieces


class Seeds:
    """Knows which seeds it has drawn, and that nobody has replaced or reset them since. Any other may be 0."""

    def __init__(self) -> None:
        self._drawn: dict[int, tuple[Tensor, int]] = {}  # each with its version, by its id
        self._all_drawn: list[Any] = []  # the seeds' addresses and versions, when none was last found lacking

    def __reduce__(self) -> tuple:
        return Seeds, ()

    def draw(self, plan: Plan, is_skipped: Callable[[], Tensor | None]) -> None:
        """Give a seed to each member that has a gradient and none yet. That waits, if the step can be skipped."""
        batches = [batch for batch in plan.batches if batch.signature.stochastic]
        found = [(batch.addresses[SEED.key], list(map(version_of, batch.columns[SEED.key]))) for batch in batches]
        if found == self._all_drawn:
            return
        earlier, self._drawn = self._drawn, {}
        due: dict[Batch, list[int]] = {}
        for batch, (_, versions) in zip(batches, found):
            for place, (seed, version) in enumerate(zip(batch.columns[SEED.key], versions)):
                if id(seed) in earlier and earlier[id(seed)][1] == version:
                    self._drawn[id(seed)] = seed, version
                elif batch.columns["grad"][place] is not None:
                    due.setdefault(batch, []).append(place)
        self._all_drawn = found if len(self._drawn) == sum(len(batch.params) for batch in batches) else []
        if not due or differs(is_skipped()):
            return

        sums = {batch: torch.stack([_sums(batch, place) for place in places]) for batch, places in due.items()}
        sharded = {batch: shard_sums for batch, shard_sums in sums.items() if batch.mesh_sum is not None}
        for batch, totals in (sums | plan.sum_over_shards(sharded)).items():
            seeds = [batch.columns[SEED.key][place] for place in due[batch]]
            before, checksums = torch.stack(seeds), (totals[:, 0] << 14 | totals[:, 1] & 0x3FFF) & LARGEST_SEED
            for seed, value in zip(seeds, torch.where(before == 0, checksums.clamp(min=1), before)):
                seed.copy_(value)
                self._drawn[id(seed)] = seed, version_of(seed)


def _sums(batch: Batch, place: int) -> Tensor:
    """The sums of a shard's bits and of their squares, which wrap around and so add up alike over any shards."""
    weight, grad = (batch.columns[name][place].detach() for name in ("weight", "grad"))
    sums = torch.zeros(2, dtype=torch.int64, device=batch.device)
    # FSDP1 saves one count for all pieces of a parameter, so their seeds must agree.
    if batch.counted[place] and not fsdp.is_flattened(batch.params[place]):
        for span in pieces.spans(weight, None):
            mantissas = grad[span.elements].to(torch.bfloat16, copy=True).view(torch.int16) & 0x7F  # at any loss scale
            bits = 257 * mantissas + weight[span.elements].view(torch.int16)
            sums += torch.stack([bits.sum(dtype=torch.int16), (bits * bits).sum(dtype=torch.int16)])
    return sums
