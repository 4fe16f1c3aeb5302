"""The layer-wise step θ ← θ − lr · ‖θ‖/‖u‖ · u that LAMB and RangerLars share."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.reference import adam
from fastopt.reference.batch import Batch, PerTensor, Row, Stages
from fastopt.reference.precision import read_weight, squared_norm, squared_weight_norm, write_weight


class Rule(NamedTuple):
    """One tensor's scalars for one step."""

    lr: Tensor | float
    beta1: float
    beta2: float
    direction: adam.Direction
    decay: float  # this multiple of θ joins u
    l2: float = 0.0  # this multiple of θ joins g
    shrink: Tensor | float | None = None  # θ loses this share of itself before its norm is taken
    averaging: bool = True
    caution: bool = False
    adapt: bool = True
    cap: float = math.inf


def trust_ratio_step(batch: Batch, rules: list[Rule], factor: Tensor | None, skip: Tensor | None) -> Stages:
    """Step each tensor while it is in the cache; a shard must first wait for the other ranks' sums."""
    factor = factor if factor is None else adam.number(factor)
    scratch, spare, shard_sums = adam.Scratch(batch), adam.Scratch(batch, "spare"), []
    for row, rule, size, counted in zip(batch.rows(), rules, batch.sizes, batch.counted):
        with adam.undone_if(skip, row):
            weight = read_weight(row)
            grad = adam.read_gradient(row, weight, factor, rule.l2, scratch)
            if rule.averaging and not rule.caution and adam.can_fuse(row, grad, rule.direction):
                buffer, kept = spare.like(row["exp_avg"]), None
                update = torch.mul(weight, rule.decay, out=buffer) if rule.decay else buffer.zero_()
                adam.add_direction_fused(update, row, grad, rule.beta1, rule.beta2, rule.direction)
            else:
                adam.update_moments(row, grad, rule.beta1, rule.beta2, rule.averaging)
                update, kept = _update(row, rule, weight, factor, scratch)
            sums = [squared_weight_norm(row, weight), squared_norm(update)]
            if kept is not None:
                sums += [(update * weight).sum().to(sums[0].dtype), kept.sum().to(sums[0].dtype)]
            if batch.sharded:
                shard_sums.append(torch.stack(sums if rule.caution else sums + sums) * counted)
            else:
                _apply(row, rule, weight, update, sums, size)
    if batch.sharded:
        whole_sums = yield PerTensor(torch.stack(shard_sums))
        for row, rule, size, whole in zip(batch.rows(), rules, batch.sizes, whole_sums):
            with adam.undone_if(skip, row):
                weight = read_weight(row)
                update, _ = _update(row, rule, weight, factor, scratch)
                _apply(row, rule, weight, update, whole.unbind(), size)


def _update(
    row: Row, rule: Rule, weight: Tensor, factor: Tensor | None, scratch: adam.Scratch
) -> tuple[Tensor, Tensor | None]:
    """u; or, with caution, the part of Adam's direction that agrees with g, and where it does."""
    if rule.caution:
        kept = row["exp_avg"].sign() * adam.read_gradient(row, weight, factor, rule.l2, scratch) > 0
        return adam.direction(row, rule.direction, scratch).mul_(kept), kept
    update = adam.direction(row, rule.direction, scratch)
    return update.add_(weight, alpha=rule.decay) if rule.decay else update, None


def _apply(row: Row, rule: Rule, weight: Tensor, update: Tensor, sums: Sequence[Tensor], size: int) -> None:
    weight_square, update_square = sums[:2]
    if rule.caution:
        overlap, kept = sums[2:]
        boost = 1 / (kept / max(size, 1)).clamp(min=1e-3)
        update.mul_(boost).add_(weight, alpha=rule.decay)
        cross = 2 * boost * rule.decay * overlap
        update_square = (boost**2 * update_square + cross + rule.decay**2 * weight_square).clamp(min=0)
    if rule.shrink is not None:
        weight.sub_(weight * rule.shrink)
        weight_square = weight_square * (1 - rule.shrink) ** 2
    # A square that underflows in the working dtype counts as zero, as in the kernels and the originals.
    weight_norm, update_norm = (adam.number(each.to(update.dtype)) ** 0.5 for each in (weight_square, update_square))
    if not rule.adapt:
        ratio: Any = 1.0
    elif isinstance(weight_norm, float):
        ratio = min(weight_norm / update_norm, rule.cap) if weight_norm > 0 and update_norm > 0 else 1.0
    else:
        ratio = torch.where((weight_norm > 0) & (update_norm > 0), (weight_norm / update_norm).clamp(max=rule.cap), 1)
    for name, value in (("weight_norm", weight_norm), ("adam_norm", update_norm), ("trust_ratio", ratio)):
        row[name].copy_(value)
    step = adam.number(rule.lr) * ratio
    moved = weight.addcmul_(update, step, value=-1) if isinstance(step, Tensor) else weight.sub_(update, alpha=step)
    write_weight(row, moved)
