"""The loop over a chunk, into which a `Sweep` is compiled.

The loop has two forms. The wide one makes 16-byte accesses, and takes a chunk whose length and addresses allow that.
The narrow one takes any other. An element has the same place in its tile in both, and so neither results nor sums
depend on alignment.
"""

from typing import Any, NamedTuple

import triton.language as tl

from fastopt.core.declarations import BLOCK, SHRINKING
from fastopt.kernels import access, noise, sums
from fastopt.kernels.precision import Cell, Stored
from fastopt.kernels.runtime import INTERPRETED, inline

_BLOCK, _SHRINKING = tl.constexpr(BLOCK), tl.constexpr(SHRINKING)
_SKIPS_EMPTY_TILES = tl.constexpr(INTERPRETED)  # which cost the interpreter as much as full ones


class Work(NamedTuple):
    """What one program sweeps, and where that lies."""

    index: Any  # of its chunk
    chunk: Any
    row: Any
    addresses: Any  # of each stream


class Common(NamedTuple):
    """What a tensor's loads and stores need, whatever the algorithm."""

    grad_factor: Any
    seed: Any
    ema_share: Any


class _Elements(NamedTuple):
    """A chunk's elements."""

    addresses: Any
    start: Any
    length: Any
    axes: Any
    common: Common


@inline
def own_work(table: tl.tensor, chunks: tl.tensor, LAYOUT: tl.constexpr, LOOP: tl.constexpr) -> Work:
    """Look up this program's work. Call it before any store, which later loads would have to wait for."""
    index = tl.num_programs(0) - 1 - tl.program_id(0) if LOOP.backwards else tl.program_id(0)
    chunk = access.chunk_at(chunks, index, LAYOUT)
    row = access.row_of(table, chunk.tensor, LAYOUT)
    return Work(index, chunk, row, LOOP.Streams(*[access.column(row, name, LAYOUT) for name in LOOP.streams()]))


class Scratch(NamedTuple):
    """The scratch of one round."""

    address: Any
    origin: Any  # the place of its first element, in elements
    capacity: Any  # of each column


@inline
def own_matrix_work(
    table: tl.tensor, chunks: tl.tensor, first_chunk: tl.tensor, scratch: Scratch,
    LAYOUT: tl.constexpr, LOOP: tl.constexpr,
) -> Work:  # fmt: skip
    CHUNK: tl.constexpr = LAYOUT.matrix_chunk
    index = first_chunk + (tl.num_programs(0) - 1 - tl.program_id(0) if LOOP.backwards else tl.program_id(0))
    chunk = access.unpack(chunks + index.to(tl.int64) * CHUNK.words, CHUNK)
    row = access.row_of(table, chunk.tensor, LAYOUT)
    return Work(index, chunk, row, LOOP.Streams(*[_address(row, scratch, name, LAYOUT) for name in LOOP.streams()]))


@inline
def _address(row: tl.tensor, scratch: Scratch, NAME: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """The address of a tensor's first element. It lies before the scratch if the tensor began in an earlier round."""
    if LAYOUT.is_scratch(NAME):
        column = scratch.address + scratch.capacity * LAYOUT.scratch_before(NAME)
        address = column + (access.column(row, "scratch_at", LAYOUT) - scratch.origin) * LAYOUT.itemsize(NAME)
    else:
        address = access.column(row, NAME, LAYOUT)
    return address


@inline
def run(
    work: Work, is_active: tl.tensor, scalars: tl.tuple, common: Common, partials: tl.tensor,
    LAYOUT: tl.constexpr, LOOP: tl.constexpr,
) -> None:  # fmt: skip
    """Sweep a chunk, and leave its sums in `partials`. One that is not active counts as empty."""
    start, addresses = work.chunk.start, work.addresses
    length = tl.where(is_active, work.chunk.length.to(tl.int32), 0)
    obstacles = length % LOOP.width
    if LOOP.by_matrix:  # any other chunk starts at a whole tile
        obstacles |= start.to(tl.int32) & (LOOP.width - 1)
    for stream in tl.static_range(len(addresses)):
        obstacles |= addresses[stream].to(tl.int32) & (LOOP.alignment(LOOP.streams()[stream], True) - 1)
    if LOOP.has_axes:
        obstacles |= tl.where(access.column(work.row, "in_order", LAYOUT), 0, 1)

    if obstacles == 0:
        whole = length // LOOP.width * LOOP.width  # the same, but the compiler sees that it is a multiple
        totals = _loop(_Elements(addresses, start, whole, (), common), scalars, LOOP, True, 1.0)
    else:
        totals = _narrow_loop(work, length, scalars, common, LAYOUT, LOOP, 1.0)
    if LOOP.sums is not None:
        added = [tl.sum(LOOP.get(totals, name), 0, keep_dims=True) for name in LOOP.sums.names()]
        ENTRIES: tl.constexpr = LOOP.entries
        together = added[0]
        for entry in tl.static_range(ENTRIES):
            _store_sum(work, partials, entry, added[entry], LAYOUT, LOOP)
            together += added[entry]
        if LOOP.sums_squares:  # noqa: SIM102, as the first is decided when compiling
            if tl.sum(together, 0) == float("inf"):  # a spike, on which the first loop spends nothing
                shrunk = _narrow_loop(work, length, scalars, common, LAYOUT, LOOP, _SHRINKING)
                for entry in tl.static_range(ENTRIES):
                    large = (
                        tl.sum(shrunk[entry], 0, keep_dims=True).to(tl.float64) * (1 / _SHRINKING) * (1 / _SHRINKING)
                    )
                    total = tl.where(added[entry] < float("inf"), added[entry].to(tl.float64), large)
                    _store_sum(work, partials, entry, total, LAYOUT, LOOP)


@inline
def _store_sum(
    work: Work, partials: tl.tensor, ENTRY: tl.constexpr, total: tl.tensor, LAYOUT: tl.constexpr, LOOP: tl.constexpr
) -> None:
    if not LOOP.by_matrix:  # a matrix's sums are over its own shards only, and not over their replicas
        total = tl.where(access.column(work.row, "counted", LAYOUT), total, 0.0)
    sums.store_partials(partials, ENTRY, work.index, total)


@inline
def _narrow_loop(
    work: Work, length: tl.tensor, scalars: tl.tuple, common: Common,
    LAYOUT: tl.constexpr, LOOP: tl.constexpr, FACTOR: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    axes = [access.column(work.row, name, LAYOUT) for name in LOOP.axes()]
    return _loop(_Elements(work.addresses, work.chunk.start, length, axes, common), scalars, LOOP, False, FACTOR)


@inline
def _loop(
    elements: _Elements, scalars: tl.tuple, LOOP: tl.constexpr, WIDE: tl.constexpr, FACTOR: tl.constexpr
) -> tl.tuple:
    """In a sum of squares, each value is first multiplied by `FACTOR`."""
    zeros, at = tl.full([LOOP.tile], 0.0, tl.float32), elements.length * 0
    # Triton cannot pass an empty tuple out of a branch.
    totals = (zeros,) if LOOP.sums is None else LOOP.sums.cls(*[zeros for _ in LOOP.sums.names()])
    loaded = [_fetch(elements, at, ahead, scalars, LOOP, WIDE) for ahead in LOOP.tiles(WIDE)]
    while at < elements.length:
        for each in tl.static_range(len(loaded)):
            totals = _update(elements, at, each, loaded[each], scalars, totals, LOOP, WIDE, FACTOR)
        at += len(loaded) * LOOP.tile
        # At the end of the body, or ptxas would spread the loads among the arithmetic, and wait more than once.
        loaded = [_fetch(elements, at, ahead, scalars, LOOP, WIDE) for ahead in LOOP.tiles(WIDE)]
    return totals


@inline
def _offsets(AHEAD: tl.constexpr, LOOP: tl.constexpr, PER_ACCESS: tl.constexpr = False) -> tl.tensor:
    """The offsets of the elements of the tile that lies `AHEAD` tiles on, or of the first in each wide access."""
    STRIDE: tl.constexpr = LOOP.width if PER_ACCESS else 1
    return tl.arange(AHEAD * LOOP.tile // STRIDE, (AHEAD + 1) * LOOP.tile // STRIDE) * STRIDE


@inline
def _locate(
    elements: _Elements, at: tl.tensor, AHEAD: tl.constexpr, NAME: tl.constexpr, LOOP: tl.constexpr, WIDE: tl.constexpr
) -> tuple:
    """A stream's pointers for one tile, and which of them lie inside the chunk."""
    ALIGNMENT: tl.constexpr = LOOP.alignment(NAME, WIDE)
    address, offsets = LOOP.get(elements.addresses, NAME), _offsets(AHEAD, LOOP, LOOP.has_scales(NAME))
    if LOOP.has_scales(NAME):
        pointers = (
            access.pointer(address, (elements.start + at) // _BLOCK, LOOP.dtype(NAME), ALIGNMENT) + offsets // _BLOCK
        )
    elif LOOP.follows_axes(NAME, WIDE):
        indices = (elements.start + at + offsets).to(LOOP.index_dtype)
        pointers = address.to(tl.pointer_type(LOOP.dtype(NAME))) + _along(elements.axes, indices)
    else:
        pointers = access.pointer(address, elements.start + at, LOOP.dtype(NAME), ALIGNMENT) + offsets
    return pointers, at + offsets < elements.length


@inline
def _along(axes: tl.tuple, indices: tl.tensor) -> tl.tensor:
    """Where the elements of those indices lie in memory."""
    offsets = indices * 0
    for axis in tl.static_range(len(axes) - 1):
        size, stride = axes[axis].size.to(indices.dtype), axes[axis].stride.to(indices.dtype)
        outer = indices // size
        offsets, indices = offsets + (indices - outer * size) * stride, outer
    return (offsets + indices * axes[len(axes) - 1].stride.to(indices.dtype)).to(tl.int64)


@inline
def _fetch(
    elements: _Elements, at: tl.tensor, AHEAD: tl.constexpr, scalars: tl.tuple, LOOP: tl.constexpr, WIDE: tl.constexpr
) -> tl.tuple:
    """Each stream's tile, as it is stored."""
    if _SKIPS_EMPTY_TILES and at >= elements.length:
        loaded = ()
    else:
        loaded = LOOP.Streams(*[_read(elements, at, AHEAD, scalars, name, LOOP, WIDE) for name in LOOP.streams()])
    return loaded


@inline
def _read(
    elements: _Elements, at: tl.tensor, AHEAD: tl.constexpr, scalars: tl.tuple,
    NAME: tl.constexpr, LOOP: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pointers, mask = _locate(elements, at, AHEAD, NAME, LOOP, WIDE)
    if LOOP.condition(NAME) != "":
        mask = access.only_if(LOOP.get(scalars, LOOP.condition(NAME)), mask)
    return tl.load(pointers, mask, 0) if LOOP.is_read(NAME) else tl.full([], 0, tl.int32)


@inline
def _update(
    elements: _Elements, at: tl.tensor, AHEAD: tl.constexpr, loaded: tl.tuple, scalars: tl.tuple, totals: tl.tuple,
    LOOP: tl.constexpr, WIDE: tl.constexpr, FACTOR: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    offsets = _offsets(AHEAD, LOOP)
    hashes = (
        noise.mix((elements.common.seed + elements.start + at).to(tl.uint32) + offsets.to(tl.uint32))
        if LOOP.has_noise
        else ()
    )
    stored = LOOP.Streams(*[_stored(elements, at, AHEAD, loaded, name, LOOP, WIDE) for name in LOOP.streams()])
    cells = LOOP.Tile(*[_cell(stored, hashes, elements.common, name, LOOP) for name in LOOP.cells()])
    if LOOP.sums is None:
        LOOP.update(cells, scalars)
    elif LOOP.sums_squares:
        values, mask = LOOP.update(cells, scalars), at + offsets < elements.length
        totals = LOOP.sums.cls(
            *[_plus_square(LOOP.get(totals, name), LOOP.get(values, name), FACTOR, mask) for name in LOOP.sums.names()]
        )
    else:
        added, mask = LOOP.update(cells, scalars, totals), at + offsets < elements.length
        totals = LOOP.sums.cls(
            *[tl.where(mask, LOOP.get(added, name), LOOP.get(totals, name)) for name in LOOP.sums.names()]
        )
    return totals


@inline
def _plus_square(total: tl.tensor, value: tl.tensor, FACTOR: tl.constexpr, mask: tl.tensor) -> tl.tensor:
    term = value * FACTOR
    return tl.where(mask, tl.fma(term, term, total), total)


@inline
def _stored(
    elements: _Elements, at: tl.tensor, AHEAD: tl.constexpr, loaded: tl.tuple,
    NAME: tl.constexpr, LOOP: tl.constexpr, WIDE: tl.constexpr,
) -> Stored:  # fmt: skip
    pointers, mask = _locate(elements, at, AHEAD, NAME, LOOP, WIDE)
    if LOOP.has_scales(NAME):
        mask &= _offsets(AHEAD, LOOP, True) % _BLOCK == 0  # one thread writes for its block
    return Stored(LOOP.get(loaded, NAME), pointers, mask)


@inline
def _cell(stored: tl.tuple, hashes: tl.tensor, common: Common, NAME: tl.constexpr, LOOP: tl.constexpr) -> Cell:
    return Cell(
        main=LOOP.get(stored, LOOP.main(NAME)),
        remainder=() if LOOP.part(NAME, "remainder") == "" else LOOP.get(stored, LOOP.part(NAME, "remainder")),
        scales=() if LOOP.part(NAME, "scales") == "" else LOOP.get(stored, LOOP.part(NAME, "scales")),
        noise=() if LOOP.noise_factor(NAME) == 0 else (noise.sixteen_bits(hashes, LOOP.noise_factor(NAME)),),
        factor=(common.grad_factor,) if NAME == "grad" else (),
        average=() if LOOP.average(NAME) == "" else (LOOP.get(stored, LOOP.average(NAME)), common.ema_share),
    )
