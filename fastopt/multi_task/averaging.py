"""Averaging each task's gradients over data-parallel ranks, which must come before they are merged."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastopt.compat.tensors import copy_each
from fastopt.core import sharding
from fastopt.core.declarations import working_dtype
from fastopt.multi_task.replicas import Replicas
from fastopt.multi_task.totals import Entry, Totals

BUCKET_ELEMENTS = 1 << 24


def average(totals: Totals, managed: Sequence[Tensor], replicas: Replicas) -> None:
    """Replace the totals by their means."""
    wanted, group = _agree(totals, managed, replicas, list_anew=False), replicas.group
    buckets: dict[tuple, list[tuple[Entry, int]]] = {}
    sizes: dict[tuple, int] = {}
    for entry, task in wanted:
        key = (entry.param.device, working_dtype(entry.param.dtype))
        buckets.setdefault(key, []).append((entry, task))
        sizes[key] = sizes.get(key, 0) + entry.param.numel()
        if sizes[key] >= BUCKET_ELEMENTS:
            _average_bucket(buckets.pop(key), *key, group)
            del sizes[key]
    for key, bucket in buckets.items():
        _average_bucket(bucket, *key, group)


def _agree(totals: Totals, managed: Sequence[Tensor], replicas: Replicas, list_anew: bool) -> list[tuple[Entry, int]]:
    """The totals that any rank has. This is a merge's one host synchronisation."""
    # FSDP has already averaged its own.
    known = [param for param in replicas.listed_alike(managed, list_anew) if not sharding.is_sharded_type(param)]
    listed = set(map(id, known))
    others = [e for key, e in totals.entries.items() if key not in listed and not sharding.is_sharded_type(e.param)]
    others.sort(key=lambda entry: entry.reached_by)
    if not known and not others:
        return []
    tasks, device = totals.tasks or 0, (known[0] if known else others[0].param).device
    entries = [totals.entries.get(id(param)) or Entry(param, [None] * tasks) for param in known]
    reached = [grad is not None for entry in entries for grad in entry.grads]
    flags = [*reached, replicas.have_joined_the_model([entry.param for entry in others], managed)]
    # Parameters that no module lists are matched by the order in which they were met; their tasks and values check it.
    checksum = torch.zeros(1, dtype=torch.float64, device=device)
    for place, entry in enumerate(others, 1):
        checksum += place * (
            entry.param.numel()
            + entry.reached_by % 1_000_003
            + entry.param.sum(dtype=torch.float64).nan_to_num().to(device)
        )
    message = torch.cat([torch.tensor(flags, dtype=torch.float64, device=device), checksum, -checksum])
    dist.all_reduce(message, dist.ReduceOp.MAX, group=replicas.group)
    *anywhere, has_grown, highest, lowest = message.tolist()
    if has_grown:
        return _agree(totals, managed, replicas, list_anew=True)
    if highest != -lowest:
        raise RuntimeError(
            "The ranks' losses reach different parameters, or different values of them, outside both the optimizer "
            "and its model, so their gradients cannot be matched. Make them part of one module, equal on all ranks, "
            "and pass it as model=."
        )
    wanted = [
        (entry, task) for place, entry in enumerate(entries) for task in range(tasks) if anywhere[place * tasks + task]
    ]
    totals.entries.update({id(entry.param): entry for entry, _ in wanted})
    return wanted + [(entry, 0) for entry in others]


def _average_bucket(bucket: list[tuple[Entry, int]], device: torch.device, dtype: torch.dtype, group: Any) -> None:
    """The totals become views of the bucket, each 16-byte aligned, and autograd's tensors are let go."""
    lengths = [-(-entry.param.numel() // 4) * 4 for entry, _ in bucket]
    flat = torch.zeros(sum(lengths), dtype=dtype, device=device)
    views, grads = [], []
    for (entry, task), piece in zip(bucket, flat.split(lengths)):
        view = piece.as_strided(entry.param.shape, torch.empty_like(entry.param, device="meta").stride())
        if (grad := entry.grads[task]) is not None:
            views.append(view)
            grads.append(grad)
        entry.grads[task] = view
    copy_each(views, grads)
    dist.all_reduce(flat.div_(dist.get_world_size(group)), group=group)
