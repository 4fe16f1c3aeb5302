"""The first and last stage of every multi-task merge: the tasks' statistics, and their weighted sum.

A batch is given a column per task, then "earlier", a `.grad` to add to, and "output". Both stages run
in float64: a float32 Gram matrix has no digits left for nearly opposite gradients.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.reference.batch import Batch, Row
from fastopt.reference.layout import lies_like, memory_order
from fastopt.reference.precision import scalar_dtype

_PIECE = 1 << 18  # elements converted at a time, over all tasks


class Merge(NamedTuple):
    tasks: int
    vectors: int  # the last is for parameters that are not managed
    pairs: bool  # whether the statistics are the Gram matrix's lower triangle, or only its diagonal
    settings: Sequence[Any] = ()  # per group
    mean: bool = False  # divide by the number of tasks where all of them reach
    scale: Tensor | None = None  # of the losses
    merges: Tensor | None = None  # a counter of finite merges, for this batch to advance

    @property
    def entries(self) -> int:
        return self.tasks * (self.tasks + 1) // 2 if self.pairs else self.tasks


def statistics(batch: Batch, merge: Merge) -> Tensor:
    """Each vector's entries in turn, and then a number that is not zero if any of them is not finite."""
    gram = torch.zeros(merge.vectors, merge.tasks, merge.tasks, dtype=scalar_dtype(batch.device), device=batch.device)
    for row, vector, counted in zip(batch.rows(), batch.vectors, batch.counted):
        if counted:
            for _, piece in _pieces(row, merge.tasks):
                gram[vector].addmm_(piece, piece.T)
    if merge.pairs:
        i, j = torch.tril_indices(merge.tasks, merge.tasks, device=batch.device)
        entries = gram[:, i, j]
    else:
        entries = gram.diagonal(dim1=1, dim2=2)
    return torch.cat([entries.reshape(-1), (~entries.isfinite()).any().reshape(1)])


def combine(batch: Batch, merge: Merge, sums: Tensor, weights: Tensor) -> None:
    """output ← earlier + Σₖ weights[vector, k] · gₖ."""
    for row, vector in zip(batch.rows(), batch.vectors):
        own = weights[vector]
        if merge.mean and all(row[str(task)] is not None for task in range(merge.tasks)):
            own = own / merge.tasks
        output, earlier = memory_order(row["output"]), _flat(row, "earlier")
        for span, piece in _pieces(row, merge.tasks):
            output[span] = own @ piece if earlier is None else own @ piece + earlier[span]
    if merge.merges is not None:
        merge.merges.add_(sums[-1] == 0)


def _flat(row: Row, name: str) -> Tensor | None:
    """A column's tensor as a vector in the output's order."""
    tensor, output = row[name], row["output"]
    if tensor is None:
        return None
    return memory_order(
        tensor if lies_like(tensor, output) else torch.empty_like(output, dtype=tensor.dtype).copy_(tensor)
    )


def _pieces(row: Row, tasks: int) -> Iterator[tuple[slice, Tensor]]:
    """Spans of a tensor's elements, each with the tasks' gradients there as the rows of a matrix."""
    output, grads = row["output"], [_flat(row, str(task)) for task in range(tasks)]
    length = max(1, min(output.numel(), _PIECE // tasks))
    buffer = output.new_zeros(tasks, length, dtype=scalar_dtype(output.device))
    for start in range(0, output.numel(), length):
        span = slice(start, start + length)
        piece = buffer[:, : output.numel() - start]
        for task, grad in enumerate(grads):
            if grad is not None:
                piece[task] = grad[span]
        yield span, piece
