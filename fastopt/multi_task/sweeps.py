"""One merge's way through the backends: the sums of products, the weights, and the weighted sum."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from torch import Tensor

from fastopt.core import backends, gradients
from fastopt.core.batch import Batch, Operands
from fastopt.multi_task import sparse
from fastopt.multi_task.declarations import Merge, task_columns
from fastopt.multi_task.totals import Entry
from fastopt.multi_task.unmanaged import Unmanaged
from fastopt.multi_task.weighting import Weighting


class Managed(NamedTuple):
    """The managed parameters."""

    params: list[Tensor]
    groups: list[int]
    merge_groups: list[int]  # the one that each is part of
    merge_group_count: int


def operands(entries: dict[int, Entry], tasks: int, managed: Managed, others: Unmanaged) -> Operands:
    """The operands of the dense totals. Parameters that are not managed come last, in a merge group of their own."""
    remaining, names = dict(entries), task_columns(tasks)
    listed = list(map(remaining.pop, map(id, managed.params), repeat(None)))
    unmanaged = others.listed_with([entry.param for entry in remaining.values()], managed.params)
    listed += map(remaining.get, map(id, unmanaged))
    unreached = [None] * tasks
    by_parameter = [unreached if entry is None else entry.grads for entry in listed]
    by_task = map(list, zip(*by_parameter))
    columns = dict(zip(names, by_task))
    reached = [None if entry is None else entry.param for entry in listed]
    columns["earlier"] = [None if param is None or param.grad is None else _dense_grad(param) for param in reached]
    columns["output"] = gradients.outputs(reached, columns["earlier"])
    dtype_like, extra = dict.fromkeys(names, "task0") | {"earlier": "output"}, len(unmanaged)
    merge_groups = managed.merge_groups + [managed.merge_group_count] * extra
    return Operands(managed.params + unmanaged, managed.groups + [0] * extra, columns, dtype_like, merge_groups, extra)


def _dense_grad(param: Any) -> Tensor:
    if param.grad.is_sparse:
        param.grad = sparse.own_copy(param.grad, param.grad.dtype).to_dense()
    return param.grad


def prepare(batch: Batch, merge: Merge) -> None:
    """Build both sweeps of a batch on the compiled reference."""
    backends.module(batch.backend, "combine").prepare(batch, merge)


class MergeSweeps:
    """The three stages, in order. The first runs at once, and changes nothing."""

    def __init__(self, batches: Sequence[Any], merge: Merge, add_up: Callable[[dict[Batch, Tensor]], Tensor]) -> None:
        """The first batch advances `merge.merges`, and so must be on its device."""
        self._batches = batches
        self._merges = [_on(batch, merge, counts=batch is batches[0]) for batch in batches]
        shares = {}
        for batch, on_its_device in zip(batches, self._merges):
            shares[batch] = backends.function(batch.backend, "statistics")(batch, on_its_device)
        total = add_up(shares)
        self.sums = [total if total is share else total.to(share) for share in shares.values()]

    def weigh(self, weighting: Weighting) -> list[Tensor]:
        """The weights for each batch, or only for the first if all share them."""
        count = len(self._batches) if weighting.by_norms else 1
        return list(map(weighting, self._batches[:count], self._merges, self.sums))

    def combine(self, weights: list[Tensor]) -> None:
        shared = [weights[0].to(sums) for sums in self.sums[len(weights) :]]  # for the batches that got none
        for batch, merge, sums, batch_weights in zip(self._batches, self._merges, self.sums, weights + shared):
            backends.function(batch.backend, "combine")(batch, merge, sums, batch_weights)


def _on(batch: Batch, merge: Merge, counts: bool) -> Merge:
    if merge.scale is not None and merge.scale.device != batch.device:
        merge = merge._replace(scale=merge.scale.to(batch.device))
    return merge if counts else merge._replace(merges=None)
