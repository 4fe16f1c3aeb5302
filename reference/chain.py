"""The element-wise stages of a second-order update, before and after the matrix preconditioners.

A batch has each tensor's "grad"; its "direction" d, which carries it from one stage to the next;
the "divisor" of a diagonal preconditioner, or None; and the "output" that becomes its `.grad`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastopt.core.batch import Batch, Row
from fastopt.core.declarations import scalar_dtype
from fastopt.reference.norms import squared_norm
from fastopt.reference.precision import read_weight, write_weight

SMALLEST_NORM = 0.01  # a weight with less is neither matched nor rescaled
NORM_EPS = 1e-9


class Config(NamedTuple):
    """One tensor's. A momentum of 0 and an average of 1 are off."""

    lr: Tensor | float
    raw_decay: float
    raw_momentum: float
    raw_average: float
    raw_lars: bool
    decay: float
    momentum: float
    average: float
    lars: bool
    correction: float
    target_norm: float  # 0 for no rescaling
    by_matrix: bool  # whether its preconditioner acts between the two stages


class Chain(NamedTuple):
    configs: Sequence[Config]
    factor: float  # of the gradients
    gathered: bool  # whether the directions already hold the gradients
    kl_clip: float | None


def raw_stage(batch: Batch, chain: Chain) -> Tensor | None:
    """d ← P(LARS(EMA(MOM(g + ρθ)))) for a diagonal P or none. For `kl_clip`, it returns Σ η²⟨P(d), d⟩."""
    total = torch.zeros(1, dtype=scalar_dtype(batch.device), device=batch.device)
    for place, row in batch.rows(having="direction"):
        c, d, weight = chain.configs[batch.groups[place]], row["direction"], read_weight(row)
        if not chain.gathered:
            d.copy_(row["grad"])
        if chain.factor != 1:
            d.mul_(chain.factor)
        _smooth(row, weight, c.raw_decay, c.raw_momentum, c.raw_average)
        if c.raw_lars:
            _match_norm(d, weight)
        before = d.clone() if chain.kl_clip is not None and not c.by_matrix else None
        if row["divisor"] is not None:
            d.div_(row["divisor"])
        if before is not None:
            total += c.lr**2 * before.mul_(d).sum().to(total.dtype)
    return None if chain.kl_clip is None else total


def final_stage(batch: Batch, chain: Chain, kl_sum: Tensor | None) -> None:
    """d ← LARS(CORR(EMA(MOM(d + ωθ)))) and θ ← θ − ηd, with `kl_clip` before and rescaling after."""
    clip = None
    if chain.kl_clip is not None and kl_sum is not None:
        clip = torch.where(kl_sum <= chain.kl_clip, 1, (chain.kl_clip / kl_sum).sqrt()).reshape(())
    for place, row in batch.rows(having="direction"):
        c, d, weight = chain.configs[batch.groups[place]], row["direction"], read_weight(row)
        if clip is not None:
            d.mul_(clip)
        _smooth(row, weight, c.decay, c.momentum, c.average)
        if c.correction != 1:
            d.mul_(c.correction)
        if c.lars:
            _match_norm(d, weight)
        row["output"].copy_(d)
        weight.sub_(d.mul_(c.lr))
        if c.target_norm:
            norm = squared_norm(weight).sqrt()
            weight.mul_(torch.where(norm > SMALLEST_NORM, c.target_norm / (norm + NORM_EPS), 1))
        write_weight(row, weight)


def _smooth(row: Row, weight: Tensor, decay: float, momentum: float, average: float) -> None:
    d = row["direction"]
    if decay:
        d.add_(weight, alpha=decay)
    if momentum:
        d.copy_(row["momentum_buffer"].mul_(momentum).add_(d))
    if average != 1:
        d.copy_(row["grad_ema"].mul_(1 - average).add_(d, alpha=average))


def _match_norm(d: Tensor, weight: Tensor) -> None:
    norm = squared_norm(weight).sqrt()
    d.mul_(torch.where(norm > SMALLEST_NORM, norm / (squared_norm(d).sqrt() + NORM_EPS), 1))
