"""Runs an algorithm's equations over a batch, and does what they leave out.

That is loss scaling, clipping, counters, dtypes, skipped steps and sums over shards. Nothing here makes the host
synchronise with a device.
"""

from collections.abc import Generator, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fastopt.core.batch import Batch, Row
from fastopt.core.declarations import Algorithm, Scalar, scalar_dtype, working_dtype
from fastopt.core.stages import OverAllTensors, OverShards, Stages, Step
from fastopt.reference.norms import squared_norm
from fastopt.reference.precision import as_norms_count_it, read_weight, write_weight
from fastopt.reference.scalars import assign_if, number


def take_step(batch: Batch, algorithm: Algorithm, step: Step) -> Stages:
    rows = dict(batch.rows(having="grad"))
    factor, skip = yield from _scaling_and_clipping(batch, rows, step)
    configs = [config._replace(lr=number(config.lr)) for config in step.configs]
    counts = [number(counter.to(scalar_dtype(batch.device)) + 1) for counter in step.counters] or [None] * len(configs)
    for counter, advances in zip(step.counters, step.advances):
        if advances:
            counter.add_(~skip if isinstance(skip, Tensor) else not skip)

    # At a norm, a shard needs the other ranks. To pause every tensor there would hold temporaries the size of the
    # model, so its update is undone instead, and run again once that norm is known.
    is_sharded = batch.mesh_sum is not None and algorithm.needs_norms
    known: dict[int, list[Tensor]] = {place: [] for place in rows}
    while rows:
        wanted = {}
        for place, row in rows.items():
            may_undo = is_sharded or skip is not False
            before = [(tensor, tensor.clone()) for name, tensor in row.items() if may_undo and name != "grad"]
            group, answers = batch.groups[place], iter(known[place]) if is_sharded else None
            squares = _update(algorithm, row, configs[group], counts[group], factor, answers)
            if squares is not None:
                wanted[place] = squares * batch.counted[place]
            for tensor, old in before:
                assign_if(squares is not None or skip, tensor, old.detach)
        if wanted:
            sums = yield OverShards(torch.cat(list(wanted.values())))
            for place, squares in zip(wanted, sums.split(list(map(len, wanted.values())))):
                known[place].append(squares)
        rows = {place: rows[place] for place in wanted}


def _scaling_and_clipping(
    batch: Batch, rows: dict[int, Row], step: Step
) -> Generator[OverAllTensors, Tensor, tuple[Scalar, Tensor | bool]]:
    """What every gradient is multiplied by, and whether the step is skipped."""
    wide, clipping = scalar_dtype(batch.device), step.clipping
    factor: Any = 1.0 if step.grad_scale is None else 1 / step.grad_scale.to(wide)
    skip: Any = False if step.found_inf is None else step.found_inf != 0
    if clipping is not None:
        squares = [squared_norm(_gradient(row, factor)) for place, row in rows.items() if batch.counted[place]]
        own = torch.stack([torch.zeros((), dtype=wide, device=batch.device), *squares]).sum(0, keepdim=True)
        norm = (yield OverAllTensors(own)).sqrt().reshape(())
        if clipping.grad_norm.device == batch.device:
            clipping.grad_norm.copy_(norm)
        if clipping.skip_nonfinite:
            skip = skip | ~norm.isfinite()
        if clipping.max_norm < torch.inf:
            factor = factor / (norm / clipping.max_norm).clamp(min=1)
    return number(factor), number(skip)


def _update(
    algorithm: Algorithm, row: Row, config: Any, group_count: Any, factor: Scalar, answers: Iterator[Tensor] | None
) -> Tensor | None:
    """Update one tensor. A shard takes its squared norms from `answers`, or else stops and returns its part of them."""
    state = SimpleNamespace(**row)
    for slot in algorithm.slots:
        if slot.kind == "group counter":
            setattr(state, slot.key, group_count)
        elif slot.kind == "counter":
            setattr(state, slot.key, number(row[slot.key].add_(1).to(scalar_dtype(row[slot.key].device))))
    weight, answer = read_weight(row), None
    equations = algorithm.reference(weight, _gradient(row, factor), state, config)
    while equations is not None and (tensors := _resume(equations, answer)):
        squares = torch.stack([squared_norm(as_norms_count_it(row, t) if t is weight else t) for t in tensors])
        answer = squares if answers is None else next(answers, None)
        if answer is None:
            return squares
    write_weight(row, weight)
    return None


def _gradient(row: Row, factor: Scalar) -> Tensor:
    """In the weight's working dtype. It may be `.grad` itself, so the equations must not write to it."""
    grad = row["grad"].to(working_dtype(row["weight"].dtype))
    return grad * factor if isinstance(factor, Tensor) or factor != 1 else grad


def _resume(equations: Any, answer: Tensor | None) -> tuple[Tensor, ...]:
    try:
        return equations.send(answer)
    except StopIteration:
        return ()
