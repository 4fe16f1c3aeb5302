"""AdamW in one sweep: 28 bytes a float32 element, or 36 with `amsgrad`."""

from typing import NamedTuple

import triton.language as tl

from fastopt.kernels import adam
from fastopt.kernels.precision import load, store
from fastopt.kernels.rule import Rule
from fastopt.kernels.runtime import inline
from fastopt.kernels.sweep import Sweep


class Scalars(NamedTuple):
    descent: adam.Descent
    moments: adam.Moments
    direction: adam.Direction
    kept_if_growing: float


@inline
def prepare(c: tl.tuple, state: tl.tuple) -> Scalars:
    c1, c2 = adam.correction(c.beta1, state.step), adam.correction(c.beta2, state.step)
    descent, direction = adam.descent(c), adam.Direction(1.0 / c1, 1.0 / tl.sqrt(c2), c.eps)
    return Scalars(descent, adam.averaging(c), direction, tl.where(c.cautious_wd, 1.0, descent.kept))


@inline
def adamw_step(tile: tl.tuple, s: Scalars) -> None:
    weight = load(tile.weight)
    m, v = adam.update_moments(tile, adam.gradient(load(tile.grad), weight, s.descent), s.moments)
    store(tile.weight, adam.descend(weight, adam.direction(m, v, s.direction), s.descent))


@inline
def amsgrad_step(tile: tl.tuple, s: Scalars) -> None:
    weight = load(tile.weight)
    m, v = adam.update_moments(tile, adam.gradient(load(tile.grad), weight, s.descent), s.moments)
    largest = tl.maximum(load(tile.max_exp_avg_sq), v, propagate_nan=tl.PropagateNan.ALL)
    store(tile.max_exp_avg_sq, largest)
    store(tile.weight, _descend_with_caution(weight, adam.direction(m, largest, s.direction), s))


@inline
def cautious_adamw_step(tile: tl.tuple, s: Scalars) -> None:
    weight = load(tile.weight)
    m, v = adam.update_moments(tile, adam.gradient(load(tile.grad), weight, s.descent), s.moments)
    store(tile.weight, _descend_with_caution(weight, adam.direction(m, v, s.direction), s))


@inline
def _descend_with_caution(weight: tl.tensor, update: tl.tensor, s: Scalars) -> tl.tensor:
    return tl.fma(-s.descent.lr, update, adam.kept_share(weight, update, s.descent.kept, s.kept_if_growing) * weight)


_READS = ("weight", "grad", "exp_avg", "exp_avg_sq")
_AMSGRAD = (Sweep(amsgrad_step, reads=(*_READS, "max_exp_avg_sq")),)
_VARIANTS = {"amsgrad": _AMSGRAD, "cautious_wd": (Sweep(cautious_adamw_step, reads=_READS),)}
RULE = Rule(Scalars, prepare, (Sweep(adamw_step, reads=_READS),), variants=_VARIANTS)
