"""Muon around its products: 8 bytes a float32 element for the norm, 14 for the momentum and X, and 10 for the step."""

from typing import NamedTuple

import torch
import triton.language as tl

from fastopt.kernels import adam, newton_schulz
from fastopt.kernels.kfac import held_still
from fastopt.kernels.precision import load, store
from fastopt.kernels.rule import OnStacks, Rule
from fastopt.kernels.runtime import inline
from fastopt.kernels.sweep import Sweep
from fastopt.kernels.trust_ratio import large_root


class Momentum(NamedTuple):
    """B ← kept · B + share · g, and then U = of_momentum · B + of_gradient · g."""

    kept: float
    share: float
    of_momentum: float
    of_gradient: float


class Scalars(NamedTuple):
    momentum: Momentum
    eps: float
    kept: float  # 1 − lr · λ
    kept_if_growing: float  # the same, or 1 with cautious decay
    rate: float  # lr · s


class Square(NamedTuple):
    update: float


class Normalising(NamedTuple):
    momentum: Momentum
    gain: float  # 1 / max(‖U‖, ε)


@inline
def prepare(c: tl.tuple, state: tl.tuple) -> Scalars:
    share = 1.0 - c.momentum
    momentum = Momentum(c.momentum, share, tl.where(c.nesterov, c.momentum, 1.0), tl.where(c.nesterov, share, 0.0))
    ratio = state.rows / state.columns
    square = tl.where(c.adjust_lr_fn.spectral_unclamped, ratio, tl.maximum(ratio, 1.0))
    square = tl.where(c.adjust_lr_fn.match_rms_adamw, tl.maximum(state.rows, state.columns) / 25, square)
    kept = 1.0 - c.lr * c.weight_decay
    return Scalars(momentum, c.eps, kept, tl.where(c.cautious_wd, 1.0, kept), c.lr * tl.sqrt(square))


@inline
def momentum_and_update(tile: tl.tuple, s: Momentum) -> tuple:
    grad = load(tile.grad)
    momentum = tl.fma(s.kept, load(tile.momentum_buffer), s.share * grad)
    return momentum, tl.fma(s.of_momentum, momentum, s.of_gradient * grad)


@inline
def muon_norm(tile: tl.tuple, s: Scalars) -> Square:
    """Sum ‖U‖² and store nothing, so that the next sweep has U from a momentum that 8 bits have not rounded."""
    _, update = momentum_and_update(tile, s.momentum)
    return Square(update)


@inline
def begin_normalising(s: Scalars, square: Square, state: tl.tuple, numel: tl.tensor) -> Normalising:
    return Normalising(s.momentum, 1.0 / tl.maximum(large_root(square.update), s.eps))


@inline
def muon_momentum(tile: tl.tuple, s: Normalising) -> None:
    momentum, update = momentum_and_update(tile, s.momentum)
    store(tile.momentum_buffer, momentum)
    store(tile.x, s.gain * update)


@inline
def muon_step(tile: tl.tuple, s: Scalars) -> None:
    weight, x = load(tile.weight), load(tile.x)
    store(tile.weight, tl.fma(-s.rate, x, adam.kept_share(weight, x, s.kept, s.kept_if_growing) * weight))


@inline
def held_step(tile: tl.tuple, s: Scalars) -> None:
    """KFAC's, which has no cautious decay."""
    x = held_still(load(tile.x), load(tile.grad), load(tile.momentum_buffer))
    store(tile.weight, tl.fma(-s.rate, x, s.kept * load(tile.weight)))


STEP = Sweep(muon_step, reads=("weight", "x"))
HELD_STEP = Sweep(held_step, reads=("weight", "x", "grad", "momentum_buffer"))
_SWEEPS = (
    Sweep(muon_norm, reads=("grad", "momentum_buffer"), sums=Square, sums_squares=True),
    Sweep(muon_momentum, reads=("grad", "momentum_buffer"), overwrites=("x",), begin=begin_normalising),
    OnStacks(lambda x, c, states: newton_schulz.iterate(x, c.polynomials), settings=("polynomials",)),
    STEP,
)
RULE = Rule(Scalars, prepare, _SWEEPS, {"holds_still": (*_SWEEPS[:-1], HELD_STEP)}, scratch={"x": torch.float16})
