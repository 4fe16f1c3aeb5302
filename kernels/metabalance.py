"""MetaBalance's weights, with a program per tensor and a lane per task."""

import triton
import triton.language as tl
from torch import Tensor

from fastopt.kernels import access
from fastopt.kernels.merging import blank_weights
from fastopt.reference.batch import Batch
from fastopt.reference.merging import Merge


@triton.jit(do_not_specialize=["flag_at", "tasks"])
def _metabalance_weights(
    rows: tl.tensor, fresh: tl.tensor, totals: tl.tensor, weights: tl.tensor, flag_at: tl.int64, tasks: tl.int64
) -> None:
    row, task = access.row_of(rows, tl.program_id(0)), tl.arange(0, 64)
    group, own = access.group_of(row, fresh), access.vector_of(row) * tasks + task
    relax_factor, beta = access.setting(group, 0), access.setting(group, 1)
    finite = tl.load(totals + flag_at) == 0
    scale = access.scalar_at(access.header_pointer(fresh, 0), tl.float32, 1.0).to(tl.float64)
    size = tl.sqrt(tl.load(totals + own, mask=task < tasks, other=0.0)) / scale
    norms = access.held(row, 0).to(tl.pointer_type(tl.float32)) + task
    n = beta * tl.load(norms, mask=task < tasks, other=0.0).to(tl.float64) + (1.0 - beta) * size
    tl.store(norms, n.to(tl.float32), mask=access.only_if(finite, task < tasks))
    main = tl.sum(tl.where(task == 0, n, 0.0), 0)
    weight = tl.where(access.only_if(main > 0, size > 0), relax_factor * main / n + (1.0 - relax_factor), 1.0)
    tl.store(weights + own, tl.where(finite, weight, float("nan")), mask=task < tasks)


def metabalance(batch: Batch, merge: Merge, totals: Tensor) -> Tensor:
    table, weights = batch.cache, blank_weights(merge, batch.device)
    arguments = (table.rows, table.fresh, totals, weights, totals.numel() - 1, merge.tasks)
    table.launch(_metabalance_weights, (table.tensors,), *arguments, num_warps=1)
    return weights
