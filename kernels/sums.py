"""Adding up the chunks' partial sums in a fixed order, without atomics, so that results repeat."""

import triton
import triton.language as tl
from torch import Tensor

from fastopt.kernels.runtime import inline
from fastopt.kernels.table import Table


@inline
def store_partial(partials: tl.tensor, entry: tl.tensor, value: tl.tensor) -> None:
    """Record one of this chunk's sums. Each entry's values lie together, chunk after chunk."""
    tl.store(partials + entry * tl.num_programs(0).to(tl.int64) + tl.program_id(0), value.to(tl.float64))


@inline
def add_up(
    partials: tl.tensor, chunks: tl.tensor, entry: tl.tensor, wanted: tl.tensor, first: tl.tensor, end: tl.tensor
) -> tl.tensor:
    """Σ over the chunks from `first` to `end`, for four entries at once."""
    total = tl.full([4, 1024], 0.0, tl.float64)
    while first < end:
        index = first + tl.arange(0, 1024)[None, :]
        total += tl.load(partials + entry[:, None] * chunks + index, mask=wanted[:, None] & (index < end), other=0.0)
        first += 1024
    return tl.sum(total, 1)


@triton.jit(do_not_specialize=["chunks", "stride", "entries"])
def _sum_partials(
    partials: tl.tensor, bounds: tl.tensor, sums: tl.tensor, chunks: tl.int64, stride: tl.int64, entries: tl.int64
) -> None:
    segment, entry = tl.program_id(0), tl.arange(0, 4)
    first, end = tl.load(bounds + segment * stride), tl.load(bounds + (segment + 1) * stride)
    total = add_up(partials, chunks, entry, entry < entries, first, end)
    tl.store(sums + segment * entries + entry, total, mask=entry < entries)


def partials_of(table: Table) -> Tensor:
    """Room for four sums a chunk."""
    return table.workspace("partials", 4 * table.chunks)


def per_tensor(table: Table, entries: int) -> Tensor:
    """The last sweep's sums, as a row of `entries` for each tensor."""
    return _sum(table, table.workspace(f"{entries} sums", table.tensors * entries), table.tensors, 1, entries)


def total(table: Table) -> Tensor:
    """The last sweep's first sum, over the whole batch."""
    return _sum(table, table.workspace("total", 1), 1, table.tensors, 1)


def _sum(table: Table, sums: Tensor, segments: int, stride: int, entries: int) -> Tensor:
    arguments = (partials_of(table), table.chunk_bounds, sums, table.chunks, stride, entries)
    table.launch(_sum_partials, (segments,), *arguments, num_warps=8)
    return sums
