"""The two sweeps of every multi-task merge: 4T bytes a float32 element for the statistics, 4T + 4 for the sum.

Both accumulate in float64, in which a product of two gradients is exact and cannot overflow.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastopt.kernels import access, precision, sums
from fastopt.kernels.runtime import DTYPES, inline
from fastopt.kernels.table import Table
from fastopt.kernels.tuning import ALL_REGISTERS, ROOMY_REGISTERS
from fastopt.reference.batch import Batch
from fastopt.reference.merging import Merge

_ONE_SWEEP = 8  # tasks; their 36 products are as many accumulators as a thread has registers for
_BLOCK = 4  # beyond that, the side of the block of the Gram matrix that a program sums


@inline
def _addresses(
    chunk: access.Chunk, fresh: tl.tensor, first: tl.tensor, TASKS: tl.constexpr, SIDE: tl.constexpr
) -> tuple:
    """The gradients of SIDE tasks, 0 for those that do not reach this tensor, and the OR of their addresses."""
    addresses, bits = (), chunk.start * 0
    for k in tl.static_range(SIDE):
        address = tl.where(first + k < TASKS, access.given(chunk.row, fresh, tl.minimum(first + k, TASKS)), 0)
        addresses, bits = addresses + (address,), bits | address  # type: ignore[assignment]
    return addresses, bits


@inline
def _load_each(
    addresses: tl.tuple,
    chunk: access.Chunk,
    offsets: tl.tensor,
    mask: tl.tensor,
    GRAD: tl.constexpr,
    WIDE: tl.constexpr,
) -> tuple:
    values = ()
    for k in tl.static_range(len(addresses)):
        pointers = access.pointer(addresses[k], chunk, GRAD, WIDE) + offsets
        grad = precision.load(pointers, access.only_if(addresses[k] != 0, mask))
        values = values + (grad.to(tl.float64),)  # type: ignore[assignment]
    return values


@inline
def _add_products(totals: tl.tuple, left: tl.tuple, right: tl.tuple, PART: tl.constexpr, WIDE: tl.constexpr) -> tuple:
    added = ()
    for i in tl.static_range(len(left)):
        for j in tl.static_range(i if PART == "diagonal" else 0, len(right) if PART == "block" else i + 1):
            product = left[i] * right[j]
            if WIDE:
                product = tl.sum(product, 1)  # within each thread
            added = added + (totals[len(added)] + product,)  # type: ignore[assignment]
    return added


@triton.jit(do_not_specialize=["flag_at"])
def _statistics_sweep(
    rows: tl.tensor, owners: tl.tensor, fresh: tl.tensor, partials: tl.tensor, totals: tl.tensor, flag_at: tl.int64,
    TASKS: tl.constexpr, SIDE: tl.constexpr, PART: tl.constexpr, PRODUCTS: tl.constexpr,
    GRAD: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(1) < tl.program_id(2):
        return
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(totals + flag_at, 0.0)
    THREADS: tl.constexpr = TILE // 8
    WIDTH: tl.constexpr = 128 // GRAD.primitive_bitwidth
    chunk = access.locate(rows, owners, tl.program_id(0))
    first_row = tl.program_id(1) * SIDE
    first_column = tl.program_id(2) * SIDE if PART == "block" else first_row
    lefts, left_bits = _addresses(chunk, fresh, first_row, TASKS, SIDE)
    rights, right_bits = _addresses(chunk, fresh, first_column, TASKS, SIDE)
    products = ()
    for _ in tl.static_range(PRODUCTS):
        products = products + (tl.full([THREADS], 0.0, tl.float64),)  # type: ignore[assignment]
    for loop in tl.static_range(2):
        tile, low, high = access.tiles(chunk, left_bits | right_bits, loop == 0, THREADS * (WIDTH if loop == 0 else 1))
        while tile * THREADS * (WIDTH if loop == 0 else 1) < high:
            offsets = tile * THREADS + tl.arange(0, THREADS)
            if loop == 0:
                offsets = offsets[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
            mask = (offsets >= low) & (offsets < high)
            left = _load_each(lefts, chunk, offsets, mask, GRAD, loop == 0)
            right = _load_each(rights, chunk, offsets, mask, GRAD, loop == 0) if PART == "block" else left
            products = _add_products(products, left, right, PART, loop == 0)
            tile += 1
    _store_products(partials, products, access.is_counted(chunk.row), first_row, first_column, TASKS, SIDE, PART)


@inline
def _store_products(
    partials: tl.tensor, products: tl.tuple, counted: tl.tensor, first_row: tl.tensor, first_column: tl.tensor,
    TASKS: tl.constexpr, SIDE: tl.constexpr, PART: tl.constexpr,
) -> None:  # fmt: skip
    for i in tl.static_range(SIDE):
        for j in tl.static_range(i if PART == "diagonal" else 0, SIDE if PART == "block" else i + 1):
            total = tl.sum(
                products[i if PART == "diagonal" else (i * SIDE if PART == "block" else i * (i + 1) // 2) + j], 0
            )
            row, column = first_row + i, first_column + j
            if (row < TASKS) & (column <= row):
                entry = row if PART == "diagonal" else row * (row + 1) // 2 + column
                sums.store_partial(partials, entry, tl.where(counted, total, 0.0))


@triton.jit(do_not_specialize=["chunks", "entries"])
def _sum_statistics(
    partials: tl.tensor, bounds: tl.tensor, totals: tl.tensor, chunks: tl.int64, entries: tl.int64
) -> None:
    vector, entry = tl.program_id(0), tl.program_id(1) * 4 + tl.arange(0, 4)
    total = sums.add_up(
        partials, chunks, entry, entry < entries, tl.load(bounds + vector), tl.load(bounds + vector + 1)
    )
    tl.store(totals + vector * entries + entry, total, mask=entry < entries)
    if tl.sum(tl.where(tl.abs(total) < float("inf"), 0, 1), 0) != 0:
        tl.store(totals + tl.num_programs(0) * entries, 1.0)  # programs that meet here write the same


@triton.jit(do_not_specialize=["flag_at"])
def _combine_sweep(
    rows: tl.tensor, owners: tl.tensor, fresh: tl.tensor, weights: tl.tensor, totals: tl.tensor, flag_at: tl.int64,
    TASKS: tl.constexpr, SIDE: tl.constexpr, GRAD: tl.constexpr, OUTPUT: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    merges = access.header_pointer(fresh, 1)
    if (tl.program_id(0) == 0) & (merges != 0):
        tl.atomic_add(merges.to(tl.pointer_type(tl.int64)), (tl.load(totals + flag_at) == 0).to(tl.int64))
    # Backwards, so that it starts on what the first sweep left in the L2 cache.
    chunk = access.locate(rows, owners, tl.num_programs(0) - 1 - tl.program_id(0))
    earlier, output = access.given(chunk.row, fresh, TASKS), access.given(chunk.row, fresh, TASKS + 1)
    bits, share = earlier | output, tl.where(access.header_number(fresh, 0) != 0, TASKS, 1)
    for task in tl.static_range(TASKS):
        address = access.given(chunk.row, fresh, task)
        bits, share = bits | address, tl.where(address != 0, share, 1)
    fraction = 1.0 / share.to(tl.float64)
    own = weights + access.vector_of(chunk.row) * TASKS
    for loop in tl.static_range(2):
        tile, low, high = access.tiles(chunk, bits, loop == 0, TILE)
        while tile * TILE < high:
            offsets, mask = access.elements(tile, low, high, TILE)
            total = _load_each((earlier,), chunk, offsets, mask, OUTPUT, loop == 0)[0]
            for first in range(0, TASKS, SIDE):
                grads = _load_each(
                    _addresses(chunk, fresh, first, TASKS, SIDE)[0], chunk, offsets, mask, GRAD, loop == 0
                )
                for k in tl.static_range(SIDE):
                    total += tl.load(own + first + k, mask=first + k < TASKS, other=0.0) * fraction * grads[k]
            precision.store(access.pointer(output, chunk, OUTPUT, loop == 0) + offsets, total.to(tl.float32), mask)
            tile += 1


def _grad_dtype(batch: Batch) -> tl.dtype:
    return DTYPES[next(column[0] for column in batch.given.values() if column[0] is not None).dtype]


def statistics(batch: Batch, merge: Merge) -> Tensor:
    tasks, entries = merge.tasks, merge.entries
    if batch.cache is None:
        fields = len(merge.settings[0]) if merge.settings else 0
        batch.cache = Table(batch, ("norms",), len(merge.settings), fields, merge.vectors, cost=-(-entries // 8))
    table: Table = batch.cache
    table.refresh(batch, table.records(merge.settings), (merge.scale, merge.merges), (merge.mean,))
    side = min(tasks, _ONE_SWEEP)
    if not merge.pairs:
        part, products, times = "diagonal", side, (-(-tasks // side), 1)
    elif tasks <= _ONE_SWEEP:
        part, products, times = "triangle", entries, (1, 1)
    else:
        side, part, products, times = _BLOCK, "block", _BLOCK**2, (-(-tasks // _BLOCK),) * 2  # type: ignore[assignment]
    partials = table.workspace("partials", entries * table.chunks)
    totals = table.workspace("totals", merge.vectors * entries + 1)
    table.sweep(
        _statistics_sweep, partials, totals, totals.numel() - 1, times=times,
        TASKS=tasks, SIDE=side, PART=part, PRODUCTS=products, GRAD=_grad_dtype(batch), enable_fp_fusion=True,
        maxnreg=ALL_REGISTERS,
    )  # fmt: skip
    grid = (merge.vectors, -(-entries // 4))
    table.launch(_sum_statistics, grid, partials, table.chunk_bounds, totals, table.chunks, entries, num_warps=8)
    return totals


def combine(batch: Batch, merge: Merge, totals: Tensor, weights: Tensor) -> None:
    batch.cache.sweep(
        _combine_sweep, weights, totals, totals.numel() - 1, TASKS=merge.tasks, SIDE=min(merge.tasks, _ONE_SWEEP),
        GRAD=_grad_dtype(batch), OUTPUT=DTYPES[batch.given["output"][0].dtype], enable_fp_fusion=True,
        maxnreg=ROOMY_REGISTERS,
    )  # fmt: skip


def blank_weights(merge: Merge, device: torch.device) -> Tensor:
    return torch.empty(merge.vectors, merge.tasks, dtype=torch.float64, device=device)
