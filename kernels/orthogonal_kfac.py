"""Muon's step on K-FAC's direction: five sweeps, around the products of each."""

import torch
import triton.language as tl

from fastopt.core.declarations import FADING_NORM
from fastopt.kernels import newton_schulz
from fastopt.kernels.kfac import precondition
from fastopt.kernels.muon import (
    HELD_STEP,
    Momentum,
    Normalising,
    Scalars,
    Square,
    begin_normalising,
    held_step,
    momentum_and_update,
)
from fastopt.kernels.precision import load, store
from fastopt.kernels.rule import OnStacks, Rule
from fastopt.kernels.runtime import inline
from fastopt.kernels.sweep import Sweep
from fastopt.kernels.trust_ratio import root

_FADING_NORM = tl.constexpr(FADING_NORM)


@inline
def prepare(c: tl.tuple, state: tl.tuple) -> Scalars:
    momentum = Momentum(c.momentum, 1.0 - c.momentum, c.momentum, 1.0 - c.momentum)
    kept = 1.0 - c.lr * c.weight_decay
    return Scalars(momentum, c.eps, kept, kept, c.lr * tl.sqrt(state.rows * state.columns) / 5)


@inline
def orthogonal_momentum(tile: tl.tuple, s: Scalars) -> None:
    momentum, update = momentum_and_update(tile, s.momentum)
    store(tile.momentum_buffer, momentum)
    store(tile.direction, update)


@inline
def direction_norm(tile: tl.tuple, s: Scalars) -> Square:
    return Square(load(tile.direction))


@inline
def normalise_direction(tile: tl.tuple, s: Normalising) -> None:
    store(tile.x, s.gain * load(tile.direction))


@inline
def orthogonal_norm(tile: tl.tuple, s: Scalars, so_far: Square) -> Square:
    return Square(tl.fma(load(tile.x), load(tile.x), so_far.update))


@inline
def _begin_step(s: Scalars, square: Square, state: tl.tuple, numel: tl.tensor) -> Scalars:
    norm = root(square.update)
    return Scalars(s.momentum, s.eps, s.kept, s.kept, s.rate / tl.where(norm < _FADING_NORM, _FADING_NORM, norm))


_SWEEPS = (
    Sweep(orthogonal_momentum, reads=("grad", "momentum_buffer"), overwrites=("direction",)),
    OnStacks(lambda direction, x, c, states: precondition(direction, states)),
    Sweep(direction_norm, reads=("direction",), sums=Square, sums_squares=True),
    Sweep(normalise_direction, reads=("direction",), overwrites=("x",), begin=begin_normalising),
    OnStacks(lambda direction, x, c, states: newton_schulz.iterate(x, c.polynomials), settings=("polynomials",)),
    Sweep(orthogonal_norm, reads=("x",), sums=Square),
    Sweep(held_step, reads=HELD_STEP.reads, begin=_begin_step),
)
RULE = Rule(Scalars, prepare, _SWEEPS, scratch={"direction": torch.float32, "x": torch.float16}, stacks_in_a_round=4)
