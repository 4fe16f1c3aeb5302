"""The first stage of every multi-task merge: the tasks' Gram matrix, or only their norms.

It runs in float64: a float32 Gram matrix has no digits left for nearly opposite gradients.
"""

import torch
from torch import Tensor

from fastopt.core.batch import Batch
from fastopt.core.declarations import scalar_dtype
from fastopt.multi_task.declarations import Merge
from fastopt.reference.engine.tasks import pieces


def statistics(batch: Batch, merge: Merge) -> Tensor:
    """The batch's share of the merge's `sums`."""
    gram = torch.zeros(
        merge.group_count, merge.tasks, merge.tasks, dtype=scalar_dtype(batch.device), device=batch.device
    )
    for place, row in batch.rows(having="output"):
        if batch.counted[place]:
            for _, piece in pieces(row, merge.tasks):
                gram[batch.merge_groups[place]].addmm_(piece, piece.T)
    if merge.pairs:
        i, j = torch.tril_indices(merge.tasks, merge.tasks, device=batch.device)
        entries = gram[:, i, j]
    else:
        entries = gram.diagonal(dim1=1, dim2=2)
    return merge.flagged(entries)
