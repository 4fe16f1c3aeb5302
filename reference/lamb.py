"""LAMB (You et al., 2020), with the global clipping of NVIDIA's form and the options of timm's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastopt.reference import adam
from fastopt.reference.batch import Batch, Stages, Step, Total
from fastopt.reference.precision import scalar_dtype, squared_norm, working_dtype
from fastopt.reference.trust_ratio import Rule, trust_ratio_step


class Settings(NamedTuple):
    lr: Tensor | float
    beta1: float
    beta2: float
    eps: float
    decay: float  # at most one of these three weight decays is not zero
    l2: float
    decoupled: float
    max_lr: float  # above zero, the decoupled decay is scaled by lr / max_lr
    bias_correction: bool
    averaging: bool
    caution: bool
    adapt: bool
    trust_clip: bool


class Clipping(NamedTuple):
    """What to do with G, the norm of all gradients together."""

    max_norm: float | None
    skip_nonfinite: bool
    shown: Tensor  # receives G if it is on the batch's device


def lamb(batch: Batch, settings: Sequence[Settings], step: Step, clipping: Clipping | None) -> Stages:
    factor, skip = adam.loss_scaling(step)
    if clipping is not None:
        norm = (yield Total(_gradient_square(batch, factor))).sqrt().reshape(())
        if clipping.shown.device == batch.device:
            clipping.shown.copy_(norm)
        if clipping.skip_nonfinite:
            skip = ~norm.isfinite() if skip is None else skip | ~norm.isfinite()
        if clipping.max_norm is not None:
            factor = (1 if factor is None else factor) / (norm / clipping.max_norm).clamp(min=1)
    rules = {group: _rule(settings[group], step.counters[group]) for group in set(batch.groups)}
    adam.advance_counters(step, skip)
    yield from trust_ratio_step(batch, [rules[group] for group in batch.groups], factor, skip)


def _gradient_square(batch: Batch, unscale: Tensor | None) -> Tensor:
    squares = [torch.zeros((), dtype=scalar_dtype(batch.device), device=batch.device)]
    for grad, counted in zip(batch.given["grad"], batch.counted):
        if counted:
            squares.append(squared_norm(grad if unscale is None else grad.to(working_dtype(grad.dtype)) * unscale))
    return torch.stack(squares).sum(0, keepdim=True)


def _rule(s: Settings, counter: Tensor) -> Rule:
    direction = adam.Direction(1.0, 1.0, s.eps)
    if s.bias_correction:
        t = adam.number(counter.to(scalar_dtype(counter.device)) + 1)
        direction = adam.Direction(1 / (1 - s.beta1**t), (1 - s.beta2**t) ** -0.5, s.eps)
    shrink = s.decoupled * s.lr * (s.lr / s.max_lr if s.max_lr else 1) if s.decoupled else None
    cap = 1.0 if s.trust_clip else math.inf
    return Rule(s.lr, s.beta1, s.beta2, direction, s.decay, s.l2, shrink, s.averaging, s.caution, s.adapt, cap)
