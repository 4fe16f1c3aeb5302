"""Runs an algorithm's kernel rule over a batch, and does what the rule leaves out.

A step is a sweep for the gradients' norm if it clips, a small kernel that works out each tensor's scalars in float64,
and then the rule's own sweeps. Loss scaling, counters and skipped steps stay on the device throughout.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fastopt.core import backends
from fastopt.core.batch import Batch
from fastopt.core.declarations import Algorithm
from fastopt.first_order.declarations import OverAllTensors, OverShards, Stages, Step
from fastopt.kernels import sums
from fastopt.kernels.layout import address_of
from fastopt.kernels.loop_spec import spec_of
from fastopt.kernels.matrices import MatrixTable
from fastopt.kernels.rule import Rule
from fastopt.kernels.runtime import Launch, kernel_named
from fastopt.kernels.step import GRADIENT_NORM, Header, gradient_norm, prepare_scalars, run_sweep
from fastopt.kernels.table import Table
from fastopt.kernels.tuning import ROOMY_REGISTERS, SWEEP_REGISTERS


def take_step(batch: Batch, algorithm: Algorithm, step: Step) -> Stages:
    rule: Rule = backends.module(backends.KERNELS, algorithm.name).RULE
    if batch.table is None:
        batch.table = _new_table(batch, algorithm, rule, step)
    table, variant = batch.table, _variant(rule, batch, step.configs)
    passes = rule.sweeps if variant is None else rule.variants[variant]
    if batch.matrices:
        table.arrange(batch, passes, step)
    table.upload(batch, _header(batch, step), step.configs, step.counters, step.advances, step.averaging)

    totals, prepare, sweeps = table.once(_build, rule, variant, bool(step.counters))
    if step.clipping is not None:
        launch, add_up = table.once(_build_gradient_norm)
        launch(table.words)
        totals = yield OverAllTensors(add_up())
    prepare(table.words, totals)

    table.copy_weights_in(batch)
    if batch.matrices:
        yield from table.run(batch, passes, step, totals)
    for launch, add_up in sweeps:
        launch(table.words, totals)
        if add_up is not None:
            totals = add_up() if batch.mesh_sum is None else (yield OverShards(add_up()))
    table.copy_weights_out(batch)


def _new_table(batch: Batch, algorithm: Algorithm, rule: Rule, step: Step) -> Table:
    if not algorithm.elementwise:
        return MatrixTable(batch, rule, step)
    if rule.scratch:
        raise TypeError(f"The rule of {algorithm.name!r} works on stacks, so its algorithm cannot be element-wise.")
    group_slots = [slot for slot in algorithm.slots if slot.kind == "group counter"]
    return Table(batch, Header, step.configs, "grad", group_slots)


def _build(table: Table, rule: Rule, variant: str | None, has_counters: bool) -> tuple[Tensor, Launch, list]:
    """Return a placeholder for sums that no kernel reads, the launch of `prepare_scalars`, and the sweeps' launches."""
    prepared = rule.prepared(table.layout.has_average)
    prepare = table.per_tensor(prepare_scalars, table.room_for(prepared), PREPARE=rule.prepare, PREPARED=prepared)
    sweeps = [] if isinstance(table, MatrixTable) else _build_sweeps(table, rule, variant, has_counters)
    return sums.room_for_a_total(table), prepare, sweeps


def _build_gradient_norm(table: Table) -> tuple[Launch, Any]:
    spec = spec_of(GRADIENT_NORM, table.layout, table.tuning.warps)
    chunks = table.chunks(spec.tile * spec.tiles_at_once, only_reads=spec.bytes_per_element)
    partials = sums.partials_of(table, chunks, 1)
    launch = table.per_chunk(gradient_norm, chunks, partials, LOOP=spec, maxnreg=SWEEP_REGISTERS)
    return launch, sums.over_the_batch(table, chunks)


def _build_sweeps(table: Table, rule: Rule, variant: str | None, has_counters: bool) -> list[tuple[Launch, Any]]:
    """Each sweep's launch, and what adds up its sums, if it has any."""
    built, earlier_sums, prepared = [], None, rule.prepared(table.layout.has_average)
    sweeps: Any = rule.sweeps if variant is None else rule.variants[variant]
    for each in sweeps:
        spec = spec_of(each, table.layout, table.tuning.warps, averages=each is sweeps[-1])
        chunks = table.chunks(spec.tile)
        launch = table.per_chunk(
            kernel_named(spec.name, run_sweep), chunks,
            table.room_for(prepared), sums.partials_of(table, chunks, spec.entries),
            LOOP=spec, PREPARED=prepared, TOTALS=earlier_sums,
            ADVANCES=has_counters and each is sweeps[-1],
            maxnreg=ROOMY_REGISTERS if spec.has_noise and variant else SWEEP_REGISTERS,
        )  # fmt: skip
        built.append((launch, sums.per_tensor(table, chunks, spec.entries) if spec.sums else None))
        earlier_sums = spec.sums or earlier_sums
    return built


def _header(batch: Batch, step: Step) -> Header:
    scaling = address_of(step.grad_scale), address_of(step.found_inf)
    if step.clipping is None:
        return Header(*scaling)
    max_norm, skip_nonfinite, grad_norm = step.clipping
    is_writable = grad_norm.dtype == torch.float32 and grad_norm.device == batch.device
    address = address_of(grad_norm if is_writable else None)
    return Header(*scaling, True, address, max_norm, skip_nonfinite, step.clipping.largest_square)


def _variant(rule: Rule, batch: Batch, configs: Sequence[Any]) -> str | None:
    for setting in rule.variants:
        if any(map(attrgetter(setting), map(configs.__getitem__, batch.own_groups))):
            return setting
    return None
