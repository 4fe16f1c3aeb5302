"""What the merger hands to either backend for one merge.

A merge group is the tensors whose gradients count as one vector: the model, a parameter group or one tensor, as
`group_by` says. Each has its own Gram matrix and its own weights.

A batch has a column of gradients for each task, then "earlier", a `.grad` to add to, and "output". The first sweep
gives `sums`: each merge group's entries, and then a number that is not zero if any of them is not finite.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_TASKS = 64  # a set of tasks is the bits of one word

# Gradient Vaccine
MAX_TARGET = 0.99
CANCELLED = 2.0**-48  # ‖h‖² below this share of ‖gᵢ‖² is the Gram matrix's rounding error: h is zero

# UPGrad
REGULARISATION = 1e-4
# A limit on the changes of the active set. It needs about one a task, but rounding could make ties go on for ever.
CHANGES_PER_TASK = 16


@functools.cache
def task_columns(tasks: int) -> tuple[str, ...]:
    return tuple(f"task{task}" for task in range(tasks))


class Merge(NamedTuple):
    tasks: int
    group_count: int  # of merge groups, of which the last is for parameters that are not managed
    pairs: bool  # whether a merge group's entries are its Gram matrix's lower triangle, or only the diagonal
    configs: Sequence[Any] = ()  # for each parameter group
    mean: bool = False  # divide by the number of tasks where all of them reach
    absent: int = 0  # a bit for each task that was given no loss
    scale: Tensor | None = None  # of the losses
    merges: Tensor | None = None  # a counter of finite merges, for this batch to advance

    @property
    def entries(self) -> int:
        return self.tasks * (self.tasks + 1) // 2 if self.pairs else self.tasks

    @staticmethod
    def is_finite(sums: Tensor) -> Tensor:
        return sums[-1] == 0

    @staticmethod
    def flagged(entries: Tensor) -> Tensor:
        """The `sums` that have those entries."""
        return torch.cat([entries.reshape(-1), (~entries.isfinite()).any().reshape(1)])

    def count_if_finite(self, sums: Tensor) -> None:
        if self.merges is not None:
            self.merges.add_(self.is_finite(sums))

    def unscaled(self, sums: Tensor) -> Tensor:
        """A row of entries for each merge group, free of the loss scale."""
        rows = sums[:-1].view(self.group_count, self.entries)
        return rows if self.scale is None else rows / self.scale.to(rows).square()

    def gram(self, sums: Tensor) -> Tensor:
        """The Gram matrix of each managed merge group, free of the loss scale."""
        task = torch.arange(self.tasks, device=sums.device)
        low, high = torch.minimum(task[:, None], task), torch.maximum(task[:, None], task)
        return self.unscaled(sums)[:-1, high * (high + 1) // 2 + low]

    def completed(self, weights: Tensor, sums: Tensor) -> Tensor:
        """The managed merge groups' weights as the second sweep takes them: then the plain sum's, or else all NaN."""
        return torch.cat([weights, sums.new_ones(1, self.tasks)]).masked_fill_(sums[-1] != 0, math.nan)


class Vaccine(NamedTuple):
    """Gradient Vaccine's settings and statistics."""

    targets: Tensor  # as [group_count - 1, tasks, tasks] in memory
    merges: Tensor
    seed: int  # below 2³²
    beta: float
    always: bool  # update a target even where no correction was made
