"""RangerLars: RAdam's direction, a capped trust ratio, then Lookahead (Zhang et al., 2019)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastopt.reference import adam
from fastopt.reference.batch import Batch, Stages, Step
from fastopt.reference.precision import read_weight, write_weight
from fastopt.reference.trust_ratio import Rule, trust_ratio_step

MAX_TRUST_RATIO = 10.0


class Settings(NamedTuple):
    lr: Tensor | float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    alpha: float
    k: int


def rangerlars(batch: Batch, settings: Sequence[Settings], step: Step) -> Stages:
    unscale, skip = adam.loss_scaling(step)
    taken = torch.ones((), dtype=torch.bool, device=batch.device) if skip is None else ~skip
    synchronises = {g: taken & ((step.counters[g] + 1) % settings[g].k == 0) for g in set(batch.groups)}
    rules = []
    for group, direction in zip(batch.groups, adam.rectified_directions(batch, settings, at_five=True)):
        s = settings[group]
        rules.append(Rule(s.lr, s.beta1, s.beta2, direction, s.weight_decay, cap=MAX_TRUST_RATIO))
    adam.advance_counters(step, skip)

    for row in batch.rows():
        if adam.may_hold(starts := taken > row["slow_started"]):
            torch.where(starts, read_weight(row), row["slow_buffer"], out=row["slow_buffer"])
            row["slow_started"].logical_or_(starts)
        row["step"].add_(taken)

    yield from trust_ratio_step(batch, rules, unscale, skip)

    for row, group in zip(batch.rows(), batch.groups):
        if adam.may_hold(synchronises[group]):
            with adam.undone_if(~synchronises[group], row, ("weight", "remainder", "slow_buffer")):
                weight = read_weight(row)
                write_weight(row, weight.copy_(row["slow_buffer"].lerp_(weight, settings[group].alpha)))
