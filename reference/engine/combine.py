"""The last stage of every multi-task merge: the weighted sum of the tasks' gradients, worked out in float64."""

from torch import Tensor

from fastopt.core.batch import Batch
from fastopt.core.strides import memory_order
from fastopt.multi_task.declarations import Merge, task_columns
from fastopt.reference.engine.tasks import flat, pieces


def combine(batch: Batch, merge: Merge, sums: Tensor, weights: Tensor) -> None:
    """output ← earlier + Σₖ weights[merge group, k] · gₖ."""
    for place, row in batch.rows(having="output"):
        task_weights = weights[batch.merge_groups[place]]
        if merge.mean and all(row[task] is not None for task in task_columns(merge.tasks)):
            task_weights = task_weights / merge.tasks
        output, earlier = memory_order(row["output"]), flat(row, "earlier")
        for span, piece in pieces(row, merge.tasks):
            output[span] = task_weights @ piece if earlier is None else task_weights @ piece + earlier[span]
    merge.count_if_finite(sums)
