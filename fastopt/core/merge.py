"""What a multi-task class hands to either backend for one merge.

A batch has a column of gradients for each task, then "earlier", a `.grad` to add to, and "output".
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


@functools.cache
def task_columns(tasks: int) -> tuple[str, ...]:
    return tuple(f"task{task}" for task in range(tasks))


class Merge(NamedTuple):
    tasks: int
    vectors: int  # the last is for parameters that are not managed
    pairs: bool  # whether the statistics are the Gram matrix's lower triangle, or only its diagonal
    configs: Sequence[Any] = ()  # for each group
    mean: bool = False  # divide by the number of tasks where all of them reach
    scale: Tensor | None = None  # of the losses
    merges: Tensor | None = None  # a counter of finite merges, for this batch to advance

    @property
    def entries(self) -> int:
        return self.tasks * (self.tasks + 1) // 2 if self.pairs else self.tasks
