"""A merge's two sweeps on a batch. They are the same for every method, whose weights come from the reference."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastopt.compiled.expressions import STORED, cast
from fastopt.compiled.table import Table, program_in
from fastopt.core.batch import Batch
from fastopt.multi_task.declarations import Merge, task_columns


class Prepared(NamedTuple):
    table: Table
    program: int


def prepare(batch: Batch, merge: Merge) -> None:
    if batch.table is not None:
        return
    grad, output = batch.dtypes["task0"], batch.dtypes["output"]
    source = f"""
#define TASKS {merge.tasks}
#define PAIRS {int(merge.pairs)}
#define Grad {STORED[grad]}
#define Output {STORED[output]}
#define WIDEN_GRAD(x) {cast(grad, torch.float32, "(x)")}
#define WIDEN_OUTPUT(x) {cast(output, torch.float32, "(x)")}
#define NARROW_OUTPUT(x) {cast(torch.float32, output, "(x)")}
#include "merge.c"
"""
    table = Table(batch, [*task_columns(merge.tasks), "earlier", "output"], having="output")
    batch.table = Prepared(table, program_in(source))


def statistics(batch: Batch, merge: Merge) -> Tensor:
    """The batch's share of the merge's `sums`."""
    table = batch.table.table.bound(batch)
    of_tensors, programs = table.blank_sums(merge.entries), [batch.table.program * each for each in batch.counted]
    table.run(programs, [0] * len(programs), range(1), of_tensors)
    entries = of_tensors.new_zeros(merge.group_count, merge.entries)
    return merge.flagged(entries.index_add_(0, torch.tensor(batch.merge_groups, device="cpu"), of_tensors))


def combine(batch: Batch, merge: Merge, sums: Tensor, weights: Tensor) -> None:
    """output ← earlier + Σₖ weights[merge group, k] · gₖ."""
    table, of_tensors = batch.table.table.bound(batch), weights[batch.merge_groups].contiguous()
    if merge.mean:
        presences = list(filter(None, map(batch.presence, task_columns(merge.tasks))))
        of_tensors[[place for place in range(len(of_tensors)) if all(each[place] for each in presences)]] /= merge.tasks
    rows = range(of_tensors.data_ptr(), of_tensors.data_ptr() + of_tensors.nbytes, 8 * merge.tasks)
    table.run([batch.table.program] * len(rows), rows, range(1, 2), table.blank_sums(0))
    merge.count_if_finite(sums)
