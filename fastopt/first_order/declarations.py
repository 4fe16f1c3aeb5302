"""What a first-order class hands to either backend for one step, and what a backend asks back."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.core.declarations import Algorithm
from fastopt.core.sharding import GroupHandle

MAX_TRUST_RATIO = 10.0  # in RangerLars


class Part(NamedTuple):
    """One of an optimizer's algorithms, at one step."""

    algorithm: Algorithm
    configs: list[Any]  # for each group


class Clipping(NamedTuple):
    """What to do with G, the norm of all gradients together."""

    max_norm: float  # infinite for no clipping
    skip_nonfinite: bool
    grad_norm: Tensor  # receives G, from a batch on its device

    @property
    def largest_square(self) -> float:
        """A larger G² counts as infinite. A step that is taken with it could leave v infinite for good."""
        return torch.finfo(self.grad_norm.dtype).max if self.skip_nonfinite else math.inf


class Averaging(NamedTuple):
    """How one group keeps an average of its weights."""

    decay: float
    warms_up: bool


class Step(NamedTuple):
    """What holds for all of a step's batches. The driver fills in the last three fields for each."""

    grad_scale: Tensor | None
    found_inf: Tensor | None
    clipping: Clipping | None
    averaging: Sequence[Averaging | None] = ()  # for each group, if any keeps an average of its weights
    shortcut: "Shortcut | None" = None
    replicas: GroupHandle | None = None  # ranks that have the same matrices, and share the work on them
    host_states: Mapping[int, Any] = {}  # by a matrix's place, a NamedTuple of state that no sweep reads
    configs: Sequence[Any] = ()  # for each group
    counters: Sequence[Tensor] = ()  # each group's count before this step; empty if the algorithm has none
    advances: Sequence[bool] = ()  # whether this batch is the one that increments that counter


class OverAllTensors(NamedTuple):
    """Asks for the sum of `values` over all batches and ranks."""

    values: Tensor


class OverShards(NamedTuple):
    """Asks for the sum of `values` over the ranks that hold the other shards of this batch's tensors, or matrices."""

    values: Tensor


# A step yields wherever it needs a sum that reaches beyond its own batch.
Stages = Generator[OverAllTensors | OverShards, Tensor, None]


class Shortcut(NamedTuple):
    """A faster way than the reference to take some batches' steps."""

    can_take: Callable[[Any, Step], bool]  # (batch, step)
    take_step: Callable[[Any, Step], Stages]
