"""Adding up the chunks' partial sums in a fixed order, without atomics, so that results repeat."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastopt.kernels.runtime import Launch, inline
from fastopt.kernels.table import Table
from fastopt.kernels.workspace import Chunks

_ENTRIES_AT_ONCE, _LANES = tl.constexpr(4), tl.constexpr(1024)


@inline
def store_partials(partials: tl.tensor, entry: tl.tensor, chunk: tl.tensor, values: tl.tensor) -> None:
    """Record one of a chunk's sums, in one or several parts. Each entry's lie together, chunk after chunk."""
    PARTS: tl.constexpr = values.shape[0]
    first = partials + (entry * tl.num_programs(0).to(tl.int64) + chunk) * PARTS
    tl.store(first + tl.arange(0, PARTS), values.to(tl.float64))


class _Run(NamedTuple):
    """The partial sums that one program adds up."""

    rows: Any  # where each entry's start
    exist: Any  # whether there is such an entry
    first: Any
    end: Any


@inline
def _next_partials(run: _Run, at: tl.tensor) -> tl.tensor:
    index = at + tl.arange(0, _LANES)[None, :]
    return tl.load(run.rows + index, mask=run.exist & (index < run.end), other=0.0)


@inline
def _zeros() -> tl.tensor:
    return tl.full([_ENTRIES_AT_ONCE, _LANES], 0.0, tl.float64)


@inline
def _sum(run: _Run) -> tl.tensor:
    total, at = _zeros(), run.first
    while at < run.end:
        total += _next_partials(run, at)
        at += _LANES
    return tl.sum(total, 1)


@inline
def _sum_in_any_order(run: _Run) -> tl.tensor:
    """The same bits wherever idle tensors' zeros fall among the terms.

    Each term is cut into two multiples of powers of two that the largest term sets. Up to 2²⁴ of those add up exactly.
    """
    largest, at = _zeros(), run.first
    while at < run.end:
        largest = tl.maximum(largest, tl.abs(_next_partials(run, at)))
        at += _LANES
    peak = tl.max(largest, 1)
    is_finite = peak < float("inf")
    power = (peak.to(tl.int64, bitcast=True) >> 52 << 52).to(tl.float64, bitcast=True)
    coarse = tl.where(is_finite, power * (1.5 * 2**24), 0.0)[:, None]
    fine = coarse * 2.0**-29
    highs, lows, at = _zeros(), _zeros(), run.first
    while at < run.end:
        terms = _next_partials(run, at)
        high = terms + coarse - coarse
        highs += high
        lows += terms - high + fine - fine
        at += _LANES
    return tl.sum(highs, 1) + tl.where(is_finite, tl.sum(lows, 1), 0.0)


@triton.jit(do_not_specialize=["chunks", "entries"])
def _add_partials(
    sums: tl.tensor, partials: tl.tensor, bounds: tl.tensor, chunks: tl.int64, entries: tl.int64,
    PARTS: tl.constexpr, ANY_ORDER: tl.constexpr, FLAGS: tl.constexpr,
) -> None:  # fmt: skip
    vector, entry = tl.program_id(0), tl.program_id(1) * _ENTRIES_AT_ONCE + tl.arange(0, _ENTRIES_AT_ONCE)
    first, end = tl.load(bounds + vector) * PARTS, tl.load(bounds + vector + 1) * PARTS
    run = _Run(partials + entry[:, None] * chunks * PARTS, (entry < entries)[:, None], first, end)
    total = _sum_in_any_order(run) if ANY_ORDER else _sum(run)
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
        self.launch(self.sums)
        return self.sums


def between(
    table: Table, chunks: Chunks, bounds: Tensor, entries: int,
    parts: int = 1, any_order: bool = False, flags: bool = False,
) -> Launch:  # fmt: skip
    """Adds, into the tensor that it is called with, a row of `entries` for each run of chunks between two `bounds`.

    A run of several tensors needs `any_order`, since a resumed run has other idle tensors among them.
    With `flags`, the word after those rows is set if any sum is not finite.
    """
    arguments = (partials_of(table, chunks, entries * parts), bounds, chunks.count, entries)
    grid = (bounds.numel() - 1, -(-entries // _ENTRIES_AT_ONCE.value))
    constants = {"PARTS": parts, "ANY_ORDER": any_order, "FLAGS": flags}
    return Launch(_add_partials, table.device, grid, *arguments, **constants, num_warps=8)


def room_per_tensor(table: Table, entries: int) -> Tensor:
    return table.workspace.scratch("sums", table.tensors * entries)


def per_tensor(table: Table, chunks: Chunks, entries: int) -> Adder:
    bounds = chunks.bounds(range(table.tensors), table.tensors)
    return Adder(between(table, chunks, bounds, entries), room_per_tensor(table, entries))


def room_for_a_total(table: Table) -> Tensor:
    return table.workspace.scratch("total", 1)


def over_the_batch(table: Table, chunks: Chunks) -> Adder:
    """For a sweep with one sum."""
    return Adder(between(table, chunks, chunks.bounds(None, 1), 1, any_order=True), room_for_a_total(table))
