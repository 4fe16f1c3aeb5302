"""Runs an algorithm's kernel rule over a batch, and does what the rule leaves out.

A step is a sweep for the gradients' norm if it clips, a small kernel that works out each tensor's scalars in float64,
and then the rule's own sweeps. Loss scaling, counters and skipped steps stay on the device throughout.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.core import backends
from fastopt.core.batch import Batch
from fastopt.core.declarations import Algorithm
from fastopt.core.stages import OverAllTensors, OverShards, Stages, Step
from fastopt.kernels import sums
from fastopt.kernels.layout import Record, address_of
from fastopt.kernels.loop import Sweep, loop_of
from fastopt.kernels.runtime import Launch, kernel_named
from fastopt.kernels.step import GRADIENT_NORM, Header, gradient_norm, prepare_scalars, run_sweep
from fastopt.kernels.table import Table
from fastopt.kernels.tuning import ROOMY_REGISTERS, SWEEP_REGISTERS


@dataclass(frozen=True, eq=False)
class Rule:
    """An algorithm on the device."""

    scalars: type  # a NamedTuple of what a tensor's sweeps need to know: floats, bools, and NamedTuples of those
    prepare: Any  # (config, state) -> scalars, for each tensor. `state` has its counts, and a `Cell` for other scalars
    sweeps: tuple[Sweep, ...]  # the last one stores the weights
    variants: Mapping[str, tuple[Sweep, ...]] = field(default_factory=dict)  # where a group has that setting on
    preconditions_after: int | None = None  # the sweep after which the step's preconditioners turn m into "direction"


@functools.cache
def _prepared(rule: Rule, has_average: bool) -> Record:
    """What `prepare_scalars` leaves for each tensor."""
    fields = [("skip", bool), ("grad_factor", float), ("seed", int), ("scalars", rule.scalars)]
    return Record(NamedTuple("Prepared", fields + [("ema_share", float)] * has_average))  # type: ignore[arg-type]


def take_step(batch: Batch, algorithm: Algorithm, step: Step) -> Stages:
    rule: Rule = backends.module(backends.KERNELS, algorithm.name).RULE
    if batch.table is None:
        group_slots = [slot for slot in algorithm.slots if slot.kind == "group counter"]
        batch.table = Table(batch, Header, step.configs, "grad", group_slots)
    table: Table = batch.table
    table.upload(batch, _header(batch, step), step.configs, step.counters, step.advances, step.ema_decays)

    variant = _variant(rule, batch, step.configs)
    totals, prepare, sweeps = table.once(_build, rule, variant, bool(step.counters))
    if step.clipping is not None:
        launch, add_up = table.once(_build_gradient_norm)
        launch(table.words)
        totals = yield OverAllTensors(add_up())
    prepare(table.words, totals)

    table.copy_weights_in(batch)
    for index, (launch, add_up) in enumerate(sweeps):
        launch(table.words, totals)
        if index == rule.preconditions_after:
            for place, row in batch.rows(having="direction"):
                step.preconditioners[batch.indices[place]](row["exp_avg"], row["direction"])
        if add_up is not None:
            totals = add_up() if batch.mesh_sum is None else (yield OverShards(add_up()))
    table.copy_weights_out(batch)


def _build(table: Table, rule: Rule, variant: str | None, has_counters: bool) -> tuple[Tensor, Launch, list]:
    """A total to pass where none is read, and the launches that follow the gradients' norm."""
    room = _room_for_prepared(table, rule)
    prepare = table.per_tensor(
        prepare_scalars, room, PREPARE=rule.prepare, PREPARED=_prepared(rule, table.layout.has_average)
    )
    return sums.room_for_a_total(table), prepare, _build_sweeps(table, rule, variant, has_counters)


def _build_gradient_norm(table: Table) -> tuple[Launch, Any]:
    loop = loop_of(GRADIENT_NORM, table.layout, table.tuning.warps)
    chunks = table.chunks(loop.tile * loop.tiles_at_once, only_reads=loop.bytes_per_element)
    partials = sums.partials_of(table, chunks, 1)
    launch = table.per_chunk(gradient_norm, chunks, partials, LOOP=loop, maxnreg=SWEEP_REGISTERS)
    return launch, sums.over_the_batch(table, chunks)


def _room_for_prepared(table: Table, rule: Rule) -> Tensor:
    return table.workspace.scratch(
        "prepared", table.tensors * _prepared(rule, table.layout.has_average).words, torch.int32
    )


def _build_sweeps(table: Table, rule: Rule, variant: str | None, has_counters: bool) -> list[tuple[Launch, Any]]:
    """Each sweep's launch, and what adds up its sums, if it has any."""
    built, earlier_sums = [], None
    sweeps = rule.sweeps if variant is None else rule.variants[variant]
    for each in sweeps:
        loop = loop_of(each, table.layout, table.tuning.warps, averages=each is sweeps[-1])
        chunks = table.chunks(loop.tile)
        launch = table.per_chunk(
            kernel_named(loop.name, run_sweep), chunks,
            _room_for_prepared(table, rule), sums.partials_of(table, chunks, loop.entries),
            LOOP=loop, PREPARED=_prepared(rule, table.layout.has_average), TOTALS=earlier_sums,
            ADVANCES=has_counters and each is sweeps[-1],
            maxnreg=ROOMY_REGISTERS if loop.has_noise and variant else SWEEP_REGISTERS,
        )  # fmt: skip
        built.append((launch, sums.per_tensor(table, chunks, loop.entries) if loop.sums else None))
        earlier_sums = loop.sums or earlier_sums
    return built


def _header(batch: Batch, step: Step) -> Header:
    scaling = address_of(step.grad_scale), address_of(step.found_inf)
    if step.clipping is None:
        return Header(*scaling)
    max_norm, skip_nonfinite, grad_norm = step.clipping
    is_writable = grad_norm.dtype == torch.float32 and grad_norm.device == batch.device
    return Header(*scaling, True, address_of(grad_norm if is_writable else None), max_norm, skip_nonfinite)


def _variant(rule: Rule, batch: Batch, configs: list[Any]) -> str | None:
    for setting in rule.variants:
        if any(map(attrgetter(setting), map(configs.__getitem__, batch.own_groups))):
            return setting
    return None
