"""The kernels of a first-order step, into which an algorithm's rule is compiled. `first_order.py` launches them."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from fastopt.kernels import access, loop, noise
from fastopt.kernels.layout import Address
from fastopt.kernels.precision import Cell, Stored, load, store
from fastopt.kernels.runtime import inline
from fastopt.kernels.sweep import Sweep


class Header(NamedTuple):
    grad_scale: Address
    found_inf: Address
    has_norm: bool = False  # whether G, the norm of all gradients, is worked out
    grad_norm: Address = 0
    max_norm: float = math.inf
    skip_nonfinite: bool = False
    largest_square: float = math.inf  # a larger G² counts as infinite


class _GradientSums(NamedTuple):
    square: float


@inline
def _gradient(tile: tl.tuple, scalars: tl.tuple) -> _GradientSums:
    return _GradientSums(load(tile.grad))


GRADIENT_NORM = Sweep(_gradient, reads=("grad",), sums=_GradientSums, sums_squares=True)


@triton.jit
def gradient_norm(
    table: tl.tensor, chunks: tl.tensor, partials: tl.tensor, LAYOUT: tl.constexpr, LOOP: tl.constexpr
) -> None:
    work = loop.own_work(table, chunks, LAYOUT, LOOP)
    unscale = 1.0 / access.scalar_at(access.header(table, LAYOUT).grad_scale, tl.float32, 1.0)
    loop.run(work, work.addresses.grad != 0, (), loop.Common(unscale, 0, 0.0), partials, LAYOUT, LOOP)


@triton.jit
def prepare_scalars(
    table: tl.tensor, grad_square: tl.tensor, prepared: tl.tensor,
    LAYOUT: tl.constexpr, LANES: tl.constexpr, PREPARE: tl.constexpr, PREPARED: tl.constexpr,
) -> None:  # fmt: skip
    header = access.header(table, LAYOUT)
    factor = 1.0 / access.scalar_at(header.grad_scale, tl.float32, 1.0).to(tl.float64)
    skip = access.scalar_at(header.found_inf, tl.float32, 0.0) != 0
    square = tl.load(grad_square, mask=header.has_norm, other=0.0)
    norm = tl.where(square > header.largest_square, float("inf"), tl.sqrt(square))
    tl.store(header.grad_norm.to(tl.pointer_type(tl.float32)), norm, (header.grad_norm != 0) & (tl.program_id(0) == 0))
    skip = tl.where(norm < float("inf"), skip, tl.where(header.skip_nonfinite, True, skip))
    clipped = tl.where(norm <= header.max_norm, factor, factor / (norm / header.max_norm))
    factor = tl.where(header.max_norm < float("inf"), clipped, factor)

    tensor, exists = access.tensor_of_each_thread(table, LAYOUT, LANES)
    row = access.row_of(table, tensor, LAYOUT)
    group = table + access.column(row, "group", LAYOUT)
    is_stepped = tl.where(skip, False, exists & (access.column(row, "grad", LAYOUT) != 0))
    state, seed = _scalar_state(table, row, is_stepped, LAYOUT, True), tensor * 0
    if LAYOUT.has_seed:
        seed = noise.own_seed(access.column(row, "seed", LAYOUT), state.step, is_stepped)
    if LAYOUT.has_noise:
        seed = noise.seed_of(state.step, seed, access.column(row, "first_index", LAYOUT))
    scalars = PREPARE(access.config(group, LAYOUT), state)
    if LAYOUT.has_average:
        ema_share = _advance_average(state, access.group_facts(group, LAYOUT))
        record = PREPARED.cls(skip=skip, grad_factor=factor, seed=seed, scalars=scalars, ema_share=ema_share)
    else:
        record = PREPARED.cls(skip=skip, grad_factor=factor, seed=seed, scalars=scalars)
    access.pack(prepared + tensor * PREPARED.words, record, exists, PREPARED)


@inline
def _advance_average(state: tl.tuple, facts: tl.tuple) -> tl.tensor:
    """Count an update of the tensor's average, and return the new weight's share in it, which is 1 − d."""
    updates = state.ema_updates.main
    warm = tl.where(facts.ema_warms_up, 9.0 / (updates.raw + 10).to(tl.float64), 0.0)
    share = tl.where(load(state.ema_started) == 0, 1.0, tl.maximum(facts.ema_share, warm))
    store(state.ema_started, 1)
    tl.store(updates.pointers, updates.raw + 1, updates.mask)
    return share


@inline
def _scalar_state(
    table: tl.tensor, row: tl.tensor, mask: tl.tensor, LAYOUT: tl.constexpr, COUNTS: tl.constexpr
) -> tl.tuple:
    """A tensor's 0-dim slots. With `COUNTS`, a counter gives this step's count, and a tensor's own is advanced."""
    return LAYOUT.ScalarState(
        *[_scalar(table, row, mask, name, LAYOUT.kind(name), LAYOUT, COUNTS) for name in LAYOUT.scalar_slots()]
    )


@inline
def _scalar(
    table: tl.tensor, row: tl.tensor, mask: tl.tensor,
    NAME: tl.constexpr, KIND: tl.constexpr, LAYOUT: tl.constexpr, COUNTS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    if KIND == "group counter" and COUNTS:
        counter = access.group_facts(table + access.column(row, "group", LAYOUT), LAYOUT).counter
        value = (tl.load(counter.to(tl.pointer_type(tl.int64))) + 1).to(tl.float64)
    elif KIND == "counter" and COUNTS:
        pointer = access.column(row, NAME, LAYOUT).to(tl.pointer_type(LAYOUT.dtype(NAME)))
        value = tl.load(pointer, mask, 0.0).to(tl.float64) + 1.0
        tl.store(pointer, value, mask)
    elif KIND == "fact":
        value = access.column(row, NAME, LAYOUT).to(tl.float64)
    elif KIND == "diagnostic" or (KIND == "value" and COUNTS):
        pointer = access.column(row, NAME, LAYOUT).to(tl.pointer_type(LAYOUT.dtype(NAME)))
        value = Cell(Stored(tl.load(pointer, mask, 0) if KIND == "value" else (), pointer, mask), (), (), (), (), ())
    else:
        value = ()
    return value


def run_sweep(
    table: tl.tensor, totals: tl.tensor, chunks: tl.tensor, prepared: tl.tensor, partials: tl.tensor,
    LAYOUT: tl.constexpr, LOOP: tl.constexpr, PREPARED: tl.constexpr, TOTALS: tl.constexpr, ADVANCES: tl.constexpr,
) -> None:  # fmt: skip
    work = loop.own_work(table, chunks, LAYOUT, LOOP)
    skip = _sweep_chunk(table, work, totals, work.chunk.tensor, prepared, partials, LAYOUT, LOOP, PREPARED, TOTALS)
    if ADVANCES:  # noqa: SIM102, as the first is decided when compiling
        if tl.where(skip, False, tl.program_id(0) == 0):
            _advance_group_counters(table, LAYOUT)


def run_matrix_sweep(
    table: tl.tensor, totals: tl.tensor, scratch: tl.tensor, chunks: tl.tensor, prepared: tl.tensor,
    partials: tl.tensor, first_chunk: tl.int64, origin: tl.int64, capacity: tl.int64,
    LAYOUT: tl.constexpr, LOOP: tl.constexpr, PREPARED: tl.constexpr, TOTALS: tl.constexpr,
) -> None:  # fmt: skip
    own_scratch = loop.Scratch(scratch.to(tl.int64), origin.to(tl.int64), capacity.to(tl.int64))
    work = loop.own_matrix_work(table, chunks, first_chunk, own_scratch, LAYOUT, LOOP)
    _sweep_chunk(table, work, totals, work.chunk.matrix, prepared, partials, LAYOUT, LOOP, PREPARED, TOTALS)


@inline
def _sweep_chunk(
    table: tl.tensor, work: loop.Work, totals: tl.tensor, row_of_totals: tl.tensor, prepared: tl.tensor,
    partials: tl.tensor, LAYOUT: tl.constexpr, LOOP: tl.constexpr, PREPARED: tl.constexpr, TOTALS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Sweep the program's chunk, and return whether the whole step is skipped."""
    chunk, row = work.chunk, work.row
    record = access.unpack(prepared + chunk.tensor * PREPARED.words, PREPARED)
    is_stepped = tl.where(record.skip, False, access.column(row, "grad", LAYOUT) != 0)
    if LOOP.begin is None:
        scalars = record.scalars
    else:
        state = _scalar_state(table, row, is_stepped & (chunk.start == 0), LAYOUT, False)
        earlier = access.unpack(totals + row_of_totals * TOTALS.words, TOTALS)
        scalars = LOOP.begin(record.scalars, earlier, state, access.column(row, "whole_numel", LAYOUT))
    common = loop.Common(record.grad_factor, record.seed, record.ema_share if LAYOUT.has_average else 0.0)
    loop.run(work, is_stepped, scalars, common, partials, LAYOUT, LOOP)
    return record.skip


@inline
def _advance_group_counters(table: tl.tensor, LAYOUT: tl.constexpr) -> None:
    """Advance the groups' counters. In `prepare_scalars`, that would race with the programs that read them."""
    counts = access.counts(table, LAYOUT)
    first = counts.groups * 0
    while first < counts.groups:
        group = first + tl.arange(0, 1024)
        facts = access.group_facts(
            table + counts.first_group + tl.minimum(group, counts.groups - 1) * LAYOUT.group_words, LAYOUT
        )
        counter, advances = facts.counter.to(tl.pointer_type(tl.int64)), facts.advances & (group < counts.groups)
        tl.store(counter, tl.load(counter, advances) + 1, advances)
        first += 1024
