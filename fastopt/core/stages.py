"""What a first-order class hands to either backend for one step, and what a backend asks back."""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Clipping(NamedTuple):
    """What to do with G, the norm of all gradients together."""

    max_norm: float  # infinite for no clipping
    skip_nonfinite: bool
    grad_norm: Tensor  # receives G, from a batch on its device


class Step(NamedTuple):
    """When a backend gets it, its tensors are on the batch's device."""

    configs: list[Any]  # for each group
    counters: list[Tensor]  # each group's count before this step; empty if the algorithm has none
    advances: list[bool]  # whether this batch is the one that increments that counter
    grad_scale: Tensor | None
    found_inf: Tensor | None
    clipping: Clipping | None
    preconditioners: Mapping[int, Callable[[Tensor, Tensor], Tensor]] = {}  # (m, out), by the parameter's place
    ema_decays: Sequence[float | None] = ()  # for each group, if any keeps an average of its weights
    shortcut: "Shortcut | None" = None


class OverAllTensors(NamedTuple):
    """Asks for the sum of `values` over all batches and ranks."""

    values: Tensor


class OverShards(NamedTuple):
    """Asks for the sum of `values` over the ranks that hold the other shards of this batch's tensors."""

    values: Tensor


# A step yields wherever it needs a sum that reaches beyond its own batch.
Stages = Generator[OverAllTensors | OverShards, Tensor, None]


class Shortcut(NamedTuple):
    """A faster way than the reference to take some batches' steps."""

    can_take: Callable[[Any, Step], bool]  # (batch, step)
    take_step: Callable[[Any, Step], Stages]
