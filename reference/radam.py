"""RAdam (Liu et al., 2020), as `torch.optim.RAdam` computes it."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fastopt.reference import adam
from fastopt.reference.batch import Batch, Stages, Step
from fastopt.reference.layout import is_dense
from fastopt.reference.precision import read_weight, write_weight


class Settings(NamedTuple):
    lr: Tensor | float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    maximize: bool


def radam(batch: Batch, settings: Sequence[Settings], step: Step) -> Stages:
    unscale, skip = adam.loss_scaling(step)
    directions = adam.rectified_directions(batch, settings, at_five=False)
    scratch = adam.Scratch(batch)
    for row, group, direction in zip(batch.rows(), batch.groups, directions):
        s = settings[group]
        lr = adam.number(s.lr)
        factor = (-1.0 if unscale is None else -unscale) if s.maximize else unscale
        with adam.undone_if(skip, row):
            weight = read_weight(row)
            grad = adam.read_gradient(row, weight, factor, 0 if s.decoupled else s.weight_decay, scratch)
            if s.decoupled and s.weight_decay:
                weight.mul_(1 - lr * s.weight_decay)
            descent = direction._replace(gain=-lr * direction.gain)
            if adam.can_fuse(row, grad, descent) and is_dense(weight):
                adam.add_direction_fused(weight, row, grad, s.beta1, s.beta2, descent)
            else:
                adam.update_moments(row, grad, s.beta1, s.beta2)
                weight.add_(adam.direction(row, descent, scratch))
            write_weight(row, weight)
            row["step"].add_(1)
    yield from ()  # it needs nothing from other batches
