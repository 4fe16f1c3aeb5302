"""The device's side of a multi-tensor launch: reading `table.py`'s words, and walking a chunk.

A sweep goes over its chunk in two loops. The first makes 16-byte accesses, and covers all but the
last few elements if every address is aligned. The second covers the rest with narrow ones. An element
has the same place in its tile in both, so that sums do not depend on alignment.
"""

from typing import Any, NamedTuple

import triton.language as tl

from fastopt.kernels.runtime import inline


class Chunk(NamedTuple):
    tensor: Any
    row: Any
    start: Any  # in elements from the tensor's first; 64-bit
    length: Any
    is_first: Any


@inline
def row_of(rows: tl.tensor, tensor: tl.tensor) -> tl.tensor:
    return rows + tensor * 20  # table.ROW_WORDS


@inline
def locate(rows: tl.tensor, owners: tl.tensor, index: tl.tensor) -> Chunk:
    tensor = tl.load(owners + index)
    row = row_of(rows, tensor)
    size = tl.load(row + 2)
    start = (index - tl.load(row + 1)) * size
    return Chunk(tensor, row, start, tl.minimum(tl.load(row) - start, size).to(tl.int32), start == 0)


@inline
def own_tensors(rows: tl.tensor, fresh: tl.tensor) -> tuple:
    """For a per-tensor kernel: each thread's tensor and row, and whether it has one."""
    tensor = tl.program_id(0) * 32 + tl.arange(0, 32)
    exists = tensor < tl.load(fresh)
    return tensor, row_of(rows, tl.where(exists, tensor, 0)), exists


@inline
def whole_size(row: tl.tensor) -> tl.tensor:
    return tl.load(row + 5)


@inline
def is_counted(row: tl.tensor) -> tl.tensor:
    return tl.load(row + 6) != 0


@inline
def vector_of(row: tl.tensor) -> tl.tensor:
    return tl.load(row + 8)


@inline
def held(row: tl.tensor, column: tl.constexpr) -> tl.tensor:
    return tl.load(row + (9 + column))


@inline
def given(row: tl.tensor, fresh: tl.tensor, column: tl.tensor) -> tl.tensor:
    return tl.load(fresh + tl.load(row + 4) + column * tl.load(fresh))


@inline
def header_pointer(fresh: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return tl.load(fresh + (3 + index))


@inline
def header_number(fresh: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return tl.load(fresh + (6 + index)).to(tl.float64, bitcast=True)


@inline
def scalar_at(address: tl.tensor, dtype: tl.constexpr, default: tl.constexpr) -> tl.tensor:
    """The value at an address, or `default` if that is 0."""
    return tl.load(address.to(tl.pointer_type(dtype)), mask=address != 0, other=default)


@inline
def group_of(row: tl.tensor, fresh: tl.tensor) -> tl.tensor:
    return fresh + tl.load(row + 3)


@inline
def setting(group: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return tl.load(group + (4 + index)).to(tl.float64, bitcast=True)


@inline
def settings(group: tl.tensor, COUNT: tl.constexpr) -> tuple:
    """A group's settings in float64, in the order of the reference's `Settings`, `lr` first."""
    single = scalar_at(tl.load(group + 2), tl.float32, 0.0).to(tl.float64)
    values = (setting(group, 0) + single + scalar_at(tl.load(group + 3), tl.float64, 0.0),)
    for index in tl.static_range(1, COUNT):
        values = values + (setting(group, index),)  # type: ignore[assignment]
    return values


@inline
def coming_count(group: tl.tensor) -> tl.tensor:
    return tl.load(tl.load(group).to(tl.pointer_type(tl.int64))) + 1


@inline
def advance_counters(fresh: tl.tensor, TILE: tl.constexpr) -> None:
    """Share the groups among this launch's programs. It must come after every launch that reads them."""
    groups = tl.load(fresh + 1)
    first = tl.program_id(0).to(tl.int64) * TILE
    while first < groups:
        index = first + tl.arange(0, TILE)
        group = fresh + 8 + index * tl.load(fresh + 2)  # table.HEADER_WORDS
        advances = tl.load(group + 1, mask=index < groups, other=0) != 0
        counter = tl.load(group, mask=advances, other=0).to(tl.pointer_type(tl.int64))
        tl.store(counter, tl.load(counter, mask=advances) + 1, mask=advances)
        first += tl.num_programs(0).to(tl.int64) * TILE


@inline
def tiles(chunk: Chunk, given_bits: tl.tensor, WIDE: tl.constexpr, TILE: tl.constexpr) -> tuple:
    """A loop's first tile and its range of elements. `given_bits` is the OR of the given addresses."""
    aligned = ((tl.load(chunk.row + 7) | given_bits) & 15) == 0
    boundary = tl.where(aligned, chunk.length // 8, 0) * 8
    if WIDE:
        low, high = boundary * 0, boundary
    else:
        low, high = boundary, tl.where(boundary < chunk.length, chunk.length, 0)
    return low // TILE, low, high


@inline
def elements(tile: tl.tensor, low: tl.tensor, high: tl.tensor, TILE: tl.constexpr) -> tuple:
    offsets = tile * TILE + tl.arange(0, TILE)
    return offsets, (offsets >= low) & (offsets < high)


@inline
def pointer(address: tl.tensor, chunk: Chunk, dtype: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    """The chunk's first element. The hint holds only on a value made in this very function."""
    first = address.to(tl.pointer_type(dtype)) + chunk.start
    if WIDE:
        first = tl.multiple_of(first, 16)
    return first


@inline
def only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`condition & mask`, which the interpreter gets wrong for a scalar that compares floats."""
    return tl.where(condition, mask, False)
