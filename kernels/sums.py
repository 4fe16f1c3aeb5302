"""Adding up the chunks' partial sums in a fixed order, without atomics, so that results repeat."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastopt.kernels.runtime import Launch, inline
from fastopt.kernels.table import Table
from fastopt.kernels.workspace import Chunks

_ENTRIES_AT_ONCE = 4


@inline
def store_partials(partials: tl.tensor, entry: tl.tensor, chunk: tl.tensor, values: tl.tensor) -> None:
    """Record one of a chunk's sums, in one or several parts. Each entry's lie together, chunk after chunk."""
    PARTS: tl.constexpr = values.shape[0]
    first = partials + (entry * tl.num_programs(0).to(tl.int64) + chunk) * PARTS
    tl.store(first + tl.arange(0, PARTS), values.to(tl.float64))


@triton.jit(do_not_specialize=["chunks", "entries"])
def _add_partials(
    partials: tl.tensor, bounds: tl.tensor, sums: tl.tensor, chunks: tl.int64, entries: tl.int64,
    AT_ONCE: tl.constexpr, PARTS: tl.constexpr, FLAGS: tl.constexpr,
) -> None:  # fmt: skip
    vector, entry = tl.program_id(0), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    first, end = tl.load(bounds + vector) * PARTS, tl.load(bounds + vector + 1) * PARTS
    columns = tl.full([AT_ONCE, 1024], 0.0, tl.float64)
    while first < end:
        index = first + tl.arange(0, 1024)[None, :]
        wanted = (entry < entries)[:, None] & (index < end)
        columns += tl.load(partials + entry[:, None] * chunks * PARTS + index, mask=wanted, other=0.0)
        first += 1024
    total = tl.sum(columns, 1)
    tl.store(sums + vector * entries + entry, total, mask=entry < entries)
    if FLAGS:  # noqa: SIM102, as the first is decided when compiling
        if tl.sum(tl.where(tl.abs(total) < float("inf"), 0, 1), 0) != 0:
            tl.store(sums + tl.num_programs(0) * entries, 1.0)  # programs that meet here write the same


def partials_of(table: Table, chunks: Chunks, entries: int) -> Tensor:
    return table.workspace.scratch("partials", max(entries, 1) * chunks.count)


class Adder(NamedTuple):
    """Adds up the last sweep's partial sums, when it is called."""

    launch: Launch
    sums: Tensor

    def __call__(self) -> Tensor:
        self.launch()
        return self.sums


def between(
    table: Table, chunks: Chunks, bounds: Tensor, entries: int, sums: Tensor, parts: int = 1, flags: bool = False
) -> Adder:
    """Into a row of `entries` for each run of chunks between two `bounds`.

    With `flags`, the word after those rows is set if any sum is not finite.
    """
    arguments = (partials_of(table, chunks, entries * parts), bounds, sums, chunks.count, entries)
    grid, constants = (bounds.numel() - 1, -(-entries // _ENTRIES_AT_ONCE)), {"PARTS": parts, "FLAGS": flags}
    launch = Launch(_add_partials, table.device, grid, *arguments, AT_ONCE=_ENTRIES_AT_ONCE, **constants, num_warps=8)
    return Adder(launch, sums)


def room_per_tensor(table: Table, entries: int) -> Tensor:
    return table.workspace.scratch("sums", table.tensors * entries)


def per_tensor(table: Table, chunks: Chunks, entries: int) -> Adder:
    bounds = chunks.bounds(range(table.tensors), table.tensors)
    return between(table, chunks, bounds, entries, room_per_tensor(table, entries))


def room_for_a_total(table: Table) -> Tensor:
    return table.workspace.scratch("total", 1)


def over_the_batch(table: Table, chunks: Chunks) -> Adder:
    """For a sweep with one sum."""
    return between(table, chunks, chunks.bounds(None, 1), 1, room_for_a_total(table))
