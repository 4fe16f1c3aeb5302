"""The loop over a chunk. A sweep says which columns it reads, and what it does with a tile of them.

The loop has two forms. The wide one makes 16-byte accesses, and takes a chunk whose length and addresses allow
that. The narrow one takes any other. An element has the same place in its tile in both, and so neither results nor
sums depend on alignment.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import triton.language as tl

from fastopt.kernels import access, sums
from fastopt.kernels.layout import Constant, Layout, counting, named_tuple, own_names, record_of
from fastopt.kernels.precision import Cell, Stored
from fastopt.kernels.runtime import INTERPRETED, inline

_ELEMENTS_PER_THREAD = 8
_INTERPRETED_TILE = 2048  # the interpreter's time is per tile, whatever its size
_SKIPS_EMPTY_TILES = tl.constexpr(INTERPRETED)


@dataclass(frozen=True, eq=False)
class Sweep:
    """One pass over every element."""

    update: Any  # (tile, scalars), or with `sums` (tile, scalars, sums) -> sums. The tile has a `Cell` for each column
    reads: tuple[str, ...]
    reads_if: Mapping[str, str] = field(default_factory=dict)  # columns that load as 0 unless that scalar is true
    overwrites: tuple[str, ...] = ()  # columns that are stored without being read
    sums: type | None = None  # a NamedTuple of what it adds up over each tensor
    begin: Any = None  # (scalars, the last sweep's sums, state, numel) -> what `update` gets as its scalars
    backwards: bool = False  # so as to start on what the last sweep left in the L2 cache


class Loop(Constant):
    """A sweep over one layout. Its streams are the sweep's columns, and those that help to store them."""

    def __init__(self, sweep: Sweep, layout: Layout, warps: int) -> None:
        self.update, self.begin, self.backwards = sweep.update, sweep.begin, sweep.backwards
        self.name = sweep.update.__name__
        self.sums: Any = sweep.sums and record_of(sweep.sums)
        self.entries = self.sums.words if self.sums else 0
        cells = [*sweep.reads, *sweep.reads_if, *sweep.overwrites]
        self._remainders = {name: layout.remainder_of(name) or "" for name in cells}
        self.Tile = named_tuple("Tile", cells)
        self.Streams = named_tuple("Streams", [*cells, *filter(None, self._remainders.values())])
        self._conditions, self._unread = sweep.reads_if, sweep.overwrites
        self.dtype = layout.dtype
        self._sizes = {name: layout.itemsize(name) for name in self.Streams._fields}
        # Elements in a wide access. One number for all streams gives them one layout, so no thread hands values on.
        self.width = 16 // max(self._sizes.values())
        self.bytes_per_element = sum(self._sizes.values())
        self.tile = _INTERPRETED_TILE if INTERPRETED else 32 * warps * self.width
        # A sweep that reads little takes more tiles at once, to keep as many bytes in flight.
        self.tiles_at_once = _ELEMENTS_PER_THREAD // self.width * max(1, 16 // self.bytes_per_element)
        if INTERPRETED:
            self.tiles_at_once = 1
        code = [getattr(function, "cache_key", None) for function in (self.update, self.begin)]
        self._identify(self.name, code, self.sums, cells, self._conditions, self._unread, self.backwards, warps, layout)

    def cells(self) -> Any:
        return own_names(self.Tile)

    def streams(self) -> Any:
        return own_names(self.Streams)

    def alignment(self, stream: str, wide: bool) -> int:
        return self._sizes[stream] * (self.width if wide else 1)

    def tiles(self, wide: bool) -> Any:
        """Those of an iteration, counted from its first."""
        return counting(self.tiles_at_once if wide else 1)

    def is_read(self, stream: str) -> bool:
        return stream not in self._unread

    def condition(self, stream: str) -> str:
        return self._conditions.get(stream, "")

    def remainder(self, cell: str) -> str:
        return self._remainders[cell]


loop_of = functools.cache(Loop)


class Work(NamedTuple):
    """One program's."""

    index: Any  # of its chunk
    chunk: Any
    row: Any
    addresses: Any  # of each stream


@inline
def own_work(table: tl.tensor, chunks: tl.tensor, LAYOUT: tl.constexpr, LOOP: tl.constexpr) -> Work:
    """Call it before any store, which later loads would have to wait for."""
    index = tl.num_programs(0) - 1 - tl.program_id(0) if LOOP.backwards else tl.program_id(0)
    chunk = access.chunk_at(chunks, index, LAYOUT)
    row = access.row_of(table, chunk.tensor, LAYOUT)
    return Work(index, chunk, row, LOOP.Streams(*[access.column(row, name, LAYOUT) for name in LOOP.streams()]))


@inline
def run(
    work: Work, is_active: tl.tensor, scalars: tl.tuple, grad_factor: tl.tensor, partials: tl.tensor,
    LAYOUT: tl.constexpr, LOOP: tl.constexpr,
) -> None:  # fmt: skip
    """Sweep a chunk, and leave its sums in `partials`. One that is not active counts as empty."""
    chunk, addresses = work.chunk, work.addresses
    length = tl.where(is_active, chunk.length.to(tl.int32), 0)
    low_bits = length % LOOP.width
    for stream in tl.static_range(len(addresses)):
        low_bits |= addresses[stream].to(tl.int32) & (LOOP.alignment(LOOP.streams()[stream], True) - 1)
    if low_bits == 0:
        span = _Span(addresses, chunk.start, length // LOOP.width * LOOP.width)  # the same, and seen to be a multiple
        totals = _loop(span, scalars, grad_factor, LOOP, True)
    else:
        totals = _loop(_Span(addresses, chunk.start, length), scalars, grad_factor, LOOP, False)
    for entry in tl.static_range(0 if LOOP.sums is None else len(totals)):
        total = tl.where(access.column(work.row, "counted", LAYOUT), tl.sum(totals[entry], 0, keep_dims=True), 0.0)
        sums.store_partials(partials, entry, work.index, total)


class _Span(NamedTuple):
    """A chunk's elements."""

    addresses: Any
    start: Any
    length: Any


@inline
def _loop(span: _Span, scalars: tl.tuple, grad_factor: tl.tensor, LOOP: tl.constexpr, WIDE: tl.constexpr) -> tl.tuple:
    zeros, at = tl.full([LOOP.tile], 0.0, tl.float32), span.length * 0
    # Triton cannot pass an empty tuple out of a branch.
    totals = (zeros,) if LOOP.sums is None else LOOP.sums.cls(*[zeros for _ in LOOP.sums.names()])
    loaded = [_fetch(span, at, ahead, scalars, LOOP, WIDE) for ahead in LOOP.tiles(WIDE)]
    while at < span.length:
        for each in tl.static_range(len(loaded)):
            totals = _update(span, at, each, loaded[each], scalars, grad_factor, totals, LOOP, WIDE)
        at += len(loaded) * LOOP.tile
        # At the end of the body, or ptxas would spread the loads among the arithmetic, and wait more than once.
        loaded = [_fetch(span, at, ahead, scalars, LOOP, WIDE) for ahead in LOOP.tiles(WIDE)]
    return totals


@inline
def _mask(span: _Span, at: tl.tensor, AHEAD: tl.constexpr, LOOP: tl.constexpr) -> tl.tensor:
    """Of the tile that lies `AHEAD` tiles after the element `at`."""
    return at + tl.arange(AHEAD * LOOP.tile, (AHEAD + 1) * LOOP.tile) < span.length


@inline
def _pointers(
    span: _Span, at: tl.tensor, AHEAD: tl.constexpr, NAME: tl.constexpr, LOOP: tl.constexpr, WIDE: tl.constexpr
) -> tl.tensor:
    first = access.pointer(
        LOOP.get(span.addresses, NAME), span.start + at, LOOP.dtype(NAME), LOOP.alignment(NAME, WIDE)
    )
    return first + tl.arange(AHEAD * LOOP.tile, (AHEAD + 1) * LOOP.tile)


@inline
def _fetch(
    span: _Span, at: tl.tensor, AHEAD: tl.constexpr, scalars: tl.tuple, LOOP: tl.constexpr, WIDE: tl.constexpr
) -> tl.tuple:
    """Each stream's tile, as it is stored."""
    if _SKIPS_EMPTY_TILES and at >= span.length:
        loaded = ()
    else:
        mask = _mask(span, at, AHEAD, LOOP)
        loaded = LOOP.Streams(
            *[_read(_pointers(span, at, AHEAD, name, LOOP, WIDE), mask, scalars, name, LOOP) for name in LOOP.streams()]
        )
    return loaded


@inline
def _read(pointers: tl.tensor, mask: tl.tensor, scalars: tl.tuple, NAME: tl.constexpr, LOOP: tl.constexpr) -> tl.tensor:
    if LOOP.condition(NAME) != "":
        mask = access.only_if(LOOP.get(scalars, LOOP.condition(NAME)), mask)
    return tl.load(pointers, mask, 0.0) if LOOP.is_read(NAME) else tl.full([], 0, tl.int32)


@inline
def _update(
    span: _Span, at: tl.tensor, AHEAD: tl.constexpr, loaded: tl.tuple, scalars: tl.tuple, grad_factor: tl.tensor,
    totals: tl.tuple, LOOP: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    mask = _mask(span, at, AHEAD, LOOP)
    stored = LOOP.Streams(
        *[Stored(LOOP.get(loaded, name), _pointers(span, at, AHEAD, name, LOOP, WIDE)) for name in LOOP.streams()]
    )
    cells = LOOP.Tile(*[_cell(stored, mask, grad_factor, name, LOOP) for name in LOOP.cells()])
    if LOOP.sums is None:
        LOOP.update(cells, scalars)
    else:
        added = LOOP.update(cells, scalars, totals)
        totals = LOOP.sums.cls(
            *[tl.where(mask, LOOP.get(added, name), LOOP.get(totals, name)) for name in LOOP.sums.names()]
        )
    return totals


@inline
def _cell(stored: tl.tuple, mask: tl.tensor, grad_factor: tl.tensor, NAME: tl.constexpr, LOOP: tl.constexpr) -> Cell:
    remainder = () if LOOP.remainder(NAME) == "" else LOOP.get(stored, LOOP.remainder(NAME))
    return Cell(LOOP.get(stored, NAME), remainder, mask, (grad_factor,) if NAME == "grad" else ())
