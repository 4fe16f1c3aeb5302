"""Adam's moments and direction, on which the other first-order rules build."""

from typing import NamedTuple

import triton.language as tl

from fastopt.kernels.precision import load, store
from fastopt.kernels.runtime import inline


class Moments(NamedTuple):
    """m ← beta1 · m + share1 · g and v ← beta2 · v + share2 · g². In float32, 1 − β₂ would be wrong by 1e-5."""

    beta1: float
    share1: float
    beta2: float
    share2: float


class Direction(NamedTuple):
    """gain · m / (root_gain · √v + eps)."""

    gain: float
    root_gain: float
    eps: float


@inline
def averaging(c: tl.tuple) -> Moments:
    return Moments(c.beta1, 1.0 - c.beta1, c.beta2, 1.0 - c.beta2)


@inline
def correction(beta: tl.tensor, t: tl.tensor) -> tl.tensor:
    """1 − βᵗ."""
    return 1.0 - tl.exp(t * tl.log(beta))


@inline
def plus_share(value: tl.tensor, factor: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """value + factor · θ, where no decay leaves an infinite weight, such as a mask, out of it."""
    return tl.where(factor != 0, tl.fma(factor, weight, value), value)


@inline
def update_moments(tile: tl.tuple, grad: tl.tensor, s: Moments) -> tuple:
    m = tl.fma(s.beta1, load(tile.exp_avg), s.share1 * grad)
    v = tl.fma(s.beta2, load(tile.exp_avg_sq), s.share2 * grad * grad)
    if len(tile.exp_avg.scales) != 0:
        m = tl.where(v == 0, 0.0, m)  # or its code could be rounded away from zero, with ε alone to divide it
    return store(tile.exp_avg, m), store(tile.exp_avg_sq, v)


@inline
def direction(m: tl.tensor, v: tl.tensor, s: Direction) -> tl.tensor:
    # `/` and `tl.sqrt` are within 2 ulp. The exact ones call out for zeros, which an unused embedding row always has.
    return m / tl.fma(s.root_gain, tl.sqrt(v), s.eps) * s.gain


class Descent(NamedTuple):
    """`torch.optim`'s step around a direction u: g ← sign · g + l2 · θ before it, and θ ← kept · θ − lr · u after."""

    sign: float
    l2: float
    kept: float
    lr: float


@inline
def descent(c: tl.tuple) -> Descent:
    l2, decay = (
        tl.where(c.decoupled_weight_decay, 0.0, c.weight_decay),
        tl.where(c.decoupled_weight_decay, c.weight_decay, 0.0),
    )
    return Descent(tl.where(c.maximize, -1.0, 1.0), l2, 1.0 - c.lr * decay, c.lr)


@inline
def gradient(grad: tl.tensor, weight: tl.tensor, s: Descent) -> tl.tensor:
    return plus_share(s.sign * grad, s.l2, weight)


@inline
def kept_share(weight: tl.tensor, update: tl.tensor, kept: tl.tensor, kept_if_growing: tl.tensor) -> tl.tensor:
    """What each element keeps of itself. Cautious decay spares those that the update moves away from zero."""
    return tl.where(update * weight < 0, kept_if_growing, kept)


@inline
def descend(weight: tl.tensor, update: tl.tensor, s: Descent) -> tl.tensor:
    return tl.fma(-s.lr, update, s.kept * weight)
