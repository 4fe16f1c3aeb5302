"""Runs an algorithm's kernel rule over a batch, and does what the rule leaves out.

A step is a sweep for the gradients' norm if it clips, a small kernel that works out each tensor's scalars in float64,
and then the rule's own sweeps. Loss scaling, counters and skipped steps stay on the device throughout.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fastopt.core import backends
from fastopt.core.batch import Batch
from fastopt.core.declarations import Algorithm
from fastopt.core.stages import OverAllTensors, OverShards, Stages, Step
from fastopt.kernels import access, sums, sweep
from fastopt.kernels.layout import Address, Record
from fastopt.kernels.precision import Cell, Stored, load
from fastopt.kernels.runtime import inline, kernel_named
from fastopt.kernels.sweep import Sweep, loop_of
from fastopt.kernels.table import Table
from fastopt.kernels.tuning import SWEEP_REGISTERS


@dataclass(frozen=True, eq=False)
class Rule:
    """An algorithm on the device."""

    scalars: type  # a NamedTuple of what a tensor's sweeps need to know: floats, bools, and NamedTuples of those
    prepare: (
        Any  # (config, state) -> scalars, once for each tensor. `state` has its counts, and a `Cell` for other scalars
    )
    sweeps: tuple[Sweep, ...]
    variants: Mapping[str, tuple[Sweep, ...]] = field(default_factory=dict)  # where a group has that setting on


class Header(NamedTuple):
    grad_scale: Address
    found_inf: Address
    has_norm: bool = False  # whether G, the norm of all gradients, is worked out
    grad_norm: Address = None
    max_norm: float = math.inf
    skip_nonfinite: bool = False


@functools.cache
def _prepared(rule: Rule) -> Record:
    """What `_prepare` leaves for each tensor."""
    return Record(NamedTuple("Prepared", [("skip", bool), ("grad_factor", float), ("scalars", rule.scalars)]))  # type: ignore[arg-type]


def take_step(batch: Batch, algorithm: Algorithm, step: Step) -> Stages:
    rule: Rule = backends.module(backends.KERNELS, algorithm.name).RULE
    if batch.table is None:
        group_slots = [slot for slot in algorithm.slots if slot.kind == "group counter"]
        batch.table = Table(batch, Header, step.configs, group_slots)
    table: Table = batch.table
    table.upload(batch, _header(batch, step), step.configs, step.counters, step.advances)
    layout, tuning, record = table.layout, table.tuning, _prepared(rule)

    if step.clipping is None:
        totals = sums.room_for_a_total(table)  # not read
    else:
        loop = loop_of(_GRADIENT_NORM, layout, tuning.warps)
        chunks = table.chunks(tuning.chunk(table.elements, loop.tile * loop.tiles_at_once, loop.bytes_per_element))
        partials = sums.partials_of(table, chunks, 1)
        table.launch_per_chunk(_gradient_norm, chunks, partials, LOOP=loop, maxnreg=SWEEP_REGISTERS)
        totals = yield OverAllTensors(sums.over_the_batch(table, chunks))
    prepared = table.workspace.scratch("prepared", table.tensors * record.words, torch.int32)
    table.launch_per_tensor(_prepare, prepared, totals, PREPARE=rule.prepare, PREPARED=record)

    table.copy_weights_in(batch)
    sweeps, earlier_sums = _sweeps(rule, batch, step.configs), None
    for each in sweeps:
        loop = loop_of(each, layout, tuning.warps)
        chunks, entries = table.chunks(tuning.chunk(table.elements, loop.tile)), loop.sums.words if loop.sums else 0
        table.launch_per_chunk(
            kernel_named(loop.name, _sweep), chunks, prepared, totals, sums.partials_of(table, chunks, entries),
            LOOP=loop, PREPARED=record, TOTALS=earlier_sums, ADVANCES=bool(step.counters) and each is sweeps[-1],
            maxnreg=SWEEP_REGISTERS,
        )  # fmt: skip
        if loop.sums:
            totals, earlier_sums = sums.per_tensor(table, chunks, entries), loop.sums
            if batch.mesh_sum is not None:
                totals = yield OverShards(totals)
    table.copy_weights_out(batch, having="grad")


def _header(batch: Batch, step: Step) -> Header:
    if step.clipping is None:
        return Header(step.grad_scale, step.found_inf)
    max_norm, skip_nonfinite, grad_norm = step.clipping
    is_writable = (grad_norm.device, grad_norm.dtype) == (batch.device, torch.float32)
    return Header(step.grad_scale, step.found_inf, True, grad_norm if is_writable else None, max_norm, skip_nonfinite)


def _sweeps(rule: Rule, batch: Batch, configs: list[Any]) -> tuple[Sweep, ...]:
    for setting, sweeps in rule.variants.items():
        if any(getattr(configs[group], setting) for group in batch.own_groups):
            return sweeps
    return rule.sweeps


class _GradientSums(NamedTuple):
    square: float


@inline
def _add_square(tile: tl.tuple, scalars: tl.tuple, so_far: _GradientSums) -> _GradientSums:
    grad = load(tile.grad)
    return _GradientSums(tl.fma(grad, grad, so_far.square))


_GRADIENT_NORM = Sweep(_add_square, reads=("grad",), sums=_GradientSums)


@triton.jit
def _gradient_norm(
    table: tl.tensor, chunks: tl.tensor, partials: tl.tensor, LAYOUT: tl.constexpr, LOOP: tl.constexpr
) -> None:
    work = sweep.own_work(table, chunks, LAYOUT, LOOP)
    unscale = 1.0 / access.scalar_at(access.header(table, LAYOUT).grad_scale, tl.float32, 1.0)
    sweep.run(work, work.addresses.grad != 0, (), unscale, partials, LAYOUT, LOOP)


@triton.jit
def _prepare(
    table: tl.tensor, prepared: tl.tensor, grad_square: tl.tensor,
    LAYOUT: tl.constexpr, LANES: tl.constexpr, PREPARE: tl.constexpr, PREPARED: tl.constexpr,
) -> None:  # fmt: skip
    header = access.header(table, LAYOUT)
    factor = 1.0 / access.scalar_at(header.grad_scale, tl.float32, 1.0).to(tl.float64)
    skip = access.scalar_at(header.found_inf, tl.float32, 0.0) != 0
    norm = tl.sqrt(tl.load(grad_square, mask=header.has_norm, other=0.0))
    tl.store(header.grad_norm.to(tl.pointer_type(tl.float32)), norm, (header.grad_norm != 0) & (tl.program_id(0) == 0))
    skip = tl.where(norm < float("inf"), skip, tl.where(header.skip_nonfinite, True, skip))
    clipped = tl.where(norm <= header.max_norm, factor, factor / (norm / header.max_norm))
    factor = tl.where(header.max_norm < float("inf"), clipped, factor)

    tensor, exists = access.own_tensors(table, LAYOUT, LANES)
    row = access.row_of(table, tensor, LAYOUT)
    group = table + access.column(row, "group", LAYOUT)
    is_stepped = tl.where(skip, False, exists & (access.column(row, "grad", LAYOUT) != 0))
    scalars = PREPARE(access.config(group, LAYOUT), _scalar_state(table, row, is_stepped, LAYOUT, True))
    own = PREPARED.cls(skip=skip, grad_factor=factor, scalars=scalars)
    access.pack(prepared + tensor * PREPARED.words, own, exists, PREPARED)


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
    elif KIND == "diagnostic" or (KIND == "value" and COUNTS):
        pointer = access.column(row, NAME, LAYOUT).to(tl.pointer_type(LAYOUT.dtype(NAME)))
        value = Cell(Stored(tl.load(pointer, mask, 0) if KIND == "value" else (), pointer), (), mask, ())
    else:
        value = ()
    return value


def _sweep(
    table: tl.tensor, chunks: tl.tensor, prepared: tl.tensor, totals: tl.tensor, partials: tl.tensor,
    LAYOUT: tl.constexpr, LOOP: tl.constexpr, PREPARED: tl.constexpr, TOTALS: tl.constexpr, ADVANCES: tl.constexpr,
) -> None:  # fmt: skip
    work = sweep.own_work(table, chunks, LAYOUT, LOOP)
    chunk, row = work.chunk, work.row
    own = access.unpack(prepared + chunk.tensor * PREPARED.words, PREPARED)
    is_stepped = tl.where(own.skip, False, access.column(row, "grad", LAYOUT) != 0)
    if LOOP.begin is None:
        scalars = own.scalars
    else:
        state = _scalar_state(table, row, is_stepped & (chunk.start == 0), LAYOUT, False)
        earlier = access.unpack(totals + chunk.tensor * TOTALS.words, TOTALS)
        scalars = LOOP.begin(own.scalars, earlier, state, access.column(row, "whole_numel", LAYOUT))
    sweep.run(work, is_stepped, scalars, own.grad_factor, partials, LAYOUT, LOOP)
    if ADVANCES:  # noqa: SIM102, as the first is decided when compiling
        if tl.where(own.skip, False, tl.program_id(0) == 0):
            _advance_group_counters(table, LAYOUT)


@inline
def _advance_group_counters(table: tl.tensor, LAYOUT: tl.constexpr) -> None:
    """Not in `_prepare`, whose programs would race with those that read them."""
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
