"""The loop over a chunk. A sweep says which columns it reads, and what it does with a tile of them.

The loop runs twice. The wide run makes 16-byte accesses, and covers all but the last few elements if every address is
aligned. The narrow run covers the rest. An element has the same place in its tile in both, and so neither results nor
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
_SKIPS_EMPTY_TILES = tl.constexpr(INTERPRETED)  # which cost the interpreter as much as full ones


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
        self.tile = 32 * warps * _ELEMENTS_PER_THREAD
        # A sweep that reads little takes several tiles at once, to keep as many bytes in flight.
        self.tiles_at_once = max(1, 16 // self.bytes_per_element)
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
    low_bits = length * 0
    for stream in tl.static_range(len(addresses)):
        low_bits |= addresses[stream].to(tl.int32) & (LOOP.alignment(LOOP.streams()[stream], True) - 1)
    boundary = tl.where(low_bits == 0, length // LOOP.width, 0) * LOOP.width

    totals = (
        () if LOOP.sums is None else LOOP.sums.cls(*[tl.full([LOOP.tile], 0.0, tl.float32) for _ in LOOP.sums.names()])
    )
    totals = _loop(_Span(addresses, chunk.start, boundary * 0, boundary), scalars, grad_factor, totals, LOOP, True)
    end = tl.where(boundary < length, length, 0)
    totals = _loop(_Span(addresses, chunk.start, boundary, end), scalars, grad_factor, totals, LOOP, False)
    for entry in tl.static_range(len(totals)):
        total = tl.where(access.column(work.row, "counted", LAYOUT), tl.sum(totals[entry], 0, keep_dims=True), 0.0)
        sums.store_partials(partials, entry, work.index, total)


class _Span(NamedTuple):
    """The elements of a chunk that one run of the loop covers."""

    addresses: Any
    start: Any  # of the chunk
    low: Any
    high: Any


@inline
def _loop(
    span: _Span, scalars: tl.tuple, grad_factor: tl.tensor, totals: tl.tuple, LOOP: tl.constexpr, WIDE: tl.constexpr
) -> tl.tuple:
    at = span.low // LOOP.tile * LOOP.tile
    loaded = [_fetch(span, at, ahead, scalars, LOOP, WIDE) for ahead in LOOP.tiles(WIDE)]
    while at < span.high:
        for each in tl.static_range(len(loaded)):
            if not _SKIPS_EMPTY_TILES or at + each * LOOP.tile < span.high:
                totals = _update(span, at, each, loaded[each], scalars, grad_factor, totals, LOOP, WIDE)
        at += len(loaded) * LOOP.tile
        # At the end of the body, or ptxas would spread the loads among the arithmetic, and wait more than once.
        loaded = [_fetch(span, at, ahead, scalars, LOOP, WIDE) for ahead in LOOP.tiles(WIDE)]
    return totals


@inline
def _mask(span: _Span, at: tl.tensor, AHEAD: tl.constexpr, LOOP: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    """Of the tile that lies `AHEAD` tiles after the element `at`."""
    offsets = at + tl.arange(AHEAD * LOOP.tile, (AHEAD + 1) * LOOP.tile)
    return offsets < span.high if WIDE else (offsets >= span.low) & (offsets < span.high)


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
    if _SKIPS_EMPTY_TILES and at + AHEAD * LOOP.tile >= span.high:
        loaded = ()
    else:
        mask = _mask(span, at, AHEAD, LOOP, WIDE)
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
    mask = _mask(span, at, AHEAD, LOOP, WIDE)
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
