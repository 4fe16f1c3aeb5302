"""Averaging each task's gradients over data-parallel ranks, which must come before they are merged."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fastopt.compat.tensors import copy_each
from fastopt.core import sharding
from fastopt.core.declarations import working_dtype
from fastopt.multi_task import sparse
from fastopt.multi_task.replicas import Replicas
from fastopt.multi_task.totals import Entry, Totals


class _Holding(NamedTuple):
    """What a rank has for one parameter. The maximum of each field over the ranks describes their mean."""

    is_dense: bool
    sparse_dims: int
    sparse_values: int  # of all tasks
    reached: Sequence[bool]

    @classmethod
    def of(cls, entry: Entry) -> "_Holding":
        reached = [grad is not None for grad in entry.grads]
        if not entry.is_sparse:
            return cls(any(reached), 0, 0, reached)
        grads = [grad for grad in entry.grads if grad is not None]
        return cls(False, max(map(Tensor.sparse_dim, grads)), sum(grad.values().numel() for grad in grads), reached)


def average(totals: Totals, tasks: int, managed: Sequence[Tensor], replicas: Replicas) -> None:
    """Replace the totals by their means. Those of a mean are the same again, so this may be repeated."""
    dense, group = [], replicas.group
    for entry, holding in _agree(totals, tasks, managed, replicas):
        if holding.is_dense:
            if entry.is_sparse:
                entry.own()
            dense += [(entry, task) for task in range(tasks) if holding.reached[task]]
        elif any(holding.reached):
            means = sparse.mean_over_ranks(entry.param, entry.grads, holding.sparse_dims, holding.sparse_values, group)
            entry.grads, entry.is_sparse = [mean if has else None for mean, has in zip(means, holding.reached)], True
        else:
            continue
        totals.entries[id(entry.param)] = entry
    for bucket in sharding.buckets(dense, _facts):
        _average_bucket(bucket, *_facts(bucket[0])[:2], group)


def _facts(total: tuple[Entry, int]) -> tuple[torch.device, torch.dtype, int]:
    param = total[0].param
    return param.device, working_dtype(param.dtype), param.numel()


def _agree(
    totals: Totals, tasks: int, managed: Sequence[Tensor], replicas: Replicas, list_anew: bool = False
) -> list[tuple[Entry, _Holding]]:
    """Learn which tasks and totals any rank has. This is a merge's host synchronisation."""
    known = replicas.listed_alike(managed, list_anew)
    listed = set(map(id, known))
    has_others = any(key not in listed and not sharding.is_sharded_type(e.param) for key, e in totals.entries.items())
    entries = [totals.entries.get(id(param)) or Entry(param, [None] * tasks) for param in known]
    holdings: list[_Holding] = []
    given = [totals.given >> task & 1 for task in range(tasks)]
    if known:  # FSDP has already averaged its own
        holdings, (has_others, *given) = _over_ranks(entries, tasks, [has_others, *given], replicas.group)
    if has_others and not list_anew:  # perhaps a new head, or one that has been unfrozen
        return _agree(totals, tasks, managed, replicas, list_anew=True)
    if has_others:
        raise RuntimeError(
            "The losses reach a parameter that is in neither the optimizer nor its model=, so the ranks cannot match "
            "its gradients. Make it part of the model, as with an nn.ModuleList of all that is trained."
        )
    totals.given = sum(1 << task for task in range(tasks) if given[task])
    return list(zip(entries, holdings))


def _over_ranks(entries: list[Entry], tasks: int, extra: list[Any], group: Any) -> tuple[list[_Holding], list[Any]]:
    """The maxima of the entries' holdings, and of some further numbers, in one message."""
    fields: list[int] = []
    for *facts, reached in map(_Holding.of, entries):
        fields += [*facts, *reached]
    maxima, fact_count = sharding.highest([*fields, *extra], entries[0].param, [group]), len(_Holding._fields) - 1
    rows = (maxima[first : first + fact_count + tasks] for first in range(0, len(fields), fact_count + tasks))
    return [_Holding._make([*row[:fact_count], row[fact_count:]]) for row in rows], maxima[len(fields) :]


def _average_bucket(bucket: list[tuple[Entry, int]], device: torch.device, dtype: torch.dtype, group: Any) -> None:
    """The totals become views of the bucket, each 16-byte aligned, and autograd's tensors are let go."""
    lengths = [-(-entry.param.numel() // 4) * 4 for entry, _ in bucket]
    flat = torch.zeros(sum(lengths), dtype=dtype, device=device)
    views = [
        piece.as_strided(entry.param.shape, torch.empty_like(entry.param, device="meta").stride())
        for (entry, _), piece in zip(bucket, flat.split(lengths))
    ]
    copies = [(view, grad) for view, (entry, task) in zip(views, bucket) if (grad := entry.grads[task]) is not None]
    copy_each([view for view, _ in copies], [grad for _, grad in copies])
    dist.all_reduce(flat.div_(dist.get_world_size(group)), group=group)
    for view, (entry, task) in zip(views, bucket):
        entry.grads[task] = view
