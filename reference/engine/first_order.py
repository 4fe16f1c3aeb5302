"""Runs an algorithm's equations over a batch, and does what they leave out.

That is loss scaling, clipping, counters, formats, the average, skipped steps and sums over shards. Nothing here makes
the host synchronise with a device.
"""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastopt.core.batch import Batch
from fastopt.core.declarations import Algorithm, Scalar, scalar_dtype
from fastopt.first_order.declarations import OverAllTensors, Stages, Step
from fastopt.reference.average import AVERAGE
from fastopt.reference.engine import elementwise, matrices
from fastopt.reference.engine.norms import squared_norm
from fastopt.reference.engine.scalars import number
from fastopt.reference.engine.update import TensorUpdate, pieces_of, working_gradient


def take_step(batch: Batch, algorithm: Algorithm, step: Step) -> Stages:
    factor, skip = yield from scaling_and_clipping(batch, step, partial(_square_of_gradients, batch))
    counts = advance_counters(batch, step, skip)
    configs = [config._replace(lr=number(config.lr)) for config in step.configs]
    updates = []
    for place, row in batch.rows(having="grad"):
        group = batch.groups[place]
        if batch.signature.stochastic:
            row["seed"] = row["seed"].data  # so that only a write from outside a step counts as a reset
        update = TensorUpdate(algorithm, batch, place, row, configs[group], counts[group], factor, skip)
        update.averaging = step.averaging[group] if AVERAGE in batch.slots else None
        update.first_index = batch.first_indices[place] if batch.needs_noise else 0
        update.restart_seed()
        updates.append(update)
    if batch.matrices:
        matrices.update_all(batch, updates, step)
    else:
        yield from elementwise.update_all(batch, updates)


def advance_counters(batch: Batch, step: Step, skip: Tensor | bool) -> list[Any]:
    """Return each group's count of this step, or None if the groups do not count."""
    counts = [number(counter.to(scalar_dtype(batch.device)) + 1) for counter in step.counters]
    for counter, advances in zip(step.counters, step.advances):
        if advances:
            counter.add_(~skip if isinstance(skip, Tensor) else not skip)
    return counts or [None] * len(step.configs)


def scaling_and_clipping(
    batch: Batch, step: Step, square_of_gradients: Callable[[Scalar], Tensor]
) -> Generator[OverAllTensors, Tensor, tuple[Scalar, Tensor | bool]]:
    """What every gradient is multiplied by, and whether the step is skipped.

    `square_of_gradients(factor)` is the batch's part of the squared norm of all gradients times that factor.
    """
    factor: Any = 1.0 if step.grad_scale is None else 1 / step.grad_scale.to(scalar_dtype(batch.device))
    skip: Any = False if step.found_inf is None else step.found_inf != 0
    if (clipping := step.clipping) is not None:
        square = (yield OverAllTensors(square_of_gradients(factor).reshape(1))).reshape(())
        norm = square.masked_fill(square > clipping.largest_square, torch.inf).sqrt()
        if clipping.grad_norm.device == batch.device:
            clipping.grad_norm.copy_(norm)
        if clipping.skip_nonfinite:
            skip = skip | ~norm.isfinite()
        if clipping.max_norm < torch.inf:
            factor = factor / (norm / clipping.max_norm).clamp(min=1)
    return number(factor), number(skip)


def _square_of_gradients(batch: Batch, factor: Scalar) -> Tensor:
    counted = (row for place, row in batch.rows(having="grad") if batch.counted[place])
    squares = [squared_norm(working_gradient(piece, factor)) for row in counted for _, piece in pieces_of(batch, row)]
    return torch.stack([torch.zeros((), dtype=scalar_dtype(batch.device), device=batch.device), *squares]).sum()
