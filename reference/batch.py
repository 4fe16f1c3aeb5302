"""What a class hands to either backend, and what a backend asks back."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

Row = dict[str, Any]


@dataclass
class Batch:
    """Tensors that share a device, their dtypes and a backend, and never a weight's memory.

    The tensors are bound for one step. Their layouts, and the addresses in `held`, stay the same
    for as long as the batch lives, so a backend may keep what it derives from them in `cache`.
    """

    device: torch.device
    groups: list[int]
    sizes: list[int]  # of the whole tensor, where this rank has a shard
    counted: list[bool]  # False where another rank adds the same values to a sum
    sharded: bool = False
    vectors: list[int] = field(default_factory=list)  # in a merge, what each tensor's sums count toward
    held: dict[str, list[Tensor]] = field(default_factory=dict)  # "weight" and the state
    given: dict[str, list[Any]] = field(default_factory=dict)  # new at each step; a tensor or None
    cache: Any = None

    def rows(self) -> Iterator[Row]:
        """Yield each weight with its state and gradients, by name."""
        columns = self.held | self.given
        return (dict(zip(columns, tensors)) for tensors in zip(*columns.values()))


class Step(NamedTuple):
    """The scalars of one first-order step, all on the batch's device."""

    counters: list[Tensor]  # each group's count before this step; empty if the algorithm has none
    advances: list[bool]  # whether this batch is the one that increments that counter
    grad_scale: Tensor | None
    found_inf: Tensor | None


class Total(NamedTuple):
    """Asks for the sum of `values` over all batches and ranks."""

    values: Tensor


class PerTensor(NamedTuple):
    """Asks for `values`, a row per tensor, summed over the ranks that hold its shards."""

    values: Tensor


# A first-order step yields wherever it needs a sum that reaches beyond its own batch.
Stages = Generator[Total | PerTensor, Tensor, None]
