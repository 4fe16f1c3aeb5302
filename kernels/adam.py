"""The pieces of Adam that LAMB, RAdam and RangerLars share.

Each algorithm has a per-tensor kernel that works out a step's scalars in float64 and leaves them as a
`Rule`. The sweeps then read nothing else.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fastopt.kernels import access, precision
from fastopt.kernels.runtime import DTYPES, inline
from fastopt.kernels.table import Table, table_of
from fastopt.reference.batch import Batch, Step

COLUMNS = (
    "weight", "remainder", "exp_avg", "exp_avg_sq", "step",
    "weight_norm", "adam_norm", "trust_ratio", "slow_buffer", "slow_started",
)  # fmt: skip


class Rule(NamedTuple):
    skip: Any
    grad_factor: Any  # g ← grad_factor · g + l2 · θ
    l2: Any
    beta1: Any  # m ← beta1 · m + beta3 · g
    beta3: Any
    beta2: Any  # v ← beta2 · v + beta4 · g²
    beta4: Any
    gain: Any  # Adam's direction is gain · m / (root_gain · √v + eps)
    root_gain: Any
    eps: Any


class Tensors(NamedTuple):
    weight: Any
    remainder: Any
    grad: Any
    exp_avg: Any
    exp_avg_sq: Any


@inline
def store_scalars(
    rules: tl.tensor, tensor: tl.tensor, exists: tl.tensor, FIRST: tl.constexpr, values: tl.tuple
) -> None:
    for index in tl.static_range(len(values)):
        tl.store(rules + tensor * 24 + (FIRST + index), values[index], mask=exists)


@inline
def load_scalars(rules: tl.tensor, tensor: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tuple:
    first = rules + (tensor * 24 + FIRST)
    values = (tl.load(first),)
    for index in tl.static_range(1, COUNT):
        values = values + (tl.load(first + index),)  # type: ignore[assignment]
    return values


@inline
def load_rule(rules: tl.tensor, tensor: tl.tensor) -> Rule:
    return Rule(*load_scalars(rules, tensor, 0, 10))


@inline
def loss_scaling(fresh: tl.tensor) -> tuple:
    """The factor that unscales gradients, and whether they overflowed."""
    scale = access.scalar_at(access.header_pointer(fresh, 0), tl.float32, 1.0)
    return 1.0 / scale.to(tl.float64), access.scalar_at(access.header_pointer(fresh, 1), tl.float32, 0.0) != 0


@inline
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.exp(exponent * tl.log(base))


@inline
def advance_step(row: tl.tensor, advances: tl.tensor) -> tl.tensor:
    """Count the step in `state["step"]`, and return the count that it has if it is taken."""
    counter = access.held(row, 4).to(tl.pointer_type(tl.float32))
    count = tl.load(counter, mask=advances, other=0.0).to(tl.float64) + 1.0
    tl.store(counter, count.to(tl.float32), mask=advances)
    return count


@inline
def rectified_direction(
    beta1: tl.tensor, beta2: tl.tensor, eps: tl.tensor, t: tl.tensor, AT_FIVE: tl.constexpr
) -> tuple:
    """RAdam's gain, root_gain and eps."""
    decayed = power(beta2, t)
    limit = 2.0 / (1.0 - beta2) - 1.0
    rho = limit - 2.0 * t * decayed / (1.0 - decayed)
    rectified = rho >= 5.0 if AT_FIVE else rho > 5.0
    square = (1.0 - decayed) * (rho - 4.0) * (rho - 2.0) * limit / ((limit - 4.0) * (limit - 2.0) * rho)
    gain = tl.where(rectified, tl.sqrt(square), 1.0) / (1.0 - power(beta1, t))
    return gain, tl.where(rectified, 1.0, 0.0), tl.where(rectified, eps, 1.0)


@inline
def tensors_of(
    chunk: access.Chunk, grad: tl.tensor, WEIGHT: tl.constexpr, GRAD: tl.constexpr, WIDE: tl.constexpr
) -> Tensors:
    return Tensors(
        access.pointer(access.held(chunk.row, 0), chunk, WEIGHT, WIDE),
        access.pointer(access.held(chunk.row, 1), chunk, tl.int16, WIDE),
        access.pointer(grad, chunk, GRAD, WIDE),
        access.pointer(access.held(chunk.row, 2), chunk, tl.float32, WIDE),
        access.pointer(access.held(chunk.row, 3), chunk, tl.float32, WIDE),
    )


@inline
def share(factor: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """factor · θ, where no decay leaves an infinite weight, such as a mask, as it is."""
    return tl.where(factor != 0, factor * weight, 0.0)


@inline
def load_gradient(grads: tl.tensor, mask: tl.tensor, weight: tl.tensor, rule: Rule) -> tl.tensor:
    return precision.load(grads, mask) * rule.grad_factor + share(rule.l2, weight)


@inline
def update_moments(at: Tensors, offsets: tl.tensor, mask: tl.tensor, grad: tl.tensor, rule: Rule) -> tuple:
    m = rule.beta1 * precision.load(at.exp_avg + offsets, mask) + rule.beta3 * grad
    v = rule.beta2 * precision.load(at.exp_avg_sq + offsets, mask) + rule.beta4 * grad * grad
    tl.store(at.exp_avg + offsets, m, mask=mask)
    tl.store(at.exp_avg_sq + offsets, v, mask=mask)
    return m, v


@inline
def direction(m: tl.tensor, v: tl.tensor, rule: Rule) -> tl.tensor:
    return tl.div_rn(m, rule.root_gain * tl.sqrt_rn(v) + rule.eps) * rule.gain


class Launch(NamedTuple):
    table: Table
    rules: Tensor
    dtypes: dict[str, Any]  # the constants that pick a sweep's variant


def begin(
    batch: Batch, settings: Sequence[Any], step: Step, shown: Tensor | None = None, numbers: Sequence[float] = ()
) -> Launch:
    """Upload the step's table."""
    table = table_of(batch, COLUMNS, settings)
    records = table.records(settings, step.counters, step.advances)
    table.refresh(batch, records, (step.grad_scale, step.found_inf, shown), numbers)
    dtypes = {
        "WEIGHT": DTYPES[batch.held["weight"][0].dtype],
        "GRAD": DTYPES[batch.given["grad"][0].dtype],
        "COMPENSATED": "remainder" in batch.held,
    }
    return Launch(table, table.workspace("rules", 24 * table.tensors, torch.float32), dtypes)
